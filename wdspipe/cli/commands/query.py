"""`wdspipe query`"""

import io
import os
import re
import sys
from itertools import chain, islice
from pathlib import Path

from wdspipe.cli import jobs, options
from wdspipe.cli.options import argument, option
from wdspipe.cli.printing import counted, plain, print_table, print_written
from wdspipe.curate.joining import JoinedFiles, joined_table
from wdspipe.curate.results import as_text, columns_in, guarded, rows_of, write_csv, write_json
from wdspipe.curate.sql import Database, explained, literal, write_parquet
from wdspipe.errors import UsageError
from wdspipe.inspect.text import shortened
from wdspipe.shards.finding.locate import locate
from wdspipe.storage import urls
from wdspipe.storage.atomic import open_atomically

_FORMATS = (".parquet", ".csv", ".tsv", ".json", ".jsonl")
_SHOWN_ROWS, _SHOWN_CHARACTERS = 40, 60
_OUT_HELP = f"Write the result to {', '.join(_FORMATS)}."


def query(
    arguments: list[str] = argument("SHARDS... [SQL]", "DuckDB's SQL, in which the table is called samples."),
    joins: list[Path] | None = jobs.JOINS,
    out: Path | None = option("FILE", _OUT_HELP, "--out", "-o"),
    as_json: bool = options.AS_JSON,
    encoding: str | None = jobs.ENCODING,
    workers: int | None = options.WORKERS,
    cluster: str | None = jobs.CLUSTER,
) -> None:
    """Run SQL over a table with a row for each sample.

    Its columns are key, shard, position, bytes, caption, width, height, boxes, phrases, cls, content_id, the fields of
    json, and tag_NAME for each tag. The table is built once and kept. Without SQL, the result is the whole table.

    Example: wdspipe query shards/demo "SELECT boxes, count(*) FROM samples GROUP BY boxes ORDER BY boxes"
    """
    has_sql = len(arguments) > 1 and _is_sql(arguments[-1])
    shards, text = (arguments[:-1], arguments[-1]) if has_sql else (arguments, "FROM samples")
    if out is not None and out.suffix.lower() not in _FORMATS:
        raise UsageError(f"the suffix of {out} must say what to write: {', '.join(_FORMATS)}")
    work, files = jobs.work_of(workers, cluster), JoinedFiles(joins or (), encoding)
    with joined_table(locate(shards), work, files) as joiner, explained(joiner.database):
        database = joiner.database
        jobs.print_matches(joiner.joined)
        *before, last = database.extract_statements(text) or database.extract_statements("FROM samples")
        for statement in before:
            database.execute(statement)
        if out is not None:
            print_written(counted(_write(database, last.query, out), "row"), str(out))
        elif as_json:
            write_json(columns_in(database.execute(last))[0], rows_of(database), sys.stdout)
        else:
            _print(database.execute(last))


def _is_sql(argument: str) -> bool:
    """Whether the last argument is SQL, which has spaces or a comparison, as a location seldom has."""
    is_location = urls.is_pipe(argument) or urls.scheme(argument) or os.path.lexists(argument)
    return not is_location and bool(re.search(r"[\s=<>]", argument)) and not re.match(r"\S*[^/*]/", argument)


def _write(database: Database, text: str, out: Path) -> int:
    suffix = out.suffix.lower()
    out.parent.mkdir(parents=True, exist_ok=True)
    if suffix == ".parquet":
        return write_parquet(database, f"FROM query({literal(text)})", out)
    names, _ = columns_in(database.execute(text))
    with open_atomically(out) as file:
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        if suffix in (".json", ".jsonl"):
            count = write_json(names, rows_of(database), stream, lines=suffix == ".jsonl")
        else:
            count = write_csv(names, rows_of(database), stream, "," if suffix == ".csv" else "\t")
        stream.detach()
    return count


def _print(result: Database) -> None:
    """A terminal gets the first rows in columns, and a pipe gets all, between tabs."""
    names, types = columns_in(result)
    rows, heading = rows_of(result), list(map(plain, names))
    if not sys.stdout.isatty():
        for row in chain([names], rows):  # A pipe often ends in a file that a spreadsheet opens.
            cells_of_row = (plain(guarded(cell) if isinstance(cell, str) else as_text(cell)) for cell in row)
            sys.stdout.write("\t".join(cells_of_row) + "\n")
        return
    first = list(islice(rows, _SHOWN_ROWS + 1))
    sides = "".join(">" if re.search("INT$|DOUBLE$|FLOAT$|^DECIMAL", kind) else "<" for kind in types)
    cells = [[shortened(plain(as_text(cell)), _SHOWN_CHARACTERS) for cell in row] for row in first[:_SHOWN_ROWS]]
    print_table(cells, sides, heading)
    if len(first) > _SHOWN_ROWS:
        print(f"These are the first {_SHOWN_ROWS} rows; a pipe, --json or -o gets them all.")
