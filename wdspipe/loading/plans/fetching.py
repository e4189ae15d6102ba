"""From a block's numbers to its stored samples."""

import ctypes
import math
import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from wdspipe.loading.locate import LocatedSource
from wdspipe.loading.plans.blocks import Block
from wdspipe.loading.plans.plan import IndexedPlan, Plan, StreamedPlan, Stripe
from wdspipe.loading.shuffling import seed_of, spread
from wdspipe.shards.shard import ENDING_REASONS, MISSING_SAMPLES, Damage, Found, Members, RawSample, Shard
from wdspipe.shards.tar.scan import before_loading
from wdspipe.shards.tar.unread import stored_bytes
from wdspipe.threads import in_background, map_in_threads

P = TypeVar("P", bound=Plan)
T = TypeVar("T")
_Place: TypeAlias = tuple[int, int, int]
"""A slot, a shard's number, and a position in that."""

_REMOTE_THREADS = 32
_release_free_memory = getattr(ctypes.CDLL(None), "malloc_trim", None)

_LEEWAY = 0.25
"""The share by which a block may exceed its planned bytes before it is divided. Chance alone seldom does that."""


class BlockSample(NamedTuple):
    """A sample, its place in the block, and its place in the source."""

    slot: int
    shard: int
    position: int
    sample: RawSample


@dataclass
class BlockContents:
    """What was read for a block.

    Attributes:
        each: if it is streamed, how many samples of every unit.
        following: the blocks with the rest of its units' samples.
        begun_units: how many units this was the first reading of.
    """

    samples: list[BlockSample] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    each: int = 0
    following: list[Block] = field(default_factory=list)
    begun_units: int = 0

    def add(self, slot: int, shard: int, position: int, entry: RawSample | Damage) -> None:
        if isinstance(entry, Damage):
            self.damage.append(entry)
        else:
            self.samples.append(BlockSample(slot, shard, position, entry))


class Fetcher(ABC, Generic[P]):
    """Reads the blocks of one plan. Remote shards are read side by side, and one block ahead."""

    def __init__(self, source: LocatedSource, plan: P, seed: int) -> None:
        self._source = source
        self._plan = plan
        self._seed = seed
        self._threads = 1 if source.is_local else _REMOTE_THREADS
        self._ahead: tuple[object, Future[BlockContents]] | None = None
        self._closed = threading.Event()

    @cached_property
    def shards(self) -> dict[int, Shard]:
        """By their numbers in the plan, without those that have left the source since."""
        return {number: self._source.shards[at] for number, at in enumerate(self.present_numbers) if at is not None}

    @cached_property
    def present_numbers(self) -> Sequence[int | None]:
        """Where each of the plan's shards stands among the source's, if it is still there."""
        catalog, source = self._plan.catalog, self._source
        return catalog.find_in(source.contents.catalog) if catalog else range(len(source.shards))

    def read(self, block: Block) -> BlockContents:
        if self._ahead is not None:
            (expected, future), self._ahead = self._ahead, None
            contents = future.result()
            if expected == (block.extent, block.packed):
                return contents
        return self._read(block)

    def expect(self, block: Block) -> None:
        """Begin to read a block that will be asked for next."""
        if not self._source.is_local and self._ahead is None:
            future = in_background(lambda: self._read_remote(block), unwanted=self._closed)
            self._ahead = (block.extent, block.packed), future

    def close(self) -> None:
        self._closed.set()
        if self._ahead is None:
            self._release()
        else:
            self._ahead[1].add_done_callback(lambda _: self._release())

    def _read_remote(self, block: Block) -> BlockContents:
        contents = self._read(block)
        if _release_free_memory:  # Or each fetching thread's arena would keep its peak.
            _release_free_memory(0)
        return contents

    def _is_kept(self, number: int, position: int) -> bool:
        """Whether the source still has a sample that it had when the plan was made."""
        shard = self.shards.get(number)
        if shard is None or (self._source.limit and position >= (shard.count or 0)):
            return False
        if shard.chosen is None:
            return True
        at = int(shard.chosen.searchsorted(position))
        return at < len(shard.chosen) and bool(shard.chosen[at] == position)

    @abstractmethod
    def _read(self, block: Block) -> BlockContents: ...

    def _release(self) -> None:
        """Close any open shards."""


class IndexedFetcher(Fetcher[IndexedPlan]):
    """Takes a block's samples by position. One that proves too large is divided by the sizes in the index."""

    def _read(self, block: Block) -> BlockContents:
        numbers = self._plan.sample_numbers(block, self._seed)
        slots = np.argsort(numbers)
        if block.packed:
            slots = slots[[bool(block.packed >> slot & 1) for slot in slots.tolist()]]
        shards, positions = (self._plan.catalog or self._source.catalog).places_of(numbers[slots])
        places = list(zip(slots.tolist(), shards.tolist(), positions.tolist(), strict=True))
        if self._plan.catalog is not None:
            places = [place for place in places if self._is_kept(*place[1:])]
        contents, most_bytes = BlockContents(), self._plan.block_bytes
        if most_bytes and block.digest is None and (later := self._too_much(places, most_bytes)):
            places = [place for place in places if not later >> place[0] & 1]
            contents.following = [block.only(later)]
        contents.begun_units = len(places)
        taken = self._visit(places, lambda shard, positions: shard.take(positions, self._source.members))
        for place, entry in zip(places, taken, strict=True):
            contents.add(*place, entry)
        contents.samples.sort()
        return contents

    def _too_much(self, places: list[_Place], most_bytes: int) -> int:
        """The slots to leave for later, if the samples are too large for one block. The blocks are about equal."""
        sizes = self._visit(places, lambda shard, positions: shard.whole.sizes(positions))
        total = sum(sizes)
        if total <= most_bytes * (1 + _LEEWAY):
            return 0
        by_slot = sorted((place[0], size) for place, size in zip(places, sizes, strict=True))
        last = bisect_left(list(accumulate(size for _, size in by_slot)), total / math.ceil(total / most_bytes))
        return sum(1 << slot for slot, _ in by_slot[last + 1 :])

    def _visit(self, places: list[_Place], ask: Callable[[Shard, list[int]], list[T]]) -> list[T]:
        """What each shard says of its places, which are in stored order."""
        visits: dict[int, list[int]] = {}
        for _, shard, position in places:
            visits.setdefault(shard, []).append(position)
        answers = map_in_threads(lambda shard: ask(self.shards[shard], visits[shard]), [*visits], self._threads)
        return [each for answer in answers for each in answer]


class Cursor:
    """One stripe of one shard, read forwards from `index`. Without a shard it is empty.

    Attributes:
        held_bytes: of the samples that the last `fill` came to. The one beyond counts twice, as a tar's reader has
            already loaded the start of the next.
    """

    def __init__(self, shard: Shard | None, stripe: Stripe, index: int, members: Members) -> None:
        self.stripe = stripe
        self.index = index
        self.positions = self.held_bytes = 0
        self.is_broken = False
        self._held: deque[Found] = deque()
        _, first, every = stripe
        # Whoever wants position 0 is told if an uncounted shard has gone missing since it was begun.
        watches_first = index > 0 and shard is not None and shard.count is None

        def wanted(at: int) -> bool:
            self.positions = max(self.positions, at + 1)
            return (at % every == first and at >= index * every) or (watches_first and at == 0)

        self._shard = shard
        self._scan = None if shard is None else shard.scan(wanted, members)

    @property
    def has_ended(self) -> bool:
        return self._scan is None and not self._held

    def fill(self, start: int, stop: int, budget: int | None, only: Collection[int] | None = None) -> int:
        """Hold the entries from index `start` on, and one beyond. Gives `stop`, or where `budget` bytes ran out."""
        kept: deque[Found] = deque()
        size = 0
        for found in self._entries():
            position, entry = found
            index = position // self.stripe.every
            if isinstance(entry, Damage) and entry.reason in ENDING_REASONS:
                kept.append(found)
            elif index >= stop or (budget and size >= budget):
                kept.append(found)
                stop = min(index, stop)
                size += 2 * stored_bytes(entry) if isinstance(entry, dict) else 0
                break
            elif index >= start and (only is None or index in only):
                kept.append(found)
                if budget and isinstance(entry, dict):
                    size += stored_bytes(entry)
        self._held, self.held_bytes = kept + self._held, size
        if self._shard is not None:
            self._shard.whole.check_pinned()
        return stop

    def fill_only(self, indexes: Collection[int]) -> None:
        self.fill(min(indexes), max(indexes) + 1, None, indexes)

    def take(self, stop: int) -> Iterator[Found]:
        """What is held before that index, with any damage that ends the shard there."""
        self.index = stop
        while self._held:
            position, entry = self._held[0]
            is_ending = isinstance(entry, Damage) and entry.reason in ENDING_REASONS
            if position // self.stripe.every >= stop and not is_ending:
                return
            yield self._held.popleft()

    def close(self) -> None:
        if self._scan is not None:
            self._scan.close()

    def _entries(self) -> Iterator[Found]:
        while self._held:
            yield self._held.popleft()
        while self._scan is not None:
            if (found := next(self._scan, None)) is None:
                self._scan = None
            else:
                yield found


class _Crowded(Exception):
    """Ends the reading of a shard, before it loads a member for which there is no room."""


class MemoryGuard:
    """Watches the open shards of a block as they are filled. Each holds a few samples beyond its `budget`.

    If those are too large, the block `is_crowded`, and must have fewer shards open. The one that holds most is not
    counted. That verdict follows from the samples alone, whichever thread comes first.
    """

    def __init__(self, most_bytes: int | None, budget: int | None) -> None:
        self._most = most_bytes * _LEEWAY if most_bytes else math.inf
        self._budget = budget
        self._large = budget / 2 if most_bytes and budget else math.inf
        self._excess: list[int] = []
        self._turn = threading.Lock()

    @property
    def is_crowded(self) -> bool:
        return sum(sorted(self._excess)[:-1]) > self._most

    def fill(self, cursor: Cursor, start: int, stop: int) -> int:
        """As `Cursor.fill`, but large members are loaded one shard at a time, so memory is checked between them."""
        has_turn = False

        def wait_for_turn(size: int) -> None:
            nonlocal has_turn
            if size > self._large and not has_turn:
                has_turn = undo.enter_context(self._turn)
                if self.is_crowded:
                    cursor.is_broken = True
                    raise _Crowded

        with suppress(_Crowded), ExitStack() as undo:
            undo.callback(before_loading.reset, before_loading.set(wait_for_turn))
            if not self.is_crowded:
                stop = cursor.fill(start, stop, self._budget)
                self._excess.append(max(cursor.held_bytes - (self._budget or 0), 0))
        return stop


class StreamFetcher(Fetcher[StreamedPlan]):
    """Keeps a cursor in each open shard. Where those hold too much, half of the shards are left for later."""

    def __init__(self, source: LocatedSource, plan: StreamedPlan, seed: int) -> None:
        super().__init__(source, plan, seed)
        self._cursors: dict[tuple[int, int, int], Cursor] = {}
        self._tiny: dict[int, int] = {}
        """The sizes of shards that proved to have fewer samples than stripes. Their empty stripes are not read."""

    def _read(self, block: Block) -> BlockContents:
        contents = self._read_slots(block) if block.packed else self._read_next(block)
        if catalog := self._plan.catalog:  # Samples that a selection has gained since wait for the next pass.
            contents.samples = [each for each in contents.samples if catalog.streams(each.shard, each.position)]
        pass_number = block.start // self._plan.units
        if (fraction := self._plan.fraction_of(pass_number)) < 1:  # Without counts, a short pass must read them all.
            seed = seed_of(self._seed, pass_number)
            contents.samples = [
                each for each in contents.samples if spread(each.position, seed_of(seed, each.shard)) < fraction
            ]
        return contents

    def _read_next(self, block: Block) -> BlockContents:
        """As many of each unit as the plan allows, in samples and in bytes."""
        units, plan = block.live_units, self._plan
        most = max(1, plan.block_samples // len(units))
        stop = block.offset + min(block.each or most, most)
        budget = plan.block_bytes and max(1, plan.block_bytes // len(units))
        cursors = self._cursors_at(block, dict.fromkeys(units, block.offset))
        guard = MemoryGuard(plan.block_bytes if len(units) > 1 else None, budget)
        stop = min(map_in_threads(lambda cursor: guard.fill(cursor, block.offset, stop), cursors, self._threads))
        if guard.is_crowded:
            self._cursors = {key: cursor for key, cursor in self._cursors.items() if not cursor.is_broken}
            halves = units[len(units) // 2 :], units[: len(units) // 2]
            others = (sum(1 << unit - block.start for unit in half) for half in halves)
            return BlockContents(following=[replace(block.only(0), ended=block.ended | bits) for bits in others])

        contents, ended = BlockContents(each=stop - block.offset), block.ended
        contents.begun_units = 0 if block.offset else len(units)
        for place, (unit, cursor) in enumerate(zip(units, cursors, strict=True)):
            shard, _, every = cursor.stripe
            for position, entry in cursor.take(stop):
                contents.add(place * contents.each + position // every - block.offset, shard, position, entry)
            if cursor.has_ended:
                ended |= 1 << unit - block.start
                del self._cursors[unit, block.stripe, block.stripes]
                if 0 < cursor.positions < every and not contents.damage:
                    self._tiny[shard] = cursor.positions
        if self._cursors:
            contents.following = [
                Block(block.start, block.stop, stop, ended, stripe=block.stripe, stripes=block.stripes)
            ]
        return contents

    def _read_slots(self, block: Block) -> BlockContents:
        """Those of a block that was read before. Its damage was reported then, so only new losses are now."""
        wanted: dict[int, dict[int, int]] = {}
        for place, unit in enumerate(block.live_units):
            shard, first, every = self._plan.stripe_of(block, unit, self._seed)
            for index, slot in enumerate(range(place * block.each, (place + 1) * block.each), block.offset):
                if block.packed >> slot & 1 and self._is_kept(shard, first + index * every):
                    wanted.setdefault(unit, {})[index] = slot
        # Cursors of the block's other units stay open, as the following block will go on with them.
        starts = {unit: min(wanted[unit]) if unit in wanted else None for unit in block.live_units}
        cursors = dict(zip(self._cursors_at(block, starts), wanted.values(), strict=True))
        map_in_threads(lambda cursor: cursor.fill_only(cursors[cursor]), [*cursors], self._threads)
        contents = BlockContents(each=block.each)
        for cursor, slots in cursors.items():
            shard, _, every = cursor.stripe
            cause = Damage(self.shards[shard].label, MISSING_SAMPLES, "it holds fewer than it did")
            for position, entry in cursor.take(max(slots) + 1):
                if isinstance(entry, Damage):
                    cause = entry
                else:
                    contents.add(slots.pop(position // every), shard, position, entry)
            if slots:
                contents.damage.append(replace(cause, samples=len(slots)))
        self._cursors = {key: cursor for key, cursor in self._cursors.items() if not cursor.has_ended}
        return contents

    def _cursors_at(self, block: Block, starts: dict[int, int] | dict[int, int | None]) -> list[Cursor]:
        """A cursor for each unit that has a start, and not beyond it. Those of other blocks' units are closed."""
        keys = {(unit, block.stripe, block.stripes): start for unit, start in starts.items()}
        for key, cursor in list(self._cursors.items()):
            start = keys.get(key, -1)
            if start is not None and cursor.index > start:
                self._cursors.pop(key).close()
        for key, start in keys.items():
            if start is not None and key not in self._cursors:
                stripe = self._plan.stripe_of(block, key[0], self._seed)
                is_empty = stripe.first > self._tiny.get(stripe.shard, stripe.every)
                shard = None if is_empty else self.shards.get(stripe.shard)
                self._cursors[key] = Cursor(shard, stripe, start, self._source.members)
        return [self._cursors[key] for key, start in keys.items() if start is not None]

    def _release(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()


def fetcher_of(source: LocatedSource, plan: Plan, seed: int) -> Fetcher[Any]:
    make: type[Fetcher[Any]] = IndexedFetcher if plan.indexed else StreamFetcher
    return make(source, plan, seed)
