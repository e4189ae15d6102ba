"""The stages in data order: `deliveries` runs in each worker, and `finish` in the trainer's process.

Workers take turns to give whole batches. With lanes they give rows: the lanes of all ranks give one each in turn, and
a step is the next `world_size * batch_size` of those.
"""

import pickle
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count, product
from typing import Any, NamedTuple

from xxhash import xxh32_hexdigest

from wdspipe.errors import WdspipeError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.device import Destination
from wdspipe.loading.positions import RankLayout, RankState, ReaderState, SourceRecord
from wdspipe.loading.stages.batch import BucketBatcher, Mixer, WindowBatcher
from wdspipe.loading.stages.kinds import planned_kind, steps_between
from wdspipe.loading.stages.prepare import RowPiece, collate_rows
from wdspipe.loading.stages.rows import SourceRows
from wdspipe.storage.retry import waits


class Assignment(NamedTuple):
    """Where a worker starts.

    Attributes:
        readers: their pickled states, by their places among the rank's readers.
        step, stride: the step of its first delivery, and the steps from each to the next.
        turn: the rank's, as it stood when the workers started.
    """

    layout: RankLayout
    sources: Sequence[SourceRecord]
    readers: dict[int, bytes]
    step: int
    stride: int
    turn: int

    def lanes_at(self, step: int) -> dict[int, int]:
        """The places of the worker's rows in that step's batch, each with the lane that gives it."""
        rank, world_size, own_lanes, batch_size = self.layout
        first_of_step = self.turn + (step - self.step) * world_size * batch_size
        first_of_rank = (first_of_step - rank + world_size - 1) // world_size
        lanes = ((first_of_rank + place) % own_lanes for place in range(batch_size))
        return {place: lane for place, lane in enumerate(lanes) if lane in self.readers}


class Contents(NamedTuple):
    """What a batch holds, whatever its task has made of that. `room` is what its rows could, if they are packed."""

    keys: Sequence[str] = ()
    sources: Sequence[str] = ()
    tokens: int = 0
    room: int = 0


@dataclass
class Delivery:
    """What a worker gives for one step, with the states of its readers after it.

    Attributes:
        rows: with lanes, or in a rehearsal, in place of a batch: the worker's rows, by their places in the batch.
        addresses, digest: the batch's pieces, row by row, and a digest of their keys, lengths and `changes`.
        has_ended: there is no batch, and will be no more.
        error: there is no batch, for this reason.
    """

    counters: Counters
    kind: int = 0
    readers: dict[int, bytes] = field(default_factory=dict)
    batch: Any = None
    rows: dict[int, list[RowPiece]] = field(default_factory=dict)
    addresses: list[list[list[int | None]]] = field(default_factory=list)
    digest: str = ""
    contents: Contents = field(default_factory=Contents)
    has_ended: bool = False
    error: BaseException | None = None


def assign(config: LoaderConfig, state: RankState, workers: int) -> list[Assignment]:
    """One for each worker that is needed, in the order in which they answer."""
    step, readers, turn = state.epochs.total_steps, list(enumerate(state.readers)), state.turn
    if config.lanes:
        workers = min(max(workers, 1), len(readers))
        return [
            Assignment(state.layout, state.sources, dict(readers[n::workers]), step, 1, turn) for n in range(workers)
        ]
    return [
        Assignment(state.layout, state.sources, dict([reader]), step + later, len(readers), turn)
        for later, reader in enumerate(readers[turn:] + readers[:turn])
    ]


def deliveries(config: LoaderConfig, assignment: Assignment) -> Generator[Delivery, None, None]:
    """A worker's share of every step, without end. Closing it releases its files."""
    records, size = assignment.sources, 1 if config.lanes else config.batch_size
    states: dict[int, ReaderState] = {reader: pickle.loads(state) for reader, state in assignment.readers.items()}
    with ExitStack() as opened:
        batchers: dict[tuple[int, int], BucketBatcher | WindowBatcher] = {}
        shares, waited = config.weights.shares(assignment.step), waits()
        for (reader, state), (kind, places) in product(states.items(), enumerate(config.kinds)):
            # Read a block, prepare its samples, shuffle them, and pack them into rows.
            sources = [SourceRows(config, place, records[place], state) for place in places]
            for source in sources:
                opened.enter_context(closing(source))
                if shares[source.place]:
                    source.start_reading()
            # Mix the sources' rows by their weights.
            mixer = Mixer(config, sources, assignment.layout.reader_numbers[reader])
            if config.shares_rows[places[0]]:
                # Those were single samples. Pack them now, and decode the images of a batch.
                pace = partial(steps_between, config, records, assignment.layout, kind)
                batchers[reader, kind] = WindowBatcher(config, mixer, size, pace)
            else:
                # Sort them into buckets, and decode the images of a full one.
                batchers[reader, kind] = BucketBatcher(config, mixer, size)

        for step in count(assignment.step, assignment.stride):
            # Choose the kind of batch, where tasks do not share them.
            kind, counters = planned_kind(config, records, step), Counters()
            delivery = Delivery(counters, kind)
            try:
                readers = assignment.lanes_at(step) if config.lanes else dict(enumerate(states))
                for place, reader in readers.items():
                    delivery.rows.update(enumerate(batchers[reader, kind].next_rows(step, counters), place))
                delivery.has_ended = not (delivery.rows or config.lanes)
                if delivery.rows and not (config.lanes or config.is_rehearsal):
                    collate(config, delivery)
                delivery.readers = {reader: pickle.dumps(states[reader]) for reader in set(readers.values())}
            except WdspipeError as error:  # Sent as a value, since torch would bury its message in a traceback.
                delivery.error = error
            waited = counters.count_waits(waited)
            yield delivery
            if delivery.error:
                return


def collate(config: LoaderConfig, delivery: Delivery) -> None:
    """Make a batch of the delivery's rows."""
    task, rows = config.task_of(delivery.kind), [delivery.rows.pop(place) for place in sorted(delivery.rows)]
    with delivery.counters.timing("collate"):
        pieces = [piece for row in rows for piece in row]
        delivery.addresses = [[piece.address for piece in row] for row in rows]
        lengths = [f"{piece.key} {piece.tokens + piece.changes}" for piece in pieces]
        delivery.digest = xxh32_hexdigest("\0".join(lengths).encode(errors="backslashreplace"))
        delivery.batch = collate_rows(task, rows, decoys=config.has_decoys)
        keys, sources = [piece.key for piece in pieces], [piece.source_name for piece in pieces]
        tokens = sum(piece.tokens for piece in pieces)
        delivery.contents = Contents(keys, sources, tokens, len(rows) * (task.max_length or 0))


def finish(config: LoaderConfig, destination: Destination, delivery: Delivery) -> None:
    """Make a step's delivery a batch for the trainer: collated if it is rows, finished, and on its device."""
    if delivery.rows:
        collate(config, delivery)
    with delivery.counters.timing("finish"):
        delivery.batch = destination.finish(config.task_of(delivery.kind), delivery.batch)
