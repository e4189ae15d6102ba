"""What a box's four numbers mean, and whether a source's boxes bear that out."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Box: TypeAlias = tuple[float, float, float, float]

BOX_FORMATS = (
    *(order + unit for unit in ("", "-fraction", "-1000") for order in ("xyxy", "xywh", "cxcywh", "yxyx")),
    "voc",
)
"""In pixels unless a unit follows. `voc` is corners in pixels counted from 1, both ends included."""

_UNITS = {"fraction": (1, 1), "1000": (1000, 1000)}
_SLACK = 0.02
"""Annotations are often a pixel or two over an edge."""


def corner_fractions(box: Any, form: str, size: tuple[float, float]) -> Box:
    """Four numbers, or four arrays of them, as (x1, y1, x2, y2) in fractions of this size. Nothing is checked."""
    order, _, unit = form.partition("-")
    width, height = _UNITS.get(unit, size)
    a, b, c, d = box
    if order == "xywh":
        c, d = a + c, b + d
    elif order == "cxcywh":
        a, b, c, d = a - c / 2, b - d / 2, a + c / 2, b + d / 2
    elif order == "yxyx":
        a, b, c, d = b, a, d, c
    elif order == "voc":
        a, b = a - 1, b - 1
    return a / width, b / height, c / width, d / height


def fits(box: Sequence[float], form: str, size: tuple[float, float] = (1, 1)) -> bool:
    """Whether the numbers, read so, have an area and lie on the image."""
    x1, y1, x2, y2 = corner_fractions(box, form, size)
    return -_SLACK <= x1 < x2 <= 1 + _SLACK and -_SLACK <= y1 < y2 <= 1 + _SLACK


def clearly_best(misfits: Mapping[str, int]) -> str | None:
    """Of readings with their counts of boxes that do not fit, the one that has far fewer than any other."""
    best, second, *_ = sorted(misfits, key=misfits.__getitem__)
    return best if 4 * misfits[best] < misfits[second] else None
