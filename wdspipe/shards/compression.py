"""Compressed streams, told by their content and bounded in how far they may expand."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import zstandard

from wdspipe import limits
from wdspipe.errors import BadSample, StorageError
from wdspipe.shards.tar.headers import BLOCK, checked_size
from wdspipe.shards.window import read_in_pieces
from wdspipe.storage.streams import RawStream


class BrokenStream(Exception):
    """Compressed data that is cut, corrupt or expands too far."""


def _zstd(file: Any) -> Any:
    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": _zstd,
}


def _opener(head: bytes) -> Callable[[Any], Any] | None:
    if checked_size(head[:BLOCK]) is not None:  # A tar whose first name happens to start like one of them.
        return None
    return next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)


def is_compressed(head: bytes) -> bool:
    return _opener(head) is not None


def decompressed(stream: BinaryIO) -> BinaryIO:
    """The content of a gzip, bzip2, xz or zstd stream, and any other stream as it is.

    Reading the result may raise `BrokenStream`. The caller still closes `stream`.
    """
    head = stream.read(BLOCK)
    opener = _opener(head)
    if opener is None and stream.seekable():
        stream.seek(0)
        return stream
    source = Prefixed(head, stream)
    return io.BufferedReader(_Expanding(source, opener) if opener else source, 1 << 16)


def decompress(data: bytes) -> bytes:
    """The content of a compressed member."""
    most = limits.MEMBER_BYTES.value
    try:
        content = read_in_pieces(decompressed(io.BytesIO(data)).read, most + 1)
    except BrokenStream as error:
        raise BadSample("bad compression", str(error)) from None
    if len(content) > most:
        raise BadSample("member too large", f"it expands past {limits.MEMBER_BYTES}")
    return content


class Prefixed(RawStream):
    """Bytes already taken from a stream, followed by the rest of it."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head = head
        self._rest = rest
        self.given = 0

    def _next(self, size: int) -> bytes:
        if self._head:
            data, self._head = self._head[:size], self._head[size:]
        else:
            data = getattr(self._rest, "read1", self._rest.read)(size)
        self.given += len(data)
        return data


class _Expanding(RawStream):
    def __init__(self, source: Prefixed, opener: Callable[[Any], Any]) -> None:
        self._source = source
        self._content = opener(source)
        self._ratio = limits.EXPANSION.value
        self._given = 0

    def _next(self, size: int) -> bytes:
        try:
            data: bytes = self._content.read1(size)
        except StorageError:
            raise
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if getattr(error, "errno", None):  # The file system's, and not the data's.
                raise
            raise BrokenStream(f"the compressed data is cut or corrupt ({error})") from None
        self._given += len(data)
        if self._given > limits.FREE_EXPANSION_BYTES + self._ratio * self._source.given:
            raise BrokenStream(f"the compressed data expands past {limits.EXPANSION}")
        return data
