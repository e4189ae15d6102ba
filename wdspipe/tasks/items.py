"""`Tokenized`, the item of every task that makes rows of tokens, and the `Layout` of such items in a batch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from wdspipe.errors import BadSample, Skip
from wdspipe.media.boxes import Boxes
from wdspipe.media.geometry import View
from wdspipe.media.medium import Plan
from wdspipe.samples.regions import Span
from wdspipe.tasks.task import Result, Task

Ids: TypeAlias = NDArray[np.int64]

NO_LABEL = -100
IMAGES, VIDEOS = "pixel_values", "pixel_values_videos"
"""The tensors in which a transformers model takes pixels."""

_VISION_WORK = 1.2
"""What the vision tower adds for each image token, in tokens of text."""


class Tiling(NamedTuple):
    """What a model makes of an image of some size, or of a video.

    Attributes:
        view: where the image lies in the frame that the model sees.
        grid: columns and rows of the tiles or patches that the frame is cut into.
        patches: how many entries of the batch's pixels it takes.
        key: which of the batch's tensors has them.
        times: those of a video's frames, in seconds. An image has none.
        moments: for positions in three axes, where each series of grids starts in the block, and their steps in time.
        seconds_apart: between a video's grids, for a model that is told.
    """

    view: View
    grid: tuple[int, int] = (1, 1)
    patches: int = 1
    key: str = IMAGES
    times: tuple[float, ...] = ()
    moments: tuple[tuple[int, tuple[int, ...]], ...] = ((0, (0,)),)
    seconds_apart: float = 0


class PlacedImage(NamedTuple):
    """An image whose tokens are `ids[start:end]` of its sample."""

    start: int
    end: int
    tiling: Tiling


class ImageBlock(NamedTuple):
    """An image or a video that is yet to be placed, with the tokens that stand for it.

    Words `before` and `after` those are left as text, since they may form one token with their neighbours.
    """

    ids: Ids
    tiling: Tiling
    plan: Plan
    before: str = ""
    after: str = ""


@dataclass(slots=True)
class Tokenized:
    """One sample's share of a row.

    Attributes:
        learned: which of the ids count towards the loss.
        wholes: stretches of the ids, such as a box's, within which no cut may fall. Images need no entry.
        images: where `place_images` has put them.
        plans: how each image is to be made. Loading turns them into `pixels`, or into `video_pixels` for a
            model that takes its videos apart from its images.
        groups: the boxes of each marker, for models that take boxes beside the text.
        relations: the image's scene-graph record, if it has one.
        reference: the true answer, where the ids are a prompt for generating.
        text: for a processor that must be called on it, until that is done.
        outputs: what else a processor's call has given.
    """

    key: str
    ids: Ids
    learned: NDArray[np.bool_]
    notes: Counter[str] = field(default_factory=Counter)
    wholes: Sequence[Span] = ()
    images: Sequence[PlacedImage] = ()
    plans: Sequence[Plan] = ()
    pixels: Sequence[NDArray[Any]] = ()
    video_pixels: Sequence[NDArray[Any]] = ()
    groups: Sequence[Boxes] = ()
    relations: Sequence[dict[str, Any]] = ()
    reference: str = ""
    text: str | None = None
    outputs: Mapping[str, Any] = field(default_factory=dict)

    def place_images(self, token: int | None, blocks: Sequence[ImageBlock]) -> None:
        """Put a block, which is never learned, in the place of each `token`."""
        places = (self.ids == token).nonzero()[0].tolist()
        if len(places) != len(blocks):
            raise BadSample("bad conversation", f"it places an image {len(places)} times, for {len(blocks)} images")
        ids, learned, images = [], [], []
        reached = added = 0
        for place, block in zip(places, blocks, strict=True):
            ids += [self.ids[reached:place], block.ids]
            learned += [self.learned[reached:place], np.zeros(len(block.ids), np.bool_)]
            images.append(PlacedImage(place + added, place + added + len(block.ids), block.tiling))
            reached, added = place + 1, added + len(block.ids) - 1

        def moved(at: int) -> int:
            return at + sum(len(block.ids) - 1 for place, block in zip(places, blocks, strict=True) if place < at)

        self.ids = np.concatenate([*ids, self.ids[reached:]])
        self.learned = np.concatenate([*learned, self.learned[reached:]])
        self.wholes = [(moved(start), moved(end)) for start, end in self.wholes]
        self.images, self.plans = images, [block.plan for block in blocks]

    def cut(self, room: int) -> None:
        """Shorten it to `room` or less, if it is longer. No image or whole is split."""
        if len(self.ids) <= room:
            return
        room = self._last_gap(room)
        self.ids, self.learned = self.ids[:room].copy(), self.learned[:room].copy()  # Views would hold all of it.
        self.wholes = [whole for whole in self.wholes if whole[1] <= room]
        if lost := sum(image.end > room for image in self.images):
            self.images, self.plans = self.images[:-lost], self.plans[:-lost]
        self.notes["truncated"] = 1

    def cut_to_answers(self, room: int) -> None:
        """As `cut`, but what follows the last answer that fits goes too. Raises `Skip` if none fits."""
        self.learned[:1] = False  # Or the sample before it in the row would be taught to predict it.
        is_long = len(self.ids) > room
        answers = np.flatnonzero(self.learned[: self._last_gap(room) if is_long else room])
        if not len(answers):
            slots = sum(image.end - image.start for image in self.images)
            counts = f"{len(self.ids):,} tokens, {slots:,} of them for images"
            raise Skip("too long", f"with {counts}, no answer fits a row of {room:,}")
        if is_long:
            self.cut(int(answers[-1]) + 1)

    def followed_by(self, ids: Sequence[int], *, learned: bool = True) -> "Tokenized":
        is_learned = np.concatenate([self.learned, [learned] * len(ids)])
        return replace(self, ids=np.concatenate([self.ids, ids]), learned=is_learned)

    def only(self, chosen: slice | NDArray[np.bool_]) -> "Tokenized":
        """Some of its tokens, as text without images or notes."""
        return Tokenized(self.key, self.ids[chosen], self.learned[chosen])

    def _last_gap(self, end: int) -> int:
        """The last place up to `end` that is within no image and no whole."""
        for first, last in sorted([*self.wholes, *(image[:2] for image in self.images)], reverse=True):
            if first < end < last:
                end = first
        return end


class TokenTask(Task[Tokenized, Result]):
    """A task of tokens. A subclass words a sample in `prepare`, and shapes the batch in `collate`."""

    def length(self, item: Tokenized) -> int:
        return len(item.ids)

    def learned_tokens(self, item: Tokenized) -> int:
        return int(np.count_nonzero(item.learned))

    def work(self, item: Tokenized) -> float:
        return super().work(item) + _VISION_WORK * sum([image.end - image.start for image in item.images])

    def load(self, item: Tokenized) -> Tokenized:
        if not item.plans:
            return item
        notes = [note for plan in item.plans for note in plan.notes]
        pixels = [plan.load() for plan in item.plans]
        return replace(item, plans=(), pixels=pixels, notes=item.notes + Counter(notes) if notes else item.notes)

    def notes(self, item: Tokenized) -> Mapping[str, int]:
        return item.notes


Rows: TypeAlias = Sequence[Sequence[Tokenized]]


class Layout:
    """Samples side by side in each row, and padding up to `width`, which by default is the longest row's length.

    `gap` tokens of padding lie between neighbours. Each method gives an int64 tensor of `[rows, width]`.

    Attributes:
        placed: for each row, its items, each with the columns in which it starts and ends.
    """

    def __init__(self, rows: Rows, width: int | None = None, *, gap: int = 0) -> None:
        self.placed: list[list[tuple[Tokenized, int, int]]] = []
        for row in rows:
            starts = accumulate((len(item.ids) + gap for item in row), initial=0)
            self.placed.append([(item, at, at + len(item.ids)) for item, at in zip(row, starts, strict=False)])
        self.width = width or max(row[-1][2] for row in self.placed)
        self.items = [item for row in rows for item in row]

    def ids(self, pad: int) -> torch.Tensor:
        return self.spread(lambda item: item.ids, pad)

    def labels(self) -> torch.Tensor:
        """The learned ids, not shifted."""
        return self.spread(lambda item: np.where(item.learned, item.ids, NO_LABEL), NO_LABEL)

    def mask(self) -> torch.Tensor:
        return self.spread(lambda item: 1, 0)

    def positions(self) -> torch.Tensor:
        """From 0 in each sample, and 0 on padding."""
        return self.spread(lambda item: np.arange(len(item.ids)), 0)

    def segments(self) -> torch.Tensor:
        """Each row's samples numbered from 1, and 0 on padding."""
        numbers = (number for row in self.placed for number in range(1, len(row) + 1))
        return self.spread(lambda item: next(numbers), 0)

    def spread(self, values: Callable[[Tokenized], Any], padding: int) -> torch.Tensor:
        """What `values` gives for each item in turn, one value or one for each token, in that item's place."""
        table: Ids = np.full((len(self.placed), self.width), padding, np.int64)
        for line, row in zip(table, self.placed, strict=True):
            for item, start, end in row:
                line[start:end] = values(item)
        return torch.from_numpy(table)
