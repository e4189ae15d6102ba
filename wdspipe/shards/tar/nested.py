"""A tar of uncompressed tars, such as ImageNet's training archive, read in place through one index."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from wdspipe import limits
from wdspipe.shards.shard import Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.tar.index import BadIndex, IndexRecord, key_hash, records_at, spans_of
from wdspipe.shards.tar.nested_index import ensure_index, split_index
from wdspipe.shards.tar.nested_scan import class_of, name_parts
from wdspipe.shards.tar.scan import Flaw, scan_tar
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.spans import ReadRange, held
from wdspipe.storage.streams import ChangedError

_SCAN_SAMPLES = 64


class NestedTarShard(Shard):
    """Each file of an inner tar is a sample, with its class under `cls`. Making one builds the index if need be."""

    def __init__(self, url: str, storage: Storage) -> None:
        super().__init__(url, storage)
        self._contents, self._index, self.newly_indexed = ensure_index(url, storage)
        self._inner_starts = [start for start, _ in self._contents.inner]
        self.count, self.size, self.fields = self._contents.count, self._contents.size, self._contents.fields
        self.indexed = True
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
        index, _ = split_index(self._index if isinstance(self._index, bytes) else self.storage.read(self._index))
        return next(index.positions_of(key), None)

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        count = self._contents.count
        for first in range(0, count, _SCAN_SAMPLES):
            span = range(first, min(first + _SCAN_SAMPLES, count))
            if positions := list(filter(wanted, span)):
                yield from zip(positions, self._take(positions, members), strict=True)
            if span[-1] not in positions:
                yield span[-1], None

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        records = self._recall(positions) or self._look_up(positions)
        size, count = self._contents.size, self._contents.count
        stretches = self.storage.gather(self.url, spans_of(records), size, count=count)[::-1]
        return [self._sample(position, record, stretches.pop()) for position, record in records.items()]

    def _look_up(self, positions: Sequence[int]) -> dict[int, IndexRecord]:
        try:
            with self._read_index() as read:
                is_near = isinstance(self._index, bytes) or urls.is_local(self._index)
                _, records = records_at(read, positions, spare_bytes=None if is_near else 0)
        except BadIndex:
            raise ChangedError.of(self.url) from None
        return dict(zip(positions, records, strict=True))

    def _read_index(self) -> AbstractContextManager[ReadRange]:
        if isinstance(self._index, bytes):
            return nullcontext(held(self._index, 0))
        return self.storage.ranges(self._index, cache=False)

    def _sample(self, position: int, record: IndexRecord, data: bytes) -> RawSample | Damage:
        if flaw := self._contents.flaws.get(str(position)):
            return Damage(self.label, *flaw)
        if record.is_too_large:
            return Damage(self.label, "member too large", f"the sample is past {limits.MEMBER_BYTES}")
        key, members = "", {}
        for member in scan_tar(io.BytesIO(data), fragment=True):
            if isinstance(member, Flaw):
                return Damage(self.label, member.reason, member.detail, offset=record.offset, size=record.size)
            if parts := name_parts(member.name):
                key, members[parts[1]] = parts[0], member.data
        inner_tar = self._contents.inner[bisect_right(self._inner_starts, position) - 1][1]
        label = self._labels.get(class_of(key, inner_tar))
        if key_hash(key) != record.key_hash or label is None:
            return Damage(self.label, "stale index", "the archive has changed since it was opened")
        return {"__key__": key, "__url__": self.label, **members, "cls": members.get("cls", label)}
