"""The keys that a set has had and no longer has, so that `--append` never gives one to another sample.

A job that copies a selection leaves their hashes in OUT, with those that the selected set had retired before.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count

import numpy as np
from numpy.typing import NDArray

from wdspipe.errors import DeniedError, NotFoundError
from wdspipe.shards.manifest import HIDDEN, SIDES, record_name
from wdspipe.shards.selections.shard import SelectedShard
from wdspipe.shards.shard import Shard
from wdspipe.shards.tar.index import BadIndex, key_hash
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.writing.jobs import Job
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

_MAGIC = b"WDSPRET\x01"


def retire_keys(job: Job, source: Sequence[Shard]) -> None:
    """Store those of a job that copies these shards, if there are any."""
    folders = {urls.parent(shard.url): shard.storage for shard in source if shard.whole.checksum}
    inherited = [_of_set(folder, storage) for folder, storage in folders.items()]
    hashes = _joined([*inherited, *(_left_out(shard) for shard in source if isinstance(shard, SelectedShard))])
    if len(hashes):
        job.folder.write(_file_name(job.number), _MAGIC + hashes.astype("<u8").tobytes())


def retired_keys(read: Callable[[str], bytes | None], jobs: Iterable[int]) -> NDArray[np.uint64]:
    """The sorted hashes that these jobs have left in a folder."""
    return _joined([np.frombuffer((read(_file_name(job)) or b"")[len(_MAGIC) :], "<u8") for job in jobs])


def _file_name(job: int) -> str:
    return f"{HIDDEN}/retired-keys-{job}"


def _of_set(folder: str, storage: Storage) -> NDArray[np.uint64]:
    """The records of a split lie above its sides."""
    places = [folder, urls.parent(folder)] if urls.base_name(folder) in SIDES else [folder]

    def read(name: str) -> bytes | None:
        for place in places:
            with suppress(NotFoundError, DeniedError):
                return storage.read(urls.join(place, name), optional=True)
        return None

    return retired_keys(read, range(next(job for job in count(1) if read(record_name(job)) is None)))


def _left_out(shard: SelectedShard) -> NDArray[np.uint64]:
    whole, chosen = shard.whole, set(shard.choice.positions)
    if len(chosen) == shard.choice.stored_count:
        return _joined([])
    if isinstance(whole, TarShard):
        with suppress(BadIndex):
            return np.delete(whole.index.load().key_hashes(), list(chosen))
    others = whole.scan(lambda position: position not in chosen, frozenset())
    return np.fromiter((key_hash(entry["__key__"]) for _, entry in others if isinstance(entry, dict)), np.uint64)


def _joined(hashes: list[NDArray[np.uint64]]) -> NDArray[np.uint64]:
    joined = np.concatenate([np.empty(0, np.uint64), *hashes])
    return np.unique(joined) if len(joined) else joined  # Its first call imports much.
