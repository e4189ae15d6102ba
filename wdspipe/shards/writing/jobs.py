"""OUT's record of each job: the settings and the source that it began with, so that the same command can finish it.

A copy also inherits a set's past, so that `--append` treats it as that set: the settings that made its samples, and the
hashes of the keys that it has had and no longer has.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdspipe.errors import DataError, UsageError
from wdspipe.shards.manifest import HIDDEN, Entry, job_records, read_hidden, record_name, shard_number
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Shard
from wdspipe.shards.tar.index import BadIndex, key_hash
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.writing.output import Listing, OutputFolder, in_side, index_name, shard_names
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.user_cache import digest

VERSION = 3
"""Of a record. Jobs of earlier versions stored samples in other forms, so they can be appended to but not repeated."""

_REMEDY = "choose another OUT, or pass --overwrite to replace its shards and manifest"

_RETIRED_MAGIC = b"WDSPRET\x01"


class SourceChanged(UsageError):
    """The source no longer gives the samples that a job began with. The argument says where."""

    def __str__(self) -> str:
        return (
            f"the source has changed since this conversion began ({self.args[0]}): "
            "pass --overwrite to start again, or choose another OUT"
        )


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


@dataclass
class Job:
    """One command's work on OUT, over as many tries as it takes.

    Attributes:
        source: the source's fingerprint.
        number: 0 for the job that made the set, then 1, 2, ... for those that appended to it.
        start: on each side, the number of its first shard. Its shards end where the next job's start.
        finished: what the command kept of its result. None until then.
    """

    folder: OutputFolder
    settings: dict[str, Any]
    source: str
    number: int = 0
    start: dict[str, int] = field(default_factory=dict)
    version: int = VERSION
    finished: dict[str, Any] | None = None

    @classmethod
    def begin(
        cls, folder: OutputFolder, settings: dict[str, Any], source: str, *, overwrite: bool, remedy: str = _REMEDY
    ) -> "Job":
        """Go on with the job that OUT holds, or start one, or refuse. `remedy` is for an OUT with other files."""
        job = cls(folder, settings, source)
        if not overwrite:
            if earlier := job.unsent() or cls.recorded(folder, 0):
                earlier.check_version("pass --overwrite to convert the source again")
                if job.is_same(earlier):
                    return earlier.resume()
                earlier.check_here()
                if shard_names(folder.destination):
                    raise job._refusal(earlier)
            else:
                folder.check_empty(remedy)
        return job.start_afresh()

    @classmethod
    def recorded(cls, folder: OutputFolder, number: int) -> "Job | None":
        return cls._parse(folder, number, folder.destination.read(record_name(number)))

    def unsent(self) -> "Job | None":
        """An earlier try of this very job whose record still waits in the outbox."""
        self._enter()
        path = self.folder.outbox / record_name(self.number)
        return self._parse(self.folder, self.number, path.read_bytes()) if path.exists() else None

    def is_same(self, other: "Job") -> bool:
        return (self.settings, self.source) == (other.settings, other.source)

    def start_afresh(self) -> "Job":
        self._enter()
        self.folder.start(append=self.number > 0)
        self._save()
        if not self.folder.protects:
            self.folder.send()
        return self

    def resume(self) -> "Job":
        self.check_here()
        self.folder.resume(append=self.number > 0)
        return self

    def check_version(self, remedy: str) -> None:
        """Refuse to repeat a job whose shards this version would not make again, and so cannot check or complete."""
        if self.version < VERSION:
            advice = "finish it with that version" if self.finished is None else "use it as it is"
            raise UsageError(
                f"{self.folder.label} holds a conversion by an earlier wdspipe, which this one can read but not "
                f"repeat: {advice}, or {remedy}"
            )

    def check_here(self) -> None:
        """Refuse an unfinished job into a store whose work folder is not here: it can go on only there."""
        self._enter()
        if not (self.folder.destination.is_local or self.finished is not None or self.folder.work.exists()):
            raise UsageError(
                f"a conversion into {self.folder.label} was begun with another --work-dir or on another machine, and "
                "may still be running: finish it there, or pass --overwrite"
            )

    @property
    def rejected_file(self) -> str:
        return f"{HIDDEN}/rejected{f'-{self.number}' if self.number else ''}.jsonl"

    def earlier_shards(self) -> Listing:
        """The listed shards of the jobs before this one."""
        listing = self.folder.listing() if self.number else {}
        return {
            side: [e for e in held if shard_number(e.name) < self.start.get(side, 0)] for side, held in listing.items()
        }

    def own_shards(self) -> dict[str, Entry]:
        """This job's listed shards, by their names in OUT."""
        following = None if self.folder.replaces else self.recorded(self.folder, self.number + 1)
        return {
            in_side(side, entry.name): entry
            for side, entries in self.folder.listing().items()
            for entry in entries
            if shard_number(entry.name) >= self.start.get(side, 0)
            and (not following or shard_number(entry.name) < following.start.get(side, 0))
        }

    def restore_entries(self) -> None:
        """Note this job's listed shards as finished, so that only the missing ones are written anew."""
        for name, entry in self.own_shards().items():
            self.folder.save_entry(name, entry)

    def finish(self, written: Listing, finished: dict[str, Any]) -> None:
        """List this job's shards among those of the others, and record its result."""
        listing = self.folder.listing()
        first = self.folder.manifest(next(iter(listing))) if listing else None
        for side, entries in written.items():
            by_name = {entry.name: entry for entry in [*listing.get(side, ()), *entries]}
            listing[side] = [by_name[name] for name in sorted(by_name, key=shard_number)]
        self.folder.write_manifests(listing, first.settings if first else self.settings)
        self.finished = finished
        self._save()
        self.folder.close()

    @contextmanager
    def given_up_if_refused(self) -> Iterator[None]:
        """Undo a refused job that added nothing, but for its rejected rows, so the mended command starts afresh."""
        try:
            yield
        except (UsageError, DataError):
            folder = self.folder
            sent = self.recorded(folder, self.number) if self.number else self
            if sent and sent.finished is not None and folder.waiting():
                raise  # What waits may be all that there is of a whole set.
            if self.number and sent and sent.finished is None:  # It was short of room, and has sent shards early.
                folder.remove_work()
                shards = folder.unlisted_shards()
                folder.destination.move_in(dict.fromkeys([*map(index_name, shards), *shards, record_name(self.number)]))
            elif folder.protects:
                folder.remove_work()
            elif not shard_names(folder.destination):
                folder.clear(keep=self.rejected_file.removeprefix(f"{HIDDEN}/"))
                folder.remove_work()
            raise

    def changed(self, where: str) -> UsageError:
        """The error for a source that no longer gives this job's samples."""
        if self.number:
            remedy = "restore it to finish" if self.recorded(self.folder, self.number) else "run the command again"
            return UsageError(f"the source has changed since this --append began ({where}): {remedy}")
        return SourceChanged(where)

    def _enter(self) -> None:
        """Point the folder at this job's own work folder, so that a job that fails spoils no other's."""
        identity = json.dumps([VERSION, self.number, self.settings, self.source], sort_keys=True)
        self.folder.work = self.folder.work.with_name(f"work-{digest(identity)}")
        self.folder.is_split = "eval_mod" in self.settings

    def _save(self) -> None:
        record = {"version": self.version, "settings": self.settings, "source": self.source, "start": self.start}
        if self.finished is not None:
            record["finished"] = self.finished
        self.folder.write(record_name(self.number), json.dumps(record).encode())

    @classmethod
    def _parse(cls, folder: OutputFolder, number: int, text: bytes | None) -> "Job | None":
        try:
            data = json.loads(text or b"")
            job = cls(folder, data["settings"], data["source"], number, data.get("start", {}), data.get("version", 1))
        except (ValueError, KeyError, TypeError):
            return None
        if job.version not in range(1, VERSION + 1):
            raise UsageError(f"{folder.label} was written by a later wdspipe: upgrade, or pass --overwrite")
        job.finished = data.get("finished")
        return job

    def _refusal(self, earlier: "Job") -> UsageError:
        old, new = earlier.settings, self.settings
        differences = ", ".join(
            f"{flag(name)} was {old.get(name, 'not given')} and is now {new.get(name, 'not given')}"
            for name in old | new
            if old.get(name) != new.get(name)
        )
        if not differences:
            return earlier.changed(f"{self.folder.label} was made from other files")
        return UsageError(
            f"{self.folder.label} holds a conversion with other settings ({differences}): pass --overwrite to "
            "start again, or choose another OUT"
        )


def retire_keys(job: Job, source: Sequence[Shard]) -> None:
    """Store the keys that selections have left out of these shards, now or before, if there are any."""
    inherited = []
    for folder, storage in _sets_of(source).items():
        home, records = job_records(folder, storage)
        inherited.append(retired_keys(partial(read_hidden, home, storage), range(len(records))))
    hashes = _joined([*inherited, *(_left_out(shard) for shard in source if isinstance(shard, SelectedShard))])
    if len(hashes):
        job.folder.write(_retired_file(job.number), _RETIRED_MAGIC + hashes.astype("<u8").tobytes())


def settings_behind(source: Sequence[Shard]) -> list[dict[str, Any]]:
    """Those of the jobs that wrote these shards' sets, each after those that it had inherited."""
    found: list[dict[str, Any]] = []
    for record in (record for place in _sets_of(source).items() for record in job_records(*place)[1]):
        with suppress(KeyError, TypeError):
            found += record["finished"].get("inherited", {}), record["settings"]
    return found


def retired_keys(read: Callable[[str], bytes | None], jobs: Iterable[int]) -> NDArray[np.uint64]:
    """The sorted hashes that these jobs have left in a folder."""
    return _joined([np.frombuffer((read(_retired_file(job)) or b"")[len(_RETIRED_MAGIC) :], "<u8") for job in jobs])


def _retired_file(job: int) -> str:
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
