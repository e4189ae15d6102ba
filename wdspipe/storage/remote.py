"""Reading remote files for one set of shards: from the byte reached, and never joining two versions of a file."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from xxhash import xxh3_64

from wdspipe.errors import DeniedError, NotFoundError, StorageError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted
from wdspipe.storage.retry import resuming, retry
from wdspipe.storage.streams import HEAD_BYTES, SHARD_FILE, ChangedError, Pieces, Pin, Reply, Request, Version

if TYPE_CHECKING:
    from wdspipe.storage.stores import StoredFile

T = TypeVar("T")

_MOST_REQUESTS = 64
_PROBE_SECONDS = 10.0


@cache
def _slots(pid: int) -> threading.Semaphore:
    """For the range requests that a process has under way at once, over all its sources."""
    return threading.Semaphore(_MOST_REQUESTS)


class Remote:
    """The remote side of a `Storage`.

    Attributes:
        origins: the servers that the caller named, which alone get credentials. None stands for whichever is asked.
        has_served: some file of the set has been read.
    """

    def __init__(self, timeout: float, retries: int | None, options: Mapping[str, Any]) -> None:
        self._timeout, self._retries, self._options = timeout, retries, options
        self.origins: frozenset[str] | None = None
        self.has_served = False
        self._versions: dict[str, tuple[Version, float]] = {}
        self._signed: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A shard goes to another process without what was learned about every other."""
        return {**vars(self), "_versions": {}, "_signed": {}}

    def trust(self, locations: Iterable[str]) -> None:
        self.origins = frozenset({*(self.origins or ()), *map(urls.origin, filter(urls.is_http, locations))})

    def pieces(self, url: str, start: int = 0, stop: int | None = None, pin: Pin | None = None) -> Pieces:
        """The bytes from `start` to `stop`, through any trouble. Without a `pin` they may be of any one version."""
        request = self._client(url, self._timeout, versioned=pin is not None)
        download = _Download(self, url, request, start, stop, pin or Pin())
        try:
            yield from resuming(download.attempt, url, self._retries, has_served=self.has_served)
        except StorageError as error:
            error.unread_bytes = max((download.pin.version.size or 0) - download.position, 0)
            raise

    def read(self, url: str, offset: int, size: int, pin: Pin | None) -> bytes:
        with _slots(os.getpid()):
            return b"".join(self.pieces(url, offset, offset + size, pin))

    def takes_ranges(self, url: str, offset: int) -> bool:
        """A server that takes none begins every reply at the first byte."""

        def ask() -> bool:
            with self._client(url, self._timeout)(offset, offset + 1) as reply:
                return reply.start > 0 and any(reply.pieces)

        return self._persist(url, ask)

    def version(self, url: str, *, age: float = 0, once: bool = False) -> Version:
        """What the store says of the file, or said at most `age` seconds ago. `once` may raise `Interrupted`."""
        version, seen = self._versions.get(url, (Version(), 0.0))
        if urls.is_pipe(url) or (version.size is not None and time.monotonic() - seen < age):
            return version
        if once:
            return self._ask(url, min(self._timeout, _PROBE_SECONDS))
        return self._persist(url, partial(self._ask, url, self._timeout))

    def last_seen(self, url: str) -> Version | None:
        """What the latest reply or listing said of the file. No store is asked."""
        return self._versions[url][0] if url in self._versions else None

    def exists(self, url: str) -> bool:
        try:
            self._persist(url, partial(self._ask, url, self._timeout))
        except (NotFoundError, DeniedError):
            return False
        return True

    def in_store(self, url: str, action: Callable[["StoredFile"], T]) -> T:
        """Anything but reading, which only a file system of fsspec's can do."""
        return self._persist(url, partial(action, self._stored(url, self._timeout)))

    def glob(self, pattern: str) -> dict[str, int]:
        """The files that match, with their sizes. Shards among them count as seen."""
        sizes = self.in_store(pattern, lambda folder: folder.glob())
        for url in filter(SHARD_FILE.search, sizes):
            self._versions.setdefault(url, (Version(sizes[url]), -math.inf))
        return sizes

    def _persist(self, url: str, action: Callable[[], T]) -> T:
        return retry(action, url, self._retries, has_served=self.has_served)

    def _ask(self, url: str, timeout: float) -> Version:
        """One attempt. Not HEAD: a signed URL is valid for one method only, and an error page shows in its body."""
        download = _Download(self, url, self._client(url, timeout), 0, HEAD_BYTES, Pin())
        deque(download.attempt(), maxlen=0)
        return download.pin.version

    def note_version(self, url: str, version: Version) -> None:
        self.has_served = True
        if version == Version():  # It tells only that the file is there.
            self._versions.setdefault(url, (version, -math.inf))
        else:
            self._versions[url] = version, time.monotonic()

    def _client(self, url: str, timeout: float, *, versioned: bool = True) -> Request:
        # Imported here because the clients take longer to load than a local command takes to run.
        if urls.is_pipe(url):
            from wdspipe.storage.pipes import run_command

            return lambda start, stop: run_command(url, timeout)
        if urls.is_http(url):
            from wdspipe.storage.http import HttpFile

            origins = frozenset([urls.origin(url)]) if self.origins is None else self.origins
            return HttpFile(url, timeout, self._options, origins).request
        if urls.scheme(url) == "hf":
            from wdspipe.storage.hub import HubFile

            return HubFile(url, timeout, self._options, self._signed).request
        return self._stored(url, timeout, versioned=versioned).request

    def _stored(self, url: str, timeout: float, *, versioned: bool = True) -> "StoredFile":
        from wdspipe.storage.stores import StoredFile

        return StoredFile(url, timeout, self._options, versioned=versioned)


@dataclass
class _Download:
    """How far the reading of a range has come.

    One of a whole file keeps a hash of what it has given. Where that is sent again, by a command or of a file that
    was uploaded anew, it goes on only if the bytes are the same.
    """

    remote: Remote
    url: str
    request: Request
    position: int
    stop: int | None
    pin: Pin

    def __post_init__(self) -> None:
        self._is_whole = self._may_rejoin = self.position == 0 and self.stop is None
        self._given = xxh3_64()

    def attempt(self) -> Pieces:
        """The rest, in as many requests as it takes."""
        while self.stop is None or self.position < self.stop:
            asked = self.position
            stop = self.stop if asked or self.stop is None else max(self.stop, HEAD_BYTES)
            with self.request(asked, stop) as reply:
                self._check_version(reply.version)
                reached = yield from self._new_pieces(reply)
            size, gave_nothing = self.pin.version.size, reached <= asked
            if size is not None and reached >= size:
                return
            if size is None and reached == self.position and (reply.is_last or gave_nothing):
                return
            if gave_nothing:
                raise Interrupted("the reply ended early")

    def _new_pieces(self, reply: Reply) -> Generator[bytes, None, int]:
        """What a reply holds between `position` and `stop`. Returns how far into the file it went."""
        reached, again = reply.start, xxh3_64()
        for piece in reply.pieces:
            first, reached = reached, reached + len(piece)
            behind = self.position - first
            if behind and self._is_whole and reply.start == 0:
                again.update(piece[:behind])
                if reached >= self.position and again.digest() != self._given.digest():
                    raise ChangedError.of(self.url)
            if data := piece[behind : None if self.stop is None else self.stop - first]:
                self.position += len(data)
                if self._is_whole:
                    self._given.update(data)
                yield data
            if self.position == self.stop:
                break
        return reached

    def _check_version(self, version: Version) -> None:
        if self.pin.version.differs(version):
            if not (self._may_rejoin and version.size == self.pin.version.size and self._begins_alike(version)):
                self.remote.note_version(self.url, version)  # The next read is to expect this one.
                raise ChangedError.of(self.url)
            self._may_rejoin, self.pin.version = False, version
        self.pin.version = self.pin.version.completed(version)
        self.remote.note_version(self.url, self.pin.version)

    def _begins_alike(self, version: Version) -> bool:
        again = xxh3_64()
        for piece in self.remote.pieces(self.url, 0, self.position, Pin(version)):
            again.update(piece)
        return again.digest() == self._given.digest()
