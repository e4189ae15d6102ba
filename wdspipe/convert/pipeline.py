"""The conversion in data order: records, chunks, staged samples, planned shards, shards, manifests."""

import errno
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import IO, Any, cast

from wdspipe.convert.append import OldSamples, begin_append, encoding_of, with_split_rule
from wdspipe.convert.chunks import stage_chunk
from wdspipe.convert.each_split import check_can_divide, merged, open_splits
from wdspipe.convert.planning import ShardPlan, Target
from wdspipe.convert.reading import NothingUsable, OnProgress, Reading
from wdspipe.convert.report import Report
from wdspipe.convert.settings import Settings
from wdspipe.convert.split_record import SplitRecord
from wdspipe.convert.transforming import check_travels
from wdspipe.convert.writing import WrittenChunks, write_shard
from wdspipe.errors import DataError, StorageError, UsageError, check_count
from wdspipe.processes import dask_cluster, default_workers, processes
from wdspipe.shards.manifest import MANIFEST, SPLIT_MANIFEST
from wdspipe.shards.members import safe_key
from wdspipe.shards.writing.existing import check_apart, remove_notices
from wdspipe.shards.writing.jobs import Job, SourceChanged
from wdspipe.shards.writing.manifests import Listing
from wdspipe.shards.writing.output import OutputFolder, claim
from wdspipe.shards.writing.retired_keys import retire_keys, settings_behind
from wdspipe.sources.base import Source
from wdspipe.sources.detect import open_source
from wdspipe.sources.layout import Layout
from wdspipe.sources.stored import Stored
from wdspipe.storage import urls
from wdspipe.storage.upload import Destination

logger = logging.getLogger("wdspipe")


def convert(
    source: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    cluster: Any = None,
    work_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    append: bool = False,
    strict: bool = False,
    dry_run: bool = False,
    progress: OnProgress | None = None,
    **settings: Any,
) -> Report:
    """Write a source as shards, or finish doing so.

    Args:
        source: a location, as for the command; a `wdspipe.sources.Source`; or a Hugging Face `Dataset`.
        cluster: a Dask scheduler's address, or a cluster object.
        append: add the samples, as new shards, to the set that `out` holds.
        progress: called with "records" or "samples", how many are read or written so far, and the total if known.
        settings: the command's other options, with underscores: `shard_samples=1000, box_format="xyxy"`.
    """
    if unknown := sorted(settings.keys() - {field.name for field in fields(Settings)}):
        raise UsageError(f"convert has no setting {unknown[0]!r}")
    chosen = Settings(**settings)
    workers = default_workers() if workers is None else workers
    check_count("--workers", workers, least=0)
    if workers > 1 and not cluster:
        check_travels(chosen.transform)
    if append and overwrite:
        raise UsageError("--append keeps the shards that OUT holds, and --overwrite replaces them: choose one")
    if not append:
        chosen = chosen.with_split_checked()
    if not (out or dry_run):
        raise UsageError("OUT is missing: name the folder for the shards")
    destination = None if dry_run or not out else Destination(urls.normalize(os.fspath(out)), chosen.storage)

    def convert_one(opened: Source, own: Settings, to: Destination | None) -> Report:
        with claim(to, work_dir) if to else nullcontext() as folder:
            if folder and append:
                own = with_split_rule(own, folder).with_split_checked()
            read = Reading(opened, own, executor, strict, progress or (lambda *_: None))
            report = _write_set(read, folder, overwrite=overwrite, append=append) if folder else _rehearse(read)
        _warn_of_short_sides(report, own, append)
        return report

    with dask_cluster(cluster) if cluster else processes(workers) as executor:
        opened, names, chosen = open_splits(source, chosen)
        if len(names) < 2:
            return convert_one(opened, chosen, destination)

        check_can_divide(names, chosen, destination)
        reports: dict[str, Report] = {}
        names.sort(key=lambda name: not name.lower().startswith("train"))
        for name in names:
            own, earlier = replace(chosen, split=name), cast(Layout, opened)
            opened = cast(Layout, open_source(source, own))
            opened.account.go_on_from(earlier.account)
            to = destination and Destination(urls.join(destination.url, safe_key(name)), chosen.storage)
            try:
                reports[name] = convert_one(opened, own, to)
            except NothingUsable as nothing:  # As for a test split without its labels.
                if name == names[-1] and not any(report.samples for report in reports.values()):
                    raise
                reports[name] = nothing.report
        return merged(reports)


def _warn_of_short_sides(report: Report, settings: Settings, append: bool) -> None:
    for side, count in report.sides.items():
        if count < (settings.caps[side] or not append):
            cap = f", short of its cap of {settings.caps[side]:,}" if settings.caps[side] else ""
            logger.warning("the %s side has %s samples%s", side, f"{count:,}", cap)


class _ShortOfRoom(Exception):
    """Ends the writing, so that the source can be read from its start."""


def _short_of_room() -> None:
    raise _ShortOfRoom


def _rehearse(reading: Reading) -> Report:
    for plan in reading.plans(reading.chunks(None), Target(), None):
        reading.count(plan)
    reading.conclude()
    return reading.report


def _write_set(reading: Reading, folder: OutputFolder, *, overwrite: bool, append: bool) -> Report:
    """Begin the job that this command stands for, go on with it, or confirm that it is done."""
    source = reading.source
    check_apart(folder.destination, source.stored_urls() if isinstance(source, Layout) else ())
    check_apart(folder.destination, [str(source.path)] if source.path.name in (MANIFEST, SPLIT_MANIFEST) else ())
    if append:
        job = begin_append(folder, reading.settings.recorded(), source.fingerprint(), partial(_made, reading))
    else:
        job = Job.begin(folder, reading.settings.recorded(), source.fingerprint(), overwrite=overwrite)
    try:
        if not all(reading.executor.map(os.path.isdir, [folder.work])):
            raise UsageError(f"the cluster's workers cannot see {folder.work}: it must be on a shared file system")
        if job.finished and _is_whole(job, job.finished["report"]["shards"]):
            remove_notices(folder.destination)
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
    written = WrittenChunks(job)
    split = SplitRecord(job, settings) if settings.eval_mod else None
    target = Target(job.start, OldSamples(job, settings, reading.executor).holds if job.number else None)
    if split:
        target = replace(target, images=split.old_images(), has_groups=split.has_old_groups())
    listing: Listing = {}
    waiting: deque[ShardPlan] = deque()

    def tasks(rejected: IO[str]) -> Iterator[tuple[ShardPlan, OutputFolder]]:
        chunks = (
            replace(chunk, work=folder.work, needs_data=chunk.number >= written.count) for chunk in reading.chunks(job)
        )
        for plan in reading.plans(chunks, target, rejected):
            waiting.append(plan)
            yield plan, folder

    rejected_path = folder.scratch_file()
    with rejected_path.open("w", encoding="utf-8", errors="backslashreplace") as rejected:
        for entry, reused in reading.executor.map(write_shard, tasks(rejected)):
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
