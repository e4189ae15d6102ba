"""A name for a sample that follows from its content, by which tags and joined files know it from a namesake.

It is the checksum of the sample as our own tars hold it, so their indexes have it already. Users' tags and files hold
it too, so it must never change.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from wdspipe.shards.members import UNJOINED
from wdspipe.shards.selection import STORED_ORDER
from wdspipe.shards.shard import RawSample, Shard
from wdspipe.shards.tar.fast import parse_plain
from wdspipe.shards.tar.headers import file_header, padding
from wdspipe.shards.tar.index import SURELY_ALLOWED_BYTES, BadIndex, checksum
from wdspipe.shards.tar.shard import TarShard
from wdspipe.storage import urls

CONTENT_ID = "content_id"
"""The column that holds it."""
_ID_FORM = "c%016x"
"""The letter keeps a spreadsheet from seeing a number."""


def content_id(sample: RawSample) -> str:
    """Of its key and all its members, without joined columns."""
    stored = sample | sample[UNJOINED] if UNJOINED in sample else sample
    key, digest = str(sample["__key__"]), xxh3_64()
    for suffix in stored.get(STORED_ORDER, stored):
        if suffix[:2] != "__" and (value := stored[suffix]) is not None:
            data = value if type(value) is bytes else json.dumps(value, default=_plain).encode()
            digest.update(file_header(f"{key}.{suffix}".encode(errors="backslashreplace").decode(), len(data)))
            digest.update(data)
            digest.update(padding(len(data)))
    return _ID_FORM % digest.intdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return xxh3_64_hexdigest(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def own_samples(shard: Shard, positions: range) -> Iterator[tuple[int, RawSample, str]]:
    """The fast path for local tars that we wrote: each sample between its position and its id, by one read.

    It decides nothing. At the first thing out of the ordinary it stops, and the shard's own reading goes on.
    """
    if not (isinstance(shard, TarShard) and shard.checksum and urls.is_local(shard.url) and positions):
        return
    with suppress(BadIndex, OSError), open(shard.url, "rb", buffering=0) as file:
        records, descriptor, label = shard.index.load().neighbours(positions), file.fileno(), shard.label
        for position, (offset, size, expected, _) in zip(positions, records, strict=False):
            content = _ID_FORM % expected
            if size > SURELY_ALLOWED_BYTES or checksum(data := os.pread(descriptor, size, offset)) != expected:
                return
            # Another program's manifest may list a checksum too, for a tar with other headers than ours.
            if not (sample := parse_plain(data, label)) or (
                position == positions.start and content != content_id(sample)
            ):
                return
            yield position, sample, content
