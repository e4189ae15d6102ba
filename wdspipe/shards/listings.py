"""Find what is already known about a folder's shards, and apply it to them."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from wdspipe.errors import DeniedError, NotFoundError, OutageError, StorageError
from wdspipe.shards.manifest import HIDDEN, MANIFEST, Entry, Manifest, NotAManifest
from wdspipe.shards.tar.index import SUFFIX
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.user_cache import digest, user_cache_folder
from wdspipe.threads import map_in_threads

logger = logging.getLogger("wdspipe")


def cached_index_folder(folder: str) -> str:
    """Where the indexes go of a folder that is remote or read-only."""
    return os.path.abspath(user_cache_folder() / "indexes" / digest(urls.redact(folder)))


def writable_index_folder(folder: str) -> Path:
    """Where to put what is learned about a folder's shards: beside them if possible. It is made if need be."""
    if urls.is_local(folder):
        hidden = Path(folder, HIDDEN)
        with suppress(OSError):
            hidden.mkdir(exist_ok=True)
            if os.access(hidden, os.W_OK):
                return hidden
    cached = Path(cached_index_folder(folder))
    cached.mkdir(parents=True, exist_ok=True)
    return cached


def read_manifest(url: str, storage: Storage) -> Manifest | None:
    """None when there is none to be had. Stores often answer "denied" for a name that does not exist."""
    try:
        return Manifest.from_bytes(storage.read(url, optional=True), urls.redact(url))
    except (NotFoundError, DeniedError):
        return None
    except OutageError:
        raise
    except StorageError as error:
        logger.warning("%s; the shards are read without it", error)
        return None
    except NotAManifest as error:
        if urls.is_local(url) and os.path.isdir(urls.join(urls.parent(url), HIDDEN)):
            logger.warning("%s; the shards are read without it", error)
        return None


def is_our_folder(folder: str, storage: Storage) -> bool:
    """Whether wdspipe wrote its shards. Their samples are then whole, however they differ."""
    manifest = None if urls.is_pipe(folder) else read_manifest(urls.join(folder, MANIFEST), storage)
    return manifest is not None and manifest.ours


def listed_in(manifest: Manifest, index_folder: str) -> dict[str, Entry]:
    # Copying a folder's visible files leaves the indexes behind.
    usable = manifest.ours and (not urls.is_local(index_folder) or os.path.isdir(index_folder))
    for entry in manifest.entries:
        entry.index_folder = index_folder if usable and entry.indexed else None
    return {entry.name: entry for entry in manifest.entries}


def has_index(url: str, storage: Storage) -> bool:
    """Whether one lies beside a tar, whatever is listed."""
    try:
        storage.stat(urls.join(urls.parent(url), f"{HIDDEN}/{urls.base_name(url)}{SUFFIX}"))
    except OutageError:
        raise
    except StorageError:
        return False
    return True


def folder_listing(folder: str, storage: Storage, *, reach: bool = True) -> dict[str, Entry]:
    """Shards by name. What `wdspipe index` recorded overrides the folder's own manifest.

    Without `reach`, only this machine's cache is asked.
    """
    hidden, cached = urls.join(folder, HIDDEN), cached_index_folder(folder)
    places = [(urls.join(cached, MANIFEST), cached)]
    if reach:
        places[:0] = [(urls.join(folder, MANIFEST), hidden), (urls.join(hidden, MANIFEST), hidden)]
    listing: dict[str, Entry] = {}
    threads = 1 if urls.is_local(folder) or not reach else len(places)
    manifests = map_in_threads(lambda place: read_manifest(place[0], storage), places, threads)
    for manifest, (_, index_folder) in zip(manifests, places, strict=True):
        if manifest:
            listing |= listed_in(manifest, index_folder)
    if reach and not listing and (sizes := read_manifest(urls.join(folder, "sizes.json"), storage)):
        return listed_in(sizes, hidden)
    return listing
