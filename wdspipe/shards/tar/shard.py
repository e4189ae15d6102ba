"""A WebDataset tar, read through an index where it has a sound one and by its headers otherwise.

That is the stored index while it fits the shard, and else one that is made on the spot.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from wdspipe import limits
from wdspipe.errors import DeniedError, NotFoundError, OutageError, StorageError
from wdspipe.shards.manifest import Entry
from wdspipe.shards.shard import Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.stamps import Stamp, listed_stamp, stamp_by_ends
from wdspipe.shards.tar.grouping import split_name
from wdspipe.shards.tar.headers import BLOCK, ZEROS, checked_size, name_of
from wdspipe.shards.tar.index import (
    SUFFIX,
    SURELY_ALLOWED_BYTES,
    BadIndex,
    Index,
    IndexHeader,
    IndexRecord,
    MissingIndex,
    StaleIndex,
    checksum,
    index_bytes,
    records_at,
    spans_of,
)
from wdspipe.shards.tar.samples import TarSamples
from wdspipe.shards.tar.scan import before_loading
from wdspipe.shards.tar.survey import survey_tar
from wdspipe.shards.tar.unread import LEAST_BYTES, read_heads, stored_bytes
from wdspipe.shards.window import forward
from wdspipe.storage import urls
from wdspipe.storage.spans import SPARE_SHARE
from wdspipe.storage.streams import ChangedError

logger = logging.getLogger("wdspipe")

_ALTERED = "checksum mismatch"
_NOT_USED = "the index is not used, since {}"

_INDEX_SHARE = 32
"""A remote index is fetched whole, and kept, once the samples taken are so many times its size."""
_PROBED_SAMPLES = 32
_MOST_DAMAGED = 3
"""In a tar whose headers are all sound, more altered samples than this are other data."""


class TarShard(Shard):
    """With `leaves_videos`, it gives samples whose videos are read only when they are asked for."""

    leaves_videos = False
    index_url: str | None = None

    @cached_property
    def index(self) -> "ShardIndex":
        return ShardIndex(self)

    def apply_listing(self, listed: Entry) -> None:
        super().apply_listing(listed)
        self.checksum, self.index_checksum = listed.checksum, listed.index_checksum
        if listed.index_folder:
            self.index_url, self.indexed = urls.join(listed.index_folder, listed.name + SUFFIX), True

    def refresh(self, *, few: bool) -> None:
        """The listing is held against the shard only if that has another size, or is newer than its index."""
        if self.size is None:
            return
        with suppress(OSError):  # A missing file is reported when it is read.
            status = os.stat(self.url)
            is_newer = self.index_url and status.st_mtime_ns > modified(self.index_url)
            if (status.st_size != self.size or is_newer) and (wrong := self.check_listing()):
                self.index.warn(wrong.detail)
                self._drop_listing(is_stale=status.st_size != self.size)

    def check_listing(self, *, probe: bool = False) -> Damage | None:
        """What is wrong with the listing, which is then dropped. `probe` is as for `ShardIndex.load`."""
        try:
            if self.indexed:
                self.index.load(probe=probe)
            elif self.size is not None and (size := self.storage.size(self.url)) not in (None, self.size):
                detail = f"it has {size:,} bytes, and {self.size:,} are listed"
                self._drop_listing(is_stale=True)
                return Damage(self.label, "wrong listing", detail, samples=0)
        except BadIndex as why:
            self._drop_listing(is_stale=isinstance(why, StaleIndex))
            problem = "missing index" if isinstance(why, MissingIndex) else "stale index"
            return Damage(self.label, problem, _NOT_USED.format(why), samples=0)
        return None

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
            read, may_leave = forward(stream), self.leaves_videos and self.indexed and stream.seekable()
            for position, record in enumerate(index):
                if not wanted(position):
                    yield position, None
                    continue
                offset, size, expected, _ = record
                if may_leave and size >= LEAST_BYTES and (heads := read_heads(self, {position: record})):
                    yield position, heads[position]
                    continue
                if size > SURELY_ALLOWED_BYTES:
                    size = 0 if record.is_too_large else size
                    before_loading.get()(size)
                data = read(offset, size)
                if size and checksum(data) == expected:
                    yield position, tar.parse(data)
                    continue
                if len(data) == size > 0 and not urls.is_local(self.url):  # The cache may be to blame.
                    (data,) = self._stretches({position: record}, index.header.shard_size)
                if len(data) == size > 0 and checksum(data) != expected:
                    self.index.choose(is_suspect=True)  # It raises if the shard has other samples.
                yield position, self._verified(tar, record, data)

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        """What is damaged is tried once more, after a new look at the shard and its index."""
        if not self.index.may_have_records:
            return super()._take(positions, members)
        taken = self._take_by_index(positions)
        damaged = {at: entry.reason for at, entry in zip(positions, taken, strict=True) if isinstance(entry, Damage)}
        if not damaged:
            return taken
        if self.index.choose(is_suspect=_ALTERED in damaged.values()):
            return self._take_by_index(positions)
        again = dict(zip(damaged, self._take_by_index(list(damaged)), strict=True))
        return [again.get(at, entry) for at, entry in zip(positions, taken, strict=True)]

    def _take_by_index(self, positions: Sequence[int]) -> list[RawSample | Damage]:
        records = self._records(positions)
        if not records:
            return super()._take(positions, None)
        tar, stretches = TarSamples(self.url, self.storage), self._stretches(records, self.index.shard_size)
        stretches.reverse()  # Each is let go as its sample is made, or a block would be held twice.
        taken = [self._verified(tar, record, stretches.pop()) for record in records.values()]
        return taken + [self._absent for _ in positions[len(taken) :]]

    def _read_heads(self, positions: Sequence[int]) -> dict[int, RawSample]:
        """Where that fails, reading the samples whole reports why."""
        heads = self.attempt(lambda: read_heads(self, self._records(positions)))
        return {} if isinstance(heads, Damage) else heads

    def _stretches(self, records: Mapping[int, IndexRecord], size: int) -> list[bytes]:
        checksums = {at: record[2] for at, record in records.items()}
        return self.storage.gather(self.url, spans_of(records), size, checksums=checksums)

    def _look_up(self, positions: Sequence[int]) -> Mapping[int, IndexRecord]:
        with suppress(BadIndex):
            return self.index.records(positions)
        self.index.choose()
        with suppress(BadIndex):  # It has changed once more.
            return self.index.records(positions)
        return {}

    def _usable_index(self) -> Index | None:
        """One that is only missing or corrupt may come back, so it is looked for each time."""
        try:
            return self.index.load() if self.indexed else None
        except BadIndex as why:
            if self.pinned:
                self.index.choose()  # It raises if the shard has other samples.
            elif isinstance(why, StaleIndex):
                self._drop_listing(is_stale=True)
            self.index.warn(_NOT_USED.format(why))
            return None

    def _drop_listing(self, *, is_stale: bool) -> None:
        """Treat the shard as a foreign one from here on."""
        self.index_url, self.indexed, self.index_checksum = None, False, None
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


@dataclass(eq=False)
class ShardIndex:
    """Finds the records of one shard's samples. They are those of one content: the listed one, or the first seen.

    Attributes:
        made: an index that was built here, and is used in place of the stored one.
        shard_size: by the index that last gave records.
    """

    _shard: TarShard
    made: Index | None = None
    shard_size: int = 0
    _is_suspect: bool = False  # A sample's bytes were not those that were indexed.
    _is_stored_useless: bool = False
    _chosen_for: object = None  # The versions of the shard and of its stored index at the last choice.
    _bytes_taken: int = 0
    _fetched_by: int = 0  # The process that has had the whole index. A fork does not inherit that.
    _has_warned: bool = False

    @property
    def may_have_records(self) -> bool:
        return self._shard.indexed or self._chosen_for is not None

    def warn(self, trouble: str) -> None:
        if not self._has_warned:
            logger.warning("%s: %s; `wdspipe index` renews it", self._shard.label, trouble)
        self._has_warned = True

    def load(self, *, probe: bool = False) -> Index:
        """The stored index, once it has been held against the shard and its listing. Raises `BadIndex`.

        With `probe` it is also held against some samples, which tells a replacement of equal size and first header.
        """
        if (url := self._shard.index_url) is None:
            raise BadIndex("there is none")
        with _as_bad_index():
            index = Index(self._shard.storage.read(url))
        if self._is_replaced(index) or (probe and self._has_other_samples(index)):
            raise StaleIndex("it is stale: the shard has been replaced")
        self._check(index.header)
        return index

    def make(self) -> int:
        """Read the shard through for an index, which a compressed one cannot have. Gives the number of positions."""
        versions = self._versions()
        survey = survey_tar(self._shard.url, self._shard.storage)
        if survey.index and not survey.damage and not self._is_expected(survey.index.header):
            raise self._changed()
        self.made, self._chosen_for = survey.index, versions
        return survey.count

    def choose(self, *, is_suspect: bool = False) -> bool:
        """Choose between the stored index and a made one. False if neither file has changed since the last time.

        A shard `is_suspect` once a sample has failed its checksum, and all its samples are then compared.

        Raises:
            ChangedError: the shard has other samples, so positions in it have lost their meaning.
        """
        from wdspipe.shards.recent import recent_indexes  # Local commands start sooner without it.

        recent_indexes.drop(self)
        versions, shard = self._versions(), self._shard
        if versions == self._chosen_for and self._is_suspect >= is_suspect:
            return False
        self._is_suspect |= is_suspect
        try:
            self.load(probe=True)
            self.made, self._is_stored_useless, self._chosen_for = None, False, versions
        except BadIndex as why:
            shard.storage.forget(shard.url)
            if isinstance(why, StaleIndex):
                raise self._changed() from None
            self.make()
            self._is_stored_useless = True
            self.warn(_NOT_USED.format(why))
        return True

    def records(self, positions: Sequence[int]) -> dict[int, IndexRecord]:
        """From the chosen index, which may lack the last positions. There are none without one. Raises `BadIndex`."""
        if self.made is not None:
            header, records = self.made.header, self.made.records_at(positions)
        elif self._is_stored_useless or self._shard.index_url is None:
            return {}
        else:
            with _as_bad_index():
                header, records = self._stored_records(self._shard.index_url, positions)
            self._check(header)
        self.shard_size = header.shard_size
        return dict(zip(positions, records, strict=False))

    def _stored_records(self, url: str, positions: Sequence[int]) -> tuple[IndexHeader, list[IndexRecord]]:
        shard, spare_bytes = self._shard, None
        if not urls.is_local(url):
            sample_bytes = (shard.size or 0) // (shard.count or 1)
            spare_bytes = len(positions) * sample_bytes // SPARE_SHARE
            if not self._bytes_taken:  # A first visit may fetch one sample's worth more, to spare a request.
                spare_bytes = max(spare_bytes, sample_bytes)
            self._bytes_taken += len(positions) * sample_bytes
            if index := self._remembered(url):
                return index.header, index.records_at(positions)
        with shard.storage.ranges(url, checked=True) as read:
            return records_at(read, positions, spare_bytes=spare_bytes)

    def _remembered(self, url: str) -> Index | None:
        """A remote index, once it is worth fetching whole. Only then can its checksum be checked."""
        from wdspipe.shards.recent import recent_indexes

        index: Index | None = recent_indexes.get(self)
        is_worth = self._bytes_taken >= _INDEX_SHARE * index_bytes(self._shard.count or 0)
        spares_calls = urls.scheme(url) == "hf" and self._fetched_by != os.getpid()  # The Hub limits calls, not bytes.
        if index is None and (is_worth or spares_calls):
            index, self._bytes_taken, self._fetched_by = Index(self._shard.storage.read(url)), 0, os.getpid()
            recent_indexes.put(self, index, len(index.data))
        return index

    def _check(self, header: IndexHeader) -> None:
        if not self._is_expected(header):
            raise StaleIndex("it disagrees with the manifest")

    def _is_expected(self, header: IndexHeader) -> bool:
        shard = self._shard
        if shard.indexed and (header.count != shard.count or shard.size not in (None, header.shard_size)):
            return False
        shard.index_checksum = shard.index_checksum or header.listed_checksum
        return shard.index_checksum == header.listed_checksum

    def _changed(self) -> ChangedError:
        remedy = "If its index is stale, `wdspipe index --force` renews that"
        return ChangedError(f"{ChangedError.of(self._shard.url)}. {remedy}")

    def _versions(self) -> object:
        shard, index_version = self._shard, None
        with suppress(BadIndex), _as_bad_index():
            index_version = shard.index_url and shard.storage.stat(shard.index_url)
        return shard.storage.stat(shard.url), index_version

    def _is_replaced(self, index: Index) -> bool:
        """Whether the shard has other content. One that is only cut or altered is sorted out sample by sample."""
        url, storage = self._shard.url, self._shard.storage
        size = storage.size(url)
        with storage.ranges(url, cache=False) as read:
            first = read(0, BLOCK)
            if checksum(first) != index.header.first_block and checked_size(first) is not None:
                return True
            if size is None or size == index.header.shard_size:
                return False
            if size > index.header.shard_size:
                return True
            # A shorter shard that ends like an archive, where ours had a sample, was written anew.
            end = max(size - 2 * BLOCK, 0)
            if size % BLOCK or read(end, 2 * BLOCK) != 2 * ZEROS:
                return False
            return any(record.offset + record.size > end for record in index)

    def _has_other_samples(self, index: Index) -> bool:
        """It is read through if it is suspect, or a probe fails. One is of the last sample, which any shift reaches."""
        url, storage = self._shard.url, self._shard.storage
        if storage.size(url) != index.header.shard_size:
            return False
        backwards = range(index.header.count)[:: -(index.header.count // _PROBED_SAMPLES + 1)]
        probes = [each for each in index.records_at(backwards[::-1]) if not (each.damaged or each.is_too_large)]
        with storage.ranges(url, cache=False) as read:
            if not self._is_suspect and all(checksum(read(each.offset, each.size)) == each.checksum for each in probes):
                return False
        storage.forget(url)
        survey = survey_tar(url, storage)
        if survey.index is None or any(damage.samples for damage in survey.damage):
            return False
        altered = [(then, now) for then, now in zip(index, survey.index, strict=False) if then != now]
        has_other_keys = any(then.key_hash != now.key_hash for then, now in altered)
        return has_other_keys or len(altered) > _MOST_DAMAGED or 1 < len(altered) == index.header.count


@contextmanager
def _as_bad_index() -> Iterator[None]:
    """The shard can be read without its index, unless the store is down."""
    try:
        yield
    except OutageError:
        raise
    except (NotFoundError, DeniedError):
        raise MissingIndex("it is missing") from None
    except StorageError as error:
        raise BadIndex(f"it cannot be read ({error})") from None
