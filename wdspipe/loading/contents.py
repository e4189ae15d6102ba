"""What a source's shards are and hold, as far as listings and a look at some of them tell.

Planning opens no shard. The look is taken when a loader first runs, or is given a state. A state keeps the `Catalog`
of the shards that its plan numbers, so that a pass can be finished after they have changed.
"""

import base64
import heapq
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh32_intdigest

from wdspipe.errors import StateError
from wdspipe.shards.finding.lost_manifests import check_still_unlisted
from wdspipe.shards.reading import find_holes
from wdspipe.shards.shard import Shard
from wdspipe.shards.stamps import CONTENT_FACTS, UNSEEN, Stamp, listed_stamp
from wdspipe.storage import urls
from wdspipe.threads import map_in_threads

_LOOKED_AT, _LOOKED_AT_LOCALLY = 32, 1024
"""The most shards that are opened, where listings do not tell their content. Of the rest, a store's listing or
the search for holes gives the sizes."""
_LOCAL_THREADS = 8

_SHARD_NUMBERS = 1 << 32
_TELLING_FACTS = 3
"""The first of `CONTENT_FACTS`, each of which tells a shard from all others."""


@dataclass(frozen=True, eq=False)
class Catalog:
    """A source's shards as they were when its plan was made.

    Attributes:
        labels: their locations, without secrets.
        counts: their stored samples, if all have an index.
        chosen: the samples that a selection keeps, numbered through all the shards. Without counts each shard has
            `_SHARD_NUMBERS` numbers, the last of which stands for all its samples.
        is_cut: the last count may be less than the shard's, for `num_samples`.
        facts: for each shard, a hash of each of `CONTENT_FACTS`, or 0 for one that is unknown. Older states have none.
    """

    labels: list[str]
    counts: NDArray[np.int64] | None
    chosen: NDArray[np.int64] | None = None
    is_cut: bool = False
    facts: NDArray[np.uint32] | None = None

    @classmethod
    def of(cls, shards: Sequence[Shard], *, is_cut: bool) -> "Catalog":
        labels = [shard.label for shard in shards]
        is_indexed = all(shard.indexed for shard in shards)
        whole = cls(labels, np.array([shard.count for shard in shards], np.int64) if is_indexed else None, None, is_cut)
        if all(shard.chosen is None for shard in shards):
            return whole

        def positions(shard: Shard) -> NDArray[np.int64]:
            if shard.chosen is not None:
                return shard.chosen
            return np.arange(shard.count or 0) if is_indexed else np.array([_SHARD_NUMBERS - 1])

        chosen = [positions(shard) + start for shard, start in zip(shards, whole._starts, strict=True)]
        return replace(whole, chosen=np.concatenate(chosen))

    def with_facts(self, stamps: Sequence[Stamp]) -> "Catalog":
        facts = np.zeros((len(stamps), len(CONTENT_FACTS)), np.uint32)
        for column, name in enumerate(CONTENT_FACTS):
            values = (getattr(stamp, name) for stamp in stamps)
            facts[:, column] = [0 if value is None else xxh32_intdigest(ascii(value).encode()) or 1 for value in values]
        return replace(self, facts=facts)

    @property
    def samples(self) -> int:
        """How many a pass over indexed shards has."""
        assert self.counts is not None
        return int(self.counts.sum()) if self.chosen is None else len(self.chosen)

    def places_of(self, numbers: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """The shards and stored positions of some of those samples."""
        stored = numbers if self.chosen is None else self.chosen[numbers]
        shards = np.searchsorted(self._starts, stored, side="right") - 1
        return shards, stored - self._starts[shards]

    def streams(self, shard: int, position: int) -> bool:
        """Whether a pass over shards without an index has the sample that is stored there."""
        if self.chosen is None or self.counts is not None:
            return True
        numbers = self._starts[shard] + np.array([position, _SHARD_NUMBERS - 1])
        return bool((self.chosen.take(self.chosen.searchsorted(numbers), mode="clip") == numbers).any())

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        if self.counts is None:
            return np.arange(len(self.labels), dtype=np.int64) * _SHARD_NUMBERS
        return np.cumsum(self.counts) - self.counts

    def find_in(self, present: "Catalog") -> list[int | None]:
        """Where each shard stands in a later catalog, or None if it is gone.

        A shard is known by its content. One that was not looked at goes by its name, in the folder where the others
        of its own folder are found.

        Raises:
            StateError: some of the old shards are left, and others have new content under their old names.
        """
        pairing = _Pairing(self, present)
        pairing.by(self.labels, present.labels)
        for fact in range(_TELLING_FACTS):
            pairing.by([row[fact] for row in pairing.old_facts], [row[fact] for row in pairing.present_facts])
        if self.facts is None and set(self.labels).isdisjoint(present.labels):
            pairing.by(*_file_names(self, present))
        pairs = zip(self.labels, pairing.found, strict=True)
        folders = {urls.parent(label): urls.parent(present.labels[at]) for label, at in pairs if at is not None}
        if folders:  # Some shards are left, so a folder that has none is expected where it was.
            folders = {folder: folder for folder in map(urls.parent, self.labels)} | folders
        expected = [(folders.get(urls.parent(label)), urls.base_name(label)) for label in self.labels]
        places = [(urls.parent(label), urls.base_name(label)) for label in present.labels]
        pairing.by(expected, places)

        lost = {place for place, at in zip(expected, pairing.found, strict=True) if at is None}
        if rewritten := [present.labels[at] for at in sorted(pairing.free) if places[at] in lost]:
            raise StateError(
                f"{rewritten[0]} has been rewritten since the state was saved, so nothing tells which of its samples "
                "have come. To take samples out, resume on a selection of the old shards. Or resume without the "
                f"{len(rewritten):,} rewritten, save, and then add them"
            )
        return pairing.found

    @cached_property
    def as_json(self) -> dict[str, Any]:
        """Each label, count or number is stored as its difference from the last, which compresses to almost nothing."""
        labels = np.array([label.encode(errors="surrogatepass") for label in self.labels])
        return {
            "labels": _packed(labels.view(np.uint8).reshape(len(labels), -1)),
            "label_bytes": labels.itemsize,
            "counts": None if self.counts is None else _packed(self.counts.astype("<i8")),
            "chosen": None if self.chosen is None else _packed(self.chosen.astype("<i8")),
            "is_cut": self.is_cut,
            "facts": None if self.facts is None else _packed(self.facts.astype("<u4")),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Catalog":
        rows = _unpacked(data["labels"], "u1", data["label_bytes"])
        labels = [row.tobytes().rstrip(b"\0").decode(errors="surrogatepass") for row in rows]
        counts, chosen = (data[name] and _unpacked(data[name], "<i8", 1).ravel() for name in ("counts", "chosen"))
        facts = _unpacked(data["facts"], "<u4", len(CONTENT_FACTS)) if data.get("facts") else None
        return cls(labels, counts, chosen, data["is_cut"], facts)


class _Pairing:
    """Pairs each old shard with a present one that it does not contradict, by one sign after another."""

    def __init__(self, old: Catalog, present: Catalog) -> None:
        self.found: list[int | None] = [None] * len(old.labels)
        self.free = set(range(len(present.labels)))
        self._old, self._present = old, present
        self.old_facts, self.present_facts = (
            [[0] * len(CONTENT_FACTS)] * len(each.labels) if each.facts is None else each.facts.tolist()
            for each in (old, present)
        )

    def by(self, old_signs: Sequence[Hashable], present_signs: Sequence[Hashable]) -> None:
        """Shards with equal signs pair up in their order. A sign that is false stands for none."""
        places = defaultdict(list)
        for free in sorted(self.free):
            places[present_signs[free]].append(free)
        for number, sign in enumerate(old_signs):
            if sign and self.found[number] is None:
                at = next((at for at in places.get(sign, ()) if self._agrees(number, at)), None)
                if at is not None:
                    self.found[number] = at
                    self.free.remove(at)
                    places[sign].remove(at)

    def _agrees(self, number: int, at: int) -> bool:
        old, present = self._old, self._present
        pairs = zip(self.old_facts[number], self.present_facts[at], strict=True)
        if any(then and now and then != now for then, now in pairs):
            return False
        if old.counts is None or present.counts is None or old.counts[number] == present.counts[at]:
            return True
        return (old.is_cut and number == len(old.labels) - 1) or (present.is_cut and at == len(present.labels) - 1)


def _file_names(old: Catalog, present: Catalog) -> tuple[list[str], list[str]]:
    """All that an older state can know moved shards by."""
    then, now = ([urls.base_name(label) for label in each.labels] for each in (old, present))
    if then != now and any(len(set(names)) < len(names) for names in (then, now)):
        raise StateError(
            f"shards such as {present.labels[0]} have both moved and changed, and their file names repeat, so "
            "nothing tells which are the old ones: resume after the move, save, and then change them"
        )
    return then, now


class Contents:
    """The stamps of a source's stored shards. Those that were looked at stand witness for the others.

    Attributes:
        digests: what the look adds to a source's identity, and empty before it. None stands for unknown.
    """

    def __init__(self, shards: Sequence[Shard], catalog: Catalog) -> None:
        self._shards, self._plain_catalog = shards, catalog
        self._looked_at: dict[int, Stamp] = {}
        self.digests: dict[str, str | None] = {}

    def pin(self) -> None:
        """Take the look, once. From then on other content is an error. It raises as reading a shard does."""
        if self.digests:
            return
        shards, labels = self._shards, self._plain_catalog.labels
        is_local = all(map(urls.is_local, labels))
        unknown = [at for at, shard in enumerate(shards) if not (shard.checksum and shard.index_checksum)]
        chosen = self._first_by_chance(unknown, _LOOKED_AT_LOCALLY if is_local else _LOOKED_AT)
        find_holes(shards)
        threads = _LOCAL_THREADS if is_local else _LOOKED_AT
        self._looked_at = dict(zip(chosen, map_in_threads(lambda at: shards[at].pin(), chosen, threads), strict=True))
        find_holes(shards)  # Again, since the look has waited out any outage that left them open.
        check_still_unlisted([shards[at] for at in chosen if shards[at].pinned])
        for at, shard in enumerate(shards):
            shard.pinned = shard.pinned or UNSEEN
            if not shard.indexed and (seen := shard.storage.remote.last_seen(shard.url)):
                self._looked_at.setdefault(at, Stamp(seen.size, None, None))

        unlisted = [at for at in unknown if not listed_stamp(shards[at]).checksum]
        indexes = [self._stamp(at).index_checksum or "" for at in range(len(shards))]
        self.digests = {
            "shard indexes": digest_of_names(indexes) if all(indexes) else None,
            "shard heads": self._digest(self._first_by_chance(unlisted, _LOOKED_AT), "size", "head"),
            "shard ends": self._digest(unlisted if len(unlisted) == len(shards) else [], "size", "head", "ends"),
            "shard sizes": self._digest(unlisted, "size"),
        }
        for name in ("catalog", "marks"):
            vars(self).pop(name, None)

    @cached_property
    def catalog(self) -> Catalog:
        """With the facts of each shard."""
        return self._plain_catalog.with_facts([self._stamp(at) for at in range(len(self._shards))])

    @cached_property
    def marks(self) -> set[str]:
        """A checksum of each shard that has any."""
        return {*self.marks_of(range(len(self._shards)))}

    def marks_of(self, numbers: Iterable[int]) -> list[str]:
        return [mark for stamp in map(self._stamp, numbers) if (mark := stamp.checksum or stamp.head)]

    def holes(self) -> list[int] | None:
        """The numbers of the names that had no file when the run began. None before the look."""
        return [at for at, shard in enumerate(self._shards) if _is_hole(shard)] if self.digests else None

    def wait_for_known(self, about: Mapping[str, Any], places: Iterable[tuple[int, int]]) -> None:
        """What was no hole for a state is none now. `places` has shards' numbers in the state, and here."""
        if about.get("holes") is not None:
            holes = set(about["holes"])
            for number, at in places:
                if number not in holes:
                    self._shards[at].pattern = None

    def take_over(self, about: Mapping[str, Any]) -> Catalog:
        """The catalog that a state has of this source. Raises `StateError` now, if its pass could not be finished."""
        old = Catalog.from_json(about["catalog"])
        kept = [(number, at) for number, at in enumerate(old.find_in(self.catalog)) if at is not None]
        self.wait_for_known(about, kept)
        if old.facts is not None:
            return old
        # An older state has one digest of all the checksums, which vouches only for all the shards together.
        then, checksums = about["data"]["shard contents"], [self._shards[at].checksum or "" for _, at in kept]
        has_moved = any(old.labels[number] != self.catalog.labels[at] for number, at in kept)
        is_checkable = then and any(checksums) and (has_moved or len(kept) == len(old.labels))
        if is_checkable and digest_of_names(checksums) != then:
            raise StateError(
                f"shards such as {self.catalog.labels[0]} may have other content than their namesakes in the state, "
                "which an earlier wdspipe saved: load it with the shards that it had, save, and then change them"
            )
        return old

    def _stamp(self, number: int) -> Stamp:
        return self._looked_at.get(number) or listed_stamp(self._shards[number])

    def _first_by_chance(self, numbers: list[int], most: int) -> list[int]:
        """The choice follows from the file names, so it mostly outlasts a move and a change of the list."""

        def chance(number: int) -> int:
            return xxh3_64_intdigest(self._shards[number].name.encode(errors="backslashreplace"))

        return numbers if len(numbers) <= most else sorted(heapq.nsmallest(most, numbers, key=chance))

    def _digest(self, numbers: list[int], *facts: str) -> str | None:
        """Of these facts of these shards, if all are known. A hole is a fact too: a shard may have been there."""
        texts = []
        for number in numbers:
            shard, values = self._shards[number], [getattr(self._stamp(number), fact) for fact in facts]
            if None in values and not _is_hole(shard):
                return None
            texts.append(str(values))
        return digest_of_names(texts) if texts else None


def _is_hole(shard: Shard) -> bool:
    return shard.pattern is not None and shard.url in (shard.pattern.holes or ())


def digest_of_names(names: Sequence[str]) -> str:
    return xxh3_64_hexdigest("\0".join(names).encode(errors="backslashreplace"))


def digest_of_numbers(numbers: NDArray[np.int64]) -> str:
    return xxh3_64_hexdigest(numbers.astype("<i8").tobytes())


def _packed(rows: NDArray[Any]) -> str:
    differences = np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1]))
    by_byte = differences.view(np.uint8).reshape(len(rows), -1).T
    return base64.b64encode(zlib.compress(by_byte.tobytes())).decode()


def _unpacked(text: str, dtype: str, width: int) -> NDArray[Any]:
    by_byte = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    differences = np.ascontiguousarray(by_byte.reshape(width * np.dtype(dtype).itemsize, -1).T).view(dtype)
    return np.cumsum(differences, axis=0, dtype=dtype)
