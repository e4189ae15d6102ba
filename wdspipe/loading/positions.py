"""What is still to be read. A reader is a worker's share of the data, or one of a fixed number of `lanes`.

These hold positions, never samples. A rank has a `RankState`, its readers each a `ReaderState`, those a
`SourceState` for each source, and those a `Backlog` for each of the source's `Plan`s.
"""

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdspipe.loading.epochs import Epochs
from wdspipe.loading.plans.blocks import Backlog
from wdspipe.loading.plans.plan import Plan

About = dict[str, Any]
"""What a state says of a source, as `stored.describe_sources` writes it."""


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
