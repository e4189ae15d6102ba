"""Where a row keeps its images and videos, or their names. A video is a file, a clip of one, or a list of frames."""

import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from wdspipe.errors import BadSample
from wdspipe.samples.dialects.parsing import images_in_turns
from wdspipe.samples.dialects.rows import turns_field
from wdspipe.samples.members import embedded_image
from wdspipe.shards.members import IMAGE_SUFFIXES, video_described_by
from wdspipe.shards.tables.roles import (
    IMAGE_FIELDS,
    bytes_or_path,
    folded,
    is_file_struct,
    is_image_field,
    items_in,
    listed,
    numbered_images,
    subject_kind,
)

_NEVER_IMAGES = ("id", "source", "__key__", "__url__")
_BASE64_IMAGE = re.compile(r"data:image/|(?=/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A)[\w+/\r\n]{40}[^.]*\Z")
"""A `data:` URL, or how JPEG, PNG, GIF, WebP, BMP and TIFF begin in base64, which unlike a file's name has no dot."""
_IMAGE_FILE = re.compile(rf"[^\n]*\.({'|'.join(IMAGE_SUFFIXES)}|jfif|heic)", re.IGNORECASE)
FILE_FIELDS = ("video", "video_url", "url", "path", "value")
"""Where a turn's part, or an object in a row's list of videos, names the file."""

_SURE_BOUNDS = (("videostart", "videoend"), ("clipstart", "clipend"))
_BOUNDS = (*_SURE_BOUNDS, *((f"start{unit}", f"end{unit}") for unit in ("", "time", "sec", "seconds", "s")))
_RATES = ("samplefps", "fps", "videofps", "framerate")
_READ_HERE = frozenset((*_RATES, *(name for pair in _BOUNDS for name in pair)))
_IMAGE_ENDS = tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES)


class Footage(NamedTuple):
    """A video as its source gives it.

    Attributes:
        files: the video, or its frames, each as bytes, a name from the data, or a path.
        start, end: in seconds.
        fps: the rate of frames that are files, if the row states one.
    """

    files: tuple[bytes | str | Path, ...]
    are_frames: bool = False
    start: float = 0
    end: float = math.inf
    fps: float | None = None


def image_names(row: Mapping[str, Any]) -> list[Any]:
    """What a row gives for its images, in order: names, base64, bytes, or a table's `{bytes, path}`.

    They stand in `image` or `images`, or else in the turns, or else in `image_1`, `image_2`, ..., or the one other
    field that names images, or in an object such as `meta`.
    """
    fields = image_fields(row)
    if (not fields or fields[0] not in IMAGE_FIELDS) and (inside := images_in_turns(row)):
        return inside
    if len(fields) > 1 and len(numbered := numbered_images(fields)) == len(fields):
        return [row[name] for name in numbered]
    if len(fields) > 1:
        raise BadSample("bad conversation", f"{' and '.join(fields)} hold images: choose one with --image-column")
    inner = (field for value in row.values() if isinstance(value, dict) for field in value.items())
    nested = (value for name, value in inner if is_image_field(name) and _are_images(value))
    return items_in(row[fields[0]] if fields else next(nested, []))


def image_fields(row: Mapping[str, Any]) -> list[str]:
    """The usual field of images if the row fills it, or else all others that hold images, or are called so."""
    usual = [name for name in IMAGE_FIELDS if row.get(name)]
    if len(usual) > 1 and items_in(row["images"])[:1] == items_in(row["image"]):
        return ["images"]
    found = usual or [name for name, value in row.items() if _may_hold_images(name) and _are_images(value)]
    return found or [name for name in row if is_image_field(name) and row[name] not in (None, "", [])]


def is_base64_image(value: Any) -> bool:
    return isinstance(value, str) and _BASE64_IMAGE.match(value) is not None


def image_or_name(value: Any) -> Any:
    """The bytes of an image that a cell holds, in base64 or in a table's `{bytes, path}`; or else its name."""
    value = bytes_or_path(value)
    return embedded_image(value.rpartition(",")[2]) if is_base64_image(value) else value


@lru_cache(maxsize=4096)
def _may_hold_images(name: str) -> bool:
    """A video's list of frames is no list of images."""
    return name not in _NEVER_IMAGES and subject_kind(name) != "video" and not video_described_by(name)


def _are_images(value: Any) -> bool:
    return bool(items := items_in(value)) and all(map(_is_image, items))


def _is_image(one: Any) -> bool:
    if isinstance(one, str):
        return is_base64_image(one) or _IMAGE_FILE.fullmatch(one) is not None
    return isinstance(one, bytes) or is_file_struct(one)


def video_fields(names: Collection[str]) -> tuple[str, ...]:
    """Those that may hold or name videos, the likeliest first."""
    return _video_fields(tuple(names))


def fields_for_videos(names: Collection[str]) -> set[str]:
    """Those that are read here, in rows that have videos."""
    return {*video_fields(names), *(name for name in names if folded(name) in _READ_HERE)}


def videos_in(row: Mapping[str, Any]) -> tuple[list[Footage], Mapping[str, Any]]:
    """The row's videos in order, and the row without their bytes, and with parts that only mark their places."""
    field = next((name for name in video_fields(row) if row[name] not in (None, "", [])), None)
    given = _entries(row[field]) if field else []
    parts, row = _lifted_parts(row)
    # A part may name its video, or only say which stretch of the row's is meant.
    if parts and (len(parts) == len(given) or all(map(_file_in, parts))):
        given = [part if _file_in(part) else part | given[at] for at, part in enumerate(parts)]
    elif any(bounds_in(part) for part in parts):
        raise BadSample("bad conversation", f"it has {len(parts)} places for videos, and {len(given)} videos")
    videos = [footage_of(_file_in(entry), row, entry) for entry in given]
    if field and any(isinstance(file, bytes) for video in videos for file in video.files):
        row = {name: value for name, value in row.items() if name != field}
    return videos, row


def footage_of(file: Any, row: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> Footage:
    """A file or a list of frames, with the bounds and the rate that its `own` fields give, or else the row's.

    Beside turns, a plain `start` and `end` may be the answer to a question about time, so they do not count.
    """
    are_frames = isinstance(file, list)
    files = tuple(map(_name_or_bytes, map(image_or_name, file) if are_frames else [bytes_or_path(file)]))
    start, end = bounds_in(own or {}) or bounds_in(row, sure=turns_field(row) is not None) or (None, None)
    rates = (cells[name] for cells in (_cells(own or {}), _cells(row)) for name in _RATES if name in cells)
    fps = _number(rate, "rate") if are_frames and (rate := next(rates, None)) else None
    start, end = (usual if value is None else _number(value, "time") for value, usual in ((start, 0), (end, math.inf)))
    return Footage(files, are_frames, start, end, fps)


def bounds_in(fields: Mapping[str, Any], *, sure: bool = False) -> tuple[Any, Any] | None:
    """The start and the end of a clip as they are written, if there is either."""
    cells = _cells(fields)
    found = ((cells.get(start), cells.get(end)) for start, end in (_SURE_BOUNDS if sure else _BOUNDS))
    return next((pair for pair in found if pair != (None, None)), None)


@lru_cache(maxsize=1024)
def _video_fields(names: tuple[str, ...]) -> tuple[str, ...]:
    found = [name for name in names if isinstance(name, str) and subject_kind(name) == "video"]
    return tuple(sorted(found, key=lambda name: (folded(name) not in ("video", "videos"), "url" in name.lower())))


def _entries(value: Any) -> list[dict[str, Any]]:
    """One object for each video. A list of images is the frames of one."""
    items = items_in(listed(value))
    first = image_or_name(items[0]) if items else None
    is_image = first.lower().endswith(_IMAGE_ENDS) if isinstance(first, str) else _is_picture(first)
    if is_image and isinstance(listed(value), list):
        return [{"video": items}]
    return [item if isinstance(item, dict) and "bytes" not in item else {"video": item} for item in items]


def _is_picture(data: Any) -> bool:
    return isinstance(data, bytes) and data.startswith((b"\xff\xd8", b"\x89PNG"))


def _lifted_parts(row: Mapping[str, Any]) -> tuple[list[dict[str, Any]], Mapping[str, Any]]:
    """The turns' typed parts of video, and the row in which they have lost what is read here."""
    found: list[dict[str, Any]] = []

    def bare(part: Any) -> Any:
        if not is_video_part(part):
            return part
        found.append({name: value for name, value in part.items() if value is not None})
        rest = {name: value for name, value in part.items() if not (name in FILE_FIELDS or folded(name) in _READ_HERE)}
        return rest | {"type": "video"}

    def changed(turn: dict[str, Any]) -> dict[str, Any]:
        return {name: list(map(bare, value)) if isinstance(value, list) else value for name, value in turn.items()}

    field = turns_field(row)
    has_parts = field and list in map(type, chain.from_iterable(map(dict.values, row[field])))
    turns = list(map(changed, row[str(field)])) if has_parts else []
    return found, {**row, str(field): turns} if found else row


def is_video_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in ("video", "video_url", "input_video") if part.get("type") else bool(part.get("video"))


def _file_in(entry: Mapping[str, Any]) -> Any:
    file = next((entry[name] for name in FILE_FIELDS if entry.get(name)), None)
    return file["url"] if isinstance(file, dict) and "url" in file else file


def _name_or_bytes(file: Any) -> bytes | str | Path:
    if isinstance(file, bytes | Path):
        return file
    if isinstance(file, str) or type(file) is int:
        return str(file).removeprefix("file://")
    raise BadSample("missing video", f"{file!r:.60} stands where its name should")


def _cells(fields: Mapping[str, Any]) -> dict[str, Any]:
    known = ((folded(name), value) for name, value in fields.items() if folded(name) in _READ_HERE)
    return {name: value for name, value in known if str(value).strip() not in ("", "None", "nan")}


def _number(value: Any, what: str) -> float:
    """Seconds may be written as `1:02:03.5`."""
    with suppress(ValueError):
        pieces = [float(piece) for piece in str(value).split(":", 2)]
        if all(0 <= piece < math.inf for piece in pieces):
            return sum(piece * 60**place for place, piece in enumerate(reversed(pieces)))
    raise BadSample("bad clip", f"{value!r:.40} is no {what}")
