"""The search for near copies, in the background while the page is in use."""

import itertools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from wdspipe.curate.browser.sandbox import spawn
from wdspipe.curate.near import hashes_of
from wdspipe.errors import WdspipeError
from wdspipe.inspect.verify.overlap import Positions, SetHashes
from wdspipe.media.hashing import near_groups
from wdspipe.processes import Work
from wdspipe.shards.shard import Shard


@dataclass(frozen=True)
class Groups:
    """What `select --drop-near-duplicates` does: the samples that it drops, each with the one that stays for it."""

    dropped: Positions
    staying: Positions

    @cached_property
    def leaders(self) -> list[int]:
        return list(np.unique(self.staying).tolist())

    def around(self, position: int) -> list[int]:
        """The group of a sample, if it has one. The first stays."""
        leader = int(next(iter(self.staying[self.dropped == position]), position))
        others = self.dropped[self.staying == leader].tolist()
        return [leader, *others] if others else []


class CopySearch:
    """One search. `when_found` is given the `position` of each sample that looks like another."""

    def __init__(self, shards: Sequence[Shard], work: Work, when_found: Callable[[dict[str, Any]], None]) -> None:
        self._settings, self._when_found = (shards, work.workers, work.cluster), when_found
        self._lock = threading.Lock()
        self._process: Any = None
        self._found: SetHashes | None = None
        self._status: dict[str, Any] = {}
        self.groups = lru_cache(maxsize=4)(self._grouped)

    @property
    def is_ready(self) -> bool:
        return self._found is not None

    def status(self) -> dict[str, Any]:
        """`done` and `total` shards, and then `ready` or `error`. Asking starts the search, also after an error."""
        with self._lock:
            status = self._status
            if "error" in status:
                self._status = {}
            elif not status:
                self._process, ours = spawn(_search, *self._settings, daemon=False)
                status = self._status = {"done": 0, "total": 0}
                threading.Thread(target=self._listen, args=(ours,), daemon=True).start()
        return status

    def _grouped(self, best_first: bytes) -> Groups:
        """Among the samples at these positions, once the search has ended."""
        assert self._found
        dropped, staying, _ = self._found.repeats(np.frombuffer(best_first, np.int64))
        return Groups(dropped, staying)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()

    def _listen(self, connection: Connection) -> None:
        with connection, suppress(EOFError):
            while isinstance(news := connection.recv(), dict):
                self._status = news
                if "error" in news:
                    return
            self._when_found({"position": news.positions})
            self._found, self._status = news, {"ready": True}
            return
        self._status = {"error": "the search for near copies was killed, perhaps for want of memory"}


def _search(connection: Connection, shards: Sequence[Shard], workers: int, cluster: Any) -> None:
    @contextmanager
    def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
        counts = itertools.count(1)
        connection.send({"done": 0, "total": total})
        yield lambda count: connection.send({"done": next(counts), "total": total})

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        try:
            connection.send(_with_copies(hashes_of(shards, Work(workers, cluster, progress))))
        except WdspipeError as error:
            connection.send({"error": str(error)})


def _with_copies(found: SetHashes) -> SetHashes:
    """Of the samples with an image that looks like another. They are mostly few, and so are soon grouped anew."""
    firsts = near_groups(found.hashes)
    rows = np.isin(found.positions, found.positions[np.bincount(firsts, minlength=len(firsts))[firsts] > 1])
    return SetHashes(found.positions[rows], found.hashes[rows], found.files[rows], found.captions[rows], found.starts)
