"""CVAT for images: one XML file of `image` elements, each with its shapes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from xml.etree.ElementTree import Element

from wdspipe.errors import BadSample, UsageError
from wdspipe.sources.annotated.objects import Objects, number, numbers
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import Layout, parsed, stated_size, without
from wdspipe.sources.parsing.xml_files import root_tag, xml_children
from wdspipe.sources.splits import OF_OTHER_SPLITS, UNASSIGNED, chosen_splits

_OF_A_SHAPE = "label xtl ytl xbr ybr rotation outside keyframe points cx cy rx ry left top width height rle"
_OF_A_SHAPE += "".join(f" {corner}1 {corner}2" for corner in "xtl ytl xbl ybl xtr ytr xbr ybr".split())  # A cuboid's.


class Cvat(Layout):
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
            check_box(shape.attrib, _OF_A_SHAPE, self.options)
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
