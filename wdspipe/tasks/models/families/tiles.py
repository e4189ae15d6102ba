"""Idefics3, SmolVLM and InternVL: tiles of an image and then the whole of it, or one tile for each frame of a video."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
import torch

from wdspipe.errors import UsageError, require
from wdspipe.media.geometry import Size, View
from wdspipe.media.medium import Medium, Plan
from wdspipe.media.timeline import Numbers, Timeline
from wdspipe.tasks.items import Ids, ImageBlock, Tiling
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.models.video import VideoVision
from wdspipe.tasks.models.vision import Vision, sides

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST = 4096
_TOKENS_BY_TILE = {364: 169, 384: 81, 512: 64}
"""Those of the published models. An image processor does not know the number."""
_SMOL_INTRODUCTION = "You are provided the following series of {} frames from a {} [H:MM:SS] video.\n"
_SKIPPED_SECONDS = 1
_PIXELS_TO_A_TOKEN = 28 * 28  # InternVL's.


class _SquareTiles(Vision):
    """Square tiles of the enlarged image."""

    def set_up(self) -> None:
        self._tile: int = self.images.max_image_size["longest_edge"]
        tokens = self.given_tokens or getattr(self.processor, "image_seq_len", _TOKENS_BY_TILE.get(self._tile))
        if tokens is None:
            raise UsageError(f"say with image_tokens how many tokens the model makes of a tile of {self._tile} pixels")
        self._tokens: int = tokens

    def tiling(self, size: Size) -> Tiling:
        grid = self._grid(self._resized(size)) if self.images.do_image_splitting else (1, 1)
        return _tiled(grid, (self._tile, self._tile))

    def shrunk(self, medium: Medium, scale: float) -> tuple[Medium, Tiling]:
        """The processor would enlarge a smaller image again, so this is what it does with a lower `longest_edge`."""
        columns, rows = self.tiling(medium.size).grid
        side = max(round(max(columns, rows) * scale), 1) * self._tile
        return medium, _tiled(self._grid(_with_long_side(medium.size, side)), (self._tile, self._tile))

    def text(self, tiling: Tiling) -> str:
        slots = self.token * self._tokens
        whole = f"{_AROUND}{_WHOLE}{slots}{_AROUND}"
        if tiling.patches == 1:
            return whole
        columns, rows = (range(1, count + 1) for count in tiling.grid)
        lines = ("".join(f"{_AROUND}<row_{row}_col_{column}>{slots}" for column in columns) for row in rows)
        return "\n".join(lines) + "\n\n" + whole

    def pixel_values(self, loaded: Sequence[Any]) -> torch.Tensor:
        """The model takes tiles in order, whichever row they stand in, so one row of them needs no padding."""
        return super().pixel_values(loaded)[None]

    def _resized(self, size: Size) -> Size:
        if not self.images.do_resize:
            return size
        if not (longest := self.images.size.get("longest_edge")):
            return sides(self.images.size) or size
        size = _with_long_side(size, longest, even=True)
        return _with_long_side(size, _LONGEST) if max(size) > _LONGEST else size

    def _grid(self, size: Size) -> tuple[int, int]:
        width, height = _with_long_side(size, math.ceil(max(size) / self._tile) * self._tile)
        return math.ceil(width / self._tile), math.ceil(height / self._tile)


class SmolVideo(VideoVision):
    placeholder = "{}"
    defaults: ClassVar[dict[str, Any]] = {"fps": 1, "num_frames": 64}

    def _own_sampling(self, name: str) -> Any:
        """The processor's chat template always has it sample. The published models say how in their image settings."""
        if sampling := getattr(self._pixel_settings, "video_sampling", None):
            return sampling["fps" if name == "fps" else "max_frames"]
        return self._settings[name]

    def count(self, timeline: Timeline) -> int:
        by_rate = max(round((self.fps or timeline.rate) * timeline.duration), 1)
        return min(by_rate, self.max_frames or by_rate, len(timeline))

    def numbers(self, timeline: Timeline, count: int) -> Numbers:
        first, last, skipped = 0, len(timeline) - 1, _SKIPPED_SECONDS * timeline.rate
        if timeline.duration - 2 * _SKIPPED_SECONDS > (self.max_frames or math.inf) * (self.fps or timeline.rate):
            first, last = int(skipped), min(int(len(timeline) - skipped), last)
        return np.unique(np.linspace(first, last, count, dtype=np.int64))

    def size(self, timeline: Timeline, count: int) -> Size:
        side = self.vision.images.max_image_size["longest_edge"]
        return side, side

    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        count = require("num2words", extra="video", purpose="SmolVLM's video").num2words(len(tiling.times))
        introduction = _SMOL_INTRODUCTION.format(count, timedelta(seconds=int(timeline.duration)))
        first, *later = (f"\nFrame from {int(time // 60):02}:{int(time % 60):02}:" for time in tiling.times)
        return ImageBlock(_as_images(self.vision, tiling, later), tiling, plan, introduction + first, "\n\n")


class Idefics3(Family):
    vision_type = _SquareTiles
    processors = ("Idefics3Processor", "SmolVLMProcessor")
    image_processors = ("Idefics3", "SmolVLM")
    placeholder = "{}"

    def video_type(self) -> type[VideoVision] | None:
        return SmolVideo if type(self.vision.images).__name__.startswith("SmolVLM") else None


class _NearestGrid(Vision):
    """The grid of tiles that is nearest to the image in aspect."""

    options: ClassVar[dict[str, Any]] = {"crop_to_patches": True}

    def set_up(self) -> None:
        if (tile := sides(self.images.size)) is None:
            raise UsageError("InternVL's image processor needs a size with a height and a width")
        self._tile = tile
        usual = math.prod(tile) // _PIXELS_TO_A_TOKEN
        self._tokens = self.given_tokens or getattr(self.processor, "image_seq_length", usual)
        counts = range(1, self.images.max_patches + 1)
        grids = [(x, y) for x in counts for y in counts if self.images.min_patches <= x * y <= self.images.max_patches]
        self._grids = sorted(grids, key=math.prod) or [(1, 1)]

    def tiling(self, size: Size) -> Tiling:
        return self._nearest(size, self._grids)

    def shrunk(self, medium: Medium, scale: float) -> tuple[Medium, Tiling]:
        """A smaller image would get the same grid, so this is what the processor does with a lower `max_patches`."""
        most = math.prod(self.tiling(medium.size).grid) * scale**2
        return medium, self._nearest(medium.size, [grid for grid in self._grids if math.prod(grid) <= most] or [(1, 1)])

    def _nearest(self, size: Size, grids: list[tuple[int, int]]) -> Tiling:
        """Of grids that are equally near, the largest that the image would half fill, or else the smallest."""
        distances = [abs(size[0] / size[1] - columns / rows) for columns, rows in grids]
        least = min(distances)
        nearest = [grid for grid, distance in zip(grids, distances, strict=True) if distance == least]
        filled = [grid for grid in nearest if 2 * math.prod(size) > math.prod(self._tile) * math.prod(grid)]
        return _tiled(filled[-1] if filled else nearest[0], self._tile)

    def text(self, tiling: Tiling) -> str:
        start = getattr(self.vocabulary.tokenizer, "start_image_token", "<img>")
        end = getattr(self.vocabulary.tokenizer, "end_image_token", "</img>")
        return f"{start}{self.token * self._tokens * tiling.patches}{end}"


class InternVideo(VideoVision):
    def numbers(self, timeline: Timeline, count: int) -> Numbers:
        """In torch's floats, whose rounding may choose a frame."""
        step, shift = len(timeline) / count, self._settings.get("initial_shift", True)
        return torch.arange(step / 2 if shift is True else float(shift), len(timeline), step).long().numpy()[:count]

    def size(self, timeline: Timeline, count: int) -> Size:
        """That of the model's tiles. The video processor's default is another, which the model would refuse."""
        return sides(self.vision.images.size) or timeline.size

    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        later = [f"\nFrame{number}: " for number in range(2, len(tiling.times) + 1)]
        return ImageBlock(_as_images(self.vision, tiling, later), tiling, plan, "Frame1: ")


class InternVL(Family):
    vision_type = _NearestGrid
    processors = ("InternVLProcessor",)
    image_processors = ("GotOcr2",)
    image_token = "<IMG_CONTEXT>"

    def video_type(self) -> type[VideoVision]:
        return InternVideo


def _tiled(grid: tuple[int, int], tile: Size) -> Tiling:
    """The image stretched over a grid of tiles. If there are several, one more shows the whole of it."""
    frame, tiles = (grid[0] * tile[0], grid[1] * tile[1]), grid[0] * grid[1]
    return Tiling(View(frame, frame), grid, 1 if tiles == 1 else tiles + 1)


def _as_images(vision: Vision, tiling: Tiling, labels: Sequence[str]) -> Ids:
    """For each frame the tokens of an image of one tile, with the labels between them."""
    frame = vision.ids(Tiling(tiling.view))
    later = [piece for label in labels for piece in (np.array(vision.vocabulary.encode(label), np.int64), frame)]
    return np.concatenate([frame, *later])


def _with_long_side(size: Size, side: int, *, even: bool = False) -> Size:
    """The floats are rounded as the processor's are, since a pixel more can mean a row of tiles more."""
    aspect = size[0] / size[1]
    short = int(side / aspect) if aspect >= 1 else int(side * aspect)
    short = max(short + short % 2 if even else short, 1)
    return (side, short) if aspect >= 1 else (short, side)
