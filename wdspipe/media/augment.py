"""`Augment`: random crops, flips and colours, drawn from an image's size alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdspipe.errors import Skip, UsageError, check_probability, users_fault
from wdspipe.fingerprint import fingerprint_of
from wdspipe.media.boxes import Boxes
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.image import AlteredImage
from wdspipe.media.medium import Medium


class Leeway(NamedTuple):
    """What may be done to an image without making its sample's words false.

    Attributes:
        key: the sample's, for messages.
        kept: corners that a crop must hold whole.
    """

    key: str = ""
    may_flip: bool = True
    may_crop: bool = True
    kept: Boxes = np.empty((0, 4), np.float32)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """For `ModelInputs(augment=)` and `Images(augment=)`. Boxes and points move with the pixels.

    A flip is withheld where the text says left or right, or holds coordinates. A crop keeps every box and point. It
    is withheld where the text holds coordinates, and from a question whose subject no region marks.

    Args:
        crop: the least and the most of the area to keep, such as (0.5, 1).
        flip: the chance of mirroring; True means 0.5.
        color: brightness, contrast and saturation each change by up to this share, such as 0.2. Hues stay.
        pixels: `f(image, rng)` gives a PIL image in other colours, with everything in its place.
    """

    crop: tuple[float, float] | None = None
    flip: float = 0.0
    color: float = 0.0
    pixels: Callable[[Image.Image, np.random.Generator], Any] | None = None

    def __post_init__(self) -> None:
        if self.crop is not None:
            is_pair = isinstance(self.crop, Sequence) and [isinstance(end, Real) for end in self.crop] == [True, True]
            if not (is_pair and 0 < self.crop[0] <= self.crop[1] <= 1):
                raise UsageError(f"crop is the least and most of the area to keep, as (0.5, 1), not {self.crop!r}")
            object.__setattr__(self, "crop", tuple(map(float, self.crop)))
        object.__setattr__(self, "flip", 0.5 if self.flip is True else self.flip)
        check_probability("flip", self.flip)
        if self.color is True or not (isinstance(self.color, int | float) and 0 <= self.color < 1):
            raise UsageError(f"color is the share by which colours may change, as 0.2, not {self.color!r}")
        if not (self.pixels is None or callable(self.pixels)):
            raise UsageError(f"pixels must be a function of a PIL image and a random generator, not {self.pixels!r}")

    def applied(
        self, image: Medium, rng: np.random.Generator, leeway: Leeway, framing: Callable[[Size], View] | None = None
    ) -> tuple[Medium, list[str]]:
        """The image with every choice made, and notes for what is withheld from it. Nothing is decoded.

        `framing` is what the model does to an image of some size. If it crops too, it must still show what is kept.
        """
        mirror, share, across, down, seed, *colours = rng.random(8).tolist()
        notes = ["flip withheld"] if self.flip and not leeway.may_flip else []
        view = View(image.size, image.size, flip=leeway.may_flip and mirror < self.flip)
        if self.crop:
            least, most = self.crop
            size, offset = _window(image.size, least + share * (most - least), leeway.kept, (across, down))
            cropped = View(size, image.size, offset)
            kept = leeway.kept
            if leeway.may_crop and (not framing or not len(kept) or _shows(cropped.then(framing(size)), kept)):
                view = replace(cropped, flip=view.flip)
            else:
                notes.append("crop withheld")
        factors = [1 + self.color * (2 * draw - 1) for draw in colours] if self.color else []
        return AlteredImage(image, view, partial(self._recoloured, factors, int(seed * 2**53), leeway.key)), notes

    def settings(self) -> dict[str, Any]:
        return {"crop": self.crop, "flip": self.flip, "color": self.color, "pixels": self._pixels_fingerprint}

    def _recoloured(self, factors: list[float], seed: int, key: str, pixels: Pixels) -> Pixels:
        """Our change of colours, by the factors of brightness, contrast and saturation, and then the user's."""
        if factors:
            pixels = _jittered(pixels, *factors)
        if self.pixels is None:
            return pixels
        image = Image.fromarray(pixels)
        try:
            given = self.pixels(image, np.random.default_rng(seed))
        except Skip:
            raise
        except Exception as error:
            raise users_fault(self.pixels, key, error) from error
        changed = np.asarray(given.convert("RGB") if isinstance(given, Image.Image) else given)
        if (changed.shape, changed.dtype) != (pixels.shape, pixels.dtype):
            raise UsageError(f"pixels must give an image of the same size, and for sample {key!r} gave {given!r:.80}")
        return changed

    @cached_property
    def _pixels_fingerprint(self) -> str | None:
        """Taken once, since the function may keep counts as it runs."""
        return self.pixels and fingerprint_of(self.pixels)


def check_augment(augment: object) -> None:
    if not isinstance(augment, Augment | None):
        raise UsageError(f"augment must be a wdspipe.Augment, not {augment!r:.80}; its pixels= takes a function")


def _window(image: Size, share: float, kept: Boxes, place: tuple[float, float]) -> tuple[Size, tuple[int, int]]:
    """A crop's size and offset. It has that share of the area and the image's shape, as far as `kept` allows."""
    width, height = image
    left, top, right, bottom = width, height, 0, 0  # With nothing to keep, these bound nothing.
    if len(kept):
        corners = kept.clip(0, 1) * (width, height, width, height)
        left, top = map(math.floor, corners[:, :2].min(axis=0))
        right, bottom = map(math.ceil, corners[:, 2:].max(axis=0))
    area = share * width * height
    across = max(math.ceil(width * math.sqrt(share)), right - left)
    down = min(max(math.ceil(area / across), bottom - top), height)
    across = min(max(math.ceil(area / down), right - left), width)

    def start(side: int, length: int, first: int, last: int, draw: float) -> int:
        earliest, latest = max(last - length, 0), min(first, side - length)
        return earliest + int(draw * (latest - earliest + 1))

    return (across, down), (start(width, across, left, right, place[0]), start(height, down, top, bottom, place[1]))


def _shows(view: View, corners: Boxes) -> bool:
    """Whether it has all of them whole, to within the rounding of a pixel."""
    moved = view.move_points(corners.clip(0, 1).reshape(-1, 2))
    return bool((abs(moved - 0.5) * view.size <= np.divide(view.size, 2) + 1).all())


def _jittered(pixels: Pixels, brightness: float, contrast: float, saturation: float) -> Pixels:
    """Together the three make each channel a sum of itself, the pixel's grey and a constant.

    That is worked out in 16 bits, at twice the speed of floats, with as many of them for fractions as are left.
    """
    gain = brightness * contrast
    own, of_grey, constant = gain * saturation, gain * (1 - saturation), 128 * (1 - contrast)
    bits = int(math.log2(30_000 / (255 * (own + abs(of_grey)) + abs(constant) + 255)))
    planes = pixels.transpose(2, 0, 1).astype(np.int16, order="C")
    red, green, blue = planes
    grey = (red + green + green + blue) >> 2
    planes *= round(own * 2**bits)
    planes += grey * round(of_grey * 2**bits) + round(constant * 2**bits)
    planes >>= bits
    return planes.clip(np.int16(0), np.int16(255), out=planes).astype(np.uint8).transpose(1, 2, 0)
