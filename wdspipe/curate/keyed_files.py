"""A user's file of keys, with or without other columns, as a table: parquet, JSON, CSV, or a key on each line."""

import re
import tempfile
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from wdspipe.curate.fields import Fields, stored_name
from wdspipe.curate.results import unguarded
from wdspipe.curate.sql import Database, columns_of, duckdb, file_literal, quoted
from wdspipe.curate.table import read_lines
from wdspipe.errors import DataError, NotFoundError
from wdspipe.sources.base import Rejected
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.parsing.tables import (
    MainColumn,
    NumberColumns,
    Shape,
    TextTable,
    delimited_rows,
    number_in,
    read_table,
)
from wdspipe.sources.parsing.text_files import ENCODING_HINT, read_head

_KEY_NAMES = ("key", "__key__")
_LIST_OF_KEYS = Shape("\t", ("key",), has_header=False)
_SURROGATE = re.compile("[\ud800-\udfff]")
_TRUTHS = {"true": True, "false": False}


def load_keyed(database: Database, path: Path, table: str, encoding: str | None, *, keys_only: bool) -> dict[str, str]:
    """Make a table with `key`, `shard`, `content_id`, and unless `keys_only` the file's other columns.

    Gives the names of those, each with the name that it has in the table.
    """
    if not path.exists():
        raise NotFoundError(f"{path} does not exist")
    with tempfile.TemporaryDirectory(prefix="wdspipe-") as scratch:
        if not path.is_file():  # A pipe can be read only once.
            (copy := Path(scratch, path.name)).write_bytes(path.read_bytes())
            path = copy
        try:
            if is_parquet(path):
                database.execute(f"CREATE VIEW given AS FROM read_parquet({file_literal(path)}, hive_partitioning = 0)")
                values = {name: quoted(name) for name in columns_of(database, "given")}
            else:
                values = _parsed(database, path, Path(scratch, "rows.jsonl"), encoding, keys_only)
            return _make_table(database, path, table, values, keys_only)
        except duckdb().Error as error:
            raise DataError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None
        finally:
            database.execute("DROP VIEW IF EXISTS given")


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _make_table(database: Database, path: Path, table: str, values: dict[str, str], keys_only: bool) -> dict[str, str]:
    """Make the table. `values` has the SQL for each column of the view `given`."""
    roles = {role_of(name): name for name in reversed(values)}
    if "key" not in roles:
        raise DataError(f"{path} needs a column called key, and has {', '.join(values) or 'no rows'}")
    if roles.keys() == {"key", "shard"} and path.match("marks*.csv"):
        raise DataError(
            f"{path} is as an earlier `browse` saved it, with nothing to tell which set was marked, and sets share "
            "their keys: if it was this one, give the file a name that does not begin with marks"
        )
    key, shard = values.pop(roles["key"]), values.pop(roles.get("shard", "\0"), "NULL")
    content = values.pop(roles.get("content_id", "\0"), "NULL")
    if "caption" in roles:
        values["caption"] = values.pop(roles["caption"])
    others = {} if keys_only else {name: stored_name(name) for name in values}
    columns = "".join(f", {values[name]} AS {column}" for name, column in others.items())
    address = f"{key}::VARCHAR AS key, nullif({shard}::VARCHAR, '') AS shard"
    address += f", nullif({content}::VARCHAR, '') AS content_id"
    database.execute(f"CREATE TABLE {table} AS SELECT DISTINCT {address}{columns} FROM given")
    return others


@lru_cache(maxsize=1024)
def role_of(name: str) -> str:
    """What a column is taken for, however it is spelled."""
    name = name.strip().lower()
    return "key" if name in _KEY_NAMES else "caption" if name == "txt" else name


def _parsed(database: Database, path: Path, lines: Path, encoding: str | None, keys_only: bool) -> dict[str, str]:
    """Make the view `given` of a text file, by the readers that `convert` uses."""
    fields, table = Fields(), table_in(path, encoding, keys_only)
    rows = _typed_rows(table) if table.shape and not keys_only else whole_rows(table)
    with lines.open("wb") as file:
        for where, row in rows:
            if any(isinstance(cell, str) and _SURROGATE.search(cell) for cell in row.values()):
                raise DataError(f"{where}: the text is not UTF-8; {ENCODING_HINT}")
            file.write(fields.line({}, row))
    types = fields.types(path, numerals=False) or {"key": "VARCHAR"}
    stored = {stored_name(name): kind for name, kind in types.items()}
    database.execute(f"CREATE VIEW given AS FROM {read_lines([lines], stored, fields.longest_line)}")
    return {name: stored_name(name) for name in types}


def table_in(path: Path, encoding: str | None, may_be_list: bool = False) -> TextTable:
    """Without a header that has `key`, each line of a list is a key."""
    table = read_table(path, MainColumn(_KEY_NAMES), encoding)
    if table is None and may_be_list:
        return TextTable(partial(delimited_rows, path, _LIST_OF_KEYS, encoding), _LIST_OF_KEYS)
    if table is None:
        start = read_head(path, encoding, 80).partition("\n")[0].strip()
        raise DataError(f"{path} needs a header with a column called key, and begins {start!r}")
    names = table.shape.names if table.shape else ()
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise DataError(f"{path} has two columns called {twice[0]}: rename one")
    return table


def whole_rows(table: TextTable) -> Iterator[tuple[str, TableRow]]:
    """A faulty row refuses the file, since a takedown list must not lose one. Unnamed columns are left out."""
    shape = table.shape
    for row in table.rows():
        if isinstance(row, Rejected):
            remedy = ", or add a header that names key" if shape is _LIST_OF_KEYS else ""
            raise DataError(f"{row.where} has {row.detail}{remedy}" if shape else str(row))
        where, cells = row
        if shape:
            cells = {name: unguarded(cell.strip()) for name, cell in cells.items() if name in shape.names}
        yield where, cells


def _typed_rows(table: TextTable) -> Iterator[tuple[str, TableRow]]:
    """A CSV file's rows. A column holds numbers, or truth values, if it holds nothing else, so `007` stays text."""
    numbers, others = NumberColumns(), set()
    for _, row in whole_rows(table):
        numbers.see(row)
        others |= {name for name, cell in row.items() if cell and cell.lower() not in _TRUTHS}
    numeric = set(numbers.found())

    def value(name: str, cell: str) -> Any:
        if role_of(name) in ("key", "shard", "caption"):
            return cell
        return number_in(cell) if name in numeric else cell if name in others else _TRUTHS[cell.lower()]

    for where, row in whole_rows(table):
        yield where, {name: value(name, cell) if cell else None for name, cell in row.items()}
