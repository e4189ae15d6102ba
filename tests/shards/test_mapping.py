import os
import shutil
import tarfile
import uuid
from contextlib import contextmanager
from functools import cached_property

import pytest

import wdspipe
from tests.support import write_tar
from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.processes import HERE, Work
from wdspipe.shards.finding.build_index import index_shards
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.mapping import LocalFolder, Receipts, map_shards
from wdspipe.shards.visits import stretches


@pytest.fixture
def shards(tmp_path):
    with wdspipe.Writer(tmp_path / "set", shard_samples=5) as writer:
        for number in range(12):
            writer.write({"txt": str(number)})
    return locate(tmp_path / "set")


def numbers(visit):
    found = [int(sample["txt"]) for _, sample in visit.samples()]
    visit.data = bytes(found)
    return found


def kept(folder, shards, function=numbers, name="numbers", refusal=None, **options):
    receipts = Receipts(LocalFolder(folder), name, lambda stretch: f"r{stretch.number}", refusal)
    return list(map_shards(shards, function, HERE, receipts=receipts, **options))


def reused(receipts):
    return [receipt.is_reused for receipt in receipts]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("most", "sizes"), [(2, [2, 2, 1, 2, 2, 1, 2]), (5, [5, 5, 2])])
def test_every_sample_is_visited_once_in_order_and_counted_on_the_bar(shards, workers, most, sizes):
    steps = []

    @contextmanager
    def progress(title, total):
        assert (title, total) == ("samples", 12)
        yield steps.append

    made = list(map_shards(stretches(shards, most), numbers, Work(workers, progress=progress), unit="samples"))
    assert [number for receipt in made for number in receipt.result] == list(range(12))
    assert [receipt.readable for receipt in made] == sizes and sum(steps) == 12


class WithModel:
    @cached_property
    def model(self):
        return uuid.uuid4().hex

    def __call__(self, visit):
        return os.getpid(), self.model


def test_a_function_is_set_up_once_in_each_worker(shards):
    seen = {receipt.result for receipt in map_shards(stretches(shards, 1), WithModel(), Work(2))}
    assert len(seen) == len(dict(seen)) <= 2 and os.getpid() not in dict(seen)


def sees_the_parents_memory(visit):
    return hasattr(WithModel, "mark")


@pytest.mark.slow
def test_workers_for_hdfs_are_not_forked(shards, monkeypatch):
    monkeypatch.setattr(WithModel, "mark", True, raising=False)
    shards[0].url = "hdfs://127.0.0.1:1/never-opened.tar"
    assert [receipt.result for receipt in map_shards(shards, sees_the_parents_memory, Work(2))] == [False] * 3


def test_a_second_try_does_only_what_is_missing(shards, tmp_path):
    def fails_late(visit):
        if visit.stretch.number == 2:
            raise KeyboardInterrupt
        return numbers(visit)

    with pytest.raises(KeyboardInterrupt):
        kept(tmp_path, shards, fails_late)
    assert reused(kept(tmp_path, shards)) == [True, True, False]
    (tmp_path / "r0").write_bytes(b"cut")
    (tmp_path / "r1.json").write_text("{")
    again = kept(tmp_path, shards)
    assert reused(again) == [False, False, True]
    assert (again[2].result, (tmp_path / "r0").read_bytes()) == ([10, 11], bytes(range(5)))


@pytest.mark.parametrize("form", ["{}", "pipe:cat {}"])
def test_an_output_knows_its_source_by_content_and_a_cache_is_made_again(tmp_path, form):
    def source(name, text):
        return locate(form.format(write_tar(tmp_path / name / "a.tar", [("a.txt", text)])))

    kept(tmp_path, source("first", b"1"), refusal=UsageError)
    assert reused(kept(tmp_path, source("copy", b"1"), refusal=UsageError)) == [True]
    with pytest.raises(UsageError, match="held other samples"):
        kept(tmp_path, source("other", b"2"), refusal=UsageError)
    with pytest.raises(UsageError, match="another function"):
        kept(tmp_path, source("first", b"1"), name="squares", refusal=UsageError)
    assert kept(tmp_path, source("other", b"2"))[0].result == [2]
    assert reused(kept(tmp_path, source("other", b"2"), name="squares")) == [False]


def test_a_copy_of_listed_shards_is_not_read_again(shards, tmp_path, monkeypatch):
    kept(tmp_path, shards, refusal=UsageError)
    copy = locate(shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copy))
    monkeypatch.delattr("wdspipe.shards.visits.Visit.samples")
    assert all(reused(kept(tmp_path, copy, refusal=UsageError)))


def test_indexing_between_two_tries_moves_no_cut(tmp_path):
    path = write_tar(tmp_path / "a.tar", [(f"{number}.txt", b"1") for number in range(4)])
    index_shards(locate(path))
    assert locate(path)[0].indexed and [stretch.positions for stretch in stretches(locate(path), 2)] == [None]


def test_a_rejected_sample_is_listed_by_key_and_stops_a_strict_job_even_on_a_second_try(shards, tmp_path):
    def dislikes_seven(visit):
        for _, sample in visit.samples():
            if sample["txt"] == b"7":
                visit.reject(sample["__key__"], BadSample("unlucky"))

    for _ in range(2):
        with pytest.raises(DataError, match="'000000007': unlucky"):
            kept(tmp_path, shards, dislikes_seven, strict=True)
        made = kept(tmp_path, shards, dislikes_seven)
        assert [damage.key for receipt in made for damage in receipt.damage] == ["000000007"]


def ids(shards, most=100):
    made = map_shards(stretches(shards, most), lambda visit: list(visit.identified()), HERE)
    return {sample["__key__"]: content for receipt in made for _, sample, content in receipt.result}


@pytest.mark.parametrize("most", [2, 100])
def test_a_content_id_is_the_same_however_the_sample_is_read(tmp_path, monkeypatch, most):
    texts = {"a": b"1", "b": b"2", "\u00e9" * 60: b"a long name", "d": b"x" * 2_000_000, "e": b""}
    with wdspipe.Writer(tmp_path / "set") as writer:
        for key, text in texts.items():
            writer.write({"__key__": key, "txt": text, "cls": 1})
    members = [pair for key, text in texts.items() for pair in ((f"{key}.txt", text), (f"{key}.cls", b"1"))]
    foreign = locate(write_tar(tmp_path / "a.tar", members, tarfile.PAX_FORMAT))
    expected = ids(foreign)
    assert len(set(expected.values())) == 5 and ids(locate(tmp_path / "set"), most) == expected
    index_shards(foreign)
    (listed,) = locate(tmp_path / "a.tar")
    listed.checksum = "as another program might list one"
    assert ids([listed], most) == expected
    monkeypatch.setattr("wdspipe.shards.visits.content_id", lambda sample: "hashed again")
    assert ids(locate(tmp_path / "set"), most)["b"] == expected["b"]


@pytest.mark.parametrize("most", [3, 100])
def test_damage_in_our_own_tar_costs_only_its_sample(shards, most):
    with open(shards[0].url, "r+b") as file:
        file.seek(1024 + 512)
        file.write(b"7")
    made = list(map_shards(stretches(shards[:1], most), numbers, HERE))
    assert [number for receipt in made for number in receipt.result] == [0, 2, 3, 4] and made[-1].end == 5
    assert [damage.reason for receipt in made for damage in receipt.damage] == ["checksum mismatch"]
