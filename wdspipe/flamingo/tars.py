"""The stages of a hand-built pipeline that read shards into samples."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from wdspipe.errors import DataError, StorageError, UsageError
from wdspipe.flamingo.samples import Handler, log_and_continue
from wdspipe.flamingo.shards import ShardVisit
from wdspipe.loading.shuffling import seed_of
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.shard import Damage, RawSample, Shard
from wdspipe.shards.tar.grouping import Split, split_name
from wdspipe.shards.tar.samples import TarSamples
from wdspipe.shards.tar.shard import TarShard

_PATIENCE_SHARDS = 100


def tarfile_to_samples_nothrow(
    src: Iterable[Mapping[str, Any]],
    handler: Handler = log_and_continue,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[RawSample]:
    """Each `{"url": ...}` to its samples. Damage goes to the handler, and costs only the damaged samples.

    A sample also has `__seed__`, from its pass, shard and position, which `tokenize` draws from.

    Args:
        select_files, rename_files: as in webdataset, functions of a tar member's name. They run before members
            are grouped into samples, and `select_files` sees the new name.
    """

    def split(name: str) -> tuple[str, str] | None:
        name = rename_files(name) if rename_files else name
        return split_name(name) if name and (select_files is None or select_files(name)) else None

    empty_shards, cause = 0, "they hold no samples"
    for source in src:
        empty_shards += 1
        with closing(_contents(source, split if select_files or rename_files else None)) as contents:
            for entry in contents:
                if isinstance(entry, dict):
                    empty_shards = 0
                    yield entry
                elif not handler(DataError(cause := str(entry))):
                    return
        if empty_shards == _PATIENCE_SHARDS:
            raise DataError(f"the stream yields nothing usable: {empty_shards} shards in a row gave no sample; {cause}")


def _whole(shard: Shard) -> ShardVisit:
    return ShardVisit(shard, seed_of(ascii(shard.name)))


def _contents(
    source: Mapping[str, Any], split: Split | None
) -> Generator[RawSample | Damage | StorageError, None, None]:
    try:
        visits = [source] if isinstance(source, ShardVisit) else list(map(_whole, locate(source["url"])))
    except StorageError as error:
        yield error
        return
    for visit in visits:
        for position, entry in _scan_renamed(visit, split) if split else visit.shard.scan(visit.wants):
            yield entry if isinstance(entry, Damage) else {**entry, "__seed__": seed_of(visit.seed, position)}


def _scan_renamed(visit: ShardVisit, split: Split) -> Iterator[tuple[int, RawSample | Damage]]:
    """As `Shard.scan`, but by the tar's headers, since new names may group its members otherwise than an index."""
    shard = visit.shard
    if not isinstance(shard, TarShard):
        raise UsageError(f"select_files and rename_files are for whole tars of samples, and {shard.label} is none")
    try:
        for position, entry in TarSamples(shard.url, shard.storage, split=split).scan(visit.wants):
            if entry is not None and visit.wants(position):
                yield position, entry
    except StorageError as error:
        yield 0, shard.failure(error)


def group_by_keys_nothrow(
    data: Iterable[Mapping[str, Any]],
    keys: Callable[[str], tuple[Any, Any] | None] = split_name,
    lcase: bool = True,
    suffixes: Collection[str] | None = None,
    handler: Handler | None = None,
) -> Iterator[RawSample]:
    """The files that webdataset's `tar_file_expander` gives, as samples. Nothing fails, so `handler` is not used.

    A suffix that repeats starts a new sample, and so does the end of a shard.
    """
    place: RawSample = {}
    members: RawSample = {}
    seen: set[str] = set()  # The sample's suffixes, wanted or not.
    for file in data:
        if not file:  # The end of a shard.
            seen = set()
            continue
        key, suffix = keys(file["fname"]) or (None, "")
        if key is None:
            continue
        suffix = suffix.lower() if lcase else file["fname"][-len(suffix) :]
        here = {"__key__": key, "__url__": file.get("__url__")}
        if not seen or suffix in seen or here != place:
            if members:
                yield place | members
            place, members, seen = here, {}, set()
        seen.add(suffix)
        if suffixes is None or suffix in suffixes:
            members[suffix] = file["data"]
    if members:
        yield place | members
