"""Samples without their videos, which stay in the shard until a task loads them.

With an index, loading reads the whole sample and holds it against the index's checksum. What `convert` wrote is also
checked before that: the first of its timelines has a checksum of its head, which is all but its videos.
"""

import io
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, cast

from wdspipe.errors import BadSample
from wdspipe.shards.members import TIMELINE, UNREAD, is_video_name, video_described_by
from wdspipe.shards.shard import Damage, RawSample, Shard
from wdspipe.shards.tar.grouping import split_name
from wdspipe.shards.tar.index import IndexRecord, checksum, key_hash
from wdspipe.shards.tar.scan import Member, scan_tar
from wdspipe.shards.window import Window
from wdspipe.storage import urls
from wdspipe.storage.spans import ReadRange
from wdspipe.threads import map_in_threads

LEAST_BYTES = 32 << 10
"""Anything smaller is not worth a read of its own."""

_FIRST_BYTES = 8 << 10
_REMOTE_THREADS = 8
_UNKNOWN_SHARE, _MOST_UNKNOWN_BYTES = 32, 1 << 20
_SEAL = re.compile(rb', "head": "[0-9a-f]{16}"\}\Z')


@dataclass
class Unread:
    """Where a video lies in its shard.

    Attributes:
        checked: reads it together with its sample, if that has a checksum.
        was_given: its bytes went to somebody who may keep them.
    """

    shard: Shard
    offset: int
    size: int
    checked: Callable[[], bytes] | None = None
    was_given: bool = False

    def give(self) -> bytes:
        self.was_given = True
        return self.read()

    def read(self) -> bytes:
        return self.checked() if self.checked else self.read_at(0, self.size)

    def read_at(self, start: int, size: int) -> bytes:
        """Some of its bytes, which no checksum vouches for."""
        size = min(size, self.size - start)

        def fetch() -> bytes:
            with self.shard.storage.ranges(self.shard.url, checked=self.checked is not None) as read:
                return read(self.offset + start, size)

        data = self.shard.attempt(fetch) if size > 0 else b""
        self.shard.check_pinned()
        if isinstance(data, Damage):
            raise BadSample(data.reason, data.detail)
        if len(data) < size:
            raise BadSample("cut shard", "it ends before this sample does")
        return data


def is_worth_leaving(name: str, size: int) -> bool:
    return size >= LEAST_BYTES and is_video_name(name)


def hopping(read: ReadRange, start: int, size: int) -> BinaryIO:
    """A stretch as a stream, for one who reads a little between long seeks."""
    return cast(BinaryIO, io.BufferedReader(Window(read, start, size), _FIRST_BYTES))


def unread_bytes(sample: RawSample) -> int:
    """What its unread videos count for in a block. One without a timeline must be looked at, which takes time."""
    unknown = [video.size for name, video in sample[UNREAD].items() if name + TIMELINE not in sample]
    return sum(min(size // _UNKNOWN_SHARE, _MOST_UNKNOWN_BYTES) for size in unknown)


def stored_bytes(sample: RawSample) -> int:
    held = sum([len(value) for value in sample.values() if type(value) is bytes])
    return held + unread_bytes(sample) if UNREAD in sample else held


def sealed(head: dict[str, bytes]) -> dict[str, bytes]:
    """The members before a sample's videos, with a checksum of them all as the last field of the first."""
    first = next(iter(head))
    plain = head | {first: _SEAL.sub(b"}", head[first])}
    digest = checksum(b"".join(b"%s %d %s" % (ascii(name).encode(), len(data), data) for name, data in plain.items()))
    return plain | {first: plain[first].removesuffix(b"}") + b', "head": "%016x"}' % digest}


def has_timelines(shard: Shard) -> bool:
    return any(map(video_described_by, shard.fields or ()))


def read_heads(shard: Shard, records: Mapping[int, IndexRecord]) -> dict[int, RawSample]:
    """Those of the samples that have videos, and are worth it. The others must be read whole."""
    large = [at for at, record in records.items() if record.size >= LEAST_BYTES and not record.is_too_large]
    needs_seal = has_timelines(shard)
    with shard.storage.ranges(shard.url, checked=True) as read:

        def head_at(position: int) -> RawSample | None:
            record = records[position]
            key, members = _members(read, record, needs_seal)
            videos = {name: member for name, member in members.items() if is_video_name(name)}
            if not videos:
                return None
            head = {
                name: read(record.offset + member.offset, member.size) if member.data is None else member.data
                for name, member in members.items()
                if name not in videos
            }
            if needs_seal and sealed(head) != head:
                return None
            checked = partial(_video, shard, position, head)
            unread = {
                name: Unread(shard, record.offset + member.offset, member.size, partial(checked, name))
                for name, member in videos.items()
            }
            return {"__key__": key, "__url__": shard.label, **head, UNREAD: unread}

        found = map_in_threads(head_at, large, 1 if urls.is_local(shard.url) else _REMOTE_THREADS)
    return {at: head for at, head in zip(large, found, strict=True) if head}


def _members(read: ReadRange, record: IndexRecord, needs_seal: bool) -> tuple[str, dict[str, Member]]:
    """A sample's key and members, of which the small ones are loaded. None of them, if anything is amiss."""
    members: dict[str, Member] = {}
    stream = hopping(read, record.offset, record.size)
    for entry in scan_tar(stream, fragment=True, leaves=lambda _, size: size >= LEAST_BYTES):
        if not isinstance(entry, Member) or entry.link or not (parts := split_name(entry.name)):
            break
        key, suffix = parts
        if key_hash(key) != record.key_hash or (needs_seal and not members and not video_described_by(suffix)):
            break
        members[suffix] = entry
        if entry.end == record.size:
            return key, members
    return "", {}


def _video(shard: Shard, position: int, head: dict[str, bytes], name: str) -> bytes:
    (whole,) = Shard.take(shard, [position])  # A tar's own `take` would leave the video again.
    if isinstance(whole, Damage):
        raise BadSample(whole.reason, whole.detail)
    if name not in whole or any(whole.get(suffix) != value for suffix, value in head.items()):
        raise BadSample("checksum mismatch", "the sample's bytes are not those that were read before its video")
    return bytes(whole[name])
