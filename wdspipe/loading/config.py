"""A loader's settings. They are fixed when the loader is built, and workers get a copy."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from wdspipe.errors import UsageError, name_of_function
from wdspipe.loading.locate import LocatedSource
from wdspipe.loading.mix import MixWeights
from wdspipe.shards.members import json_default
from wdspipe.shards.reading import OnError
from wdspipe.tasks.task import Task, overrides

MixBy = Literal["samples", "tokens"]
Uneven = Literal["fill", "drop", "allow"]


@dataclass(frozen=True, kw_only=True)
class LoaderConfig:
    """All that decides the batches. With `is_rehearsal` nothing is loaded or collated: a batch is its rows."""

    sources: list[LocatedSource]
    weights: MixWeights
    idle_sources: list[str]
    """The names of those whose weight is always 0. They are never opened."""
    mix_by: MixBy
    lanes: int | None
    batch_size: int
    seed: int
    shuffle: bool
    resampled: bool
    drop_last: bool
    on_error: OnError
    block_samples: int | None
    patience: int
    is_rehearsal: bool = False
    has_decoys: bool = False
    """Batches are made by the task's `collate_with_decoys`. It is set once the loader has found other ranks."""

    def __post_init__(self) -> None:
        if self.lanes and not self.resampled:
            raise UsageError("lanes need resampled=True: in a finite pass some would run out before the others")
        if self.weights.passes:
            self._check_passes(self.weights.passes)
        for source in self.sources:
            whose = f"{type(source.task).__name__}, the task of {source.name},"
            if self.mix_by == "tokens" and not overrides(source.task, "length"):
                raise UsageError(f'{whose} counts no tokens: give it a length method, or use mix_by="samples"')
            if source.task.splits and source.task.max_cost is not None:
                raise UsageError(f"{whose} sets both splits and max_cost, but a cost cannot be split")
            if self.lanes and overrides(source.task, "bucket"):
                raise UsageError(
                    f"{whose} sorts rows into buckets. With lanes a step's rows may fall on one rank, so all would "
                    "need one bucket, and lanes cannot agree on it without waiting for one another: leave lanes out"
                )

    def _check_passes(self, passes: list[float]) -> None:
        if self.mix_by != "samples":
            raise UsageError("passes say how often each sample comes, so they leave nothing to mix_by: leave it out")
        if not self.shuffle and any(times % 1 for times in passes):
            raise UsageError("a fraction of a pass is a random choice, which needs shuffle=True")
        if len(self.kinds) > 1:
            one, other = (self.sources[kind[0]].name for kind in self.kinds[:2])
            raise UsageError(
                f"the tasks of {one} and {other} do not share batches. With passes, ranks would run out of them at "
                "different steps, and could not all take the same kind of batch: use one kind of task, or weights"
            )

    @cached_property
    def kinds(self) -> list[list[int]]:
        """The sources, by their places, in groups whose tasks share batches. A batch is of one kind."""
        kinds: list[list[int]] = []
        for place, source in enumerate(self.sources):
            alike = (kind for kind in kinds if _share_batches(self.sources[kind[0]].task, source.task))
            if (kind := next(alike, None)) is None:
                kinds.append([place])
            else:
                kind.append(place)
        return kinds

    @cached_property
    def shares_rows(self) -> list[bool]:
        """For each source, whether its samples are packed with those of the other sources of its kind."""
        mixed = [kind for kind in self.kinds if self.shuffle and _share_rows([self.sources[n].task for n in kind])]
        places = {place for kind in mixed for place in kind}
        return [place in places for place in range(len(self.sources))]

    def task_of(self, kind: int) -> Task[Any, Any]:
        """The task that collates and finishes batches of this kind."""
        return self.sources[self.kinds[kind][0]].task

    @property
    def fills_evenly(self) -> bool:
        """Every `batch_size` samples make one batch."""
        return all(source.task.max_length is None and not overrides(source.task, "bucket") for source in self.sources)

    def settings(self) -> dict[str, Any]:
        """Those of the whole loader that a state must have been saved with."""
        return {name: getattr(self, name) for name in ("seed", "shuffle", "resampled", "mix_by", "lanes")}

    def task_settings(self) -> list[dict[str, Any]]:
        """What each source's samples become, as JSON data. It is read afresh, as users may alter a task."""
        tasks = {id(source.task): source.task for source in self.sources}
        settings = {key: json.dumps(task.settings(), default=json_default) for key, task in tasks.items()}
        return [
            {
                "task": type(source.task).__name__,
                "columns": dict(source.columns),
                "transform": source.transform and name_of_function(source.transform),
                "task settings": json.loads(settings[id(source.task)]),
            }
            for source in self.sources
        ]


@dataclass(frozen=True, kw_only=True)
class Pacing:
    """How a rank takes its batches, as against what they hold."""

    steps: int | None
    rank: int | None
    world_size: int | None
    group: Any
    uneven: Uneven | None
    rank_timeout: float
    pin_memory: bool
    worker_options: dict[str, Any]


def _share_batches(one: Task[Any, Any], other: Task[Any, Any]) -> bool:
    return one is other or (one.shares_batches(other) and other.shares_batches(one))


def _share_rows(tasks: list[Task[Any, Any]]) -> bool:
    """They pack whole samples within the same bounds."""
    bounds = {(task.max_length, task.max_cost) for task in tasks}
    packs_freely = all(task.max_length and not (task.splits or overrides(task, "bucket")) for task in tasks)
    return len(tasks) > 1 and len(bounds) == 1 and packs_freely
