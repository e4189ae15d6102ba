"""From the sources of a mix to their shards."""

import copy
import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from wdspipe.errors import DataError, StorageError, UsageError
from wdspipe.fingerprint import fingerprint_of
from wdspipe.loading.contents import Catalog, Contents, digest_of_names, digest_of_numbers
from wdspipe.loading.mix import MixSource
from wdspipe.samples.sample import new_sample
from wdspipe.samples.transforms import Transform, check_transform
from wdspipe.shards.finding.lost_manifests import locate_whole
from wdspipe.shards.members import is_video_name
from wdspipe.shards.shard import Damage, Members, RawSample, Shard, Wanted
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.tar.unread import has_timelines, stored_bytes
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.tasks.task import Task, overrides
from wdspipe.threads import map_in_threads

_THREADS, _PINNING_THREADS = 64, 8
_MEASURED_SAMPLES = 4
_COUNTED_LOCAL_SHARDS, _COUNTED_REMOTE_SHARDS = 64, 4


class LocatedSource:
    """A source with its shards, whose positions are the stored ones under a selection too.

    Attributes:
        is_named: the user chose its name.
        limit: it ends after this many samples.
        has_videos: its listings name some.
        leaves_videos: they are read only when they are loaded, so the shards' sizes say nothing of a block's.
        code: the transform's fingerprint, taken before it has run and kept any counts.
    """

    code: str | None = None

    def __init__(self, name: str, source: MixSource, storage: Storage | None, limit: int | None) -> None:
        assert source.task is not None
        self.name, self.is_named, self.limit = name, source.name is not None, limit
        self.task, self.columns, self.transform = source.task, dict(source.columns or {}), source.transform
        self.members = needed_members(self.task, self.columns, self.transform)
        shards = [shard.as_stored() for shard in locate_whole(source.shards, storage)]
        self.has_videos, self.leaves_videos = _leave_videos([shard.whole for shard in shards], self.members)
        self.shards = _first_samples(shards, limit) if limit else shards
        if all(_held(shard) == 0 for shard in self.shards):
            raise DataError(f"{self.name} holds no samples")
        # Taken now, because reading a shard may correct what was listed for it.
        self.catalog = Catalog.of(self.shards, is_cut=self.limit is not None)
        self.contents = Contents([shard.whole for shard in self.shards], self.catalog)
        self.is_local = all(map(urls.is_local, self.catalog.labels))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What listings say of the data, wherever it lies. None stands for unknown. `contents` adds to it."""
        names, counts = [shard.name for shard in self.shards], self.catalog.counts
        checksums = [shard.whole.checksum for shard in self.shards if shard.whole.checksum]
        chosen = [np.append(shard.chosen, -1) for shard in self.shards if shard.chosen is not None]
        joined = "".join(shard.joined for shard in self.shards)
        return {
            "shards": len(names),
            "first shard": names[0],
            "last shard": names[-1],
            "shard names": digest_of_names(names),
            "num_samples": self.limit or "all",
            "samples": None if counts is None else int(counts.sum()),
            "shard counts": None if counts is None else digest_of_numbers(counts),
            "shard contents": digest_of_names(checksums) if checksums else None,
            "selected samples": digest_of_numbers(np.concatenate(chosen)) if chosen else "",
            "joined columns": joined and xxh3_64_hexdigest(joined.encode()),
        }

    @cached_property
    def sample_bytes(self) -> tuple[float, float] | None:
        """A sample's mean size, in all and in the shard where it is largest. None where a look would be dear."""
        if self.leaves_videos:
            return None
        known = [(shard.size, shard.count) for shard in self.shards if shard.size and shard.count]
        shard = next(shard for shard in self.shards if _held(shard) != 0)
        is_listed = known or shard.size == 0
        if not is_listed and (self.catalog.counts is not None or (self.streams_cheaply and os.path.isfile(shard.url))):
            positions = range(shard.count or _MEASURED_SAMPLES) if shard.chosen is None else shard.chosen
            taken = shard.take([int(position) for position in positions[:_MEASURED_SAMPLES]], self.members)
            known = [(stored_bytes(sample) or 1, 1) for sample in taken if isinstance(sample, dict)]
        if not known:
            return None
        return sum(size for size, _ in known) / sum(n for _, n in known), max(size / n for size, n in known)

    @cached_property
    def group_samples(self) -> int:
        usual = 1 if self.is_local else max(shard.group_samples for shard in self.shards)
        return self.shards[0].storage.run_samples or usual

    @cached_property
    def chosen_fraction(self) -> float:
        """How much of the shards a selection keeps."""
        stored = sum(shard.count or 0 for shard in self.shards if shard.chosen is not None)
        return sum(_held(shard) or 0 for shard in self.shards) / stored if stored else 1.0

    @cached_property
    def streams_cheaply(self) -> bool:
        """An open shard costs no more than a file or a connection."""
        is_cached = not self.is_local and self.shards[0].storage.cache_dir is not None
        return not is_cached and all(
            shard.name.endswith(".tar") and not urls.is_pipe(shard.url) for shard in self.shards
        )

    @cached_property
    def cheap_stripes(self) -> int:
        """How many readers can afford to pass over every shard. Only in a plain tar can they seek."""
        return 0 if not self.is_local else 8 if {shard.url[-4:] for shard in self.shards} == {".tar"} else 2

    def count(self) -> tuple[int, bool]:
        """Its samples, and whether that is an estimate. Every rank gets the same figure.

        Shards of unknown length are read through: all if they are few, and else some from all over the list.
        """
        if self.catalog.counts is not None:
            return self.catalog.samples, False
        unknown = [shard for shard in self.shards if _held(shard) is None]
        most = min(len(unknown), _COUNTED_LOCAL_SHARDS if self.cheap_stripes > 2 else _COUNTED_REMOTE_SHARDS)
        read = [unknown[(2 * number + 1) * len(unknown) // (2 * most)] for number in range(most)]
        found = sum(map_in_threads(_read_through, read, 1 if self.is_local else _COUNTED_REMOTE_SHARDS))
        scale = len(unknown) / (most or 1)
        return sum(filter(None, map(_held, self.shards))) + round(found * scale), most < len(unknown)


def needed_members(task: Task[Any, Any], columns: Mapping[str, str], transform: Transform | None) -> Members:
    """What the task reads, by the names that are stored. A transform may read anything."""
    if transform is not None:
        return None
    return task.members and frozenset(columns.get(member, member) for member in task.members)


def check_task(task: object, whose: str = "task") -> None:
    if not isinstance(task, Task):
        raise UsageError(f"{whose} must be a Task, such as wdspipe.Captions(tokenizer), not {task!r:.80}")


def locate_sources(
    mix: Mapping[str, MixSource], defaults: Mapping[str, Any], storage: Storage | None, limit: int | None
) -> list[LocatedSource]:
    """All side by side. `defaults` has the task, columns and transform of sources that have none of their own."""
    completed = {}
    for name, given in mix.items():
        lacking = {key: value for key, value in defaults.items() if getattr(given, key) is None}
        source = completed[name] = replace(given, **lacking)
        check_task(source.task, f"the task of {name}")
        check_transform(source.transform)
        if not isinstance(source.columns, Mapping | None):
            raise UsageError(f'the columns of {name} must be a mapping, as in {{"jpg": "input.jpg"}}')
    with _collector_paused():
        sources = map_in_threads(lambda name: LocatedSource(name, completed[name], storage, limit), [*mix], _THREADS)
    transforms = {id(source.transform): source.transform for source in sources if source.transform}
    codes = {key: fingerprint_of(function) for key, function in transforms.items()}
    for located in sources:
        located.code = codes.get(id(located.transform))
    if any(located.has_videos for located in sources):
        for located in sources:
            located.task.expects_videos = True
    return sources


def pin_sources(sources: Sequence[LocatedSource]) -> None:
    """Have each take its look at its shards, side by side, unless it has."""
    unpinned = [source for source in sources if not source.contents.digests]
    map_in_threads(lambda source: source.contents.pin(), unpinned, _PINNING_THREADS)
    # All ranks look at the same samples, so they agree on whether a batch needs a video as a decoy.
    with_decoys = [source for source in unpinned if overrides(source.task, "collate_with_decoys")]
    if any(map_in_threads(_begins_with_video, with_decoys, _PINNING_THREADS)):
        for source in sources:
            source.task.expects_videos = True


def _begins_with_video(source: LocatedSource) -> bool:
    """For a source whose members no listing names. A command is not run for that."""
    shard = source.shards[0].whole
    if source.task.expects_videos or shard.fields or urls.is_pipe(shard.url):
        return False
    (first,) = shard.take([0], source.members)
    return isinstance(first, dict) and bool(new_sample(first).video_members)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Listing 100,000 shards would spend half its time in collections that scan all of torch and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _leave_videos(shards: list[Shard], members: Members) -> tuple[bool, bool]:
    """Have videos stay in their tars. Gives whether listings name any, and whether those stay.

    Another program's sample is checked against an index only as a whole, so a task that loads no video reads it so.
    """
    may_load = members is None or any(map(is_video_name, members))
    has_videos = leaves_videos = False
    for shard in shards:
        is_listed = any(map(is_video_name, shard.fields or ()))
        has_videos |= is_listed
        if isinstance(shard, TarShard) and (is_listed or not shard.indexed):
            shard.leaves_videos = may_load or not shard.indexed or has_timelines(shard)
            leaves_videos |= is_listed and shard.leaves_videos
    return has_videos, leaves_videos


def _held(shard: Shard) -> int | None:
    return shard.count if shard.chosen is None else len(shard.chosen)


def _read_through(shard: Shard) -> int:
    """On a copy, since a shard remembers its count, and the size of blocks would then depend on having asked."""
    count = shard.attempt(copy.deepcopy(shard).count_samples)
    return 0 if isinstance(count, Damage) else count


def _first_samples(shards: list[Shard], count: int) -> list[Shard]:
    """Shards that hold the first `count` samples. Those among them of unknown length are read through to tell."""
    for number, shard in enumerate(shards):
        held = _held(shard)
        held = shard.count_samples() if held is None else held
        if held >= count:
            return [*shards[:number], shard if held == count else _Head(shard, count)]
        count -= held
    return shards


class _Head(Shard):
    """A shard's first samples, at the positions that they have in the whole."""

    def __init__(self, whole: Shard, samples: int) -> None:
        super().__init__(whole.url, whole.storage)
        self.chosen = None if whole.chosen is None else whole.chosen[:samples]
        self._whole, self._end = whole, samples if self.chosen is None else int(self.chosen[-1]) + 1
        self.count, self.size = self._end, whole.size and whole.count and whole.size * self._end // whole.count
        self.fields, self.classes, self.indexed, self.joined = whole.fields, whole.classes, whole.indexed, whole.joined

    @property
    def whole(self) -> Shard:
        return self._whole.whole

    @property
    def group_samples(self) -> int:
        return self._whole.group_samples

    def failure(self, error: StorageError) -> Damage:
        return self._whole.failure(error)

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        for position, entry in self._whole._scan(lambda at: at < self._end and wanted(at), members):
            if position >= self._end:
                yield self._end - 1, None  # Formats may pass over unwanted positions without a word.
                return
            yield position, entry
        if self.chosen is not None:  # A selection reports its own losses.
            yield self._end - 1, None

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        return self._whole.take(positions, members)
