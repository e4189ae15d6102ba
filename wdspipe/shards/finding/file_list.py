"""A saved list of files, which serves as SHARDS and spares listing a large store on every start."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wdspipe.errors import UsageError, check_count
from wdspipe.shards.class_folders import ClassShard
from wdspipe.shards.manifest import Entry, Manifest, read_manifest
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Shard
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import write_atomically


def save_file_list(shards: Sequence[Shard], path: Path, *, most: int | None = None, seed: int = 0) -> int:
    """Write the shards' locations, or a seeded sample of at most `most` in their order. Gives how many."""
    check_count("seed", seed, least=0)
    path = Path(os.path.abspath(path.expanduser()))
    if path.suffix.lower() != ".json":
        raise UsageError(f"a list of files is told by its suffix: call it {path.stem}.json")
    if path.exists() and not _is_file_list(path):
        raise UsageError(f"{path} exists and is not a list of files, so it is not replaced")
    names = [_name(shard, path.parent) for shard in shards]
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


def _name(shard: Shard, folder: Path) -> str:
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
