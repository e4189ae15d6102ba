"""What annotation tools export as one file of images with their shapes: CVAT, VIA and CreateML."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from wdspipe.errors import BadSample, DataError, StorageError, UsageError
from wdspipe.shards.class_folders import is_visible
from wdspipe.shards.tables.roles import decoded_json, items_in, match
from wdspipe.sources.annotated.objects import Objects, check_box, number, numbers
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import ROW_FAULTS, Layout, RowLayout, parsed, stated_size, text_of, without
from wdspipe.sources.parsing.json_files import (
    TableRow,
    TableRows,
    is_json,
    json_fields,
    json_rows,
    leading_rows,
    sound_rows,
)
from wdspipe.sources.parsing.tables import MainColumn, read_table
from wdspipe.sources.parsing.xml_files import root_tag, xml_children
from wdspipe.sources.splits import OF_OTHER_SPLITS, UNASSIGNED, chosen_splits

_OF_A_CVAT_SHAPE = "label xtl ytl xbr ybr rotation outside keyframe points cx cy rx ry left top width height rle"
_OF_A_CUBOID = " ".join(f"{corner}1 {corner}2" for corner in "xtl ytl xbl ybl xtr ytr xbr ybr".split())

_VIA_FILES = ("filename", "#filename")
_VIA_CELLS = ("region_shape_attributes", "region_attributes")
_OF_A_VIA_SHAPE = "name x y width height cx cy r rx ry theta all_points_x all_points_y"

_CREATEML_IMAGES = ("image", "imagefilename")
_COORDINATES = ("x", "y", "width", "height")


class Cvat(Layout):
    """CVAT for images: one XML file of `image` elements, each with its shapes."""

    name = "cvat"
    read_fields = "shapes id width height"
    reads = frozenset({"split"})
    suffixes = (".xml",)

    def fits(self) -> bool:
        head = self.head(self.path)
        return root_tag(head) == "annotations" and bool(re.search("<(version|meta|image |track)", head))

    def count(self) -> int:
        return sum(uses.total() for uses in self._uses.values())

    def split_names(self) -> list[str]:
        return list(self._uses)

    def records(self) -> Iterator[Record | Rejected]:
        splits = chosen_splits(self.options.split, self._uses) or self._uses
        others = (uses.total() for subset, uses in self._uses.items() if subset not in splits)
        self.account.left_out[f"images {OF_OTHER_SPLITS}"] = sum(others)
        images = (element for element in xml_children(self.path, self.options.encoding) if element.tag == "image")
        for position, image in enumerate(images, 1):
            if (image.get("subset") or UNASSIGNED) in splits:
                yield from parsed(f"{self.path.name}, image {position}", self._parse, image)

    @cached_property
    def _uses(self) -> dict[str, Counter[str]]:
        """In each subset, how many elements have each name."""
        uses: dict[str, Counter[str]] = defaultdict(Counter)
        tracks = 0
        for element in xml_children(self.path, self.options.encoding):
            if element.tag == "image":
                uses[element.get("subset") or UNASSIGNED][element.get("name", "")] += 1
            tracks += element.tag == "track"
        if tracks and not uses:
            raise UsageError(f"{self.path} has a video's tracks: export the task as 'CVAT for images'")
        self.account.left_out["tracks"] = tracks
        return uses

    def _parse(self, image: Element) -> Iterator[Record]:
        subset, name = image.get("subset", ""), image.attrib["name"]
        if self._uses[subset or UNASSIGNED][name] > 1:
            raise BadSample("ambiguous image", f"{name} is the name of several")
        objects = Objects()
        for shape in image:
            check_box(shape.attrib, f"{_OF_A_CVAT_SHAPE} {_OF_A_CUBOID}", self.options)
            _add_cvat_shape(shape.tag, shape.attrib, objects)
        shapes = [
            {"type": shape.tag, **without(shape.attrib, "rle")}
            | {"attributes": {field.get("name"): field.text for field in shape.iterfind("attribute")}}
            for shape in image
        ]
        info = {**without(image.attrib, "name", "subset"), "split": subset or None, "shapes": shapes}
        yield objects.record(self._locate(subset, name), "xyxy", stated_size(image.attrib), info)

    def _locate(self, subset: str, name: str) -> str:
        """A project's images lie in a folder for each subset."""
        if subset:
            with suppress(BadSample):
                return self.resolver.find(f"{subset}/{name}")[1]
            if sum(name in uses for uses in self._uses.values()) > 1:
                raise BadSample("ambiguous image", f"{name} is in several subsets, and not in a folder {subset}")
        return name


def _add_cvat_shape(kind: str, shape: Mapping[str, str], objects: Objects) -> None:
    label, degrees = shape.get("label"), number(shape.get("rotation") or 0)
    if shape.get("outside") == "1":
        objects.leave_out("shapes marked as outside")
    elif kind == "box":
        x1, y1, x2, y2 = box = numbers(shape, "xtl ytl xbr ybr")
        objects.add_turned(label, box, ((x1 + x2) / 2, (y1 + y2) / 2), degrees)
    elif kind == "polygon":
        objects.enclose(label, (point.split(",") for point in shape["points"].split(";")), "polygons")
    elif kind == "ellipse":
        x, y, *radii = numbers(shape, "cx cy rx ry")
        objects.add_ellipse(label, x, y, radii, degrees)
    elif kind == "mask":
        x, y, width, height = numbers(shape, "left top width height")
        objects.enclose(label, [(x, y), (x + width, y + height)], "masks")
    else:
        objects.leave_out("tags" if kind == "tag" else "points, lines, skeletons and cuboids")


class Via(RowLayout):
    """The VGG Image Annotator: its JSON export, its project file, and its CSV, which has a row for each region."""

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
        for region in _via_regions(row):
            check_box(region, "shape_attributes region_attributes", self.options)
            for cell in map(region.get, ("shape_attributes", "region_attributes")):
                if cell and isinstance(cell, str):
                    raise BadSample("invalid JSON", f"a region has {cell!r:.60}")
            check_box(region["shape_attributes"], _OF_A_VIA_SHAPE, self.options)
            for name in self._names_of(region):
                _add_via_shape(name, region["shape_attributes"], objects)
        yield objects.record(text_of(row["filename"]), "xyxy", None, without(row, "filename", "base64_img_data"))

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
            with suppress(*ROW_FAULTS):  # It is rejected in its turn.
                for region in _via_regions(row):
                    used |= {name: None for name, value in (region.get("region_attributes") or {}).items() if value}
        asked = self.options.phrase_column
        if asked == "" or (asked is None and not used):
            self.account.assume('No attribute names the regions, so each is called "object".')
            return None
        if asked in used or (asked is None and len(used) == 1):
            return asked or next(iter(used))
        raise UsageError(f"say which attribute names the regions: pass --phrase-column with one of {', '.join(used)}")

    @cached_property
    def _images(self) -> list[tuple[str, TableRow] | Rejected]:
        if not is_json(self.path, self.options.encoding):
            return self._gathered()
        fields = dict(json_fields(self.path, self.options.encoding))
        images = fields.get("_via_img_metadata", fields)
        return [(f"{self.path.name}, {key}", row) for key, row in images.items() if isinstance(row, dict)]

    def _gathered(self) -> list[tuple[str, TableRow] | Rejected]:
        """The CSV's rows in the form of the JSON. A cell that is no JSON stays text, and so spoils its image."""
        images: dict[str, Any] = {}
        table = read_table(self.path, MainColumn(_VIA_FILES), self.options.encoding)
        for entry in table.rows() if table else ():
            if isinstance(entry, Rejected):
                images[entry.where] = entry
                continue
            where, cells = entry
            name = cells[match(cells, _VIA_FILES)[0]].strip()
            _, image = images.setdefault(name, (where, {"filename": name, "regions": []}))
            given = [decoded_json(cells[column] or "{}") for column in match(cells, _VIA_CELLS)]
            if given[:1] != [{}]:
                image["regions"].append(dict(zip(("shape_attributes", "region_attributes"), given, strict=False)))
        return list(images.values())


def _via_regions(row: TableRow) -> list[TableRow]:
    """Version 1 has an object of them."""
    regions = row.get("regions") or []
    return list(regions.values()) if isinstance(regions, dict) else regions


def _add_via_shape(name: str, shape: TableRow, objects: Objects) -> None:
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


class CreateMl(RowLayout):
    """Apple's: an array of images, each with labelled `coordinates`, whose x and y are the box's centre."""

    name = "createml"
    reads = RowLayout.reads | {"box_format"}
    read_fields = "annotations annotation imagefilename imageFilename"

    def fits(self) -> bool:
        with suppress(DataError, StorageError):
            rows = (row for row in leading_rows(self.rows(), 20) if match(row, _CREATEML_IMAGES))
            shapes = (shape for row in rows for shape in _createml_shapes(row))
            return any(isinstance(shape, dict) and isinstance(shape.get("coordinates"), dict) for shape in shapes)
        return False

    def files(self) -> list[Path]:
        """labelImg saves a file for each image."""
        if not self.path.is_dir():
            return [self.path] if self.path.is_file() and is_json(self.path, self.options.encoding) else []
        return sorted(path for path in self.path.glob("*.json") if is_visible(path.name))

    def rows(self) -> TableRows:
        return (row for path in self.files() for row in json_rows(path, self.options.encoding))

    def parse(self, row: TableRow) -> Iterator[Record]:
        objects = Objects()
        for shape in _createml_shapes(row):
            check_box(shape, "label coordinates type", self.options, shape["label"])
            check_box(shape["coordinates"], " ".join(_COORDINATES), self.options)
            objects.add(shape["label"], [shape["coordinates"][name] for name in _COORDINATES])
        column = next(iter(match(row, _CREATEML_IMAGES)), "image")
        yield objects.record(text_of(row[column]), "cxcywh", None, without(row, column))


def _createml_shapes(row: TableRow) -> list[Any]:
    return items_in(row.get("annotations", row.get("annotation")))
