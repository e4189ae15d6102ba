"""`Buckets`: images near their own shapes, batched with others of that shape."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from wdspipe.errors import BadSample, Skip, UsageError, check_choice, check_count, check_probability
from wdspipe.media.boxes import has_area
from wdspipe.media.geometry import Size, cover
from wdspipe.media.medium import Plan
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.members import IMAGE_MEMBERS
from wdspipe.samples.phrases import OUT_OF_FRAME
from wdspipe.samples.sample import Sample
from wdspipe.tasks.task import Task, attributes
from wdspipe.tasks.vision.task import ImageBatch, ImageRow, ImageTask

_BOX_THRESHOLD = 0.35
_MOST_CROPPED = 1.5
"""An image may be this much longer than the longest frame's shape."""


@dataclass(kw_only=True, eq=False, repr=False)
class BucketBatch(ImageBatch):
    """B images of one shape. The lists have None for a sample without that member.

    Attributes:
        images: uint8 `[B, 3, H, W]`.
        boxes: float32 `[k, 4]` corners, as fractions of the cropped image, without those that the crop cut off.
        spans: int64 `[k, 2]`: where each box's phrase starts and ends in the caption.
    """

    images: torch.Tensor
    captions: list[str | None]
    boxes: list[torch.Tensor | None]
    spans: list[torch.Tensor | None]


@dataclass(eq=False, repr=False)
class Buckets(ImageTask[BucketBatch]):
    """Images of one shape to a batch, as uint8 `[B, 3, H, W]` with H x W near `side` squared.

    Captions and boxes come along if they are present.

    Args:
        multiple: every height and width is a multiple of it.
        max_ratio: the most elongated bucket. An image more than 1.5 times as elongated is skipped.
        min_area_ratio: an image with less than this share of `side` squared is skipped.
        crop: where to cut the image, once it just covers its bucket: "random" or "center".
        exact: decode at full size and scale with Pillow.
        box_threshold: a detector's box comes only if its highest score is above this.
        buffer_bytes: the most stored bytes that wait in a worker's buckets. Past it, the oldest goes out short.
    """

    members = IMAGE_MEMBERS | {"txt", BOXES, SPANS, LOGITS}

    side: int
    _: KW_ONLY
    multiple: int = 16
    max_ratio: float = 2.0
    min_area_ratio: float = 0.5625
    crop: Literal["random", "center"] = "random"
    exact: bool = False
    box_threshold: float = _BOX_THRESHOLD
    buffer_bytes: int = Task.buffer_bytes

    def __post_init__(self) -> None:
        check_choice("crop", self.crop, ("random", "center"))
        check_count("buffer_bytes", self.buffer_bytes)
        check_probability("box_threshold", self.box_threshold)
        check_count("side", self.side)
        check_count("multiple", self.multiple)
        if not 1 <= self.max_ratio < math.inf:
            raise UsageError(f"max_ratio must be 1 or more, not {self.max_ratio!r}")
        if not 0 <= self.min_area_ratio < math.inf:
            raise UsageError(f"min_area_ratio must be 0 or more, not {self.min_area_ratio!r}")
        if not self.shapes:
            raise UsageError(
                f"no bucket near {self.side} x {self.side} has sides that are multiples of {self.multiple}: "
                "lower multiple, or raise side or max_ratio"
            )

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Every (height, width) that a batch can have. Widths are rounded, so not every transpose is there."""
        area, step = self.side**2, self.multiple
        heights = range(step, math.isqrt(int(self.max_ratio * area) + 1) + 1, step)
        pairs = ((height, round(area / (height * step)) * step) for height in heights)
        return [(h, w) for h, w in pairs if w and 1 / self.max_ratio <= h / w <= self.max_ratio]

    def _frame_for(self, image: Size) -> Size:
        """The frame nearest in the logarithm of its shape, the lower on a tie. Raises `Skip` if none will do."""
        width, height = image
        if width * height < (least := self.min_area_ratio * self.side**2):
            raise Skip("image too small", f"{width} x {height} has under {least:,.0f} pixels (see min_area_ratio)")
        if max(image) > (most := _MOST_CROPPED * self.max_ratio) * min(image):
            raise Skip("image too narrow", f"{width} x {height} is past {most:g} to 1 (see max_ratio)")

        def distance(shape: tuple[int, int]) -> float:
            """A quotient of whole numbers, so that equal distances are equal floats, as logarithms may not be."""
            a, b = shape[0] * width, shape[1] * height
            return a / b if a > b else b / a

        nearest = min(self.shapes, key=distance)
        return nearest[1], nearest[0]

    def _row(self, sample: Sample, rng: np.random.Generator) -> ImageRow:
        image = sample.only_image()
        view = cover(image.size, self._frame_for(image.size), rng if self.crop == "random" else None)
        plan = Plan(image, view, exact=self.exact)
        sample, notes = _with_readable_caption(sample)
        boxes = spans = None
        if annotation := sample.annotation:
            corners, logits = annotation.corners, annotation.logits
            moved = view.move(corners if logits is None else corners[logits.max(axis=1) > self.box_threshold])
            seen = has_area(moved)
            boxes, spans = moved[seen], None if annotation.spans is None else annotation.spans[seen]
            notes += [OUT_OF_FRAME] * (len(moved) - len(boxes))
        return ImageRow(plan, {"caption": sample.caption, "boxes": boxes, "spans": spans}, notes)

    def bucket(self, item: ImageRow) -> Size | None:
        return item.plan.view.size if item.plan else None

    def batch_shape(self) -> Any:
        return None  # Items bring their own shapes, as buckets.

    def _batch(self, images: torch.Tensor, columns: dict[str, list[Any]]) -> BucketBatch:
        boxes, spans = _tensors(columns["boxes"]), _tensors(columns["spans"])
        return BucketBatch(images=images, captions=columns["caption"], boxes=boxes, spans=spans)

    def settings(self) -> dict[str, Any]:
        shapes = attributes(self, "side", "multiple", "max_ratio", "min_area_ratio", "crop")
        threshold = {} if self.box_threshold == _BOX_THRESHOLD else {"box_threshold": self.box_threshold}
        return {**shapes, "rendering": self.exact, **threshold}


def _tensors(arrays: list[Any]) -> list[torch.Tensor | None]:
    return [None if array is None else torch.from_numpy(array) for array in arrays]


def _with_readable_caption(sample: Sample) -> tuple[Sample, list[str]]:
    """The sample, and notes on it. Its caption only comes along, so stray bytes in that cost no image."""
    try:
        _ = sample.caption
    except BadSample:
        if not (name := sample.caption_member) or not isinstance(sample[name], bytes):
            raise
        return Sample(sample | {name: sample[name].decode(errors="replace")}), ["caption not UTF-8"]
    return sample, []
