"""SHARDS, however it was written, as a list of `Shard`s of whatever format they have.

It reads listings. Of a small set it also reads the first bytes or the footers, and it indexes a tar of tars.
"""

import os

from wdspipe.shards.finding.locator import TAR_NAME, ShardLocator, parquet_shard
from wdspipe.shards.shard import Damage, Shard
from wdspipe.shards.tar.shard import TarShard
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage

CHECKED_SHARDS = 2000
"""Up to this many local shards are compared with their listing at once. The rest are when they are read."""
OPENED_SHARDS = 256
"""In a local set of up to this many files, parquet footers are read and a tar of tars is recognised."""

_HEAD_BYTES = 1 << 16


def locate(shards: patterns.Locations, storage: Storage | None = None, *, refresh: bool = True) -> list[Shard]:
    """The shards in the order given, with those of a folder or glob sorted by name.

    Without `refresh` a listing that no longer fits its shard is left as it is, for `verify` to report.
    """
    found = recognise(find_shards(shards, storage))
    for shard in found[: CHECKED_SHARDS if refresh else 0]:
        if urls.is_local(shard.url):
            shard.refresh(few=len(found) <= OPENED_SHARDS)
    return found


def find_shards(shards: patterns.Locations, storage: Storage | None = None) -> list[Shard]:
    """The shards as names and listings describe them. None is opened, so a listing may be stale."""
    locations = patterns.expand(shards)
    storage = (storage or Storage()).for_set(locations)
    return ShardLocator(storage, locations, locate).find_all()


def recognise(found: list[Shard]) -> list[Shard]:
    """Find what names do not tell, a tar of tars or parquet without its suffix, from the first unlisted file."""
    unknown = [shard for shard in found if shard.count is None and _may_be_other(shard)]
    if not unknown:
        return found
    first = unknown[0]
    few = len(found) <= (OPENED_SHARDS if urls.is_local(first.url) else 1)
    if not few and "." in first.name:
        return found
    from wdspipe.shards.tar.nested import NestedTarShard, starts_with_tar  # Listed shards start sooner without it.

    head = _head(first)
    better: dict[Shard, Shard] = {}
    if head.startswith(b"PAR1") and not TAR_NAME.search(first.name):
        better = {s: parquet_shard(s.url, s.storage) for s in unknown if not TAR_NAME.search(s.name)}
    elif starts_with_tar(head):
        nested = {s: NestedTarShard(s.url, s.storage) for s in unknown if s is first or starts_with_tar(_head(s))}
        classes = sorted({name for shard in nested.values() for name in shard.classes or ()})
        for shard in nested.values():
            shard.number_classes(classes)
        better.update(nested)
    for named, replacement in better.items():
        replacement.pattern = named.pattern
    return [better.get(shard, shard) for shard in found]


def _may_be_other(shard: Shard) -> bool:
    return isinstance(shard, TarShard) and not urls.is_pipe(shard.url)


def _head(shard: Shard) -> bytes:
    if urls.is_local(shard.url) and not os.path.isfile(shard.url):  # Looking into a named pipe would consume it.
        return b""

    def read_head() -> bytes:
        with shard.storage.ranges(shard.url, cache=False) as read:
            return read(0, _HEAD_BYTES)

    head = shard.attempt(read_head)
    return b"" if isinstance(head, Damage) else head  # The damage is reported when the shard is read.
