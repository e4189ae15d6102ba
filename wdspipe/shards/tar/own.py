"""The fast path for visits to local tars that we wrote: one read for each sample, whose checksum is its content id.

Like `fast`, it decides nothing. At the first thing out of the ordinary it stops, and the shard's own reading goes on.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from wdspipe.shards.content import content_id, ids_of
from wdspipe.shards.shard import RawSample, Shard
from wdspipe.shards.tar.fast import parse_plain
from wdspipe.shards.tar.index import SURELY_ALLOWED_BYTES, BadIndex, checksum
from wdspipe.shards.tar.shard import TarShard
from wdspipe.storage import urls


def own_samples(shard: Shard, positions: range) -> Iterator[tuple[int, RawSample, str]]:
    """The samples at the first of these positions, or at all, each between its position and its content id."""
    if not (isinstance(shard, TarShard) and shard.checksum and urls.is_local(shard.url) and positions):
        return
    with suppress(BadIndex, OSError), open(shard.url, "rb", buffering=0) as file:
        offsets, sizes, checksums = shard.index.load().columns(positions)
        descriptor, label, first = file.fileno(), shard.label, positions[0]
        for position, offset, size, expected, content in zip(
            positions, offsets, sizes, checksums, ids_of(checksums), strict=False
        ):
            if size > SURELY_ALLOWED_BYTES or checksum(data := os.pread(descriptor, size, offset)) != expected:
                return
            # Another program's manifest may list a checksum too, for a tar with other headers than ours.
            if not (sample := parse_plain(data, label)) or (position == first and content != content_id(sample)):
                return
            yield position, sample, content
