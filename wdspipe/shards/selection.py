"""A selection: one small file that names some samples of a set, and the shards that it is read as.

`docs/format.md` gives the layout. Opening one reads its records, and leaves the joined rows until they are wanted.
"""

import copy
import json
import os
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias

from xxhash import xxh3_64, xxh3_64_intdigest, xxh32_intdigest

from wdspipe.errors import DataError, NotFoundError, StorageError, UsageError
from wdspipe.shards.members import IMAGE_SUFFIXES, UNJOINED, encode_member
from wdspipe.shards.shard import Damage, Found, Members, RawSample, Shard, Wanted
from wdspipe.shards.stamps import Stamp, change_since
from wdspipe.shards.tables.roles import decoded_json
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage
from wdspipe.storage.spans import ReadRange
from wdspipe.threads import map_in_threads

CAPTION = "caption"
"""The joined column that replaces `txt`."""

STORED_ORDER = "__order__"
"""Under `UNJOINED`, the order in which the shard holds the members, where a joined caption has removed some."""

_OF_THE_CAPTION = ("boxes.pyd", "spans.pyd", "logits.pyd")
_CAPTION_WITHOUT_TXT = "text"
_NO_PLAIN_VALUE = frozenset({*IMAGE_SUFFIXES, "txt", "json", "pyd", "npy", "npz", "pth", "gz", "zst"})
_ROW_CHECK_BYTES = 4

VERSION = 1
SUFFIX = ".selection"

_MAGIC = b"WDSPSEL"
_PREAMBLE = struct.Struct("<7sB4Q")
"""Magic, version, where the header starts, its size, that of the records after it, and the checksum of both."""
_STAMP_FIELDS = ("size", "version", "checksum")
_CHECKED_AT_ONCE, _REMOTE_THREADS = 2000, 16

Pick: TypeAlias = tuple[int, str, Mapping[str, Any]]
"""A sample's position in its shard, its key, and the columns that are joined to it."""


class StaleSelection(UsageError):
    """A selection whose shards are no longer those that it was made from."""

    @classmethod
    def of(cls, selection: str, shard: str, change: str) -> "StaleSelection":
        return cls(
            f"{urls.redact(shard)} has changed since the selection {urls.redact(selection)} was made: {change}; "
            "run `wdspipe select` again"
        )


@dataclass(frozen=True)
class Choice:
    """What a selection holds for one shard. The joined row of sample `i` lies from `rows[i]` to `rows[i + 1]`."""

    selection: str
    stamp: Stamp
    stored_count: int
    positions: "array[int]"
    key_checks: "array[int]"
    rows: "array[int]"
    joined: str
    """A digest of the joined rows, or "" where there are none."""

    def reading_rows(self, storage: Storage) -> AbstractContextManager[ReadRange]:
        return storage.ranges(self.selection) if self.joined else nullcontext(lambda offset, size: b"")

    def columns(self, number: int, read: ReadRange) -> dict[str, Any]:
        """The columns joined to one of the chosen samples, which are counted from 0. `read` is from `reading_rows`."""
        start, end = self.rows[number : number + 2] if self.joined else (0, 0)
        if start == end:
            return {}
        data = read(start, end - start)
        check, text = int.from_bytes(data[:_ROW_CHECK_BYTES], "little"), data[_ROW_CHECK_BYTES:]
        if check != xxh32_intdigest(text, seed=self.key_checks[number]):
            label = urls.redact(self.selection)
            raise DataError(f"the selection {label} is damaged, or was replaced while in use: open it again")
        return dict(json.loads(text))


def _key_check(key: str) -> int:
    return xxh32_intdigest(key.encode(errors="backslashreplace"))


def _pack_row(columns: Mapping[str, Any], check: int) -> bytes:
    """A sample's joined columns, behind a checksum that ties them to its key."""
    text = encode_member("json", columns)
    return xxh32_intdigest(text, seed=check).to_bytes(_ROW_CHECK_BYTES, "little") + text


class SelectedShard(Shard):
    """A shard's chosen samples, numbered from 0 like any shard's. `as_stored` numbers them as `whole` does."""

    def __init__(self, whole: Shard, choice: Choice) -> None:
        super().__init__(whole.url, whole.storage)
        self._whole, self.choice, self.joined = whole, choice, choice.joined
        self.count = count = len(choice.positions)
        self.size = choice.stamp.size and choice.stamp.size * count // max(choice.stored_count, 1)
        self.classes, self.indexed = whole.classes, whole.indexed
        if not count:
            self.fields = {}
        elif whole.fields and not choice.joined and set(whole.fields.values()) == {choice.stored_count}:
            self.fields = dict.fromkeys(whole.fields, count)
        self._is_checked = not count

    @property
    def whole(self) -> Shard:
        return self._whole

    @property
    def group_samples(self) -> int:
        return self.whole.group_samples

    def as_stored(self) -> Shard:
        import numpy as np  # Listing shards needs none, and starts sooner without it.

        stored = copy.copy(self)
        stored.chosen = np.asarray(self.choice.positions, np.int64)
        stored.count, stored.size = self.choice.stored_count, self.choice.stamp.size
        return stored

    def check_unchanged(self) -> None:
        if not self._is_checked and (change := change_since(self.choice.stamp, self.whole)):
            raise StaleSelection.of(self.choice.selection, self.url, change)
        self._is_checked = True

    def scan(self, wanted: Wanted | None = None, members: Members = None) -> Generator[Found, None, None]:
        positions = self.choice.positions
        if not positions:
            return
        self.check_unchanged()
        numbers = {stored: number for number, stored in enumerate(positions)}

        def is_wanted(stored: int) -> bool:
            return stored in numbers and (wanted is None or wanted(self._position(numbers[stored])))

        with closing(self.whole.scan(is_wanted, members)) as found, self.choice.reading_rows(self.storage) as read:
            for stored, entry in found:
                number = bisect_left(positions, stored)
                if isinstance(entry, Damage):
                    yield self._position(min(number, len(positions) - 1)), entry
                else:
                    yield self._position(number), self._completed(entry, number, read)

    def take(self, positions: Sequence[int], members: Members = None) -> list[RawSample | Damage]:
        self.check_unchanged()
        chosen = self.choice.positions
        numbers = positions if self.chosen is None else [bisect_left(chosen, stored) for stored in positions]
        entries = self.whole.take([chosen[number] for number in numbers], members)
        with self.choice.reading_rows(self.storage) as read:
            return [
                entry if isinstance(entry, Damage) else self._completed(entry, number, read)
                for number, entry in zip(numbers, entries, strict=True)
            ]

    def count_samples(self) -> int:
        if self.choice.positions and not self.indexed:
            self.whole.count_samples()  # It may learn what makes `take` fast.
        return self.count or 0

    def position_of(self, key: str) -> int | None:
        wanted = _key_check(key)
        for position in (self._position(at) for at, check in enumerate(self.choice.key_checks) if check == wanted):
            (entry,) = self.take([position])
            if isinstance(entry, Damage) or entry["__key__"] == key:
                return position
        return None

    def failure(self, error: StorageError) -> Damage:
        return self.whole.failure(error)

    def _scan(self, wanted: Wanted, members: Members) -> Iterator[Found]:
        return self.scan(wanted, members)

    def _position(self, number: int) -> int:
        return number if self.chosen is None else self.choice.positions[number]

    def _completed(self, sample: RawSample, number: int, read: ReadRange) -> RawSample:
        if _key_check(sample["__key__"]) != self.choice.key_checks[number]:
            change = f"{sample['__key__']!r} stands where another sample stood"
            raise StaleSelection.of(self.choice.selection, self.url, change)
        return with_columns(sample, self.choice.columns(number, read)) if self.joined else sample


def with_columns(sample: RawSample, columns: Mapping[str, Any]) -> RawSample:
    """The sample with joined columns: `caption` as `txt`, `cls` as `cls`, and any other in `json` and by its name.

    Boxes go with the caption that they were tied to, since their spans would mark the wrong words of another. What
    the shard held stays under `UNJOINED`, so that no joined column can pass for a turn or a prompt.
    """
    joined, fields = dict(sample), dict(columns)
    caption = fields.pop(CAPTION, None)
    if caption is not None and (text := caption.encode(errors="backslashreplace")) != sample.get("txt"):
        joined = {name: value for name, value in joined.items() if name not in _OF_THE_CAPTION} | {"txt": text}
    if (label := fields.pop("cls", None)) is not None:
        joined["cls"] = encode_member("cls", label)
    for name, value in fields.items():
        if name == _CAPTION_WITHOUT_TXT and "txt" not in joined:  # Or a model's answers would become the captions.
            continue
        if not name.startswith("__") and name.rpartition(".")[2].lower() not in _NO_PLAIN_VALUE:
            joined[name] = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    stored = decoded_json(sample.get("json", {}))
    if isinstance(stored, dict):  # A `json` member that is no object stays as it is.
        fields |= {CAPTION: caption} if caption is not None and CAPTION in stored else {}
        joined |= {"json": encode_member("json", stored | fields)} if fields else {}
    changed = {name: sample.get(name) for name in sample | joined if sample.get(name) is not joined.get(name)}
    if not sample.keys() <= joined.keys():
        changed[STORED_ORDER] = tuple(sample)
    return joined | {UNJOINED: changed} if changed else joined


@dataclass(frozen=True)
class Picked:
    """A shard, the stamp and count that it had when it was read, and its chosen samples by rising position."""

    shard: Shard
    stamp: Stamp
    count: int
    picks: Sequence[Pick]


def is_selection(url: str, storage: Storage) -> bool:
    """A local file is told by its first bytes, and a remote one by its suffix."""
    if not urls.is_local(url):
        return not urls.is_pipe(url) and urls.base_name(url).endswith(SUFFIX)
    if not os.path.isfile(url) or not os.access(url, os.R_OK):
        return False
    with storage.ranges(url) as read:
        return read(0, len(_MAGIC)) == _MAGIC


def read_selection(url: str, storage: Storage, locate: Callable[[list[str], Storage], list[Shard]]) -> list[Shard]:
    """A shard for each of the set's, even where nothing was chosen. Raises `StaleSelection` if any has changed."""
    header, records = _read(url, storage)
    try:
        place = _Places(url, header)
        sources = [place(source) for source in header["sources"]]
        # Locations are expanded once more when they are looked for, and that must bring nothing new.
        if patterns.expand(sources) != sources or any(is_selection(source, storage) for source in sources):
            raise ValueError("it points to a pattern, or to another selection")
        choices = [(place(entry["url"]), _choice(url, entry, records)) for entry in header["shards"]]
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"the selection {urls.redact(url)} is malformed: {error}") from None
    try:
        found = {shard.url: shard for shard in locate(sources, storage)}
    except NotFoundError as error:
        raise NotFoundError(f"the shards of the selection {urls.redact(url)} are gone: {error}") from None
    for shard_url, choice in choices:
        if choice.positions and shard_url not in found:
            raise StaleSelection.of(url, shard_url, "it is missing")
    shards = [SelectedShard(found[shard_url], choice) for shard_url, choice in choices if shard_url in found]
    threads = 1 if all(map(urls.is_local, sources)) else _REMOTE_THREADS
    map_in_threads(SelectedShard.check_unchanged, shards[:_CHECKED_AT_ONCE], threads)  # The rest, when they are read.
    return list(shards)


def sources_of(shards: patterns.Locations, url: str, storage: Storage) -> list[str]:
    """The locations that a selection at `url` stores for SHARDS. For a selection they are that one's own."""
    sources: list[str] = []
    for location in patterns.expand(shards):
        matches = storage.glob(location) if patterns.is_glob(location) else [location]
        inner = [match for match in matches if is_selection(match, storage)]
        for match in inner:
            header, _ = _read(match, storage)
            sources += map(_Places(match, header), header["sources"])
        sources += [match for match in matches if match not in inner] if inner else [location]
    for source in sources:
        if urls.is_local(source) and not urls.is_local(url):
            raise UsageError(f"a selection in a store cannot point to {source} on this machine: write it here")
        if not urls.is_local(source) and not urls.is_store(source):
            raise UsageError(f"a selection cannot point to {urls.redact(source)}: give files, or a store's URLs")
        if urls.redact(source) != source:
            raise UsageError(f"{urls.redact(source)} has credentials in its location, which a selection must not hold")
    return list(dict.fromkeys(sources))


def write_selection(
    file: BinaryIO, url: str, sources: Sequence[str], shards: Iterable[Picked], settings: Mapping[str, Any]
) -> None:
    """Write a selection. `url` is where the file will lie, and `settings` say how it was made."""
    file.write(bytes(_PREAMBLE.size))
    entries, records = [], bytearray()
    for picked in map(_in_the_whole, shards):
        checks = array("I", (_key_check(key) for _, key, _ in picked.picks))
        rows, digest = array("Q", [file.tell()]), xxh3_64()
        for (_, _, columns), check in zip(picked.picks, checks, strict=True):
            row = _pack_row(columns, check) if columns else b""
            digest.update(row)
            rows.append(rows[-1] + file.write(row))
        joined = digest.hexdigest() if rows[-1] > rows[0] else ""
        entry = {"url": picked.shard.url, "samples": picked.count, "chosen": len(checks), "joined": joined}
        stamp = {name: getattr(picked.stamp, name) for name in _STAMP_FIELDS}
        entries.append(entry | stamp | {"records": len(records)})
        records += array("I", (position for position, _, _ in picked.picks)).tobytes() + checks.tobytes()
        records += rows.tobytes() if joined else b""
    header = {"folder": urls.redact(urls.parent(url)), "sources": list(sources), "settings": settings}
    text, start = json.dumps(header | {"shards": entries}).encode(), file.tell()
    file.write(body := text + records)
    file.seek(0)
    file.write(_PREAMBLE.pack(_MAGIC, VERSION, start, len(text), len(records), xxh3_64_intdigest(body)))


def _in_the_whole(picked: Picked) -> Picked:
    """The picks in the shard's own positions: a selection of a selection points straight at the shards."""
    shard = picked.shard
    if not isinstance(shard, SelectedShard):
        return picked
    choice = shard.choice
    with choice.reading_rows(shard.storage) as read:
        picks = [(choice.positions[at], key, {**choice.columns(at, read), **new}) for at, key, new in picked.picks]
    return Picked(shard.whole, choice.stamp, choice.stored_count, picks)


def _read(url: str, storage: Storage) -> tuple[Any, bytes]:
    label = urls.redact(url)
    with storage.ranges(url, cache=False) as read:
        preamble = read(0, _PREAMBLE.size)
        if not preamble.startswith(_MAGIC):
            raise DataError(f"{label} is not a selection; `wdspipe select` makes them")
        _, version, start, header_size, records_size, checksum = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size))
        if version != VERSION:
            raise DataError(f"{label} is a selection of version {version}, and this wdspipe reads {VERSION}: upgrade")
        size = header_size + records_size
        body = read(start, size) if storage.size(url) in (None, start + size) else b""
    if xxh3_64_intdigest(body) != checksum:
        raise DataError(f"the selection {label} is cut or corrupt: copy it again, or run `wdspipe select`")
    return json.loads(body[:header_size]), body[header_size:]


def _choice(url: str, entry: Mapping[str, Any], records: bytes) -> Choice:
    start, count = entry["records"], entry["chosen"]
    positions = array("I", records[start : start + 4 * count])
    checks = array("I", records[start + 4 * count : start + 8 * count])
    rows = array("Q", records[start + 8 * count : start + 16 * count + 8] if entry["joined"] else b"")
    stamp = Stamp(*(entry[name] for name in _STAMP_FIELDS))
    return Choice(url, stamp, entry["samples"], positions, checks, rows, entry["joined"])


class _Places:
    """Where a selection's locations are now. Its shards may have moved with it, or have stayed where they were."""

    def __init__(self, url: str, header: Mapping[str, Any]) -> None:
        self._url, self._then, self._now = url, header["folder"], urls.parent(url)
        self._moved_together = self._then != self._now and urls.is_local(self._then)
        if self._moved_together and urls.is_local(url):
            self._moved_together = any(os.path.exists(self._beside(entry["url"])) for entry in header["shards"][:9])

    def __call__(self, location: str) -> str:
        if urls.is_local(location) and self._moved_together:
            return self._beside(location)
        # Data may not start a command, nor remote data open a local file.
        allowed = urls.is_local(self._url) if urls.is_local(location) else urls.is_store(location)
        if not allowed:
            raise UsageError(f"the selection {urls.redact(self._url)} may not point to {urls.redact(location)}")
        return location

    def _beside(self, path: str) -> str:
        relative = os.path.relpath(path, self._then)
        if urls.is_local(self._now):
            return os.path.normpath(os.path.join(self._now, relative))
        folder = self._now
        for step in relative.split("/"):
            if step == ".." and urls.redact(folder).count("/") < 3:
                raise UsageError(f"the selection {urls.redact(self._url)} may not point to {path}")
            folder = urls.parent(folder) if step == ".." else folder if step == "." else urls.join(folder, step)
        return folder
