"""What every stored format offers: samples by position, and damage reported where samples are missing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from wdspipe.errors import NotFoundError, OutageError, StorageError
from wdspipe.shards.manifest import Entry
from wdspipe.shards.stamps import UNSEEN, Stamp, listed_stamp, stamp_by_ends
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.failures import LockedOut, Unavailable, local_error
from wdspipe.storage.missing import Pattern, raise_unless_skippable
from wdspipe.storage.retry import Patience
from wdspipe.storage.streams import ChangedError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")

RawSample: TypeAlias = dict[str, Any]
"""`__key__`, `__url__`, and each suffix with its bytes."""

Wanted: TypeAlias = Callable[[int], bool]

Members: TypeAlias = frozenset[str] | None
"""The members that a reader will use, or None for all. Formats with columns read no others."""

READ_FAILED, MISSING_SHARD, MISSING_SAMPLES = "read failed", "missing shard", "missing samples"
ENDING_REASONS = (READ_FAILED, MISSING_SHARD, MISSING_SAMPLES, "corrupt shard")
"""Damage that stands for all the rest of a shard."""

_REMOTE_GROUP_SAMPLES = 16


@dataclass(frozen=True)
class Damage:
    """Something wrong in a shard.

    `samples` is how many it cost: 1 for a stretch that held an unknown number, 0 for a mere warning.
    `offset` and `size` are in bytes, and None and 0 where unknown.
    """

    shard: str
    reason: str
    detail: str
    samples: int = 1
    key: str | None = None
    offset: int | None = None
    size: int = 0

    def __str__(self) -> str:
        key = f", sample {self.key!r}" if self.key else ""
        place = f" ({self.size:,} bytes at offset {self.offset:,})" if self.size and self.offset is not None else ""
        return f"{self.shard}{key}: {self.reason}: {self.detail}{place}"


Found: TypeAlias = tuple[int, RawSample | Damage]
"""A position in the shard, and what is there. Damage that cost no sample bears the next sample's position."""


class Shard(ABC):
    """A file of samples. Making one reads nothing, and it holds no open file, so it can go to any worker.

    Attributes:
        count, size, fields: samples, bytes, and samples for each suffix, where known without reading.
        checksum, index_checksum: as in a `Stamp`, where a manifest lists them.
        pinned: what it was when a loader began to read it. `UNSEEN` leaves that to the first read.
        classes: the names that `cls` members number, where the format has them.
        indexed: `take` is cheap, and `count` is known.
        pattern: what the caller named it by, if nothing says that it exists.
        chosen, joined: under a selection, the stored positions that it keeps and a digest of the columns it adds.
    """

    count: int | None = None
    size: int | None = None
    fields: Mapping[str, int] | None = None
    checksum: str | None = None
    index_checksum: str | None = None
    pinned: Stamp | None = None
    classes: list[str] | None = None
    indexed = False
    pattern: Pattern | None = None
    chosen: "NDArray[np.int64] | None" = None
    joined = ""

    def __init__(self, url: str, storage: Storage) -> None:
        self.url = url
        self.storage = storage

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.label!r})"

    @property
    def name(self) -> str:
        return urls.base_name(self.url)

    @property
    def label(self) -> str:
        """The location without its secrets."""
        return self.url if self.url[0] == "/" else urls.redact(self.url)

    @property
    def group_samples(self) -> int:
        """How many neighbouring samples `take` should be asked for together, to be worth a visit."""
        return 1 if urls.is_local(self.url) else _REMOTE_GROUP_SAMPLES

    @property
    def whole(self) -> "Shard":
        """The shard without any selection."""
        return self

    def as_stored(self) -> "Shard":
        """The same samples at the positions that they have in the file, which a selection renumbers."""
        return self

    def scan(self, wanted: Wanted | None = None, members: Members = None) -> Generator[Found, None, None]:
        """Samples and damage in stored order, at the wanted positions. It never raises for bad data.

        Readers that want different positions together report each piece of damage once.

        Raises:
            OutageError, DeniedError: the shard cannot be had, and is not known to be bad.
            ChangedError: it has been replaced.
        """
        wanted = wanted or _everything
        position = start = 0
        patience = Patience(self.url, self.storage.retries)
        failure = None
        while failure is None:
            try:
                entries = self._scan_from(start, wanted, members) if start else self._scan(wanted, members)
                for position, entry in entries:
                    if entry is not None and (wanted is _everything or wanted(position)):
                        yield position, entry
                    position += type(entry) is not Damage or entry.samples > 0
                detail = f"it holds {position:,} of the {self.count or 0:,} samples listed for it"
                failure = Damage(self.label, MISSING_SAMPLES, detail, samples=0)
            except OSError as error:
                if position > start:
                    start, patience.failures = position, 0
                failure = self._wait_or_fail(error, patience)
        if self.count is not None:
            lost = sum(map(wanted, range(position, self.count)))
        else:  # A failed read is this reader's own loss, but all readers see a missing shard.
            lost = failure.samples and (failure.reason == READ_FAILED or wanted(position))
        if lost:
            yield position, self._share(failure, int(lost))

    def take(self, positions: Sequence[int], members: Members = None) -> list[RawSample | Damage]:
        """What stands at each of some rising positions. It raises as `scan` does."""
        taken = self.attempt(lambda: self._take(positions, members))
        self.check_pinned()
        return [self._share(taken, 1)] * len(positions) if isinstance(taken, Damage) else taken

    def sizes(self, positions: Sequence[int]) -> list[int]:
        """The stored bytes at some rising positions of an indexed shard, which are not read. It raises as `scan` does.

        What it looks up serves the next `take`. Where that fails, `take` reports it, and the mean size stands in.
        """
        records = self.attempt(lambda: self._look_up(positions))
        found = {} if isinstance(records, Damage) else records
        self._looked_up, mean = found, (self.size or 0) // (self.count or 1)
        return [max(found[at][1], 0) if at in found else mean for at in positions]

    def count_samples(self) -> int:
        """The number of positions. A format that must read for it may remember what makes `take` fast."""
        return self.count or 0

    def position_of(self, key: str) -> int | None:
        """Where the first sample with this key stands."""
        with closing(self.scan()) as found:
            return next((at for at, entry in found if isinstance(entry, dict) and entry["__key__"] == key), None)

    def read_footer(self) -> None:  # noqa: B027 (most formats have none)
        """Fill in `count`, `size`, `fields` and `classes`, where the file states them itself."""

    def import_reader(self) -> None:  # noqa: B027 (most formats need none)
        """Import the library that reads this format, so that its absence shows before any worker starts."""

    def apply_listing(self, listed: Entry) -> None:
        """Take on what a manifest says of the shard."""
        self.count, self.size, self.fields = listed.count, listed.size, listed.fields

    def refresh(self, *, few: bool) -> None:
        """Correct what is listed for a local file that has changed. With `few` shards there is time to open each."""
        with suppress(StorageError):  # It is reported when the shard is read.
            if few or self.size not in (None, self.storage.size(self.url)):
                self.read_footer()

    def pin(self) -> Stamp:
        """Look at the shard, and from here on take no other content for it. It raises as `scan` does."""
        stamp = self.attempt(self._look)
        if isinstance(stamp, Damage):
            return listed_stamp(self)
        self.pinned = stamp
        if not urls.is_pipe(self.url):
            self.pattern = None  # It was there, so it is no hole.
        return stamp

    def check_pinned(self) -> None:
        """Raise `ChangedError` unless what has just been read is of the pinned content.

        A store is asked only if its last reply named another version.
        """
        then, is_local = self.pinned, urls.is_local(self.url)
        if then is None:
            return
        try:
            seen = self.storage.stat(self.url) if is_local else self.storage.remote.last_seen(self.url)
        except StorageError:  # Nothing is in its place, and the next read waits for it.
            return
        if seen is None or (seen.size in (None, then.size) and str(seen) in ("", then.version)):
            return
        if then == UNSEEN and not is_local:
            self.pinned = Stamp(seen.size, str(seen) or None, None)
        elif isinstance(now := self.attempt(self._look), Stamp):
            if now.contradicts(then):
                raise ChangedError.of(self.url)
            self.pinned = now

    def _look(self) -> Stamp:
        """The best stamp that a few small reads give."""
        return stamp_by_ends(self)

    def attempt(self, read: Callable[[], T]) -> T | Damage:
        """What `read` gives once the shard can be had, or the damage that prevents it. It raises as `scan` does."""
        patience = Patience(self.url, self.storage.retries)
        while True:
            try:
                return read()
            except OSError as error:
                if failure := self._wait_or_fail(error, patience):
                    return failure

    def failure(self, error: StorageError) -> Damage:
        """The damage that a failed read stands for. It raises as `scan` does, but does not wait."""
        raise_unless_skippable(error, self.url, self.storage, self.pattern)
        reason = MISSING_SHARD if isinstance(error, NotFoundError) else READ_FAILED
        size = error.unread_bytes or self.size or 0 if reason == READ_FAILED else 0
        return Damage(self.label, reason, str(error).removeprefix(self.label).lstrip(": "), size=size)

    def _wait_or_fail(self, error: OSError, patience: Patience) -> Damage | None:
        """None when it is time to try again."""
        if not isinstance(error, StorageError):
            if error.errno is None:
                raise error
            # A file has failed in mid-read: the shard's own, or for a remote shard the cache's, which costs no sample.
            error = local_error(error, self.url) if urls.is_local(self.url) else Unavailable(str(error))
        try:
            return self.failure(error)
        except Unavailable as trouble:
            outage = LockedOut if isinstance(error, PermissionError) else OutageError
            patience.wait(str(trouble), advice=trouble.advice, outage=outage)
        return None

    def _scan_from(
        self, start: int, wanted: Wanted, members: Members
    ) -> Iterator[tuple[int, RawSample | Damage | None]]:
        entries = self._scan(lambda position: position >= start and wanted(position), members)
        return (found for found in entries if found[0] >= start)

    def _look_up(self, positions: Sequence[int]) -> Mapping[int, Any]:
        """The format's record for each position that has one. It begins with an offset and a size."""
        return {}

    def _records(self, positions: Sequence[int]) -> Mapping[int, Any]:
        """As `_look_up`. Those that `sizes` has just looked up serve once more, if it had all of these."""
        found = vars(self).pop("_looked_up", None)
        if found and all(map(found.__contains__, positions)):
            return {at: found[at] for at in positions}
        return self._look_up(positions)

    @property
    def _absent(self) -> Damage:
        return Damage(self.label, MISSING_SAMPLES, "it holds fewer samples than are listed for it")

    def _share(self, failure: Damage, samples: int) -> Damage:
        """The same failure, as the loss of so many samples and their bytes."""
        is_counted = failure.size and self.size and self.count
        size = (self.size or 0) * samples // (self.count or 1) if is_counted else failure.size
        return replace(failure, samples=samples, size=size)

    @abstractmethod
    def _scan(self, wanted: Wanted, members: Members) -> Iterator[tuple[int, RawSample | Damage | None]]:
        """The wanted positions in order. Others may come with None, and the last must, or it counts as lost."""

    def _take(self, positions: Sequence[int], members: Members) -> list[RawSample | Damage]:
        """By scanning. Formats with random access do better."""
        missing = set(positions)
        found: dict[int, RawSample | Damage] = {}
        for position, entry in self._scan(frozenset(positions).__contains__, members):
            if position in missing and entry is not None and (isinstance(entry, dict) or entry.samples):
                found[position] = entry
                missing.remove(position)
            if not missing:
                break
        return [found.get(position) or self._absent for position in positions]


def _everything(position: int) -> bool:
    return True
