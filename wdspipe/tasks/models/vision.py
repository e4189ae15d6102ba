"""`Vision`: the tiles, the tokens and the pixels that one kind of model makes of an image."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdspipe.errors import BadSample, UsageError
from wdspipe.media import memory
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.image import AlteredImage
from wdspipe.media.medium import Medium, Plan
from wdspipe.media.normalization import Normalization
from wdspipe.media.rendering import BLACK, Colour
from wdspipe.tasks.encoding import Vocabulary, added_tokens, encode
from wdspipe.tasks.items import IMAGES, Ids, ImageBlock, Tiling, Tokenized
from wdspipe.tasks.models.batch import ModelBatch, entries_of


class Vision(ABC):
    """Does what an image processor would, from an image's size first and its pixels later.

    A subclass says how an image is tiled and which tokens stand for it. The rest has the usual form as default.

    Args:
        processor: None where the user gave a tokenizer and an image processor.
        images: the image processor.
        token: what a template prints for an image, and `ids` replaces.
        given_tokens: the tokens of one image or tile, if the user has said.

    Attributes:
        options: what the processor passes to its image processor.
        knows_lengths: `plan` gives an image's true tokens.
    """

    options: ClassVar[Mapping[str, Any]] = {}
    knows_lengths: ClassVar[bool] = True
    border: Colour = BLACK

    def __init__(
        self, processor: Any, images: Any, vocabulary: Vocabulary, token: str, given_tokens: int | None
    ) -> None:
        self.processor, self.images, self.vocabulary = processor, images, vocabulary
        self.token, self.token_id = token, added_tokens(vocabulary.tokenizer).get(token)
        self.given_tokens = given_tokens
        self._ids: dict[tuple[int, int], Ids] = {}
        self.set_up()

    def set_up(self) -> None:  # noqa: B027
        """Read the processor's settings, and refuse those that cannot work."""

    @abstractmethod
    def tiling(self, size: Size) -> Tiling:
        """For an image of this width and height. Raises `BadSample` if the processor would refuse it."""

    def shrunk(self, medium: Medium, scale: float) -> tuple[Medium, Tiling]:
        """The image and its tiling, at that share of the sides that the model would see otherwise."""
        scale *= min(max(self.tiling(medium.size).view.scaled) / max(medium.size), 1)
        width, height = (max(round(side * scale), 1) for side in medium.size)
        return AlteredImage(medium, View((width, height), (width, height))), self.tiling((width, height))

    def text(self, tiling: Tiling) -> str:
        """What the processor puts in the place of `token`. It depends on the grid alone."""
        return self.token

    def ids(self, tiling: Tiling) -> Ids:
        if tiling.grid not in self._ids:
            self._ids[tiling.grid] = np.array(self.vocabulary.encode(self.text(tiling)), np.int64)
        return self._ids[tiling.grid]

    def plan(self, medium: Medium, tiling: Tiling, *, exact: bool) -> ImageBlock:
        """With `exact`, the image processor itself will make the pixels."""
        make = partial(self._by_processor if exact else self.pixels, medium, tiling)
        return ImageBlock(self.ids(tiling), tiling, Plan(medium, tiling.view, self.border, make=make))

    def tokenize(
        self, key: str, text: str, blocks: Sequence[ImageBlock], notes: Counter[str], room: int | None = None
    ) -> Tokenized:
        """The item for marked text, uncut, with a block in the place of each `token`."""
        if any(block.before or block.after for block in blocks) and text.count(self.token) == len(blocks):
            text, *pieces = text.split(self.token)
            for block, piece in zip(blocks, pieces, strict=True):
                text += block.before + self.token + block.after + piece
        item = encode(key, text, self.vocabulary, notes, room)
        item.place_images(self.token_id, blocks)
        return item

    def check_follows_regions(self) -> None:  # noqa: B027
        """Raises `UsageError` if a tiling's view cannot be trusted to move regions."""

    def check_knows_sizes(self, needed_by: str) -> None:  # noqa: B027
        """Raises `UsageError` if a tiling's frame and patches are not the processor's true ones."""

    def some_tilings(self) -> Iterator[Tiling]:
        """For images from tiny to huge and from square to thin."""
        for size in (1, 1), (448, 448), (640, 427), (448, 8960), (8960, 6720):
            with suppress(BadSample):
                yield self.tiling(size)

    @cached_property
    def normalization(self) -> Normalization:
        return Normalization.of_processor(self.images)

    def pixels(self, medium: Medium, tiling: Tiling) -> Pixels:
        """uint8 `[patches, 3, height, width]`: the tiles in reading order, and if there are several, the whole."""
        (columns, rows), (width, height) = tiling.grid, tiling.view.size
        tile = width // columns, height // rows
        frame, *whole = self._render(medium, [tiling.view, View(tile, tile)] if tiling.patches > 1 else [tiling.view])
        # Parting the channels is left to whatever makes the floats, which does it on the way.
        tiles = memory.empty((tiling.patches, tile[1], tile[0], 3), np.uint8)
        cut = frame.reshape(rows, tile[1], columns, tile[0], 3).swapaxes(1, 2)
        tiles[: rows * columns].reshape(cut.shape)[:] = cut
        if whole:
            tiles[-1] = whole[0]
        return tiles.transpose(0, 3, 1, 2)

    def pixel_values(self, loaded: Sequence[Any]) -> torch.Tensor:
        """Loaded images as one float tensor, where they are. Those that the processor has made are floats already."""
        images = [torch.as_tensor(image) for image in loaded]
        if all(image.dtype == torch.uint8 for image in images):
            return self._floats(images)
        return memory.joined([self._floats([image]) if image.dtype == torch.uint8 else image for image in images])

    def frames(self, batch: ModelBatch) -> Iterator[Pixels]:
        """The batch's images, put together again from its `pixel_values`."""
        for tiling, own in entries_of(batch, IMAGES):
            if own.dtype == torch.uint8:  # They are still as `pixels` cut them.
                (columns, rows), (width, height) = tiling.grid, tiling.view.size
                tiles = own[: rows * columns].unflatten(0, (rows, columns)).cpu().numpy()
                yield tiles.transpose(0, 3, 1, 4, 2).reshape(height, width, 3)
            elif not tiling.times:
                yield self.normalization.undo(self._frame(own.float().cpu().numpy(), tiling)).transpose(1, 2, 0)

    def _floats(self, loaded: list[torch.Tensor]) -> torch.Tensor:
        return self.normalization.apply(loaded)

    def _frame(self, values: NDArray[np.float32], tiling: Tiling) -> NDArray[np.float32]:
        """An image's entries of `pixel_values`, as `[3, height, width]`."""
        (columns, rows), (width, height) = tiling.grid, tiling.view.size
        tiles = values[: rows * columns].reshape(rows, columns, *values.shape[1:])
        return tiles.transpose(2, 0, 3, 1, 4).reshape(3, height, width)

    def _render(self, medium: Medium, views: list[View]) -> list[Pixels]:
        return medium.render(views, border=self.border, resample=pillow_filter(self.images.resample))

    def _by_processor(self, medium: Medium, tiling: Tiling) -> NDArray[np.float32]:
        """An image's entries of `pixel_values`, as the processor itself makes them."""
        given = self.images([medium.decode()], return_tensors="pt", **self.options)["pixel_values"]
        values: NDArray[np.float32] = (given[0] if given.ndim == 5 else given).float().numpy()
        if len(values) != tiling.patches:
            raise UsageError(
                f"{type(self.images).__name__} made {len(values)} patches of an image, where {tiling.patches} were "
                "expected: it has a setting that we do not follow"
            )
        return values


def sides(size: Any) -> Size | None:
    """A processor's setting as (width, height), if it has that form."""
    return (size["width"], size["height"]) if size and size.get("width") and size.get("height") else None


def pillow_filter(resample: Any) -> Image.Resampling:
    """Processors name it by Pillow's number, or by torchvision's word."""
    if isinstance(resample, int):
        return Image.Resampling(resample)
    return Image.Resampling["BILINEAR" if resample is None else resample.name.removesuffix("_EXACT")]
