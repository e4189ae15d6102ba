"""Which samples share a row. Each function takes lengths and gives rows of their indices.

With rows of 10, the lengths 6, 5, 4, 3, 2 need three rows in order, [6] [5 4] [3 2], and two packed tightly,
[6 4] [5 3 2]. No sample is cut or dropped.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEW_TO_A_ROW = 10
_EVEN_TRIES = 4
_EVEN_FILL, _LEAST_EVEN_FILL = 0.985, 0.95
"""With a little room to spare, a row that holds one very heavy sample need not take any other."""


class Sizes(NamedTuple):
    """Some samples, and a row's bounds on their lengths and costs. Rows should also come out equal in `works`."""

    lengths: Sequence[int]
    capacity: int
    works: Sequence[float]
    costs: Sequence[int]
    max_cost: int | None

    def first(self, count: int) -> "Sizes":
        return self._replace(lengths=self.lengths[:count], works=self.works[:count], costs=self.costs[:count])


def pack_in_order(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    rows: list[list[int]] = []
    room = -1
    for index, length in enumerate(lengths):
        if length > room:
            rows.append([])
            room = capacity
        rows[-1].append(index)
        room -= length
    return rows


def pack_tightly(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """The better of two heuristics. The result depends on the lengths alone."""
    rows = _best_fit(lengths, capacity)
    if lengths and min(lengths) * _FEW_TO_A_ROW > capacity and len(rows) > -(-sum(lengths) // capacity):
        return min(rows, _most_to_a_row(np.array(lengths), capacity), key=len)
    return rows


def pack_all(
    lengths: Sequence[int], capacity: int, costs: Sequence[int], max_cost: int | None, *, in_order: bool = False
) -> list[list[int]]:
    """Rows that keep a second bound too, if there is one. The bulkiest then go first, into the first row with room."""
    if max_cost is None:
        return (pack_in_order if in_order else pack_tightly)(lengths, capacity)
    order: Sequence[int] = range(len(lengths))
    if not in_order:
        order = sorted(order, key=lambda index: -max(lengths[index] / capacity, costs[index] / max_cost))
    rows: list[list[int]] = []
    room, budget = np.full(len(lengths), capacity), np.full(len(lengths), max_cost)
    for index in order:
        candidates = slice(max(len(rows) - 1, 0) if in_order else 0, len(rows) + 1)
        fits = (room[candidates] >= lengths[index]) & (budget[candidates] >= costs[index])
        row = candidates.start + int(fits.argmax())
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        room[row] -= lengths[index]
        budget[row] -= costs[index]
    return rows


def pack_evenly(sizes: Sizes) -> list[list[int]]:
    """As few rows as can be found, and of equal work if that takes no more."""
    tight = pack_all(sizes.lengths, sizes.capacity, sizes.costs, sizes.max_cost)
    even, left_over = _deal(sizes, len(tight))
    return tight if left_over else even


def pack_first_evenly(sizes: Sizes) -> list[list[int]]:
    """Full rows of equal work, for which the last few samples may be left out.

    It is always the last that are left out. Those that fit worst would be mostly of one source, and alter its share.
    """
    ends = list(accumulate(sizes.lengths))
    count = max(ends[-1] // sizes.capacity, 1)
    fitting = bisect_right(ends, count * sizes.capacity)
    taken = max(bisect_right(ends, count * sizes.capacity * _EVEN_FILL), 1)
    for _ in range(_EVEN_TRIES):
        rows, left_over = _deal(sizes.first(taken), count)
        if not left_over:
            return rows
        room = ends[taken - 1] - left_over
        if room < _LEAST_EVEN_FILL * count * sizes.capacity:
            break
        taken = bisect_right(ends, room)
    return pack_evenly(sizes.first(fitting))


def _deal(sizes: Sizes, count: int) -> tuple[list[list[int]], int]:
    """Heaviest first, each into the lightest of `count` rows that has room. Also the length of what fits in none."""
    lengths, capacity, works, costs, max_cost = sizes
    rows: list[list[int]] = [[] for _ in range(count)]
    room, budget = [capacity] * count, [max_cost or math.inf] * count
    lightest, left_over, shortest = [(0.0, row) for row in range(count)], 0, min(lengths, default=0)
    for index in sorted(range(len(lengths)), key=works.__getitem__, reverse=True):
        length, cost = lengths[index], costs[index]
        for at, (work, row) in enumerate(lightest):
            if room[row] >= length and budget[row] >= cost:
                rows[row].append(index)
                room[row] -= length
                budget[row] -= cost
                del lightest[at]
                if room[row] >= shortest:
                    insort(lightest, (work + works[index], row))
                break
        else:
            left_over += length or 1
    return [row for row in rows if row], left_over


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Longest first, each into the fullest row that takes it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect_left(rooms, (lengths[index], 0))
        room, row = rooms.pop(at) if at < len(rooms) else (capacity, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        insort(rooms, (room - lengths[index], row))
    return rows


def _most_to_a_row(lengths: NDArray[np.int64], capacity: int) -> list[list[int]]:
    """As many rows of the highest possible count as the shortest samples allow, then the same with the rest.

    Image slots make all lengths nearly equal. Best fit then wastes the short samples in rows of three, where
    balancing them against longer ones would have made rows of four.
    """
    rows: list[list[int]] = []
    left = np.argsort(lengths, kind="stable")
    while len(left):
        count = int(np.searchsorted(np.cumsum(lengths[left]), capacity, side="right"))
        best = left[:count].reshape(1, count)
        too_many = len(left) // count + 1
        while too_many - len(best) > 1:
            trial = _balance(left[: (len(best) + too_many) // 2 * count].reshape(count, -1).T.copy(), lengths)
            if lengths[trial].sum(axis=1).max() <= capacity:
                best = trial
            else:
                too_many = len(trial)
        rows += best.tolist()
        left = left[best.size :]
    return rows


def _balance(table: NDArray[np.intp], lengths: NDArray[np.int64]) -> NDArray[np.intp]:
    """Even out the rows' sums: in turn, give each column's longest to the row that is lightest without it."""
    columns = table.T.copy()  # Each is in order of rising length.
    sums = lengths[table].sum(axis=1)
    for _ in range(3):
        for place, column in enumerate(columns):
            sums -= lengths[table[:, place]]
            table[np.argsort(-sums, kind="stable"), place] = column
            sums += lengths[table[:, place]]
    return table
