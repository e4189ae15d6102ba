"""A tar shard's index: where each sample lies, and its checksum. `docs/format.md` gives the layout.

Records have a fixed size, so a reader fetches only those that it needs.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from wdspipe import limits
from wdspipe.errors import DataError
from wdspipe.storage.spans import ByteSpan, ReadRange, read_spans

VERSION = 1
SUFFIX, NESTED_SUFFIX = ".index", ".nested"

SURELY_ALLOWED_BYTES = 1 << 20
"""Looking up the limit for every sample would be slow."""

checksum = xxh3_64_intdigest

_MAGIC = b"WDSPIDX"
_HEADER = struct.Struct("<7sB4Q")
_RECORD = struct.Struct("<4Q")
_SEAL = struct.Struct("<Q")
HEADER_BYTES = _HEADER.size + _SEAL.size

pack_record = _RECORD.pack
"""From the fields of an `IndexRecord`."""


class BadIndex(DataError):
    """An index that is cut, corrupt or of a later version. The shard can be read without it."""


class StaleIndex(BadIndex):
    """A sound index of what the shard used to hold."""


class MissingIndex(BadIndex):
    """An index that is listed, and not there."""


class IndexRecord(NamedTuple):
    """A sample's stretch of the tar, headers included. Both hashes are 0 where the stretch was damaged."""

    offset: int
    size: int
    checksum: int
    key_hash: int

    @property
    def damaged(self) -> bool:
        return self.checksum == 0 and self.key_hash == 0

    @property
    def is_too_large(self) -> bool:
        return self.size > SURELY_ALLOWED_BYTES and self.size > 2 * limits.MEMBER_BYTES.value


def spans_of(records: Mapping[int, IndexRecord]) -> dict[int, ByteSpan]:
    """What to read for each record, which is nothing for one that is too large. A damaged one has no size."""
    return {
        at: record[:2] if record[1] <= SURELY_ALLOWED_BYTES or not record.is_too_large else (0, 0)
        for at, record in records.items()
    }


_as_record = partial(tuple.__new__, IndexRecord)
"""`IndexRecord._make` without its call into Python."""


@dataclass(frozen=True)
class IndexHeader:
    count: int
    shard_size: int
    first_block: int
    """Checksum of the shard's first 512 bytes, which tells a replaced shard from an altered one."""
    records_checksum: int

    @property
    def listed_checksum(self) -> str:
        return f"{self.records_checksum:016x}"


def key_hash(key: str) -> int:
    return checksum(key.encode("utf-8", "surrogateescape"))


def pack_index(records: bytes, shard_size: int, first_block: bytes) -> bytes:
    count = len(records) // _RECORD.size
    header = _HEADER.pack(_MAGIC, VERSION, count, shard_size, checksum(first_block), checksum(records))
    return header + _SEAL.pack(checksum(header)) + records


def parse_header(data: bytes) -> IndexHeader:
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        raise BadIndex("it is not a wdspipe index")
    if _SEAL.unpack_from(data, _HEADER.size)[0] != checksum(data[: _HEADER.size]):
        raise BadIndex("its header is corrupt")
    _, version, *fields = _HEADER.unpack_from(data)
    if version != VERSION:
        raise BadIndex(f"it has version {version}, which a later wdspipe wrote")
    return IndexHeader(*fields)


def index_bytes(count: int) -> int:
    return HEADER_BYTES + count * _RECORD.size


def records_at(
    read: ReadRange, positions: Sequence[int], *, spare_bytes: int | None = None
) -> tuple[IndexHeader, list[IndexRecord]]:
    """The header, and the records of rising positions. A remote index takes `spare_bytes`, as `read_spans` does."""
    spans = {-1: (0, HEADER_BYTES)} | {at: (HEADER_BYTES + at * _RECORD.size, _RECORD.size) for at in positions}
    head, *parts = starmap(read, spans.values()) if spare_bytes is None else read_spans(read, spans, spare_bytes)
    header = parse_header(head)
    return header, _unpack_records(b"".join(parts), len(positions), header.shard_size)


def _unpack_records(data: bytes, count: int, shard_size: int) -> list[IndexRecord]:
    if len(data) != count * _RECORD.size:
        raise BadIndex("it is cut")
    records = list(map(_as_record, _RECORD.iter_unpack(data)))
    if any(offset + size > shard_size for offset, size, _, _ in records):
        raise BadIndex("it points outside the shard")
    return records


class Index:
    """A whole index in memory, checked against its own checksum."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.header = parse_header(data)
        body = memoryview(data)[HEADER_BYTES:]
        if len(body) != self.header.count * _RECORD.size or checksum(body) != self.header.records_checksum:
            raise BadIndex("it is cut or corrupt")

    def __iter__(self) -> Iterator[IndexRecord]:
        size = self.header.shard_size
        for first in range(0, self.header.count, 1024):
            stop = min(first + 1024, self.header.count)
            yield from _unpack_records(self.data[index_bytes(first) : index_bytes(stop)], stop - first, size)

    def records_at(self, positions: Sequence[int]) -> list[IndexRecord]:
        """Of those among some rising positions that it has."""
        parts = [self.data[index_bytes(at) : index_bytes(at + 1)] for at in positions if at < self.header.count]
        return _unpack_records(b"".join(parts), len(parts), self.header.shard_size)

    def neighbours(self, positions: range) -> Iterator[tuple[int, int, int, int]]:
        """Their records as plain tuples, which are quicker to make."""
        return _RECORD.iter_unpack(self.data[index_bytes(positions.start) : index_bytes(positions.stop)])

    def key_hashes(self) -> Any:
        """An array, with one for each position."""
        import numpy as np  # Listing shards needs none, and starts sooner without it.

        return np.frombuffer(self.data, "<u8", offset=HEADER_BYTES)[3::4]

    def positions_of(self, key: str) -> Iterator[int]:
        """Positions whose key has this key's hash."""
        hashes = self.key_hashes()
        yield from (hashes == hashes.dtype.type(key_hash(key))).nonzero()[0].tolist()
