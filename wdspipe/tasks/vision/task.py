"""What the tasks for image models share: each row is one image, with a few values beside it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdspipe.media import memory
from wdspipe.media.medium import Plan
from wdspipe.media.normalization import Normalization
from wdspipe.samples.sample import Sample, as_sample
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.batches import Batch
from wdspipe.tasks.task import Result, Task


@dataclass(kw_only=True, eq=False, repr=False)
class ImageBatch(Batch):
    """A batch with an image to a row. `normalization` is the mean and deviation applied, or None for uint8."""

    normalization: Normalization | None = None

    def __contains__(self, name: str) -> bool:
        """Trainers ask `"image_latents" in batch`, so a field that is None is not in it."""
        return vars(self).get(name) is not None

    def first_row(self) -> Any:
        """What a `Dataset` gives for a batch of one."""
        shared = {field.name for field in fields(ImageBatch)}
        return {name: rows[0] for name, rows in vars(self).items() if name not in shared and rows is not None}


@dataclass(slots=True)
class ImageRow:
    """One sample.

    Attributes:
        plan: None where latents stand in for the image. Loading turns it into `pixels`.
        values: the row's other values, under the names that `_batch` takes.
    """

    plan: Plan | None
    values: dict[str, Any]
    notes: Sequence[str] = ()
    pixels: NDArray[Any] | None = None


class ImageTask(Task[ImageRow, Result]):
    """A subclass plans the image in `_row`, and names the batch's fields in `_batch`."""

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> ImageRow:
        return self._row(as_sample(sample), rng)

    def load(self, item: ImageRow) -> ImageRow:
        return item if item.plan is None else ImageRow(item.plan, item.values, item.notes, item.plan.load())

    def notes(self, item: ImageRow) -> Sequence[str]:
        return [*item.notes, *item.plan.notes] if item.plan else item.notes

    def collate(self, rows: list[list[ImageRow]]) -> Result:
        items = [item for (item,) in rows]
        columns = {name: [item.values[name] for item in items] for name in items[0].values}
        return self._batch(stacked([item.pixels for item in items]), columns)

    @abstractmethod
    def _row(self, sample: Sample, rng: np.random.Generator) -> ImageRow: ...

    @abstractmethod
    def _batch(self, images: Any, columns: dict[str, list[Any]]) -> Result:
        """The batch of these stacked images, and for each name in `values` the list of all rows'."""


def stacked(arrays: list[Any]) -> Any:
    """A tensor, or None for what was not asked for."""
    return None if arrays[0] is None else memory.stacked(arrays)
