"""Apple's CreateML: an array of images, each with labelled `coordinates`, whose x and y are the box's centre."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wdspipe.errors import DataError, StorageError
from wdspipe.shards.class_folders import is_visible
from wdspipe.shards.tables.roles import items_in, match
from wdspipe.sources.annotated.objects import Objects
from wdspipe.sources.base import Record
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import RowLayout, text_of, without
from wdspipe.sources.parsing.json_files import TableRow, TableRows, is_json, json_rows, leading_rows

_IMAGES = ("image", "imagefilename")
_NUMBERS = ("x", "y", "width", "height")


class CreateMl(RowLayout):
    name = "createml"
    reads = RowLayout.reads | {"box_format"}
    read_fields = "annotations annotation imagefilename imageFilename"

    def fits(self) -> bool:
        with suppress(DataError, StorageError):
            shapes = (shape for row in leading_rows(self.rows(), 20) if match(row, _IMAGES) for shape in _shapes(row))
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
        for shape in _shapes(row):
            check_box(shape, "label coordinates type", self.options, shape["label"])
            check_box(shape["coordinates"], " ".join(_NUMBERS), self.options)
            objects.add(shape["label"], [shape["coordinates"][name] for name in _NUMBERS])
        column = next(iter(match(row, _IMAGES)), "image")
        yield objects.record(text_of(row[column]), "cxcywh", None, without(row, column))


def _shapes(row: TableRow) -> list[Any]:
    return items_in(row.get("annotations", row.get("annotation")))
