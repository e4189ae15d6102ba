"""How much a set of shards holds: from its listings where it has them, and else by reading some or all of it."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from wdspipe.samples.members import members, size_of
from wdspipe.shards.finding.locate import CHECKED_SHARDS
from wdspipe.shards.reading import nothing_readable
from wdspipe.shards.shard import Damage, Shard
from wdspipe.storage import urls

LOCAL_BUDGET_BYTES = 10**9
REMOTE_BUDGET_BYTES = 250 * 10**6
"""No further unlisted shard is read after this much, unless exact figures are asked for."""

_LEAST_MEMBER_BYTES = 2048  # A tiny member takes as long to read as one of this size.
_DAMAGE_KEPT = 100


@dataclass
class Summary:
    """A set's totals. `fields` counts samples by suffix, and `estimated` names the figures that are not exact."""

    shards: int
    samples: int = 0
    bytes: int | None = None
    fields: dict[str, int] = field(default_factory=dict)
    indexed_shards: int = 0
    shards_read: int = 0
    estimated: list[str] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)

    def about(self, figure: str) -> str:
        """The word that goes before a figure which is an estimate."""
        return "about " if figure in self.estimated else ""


@dataclass
class _Figures:
    """One shard's figures, each None where unknown."""

    count: int | None
    size: int | None
    fields: Mapping[str, int] | None


def summarize(
    shards: Sequence[Shard], *, exact: bool = False, advance: Callable[[int], None] = lambda count: None
) -> Summary:
    shards = [shard for shard in shards if shard.whole is shard or shard.count] or shards  # A selection skips some.
    summary = Summary(len(shards), indexed_shards=sum(shard.indexed for shard in shards))
    all_figures = [_Figures(shard.count, shard.size, shard.fields) for shard in shards]
    for at, (shard, figures) in enumerate(zip(shards, all_figures, strict=True)):
        is_worth_a_look = urls.is_local(shard.url) and (figures.size is None or at < CHECKED_SHARDS)
        if is_worth_a_look and shard.whole is shard and not os.path.isdir(shard.url):
            size = os.stat(shard.url).st_size if os.path.exists(shard.url) else 0
            if figures.size not in (None, size):  # Cut or missing, so its listing no longer tells what it holds.
                figures.count = figures.fields = None
            figures.size = size

    unknown = [at for at, figures in enumerate(all_figures) if figures.count is None or figures.fields is None]
    advance(len(shards) - len(unknown))
    spent = 0.0
    for at in (unknown[i] for i in covering_order(len(unknown))):
        if spent >= 1 and not exact:
            break
        effort = _read(shards[at], all_figures[at], summary.damage)
        spent += effort / (LOCAL_BUDGET_BYTES if urls.is_local(shards[at].url) else REMOTE_BUDGET_BYTES)
        summary.shards_read += 1
        advance(1)
    _add_up(all_figures, summary)
    if summary.damage and not summary.samples:
        raise nothing_readable(summary.damage[0])
    return summary


def covering_order(count: int) -> Iterator[int]:
    """Each number below `count` once, in an order whose every beginning covers the range about evenly."""
    step = round(count * 0.618) or 1
    while math.gcd(step, count) > 1:
        step += 1
    return (i * step % count for i in range(count))


def _read(shard: Shard, figures: _Figures, damage: list[Damage]) -> int:
    """Fill in a shard's figures by reading it. Gives the effort, in bytes."""
    fields: Counter[str] = Counter()
    kinds: dict[str, Damage] = {}  # The first damage of each kind.
    count = effort = 0
    for _, entry in shard.scan():
        if isinstance(entry, Damage):
            kinds.setdefault(entry.reason, entry)
            continue
        count += 1
        for suffix, value in members(entry).items():
            fields[suffix] += 1
            effort += max(size_of(value), _LEAST_MEMBER_BYTES)
    figures.count, figures.fields = count, dict(fields)
    damage += list(kinds.values())[: _DAMAGE_KEPT - len(damage)]
    if figures.size is None and not urls.is_local(shard.url):
        size = shard.attempt(lambda: shard.storage.size(shard.url))
        figures.size = None if isinstance(size, Damage) else size
    return effort


def _add_up(all_figures: list[_Figures], summary: Summary) -> None:
    """Fill in the totals. Shards that were not read count like the others, by their size where that is known."""
    counted = [figures for figures in all_figures if figures.count is not None]
    described = [figures for figures in all_figures if figures.fields is not None]
    sizes = [figures.size for figures in all_figures if figures.size is not None]
    known = {"samples": counted, "bytes": sizes or all_figures, "fields": described}
    summary.estimated = [figure for figure, some in known.items() if len(some) < len(all_figures)]
    summary.bytes = round(sum(sizes) * len(all_figures) / len(sizes)) if sizes else None

    counted_bytes = sum(figures.size or 0 for figures in counted)
    by_size = len(sizes) == len(all_figures) and counted_bytes
    scale = sum(sizes) / counted_bytes if by_size else len(all_figures) / (len(counted) or 1)
    summary.samples = round(sum(figures.count or 0 for figures in counted) * scale)

    fields: Counter[str] = Counter()
    for figures in described:
        fields.update(figures.fields)
    scale = summary.samples / (sum(figures.count or 0 for figures in described) or 1)
    summary.fields = {suffix: round(count * scale) for suffix, count in sorted(fields.items())}
