"""A tar stream as members, with every stretch that cannot be read reported in its place.

`tarfile` takes a corrupt header for the end of the archive, and is several times slower.
"""

import io
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import BinaryIO, NamedTuple, TypeAlias

from wdspipe import limits
from wdspipe.shards.compression import BrokenStream
from wdspipe.shards.tar.headers import BLOCK, ZEROS, checked_size, link_of, name_of, parse_pax
from wdspipe.shards.window import read_in_pieces

_FILES = b"0\x007"
_HARD_LINK = ord("1")
_BODILESS = b"123456"
_EXTENSIONS = b"xXgLK"
_SPARSE = ord("S")

_MOST_EXTENSION_BYTES = 16 << 20
TRUSTED_BYTES = 64 << 20
"""A larger member is read in pieces, so that a cut tar takes no memory for what its header merely claims."""
_RECORD = 20 * BLOCK  # tar pads an archive to a multiple of this,
_MOST_END_PADDING = 1 << 20  # or of more, when told to.

before_loading: ContextVar[Callable[[int], None]] = ContextVar("before_loading", default=lambda size: None)
"""Hears the size of what this thread is about to load. Who reads many tars side by side may hold it back, or raise."""

Leaves: TypeAlias = Callable[[str, int], bool]


class Member(NamedTuple):
    """A regular file or hard link. `start` and `end` enclose its headers, content and padding."""

    name: str
    data: bytes | None
    start: int
    offset: int
    size: int
    end: int
    link: str | None = None


class Flaw(NamedTuple):
    """A stretch that cannot be read. `name` is its member's, where the header could be trusted."""

    reason: str
    detail: str
    start: int
    end: int
    name: str | None = None
    shifted: bool = False
    """Bytes were lost or added, so the member before cannot be trusted either."""


def scan_tar(
    stream: BinaryIO, *, load: bool = True, fragment: bool = False, leaves: Leaves | None = None
) -> Iterator[Member | Flaw]:
    """Members in stored order, with offsets from where the stream stands. Folders and symlinks are left out.

    Args:
        load: read each member's content. Otherwise `data` is None, and the content is passed over.
        fragment: the stream is whole members cut from an archive, so it has no end marker.
        leaves: says by its name and size that one member is not to be loaded after all.
    """
    return _Scanner(stream, load, fragment, leaves).scan()


class _Scanner:
    def __init__(self, stream: BinaryIO, load: bool, fragment: bool, leaves: Leaves | None) -> None:
        self._stream = stream
        self._read: Callable[[int], bytes] = stream.read
        self._load, self._leaves = load, leaves
        self._fragment = fragment
        self._most = limits.MEMBER_BYTES.value
        self._start = 0  # Where the present member's first header began.
        self._global: dict[bytes, bytes] = {}
        self._held = io.BytesIO()

    def scan(self) -> Iterator[Member | Flaw]:
        try:
            yield from self._members()
        except BrokenStream as error:
            yield Flaw("cut shard", str(error), self._start, self._start)

    def _members(self) -> Iterator[Member | Flaw]:
        position = 0
        pax: dict[bytes, bytes] = {}
        while True:
            header = self._read(BLOCK)
            size = checked_size(header)
            if size is None:
                if self._fragment and not header:
                    return
                resumed, flaw = self._recover(header, position)
                if flaw:
                    yield flaw
                if resumed is None:
                    return
                self._start = position = resumed
                pax = dict(self._global)
                continue
            position += BLOCK
            kind = header[156]
            if kind in _EXTENSIONS:
                if not self._extend(pax, kind, size):
                    yield Flaw("corrupt header", "an extended header is unreadable", self._start, position)
                position += size + -size % BLOCK
                continue

            raw_name = name_of(header)
            if pax:
                raw_name = pax.get(b"GNU.sparse.name") or pax.get(b"path") or raw_name
                size = int(pax.get(b"size") or size)
                if any(key.startswith(b"GNU.sparse") for key in pax):
                    kind = _SPARSE
            name = raw_name.decode("utf-8", "surrogateescape")
            if kind in _BODILESS:
                size = 0
            elif kind == _SPARSE:
                position += self._pass_sparse_map(header)
            start, pad = self._start, -size % BLOCK
            end = position + size + pad
            is_file = kind in _FILES and not name.endswith("/")

            if is_file and self._load and size <= self._most and not (self._leaves and self._leaves(name, size)):
                before_loading.get()(size)
                data = self._read(size) if size <= TRUSTED_BYTES else read_in_pieces(self._read, size)
                present = len(data)
            else:
                data, present = None, self._pass(size)
            if present < size:
                yield Flaw("cut shard", f"it ends inside {name!r}", start, position + present, name)
                return
            if kind == _SPARSE:
                yield Flaw("sparse member", f"{name!r} was stored with tar --sparse", start, end, name)
            elif is_file and size > self._most:
                yield Flaw("member too large", f"{name!r} is past {limits.MEMBER_BYTES}", start, end, name)
            elif is_file:
                yield Member(name, data, start, position, size, end)
            elif kind == _HARD_LINK:
                link = (pax.get(b"linkpath") or link_of(header)).decode("utf-8", "surrogateescape")
                yield Member(name, None, start, position, 0, end, link)
            self._start = position = end
            self._read(pad)
            if pax:
                pax = dict(self._global)

    def _extend(self, pax: dict[bytes, bytes], kind: int, size: int) -> bool:
        """Take in a header that describes the next member. False when it makes no sense."""
        if size > _MOST_EXTENSION_BYTES:
            self._pass(size + -size % BLOCK)
            return False
        data = self._read(size + -size % BLOCK)[:size]
        if kind in b"LK":
            pax[b"path" if kind == ord("L") else b"linkpath"] = data.partition(b"\0")[0]
            return True
        try:
            records = parse_pax(data)
            if not 0 <= int(records.get(b"size") or 0) < 1 << 63:
                return False
        except ValueError:
            return len(data) < size  # Then the stream is cut, which the next read reports.
        pax.update(records)
        if kind == ord("g"):
            self._global.update({key: records[key] for key in (b"path", b"size") if key in records})
        return True

    def _pass_sparse_map(self, header: bytes) -> int:
        passed, more = 0, header[156] == _SPARSE and header[482]
        while more and len(block := self._read(BLOCK)) == BLOCK:
            passed, more = passed + BLOCK, block[504]
        return passed

    def _pass(self, size: int) -> int:
        """Move on by `size` bytes, and say how many were there."""
        passed = len(self._held.read(min(size, 1 << 30)))
        stream = self._stream
        if size - passed > 1 << 13 and stream.seekable():
            here = stream.tell()
            return passed + stream.seek(min(here + size - passed, stream.seek(0, os.SEEK_END))) - here
        while passed < size and (data := stream.read(min(size - passed, 1 << 20))):
            passed += len(data)
        return passed

    def _recover(self, block: bytes, position: int) -> tuple[int | None, Flaw | None]:
        """After a block that is no header: where the next header is, and what was wrong, if anything."""
        start = self._start
        if len(block) < BLOCK:
            detail = "it ends without tar's end marker" if position or block else "it is empty"
            return None, Flaw("cut shard", detail, start, position + len(block))
        zeros = 0
        while block == ZEROS:
            zeros += BLOCK
            block = self._read(BLOCK)
        after_zeros = position + zeros
        found, end = self._find_header(block, after_zeros)
        if start == position and zeros:
            if found is None and zeros <= _MOST_END_PADDING:
                # Old programs leave rubbish after the marker, in the rest of its record.
                rubbish = end - after_zeros
                if (not block.strip(b"\0") and len(block) == rubbish) or (zeros > BLOCK and rubbish < _RECORD):
                    return None, None
            elif found == after_zeros and _ends_archive(position, zeros):
                return found, None  # Archives joined by cat.
        if found is None and start == 0:
            return None, Flaw("not a tar file", "no tar header is in it", 0, end)
        if found is None:
            return None, Flaw("corrupt header", "nothing after it is readable", start, end)
        shifted = (found - position) % BLOCK != 0
        return found, Flaw("corrupt header", "reading went on at the next one", start, found, None, shifted)

    def _find_header(self, window: bytes, base: int) -> tuple[int | None, int]:
        """Search on from `window`, which begins at `base`. Gives the header's offset, and the last one seen."""
        origin = base
        while True:
            more = self._read(1 << 16)
            window += more
            candidates = set(range((origin - base) % BLOCK, len(window), BLOCK))
            magic = window.find(b"ustar", 257)
            while magic >= 0:
                candidates.add(magic - 257)
                magic = window.find(b"ustar", magic + 1)
            for at in sorted(candidates):
                if checked_size(window[at : at + BLOCK]) is not None:
                    self._push_back(window[at:])
                    return base + at, base + at
            if not more:
                return None, base + len(window)
            kept = window[-BLOCK:]
            base += len(window) - len(kept)
            window = kept

    def _push_back(self, data: bytes) -> None:
        self._held = io.BytesIO(data + self._held.read())
        self._read = self._read_held

    def _read_held(self, size: int, /) -> bytes:
        data = self._held.read(size)
        if len(data) < size:
            self._read = self._stream.read
            data += self._read(size - len(data))
        return data


def _ends_archive(position: int, zeros: int) -> bool:
    """Whether a stretch of zeros has the length of an archive's end, and not that of a wiped page."""
    return zeros == 2 * BLOCK or (2 * BLOCK < zeros < _RECORD + 2 * BLOCK and (position + zeros) % _RECORD == 0)
