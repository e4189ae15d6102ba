"""ODVG, Open-GroundingDino's lines of `detection.instances` or `grounding.regions`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wdspipe.sources.annotated.coco import coco_folders
from wdspipe.sources.base import Phrase, Record
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import RowLayout, required_caption, stated_size, text_of, without
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.phrases import as_rows, join_spans, list_names


class Odvg(RowLayout):
    name = "odvg"
    read_fields = "filename detection grounding width height"
    reads = RowLayout.reads | {"box_format"}

    def fits(self) -> bool:
        row = self.first_row
        return "filename" in row and any(isinstance(row.get(kind), dict) for kind in ("detection", "grounding"))

    def image_folders(self) -> list[Path]:
        return coco_folders(self.path)

    def parse(self, row: TableRow) -> Iterator[Record]:
        record = Record(
            image=text_of(row["filename"]), box_format="xyxy", size=stated_size(row), info=without(row, "filename")
        )
        for kind in ("detection", "grounding"):
            self.account.see(
                f"{kind}.{name}" for name in without(row.get(kind) or {}, "instances", "caption", "regions")
            )
        if row.get("grounding"):
            record.caption = required_caption(row["grounding"]["caption"])
            regions = row["grounding"]["regions"] or []
            for region in regions:
                check_box(region, "bbox phrase tokens_positive", self.options)
            spans = [_spans(record.caption, region) for region in regions]
            pairs = [
                (box, span)
                for region, own in zip(regions, spans, strict=True)
                for span in own
                for box in as_rows(region["bbox"], "box")
            ]
            record.boxes, record.spans = [box for box, _ in pairs], [span for _, span in pairs]
            record.notes = {
                "boxes with no words, which are left out": spans.count([]),
                "detections beside a grounded caption, which are kept only in json": bool(row.get("detection")),
            }
        else:
            things = [(box, thing) for thing in row["detection"]["instances"] for box in as_rows(thing["bbox"], "box")]
            for _, thing in things:
                check_box(thing, "bbox label category", self.options)
            record.boxes = [box for box, _ in things]
            record.caption, record.spans = list_names([thing.get("category") or thing["label"] for _, thing in things])
            if not all(thing.get("category") for _, thing in things):
                self.account.assume("Instances without a category have their label's number as their phrase.")
        yield record


def _spans(caption: str, region: TableRow) -> Sequence[Sequence[Any] | Phrase]:
    if region.get("tokens_positive"):
        return join_spans(caption, as_rows(region["tokens_positive"], "span"))
    phrases = region["phrase"] if isinstance(region["phrase"], list) else [region["phrase"]]
    return [Phrase(text_of(phrase)) for phrase in phrases]
