"""Reads at offsets as a file object, and the other way round."""

import io
import os
from collections.abc import Callable
from typing import BinaryIO

from wdspipe.storage.spans import ReadRange
from wdspipe.storage.streams import RawStream

REMOTE_READ_BYTES = 8 << 20


class Window(RawStream):
    """`size` bytes from `start` on. Every read is positional, and none is short before the end."""

    def __init__(self, read: ReadRange, start: int, size: int, *, seekable: bool = True) -> None:
        self._read = read
        self._start = start
        self._size = size
        self._seekable = seekable
        self._position = 0

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = self._size - self._position
        if not 0 <= size <= left:
            size = left
        data = self._read(self._start + self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    _next = read


def read_in_pieces(read: Callable[[int], bytes], most: int) -> bytes:
    """As `read(most)`, but it takes memory only for the bytes that are there."""
    content = io.BytesIO()
    while content.tell() < most and content.write(read(min(most - content.tell(), 1 << 20))):
        pass
    return content.getvalue()


def forward(stream: BinaryIO) -> ReadRange:
    """Reads at rising offsets from a stream that may not seek."""
    reached, seekable = 0, stream.seekable()

    def read(offset: int, size: int) -> bytes:
        nonlocal reached
        if seekable and reached != offset:
            reached = stream.seek(offset)
        while reached < offset and (passed := stream.read(min(offset - reached, 1 << 20))):
            reached += len(passed)
        data = stream.read(size) if reached == offset else b""
        reached += len(data)
        return data

    return read
