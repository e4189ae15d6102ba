"""Every check of one shard. This is what a worker of `verify` runs."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeAlias

from wdspipe.convert.splits import content_hash
from wdspipe.errors import BadSample
from wdspipe.inspect.shown import shown_images, shown_text, shown_videos
from wdspipe.inspect.verify.findings import Findings
from wdspipe.inspect.verify.sample_checks import check_sample
from wdspipe.samples.members import member_roles, members
from wdspipe.samples.sample import Sample
from wdspipe.shards.members import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_video_name, video_described_by
from wdspipe.shards.shard import Damage
from wdspipe.shards.stamps import file_checksum
from wdspipe.shards.tar.grouping import SCATTERED
from wdspipe.shards.tar.index import checksum, key_hash
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.tar.survey import Survey, fetched_once, survey_headers
from wdspipe.shards.visits import Visit
from wdspipe.storage import urls

_ANY_IMAGE = "an image"

_NEEDED = (_ANY_IMAGE, "txt", "cls")
"""Fields without which a sample is of no use to those who train on its neighbours."""
_GROUNDING = frozenset({"boxes.pyd", "spans.pyd"})
"""A caption may do without both, but not without one of them."""

_NUMBERED = re.compile(r".*\d.*\.")

_Add: TypeAlias = Callable[..., None]
"""`Findings.add` for one shard."""
_Alike: TypeAlias = dict[tuple[frozenset[str], bool], list[str]]
"""Keys, by their samples' suffixes and whether those stand alone."""


@dataclass
class Checked:
    """What one shard showed.

    Attributes:
        fields: the number of samples that have each.
        key_hashes: one for each position, which is 0 where the sample is damaged.
        fingerprints, owners: 64 bits of each piece of content, and the position of its sample.
    """

    findings: Findings
    samples: int
    fields: Counter[str]
    key_hashes: "array[int]"
    fingerprints: "array[int]"
    owners: "array[int]"


def check_shard(visit: Visit, *, required: frozenset[str], most_findings: int, hash_kind: str | None) -> Checked:
    """Read and check every byte. Fingerprints are taken only with a `hash_kind`."""
    shard, findings = visit.shard, Findings(most_findings)
    add = partial(findings.add, shard.label)
    key_hashes, fingerprints, owners = array("Q"), array("Q"), array("q")
    named: list[tuple[str, frozenset[str]]] = []
    alike: _Alike = defaultdict(list)
    damage_reasons: set[str] = set()

    def note(damage: Damage) -> None:
        damage_reasons.add(damage.reason)
        place = f" ({damage.size:,} bytes at offset {damage.offset:,})" if damage.size and damage.offset else ""
        lost = f"; {damage.samples:,} samples are lost" if damage.samples > 1 else ""
        add(damage.reason, damage.key, damage.detail + place + lost)

    tar = shard if isinstance(shard, TarShard) else None
    if tar is None and urls.is_local(shard.url):
        shard.refresh(few=True)
    with fetched_once(tar) if tar else nullcontext():
        wrong = tar.attempt(partial(tar.check_listing, probe=True)) if tar else None
        if wrong and not wrong.samples:  # Reading the samples reports a failure that costs some.
            add(wrong.reason, None, wrong.detail)
        for _, entry in shard.scan():
            if not isinstance(entry, Damage):
                sample = Sample(entry)
                for fingerprint in _fingerprints(sample, hash_kind) if hash_kind else ():
                    fingerprints.append(fingerprint)
                    owners.append(len(key_hashes))
                key_hashes.append(key_hash(sample.key))
                suffixes = _shared_set(tuple(members(sample)))
                named.append((sample.key, suffixes))
                alike[_with_one_image(suffixes), sample.stands_alone].append(sample.key)
                for problem, detail in check_sample(sample):
                    add(problem, sample.key, detail)
            elif entry.reason != SCATTERED:  # `_check_keys` finds every scattered key, and not just the first.
                note(entry)
                key_hashes.extend([0] * entry.samples)
        if tar and not urls.is_pipe(tar.url):  # A command is not run again.
            file = tar.attempt(lambda: survey_headers(tar.url, tar.storage))
            if isinstance(file, Survey):
                if file.ignored:
                    add("ignored files", None, f"{file.first_ignored!r} belongs to no sample", file.ignored)
                for damage in [lost for lost in file.damage if lost.samples and lost.reason not in damage_reasons]:
                    note(damage)
            found = tar.attempt(partial(file_checksum, tar)) if tar.checksum and not damage_reasons else None
            if isinstance(found, str) and found != tar.checksum:
                add("checksum mismatch", None, "the file is not the one that was listed")
    if shard.count is not None and len(named) > shard.count:
        add("wrong listing", None, f"it holds {len(named):,} samples, and {shard.count:,} are listed")
    if not named and not damage_reasons:
        add("empty shard", None, "it holds no samples")
    fields: Counter[str] = Counter()
    for (suffixes, _), keys in alike.items():
        fields.update(dict.fromkeys(_fields(suffixes), len(keys)))
    if not _check_keys(named, add):  # Half samples lack members for that reason alone.
        _check_members(alike, fields, required, add)
    return Checked(findings, len(named), fields, key_hashes, fingerprints, owners)


def usual_fields(fields: Counter[str], samples: int) -> set[str]:
    return {name for name, count in fields.items() if 2 * count >= samples}


def _check_keys(named: list[tuple[str, frozenset[str]]], add: _Add) -> bool:
    """Find the keys that come again. Gives whether any sample is read in halves."""
    seen: dict[str, frozenset[str]] = {}
    is_scattered = False
    for key, suffixes in named:
        earlier = seen.get(key)
        seen[key] = suffixes if earlier is None else earlier | suffixes
        if earlier is not None and earlier.isdisjoint(suffixes):
            is_scattered = True
            detail = f"its {min(suffixes)} is not beside its {min(earlier)}, so they are read as two samples"
            add("scattered members", key, detail)
        elif earlier is not None:
            add("repeated key", key, f"{min(earlier & suffixes)} comes a second time, and starts a second sample")
    return is_scattered


def _check_members(alike: _Alike, counts: Counter[str], required: frozenset[str], add: _Add) -> None:
    """Hold each sample's members against those of its shard."""
    usual = usual_fields(counts, sum(map(len, alike.values())))
    numbered = set(filter(_NUMBERED.match, counts))
    # Frames named 0.jpg, 1.jpg come in every sample. The remains of file names come once each.
    leaked = numbered if 2 * sum(counts[suffix] == 1 for suffix in numbered) > len(numbered) else set()
    for (suffixes, stands_alone), keys in alike.items():
        fields, held = _fields(suffixes), _listed(suffixes)
        lacking = (required if stands_alone else usual | required) - fields - suffixes
        dotted = sorted(s for s in suffixes if "." in s and _fields({s.rpartition(".")[2]}) <= lacking - required)
        if dotted := dotted + sorted(suffixes & leaked):
            problem, detail = "dot in a name", f"{dotted[0]!r} is read as a suffix"
            merged = max(Counter(suffix.rpartition(".")[2] for suffix in set(dotted)).values())
            detail += f", so {merged:,} files are one sample" if merged > 1 else ""
        elif lacking:
            needed = lacking & {*_NEEDED, *required, *(_GROUNDING if fields & _GROUNDING else ())}
            problem = "missing field" if needed else "uneven fields"
            detail = f"it lacks {_listed(needed or lacking)}, and has {held}"
        else:
            if _ANY_IMAGE not in counts and any(s.rpartition(".")[2] in IMAGE_SUFFIXES for s in suffixes):
                detail = f"it has {held}: all that follows the first dot of a name is the suffix"
                add("unusual members", keys[0], detail, len(keys))
            continue
        for key in keys:
            add(problem, key, detail)


@lru_cache(maxsize=1024)
def _shared_set(suffixes: tuple[str, ...]) -> frozenset[str]:
    """One object for all samples that have these suffixes, since each sample's are kept."""
    return frozenset(suffixes)


@lru_cache(maxsize=1024)
def _with_one_image(suffixes: frozenset[str]) -> frozenset[str]:
    """The suffixes with "an image" in place of `0.jpg`, `1.jpg`, ..., since samples may have any number of those.

    Videos count as images here, and need no timelines.
    """
    suffixes = frozenset(name for name in suffixes if not video_described_by(name))
    if numbered := [name for name in suffixes if is_video_name(name) and name.partition(".")[0].isdecimal()]:
        suffixes = suffixes.difference(numbered).union([_ANY_IMAGE])
    roles = member_roles(tuple(suffixes))
    numbers = [name.partition(".")[0] for name in roles.numbered]
    first = 1 if roles.own else 0
    if numbers and numbers == [str(first + at) for at in range(len(numbers))]:
        return suffixes.difference(roles.numbered).union(() if roles.own else [_ANY_IMAGE])
    return suffixes


def _fields(suffixes: frozenset[str] | set[str]) -> set[str]:
    """An image or a video is one field, whichever format it has."""
    return {_ANY_IMAGE if suffix in IMAGE_SUFFIXES + VIDEO_SUFFIXES else suffix for suffix in suffixes}


def _listed(names: frozenset[str] | set[str]) -> str:
    return ", ".join(sorted(names)[:8]) + (", ..." if len(names) > 8 else "")


def _fingerprints(sample: Sample, kind: str) -> list[int]:
    """64 bits of each readable image's content hash and each video's bytes, or without any of the caption's."""
    images, videos = shown_images(sample), shown_videos(sample)
    if not (images or videos):
        caption = shown_text(sample)
        return [key_hash(caption.encode(errors="replace").decode())] if caption else []
    found = [checksum(video.data) for _, video in videos]
    for _, image in images:
        with suppress(BadSample):
            found.append(_image_fingerprint(image.data, kind))
    return found


@lru_cache(maxsize=1)  # The captions of one image are neighbours.
def _image_fingerprint(image: bytes, kind: str) -> int:
    return fingerprint_in(content_hash(image, kind))


def fingerprint_in(digest: str) -> int:
    return int(digest[:16], 16)
