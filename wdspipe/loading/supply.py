"""A rank's deliveries: starting and stopping the workers that make them, and adopting what each one reports."""

import logging
import pickle
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from wdspipe.loading.config import LoaderConfig, Pacing
from wdspipe.loading.counters import Counters
from wdspipe.loading.device import Destination
from wdspipe.loading.planning import begin_pass
from wdspipe.loading.positions import RankLayout, RankState
from wdspipe.loading.stages.kinds import measure_rows
from wdspipe.loading.stages.pipeline import Delivery, deliveries, receive
from wdspipe.loading.stages.stall import nothing_usable
from wdspipe.loading.stages.turns import turns_of
from wdspipe.loading.transport import dumps
from wdspipe.loading.workers import Feed, Receive, Workers, local_feed
from wdspipe.tasks.batches import label_batch
from wdspipe.tasks.items import TokenTask

logger = logging.getLogger("wdspipe")

_MOST_WARNINGS = 1000
_FILLER_PASSES = 1 << 16


class Supply:
    """Workers start from the state that `take` is given. Whoever moves that state otherwise must `pause` them.

    Attributes:
        device: where batches go. `send_to` changes it.
    """

    def __init__(self, config: LoaderConfig, pacing: Pacing) -> None:
        self._task_settings: list[dict[str, Any]] | None = None  # As the workers have them.
        self.device: torch.device | None = None
        self._config = config
        self._pacing = pacing
        self._turns = turns_of(config)
        self._workers = Workers(config, pacing.worker_options, make_floats=True)
        self._feed: Feed | None = None
        self._filler: tuple[int, bytes] | None = None  # The last one's pass, and its pickle.
        self._warned: set[str] = set()

    def count_readers(self, world_size: int) -> int:
        return self._turns.count_readers(world_size, self._pacing.worker_options["num_workers"])

    def take(self, state: RankState, counters: Counters) -> Delivery | None:
        """The next batch, which counts only once it is given to `record`, or None at the end of the pass."""
        if self._feed is None:
            workers = self._pacing.worker_options["num_workers"]
            for source in self._config.sources:
                if state.epochs.total_steps and not source.is_local:  # New workers then wait out a 404 or a 403.
                    source.shards[0].storage.remote.has_served = True
            measure_rows(self._config, state.sources)
            feed = self._workers.feed if workers else partial(local_feed, self._config)
            self._feed = feed(self._turns.assign(state, workers), self.receive)
        for delivery in self._feed:
            if delivery.error:
                counters.add_timing(delivery.counters)
                raise delivery.error
            if not delivery.has_ended:
                return delivery
            self.record(delivery, state, counters)
        return None

    def record(self, delivery: Delivery, state: RankState, counters: Counters) -> None:
        """Adopt the position and the counts that came with a delivery."""
        config, counts = self._config, delivery.counters
        for reader, pickled in delivery.readers.items():
            state.readers[reader] = pickled
        state.turn = self._turns.next_turn(state, list(delivery.readers))
        counters.add(counts)
        shares = () if config.weights.are_constant else config.weights.shares(state.epochs.total_steps)
        counters.count_mix(
            counts.sizes(config.mix_by),
            {record.number: share for record, share in zip(state.sources, shares, strict=False)},
        )
        for kind, example in counts.problems.items():
            self.warn(kind, example)

    def filler(self, state: RankState) -> Delivery:
        """The first batch of some pass. A resume gives the same.

        Tokens have labels that can be hidden, so one batch serves throughout. Anything else may be trained on by a loop
        that does not ask, so each rank and step takes another pass: the repeats are then a fair draw of all the data.

        Raises:
            DataError: the whole pass has no batch.
        """
        number, layout = state.epochs.epoch, state.layout
        if self._config.shuffle and not isinstance(self._config.task_of(0), TokenTask):
            number += 1 + (state.epochs.step * layout.world_size + layout.rank) % _FILLER_PASSES
        if self._filler is None or self._filler[0] != number:
            self._filler = number, dumps(self._first_of_pass(number, state))
        delivery: Delivery = pickle.loads(self._filler[1])
        label_batch(delivery.batch, [], [], is_filler=True)
        return delivery

    def send_to(self, device: torch.device | None) -> None:
        """Any workers end, since they make floats only if there is no device to do it."""
        if device != self.device:
            self.device = device
            self.configure(self._config)
            vars(self).pop("destination", None)

    def configure(self, config: LoaderConfig) -> None:
        """Any workers end, since they have a copy of the old one."""
        self.close()
        self._config = config
        self._workers = Workers(config, self._pacing.worker_options, make_floats=self.device is None)

    @cached_property
    def destination(self) -> Destination:
        return Destination(self.device, self._pacing.pin_memory)

    @property
    def receive(self) -> Receive:
        """It holds no reference to the loader, so that dropping that ends its workers."""
        return partial(receive, self._config, self.destination)

    def warn(self, kind: str, text: str) -> None:
        """Once for each kind of fault."""
        if kind not in self._warned and len(self._warned) < _MOST_WARNINGS and not self._config.is_rehearsal:
            self._warned.add(kind)
            is_last = len(self._warned) == _MOST_WARNINGS
            logger.warning("%s%s", text, "; further faults are only counted" if is_last else "")

    def refresh(self) -> None:
        """End persistent workers if one has died, or if a task has changed since they got their copy of it."""
        settings = self._config.task_settings()
        if settings != self._task_settings or self._workers.has_lost_one:
            self.close()
            self._task_settings = settings

    def pause(self) -> None:
        """Drop what was prefetched. Persistent workers stay, and others end."""
        feed, self._feed, self._filler = self._feed, None, None
        if feed is not None:
            feed.close()

    def close(self) -> None:
        self.pause()
        self._workers.close()

    def _first_of_pass(self, number: int, state: RankState) -> Delivery:
        """As a lone worker would make it."""
        config = replace(self._config, drop_last=False)
        alone = begin_pass(config, RankLayout(0, 1, 1, config.batch_size), replace(state.epochs, epoch=number), state)
        with closing(deliveries(config, self._turns.assign(alone, 0)[0])) as steps:
            delivery = next(steps)
        if delivery.error or delivery.has_ended:
            raise delivery.error or nothing_usable(config.sources[0].name, delivery.counters)
        return delivery
