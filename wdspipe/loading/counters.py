"""The account of what was delivered and what was not."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.positions import RankState
from wdspipe.shards.shard import Damage
from wdspipe.storage.retry import Waits, waits

KEPT_PROBLEMS = 50
"""By a rank, for its counts and its state. Workers report more, for the log."""

USABLE = ""
"""The outcome of a sample that is not skipped."""

_MOST_CHARACTERS = 500
_BY_SOURCE = ("delivered", "tokens", "mixed", "due")
_BY_NAME = ("skipped", "notes", "problems")
_SUMMED = (*_BY_SOURCE, "skipped", "notes", "outcomes", "seconds")
_TOTALS = ("batches", "fillers", "damaged_bytes")
_STAGES = ("read", "prepare", "decode", "collate", "finish")
_NOTICEABLE_WAIT = 0.05
_IDLE = {"samples": 0, "tokens": 0, "passes": 0, "share": 0.0, "target": 0.0}


@dataclass
class Counters:
    """Workers send one with each batch, and a rank adds them up as it hands the batches over.

    Attributes:
        delivered, tokens: samples and their lengths, by the number of their source.
        mixed: whichever of these the weights are shares of, since the mix last changed.
        due: under a schedule, what the weights asked for in that time.
        problems: the first example of each kind of fault in each shard, up to a bound.
        examples: the first skip for each reason, filters too, to explain a stream that yields nothing.
        outcomes: in a rehearsal, the samples that were read, by their source's place and the reason for skipping them.
        seconds, store_retries: time by stage, and reads tried again. These and `examples` are not saved.
    """

    delivered: Counter[int] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)
    mixed: Counter[int] = field(default_factory=Counter)
    due: defaultdict[int, float] = field(default_factory=partial(defaultdict, float))
    notes: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    batches: int = 0
    fillers: int = 0
    damaged_bytes: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    seconds: defaultdict[str, float] = field(default_factory=partial(defaultdict, float))
    store_retries: int = 0
    outcomes: Counter[tuple[int, str]] = field(default_factory=Counter)
    most_problems: int = 1000

    def count_damage(self, damage: Damage) -> None:
        if damage.samples:
            self.skipped[damage.reason] += damage.samples
        self.damaged_bytes += damage.size
        self.examples.setdefault(damage.reason, str(damage))
        self.report(f"{damage.shard}: {damage.reason}", str(damage))

    def report(self, kind: str, example: str) -> None:
        if len(self.problems) < self.most_problems:
            self.problems.setdefault(kind, example[:_MOST_CHARACTERS])

    def timing(self, stage: str) -> "_Timer":
        return _Timer(self, stage)

    def add(self, other: "Counters") -> None:
        for name in _SUMMED:
            ours = getattr(self, name)
            for key, amount in getattr(other, name).items():
                ours[key] += amount
        self.batches += other.batches
        self.fillers += other.fillers
        self.damaged_bytes += other.damaged_bytes
        self.store_retries += other.store_retries
        for kind, example in other.problems.items():
            self.report(kind, example)
        self.examples = other.examples | self.examples

    def describe_skips(self) -> str:
        if not self.skipped:
            return "it holds no samples (members need names such as KEY.jpg)"
        counts = ", ".join(f"{count:,} for {reason!r}" for reason, count in self.skipped.most_common(5))
        examples = "".join(
            f"; {self.examples[reason]}" for reason, _ in self.skipped.most_common(2) if reason in self.examples
        )
        return f"skipped {counts}{examples}"

    def count_waits(self, before: Waits) -> Waits:
        """Add this process's waits for stores since `before`, and give the totals for the next time."""
        now = waits()
        self.store_retries += now.retries - before.retries
        self.seconds["store"] += now.seconds - before.seconds
        return now

    def due_to(self, number: int, share: float) -> float:
        """How much of `mixed` the weights asked of a source, whose share is now `share`."""
        return self.due.get(number, 0.0) if self.due else share * self.mixed.total()

    def to_json(self) -> dict[str, Any]:
        by_source = {name: [list(entry) for entry in sorted(getattr(self, name).items())] for name in _BY_SOURCE}
        by_name = {name: dict(getattr(self, name)) for name in _BY_NAME}
        return by_source | by_name | {name: getattr(self, name) for name in _TOTALS}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Counters":
        counters = cls(most_problems=KEPT_PROBLEMS, **{name: data[name] for name in _TOTALS})
        for name in *_BY_SOURCE, *_BY_NAME:
            getattr(counters, name).update(dict(data[name]))
        return counters


@dataclass(slots=True)
class _Timer:
    """With lanes one is entered for every row, for which `contextmanager` is too slow."""

    counters: Counters
    stage: str
    start: float = 0

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.counters.seconds[self.stage] += time.perf_counter() - self.start


def make_stats(config: LoaderConfig, state: RankState, counters: Counters) -> dict[str, Any]:
    """What `Loader.stats()` gives. Sources that have left the mix stay in it, so that the sums hold."""
    seconds = {name: counters.seconds[name] for name in ("trainer", "wait", *_STAGES)}
    waiting = seconds["wait"] / (seconds["wait"] + seconds["trainer"] or 1)
    mix = _mix_stats(config, state, counters)
    return {
        "delivered": counters.delivered.total(),
        "skipped": dict(counters.skipped),
        "notes": dict(counters.notes),
        "sources": {name: source["samples"] for name, source in mix.items()},
        "mix": mix | {name: dict(_IDLE) for name in config.idle_sources if name not in mix},
        "batches": counters.batches,
        "fillers": counters.fillers,
        "damaged_bytes": counters.damaged_bytes,
        "problems": list(counters.problems.values()),
        "timing": {
            "waiting": waiting,
            "bottleneck": max(_STAGES, key=seconds.__getitem__) if waiting > _NOTICEABLE_WAIT else None,
            "seconds": seconds,
            "store_wait": counters.seconds["store"],
            "store_retries": counters.store_retries,
        },
    }


def _mix_stats(config: LoaderConfig, state: RankState, counters: Counters) -> dict[str, dict[str, Any]]:
    readers = state.unpickle_readers()
    shares, total = config.weights.shares(state.epochs.total_steps), counters.mixed.total()
    mix: dict[str, dict[str, Any]] = {}
    for place, record in enumerate(state.sources):
        name = record.about["name"] if record.about else config.sources[place].name
        target = 0.0 if record.about else shares[place]
        under_way = (
            plan.passes_before(start)
            for reader in readers
            for plan, backlog in zip(record.plans, reader.sources[place].backlogs, strict=True)
            for start in [block.start for block in backlog.blocks] + [stretches.start for stretches in backlog.todo]
        )
        mix[f"{name} (removed, #{record.number})" if name in mix else name] = {
            "samples": counters.delivered[record.number],
            "tokens": counters.tokens[record.number],
            "passes": min(
                under_way, default=(state.epochs.epoch + 1) * (record.plans[-1].passes if record.plans else 1)
            ),
            "share": counters.mixed[record.number] / (total or 1),
            "target": counters.due.get(record.number, 0.0) / total if counters.due and total else target,
        }
    return mix
