"""Write one shard and its index."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from wdspipe import limits
from wdspipe.errors import BadSample
from wdspipe.shards.manifest import Entry
from wdspipe.shards.members import safe_key
from wdspipe.shards.tar import index
from wdspipe.shards.tar.grouping import split_name
from wdspipe.shards.tar.headers import BLOCK, ZEROS, file_header, padding
from wdspipe.shards.writing.card import JsonTyping

SHARD_SAMPLES = 10_000
SHARD_BYTES = 256 * 10**6

END_MARKER = 2 * ZEROS
RECORD = 20 * BLOCK
"""A shard is a whole number of GNU tar's records, or `tar --delete` corrupts its last samples."""

_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f\udc80-\udcff]")


def stored_key(name: str) -> str:
    """The key under which a sample is written. Every writer uses it, and a second use changes nothing.

    A name stays as it is if readers would give it back, and unpacking would not lead out of the folder.
    """
    name = name.removeprefix("./")
    is_key = split_name(f"{name}.x") == (name, "x") and all(word.strip(".") for word in name.split("/"))
    return name if is_key and not _NOT_TEXT.search(name) else safe_key(name)


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def shard_bytes(sample_bytes: int) -> int:
    """The size of a shard whose samples take this many bytes."""
    size = sample_bytes + len(END_MARKER)
    return size + -size % RECORD


def pack_sample(key: str, members: Mapping[str, bytes], most: int | None = None) -> bytes:
    """A sample's stretch of the tar. The key must already be safe. `most` is the limit on a member, if known."""
    most = most or limits.MEMBER_BYTES.value
    parts: list[bytes] = []
    for suffix, data in members.items():
        if len(data) > most:
            raise BadSample("member too large", f"{key}.{suffix} is past {limits.MEMBER_BYTES}")
        parts += (file_header(f"{key}.{suffix}", len(data)), data, padding(len(data)))
    return b"".join(parts)


class TarWriter:
    """A shard in the making, in a scratch file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self.sample_bytes = 0
        self._most_bytes = limits.MEMBER_BYTES.value
        self._file = path.open("wb")
        self._checksum = xxh3_64()
        self._index = bytearray()
        self._first_block = ZEROS
        self._keys: set[str] = set()
        self._suffixes: Counter[tuple[str, ...]] = Counter()
        self._json = JsonTyping()

    def free_key(self, key: str, number: int) -> str:
        """The key, with the number after it if the shard has it already."""
        while key in self._keys:
            key = f"{key}-{number}"
        return key

    def add(self, key: str, members: Mapping[str, bytes], packed: bytes | None = None) -> None:
        """Append a sample. `packed` is `pack_sample`'s result for a free key, if the caller has needed its size."""
        if key in self._keys:
            key = self.free_key(key, self.count)
        packed = packed or pack_sample(key, members, self._most_bytes)
        if not self.count:
            self._first_block = packed[:BLOCK]
        self._file.write(packed)
        self._checksum.update(packed)
        self._index += index.pack_record(self.sample_bytes, len(packed), index.checksum(packed), index.key_hash(key))
        self._keys.add(key)
        self._suffixes[tuple(members)] += 1
        if "json" in members:
            self._json.add(members["json"])
        self.count += 1
        self.sample_bytes += len(packed)

    def finish(self, name: str) -> tuple[Entry, bytes]:
        """End the file. Gives its entry under this name, and its index."""
        size = shard_bytes(self.sample_bytes)
        end = bytes(size - self.sample_bytes)
        with self._file:
            self._file.write(end)
            self._file.flush()
            os.fsync(self._file.fileno())
        self._checksum.update(end)
        fields: Counter[str] = Counter()
        for suffixes, count in self._suffixes.items():
            fields.update(dict.fromkeys(suffixes, count))
        entry = Entry(name, self.count, size, self._checksum.hexdigest(), dict(fields), True, self._json.type)
        entry.index_checksum = xxh3_64(self._index).hexdigest()
        return entry, index.pack_index(bytes(self._index), size, self._first_block)

    def discard(self) -> None:
        """Remove the scratch file, if it is still there."""
        self.path.unlink(missing_ok=True)
        with suppress(OSError):  # The disk is full, and the bytes are not wanted.
            self._file.close()
