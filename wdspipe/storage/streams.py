"""A remote file as a stream that goes on from the byte reached, and never joins two versions of the file."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from xxhash import xxh3_64

from wdspipe.errors import DataError, StorageError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted
from wdspipe.storage.heads import HEAD_BYTES, read_head

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_PIECE_BYTES = 1 << 20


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


class Reply(ABC):
    """The answer to one request. It may begin before the byte that was asked for, and end early.

    Attributes:
        is_last: where it ends without an error, the file does.
        is_doubtful: it may be an error page that calls itself a success.
    """

    start = 0
    version = Version()
    is_last = True
    is_doubtful = True

    @abstractmethod
    def read(self, size: int, /) -> bytes:
        """Some of the next bytes, or b"" at the reply's end. Raises `Interrupted`."""

    @abstractmethod
    def close(self) -> None: ...


class RemoteFile(Protocol):
    def request(self, start: int, stop: int | None) -> Reply:
        """One attempt. Raises `Interrupted`, or a `StorageError` that no other attempt would avoid."""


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

    def _next(self, size: int, /) -> bytes:
        """At most so many bytes, and none only at the end."""
        raise NotImplementedError


class ResumingStream(RawStream):
    """The bytes from `start` to `stop`. Any progress restores the full patience.

    A stream from the first byte keeps a hash of what it has given. Where it has to read that again, from a
    command or from a file that was uploaded anew, it goes on only if the bytes are the same.

    Args:
        persist: calls an attempt until it succeeds, as `retry` does.
        on_version: hears what each reply says of the file.
    """

    def __init__(
        self,
        url: str,
        file: RemoteFile,
        persist: Callable[[Callable[[], bytes]], bytes],
        start: int = 0,
        stop: int | None = None,
        *,
        pin: Pin | None = None,
        on_version: Callable[[Version], None] = lambda version: None,
    ) -> None:
        self._url, self._file, self._persist, self._on_version = url, file, persist, on_version
        self.pin = pin or Pin()
        self._position, self._stop = start, stop
        self._reply: Reply | None = None
        self._head = b""  # Taken from the reply, and not yet used.
        self._asked = self._reached = start  # Where the reply was to begin, and where it stands.
        self._given = xxh3_64() if start == 0 and stop is None else None
        self._again: xxh3_64 | None = None  # Of the `_compared` first bytes, while they are read again.
        self._compared = 0
        self._may_rejoin = self._given is not None
        self._has_ended = False
        self.reply_start = 0  # A server that takes no ranges begins every reply at 0.

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(_PIECE_BYTES), b""))

    def read_and_close(self) -> bytes:
        with self:
            return self.readall()

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _next(self, size: int) -> bytes:
        if self._stop is not None:
            size = min(size, self._stop - self._position)
        if size <= 0 or self._has_ended:
            return b""
        try:
            data = self._persist(lambda: self._attempt(size))
        except StorageError as error:
            error.unread_bytes = max((self.pin.version.size or 0) - self._position, 0)
            raise
        self._position += len(data)
        self._has_ended = not data
        if self._given:
            self._given.update(data)
        return data

    def _attempt(self, size: int) -> bytes:
        try:
            while True:
                reply = self._reply or self._connect()
                behind = self._position - self._reached
                wanted = min(behind, _PIECE_BYTES) or size
                data, self._head = self._head[:wanted] or reply.read(wanted), self._head[wanted:]
                self._reached += len(data)
                if data and behind:
                    self._compare(data)
                elif data or self._is_at_end(reply):
                    return data
                else:
                    self._disconnect()
        except BaseException:
            self._disconnect()
            raise

    def _is_at_end(self, ended: Reply) -> bool:
        """False if the rest is to be asked for."""
        size, gave_nothing = self.pin.version.size, self._reached <= self._asked
        if size is not None and self._reached >= size:
            return True
        if size is None and self._reached == self._position:
            return ended.is_last or gave_nothing
        if gave_nothing:
            raise Interrupted("the reply ended early")
        return False

    def _connect(self) -> Reply:
        self._asked = self._compared if self._again else self._position
        stop = self._stop if self._stop is None or self._asked else max(self._stop, HEAD_BYTES)
        reply = self._reply = self._file.request(self._asked, stop)
        self._reached = self.reply_start = reply.start
        if reply.start == 0 and reply.is_doubtful:
            self._head = read_head(reply.read, self._url, is_dated=bool(str(reply.version)))
        held = self.pin.version
        if held.differs(reply.version):
            if not self._may_rejoin or held.size != reply.version.size:
                self._on_version(reply.version)  # The next read is to expect this one.
                raise ChangedError.of(self._url)
            self._may_rejoin, self.pin.version = False, reply.version
            self._again, self._compared = xxh3_64() if self._position else None, 0
            self._disconnect()
            return self._connect()
        if self._given and not self._again and reply.start == 0 < self._position:
            self._again, self._compared = xxh3_64(), 0
        self.pin.version = held.completed(reply.version)
        self._on_version(self.pin.version)
        return reply

    def _compare(self, data: bytes) -> None:
        """Take in bytes that were given before, and which end where the reply now stands."""
        if self._again and self._given and self._reached > self._compared:
            self._again.update(data[self._compared - self._reached :])
            self._compared = self._reached
            if self._compared == self._position:
                if self._again.digest() != self._given.digest():
                    raise ChangedError.of(self._url)
                self._again = None

    def _disconnect(self) -> None:
        reply, self._reply, self._head = self._reply, None, b""
        if reply is not None:
            reply.close()
