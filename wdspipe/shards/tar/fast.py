"""The fast path for tars that hold nothing but sound files with ordinary names, as nearly all shards do.

It takes half the time of `scan` and `grouping`, because it decides nothing: at the first thing out of the
ordinary it gives up, and they take over. The fuzzer holds it to their results.
"""

import os
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO
from zlib import adler32

from wdspipe import limits
from wdspipe.shards.shard import RawSample, Wanted
from wdspipe.shards.tar.grouping import REMEMBERED_KEYS, split_name
from wdspipe.shards.tar.headers import BLOCK, ZEROS
from wdspipe.shards.tar.scan import TRUSTED_BYTES, Leaves

_FILE, _PAX = b"0x"
_MOST_END_BYTES = 22 * BLOCK
_fields = struct.Struct("100s 24x 11s B 20x B 188x B").unpack_from
"""A header's name, its size's digits and the byte after them, its type, and the first byte of its name's prefix."""


class Unusual(Exception):
    """The samples given so far stand, and the general reader must find the rest."""


def scan_plain(
    stream: BinaryIO, label: str, wanted: Wanted, leaves: Leaves | None = None
) -> Iterator[RawSample | None]:
    """Each sample of a seekable tar, or None where it is unwanted. Only the next header shows a sample whole."""
    read, most = stream.read, min(limits.MEMBER_BYTES.value, TRUSTED_BYTES)
    seen: set[str] = set()
    sample: RawSample = {}
    stem, position, loading = b"", -1, False
    header = read(BLOCK)
    while header != ZEROS:
        try:
            size = int(header[124:135], 8)
            if adler32(header) & 0xFFFF != _low_adler(header[148:156]) or header[135] or header[345]:
                raise Unusual
        except (ValueError, IndexError):
            raise Unusual from None
        if len(header) < BLOCK or not 0 <= size <= most:
            raise Unusual
        if header[156] == _PAX:
            data = read(2 * BLOCK)
            if not _is_only_time(data[:size]) or data[BLOCK:] == ZEROS:
                raise Unusual
            header = data[BLOCK:]
            continue
        if header[156] != _FILE:
            raise Unusual
        if not (sample and header.startswith(stem) and (suffix := _suffix(header[len(stem) : 100]))):
            key, suffix, stem = _first_member(header)
            if key in seen or key == sample.get("__key__"):
                raise Unusual
            if sample:
                yield sample if loading else None
            position += 1
            sample, loading = {"__key__": key, "__url__": label}, wanted(position)
            if position < REMEMBERED_KEYS:
                seen.add(key)
        elif suffix in sample:
            raise Unusual
        if leaves and leaves(suffix, size):
            raise Unusual
        sample[suffix] = read(size) if loading else stream.seek(size, os.SEEK_CUR)
        pad = -size % BLOCK
        header = read(pad + BLOCK)[pad:]
    if read(_MOST_END_BYTES).strip(b"\0") or read(1):
        raise Unusual
    if sample:
        yield sample if loading else None


def parse_plain(stretch: bytes, label: str) -> RawSample | None:
    """The sample in a stretch that a checksum has vouched for, or None if it is not of the ordinary kind."""
    sample: RawSample = {}
    stem, cut, at, end = b"", 0, 0, len(stretch)
    try:
        while at < end:
            name, digits, after_digits, kind, prefix = _fields(stretch, at)
            size, body = int(digits, 8), at + BLOCK
            if size < 0 or after_digits or prefix:
                return None
            if kind != _FILE:
                if kind != _PAX or not _is_only_time(stretch[body : body + size]):
                    return None
            elif not cut:
                key, suffix, stem = _first_member(name)
                sample, cut = {"__key__": key, "__url__": label, suffix: stretch[body : body + size]}, len(stem)
            elif name[:cut] == stem and (suffix := _suffix(name[cut:])):
                sample[suffix] = stretch[body : body + size]
            else:
                return None
            at = body + size + -size % BLOCK
    except (Unusual, ValueError, struct.error):
        return None
    return sample if at == end and sample else None


def _first_member(header: bytes) -> tuple[str, str, bytes]:
    """Its key and suffix, and how the names of the sample's other members begin."""
    stem, _, rest = header[:100].partition(b".")
    if stem.isalnum() and (suffix := _suffix(rest)):
        return stem.decode(), suffix, stem + b"."
    parts = split_name(header[:100].partition(b"\0")[0].decode("utf-8", "surrogateescape"))
    if parts is None or "__" in parts[0]:
        raise Unusual
    return *parts, parts[0].encode("utf-8", "surrogateescape") + b"."


@lru_cache(maxsize=256)
def _suffix(field: bytes) -> str:
    """Of the rest of a name field after its key and dot. Empty unless it is an ordinary one."""
    suffix = field.partition(b"\0")[0]
    return suffix.decode().lower() if suffix.isascii() and b"/" not in suffix and b"__" not in suffix else ""


@lru_cache(maxsize=4096)
def _low_adler(field: bytes) -> int:
    """What Adler-32's low half is for a header with this checksum field, as in `checked_size`."""
    return int(field[:6], 8) + sum(field) - 255 if field[6:] == b"\0 " else -1


def _is_only_time(record: bytes) -> bool:
    """The extended header that webdataset's writer puts before every member."""
    return record.startswith(b"%d mtime=" % len(record)) and record.endswith(b"\n") and len(record) < 100
