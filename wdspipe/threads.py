"""Calls in threads that never keep a process alive. An executor would wait at exit for a stalled read."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_thread = threading.local()


def in_background(
    action: Callable[[], R], name: str = "wdspipe", *, unwanted: threading.Event | None = None
) -> "Future[R]":
    """Once `unwanted` is set, the call ends at its next `check_wanted`, and so do the calls that it has begun."""
    future: Future[R] = Future()
    unwanted = unwanted or getattr(_thread, "unwanted", None)

    def run() -> None:
        _thread.unwanted = unwanted
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name=name).start()
    return future


def check_wanted() -> None:
    """Raise `CancelledError` if nobody waits for this thread's result any more."""
    if (unwanted := getattr(_thread, "unwanted", None)) and unwanted.is_set():
        raise CancelledError


def map_in_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Results in the order of `items`. With one thread the calls are made here.

    After a call fails no other begins, and its error is raised once those under way have ended.
    """
    threads = min(threads, len(items))
    if threads <= 1:
        return [function(item) for item in items]
    waiting = deque(range(len(items)))
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        with suppress(IndexError):  # None is waiting.
            while True:
                number = waiting.popleft()
                try:
                    results[number] = function(items[number])
                except Exception as error:
                    errors[number] = error
                    waiting.clear()

    try:
        for future in [in_background(work) for _ in range(threads)]:
            future.result()
    finally:
        waiting.clear()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]
