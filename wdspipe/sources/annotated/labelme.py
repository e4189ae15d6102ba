"""LabelMe: a JSON file of `shapes` for each image, which may lie inside it as `imageData`."""

import base64
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wdspipe.errors import BadSample, DataError
from wdspipe.sources.annotated.objects import Objects, corners_around, number
from wdspipe.sources.annotated.paired_files import ImageAndFile
from wdspipe.sources.annotated.per_image import PerImage
from wdspipe.sources.base import Record
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import stated_size, without
from wdspipe.sources.parsing.json_files import TableRow, read_json

_FIELDS = ('"shapes"', '"imagePath"', '"imageData"')
_NO_OBJECTS = ("__ignore__", "_background_")
_MOST_BYTES = 256 << 20
"""A larger file is a table of something else."""


class LabelMe(PerImage):
    name = "labelme"
    read_fields = "shapes imageWidth imageHeight"
    reads = frozenset({"split"})
    suffix = ".json"

    def is_annotation(self, path: Path) -> bool:
        head = self.head(path).lstrip()
        if head.startswith("{") and any(field in head for field in _FIELDS) and path.stat().st_size < _MOST_BYTES:
            with suppress(DataError):
                row = read_json(path, self.options.encoding)
                return isinstance(row.get("shapes"), list) and ("imagePath" in row or "imageData" in row)
        return False

    def parse(self, pair: ImageAndFile) -> Iterator[Record]:
        row = read_json(f"{self.root}/{pair.annotation}", self.options.encoding)
        objects = Objects()
        for shape in row["shapes"]:
            check_box(shape, "label points shape_type direction line_color fill_color kie_linking", self.options)
        for label, kind, points in _shapes(row):
            if label in _NO_OBJECTS:
                objects.leave_out(f"shapes labelled {label}")
            elif kind == "rectangle":
                objects.add(label, corners_around(points))
            elif kind == "circle":
                (x, y), rim = ((number(x), number(y)) for x, y in points)
                objects.add_ellipse(label, x, y, [math.dist((x, y), rim)] * 2)
            elif kind in ("polygon", "mask", "oriented_rectangle", "rotation"):
                objects.enclose(label, points, "polygons, masks and turned boxes")
            else:
                objects.leave_out("points and lines")
        if not row["shapes"] and any((row.get("flags") or {}).values()):
            objects.leave_out("flags")

        image: bytes | str | Path
        try:
            image, info = self.image_for(pair, row.get("imagePath") or "")
        except BadSample:
            if not row.get("imageData"):
                raise
            image, info = base64.b64decode(row["imageData"]), {"image": row.get("imagePath") or pair.name}
        size = stated_size(row, "imageWidth", "imageHeight")
        yield objects.record(image, "xyxy", size, info | without(row, "imageData", "imagePath", "image"))


def _shapes(row: TableRow) -> list[tuple[Any, str, list[Any]]]:
    """Each shape's label, kind and points. Polygons with one label and `group_id` are pieces of one object."""
    shapes: dict[object, tuple[Any, str, list[Any]]] = {}
    for position, shape in enumerate(row["shapes"]):
        kind, group = shape.get("shape_type") or "polygon", shape.get("group_id")
        identity = (shape["label"], group) if kind == "polygon" and group is not None else position
        shapes.setdefault(identity, (shape["label"], kind, []))[2].extend(shape["points"])
    return list(shapes.values())
