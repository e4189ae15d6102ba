"""Remote files kept on local disk, within a size, shared by all processes that name the folder."""

import errno
import fcntl
import logging
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeAlias

from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh3_64_intdigest

from wdspipe.errors import StorageError
from wdspipe.storage.spans import ByteSpan
from wdspipe.storage.streams import PIECE_BYTES, Pieces, Version, stream_of
from wdspipe.storage.user_cache import digest
from wdspipe.threads import in_background

logger = logging.getLogger("wdspipe")

Spans: TypeAlias = Mapping[int, ByteSpan]
Fetch: TypeAlias = Callable[[Spans], list[bytes]]

_FILE = re.compile(r"[0-9a-f]{32}\.(?:whole|part|some|\d+-[0-9a-f]{16})")
_FULL_SECONDS = 60
"""How long a cache that had no free room, or could not be written, is left alone."""
_SEAL_BYTES = 8
_MOST_DOWNLOADS = 8
"""Beyond these, a process begins no download that nobody waits for."""
_NEAR_BYTES = 16 << 20
_STALL_SECONDS = 1
"""A positional read waits for a download that is this near to it, for as long as that keeps moving."""
_DOWNLOAD = "wdspipe download"
_caches: "dict[tuple[Path, int], Cache]" = {}


@dataclass
class Copy:
    """A cached file, which may still be growing. `download` is the thread that writes it, if that runs here."""

    file: BinaryIO
    size: int
    download: "Future[None] | None" = None

    @property
    def present(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def follow(self, rest: Callable[[int], Pieces], timeout: float) -> BinaryIO:
        """A stream. Where the download stops short, `rest` goes on in the store from the byte reached.

        `timeout` is the patience with another process's download. Our own has had all the retries, and its error is
        raised.
        """

        def pieces() -> Pieces:
            position = 0
            with closing(self):
                while position < self.size and self._grows_past(position, math.inf if self.download else timeout):
                    piece = os.pread(self.file.fileno(), PIECE_BYTES, position)
                    position += len(piece)
                    yield piece
            if position < self.size:
                if self.download:
                    self.download.result()
                yield from rest(position)

        return self.file if self.present == self.size and self.download is None else stream_of(pieces())

    def will_have(self, offset: int, size: int) -> bool:
        """Whether these bytes are there, after a wait for any that the download is about to bring."""
        stop = min(offset + size, self.size)
        while (present := self.present) < stop:
            if offset > present + _NEAR_BYTES or not self._grows_past(present, _STALL_SECONDS):
                return False
        return True

    def close(self) -> None:
        with self.file:
            if self.download and self.present == self.size:
                wait([self.download], _FULL_SECONDS)  # It only has to take its name, which an exit would prevent.

    def _grows_past(self, position: int, timeout: float) -> bool:
        began = time.monotonic()
        while self.present <= position:
            waited = time.monotonic() - began
            if waited > timeout or (self.download.done() if self.download else not _is_being_written(self.file)):
                break
            time.sleep(min(0.001 + waited / 10, 0.1))
        return self.present > position


def cache_in(folder: Path, capacity: int) -> "Cache":
    """One for all of a process's sets, since it remembers the disk's trouble."""
    return _caches.setdefault((folder, capacity), Cache(folder, capacity))


class Cache:
    """A location has these files, named by its digest:

    - `NAME.part` grows while it is downloaded, and becomes `NAME.whole` once it has the size that the store stated.
    - `NAME.SIZE-STAMP` is empty, and says which version those hold.
    - `NAME.some` has the file's size, and holes where nothing was read. Checksums or seals tell which.

    Locks are the operating system's, so a killed process holds none. Evicting a file does not disturb those who
    have it open. No method raises for trouble with the disk: there is a warning, and nothing is cached.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity
        self._refused_size, self._full_until, self._unwritable_until = 0, 0.0, 0.0
        self._warning = threading.Lock()  # The one thread that gets it warns.

    def any_copy(self, url: str) -> Copy | None:
        """The finished copy, of whichever version."""
        file = _opened(self._path(url, "whole"), "rb")
        return Copy(file, os.fstat(file.fileno()).st_size) if file else None

    def has_copy(self, url: str, version: Version) -> bool:
        """Whether this version is there whole, or on its way. Any other makes room."""
        if copy := self._marked(url, version):
            copy.close()
        else:
            self.forget(url)
        return copy is not None

    def copy(self, url: str, version: Version, download: Callable[[], Pieces], *, evict: bool) -> Copy | None:
        """The copy of this version, which is begun if need be. None if its size is unknown or there is no room."""
        if (size := version.size) is None:
            return None
        if found := self._marked(url, version):
            return found
        downloads = sum(thread.name == _DOWNLOAD for thread in threading.enumerate())
        if time.monotonic() < self._unwritable_until or (not evict and downloads >= _MOST_DOWNLOADS):
            return None
        with self._forgiving(), self._lock():
            if found := self._marked(url, version):
                return found
            for old in sorted(self._folder.glob(f"{digest(url)}.*")):  # Marks begin with digits, and so go first.
                old.unlink(missing_ok=True)
            if self._make_room(size, evict=evict):
                if shutil.disk_usage(self._folder).free < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                growing = self._path(url, "part")
                target = growing.open("wb")
                fcntl.flock(target, fcntl.LOCK_EX)
                self._mark(url, version).touch()
                reader, fill = growing.open("rb"), partial(self._fill, target, growing, size, download)
                return Copy(reader, size, in_background(fill, _DOWNLOAD))
        return None

    def checked(self, url: str, size: int, spans: Spans, fetch: Fetch, checksums: Mapping[int, int]) -> list[bytes]:
        """The bytes of spans that have checksums. A whole copy serves too, and is wrong if it lacks one."""
        whole = _opened(self._path(url, "whole"), "rb")
        if not (file := whole or self._some(url, size)):
            return fetch(spans)
        with file:
            found = {number: _read(file, *span) for number, span in spans.items()}
            lacking = {at: spans[at] for at, data in found.items() if xxh3_64_intdigest(data) != checksums[at]}
            for number, data in zip(lacking, fetch(lacking), strict=True):
                found[number] = data
                if xxh3_64_intdigest(data) == checksums[number]:
                    self.forget(url) if whole else self._write(file, spans[number][0], data)
        return list(found.values())

    def sealed(self, url: str, size: int, spans: Spans, fetch: Fetch, count: int, version: Version) -> list[bytes]:
        """Those of other spans. Each has a seal after the file's last byte, which holds for one version of the file."""
        if not (file := self._some(url, size + count * _SEAL_BYTES)):
            return fetch(spans)
        seed = xxh3_64_intdigest(f"{version.size} {version}".encode(errors="replace"))
        with file:
            seals = {number: _read(file, size + number * _SEAL_BYTES, _SEAL_BYTES) for number in spans}
            found = {number: _read(file, *span) if any(seals[number]) else b"" for number, span in spans.items()}
            lacking = {at: spans[at] for at, data in found.items() if xxh3_64_digest(data, seed) != seals[at]}
            for number, data in zip(lacking, fetch(lacking), strict=True):
                found[number] = data
                if len(data) == spans[number][1]:
                    self._write(file, spans[number][0], data)
                    self._write(file, size + number * _SEAL_BYTES, xxh3_64_digest(data, seed))
        return list(found.values())

    def forget(self, url: str) -> None:
        """Drop a finished copy that has proved wrong."""
        with suppress(OSError):
            self._path(url, "whole").unlink()

    def _some(self, url: str, size: int) -> BinaryIO | None:
        """The file with holes, open for reading and writing.

        It takes only free room: shuffled reads of more than the cache holds would evict each span before its next use.
        """
        path = self._path(url, "some")
        if file := _opened(path, "r+b", size) or _opened(path, "rb", size):
            return file
        if size >= self._refused_size and time.monotonic() < self._full_until:
            return None
        with self._forgiving(), self._lock():
            if file := _opened(path, "r+b", size):
                return file
            path.unlink(missing_ok=True)
            if self._make_room(size, evict=False):
                with path.open("wb") as new:
                    new.truncate(size)
                return path.open("r+b")
        self._refused_size, self._full_until = size, time.monotonic() + _FULL_SECONDS
        return None

    def _write(self, file: BinaryIO, offset: int, data: bytes) -> None:
        if time.monotonic() >= self._unwritable_until:
            with self._forgiving():
                os.pwrite(file.fileno(), data, offset)

    def _path(self, url: str, suffix: str) -> Path:
        return self._folder / f"{digest(url)}.{suffix}"

    def _mark(self, url: str, version: Version) -> Path:
        return self._path(url, f"{version.size}-{xxh3_64_hexdigest(str(version).encode(errors='replace'))}")

    def _marked(self, url: str, version: Version) -> Copy | None:
        """The mark is looked for again after opening, since a new version removes it before anything else."""
        mark, size = self._mark(url, version), version.size or 0
        for suffix, stated in (("part", None), ("whole", size)) if os.path.exists(mark) else ():
            if file := _opened(self._path(url, suffix), "rb", stated):
                if (suffix == "whole" or _is_being_written(file)) and os.path.exists(mark):
                    return Copy(file, size)
                file.close()
        return None

    def _fill(self, target: BinaryIO, growing: Path, size: int, download: Callable[[], Pieces]) -> None:
        is_whole = False
        try:
            with self._forgiving(), closing(download()) as pieces:
                for piece in pieces:
                    target.write(piece)
                    target.flush()
                os.fsync(target.fileno())
                is_whole = target.tell() == size
        finally:
            with self._forgiving(), self._lock(), suppress(FileNotFoundError):
                if os.path.samestat(growing.stat(), os.fstat(target.fileno())):  # Else a newer version has its place.
                    growing.replace(growing.with_suffix(".whole")) if is_whole else growing.unlink()
            with suppress(OSError), target:
                fcntl.flock(target, fcntl.LOCK_UN)  # Closing is not enough if we have forked meanwhile.

    def _make_room(self, size: int, *, evict: bool) -> bool:
        """With `evict`, the files that were used least recently go. Dead downloads and marks of nothing always do."""
        with os.scandir(self._folder) as listing:
            entries = {entry.name: entry for entry in listing if _FILE.fullmatch(entry.name)}
        stated = {name[:32]: int(name[33:].partition("-")[0]) for name in entries if "-" in name}
        excess, spare = size - self._capacity, []
        for name, entry in entries.items():
            with suppress(FileNotFoundError):
                if "-" in name:
                    if f"{name[:32]}.whole" not in entries and f"{name[:32]}.part" not in entries:
                        os.unlink(entry)
                elif name.endswith(".part"):
                    with open(entry, "rb") as file:
                        if _is_being_written(file):
                            excess += stated.get(name[:32], 0)
                        else:
                            os.unlink(entry)
                else:
                    excess += entry.stat().st_size
                    spare += [entry] if evict else []
        if excess > sum(entry.stat().st_size for entry in spare):  # An entry remembers its status.
            return False
        for entry in sorted(spare, key=lambda entry: entry.stat().st_mtime_ns):
            if excess > 0:
                Path(entry).unlink(missing_ok=True)
                excess -= entry.stat().st_size
        return True

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """The kernel queues those who wait. filelock polls, which is slow among the threads of hundreds of sources."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "folder.lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile has the file open too.

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            if self._warning.acquire(blocking=False):
                logger.warning(
                    "the cache %s cannot be written (%s): reading from the store", self._folder, error.strerror
                )
            self._unwritable_until = time.monotonic() + _FULL_SECONDS


def _opened(path: Path, mode: str, size: int | None = None) -> BinaryIO | None:
    """The file, if it is there with this size. It counts as just used."""
    try:
        file: BinaryIO = open(path, mode)  # type: ignore[assignment]  # noqa: SIM115 (the caller closes it)
    except OSError:
        return None
    if size not in (None, os.fstat(file.fileno()).st_size):
        file.close()
        return None
    with suppress(OSError):
        os.utime(file.fileno(), ns=(time.time_ns(),) * 2)
    return file


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    with suppress(OSError):
        return os.pread(file.fileno(), size, offset)
    return b""


def _is_being_written(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    fcntl.flock(file, fcntl.LOCK_UN)
    return False
