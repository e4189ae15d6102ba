"""Visual Genome: regions as grounded captions, objects as lists of names, relationships as instruct samples."""

from collections.abc import Iterator
from typing import Any

from wdspipe.errors import BadSample
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.box_fields import check_box
from wdspipe.sources.layout import RowLayout, by_id, id_of, parsed, required_caption, stated_size, without
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.phrases import list_names

_OF_A_BOX = "x y w h width height name names phrase synsets merged_object_ids objects relationships"
_EMPTY = "images with no region or relationship"


class VisualGenome(RowLayout):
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
                check_box(thing, _OF_A_BOX, self.options)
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
            yield _record(row, row, caption=caption, boxes=boxes, spans=spans)


def _region(row: TableRow, region: TableRow) -> Iterator[Record]:
    info = without(region, "phrase")
    yield _record(row, info, caption=required_caption(region["phrase"]), boxes=[_box(region)])


def _relationship(row: TableRow, relationship: TableRow, things: dict[str, TableRow]) -> Iterator[Record]:
    roles = ("subject", "object")
    subject, thing = (relationship.get(role) or things[id_of(relationship[f"{role}_id"])] for role in roles)
    if not (subject and thing):
        raise BadSample("repeated object id")
    predicate = " ".join(required_caption(relationship["predicate"]).lower().split())
    relation = _name(subject), predicate, _name(thing)
    yield _record(row, relationship, relation=relation, boxes=[_box(subject), _box(thing)])


def _record(row: TableRow, info: TableRow, **fields: Any) -> Record:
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
