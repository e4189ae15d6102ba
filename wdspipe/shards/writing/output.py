"""An output folder while one job holds it: its lock, what it holds already, and how finished files get into it."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from wdspipe.errors import UsageError
from wdspipe.shards.finding.key_table import write_key_table
from wdspipe.shards.manifest import (
    CONVERSION,
    HIDDEN,
    MANIFEST,
    REPLACING,
    SHARD_NAME,
    SIDES,
    SPLIT_MANIFEST,
    Entry,
    Manifest,
    NotAManifest,
)
from wdspipe.shards.tar import index
from wdspipe.shards.tar.writer import TarWriter
from wdspipe.shards.writing.card import CARD, dataset_card, json_type
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import write_atomically
from wdspipe.storage.upload import COMMIT_BYTES, COMMIT_FILES, Destination
from wdspipe.storage.user_cache import digest, user_cache_folder

_LOCK = "lock"
_LOCK_SECONDS = 0.5
"""Long enough for a killed job to end, with any workers that share its lock."""
_REPLACES = "replaces"
"""A file in the work folder, for as long as the old shards have yet to be removed."""
_LITTER = (HIDDEN, ".DS_Store", "lost+found", ".gitattributes")

Listing: TypeAlias = dict[str, list[Entry]]
"""Shards by side."""


@contextmanager
def claim(destination: Destination, work_dir: str | os.PathLike[str] | None = None) -> Iterator["OutputFolder"]:
    """Hold OUT against other jobs. Scratch files lie inside a local OUT, and for a remote one in `work_dir`."""
    from filelock import FileLock, Timeout  # It is slow to import, and readers need none.

    label = destination.label
    if destination.is_local:
        if os.path.exists(destination.url) and not os.path.isdir(destination.url):
            raise UsageError(f"{label} is a file, not a folder")
        home = Path(destination.url, HIDDEN)
    else:
        home = Path(work_dir or user_cache_folder() / "conversions").expanduser().absolute() / digest(label)
    made = [folder for folder in (home, *home.parents) if not folder.exists()]
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / _LOCK, thread_local=False)
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout:
        # Where the file system has no locks, the file itself is the lock, and a killed job may leave it.
        remedy = f"wait for it, or choose another OUT; if none is running, remove {lock.lock_file}"
        raise UsageError(f"another conversion is writing to {label}: {remedy}") from None
    try:
        yield OutputFolder(destination, home / "work-writer")
    finally:
        (home / _LOCK).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):  # Those that are still empty.
            for folder in made:
                folder.rmdir()


@dataclass
class OutputFolder:
    """OUT, while one job holds it. Names are relative to it. Workers get copies, with which they write shards.

    A file is made in the work folder and moved into OUT when whole. It waits in the work folder's outbox while OUT
    holds a set that a failure must not harm, and for a store that takes files in commits.

    Attributes:
        protects: OUT holds a set that this job replaces or extends, and nothing has been sent yet.
        is_split: this job writes the sides of a split, which are therefore cleared too.
        keeps_unsent: every file goes by the outbox, where it stays if its upload fails.
    """

    destination: Destination
    work: Path
    protects: bool = False
    is_split: bool = False
    keeps_unsent: bool = False
    _unsent_bytes: int = 0

    @property
    def label(self) -> str:
        return self.destination.label

    @property
    def outbox(self) -> Path:
        return self.work / "outbox"

    @property
    def replaces(self) -> bool:
        return (self.work / _REPLACES).exists()

    def check_empty(self, remedy: str) -> None:
        if held := [name for name in self.destination.names() if name not in _LITTER]:
            raise UsageError(f"{self.label} is not empty (it holds {held[0]}): {remedy}")

    def check_apart(self, sources: Iterable[str]) -> None:
        """Refuse a source file that `clear` would remove."""
        inside = _real(self.destination.url)
        folders = {inside, *(f"{inside}/{side}" for side in SIDES)}
        if any(urls.parent(_real(url)) in folders or _real(urls.parent(url)) in folders for url in sources):
            raise UsageError(f"{self.label} holds the source: choose another OUT")

    def start(self, *, append: bool = False) -> None:
        """Begin afresh. Unless the job appends, the old shards go when the first new files are sent."""
        self.remove_work()
        self.work.mkdir(parents=True)
        if not append:
            (self.work / _REPLACES).touch()
        self.protects = append or bool(shard_names(self.destination))
        if not self.protects:
            self.send()

    def resume(self, *, append: bool = False) -> None:
        """Go on with what the work folder holds."""
        self.work.mkdir(parents=True, exist_ok=True)
        for path in [*self.work.glob("*.unfinished"), *self.work.glob(".*.part")]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        self.protects = append or self.replaces

    def remove_work(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def read(self, name: str) -> bytes | None:
        """A file of this job or of the set that it extends, whether it has been sent or not."""
        with suppress(FileNotFoundError):
            return (self.outbox / name).read_bytes()
        return None if self.replaces else self.destination.read(name)

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return (self.outbox / name).stat().st_size
        return None if self.replaces else self.destination.size(name)

    def scratch_file(self) -> Path:
        return self.work / f"{uuid.uuid4().hex}.unfinished"

    def write(self, name: str, data: bytes) -> None:
        self.put(self._file_of(data), name)

    def _file_of(self, data: bytes) -> Path:
        write_atomically(file := self.scratch_file(), data)
        return file

    def put(self, file: Path, name: str) -> None:
        """Move a whole file from the work folder into OUT, or into the outbox."""
        (Destination(str(self.outbox), Storage()) if self.holds_back else self.destination).move_in({name: file})

    @property
    def holds_back(self) -> bool:
        """Whether finished files go to the outbox."""
        return self.protects or self.keeps_unsent or self.destination.has_commits

    def waiting(self) -> dict[str, Path]:
        """The outbox's files by their names in OUT, in the order for sending."""
        files = {str(path.relative_to(self.outbox)): path for path in self.outbox.rglob("*") if path.is_file()}
        return {name: files[name] for name in sorted(files, key=_sending_order)}

    def send(self) -> None:
        """Empty the outbox into OUT, after removing the set that this job replaces."""
        if self.replaces:
            self.clear()
            (self.work / _REPLACES).unlink()
        self.destination.move_in(self.waiting())
        self.protects = False
        self._unsent_bytes = 0

    def send_if_due(self, finished: Entry, check_source: Callable[[], object] = lambda: None) -> None:
        """Call after each shard. A protected set is touched early only if the outbox has taken half the free room.

        `check_source` is called before that, and raises unless the rest of the source is usable.
        """
        self._unsent_bytes += finished.size or 0
        if self.protects:
            if self._unsent_bytes > shutil.disk_usage(self.work).free:
                check_source()
                self.send()
        elif (
            not self.destination.has_commits
            or self._unsent_bytes >= COMMIT_BYTES
            or len(self.waiting()) >= COMMIT_FILES
        ):
            self.send()

    def put_shard(self, shard: TarWriter, name: str) -> Entry:
        """Finish a shard and give it its name. Its entry and index come first, so one that has its name has them."""
        entry, index_data = shard.finish(name.rpartition("/")[2])
        self.save_entry(name, entry)
        self.write(index_name(name), index_data)
        self.put(shard.path, name)
        return entry

    def put_samples(self, name: str, samples: Iterable[tuple[str, Mapping[str, bytes]]]) -> Entry | None:
        """A shard of these keys and members, unless there are none. Two workers may write the same one at once."""
        shard = TarWriter(self.scratch_file())
        try:
            for key, members in samples:
                shard.add(key, members)
            return self.put_shard(shard, name) if shard.count else None
        finally:
            shard.discard()

    def save_entry(self, name: str, entry: Entry) -> None:
        write_atomically(self._entry_path(name), json.dumps(entry.to_json() | {"json_type": entry.json_type}).encode())

    def finished_shard(self, name: str) -> Entry | None:
        """The entry of a shard that this job, or an earlier try of it, has written."""
        try:
            entry = Entry.from_json(json.loads(self._entry_path(name).read_bytes()))
        except FileNotFoundError:
            return None
        return entry if self.size(name) == entry.size else None

    def _entry_path(self, name: str) -> Path:
        return self.work / f"{name.replace('/', '-')}.entry"

    def manifest(self, side: str = "") -> Manifest | None:
        text = self.read(in_side(side, MANIFEST)) or b""
        try:
            manifest = Manifest.from_bytes(b"" if text == REPLACING else text, self.label)
        except NotAManifest:
            return None
        return manifest if manifest.ours else None

    def listing(self) -> Listing:
        manifests = {side: self.manifest(side) for side in (SIDES if self.is_split else [""])}
        return {side: list(manifest.entries) for side, manifest in manifests.items() if manifest}

    def unlisted_shards(self) -> list[str]:
        listed = {in_side(side, entry.name) for side, entries in self.listing().items() for entry in entries}
        return [name for name in shard_names(self.destination) if name not in listed and ("/" in name) == self.is_split]

    def write_manifests(self, listing: Listing, settings: Mapping[str, Any]) -> None:
        if not self.holds_back:
            self.send()  # What workers put there before they learned that the old set had gone.
        if self.is_split:
            patterns = {side: f"{side}/shard-*.tar" for side in SIDES if side in listing}
            self.write(CARD, dataset_card(patterns, [entry for side in patterns for entry in listing[side]]))
        for side, entries in listing.items():
            self.write(in_side(side, CARD), dataset_card({"train": "shard-*.tar"}, entries))
            self.write(in_side(side, MANIFEST), Manifest(entries, settings, json_type=json_type(entries)).to_bytes())

    def close(self) -> None:
        """Send what waits, and remove the scratch files of this job and of any that were given up."""
        self.send()
        self.remove_notices()
        for side in ("", *SIDES) if self.destination.is_local else ():
            if Path(self.destination.url, side, MANIFEST).exists():
                write_key_table(str(Path(self.destination.url, side)), Storage())
        for folder in self.work.parent.glob("work*"):
            shutil.rmtree(folder, ignore_errors=True)

    def clear(self, *, keep: str = "") -> None:
        """Remove OUT's shards and the files that describe them, but for the name `keep` in its hidden folder.

        Where a set is protected, a notice first takes each manifest's place, so that readers refuse the set.
        """
        out, spared = self.destination, (_LOCK, self.work.name, keep)
        sides = SIDES if self.is_split or self._holds_split() else ()
        notices = {in_side(side, MANIFEST): self._file_of(REPLACING) for side in ("", *sides) if self.protects}
        doomed = []
        for side in (*sides, ""):
            held = out.names(side)
            ours = [name for name in (SPLIT_MANIFEST, MANIFEST, CARD) if name in held]
            doomed += [in_side(side, name) for name in (*ours, *filter(SHARD_NAME.fullmatch, held))]
            hidden = out.names(in_side(side, HIDDEN)) if HIDDEN in held else []
            doomed += [in_side(side, f"{HIDDEN}/{name}") for name in hidden if name not in spared]
        out.move_in(notices | {name: None for name in doomed if name not in notices})
        self._remove_empty(sides)

    def remove_notices(self) -> None:
        """Remove those that `clear` left in folders which the new set does not use."""
        noticed = filter(self._has_notice, (*SIDES, ""))
        unused = [side for side in noticed if not any(map(SHARD_NAME.fullmatch, self.destination.names(side)))]
        self.destination.move_in({in_side(side, MANIFEST): None for side in unused})
        self._remove_empty(filter(None, unused))

    def _holds_split(self) -> bool:
        """Whether it is a finished split, an unfinished one, or one whose removal was interrupted."""
        return (
            SPLIT_MANIFEST in self.destination.names()
            or b'"eval_mod"' in (self.destination.read(CONVERSION) or b"")
            or all(map(self._has_notice, ("", *SIDES)))
        )

    def _has_notice(self, side: str) -> bool:
        return self.destination.read(in_side(side, MANIFEST)) == REPLACING

    def _remove_empty(self, sides: Iterable[str]) -> None:
        for side in sides if self.destination.is_local else ():
            for folder in (Path(self.destination.url, side, HIDDEN), Path(self.destination.url, side)):
                with suppress(OSError):
                    folder.rmdir()


def in_side(side: str, name: str) -> str:
    """A file's name in OUT. The side of a set without a split is ""."""
    return f"{side}/{name}" if side else name


def index_name(shard: str) -> str:
    side, _, name = shard.rpartition("/")
    return in_side(side, f"{HIDDEN}/{name}{index.SUFFIX}")


def shard_names(out: Destination) -> list[str]:
    """The shards that lie in OUT, whether listed or not."""
    top = out.names()
    sides = [side for side in SIDES if side in top]
    inner = [f"{side}/{name}" for side in sides for name in filter(SHARD_NAME.fullmatch, out.names(side))]
    return [*filter(SHARD_NAME.fullmatch, top), *inner]


def _real(url: str) -> str:
    return os.path.realpath(url) if urls.is_local(url) else url.rstrip("/")


def _sending_order(name: str) -> tuple[int, str]:
    """The job's record, indexes, shards, other files, and last the manifests, which end the job."""
    if name.endswith(MANIFEST) and name != SPLIT_MANIFEST:
        return 4, name
    if name.endswith(".json") and "conversion" in name:
        return 0, name
    return 1 if name.endswith(index.SUFFIX) else 2 if name.endswith(".tar") else 3, name
