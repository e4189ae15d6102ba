"""One reader's rows from one source. It opens block after block, keeps its state true, and knows when to give up."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from wdspipe.errors import DataError, Skip
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import USABLE, Counters
from wdspipe.loading.locate import LocatedSource
from wdspipe.loading.plans.blocks import Block, Stretches
from wdspipe.loading.plans.fetching import BlockContents
from wdspipe.loading.plans.plan import Plan
from wdspipe.loading.positions import ReaderState, SourceRecord
from wdspipe.loading.stages.blocks import BlockPacker, strike
from wdspipe.loading.stages.prepare import RowPiece
from wdspipe.shards.shard import ENDING_REASONS
from wdspipe.tasks.task import overrides

_FEW_SOURCES = 8
_MOST_PASSES = 20
"""A reader sees only a share of each pass. In this many passes' worth, it is all but sure to meet every sample."""
_MOST_LOST_SHARDS = 200
_FAILED_LOAD_COST = 10
"""In samples. An image that fails while decoding takes much longer than a skip."""


@dataclass(eq=False, slots=True)
class PackedRow:
    """Row `number` of a block's `block_rows`. Loading sorts its pieces into `loaded` and `failed`.

    Attributes:
        size: in what weights are shares of.
        drawn_before: how far its block had been drawn before it was.
    """

    origin: "SourceRows"
    packer: BlockPacker
    block: Block
    number: int
    block_rows: int
    pieces: list[RowPiece]
    size: int
    drawn_before: int = 0
    loaded: list[RowPiece] | None = None
    failed: tuple[tuple[RowPiece, Skip], ...] = ()

    @property
    def order(self) -> tuple[int, int]:
        return self.block.age, self.number


class SourceRows:
    """A row is drawn, then loaded, then settled. Only settling strikes it from the state.

    Attributes:
        rows: the next to be drawn. It is empty only when a block must be opened for that.
    """

    def __init__(self, config: LoaderConfig, place: int, record: SourceRecord, reader: ReaderState) -> None:
        source = config.sources[place]
        self.place = place
        self.state = reader.sources[place]
        self._config = config
        self.task = source.task
        self.plan = record.plans[-1]
        self.source_number = record.number
        self._reader = reader
        self._has_notes = overrides(source.task, "notes") and not config.is_rehearsal
        # The item of a task that does not split may have been postponed, and is then prepared as it is loaded.
        self._loads = (overrides(source.task, "load") or not source.task.splits) and not config.is_rehearsal
        self._by_tokens = config.mix_by == "tokens"
        self._packers = [
            BlockPacker(config, place, record.number, plan, backlog)
            for plan, backlog in zip(record.plans, self.state.backlogs, strict=True)
        ]
        self.rows: deque[PackedRow] = deque()
        self._later_rows: Iterator[PackedRow] = iter(())
        self._has_read_ahead = False
        # Many sources that all asked for their second blocks at once would hold up one another's first.
        self._ahead_from = 0.25 if len(config.sources) > _FEW_SOURCES else 0.0
        self._guard = StallGuard(config, source)

    @property
    def held_samples(self) -> int:
        """The size of the blocks that are open only for their waiting rows. A small one counts as a hundred."""
        current = self.rows[0].block if self.rows else None
        return sum(max(block.packed.bit_count(), 100) for _, block in self._begun_blocks() if block is not current)

    def start_reading(self) -> None:
        """Ask a remote store for the first block now, so that the sources of a mix wait for theirs together."""
        if begun := self._begun_blocks():
            packer, block = begun[0]
            packer.fetcher.expect(block)
        else:
            self._read_ahead()

    def restore(self, counters: Counters) -> Iterator[PackedRow]:
        """Redo the blocks that were being drawn from, and give the rows that were waiting for a batch."""
        for packer, block in self._begun_blocks():
            rows = list(self._open(packer, block, counters))
            yield from (row for row in rows if row.number < block.drawn)
            if block.drawn:  # Otherwise it had to be packed anew, and `draw` will come to it.
                self.rows += (row for row in rows if row.number >= block.drawn)

    def draw(self, counters: Counters) -> PackedRow | None:
        if not self.rows and not self.fill(counters):
            return None
        row = self.rows.popleft()
        if not self.rows and (following := next(self._later_rows, None)):
            self.rows.append(following)
        block = row.block
        if not block.drawn:
            self._reader.opened += 1
            block.age = self._reader.opened
        row.drawn_before, block.drawn = block.drawn, row.number + 1
        if not self._has_read_ahead and block.drawn >= self._ahead_from * row.block_rows:
            self._read_ahead()
        self.state.given += row.size / self.state.usable
        return row

    def put_back(self, row: PackedRow) -> None:
        """Undo the last `draw`."""
        self.rows.appendleft(row)
        row.block.drawn = row.drawn_before
        self.state.given -= row.size / self.state.usable

    def size_of(self, pieces: list[RowPiece]) -> int:
        """In what weights are shares of. A sample counts with its first piece."""
        size = 0
        for piece in pieces:
            size += piece.tokens if self._by_tokens else piece.start == 0
        return size

    def load(self, row: PackedRow) -> None:
        if not self._loads:
            row.loaded = row.pieces
            return
        row.loaded = []
        for piece in row.pieces:
            try:
                piece.item = self.task.load(piece.prepared())
            except Skip as skip:
                row.failed += ((piece, skip),)
            else:
                row.loaded.append(piece)

    def settle(self, row: PackedRow, counters: Counters, *, is_dropped: bool = False) -> None:
        """Count a loaded row's samples, and strike it from the state."""
        if row.failed:
            faults = Counters()
            for piece, skip in row.failed:
                if piece.start == 0:
                    row.packer.count_skip(faults, skip, piece.shard, piece.key)
            if self._config.resampled:
                self.state.given -= self.size_of([piece for piece, _ in row.failed])
            counters.add(faults)
            if not row.loaded:
                self._guard.after_failed_row(faults)
        if row.loaded:
            self._guard.after_usable_row()
            self._count_row(row.loaded, counters, is_dropped)
        block = row.block
        strike(block, row.pieces)
        block.done |= 1 << row.number
        if block.done.bit_count() == row.block_rows:
            row.packer.backlog.blocks.remove(block)

    def close(self) -> None:
        self.rows.clear()  # They refer to this, and would wait for the collector.
        self._later_rows = iter(())
        for packer in self._packers:
            packer.fetcher.close()

    def fill(self, counters: Counters) -> bool:
        """Open blocks until there is a row to draw. False if none is left."""
        while not self.rows:
            coming = self._coming_block()
            if coming is None:
                return False
            packer, block, todo = coming
            packer.backlog.todo = todo
            if block not in packer.backlog.blocks:
                packer.backlog.blocks.append(block)
            self.state.is_begun = True
            self._later_rows = self._open(packer, block, counters)
            self.rows += islice(self._later_rows, 1)
            self._has_read_ahead = False
        return True

    def _open(self, packer: BlockPacker, block: Block, counters: Counters) -> Iterator[PackedRow]:
        """A block's rows that are not yet done.

        Until its turn a row is only its pieces, since every object that waits adds to the garbage collector's work.
        """
        with counters.timing("read"):
            contents = packer.fetcher.read(block)
        faults, is_new = Counters(), block.digest is None
        with counters.timing("prepare"):
            packed = packer.pack(block, contents, faults) if is_new else packer.redo(block, contents, faults)
        counters.add(faults)
        if is_new:
            self._count_block(block.packed.bit_count(), faults, counters)
        self._guard.after_block(packer.plan, contents, faults, has_rows=bool(packed))
        if block.done.bit_count() == len(packed):
            packer.backlog.blocks.remove(block)
        counts, waiting, done = list(map(len, packed)), deque(chain.from_iterable(packed)), block.done
        del contents, packed
        for number, count in enumerate(counts):
            pieces = [waiting.popleft()] if count == 1 else [waiting.popleft() for _ in range(count)]
            if not done >> number & 1:
                yield PackedRow(self, packer, block, number, len(counts), pieces, self.size_of(pieces))

    def _count_block(self, usable: int, faults: Counters, counters: Counters) -> None:
        if self._config.is_rehearsal:
            outcomes = {USABLE: usable, **faults.skipped}
            counters.outcomes.update({(self.place, outcome): count for outcome, count in outcomes.items()})
        if self._config.weights.passes and usable:
            self.state.usable = usable / (usable + faults.skipped.total())
        elif self._config.weights.passes:
            self.state.given += faults.skipped.total()

    def _begun_blocks(self) -> list[tuple[BlockPacker, Block]]:
        return [(packer, block) for packer in self._packers for block in packer.backlog.blocks if block.drawn]

    def _coming_block(self) -> tuple[BlockPacker, Block, list[Stretches]] | None:
        """The next block to draw from, and the stretches that would then remain."""
        for packer in self._packers:
            plan, todo = packer.plan, packer.backlog.todo
            for block in packer.backlog.blocks:
                if not block.drawn:
                    return packer, block, todo
            if todo:
                return packer, *plan.cut(todo, is_first=not self.state.is_begun)
        return None

    def _read_ahead(self) -> None:
        self._has_read_ahead = True
        if coming := self._coming_block():
            coming[0].fetcher.expect(coming[1])

    def _count_row(self, pieces: list[RowPiece], counters: Counters, is_dropped: bool) -> None:
        samples = tokens = 0
        for piece in pieces:
            tokens += piece.tokens
            if piece.start == 0:
                samples += 1
                if self._has_notes and not is_dropped:
                    counters.notes.update(self.task.notes(piece.item))
        if not is_dropped:
            counters.delivered[self.source_number] += samples
            counters.tokens[self.source_number] += tokens
        elif samples:
            counters.skipped["drop_last"] += samples


class StallGuard:
    """Gives up on a source that gives one reader nothing usable, by what has happened since the last usable sample.

    A finite pass ends by itself, so it is not stopped once it has given something.
    """

    def __init__(self, config: LoaderConfig, source: LocatedSource) -> None:
        self._config = config
        self._source = source
        self._was_usable = False
        self._seen = Counters()
        self._unprepared = self._unloaded = 0
        self._passes = 0.0
        self._lost_shards: set[str] = set()

    def after_block(self, plan: Plan, contents: BlockContents, faults: Counters, *, has_rows: bool) -> None:
        if has_rows:
            self._unprepared, self._passes, self._lost_shards = 0, 0.0, set()
            return
        self._seen.add(faults)
        self._unprepared += len(contents.samples)
        if plan.catalog is None:
            self._passes += contents.begun_units / plan.units
        for damage in contents.damage:
            if damage.reason in ENDING_REASONS:
                self._lost_shards.add(damage.shard)
            elif self._config.shuffle:  # In stored order one bad shard fills block after block.
                self._unprepared += 1
        has_no_shard = len(self._lost_shards) >= min(len(self._source.shards), _MOST_LOST_SHARDS)
        if self._passes >= _MOST_PASSES or (has_no_shard and not self._was_usable):
            raise nothing_usable(self._source.name, self._seen)
        self._check_patience(self._unprepared)

    def after_usable_row(self) -> None:
        if self._seen.skipped:
            self._seen = Counters()
        self._was_usable, self._unloaded = True, 0

    def after_failed_row(self, faults: Counters) -> None:
        self._seen.add(faults)
        self._unloaded += faults.skipped.total() * (1 if self._was_usable else _FAILED_LOAD_COST)
        self._check_patience(self._unloaded)

    def _check_patience(self, spent: int) -> None:
        if spent > self._config.patience and (self._config.resampled or not self._was_usable):
            raise nothing_usable(self._source.name, self._seen, ". If so many skips are expected, raise patience")


def nothing_usable(source: str, seen: Counters, remedy: str = "") -> DataError:
    return DataError(f"{source} yields nothing usable: {seen.describe_skips()}{remedy}")
