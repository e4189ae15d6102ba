"""`Dataset`: samples by position or key."""

import logging
import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Literal

import torch.utils.data

from wdspipe.errors import DataError, Skip, StorageError, check_choice, check_count
from wdspipe.loading.locate import check_task, needed_members
from wdspipe.loading.plans.fetching import BlockSample
from wdspipe.loading.stages.blocks import pack_rows
from wdspipe.loading.stages.prepare import TaskSteps, as_sample, collate_rows, describe_skip, rng_of
from wdspipe.processes import SharedNumber
from wdspipe.samples.transforms import Transform, check_transform
from wdspipe.shards.finding.lost_manifests import locate_whole
from wdspipe.shards.shard import Damage
from wdspipe.storage.access import Storage
from wdspipe.storage.patterns import Locations, describe
from wdspipe.tasks.task import Task
from wdspipe.tasks.vision.task import ImageBatch

logger = logging.getLogger("wdspipe")

_MOST_TRIES = 1000


class Dataset(torch.utils.data.Dataset[Any]):
    """A map-style dataset: `dataset[17]` or `dataset["key"]`. Shards without an index are read through once.

    Args:
        task: without one, items are `Sample`s, as `read` gives them. With `Classes` they are `(image, label)`,
            with `Pairs` and `Buckets` a dict of the batch's fields, and with any other task a batch of one
            sample: one row, or several if the task splits it.
        seed: a sample gets the draws that a `Loader` of the same shards gives it for this seed and epoch.
        columns: members to rename, as `{"jpg": "input.jpg"}`.
        transform: `f(sample, rng)` gives the sample that the task gets, or None to leave it out.
        on_error: a sample that is damaged or left out is a `DataError` ("raise"), or is logged and
            replaced by the next usable one ("next"). Asking by key always raises.
        storage: time-outs, retries and the cache for remote shards.
    """

    def __init__(
        self,
        shards: Locations,
        task: Task[Any, Any] | None = None,
        *,
        seed: int = 0,
        columns: Mapping[str, str] | None = None,
        transform: Transform | None = None,
        on_error: Literal["raise", "next"] = "raise",
        storage: Storage | None = None,
    ) -> None:
        check_count("seed", seed, least=0)
        check_choice("on_error", on_error, ("raise", "next"))
        check_transform(transform)
        self.task = task
        self._transform = transform
        self._seed = int(seed)
        self._columns = dict(columns or {})
        self._on_error = on_error
        self._epoch = SharedNumber(0)
        if task is not None:
            check_task(task)
        self._members = None if task is None else needed_members(task, self._columns, transform)
        self._shards = locate_whole(shards, storage)
        self._chosen = [shard.as_stored().chosen for shard in self._shards]
        self._name = self._shards[0].label if isinstance(shards, Iterator) else describe(shards)
        self._starts = list(accumulate((shard.count_samples() for shard in self._shards), initial=0))
        if task is not None and not self._starts[-1]:
            raise DataError(f"{self._shards[0].label} holds no samples")

    @property
    def classes(self) -> list[str] | None:
        """The names that labels number, where the format has them."""
        return self._shards[0].classes

    @property
    def epoch(self) -> int:
        return int(self._epoch.value)

    def set_epoch(self, epoch: int) -> None:
        """Take that epoch's draws, in persistent workers too. Call it before iterating, as with a sampler."""
        check_count("epoch", epoch, least=0)
        self._epoch.value = epoch

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int | str) -> Any:
        if isinstance(index, str):
            return self._item(*self._find_key(index))
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"position {index:,} is outside these {len(self):,} samples")
        tries, first = min(len(self), _MOST_TRIES), None
        for later in range(index, index + tries):
            try:
                item = self._item(*self._find(later))
            except DataError as error:
                if self._on_error == "raise" or isinstance(error, StorageError):
                    raise
                first = first or str(error)
                continue
            if first:
                logger.warning("%s; the sample at position %d stands in for it", first, later % len(self))
            return item
        raise DataError(f"none of {tries:,} samples in a row is usable; the first is {first}")

    def _item(self, number: int, position: int) -> Any:
        shard, task = self._shards[number], self.task
        (sample,) = shard.take([position], self._members)
        if isinstance(sample, Damage):
            raise DataError(str(sample))
        chosen = self._chosen[number]
        key, stored_position = sample["__key__"], position if chosen is None else int(chosen[position])
        try:
            if task is None:
                rng = rng_of(self._seed, self.epoch, 0, number, stored_position)
                return as_sample(sample, self._columns, self._transform, rng)
            steps = TaskSteps(task, self._columns, self._seed, 0, self._name, self._transform)
            whole = steps.prepare(BlockSample(0, number, stored_position, sample), self.epoch)
            rows = pack_rows([whole], steps, None)
            for (piece,) in rows:
                piece.item = task.load(piece.item)
        except Skip as skip:
            raise DataError(describe_skip(skip, shard, key)) from None
        batch = task.finish(collate_rows(task, rows))
        return batch.first_row() if isinstance(batch, ImageBatch) else batch

    def _find(self, index: int) -> tuple[int, int]:
        """A shard's number, and a position in it."""
        number = bisect_right(self._starts, index % len(self)) - 1
        return number, index % len(self) - self._starts[number]

    def _find_key(self, key: str) -> tuple[int, int]:
        """Of several samples with one key, the first."""
        for number, shard in enumerate(self._shards):
            if (position := shard.position_of(key)) is not None:
                return number, position
        raise KeyError(key)
