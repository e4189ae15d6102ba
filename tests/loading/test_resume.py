import signal
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdspipe
from tests.loading.kit import (
    SKIP_MISSING,
    Bucketed,
    Numbers,
    WorkersInThisProcess,
    check_resumes_exactly,
    index_folder,
    keys_of,
    make_shards,
    through_json,
    tokens_of,
)
from wdspipe.loading import supply

TASKS = {
    "plain": Numbers,
    "packed": lambda: Numbers(12),
    "split": lambda: Numbers(7, splits=True),
    "bucketed": Bucketed,
    "packed buckets": lambda: Bucketed(12),
}


layouts = st.tuples(st.integers(1, 4), st.integers(0, 3), st.integers(1, 6))
setups = st.fixed_dictionaries(
    {
        "counts": st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(lambda counts: sum(counts) > 12),
        "indexed": st.booleans(),
        "task": st.sampled_from(sorted(TASKS)),
        "shuffle": st.booleans(),
        "block_samples": st.sampled_from([3, 16, None]),
    }
)


def ranks_of(shards, setup, layout, **options):
    world_size, num_workers, batch_size = layout
    options |= {name: setup[name] for name in ("shuffle", "block_samples")}
    task = TASKS[setup["task"]]()
    return [
        wdspipe.Loader(
            shards, task, batch_size=batch_size, num_workers=num_workers, rank=rank, world_size=world_size, **options
        )
        for rank in range(world_size)
    ]


def until_exhausted(loader, limit=None):
    try:
        return list(islice(loader, limit))
    except wdspipe.DataError as error:  # A rank whose few samples are all bad.
        assert "nothing usable" in str(error)
        return []


@pytest.mark.slow
@settings(max_examples=250)
@given(setups, st.lists(st.tuples(layouts, st.integers(0, 6)), min_size=1, max_size=3), layouts)
def test_a_pass_gives_each_token_once_through_any_changes_of_layout(quick_workers, setup, stops, last):
    with tempfile.TemporaryDirectory() as folder:
        texts = make_shards(Path(folder), setup["counts"], indexed=setup["indexed"], faults=True)
        batches, states = [], None
        for layout, cut in [*stops, (last, None)]:
            loaders = ranks_of(folder, setup, layout)
            for loader in loaders:
                if states:
                    loader.load_state_dict(states)
                if loader.epoch == 0:
                    batches += until_exhausted(loader, cut)
            states = through_json([loader.state_dict() for loader in loaders])

    lengths = {key: int(text.split()[0]) for key, text in texts.items() if text.endswith(b"fine")}
    assert tokens_of(batches) == Counter((key, token) for key, length in lengths.items() for token in range(length))
    assert sum(loader.stats()["delivered"] for loader in loaders) == len(lengths)
    skipped = sum((Counter(loader.stats()["skipped"]) for loader in loaders), Counter())
    assert skipped == Counter(text.split()[1].decode() for text in texts.values() if not text.endswith(b"fine"))


@pytest.mark.slow
@settings(max_examples=60)
@given(setups, layouts, st.booleans())
def test_the_same_layout_resumes_to_identical_batches_at_every_cut(quick_workers, setup, layout, mixed):
    with tempfile.TemporaryDirectory() as folder:
        shards, options = f"{folder}/a", {}
        make_shards(Path(shards), [*setup["counts"], 40], indexed=setup["indexed"], faults=True)
        if mixed:
            make_shards(Path(folder, "b"), [1], indexed=not setup["indexed"], prefix="b")
            shards, options = {shards: 3, f"{folder}/b": 1}, {"resampled": True}
        check_resumes_exactly(lambda: ranks_of(shards, setup, layout, **options)[0], limit=12 if mixed else None)


@pytest.mark.slow
@settings(max_examples=60)
@given(setups, st.lists(st.tuples(layouts, st.integers(0, 10)), min_size=1, max_size=3))
def test_a_mixed_stream_gives_each_pass_whole_and_once_through_changes_of_layout(quick_workers, setup, stops):
    """A sample's draw differs from pass to pass, so it tells which pass a delivery belongs to."""
    with tempfile.TemporaryDirectory() as folder:
        make_shards(Path(folder, "a"), setup["counts"], indexed=setup["indexed"])
        make_shards(Path(folder, "b"), [5, 2], indexed=not setup["indexed"], prefix="b")
        mix = {f"{folder}/a": 2, f"{folder}/b": 1}
        reference = wdspipe.Loader(mix, Numbers(), batch_size=1, resampled=True, shuffle=False)
        in_order = [batch[0][0][:3] for batch in islice(reference, 3 * 3 * sum(setup["counts"]))]
        two_passes = {*[item for item in in_order if item[0][0] == "s"][: 2 * sum(setup["counts"])]}
        two_passes |= {*[item for item in in_order if item[0][0] == "b"][:14]}

        delivered, states = Counter(), None
        for layout, cut in [*stops, ((1, 0, 5), 2000)]:
            loaders = ranks_of(mix, setup, layout, resampled=True)
            for loader in loaders:
                if states:
                    loader.load_state_dict(states)
                for batch in islice(loader, cut):
                    delivered.update(item[:3] for row in batch for item in row)
                    if two_passes <= delivered.keys():
                        break
            states = through_json([loader.state_dict() for loader in loaders])

    assert two_passes <= delivered.keys()
    assert set(delivered.values()) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [True, False])
def test_real_workers_resume_exactly_and_match_their_stand_in(tmp_path, indexed, monkeypatch):
    make_shards(tmp_path, [30, 5, 25], indexed=indexed, faults=True)

    def make():
        return wdspipe.Loader(tmp_path, Numbers(12), batch_size=3, num_workers=3, block_samples=8)

    expected = check_resumes_exactly(make)
    monkeypatch.setattr(supply, "Workers", WorkersInThisProcess)
    assert list(make()) == expected


def test_resuming_after_every_batch_changes_nothing(tmp_path):
    make_shards(tmp_path, [40, 40], indexed=False, faults=True)

    def make():
        return wdspipe.Loader(tmp_path, Bucketed(), batch_size=4, block_samples=10, resampled=True)

    state, batches = make().state_dict(), []
    for _ in range(40):
        loader = make()
        loader.load_state_dict(state)
        batches.append(next(iter(loader)))
        torch.save(loader.state_dict(), tmp_path / "state.pt")
        state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert batches == list(islice(make(), 40))


@pytest.mark.parametrize("task", [Numbers(), Numbers(30)], ids=["plain", "packed"])
def test_new_ranks_get_equal_parts_of_what_is_left(tmp_path, task):
    make_shards(tmp_path, [700, 800])
    old = [wdspipe.Loader(tmp_path, task, batch_size=4, rank=rank, world_size=2) for rank in range(2)]
    for loader, cut in zip(old, [3, 9], strict=True):
        list(islice(loader, cut))
    sizes = []
    for rank in range(5):
        loader = wdspipe.Loader(tmp_path, task, batch_size=4, rank=rank, world_size=5)
        loader.load_state_dict([each.state_dict() for each in old])
        sizes.append(len(keys_of(loader)))
    assert max(sizes) - min(sizes) <= 1


KILLED = """
import json, os, signal, sys
import wdspipe
from tests.loading.kit import Numbers
loader = wdspipe.Loader(sys.argv[1], Numbers(12), batch_size=2, num_workers=2, block_samples=16)
for step, batch in enumerate(loader, 1):
    if step == 9:
        print(json.dumps(loader.state_dict()), flush=True)
    if step == 13:
        os.killpg(0, signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_last_state_and_leaves_nothing_behind(tmp_path):
    import json

    make_shards(tmp_path, [60, 60])
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], stdout=subprocess.PIPE, start_new_session=True)
    assert killed.returncode == -signal.SIGKILL

    unbroken, resumed = (
        wdspipe.Loader(tmp_path, Numbers(12), batch_size=2, num_workers=2, block_samples=16) for _ in range(2)
    )
    resumed.load_state_dict(json.loads(killed.stdout))
    assert list(resumed) == list(unbroken)[9:]


def stopped(shards, cut=3, task=None, **options):
    loader = wdspipe.Loader(shards, task or Numbers(12), **{"batch_size": 2, **options})
    return list(islice(loader, cut)), loader.state_dict()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"resampled": True}, "resampled was False"),
        ({"task": Numbers(20)}, "max_length was 12 and is now 20"),
        ({"task": Bucketed(12)}, "task was 'Numbers' and is now 'Bucketed'"),
        ({"world_size": 3}, "world_size was 2 and is now 3.*all ranks' states"),
        ({"rank": 1}, "rank was 0 and is now 1"),
        ({"batch_size": 5}, "batch_size was 2 and is now 5.*has 1 of 2"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_the_difference(tmp_path, options, named):
    make_shards(tmp_path, [40, 40])
    _, state = stopped(tmp_path, rank=0, world_size=2)
    loader = wdspipe.Loader(tmp_path, **{"task": Numbers(12), "batch_size": 2, "rank": 0, "world_size": 2, **options})
    with pytest.raises(wdspipe.StateError, match=named):
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("counts", "named"),
    [([40, 41], "samples was 80 and is now 81"), ([30, 50], "shard counts"), ([80], "shards was 2")],
)
def test_a_state_of_other_data_is_refused(tmp_path, counts, named):
    make_shards(tmp_path / "old", [40, 40])
    make_shards(tmp_path / "new", counts)
    with pytest.raises(wdspipe.StateError, match=named):
        wdspipe.Loader(tmp_path / "new", Numbers(12), batch_size=2).load_state_dict(stopped(tmp_path / "old")[1])


@pytest.mark.parametrize("state", [{}, [], None, "text", {"version": 1}, [3], {"version": 99}])
def test_what_is_no_state_is_refused(tmp_path, state):
    make_shards(tmp_path, [4])
    with pytest.raises(wdspipe.StateError):
        wdspipe.Loader(tmp_path, Numbers(), batch_size=2).load_state_dict(state)


def test_data_may_move_and_gain_an_index_between_runs(tmp_path):
    make_shards(tmp_path / "old", [40, 40], indexed=False)
    expected = list(wdspipe.Loader(tmp_path / "old", Numbers(12), batch_size=2))
    _, state = stopped(tmp_path / "old")
    index_folder((tmp_path / "old").rename(tmp_path / "new"))
    loader = wdspipe.Loader(tmp_path / "new", Numbers(12), batch_size=2)
    loader.load_state_dict(state)
    assert list(loader) == expected[3:]


@pytest.mark.parametrize("indexed", [True, False])
def test_a_shard_lost_between_runs_costs_only_its_own_samples(tmp_path, indexed):
    texts = make_shards(tmp_path, [40, 40], indexed=indexed)
    pattern = f"{tmp_path}/part-{{000..001}}.tar"
    before, state = stopped(pattern, block_samples=30)
    (tmp_path / "part-001.tar").unlink()
    loader = wdspipe.Loader(pattern, Numbers(12), batch_size=2, block_samples=30, storage=SKIP_MISSING)
    loader.load_state_dict(state)
    keys = keys_of(before + list(loader))
    assert len(keys) == len(set(keys))
    assert set(list(texts)[:40]) <= set(keys)
    assert loader.stats()["skipped"]["missing shard"]
    if indexed:
        assert len(keys) + sum(loader.stats()["skipped"].values()) == 80


def test_a_shard_that_comes_back_does_not_disturb_the_open_block(tmp_path):
    make_shards(tmp_path, [40, 40])
    (tmp_path / "part-001.tar").rename(tmp_path / "away")
    expected = list(wdspipe.Loader(tmp_path, Numbers(12), batch_size=2, storage=SKIP_MISSING))
    _, state = stopped(tmp_path, storage=SKIP_MISSING)
    (tmp_path / "away").rename(tmp_path / "part-001.tar")
    loader = wdspipe.Loader(tmp_path, Numbers(12), batch_size=2)
    loader.load_state_dict(state)
    assert list(loader) == expected[3:]
    assert loader.stats()["skipped"] == {"missing shard": 40}


def test_an_option_that_a_task_has_gained_is_no_change_while_it_is_off(tmp_path):
    make_shards(tmp_path, [40])
    task, (_, state) = Numbers(12), stopped(tmp_path)
    task.settings = lambda: {"max_length": 12, "shout": False, "system": None}
    wdspipe.Loader(tmp_path, task, batch_size=2).load_state_dict(state)
    task.settings = lambda: {"max_length": 12, "shout": True}
    with pytest.raises(wdspipe.StateError, match="shout was None and is now True"):
        wdspipe.Loader(tmp_path, task, batch_size=2).load_state_dict(state)


def test_a_tasks_settings_cannot_hide_behind_the_loaders(tmp_path):
    make_shards(tmp_path, [40])
    old, new = Numbers(), Numbers()
    old.settings, new.settings = lambda: {"task": "vqa"}, lambda: {"task": "caption"}
    with pytest.raises(wdspipe.StateError, match="task was 'vqa' and is now 'caption'"):
        wdspipe.Loader(tmp_path, new, batch_size=2).load_state_dict(stopped(tmp_path, task=old)[1])


def test_a_task_that_packs_differently_is_noticed(tmp_path):
    make_shards(tmp_path, [40])
    task = Numbers(12)
    task.length = lambda item: 1
    loader = wdspipe.Loader(tmp_path, task, batch_size=2)
    loader.load_state_dict(stopped(tmp_path)[1])
    with pytest.raises(wdspipe.StateError, match="do not pack as they did"):
        next(iter(loader))


def test_a_resume_neither_reads_finished_blocks_nor_loads_what_was_delivered(tmp_path):
    make_shards(tmp_path, [500, 500])
    before, state = stopped(tmp_path, cut=333, task=Numbers(), block_samples=50)
    task, prepared, loaded = Numbers(), [], []
    task.prepare = lambda sample, rng: prepared.append(1) or Numbers.prepare(task, sample, rng)
    task.load = lambda item: loaded.append(item[0]) or item
    loader = wdspipe.Loader(tmp_path, task, batch_size=2, block_samples=50)
    loader.load_state_dict(state)
    assert keys_of([next(iter(loader))]) == loaded
    assert len(prepared) == 50
    assert not set(loaded) & set(keys_of(before))
