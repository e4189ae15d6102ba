"""KITTI and DOTA: a text file for each image, with a line for each object."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from wdspipe.errors import BadSample
from wdspipe.sources.annotated.objects import Objects
from wdspipe.sources.annotated.paired_files import ImageAndFile
from wdspipe.sources.annotated.per_image import PerImage
from wdspipe.sources.base import Record


class _ObjectLines(PerImage):
    """`line` matches an object's line, and `form` says the same in words. Lines that begin as `headers` are none."""

    suffix = ".txt"
    read_fields = "labels"
    line: ClassVar[re.Pattern[str]]
    form: ClassVar[str]
    headers: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def add(self, name: str, numbers: list[str], objects: Objects) -> None: ...

    def is_annotation(self, path: Path) -> bool:
        first = self.head(path).strip().partition("\n")[0].strip()
        return first.startswith(self.headers) or bool(self.line.fullmatch(first))

    def parse(self, pair: ImageAndFile) -> Iterator[Record]:
        objects, lines = Objects(), self.lines_of(pair)
        for line in (line for line in lines if not line.startswith(self.headers)):
            if not (found := self.line.fullmatch(line)):
                raise BadSample("malformed row", f"{line!r:.60} is not {self.form}")
            self.add(found["name"], found["numbers"].split(), objects)
        image, info = self.image_for(pair)
        yield objects.record(image, "xyxy", None, {**info, "labels": lines})


class Kitti(_ObjectLines):
    """An object's type, 3 numbers, its corners, and 7 or 8 more."""

    name = "kitti"
    line = re.compile(r"(?P<name>[^\W\d][^:]*?)(?P<numbers>(\s+[-+]?[\d.][\d.eE+-]*){14,15})")
    form = "a type and 14 numbers"

    def split_lists(self) -> list[str]:
        return [f"ImageSets/{name}" for name in self.listing.get("ImageSets/", ()) if name.endswith(".txt")]

    def add(self, name: str, numbers: list[str], objects: Objects) -> None:
        if name.lower() == "dontcare":
            objects.leave_out("DontCare regions")
        else:
            objects.add(name, numbers[3:7])


class Dota(_ObjectLines):
    """Four corners, the category, and whether it is hard."""

    name = "dota"
    reads = frozenset({"split"})
    line = re.compile(r"(?P<numbers>(-?[\d.]+\s+){8})(?P<name>[^\W\d].*?)(\s+[012])?")
    form = "eight numbers and a category"
    headers = ("imagesource:", "gsd:", "acquisition dates:")

    def add(self, name: str, numbers: list[str], objects: Objects) -> None:
        objects.enclose(name, zip(numbers[::2], numbers[1::2], strict=True), "turned boxes")
