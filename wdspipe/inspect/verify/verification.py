"""Read every byte of one set of shards or two, and say what is wrong in them and between them."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from wdspipe.convert.splits import Split, find_split, kept_hashes, side_of
from wdspipe.errors import NotFoundError
from wdspipe.inspect.choosing import entries_at
from wdspipe.inspect.near import Positions, hashes_of
from wdspipe.inspect.verify.findings import Finding, Findings
from wdspipe.inspect.verify.shard_checks import Checked, check_shard, fingerprint_in, usual_fields
from wdspipe.processes import HERE, Work
from wdspipe.shards.class_folders import ClassShard
from wdspipe.shards.finding.locate import is_shard_name, locate
from wdspipe.shards.manifest import SIDES, is_our_folder
from wdspipe.shards.mapping import map_shards
from wdspipe.shards.selection import SelectedShard
from wdspipe.shards.shard import Damage, Shard
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

MOST_FINDINGS, MOST_NEAR_COPIES = 10, 1000
COMPARED_KEYS = 20_000_000
"""Keys are compared between shards for this many samples, which bounds the memory. Within a shard, all are."""


@dataclass
class Comparison:
    """Two sets' overlap: `shared` samples of the second have content of the first, and `uncompared` had none.

    `near` more have an image that only looks like one of the first set's. It is None unless such were sought.
    """

    samples: list[int]
    shared: int
    uncompared: int
    near: int | None = None


@dataclass
class Verdict:
    shards: int = 0
    samples: int = 0
    comparison: Comparison | None = None
    findings: list[Finding] = field(default_factory=list)

    def count(self, severity: str) -> int:
        return sum(finding.count for finding in self.findings if finding.severity == severity)


class _Set:
    """A set of shards, and what checking each of them showed.

    Attributes:
        starts: each checked shard's first position in the set, and then the end.
        kept: the hashes of the source's images, which a split keeps for each sample.
    """

    def __init__(self, locations: Sequence[str], storage: Storage, *, is_compared: bool = False) -> None:
        self.locations = locations
        # A listing that no longer fits is a thing to report. A shard that a selection passes over is not.
        found = locate(locations, storage, refresh=False)
        self.shards = [shard for shard in found if shard.whole is shard or shard.count != 0]
        self.results: list[Checked] = []
        self.starts = [0]
        self.kept = kept_hashes(locations, storage) if is_compared else None
        folders = {urls.parent(shard.whole.url) for shard in self.shards}
        self.is_ours = len(folders) == 1 and is_our_folder(folders.pop(), storage)


def verify_sets(
    locations: Sequence[str],
    *,
    against: Sequence[str] = (),
    required: Sequence[str] = (),
    work: Work = HERE,
    most_findings: int | None = None,
    near: bool = False,
) -> Verdict:
    """Check shards. The folder of a split stands for its train side against its eval side.

    Args:
        against: a second set, which is checked too and must share no image with the first.
        required: members that every sample must have.
        most_findings: how many to describe, for each problem in each shard. The rest are counted.
        near: also seek near copies between the sets, or within the only one.
    """
    most_near, most_findings = most_findings or MOST_NEAR_COPIES, most_findings or MOST_FINDINGS
    storage, between = Storage(skip_missing=True), Findings(most_findings)
    split = None if against else find_split(locations, storage)
    places = [locations, against] if against else [locations]
    if split:
        places = [[urls.join(split.folder, side)] for side in split.samples]
    sets = [_Set(each, storage, is_compared=len(places) > 1) for each in places]
    everything = sets + (_outside_the_split(split, storage, between) if split else [])
    shards = [shard for each in everything for shard in each.shards]
    _note_inner_sets([*locations, *against], shards, storage, between)
    hash_kind = next((each.kept.kind for each in sets if each.kept), "pixels") if sets[1:] else None

    check = partial(check_shard, required=frozenset(required), most_findings=most_findings, hash_kind=hash_kind)
    verdict, owners = Verdict(len(shards)), (each for each in everything for _ in each.shards)
    for owner, receipt in zip(owners, map_shards(shards, check, work), strict=True):
        result = receipt.result
        owner.results.append(result)
        owner.starts.append(owner.starts[-1] + len(result.key_hashes))
        if verdict.samples >= COMPARED_KEYS:
            del result.key_hashes[:]
        verdict.samples += result.samples
        verdict.findings += [one for one in result.findings if not (owner.is_ours and one.problem == "uneven fields")]

    for shard_set in sets:
        _compare_shards(shard_set, between)
        if shard_set.kept and shard_set.kept.kind != hash_kind:
            shard_set.kept = None
    exact: Positions = np.empty(0, np.int64)
    if sets[1:]:
        if split:
            _check_split(split, sets, between)
        verdict.comparison, exact = _compare_sets(sets, between)
    verdict.findings += between
    if near:
        verdict.findings += (found := _near_copies(sets, exact, storage, work, most_near))
        if verdict.comparison:
            verdict.comparison.near = sum(finding.count for finding in found)
    return verdict


def _outside_the_split(split: Split, storage: Storage, findings: Findings) -> list[_Set]:
    """Shards in a split's folder that its record does not account for. They are checked too."""
    strays = []
    for place in [split.folder, *(urls.join(split.folder, side) for side in SIDES if side not in split.samples)]:
        with suppress(NotFoundError):
            strays.append(_Set([place], storage))
            detail = f"it holds shards, such as {strays[-1].shards[0].name}, that are no part of the split"
            findings.add(urls.redact(place), "wrong split record", None, detail)
    return strays


def _note_inner_sets(locations: Sequence[str], shards: list[Shard], storage: Storage, findings: Findings) -> None:
    """Name the folders within a local one that hold shards of their own."""
    if any(isinstance(shard, SelectedShard | ClassShard) for shard in shards[:1]):
        return
    checked = {urls.parent(shard.url) for shard in shards}
    for folder in filter(os.path.isdir, map(urls.normalize, locations)):
        inner = filter(is_shard_name, storage.glob(f"{glob.escape(folder)}/*/*.*"))
        for place in sorted(set(map(urls.parent, inner)) - checked):
            findings.add(folder, "unchecked shards", None, f"its folder {urls.base_name(place)} holds shards too")


def _compare_shards(shard_set: _Set, findings: Findings) -> None:
    """Find the shards that lack the fields of the others, and those with keys that an earlier one has."""
    shards, results, starts = shard_set.shards, shard_set.results, shard_set.starts
    fields: Counter[str] = Counter()
    for result in results:
        fields.update(result.fields)
    usual = set() if shard_set.is_ours else usual_fields(fields, sum(result.samples for result in results))
    hashes = np.concatenate([result.key_hashes for result in results])
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    for shard, result, start, end in zip(shards, results, starts, starts[1:], strict=False):
        if result.samples and (lacking := usual - result.fields.keys()):
            detail = f"none of its samples has {', '.join(sorted(lacking))}, unlike those of other shards"
            findings.add(shard.label, "uneven fields", None, detail)
        first_seen = firsts[kinds[start:end]]
        if len(again := np.flatnonzero((first_seen < start) & (hashes[start:end] != 0))):
            other = shards[np.searchsorted(starts, first_seen[again[0]], "right") - 1]
            ((_, key),) = _keys_at([shard], [0], again[:1])
            findings.add(shard.label, "key in two shards", key, f"it is also in {other.name}", len(again))


def _check_split(split: Split, sets: list[_Set], findings: Findings) -> None:
    for (side, listed), shard_set in zip(split.samples.items(), sets, strict=True):
        add = partial(findings.add, urls.redact(urls.join(split.folder, side)), "wrong split record", None)
        if shard_set.starts[-1] != listed:
            add(f"it holds {shard_set.starts[-1]:,} samples, and {listed} are recorded")
        hashes = shard_set.kept.hashes if shard_set.kept and not split.grouped else ()
        if astray := sum(side_of(digest, split.eval_mod) != side for digest in hashes):
            add(f"the rule puts {astray:,} of its hashes on the other side")


def _compare_sets(sets: list[_Set], findings: Findings) -> tuple[Comparison, Positions]:
    """The comparison, and the samples of the second set that have any content of the first."""
    (their_owners, theirs), (owners, ours) = (_contents(shard_set, findings) for shard_set in sets)
    known, places = np.unique(theirs, return_index=True)
    rows = np.flatnonzero(np.isin(ours, known))
    shared, firsts = np.unique(owners[rows], return_index=True)
    partners = their_owners[places[np.searchsorted(known, ours[rows[firsts]])]]
    _add_copies("overlap", [(each.shards, each.starts) for each in sets], shared, partners, findings)
    counts = [each.starts[-1] for each in sets]
    return Comparison(counts, len(shared), sum(counts) - len(np.unique(owners)) - len(np.unique(their_owners))), shared


def _contents(shard_set: _Set, findings: Findings) -> tuple[Positions, NDArray[np.uint64]]:
    """Positions in the set, and a fingerprint for each. A sample may have several, or none."""
    owners = [np.add(result.owners, start) for result, start in zip(shard_set.results, shard_set.starts, strict=False)]
    values = [np.asarray(result.fingerprints) for result in shard_set.results]
    kept, count = shard_set.kept, shard_set.starts[-1]
    if kept and len(kept.hashes) == count:
        owners.append(np.arange(count))
        values.append(np.fromiter(map(fingerprint_in, kept.hashes), np.uint64))
    elif kept:
        detail = f"{len(kept.hashes):,} hashes are kept for {count:,} samples"
        findings.add(urls.parent(shard_set.shards[0].label), "wrong split record", None, detail)
    return np.concatenate(owners), np.concatenate(values)


def _near_copies(sets: list[_Set], exact: Positions, storage: Storage, work: Work, most: int) -> Findings:
    """Those of the first set in the second, but for the `exact` ones, or those within the only set."""
    shards = [locate(shard_set.locations, storage) for shard_set in sets]
    hashes, findings = [hashes_of(each, work) for each in shards], Findings(most)
    positions, partners = hashes[1].copies_of(hashes[0]) if sets[1:] else hashes[0].repeats()[:2]
    is_new = ~np.isin(positions, exact)
    places = [(each, found.starts.tolist()) for each, found in zip(shards, hashes, strict=True)]
    _add_copies("near copy" if sets[1:] else "near duplicate", places, positions[is_new], partners[is_new], findings)
    return findings


def _add_copies(
    problem: str,
    sets: list[tuple[list[Shard], list[int]]],
    positions: Positions,
    partners: Positions,
    findings: Findings,
) -> None:
    """Samples of the last set, with their partners in the first. The last finding counts the rest."""
    most, likeness = findings.most, "has the content of" if problem == "overlap" else "looks like"
    pairs = zip(_keys_at(*sets[-1], positions[:most]), _keys_at(*sets[0], partners[:most]), strict=True)
    for number, ((shard, key), (other, other_key)) in enumerate(pairs, 1):
        count = 1 + len(positions) - most if number == most else 1
        findings.add(shard.label, problem, key, f"it {likeness} {other_key!r} in {other.label}", count)


def _keys_at(shards: list[Shard], starts: list[int], positions: Positions) -> list[tuple[Shard, str | None]]:
    found = {
        position: (shard, entry.key if isinstance(entry, Damage) else entry["__key__"])
        for position, shard, entry in entries_at(shards, starts, np.unique(positions).tolist())
    }
    return [found[position] for position in positions]
