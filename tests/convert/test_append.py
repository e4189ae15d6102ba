"""`--append`: new shards join a finished set, which comes to no harm."""

import json
import shutil
from contextlib import suppress
from itertools import count

import pytest

import wdspipe
from tests.convert.helpers import captioned, noise, put, samples_in, tree
from tests.convert.test_reruns import Interruption, identities, interrupt
from tests.loading.kit import select
from tests.support import write_tar
from wdspipe.convert import append as appending
from wdspipe.convert import convert
from wdspipe.inspect.verify.verification import verify_sets
from wdspipe.storage.upload import Destination


@pytest.fixture
def first(tmp_path):
    source = captioned(tmp_path / "first", 12)
    (source.parent / "3.jpg").unlink()
    return source


@pytest.fixture
def second(tmp_path):
    source = captioned(tmp_path / "second", 20, captions=2)
    return put(source, source.read_text().replace("caption 0", "caption 2"))  # None of its samples is the first's.


def append(source, out, **settings):
    return convert(source, out, **{"workers": 1, "append": True, "shard_samples": 5, **settings})


def keys(out):
    sides = [side for side in (out / "train", out / "eval") if side.exists()] or [out]
    return [sample["__key__"] for side in sides for sample in wdspipe.read(side, on_error="raise")]


@pytest.mark.slow
@pytest.mark.parametrize("split", [{}, {"eval_mod": 3}], ids=str)
def test_old_shards_stay_keys_go_on_and_each_command_can_be_repeated(first, second, tmp_path, split):
    out = tmp_path / "out"
    convert(first, out, workers=1, shard_samples=5, **split)
    old = identities(out)
    report = append(second, out, workers=2)
    assert report.samples == 40 and old.items() < identities(out).items()
    assert sorted(map(int, keys(out))) == [number for number in range(52) if number != 3]
    assert not verify_sets([str(out)]).findings

    files = tree(out)
    for lose in (None, min, max):
        if lose:
            lose(out.rglob("shard-*.tar")).unlink()
        convert(first, out, workers=1, shard_samples=5, **split)
        assert append(second, out).samples == 40
        assert tree(out) == files


def test_the_first_append_makes_the_set(first, tmp_path):
    for _ in range(2):
        append(first, tmp_path / "out")
    convert(first, tmp_path / "plain", workers=1, shard_samples=5)
    assert tree(tmp_path / "out") == tree(tmp_path / "plain")


@pytest.mark.parametrize("split", [{}, {"eval_mod": 3}], ids=str)
def test_readers_see_only_the_old_set_until_the_end(first, second, tmp_path, split):
    out, whole = tmp_path / "out", tmp_path / "whole"
    for folder in (out, whole):
        convert(first, folder, workers=1, **split)
    append(second, whole)
    before = keys(out)
    for after in (5, 20):
        interrupt(second, out, after, append=True, shard_samples=5)
        assert keys(out) == before and not verify_sets([str(out)]).findings
    assert append(second, out).reused >= 4
    assert tree(out) == tree(whole)


@pytest.mark.slow
def test_a_kill_between_any_two_moves_loses_no_old_sample_and_is_finished(first, second, tmp_path, monkeypatch):
    convert(first, tmp_path / "old", workers=1, eval_mod=3)
    append(second, shutil.copytree(tmp_path / "old", tmp_path / "whole"), shard_samples=20)
    move_in = Destination.move_in
    for moves in count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(moves))

        def dying(self, files, out=out, moves=moves):
            is_last = self.url == str(out) and len(files) > moves
            move_in(self, dict(list(files.items())[:moves]) if is_last else files)
            if is_last:
                raise Interruption

        with monkeypatch.context() as patch, suppress(Interruption):
            patch.setattr(Destination, "move_in", dying)
            append(second, out, shard_samples=20)
            break
        assert set(keys(tmp_path / "old")) <= set(keys(out))
        if moves:
            with pytest.raises(wdspipe.UsageError, match="unfinished conversion"):
                append(first, out, shuffle=True)
        append(second, out, shard_samples=20)
        assert tree(out) == tree(tmp_path / "whole")
    assert moves > 10


def test_an_append_that_was_given_up_does_not_hinder_another(first, second, tmp_path):
    convert(first, tmp_path / "out", workers=1)
    interrupt(second, tmp_path / "out", 10, append=True, shard_samples=5)
    assert append(captioned(tmp_path / "third", 14), tmp_path / "out").samples == 14 - 11
    assert append(second, tmp_path / "out").samples == 40
    assert len(set(keys(tmp_path / "out"))) == 14 + 40
    assert not list((tmp_path / "out/.wdspipe").glob("work*"))


def test_shards_with_the_same_names_sizes_and_keys_are_told_apart(tmp_path):
    out = tmp_path / "out"
    with wdspipe.Writer(out) as writer:
        writer.write({"__key__": "a", "txt": "written"})
    shutil.rmtree(out / ".wdspipe")
    for day in ("monday", "friday", "monday"):
        append(write_tar(tmp_path / day / "0.tar", [("a.txt", day.encode()), ("b.txt", day.encode())]), out)
    assert [sample["txt"] for sample in samples_in(out)] == ["written", "monday", "monday", "friday", "friday"]
    assert len(set(keys(out))) == 5 and keys(out)[2] == "b"


@pytest.mark.parametrize("dedupe", [False, True])
def test_only_what_a_growing_source_has_gained_is_added(tmp_path, dedupe):
    for photos, added in ((4, 4), (7, 3)):
        assert (
            append(captioned(tmp_path / "source", photos), tmp_path / "out", dedupe=dedupe, resize=8).samples == added
        )
    report = append(captioned(tmp_path / "source", 6), tmp_path / "out", dedupe=dedupe, resize=8)
    assert (report.samples, report.filtered) == (0, {"already in OUT": 6})
    assert [sample["txt"] for sample in samples_in(tmp_path / "out")] == [f"caption 0 of {n}" for n in range(7)]


def test_classes_keep_their_numbers(tmp_path):
    for folder, names in (("a", ["cat", "dog"]), ("b", ["ant", "dog"]), ("c", ["ant", "cat"])):
        for name in names:
            put(tmp_path / folder / name / f"{folder}.jpg", noise(ord(folder)))
        append(tmp_path / folder, tmp_path / "out")
    numbers = [(sample["json"]["class"], sample["cls"]) for sample in samples_in(tmp_path / "out")]
    assert numbers == [("cat", 0), ("dog", 1), ("ant", 2), ("dog", 1), ("ant", 2), ("cat", 0)]


def test_what_does_not_fit_is_refused_and_changes_nothing(first, second, tmp_path):
    convert(first, tmp_path / "plain", workers=1)
    convert(first, tmp_path / "split", workers=1, eval_mod=3)
    write_tar(tmp_path / "foreign/0.tar", [("a.txt", b"x")])
    before = tree(tmp_path)
    for source, out, settings, message in [
        (second, "plain", {"eval_mod": 3}, "has no train and eval sides"),
        (second, "plain", {"overwrite": True}, "choose one"),
        (second, "split", {"eval_mod": 4}, "was split with --eval-mod 3"),
        (second, "split", {"near": False}, "was split with --near"),
        (second, "split/train", {}, "one side of a split"),
        (second, "foreign", {}, "needs a set that wdspipe wrote"),
        (tmp_path / "plain", "plain", {}, "holds the source"),
    ]:
        with pytest.raises(wdspipe.UsageError, match=message):
            append(source, tmp_path / out, **settings)
        assert tree(tmp_path) == before
    assert json.loads((tmp_path / "plain/manifest.json").read_text())["shardlist"][0]["nsamples"] == 11


@pytest.mark.slow
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_key_that_was_taken_down_is_never_given_out_again(first, second, tmp_path, is_foreign):
    convert(first, tmp_path / "0", workers=0, shard_samples=5)
    if is_foreign:
        shutil.rmtree(tmp_path / "0" / ".wdspipe")
        (tmp_path / "0" / "manifest.json").unlink()
    ever = keys(tmp_path / "0")
    for number in (1, 2):  # The last key goes each time.
        chosen = select(tmp_path / str(number - 1), tmp_path / "kept.selection", ever[1:-number])
        convert(chosen, tmp_path / str(number), workers=0)
    convert(tmp_path / "2", tmp_path / "out", workers=0)
    write_tar(tmp_path / "own.tar", [(f"{ever[0]}.txt", b"has a key of its own")])
    for source in (second, tmp_path / "own.tar", second):
        append(source, tmp_path / "out", workers=0)
    added = keys(tmp_path / "out")[len(ever) - 3 :]
    assert len(set(added)) == len(added) == 41 and set(added).isdisjoint(ever)


@pytest.mark.parametrize("other", [{"shard_samples": 2}, {"shuffle": True}, {"tensors": True}], ids=str)
def test_a_source_is_not_added_again_under_other_settings(first, tmp_path, other):
    append(first, tmp_path / "out", workers=0)
    report = append(first, tmp_path / "out", workers=0, **other)
    assert (report.samples, report.filtered, len(keys(tmp_path / "out"))) == (0, {"already in OUT": 11}, 11)


@pytest.mark.parametrize("dedupe", [False, True])
def test_a_grown_source_in_another_encoding_is_refused_with_the_option_that_helps(tmp_path, dedupe):
    append(captioned(tmp_path / "source", 4), tmp_path / "out", resize=8)
    files, grown = tree(tmp_path / "out"), captioned(tmp_path / "source", 6)
    with pytest.raises(wdspipe.UsageError, match="append with --resize 8 and without --quality as then"):
        append(grown, tmp_path / "out", quality=50, dedupe=dedupe)
    assert tree(tmp_path / "out") == files
    assert append(grown, tmp_path / "out", resize=8, dedupe=dedupe).samples == 2


def test_samples_that_differ_only_in_a_further_member_or_their_only_data_are_added(tmp_path):
    for day in (b"1", b"2", b"1"):
        members = [("a.jpg", noise(0)), ("a.txt", b"redder"), ("a.npy", day)]
        append(write_tar(tmp_path / "edits.tar", members), tmp_path / "out")
        append(
            write_tar(tmp_path / "data.tar", [("a.jpg", noise(0)), ("a.json", b'{"n": %b}' % day)]), tmp_path / "out"
        )
    assert len(keys(tmp_path / "out")) == 4


def test_old_shards_are_read_once_for_their_samples(tmp_path, monkeypatch):
    for photos in (3, 4):
        append(captioned(tmp_path / "source", photos), tmp_path / "out")
    read, samples = [], appending._samples
    monkeypatch.setattr(appending, "_samples", lambda out, name: read.append(name) or samples(out, name))
    assert append(captioned(tmp_path / "source", 6), tmp_path / "out").samples == 2
    assert read == ["shard-000001.tar"]


def test_the_classes_of_appended_shards_take_the_numbers_of_the_set(tmp_path):
    for folder, names in (("a", ["cat", "dog"]), ("b", ["ant", "cat"])):
        for name in names:
            put(tmp_path / folder / name / "1.jpg", noise(ord(folder)))
        convert(tmp_path / folder, tmp_path / f"{folder}-shards", workers=0)
    append(tmp_path / "b-shards", tmp_path / "a-shards")
    numbers = [(sample["json"]["class"], sample["cls"]) for sample in samples_in(tmp_path / "a-shards")]
    assert numbers == [("cat", 0), ("dog", 1), ("ant", 2), ("cat", 0)]


def test_a_takedown_is_not_undone_by_appending_the_source_again(tmp_path):
    convert(captioned(tmp_path / "source", 4), tmp_path / "all", workers=0)
    convert(
        select(tmp_path / "all", tmp_path / "kept.selection", keys(tmp_path / "all")[1:]), tmp_path / "out", workers=0
    )
    files = tree(tmp_path / "out")
    with pytest.raises(wdspipe.UsageError, match="taken out that would come back"):
        append(captioned(tmp_path / "source", 6), tmp_path / "out")
    assert tree(tmp_path / "out") == files


def test_a_copy_remembers_how_its_samples_were_encoded(tmp_path):
    convert(captioned(tmp_path / "source", 4), tmp_path / "all", workers=0, quality=50)
    chosen = select(tmp_path / "all", tmp_path / "kept.selection", keys(tmp_path / "all")[1:])
    for source, out in (tmp_path / "all", "copy"), (chosen, "clean"), (tmp_path / "clean", "copy of clean"):
        convert(source, tmp_path / out, workers=0)
        with pytest.raises(wdspipe.UsageError, match="append with --quality 50 as then"):
            append(captioned(tmp_path / "source", 6), tmp_path / out)
    assert append(captioned(tmp_path / "source", 6), tmp_path / "copy", quality=50).samples == 2
