"""What a copy inherits of a set's past, so that `--append` treats it as that set.

That is the settings that made its samples, and the keys that it has had and no longer has. A job that copies a
selection leaves their hashes in OUT, with those that the selected set had retired before.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, takewhile
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wdspipe.errors import DeniedError, NotFoundError
from wdspipe.shards.manifest import HIDDEN, SIDES, record_name
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Shard
from wdspipe.shards.tar.index import BadIndex, key_hash
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.writing.jobs import Job
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

_MAGIC = b"WDSPRET\x01"

Read: TypeAlias = Callable[[str], bytes | None]


def retire_keys(job: Job, source: Sequence[Shard]) -> None:
    """Store those of a job that copies these shards, if there are any."""
    inherited = [retired_keys(read, range(len(_records(read)))) for read in _sets_of(source)]
    hashes = _joined([*inherited, *(_left_out(shard) for shard in source if isinstance(shard, SelectedShard))])
    if len(hashes):
        job.folder.write(_file_name(job.number), _MAGIC + hashes.astype("<u8").tobytes())


def settings_behind(source: Sequence[Shard]) -> list[dict[str, Any]]:
    """Those of the jobs that wrote these shards' sets, each after those that it had inherited."""
    found: list[dict[str, Any]] = []
    for text in (text for read in _sets_of(source) for text in _records(read)):
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(text)
            found += record["finished"].get("inherited", {}), record["settings"]
    return found


def retired_keys(read: Read, jobs: Iterable[int]) -> NDArray[np.uint64]:
    """The sorted hashes that these jobs have left in a folder."""
    return _joined([np.frombuffer((read(_file_name(job)) or b"")[len(_MAGIC) :], "<u8") for job in jobs])


def _file_name(job: int) -> str:
    return f"{HIDDEN}/retired-keys-{job}"


def _sets_of(source: Sequence[Shard]) -> list[Read]:
    folders = {urls.parent(shard.url): shard.storage for shard in source if shard.whole.checksum}
    return [partial(_read, folder, storage) for folder, storage in folders.items()]


def _read(folder: str, storage: Storage, name: str) -> bytes | None:
    """The records of a split lie above its sides."""
    for place in [folder, urls.parent(folder)] if urls.base_name(folder) in SIDES else [folder]:
        with suppress(NotFoundError, DeniedError):
            return storage.read(urls.join(place, name), optional=True)
    return None


def _records(read: Read) -> list[bytes]:
    """One for each job. A set that `Writer` began has none for the first."""
    appended = takewhile(bool, (read(record_name(job)) or b"" for job in count(1)))
    return [read(record_name(0)) or b"", *appended]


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
