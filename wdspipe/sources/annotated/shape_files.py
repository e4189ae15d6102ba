"""The layouts with a file of shapes for each image, but for YOLO: VOC, Flickr30k Entities, LabelMe, KITTI and DOTA."""

import base64
import math
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar
from xml.etree.ElementTree import Element

from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.shards.class_folders import SPLIT_NAME
from wdspipe.sources.annotated.objects import Objects, check_box, corners_around, number
from wdspipe.sources.annotated.per_image import ImageAndFile, PerImage
from wdspipe.sources.base import Record, Rejected, folders_named
from wdspipe.sources.layout import stated_size, without
from wdspipe.sources.parsing.json_files import TableRow, read_json
from wdspipe.sources.parsing.text_files import read_annotation_text, read_text, suffix_of
from wdspipe.sources.parsing.xml_files import read_xml, root_tag

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_OF_AN_OBJECT = "name bndbox part actions point polygon"
_ZERO = re.compile(r"<[xy]min>\s*0([.,]0*)?\s*<")
_IMAGE_SET = re.compile(r"(^|/)ImageSets/(Main/)?[^/]*\.txt$", re.IGNORECASE)
_CLASS_LIST = re.compile(r"\s*\S+[ \t]+(-1|0|1)\s")
_SHAPE = re.compile("object|box|polygon|point", re.IGNORECASE)
_MOST_LEVELS = 5

_LABELME_FIELDS = re.compile('"(shapes|imagePath|imageData)"')
_NO_OBJECTS = ("__ignore__", "_background_")
_MOST_LABELME_BYTES = 256 << 20
"""A larger file is a table of something else."""

_PHRASE = re.compile(r"\[/EN#(\d+)((?:/[^\s\]]*)*)\s+([^\[\]]*?)\s*\]")


class Voc(PerImage):
    """Pascal VOC: XML in `Annotations` or beside the images, and splits in `ImageSets`."""

    name = "voc"
    read_fields = "objects object filename size"
    suffix = ".xml"

    def is_annotation(self, path: Path) -> bool:
        return root_tag(self.head(path)) == "annotation"

    def split_lists(self) -> list[str]:
        """Not `cat_train.txt`, which says for each id whether it has a cat."""
        lists = filter(_IMAGE_SET.search, self.listed_files())
        return [name for name in lists if not _CLASS_LIST.match(self.head(self.root / name))]

    def parse(self, pair: ImageAndFile) -> Iterator[Record]:
        root = read_xml(f"{self.root}/{pair.annotation}", self.options.encoding)
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        objects = Objects()
        self.account.see(element.tag for element in root)
        for thing in root.iterfind("object"):
            for box in thing.iterfind("bndbox"):
                attributes = {one.findtext("name"): one.findtext("value") for one in thing.iterfind("attributes/*")}
                check_box(_xml_as_json(thing) | {"attributes": attributes}, _OF_AN_OBJECT, self.options, "bndbox")
                check_box(box.attrib | (_xml_as_json(box) or {}), " ".join(_SIDES), self.options)
                objects.add(thing.findtext("name"), _corners_of(box))
                is_difficult = thing.findtext("difficult", "").strip() == "1"
                objects.notes["boxes marked difficult, which are kept"] += is_difficult
            if thing.find("bndbox") is None:
                objects.leave_out("objects without a bndbox")
            for _ in thing.iterfind("part/bndbox"):
                objects.leave_out("boxes of parts")
        if root.find("object") is None and any(_SHAPE.search(inner.tag) and len(inner) for inner in root.iter()):
            raise ValueError("its boxes lie in no <object> of the <annotation>")
        image, info = self.image_for(pair, root.findtext("filename", ""))
        things = [_xml_as_json(thing) for thing in root.iterfind("object")]
        yield objects.record(image, self._box_format, _size_in_xml(root), {**info, "objects": things})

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


def _corners_of(box: Element) -> list[str | None]:
    return [box.findtext(side) for side in _SIDES]


def _size_in_xml(root: Element) -> tuple[float, float] | None:
    return stated_size({side: root.findtext(f"size/{side}") for side in ("width", "height")})


def _xml_as_json(element: Element, level: int = 0) -> Any:
    """An element as JSON data. Children that share a tag become a list."""
    if not len(element) or level == _MOST_LEVELS:
        return (element.text or "").strip()
    children: dict[str, list[Any]] = {}
    for child in element:
        children.setdefault(child.tag, []).append(_xml_as_json(child, level + 1))
    return {tag: values if len(values) > 1 or tag == "part" else values[0] for tag, values in children.items()}


class LabelMe(PerImage):
    """A JSON file of `shapes`. The image may lie inside it, as `imageData`."""

    name = "labelme"
    read_fields = "shapes imageWidth imageHeight"
    reads = frozenset({"split"})
    suffix = ".json"

    def is_annotation(self, path: Path) -> bool:
        head = self.head(path).lstrip()
        if head.startswith("{") and _LABELME_FIELDS.search(head) and path.stat().st_size < _MOST_LABELME_BYTES:
            with suppress(DataError):
                row = read_json(path, self.options.encoding)
                return isinstance(row.get("shapes"), list) and ("imagePath" in row or "imageData" in row)
        return False

    def parse(self, pair: ImageAndFile) -> Iterator[Record]:
        row = read_json(f"{self.root}/{pair.annotation}", self.options.encoding)
        objects = Objects()
        for shape in row["shapes"]:
            check_box(shape, "label points shape_type direction line_color fill_color kie_linking", self.options)
        for label, kind, points in _labelme_shapes(row):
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


def _labelme_shapes(row: TableRow) -> list[tuple[Any, str, list[Any]]]:
    """Each shape's label, kind and points. Polygons with one label and `group_id` are pieces of one object."""
    shapes: dict[object, tuple[Any, str, list[Any]]] = {}
    for position, shape in enumerate(row["shapes"]):
        kind, group = shape.get("shape_type") or "polygon", shape.get("group_id")
        identity = (shape["label"], group) if kind == "polygon" and group is not None else position
        shapes.setdefault(identity, (shape["label"], kind, []))[2].extend(shape["points"])
    return list(shapes.values())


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


class FlickrEntities(PerImage):
    """`Sentences/ID.txt` with marked phrases, and `Annotations/ID.xml` with their boxes, as in VOC.

    A photo's sentences stand for it. Its image is sought by name, and so may lie in an archive.
    """

    name = "flickr30k-entities"
    read_fields = "sentence phrases"
    suffix = ".txt"

    def fits(self) -> bool:
        is_part = self.path.is_dir() or suffix_of(self.path) in (".txt", ".xml")
        return is_part and bool(folders_named(self.root, "Sentences") and folders_named(self.root, "Annotations"))

    def is_annotation(self, path: Path) -> bool:
        return False  # One photo's file is no source.

    def files(self) -> Iterator[Path]:
        yield from super().files()
        photos = (Path(pair.name).stem for pair in self.chosen)
        yield from (self.root / self._box_files[photo] for photo in photos if photo in self._box_files)

    def count(self) -> int:
        return 5 * super().count()

    def image_folders(self) -> list[Path]:
        return [self.root, *folders_named(self.root.parent, "flickr30k-images", "flickr30k_images")]

    def split_lists(self) -> list[str]:
        """Files of photo ids, such as `train.txt`, or of any name that `--split` gives."""
        asked = (self.options.split or "").split(",")
        lists = sorted(self.root.glob("*.txt"))
        return [path.name for path in lists if SPLIT_NAME.fullmatch(path.stem) or path.stem in asked]

    @cached_property
    def root(self) -> Path:
        """The data set's folder, from one of its two folders of annotations or a file in them."""
        folder = self.path if self.path.is_dir() else self.path.parent
        is_inner = folder.name.lower() in ("sentences", "annotations") and not folders_named(folder, "Sentences")
        return folder.parent if is_inner else self.path

    @cached_property
    def pairs(self) -> list[ImageAndFile]:
        if self.path.is_file() and self.root != self.path:
            raise UsageError(f"{self.path} is one photo's part of Flickr30k Entities: name {self.root}")
        return [ImageAndFile(name, []) for name in self._by_photo("Sentences", ".txt").values()]

    @cached_property
    def _box_files(self) -> dict[str, str]:
        return self._by_photo("Annotations", ".xml")

    def _by_photo(self, name: str, suffix: str) -> dict[str, str]:
        if not (folders := folders_named(self.root, name)):
            raise UsageError(f"{self.root} has no folder {name}")
        paths = (path for path in sorted(folders[0].iterdir()) if path.suffix.lower() == suffix and path.name[0] != ".")
        return {path.stem: f"{folders[0].name}/{path.name}" for path in paths}

    def parse(self, pair: ImageAndFile) -> Iterator[Record | Rejected]:
        photo = (path := self.root / pair.name).stem
        lines = enumerate(read_annotation_text(path, self.options.encoding).split("\n"), 1)
        sentences = [(f"line {number}", line.strip()) for number, line in lines if line.strip()]
        if not sentences:
            raise BadSample("no caption")
        try:
            size, chains = self._boxes(photo)
        except BadSample as error:
            yield from (Rejected(where, error.reason, error.detail) for where, _ in sentences)
            return
        mentioned = {mark[1] for _, line in sentences for mark in _PHRASE.finditer(line)}
        boxes = {tuple(box) for own in chains.values() for box in own}
        unmentioned = len(boxes - {tuple(box) for chain in mentioned for box in chains.get(chain, ())})
        for index, (where, line) in enumerate(sentences):
            caption, phrases = _unmark(line)
            if "[/EN#" in caption:
                yield Rejected(where, "bad span", "a phrase's mark is not closed")
                continue
            pairs = [(box, phrase["span"]) for phrase in phrases for box in chains.get(phrase["chain"], ())]
            yield Record(
                image=f"{photo}.jpg",
                caption=caption,
                boxes=[box for box, _ in pairs],
                box_format="voc",
                spans=[span for _, span in pairs],
                size=size,
                info={"sentence": index, "phrases": phrases},
                where=where,
                notes={"boxes that no sentence mentions, which are left out": 0 if index else unmentioned},
            )

    def _boxes(self, photo: str) -> tuple[tuple[float, float] | None, dict[str, list[Any]]]:
        """The stated size, and each chain's boxes. Chain 0 is for phrases that name nothing visible."""
        if photo not in self._box_files:
            raise BadSample("missing annotation", f"there is no Annotations/{photo}.xml")
        root = read_xml(self.root / self._box_files[photo], self.options.encoding)
        chains: dict[str, list[Any]] = {}
        for thing in root.iterfind("object"):
            for box in thing.iterfind("bndbox"):
                for chain in {(name.text or "").strip() for name in thing.iterfind("name")} - {"0"}:
                    chains.setdefault(chain, []).append(_corners_of(box))
        return _size_in_xml(root), chains


def _unmark(line: str) -> tuple[str, list[dict[str, Any]]]:
    caption, phrases, end = "", [], 0
    for mark in _PHRASE.finditer(line):
        caption += line[end : mark.start()]
        span = [len(caption), len(caption) + len(mark[3])]
        phrases.append({"chain": mark[1], "types": mark[2].split("/")[1:], "span": span})
        caption += mark[3]
        end = mark.end()
    return caption + line[end:], phrases
