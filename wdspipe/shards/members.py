"""Python values as the bytes of members, and names as keys.

NumPy is imported where it is used, as in all that `locate` needs: it takes longer to load than `info` takes to run.
"""

import io
import json
import re
from base64 import b64encode
from typing import Any

from wdspipe.errors import UsageError

IMAGE_SUFFIXES = ("jpg", "png", "jpeg", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm")
"""In the order in which readers look for a sample's image."""

VIDEO_SUFFIXES = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv")
SOUND_SUFFIXES = ("wav", "mp3", "m4a", "flac", "ogg", "opus")

UNJOINED = "__unjoined__"
"""Where a selection's sample keeps the members that joined columns changed, with None for those that they added."""

UNREAD = "__unread__"
"""Where a loader's sample keeps, for each video that is still in its shard, an `Unread` that reads it."""

TIMELINE = ".json"
"""After a video's suffix, it names the member that lists its frames."""

_PILLOW_FORMATS = {"jpg": "JPEG", "tif": "TIFF", "pgm": "PPM"}
# A dot would start the suffix, a slash a folder, and two underscores webdataset's metadata.
_UNSAFE = re.compile(r"[.%/\\\x00-\x1f\x7f\udc80-\udcff]|^_(?=_)")
_SUFFIX = re.compile(r"(?!__)[a-z0-9_-]+(\.[a-z0-9_-]+)*")


def safe_key(name: str) -> str:
    """A name as a key. Unsafe characters are percent-encoded, so `urllib.parse.unquote` gives it back."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def is_video_name(name: str) -> bool:
    """Of a file or of a member."""
    return name.rpartition(".")[2].lower() in VIDEO_SUFFIXES


def video_described_by(suffix: str) -> str | None:
    """`mp4` for `mp4.json`."""
    video = suffix.removesuffix(TIMELINE)
    return video if video != suffix and is_video_name(video) else None


def check_suffix(suffix: object) -> None:
    if not isinstance(suffix, str) or not _SUFFIX.fullmatch(suffix):
        raise UsageError(f"{suffix!r} cannot be a suffix: use lower-case letters, digits, '_', '-' and '.'")


def encode_member(suffix: str, value: Any) -> bytes:
    """Bytes as they are, and anything else as its suffix says."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    kind = suffix.rpartition(".")[2]
    try:
        if kind == "pyd":
            from wdspipe.shards.pickles.dump import dump_pickle

            return dump_pickle(_in_stored_type(suffix, value))
        if kind == "json":
            return json.dumps(value, ensure_ascii=False, default=json_default).encode("utf-8", "backslashreplace")
        if kind == "cls":
            return b"%d" % (int(value) if isinstance(value, str) else value.__index__())
        if kind == "npy":
            import numpy as np

            buffer = io.BytesIO()
            np.save(buffer, np.asarray(value), allow_pickle=False)
            return buffer.getvalue()
        if kind in IMAGE_SUFFIXES and hasattr(value, "save"):
            return _encode_image(kind, value)
        if isinstance(value, str) and kind not in IMAGE_SUFFIXES:
            return value.encode()
    except (TypeError, ValueError, AttributeError, OSError) as error:
        raise UsageError(f"cannot store this {type(value).__name__} as {suffix}: {error}") from None
    raise UsageError(f"cannot store a {type(value).__name__} as {suffix}: give its bytes")


def _in_stored_type(suffix: str, value: Any) -> Any:
    import numpy as np

    layout = {"boxes.pyd": (np.float32, 4), "spans.pyd": (np.int32, 2)}.get(suffix)
    if layout is None:
        return value
    dtype, columns = layout
    array = np.asarray(value, dtype)
    if array.size == 0:
        return array.reshape(0, columns)
    if array.shape[-1:] != (columns,) or array.ndim > 2:
        raise ValueError(f"its shape is {array.shape}, not [n, {columns}]")
    return array


def json_default(value: Any, *, any_as_text: bool = False) -> Any:
    """The `default=` of `json.dumps`: arrays and their scalars as plain values, bytes as base64, dates as ISO text."""
    if isinstance(value, bytes):
        return b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if any_as_text:
        return str(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _encode_image(kind: str, image: Any) -> bytes:
    form = _PILLOW_FORMATS.get(kind, kind.upper())
    buffer = io.BytesIO()
    image.save(buffer, form, **({"quality": 95} if form in ("JPEG", "WEBP") else {}))
    return buffer.getvalue()
