"""A source that is being read, into OUT: a job that is begun, gone on with, or found to be done."""

import errno
import json
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO

from wdspipe.convert.append import OldSet, begin_append, encoding_of
from wdspipe.convert.planning import ShardPlan, Target
from wdspipe.convert.reading import Reading
from wdspipe.convert.report import Report
from wdspipe.convert.splits import SplitRecord
from wdspipe.convert.staging import data_path, stage_chunk, unstaged
from wdspipe.errors import DataError, StorageError, UsageError
from wdspipe.shards.manifest import MANIFEST, SPLIT_MANIFEST, Entry
from wdspipe.shards.writing.jobs import Job, SourceChanged, retire_keys, settings_behind
from wdspipe.shards.writing.output import Listing, OutputFolder
from wdspipe.sources.layout import Layout
from wdspipe.sources.layouts.shards import Stored
from wdspipe.storage import urls
from wdspipe.storage.atomic import write_atomically

logger = logging.getLogger("wdspipe")


class _ShortOfRoom(Exception):
    """Ends the writing, so that the source can be read from its start."""


def _short_of_room() -> None:
    raise _ShortOfRoom


def write_set(reading: Reading, folder: OutputFolder, *, overwrite: bool, append: bool) -> Report:
    """Begin the job that this command stands for, go on with it, or confirm that it is done."""
    source = reading.source
    folder.check_apart(source.stored_urls() if isinstance(source, Layout) else ())
    folder.check_apart([str(source.path)] if source.path.name in (MANIFEST, SPLIT_MANIFEST) else ())
    if append:
        job = begin_append(folder, reading.settings.recorded(), source.fingerprint(), partial(_made, reading))
    else:
        job = Job.begin(folder, reading.settings.recorded(), source.fingerprint(), overwrite=overwrite)
    try:
        if not all(reading.executor.map(os.path.isdir, [folder.work])):
            raise UsageError(f"the cluster's workers cannot see {folder.work}: it must be on a shared file system")
        if job.finished and _is_whole(job, job.finished["report"]["shards"]):
            folder.remove_notices()
            folder.remove_work()
            if not append:  # That has compared them already.
                _compare(reading, job)
            report = Report.from_json(job.finished["report"])
            if reading.strict and report.rejected:
                raise DataError(report.examples[0])
            report.reused = report.shards
        else:
            with job.given_up_if_refused(), reading.executor.settling():
                try:
                    report = _write(reading, job)
                except _ShortOfRoom:
                    report = _write_in_place(reading, job)
    except SourceChanged as error:
        raise job.changed(error.args[0]) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise StorageError(
            f"no room to write {folder.label} ({error.strerror}): make some, and the same command goes on"
        ) from None
    if report.rejected:
        report.rejected_file = urls.join(folder.label, job.rejected_file)
    return report


def _made(reading: Reading, job: Job) -> bool:
    """Whether a finished job wrote this source's samples."""
    try:
        with reading.executor.settling():
            _compare(reading, job)
    except SourceChanged:
        return False
    return True


def _compare(reading: Reading, job: Job) -> None:
    """Raise `SourceChanged` unless the source gives the samples of this finished job."""
    finished = job.finished or {}
    expected = len(finished["seals"])
    chunks = islice(reading.chunks(job), None if finished["read_all"] else expected)
    if sum(1 for _ in reading.executor.map(stage_chunk, chunks)) != expected:
        raise SourceChanged("it has another number of rows")


def _write_in_place(reading: Reading, job: Job) -> Report:
    """With no room for both sets, OUT is touched early, but only once the whole source has proved usable."""
    reading.executor.settle()
    logger.warning("there is too little room to hold the new shards back: checking the source before they go in")
    reused = reading.report.reused
    reading.restart()
    deque(reading.plans(reading.chunks(None), Target(), None), maxlen=0)
    reading.executor.settle()
    job.folder.send()
    reading.restart()
    return replace(_write(reading, job), reused=reused)


def _write(reading: Reading, job: Job) -> Report:
    report, settings, folder = reading.report, reading.settings, job.folder
    job.restore_entries()
    written = _WrittenChunks(job)
    split = SplitRecord(job, settings) if settings.eval_mod else None
    holds = OldSet(job).test_of_samples(settings, reading.executor) if job.number else None
    listing: Listing = {}
    waiting: deque[ShardPlan] = deque()

    def tasks(rejected: IO[str]) -> Iterator[tuple[ShardPlan, OutputFolder]]:
        chunks = (
            replace(chunk, work=folder.work, needs_data=chunk.number >= written.count) for chunk in reading.chunks(job)
        )
        for plan in reading.plans(chunks, Target(job.start, holds, split), rejected):
            waiting.append(plan)
            yield plan, folder

    rejected_path = folder.scratch_file()
    with rejected_path.open("w", encoding="utf-8", errors="backslashreplace") as rejected:
        for entry, reused in reading.executor.map(_write_shard, tasks(rejected)):
            plan = waiting.popleft()
            listing.setdefault(plan.side, []).append(entry)
            report.reused += reused
            if split:
                split.add(plan)
            written.add(plan)
            if not reused:
                folder.send_if_due(entry, _short_of_room)
            reading.count(plan)
    reading.executor.settle()
    if report.rejected:
        folder.put(rejected_path, job.rejected_file)
    reading.conclude()
    if split:
        split.write(reading.source)
    kept = {"report": replace(report, reused=0).to_json(), "seals": reading.digests, "read_all": reading.read_all}
    if isinstance(reading.source, Stored):
        retire_keys(job, reading.source.shards)
        if inherited := encoding_of(settings_behind(reading.source.shards)):
            kept["inherited"] = inherited
    job.finish(listing, kept)
    return report


def _is_whole(job: Job, shards: int) -> bool:
    """Whether a finished job's shards are all listed and in their places."""
    own = job.own_shards()
    is_listed = len(own) == shards and not job.folder.waiting()
    return is_listed and all(job.folder.size(name) == entry.size for name, entry in own.items())


def _write_shard(task: tuple[ShardPlan, OutputFolder]) -> tuple[Entry, bool]:
    """The shard's entry, and whether it was there already."""
    plan, folder = task
    earlier = folder.finished_shard(plan.name)
    entry = earlier or folder.put_samples(plan.name, unstaged(folder.work, plan.samples))
    if entry is None or entry.count != len(plan.samples):
        raise SourceChanged(f"it gives other samples for {plan.name}")
    return entry, earlier is not None


class _WrittenChunks:
    """The first `count` chunks, which lie wholly in finished shards, so that their data is no longer staged."""

    def __init__(self, job: Job) -> None:
        self.count = 0
        self._work = job.folder.work
        self._path = self._work / "progress.json"
        self._ends: dict[str, int] = {}
        with suppress(FileNotFoundError, ValueError):
            count, ends = json.loads(self._path.read_text())
            plans = (ShardPlan(side, n) for side, end in ends.items() for n in range(job.start.get(side, 0), end))
            if all(job.folder.finished_shard(plan.name) for plan in plans):
                self.count = count

    def add(self, finished: ShardPlan) -> None:
        self._ends[finished.side] = finished.number + 1
        if finished.done_chunks > self.count:
            write_atomically(self._path, json.dumps([finished.done_chunks, self._ends]).encode(), sync=False)
            for chunk in range(self.count, finished.done_chunks):
                data_path(self._work, chunk).unlink(missing_ok=True)
            self.count = finished.done_chunks
