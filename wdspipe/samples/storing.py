"""The stored form: the members that say exactly what a sample means. `convert` and `Sample.replace` both write it.

`captions.json` lists all the captions of an image, of which `txt` is one: `[{"text":, "boxes":, "spans":}, ...]`.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from wdspipe.errors import BadSample, UsageError
from wdspipe.media.boxes import to_centred
from wdspipe.samples.annotations import BOXES, SPANS, box_members, stored_points
from wdspipe.samples.dialects.rows import may_hold_turns
from wdspipe.samples.members import ALL_CAPTIONS, KIND, POINTS, checked_text, json_of
from wdspipe.samples.regions import Region
from wdspipe.samples.turns import ACCEPTED, REJECTED, Conversation
from wdspipe.shards.members import encode_member, json_default
from wdspipe.shards.tables.roles import unloaded_subject

if TYPE_CHECKING:
    from wdspipe.samples.sample import Sample

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=partial(json_default, any_as_text=True))


def to_members(
    *,
    images: Sequence[tuple[str, bytes]] = (),
    videos: int = 0,
    caption: str | None = None,
    regions: Sequence[Region] | None = None,
    conversation: Conversation | None = None,
    label: int | None = None,
    fields: Mapping[str, Any] | None = None,
    record_kind: bool = False,
) -> dict[str, bytes]:
    """The members of a sample, from which `Sample` reads the same back.

    The kind is recorded in `json` wherever a reader would otherwise have to guess it from the fields.

    Args:
        images: each one's suffix and bytes, which are not looked at.
        videos: how many the sample has in other members.
        regions: the caption's. Boxes need their span, or no phrase. An empty list is stored as empty arrays.
        conversation: it holds its own regions, and takes the fields `messages` and `tools`.
        record_kind: record it in any case, since the sample gets other members that might mislead.
    """
    members = {image_member(number, len(images), suffix): data for number, (suffix, data) in enumerate(images)}
    if caption is not None:
        members["txt"] = checked_text(caption, "the caption").encode()
    if regions is not None:
        members |= _box_members(regions)
        if points := stored_points(regions):
            fields = {**(fields or {}), POINTS: points}
    if label is not None:
        members["cls"] = encode_member("cls", label)
    if conversation is not None:
        data = {name: value for name, value in (fields or {}).items() if name not in ("tools", ACCEPTED, REJECTED)}
        turns = conversation.checked(len(images), videos).stored()
        members["json"] = encode_fields(data | turns | {KIND: "conversation"})
    elif fields is not None or record_kind:
        data = {name: value for name, value in (fields or {}).items() if name not in (KIND, ACCEPTED, REJECTED)}
        members["json"] = encode_fields(data)
        names_more = (caption is None and "caption" in data) or (not images and unloaded_subject(data, False))
        if record_kind or names_more or may_hold_turns(members):
            has_media = bool(images or videos)
            kind = plain_kind(has_media=has_media, has_caption=caption is not None, has_label=label is not None)
            members["json"] = encode_fields(data | {KIND: kind})
    return members


def image_member(number: int, count: int, suffix: str) -> str:
    """One image is `jpg`, and several are `0.jpg`, `1.jpg`, ..."""
    return suffix if count == 1 else f"{number}.{suffix}"


def plain_kind(*, has_media: bool, has_caption: bool, has_label: bool) -> str:
    """The kind of a sample that has no turns and is no document."""
    if has_caption:
        return "caption" if has_media else "text"
    if has_media:
        return "class" if has_label else "image"
    return "other"


def entry_of(sample: "Sample") -> dict[str, Any] | None:
    """Its own caption and boxes as `captions.json` has them. None if that would lose something to learn."""
    if sample.kind not in ("caption", "text") or sample.pointed:
        return None
    if (annotation := sample.annotation) is None:
        return {"text": sample.caption}
    if annotation.spans is None:
        return None
    boxes = to_centred(annotation.corners).astype(float).round(5)
    return {"text": sample.caption, "boxes": boxes.tolist(), "spans": annotation.spans.tolist()}


def listed_captions(sample: "Sample") -> list[dict[str, Any]]:
    """The entries of its list. There are none once its own caption or boxes have been replaced."""
    stored = json_of(sample, ALL_CAPTIONS) if sample.get(ALL_CAPTIONS) else None
    entries = [entry for entry in stored if isinstance(entry, dict)] if isinstance(stored, list) else []
    return entries if entries and entry_of(sample) in entries else []


def with_drawn_caption(sample: "Sample", rng: "np.random.Generator") -> "Sample":
    """With one entry of its list in place of its own caption and boxes."""
    if ALL_CAPTIONS not in sample or len(entries := listed_captions(sample)) < 2:
        return sample
    entry = entries[number := rng.integers(len(entries))]
    drawn = {name: value for name, value in dict.items(sample) if name not in (BOXES, SPANS)}
    drawn["txt"] = sample.captions[number].encode()
    if "boxes" in entry:
        try:
            drawn |= box_members(entry["boxes"], entry["spans"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise BadSample("bad boxes", f"an entry of {ALL_CAPTIONS} has no rows of boxes and of spans") from None
    return type(sample)(drawn)


def encode_fields(fields: Mapping[str, Any]) -> bytes:
    text = _ENCODER.encode(dict(fields))
    if "NaN" in text or "Infinity" in text:  # JSON has neither, and pandas writes NaN for a missing value.
        text = _ENCODER.encode(json.loads(text, parse_constant=lambda _: None))
    return text.encode("utf-8", "backslashreplace")


def _box_members(regions: Sequence[Region]) -> dict[str, bytes]:
    if any(region.image for region in regions):
        raise UsageError("a caption's regions can be stored only on its first image: put others into messages")
    if regions and not any(len(region.boxes) for region in regions):
        return {}  # Empty arrays would say that there is nothing to box.
    if lost := [region.phrase for region in regions if region.phrase and len(region.boxes) and region.span is None]:
        raise BadSample("bad spans", f"the phrase {lost[0]!r:.80} must stand in the caption, once")
    corners = np.concatenate([np.empty((0, 4), np.float32), *(region.boxes for region in regions)])
    return box_members(to_centred(corners), [region.span or (0, 0) for region in regions for _ in region.boxes])
