"""One rank's batches: counted into epochs, and kept in step with the other ranks."""

import json
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from wdspipe.errors import UsageError
from wdspipe.loading.addresses import brief_sources, rebuild, write_address
from wdspipe.loading.config import LoaderConfig, Pacing, Uneven
from wdspipe.loading.counters import KEPT_PROBLEMS, Counters
from wdspipe.loading.planning import batches_by_rank, begin_pass
from wdspipe.loading.positions import Epochs, RankLayout, RankState
from wdspipe.loading.ranks import UNLIKE, Ranks, Tally, is_distributed, live_modules
from wdspipe.loading.shuffling import seed_of
from wdspipe.loading.stages.kinds import check_shares
from wdspipe.loading.stages.pipeline import Contents, Delivery
from wdspipe.loading.stages.rows import nothing_usable
from wdspipe.loading.state.resume import resume
from wdspipe.loading.state.stored import State, describe_sources
from wdspipe.loading.supply import Supply
from wdspipe.loading.weights import sum_gradients_once
from wdspipe.tasks.batches import give_address

_COMPARING_SECONDS = 10


class Stream:
    """What a `Loader` shares with those that `map` makes of it. With `restart`, each iteration begins its pass anew.

    Attributes:
        is_filler, last, address: of the last batch that it gave.
        real_batches: how many this iteration has given that were no fillers. Those all come after them.
    """

    def __init__(self, config: LoaderConfig, pacing: Pacing, restart: bool) -> None:
        self.config = config
        self.pacing = pacing
        self.restart = restart
        self.counters = Counters(most_problems=KEPT_PROBLEMS)
        self.is_filler = False
        self.last = Contents()
        self.real_batches = 0
        self.address: dict[str, Any] | None = None
        self.supply = Supply(config, pacing)
        self._state: RankState | None = None
        self._iteration = 0
        self._ranks: Ranks | None = None
        self._is_placed = self._has_failed = self._has_compared = False
        self._loaded: tuple[State | Sequence[State], bool] | None = None

    def batches(self) -> Generator[Any, None, None]:
        """One epoch, or what is left of it."""
        may_enter_next_pass = self._begin_iteration()
        iteration, skipped_before = self._iteration, self.counters.skipped.copy()
        sources = None
        try:
            while not (epochs := self.state.epochs).is_spent:
                with self.counters.timing("wait"):
                    delivery, goes_on = self._next()
                if not goes_on:
                    self._drop_rest(delivery)
                    self._check_usable(skipped_before)
                    self._begin_pass(epochs.epoch if self.restart else epochs.epoch + 1)
                    if not may_enter_next_pass:
                        return
                    may_enter_next_pass = False
                    continue
                may_enter_next_pass = False
                self.is_filler = delivery is None
                if delivery is None:
                    delivery = self.supply.filler(self.state)
                    self.supply.receive(delivery, is_filler=True)
                else:
                    self.real_batches += 1
                    self.supply.record(delivery, self.state, self.counters)
                sources = sources or brief_sources(self.config)
                self.address = write_address(self.config, sources, self.state.sources, delivery, self.is_filler)
                give_address(delivery.batch, self.address)
                self.last = delivery.contents
                epochs.count_batch()
                self.counters.batches += 1
                self.counters.fillers += self.is_filler
                handed_over = time.perf_counter()
                yield self.supply.destination.hand_over(delivery.batch)
                self.counters.seconds["trainer"] += time.perf_counter() - handed_over
                if iteration != self._iteration:
                    raise UsageError("this iterator is stale: its loader has since been iterated, moved or closed")
            if self.restart:
                self._begin_pass(epochs.epoch)
            else:
                epochs.end_steps()
        except BaseException as error:
            if iteration == self._iteration and not isinstance(error, GeneratorExit):
                self._has_failed = True
                self.supply.pause()
            raise
        finally:
            if iteration == self._iteration and not self.pacing.worker_options.get("persistent_workers"):
                self.supply.pause()

    @property
    def ranks(self) -> Ranks:
        """A loader may be built, and even used, before torch.distributed is initialised. It then starts over."""
        if self._ranks is None or (self._is_alone_for_now and is_distributed()):
            self._move_to(self._find_ranks())
        assert self._ranks is not None
        return self._ranks

    def place(self, rank: int, world_size: int) -> None:
        """Take the data-parallel rank and world size that a trainer knows, unless the user has given others."""
        if not is_distributed():
            return
        job = Ranks.of_job((rank, world_size))
        if (self.pacing.rank is None and self.pacing.group is None) or self._names_place_in(job):
            self._is_placed = True
            self._move_to(job)
        elif world_size < len(job.members) and self.layout[:2] not in ((rank, world_size), (0, 1)):
            raise UsageError(
                f"this process is data-parallel rank {rank} of {world_size}, and its loader {self.ranks.rank} of "
                f"{self.ranks.world_size}, so the pieces of one model would get different batches: "
                "leave out the loader's rank, world_size and group"
            )

    def loss_weights(self, counts: Sequence[int]) -> list[float]:
        """The weights of one optimizer step's batches, whose losses are means over these counts. A collective."""
        self._check_can_agree()
        mean: float = sum(counts)
        if self.pacing.uneven != "allow" and self.ranks.members:
            mean = self.ranks.total(sum(counts), self.pacing.rank_timeout) / len(self.ranks.members)
        return [count / mean if count else 0.0 for count in counts]

    def all_states(self, state: dict[str, Any]) -> list[dict[str, Any]]:
        """The states that all ranks pass to this collective."""
        return self.saving_ranks.gather(state, self.pacing.rank_timeout)

    @property
    def saving_ranks(self) -> Ranks:
        """Those whose states make up a checkpoint: all of the job, unless the loader knows others."""
        return self.ranks if self.ranks.members and is_distributed() else Ranks.of_job()

    @property
    def is_endless(self) -> bool:
        """Whether an iteration never ends."""
        return self.config.resampled and self.pacing.steps is None

    @property
    def layout(self) -> RankLayout:
        ranks, lanes = self.ranks, self.config.lanes
        own = lanes // ranks.world_size if lanes else max(self.pacing.worker_options["num_workers"], 1)
        return RankLayout(ranks.rank, ranks.world_size, own, self.config.batch_size)

    @property
    def state(self) -> RankState:
        if self._state is None or self._is_alone_for_now:
            layout = self.layout
            if self._state is None:  # Finding the ranks may have loaded one.
                self._state = begin_pass(self.config, layout, Epochs(self.pacing.steps, self.config.resampled))
        return self._state

    @property
    def length(self) -> int | None:
        """Batches in an epoch in which no sample is skipped, where that is known."""
        _ = self.ranks
        return min((n for n in (self.pacing.steps, self._pass_batches) if n is not None), default=None)

    def set_epoch(self, epoch: int) -> None:
        epochs = self.state.epochs
        if epoch == epochs.epoch + 1 and epochs.endless and epochs.is_spent and not self.restart:
            epochs.end_steps()
        elif epoch != epochs.epoch:
            self._iteration += 1
            self._begin_pass(epoch)

    def load_state(self, states: State | Sequence[State], allow_changes: bool) -> None:
        resumed = resume(self.config, self.layout, self.pacing.steps, states, allow_changes=allow_changes)
        self._iteration += 1
        self.supply.pause()
        self._state, self.counters = resumed
        self._loaded = None if self._is_placed else (states, allow_changes)

    def rebuild(self, address: Mapping[str, Any]) -> Any:
        delivery = rebuild(self.config, address)
        self.supply.receive(delivery, is_filler=bool(address.get("is_filler")))
        give_address(delivery.batch, dict(address))
        return self.supply.destination.hand_over(delivery.batch)

    def close(self) -> None:
        self._iteration += 1
        self.supply.close()

    @property
    def _is_alone_for_now(self) -> bool:
        """It has found no other ranks, but would once torch.distributed is initialised."""
        return self._ranks is not None and not self._ranks.members and self.pacing.rank is None

    @property
    def _uneven(self) -> Uneven:
        alone = not self.ranks.members or self.ranks.world_size == 1
        return "allow" if alone or self.config.resampled else self.pacing.uneven or "fill"

    @cached_property
    def _pass_batches(self) -> int | None:
        each = batches_by_rank(self.config, self.layout)
        if each is None:
            return None
        return {"fill": max(each), "drop": min(each), "allow": each[self.layout.rank]}[self._uneven]

    def _find_ranks(self) -> Ranks:
        pacing, job = self.pacing, Ranks.of_job()
        return job if self._names_place_in(job) else Ranks.find(pacing.rank, pacing.world_size, pacing.group)

    def _names_place_in(self, job: Ranks) -> bool:
        """To give the process's own rank and world size is to take part in the job, as without them."""
        pacing = self.pacing
        is_own = (pacing.rank, pacing.world_size) == (job.rank, job.world_size)
        return is_own and pacing.group is None and pacing.uneven != "allow"

    def _check_can_agree(self) -> None:
        """For what needs all ranks: equal steps in a finite pass, and the weights of a step's batches."""
        ranks = self.ranks
        if is_distributed() and ranks.world_size > 1 and not ranks.members and self.pacing.uneven is None:
            raise UsageError(
                f"rank {ranks.rank} of {ranks.world_size} is not this process's place in the job, so the loader cannot "
                'tell whom to keep in step with: pass their group in place of the rank, or uneven="allow"'
            )

    def _move_to(self, ranks: Ranks) -> None:
        """With another share than before, start over: from the state that was loaded, or else from the pass's start."""
        pacing, old, lanes = self.pacing, self._ranks, self.config.lanes
        if pacing.rank is not None and not ranks.members and ranks.world_size > 1 and pacing.uneven in ("fill", "drop"):
            raise UsageError(f"uneven={pacing.uneven!r} needs a group to agree in: pass group, and no rank")
        if lanes and lanes % ranks.world_size:
            raise UsageError(f"{lanes} lanes cannot be divided among {ranks.world_size} ranks: choose a multiple")
        self._ranks = ranks
        if (ranks.members or ranks.world_size > 1) and not self.config.has_decoys:
            self.supply.close()
            self.config = self.supply.config = replace(self.config, has_decoys=True)
        if old is None or old == ranks or old.world_size == ranks.world_size == 1:
            return
        self.close()
        for name in "_pass_batches", "_tally":
            vars(self).pop(name, None)
        if self._loaded is not None:
            self.load_state(*self._loaded)
        elif self._state is not None:
            self.counters = Counters(most_problems=KEPT_PROBLEMS)
            self._state.epochs.total_steps = 0
            self._begin_pass(self._state.epochs.epoch)

    def _begin_iteration(self) -> bool:
        """Start an iteration, and say whether it goes on into the next pass if it finds this one at its end."""
        if is_distributed():
            if not self._is_placed:  # The model may have been split since the ranks were last found.
                self._move_to(self._find_ranks())
                self._is_placed = self.ranks.world_size < len(self.ranks.members)
            sum_gradients_once(live_modules())
        if not self.config.resampled:
            self._check_can_agree()
        if self.restart or self._is_left_validation:
            self._begin_pass(self.state.epochs.epoch)
        epochs = self.state.epochs
        self._iteration += 1
        self.real_batches, self._has_failed = 0, False
        self.supply.refresh()
        vars(self).pop("_fingerprint", None)
        self._compare_once()
        return epochs.open_iteration(self._pass_batches)

    @property
    def _is_left_validation(self) -> bool:
        """The user left an unshuffled pass in its middle. After an error or a resume, such a pass goes on."""
        epochs, config = self.state.epochs, self.config
        if config.shuffle or config.resampled or self.pacing.steps or self._has_failed or epochs.just_resumed:
            return False
        return epochs.step > epochs.paused_at and epochs.step != self._pass_batches

    def _compare_once(self) -> None:
        """For ranks that do not agree at every step. One may look at a batch alone, so none waits long for the rest."""
        if self._has_compared or self._uneven != "allow":
            return
        ranks, sources = self.ranks, self.config.sources
        if len(ranks.members) > 1 and (self.config.resampled or self.pacing.uneven != "allow"):
            meeting = ranks.meet("comparing", _COMPARING_SECONDS, str(self._fingerprint))
        elif ranks.world_size > 1 and is_distributed():
            # Their loaders need not be alike. But those that divide the same sources must have seen the same listings.
            topic = f"listings/{seed_of(ranks.world_size, *(source.name for source in sources))}"
            seen = [source.catalog.counts is None if source.is_local else source.identity for source in sources]
            meeting = Ranks.of_job().meet(topic, 0, str(seed_of(json.dumps(seen))))
        else:
            return
        if not meeting.are_alike:
            raise UsageError(UNLIKE)
        self._has_compared = True

    def _begin_pass(self, epoch: int) -> None:
        assert self._state is not None
        self.supply.pause()
        self._state = begin_pass(self.config, self.layout, self._state.epochs.begin(epoch), self._state)
        self._loaded = None

    def _next(self) -> tuple[Delivery | None, bool]:
        """This rank's next batch if it has one, and whether the pass goes on."""
        if self._uneven == "allow":
            delivery = self._take()
            return delivery, delivery is not None
        delivery, error = None, None
        try:
            delivery = self._take()
        except Exception as caught:
            error = caught
        state = self.state
        position = seed_of(self._fingerprint, str(state.sources[0].plans), state.epochs.epoch, state.epochs.step) >> 2
        any_has, all_have = self.ranks.agree(delivery is not None, error, position, self.pacing.rank_timeout)
        return delivery, all_have if self._uneven == "drop" else any_has

    def _take(self) -> Delivery | None:
        if len(self.config.kinds) > 1:
            check_shares(self.config, self.state, self.counters, self._tally)
        return self.supply.take(self.state, self.counters)

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.ranks, f"shares/{self._fingerprint}")

    @cached_property
    def _fingerprint(self) -> int:
        uses = [about["use"] for about in describe_sources(self.config, looks=False)]
        data = [source.identity for source in self.config.sources]
        return seed_of(json.dumps([self.config.settings(), uses, data, self.layout[1:]]))

    def _drop_rest(self, delivery: Delivery | None) -> None:
        while delivery is not None:
            counts = delivery.counters
            if dropped := counts.delivered.total():
                counts.skipped["uneven"] += dropped
            counts.delivered, counts.tokens, counts.notes = Counter(), Counter(), Counter()
            self.supply.record(delivery, self.state, self.counters)
            delivery = self.supply.take(self.state, self.counters)

    def _check_usable(self, skipped_before: Counter[str]) -> None:
        """A pass without a batch is an error, unless others' shares of it have usable samples, or ours were dropped."""
        if self.state.epochs.step or self.state.is_redealt:
            return
        seen = Counters(skipped=self.counters.skipped - skipped_before, examples=self.counters.examples)
        if self.ranks.world_size == 1 and "drop_last" not in seen.skipped:
            raise nothing_usable(self.config.sources[0].name, seen)
        self.supply.filler(self.state)
        why = f": {seen.describe_skips()}" if seen.skipped else ""
        self.supply.warn(
            f"empty pass {self.state.epochs.epoch}", f"rank {self.ranks.rank} has no batch in this pass{why}"
        )
