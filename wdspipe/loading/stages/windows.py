"""Rows that mix sources. A *window* of samples is drawn by the weights, and packed into rows of equal work.

Ranks never compare their rows. They get equal work since every window spreads the same mix evenly over its rows.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import TypeAlias

from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.shuffling import seed_of, shuffled
from wdspipe.loading.stages.mixing import Mixer
from wdspipe.loading.stages.prepare import RowPiece
from wdspipe.loading.stages.rows import PackedRow
from wdspipe.tasks.packing import Sizes, pack_evenly, pack_first_evenly

_ROWS, _MOST_ROWS = 48, 60
"""The worst packing makes four times as many, so a row's number fits a byte."""
_LEAST_SAMPLES = 256
"""A window has more than `_ROWS` rows where those would give packing too little to choose from."""

_Row: TypeAlias = list[PackedRow]
"""Each of these holds one sample, since the sources of such a mix do not pack their blocks."""


class WindowBatcher:
    """One reader's batches of a kind whose sources share rows. Each batch has `size` rows.

    A sample that waits in the window is drawn but not done. The reader's state says which row it is in.

    Args:
        steps_between: for a step, how many steps lie between this reader's batches of this kind.
    """

    def __init__(self, config: LoaderConfig, mixer: Mixer, size: int, steps_between: Callable[[int], float]) -> None:
        self._config = config
        self._mixer = mixer
        self._size = size
        self._steps_between = steps_between
        self._task = mixer.sources[0].task
        self._capacity = self._task.max_length or 1
        self._most_samples = max(sum(source.plan.block_samples for source in mixer.sources), _LEAST_SAMPLES)
        self._most_bytes = sum(source.plan.block_bytes or math.inf for source in mixer.sources)
        self._rows: deque[tuple[int, _Row]] = deque()
        self._is_restored = False

    def next_rows(self, step: int, counters: Counters) -> list[list[RowPiece]]:
        """The next batch's rows, loaded and settled, or none at the end."""
        if not self._is_restored:
            self._is_restored = True
            self._restore(counters)
        rows: list[_Row] = []
        while len(rows) < self._size and (self._rows or self._fill(step, self._size - len(rows), counters)):
            row = self._take()
            with counters.timing("decode"):
                for sample in row:
                    sample.origin.load(sample)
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
            if self._task.max_cost:
                cost += piece.cost(sample.origin.task)
                rows = max(rows, cost // self._task.max_cost)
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
            costs=[0] * len(pieces) if self._task.max_cost is None else [piece.cost(task) for task, piece in pieces],
            max_cost=self._task.max_cost,
        )

    def _keep(self, samples: list[PackedRow], rows: list[list[int]]) -> None:
        """Put the rows in a random order, and note in the state where each sample is."""
        if not samples:
            return
        seed = seed_of(self._config.seed, str(samples[0].pieces[0].address[:4]))
        numbers = [0] * len(samples)
        for number, row in zip(shuffled(len(rows), seed).tolist(), rows, strict=True):
            for index in row:
                numbers[index] = number
        for sample, number in zip(samples, numbers, strict=True):
            sample.origin.state.row_numbers += number.to_bytes(1, "big")
        self._arrange(zip(numbers, samples, strict=True))

    def _arrange(self, numbered: Iterable[tuple[int, PackedRow]]) -> None:
        rows: dict[int, _Row] = {}
        for number, sample in numbered:
            rows.setdefault(number, []).append(sample)
        self._rows = deque(sorted(rows.items()))

    def _restore(self, counters: Counters) -> None:
        """The window as it was. If its samples have changed since, those that still wait are packed anew."""
        sources = self._mixer.sources
        waiting = [sorted(source.restore(counters), key=lambda sample: sample.order) for source in sources]
        samples = [sample for of_source in waiting for sample in of_source]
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
