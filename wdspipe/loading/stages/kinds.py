"""Which kind of batch a step has, in a mix whose tasks do not all share batches.

Weights are shares of samples or tokens, but steps give rows. So a kind's share of the steps depends on how much its
rows hold, which every rank measures alike before its first batch. Nothing corrects that later: ranks must take the
same kind, and none knows what the others have read. A run whose shares stray therefore stops.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, cycle, islice
from typing import NamedTuple

import numpy as np

from wdspipe.errors import UsageError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.planning import first_backlog
from wdspipe.loading.positions import RankLayout, RankState, ReaderState, SourceRecord, SourceState
from wdspipe.loading.ranks import Tally
from wdspipe.loading.shuffling import seed_of, spread
from wdspipe.loading.stages.rows import SourceRows
from wdspipe.tasks.packing import pack_all

_CHECKED_EVERY = 16
_SHARE_TOLERANCE, _SHARE_SAMPLES = 0.02, 10_000
"""The promise: a share is this near its target, over this many samples."""
_MEASURED_SAMPLES, _MOST_MEASURED_SAMPLES, _LOADED_SAMPLES = 4096, 32_768, 128
_PACKED_SAMPLES = 8192
_MEASURED_ERROR = 0.015
"""The standard error that a row's mean size may have. It moves a share by at most a quarter of that."""


def planned_kind(config: LoaderConfig, records: Sequence[SourceRecord], step: int) -> int:
    """It follows from the step alone, so all ranks agree on it without a word."""
    if len(config.kinds) == 1:
        return 0
    bounds = list(accumulate(_rows_by_kind(config, records, step)))
    return bisect_right(bounds, spread(step, seed_of(config.seed)) * bounds[-1])


def steps_between(
    config: LoaderConfig, records: Sequence[SourceRecord], layout: RankLayout, kind: int, step: int
) -> float:
    """About how many steps lie between a reader's turns to give rows of that kind."""
    readers = config.lanes / (layout.world_size * layout.batch_size) if config.lanes else layout.readers
    rows = _rows_by_kind(config, records, step)
    return readers * sum(rows) / rows[kind]


def _rows_by_kind(config: LoaderConfig, records: Sequence[SourceRecord], step: int) -> list[float]:
    shares = config.weights.shares(step)
    return [sum(shares[place] / (records[place].row_size or 1) for place in kind) for kind in config.kinds]


def measure_rows(config: LoaderConfig, records: Sequence[SourceRecord]) -> None:
    """Give the sources their `row_size`, if kinds of batch must be weighed. Every rank measures the same samples."""
    if len(config.kinds) == 1:
        return

    def is_wanted(place: int) -> bool:
        rows_vary = config.mix_by == "tokens" or config.sources[place].task.max_length is not None
        return rows_vary and (config.shares_rows[place] or not records[place].row_size)

    # All are begun before any is measured, so that remote sources wait for their first blocks together.
    begun = [
        [_begin(config, place, records[place]) for place in kind if is_wanted(place)]
        for kind in config.kinds
        if not all(records[place].row_size for place in kind)
    ]
    portions = config.weights.portions()
    for sources in filter(None, begun):
        measured = {}
        for source in sources:
            with closing(source):
                measured[source.place] = _measure(source, portions[source.place], config.shares_rows[source.place])
        row_length = _mixed_row_length(config, measured) if config.shares_rows[sources[0].place] else None
        for place, rows in measured.items():
            in_a_row = row_length / _mean([row.length for row in rows]) if row_length else 1
            records[place].row_size = _mean([row.size for row in rows]) * in_a_row


def check_shares(config: LoaderConfig, state: RankState, counters: Counters, tally: Tally) -> None:
    """Raise `UsageError` if a kind has missed its share, by more than chance, since the mix last changed.

    Only a source that is read in its stored order can cause that. Any rows of the others are a fair sample.
    All ranks count together, since one may have had unusual shards.
    """
    step = state.epochs.total_steps
    if step % _CHECKED_EVERY:
        return
    records = state.sources[: len(config.sources)]
    in_stored_order = [
        source.name
        for source, record in zip(config.sources, records, strict=True)
        if record.row_size and not (config.shuffle and all(plan.indexed for plan in record.plans))
    ]
    if not in_stored_order:
        return
    own, shares = counters.mixed.total(), config.weights.shares(step)
    given = [sum(counters.mixed[records[place].number] for place in kind) for kind in config.kinds]
    due = [sum(counters.due_to(records[place].number, shares[place]) for place in kind) for kind in config.kinds]
    sums = tally.sums([own, *(round(size - target) for size, target in zip(given, due, strict=True))])
    if not (sums and own) or counters.delivered.total() < _SHARE_SAMPLES:
        return
    (total, *excesses), row = sums, max(record.row_size or 1 for record in records)
    # Four standard deviations of rows that vary as much as their size, and the few batches by which each rank may lag.
    by_chance = 2 * math.sqrt(total * row) + 4 * config.batch_size * row * total / own
    for kind, excess, target in zip(config.kinds, excesses, due, strict=True):
        if abs(excess) > max(_SHARE_TOLERANCE * total, by_chance):
            names = " and ".join(config.sources[place].name for place in kind)
            raise UsageError(
                f"the share of {names} is {target / own + excess / total:.1%} of the {config.mix_by} and not "
                f"{target / own:.1%}, since rows hold more or less than those that were measured at the start. "
                f"Sizes follow the stored order in {' or '.join(in_stored_order)}: index that with `wdspipe index` "
                "and keep shuffle=True. To go on from a checkpoint, also give it a new name, and allow_changes=True"
            )


def _begin(config: LoaderConfig, place: int, record: SourceRecord) -> SourceRows:
    """A lone reader's rows from the first pass on, apart from those of the run."""
    plan = replace(record.plans[-1], first_block=0).fitted(1, 0)
    state = ReaderState([SourceState([first_backlog(config, plan, 0, 0, 1)])] * (place + 1))
    source = SourceRows(config, place, replace(record, plans=[plan]), state)
    source.start_reading()
    return source


class _Measured(NamedTuple):
    """A row, or one sample of a source that shares rows. `size` is what it delivers of what weights are shares of."""

    size: int
    length: int
    cost: int


def _measure(source: SourceRows, portion: float, shares_rows: bool) -> list[_Measured]:
    """It takes whole blocks, until the mean is sure enough."""
    rows: list[_Measured] = []
    pieces, counters, has_failures = 0, Counters(), False
    while (row := source.draw(counters)) is not None:
        length, cost = sum(piece.length for piece in row.pieces), row.pieces[0].cost(source.task)
        # Loading is dear, so after the first samples it goes on only if some were lost to it.
        if has_failures or pieces < _LOADED_SAMPLES * portion:
            source.load(row)
            has_failures = has_failures or bool(row.failed)
        if row.loaded != [] or shares_rows:  # A row that loses all its samples takes no place in a batch.
            rows.append(_Measured(source.size_of(row.pieces if row.loaded is None else row.loaded), length, cost))
        pieces += len(row.pieces)
        if row.number + 1 < row.block_rows:
            continue
        sizes = [each.length if shares_rows else each.size for each in rows]
        plan, blocks = row.packer.plan, row.packer.backlog.blocks
        if not plan.indexed and plan.units > row.block.stop - row.block.start:
            # Shards may differ from one another, so each gives only its first block, and counts as one draw.
            is_sure = row.block.stop % plan.units == 0 or _is_sure(sizes, draws=row.block.stop)
            blocks.clear()
        else:
            is_sure = _is_sure(sizes, draws=len(sizes))
            blocks.remove(row.block)
        if pieces >= (_MEASURED_SAMPLES if is_sure else _MOST_MEASURED_SAMPLES) * portion:
            break
    return rows


def _mixed_row_length(config: LoaderConfig, measured: dict[int, list[_Measured]]) -> float:
    """How much of a row is used, when samples like these are mixed by their weights and packed."""
    highest = config.weights.highest_shares()
    counts = {place: highest[place] / _mean([row.size for row in rows]) for place, rows in measured.items()}
    samples = [
        row
        for place, rows in measured.items()
        for row in islice(cycle(rows), round(_PACKED_SAMPLES * counts[place] / sum(counts.values())))
    ]
    task, lengths = config.sources[next(iter(measured))].task, [sample.length for sample in samples]
    rows = pack_all(lengths, task.max_length or 1, [sample.cost for sample in samples], task.max_cost)
    return sum(lengths) / max(len(rows), 1)


def _mean(values: list[int]) -> float:
    return max(sum(values), 1) / max(len(values), 1)


def _is_sure(sizes: list[int], draws: int) -> bool:
    return bool(sizes and np.std(sizes) <= _MEASURED_ERROR * np.mean(sizes) * math.sqrt(draws))
