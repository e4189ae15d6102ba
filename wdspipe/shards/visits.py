"""What `map_shards` hands to a function: one shard, or a stretch of one, to read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xxhash import xxh3_64

from wdspipe.errors import DataError, Skip
from wdspipe.shards.content import content_id, own_samples
from wdspipe.shards.reading import stop_at_failed_read
from wdspipe.shards.shard import Damage, Found, Members, RawSample, Shard
from wdspipe.shards.tar.shard import TarShard

_TAKEN_SAMPLES = 64


class Stretch(NamedTuple):
    """A shard's positions, or with None all of them. `number` is its place among all the stretches of a job."""

    shard: Shard
    number: int
    positions: Sequence[int] | None = None

    @property
    def known_count(self) -> int | None:
        return self.shard.count if self.positions is None else len(self.positions)

    def entries(self, done: int, members: Members) -> Iterator[Found]:
        """What follows the first `done` samples."""
        if self.positions is not None:
            for first in range(done, len(self.positions), _TAKEN_SAMPLES):
                positions = self.positions[first : first + _TAKEN_SAMPLES]
                yield from zip(positions, self.shard.take(positions, members), strict=True)
        elif not done or done != self.shard.count:
            yield from self.shard.scan(done.__le__ if done else None, members)


def stretches(shards: Sequence[Shard], most_samples: int) -> list[Stretch]:
    """The shards, with those that can be entered anywhere cut short, so that a kill loses little of a slow job.

    Other programs' tars stay whole even with an index, or making one between two tries would move the cuts.
    """
    cuts: list[tuple[Shard, range | None]] = []
    for shard in shards:
        positions = range(shard.count or 0)
        is_foreign_tar = isinstance(shard.whole, TarShard) and not shard.whole.checksum
        if shard.indexed and not is_foreign_tar and len(positions) > most_samples:
            cuts += [(shard, positions[first : first + most_samples]) for first in positions[::most_samples]]
        else:
            cuts.append((shard, None))
    return [Stretch(shard, number, positions) for number, (shard, positions) in enumerate(cuts)]


@dataclass
class Visit:
    """One call of a function. It reads `samples()`, or uses `shard` in a way of its own.

    What the function may set, for the receipt:
        data: bytes to keep as a file beside it. They travel, since a cluster may share no folder with the caller.
        files: the sizes of files that it has written in the receipts' folder, by name.
        is_final: False if a later try may do better.
    """

    stretch: Stretch
    members: Members = None
    strict: bool = False
    hashes_content: bool = False
    advance: Callable[[int], None] | None = None

    data: bytes | None = None
    files: dict[str, int] = field(default_factory=dict)
    is_final: bool = True

    end: int = 0
    readable: int = 0
    rejected: int = 0
    damage: list[Damage] = field(default_factory=list)
    content: xxh3_64 = field(default_factory=xxh3_64)

    @property
    def shard(self) -> Shard:
        return self.stretch.shard

    def samples(self) -> Iterator[tuple[int, RawSample]]:
        """The whole samples, each after its position in the shard. Damage goes into the receipt.

        Raises:
            StorageError: a read failed. Going on would lose samples that a second try may get.
        """
        return ((position, sample) for position, sample, _ in self._read(with_ids=self.hashes_content))

    def identified(self) -> Iterator[tuple[int, RawSample, str]]:
        """The same, each followed by its `content_id`."""
        return self._read(with_ids=True)

    def reject(self, key: str, why: Skip) -> None:
        """Record that the function could not use a sample."""
        self.rejected += 1
        self._note(Damage(self.shard.label, why.reason, why.detail, key=key))

    def _note(self, damage: Damage) -> None:
        if self.strict:
            raise DataError(str(damage))
        self.damage.append(damage)

    def _read(self, *, with_ids: bool) -> Iterator[tuple[int, RawSample, str]]:
        shard, positions = self.shard, self.stretch.positions
        neighbours = range(shard.count or 0) if positions is None else positions
        for found in own_samples(shard, neighbours) if isinstance(neighbours, range) else ():
            if self.hashes_content:
                self.content.update(found[2].encode())
            self.readable += 1
            yield found
            if self.advance:
                self.advance(1)
        if self.readable:
            self.end = neighbours[self.readable - 1] + 1
        for position, entry in self.stretch.entries(self.readable, self.members):
            if isinstance(entry, Damage):
                stop_at_failed_read(entry)
                self._note(entry)
                count = entry.samples
            else:
                content = content_id(entry) if with_ids else ""
                if self.hashes_content:
                    self.content.update(content.encode())
                self.readable += 1
                count = 1
                yield position, entry, content
            self.end = max(self.end, position + count)
            if self.advance:
                self.advance(count)
