"""The ranks of a job under torchrun. They share out the work, and the first one minds the output."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from wdspipe.errors import UsageError, WdspipeError

T = TypeVar("T")

_PATIENCE = timedelta(days=30)
"""One rank may finish long before another. The launcher notices a dead one."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    group: Any = None

    def gathered(self, own: T) -> list[T]:
        """Every rank's value, once all have come here."""
        values = [own] * self.count
        if self.count > 1:
            from torch import distributed

            distributed.all_gather_object(values, own, self.group)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """The first rank acts. All get its result, or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except (WdspipeError, OSError) as error:
                outcome = error
        result: T = self.gathered(outcome)[0]
        if isinstance(result, Exception):
            raise result
        return result


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Each gets its own GPU as "cuda". A lone process imports no torch."""
    loaded: Any = sys.modules.get("torch.distributed")
    has_group = loaded is not None and loaded.is_available() and loaded.is_initialized()
    if not has_group and os.environ.get("WORLD_SIZE", "1") in ("", "1"):
        yield Ranks()
        return
    import torch
    from torch import distributed

    if not has_group:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        try:
            distributed.init_process_group("gloo")
        except ValueError as error:
            raise UsageError(f"WORLD_SIZE is set, but no ranks meet: use torchrun, or unset it ({error})") from None
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    group = distributed.new_group(timeout=_PATIENCE, backend="gloo")
    yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)
    distributed.destroy_process_group(group)
