"""A batch's address, and the batch again from it.

    {"version": 1, "seed": 0, "digest": "5be1c0de", "sources": {"0": {...}}, "rows": [[[0, 0, 3, 17], [0, 0, 1, 250]]]}

A piece of a row is its `Address` as a list, without the last fields where they have their defaults. `sources` describes
those that the batch draws on, by their numbers. `digest` covers the pieces' keys and lengths, and what a transform made
of them. So a transform may be edited, as long as it gives these samples as it did.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xxhash import xxh32_hexdigest

from wdspipe.errors import DataError, Skip, StateError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.counters import Counters
from wdspipe.loading.locate import LocatedSource
from wdspipe.loading.plans.fetching import BlockSample
from wdspipe.loading.positions import About, SourceRecord
from wdspipe.loading.stages.pipeline import Delivery, collate
from wdspipe.loading.stages.prepare import Address, RowPiece, TaskSteps, describe_skip
from wdspipe.loading.state.changes import source_differences
from wdspipe.loading.state.stored import describe_sources
from wdspipe.shards.shard import Damage

_VERSION = 1
_LONGEST_VALUE = 48


def brief_sources(config: LoaderConfig) -> list[About]:
    """Each source's name, data and task, with a digest in the place of every long value."""

    def brief(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: brief(value) if name == "task settings" else short(value) for name, value in values.items()}

    def short(value: Any) -> Any:
        text = json.dumps(value, sort_keys=True)
        return value if len(text) <= _LONGEST_VALUE else f"#{xxh32_hexdigest(text.encode())}"

    described = zip(describe_sources(config), config.task_settings(), strict=True)
    return [{"name": each["name"], "data": brief(each["data"]), "use": brief(use)} for each, use in described]


def write_address(
    config: LoaderConfig, sources: Sequence[About], records: Sequence[SourceRecord], delivery: Delivery, is_filler: bool
) -> dict[str, Any]:
    """`sources` is what `brief_sources` gave."""
    numbers = {piece[0] for row in delivery.addresses for piece in row}
    used = zip(records, sources, strict=False)
    address = {
        "version": _VERSION,
        "seed": config.seed,
        "digest": delivery.digest,
        "sources": {str(record.number): about for record, about in used if record.number in numbers},
        "rows": delivery.addresses,
    }
    flags = {"is_filler": is_filler, "has_decoys": config.has_decoys}
    return address | {name: True for name, is_set in flags.items() if is_set}


def rebuild(config: LoaderConfig, address: Mapping[str, Any]) -> Delivery:
    """The batch as a worker would send it. Only its own samples are read."""
    try:
        if address["version"] != _VERSION:
            raise StateError(f"the address has version {address['version']}, and this wdspipe reads {_VERSION}")
        rows = [[Address(*piece) for piece in row] for row in address["rows"]]
        seed, digest, ours = address["seed"], address["digest"], brief_sources(config)
        numbers = {piece.source for row in rows for piece in row}
        described = {number: address["sources"][str(number)] for number in numbers}
        places = {number: _find_source(about, ours) for number, about in described.items()}
        first = places[rows[0][0].source]
    except (LookupError, TypeError) as error:
        raise StateError(f"this is not a whole address of a batch ({type(error).__name__}: {error})") from error
    if seed != config.seed:
        raise StateError(f"the address is of other settings: seed was {seed!r} and is now {config.seed}")

    pieces: dict[Address, RowPiece] = {}
    for number, place in places.items():
        source = config.sources[place]
        steps = TaskSteps(source.task, source.columns, seed, number, described[number]["name"], source.transform)
        pieces |= _make_pieces(source, steps, [piece for row in rows for piece in row if piece.source == number])
    delivery = Delivery(Counters(), next(kind for kind, alike in enumerate(config.kinds) if first in alike))
    delivery.rows = {place: [pieces[piece] for piece in row] for place, row in enumerate(rows)}
    collate(replace(config, has_decoys=bool(address.get("has_decoys"))), delivery)
    if delivery.digest != digest:
        has_transform = any(config.sources[place].transform for place in places.values())
        cause = ", or the transform gave something else" if has_transform else ""
        raise StateError(f"the address is of other data or settings: its samples had other keys or lengths{cause}")
    return delivery


def _find_source(about: About, ours: Sequence[About]) -> int:
    """The place of a source with that data and task. Its name counts only where several have them."""
    places = sorted(range(len(ours)), key=lambda place: ours[place]["name"] != about["name"])
    differences = {place: source_differences(about, ours[place]) for place in places}
    nearest = min(places, key=lambda place: len(differences[place]))
    if differences[nearest]:
        nearest = places[0] if ours[places[0]]["name"] == about["name"] else nearest
        raise StateError(
            f"the address is of other data or settings: {about['name']}: {', '.join(differences[nearest])}"
        )
    return nearest


def _make_pieces(source: LocatedSource, steps: TaskSteps, addresses: list[Address]) -> dict[Address, RowPiece]:
    """Loaded pieces of one source. Each shard is visited once, since one without an index must be scanned."""
    by_shard: defaultdict[int, list[Address]] = defaultdict(list)
    for address in addresses:
        by_shard[address.shard if address.moved_to is None else address.moved_to].append(address)
    pieces = {}
    for number, wanted in by_shard.items():
        if not 0 <= number < len(source.shards):
            raise StateError(f"the address names shard {number}, and {source.name} has {len(source.shards)}")
        shard, positions = source.shards[number], sorted({address.position for address in wanted})
        stored = dict(zip(positions, shard.take(positions, source.members), strict=True))
        for address in wanted:
            sample = stored[address.position]
            if isinstance(sample, Damage):
                raise DataError(f"the batch cannot be made again: {sample}")
            try:
                whole = steps.prepare(BlockSample(0, address.shard, address.position, sample), address.pass_number)
                piece = pieces[address] = steps.cut(whole, address.start, address.stop)
                piece.item = steps.task.load(piece.prepared())
            except Skip as skip:
                cause = describe_skip(skip, shard, sample["__key__"])
                raise DataError(f"the batch cannot be made again: {cause}") from None
    return pieces
