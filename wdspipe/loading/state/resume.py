"""Saved states to this rank's: on the same layout or another, with the same mix or a changed one."""

import logging
import pickle
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from wdspipe.errors import StateError, WdspipeError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import KEPT_PROBLEMS, Counters
from wdspipe.loading.locate import LocatedSource
from wdspipe.loading.planning import begin_pass, first_backlog, make_plans
from wdspipe.loading.plans.blocks import Backlog
from wdspipe.loading.plans.plan import Plan
from wdspipe.loading.positions import RankLayout, RankState, ReaderState, SourceRecord, SourceState
from wdspipe.loading.state import migrate
from wdspipe.loading.state.changes import Changes, find_changes
from wdspipe.loading.state.stored import VERSION, Saved, State, read_state

logger = logging.getLogger("wdspipe")

_Work = list[tuple[Plan, dict[int, Backlog]]]
"""What is left of a source: each of its plans, with the readers' backlogs by their numbers."""


def resume(
    config: LoaderConfig, layout: RankLayout, steps: int | None, given: State | Sequence[State], *, allow_changes: bool
) -> tuple[RankState, Counters]:
    """From this rank's state, or from those of all ranks."""
    try:
        by_rank = _read_states(config, given, steps)
        saved = by_rank.get(layout.rank) or next(iter(by_rank.values()))
        _check_one_run(saved, by_rank)
        changes = find_changes(config, saved, allowed=allow_changes)
        state, counters = _onto(config, layout, saved, by_rank, changes)
    except WdspipeError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise StateError(f"this is not a whole loader state ({type(error).__name__}: {error})") from error
    if changes.described:
        logger.warning("going on from step %d with changes: %s", state.epochs.total_steps, changes.summary())
    if changes.has_other_shares:
        counters.mixed.clear()
        counters.due.clear()
    state.epochs.just_resumed = True
    return state, counters


def _read_states(config: LoaderConfig, given: State | Sequence[State], steps: int | None) -> dict[int, Saved]:
    """One rank's state or a list of states, by rank."""
    states = [given] if isinstance(given, Mapping) else given
    if not isinstance(states, list | tuple) or not states:
        raise StateError("expected what state_dict() gave, or a list of that from every rank")
    by_rank: dict[int, Saved] = {}
    for state in states:
        version = state["version"]
        if version not in range(1, VERSION + 1):
            raise StateError(f"the state has version {version}, and this wdspipe reads {VERSION}: upgrade it")
        saved = read_state(state if version == VERSION else migrate.upgrade(config, state, steps), steps, version)
        # Tensor-parallel ranks hold copies of one state.
        if by_rank.setdefault(saved.state.layout.rank, saved).state != saved.state:
            raise StateError(f"there are two different states for rank {saved.state.layout.rank}")
    return dict(sorted(by_rank.items()))


def _check_one_run(saved: Saved, by_rank: dict[int, Saved]) -> None:
    def essentials(each: Saved) -> list[object]:
        abouts = [record.about for record in each.state.sources]
        return [each.settings, [(about["use"], about["share"], about["data"]["shard names"]) for about in abouts]]

    for other in by_rank.values():
        if other.state.layout._replace(rank=0) != saved.state.layout._replace(rank=0):
            raise StateError("the states come from runs with different layouts")
        if essentials(other) != essentials(saved):
            raise StateError("the ranks' states differ in their settings or data, so they are not from one run")


def _onto(
    config: LoaderConfig, layout: RankLayout, saved: Saved, by_rank: dict[int, Saved], changes: Changes
) -> tuple[RankState, Counters]:
    old = saved.state.layout
    # Each old reader goes on as a reader of the new run, and this rank's even stay its own.
    has_same_workers = old._replace(rank=layout.rank) == layout
    keeps_readers = saved.settings["lanes"] == config.lanes and (bool(config.lanes) or has_same_workers)
    keeps_own = keeps_readers and (old.rank, old.world_size) == (layout.rank, layout.world_size)
    has_all = list(by_rank) == list(range(old.world_size))
    needs_all = not keeps_own or bool(changes.other_samples)
    if needs_all and not has_all:
        cause = "the shards have changed" if keeps_own else _layout_change(config, old, layout)
        raise StateError(
            f"{cause}: load_state_dict then needs the list of all ranks' states, "
            f"and it has {len(by_rank)} of {old.world_size}"
        )
    uses_all = needs_all or (has_all and changes.has_other_blocks)

    counters = saved.counters
    if not keeps_own:
        counters = Counters(most_problems=KEPT_PROBLEMS)
        if layout.rank == 0:  # It takes all the counts, so that their sum over the ranks stays true.
            for each in by_rank.values():
                counters.add(each.counters)

    used = list(by_rank.values()) if uses_all else [saved]
    for each in used:
        if each.version < VERSION:
            migrate.reopen_blocks(config, each)
    start, olds = saved.state, [each.state for each in used]
    if uses_all:
        if not (keeps_own and config.resampled):
            start = min(olds, key=lambda state: (state.epochs.epoch, state.epochs.step, state.epochs.paused_at))
        if config.lanes and keeps_readers and len({(each.epochs.total_steps, each.turn) for each in olds}) > 1:
            raise StateError("the ranks' states are from different steps, so lanes would drift: save them at one step")
        if not config.resampled:
            olds, keeps_readers = _under_way(olds, start.epochs.epoch), False
            if not olds:
                return begin_pass(config, layout, start.epochs), counters

    converter = _Converter(config, layout, olds, changes, keeps_readers, uses_all)
    records, readers = converter.convert()
    counters.skipped += Counter({"replaced set": converter.abandoned})
    is_redealt = start.is_redealt or not keeps_readers or bool(changes.other_rows)
    turn = start.turn if keeps_readers else 0
    return RankState(layout, start.epochs, records, readers, turn, is_redealt), counters


def _under_way(states: list[RankState], epoch: int) -> list[RankState]:
    """Of all ranks' states, those with work left in this finite pass. There are none if no rank has begun it."""
    within = [state for state in states if state.epochs.epoch == epoch]
    finished = [state for state in states if (state.epochs.epoch, state.epochs.step) == (epoch + 1, 0)]
    if len(within) + len(finished) < len(states):
        raise StateError("the ranks' states are from different epochs: save them all at the same step")
    if not finished and not any(state.epochs.step or state.is_redealt for state in within):
        return []
    for record, of_first_rank in zip(within[0].sources, states[0].sources, strict=True):
        record.about = of_first_rank.about  # Only rank 0's has the catalog.
    return within


def _layout_change(config: LoaderConfig, old: RankLayout, new: RankLayout) -> str:
    names = ("rank", "world_size", "a rank's lanes" if config.lanes else "num_workers", "batch_size")
    changed = [f"{name} was {a} and is now {b}" for name, a, b in zip(names, old, new, strict=True) if a != b]
    return ", ".join(changed) or "lanes have changed"


@dataclass
class _Converter:
    """Carries the work of old readers over to this rank's, source by source.

    Attributes:
        keeps_readers: each goes on with its own work, for every source that has no need to be dealt anew.
        has_all: `olds` hold all the work that is left.
        abandoned: this rank's samples that will never come, since all shards of their source were replaced.
    """

    config: LoaderConfig
    layout: RankLayout
    olds: list[RankState]
    changes: Changes
    keeps_readers: bool
    has_all: bool
    abandoned: int = 0

    def __post_init__(self) -> None:
        plans = [[(record.number, record.plans) for record in old.sources] for old in self.olds]
        if any(each != plans[0] for each in plans):
            raise StateError("the ranks' states divide the data in different ways, so they are not from one run")
        readers = (pair for old in self.olds for pair in zip(old.layout.reader_numbers, old.readers, strict=True))
        self._readers: dict[int, ReaderState] = {number: pickle.loads(reader) for number, reader in sorted(readers)}

    def convert(self) -> tuple[list[SourceRecord], list[bytes]]:
        """The sources and readers of this rank's state."""
        changes, olds, carried = self.changes, self.olds[0].sources, []
        new_numbers = count(max(record.number for record in olds) + 1)
        plans = make_plans(self.config, self.layout.all_readers)
        for source, was, fresh in zip(self.config.sources, changes.places, plans, strict=True):
            if was is not None and olds[was].plans:
                carried.append(self._go_on(was, source, fresh))
            else:
                number = next(new_numbers) if was is None else olds[was].number
                carried.append(self._share(None, SourceRecord(number, []), self._begin(fresh, 0)))
        for was in sorted(set(range(len(olds))).difference(changes.places)):
            # A source that is out of the mix keeps its position, in case it comes back.
            record, work = replace(olds[was], about=olds[was].about | {"is_out": True}), self._work(was)
            carried.append(self._share(was, record, work if self.keeps_readers or not work else self._deal(work, 0)))
        readers = []
        for number in self.layout.reader_numbers:
            opened = self._readers[number].opened if self.keeps_readers else 0
            readers.append(pickle.dumps(ReaderState([states[number] for _, states in carried], opened)))
        return [record for record, _ in carried], readers

    def _go_on(self, was: int, source: LocatedSource, fresh: Plan) -> tuple[SourceRecord, dict[int, SourceState]]:
        old, work = self.olds[0].sources[was], self._work(was)
        has_other_blocks, has_other_samples = self.changes.has_other_blocks, was in self.changes.other_samples
        if has_other_blocks:
            if self.config.resampled and not self.has_all and fresh.block_samples > old.plans[-1].block_samples:
                logger.warning("%s: block_samples is fully raised only by the list of all ranks' states", source.name)
            work = [(plan.resized(fresh), backlogs) for plan, backlogs in work]
        if has_other_samples:
            catalog = source.contents.take_over(old.about)
            work = [(replace(plan, catalog=plan.catalog or catalog), backlogs) for plan, backlogs in work]
        if is_repacked := was in self.changes.other_rows or has_other_blocks:
            work = [(plan, {at: plan.reopen(each) for at, each in backlogs.items()}) for plan, backlogs in work]
        if not self.keeps_readers or has_other_samples or (has_other_blocks and self.has_all):
            work = self._deal(work, source.cheap_stripes, fresh if has_other_samples else None)
        for plan, backlogs in work:
            if has_other_samples and plan.catalog and {*plan.catalog.find_in(source.contents.catalog)} == {None}:
                logger.warning(
                    "%s has none of its old shards, so that pass ends, and the new ones begin the next", source.name
                )
                for number in self.layout.reader_numbers:
                    self.abandoned += _samples_in(plan, backlogs[number])
                    backlogs[number] = Backlog()
        keeps_row_size = self.keeps_readers and not is_repacked
        return self._share(was, SourceRecord(old.number, [], old.row_size if keeps_row_size else None), work)

    def _work(self, was: int) -> _Work:
        """What the old readers had left. A rank saves a plan's catalog only while it needs it."""
        work = []
        for number, plan in enumerate(self.olds[0].sources[was].plans):
            catalogs = (old.sources[was].plans[number].catalog for old in self.olds)
            backlogs = {at: reader.sources[was].backlogs[number] for at, reader in self._readers.items()}
            work.append((replace(plan, catalog=next(filter(None, catalogs), None)), backlogs))
        return work

    def _begin(self, plan: Plan, epoch: int) -> _Work:
        readers = self.layout.all_readers
        return [(plan, {at: first_backlog(self.config, plan, epoch, at, readers) for at in self.layout.reader_numbers})]

    def _deal(self, work: _Work, cheap_stripes: int, coming: Plan | None = None) -> _Work:
        """The work divided anew. An endless stream follows the `coming` plan from the next pass on."""
        (present, backlogs), readers, added = work[-1], self.layout.all_readers, []
        coming = coming or present.fitted(readers, cheap_stripes)
        if present.endless and (coming != present or coming.catalog is not present.catalog):
            rest, next_pass = present.end_with_pass(backlogs.values())
            work, added = [*work[:-1], (present, {0: rest})], self._begin(coming, next_pass)
        return [
            (plan, dict(enumerate(plan.redeal(backlogs.values(), readers, cheap_stripes))))
            for plan, backlogs in work
            if any(backlogs.values()) or not plan.endless
        ] + added

    def _share(self, was: int | None, record: SourceRecord, work: _Work) -> tuple[SourceRecord, dict[int, SourceState]]:
        """The source's record, and its state for each of this rank's readers."""
        changes, states = self.changes, {}
        starts_level = changes.has_other_shares or changes.other_rows  # The mix then has nothing to catch up.
        for number in self.layout.reader_numbers:
            state = self._readers[number].sources[was] if self.keeps_readers and was is not None else SourceState([])
            if starts_level:
                state = SourceState([], is_begun=state.is_begun)
            states[number] = replace(state, backlogs=[backlogs[number] for _, backlogs in work])
        row_size = None if changes.has_other_measure else record.row_size
        return replace(record, plans=[plan for plan, _ in work], row_size=row_size), states


def _samples_in(plan: Plan, backlog: Backlog) -> int:
    """Without an index, the unread rest of a unit counts as one, like any stretch of unknown content."""
    samples = sum(stretches.units for stretches in backlog.todo)
    for block in backlog.blocks:
        unread = block.stop - block.start if plan.indexed else len(block.live_units)
        samples += block.left.bit_count() if block.packed else unread
    return samples
