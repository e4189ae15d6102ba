"""`StoredVideo`: the medium of a video."""

import math
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real

import numpy as np
from PIL import Image

from wdspipe import limits
from wdspipe.errors import BadSample, UsageError, check_count
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size
from wdspipe.media.medium import Medium
from wdspipe.media.timeline import Numbers, Timeline, Times
from wdspipe.media.video_containers import outline
from wdspipe.media.video_reading import decode, probe
from wdspipe.shards.tar.unread import Unread


class StoredVideo(Medium):
    """A video file. Where one picture must stand for it, that is its middle frame.

    Args:
        content: its bytes, or where they lie in a shard. They are then read for each use, and not kept.
        timeline: as `convert` stored it. Without one, the file's packets are walked when it is first needed.
    """

    __slots__ = ("_content", "_timeline")

    kind = "video"

    def __init__(self, content: bytes | Unread, timeline: Timeline | None = None) -> None:
        self._content, self._timeline = content, timeline

    @property
    def data(self) -> bytes:  # type: ignore[override]
        return self._content if isinstance(self._content, bytes) else self._content.give()

    @property
    def timeline(self) -> Timeline:
        if self._timeline is None and isinstance(self._content, Unread):
            with suppress(BadSample):  # The whole file then tells, or says what is wrong.
                self._timeline = probe(outline(self._content.read_at, self._content.size))
        if self._timeline is None:
            self._timeline = probe(self._read())
        return self._timeline

    @property
    def size(self) -> Size:
        return self.timeline.size

    @property
    def times(self) -> Times:
        """When each of its frames is shown, in seconds."""
        return self.timeline.times

    @property
    def duration(self) -> float:
        return self.timeline.duration

    @property
    def fps(self) -> float:
        """The mean rate of its frames."""
        return self.timeline.rate

    def frames(
        self, fps: float | None = None, max_frames: int | None = None, size: int | Size | None = None
    ) -> tuple[Pixels, Times]:
        """uint8 `[n, height, width, 3]`, upright, and each frame's own time in seconds. No frame comes twice.

        Args:
            fps: at most so many a second. By default every frame.
            max_frames: if there are more, so many of them, spread from the first to the last.
            size: the width and height to stretch them to, or the length of their shorter side.
        """
        check_sampling(fps, max_frames)
        if self._timeline is None and isinstance(self._content, Unread):  # One reading serves both steps.
            return StoredVideo(self._read()).frames(fps, max_frames, size)
        numbers = self.timeline.at_rate(fps) if fps else np.arange(len(self.timeline))
        if max_frames and len(numbers) > max_frames:
            numbers = numbers[np.linspace(0, len(numbers) - 1, max_frames).round().astype(int)]
        return self.take(numbers, self._sized(size)), self.times[numbers]

    def take(self, numbers: Numbers, size: Size, exactly: Image.Resampling | None = None) -> Pixels:
        """The frames with these numbers, stretched to a width and height: by FFmpeg, or `exactly` as Pillow does."""
        if len(numbers) * size[0] * size[1] > limits.LOADED_PIXELS.value:
            asked = f"{len(numbers):,} frames of {size[0]:,} x {size[1]:,}"
            raise BadSample("video too large", f"{asked} are past {limits.LOADED_PIXELS}; take fewer or smaller ones")
        distinct, places = np.unique(numbers, return_inverse=True)
        frames = np.empty((len(numbers), size[1], size[0], 3), np.uint8)
        decoded = decode(self._read(), self.timeline, self.times[distinct], size if exactly is None else self.size)
        for place, pixels in enumerate(decoded):
            scaled = pixels if exactly is None else Image.fromarray(pixels).resize(size, exactly)
            frames[places == place] = np.asarray(scaled)
        return frames

    def decode(self, *, at_least: Size | None = None) -> Image.Image:
        return Image.fromarray(self.take(np.array([len(self.timeline) // 2]), self.size)[0])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._content, self._timeline)

    def __repr__(self) -> str:
        return super().__repr__() if self._timeline is None else f"<video of {self._timeline}>"

    def _read(self) -> bytes:
        """Its bytes, for a use that does not keep them."""
        return self._content if isinstance(self._content, bytes) else self._content.read()

    def _sized(self, size: int | Size | None) -> Size:
        if size is None:
            return self.size
        if isinstance(size, Sequence) and len(size) == 2:
            for side in size:
                check_count("each side of size", side)
            return size[0], size[1]
        check_count("size", size)
        width, height = (max(round(side * size / min(self.size)), 1) for side in self.size)
        return width, height


def check_sampling(fps: object, max_frames: object, rate_name: str = "fps") -> None:
    if fps is not None and (isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf):
        raise UsageError(f"{rate_name} must be a number above 0, not {fps!r}")
    if max_frames is not None:
        check_count("max_frames", max_frames)
