"""Video files through PyAV: what frames they show, and exactly those that are wanted.

Nothing here seeks, or believes a header's count. Packets are cheap to pass over, so they are walked in order, and
only those that a wanted frame depends on reach the decoder.
"""

import io
import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from wdspipe import limits
from wdspipe.errors import BadSample, require
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.image import StoredImage
from wdspipe.media.timeline import ROUNDING, UNREADABLE, Timeline, Times, check_frames, check_size
from wdspipe.media.video_containers import container_of, stated_length

STILLS = "wdspipe stills"
"""The name of a track whose frames are upright JPEGs."""

# Containers that hold their own frames. A playlist, whatever its name, would have the decoder open other files.
_ONLY_THIS_FILE = {"format_whitelist": "mov,matroska,avi,mpegts,flv", "protocol_whitelist": "none"}
_COUNTED_EVERY = 1 << 10
_LEAD_SECONDS = 5
"""A seek goes by the times of decoding, which may be earlier than those of showing."""


def pyav() -> Any:
    return require("av", extra="video", purpose="video")


@contextmanager
def opened(data: bytes, **options: str) -> Iterator[Any]:
    """The file's video stream. What FFmpeg raises while it is open becomes `BadSample`."""
    av = pyav()
    if not data:
        raise BadSample(UNREADABLE, "it is empty")
    bound = {"max_pixels": str(min(limits.FRAME_PIXELS.value * 9 // 8, 2**31 - 1))}  # FFmpeg counts its padding too.
    # Before version 19, which dropped this argument, a title that is not UTF-8 would cost the video.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(io.BytesIO(data), "r", options=_ONLY_THIS_FILE | bound | options, **lenient)
    except (av.FFmpegError, OSError, ValueError):
        raise BadSample(UNREADABLE, "it is not a file of MP4, MOV, MKV, WebM, AVI, TS or FLV, or is cut") from None
    try:
        with container:
            stream = _video_stream(container)
            check_size((stream.codec_context.width, stream.codec_context.height))
            stream.codec_context.options = bound
            stream.codec_context.thread_count = 1  # Workers run side by side, and threads cost CPU time.
            yield stream
    except av.FFmpegError as error:
        raise BadSample(UNREADABLE, f"it cannot be decoded: {error.strerror}") from None


def probe(data: bytes) -> Timeline:
    """Walk the packets once. The first frame is decoded, since it alone tells the size and the rotation."""
    if (stated := stated_length(data)) > len(data):
        raise BadSample(UNREADABLE, f"it is cut: it has {len(data):,} of its {stated:,} bytes")
    # On opening, FFmpeg would decode that frame too, to learn what an MP4's tables say anyway.
    with opened(data, skip_frame="all" if container_of(data) == "mp4" else "default") as stream:
        is_open_ended = stream.container.format.name == "mpegts"
        stamps, size, first_keyframe = [], None, None
        unit, last_length = float(stream.time_base), (-np.inf, 0)
        if lacks_times(stream):
            for stamp, frame in _in_order(stream):
                size = size or _upright_size(frame)
                stamps.append(stamp)
        else:
            for packet in packets(stream):
                first_keyframe = packet.pts if first_keyframe is None else first_keyframe
                if size is None and (frames := stream.codec_context.decode(packet)):
                    size = _upright_size(frames[0])
                # A file that was cut without encoding begins with frames that cannot be decoded, or are not shown.
                if _is_shown(packet) and packet.pts >= first_keyframe:
                    stamps.append(packet.pts)
                    last_length = max(last_length, (packet.pts, packet.duration or 0))
            size = size or next(map(_upright_size, stream.codec_context.decode(None)), None)
        if not stamps or size is None:
            raise BadSample(UNREADABLE, "it has no frame that can be decoded")
        ticks = np.unique(stamps)
        times = (ticks - ticks[0]) * unit
        end = times[-1] + (last_length[1] * unit or (times[-1] / (len(times) - 1) if len(times) > 1 else 0))
        check_size(size)
        for rate in stream.average_rate, stream.guessed_rate:
            timeline = Timeline.of(size, times, end, stated_rate=float(rate or 0))
            if timeline.rate == float(rate or 0):
                break
    timeline = timeline.in_file(data, float(ticks[0] * unit))
    if is_open_ended:  # Its frames state no length, so only decoding tells whether the last stored one is whole.
        last = ticks.searchsorted(stamps[-1])
        next(decode(data, timeline, timeline.times[last : last + 1], (16, 16)))
    return timeline


def decode(data: bytes, timeline: Timeline, times: Times, size: Size) -> Iterator[Pixels]:
    """The frames at these times of the timeline, which rise strictly: upright RGB, stretched to `size`."""
    given = 0
    # The keyframes of a live stream may only begin a gradual refresh. Its frames then need all that went before.
    for jumps in True, False:
        with opened(data) as stream:
            wanted = _Wanted(times + timeline.origin, timeline, float(stream.time_base))
            to_pixels = _from_still if holds_stills(stream) else _Scaler().upright
            for stamp, frame in _candidates(stream, wanted, jumps):
                if wanted.place_of(stamp) == given:
                    yield to_pixels(frame, size)
                    if (given := given + 1) == len(times):
                        return
    raise BadSample(UNREADABLE, f"its frame at {times[given]:.3f} s cannot be decoded")


def packets(stream: Any, start: float = -np.inf) -> Iterator[Any]:
    """The stream's packets from its first keyframe on, in the order of decoding, each with a `pts`.

    With the timestamp `start`, a container that lists its keyframes is entered shortly before that. If the list leads
    past it, there are no packets.
    """
    has_begun, container = False, stream.container
    lead = _LEAD_SECONDS / float(stream.time_base)
    seeks = start > (stream.start_time or 0) + 2 * lead and container.format.name.startswith(("mov", "matroska"))
    if seeks:
        with suppress(pyav().FFmpegError):
            container.seek(int(start - lead), stream=stream)
    for number, packet in enumerate(container.demux(stream), 1):
        if number % _COUNTED_EVERY == 0 or not packet.size:
            check_frames(number - 1)
        if packet.is_corrupt:
            raise BadSample(UNREADABLE, "it is cut or damaged")
        if seeks and packet.is_keyframe and not has_begun and (packet.pts or 0) > start:
            return
        has_begun |= packet.is_keyframe
        if packet.size and has_begun:
            if packet.pts is None:
                packet.pts = packet.dts
            if packet.pts is None:
                raise BadSample(UNREADABLE, "a frame has no time")
            yield packet


def lacks_times(stream: Any) -> bool:
    """AVI has only the order of decoding. Where frames are shown in another, all must be decoded to tell it."""
    return bool(stream.container.format.name == "avi" and stream.codec_context.has_b_frames)


def holds_stills(stream: Any) -> bool:
    """Whether we wrote it, as JPEGs. Those of others may be turned, or have other colours, which FFmpeg knows."""
    return bool(stream.metadata.get("handler_name") == STILLS and stream.codec_context.name == "mjpeg")


class _Wanted:
    """Tells the wanted frames by their timestamps, which are the file's own and may be rounded."""

    def __init__(self, seconds: Times, timeline: Timeline, unit: float) -> None:
        self._leeway = min(ROUNDING, np.diff(timeline.times).min(initial=1) / 2) / unit
        self._stamps: list[float] = (seconds / unit).tolist()
        self.first = self._stamps[0]

    def __len__(self) -> int:
        return len(self._stamps)

    def place_of(self, stamp: int) -> int | None:
        at = bisect_left(self._stamps, stamp - self._leeway)
        return at if at < len(self._stamps) and self._stamps[at] <= stamp + self._leeway else None

    def is_before(self, place: int, stamp: int) -> bool:
        return self._stamps[place] < stamp - self._leeway


def _candidates(stream: Any, wanted: _Wanted, jumps: bool) -> Iterator[tuple[int, Any]]:
    """The wanted frames and some others, with their timestamps, in the order in which they are shown."""
    if holds_stills(stream):
        return ((packet.pts, packet) for packet in packets(stream, wanted.first if jumps else -np.inf))
    return _in_order(stream) if lacks_times(stream) else _around(stream, wanted, jumps)


def _around(stream: Any, wanted: _Wanted, jumps: bool) -> Iterator[tuple[int, Any]]:
    """Decodes only what the wanted frames depend on, which with `jumps` is nothing before their keyframes."""
    decoder = stream.codec_context
    decoder.open(strict=False)  # Some decoders would keep the first `skip_frame` for good.
    unsent = dict.fromkeys(range(len(wanted)))
    held: list[Any] = []  # The packets that the next wanted frame may depend on.
    start, has_gap = -np.inf, False
    for packet in packets(stream, wanted.first if jumps else -np.inf):
        # A frame that is shown before a keyframe may be stored after it, and then needs the keyframe before.
        if jumps and packet.is_keyframe and not wanted.is_before(next(iter(unsent)), packet.pts):
            has_gap |= bool(held)
            held.clear()
        held.append(packet)
        if (place := wanted.place_of(packet.pts)) not in unsent or not _is_shown(packet):
            continue
        if has_gap:
            yield from _sound(decoder.decode(None), start)
            decoder.flush_buffers()
        if has_gap or start == -np.inf:
            start, has_gap = held[0].pts, False
        for one in held:
            decoder.skip_frame = "DEFAULT" if one is packet else "NONREF"
            yield from _sound(decoder.decode(one), start)
        held.clear()
        del unsent[place]
        if not unsent:
            break
    yield from _sound(decoder.decode(None), start)


def _in_order(stream: Any) -> Iterator[tuple[int, Any]]:
    """Every frame, each with the earliest timestamp that is not yet taken."""
    stamps: deque[int] = deque()
    for packet in packets(stream):
        stamps.append(packet.dts)
        for _, frame in _sound(stream.codec_context.decode(packet), -np.inf):
            yield stamps.popleft(), frame
    yield from zip(stamps, stream.codec_context.decode(None), strict=False)


def _sound(frames: Iterable[Any], start: float) -> Iterator[tuple[int, Any]]:
    """A decoder patches damage over, and the frames after it inherit the patch. Those before `start` do not count."""
    for frame in frames:
        if frame.is_corrupt and not (frame.pts is not None and frame.pts < start):
            raise BadSample(UNREADABLE, "a frame is damaged")
        yield frame.pts or 0, frame


def _video_stream(container: Any) -> Any:
    for stream in container.streams.video:
        if not stream.disposition & type(stream.disposition).attached_pic:
            if stream.codec_context is None:
                raise BadSample(UNREADABLE, "PyAV has no decoder for it")
            return stream
    raise BadSample(UNREADABLE, "it has no pictures")


def _is_shown(packet: Any) -> bool:
    """VP8 and VP9 may give a packet of its own to a frame that only serves others as a reference."""
    codec = packet.stream.codec_context.name
    if packet.is_discard or codec not in ("vp8", "vp9"):
        return not packet.is_discard
    data = memoryview(packet)
    if codec == "vp8":
        return bool(data[0] & 0x10)
    is_several_frames = data[-1] & 0xE0 == 0xC0
    flags = data[0] << 1 if data[0] & 0x30 == 0x30 else data[0]  # Profile 3 has one more bit before them.
    return is_several_frames or bool(flags & 0x0A)  # It shows an earlier frame, or itself.


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether showing the frame swaps its axes, and then the directions of its rows and of its columns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix is not None else (1, 0, 0, 0, 1)
    is_swapped = abs(b) > abs(a)
    down, across = (b, c) if is_swapped else (d, a)
    return is_swapped, -1 if down < 0 else 1, -1 if across < 0 else 1


def _upright_size(frame: Any) -> Size:
    return (frame.height, frame.width) if _orientation(frame)[0] else (frame.width, frame.height)


class _Scaler:
    """Keeps FFmpeg's tables from frame to frame."""

    def __init__(self) -> None:
        self._first, self._second = (pyav().video.reformatter.VideoReformatter() for _ in range(2))

    def upright(self, frame: Any, size: Size) -> Pixels:
        is_swapped, down, across = _orientation(frame)
        width, height = size[::-1] if is_swapped else size
        if frame.format.name == "yuv420p" and width < frame.width and width % 2 == height % 2 == 0:
            # Shrinking first and colouring then takes half the time of both in one step.
            frame = self._first.reformat(frame, width, height, "yuv422p", interpolation="BICUBIC", threads=1)
        scaled = self._second.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1)
        pixels: Pixels = scaled.to_ndarray()
        return (pixels.swapaxes(0, 1) if is_swapped else pixels)[::down, ::across]


def _from_still(packet: Any, size: Size) -> Pixels:
    """As any other JPEG, which is shrunk while it is decoded."""
    return StoredImage(bytes(packet)).render([View(size, size)])[0]
