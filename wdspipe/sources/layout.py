"""What the built-in layouts share."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.shards.class_folders import SPLIT_NAME, is_image_name, walk_files
from wdspipe.shards.tables.roles import SPLIT, match, unloaded_subject
from wdspipe.sources.account import Account
from wdspipe.sources.base import Record, Rejected, Source
from wdspipe.sources.image_paths import ImageResolver, read_file
from wdspipe.sources.parsing.json_files import TableRow, TableRows, first_row, json_rows, leading_rows, sound_rows
from wdspipe.sources.parsing.text_files import ENCODING_HINT, NOT_UTF8, read_head, suffix_of
from wdspipe.sources.splits import OF_OTHER_SPLITS, files_meant, short_name, splits_meant

Listing: TypeAlias = dict[str, list[str]]
"""The files in each folder, by the folder's path within the source. That is "" or ends with a slash."""

TEXT_KINDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".token")
USUAL_STEMS = ("metadata", "captions")
"""A file of this name is its folder's annotation file, whatever else lies there."""
ABOUT_THE_SET = re.compile(r"readme|licen[cs]|copying|notice|changelog", re.IGNORECASE)
COLUMN_OPTIONS = frozenset(
    "image_column caption_column box_column span_column phrase_column label_column class_names box_format "
    "question answer".split()
)

ROW_FAULTS = (BadSample, TypeError, ValueError, AttributeError, LookupError, OverflowError)
"""What code raises on meeting a row of another structure than it expects."""

_OTHER_SPLIT_COLUMNS = "subset set partition phase data_split dataset_split split_name usage".split()
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_QUADRILATERAL = re.compile(r"\s*(-?\d+, ?){8}")
"""As in sets of scene text, where any words may follow."""


class Layout(Source):
    """A built-in source, which is opened on a path and then asked whether it `fits`. Opening reads nothing.

    Attributes:
        reads: the options that it obeys, of those that not every layout does. Any other is refused.
        suffixes: the kinds of its annotation file. A folder that holds one such file stands for it.
        read_fields: the fields of its rows that go into samples. The summary lists all others.
        remote: whether SOURCE may be other than a local path.
    """

    reads: ClassVar[frozenset[str]] = frozenset()
    suffixes: ClassVar[tuple[str, ...]] = ()
    remote: ClassVar[bool] = False
    read_fields: ClassVar[str] = ""

    @abstractmethod
    def fits(self) -> bool:
        """Whether this file or folder is in the layout."""

    def annotates(self) -> bool:
        """Whether this file, found in a folder, can stand for the folder."""
        return suffix_of(self.path) in self.suffixes and self.fits()

    def claims(self) -> bool:
        """Whether this file is one of the many of a source in this layout, and so no source of its own."""
        return False

    def check_guess(self, layout_of: Callable[[Path], str | None]) -> None:
        """Refuse if anything in the source speaks against a layout that was detected and not asked for.

        `layout_of` names the layout that a file belongs to.
        """

    def split_names(self) -> list[str]:
        """The source's own splits, as `--split` takes them."""
        return []

    def stored_urls(self) -> list[str]:
        """The shards that it reads, which OUT must not replace."""
        return []

    def head(self, path: Path, characters: int = 4096) -> str:
        """The start of a file, to tell it by. Empty for what is no regular file or cannot be read."""
        with suppress(OSError, DataError):
            return read_head(path, self.options.encoding, characters) if path.is_file() else ""
        return ""

    def for_split(self, name: str) -> "Layout":
        """A file whose `name` has a word for `--split` is taken whole, unless its rows have splits of their own."""
        if not files_meant(self.options.split, {self.path: name}):
            return self
        whole = type(self)(self.path, replace(self.options, split=None))
        return self if isinstance(whole, RowLayout) and splits_meant(self.options.split, whole.split_names()) else whole

    @cached_property
    def account(self) -> Account:
        return Account(self.read_fields.split())

    @cached_property
    def resolver(self) -> ImageResolver:
        return ImageResolver.of(self, self.options)

    @cached_property
    def listing(self) -> Listing:
        return dict(walk_files(self.path)) if self.path.is_dir() else {}

    def listed_files(self) -> Iterator[str]:
        return (prefix + name for prefix, names in self.listing.items() for name in names)

    def read_image(self, name: str) -> bytes:
        """An image that the layout must see itself. Where the images lie in archives, their reader replaces this."""
        try:
            path, _ = self.resolver.find(name)
            self.account.use([path])
            return read_file(path)
        except BadSample as fault:
            raise BadSample(fault.reason, ": ".join(filter(None, (name.partition("?")[0], fault.detail)))) from None


class RowLayout(Layout):
    """A file of rows, each of which gives some records. By default the rows are JSON."""

    suffixes: ClassVar[tuple[str, ...]] = TEXT_KINDS
    reads = frozenset({"split"})

    @abstractmethod
    def parse(self, row: TableRow) -> Iterable[Record | Rejected]: ...

    def rows(self) -> TableRows:
        return json_rows(self.path, self.options.encoding)

    def records(self) -> Iterator[Record | Rejected]:
        return parsed_rows(self.rows_in(self.options.split), self._seen_and_parsed)

    def split_names(self) -> list[str]:
        column = self.split_column
        return sorted({short_name(row.get(column)) for row in sound_rows(self.rows())}) if column else []

    def rows_in(self, splits: str | None) -> TableRows:
        """The rows of the splits that were asked for. The others are counted."""
        if splits and not self.split_column:
            raise UsageError(f"--split does not apply to {self.path.name}, which has no column called {SPLIT}")
        return self._rows_of(set(map(short_name, splits.split(",")))) if splits else self.rows()

    def _rows_of(self, wanted: set[str]) -> TableRows:
        counts: Counter[str] = Counter()
        for row in self.rows():
            if not isinstance(row, Rejected):
                counts[split := short_name(row[1].get(str(self.split_column)))] += 1
                if split not in wanted:
                    self.account.left_out[f"rows {OF_OTHER_SPLITS}"] = counts.total() - sum(counts[s] for s in wanted)
                    continue
            yield row
        held = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(10))
        if wanted.isdisjoint(counts):
            raise UsageError(f"choose with --split from the splits in {self.path.name}: {held}")
        if absent := sorted(wanted.difference(counts)):
            self.account.assume(f"No row is of the split {', '.join(absent)}: there are {held}.")

    @cached_property
    def first_row(self) -> TableRow:
        return first_row(self.path, self.options.encoding)

    @cached_property
    def leading(self) -> list[TableRow]:
        """The first rows, by which the rest are judged."""
        return leading_rows(self.rows())

    @cached_property
    def names(self) -> list[str]:
        """Of the columns."""
        return list(dict.fromkeys(name for row in self.leading for name in row))

    @cached_property
    def split_column(self) -> str | None:
        """The column called `split`, or else one such as `subset` whose values are names of splits."""
        rows = self.leading
        others = match(self.names, _OTHER_SPLIT_COLUMNS) if rows else []
        fitting = (name for name in others if all(SPLIT_NAME.fullmatch(short_name(row.get(name))) for row in rows))
        return next(iter(match(self.names, [SPLIT]) or fitting), None)

    def _seen_and_parsed(self, row: TableRow) -> Iterable[Record | Rejected]:
        self.account.see(row)
        return self.parse(row)


def parsed_rows(
    rows: TableRows, parse: Callable[[TableRow], Iterable[Record | Rejected]]
) -> Iterator[Record | Rejected]:
    for row in rows:
        yield from [row] if isinstance(row, Rejected) else parsed(row[0], parse, row[1])


def parsed(where: str, parse: Callable[..., Iterable[Record | Rejected]], *row: Any) -> list[Record | Rejected]:
    """A row's records with their place, or its rejection if it does not have its layout's structure."""
    try:
        found = list(parse(*row))
    except ROW_FAULTS as error:
        fault = row_fault(error)
        return [Rejected(where, fault.reason, fault.detail)]
    for number, record in enumerate(found):
        place = f"{where}, {record.where}" if record.where else where
        if isinstance(record, Rejected):
            found[number] = Rejected(place, record.reason, record.detail)
        else:
            record.where = place
    return found


def row_fault(error: Exception) -> BadSample:
    """One of `ROW_FAULTS` as the reason to reject the row. A user's mistake is raised instead."""
    if isinstance(error, UsageError):
        raise error
    if isinstance(error, BadSample):
        return error
    if isinstance(error, UnicodeEncodeError):
        return BadSample(NOT_UTF8, ENCODING_HINT)
    return BadSample("malformed row", f"it has no {error}" if isinstance(error, KeyError) else str(error))


def refuse_lost_subject(fields: Mapping[str, Any], remedy: str) -> None:
    """For a row without images: words about a file that the sample will not hold are no text of their own."""
    if subject := unloaded_subject(fields, has_images=False):
        kind, name = subject
        reason = "missing image" if kind == "image" else kind
        raise BadSample(reason, f"its {name} would not be stored; if the text stands alone, pass {remedy}")


def is_numbers(text: str) -> bool:
    """Whether lines are mostly numbers, as those of boxes are, and no caption is."""
    if _QUADRILATERAL.match(text):
        return True
    lines = [words for line in text[:4096].split("\n", 5)[:5] if (words := re.findall(r"[^\s,;]+", line))]
    counts = [(sum(bool(_NUMBER.fullmatch(word)) for word in words), len(words)) for words in lines]
    return 2 * sum(numbers >= max(4, 0.65 * words) for numbers, words in counts) >= len(lines) > 0


def is_image_list(text: str) -> bool:
    """Whether each of the first lines is an image's name, and nothing else."""
    lines = [line.strip() for line in text.split("\n", 5)[:5] if line.strip()]
    return bool(lines) and all(is_image_name(line) and not re.search(r"[\t,;|]", line) for line in lines)


def without(row: Mapping[str, Any], *names: str | None) -> TableRow:
    rest: dict[Any, Any] = dict(row)
    for name in names:
        rest.pop(name, None)
    return rest


def stated_size(row: Mapping[str, Any], width: str = "width", height: str = "height") -> tuple[float, float] | None:
    try:
        size = float(row[width]), float(row[height])
    except (KeyError, TypeError, ValueError):
        return None
    return size if all(0 < side < 1e9 for side in size) else None


def id_of(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def by_id(rows: Iterable[TableRow], name: str) -> dict[str, TableRow]:
    """Rows by their field of that name. An id that rows with different content share gets an empty row."""
    found: dict[str, TableRow] = {}
    for row in rows:
        if found.setdefault(own := id_of(row.get(name)), row) != row:
            found[own] = {}
    return found


def text_of(value: Any) -> str:
    """A caption or name. Spreadsheets and JSON writers turn some into numbers."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise BadSample("malformed row", f"{value!r:.60} stands where text should")


def required_caption(value: Any) -> str:
    """The text of a caption that may not be absent."""
    if value is None or value != value or not text_of(value).strip():
        raise BadSample("no caption")
    return text_of(value)
