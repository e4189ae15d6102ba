"""A source's image as it will be stored: checked, filtered, and encoded anew only if it must be."""

import io
import os
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from threading import Lock
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_hexdigest

from wdspipe import limits
from wdspipe.convert.settings import Settings
from wdspipe.convert.splits import content_hash
from wdspipe.errors import BadSample, Skip
from wdspipe.media.decoding import Header, decode_pil, decode_pixels, range_note
from wdspipe.media.geometry import Size
from wdspipe.media.hashing import perceptual_hash
from wdspipe.media.image import StoredImage
from wdspipe.samples.members import (
    EMBEDDED_IMAGES,
    content_of,
    embedded_image,
    filled,
    json_of,
    kind_of,
    member_roles,
    uncompressed_name,
)
from wdspipe.shards.members import encode_member
from wdspipe.sources.image_paths import ImageResolver, read_file

Given: TypeAlias = bytes | str | Path
"""An image or a video as a record has it."""

QUALITY = 95
RESIZED = "samples with a resized image"

_SUFFIXES = {"JPEG": "jpg", "TIFF": "tif"} | {name: name.lower() for name in "PNG WEBP GIF AVIF BMP PPM".split()}
_ENCODERS = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP"}
_JPEG_END = b"\xff\xd9"
_JPEG_NOTES = {bytes([0xFF, marker]) for marker in (*range(0xE0, 0xF0), 0xFE)}
_JPEG_COLOUR_NOTES = (b"\xff\xe0", b"\xff\xee")
"""JFIF's and Adobe's segments tell a decoder the colour space."""


class File(NamedTuple):
    """Where an image or a video lies, and its name in the source if it was found by one."""

    path: str
    name: str | None


class Files:
    """The files that some records name. One that is not found raises `BadSample` when it is asked for."""

    def __init__(self, media: Iterable[Given], resolver: ImageResolver) -> None:
        self._most_bytes = limits.MEMBER_BYTES.value
        self.found: dict[Given, File] = {}
        self._faults: dict[Given, BadSample] = {}
        for name in dict.fromkeys(given for given in media if not isinstance(given, bytes)):
            try:
                place = resolver.find(name) if isinstance(name, str) else (os.path.abspath(name), None)
                self.found[name] = File(*place)
            except BadSample as error:
                self._faults[name] = error

    def file(self, given: Given) -> File | None:
        if isinstance(given, bytes):
            return None
        if given in self._faults:
            raise self._faults[given]
        return self.found[given]

    def data(self, given: Given) -> bytes:
        return read_file(file.path, self._most_bytes) if (file := self.file(given)) else cast(bytes, given)


@dataclass
class Prepared:
    """An image or a video, ready for a shard.

    Attributes:
        file: where the source has it.
        hashes: where they are needed, the source's content hash, followed by an image's perceptual hash.
        changed: what was done to it, for the summary. None when it passes through.
        exact: with `--dedupe`, a hash of every pixel of the source image.
    """

    suffix: str
    data: bytes
    file: File | None
    hashes: str
    changed: str | None
    _: KW_ONLY
    exact: str = ""
    warning: str | None = None

    def __post_init__(self) -> None:
        self.checksum = xxh3_64_intdigest(self.data)


@dataclass
class PreparedImage(Prepared):
    source: StoredImage

    @property
    def name(self) -> str | None:
        return self.file.name if self.file else None


def with_name(error: BadSample, name: str) -> BadSample:
    """The error, with the name of the medium that it is about."""
    return BadSample(error.reason, ": ".join(filter(None, (name, error.detail))))


def prepare_image(
    data: bytes, settings: Settings, suffix: str | None = None, file: File | None = None
) -> PreparedImage:
    """Check an image and make it what the settings ask. `suffix`, from a shard, stays if it is kept as it is."""
    source = StoredImage(data)
    header = source.header
    scale = scale_for(header.size, settings)
    exact = _hash_of_every_pixel(data, header) if settings.dedupe else ""
    digest = content_hash(data, settings.hash) if settings.eval_mod else exact
    digest += perceptual_hash(data).hex() if settings.near else ""
    warning = range_note(data)

    own = _SUFFIXES.get(header.format)
    wanted = settings.image_format or ("keep" if _is_lossless(data, header) and not settings.wants_jpeg else "jpg")
    wanted = own or "png" if wanted == "keep" else wanted
    if wanted == own and scale == 1 and (settings.quality is None or own not in ("jpg", "webp")):
        # A JPEG that has its header and its end is taken for whole: decoding would cost many times the copying.
        if not digest and (settings.decode_all or own != "jpg" or not data.endswith(_JPEG_END)):
            decode_pixels(data)
        kept = suffix if suffix and settings.image_format == "keep" else wanted
        return PreparedImage(kept, data, file, digest, None, source, exact=exact, warning=warning)

    wanted = wanted if wanted in _ENCODERS else "png"
    if wanted == "webp" and not settings.image_format:  # It was lossless, and our WebP is not.
        wanted = "png"
    data = _encode(data, header, scale, _ENCODERS[wanted], settings.quality or QUALITY)
    changed = RESIZED if scale < 1 else f"samples with an image re-encoded as {_ENCODERS[wanted]}"
    return PreparedImage(wanted, data, file, digest, changed, source, exact=exact, warning=warning)


def _coding(data: bytes, header: Header) -> tuple[Header, int]:
    """What decides an image's pixels. Copies of a JPEG often differ only in their leading metadata."""
    at = 2
    digest = xxh3_128()
    while header.format == "JPEG" and (marker := data[at : at + 2]) in _JPEG_NOTES:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        digest.update(data[at:end] if marker in _JPEG_COLOUR_NOTES else b"")
        at = end
    digest.update(memoryview(data)[at:])
    return header, digest.intdigest()


@cached(LRUCache(1 << 15), key=_coding, lock=Lock())
def _hash_of_every_pixel(data: bytes, header: Header) -> str:
    """A split's content hash is of a thumbnail, in which two pages of text can be equal. Copies are decoded once."""
    pixels, _ = decode_pixels(data)
    return xxh3_128_hexdigest(np.ascontiguousarray(pixels).data, seed=len(pixels))


def scale_for(size: Size, settings: Settings) -> float:
    """How much an image or a video is to shrink. Raises `Skip` if a filter leaves it out."""
    short, long = sorted(size)
    if short < (settings.min_side or 0):
        raise Skip("smaller than --min-side")
    if settings.max_aspect and long > short * settings.max_aspect:
        raise Skip("narrower than --max-aspect")
    return min(1, (settings.resize or short) / short, (settings.resize_long or long) / long)


def prepare_others(
    members: dict[str, bytes], has_own: bool, settings: Settings, notes: defaultdict[str, int]
) -> list[PreparedImage]:
    """Prepare, in place, the images that a stored sample has in members such as `1.jpg`, or in a document's `json`."""
    roles, found = member_roles(tuple(members)), []
    for name in filled(members, roles.numbered + roles.named):
        if name in roles.named and (has_own or roles.numbered) and kind_of(name) not in ("jpg", "jpeg"):
            notes[f"{name} members kept as they are, since they may be masks or depths"] = 1
            continue
        found.append(image := prepare_image(content_of(name, members.pop(name)), settings, kind_of(name)))
        members[f"{uncompressed_name(name).rpartition('.')[0]}.{image.suffix}"] = image.data
    has_embedded = EMBEDDED_IMAGES.encode() in members.get("json", b"")
    return found + _prepare_embedded(members, settings) if has_embedded else found


def _prepare_embedded(members: dict[str, bytes], settings: Settings) -> list[PreparedImage]:
    """An MMC4 document keeps its images inside its `json`, where OpenFlamingo's own loader looks for them."""
    document, found = json_of(members), []
    entries = document.get("image_info") if isinstance(document, dict) else None
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and entry.get(EMBEDDED_IMAGES):
            found.append(image := prepare_image(embedded_image(entry[EMBEDDED_IMAGES]), settings))
            if image.changed:
                entry[EMBEDDED_IMAGES] = b64encode(image.data).decode()
    if any(image.changed for image in found):
        members["json"] = encode_member("json", document)
    return found


def _is_lossless(data: bytes, header: Header) -> bool:
    """JPEG would smear such an image, which is often a screenshot or a chart."""
    if header.format == "WEBP":
        return data[12:16] == b"VP8L" or (data[12:16] == b"VP8X" and b"VP8 " not in data)
    return header.format in ("PNG", "GIF", "BMP", "TIFF", "PPM")


def _encode(data: bytes, header: Header, scale: float, form: str, quality: int) -> bytes:
    width, height = (max(1, round(side * scale)) for side in header.size)
    image = decode_pil(data, at_least=(2 * width, 2 * height))
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    try:
        image.save(buffer, form, **({} if form == "PNG" else {"quality": quality}))
    except (OSError, ValueError) as error:
        raise BadSample("image too large", f"{form} cannot hold {width:,} x {height:,} ({error})") from None
    return buffer.getvalue()
