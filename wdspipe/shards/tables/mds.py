"""The shards that a Mosaic MDS folder's `index.json` lists, read in place.

A file is a uint32 count, count + 1 absolute uint32 offsets, a JSON description, and the samples. A sample is
a uint32 length for each column of variable size, then the values in column order.
"""

import io
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise, starmap
from typing import Any, BinaryIO, cast

from wdspipe import limits
from wdspipe.errors import BadSample, DataError, require
from wdspipe.shards.compression import BrokenStream, decompressed
from wdspipe.shards.recent import recent
from wdspipe.shards.shard import Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.tables.mds_encodings import column_type, decode_value
from wdspipe.shards.tables.roles import Schema
from wdspipe.shards.tables.shard import AsStored, CorruptShard, MemberMap, TableShard
from wdspipe.shards.window import forward, read_in_pieces
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.spans import SPARE_SHARE, ByteSpan, ReadRange, held
from wdspipe.storage.streams import Pieces, stream_of

_ARROW_CODECS = {"br": "brotli", "snappy": "snappy"}
"""These have no signature to tell them by, and are unpacked whole."""
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class _Listed:
    """What the index says of a shard. A column's size is None where it varies."""

    names: tuple[str, ...]
    encodings: tuple[str, ...]
    sizes: tuple[int | None, ...]
    count: int
    unpacked_size: int
    compression: str | None


@lru_cache(maxsize=64)
def _schema(names: tuple[str, ...], encodings: tuple[str, ...]) -> Schema:
    return Schema(dict(zip(names, map(column_type, encodings), strict=True)))


@lru_cache(maxsize=64)
def _member_map(names: tuple[str, ...], encodings: tuple[str, ...], members: Members) -> MemberMap:
    """The shards of a set share their columns, and a set may have many thousands."""
    return MemberMap(_schema(names, encodings), members)


class MdsShard(TableShard):
    """A plain file is `indexed`. A compressed one must be unpacked from its start, so a loader streams it."""

    def __init__(self, url: str, storage: Storage, listed: _Listed) -> None:
        super().__init__(url, storage)
        self._listed = listed
        self.count, self.schema = listed.count, _schema(listed.names, listed.encodings)
        self.indexed = listed.compression is None
        self.fields = dict.fromkeys(_member_map(listed.names, listed.encodings, None).on_offer, listed.count)

    def _columns(self, members: Members) -> AsStored:
        listed = self._listed
        return super()._columns(members) if self._gives_rows else _member_map(listed.names, listed.encodings, members)

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        count = self._listed.count
        last = next(filter(wanted, reversed(range(count))), None)
        if last is not None:
            with self._open() as stream:
                read = forward(stream)
                offsets = self._offsets(read, last)
                for position in filter(wanted, range(last + 1)):
                    yield position, self._row(position, offsets[position], offsets[position + 1], read, members)
        yield count - 1, None

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        if not positions:
            return []
        spans = self._records(positions)
        sound = {at: (start, 0 if self._flaw(start, start + size) else size) for at, (start, size) in spans.items()}
        found = self._gather(sound)[::-1]  # Each is let go as its sample is made, or a block would be held twice.
        return [
            self._row(at, start, start + size, held(found.pop(), start), members) for at, (start, size) in spans.items()
        ]

    def _look_up(self, positions: Sequence[int]) -> dict[int, ByteSpan]:
        offsets: Sequence[int] | Mapping[int, int]
        if not self.indexed:
            offsets = self._offsets(self._unpacked(), positions[-1])
        elif urls.is_local(self.url):
            with self.storage.ranges(self.url) as read:
                offsets = self._offsets(read, positions[-1])
        else:  # The table of many small samples is too long to fetch for each visit.
            wanted, count = sorted({-1, *positions, *(at + 1 for at in positions)}), self._listed.count
            spare_bytes = len(positions) * self._listed.unpacked_size // count // SPARE_SHARE
            data = b"".join(self._gather({count + 1 + at: (4 + 4 * at, 4) for at in wanted}, spare_bytes))
            offsets = dict(zip(wanted[1:], self._table(data, len(wanted)), strict=True))
        return {at: (offsets[at], offsets[at + 1] - offsets[at]) for at in positions}

    def _gather(self, spans: Mapping[int, ByteSpan], spare_bytes: int = 0) -> list[bytes]:
        """The spans are the samples, and after them the numbers at the file's start."""
        if not self.indexed:
            return list(starmap(self._unpacked(), spans.values()))
        size, count = self._listed.unpacked_size, 2 * self._listed.count + 2
        return self.storage.gather(self.url, spans, size, count=count, spare_bytes=spare_bytes)

    def _offsets(self, read: ReadRange, last: int) -> Sequence[int]:
        """Where the samples up to `last` begin and end."""
        return self._table(read(0, 4 * (last + 3)), last + 3)

    def _table(self, data: bytes, numbers: int) -> Sequence[int]:
        """The offsets that follow the count."""
        import numpy as np

        if len(data) < 4 * numbers:
            raise CorruptShard("it is cut, or is not an MDS shard")
        table: Sequence[int] = np.frombuffer(data, "<u4").astype("=u4", copy=False).data
        if table[0] != self._listed.count:
            raise CorruptShard(f"it claims {table[0]:,} samples, and its index lists {self._listed.count:,}")
        return table[1:]

    def _flaw(self, start: int, stop: int) -> tuple[str, str] | None:
        """Why a sample with these offsets is not to be read."""
        if not 4 * (self._listed.count + 2) <= start <= stop <= self._listed.unpacked_size:
            return "unreadable row", "its offsets lie outside the samples"
        if stop - start > 1 << 20 and stop - start > limits.MEMBER_BYTES.value:
            return "member too large", f"the sample is past {limits.MEMBER_BYTES}"
        return None

    def _row(self, position: int, start: int, stop: int, read: ReadRange, members: Members) -> RawSample | Damage:
        if flaw := self._flaw(start, stop):
            return self._bad_row(position, *flaw)
        listed = self._listed
        columns = self._columns(members)
        try:
            values = zip(listed.names, listed.encodings, self._values(read, start, stop), strict=True)
            row = {name: decode_value(encoding, data) for name, encoding, data in values if name in columns.to_read}
        except BadSample as error:
            return self._bad_row(position, error.reason, error.detail)
        return self._sample(position, row, columns)

    def _values(self, read: ReadRange, start: int, stop: int) -> list[bytes]:
        """The lengths are checked first, so that a bad offset does not carry a stream past good samples."""
        varying = self._listed.sizes.count(None)
        lengths = iter(struct.unpack(f"<{varying}I", _exactly(read, start, 4 * varying)))
        bounds = [0, *accumulate(next(lengths) if size is None else size for size in self._listed.sizes)]
        if start + 4 * varying + bounds[-1] != stop:
            raise BadSample("unreadable row", "the lengths of its values do not add up")
        data = _exactly(read, start + 4 * varying, bounds[-1])
        return [data[low:high] for low, high in pairwise(bounds)]

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with self.storage.open(self.url) as stored:
            if self._listed.compression in _ARROW_CODECS:
                yield io.BytesIO(self._unpack_whole(stored.read()))
            else:
                yield stream_of(_until_broken(decompressed(stored))) if self._listed.compression else stored

    def _unpack_whole(self, data: bytes) -> bytes:
        codec, size = _ARROW_CODECS[str(self._listed.compression)], self._listed.unpacked_size
        pyarrow = require("pyarrow", extra="parquet", purpose=f"MDS compressed with {codec}")
        if size > limits.FREE_EXPANSION_BYTES + limits.EXPANSION.value * len(data):
            raise CorruptShard(f"it expands past {limits.EXPANSION}")
        try:
            return bytes(pyarrow.decompress(data, size, codec, asbytes=True))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise CorruptShard(f"the compressed data is cut or corrupt ({error})") from None

    def _unpacked(self) -> ReadRange:
        content = recent.get(self._token)
        if content is None:
            with self._open() as stream:
                content = read_in_pieces(stream.read, self._listed.unpacked_size)
            recent.put(self._token, content, len(content))
        return held(content, 0)


def _exactly(read: ReadRange, offset: int, size: int) -> bytes:
    data = read(offset, size)
    if len(data) < size:
        raise BadSample("cut shard", "it ends, or cannot be unpacked, before this sample does")
    return data


def _until_broken(stream: BinaryIO) -> Pieces:
    """So that a break costs only the samples that end after it."""
    with suppress(BrokenStream):
        yield from iter(partial(cast(io.BufferedReader, stream).read1, _CHUNK_BYTES), b"")


def mds_shards(text: bytes, url: str, storage: Storage) -> list[Shard]:
    """The shards that the index at `url` lists. There are none in JSON of another kind."""
    label = urls.redact(url)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if not isinstance(data, dict) or not isinstance(data.get("shards"), list) or "version" not in data:
        return []
    if data["version"] != 2:
        raise DataError(f"{label} is an MDS index of version {data['version']!r}, and only version 2 can be read")
    if not data["shards"]:
        raise DataError(f"{label} lists no shards")
    try:
        return [_shard(entry, urls.parent(url), storage) for entry in data["shards"]]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(f"{label} has a malformed entry: {cause}") from None


def _shard(entry: dict[str, Any], folder: str, storage: Storage) -> Shard:
    if entry.get("format", "mds") != "mds":
        raise ValueError(f"its format is {entry['format']!r}, and only 'mds' can be read")
    count, raw, packed = entry["samples"], entry["raw_data"], entry.get("zip_data")
    names, encodings, sizes = (tuple(entry[f"column_{part}"]) for part in ("names", "encodings", "sizes"))
    if not len(names) == len(encodings) == len(sizes) or not all(isinstance(text, str) for text in names + encodings):
        raise ValueError("its columns' names, encodings and sizes do not match")
    numbers = [count, raw["bytes"], (packed or raw)["bytes"], *(size for size in sizes if size is not None)]
    if not all(type(number) is int and 0 <= number < 1 << 32 for number in numbers) or 4 * count > raw["bytes"]:
        raise ValueError("a count or size is out of range")
    url = _inside(folder, raw["basename"])
    # Mosaic's writer leaves only the compressed file, and its reader unpacks that beside it.
    compressed = bool(packed) and not (urls.is_local(url) and os.path.exists(url))
    stored = entry["zip_data"] if compressed else raw
    compression = entry["compression"].partition(":")[0] if compressed else None
    listed = _Listed(names, encodings, sizes, count, raw["bytes"], compression)
    shard = MdsShard(_inside(folder, stored["basename"]), storage, listed)
    shard.size = stored["bytes"]
    return shard


def _inside(folder: str, name: str) -> str:
    if name.startswith("/") or ".." in name.split("/") or "\0" in name or "::" in name:
        raise ValueError(f"{name!r} is outside its folder")
    return urls.join(folder, name)
