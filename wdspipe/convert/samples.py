"""One record and its images as a sample's members, in the stored form."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdspipe.convert.boxes import checked_spans, upright_corners, upright_points
from wdspipe.convert.images import RESIZED, Files, PreparedImage, prepare_image
from wdspipe.convert.settings import Settings
from wdspipe.convert.signed_urls import unsign_urls
from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.media.boxes import to_centred
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS, box_members, stored_points
from wdspipe.samples.dialects.fields import UNKNOWN_FIELD
from wdspipe.samples.dialects.parsing import parse_conversation
from wdspipe.samples.dialects.rows import (
    SYSTEM_PROMPTS,
    check_prompt,
    conversation_row,
    turns_field,
    with_turns,
    without_turns,
)
from wdspipe.samples.logits import LogitReader
from wdspipe.samples.members import ALL_CAPTIONS, EMBEDDED_IMAGES, POINTS, kind_of, member_roles
from wdspipe.samples.members import members as members_of
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import entry_of, listed_captions, to_members
from wdspipe.samples.transforms import Transform, transformed
from wdspipe.samples.turns import ACCEPTED, JSON_MARK, Conversation
from wdspipe.shards.members import check_suffix, encode_member
from wdspipe.shards.pickles.dump import dump_pickle, dump_tensor
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.tables.roles import pairs_are_turns
from wdspipe.sources.base import Record
from wdspipe.sources.layout import ROW_FAULTS, refuse_lost_subject, row_fault, without
from wdspipe.sources.parsing.text_files import ENCODING_HINT, NOT_UTF8

_LOGIT_COLUMNS = 256
_STATED = ("messages", ACCEPTED, *SYSTEM_PROMPTS)
"""With `--question`, no other field is taken for part of the conversation."""
_OLD_FORM = (EMBEDDED_IMAGES.encode(), b'"image": null')
_UNCHANGED = Settings(image_format="keep")
"""For the images that a transform sees. They keep their size, so that a row's coordinates still fit them."""


def check_caption(record: Record, settings: Settings) -> None:
    """Apply the caption filters. It comes before the image is read, since that is dear."""
    length = len((Sample(record.members).caption or record.caption or "").strip())
    if length < (settings.min_caption or 0):
        raise Skip("shorter than --min-caption")
    if length > (settings.max_caption or length):
        raise Skip("longer than --max-caption")


def make_members(
    record: Record, images: Sequence[PreparedImage], settings: Settings, notes: defaultdict[str, int]
) -> dict[str, bytes]:
    """All of the sample's members, its images first. The record's own `members` must be bytes by now."""
    fields, conversation = record.info, None
    videos = len(Sample(record.members).video_members) if record.members else 0
    if fields is not None:
        if images and images[0].name is not None:
            fields = {"image": None, **fields} | {"image": images[0].name}
        if record.caption is None and record.boxes is None and record.label is None:
            conversation, fields = _conversation_in(dict(fields), images, videos, settings)
            if conversation:
                conversation, order = conversation.in_order()
                images = [images[number] for number in order]
                _check_pixels_stay(conversation, images)
        # The layout of plain text makes this check itself, since it has another remedy.
        elif not (images or any(record.members.values()) or settings.image_column == "" or settings.format == "text"):
            refuse_lost_subject(fields, "--image-column ''")
    if not images and (record.points or record.boxes is not None):
        raise UsageError(f"a record has boxes or points but no image ({record.where})")
    if record.points:
        regions = upright_points(record, images[0].source.header, settings, notes)
        fields = {**(fields or {}), POINTS: stored_points(regions)}
    members = to_members(
        images=[(image.suffix, image.data) for image in images],
        videos=videos,
        caption=None if record.caption is None else _checked_caption(record.caption.strip()),
        conversation=conversation,
        label=record.label,
        fields=fields,
        # Among captions, a text could be taken for one that has lost its image.
        record_kind=fields is not None and not (images or record.members),
    )
    if record.boxes is not None:
        members |= _box_members(record, images[0], settings, notes)
        if fields is not None:
            members["json"] = members.pop("json")  # It stays the last.
    members |= record.members
    if record.more_captions:
        others = (make_members(other, images, settings, notes) for other in record.more_captions)
        entries: list[Any] = []
        for sample in map(Sample, (members, *others)):
            entries += listed_captions(sample) or filter(None, [entry_of(sample)])
        members[ALL_CAPTIONS] = encode_member("json", entries)
    unsign_urls(members, notes)
    return members


def _encoded(members: Mapping[str, Any]) -> dict[str, bytes]:
    for suffix, value in members.items():
        if not isinstance(value, bytes):  # A shard's own suffixes are safe, whatever their letters.
            check_suffix(suffix)
    return {suffix: encode_member(suffix, value) for suffix, value in members.items()}


def with_stored_members(record: Record, files: Files, settings: Settings) -> Record:
    """The record with its own members as bytes, and in today's form where they come from other shards."""

    def as_stored() -> Sample:
        image = {} if record.image is None else {record.suffix or "jpg": files.data(record.image)}
        return Sample(image, **record.members)

    if set(map(type, record.members.values())) != {bytes}:
        record = replace(record, members=_encoded(record.members))
    if settings.ignore_fields:
        record = _with_turns_opened(record, as_stored())
    return _in_stored_form(record, as_stored()) if may_be_in_old_form(record) else record


def may_be_in_old_form(record: Record) -> bool:
    """A quick look at a sample from other shards, for images inside `json` or a blank one that stands for none."""
    stored = record.members.get("json")
    return isinstance(stored, bytes) and any(sign in stored for sign in _OLD_FORM)


def _in_stored_form(record: Record, sample: Sample) -> Record:
    """The record with those images as members, and without a blank one. `sample` is the record as it was stored."""
    names = [name for name, _ in sample.image_files]
    if sample.kind == "document" or (None not in names and (names or record.image is None)):
        return record
    if any(problem.reason == UNKNOWN_FIELD for problem in sample.problems):
        return record  # The stored form has no place for the field.
    members = sample.replace()
    own = next(iter(member_roles(tuple(members)).own), None)
    return replace(record, image=members.pop(own) if own else None, suffix=own and kind_of(own), members=members)


def _with_turns_opened(record: Record, sample: Sample) -> Record:
    """A conversation from other shards as the row that it was made from, so that `--ignore-fields` applies to it."""
    if sample.kind != "conversation" or not sample.problems or (row := conversation_row(sample)) is None:
        return record
    images = [data for _, data in sample.image_files]
    used = {"json", *(name for name, _ in sample.image_files)}
    rest = {name: data for name, data in record.members.items() if name not in used}
    info = without(row, EMBEDDED_IMAGES)
    return replace(record, image=next(iter(images), None), more_images=images[1:], info=info, members=rest)


def transformed_record(
    function: Transform, record: Record, files: Files, settings: Settings, notes: defaultdict[str, int]
) -> Record:
    """The function gets the sample that a plain conversion would store. Filters and resizing come after it."""
    key = str(record.key)
    images = [prepare_image(files.data(one), _UNCHANGED, file=files.file(one)) for one in record.images]
    sample = Sample(make_members(record, images, settings, notes), __key__=key)
    rng = np.random.default_rng([settings.seed, xxh3_64_intdigest(key.encode(errors="surrogatepass"))])
    sample = Sample(_encoded(members_of(transformed(function, sample, rng))))
    if sample.problems:
        raise sample.problems[0]

    # An image that the function left alone is still its file, and need not be staged.
    sources = {image.data: source for image, source in zip(images, record.images, strict=True)}
    roles = member_roles(tuple(sample))
    held = {name: data for name, data in sample.image_files if name and name in roles.own + roles.numbered}
    found = [sources.get(data, data) for data in held.values()]
    made = Record(info=None, members=without(sample, *held), key=key, where=record.where)
    return replace(made, image=next(iter(found), None), more_images=found[1:], suffix=next(map(kind_of, held), None))


def _conversation_in(
    row: dict[str, Any], images: Sequence[PreparedImage], videos: int, settings: Settings
) -> tuple[Conversation | None, Mapping[str, Any]]:
    """The turns of a row that nothing else describes, and its other fields."""
    try:
        if not turns_field(row):
            pairs = settings.caption_column is None and pairs_are_turns([*row, "image"] if images or videos else row)
            if not turns_field(turned := with_turns(row, pairs=pairs)):
                return None, row
            row = turned
        said = row
        if settings.question:
            stated = [*_STATED, *(("chosen", "rejected") if settings.answer == "chosen" else ())]
            stated += ["objects"] if settings.box_style else []
            said = {name: row[name] for name in stated if name in row}
        conversation = parse_conversation(said, [image.source for image in images], settings.ignore_fields, videos)
        if not settings.transform:
            check_prompt(said, conversation, settings.ignore_fields)
    except ROW_FAULTS as error:
        raise row_fault(error) from None
    return conversation, without_turns(row)


def _check_pixels_stay(conversation: Conversation, images: Sequence[PreparedImage]) -> None:
    if any(image.changed == RESIZED for image in images) and JSON_MARK.search(conversation.transcript().text):
        remedy = "pass --box-style qwen2.5-vl if they are pixels, or qwen3-vl if they run to 1000"
        raise BadSample("bad boxes", f"its image would be resized under coordinates that stay text: {remedy}")


def _box_members(
    record: Record, image: PreparedImage, settings: Settings, notes: defaultdict[str, int]
) -> dict[str, bytes]:
    corners, is_sound = upright_corners(record, image.source.header, settings, notes)
    if record.relation is not None:
        subject, predicate, thing = record.relation
        return {
            "image_path.txt": (image.name or "").encode(errors="surrogateescape"),
            "dataset.txt": b"vg_relation",
            "data.pyd": dump_pickle(((corners[0].tolist(), subject), (corners[1].tolist(), thing), predicate)),
        }
    spans = checked_spans(record, len(corners), settings)
    if settings.drop_bad_boxes:
        kept = [number for number, (start, _) in enumerate(spans) if is_sound[number] and start >= 0]
        notes["bad boxes left out"] += len(spans) - len(kept)
        corners, spans = corners[kept], [spans[number] for number in kept]
    return box_members(to_centred(corners), spans)


def add_logits(members: dict[str, bytes], notes: defaultdict[str, int]) -> None:
    """A row for each box, with 1 at the detector's tokens of its phrase."""
    if LOGITS in members:
        return
    caption = Sample(members).caption
    if SPANS not in members or caption is None:
        raise UsageError("--logits needs a source that ties boxes to the words of captions")
    spans = np.asarray(load_pickle(members[SPANS]))
    if spans.ndim != 2 or spans.shape[1] != 2 or spans.dtype.kind not in "iuf":
        raise BadSample("bad span", f"{SPANS} has the shape {spans.shape}")
    offsets = np.array(_tokenizer().encode(caption).offsets)
    active = (offsets[:, 0] < spans[:, 1:]) & (offsets[:, 1] > spans[:, :1])
    beyond = active[:, _LOGIT_COLUMNS:].any(axis=1)
    active[beyond] = False  # Half a phrase would be a wrong one.
    notes[f"boxes whose logits are all 0, since their phrases lie past token {_LOGIT_COLUMNS}"] += int(beyond.sum())
    logits = np.zeros((len(spans), _LOGIT_COLUMNS), np.float32)
    logits[:, : active.shape[1]] = active[:, :_LOGIT_COLUMNS]
    members[LOGITS] = dump_pickle(logits)


def use_tensors(members: dict[str, bytes]) -> None:
    """As CoVLM's own loader wants them."""
    for suffix in (BOXES, LOGITS):
        if suffix in members:
            try:
                members[suffix] = dump_tensor(np.asarray(load_pickle(members[suffix]), "<f4"))
            except (TypeError, ValueError) as error:
                raise BadSample("bad box", f"{suffix} is no array of numbers: {error}") from None


@cache
def _tokenizer() -> Any:
    return LogitReader().tokenizer


def _checked_caption(caption: str) -> str:
    try:
        caption.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= caption[error.start] <= "\udcff":
            raise BadSample(NOT_UTF8, ENCODING_HINT) from None
        raise BadSample("bad caption", f"character {error.start} is half of a surrogate pair") from None
    return caption
