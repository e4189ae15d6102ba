"""`Storage`: one way to read any location."""

import copy
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from wdspipe.errors import NotFoundError, OutageError, UsageError, check_count
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted, local_error
from wdspipe.storage.remote import Remote
from wdspipe.storage.spans import SPARE_SHARE, ByteSpan, ReadRange, read_spans
from wdspipe.storage.streams import ChangedError, Pin, Version, stream_of

if TYPE_CHECKING:
    from wdspipe.storage.cache import Cache, Copy

_LOCAL_BUFFER_BYTES = 1 << 17
_FRESH_SECONDS = 60
"""How long positional reads rely on a cached copy before they ask whether the file has been replaced."""


@dataclass(frozen=True, kw_only=True)
class Storage:
    """How shards are fetched.

    Args:
        timeout: seconds to wait for an answer, or for the next bytes.
        retries: further tries after a failure, with waits that double from 0.2 s. Progress resets the count. With
            None, tries go on for ten minutes.
        skip_missing: skip and count a shard that does not exist or is refused. Otherwise it is waited for.
        cache_dir: a local folder for remote shards. Processes may share it.
        cache_bytes: the most that the cache holds.
        run_samples: how many neighbouring samples a shuffled read of indexed shards takes together. By default
            1 from local files and 16 from remote ones. More means fewer seeks, and a coarser shuffle.
        options: for the fsspec file system (`endpoint_url`, `token`, ...), or for HTTP the keywords of
            `requests.get` (`headers`, `auth`, ...), which go only to servers that the caller names.
    """

    timeout: float = 120.0
    retries: int | None = None
    skip_missing: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 100 * 10**9
    run_samples: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        check_count("retries", 0 if self.retries is None else self.retries, least=0)
        check_count("cache_bytes", self.cache_bytes)
        check_count("run_samples", 1 if self.run_samples is None else self.run_samples)
        if self.cache_dir is not None and os.path.isfile(self.cache_dir):
            raise UsageError(f"cache_dir must be a folder, and {self.cache_dir} is a file")
        if not self.timeout > 0:
            raise UsageError(f"timeout must be above 0 seconds, not {self.timeout!r}")

    @cached_property
    def remote(self) -> Remote:
        return Remote(self.timeout, self.retries, self.options)

    def for_set(self, locations: Sequence[str]) -> "Storage":
        """The same settings for one set of shards, which the caller named by these locations."""
        storage = copy.copy(self)
        vars(storage).pop("remote", None)
        storage.remote.trust(locations if self.remote.origins is None else self.remote.origins)
        return storage

    def caching_in(self, folder: str, cache_bytes: int) -> "Storage":
        """The same set's storage with another cache."""
        storage = copy.copy(self)
        vars(storage).update(cache_dir=folder, cache_bytes=cache_bytes, remote=self.remote)
        return storage

    def open(self, url: str) -> BinaryIO:
        """A buffered stream from the first byte. It is seekable only when the bytes are on this machine."""
        if urls.is_local(url):
            with _local_errors(url):
                return open(url, "rb", buffering=_LOCAL_BUFFER_BYTES)
        if cached := self._copy(url, pin := Pin(), evict=True, age=0):
            return cached.follow(lambda start: self.remote.pieces(url, start, pin=pin), self.timeout)
        return stream_of(self.remote.pieces(url))

    def read(self, url: str, *, optional: bool = False) -> bytes:
        """A whole small file, never from the cache.

        Some servers fail in their own way for any name that they lack. So with `skip_missing`, an `optional` file
        that is still failing after the wait is taken to be absent.
        """
        if urls.is_local(url):
            with self.open(url) as file, _local_errors(url):
                return file.read()
        try:
            with suppress(ChangedError):  # Nothing of it has been used, so the new version will do.
                return b"".join(self.remote.pieces(url))
            return b"".join(self.remote.pieces(url))
        except OutageError as error:
            if optional and self.skip_missing:
                raise NotFoundError(str(error)) from None
            raise

    @contextmanager
    def ranges(self, url: str, *, cache: bool = True, checked: bool = False) -> Iterator[ReadRange]:
        """Positional reads of one version of the file, which are safe across threads and forks.

        With `cache` the file is downloaded in the background if there is free room, so that suits readers who will
        go through it in order. One whose bytes are `checked` by checksums needs no one version, and no cache.
        """
        if urls.is_local(url):
            with _local_errors(url):
                descriptor = os.open(url, os.O_RDONLY)
            try:
                yield partial(_read_at, descriptor, url)
            finally:
                os.close(descriptor)
            return
        pin = None if checked else Pin()
        cached = self._copy(url, pin, evict=False, age=_FRESH_SECONDS) if cache and pin else None

        def read(offset: int, size: int) -> bytes:
            if cached and cached.will_have(offset, size):
                with suppress(OSError):
                    return os.pread(cached.file.fileno(), size, offset)
            return self.remote.read(url, offset, size, pin)

        with closing(cached) if cached else nullcontext():
            yield read

    def reads_at_offsets(self, url: str) -> bool:
        """Whether the middle of a file can be had without all that lies before it. A server is tried once."""
        if urls.is_pipe(url) or urls.is_local(url):
            return os.path.isfile(url)
        middle = min((self.size(url) or 0) // 2, 1 << 14)
        return middle > 0 and self.remote.takes_ranges(url, middle)

    def gather(
        self,
        url: str,
        spans: Mapping[int, ByteSpan],
        size: int,
        *,
        checksums: Mapping[int, int] | None = None,
        count: int = 0,
        spare_bytes: int = 0,
    ) -> list[bytes]:
        """Some rising spans of a file of this size, for a shuffled read. The cache keeps just what is fetched.

        Args:
            checksums: of the spans, by their numbers. The cache gives, and gets, only those that match.
            count: without checksums, how many spans the file has. The cache then holds them against its version.
            spare_bytes: what may be fetched between them to spare requests, beyond a small share of their own.
        """
        if urls.is_local(url):
            with self.ranges(url) as read:
                return [read(offset, length) for offset, length in spans.values()]

        def fetch(read: ReadRange, spans: Mapping[int, ByteSpan]) -> list[bytes]:
            return read_spans(read, spans, spare_bytes + sum(length for _, length in spans.values()) // SPARE_SHARE)

        cache = self._cache(url)
        pin = Pin(self.remote.version(url, age=_FRESH_SECONDS)) if cache and checksums is None else None
        if cache is None or (pin and cache.has_copy(url, pin.version)):
            with self.ranges(url, checked=checksums is not None) as read:
                return fetch(read, spans)
        from_store = partial(fetch, partial(self.remote.read, url, pin=pin))
        if pin:
            return cache.sealed(url, size, spans, from_store, count, pin.version)
        return cache.checked(url, size, spans, from_store, checksums or {})

    def forget(self, url: str) -> None:
        """Drop the cached copy of a file in which damage was found."""
        if cache := self._cache(url):
            cache.forget(url)

    def size(self, url: str) -> int | None:
        """Bytes in the file, or None where only reading it would tell."""
        return self.stat(url).size

    def stat(self, url: str) -> Version:
        if not urls.is_local(url):
            return self.remote.version(url)
        with _local_errors(url):
            status = os.stat(url)
        # Programs set a file's mtime to what they like, and only the system sets its ctime.
        return Version(status.st_size, None, f"{status.st_mtime_ns}/{status.st_ctime_ns}")

    def start_of(self, url: str, size: int) -> tuple[bytes, Version] | None:
        """A file's first bytes, with its version.

        None where a look would use them up, as for a command, and while the store is down and the cache can stand in.
        """
        if urls.is_pipe(url) or (urls.is_local(url) and Path(url).is_fifo()):
            return None
        if urls.is_local(url):
            with self.ranges(url) as read:
                version = self.stat(url)
                return read(0, size), version
        cache = self._cache(url)
        if cache and (cached := cache.any_copy(url)):
            with closing(cached):
                try:
                    version = self.remote.version(url, once=True)
                except Interrupted:
                    return None
                if cache.has_copy(url, version):
                    return os.pread(cached.file.fileno(), size, 0), version
        return self.remote.read(url, 0, size, pin := Pin()), pin.version

    def is_folder(self, url: str) -> bool:
        """HTTP has no folders, so there a name without a suffix, or with a closing slash, counts as one."""
        if urls.is_local(url):
            return os.path.isdir(url)
        if urls.is_pipe(url):
            return False
        if urls.is_http(url):
            return urls.redact(url).endswith("/") or "." not in urls.base_name(url)
        return self.remote.in_store(url, lambda folder: folder.is_folder())

    def glob(self, pattern: str) -> list[str]:
        """The files that match, sorted. `**` crosses folders."""
        if urls.is_local(pattern):
            return sorted(path for path in glob.iglob(pattern, recursive=True) if not os.path.isdir(path))
        if urls.is_http(pattern):
            raise UsageError(
                f"HTTP cannot list {urls.redact(pattern)}: name the shards with braces, as in "
                "shard-{000000..000099}.tar, or give the URL of a manifest"
            )
        return sorted(self.remote.glob(pattern))

    def files(self, folder: str) -> list[str]:
        """The files directly in a folder, sorted."""
        if not urls.is_local(folder):
            return self.glob(urls.join(folder, "*"))
        with _local_errors(folder), os.scandir(folder) as entries:
            return sorted(entry.path for entry in entries if not entry.name.startswith(".") and not entry.is_dir())

    def _cache(self, url: str) -> "Cache | None":
        if self.cache_dir is None or urls.is_local(url) or urls.is_pipe(url):
            return None
        from wdspipe.storage.cache import cache_in

        return cache_in(Path(self.cache_dir).expanduser(), self.cache_bytes)

    def _copy(self, url: str, pin: Pin, *, evict: bool, age: float) -> "Copy | None":
        """The cache's copy of the store's version, which goes into `pin`. While the store is down, any copy."""
        cache = self._cache(url)
        if cache is None:
            return None
        earlier = cache.any_copy(url)
        try:
            version = pin.version = self.remote.version(url, age=age, once=earlier is not None)
        except Interrupted:
            return earlier
        if earlier:
            earlier.close()
        return cache.copy(url, version, lambda: self.remote.pieces(url, pin=Pin(version)), evict=evict)


def _read_at(descriptor: int, path: str, offset: int, size: int) -> bytes:
    try:
        return os.pread(descriptor, size, offset)
    except OSError as error:
        raise local_error(error, path) from None


@contextmanager
def _local_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise local_error(error, path) from None
