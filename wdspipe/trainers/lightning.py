"""`DataModule`: loaders for Lightning."""

import copy
import math
import sys
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from wdspipe.errors import StateError, UsageError, require
from wdspipe.loading.loader import Loader, offer_device, stream_of
from wdspipe.loading.weights import learned_count, sum_gradients_once

__all__ = ["DataModule"]

# Lightning comes under two names, whose classes do not mix.
_IS_STANDALONE = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
_lightning: Any = require(
    "pytorch_lightning" if _IS_STANDALONE else "lightning.pytorch", extra="lightning", purpose="DataModule"
)
_Base: Any = _lightning.LightningDataModule
_Callback: Any = _lightning.Callback

_STATE_VERSION = 1


class DataModule(_Base):  # type: ignore[misc]
    """Loaders for `trainer.fit(model, datamodule=...)`, whose checkpoints then resume the data exactly, on any layout.

    Each loss is taken for a mean over its batch's learned tokens, or else rows. Gradients are weighed by those counts.

    Args:
        train: where Lightning knows an epoch's length it gets just that many batches, if need be from the next pass.
        val, test: a loader, or a list of them. They are set to `restart`, so every run sees the same samples.
        allow_changes: resume although the weights, shards or task settings have changed.
    """

    def __init__(
        self,
        train: Loader | None = None,
        val: Loader | Sequence[Loader] = (),
        test: Loader | Sequence[Loader] = (),
        *,
        allow_changes: bool = False,
    ) -> None:
        super().__init__()
        self._train = None if train is None else _Training(_checked(train), self)
        self._val, self._test = _restarting(val), _restarting(test)
        if any(loader is train for loader in self._val + self._test):
            raise UsageError("the training loader cannot also validate, as that would move it: build a second one")
        self._allow_changes = allow_changes

    def train_dataloader(self) -> "_Training":
        if self._train is None:
            raise UsageError("this DataModule was given no loader to train on")
        self._join_trainer()
        return self._train

    def val_dataloader(self) -> list[Loader]:
        self._join_trainer()
        return self._val

    def test_dataloader(self) -> list[Loader]:
        self._join_trainer()
        return self._test

    def state_dict(self) -> dict[str, Any]:
        """All ranks' states, since only rank 0's checkpoint is written."""
        if self._train is None:
            return {}
        return {"version": _STATE_VERSION, "states": self._train.states()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._train is None or self.trainer.state.fn != "fit":  # Testing a checkpoint needs no position.
            return
        if state_dict.get("version") != _STATE_VERSION:
            raise StateError("the checkpoint's data position was saved by another release of wdspipe: upgrade it")
        self._join_trainer()
        self._train.load(state_dict["states"], allow_changes=self._allow_changes)

    def _join_trainer(self) -> None:
        """Give the loaders this process's share and device, and the trainer our callback. Its ranks exist by now."""
        if self.trainer is None:
            return
        if not any(isinstance(callback, _Weighing) for callback in self.trainer.callbacks):
            self.trainer.callbacks.insert(0, _Weighing())
        share = self.trainer.distributed_sampler_kwargs
        for loader in [*self._val, *self._test] + ([self._train.loader] if self._train else []):
            if share:
                stream_of(loader).place(share["rank"], share["num_replicas"])
            offer_device(loader, self.trainer.strategy.root_device)


class _Fetched(NamedTuple):
    """A batch, with the loader's state from before it, and how many tokens or rows its loss is a mean over."""

    state: dict[str, Any]
    batch: Any
    is_filler: bool
    learned: int


class _Training:
    """The training loader as Lightning iterates it.

    Batches are fetched before they are trained on: by Lightning where there is no length, and by us to weigh those of
    one optimizer step. A checkpoint must hold the state from before the first of those.
    """

    def __init__(self, loader: Loader, module: DataModule) -> None:
        self.loader = loader
        self._module = module
        self._fetching: Iterator[_Fetched] = iter(())
        self._unbegun: deque[_Fetched] = deque()
        self._unsent: deque[_Fetched] = deque()  # The last of those, which Lightning has not yet asked for.
        self._weights: deque[float] = deque()

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._unbegun:  # The last epoch was ended early.
            self.load(self.states())
        self._weights.clear()
        fetching = self._fetching = self._fetch()
        try:
            while self._unsent or self._fetch_ahead(1):
                yield self._unsent.popleft().batch
        finally:
            fetching.close()

    def begin(self, number: int) -> tuple[float, bool]:
        """The weight of the epoch's batch that Lightning now trains on, and whether it is a filler."""
        if not self._weights:
            trainer = self._module.trainer
            accumulated = trainer.accumulate_grad_batches
            in_step = int(min(accumulated - number % accumulated, trainer.num_training_batches - number))
            self._fetch_ahead(max(in_step - len(self._unbegun), 0))
            weights = stream_of(self.loader).loss_weights([each.learned for each in islice(self._unbegun, in_step)])
            self._weights.extend(weight * accumulated for weight in weights)  # Lightning divides by that.
        return self._weights.popleft(), self._unbegun.popleft().is_filler

    def states(self) -> list[dict[str, Any]]:
        """All ranks', after the last batch that Lightning has trained on."""
        return stream_of(self.loader).all_states(self._unbegun[0].state if self._unbegun else self.loader.state_dict())

    def load(self, states: Sequence[Mapping[str, Any]], allow_changes: bool = False) -> None:
        self.loader.load_state_dict(states, allow_changes=allow_changes)
        self._unbegun.clear()
        self._unsent.clear()

    def _fetch_ahead(self, most: int) -> int:
        fetched = list(islice(self._fetching, most))
        self._unbegun.extend(fetched)
        self._unsent.extend(fetched)
        return len(fetched)

    def _fetch(self) -> Generator[_Fetched, None, None]:
        """One pass, or with a length pass after pass: Lightning does not validate after an epoch that ends short."""
        state = self.loader.state_dict()
        while True:
            for batch in self.loader:
                is_filler = self.loader.is_filler
                yield _Fetched(state, batch, is_filler, 0 if is_filler else learned_count(batch))
                state = self.loader.state_dict()
            if not 0 < float(self._module.trainer.num_training_batches) < math.inf:
                return


class _Weighing(_Callback):  # type: ignore[misc]
    """Scales each batch's gradient by its weight, and undoes what a filler has added to metrics."""

    def __init__(self) -> None:
        self._weight = 1.0
        self._before_filler: dict[int, dict[str, Any]] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        sum_gradients_once(module.modules())

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._weight, training = 1.0, trainer.train_dataloader
        if isinstance(training, _Training) and batch is not None:  # None where a step takes its batches itself.
            self._weight, is_filler = training.begin(batch_idx)
            self._begin(trainer, training.loader, is_filler)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if (weight := self._weight) != 1:
            loss.register_hook(lambda gradient: gradient * weight)

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if isinstance(loaders, list) and isinstance(loader := loaders[dataloader_idx], Loader):
            self._begin(trainer, loader, batch_idx >= stream_of(loader).real_batches)

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if self._before_filler is not None:
            for metric in _metrics(trainer):
                for name, value in self._before_filler.get(id(metric), metric._defaults).items():
                    value = copy.deepcopy(value)
                    setattr(metric, name, value if isinstance(value, list) else value.to(metric.device))
            self._before_filler = None
        for logged in trainer._results.values():  # Lightning would round down the mean of the ranks' whole counts.
            if hasattr(logged, "cumulated_batch_size"):
                logged.cumulated_batch_size = logged.cumulated_batch_size.float()

    on_test_batch_start = on_validation_batch_start
    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def _begin(self, trainer: Any, loader: Loader, is_filler: bool) -> None:
        stream_of(loader).is_filler = is_filler  # It told of a batch that was fetched ahead.
        if is_filler:
            self._before_filler = {id(metric): copy.deepcopy(metric.metric_state) for metric in _metrics(trainer)}


def _metrics(trainer: Any) -> list[Any]:
    """The module's torchmetrics, and those in which Lightning sums what is logged."""
    from torchmetrics import Metric

    candidates = [*trainer.lightning_module.modules(), *trainer._results.values()]
    return [each for each in candidates if isinstance(each, Metric)]


def _checked(loader: Any) -> Loader:
    if not isinstance(loader, Loader):
        raise UsageError(f"DataModule takes wdspipe.Loader objects, not a {type(loader).__name__}")
    return loader


def _restarting(given: Any) -> list[Loader]:
    if given is None:
        return []
    loaders = list(given) if isinstance(given, list | tuple) else [given]
    for loader in loaders:
        _checked(loader).restart = True
    return loaders
