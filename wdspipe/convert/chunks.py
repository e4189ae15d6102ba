"""A source's records on their way to the workers: given keys, gathered for `--captions`, and cut into chunks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from xxhash import xxh3_128_digest

from wdspipe.convert.images import Given
from wdspipe.convert.samples import check_caption
from wdspipe.convert.settings import Settings
from wdspipe.convert.videos import clips_of, video_bytes
from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import entry_of
from wdspipe.shards.tar.writer import stored_key
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.gathering import gathered
from wdspipe.sources.videos import with_videos_lifted

SourceItem: TypeAlias = Record | Rejected | Skip

_IMAGE_TYPES = Given | None
_MOST_RECORDS = 1000
_MOST_BYTES = 32 << 20


def keyed(records: Iterable[Record | Rejected], settings: Settings, first_key: int = 0) -> Iterator[SourceItem]:
    """Each record with its key, the format of its boxes, and its videos."""
    number = first_key
    for record in records:
        if isinstance(record, Rejected):
            yield record
            continue
        if not isinstance(record, Record) or not isinstance(record.image, _IMAGE_TYPES):
            raise UsageError("a source must yield Rejected, or Record with an image that is bytes, a name or a Path")
        key = (record.key and stored_key(record.key)) or f"{number:09d}"
        number += 1
        # A copy, since a source may reuse its record. `dataclasses.replace` takes several times as long.
        own = Record(**vars(record))
        own.key, own.box_format = key, settings.box_format or record.box_format
        yield with_videos_lifted(own, settings.image_column)


def cut_chunks(items: Iterable[SourceItem]) -> Iterator[list[SourceItem]]:
    """They are cut without regard to the workers. Early ones are short, so that a small source keeps all busy."""
    chunk: list[SourceItem] = []
    size = 0
    held: object = None
    for count, item in enumerate(items):
        chunk.append(item)
        if isinstance(item, Record):
            size += len(item.caption or "") + video_bytes(item)
            for value in (*item.members.values(), *item.more_images):
                size += len(value) if isinstance(value, bytes) else 0
            size += len(item.image) if isinstance(item.image, bytes) and item.image is not held else 0
            held = item.image
        if len(chunk) >= min(20 + count // 8, _MOST_RECORDS) or size >= _MOST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def first_captions(items: Iterable[SourceItem]) -> Iterator[SourceItem]:
    seen: set[bytes] = set()
    for item in items:
        if isinstance(item, Record) and item.files():
            if (medium := _digest(item.image) + clips_of(item)) in seen:
                item = Skip("not an image's first caption")
            seen.add(medium)
        yield item


def with_caption_lists(items: Iterable[SourceItem], settings: Settings) -> Iterator[SourceItem]:
    """The first record of each image keeps its key and its fields, wherever the others stand."""
    if settings.transform or settings.logits:
        remedy = "transform first, and convert those shards into lists" if settings.transform else "leave one out"
        raise UsageError(f"--transform and --logits reach only the first of --captions list: {remedy}")
    for (first, *others), _ in gathered((_filtered(item, settings) for item in items), _images_of):
        if isinstance(first, Record) and others:
            notes = Counter({"further captions stored with their image's first": len(others)})
            for record in (first, *others):
                notes.update(record.notes)
            more = [replace(record, image=None, more_images=(), videos=(), info=None) for record in others]
            first = replace(first, more_captions=[*first.more_captions, *more], notes=notes)
        yield first


def _filtered(item: SourceItem, settings: Settings) -> SourceItem:
    if not isinstance(item, Record):
        return item
    try:
        check_caption(item, settings)
    except BadSample:  # It is rejected in its turn.
        return item
    except Skip as skip:
        return skip
    return item


def _images_of(item: SourceItem) -> bytes | None:
    """What the records that belong together share. None for one that stays alone."""
    if not isinstance(item, Record) or not item.files() or not _fits_a_list(item):
        return None
    return b"".join(map(_digest, item.images)) + clips_of(item) + str(item.label).encode()


def _digest(image: object) -> bytes:
    """An image is known by its name, or else by its bytes."""
    return xxh3_128_digest(image if isinstance(image, bytes) else ascii(image).encode())


def _fits_a_list(record: Record) -> bool:
    if record.caption is not None:
        return not (record.points or record.relation)
    try:
        return entry_of(Sample(record.members)) is not None
    except BadSample:
        return False
