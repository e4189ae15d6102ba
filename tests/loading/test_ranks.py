"""Real ranks under torchrun, with gloo and DistributedDataParallel."""

import json

import pytest

import wdspipe
from tests.loading.kit import Numbers, keys_of, make_shards
from tests.support import torchrun, write_tar


def launch(folder, ranks):
    ended = torchrun(ranks, "tests.loading.ranks_script", folder)
    assert ended.returncode == 0, ended.stderr[-6000:]
    results = [json.loads((folder / f"result-{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in results[0]}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    texts = {
        "one": make_shards(folder / "one", [45], indexed=False, faults=True),
        "uneven": make_shards(folder / "uneven", [70, 3, 20], faults=True),
        "seven": make_shards(folder / "seven", [9, 30, 2, 14, 5, 1, 22], indexed=False, faults=True),
        "many": make_shards(folder / "many", [1500, 1300, 100], faults=True),
        "single": make_shards(folder / "single", [1]),
    }
    fates = {  # The even positions of these shards fall to rank 1.
        "lopsided": ["filtered" if n % 2 == 0 and n > 7 else "fine" for n in range(40)],
        "bug": ["bug" if n == 10 else "fine" for n in range(20)],
        "dead": ["filtered"] * 9,
    }
    for name, each in fates.items():
        write_tar(folder / name / "a.tar", [(f"{n}.txt", f"1 {fate}".encode()) for n, fate in enumerate(each)])
    usable = {name: sorted(key for key, text in each.items() if b"fine" in text) for name, each in texts.items()}
    return folder, texts, usable, launch(folder, 2)


@pytest.fixture(scope="module")
def three(world):
    return launch(world[0], 3)


def real_keys(ranks):
    return sorted(key for rank in ranks for step in rank["steps"] if not step["filler"] for key in step["keys"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one shard", "uneven", "seven", "many"])
def test_ranks_take_equal_steps_and_deliver_each_sample_once(world, name):
    _, texts, usable, results = world
    ranks, shards = results[name], name.split()[0]
    assert len(ranks[0]["steps"]) == len(ranks[1]["steps"])
    assert real_keys(ranks) == usable[shards]
    counted = [rank["stats"]["delivered"] + sum(rank["stats"]["skipped"].values()) for rank in ranks]
    assert sum(counted) == len(texts[shards])


@pytest.mark.slow
def test_fillers_are_rare_with_known_counts(world):
    ranks = world[3]["many"]
    assert len(ranks[0]["steps"]) >= 100
    assert sum(rank["stats"]["fillers"] for rank in ranks) < 0.02 * sum(len(rank["steps"]) for rank in ranks)


@pytest.mark.slow
def test_a_rank_with_no_sample_at_all_gets_a_marked_filler(world):
    assert world[3]["single"] == [[{"filler": False, "keys": ["s000000"]}], [{"filler": True, "keys": []}]]


@pytest.mark.slow
def test_all_ranks_state_the_same_length(world):
    (first, steps), (second, _) = world[3]["length"]
    assert first == second == 208 >= steps


@pytest.mark.slow
def test_a_loader_that_was_used_before_the_process_group_existed_divides_the_data(world):
    assert real_keys(world[3]["built early"]) == world[2]["uneven"]


@pytest.mark.slow
def test_ranks_agree_that_too_few_samples_are_no_error(world):
    assert [rank["steps"] for rank in world[3]["too few"]] == [[], []]


@pytest.mark.slow
def test_dropping_is_counted(world):
    ranks = world[3]["drop"]
    assert [len(rank["steps"]) for rank in ranks] == [2, 2]
    assert [rank["stats"]["skipped"] for rank in ranks] == [{"uneven": 16}, {"filtered": 16}]


@pytest.mark.slow
def test_endless_streams_have_no_fillers(world):
    assert [(len(rank["steps"]), rank["stats"]["fillers"]) for rank in world[3]["endless"]] == [(40, 0), (40, 0)]


@pytest.mark.slow
def test_a_resume_among_fillers_is_exact(world):
    ranks = world[3]["fillers resumed"]
    assert all(rank["resumed"] == rank["unbroken"] and len(rank["resumed"]) == 4 for rank in ranks)
    assert all(step["filler"] and step["keys"] for step in ranks[1]["resumed"])


@pytest.mark.slow
def test_fillers_that_could_be_trained_on_are_a_fresh_draw_at_each_step(world):
    rank = world[3]["drawn fillers"][1]
    fillers = [tuple(step["keys"]) for step in rank["unbroken"] if step["filler"]]
    assert len(set(fillers)) == len(fillers) > 5 and rank["resumed"] == rank["unbroken"][3:]


@pytest.mark.slow
def test_a_rank_that_is_named_keeps_in_step_or_is_refused(world):
    assert [(len(rank["steps"]), rank["stats"]["fillers"]) for rank in world[3]["own rank"]] == [(10, 0), (10, 8)]
    assert all("whom to keep in step with" in error for error in world[3]["other rank"])


@pytest.mark.slow
def test_one_ranks_error_is_raised_on_all(world):
    assert world[3]["bug"] == [
        "ZeroDivisionError: the loader of rank 1 failed with ZeroDivisionError: a bug in the task",
        "ZeroDivisionError: a bug in the task",
    ]
    assert all("nothing usable" in error for error in world[3]["dead"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seeds", "endless seeds", "endless shards"])
def test_ranks_with_different_loaders_are_refused(world, name):
    assert all("differ in seed, shards" in error for error in world[3][name])


@pytest.mark.slow
def test_ranks_that_never_meet_are_refused_if_they_saw_other_listings(world):
    assert "differ in seed, shards, indexes" in world[3]["one index"][1]


@pytest.mark.slow
def test_an_outage_on_one_rank_is_an_outage_on_all(world):
    assert all(error.startswith("OutageError") and "store is down" in error for error in world[3]["outage"])


@pytest.mark.slow
def test_a_bad_interface_is_not_called_a_dead_rank(world):
    assert all("GLOO_SOCKET_IFNAME" in error and "none0" in error for error in world[3]["no network"])


def test_without_a_process_group_the_launchers_variables_give_the_share(tmp_path, monkeypatch):
    texts = make_shards(tmp_path, [9])
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(wdspipe.UsageError, match="RANK is ''"):
        list(wdspipe.Loader(tmp_path, Numbers(), batch_size=2))
    keys = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        keys += keys_of(wdspipe.Loader(tmp_path, Numbers(), batch_size=2))
    assert sorted(keys) == sorted(texts)


@pytest.mark.slow
def test_a_rank_that_stops_iterating_is_a_time_out_and_no_hang(world):
    assert "within 3 s" in world[3]["absent"][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pass", "explicit"])
def test_a_distributed_checkpoint_of_two_ranks_loads_on_three(world, three, name):
    before, after = ([rank[name] for rank in ranks] for ranks in (world[3]["checkpoint"], three["checkpoint"]))
    assert all(rank["keys"] for rank in before + after)
    assert sorted(key for rank in before + after for key in rank["keys"]) == world[2]["uneven"]
    assert sum(rank["delivered"] for rank in after) == len(world[2]["uneven"])


@pytest.mark.slow
def test_each_process_group_gets_all_the_data(world, three):
    first, second, third = three["subgroup"]
    assert real_keys([first, third]) == real_keys([second]) == world[2]["uneven"]
    assert len(first["steps"]) == len(third["steps"])


@pytest.mark.slow
def test_lanes_give_the_same_steps_on_one_rank_on_two_and_after_a_resume_on_three(world, three):
    steps = [
        sorted(row for batch in step for row in batch)
        for ranks in (world[3]["lanes"], three["lanes"])
        for step in zip(*(rank["steps"] for rank in ranks), strict=True)
    ]
    assert steps == [sorted(batch) for batch in three["lanes"][0]["alone"]]
