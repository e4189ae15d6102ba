"""The work under a plan, which is stretches of units and the blocks cut from them, and how readers divide it."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Stretches(NamedTuple):
    """`repeats` stretches of `size` units, `stride` apart. None repeats without end."""

    start: int
    size: int
    stride: int = 0
    repeats: int | None = 1

    @property
    def units(self) -> int:
        """Of finitely many stretches."""
        return self.size * (self.repeats or 0)

    def after(self, stretches: int) -> "list[Stretches]":
        """What is left without the first few stretches."""
        if self.repeats is not None and stretches >= self.repeats:
            return []
        repeats = None if self.repeats is None else self.repeats - stretches
        return [Stretches(self.start + stretches * self.stride, self.size, self.stride, repeats)]


@dataclass(eq=False)
class Block:
    """Samples that are read, shuffled and packed together. Any reader can redo it from these numbers.

    With an index, they are the units from `start` to `stop`. Without one those units are shards, and the block is
    the next `each` samples of every one, from `offset` on. A sample's *slot* is its place in the block. Sets are
    kept as the bits of an integer.

    Attributes:
        ended: the units that ran out before `offset`, or that went to another reader.
        stripe, stripes: it has only every n-th sample of its units, which were divided when the layout grew.
        digest: of the packing, which a redo must reproduce. None until the block is first opened.
        packed: the slots in its rows. Those that failed or were skipped stay out when it is redone.
            Before it is opened, any that are set are the only ones to read.
        settled: those of them that were delivered, whole or not, or counted as skipped.
        done: the rows that were.
        drawn: how many rows have been drawn for batches. Those not yet done are waiting in buckets.
        age: its place in the order in which this reader opened its blocks.
        cuts: for a sample that is split and partly delivered, the length delivered.
        earlier_cuts: the same as of when it was opened.
    """

    start: int
    stop: int
    offset: int = 0
    ended: int = 0
    digest: int | None = None
    packed: int = 0
    settled: int = 0
    done: int = 0
    drawn: int = 0
    age: int = 0
    each: int = 0
    stripe: int = 0
    stripes: int = 1
    cuts: dict[int, int] = field(default_factory=dict)
    earlier_cuts: dict[int, int] = field(default_factory=dict)

    @property
    def extent(self) -> tuple[int, ...]:
        """What gives its slots their meaning."""
        return self.start, self.stop, self.offset, self.ended, self.each, self.stripe, self.stripes

    @property
    def live_units(self) -> list[int]:
        """Those of a streamed block that have samples for it."""
        return [unit for unit in range(self.start, self.stop) if not self.ended >> unit - self.start & 1]

    @property
    def left(self) -> int:
        """The slots that are not yet delivered whole."""
        return self.packed & ~self.settled | sum(1 << slot for slot in self.cuts)

    def only(self, slots: int) -> "Block":
        """An unopened block of some of the slots, which will be packed anew."""
        cuts = {slot: length for slot, length in self.cuts.items() if slots >> slot & 1}
        return replace(self, digest=None, packed=slots, settled=0, done=0, drawn=0, age=0, cuts=cuts, earlier_cuts={})


@dataclass
class Backlog:
    """A reader's work under one plan: first its `blocks`, then `todo`."""

    todo: list[Stretches] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.todo or self.blocks)


def cut_block(todo: list[Stretches], pass_units: int, most: int) -> tuple[Block, list[Stretches]]:
    """The next block and what remains. Blocks never span passes, and a stretch is cut into equal ones."""
    first, *rest = todo
    end = first.start + first.size
    size = min(end, (first.start // pass_units + 1) * pass_units) - first.start
    blocks = math.ceil(size / most)
    stop = first.start + math.ceil(size / blocks)
    of_stretch = [Stretches(stop, end - stop)] if stop < end else []
    return Block(first.start, stop), of_stretch + first.after(1) + rest


def share_of_pass(origin: int, units: int, reader: int, readers: int, grain: int, in_turn: bool) -> list[Stretches]:
    """One reader's share of the units from `origin` on, in whole `grain`s, so that only one batch of the pass is short.

    The share is one stretch, or with `in_turn` every n-th grain, which keeps the stored order across workers.
    """
    end = origin + units
    if in_turn:
        whole, rest = divmod(units, grain)
        todo = [Stretches(origin + reader * grain, grain, readers * grain, len(range(reader, whole, readers)))]
        if whole % readers == reader:
            todo.append(Stretches(end - rest, rest))
    else:
        each, extra = divmod(math.ceil(units / grain), readers)
        start, stop = (min(origin + (n * each + min(n, extra)) * grain, end) for n in (reader, reader + 1))
        todo = [Stretches(start, stop - start)]
    return [stretches for stretches in todo if stretches.units]


def pool(old: Collection[Backlog]) -> tuple[Backlog, int | None]:
    """All blocks and finite stretches, and in an endless stream the frontier, from which on nothing has been begun.

    Readers of an endless stream have drifted apart. What they have left before the frontier is finite, and from
    there all can start level.
    """
    finite = [each for backlog in old for each in backlog.todo if each.repeats]
    endless = [each for backlog in old for each in backlog.todo if each.repeats is None]
    frontier = max((each.start - each.stride + each.size for each in endless), default=None)
    for each in endless:
        if behind := len(range(each.start, frontier or 0, each.stride)):
            finite.append(each._replace(repeats=behind))
    pooled: list[Stretches] = []
    for each in sorted(finite):
        if pooled and pooled[-1].repeats == each.repeats == 1 and pooled[-1].start + pooled[-1].size == each.start:
            pooled[-1] = Stretches(pooled[-1].start, pooled[-1].size + each.size)
        else:
            pooled.append(each)
    if pooled and pooled[-1].repeats == 1 and pooled[-1].start + pooled[-1].size == frontier:
        frontier = pooled.pop().start
    return Backlog(pooled, [block for backlog in old for block in backlog.blocks]), frontier


def deal_evenly(
    new: list[Backlog], blocks: list[Block], todo: list[Stretches], block_samples: int, held: list[int] | None = None
) -> None:
    """Raise the readers to one level with what is left of open blocks, sample by sample, and then with `todo`.

    `held` is how many units each has already.
    """
    remnants, stack = _merged(blocks), sorted(todo, reverse=True)
    more = sum(stretches.units for stretches in todo) + sum(block.packed.bit_count() for block in remnants)
    for reader, amount in _level(held or [0] * len(new), more):
        while amount and remnants:
            block = remnants.pop()
            taken = _lowest_bits(block.packed, amount)
            new[reader].blocks += in_pieces(block, taken, block_samples)
            if taken != block.packed:
                remnants.append(block.only(block.packed ^ taken))
            amount -= taken.bit_count()
        new[reader].todo += _take_units(stack, amount)


def in_pieces(block: Block, slots: int, most: int) -> Iterator[Block]:
    """Unopened blocks of those slots, with at most so many in each."""
    while slots:
        piece = _lowest_bits(slots, most)
        yield block.only(piece)
        slots ^= piece


def _merged(blocks: Iterable[Block]) -> list[Block]:
    """What is left of open blocks, with the pieces of one block together again."""
    merged: dict[tuple[int, ...], Block] = {}
    for block in blocks:
        if block.left:
            rest = block.only(block.left)
            other = merged.setdefault(block.extent, rest)
            other.packed, other.cuts = other.packed | rest.packed, other.cuts | rest.cuts
    return list(merged.values())


def _lowest_bits(bits: int, count: int) -> int:
    if bits.bit_count() <= count:
        return bits
    rest = bits
    for _ in range(count):
        rest &= rest - 1
    return bits ^ rest


def _level(totals: list[int], more: int) -> Iterator[tuple[int, int]]:
    """Readers with the amounts that raise the lightest of them to one level."""
    lightest = sorted(range(len(totals)), key=totals.__getitem__)
    pooled = more + sum(totals)
    while totals[lightest[-1]] * len(lightest) > pooled:
        pooled -= totals[lightest.pop()]
    level, extra = divmod(pooled, len(lightest))
    for place, reader in enumerate(sorted(lightest)):
        yield reader, level + (place < extra) - totals[reader]


def _take_units(stack: list[Stretches], amount: int) -> list[Stretches]:
    """Remove that many units from the end of the list."""
    taken = []
    while amount:
        last = stack.pop()
        if whole := min(amount // last.size, last.repeats or 0):
            taken.append(last._replace(repeats=whole))
            stack += last.after(whole)
            amount -= whole * last.size
        else:
            taken.append(Stretches(last.start, amount))
            stack += [*last.after(1), Stretches(last.start + amount, last.size - amount)]
            amount = 0
    return taken
