"""A name for a sample that follows from its content, by which tags and joined files know it from a namesake.

It is the checksum of the sample as our own tars hold it, so their indexes have it already. Users' tags and files hold
it too, so it must never change.
"""

import json
import struct
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from wdspipe.shards.members import UNJOINED
from wdspipe.shards.selections.shard import STORED_ORDER
from wdspipe.shards.shard import RawSample
from wdspipe.shards.tar.headers import file_header, padding

CONTENT_ID = "content_id"
"""The column that holds it."""


def content_id(sample: RawSample) -> str:
    """Of its key and all its members, without joined columns. The letter keeps a spreadsheet from seeing a number."""
    stored = sample | sample[UNJOINED] if UNJOINED in sample else sample
    key, digest = str(sample["__key__"]), xxh3_64()
    for suffix in stored.get(STORED_ORDER, stored):
        if suffix[:2] != "__" and (value := stored[suffix]) is not None:
            data = value if type(value) is bytes else json.dumps(value, default=_plain).encode()
            digest.update(file_header(f"{key}.{suffix}".encode(errors="backslashreplace").decode(), len(data)))
            digest.update(data)
            digest.update(padding(len(data)))
    return "c" + digest.hexdigest()


def ids_of(checksums: Sequence[int]) -> list[str]:
    """The ids that an index's checksums stand for."""
    digits = struct.pack(f">{len(checksums)}Q", *checksums).hex(" ", 8)
    return f" {digits}".replace(" ", " c").split() if checksums else []


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return xxh3_64_hexdigest(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
