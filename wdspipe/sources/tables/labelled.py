"""Lists of images with labels: lines of `cat.jpg 3`, or a table with a column of 0 and 1 for each class.

Where no image has several labels they are classes. Otherwise the caption lists each image's labels.
"""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from wdspipe.errors import BadSample
from wdspipe.samples.dialects.fields import flag_in
from wdspipe.shards.class_folders import is_image_name
from wdspipe.shards.tables.roles import CAPTIONS, LABELS, match
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import RowLayout, text_of, without
from wdspipe.sources.parsing.json_files import TableRow, TableRows, sound_rows
from wdspipe.sources.parsing.text_files import open_text
from wdspipe.sources.tables.table import TableFile

_LINE = re.compile(r"(?P<image>.+?\.\w{2,4}) +(?P<labels>-?\d{1,9}( +-?\d{1,9})*|[^\s\d,;|][^\s,;|]*)")


class LabelledImages(RowLayout):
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
        labels, info = list(map(self._named, row["labels"])), without(row, "image")
        if self._has_several:
            notes = {"images with no label, whose caption is empty": not labels}
            yield Record(image=text_of(row["image"]), caption=", ".join(labels), info=info, notes=notes)
        elif not labels or row["labels"][0].startswith("-"):
            raise BadSample("no class")
        else:
            given = row["labels"][0]
            number = self._classes.index(given) if self._classes else int(given)
            yield Record(image=text_of(row["image"]), label=number, info=without(info, "labels") | {"class": labels[0]})

    def _named(self, label: str) -> str:
        names = self.options.class_names
        return names[int(label)] if names and label.isdecimal() and self._is_lines else label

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
