"""What a preview shows, before it becomes a page or a contact sheet."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from PIL import Image, ImageDraw, ImageFont

from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import View
from wdspipe.media.rendering import BICUBIC, BLACK, render_pixels
from wdspipe.media.video import StoredVideo
from wdspipe.samples.regions import Region, Span

COLOURS = "#f4511e #1e88e5 #2bb24c #c23ad6 #f2b600 #00b8c4 #f0508c #7a5cf0 #8fb800 #b5733c".split()
"""A phrase and its boxes share one, and neighbours differ."""

IMAGE_SIDE = 640
"""The most pixels on a side of an image in a preview."""

BOX_LINE = 3
_FRAME_GAP = 2

PieceKind: TypeAlias = Literal["text", "marker", "slots", "padding"]


def colour_of(phrase: int) -> str:
    return COLOURS[phrase % len(COLOURS)]


@dataclass(frozen=True)
class Piece:
    """A stretch of a caption or row. `phrase` numbers the phrases of one card. `hidden` is from the loss."""

    text: str
    phrase: int | None = None
    kind: PieceKind = "text"
    hidden: bool = False


@dataclass(frozen=True)
class DrawnBox:
    """A box on a card. `corners` are (x1, y1, x2, y2), as fractions of the image. Without a size it is a point."""

    corners: tuple[float, ...]
    phrase: int
    dashed: bool = False

    @property
    def area(self) -> float:
        x1, y1, x2, y2 = self.corners
        return (x2 - x1) * (y2 - y1)

    @property
    def is_point(self) -> bool:
        return self.corners[:2] == self.corners[2:]


@dataclass
class Card:
    """One sample. `facts` are its other members, each a suffix and a line. `problems` say what could not be shown.

    `name` is that of the file that it was made from.
    """

    title: str
    note: str = ""
    image: Image.Image | None = None
    boxes: list[DrawnBox] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    facts: list[tuple[str, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    name: str = ""
    is_cut: bool = False

    @property
    def aspect(self) -> float:
        """Width over height of the place for its image. A thinner image would leave no room for words."""
        return min(max(self.image.width / self.image.height, 0.72), 2.2) if self.image else 1.3

    def boxes_to_draw(self) -> Iterator[tuple[DrawnBox, int]]:
        """The largest first, so that small ones stay on top. Phrases may share a box: each gets an inset, in pixels."""
        drawn: Counter[tuple[float, ...]] = Counter()
        for box in sorted(self.boxes, key=lambda box: -box.area):
            yield box, BOX_LINE * min(drawn[box.corners], 3)
            drawn[box.corners] += 1


@dataclass
class Section:
    """Cards that belong together. For a row, `strip` is its tokens from left to right, as stretches of a kind."""

    cards: Sequence[Card]
    title: str = ""
    note: str = ""
    strip: Sequence[tuple[PieceKind, int]] = ()


@dataclass
class Preview:
    """A whole page or sheet."""

    title: str
    note: str
    sections: Sequence[Section]

    @property
    def legend(self) -> list[Piece]:
        """What explains rows, in pieces that explain themselves."""
        if not any(section.strip for section in self.sections):
            return []
        has_dashes = any(box.dashed for section in self.sections for card in section.cards for box in card.boxes)
        return [
            Piece("The bar is the row: image slots in blue, markers in yellow, text in slate and padding in grey. "),
            Piece("Tokens "),
            Piece("struck out", hidden=True),
            Piece(" have hidden labels." + (" A dashed box is previsual." if has_dashes else "")),
        ]

    @property
    def columns(self) -> int:
        """For rows, whose cards all have one width, so that a row with fewer samples looks shorter."""
        return min(max((len(section.cards) for section in self.sections), default=1), 5)


def pieces_of(text: str, spans: Iterable[Span | None], start: int = 0, end: int = sys.maxsize) -> list[Piece]:
    """A stretch of the text, cut at its phrases. Words that two phrases share go to the one that starts first."""
    pieces = []
    for first, number, last in sorted((span[0], number, span[1]) for number, span in enumerate(spans) if span):
        first, last = max(first, start), min(last, end)
        if first < last:
            pieces += [Piece(text[start:first]), Piece(text[first:last], number)]
            start = last
    return [piece for piece in [*pieces, Piece(text[start:end])] if piece.text]


def card_boxes(regions: Sequence[Region], image: int = 0) -> list[DrawnBox]:
    """The boxes on one image. One whose corners are swapped cannot be drawn, and is among the problems."""
    return [
        DrawnBox((left, top, right, bottom), number)
        for number, region in enumerate(regions)
        for left, top, right, bottom in region.outlines().tolist()
        if region.image == image and -math.inf < left <= right < math.inf and -math.inf < top <= bottom < math.inf
    ]


def card_image(pixels: Pixels) -> Image.Image:
    """A model's pixels, no larger than a card needs."""
    height, width = pixels.shape[:2]
    scale = min(IMAGE_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return Image.fromarray(render_pixels(pixels, (width, height), View(size, size), BLACK, BICUBIC))


def sheet_of(frames: Iterable[Pixels], times: Sequence[float], width: int, columns: int | None = None) -> Image.Image:
    """A video's frames in reading order, each with its time. Without `columns`, the sheet is about square."""
    pictures = list(map(Image.fromarray, frames))
    aspect = min(max(pictures[0].width / pictures[0].height, 0.25), 4)
    columns = min(columns or math.ceil(math.sqrt(len(pictures) / aspect)), len(pictures))
    across = max((width + _FRAME_GAP) // columns - _FRAME_GAP, 1)
    down = max(round(across / aspect), 1)
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new(
        "RGB", (columns * (across + _FRAME_GAP) - _FRAME_GAP, rows * (down + _FRAME_GAP) - _FRAME_GAP), "white"
    )
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(min(max(across // 7, 9), 26))
    for number, (picture, time) in enumerate(zip(pictures, times, strict=True)):
        left, top = number % columns * (across + _FRAME_GAP), number // columns * (down + _FRAME_GAP)
        sheet.paste(picture.resize((across, down)), (left, top))
        label = f"{time:.2f} s"
        _, _, right, bottom = pen.textbbox((left + 4, top + 2), label, font)
        pen.rectangle((left, top, right + 4, bottom + 4), "black")
        pen.text((left + 4, top + 2), label, "white", font)
    return sheet


def strip_of(video: StoredVideo, count: int, width: int, columns: int | None = None) -> Image.Image:
    """Some frames, spread from the first to the last."""
    scale = min(width / 2 / max(video.size), 1)
    size = max(round(video.size[0] * scale), 1), max(round(video.size[1] * scale), 1)
    frames, times = video.frames(max_frames=count, size=size)
    return sheet_of(frames, times.tolist(), width, columns)
