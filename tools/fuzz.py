"""Mutate valid tars, indexes and pickles, and check that our parsers only ever refuse them in the stated way.

The tests run a few thousand rounds. For a longer run: python -m tools.fuzz ROUNDS [SEED]
"""

import io
import pickle
import random
import sys
import tarfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import torch

from wdspipe.errors import BadSample
from wdspipe.shards.compression import decompressed
from wdspipe.shards.pickles.dump import dump_pickle
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.tar import index
from wdspipe.shards.tar.fast import Unusual, parse_plain, scan_plain
from wdspipe.shards.tar.grouping import Group, group_members
from wdspipe.shards.tar.scan import Flaw, scan_tar

_TOKENS = (b"\0", b"\xff" * 8, b"\x80", b"7" * 11, b"-1", b"x", b"L", b"S", b"1", b"20 size=-5\n", b"R", b"b", b"\x85")


def mutate(data: bytes, rng: random.Random) -> bytearray:
    result = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at, other = rng.randrange(len(result) + 1), rng.randrange(len(data))
        piece = rng.choice([rng.randbytes(1), rng.choice(_TOKENS), data[other : other + rng.randint(1, 40)], b""])
        result[at : at + rng.choice([len(piece), len(piece), len(piece), 0, 30, 10**6])] = piece
    return result


def fuzz_tar(rng: random.Random) -> None:
    data = mutate(rng.choice(_tars()), rng)
    for at in range(0, len(data) - 511, 512):
        # Most mutated headers get a true checksum, or the parser would never look inside them.
        if data[at + 257 : at + 262] == b"ustar" and rng.random() < 0.9:
            if rng.random() < 0.1:
                token = rng.choice(_TOKENS)
                field = at + rng.choice([0, 124, 156, 157, 345, 482])
                data[field : field + len(token)] = token
            data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148]) + 256 + sum(data[at + 156 : at + 512]))
    loaded, listed = (
        list(group_members(scan_tar(decompressed(io.BytesIO(data)), load=load))) for load in (True, False)
    )
    _check_fast_lane(bytes(data), loaded)
    assert [(type(entry), entry.start) for entry in loaded] == [(type(entry), entry.start) for entry in listed]
    for member in (member for group in loaded if isinstance(group, Group) for member in group.members.values()):
        assert member.link is not None or member.data == data[member.offset : member.offset + member.size]


def _check_fast_lane(data: bytes, general: list[Group | Flaw]) -> None:
    fast = []
    with suppress(Unusual):
        for sample in scan_plain(io.BytesIO(data), "", lambda position: True):
            fast.append(sample)
        assert len(fast) == len(general)
    for sample, group in zip(fast, general[: len(fast)], strict=True):
        members = {suffix: member.data for suffix, member in group.members.items()}
        assert sample == {"__key__": group.key, "__url__": "", **members}
        assert parse_plain(data[group.start : group.end], "") == sample


def fuzz_index(rng: random.Random) -> None:
    records = b"".join(index.pack_record(1024 * n, 1024, n + 1, n + 1) for n in range(4))
    valid = index.pack_index(records, 5120, bytes(512))
    data = bytes(mutate(valid, rng))
    with suppress(index.BadIndex):
        _, found = index.records_at(lambda at, size: data[at : at + size], range(4))
        for record in found:
            assert record.offset + record.size <= 5120
    with suppress(index.BadIndex):
        index.Index(data)
        assert data == valid


def fuzz_pickle(rng: random.Random) -> None:
    with suppress(BadSample):
        repr(load_pickle(bytes(mutate(rng.choice(_pickles()), rng))))  # It must be sound enough to look at.


FUZZERS: dict[str, Callable[[random.Random], None]] = {"tar": fuzz_tar, "index": fuzz_index, "pickle": fuzz_pickle}


@cache
def _tars() -> list[bytes]:
    tars = []
    for form, middle, time in product((tarfile.GNU_FORMAT, tarfile.PAX_FORMAT), ("é" * 70, "c"), (0, 0.5)):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=form) as tar:
            for name in ("a.jpg", "a.txt", f"{middle}.jpg", "b.jpg", "b.txt"):
                info = tarfile.TarInfo(name)
                info.size, info.mtime = 20, time
                tar.addfile(info, io.BytesIO(b"content " * 3))
        tars.append(buffer.getvalue().rstrip(b"\0") + bytes(492 + 1024))
    return tars


@cache
def _pickles() -> list[bytes]:
    array = np.arange(8, dtype="f4").reshape(2, 4)
    values = array, torch.from_numpy(array), {"a": [(1, 2.0, "é"), {3}, b"x"], "b": np.int64(3)}
    return [dump_pickle(array), *(pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 4, 5))]


if __name__ == "__main__":
    rounds, seed = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for name, fuzz in FUZZERS.items():
        for number in range(rounds):
            try:
                fuzz(random.Random(f"{seed} {number}"))
            except Exception:
                print(f"{name}: round {number} of seed {seed} failed", file=sys.stderr)
                raise
        print(f"{name}: {rounds:,} rounds passed")
