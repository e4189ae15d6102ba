"""Parquet and Mosaic MDS: tables whose images are in a column of bytes, or are named by one."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from wdspipe.errors import UsageError
from wdspipe.samples.dialects.media import video_fields
from wdspipe.samples.members import refuse_media
from wdspipe.shards.finding.locate import MDS_NAME, PARQUET_NAME, locate
from wdspipe.shards.members import IMAGE_SUFFIXES
from wdspipe.shards.reading import find_holes
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Shard
from wdspipe.shards.tables import roles
from wdspipe.shards.tables.roles import ColumnRoles, Schema, decoded_json
from wdspipe.shards.tables.shard import KEY, TableShard
from wdspipe.sources.base import SPLITS, Options, Record, Rejected
from wdspipe.sources.layout import USUAL_STEMS, without
from wdspipe.sources.layouts.folder import ImageFolder
from wdspipe.sources.layouts.shards import Shards, Stored, stored_samples
from wdspipe.sources.parsing.json_files import TableRow, TableRows
from wdspipe.sources.splits import SplitsApart, splits_meant
from wdspipe.sources.tables.table import Table

_TEXT_IN_BYTES = set(
    map(roles.folded, (*roles.CAPTIONS, *roles.LABELS, *set(roles.IMAGE_FILES).difference(roles.IMAGE_BYTES), "json"))
)
"""Columns that hold text even where the schema says bytes, as in tars that were turned into parquet."""


def parquet_pieces(folder: Path, split: str | None) -> tuple[list[Path], bool]:
    """The parquet files of one split, anywhere below a folder, and whether they are named for it."""
    by_split: dict[str | None, list[Path]] = {}
    for path in sorted(folder.rglob("*.[pP][aAqQ]*")):
        parts = path.relative_to(folder).parts
        if PARQUET_NAME.search(path.name) and path.is_file() and not any(part[0] in "._" for part in parts):
            words = re.split(r"[/._=-]", "/".join(parts))
            by_split.setdefault(next((word for word in words if word in (split, *SPLITS)), None), []).append(path)
    if meant := splits_meant(split, list(filter(None, by_split))):
        return [path for name in meant for path in by_split[name]], True
    if len(by_split) > 1:  # Splits are never mixed unasked.
        apart = SplitsApart(folder, [name or "one without a name" for name in by_split])
        raise UsageError(str(apart)) if None in by_split else apart
    return next(iter(by_split.values()), []), False


class Parquet(Stored, Table):
    """Rows come from the readers that load these formats in place, and take the columns' rules of any table."""

    name = "parquet"
    suffixes: ClassVar[tuple[str, ...]] = (".parquet",)

    def fits(self) -> bool:
        return self.path.is_file() and bool(PARQUET_NAME.search(self.path.name))

    def annotates(self) -> bool:
        return self.path.stem.lower() in USUAL_STEMS and super().annotates()

    @cached_property
    def shards(self) -> list[Shard]:
        return locate(self._pieces[0] or self.location, self.options.storage)

    def is_split_already(self) -> bool:
        return self._pieces[1]

    def rows(self) -> TableRows:
        return (row for row, _ in self._rows_with_schemas())

    def parse(self, row: TableRow) -> Iterator[Record]:
        members = {}
        if self.has_turns:
            refuse_media(row, has_videos=True)
        # Conversations without a usual column of images find theirs among the bytes.
        is_seeking = self.has_turns and not self.image_columns and row.keys().isdisjoint(roles.IMAGE_FIELDS)
        binary = [] if is_seeking else self._binary
        for name in binary:
            for number, value in enumerate(map(roles.bytes_or_path, roles.items_in(row.get(name)))):
                suffix = (f"{number}-" if number else "") + self._suffix_for(name)
                if isinstance(value, str):  # Its file was not found, and the caption must not pass for the whole row.
                    refuse_media({self._suffix_for(name): value})
                    members[f"{suffix}.path"] = value.encode(errors="backslashreplace")
                elif value is not None:
                    members[suffix] = value
        for record in super().parse(without(row, KEY, *binary)):
            record.key, record.members = row.get(KEY), members
            yield record

    @cached_property
    def names(self) -> list[str]:
        names = [name for name in super().names if name not in (KEY, "__url__", "json", *self._binary)]
        is_joined = any(shard.joined for shard in self.shards)  # A selection may replace captions in any row.
        return list(dict.fromkeys([*names, "txt"])) if is_joined and roles.match(names, roles.CAPTIONS) else names

    @cached_property
    def _pieces(self) -> tuple[list[Path], bool]:
        is_folder = self.path.is_dir() and self.name == "parquet"
        return parquet_pieces(self.path, self.options.split) if is_folder else ([], False)

    def _suffix_for(self, column: str) -> str:
        """The member that a column of bytes becomes."""
        suffix = re.sub(r"[^a-z0-9_.-]", "_", column.lower()).lstrip("_.") or "bin"
        if declared := self.schema.suffixes.get(column):
            return f"{suffix}.{declared}"
        return f"other.{suffix}" if suffix in IMAGE_SUFFIXES else suffix

    def _rows_with_schemas(self) -> Iterator[tuple[tuple[str, TableRow] | Rejected, Schema]]:
        for shard in self.shards:
            if not isinstance(shard.whole, TableShard):
                raise UsageError(f"{shard.label} is neither parquet nor MDS")
            table = shard.whole.rows()
            chosen = SelectedShard(table, shard.choice) if isinstance(shard, SelectedShard) else table
            for entry in stored_samples(chosen):
                yield entry if isinstance(entry, Rejected) else (entry[0], _row(entry[1], table.schema)), table.schema

    @cached_property
    def schema(self) -> Schema:
        """That of the first file with a row."""
        return next((schema for row, schema in self._rows_with_schemas() if not isinstance(row, Rejected)), Schema())

    @cached_property
    def _binary(self) -> list[str]:
        """Columns of bytes that are neither the image nor text, such as masks and latents. They become members."""
        binary, options = self.schema.binary, self.options
        named = filter(None, (options.caption_column, options.label_column, options.phrase_column))
        used = {*self.image_columns, *roles.match(binary, [*_TEXT_IN_BYTES, *named])}
        return [name for name in binary if name not in used and name not in video_fields(binary)]


class ParquetFolder(Parquet):
    """Parquet files below a folder. Those beside img2dataset's folders of images have only their URLs."""

    suffixes = ()

    def fits(self) -> bool:
        return bool(self._pieces[0]) and (bool(self.image_columns) or not ImageFolder(self.path, self.options).fits())


class Mds(Parquet):
    name = "mds"
    suffixes = ()

    def fits(self) -> bool:
        index = self.path if self.path.name == "index.json" else self.path / "index.json"
        return '"column_encodings"' in self.head(index, 1 << 16)


def open_stored(location: str, options: Options) -> Shards | Parquet:
    """Shards in whichever format they prove to have."""
    find_holes(shards := locate(location, options.storage))
    layout = Shards if not are_tables(shards) else Mds if MDS_NAME.search(shards[0].name) else Parquet
    source: Shards | Parquet = layout(location, options)
    source.shards = shards
    return source


def _row(stored: TableRow, schema: Schema) -> TableRow:
    types = schema.types
    row = without(stored, "__url__", None if KEY in types else KEY)
    for name, value in row.items():
        if isinstance(value, bytes) and (name not in types or roles.folded(name) in _TEXT_IN_BYTES):
            row[name] = value.decode(errors="surrogateescape")
    if "cls" in row and "cls" not in types:  # A selection's label replaces the stored one.
        row[ColumnRoles.of(schema).integer_label or "cls"] = int(row.pop("cls"))
    if "json" not in row:
        return row
    fields = decoded_json(row.pop("json"))  # As in shards that were turned into parquet.
    return (fields if isinstance(fields, dict) else {"json": fields}) | row


def are_tables(shards: list[Shard]) -> bool:
    return isinstance(shards[0].whole, TableShard)
