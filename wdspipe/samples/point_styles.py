"""Points as text, in each model's own notation. A box style names the one that goes with it.

Points are fractions, x and y, and `size` is the (width, height) of the image that the model sees.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdspipe.errors import UsageError
from wdspipe.media.boxes import Points
from wdspipe.media.geometry import Size
from wdspipe.samples.json_marks import json_list, json_objects

_NUMBER = r"\d{1,6}(?:\.\d{1,20})?"


class Written(NamedTuple):
    """A phrase and its float32 `[n, 4]` boxes or `[n, 2]` points, which take up `text[start:end]`."""

    start: int
    end: int
    phrase: str
    marks: NDArray[np.float32]


class PointStyle(ABC):
    def write(self, phrase: str, points: ArrayLike, size: Size, image: int = 0) -> str:
        array = np.atleast_2d(np.asarray(points, np.float64))
        if array.shape[1:] != (2,) or not len(array) or not ((array > -1) & (array < 2)).all():
            raise UsageError(f"points are one or more of (x, y), as fractions of the image, not {points!r:.80}")
        return self._write(phrase, array.clip(0, 1).tolist(), size, image)

    @abstractmethod
    def _write(self, phrase: str, points: list[list[float]], size: Size, image: int) -> str: ...

    @abstractmethod
    def find(self, text: str, size: Size) -> Iterator[Written]:
        """All that the text has in this notation. What is malformed is passed over."""


class MolmoPoints(PointStyle):
    """`<point x="22.1" y="42.3" alt="dog">dog</point>` in percent, and for several `<points x1= y1= x2= ...>`."""

    _element = re.compile(r"<(points?)((?:\s+\w+=\"[^\"]*\")+)\s*>((?:(?!</?point).)*)</\1>", re.DOTALL)
    _pair = re.compile(rf'\bx(\d*)="\s*({_NUMBER})"\s+y\1="\s*({_NUMBER})"')

    def _write(self, phrase: str, points: list[list[float]], size: Size, image: int) -> str:
        tag, numbers = ("point", [""]) if len(points) == 1 else ("points", list(map(str, range(1, len(points) + 1))))
        written = sorted((round(100 * x, 1), round(100 * y, 1)) for x, y in points)  # Molmo sorts what it writes.
        pairs = " ".join(f'x{n}="{x:.1f}" y{n}="{y:.1f}"' for n, (x, y) in zip(numbers, written, strict=True))
        alt = phrase.replace('"', "&quot;")
        return f'<{tag} {pairs} alt="{alt}">{phrase}</{tag}>'

    def find(self, text: str, size: Size) -> Iterator[Written]:
        for match in self._element.finditer(text):
            if len(points := self._points(match[2])):
                yield Written(*match.span(), match[3].strip(), points)

    def _points(self, attributes: str) -> Points:
        return np.array([pair[1:] for pair in self._pair.findall(attributes)], np.float32) / np.float32(100)


class Molmo2Points(MolmoPoints):
    """`<points coords="1 1 221 423 2 569 886">dogs</points>`: the image, then each point's number and thousandths."""

    _coords = re.compile(r'\bcoords="([\d\s.;]*)"')
    _triple = re.compile(r"\s\d+ (\d{3,4}) (\d{3,4})\b")

    def _write(self, phrase: str, points: list[list[float]], size: Size, image: int) -> str:
        written = sorted((round(1000 * x), round(1000 * y)) for x, y in points)
        triples = (f"{n} {x:03} {y:03}" for n, (x, y) in enumerate(written, 1))
        return f'<points coords="{image + 1} {" ".join(triples)}">{phrase}</points>'

    def _points(self, attributes: str) -> Points:
        pairs = self._triple.findall("".join(self._coords.findall(attributes)))
        return np.array(pairs, np.float32) / np.float32(1000)


class Qwen2Points(PointStyle):
    """Qwen2-VL's tokens around a box of one corner, as ms-swift teaches it."""

    _pair = rf"<\|box_start\|>\s*\(\s*({_NUMBER})\s*,\s*({_NUMBER})\s*\)\s*<\|box_end\|>"
    _group = re.compile(rf"(?:<\|object_ref_start\|>((?:(?!<\|object_ref).)*)<\|object_ref_end\|>\s*)?(?:{_pair})+")

    def _write(self, phrase: str, points: list[list[float]], size: Size, image: int) -> str:
        pairs = ([min(round(1000 * value), 999) for value in point] for point in points)
        written = "".join(f"<|box_start|>({x},{y})<|box_end|>" for x, y in pairs)
        return (phrase and f"<|object_ref_start|>{phrase}<|object_ref_end|>") + written

    def find(self, text: str, size: Size) -> Iterator[Written]:
        for match in self._group.finditer(text):
            points = np.array(re.findall(self._pair, match[0]), np.float32) / np.float32(1000)
            yield Written(*match.span(), (match[1] or "").strip(), points)


class JsonPoints(PointStyle):
    """Qwen2.5-VL's `[{"point_2d": [x, y], "label": "dog"}]` in pixels, or Qwen3-VL's in thousandths."""

    def __init__(self, *, in_pixels: bool) -> None:
        self._in_pixels = in_pixels

    def _write(self, phrase: str, points: list[list[float]], size: Size, image: int) -> str:
        return json_list("point_2d", ((phrase, self._numbers(point, size)) for point in points))

    def _numbers(self, point: list[float], size: Size) -> list[int]:
        return in_pixels(point, size) if self._in_pixels else [round(1000 * value) for value in point]

    def find(self, text: str, size: Size) -> Iterator[Written]:
        for span, label, point in json_objects(text, "point_2d", 2):
            yield Written(*span, label, (np.array([point]) / (size if self._in_pixels else 1000)).astype(np.float32))


def in_pixels(fractions: list[float], sides: Sequence[int]) -> list[int]:
    return [min(round(value * side), side - 1) for value, side in zip(fractions, sides, strict=True)]
