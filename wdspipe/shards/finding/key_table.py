"""A large folder's table of keys, which tells in which shard to look first, so that a search reads one index.

It is only a hint: one that is missing, stale or damaged costs time, and never a sample.
"""

import json
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wdspipe.errors import DeniedError, NotFoundError
from wdspipe.shards.manifest import HIDDEN, cached_index_folder, folder_listing, writable_index_folder
from wdspipe.shards.shard import Shard
from wdspipe.shards.tar import index
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import open_atomically

KEYS = "keys"
FEW_SHARDS = 100
"""Up to this many, searching every index takes no time worth saving."""

_MAGIC = b"WDSPKEY\x01"
_HEADER = struct.Struct("<8sQ")
_SHARD_BITS = 24
_SHARD_MASK = (1 << _SHARD_BITS) - 1


def write_key_table(folder: str, storage: Storage) -> None:
    """For the indexed shards that are listed in `folder`, if they are many."""
    indexes = {
        name: urls.join(listed.index_folder, name + index.SUFFIX)
        for name, listed in folder_listing(folder, storage, reach=not urls.has_query(folder)).items()
        if listed.index_folder
    }
    if len(indexes) <= FEW_SHARDS:
        return
    import numpy as np

    names = json.dumps(list(indexes)).encode()
    names += b" " * (-len(names) % 8)
    with open_atomically(writable_index_folder(folder) / KEYS) as file:
        start = file.write(_HEADER.pack(_MAGIC, len(names)) + names)
        for number, url in enumerate(indexes.values()):
            with suppress(index.BadIndex, NotFoundError, DeniedError):
                hashes = index.Index(storage.read(url)).key_hashes()
                file.write((hashes >> _SHARD_BITS << _SHARD_BITS | number).astype("<u8").tobytes())
        file.flush()
        if file.tell() > start:
            np.memmap(file, "<u8", "r+", start).sort()  # In the file, since it may outgrow memory.


def hinted_first(shards: Sequence[Shard], key: str) -> Sequence[Shard]:
    """The same shards, those that their folder's table names for this key coming first."""
    if len(shards) <= FEW_SHARDS:
        return shards
    hinted: set[tuple[str, str]] = set()
    for folder in {urls.parent(shard.label) for shard in shards}:
        for place in [cached_index_folder(folder)] + [urls.join(folder, HIDDEN)] * urls.is_local(folder):
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError, struct.error):
                hinted.update((folder, name) for name in _look_up(Path(place, KEYS), key))
    return sorted(shards, key=lambda shard: (urls.parent(shard.label), shard.name) not in hinted) if hinted else shards


def _look_up(path: Path, key: str) -> list[str]:
    import numpy as np

    data = np.memmap(path, np.uint8, "r")
    magic, length = _HEADER.unpack_from(data.data)
    if magic != _MAGIC:
        return []
    start, wanted = _HEADER.size + length, index.key_hash(key) & ~_SHARD_MASK
    names, numbers = json.loads(data[_HEADER.size : start].tobytes()), data[start:].view("<u8")
    first = numbers.searchsorted(np.uint64(wanted))
    stop = numbers.searchsorted(np.uint64(wanted | _SHARD_MASK), "right")
    return [names[number & _SHARD_MASK] for number in numbers[first:stop].tolist()]
