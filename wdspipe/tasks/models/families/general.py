"""The general family: any processor that puts a block of tokens in each image's place, and leaves the text alone.

A block follows from the sizes of a sample's images, so samples are packed before anything is decoded. The processor
then makes the pixels, and the blocks that it gives with them must be those that were planned.
"""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image

from wdspipe.errors import BadSample, Skip
from wdspipe.media.geometry import Size, View
from wdspipe.media.image import StoredImage
from wdspipe.media.medium import Medium, Plan
from wdspipe.media.timeline import Numbers, Timeline
from wdspipe.tasks.encoding import added_tokens
from wdspipe.tasks.items import IMAGES, VIDEOS, Ids, ImageBlock, Layout, PlacedImage, Tiling, Tokenized
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.families.measured import AS_BYTES, Called, Measured, noise, padded, refusing
from wdspipe.tasks.models.family import Family, pixels_under
from wdspipe.tasks.models.video import VideoVision
from wdspipe.tasks.models.vision import sides

_PROBES = (300, 200), (40, 50), (1500, 300), (1200, 1600)
_KNOWN_SIZES = 2048


class _Block(NamedTuple):
    """What stands for an image, as in an `ImageBlock`."""

    before: str
    ids: Ids
    after: str

    def equals(self, other: "_Block") -> bool:
        return (self.before, self.after) == (other.before, other.after) and np.array_equal(self.ids, other.ids)


class _Blocks(Measured):
    """Finds images' blocks by calling the processor on their tokens alone, with an EOS around each."""

    knows_lengths = True

    def set_up(self) -> None:
        self._added = np.array(list(added_tokens(self.vocabulary.tokenizer).values()))
        self._known: LRUCache[tuple[Size, ...], list[_Block]] = LRUCache(_KNOWN_SIZES)
        self._pattern: tuple[_Block, int, int] | None = None

    def plan(self, medium: Medium, tiling: Tiling, *, exact: bool) -> ImageBlock:
        [block] = self.blocks([medium.size])
        return ImageBlock(block.ids, tiling, Plan(medium, tiling.view, exact=exact), block.before, block.after)

    def blocks(self, sizes: Sequence[Size]) -> list[_Block]:
        """Those of one sample's images. Some processors give an image fewer tokens where there are several."""
        if self._pattern and len(sizes) == 1:
            return [self._counted(sizes[0], *self._pattern)]
        if (key := tuple(sizes)) not in self._known:
            blanks = [Image.new("RGB", size) for size in sizes]
            given, spans = self.run(blanks, **AS_BYTES, resample=Image.Resampling.NEAREST)
            self._known[key] = [self._block(given["input_ids"][0].numpy(), *span) for span in spans]
        return self._known[key]

    def run(self, images: Sequence[Image.Image], **options: Any) -> tuple[Any, list[tuple[int, int]]]:
        """The processor's outputs, and where in its ids each image's tokens lie, without plain text at their ends."""
        eos = self.vocabulary.eos_text
        given = self.call(eos + (self.token + eos) * len(images), images, **options)
        ids = given["input_ids"][0].numpy()
        ends = np.flatnonzero(ids == self.vocabulary.eos)[-len(images) - 1 :]
        inner = [
            start + 1 + np.flatnonzero(np.isin(ids[start + 1 : end], self._added)) for start, end in pairwise(ends)
        ]
        if len(inner) != len(images) or not all(map(len, inner)):
            raise BadSample("refused by the processor", "it puts no tokens in an image's place")
        return given, [(int(places[0]), int(places[-1]) + 1) for places in inner]

    def learn_pattern(self) -> set[str]:
        """Most blocks are one token many times over, between fixed ends, and the processor can count it from a size.

        If that holds for every probe, no call is needed. Returns the added tokens that blocks were seen to have.
        """
        blocks = [self.blocks([size])[0] for size in _PROBES]
        ids = blocks[0].ids
        slots = np.flatnonzero(ids == np.bincount(ids).argmax())
        pattern = blocks[0], int(slots[0]), int(slots[-1]) + 1
        with suppress(BadSample, AttributeError, TypeError, KeyError, NotImplementedError):  # The method is private.
            if all(self._counted(size, *pattern).equals(one) for size, one in zip(_PROBES, blocks, strict=True)):
                self._pattern = pattern
        seen = np.intersect1d(np.concatenate([block.ids for block in blocks]), self._added)
        return set(self.vocabulary.tokenizer.convert_ids_to_tokens(seen.tolist()))

    def _counted(self, size: Size, like: _Block, start: int, end: int) -> _Block:
        with refusing():
            [count] = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]]).num_image_tokens
        slots = np.full(int(count), like.ids[start])
        return like._replace(ids=np.concatenate([like.ids[:start], slots, like.ids[end:]]))

    def _block(self, ids: Ids, start: int, end: int) -> _Block:
        ends = np.flatnonzero(ids == self.vocabulary.eos)
        outer = ids[ends[ends < start][-1] + 1 : start], ids[end : ends[ends >= end][0]]
        before, after = (self.vocabulary.tokenizer.decode(text, clean_up_tokenization_spaces=False) for text in outer)
        return _Block(before, ids[start:end].copy(), after)


class OneVisionVideo(VideoVision):
    """The model takes a batch's videos as one tensor, so all must have the same number of frames."""

    key = VIDEOS
    needs_equal_counts = True

    def numbers(self, timeline: Timeline, count: int) -> Numbers:
        return np.arange(count) * len(timeline) // count

    def size(self, timeline: Timeline, count: int) -> Size:
        return sides(self._pixel_settings.size) or (384, 384)

    def block(self, timeline: Timeline, tiling: Tiling, plan: Plan) -> ImageBlock:
        patches = getattr(self.vision.processor, "num_image_tokens", None) or 729
        count = len(tiling.times) * math.ceil(math.isqrt(patches) / 2) ** 2 + 1
        return ImageBlock(np.full(count, self.token_id, np.int64), tiling, plan)

    def floats(self, loaded: Sequence[torch.Tensor]) -> torch.Tensor:
        frames = super().floats(loaded)
        return frames.view(len(loaded), -1, *frames.shape[1:])


class General(Called):
    vision_type = _Blocks
    vision: _Blocks
    never_packs = ""
    _per_token: Sequence[str] = ()  # Outputs such as `token_type_ids`, which are 0 for text.

    def video_type(self) -> type[VideoVision] | None:
        return OneVisionVideo if type(self.processor).__name__ == "LlavaOnevisionProcessor" else None

    def follows_processor(self) -> bool:
        """Learn its ways, and say whether we then give just what its own call gives, for one image and for two."""
        try:
            self.vocabulary.special |= self.vision.learn_pattern()
            given, _ = self.vision.run([noise(_PROBES[0])])
            self._per_token = [name for name in self._outputs(given) if given[name].shape == given["input_ids"].shape]
            return self._agrees(_PROBES[:1]) and self._agrees(_PROBES[:2])
        except (Skip, TypeError, KeyError):
            return False

    def tokenize(self, key: str, text: str, images: Sequence[ImageBlock], notes: Counter[str], room: int) -> Tokenized:
        sizes = [image.plan.medium.size for image in images if not image.tiling.times]
        of_stills = iter(self.vision.blocks(sizes) if sizes else ())
        placed = [image if image.tiling.times else image._replace(**next(of_stills)._asdict()) for image in images]
        item = Family.tokenize(self, key, text, placed, notes, room)
        if item.wholes and any(len(one.ids) != len(alone.ids) for one, alone in zip(placed, images, strict=True)):
            raise Skip("boxes among several images", "the processor frames those otherwise than an image alone")
        return item

    def measured(self, item: Tokenized) -> Tokenized:
        return item

    def load(self, item: Tokenized) -> Tokenized:
        stills = [(image, plan) for image, plan in zip(item.images, item.plans, strict=False) if not image.tiling.times]
        if not stills:
            return super().load(item)
        # Several images may be padded to one another's shape, and the processor's padding is that of floats.
        as_bytes = len(stills) == 1 and not stills[0][1].exact and self.vision.gives_bytes
        given, spans = self.vision.run([plan.medium.decode() for _, plan in stills], **AS_BYTES if as_bytes else {})
        outputs = self._outputs(given) | {
            name: torch.zeros(len(item.ids), dtype=torch.int64) for name in self._per_token
        }
        for (image, _), (start, end) in zip(stills, spans, strict=True):
            if not np.array_equal(given["input_ids"][0, start:end], item.ids[image.start : image.end]):
                raise BadSample("refused by the processor", "an image's tokens are not those that its size foretold")
            for name in self._per_token:
                outputs[name][image.start : image.end] = given[name][0, start:end]
        pixels = outputs.pop(IMAGES, None)
        loaded = [] if pixels is None else [(pixels if as_bytes else pixels.float()).numpy()]
        images, videos = _with_grids(item.images, outputs.get("image_grid_thw")), pixels_under(VIDEOS, item)
        return replace(item, plans=(), images=images, pixels=loaded, video_pixels=videos, outputs=outputs)

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        outputs = [item.outputs for item in layout.items if item.outputs]
        for name in outputs[0] if outputs else ():
            if name not in self._per_token:
                batch[name] = padded([own[name] for own in outputs])
        for name in self._per_token:
            batch[name] = layout.spread(partial(_per_token, name), 0)

    def _agrees(self, sizes: Sequence[Size]) -> bool:
        images, text = [noise(size) for size in sizes], self._exchange(len(sizes))
        planned = [
            self.vision.plan(StoredImage.of(one), Tiling(View(one.size, one.size)), exact=True) for one in images
        ]
        try:
            own = self._call(text, images)
        except BadSample:  # It may take only one image.
            return len(sizes) > 1
        ours = self.collate([[self.load(self.tokenize("", text, planned, Counter(), sys.maxsize))]], None)
        if IMAGES in ours:
            ours[IMAGES] = self.vision.pixel_values(ours[IMAGES])
        # Pixels are not compared, as a processor may change them at random.
        return all(
            name in ours and ours[name].shape == value.shape and (value.is_floating_point() or ours[name].equal(value))
            for name, value in {**self._outputs(own), "input_ids": own["input_ids"]}.items()
        )


def _per_token(name: str, item: Tokenized) -> Any:
    return item.outputs.get(name, 0)


def _with_grids(images: Sequence[PlacedImage], grids: torch.Tensor | None) -> Sequence[PlacedImage]:
    """The columns and rows of each image's tokens, for positions in three axes. `grids` counts patches."""
    if grids is None or grids.shape != (len(images), 3):
        return images
    placed = []
    for image, (_, rows, columns) in zip(images, grids.tolist(), strict=True):
        merge = max(round((rows * columns / (image.end - image.start)) ** 0.5), 1)
        placed.append(image._replace(tiling=image.tiling._replace(grid=(columns // merge, rows // merge))))
    return placed
