"""How a Flamingo-style trainer tells its data which epoch it is."""

import math
from dataclasses import dataclass
from typing import Any

from wdspipe.errors import check_count
from wdspipe.loading.loader import Loader
from wdspipe.processes import SharedNumber


def epoch_batches(samples: int, step_samples: int, workers: int = 1, *, floor: bool = False) -> int:
    """An epoch's batches, rounded to a multiple of the workers as OpenFlamingo and open_clip round them.

    OpenFlamingo's loop needs its two loaders equally long, which for some sizes they are only after this.
    """
    rounded, workers = math.floor if floor else math.ceil, max(workers, 1)
    return max(rounded(samples / (step_samples * workers)), 1) * workers


class SharedEpoch:
    """An epoch number that running workers see change, whether they were forked or spawned."""

    def __init__(self, epoch: int = 0) -> None:
        self._number = SharedNumber(epoch)

    def set_value(self, epoch: int) -> None:
        self._number.value = epoch

    def get_value(self) -> int:
        return int(self._number.value)


@dataclass
class DataInfo:
    """What `get_data` returns. It can also hold a hand-built loader, with the `SharedEpoch` of its shards."""

    dataloader: Any
    sampler: Any = None
    shared_epoch: "SharedEpoch | TrainerLoader | None" = None

    def set_epoch(self, epoch: int) -> None:
        if self.shared_epoch is not None:
            self.shared_epoch.set_value(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


class TrainerLoader(Loader):
    """An endless `Loader` on which a loaded state wins over `set_epoch`, until it is iterated.

    CoVLM's trainer passes its step count to `set_epoch` when it resumes, which would otherwise discard the state.
    """

    def __init__(self, *arguments: Any, num_batches: int, num_samples: int, **options: Any) -> None:
        super().__init__(*arguments, resampled=True, steps=num_batches, **options)
        self.num_batches = num_batches
        self.num_samples = num_samples

    def set_epoch(self, epoch: int) -> None:
        check_count("epoch", epoch, least=0)
        # zip() leaves its later loaders on their last batch. The next epoch goes on from there, and loses nothing.
        goes_on = epoch == self.epoch + 1 and self.step >= self.num_batches
        if goes_on or not self._stream.state.epochs.just_resumed:
            super().set_epoch(epoch)

    def set_value(self, epoch: int) -> None:
        """With `get_value`, it serves as its own `SharedEpoch`."""
        self.set_epoch(epoch)

    def get_value(self) -> int:
        return self.epoch
