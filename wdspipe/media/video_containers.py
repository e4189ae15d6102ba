"""What a video file's own bytes tell without a decoder: its container, and how long it ought to be.

Every container is a chain of pieces that state their lengths. A file is cut if its last piece, or the file's own
header, asks for more bytes than are there. FFmpeg would take such a file for a shorter video.
"""

import struct
from collections.abc import Callable

from wdspipe.storage.spans import ReadRange

_MATROSKA, _FLV = b"\x1a\x45\xdf\xa3", b"FLV\x01"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_IMAGE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"mif1", b"msf1")
_SEGMENT = "18538067"
_ELEMENTS = (
    *("1a45dfa3", _SEGMENT),  # Matroska's header and segment,
    *("114d9b74", "1549a966", "1654ae6b", "1f43b675", "1c53bb6b", "1941a469", "1043a770", "1254c367"),  # what that has,
    *("e7", "a7", "ab", "a3", "a0", "ec", "bf"),  # and what a cluster of frames has.
)
_FLV_TAGS = (8, 9, 18)  # Sound, pictures and notes.
_FLV_LENGTH = b"\x00\x08filesize\x00"
_FIRST_FRAMES_BYTES = 256 << 10
_TS_MARK = 0x47
_TS_PACKETS = {188: 0, 192: 4, 204: 0}
"""The lengths that a transport stream's packets may have, and where in each its mark stands."""


def container_of(data: bytes) -> str | None:
    """Its usual suffix, if the file begins as a video does. AVIF and HEIC images are told from MP4 by their brand."""
    if data[4:8] in _FIRST_BOXES:
        return None if data[8:12] in _IMAGE_BRANDS else "mp4"
    return "avi" if data[8:12] == b"AVI " else {_MATROSKA: "mkv", _FLV: "flv"}.get(data[:4])


def stated_length(data: bytes) -> int:
    """How long the file says that it is, at least. What is no piece ends the chain: cameras append notes."""
    piece_at, end = _PIECES.get(container_of(data), _transport_packets), 0
    while end < len(data) and (length := piece_at(data, end)):
        end += length
    return end


def outline(read: ReadRange, size: int) -> bytes:
    """An MP4 whose frames after the first few are blank, and were not fetched. Its tables still list them all.

    It is empty for other containers, which have no such tables, and for codecs whose tables list hidden frames.
    """
    first, start = read(0, _FIRST_FRAMES_BYTES), 0
    while container_of(first) == "mp4" and (length := _mp4_box(first, start)):
        if first.startswith(b"mdat", start + 4):
            end = min(max(start + length, len(first)), size)
            last = read(end, size - end)
            is_listed = any(codec in tables for codec in (b"avcC", b"hvcC") for tables in (first, last))
            return b"".join([first, bytes(end - len(first)), last]) if is_listed else b""
        if (start := start + length) + 16 > len(first):  # The tables come first, and are long.
            first += read(len(first), start + _FIRST_FRAMES_BYTES - len(first))
    return b""


def _mp4_box(data: bytes, at: int) -> int:
    short_length, kind, long_length = struct.unpack(">I4sQ", data[at : at + 16].ljust(16, b"\0"))
    length: int = long_length if short_length == 1 else short_length
    if kind == b"moof":  # It lists frames, so a box with them must follow.
        return length + 8 if at + length + 8 > len(data) else length
    is_needed = kind in (b"mdat", b"moov")
    return length if length >= 8 and (is_needed or at + length <= len(data)) else 0


def _avi_chunk(data: bytes, at: int) -> int:
    """A file beyond 1 GB has several. One that was written to a pipe leaves its length open."""
    length = int.from_bytes(data[at + 4 : at + 8], "little")
    return 8 + length if data.startswith(b"RIFF", at) and length != 0xFFFFFFFF else 0


def _matroska_element(data: bytes, at: int) -> int:
    """A recording leaves the length of its segment and its clusters open. Their elements then continue the chain."""
    name_width = 9 - data[at].bit_length()
    if (name := data[at : at + name_width].hex()) not in _ELEMENTS:
        return 0
    if at + name_width >= len(data):
        return name_width + 1
    width = 9 - data[at + name_width].bit_length()
    left_open = (1 << 7 * width) - 1
    length = int.from_bytes(data[at + name_width : at + name_width + width], "big") & left_open
    whole = name_width + width + (0 if length == left_open else length)
    is_last = name == _SEGMENT and 0 < length < left_open  # Whatever follows is not part of the video.
    return max(whole, len(data) - at) if is_last else whole


def _flv_tag(data: bytes, at: int) -> int:
    if at > 0:
        return 15 + int.from_bytes(data[at + 1 : at + 4], "big") if data[at] in _FLV_TAGS else 0
    # Its first tag has the length of the whole, unless it was a live stream.
    _, _, after = data[:1024].partition(_FLV_LENGTH)
    (whole,) = struct.unpack(">d", after[:8].ljust(8, b"\0"))
    return max(int(whole), len(data)) if 0 < whole < 2**63 else int.from_bytes(data[5:9], "big") + 4


def _transport_packets(data: bytes, at: int) -> int:
    """All at once, since they are equally long. A recording may begin inside one."""
    for length, mark in _TS_PACKETS.items():
        for first in range(length):
            if data[first : first + 5 * length : length] == bytes([_TS_MARK] * 5):
                begun = (len(data) - first + mark) % length
                is_cut = begun > mark and data[mark - begun] == _TS_MARK
                return len(data) + (length - begun if is_cut else 0)
    return 0


_PIECES: dict[str | None, Callable[[bytes, int], int]] = {
    "mp4": _mp4_box,
    "avi": _avi_chunk,
    "mkv": _matroska_element,
    "flv": _flv_tag,
}
