"""Each dataset type of each trainer: its task, the options that it reads, and its batches as plain sequences."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import Parameter, signature
from typing import Any

from wdspipe.media.transform import ImageProcessor
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.documents import solver
from wdspipe.tasks.task import Task
from wdspipe.tasks.tokens.captions import Captions
from wdspipe.tasks.tokens.conversations import Conversations
from wdspipe.tasks.tokens.grounded import GroundedCaptions
from wdspipe.tasks.tokens.instructions import Instructions
from wdspipe.tasks.tokens.interleaved import Interleaved
from wdspipe.tasks.tokens.text import Text


@dataclass(frozen=True)
class DatasetType:
    """What one value of `dataset_type` gives.

    Attributes:
        make_task: a function of the tokenizer, `images` and the keywords of `options`.
        options: for each keyword, its name in `args`.
        sources: they complete names such as `laion_shards` and `batch_size_laion`. The first that is present counts.
    """

    make_task: Callable[..., Task[Any, Any]]
    as_sequence: Callable[[Any], tuple[Any, ...]]
    sources: tuple[str, ...]
    options: Mapping[str, str] = field(default_factory=dict)

    def names(self, pattern: str) -> list[str]:
        return [pattern.format(source) for source in self.sources]


@dataclass(frozen=True)
class Dialect:
    """One trainer's dataset types. With `counts_epochs`, `args` gives an epoch's length; otherwise it is nominal."""

    name: str
    types: Mapping[str, DatasetType]
    counts_epochs: bool = False


_GROUNDED = partial(GroundedCaptions, boxless_rows_last=True)
"""CoVLM's model miscounts images after a row without boxes."""


def _covlm_type(task: Callable[..., Captions], as_sequence: Callable[[Any], Any], *sources: str) -> DatasetType:
    keywords = [name for name, given in signature(task).parameters.items() if given.kind is Parameter.KEYWORD_ONLY]
    options = {name: name for name in ["max_length", *keywords]} | {"image_tokens": "vis_embed_size"}
    return DatasetType(task, as_sequence, sources, options)


def _published_grounded(tokenizer: Any, **options: Any) -> GroundedCaptions:
    """The published trainer has no flags for these."""
    is_llama = "llama" in type(tokenizer).__name__.lower()
    return _GROUNDED(tokenizer, **{"use_format_v2": True, "expand": True, "drop_marker_spaces": is_llama, **options})


def _text(tokenizer: Any, images: ImageProcessor | None, **options: Any) -> Text:
    return Text(tokenizer, **options)


def _flamingo_documents(tokenizer: Any, **options: Any) -> Interleaved:
    solver()
    return Interleaved(tokenizer, 256, **options)


def _as_text(batch: TokenBatch) -> tuple[Any, ...]:
    return batch.input_ids, batch.attention_mask


def _as_captions(batch: TokenBatch) -> tuple[Any, ...]:
    return batch.images, batch.image_counts, batch.image_starts, *_as_text(batch)


def _as_with_boxes(batch: TokenBatch) -> tuple[Any, ...]:
    return *_as_captions(batch), batch.boxes


def _as_grounded(batch: TokenBatch) -> tuple[Any, ...]:
    none: list[Any] = [[[] for _ in range(count)] for count in batch.image_counts]
    return *_as_with_boxes(batch), getattr(batch, "relations", none)


def _as_conversations(batch: TokenBatch) -> tuple[Any, ...]:
    return *_as_captions(batch), batch.labels


def _as_flamingo_captions(batch: TokenBatch) -> tuple[Any, ...]:
    return batch["images"][:, 0, 0], _as_text(batch)


def _as_flamingo_documents(batch: TokenBatch) -> tuple[Any, ...]:
    return batch["images"][:, :, 0], list(zip(batch.input_ids[:, None], batch.attention_mask[:, None], strict=True))


def _covlm_types(source: str) -> dict[str, DatasetType]:
    return {
        "ground_image_text": _covlm_type(_GROUNDED, _as_grounded, source),
        "image_text": _covlm_type(Captions, _as_captions, source),
        "pile": _PILE,
        "instruct": _covlm_type(Instructions, _as_with_boxes, source),
        "vqav2": _covlm_type(Conversations, _as_conversations, "vqav2", source),
    }


_PILE = DatasetType(_text, _as_text, ("pile",), {"max_length": "max_length"})
_PUBLISHED_GROUNDED = replace(_covlm_type(GroundedCaptions, _as_with_boxes, "caption"), make_task=_published_grounded)
_MMC4_OPTIONS = {
    "min_similarity": "mmc4_textsim_threshold",
    "min_images": "mmc4_min_num_images",
    "max_images": "mmc4_max_num_images",
}

COVLM = Dialect("CoVLM", _covlm_types("laion"))
PUBLISHED_COVLM = Dialect("CoVLM as published", _covlm_types("caption") | {"ground_image_text": _PUBLISHED_GROUNDED})
OPEN_FLAMINGO = Dialect(
    "OpenFlamingo",
    {
        "image_text": DatasetType(partial(Interleaved, max_length=32, max_images=1), _as_flamingo_captions, ("laion",)),
        "mmc4": DatasetType(_flamingo_documents, _as_flamingo_documents, ("mmc4",), _MMC4_OPTIONS),
        "pile": _PILE,
    },
    counts_epochs=True,
)
