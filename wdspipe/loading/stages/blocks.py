"""Opening a block: it is prepared and packed into rows, which depend on it alone, so a resume can redo them."""

from collections.abc import Hashable, Iterator

from xxhash import xxh3_64_intdigest

from wdspipe.errors import BadSample, DataError, Skip, StateError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.plans.blocks import Backlog, Block
from wdspipe.loading.plans.fetching import BlockContents, fetcher_of
from wdspipe.loading.plans.plan import Plan
from wdspipe.loading.shuffling import seed_of, shuffled
from wdspipe.loading.stages.prepare import RowPiece, TaskSteps, describe_skip
from wdspipe.shards.tar.unread import stored_bytes
from wdspipe.tasks.packing import pack_all

Rows = list[list[RowPiece]]


class BlockPacker:
    """Makes rows of the blocks in one reader's backlog. `place` is the source's in the mix, and `number` its own."""

    def __init__(self, config: LoaderConfig, place: int, number: int, plan: Plan, backlog: Backlog) -> None:
        source = config.sources[place]
        self.plan = plan
        self.backlog = backlog
        self.steps = TaskSteps(source.task, source.columns, config.seed, number, source.name, source.transform)
        self.fetcher = fetcher_of(source, plan, seed_of(config.seed, number))
        self._config = config
        self._shares_rows = config.shares_rows[place]

    def prepare(self, block: Block, contents: BlockContents, faults: Counters) -> list[RowPiece]:
        """The block's pieces. Of a sample whose start was delivered before the block was opened, only the rest."""
        pieces = []
        for stored in contents.samples:
            delivered = block.earlier_cuts.get(stored.slot)
            try:
                piece = self.steps.prepare(stored, block.start // self.plan.units)
            except Skip as skip:
                if delivered is None:
                    self.count_skip(faults, skip, stored.shard, stored.sample["__key__"])
                continue
            if delivered is None:
                if self._shares_rows:
                    piece.stored_bytes = stored_bytes(stored.sample)
                pieces.append(piece)
            elif self.steps.task.splits and delivered < piece.length:
                pieces.append(self.steps.cut(piece, delivered))
            elif not self.steps.task.splits:  # A new task cannot begin in its middle.
                faults.notes["truncated"] += 1
        if self.plan.catalog is not None:
            for piece in pieces:
                piece.moved_to = self.fetcher.present_numbers[piece.shard]
        return pieces

    def arrange(self, block: Block, pieces: list[RowPiece]) -> Rows:
        if not self._config.shuffle:
            return pack_rows(pieces, self.steps, None)
        seed = seed_of(self._config.seed, self.steps.number, block.start, block.offset)
        pieces = [pieces[i] for i in shuffled(len(pieces), seed).tolist()]
        if self.plan.group > 1:  # Neighbours that were read together are also spread out.
            by_slot = {piece.slot: piece for piece in pieces}
            pieces = [by_slot[slot] for slot in self.plan.spread(block, list(by_slot))]
        # Samples that share rows with other sources are packed once they have been mixed.
        return [[piece] for piece in pieces] if self._shares_rows else pack_rows(pieces, self.steps, seed)

    def count_skip(self, counters: Counters, skip: Skip, shard_number: int, key: str) -> None:
        shard = self.fetcher.shards[shard_number]
        example = describe_skip(skip, shard, key)
        if isinstance(skip, BadSample):
            if self._config.on_error == "raise":
                raise DataError(example) from None
            counters.report(f"{shard.label}: {skip.reason}", example)
        counters.examples.setdefault(skip.reason, example)
        counters.skipped[skip.reason] += 1

    def pack(self, block: Block, contents: BlockContents, faults: Counters) -> Rows:
        """The rows of a block that is opened for the first time. Only now are its damage and skips counted."""
        for damage in contents.damage:
            if self._config.on_error == "raise":
                raise DataError(str(damage))
            faults.count_damage(damage)
        after = self.backlog.blocks.index(block) + 1
        self.backlog.blocks[after:after] = contents.following
        block.each, block.earlier_cuts = contents.each, dict(block.cuts)
        pieces = self.prepare(block, contents, faults)
        rows = self.arrange(block, pieces)
        block.digest, block.packed = digest_of_rows(rows), sum(1 << piece.slot for piece in pieces)
        block.cuts = {piece.slot: piece.start for piece in pieces if piece.start}
        return rows

    def redo(self, block: Block, contents: BlockContents, faults: Counters) -> Rows:
        """The rows that the block had before. If samples have become unreadable since, the rest are packed anew."""
        failures = Counters()
        pieces = self.prepare(block, contents, failures)
        if len(pieces) == block.packed.bit_count():
            rows = self.arrange(block, pieces)
            if digest_of_rows(rows) != block.digest:
                raise StateError(
                    f"samples of {self.steps.name} do not pack as they did when the state was saved: the data or the "
                    "task has changed, or the task draws from a generator of its own. If you have changed the task, "
                    "another block_samples has the rest packed anew"
                )
            return rows

        cause = str(contents.damage[0]) if contents.damage else failures.describe_skips()
        if self._config.on_error == "raise":
            raise DataError(cause)
        usable = sum(1 << piece.slot for piece in pieces)
        uncounted = block.packed & ~block.settled & ~sum(1 << slot for slot in block.earlier_cuts)
        if lost := (uncounted & ~usable).bit_count():
            faults.skipped["unreadable since the state was saved"] += lost
        faults.report("resume", f"the data has changed since the state was saved, so batches will differ: {cause}")
        left = block.left & usable
        vars(block).update(vars(block.only(left)), age=block.age)  # In place, as the backlog holds this object.
        kept = [stored for stored in contents.samples if left >> stored.slot & 1]
        return self.pack(block, BlockContents(kept, each=block.each), faults)


def strike(block: Block, pieces: list[RowPiece]) -> None:
    """Note in the block that these pieces were delivered, or counted as skipped."""
    for piece in pieces:
        block.settled |= 1 << piece.slot
        if piece.stop is not None:
            block.cuts[piece.slot] = piece.stop
        elif piece.start:
            block.cuts.pop(piece.slot, None)


def pack_rows(pieces: list[RowPiece], steps: TaskSteps, seed: int | None) -> Rows:
    """Rows that each hold one bucket's pieces. `seed` is None for the order given."""
    task, capacity = steps.task, steps.task.max_length
    if capacity is None:
        return [[piece] for piece in pieces]
    buckets: dict[Hashable, list[RowPiece]] = {}
    for piece in pieces:
        buckets.setdefault(piece.bucket, []).append(piece)
    if task.splits:
        return [row for alike in buckets.values() for row in _fill(alike, steps, capacity)]
    rows: Rows = []
    for alike in buckets.values():
        costs = [] if task.max_cost is None else [piece.cost(task) for piece in alike]
        packed = pack_all([piece.length for piece in alike], capacity, costs, task.max_cost, in_order=seed is None)
        rows += ([alike[i] for i in sorted(row)] for row in packed)
    # Tight packing leaves the rows in order of length.
    return rows if seed is None else [rows[i] for i in shuffled(len(rows), seed_of(seed)).tolist()]


def digest_of_rows(rows: Rows) -> int:
    packing = [[(piece.slot, piece.key, piece.length) for piece in row] for row in rows]
    return xxh3_64_intdigest(ascii(packing).encode()) >> 16  # Any JSON reader keeps 48 bits.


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
