"""Samples from a tar's own headers, with no index to go by."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from wdspipe.shards.compression import decompressed, is_compressed
from wdspipe.shards.members import UNREAD
from wdspipe.shards.shard import Damage, RawSample, Shard, Wanted
from wdspipe.shards.tar.fast import Unusual, parse_plain, scan_plain
from wdspipe.shards.tar.grouping import SCATTERED, Group, Split, group_members, key_of, split_name
from wdspipe.shards.tar.headers import BLOCK
from wdspipe.shards.tar.scan import Flaw, Leaves, Member, scan_tar
from wdspipe.shards.tar.unread import Unread, hopping, is_worth_leaving
from wdspipe.storage import urls
from wdspipe.storage.access import Storage


class _BeginsWithVideo(Exception):
    """Ends the streaming of a remote tar before it has given anything."""


class TarSamples:
    """One reading of one tar. Given its `shard`, videos are left in it wherever they can be read later.

    In a scan, `split` gives each member's key and suffix, or None to leave it out.
    """

    def __init__(self, url: str, storage: Storage, shard: Shard | None = None, split: Split = split_name) -> None:
        self._url, self._label, self._storage = url, urls.redact(url), storage
        self._shard, self._split = shard, split
        self._has_begun = False
        self._link_targets: dict[str, Member] | None = None

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._storage.open(self._url) as stored:
            yield decompressed(stored)

    def scan(self, wanted: Wanted) -> Iterator[tuple[int, RawSample | Damage | None]]:
        """A remote tar is one stream, unless it begins with a video to leave. Then only its headers are fetched."""
        with suppress(_BeginsWithVideo), self._storage.open(self._url) as stored:
            stream, leaves = decompressed(stored), None
            if self._shard:
                leaves = is_worth_leaving if stream.seekable() else self._look_for_video
            for found in self._scan(stream, wanted, leaves):
                self._has_begun = True
                yield found
            return
        with self._storage.ranges(self._url) as read:
            stream = hopping(read, 0, self._storage.size(self._url) or 0)
            yield from self._by_headers(stream, wanted, is_worth_leaving, load=True)

    def _look_for_video(self, name: str, size: int) -> bool:
        if not self._has_begun and is_worth_leaving(name, size):
            if self._storage.reads_at_offsets(self._url):
                with self._storage.ranges(self._url, cache=False) as read:
                    if not is_compressed(read(0, BLOCK)):
                        raise _BeginsWithVideo
            self._has_begun = True
        return False

    def _scan(
        self, stream: BinaryIO, wanted: Wanted, leaves: Leaves | None
    ) -> Iterator[tuple[int, RawSample | Damage | None]]:
        given = 0
        if stream.seekable() and self._split is split_name:
            with suppress(Unusual):
                for sample in scan_plain(stream, self._label, wanted, leaves):
                    yield given, sample
                    given += 1
                return
            stream.seek(0)
        # A reader that passes over samples reads only the headers of a file that allows it.
        lazy = stream.seekable() and (given > 0 or not (wanted(0) and wanted(1)))
        yield from self._by_headers(stream, wanted, leaves, load=not lazy, given=given)

    def _by_headers(
        self, stream: BinaryIO, wanted: Wanted, leaves: Leaves | None, *, load: bool, given: int = 0
    ) -> Iterator[tuple[int, RawSample | Damage | None]]:
        position = 0
        for group in group_members(scan_tar(stream, load=load, leaves=leaves), self._split):
            if isinstance(group, Flaw):
                damage = self.damage(group)
                if damage.samples:
                    self._storage.forget(self._url)  # The cached copy may be to blame.
                yield position, damage
                position += damage.samples
                continue
            if position >= given:
                yield position, self._sample(group, stream) if wanted(position) else None
            position += 1

    def parse(self, stretch: bytes) -> RawSample | Damage:
        """The sample in a stretch of whole members, as an index delimits it."""
        if sample := parse_plain(stretch, self._label):
            return sample
        sample = {"__key__": None, "__url__": self._label}
        for member in scan_tar(io.BytesIO(stretch), fragment=True):
            if isinstance(member, Flaw):
                return Damage(self._label, member.reason, member.detail, key=sample["__key__"])
            if parts := split_name(member.name):
                sample["__key__"] = parts[0]
                sample[parts[1]] = member.data if member.link is None else self._follow(member.link)
        return self._checked(sample)

    def damage(self, flaw: Flaw) -> Damage:
        samples, key = int(flaw.reason != SCATTERED), key_of(flaw)
        return Damage(self._label, flaw.reason, flaw.detail, samples, key, flaw.start, flaw.end - flaw.start)

    def _sample(self, group: Group, stream: BinaryIO) -> RawSample | Damage:
        sample: RawSample = {"__key__": group.key, "__url__": self._label}
        for suffix, member in group.members.items():
            if member.link is not None:
                sample[suffix] = self._follow(member.link)
            elif self._shard and member.data is None and is_worth_leaving(suffix, member.size):
                sample.setdefault(UNREAD, {})[suffix] = Unread(self._shard, member.offset, member.size)
            else:
                sample[suffix] = _read_aside(stream, member) if member.data is None else member.data
        return self._checked(sample)

    def _checked(self, sample: RawSample) -> RawSample | Damage:
        if None in sample.values():
            detail = "a hard link's target is not in the shard"
            return Damage(self._label, "broken link", detail, key=sample["__key__"])
        return sample

    def _follow(self, link: str) -> bytes | None:
        if self._link_targets is None:
            self._link_targets = self._find_link_targets()
        target = self._link_targets.get(link)
        if target is None or target.data is not None:
            return target.data if target else None
        with self.open() as stream:
            return _read_aside(stream, target)

    def _find_link_targets(self) -> dict[str, Member]:
        """Two more passes, made only for a shard that has hard links. Content is kept if we cannot seek."""
        with self.open() as stream:
            links = {entry.link for entry in scan_tar(stream, load=False) if isinstance(entry, Member)}
        with self.open() as stream:
            return {
                entry.name: entry
                for entry in scan_tar(stream, load=not stream.seekable())
                if isinstance(entry, Member) and entry.link is None and entry.name in links
            }


def _read_aside(stream: BinaryIO, member: Member) -> bytes:
    here = stream.tell()
    stream.seek(member.offset)
    data = stream.read(member.size)
    stream.seek(here)
    return data
