"""What is learned by reading a set, cached as a file for each shard so that no shard is read for it twice."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from wdspipe.processes import Work
from wdspipe.shards.mapping import LocalFolder, Receipts, choice_digest, digest_of, map_shards
from wdspipe.shards.reading import nothing_readable
from wdspipe.shards.shard import MISSING_SHARD, Damage, Shard
from wdspipe.shards.stamps import Stamp, completed, stamp_of
from wdspipe.shards.visits import Stretch, Visit
from wdspipe.storage.user_cache import digest, user_cache_folder

logger = logging.getLogger("wdspipe")

Extract: TypeAlias = Callable[[Visit], tuple[bytes, dict[str, Any]]]
"""Turns a visit to a shard into a file's bytes and some notes.

A note called "warning" is logged, and means that a later try may do better, so that the file is not reused.
"""


class CachedFile(NamedTuple):
    """One shard's file, with the `end`, `readable` and `damage` of its receipt. `source` says what it was made from."""

    path: Path
    source: str
    end: int
    readable: int
    damage: list[Damage]
    stamp: Stamp | None
    notes: dict[str, Any]


def tables_folder() -> Path:
    folder = user_cache_folder().absolute() / "tables"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached_files(
    shards: Sequence[Shard], name: str, version: int, suffix: str, make: Extract, work: Work
) -> list[CachedFile]:
    """A file for each shard. Those that are absent or out of date are made, and each is kept as it arrives."""
    folder = tables_folder()

    def file_name(stretch: Stretch) -> str:
        return digest_of(digest(stretch.shard.url), choice_digest(stretch.shard)) + suffix

    receipts = Receipts(LocalFolder(folder), (name, version), file_name)
    files = []
    for made in map_shards(shards, partial(_extract, make), work, receipts=receipts, title=name):
        path, source = folder.joinpath(*made.files), digest_of(made.function, made.source)
        stamp = made.result["stamp"] and Stamp(**made.result["stamp"])
        files.append(CachedFile(path, source, made.end, made.readable, made.damage, stamp, made.result["notes"]))
    damage = [damage for file in files for damage in file.damage]
    if damage and not any(file.readable for file in files):
        raise nothing_readable(damage[0])
    for warning in [*damage, *{file.notes["warning"] for file in files if "warning" in file.notes}]:
        logger.warning("%s", warning)
    return files


def _extract(make: Extract, visit: Visit) -> dict[str, Any]:
    shard = visit.shard
    stamp = stamp_of(shard.whole)
    visit.data, notes = make(visit)
    if stamp and shard.whole is shard:
        stamp = completed(stamp, shard)  # A selection needs the checksum, to know a copy of the shard.
    first_of_each_kind: dict[str, Damage] = {}
    for damage in visit.damage:
        first_of_each_kind.setdefault(damage.reason, damage)
    visit.damage = list(first_of_each_kind.values())
    visit.is_final = "warning" not in notes and MISSING_SHARD not in first_of_each_kind
    return {"notes": notes, "stamp": stamp and asdict(stamp)}
