"""The fields that may stand beside a box's numbers. Any other may turn, move or rename the box, and is refused."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from wdspipe.samples.dialects.fields import check_fields, flag_in, known_fields, unknown_names
from wdspipe.sources.base import Options

_HARMLESS = (
    "area score confidence conf probability difficult difficulty truncated truncation occluded occlusion pose color "
    "iscrowd isbbox ignore segmentation mask keypoints num_keypoints supercategory attributes flags description "
    "metadata z_order"
)
_TURNS = ("rotation", "angle", "theta")
_NOTHING_AT_ZERO = (*_TURNS, "rotated", "direction")


def check_box(given: Mapping[str, Any], read: str, options: Options, name: object = None) -> None:
    """`read` names the fields that the layout reads, with spaces between them. One may also repeat the box's `name`."""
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
