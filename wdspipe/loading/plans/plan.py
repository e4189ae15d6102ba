"""Which samples a block stands for, with an index and without one."""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wdspipe.loading.contents import Catalog
from wdspipe.loading.plans.blocks import Backlog, Block, Stretches, cut_block, deal_evenly, in_pieces, pool
from wdspipe.loading.shuffling import permute, seed_of

_PLENTY = 8
"""With this many units for each reader, one more or less is no matter."""


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """A pass over a source is a line of `units`, and pass `p` lies at `p * units` on a line without end.

    States keep the plan, since an index may appear later and a new layout would choose other stripes.

    Attributes:
        shuffle, endless: the loader's `shuffle` and `resampled`, which a run cannot change.
        block_samples, block_bytes: the most in a block, and the bytes that it is planned to hold.
        first_block: fewer samples for a reader's first block, so that its first batch is soon there; or 0.
        group: this many neighbours are read together, and then spread over their block.
        turned_from: from this pass on, an unshuffled endless stream begins each pass at another place. Its readers
            could otherwise meet the same shard in every pass, and one whose shard is bad would starve.
        passes: how many an epoch has, in a finite mix. With 2.3 it takes three numbers, and the last is a short pass.
        catalog: the shards that it was made for, if the source has others by now.
    """

    indexed: ClassVar[bool]

    shuffle: bool
    endless: bool
    units: int
    block_samples: int
    block_bytes: int | None = None
    first_block: int = 0
    group: int = 1
    turned_from: int | None = None
    passes: float = 1
    catalog: Catalog | None = field(default=None, compare=False, repr=False)

    @property
    @abstractmethod
    def block_units(self) -> int:
        """The most units in one block."""

    @abstractmethod
    def cut(self, todo: list[Stretches], is_first: bool) -> tuple[Block, list[Stretches]]:
        """A reader's next block, and what remains."""

    @abstractmethod
    def spread(self, block: Block, slots: list[int]) -> list[int]:
        """Shuffled slots, with neighbours apart: first comes one of each group, then a second, and so on."""

    @abstractmethod
    def _deal(self, new: list[Backlog], old: Backlog, cheap_stripes: int, has_more: bool) -> None:
        """Share out all the old readers' work. With `has_more`, endless stretches will follow it."""

    def fitted(self, readers: int, cheap_stripes: int) -> "Plan":
        """The plan for that many readers, of which `cheap_stripes` can afford to pass over every shard."""
        must_turn = self.endless and not self.shuffle and readers > 1 and self.turned_from is None
        return replace(self, turned_from=1) if must_turn else self

    def resized(self, to: "Plan") -> "Plan":
        """The plan with the sizes of another's blocks."""
        return replace(self, block_samples=to.block_samples, block_bytes=to.block_bytes, first_block=to.first_block)

    def fraction_of(self, pass_number: int) -> float:
        """The share of the samples that a pass has."""
        return min(self.passes - pass_number % math.ceil(self.passes), 1)

    def passes_before(self, unit: int) -> float:
        """How many came before that unit's own, with a short one as its fraction."""
        epoch, within = divmod(unit // self.units, math.ceil(self.passes))
        return epoch * self.passes + within

    def offset_of(self, pass_number: int) -> int:
        """Where an unshuffled pass begins, before it is reduced to the length of a pass."""
        is_turned = self.turned_from is not None and pass_number >= self.turned_from
        return seed_of(pass_number) >> 2 if is_turned else 0

    def endless_share(self, start: int, reader: int, readers: int) -> Stretches:
        """Readers take stretches in turn. Small sets get small ones, so that all work on the same pass."""
        size = max(1, min(self.block_units, self.units // readers))
        return Stretches(start + reader * size, size, readers * size, None)

    def reopen(self, backlog: Backlog) -> Backlog:
        """The same work, with what is left of its open blocks to be read and packed anew."""
        blocks: list[Block] = []
        for block in backlog.blocks:
            blocks += in_pieces(block, block.left, self.block_samples) if block.packed else [block]
        return Backlog(backlog.todo, blocks)

    def end_with_pass(self, old: Collection[Backlog]) -> tuple[Backlog, int]:
        """All readers' work up to the first pass that none of them has begun, and the number of that pass."""
        pooled, frontier = pool(old)
        assert frontier is not None
        if rest := -frontier % self.units:
            pooled.todo.append(Stretches(frontier, rest))
        return pooled, (frontier + rest) // self.units

    def redeal(self, old: Collection[Backlog], readers: int, cheap_stripes: int) -> list[Backlog]:
        """All that the old readers had left, exactly once, in shares as equal as can be."""
        new = [Backlog() for _ in range(readers)]
        pooled, frontier = pool(old)
        self._deal(new, pooled, cheap_stripes, has_more=frontier is not None)
        if frontier is not None:
            for reader, backlog in enumerate(new):
                backlog.todo.append(self.endless_share(frontier, reader, readers))
        return new


@dataclass(frozen=True, kw_only=True)
class IndexedPlan(Plan):
    """A unit is a place in a permutation of all the source's samples, and a block is a slice of that."""

    indexed = True

    @property
    def block_units(self) -> int:
        return self.block_samples

    def cut(self, todo: list[Stretches], is_first: bool) -> tuple[Block, list[Stretches]]:
        is_small = is_first and 0 < 4 * self.first_block <= todo[0].size
        return cut_block(todo, self.units, self.first_block if is_small else self.block_samples)

    def spread(self, block: Block, slots: list[int]) -> list[int]:
        first, seen = block.start % self.units, Counter[int]()

        def turn_in_group(slot: int) -> int:
            group = (first + slot) // self.group
            seen[group] += 1
            return seen[group]

        return sorted(slots, key=turn_in_group)

    def sample_numbers(self, block: Block, seed: int) -> NDArray[np.int64]:
        """Which of the source's samples each slot holds."""
        units, group = self.units, self.group
        pass_number, first = divmod(block.start, units)
        places = np.arange(first, first + block.stop - block.start, dtype=np.int64)
        if not self.shuffle:
            return (places + self.offset_of(pass_number)) % units
        seed = seed_of(seed, pass_number)
        grouped = places < units // group * group
        places[grouped] = permute(places[grouped] // group, units // group, seed) * group + places[grouped] % group
        # Rotate by a seeded offset, so that neighbours group differently in each pass.
        return (places + seed % units) % units

    def _deal(self, new: list[Backlog], old: Backlog, cheap_stripes: int, has_more: bool) -> None:
        deal_evenly(new, old.blocks, old.todo, self.block_samples)


class Stripe(NamedTuple):
    """The samples of a shard at `first`, `first + every`, and so on. An index counts these alone."""

    shard: int
    first: int
    every: int


@dataclass(frozen=True, kw_only=True)
class StreamedPlan(Plan):
    """A unit is a shard, and a block is the next few samples of `open_shards` units, equally many of each.

    Unlike a shuffle buffer, a block does not depend on the blocks before it, nor one shard's samples on another's.
    When shards are few, each is cut into `stripes` units: stripe 1 of 3 is the samples at positions 1, 4, 7, ...
    """

    indexed = False

    stripes: int = 1
    open_shards: int = 1

    @property
    def block_units(self) -> int:
        return self.open_shards if self.shuffle else 1

    def cut(self, todo: list[Stretches], is_first: bool) -> tuple[Block, list[Stretches]]:
        block, todo = cut_block(todo, self.units, self.block_units)
        if is_first:
            block.each = math.ceil(self.first_block / (block.stop - block.start))
        return block, todo

    def spread(self, block: Block, slots: list[int]) -> list[int]:
        """Groups are long here, so they keep one order, and a batch has each of them wherever it begins."""
        groups: dict[int, list[int]] = {}
        groups_of_a_unit = math.ceil(block.each / self.group)
        for slot in slots:
            groups.setdefault(slot * groups_of_a_unit // block.each, []).append(slot)
        return [slot for turn in zip_longest(*groups.values()) for slot in turn if slot is not None]

    def fitted(self, readers: int, cheap_stripes: int) -> Plan:
        shards = self.units // self.stripes
        stripes = _fewest_stripes(shards, readers, cheap_stripes)
        return Plan.fitted(replace(self, units=shards * stripes, stripes=stripes), readers, cheap_stripes)

    def stripe_of(self, block: Block, unit: int, seed: int) -> Stripe:
        """Which samples a unit of the block stands for."""
        shards = self.units // self.stripes
        pass_number, place = divmod(unit, self.units)
        stripe, shard = divmod(place, shards)
        if not self.shuffle:
            shard = (shard + self.offset_of(pass_number)) % shards
        else:
            shard = int(permute(np.array([shard]), shards, seed_of(seed, pass_number))[0])
        # Stripe 0 is the longest, so it goes to another reader for each shard and pass.
        stripe = (stripe + shard + seed_of(pass_number)) % self.stripes
        return Stripe(shard, stripe + self.stripes * block.stripe, self.stripes * block.stripes)

    def _deal(self, new: list[Backlog], old: Backlog, cheap_stripes: int, has_more: bool) -> None:
        units = sum(stretches.units for stretches in old.todo)
        by_shards = groupby(old.blocks, lambda block: (block.start, block.stripe, block.stripes))
        bundles = [list(blocks) for _, blocks in by_shards]
        if self.endless and (has_more or len(bundles) + units >= len(new)):
            # No reader will run dry, so the blocks of the same shards stay together and are read again only once.
            deal_evenly(new, [], old.todo, self.block_samples, held=_deal_whole(new, bundles))
            return

        # Shards' lengths are not known, so what is open, what is begun and what is untouched are each divided evenly.
        deal_evenly(new, [block for block in old.blocks if block.packed], [], self.block_samples)
        self._deal_stripes(new, [block for block in old.blocks if not block.packed], cheap_stripes)
        if units and _fewest_stripes(units, len(new), cheap_stripes) > 1:
            untouched, todo = [], old.todo
            while todo:
                block, todo = self.cut(todo, is_first=False)
                untouched.append(block)
            self._deal_stripes(new, untouched, cheap_stripes)
        else:
            deal_evenly(new[::-1], [], old.todo, self.block_samples)

    def _deal_stripes(self, new: list[Backlog], blocks: list[Block], cheap_stripes: int) -> None:
        """Deal the units of unopened blocks. If they are few, each is first cut into finer stripes."""
        if not blocks:
            return
        factor = _fewest_stripes(sum(len(block.live_units) for block in blocks), len(new), cheap_stripes)
        # Cap the stripes, since every resume may subdivide them.
        most_stripes = max(_PLENTY, 3 * math.ceil(len(new) / self.units))
        finer: list[tuple[int, Block]] = []
        for block in blocks:
            count = max(1, min(factor, most_stripes // block.stripes))
            finer += [(number, _finer(block, number, count)) for number in range(count)]
        finer.sort(key=lambda entry: entry[0])
        total, dealt = sum(len(block.live_units) / block.stripes for _, block in finer), 0.0
        for _, block in finer:
            owned: dict[int, int] = {}
            for unit in block.live_units:
                reader = int((dealt + 0.5 / block.stripes) / total * len(new))
                owned[reader] = owned.get(reader, 0) | 1 << unit - block.start
                dealt += 1 / block.stripes
            for reader, bits in owned.items():
                new[reader].blocks.append(replace(block, ended=(1 << block.stop - block.start) - 1 ^ bits))


def _fewest_stripes(units: int, readers: int, cheap_stripes: int) -> int:
    """Every stripe passes over its whole shard, so use as few as keep the readers about equally busy."""
    if readers <= cheap_stripes and units < _PLENTY * readers:
        return readers  # Then shards of any sizes divide evenly, and each reader draws on all of them.

    def unevenness(stripes: int) -> float:
        return max(math.ceil(units * stripes / readers) * readers / (units * stripes), 1 + 1 / _PLENTY)

    least = math.ceil(readers / units)
    return min(range(least, min(least + 3, readers) + 1), key=unevenness)


def _deal_whole(new: list[Backlog], bundles: list[list[Block]]) -> list[int]:
    """Give each bundle to the reader that has least, and return how many units the readers then have."""
    totals = [(0, reader) for reader in range(len(new))]
    for bundle in sorted(bundles, key=lambda bundle: len(bundle[-1].live_units), reverse=True):
        total, reader = totals[0]
        new[reader].blocks += [replace(block, drawn=0, age=0) for block in bundle]  # Its buckets start empty.
        heapq.heapreplace(totals, (total + len(bundle[-1].live_units), reader))
    return [total for total, _ in sorted(totals, key=lambda entry: entry[1])]


def _finer(block: Block, number: int, count: int) -> Block:
    """Of the samples that a block and its followers have, every `count`-th, from `number` on."""
    offset = math.ceil((block.offset - number) / count)
    stripe, stripes = block.stripe + block.stripes * number, block.stripes * count
    return Block(block.start, block.stop, offset, block.ended, stripe=stripe, stripes=stripes)
