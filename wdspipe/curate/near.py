"""Near copies among the samples of a set, or between two sets. Hashes are kept, as the table is."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdspipe.curate.cache import cached_files
from wdspipe.errors import BadSample, DataError
from wdspipe.inspect.shown import readable, shown_images, shown_text
from wdspipe.inspect.verify.overlap import SetHashes
from wdspipe.media.hashing import HASH_BYTES, perceptual_hash
from wdspipe.processes import Work
from wdspipe.samples.sample import Sample
from wdspipe.shards.shard import ENDING_REASONS, Shard
from wdspipe.shards.visits import Visit

VERSION = 4
BEST_FIRST = "width * height DESC, position"
"""The order in which the first of a group of near copies is the one to keep."""

_RECORD = np.dtype([("position", "<i8"), ("hash", "<u8", HASH_BYTES // 8), ("file", "<u8"), ("caption", "<u8")])
_PACKED = f"<q{HASH_BYTES}sQQ"


def hashes_of(shards: Sequence[Shard], work: Work, *, whole: bool = False) -> SetHashes:
    """The perceptual hash of every image that can be decoded. With `whole`, a missing or cut shard is an error."""
    cached = cached_files(shards, "image hashes", VERSION, ".hashes", _records, work)
    if whole and (lost := [damage for file in cached for damage in file.damage if damage.reason in ENDING_REASONS]):
        raise DataError(f"{lost[0]}; copies of its images would go unnoticed: restore it, or name the other shards")
    records = np.concatenate([np.fromfile(file.path, _RECORD) for file in cached])
    starts = np.cumsum([0, *(file.positions for file in cached)])
    firsts = np.repeat(starts[:-1], [file.size // _RECORD.itemsize for file in cached])
    hashes, files, captions = (np.ascontiguousarray(records[name]) for name in ("hash", "file", "caption"))
    return SetHashes(records["position"] + firsts, hashes, files, captions, starts)


def _records(visit: Visit) -> tuple[bytes, dict[str, Any]]:
    hashed = lru_cache(maxsize=1)(perceptual_hash)  # The captions of one image are neighbours.
    records = bytearray()
    for position, stored in visit.samples():
        sample = Sample(stored)
        fields, caption = readable(sample, "fields") or {}, ascii(shown_text(sample)).encode()
        name = fields.get("image", fields.get("images"))  # What the source called it, which `convert` keeps.
        for image in (image.data for _, image in shown_images(sample)):
            file = xxh3_64_intdigest(image, seed=xxh3_64_intdigest(ascii(name).encode()))
            with suppress(BadSample):
                records += struct.pack(_PACKED, position, hashed(image), file, xxh3_64_intdigest(caption, seed=file))
    return bytes(records), {}
