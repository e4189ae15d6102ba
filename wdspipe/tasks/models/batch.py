"""`ModelBatch`, and the rows of tokens that every family's has."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from wdspipe.display import Displayed
from wdspipe.tasks.batches import change_tensors
from wdspipe.tasks.items import IMAGES, VIDEOS, Layout, PlacedImage, Tiling, Tokenized

_ATTRIBUTES: Any = WeakIdKeyDictionary()  # Of each batch, by its `input_ids`.


class PlacedSample(NamedTuple):
    """A sample whose tokens are `input_ids[row, start:end]`."""

    key: str
    start: int
    end: int
    images: Sequence[PlacedImage]
    reference: str = ""


class ModelBatch(dict[str, Any], Displayed):
    """The keyword arguments of a model's `forward`, and nothing else: call `model(**batch)`.

    Attributes:
        sample_keys: the samples' keys, row by row, left to right.
        sample_sources: for each key, the name of its source in the mix.
        is_filler: it repeats other samples, so that this rank takes as many steps as the rest. It has no keys.
        address: JSON data, from which the loader's `rebuild` makes this batch again.
        rows: for each row, its samples, each with its `key`, and the `start` and `end` of its tokens.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sample_keys: list[str] = []
        self.sample_sources: list[str] = []
        self.is_filler = False
        self.address: dict[str, Any] | None = None
        self.rows: list[list[PlacedSample]] = []
        # For display. They are left out when the batch is pickled.
        self.family: Any = None
        self.box_style: Any = None
        self.videos: Any = None
        self.given_frames: list[Any] = []
        if torch.is_tensor(ids := self.get("input_ids")):
            vars(self).update(_ATTRIBUTES.get(ids, {}))

    @property
    def references(self) -> list[str]:
        """With `generate=True`, each key's true answer as the model would write it, or "" where there is none."""
        return [] if self.is_filler else [sample.reference for row in self.rows for sample in row]

    def to(self, *args: Any, **kwargs: Any) -> "ModelBatch":
        """A batch with every tensor moved as by `Tensor.to`. A dtype is for the pixels alone."""
        untyped = [argument for argument in args if not isinstance(argument, torch.dtype)]

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                return tensor.to(*args, **kwargs)
            return tensor.to(*untyped, **{**kwargs, "dtype": tensor.dtype})

        return change_tensors(self, move)

    def pin_memory(self) -> "ModelBatch":
        return change_tensors(self, lambda tensor: tensor.pin_memory())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "family": None, "box_style": None, "videos": None}

    def __repr__(self) -> str:
        shown = (f"{name}={list(value.shape) if torch.is_tensor(value) else value}" for name, value in self.items())
        return f"ModelBatch({', '.join(shown)})"

    def with_tensors(self, visit: Callable[[Any], Any]) -> "ModelBatch":
        """A copy of what `visit` makes of each value, for `change_tensors`."""
        result = ModelBatch({name: visit(value) for name, value in self.items()})
        vars(result).update(vars(self))
        return remembered(result)


def entries_of(batch: ModelBatch, key: str) -> Iterator[tuple[Tiling, torch.Tensor]]:
    """Each image or video that has its pixels under this key, with those."""
    values = batch[key].flatten(0, 1) if batch[key].ndim == 5 else batch[key]
    for tiling in (image.tiling for row in batch.rows for sample in row for image in sample.images):
        if tiling.key == key:
            own, values = values[: tiling.patches], values[tiling.patches :]
            yield tiling, own


def remembered(batch: ModelBatch) -> ModelBatch:
    """From now on, a batch that is rebuilt around the same `input_ids` takes this one's attributes.

    Lightning's precision plugins and DistributedDataParallel rebuild a mapping from its items alone, after which a
    filler would pass for a real batch.
    """
    if torch.is_tensor(ids := batch.get("input_ids")):
        _ATTRIBUTES[ids] = vars(batch)
    return batch


def model_batch(layout: Layout, pad: int) -> ModelBatch:
    """Pixels stay lists of what was loaded until the task's `to_floats`."""
    batch = ModelBatch()
    batch.rows = [
        [PlacedSample(one.key, start, end, one.images, one.reference) for one, start, end in row]
        for row in layout.placed
    ]
    batch.update(input_ids=layout.ids(pad), labels=layout.labels())
    if images := [image for item in layout.items for image in item.pixels]:
        batch[IMAGES] = list(map(torch.from_numpy, images))
    if videos := [video for item in layout.items for video in item.video_pixels]:
        batch[VIDEOS] = list(map(torch.from_numpy, videos))
    return batch


def as_prompts(batch: ModelBatch, items: Sequence[Tokenized], pad: int) -> None:
    """Take the last answers out of a batch with a row for each item, and move the padding to the left."""
    lengths = [int(np.flatnonzero(~item.learned[:-1] & item.learned[1:])[-1]) + 1 for item in items]
    shape, width = batch["input_ids"].shape, max(lengths)
    for name, tensor in batch.items():
        if torch.is_tensor(tensor) and tensor.shape[:2] == shape:
            batch[name] = tensor.new_full((len(items), width, *tensor.shape[2:]), pad if name == "input_ids" else 0)
            for row, length in enumerate(lengths):
                batch[name][row, width - length :] = tensor[row, :length]
    placed = zip(batch.rows, lengths, strict=True)
    batch.rows = [[sample._replace(start=width - length, end=width)] for [sample], length in placed]
