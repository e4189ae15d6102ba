"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: patches of the image at about its own size, with positions in three axes.

A video is patches of pairs of frames, which the three generations choose and place in time differently.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from wdspipe.errors import BadSample
from wdspipe.media import memory
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View, within_budget
from wdspipe.media.medium import Medium, Plan
from wdspipe.media.timeline import Numbers, Timeline
from wdspipe.tasks.encoding import added_tokens
from wdspipe.tasks.items import IMAGES, VIDEOS, Ids, ImageBlock, Layout, Tiling
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.models.video import Shot, Video, VideoVision
from wdspipe.tasks.models.vision import Vision

START, END = "<|vision_start|>", "<|vision_end|>"

_STYLES = {"Qwen2VLProcessor": "qwen2-vl", "Qwen2_5_VLProcessor": "qwen2.5-vl", "Qwen3VLProcessor": "qwen3-vl"}
_MOST_ASPECT = 200
_FEW_TOKENS = 128
"""A video that is too long gives up pixels until a pair of frames has so many tokens, and only then frames."""


class Patches(Vision):
    """A tiling's grid counts tokens, each a square of `merge_size` by `merge_size` patches."""

    def set_up(self) -> None:
        self._patch, self._merge = self.images.patch_size, self.images.merge_size
        self.step, self._frames = self._patch * self._merge, self.images.temporal_patch_size
        self._budget = _pixel_budget(self.images.to_dict())

    def tiling(self, size: Size) -> Tiling:
        if self.images.do_resize:
            size = self.sized(size, *self._budget)
        elif size[0] % self.step or size[1] % self.step:
            raise BadSample("image refused", f"do_resize is off, and {size} are no multiples of {self.step}")
        return self.in_patches(size)

    def in_patches(self, size: Size) -> Tiling:
        columns, rows = size[0] // self.step, size[1] // self.step
        return Tiling(View(size, size), (columns, rows), columns * rows * self._merge**2)

    def ids(self, tiling: Tiling) -> Ids:
        return np.full(math.prod(tiling.grid), self.token_id, np.int64)

    def pixels(self, medium: Medium, tiling: Tiling) -> Pixels:
        """uint8 `[height, width, 3]`. It is cut into patches where the floats are made."""
        frame = memory.empty((*tiling.view.size[::-1], 3), np.uint8)
        frame[:] = self._render(medium, [tiling.view])[0]
        return frame

    def sized(self, size: Size, least_pixels: float, most_pixels: float, kind: str = "image") -> Size:
        """What the processor stretches an image, or a video's frames, to."""
        if max(size) / min(size) > _MOST_ASPECT:
            raise BadSample(f"{kind} refused", f"of {size}, one side is over {_MOST_ASPECT} times the other")
        return within_budget(size, self.step, least_pixels, most_pixels)

    def cut(self, frames: torch.Tensor, together: int) -> torch.Tensor:
        """`[frames, height, width, 3]` as `[patches, 3, together, pixels]`, with those of one token side by side."""
        merge, patch = self._merge, self._patch
        steps, rows = len(frames) // together, frames.shape[1] // self.step
        lines = frames.reshape(steps, together, rows, merge, patch, -1, merge, 3 * patch)
        patches = memory.joined([lines.permute(0, 2, 5, 3, 6, 1, 4, 7)])
        return patches.view(-1, together, patch * patch, 3).permute(0, 3, 1, 2)

    def uncut(self, values: torch.Tensor, tiling: Tiling) -> torch.Tensor:
        """A medium's entries of the batch's pixels, as `[frames, 3, height, width]`."""
        (columns, rows), merge, patch = tiling.grid, self._merge, self._patch
        patches = values.view(-1, rows, columns, merge, merge, 3, self._frames, patch, patch)
        return patches.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, *tiling.view.size[::-1])

    def _frame(self, values: NDArray[np.float32], tiling: Tiling) -> NDArray[np.float32]:
        return self.uncut(torch.from_numpy(values), tiling)[0].numpy()

    def _floats(self, loaded: list[torch.Tensor]) -> torch.Tensor:
        """The model takes a still image as several frames that are alike."""
        patches = [self.cut(frame[None], 1) for frame in loaded]
        return self.normalization.apply(patches, (3, self._frames, self._patch**2)).flatten(1)


class Qwen2Video(VideoVision):
    """A tiling's grid counts the tokens of one pair."""

    vision: Patches
    usual_token = "<|video_pad|>"
    placeholder = START + "{}" + END
    key = VIDEOS
    defaults: ClassVar[dict[str, Any]] = {"min_frames": 4, "max_frames": 768, "max_video_tokens": 128_000}

    def __init__(self, vision: Patches, options: Video, config: Any, *, exact: bool) -> None:
        super().__init__(vision, options, config, exact=exact)
        self._step, self.least_frames = vision.step, vision.images.temporal_patch_size

    def count(self, timeline: Timeline) -> int:
        if not (self.fps or self.max_frames):
            return len(timeline)
        count = min(self._wanted(timeline), self.max_frames or self._settings["max_frames"], len(timeline))
        return math.floor(count / self.least_frames) * self.least_frames or math.floor(count)

    def numbers(self, timeline: Timeline, count: int) -> Numbers:
        """In torch's floats, whose rounding may choose a frame."""
        return torch.arange(0, len(timeline), len(timeline) / count).long().numpy()[:count]

    def size(self, timeline: Timeline, count: int) -> Size:
        least, most = self._budget()
        if self._settings.get("cap_pixels_per_frame"):
            in_all = int(self._settings["max_video_tokens"] * self._step**2 * 0.9)
            most = max(min(most, in_all * self.least_frames // count), int(least * 1.05))
        return self.vision.sized(timeline.size, least, most, "video")

    def smaller(self, shot: Shot, share: float) -> Shot:
        few = (_FEW_TOKENS if shot.frames > self.least_frames else 1) * self._step**2
        pixels = math.prod(shot.size)
        size = within_budget(shot.size, self._step, 0, max(pixels * share, few))
        if pixels > few and size != shot.size:
            return shot._replace(size=size)
        return super().smaller(shot, share)

    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        pairs, one = self._pairs(len(tiling.times)), self.vision.in_patches(tiling.view.size)
        tiling = tiling._replace(grid=one.grid, patches=pairs * one.patches, moments=((0, tuple(range(pairs))),))
        return ImageBlock(np.full(pairs * math.prod(one.grid), self.token_id, np.int64), tiling, plan)

    def floats(self, loaded: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.normalization.apply(list(map(self._patches, loaded))).flatten(1)

    def _uncut(self, values: torch.Tensor, tiling: Tiling) -> torch.Tensor:
        return self.vision.uncut(values, tiling)[: len(tiling.times)]

    def _budget(self) -> tuple[int, int]:
        return _pixel_budget(self._settings if "size" in self._settings else vars(self._pixel_settings))

    def _wanted(self, timeline: Timeline) -> float:
        by_rate = len(timeline) / timeline.rate * self.fps if self.fps else len(timeline)
        return float(max(by_rate, self._settings["min_frames"]))

    def _pairs(self, frames: int) -> int:
        return math.ceil(frames / self.least_frames)

    def _patches(self, planes: torch.Tensor) -> torch.Tensor:
        """An odd frame is paired with itself."""
        frames = planes.permute(0, 2, 3, 1)
        if lacking := -len(frames) % self.least_frames:
            frames = memory.joined([frames, *[frames[-1:]] * lacking])
        return self.vision.cut(frames, self.least_frames)


class Qwen25Video(Qwen2Video):
    """Pairs lie as far apart on the axis of time as they do in seconds."""

    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        block, count = super().block(timeline, tiling, plan), len(tiling.times)
        seconds = self.least_frames / (count / len(timeline) * timeline.rate)
        # Only packing needs the moments, and there is then a config. The model works them out in float32.
        steps_a_second = getattr(getattr(self._config, "vision_config", None), "tokens_per_second", 2)
        moments = np.arange(self._pairs(count), dtype=np.float32) * (np.float32(steps_a_second) * np.float32(seconds))
        tiling = block.tiling._replace(moments=((0, tuple(moments.astype(int).tolist())),), seconds_apart=seconds)
        return block._replace(tiling=tiling)


class Qwen3Video(Qwen2Video):
    """Each pair is an image after its time in words, and the budget of pixels is for all frames together."""

    replaces_wrapper = True
    defaults: ClassVar[dict[str, Any]] = {
        **Qwen2Video.defaults,
        "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},
        "do_sample_frames": True,
        "fps": 2,
        "max_video_tokens": 768,
    }

    def count(self, timeline: Timeline) -> int:
        most = self.max_frames or (self._settings["max_frames"] if self.fps else len(timeline))
        return int(min(self._wanted(timeline), most, len(timeline)))

    def numbers(self, timeline: Timeline, count: int) -> Numbers:
        return np.linspace(0, len(timeline) - 1, count).round().astype(np.int64)

    def size(self, timeline: Timeline, count: int) -> Size:
        (least, most), size = self._budget(), timeline.size
        if self._settings.get("cap_pixels_per_frame"):
            capped = min(self._settings["max_video_tokens"] * self._step**2, most // count)
            most = max(capped, int(least * 1.05)) * count
        if min(size) < self._step:
            scale = self._step / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        frames = self._pairs(count) * self.least_frames
        return self.vision.sized(size, least / frames, most / frames, "video")

    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        tiling, times, pair = super().block(timeline, tiling, plan).tiling, tiling.times, self.least_frames
        means = [(times[at] + times[at : at + pair][-1]) / 2 for at in range(0, len(times), pair)]
        first, *later = (f"<{mean:.1f} seconds>{START}" for mean in means)
        pads = [self.token_id] * math.prod(tiling.grid)
        ids, moments = [*pads], [(0, (0,))]
        for words in later:
            ids += self.vision.vocabulary.encode(END + words)
            moments.append((len(ids), (0,)))
            ids += pads
        return ImageBlock(np.array(ids, np.int64), tiling._replace(moments=tuple(moments)), plan, first, END)


class Qwen(Family):
    vision_type = Patches
    processors = tuple(_STYLES)
    image_processors = ("Qwen2VL",)
    image_token = "<|image_pad|>"
    placeholder = START + "{}" + END

    def __init__(self, processor: Any, tokenizer: Any, images: Any, image_tokens: int | None) -> None:
        super().__init__(processor, tokenizer, images, image_tokens)
        # All three share an image processor. Qwen3's patches are larger, and Qwen2.5 brought the tokens for tools.
        older = "qwen2.5-vl" if "<tool_call>" in added_tokens(tokenizer) else "qwen2-vl"
        self.box_style = _STYLES.get(type(processor).__name__, "qwen3-vl" if images.patch_size == 16 else older)

    def video_type(self) -> type[VideoVision]:
        return {"qwen2-vl": Qwen2Video, "qwen2.5-vl": Qwen25Video, "qwen3-vl": Qwen3Video}[self.box_style]

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        merge, tilings = self.vision.images.merge_size, [image.tiling for item in layout.items for image in item.images]
        for key, name in (IMAGES, "image_grid_thw"), (VIDEOS, "video_grid_thw"):
            if grids := [(one.patches, one.grid[1] * merge, one.grid[0] * merge) for one in tilings if one.key == key]:
                batch[name] = torch.tensor([(patches // (y * x), y, x) for patches, y, x in grids])
        if seconds := [one.seconds_apart for one in tilings if one.seconds_apart]:
            batch["second_per_grid_ts"] = torch.tensor(seconds)
        batch["mm_token_type_ids"] = (batch["input_ids"] == self.vision.token_id).long()
        if self.video and VIDEOS in batch:
            batch["mm_token_type_ids"][batch["input_ids"] == self.video.token_id] = 2


def _pixel_budget(settings: Mapping[str, Any]) -> tuple[int, int]:
    """The least and the most pixels, by a processor's settings."""
    least = settings.get("min_pixels") or settings["size"]["shortest_edge"]
    return least, settings.get("max_pixels") or settings["size"]["longest_edge"]
