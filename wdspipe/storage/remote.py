"""Reading remote files for one set of shards: which client serves a location, and which versions were seen."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from wdspipe.errors import DeniedError, NotFoundError
from wdspipe.storage import urls
from wdspipe.storage.heads import HEAD_BYTES, SHARD_FILE
from wdspipe.storage.retry import retry
from wdspipe.storage.streams import Pin, RemoteFile, ResumingStream, Version

if TYPE_CHECKING:
    from wdspipe.storage.stores import StoredFile

T = TypeVar("T")

logger = logging.getLogger("wdspipe")

MOST_REQUESTS = 64
"""Range requests that a process has under way at once, over all its sources."""
_PROBE_SECONDS = 10.0


def _reset_slots() -> None:
    global _slots
    _slots = threading.Semaphore(MOST_REQUESTS)


_slots = threading.Semaphore(MOST_REQUESTS)
os.register_at_fork(after_in_child=_reset_slots)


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
        self._replaced: set[str] = set()
        self._signed: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A shard goes to another process without what was learned about every other."""
        return {**vars(self), "_versions": {}, "_replaced": set(), "_signed": {}}

    def trust(self, locations: Iterable[str]) -> None:
        self.origins = frozenset({*(self.origins or ()), *map(urls.origin, filter(urls.is_http, locations))})

    def stream(
        self, url: str, start: int = 0, stop: int | None = None, *, pin: Pin | None = None, versioned: bool = True
    ) -> ResumingStream:
        file = self._file(url, self._timeout, versioned=versioned)
        persist, on_version = partial(self._persist, url), partial(self._note_version, url)
        return ResumingStream(url, file, persist, start, stop, pin=pin, on_version=on_version)

    def read(self, url: str, offset: int, size: int, pin: Pin | None) -> bytes:
        """Without a `pin` the bytes may be of any one version."""
        with _slots:
            return self.stream(url, offset, offset + size, pin=pin, versioned=pin is not None).read_and_close()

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

    def is_folder(self, url: str) -> bool:
        return self._persist(url, self._stored(url, self._timeout).is_folder)

    def glob(self, pattern: str) -> dict[str, int]:
        """The files that match, with their sizes. Shards among them count as seen."""
        sizes = self._persist(pattern, self._stored(pattern, self._timeout).glob)
        for url in filter(SHARD_FILE.search, sizes):
            self._versions.setdefault(url, (Version(sizes[url]), -math.inf))
        return sizes

    def _persist(self, url: str, action: Callable[[], T]) -> T:
        return retry(action, url, self._retries, has_served=self.has_served)

    def _ask(self, url: str, timeout: float) -> Version:
        """One attempt. Not HEAD: a signed URL is valid for one method only, and an error page shows in its body."""
        stream = ResumingStream(url, self._file(url, timeout), lambda attempt: attempt(), 0, HEAD_BYTES)
        stream.read_and_close()
        self._note_version(url, stream.pin.version)
        return stream.pin.version

    def _note_version(self, url: str, version: Version) -> None:
        self.has_served = True
        if version == Version():  # It tells only that the file is there.
            self._versions.setdefault(url, (version, -math.inf))
            return
        if url in self._versions and self._versions[url][0].differs(version) and url not in self._replaced:
            self._replaced.add(url)
            logger.warning("%s has been replaced since it was first read", urls.redact(url))
        self._versions[url] = version, time.monotonic()

    def _file(self, url: str, timeout: float, *, versioned: bool = True) -> RemoteFile:
        # Imported here because the clients take longer to load than a local command takes to run.
        if urls.is_pipe(url):
            from wdspipe.storage.pipes import PipeFile

            return PipeFile(url, timeout)
        if urls.is_http(url):
            from wdspipe.storage.http.file import HttpFile

            origins = frozenset([urls.origin(url)]) if self.origins is None else self.origins
            return HttpFile(url, timeout, self._options, origins)
        if urls.scheme(url) == "hf":
            from wdspipe.storage.http.hub import HubFile

            return HubFile(url, timeout, self._options, self._signed)
        return self._stored(url, timeout, versioned=versioned)

    def _stored(self, url: str, timeout: float, *, versioned: bool = True) -> "StoredFile":
        from wdspipe.storage.stores import StoredFile

        return StoredFile(url, timeout, self._options, versioned=versioned)
