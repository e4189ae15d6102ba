"""Members as the values that they hold, and values as summaries that are safe to print."""

import io
import json
import math
import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from wdspipe.errors import BadSample
from wdspipe.media.decoding import Header, read_header
from wdspipe.media.timeline import Timeline
from wdspipe.media.video_reading import probe
from wdspipe.samples.members import EMBEDDED_IMAGES, content_of, embedded_image, kind_of
from wdspipe.shards.members import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from wdspipe.shards.pickles.load import load_pickle, zipped_files
from wdspipe.shards.pickles.objects import Refused

_TENBIN_MAGIC, _TENBIN_ALIGNMENT = b"~TenBin~", 64
_OR_GUESSED = ("id", "index", "msg", "tb", *VIDEO_SUFFIXES)
"""What is not of its kind is shown as what it is. These words may well name a column, and videos are checked apart."""
_LISTED_ELEMENTS = 64
_MOST_NODES = 10_000  # Shared references let a small pickle stand for a vast tree.
_MOST_LEVELS = 20


def _label(data: bytes) -> int | str:
    text = data.decode().strip()
    return int(text) if text.removeprefix("-").isdecimal() else text


def _load_npy(data: bytes) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except ValueError as error:
        if "allow_pickle=False" in str(error):
            raise Refused("it holds an array of objects") from None
        raise


def _load_npz(data: bytes) -> dict[str, NDArray[Any]]:
    return {name.removesuffix(".npy"): _load_npy(read()) for name, read in zipped_files(data).items()}


def _load_tenbin(data: bytes) -> list[NDArray[Any]]:
    """Chunks alternate between a header (type, name, rank and sizes, 8 bytes each) and an array's elements."""
    chunks, at = [], 0
    while at < len(data):
        magic, size = struct.unpack_from("<8sQ", data, at)
        if magic != _TENBIN_MAGIC:
            raise ValueError("it is not in the tenbin format")
        chunks.append(data[at + 16 : at + 16 + size])
        at += 16 + size + -size % _TENBIN_ALIGNMENT
    return [
        np.frombuffer(elements, header[:8].rstrip(b"\0").decode()).reshape(np.frombuffer(header[24:], "<i8"))
        for header, elements in zip(chunks[::2], chunks[1::2], strict=True)
    ]


def _torch_or_words(data: bytes) -> Any:
    """`pt` is also the code of Portuguese, whose words may read as the opcodes of a pickle."""
    return load_pickle(data) if data.startswith((b"PK\x03\x04", b"\x80")) else _guess(data)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(IMAGE_SUFFIXES, read_header),
    **dict.fromkeys(VIDEO_SUFFIXES, probe),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _label),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("pyd", "pickle", "pkl", "pth"), load_pickle),
    **dict.fromkeys(("ten", "tb"), _load_tenbin),
    **dict.fromkeys(("mp", "msg", "msgpack"), lambda data: msgpack.unpackb(data, strict_map_key=False)),
    "pt": _torch_or_words,
    "npy": _load_npy,
    "npz": _load_npz,
}


def decode_member(suffix: str, value: Any) -> Any:
    """What a member holds, with a `Header` for an image and a `Timeline` for a video.

    One of no known kind is told by its content.

    Raises:
        BadSample: it is not what its suffix says, or is a pickle of more than plain data.
    """
    if not isinstance(value, bytes):
        return value
    kind, data = kind_of(suffix), content_of(suffix, value)
    try:
        return _DECODERS.get(kind, _guess)(data)
    except Refused as error:
        raise BadSample("unsafe pickle", str(error)) from None
    except Exception as error:  # Each of these parsers fails with types of its own.
        if kind in _OR_GUESSED:
            return _guess(data)
        if isinstance(error, BadSample):
            raise
        raise BadSample("unreadable member", f"it is not valid {kind}: {error or type(error).__name__}"[:200]) from None


def _guess(data: bytes) -> Any:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    with suppress(BadSample):
        return read_header(data)
    return data


def one_line(value: Any) -> str | None:
    """One line for an image, a video, an array or raw bytes. None for values that speak for themselves."""
    if isinstance(value, Header):
        turned = f", EXIF orientation {value.orientation}" if value.orientation != 1 else ""
        return "{} {} x {}{}".format(value.format, *value.size, turned)
    if isinstance(value, Timeline):
        return f"video of {value}"
    if isinstance(value, np.ndarray):
        facts = _array_facts(value)
        figures = "".join(f", {name} {facts[name]:.4g}" for name in ("min", "mean", "max") if name in facts)
        odd = f", {facts['not_finite']:,} not finite" if "not_finite" in facts else ""
        return f"{facts['dtype']} {facts['shape']}{figures}{odd}"
    if isinstance(value, bytes | bytearray):
        return f"{len(value):,} bytes: {value[:16].hex(' ')}" + (" ..." if len(value) > 16 else "")
    return None


def in_brief(suffix: str, member: Any, *, whole: bool = False) -> Any:
    """What a member holds, with a line for each image or array. With `whole`, what is stored as JSON is not cut."""
    is_json = isinstance(member, bytes) and kind_of(suffix) == "json"
    return bounded_json(decode_member(suffix, member), brief=True, uncut=whole and is_json)


def bounded_json(value: Any, *, brief: bool = False, uncut: bool = False) -> Any:
    """A value of bounded size that JSON can hold. With `brief`, images and arrays are their one line."""
    nodes = 0

    def convert(item: Any, level: int) -> Any:
        nonlocal nodes
        nodes += 1
        if isinstance(item, np.generic):
            item = item.item()
        if isinstance(item, Header) and not brief:
            width, height = item.size
            return {"format": item.format, "width": width, "height": height, "orientation": item.orientation}
        if isinstance(item, Timeline) and not brief:
            width, height = item.size
            return {"width": width, "height": height, "frames": len(item), "duration": item.duration, "fps": item.rate}
        if isinstance(item, np.ndarray) and not brief:
            listed = item.size <= _LISTED_ELEMENTS and max(item.shape, default=0) <= _LISTED_ELEMENTS
            return _array_facts(item) | ({"values": convert(item.tolist(), level)} if listed else {})
        if isinstance(item, dict | list | tuple | set | frozenset):
            room = len(item) if uncut else max(_MOST_NODES - nodes, 0) if level < _MOST_LEVELS else 0
            rest = [f"{len(item) - room:,} more"] if len(item) > room else []
            if not isinstance(item, dict):
                return [convert(inner, level + 1) for inner in islice(item, room)] + rest
            if brief and EMBEDDED_IMAGES in item:
                item = item | {EMBEDDED_IMAGES: _headers(item[EMBEDDED_IMAGES])}
            pairs = islice(item.items(), room)
            shown = {str(convert(name, level + 1)): convert(inner, level + 1) for name, inner in pairs}
            return shown | ({"...": rest[0]} if rest else {})
        if isinstance(item, int) and item.bit_length() > 4096:
            return f"an integer of {item.bit_length():,} bits"
        if item is None or isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item)):
            return item
        return one_line(item) or str(item)

    return convert(value, 0)


def _headers(encoded: Any) -> Any:
    """Of an image in base64, or of each in a list."""
    if isinstance(encoded, list):
        return list(map(_headers, encoded))
    try:
        return read_header(embedded_image(encoded)) if encoded else encoded
    except BadSample as error:
        return str(error)


def _array_facts(array: NDArray[Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {"dtype": str(array.dtype), "shape": list(array.shape)}
    if array.dtype.kind in "biuf" and array.size:
        finite = array[np.isfinite(array)]
        if finite.size:
            scale = 2.0 ** finite.size.bit_length()  # Dividing by it loses nothing, and the sum cannot overflow.
            mean = float(np.divide(finite, scale, dtype=np.float64).mean()) * scale
            whole = int if array.dtype.kind != "f" else float
            facts |= {"min": whole(finite.min()), "mean": mean, "max": whole(finite.max())}
        if finite.size < array.size:
            facts["not_finite"] = array.size - finite.size
    return facts
