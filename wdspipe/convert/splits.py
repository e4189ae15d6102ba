"""Train and eval sides: an image's side follows from a hash of its content, which is kept beside the shards."""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from wdspipe.errors import BadSample, DataError, DeniedError, NotFoundError, check_choice
from wdspipe.media.decoding import decode_pil, opened
from wdspipe.shards.manifest import HIDDEN, MANIFEST, SIDES, SPLIT_MANIFEST, folder_listing, is_appending
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage

if TYPE_CHECKING:  # `verify` and `export` read splits, and need no more of `convert`.
    from wdspipe.convert.planning import ShardPlan
    from wdspipe.convert.settings import Settings
    from wdspipe.shards.writing.jobs import Job
    from wdspipe.sources.base import Source

HASHES = f"{HIDDEN}/hashes.txt"
"""In each side's folder: the kind of hash, then each sample's hash in stored order, one to a line."""

HASH_KINDS = {
    "pixels": "MD5 of the picture's pixels as RGB, resized to 64 x 64 with Pillow's bicubic filter",
    "png-md5": "MD5 of the PNG encoding of the picture as RGB, resized to 64 x 64 with Pillow's bicubic filter",
}

_SIZE = (64, 64)
_LINE = np.dtype("S33")
"""Of `hashes.txt`: 32 digits and a newline."""


@dataclass(frozen=True)
class KeptHashes:
    """The hashes of the images as the source had them, which resizing and re-encoding would have changed."""

    kind: str
    hashes: Sequence[str]


def content_hash(data: bytes, kind: str = "pixels") -> str:
    """32 hexadecimal digits that depend on the image alone. Raises `BadSample` for what is no image."""
    check_choice("hash", kind, HASH_KINDS)
    seen = decode_pil(data)
    if kind == "pixels":
        return hashlib.md5(seen.resize(_SIZE, Image.Resampling.BICUBIC).tobytes(), usedforsecurity=False).hexdigest()
    # PixelModel's own calls. They ignore transparency, and carry a colour profile over into the PNG.
    buffer = io.BytesIO()
    try:
        with opened(data):  # For its quiet alone, as the image that it gives has no profile.
            plain = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except BadSample:  # Broken metadata, since the image has just been decoded.
        plain = seen
    plain.resize(_SIZE, Image.Resampling.BICUBIC).save(buffer, "PNG")
    return hashlib.md5(buffer.getvalue(), usedforsecurity=False).hexdigest()


def side_of(digest: str, eval_mod: int) -> str:
    return SIDES[int(digest, 16) % eval_mod == 0]


class SplitRecord:
    """Collects one job's hashes, and writes them between those of the jobs before and after it."""

    def __init__(self, job: Job, settings: Settings) -> None:
        self._job, self._folder, self._settings = job, job.folder, settings
        self._heading = f"{settings.hash}\n".encode()
        self._before = {side: sum(e.count or 0 for e in held) for side, held in job.earlier_shards().items()}
        self._hashes = {side: self._folder.scratch_file() for side in SIDES}
        self._grouped = {side: self._folder.scratch_file() for side in SIDES}
        for path in (*self._hashes.values(), *self._grouped.values()):
            path.touch()

    def has_old_groups(self) -> bool:
        return any(self._old_groups(side) for side in SIDES)

    def old_images(self) -> Iterator[tuple[bytes, str]]:
        """The images of the jobs before this one, as in `Staged.images`, each with its side."""
        for side in SIDES:
            for image in [*self._old_hashes(side)[0].split(), *self._old_groups(side).split()]:
                yield image, side

    def add(self, plan: ShardPlan) -> None:
        with self._hashes[plan.side].open("ab") as hashes, self._grouped[plan.side].open("ab") as grouped:
            hashes.writelines(sample.image + b"\n" for sample in plan.samples)
            grouped.writelines(sample.images + b"\n" for sample in plan.samples if sample.images)

    def write(self, source: Source) -> None:
        settings, folder = self._settings, self._folder
        sides: dict[str, Any] = {}
        distinct, has_groups = {}, self.has_old_groups()
        for side, cap in settings.caps.items():
            before, rest = self._old_hashes(side)
            own, groups = self._hashes[side].read_bytes(), self._grouped[side].read_bytes()
            hashes = before + own + rest[len(own) :]
            others = [image[:32] + b"\n" for image in (self._old_groups(side) + groups).split()]
            distinct[side] = np.union1d(np.frombuffer(hashes, _LINE), np.array(others, _LINE))
            sides[side] = {"samples": len(hashes) // _LINE.itemsize, "pictures": len(distinct[side]), "cap": cap}
            if hashes:
                sides[side]["hashes"] = f"{side}/{HASHES}"
                folder.write(f"{side}/{HASHES}", self._heading + hashes)
            if groups:
                folder.put(self._grouped[side], _groups_name(side, self._job.number))
                has_groups = True
        # Of a local source only the name, so that the bytes do not depend on where the data lies.
        name = source.path.name if os.path.exists(source.location) else urls.redact(source.location)
        rule = f"eval if the hash, as an integer, is divisible by {settings.eval_mod}"
        data = {
            "source": {"name": name, "layout": source.name, "split": settings.split},
            "rule": f"{rule}; the hash is the {HASH_KINDS[settings.hash]}",
            "hash": settings.hash,
            "eval_mod": settings.eval_mod,
            "disjoint": not np.intersect1d(distinct["train"], distinct["eval"], assume_unique=True).size,
            **sides,
        }
        earlier = json.loads(folder.read(SPLIT_MANIFEST) or b"{}")
        data["source"] = earlier.get("source", data["source"])
        if has_groups or earlier.get("grouped"):
            data |= {"grouped": True, "near": settings.near}
        folder.write(SPLIT_MANIFEST, json.dumps(data, indent=1).encode() + b"\n")

    def _old_hashes(self, side: str) -> tuple[bytes, bytes]:
        """The lines that OUT has for the earlier jobs, and those after them."""
        lines = (self._folder.read(f"{side}/{HASHES}") or b"").removeprefix(self._heading)
        end = self._before.get(side, 0) * _LINE.itemsize
        if len(lines) < end:
            raise DataError(f"{self._folder.label}/{side}/{HASHES} is missing or cut, so the split cannot be extended")
        return lines[:end], lines[end:]

    def _old_groups(self, side: str) -> bytes:
        return b"".join(self._folder.read(_groups_name(side, number)) or b"" for number in range(self._job.number))


def _groups_name(side: str, job: int) -> str:
    return f"{side}/{HIDDEN}/images-{job}.txt"


def kept_hashes(locations: patterns.Locations, storage: Storage) -> KeptHashes | None:
    """The source images' hashes, if the locations name one whole side of a split, such as `OUT/train`."""
    place = _one_place(locations)
    if place is None or not storage.is_folder(place):
        return None
    url = urls.join(place, HASHES)
    try:
        kind, *hashes = storage.read(url).decode("ascii", "replace").split() or [""]
    except (NotFoundError, DeniedError):
        return None
    if kind not in HASH_KINDS or any(len(digest) != 32 or digest.strip("0123456789abcdef") for digest in hashes):
        raise DataError(f"{urls.redact(url)} is not a list of content hashes")
    return KeptHashes(kind, hashes[: _count_so_far(place, len(hashes), storage)])


def _count_so_far(side: str, recorded: int, storage: Storage) -> int:
    """An `--append` extends a side's records before its manifest, and until then the manifest's count holds."""
    listing = folder_listing(side, storage)
    return sum(held.count or 0 for held in listing.values()) if is_appending(side, listing, storage) else recorded


@dataclass(frozen=True)
class Split:
    """A folder that `convert --eval-mod` wrote.

    Attributes:
        samples: the count of each side that is not empty.
        grouped: near copies, or the images of one sample, were kept together, so a hash alone does not give a side.
    """

    folder: str
    eval_mod: int
    samples: dict[str, int]
    grouped: bool = False


def find_split(locations: patterns.Locations, storage: Storage) -> Split | None:
    """The split that one location names, by its folder or by its manifest."""
    place = _one_place(locations)
    if place is None:
        return None
    named = urls.base_name(place) == SPLIT_MANIFEST
    if not named and not storage.is_folder(place):
        return None
    folder = urls.parent(place) if named else place
    url = urls.join(folder, SPLIT_MANIFEST)
    try:
        data = json.loads(storage.read(url))
        eval_mod, samples = data["eval_mod"], {side: data[side]["samples"] for side in SIDES if data[side]["samples"]}
    except (NotFoundError, DeniedError):
        return None
    except (ValueError, LookupError, TypeError):
        eval_mod, samples = None, {}
    if not named:
        with suppress(NotFoundError, DeniedError):  # Shards of its own make it a set, whatever lay there before.
            storage.size(urls.join(folder, MANIFEST))
            return None
    if type(eval_mod) is not int or eval_mod < 1 or not samples:
        raise DataError(f"{urls.redact(url)} is not the manifest of a split")
    samples = {side: _count_so_far(urls.join(folder, side), count, storage) for side, count in samples.items()}
    return Split(folder, eval_mod, {side: count for side, count in samples.items() if count}, bool(data.get("grouped")))


def _one_place(locations: patterns.Locations) -> str | None:
    places = patterns.expand(locations)
    return places[0] if len(places) == 1 and not patterns.is_glob(places[0]) else None
