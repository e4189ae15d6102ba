"""A mix as users write it: `MixSource`s, a mapping to weights, or a list of objects, which may be a JSON file."""

import json
import logging
import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from wdspipe.errors import NotFoundError, UsageError, import_named
from wdspipe.samples.transforms import Transform
from wdspipe.shards.finding.locate import resolve_entry
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage
from wdspipe.tasks.options import with_options
from wdspipe.tasks.task import Task

logger = logging.getLogger("wdspipe")

_FIELDS = ("name", "dataset_name", "data_path", "weight", "passes", "columns", "task", "transform")
_MOST_PASSES = 1000


@dataclass(frozen=True)
class MixSource:
    """One source of a mix. See `docs/mixing.md`.

    Attributes:
        shards: files, folders, patterns or URLs.
        weight: a number, or a mapping of steps to numbers, which is linear between them and level beyond them.
            It is 1 by default.
        name: what batches, counts and states know it by. Without one it is called after its shards.
        task, columns, transform: these replace the loader's.
        passes: in place of a weight, how often each sample comes in an epoch. A fraction is a seeded choice.
    """

    shards: patterns.Locations
    weight: float | Mapping[int, float] | None = None
    name: str | None = None
    task: Task[Any, Any] | None = None
    columns: Mapping[str, str] | None = None
    transform: Transform | None = None
    passes: float | None = None


@dataclass(frozen=True)
class ListedSource(MixSource):
    """One that is written as data: with `options` for the loader's task, and its transform as `module:function`.

    Without a name of its own it is called by its `label`.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    transform_name: str | None = None
    label: str | None = None

    def imported_transform(self) -> Transform | None:
        return import_named(self.transform_name) if self.transform_name else self.transform


ShardsOrMix: TypeAlias = patterns.Locations | MixSource | Mapping[Any, Any] | Sequence[MixSource | Mapping[str, Any]]


class MixWeights:
    """The weights of a mix's sources at any step. `schedules` maps steps to weights for each source.

    Attributes:
        steps: those at which some weight turns.
        passes: in a finite mix, each source's in an epoch.
    """

    def __init__(self, schedules: Sequence[Mapping[int, float]], passes: list[float] | None = None) -> None:
        self.passes = passes
        self._schedules = schedules
        self.steps = sorted({0, *(step for schedule in schedules for step in schedule)})
        columns = [np.interp(self.steps, list(schedule), list(schedule.values())) for schedule in schedules]
        self._table = np.array(columns).T
        for step, weights in zip(self.steps, self._table, strict=True):
            if not weights.any():
                raise UsageError(f"a mix needs a source with a weight above 0, and at step {step:,} it has none")
        self.are_constant = bool((self._table == self._table[0]).all())
        self._first_shares = _shares(self._table[0].tolist())

    def for_sizes(self, samples: Sequence[int]) -> "MixWeights":
        """The weights with which a finite mix of sources of those sizes comes to all their ends together."""
        passes = self.passes or []
        return MixWeights([{0: times * max(size, 1)} for times, size in zip(passes, samples, strict=True)], passes)

    def shares(self, step: int) -> list[float]:
        """Fractions that add up to 1."""
        if self.are_constant:
            return self._first_shares
        before = bisect_right(self.steps, step) - 1
        weights = self._table[before]
        if before + 1 < len(self.steps):
            fraction = (step - self.steps[before]) / (self.steps[before + 1] - self.steps[before])
            weights = weights * (1 - fraction) + self._table[before + 1] * fraction
        return _shares(weights.tolist())

    def next_turn(self, step: int) -> int | None:
        """The first step after this one at which some weight turns."""
        later = bisect_right(self.steps, step)
        return None if self.are_constant or later == len(self.steps) else self.steps[later]

    def portions(self) -> list[float]:
        """How the sources divide a worker's memory: by their highest shares, but none has less than an even share."""
        return _shares([max(share, 1 / len(self._schedules)) for share in self.highest_shares()])

    def highest_shares(self) -> list[float]:
        return [float(share) for share in (self._table / self._table.sum(axis=1, keepdims=True)).max(axis=0)]

    def describe(self, source: int) -> float | dict[str, float]:
        """A source's weight for a state, as a share of the total at step 0, since scaling all changes nothing."""
        if self.passes:
            return {"passes": self.passes[source]}
        schedule, total = self._schedules[source], sum(self._table[0].tolist())
        scaled = {str(step): round(weight / total, 9) for step, weight in schedule.items()}
        return scaled if len(set(scaled.values())) > 1 else scaled.popitem()[1]


def _shares(weights: list[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def read_mix(
    shards: ShardsOrMix, task: Task[Any, Any] | None, storage: Storage, *, endless: bool
) -> tuple[dict[str, MixSource], MixWeights, list[str]]:
    """By name, the sources that ever have a weight above 0; and the others' names. Plain shards are one source."""
    given: Any = list(shards) if isinstance(shards, Iterator) else shards
    if isinstance(given, MixSource):
        given = [given]
    if isinstance(given, Mapping):
        listed, is_mix = [MixSource(place, weight) for place, weight in given.items()], True
    elif isinstance(given, list | tuple) and any(isinstance(entry, Mapping | MixSource) for entry in given):
        listed, is_mix = _read_list(given), len(given) > 1 or not isinstance(given[0], MixSource)
    else:
        in_file = _read_file(given, storage)
        listed, is_mix = in_file or [MixSource(given)], bool(in_file)
    kept, weights, idle = _weigh(listed)
    if weights.passes and endless:
        raise UsageError("passes make a finite epoch, so leave out resampled=True; or give weights")
    if is_mix and not (weights.passes or endless):
        raise UsageError(
            "weights need resampled=True, since one pass holds each sample once; or give passes, or a list of shards"
        )
    tasks: dict[str, Task[Any, Any]] = {}
    return {name: _completed(name, source, task, tasks) for name, source in kept.items()}, weights, idle


def read_mix_file(location: str) -> list[ListedSource]:
    """The sources that a loader would open, each under its name, with no code imported. None unless it is a mix."""
    if not (listed := _read_file(location, Storage())):
        return []
    kept, weights, _ = _weigh(listed)
    named = [replace(source, name=name) for name, source in kept.items() if isinstance(source, ListedSource)]
    return [replace(source, passes=source.passes or 1) for source in named] if weights.passes else named


def _completed(name: str, source: MixSource, task: Task[Any, Any] | None, made: dict[str, Task[Any, Any]]) -> MixSource:
    """The source with its own task and transform. Those with equal options share one of the tasks that are `made`."""
    if not isinstance(source, ListedSource):
        return source
    source = replace(source, transform=source.imported_transform())
    if not source.options:
        return source
    if not isinstance(task, Task):
        raise UsageError(f"{name} has options for the loader's task, so the loader needs one")
    if (key := repr(source.options)) not in made:
        made[key] = with_options(task, source.options, f'the "task" of {name}')
    return replace(source, task=made[key])


def _weigh(listed: Sequence[MixSource]) -> tuple[dict[str, MixSource], MixWeights, list[str]]:
    is_finite, names = any(source.passes is not None for source in listed), set()
    for given in (source.name for source in listed if source.name is not None):
        if not (isinstance(given, str) and given):
            raise UsageError(f"a source's name must be text, not {given!r}")
        if given in names:
            raise UsageError(f"two sources are named {given!r}: states and counts know each by its name")
        names.add(given)
    kept: dict[str, MixSource] = {}
    schedules, idle = [], []
    for source in listed:
        name = source.name or getattr(source, "label", None) or patterns.describe(source.shards)
        amount = _passes(name, source) if is_finite else source.weight
        schedule = _schedule(1 if amount is None else amount, name)
        if not any(schedule.values()):
            idle.append(name)
            continue
        while source.name is None and (name in names or name in kept):
            name = f"{name} #{len(kept) + 1}"
        kept[name] = source
        schedules.append(schedule)
    if not kept:
        raise UsageError(f"a mix needs a source with {'passes' if is_finite else 'a weight'} above 0")
    return kept, MixWeights(schedules, [schedule[0] for schedule in schedules] if is_finite else None), idle


def _passes(name: str, source: MixSource) -> float | None:
    if source.weight is not None:
        raise UsageError(f"a mix has either weights or passes, and this has passes, but {name} has a weight")
    if source.passes is not None and not (_is_amount(source.passes) and source.passes <= _MOST_PASSES):
        raise UsageError(f"the passes of {name} must be a number from 0 to {_MOST_PASSES:,}, not {source.passes!r}")
    return source.passes


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def _schedule(weight: Any, name: str) -> dict[int, float]:
    """Rising steps with their weights. JSON has its steps as text."""
    schedule = {}
    for step, value in weight.items() if isinstance(weight, Mapping) and weight else [(0, weight)]:
        step = int(step) if isinstance(step, str) and step.isdecimal() else step
        if isinstance(step, bool) or not isinstance(step, Integral) or int(step) < 0:
            raise UsageError(f"the steps of {name}'s weight must be whole numbers, 0 or more, not {step!r}")
        if not _is_amount(value):
            raise UsageError(f"the weight of {name} must be a number, 0 or more, not {value!r}")
        schedule[int(step)] = float(value)
    return dict(sorted(schedule.items()))


def _read_file(shards: object, storage: Storage) -> list[MixSource]:
    """No sources, unless it is one JSON file that holds a list. Manifests and MDS indexes hold objects."""
    if not isinstance(shards, str | os.PathLike) or not urls.base_name(str(shards)).lower().endswith(".json"):
        return []
    url, *others = patterns.expand(shards)
    if others or urls.is_pipe(url) or patterns.is_glob(url):
        return []
    try:
        data = storage.read(url)
    except NotFoundError:
        return []
    text, label = data.decode(json.detect_encoding(data), "surrogateescape"), urls.redact(url)
    if not text.lstrip().startswith("["):
        return []
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{label} is not valid JSON: {error}") from None
    if not entries:
        raise UsageError(f"{label} lists no sources")
    return _read_list(entries, url)


def _read_list(entries: Sequence[Any], file: str | None = None) -> list[MixSource]:
    """A `dataset_name` may repeat, unlike a `name`. The later ones are then numbered."""
    listed: list[MixSource] = []
    for number, entry in enumerate(entries, 1):
        where = f"source {number}" + (f" of {urls.redact(file)}" if file else "")
        source = entry if isinstance(entry, MixSource) else _read_entry(entry, where, file)
        is_loosely_named = source.name and source is not entry and not entry.get("name")
        if is_loosely_named and any(other.name == source.name for other in listed):
            logger.warning("%s repeats the dataset_name %r, so it is told apart by its number", where, source.name)
            source = replace(source, name=None)
        listed.append(source)
    return listed


def _read_entry(entry: object, where: str, file: str | None) -> ListedSource:
    """Paths in a file are data: they start from its folder, and cannot be commands."""
    if not isinstance(entry, Mapping) or not entry.get("data_path"):
        held = f"has only {', '.join(map(str, entry))}" if isinstance(entry, Mapping) and entry else "has none"
        raise UsageError(f'{where} needs a data_path, as in {{"data_path": "a/*.parquet", "weight": 2}}, and {held}')
    if unknown := [repr(key) for key in entry if key not in _FIELDS]:
        raise UsageError(f"{where} has {' and '.join(unknown)}, and a source can have only {', '.join(_FIELDS)}")
    if empty := [key for key in ("weight", "passes") if entry.get(key, 1) is None]:
        raise UsageError(f"the {empty[0]} of {where} must be a number, not null")
    place, own_name = entry["data_path"], entry.get("name") or entry.get("dataset_name")
    name = str(own_name or patterns.describe(place))
    if file is not None:
        paths = place if isinstance(place, list) else [place]
        if not all(isinstance(path, str) for path in paths):
            raise UsageError(f"the data_path of {where} must be a folder, a pattern or a list of these")
        place = [resolve_entry(urls.parent(file), os.path.expanduser(path)) for path in paths]
    given: dict[str, Any] = {key: entry.get(key) for key in ("weight", "passes", "columns", "task", "transform")}
    if isinstance(given["task"], Mapping):
        given["options"] = given.pop("task")
    elif file is not None and given["task"] is not None:
        raise UsageError(f'the task of {where} must be options for the loader\'s, as in {{"grounding": "refer"}}')
    if given["transform"] is not None and file is not None and not urls.is_local(file):
        raise UsageError(f"{where} names a transform, but a file from a store cannot name code: use a local copy")
    if isinstance(given["transform"], str):
        given["transform_name"] = given.pop("transform")
    return ListedSource(place, name=name if own_name else None, label=name, **given)
