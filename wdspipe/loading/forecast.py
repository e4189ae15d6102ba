"""What a run will see: `Loader.plan`.

The loader's own stages are rehearsed in this process, without loading any image. A small run is rehearsed whole, for
every rank. For a larger one, a lone reader shows how much of a step each source's samples take, and that is scaled.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wdspipe.loading.config import LoaderConfig, Pacing
from wdspipe.loading.counters import USABLE
from wdspipe.loading.mix import MixWeights
from wdspipe.loading.planning import BLOCK_BYTES, WIDE_BLOCK_SAMPLES, begin_pass
from wdspipe.loading.positions import Epochs, RankLayout
from wdspipe.loading.stages.kinds import measure_rows
from wdspipe.loading.stages.pipeline import Delivery, assign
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

_BySource = NDArray[np.float64]


class _Rehearsal:
    """Goes through ranks' batches, and adds up what each source gave.

    Attributes:
        steps: how many its samples took. A batch's rows count alike, and a row's samples by their lengths.
        squared_tokens, squared_steps: sums of squares, for how much samples vary.
        outcomes: of the samples that were read, how many were usable, or skipped for each reason.
        works: for each rank, the work of each of its batches.
    """

    def __init__(self, config: LoaderConfig) -> None:
        self.samples, self.tokens, self.learned, self.cuts, self.steps = np.zeros((5, len(config.sources)))
        self.squared_tokens, self.squared_steps = np.zeros((2, len(config.sources)))
        self.outcomes = [Counter[str]() for _ in config.sources]
        self.works: list[list[float]] = []
        self.used = self.room = 0
        self._config = replace(config, is_rehearsal=True)

    def run(self, layout: RankLayout, epoch: int, is_enough: Callable[[], bool]) -> None:
        """Add that rank's batches, until they end or are enough."""
        state = begin_pass(self._config, layout, Epochs(None, self._config.resampled, epoch))
        measure_rows(self._config, state.sources)
        self.works.append([])
        with closing(local_feed(self._config, assign(self._config, state, 0), self._add)) as feed:
            while not is_enough() and (delivery := next(feed, None)):
                if delivery.error:
                    raise delivery.error
                for (place, outcome), count in delivery.counters.outcomes.items():
                    self.outcomes[place][outcome] += count

    def variation(self, totals: _BySource, squares: _BySource) -> _BySource:
        """The sum of the samples' squared differences from their mean."""
        return np.asarray(squares - totals**2 / self.samples.clip(1)).clip(0)

    def is_sure(self) -> bool:
        if not _LEAST_MEASURED <= (samples := int(self.samples.sum())) < _MOST_MEASURED:
            return samples >= _MOST_MEASURED
        return math.sqrt(self.variation(self.tokens, self.squared_tokens).sum()) <= _SURE_ERROR * int(self.tokens.sum())

    def figures(self, place: int, stored: int, scale: float, *, is_whole: bool) -> dict[str, Any]:
        """A source's part of the plan. Unless a whole pass was gone through, more samples were read than delivered."""
        outcomes = self.outcomes[place]
        read = 1.0 if is_whole else scale * float(self.samples[place]) / (outcomes[USABLE] or 1)
        sums = {"samples": self.samples, "tokens": self.tokens, "learned_tokens": self.learned, "cuts": self.cuts}
        return {name: round(each[place] * scale) for name, each in sums.items()} | {
            "passes": outcomes.total() * read / (stored or 1),
            "skipped": {reason: round(number * read) for reason, number in outcomes.items() if reason != USABLE},
        }

    def _add(self, delivery: Delivery) -> None:
        self.works[-1].append(0)
        for row in delivery.rows.values():
            used = sum(piece.length for piece in row)
            for piece in row:
                place, steps = piece.source, piece.length / (used or 1) / len(delivery.rows)
                task = self._config.sources[place].task
                self.works[-1][-1] += piece.work(task)
                self.samples[place] += piece.start == 0
                self.tokens[place] += piece.tokens
                self.steps[place] += steps
                self.squared_tokens[place] += piece.tokens**2
                self.squared_steps[place] += steps**2
                if isinstance(task, TokenTask):
                    item = piece.prepared()
                    self.learned[place] += task.learned_tokens(item)
                    self.cuts[place] += "truncated" in task.notes(item)
            if capacity := self._config.sources[row[0].source].task.max_length:
                self.used, self.room = self.used + used, self.room + capacity


class _Forecast(NamedTuple):
    """`scales` turns what each source gave in the rehearsal into what it gives in the run. None means that it is so."""

    seen: _Rehearsal
    steps: int
    balance: float
    scales: _BySource | None = None


def forecast(config: LoaderConfig, pacing: Pacing, layout: RankLayout, epoch: int, steps: int | None) -> dict[str, Any]:
    """For the first `steps` of the run, or else for an epoch."""
    stored, are_estimates = zip(*(source.count() for source in config.sources), strict=True)
    if config.resampled:
        found = _of_stream(config, layout, sum(stored), steps or pacing.steps)
        epoch_steps, steps = pacing.steps, found.steps
    else:
        samples = np.multiply(stored, config.weights.passes or 1)
        found = _of_pass(config, layout, samples, epoch, drops=pacing.uneven == "drop")
        epoch_steps = min(found.steps, pacing.steps or found.steps)
        steps = steps or epoch_steps
    is_scaled = found.scales is not None or steps != found.steps
    scales = np.ones(len(stored)) if found.scales is None else found.scales
    if steps != found.steps:
        scales = scales * steps / (found.steps or 1)
    sources = {
        source.name: found.seen.figures(place, stored[place], scale, is_whole=not (is_scaled or config.resampled))
        for place, (source, scale) in enumerate(zip(config.sources, scales.tolist(), strict=True))
    }
    repeated = [name for name, figures in sources.items() if figures["passes"] > _MANY_PASSES]
    repeated = [] if config.weights.passes and steps == epoch_steps else repeated  # Those were asked for.
    for name in repeated:
        logger.warning("%s will repeat: %.1f passes in %d steps", name, sources[name]["passes"], steps)
    return {
        "steps": steps,
        "epoch_steps": epoch_steps,
        "ranks": layout.world_size,
        "is_estimate": is_scaled or (config.resampled and any(are_estimates)),
        "fill": found.seen.used / found.seen.room if found.seen.room else None,
        "balance": found.balance,
        "sources": sources,
        "repeated": repeated,
    }


def _of_pass(config: LoaderConfig, layout: RankLayout, samples: _BySource, epoch: int, *, drops: bool) -> _Forecast:
    """Of so many stored samples. With `drops` it ends when the first rank runs out."""
    if samples.sum() <= _REHEARSED_WHOLE:
        found = _whole(config, layout, epoch, None)
        shortest = min(map(len, found.seen.works))
        return _whole(config, layout, epoch, shortest) if drops and shortest < found.steps else found
    seen, ranks = _measure(replace(config, mix_by="samples"), samples), layout.world_size
    scales = samples * [each[USABLE] / (each.total() or 1) for each in seen.outcomes] / seen.samples.clip(1)
    spread = math.sqrt(seen.variation(seen.steps, seen.squared_steps) @ scales / ranks)
    # The pass lasts as long as its longest rank, and each reader ends with a batch that is half full on average.
    longest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25)) * spread
    steps = seen.steps @ scales / ranks + (-longest if drops else longest)
    steps += layout.readers / 2 * (-1 if config.drop_last else 1)
    return _Forecast(seen, max(round(steps), 1), _likely_balance(seen.works[0], ranks), scales)


def _of_stream(config: LoaderConfig, layout: RankLayout, stored: int, steps: int | None) -> _Forecast:
    """Without `steps`, as many as give the number of samples that are `stored`."""
    seen = _measure(config, sum(length * shares for length, shares in _stretches(config.weights, steps or 1)))
    sizes = (seen.tokens if config.mix_by == "tokens" else seen.samples).clip(1)  # What weights are shares of.

    def scales_of(steps: int) -> Any:
        stretches = _stretches(config.weights, steps)
        given = sum(length * shares / (shares @ (seen.steps / sizes)) for length, shares in stretches)
        return given * layout.world_size / sizes

    steps = steps or math.ceil(stored / (scales_of(1) @ seen.samples))
    scales = scales_of(steps)
    if scales @ seen.samples + layout.all_readers * len(scales) * _FIRST_BLOCK_SAMPLES <= _REHEARSED_WHOLE:
        return _whole(config, layout, 0, steps)
    return _Forecast(seen, steps, _likely_balance(seen.works[0], layout.world_size), scales)


def _stretches(weights: MixWeights, steps: int) -> Iterator[tuple[int, _BySource]]:
    """The steps in short stretches: the length of each, and the shares in its middle."""
    edges = {steps * point // _SCHEDULE_POINTS for point in range(_SCHEDULE_POINTS + 1)}
    edges = {0, steps} if weights.are_constant else edges | {step for step in weights.steps if step < steps}
    for start, stop in pairwise(sorted(edges)):
        yield stop - start, np.array(weights.shares((start + stop - 1) // 2))


def _whole(config: LoaderConfig, layout: RankLayout, epoch: int, steps: int | None) -> _Forecast:
    seen = _Rehearsal(config)
    for rank in range(layout.world_size):
        seen.run(layout._replace(rank=rank), epoch, lambda: len(seen.works[-1]) == steps)
    works = np.array(list(zip(*seen.works, strict=False)), float)
    balance = works.max(axis=1).mean() / works.mean() if works.any() else 1  # Each step's slowest rank to the mean.
    return _Forecast(seen, max(map(len, seen.works)), float(balance))


def _measure(config: LoaderConfig, weights: Any) -> _Rehearsal:
    """A lone reader's first batches, with those weights. Rare sources get more, so that something is seen of each."""
    shares = np.maximum(weights / (weights.sum() or 1), 0.1 / len(weights))
    level = MixWeights([{0: share} for share in shares.tolist()])
    config = replace(config, weights=level, resampled=True, lanes=None, drop_last=False)
    # Each block of a large indexed set visits all its shards, so few and wide ones are quicker, if memory allows.
    sizes = (source.sample_bytes if source.catalog.counts is not None else None for source in config.sources)
    if not config.block_samples and all(size and size[1] * WIDE_BLOCK_SAMPLES <= BLOCK_BYTES for size in sizes):
        config = replace(config, block_samples=WIDE_BLOCK_SAMPLES)
    seen = _Rehearsal(config)
    seen.run(RankLayout(0, 1, 1, config.batch_size), 0, seen.is_sure)
    return seen


def _likely_balance(works: list[float], ranks: int) -> float:
    """The work of a step's slowest rank against the mean, if each rank took any of these batches."""
    if not any(works):
        return 1.0
    chances = np.diff(np.linspace(0, 1, len(works) + 1) ** ranks)  # For each, that it is the largest of a step.
    return float(np.dot(np.sort(works), chances) / np.mean(works))
