"""What a preview shows, before it becomes a page or a contact sheet."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from PIL import Image

from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import View
from wdspipe.media.rendering import BICUBIC, BLACK, render_pixels

COLOURS = (
    "#f4511e",
    "#1e88e5",
    "#2bb24c",
    "#c23ad6",
    "#f2b600",
    "#00b8c4",
    "#f0508c",
    "#7a5cf0",
    "#8fb800",
    "#b5733c",
)
"""A phrase and its boxes share one, and neighbours differ."""

IMAGE_SIDE = 640
"""The most pixels on a side of an image in a preview."""

BOX_LINE = 3

PieceKind: TypeAlias = Literal["text", "marker", "slots", "padding"]


def colour_of(phrase: int) -> str:
    return COLOURS[phrase % len(COLOURS)]


def card_image(pixels: Pixels) -> Image.Image:
    """A model's pixels, no larger than a card needs."""
    height, width = pixels.shape[:2]
    scale = min(IMAGE_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return Image.fromarray(render_pixels(pixels, (width, height), View(size, size), BLACK, BICUBIC))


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
    def size(self) -> tuple[float, float]:
        x1, y1, x2, y2 = self.corners
        return x2 - x1, y2 - y1

    @property
    def is_point(self) -> bool:
        return self.size == (0, 0)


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
        for box in sorted(self.boxes, key=lambda box: -box.size[0] * box.size[1]):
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
    """A whole page or sheet. `legend` is a line of pieces that explain themselves."""

    title: str
    note: str
    sections: Sequence[Section]
    legend: Sequence[Piece] = ()

    @property
    def columns(self) -> int:
        """For rows, whose cards all have one width, so that a row with fewer samples looks shorter."""
        return min(max((len(section.cards) for section in self.sections), default=1), 5)
