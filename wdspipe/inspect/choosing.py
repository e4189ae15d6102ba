"""Choosing samples: all that pass a filter, one by key or position, or a few from all over a set."""

import logging
import random
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, groupby, islice, repeat
from typing import TypeAlias

from wdspipe.errors import DataError, StorageError, UsageError
from wdspipe.inspect.shown import shown_size, shown_text
from wdspipe.samples.members import members, sample_size
from wdspipe.samples.sample import Sample
from wdspipe.shards.finding.key_table import hinted_first
from wdspipe.shards.reading import warn, whole_samples
from wdspipe.shards.shard import Damage, RawSample, Shard

logger = logging.getLogger("wdspipe")

_TAKEN_TOGETHER = 64

Placed: TypeAlias = tuple[int, Sample]
"""A position in the whole set, and its sample. Damaged samples keep their positions, as in a `Dataset`."""


@dataclass(frozen=True)
class Filter:
    """What a sample must satisfy.

    Args:
        caption: a regular expression, searched for in the caption whatever the case.
        key: a shell pattern for the whole key.
        min_size, max_size: bytes in all members. min_side, max_side: pixels in both sides of the image.
    """

    caption: str | None = None
    key: str | None = None
    has: Sequence[str] | None = None
    lacks: Sequence[str] | None = None
    min_size: int | None = None
    max_size: int | None = None
    min_side: int | None = None
    max_side: int | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.caption or "")
        except re.error as error:
            raise UsageError(f"the caption pattern {self.caption!r} is not a regular expression: {error}") from None

    def passes(self, sample: Sample) -> bool:
        if self.key is not None and not (sample["__key__"] == self.key or fnmatchcase(sample["__key__"], self.key)):
            return False
        if not all(_has(sample, name) for name in self.has or ()):
            return False
        if any(_has(sample, name) for name in self.lacks or ()):
            return False
        if self.caption is not None:
            caption = shown_text(sample)
            if caption is None or not re.search(self.caption, caption, re.IGNORECASE):
                return False
        has_bounds = self.min_size is not None or self.max_size is not None
        if has_bounds and not _within(sample_size(sample), self.min_size, self.max_size):
            return False
        if self.min_side is None and self.max_side is None:
            return True
        size = shown_size(sample)
        return size is not None and all(_within(side, self.min_side, self.max_side) for side in size)


def _has(sample: Sample, name: str) -> bool:
    """Whether it has a member. `boxes` also finds `boxes.pyd`, and `.JPG` finds `jpg`."""
    name = name.lstrip(".").lower()
    return any(f"{suffix.lower()}.".startswith(f"{name}.") for suffix in members(sample))


def _within(value: int, least: int | None, most: int | None) -> bool:
    return (least is None or value >= least) and (most is None or value <= most)


def passing(
    shards: Sequence[Shard], chosen: Filter | None = None, on_damage: Callable[[Damage], None] = warn
) -> Iterator[Placed]:
    """The samples that pass, in stored order. `on_damage` hears of the first damage of each kind in a shard."""
    chosen = None if chosen == Filter() else chosen
    for position, stored in whole_samples(shards, on_damage):
        sample = Sample(stored)
        if chosen is None or chosen.passes(sample):
            yield position, sample


def some_of(shards: Sequence[Shard], count: int, *, seed: int = 0, group: int = 1) -> Iterator[Placed]:
    """About `count` samples in stored order: from all over an indexed set, in groups, and else the first ones."""
    total = sum(shard.count or 0 for shard in shards)
    if not all(shard.indexed for shard in shards) or total <= count:
        yield from islice(passing(shards), count)
        return
    firsts = random.Random(seed).sample(range(0, total, group), max(count // group, 1))
    positions = sorted(first + step for first in firsts for step in range(group))
    starts = list(accumulate((shard.count or 0 for shard in shards), initial=0))
    for position, _, entry in entries_at(shards, starts, [position for position in positions if position < total]):
        if isinstance(entry, Damage):
            warn(entry)
        else:
            yield position, Sample(entry)


def entries_at(
    shards: Sequence[Shard], starts: Sequence[int], positions: Iterable[int]
) -> Iterator[tuple[int, Shard, RawSample | Damage]]:
    """What stands at some rising positions of a set. A shard without an index is read through only once."""
    for after, group in groupby(positions, partial(bisect_right, starts)):
        shard, start = shards[after - 1], starts[after - 1]
        while some := list(islice(group, _TAKEN_TOGETHER if shard.indexed else None)):
            yield from zip(some, repeat(shard), shard.take([position - start for position in some]))


def find_position(shards: Sequence[Shard], position: int) -> Sample:
    """The sample at a position in the set. Shards with a listed count are passed over unread."""
    left = position
    for shard in shards:
        if shard.count is not None:
            if left < shard.count:
                return _whole(shard.take([left])[0])
            left -= shard.count
            continue
        count = 0
        with closing(shard.scan()) as found:
            for at, entry in found:
                count = at + (entry.samples if isinstance(entry, Damage) else 1)
                if at <= left < count:
                    return _whole(entry)
        left -= count
    raise UsageError(f"there is no position {position:,}: positions start at 0, and there are {position - left:,}")


def find_key(shards: Sequence[Shard], key: str) -> Sample | None:
    """A sample with this key. A shard that cannot be read is reported and passed over."""
    for shard in hinted_first(_likeliest_first(shards, key), key):
        if shard.indexed:
            try:
                position = shard.position_of(key)
            except StorageError as error:
                logger.warning("%s", shard.failure(error))
                continue
            if position is not None:
                return _whole(shard.take([position])[0])
            continue
        with closing(shard.scan()) as found:
            for _, entry in found:
                if isinstance(entry, Damage) and (entry.key != key or not entry.samples):
                    warn(entry)
                elif isinstance(entry, Damage) or entry["__key__"] == key:
                    return _whole(entry)
    return None


def _likeliest_first(shards: Sequence[Shard], key: str) -> Sequence[Shard]:
    """The shards in the order to search. A key that `convert` numbered lies at that position or just before."""
    if not key.isdecimal() or len(key) > 18 or not all(shard.indexed for shard in shards):
        return shards
    ends = list(accumulate(shard.count or 0 for shard in shards))
    at = bisect_right(ends, int(key))
    return shards if at == len(shards) else [*shards[at::-1], *shards[at + 1 :]]


def _whole(entry: RawSample | Damage) -> Sample:
    if isinstance(entry, Damage):
        raise DataError(str(entry))
    return Sample(entry)
