"""The open shards of a streamed block: where each stands, and how much memory they hold together."""

import math
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from wdspipe.shards.shard import ENDING_REASONS, Damage, Found, Members, Shard
from wdspipe.shards.tar.scan import before_loading
from wdspipe.shards.tar.unread import stored_bytes

LEEWAY = 0.25
"""The share by which a block may exceed its planned bytes before it is divided. Chance alone seldom does that."""


class Stripe(NamedTuple):
    """The samples of a shard at `first`, `first + every`, and so on. An index counts these alone."""

    shard: int
    first: int
    every: int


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
        self._most = most_bytes * LEEWAY if most_bytes else math.inf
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
