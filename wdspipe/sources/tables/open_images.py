"""Open Images: CSV with a row for each box, in fractions. A second CSV spells out the codes of its labels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wdspipe.errors import BadSample, UsageError
from wdspipe.shards.tables.roles import match
from wdspipe.sources.annotated.objects import CROWDS
from wdspipe.sources.base import SPLITS, Options, Record, folders_named
from wdspipe.sources.parsing.delimited import split_rows
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.parsing.text_files import open_text, suffix_of
from wdspipe.sources.tables.table import TableFile

_COLUMNS = ("ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax")
_CODE = re.compile(r"/[mg]/[\w-]+")
_DESCRIPTIONS = re.compile(r".*class(es|.?descriptions|.?names).*\.csv", re.IGNORECASE)


class OpenImages(TableFile):
    name = "openimages"
    read_fields = "IsGroupOf LabelCode"

    def __init__(self, location: str | Path, options: Options) -> None:
        super().__init__(location, replace(options, box_format=options.box_format or "xyxy-fraction"))

    def fits(self) -> bool:
        rows = self.leading[:10] if self.path.is_file() and self.options.box_column != "" else []
        return any(len(match(row, _COLUMNS)) == len(_COLUMNS) for row in rows)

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
        """A box round a group of things is a crowd, as in COCO."""
        is_group = [any(_is_set(row[name]) for name in self._group_column if name in row) for row in rows]
        single = [row for row, crowd in zip(rows, is_group, strict=True) if self.options.keep_crowds or not crowd]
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
    def _group_column(self) -> list[str]:
        return match(self.names, ["IsGroupOf"])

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


def _is_set(cell: object) -> bool:
    """-1 stands for unknown."""
    return str(cell).strip().lower() in ("1", "1.0", "1,0", "true")
