"""`Loader`: shards to batches, and what frameworks expect of it."""

import copy
import inspect
import json
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import reduce
from itertools import islice
from operator import itemgetter
from typing import Any, NoReturn, TypeVar

import torch
import webdataset as wds
from torch.utils.data import IterableDataset, get_worker_info

from wdspipe.errors import UsageError, check_choice, check_count
from wdspipe.loading.config import LoaderConfig, MixBy, Pacing, Uneven
from wdspipe.loading.counters import make_stats
from wdspipe.loading.device import as_device
from wdspipe.loading.forecast import forecast
from wdspipe.loading.locate import LocatedSource, locate_sources
from wdspipe.loading.mix import ShardsOrMix, read_mix
from wdspipe.loading.ranks import check_rank, is_distributed
from wdspipe.loading.state.stored import write_state
from wdspipe.loading.stream import Stream
from wdspipe.loading.weights import learned_count
from wdspipe.samples.transforms import Transform
from wdspipe.shards.reading import OnError
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.tasks.task import Task

Self = TypeVar("Self", bound="Loader")

_MOST_PREFETCHED = 512
_SAVING_SECONDS = 20


def _start_method(sources: Sequence[LocatedSource]) -> str | None:
    """Linux forks, as before Python 3.14, so that a script needs no `__main__` guard. None leaves the user's choice."""
    remote = (shard for source in sources if not source.is_local for shard in source.shards)
    if any(urls.scheme(shard.url) == "hdfs" for shard in remote):
        return "spawn"  # The Java machine behind HDFS does not survive a fork.
    is_default = multiprocessing.get_start_method(allow_none=True) in (None, multiprocessing.get_all_start_methods()[0])
    return "fork" if is_default and sys.platform == "linux" else None


def _optional_count(name: str, count: int | None) -> int | None:
    """As a plain int, which a state can hold."""
    if count is None:
        return None
    check_count(name, count)
    return int(count)


def _refused(alternative: str) -> Callable[..., NoReturn]:
    def method(self: "Loader", *arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(f"this method of a WebLoader would break exact counts and resuming: {alternative}")

    return method


class Loader(wds.WebLoader):  # type: ignore[misc]
    """Iterating gives one pass over the shards, divided among ranks and workers. See `docs/loading.md`.

    Args:
        shards: files, folders, patterns or URLs, or a mix (`docs/mixing.md`): a list of
            `MixSource`s, a mapping to weights, or a list of `{name, data_path, weight}`, which may be a JSON file.
        task: what samples become, such as `GroundedCaptions(tokenizer)`. None if every source has its own.
        batch_size: rows in a batch, on each rank.
        seed: the same on all ranks.
        resampled: chain freshly shuffled passes without end.
        steps: end each iteration after this many batches. The next goes on from there.
        restart: every iteration is the same pass from its beginning, as validation wants.
        mix_by: whether a mix's weights are shares of the "samples" or of the "tokens".
        lanes: cut an endless stream into this many, so that a step has the same rows on any workers and ranks.
        num_samples: use only the first this many stored samples; in a mix, of each source.
        rank, world_size, group: by default the data-parallel ones, of the trainer or of torch.distributed.
        uneven: what happens when a rank runs out first: it gets fillers ("fill", the default in a job), the
            others drop their rest ("drop"), or it just stops ("allow").
        rank_timeout: seconds to wait for the other ranks at each step of a finite pass.
        on_error: count and skip bad data ("skip"), or stop at it ("raise").
        patience: give up on a source after about this many unusable samples in a row.
        columns: members to rename, as `{"jpg": "input.jpg"}`.
        transform: `f(sample, rng)` gives the sample that the task gets, or None to leave it out.
        storage: time-outs, retries and the cache for remote shards.
        block_samples: how many samples a worker shuffles and packs together. By default they fill at most 128 MB.
        device: batches arrive there. Pixels travel as bytes, and become floats on it.
        num_workers, drop_last, pin_memory, prefetch_factor, persistent_workers, multiprocessing_context,
            worker_init_fn, timeout: as in torch's `DataLoader`.
    """

    def __init__(
        self,
        shards: ShardsOrMix,
        task: Task[Any, Any] | None,
        *,
        batch_size: int,
        num_workers: int = 0,
        seed: int = 0,
        shuffle: bool = True,
        resampled: bool = False,
        steps: int | None = None,
        restart: bool = False,
        mix_by: MixBy = "samples",
        lanes: int | None = None,
        num_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        uneven: Uneven | None = None,
        rank_timeout: float = 1800,
        on_error: OnError = "skip",
        patience: int = 20_000,
        columns: Mapping[str, str] | None = None,
        transform: Transform | None = None,
        storage: Storage | None = None,
        block_samples: int | None = None,
        device: torch.device | str | int | None = None,
        drop_last: bool = False,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
        timeout: float = 0,
    ) -> None:
        check_count("batch_size", batch_size)
        check_count("patience", patience)
        check_count("num_workers", num_workers, least=0)
        check_count("seed", seed, least=0)
        steps = _optional_count("steps", steps)
        lanes = _optional_count("lanes", lanes)
        num_samples = _optional_count("num_samples", num_samples)
        block_samples = _optional_count("block_samples", block_samples)
        prefetch_factor = _optional_count("prefetch_factor", prefetch_factor)
        check_rank(rank, world_size)
        check_choice("mix_by", mix_by, ("samples", "tokens"))
        check_choice("on_error", on_error, ("skip", "raise"))
        check_choice("uneven", uneven, (None, "fill", "drop", "allow"))

        mix, weights, idle_sources = read_mix(shards, task, storage or Storage(), endless=resampled)
        sources = locate_sources(mix, {"task": task, "columns": columns, "transform": transform}, storage, num_samples)
        if weights.passes:
            weights = weights.for_sizes([samples for samples, _ in map(LocatedSource.count, sources)])
        config = LoaderConfig(
            sources=sources,
            weights=weights,
            idle_sources=idle_sources,
            mix_by=mix_by,
            lanes=lanes,
            batch_size=int(batch_size),
            seed=int(seed),
            shuffle=bool(shuffle),
            resampled=bool(resampled),
            drop_last=drop_last,
            on_error=on_error,
            block_samples=block_samples,
            patience=patience,
        )
        if prefetch_factor is None and num_workers:
            rows = max(source.task.prefetch_rows for source in config.sources)
            prefetch_factor = min(max(rows // batch_size, 2), _MOST_PREFETCHED)
        if multiprocessing_context is None and num_workers:
            multiprocessing_context = _start_method(config.sources)
        pacing = Pacing(
            steps=steps,
            rank=rank,
            world_size=world_size,
            group=group,
            uneven=uneven,
            rank_timeout=rank_timeout,
            pin_memory=pin_memory,
            worker_options={
                "num_workers": int(num_workers),
                "prefetch_factor": prefetch_factor,
                "persistent_workers": persistent_workers,
                "multiprocessing_context": multiprocessing_context,
                "worker_init_fn": worker_init_fn,
                "timeout": timeout,
            },
        )
        wds.DataPipeline.__init__(self)
        self.batch_size = batch_size
        self._stream = Stream(config, pacing, bool(restart))
        self.device = device
        self._functions: tuple[Callable[[Any], Any], ...] = ()
        if lanes and (world_size or is_distributed()):
            _ = self._stream.ranks  # Which refuses a number that does not divide them.

    def __iter__(self) -> Iterator[Any]:
        _refuse_wrapping()
        with closing(self._stream.batches()) as batches:
            for batch in batches:
                yield self._mapped(batch)

    iterator = __iter__

    def accumulated(self, batches: int = 1) -> Iterator[list[tuple[Any, float]]]:
        """An epoch's optimizer steps, each a list of up to this many pairs of a batch and its weight.

        Multiply each batch's mean loss by its weight. Gradients that are summed over the step and averaged over the
        ranks are then those of one process with all the rows in one batch. Every rank must iterate it.
        """
        check_count("batches", batches)
        counted = ((batch, 0 if self.is_filler else learned_count(batch)) for batch in self)
        while step := list(islice(counted, batches)):
            weights = self._stream.loss_weights([count for _, count in step])
            yield [(batch, weight) for (batch, _), weight in zip(step, weights, strict=True)]

    def __len__(self) -> int:
        """`steps`, or the batches of a pass where they can be counted: indexed data, and one sample to a row."""
        if self._stream.length is None:
            raise TypeError("this loader's length is not known in advance: pass steps= to give it one")
        return self._stream.length

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """It advances when a pass is exhausted; for a resampled stream, after every `steps` batches."""
        return self._stream.state.epochs.epoch

    @property
    def step(self) -> int:
        """The batches handed over in this epoch."""
        return self._stream.state.epochs.step

    @property
    def restart(self) -> bool:
        """Whether every iteration is the same pass from its beginning."""
        return self._stream.restart

    @restart.setter
    def restart(self, restart: bool) -> None:
        self._stream.restart = bool(restart)

    @property
    def device(self) -> torch.device | None:
        """Where batches arrive. It may be set at any time, and no batch is lost by that."""
        return self._stream.supply.device

    @device.setter
    def device(self, device: torch.device | str | int | None) -> None:
        self._stream.supply.send_to(as_device(device))

    @property
    def is_filler(self) -> bool:
        """Whether the last batch was a filler, for tasks whose batches have no field to say so."""
        return self._stream.is_filler

    def set_epoch(self, epoch: int) -> None:
        """Start that pass. The current epoch changes nothing, so this is safe after a resume."""
        check_count("epoch", epoch, least=0)
        self._stream.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """This rank's position and counts after the last batch handed over, as small JSON data."""
        return write_state(self._stream.config, self._stream.state, self._stream.counters)

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, allow_changes: bool = False
    ) -> None:
        """Go on from this rank's state. For other workers, ranks, batch size or shards, give all ranks' in a list.

        With `allow_changes`, other weights, sources, shards and task settings are taken up, and logged.
        """
        self._stream.load_state(state, allow_changes)

    def checkpointable(self, *, allow_changes: bool = False) -> "Checkpointable":
        """The object to give `torch.distributed.checkpoint`. It loads on any layout."""
        return Checkpointable(self, allow_changes)

    def stats(self) -> dict[str, Any]:
        """This rank's counts since the loader was built, or since the start of the run that it resumed."""
        return make_stats(self._stream.config, self._stream.state, self._stream.counters)

    def plan(self, steps: int | None = None) -> dict[str, Any]:
        """What all ranks will see in an epoch, or in the run's first `steps`. See `docs/loading.md`.

        It loads no image, asks no other rank, and leaves the loader's position as it is.
        """
        stream = self._stream
        return forecast(stream.config, stream.pacing, stream.layout, self.epoch, _optional_count("steps", steps))

    def rebuild(self, address: Mapping[str, Any]) -> Any:
        """The batch that had this `address`, on any ranks and workers. The loader's position stays as it is.

        Raises:
            StateError: the address is of other data, or of another seed or task.
        """
        return self._mapped(self._stream.rebuild(address))

    def map(self: Self, function: Callable[[Any], Any], handler: Any = None) -> Self:
        """A loader that gives `function(batch)`, and shares this one's position and counts."""
        if handler not in (None, wds.reraise_exception):
            raise UsageError("a handler would drop batches that are counted as delivered: raise Skip in the task")
        mapped = copy.copy(self)
        mapped._functions = (*self._functions, function)
        return mapped

    def close(self) -> None:
        """End any workers. The position is kept, and iterating starts new ones."""
        self._stream.close()

    def _mapped(self, batch: Any) -> Any:
        return reduce(lambda value, function: function(value), self._functions, batch)

    # From these Accelerate's `skip_first_batches` builds a `DataLoader` of its own. That groups `batch_size` items of
    # `dataset`, and gives them to `collate_fn`. Our batches are whole, so each comes that often, and one is taken.
    collate_fn, drop_last, prefetch_factor = itemgetter(0), False, None

    @property
    def dataset(self) -> IterableDataset[Any]:
        return _Epoch(self)

    shuffle = _refused("a Loader shuffles by itself; raise block_samples for a wider shuffle")
    batched = listed = unbatched = unlisted = _refused("set batch_size; batches already mix many shards")
    select = rsample = _refused("pass a transform that gives None for the others")
    slice = with_length = _refused("pass steps")
    with_epoch = repeat = _refused("pass resampled=True, and steps for the batches of an epoch")
    compose = append = _refused("use .map(function) for batches, or transform= for samples")
    map_dict = map_tuple = to_tuple = _refused("use .map(function)")
    decode = _refused("the task decodes")
    rename = _refused("pass columns")


class Checkpointable:
    """All ranks' states as one string, since `torch.distributed.checkpoint` keeps only one rank's plain values.

    It also iterates as its loader does, for frameworks that save the state of whatever they are given to iterate.
    """

    def __init__(self, loader: Loader, allow_changes: bool = False) -> None:
        self._loader = loader
        self._allow_changes = allow_changes

    def __iter__(self) -> Iterator[Any]:
        """From a state saved at an epoch's last step it gives the next epoch, and not an empty rest."""
        is_empty_rest = self._loader.step > 0
        for batch in self._loader:
            is_empty_rest = False
            yield batch
        if is_empty_rest:
            yield from self._loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, str]:
        """A collective: every rank must call it."""
        ranks = self._loader._stream.saving_ranks
        # Accelerate lets the main process save alone. Where all save, that one comes last, as it has written the model.
        if len(ranks.members) > 1 and _is_called_from("accelerate.checkpointing"):
            is_main = torch.distributed.get_rank() == 0
            if not ranks.meet("saving", _SAVING_SECONDS if is_main else 0).all_came and is_main:
                raise UsageError(
                    "the checkpoint needs every rank's place in the data, and only this one has come to save it: "
                    "call accelerator.save_state on all processes, not under `if accelerator.is_main_process`"
                )
        return {"states": json.dumps(self._loader._stream.all_states(self._loader.state_dict()))}

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        self._loader.load_state_dict(json.loads(state_dict["states"]), allow_changes=self._allow_changes)


def stream_of(loader: Loader) -> Stream:
    """For the adapters in `trainers`."""
    return loader._stream


def offer_device(loader: Loader, device: torch.device) -> None:
    """Send batches to a trainer's GPU, unless the user has chosen a device, or has functions that expect the CPU."""
    if loader.device is None and not loader._functions and device.type == "cuda":
        loader.device = device


class _Epoch(IterableDataset[Any]):
    """The loader's epoch from its beginning, so that skipping is right whether or not a state was loaded first."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._loader):
            if number == 0:
                yield from [_Delivered()] * ((self._loader.step - 1) * self._loader.batch_size)
            yield from [batch] * self._loader.batch_size


class _Delivered:
    """Stands for a batch from before the loaded state, which is there only to be skipped."""

    def _refuse(self, *arguments: Any) -> Any:
        raise UsageError(
            "skip_first_batches skipped fewer batches than the loader's state had delivered: "
            "the state is enough, so iterate the loader itself"
        )

    __getattr__ = __getitem__ = __iter__ = _refuse


def _is_called_from(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _refuse_wrapping() -> None:
    """Raise if the caller is being iterated by a `DataLoader` that would repeat its batches or batch them again."""
    if get_worker_info() is not None:
        raise UsageError("a Loader has workers of its own: iterate it directly, not through a DataLoader")
    # Nothing but the stack tells a data set who iterates it, and that trainer may train on such batches in silence.
    frame, is_batched_again = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__")
        if module == "torch.utils.data._utils.fetch":
            is_batched_again = getattr(frame.f_locals.get("self"), "auto_collation", False)
        elif module == "transformers.trainer" and is_batched_again:
            raise UsageError(
                "transformers.Trainer would batch a Loader's batches again, and could not resume it: "
                "use wdspipe.Trainer, which takes the same arguments"
            )
