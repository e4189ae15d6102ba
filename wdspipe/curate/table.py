"""The table `samples`: a row for each sample of a set, in one parquet file that is kept for next time."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import zstandard

from wdspipe.curate import sql
from wdspipe.curate.fields import Fields, column_names, stored_name
from wdspipe.curate.sql import Database, file_literal, literal, quoted
from wdspipe.inspect.cache import CachedFile, cached_files, tables_folder
from wdspipe.inspect.shown import RegionReader, readable, shown_size, shown_text, shown_videos
from wdspipe.processes import Work
from wdspipe.samples.members import KIND, sample_size
from wdspipe.samples.sample import Sample
from wdspipe.shards.mapping import digest_of
from wdspipe.shards.shard import Shard
from wdspipe.shards.visits import Visit

VERSION = 5
COLUMNS = {
    "key": "VARCHAR",
    "shard": "VARCHAR",
    "position": "BIGINT",
    "bytes": "BIGINT",
    "caption": "VARCHAR",
    "width": "BIGINT",
    "height": "BIGINT",
    "boxes": "BIGINT",
    "phrases": "VARCHAR[]",
    "cls": "BIGINT",
    "content_id": "VARCHAR",
}
"""What every table has, before the fields of `json`."""
BEST_FIRST = "width * height DESC, position"
"""The order in which the first of a group of near copies is the one to keep."""

_GROUP_BYTES = 16 * 10**6


@dataclass(frozen=True)
class SampleTable:
    """The built table. `starts` has each shard's first position, and then the set's end. `fields` has SQL types.

    All shards lie under `folder`. The column `shard` holds their `names`, which are the rest of their locations.
    """

    path: Path
    shards: Sequence[Shard]
    files: Sequence[CachedFile]
    starts: Sequence[int]
    fields: dict[str, str]
    folder: str
    names: Sequence[str]


def build_table(shards: Sequence[Shard], work: Work) -> SampleTable:
    """The set's table. Only shards that are new, or have changed since the last time, are read."""
    sql.duckdb()  # Its absence should show before the shards are read.
    files = cached_files(shards, "table", VERSION, ".jsonl.zst", _lines, work)
    starts = [0, *accumulate(file.end for file in files)]
    of_set, content = digest_of([file.path.name for file in files]), digest_of([file.source for file in files])
    fields = Fields.merged(file.notes for file in files)
    path = tables_folder() / f"{of_set}-{content}.parquet"
    folder = "".join(os.path.commonprefix([shard.label for shard in shards]).rpartition("/")[:2])  # noqa: RUF071
    names = [shard.label.removeprefix(folder) for shard in shards]
    table = SampleTable(path, shards, files, starts, fields.types("the samples", numerals=True), folder, names)
    if not table.path.exists():
        for older in table.path.parent.glob(f"{of_set}-*.parquet"):
            if older != table.path:
                older.unlink(missing_ok=True)
        _assemble(table, fields)
    return table


@contextmanager
def open_table(path: Path, **settings: Any) -> Iterator[Database]:
    """A database in which `samples` is the table. So is `stored`, which joins leave as it is."""
    with sql.connect(**settings) as database:
        database.execute(f"CREATE VIEW stored AS FROM read_parquet({file_literal(path)}, hive_partitioning = false)")
        database.execute("CREATE VIEW samples AS FROM stored")
        yield database


def read_lines(paths: Sequence[Path], types: dict[str, str], longest_line: int) -> str:
    """The SQL that reads files of `Fields.line`."""
    files = ", ".join(map(file_literal, paths))
    columns = ", ".join(f"{quoted(name)}: {literal(kind)}" for name, kind in types.items())
    return (
        f"read_json([{files}], format = 'newline_delimited', columns = {{{columns}}}, hive_partitioning = false, "
        f"maximum_object_size = {max(longest_line + 1, 1 << 20)})"
    )


def _lines(visit: Visit) -> tuple[bytes, dict[str, Any]]:
    """A shard's rows as compressed JSON lines, and notes on their fields. What cannot be read is null."""
    fields, regions_of, lines = Fields(), RegionReader(), io.BytesIO()
    with zstandard.ZstdCompressor(level=1).stream_writer(lines, closefd=False) as compressed:
        for position, stored, content in visit.identified():
            sample = Sample(stored)
            row: dict[str, Any] = {"key": sample.key, "position": position, "bytes": sample_size(sample)}
            row |= {"caption": shown_text(sample), "cls": readable(sample, "label"), "content_id": content}
            if size := shown_size(sample):
                row["width"], row["height"] = size
            if (regions := regions_of(sample)) is not None:
                row["boxes"] = sum(len(region.boxes) for region in regions)
                row["phrases"] = list(dict.fromkeys(region.phrase for region in regions if region.phrase))
            compressed.write(fields.line(row, _fields_of(sample)))
    notes = fields.to_json()
    if regions_of.failure:
        notes["warning"] = f"boxes and phrases are null where a sample has logits: {regions_of.failure}"
    return lines.getvalue(), notes


def _fields_of(sample: Sample) -> dict[str, Any]:
    """With a video, its true duration, rate and count come first. What the source states of them is kept beside."""
    stated = readable(sample, "fields") or {}
    if sample.kind in ("conversation", "document"):  # A join must know that no caption replaces its text.
        stated = stated | {KIND: sample.kind}
    if not (videos := shown_videos(sample)):
        return stated
    video = videos[0][1]
    measured = {"duration": video.duration, "fps": video.fps, "frames": len(video.times)}
    return measured | {f"json_{name}" if name.lower() in measured else name: value for name, value in stated.items()}


def _assemble(table: SampleTable, fields: Fields) -> None:
    """Join the shards' files into the parquet file. Only now, with every shard read, are the types known."""
    types = table.fields
    stored = COLUMNS | {stored_name(name): kind for name, kind in types.items()}
    values = {name: quoted(name) for name in COLUMNS} | {
        "shard": "getvariable('names')[file_index::BIGINT + 1]",
        "position": "getvariable('starts')[file_index::BIGINT + 1] + position",
    }
    values |= {column: stored_name(name) for name, column in column_names(types, COLUMNS).items()}
    columns = ", ".join(f"{value} AS {quoted(column)}" for column, value in values.items())
    lines = read_lines([file.path for file in table.files], stored, fields.longest_line)
    group = min(max(_GROUP_BYTES * table.starts[-1] // max(fields.bytes, 1), 2048), sql.GROUP_ROWS)
    with sql.connect(threads=4, memory_limit=f"{500 * 10**6 + 64 * fields.longest_line + 10**6 * len(types)}B") as db:
        names = ", ".join(map(literal, table.names))
        db.execute(f"SET VARIABLE names = [{names}]; SET VARIABLE starts = {list(table.starts)}::BIGINT[]")
        sql.write_parquet(db, f"SELECT {columns} FROM {lines}", table.path, group)
