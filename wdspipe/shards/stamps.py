"""A shard's identity: what is known of its content, by which a copy is the same shard and a namesake is not.

Whatever outlives a reading of a shard keeps its `Stamp`: a state, a selection, a cached table, a receipt, and a running
loader.
"""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xxhash import xxh3_64, xxh3_64_hexdigest

from wdspipe.errors import NotFoundError
from wdspipe.storage import urls
from wdspipe.storage.streams import HEAD_BYTES

if TYPE_CHECKING:
    from wdspipe.shards.shard import Shard

CONTENT_FACTS = ("checksum", "index_checksum", "head", "ends", "size")
"""What a faithful copy shares with its original. Any of the first three also tells a shard from all others."""

_CHUNK_BYTES = 1 << 22
_END_BYTES = 1 << 15
_TAR_HEAD_BYTES = 1024
"""Its first header, and the start of that member."""


@dataclass(frozen=True, slots=True)
class Stamp:
    """None stands for a fact that is not known.

    Attributes:
        version: changes with every write, and also when the shard is copied. While it holds, so does the rest.
        checksum: of the whole file.
        index_checksum: of its index's records, which hold a checksum of each sample.
        head, ends: checksums of its very first bytes, and of 32 kB at each end and in the middle. They stand in where
            reading it all would take too long.
    """

    size: int | None
    version: str | None
    checksum: str | None
    index_checksum: str | None = None
    head: str | None = None
    ends: str | None = None

    def contradicts(self, other: "Stamp") -> bool:
        pairs = ((getattr(self, fact), getattr(other, fact)) for fact in CONTENT_FACTS)
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)


UNSEEN = Stamp(None, None, None)


def listed_stamp(shard: "Shard") -> Stamp:
    """What a manifest says, which costs nothing. It is taken on trust only where an index guards each sample."""
    return Stamp(shard.size, None, shard.checksum, shard.index_checksum) if shard.indexed else UNSEEN


def stamp_of(shard: "Shard") -> Stamp | None:
    """Found without reading the shard. None for a shard that is missing, or that a command makes."""
    if urls.is_pipe(shard.url):
        return None
    if urls.is_local(shard.url) and not os.path.isfile(shard.url):
        return _folder_stamp(shard.url) if os.path.isdir(shard.url) else None
    try:
        version = shard.storage.stat(shard.url)
        return Stamp(version.size, str(version) or None, listed_stamp(shard).checksum)
    except NotFoundError:  # A store's folder of images has a count, and nothing else to go by.
        return Stamp(None, str(shard.count), None) if shard.classes and shard.size is None else None


def stamp_by_ends(shard: "Shard") -> Stamp:
    """With the shard's head, which takes a store one request, and the ends of a local one. Raises `StorageError`."""
    url, storage = shard.url, shard.storage
    head_bytes = _TAR_HEAD_BYTES if ".tar" in shard.name else HEAD_BYTES
    if (start := storage.start_of(url, head_bytes)) is None:
        return UNSEEN
    (head, version), ends = start, None
    if urls.is_local(url):
        with storage.ranges(url) as read:
            last = max((version.size or 0) - _END_BYTES, 0)
            ends = xxh3_64_hexdigest(b"".join(read(at, _END_BYTES) for at in (0, last // 2, last)))
    return Stamp(version.size, str(version) or None, None, None, xxh3_64_hexdigest(head), ends)


def completed(stamp: Stamp, shard: "Shard") -> Stamp:
    """The stamp with a checksum, if the shard is on this machine. This reads one that has none listed."""
    if stamp.checksum or not urls.is_local(shard.url):
        return stamp
    return replace(stamp, checksum=file_checksum(shard))


def file_checksum(shard: "Shard") -> str:
    digest = xxh3_64()
    with shard.storage.open(shard.url) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def change_since(then: Stamp, shard: "Shard") -> str | None:
    """How the shard differs from its stamp, in words. A faithful copy does not."""
    now = stamp_of(shard)
    if now is None:
        return "it is missing"
    if now.size != then.size:
        return f"it has {now.size or 0:,} bytes, and had {then.size or 0:,}"
    if urls.is_local(shard.url) and (now.version or "").partition("/")[0] == then.version:
        return None  # An earlier selection has the mtime alone, and reading its shards at every opening is too dear.
    if now.version != then.version and then.checksum:
        now = completed(now, shard)
    if now.checksum and then.checksum:
        return None if now.checksum == then.checksum else "its content is different"
    return None if now.version == then.version else "it has been written again"


def _folder_stamp(folder: str) -> Stamp:
    """Of a folder of images, by their names and sizes."""
    files = []
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names if not name.startswith(".")):
            if os.path.isfile(path):
                status = os.stat(path)
                files.append((path.removeprefix(folder), status.st_size, status.st_ctime_ns))
    content = xxh3_64_hexdigest(ascii(sorted(file[:2] for file in files)).encode())
    return Stamp(sum(file[1] for file in files), str(max((file[2] for file in files), default=0)), content)
