"""Boxes as text, in each model's own notation.

Boxes are corner fractions, x1 y1 x2 y2, and `size` is the (width, height) of the image that the model sees.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from wdspipe.errors import UsageError, check_choice
from wdspipe.media.boxes import Boxes, Points
from wdspipe.media.geometry import Size
from wdspipe.samples.json_marks import json_list, json_objects
from wdspipe.samples.point_styles import (
    JsonPoints,
    Molmo2Points,
    MolmoPoints,
    PointStyle,
    Qwen2Points,
    Written,
    in_pixels,
)

Corners: TypeAlias = list[float]

# In bins. A float32 corner that lies on a bin's edge may have been stored a hair to the wrong side.
_HAIR = 1e-4


class BoxStyle(ABC):
    """A notation for phrases and their boxes. To make your own, write `write` and `parse`.

    Attributes:
        name: for messages and saved states.
        tokens: a regular expression for the tokens that it writes, which are kept in stored conversations.
        needs_size: its numbers are pixels.
        points: its notation for points. A model that has none is taught Molmo's, which is plain text.
    """

    name = ""
    tokens = ""
    needs_size = False
    points: PointStyle = MolmoPoints()
    _between_phrases = "\n"

    @abstractmethod
    def write(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        """One phrase with its boxes. With an empty phrase, the boxes alone."""

    @abstractmethod
    def parse(self, text: str, size: Size) -> list[tuple[str, Boxes]]:
        """Each phrase in the text, with its float32 `[n, 4]` boxes. What is malformed is passed over."""

    def write_list(self, phrases: Iterable[tuple[str, ArrayLike]], size: Size) -> str:
        """Several phrases as one answer."""
        return self._between_phrases.join(self.write(phrase, boxes, size) for phrase, boxes in phrases)

    def write_inline(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        """A phrase as it stands within a sentence."""
        return self.write(phrase, boxes, size)

    def write_points(self, phrase: str, points: ArrayLike, size: Size | None = None, image: int = 0) -> str:
        """One phrase with its points, as fractions of the image with that index."""
        return self.points.write(phrase, points, self._size(size), image)

    def parse_points(self, text: str, size: Size | None = None) -> list[tuple[str, Points]]:
        """Each phrase in the text, with all its float32 `[n, 2]` points."""
        found: dict[str, list[Points]] = {}
        for written in self.points.find(text, self._size(size)):
            found.setdefault(written.phrase, []).append(written.marks)
        return [(phrase, np.concatenate(points)) for phrase, points in found.items()]

    def _size(self, size: Size | None) -> Size:
        if size is None and self.needs_size:
            raise UsageError(f"{self.name} writes pixels, so it needs the (width, height) that the model sees")
        return size or (1, 1)


class NamedStyle(BoxStyle):
    """A style that a regular expression finds, with the groups `phrase` and `boxes`."""

    _pattern: re.Pattern[str]
    _number = re.compile(r"\d+(?:\.\d+)?")
    _numbers_to_a_box = 4
    _phrase_is_unmarked = False
    _repeats_phrase = False

    def write(self, phrase: str, boxes: ArrayLike, size: Size | None = None) -> str:
        return self._write(phrase, _checked(boxes), self._size(size))

    def parse(self, text: str, size: Size | None = None) -> list[tuple[str, Boxes]]:
        return [(found.phrase, found.marks) for found in self.find(text, size)]

    def find(self, text: str, size: Size | None = None) -> list[Written]:
        """What `parse` gives, with places in the text. Numbers outside the image are given as they are written."""
        found: list[Written] = []
        for one in self._find(text, self._size(size)):
            last = found[-1] if found and self._repeats_phrase else None
            if last and last.phrase == one.phrase and not text[last.end : one.start].strip(" \t\r\n,;"):
                found[-1] = last._replace(end=one.end, marks=np.concatenate([last.marks, one.marks]))
            else:
                found.append(one)
        return found

    def __repr__(self) -> str:
        return f"box_style({self.name!r})"

    @abstractmethod
    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str: ...

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        return [number / 1000 for number in numbers]

    def _find(self, text: str, size: Size) -> Iterator[Written]:
        reached = 0
        for match in self._pattern.finditer(text):
            numbers = np.array(self._number.findall(match["boxes"]), np.float64).reshape(-1, self._numbers_to_a_box)
            boxes = np.array([self._corners(box, size) for box in numbers.tolist()], np.float32)
            if self._phrase_is_unmarked:
                # It is all that stands between the last box, line or token and this box.
                before = text[reached : match.start()]
                phrase = before[max(before.rfind("\n"), before.rfind(">")) + 1 :].lstrip(" ,;.")
                yield Written(match.start() - len(phrase), match.end(), phrase.strip(), boxes)
            else:
                yield Written(*match.span(), (match["phrase"] or "").strip(), boxes)
            reached = match.end()


def _marked_phrase(start: str, end: str) -> str:
    """A pattern for a phrase between two tokens, if there is one."""
    start, end = re.escape(start), re.escape(end)
    return rf"(?:{start}(?P<phrase>(?:(?!{start}|{end}).)*){end}\s*)?"


_DIGITS = r"\s*\d{1,6}(?:\.\d{1,20})?\s*"
_FOUR = rf"\[{_DIGITS},{_DIGITS},{_DIGITS},{_DIGITS}\]"


class _Qwen2(NamedStyle):
    name = "qwen2-vl"
    points: PointStyle = Qwen2Points()
    tokens = r"<\|(?:object_ref|box|quad)_(?:start|end)\|>"
    _pattern = re.compile(
        _marked_phrase("<|object_ref_start|>", "<|object_ref_end|>")
        + rf"(?P<boxes>(?:<\|box_start\|>\s*\({_DIGITS},{_DIGITS}\)\s*,\s*\({_DIGITS},{_DIGITS}\)\s*<\|box_end\|>)+)",
        re.DOTALL,
    )

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        written = ("<|box_start|>({},{}),({},{})<|box_end|>".format(*self._numbers(box, size)) for box in boxes)
        return (phrase and f"<|object_ref_start|>{phrase}<|object_ref_end|>") + "".join(written)

    def _numbers(self, box: Corners, size: Size) -> list[int]:
        return [min(round(1000 * value), 999) for value in box]


class _Qwen3(_Qwen2):
    """A JSON list. Within a sentence, where that would not fit, Qwen2-VL's tokens hold the same numbers."""

    name = "qwen3-vl"
    points: PointStyle = JsonPoints(in_pixels=False)
    _repeats_phrase = True
    _field = "bbox_2d"

    def write(self, phrase: str, boxes: ArrayLike, size: Size | None = None) -> str:
        return self.write_list([(phrase, boxes)], self._size(size))

    def write_list(self, phrases: Iterable[tuple[str, ArrayLike]], size: Size) -> str:
        marks = ((phrase, self._numbers(box, size)) for phrase, boxes in phrases for box in _checked(boxes))
        return json_list(self._field, marks)

    def write_inline(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        return super().write(phrase, boxes, size)

    def _numbers(self, box: Corners, size: Size) -> list[int]:
        return [round(1000 * value) for value in box]

    def _find(self, text: str, size: Size) -> Iterator[Written]:
        found = list(super()._find(text, size))
        for span, label, box in json_objects(text, self._field, 4):
            found.append(Written(*span, label, np.array([self._corners(box, size)], np.float32)))
        return iter(sorted(found, key=lambda one: one.start))


class _Qwen25(_Qwen3):
    name = "qwen2.5-vl"
    points = JsonPoints(in_pixels=True)
    needs_size = True

    def _numbers(self, box: Corners, size: Size) -> list[int]:
        return in_pixels(box, (*size, *size))

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        return [number / side for number, side in zip(numbers, (*size, *size), strict=True)]


class _Gemma4(_Qwen3):
    """Gemini's JSON list, with y before x. Within a sentence, its objects stand on one line."""

    name = "gemma4"
    tokens = ""
    points = MolmoPoints()
    _field = "box_2d"
    _pattern = re.compile(r"(?!)")

    def write_inline(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        return json.dumps(json.loads(self.write(phrase, boxes, size)), ensure_ascii=False)[1:-1]

    def _numbers(self, box: Corners, size: Size) -> list[int]:
        x1, y1, x2, y2 = super()._numbers(box, size)
        return [y1, x1, y2, x2]

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        y1, x1, y2, x2 = numbers
        return super()._corners((x1, y1, x2, y2), size)


class _Glm4v(NamedStyle):
    name = "glm-4v"
    tokens = r"<\|(?:begin|end)_of_box\|>"
    _pattern = re.compile(rf"<\|begin_of_box\|>\s*\[?\s*(?P<boxes>{_FOUR}(?:\s*,\s*{_FOUR})*)\s*\]?\s*<\|end_of_box\|>")
    _phrase_is_unmarked = True

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        numbers = [[min(round(1000 * value), 999) for value in box] for box in boxes]
        return f"{phrase} <|begin_of_box|>{str(numbers).replace(' ', '')}<|end_of_box|>".lstrip()


class _InternVL(NamedStyle):
    name = "internvl"
    tokens = "</?(?:ref|box|quad)>"
    _pattern = re.compile(
        _marked_phrase("<ref>", "</ref>") + rf"<box>\s*\[\s*(?P<boxes>{_FOUR}(?:\s*,\s*{_FOUR})*)\s*\]\s*</box>",
        re.DOTALL,
    )

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        numbers = [[round(1000 * value) for value in box] for box in boxes]
        return (phrase and f"<ref>{phrase}</ref>") + f"<box>{numbers}</box>"


class _PaliGemma(NamedStyle):
    name = "paligemma"
    tokens = r"<loc\d{4}>|<seg\d{3}>"
    _pattern = re.compile(r"(?P<boxes>(?:<loc\d{4}>){4})(?:<seg\d{3}>)*(?P<phrase>[^;<\n]*[^;<\s])?")
    _between_phrases = " ; "
    _repeats_phrase = True

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        places = ("".join(f"<loc{round(1023 * value):04}>" for value in (y1, x1, y2, x2)) for x1, y1, x2, y2 in boxes)
        return " ; ".join(f"{place} {phrase}".rstrip() for place in places)

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        y1, x1, y2, x2 = numbers
        return [value / 1023 for value in (x1, y1, x2, y2)]


class _Kosmos2(NamedStyle):
    name = "kosmos-2"
    tokens = r"</?(?:phrase|object)>|<grounding>|</delimiter_of_multi_objects/>|<patch_index_\d{4}>"
    _between = "</delimiter_of_multi_objects/>"
    _pair = r"(?:\s*<patch_index_\d{4}>){2}\s*"
    _pattern = re.compile(
        _marked_phrase("<phrase>", "</phrase>") + f"<object>(?P<boxes>{_pair}(?:{_between}{_pair})*)</object>",
        re.DOTALL,
    )
    _numbers_to_a_box = 2
    _SIDE = 32

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        pairs = []
        for box in boxes:
            left, top = (min(math.floor(self._SIDE * value + _HAIR), self._SIDE - 1) for value in box[:2])
            right, bottom = (math.ceil(self._SIDE * value - 1 - _HAIR) for value in box[2:])
            cells = top * self._SIDE + left, max(top, bottom) * self._SIDE + max(left, right)
            pairs.append("<patch_index_{:04}><patch_index_{:04}>".format(*cells))
        return (phrase and f"<phrase> {phrase}</phrase>") + f"<object>{self._between.join(pairs)}</object>"

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        """From the middle of one cell to the middle of the other, unless that would leave no area."""
        (top, left), (bottom, right) = (divmod(cell, self._SIDE) for cell in numbers)
        inset = 0 if top == bottom or left == right else 0.5
        return [value / self._SIDE for value in (left + inset, top + inset, right + 1 - inset, bottom + 1 - inset)]


class _Florence2(NamedStyle):
    name = "florence-2"
    tokens = r"<loc_\d{1,3}>"
    _pattern = re.compile(r"(?P<boxes>(?:(?:<loc_\d{1,3}>){4})+)")
    _between_phrases = ""
    _phrase_is_unmarked = True

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        return phrase + "".join(f"<loc_{min(int(1000 * value + _HAIR), 999)}>" for box in boxes for value in box)

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        return [(number + 0.5) / 1000 for number in numbers]


class _Llava(NamedStyle):
    name = "llava"
    _fraction = r"\s*(?:[01]\.\d{1,20}|[01])\s*"
    _box = rf"\[{_fraction},{_fraction},{_fraction},{_fraction}\]"
    _pattern = re.compile(rf"(?P<boxes>{_box}(?:[ ,]*{_box})*)")
    _phrase_is_unmarked = True

    def _write(self, phrase: str, boxes: list[Corners], size: Size) -> str:
        return " ".join([phrase, *("[{:.2f}, {:.2f}, {:.2f}, {:.2f}]".format(*box) for box in boxes)]).lstrip()

    def _corners(self, numbers: Sequence[float], size: Size) -> Corners:
        return list(numbers)


class _Molmo(_InternVL):
    """Molmo has only points, so its boxes are InternVL's."""

    name = "molmo"


class _Molmo2(_Molmo):
    name = "molmo2"
    points = Molmo2Points()


STYLES: dict[str, NamedStyle] = {
    style.name: style()
    for style in (_Qwen2, _Qwen25, _Qwen3, _Gemma4, _Glm4v, _InternVL, _PaliGemma, _Kosmos2, _Florence2, _Llava)
}
"""Each notation for boxes, once."""

ALL_STYLES = STYLES | {style.name: style for style in (_Molmo(), _Molmo2())}


def box_style(name: str) -> NamedStyle:
    """A model's notation for boxes, with `write(phrase, boxes, size)` and `parse(text, size)`.

    The names are qwen2-vl, qwen2.5-vl, qwen3-vl, gemma4, glm-4v, internvl, paligemma, kosmos-2, florence-2, llava,
    molmo and molmo2.
    """
    check_choice("box_style", name, list(ALL_STYLES))
    return ALL_STYLES[name]


class _OwnStyle(BoxStyle):
    """Any object that has `write` and `parse`."""

    def __init__(self, style: Any) -> None:
        self._style = style
        self.name = type(style).__name__
        for optional in "name", "tokens", "needs_size", "write_list", "write_inline", "write_points", "parse_points":
            if hasattr(style, optional):
                setattr(self, optional, getattr(style, optional))

    def write(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        return str(self._style.write(phrase, boxes, size))

    def parse(self, text: str, size: Size) -> list[tuple[str, Boxes]]:
        return list(self._style.parse(text, size))


def as_box_style(style: Any) -> BoxStyle:
    """What a `box_style` argument stands for: a name, a `BoxStyle`, or anything with its two methods."""
    if isinstance(style, str):
        return box_style(style)
    if isinstance(style, type) or not all(callable(getattr(style, name, None)) for name in ("write", "parse")):
        raise UsageError(f"box_style must be a name, or an object with write and parse, not {style!r:.80}")
    return style if isinstance(style, BoxStyle) else _OwnStyle(style)


def _checked(boxes: ArrayLike) -> list[Corners]:
    """A box may overhang the image, and is cut to it. One that does so by a whole image is taken for pixels."""
    array = np.atleast_2d(np.asarray(boxes, np.float64))
    if array.ndim != 2 or array.shape[1] != 4 or not len(array):
        raise UsageError(f"boxes must be one or more of (x1, y1, x2, y2), not of shape {list(array.shape)}")
    rows: list[Corners] = array.tolist()
    for x1, y1, x2, y2 in rows:
        if not (-1 < x1 <= x2 < 2 and -1 < y1 <= y2 < 2):
            raise UsageError(f"a box is corners x1 y1 x2 y2, as fractions of the image, not {[x1, y1, x2, y2]}")
    return [[min(max(0.0, value), 1.0) for value in row] for row in rows]
