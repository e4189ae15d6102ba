"""What the user's files add to the samples on the page: joined columns, and a model's predictions."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wdspipe.curate.joining import JoinedFiles, Joiner, joined_table
from wdspipe.curate.predictions import Predictions, Reading, read_predictions
from wdspipe.curate.sql import columns_of, write_parquet
from wdspipe.curate.table import SampleTable
from wdspipe.errors import BadSample, UsageError
from wdspipe.inspect.shown import readable
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample
from wdspipe.shards.content import content_id

logger = logging.getLogger("wdspipe")

_SHOWN_AS_REPLIES = ("text", "replies")


@dataclass(frozen=True, kw_only=True)
class Files(JoinedFiles):
    """`box_style` and `processor` say how to find the marks in predictions that are only text."""

    box_style: str | None = None
    processor: str | None = None


class Additions:
    """The files, matched to the samples.

    Attributes:
        path: the table with their columns, as one file, so that no search pays for a join.
        columns: those that they add or replace.
    """

    def __init__(self, joiner: Joiner, table: SampleTable, files: Files, scratch: Path) -> None:
        self._files, self._joiner, self._lock, database = files, joiner, threading.Lock(), joiner.database
        self._reading, self._has_warned = Reading.named(files.box_style, files.processor), False
        self._predictions: Predictions | None = None
        for match in joiner.predicted:
            if {"loss", "text"} & set(map(str.lower, match.columns)) != {"loss"}:  # A file of losses has no answers.
                self._predictions = read_predictions(match.path, files.encoding)
        self.matches = joiner.predicted + joiner.joined
        named = {name for match in self.matches for name in match.columns}
        stored = columns_of(database, "stored")
        self.columns = [name for name in columns_of(database) if name in named or name not in stored]
        self.path = scratch / "samples.parquet" if self.columns else table.path
        if self.columns:
            write_parquet(database, "FROM samples", self.path)

    def columns_at(self, positions: Sequence[int]) -> dict[int, dict[str, Any]]:
        if not self.columns:
            return {}
        with self._lock:
            rows = list(self._joiner.columns_by_position(self.matches, f"SELECT unnest({list(positions)}::BIGINT[])"))
        hidden = _SHOWN_AS_REPLIES if self._predictions else ()
        return {at: {name: row[name] for name in row if name.lower() not in hidden} for at, _, row in rows}

    def predicted(self, sample: Sample) -> tuple[list[tuple[str | None, str]] | None, list[Region]]:
        """The model's answers, each after the phrase that was asked for, and their marks. None without such a file."""
        if self._predictions is None:
            return None, []
        replies, regions = self._predictions.of(sample.key, content_id(sample)), []
        for reply in replies:
            try:
                found = self._reading.regions(reply, sample)
            except (UsageError, BadSample) as error:
                if isinstance(error, UsageError) and not self._has_warned and readable(sample, "regions"):
                    logger.warning("predictions are shown without their boxes: %s", error)
                    self._has_warned = True
                continue
            regions += [Region(reply.phrase or it.phrase, it.boxes, it.image, None, it.points) for it in found]
        return [(reply.phrase, reply.text) for reply in replies], regions

    def options(self) -> list[str]:
        """Those that give `select` the same columns."""
        files = self._files
        options = ["--predictions", str(files.predictions)] if files.predictions else []
        options += [word for path in files.joins for word in ("--join", str(path))]
        return options + (["--encoding", files.encoding] if options and files.encoding else [])


@contextmanager
def added(table: SampleTable, files: Files) -> Iterator[Additions]:
    """The page's tags change, so they are left to its searches."""
    with joined_table(table, files, with_tags=False) as joiner, TemporaryDirectory(prefix="wdspipe-") as scratch:
        yield Additions(joiner, table, files, Path(scratch))
