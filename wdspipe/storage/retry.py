"""The one policy for trouble that may pass: wait and try again, and in the end raise `OutageError`."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from wdspipe import limits
from wdspipe.errors import OutageError
from wdspipe.storage import urls
from wdspipe.storage.failures import Interrupted
from wdspipe.threads import check_wanted

T = TypeVar("T")

FIRST_WAIT_SECONDS = 0.2
LONGEST_WAIT_SECONDS = 30.0
_CHECK_LOCATION = "If this lasts, check that the location is right"

_DOUBTING_SHARE = 1 / 100
"""Of the longest wait: six seconds."""
_QUIET_SECONDS = 2.0
_WARNING_SECONDS = 60.0

logger = logging.getLogger("wdspipe")


class Waits(NamedTuple):
    """Tries that were repeated, and the seconds during which any thread was waiting to repeat one."""

    retries: int = 0
    seconds: float = 0.0


class _Clock:
    """This process's waits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._random = random.Random()  # Its own, so that waiting moves nobody's seeded draws.
        self._busy_until = 0.0
        self._warned: dict[str, float] = {}
        self.waits = Waits()

    def back_off(self, failures: int, asked: float | None) -> float:
        """Jitter keeps a thousand workers from coming back at once."""
        usual = min(FIRST_WAIT_SECONDS * 2.0 ** min(failures - 1, 30), LONGEST_WAIT_SECONDS)
        return max(usual * self._random.uniform(0.75, 1.25), (asked or 0) * self._random.uniform(1, 1.1))

    def sleep(self, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            added = max(now + seconds - max(now, self._busy_until), 0)
            self._busy_until = max(self._busy_until, now + seconds)
            self.waits = Waits(self.waits.retries + 1, self.waits.seconds + added)
        time.sleep(seconds)
        check_wanted()

    def may_warn(self, url: str) -> bool:
        """Once a minute for each store, however many threads wait for it."""
        with self._lock:
            now, store = time.monotonic(), urls.origin(url)
            if now < self._warned.get(store, -_WARNING_SECONDS) + _WARNING_SECONDS:
                return False
            self._warned[store] = now
            return True


_clock = _Clock()
os.register_at_fork(after_in_child=_clock.reset)


def waits() -> Waits:
    """The totals since this process began."""
    return _clock.waits


def retry(action: Callable[[], T], url: str, retries: int | None = None, *, has_served: bool = False) -> T:
    """Call `action` until it no longer raises `Interrupted`: `retries` more times, or else for ten minutes.

    Args:
        has_served: the store has given files before, so the location is no mistake.

    Raises:
        OutageError: the last try failed too.
    """
    (result,) = resuming(lambda: [action()], url, retries, has_served=has_served)
    return result


def resuming(
    attempt: Callable[[], Iterable[T]], url: str, retries: int | None, *, has_served: bool
) -> Generator[T, None, None]:
    """The same for attempts that each go on where the last broke off. Any progress restores the full patience."""
    patience = Patience(url, retries)
    while True:
        try:
            for item in attempt():
                patience.failures, has_served = 0, True
                yield item
            return
        except Interrupted as error:
            cause, asked = str(error), error.wait
        # Out here, so that no traceback holds another library's message with the full URL.
        patience.wait(cause, asked=asked, advice="" if has_served else _CHECK_LOCATION)


def holds_for_a_while(is_true: Callable[[], bool]) -> bool:
    """Whether a store keeps to an answer that may be right, such as "not found", or gave it in passing trouble."""
    failures, end = 0, time.monotonic() + limits.WAIT_SECONDS.value * _DOUBTING_SHARE
    while is_true():
        if (left := end - time.monotonic()) <= 0:
            return True
        failures += 1
        _clock.sleep(min(_clock.back_off(failures, None), left + FIRST_WAIT_SECONDS))
    return False


@dataclass
class Patience:
    """One file's failures in a row."""

    url: str
    retries: int | None
    failures: int = 0
    began: float = 0.0

    def wait(
        self, cause: str, *, asked: float | None = None, advice: str = "", outage: type[OutageError] = OutageError
    ) -> None:
        """Sleep until the next try, for at least the seconds that the store `asked` for, or else raise `outage`."""
        check_wanted()
        if not self.failures:
            self.began = time.monotonic()
        self.failures += 1
        spent, limit = time.monotonic() - self.began, limits.WAIT_SECONDS.value
        label, advice = urls.redact(self.url), advice and f". {advice}"
        cause = urls.redact_text(cause).removeprefix(f"{label}: ")
        if spent >= limit if self.retries is None else self.failures > self.retries:
            raise outage(
                f"{label} failed {self.failures} times in {spent:.0f} s, last with: {cause}. "
                f"Its store seems to be down; no sample was skipped{advice}"
            )
        wait = min(_clock.back_off(self.failures, asked), limit - spent if self.retries is None else limit)
        level = logging.WARNING if spent + wait > _QUIET_SECONDS and _clock.may_warn(self.url) else logging.INFO
        logger.log(
            level, "%s: %s; waiting %.1f s to try again, after %.0f s so far%s", label, cause, wait, spent, advice
        )
        _clock.sleep(wait)
