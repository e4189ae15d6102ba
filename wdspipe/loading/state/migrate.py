"""States of versions 1 and 2, made into today's. Each remaining sample or token comes once, in a new order.

`upgrade` mends the JSON, and `reopen_blocks` has what is left of the open blocks packed anew, so nothing depends
on how an earlier release ordered them.
"""

import copy
import logging
import pickle
from contextlib import closing
from dataclasses import replace
from typing import Any

from wdspipe.errors import StateError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.planning import make_plans
from wdspipe.loading.plans.blocks import Backlog
from wdspipe.loading.plans.plan import Plan
from wdspipe.loading.positions import About, SourceState
from wdspipe.loading.stages.blocks import BlockPacker, digest_of_rows, strike
from wdspipe.loading.state.changes import source_differences
from wdspipe.loading.state.stored import Saved, State, describe_sources

logger = logging.getLogger("wdspipe")

_CUTS = 13
"""Their place among a stored block's fields."""


def upgrade(config: LoaderConfig, old: State, steps: int | None) -> State:
    """The state in today's format. Shares are counted anew, as the mix starts level."""
    data = _as_version_2(config, old, steps) if old["version"] == 1 else copy.deepcopy(dict(old))
    for plan in (plan for source in data["sources"] for plan in source["plans"]):
        plan["passes"] = 1
    for reader in data["lanes"]:
        for source in reader["sources"]:
            source.update(row_numbers="", usable=1)
            for block in (block for backlog in source["backlogs"] for block in backlog["blocks"]):
                block[_CUTS] = block[_CUTS] or []
    data["counts"] = {"tokens": [], "notes": {}, **data["counts"], "mixed": [], "due": []}
    return data


def reopen_blocks(config: LoaderConfig, saved: Saved) -> None:
    """Make an upgraded state fit to go on from. For split samples of version 1, this reads the open blocks."""
    state, readers = saved.state, saved.state.unpickle_readers()
    if saved.version == 1:
        for place, fresh in enumerate(make_plans(config, state.layout.all_readers)):
            (plan,) = state.sources[place].plans
            for reader in readers:
                _complete_blocks(config, place, plan, reader.sources[place].backlogs[0])
            state.sources[place].plans = [plan.resized(fresh)]
    for reader in readers:
        for place, (record, source) in enumerate(zip(state.sources, reader.sources, strict=True)):
            backlogs = [plan.reopen(backlog) for plan, backlog in zip(record.plans, source.backlogs, strict=True)]
            reader.sources[place] = SourceState(backlogs, is_begun=source.is_begun)
    state.readers = list(map(pickle.dumps, readers))


def _as_version_2(config: LoaderConfig, old: State, steps: int | None) -> dict[str, Any]:
    sources = [
        {"number": number, "plans": [{**plan, "block_bytes": None, "first_block": 0}], "row_size": None, "about": about}
        for number, (about, plan) in enumerate(zip(_describe_sources(config, old), old["plans"], strict=True))
    ]

    def source(share: State) -> dict[str, Any]:
        blocks: list[list[Any]] = [[*block, 0, 0, 1, [], []] for block in share["blocks"]]
        return {"backlogs": [{"todo": share["todo"], "blocks": blocks}], "drawn": 0, "is_begun": True}

    settings = {name: old["settings"][name] for name in ("seed", "shuffle", "resampled")}
    return {
        "settings": settings | {"mix_by": "samples", "lanes": None},
        "block_samples": config.block_samples,
        "layout": dict(old["layout"], lanes=old["layout"]["consumers"]),
        "epoch": old["epoch"],
        "step": old["step"],
        "paused_at": old["paused"],
        "total_steps": old["epoch"] * (steps or 0) + old["step"],
        "turn": old["turn"],
        "is_redealt": old["redealt"],
        "sources": sources,
        "lanes": [{"opened": each["opened"], "sources": list(map(source, each["shares"]))} for each in old["ledgers"]],
        "counts": old["counts"],
    }


def _describe_sources(config: LoaderConfig, old: State) -> list[About]:
    """Version 1 names neither sources nor shards, so they must be the loader's own, in the same order."""
    use = {name: old["settings"][name] for name in ("task", "columns", "task settings")}
    abouts, differences = [], []
    if len(old["sources"]) != len(config.sources):
        differences.append(f"the mix had {len(old['sources'])} sources and now has {len(config.sources)}")
    for identity, now in zip(old["sources"], describe_sources(config), strict=False):
        data = identity | {"shard contents": None, "selected samples": "", "joined columns": ""}
        share = data.pop("share")
        abouts.append(now | {"data": data, "share": share, "use": use})
        differences += source_differences(abouts[-1], now)
    if differences:
        raise StateError(
            f"a state of version 1 cannot take up other data or tasks ({', '.join(dict.fromkeys(differences))}): "
            "load it with the loader that saved it, call state_dict() on every rank, and then make the change"
        )
    return abouts


def _complete_blocks(config: LoaderConfig, place: int, plan: Plan, backlog: Backlog) -> None:
    """Add what version 1 left out: how much of each shard a block has, and where its samples were split.

    The splits are found by packing the block once more as that version did, without spreading neighbours.
    """
    packer = BlockPacker(config, place, place, plan, backlog)
    unspread = BlockPacker(config, place, place, replace(plan, group=1), backlog)
    with closing(packer.fetcher):
        for block in (block for block in backlog.blocks if block.digest is not None):
            if not plan.indexed:
                block.each = max(1, plan.block_samples // len(block.live_units))
            if not (block.settled and packer.steps.task.splits):
                continue
            rows = unspread.arrange(block, packer.prepare(block, packer.fetcher.read(block), Counters()))
            if digest_of_rows(rows) != block.digest:
                logger.warning(
                    "some samples of %s can no longer be read, so a worker may lose the rest of one that was split",
                    config.sources[place].name,
                )
                continue
            for number, row in enumerate(rows):
                if block.done >> number & 1:
                    strike(block, row)
