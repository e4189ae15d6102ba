"""The server of `browse`. It listens on this machine only, and answers only to its own address and token."""

import json
import re
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import parse_qsl

from wdspipe.curate.browser.answers import QUESTIONS, Answers
from wdspipe.curate.browser.searches import Sandbox
from wdspipe.curate.browser.views import Views
from wdspipe.curate.joining import JoinedFiles, joined_table
from wdspipe.curate.predictions import Reading
from wdspipe.curate.sql import columns_of, write_parquet
from wdspipe.errors import NotFoundError, UsageError, WdspipeError
from wdspipe.inspect.preview.page import policy_hash
from wdspipe.processes import Work
from wdspipe.shards.finding.locate import locate

USUAL_PORT = 8347
"""The same port is used whenever it is free, so that a tunnel and an open tab go on working."""
SECONDS = 10
"""How long a filter may run, and a second more for each million samples."""

_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]+)?")  # A tunnel may end at another port.
_RANGE = re.compile(r"bytes=([0-9]{1,15})-([0-9]{0,15})")
_MOST_REQUEST_BYTES, _VIDEO_PIECE_BYTES = 1 << 20, 8 << 20
_SIDES = {"small": 640, "large": 2048, "zoomed": 8192}
_SCRIPTS = ("state", "cards", "charts", "large", "tags", "page")


@contextmanager
def browser_for(
    locations: Sequence[str], given: JoinedFiles, reading: Reading, work: Work, port: int | None
) -> Iterator["Browser"]:
    """A server that listens. Its searches get the table with the files' columns as one file, and so pay for no join."""
    joining = joined_table(locate(locations), work, given, with_tags=False)
    with joining as joiner, TemporaryDirectory(prefix="wdspipe-") as scratch:
        named = {name for match in joiner.matches for name in match.columns}
        stored = columns_of(joiner.database, "stored")
        joined = [name for name in columns_of(joiner.database) if name in named or name not in stored]
        path = Path(scratch, "samples.parquet") if joined else joiner.table.path
        if joined:
            write_parquet(joiner.database, "FROM samples", path)
        sandbox = Sandbox(path, joined, SECONDS + joiner.table.starts[-1] / 10**6)
        answers = Answers(Views(joiner, reading), sandbox, locations, work)
        with closing(sandbox), closing(answers.copy_search), Browser(answers, port) as browser:
            answers.about({})  # What is wrong with the table or the tags shows before the link does.
            yield browser


class Browser(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, answers: Answers, port: int | None) -> None:
        self.answers, self.token = answers, secrets.token_urlsafe(24)
        self.page, self.policy = _page()
        for tried in (USUAL_PORT, 0) if port is None else (port,):
            with suppress(OSError):
                super().__init__(("127.0.0.1", tried), _Handler)
                break
        else:
            raise UsageError(f"port {port} is taken or not allowed: leave --port out to get a free one")
        self.link = f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # Browsers drop what they no longer need.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Browser
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        given: dict[str, Any] = dict(parse_qsl(query))
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            return self._refuse(403, "This server answers only as 127.0.0.1 or localhost.")
        if not secrets.compare_digest(given.get("token", "").encode(), self.server.token.encode()):
            return self._refuse(403, "Open the whole link that `wdspipe browse` printed. Each start has a new token.")
        size = self.headers.get("Content-Length", "0")
        if not size.isdecimal() or len(size) > 9 or int(size) > _MOST_REQUEST_BYTES:
            return self._refuse(413, "The request is too large.")
        try:
            given |= json.loads(self.rfile.read(int(size)) or "{}")
            if path == "/":
                return self._send(200, "text/html; charset=utf-8", self.server.page)
            if path in ("/image", "/strip", "/video"):
                views, medium = self.server.answers.views, (int(given["position"]), int(given.get("number", 0)))
                if path == "/video":
                    return self._send_video(views.played(*medium))
                side = _SIDES[given.get("side", "small")]
                image = views.strip(*medium) if path == "/strip" else views.image(*medium, side)
                return self._send(200, "image/jpeg", image, cache="private, max-age=3600")
            if (question := path.removeprefix("/api/")) not in QUESTIONS:
                raise NotFoundError("there is no such page")
            if question == "tag" and self.command != "POST":
                return self._refuse(405, "Following a link changes no tag.")
            status, answer = 200, getattr(self.server.answers, question)(given)
        except WdspipeError as error:
            status, answer = 404 if isinstance(error, NotFoundError) else 400, {"error": str(error)}
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            status, answer = 400, {"error": f"the request is malformed: {error!r:.100}"}
        return self._send(status, "application/json", json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Requests hold the token, so none is logged."""

    def _refuse(self, status: int, message: str) -> None:
        self.close_connection = True
        self._send(status, "text/plain; charset=utf-8", message.encode())

    def _send_video(self, data: bytes) -> None:
        """In pieces, so that a player can seek. It tells the container by its content."""
        asked = _RANGE.fullmatch(self.headers.get("Range", ""))
        if not asked or (first := int(asked[1])) >= len(data):
            return self._send(200, "video/mp4", data)
        last = max(min(int(asked[2] or first + _VIDEO_PIECE_BYTES), len(data) - 1), first)
        return self._send(206, "video/mp4", data[first : last + 1], stretch=f"bytes {first}-{last}/{len(data)}")

    def _send(self, status: int, kind: str, body: bytes, cache: str = "no-store", stretch: str = "") -> None:
        self.send_response(status)
        headers = {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": cache,
            "Content-Security-Policy": self.server.policy,
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cross-Origin-Resource-Policy": "same-origin",
        }
        for name, value in (headers | {"Content-Range": stretch} if stretch else headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _page() -> tuple[bytes, str]:
    """The page with its style and script inside, and the policy under which nothing else can run or be fetched."""
    page, style = ((files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css"))
    script = "\n".join((files(__package__) / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {policy_hash(style)}; script-src {policy_hash(script)}; "
        "img-src 'self' data:; media-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return page.replace("/* style */", style).replace("/* script */", script).encode(), policy
