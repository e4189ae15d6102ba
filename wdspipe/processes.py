"""Work in other processes: a pool or a Dask cluster to run it, and a number that they can share."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing import RawValue
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeAlias, TypeVar

from wdspipe.errors import UsageError, WdspipeError, require
from wdspipe.storage import urls

T = TypeVar("T")
R = TypeVar("R")
ShowProgress: TypeAlias = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]
"""Makes a bar of a description and a total, if known, and gives the function that advances it."""

logger = logging.getLogger("wdspipe")

_CONNECT_SECONDS = 10
_MOST_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class Work:
    """Where a job runs: in `workers` processes, or on a Dask `cluster`. `progress` makes its bars."""

    workers: int = 1
    cluster: Any = None
    progress: ShowProgress = lambda description, total: nullcontext(lambda count: None)

    def executor(self, tasks: int, *, can_fork: bool = True) -> AbstractContextManager["Executor"]:
        return dask_cluster(self.cluster) if self.cluster else processes(min(self.workers, tasks), can_fork=can_fork)


HERE = Work()
"""In this process, without bars."""


class Executor:
    """`submit` gives a future, and is None for this process. `slots` tells how many tasks can run at once."""

    def __init__(self, submit: Callable[[Any, Any], Any] | None = None, slots: Callable[[], int] = lambda: 1) -> None:
        self._submit = submit
        self._slots = slots
        self._queues: list[deque[Any]] = []

    @property
    def is_here(self) -> bool:
        return self._submit is None

    def map(
        self, function: Callable[[T], R], tasks: Iterable[T], here: Callable[[T], bool] = lambda task: False
    ) -> Iterator[R]:
        """Results in the tasks' order. Only a few tasks are taken ahead, which bounds memory and scratch space.

        `here` picks the tasks that take less time to do in this process than to send.
        """
        if self._submit is None:
            yield from map(function, tasks)
            return
        running: deque[Any] = deque()
        self._queues.append(running)
        for task in tasks:
            running.append(_done(function, task) if here(task) else self._submit(function, task))
            while running and (running[0].done() or len(running) > 2 * self._slots()):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def settle(self) -> None:
        """Wait for the tasks that were taken ahead and are no longer wanted, since they may still write files."""
        for running in self._queues:
            while running:
                running.popleft().exception()

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Settle before a refusal leaves the block, so that its files can be removed."""
        try:
            yield
        except WdspipeError:
            self.settle()
            raise


def _done(function: Callable[[T], R], task: T) -> Future[R]:
    """An error waits its turn, as a worker's does."""
    future: Future[R] = Future()
    try:
        future.set_result(function(task))
    except Exception as error:
        future.set_exception(error)
    return future


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_WORKERS)


@contextmanager
def processes(workers: int, *, can_fork: bool = True) -> Iterator[Executor]:
    if workers <= 1 or multiprocessing.current_process().daemon:
        yield Executor()
        return
    # Forking needs no `__main__` guard in the caller's script, and no second import of anything.
    context = multiprocessing.get_context("fork" if can_fork and sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_follow, initargs=(os.getpid(),))
    try:
        pool.submit(int).result()  # Forks now, before the source has filled this process and started threads.
        yield Executor(pool.submit, lambda: workers)
    except BrokenProcessPool:
        raise WdspipeError(
            "a worker was killed, perhaps for want of memory: the same command goes on, and fewer --workers need less"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def end_with(parent: int) -> None:
    """End this worker with its parent, even one that was killed."""

    starter = multiprocessing.parent_process()  # Under forkserver it is not the parent, and that one lives on.

    def watch() -> None:
        while os.getppid() == parent and (starter is None or starter.is_alive()):
            time.sleep(0.05)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _follow(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's.
    end_with(parent)


@contextmanager
def dask_cluster(address: Any) -> Iterator[Executor]:
    """`address` is a scheduler's, or a cluster object. The scheduler gives a dead worker's tasks to another."""
    distributed = require("distributed", extra="cluster", purpose="--cluster")
    label = urls.redact(str(address))
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Dask scheduler answers at {label}: {error}") from None
    try:
        if not client.nthreads():
            logger.warning("the cluster at %s has no workers yet: waiting for them", label)
        yield Executor(
            lambda function, task: client.submit(_run_pickled, pickle.dumps((function, task)), pure=False),
            lambda: max(sum(client.nthreads().values()), 1),
        )
    except (distributed.KilledWorker, distributed.CancelledError, distributed.comm.CommClosedError) as error:
        raise WdspipeError(
            f"the cluster at {label} failed ({type(error).__name__}): the same command goes on"
        ) from None
    finally:
        client.close()


def _run_pickled(call: bytes) -> Any:
    """Dask would search a task's records for its own keys and futures, which takes longer than converting them."""
    function, task = pickle.loads(call)
    return function(task)


class SharedNumber:
    """Processes that are started with it, by fork or spawn, share it. Any other pickle or deep copy is its own."""

    def __init__(self, value: float, cell: Any = None) -> None:
        self._cell = RawValue("d", value) if cell is None else cell

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedNumber, (self.value, None if get_spawning_popen() is None else self._cell)

    @property
    def value(self) -> float:
        return float(self._cell.value)

    @value.setter
    def value(self, value: float) -> None:
        self._cell.value = value
