"""The chosen samples of a shard, with their joined columns, as a shard of their own."""

import copy
import json
from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

from xxhash import xxh32_intdigest

from wdspipe.errors import DataError, StorageError, UsageError
from wdspipe.shards.members import IMAGE_SUFFIXES, UNJOINED, encode_member
from wdspipe.shards.shard import Damage, Found, Members, RawSample, Shard, Wanted
from wdspipe.shards.stamps import Stamp, change_since
from wdspipe.shards.tables.roles import decoded_json
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.spans import ReadRange

CAPTION = "caption"
"""The joined column that replaces `txt`."""

STORED_ORDER = "__order__"
"""Under `UNJOINED`, the order in which the shard holds the members, where a joined caption has removed some."""

_OF_THE_CAPTION = ("boxes.pyd", "spans.pyd", "logits.pyd")
_CAPTION_WITHOUT_TXT = "text"
_NO_PLAIN_VALUE = frozenset({*IMAGE_SUFFIXES, "txt", "json", "pyd", "npy", "npz", "pth", "gz", "zst"})
_ROW_CHECK_BYTES = 4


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


def key_check(key: str) -> int:
    return xxh32_intdigest(key.encode(errors="backslashreplace"))


def pack_row(columns: Mapping[str, Any], check: int) -> bytes:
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
        wanted = key_check(key)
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
        if key_check(sample["__key__"]) != self.choice.key_checks[number]:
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
