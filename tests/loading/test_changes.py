"""Resuming with other weights, sources, shards, selections and task settings."""

import json
import tempfile
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wdspipe
from tests.loading.kit import (
    Bucketed,
    Numbers,
    check_resumes_exactly,
    keys_of,
    make_shards,
    select,
    through_json,
    tokens_of,
)
from wdspipe import MixSource
from wdspipe.loading.stages.prepare import TaskSteps

BOTH = pytest.mark.parametrize("indexed", [True, False], ids=["indexed", "unindexed"])


def load(shards, task=None, **options):
    return wdspipe.Loader(shards, task or Numbers(12), **{"batch_size": 2, **options})


def paths(folder, numbers):
    return [folder / f"part-{number:03d}.tar" for number in numbers]


def resumed(old, new):
    new.load_state_dict(through_json([old.state_dict()]), allow_changes=True)
    return new


@pytest.fixture
def pass_as_draw(monkeypatch):
    """Items tell their pass, in the place of their random draw."""
    make_piece = TaskSteps._piece

    def telling(self, stored, pass_number):
        piece = make_piece(self, stored, pass_number)
        piece.item = (piece.item[0], pass_number, *piece.item[2:])
        return piece

    monkeypatch.setattr(TaskSteps, "_piece", telling)


COUNTS = {"a": [9, 14, 3, 7], "b": [6, 11, 2, 5], "c": [1, 4, 8, 2]}
sources = st.fixed_dictionaries(
    {
        "weight": st.sampled_from([1, 3, {0: 0, 4: 2}]),
        "shards": st.sampled_from([(0, 1, 2, 3), (0, 1, 2, 3), (0, 1), (1, 2, 3), (3, 0), (2,)]),
        "max_length": st.sampled_from([12, 20]),
    }
)
runs = st.fixed_dictionaries(
    {
        "sources": st.fixed_dictionaries(
            {"a": sources.map(lambda a: a | {"weight": 2})}, optional={"b": sources, "c": sources}
        ),
        "layout": st.sampled_from([(1, 0, 2), (1, 0, 2), (2, 2, 1), (3, 0, 3), (4, 3, 2)]),
        "options": st.sampled_from([{}, {}, {"block_samples": 5}, {"mix_by": "tokens"}, {"lanes": 12}]),
        "steps": st.integers(0, 7),
    }
)
TASKS = {"plain": lambda n: Numbers(), "packed": Numbers, "split": lambda n: Numbers(n // 3, True), "buckets": Bucketed}


@pytest.mark.slow
@settings(max_examples=30)
@given(st.lists(runs, min_size=2, max_size=4), st.sampled_from(sorted(TASKS)), st.booleans(), st.booleans())
def test_no_sample_is_lost_or_repeated_within_a_pass_through_any_changes(
    quick_workers, quick_measuring, pass_as_draw, runs, task, indexed, shuffle
):
    with tempfile.TemporaryDirectory() as name:
        folder, lengths, shard_of = Path(name), {}, {}
        for number, (source, counts) in enumerate(COUNTS.items()):
            texts = make_shards(folder / source, counts, indexed=indexed != (number == 1), prefix=source)
            lengths |= {key: int(text.split()[0]) for key, text in texts.items()}
            shard_of |= dict(zip(texts, (n for n, count in enumerate(counts) for _ in range(count)), strict=True))

        everyone = {source: {"weight": 1, "shards": (0, 1, 2, 3), "max_length": 12} for source in COUNTS}
        last = {"sources": everyone | runs[-1]["sources"], "layout": (1, 0, 5), "options": {}, "steps": None}
        delivered, always, states = defaultdict(Counter), {source: {0, 1, 2, 3} for source in COUNTS}, None
        for run in [*runs, last]:
            tasks = {length: TASKS[task](length) for length in (12, 20)}
            mix = [
                MixSource(paths(folder / source, each["shards"]), each["weight"], source, tasks[each["max_length"]])
                for source, each in run["sources"].items()
            ]
            for source, each in run["sources"].items():
                always[source] &= set(each["shards"])
            world_size, workers, size = run["layout"]
            options = {} if task == "buckets" and "lanes" in run["options"] else run["options"]
            options = options | {"resampled": True, "shuffle": shuffle, "num_workers": workers, "batch_size": size}
            loaders = [load(mix, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
            begun = {source: max((p for s, p in delivered if s == source), default=0) for source in COUNTS}
            for loader in loaders:
                if states:
                    loader.load_state_dict(states, allow_changes=True)
                for step, batch in enumerate(islice(loader, run["steps"])):
                    for key, number, first, length in (item for row in batch for item in row):
                        assert shard_of[key] in run["sources"][key[0]]["shards"]
                        delivered[key[0], number].update((key, token) for token in range(first, first + length))
                    if run is last and step % 10 == 0:
                        passes = {source: told["passes"] for source, told in loader.stats()["mix"].items()}
                        if all(passes[source] > begun[source] + 3 for source in COUNTS):
                            break
            states = through_json([loader.state_dict() for loader in loaders])

    assert all(set(tokens.values()) == {1} for tokens in delivered.values())
    for source in COUNTS:
        wanted = {(key, n) for key, length in lengths.items() if key[0] == source for n in range(length)}
        for number in range(passes[source]):
            assert {token for token in wanted if shard_of[token[0]] in always[source]} <= delivered[
                source, number
            ].keys()


def test_unchanged_sources_go_on_exactly(tmp_path):
    for name in "abc":
        make_shards(tmp_path / name, [40, 30], prefix=name, indexed=name != "b")

    def make(**weights):
        mix = [MixSource(tmp_path / name, weight, name) for name, weight in weights.items()]
        return load(mix, Numbers(), resampled=True, block_samples=30)

    def rows(loader, source):
        return [row for batch in islice(loader, 150) for row in batch if row[0][0][0] == source][:40]

    old = make(a=1, b=1)
    list(islice(old, 7))
    changed = [resumed(old, make(c=2, b=3, a=1)) for _ in "ab"]
    without_b = resumed(old, make(a=1, b=0))
    assert set(keys_of(islice(without_b, 30))).isdisjoint(f"b{n:06d}" for n in range(70))
    back = resumed(without_b, make(b=1))
    assert back.stats()["delivered"] == sum(back.stats()["sources"].values())
    unchanged = [resumed(old, make(a=1, b=1)) for _ in "ab"]
    assert rows(changed[0], "a") == rows(unchanged[0], "a")
    assert rows(changed[1], "b") == rows(unchanged[1], "b") == rows(back, "b")


@BOTH
@pytest.mark.parametrize("resampled", [True, False])
def test_removed_shards_stop_at_once_and_added_ones_join_the_next_pass(tmp_path, caplog, indexed, resampled):
    keys = list(make_shards(tmp_path, [20, 20, 20, 20], indexed=indexed))
    options = {"task": Numbers(), "resampled": resampled, "batch_size": 1, "block_samples": 24}
    old = load(paths(tmp_path, [0, 1, 2]), **options)
    before = keys_of(islice(old, 17))
    new = resumed(old, load(paths(tmp_path, [0, 2, 3]), **options))
    assert "going on from step 17 with changes" in caplog.text and "shard names" in caplog.text
    rest = sorted(set(keys[:20] + keys[40:60]) - set(before))
    assert sorted(keys_of(islice(new, len(rest)) if resampled else new)) == rest
    assert sorted(keys_of(islice(new, 60))) == keys[:20] + keys[40:]
    assert new.stats()["skipped"] == {}


@BOTH
def test_a_changed_run_resumes_exactly_and_may_move(tmp_path, indexed):
    make_shards(tmp_path / "here", [20, 20, 20], indexed=indexed)
    old = load(paths(tmp_path / "here", [0, 1]), resampled=True)
    list(islice(old, 2))
    state = resumed(old, load(paths(tmp_path / "here", [1, 2]), resampled=True)).state_dict()
    (tmp_path / "here").rename(tmp_path / "there")

    def make():
        loader = load(paths(tmp_path / "there", [1, 2]), resampled=True)
        loader.load_state_dict(state)
        return loader

    check_resumes_exactly(make, limit=12)


@BOTH
@pytest.mark.parametrize("splits", [False, True])
def test_after_another_max_length_each_rank_gives_its_remaining_tokens_once(tmp_path, indexed, splits):
    texts = make_shards(tmp_path, [40, 40], indexed=indexed)
    batches = []
    for rank in range(2):
        old, new = (load(tmp_path, Numbers(n, splits), rank=rank, world_size=2) for n in (11, 16))
        batches += islice(old, 3)
        with pytest.raises(wdspipe.StateError, match=r"max_length was 11 and is now 16.*allow_changes=True"):
            new.load_state_dict(old.state_dict())
        new.load_state_dict(old.state_dict(), allow_changes=True)
        batches += new
    assert tokens_of(batches) == Counter((key, n) for key, text in texts.items() for n in range(int(text.split()[0])))


def test_what_cannot_be_taken_up_is_refused_all_the_same(tmp_path):
    make_shards(tmp_path, [20, 20])
    state = load(tmp_path, rank=0, world_size=2).state_dict()
    with pytest.raises(wdspipe.StateError, match=r"cannot change: seed was 0 and is now 1"):
        load(tmp_path, seed=1, rank=0, world_size=2).load_state_dict(state, allow_changes=True)
    with pytest.raises(wdspipe.StateError, match=r"shards have changed.*all ranks' states"):
        load(paths(tmp_path, [0]), rank=0, world_size=2).load_state_dict(state, allow_changes=True)


@pytest.mark.parametrize("moved", [False, True])
def test_alike_sources_are_known_by_what_they_are_and_not_by_their_places_in_the_list(tmp_path, moved):
    for name in "ab":
        make_shards(tmp_path / "old" / name, [30], prefix=name)
    old = load({tmp_path / "old" / name: 1 for name in "ab"}, resampled=True)
    list(islice(old, 3))
    state, expected = old.state_dict(), list(islice(old, 20))
    folder = (tmp_path / "old").rename(tmp_path / "new") if moved else tmp_path / "old"
    swapped = load({folder / name: 1 for name in "ba"}, resampled=True)
    swapped.load_state_dict(state)
    assert list(islice(swapped, 20)) == expected


def test_names_that_have_swapped_their_data_are_noticed(tmp_path):
    for name in "ab":
        with wdspipe.Writer(tmp_path / name) as writer:
            writer.write({"__key__": name, "txt": "1 fine"})
    old, new = (
        load(
            [MixSource(tmp_path / folder, name=name) for folder, name in zip(order, "xy", strict=True)], resampled=True
        )
        for order in ("ab", "ba")
    )
    with pytest.raises(wdspipe.StateError, match="x: other shard contents"):
        new.load_state_dict(old.state_dict())


@pytest.mark.slow
@BOTH
def test_a_selection_keeps_the_promises_and_the_draws_of_the_whole(quick_workers, tmp_path, indexed):
    keys = list(make_shards(tmp_path / "all", [50, 20, 50], indexed=indexed))
    chosen = keys[3:50:3] + keys[100:]
    selection = select(tmp_path / "all", tmp_path / "some.selection", chosen)
    whole = {item[0]: item for batch in load(tmp_path / "all", Numbers()) for (item,) in batch}
    ranks = [load(selection, Numbers(), rank=rank, world_size=2, num_workers=2) for rank in range(2)]
    assert sorted(item for loader in ranks for batch in loader for (item,) in batch) == [whole[key] for key in chosen]
    assert not any(loader.stats()["skipped"] for loader in ranks)
    assert wdspipe.Dataset(selection, Numbers())[20] == [[whole[chosen[20]]]]
    assert sorted(keys_of(load(selection, num_samples=19))) == chosen[:19]
    assert not indexed or len(load(selection, Numbers())) == 18
    check_resumes_exactly(lambda: load(selection, block_samples=8))


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("resampled", [True, False])
def test_a_narrowed_selection_stops_at_once_and_the_rest_of_the_pass_comes_once(tmp_path, indexed, resampled):
    keys = list(make_shards(tmp_path / "all", [40, 40, 40], indexed=indexed))
    options = {"task": Numbers(), "resampled": resampled, "batch_size": 1, "block_samples": 32}
    loader, seen = load(tmp_path / "all", **options), []
    for kept in (keys[::2], keys[:80:4]):
        seen += keys_of(islice(loader, 11))
        narrower = load(select(tmp_path / "all", tmp_path / "some.selection", kept), **options)
        with pytest.raises(wdspipe.StateError, match="other selected samples"):
            narrower.load_state_dict(loader.state_dict())
        loader = resumed(loader, narrower)
    rest = sorted(set(kept) - set(seen))
    assert len(seen) == len(set(seen))
    assert sorted(keys_of(islice(loader, len(rest)) if resampled else loader)) == rest
    assert sorted(keys_of(islice(loader, len(kept)))) == kept
    assert loader.stats()["skipped"] == {}


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("resampled", [True, False])
def test_a_widened_selection_joins_at_the_next_pass(tmp_path, indexed, resampled):
    keys = list(make_shards(tmp_path / "all", [40, 40, 40], indexed=indexed))
    extra = list(make_shards(tmp_path / "whole", [9], indexed=indexed, prefix="w"))
    options = {"task": Numbers(), "resampled": resampled, "batch_size": 1, "block_samples": 16}
    narrow, wide = keys[:80:3], keys[2:]
    loader = load([select(tmp_path / "all", tmp_path / "narrow.selection", narrow), tmp_path / "whole"], **options)
    seen = keys_of(islice(loader, 5))
    wider = [select(tmp_path / "all", tmp_path / "wide.selection", wide), tmp_path / "whole"]
    for _ in range(2):
        loader = resumed(loader, load(wider, **options))
        seen += keys_of(islice(loader, 3))
    rest = sorted({*narrow[1:], *extra} - set(seen))
    assert len(set(seen)) == len(seen) and set(seen) <= {*narrow, *extra}
    assert sorted(keys_of(islice(loader, len(rest)) if resampled else loader)) == rest
    assert sorted(keys_of(islice(loader, len(wide + extra)))) == wide + extra


def test_a_pass_that_was_joined_by_a_shard_without_an_index_resumes_again(tmp_path):
    old, new = make_shards(tmp_path / "a", [30]), make_shards(tmp_path / "b", [9], indexed=False, prefix="b")
    keys = keys_of(islice(loader := load(tmp_path / "a"), 2))
    for _ in range(2):
        loader = resumed(loader, load([tmp_path / "a", tmp_path / "b"]))
        keys += keys_of(islice(loader, 1))
    assert sorted(keys + keys_of(loader)) == sorted(old) and sorted(keys_of(loader)) == sorted(old | new)


def test_a_state_lists_thousands_of_shards_in_a_few_bytes():
    loader = load("pipe:cat shard-{000000..019999}.tar", resampled=True)
    assert len(json.dumps(loader.state_dict())) < 4000
