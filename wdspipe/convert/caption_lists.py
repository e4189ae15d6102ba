"""`--captions`: of the records of one image, only the first, or one that has all their captions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from wdspipe.convert.samples import check_caption
from wdspipe.convert.settings import Settings
from wdspipe.convert.staging import SourceItem
from wdspipe.convert.videos import clips_of
from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.samples.caption_lists import entry_of
from wdspipe.samples.sample import Sample
from wdspipe.sources.base import Record
from wdspipe.sources.gathering import gathered


class FirstCaptions:
    """Tells whether a record is its image's first: by its name, in shards by its bytes, and otherwise by its row."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._previous: object = None

    def __call__(self, record: Record) -> bool:
        if record.image is None and not record.videos:
            return True
        if isinstance(record.image, bytes) and record.key is None:
            is_first, self._previous = record.image is not self._previous, record.image
            return is_first
        image = record.image if isinstance(record.image, bytes) else ascii(record.image).encode()
        identity = xxh3_64_intdigest(image + clips_of(record))
        is_first = identity not in self._seen
        self._seen.add(identity)
        return is_first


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
    images = (image if isinstance(image, bytes) else ascii(image).encode() for image in (item.image, *item.more_images))
    return b"".join(map(xxh3_128_digest, images)) + clips_of(item) + str(item.label).encode()


def _fits_a_list(record: Record) -> bool:
    if record.caption is not None:
        return not (record.points or record.relation)
    try:
        return entry_of(Sample(record.members)) is not None
    except BadSample:
        return False
