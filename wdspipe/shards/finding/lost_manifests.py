"""Tars that should have a manifest, and show none: their conversion is unfinished, or their store is in trouble.

Taking them for another program's would train on half a set, or give one rank another plan than the others.
"""

import glob
from collections.abc import Iterator, Sequence

from wdspipe.errors import DataError
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.manifest import HIDDEN, MANIFEST, folder_listing, has_index, job_records
from wdspipe.shards.shard import Shard
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage
from wdspipe.storage.retry import holds_for_a_while
from wdspipe.threads import map_in_threads

_THREADS = 32


def locate_whole(shards: patterns.Locations, storage: Storage | None) -> list[Shard]:
    """As `locate`, for training. Raises `DataError` for a set whose manifest stays away."""
    shards = list(shards) if isinstance(shards, Iterator) else shards
    found = locate(shards, storage)
    doubted = _unlisted_but_indexed(found)
    return locate(shards, storage) if any(map_in_threads(_has_manifest_again, doubted, _THREADS)) else found


def check_still_unlisted(shards: Sequence[Shard]) -> None:
    """Of shards that have just been read. Their store may have denied manifest and index when they were located."""
    if indexed := _unlisted_but_indexed([shard for shard in shards if not urls.is_local(shard.url)]):
        raise DataError(
            f"{indexed[0].label} has an index that was not to be had when this loader was built, so other ranks may "
            "have another plan: build it again"
        )


def _unlisted_but_indexed(shards: Sequence[Shard]) -> list[Shard]:
    """The first of each folder. Who skips what is missing does without a manifest too."""
    unlisted = [shard for shard in shards if shard.count is None and not shard.storage.skip_missing]
    firsts = list({urls.parent(shard.url): shard for shard in reversed(unlisted)}.values())
    return [shard for shard, has in zip(firsts, map_in_threads(_has_index, firsts, _THREADS), strict=True) if has]


def _has_index(shard: Shard) -> bool:
    is_plain = shard.url.endswith(".tar") and not urls.is_pipe(shard.url)  # A signed URL opens one file only.
    return is_plain and has_index(shard.url, shard.storage)


def _has_manifest_again(shard: Shard) -> bool:
    """On this machine, a finished set whose manifest was removed looks the same to all ranks, and may be read."""
    folder, storage = urls.parent(shard.url), shard.storage
    if urls.is_local(folder):
        if folder_listing(folder, storage) or not _is_unfinished(folder, storage):
            return False
    elif not holds_for_a_while(lambda: shard.name not in folder_listing(folder, storage)):
        return True
    cause = "" if urls.is_local(folder) else ", or its store is in trouble"
    raise DataError(
        f"no {MANIFEST} lists {shard.label}, so its conversion is unfinished{cause}. To train on the shards as they "
        "are, run `wdspipe index`"
    )


def _is_unfinished(folder: str, storage: Storage) -> bool:
    """Whether what wrote there has left its work folder, or a record without a result."""
    _, (first, *_) = job_records(folder, storage)
    if first is not None:
        return "finished" not in first
    return bool(glob.glob(f"{glob.escape(folder)}/{HIDDEN}/work*"))
