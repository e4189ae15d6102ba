"""The media of a still image: as it is stored, and cropped, mirrored, shrunk or recoloured."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from wdspipe.media.decoding import Header, Pixels, decode_pil, decode_pixels, read_header
from wdspipe.media.geometry import Size, View
from wdspipe.media.medium import Medium
from wdspipe.media.rendering import BICUBIC, BLACK, Colour, render_pil, render_pixels


class StoredImage(Medium):
    """An image file's bytes, in any format that we decode. Of an animation, the first frame counts."""

    __slots__ = ("_header",)

    kind = "image"

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._header: Header | None = None

    @classmethod
    def of(cls, image: Image.Image) -> "StoredImage":
        """An RGB image, in a format that takes no encoding."""
        return cls(b"P6 %d %d 255 " % image.size + image.tobytes())

    @property
    def header(self) -> Header:
        if self._header is None:
            self._header = read_header(self.data)
        return self._header

    @property
    def size(self) -> Size:
        return self.header.size

    def render(
        self, views: Sequence[View], *, border: Colour = BLACK, resample: Image.Resampling = BICUBIC
    ) -> list[Pixels]:
        pixels, measure = decode_pixels(self.data, at_least=views[0].scaled)
        return [render_pixels(pixels, measure, view, border, resample) for view in views]

    def decode(self, *, at_least: Size | None = None) -> Image.Image:
        return decode_pil(self.data, at_least=at_least)


class AlteredImage(Medium):
    """What `view` shows of another image. It passes for a stored one, and is decoded only once."""

    __slots__ = ("_image", "_recolour", "_view")

    kind = "image"

    def __init__(self, image: Medium, view: View, recolour: Callable[[Pixels], Pixels] | None = None) -> None:
        self.data = image.data
        self._image, self._view, self._recolour = image, view, recolour

    @property
    def size(self) -> Size:
        return self._view.size

    def as_stored(self, view: View) -> View:
        return self._image.as_stored(self._view.then(view))

    def render(
        self, views: Sequence[View], *, border: Colour = BLACK, resample: Image.Resampling = BICUBIC
    ) -> list[Pixels]:
        """Colours are changed before any enlarging, and after any shrinking."""
        size = min(self.size, views[0].scaled, key=math.prod)
        (pixels,) = self._image.render([self._view.then(View(size, size))], resample=resample)
        pixels = self._finished(pixels)
        return [render_pixels(pixels, size, view, border, resample) for view in views]

    def decode(self, *, at_least: Size | None = None) -> Image.Image:
        return Image.fromarray(self._finished(render_pil(self._image.decode(), self._view)))

    def _finished(self, pixels: Pixels) -> Pixels:
        """Recoloured, and with each pixel's channels together. Whole pixels are four times as slow to gather."""
        pixels = self._recolour(pixels) if self._recolour else pixels
        if pixels.strides[1:] == (3, 1):
            return pixels
        gathered = np.empty(pixels.shape, np.uint8)
        for channel in range(3):
            gathered[..., channel] = pixels[..., channel]
        return gathered
