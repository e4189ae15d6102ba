"""Pascal VOC: an XML file for each image, in `Annotations` or beside it, and splits in `ImageSets`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from wdspipe.errors import DataError
from wdspipe.sources.annotated.objects import Objects
from wdspipe.sources.annotated.paired_files import ImageAndFile
from wdspipe.sources.annotated.per_image import PerImage
from wdspipe.sources.base import Record
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import stated_size
from wdspipe.sources.parsing.text_files import read_text
from wdspipe.sources.parsing.xml_files import read_xml, root_tag

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_OF_AN_OBJECT = "name bndbox part actions point polygon"
_ZERO = re.compile(r"<[xy]min>\s*0([.,]0*)?\s*<")
_CLASS_LIST = re.compile(r"\s*\S+[ \t]+(-1|0|1)\s")
_SHAPE = re.compile("object|box|polygon|point", re.IGNORECASE)
_MOST_LEVELS = 5


class Voc(PerImage):
    name = "voc"
    read_fields = "objects object filename size"
    suffix = ".xml"

    def is_annotation(self, path: Path) -> bool:
        return root_tag(self.head(path)) == "annotation"

    def split_lists(self) -> list[str]:
        """Not `cat_train.txt`, which says for each id whether it has a cat."""
        return [
            prefix + name
            for prefix, names in self.listing.items()
            if f"/{prefix}".lower().endswith(("/imagesets/main/", "/imagesets/"))
            for name in names
            if name.lower().endswith(".txt") and not _CLASS_LIST.match(self.head(self.root / prefix / name))
        ]

    def parse(self, pair: ImageAndFile) -> Iterator[Record]:
        root = read_xml(f"{self.root}/{pair.annotation}", self.options.encoding)
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        objects = Objects()
        self.account.see(element.tag for element in root)
        for thing in root.iterfind("object"):
            for box in thing.iterfind("bndbox"):
                attributes = {one.findtext("name"): one.findtext("value") for one in thing.iterfind("attributes/*")}
                check_box(_fields(thing) | {"attributes": attributes}, _OF_AN_OBJECT, self.options, "bndbox")
                check_box(box.attrib | (_fields(box) or {}), " ".join(_SIDES), self.options)
                objects.add(thing.findtext("name"), corners_of(box))
                is_difficult = thing.findtext("difficult", "").strip() == "1"
                objects.notes["boxes marked difficult, which are kept"] += is_difficult
            if thing.find("bndbox") is None:
                objects.leave_out("objects without a bndbox")
            for _ in thing.iterfind("part/bndbox"):
                objects.leave_out("boxes of parts")
        if root.find("object") is None and any(_SHAPE.search(inner.tag) and len(inner) for inner in root.iter()):
            raise ValueError("its boxes lie in no <object> of the <annotation>")
        image, info = self.image_for(pair, root.findtext("filename", ""))
        things = [_fields(thing) for thing in root.iterfind("object")]
        yield objects.record(image, self._box_format, size_in_xml(root), {**info, "objects": things})

    @cached_property
    def _box_format(self) -> str:
        """VOC counts pixels from 1. Many tools count from 0, which shows wherever a box touches the top or left."""
        if self.options.box_format:
            return self.options.box_format
        for pair in self.pairs:
            with suppress(OSError, DataError):  # It is rejected in its turn.
                if _ZERO.search(read_text(f"{self.root}/{pair.annotation}", self.options.encoding)):
                    self.account.assume(f"Pixels are counted from 0, since {pair.name} has a 0 (see --box-format).")
                    return "xyxy"
        self.account.assume("Pixels are counted from 1, as in VOC itself. If from 0, pass --box-format xyxy.")
        return "voc"


def corners_of(box: Element) -> list[str | None]:
    return [box.findtext(side) for side in _SIDES]


def size_in_xml(root: Element) -> tuple[float, float] | None:
    return stated_size({side: root.findtext(f"size/{side}") for side in ("width", "height")})


def _fields(element: Element, level: int = 0) -> Any:
    """An element as JSON data. Children that share a tag become a list."""
    if not len(element) or level == _MOST_LEVELS:
        return (element.text or "").strip()
    children: dict[str, list[Any]] = {}
    for child in element:
        children.setdefault(child.tag, []).append(_fields(child, level + 1))
    return {tag: values if len(values) > 1 or tag == "part" else values[0] for tag, values in children.items()}
