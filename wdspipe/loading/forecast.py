"""What a run will see: `Loader.plan`.

The loader's own stages are rehearsed in this process, without loading any image. A small run is rehearsed whole, for
every rank. For a larger one, a lone reader shows how much of a step each source's samples take, and that is scaled.
"""

import logging
import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from statistics import NormalDist
from typing import Any

import numpy as np

from wdspipe.loading.config import LoaderConfig, Pacing
from wdspipe.loading.counters import USABLE
from wdspipe.loading.locate import Count
from wdspipe.loading.mix import MixWeights
from wdspipe.loading.planning import BLOCK_BYTES, WIDE_BLOCK_SAMPLES, begin_pass
from wdspipe.loading.positions import Epochs, RankLayout
from wdspipe.loading.stages.kinds import measure_rows
from wdspipe.loading.stages.pipeline import Delivery, assign
from wdspipe.loading.stages.prepare import RowPiece
from wdspipe.loading.supply import local_feed
from wdspipe.tasks.items import TokenTask

logger = logging.getLogger("wdspipe")

_REHEARSED_WHOLE = 50_000
"""The most samples that are gone through for an exact answer."""
_FIRST_BLOCK_SAMPLES = 128
_LEAST_MEASURED, _MOST_MEASURED = 4000, 12_000
_SURE_ERROR = 0.005
"""With this standard error of the mean length, measuring stops."""
_SCHEDULE_POINTS = 512
_MANY_PASSES = 4


@dataclass
class _Seen:
    """What one source gave in a rehearsal.

    Attributes:
        steps: how many its samples took. A batch's rows count alike, and a row's samples by their lengths.
        squared_tokens, squared_steps: sums of squares, for how much samples vary.
        outcomes: of the samples that were read, how many were usable, or skipped for each reason.
    """

    samples: float = 0
    tokens: float = 0
    learned: float = 0
    cuts: float = 0
    steps: float = 0
    squared_tokens: float = 0
    squared_steps: float = 0
    outcomes: Counter[str] = field(default_factory=Counter)

    def variation(self, total: float, squares: float) -> float:
        """The sum of its samples' squared differences from their mean."""
        return max(squares - total**2 / (self.samples or 1), 0)

    @property
    def usable_share(self) -> float:
        return self.outcomes[USABLE] / (self.outcomes.total() or 1)


class _Rehearsal:
    """Goes through ranks' batches, and adds up what they hold. `works` has the work of each rank's batches."""

    def __init__(self, config: LoaderConfig) -> None:
        self.sources = [_Seen() for _ in config.sources]
        self.works: list[list[float]] = []
        self._config = replace(config, is_rehearsal=True)
        self._used = self._room = 0

    def batches(self, layout: RankLayout, epoch: int) -> Generator[None, None, None]:
        """Each step adds one more batch of that rank."""
        state = begin_pass(self._config, layout, Epochs(None, self._config.resampled, epoch))
        measure_rows(self._config, state.sources)
        self.works.append([])
        with closing(local_feed(self._config, assign(self._config, state, 0), self._add)) as feed:
            for delivery in feed:
                if delivery.error:
                    raise delivery.error
                for (place, outcome), count in delivery.counters.outcomes.items():
                    self.sources[place].outcomes[outcome] += count
                if not delivery.has_ended:
                    yield

    @property
    def fill(self) -> float | None:
        return self._used / self._room if self._room else None

    @property
    def is_sure(self) -> bool:
        samples, tokens = sum(seen.samples for seen in self.sources), sum(seen.tokens for seen in self.sources)
        if not _LEAST_MEASURED <= samples < _MOST_MEASURED:
            return samples >= _MOST_MEASURED
        variation = sum(seen.variation(seen.tokens, seen.squared_tokens) for seen in self.sources)
        return math.sqrt(variation) <= _SURE_ERROR * tokens

    def _add(self, delivery: Delivery) -> None:
        work = 0.0
        for row in delivery.rows.values():
            used = sum(piece.length for piece in row)
            for piece in row:
                self._add_piece(piece, piece.length / (used or 1) / len(delivery.rows))
                work += piece.work(self._config.sources[piece.source].task)
            if capacity := self._config.sources[row[0].source].task.max_length:
                self._used, self._room = self._used + used, self._room + capacity
        self.works[-1].append(work)

    def _add_piece(self, piece: RowPiece, steps: float) -> None:
        seen = self.sources[piece.source]
        seen.samples += piece.start == 0
        seen.tokens += piece.tokens
        seen.steps += steps
        seen.squared_tokens += piece.tokens**2
        seen.squared_steps += steps**2
        if isinstance(task := self._config.sources[piece.source].task, TokenTask):
            item = piece.prepared()
            seen.learned += task.learned_tokens(item)
            seen.cuts += "truncated" in task.notes(item)


@dataclass
class _Forecast:
    """`scales` turns what each source gave in the rehearsal into what it gives in the run. None means that it is so."""

    rehearsal: _Rehearsal
    steps: int
    balance: float
    scales: list[float] | None = None


def forecast(config: LoaderConfig, pacing: Pacing, layout: RankLayout, epoch: int, steps: int | None) -> dict[str, Any]:
    """The plan of `steps` batches on every rank, or by default of an epoch."""
    counts = [source.count() for source in config.sources]
    if config.resampled:
        found = _of_stream(config, pacing, layout, counts, steps or pacing.steps)
        epoch_steps = pacing.steps
    else:
        found = _of_pass(config, pacing, layout, counts, epoch)
        epoch_steps = min(found.steps, pacing.steps or found.steps)
        if (steps := steps or epoch_steps) != found.steps:
            scales = [scale * steps / (found.steps or 1) for scale in found.scales or [1.0] * len(counts)]
            found = replace(found, steps=steps, scales=scales)
    sources = {
        source.name: _figures(seen, count, found.scales[place] if found.scales else None, endless=config.resampled)
        for place, (source, seen, count) in enumerate(zip(config.sources, found.rehearsal.sources, counts, strict=True))
    }
    repeated = [name for name, figures in sources.items() if figures["passes"] > _MANY_PASSES]
    repeated = [] if config.weights.passes and found.steps == epoch_steps else repeated  # Those were asked for.
    for name in repeated:
        logger.warning("%s will repeat: %.1f passes in %d steps", name, sources[name]["passes"], found.steps)
    return {
        "steps": found.steps,
        "epoch_steps": epoch_steps,
        "ranks": layout.world_size,
        "is_estimate": found.scales is not None or (config.resampled and any(count.is_estimate for count in counts)),
        "fill": found.rehearsal.fill,
        "balance": found.balance,
        "sources": sources,
        "repeated": repeated,
    }


def _figures(seen: _Seen, count: Count, scale: float | None, *, endless: bool) -> dict[str, Any]:
    # Unless a pass was gone through to its end, more samples were read than delivered.
    factor = 1.0 if scale is None else scale
    is_whole = scale is None and not endless
    read = 1.0 if is_whole else factor * seen.samples / (seen.outcomes[USABLE] or 1)
    return {
        "samples": round(seen.samples * factor),
        "tokens": round(seen.tokens * factor),
        "learned_tokens": round(seen.learned * factor),
        "passes": seen.outcomes.total() * read / (count.samples or 1),
        "skipped": {reason: round(number * read) for reason, number in seen.outcomes.items() if reason != USABLE},
        "cuts": round(seen.cuts * factor),
    }


def _of_pass(config: LoaderConfig, pacing: Pacing, layout: RankLayout, counts: list[Count], epoch: int) -> _Forecast:
    passes = config.weights.passes or [1.0]
    stored = [count.samples * times for count, times in zip(counts, passes, strict=True)]
    if sum(stored) <= _REHEARSED_WHOLE:
        return _whole(config, pacing, layout, epoch, None)
    measured = _measure(replace(config, mix_by="samples"), stored)
    sources = measured.sources
    scales = [size * seen.usable_share / (seen.samples or 1) for size, seen in zip(stored, sources, strict=True)]
    ranks = layout.world_size
    mean = sum(seen.steps * scale for seen, scale in zip(sources, scales, strict=True)) / ranks
    variations = [seen.variation(seen.steps, seen.squared_steps) for seen in sources]
    spread = math.sqrt(float(np.dot(variations, scales)) / ranks)
    # The pass lasts as long as its longest rank, and each reader ends with a batch that is half full on average.
    longest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25)) * spread
    steps = mean + (-longest if pacing.uneven == "drop" else longest)
    steps += layout.readers / 2 * (-1 if config.drop_last else 1)
    return _Forecast(measured, max(round(steps), 1), _likely_balance(measured.works[0], ranks), scales)


def _of_stream(
    config: LoaderConfig, pacing: Pacing, layout: RankLayout, counts: list[Count], steps: int | None
) -> _Forecast:
    """Without `steps`, as many as give the number of samples that the sources hold."""
    stretches = list(_stretches(config.weights, steps or 1))
    measured = _measure(config, sum(length * np.array(shares) for length, shares in stretches))
    # Weights are shares of samples or of tokens. For each source: how many of those it gave, and the steps for one.
    sizes = np.array([seen.tokens if config.mix_by == "tokens" else seen.samples for seen in measured.sources]).clip(1)
    steps_for_one = np.array([seen.steps for seen in measured.sources]) / sizes
    samples = np.array([seen.samples for seen in measured.sources])

    def scales_of(steps: int) -> Any:
        stretches = _stretches(config.weights, steps)
        given = sum(length * np.array(shares) / np.dot(shares, steps_for_one) for length, shares in stretches)
        return given * layout.world_size / sizes

    steps = steps or math.ceil(sum(count.samples for count in counts) / np.dot(scales_of(1), samples))
    scales = scales_of(steps)
    if np.dot(scales, samples) + layout.all_readers * len(counts) * _FIRST_BLOCK_SAMPLES <= _REHEARSED_WHOLE:
        return _whole(config, pacing, layout, 0, steps)
    return _Forecast(measured, steps, _likely_balance(measured.works[0], layout.world_size), scales.tolist())


def _stretches(weights: MixWeights, steps: int) -> Iterator[tuple[int, list[float]]]:
    """The steps in short stretches: the length of each, and the shares in its middle."""
    edges = {steps * point // _SCHEDULE_POINTS for point in range(_SCHEDULE_POINTS + 1)}
    edges = {0, steps} if weights.are_constant else edges | {step for step in weights.steps if step < steps}
    for start, stop in pairwise(sorted(edges)):
        yield stop - start, weights.shares((start + stop - 1) // 2)


def _whole(config: LoaderConfig, pacing: Pacing, layout: RankLayout, epoch: int, steps: int | None) -> _Forecast:
    rehearsal = _Rehearsal(config)
    for rank in range(layout.world_size):
        with closing(rehearsal.batches(layout._replace(rank=rank), epoch)) as batches:
            list(islice(batches, steps))
    lengths = [len(works) for works in rehearsal.works]
    if pacing.uneven == "drop" and max(lengths) > min(lengths):
        return _whole(config, pacing, layout, epoch, min(lengths))
    return _Forecast(rehearsal, max(lengths), _balance(list(zip(*rehearsal.works, strict=False))))


def _measure(config: LoaderConfig, weights: Any) -> _Rehearsal:
    """A lone reader's first batches, with those weights. Rare sources get more, so that something is seen of each."""
    shares = np.array(weights, float)
    shares = np.maximum(shares / (shares.sum() or 1), 0.1 / len(shares))
    level = MixWeights([{0: share} for share in shares.tolist()])
    config = replace(config, weights=level, resampled=True, lanes=None, drop_last=False)
    rehearsal = _Rehearsal(replace(config, block_samples=config.block_samples or _wide_block(config)))
    with closing(rehearsal.batches(RankLayout(0, 1, 1, config.batch_size), 0)) as batches:
        for _ in batches:
            if rehearsal.is_sure:
                break
    return rehearsal


def _wide_block(config: LoaderConfig) -> int | None:
    """Each block of a large indexed set visits all its shards, so few and wide ones are quicker, if memory allows."""
    sizes = [source.sample_bytes if source.catalog.counts is not None else None for source in config.sources]
    are_small = all(size and size[1] * WIDE_BLOCK_SAMPLES <= BLOCK_BYTES for size in sizes)
    return WIDE_BLOCK_SAMPLES if are_small else None


def _balance(by_step: Sequence[Sequence[float]]) -> float:
    """The work of each step's slowest rank, against the mean."""
    works = np.array(by_step, float)
    return float(works.max(axis=1).mean() / works.mean()) if works.any() else 1.0


def _likely_balance(works: list[float], ranks: int) -> float:
    """The same, if each rank took any of these batches."""
    if not any(works):
        return 1.0
    chances = np.diff(np.linspace(0, 1, len(works) + 1) ** ranks)  # For each, that it is the largest of a step.
    return float(np.dot(np.sort(works), chances) / np.mean(works))
