"""A rank's deliveries, from its readers in turn: in this process, or in torch's worker processes."""

import atexit
import ctypes
import gc
import logging
import os
import pickle
import platform
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, cycle, islice, repeat
from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from wdspipe.loading.config import LoaderConfig, Pacing
from wdspipe.loading.counters import Counters
from wdspipe.loading.device import Destination
from wdspipe.loading.locate import pin_sources
from wdspipe.loading.planning import begin_pass
from wdspipe.loading.positions import RankLayout, RankState
from wdspipe.loading.stages.kinds import measure_rows
from wdspipe.loading.stages.pipeline import Assignment, Delivery, assign, deliveries, finish
from wdspipe.loading.stages.rows import nothing_usable
from wdspipe.loading.transport import Channel, Lender, Parcel, dumps, pack
from wdspipe.loading.weights import teach_nothing
from wdspipe.processes import end_with
from wdspipe.storage.retry import waits
from wdspipe.tasks.batches import label_batch
from wdspipe.tasks.items import TokenTask
from wdspipe.tasks.task import floats_come_first

logger = logging.getLogger("wdspipe")

_MOST_WARNINGS = 1000
_FILLER_PASSES = 1 << 16
_PATIENCE_SECONDS = 5.0
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

Feed = Generator[Delivery, None, None]
"""A delivery for each step. It ends when every worker has. Closing it releases files and workers."""

Finish = Callable[[Delivery], None]


class Supply:
    """Workers start from the state that `take` is given. Whoever moves that state otherwise must `pause` them.

    Attributes:
        config: workers have a copy, so whoever replaces it must `close` them.
        device: where batches go. `send_to` changes it.
    """

    def __init__(self, config: LoaderConfig, pacing: Pacing) -> None:
        self._task_settings: list[dict[str, Any]] | None = None  # As the workers have them.
        self.device: torch.device | None = None
        self.config = config
        self._pacing = pacing
        self._workers: Workers | None = None
        self._feed: Feed | None = None
        self._filler: tuple[int, bytes] | None = None  # The last one's pass, and its pickle.
        self._warned: set[str] = set()

    def take(self, state: RankState, counters: Counters) -> Delivery | None:
        """The next batch, which counts only once it is given to `record`, or None at the end of the pass."""
        if self._feed is None:
            self._feed = self._start(state, counters)
        for delivery in self._feed:
            if delivery.error:
                counters.add(Counters(seconds=delivery.counters.seconds, store_retries=delivery.counters.store_retries))
                raise delivery.error
            if not delivery.has_ended:
                return delivery
            self.record(delivery, state, counters)
        return None

    def record(self, delivery: Delivery, state: RankState, counters: Counters) -> None:
        """Adopt the position and the counts that came with a delivery."""
        config, counts = self.config, delivery.counters
        for reader, pickled in delivery.readers.items():
            state.readers[reader] = pickled
        if config.lanes:
            state.turn = (state.turn + state.layout.world_size * config.batch_size) % config.lanes
        else:
            state.turn = (min(delivery.readers) + 1) % len(state.readers)
        counters.add(counts)
        sizes = counts.tokens if config.mix_by == "tokens" else counts.delivered
        counters.mixed.update(sizes)
        if not config.weights.are_constant:
            total = sizes.total()
            for record, share in zip(state.sources, config.weights.shares(state.epochs.total_steps), strict=False):
                counters.due[record.number] += share * total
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
        if self.config.shuffle and not isinstance(self.config.task_of(0), TokenTask):
            number += 1 + (state.epochs.step * layout.world_size + layout.rank) % _FILLER_PASSES
        if self._filler is None or self._filler[0] != number:
            self._filler = number, dumps(self._first_of_pass(number, state))
        return cast(Delivery, pickle.loads(self._filler[1]))

    def receive(self, delivery: Delivery, *, is_filler: bool) -> None:
        """Finish one that was made in this process."""
        if is_filler:
            label_batch(delivery.batch, [], [], is_filler=True)
        finish(self.config, self.destination, delivery)
        if is_filler:
            teach_nothing(delivery.batch)

    def send_to(self, device: torch.device | None) -> None:
        """Any workers end, since they make floats only if there is no device to do it."""
        if device != self.device:
            self.device = device
            self.close()
            vars(self).pop("destination", None)

    @cached_property
    def destination(self) -> Destination:
        return Destination(self.device, self._pacing.pin_memory)

    def warn(self, kind: str, text: str) -> None:
        """Once for each kind of fault."""
        if kind not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(kind)
            is_last = len(self._warned) == _MOST_WARNINGS
            logger.warning("%s%s", text, "; further faults are only counted" if is_last else "")

    def refresh(self) -> None:
        """End persistent workers if one has died, or if a task has changed since they got their copy of it."""
        settings = self.config.task_settings()
        if settings != self._task_settings or (self._workers and self._workers.has_lost_one):
            self.close()
            self._task_settings = settings

    def pause(self) -> None:
        """Drop what was prefetched. Persistent workers stay, and others end."""
        feed, self._feed, self._filler = self._feed, None, None
        if feed is not None:
            feed.close()
        if self._workers and not self._workers.is_reusable:
            self._workers = None

    def close(self) -> None:
        self.pause()
        self._workers = None

    def _start(self, state: RankState, counters: Counters) -> Feed:
        """The feed holds no reference to the loader, so that dropping that ends its workers."""
        config, options, waited = self.config, self._pacing.worker_options, waits()
        pin_sources(config.sources)  # Before any worker starts, so that all hold the shards to one content.
        counters.count_waits(waited)
        for source in config.sources:
            if state.epochs.total_steps and not source.is_local:  # New workers then wait out a 404 or a 403.
                source.shards[0].storage.remote.has_served = True
        measure_rows(config, state.sources)
        assignments, finisher = assign(config, state, options["num_workers"]), partial(finish, config, self.destination)
        if not options["num_workers"]:
            return local_feed(config, assignments, finisher)
        if self._workers is None:
            self._workers = Workers(config, options | {"num_workers": len(assignments)}, self.device is None)
        return self._workers.feed(assignments, finisher)

    def _first_of_pass(self, number: int, state: RankState) -> Delivery:
        """As a lone worker would make it."""
        config = replace(self.config, drop_last=False)
        alone = begin_pass(config, RankLayout(0, 1, 1, config.batch_size), replace(state.epochs, epoch=number), state)
        with closing(deliveries(config, assign(config, alone, 0)[0])) as steps:
            delivery = next(steps)
        if delivery.error or delivery.has_ended:
            raise delivery.error or nothing_usable(config.sources[0].name, delivery.counters)
        return delivery


def local_feed(config: LoaderConfig, assignments: Sequence[Assignment], finish: Finish) -> Feed:
    """Without processes."""
    with ExitStack() as running:
        workers = [running.enter_context(closing(deliveries(config, each))) for each in assignments]
        yield from _steps(config, map(next, cycle(workers)), len(workers), finish)


def _steps(config: LoaderConfig, answers: Iterator[Delivery], workers: int, finish: Finish) -> Iterator[Delivery]:
    """From the workers' answers in rotation. With lanes, a step joins one answer of each."""
    ended: set[int] = set()
    while len(ended) < workers:
        delivery = next(answers)
        for other in islice(answers, workers - 1 if config.lanes else 0):
            delivery.counters.add(other.counters)
            delivery.readers |= other.readers
            delivery.rows |= other.rows
            delivery.error = delivery.error or other.error
        if delivery.has_ended:
            ended.update(delivery.readers)
        elif not delivery.error:
            finish(delivery)
        yield delivery
        if delivery.error:
            return


class Workers:
    """A `DataLoader` runs the processes, so its options mean what they always do.

    It sends requests to its workers in strict rotation and returns the answers in order. The first request of
    each carries its assignment, which lets persistent workers start again from any state. With `make_floats`
    they also take a batch through the task's `to_floats`.
    """

    def __init__(self, config: LoaderConfig, options: dict[str, Any], make_floats: bool) -> None:
        self.is_reusable = False
        self._config, self._requests, self._channel = config, _Requests(), Channel()
        self._processes: Sequence[BaseProcess] = ()
        lender = self._channel.lender()
        self._loader: DataLoader[Any] = DataLoader(
            _Worker(config, lender, make_floats and lender is not None),  # The queue is too slow for floats.
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(config.seed % 2**63),  # Else it draws from the trainer's.
            **options,
        )

    @property
    def has_lost_one(self) -> bool:
        return not all(process.is_alive() for process in self._processes)

    def feed(self, assignments: Sequence[Assignment], finish: Finish) -> Feed:
        """A thread receives one batch ahead, so that the trainer does not wait for its finishing or its transfer."""
        self._requests.first, self.is_reusable = assignments, False
        answers, is_persistent = iter(self._loader), self._loader.persistent_workers
        self._processes = getattr(answers, "_workers", ()) if is_persistent else ()
        steps = _steps(self._config, map(self._channel.unpack, answers), len(assignments), finish)
        receiver = _Receiver(answers, steps)
        del answers, steps
        try:
            yield from receiver.deliveries()
        finally:
            self.is_reusable = receiver.stop() and is_persistent


class _Requests:
    first: Sequence[Assignment] = ()

    def __iter__(self) -> Iterator[Assignment | None]:
        return chain(self.first, repeat(None))


@dataclass(eq=False)
class _Worker(Dataset[Any]):
    _config: LoaderConfig
    _lender: Lender | None
    _make_floats: bool
    _deliveries: Feed | None = None

    def __getitem__(self, assignment: Assignment | None) -> Parcel:
        if assignment is not None:
            if self._deliveries:
                self._deliveries.close()
                if self._lender:
                    self._lender.recall()
            else:  # torch's workers notice too, but then wait for ever to send their last batches.
                end_with(os.getppid())
            _tune_process(is_local=all(source.is_local for source in self._config.sources))
            self._deliveries = deliveries(self._config, assignment)
        return pack(self._next, self._lender)

    def _next(self) -> Delivery | None:
        """None once it has failed, which the trainer is about to hear of."""
        delivery = next(self._deliveries, None) if self._deliveries else None
        if delivery and delivery.batch is not None and self._make_floats:
            task = self._config.task_of(delivery.kind)
            if floats_come_first(task):
                with delivery.counters.timing("collate"):
                    delivery.batch = task.to_floats(delivery.batch)
        return delivery


def _tune_process(*, is_local: bool) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A worker is one core's worth.
    gc.freeze()  # Or each full collection would scan all of torch, and copy the trainer's pages to do it.
    # glibc would return each batch's memory to the system and fault it in again, for a twentieth of the time.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, (128 if is_local else 8) << 20)  # It holds for each fetching thread's arena.
        if is_local and platform.libc_ver()[0] == "glibc":
            set_option(_M_TOP_PAD, 64 << 20)  # Or it would unmap each emptied 64 MB, whatever the trim threshold.
            # Filling the holes in the trainer's heap copies its pages, for 3% of the time. Once there is a second
            # thread, as `end_with` starts, a request that cannot be met moves this one to a fresh arena.
            ctypes.CDLL("libc.so.6").malloc(ctypes.c_size_t(sys.maxsize // 2))


def _unchanged(answer: Any) -> Any:
    return answer


class _Receiver:
    """The thread that takes `steps`, which draw on torch's iterator `answers`."""

    def __init__(self, answers: Iterator[Any], steps: Iterator[Delivery]) -> None:
        self._answers: Any = answers
        self._ready: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(1)
        self._stopping = self._failed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(steps,), daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # The interpreter aborts if it ends while the thread is inside torch.

    def deliveries(self) -> Iterator[Delivery]:
        while delivery := self._ready.get():
            self._room.release()
            yield delivery

    def stop(self) -> bool:
        """True if the workers can be used again."""
        if self._stopping or os.getpid() != self._process:  # A forked child's garbage collector may call.
            return False
        self._stopping = True
        atexit.unregister(self.stop)
        self._room.release()
        if self._thread is threading.current_thread():
            return False
        self._thread.join(_PATIENCE_SECONDS)
        answers, self._answers = self._answers, None
        sound = not self._thread.is_alive() and not self._failed
        if not sound:  # A traceback or the thread still holds the iterator, so it would not end them itself.
            with suppress(AttributeError):
                answers._shutdown_workers()
        return sound

    def _run(self, steps: Iterator[Delivery]) -> None:
        try:
            while self._room.acquire() and not self._stopping and (delivery := next(steps, None)):
                self._failed = delivery.error is not None
                self._ready.put(delivery)
        except BaseException as error:
            self._failed = True
            self._ready.put(Delivery(Counters(), error=error))
        self._ready.put(None)
