"""`Task`: what samples become."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from wdspipe.samples.sample import Sample

Item = TypeVar("Item")
Result = TypeVar("Result")
Self = TypeVar("Self")

_ATTENTION_EQUALS_THE_REST = 12_000
"""About the length of a sample at which attention costs as much as the rest of a model."""


BUILT_WITH: dict[int, tuple[tuple[Any, ...], dict[str, Any]]] = {}
"""Each living task's arguments, by its id, so that a mix's file can alter some. They are not pickled with it."""


class Task(ABC, Generic[Item, Result]):
    """Write `prepare` and `collate`; the other methods have defaults. The loader keeps its promises for you.

        sample -> prepare -> item -> (packed by length) -> row -> load each item -> collate -> batch -> finish

    All but `finish` run in workers. Raise `Skip` in `prepare` or `load` to leave a sample out; any other
    exception stops the loader. A resume prepares some samples again, so draw only from the generator given.

    Attributes:
        max_length: set it to pack items into rows of this much `length`. Otherwise each row is one item.
        max_cost: a second bound on a packed row, in the measure of `cost`, such as images or patches.
        splits: items may be cut by `split`, so that rows are full.
        groups_by_length: for unpacked rows that are padded to the longest. Shuffled batches get items of like `length`.
        members: the members that `prepare` reads, so that formats with columns can leave out the rest.
        expects_videos: a loader sets it if any of its sources lists videos, so that decoys can include one.
        buffer_bytes: the most stored bytes that wait in buckets, or to be grouped by length, in each worker.
        prefetch_rows: rows that each worker keeps ready by default, to tide over the preparing of its next block.
    """

    max_length: int | None = None
    max_cost: int | None = None
    splits: bool = False
    groups_by_length: bool = False
    members: frozenset[str] | None = None
    expects_videos: bool = False
    buffer_bytes: int = 1 << 30
    prefetch_rows: int = 64

    def __new__(cls: type[Self], *arguments: Any, **keywords: Any) -> Self:
        task = object.__new__(cls)
        BUILT_WITH[id(task)] = arguments, keywords
        weakref.finalize(task, BUILT_WITH.pop, id(task))
        return task

    @abstractmethod
    def prepare(self, sample: Sample, rng: np.random.Generator) -> Item:
        """The cheap work, done for a block of samples at a time. Leave images as bytes."""

    def length(self, item: Item) -> int:
        """How much of a row the item takes."""
        return 1

    def cost(self, item: Item) -> int:
        """How much of a row's `max_cost` the item takes."""
        return 0

    def work(self, item: Item) -> float:
        """What the item costs the model, in tokens. A mix evens it out over its rows, so that no rank waits."""
        length = self.length(item)
        return length + length * length / _ATTENTION_EQUALS_THE_REST

    def split(self, item: Item, length: int) -> tuple[Item, Item]:
        """The item's first `length`, and the rest."""
        raise NotImplementedError(f"{type(self).__name__} sets splits, so it needs a split method")

    def bucket(self, item: Item) -> Hashable:
        """Only items with equal buckets share a batch. Use plain values, such as a tuple of numbers."""
        return None

    def load(self, item: Item) -> Item:
        """The dear work, done just before the item's batch is made, and never for what a resume passes over."""
        return item

    def notes(self, item: Item) -> Iterable[str] | Mapping[str, int]:
        """What `stats()["notes"]` counts when this loaded item is delivered, such as `["truncated"]`."""
        return ()

    def batch_shape(self) -> Any:
        """All that `collate` and `finish` depend on. By default that is the whole task, compared with `==`."""
        return self

    def shares_batches(self, other: "Task[Any, Any]") -> bool:
        """Whether either task's `collate` and `finish` can take the items of both, so that a mix may batch them."""
        return type(other) is type(self) and bool(other.batch_shape() == self.batch_shape())

    @abstractmethod
    def collate(self, rows: list[list[Item]]) -> Result:
        """A batch from rows of loaded items. It may be anything that pickles; a `Batch` gets keys and `.to`."""

    def collate_with_decoys(self, rows: list[list[Item]]) -> Result:
        """What a job of several ranks calls in place of `collate`, so that every batch can run all of a model."""
        return self.collate(rows)

    def to_floats(self, batch: Result) -> Result:
        """Make floats of the batch's bytes, where its tensors are: in a worker, or on the loader's `device`.

        `finish` calls it again, so leave floats as they are.
        """
        return batch

    def finish(self, batch: Result) -> Any:
        """A last step in the trainer's process."""
        return self.to_floats(batch)

    def settings(self) -> dict[str, Any]:
        """JSON data that decides what samples become. A state or an address with other settings is refused.

        What is under the key "rendering" changes only the values of pixels, so a resume may change it.
        """
        return {}


def attributes(task: Task[Any, Any], *names: str) -> dict[str, Any]:
    """For `settings`, where those are the task's own options."""
    return {name: getattr(task, name) for name in names}


def overrides(task: Task[Any, Any], method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def floats_come_first(task: Task[Any, Any]) -> bool:
    """Whether a batch may become floats, or move to a device, before `finish`. A user's own gets it as collated."""
    return str(getattr(task.finish, "__module__", "")).startswith("wdspipe.")
