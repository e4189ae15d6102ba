"""JSON files of any size, read a row at a time: JSON lines, an array, or an object of arrays.

Every value goes to the standard library's decoder, which takes what real files hold: NaN, raw control characters,
integers of any size, and bytes that do not decode. `ijson` refuses a whole file for any of these, and turns half of
a surrogate pair into "?". `json.load` would hold all of a table in memory.
"""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TextIO, TypeAlias

from wdspipe import limits
from wdspipe.errors import BadSample, DataError
from wdspipe.sources.base import SPLITS, Rejected
from wdspipe.sources.parsing.text_files import open_text, read_annotation_text, read_head, suffix_of

TableRow: TypeAlias = dict[str, Any]
TableRows: TypeAlias = Iterator[tuple[str, TableRow] | Rejected]
"""Each row with its place."""

_LINES = (".jsonl", ".ndjson", ".jsonlines")
_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_OPENING = re.compile(r'\{\s*"[^"]*"')
_CHARACTERS_AT_ONCE = 1 << 16
_HEAD_CHARACTERS = 1 << 20
_OPENS_DOCUMENT = re.compile(r"\s*(\[\s*\{|(?=\S)[^\n]*[\[{][ \t]*\n)")
"""An array of objects, or a first line that ends with an open bracket."""
_SECOND_VALUE = re.compile(r"\s*[\[{][^\n]*[\]}][ \t]*\n\s*[\[{]")
"""A line that closes a value, and no comma before the next one opens. No single document has that."""
_LINE_OF_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"[^\n]*\]\s*\Z')
_FIELDS_OF_A_ROW = ("image", "file_name", "filename", "text_list", "image_id", "conversations", "messages")
_DECODER = json.JSONDecoder(strict=False)


def is_json(path: Path, encoding: str | None = None) -> bool:
    """By its name, or else by its first characters."""
    is_named = suffix_of(path) in (".json", *_LINES)
    return is_named or bool(re.match(r'\s*(\[\s*)?\{\s*"', read_head(path, encoding, 1000)))


def read_json(path: str | Path, encoding: str | None) -> Any:
    """A small file that annotates one image, so that a fault in it is that sample's."""
    text = read_annotation_text(path, encoding)
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadSample("invalid JSON", f"{Path(path).name}: {error}") from None


def json_rows(path: Path, encoding: str | None = None) -> TableRows:
    """The objects of a file: its lines, its array, or the array that its one object wraps."""
    if (form := _form_of(path, encoding)) == "lines":
        yield from _lines(path, encoding)
    elif form == "wrapper":
        yield from _wrapped(path, encoding)
    else:
        with open_text(path, encoding) as file:
            for number, value in enumerate(_Stream(file, path).rows(), 1):
                yield _as_row(f"{path.name}, item {number}", value)


def json_sections(
    path: Path, encoding: str | None = None, names: list[str] | None = None
) -> Iterator[tuple[str, int, Any]]:
    """Of a file that is one object, each array's items, with the array's name and their numbers from 1.

    The names of all its fields are added to `names`.
    """
    with open_text(path, encoding) as file:
        stream = _Stream(file, path)
        for name in stream.fields():
            if names is not None:
                names.append(name)
            if stream.peek() == "[":
                for number, value in enumerate(stream.items(), 1):
                    yield name, number, value
            else:
                stream.value()
        if stream.peek():
            raise stream.invalid("more follows the end of the document (JSON lines are named .jsonl)")


def json_fields(path: Path, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """The names and values of a file's object, or of its several objects."""
    with open_text(path, encoding) as file:
        stream = _Stream(file, path)
        while stream.peek():
            for name in stream.fields():
                yield name, stream.value()


def sound_rows(rows: TableRows) -> Iterator[TableRow]:
    """For a look at the whole. The other rows are rejected in their turn."""
    return (row[1] for row in rows if not isinstance(row, Rejected))


def leading_rows(rows: TableRows, count: int = 100) -> list[TableRow]:
    return list(sound_rows(islice(rows, count)))


def first_row(path: Path, encoding: str | None = None) -> TableRow:
    """The fields of the first few rows together, to tell a layout by. Empty for a file that is not JSON."""
    if not path.is_file() or not is_json(path, encoding):
        return {}
    with closing(json_rows(path, encoding)) as rows:  # type: ignore[type-var]
        return {name: value for row in reversed(leading_rows(rows, 10)) for name, value in row.items()}


def is_one_object(path: Path, encoding: str | None = None) -> bool:
    return path.is_file() and is_json(path, encoding) and _form_of(path, encoding) == "wrapper"


def _form_of(path: Path, encoding: str | None) -> Literal["lines", "wrapper", "document"]:
    """Where each line is a value, a faulty one costs only itself."""
    head = read_head(path, encoding, _HEAD_CHARACTERS)
    is_named_lines = suffix_of(path) in _LINES and not (_OPENS_DOCUMENT.match(head) and not _LINE_OF_TURNS.match(head))
    if is_named_lines or ("\n" in head and _SECOND_VALUE.match(head)):
        return "lines"
    return "wrapper" if _wraps_rows(head.strip()) else "document"


@lru_cache(maxsize=1)  # Each layout that is tried asks again.
def _wraps_rows(head: str) -> bool:
    """Whether a document is one object that has its rows in an array, and is not a row itself."""
    if not head.startswith("{"):
        return False
    try:
        fields, end = _DECODER.raw_decode(head)
    except (ValueError, RecursionError):
        return True  # It is longer than a row, or else its fault is told when it is read.
    arrays = (value for value in fields.values() if isinstance(value, list))
    has_objects = any(isinstance(item, dict) for array in arrays for item in array)
    return has_objects and end == len(head) and fields.keys().isdisjoint(_FIELDS_OF_A_ROW)


def _wrapped(path: Path, encoding: str | None) -> TableRows:
    """The items of an object's first array of objects. Arrays that are named for splits are one table."""
    first = None
    for name, number, value in json_sections(path, encoding):
        if first is None and isinstance(value, dict):
            first = name
        if first in SPLITS and name in SPLITS and isinstance(value, dict):
            yield f"{path.name}, item {number} of {name}", {"split": name} | value
        elif name == first:
            yield _as_row(f"{path.name}, item {number}", value)
        elif isinstance(value, dict):
            yield Rejected(f"{path.name}, item {number} of {name}", "row of another list", f"only {first!r} is read")


def _lines(path: Path, encoding: str | None) -> TableRows:
    name = path.name
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip(" \t\n\ufeff\x1a\xa0").removesuffix(","):
                try:
                    yield _as_row(f"{name}, line {number}", _DECODER.decode(text))
                except (ValueError, RecursionError) as error:
                    yield Rejected(f"{name}, line {number}", "invalid JSON", getattr(error, "msg", str(error)))


def _as_row(where: str, value: Any) -> tuple[str, TableRow] | Rejected:
    if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
        value = {"messages": value}
    return (where, value) if isinstance(value, dict) else Rejected(where, "malformed row", "it is not a JSON object")


class _Stream:
    """Walks the outer levels of a document, and leaves each value to the standard library's decoder."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._text = file, path, ""
        self._at = self._singly_until = self._lines_before = 0

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (may_be_cut and self._read_more()):
                    raise self.invalid(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(str(error)) from None
            else:
                if end < len(self._text) - 4 or not self._read_more():  # A number may go on.
                    self._at = end
                    return value

    def rows(self) -> Iterator[Any]:
        """Each value of the file, and in place of an array its items."""
        while opening := self.peek():
            yield from self.items() if opening == "[" else [self.value()]

    def items(self) -> Iterator[Any]:
        for _ in self._between("[", "]"):
            yield from self._several() or [self.value()]

    def _several(self) -> list[Any]:
        """An array's next objects by one call of the decoder, in half the time. Empty where that does not work.

        They are taken to end before a later object that opens as the first does. A wrong guess does not decode.
        """
        opening = self._at >= self._singly_until and _OPENING.match(self._text, self._at)
        if not opening:
            return []
        self._singly_until = self._at + _CHARACTERS_AT_ONCE
        end = self._text.rfind(opening[0], self._at + 1, self._singly_until)
        stretch = self._text[self._at : max(end, self._at)].rstrip().removesuffix(",")
        try:
            values, reached = _DECODER.raw_decode(f"[{stretch}]")
        except (ValueError, RecursionError):
            return []
        if values:
            self._at, self._singly_until = self._at + reached - 2, 0
        return list(values)

    def fields(self) -> Iterator[str]:
        """An object's names. The caller reads the value after each."""
        for _ in self._between("{", "}"):
            name = self.value()
            self._expect(":")
            yield name

    def _between(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._at += 1

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.invalid(f"Expecting {mark!r}" if self.peek() else "it ends early")
        self._at += 1

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > limits.MEMBER_BYTES.value:
            raise self.invalid(f"one value is past {limits.MEMBER_BYTES}")
        more = self._file.read(max(held, 2 * _CHARACTERS_AT_ONCE))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at, self._singly_until = self._text[self._at :] + more, 0, 0
        return bool(more)

    def invalid(self, why: str, at: int | None = None) -> DataError:
        line = self._lines_before + self._text.count("\n", 0, self._at if at is None else at) + 1
        return DataError(f"{self._path} is not valid JSON, at line {line:,}: {why}")
