"""A WebDataset tar, read through its index where it has a sound one and by its headers otherwise."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from wdspipe import limits
from wdspipe.shards.listings import Listed
from wdspipe.shards.shard import MISSING_SAMPLES, Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.stamps import Stamp, listed_stamp, stamp_by_ends
from wdspipe.shards.tar.grouping import split_name
from wdspipe.shards.tar.headers import BLOCK, checked_size, name_of
from wdspipe.shards.tar.index import (
    SUFFIX,
    SURELY_ALLOWED_BYTES,
    BadIndex,
    Index,
    IndexRecord,
    checksum,
    spans_of,
)
from wdspipe.shards.tar.samples import TarSamples
from wdspipe.shards.tar.scan import before_loading
from wdspipe.shards.tar.shard_index import ShardIndex, StaleIndex
from wdspipe.shards.tar.unread import LEAST_BYTES, read_heads, stored_bytes
from wdspipe.storage import urls

logger = logging.getLogger("wdspipe")

_ALTERED = "checksum mismatch"


class TarShard(Shard):
    """With `leaves_videos`, it gives samples whose videos are read only when they are asked for."""

    leaves_videos = False
    _listed_index: str | None = None
    _has_warned = False

    @cached_property
    def index(self) -> ShardIndex:
        return ShardIndex(self, self._listed_index)

    def apply_listing(self, listed: Listed) -> None:
        super().apply_listing(listed)
        self.checksum, self.index_checksum = listed.entry.checksum, listed.entry.index_checksum
        if listed.entry.indexed and listed.index_folder:
            self._listed_index, self.indexed = urls.join(listed.index_folder, listed.entry.name + SUFFIX), True
            vars(self).pop("index", None)

    def refresh(self, *, few: bool) -> None:
        """The index is held against the shard only if that has another size, or is newer."""
        if self.size is None:
            return
        with suppress(OSError):  # A missing file is reported when it is read.
            status = os.stat(self.url)
            try:
                if self.index.url is None:
                    if status.st_size != self.size:
                        raise StaleIndex("the shard's size is not the listed one")
                elif status.st_size != self.size or status.st_mtime_ns > modified(self.index.url):
                    self.index.load()
            except BadIndex as why:
                self._warn(why)
                self.drop_listing(is_stale=isinstance(why, StaleIndex) or status.st_size != self.size)

    @property
    def group_samples(self) -> int:
        return 1 if self.leaves_videos and self.indexed else super().group_samples

    def take(self, positions: Sequence[int], members: Members = None) -> list[RawSample | Damage]:
        if not (self.leaves_videos and self.indexed):
            return super().take(positions, members)
        asked, heads = vars(self).pop("_heads", ((), {}))
        heads = heads if set(positions).issubset(asked) else self._read_heads(positions)
        others = [at for at in positions if at not in heads]
        taken = dict(zip(others, super().take(others, members) if others else (), strict=True))
        return [heads.get(at) or taken[at] for at in positions]

    def sizes(self, positions: Sequence[int]) -> list[int]:
        if not (self.leaves_videos and self.indexed):
            return super().sizes(positions)
        sizes, heads = super().sizes(positions), self._read_heads(positions)
        self._heads = positions, heads
        return [stored_bytes(heads[at]) if at in heads else size for at, size in zip(positions, sizes, strict=True)]

    def count_samples(self) -> int:
        if self.count is None or not self.indexed:
            self.count = self.index.make()
        return self.count

    def position_of(self, key: str) -> int | None:
        index = self.index.made or self._usable_index()
        if index is None:
            return super().position_of(key)
        return next(index.positions_of(key), None)

    def check_pinned(self) -> None:
        if not self.indexed:  # Else each sample is held against the index, and that against the listing.
            super().check_pinned()

    def _look(self) -> Stamp:
        if not self.indexed:
            return stamp_by_ends(self)
        if self.index_checksum is None:  # Older manifests lack it, and the index's header then tells.
            self._look_up([])
        listed = listed_stamp(self)
        if listed.checksum:
            return listed
        # A state may know another program's tar from before it had an index.
        return replace(stamp_by_ends(self), index_checksum=listed.index_checksum)

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        index = self._usable_index()
        tar = TarSamples(self.url, self.storage, self if self.leaves_videos else None)
        if index is None:
            yield from tar.scan(wanted)
            return
        with self.storage.open(self.url) as stream:
            reached, seekable, is_remote = 0, stream.seekable(), not urls.is_local(self.url)
            for position, record in enumerate(index):
                if not wanted(position):
                    yield position, None
                    continue
                offset, size, expected, _ = record
                may_leave = self.leaves_videos and seekable and self.indexed and size >= LEAST_BYTES
                if may_leave and (heads := read_heads(self, {position: record}, self._take_whole)):
                    yield position, heads[position]
                    continue
                if not 0 < size <= SURELY_ALLOWED_BYTES:
                    if record.damaged or record.is_too_large:
                        yield position, self._verified(tar, record, b"")
                        continue
                    before_loading.get()(size)
                if seekable and reached != offset:
                    reached = stream.seek(offset)
                while reached < offset and (data := stream.read(min(offset - reached, 1 << 20))):
                    reached += len(data)
                data = stream.read(size)
                reached += len(data)
                if size and checksum(data) == expected:
                    yield position, tar.parse(data)
                    continue
                if is_remote and len(data) == size:  # The cache may be to blame.
                    (data,) = self._stretches({position: record}, index.header.shard_size)
                if len(data) == size and checksum(data) != expected:
                    self.index.choose(is_suspect=True)  # It raises if the shard has other samples.
                yield position, self._verified(tar, record, data)

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        """What goes wrong is tried once more, after a new look at the shard and its index."""
        if not self.index.may_have_records:
            return super()._take(positions, members)
        taken: dict[int, RawSample | Damage] = {}
        with suppress(BadIndex):
            first = self._take_by_index(positions)
            if not any(isinstance(entry, Damage) for entry in first):
                return first
            taken = dict(zip(positions, first, strict=True))
        reasons = {entry.reason for entry in taken.values() if isinstance(entry, Damage)}
        has_changed = self.index.choose(is_suspect=_ALTERED in reasons)
        again = [at for at in positions if has_changed or at not in taken or isinstance(taken[at], Damage)]
        try:
            taken.update(zip(again, self._take_by_index(again), strict=True))
        except BadIndex:  # It has changed once more.
            taken.update(zip(again, super()._take(again, members), strict=True))
        return [taken[position] for position in positions]

    def _take_by_index(self, positions: Sequence[int]) -> list[RawSample | Damage]:
        records = self._recall(positions) or self.index.records(positions)
        if records is None:
            return super()._take(positions, None)
        tar, stretches = TarSamples(self.url, self.storage), self._stretches(records, self.index.shard_size)
        stretches.reverse()  # Each is let go as its sample is made, or a block would be held twice.
        taken = [self._verified(tar, record, stretches.pop()) for record in records.values()]
        absent = Damage(self.label, MISSING_SAMPLES, "it holds fewer samples than are listed for it")
        return taken + [absent] * (len(positions) - len(taken))

    def _read_heads(self, positions: Sequence[int]) -> dict[int, RawSample]:
        """Where that fails, reading the samples whole reports why."""

        def read() -> dict[int, RawSample]:
            return read_heads(self, self._recall(positions) or self._look_up(positions), self._take_whole)

        heads = self.attempt(read)
        return {} if isinstance(heads, Damage) else heads

    def _take_whole(self, position: int) -> RawSample | Damage:
        return super().take([position])[0]

    def _stretches(self, records: Mapping[int, IndexRecord], size: int) -> list[bytes]:
        checksums = {at: record[2] for at, record in records.items()}
        return self.storage.gather(self.url, spans_of(records), size, checksums=checksums)

    def _look_up(self, positions: Sequence[int]) -> Mapping[int, IndexRecord]:
        with suppress(BadIndex):
            return self.index.records(positions) or {}
        self.index.choose()
        with suppress(BadIndex):
            return self.index.records(positions) or {}
        return {}

    def _usable_index(self) -> Index | None:
        """One that is only missing or corrupt may come back, so it is looked for each time."""
        if self.index.url is not None:
            try:
                return self.index.load()
            except BadIndex as why:
                if self.pinned:
                    self.index.choose()  # It raises if the shard has other samples.
                    return None
                self._warn(why)
                if isinstance(why, StaleIndex):
                    self.drop_listing(is_stale=True)
        return None

    def _warn(self, why: BadIndex) -> None:
        if not self._has_warned:
            logger.warning("%s: the index is not used, since %s; `wdspipe index` renews it", self.label, why)
        self._has_warned = True

    def drop_listing(self, *, is_stale: bool) -> None:
        """Treat the shard as a foreign one from here on."""
        self.index.url, self.indexed, self.index_checksum = None, False, None
        if is_stale:
            self.count = self.size = self.fields = self.checksum = None

    def _verified(self, tar: TarSamples, record: IndexRecord, data: bytes) -> RawSample | Damage:
        if data and checksum(data) == record.checksum:
            return tar.parse(data)
        if record.damaged:
            return Damage(self.label, "damaged when indexed", "`wdspipe verify` describes the damage")
        if record.is_too_large:
            reason, detail = "member too large", f"the sample is past {limits.MEMBER_BYTES}"
        elif len(data) < record.size:
            reason, detail = "cut shard", "it ends before this sample does"
        else:
            reason, detail = _ALTERED, "the sample's bytes are not those that were indexed"
        parts = checked_size(data[:BLOCK]) is not None and split_name(name_of(data).decode(errors="replace"))
        return Damage(self.label, reason, detail, 1, parts[0] if parts else None, record.offset, record.size)


def modified(path: str) -> int:
    """A local file's time, or -1 without the file."""
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return -1
