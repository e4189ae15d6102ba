"""Which staged samples go into which shard. Only a shuffle, a cap or a grouped split has to see them all first."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from wdspipe.convert.settings import Settings
from wdspipe.convert.splits import SplitRecord, side_of
from wdspipe.media.hashing import as_hashes, near_groups
from wdspipe.shards.manifest import SIDES
from wdspipe.shards.tar.writer import END_MARKER, RECORD, shard_name
from wdspipe.shards.writing.output import in_side

IN_OUT = "already in OUT"

_DIGITS = 32
"""Of a content hash."""


class Staged(NamedTuple):
    """A sample that waits in a chunk's data, with what planning needs to know of it.

    Attributes:
        size: its bytes in a shard.
        image, wording: the content hash of its first image, and a hash of its words.
        images: only with several images or `--near`: each one's content hash followed by its perceptual hash, if
            that is wanted, in hexadecimal and with spaces between images.
        pixels: with `--dedupe`, a hash of every pixel of its images, as the source has them.
        identity, likeness: with `--append`, its `stored_identity`.
    """

    chunk: int
    offset: int
    length: int
    size: int
    image: bytes
    wording: int
    images: bytes
    pixels: int
    identity: int
    likeness: int
    is_eval: bool = False


_TABLE = np.dtype(list(zip(Staged._fields, "u4 u8 u8 u8 S32 u8 O u8 u8 u8 ?".split(), strict=True)))


@dataclass
class ShardPlan:
    """One shard's samples. Once it and all earlier shards are whole, so are the first `done_chunks` chunks."""

    side: str
    number: int
    samples: list[Staged] = field(default_factory=list)
    sample_bytes: int = 0
    done_chunks: int = 0

    @property
    def name(self) -> str:
        return in_side(self.side, shard_name(self.number))


@dataclass(frozen=True)
class Target:
    """What the shards must fit in OUT.

    Attributes:
        start: on each side, the first shard's number.
        holds: whether OUT has a sample already.
        split: it knows the side of each image that OUT has.
    """

    start: Mapping[str, int] = field(default_factory=dict)
    holds: Callable[[Staged], bool] | None = None
    split: SplitRecord | None = None


def plan_shards(
    samples: Iterable[Staged], settings: Settings, target: Target, filtered: Counter[str]
) -> Iterator[ShardPlan]:
    if target.holds or settings.dedupe:
        samples = _without_repeats(samples, settings, target, filtered)
    if settings.eval_mod:
        samples = _with_sides(iter(samples), settings.eval_mod, target.split, filtered)
    if settings.max_train or settings.max_eval:
        samples = _capped(samples, settings, filtered)
    if settings.shuffle:
        samples = _shuffled(samples, settings.seed)
    return _cut(islice(samples, settings.limit), settings, target)


def _without_repeats(
    samples: Iterable[Staged], settings: Settings, target: Target, filtered: Counter[str]
) -> Iterator[Staged]:
    seen: set[int] = set()
    for sample in samples:
        if target.holds and target.holds(sample):
            filtered[IN_OUT] += 1
            continue
        if settings.dedupe:
            identity = xxh3_64_intdigest(sample.images) if sample.images else int(sample.image, 16)
            identity ^= sample.pixels ^ (0 if settings.captions == "first" else sample.wording)
            if identity in seen:
                filtered["duplicate"] += 1
                continue
            seen.add(identity)
        yield sample


def _with_sides(
    samples: Iterator[Staged], eval_mod: int, split: SplitRecord | None, filtered: Counter[str]
) -> Iterator[Staged]:
    """Samples go by their own hashes, one by one, until the first that may tie images together."""
    placed, has_groups = bytearray(), split and split.has_old_groups()
    for sample in samples:
        if sample.images or has_groups:
            hashes = (bytes(placed[at : at + _DIGITS]) for at in range(0, len(placed), _DIGITS))
            old = split.old_images() if split else ()
            fixed = chain(old, ((image, side_of(image.decode(), eval_mod)) for image in hashes))
            yield from _by_groups(np.fromiter(chain([sample], samples), _TABLE), fixed, eval_mod, filtered)
            return
        placed += sample.image
        yield sample._replace(is_eval=side_of(sample.image.decode(), eval_mod) == "eval")


def _by_groups(
    table: Any, fixed: Iterable[tuple[bytes, str]], eval_mod: int, filtered: Counter[str]
) -> Iterator[Staged]:
    """Images that share a sample or are near copies form a group, which goes to the side of its lowest hash.

    A group with an image that has its side already goes there. In one that has both sides, samples are placed in
    turn, and those that would join the sides are left out.
    """
    own = {image[:_DIGITS]: image[_DIGITS:] for sample in _rows(table) for image in _images(sample)}
    old = [(image, side) for image, side in fixed if image[_DIGITS:] or image in own]
    copies = _near_copies(own | {image[:_DIGITS]: image[_DIGITS:] for image, _ in old if image[_DIGITS:]})

    def originals(sample: Staged) -> list[bytes]:
        return [copies.lowest(image[:_DIGITS]) for image in _images(sample)]

    groups = _Groups()
    for first, *others in map(originals, _rows(table)):
        for other in others:
            groups.join(first, other)
    image_sides: dict[bytes, set[str]] = defaultdict(set)
    group_sides: dict[bytes, set[str]] = defaultdict(set)
    for image, side in old:
        image_sides[original := copies.lowest(image[:_DIGITS])].add(side)
        group_sides[groups.lowest(original)].add(side)
    for sample in _rows(table):
        images = originals(sample)
        lowest = groups.lowest(images[0])
        sides = group_sides.get(lowest) or {side_of(lowest.decode(), eval_mod)}
        if len(sides) > 1:
            sides = {side for image in images for side in image_sides[image]} or {side_of(images[0].decode(), eval_mod)}
            if len(sides) > 1:
                filtered["tied to images on both sides"] += 1
                continue
            image_sides |= dict.fromkeys(images, sides)
        yield sample._replace(is_eval="eval" in sides)


def _images(sample: Staged) -> list[bytes]:
    return sample.images.split() or [sample.image]


def _near_copies(perceptual: dict[bytes, bytes]) -> "_Groups":
    """The near copies among content hashes, given with their perceptual hashes where they have any."""
    copies, images = _Groups(), sorted(image for image, hashed in perceptual.items() if hashed)
    if images:
        firsts = near_groups(as_hashes(bytes.fromhex(perceptual[image].decode()) for image in images))
        for image, first in zip(images, firsts, strict=True):
            copies.join(image, images[first])
    return copies


class _Groups:
    """Disjoint sets of hashes, each known by its lowest."""

    def __init__(self) -> None:
        self._parents: dict[bytes, bytes] = {}

    def lowest(self, image: bytes) -> bytes:
        while parent := self._parents.get(image):
            self._parents[image] = self._parents.get(parent, parent)
            image = parent
        return image

    def join(self, a: bytes, b: bytes) -> None:
        low, high = sorted([self.lowest(a), self.lowest(b)])
        if low != high:
            self._parents[high] = low


def _capped(samples: Iterable[Staged], settings: Settings, filtered: Counter[str]) -> Iterator[Staged]:
    """Each side keeps its lowest hashes, which are the same samples in any row order."""
    table = np.fromiter(samples, _TABLE)
    order = np.lexsort((table["wording"], table["image"]))
    kept = []
    for is_eval, cap in enumerate(settings.caps.values()):
        ranked = order[table["is_eval"][order] == is_eval]
        kept.append(ranked[:cap])
        if cap and len(ranked) > cap:
            filtered[f"past --max-{SIDES[is_eval]}"] = len(ranked) - cap
    yield from _rows(table, np.sort(np.concatenate(kept)))


def _shuffled(samples: Iterable[Staged], seed: int) -> Iterator[Staged]:
    table = np.fromiter(samples, _TABLE)
    # NumPy keeps a bit generator's raw output the same in all versions, which it does not promise of `permutation`.
    yield from _rows(table, np.argsort(np.random.PCG64(seed).random_raw(len(table)), kind="stable"))


def _rows(table: Any, order: Any = None) -> Iterator[Staged]:
    order = np.arange(len(table)) if order is None else order
    for start in range(0, len(order), 4096):
        yield from map(Staged._make, table[order[start : start + 4096]].tolist())


def _cut(samples: Iterable[Staged], settings: Settings, target: Target) -> Iterator[ShardPlan]:
    """A shard ends before it would exceed either limit."""
    filling: dict[str, ShardPlan] = {}
    room = settings.shard_size // RECORD * RECORD - len(END_MARKER)
    for sample in samples:
        side = SIDES[sample.is_eval] if settings.eval_mod else ""
        plan = filling.get(side)
        if plan and len(plan.samples) < settings.shard_samples and plan.sample_bytes + sample.size <= room:
            plan.samples.append(sample)
            plan.sample_bytes += sample.size
            continue
        filling[side] = ShardPlan(side, plan.number + 1 if plan else target.start.get(side, 0), [sample], sample.size)
        if plan:
            plan.done_chunks = 0 if settings.shuffle else min(other.samples[0].chunk for other in filling.values())
            yield plan
    yield from filling.values()
