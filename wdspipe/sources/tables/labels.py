"""Tables of images with their labels: lists of classes, and Open Images' boxes."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from wdspipe.errors import BadSample, UsageError
from wdspipe.samples.dialects.fields import flag_in
from wdspipe.shards.class_folders import is_image_name
from wdspipe.shards.tables.roles import CAPTIONS, LABELS, match
from wdspipe.sources.annotated.objects import CROWDS
from wdspipe.sources.base import SPLITS, Options, Record, Rejected, folders_named
from wdspipe.sources.layout import RowLayout, text_of, without
from wdspipe.sources.parsing.json_files import TableRow, TableRows, sound_rows
from wdspipe.sources.parsing.tables import split_rows
from wdspipe.sources.parsing.text_files import open_text, suffix_of
from wdspipe.sources.tables.table import TableFile

_LINE = re.compile(r"(?P<image>.+?\.\w{2,4}) +(?P<labels>-?\d{1,9}( +-?\d{1,9})*|[^\s\d,;|][^\s,;|]*)")

_OPEN_IMAGES = ("ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax")
_CODE = re.compile(r"/[mg]/[\w-]+")
_DESCRIPTIONS = re.compile(r".*class(es|.?descriptions|.?names).*\.csv", re.IGNORECASE)


class LabelledImages(RowLayout):
    """Lines of `cat.jpg 3`, or a table with a column of 0 and 1 for each class.

    Where no image has several labels they are classes. Otherwise the caption lists each image's labels.
    """

    name = "labels"
    reads = RowLayout.reads | {"class_names"}
    read_fields = "labels class"

    def fits(self) -> bool:
        options = self.options
        named = options.caption_column, options.label_column, options.box_column, options.image_column, options.question
        return self.path.is_file() and set(named) == {None} and (self._is_lines or len(self._flag_columns) > 1)

    def rows(self) -> TableRows:
        """Each has `image` and a list of `labels`."""
        return self._lines() if self._is_lines else map(self._with_labels, self._table.rows())

    def parse(self, row: TableRow) -> Iterator[Record]:
        names = self.options.class_names if self._is_lines else ()
        labels = [names[int(label)] if names and label.isdecimal() else label for label in row["labels"]]
        image, info = text_of(row["image"]), without(row, "image")
        if self._has_several:
            notes = {"images with no label, whose caption is empty": not labels}
            yield Record(image=image, caption=", ".join(labels), info=info, notes=notes)
        elif not labels or row["labels"][0].startswith("-"):
            raise BadSample("no class")
        else:
            given = row["labels"][0]
            number = self._classes.index(given) if self._classes else int(given)
            yield Record(image=image, label=number, info=without(info, "labels") | {"class": labels[0]})

    def _lines(self) -> TableRows:
        with open_text(self.path, self.options.encoding) as file:
            for number, line in ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip()):
                where = f"{self.path.name}, line {number}"
                if found := _LINE.fullmatch(line):
                    yield where, {"image": found["image"], "labels": found["labels"].split()}
                else:
                    yield Rejected(where, "malformed row", "it is not an image's name and its labels")

    def _with_labels(self, entry: tuple[str, TableRow] | Rejected) -> tuple[str, TableRow] | Rejected:
        if isinstance(entry, Rejected):
            return entry
        where, row = entry
        flags = {name: flag_in(row.get(name)) for name in self._flag_columns}
        if odd := [name for name, flag in flags.items() if flag not in (0, 1)]:
            return Rejected(where, "malformed row", f"its {odd[0]} is neither 0 nor 1")
        labels = [name.strip() for name, flag in flags.items() if flag]
        image = str(row.get(self._image_column, "")).strip()
        return where, without(row, self._image_column, *flags) | {"image": image, "labels": labels}

    @cached_property
    def _is_lines(self) -> bool:
        """Four numbers may be a box, so a line that has as many must have only labels of other lengths near it."""
        lines = list(islice(filter(str.strip, self.head(self.path).split("\n")), 5))
        found = [one for line in lines if (one := _LINE.fullmatch(line.strip())) and is_image_name(one["image"])]
        return 2 * len(found) > len(lines) and min(len(one["labels"].split()) for one in found) < 4

    @cached_property
    def _table(self) -> TableFile:
        return TableFile(self.path, self.options)

    @cached_property
    def _image_column(self) -> str:
        cells = (cell for row in self._table.leading[:5] for cell in row.items())
        return next((name for name, value in cells if is_image_name(str(value).strip())), "")

    @cached_property
    def _flag_columns(self) -> list[str]:
        """The columns of 0 and 1, where they are most of a table that has no captions or classes of its own."""
        rows = self._table.leading if self._image_column else []
        names = [name for name in dict.fromkeys(name for row in rows for name in row) if name != self._image_column]
        flags = [name for name in names if _holds_flags([row.get(name) for row in rows])]
        flags = [name for name in flags if name[0] != "#" and not match([name], ["id", "index", "fold"])]
        return flags if 2 * len(flags) > len(names) and not match(names, [*CAPTIONS, *LABELS]) else []

    @cached_property
    def _label_lists(self) -> set[tuple[str, ...]]:
        return {tuple(row["labels"]) for row in sound_rows(self.rows())}

    @cached_property
    def _has_several(self) -> bool:
        return any(len(labels) > 1 for labels in self._label_lists)

    @cached_property
    def _classes(self) -> list[str]:
        """In the order of the columns, or sorted. Empty where the labels are numbers already."""
        if not self._is_lines:
            return [name.strip() for name in self._flag_columns]
        words = {label for labels in self._label_lists for label in labels}
        are_numbers = all(word.removeprefix("-").isdecimal() for word in words)
        return [] if are_numbers else list(self.options.class_names) or sorted(words)


def _holds_flags(cells: list[object]) -> bool:
    """Cells that are no number at all cost only their rows, but another number shows a column of something else."""
    numbers = [number for number in map(flag_in, cells) if number is not None and math.isfinite(number)]
    return 2 * len(numbers) > len(cells) and set(numbers) <= {0, 1}


class OpenImages(TableFile):
    """CSV with a row for each box, in fractions. A second CSV spells out the codes of its labels."""

    name = "openimages"
    read_fields = "IsGroupOf LabelCode"

    def __init__(self, location: str | Path, options: Options) -> None:
        super().__init__(location, replace(options, box_format=options.box_format or "xyxy-fraction"))

    def fits(self) -> bool:
        rows = self.leading[:10] if self.path.is_file() and self.options.box_column != "" else []
        return any(len(match(row, _OPEN_IMAGES)) == len(_OPEN_IMAGES) for row in rows)

    def files(self) -> list[Path]:
        return [self.path, *self._descriptions]

    def image_folders(self) -> list[Path]:
        """The download has a folder for each split, CVAT one inside `images`, and FiftyOne `data`."""
        words = re.split(r"[\W_]+", self.path.stem.lower())
        splits = [word for word in words if word in SPLITS]
        folder = self.path.parent
        near = [found for place in (folder, folder.parent) for found in folders_named(place, "images", "data", *splits)]
        return [folder, *near, *(found for place in near for found in folders_named(place, *splits))]

    def parse_boxes(self, rows: Sequence[TableRow], joined: bool) -> Iterator[Record]:
        """A box round a group of things is a crowd, as in COCO. -1 stands for unknown."""
        flags = [] if self.options.keep_crowds else match(self.names, ["IsGroupOf"])
        single = [row for row in rows if not any(flag_in(row.get(name)) == 1 for name in flags)]
        if not single:
            raise BadSample("no box", "it has only crowds (see --keep-crowds)")
        record = self.columns.joined([self._spelled(row) for row in single])
        record.notes = {**record.notes, CROWDS: len(rows) - len(single)}
        yield record

    def _spelled(self, row: TableRow) -> TableRow:
        """The row with a name for its code: from the descriptions, or else from a column such as `Class`."""
        column, *others = [name for name in self.columns.phrases if row.get(name)] or [""]
        if not _CODE.fullmatch(code := str(row.get(column))):
            return row
        own = next(filter(None, map(row.get, others)), None) if not self._descriptions else None
        if not own and code not in self._names:
            raise BadSample("unknown class", f"{code} is not in {self._descriptions[0].name}")
        return row | {column: own or self._names[code], "LabelCode": code}

    @cached_property
    def _descriptions(self) -> list[Path]:
        """The files of codes and their names: the one given as `--class-names`, or those near the boxes."""
        if named := [Path(name) for name in self.options.class_names if suffix_of(Path(name)) == ".csv"]:
            return named
        folder = self.path.parent
        near = [folder, *folders_named(folder, "metadata"), *folders_named(folder.parent, "metadata"), folder.parent]
        found = ([path for path in sorted(place.glob("*")) if _DESCRIPTIONS.fullmatch(path.name)] for place in near)
        return next(filter(None, found), [])

    @cached_property
    def _names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for path in filter(Path.is_file, self._descriptions):
            for separator in ",;\t":
                with open_text(path, self.options.encoding, newline="") as file:
                    rows = (cells for _, cells in split_rows(file, separator) if len(cells) > 1)
                    names |= {cells[0]: cells[1] for cells in rows if _CODE.fullmatch(cells[0])}
        if not names:
            raise UsageError(
                f"the labels in {self.path.name} are codes such as /m/01g317: put class-descriptions.csv beside it, "
                "or name that file with --class-names"
            )
        return names
