"""The first stage of a hand-built pipeline: an endless list of shards."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from wdspipe.errors import UsageError, check_count
from wdspipe.flamingo.epochs import SharedEpoch
from wdspipe.loading.ranks import Ranks, check_rank, is_distributed
from wdspipe.loading.shuffling import permute, seed_of
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.reading import find_holes
from wdspipe.shards.shard import Shard
from wdspipe.storage.access import Storage
from wdspipe.storage.patterns import Locations

Weights: TypeAlias = str | Sequence[float]

_MOST_WORKERS = 1024


class ShardVisit(dict[str, Any]):
    """webdataset's `{"url": ...}`, which also knows its shard, and which of its samples are this worker's."""

    def __init__(self, shard: Shard, seed: int, stripe: int = 0, stripes: int = 1) -> None:
        super().__init__(url=shard.url)
        self.shard, self.seed, self.stripe, self.stripes = shard, seed, stripe, stripes

    def wants(self, position: int) -> bool:
        return position % self.stripes == self.stripe


class ResampledShards(IterableDataset[dict[str, Any]]):
    """Freshly shuffled passes over the shards, without end, divided among all ranks and workers.

    When there are more workers than shards, several share one, and `tarfile_to_samples_nothrow` gives each its
    own share of the samples.

    Args:
        urls: anything that `read` takes.
        nshards: stop after this many, in each worker.
        worker_seed: a function that gives each worker a seed. Each then reads all shards, in an order of its own.
        deterministic: has no effect: the order never depends on the clock.
        epoch: a `SharedEpoch`; or a number, which goes up by one before each iteration.
        weights: one for each of `urls`, as a list or as in `"a::b"` with `"1::3"`. Each of an entry's shards comes
            that many times as often, as in open_clip.
        seed: the same on all ranks.
        rank, world_size: torch.distributed's by default.
    """

    def __init__(
        self,
        urls: Locations,
        nshards: int = sys.maxsize,
        worker_seed: Callable[[], int] | None = None,
        deterministic: bool = False,
        epoch: int | SharedEpoch = -1,
        *,
        weights: Weights | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        storage: Storage | None = None,
    ) -> None:
        check_count("nshards", nshards)
        check_rank(rank, world_size)
        self._groups: dict[float, list[Shard]] = {}
        for place, weight in weighted(urls, weights):
            find_holes(shards := locate(place, storage))
            self._groups.setdefault(weight, []).extend(shards)
        self._nshards = nshards
        self._worker_seed = worker_seed
        self._epoch = epoch
        self._seed = seed
        self._place = rank, world_size
        # Shared, since workers that are started anew for each epoch would all count from the same number.
        self._iterations = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is in no process group, so it is told its rank."""
        return {**vars(self), "_place": self._find_place() if is_distributed() else self._place}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        slot, slots = (worker.id, worker.num_workers) if worker else (0, 1)
        self._iterations[slot] += 1
        given = self._epoch
        epoch = given.get_value() if hasattr(given, "get_value") else given + int(self._iterations[slot])
        if self._worker_seed is not None:
            return islice(self._visits(seed_of(self._seed, epoch, self._worker_seed()), 0, 1), self._nshards)
        rank, world_size = self._find_place()
        visits = self._visits(seed_of(self._seed, epoch), slot * world_size + rank, slots * world_size)
        return islice(visits, self._nshards)

    def _find_place(self) -> tuple[int, int]:
        ranks = Ranks.find(*self._place, None)
        return ranks.rank, ranks.world_size

    def _visits(self, seed: int, reader: int, readers: int) -> Iterator[ShardVisit]:
        """The shards of each weight go through passes of their own."""
        groups = list(self._groups.values())
        if len(groups) == 1:
            yield from _passes(groups[0], seed, reader, readers)
            return
        streams = [_passes(shards, seed_of(seed, number), reader, readers) for number, shards in enumerate(groups)]
        # A visit to a shared shard reads only a stripe of it, so those must come more often.
        rates = np.array([weight * len(shards) * _stripes(shards, readers) for weight, shards in self._groups.items()])
        rng = np.random.default_rng([seed, reader])
        while True:
            yield next(streams[rng.choice(len(streams), p=rates / rates.sum())])


ResampledShards2 = ResampledShards


def weighted(urls: Locations, weights: Weights | None) -> list[tuple[Locations, float]]:
    """open_clip's way to weigh sources, as pairs. Those of weight 0 are left out."""
    if weights is None:
        return [(urls, 1.0)]
    places: list[Any] = list(urls) if isinstance(urls, list | tuple) else str(urls).split("::")
    try:
        numbers = [float(weight) for weight in (weights.split("::") if isinstance(weights, str) else weights)]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != len(places) or not any(numbers) or not all(0 <= number < math.inf for number in numbers):
        raise UsageError(
            f"the weights must be a number for each of the {len(places)} sources, 0 or more and not all 0, "
            f'as in "1::3", not {weights!r:.80}'
        )
    return [(place, number) for place, number in zip(places, numbers, strict=True) if number]


def _stripes(shards: list[Shard], readers: int) -> int:
    """How many readers share a shard."""
    return math.ceil(readers / len(shards))


def _passes(shards: list[Shard], seed: int, reader: int, readers: int) -> Iterator[ShardVisit]:
    stripes = _stripes(shards, readers)
    units = len(shards) * stripes
    for turn in count(reader, readers):
        number, place = divmod(turn, units)
        stripe, shard = divmod(int(permute(np.array([place]), units, seed_of(seed, number))[0]), len(shards))
        yield ShardVisit(shards[shard], seed_of(seed, number, shard), stripe, stripes)
