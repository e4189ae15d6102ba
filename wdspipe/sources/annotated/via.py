"""The VGG Image Annotator: its JSON export, its project file, and its CSV, which has a row for each region."""

import json
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.shards.tables.roles import match
from wdspipe.sources.annotated.objects import Objects, number, numbers
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import RowLayout, text_of, without
from wdspipe.sources.parsing.delimited import MainColumn
from wdspipe.sources.parsing.json_files import TableRow, TableRows, is_json, json_fields, sound_rows
from wdspipe.sources.parsing.tables import read_table

_FILES = ("filename", "#filename")
_OF_A_SHAPE = "name x y width height cx cy r rx ry theta all_points_x all_points_y"


class Via(RowLayout):
    name = "via"
    reads = frozenset({"phrase_column"})
    read_fields = "filename regions"

    def fits(self) -> bool:
        head = self.head(self.path, 1 << 16).lower().replace(" ", "_")
        return "_via_settings" in head or ("shape_attributes" in head and "filename" in head)

    def rows(self) -> TableRows:
        return iter(self._images)

    def parse(self, row: TableRow) -> Iterator[Record]:
        objects = Objects()
        for region in _regions(row):
            check_box(region, "shape_attributes region_attributes", self.options)
            check_box(region["shape_attributes"], _OF_A_SHAPE, self.options)
            for name in self._names_of(region):
                _add(name, region["shape_attributes"], objects)
        yield objects.record(text_of(row["filename"]), "xyxy", None, without(row, "filename", "base64_img_data"))

    def records(self) -> Iterator[Record | Rejected]:
        if self._attribute is None:
            self.account.assume('No attribute names the regions, so each is called "object".')
        return super().records()

    def _names_of(self, region: TableRow) -> list[Any]:
        """A checkbox gives an object of the names that are ticked."""
        value = (region.get("region_attributes") or {}).get(self._attribute) if self._attribute else "object"
        names = [name for name, is_ticked in value.items() if is_ticked] if isinstance(value, dict) else [value]
        return names or [""]

    @cached_property
    def _attribute(self) -> str | None:
        """The one that names the regions. VIA leaves that to each project."""
        used: dict[str, None] = {}
        for row in sound_rows(self.rows()):
            for region in (region for region in _regions(row) if isinstance(region, dict)):
                used |= {name: None for name, value in (region.get("region_attributes") or {}).items() if value}
        asked = self.options.phrase_column
        if asked in used or asked == "" or (asked is None and len(used) < 2):
            return next(iter(used), None) if asked is None else asked or None
        raise UsageError(f"say which attribute names the regions: pass --phrase-column with one of {', '.join(used)}")

    @cached_property
    def _images(self) -> list[tuple[str, TableRow] | Rejected]:
        if not is_json(self.path, self.options.encoding):
            return self._gathered()
        fields = dict(json_fields(self.path, self.options.encoding))
        images = fields.get("_via_img_metadata", fields)
        return [(f"{self.path.name}, {key}", row) for key, row in images.items() if isinstance(row, dict)]

    def _gathered(self) -> list[tuple[str, TableRow] | Rejected]:
        """The CSV's rows in the form of the JSON. A row that cannot be read spoils its image."""
        images: dict[str, tuple[str, TableRow] | Rejected] = {}
        table = read_table(self.path, MainColumn(_FILES), self.options.encoding)
        for entry in table.rows() if table else ():
            if isinstance(entry, Rejected):
                images[entry.where] = entry
                continue
            where, cells = entry
            name = cells[match(cells, _FILES)[0]].strip()
            image = images.setdefault(name, (where, {"filename": name, "regions": []}))
            try:
                shape, named = map(cells.get, match(cells, ["region_shape_attributes", "region_attributes"]))
                region = {"shape_attributes": json.loads(shape or "{}"), "region_attributes": json.loads(named or "{}")}
            except ValueError as error:
                images[name] = Rejected(where, "malformed row", str(error))
                continue
            if region["shape_attributes"] and not isinstance(image, Rejected):
                image[1]["regions"].append(region)
        return list(images.values())


def _regions(row: TableRow) -> list[TableRow]:
    """Version 1 has an object of them."""
    regions = row.get("regions") or []
    return list(regions.values()) if isinstance(regions, dict) else regions


def _add(name: str, shape: TableRow, objects: Objects) -> None:
    if shape["name"] == "rect":
        x, y, width, height = numbers(shape, "x y width height")
        objects.add(name, [x, y, x + width, y + height])
    elif shape["name"] == "polygon":
        objects.enclose(name, zip(shape["all_points_x"], shape["all_points_y"], strict=True), "polygons")
    elif shape["name"] in ("circle", "ellipse"):
        x, y, *radii = numbers(shape, "cx cy r r" if "r" in shape else "cx cy rx ry")
        objects.add_ellipse(name, x, y, radii, math.degrees(number(shape.get("theta") or 0)))
    elif shape["name"] in ("point", "polyline"):
        objects.leave_out("points and lines")
    else:
        raise BadSample("bad box", f"a region's shape is {shape['name']!r:.40}")
