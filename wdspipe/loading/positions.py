"""Where a rank stands: its count of epochs and steps, and what is still to be read.

These hold positions, never samples. A reader is a worker's share of the data, or one of a fixed number of `lanes`.
A rank has a `RankState`, its readers each a `ReaderState`, those a `SourceState` for each source, and those a
`Backlog` for each of the source's `Plan`s.
"""

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdspipe.loading.plans.blocks import Backlog
from wdspipe.loading.plans.plan import Plan

About = dict[str, Any]
"""What a state says of a source, as `stored.describe_sources` writes it."""


@dataclass
class Epochs:
    """A rank's count of its batches, which says when iterations and epochs end.

    Attributes:
        steps: the most batches in an iteration.
        step: batches handed over in this epoch.
        paused_at: the step at which `steps` last ended an iteration within this pass.
        total_steps: batches since the run began, which is what schedules follow.
        just_resumed: it comes from a state, and no iteration has begun since.
    """

    steps: int | None
    endless: bool
    epoch: int = 0
    step: int = 0
    paused_at: int = 0
    total_steps: int = 0
    just_resumed: bool = False

    @property
    def is_spent(self) -> bool:
        """The iteration has given its `steps` batches, and has not yet been asked for its end."""
        return self.steps is not None and self.step - self.paused_at >= self.steps

    def begin(self, epoch: int) -> "Epochs":
        """The count at the start of another pass."""
        total_steps = epoch * self.steps if self.endless and self.steps else self.total_steps
        return Epochs(self.steps, self.endless, epoch, total_steps=total_steps)

    def open_iteration(self, pass_batches: int | None) -> bool:
        """Begin an iteration, and say whether it goes on into the next pass if it finds this one at its end.

        zip() and some trainers stop after len() batches without asking for the end, and then expect a whole epoch.
        The first iteration after a resume is the rest of the saved one, which may be empty.
        """
        is_first, self.just_resumed = self.just_resumed, False
        if self.is_spent and not is_first:
            self.end_steps()
        return self.step > 0 and (self.step == self.paused_at or (not is_first and self.step == pass_batches))

    def count_batch(self) -> None:
        self.step += 1
        self.total_steps += 1

    def end_steps(self) -> None:
        """Close an iteration that is spent. An endless stream runs on into the next epoch."""
        if self.endless:
            self.epoch, self.step = self.epoch + 1, 0
        else:
            self.paused_at = self.step


@dataclass
class SourceState:
    """A reader's work on one source.

    Attributes:
        given: the samples or tokens in its rows since the weights last changed, which steers the mix.
        usable: in a finite mix, the share of its last block that was not skipped. Skips count as given, so that all
            sources last to the end of the epoch.
        row_numbers: where sources share rows: for each of its samples that wait in a window, the row that it is in.
    """

    backlogs: list[Backlog]
    given: float = 0
    is_begun: bool = False
    row_numbers: bytes = b""
    usable: float = 1


@dataclass
class ReaderState:
    """One reader's work. `opened` is how many blocks it has opened."""

    sources: list[SourceState]
    opened: int = 0


@dataclass
class SourceRecord:
    """What all readers and ranks have in common about a source.

    Attributes:
        number: it seeds the source's order and draws, and stays when others come and go.
        plans: the last is the present one. Any before it have passes to finish.
        row_size: the mean samples or tokens in a row, measured where a mix has several kinds of batch.
        about: the state's description of it, which is kept while the source is out of the mix. Otherwise empty.
    """

    number: int
    plans: list[Plan]
    row_size: float | None = None
    about: About = field(default_factory=dict, compare=False, repr=False)


class RankLayout(NamedTuple):
    """A rank's place. `readers` is for each rank: its workers, 1 without any, or its share of the lanes."""

    rank: int
    world_size: int
    readers: int
    batch_size: int

    @property
    def all_readers(self) -> int:
        return self.world_size * self.readers

    @property
    def reader_numbers(self) -> range:
        """This rank's. Neighbouring numbers are on different ranks, which spreads any remainder over them."""
        return range(self.rank, self.all_readers, self.world_size)


@dataclass
class RankState:
    """Where a rank stands, as of the last batch that it handed over. Prefetched batches do not count.

    Attributes:
        sources: those of the mix in their order, then any that have left it.
        readers: pickled, as they arrive with every batch and are seldom looked at.
        turn: which of its readers gives the next batch; with lanes, which of all gives the next row.
        is_redealt: this pass began on another layout or other data, so its length is not the usual one.
    """

    layout: RankLayout
    epochs: Epochs
    sources: list[SourceRecord]
    readers: list[bytes]
    turn: int = 0
    is_redealt: bool = False

    def unpickle_readers(self) -> list[ReaderState]:
        return [pickle.loads(reader) for reader in self.readers]
