"""Tables: rows that become records by the roles of their columns, unless the first rows speak against those."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.samples.dialects.media import fields_for_videos, video_fields
from wdspipe.samples.dialects.rows import has_turns
from wdspipe.shards.class_folders import is_image_name
from wdspipe.shards.members import is_video_name
from wdspipe.shards.tables import roles
from wdspipe.shards.tables.roles import LABELS, QUESTIONS, ColumnRoles, Schema, folded, match, question_options
from wdspipe.sources.base import SPLITS, Options, Record, Rejected
from wdspipe.sources.gathering import gathered
from wdspipe.sources.image_paths import is_url
from wdspipe.sources.layout import COLUMN_OPTIONS, RowLayout, parsed, parsed_rows, without
from wdspipe.sources.layouts.conversations import conversation_record
from wdspipe.sources.parsing.json_files import TableRow, TableRows, sound_rows
from wdspipe.sources.parsing.tables import MainColumn, NumberColumns, Shape, TextTable, number_in, read_table
from wdspipe.sources.tables.columns import Columns, names_in
from wdspipe.sources.tables.questions import Questions
from wdspipe.sources.tables.shapes import parser_for

_MOST_COLUMNS = 1000
_USUAL_FILES = ("metadata.csv", "metadata.jsonl", "captions.csv", "captions.tsv", "captions.json", "captions.jsonl")
_ROW_IN_A_CELL = re.compile(r"[\r\n][^\s/]+\.(jpe?g|png|webp)(#\d+)?[\t,;|]", re.IGNORECASE)
_CAPTION_NUMBER = re.compile(r"#\d+$")
"""Flickr8k's token file numbers the captions of an image: `cat.jpg#0`."""

_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_TEXTS = re.compile(r"""\s*\[["'].*["']\]\s*""", re.DOTALL)
_ANY_NUMBER = r"\s*-?[\d.]+\s*"
_SMALL_NUMBER = re.compile(r"\s*\d{1,3}\s*")
_QUESTION = r"[^?？]*[?？].*"
_PROSE = r"\s*\S+\s+\S+\s+\S.*|.*[\u2e80-\u9fff]{4}.*"
"""Three words, or a script without spaces."""
_ANSWERS = re.compile(r"(answer|response|completion|solution|chosen)s?")
_OTHER_ANSWERS = re.compile(r"(\w+answer|output|target|gt|groundtruth|correct\w*|answer(key|text|idx|index))s?")
_SHAPES = re.compile(r".*(polygon|point|segmentation|coordinate|box(es)?(2d)?)s?|.*shape.*")
"""These three match folded names."""


class _Survey(NamedTuple):
    rows: int
    names: list[str]
    columns_of_numbers: list[str]


class Table(RowLayout):
    """A subclass gives the `rows`, and the `schema` if its files have one."""

    reads = COLUMN_OPTIONS | {"split", "box_style"}
    needs_images = False

    def records(self) -> Iterator[Record | Rejected]:
        asked = self.options.split
        # A file that is called `test` may still hold every split, as Flickr30k's on the hub does.
        is_whole = asked and self.is_split_already() and len(set(self.split_names()).intersection(SPLITS)) < 2
        rows = self.rows_in(None if is_whole else asked)
        if parse := parser_for(self.leading, self.options):
            return parsed_rows(rows, lambda row: [parse(row, self)])
        if self.has_turns:
            if not (self.options.question or match(self.names, roles.TURNS)):
                self.account.assume("Each row is a question and its answer. For captions, pass --caption-column.")
            return parsed_rows(rows, self.parse)
        if alike := self.columns.use_classes(self.class_words()):
            self.account.assume(f"These are classes of their own, though spelled alike: {alike[:6]}.")
        rows = self.typed(rows)
        return self._joined(rows) if self.columns.has_row_for_each_box() else parsed_rows(rows, self.parse)

    def parse(self, row: TableRow) -> Iterator[Record]:
        if self.has_turns:
            held = self.image_columns
            if set(held).difference(roles.IMAGE_FIELDS) and not self.options.image_column:
                images = roles.images_in(row, held)
                row = {**without(row, *held), "image": images[0] if len(images) == 1 else images or None}
            yield conversation_record(self._questions.stated(row) if self.options.question else row, self)
            return
        has_images = self.columns.images and (not self._videos or any(map(row.get, self.columns.images)))
        images, rest = self.columns.image_in(row) if has_images else ([], row)
        if self._videos and not (images or any(map(row.get, self._videos))):
            raise BadSample("missing video", "the row names none")
        if images and isinstance(images[0], str) and isinstance(rest.get("filepath"), str | int):
            images[0] = self._below(str(rest["filepath"]), images[0])
        if len(images) > 1 and all(isinstance(image, str) for image in images):
            rest = rest | {"images": images}
        for record in self.columns.records(images[0] if images else None, rest):
            record.more_images = images[1:]
            yield record

    def parse_boxes(self, rows: Sequence[TableRow], joined: bool) -> Iterator[Record]:
        """The rows of one image. They are not `joined` in a table where no image has two."""
        yield from [self.columns.joined(rows)] if joined else self.parse(rows[0])

    def typed(self, rows: TableRows) -> TableRows:
        """The rows with their cells as the columns' roles need them."""
        return rows

    def class_words(self) -> set[str]:
        """Its classes, if they are words. All rows are looked at, so that the splits number them alike."""
        if self.has_turns or parser_for(self.leading, self.options) or not self.columns.has_classes:
            return set()
        has_words = any(isinstance(self.columns.label_in(row), str) for row in self.leading)
        return self.columns.labels_in(sound_rows(self.rows())) if has_words else set()

    def is_split_already(self) -> bool:
        """Whether `--split` has chosen among files, so that the table needs no column of splits."""
        return False

    @cached_property
    def schema(self) -> Schema:
        return Schema()

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.schema.types, *(name for row in self.leading for name in names_in(row))]))

    @cached_property
    def image_columns(self) -> list[str]:
        """The columns that hold the images themselves."""
        asked = self.options.image_column
        return ColumnRoles.of(self.schema).images if asked is None else match(self.schema.binary, [asked])[:1]

    @cached_property
    def has_turns(self) -> bool:
        typed = ["image"] if self.image_columns or self._videos else []
        return are_conversations(self.leading, [*self.names, *typed], self.options)

    @cached_property
    def columns(self) -> Columns:
        origin, rows = self.path.name, self.leading
        columns = Columns(self.names, rows, self.options, origin, self.schema)
        columns.images = columns.images or ([] if self._videos else column_of_names(rows))
        values = [row[name] for row in rows for name in columns.images if row.get(name)]
        if all(map(is_url, values)) if values else not self._videos and _lists_urls(rows):
            remedy = "download them with img2dataset, then convert its shards"
            raise UsageError(f"{origin} lists URLs, not images: {remedy}")
        check_questions(columns)
        if self.needs_images and not (columns.images or self._videos):
            raise UsageError(f"{origin} has no column of images: name it with --image-column ({columns.listed()})")
        described = columns.is_described or self.options.caption_column == ""
        read = {*columns.images, *(fields_for_videos(self.names) if self._videos else ()), str(self.split_column)}
        others = [name for name in self.names if "." not in name or name.partition(".")[0] not in self.names]
        if (others := [name for name in others if name not in read]) and not described:
            if not self.options.transform:
                _check_described(columns, others, is_strict=self.needs_images)
            self.account.assume(f"No column is read as captions, boxes or classes: {columns.listed()}.")
        _check_words(columns)
        self.account.read_fields |= columns.read_fields() | read
        if columns.labels and not columns.has_classes and not columns.boxes:
            self.account.assume(f"The column {columns.labels[0]} is kept in json, not as a class (see --label-column).")
        return columns

    @cached_property
    def _videos(self) -> list[str]:
        """The columns of videos. They stay in a record's `info`, where `convert` finds them in any layout."""
        rows = self.leading if self.options.image_column is None else []
        return list(dict.fromkeys(name for row in rows for name in _video_columns(row)))

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self, self.names, self.leading)

    def _below(self, folder: str, name: str) -> str:
        """Karpathy's splits give an image's folder apart. It is added where the name alone leads elsewhere."""
        paths: dict[str, str] = {}
        for tried in (name, f"{folder}/{name}"):
            with suppress(BadSample):
                paths.setdefault(self.resolver.find(tried)[0], tried)
        return next(reversed(paths.values()), name)

    def _joined(self, rows: TableRows) -> Iterator[Record | Rejected]:
        key_of = self.columns.image_key
        for group, joined in gathered(rows, lambda row: None if isinstance(row, Rejected) else key_of(row[1])):
            if isinstance(group[0], Rejected):
                yield group[0]
            else:
                where = group[0][0] + (f" and {len(group) - 1:,} more" if len(group) > 1 else "")
                yield from parsed(where, self.parse_boxes, [row for _, row in group], joined)


class TableFile(Table):
    """A table of text with a column of images: CSV, TSV, JSON lines, a JSON array, or JSON keyed by their names."""

    name = "table"
    needs_images = True

    def fits(self) -> bool:
        rows = self.leading if self.path.is_file() else []
        wanted = [self.options.image_column] if self.options.image_column else roles.IMAGE_FILES
        is_named = any(match(row, wanted) or _video_columns(row) for row in rows)
        return is_named or bool(column_of_names(rows)) or _lists_urls(rows)

    def annotates(self) -> bool:
        """Passing over a broken `metadata.csv` would give the images without their captions."""
        return (type(self) is TableFile and self.path.name.lower() in _USUAL_FILES) or super().annotates()

    def count(self) -> int:
        return self._survey.rows

    def rows(self) -> TableRows:
        rows = self._text.rows() if self._text else iter(())
        return map(_without_caption_number, rows) if self._shape and not self._shape.has_header else rows

    def parse(self, row: TableRow) -> Iterator[Record]:
        for record in super().parse(row):
            if self._shape and not self.options.caption_column and _ROW_IN_A_CELL.search(record.caption or ""):
                remedy = "mend a stray quote, or if the caption is right name its column with --caption-column"
                raise BadSample("row within a caption", f"its quotes hold a line that looks like a row: {remedy}")
            yield record

    def typed(self, rows: TableRows) -> TableRows:
        """CSV rows with their numbers, and without spaces round names, classes and boxes. Other cells stay exact."""
        columns = self.columns
        words = {*columns.images, *columns.phrases, *columns.boxes, *(columns.labels if columns.has_classes else ())}
        trimmed = {*words, *columns.labels, self.split_column, "filepath"} if self._shape else set()
        changes: dict[str, Callable[[str], Any]] = {name: str.strip for name in self.names if name in trimmed}
        changes |= dict.fromkeys(set(self._survey.columns_of_numbers).difference(words, columns.captions), number_in)
        for row in rows:
            cells = {} if isinstance(row, Rejected) else row[1]
            for name, change in changes.items():
                if name in cells:
                    cells[name] = change(cells[name])
            yield row

    @cached_property
    def names(self) -> list[str]:
        return self._survey.names

    @cached_property
    def _survey(self) -> _Survey:
        """It takes a pass over the file, since a column of JSON may first appear in its last row."""
        names: dict[str, Any] = {}
        count, first_rejected, numbers = 0, None, NumberColumns()
        for row in self.rows():
            count += 1
            if isinstance(row, Rejected):
                first_rejected = first_rejected or row
            elif self._shape:
                numbers.see(row[1])
                names |= row[1]
            elif len(names) < _MOST_COLUMNS:
                names |= dict.fromkeys(names_in(row[1]))
        if not names:
            why = first_rejected or "no row names an image under a header such as image or file_name"
            raise DataError(f"{self.path} has no usable rows: {why} (if it is not UTF-8, pass --encoding)")
        if self._shape:
            self.account.left_out[f"title lines above the table in {self.path.name}"] = self._shape.titles
        for name, cell in numbers.spoiled().items():
            if not match([name], [*roles.CAPTIONS, *roles.IMAGE_FILES]):
                self.account.assume(f"The column {name} stays text, since {cell!r:.40} is no plain number.")
        return _Survey(count, list(names), numbers.found())

    @cached_property
    def _text(self) -> TextTable | None:
        asked = self.options.image_column
        names = [asked] if asked else [*roles.IMAGE_FILES, *roles.URLS, "path", "file_path", "video", "video_path"]
        return read_table(self.path, MainColumn(names, _column_for), self.options.encoding)

    @cached_property
    def _shape(self) -> Shape | None:
        """None unless the file is CSV or its kin."""
        return self._text.shape if self._text else None


def _column_for(cell: str) -> str:
    """What a column without a name is called, if this cell shows that it has the images."""
    if "." in cell and is_video_name(cell) and not is_url(cell):
        return "video"
    return "url" if is_url(cell) else "image" if is_image_name(_CAPTION_NUMBER.sub("", cell)) else ""


def _without_caption_number(row: tuple[str, TableRow] | Rejected) -> tuple[str, TableRow] | Rejected:
    if not isinstance(row, Rejected) and "image" in row[1]:
        row[1]["image"] = _CAPTION_NUMBER.sub("", row[1]["image"].strip())
    return row


def are_conversations(rows: list[TableRow], names: list[str], options: Options) -> bool:
    """Turns are only stored where the user names other columns, and beside one that is called a caption."""
    if options.question:
        return True
    if options.caption_column or options.label_column or options.box_column or options.box_format:
        return False
    seeks_captions = options.caption_column is None
    if seeks_captions and match(names, ["caption", "captions"]):
        return False
    pairs = seeks_captions and roles.pairs_are_turns(names)
    return any(has_turns(row, pairs=pairs) for row in rows)


def column_of_names(rows: list[TableRow]) -> list[str]:
    """The one column whose values are mostly names of images, or for want of any, of videos."""

    def mostly(is_name: Callable[[Any], bool]) -> list[str]:
        return [
            name
            for name in dict.fromkeys(name for row in rows for name in row)
            if 2 * sum(is_name(row.get(name)) and not is_url(row[name]) for row in rows) > len(rows)
        ]

    found = mostly(_names_image) or mostly(lambda cell: isinstance(cell, str) and "." in cell and is_video_name(cell))
    return found if len(found) == 1 else []


def _video_columns(row: TableRow) -> list[str]:
    """A URL only says where something came from."""
    return [name for name in video_fields(row) if row[name] and not is_url(row[name])]


def _lists_urls(rows: list[TableRow]) -> bool:
    """Text corpora have a `url` too, which is a page's."""
    urls = [row[name] for row in rows for name in match(row, roles.URLS) if is_url(row[name])]
    return 4 * sum(_names_image(url.partition("?")[0]) for url in urls) > len(urls)


def _names_image(value: object) -> bool:
    return isinstance(value, str) and is_image_name(value.strip())


def _check_words(columns: Columns) -> None:
    """Refuse captions or classes, in a column that the user has not named, that seem to be none."""
    are_classes = columns.has_classes and not columns.options.label_column
    if not (are_classes or (columns.captions and not columns.options.caption_column)):
        return
    name = columns.labels[0] if are_classes else columns.captions[0]
    cells = [row[name] for row in columns.leading if isinstance(row.get(name), str)]
    if 2 * sum(bool(_OBJECTS.match(cell)) for cell in cells) > len(cells):
        raise UsageError(
            f"the column {name} of {columns.origin} holds objects, not words: name the columns with "
            f"--box-column, --caption-column or --label-column ({columns.listed()})"
        )
    may_be_numbers = match([name], ["caption", "captions"])  # As in sets of digits to read.
    for kind, pattern in {"lists": _TEXTS, **({} if may_be_numbers else {"numbers": _SMALL_NUMBER})}.items():
        if cells and not are_classes and all(map(pattern.fullmatch, cells)):
            raise UsageError(
                f"the column {name} of {columns.origin} seems to hold {kind}, such as {cells[0]!r:.60}: to store its "
                f"cells as captions all the same, pass --caption-column {name}"
            )


def check_questions(columns: Columns) -> None:
    """Refuse questions that would become captions, or be lost while their answers become classes."""
    if columns.options.caption_column is not None or columns.options.label_column or columns.options.transform:
        return
    names = [name for name in columns.names if "." not in name]
    answers = [name for name in names if _ANSWERS.fullmatch(folded(name))]
    asking = [name for name in names if columns.mostly(name, _QUESTION)]
    if columns.captions:
        is_prompt = answers and match(columns.captions[:1], ["prompt", "text"])
        is_asking = columns.captions[0] in asking and not match(columns.captions[:1], ["caption", "captions"])
        questions = columns.captions[:1] if is_prompt or is_asking else []
    else:
        asking = [name for name in asking if columns.mostly(name, _PROSE)]
        questions = [] if columns.boxes else match(names, QUESTIONS) + asking
    answers += [name for name in names if _OTHER_ANSWERS.fullmatch(folded(name))] + match(names, [*LABELS, "labels"])
    if questions and (answers := [name for name in answers if name != questions[0]]):
        raise UsageError(
            f"{columns.origin} seems to hold questions in {questions[0]} and their answers in {answers[0]}: pass "
            f"{question_options(names, questions[0], answers[0])}, or name what else it holds ({columns.listed()})"
        )


def _check_described(columns: Columns, others: Sequence[str], *, is_strict: bool) -> None:
    """Refuse a table in which no column but the images was recognised. `others` are the rest.

    Unless `is_strict`, columns such as ids may pass, and only shapes, or words beside images, are refused.
    """
    numbers = [name for name in others if name[0] == "#" and columns.mostly(name, _ANY_NUMBER)]
    shapes = [name for name in columns.names if name.partition(".")[0] in others and _SHAPES.fullmatch(folded(name))]
    if len(numbers) >= 4 or shapes:
        column = shapes[0] if shapes else ",".join(numbers[:4])
        raise UsageError(
            f"{columns.origin} seems to have shapes in {column}: if they are boxes, pass --box-column '{column}' and "
            f"their --box-format; to lose them, --caption-column '' ({columns.listed()})"
        )
    if is_strict or (columns.images and any(columns.mostly(name, _PROSE) for name in others)):
        raise UsageError(
            f"{columns.origin} has no column of captions: name it with --caption-column, state a question with "
            f"--question and --answer, or pass --caption-column '' for bare images ({columns.listed()})"
        )
