"""`manifest.json`, which lists the shards of a folder and is also a wids index, and where such listings are found."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from wdspipe.errors import DataError, DeniedError, NotFoundError, OutageError, StorageError
from wdspipe.shards.tar.index import SUFFIX
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.user_cache import digest, user_cache_folder
from wdspipe.threads import map_in_threads

FORMAT = 1
MANIFEST = "manifest.json"
HIDDEN = ".wdspipe"
"""The folder for indexes and unfinished files. Visible files beside shards break Hugging Face's loader."""
CONVERSION = f"{HIDDEN}/conversion.json"
"""The record of the job that made the set."""
SIDES = ("train", "eval")
SPLIT_MANIFEST = "split_manifest.json"
SHARD_NAME = re.compile(r"shard-(\d{6,})\.tar")
REPLACING = b'{"wdspipe_format": 1, "replacing": true}\n'
"""Stands in for the manifest from before the first old shard is removed until the last new one is in place."""

_WIDS_KIND = "wids-shard-index-v1"

logger = logging.getLogger("wdspipe")


class NotAManifest(DataError):
    """A JSON file of some other kind."""


@dataclass(slots=True)
class Entry:
    """One shard. `name` is relative to the manifest, and `checksum` is the file's XXH3-64 in hexadecimal."""

    name: str
    count: int | None
    size: int | None = None
    checksum: str | None = None
    fields: Mapping[str, int] | None = None
    indexed: bool = False
    json_type: Any = field(default="json", compare=False)
    """What its `json` members fit (see `card`). A manifest holds one type for all its shards."""
    index_checksum: str | None = None
    """That of its index's records, so that no other index is taken for it."""
    index_folder: str | None = field(default=None, compare=False)
    """Where its index lies, if it has one to be had. It follows from where the manifest was found."""

    def to_json(self) -> dict[str, Any]:
        data = {
            "url": self.name,
            "nsamples": self.count,
            "filesize": self.size,
            "xxh3": self.checksum,
            "fields": self.fields and dict(self.fields),
            "indexed": self.indexed,
            "index_xxh3": self.index_checksum,
        }
        return {name: value for name, value in data.items() if value is not None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], json_type: Any = "json") -> "Entry":
        name, count, size, fields = data["url"], data.get("nsamples"), data.get("filesize"), data.get("fields")
        if not isinstance(name, str) or not name or "\0" in name or not (fields is None or isinstance(fields, dict)):
            raise ValueError("a shard's url or fields are malformed")
        for number in count, size:
            if number is not None and not (type(number) is int and 0 <= number < 1 << 48):
                raise ValueError("a shard's count or size is not a whole number")
        indexed = bool(data.get("indexed")) and count is not None
        json_type = data.get("json_type", json_type)
        return cls(name, count, size, data.get("xxh3"), fields, indexed, json_type, data.get("index_xxh3"))


@dataclass(frozen=True)
class Manifest:
    entries: Sequence[Entry]
    settings: Mapping[str, Any] = field(default_factory=dict)
    ours: bool = True
    """False for a wids index or open_clip's `sizes.json`."""
    json_type: Any = "json"
    references: Sequence[str] = ()
    """The other wids indexes that this one includes by `source_url`."""

    def to_bytes(self) -> bytes:
        data = {
            "__kind__": _WIDS_KIND,
            "wids_version": 1,
            "wdspipe_format": FORMAT,
            "settings": self.settings,
            "shardlist": [entry.to_json() for entry in self.entries],
            **({} if self.json_type in ("json", "null") else {"json_type": self.json_type}),
        }
        return json.dumps(data, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, text: bytes, label: str) -> "Manifest":
        """Read ours, a wids index, or open_clip's mapping from shard names to counts."""
        if text == REPLACING:
            raise DataError(
                f"{label} says that its set is being replaced, and is not whole: wait for what writes it, "
                "or if that has stopped, run it again"
            )
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise NotAManifest(f"{label} is not valid JSON: {error}") from None
        if isinstance(data, dict) and data and all(".t" in name for name in data):
            data = {"shardlist": [{"url": name, "nsamples": _number(count)} for name, count in data.items()]}
        if not isinstance(data, dict) or not isinstance(data.get("shardlist", data.get("datasets")), list):
            raise NotAManifest(f"{label} is not a list of shards")
        version = data.get("wdspipe_format")
        if version not in (None, FORMAT):
            raise DataError(f"{label} is in format {version}, and this wdspipe reads {FORMAT}: upgrade wdspipe")
        try:
            lists = [data, *data.get("datasets", ())]
            references = [str(listing["source_url"]) for listing in lists[1:] if "source_url" in listing]
            json_type = data.get("json_type", "json")
            entries = [
                Entry.from_json(_based(entry, listing["base"]) if "base" in listing else entry, json_type)
                for listing in lists
                if listing is data or "source_url" not in listing
                for entry in listing.get("shardlist", ())
            ]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise NotAManifest(f"{label} has a malformed entry: {error}") from None
        return cls(entries, data.get("settings") or {}, ours=version is not None, references=references)


def shard_number(name: str) -> int:
    """The number in a shard's name, or -1 for a name of another kind."""
    match = SHARD_NAME.fullmatch(name)
    return int(match[1]) if match else -1


def record_name(job: int) -> str:
    """Of the job that made a set, which is 0, or of one that appended to it."""
    return f"{HIDDEN}/conversion-{job}.json" if job else CONVERSION


def read_hidden(folder: str, storage: Storage, name: str) -> bytes | None:
    with suppress(NotFoundError, DeniedError):
        return storage.read(urls.join(folder, name), optional=True)
    return None


def job_records(folder: str, storage: Storage) -> tuple[str, list[Any]]:
    """The folder that holds the records of a set's jobs, which for a split lies above its sides, and those records.

    One that is unreadable is None, as is the first of a set that `Writer` began.
    """
    for home in [folder, urls.parent(folder)] if urls.base_name(folder) in SIDES else [folder]:
        texts = (read_hidden(home, storage, record_name(job)) for job in count())
        if any(found := [next(texts), *takewhile(bool, texts)]):
            return home, list(map(_parsed, found))
    return folder, [None]


def _parsed(text: bytes | None) -> Any:
    with suppress(ValueError):
        return json.loads(text or b"")


def is_appending(folder: str, listed: Iterable[str], storage: Storage) -> bool:
    """Whether an `--append` has begun to move files into a folder, and its shards are not yet among the listed.

    Its record arrives before any of them, so this holds whenever the listing was read.
    """
    home, (*earlier, job) = job_records(folder, storage)
    side = "" if home == folder else urls.base_name(folder)
    with suppress(LookupError, TypeError, AttributeError):
        report = job["finished"]["report"] if "finished" in job else None
        adds = not report or (report["sides"][side] if side else report["samples"])
        is_its_folder = bool(side) == ("eval_mod" in job["settings"])
        is_unlisted = max(map(shard_number, listed), default=-1) < job["start"].get(side, 0)
        return bool(earlier and is_its_folder and adds and is_unlisted)
    return False


def _based(entry: Mapping[str, Any], base: str | None) -> Mapping[str, Any]:
    """A wids index may name the folder that its shards are relative to."""
    if not base or "://" in entry["url"] or entry["url"].startswith("/"):
        return entry
    return {**entry, "url": f"{base.rstrip('/')}/{entry['url']}"}


def _number(count: object) -> object:
    return int(count) if isinstance(count, str) and count.isdecimal() else count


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
