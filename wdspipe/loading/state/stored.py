"""A rank's state as JSON data, and back. The names and orders here are the stored format."""

import base64
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.contents import Catalog
from wdspipe.loading.counters import Counters
from wdspipe.loading.locate import pin_sources
from wdspipe.loading.plans.blocks import Backlog, Block, Stretches
from wdspipe.loading.plans.plan import IndexedPlan, Plan, StreamedPlan
from wdspipe.loading.positions import About, Epochs, RankLayout, RankState, ReaderState, SourceRecord, SourceState

VERSION = 3

State = Mapping[str, Any]

# A block is a list of these fields, in this order.
_BLOCK_FIELDS = (
    *("start", "stop", "offset", "ended", "digest", "packed", "settled", "done", "drawn", "age"),
    *("each", "stripe", "stripes", "cuts", "earlier_cuts"),
)
# Each plan's keys, with the fields that they hold.
_INDEXED_KEYS = {name: name for name in ("units", "block_samples", "block_bytes", "first_block", "turned_from")}
_INDEXED_KEYS |= {"run": "group", "passes": "passes"}
_STREAMED_KEYS = _INDEXED_KEYS | {"stripes": "stripes", "open_shards": "open_shards"}
_LAYOUT_KEYS = ("rank", "world_size", "lanes", "batch_size")
_EPOCH_FIELDS = ("epoch", "step", "paused_at", "total_steps")


@dataclass
class Saved:
    """A state that was saved with `version`. Each of its records has the source's description as `about`."""

    version: int
    settings: dict[str, Any]
    block_samples: int | None
    state: RankState
    counters: Counters


def describe_sources(config: LoaderConfig, *, looks: bool = True) -> list[About]:
    """What a state says of each source, to find it again and to tell what has changed.

    Without `looks` no store is asked, so a loader that has not run yet may know less of its shards' content.
    """
    if looks:
        pin_sources(config.sources)
    return [
        {
            "name": source.name,
            "is_named": source.is_named,
            "ends": [source.catalog.labels[0], source.catalog.labels[-1]],
            "share": config.weights.describe(place),
            "shares_rows": config.shares_rows[place],
            "marks": source.contents.marks_of([0, len(source.shards) - 1]),
            "holes": source.contents.holes(),
            "data": source.identity | source.contents.digests,
            "use": _without_rendering(use),
            "code": source.code,  # Apart from its use: it may hold a rank's own paths, and ranks compare that.
        }
        for place, (source, use) in enumerate(zip(config.sources, config.task_settings(), strict=True))
    ]


def _without_rendering(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {name: _without_rendering(value) for name, value in values.items() if name != "rendering"}


def write_state(config: LoaderConfig, state: RankState, counters: Counters) -> dict[str, Any]:
    """Only rank 0's lists the shards. That is needed only after they change, and then all states are."""
    readers, described, sources = state.unpickle_readers(), describe_sources(config, looks=False), []
    for place, record in enumerate(state.sources):
        description = dict(record.about or described[place])
        if state.layout.rank:
            description.pop("catalog", None)
        elif not record.about:
            description["catalog"] = dict(config.sources[place].contents.catalog.as_json)
        plans = []
        for number, plan in enumerate(record.plans):
            is_in_use = any(reader.sources[place].backlogs[number] for reader in readers)
            catalog = {"catalog": dict(plan.catalog.as_json)} if plan.catalog and is_in_use else {}
            plans.append(_plan_to_json(plan) | catalog)
        sources.append({"number": record.number, "plans": plans, "row_size": record.row_size, "about": description})
    return {
        "version": VERSION,
        "settings": config.settings(),
        "block_samples": config.block_samples,
        "layout": dict(zip(_LAYOUT_KEYS, state.layout, strict=True)),
        **{name: getattr(state.epochs, name) for name in _EPOCH_FIELDS},
        "turn": state.turn,
        "is_redealt": state.is_redealt,
        "sources": sources,
        "lanes": [{"opened": each.opened, "sources": list(map(_source_to_json, each.sources))} for each in readers],
        "counts": counters.to_json(),
    }


def read_state(data: State, steps: int | None, version: int) -> Saved:
    """`data` has today's format, and `steps` is the present loader's."""
    layout = RankLayout(*(data["layout"][key] for key in _LAYOUT_KEYS))
    epochs = Epochs(steps, data["settings"]["resampled"], **{name: data[name] for name in _EPOCH_FIELDS})
    records = [
        SourceRecord(**source | {"plans": [_plan_from_json(plan, data["settings"]) for plan in source["plans"]]})
        for source in data["sources"]
    ]
    readers = [ReaderState(list(map(_source_from_json, each["sources"])), each["opened"]) for each in data["lanes"]]
    plans = [len(record.plans) for record in records]
    if len(readers) != layout.readers or any(
        [len(source.backlogs) for source in reader.sources] != plans for reader in readers
    ):
        raise ValueError("it lacks a worker's position")
    state = RankState(layout, epochs, records, list(map(pickle.dumps, readers)), data["turn"], data["is_redealt"])
    return Saved(version, dict(data["settings"]), data["block_samples"], state, Counters.from_json(data["counts"]))


def _plan_to_json(plan: Plan) -> dict[str, Any]:
    keys = _INDEXED_KEYS if plan.indexed else _STREAMED_KEYS
    return {"indexed": plan.indexed} | {key: getattr(plan, name) for key, name in keys.items()}


def _plan_from_json(data: State, settings: State) -> Plan:
    catalog = Catalog.from_json(data["catalog"]) if "catalog" in data else None
    make, keys = (IndexedPlan, _INDEXED_KEYS) if data["indexed"] else (StreamedPlan, _STREAMED_KEYS)
    stored = {name: data[key] for key, name in keys.items()}
    return make(shuffle=settings["shuffle"], endless=settings["resampled"], catalog=catalog, **stored)


def _source_to_json(source: SourceState) -> dict[str, Any]:
    backlogs = [
        {
            "todo": [list(stretches) for stretches in backlog.todo],
            "blocks": [[_shrink(getattr(block, name)) for name in _BLOCK_FIELDS] for block in backlog.blocks],
        }
        for backlog in source.backlogs
    ]
    mixing = {"drawn": source.given, "is_begun": source.is_begun, "usable": source.usable}
    return {"backlogs": backlogs, "row_numbers": base64.b64encode(source.row_numbers).decode(), **mixing}


def _source_from_json(data: State) -> SourceState:
    backlogs = [
        Backlog(
            [Stretches._make(stretches) for stretches in backlog["todo"]],
            [Block(**dict(zip(_BLOCK_FIELDS, map(_grow, block), strict=True))) for block in backlog["blocks"]],
        )
        for backlog in data["backlogs"]
    ]
    return SourceState(backlogs, data["drawn"], data["is_begun"], base64.b64decode(data["row_numbers"]), data["usable"])


def _shrink(value: int | dict[int, int] | None) -> Any:
    """Sets of a thousand bits become text, as few readers of JSON keep such numbers. Mappings become pairs."""
    if isinstance(value, dict):
        return [list(pair) for pair in sorted(value.items())]
    if value is None or value < 1 << 53:
        return value
    return base64.b64encode(zlib.compress(value.to_bytes((value.bit_length() + 7) // 8, "little"))).decode()


def _grow(value: Any) -> Any:
    if isinstance(value, str):
        return int.from_bytes(zlib.decompress(base64.b64decode(value)), "little")
    return dict(value) if isinstance(value, list) else value
