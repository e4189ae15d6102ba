"""What makes two samples the same for `--dedupe` and `--append`, in whichever form each is stored."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from wdspipe.convert.samples import may_be_in_old_form
from wdspipe.convert.settings import Settings
from wdspipe.errors import BadSample
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.dialects.rows import may_hold_turns
from wdspipe.samples.members import ALL_CAPTIONS, member_roles, members
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import encode_fields
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import without

_LEADING_RECORDS = 1000
_IN_WORDING = ("txt", "cls", BOXES, SPANS, LOGITS)
_ABOUT_THE_SOURCE = ("json", "image_path.txt")


class Hashes:
    """A set, at eight bytes for each."""

    def __init__(self, arrays: list[NDArray[np.uint64]]) -> None:
        self._sorted = np.sort(np.concatenate([np.empty(0, np.uint64), *arrays]))

    def __contains__(self, hashed: int) -> bool:
        place = self._sorted.searchsorted(np.uint64(hashed))
        return bool(place < len(self._sorted) and int(self._sorted[place]) == hashed)


def repeated_captions(records: Iterable[Record | Rejected]) -> Hashes | None:
    """Hashes of those that come with several different files. None if that is so of most of the first.

    With any other caption, a duplicate has the very same bytes, so no image need be decoded to find it.
    """
    pairs = ((_caption_hash(record) or 0, _files_hash(record)) for record in records)
    leading = set(islice(pairs, _LEADING_RECORDS))
    if 2 * len({caption for caption, _ in leading}) <= len(leading):
        return None
    distinct = np.unique(np.fromiter((pair for pair in chain(leading, pairs) if pair[0]), "u8,u8"))["f0"]
    return Hashes([distinct[1:][distinct[1:] == distinct[:-1]]])


def with_own_captions(items: Iterable[object], repeated: Hashes) -> tuple[int, ...]:
    """The numbers of the records whose captions are not among those."""
    return tuple(number for number, hashed in enumerate(map(_caption_hash, items)) if hashed and hashed not in repeated)


def _files_hash(record: object) -> int:
    """Of a record's images, or their names, and of the members that may be or hold further ones."""
    if not isinstance(record, Record):
        return 0
    others = record.members if may_be_in_old_form(record) else without(record.members, "json", "txt")
    files = [*record.images, *others.values()]
    return xxh3_64_intdigest(
        ascii([xxh3_64_intdigest(one) if isinstance(one, bytes) else one for one in files]).encode()
    )


def _caption_hash(record: object) -> int | None:
    """None unless it is a record whose words are a caption."""
    if not isinstance(record, Record):
        return None
    caption = record.caption
    if record.members:
        with suppress(BadSample):
            caption = Sample(record.members).caption or caption
        caption = None if may_hold_turns(dict(record.members)) else caption
    return xxh3_64_intdigest(caption.strip().encode(errors="surrogatepass")) if caption else None


def wording(sample: Sample) -> bytes:
    """What tells samples of the same media apart: their clips' bounds, and their words or else their other members."""
    with suppress(BadSample):
        if sample.videos:
            return _words(sample) + ascii([(float(one.times[0]), one.duration) for one in sample.videos]).encode()
    return _words(sample)


def _words(sample: Sample) -> bytes:
    with suppress(BadSample):
        if sample.conversation:
            return encode_fields(sample.conversation.stored())
        if sample.text is not None:
            return b"".join([sample.text.encode(errors="surrogatepass"), _marks(sample), sample.get(ALL_CAPTIONS, b"")])
    images = _images(sample)
    ignored = {*(name for name, _ in images), *(_ABOUT_THE_SOURCE if images else ())}
    return b"\0".join(data for name, data in members(sample).items() if name not in ignored)


def stored_identity(sample: Sample, settings: Settings) -> tuple[int, int]:
    """The two hashes by which `--append` knows a sample that OUT has already.

    The first is of its stored media and words. Unless `--dedupe` says that those are enough, it is of all else that
    could be learned too. The second is of its text and its image's name, which encoding it anew does not change.
    """
    images, words = _images(sample), wording(sample)
    parts = [data for _, data in images]
    if not (images and settings.dedupe and settings.captions == "first"):
        parts.append(words)
    text, name = None, None
    with suppress(BadSample):
        text, name = sample.text, sample.fields.get("image")
    if not settings.dedupe:
        is_described = text is not None or "cls" in sample
        known = {*_IN_WORDING, *(member for member, _ in images), *(_ABOUT_THE_SOURCE if is_described else ())}
        known.update(member_roles(tuple(sample)).own)  # An old release stored a blank image in place of none.
        parts += (data for member, data in members(sample).items() if member not in known)
    likeness = ascii((words if text is None else text, name)).encode()
    return xxh3_64_intdigest(b"\0".join(parts)), xxh3_64_intdigest(likeness)


def _marks(sample: Sample) -> bytes:
    """Its class, boxes and points. Logits are not read, since that would download a tokenizer."""
    is_marked = "json" in sample or not sample.keys().isdisjoint((BOXES, SPANS))
    regions = Sample(without(sample, LOGITS)).regions if is_marked else []
    marks = [
        (region.phrase, region.span, region.boxes.round(4).tolist(), region.points.round(4).tolist())
        for region in regions
    ]
    return repr((sample.label, marks)).encode() if marks or sample.label is not None else b""


def _images(sample: Sample) -> list[tuple[str | None, bytes]]:
    with suppress(BadSample):
        return [*sample.image_files, *((name, sample[name]) for name in sample.video_members)]
    return []
