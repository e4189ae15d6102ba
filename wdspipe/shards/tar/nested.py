"""A tar of uncompressed tars, such as ImageNet's training archive, read in place through one index.

That is a tar shard's index whose records have no checksums, since only headers are read, followed by JSON.
"""

import io
import json
import logging
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, cast

from wdspipe import limits
from wdspipe.errors import OutageError, StorageError
from wdspipe.shards.manifest import HIDDEN, cached_index_folder, writable_index_folder
from wdspipe.shards.members import IMAGE_SUFFIXES
from wdspipe.shards.shard import Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.tar import index
from wdspipe.shards.tar.grouping import by_key, split_name
from wdspipe.shards.tar.headers import BLOCK, checked_size
from wdspipe.shards.tar.index import BadIndex, Index, IndexRecord, checksum, key_hash
from wdspipe.shards.tar.scan import Flaw, Member, scan_tar
from wdspipe.shards.window import REMOTE_READ_BYTES, Window
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.spans import ReadRange, held
from wdspipe.storage.streams import ChangedError

logger = logging.getLogger("wdspipe")

_SCAN_SAMPLES = 64


@dataclass
class Contents:
    """What a tar of tars holds. `inner` gives each inner tar's first position and name, and `flaws` are by position."""

    count: int = 0
    size: int = 0
    modified: int | None = None
    classes: list[str] = field(default_factory=list)
    fields: dict[str, int] = field(default_factory=dict)
    inner: list[tuple[int, str]] = field(default_factory=list)
    flaws: dict[str, tuple[str, str]] = field(default_factory=dict)


class NestedTarShard(Shard):
    """Each file of an inner tar is a sample, with its class under `cls`. Making one builds the index if need be."""

    indexed, newly_indexed = True, False
    _contents: Contents
    _index: str | bytes
    """Where it lies. Where nothing can be written, the index itself."""

    def __init__(self, url: str, storage: Storage) -> None:
        super().__init__(url, storage)
        if not self._open_index():
            self._make_index()
        self._inner_starts = [start for start, _ in self._contents.inner]
        self.count, self.size, self.fields = self._contents.count, self._contents.size, self._contents.fields
        self.number_classes(self._contents.classes)

    def number_classes(self, classes: list[str]) -> None:
        """Take labels from these sorted names, which may include the classes of other archives."""
        self.classes = classes
        self._labels = {name: b"%d" % label for label, name in enumerate(classes)}

    @property
    def index_folder(self) -> str | None:
        """None if the index could not be saved."""
        return None if isinstance(self._index, bytes) else urls.redact(urls.parent(self._index))

    @property
    def flaws(self) -> list[Damage]:
        return [Damage(self.label, *flaw) for flaw in self._contents.flaws.values()]

    def position_of(self, key: str) -> int | None:
        whole, _ = _split_index(self._index if isinstance(self._index, bytes) else self.storage.read(self._index))
        return next(whole.positions_of(key), None)

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        count = self._contents.count
        for first in range(0, count, _SCAN_SAMPLES):
            span = range(first, min(first + _SCAN_SAMPLES, count))
            if positions := list(filter(wanted, span)):
                yield from zip(positions, self._take(positions, members), strict=True)
            yield span[-1], None

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        records = self._records(positions)
        size, count = self._contents.size, self._contents.count
        stretches = self.storage.gather(self.url, index.spans_of(records), size, count=count)[::-1]
        return [self._sample(position, record, stretches.pop()) for position, record in records.items()]

    def _look_up(self, positions: Sequence[int]) -> dict[int, IndexRecord]:
        try:
            if isinstance(self._index, bytes):
                _, records = index.records_at(held(self._index, 0), positions)
            else:
                with self.storage.ranges(self._index, cache=False) as read:
                    _, records = index.records_at(
                        read, positions, spare_bytes=None if urls.is_local(self._index) else 0
                    )
        except BadIndex:
            raise ChangedError.of(self.url) from None
        return dict(zip(positions, records, strict=True))

    def _sample(self, position: int, record: IndexRecord, data: bytes) -> RawSample | Damage:
        if flaw := self._contents.flaws.get(str(position)):
            return Damage(self.label, *flaw)
        if record.is_too_large:
            return Damage(self.label, "member too large", f"the sample is past {limits.MEMBER_BYTES}")
        key, members = "", {}
        for member in scan_tar(io.BytesIO(data), fragment=True):
            if isinstance(member, Flaw):
                return Damage(self.label, member.reason, member.detail, offset=record.offset, size=record.size)
            if member.link is not None:
                return Damage(self.label, "broken link", f"{member.name!r} is a hard link")
            if parts := _name_parts(member.name):
                key, members[parts[1]] = parts[0], member.data
        inner_tar = self._contents.inner[bisect_right(self._inner_starts, position) - 1][1]
        label = self._labels.get(_class_of(key, inner_tar))
        if key_hash(key) != record.key_hash or label is None:
            return Damage(self.label, "stale index", "the archive has changed since it was opened")
        return {"__key__": key, "__url__": self.label, **members, "cls": members.get("cls", label)}

    def _open_index(self) -> bool:
        """Take an index made earlier, if it is sound and the archive is still the one that it describes."""
        folder, name = urls.parent(self.url), self.name + index.NESTED_SUFFIX
        beside = [] if urls.has_query(self.url) else [urls.join(folder, f"{HIDDEN}/{name}")]
        for place in [*beside, urls.join(cached_index_folder(folder), name)]:
            try:
                stored, contents = _split_index(self.storage.read(place, optional=True))
                size, modified, first_block = self._identity()
            except OutageError:
                raise
            except (StorageError, BadIndex):
                continue
            is_same = (size, checksum(first_block)) == (contents.size, stored.header.first_block)
            if is_same and modified in (None, contents.modified):
                self._contents, self._index = contents, place
                return True
        return False

    def _make_index(self) -> None:
        """Of processes that come at once, one builds it and the others wait."""
        from filelock import FileLock  # Other tars, which are only told from this kind, start sooner without these.

        from wdspipe.storage.atomic import write_atomically

        try:
            path = writable_index_folder(urls.parent(self.url)) / (self.name + index.NESTED_SUFFIX)
            with FileLock(f"{path}.lock"):
                if not self._open_index():
                    write_atomically(path, self._build_index())
                    self._index = str(path)
        except StorageError:
            raise
        except (OSError, NotImplementedError) as error:
            logger.warning("%s: its index cannot be saved, and is built on every start (%s)", self.label, error)
            if not self.newly_indexed:
                self._build_index()

    def _build_index(self) -> bytes:
        size, modified, first_block = self._identity()
        if not urls.is_local(self.url):
            logger.warning("%s is a tar of tars, and is read once in full to index it", self.label)
        with self.storage.ranges(self.url) as read:
            self._contents, records = scan_nested(read, size, local=urls.is_local(self.url))
        self._contents.modified, self.newly_indexed = modified, True
        notes = json.dumps(vars(self._contents)).encode()
        self._index = index.pack_index(records, size, first_block) + b"%016x" % checksum(notes) + notes
        return self._index

    def _identity(self) -> tuple[int, int | None, bytes]:
        """The archive's size, its time if it is local, and its first block."""
        size = self.storage.size(self.url)
        if size is None:
            raise StorageError(f"{self.label} is a tar of tars, and its server does not tell its size")
        with self.storage.ranges(self.url, cache=False) as read:
            return size, int(os.stat(self.url).st_mtime) if urls.is_local(self.url) else None, read(0, BLOCK)


def _split_index(data: bytes) -> tuple[Index, Contents]:
    end = index.index_bytes(index.parse_header(data).count)
    seal, notes = data[end : end + 16], data[end + 16 :]
    if seal != b"%016x" % checksum(notes):
        raise BadIndex("it is cut or corrupt")
    return Index(data[:end]), Contents(**json.loads(notes))


def starts_with_tar(head: bytes) -> bool:
    """Whether the first file of an archive that begins so is itself a tar."""
    for entry in scan_tar(io.BytesIO(head), load=False):
        if entry.name is None:
            break
        if _is_tar(entry.name):
            start = _content_start(held(head, 0), entry)
            return checked_size(head[start : start + BLOCK]) is not None
        if (parts := split_name(entry.name)) and not parts[0].rpartition("/")[2].upper().startswith("README"):
            break
    return False


def scan_nested(read: ReadRange, size: int, *, local: bool) -> tuple[Contents, bytes]:
    """The contents, and an index record for each position. A remote archive is read through, in large requests."""
    contents, records = Contents(size=size), bytearray()
    classes, fields = set[str](), Counter[str]()
    for outer in scan_tar(cast(BinaryIO, Window(read, 0, size)), load=False):
        base, stem = 0, ""
        entries: Iterable[Member | Flaw] = [outer] if isinstance(outer, Flaw) else []
        if outer.name is not None and _is_tar(outer.name):
            base, stem = _content_start(read, outer), outer.name.rpartition("/")[2][: -len(".tar")]
            contents.inner.append((contents.count, stem))
            window = Window(read, base, outer.end - base, seekable=local)
            stream = window if local else io.BufferedReader(window, REMOTE_READ_BYTES)
            entries = scan_tar(cast(BinaryIO, stream), load=False)
        for found in by_key(entries, _name_parts):
            start, length = base + found.start, found.end - found.start
            if isinstance(found, Flaw):
                detail = f"{found.detail} ({length:,} bytes at offset {start:,})"
                contents.flaws[str(contents.count)] = found.reason, detail
                records += index.pack_record(0, 0, 0, 0)
            else:
                records += index.pack_record(start, length, 0, key_hash(found.key))
                classes.add(_class_of(found.key, stem))
                for suffix in found.members:
                    fields[suffix] += 1
            contents.count += 1
    contents.classes, contents.fields = sorted(classes), {**fields, "cls": contents.count - len(contents.flaws)}
    return contents, bytes(records)


def _name_parts(name: str) -> tuple[str, str] | None:
    """Key and suffix. Unlike in a WebDataset shard, every image is a sample, whatever dots its name has."""
    parts = split_name(name)
    if parts is None or "." not in parts[1]:
        return parts
    stem, _, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if suffix.lower() in IMAGE_SUFFIXES else parts


def _class_of(key: str, inner_tar: str) -> str:
    """The file's name up to its first underscore, or without one the name of its tar."""
    name, underscore, _ = key.rpartition("/")[2].partition("_")
    return name if underscore else inner_tar


def _is_tar(name: str) -> bool:
    return name.lower().endswith(".tar") and split_name(name) is not None


def _content_start(read: ReadRange, entry: Member | Flaw) -> int:
    """An inner tar that is cut, or is past the limit for a member, comes as a flaw, which has no such offset."""
    if isinstance(entry, Member):
        return entry.offset
    at = entry.start
    while (size := checked_size(header := read(at, BLOCK))) is not None and header[156] in b"xXgLK":
        at += BLOCK + size + -size % BLOCK
    return at + BLOCK
