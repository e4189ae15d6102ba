"""The conversion in data order: records, chunks, staged samples, planned shards, shards, manifests."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from typing import Any, cast

from wdspipe.convert.append import with_split_rule
from wdspipe.convert.planning import Target
from wdspipe.convert.reading import NothingUsable, OnProgress, Reading
from wdspipe.convert.report import Report, merged
from wdspipe.convert.settings import Settings
from wdspipe.convert.writing import write_set
from wdspipe.errors import DataError, UsageError, check_count
from wdspipe.processes import dask_cluster, default_workers, processes
from wdspipe.shards.members import safe_key
from wdspipe.shards.writing.output import claim, shard_names
from wdspipe.sources.base import Source
from wdspipe.sources.detect import open_source
from wdspipe.sources.layout import Layout
from wdspipe.sources.splits import SplitsApart
from wdspipe.sources.tables.table import Table
from wdspipe.storage import urls
from wdspipe.storage.upload import Destination

logger = logging.getLogger("wdspipe")

_MOST_SPLITS = 20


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
        chosen.check_travels()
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
            report = write_set(read, folder, overwrite=overwrite, append=append) if folder else _rehearse(read)
        _warn_of_short_sides(report, own, append)
        return report

    with dask_cluster(cluster) if cluster else processes(workers) as executor:
        opened, names, chosen = _open_splits(source, chosen)
        if len(names) < 2:
            return convert_one(opened, chosen, destination)

        _check_can_divide(names, chosen, destination)
        reports: dict[str, Report] = {}
        names.sort(key=lambda name: not name.lower().startswith("train"))
        for name in names:
            own, earlier = replace(chosen, split=name), cast(Layout, opened).account
            del opened  # A source may hold much, such as a list of all its files.
            opened = cast(Layout, open_source(source, own))
            opened.account.go_on_from(earlier)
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


def _rehearse(reading: Reading) -> Report:
    for plan in reading.plans(reading.chunks(None), Target(), None):
        reading.count(plan)
    reading.conclude()
    return reading.report


def _open_splits(source: Any, settings: Settings) -> tuple[Source, list[str], Settings]:
    """The source, its own splits, and the settings under which they number their classes alike.

    Each split gets a folder, so that test data never lies among the rest.
    """
    try:
        opened = open_source(source, settings)
        if opened is source or not isinstance(opened, Layout):
            return opened, [], settings
        if not settings.split:
            return opened, opened.split_names(), settings
    except SplitsApart as apart:
        if settings.split or isinstance(source, Source):
            raise
        first = open_source(source, replace(settings, split=apart.names[0]))
        return first, apart.names, _with_classes_shared(source, settings, apart.names)

    if isinstance(source, str | os.PathLike) and os.path.isdir(source) and _class_words(opened):
        # The splits that were not asked for count too.
        with suppress(UsageError, DataError):
            if (shared := _open_splits(source, replace(settings, split=None))[2].class_names) != settings.class_names:
                settings = replace(settings, class_names=shared)
                opened = open_source(source, settings)
    return opened, [], settings


def _with_classes_shared(source: Any, settings: Settings, splits: Sequence[str]) -> Settings:
    """Splits in files of their own would each number the classes that it happens to have."""
    words = {word for name in splits for word in _class_words(open_source(source, replace(settings, split=name)))}
    is_numbered = settings.class_names or all(word.removeprefix("-").isdecimal() for word in words)
    return settings if is_numbered else replace(settings, class_names=sorted(words))


def _class_words(source: Source) -> set[str]:
    with suppress(UsageError, DataError):  # It is refused in its turn.
        return source.class_words() if isinstance(source, Table) else set()
    return set()


def _check_can_divide(names: Sequence[str], settings: Settings, out: Destination | None) -> None:
    if settings.eval_mod:
        why = "--eval-mod would mix them"
    elif len(names) > _MOST_SPLITS or any("," in name for name in names):
        why = "they do not seem fit to be folders"
    elif out and any("/" not in name for name in shard_names(out)):
        why = f"{out.label} holds one set, and no folder for each"
    else:
        return
    held = ", ".join(names[:_MOST_SPLITS])
    raise UsageError(f"the source has the splits {held}, and {why}: choose one with --split, or several with commas")
