"""SHARDS, however it was written, as a list of `Shard`s of whatever format they have.

It reads listings. Of a small set it also reads the first bytes or the footers, and it indexes a tar of tars.
What a local folder of tars does not need is imported where it is used, so that commands start sooner.
"""

import glob
import logging
import os
import posixpath
import re
from contextlib import suppress
from itertools import filterfalse

from wdspipe.errors import DataError, NotFoundError, OutageError, StorageError, UsageError
from wdspipe.shards.manifest import (
    HIDDEN,
    MANIFEST,
    SHARD_NAME,
    SIDES,
    Entry,
    Manifest,
    folder_listing,
    has_index,
    is_appending,
    listed_in,
)
from wdspipe.shards.shard import Damage, Shard
from wdspipe.shards.tar.shard import TarShard
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage
from wdspipe.storage.missing import patterns_of
from wdspipe.threads import map_in_threads

CHECKED_SHARDS = 2000
"""Up to this many local shards are compared with their listing at once. The rest are when they are read."""
OPENED_SHARDS = 256
"""In a local set of up to this many files, parquet footers are read and a tar of tars is recognised."""

_HEAD_BYTES = 1 << 16

logger = logging.getLogger("wdspipe")

TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst|zstd))?|tgz|tbz2?|txz)$", re.IGNORECASE)
PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)$", re.IGNORECASE)
MDS_NAME = re.compile(r"\.mds(\.\w+)?$")
MDS_INDEX = "index.json"
_THREADS = 16


def locate(shards: patterns.Locations, storage: Storage | None = None, *, refresh: bool = True) -> list[Shard]:
    """The shards in the order given, with those of a folder or glob sorted by name.

    Without `refresh` a listing that no longer fits its shard is left as it is, for `verify` to report.
    """
    found = recognise(find_shards(shards, storage))
    for shard in found[: CHECKED_SHARDS if refresh else 0]:
        if urls.is_local(shard.url):
            shard.refresh(few=len(found) <= OPENED_SHARDS)
    for shard in {type(shard): shard for shard in found}.values():
        shard.import_reader()
    return found


def find_shards(shards: patterns.Locations, storage: Storage | None = None) -> list[Shard]:
    """The shards as names and listings describe them. None is opened, so a listing may be stale."""
    locations = patterns.expand(shards)
    storage = (storage or Storage()).for_set(locations)
    return _Locator(storage, locations).find_all()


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
        better = {s: _parquet_shard(s.url, s.storage) for s in unknown if not TAR_NAME.search(s.name)}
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


class _Locator:
    """Finds the shards of one set, by names and listings alone."""

    def __init__(self, storage: Storage, locations: list[str]) -> None:
        self._storage = storage
        self._locations = locations
        self._named = set(locations)
        self._listings: dict[str, dict[str, Entry]] = {}
        self._mds: dict[str, dict[str, Shard]] = {}

    def find_all(self) -> list[Shard]:
        """Remote folders are asked side by side: one location of each goes ahead, and the rest use its listing."""
        remote = [url for url in self._locations if not urls.is_local(url) and not urls.is_pipe(url)]
        firsts = list({urls.parent(url) if is_shard_name(urls.base_name(url)) else url: url for url in remote}.values())
        ahead = dict(zip(firsts, map_in_threads(self._find, firsts, _THREADS), strict=True))
        found = [shard for url in self._locations for shard in ahead.pop(url, None) or self._find(url)]
        if all(urls.is_local(shard.url) and not os.path.exists(shard.url) for shard in found):
            others = f", nor do the {len(found) - 1:,} shards after it" if len(found) > 1 else ""
            raise NotFoundError(f"{found[0].label} does not exist{others}")
        self._note_patterns(found)
        return found

    def _note_patterns(self, found: list[Shard]) -> None:
        """Mark the shards that are known only by a name that the caller wrote."""
        named = [shard for shard in found if shard.url in self._named]
        if unlisted := [shard for shard in named if shard.count is None]:
            pattern_of = patterns_of([shard.url for shard in named], [shard.url for shard in unlisted], self._storage)
            for shard in unlisted:
                shard.pattern = pattern_of.get(shard.url)

    def _find(self, url: str) -> list[Shard]:
        if urls.is_pipe(url):
            return [TarShard(url, self._storage)]
        if patterns.is_glob(url):
            return self._matches(url)
        name = urls.base_name(url)
        # Spark gives the name of a parquet file to a folder of them.
        if TAR_NAME.search(name) or (PARQUET_NAME.search(name) and len(self._locations) > 1 and not urls.is_local(url)):
            return [self._file(url)]
        if urls.is_local(url) and os.path.isdir(url):
            return self._folder(url)
        if self._is_selection(url):
            return self._selection(url)
        if name.lower().endswith(".json"):
            return self._json(url)
        if name.lower().endswith(".txt") and not self._storage.is_folder(url):
            return self._text_list(url)
        return self._folder(url) if self._storage.is_folder(url) else [self._file(url)]

    def _matches(self, pattern: str) -> list[Shard]:
        files = self._storage.glob(pattern)
        if not files:
            raise NotFoundError(f"nothing matches {urls.redact(pattern)}")
        # `folder/*` also matches manifests and notes.
        if chosen := _shard_files(files):
            chosen = self._without_appended(chosen)
            if not chosen:
                raise NotFoundError(f"{urls.redact(pattern)} matches only the shards of an unfinished --append")
            return list(dict.fromkeys(map(self._file, chosen)))  # An MDS shard may lie there twice.
        if selections := list(filter(self._is_selection, files)):
            return [shard for url in selections for shard in self._selection(url)]
        if indexes := [url for url in files if url.endswith(f"/{MDS_INDEX}")]:
            return [shard for url in indexes for shard in self._json(url)]
        return [self._file(url) for url in list(filter(_is_visible, files)) or files]

    def _is_selection(self, url: str) -> bool:
        from wdspipe.shards.selection import is_selection

        return is_selection(url, self._storage)

    def _selection(self, url: str) -> list[Shard]:
        """One on this machine was made by the caller, whose servers it names."""
        from wdspipe.shards.selection import read_selection

        def locate_sources(sources: list[str], storage: Storage) -> list[Shard]:
            self._note_list(url, sources, is_callers=True)
            return locate(sources, storage)

        return read_selection(url, self._storage, locate_sources)

    def _file(self, url: str) -> Shard:
        name = urls.base_name(url)
        if MDS_NAME.search(name):
            return self._mds_file(url)
        is_parquet = PARQUET_NAME.search(name)
        # A signed URL opens one file only, and a store's parquet may lie in more folders than are worth asking.
        alone = urls.has_query(url) or (is_parquet and not urls.is_local(url))
        shard = (_parquet_shard if is_parquet else TarShard)(url, self._storage)
        if listed := self._listing(urls.parent(url), reach=not alone).get(name):
            shard.apply_listing(listed)
        return shard

    def _listing(self, folder: str, *, reach: bool = True) -> dict[str, Entry]:
        place = folder if reach else urls.redact(folder)
        if place not in self._listings:
            self._listings[place] = folder_listing(place, self._storage, reach=reach)
        return self._listings[place]

    def _folder(self, folder: str) -> list[Shard]:
        """The listed shards, so that a missing one is reported, and any others that lie there."""
        listing = self._listing(folder)
        files = [] if urls.is_http(folder) else self._storage.files(folder)
        unlisted = _shard_files([url for url in files if url.rpartition("/")[2] not in listing])
        unlisted = self._without_appended(unlisted)
        names = sorted([*listing, *(url.rpartition("/")[2] for url in filterfalse(MDS_NAME.search, unlisted))])
        if not names:
            return self._other_folder(folder, files)
        tars = [name for name in names if name[-4:] == ".tar" or not PARQUET_NAME.search(name)]
        kind = TarShard if tars else _parquet_shard
        shards: list[Shard] = []
        for name in tars or names:
            listed = listing.get(name)
            shards.append(kind((resolve_entry if listed else urls.join)(folder, name), self._storage))
            if listed:
                shards[-1].apply_listing(listed)
        if not listing and SHARD_NAME.fullmatch(names[0]) and has_index(shards[0].url, self._storage):
            logger.warning("%s has no %s: its conversion may be unfinished", urls.redact(folder), MANIFEST)
        return shards

    def _without_appended(self, files: list[str]) -> list[str]:
        """Leave out the shards of an `--append` that has not listed them yet."""
        ours = [url for url in files if SHARD_NAME.fullmatch(url.rpartition("/")[2])]
        unlisted = {url for url in ours if urls.base_name(url) not in self._listing(urls.parent(url))}
        busy = set()
        for folder in sorted(set(map(urls.parent, unlisted))):
            listing = self._listing(folder)
            if (listing or urls.base_name(folder) in SIDES) and is_appending(folder, listing, self._storage):
                logger.warning("an --append to %s is unfinished: its shards are left out", urls.redact(folder))
                busy.add(folder)
        return [url for url in files if url not in unlisted or urls.parent(url) not in busy]

    def _other_folder(self, folder: str, files: list[str]) -> list[Shard]:
        from wdspipe.shards.class_folders import class_shards

        if shards := list(self._mds_folder(folder).values()):
            return list(dict.fromkeys(shards))
        if not urls.is_http(folder):
            if shards := [self._file(url) for url in self._partitions(folder)]:
                return shards
            if shards := class_shards(folder, self._storage):
                return shards
        else:
            with suppress(NotFoundError):  # A refusal was taken for absence, as long as there was another way.
                self._storage.read(urls.join(folder, MANIFEST))
        raise NotFoundError(_no_shards(folder, files))

    def _partitions(self, folder: str) -> list[str]:
        """The files of a parquet table that is partitioned into folders named `column=value`."""
        start = glob.escape(folder) if urls.is_local(folder) else folder
        return list(filter(PARQUET_NAME.search, _shard_files(self._storage.glob(urls.join(start, "*=*/**")))))

    def _json(self, url: str, *, is_included: bool = False) -> list[Shard]:
        text = self._storage.read(url)
        if b'"shardlist"' not in text and (shards := self._mds_shards(text, url)):
            return shards
        manifest = Manifest.from_bytes(text, urls.redact(url))
        references = manifest.references
        if not manifest.entries and not references:
            raise DataError(f"{urls.redact(url)} lists no shards")
        if is_included and references:
            raise DataError(f"{urls.redact(url)} is included by one index and includes another, which wids forbids")
        folder = urls.parent(url)
        listing = listed_in(manifest, urls.join(folder, HIDDEN))
        files = [resolve_entry(folder, entry.name) for entry in manifest.entries]
        self._note_list(url, files, is_callers="files_found" in manifest.settings)
        own = [self._entry(file, listing[entry.name]) for file, entry in zip(files, manifest.entries, strict=True)]
        return own + [
            shard for name in references for shard in self._json(resolve_entry(folder, name), is_included=True)
        ]

    def _text_list(self, url: str) -> list[Shard]:
        """A shard on each line, as `ls` writes them: relative to the list, or else to the working folder."""
        folder, label = urls.parent(url), urls.redact(url)
        try:
            lines = [line.strip() for line in self._storage.read(url).decode("utf-8-sig").splitlines()]
        except UnicodeDecodeError:
            raise DataError(f"{label} is no list of shards in UTF-8") from None
        files: list[str] = []
        for number, line in enumerate(lines, 1):
            if not line or line.startswith("#"):
                continue
            if not is_shard_name(urls.base_name(line)) and not urls.is_pipe(line):
                raise DataError(
                    f"line {number:,} of {label} names no shard; if it is data, `wdspipe convert` makes shards of it"
                )
            for name in patterns.expand_braces(line, len(files)):
                file = resolve_entry(folder, name)
                is_beside_caller = urls.is_local(file) and not os.path.exists(file) and os.path.exists(name)
                files.append(os.path.abspath(name) if is_beside_caller else file)
        if not files:
            raise DataError(f"{label} lists no shards")
        self._note_list(url, files, is_callers=True)
        self._named.update(files)
        return list(map(self._file, files))

    def _note_list(self, url: str, files: list[str], *, is_callers: bool) -> None:
        """A list that the caller keeps on this machine names servers as the caller does. A manifest does not."""
        if is_callers and urls.is_local(url):
            self._storage.remote.trust(files)

    def _entry(self, url: str, listed: Entry) -> Shard:
        """An index beside the file knows more than a list that only points to it."""
        shard = self._file(url)
        if shard.fields is None and listed.count is not None:
            shard.apply_listing(listed)
        return shard

    def _mds_shards(self, text: bytes, url: str) -> list[Shard]:
        from wdspipe.shards.tables.mds import mds_shards

        return mds_shards(text, url, self._storage)

    def _mds_folder(self, folder: str) -> dict[str, Shard]:
        """The shards of the folder's MDS index, by their location without any suffix of compression."""
        if folder not in self._mds:
            url = urls.join(folder, MDS_INDEX)
            try:
                shards = self._mds_shards(self._storage.read(url, optional=True), url)
            except OutageError:
                raise
            except StorageError:
                shards = []
            self._mds[folder] = {_mds_stem(shard.url): shard for shard in shards}
        return self._mds[folder]

    def _mds_file(self, url: str) -> Shard:
        """An index that was merged from those of several folders lies one level up."""
        for folder in (urls.parent(url), urls.parent(urls.parent(url))):
            if shard := self._mds_folder(folder).get(_mds_stem(url)):
                return shard
        raise DataError(f"{urls.redact(url)} cannot be read without an {MDS_INDEX} that lists it")


def _parquet_shard(url: str, storage: Storage) -> Shard:
    from wdspipe.shards.tables.parquet import ParquetShard

    return ParquetShard(url, storage)


def is_shard_name(name: str) -> bool:
    return any(kind.search(name) for kind in (TAR_NAME, PARQUET_NAME, MDS_NAME))


def _mds_stem(url: str) -> str:
    return MDS_NAME.sub("", urls.redact(url))


def _is_visible(url: str) -> bool:
    """Spark and Hadoop mark their notes with a leading underscore."""
    return not url.rpartition("/")[2].startswith((".", "_"))


def _shard_files(files: list[str]) -> list[str]:
    """Those of the first format present: the parquet files beside img2dataset's tars are not data."""
    shown = [url for url in files if not url.rpartition("/")[2].startswith(".")]
    kinds = ([url for url in shown if name.search(url)] for name in (TAR_NAME, MDS_NAME, PARQUET_NAME))
    return next(filter(None, kinds), [])


def resolve_entry(folder: str, name: str) -> str:
    """Where a manifest's entry points. Data may not start a command, nor remote data open a local file."""
    if "/" not in name and ":" not in name:
        return urls.join(folder, name)
    if urls.is_pipe(name) or "::" in name:
        raise UsageError(f"a manifest in {urls.redact(folder)} names a command, which only the caller may do")
    if urls.is_store(name):
        return name
    name = name.removeprefix("file://")
    if urls.scheme(name) or (name.startswith("/") and not urls.is_local(folder)):
        raise UsageError(f"a manifest in {urls.redact(folder)} may not point to {urls.redact(name)}")
    return posixpath.join(folder, name) if urls.is_local(folder) else urls.join(folder, name)


def _no_shards(folder: str, files: list[str]) -> str:
    label = urls.redact(folder)
    if urls.is_http(folder):
        return f"{label} has no {MANIFEST}, and HTTP cannot list it: name the shards with braces"
    entries = os.scandir(folder) if urls.is_local(folder) else ()
    if inner := sorted(entry.name for entry in entries if entry.is_dir() and _is_visible(entry.name)):
        return f"{label} holds no shards itself: name one of its folders ({_some(inner)}), or run `wdspipe convert`"
    held = f", only {_some([url.rpartition('/')[2] for url in files])}" if files else ""
    return f"{label} holds no shards{held}; `wdspipe convert` makes them"


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
