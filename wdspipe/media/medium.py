"""A medium is probed, then planned, and only then loaded.

    Medium.size  ->  Plan  ->  Plan.load()  ->  Route.stack  ->  Route.finish
    the header       geometry  uint8 pixels     one tensor       floats

So a sample's length and its regions are known before anything is decoded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.rendering import BICUBIC, BLACK, Colour, render_pil, render_pixels


class Medium(ABC):
    """Something to look at, as it is stored. Making one costs nothing. What cannot be read raises `BadSample`.

    Attributes:
        kind: "image" or "video".
        data: the stored bytes.
    """

    __slots__ = ("data",)

    kind: ClassVar[str]

    def __init__(self, data: bytes) -> None:
        self.data = data

    @property
    @abstractmethod
    def size(self) -> Size:
        """Width and height when upright, from the header alone."""

    def render(
        self, views: Sequence[View], *, border: Colour = BLACK, resample: Image.Resampling = BICUBIC
    ) -> list[Pixels]:
        """Each view's pixels, from one decoding. The first view must be the largest.

        The results may be read-only and not contiguous.
        """
        pixels = np.asarray(self.decode())
        return [render_pixels(pixels, self.size, view, border, resample) for view in views]

    @abstractmethod
    def decode(self, *, at_least: Size | None = None) -> Image.Image:
        """The upright RGB picture that stands for it. With `at_least` it may be smaller, down to that size."""

    def as_stored(self, view: View) -> View:
        """The same view, told from the medium as it is stored, on which regions lie. Only an altered one differs."""
        return view

    def thumbnail(self, side: int) -> Image.Image:
        """That picture, shrunk to fit a square."""
        width, height = self.size
        scale = min(side / max(width, height), 1)
        image = self.decode(at_least=(round(width * scale), round(height * scale)))
        image.thumbnail((side, side), BICUBIC)
        return image

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Medium) and (self.kind, self.data) == (other.kind, other.data)

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"<{self.kind} of {len(self.data):,} bytes>"


@dataclass(slots=True)
class Plan:
    """What one medium is to become, with every random choice made. Regions follow its `region_view`.

    Attributes:
        border: the colour of what the medium leaves empty in the frame.
        notes: what `stats()` counts of it, such as "flip withheld".
        exact: decode at full size and scale with Pillow, which takes about twice as long.
        make: gives the pixels, where they are made in another way or cut into tiles.
    """

    medium: Medium
    view: View
    border: Colour = BLACK
    _: KW_ONLY
    notes: Sequence[str] = ()
    exact: bool = False
    make: Callable[[], NDArray[Any]] | None = None

    @property
    def region_view(self) -> View:
        return self.medium.as_stored(self.view)

    def load(self) -> NDArray[Any]:
        """uint8 `[3, height, width]`: a quarter of the floats' size, for the way to the trainer."""
        if self.make:
            return self.make()
        if self.exact:
            return render_pil(self.medium.decode(), self.view, border=self.border).transpose(2, 0, 1)
        return self.medium.render([self.view], border=self.border)[0].transpose(2, 0, 1)
