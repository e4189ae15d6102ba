"""The result of a query as JSON or CSV, and a file to write results to."""

import csv
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from wdspipe.curate.sql import Database
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import open_atomically
from wdspipe.storage.upload import Destination

_FORMULA = re.compile(r"'*(\s*[=+@-]|[\t\r])")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_FETCHED_TOGETHER = 1024


@dataclass(frozen=True)
class OutputFile:
    """One file, on this machine or in a store. It appears only when whole."""

    url: str

    def __str__(self) -> str:
        return urls.redact(self.url)

    @property
    def name(self) -> str:
        return urls.base_name(self.url)

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def _folder(self) -> Destination:
        return Destination(urls.parent(self.url), Storage())

    def exists(self) -> bool:
        return os.path.lexists(self.url) if urls.is_local(self.url) else self._folder.size(self.name) is not None

    def remove(self) -> None:
        self._folder.move_in({self.name: None})

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        if urls.is_local(self.url):
            Path(self.url).parent.mkdir(parents=True, exist_ok=True)
            with open_atomically(Path(self.url)) as file:
                yield file
            return
        with tempfile.TemporaryDirectory(prefix="wdspipe-") as scratch:
            with (path := Path(scratch, "output")).open("w+b") as file:
                yield file
            self._folder.move_in({self.name: path})


def columns_in(result: Database) -> tuple[list[str], list[str]]:
    """The names and types of the last query's columns."""
    return [column[0] for column in result.description], [str(column[1]) for column in result.description]


def rows_of(result: Database) -> Iterator[list[Any]]:
    """The last query's rows, as values that JSON holds."""
    _, types = columns_in(result)
    while rows := result.fetchmany(_FETCHED_TOGETHER):
        for row in rows:
            parsed = (
                json.loads(cell) if kind == "JSON" and cell else cell for cell, kind in zip(row, types, strict=True)
            )
            yield [_jsonable(cell) for cell in parsed]


def _distinct_names(names: Sequence[str]) -> list[str]:
    """Names for an object, which cannot have one twice: a second `key` is `key_1`, unless that is taken."""
    distinct: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(1))
        distinct.append(next(it for it in numbered if it not in (*names, *distinct)) if name in distinct else name)
    return distinct


def write_json(names: Sequence[str], rows: Iterable[Sequence[Any]], file: TextIO, *, lines: bool = False) -> int:
    """An array of objects with one on each line, or else JSON lines. Gives how many."""
    written, names = 0, _distinct_names(names)
    for written, row in enumerate(rows, 1):
        text = json.dumps(dict(zip(names, row, strict=True)))
        file.write(text + "\n" if lines else ("[\n" if written == 1 else ",\n") + text)
    file.write("" if lines else "\n]\n" if written else "[]\n")
    return written


def write_csv(names: Sequence[str], rows: Iterable[Sequence[Any]], file: TextIO, separator: str = ",") -> int:
    """Write rows, with lists and objects as JSON. Gives their number."""
    writer, written = csv.writer(file, delimiter=separator), 0
    writer.writerow(map(guarded, names))
    for row in rows:
        writer.writerow(guarded(cell) if isinstance(cell, str) else as_text(cell) for cell in row)
        written += 1
    return written


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def guarded(text: str) -> str:
    """A cell that no spreadsheet takes for a formula: one that begins as a formula does gets an apostrophe."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _jsonable(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, dict):
        return {str(name): _jsonable(item) for name, item in value.items()}
    return str(value)
