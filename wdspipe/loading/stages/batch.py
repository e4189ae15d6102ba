"""One reader's batches of one kind: its sources' rows are mixed, wait in buckets or in a window, and are loaded.

Every step is decided by the reader's state alone, so a reader made from a saved state takes the same steps.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import TypeAlias

from wdspipe.errors import UsageError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.shuffling import seed_of, shuffled, spread
from wdspipe.loading.stages.prepare import RowPiece
from wdspipe.loading.stages.rows import PackedRow, SourceRows
from wdspipe.tasks.packing import Sizes, pack_evenly, pack_first_evenly

# A waiting row keeps its block open, and a resume prepares every open block again. This bounds that work.
_MOST_HELD_SAMPLES = 32_768
_BATCHES_TO_CHOOSE_FROM = 16

_ROWS, _MOST_ROWS = 48, 60
"""The worst packing makes four times as many, so a row's number fits a byte."""
_LEAST_SAMPLES = 256
"""A window has more than `_ROWS` rows where those would give packing too little to choose from."""

_Row: TypeAlias = list[PackedRow]
"""Each of these holds one sample, since the sources of such a mix do not pack their blocks."""


class Mixer:
    """Draws each row from the source that is furthest behind its share.

    That needs no counts of the data, so it is as exact without an index, and after skips. A row counts as reached at
    a fraction of its size, its source's *lead*, which differs from reader to reader. Otherwise all readers would begin
    with every source, however rare, and turn to it again on the same step.
    """

    def __init__(self, config: LoaderConfig, sources: list[SourceRows], reader: int) -> None:
        self.sources = sources
        self.task = sources[0].task
        self._is_restored = False
        self._weights = config.weights
        self._leads = [spread(reader, seed_of(config.seed, source.source_number)) for source in sources]
        self._shares: list[float] = []
        self._queue: list[tuple[float, int]] = []

    def restore(self, counters: Counters) -> list[list[PackedRow]]:
        """Each source's rows that were waiting for a batch when its state was saved. Later calls give nothing."""
        was_restored, self._is_restored = self._is_restored, True
        return [] if was_restored else [list(source.restore(counters)) for source in self.sources]

    def begin_step(self, step: int) -> None:
        shares = self._weights.shares(step)
        self._shares = [shares[source.place] for source in self.sources]
        self.recount()

    def recount(self) -> None:
        """Take up what the sources have given, which is less than was drawn if images failed."""
        self._queue = sorted(self._entry(number) for number, share in enumerate(self._shares) if share)

    def draw(self, counters: Counters) -> PackedRow | None:
        """None when all sources have ended."""
        if len(self.sources) == 1:
            return self.sources[0].draw(counters)
        while self._queue:
            number = self._queue[0][1]
            source = self.sources[number]
            row = source.draw(counters) if source.rows else None
            if not (row or source.fill(counters)):
                heapq.heappop(self._queue)
                continue
            # After a block is opened its next row's size is known, and another source may prove further behind.
            heapq.heapreplace(self._queue, self._entry(number))
            if row:
                return row
        return None

    def end_step(self) -> None:
        """Under a schedule, keep only how far each source is ahead or behind, so that a new share starts no burst."""
        if not self._weights.are_constant:
            drawing = [(source.state, share) for source, share in zip(self.sources, self._shares, strict=True) if share]
            due = sum(state.given for state, _ in drawing) / sum(share for _, share in drawing)
            for state, share in drawing:
                state.given -= due * share

    def _entry(self, number: int) -> tuple[float, int]:
        source = self.sources[number]
        coming_size = (source.rows[0].size or 1) if source.rows else 1
        return (source.state.given + self._leads[number] * coming_size) / self._shares[number], number


class BucketBatcher:
    """Mixed rows wait in buckets until there is a batch of `size`, and the task then loads them.

    Where rows are grouped by length, a bucket fills to several batches. The row that has waited longest then goes out
    with those nearest to it in length, so batches are full, and their lengths come in the shuffled order.
    """

    def __init__(self, config: LoaderConfig, mixer: Mixer, size: int) -> None:
        self._config, self._mixer, self._size = config, mixer, size
        is_grouped = mixer.task.groups_by_length and config.shuffle and size > 1
        self._full = size * _BATCHES_TO_CHOOSE_FROM if is_grouped else size
        self._buckets: dict[Hashable, list[PackedRow]] = {}
        self._waiting_bytes = 0

    def next_rows(self, step: int, counters: Counters) -> list[list[RowPiece]]:
        """The next batch's rows, loaded and settled, or none at the end."""
        for row in chain.from_iterable(self._mixer.restore(counters)):
            self._wait(row)
        self._mixer.begin_step(step)
        dropped = 0
        while rows := self._next_bucket(counters):
            is_dropped = self._config.drop_last and len(rows) < self._size
            for row in rows:
                self._settle(row, counters, is_dropped)
            if not is_dropped:
                break
            self._mixer.recount()
            dropped += len(rows)
            if self._config.resampled and dropped > self._config.patience:
                raise UsageError(
                    f"drop_last has dropped {dropped:,} rows running, as no bucket fills before it must go out: "
                    "raise the task's buffer_bytes, lower batch_size, or keep short batches"
                )
        self._mixer.end_step()
        return [row.loaded or [] for row in rows]

    def _next_bucket(self, counters: Counters) -> list[PackedRow]:
        """A batch from the first to fill; or from the oldest, when there are no more rows or too many are waiting."""
        while True:
            row = None if self._is_crowded() else self._mixer.draw(counters)
            if row is not None:
                name = self._wait(row)
                if len(self._buckets[name]) < self._full:
                    continue
            elif self._buckets:
                name = min(self._buckets, key=lambda name: min(row.order for row in self._buckets[name]))
            else:
                return []
            rows = _alike_in_length(self._buckets[name], self._size)
            alive = self._alive(rows, counters)
            # Where a row has lost all its samples, the rest wait for another, unless none can come.
            is_ready = len(alive) == len(rows) or (row is None and len(rows) == len(self._buckets[name]))
            gone = set(rows) if is_ready else set(rows).difference(alive)
            self._buckets[name] = [row for row in self._buckets[name] if row not in gone]
            if not self._buckets[name]:
                del self._buckets[name]
            if is_ready and alive:
                return sorted(alive, key=lambda row: row.order)

    def _wait(self, row: PackedRow) -> Hashable:
        name = row.pieces[0].bucket
        self._buckets.setdefault(name, []).append(row)
        for piece in row.pieces:
            self._waiting_bytes += piece.stored_bytes
        return name

    def _alive(self, rows: list[PackedRow], counters: Counters) -> list[PackedRow]:
        """The rows that remain once loaded. One that loses all its samples is settled."""
        _load(rows, counters)
        alive = [row for row in rows if row.loaded]
        if len(alive) < len(rows):
            for row in rows:
                if not row.loaded:
                    self._settle(row, counters, is_dropped=False)
            self._mixer.recount()
        return alive

    def _settle(self, row: PackedRow, counters: Counters, is_dropped: bool) -> None:
        for piece in row.pieces:
            self._waiting_bytes -= piece.stored_bytes
        row.origin.settle(row, counters, is_dropped=is_dropped)

    def _is_crowded(self) -> bool:
        if len(self._buckets) < 2 and sum(map(len, self._buckets.values())) < self._size:
            return False
        held = sum(source.held_samples for source in self._mixer.sources)
        return held > _MOST_HELD_SAMPLES or self._waiting_bytes > self._mixer.task.buffer_bytes


def _alike_in_length(rows: list[PackedRow], count: int) -> list[PackedRow]:
    """The oldest row and its nearest. A sample that an endless stream has brought twice comes after all others."""
    if len(rows) <= count:
        return rows
    rows = sorted(rows, key=lambda row: row.order)
    length = rows[0].pieces[0].tokens
    seen: Counter[tuple[int, int, int]] = Counter()

    def remoteness(row: PackedRow) -> tuple[int, int]:
        piece = row.pieces[0]
        seen[sample := (piece.source, piece.shard, piece.position)] += 1
        return seen[sample], abs(piece.tokens - length)

    return sorted(rows, key=remoteness)[:count]


def _load(rows: list[PackedRow], counters: Counters) -> None:
    with counters.timing("decode"):
        for row in rows:
            if row.loaded is None:
                row.origin.load(row)


class WindowBatcher:
    """Rows that mix sources. A *window* of samples is drawn by the weights, and packed into rows of equal work.

    Ranks never compare their rows. They get equal work since every window spreads the same mix evenly over its rows.
    A sample that waits in the window is drawn but not done. The reader's state says which row it is in.

    Args:
        steps_between: for a step, how many steps lie between this reader's batches of this kind.
    """

    def __init__(self, config: LoaderConfig, mixer: Mixer, size: int, steps_between: Callable[[int], float]) -> None:
        self._config, self._mixer, self._size = config, mixer, size
        self._steps_between = steps_between
        self._capacity = mixer.task.max_length or 1
        self._max_cost = mixer.task.max_cost
        self._most_samples = max(sum(source.plan.block_samples for source in mixer.sources), _LEAST_SAMPLES)
        self._most_bytes = sum(source.plan.block_bytes or math.inf for source in mixer.sources)
        self._rows: deque[tuple[int, _Row]] = deque()

    def next_rows(self, step: int, counters: Counters) -> list[list[RowPiece]]:
        """The next batch's rows, loaded and settled, or none at the end."""
        if waiting := self._mixer.restore(counters):
            self._restore(waiting)
        rows: list[_Row] = []
        while len(rows) < self._size and (self._rows or self._fill(step, self._size - len(rows), counters)):
            row = self._take()
            _load(row, counters)
            if any(sample.loaded for sample in row):
                rows.append(row)
            else:
                for sample in row:
                    sample.origin.settle(sample, counters)
        is_dropped = self._config.drop_last and len(rows) < self._size
        for sample in chain.from_iterable(rows):
            sample.origin.settle(sample, counters, is_dropped=is_dropped)
        return [] if is_dropped else [[piece for sample in row for piece in sample.loaded or ()] for row in rows]

    def _take(self) -> _Row:
        number, row = self._rows.popleft()
        for source in {sample.origin for sample in row}:
            source.state.row_numbers = source.state.row_numbers.replace(bytes([number]), b"")
        return sorted(row, key=_place_in_row)

    def _fill(self, step: int, rows_wanted: int, counters: Counters) -> bool:
        """Draw and pack the next window. False if no sample is left."""
        most_rows, middle_step = self._outlook(step, rows_wanted)
        self._mixer.begin_step(middle_step)
        drawn, is_last = self._draw(most_rows, counters)
        rows = (pack_evenly if is_last else pack_first_evenly)(self._sizes(drawn))
        packed = sum(map(len, rows))
        for sample in reversed(drawn[packed:]):
            sample.origin.put_back(sample)
        self._mixer.end_step()
        self._keep(drawn[:packed], rows)
        return bool(rows)

    def _outlook(self, step: int, rows_wanted: int) -> tuple[int, int]:
        """The most rows that the window may have, and the step whose weights it takes.

        Under a schedule it ends before the next turn, so that no source comes early or late.
        """
        turn = self._config.weights.next_turn(step)
        if turn is None:
            return _MOST_ROWS, step
        between = self._steps_between(step)
        most_rows = min(rows_wanted + int((turn - 1 - step) / between) * self._size, _ROWS)
        return most_rows, step + int(max(most_rows - rows_wanted, 0) / self._size * between / 2)

    def _draw(self, most_rows: int, counters: Counters) -> tuple[list[PackedRow], bool]:
        """The window's samples, and whether they are the last."""
        drawn: list[PackedRow] = []
        length = cost = size = 0
        while (sample := self._mixer.draw(counters)) is not None:
            drawn.append(sample)
            (piece,) = sample.pieces
            length += piece.length
            size += piece.stored_bytes
            rows = length // self._capacity
            if self._max_cost:
                cost += piece.cost(sample.origin.task)
                rows = max(rows, cost // self._max_cost)
            is_enough = rows >= most_rows or (rows >= _ROWS and len(drawn) >= _LEAST_SAMPLES)
            is_crowded = len(drawn) >= self._most_samples or size >= self._most_bytes
            if is_enough or (is_crowded and (rows or len(drawn) >= self._capacity)):
                return drawn, False
        return drawn, True

    def _sizes(self, samples: list[PackedRow]) -> Sizes:
        pieces = [(sample.origin.task, sample.pieces[0]) for sample in samples]
        return Sizes(
            lengths=[sample.pieces[0].length for sample in samples],
            capacity=self._capacity,
            works=[piece.work(task) for task, piece in pieces],
            costs=[0] * len(pieces) if self._max_cost is None else [piece.cost(task) for task, piece in pieces],
            max_cost=self._max_cost,
        )

    def _keep(self, samples: list[PackedRow], rows: list[list[int]]) -> None:
        """Put the rows in a random order, and note in the state where each sample is."""
        if not samples:
            return
        seed = seed_of(self._config.seed, str(samples[0].pieces[0].address[:4]))
        order = shuffled(len(rows), seed).tolist()
        numbers = {index: number for number, row in zip(order, rows, strict=True) for index in row}
        for index, sample in enumerate(samples):
            sample.origin.state.row_numbers += bytes([numbers[index]])
        self._arrange((numbers[index], sample) for index, sample in enumerate(samples))

    def _arrange(self, numbered: Iterable[tuple[int, PackedRow]]) -> None:
        rows: dict[int, _Row] = {}
        for number, sample in numbered:
            rows.setdefault(number, []).append(sample)
        self._rows = deque(sorted(rows.items()))

    def _restore(self, waiting: list[list[PackedRow]]) -> None:
        """The window as it was. If its samples have changed since, those that still wait are packed anew."""
        sources = self._mixer.sources
        samples = [sample for of_source in waiting for sample in sorted(of_source, key=lambda sample: sample.order)]
        if [len(source.state.row_numbers) for source in sources] == list(map(len, waiting)):
            numbers = b"".join(source.state.row_numbers for source in sources)
            self._arrange(zip(numbers, samples, strict=True))
            return
        for source in sources:
            source.state.row_numbers = b""
        self._keep(samples, pack_evenly(self._sizes(samples)))


def _place_in_row(sample: PackedRow) -> tuple[int, ...]:
    """An order that favours no source, and that a resume can repeat."""
    (piece,) = sample.pieces
    return piece.slot, piece.position, piece.shard, piece.source, piece.pass_number
