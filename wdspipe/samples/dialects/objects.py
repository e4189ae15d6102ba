"""ms-swift's `objects`: phrases and boxes that fill placeholders in the turns."""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wdspipe.errors import BadSample
from wdspipe.media.boxes import OVERHANG, Boxes, has_area
from wdspipe.media.image import StoredImage
from wdspipe.samples.dialects.fields import check_fields, known_fields
from wdspipe.samples.dialects.rows import turn_text
from wdspipe.samples.regions import Region
from wdspipe.samples.turns import Turn, TurnPart
from wdspipe.shards.tables.roles import decoded_json, items_in

REFERENCE, BOX_PLACEHOLDER = "<ref-object>", "<bbox>"

_OF_OBJECTS = known_fields("ref bbox bbox_type")
_OF_AN_OBJECT = known_fields("caption bbox bbox_type image")
_UNITS = {"real": None, "norm1": 1, "norm_1": 1, "norm1000": 1000, "norm_1000": 1000}
_GROUNDED = re.compile(f"({REFERENCE}(?:{BOX_PLACEHOLDER})*|(?:{BOX_PLACEHOLDER})+)")
_UNFILLED = re.compile(rf"{REFERENCE}|\A(?:{BOX_PLACEHOLDER}\s*)+\Z")
_IS_JSON = re.compile(rf'"\s*:\s*{BOX_PLACEHOLDER}')


def with_objects(
    turns: list[Turn], row: Mapping[str, Any], images: Sequence[StoredImage], ignored: Container[str]
) -> list[Turn]:
    """The turns with regions in place of their placeholders."""
    objects = decoded_json(row.get("objects"))
    texts = "".join(part for turn in turns for part in turn.parts if isinstance(part, str)) if objects else ""
    if isinstance(objects, list) and (REFERENCE in texts or BOX_PLACEHOLDER in texts):
        objects, turns = _from_list(objects, turns, ignored)
    if isinstance(objects, dict) and (objects.get("ref") or objects.get("bbox")):
        check_fields("objects", objects, _OF_OBJECTS, ignored)
        phrases = [turn_text(phrase) for phrase in items_in(objects.get("ref") or [])]
        return _with_boxes(turns, phrases, *_marks(objects, images))
    marked = [part for turn in turns for part in turn.parts if isinstance(part, str) and "<" in part]
    if any(map(_UNFILLED.search, marked)):
        raise BadSample(
            "bad conversation", f"it has {REFERENCE} or {BOX_PLACEHOLDER}, and no ref or bbox in objects to fill it"
        )
    return turns


def _from_list(
    objects: list[dict[str, Any]], turns: list[Turn], ignored: Container[str]
) -> tuple[dict[str, Any], list[Turn]]:
    """The older form has an object for each `<bbox>`, which may stand for several boxes. Each gets its own."""
    for one in objects:
        check_fields("an object", one, _OF_AN_OBJECT, ignored)
    if len(units := {one.get("bbox_type") or "real" for one in objects}) > 1:
        raise BadSample("bad boxes", "its objects differ in bbox_type")
    groups = [one["bbox"] if isinstance(one["bbox"][0], list) else [one["bbox"]] for one in objects]
    sizes = map(len, groups)

    def widened(part: TurnPart) -> TurnPart:
        return re.sub(BOX_PLACEHOLDER, lambda box: box[0] * next(sizes, 1), part) if isinstance(part, str) else part

    newer = {
        "ref": [one["caption"] for one in objects if one.get("caption")],
        "bbox": [box for group in groups for box in group],
        "image_id": [one.get("image") or 0 for one, group in zip(objects, groups, strict=True) for _ in group],
        "bbox_type": units.pop(),
    }
    return newer, [turn._replace(parts=list(map(widened, turn.parts))) for turn in turns]


def _marks(objects: dict[str, Any], images: Sequence[StoredImage]) -> tuple[Boxes, list[int]]:
    """Corner fractions, which stay true when an image is resized, and the image that each mark lies on.

    A row of two numbers is a point, and is given as corners without an area.
    """
    rows = objects.get("bbox") or []
    try:
        is_point = np.array([len(row) == 2 for row in rows], bool)
        boxes = np.array([[*row, *row] if len(row) == 2 else row for row in rows], np.float32).reshape(len(rows), 4)
    except (TypeError, ValueError, OverflowError):
        raise BadSample("bad boxes", "bbox needs rows of four numbers, or of two for points") from None
    owners = objects.get("image_id") or [0] * len(boxes)
    if not isinstance(owners, list) or len(owners) != len(boxes) or any(n not in range(len(images)) for n in owners):
        raise BadSample("bad boxes", f"each box must lie on one of the row's {len(images)} images")
    owners = [int(owner) for owner in owners]
    unit = objects.get("bbox_type") or "real"
    if unit not in list(_UNITS):
        raise BadSample("bad boxes", f"bbox_type is {unit!r:.40}, not real, norm1 or norm1000")
    if scale := _UNITS[unit]:
        boxes /= scale
    elif len(boxes):
        if boxes.max() <= 1:
            raise BadSample("bad boxes", 'no value is above 1: if they are fractions, add "bbox_type": "norm1"')
        sizes = np.array([image.size * 2 for image in images], np.float32)
        boxes /= sizes[owners]
    inside = boxes.clip(0, 1)
    if not ((abs(boxes - inside) <= OVERHANG).all() and (has_area(inside) | is_point).all()):
        raise BadSample("bad boxes", "a box has no area as corners, or lies outside its image")
    return inside, owners


def _with_boxes(turns: list[Turn], phrases: list[str], boxes: Boxes, owners: list[int]) -> list[Turn]:
    """`<ref-object>` and `<bbox>` are filled in order. A phrase and the boxes right after it make one part."""
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    for placeholder, values in ((REFERENCE, phrases), (BOX_PLACEHOLDER, owners)):
        if (count := sum(text.count(placeholder) for text in texts)) != len(values):
            raise BadSample("bad conversation", f"it has {placeholder} {count} times, for {len(values)} in objects")
    next_phrase, next_box = iter(phrases), iter(range(len(boxes)))

    def filled(part: TurnPart) -> Iterator[TurnPart]:
        if not isinstance(part, str):
            yield part
            return
        if _IS_JSON.search(part):  # It stays JSON, so its phrases are only text.
            part = re.sub(REFERENCE, lambda _: json.dumps(next(next_phrase), ensure_ascii=False)[1:-1], part)
        for piece in filter(None, _GROUNDED.split(part)):
            if not _GROUNDED.fullmatch(piece):
                yield piece
                continue
            phrase = next(next_phrase) if piece.startswith(REFERENCE) else ""
            rows = [next(next_box) for _ in range(piece.count(BOX_PLACEHOLDER))]
            for image in dict.fromkeys(owners[row] for row in rows) or [0]:
                marks = boxes[[row for row in rows if owners[row] == image]]
                yield Region(phrase, marks[has_area(marks)], image, points=marks[~has_area(marks), :2])

    return [turn._replace(parts=[new for part in turn.parts for new in filled(part)]) for turn in turns]
