"""What every client of a store gives: a reply, the version that it is of, and bytes that come in pieces."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias

from wdspipe.errors import DataError, StorageError
from wdspipe.storage import urls

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PIECE_BYTES = 1 << 18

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
