"""What a whole tar holds, by its headers. An index is built from that, and `verify` reports it."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from wdspipe.shards.compression import is_compressed
from wdspipe.shards.shard import Damage, Shard
from wdspipe.shards.tar.grouping import group_members, split_name
from wdspipe.shards.tar.headers import BLOCK
from wdspipe.shards.tar.index import Index, checksum, key_hash, pack_index, pack_record
from wdspipe.shards.tar.samples import TarSamples
from wdspipe.shards.tar.scan import Flaw, Member, scan_tar
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

_SCRATCH_BYTES = 4 * 10**9


@dataclass
class Survey:
    """What reading a whole tar showed.

    Attributes:
        stretches: each position's start, end and key. A damaged one has no key, but counts in a pass.
        ignored: how many files belong to no sample.
        index: a compressed tar has none, since its offsets lead nowhere.
    """

    stretches: list[tuple[int, int, str | None]] = field(default_factory=list)
    fields: Counter[str] = field(default_factory=Counter)
    damage: list[Damage] = field(default_factory=list)
    ignored: int = 0
    first_ignored: str = ""
    index: Index | None = None

    @property
    def count(self) -> int:
        return len(self.stretches)


def survey_headers(url: str, storage: Storage) -> Survey:
    """All but the index."""
    tar, survey = TarSamples(url, storage), Survey()

    def split_or_ignore(name: str) -> tuple[str, str] | None:
        if (parts := split_name(name)) is None:
            survey.ignored, survey.first_ignored = survey.ignored + 1, survey.first_ignored or name
        return parts

    with tar.open() as stream:
        for group in group_members(scan_tar(stream, load=False), split_or_ignore):
            if not isinstance(group, Flaw):
                survey.stretches.append((group.start, group.end, group.key))
                survey.fields.update(group.members.keys())
                continue
            survey.damage.append(tar.damage(group))
            if survey.damage[-1].samples:
                survey.stretches.append((group.start, group.end, None))
    return survey


def survey_tar(url: str, storage: Storage) -> Survey:
    """With the index, for which the tar is read a second time."""
    survey = survey_headers(url, storage)
    with storage.open(url) as stream:
        first_block = held = stream.read(BLOCK)
        if is_compressed(first_block):
            return survey
        records = bytearray()
        position = len(held)
        for start, end, key in survey.stretches:
            if key is None:
                records += pack_record(0, 0, 0, 0)
                continue
            while position < start and (passed := stream.read(min(start - position, 1 << 20))):
                position += len(passed)
            data = stream.read(end - position)
            position += len(data)
            data = held[start:] + data
            records += pack_record(start, len(data), checksum(data), key_hash(key))
        while passed := stream.read(1 << 20):
            position += len(passed)
    survey.index = Index(pack_index(bytes(records), position, first_block))
    return survey


def suffixes_by_key(shard: Shard, most_members: int) -> list[list[str]]:
    """Each key's suffixes among a tar's first members, adjacent or not."""
    suffixes: dict[str, dict[str, None]] = {}

    def look() -> None:
        with TarSamples(shard.url, shard.storage).open() as stream:
            for member in islice(scan_tar(stream, load=False), most_members):
                if isinstance(member, Member) and (parts := split_name(member.name)):
                    suffixes.setdefault(parts[0], {})[parts[1]] = None

    shard.attempt(look)  # Any damage is reported when the samples are read.
    return list(map(list, suffixes.values()))


@contextmanager
def fetched_once(shard: Shard) -> Iterator[None]:
    """For reading a tar twice: a remote one waits in a temporary folder meanwhile, if it fits."""
    storage = shard.storage
    if urls.is_local(shard.url) or storage.cache_dir is not None:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="wdspipe-", ignore_cleanup_errors=True) as folder:
        shard.storage = storage.caching_in(folder, max(_SCRATCH_BYTES, shard.size or 0))
        try:
            yield
        finally:
            shard.storage = storage
