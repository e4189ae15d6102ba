"""A table's cells as numbers, boxes and spans, however people spell and nest them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from wdspipe.errors import BadSample
from wdspipe.shards.tables.roles import folded, listed
from wdspipe.sources.phrases import as_rows

BOX_NAMES: dict[tuple[str, ...], str] = {
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x0", "y0", "x1", "y1"): "xyxy",
    ("xtl", "ytl", "xbr", "ybr"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("x", "y", "w", "h"): "xywh",
    ("x", "y", "width", "height"): "xywh",
    ("left", "top", "width", "height"): "xywh",
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"): "xywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("xcenter", "ycenter", "width", "height"): "cxcywh",
}
"""Names for a box's four numbers, and the order that they state."""

_NUMBERS = re.compile(r"-?[\d.]+((, *| +)-?[\d.]+)+")
_EXPONENT = r"(?:e[-+][0-9]{1,3})?"
_CELL = re.compile(
    rf"\s*(?:(?P<whole>-?(?:0|[1-9][0-9]{{0,17}}){_EXPONENT})|(?P<point>-?[0-9]*\.[0-9]+{_EXPONENT})"
    rf"|(?P<thousands>-?[1-9][0-9]{{0,2}},[0-9]{{3}})|(?P<comma>-?[0-9]*,[0-9]+{_EXPONENT})|na|#?n/a|nan|null|)\s*",
    re.IGNORECASE,
)
"""A number by its form, or with no group's name a missing one."""
_ENOUGH_TEXT = 1000


class NumberColumns:
    """Finds the columns of a CSV file that hold only numbers. `007` is none, and nor is `1,234`, which may be either.

    A decimal comma counts where some cell of the column can be read in no other way.
    """

    def __init__(self) -> None:
        self._forms: dict[str, Counter[str]] = defaultdict(Counter)
        self._first_text: dict[str, str] = {}
        self._given_up: set[str] = set()

    def see(self, row: dict[str, str]) -> None:
        for name, cell in row.items():
            if name in self._given_up:
                continue
            if found := _CELL.fullmatch(cell):
                if form := found.lastgroup:
                    self._forms[name][form] += 1
                continue
            self._forms[name]["text"] += 1
            self._first_text.setdefault(name, cell.strip())
            if self._forms[name]["text"] > _ENOUGH_TEXT:
                self._given_up.add(name)

    def found(self) -> list[str]:
        return [
            name
            for name, forms in self._forms.items()
            if not forms["text"] and not (forms["point"] if forms["comma"] else forms["thousands"])
        ]

    def spoiled(self) -> dict[str, str]:
        """The columns that hold mostly numbers, each with the first cell that keeps it text."""
        forms = self._forms
        return {name: cell for name, cell in self._first_text.items() if 2 * forms[name]["text"] < forms[name].total()}


def number_in(cell: str) -> int | float | None:
    """A cell of a column that `NumberColumns` found."""
    if not (cell := cell.strip())[-1:].isdecimal():
        return None
    return int(cell) if cell.removeprefix("-").isdecimal() else float(cell.replace(",", "."))


def cell_of(row: Mapping[str, Any], name: str) -> Any:
    """A column's value, or as in `objects.bbox` a field of its object, or of each of its objects."""
    if (value := row.get(name)) is None and "." in name:
        outer, _, inner = name.partition(".")
        if isinstance(holder := row.get(outer), list):
            value = [item.get(inner) for item in holder]
        elif isinstance(holder, dict):
            value = holder.get(inner)
    return value.tolist() if value is not None and hasattr(value, "tolist") else value


def spans_in(cell: Any) -> list[Any]:
    return [[span.get("start"), span.get("end")] if isinstance(span, dict) else span for span in _items(cell, "span")]


def boxes_in(cell: Any, box_format: str) -> list[list[Any]]:
    """The boxes of each span or phrase. That is one, unless the cell nests them a level deeper."""
    groups = [item if _is_group(item) else [item] for item in _items(cell, "box")]
    return [[_in_order(box, box_format) if isinstance(box, dict) else box for box in group] for group in groups]


def _items(cell: Any, what: str) -> list[Any]:
    value = listed(cell)
    if isinstance(value, str) and _NUMBERS.fullmatch(value.strip()):
        value = value.replace(",", " ").split()
    if isinstance(value, dict) and all(isinstance(field, list) for field in value.values()):
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else as_rows(value, what)


def _is_group(item: Any) -> bool:
    return isinstance(item, list | tuple) and (not item or isinstance(item[0], list | tuple | dict))


def _in_order(box: dict[str, Any], box_format: str) -> Any:
    """Numbers with names in the format's order. `x, y` may be a corner or the centre, but `w, h` are never a corner."""
    values = {folded(name): value for name, value in box.items()}
    for names, order in BOX_NAMES.items():
        if all(name in values for name in names):
            if ("wh" in order) != ("wh" in box_format) or (order == "cxcywh" and order not in box_format):
                raise BadSample("bad box", f"{', '.join(names)} do not fit {box_format}: use --box-format {order}")
            first, second, third, fourth = (values[name] for name in names)
            return [second, first, fourth, third] if box_format.startswith("yxyx") else [first, second, third, fourth]
    return box
