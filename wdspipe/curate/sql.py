"""DuckDB, set up to fetch nothing, and its errors as one line."""

import difflib
import errno
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias

from wdspipe.errors import StorageError, UsageError, require
from wdspipe.storage.atomic import open_atomically

Database: TypeAlias = Any
"""A DuckDB connection."""

INTEGERS = ("BIGINT", "INTEGER", "SMALLINT", "TINYINT")
NUMBERS = (*INTEGERS, "DOUBLE", "FLOAT")
ONE_CONDITION = "give one condition, as in: width > 200 AND caption LIKE '%dog%'"
GROUP_ROWS = 122_880
"""DuckDB's usual size of a parquet row group."""


def duckdb() -> Any:
    return require("duckdb", extra="curate", purpose="the table of samples")


@contextmanager
def connect(*, spills: bool = True, **settings: Any) -> Iterator[Database]:
    """A database in memory, which spills to a temporary folder and not into the working one."""
    with tempfile.TemporaryDirectory(prefix="wdspipe-") if spills else nullcontext("") as spill:
        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        config = offline | {"python_enable_replacements": False, "temp_directory": spill} | settings
        with duckdb().connect(config=config) as database, _room_explained(spill or "the result"):
            database.execute("SET enable_progress_bar = false")
            yield database


def quoted(name: str) -> str:
    """A column's name in SQL."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Text in SQL."""
    spelled = text.encode(errors="backslashreplace").decode().replace("'", "''").replace("\0", "' || chr(0) || '")
    return f"'{spelled}'"


def file_literal(path: Path) -> str:
    """One file in SQL, where DuckDB would take its name for a pattern."""
    return literal(re.sub(r"[*?\[]", r"[\g<0>]", str(path.absolute())))


def columns_of(database: Database, table: str = "samples") -> dict[str, str]:
    """Names and types."""
    return {name: kind for name, kind, *_ in database.execute(f"DESCRIBE {table}").fetchall()}


def write_parquet(database: Database, query: str, path: Path, group_rows: int = GROUP_ROWS) -> int:
    """Write a query's result to a file, which gets its name once it is whole. Gives the number of rows."""
    with open_atomically(path.absolute()) as file:
        target = f"{literal(file.name)} (FORMAT parquet, ROW_GROUP_SIZE {group_rows}, USE_TMP_FILE false)"
        with _room_explained(path):
            (count,) = database.execute(f"COPY ({query}) TO {target}").fetchone()
    return int(count)


@contextmanager
def _room_explained(what: object) -> Iterator[None]:
    """A full disk, as one line."""
    try:
        yield
    except duckdb().IOException as error:
        causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if (cause := next((cause for cause in causes if cause in str(error)), None)) is None:
            raise
        raise StorageError(f"no room to write {what} ({cause}): make some, and run the command again") from None


def checked_condition(database: Database, condition: str) -> str:
    """A user's condition in brackets, once it is known to be one expression over `samples`."""
    with explained(database):
        if len(database.extract_statements(f"SELECT 1 FROM samples WHERE ({condition}\n)")) != 1:
            raise UsageError(ONE_CONDITION)
        database.execute(f"DESCRIBE SELECT 1 FROM samples WHERE ({condition}\n)")
    return f"({condition}\n)"


@contextmanager
def explained(database: Database) -> Iterator[None]:
    """Turn an error in a user's SQL into one line with the columns that exist."""
    try:
        yield
    except duckdb().Error as error:
        cause = re.sub(r"^[\w ]+ Error: ", "", str(error)).partition("\n")[0].rstrip(".!")[:300]
        columns = list(columns_of(database))
        raise UsageError(f"{_in_plain_words(cause, columns)}. The table samples has {', '.join(columns)}") from None


def _in_plain_words(cause: str, columns: list[str]) -> str:
    """The commonest slips, each with its remedy."""
    if unknown := re.match(r'Referenced column "(.*)" (was )?not found', cause):
        close = difflib.get_close_matches(unknown[1], columns, 1, 0.75)
        remedy = f"perhaps {close[0]} is meant" if close else f"text needs single quotes, as in {literal(unknown[1])}"
        return f"there is no column {unknown[1]}: {remedy}"
    if cause.startswith(("unterminated quoted", "unterminated string")):
        return "a quote is not closed; within text, write it twice, as in 'it''s'"
    if stop := re.match(r'syntax error at (?:end of input|or near "(.*)")', cause):
        return "the SQL is unfinished" if stop[1] in (None, ")") else f"the SQL cannot be understood at {stop[1]}"
    if re.match(r"Could not convert string|Cannot compare values of type", cause):
        return f"a column is compared with a value of another kind ({cause.partition(' - ')[0]})"
    return cause
