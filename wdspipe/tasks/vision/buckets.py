"""`Buckets`: images near their own shapes, batched with others of that shape."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import torch

from wdspipe.errors import BadSample, check_choice, check_count, check_probability
from wdspipe.media.boxes import has_area
from wdspipe.media.buckets import BucketShapes
from wdspipe.media.geometry import Size, cover
from wdspipe.media.medium import ExactPlan, Plan
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.members import IMAGE_MEMBERS
from wdspipe.samples.phrases import OUT_OF_FRAME
from wdspipe.samples.sample import Sample
from wdspipe.tasks.task import Task
from wdspipe.tasks.vision.task import ImageBatch, ImageRow, ImageTask

_BOX_THRESHOLD = 0.35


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

    def __init__(
        self,
        side: int,
        *,
        multiple: int = 16,
        max_ratio: float = 2.0,
        min_area_ratio: float = 0.5625,
        crop: Literal["random", "center"] = "random",
        exact: bool = False,
        box_threshold: float = _BOX_THRESHOLD,
        buffer_bytes: int = Task.buffer_bytes,
    ) -> None:
        check_choice("crop", crop, ("random", "center"))
        check_count("buffer_bytes", buffer_bytes)
        check_probability("box_threshold", box_threshold)
        self._box_threshold = box_threshold
        self._shapes = BucketShapes(side, multiple, max_ratio, min_area_ratio)
        self._crop = crop
        self._plan = ExactPlan if exact else Plan
        self.buffer_bytes = buffer_bytes

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Every (height, width) that a batch can have."""
        return list(self._shapes.shapes)

    def _row(self, sample: Sample, rng: np.random.Generator) -> ImageRow:
        image = sample.only_image()
        view = cover(image.size, self._shapes.choose(image.size), rng if self._crop == "random" else None)
        sample, notes = _with_readable_caption(sample)
        boxes = spans = None
        if annotation := sample.annotation:
            corners, logits = annotation.corners, annotation.logits
            moved = view.move(corners if logits is None else corners[logits.max(axis=1) > self._box_threshold])
            seen = has_area(moved)
            boxes, spans = moved[seen], None if annotation.spans is None else annotation.spans[seen]
            notes += [OUT_OF_FRAME] * (len(moved) - len(boxes))
        return ImageRow(self._plan(image, view), {"caption": sample.caption, "boxes": boxes, "spans": spans}, notes)

    def bucket(self, item: ImageRow) -> Size | None:
        return item.plan.view.size if item.plan else None

    def batch_shape(self) -> Any:
        return None  # Items bring their own shapes, as buckets.

    def _batch(self, images: torch.Tensor, columns: dict[str, list[Any]]) -> BucketBatch:
        boxes, spans = _tensors(columns["boxes"]), _tensors(columns["spans"])
        return BucketBatch(images=images, captions=columns["caption"], boxes=boxes, spans=spans)

    def settings(self) -> dict[str, Any]:
        threshold = {} if self._box_threshold == _BOX_THRESHOLD else {"box_threshold": self._box_threshold}
        return {**asdict(self._shapes), "crop": self._crop, "rendering": self._plan.__name__, **threshold}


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
