"""RefCOCO: `refs(NAME).p`, a pickle of referring expressions, beside COCO's `instances.json`. And RefCOCOS."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.sources.annotated.coco import CocoFile, coco_folders, file_name
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import RowLayout, by_id, id_of, required_caption, stated_size, text_of, without
from wdspipe.sources.parsing.json_files import TableRow, TableRows
from wdspipe.sources.phrases import as_rows

_REFS = re.compile(r"refs\(.*\)\.p(kl|ickle)?", re.IGNORECASE)


class RefCoco(RowLayout):
    name = "refcoco"
    read_fields = "sentences image_id ann_id"
    reads = RowLayout.reads | {"box_format"}
    suffixes = ()

    def fits(self) -> bool:
        return bool(_refs_in(self.path))

    def files(self) -> list[Path]:
        refs = _refs_in(self.path) if self.path.is_dir() else [self.path]
        if len(refs) != 1:
            raise UsageError(
                f"name one pickle of refs in {self.path}: {', '.join(p.name for p in refs) or 'it has none'}"
            )
        return [refs[0], refs[0].with_name("instances.json")]

    def image_folders(self) -> list[Path]:
        """The authors' own layout has `images/mscoco/images/train2014` beside the folder of each data set."""
        refs = self.files()[0]
        usual = refs.parent.parent / "images/mscoco/images/train2014"
        return [*coco_folders(refs), *([usual] if usual.is_dir() else [])]

    def rows(self) -> TableRows:
        path = self.files()[0]
        try:
            refs = load_pickle(path.read_bytes())
        except BadSample as error:
            raise DataError(f"{path}: {error}") from None
        if not isinstance(refs, list) or not all(isinstance(ref, dict) for ref in refs):
            raise DataError(f"{path} is not a list of refs")
        _ = self._instances  # A fault in that file is the whole source's, not one row's.
        return ((f"{path.name}, ref {number}", ref) for number, ref in enumerate(refs, 1))

    def parse(self, row: TableRow) -> Iterator[Record | Rejected]:
        images, annotations = self._instances
        image, annotation = images.get(id_of(row["image_id"])), annotations.get(id_of(row["ann_id"]))
        if not row["sentences"]:
            raise BadSample("no caption")
        for sentence in row["sentences"]:
            if image is None or annotation is None:
                yield Rejected("", "unknown image id" if image is None else "unknown annotation id")
                continue
            if not annotation or id_of(annotation["image_id"]) != id_of(row["image_id"]):
                yield Rejected("", "repeated annotation id" if not annotation else "annotation of another image")
                continue
            yield Record(
                image=file_name(image),
                caption=_as_utf8(required_caption(sentence.get("sent") or sentence.get("raw"))),
                boxes=[annotation["bbox"]],
                box_format="xywh",
                size=stated_size(image),
                info=without(row, "sentences", "sent_ids", "file_name") | without(sentence, "sent"),
            )

    @cached_property
    def _instances(self) -> tuple[dict[str, TableRow], dict[str, TableRow]]:
        path = self.files()[1]
        if not path.is_file():
            raise UsageError(f"{path} does not exist, and it has the boxes of the refs")
        coco = CocoFile.read(path, self.options.encoding)
        annotations = by_id((row for rows in coco.annotations.values() for _, row in rows), "id")
        return {image_id: image for image_id, (_, image) in coco.images.items()}, annotations


def _refs_in(path: Path) -> list[Path]:
    folder, names = (path, os.listdir(path)) if path.is_dir() else (path.parent, [path.name])
    return [folder / name for name in sorted(filter(_REFS.fullmatch, names))]


def _as_utf8(text: str) -> str:
    """Python 2's byte strings are unpickled as Latin-1."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


class RefCocos(RowLayout):
    """Expressions as `normal_caption`, with their box, if they have a target, as `solution`."""

    name = "refcocos"
    read_fields = "normal_caption solution width height"
    reads = RowLayout.reads | {"box_format"}

    def fits(self) -> bool:
        chosen = self.options.caption_column or self.options.box_column
        return not chosen and self.first_row.keys() >= {"image", "normal_caption", "solution"}

    def image_folders(self) -> list[Path]:
        return coco_folders(self.path)

    def parse(self, row: TableRow) -> Iterator[Record]:
        yield Record(
            image=text_of(row["image"]),
            caption=required_caption(row["normal_caption"]),
            boxes=as_rows(row.get("solution"), "box"),
            box_format="xyxy",
            size=stated_size(row),
            info=without(row, "image", "normal_caption"),
        )
