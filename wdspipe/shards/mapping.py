"""`map_shards`: the one way to run a function over shards, in this process, in several, or on a Dask cluster.

    def count_words(visit):
        return sum(len(sample["txt"].split()) for _, sample in visit.samples())

    words = sum(receipt.result for receipt in map_shards(shards, count_words, Work(workers=8)))

Receipts keep what the function made of each shard, so that no shard is visited for it twice.
"""

import json
import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from xxhash import xxh3_128_hexdigest

from wdspipe.errors import DataError
from wdspipe.processes import Work
from wdspipe.shards.reading import find_holes
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Damage, Members, Shard
from wdspipe.shards.stamps import listed_stamp, stamp_of
from wdspipe.shards.visits import Stretch, Visit
from wdspipe.storage import urls
from wdspipe.storage.atomic import open_atomically
from wdspipe.threads import map_in_threads

R = TypeVar("R")

_REMOTE_THREADS = 16


@dataclass
class Receipt(Generic[R]):
    """What became of one visit.

    Attributes:
        result: what the function returned.
        end: the position after the last one, damaged or not.
        readable, rejected: how many samples were whole, and how many of those the function could not use.
        damage: what could not be read, and the samples that the function rejected.
        files: the sizes of the files that belong to it, by name. It is void without them.
        content, function, source, data: digests of the samples, of what made it, of what the shard is known by, and
            of the visit's data.
        is_reused: an earlier try made it.
    """

    result: R
    end: int
    readable: int
    damage: list[Damage]
    files: dict[str, int]
    content: str
    function: str = ""
    source: str = ""
    data: str = ""
    rejected: int = 0
    is_reused: bool = False


_Made: TypeAlias = tuple[Receipt[R], bytes | None, bool]
"""A new receipt, with the `data` and `is_final` of its visit."""


def map_shards(
    shards: Sequence[Shard | Stretch],
    function: Callable[[Visit], R],
    work: Work,
    *,
    members: Members = None,
    receipts: "Receipts | None" = None,
    strict: bool = False,
    title: str | None = None,
    unit: Literal["shards", "samples"] = "shards",
) -> Generator[Receipt[R], None, None]:
    """A receipt for each shard or stretch, in order, with what the function returned for it.

    A worker gets one copy of the function for all its visits, so what that sets up, such as a model, is set up once.
    With one worker the function is called here, and only once the receipts before have been taken.

    Args:
        members: those that the function uses, so that a table's other columns are not read.
        receipts: where they are kept. A shard that has a true one there is not visited. Results must then be JSON.
        strict: the first damage or rejected sample is a `DataError`.
        title, unit: of the progress bar.
    """
    stretches = [shard if isinstance(shard, Stretch) else Stretch(shard, number) for number, shard in enumerate(shards)]
    kept: list[Receipt[R] | None] = receipts.find(stretches, members) if receipts else [None] * len(stretches)
    if strict and (damaged := next((receipt for receipt in kept if receipt and receipt.damage), None)):
        raise DataError(str(damaged.damage[0]))
    missing = [stretch for stretch, receipt in zip(stretches, kept, strict=True) if receipt is None]
    if not missing:
        yield from filter(None, kept)
        return
    find_holes([stretch.shard for stretch in missing])

    # The Java machine that reads HDFS does not survive a fork.
    can_fork = not any(urls.scheme(stretch.shard.url) == "hdfs" for stretch in missing)
    counts = [1 if unit == "shards" else stretch.known_count for stretch in missing]
    total = None if None in counts else sum(filter(None, counts))
    with work.executor(len(missing), can_fork=can_fork) as executor, work.progress(title or unit, total) as advance:
        visit = partial(_visit, function, members, strict, bool(receipts and receipts.refusal))
        counts_itself = unit == "samples" and executor.is_here
        made: Iterator[_Made[R]]
        if executor.is_here:
            made = (visit(stretch, advance if counts_itself else None) for stretch in missing)
        else:
            made = executor.map(partial(_visit_in_worker, pickle.dumps((uuid.uuid4().int, visit))), missing)
        for stretch, receipt in zip(stretches, kept, strict=True):
            if receipt is None:
                receipt, data, is_final = next(made)
                if receipts:
                    receipts.keep(stretch, receipt, data, is_final)
                if not counts_itself:
                    advance(1 if unit == "shards" else stretch.known_count or receipt.end)
            yield receipt


def _visit(
    function: Callable[[Visit], R],
    members: Members,
    strict: bool,
    is_output: bool,
    stretch: Stretch,
    advance: Callable[[int], None] | None = None,
) -> _Made[R]:
    hashes_content = is_output and not listed_stamp(stretch.shard.whole).checksum  # That knows the content already.
    visit = Visit(stretch, members, strict, hashes_content, advance)
    receipt = Receipt(function(visit), visit.end, visit.readable, visit.damage, visit.files, visit.content.hexdigest())
    receipt.rejected = visit.rejected
    return receipt, visit.data, visit.is_final


def _visit_in_worker(pickled: bytes, stretch: Stretch) -> Any:
    return _unpickled(pickled)(stretch)


@lru_cache(maxsize=1)
def _unpickled(pickled: bytes) -> Any:
    """This worker's copy of the function. A random number is pickled with it, so that no later job gets that copy."""
    return pickle.loads(pickled)[1]


class Folder(Protocol):
    """Files by name, which appear only when whole. None stands for one that is absent."""

    def read(self, name: str) -> bytes | None: ...
    def size(self, name: str) -> int | None: ...
    def write(self, name: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class LocalFolder:
    """With `in_place`, a kill or a power cut may leave a file damaged, which an output's receipts notice."""

    path: Path
    in_place: bool = False

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), open(f"{self.path}/{name}", "rb", buffering=0) as file:
            return file.read()
        return None

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return os.path.getsize(f"{self.path}/{name}")
        return None

    def write(self, name: str, data: bytes) -> None:
        with open(f"{self.path}/{name}", "wb") if self.in_place else open_atomically(self.path / name) as file:
            file.write(data)


@dataclass
class Receipts:
    """One function's receipts in a folder. A visit's data is kept as `name_of(stretch)`, and its receipt beside it.

    Attributes:
        function: whatever says which function this is, with its version and settings.
        refusal: makes the error for a receipt of another function or other samples, from words that say which.
            An output needs one, since it must not mix two jobs, and its data is read through before it is reused.
            A cache has none, and visits the shard again.
    """

    folder: Folder
    function: object
    name_of: Callable[[Stretch], str]
    refusal: Callable[[str], Exception] | None = None
    _sources: dict[int, str | None] = field(default_factory=dict, init=False)

    def find(self, stretches: Sequence[Stretch], members: Members) -> list[Receipt[Any] | None]:
        """Each stretch's receipt, if it has one that still holds."""
        threads = 1 if all(urls.is_local(stretch.shard.url) for stretch in stretches) else _REMOTE_THREADS
        return map_in_threads(lambda stretch: self._find(stretch, members), stretches, threads)

    def keep(self, stretch: Stretch, receipt: Receipt[Any], data: bytes | None, is_final: bool) -> None:
        """Complete a new receipt and store it, after its data."""
        name = self.name_of(stretch)
        source = self._sources[stretch.number] if is_final else None
        receipt.function, receipt.source = digest_of(self.function), source or uuid.uuid4().hex
        if data is not None:
            if not self.refusal and self.folder.size(f"{name}.json"):  # After a kill it would vouch for the new data.
                self.folder.write(f"{name}.json", b"")
            self.folder.write(name, data)
            receipt.files[name], receipt.data = len(data), xxh3_128_hexdigest(data)
        if is_final:
            self.folder.write(f"{name}.json", json.dumps(receipt, default=vars).encode())

    def _find(self, stretch: Stretch, members: Members) -> Receipt[Any] | None:
        source = self._sources[stretch.number] = self._source(stretch)
        receipt = self._load(stretch)
        if receipt is None:
            return None
        is_ours = receipt.function == digest_of(self.function)
        if self.refusal is None:
            if not is_ours or receipt.source != source:
                return None
        elif not is_ours:
            raise self.refusal("it was begun with another function")
        elif receipt.source != source and receipt.content != _content(stretch, members):
            raise self.refusal(f"{stretch.shard.name} held other samples")
        elif receipt.data and receipt.data != xxh3_128_hexdigest(self.folder.read(self.name_of(stretch)) or b""):
            return None
        has_files = all(self.folder.size(name) == size for name, size in receipt.files.items())
        return receipt if has_files else None

    def _load(self, stretch: Stretch) -> Receipt[Any] | None:
        text = self.folder.read(f"{self.name_of(stretch)}.json")
        with suppress(ValueError, KeyError, TypeError):
            saved = json.loads(text or b"")
            return Receipt(**saved | {"damage": [Damage(**damage) for damage in saved["damage"]], "is_reused": True})
        return None

    def _source(self, stretch: Stretch) -> str | None:
        """What the stretch is known by without reading it. None if there is nothing to go by, as for a command."""
        shard = stretch.shard
        stamp = stamp_of(shard.whole)
        if stamp is None or not (stamp.version or stamp.checksum):
            return None
        if self.refusal and stamp.checksum:  # An output outlives copies of its source.
            stamp = replace(stamp, version=None)
        return digest_of(stamp, shard.classes, choice_digest(shard), stretch.positions)


def digest_of(*facts: object) -> str:
    return xxh3_128_hexdigest(ascii(facts).encode())


def choice_digest(shard: Shard) -> tuple[str, str] | None:
    """Of the samples that a selection keeps of a shard, and of the columns that it adds."""
    if not isinstance(shard, SelectedShard):
        return None
    return xxh3_128_hexdigest(shard.choice.positions.tobytes()), shard.joined


def _content(stretch: Stretch, members: Members) -> str:
    visit = Visit(stretch, members, hashes_content=True)
    deque(visit.samples(), maxlen=0)
    return visit.content.hexdigest()
