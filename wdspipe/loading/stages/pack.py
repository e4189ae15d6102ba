"""From a block's prepared samples to its rows. They depend on the block alone."""

from collections.abc import Hashable, Iterator

from xxhash import xxh3_64_intdigest

from wdspipe.loading.plans.blocks import Block
from wdspipe.loading.plans.plan import Plan
from wdspipe.loading.shuffling import seed_of, shuffled
from wdspipe.loading.stages.prepare import RowPiece, TaskSteps
from wdspipe.tasks.packing import pack_all
from wdspipe.tasks.task import Task


def shuffle_block(pieces: list[RowPiece], block: Block, plan: Plan, seed: int) -> list[RowPiece]:
    """Neighbours that were read together are also spread out."""
    pieces = [pieces[i] for i in shuffled(len(pieces), seed).tolist()]
    if plan.group == 1:
        return pieces
    by_slot = {piece.slot: piece for piece in pieces}
    return [by_slot[slot] for slot in plan.spread(block, list(by_slot))]


def pack_rows(pieces: list[RowPiece], steps: TaskSteps, seed: int | None) -> list[list[RowPiece]]:
    """Rows that each hold one bucket's pieces. `seed` is None for the order given."""
    capacity = steps.task.max_length
    if capacity is None:
        return [[piece] for piece in pieces]
    buckets: dict[Hashable, list[RowPiece]] = {}
    for piece in pieces:
        buckets.setdefault(piece.bucket, []).append(piece)
    if steps.task.splits:
        return [row for alike in buckets.values() for row in _fill(alike, steps, capacity)]
    rows = [
        [alike[i] for i in sorted(row)]
        for alike in buckets.values()
        for row in _pack(alike, steps.task, capacity, in_order=seed is None)
    ]
    # Tight packing leaves the rows in order of length.
    return rows if seed is None else [rows[i] for i in shuffled(len(rows), seed_of(seed)).tolist()]


def digest_of_rows(rows: list[list[RowPiece]]) -> int:
    packing = [[(piece.slot, piece.key, piece.length) for piece in row] for row in rows]
    return xxh3_64_intdigest(ascii(packing).encode()) >> 16  # Any JSON reader keeps 48 bits.


def _pack(pieces: list[RowPiece], task: Task[object, object], capacity: int, *, in_order: bool) -> list[list[int]]:
    costs = [] if task.max_cost is None else [piece.cost(task) for piece in pieces]
    return pack_all([piece.length for piece in pieces], capacity, costs, task.max_cost, in_order=in_order)


def _fill(pieces: list[RowPiece], steps: TaskSteps, capacity: int) -> Iterator[list[RowPiece]]:
    """Full rows, but for the last: what overhangs a row begins the next."""
    row: list[RowPiece] = []
    room = capacity
    for piece in pieces:
        while piece.length > room:
            head, piece = steps.split(piece, room)
            yield [*row, head]
            row, room = [], capacity
        row.append(piece)
        room -= piece.length
        if room == 0:
            yield row
            row, room = [], capacity
    if row:
        yield row
