"""A parquet file, read in place: by row group, and only the needed columns.

A row cannot be reached without unpacking those before it in its group, so these shards are never `indexed`,
and a loader streams them.
"""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from typing import Any
from urllib.parse import unquote

from wdspipe.errors import StorageError, require
from wdspipe.shards.members import safe_key
from wdspipe.shards.recent import CAPACITY_BYTES, recent
from wdspipe.shards.shard import Damage, Members, RawSample, Wanted
from wdspipe.shards.tables.roles import LABELS, ColumnRoles, ColumnType, Schema, match, subject_kind
from wdspipe.shards.tables.shard import AsStored, CorruptShard, MemberMap, TableShard
from wdspipe.shards.window import REMOTE_READ_BYTES, Window
from wdspipe.storage import urls

PIECE_ROWS = 64
"""Rows that are unpacked together, and so the most that damage near them can take along."""

_FEATURE_SUFFIXES = {"Video": "mp4", "Audio": "wav", "Pdf": "pdf"}
_LOCAL_READ_BYTES = 1 << 20
_PARTITION = re.compile(r"[^=]+=[^=]*")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def arrow() -> Any:
    require("pyarrow.parquet", extra="parquet", purpose="reading parquet")
    return require("pyarrow", extra="parquet", purpose="reading parquet")


class ParquetShard(TableShard):
    def read_footer(self) -> None:
        """Fill in `count`, `size`, `fields` and `classes`. Raises `StorageError` for an unreadable file."""
        with self._open():
            pass

    def import_reader(self) -> None:
        arrow()

    def count_samples(self) -> int:
        try:
            self.read_footer()
        except CorruptShard:
            self.count = self.count or 1  # The position at which it is reported.
        return self.count or 0

    @cached_property
    def _stem(self) -> str:
        """Each partition's files may have the same names."""
        return "".join(f"{safe_key(folder)}/" for folder in self._partition_folders) + super()._stem

    @cached_property
    def _partition_folders(self) -> list[str]:
        """The folders named `column=value` that the file lies in, as Hive and Spark write them."""
        folders = urls.parent(self.label).split("/")
        return list(takewhile(_PARTITION.fullmatch, reversed(folders)))[::-1]

    @cached_property
    def _partition(self) -> dict[str, int | str | None]:
        """The columns whose values stand in the folders' names, and not in the file."""
        pairs = (map(unquote, folder.split("=")) for folder in self._partition_folders)
        return {
            name: int(value) if _INTEGER.fullmatch(value) else None if value == _NULL_PARTITION else value
            for name, value in pairs
        }

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        with self._open(members) as (file, columns):
            for group, rows in enumerate(_row_groups(file)):
                last = next(filter(wanted, reversed(rows)), None)
                if last is not None:
                    with closing(_pieces(file, group, rows, columns)) as pieces:
                        for span, piece in pieces:
                            positions = list(filter(wanted, span))
                            yield from zip(positions, self._samples(piece, span, positions, columns), strict=True)
                            if last in span:
                                break
                yield rows.stop - 1, None

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        taken: list[RawSample | Damage] = []
        for position in positions:
            spans = recent.get((self._token, members))
            rows = next((rows for rows in spans or () if position in rows), None)
            held = rows and recent.get((self._token, members, position - (position - rows.start) % PIECE_ROWS))
            span, piece, columns = held or self._unpack_near(position, members)
            taken += self._samples(piece, span, [position], columns)
        return taken

    def _unpack_near(self, position: int, members: Members) -> tuple[range, Any, AsStored]:
        """The piece with this row. The rest of its group is remembered too, as far as there is room."""
        with self._open(members) as (file, columns):
            groups = _row_groups(file)
            found = range(position, position + 1), "the file holds fewer rows than are listed for it", columns
            beyond = 0
            for group, rows in enumerate(groups):
                for span, piece in _pieces(file, group, rows, columns) if position in rows else ():
                    size = len(span) if isinstance(piece, str) else piece.get_total_buffer_size()
                    recent.put((self._token, members, span.start), (span, piece, columns), size + 1024)
                    if position in span:
                        found = span, piece, columns
                    beyond += size if span.start > position else 0
                    if beyond > CAPACITY_BYTES // 2:
                        break
        recent.put((self._token, members), groups, 64 * len(groups))
        return found

    def _samples(
        self, piece: Any, span: range, positions: list[int], columns: AsStored
    ) -> Iterator[RawSample | Damage]:
        if isinstance(piece, str):
            yield from (self._bad_row(position, "corrupt row group", piece) for position in positions)
            return
        arrays = {name: piece.column(name) for name in piece.schema.names}
        for position in positions:
            try:
                row = {name: array[position - span.start].as_py() for name, array in arrays.items()}
            except (ValueError, OverflowError, KeyError) as error:  # Text that is not UTF-8, a date out of range.
                yield self._bad_row(position, "unreadable row", error)
            else:
                yield self._sample(position, self._partition | row, columns)

    @contextmanager
    def _open(self, members: Members = None) -> Iterator[tuple[Any, AsStored]]:
        pyarrow = arrow()
        size = self.storage.size(self.url)
        if size is None:
            raise CorruptShard("parquet is read from its end, and this location does not tell its size")
        with self.storage.ranges(self.url) as read:
            try:
                # Without threads or reading ahead, Arrow is safe after a fork and holds a page at a time.
                file = pyarrow.parquet.ParquetFile(
                    Window(read, 0, size),
                    buffer_size=_LOCAL_READ_BYTES if urls.is_local(self.url) else REMOTE_READ_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                count = sum(map(len, _row_groups(file)))
                schema = schema_of(file.schema_arrow)
            except StorageError:
                raise
            except (pyarrow.ArrowException, OSError, ValueError) as error:
                raise CorruptShard(f"it is cut, or is not parquet: {error}") from None
            types = dict(schema.types)
            for name, value in self._partition.items():
                is_label = isinstance(value, int) and bool(match([name], LABELS))  # A folder `y=2024` is no label.
                types.setdefault(name, ColumnType.INTEGER if is_label else ColumnType.OTHER)
            self.schema = replace(schema, types=types)
            if self.count is None or self.size != size:
                self.count, self.size = count, size
            self.fields = dict.fromkeys(MemberMap(self.schema, None).on_offer, count)
            self.classes = schema.classes.get(ColumnRoles.of(self.schema).integer_label or "")
            yield file, self._columns(members)


def _row_groups(file: Any) -> list[range]:
    footer = file.metadata
    counts = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    if sum(counts) != footer.num_rows or min(counts, default=0) < 0:
        raise CorruptShard("the counts in its footer do not add up")
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _pieces(file: Any, group: int, rows: range, columns: AsStored) -> Generator[tuple[range, Any], None, None]:
    """Every row of a group, as positions with their record batch, or with the reason why there is none."""
    pyarrow = arrow()
    start, failure = rows.start, "it holds fewer rows than the footer says"
    stored = [name for name in columns.to_read if name in file.schema_arrow.names]
    try:
        for piece in file.iter_batches(PIECE_ROWS, [group], stored, use_threads=False):
            piece.validate()
            yield range(start, min(start + piece.num_rows, rows.stop)), piece
            start += piece.num_rows
    except StorageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        failure = str(error)
    for first in range(start, rows.stop, PIECE_ROWS):
        yield range(first, min(first + PIECE_ROWS, rows.stop)), failure


def schema_of(stored: Any) -> Schema:
    """Of an Arrow schema. Columns that share a name cannot be read, and are left out."""
    features, names = _features(stored), stored.names
    kinds = {name: _feature_kind(features.get(name)) for name in names if names.count(name) == 1}
    types = {name: _column_type(stored.field(name).type, kind) for name, kind in kinds.items()}
    suffixes = {name: _FEATURE_SUFFIXES[kind] for name, kind in kinds.items() if kind in _FEATURE_SUFFIXES}
    unnamed = {name: suffix for name, suffix in suffixes.items() if not subject_kind(name)}
    return Schema(types, dict(_class_names(features, ())), unnamed)


def _feature_kind(feature: Any) -> str:
    """The type of a feature, or of the items of a list, such as "Image"."""
    if isinstance(feature, list) and feature:
        return _feature_kind(feature[0])
    if not isinstance(feature, dict):
        return ""
    return _feature_kind(feature["feature"]) if "feature" in feature else str(feature.get("_type"))


def _class_names(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    if isinstance(feature, list) and feature:
        yield from _class_names(feature[0], path)
    elif isinstance(feature, dict) and "_type" not in feature:
        for name, inner in feature.items():
            yield from _class_names(inner, (*path, name))
    elif isinstance(feature, dict) and isinstance(feature.get("names"), list):
        yield ".".join(path), list(map(str, feature["names"]))
    elif isinstance(feature, dict):
        yield from _class_names(feature.get("feature"), path)


def _features(schema: Any) -> dict[str, Any]:
    """What Hugging Face's `datasets` noted about each column."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        return {}


def _column_type(stored: Any, feature_kind: str) -> ColumnType:
    types = arrow().types
    if types.is_dictionary(stored):
        stored = stored.value_type
    if types.is_integer(stored):
        return ColumnType.INTEGER
    if str(stored) in ("string", "large_string", "string_view"):
        return ColumnType.TEXT
    stored = getattr(stored, "value_type", stored)
    if types.is_struct(stored) and stored.get_field_index("bytes") >= 0:
        stored = stored.field("bytes").type
        if types.is_null(stored):  # Every row has only a path.
            stored = arrow().binary()
    if "binary" not in str(stored).partition("<")[0]:
        return ColumnType.OTHER
    return ColumnType.IMAGE if feature_kind == "Image" else ColumnType.BINARY
