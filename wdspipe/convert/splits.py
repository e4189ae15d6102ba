"""Train and eval sides: an image's side follows from a hash of its content, and every hash is kept."""

import hashlib
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image, ImageOps

from wdspipe.errors import BadSample, DataError, DeniedError, NotFoundError, check_choice
from wdspipe.media.decoding import decode_pil, opened
from wdspipe.shards.manifest import HIDDEN, MANIFEST, SIDES, SPLIT_MANIFEST, folder_listing, is_appending
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage

HASHES = f"{HIDDEN}/hashes.txt"
"""In each side's folder: the kind of hash, then each sample's hash in stored order, one to a line."""

HASH_KINDS = {
    "pixels": "MD5 of the picture's pixels as RGB, resized to 64 x 64 with Pillow's bicubic filter",
    "png-md5": "MD5 of the PNG encoding of the picture as RGB, resized to 64 x 64 with Pillow's bicubic filter",
}

_SIZE = (64, 64)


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
