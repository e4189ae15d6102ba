"""The index by which a tar is read: the stored one while it fits the shard, and else one that is made on the spot."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from wdspipe.errors import DeniedError, NotFoundError, OutageError, StorageError
from wdspipe.shards.shard import Shard
from wdspipe.shards.tar.headers import BLOCK, ZEROS, checked_size
from wdspipe.shards.tar.index import BadIndex, Index, IndexHeader, IndexRecord, checksum, index_bytes, records_at
from wdspipe.shards.tar.survey import survey_tar
from wdspipe.storage import urls
from wdspipe.storage.spans import SPARE_SHARE
from wdspipe.storage.streams import ChangedError

logger = logging.getLogger("wdspipe")

_INDEX_SHARE = 32
"""A remote index is fetched whole, and kept, once the samples taken are so many times its size."""
_PROBED_SAMPLES = 32
_MOST_DAMAGED = 3
"""In a tar whose headers are all sound, more altered samples than this are other data."""


class StaleIndex(BadIndex):
    """A sound index of what the shard used to hold."""


class MissingIndex(BadIndex):
    """An index that is listed, and not there."""


def checksum_of(header: IndexHeader) -> str:
    """As a manifest lists it."""
    return f"{header.records_checksum:016x}"


class ShardIndex:
    """Finds the records of one shard's samples. They are those of one content: the listed one, or the first seen.

    Attributes:
        url: of the stored index, if there is one.
        made: an index that was built here, and is used in its place.
        shard_size: by the index that last gave records.
    """

    def __init__(self, shard: Shard, url: str | None) -> None:
        self._shard, self.url = shard, url
        self.made: Index | None = None
        self.shard_size = 0
        self._is_suspect = False  # A sample's bytes were not those that were indexed.
        self._is_stored_useless = False
        self._chosen_for: object = None  # The versions of the shard and of its stored index at the last choice.
        self._bytes_taken = 0
        self._fetched_by = 0  # The process that has had the whole index. A fork does not inherit that.

    @property
    def may_have_records(self) -> bool:
        return self.url is not None or self._chosen_for is not None

    def load(self, *, probe: bool = False) -> Index:
        """The stored index, once it has been held against the shard and its listing. Raises `BadIndex`.

        With `probe` it is also held against some samples, which tells a replacement of equal size and first header.
        """
        if self.url is None:
            raise BadIndex("there is none")
        with _as_bad_index():
            index = Index(self._shard.storage.read(self.url))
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
            logger.warning("%s: the index is not used, since %s; `wdspipe index` renews it", shard.label, why)
        return True

    def records(self, positions: Sequence[int]) -> dict[int, IndexRecord] | None:
        """From the chosen index, which may lack the last positions. None without one. Raises `BadIndex`."""
        if self.made is not None:
            header, records = self.made.header, self.made.records_at(positions)
        elif self._is_stored_useless or self.url is None:
            return None
        else:
            with _as_bad_index():
                header, records = self._stored_records(self.url, positions)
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
        shard.index_checksum = shard.index_checksum or checksum_of(header)
        return shard.index_checksum == checksum_of(header)

    def _changed(self) -> ChangedError:
        remedy = "If its index is stale, `wdspipe index --force` renews that"
        return ChangedError(f"{ChangedError.of(self._shard.url)}. {remedy}")

    def _versions(self) -> object:
        storage, index_version = self._shard.storage, None
        with suppress(BadIndex), _as_bad_index():
            index_version = self.url and storage.stat(self.url)
        return storage.stat(self._shard.url), index_version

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
