"""Read every byte of one set of shards or two, and say what is wrong in them and between them."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from wdspipe.convert.splits import Split, find_split, kept_hashes, side_of
from wdspipe.errors import NotFoundError
from wdspipe.inspect.choosing import entries_at
from wdspipe.inspect.verify.findings import Finding, Findings
from wdspipe.inspect.verify.overlap import Fingerprints, Positions, SetHashes
from wdspipe.inspect.verify.shard_checks import Checked, check_shard
from wdspipe.processes import HERE, Work
from wdspipe.shards.class_folders import ClassShard
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.finding.locator import is_shard_name
from wdspipe.shards.listings import is_our_folder
from wdspipe.shards.manifest import SIDES
from wdspipe.shards.mapping import map_shards
from wdspipe.shards.selections.shard import SelectedShard
from wdspipe.shards.shard import Damage, Shard
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

MOST_FINDINGS, MOST_NEAR_COPIES = 10, 1000
COMPARED_KEYS = 20_000_000
"""Keys are compared between shards for this many samples, which bounds the memory. Within a shard, all are."""


@dataclass(frozen=True)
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
    """A set of shards, and what checking each of them showed."""

    def __init__(self, locations: Sequence[str], storage: Storage) -> None:
        self.locations = locations
        # A listing that no longer fits is a thing to report. A shard that a selection passes over is not.
        found = locate(locations, storage, refresh=False)
        self.shards = [shard for shard in found if shard.whole is shard or shard.count != 0]
        self.results: list[Checked] = []
        folders = {urls.parent(shard.whole.url) for shard in self.shards}
        self.is_ours = len(folders) == 1 and is_our_folder(folders.pop(), storage)


def verify_sets(
    locations: Sequence[str],
    *,
    against: Sequence[str] = (),
    required: Sequence[str] = (),
    work: Work = HERE,
    most_findings: int | None = None,
    near: Callable[[list[Shard]], SetHashes] | None = None,
) -> Verdict:
    """Check shards. The folder of a split stands for its train side against its eval side.

    Args:
        against: a second set, which is checked too and must share no image with the first.
        required: members that every sample must have.
        most_findings: how many to describe, for each problem in each shard. The rest are counted.
        near: gives a set's perceptual hashes, to seek near copies between the sets, or within the only one.
    """
    most_near, most_findings = most_findings or MOST_NEAR_COPIES, most_findings or MOST_FINDINGS
    storage, between = Storage(skip_missing=True), Findings(most_findings)
    named = [*locations, *against]
    split = None if against else find_split(locations, storage)
    if split:
        first, *against = (urls.join(split.folder, side) for side in split.samples)
        locations = [first]
    sets = [_Set(places, storage) for places in (locations, against) if places]
    strays = _outside_the_split(split, storage, between) if split else []
    _note_inner_sets(named, [*sets, *strays], storage, between)
    kept = [kept_hashes(places, storage) for places in (locations, against)] if against else []
    hash_kind = next((hashes.kind for hashes in kept if hashes), "pixels") if against else None

    check = partial(check_shard, required=frozenset(required), most_findings=most_findings, hash_kind=hash_kind)
    owners = [shard_set for shard_set in sets + strays for _ in shard_set.shards]
    verdict = Verdict(len(owners))
    shards = [shard for shard_set in sets + strays for shard in shard_set.shards]
    for owner, receipt in zip(owners, map_shards(shards, check, work), strict=True):
        result = receipt.result
        if verdict.samples >= COMPARED_KEYS:
            result.key_hashes = np.empty(0, np.uint64)
        verdict.samples += result.samples
        verdict.findings += [one for one in result.findings if not (owner.is_ours and one.problem == "uneven fields")]
        owner.results.append(result)

    for shard_set in sets:
        if not shard_set.is_ours:
            _compare_fields(shard_set, between)
        _compare_keys(shard_set, between)
    exact = np.empty(0, np.int64)
    overlaps: list[Finding] = []
    if against:
        usable = [hashes.hashes if hashes and hashes.kind == hash_kind else None for hashes in kept]
        contents = [_contents(shard_set, hashes, between) for shard_set, hashes in zip(sets, usable, strict=True)]
        if split:
            _check_split(split, [content.count for content in contents], usable, between)
        exact, partners = contents[1].copies_of(contents[0])
        uncompared = sum(content.count - len(np.unique(content.positions)) for content in contents)
        verdict.comparison = Comparison([content.count for content in contents], len(exact), uncompared)
        starts = [np.cumsum([0, *(result.fingerprints.count for result in each.results)]) for each in sets]
        overlaps = _copies("overlap", [each.shards for each in sets], starts, exact, partners, most_findings)
    verdict.findings += [*between, *overlaps]
    if near:
        found = _near_copies([locate(shard_set.locations, storage) for shard_set in sets], near, exact, most_near)
        verdict.findings += found
        if verdict.comparison:
            verdict.comparison = replace(verdict.comparison, near=sum(finding.count for finding in found))
    return verdict


def _outside_the_split(split: Split, storage: Storage, findings: Findings) -> list[_Set]:
    """Shards in a split's folder that its record does not account for. They are checked too."""
    strays = []
    for place in [split.folder, *(urls.join(split.folder, side) for side in SIDES if side not in split.samples)]:
        with suppress(NotFoundError):
            strays.append(_Set([place], storage))
            detail = f"it holds shards, such as {strays[-1].shards[0].name}, that are no part of the split"
            findings.add("wrong split record", urls.redact(place), None, detail)
    return strays


def _note_inner_sets(locations: Sequence[str], sets: list[_Set], storage: Storage, findings: Findings) -> None:
    """Name the folders within a local one that hold shards of their own."""
    checked = {shard.url for shard_set in sets for shard in shard_set.shards}
    for folder in filter(os.path.isdir, map(urls.normalize, locations)):
        are_files = not any(isinstance(shard, SelectedShard | ClassShard) for shard in sets[0].shards)
        inner = storage.glob(f"{glob.escape(folder)}/*/*.*") if are_files else []
        others = {urls.parent(url) for url in inner if is_shard_name(url)} - set(map(urls.parent, checked))
        for place in sorted(others):
            findings.add("unchecked shards", folder, None, f"its folder {urls.base_name(place)} holds shards too")


def _near_copies(
    sets: list[list[Shard]], near: Callable[[list[Shard]], SetHashes], exact: Positions, most: int
) -> list[Finding]:
    """Findings for near copies: of the first set in the second, but for the `exact` ones, or within the only set."""
    hashes = [near(shards) for shards in sets]
    positions, partners = hashes[1].copies_of(hashes[0]) if len(sets) > 1 else hashes[0].repeats()[:2]
    is_new = ~np.isin(positions, exact)
    problem = "near copy" if len(sets) > 1 else "near duplicate"
    return _copies(problem, sets, [each.starts for each in hashes], positions[is_new], partners[is_new], most)


def _copies(
    problem: str, sets: list[list[Shard]], starts: list[Positions], positions: Positions, partners: Positions, most: int
) -> list[Finding]:
    """Findings for samples of the last set, with their partners in the first. The last finding counts the rest."""
    ours, theirs = _keys_at(sets[-1], starts[-1], positions[:most]), _keys_at(sets[0], starts[0], partners[:most])
    is_exact = problem == "overlap"
    likeness, others = ("has the content of", "of its set overlap") if is_exact else ("looks like", "have near copies")
    findings = Findings(most)
    for number, ((shard, key), (other, other_key)) in enumerate(zip(ours, theirs, strict=True), 1):
        rest = len(positions) - number if number == most else 0
        more = f" (and {rest:,} more samples {others})" if rest else ""
        findings.add(problem, shard.label, key, f"it {likeness} {other_key!r} in {other.label}{more}", 1 + rest)
    return list(findings)


def _keys_at(shards: list[Shard], starts: Positions, positions: Positions) -> list[tuple[Shard, str | None]]:
    found = {
        position: (shard, entry.key if isinstance(entry, Damage) else entry["__key__"])
        for position, shard, entry in entries_at(shards, starts.tolist(), np.unique(positions).tolist())
    }
    return [found[position] for position in positions]


def _compare_fields(shard_set: _Set, findings: Findings) -> None:
    counts: Counter[str] = Counter()
    for result in shard_set.results:
        counts.update(result.fields)
    total = sum(result.samples for result in shard_set.results)
    usual = {name for name, count in counts.items() if 2 * count >= total}
    for shard, result in zip(shard_set.shards, shard_set.results, strict=True):
        if result.samples and (lacking := usual - result.fields.keys()):
            detail = f"none of its samples has {', '.join(sorted(lacking))}, unlike those of other shards"
            findings.add("uneven fields", shard.label, None, detail)


def _compare_keys(shard_set: _Set, findings: Findings) -> None:
    """One finding for each shard with keys that an earlier shard has."""
    hashes = np.concatenate([result.key_hashes for result in shard_set.results])
    starts = np.cumsum([0, *(len(result.key_hashes) for result in shard_set.results)])
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    for shard, start, end in zip(shard_set.shards, starts, starts[1:], strict=False):
        first_seen = firsts[kinds[start:end]]
        again = np.flatnonzero((first_seen < start) & (hashes[start:end] != 0))
        if len(again):
            other = shard_set.shards[np.searchsorted(starts, first_seen[again[0]], "right") - 1]
            more = f" (and {len(again) - 1:,} more keys are in earlier shards)" if len(again) > 1 else ""
            detail = f"it is also in {other.name}{more}"
            ((_, key),) = _keys_at([shard], np.zeros(1, np.int64), again[:1])
            findings.add("key in two shards", shard.label, key, detail, len(again))


def _contents(shard_set: _Set, kept: Sequence[str] | None, findings: Findings) -> Fingerprints:
    stored = Fingerprints.of_shards([result.fingerprints for result in shard_set.results])
    if kept is not None and len(kept) != stored.count:
        detail = f"{len(kept):,} hashes are kept for {stored.count:,} samples"
        findings.add("wrong split record", urls.parent(shard_set.shards[0].label), None, detail)
        return stored
    return stored if kept is None else stored.with_kept(kept)


def _check_split(split: Split, counts: list[int], kept: list[Sequence[str] | None], findings: Findings) -> None:
    for (side, listed), count, hashes in zip(split.samples.items(), counts, kept, strict=True):
        place = urls.redact(urls.join(split.folder, side))
        if count != listed:
            findings.add("wrong split record", place, None, f"it holds {count:,} samples, and {listed} are recorded")
        if not split.grouped and (astray := sum(side_of(digest, split.eval_mod) != side for digest in hashes or ())):
            findings.add("wrong split record", place, None, f"the rule puts {astray:,} of its hashes on the other side")
