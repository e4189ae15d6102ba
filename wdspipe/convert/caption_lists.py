"""`--captions`: of the records of one image, only the first, or one that has all their captions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from xxhash import xxh3_128_digest

from wdspipe.convert.samples import check_caption
from wdspipe.convert.settings import Settings
from wdspipe.convert.staging import SourceItem
from wdspipe.convert.videos import clips_of
from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.samples.caption_lists import entry_of
from wdspipe.samples.sample import Sample
from wdspipe.sources.base import Record
from wdspipe.sources.gathering import gathered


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
