"""Choosing samples by SQL, by lists of keys and by likeness, and storing the choice as a selection."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdspipe.curate.joining import JoinedFiles, Joiner, Match, joined_table
from wdspipe.curate.results import OutputFile
from wdspipe.curate.sql import Database, checked_condition, explained
from wdspipe.curate.table import BEST_FIRST, SampleTable, build_table
from wdspipe.errors import DataError, UsageError
from wdspipe.inspect.near import hashes_of
from wdspipe.processes import Work
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.selections.file import SUFFIX, Picked, is_selection, sources_of, write_selection
from wdspipe.shards.stamps import Stamp
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

_FAILING = "not passing --where"


@dataclass(frozen=True, kw_only=True)
class Criteria(JoinedFiles):
    """What a sample must pass, in the order in which it is applied. `against` is a second set."""

    keys: Sequence[Path] = ()
    exclude: Sequence[Path] = ()
    where: str | None = None
    against: Sequence[str] = ()
    drop_near_duplicates: bool = False


@dataclass
class Selected:
    """What `select` did. `left_out` counts samples by the first criterion that they failed.

    `lost_boxes` had them on an old caption. `further_captions` stayed, though another sample has their image.
    """

    samples: int = 0
    chosen: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    matches: list[Match] = field(default_factory=list)
    lost_boxes: int = 0
    further_captions: int = 0


def select_samples(shards: Sequence[str], out: str, criteria: Criteria, work: Work, *, overwrite: bool) -> Selected:
    storage, url = Storage(), urls.normalize(out)
    _check_target(url, storage, overwrite)
    sources = sources_of(shards, url, storage)
    table = build_table(locate(shards, storage), work)
    with joined_table(table, criteria) as joiner:
        database, selected = joiner.database, Selected(table.starts[-1], matches=list(joiner.matches))
        chosen = _filtered(database, joiner, criteria, selected)
        if len(chosen) and (criteria.against or criteria.drop_near_duplicates):
            chosen = _without_near_copies(database, table, chosen, criteria, work, selected)
        if not len(chosen):
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+selected.left_out).items())
            raise DataError(f"no sample is left, so nothing was written: {reasons or 'the shards hold none'}")
        database.register("chosen", {"position": chosen})
        selected.chosen, selected.left_out = len(chosen), +selected.left_out
        with_boxes = "SELECT count(*) FROM {} SEMI JOIN chosen USING (position) WHERE boxes > 0"
        before, after = (database.execute(with_boxes.format(view)).fetchone()[0] for view in ("stored", "samples"))
        selected.lost_boxes = before - after
        rows = joiner.columns_by_position(joiner.joined, "FROM chosen")
        with OutputFile(url).open() as file:
            write_selection(file, url, sources, _picked(rows, table, chosen), _settings(criteria))
    return selected


def _check_target(url: str, storage: Storage, overwrite: bool) -> None:
    file, is_local = OutputFile(url), urls.is_local(url)
    if not is_local and not is_selection(url, storage):
        raise UsageError(f"a selection in a store is told by its suffix: call it {file}{SUFFIX}")
    if file.exists() and not is_selection(url, storage):
        raise UsageError(f"{file} exists and is not a selection: name a new file, such as good{SUFFIX}")
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists: give --overwrite to replace it")


def _filtered(database: Database, joiner: Joiner, criteria: Criteria, selected: Selected) -> NDArray[np.int64]:
    """The positions that pass the lists and the condition."""
    listed = [joiner.match(path) for path in criteria.keys]
    excluded = [joiner.match(path, is_takedown=True) for path in criteria.exclude]
    selected.matches += listed + excluded
    tests = {"damaged": "true"}
    for reason, relation, matches in (("not in --keys", "IN", listed), ("in --exclude", "NOT IN", excluded)):
        if union := " UNION ALL ".join(f"SELECT position FROM {match.table}" for match in matches):
            tests[reason] = f"position {relation} ({union})"
    if criteria.where is not None:
        tests[_FAILING] = condition = checked_condition(database, criteria.where)

    def passing(positions: NDArray[np.int64], test: str) -> NDArray[np.bool_]:
        with explained(database):
            passed = database.execute(f"SELECT position FROM samples WHERE {test}").fetchnumpy()["position"]
        return np.isin(positions, passed)

    chosen = np.arange(selected.samples)
    for reason, test in tests.items():
        stays = passing(chosen, test)
        chosen, failed = chosen[stays], chosen[~stays]
        selected.left_out[reason] = len(failed)
    if criteria.where is not None:
        unknown = int(passing(failed, f"{condition} IS NULL").sum())
        selected.left_out.update({_FAILING: -unknown, "for which --where is null, as when a value is missing": unknown})
    return chosen


def _without_near_copies(
    database: Database,
    table: SampleTable,
    chosen: NDArray[np.int64],
    criteria: Criteria,
    work: Work,
    selected: Selected,
) -> NDArray[np.int64]:
    """The positions less near copies, which are sought among those still in, so that one of each group stays."""
    hashes, left_out = hashes_of(table.shards, work), selected.left_out
    if criteria.against:
        others = hashes_of(locate(criteria.against, Storage(skip_missing=True)), work, whole=True)
        if not len(others.positions):
            raise DataError("--against compares images, and its shards hold none that can be read")
        leaks, _ = hashes.copies_of(others)
        kept = np.setdiff1d(chosen, leaks)
        left_out["near a sample of --against"], chosen = len(chosen) - len(kept), kept
    if criteria.drop_near_duplicates:
        by_size = database.execute(f"SELECT position FROM stored ORDER BY {BEST_FIRST}")
        order = by_size.fetchnumpy()["position"]
        repeats, _, selected.further_captions = hashes.repeats(order[np.isin(order, chosen)])
        left_out["near duplicates"], chosen = len(repeats), np.setdiff1d(chosen, repeats)
    return chosen


def _picked(rows: Iterator[Any], table: SampleTable, chosen: NDArray[np.int64]) -> Iterator[Picked]:
    counts = np.diff(np.searchsorted(chosen, table.starts)).tolist()
    for shard, file, start, count in zip(table.shards, table.files, table.starts, counts, strict=False):
        picks = [(position - start, key, columns) for position, key, columns in islice(rows, count)]
        yield Picked(shard, file.stamp or Stamp(None, None, None), file.end, picks)


def _settings(criteria: Criteria) -> dict[str, Any]:
    """How a selection was made, for whoever finds it later."""
    files = {name: [path.name for path in getattr(criteria, name)] for name in ("joins", "keys", "exclude")}
    others: dict[str, Any] = {"where": criteria.where, "drop_near_duplicates": criteria.drop_near_duplicates}
    others["predictions"] = criteria.predictions and criteria.predictions.name
    settings = files | others | {"against": list(map(urls.redact, criteria.against))}
    return {name: value for name, value in settings.items() if value}
