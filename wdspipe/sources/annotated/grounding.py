"""Published sets whose rows tie phrases to boxes: ODVG, RefCOCO, RefCOCOS, Visual Genome, GRIT and PaliGemma's."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.samples.box_styles import box_style
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.tables.roles import bytes_or_path, images_in, listed
from wdspipe.sources.annotated.coco import CocoFile, coco_folders, file_name
from wdspipe.sources.annotated.objects import NO_WORDS, check_box
from wdspipe.sources.base import Options, Phrase, Record, Rejected
from wdspipe.sources.layout import RowLayout, by_id, id_of, parsed, required_caption, stated_size, text_of, without
from wdspipe.sources.layouts.conversations import conversation_record
from wdspipe.sources.layouts.shards import Shards, Stored
from wdspipe.sources.parsing.json_files import TableRow, TableRows, leading_rows, sound_rows
from wdspipe.sources.phrases import as_rows, join_spans, list_names
from wdspipe.sources.tables.columnar import Parquet

_REFS = re.compile(r"refs\(.*\)\.p(kl|ickle)?", re.IGNORECASE)

_OF_A_GENOME_BOX = "x y w h width height name names phrase synsets merged_object_ids objects relationships"
_EMPTY = "images with no region or relationship"

_GRIT_IMAGE = "image_bytes"
_GRIT_LISTS = ("noun_chunks", "ref_exps")

_PALIGEMMA = box_style("paligemma")
_FINDING = re.compile(r"\s*(?:<image>\s*)?(?:detect|segment)\b(?P<sought>.*)", re.IGNORECASE | re.DOTALL)
_CAPTIONING = re.compile(r"\s*(<image>\s*)?(cap|caption|describe)( [a-z]{2,3})?\s*", re.IGNORECASE)


class Odvg(RowLayout):
    """Open-GroundingDino's lines of `detection.instances` or `grounding.regions`."""

    name = "odvg"
    read_fields = "filename detection grounding width height"
    reads = RowLayout.reads | {"box_format"}

    def fits(self) -> bool:
        row = self.first_row
        return "filename" in row and any(isinstance(row.get(kind), dict) for kind in ("detection", "grounding"))

    def image_folders(self) -> list[Path]:
        return coco_folders(self.path)

    def parse(self, row: TableRow) -> Iterator[Record]:
        for kind in ("detection", "grounding"):
            others = without(row.get(kind) or {}, "instances", "caption", "regions")
            self.account.see(f"{kind}.{name}" for name in others)
        image, info = text_of(row["filename"]), without(row, "filename")
        record = Record(image=image, box_format="xyxy", size=stated_size(row), info=info)
        if row.get("grounding"):
            record.caption = caption = required_caption(row["grounding"]["caption"])
            regions = [self._region(caption, region) for region in row["grounding"]["regions"] or []]
            record.boxes = [box for boxes, spans in regions for _ in spans for box in boxes]
            record.spans = [span for boxes, spans in regions for span in spans for _ in boxes]
            beside = "detections beside a grounded caption, which are kept only in json"
            record.notes = {NO_WORDS: sum(not spans for _, spans in regions), beside: bool(row.get("detection"))}
        else:
            things = [(box, thing) for thing in row["detection"]["instances"] for box in as_rows(thing["bbox"], "box")]
            for _, thing in things:
                check_box(thing, "bbox label category", self.options)
                if not thing.get("category"):
                    self.account.assume("Instances without a category have their label's number as their phrase.")
            record.boxes = [box for box, _ in things]
            record.caption, record.spans = list_names([thing.get("category") or thing["label"] for _, thing in things])
        yield record

    def _region(self, caption: str, region: TableRow) -> tuple[list[Any], Sequence[Sequence[Any] | Phrase]]:
        """Its boxes and its spans."""
        check_box(region, "bbox phrase tokens_positive", self.options)
        boxes = as_rows(region["bbox"], "box")
        if region.get("tokens_positive"):
            return boxes, join_spans(caption, as_rows(region["tokens_positive"], "span"))
        phrases = region["phrase"] if isinstance(region["phrase"], list) else [region["phrase"]]
        return boxes, [Phrase(text_of(phrase)) for phrase in phrases]


class RefCoco(RowLayout):
    """`refs(NAME).p`, a pickle of referring expressions, beside COCO's `instances.json`."""

    name = "refcoco"
    read_fields = "sentences image_id ann_id"
    reads = RowLayout.reads | {"box_format"}
    suffixes = ()

    def fits(self) -> bool:
        return bool(_refs_in(self.path))

    def files(self) -> list[Path]:
        refs = _refs_in(self.path) if self.path.is_dir() else [self.path]
        if len(refs) != 1:
            held = ", ".join(path.name for path in refs) or "it has none"
            raise UsageError(f"name one pickle of refs in {self.path}: {held}")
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
        if not row["sentences"]:
            raise BadSample("no caption")
        for sentence in row["sentences"]:
            yield from parsed("", self._expression, row, sentence)

    def _expression(self, row: TableRow, sentence: TableRow) -> Iterator[Record]:
        images, annotations = self._instances
        image, annotation = images.get(id_of(row["image_id"])), annotations.get(id_of(row["ann_id"]))
        if image is None or annotation is None:
            raise BadSample("unknown image id" if image is None else "unknown annotation id")
        if not annotation or id_of(annotation["image_id"]) != id_of(row["image_id"]):
            raise BadSample("annotation of another image" if annotation else "repeated annotation id")
        caption = _as_utf8(required_caption(sentence.get("sent") or sentence.get("raw")))
        info = without(row, "sentences", "sent_ids", "file_name") | without(sentence, "sent")
        boxes, size = [annotation["bbox"]], stated_size(image)
        yield Record(image=file_name(image), caption=caption, boxes=boxes, box_format="xywh", size=size, info=info)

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


class VisualGenome(RowLayout):
    """Regions become grounded captions, objects lists of names, and relationships instruct samples."""

    name = "visual-genome"
    read_fields = "regions relationships objects subject predicate object image_id id x y width height"
    reads = RowLayout.reads | {"box_format"}

    def fits(self) -> bool:
        row = self.first_row
        things = next((row[kind] for kind in ("regions", "relationships", "objects") if row.get(kind)), None)
        first = things[0] if isinstance(things, list) else None
        has_no_name = row.keys().isdisjoint(("image", "file_name", "filename"))
        return has_no_name and isinstance(first, dict) and ("predicate" in first or first.keys() >= {"x", "y"})

    def records(self) -> Iterator[Record | Rejected]:
        self.account.left_out[_EMPTY] = 0
        return super().records()

    def parse(self, row: TableRow) -> Iterator[Record | Rejected]:
        self.account.left_out[_EMPTY] += not row.get("regions", row.get("relationships", True))
        related = (one.get(role) for one in row.get("relationships", ()) for role in ("subject", "object"))
        for thing in (*row.get("regions", ()), *row.get("objects", ()), *related):
            if isinstance(thing, dict):  # Any other is rejected in its turn.
                check_box(thing, _OF_A_GENOME_BOX, self.options)
        if "regions" in row:
            for number, region in enumerate(row["regions"], 1):
                yield from parsed(f"region {number}", _region, row, region)
        elif "relationships" in row:
            things = by_id(row.get("objects", ()), "object_id")  # As in scene graphs.
            for number, relationship in enumerate(row["relationships"], 1):
                yield from parsed(f"relationship {number}", _relationship, row, relationship, things)
        else:
            caption, spans = list_names([_name(thing) for thing in row["objects"]])
            boxes = [_box(thing) for thing in row["objects"]]
            yield _genome_record(row, row, caption=caption, boxes=boxes, spans=spans)


def _region(row: TableRow, region: TableRow) -> Iterator[Record]:
    caption = required_caption(region["phrase"])
    yield _genome_record(row, without(region, "phrase"), caption=caption, boxes=[_box(region)])


def _relationship(row: TableRow, relationship: TableRow, things: dict[str, TableRow]) -> Iterator[Record]:
    roles = ("subject", "object")
    subject, thing = (relationship.get(role) or things[id_of(relationship[f"{role}_id"])] for role in roles)
    if not (subject and thing):
        raise BadSample("repeated object id")
    predicate = " ".join(required_caption(relationship["predicate"]).lower().split())
    relation = _name(subject), predicate, _name(thing)
    yield _genome_record(row, relationship, relation=relation, boxes=[_box(subject), _box(thing)])


def _genome_record(row: TableRow, info: TableRow, **fields: Any) -> Record:
    image_id = next((id for id in (row.get("image_id"), row.get("id"), info.get("image_id")) if id is not None), None)
    if image_id is None:
        raise BadSample("no image id")
    name = f"{id_of(image_id)}.jpg"
    return Record(image=name, box_format="xywh", size=stated_size(row), info={**info, "image_id": image_id}, **fields)


def _name(thing: TableRow) -> str:
    return " ".join(required_caption(thing.get("name") or thing["names"][0]).split())


def _box(thing: TableRow) -> list[Any]:
    width, height = ("w", "h") if "w" in thing else ("width", "height")
    return [thing["x"], thing["y"], thing[width], thing[height]]


class Grit(RowLayout):
    """Captions with `noun_chunks` as their phrases, or with `--span-column` the `ref_exps` that contain those."""

    name = "grit"
    read_fields = "caption noun_chunks ref_exps image_bytes width height"
    reads = RowLayout.reads | {"span_column", "box_format"}
    image_columns: Sequence[str] = (_GRIT_IMAGE,)

    def fits(self) -> bool:
        return any(name in self.first_row for name in _GRIT_LISTS)

    def parse(self, row: TableRow) -> Iterator[Record]:
        column = self.options.span_column or _GRIT_LISTS[_GRIT_LISTS[0] not in row]
        entries = listed(row[column].tolist() if hasattr(row[column], "tolist") else row[column]) or []
        image = next(iter(images_in(row, self.image_columns)), None)
        if any(len(entry) < 6 for entry in entries):
            raise BadSample("bad box", "an entry is not [start, end, x1, y1, x2, y2, score]")
        entries = sorted(entries, key=lambda entry: (float(entry[0]), float(entry[1]), -sum(map(float, entry[6:7]))))
        names = (row[name] for name in ("image", "file_name", "key", "id", "url") if row.get(name) is not None)
        yield Record(
            image=bytes_or_path(image) or id_of(next(names, "")),
            caption=required_caption(row.get("caption")),
            boxes=[entry[2:6] for entry in entries],
            box_format="xyxy-fraction",
            spans=[entry[:2] for entry in entries],
            # img2dataset writes its own result as width and height. Its borders then show as another shape.
            size=stated_size(row, "original_width", "original_height") or stated_size(row),
            info=without(row, *self.image_columns, "caption"),
        )


class StoredGrit(Stored, Grit):
    """The rows of parquet, or the `json` of shards whose boxes are not stored already."""

    def __init__(self, container: Shards | Parquet) -> None:
        super().__init__(container.location, container.options)
        self._container, self.shards = container, container.shards
        if isinstance(container, Parquet):
            self.image_columns = container.image_columns

    def fits(self) -> bool:
        return any(name in row for row in leading_rows(self.rows(), 3) for name in _GRIT_LISTS)

    def rows(self) -> TableRows:
        container = self._container
        return container.rows() if isinstance(container, Parquet) else map(_grit_row, container.records())


def _grit_row(record: Record | Rejected) -> tuple[str, TableRow] | Rejected:
    if isinstance(record, Rejected):
        return record
    try:
        row = dict(json.loads(record.members.get("json", b"{}")) if "boxes.pyd" not in record.members else {})
    except (TypeError, ValueError) as error:
        return Rejected(record.where, "invalid JSON", str(error))
    caption = record.members.get("txt", b"").decode(errors="surrogateescape")
    return record.where, {"caption": caption, **row, _GRIT_IMAGE: record.image}


class PaliGemmaLines(RowLayout):
    """JSON lines of an `image`, a `prefix` that states the task, and the `suffix` to be learned.

    A file of detection alone gives boxes, one of captioning alone captions, and any other conversations.
    """

    name = "paligemma"
    read_fields = "prefix suffix"
    reads = RowLayout.reads | {"box_style"}

    def __init__(self, location: str | Path, options: Options) -> None:
        super().__init__(location, replace(options, box_style=options.box_style or _PALIGEMMA.name))

    def fits(self) -> bool:
        return self.options.caption_column is None and self.first_row.keys() >= {"image", "prefix", "suffix"}

    def parse(self, row: TableRow) -> Iterator[Record]:
        image, info = text_of(row["image"]), without(row, "image", "suffix")
        prefix, suffix = text_of(row["prefix"]), text_of(row["suffix"])
        if self._task is _CAPTIONING:
            yield Record(image=image, caption=required_caption(suffix), info=info)
        elif self._task is _FINDING:
            yield _with_locations(Record(image=image, info=info), prefix, suffix)
        else:
            turns = [{"role": "user", "content": prefix}, {"role": "assistant", "content": suffix}]
            yield conversation_record({**without(row, "prefix", "suffix"), "messages": turns}, self)

    @cached_property
    def _task(self) -> re.Pattern[str] | None:
        """The pattern that every prefix fits."""
        fitting = [_FINDING, _CAPTIONING]
        for row in sound_rows(self.rows()):
            if isinstance(prefix := row.get("prefix"), str):
                fitting = [task for task in fitting if task.fullmatch(prefix)]
        return next(iter(fitting), None)


def _with_locations(record: Record, prefix: str, suffix: str) -> Record:
    found = _PALIGEMMA.find(suffix)
    bounds = [0, *(place for one in found for place in (one.start, one.end)), len(suffix)]
    between = "".join(suffix[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
    if rest := between.replace("<eos>", "").strip(" \t\r\n;"):
        raise BadSample("bad box", f"{rest!r:.60} is not four <loc> tokens and a label")
    sought = _FINDING.sub(r"\g<sought>", prefix).strip()
    if not all(one.phrase for one in found) and (";" in sought or not sought):
        raise BadSample("bad box", "it has no label, and the prefix does not name just one thing")
    record.caption, record.spans = list_names([one.phrase or sought for one in found for _ in one.marks])
    record.boxes, record.box_format = [box for one in found for box in one.marks.tolist()], "xyxy-fraction"
    record.notes = {"masks left out, whose boxes are kept": suffix.count("><seg") // 16}
    return record
