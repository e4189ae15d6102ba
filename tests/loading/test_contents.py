"""Data is known by its content: moved data is the same data, and other data is never taken for it."""

import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import wdspipe
from tests.loading.kit import Numbers, index_folder, select, through_json
from tests.storage.server import serve
from tests.support import write_tar
from wdspipe.loading import contents

KINDS = ("ours", "ours, by an earlier wdspipe", "indexed", "plain")
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)


class Texts(Numbers):
    """An item is named by its sample's bytes, since keys, sizes and counts may all agree between two sets."""

    def prepare(self, sample, rng):
        return sample["txt"].decode(), 0, 0, length_of(sample["txt"].decode()), "fine"

    def settings(self):
        return {"splits": self.splits}


def length_of(text):
    return 1 + int(text[-3:]) % 5


def texts(tag, number=24):
    return [f"{tag}{n:03d}" for n in range(number)]


def write(folder, samples, kind, each=6):
    shutil.rmtree(folder, ignore_errors=True)
    if kind.startswith("ours"):
        with wdspipe.Writer(folder, shard_samples=each) as writer:
            for text in samples:
                writer.write({"__key__": text[-3:], "txt": text})
    else:
        for number, first in enumerate(range(0, len(samples), each)):
            members = [(f"{text[-3:]}.txt", text.encode()) for text in samples[first : first + each]]
            write_tar(folder / f"shard-{number:06d}.tar", members)
    if kind == "indexed":
        index_folder(folder)
    if kind == "ours, by an earlier wdspipe":
        manifest = json.loads((folder / "manifest.json").read_text())
        for entry in manifest["shardlist"]:
            del entry["index_xxh3"]
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def load(shards, task=None, **options):
    return wdspipe.Loader(shards, task or Texts(), **{"batch_size": 2, "block_samples": 4, **options})


def given_by(batches):
    return [item[0] for batch in batches for row in batch for item in row]


CHANGES = ("none", "moved", "rewritten", "shuffled", "swapped", "selected", "taken down", "appended", "unsplit")
links = st.tuples(st.sampled_from(CHANGES), st.sampled_from("ab"), st.integers(0, 23), st.integers(0, 3), st.booleans())


class World:
    """Two sets whose shards have equal names, keys, sizes and counts, and what may become of them."""

    def __init__(self, root, kind):
        self._root, self._kind, self._names = root, kind, count()
        self.held = {tag: texts(tag) for tag in "ab"}
        self.wanted = dict(self.held)
        self.folders = {tag: write(root / tag, self.held[tag], kind) for tag in "ab"}
        self.places, self.splits = dict(self.folders), True

    def change(self, change, tag, number):
        held, fresh = self.held[tag], self._root / f"new{next(self._names)}"
        rest = [text for text in self.wanted[tag] if text != held[number % len(held)]]
        if change == "unsplit":
            self.splits = False
        elif change == "selected":
            self.places[tag] = select(self.folders[tag], fresh, [text[-3:] for text in rest])
            self.wanted[tag] = rest
        elif change == "none" or self.places != self.folders:  # A selection's shards have to stay.
            pass
        elif change == "moved":
            self.folders[tag] = self.places[tag] = self.folders[tag].rename(fresh)
        elif change == "swapped":
            a, b = self.folders.values()
            a.rename(fresh), b.rename(a), fresh.rename(b)
            self.held = {"a": self.held["b"], "b": self.held["a"]}
            self.wanted = dict(self.held)
        else:
            self.held[tag] = self.wanted[tag] = {
                "rewritten": texts(fresh.name),
                "shuffled": held[:number] + held[number:][::-1],
                "taken down": rest,
                "appended": held + texts(fresh.name, len(held) + 6)[len(held) :],
            }[change]
            write(self.folders[tag], self.held[tag], self._kind)

    def shards(self):
        """Each shard's content, as the texts that it holds."""
        return {tuple(held[first : first + 6]) for held in self.held.values() for first in range(0, len(held), 6)}

    def loaders(self, ranks):
        task = Texts(5, splits=self.splits)
        return [load(list(self.places.values()), task, rank=rank, world_size=ranks) for rank in range(ranks)]


@pytest.mark.slow
@settings(max_examples=35)
@given(st.sampled_from(KINDS), st.lists(links, min_size=1, max_size=3))
def test_a_chain_of_resumes_gives_every_sample_once_or_counts_it_or_is_refused(kind, chain):
    with tempfile.TemporaryDirectory() as root:
        world = World(Path(root), kind)
        loaders, lasting, batches = world.loaders(1), world.shards(), []
        for change, tag, number, steps, two_ranks in chain:
            batches += [batch for loader in loaders if not loader.epoch for batch in islice(loader, steps or 1)]
            states = through_json([loader.state_dict() for loader in loaders])
            if any(loader.epoch for loader in loaders):
                return
            world.change(change, tag, number)
            loaders = world.loaders(1 + two_ranks)
            try:
                for loader in loaders:
                    loader.load_state_dict(states, allow_changes=change not in ("none", "moved"))
            except wdspipe.StateError as error:
                event("refused")
                assert change in ("rewritten", "shuffled", "taken down", "appended") and "rewritten" in str(error)
                return
            assert lasting <= world.shards()
        batches += [batch for loader in loaders for batch in loader]

    items = [item for batch in batches for row in batch for item in row]
    tokens = Counter((text, token) for text, _, first, length in items for token in range(first, first + length))
    assert set(tokens.values()) == {1}
    due = {text for shard in lasting for text in shard} & {*world.wanted["a"], *world.wanted["b"]}
    assert {(text, 0) for text in due} <= tokens.keys()
    cut_short = {text for text in due if (text, length_of(text) - 1) not in tokens}
    assert len(cut_short) <= sum(loader.stats()["notes"].get("truncated", 0) for loader in loaders)
    assert not any(loader.stats()["skipped"] for loader in loaders)


@EVERY_KIND
def test_a_state_refuses_a_namesake_and_follows_its_data_into_a_store(tmp_path, kind):
    loader = load(write(tmp_path / "a", texts("a"), kind))
    before, state = given_by(islice(loader, 3)), through_json(loader.state_dict())
    write(tmp_path / "b", texts("b"), kind)
    with serve(tmp_path) as server:
        other, moved = (load(f"{server.url}/{name}/shard-{{000000..000003}}.tar") for name in "ba")
        with pytest.raises(wdspipe.StateError, match=r"other shard (contents|heads)"):
            other.load_state_dict(state)
        moved.load_state_dict(state)
        assert sorted(before + given_by(moved)) == texts("a")


@pytest.mark.parametrize("change", ["moved and extended", "rewritten"])
def test_a_few_shards_stand_witness_for_a_large_set(tmp_path, monkeypatch, change):
    monkeypatch.setattr(contents, "_LOOKED_AT", 3)
    monkeypatch.setattr(contents, "_LOOKED_AT_LOCALLY", 3)
    old = load(write(tmp_path / "a", texts("a", 60), "plain"))
    before = given_by(islice(old, 5))
    new = load(write(tmp_path / "b", texts("a", 66) if change != "rewritten" else texts("b", 60), "plain"))
    new.load_state_dict(old.state_dict(), allow_changes=True)
    assert sorted(before + given_by(new)) == (texts("a", 60) if change != "rewritten" else sorted(before))


@pytest.mark.parametrize("resampled", [False, True])
def test_what_a_wholly_rewritten_set_had_left_is_counted(tmp_path, resampled):
    old = load(write(tmp_path / "a", texts("a"), "ours"), resampled=resampled)
    before, state = given_by(islice(old, 3)), old.state_dict()
    write(tmp_path / "a", texts("b"), "ours")
    skipped = Counter()
    for rank in range(2):
        new = load(tmp_path / "a", resampled=resampled, rank=rank, world_size=2)
        new.load_state_dict([state], allow_changes=True)
        skipped.update(new.stats()["skipped"])
    assert skipped == {"replaced set": 24 - len(before)}


def test_a_source_of_a_mix_that_has_moved_and_grown_goes_on(tmp_path):
    mix = {write(tmp_path / tag, texts(tag), "ours"): 1 for tag in "ab"}
    old = load(mix, resampled=True)
    before = given_by(islice(old, 10))
    new = load({tmp_path / "a": 1, write(tmp_path / "grown", texts("b", 30), "ours"): 1}, resampled=True)
    new.load_state_dict(old.state_dict(), allow_changes=True)
    assert sorted([text for text in before + given_by(islice(new, 30)) if text[0] == "b"][:24]) == texts("b")


@pytest.mark.slow
@EVERY_KIND
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_set_that_is_rewritten_under_a_loader_stops_it_at_its_place(tmp_path, kind, is_remote, workers):
    samples, folder = texts("a", 96), tmp_path / "a"
    write(folder, samples, kind, each=24)
    with serve(tmp_path) if is_remote else nullcontext() as server:
        shards = f"{server.url if server else tmp_path}/a/shard-{{000000..000003}}.tar"
        loader = load(shards, num_workers=workers, prefetch_factor=workers or None)
        batches = list(islice(loader, 3))
        loader.close()
        write(folder, samples[::-1], kind, each=24)
        with pytest.raises(wdspipe.DataError, match="changed while it was being read"):
            batches.extend(loader)
        write(folder, samples, kind, each=24)
        assert sorted(given_by(batches + list(loader))) == samples and not loader.stats()["skipped"]


def test_a_shard_that_was_not_looked_at_is_held_to_its_first_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_LOOKED_AT_LOCALLY", 0)
    monkeypatch.setattr(contents, "_LOOKED_AT", 0)
    loader = load(write(tmp_path / "a", texts("a"), "plain"))
    list(loader)
    os.utime(tmp_path / "a" / "shard-000001.tar", (1, 1))
    assert sorted(given_by(loader)) == texts("a")
    write(tmp_path / "a", texts("b"), "plain")
    with pytest.raises(wdspipe.DataError, match="changed"):
        list(loader)


def test_no_loader_takes_an_unfinished_set(tmp_path):
    with wdspipe.Writer(tmp_path / "a", shard_samples=6) as writer:
        for text in texts("a"):
            writer.write({"txt": text})
        for make in (load, wdspipe.Dataset):
            with pytest.raises(wdspipe.DataError, match="unfinished"):
                make(tmp_path / "a")
    (tmp_path / "a" / "manifest.json").unlink()
    assert sorted(given_by(load(tmp_path / "a"))) == texts("a")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_replacement_of_equal_size_and_first_header_is_not_taken_for_damage(tmp_path, is_remote):
    shard = write(tmp_path / "a", texts("a"), "indexed", each=24) / "shard-000000.tar"
    stored = shard.read_bytes()
    with serve(tmp_path) if is_remote else nullcontext() as server:
        url = f"{server.url if server else tmp_path}/a/{shard.name}"
        shard.write_bytes(stored.replace(b"a007", b"b007"))
        loader = load(url)
        assert len(given_by(loader)) == 23 and loader.stats()["skipped"] == {"checksum mismatch": 1}
        shard.write_bytes(stored.replace(b"a01", b"b01"))
        for reader in (load, wdspipe.read):
            with pytest.raises(wdspipe.DataError, match="wdspipe index"):
                list(reader(url))
        index_folder(shard.parent)
        assert sorted(given_by(load(url))) == sorted(text.replace("a01", "b01") for text in texts("a"))


def test_edits_that_no_probe_meets_are_not_taken_for_damage(tmp_path):
    shard = write(tmp_path / "a", texts("a", 400), "indexed", each=400) / "shard-000000.tar"
    stored = shard.read_bytes()
    for number in (b"001", b"002", b"003", b"004"):
        stored = stored.replace(b"a" + number, b"b" + number)
    shard.write_bytes(stored)
    for reader in (load, wdspipe.read):
        with pytest.raises(wdspipe.DataError, match="wdspipe index"):
            list(reader(shard))


def test_a_remote_shard_that_was_not_opened_is_known_by_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_LOOKED_AT", 0)
    write(tmp_path / "a", texts("a", 96), "plain", each=24)
    with serve(tmp_path) as server:
        shards = server.url + "/a/shard-{000000..000003}.tar"
        next(iter(loader := load(shards)))
        write(tmp_path / "a", texts("a", 80), "plain", each=24)
        with pytest.raises(wdspipe.StateError, match=r"shard-000003\.tar has been rewritten"):
            load(shards).load_state_dict(loader.state_dict(), allow_changes=True)
