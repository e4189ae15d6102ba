"""What the verbs share that run a function over all shards, or work on the table that results."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from wdspipe.cli.options import option
from wdspipe.cli.printing import counted, plain, print_counts, print_json, print_written, progress
from wdspipe.processes import Work, default_workers

if TYPE_CHECKING:
    from wdspipe.curate.joining import Match
    from wdspipe.predict.mapping import MapReport

JOINS = option("FILE", "Add the columns of a parquet, CSV or JSON lines file, by its column key. Repeatable.", "--join")
ENCODING = option("NAME", "That of the text files given, as in cp1252.  [default: UTF-8]")
CLUSTER = option("ADDRESS", "Read the shards on this Dask scheduler's workers.")
ROWS_FILE = option("FILE", "The .jsonl, .parquet or .csv file to write.", "--out", "-o", default=...)


def work_of(workers: int | None, cluster: str | None = None) -> Work:
    return Work(workers or default_workers(), cluster, progress)


def print_mapped(report: "MapReport", out: str, as_json: bool) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print_json(vars(report))
        return
    reused = f"already made by an earlier job: {report.reused:,}" if report.reused else ""
    print_written(counted(report.rows, "row"), out, reused)
    print_counts("Failed on", +report.failed, "sample", listed_in=report.failed_file)


def describe_match(match: "Match") -> str:
    missed = f"; no sample has the key {match.unmatched!r}" if match.unmatched is not None else ""
    others = f", nor {match.rows - match.matched - 1:,} more" if missed and match.rows - match.matched > 1 else ""
    return plain(f"{match.path.name}: {match.matched:,} of {counted(match.rows, 'row')} matched{missed}{others}")


def print_matches(matches: Iterable["Match"]) -> None:
    for match in matches:
        print(describe_match(match), file=sys.stderr)
