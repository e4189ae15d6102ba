"""Object stores and other file systems, through fsspec: S3, GCS, Azure, HDFS and any that is installed."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from wdspipe.errors import DeniedError, NotFoundError, StorageError, UsageError
from wdspipe.storage import hdfs, urls
from wdspipe.storage.failures import Interrupted, check_open_files, shown, translate
from wdspipe.storage.streams import Reply, Version, believed
from wdspipe.threads import in_background

T = TypeVar("T")

REQUEST_BYTES = 4 << 20
_LEAST_REQUEST_BYTES = 4 << 10
_TAGS = ("generation", "ETag", "etag", "blob_id")
_TIMES = ("LastModified", "last_modified", "updated", "mtime", "created")
"""What gcsfs, s3fs, adlfs and others call a file's version and its time."""
_PAST_THE_END = re.compile(r"416|range|satisfiable|bounds|seek", re.IGNORECASE)
"""Stores refuse a range past the end, each in its own words."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hdfs": "hdfs"}

# With older releases of fsspec, a forked worker would wait for ever on its parent's event loop.
os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


class StoredFile:
    """A file or folder in a store. Every call is one attempt, and a read has a deadline, which few stores have.

    Without `versioned`, a range that takes one request is fetched without asking for the file's version.
    """

    def __init__(self, url: str, timeout: float, options: Mapping[str, Any], *, versioned: bool = True) -> None:
        self._url, self._timeout, self._options, self._versioned = url, timeout, options, versioned
        self._request_bytes = REQUEST_BYTES
        self._version: Version | None = None
        self._scheme = scheme = urls.scheme(url)
        if scheme == "hdfs":
            hdfs.set_environment()
        try:
            self._system, self._path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            remedy = f"install wdspipe with the [{_EXTRAS[scheme]}] extra" if scheme in _EXTRAS else error
            raise UsageError(f"{scheme}:// needs another package: {remedy}") from None
        except (ValueError, OSError) as error:
            check_open_files(error, url)
            raise UsageError(f"cannot use {urls.redact(url)}: {shown(str(error), options)}") from None

    def ask(self, action: Callable[[Any, str], T], *, deadline: bool = False) -> T:
        """What `action` makes of the fsspec file system and the path within it, as they are now."""
        # Clients answer from their last listing, however old. The Hub's would also forget its repositories.
        forget = self._system.dircache.clear if self._scheme == "hf" else self._system.invalidate_cache
        forget()
        return self._call(lambda: action(self._system, self._path), deadline=deadline)

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        """At most a few megabytes, and fewer after a failure, so that a line that keeps breaking gets on."""
        end = start + self._request_bytes if stop is None else min(stop, start + self._request_bytes)
        try:
            if hasattr(self._system, "call_s3"):
                reply = self._call(lambda: self._from_s3(start, end))
            else:
                reply = self._from_any(start, end, versioned=self._versioned or end != stop)
        except (NotFoundError, DeniedError):
            raise
        except (Interrupted, StorageError) as error:
            self._shorten(end - start)
            if not _PAST_THE_END.search(str(error)) or start < ((version := self._stat()).size or 0):
                raise
            reply = _arrived(b"", start, version)
        self._request_bytes = min(2 * self._request_bytes, REQUEST_BYTES)
        yield reply

    def is_folder(self) -> bool:
        return bool(self._info()["type"] == "directory")

    def glob(self) -> dict[str, int]:
        """The files that match, with their sizes. Listing a large store takes long, so this has no deadline."""
        found = self.ask(lambda system, path: system.glob(path, detail=True))
        # A path may lack the URL's host, or turn it into a folder, so the URL's own start is put back.
        url, path = self._url.rstrip("/").split("/"), self._path.rstrip("/").split("/")
        while url and path and url[-1] == path[-1]:
            del url[-1], path[-1]
        ours, theirs = ("".join(f"{part}/" for part in parts) for parts in (url, path))
        files = {name: info for name, info in found.items() if info["type"] != "directory"}
        return {ours + name.removeprefix(theirs): int(info.get("size") or 0) for name, info in files.items()}

    def _shorten(self, failed_bytes: int) -> int:
        """The size of the next request."""
        self._request_bytes = max(min(failed_bytes, self._request_bytes) // 8, _LEAST_REQUEST_BYTES)
        return self._request_bytes

    def _from_any(self, start: int, stop: int, *, versioned: bool) -> Reply:
        """fsspec gives no version with the bytes, so it is asked for on both sides of them."""
        if not versioned:
            data = self._call(lambda: self._read_range(start, stop))
            return _arrived(data, start, Version(), is_last=len(data) < stop - start)
        before = self._version or self._stat()
        data = self._call(lambda: self._read_range(start, stop)) if start < (before.size or 0) else b""
        self._version = self._stat()
        if before.differs(self._version):
            return self._from_any(start, stop, versioned=True)
        return _arrived(data, start, self._version)

    def _read_range(self, start: int, stop: int) -> bytes:
        if self._scheme != "hdfs":
            return bytes(self._system.cat_file(self._path, start=start, end=stop))
        # For HDFS, `cat_file` fails on a range from the first byte, and older releases ignore the range altogether.
        with self._system.open(self._path, "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def _from_s3(self, start: int, stop: int) -> Reply:
        """Not `cat_file`, which drops the ETag, and starts again from its first byte when the line breaks."""
        bucket, key, version_id = self._system.split_path(self._path)
        extra = {**getattr(self._system, "req_kw", {}), **({"VersionId": version_id} if version_id else {})}
        answer = self._system.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **extra)
        stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.get("ContentRange") or "")
        first, size = (int(stated[1]), int(stated[2])) if stated else (0, answer.get("ContentLength"))
        if first > start:
            raise Interrupted("the reply holds another range than was asked for")
        try:
            data = fsspec.asyn.sync(self._system.loop, _read_body, answer["Body"], stop - first)
        except Exception:
            if stop - start <= _LEAST_REQUEST_BYTES:
                raise
            # aiohttp drops what has arrived once the line breaks. That was progress, and a shorter reply may be whole.
            return self._from_s3(start, start + self._shorten(stop - start))
        modified = answer.get("LastModified")
        version = Version(size, answer.get("ETag", "").strip('"') or None, modified and str(modified))
        reply = _arrived(data, first, version)
        return reply if stated else believed(reply, self._url)

    def _stat(self) -> Version:
        info = self._info()
        if info["type"] == "directory":
            raise NotFoundError(f"{urls.redact(self._url)} is a folder")
        tag, modified = (next((str(info[name]) for name in names if info.get(name)), None) for names in (_TAGS, _TIMES))
        return Version(int(info["size"]), tag and tag.strip('"'), modified)

    def _info(self) -> Any:
        return self.ask(lambda system, path: system.info(path), deadline=True)

    def _call(self, action: Callable[[], T], *, deadline: bool = True) -> T:
        future = in_background(action) if deadline else None
        if future and not wait([future], self._timeout).done:
            raise Interrupted(f"no answer in {self._timeout:g} s")
        try:
            return future.result() if future else action()
        except Exception as error:  # Each store's client has exceptions of its own. What is unheard of may pass.
            if self._scheme == "hf":
                self._system.invalidate_cache()  # It would remember a refusal.
            meaning = translate(error, self._url, self._options)
            raise meaning or Interrupted(shown(f"{type(error).__name__}: {error}", self._options)) from None


async def _read_body(body: Any, most: int) -> bytes:
    """As much as arrives. A break is an error only if nothing came before it."""
    parts: list[bytes] = []
    try:
        while most > 0 and (data := await body.read(most)):
            parts.append(data)
            most -= len(data)
    except Exception:
        if not parts:
            raise
    finally:
        body.close()
    return b"".join(parts)


def _arrived(data: bytes, start: int, version: Version, *, is_last: bool = False) -> Reply:
    return Reply(filter(None, [data]), start, version, is_last)
