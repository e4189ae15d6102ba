"""`VideoVision`: the frames, the tokens and the pixels that one kind of model makes of a video."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wdspipe import limits
from wdspipe.errors import BadSample
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.medium import Plan
from wdspipe.media.normalization import Normalization
from wdspipe.media.timeline import Numbers, Timeline
from wdspipe.media.video import StoredVideo, check_sampling
from wdspipe.tasks.encoding import added_tokens
from wdspipe.tasks.items import IMAGES, VIDEOS, ImageBlock, Tiling, Tokenized
from wdspipe.tasks.models.batch import ModelBatch, entries_of
from wdspipe.tasks.models.vision import Vision, pillow_filter

_SMALLEST = Timeline((64, 64), np.array([0, 0.5]), 1, 2)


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


class VideoVision(ABC):
    """Does what a video processor would, from a video's timeline first and its frames later.

    The processor's settings are read only when a video comes, since most data has none.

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
    key: ClassVar[str] = IMAGES
    replaces_wrapper: ClassVar[bool] = False
    needs_equal_counts: ClassVar[bool] = False
    least_frames = 1

    def __init__(self, vision: Vision, options: Video, config: Any, *, exact: bool) -> None:
        self.vision, self.options, self._config, self._exact = vision, options, config, exact
        self.token = str(getattr(vision.processor, "video_token", None) or self.usual_token)
        self.token_id = added_tokens(vision.vocabulary.tokenizer).get(self.token)

    @cached_property
    def fps(self) -> float | None:
        return self.options.fps or self._own_sampling("fps")

    @cached_property
    def max_frames(self) -> int | None:
        return self.options.max_frames or self._own_sampling("num_frames")

    @cached_property
    def normalization(self) -> Normalization:
        return Normalization.of_processor(self._pixel_settings)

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
    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        """The video's tokens. `tiling` has the frames' size and times, and counts each as one tile."""

    def smaller(self, shot: Shot, share: float) -> Shot:
        """A shot with about this share of the tokens, or the same one if it has nothing left to give up."""
        step = self.least_frames
        return shot._replace(frames=min(max(math.floor(shot.frames * share / step), 1) * step, shot.frames))

    def placed(
        self,
        text: str,
        images: Sequence[ImageBlock],
        videos: Sequence[StoredVideo],
        notes: Counter[str],
        room: int,
        most_patches: float,
    ) -> tuple[str, list[ImageBlock]]:
        """The text with an image's token for every medium, and the blocks of them all in order.

        Videos get the largest size that leaves room for the rest. Where not even the text fits a row, they take up to
        half of it, and the sample is cut as any other.
        """

        def excess(blocks: list[ImageBlock]) -> int:
            return len(self.vision.tokenize("", *self._in_place(text, images, blocks), Counter()).ids) - room

        def shrunk(allowed: Callable[[list[ImageBlock]], int]) -> tuple[list[Shot], list[ImageBlock]]:
            shots = list(map(self._loadable, wanted))
            while True:
                blocks = list(map(self._plan, videos, shots))
                patches = sum(block.tiling.patches for block in blocks)
                share = max(min(allowed(blocks) / _tokens(blocks), patches_left / patches), 0)
                smaller = [self.smaller(shot, share) for shot in shots] if share < 1 else shots
                if smaller == shots:
                    return shots, blocks
                shots = smaller

        counts = [self.count(video.timeline) for video in videos]
        counts = [min(counts)] * len(counts) if self.needs_equal_counts else counts
        wanted = [Shot(count, self.size(video.timeline, count)) for video, count in zip(videos, counts, strict=True)]
        patches_left = most_patches - sum(image.tiling.patches for image in images)
        shots, blocks = shrunk(lambda blocks: _tokens(blocks) - excess(blocks))
        if excess(blocks) > 0:
            shots, blocks = shrunk(lambda blocks: room // 2)
        for shot, full in zip(shots, wanted, strict=True):
            if shot.frames < full.frames:
                notes["video gave up frames"] = 1
            if shot.size != full.size:
                notes["video gave up pixels"] = 1
        return self._in_place(text, images, blocks)

    def with_smallest(self, text: str) -> tuple[str, list[ImageBlock]]:
        """As `placed`, for a grey video that needs no decoder, in as few tokens as the model allows."""
        shot = self.smaller(Shot(self.least_frames, self.size(_SMALLEST, self.least_frames)), 0)
        block = self._plan(StoredVideo(b"", _SMALLEST), shot)
        block.plan.make = partial(np.full, (shot.frames, 3, *shot.size[::-1]), 64, np.uint8)
        return self._in_place(text, [], [block])

    def bucket(self, item: Tokenized) -> Hashable:
        """For a model that needs equal counts. Images and text go with the videos that have `max_frames`."""
        count = max((len(image.tiling.times) for image in item.images), default=0)
        return None if not count or count == self.max_frames else count

    def floats(self, loaded: Sequence[torch.Tensor]) -> torch.Tensor:
        """The loaded videos under their own key as one tensor."""
        return self.normalization.apply(loaded)

    def frames(self, batch: ModelBatch) -> Iterator[Pixels]:
        """Each video's frames, put together again from the batch's pixels."""
        for tiling, values in entries_of(batch, self.key):
            if tiling.times:
                yield self.normalization.undo(self._uncut(values, tiling).float().cpu().numpy()).transpose(0, 2, 3, 1)

    def _uncut(self, values: torch.Tensor, tiling: Tiling) -> torch.Tensor:
        """A video's entries of the batch's pixels, as `[frames, 3, height, width]`."""
        return values

    def _loadable(self, shot: Shot) -> Shot:
        """Within the limit on pixels. This also spares planning every frame of a film only to give them up."""
        while (share := limits.LOADED_PIXELS.value / (shot.frames * math.prod(shot.size))) < 1:
            shot, before = self.smaller(shot, share), shot
            if shot == before:
                break
        return shot

    def _plan(self, video: StoredVideo, shot: Shot) -> ImageBlock:
        timeline, view = video.timeline, View(shot.size, shot.size)
        numbers = timeline.evened(self.numbers(timeline, shot.frames))
        tiling = Tiling(view, patches=len(numbers), key=self.key, times=tuple(timeline.times[numbers].tolist()))
        return self.block(timeline, tiling, Plan(video, view, make=partial(self._pixels, video, numbers, shot.size)))

    def _in_place(
        self, text: str, images: Sequence[ImageBlock], videos: Sequence[ImageBlock]
    ) -> tuple[str, list[ImageBlock]]:
        if self.replaces_wrapper:
            text = text.replace(self.placeholder.format(self.token), self.token)
        waiting = {self.vision.token: iter(images), self.token: iter(videos)}
        if list(map(text.count, waiting)) != [len(images), len(videos)]:
            raise BadSample("bad conversation", "the chat template does not print each image and video once")
        blocks = [next(waiting[token]) for token in re.findall("|".join(map(re.escape, waiting)), text)]
        return text.replace(self.token, self.vision.token), blocks

    def _pixels(self, video: StoredVideo, numbers: Numbers, size: Size) -> NDArray[Any]:
        """uint8 `[frames, 3, height, width]`, or floats where those of the images beside them are made otherwise."""
        exactly = pillow_filter(self._pixel_settings.resample) if self._exact else None
        planes = video.take(numbers, size, exactly).transpose(0, 3, 1, 2)
        if self.key == VIDEOS or self.normalization == self.vision.normalization:
            return planes
        return self.normalization.apply([torch.from_numpy(planes)]).numpy()

    def _own_sampling(self, name: str) -> Any:
        """The processor's "fps" or "num_frames", if it samples."""
        return self._settings.get(name) if self._settings.get("do_sample_frames") else None

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {**self.defaults, **self._stated}

    @cached_property
    def _pixel_settings(self) -> SimpleNamespace:
        """Where a model has saved no settings for video, its video processor is made from those for images."""
        return SimpleNamespace(**self.vision.images.to_dict() | self._stated)

    @cached_property
    def _stated(self) -> dict[str, Any]:
        own: Any = getattr(self.vision.processor, "video_processor", None)
        stated = own.to_dict() if hasattr(own, "to_dict") else _saved_settings(self.vision.vocabulary.tokenizer)
        return {name: value for name, value in stated.items() if value is not None}


def _saved_settings(tokenizer: Any) -> Any:
    """For a pair: the video processor's settings that were saved beside the tokenizer, if any."""
    from transformers.utils import cached_file

    for name, field in ("processor_config.json", "video_processor"), ("video_preprocessor_config.json", ""):
        place = tokenizer.name_or_path
        if place and (path := cached_file(place, name, _raise_exceptions_for_missing_entries=False)):
            saved = json.loads(Path(path).read_bytes())
            if settings := saved.get(field) if field else saved:
                return settings
    return {}


def _tokens(blocks: Sequence[ImageBlock]) -> int:
    return sum(len(block.ids) for block in blocks)
