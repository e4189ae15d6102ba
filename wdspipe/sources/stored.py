"""What the sources share that read through `wdspipe.shards`: tars, parquet and MDS."""

import logging
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from wdspipe.shards.finding.locate import locate
from wdspipe.shards.reading import scan_losslessly
from wdspipe.shards.selection import is_selection
from wdspipe.shards.shard import Damage, Members, RawSample, Shard
from wdspipe.shards.tar.grouping import SCATTERED
from wdspipe.sources.base import Rejected, content_digest, digest_of
from wdspipe.sources.image_paths import file_size
from wdspipe.sources.layout import Layout
from wdspipe.storage import urls

Entries: TypeAlias = Iterator[tuple[str, RawSample] | Rejected]

logger = logging.getLogger("wdspipe")

_LISTS = ("manifest.json", "index.json", "sizes.json", "_SUCCESS")


class Stored(Layout):
    """A set of shards, local or remote."""

    remote = True

    @cached_property
    def shards(self) -> list[Shard]:
        return locate(self.location, self.options.storage)

    def stored_urls(self) -> list[str]:
        return [shard.url for shard in self.shards]

    def files(self) -> list[Path]:
        paths = [Path(url) for url in self.stored_urls() if urls.is_local(url)]
        return paths + [folder / name for folder in {path.parent for path in paths} for name in _LISTS]

    def count(self) -> int | None:
        counts = [shard.count for shard in self.shards if shard.count is not None]
        return sum(counts) if len(counts) == len(self.shards) else None

    def fingerprint(self) -> str:
        """Names and sizes. Content is compared as it is read."""
        selection = [content_digest(self.path)] if is_selection(str(self.path), self.options.storage) else []
        sizes = (f"{shard.name} {file_size(shard.url) if os.path.isfile(shard.url) else ''}" for shard in self.shards)
        return digest_of([*sizes, *selection])


def stored_samples(shard: Shard, members: Members = None) -> Entries:
    """Each sample with its place, and a rejection for each that damage has cost."""
    for position, entry in scan_losslessly(shard, members):
        if not isinstance(entry, Damage):
            yield f"{shard.name}, sample {position + 1}", entry
        elif entry.samples:
            detail = ": ".join(filter(None, (entry.key, entry.detail)))
            for lost in range(entry.samples):
                yield Rejected(f"{shard.name}, sample {position + lost + 1}", entry.reason, detail)
        elif entry.reason != SCATTERED:
            logger.warning("%s", entry)
