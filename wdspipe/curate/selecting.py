"""Choosing samples by SQL, by lists of keys and by likeness, and storing the choice as a selection."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from wdspipe.curate.joining import JoinedFiles, Joiner, Match, joined_table
from wdspipe.curate.results import OutputFile
from wdspipe.curate.sql import checked_condition, explained
from wdspipe.curate.table import BEST_FIRST, SampleTable
from wdspipe.errors import DataError, UsageError
from wdspipe.inspect.near import Positions, hashes_of
from wdspipe.processes import Work
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.selection import SUFFIX, Picked, is_selection, sources_of, write_selection
from wdspipe.shards.stamps import Stamp
from wdspipe.storage import urls
from wdspipe.storage.access import Storage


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
    """What `select` did. `chosen` are positions. `left_out` counts samples by the first criterion that they failed.

    `lost_boxes` had them on an old caption. `further_captions` stayed, though another sample has their image.
    """

    samples: int
    chosen: Positions
    matches: list[Match]
    left_out: Counter[str] = field(default_factory=Counter)
    lost_boxes: int = 0
    further_captions: int = 0

    def narrow(self, reason: str, positions: Positions, *, keep: bool) -> None:
        """Keep only these positions, or else leave them out."""
        stays = np.isin(self.chosen, positions, invert=not keep)
        self.chosen, self.left_out = self.chosen[stays], self.left_out + Counter({reason: int((~stays).sum())})


def select_samples(shards: Sequence[str], out: str, criteria: Criteria, work: Work, *, overwrite: bool) -> Selected:
    storage, url = Storage(), urls.normalize(out)
    _check_target(url, storage, overwrite)
    sources = sources_of(shards, url, storage)
    with joined_table(locate(shards, storage), work, criteria) as joiner:
        database, table = joiner.database, joiner.table
        selected = Selected(table.starts[-1], np.arange(table.starts[-1]), [*joiner.matches])
        _filter(joiner, criteria, selected)
        if len(selected.chosen) and (criteria.against or criteria.drop_near_duplicates):
            _drop_near_copies(joiner, criteria, work, selected)
        if not len(selected.chosen):
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in selected.left_out.items())
            raise DataError(f"no sample is left, so nothing was written: {reasons or 'the shards hold none'}")
        database.register("chosen", {"position": selected.chosen})
        with_boxes = "SELECT count(*) FROM {} SEMI JOIN chosen USING (position) WHERE boxes > 0"
        before, after = (database.execute(with_boxes.format(view)).fetchone()[0] for view in ("stored", "samples"))
        selected.lost_boxes = before - after
        rows = joiner.columns_by_position(joiner.joined, "FROM chosen")
        with OutputFile(url).open() as file:
            write_selection(file, url, sources, _picked(rows, table, selected.chosen), _settings(criteria))
    return selected


def _check_target(url: str, storage: Storage, overwrite: bool) -> None:
    file, is_local = OutputFile(url), urls.is_local(url)
    if not is_local and not is_selection(url, storage):
        raise UsageError(f"a selection in a store is told by its suffix: call it {file}{SUFFIX}")
    if file.exists() and not is_selection(url, storage):
        raise UsageError(f"{file} exists and is not a selection: name a new file, such as good{SUFFIX}")
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists: give --overwrite to replace it")


def _positions(joiner: Joiner, clauses: str) -> Positions:
    with explained(joiner.database):
        return np.asarray(joiner.database.execute(f"SELECT position FROM {clauses}").fetchnumpy()["position"])


def _filter(joiner: Joiner, criteria: Criteria, selected: Selected) -> None:
    """By the lists and the condition."""
    selected.narrow("damaged", _positions(joiner, "stored"), keep=True)
    for reason, paths, keep in (("not in --keys", criteria.keys, True), ("in --exclude", criteria.exclude, False)):
        selected.matches += (matches := [joiner.match(path, is_takedown=not keep) for path in paths])
        if matches:
            selected.narrow(reason, np.concatenate([_positions(joiner, match.table) for match in matches]), keep=keep)
    if criteria.where is not None:
        condition = checked_condition(joiner.database, criteria.where)
        passing, null = (_positions(joiner, f"samples WHERE {condition}{test}") for test in ("", " IS NULL"))
        selected.narrow(
            "for which --where is null, as when a value is missing", null[~np.isin(null, passing)], keep=False
        )
        selected.narrow("not passing --where", passing, keep=True)


def _drop_near_copies(joiner: Joiner, criteria: Criteria, work: Work, selected: Selected) -> None:
    """They are sought among the samples that are still in, so that one of each group stays."""
    hashes = hashes_of(joiner.table.shards, work)
    if criteria.against:
        others = hashes_of(locate(criteria.against, Storage(skip_missing=True)), work, whole=True)
        if not len(others.positions):
            raise DataError("--against compares images, and its shards hold none that can be read")
        selected.narrow("near a sample of --against", hashes.copies_of(others)[0], keep=False)
    if criteria.drop_near_duplicates:
        order = _positions(joiner, f"stored ORDER BY {BEST_FIRST}")
        repeats, _, selected.further_captions = hashes.repeats(order[np.isin(order, selected.chosen)])
        selected.narrow("near duplicates", repeats, keep=False)


def _picked(rows: Iterator[Any], table: SampleTable, chosen: Positions) -> Iterator[Picked]:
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
