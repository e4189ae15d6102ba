"""What every client of a store gives: a reply in pieces, which is of some version of the file, or an error page."""

import io
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias

from wdspipe.errors import DataError, StorageError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PIECE_BYTES = 1 << 18
HEAD_BYTES = 256
"""Enough of a file's start to tell it from an error page."""

_TAR = rb".{148}[ 0-7]{6}[\0 0-7]{2}|\0{256}|\x1f\x8b|BZh|\xfd7zXZ|\(\xb5/\xfd"
_IMAGE = rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM|II\*\0|MM\0\*|....(ftyp|jP  )|P[1-6]\s"
_BINARY = rb".*[\0-\x08\x0e-\x1f]"
_SIGNATURES = {
    r"\.(tar|t[gx]z|tbz2?|(tar|mds)\.(gz|bz2|xz|zstd?))$": _TAR,
    r"\.(parquet|parq|pq)$": rb"PAR1",
    r"\.mds$": rb".{3}\0.{3}\0",  # A count of samples, and the first one's offset.
    r"\.(index|nested)$": rb"WDSPIDX",
    r"\.selection$": rb"WDSPSEL",
    r"\.(gz|bz2|xz|zstd?)$": _TAR,
    r"\.(br|snappy)$": rb"(?!)",  # They have no signature, so only a reply with a tag or a time is believed.
    r"(manifest|index|sizes)\.json$": rb'.*(shard|\.tar)|[\s\[{]*"[ -~\s]{240}',
    r"\.json$": rb'\s*(?!\{\s*"(errors?|message|detail)"\s*:)[\[{\0\xef\xfe\xff]',
    r"\.(txt|jsonl|ya?ml|toml|[ct]sv|xml|svg|html?|md)$": rb"",
    r"": b"|".join([_TAR, _IMAGE, b"PAR1|WDSP"]),
}
"""How a file begins, by the first pattern that its name matches."""
SHARD_FILE = re.compile(r"\.(tar|t[gx]z|tbz2?|gz|bz2|xz|zstd?|br|snappy|parquet|parq|pq|mds|index|nested)$")
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html|head|body)", re.IGNORECASE)

Pieces: TypeAlias = Generator[bytes, None, None]
"""Bytes as they arrive. No piece is empty."""


class ChangedError(StorageError, DataError):
    """A file that has other content than when its reading began. Going on would lose and repeat samples."""

    @classmethod
    def of(cls, url: str) -> "ChangedError":
        return cls(
            f"{urls.redact(url)} changed while it was being read, so reading has stopped at its place: put the old "
            "data back to go on, or open the new data anew"
        )


class Version(NamedTuple):
    """What a store says to tell one content of a file from another. Any part may be unknown."""

    size: int | None = None
    tag: str | None = None
    modified: str | None = None

    def differs(self, other: "Version") -> bool:
        """Mirrors of one file agree in its tag sooner than in its time."""
        marks = (self.tag, other.tag) if self.tag and other.tag else (self.modified, other.modified)
        return any(None not in pair and pair[0] != pair[1] for pair in ((self.size, other.size), marks))

    def completed(self, other: "Version") -> "Version":
        size = other.size if self.size is None else self.size
        return Version(size, self.tag or other.tag, self.modified or other.modified)

    def __str__(self) -> str:
        return self.tag or self.modified or ""


class Reply(NamedTuple):
    """The answer to one request. It may begin before the byte that was asked for, and end early.

    Attributes:
        pieces: they may break off with `Interrupted`.
        is_last: where it ends without an error, the file does.
    """

    pieces: Iterator[bytes]
    start: int = 0
    version: Version = Version()
    is_last: bool = True


Request: TypeAlias = Callable[[int, int | None], AbstractContextManager[Reply]]
"""One attempt at a file's bytes from a start to a stop. Raises `Interrupted`, or a `StorageError` that would last."""


def believed(reply: Reply, url: str) -> Reply:
    """The same reply. Raises `Interrupted` if it is from the first byte, and lacks the signature of the file's format.

    A stored file may have a damaged start, so binary bytes are believed if the reply has a tag or a time, as stored
    files have. A web page never is, nor are words in the place of a shard.
    """
    if reply.start:
        return reply
    taken = b""
    while len(taken) < HEAD_BYTES and (piece := next(reply.pieces, b"")):
        taken += piece
    head, reply = taken[:HEAD_BYTES], reply._replace(pieces=chain(filter(None, [taken]), reply.pieces))
    name = "a command's.tar" if urls.is_pipe(url) else urls.base_name(url).lower()
    if _WEB_PAGE.match(head) and not name.endswith((".htm", ".html")):
        raise Interrupted("the answer is a web page, and not the file")
    signature = next(start for kind, start in _SIGNATURES.items() if re.search(kind, name))
    if re.match(signature, head, re.DOTALL):
        return reply
    if SHARD_FILE.search(name) and not re.match(_BINARY, head, re.DOTALL):
        raise Interrupted(f"the answer is {'a text' if head else 'empty'}, and not the file")
    if not str(reply.version):
        raise Interrupted("the answer is not what such a file begins with")
    return reply


@dataclass
class Pin:
    """The version that one read has seen, which its other requests must see too."""

    version: Version = field(default_factory=Version)


class RawStream(io.RawIOBase):
    """A stream for `io.BufferedReader`, of which only `_next` is left to write."""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer)
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def _next(self, size: int, /) -> bytes | memoryview:
        """At most so many bytes, and none only at the end."""
        raise NotImplementedError


def stream_of(pieces: Pieces) -> BinaryIO:
    """A buffered file. The first piece is taken now, so that a file that cannot be had fails at its opening."""
    stream = io.BufferedReader(_Joined(pieces), PIECE_BYTES)
    stream.peek(1)
    return stream


class _Joined(RawStream):
    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._left = pieces, memoryview(b"")
        self._failure: BaseException | None = None

    def _next(self, size: int, /) -> memoryview:
        if self._failure:  # A generator that has raised would pass for one that has ended.
            raise self._failure
        try:
            self._left = self._left or memoryview(next(self._pieces, b""))
        except BaseException as error:
            self._failure = error
            raise
        data, self._left = self._left[:size], self._left[size:]
        return data

    def close(self) -> None:
        self._pieces.close()
        super().close()
