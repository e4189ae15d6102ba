"""Chunks: groups of records, cut without regard to the workers, that a worker turns into staged samples.

A chunk leaves two files in the work folder. Its data holds the samples, but only the path of an image that passes
through. Its result says what became of each record, which is all that planning the shards needs.
"""

import json
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from wdspipe.convert.images import File
from wdspipe.convert.samples import may_be_in_old_form
from wdspipe.convert.settings import Settings
from wdspipe.convert.staging import Files, SourceItem, Stage, find_files
from wdspipe.convert.transforming import code_digest
from wdspipe.convert.videos import video_bytes
from wdspipe.errors import Skip, UsageError
from wdspipe.shards.tar.writer import stored_key
from wdspipe.shards.writing.jobs import VERSION, SourceChanged
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.image_paths import ImageResolver
from wdspipe.sources.videos import with_videos_lifted
from wdspipe.storage.atomic import write_atomically

_IMAGE_TYPES = bytes | str | Path | None
_MOST_RECORDS = 1000
_MOST_BYTES = 32 << 20


class ChunkDigest(NamedTuple):
    """`stamp` is of a chunk's records and of its files' sizes and times, and `content` of what was made of them."""

    stamp: str
    content: str


@dataclass(frozen=True)
class Chunk:
    """A worker's task. `work` is None when nothing is to be staged, and `digest` is known if the job had finished.

    `unique` numbers the items that are known to be no duplicates.
    """

    number: int
    items: list[SourceItem]
    settings: Settings
    inner_settings: Settings
    resolver: ImageResolver
    work: Path | None
    digest: ChunkDigest | None = None
    is_appended: bool = False
    unique: tuple[int, ...] = ()
    needs_data: bool = False


class ChunkResult(NamedTuple):
    """What became of each record of a chunk, and a sample or two in short."""

    digest: ChunkDigest
    data_checksum: str
    outcomes: list[Any]
    shown: list[dict[str, Any]]


def data_path(work: Path, number: int) -> Path:
    return work / f"{number:06d}.data"


def cut_chunks(items: Iterable[SourceItem]) -> Iterator[list[SourceItem]]:
    """Early chunks are short, so that a small source keeps all workers busy too."""
    chunk: list[SourceItem] = []
    size = 0
    held: object = None
    for count, item in enumerate(items):
        chunk.append(item)
        if isinstance(item, Record):
            size += len(item.caption or "") + video_bytes(item)
            for value in (*item.members.values(), *item.more_images):
                size += len(value) if isinstance(value, bytes) else 0
            size += len(item.image) if isinstance(item.image, bytes) and item.image is not held else 0
            held = item.image
        if len(chunk) >= min(20 + count // 8, _MOST_RECORDS) or size >= _MOST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def keyed(records: Iterable[Record | Rejected], settings: Settings, first_key: int = 0) -> Iterator[SourceItem]:
    """Each record with its key, the format of its boxes, and its videos."""
    number = first_key
    for record in records:
        if isinstance(record, Rejected):
            yield record
            continue
        if not isinstance(record, Record) or not isinstance(record.image, _IMAGE_TYPES):
            raise UsageError("a source must yield Rejected, or Record with an image that is bytes, a name or a Path")
        key = (record.key and stored_key(record.key)) or f"{number:09d}"
        number += 1
        # A copy, since a source may reuse its record. `dataclasses.replace` takes several times as long.
        own = Record(**vars(record))
        own.key, own.box_format = key, settings.box_format or record.box_format
        yield with_videos_lifted(own, settings.image_column)


def is_only_copied(chunk: Chunk) -> bool:
    """Whether its samples are JPEGs from other shards that nothing looks into. Sending those is most of their cost."""
    settings = chunk.settings
    if not settings.keeps_images or settings.transform or settings.logits or settings.ignore_fields:
        return False
    records = (item for item in chunk.items if isinstance(item, Record))
    return all(record.suffix in ("jpg", "jpeg") and not may_be_in_old_form(record) for record in records)


def stage_chunk(chunk: Chunk) -> tuple[ChunkResult, list[str]]:
    """Stage a chunk, unless an earlier try has. Gives its result, and the image files that it names.

    Raises:
        SourceChanged: an earlier try made something else of it.
    """
    files = find_files(chunk.items, chunk.resolver)
    used = [file.path for file in files.values() if isinstance(file, File)]
    stamp = _stamp(chunk, files)
    path = chunk.work and data_path(chunk.work, chunk.number)
    earlier = path and _earlier_result(path)
    if path and earlier and earlier.digest.stamp == stamp and (not chunk.needs_data or _has_data(path, earlier)):
        return earlier, used
    if chunk.digest and chunk.digest.stamp == stamp and chunk.work is None:
        return ChunkResult(chunk.digest, "", [], []), used

    stage = Stage(chunk.settings, chunk.inner_settings, files, is_appended=chunk.is_appended)
    unique = set(chunk.unique)
    outcomes = [stage.add(item, is_unique=number in unique) for number, item in enumerate(chunk.items)]
    data = stage.data.getvalue()
    result = ChunkResult(
        ChunkDigest(stamp, stage.digest.hexdigest()), xxh3_64_hexdigest(data), outcomes, stage.first_samples.shown
    )
    expected = earlier.digest if earlier else chunk.digest
    if expected and expected.content != result.digest.content:
        places = [item.where for item in chunk.items if not isinstance(item, Skip) and item.where] or ["one", "another"]
        raise SourceChanged(f"between {places[0]} and {places[-1]}")
    if path:  # Neither waits for the disk, since a rerun checks what it finds.
        if chunk.needs_data:
            write_atomically(path, data, sync=False)
        write_atomically(path.with_suffix(".json"), json.dumps(result).encode(), sync=False)
    return result, used


def _stamp(chunk: Chunk, files: Files) -> str:
    states: list[object] = []
    for file in files.values():
        with suppress(OSError, ValueError):
            status = os.stat(file.path) if isinstance(file, File) else None
            states.append(status and (file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if function := chunk.settings.function:
        states.append(code_digest(function))
    digest = xxh3_64()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # No memo, so that equal values give equal bytes.
    pickler.dump((VERSION, chunk.items, chunk.unique, states))
    return digest.hexdigest()


def _earlier_result(data: Path) -> ChunkResult | None:
    try:
        digest, checksum, outcomes, shown = json.loads(data.with_suffix(".json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return ChunkResult(ChunkDigest(*digest), checksum, outcomes, shown)


def _has_data(data: Path, result: ChunkResult) -> bool:
    return data.exists() and xxh3_64_hexdigest(data.read_bytes()) == result.data_checksum
