"""Boxes and points as text, in each model's own style.

A *mark* is a box's corners, x1 y1 x2 y2, or a point's x and y, as fractions of the image. `size` is the (width, height)
of the image that the model sees. A `Grid` turns a mark into numbers, a `Notation` puts those into text, and a style
has a notation for boxes and one for points. The table of styles is at the end.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdspipe.errors import UsageError, check_choice
from wdspipe.media.boxes import Boxes, Points
from wdspipe.media.geometry import Size

_Mark: TypeAlias = list[float]
_Phrases: TypeAlias = Iterable[tuple[str, list[_Mark]]]

_NUMBER = re.compile(r"\d{1,6}(?:\.\d{1,20})?")
# In cells. A float32 corner that lies on a cell's edge may have been stored a hair to the wrong side.
_HAIR = 1e-4
_compiled = cache(partial(re.compile, flags=re.DOTALL))


class Written(NamedTuple):
    """A phrase and its float32 `[n, 4]` boxes or `[n, 2]` points, which take up `text[start:end]`."""

    start: int
    end: int
    phrase: str
    marks: NDArray[np.float32]


@dataclass(frozen=True)
class Grid:
    """Whole numbers, from 0 to `steps` along each side and never above `most`. Without `steps` they are pixels."""

    steps: int | None = 1000
    most: float = math.inf
    y_first: bool = False

    def numbers(self, mark: _Mark, size: Size) -> list[float]:
        if self.steps is None:
            return [min(round(value * size[at % 2]), size[at % 2] - 1) for at, value in enumerate(mark)]
        return self._in_order([min(round(value * self.steps), self.most) for value in mark])

    def mark(self, numbers: list[float], size: Size) -> _Mark:
        return [number / (self.steps or size[at % 2]) for at, number in enumerate(self._in_order(numbers))]

    def _in_order(self, numbers: list[float]) -> list[float]:
        return [numbers[at] for at in (1, 0, 3, 2)] if self.y_first else numbers


class _Fractions(Grid):
    def numbers(self, mark: _Mark, size: Size) -> list[float]:
        return mark


class _FlorenceBins(Grid):
    def numbers(self, mark: _Mark, size: Size) -> list[float]:
        return [min(int(1000 * value + _HAIR), 999) for value in mark]

    def mark(self, numbers: list[float], size: Size) -> _Mark:
        return [(number + 0.5) / 1000 for number in numbers]


class _KosmosCells(Grid):
    """The numbers of the two cells, of 32 x 32, that hold a box's corners."""

    def numbers(self, mark: _Mark, size: Size) -> list[float]:
        left, top = (min(math.floor(32 * value + _HAIR), 31) for value in mark[:2])
        right, bottom = (math.ceil(32 * value - 1 - _HAIR) for value in mark[2:])
        return [top * 32 + left, max(top, bottom) * 32 + max(left, right)]

    def mark(self, numbers: list[float], size: Size) -> _Mark:
        """From the middle of one cell to the middle of the other, unless that would leave no area."""
        (top, left), (bottom, right) = (divmod(cell, 32) for cell in numbers)
        inset = 0 if top == bottom or left == right else 0.5
        return [value / 32 for value in (left + inset, top + inset, right + 1 - inset, bottom + 1 - inset)]


_THOUSANDTHS, _TO_999, _PIXELS = Grid(), Grid(most=999), Grid(None)


class Notation(ABC):
    """A way to write phrases with their boxes, or with their points. Some repeat the phrase with each mark."""

    repeats_phrase = False

    @abstractmethod
    def write(self, phrases: _Phrases, size: Size, image: int = 0) -> str: ...

    @abstractmethod
    def find(self, text: str, size: Size) -> Iterator[Written]:
        """All that the text has in this notation. What is malformed is passed over."""


@dataclass(frozen=True)
class _Tokens(Notation):
    """A phrase, and then its marks.

    Attributes:
        pattern: finds them, with the groups `marks` and `phrase`. Without the latter, a phrase is all that stands
            between the last mark, line or token and its own marks.
        phrase, mark, marks: formats for a phrase that is not empty, for one mark's numbers, and around all its marks.
    """

    pattern: str
    phrase: str
    mark: str
    grid: Grid
    _: KW_ONLY
    marks: str = "{}"
    between_marks: str = ""
    between_phrases: str = "\n"

    def write(self, phrases: _Phrases, size: Size, image: int = 0) -> str:
        return self.between_phrases.join(
            self._joined(phrase, [self.mark.format(*self.grid.numbers(mark, size)) for mark in marks])
            for phrase, marks in phrases
        )

    def _joined(self, phrase: str, marks: list[str]) -> str:
        return (phrase and self.phrase.format(phrase)) + self.marks.format(self.between_marks.join(marks))

    def find(self, text: str, size: Size) -> Iterator[Written]:
        reached, to_a_mark = 0, self.mark.count("{")
        for match in _compiled(self.pattern).finditer(text):
            numbers = np.array(_NUMBER.findall(match["marks"]), np.float64).reshape(-1, to_a_mark)
            marks = np.array([self.grid.mark(row, size) for row in numbers.tolist()], np.float32)
            if "phrase" in match.re.groupindex:
                yield Written(*match.span(), (match["phrase"] or "").strip(), marks)
            else:
                before = text[reached : match.start()]
                phrase = before[max(before.rfind("\n"), before.rfind(">")) + 1 :].lstrip(" ,;.")
                yield Written(match.start() - len(phrase), match.end(), phrase.strip(), marks)
            reached = match.end()


class _BarePhrase(_Tokens):
    def _joined(self, phrase: str, marks: list[str]) -> str:
        return super()._joined(phrase.lstrip(), marks)


class _PhraseAfterEach(_Tokens):
    repeats_phrase = True

    def _joined(self, phrase: str, marks: list[str]) -> str:
        return self.between_phrases.join((mark + self.phrase.format(phrase)).rstrip() for mark in marks)


@dataclass(frozen=True)
class _Json(Notation):
    """`{"bbox_2d": [1, 2, 3, 4], "label": "dog"}` for each mark: in a list with one to a line, or side by side."""

    field: str
    grid: Grid
    is_list: bool = True

    repeats_phrase = True
    _object = re.compile(r'\{\s*"(?:[^"\\\n]|\\.)*"(?:[^{}"]|"(?:[^"\\\n]|\\.)*")*\}')

    def write(self, phrases: _Phrases, size: Size, image: int = 0) -> str:
        records = (
            {self.field: self.grid.numbers(mark, size)} | ({"label": phrase} if phrase else {})
            for phrase, marks in phrases
            for mark in marks
        )
        objects = (json.dumps(record, ensure_ascii=False) for record in records)
        return "[\n" + ",\n".join(f"\t{one}" for one in objects) + "\n]" if self.is_list else ", ".join(objects)

    def find(self, text: str, size: Size) -> Iterator[Written]:
        """A list that was cut off still gives its whole objects."""
        for match in self._object.finditer(text):
            with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
                record = json.loads(match[0])
                numbers = np.array(record[self.field], np.float64).reshape(2 if self.field == "point_2d" else 4)
                if (np.abs(numbers) < 1e6).all():
                    marks = np.array([self.grid.mark(numbers.tolist(), size)], np.float32)
                    yield Written(*match.span(), str(record.get("label", "")), marks)


class _MolmoPoints(Notation):
    """`<point x="22.1" y="42.3" alt="dog">dog</point>` in percent, and for several `<points x1= y1= x2= ...>`."""

    _element = re.compile(r"<(points?)((?:\s+\w+=\"[^\"]*\")+)\s*>((?:(?!</?point).)*)</\1>", re.DOTALL)
    _pair = re.compile(rf'\bx(\d*)="\s*({_NUMBER.pattern})"\s+y\1="\s*({_NUMBER.pattern})"')

    def write(self, phrases: _Phrases, size: Size, image: int = 0) -> str:
        return "".join(self._written(phrase, points, image) for phrase, points in phrases)

    def find(self, text: str, size: Size) -> Iterator[Written]:
        for match in self._element.finditer(text):
            if len(points := self._points(match[2])):
                yield Written(*match.span(), match[3].strip(), points)

    def _written(self, phrase: str, points: list[_Mark], image: int) -> str:
        tag, numbers = ("point", [""]) if len(points) == 1 else ("points", list(map(str, range(1, len(points) + 1))))
        written = sorted((round(100 * x, 1), round(100 * y, 1)) for x, y in points)  # Molmo sorts what it writes.
        pairs = " ".join(f'x{n}="{x:.1f}" y{n}="{y:.1f}"' for n, (x, y) in zip(numbers, written, strict=True))
        alt = phrase.replace('"', "&quot;")
        return f'<{tag} {pairs} alt="{alt}">{phrase}</{tag}>'

    def _points(self, attributes: str) -> Points:
        return np.array([pair[1:] for pair in self._pair.findall(attributes)], np.float32) / np.float32(100)


class _Molmo2Points(_MolmoPoints):
    """`<points coords="1 1 221 423 2 569 886">dogs</points>`: the image, then each point's number and thousandths."""

    _coords = re.compile(r'\bcoords="([\d\s.;]*)"')
    _triple = re.compile(r"\s\d+ (\d{3,4}) (\d{3,4})\b")

    def _written(self, phrase: str, points: list[_Mark], image: int) -> str:
        written = sorted((round(1000 * x), round(1000 * y)) for x, y in points)
        triples = (f"{n} {x:03} {y:03}" for n, (x, y) in enumerate(written, 1))
        return f'<points coords="{image + 1} {" ".join(triples)}">{phrase}</points>'

    def _points(self, attributes: str) -> Points:
        pairs = self._triple.findall("".join(self._coords.findall(attributes)))
        return np.array(pairs, np.float32) / np.float32(1000)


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
    points: Notation = _MolmoPoints()

    @abstractmethod
    def write(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        """One phrase with its boxes. With an empty phrase, the boxes alone."""

    @abstractmethod
    def parse(self, text: str, size: Size) -> list[tuple[str, Boxes]]:
        """Each phrase in the text, with its float32 `[n, 4]` boxes. What is malformed is passed over."""

    def write_list(self, phrases: Iterable[tuple[str, ArrayLike]], size: Size) -> str:
        """Several phrases as one answer."""
        return "\n".join(self.write(phrase, boxes, size) for phrase, boxes in phrases)

    def write_inline(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        """A phrase as it stands within a sentence."""
        return self.write(phrase, boxes, size)

    def write_points(self, phrase: str, points: ArrayLike, size: Size | None = None, image: int = 0) -> str:
        """One phrase with its points, as fractions of the image with that index."""
        return self.points.write([(phrase, _checked(points, 2))], self._size(size), image)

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


@dataclass(eq=False)
class NamedStyle(BoxStyle):
    """One of ours. Within a sentence, where a JSON list would not fit, `inline` holds the same numbers."""

    boxes: Notation
    name: str
    tokens: str = ""
    points: Notation = BoxStyle.points
    inline: Notation | None = None
    needs_size: bool = False

    def write(self, phrase: str, boxes: ArrayLike, size: Size | None = None) -> str:
        return self.write_list([(phrase, boxes)], size)

    def write_list(self, phrases: Iterable[tuple[str, ArrayLike]], size: Size | None) -> str:
        return self.boxes.write(((phrase, _checked(boxes, 4)) for phrase, boxes in phrases), self._size(size))

    def write_inline(self, phrase: str, boxes: ArrayLike, size: Size) -> str:
        return (self.inline or self.boxes).write([(phrase, _checked(boxes, 4))], self._size(size))

    def parse(self, text: str, size: Size | None = None) -> list[tuple[str, Boxes]]:
        return [(found.phrase, found.marks) for found in self.find(text, size)]

    def find(self, text: str, size: Size | None = None) -> list[Written]:
        """What `parse` gives, with places in the text. Numbers outside the image are given as they are written."""
        size = self._size(size)
        written = self.boxes.find(text, size)
        if type(self.inline) is _Tokens:
            written = iter(sorted([*self.inline.find(text, size), *written], key=lambda one: one.start))
        found: list[Written] = []
        for one in written:
            last = found[-1] if found and self.boxes.repeats_phrase else None
            if last and last.phrase == one.phrase and not text[last.end : one.start].strip(" \t\r\n,;"):
                found[-1] = last._replace(end=one.end, marks=np.concatenate([last.marks, one.marks]))
            else:
                found.append(one)
        return found

    def __repr__(self) -> str:
        return f"box_style({self.name!r})"


def _checked(marks: ArrayLike, width: int) -> list[_Mark]:
    """A mark may overhang the image, and is cut to it. One that does so by a whole image is taken for pixels."""
    array = np.atleast_2d(np.asarray(marks, np.float64))
    rows = array.tolist() if array.shape[1:] == (width,) else []
    if not rows or not all(-1 < row[0] <= row[-2] < 2 and -1 < row[1] <= row[-1] < 2 for row in rows):
        form = "boxes are one or more of (x1, y1, x2, y2)" if width == 4 else "points are one or more of (x, y)"
        raise UsageError(f"{form}, as fractions of the image, not {array.tolist()!r:.120}")
    return [[min(max(0.0, value), 1.0) for value in row] for row in rows]


def _phrase_between(start: str, end: str) -> str:
    """A pattern for a phrase between two tokens, if there is one."""
    start, end = re.escape(start), re.escape(end)
    return rf"(?:{start}(?P<phrase>(?:(?!{start}|{end}).)*){end}\s*)?"


_PAIR = rf"\s*{_NUMBER.pattern}\s*,\s*{_NUMBER.pattern}\s*"
_LISTS = rf"(?P<marks>\[{_PAIR},{_PAIR}\](?:\s*,\s*\[{_PAIR},{_PAIR}\])*)"
_FRACTIONS = r"\[" + ",".join([r"\s*(?:[01]\.\d{1,20}|[01])\s*"] * 4) + r"\]"
_CELLS, _BETWEEN_CELLS = r"(?:\s*<patch_index_\d{4}>){2}\s*", "</delimiter_of_multi_objects/>"


def _qwen(corners: int, grid: Grid) -> _Tokens:
    """Qwen2-VL's tokens. A point is a box of one corner, as ms-swift teaches it."""
    start, end = "<|object_ref_start|>", "<|object_ref_end|>"
    pairs = ",".join([rf"\s*\({_PAIR}\)\s*"] * corners)
    pattern = _phrase_between(start, end) + rf"(?P<marks>(?:<\|box_start\|>{pairs}<\|box_end\|>)+)"
    return _Tokens(pattern, start + "{}" + end, f"<|box_start|>{','.join(['({},{})'] * corners)}<|box_end|>", grid)


_GLM = _BarePhrase(
    rf"<\|begin_of_box\|>\s*\[?\s*{_LISTS}\s*\]?\s*<\|end_of_box\|>",
    "{} ",
    "[{},{},{},{}]",
    _TO_999,
    marks="<|begin_of_box|>[{}]<|end_of_box|>",
    between_marks=",",
)
_INTERNVL = _Tokens(
    _phrase_between("<ref>", "</ref>") + rf"<box>\s*\[\s*{_LISTS}\s*\]\s*</box>",
    "<ref>{}</ref>",
    "[{}, {}, {}, {}]",
    _THOUSANDTHS,
    marks="<box>[{}]</box>",
    between_marks=", ",
)
_PALIGEMMA = _PhraseAfterEach(
    r"(?P<marks>(?:<loc\d{4}>){4})(?:<seg\d{3}>)*(?P<phrase>[^;<\n]*[^;<\s])?",
    " {}",
    "<loc{:04}>" * 4,
    Grid(1023, y_first=True),
    between_phrases=" ; ",
)
_KOSMOS = _Tokens(
    _phrase_between("<phrase>", "</phrase>") + f"<object>(?P<marks>{_CELLS}(?:{_BETWEEN_CELLS}{_CELLS})*)</object>",
    "<phrase> {}</phrase>",
    "<patch_index_{:04}>" * 2,
    _KosmosCells(),
    marks="<object>{}</object>",
    between_marks=_BETWEEN_CELLS,
)
_FLORENCE = _Tokens(r"(?P<marks>(?:(?:<loc_\d{1,3}>){4})+)", "{}", "<loc_{}>" * 4, _FlorenceBins(), between_phrases="")
_LLAVA = _BarePhrase(
    f"(?P<marks>{_FRACTIONS}(?:[ ,]*{_FRACTIONS})*)",
    "{} ",
    "[{:.2f}, {:.2f}, {:.2f}, {:.2f}]",
    _Fractions(1),
    between_marks=" ",
)
_GEMINI = _Json("box_2d", Grid(y_first=True))
_OF_QWEN = r"<\|(?:object_ref|box|quad)_(?:start|end)\|>"

_STYLES = (
    NamedStyle(_qwen(2, _TO_999), "qwen2-vl", _OF_QWEN, _qwen(1, _TO_999)),
    *(
        NamedStyle(_Json("bbox_2d", grid), name, _OF_QWEN, _Json("point_2d", grid), _qwen(2, grid), grid is _PIXELS)
        for name, grid in (("qwen2.5-vl", _PIXELS), ("qwen3-vl", _THOUSANDTHS))
    ),
    NamedStyle(_GEMINI, "gemma4", inline=replace(_GEMINI, is_list=False)),
    NamedStyle(_GLM, "glm-4v", r"<\|(?:begin|end)_of_box\|>"),
    NamedStyle(_INTERNVL, "internvl", "</?(?:ref|box|quad)>"),
    NamedStyle(_PALIGEMMA, "paligemma", r"<loc\d{4}>|<seg\d{3}>"),
    NamedStyle(_KOSMOS, "kosmos-2", rf"</?(?:phrase|object)>|<grounding>|{_BETWEEN_CELLS}|<patch_index_\d{{4}}>"),
    NamedStyle(_FLORENCE, "florence-2", r"<loc_\d{1,3}>"),
    NamedStyle(_LLAVA, "llava"),
)
STYLES = {style.name: style for style in _STYLES}
"""Each notation for boxes, once."""

# Molmo has only points, so its boxes are InternVL's.
ALL_STYLES = STYLES | {
    "molmo": replace(STYLES["internvl"], name="molmo"),
    "molmo2": replace(STYLES["internvl"], name="molmo2", points=_Molmo2Points()),
}
POINT_NOTATIONS = [ALL_STYLES[name].points for name in ("qwen2-vl", "qwen3-vl", "molmo", "molmo2")]
"""Each notation for points, once."""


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
