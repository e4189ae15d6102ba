"""Near copies among the samples of a set, or between two sets. Hashes are kept, as the table is."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from wdspipe.errors import BadSample, DataError
from wdspipe.inspect.cache import cached_files
from wdspipe.inspect.shown import readable, shown_images, shown_text
from wdspipe.media.hashing import HASH_BYTES, Hashes, near_groups, near_partners, perceptual_hash
from wdspipe.processes import Work
from wdspipe.samples.sample import Sample
from wdspipe.shards.shard import ENDING_REASONS, Shard
from wdspipe.shards.visits import Visit

VERSION = 4

Positions: TypeAlias = NDArray[np.int64]

_RECORD = np.dtype([("position", "<i8"), ("hash", "<u8", HASH_BYTES // 8), ("file", "<u8"), ("caption", "<u8")])
_PACKED = f"<q{HASH_BYTES}sQQ"


class SetHashes(NamedTuple):
    """The perceptual hash of each image of a set, after its sample's position. `starts` are those of the shards.

    `files` are equal for the samples that were made of one image file: the same bytes, and name if there is one.
    `captions` are equal where the caption is too.
    """

    positions: Positions
    hashes: Hashes
    files: NDArray[np.uint64]
    captions: NDArray[np.uint64]
    starts: Positions

    def copies_of(self, other: "SetHashes") -> tuple[Positions, Positions]:
        """The samples with any image that is near one of `other`, and for each a sample there that has it."""
        partners = near_partners(other.hashes, self.hashes)
        found, firsts = np.unique(self.positions[partners >= 0], return_index=True)
        return found, other.positions[partners[partners >= 0][firsts]]

    def repeats(self, order: Positions | None = None) -> tuple[Positions, Positions, int]:
        """The samples whose images are all near those of earlier samples, and for each an earlier one.

        Further captions of a group's first image file are no repeats, and the last result counts them.
        With `order`, only those samples count, and earlier means earlier there.
        """
        rows: Positions | slice = slice(None)
        if order is not None:
            ranks = np.full(self.starts[-1], -1)
            ranks[order] = np.arange(len(order))
            ranks = ranks[self.positions]
            rows = np.argsort(ranks, kind="stable")[np.count_nonzero(ranks < 0) :]
        positions, files = self.positions[rows], self.files[rows]
        leaders = near_groups(self.hashes[rows])
        earlier = positions[leaders]
        is_repeat = ~np.isin(positions, positions[earlier == positions])
        _, first_uses = np.unique(self.captions[rows], return_index=True)
        first_uses = first_uses[(is_repeat & (files == files[leaders]))[first_uses]]
        further_captions = np.unique(positions[first_uses])
        is_repeat &= ~np.isin(positions, further_captions)
        found, firsts = np.unique(positions[is_repeat], return_index=True)
        return found, earlier[is_repeat][firsts], len(further_captions)


def hashes_of(shards: Sequence[Shard], work: Work, *, whole: bool = False) -> SetHashes:
    """The perceptual hash of every image that can be decoded. With `whole`, a missing or cut shard is an error."""
    cached = cached_files(shards, "image hashes", VERSION, ".hashes", _records, work)
    if whole and (lost := [damage for file in cached for damage in file.damage if damage.reason in ENDING_REASONS]):
        raise DataError(f"{lost[0]}; copies of its images would go unnoticed: restore it, or name the other shards")
    found = [np.fromfile(file.path, _RECORD) for file in cached]
    records = np.concatenate(found)
    starts = np.cumsum([0, *(file.end for file in cached)])
    firsts = np.repeat(starts[:-1], list(map(len, found)))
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
