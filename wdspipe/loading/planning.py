"""Chooses each source's plan and the size of its blocks, and gives each reader its start."""

import math
import pickle
from dataclasses import replace
from typing import Any

from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.locate import LocatedSource
from wdspipe.loading.plans.blocks import Backlog, share_of_pass
from wdspipe.loading.plans.plan import IndexedPlan, Plan, StreamedPlan
from wdspipe.loading.positions import Epochs, RankLayout, RankState, ReaderState, SourceRecord, SourceState

BLOCK_SAMPLES = 1024
WIDE_BLOCK_SAMPLES = 4096
"""Where neighbours are read together, only a larger block can separate them again."""
BLOCK_BYTES = 128 * 10**6
"""What a block is planned to hold. One that proves much larger is divided."""
OPEN_LOCAL_TARS, OPEN_TARS, OPEN_SHARDS = 128, 48, 8
"""How many shards a worker streams side by side: the local plain tars of a lone source, other plain tars, or any that
need a process, a decoder or a download."""

_LEAST_OF_A_SHARD, _LEAST_OF_A_SHARD_BY_SIZE = 54, 24
"""The samples of each open shard that a block must have room for, by its count and by its bytes."""
_STREAMED_GROUPS = 256
"""A streamed block is cut into this many groups of neighbours, which take turns."""
_WITHOUT_READING_AHEAD = 1.7
"""Local shards are not read a block ahead, so a streamed block of theirs has most of that memory too."""
_LANES_TO_A_WORKER = 4
"""A lane gets blocks this much smaller, as a worker may have many."""
_FEW_SAMPLES, _FEW_PACKED_SAMPLES = 32, 128
"""The least that a block should have, if they fit its bytes. Packing needs samples to choose from."""
_MOST_PASSED_OVER = 64
"""A streamed block under a selection spans at most this many stored samples for each that it should hold."""


def make_plans(config: LoaderConfig, readers: int) -> list[Plan]:
    """A plan for each source, for this many readers over all ranks."""
    sources = zip(config.sources, config.weights.portions(), strict=True)
    return [
        _make_plan(config, place, portion).fitted(readers, source.cheap_stripes)
        for place, (source, portion) in enumerate(sources)
    ]


def _make_plan(config: LoaderConfig, place: int, portion: float) -> Plan:
    source = config.sources[place]
    indexed = source.catalog.counts is not None
    few = _FEW_SAMPLES if source.task.max_length is None else _FEW_PACKED_SAMPLES
    if config.block_samples:
        samples, most_bytes = max(1, round(config.block_samples * portion)), None
    else:
        scale = portion / _LANES_TO_A_WORKER if config.lanes else portion
        if config.shuffle and source.is_local and not (indexed or config.lanes):
            scale *= _WITHOUT_READING_AHEAD
        usual = WIDE_BLOCK_SAMPLES if config.shuffle and (source.group_samples > 1 or not indexed) else BLOCK_SAMPLES
        samples, most_bytes = max(round(usual * scale), few), int(BLOCK_BYTES * scale)
        if config.shares_rows[place]:
            most_bytes //= 2  # The other half is for samples that wait in a window.
        if indexed and source.sample_bytes:
            mean, largest = source.sample_bytes
            samples = max(1, min(samples, int(most_bytes / (mean if config.shuffle else largest))))
    # Enough for its share of a batch, with some to spare for skips. Lanes must not depend on the batch size.
    for_a_row = 1.5 if source.task.max_length is None else 8
    for_a_batch = 0 if config.lanes else int(config.batch_size * for_a_row * portion)
    first_block = max(for_a_batch, few if source.is_local or config.block_samples else min(few, samples // 4))
    first_block = first_block if 2 * first_block <= samples else 0

    passes = config.weights.passes[place] if config.weights.passes else 1
    terms: dict[str, Any] = {"shuffle": config.shuffle, "endless": config.resampled, "passes": passes}
    if indexed:
        return IndexedPlan(
            units=source.catalog.samples,
            block_samples=samples,
            block_bytes=most_bytes,
            first_block=first_block,
            group=source.group_samples,
            **terms,
        )
    span = min(1 / source.chosen_fraction, _MOST_PASSED_OVER)
    return StreamedPlan(
        units=len(source.shards),
        block_samples=round(samples * span),
        block_bytes=most_bytes,
        first_block=round(first_block * span),
        group=math.ceil(samples * span / _STREAMED_GROUPS),
        open_shards=_open_shards(config, source, portion, samples, most_bytes),
        **terms,
    )


def _open_shards(config: LoaderConfig, source: LocatedSource, portion: float, samples: int, size: int | None) -> int:
    """More shuffle better, but a resume reads each again up to where it was. So a smaller block has fewer."""
    most = min(math.ceil(4 * OPEN_SHARDS * portion), OPEN_SHARDS)
    if source.streams_cheaply and not config.lanes:
        tars = OPEN_LOCAL_TARS if source.is_local and len(config.sources) == 1 else OPEN_TARS
        most = max(most, min(math.floor(tars * portion), samples // _LEAST_OF_A_SHARD))
    if size and source.sample_bytes:  # Each holds a sample or two beyond its share of the block.
        most = max(1, min(most, int(size / source.sample_bytes[0] / _LEAST_OF_A_SHARD_BY_SIZE)))
    return most


def first_backlog(config: LoaderConfig, plan: Plan, epoch: int, reader: int, readers: int, dealt: int = 0) -> Backlog:
    """A reader's work from the start of an epoch.

    In a finite mix, `dealt` units of other sources came first. What does not divide evenly goes to the readers that
    are next in turn, so that none ends up with more than one unit above the others.
    """
    if config.resampled:
        return Backlog([plan.endless_share(epoch * plan.units, reader, readers)])
    by_batch = plan.indexed and config.fills_evenly and not config.weights.passes
    grain, in_turn = config.batch_size if by_batch else 1, by_batch and not config.shuffle and readers > 1
    todo = []
    for origin, units in _passes_of(plan, epoch):
        todo += share_of_pass(origin, units, (reader - dealt) % readers, readers, grain, in_turn)
        dealt += units
    return Backlog(todo)


def _passes_of(plan: Plan, epoch: int) -> list[tuple[int, int]]:
    """Where each pass of a finite epoch begins, and its units. A short pass is the start of its permutation."""
    numbers = range(epoch * math.ceil(plan.passes), (epoch + 1) * math.ceil(plan.passes))
    return [
        (number * plan.units, round(plan.fraction_of(number) * plan.units) if plan.indexed else plan.units)
        for number in numbers
    ]


def _first_backlogs(config: LoaderConfig, plans: list[Plan], epoch: int, reader: int, readers: int) -> list[Backlog]:
    """One for each source."""
    backlogs, dealt = [], 0
    for plan in plans:
        backlogs.append(first_backlog(config, plan, epoch, reader, readers, dealt))
        dealt += sum(units for _, units in _passes_of(plan, epoch))
    return backlogs


def begin_pass(config: LoaderConfig, layout: RankLayout, epochs: Epochs, before: RankState | None = None) -> RankState:
    """A rank at the start of the pass `epochs.epoch`. Sources keep the numbers that they had `before`."""
    plans = make_plans(config, layout.all_readers)
    olds = before.sources if before else [SourceRecord(place, []) for place in range(len(plans))]
    records = [replace(old, plans=plans[place : place + 1]) for place, old in enumerate(olds)]

    def reader_state(reader: int) -> ReaderState:
        backlogs = _first_backlogs(config, plans, epochs.epoch, reader, layout.all_readers)
        in_the_mix = [SourceState([backlog]) for backlog in backlogs]
        return ReaderState(in_the_mix + [SourceState([]) for _ in records[len(plans) :]])

    return RankState(layout, epochs, records, [pickle.dumps(reader_state(reader)) for reader in layout.reader_numbers])


def batches_by_rank(config: LoaderConfig, layout: RankLayout) -> list[int] | None:
    """Each rank's batches in a pass in which no sample is skipped, where they can be counted."""
    if config.resampled or not config.fills_evenly or any(source.catalog.counts is None for source in config.sources):
        return None
    plans, each = make_plans(config, layout.all_readers), [0] * layout.world_size
    for reader in range(layout.all_readers):
        backlogs = _first_backlogs(config, plans, 0, reader, layout.all_readers)
        samples = sum(stretches.units for backlog in backlogs for stretches in backlog.todo)
        batches, rest = divmod(samples, config.batch_size)
        each[reader % layout.world_size] += batches + (rest > 0 and not config.drop_last)
    return each
