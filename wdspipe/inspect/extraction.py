"""Samples as files in a folder. Names come from data, so no path is trusted and no link is followed."""

import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wdspipe.errors import UsageError
from wdspipe.samples.members import members
from wdspipe.shards.manifest import HIDDEN
from wdspipe.shards.members import encode_member, json_default
from wdspipe.shards.shard import RawSample
from wdspipe.shards.tar.index import key_hash

_MOST_NAME_BYTES = 255
_MOST_SUFFIX_BYTES = 100
_UNSAFE = re.compile("[/\\\\\x00-\x1f\x7f\ud800-\udfff]")
_REFUSALS_KEPT = 20
_IN_THE_WAY = {
    errno.EEXIST: "exists; --overwrite replaces it",
    errno.EISDIR: "is a folder",
    **dict.fromkeys((errno.ELOOP, errno.ENOTDIR), "is a link or a file, where a folder is needed"),
}
"""What may be in the folder already, and costs one sample."""


@dataclass
class Extraction:
    """What was extracted. `renamed` counts samples not named by their key, and `refusals` has the first reasons."""

    samples: int = 0
    files: int = 0
    bytes: int = 0
    renamed: int = 0
    refused: int = 0
    refusals: list[str] = field(default_factory=list)


def member_bytes(value: Any) -> bytes:
    """A member as a file's content. Of a table's values, text is UTF-8, an array is npy and the rest is JSON."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, np.ndarray):
        return encode_member("npy", value)
    default = partial(json_default, any_as_text=True)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=default)
    return text.encode(errors="backslashreplace")


def extract_samples(samples: Iterable[RawSample], folder: Path, *, overwrite: bool = False) -> Extraction:
    """Write `KEY.SUFFIX` for each member. A key that comes again is written as `KEY-2`, `KEY-3` and so on."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError), _entered(folder, [HIDDEN]) as place:  # So that `convert` takes the files as members.
        _write(place, {"extracted": b""}, overwrite=True)
    done = Extraction()
    uses: dict[int, int] = {}
    for sample in samples:
        files = {_safe(suffix, _MOST_SUFFIX_BYTES): member_bytes(value) for suffix, value in members(sample).items()}
        *folders, base = _safe_path(sample["__key__"], max((len(suffix.encode()) for suffix in files), default=0))
        stem, first = base, key_hash("/".join([*folders, base]))
        while key_hash(name := "/".join([*folders, stem])) in uses:
            uses[first] += 1
            stem = f"{base}-{uses[first]}"
        uses[key_hash(name)] = 1
        try:
            with _entered(folder, folders) as place:
                _write(place, {f"{stem}.{suffix}": data for suffix, data in files.items()}, overwrite)
        except OSError as error:
            if not (why := _IN_THE_WAY.get(error.errno or 0)):
                raise
            done.refused += 1
            if len(done.refusals) < _REFUSALS_KEPT:
                done.refusals.append(f"sample {sample['__key__']!r} was not written: {error.filename} {why}")
            continue
        done.samples += 1
        done.files += len(files)
        done.bytes += sum(map(len, files.values()))
        done.renamed += name != sample["__key__"].removeprefix("./")
    return done


def _safe_path(key: str, suffix_bytes: int) -> list[str]:
    *folders, base = [name for name in key.split("/") if name not in ("", ".")] or ["_"]
    room_for_number = 12
    return [_safe(name, _MOST_NAME_BYTES) for name in folders] + [
        _safe(base, _MOST_NAME_BYTES - suffix_bytes - room_for_number)
    ]


def _safe(name: str, most_bytes: int) -> str:
    """One name in a path: `..` and control characters are percent-encoded, and a long name ends in its hash."""
    name = "%2E%2E" if name == ".." else _UNSAFE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)
    if len(name.encode()) <= most_bytes:
        return name
    return name.encode()[: most_bytes - 17].decode(errors="ignore") + f"-{key_hash(name):016x}"


@contextmanager
def _entered(root: Path, folders: list[str]) -> Iterator[int]:
    """The descriptor of a folder below `root`, made and opened one level at a time."""
    place = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in folders:
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=place)
            inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=place)
            os.close(place)
            place = inner
        yield place
    finally:
        os.close(place)


def _write(place: int, files: dict[str, bytes], overwrite: bool) -> None:
    """All of a sample's files or none. A replaced file is unlinked, so nothing is written through a link."""
    written = []
    try:
        for name, data in files.items():
            if overwrite:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=place)
            descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=place)
            written.append(name)
            with open(descriptor, "wb") as file:
                file.write(data)
    except BaseException:
        for begun in written:
            os.unlink(begun, dir_fd=place)
        raise
