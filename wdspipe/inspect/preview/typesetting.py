"""Pieces of text wrapped into lines and drawn, for the contact sheet."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from PIL import ImageColor, ImageDraw, ImageFont

from wdspipe.errors import UsageError
from wdspipe.inspect.preview.cards import Piece, colour_of
from wdspipe.inspect.text import plain

Font: TypeAlias = ImageFont.FreeTypeFont | ImageFont.ImageFont

INK, FAINT, CHIP, SLOTS = "#1d2026", "#6d727c", "#e9e8e4", "#a9bbd6"

_SYSTEM_FONTS = ("NotoSans-Regular.ttf", "LiberationSans-Regular.ttf", "Arial.ttf", "DejaVuSans.ttf")
_CHIP_SCALE = 0.76
_WORDS = re.compile(r" +|[^ ]+")


@cache
def load_font(size: float, file: str | None) -> Font:
    """The given file, or a system font, or else Pillow's own, which has little beyond ASCII."""
    for name in [file] if file else _SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    if file:
        raise UsageError(f"{file} is not a font that can be read")
    return ImageFont.load_default(size)


def tint(colour: str, strength: float) -> tuple[int, ...]:
    return tuple(round(255 - (255 - channel) * strength) for channel in ImageColor.getrgb(colour))


@dataclass(frozen=True)
class _Word:
    text: str
    piece: Piece
    width: float


class Paragraph:
    """Pieces laid out to a width, in pixels. Past `most_lines`, it `is_cut`, and ends in an ellipsis."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        width: float,
        size: float,
        font_file: str | None,
        *,
        colour: str = INK,
        most_lines: int = 3,
    ) -> None:
        self._size, self._colour = size, colour
        self._font, self._chip_font = load_font(size, font_file), load_font(size * _CHIP_SCALE, font_file)
        self._lines: list[list[_Word]] = [[]] if pieces else []
        used, self.is_cut = 0.0, False
        for word in self._words(pieces, width):
            if used + word.width > width and self._lines[-1]:
                if word.text.isspace():
                    continue
                if len(self._lines) == most_lines:
                    self._end_with_ellipsis(used, width)
                    self.is_cut = True
                    break
                if self._lines[-1][-1].text.isspace():
                    self._lines[-1].pop()
                self._lines.append([])
                used = 0
            self._lines[-1].append(word)
            used += word.width
        self.width = max((sum(word.width for word in line) for line in self._lines), default=0)
        self._leading = size * 1.55
        self.height = round(len(self._lines) * self._leading)

    def _words(self, pieces: Sequence[Piece], width: float) -> Iterator[_Word]:
        for piece in pieces:
            text = plain(piece.text.replace("\n", " "))
            if piece.kind != "text":
                yield _Word(text, piece, self._chip_font.getlength(text) + self._size * 0.7)
                continue
            for word in _WORDS.findall(text):
                # A word wider than the line, as in scripts without spaces, may break anywhere.
                whole = len(word) < 200 and self._font.getlength(word) <= width
                yield from (_Word(unit, piece, self._font.getlength(unit)) for unit in ([word] if whole else word))

    def _end_with_ellipsis(self, used: float, width: float) -> None:
        ellipsis = _Word("...", Piece("..."), self._font.getlength("..."))
        while self._lines[-1] and used + ellipsis.width > width:
            used -= self._lines[-1].pop().width
        self._lines[-1].append(ellipsis)

    def draw(self, draw: ImageDraw.ImageDraw, left: float, top: float) -> None:
        for number, line in enumerate(self._lines):
            starts = [left + sum(word.width for word in line[:at]) for at in range(len(line))]
            baseline = top + number * self._leading + self._size * 1.1
            for x, word in zip(starts, line, strict=True):
                self._draw_ground(draw, word, x, baseline)
            for x, word in zip(starts, line, strict=True):
                self._draw_letters(draw, word, x, baseline)

    def _draw_ground(self, draw: ImageDraw.ImageDraw, word: _Word, x: float, baseline: float) -> None:
        size, piece = self._size, word.piece
        colour = None if piece.phrase is None else colour_of(piece.phrase)
        top, bottom = baseline - size * 0.95, baseline + size * 0.32
        if piece.kind != "text":
            fill = tint(colour, 0.22) if colour else tint(SLOTS, 0.45) if piece.kind == "slots" else CHIP
            draw.rounded_rectangle((x + size * 0.08, top, x + word.width - size * 0.08, bottom), size * 0.25, fill)
        elif colour:
            draw.rectangle((x, top, x + word.width, bottom), tint(colour, 0.22))
            draw.rectangle((x, bottom - size * 0.12, x + word.width, bottom), colour)

    def _draw_letters(self, draw: ImageDraw.ImageDraw, word: _Word, x: float, baseline: float) -> None:
        is_chip = word.piece.kind != "text"
        inset, lift = (self._size * 0.35, self._size * 0.06) if is_chip else (0, 0)
        colour = FAINT if word.piece.hidden else self._colour
        draw.text((x + inset, baseline - lift), word.text, colour, self._chip_font if is_chip else self._font, "ls")
        if word.piece.hidden:
            middle = baseline - self._size * 0.28
            draw.line((x + inset, middle, x + word.width - inset, middle), tint(FAINT, 0.6))
