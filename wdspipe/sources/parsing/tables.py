"""The one reader of a table in a text file, be it JSON, or CSV and its kin."""

import csv
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from wdspipe.shards.tables.roles import folded, match
from wdspipe.sources.base import Rejected
from wdspipe.sources.parsing.json_files import TableRow, TableRows, is_json, json_fields, json_rows
from wdspipe.sources.parsing.text_files import open_text, read_head, suffix_of

_FIRST_NAME = re.compile(r'\s*\{\s*"([^"]*)"')
_COLUMNS = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*(\[\s*["\d]|\{\s*"\d+"\s*:)')

_Row: TypeAlias = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""

_SEPARATORS = "\t,;|"
_HEAD_ROWS = 50
_HEAD_LINES = 2000
_LONGEST_CELL = 1 << 26

_EXPONENT = r"(?:e[-+][0-9]{1,3})?"
_CELL = re.compile(
    rf"\s*(?:(?P<whole>-?(?:0|[1-9][0-9]{{0,17}}){_EXPONENT})|(?P<point>-?[0-9]*\.[0-9]+{_EXPONENT})"
    rf"|(?P<thousands>-?[1-9][0-9]{{0,2}},[0-9]{{3}})|(?P<comma>-?[0-9]*,[0-9]+{_EXPONENT})|na|#?n/a|nan|null|)\s*",
    re.IGNORECASE,
)
"""A number by its form, or with no group's name a missing one."""
_ENOUGH_TEXT = 1000


class MainColumn(NamedTuple):
    """The column that a table must have, such as its images or its keys. The header and separator are found by it.

    Attributes:
        names: what a header may call it.
        name_for: the column's name, if a cell looks like one of its values; else "". This serves without a header.
    """

    names: Sequence[str]
    name_for: Callable[[str], str] = lambda cell: ""


@dataclass(frozen=True)
class Shape:
    """How a file is laid out. In one without a header, `names` are ours.

    Attributes:
        first_line: the number of the header's line, or else of the first row's.
        titles: how many rows with text stand above that line.
        is_padded: that line has spaces round its cells, so those round any cell are only for the eye.
    """

    separator: str
    names: tuple[str, ...]
    first_line: int = 1
    titles: int = 0
    has_header: bool = True
    is_padded: bool = False


class TextTable(NamedTuple):
    """`rows` reads the file anew on each call. A file with a `shape` is delimited, and so all its cells are text."""

    rows: Callable[[], TableRows]
    shape: Shape | None = None


def read_table(path: Path, main: MainColumn, encoding: str | None) -> TextTable | None:
    """The table in a file. None for text that is not JSON, and in which the main column is not found."""
    if not is_json(path, encoding):
        shape = _find_shape(path, main, encoding)
        return TextTable(partial(delimited_rows, path, shape, encoding), shape) if shape else None
    head = read_head(path, encoding, 4096)
    if (first := _FIRST_NAME.match(head)) and (column := main.name_for(first[1])):
        return TextTable(partial(_rows_by_name, path, column, encoding))
    if suffix_of(path) == ".json" and _COLUMNS.match(head) and (rows := _rows_of_columns(path, encoding)):
        return TextTable(lambda: ((f"{path.name}, row {number}", dict(row)) for number, row in enumerate(rows, 1)))
    return TextTable(partial(json_rows, path, encoding))


def _rows_by_name(path: Path, column: str, encoding: str | None) -> TableRows:
    """An object whose names are the main column's values, as in `{"cat.jpg": "a grey cat"}`."""
    for number, (name, value) in enumerate(json_fields(path, encoding), 1):
        row = value if isinstance(value, dict) else {"caption": value}
        yield f"{path.name}, item {number}", row | {column: name}


def _rows_of_columns(path: Path, encoding: str | None) -> list[TableRow]:
    """An object of equally long columns, as pandas writes by default: lists, or objects keyed by row numbers."""
    columns: dict[str, dict[Any, Any]] = {}
    for name, value in json_fields(path, encoding):
        cells = dict(enumerate(value)) if isinstance(value, list) else value
        first = next(iter(columns.values()), cells)
        if name in columns or not isinstance(cells, dict) or cells.keys() != first.keys():
            return []
        columns[name] = cells
    return [{name: cells[number] for name, cells in columns.items()} for number in next(iter(columns.values()))]


def _find_shape(path: Path, main: MainColumn, encoding: str | None) -> Shape | None:
    """The shape of a table with this column, or None for other text.

    It may be saved as people do: with any separator, title rows, blank rows, stray quotes, or no header.
    """
    with open_text(path, encoding, newline="") as file:
        lines = list(islice(iter(lambda: file.readline(1 << 20), ""), _HEAD_LINES))
    heads = [_Head(lines, separator, main) for separator in _SEPARATORS]
    found = [ranked for head in heads if (ranked := head.by_name() or head.by_values())]
    if not found:
        return None
    _, shape = max(found, key=lambda ranked: ranked[0])
    _, cells = next(split_rows(lines[shape.first_line - 1 :], shape.separator, is_padded=False))
    if shape.has_header:
        return replace(shape, is_padded=any(cell != cell.strip() for cell in cells))
    return replace(shape, is_padded=any(cell.startswith(" ") for cell in cells[1:]))


class _Head:
    """A file's first rows under one separator. Each shape comes after a rank, to compare the separators by."""

    def __init__(self, lines: list[str], separator: str, main: MainColumn) -> None:
        self._separator, self._main = separator, main
        numbered = list(islice(split_rows(lines, separator), _HEAD_ROWS))
        self._lines, self._rows = [line for line, _ in numbered], [cells for _, cells in numbered]
        self._values = [min(filter(main.name_for, cells), key=len, default="") for cells in self._rows]
        self._first = next((at for at, value in enumerate(self._values) if value), None)
        self._is_list = 2 * sum(map(bool, self._values)) >= len(self._rows)  # Prose may mention an image too.

    def by_name(self) -> tuple[tuple[int, ...], Shape] | None:
        """The header names the main column. A title may do so too, so the widest such row above the values wins."""
        rows, names = self._rows, self._main.names
        named = [at for at, cells in enumerate(rows[: self._first]) if match(cells, names)]
        wide = [at for at in named if _filled(rows[at]) > 1]
        # Where no value shows at which row the data begins, a later row with the name may be data.
        headers = (wide[:1] if self._first is None else wide) or [at for at in named if at == 0 or self._is_list]
        if not headers:
            return None
        width, at = max((_filled(rows[at]), at) for at in headers)
        # Another separator may find the name inside a cell. The right one has the column's values below it.
        column = rows[at].index(match(rows[at], names)[0])
        below = sum(any(map(self._main.name_for, cells[column : column + 1])) for cells in rows[at + 1 :])
        return (1, width > 1, below, width, -self._lines[at]), self._headed(at)

    def by_values(self) -> tuple[tuple[int, ...], Shape] | None:
        """The right separator leaves the first value alone in its cell. A header is as wide as that value's row."""
        first, rows, name_for = self._first, self._rows, self._main.name_for
        if first is None or not self._is_list:
            return None
        rank, cells = (0, -first, -len(self._values[first])), rows[first]
        # A row that lacks its separator is a faulty row, and no title.
        start = next((at for at in range(first) if any(map(name_for, " ".join(rows[at]).split()))), first)
        for at in reversed(range(start)):
            if 1 < _filled(cells) <= _filled(rows[at]) <= len(cells):
                return rank, self._headed(at)
        other = "caption" if _filled(cells) == 2 else ""  # Of several other columns, the user must choose by number.
        names = tuple(name_for(cell) or (other if cell else "") for cell in cells)
        return rank, Shape(self._separator, names, self._lines[start], start, has_header=False)

    def _headed(self, at: int) -> Shape:
        return Shape(self._separator, tuple(self._rows[at]), self._lines[at], at)


def delimited_rows(path: Path, shape: Shape, encoding: str | None) -> TableRows:
    names = _distinct(shape.names)
    header = [folded(name) for name in shape.names]
    longest_header = len(shape.names[0]) + 1 if shape.has_header else -1
    unnamed = [name for name in names if name[0] == "#"]
    file_name = path.name
    with open_text(path, encoding, newline="") as file:
        for number, cells in split_rows(file, shape.separator, is_padded=shape.is_padded):
            if number < shape.first_line:
                continue
            if len(cells[0]) <= longest_header and list(map(folded, cells)) == header:
                continue  # Files that were joined end to end repeat their header.
            where = f"{file_name}, line {number}"
            if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
                detail = f"{len(cells)} cells for {len(names)} columns: put quotes round text that holds the separator"
                yield Rejected(where, "too many cells", detail)
                continue
            row = dict(zip(names, cells, strict=False))
            for name in unnamed:
                if not row.get(name, "").strip():
                    row.pop(name, None)
            yield where, row


def split_rows(lines: Iterable[str], separator: str, *, is_padded: bool = True) -> Iterator[_Row]:
    """The rows that are not blank, as `csv` reads them. If `is_padded`, without the spaces round each cell.

    Where a line begins no valid row, its quotes are text, and so cannot swallow the rows after it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    mark = re.escape(separator)
    quoted_cell = re.compile(rf'(^|{mark}) *("[^"]*(?:""[^"]*)*(?:"|\Z)) *(?={mark}|[\r\n]|\Z)')
    unread = enumerate(lines, 1)
    put_back: deque[tuple[int, str]] = deque()

    def lines_from(line: str, taken: list[tuple[int, str]]) -> Iterator[str]:
        yield line
        while more := put_back.popleft() if put_back else next(unread, None):
            taken.append(more)
            yield more[1]

    def quoted_row(line: str) -> list[str] | None:
        taken: list[tuple[int, str]] = []
        if ' "' in line or '" ' in line:
            line = quoted_cell.sub(r"\1\2", line)  # `csv` allows no spaces round a quoted cell.
        try:
            return next(csv.reader(lines_from(line, taken), delimiter=separator, strict=True))
        except csv.Error:
            put_back.extendleft(reversed(taken))
            return None

    while first := put_back.popleft() if put_back else next(unread, None):
        number, line = first[0], first[1].rstrip("\x1a")
        cells = ('"' in line and quoted_row(line)) or line.rstrip("\r\n\x1a").split(separator)
        if cells[0].strip() or "".join(cells).strip():
            yield number, [cell.strip() for cell in cells] if is_padded else cells


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _distinct(names: tuple[str, ...]) -> list[str]:
    """A column with no name, or one that is taken, is called by its number."""
    return [name if name and name not in names[:number] else f"#{number + 1}" for number, name in enumerate(names)]


class NumberColumns:
    """Finds the columns of a CSV file that hold only numbers. `007` is none, and nor is `1,234`, which may be either.

    A decimal comma counts where some cell of the column can be read in no other way.
    """

    def __init__(self) -> None:
        self._forms: dict[str, Counter[str]] = defaultdict(Counter)
        self._first_text: dict[str, str] = {}

    def see(self, row: dict[str, str]) -> None:
        for name, cell in row.items():
            forms = self._forms[name]
            if forms.get("text", 0) > _ENOUGH_TEXT:
                continue
            if not (found := _CELL.fullmatch(cell)):
                forms["text"] += 1
                self._first_text.setdefault(name, cell.strip())
            elif found.lastgroup:
                forms[found.lastgroup] += 1

    def found(self) -> list[str]:
        return [
            name
            for name, forms in self._forms.items()
            if forms and not forms["text"] and not (forms["point"] if forms["comma"] else forms["thousands"])
        ]

    def spoiled(self) -> dict[str, str]:
        """The columns that hold mostly numbers, each with the first cell that keeps it text."""
        forms = self._forms
        return {name: cell for name, cell in self._first_text.items() if 2 * forms[name]["text"] < forms[name].total()}


def number_in(cell: str) -> int | float | None:
    """A cell of a column that `NumberColumns` found."""
    if not (cell := cell.strip())[-1:].isdecimal():
        return None
    return int(cell) if cell.removeprefix("-").isdecimal() else float(cell.replace(",", "."))
