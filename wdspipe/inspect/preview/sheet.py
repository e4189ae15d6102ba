"""A preview as one image: cards in justified lines, each with its words below it."""

from collections.abc import Iterator, Sequence

from PIL import Image, ImageDraw

from wdspipe.errors import UsageError
from wdspipe.inspect.preview.cards import BOX_LINE, Card, DrawnBox, Piece, PieceKind, Preview, colour_of
from wdspipe.inspect.preview.typesetting import CHIP, FAINT, INK, SLOTS, Paragraph
from wdspipe.inspect.text import shortened

MOST_CARDS = 400

_PAPER, _LINE, _PROBLEM = "#f4f3f0", "#dfddd7", "#c62828"
_STRIP_COLOURS: dict[PieceKind, str] = {"text": "#39404d", "marker": "#f2b600", "slots": SLOTS, "padding": _LINE}
_MARGIN, _GAP, _INSET, _RADIUS = 22, 16, 12, 10
_IMAGE_HEIGHT, _LEAST_CARD_WIDTH = 270, 260
_TEXT_SIZE, _SMALL_SIZE = 16, 12
_MOST_NOTES = 8
_CUT = "Cut short: an .html page shows more."


def contact_sheet(preview: Preview, *, width: int = 1600, font: str | None = None) -> Image.Image:
    if sum(len(section.cards) for section in preview.sections) > MOST_CARDS:
        raise UsageError(f"a contact sheet holds up to {MOST_CARDS} samples: ask for fewer, or for an .html page")
    inner = width - 2 * _MARGIN
    bands = [_heading(preview.title, preview.note, inner, 21, font)] if preview.title else []
    if preview.legend:
        bands.append(_band(Paragraph(preview.legend, inner, 14, font, colour=FAINT), inner))
    for section in preview.sections:
        if section.strip:
            bands.append(_heading(section.title, section.note, inner, 17, font, section.strip))
            bands += _row_lines(section.cards, preview.columns, inner, font)
        else:
            bands += _sample_lines(section.cards, inner, font)
    sheet = Image.new("RGB", (width, sum(band.height + _GAP for band in bands) - _GAP + 2 * _MARGIN), _PAPER)
    top = _MARGIN
    for band in bands:
        sheet.paste(band, (_MARGIN, top))
        top += band.height + _GAP
    return sheet


def _band(paragraph: Paragraph, width: int, below: int = 0) -> Image.Image:
    band = Image.new("RGB", (width, paragraph.height + below), _PAPER)
    paragraph.draw(ImageDraw.Draw(band), 0, 0)
    return band


def _heading(
    title: str, note: str, width: int, size: int, font: str | None, strip: Sequence[tuple[PieceKind, int]] = ()
) -> Image.Image:
    heading = Paragraph([Piece(title)], width * 0.6, size, font, most_lines=1)
    band = _band(heading, width, below=14 if strip else 0)
    draw = ImageDraw.Draw(band)
    left = heading.width + _GAP
    Paragraph([Piece(note)], width - left, 14, font, colour=FAINT, most_lines=1).draw(draw, left, (size - 14) * 1.1)
    total, done = sum(count for _, count in strip), 0
    for kind, count in strip:
        ends = [round(tokens * width / total) for tokens in (done, done + count)]
        draw.rectangle((ends[0], band.height - 10, ends[1], band.height), _STRIP_COLOURS[kind])
        done += count
    return band


def _justify(cards: Sequence[Card], width: int) -> Iterator[tuple[list[Card], float]]:
    """Lines of cards, each with the height of image, near the usual one, at which it fills the width."""

    def height(line: list[Card]) -> float:
        return (width - _GAP * (len(line) - 1)) / sum(card.aspect for card in line)

    line: list[Card] = []
    for card in cards:
        if line and height(line) * height([*line, card]) < _IMAGE_HEIGHT**2:
            yield line, height(line)
            line = []
        line.append(card)
    if line:
        yield line, height(line) if height(line) < _IMAGE_HEIGHT * 1.45 else _IMAGE_HEIGHT * 1.1


def _row_lines(cards: Sequence[Card], columns: int, width: int, font: str | None) -> Iterator[Image.Image]:
    """Cards of one width. Where that leaves room, the words stand beside the image."""
    columns = min(columns, width // _LEAST_CARD_WIDTH)
    card_width = (width + _GAP) // columns - _GAP
    image_width = card_width if card_width < 2 * _IMAGE_HEIGHT else _IMAGE_HEIGHT
    for first in range(0, len(cards), columns):
        line = cards[first : first + columns]
        faces = [_Face(card, card_width, (image_width, round(image_width / card.aspect)), font) for card in line]
        yield _line_of_cards(faces, width)


def _sample_lines(cards: Sequence[Card], width: int, font: str | None) -> Iterator[Image.Image]:
    for line, height in _justify(cards, width):
        sizes = [(int(card.aspect * height), round(height)) for card in line]
        yield _line_of_cards([_Face(card, size[0], size, font) for card, size in zip(line, sizes, strict=True)], width)


def _line_of_cards(faces: list["_Face"], width: int) -> Image.Image:
    band = Image.new("RGB", (width, max(face.height for face in faces)), _PAPER)
    left = 0
    for face in faces:
        drawn = face.draw(band.height)
        band.paste(drawn, (left, 0), _rounded(drawn.size))
        left += drawn.width + _GAP
    return band


class _Face:
    """A card laid out. Its words go below an image of its full width, and beside a narrower one."""

    def __init__(self, card: Card, width: int, image_size: tuple[int, int], font: str | None) -> None:
        self._width = width
        self._image = _framed(card, card.image, image_size) if card.image else Image.new("RGB", (0, 0))
        self._left, self._top = (self._image.width, 0) if self._image.width < width else (0, self._image.height)
        self._texts = _paragraphs(card, width - self._left - 2 * _INSET, font)
        self.height = max(self._image.height, self._top + sum(text.height + 4 for text in self._texts) + 14)

    def draw(self, height: int) -> Image.Image:
        face = Image.new("RGB", (self._width, height), "white")
        face.paste(self._image)
        draw = ImageDraw.Draw(face)
        *paragraphs, footer = self._texts
        top = self._top + 8
        for paragraph in paragraphs:
            paragraph.draw(draw, self._left + _INSET, top)
            top += paragraph.height + 4
        footer.draw(draw, self._left + _INSET, height - footer.height - 6)
        return face


def _paragraphs(card: Card, width: int, font: str | None) -> list[Paragraph]:
    """The card's texts from top to bottom. Other members are listed only where there is no caption."""
    in_row = any(piece.kind != "text" for piece in card.pieces)  # A row's end, with its padding, must be seen.
    texts = [Paragraph(card.pieces, width, _TEXT_SIZE, font, most_lines=200 if in_row else 14)] if card.pieces else []
    notes = [(line, _PROBLEM) for line in card.problems]
    notes += [] if card.pieces else [(f"{suffix}: {line}", INK) for suffix, line in card.facts]
    texts += [Paragraph([Piece(line)], width, 14, font, colour=ink, most_lines=4) for line, ink in notes[:_MOST_NOTES]]
    if len(notes) > _MOST_NOTES or any(text.is_cut for text in texts):
        texts.append(Paragraph([Piece(_CUT)], width, _SMALL_SIZE, font, colour=_PROBLEM))
    footer = Piece(f"{shortened(card.title, 60)}    {card.note}")
    return [*texts, Paragraph([footer], width, _SMALL_SIZE, font, colour=FAINT, most_lines=2)]


def _framed(card: Card, image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The image with its boxes, as large as fits, in the middle of its place."""
    scale = min(size[0] / image.width, size[1] / image.height)
    fitted = [max(round(side * scale), 1) for side in image.size]
    width, height = (whole if whole - side <= 2 else side for side, whole in zip(fitted, size, strict=True))
    shown = image.resize((width, height), Image.Resampling.NEAREST if scale > 2.5 else Image.Resampling.LANCZOS)
    for box, inset in card.boxes_to_draw():
        _draw_box(shown, box, inset)
    place = Image.new("RGB", size, CHIP)
    place.paste(shown, ((size[0] - width) // 2, (size[1] - height) // 2))
    return place


def _draw_box(image: Image.Image, box: DrawnBox, inset: int) -> None:
    """A faint dark edge keeps the box visible on an image of its own colour."""
    draw = ImageDraw.Draw(image, "RGBA")
    x1, x2 = (round(x * (image.width - 1)) for x in sorted(box.corners[::2]))
    y1, y2 = (round(y * (image.height - 1)) for y in sorted(box.corners[1::2]))
    if min(x2 - x1, y2 - y1) > 2 * inset:
        x1, y1, x2, y2 = x1 + inset, y1 + inset, x2 - inset, y2 - inset
    colour = colour_of(box.phrase)
    if box.is_point:
        draw.ellipse((x1 - 6, y1 - 6, x1 + 6, y1 + 6), colour, outline="white", width=2)
        return
    draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="#00000055")
    if not box.dashed:
        draw.rectangle((x1, y1, x2, y2), outline=colour, width=BOX_LINE)
        return
    for x in range(x1, x2 + 1, 14):
        for y in (y1, y2 - 2):
            draw.rectangle((x, y, min(x + 8, x2), y + 2), colour)
    for y in range(y1, y2 + 1, 14):
        for x in (x1, x2 - 2):
            draw.rectangle((x, y, x + 2, min(y + 8, y2)), colour)


def _rounded(size: tuple[int, int]) -> Image.Image:
    """A mask with smooth corners: Pillow draws without antialiasing, so it is drawn large and reduced."""
    mask = Image.new("L", (size[0] * 3, size[1] * 3))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, mask.width - 1, mask.height - 1), _RADIUS * 3, 255)
    return mask.reduce(3)
