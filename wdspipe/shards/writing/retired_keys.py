"""What a copy inherits of a set's past, so that `--append` treats it as that set.

That is the settings that made its samples, and the keys that it has had and no longer has. A job that copies a
selection leaves their hashes in OUT, with those that the selected set had retired before.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdspipe.shards.manifest import HIDDEN, job_records, read_hidden
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Shard
from wdspipe.shards.tar.index import BadIndex, key_hash
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.writing.jobs import Job
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

_MAGIC = b"WDSPRET\x01"


def retire_keys(job: Job, source: Sequence[Shard]) -> None:
    """Store those of a job that copies these shards, if there are any."""
    inherited = []
    for folder, storage in _sets_of(source).items():
        home, records = job_records(folder, storage)
        inherited.append(retired_keys(partial(read_hidden, home, storage), range(len(records))))
    hashes = _joined([*inherited, *(_left_out(shard) for shard in source if isinstance(shard, SelectedShard))])
    if len(hashes):
        job.folder.write(_file_name(job.number), _MAGIC + hashes.astype("<u8").tobytes())


def settings_behind(source: Sequence[Shard]) -> list[dict[str, Any]]:
    """Those of the jobs that wrote these shards' sets, each after those that it had inherited."""
    found: list[dict[str, Any]] = []
    for record in (record for place in _sets_of(source).items() for record in job_records(*place)[1]):
        with suppress(KeyError, TypeError):
            found += record["finished"].get("inherited", {}), record["settings"]
    return found


def retired_keys(read: Callable[[str], bytes | None], jobs: Iterable[int]) -> NDArray[np.uint64]:
    """The sorted hashes that these jobs have left in a folder."""
    return _joined([np.frombuffer((read(_file_name(job)) or b"")[len(_MAGIC) :], "<u8") for job in jobs])


def _file_name(job: int) -> str:
    return f"{HIDDEN}/retired-keys-{job}"


def _sets_of(source: Sequence[Shard]) -> dict[str, Storage]:
    return {urls.parent(shard.url): shard.storage for shard in source if shard.whole.checksum}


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
