"""`wdspipe index`: index and count shards that came without, and record the results where `locate` looks.

It can also save a list of files, which serves as SHARDS and spares listing a large store on every start.
"""

import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock

from wdspipe.errors import NotFoundError, StorageError, UsageError, check_count
from wdspipe.processes import HERE, Work
from wdspipe.shards.class_folders import ClassShard
from wdspipe.shards.finding.key_table import FEW_SHARDS, write_key_table
from wdspipe.shards.manifest import (
    HIDDEN,
    MANIFEST,
    Entry,
    Manifest,
    cached_index_folder,
    listed_in,
    read_manifest,
    writable_index_folder,
)
from wdspipe.shards.mapping import map_shards
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Damage, Shard
from wdspipe.shards.tar.index import SUFFIX
from wdspipe.shards.tar.nested import NestedTarShard
from wdspipe.shards.tar.shard import TarShard, modified
from wdspipe.shards.tar.survey import fetched_once, survey_tar
from wdspipe.shards.visits import Visit
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import write_atomically

_RECORD_SECONDS = 30
"""How much work a job that is killed can lose."""


@dataclass(frozen=True)
class Outcome:
    """What became of one shard. `counted` is for those that cannot be indexed, and `folder` has the results."""

    shard: str
    status: Literal["indexed", "counted", "current", "failed"]
    samples: int | None = None
    folder: str | None = None
    damage: list[Damage] = field(default_factory=list)


_Result = tuple[Outcome, dict[str, Entry | None]]
"""With the change to the folder's listing: a new entry, or None for a file that is gone."""


def index_shards(shards: Sequence[Shard], work: Work = HERE, *, force: bool = False) -> list[Outcome]:
    """The shards themselves are only read. Without `force`, what is known and still true is kept."""
    shards = list({shard.url: shard for shard in shards}.values())
    for folder, group in groupby(shards, lambda shard: urls.parent(shard.url)):
        _adopt_shared_indexes(folder, list(group))
    outcomes: list[Outcome] = []
    changes: dict[str, dict[str, Entry | None]] = defaultdict(dict)
    recorded = time.monotonic()
    try:
        for shard, receipt in zip(shards, map_shards(shards, partial(_index, force=force), work), strict=True):
            outcome, change = receipt.result
            outcomes.append(outcome)
            if change:
                changes[urls.parent(shard.url)] |= change
            if time.monotonic() - recorded > _RECORD_SECONDS:
                _record(changes)
                recorded = time.monotonic()
    finally:
        _record(changes)
    if len(shards) > FEW_SHARDS:
        files = [shard for shard in shards if isinstance(shard.whole, TarShard) and not urls.is_pipe(shard.url)]
        for shard in {urls.parent(shard.label): shard for shard in files}.values():
            write_key_table(urls.parent(shard.url), shard.storage)
    return outcomes


def _adopt_shared_indexes(folder: str, shards: Sequence[Shard]) -> None:
    """The first release cached the indexes of `abfs://container@account/set` under one name for all containers.

    They are copied to this container's name. Each is then checked against its shard like any other, and made again
    if it was another container's.
    """
    own = cached_index_folder(folder)
    shared = cached_index_folder(re.sub(r"(?<=://)[^/@]*@", "", folder, count=1))
    if os.path.exists(own) or not (manifest := read_manifest(urls.join(shared, MANIFEST), Storage())):
        return
    names = {shard.name for shard in shards}
    listed = {name: held for name, held in listed_in(manifest, own).items() if name in names}
    shutil.copytree(shared, own, ignore=shutil.ignore_patterns(MANIFEST))
    _merge(Path(own), listed)
    for shard in shards:
        if shard.name in listed:
            shard.apply_listing(listed[shard.name])


def _index(visit: Visit, force: bool) -> _Result:
    """A tar is indexed, and any other format is counted."""
    shard = visit.shard
    if urls.is_pipe(shard.url):
        return _failed(Damage(shard.label, "not a file", "the output of a command cannot be indexed")), {}
    if isinstance(shard, NestedTarShard) and shard.newly_indexed:  # That happened when it was found.
        return Outcome(shard.label, "indexed", shard.count, shard.index_folder, shard.flaws), {}
    try:
        made = _index_tar(shard, force) if isinstance(shard, TarShard) else _count(shard, force)
    except StorageError as error:
        return _failed(shard.failure(error)), {shard.name: None} if isinstance(error, NotFoundError) else {}
    return made or (Outcome(shard.label, "current", shard.count), {})


def _failed(damage: Damage) -> Outcome:
    return Outcome(damage.shard, "failed", damage=[damage])


def _count(shard: Shard, force: bool) -> _Result | None:
    listed = shard.count, shard.size
    shard.read_footer()
    has_own_footer = shard.size is not None and shard.whole is shard and not isinstance(shard, NestedTarShard)
    if not has_own_footer or (listed == (shard.count, shard.size) and not force):
        return None
    outcome = Outcome(shard.label, "counted", shard.count, str(writable_index_folder(urls.parent(shard.url))))
    return outcome, {shard.name: Entry(shard.name, shard.count, shard.size, fields=shard.fields)}


def _index_tar(shard: TarShard, force: bool) -> _Result | None:
    size = shard.storage.size(shard.url)
    is_wrong = shard.check_listing(probe=force or shard.checksum is None)
    if not (force or is_wrong) and _is_current(shard, size):
        return None
    with fetched_once(shard):
        survey = survey_tar(shard.url, shard.storage)
    if survey.damage and not survey.fields:
        return _failed(survey.damage[0]), {}
    folder = writable_index_folder(urls.parent(shard.url))
    entry = Entry(shard.name, survey.count, size, shard.checksum if size == shard.size else None, dict(survey.fields))
    if index := survey.index:
        write_atomically(folder / (shard.name + SUFFIX), index.data)
        entry.indexed, entry.size, entry.index_checksum = True, index.header.shard_size, index.header.listed_checksum
    samples = survey.count - sum(damage.samples for damage in survey.damage)
    outcome = Outcome(shard.label, "indexed" if index else "counted", samples, str(folder), survey.damage)
    return outcome, {shard.name: entry}


def _is_current(shard: TarShard, size: int | None) -> bool:
    """Whether a listing in which nothing is wrong may stay.

    A shard that was written with its checksum keeps its index when it is cut or altered, since a new one would pass
    the damage off as sound.
    """
    if shard.checksum is not None:
        return shard.indexed
    if size != shard.size or not (shard.indexed or shard.fields):
        return False
    record = shard.index_url or str(writable_index_folder(urls.parent(shard.url)) / MANIFEST)
    return not urls.is_local(shard.url) or modified(shard.url) <= modified(record)


def _record(changes: dict[str, dict[str, Entry | None]]) -> None:
    """Merge the changes into each folder's listing, and empty `changes`."""
    while changes:
        folder, change = changes.popitem()
        cached = Path(cached_index_folder(folder))
        if not any(change.values()) and not os.path.isdir(urls.join(folder, HIDDEN)) and not cached.is_dir():
            continue
        place = writable_index_folder(folder)
        _merge(place, change)
        if place != cached and cached.is_dir():  # It would override what was just written.
            _merge(cached, dict.fromkeys(change))


def _merge(place: Path, change: Mapping[str, Entry | None]) -> None:
    with FileLock(place / f"{MANIFEST}.lock"):
        earlier = read_manifest(str(place / MANIFEST), Storage())
        entries = {**{entry.name: entry for entry in (earlier.entries if earlier else ())}, **change}
        kept = [entry for name in sorted(entries) if (entry := entries[name])]
        write_atomically(place / MANIFEST, Manifest(kept).to_bytes())


def save_file_list(shards: Sequence[Shard], path: Path, *, most: int | None = None, seed: int = 0) -> int:
    """Write the shards' locations, or a seeded sample of at most `most` in their order. Gives how many."""
    check_count("seed", seed, least=0)
    path = Path(os.path.abspath(path.expanduser()))
    if path.suffix.lower() != ".json":
        raise UsageError(f"a list of files is told by its suffix: call it {path.stem}.json")
    if path.exists() and not _is_file_list(path):
        raise UsageError(f"{path} exists and is not a list of files, so it is not replaced")
    names = [_listed_name(shard, path.parent) for shard in shards]
    settings = {"files_found": len(names)}
    if most is not None:
        check_count("the number of files", most)
        chosen = np.random.default_rng(seed).permutation(len(names))[:most]
        names = [names[i] for i in sorted(chosen)]
        settings |= {"max_files": most, "seed": seed}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, Manifest([Entry(name, None) for name in names], settings).to_bytes())
    return len(names)


def _is_file_list(path: Path) -> bool:
    manifest = read_manifest(str(path), Storage())
    return manifest is not None and "files_found" in manifest.settings


def _listed_name(shard: Shard, folder: Path) -> str:
    """Files under the list's own folder are named relative to it, so that the two can move together."""
    if isinstance(shard, SelectedShard | ClassShard):
        raise UsageError(f"{shard.label} is no file of its own, and so cannot be saved in a list of files")
    if urls.is_local(shard.url):
        return shard.url.removeprefix(f"{folder}/")
    if not urls.is_store(shard.url):
        raise UsageError(f"a list of files may not point to {shard.label}")
    if shard.label != shard.url:
        raise UsageError(f"{shard.label} has credentials in its location, which a list of files must not hold")
    return shard.url
