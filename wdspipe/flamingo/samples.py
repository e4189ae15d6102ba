"""The middle stages of a hand-built pipeline: samples to values, to tokens and pixels, and past bad data."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from wdspipe.errors import BadSample, DataError, Skip, UsageError
from wdspipe.loading.shuffling import seed_of
from wdspipe.media.decoding import decode_pil
from wdspipe.samples.members import IMAGE_MEMBERS, json_of, text_of
from wdspipe.samples.sample import Sample
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.tokens.captions import Captions
from wdspipe.tasks.tokens.conversations import Conversations
from wdspipe.tasks.tokens.text import Text

logger = logging.getLogger("wdspipe")

SampleStep: TypeAlias = Callable[[Iterable[RawSample]], Iterator[Any]]
Handler: TypeAlias = Callable[[Exception], bool]
"""As in webdataset: it returns True to go on and False to end the stream, or raises."""

_PATIENCE_SAMPLES = 20_000


def log_and_continue(error: Exception) -> bool:
    """A webdataset handler: warn, and go on."""
    logger.warning("skipped %s", error if isinstance(error, DataError) else repr(error))
    return True


def decode(*, pictures: bool = False, handler: Handler = log_and_continue) -> SampleStep:
    """A stage in the place of `wds.decode`, which runs whatever code a pickle names.

    `txt` becomes text, `json` its value, and `pyd` plain containers, arrays and tensors. The rest stays bytes.

    Args:
        pictures: also make pictures upright RGB PIL images, for code of your own. `tokenize` takes their bytes.
    """
    return partial(_map_usable, partial(_decode, pictures), handler=handler)


def tokenize(task: Captions | Text, *, handler: Handler = log_and_continue) -> SampleStep:
    """A stage that runs a task on each sample, and gives the tuples that `ConcatDataset` packs.

    Those are `(image, input_ids, attention_mask, groups, relations)`, and for `Text` `(input_ids, attention_mask)`.
    """
    if not isinstance(task, Captions | Text) or isinstance(task, Conversations):
        raise UsageError(
            f"tokenize takes GroundedCaptions, Captions, Instructions or Text: give a {type(task).__name__} to a Loader"
        )
    return partial(_map_usable, partial(_tokenize, task), handler=handler)


def _map_usable(function: Callable[[RawSample], Any], samples: Iterable[RawSample], handler: Handler) -> Iterator[Any]:
    """Bad samples go to the handler, and those that a task filters out are dropped. Bugs are raised."""
    in_a_row = 0
    for sample in samples:
        try:
            result = function(sample)
        except Skip as skip:
            example = f"{sample.get('__url__')}, sample {sample.get('__key__')!r}: {skip}"
            if isinstance(skip, BadSample) and not handler(DataError(example)):
                return
            if (in_a_row := in_a_row + 1) == _PATIENCE_SAMPLES:
                raise DataError(f"the stream yields nothing usable: skipped {in_a_row:,} in a row; {example}") from None
        else:
            in_a_row = 0
            yield result


def _decode(pictures: bool, sample: RawSample) -> RawSample:
    decoded = dict(sample)
    for name, value in sample.items():
        kind = name.rpartition(".")[2] if isinstance(value, bytes) else None
        if kind == "txt":
            decoded[name] = text_of(sample, name)
        elif kind == "json":
            decoded[name] = json_of(sample, name)
        elif kind == "pyd":
            decoded[name] = load_pickle(value, tensors=True)
        elif pictures and kind in IMAGE_MEMBERS:
            decoded[name] = decode_pil(value)
    return decoded


def _tokenize(task: Captions | Text, sample: RawSample) -> tuple[Any, ...]:
    rng = np.random.default_rng(sample.get("__seed__", seed_of(ascii(sample["__key__"]))))
    item = task.load(task.prepare(Sample(sample), rng))
    ids = torch.from_numpy(item.ids)
    if isinstance(task, Text):
        return ids, torch.ones_like(ids)
    alone = task.finish(task.collate([[item]]))
    return alone.images[0], ids, torch.ones_like(ids), alone.boxes, list(item.relations)
