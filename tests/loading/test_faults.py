"""What a user of the loader sees when data, code or workers fail."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import islice

import psutil
import pytest

import wdspipe
from tests.loading.kit import SKIP_MISSING, Bucketed, Numbers, check_resumes_exactly, keys_of, make_shards
from tests.support import picture, write_tar

SAMPLE_BYTES = 1024


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


DAMAGE = {
    "cut inside a member": (lambda path: os.truncate(path, 20 * SAMPLE_BYTES + 514), 20),
    "cut between members": (lambda path: os.truncate(path, 20 * SAMPLE_BYTES), 20),
    "corrupt header": (lambda path: overwrite(path, 20 * SAMPLE_BYTES, b"\xff" * 200), 1),
    "wiped page": (lambda path: overwrite(path, 4096, bytes(4096)), 4),
    "emptied": (lambda path: os.truncate(path, 0), 40),
    "missing": (os.unlink, 40),
}


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_costs_only_its_samples_and_is_reported_by_name(tmp_path, caplog, kind, indexed):
    make_shards(tmp_path, [40, 40, 40], indexed=indexed)
    harm, lost = DAMAGE[kind]
    harm(tmp_path / "part-001.tar")
    load = partial(wdspipe.Loader, f"{tmp_path}/part-{{000..002}}.tar", Numbers(), storage=SKIP_MISSING)

    loader = load(batch_size=8, num_workers=2, block_samples=16)
    keys = keys_of(loader)
    assert len(keys) == len(set(keys)) == loader.stats()["delivered"] == 120 - lost
    assert sum(loader.stats()["skipped"].values()) == (lost if indexed else 1)
    assert "part-001.tar" in caplog.text and "part-001.tar" in loader.stats()["problems"][0]

    check_resumes_exactly(lambda: load(batch_size=16, block_samples=20))
    with pytest.raises(wdspipe.DataError, match=r"part-001\.tar"):
        list(load(batch_size=8, on_error="raise"))


def test_an_uncounted_stretch_is_reported_in_bytes(tmp_path):
    make_shards(tmp_path, [40], indexed=False)
    overwrite(tmp_path / "part-000.tar", 4096, bytes(4096))
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=8)
    list(loader)
    assert loader.stats()["damaged_bytes"] == 4096


def test_an_altered_byte_is_caught_by_the_index(tmp_path):
    make_shards(tmp_path, [10])
    overwrite(tmp_path / "part-000.tar", 3 * SAMPLE_BYTES + 512, b"7")
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=4)
    assert len(keys_of(loader)) == 9
    assert loader.stats()["skipped"] == {"checksum mismatch": 1}
    assert "s000003" in loader.stats()["problems"][0]


@pytest.mark.parametrize("count", [3, 10, 25])
def test_a_replaced_shard_is_read_as_it_now_is(tmp_path, caplog, count):
    texts = make_shards(tmp_path, [10, 10])
    time.sleep(0.01)
    write_tar(tmp_path / "part-001.tar", [(f"new{number}.txt", b"1 fine") for number in range(count)])
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=4)
    assert sorted(keys_of(loader)) == sorted([*list(texts)[:10], *(f"new{number}" for number in range(count))])
    assert "stale" in caplog.text


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 70), lambda path: overwrite(path, 90, b"xx")]
)
def test_a_lost_or_corrupt_index_loses_no_sample(tmp_path, harm):
    texts = make_shards(tmp_path, [10, 10])
    built_before = wdspipe.Loader(tmp_path, Numbers(), batch_size=4)
    harm(tmp_path / ".wdspipe" / "part-001.tar.index")
    assert sorted(keys_of(built_before)) == sorted(texts)
    assert sorted(keys_of(wdspipe.Loader(tmp_path, Numbers(), batch_size=4))) == sorted(texts)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"resampled": True}, {"resampled": True, "num_workers": 2}])
def test_unexpected_member_names_give_an_error_that_lists_them(tmp_path, gpt2, options):
    members = [
        (f"{n}.{name}", data) for n in range(5) for name, data in [("input.jpg", picture()), ("outputs.txt", b"a")]
    ]
    write_tar(tmp_path / "a.tar", members)
    task = wdspipe.Captions(gpt2, 32, 4, wdspipe.Images(8))
    with pytest.raises(wdspipe.DataError, match=r"nothing usable.*(jpg|txt).* is wanted.*input\.jpg, outputs\.txt"):
        list(wdspipe.Loader(tmp_path, task, batch_size=2, **options))
    renamed = wdspipe.Loader(tmp_path, task, batch_size=2, columns={"jpg": "input.jpg", "txt": "outputs.txt"})
    assert sum(len(batch.keys) for batch in renamed) == 5


@pytest.mark.parametrize("resampled", [False, True])
@pytest.mark.parametrize("members", [[], [("a.txt", b"1 rotten")], [("README", b"no suffix")]])
def test_a_stream_with_nothing_usable_raises(tmp_path, members, resampled):
    write_tar(tmp_path / "a.tar", members)
    with pytest.raises(wdspipe.DataError, match="nothing usable"):
        list(wdspipe.Loader(tmp_path, Numbers(), batch_size=2, resampled=resampled))


def test_a_dead_source_in_a_mix_is_named(tmp_path):
    make_shards(tmp_path / "good", [20])
    write_tar(tmp_path / "dead" / "a.tar", [("a.txt", b"1 filtered")])
    loader = wdspipe.Loader({tmp_path / "good": 1, tmp_path / "dead": 1}, Numbers(), batch_size=4, resampled=True)
    with pytest.raises(wdspipe.DataError, match="dead yields nothing usable"):
        next(iter(loader))


def test_one_bad_shard_does_not_starve_an_unshuffled_endless_worker(tmp_path):
    make_shards(tmp_path, [0, 13], indexed=False)
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=4, resampled=True, shuffle=False, num_workers=2)
    assert len(list(islice(loader, 20))) == 20


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_bug_in_a_task_is_not_taken_for_bad_data(tmp_path, num_workers):
    write_tar(tmp_path / "a.tar", [("a.txt", b"1 fine"), ("b.txt", b"1 bug")])
    with pytest.raises(ZeroDivisionError, match="a bug in the task"):
        list(wdspipe.Loader(tmp_path, Numbers(), batch_size=2, num_workers=num_workers))


def test_a_filter_is_no_error_even_when_errors_are_raised(tmp_path):
    make_shards(tmp_path, [20], faults=True)
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=2, on_error="raise")
    assert len(keys_of(loader)) + sum(loader.stats()["skipped"].values()) == 20


def test_an_item_longer_than_a_row_is_counted(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.txt", b"5 fine"), ("b.txt", b"6 fine")])
    loader = wdspipe.Loader(tmp_path, Numbers(5), batch_size=2)
    assert keys_of(loader) == ["a"] and loader.stats()["skipped"] == {"too long": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "message"), [(lambda: os._exit(3), "exited"), (lambda: time.sleep(3), "timed out")])
def test_a_dead_or_stuck_worker_raises_and_the_pass_can_go_on(tmp_path, fate, message):
    texts = make_shards(tmp_path, [20])
    task = Numbers()
    task.load = lambda item: fate() if item[0] == "s000010" else item
    loader = wdspipe.Loader(tmp_path, task, batch_size=2, num_workers=1, timeout=2, shuffle=False)
    batches = []
    with pytest.raises(RuntimeError, match=message):
        for batch in loader:
            batches.append(batch)
    del task.load
    assert keys_of(batches + list(loader)) == list(texts)


TRAINER = """
import sys, time, wdspipe

class Wordy(wdspipe.Task):
    def prepare(self, sample, rng):
        return "more than a pipe holds " * 10_000

    def collate(self, rows):
        return rows

batches = iter(wdspipe.Loader(sys.argv[1], Wordy(), batch_size=1, num_workers=2, resampled=True))
next(batches)
print(flush=True)
time.sleep(60)
"""


@pytest.mark.slow
def test_workers_end_with_a_trainer_that_is_killed(tmp_path):
    make_shards(tmp_path, [20])
    with subprocess.Popen([sys.executable, "-c", TRAINER, tmp_path], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        workers = psutil.Process(trainer.pid).children()
        time.sleep(0.5)
        trainer.kill()
        try:
            trainer.communicate(timeout=20)  # Its workers hold the pipe for as long as they live.
        except subprocess.TimeoutExpired:
            for worker in workers:
                worker.kill()
            raise
    assert len(workers) == 2


@pytest.mark.slow
def test_an_interrupt_while_waiting_loses_nothing(tmp_path):
    texts = make_shards(tmp_path, [20])
    task, trainer, once = Numbers(), os.getpid(), tmp_path / "interrupted"

    def load(item):
        if item[0] == "s000010" and not once.exists():
            once.touch()
            time.sleep(0.5)
            os.kill(trainer, signal.SIGINT)
            time.sleep(0.2)
        return item

    task.load = load
    loader = wdspipe.Loader(tmp_path, task, batch_size=2, num_workers=1, persistent_workers=True, shuffle=False)
    batches, previous = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            batches.append(batch)
    signal.signal(signal.SIGINT, previous)
    assert keys_of(batches + list(loader)) == list(texts)


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["part-000.tar", "part-001.tar"])
def test_a_long_missing_stretch_does_not_end_a_pass_in_stored_order(tmp_path, missing):
    make_shards(tmp_path, [900, 900, 20])
    (tmp_path / missing).unlink()
    loader = wdspipe.Loader(
        tmp_path, Numbers(), batch_size=2, num_workers=2, shuffle=False, patience=100, storage=SKIP_MISSING
    )
    assert len(keys_of(loader)) == 920 and loader.stats()["skipped"] == {"missing shard": 900}


def test_patience_counts_samples_and_spares_a_finite_pass_that_has_begun(tmp_path):
    fates = ["filtered"] * 30 + ["fine"] * 2 + ["filtered"] * 200 + ["fine"] * 2
    write_tar(tmp_path / "a.tar", [(f"{n}.txt", f"1 {fate}".encode()) for n, fate in enumerate(fates)])
    options = {"batch_size": 2, "shuffle": False, "block_samples": 1}
    assert len(keys_of(wdspipe.Loader(tmp_path, Numbers(), patience=30, **options))) == 4
    for stricter in ({"patience": 29}, {"patience": 30, "resampled": True}):
        with pytest.raises(wdspipe.DataError, match="raise patience"):
            list(wdspipe.Loader(tmp_path, Numbers(), **stricter, **options))


def test_a_rank_is_not_stopped_by_its_own_part_being_bad(tmp_path, caplog):
    write_tar(tmp_path / "half" / "a.tar", [("a.txt", b"1 filtered"), ("b.txt", b"1 fine")])
    write_tar(tmp_path / "all" / "a.tar", [("a.txt", b"1 filtered"), ("b.txt", b"1 filtered")])
    options = {"batch_size": 1, "shuffle": False, "world_size": 2}
    ranks = [keys_of(wdspipe.Loader(tmp_path / "half", Numbers(), rank=rank, **options)) for rank in range(2)]
    assert sorted(ranks) == [[], ["b"]]
    assert f"rank {ranks.index([])} has no batch in this pass: skipped 1 for 'filtered'" in caplog.text
    with pytest.raises(wdspipe.DataError, match="nothing usable"):
        list(wdspipe.Loader(tmp_path / "all", Numbers(), rank=0, **options))


def test_a_one_sample_source_without_an_index_serves_hundreds_of_ranks(tmp_path):
    make_shards(tmp_path, [1], indexed=False)
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=3, resampled=True, rank=7, world_size=256)
    assert keys_of(islice(loader, 1)) == ["s000000"] * 3


def test_a_one_sample_source_serves_every_consumer_of_a_larger_layout(tmp_path):
    make_shards(tmp_path, [1], indexed=False)
    options = {"batch_size": 1, "resampled": True}
    states = [wdspipe.Loader(tmp_path, Numbers(), rank=rank, world_size=2, **options).state_dict() for rank in range(2)]
    for rank in range(4):
        loader = wdspipe.Loader(tmp_path, Numbers(), rank=rank, world_size=4, **options)
        loader.load_state_dict(states)
        assert keys_of(islice(loader, 5)) == ["s000000"] * 5


def test_buckets_that_never_fill_do_not_hang_an_endless_stream(tmp_path):
    make_shards(tmp_path, [100])
    task = Bucketed()
    task.buffer_bytes = 60
    with pytest.raises(wdspipe.UsageError, match="buffer_bytes"):
        next(iter(wdspipe.Loader(tmp_path, task, batch_size=50, resampled=True, drop_last=True, patience=500)))


def test_every_damaged_shard_is_named_in_the_log_but_the_state_stays_small(tmp_path, caplog):
    make_shards(tmp_path, [2] * 90)
    for number in range(10, 90):
        (tmp_path / f"part-{number:03d}.tar").unlink()
    loader = wdspipe.Loader(tmp_path, Numbers(), batch_size=4, storage=SKIP_MISSING)
    list(loader), list(loader)
    assert len(caplog.records) == 80 and len(loader.stats()["problems"]) == 50


@pytest.mark.slow
def test_a_mix_of_many_sources_keeps_few_files_open(tmp_path):
    for source in range(40):
        make_shards(tmp_path / str(source), [70] * 8, indexed=False)
    before = psutil.Process().num_fds()
    batches = iter(wdspipe.Loader(dict.fromkeys(tmp_path.iterdir(), 1), Numbers(), batch_size=80, resampled=True))
    next(batches)
    assert psutil.Process().num_fds() - before <= 40
