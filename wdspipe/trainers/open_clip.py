"""`get_data` for open_clip's training script."""

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wdspipe.errors import UsageError
from wdspipe.flamingo.arguments import LOADER_OPTIONS, Arguments
from wdspipe.flamingo.epochs import DataInfo, TrainerLoader, epoch_batches
from wdspipe.flamingo.shards import weighted
from wdspipe.loading.loader import Loader
from wdspipe.media.transform import ImageProcessor, Route, as_route
from wdspipe.samples.leeway import leeway_of
from wdspipe.samples.members import IMAGE_MEMBERS
from wdspipe.samples.sample import Sample, caption_of
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.shard import Shard
from wdspipe.storage import urls
from wdspipe.tasks.vision.task import ImageRow, ImageTask

__all__ = ["get_data"]

_UNSUPPORTED = ("use_naflex", "variable_text", "genlip", "text_attention_mask", "json_text_key")
_USUAL_MEMBERS = {"jpg": ("image_key", "jpg;png;jpeg;webp"), "txt": ("text_key", "txt")}


def get_data(
    args: Any, preprocess_fns: Sequence[ImageProcessor], epoch: int = 0, tokenizer: Any = None, **others: Any
) -> dict[str, Any]:
    """In the place of `open_clip_train.data.get_data`: `"train"` and `"val"`, each with a `Loader` as `dataloader`.

    What is not in shards, such as CSV files and ImageNet for zero-shot tests, is left to open_clip's own.

    Args:
        preprocess_fns: the transforms for training and for validation. Either may be `wdspipe.Images`.
        tokenizer: open_clip's: a function from a list of captions to a tensor of ids.
    """
    given, rest, data = Arguments(args), copy.copy(args), {}
    if _is_shards(given, "train_data"):
        data["train"] = _training(given, _pairs(given, preprocess_fns[0], tokenizer), epoch)
        rest.train_data = None
    if _is_shards(given, "val_data"):
        data["val"] = _validation(given, _pairs(given, preprocess_fns[1], tokenizer))
        rest.val_data = None
    is_synthetic = given.get("dataset_type", default="").startswith("synthetic")
    if is_synthetic or Arguments(rest).get("train_data", "val_data", "imagenet_val", "imagenet_v2"):
        theirs = import_module("open_clip_train.data").get_data
        data |= theirs(rest, preprocess_fns, epoch=epoch, tokenizer=tokenizer, **others)
    return data


def _is_shards(given: Arguments, name: str) -> bool:
    place, dataset_type = given.get(name), given.get("dataset_type", default="auto")
    if not place:
        return False
    return dataset_type == "webdataset" or (dataset_type == "auto" and not str(place).endswith((".csv", ".tsv")))


def _training(given: Arguments, task: "_ClipPairs", epoch: int) -> DataInfo:
    shards, factors = given.get("train_data"), given.get("train_data_upsampling_factors")
    samples = given.get("train_num_samples") or _count(_locate(given, shards))
    if not samples:
        raise UsageError("the length of an epoch is not known: pass --train-num-samples, or run `wdspipe index`")
    if factors is not None:
        shards = _mix(given, shards, factors)
    options = _loader_options(given)
    step_samples = options["batch_size"] * given.get("world_size", default=1)
    num_batches = epoch_batches(samples, step_samples, options["num_workers"])
    options |= {"rank": given.get("rank", default=0), "world_size": given.get("world_size", default=1)}
    loader = TrainerLoader(shards, task, num_batches=num_batches, num_samples=num_batches * step_samples, **options)
    loader.set_epoch(epoch)
    return DataInfo(loader, shared_epoch=loader)


def _validation(given: Arguments, task: "_ClipPairs") -> DataInfo:
    """open_clip validates on one rank, and uses the counts only to show progress."""
    shards, options = given.get("val_data"), _loader_options(given)
    loader = Loader(shards, task, shuffle=False, restart=True, rank=0, world_size=1, **options)
    loader.num_samples = given.get("val_num_samples") or _count(_locate(given, shards)) or 0
    loader.num_batches = math.ceil(loader.num_samples / options["batch_size"])
    return DataInfo(loader)


def _mix(given: Arguments, shards: Any, factors: str) -> list[dict[str, Any]]:
    """A factor multiplies how often each of a source's samples comes. Without counts, shards count as equal."""
    sources = weighted(shards, factors)
    found = [_locate(given, place) for place, _ in sources]
    counts = [_count(source) or 0 for source in found]
    sizes = counts if all(counts) else list(map(len, found))
    return [{"data_path": place, "weight": factor * size} for (place, factor), size in zip(sources, sizes, strict=True)]


def _locate(given: Arguments, shards: Any) -> list[Shard]:
    return locate(shards, given.get("storage"))


def _count(shards: list[Shard]) -> int | None:
    """Samples, by the index, or else by open_clip's `sizes.json` or `__len__` beside the shards."""
    folders: dict[str, list[Shard]] = {}
    for shard in shards:
        folders.setdefault(urls.parent(shard.url), []).append(shard)
    total = 0
    for folder, held in folders.items():
        sizes, length = Path(folder, "sizes.json"), Path(folder, "__len__")
        try:
            if all(shard.count is not None for shard in held):
                total += sum(shard.count or 0 for shard in held)
            elif sizes.is_file():
                by_name = json.loads(sizes.read_bytes())
                total += sum(int(by_name[shard.name]) for shard in held)
            elif length.is_file():
                total += int(length.read_bytes())
            else:
                return None
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"the sizes that are stated in {folder} cannot be used: {error!r}") from None
    return total


def _loader_options(given: Arguments) -> dict[str, Any]:
    workers, columns = given.get("workers", default=0), {}
    for member, (option, usual) in _USUAL_MEMBERS.items():
        if (name := given.get(option, default=usual)) != usual:
            if ";" in name:
                raise UsageError(f"args.{option} can name only one member, not {name!r}")
            columns[member] = name
    return {
        "batch_size": given.get("batch_size", default=64),
        "num_workers": workers,
        "persistent_workers": workers > 0 and given.get("persistent_workers", default=True),
        "columns": columns,
        **given.pick(LOADER_OPTIONS),
    }


def _pairs(given: Arguments, images: ImageProcessor, tokenizer: Any) -> "_ClipPairs":
    for option in _UNSUPPORTED:
        if given.get(option):
            raise UsageError(f"args.{option} is not supported: use open_clip's own get_data for it")
    if not callable(tokenizer):
        raise UsageError(f"tokenizer must be what open_clip.get_tokenizer gives, not {tokenizer!r:.80}")
    return _ClipPairs(as_route(images), tokenizer, named="use_naflex" in given)


@dataclass(eq=False)
class _ClipPairs(ImageTask[tuple[torch.Tensor, torch.Tensor]]):
    """`(images, texts)`, or with `named` the dict of `image` and `text` that open_clip takes from version 4."""

    images: Route
    tokenizer: Any
    named: bool

    members = IMAGE_MEMBERS | {"txt"}

    def _row(self, sample: Sample, rng: np.random.Generator) -> ImageRow:
        return ImageRow(
            self.images.plan(sample.only_image(), rng, partial(leeway_of, sample)), {"caption": caption_of(sample)}
        )

    def _batch(self, images: torch.Tensor, columns: dict[str, list[Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        return images, self.tokenizer(columns["caption"])

    def to_floats(self, batch: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images.finish(batch[0]), batch[1]

    def finish(self, batch: tuple[torch.Tensor, torch.Tensor]) -> Any:
        images, texts = self.to_floats(batch)
        return {"image": images, "text": texts} if self.named else (images, texts)

    def settings(self) -> dict[str, Any]:
        return self.images.settings()
