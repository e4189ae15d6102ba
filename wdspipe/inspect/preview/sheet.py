"""A preview as one image. Each line of text and each card is an image of its own, and these are stacked."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import NamedTuple, TypeAlias

from PIL import Image, ImageColor, ImageDraw, ImageFont

from wdspipe.errors import UsageError
from wdspipe.inspect.preview.cards import BOX_LINE, Card, DrawnBox, Piece, PieceKind, Preview, colour_of
from wdspipe.inspect.text import plain, shortened

MOST_CARDS = 400

_INK, _FAINT, _PROBLEM, _PAPER, _CHIP, _SLOTS = "#1d2026", "#6d727c", "#c62828", "#f4f3f0", "#e9e8e4", "#a9bbd6"
_STRIP_COLOURS: dict[PieceKind, str] = {"text": "#39404d", "marker": "#f2b600", "slots": _SLOTS, "padding": "#dfddd7"}
_MARGIN, _GAP, _INSET, _RADIUS = 22, 16, 12, 10
_IMAGE_HEIGHT, _LEAST_CARD_WIDTH = 270, 260
_MOST_LINES, _MOST_LINES_OF_A_ROW, _MOST_NOTES, _MOST_LINES_OF_A_NOTE = 14, 200, 8, 4
_CUT = "Cut short: an .html page shows more."
_SYSTEM_FONTS = ("NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial.ttf", "DejaVuSans.ttf")
_CHIP_SCALE, _BELOW_BASELINE = 0.76, 7

_Line: TypeAlias = list[tuple[Card, int, tuple[int, int]]]
"""Cards side by side, each with its width and the size of the place for its image."""
_Word: TypeAlias = tuple[Piece, str, float, float]
"""Some of a piece's text, with its left and right ends in a line."""


def contact_sheet(preview: Preview, *, width: int = 1600, font: str | None = None) -> Image.Image:
    if sum(len(section.cards) for section in preview.sections) > MOST_CARDS:
        raise UsageError(f"a contact sheet holds up to {MOST_CARDS} samples: ask for fewer, or for an .html page")
    inner = width - 2 * _MARGIN
    bands = [_heading(preview.title, preview.note, inner, _Type(font, 21, _INK, _PAPER))]
    if preview.legend:
        bands.append(_stacked(_Type(font, 14, _FAINT, _PAPER).lines(preview.legend, inner), inner))
    for section in preview.sections:
        if section.strip:
            heading = _heading(section.title, section.note, inner, _Type(font, 17, _INK, _PAPER))
            bands.append(_stacked([heading, _bar(section.strip, inner)], inner, gap=4))
            lines = _in_columns(section.cards, preview.columns, inner)
        else:
            lines = _justified(section.cards, inner)
        bands += [_line_of_cards(line, inner, font) for line in lines]
    return _stacked(bands, width, gap=_GAP, margin=_MARGIN)


def _stacked(
    images: Iterable[Image.Image], width: int, ground: str = _PAPER, gap: int = 0, margin: int = 0
) -> Image.Image:
    images, top = list(images), margin
    stack = Image.new("RGB", (width, max(sum(image.height + gap for image in images) - gap, 0) + 2 * margin), ground)
    for image in images:
        stack.paste(image, (margin, top))
        top += image.height + gap
    return stack


def _heading(title: str, note: str, width: int, kind: "_Type") -> Image.Image:
    """One line: the title, and after it what fits of the note."""
    first = next(kind.lines([Piece(title or " ")], width * 0.6))
    band, left = _stacked([first], width), first.width + _GAP
    for line in islice(_Type(kind.font, 14, _FAINT, _PAPER).lines([Piece(note)], width - left), 1):
        band.paste(line, (left, band.height - line.height))
    return band


def _bar(strip: Sequence[tuple[PieceKind, int]], width: int) -> Image.Image:
    bar, total, done = Image.new("RGB", (width, 10)), sum(count for _, count in strip), 0
    for kind, count in strip:
        bar.paste(_STRIP_COLOURS[kind], (round(done * width / total), 0, width, bar.height))
        done += count
    return bar


def _justified(cards: Sequence[Card], width: int) -> Iterator[_Line]:
    """Each line has the height of image, near the usual one, at which it fills the width."""

    def height(line: list[Card]) -> float:
        return (width - _GAP * (len(line) - 1)) / sum(card.aspect for card in line)

    lines: list[list[Card]] = []
    for card in cards:
        if not lines or height(lines[-1]) * height([*lines[-1], card]) < _IMAGE_HEIGHT**2:
            lines.append([])
        lines[-1].append(card)
    for line in lines:
        down = _IMAGE_HEIGHT * 1.1 if line is lines[-1] and height(line) >= _IMAGE_HEIGHT * 1.45 else height(line)
        yield [(card, int(card.aspect * down), (int(card.aspect * down), round(down))) for card in line]


def _in_columns(cards: Sequence[Card], columns: int, width: int) -> Iterator[_Line]:
    """Cards of one width. Where that leaves room, the words stand beside the image."""
    columns = min(columns, width // _LEAST_CARD_WIDTH)
    card_width = (width + _GAP) // columns - _GAP
    across = card_width if card_width < 2 * _IMAGE_HEIGHT else _IMAGE_HEIGHT
    for first in range(0, len(cards), columns):
        yield [(card, card_width, (across, round(across / card.aspect))) for card in cards[first : first + columns]]


def _line_of_cards(line: _Line, width: int, font: str | None) -> Image.Image:
    """All get the height of the tallest. Words go below an image of the card's width, and beside a narrower one."""
    laid_out, height = [], 0
    for card, card_width, size in line:
        image = _framed(card, card.image, size) if card.image else Image.new("RGB", (0, 0))
        left, top = (image.width, 0) if image.width < card_width else (0, image.height)
        words, footer = _texts(card, card_width - left - 2 * _INSET, font)
        laid_out.append((card_width, image, words, footer, left + _INSET, top + 8))
        height = max(height, image.height, top + words.height + footer.height + 22)
    band, reached = Image.new("RGB", (width, height), _PAPER), 0
    for card_width, image, words, footer, left, top in laid_out:
        face = Image.new("RGB", (card_width, height), "white")
        face.paste(image)
        face.paste(words, (left, top))
        face.paste(footer, (left, height - footer.height - 6))
        band.paste(face, (reached, 0), _rounded(face.size))
        reached += card_width + _GAP
    return band


def _texts(card: Card, width: int, font: str | None) -> tuple[Image.Image, Image.Image]:
    """The card's words and its footer. Other members are listed only where there is no caption."""
    in_row = any(piece.kind != "text" for piece in card.pieces)  # A row's end, with its padding, must be seen.
    paragraphs = [(_Type(font, 16), card.pieces, _MOST_LINES_OF_A_ROW if in_row else _MOST_LINES)]
    notes = [(line, _PROBLEM) for line in card.problems]
    notes += [] if card.pieces else [(f"{suffix}: {line}", _INK) for suffix, line in card.facts]
    paragraphs += [(_Type(font, 14, ink), [Piece(line)], _MOST_LINES_OF_A_NOTE) for line, ink in notes[:_MOST_NOTES]]
    shown, is_cut = list[Image.Image](), len(notes) > _MOST_NOTES
    for kind, pieces, most in paragraphs:
        lines = kind.lines(pieces, width)
        shown += islice(lines, most)
        is_cut = is_cut or any(lines)
    if is_cut:
        shown += _Type(font, 12, _PROBLEM).lines([Piece(_CUT)], width)
    footer = _Type(font, 12, _FAINT).lines([Piece(f"{shortened(card.title, 60)}    {card.note}")], width)
    return _stacked(shown, width, "white"), _stacked(footer, width, "white")


def _framed(card: Card, image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The image with its boxes, as large as fits, in the middle of its place."""
    scale = min(size[0] / image.width, size[1] / image.height)
    fitted = [max(round(side * scale), 1) for side in image.size]
    width, height = (whole if whole - side <= 2 else side for side, whole in zip(fitted, size, strict=True))
    shown = image.resize((width, height), Image.Resampling.NEAREST if scale > 2.5 else Image.Resampling.LANCZOS)
    for box, inset in card.boxes_to_draw():
        _draw_box(shown, box, inset)
    place = Image.new("RGB", size, _CHIP)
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


class _Type(NamedTuple):
    """A way to set text. `font` is a file, or None for the usual one. Tokens other than text are set as chips."""

    font: str | None
    size: float
    ink: str = _INK
    ground: str = "white"

    def lines(self, pieces: Sequence[Piece], width: float) -> Iterator[Image.Image]:
        """The pieces, wrapped to a width in pixels. Each line is drawn only when it is asked for."""
        line: list[_Word] = []
        used = 0.0
        for piece, word, length in self._words(pieces, width):
            if line and used + length > width:
                if word.isspace():
                    continue
                yield self._drawn(line[:-1] if line[-1][1].isspace() else line)
                line, used = [], 0
            line.append((piece, word, used, used + length))
            used += length
        if line:
            yield self._drawn(line)

    def _words(self, pieces: Sequence[Piece], width: float) -> Iterator[tuple[Piece, str, float]]:
        for piece in pieces:
            text, length = plain(piece.text.replace("\n", " ")), self._font_for(piece).getlength
            if piece.kind != "text":
                yield piece, text, length(text) + self.size * 0.7
                continue
            for word in re.findall(" +|[^ ]+", text):
                # A word wider than the line, as in scripts without spaces, may break anywhere.
                units = [word] if len(word) < 200 and length(word) <= width else word
                yield from ((piece, unit, length(unit)) for unit in units)

    def _drawn(self, words: list[_Word]) -> Image.Image:
        """All grounds go first, since letters may overhang."""
        size = self.size
        line = Image.new("RGB", (round(words[-1][-1]) + 2 if words else 0, round(size * 1.55)), self.ground)
        draw, baseline = ImageDraw.Draw(line), line.height - _BELOW_BASELINE
        top, bottom, middle = baseline - size * 0.95, baseline + size * 0.32, baseline - size * 0.28
        for piece, _, left, right in words:
            colour = None if piece.phrase is None else colour_of(piece.phrase)
            if piece.kind != "text":
                fill = _tint(colour, 0.22) if colour else _tint(_SLOTS, 0.45) if piece.kind == "slots" else _CHIP
                draw.rounded_rectangle((left + size * 0.08, top, right - size * 0.08, bottom), size * 0.25, fill)
            elif colour:
                draw.rectangle((left, top, right, bottom), _tint(colour, 0.22))
                draw.rectangle((left, bottom - size * 0.12, right, bottom), colour)
        for piece, word, left, right in words:
            inset, lift = (0, 0) if piece.kind == "text" else (size * 0.35, size * 0.06)
            ink = _FAINT if piece.hidden else self.ink
            draw.text((left + inset, baseline - lift), word, ink, self._font_for(piece), "ls")
            if piece.hidden:
                draw.line((left + inset, middle, right - inset, middle), _tint(_FAINT, 0.6))
        return line

    def _font_for(self, piece: Piece) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
        return load_font(self.size if piece.kind == "text" else self.size * _CHIP_SCALE, self.font)


@cache
def load_font(size: float, file: str | None) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """The given file, or a system font, or else Pillow's own, which has little beyond ASCII."""
    for name in [file] if file else _SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    if file:
        raise UsageError(f"{file} is not a font that can be read")
    return ImageFont.load_default(size)


def _tint(colour: str, strength: float) -> tuple[int, ...]:
    return tuple(round(255 - (255 - channel) * strength) for channel in ImageColor.getrgb(colour))
