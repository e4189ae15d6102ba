"""COCO captions, instances, key points and panoptic segments, and MDETR, which has the same shape."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from wdspipe.errors import BadSample, DataError
from wdspipe.shards.tables.roles import match
from wdspipe.sources.annotated.objects import CROWDS, NO_BOX, NO_WORDS, check_box, may_be_refused
from wdspipe.sources.base import Record, Rejected, folders_named
from wdspipe.sources.layout import TEXT_KINDS, Layout, id_of, parsed, required_caption, stated_size, text_of, without
from wdspipe.sources.parsing.json_files import TableRow, is_one_object, json_sections
from wdspipe.sources.phrases import as_rows, join_spans, list_names

_OF_A_BOX = "bbox tokens_positive"
_FOLDER_WORDS = {"coco": ("coco", "train2014"), "vg": ("vg", "gqa", "genome")}
_HIDDEN = 1
"""A key point's third number is 0 where it is not labelled, 1 where it is hidden, and 2 where it is visible."""


@dataclass
class CocoFile:
    """Images and categories by id, and annotations by image id, with their numbers in the file. Ids are text.

    An id that names two things names neither: such images are rejected with their annotations, and such a
    category is empty. `others` counts the items of further lists that are about images. `field_names` are
    those of the file itself.
    """

    images: dict[str, tuple[int, TableRow]] = field(default_factory=dict)
    annotations: dict[str, list[tuple[int, TableRow]]] = field(default_factory=dict)
    categories: dict[str, TableRow] = field(default_factory=dict)
    rejected: list[Rejected] = field(default_factory=list)
    field_names: list[str] = field(default_factory=list)
    masks: int = 0
    others: Counter[str] = field(default_factory=Counter)

    @classmethod
    def read(cls, path: Path, encoding: str | None) -> "CocoFile":
        """Masks are most of a large file, and are dropped as they are read."""
        coco, repeated = cls(), set()
        for section, number, row in json_sections(path, encoding, coco.field_names):
            if section not in ("images", "annotations", "categories"):
                coco.others.update([section] if isinstance(row, dict) and "image_id" in row else ())
                continue
            link = "image_id" if section == "annotations" else "id"
            if not isinstance(row, dict) or row.get(link) is None:
                coco.rejected.append(Rejected(place(path, section, number), "malformed row", f"it has no {link!r}"))
            elif section == "annotations":
                coco._add_annotation(number, row)
            elif section == "categories":
                if coco.categories.setdefault(id_of(row[link]), row).get("name") != row.get("name"):
                    coco.categories[id_of(row[link])] = {}
            elif coco.images.setdefault(id_of(row[link]), (number, row))[1] != row:
                coco.rejected.append(Rejected(place(path, section, number), "repeated image id", id_of(row[link])))
                repeated.add(id_of(row[link]))
        if not coco.images:
            raise DataError(f"{path} has no list of 'images' with ids, as a file in COCO's layout must")
        for image in sorted(repeated):
            number, _ = coco.images.pop(image)
            coco.rejected.append(Rejected(place(path, "images", number), "repeated image id", image))
        for image, rows in coco.annotations.items():
            if image not in coco.images:
                reason = "repeated image id" if image in repeated else "unknown image id"
                coco.rejected += [Rejected(place(path, "annotations", number), reason, image) for number, _ in rows]
        return coco

    def _add_annotation(self, number: int, row: TableRow) -> None:
        """A panoptic annotation holds all of an image's segments, each of which is like an instance."""
        rows = self.annotations.setdefault(id_of(row["image_id"]), [])
        segments = row.get("segments_info")
        if isinstance(segments, list) and all(isinstance(segment, dict) for segment in segments):
            rows += [(number, without(segment, "segmentation")) for segment in segments]
            self.masks += len(segments)
        else:
            self.masks += bool(row.pop("segmentation", None))
            rows.append((number, row))

    def category_of(self, annotation: TableRow) -> TableRow:
        return self.categories.get(id_of(annotation.get("category_id")), {})


def place(path: Path, section: str, number: int) -> str:
    return f"{path.name}, item {number} of {section}"


def coco_folders(annotations: Path) -> list[Path]:
    """The usual places for the images of `annotations/instances_val2017.json`, of which `val2017` is first."""
    here = annotations.parent
    bases = [here, here.parent] if here.name.lower().startswith("annotation") else [here]
    bases += [folder for base in bases for folder in folders_named(base, "images", "data")]
    split = re.split(r"[_-]", annotations.name.partition(".")[0])[-1]
    return [folder for base in bases for folder in folders_named(base, split)] + bases


class Coco(Layout):
    name = "coco"
    read_fields = "annotations categories crowds image_id id width height"
    reads = frozenset({"box_format"})
    suffixes = TEXT_KINDS

    def fits(self) -> bool:
        image = self._first_of("images")
        is_table = match(image, ("sentences", "captions", "annotations", "objects", "bbox", "bboxes", "boxes"))
        has_names = "id" in image and ("file_name" in image or "coco_url" in image)
        return has_names and (not is_table or bool(self._first_of("annotations")))

    def _first_of(self, section: str) -> TableRow:
        path, encoding = self.path, self.options.encoding
        items = json_sections(path, encoding) if is_one_object(path, encoding) else ()
        return next((row for name, _, row in items if name == section and isinstance(row, dict)), {})

    @cached_property
    def coco(self) -> CocoFile:
        return CocoFile.read(self.path, self.options.encoding)

    def count(self) -> int:
        return sum(map(len, self.coco.annotations.values())) if self.has_captions() else len(self.coco.images)

    def image_folders(self) -> list[Path]:
        return coco_folders(self.path)

    def records(self) -> Iterator[Record | Rejected]:
        yield from self.coco.rejected
        self.account.left_out["masks"] = self.coco.masks
        for section, count in self.coco.others.items():
            if not self.coco.annotations:
                raise DataError(f"{self.path} has no 'annotations', and COCO's layout has no list {section!r}")
            self.account.left_out[f"items of the list {section}"] = count
        has_captions = self.has_captions()
        self.account.see(self.coco.field_names)
        for category in self.coco.categories.values():
            self.account.see(f"categories.{name}" for name in without(category, "id", "name", "keypoints", "isthing"))
        for image_id, (number, image) in self.coco.images.items():
            rows = self.coco.annotations.get(image_id, [])
            where = place(self.path, "images", number)
            if not has_captions:
                yield from parsed(where, self.instances, image, [row for _, row in rows])
            elif not rows:
                yield Rejected(where, "no caption", str(image.get("file_name")))
            else:
                for number, row in rows:
                    yield from parsed(place(self.path, "annotations", number), self._caption, image, row)

    def instances(self, image: TableRow, annotations: list[TableRow]) -> Iterator[Record]:
        """The caption lists the categories. An image with nothing in it has an empty one."""
        if not self.coco.annotations:  # As for a test split, whose images are not empty.
            self.account.assume("The file has no annotations, so the images have no captions or boxes.")
            yield Record(image=file_name(image), info=image_info(image))
            return
        kept = self.without_crowds(annotations)
        if annotations and not kept:  # An empty caption would say that nothing is there.
            raise BadSample("no box", "it has only crowds (see --keep-crowds)")
        categories = list(map(self.coco.category_of, kept))
        names = [category.get("name") for category in categories]
        if None in names:
            number = kept[names.index(None)]["category_id"]
            raise BadSample("unknown class", f"no category, or more than one, has the id {id_of(number)}")
        caption, spans = list_names(names)
        points, hidden = self._keypoints(kept)
        crowds = sorted({str(self.coco.category_of(row).get("name")) for row in annotations if _is_crowd(row)})
        info = image_info(image) | {"annotations": [without(row, "image_id") for row in annotations]}
        yield Record(
            image=file_name(image),
            caption=caption,
            boxes=[row["bbox"] for row in kept],
            box_format="xywh",
            spans=spans,
            points=points,
            size=stated_size(image),
            info=info | ({"crowds": crowds} if crowds else {}),
            notes={
                CROWDS: len(annotations) - len(kept),
                "boxes of stuff, such as sky": sum(category.get("isthing") == 0 for category in categories),
                "hidden key points left out": hidden,
                NO_BOX: not kept,
            },
        )

    def without_crowds(self, annotations: list[TableRow]) -> list[TableRow]:
        """The annotations that give boxes."""
        if may_be_refused(annotations, _OF_A_BOX):
            for row in annotations:
                check_box(row, _OF_A_BOX, self.options, self.coco.category_of(row).get("name"))
        return [row for row in annotations if self.options.keep_crowds or not _is_crowd(row)]

    def has_captions(self) -> bool:
        return any("caption" in row for rows in self.coco.annotations.values() for _, row in rows)

    def _caption(self, image: TableRow, row: TableRow) -> Iterator[Record]:
        caption = " ".join(required_caption(row.get("caption")).split())
        info = image_info(image) | without(row, "caption", "image_id")
        record = Record(image=file_name(image), caption=caption, info=info)
        if row.get("bbox"):  # The caption is of that region, and would be false of the whole image.
            check_box(row, "bbox caption", self.options)
            record = replace(record, boxes=[row["bbox"]], box_format="xywh", size=stated_size(image))
        yield record

    def _keypoints(self, annotations: list[TableRow]) -> tuple[dict[str, list[Any]], int]:
        """The visible ones by their names, and how many are labelled but hidden."""
        points: dict[str, list[Any]] = {}
        hidden = 0
        for row in annotations:
            if not (numbers := row.get("keypoints")) or not any(numbers):
                continue
            names = (category := self.coco.category_of(row)).get("keypoints") or []
            if len(numbers) != 3 * len(names):
                raise BadSample("bad point", f"it has {len(numbers)} numbers for {len(names)} key points")
            owner = f"{category['name']} " if self._has_several_skeletons else ""
            for name, x, y, state in zip(names, numbers[::3], numbers[1::3], numbers[2::3], strict=True):
                hidden += state == _HIDDEN
                if state > _HIDDEN:
                    points.setdefault(owner + str(name).replace("_", " "), []).append((x, y))
        return points, hidden

    @cached_property
    def _has_several_skeletons(self) -> bool:
        return sum(bool(category.get("keypoints")) for category in self.coco.categories.values()) > 1


def _is_crowd(row: TableRow) -> bool:
    return "iscrowd" in row and bool(int(row["iscrowd"] or 0))


def file_name(image: TableRow) -> str:
    """LVIS gives only the URL, which ends with the name."""
    if "file_name" not in image and "coco_url" in image:
        return text_of(image["coco_url"]).rpartition("/")[2]
    return text_of(image["file_name"])


def image_info(image: TableRow) -> TableRow:
    return {"image_id": image["id"], **without(image, "id", "file_name")}


class Mdetr(Coco):
    """It has an `images` row for each caption, and character spans in `tokens_positive`."""

    name = "mdetr"

    def fits(self) -> bool:
        return self._first_of("images").keys() >= {"id", "file_name", "caption"}

    def has_captions(self) -> bool:
        return False

    def image_folders(self) -> list[Path]:
        return list(dict.fromkeys(super().image_folders() + self._folders))

    def instances(self, image: TableRow, annotations: list[TableRow]) -> Iterator[Record]:
        """A box whose words lie in several places is stored once for each."""
        caption = required_caption(image.get("caption"))
        kept = self.without_crowds(annotations)
        spans = [join_spans(caption, as_rows(row.get("tokens_positive"), "span")) for row in kept]
        yield Record(
            image=self._locate(file_name(image), str(image.get("data_source") or "").lower()),
            caption=caption,
            boxes=[row["bbox"] for row, own in zip(kept, spans, strict=True) for _ in own],
            box_format="xywh",
            spans=[span for own in spans for span in own],
            size=stated_size(image),
            info=without(image_info(image), "caption") | {"annotations": annotations},
            notes={NO_WORDS: spans.count([]), CROWDS: len(annotations) - len(kept)},
        )

    @cached_property
    def _folders(self) -> list[Path]:
        """The image folders, and two levels below them those whose names tell a data source."""
        words = [word for words in _FOLDER_WORDS.values() for word in words]
        found = [Path(folder) for folder in self.options.images] or super().image_folders()
        for names in (words, [*words, "images"]):
            inner = (path for folder in found for path in folder.iterdir())
            named = (path for path in inner if any(word in path.name.lower() for word in names) and path.is_dir())
            found = list(dict.fromkeys([*found, *sorted(named)]))
        return found

    def _locate(self, name: str, data_source: str) -> str:
        """The image in the folder that is named after its data source, since two sources may share a name."""
        words = _FOLDER_WORDS.get(data_source, (data_source,))
        for depth in (1, 2) if data_source else ():
            for folder in self._folders:
                tail = "/".join(folder.parts[-depth:]).lower()
                if any(word in tail for word in words) and os.path.isfile(path := f"{folder}/{name}"):
                    return path
        return name
