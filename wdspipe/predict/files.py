"""A file with a row for each sample, as JSON lines, parquet or CSV. `--join` takes all three."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import methodcaller
from typing import Any, BinaryIO, TypeAlias

import orjson

from wdspipe.curate.results import OutputFile, write_csv
from wdspipe.errors import DataError, UsageError, require
from wdspipe.shards.content import CONTENT_ID
from wdspipe.storage import urls

Chunks: TypeAlias = Callable[[], Iterable[bytes]]
"""Gives JSON lines, some at a time. It may be called twice, since a table's columns come before its rows."""

_SUFFIXES = (".jsonl", ".parquet", ".csv")
_GROUP_ROWS = 4096
_LISTED = methodcaller("tolist")
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY


def rows_file(out: object) -> OutputFile:
    """Refuse now what could not be written at the end of a long job."""
    file = OutputFile(urls.normalize(str(out)))
    if file.suffix not in _SUFFIXES or os.path.isdir(file.url) or urls.is_http(file.url) or urls.is_pipe(file.url):
        raise UsageError(f"the output is a file that ends in {', '.join(_SUFFIXES)}, here or in a store, not {file}")
    if file.suffix == ".parquet":
        require("pyarrow.parquet", extra="parquet", purpose="writing parquet")
    return file


def line_of(row: dict[str, Any]) -> bytes:
    """Arrays and tensors become lists, and NaN becomes null. Raises `TypeError` for what JSON cannot hold."""
    return orjson.dumps(row, _LISTED, _OPTIONS)


def lines_of(keys: Sequence[str], rows: Sequence[Mapping[str, Any]], ids: Sequence[str]) -> list[bytes]:
    """The same for several samples' columns, each between its key and its content id."""
    return [
        orjson.dumps({"key": key, **columns, CONTENT_ID: content}, _LISTED, _OPTIONS)
        for key, columns, content in zip(keys, rows, ids, strict=True)
    ]


def write_rows(out: OutputFile, chunks: Chunks) -> None:
    with out.open() as file:
        if out.suffix == ".parquet":
            _write_parquet(file, chunks)
        elif out.suffix == ".csv":
            _write_csv(file, chunks)
        else:
            file.writelines(chunks())


def _rows(chunks: Chunks) -> Iterator[dict[str, Any]]:
    return (orjson.loads(line) for chunk in chunks() for line in chunk.splitlines())


def _groups(chunks: Chunks) -> Iterator[list[dict[str, Any]]]:
    rows = _rows(chunks)
    return iter(lambda: list(islice(rows, _GROUP_ROWS)), [])


def _write_csv(file: BinaryIO, chunks: Chunks) -> None:
    names = list(dict.fromkeys(name for row in _rows(chunks) for name in row))
    text = io.TextIOWrapper(file, "utf-8", newline="")
    write_csv(names, ([row.get(name) for name in names] for row in _rows(chunks)), text)
    text.detach()


def _write_parquet(file: BinaryIO, chunks: Chunks) -> None:
    import pyarrow.parquet

    try:
        schemas = {pyarrow.schema(pyarrow.infer_type(rows)): None for rows in _groups(chunks)}
        schema = pyarrow.unify_schemas(list(schemas), promote_options="permissive")
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for rows in _groups(chunks):
                writer.write_table(pyarrow.Table.from_pylist(rows, schema))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise DataError(f"parquet needs one type for each column ({error}): JSON lines take any values") from None
