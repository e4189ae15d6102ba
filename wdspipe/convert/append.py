"""`--append`: which job a command stands for, and how new samples are fitted to the set that OUT holds."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdspipe import __version__
from wdspipe.convert.identity import Hashes, stored_identity
from wdspipe.convert.planning import Staged
from wdspipe.convert.report import Report, class_name
from wdspipe.convert.settings import Settings
from wdspipe.convert.splits import HASHES
from wdspipe.convert.staging import SourceItem
from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.processes import Executor
from wdspipe.samples.sample import Sample
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.manifest import SPLIT_MANIFEST, Entry, shard_number
from wdspipe.shards.reading import scan_losslessly
from wdspipe.shards.tar.index import BadIndex, Index, key_hash
from wdspipe.shards.writing.jobs import VERSION, Job, flag, retired_keys
from wdspipe.shards.writing.output import OutputFolder, in_side, index_name
from wdspipe.sources.base import Record
from wdspipe.storage import urls
from wdspipe.storage.atomic import write_atomically
from wdspipe.storage.upload import Destination
from wdspipe.storage.user_cache import digest, user_cache_folder

_ENCODING = ("resize", "resize_long", "quality", "image_format", "video_fps", "logits", "tensors", "captions")
"""Under other values of these settings, one row gives other bytes."""


def with_split_rule(settings: Settings, folder: OutputFolder) -> Settings:
    """The settings, with the rule of the split that OUT holds. One that they name themselves must be the same."""
    text = folder.destination.read(SPLIT_MANIFEST)
    if text is None:
        if folder.destination.size(HASHES) is not None:
            raise UsageError(f"{folder.label} is one side of a split: append to the folder above it")
        if settings.eval_mod and folder.manifest():
            raise UsageError(f"{folder.label} has no train and eval sides, so --append cannot take --eval-mod")
        return settings
    try:
        split = json.loads(text)
        rule = {"eval_mod": split["eval_mod"], "hash": split["hash"], "near": split.get("near", False)}
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{urls.join(folder.label, SPLIT_MANIFEST)} is not the manifest of a split") from None
    for name, value in rule.items():
        if getattr(settings, name) not in (value, getattr(Settings, name)):
            made = f"with {flag(name)} {value}" if value else f"without {flag(name)}"
            raise UsageError(f"{folder.label} was split {made}, and --append keeps to that: leave the option out")
    return replace(settings, **rule)


def begin_append(folder: OutputFolder, settings: dict[str, Any], source: str, is_same: Callable[[Job], bool]) -> Job:
    """The job that this command began earlier, or else a new one. `is_same` compares a finished job's samples."""
    folder.is_split = "eval_mod" in settings
    listing = folder.listing()
    if not listing:  # There is nothing to append to yet.
        return Job.begin(folder, settings, source, overwrite=False, remedy="--append needs a set that wdspipe wrote")
    appended = list(filter(None, takewhile(bool, (Job.recorded(folder, number) for number in count(1)))))
    start = {side: max((shard_number(e.name) for e in held), default=-1) + 1 for side, held in listing.items()}
    job = Job(folder, settings, source, len(appended) + 1, start)
    for earlier in filter(job.is_same, filter(None, [Job.recorded(folder, 0), *appended])):
        if earlier.version < VERSION and earlier.finished is not None:
            continue  # It cannot be repeated, and whatever it wrote is left out anyway.
        earlier.check_version("choose another OUT")
        if earlier.finished is None or is_same(earlier):
            earlier.check_here()
            if folder.replaces:  # An interrupted --overwrite from this source, which would drop what was appended.
                folder.remove_work()
            return earlier.resume()
    unlisted = folder.unlisted_shards()
    if unlisted or (appended and not _is_listed(appended[-1])):
        found = f" ({unlisted[0]} is in no manifest)" if unlisted else ""
        raise UsageError(
            f"{folder.label} holds an unfinished conversion{found}: run its command again first, "
            "or convert the set that it lists to another OUT"
        )
    unsent = job.unsent()
    return unsent.resume() if unsent and unsent.start == start else job.start_afresh()


def _is_listed(job: Job) -> bool:
    return job.finished is not None and len(job.own_shards()) == job.finished["report"]["shards"]


class OldSet:
    """The keys, classes and samples that OUT had before a job. Whatever is asked of it is the same on every try."""

    def __init__(self, job: Job) -> None:
        self._job, self._out = job, job.folder.destination
        self._jobs = list(filter(None, (Job.recorded(job.folder, number) for number in range(job.number))))
        self._shards = {in_side(side, e.name): e for side, held in job.earlier_shards().items() for e in held}
        self._retired = retired_keys(self._out.read, range(job.number))

    def first_key(self) -> int:
        """The number after those of all earlier rows: written, left out, or taken out since."""
        reports = [Report.from_json(job.finished["report"]) for job in self._jobs if job.finished]
        unwritten = sum(report.rejected.total() + report.filtered.total() for report in reports)
        return unwritten + len(self._retired) + sum(entry.count or 0 for entry in self._shards.values())

    def fit(self, items: Iterable[SourceItem]) -> Iterator[SourceItem]:
        """Give each record a key that no other has had, and its class the number that the set has for that name."""
        old_keys, taken = self._old_keys(), set()
        for number, item in enumerate(items):
            if isinstance(item, Record):
                while (hashed := key_hash(str(item.key))) in taken or hashed in old_keys:
                    item.key = f"{item.key}-{self._job.number}-{number}"
                    item.notes = {**item.notes, "samples whose key was taken, given a longer one": 1}
                taken.add(hashed)
                if item.label is not None or "cls" in item.members:
                    self._fit_class(item)
            yield item

    def _fit_class(self, record: Record) -> None:
        name, classes = class_name(record.info), self._classes
        with suppress(BadSample):
            name = name or class_name(Sample(record.members).fields)
        if not (name and classes):
            record.notes = {**record.notes, "samples whose class number was taken to mean what it does in OUT": 1}
            return
        if name not in classes:
            classes[name] = max(classes.values()) + 1
        if "cls" in record.members:
            record.members = {**record.members, "cls": b"%d" % classes[name]}
        else:
            record.label = classes[name]

    @cached_property
    def _classes(self) -> dict[str, int]:
        classes = {}
        for sample in (sample for name in self._shards for sample in _samples(self._out, name)):
            with suppress(BadSample):
                if sample.label is not None and (name := class_name(sample.fields)):
                    classes[name] = sample.label
        return classes

    def _old_keys(self) -> Hashes:
        found = [self._retired]
        for name in self._shards:
            try:
                found.append(Index(self._out.read(index_name(name)) or b"").key_hashes().copy())
            except BadIndex:
                found.append(np.fromiter((key_hash(sample.key) for sample in _samples(self._out, name)), np.uint64))
        return Hashes(found)

    def test_of_samples(self, settings: Settings, executor: Executor) -> Callable[[Staged], bool]:
        """A function that says whether OUT has a sample, by its content. Where it cannot tell, it refuses the job."""
        tasks = ((self._out, name, entry, settings) for name, entry in self._shards.items())
        hashes = dict(zip(self._shards, executor.map(_identities, tasks), strict=True))
        by_options = defaultdict(list)
        for name, of_shard in hashes.items():
            by_options[self._options_to_match(name)].append(of_shard[:, 1])
        identities = Hashes([of_shard[:, 0] for of_shard in hashes.values()])
        likenesses = {options: Hashes(arrays) for options, arrays in by_options.items() if options}

        def holds(sample: Staged) -> bool:
            if sample.identity in identities:
                if len(self._retired) and not settings.dedupe:
                    raise UsageError(
                        f"{self._out.label} holds some of this source, and has had samples taken out that would come "
                        "back: append only the new rows, or pass --dedupe if the source no longer has those"
                    )
                return True
            for options, alike in likenesses.items():
                if sample.likeness in alike:
                    raise UsageError(
                        f"{self._out.label} seems to hold some of these samples already, under other options: "
                        f"append {options} as then, which adds only what it lacks, or choose another OUT"
                    )
            return False

        return holds

    def _options_to_match(self, shard: str) -> str:
        """In words, what must change in this job's settings for a row to give the bytes that it did in that shard."""
        side, _, name = shard.rpartition("/")
        began = (job for job in reversed(self._jobs) if job.start.get(side, 0) <= shard_number(name))
        old = next((encoding_of([(job.finished or {}).get("inherited", {}), job.settings]) for job in began), {})
        new = encoding_of([self._job.settings])
        differing = [name for name in _ENCODING if old.get(name) != new.get(name)]
        words = (f"with {flag(name)} {old[name]}" if name in old else f"without {flag(name)}" for name in differing)
        return " and ".join(option.removesuffix(" True") for option in words)


def encoding_of(jobs: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The settings that shaped a sample's bytes, of those of the jobs that it went through. "keep" changes none."""
    return {name: settings[name] for settings in jobs for name in _ENCODING if settings.get(name, "keep") != "keep"}


def _identities(task: tuple[Destination, str, Entry, Settings]) -> NDArray[np.uint64]:
    """The `stored_identity` of a shard's samples. They are cached, so that appends do not read the set each time."""
    out, name, entry, settings = task
    rule = [__version__, entry.checksum, settings.dedupe, settings.captions == "first"]
    cached = user_cache_folder() / "identities" / digest(json.dumps(rule))
    with suppress(OSError, ValueError):
        return np.frombuffer(cached.read_bytes(), np.uint64).reshape(entry.count or 0, 2)
    hashes = np.array([stored_identity(sample, settings) for sample in _samples(out, name)], np.uint64).reshape(-1, 2)
    if entry.checksum and len(hashes) == entry.count:
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cached, hashes.tobytes())
    return hashes


def _samples(out: Destination, name: str) -> Iterator[Sample]:
    (shard,) = locate(urls.join(out.url, name), out.storage)
    return (Sample(entry) for _, entry in scan_losslessly(shard) if isinstance(entry, dict))
