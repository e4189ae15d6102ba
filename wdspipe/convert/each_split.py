"""A source with splits of its own becomes a folder for each, so that its test data never lies among the rest."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wdspipe.convert.report import Report
from wdspipe.convert.settings import Settings
from wdspipe.errors import DataError, UsageError
from wdspipe.shards.writing.existing import shard_names
from wdspipe.sources.base import Source
from wdspipe.sources.detect import open_source
from wdspipe.sources.layout import Layout
from wdspipe.sources.splits import OF_OTHER_SPLITS, SplitsApart
from wdspipe.sources.tables.table import Table
from wdspipe.storage.upload import Destination

_MOST_SPLITS = 20
_ADDED_NUMBERS = ("samples", "shards", "size", "reused")
_ADDED_COUNTS = ("rejected", "filtered", "notes", "not_for_models", "left_out")


def open_splits(source: Any, settings: Settings) -> tuple[Source, list[str], Settings]:
    """The source, the splits to convert one by one, and the settings under which they number their classes alike."""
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
            if (shared := open_splits(source, replace(settings, split=None))[2].class_names) != settings.class_names:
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


def check_can_divide(names: Sequence[str], settings: Settings, out: Destination | None) -> None:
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


def merged(reports: Mapping[str, Report]) -> Report:
    """One report of all the splits. The last has seen which files the others used."""
    each = list(reports.values())
    assumed = ["Each split has a folder of its own. For one set, choose with --split."]
    assumed += [f"Nothing in the split {name} is usable." for name, report in reports.items() if not report.samples]
    totals: dict[str, Any] = {name: sum(getattr(report, name) for report in each) for name in _ADDED_NUMBERS}
    totals |= {name: sum((getattr(report, name) for report in each), Counter()) for name in _ADDED_COUNTS}
    totals["left_out"] = Counter({why: n for why, n in totals["left_out"].items() if OF_OTHER_SPLITS not in why})
    return replace(
        each[-1],
        **totals,
        sides={name: report.samples for name, report in reports.items()},
        examples=[example for report in each for example in report.examples],
        rejected_file=", ".join(report.rejected_file for report in each if report.rejected_file) or None,
        unread=list(dict.fromkeys(name for report in each for name in report.unread)),
        assumed=list(dict.fromkeys(assumed + [sentence for report in each for sentence in report.assumed])),
        first_samples=next((report.first_samples for report in each if report.samples), []),
    )
