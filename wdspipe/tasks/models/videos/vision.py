"""`VideoVision`: the frames, the tokens and the pixels that one kind of model makes of a video."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray

from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.medium import Plan
from wdspipe.media.normalization import Normalization
from wdspipe.media.timeline import Numbers, Timeline
from wdspipe.media.video import StoredVideo, check_sampling
from wdspipe.tasks.items import Ids, ImageBlock, Tiling
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.vision import Vision, pillow_filter

OWN_KEY = "pixel_values_videos"


@dataclass(frozen=True)
class Video:
    """How `ModelInputs` chooses a video's frames. What is left out is as the model's own processor has it.

    Args:
        fps: frames for each second of the video.
        max_frames: the most frames, which are then spread over all of it.
    """

    fps: float | None = None
    max_frames: int | None = None

    def __post_init__(self) -> None:
        check_sampling(self.fps, self.max_frames)


class Shot(NamedTuple):
    """How much of a video the model gets: so many frames, of this size."""

    frames: int
    size: Size


class VideoBlock(NamedTuple):
    """A video's tokens. The words at either end are left as text, as they may share a token with their neighbours."""

    before: str
    block: ImageBlock
    after: str = ""


class VideoVision(ABC):
    """Does what a video processor would, from a video's timeline first and its frames later.

    Args:
        vision: the same model's, for images.
        config: the model's, if it is known.
        exact: decode frames at their full size, and scale them with the processor's filter.

    Attributes:
        usual_token: what a template prints for a video, unless the processor names another.
        placeholder: what stands for a video where the template prints none itself.
        replaces_wrapper: the video's own text takes the place of all of that, and not of the token alone.
        needs_equal_counts: all videos of a batch must have the same number of frames.
        least_frames: how many make one step in time.
        defaults: the video processor's settings, for a user who has given none.
        key: where the model takes the frames. In `pixel_values` they stand among the images.
    """

    usual_token: ClassVar[str] = "<video>"
    placeholder: ClassVar[str] = "{}\n"
    defaults: ClassVar[Mapping[str, Any]] = {}
    key: ClassVar[str] = "pixel_values"
    replaces_wrapper: ClassVar[bool] = False
    needs_equal_counts: ClassVar[bool] = False
    least_frames = 1

    def __init__(self, vision: Vision, options: Video, config: Any, *, exact: bool) -> None:
        self.vision, self.token, self._exact = vision, self.token_of(vision), exact
        stated = {name: value for name, value in self._stated().items() if value is not None}
        self._settings = {**self.defaults, **stated}
        self._pixel_settings = SimpleNamespace(**{**vision.images.to_dict(), **stated})
        self.set_up(config)
        samples = self._settings.get("do_sample_frames")
        self.fps: float | None = options.fps or (self._settings.get("fps") if samples else None)
        self.max_frames: int | None = options.max_frames or (self._settings.get("num_frames") if samples else None)

    @classmethod
    def token_of(cls, vision: Vision) -> str:
        return str(getattr(vision.processor, "video_token", None) or cls.usual_token)

    def set_up(self, config: Any) -> None:  # noqa: B027
        """Read the settings of the processor and of the model."""

    def count(self, timeline: Timeline) -> int:
        """How many frames the processor takes."""
        by_rate = max(int(len(timeline) / timeline.rate * self.fps), 1) if self.fps else len(timeline)
        return min(by_rate, self.max_frames or by_rate, len(timeline))

    @abstractmethod
    def numbers(self, timeline: Timeline, count: int) -> Numbers:
        """Which frames the processor takes, as if their rate were constant."""

    @abstractmethod
    def size(self, timeline: Timeline, count: int) -> Size:
        """What the frames are stretched to."""

    @abstractmethod
    def tokens(self, timeline: Timeline, times: Sequence[float], size: Size) -> tuple[str, Ids, Tiling, str]:
        """The text before the video's block, the block's ids and tiling, and the text after it."""

    def shots(self, timelines: Sequence[Timeline]) -> list[Shot]:
        """What the model gets of a sample's videos, where there is room."""
        counts = [self.count(timeline) for timeline in timelines]
        counts = [min(counts)] * len(counts) if self.needs_equal_counts else counts
        return [Shot(count, self.size(timeline, count)) for timeline, count in zip(timelines, counts, strict=True)]

    def smaller(self, shot: Shot, share: float) -> Shot:
        """A shot with about this share of the tokens, or the same one if it has nothing left to give up."""
        step = self.least_frames
        return shot._replace(frames=min(max(math.floor(shot.frames * share / step), 1) * step, shot.frames))

    def plan(self, video: StoredVideo, shot: Shot) -> VideoBlock:
        timeline = video.timeline
        numbers = timeline.evened(self.numbers(timeline, shot.frames))
        times = tuple(timeline.times[numbers].tolist())
        before, ids, tiling, after = self.tokens(timeline, times, shot.size)
        plan = Plan(video, tiling.view, make=partial(self.pixels, video, numbers, shot.size))
        return VideoBlock(before, ImageBlock(ids, tiling._replace(key=self.key, times=times), plan), after)

    def pixels(self, video: StoredVideo, numbers: Numbers, size: Size) -> NDArray[Any]:
        """uint8 `[frames, 3, height, width]`, or floats where those of the images beside them are made otherwise."""
        exactly = pillow_filter(self._pixel_settings.resample) if self._exact else None
        planes = video.take(numbers, size, exactly).transpose(0, 3, 1, 2)
        if self.key == OWN_KEY or self.normalization == self.vision.normalization:
            return planes
        return self.normalization.apply([torch.from_numpy(planes)]).numpy()

    def complete(self, batch: ModelBatch, tilings: Sequence[Tiling]) -> None:  # noqa: B027
        """Add what else the model takes of a batch's videos, of which there are some."""

    def floats(self, loaded: Sequence[torch.Tensor]) -> torch.Tensor:
        """The loaded videos under their own key as one tensor."""
        return self.normalization.apply(loaded)

    def frames(self, values: torch.Tensor, tiling: Tiling) -> Pixels:
        """A video's frames, put together again from its entries of the batch's pixels."""
        return self.normalization.undo(values.float().cpu().numpy()).transpose(0, 2, 3, 1)

    @cached_property
    def normalization(self) -> Normalization:
        return Normalization.of_processor(self._pixel_settings)

    def _stated(self) -> Mapping[str, Any]:
        """The video processor's settings. For a pair, those that were saved beside the tokenizer, if any."""
        from transformers.utils import cached_file

        own: Any = getattr(self.vision.processor, "video_processor", None)
        if hasattr(own, "to_dict"):
            return dict(own.to_dict())
        if place := self.vision.vocabulary.tokenizer.name_or_path:
            for name, field in ("processor_config.json", "video_processor"), ("video_preprocessor_config.json", ""):
                if path := cached_file(place, name, _raise_exceptions_for_missing_entries=False):
                    saved = json.loads(Path(path).read_bytes())
                    if settings := saved.get(field) if field else saved:
                        return dict(settings)
        return {}


def whole_frames(count: int, size: Size) -> Tiling:
    """For a model that takes each frame as one tile."""
    return Tiling(View(size, size), patches=count)
