"""`Classes`: labels, and the crops of ADM (Dhariwal and Nichol, 2021), on which ImageNet's models are compared."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdspipe.errors import BadSample, check_count, check_probability
from wdspipe.media.geometry import Size, View, crop
from wdspipe.media.medium import Medium, Plan
from wdspipe.media.rendering import render_pil
from wdspipe.media.transform import Images
from wdspipe.processes import SharedNumber
from wdspipe.samples.members import IMAGE_MEMBERS, missing
from wdspipe.samples.sample import Sample
from wdspipe.tasks.vision.task import ImageBatch, ImageRow, ImageTask


@dataclass(kw_only=True, eq=False, repr=False)
class ClassBatch(ImageBatch):
    """B images, `[B, 3, size, size]`, and their int64 labels. It unpacks as `images, labels = batch`."""

    images: torch.Tensor
    labels: torch.Tensor

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.images, self.labels))

    def first_row(self) -> Any:
        return self.images[0], self.labels[0]


class Classes(ImageTask[ClassBatch]):
    """ADM's crops as float32 `[3, size, size]` in [-1, 1], with the label in `cls`.

    Args:
        aug_ratio: the chance of the random crop instead of the centre crop. It may be set between epochs.
        flip: mirror half of the images.
        mean, std: on a scale of 0 to 1, for another range than [-1, 1].
        dtype: "uint8" leaves normalising to you.
        exact: ADM's own filters on the full-size image, pixel for pixel. The geometry is the same without it.
    """

    members = IMAGE_MEMBERS | {"cls"}

    def __init__(
        self,
        size: int,
        *,
        aug_ratio: float = 1.0,
        flip: bool = True,
        mean: tuple[float, float, float] = (0.5, 0.5, 0.5),
        std: tuple[float, float, float] = (0.5, 0.5, 0.5),
        dtype: Literal["float32", "uint8"] = "float32",
        exact: bool = False,
    ) -> None:
        check_count("size", size)
        self._size = int(size)
        self._flip = bool(flip)
        self._exact = bool(exact)
        self._output = Images(size, mean=mean, std=std, dtype=dtype)
        self._aug_ratio = SharedNumber(0)  # The workers of a user's own DataLoader cannot be restarted.
        self.aug_ratio = aug_ratio

    @property
    def aug_ratio(self) -> float:
        return self._aug_ratio.value

    @aug_ratio.setter
    def aug_ratio(self, chance: float) -> None:
        check_probability("aug_ratio", chance)
        self._aug_ratio.value = chance

    def _row(self, sample: Sample, rng: np.random.Generator) -> ImageRow:
        image = sample.only_image()
        if sample.label is None:
            raise missing(sample, "cls")
        if sample.label < 0:
            raise BadSample("bad label", f"cls is {sample.label}, not 0 or more")
        at_random, mirrored = rng.random() < self.aug_ratio, rng.random() < 0.5
        view = _adm_view(image.size, self._size, rng if at_random else None, flip=self._flip and mirrored)
        plan = Plan(image, view, make=partial(_adm_pixels, image, view) if self._exact else None)
        return ImageRow(plan, {"label": sample.label})

    def _batch(self, images: torch.Tensor, columns: dict[str, list[Any]]) -> ClassBatch:
        return ClassBatch(images=images, labels=torch.tensor(columns["label"], dtype=torch.int64))

    def to_floats(self, batch: ClassBatch) -> ClassBatch:
        return replace(batch, images=self._output.finish(batch.images), normalization=self._output.normalization)

    def batch_shape(self) -> Any:
        return self._output

    def settings(self) -> dict[str, Any]:
        rendering = [self._output.settings()["rendering"], self._exact]
        return {"size": self._size, "aug_ratio": self.aug_ratio, "flip": self._flip, "rendering": rendering}


def _adm_view(image: Size, side: int, rng: np.random.Generator | None = None, *, flip: bool = False) -> View:
    """The centre crop. With a generator, the random one, which covers 80 to 100% of the short side."""
    longest = -(-side * 5 // 4)
    short = side if rng is None else side + int(rng.random() * (longest - side + 1))
    width, height = [image, *_halvings(image, short)][-1]
    scale = short / min(width, height)
    return crop((round(width * scale), round(height * scale)), (side, side), rng, flip=flip)


def _adm_pixels(medium: Medium, view: View) -> NDArray[np.uint8]:
    """The box filter halves the image for as long as it can, and bicubic does the rest."""
    image = medium.decode()
    for size in _halvings(image.size, min(view.scaled)):
        image = image.resize(size, Image.Resampling.BOX)
    return render_pil(image, view).transpose(2, 0, 1)


def _halvings(size: Size, short: int) -> list[Size]:
    sizes = []
    while min(size) >= 2 * short:
        size = size[0] // 2, size[1] // 2
        sizes.append(size)
    return sizes
