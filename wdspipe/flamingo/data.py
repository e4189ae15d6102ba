"""`get_data`: a trainer's `args` as a `Loader`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from wdspipe.errors import UsageError, check_choice, check_count
from wdspipe.flamingo.arguments import LOADER_OPTIONS, Arguments
from wdspipe.flamingo.dataset_types import COVLM, OPEN_FLAMINGO, PUBLISHED_COVLM, Dialect
from wdspipe.flamingo.epochs import DataInfo, TrainerLoader, epoch_batches
from wdspipe.loading.ranks import is_distributed
from wdspipe.media.transform import ImageProcessor
from wdspipe.samples.markers import FLAMINGO_MARKERS, IMAGE
from wdspipe.tasks.encoding import ADD_MARKERS, added_tokens
from wdspipe.tasks.tokens.interleaved import ADD_FLAMINGO_MARKERS

logger = logging.getLogger("wdspipe")

_COVLM_SAMPLES = 1_500_000_000
_OPEN_FLAMINGO_SAMPLES = 10_000
_SHARDS, _BATCH_SIZE, _EPOCH_SAMPLES = "{}_shards", "batch_size_{}", "train_num_samples_{}"


def get_data(
    args: Any, image_processor: ImageProcessor | None, tokenizer: Any, dataset_type: str, epoch: int = 0
) -> DataInfo:
    """An endless loader of plain sequences, in CoVLM's layout or OpenFlamingo's, as the tokenizer's markers say.

    Args:
        args: the trainer's options. `docs/moving.md` lists those that are read; missing ones take their defaults.
        image_processor: a torchvision transform, a transformers processor, a function, or `wdspipe.Images`.
        dataset_type: ground_image_text, image_text, pile, instruct, vqav2 or mmc4.
    """
    return get_dataset_fn(dataset_type)(args, image_processor, tokenizer, epoch)


def get_dataset_fn(dataset_type: str) -> Callable[..., DataInfo]:
    """A function of `(args, image_processor, tokenizer, epoch=0, floor=False)`. `floor` rounds `num_batches` down."""
    check_choice("dataset_type", dataset_type, list({**COVLM.types, **OPEN_FLAMINGO.types}))
    return partial(_build, dataset_type)


def _build(
    name: str, args: Any, image_processor: ImageProcessor | None, tokenizer: Any, epoch: int = 0, floor: bool = False
) -> DataInfo:
    given = Arguments(args)
    dialect = _dialect(given, tokenizer, name)
    dataset = dialect.types[name]
    shards = given.shards(*dataset.names(_SHARDS))
    batch_size = given.get(*dataset.names(_BATCH_SIZE), default=8)
    workers = given.get("workers", default=1)
    world_size = given.get("world_size", default=dist.get_world_size() if is_distributed() else 1)
    check_count(dataset.names(_BATCH_SIZE)[0], batch_size)
    check_count("workers", workers, least=0)
    check_count("world_size", world_size)

    if dialect.counts_epochs:
        samples = given.get(*dataset.names(_EPOCH_SAMPLES), default=_OPEN_FLAMINGO_SAMPLES)
        check_count(dataset.names(_EPOCH_SAMPLES)[0], samples)
        num_batches = epoch_batches(samples, batch_size * world_size, workers, floor=floor)
    else:
        num_batches = epoch_batches(_COVLM_SAMPLES, batch_size * world_size, floor=floor)
    place = {"rank": given.get("rank"), "world_size": world_size} if "rank" in given and "world_size" in given else {}
    loader = TrainerLoader(
        shards,
        dataset.make_task(tokenizer, images=image_processor, **given.pick(dataset.options)),
        batch_size=batch_size,
        num_batches=num_batches,
        num_samples=num_batches * batch_size * world_size,
        num_workers=workers,
        persistent_workers=workers > 0,
        **given.pick(LOADER_OPTIONS),
        **place,
    ).map(dataset.as_sequence)
    if epoch:  # This looks for the ranks. At epoch 0 that can wait, as the process group may not exist yet.
        loader.set_epoch(epoch)
    if place.get("rank", dist.get_rank() if is_distributed() else 0) == 0:
        logger.info("get_data(%s) for %s took %s", name, dialect.name, given.describe_taken())
        given.warn_of_unused(_options(dialect), _options(COVLM) | _options(OPEN_FLAMINGO))
    return DataInfo(loader, shared_epoch=loader)


def _options(dialect: Dialect) -> set[str]:
    """The names of all options that a dialect's types read. A trainer has one `args` for all of them."""
    patterns = [_SHARDS, _BATCH_SIZE, _EPOCH_SAMPLES] if dialect.counts_epochs else [_SHARDS, _BATCH_SIZE]
    names = {"workers", "rank", "world_size", *LOADER_OPTIONS.values()}
    for dataset in dialect.types.values():
        names.update(dataset.options.values(), *map(dataset.names, patterns))
    return names


def _dialect(given: Arguments, tokenizer: Any, name: str) -> Dialect:
    """The dialect whose markers the tokenizer has. The name of the shards' option tells CoVLM's two apart."""
    tokens = added_tokens(tokenizer)
    is_covlm, is_open_flamingo = IMAGE in tokens, all(marker in tokens for marker in FLAMINGO_MARKERS)
    if is_covlm and is_open_flamingo:
        raise UsageError(
            f"the tokenizer has both CoVLM's markers ({IMAGE}) and OpenFlamingo's ({', '.join(FLAMINGO_MARKERS)}), "
            "so it does not say which batches the model takes: load it afresh, and add one set"
        )
    if is_covlm and name in COVLM.types:
        return PUBLISHED_COVLM if "caption_shards" in given and "laion_shards" not in given else COVLM
    if is_open_flamingo and name in OPEN_FLAMINGO.types:
        return OPEN_FLAMINGO
    remedies = (COVLM, ADD_MARKERS), (OPEN_FLAMINGO, ADD_FLAMINGO_MARKERS)
    ways = "; ".join(f"for {dialect.name}'s, {remedy}" for dialect, remedy in remedies if name in dialect.types)
    start = "load it afresh, and " if is_covlm or is_open_flamingo else ""
    raise UsageError(f"the tokenizer lacks the markers that {name} needs: {start}{ways}")
