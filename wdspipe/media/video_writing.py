"""New video files: a form that is cheap to decode, and a clip's share of a longer file."""

import io
import math
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from wdspipe.errors import BadSample
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size
from wdspipe.media.timeline import ROUNDING, Timeline
from wdspipe.media.video_reading import STILLS, decode, holds_stills, lacks_times, opened, packets, pyav

_TICKS = 90_000
_SAME_BYTES = {"fflags": "+bitexact"}
_IN_MP4 = ("h264", "hevc", "vp9", "av1", "mpeg4", "mjpeg")
_BT709, _BT601 = 1, 5
_LIMITED_RANGE, _FULL_RANGE = 1, 2
_UNTAGGED = (0, 2, 3)
_ROUNDED_WELL = 0x40002
"""FFmpeg's BILINEAR with ACCURATE_RND, which PyAV 17 does not name. Without that, grey turns green at full range."""


class _Form(NamedTuple):
    """A way to store frames. `matrix` and `levels` are FFmpeg's numbers for how colours become YUV."""

    codec: str
    options: dict[str, str]
    matrix: int
    levels: int
    track: str


# Any frame is at most three others away from a keyframe, and the dearest steps of decoding are left out.
_QUICK = {"crf": "20", "preset": "veryfast", "tune": "fastdecode", "g": "4", "bf": "0", "sc_threshold": "0"}
_REPEATABLE = {"x264-params": "cpu-independent=1"}
"""With AVX-512, x264 otherwise gives other bytes for the same frames now and then."""
_H264 = _Form("libx264", _QUICK | _REPEATABLE, _BT709, _LIMITED_RANGE, "VideoHandler")
_JPEG = _Form("mjpeg", {"qmin": "4", "qmax": "4"}, _BT601, _FULL_RANGE, STILLS)
_STILLS_PIXELS, _STILLS_RATE = 512 * 512, 4
"""Frames that are larger and no more frequent than this are stored as JPEGs. They have little in common, so that
mostly takes little more room, and only a JPEG can be decoded at the smaller size that a model will want."""
_PLAYED_FRAMES = 1200


def even_size(size: Size, scale: float = 1) -> Size:
    """H.264 keeps one colour for each square of four pixels."""
    width, height = (max(2 * round(side * scale / 2), 2) for side in size)
    return width, height


def encode(frames: Iterable[Pixels], timeline: Timeline, source: bytes | None = None) -> tuple[bytes, Timeline]:
    """An MP4 of the timeline's frames at their own times, with its colours tagged, and the timeline for that file.

    Decoding leaves light as it is, also that of HDR, so frames keep the primaries and the curve of their `source`.
    """
    av, file = pyav(), io.BytesIO()
    are_stills = math.prod(timeline.size) > _STILLS_PIXELS and len(timeline) - 1 <= _STILLS_RATE * timeline.duration
    form = _JPEG if are_stills else _H264
    stamps = np.rint((np.append(timeline.times, timeline.end) - timeline.times[0]) * _TICKS).astype(int).tolist()
    lengths = dict(zip(stamps, np.diff(stamps).tolist(), strict=False))
    try:
        with av.open(file, "w", "mp4", options=_SAME_BYTES) as container:
            rate = Fraction(timeline.rate).limit_denominator(1001) or 1
            stream = container.add_stream(form.codec, rate, dict(form.options))
            stream.metadata["handler_name"] = form.track
            encoder = stream.codec_context
            encoder.width, encoder.height = timeline.size
            encoder.time_base = stream.time_base = Fraction(1, _TICKS)
            encoder.pix_fmt, encoder.thread_count = "yuv420p", 1
            encoder.colorspace, encoder.color_range = form.matrix, form.levels
            encoder.color_primaries, encoder.color_trc = _light_of(source) if source else (_BT709, _BT709)

            def write(frame: Any) -> None:
                for packet in stream.encode(frame):
                    packet.duration = lengths[packet.pts]
                    container.mux(packet)

            converter = av.video.reformatter.VideoReformatter()
            colours = {"format": "yuv420p", "dst_colorspace": form.matrix, "dst_color_range": form.levels, "threads": 1}
            for pixels, stamp in zip(frames, stamps, strict=False):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
                frame = converter.reformat(frame, interpolation=_ROUNDED_WELL, **colours)
                frame.pts, frame.time_base = stamp, encoder.time_base
                write(frame)
            write(None)
    except av.FFmpegError as error:
        raise BadSample("video refused", f"it cannot be encoded: {error.strerror}") from None
    data = file.getvalue()
    return data, timeline.in_file(data, -float(timeline.times[0]))


def playable(data: bytes, timeline: Timeline) -> bytes:
    """For a browser, which plays no JPEGs: a small copy of those in H.264, unless making it would take long."""
    with opened(data) as stream:
        if not holds_stills(stream) or len(timeline) > _PLAYED_FRAMES:
            return data
    size = even_size(timeline.size, 0.95 * math.sqrt(_STILLS_PIXELS / math.prod(timeline.size)))
    return encode(decode(data, timeline, timeline.times, size), replace(timeline, size=size), data)[0]


def _light_of(data: bytes) -> list[int]:
    with opened(data) as stream:
        tags = stream.codec_context.color_primaries, stream.codec_context.color_trc
    return [_BT709 if tag in _UNTAGGED else tag for tag in tags]


def cut(data: bytes, clip: Timeline) -> tuple[bytes, Timeline] | None:
    """An MP4 of the packets that a clip's frames need, unchanged, and its timeline. None if that cannot be.

    The frames between its first keyframe and the clip's start get times below 0, which players do not show.
    """
    av, file = pyav(), io.BytesIO()
    with opened(data) as source:
        if lacks_times(source) or source.codec_context.codec.canonical_name not in _IN_MP4:
            return None
        first, last = ((clip.times[[0, -1]] + clip.origin) / float(source.time_base)).tolist()
        needed = _needed(source, first, last, ROUNDING / float(source.time_base))
        if not needed:
            return None
        keyframe = av.Packet(bytes(needed[0]))  # A copy, which no edit list hides.
        if not (source.codec_context.decode(keyframe) or source.codec_context.decode(None)):
            return None  # It only begins a gradual refresh.
        shift = min((packet.pts for packet in needed), key=lambda stamp: abs(stamp - first))
        # Not every container states when each packet is decoded. Any rising times that are early enough will do.
        rising = sorted(packet.pts for packet in needed)
        lead = max(stamp - packet.pts for stamp, packet in zip(rising, needed, strict=True))
        try:
            with av.open(file, "w", "mp4", options=_SAME_BYTES) as container:
                stream = container.add_stream_from_template(source, opaque=True)
                stream.time_base = source.time_base
                stream.metadata["handler_name"] = (_JPEG if holds_stills(source) else _H264).track
                for stamp, packet in zip(rising, needed, strict=True):
                    packet.pts, packet.dts, packet.stream = packet.pts - shift, stamp - lead - shift, stream
                    # If the last frame lasted no time, the edit list would end before it.
                    packet.duration = packet.duration or math.ceil(1 / clip.rate / source.time_base)
                    container.mux(packet)
        except (av.FFmpegError, ValueError):
            return None
        data = file.getvalue()
        return data, clip.in_file(data, clip.origin - shift * float(source.time_base))


def _needed(source: Any, first: float, last: float, leeway: float) -> list[Any]:
    """From the last keyframe that is shown by `first`, to the last packet that is shown by `last`."""
    held: list[Any] = []
    count = 0
    for packet in packets(source, first):
        if packet.is_keyframe and packet.pts <= first + leeway:
            held.clear()
        held.append(packet)
        if packet.pts <= last + leeway:
            count = len(held)
        elif packet.dts is not None and packet.dts > last + leeway:
            break
    return held[:count]
