"""Which members hold a sample's media, caption and fields, and their values. What is unusable raises `BadSample`."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from wdspipe.errors import BadSample
from wdspipe.shards.compression import decompress
from wdspipe.shards.members import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from wdspipe.shards.shard import RawSample
from wdspipe.shards.tables.roles import subject_kind, unloaded_subject

IMAGE_MEMBERS = frozenset(IMAGE_SUFFIXES)

KIND = "wdspipe_kind"
"""The field of `json` that records what the sample is. Where it stands, nothing is guessed from the other fields."""

POINTS = "wdspipe_points"
"""The field of `json` that holds a caption's points."""

ALL_CAPTIONS = "captions.json"
"""The member that lists an image's captions, where `txt` is only one of them."""

EMBEDDED_IMAGES = "image_base64"
"""The field of `json` in which MMC4's documents, and shards of version 0.1, hold images."""

_CAPTIONS = ("txt", "caption", "text", "caption.txt")
_NO_FIELD = frozenset({*IMAGE_SUFFIXES, "pyd", "npy", "npz", "pth", "pkl", "pickle", "ten", "json"})
_LONGEST_FIELD = 1 << 16
_MOST_DIGITS = 18
_COMPRESSED = ("gz", "bz2", "xz", "zst", "zstd")
_DATA = frozenset("json pyd pkl pickle pth pt npy npz ten tb mp msg msgpack safetensors".split())
"""Encodings of plain data, which are binary without being media."""


class MemberRoles(NamedTuple):
    """Names of members, each list in order of preference.

    Attributes:
        own: `jpg`, `png`, ... The first that is filled is the image.
        numbered: `0.jpg`, `1.jpg`, ...
        named: other images, such as `input.jpg`.
        videos: `mp4`, or `0.mp4`, `1.mp4`, ..., or for want of those any such as `input.mp4`.
    """

    own: tuple[str, ...]
    numbered: tuple[str, ...]
    named: tuple[str, ...]
    videos: tuple[str, ...]
    captions: tuple[str, ...]
    json: tuple[str, ...]


@lru_cache(maxsize=1024)
def member_roles(names: tuple[str, ...]) -> MemberRoles:
    """Cached, since the samples of a set have the same few names."""

    def called(*wanted: str) -> tuple[str, ...]:
        return tuple(name for plain in wanted for name in sorted(names) if uncompressed_name(name) == plain)

    prefixed = [name for name in names if "." in uncompressed_name(name) and kind_of(name) in IMAGE_MEMBERS]
    numbered = [name for name in prefixed if _prefix(name).isdecimal()]
    videos = tuple(name for name in names if name.rpartition(".")[2] in VIDEO_SUFFIXES)
    own_videos = tuple(name for name in VIDEO_SUFFIXES if name in videos)
    by_number = {int(prefix): name for name in videos if (prefix := name.rpartition(".")[0]).isdecimal()}
    return MemberRoles(
        own=called(*IMAGE_SUFFIXES),
        numbered=tuple(sorted(numbered, key=lambda name: int(_prefix(name)))),
        named=tuple(name for name in prefixed if name not in numbered),
        videos=own_videos[:1] + tuple(by_number[number] for number in sorted(by_number)) or videos,
        captions=called(*_CAPTIONS),
        json=called("json"),
    )


def uncompressed_name(suffix: str) -> str:
    """`txt.gz` gives `txt`."""
    rest, _, last = suffix.rpartition(".")
    return rest if rest and last in _COMPRESSED else suffix


def kind_of(suffix: str) -> str:
    """The end of a suffix that tells the encoding: `boxes.pyd.gz` gives `pyd`."""
    return uncompressed_name(suffix).rpartition(".")[2]


def content_of(suffix: str, value: Any) -> Any:
    """A member less its compression."""
    is_compressed = "." in suffix and isinstance(value, bytes) and uncompressed_name(suffix) != suffix
    return decompress(value) if is_compressed else value


def members(sample: RawSample) -> dict[str, Any]:
    """The sample without its key and location, a table's empty cells, and videos that are still unread."""
    return {suffix: value for suffix, value in dict.items(sample) if suffix[:2] != "__" and value is not None}


def size_of(value: Any) -> int:
    """Bytes in a member. A table's value counts as its text."""
    if isinstance(value, bytes):
        return len(value)
    return int(value.nbytes) if hasattr(value, "nbytes") else len(str(value).encode(errors="replace"))


def sample_size(sample: RawSample) -> int:
    """Bytes in all its members."""
    return sum(map(size_of, members(sample).values()))


def plain_members(sample: RawSample) -> dict[str, Any]:
    """The members that are fields: a table's values, and short text, decoded. `cls` is the label, and so is not."""
    found = {}
    for name, value in members(sample).items():
        if name in ("cls", "json") or name in IMAGE_MEMBERS:
            continue
        if not isinstance(value, bytes):
            found[name] = value
        elif kind_of(name) not in _NO_FIELD and len(value) <= _LONGEST_FIELD and b"\0" not in value:
            with suppress(UnicodeDecodeError):
                found[name] = value.decode()
    return found


def member(sample: RawSample, name: str) -> Any:
    if name not in sample:
        raise missing(sample, name)
    return content_of(name, sample[name])


def missing(sample: RawSample, wanted: str) -> BadSample:
    held = ", ".join(name for name in sample if not name.startswith("__")) or "nothing"
    return BadSample("missing member", f"{wanted} is wanted, and the sample has {held}; `columns=` renames members")


def image_members(sample: RawSample) -> list[str]:
    """The suffixes of all its images: its own, then `0.jpg`, `1.jpg`, ..., then others such as `input.jpg`."""
    roles = member_roles(tuple(sample))
    return filled(sample, roles.own + roles.numbered + roles.named)


def filled(sample: RawSample, images: tuple[str, ...]) -> list[str]:
    """Those of these image members that are not empty. Of `0.jpg` and `0.png`, or `jpg` and `png`, the first counts."""
    found: dict[str, str] = {}
    for name in images:
        value = sample[name]
        if value is not None and not (isinstance(value, bytes | str) and not value):
            found.setdefault(_prefix(name), name)
    return list(found.values())


def image_bytes(sample: RawSample, name: str) -> bytes:
    if not isinstance(data := member(sample, name), bytes):
        raise BadSample("unreadable image", f"{name} is a {type(data).__name__}, not bytes")
    return data


def images_in(fields: Any) -> list[bytes]:
    """The images that an object of JSON holds as base64, singly or in a list."""
    held = fields.get(EMBEDDED_IMAGES) if isinstance(fields, dict) else None
    return list(map(embedded_image, held if isinstance(held, list) else [held])) if held else []


def embedded_image(value: Any) -> bytes:
    try:
        return base64.b64decode(value)
    except (ValueError, TypeError):
        raise BadSample("unreadable image", f"{EMBEDDED_IMAGES} is not base64") from None


def refuse_media(fields: Mapping[str, Any], has_images: bool = True, has_videos: bool = False) -> None:
    """Raise `BadSample` if these members or fields hold or name a medium that is not loaded.

    Words about it must not be learned without it.
    """
    if has_videos:
        fields = {name: value for name, value in fields.items() if subject_kind(name) != "video"}
    if subject := unloaded_subject(fields, has_images or has_videos):
        kind, name = subject
        if kind == "image":
            raise BadSample("missing member", f"{name} names an image, which the sample does not hold")
        raise media_refusal(kind, name)


def media_refusal(kind: str, found: str) -> BadSample:
    why = "no video goes with it as a member such as mp4" if kind == "video" else "only images and videos can be used"
    return BadSample(kind, f"it has {found}, and {why}")


def refuse_unknown_media(members: Mapping[str, Any]) -> None:
    """For a sample without images: a binary member that is no plain data is most likely what its words are about."""
    for name, value in members.items():
        if kind_of(name) in IMAGE_MEMBERS or not isinstance(value, bytes):
            continue
        if kind_of(name) not in {*_DATA, "txt"} and b"\0" in value[:1024]:
            found = f"{name} is not known as one, and the sample has {', '.join(members)}"
            raise BadSample("unknown medium", f"an image is wanted, but {found}; `columns=` renames members")


def text_of(sample: RawSample, name: str) -> str:
    value = member(sample, name)
    try:
        return value.decode() if isinstance(value, bytes) else checked_text(value, name)
    except UnicodeDecodeError as error:
        raise BadSample("unreadable text", f"{name} is not UTF-8 at byte {error.start}") from None


def label_in(value: Any) -> int:
    """A tar holds digits, and a table's column may hold numbers."""
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        value = str(int(value))
    text = value[:40].decode(errors="replace") if isinstance(value, bytes) else value
    digits = text.strip().removeprefix("-") if isinstance(text, str) else ""
    if not (digits.isascii() and digits.isdigit() and len(digits) <= _MOST_DIGITS):
        raise BadSample("bad label", f"cls is {text!r:.60}, not a whole number")
    return int(text)


def json_of(sample: RawSample, name: str = "json") -> Any:
    """The value of the `json` member. Formats with columns, and the `decode` stage, hold it parsed already."""
    value = member(sample, name)
    try:
        return json.loads(value) if isinstance(value, bytes | str) else value
    except (ValueError, RecursionError) as error:
        raise BadSample("unreadable json", str(error)) from None


def checked_text(value: Any, what: str) -> str:
    """A string from JSON, which can hold half of a surrogate pair. Tokenizers refuse those."""
    if not isinstance(value, str):
        raise BadSample("unreadable text", f"{what} is a {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadSample("unreadable text", f"{what} has half of a surrogate pair at {error.start}") from None
    return value


@lru_cache(maxsize=1024)
def _prefix(name: str) -> str:
    """`input` for `input.jpg`, and nothing for `jpg`."""
    return uncompressed_name(name).rpartition(".")[0]
