"""What the layouts of boxes share: named shapes as a grounded caption, and the fields that may stand beside a box."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from wdspipe.errors import BadSample
from wdspipe.samples.dialects.fields import check_fields, flag_in, known_fields, unknown_names
from wdspipe.sources.base import Options, Record
from wdspipe.sources.layout import text_of
from wdspipe.sources.phrases import list_names

Point: TypeAlias = tuple[float, float]

NO_BOX = "images with no box, whose caption is empty"
NO_WORDS = "boxes with no words, which are left out"
CROWDS = "crowd boxes left out (see --keep-crowds)"

_HARMLESS = (
    "area score confidence conf probability difficult difficulty truncated truncation occluded occlusion pose color "
    "iscrowd isbbox ignore segmentation mask keypoints num_keypoints supercategory attributes flags description "
    "metadata z_order"
)
_TURNS = ("rotation", "angle", "theta")
_NOTHING_AT_ZERO = (*_TURNS, "rotated", "direction")


class Objects:
    """The named boxes of one image, and counts of the shapes that were changed or give no box."""

    def __init__(self) -> None:
        self.notes: Counter[str] = Counter()
        self._names: list[str] = []
        self._boxes: list[Sequence[Any]] = []
        self._left_out: Counter[str] = Counter()

    def add(self, name: Any, box: Sequence[Any]) -> None:
        if name is None or not text_of(name).strip():
            raise BadSample("unknown class", "a box has no name")
        self._names.append(name)
        self._boxes.append(box)

    def enclose(self, name: Any, points: Iterable[Sequence[Any]], kind: str) -> None:
        """Add the box around a shape. `kind` is the shape's name in the plural."""
        self.add(name, corners_around(points))
        self.notes[f"{kind} stored as the boxes around them"] += 1

    def add_turned(self, name: Any, box: Sequence[float], pivot: Point, degrees: float) -> None:
        """A box in pixels that may be turned clockwise around a point."""
        if not degrees:
            self.add(name, box)
            return
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = [(x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2]]
        corners = [(pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in offsets]
        self.enclose(name, corners, "turned boxes")

    def add_ellipse(self, name: Any, x: float, y: float, radii: Sequence[float], degrees: float = 0) -> None:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        across, down = math.hypot(radii[0] * cos, radii[1] * sin), math.hypot(radii[0] * sin, radii[1] * cos)
        self.enclose(name, [(x - across, y - down), (x + across, y + down)], "circles and ellipses")

    def leave_out(self, kind: str) -> None:
        self._left_out[kind] += 1

    def record(
        self, image: bytes | str | Path, box_format: str, size: tuple[float, float] | None, info: Mapping[str, Any]
    ) -> Record:
        """The caption lists the names. An empty one says that nothing is there, so it must be true.

        Today's annotation tools, and YOLO's trainers, turn an image by its EXIF. A stated size outranks that.
        """
        if self._left_out and not self._boxes:
            raise BadSample("no box", f"it has only {', '.join(self._left_out)}")
        caption, spans = list_names(self._names)
        notes = {f"{kind} left out": count for kind, count in self._left_out.items()}
        notes |= {**self.notes, NO_BOX: not self._boxes}
        return Record(
            image=image,
            caption=caption,
            boxes=self._boxes,
            box_format=box_format,
            box_frame="upright",
            spans=spans,
            size=size,
            info=info,
            notes=notes,
        )


def number(value: Any) -> float:
    """Tools on machines of many locales write a decimal comma."""
    found = float(value.replace(",", ".") if isinstance(value, str) else value)
    if not math.isfinite(found):
        raise BadSample("bad box", f"{value} is not a number")
    return found


def numbers(shape: Mapping[str, Any], names: str) -> list[float]:
    """Of the fields whose names are given with spaces between them."""
    return [number(shape[name]) for name in names.split()]


def corners_around(points: Iterable[Sequence[Any]]) -> list[float]:
    pairs = [(number(x), number(y)) for x, y in points]
    if not pairs:
        raise BadSample("bad box", "a shape has no points")
    xs, ys = zip(*pairs, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def check_box(given: Mapping[str, Any], read: str, options: Options, name: object = None) -> None:
    """Refuse a field beside a box's numbers that is not known to be harmless: it may turn, move or rename the box.

    `read` names the fields that the layout reads, with spaces between them. One may also repeat the box's `name`.
    """
    if isinstance(attributes := given.get("attributes"), dict):  # They are free text, but CVAT keeps a turn there.
        given = {**given, **{turn: attributes[turn] for turn in _TURNS if turn in attributes}}
    if not unknown_names(tuple(given), _known(read)):
        return
    telling = {
        field: value
        for field, value in given.items()
        if not (field in _NOTHING_AT_ZERO and flag_in(value) == 0) and not (isinstance(value, str) and value == name)
    }
    check_fields("a box", telling, _known(read), options.ignore_fields)


def may_be_refused(boxes: Sequence[Mapping[str, Any]], read: str) -> bool:
    """A quick look at all of an image's boxes. If it is false, `check_box` passes each."""
    names = set().union(*boxes)
    return "attributes" in names or bool(unknown_names(tuple(names), _known(read)))


def turns_in(row: Mapping[str, Any]) -> dict[str, Any]:
    """Of a table's row, the columns that would turn its boxes."""
    return {name: value for name, value in row.items() if name.lower().removesuffix("s") in _TURNS}


@cache
def _known(read: str) -> frozenset[str]:
    return known_fields(read, _HARMLESS)
