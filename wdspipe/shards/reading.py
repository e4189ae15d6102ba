"""Reading shards in stored order, and going on past damage."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

from wdspipe.errors import DataError, StorageError
from wdspipe.shards.finding.locate import is_shard_name
from wdspipe.shards.shard import READ_FAILED, Damage, Found, Members, RawSample, Shard
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.failures import Interrupted

OnError: TypeAlias = Literal["skip", "raise"]

logger = logging.getLogger("wdspipe")


def warn(damage: Damage) -> None:
    logger.warning("%s", damage)


def find_holes(shards: Sequence[Shard]) -> None:
    """Settle them now, so that no shard that is there can pass for one later."""
    for pattern, storage in {shard.pattern: shard.storage for shard in shards if shard.pattern}.items():
        if pattern.holes is None and not _is_left_to_cache(pattern.names[0], storage):
            pattern.find_holes(storage)


def _is_left_to_cache(url: str, storage: Storage) -> bool:
    """Whether its store is down, and need not be waited for as long as there are copies."""
    try:
        if storage.cache_dir is not None:
            with suppress(StorageError):
                storage.remote.version(url, once=True)
    except Interrupted:
        return True
    return False


def scan_losslessly(shard: Shard, members: Members = None) -> Iterator[Found]:
    """As `Shard.scan`, but it raises as `stop_at_failed_read` does."""
    for position, entry in shard.scan(None, members):
        if isinstance(entry, Damage):
            stop_at_failed_read(entry)
        yield position, entry


def stop_at_failed_read(damage: Damage) -> None:
    """Raise `StorageError` where going on would lose samples that a second try may get."""
    if damage.reason == READ_FAILED:
        raise StorageError(f"{damage}; the same command goes on from here")


def whole_samples(
    shards: Sequence[Shard], on_damage: Callable[[Damage], None] = warn
) -> Generator[tuple[int, RawSample], None, None]:
    """The samples that are whole, each after its position in the set, where damaged ones keep theirs.

    `on_damage` hears of the first damage of each kind in a shard, and the rest is counted in a warning.

    Raises:
        DataError: there is damage, and not one sample.
    """
    return ResumablePass(shards, on_damage).rest()


class ResumablePass:
    """How far `whole_samples` has come. It outlives a generator that an outage has ended."""

    def __init__(self, shards: Sequence[Shard], on_damage: Callable[[Damage], None]) -> None:
        self._shards, self._on_damage = shards, on_damage
        self._number = self._start = 0  # The present shard, and the position in the set at which it begins.
        self._reached = self._unreported = 0
        self._reported: set[str] = set()
        self._first_damage: Damage | None = None
        self._has_sample = False

    def rest(self) -> Generator[tuple[int, RawSample], None, None]:
        for shard in self._shards[self._number :]:
            if self._number == 1:  # Not sooner, so that a glance at a set stays cheap.
                find_holes(self._shards)
            for position, entry in shard.scan(self._reached.__le__ if self._reached else None):
                if isinstance(entry, Damage):
                    self._reached = position + entry.samples
                    self._note(entry)
                else:
                    self._reached, self._has_sample = position + 1, True
                    yield self._start + position, entry
            if self._unreported:
                logger.warning("%s: %s more samples were lost", shard.label, f"{self._unreported:,}")
            self._number, self._start = self._number + 1, self._start + self._reached
            self._reached, self._unreported, self._reported = 0, 0, set()
        if self._first_damage and not self._has_sample:
            raise nothing_readable(self._first_damage)

    def _note(self, damage: Damage) -> None:
        self._first_damage = self._first_damage or damage
        if damage.reason in self._reported:
            self._unreported += damage.samples
        else:
            self._reported.add(damage.reason)
            self._on_damage(damage)


def nothing_readable(first: Damage) -> DataError:
    """The error for shards without one readable sample. A file not even named as a shard is more likely a source."""
    if urls.is_local(first.shard) and not is_shard_name(first.shard):
        return DataError(f"no sample could be read: {first}; if it is no shard, `wdspipe convert` makes shards of it")
    return DataError(f"no sample could be read: {first}")
