"""HTTP and HTTPS, after RFC 9110.

These bypass fsspec, whose HTTP files cannot go on from a byte when the server ignores ranges, and report any
failure to open, a 503 too, as a missing file.
"""

import re
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urljoin

import requests
import urllib3
from urllib3 import HTTPResponse

from wdspipe import limits
from wdspipe.errors import StorageError, UsageError
from wdspipe.storage import urls
from wdspipe.storage.failures import (
    Interrupted,
    RefusedError,
    check_open_files,
    from_status,
    innermost,
    is_untrusted,
    shown,
)
from wdspipe.storage.heads import HEAD_BYTES, read_head
from wdspipe.storage.http.sending import send
from wdspipe.storage.streams import Reply, Version

_FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError, OSError)
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(?:(\d+)|\*)", re.IGNORECASE)
_FOR_ANY_HOST = ("verify", "proxies", "allow_redirects")
"""The options that hold no secret of one host."""
_MOST_REDIRECTS = 20
_DRAINED_BYTES = 1 << 16
_LEAST_BYTES_A_SECOND = 256
"""A reply that is slower for a whole time-out has stalled."""


class HttpFile:
    """A file at an address.

    Args:
        url: what messages call it.
        options: keywords of `requests.get`. Those that may hold secrets go only to `origins`.
    """

    def __init__(self, url: str, timeout: float, options: Mapping[str, Any], origins: frozenset[str]) -> None:
        self._url = url
        self._timeout = timeout
        self._options = options
        self._origins = origins | {origin.replace("http:", "https:", 1) for origin in origins}

    def request(self, start: int, stop: int | None) -> Reply:
        reply = self._reply(start, stop)
        try:
            if reply.start and (reply.is_html or reply.is_past_the_end):
                self._confirm(reply)
        except BaseException:
            reply.close()
            raise
        return reply

    def _confirm(self, reply: "_Reply") -> None:
        """A server that puts its error page in the file's place also serves ranges of that page.

        The file's start shows what it is, and how long. Where no size is stated, reading it through does.
        """
        with closing(self._reply(0, HEAD_BYTES)) as first:
            read_head(first.read, self._url, is_dated=bool(str(first.version)))
        size = first.version.size
        if size is None and reply.is_past_the_end:
            with closing(self._reply(0, None)) as whole:
                head = read_head(whole.read, self._url, is_dated=bool(str(whole.version)))
                size = whole.version.size or len(head) + sum(map(len, iter(lambda: whole.read(1 << 20), b"")))
        if size is not None and reply.version.size is not None:
            agrees = size == reply.version.size
        elif size is not None and reply.is_past_the_end:
            agrees = size <= reply.start
        else:
            agrees = first.is_html
        if not agrees:
            raise Interrupted("its replies disagree about the file")

    def _reply(self, start: int, stop: int | None) -> "_Reply":
        response = self._get({"Range": f"bytes={start}-{stop - 1 if stop else ''}"} if start or stop else {})
        # In `a.tar.gz` the coding is the file's own, and the shard's reader undoes it.
        may_be_coded = not urls.base_name(self._url).lower().endswith(("gz", ".zst", ".zstd", ".br"))
        if may_be_coded and _coding(response) and response.status != 200:
            _close(response)  # Its range counts coded bytes.
            response = self._get({})
        try:
            return _Reply(response, start, self._url, self._timeout, is_coded=may_be_coded and bool(_coding(response)))
        except BaseException:
            _close(response)
            raise

    def _get(self, headers: Mapping[str, str]) -> HTTPResponse:
        return self._follow(self._url, headers)

    def _follow(self, address: str, headers: Mapping[str, str]) -> HTTPResponse:
        """Redirects are followed here, since `requests` would carry all headers but one to another host."""
        for _ in range(_MOST_REDIRECTS):
            response = self._send(address, headers)
            if response.status in (200, 203, 206, 416):
                response.url = address
                return response
            _discard(response)
            if not response.get_redirect_location() or not self._options.get("allow_redirects", True):
                raise self._refusal(response, address)
            address = urljoin(address, response.headers["Location"])
            if not urls.is_http(address):
                break
        raise RefusedError(f"{urls.redact(self._url)}: its redirects lead to no file")

    def _send(self, address: str, headers: Mapping[str, str]) -> HTTPResponse:
        origin = urls.origin(address)
        own = {name: value for name, value in self._options.items() if origin in self._origins or name in _FOR_ANY_HOST}
        try:
            return send(address, own, headers, self._timeout)
        except (TypeError, ValueError) as error:  # A malformed URL, header or option, which may be a secret.
            raise UsageError(
                f"cannot request {urls.redact(self._url)} ({type(error).__name__}): check the URL, and that the "
                f"storage options ({', '.join(self._options)}) are keywords of requests.get, without line breaks"
            ) from None
        except _FAILURES as error:
            check_open_files(error, self._url)
            cause = shown(innermost(error), self._options)
            if is_untrusted(error):
                remedy = "name its certificate in Storage(options={'verify': FILE})"
                raise UsageError(f"{urls.redact(self._url)}: {cause}; if you trust the server, {remedy}") from None
            raise Interrupted(cause) from None

    def _refusal(self, response: HTTPResponse, address: str) -> Exception:
        status = response.status
        answer = f"HTTP {status} {response.reason}"
        if status < 300:
            return Interrupted(answer)
        if words := response.headers.get("X-Error-Message"):
            answer += f" ({shown(words, self._options)})"
        if status in (401, 403) and self._options and urls.origin(address) not in self._origins:
            answer += f", from {urls.origin(address)}, which got no credentials as you did not name it"
        return from_status(status, answer, response.headers, self._url)


def _coding(response: HTTPResponse) -> str:
    return response.headers.get("Content-Encoding", "").lower().replace("identity", "").strip(", ")


def _length(response: HTTPResponse) -> int | None:
    text = response.headers.get("Content-Length", "")
    return int(text) if text.isdecimal() and "Transfer-Encoding" not in response.headers else None


def _discard(response: HTTPResponse) -> None:
    """A short body is read, so that its connection can serve again."""
    if (length := _length(response)) is not None and length <= _DRAINED_BYTES:
        with suppress(*_FAILURES):
            response.drain_conn()
    _close(response)


def _close(response: HTTPResponse) -> None:
    response.close()
    response.release_conn()


class _Reply(Reply):
    def __init__(self, response: HTTPResponse, asked: int, url: str, timeout: float, *, is_coded: bool) -> None:
        self._response, self._url, self._timeout, self._is_coded = response, url, timeout, is_coded
        self._given = 0
        self._failure: Interrupted | None = None
        status, headers = response.status, response.headers
        stated = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
        size = int(stated[2]) if stated and stated[2] else None
        self.is_html = headers.get("Content-Type", "").lower().startswith("text/html")
        self.is_past_the_end = status == 416
        if self.is_past_the_end:  # It reads as empty.
            self.start, self.version = asked, Version(size if asked else 0)
            return
        if stated and stated[1] and int(stated[1]) <= asked:
            self.start, self.is_last = int(stated[1]), False
        elif status == 206:
            raise Interrupted("the reply holds another range than was asked for")
        else:
            size = _length(response)
            self.is_last = size is not None or "Transfer-Encoding" in headers  # Else a drop looks like the end.
        if is_coded and not set(_coding(response).replace(",", " ").split()) <= {*response.CONTENT_DECODERS}:
            raise RefusedError(f"{urls.redact(url)} comes in a coding that cannot be undone: {_coding(response)!r}")
        tag = headers.get("ETag", "").removeprefix("W/").strip('"') or None
        modified = headers.get("Last-Modified")
        self.version = Version(None, None, modified) if is_coded else Version(size, tag, modified)

    def read(self, size: int, /) -> bytes:
        if self.is_past_the_end:
            return b""
        data = b"" if self._failure else self._gather(size)
        if self._failure and not data:
            raise self._failure
        self._given += len(data)
        if (
            self._is_coded
            and self._given > limits.FREE_EXPANSION_BYTES + limits.EXPANSION.value * self._response.tell()
        ):
            raise StorageError(f"{urls.redact(self._url)} expands past {limits.EXPANSION}")
        return data

    def _gather(self, size: int) -> bytes:
        """What arrives before a break is kept. A trickle is not, or it would pass for progress for ever."""
        enough, end = min(size, _LEAST_BYTES_A_SECOND * self._timeout), time.monotonic() + self._timeout
        data = b""
        try:
            while piece := self._response.read1(size - len(data), decode_content=self._is_coded):
                data += piece
                if len(data) >= enough:
                    break
                if time.monotonic() > end:
                    raise Interrupted(f"the reply trickles: {len(data):,} bytes in {self._timeout:g} s")
        except _FAILURES as error:
            self._failure = Interrupted(innermost(error))
        return data

    def close(self) -> None:
        _close(self._response)
