"""`Videos`: what each step of `ModelInputs` does for videos, so that families need know only images."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from wdspipe.errors import UsageError
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size
from wdspipe.media.timeline import Numbers, Timeline
from wdspipe.media.video import StoredVideo
from wdspipe.tasks.items import ImageBlock, Tokenized
from wdspipe.tasks.models.batch import ModelBatch, entries_of
from wdspipe.tasks.models.families.general import General
from wdspipe.tasks.models.families.idefics3 import Idefics3
from wdspipe.tasks.models.families.internvl import InternVL
from wdspipe.tasks.models.families.qwen import Qwen
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.models.isolation import config_of
from wdspipe.tasks.models.videos.fitting import in_place
from wdspipe.tasks.models.videos.frames import InternVideo, OneVisionVideo, SmolVideo
from wdspipe.tasks.models.videos.qwen import Qwen2Video, Qwen3Video, Qwen25Video
from wdspipe.tasks.models.videos.vision import OWN_KEY, Shot, Video, VideoVision

MODELS = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, SmolVLM2, InternVL and LLaVA-OneVision"

_QWEN = {"qwen2-vl": Qwen2Video, "qwen2.5-vl": Qwen25Video, "qwen3-vl": Qwen3Video}
_SMALLEST = Timeline((64, 64), np.array([0, 0.5]), 1, 2)


class _Grey(StoredVideo):
    """A video that needs no decoder."""

    def take(self, numbers: Numbers, size: Size, exactly: object = None) -> Pixels:
        return np.full((len(numbers), size[1], size[0], 3), 64, np.uint8)


class Videos:
    """The video's side of one model. Its settings are read only when a video comes, since most data has none."""

    def __init__(self, kind: type[VideoVision], family: Family, options: Video, model: Any, exact: bool) -> None:
        self.kind, self.token = kind, kind.token_of(family.vision)
        self._family, self._options, self._exact = family, options, exact
        self._config = None if model is None else config_of(model, family.tokenizer)
        family.chat.place_videos(self.token, kind.placeholder.format(self.token))

    @classmethod
    def of(cls, family: Family, options: Video | None, model: Any, *, exact: bool) -> "Videos | None":
        """None for a model that takes no video, or whose way with it we do not know."""
        kind = _kind_for(family)
        if not isinstance(options, Video | None):
            raise UsageError(f"video must be a wdspipe.Video, such as Video(fps=2), not {options!r:.80}")
        if options and not kind:
            raise UsageError(f"video= is only for {MODELS}")
        return cls(kind, family, options or Video(), model, exact) if kind else None

    @cached_property
    def vision(self) -> VideoVision:
        config = self._config or config_of(None, self._family.tokenizer)
        return self.kind(self._family.vision, self._options, config, exact=self._exact)

    def with_smallest(self, text: str) -> tuple[str, list[ImageBlock]]:
        """The text with a video that is no sample's, in as few tokens as the model allows."""
        vision = self.vision
        shot = Shot(vision.least_frames, vision.size(_SMALLEST, vision.least_frames))
        return in_place(vision, text, [], [vision.plan(_Grey(b"", _SMALLEST), vision.smaller(shot, 0))])

    def batch_shape(self) -> Hashable:
        return self._options.max_frames if self.kind.needs_equal_counts else None

    def bucket(self, item: Tokenized) -> Hashable:
        """For a model that needs equal counts. Images and text go with the videos that have `max_frames`."""
        count = max((len(image.tiling.times) for image in item.images), default=0)
        return None if not count or count == self.vision.max_frames else count

    def load(self, item: Tokenized, load_images: Callable[[Tokenized], Tokenized]) -> Tokenized:
        """Videos that the model takes apart from its images are kept from the family."""
        apart = [at for at, image in enumerate(item.images) if image.tiling.key == OWN_KEY]
        if not (apart and item.plans):
            return load_images(item)
        others = [at for at in range(len(item.images)) if at not in apart]
        images, plans = [item.images[at] for at in others], [item.plans[at] for at in others]
        loaded = load_images(replace(item, images=images, plans=plans))
        return replace(loaded, images=item.images, video_pixels=[item.plans[at].load() for at in apart])

    def complete(self, batch: ModelBatch, items: Sequence[Tokenized]) -> None:
        if pixels := [torch.from_numpy(video) for item in items for video in item.video_pixels]:
            batch[OWN_KEY] = pixels
        if tilings := [image.tiling for item in items for image in item.images if image.tiling.times]:
            self.vision.complete(batch, tilings)

    def to_floats(self, batch: ModelBatch) -> None:
        if isinstance(batch.get(OWN_KEY), list):
            batch[OWN_KEY] = self.vision.floats(batch[OWN_KEY])

    def frames(self, batch: ModelBatch) -> Iterator[Pixels]:
        """Each video's frames, put together again from the batch's pixels."""
        for tiling, values in entries_of(batch, self.kind.key):
            if tiling.times:
                yield self.vision.frames(values, tiling)


def _kind_for(family: Family) -> type[VideoVision] | None:
    if isinstance(family, Qwen):
        return _QWEN[family.box_style]
    if isinstance(family, Idefics3):
        return SmolVideo if type(family.vision.images).__name__.startswith("SmolVLM") else None
    if isinstance(family, InternVL):
        return InternVideo
    is_onevision = isinstance(family, General) and type(family.processor).__name__ == "LlavaOnevisionProcessor"
    return OneVisionVideo if is_onevision else None
