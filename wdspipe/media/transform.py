"""From stored bytes to the model's tensor: by `Images`, or by the caller's own image processor in its place."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdspipe.errors import UsageError, check_choice, check_count, check_probability
from wdspipe.fingerprint import fingerprint_of
from wdspipe.media import memory
from wdspipe.media.augment import Augment, Leeway, check_augment
from wdspipe.media.decoding import as_seen
from wdspipe.media.geometry import Size, View, contain, cover
from wdspipe.media.image import StoredImage
from wdspipe.media.measuring import measure_view
from wdspipe.media.medium import Medium, Plan
from wdspipe.media.normalization import Normalization
from wdspipe.media.rendering import Colour, render_pil

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

_USE_MODEL_INPUTS = "give the model's whole processor to the task wdspipe.ModelInputs"


class Route(ABC):
    """The way from a sample's media to a batch's tensor, for tasks that give each the same shape.

    A task calls `plan` in `prepare`, the plan's `load` in `load`, `stack` in `collate` and `finish` at the end.
    """

    _loaded_dtype = torch.uint8

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width of one loaded medium."""

    @property
    def normalization(self) -> Normalization | None:
        """What `finish` applies. With None, what was loaded is final."""
        return None

    @abstractmethod
    def plan(
        self, medium: Medium, rng: np.random.Generator, leeway: Callable[[], Leeway] = Leeway, has_regions: bool = False
    ) -> Plan:
        """Draw the medium's geometry, from its header alone. Only with `has_regions` must the view be true.

        `leeway` is called only by a route that augments.
        """

    def check_follows_regions(self) -> None:  # noqa: B027
        """Raises `UsageError` if no view can say where this route puts things. Call it before any data is read."""

    def stack(self, loaded: Sequence[NDArray[Any]]) -> torch.Tensor:
        """`[n, *shape]`. There may be none."""
        return memory.stacked(loaded) if loaded else torch.empty((0, *self.shape), dtype=self._loaded_dtype)

    def finish(self, stacked: torch.Tensor) -> torch.Tensor:
        """The result of `stack` in its final type, where it is. One that has that type stays as it is."""
        if self.normalization is None or stacked.is_floating_point():
            return stacked
        return self.normalization.apply([stacked])

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What decides the geometry, and under "rendering" the rest, which a resume may change."""


@dataclass(frozen=True)
class Images(Route):
    """Decoding, geometry and normalisation. Boxes move with the pixels.

    Args:
        size: the square's side, or (height, width). By default the image is stretched to it.
        crop: scale the image until it covers the frame, and cut off the rest: "center" or "random".
        letterbox: scale it until it fits, and fill the rest with the mean colour.
        flip: the chance of mirroring; True means 0.5. It mirrors whatever the caption says, unlike `augment`.
        augment: random changes, which come before all the others.
        mean, std: on a scale of 0 to 1; CLIP's by default.
        dtype: "uint8" leaves normalising to you, as `images.normalize(batch.images)` does on any device.
        exact: decode at full size and scale with Pillow, which takes about twice as long.
    """

    size: int | tuple[int, int] = 224
    _: KW_ONLY
    crop: Literal["center", "random"] | None = None
    letterbox: bool = False
    flip: bool | float = False
    augment: Augment | None = field(default=None, compare=False)  # Tasks that differ in it share batches.
    mean: Sequence[float] = CLIP_MEAN
    std: Sequence[float] = CLIP_STD
    dtype: Literal["float32", "uint8"] = "float32"
    exact: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.size, Sequence) and len(self.size) != 2:
            raise UsageError(f"size must be one side, or (height, width), not {self.size!r}")
        for side in self._frame:
            check_count("size", side)
        check_choice("crop", self.crop, (None, "center", "random"))
        check_probability("flip", self.flip)
        check_augment(self.augment)
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", self.dtype, ("float32", "uint8"))
        if self.crop and self.letterbox:
            raise UsageError("crop cuts the image and letterbox keeps all of it: choose one")
        if np.shape(self.mean) != (3,) or np.shape(self.std) != (3,) or min(self.std) <= 0:
            raise UsageError("mean and std need three numbers each, and std must be above 0")
        for name in "mean", "std":  # So that equal numbers make equal `Images`, whatever holds them.
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        object.__setattr__(self, "size", tuple(self.size) if isinstance(self.size, Sequence) else self.size)

    def __call__(self, image: Image.Image) -> torch.Tensor:
        """One PIL image as `[3, height, width]`. Like other transforms, this draws from torch's generator."""
        image = as_seen(image)
        is_random = self.flip or self.crop == "random" or self.augment
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())) if is_random else 0)
        if self.augment:
            image = self.augment.applied(StoredImage.of(image), rng, Leeway())[0].decode()
        pixels = render_pil(image, self._view(image.size, rng), border=self._border)
        return self.finish(self.stack([pixels.transpose(2, 0, 1)]))[0]

    def normalize(self, images: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """uint8 `[..., 3, height, width]` to normalised floats, on the tensor's own device."""
        return Normalization(self.mean, self.std).on_device(images, dtype)

    @property
    def normalization(self) -> Normalization | None:
        return None if self.dtype == "uint8" else Normalization(self.mean, self.std)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self._frame[1], self._frame[0]

    def plan(
        self, medium: Medium, rng: np.random.Generator, leeway: Callable[[], Leeway] = Leeway, has_regions: bool = False
    ) -> Plan:
        framing = partial(cover, size=self._frame) if self.crop else None
        medium, notes = self.augment.applied(medium, rng, leeway(), framing) if self.augment else (medium, [])
        view = self._view(medium.size if self.crop or self.letterbox else self._frame, rng)
        return Plan(medium, view, self._border, notes=notes, exact=self.exact)

    def settings(self) -> dict[str, Any]:
        geometry = {name: getattr(self, name) for name in ("size", "crop", "letterbox", "flip")}
        geometry["rendering"] = [self.mean, self.std, self.dtype, self.exact]
        return geometry | ({"augment": self.augment.settings()} if self.augment else {})

    @cached_property
    def _frame(self) -> Size:
        return (self.size[1], self.size[0]) if isinstance(self.size, Sequence) else (self.size, self.size)

    @cached_property
    def _border(self) -> Colour:
        red, green, blue = (min(max(round(255 * mean), 0), 255) for mean in self.mean)
        return red, green, blue

    def _view(self, image: Size, rng: np.random.Generator) -> View:
        flip = bool(self.flip) and rng.random() < (0.5 if self.flip is True else self.flip)
        if self.crop:
            return cover(image, self._frame, rng if self.crop == "random" else None, flip=flip)
        return contain(image, self._frame, flip=flip) if self.letterbox else View(self._frame, self._frame, flip=flip)


ImageProcessor: TypeAlias = Images | Callable[[Image.Image], Any]


class _Processor(Route):
    """The caller's own: a torchvision transform, a transformers processor or a function.

    An image with boxes is stretched to the output size first. What the processor does to an image of that one
    size is measured, and the boxes follow it.
    """

    _loaded_dtype = torch.float32

    def __init__(self, function: Callable[[Image.Image], Any]) -> None:
        self._function = function
        self._fingerprint = fingerprint_of(function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Processor) and self._function is other._function

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        self._apply(Image.new("RGB", (1024, 512)), seed=0)  # A tiling processor may leave a square whole.
        channels, height, width = self._apply(Image.new("RGB", (512, 512)), seed=0).shape
        return channels, height, width

    @cached_property
    def view(self) -> View:
        return measure_view(self._apply_checked, self.shape)

    def plan(
        self, medium: Medium, rng: np.random.Generator, leeway: Callable[[], Leeway] = Leeway, has_regions: bool = False
    ) -> Plan:
        size = self.shape[2], self.shape[1]
        make = partial(self._load, medium, size if has_regions else None, int(rng.random() * 2**32))
        return Plan(medium, self.view if has_regions else View(size, size), make=make)

    def check_follows_regions(self) -> None:
        _ = self.view

    def settings(self) -> dict[str, Any]:
        return {"processor_output": self.shape, "rendering": self._fingerprint}

    def _load(self, medium: Medium, stretched: Size | None, seed: int) -> NDArray[Any]:
        image = medium.decode()
        return self._apply_checked(image.resize(stretched, Image.Resampling.BICUBIC) if stretched else image, seed)

    def _apply_checked(self, image: Image.Image, seed: int) -> NDArray[Any]:
        result = self._apply(image, seed)
        if result.shape != self.shape:
            raise UsageError(
                f"the image processor gave {result.shape} for one image and {self.shape} for another: "
                f"make it resize and crop to one size, or {_USE_MODEL_INPUTS}"
            )
        return result

    def _apply(self, image: Image.Image, seed: int) -> NDArray[Any]:
        with _seeded_globals(seed):
            result = self._function(image)
        if isinstance(result, Mapping) and "pixel_values" in result:
            result = result["pixel_values"]
        while isinstance(result, list | tuple) and len(result) == 1:
            result = result[0]
        if isinstance(result, Image.Image):
            result = np.asarray(result.convert("RGB")).transpose(2, 0, 1)
        if isinstance(result, torch.Tensor):
            result = (result.float() if result.dtype == torch.bfloat16 else result).detach().numpy()
        while isinstance(result, np.ndarray) and result.ndim > 3 and len(result) == 1:
            result = result[0]
        if not isinstance(result, np.ndarray) or result.ndim != 3:
            given = f"shape {result.shape}" if isinstance(result, np.ndarray) else f"a {type(result).__name__}"
            raise UsageError(
                f"the image processor must give a [channels, height, width] tensor, not {given}. "
                f"If it cuts images into tiles or patches, {_USE_MODEL_INPUTS}"
            )
        return result


def as_route(images: ImageProcessor | None) -> Route:
    """What a task's `images` argument stands for. A processor is tried once, so that a wrong one fails early."""
    if images is None or isinstance(images, Images):
        return images or Images()
    if not callable(images):
        raise UsageError(f"images must be wdspipe.Images(...) or a function of a PIL image, not {images!r}")
    processor = _Processor(images)
    _ = processor.shape
    return processor


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    python, numpy, generator = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(generator)
