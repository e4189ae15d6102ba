"""What a source's shards hold, as far as listings and a look at some of them tell.

Planning opens no shard. The look is taken when a loader first runs, or is given a state.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from xxhash import xxh3_64_intdigest

from wdspipe.errors import StateError
from wdspipe.loading.catalog import Catalog, digest_of_names
from wdspipe.shards.finding.lost_manifests import check_still_unlisted
from wdspipe.shards.reading import find_holes
from wdspipe.shards.shard import Shard
from wdspipe.shards.stamps import UNSEEN, Stamp, listed_stamp
from wdspipe.storage import urls
from wdspipe.threads import map_in_threads

_LOOKED_AT, _LOOKED_AT_LOCALLY = 32, 1024
"""The most shards that are opened, where listings do not tell their content. Of the rest, a store's listing or
the search for holes gives the sizes."""
_LOCAL_THREADS = 8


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
