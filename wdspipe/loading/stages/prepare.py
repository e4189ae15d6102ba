"""A task's steps for one sample. `Loader` and `Dataset` both take them from here."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from wdspipe.errors import Skip, UsageError
from wdspipe.loading.plans.fetching import BlockSample
from wdspipe.loading.shuffling import seed_of
from wdspipe.samples.sample import Sample, new_sample
from wdspipe.samples.storing import with_drawn_caption
from wdspipe.samples.transforms import Transform, transformed
from wdspipe.shards.members import UNREAD
from wdspipe.shards.shard import RawSample, Shard
from wdspipe.shards.tar.unread import stored_bytes
from wdspipe.tasks.batches import keys_of, label_batch
from wdspipe.tasks.task import Task, overrides


class Address(NamedTuple):
    """All that is needed to make a piece of a row again, given the loader's seed and task.

    Attributes:
        source: the source's number, which stays when others come and go.
        shard, position: where the sample is stored. Shards are numbered as in the plan of that pass.
        start, stop: the piece's cut of the sample, in the task's `length`. `stop` is None at the sample's end.
        moved_to: the shard's number now, if the source's shards have changed since that plan was made.
    """

    source: int
    pass_number: int
    shard: int
    position: int
    start: int = 0
    stop: int | None = None
    moved_to: int | None = None


class _Postponed(NamedTuple):
    """Stands for an item that is prepared once more when it is loaded, and has what packing asks of it."""

    prepare: Callable[[], Any]
    cost: int
    work: float


@dataclass(slots=True)
class RowPiece:
    """A prepared sample, or a piece of one that was split. It holds the fields of its `Address`.

    Attributes:
        slot: its place in its block.
        length: how much of a row it takes, which is 1 where rows are not packed.
        tokens: its length as the task gives it, packed or not.
        stored_bytes: what it holds while it waits in a bucket.
        changes: a digest of what a transform made of it.
    """

    source_name: str
    source: int
    pass_number: int
    shard: int
    position: int
    slot: int
    key: str
    item: Any
    length: int
    tokens: int
    bucket: Hashable = None
    stored_bytes: int = 0
    changes: int = 0
    start: int = 0
    stop: int | None = None
    moved_to: int | None = None

    @property
    def address(self) -> list[int | None]:
        """The fields of its `Address`. That of a whole sample has only the first four."""
        address: list[int | None] = [self.source, self.pass_number, self.shard, self.position]
        if self.start or self.stop is not None or self.moved_to is not None:
            address += [self.start, self.stop, self.moved_to]
        return address

    def prepared(self) -> Any:
        """Its item, for the task to load."""
        return self.item.prepare() if isinstance(self.item, _Postponed) else self.item

    def cost(self, task: Task[Any, Any]) -> int:
        return self.item.cost if isinstance(self.item, _Postponed) else task.cost(self.item)

    def work(self, task: Task[Any, Any]) -> float:
        return self.item.work if isinstance(self.item, _Postponed) else task.work(self.item)


@dataclass(eq=False)
class TaskSteps:
    """Applies a source's transform and task. `number` is the source's, and with `seed` it decides the draws."""

    task: Task[Any, Any]
    columns: Mapping[str, str]
    seed: int
    number: int
    name: str
    transform: Transform | None

    def __post_init__(self) -> None:
        self._has_length = self.task.max_length is not None or overrides(self.task, "length")
        self._has_buckets = overrides(self.task, "bucket") or self.task.groups_by_length

    def prepare(self, stored: BlockSample, pass_number: int) -> RowPiece:
        """Raises `Skip` if the sample is left out, or fits no row.

        A block has no room for the videos that were left in its shards. So where a transform or the task has asked for
        the bytes of one, as `{**sample}` does, the item is let go until it is loaded.
        """
        piece, task = self._piece(stored, pass_number), self.task
        videos = stored.sample.get(UNREAD)
        if videos and not task.splits and any(video.was_given for video in videos.values()):
            again = partial(self._same_item, stored, pass_number, piece.length, piece.bucket)
            piece.item = _Postponed(again, task.cost(piece.item), task.work(piece.item))
        return piece

    def _same_item(self, stored: BlockSample, pass_number: int, length: int, bucket: Hashable) -> Any:
        piece = self._piece(stored, pass_number)
        if (piece.length, piece.bucket) != (length, bucket):
            raise UsageError(f"sample {piece.key!r} was prepared twice, and differed: draw only from the rng given")
        return piece.item

    def _piece(self, stored: BlockSample, pass_number: int) -> RowPiece:
        """Draws depend on where a sample is stored: keys may repeat, and ranks and workers change on a resume."""
        task, (slot, shard, position, raw) = self.task, stored
        rng = rng_of(self.seed, pass_number, self.number, shard, position)
        sample = as_sample(raw, self.columns, self.transform, rng)
        changes = _digest_of_changes(sample, stored) if self.transform else 0
        item = task.prepare(sample, rng)
        tokens = int(task.length(item)) if self._has_length else 0
        if task.max_length is not None and tokens > task.max_length and not task.splits:
            raise Skip("too long", f"{tokens:,} does not fit a row of {task.max_length:,}")
        if task.max_cost is not None and (cost := task.cost(item)) > task.max_cost:
            raise Skip("too large", f"its cost of {cost:,} is above a row's {task.max_cost:,}")
        key, length = raw["__key__"], 1 if task.max_length is None else tokens
        bucket, size = (task.bucket(item), stored_bytes(raw)) if self._has_buckets else (None, 0)
        place = self.name, self.number, pass_number, shard, position, slot
        return RowPiece(*place, key, item, length, tokens, bucket, size, changes)

    def split(self, piece: RowPiece, length: int) -> tuple[RowPiece, RowPiece]:
        """The piece's first `length`, and the rest."""
        head, tail = self.task.split(piece.item, length)
        middle, left = piece.start + length, piece.length - length
        return (
            replace(piece, item=head, length=length, tokens=length, stored_bytes=0, stop=middle),
            replace(piece, item=tail, length=left, tokens=left, stored_bytes=0, start=middle),
        )

    def cut(self, whole: RowPiece, start: int, stop: int | None = None) -> RowPiece:
        """The piece of a prepared sample that an address names."""
        piece = self.split(whole, start)[1] if start else whole
        return piece if stop is None else self.split(piece, stop - start)[0]


def _digest_of_changes(sample: Sample, stored: BlockSample) -> int:
    """Of the names of its members, and of those that are new. Objects other than plain values count only by name."""
    digest = 0
    for name, value in dict.items(sample):  # Which reads no video.
        if name == "__url__" or (isinstance(value, bytes) and value == stored.sample.get(name)):
            value = b""
        elif not isinstance(value, bytes):
            value = json.dumps(value, default=lambda _: None, skipkeys=True).encode()
        digest ^= xxh3_64_intdigest(value, seed_of(ascii(name)))
    return digest


def collate_rows(task: Task[Any, Any], rows: Sequence[Sequence[RowPiece]], *, decoys: bool = False) -> Any:
    """A batch of loaded rows, with its keys and sources. Unless the task lists keys, only first pieces have one.

    A task that reorders the rows sorts the list that it is given, or lists the keys in their new order.
    """
    item_rows = [[piece.item for piece in row] for row in rows]
    pieces_of = {id(items): row for items, row in zip(item_rows, rows, strict=True)}
    collate = task.collate_with_decoys if decoys else task.collate
    batch = collate(sorted_rows := item_rows.copy())
    if sorted(map(id, sorted_rows)) == sorted(pieces_of):
        rows = [pieces_of[id(items)] for items in sorted_rows]
    pieces = [piece for row in rows for piece in row]
    if len(keys_of(batch)) != len(pieces):
        pieces = [piece for piece in pieces if piece.start == 0]
    keys = keys_of(batch) or [piece.key for piece in pieces]
    label_batch(batch, keys, _sources_of(keys, pieces))
    return batch


def _sources_of(keys: list[str], pieces: list[RowPiece]) -> list[str]:
    """In the order of `keys` if those are the pieces' own, and otherwise in that of the pieces."""
    own_keys = [piece.key for piece in pieces]
    if keys == own_keys or Counter(keys) != Counter(own_keys):
        return [piece.source_name for piece in pieces]
    sources: defaultdict[str, deque[str]] = defaultdict(deque)
    for piece in pieces:
        sources[piece.key].append(piece.source_name)
    return [sources[key].popleft() for key in keys]


def rng_of(seed: int, pass_number: int, source: int, shard: int, position: int) -> np.random.Generator:
    """A sample's generator. Its transform draws from it first, and then its task."""
    return np.random.default_rng(seed_of(seed, pass_number, source, shard, position))


def as_sample(
    stored: RawSample, columns: Mapping[str, str], transform: Transform | None, rng: np.random.Generator
) -> Sample:
    """The sample as a task gets it. `columns` maps the names that are wanted to those that are stored."""
    sample = new_sample(stored).renamed(columns) if columns else new_sample(stored)
    sample = with_drawn_caption(sample, rng)
    return sample if transform is None else transformed(transform, sample, rng)


def describe_skip(skip: Skip, shard: Shard, key: str) -> str:
    text = f"{shard.label}, sample {key!r}: {skip}"
    if skip.reason == "missing member" and shard.fields:
        text += f" (the shard has {', '.join(shard.fields)})"
    return text
