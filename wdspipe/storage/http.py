"""HTTP and HTTPS, after RFC 9110.

These bypass fsspec, whose HTTP files cannot go on from a byte when the server ignores ranges, and report any
failure to open, a 503 too, as a missing file.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any, cast
from urllib.parse import urljoin

import requests
import urllib3
from requests.cookies import extract_cookies_to_jar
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
from wdspipe.storage.streams import HEAD_BYTES, PIECE_BYTES, Pieces, Reply, Version, believed

_FAILURES = (requests.RequestException, urllib3.exceptions.HTTPError, OSError)
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-\d+|\*)/(?:(\d+)|\*)", re.IGNORECASE)
_FOR_ANY_HOST = ("verify", "proxies", "allow_redirects")
"""The options that hold no secret of one host."""
_PAST_THE_END = 416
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

    @contextmanager
    def request(self, start: int, stop: int | None) -> Iterator[Reply]:
        with self._reply(start, stop) as (reply, response):
            if reply.start and (_is_html(response) or response.status == _PAST_THE_END):
                self._confirm(reply, is_past_the_end=response.status == _PAST_THE_END)
            yield reply

    def _confirm(self, reply: Reply, *, is_past_the_end: bool) -> None:
        """A server that puts its error page in the file's place also serves ranges of that page.

        The file's start shows what it is, and how long. Where no size is stated, reading it through does.
        """
        with self._reply(0, HEAD_BYTES) as (first, response):
            size = first.version.size
        if size is None and is_past_the_end:
            with self._reply(0, None) as (whole, _):
                size = whole.version.size or sum(map(len, whole.pieces))
        if size is not None and reply.version.size is not None:
            agrees = size == reply.version.size
        elif size is not None and is_past_the_end:
            agrees = size <= reply.start
        else:
            agrees = _is_html(response)
        if not agrees:
            raise Interrupted("its replies disagree about the file")

    @contextmanager
    def _reply(self, start: int, stop: int | None) -> Iterator[tuple[Reply, HTTPResponse]]:
        response = self._get({"Range": f"bytes={start}-{stop - 1 if stop else ''}"} if start or stop else {})
        if self._coding(response) and response.status != 200:
            _close(response)  # Its range counts coded bytes.
            response = self._get({})
        try:
            yield believed(self._understood(response, start), self._url), response
        finally:
            _close(response)

    def _understood(self, response: HTTPResponse, asked: int) -> Reply:
        headers = response.headers
        stated = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
        size = int(stated[2]) if stated and stated[2] else None
        if response.status == _PAST_THE_END:  # It reads as empty.
            return Reply(iter(()), asked, Version(size if asked else 0))
        if stated and stated[1] and int(stated[1]) <= asked:
            start, is_last = int(stated[1]), False
        elif response.status == 206:
            raise Interrupted("the reply holds another range than was asked for")
        else:
            start, size = 0, _length(response)
            is_last = size is not None or "Transfer-Encoding" in headers  # Else a drop looks like the end.
        tag, modified = headers.get("ETag", "").removeprefix("W/").strip('"') or None, headers.get("Last-Modified")
        if self._coding(response):
            return Reply(self._decoded(response), start, Version(None, None, modified), is_last)
        return Reply(self._pieces(response, decode=False), start, Version(size, tag, modified), is_last)

    def _coding(self, response: HTTPResponse) -> str:
        """In `a.tar.gz` the coding is the file's own, and the shard's reader undoes it."""
        coding = response.headers.get("Content-Encoding", "").lower().replace("identity", "").strip(", ")
        return "" if coding and urls.base_name(self._url).lower().endswith(("gz", ".zst", ".zstd", ".br")) else coding

    def _decoded(self, response: HTTPResponse) -> Pieces:
        coding, given = self._coding(response), 0
        if not set(coding.replace(",", " ").split()) <= {*response.CONTENT_DECODERS}:
            raise RefusedError(f"{urls.redact(self._url)} comes in a coding that cannot be undone: {coding!r}")
        for piece in self._pieces(response, decode=True):
            given += len(piece)
            if given > limits.FREE_EXPANSION_BYTES + limits.EXPANSION.value * response.tell():
                raise StorageError(f"{urls.redact(self._url)} expands past {limits.EXPANSION}")
            yield piece

    def _pieces(self, response: HTTPResponse, *, decode: bool) -> Pieces:
        """What arrives before a break is given. A trickle is not, or it would pass for progress for ever."""
        data, end, failure = b"", time.monotonic() + self._timeout, None
        try:
            while piece := response.read1(PIECE_BYTES, decode_content=decode):
                data += piece
                if len(data) >= min(_LEAST_BYTES_A_SECOND * self._timeout, PIECE_BYTES):
                    yield data
                    data, end = b"", time.monotonic() + self._timeout
                elif time.monotonic() > end:
                    raise Interrupted(f"the reply trickles: {len(data):,} bytes in {self._timeout:g} s")
        except _FAILURES as error:
            failure = Interrupted(innermost(error))
        if data:
            yield data
        if failure:
            raise failure

    def _get(self, headers: Mapping[str, str]) -> HTTPResponse:
        return self._follow(self._url, headers)

    def _follow(self, address: str, headers: Mapping[str, str]) -> HTTPResponse:
        """Redirects are followed here, since `requests` would carry all headers but one to another host."""
        for _ in range(_MOST_REDIRECTS):
            response = self._send(address, headers)
            if response.status in (200, 203, 206, _PAST_THE_END):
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
            return _requested(address, own, headers, self._timeout)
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


def _is_html(response: HTTPResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith("text/html")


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


def _requested(address: str, options: Mapping[str, Any], headers: Mapping[str, str], timeout: float) -> HTTPResponse:
    """One GET, with the proxies, certificates, `.netrc` and cookies that `requests` would use. Its body is unread.

    `Session.get` takes twice the CPU time for a sample's range, so ordinary requests are prepared once for a server.
    """
    pid, origin = os.getpid(), urls.origin(address)
    session, common = _session(pid), {"Accept-Encoding": "identity", **options.get("headers", {})}
    has_credentials = urls.has_credentials(address)
    is_ordinary = options.keys() <= {"headers"} and not has_credentials and not session.cookies
    if not (route := is_ordinary and _route(pid, origin, tuple(common.items()))):
        settings = {**_settings(origin, use_netrc=not has_credentials and "Authorization" not in common), **options}
        settings |= {"headers": {**common, **headers}, "stream": True, "timeout": timeout, "allow_redirects": False}
        return session.get(address, **settings).raw
    pool, usual = route
    reply = pool.urlopen(
        "GET",
        _target(address),
        headers={**usual, **headers},
        retries=False,
        redirect=False,
        assert_same_host=False,
        timeout=timeout,
        preload_content=False,
        decode_content=False,
    )
    if "Set-Cookie" in reply.headers:
        request = requests.Request("GET", address).prepare()
        extract_cookies_to_jar(session.cookies, request, reply)  # type: ignore[no-untyped-call, unused-ignore]
    return cast(HTTPResponse, reply)


@cache
def _session(pid: int) -> requests.Session:
    """One pool of connections for each process: sockets must not be shared across a fork."""
    session = requests.Session()
    session.trust_env = False
    for prefix in ("http://", "https://"):
        session.mount(prefix, requests.adapters.HTTPAdapter(pool_connections=64, pool_maxsize=128))
    return session


@lru_cache(maxsize=256)
def _settings(origin: str, *, use_netrc: bool) -> dict[str, Any]:
    """What the environment says. Looking it up takes longer than a request does."""
    found = requests.Session().merge_environment_settings(origin, {}, None, None, None)
    auth = requests.utils.get_netrc_auth(origin) if use_netrc else None
    return {"proxies": found["proxies"], "verify": found["verify"], "auth": auth}


@lru_cache(maxsize=64)
def _route(pid: int, origin: str, headers: tuple[tuple[str, Any], ...]) -> tuple[Any, dict[str, Any]] | None:
    """The connections to a server, and the headers that every request to it has. None for one behind a proxy."""
    session, settings = _session(pid), _settings(origin, use_netrc="Authorization" not in dict(headers))
    if requests.utils.select_proxy(origin, settings["proxies"]):
        return None
    request = session.prepare_request(requests.Request("GET", origin, dict(headers), auth=settings["auth"]))
    adapter: Any = session.get_adapter(origin)
    pool = adapter.get_connection_with_tls_context(request, settings["verify"])
    adapter.cert_verify(pool, origin, settings["verify"], None)
    return pool, dict(request.headers)


@lru_cache(maxsize=1024)
def _target(address: str) -> str:
    """The path and query, quoted as `requests` quotes them."""
    request = requests.PreparedRequest()
    request.prepare_url(address, None)
    return request.path_url
