"""What stays within bounds: memory, the state, and the unevenness after a change of layout."""

import json
import random
import time
import weakref
from collections import Counter
from itertools import islice

import psutil
import pytest

import wdspipe
from tests.loading.kit import Numbers, check_resumes_exactly, index_folder, keys_of, make_shards
from tests.storage.server import serve
from tests.support import write_tar
from wdspipe.loading import planning
from wdspipe.shards.tar.samples import TarSamples

BOTH = pytest.mark.parametrize("indexed", [True, False], ids=["indexed", "unindexed"])


class Watched(Numbers):
    """`most_held` is the most samples that were prepared and not yet loaded."""

    held = most_held = 0

    def prepare(self, sample, rng):
        self.held += 1
        self.most_held = max(self.most_held, self.held)
        return super().prepare(sample, rng)

    def load(self, item):
        self.held -= 1
        return item


def ranks_of(shards, world_size, states=None, **options):
    options = {"batch_size": 4, "block_samples": 32, **options}
    loaders = [wdspipe.Loader(shards, Numbers(), rank=n, world_size=world_size, **options) for n in range(world_size)]
    for loader in loaders if states else ():
        loader.load_state_dict(states)
    return loaders


def after_a_step(loaders):
    for loader in loaders:
        next(iter(loader))
    return [loader.state_dict() for loader in loaders]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(6, 24), (6, 10), (1, 4), (2, 9)])
def test_unindexed_shards_on_more_ranks_are_divided_as_well_as_afresh(tmp_path, before, after):
    make_shards(tmp_path, [200] * 6, indexed=False)
    states = after_a_step(ranks_of(tmp_path, before, resampled=True))
    stretch = 800 // (4 * after)
    for start in (0, 4 * stretch):
        loaders = ranks_of(tmp_path, after, states, resampled=True)
        keys = [key for loader in loaders for key in keys_of(islice(loader, start, start + stretch))]
        fresh = [
            key
            for loader in ranks_of(tmp_path, after, resampled=True)
            for key in keys_of(islice(loader, start, start + stretch))
        ]
        assert len(set(keys)) >= 0.85 * len(set(fresh))

    sizes = [len(keys_of(loader)) for loader in ranks_of(tmp_path, after, after_a_step(ranks_of(tmp_path, before)))]
    assert sum(sizes) == 1200 - 4 * before and sum(sizes) / (max(sizes) * after) > 0.85


@pytest.mark.slow
@BOTH
def test_the_state_stays_flat_over_a_chain_of_layouts(tmp_path, indexed):
    make_shards(tmp_path, [20 + n * 37 % 60 for n in range(20)], indexed=indexed)
    rng, states, sizes = random.Random(1), None, []
    for link in range(41):
        world_size = 4 if link % 10 == 0 else rng.choice([1, 2, 3, 6, 12])
        states = after_a_step(ranks_of(tmp_path, world_size, states, resampled=True, batch_size=2 + link % 2))
        sizes += [len(json.dumps(states))] if link % 10 == 0 else []
    assert max(sizes) < 1.5 * sizes[0]


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("sources", [1, 10])
def test_blocks_are_bounded_in_bytes_over_all_sources(tmp_path, monkeypatch, indexed, sources):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 1_000_000)
    for source in range(sources):
        members = [
            (f"{n}.{name}", data) for n in range(60) for name, data in [("txt", b"1 fine"), ("bin", bytes(50_000))]
        ]
        write_tar(tmp_path / str(source) / "0.tar", members)
        if indexed:
            index_folder(tmp_path / str(source))
    mix, task = dict.fromkeys(tmp_path.iterdir(), 1), Watched()
    list(islice(wdspipe.Loader(mix, task, batch_size=2, resampled=True), 60))
    assert 1 < task.most_held <= (22 if indexed else 36)  # 1 MB, and 1.7 for local shards that are streamed.
    check_resumes_exactly(
        lambda: wdspipe.Loader(mix, Numbers(), batch_size=7, resampled=True), limit=12, cuts=[1, 4, 9]
    )


def write_skewed(folder, is_large, shards=12, each=20):
    keys = [[f"{shard}x{n}" for n in range(each)] for shard in range(shards)]
    for shard, own in enumerate(keys):
        sizes = [60_000 if is_large(shard, n) else 100 for n in range(each)]
        samples = (
            [(f"{key}.bin", bytes(size)), (f"{key}.txt", b"1 fine")] for key, size in zip(own, sizes, strict=True)
        )
        write_tar(folder / f"{shard:02d}.tar", [member for sample in samples for member in sample])
    return sorted(key for own in keys for key in own)


SKEWS = {
    "one shard": lambda shard, n: shard == 7,
    "all but the first": lambda shard, n: shard > 0,
    "a late run": lambda shard, n: 8 <= n < 14,
}


@pytest.mark.slow
@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_open_shards_hold_no_more_than_the_bound_however_sizes_are_skewed(tmp_path, monkeypatch, skew, is_remote):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 300_000)
    keys, held, most = write_skewed(tmp_path, SKEWS[skew]), weakref.WeakSet(), 0
    open_tar = TarSamples.scan

    class Sample(dict):
        __hash__ = object.__hash__

    def scan(self, wanted):
        nonlocal most
        for position, sample in open_tar(self, wanted):
            if sample and len(sample["bin"]) > 100:
                held.add(sample := Sample(sample))
                most = max(most, len(held))
            yield position, sample

    with serve(tmp_path) as server:
        shards = f"{server.url if is_remote else tmp_path}/{{00..11}}.tar"
        check_resumes_exactly(lambda: wdspipe.Loader(shards, Numbers(), batch_size=16), cuts=[1, 7, 12])
        monkeypatch.setattr(TarSamples, "scan", scan)
        assert sorted(keys_of(wdspipe.Loader(shards, Numbers(), batch_size=16))) == keys
    assert 1 < most <= 15  # Two blocks of 375 kB or one of 640 kB, and a shard's three samples.


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_indexed_block_of_large_samples_is_divided(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 300_000)
    large = {f"1x{n}" for n in range(40, 72)}
    keys = write_skewed(tmp_path, lambda shard, n: f"{shard}x{n}" in large, shards=2, each=200)
    index_folder(tmp_path)
    options = {"batch_size": 1, "shuffle": shuffle, "storage": wdspipe.Storage(run_samples=16)}

    class Large(Watched):
        """It counts only the large samples."""

        def prepare(self, sample, rng):
            return (Watched if len(sample["bin"]) > 100 else Numbers).prepare(self, sample, rng)

        def load(self, item):
            self.held -= item[0] in large
            return item

    found = keys_of(wdspipe.Loader(tmp_path, task := Large(), **options))
    assert sorted(found) == keys and 1 < task.most_held <= 7
    assert shuffle or found == [f"{shard}x{n}" for shard in range(2) for n in range(200)]
    options["batch_size"] = 25
    check_resumes_exactly(lambda: wdspipe.Loader(tmp_path, Numbers(), **options), cuts=[2, 10, 11])
    first = wdspipe.Loader(tmp_path, Numbers(), **options)
    before = keys_of(islice(first, 10))
    rest = ranks_of(tmp_path, 3, [first.state_dict()], block_samples=None, **options)
    assert sorted(before + [key for loader in rest for key in keys_of(loader)]) == keys


def test_few_shards_are_open_when_samples_are_large(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "BLOCK_BYTES", 100_000)
    for shard in range(40):
        members = [("txt", b"1 fine"), ("bin", bytes(20_000))]
        write_tar(
            tmp_path / f"{shard}.tar", [(f"{shard}x{n}.{name}", data) for n in range(3) for name, data in members]
        )
    assert len(keys_of(wdspipe.Loader(tmp_path, task := Watched(), batch_size=2))) == 120
    assert task.most_held * 20_000 <= 200_000


@pytest.mark.slow
def test_sorted_shards_without_an_index_are_spread_over_every_batch(tmp_path):
    make_shards(tmp_path, [60] * 128, indexed=False)
    for batch in islice(wdspipe.Loader(tmp_path, Numbers(), batch_size=256), 2, 20):
        numbers = [int(key[1:]) for key in keys_of([batch])]
        assert len({number // 60 for number in numbers}) == 128 and len({number // 30 for number in numbers}) > 220


@pytest.mark.slow
def test_each_source_of_a_large_remote_mix_begins_with_a_part_of_its_block(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "WIDE_BLOCK_SAMPLES", 12 * 32)
    for source in range(12):
        make_shards(tmp_path / str(source), [64], prefix=f"{source}x")
    with serve(tmp_path) as server:
        mix, task = {f"{server.url}/{source}/": 1 for source in range(12)}, Watched()
        batch = next(iter(wdspipe.Loader(mix, task, batch_size=12, resampled=True)))
    assert len(keys_of([batch])) == 12 and task.most_held <= 12 * 8


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("resampled", [True, False])
def test_a_resume_can_lower_block_samples_with_a_ranks_own_state(tmp_path, indexed, resampled):
    make_shards(tmp_path, [100] * 4, indexed=indexed)
    keys = Counter()
    for rank in range(2):
        options = {"batch_size": 2, "rank": rank, "world_size": 2, "resampled": resampled}
        old, task = wdspipe.Loader(tmp_path, Watched(), block_samples=100, **options), Watched()
        keys.update(keys_of(islice(old, 3)))
        new = wdspipe.Loader(tmp_path, task, block_samples=16, **options)
        new.load_state_dict(old.state_dict())
        keys.update(keys_of(islice(new, 97)))
        assert task.most_held <= 17
    assert len(keys) == keys.total() == 400


@BOTH
def test_the_first_batch_waits_for_a_small_block_only(tmp_path, indexed):
    make_shards(tmp_path, [700, 700], indexed=indexed)
    loader = wdspipe.Loader(tmp_path, task := Watched(), batch_size=8)
    next(iter(loader))
    assert task.most_held <= 32
    assert len(keys_of(loader)) == 1392 and task.most_held > 600


@pytest.mark.slow
def test_a_persistent_worker_that_died_between_batches_is_replaced_without_a_second_error(tmp_path):
    texts = make_shards(tmp_path, [200])
    before = set(psutil.Process().children())
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=4, num_workers=2, persistent_workers=True)
    batches = []
    with pytest.raises(RuntimeError, match="killed"):
        for batch in loader:
            batches.append(batch)
            if len(batches) == 3:
                worker = max(set(psutil.Process().children()) - before, key=lambda child: child.pid)
                worker.kill()
                time.sleep(5)  # torch's signal handler raises here.
    assert sorted(keys_of([*batches, *loader])) == sorted(texts)
    loader.close()
