"""Matching the rows of a user's file to samples by key, and adding its columns to `samples`."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from wdspipe.curate.fields import column_names
from wdspipe.curate.keyed_files import load_keyed
from wdspipe.curate.sql import INTEGERS, NUMBERS, Database, columns_of, literal, quoted
from wdspipe.curate.table import COLUMNS, SampleTable, build_table, open_table
from wdspipe.curate.tags import TagColumns
from wdspipe.errors import DataError
from wdspipe.processes import Work
from wdspipe.samples.members import KIND
from wdspipe.shards.shard import Shard

logger = logging.getLogger("wdspipe")

_REPLACED = ("caption", "cls")
_BARE_KEY = r"ltrim(regexp_replace(lower(trim(key)), '\.(0+|jpe?g|png|webp|txt|json)$', ''), '0')"
_WORDS = r"""list_concat(regexp_split_to_array(key, '[,;|"\s]+'), [regexp_extract(key, '[^/\\]*$')])"""


# What refuses a file: a query for one example, and the message that its cells fill. `{given}` is the table of the
# file's rows, and `{found}` has those that found a sample.

# Most sets number their samples alike, so only the content tells that a file was made for another.
_OF_OTHER_DATA = (
    """WITH known AS (FROM {given} WHERE content_id IS NOT NULL),
    strangers AS (FROM known ANTI JOIN stored USING (key, content_id))
    SELECT key FROM stored ANTI JOIN known USING (key, content_id) SEMI JOIN strangers USING (key)""",
    "{path} was made for other data: its sample {0!r} is not the one that has this key here. If these are the same "
    "samples in another form, remove its column content_id",
)
_AMBIGUOUS = (
    """SELECT min(key), concat_ws(' and ', min(shard), nullif(max(shard), min(shard)))
    FROM {found} GROUP BY line HAVING count(*) > 1""",
    "the key {0!r} of {path} is ambiguous, since several samples in {1} have it: tell them apart by a column called "
    "shard, as `wdspipe query` has it, or give each sample a key of its own with `wdspipe convert`",
)
# A key that lost its zeros in a spreadsheet, or is a file's name, must not pass for one of another set.
_MISSPELT = (
    """WITH missed AS (SELECT key, {bare_key} AS bare FROM {given} ANTI JOIN stored USING (key)),
    unnamed AS (SELECT key, {bare_key} AS bare FROM stored ANTI JOIN {found} USING (position))
    SELECT missed.key, unnamed.key FROM missed JOIN unnamed USING (bare)""",
    "{path} has the key {0!r}, which no sample has, and one has {1!r}: write keys as the samples have them (a "
    "spreadsheet must keep the column as text), or remove the row",
)
# A row of a takedown may have a sample's key with the shard that it once lay in, or within a line or a path.
_MEANT_TO_GO = (
    """WITH missed AS (SELECT key AS written, shard, unnest(list_append({words}, key)) AS word
        FROM {given} WHERE rowid NOT IN (SELECT line FROM {found})),
    named AS (SELECT written, shard, unnest([word, regexp_replace(word, '[.][a-zA-Z]+$', '')]) AS key FROM missed),
    staying AS (SELECT key, shard FROM stored ANTI JOIN {found} USING (position))
    SELECT written, coalesce(' in ' || named.shard, ''), key, staying.shard FROM named JOIN staying USING (key)""",
    "{path} has {0!r:.200}{1}, which is no sample, and the sample {2!r} in {3} would stay: write one key on each line "
    "or in a column called key, without any shard that it has left, or remove the row if it is of another set",
)
_REPEATED = (
    "SELECT min(key) FROM {found} GROUP BY position HAVING count(*) > 1",
    "{path} has different rows for the key {0!r}: keep one of them",
)


@dataclass(frozen=True)
class Match:
    """A file's rows, and how many found a sample. `unmatched` is one key that did not.

    Attributes:
        table: has the `position` of each sample that was found, and the file's other columns.
        columns: the names of those in the file, each with its name in that table.
    """

    path: Path
    table: str
    columns: dict[str, str]
    rows: int
    matched: int
    unmatched: str | None


@dataclass(frozen=True)
class JoinedFiles:
    """The files whose columns `samples` is to have. `encoding` is that of all text files."""

    joins: Sequence[Path] = ()
    encoding: str | None = None
    predictions: Path | None = None

    def options(self) -> list[str]:
        """Those that give `select` the same columns."""
        options = ["--predictions", str(self.predictions)] if self.predictions else []
        options += [word for path in self.joins for word in ("--join", str(path))]
        return options + (["--encoding", self.encoding] if options and self.encoding else [])


@contextmanager
def joined_table(
    shards: Sequence[Shard], work: Work, files: JoinedFiles, *, with_tags: bool = True
) -> Iterator["Joiner"]:
    """The set's table as users' SQL sees it, in the joiner's `database`."""
    table = build_table(shards, work)
    with open_table(table.path) as database:
        joiner = Joiner(database, table, files)
        if with_tags:
            TagColumns(database)
        yield joiner


class Joiner:
    """Matches files to the samples of one database. `predicted` and `joined` are the matches of the given files."""

    def __init__(self, database: Database, table: SampleTable, files: JoinedFiles) -> None:
        self.database, self.table, self.files = database, table, files
        self._fields, self._view, self._matched = list(table.fields), "stored", 0
        self.predicted = [self._join_predictions(files.predictions)] if files.predictions else []
        self.joined = list(map(self._join, files.joins))
        self.matches = self.predicted + self.joined

    def _join(self, path: Path) -> Match:
        """Add a file's columns to `samples`. Its values replace those of the same name, and its nulls do not."""
        match = self.match(path, keys_only=False)
        self._refuse(_REPEATED, path, found=match.table)
        return self._add(match, keeps_old=True)

    def _join_predictions(self, path: Path) -> Match:
        """Add columns that are only to sort and filter by. They replace no caption or class, and nulls stay null."""
        match = self.match(path, keys_only=False)
        types = columns_of(self.database, match.table)
        merged = "".join(f", {self._merged(match.table, it, types[it])} AS {it}" for it in match.columns.values())
        self.database.execute(
            f"CREATE OR REPLACE TABLE {match.table} AS SELECT position{merged} FROM {match.table} GROUP BY position"
        )
        columns = {f"predicted_{name}" if name.lower() in _REPLACED else name: it for name, it in match.columns.items()}
        return self._add(replace(match, columns=columns), keeps_old=False)

    def _merged(self, table: str, column: str, kind: str) -> str:
        """The SQL for one value from a sample's rows, such as one for each phrase."""
        differing = f"SELECT 1 FROM {table} GROUP BY position HAVING count(DISTINCT {column}) > 1 LIMIT 1"
        if not self.database.execute(differing).fetchone():
            return f"any_value({column})"
        if kind in NUMBERS or kind.startswith("DECIMAL"):
            return f"avg({column} ORDER BY {column})"  # In order, so that it is rounded alike every time.
        text = f"{column}::VARCHAR"
        return f"bool_and({column})" if kind == "BOOLEAN" else f"string_agg(DISTINCT {text}, chr(10) ORDER BY {text})"

    def _add(self, match: Match, *, keeps_old: bool) -> Match:
        path = match.path
        if not match.columns:
            raise DataError(f"{path} has keys and no column to join; `wdspipe select --keys` takes such a list")
        spelled = {name.lower(): name for name in (*reversed(self._fields), *_REPLACED)}  # SQL ignores case.
        renamed = {
            name if name in self._fields else spelled.get(name.lower(), name): it for name, it in match.columns.items()
        }
        match = replace(match, columns=renamed) if len(renamed) == len(match.columns) else match
        given, known = columns_of(self.database, match.table), columns_of(self.database, self._view)
        for name, allowed in (("caption", ("VARCHAR",)), ("cls", INTEGERS)):
            if name in match.columns and (kind := given[match.columns[name]]) not in allowed:
                raise DataError(f"the {name} of {path} is {kind}, and not {allowed[0]}: rename it")
        self._fields += [name for name in match.columns if name not in (*self._fields, *_REPLACED)]
        names = column_names(self._fields, COLUMNS) | {name: name for name in _REPLACED}
        values = {column: f"old.{quoted(column)}" for column in known}
        for name, stored in match.columns.items():
            column = names[name]
            has_old = keeps_old and column in known
            types = {given[stored], known[column] if has_old else given[stored]}
            self._check_column(match, name, column)
            cast = "" if len(types) == 1 or types <= set(NUMBERS) else "::VARCHAR"
            values[column] = f"coalesce(new.{stored}{cast}, {values[column] if has_old else 'NULL'}{cast})"
        if "caption" in match.columns:  # As `with_columns` has it.
            if KIND in known:
                logger.warning("%s: a joined caption leaves the text of conversations and documents as it is", path)
                values["caption"] = f"if(old.{KIND} IS NULL, {values['caption']}, old.caption)"
            stays = f"{values['caption']} IS NOT DISTINCT FROM old.caption"
            values |= {"boxes": f"if({stays}, old.boxes, 0)", "phrases": f"if({stays}, old.phrases, [])"}
        columns = ", ".join(f"{value} AS {quoted(column)}" for column, value in values.items())
        source, self._view = f"{self._view} old LEFT JOIN {match.table} new USING (position)", f"with_{match.table}"
        self.database.execute(f"CREATE VIEW {self._view} AS SELECT {columns} FROM {source}")
        self.database.execute(f"CREATE OR REPLACE VIEW samples AS FROM {self._view} ORDER BY position")
        return match

    def columns_by_position(self, matches: Sequence[Match], wanted: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
        """The position, key and the files' columns of the samples whose positions a query gives, in their order."""
        names = [name for match in matches for name in match.columns]
        values = "".join(f", to_json({it.table}.{column})" for it in matches for column in it.columns.values())
        tables = "".join(f" LEFT JOIN {match.table} USING (position)" for match in matches)
        rows = self.database.execute(
            f"SELECT position, stored.key{values} FROM stored{tables} WHERE position IN ({wanted}) ORDER BY position"
        )
        while some := rows.fetchmany(1024):
            for position, key, *cells in some:
                yield position, key, {name: json.loads(it) for name, it in zip(names, cells, strict=True) if it}

    def match(self, path: Path, *, keys_only: bool = True, is_takedown: bool = False) -> Match:
        """Find each row's sample. Raises `DataError` if a row fits several, or no row fits any.

        A takedown is also refused for a row that fits none, and may yet mean one.
        """
        self._matched += 1
        execute, given, found = self.database.execute, f"file_{self._matched}", f"match_{self._matched}"
        columns = load_keyed(self.database, path, given, self.files.encoding, keys_only=keys_only)
        refuse = partial(self._refuse, path=path, given=given, found=found, bare_key=_BARE_KEY, words=_WORDS)
        refuse(_OF_OTHER_DATA)
        execute(
            f"""CREATE TABLE {found} AS SELECT s.position, f.rowid AS line, f.* REPLACE (s.shard AS shard)
            FROM stored s JOIN {given} f ON s.key = f.key AND s.content_id = coalesce(f.content_id, s.content_id)
            AND ends_with('/' || {literal(self.table.folder)} || s.shard, '/' || coalesce(f.shard, s.shard))"""
        )
        refuse(_AMBIGUOUS)
        rows, missed, example = execute(
            f"""SELECT count(*), count(*) FILTER (line IS NULL), min(f.key) FILTER (line IS NULL)
            FROM {given} f LEFT JOIN {found} ON line = f.rowid"""
        ).fetchone()
        if missed:
            refuse(_MISSPELT)
        if missed and is_takedown:
            refuse(_MEANT_TO_GO)
        if rows == missed:
            raise DataError(self._no_match(path, given))
        self._check_numbers(path, given, columns)
        execute(f"DROP TABLE {given}")
        return Match(path, found, columns, rows, rows - missed, example)

    def _refuse(self, rule: tuple[str, str], path: Path, **names: str) -> None:
        query, message = rule
        if example := self.database.execute(f"{query.format(**names)} ORDER BY ALL LIMIT 1").fetchone():
            raise DataError(message.format(*example, path=path))

    def _check_column(self, match: Match, name: str, column: str) -> None:
        """Warn of what would otherwise make a filter, or a task, use something that was not meant."""
        if column != name:
            logger.warning("%s: the column %s is called %s here, since its name is taken", match.path, name, column)
        if not self.database.execute(f"SELECT count({match.columns[name]}) FROM {match.table}").fetchone()[0]:
            logger.warning("%s: the column %s is empty for every sample", match.path, name)

    def _check_numbers(self, path: Path, given: str, columns: dict[str, str]) -> None:
        """Warn of a column that is text for a few odd cells, even in rows that match no sample."""
        types = columns_of(self.database, given)
        for name, cell in columns.items():
            if types[cell] == "VARCHAR" and name != "caption":
                is_number = f"coalesce(isfinite(try_cast({cell} AS DOUBLE)), false)"
                is_numeral = f"{is_number} OR regexp_full_match({cell}, '[^\\pL]*\\pN[.,\\pZ]\\pN[^\\pL]*')"
                filled, numerals, odd = self.database.execute(
                    f"SELECT count({cell}), count(*) FILTER ({is_numeral}), min({cell}) FILTER (NOT {is_number}) "
                    f"FROM {given}"
                ).fetchone()
                if odd is not None and 2 * numerals >= filled:
                    logger.warning(
                        "%s: the column %s is text, since %r is no plain number like 1234.5", path, name, odd
                    )

    def _no_match(self, path: Path, given: str) -> str:
        theirs = self.database.execute(f"SELECT key, shard FROM {given} ORDER BY key LIMIT 1").fetchone()
        ours = self.database.execute("SELECT key, shard FROM stored LIMIT 1").fetchone() or ("", "")
        if theirs is None:
            return f"{path} has no rows"
        first, second = (f"{key!r} in {shard!r}" if theirs[1] else repr(key) for key, shard in (theirs, ours))
        return f"no key of {path} is a sample's: it has {first}, and the samples have keys such as {second}"
