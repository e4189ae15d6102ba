"""The tasks and the loader that command-line options describe. Nothing else in `info` needs torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from wdspipe.errors import Skip, not_loaded
from wdspipe.loading.loader import Loader
from wdspipe.loading.mix import ListedSource
from wdspipe.loading.stages.prepare import as_sample
from wdspipe.media.decoding import Pixels
from wdspipe.media.transform import Images
from wdspipe.samples.markers import add_markers
from wdspipe.samples.sample import Sample
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.reading import whole_samples
from wdspipe.shards.shard import RawSample, Shard
from wdspipe.tasks.items import Tokenized
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.families.general import General
from wdspipe.tasks.models.families.measured import Measured
from wdspipe.tasks.models.task import ModelInputs
from wdspipe.tasks.models.vision import Vision
from wdspipe.tasks.options import build_task
from wdspipe.tasks.task import Task
from wdspipe.tasks.tokens.conversations import Conversations
from wdspipe.tasks.tokens.grounded import GroundedCaptions
from wdspipe.tasks.tokens.instructions import Instructions
from wdspipe.tasks.tokens.text import Text


class Training(NamedTuple):
    """How a source's samples become rows. `shape(sample, rng=)` applies its columns and transform.

    `build` makes the task, which is called `name`, for any length of row.
    """

    name: str
    max_length: int
    shape: Callable[..., Sample]
    build: Callable[[int], Task[Any, Any]]

    def task(self) -> Task[Any, Any]:
        return self.build(self.max_length)


@dataclass(frozen=True)
class Reader:
    """The options that describe rows. The tokenizer or processor is a name on the hub, or a folder."""

    tokenizer: str | None
    processor: str | None
    max_length: int | None
    options: Mapping[str, Any]
    image_tokens: int
    images: Images | None = None

    def training_of(self, source: ListedSource) -> Training:
        """The source's own options win over the command's."""
        options = {**self.options, **source.options}
        max_length = options.pop("max_length", self.max_length) or (4096 if self.processor else 608)
        shape = partial(as_sample, columns=source.columns or {}, transform=source.imported_transform())
        where = f'the "task" of {source.name}' if source.options else "--set"
        kind = _ModelInputs if self.processor else _kind_for(locate(source.shards), shape)
        of_images = () if kind in (_ModelInputs, Text) else (self.image_tokens, self.images or Images(224))

        def build(length: int) -> Task[Any, Any]:
            return build_task(kind, (self._loaded, length, *of_images), {}, options, where)

        return Training(kind.__name__.lstrip("_"), max_length, shape, build)

    @cached_property
    def _loaded(self) -> Any:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # As in a loader's workers, where it is faster.
        return _load_tokenizer(str(self.tokenizer)) if self.processor is None else load_processor(self.processor)


def loader_of(sources: Sequence[ListedSource], reader: Reader | None, *, world_size: int = 1, **options: Any) -> Loader:
    """The first rank's. Without a tokenizer or a processor, each sample is a row."""
    mix = [
        replace(source, task=reader.training_of(source).task() if reader else _Samples(), options={})
        for source in sources
    ]
    has_weights = len(mix) > 1 or mix[0].weight is not None
    is_endless = has_weights and all(source.passes is None for source in mix)
    return Loader(mix, None, resampled=is_endless, rank=0, world_size=world_size, **options)


def _kind_for(shards: Sequence[Shard], shape: Callable[..., Sample]) -> type[Task[Any, Any]]:
    """The task of token rows that the first sample calls for."""
    rng = np.random.default_rng(0)
    for _, stored in whole_samples(shards):
        with suppress(Skip):
            sample = shape(stored, rng=rng)
            if "data.pyd" in sample and "dataset.txt" in sample:
                return Instructions
            if sample.kind == "conversation":
                return Conversations
            return Text if sample.kind == "text" else GroundedCaptions
    return GroundedCaptions


def _load_tokenizer(name: str) -> Any:
    """A tokenizer with the markers added. Its own code is never run."""
    from transformers import AutoTokenizer

    try:
        return add_markers(AutoTokenizer.from_pretrained(name, trust_remote_code=False))
    except Exception as error:  # The hub's client fails with its HTTP library's types.
        raise not_loaded(f"the tokenizer {name}", error) from None


def load_processor(name: str) -> Any:
    """A processor, or its tokenizer and image processor if videos need a library. Its own code is never run."""
    from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer

    try:
        try:
            return AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except ImportError:
            return tuple(
                kind.from_pretrained(name, trust_remote_code=False) for kind in (AutoTokenizer, AutoImageProcessor)
            )
    except Exception as error:
        raise not_loaded(f"the processor {name}", error) from None


class _Samples(Task[None, None]):
    """It only counts."""

    def prepare(self, sample: Sample, rng: np.random.Generator) -> None:
        pass

    def collate(self, rows: list[list[None]]) -> None:
        pass

    def batch_shape(self) -> None:
        pass


class _ModelInputs(ModelInputs):
    """`ModelInputs` whose prepared samples have their lengths, also where only the processor's call tells them."""

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        return self.measured(super().prepare(sample, rng))

    def load(self, item: Tokenized) -> Tokenized:
        """Keep what a processor of the general family is given: its tiles or patches cannot be put together again."""
        loaded = super().load(item)
        if isinstance(self._family, General):
            stills = [plan for plan, image in zip(item.plans, item.images, strict=True) if not image.tiling.times]
            self._given[id(loaded)] = [plan.medium.render([plan.view])[0] for plan in stills]
        return loaded

    def collate(self, rows: list[list[Tokenized]]) -> ModelBatch:
        batch = super().collate(rows)
        batch.given_frames = [frame for row in rows for item in row for frame in self._given.pop(id(item), [])]
        return batch

    def to_floats(self, batch: ModelBatch) -> ModelBatch:
        """Plain tiles stay bytes. Their floats take 50 MB an image, and would only be made into bytes again."""
        loaded, vision = batch.get("pixel_values"), self._family.vision
        is_tiled = not isinstance(vision, Measured) and type(vision).pixels is Vision.pixels
        has_video = any(image.tiling.times for row in batch.rows for sample in row for image in sample.images)
        if isinstance(loaded, list) and is_tiled and not has_video and all(one.dtype == torch.uint8 for one in loaded):
            batch["pixel_values"] = torch.cat(loaded)
        return super().to_floats(batch)

    @cached_property
    def _given(self) -> dict[int, list[Pixels]]:
        return {}
