import io
import json
import os
import random
import subprocess
import sys
import tarfile

import pytest
from PIL import Image

from tests.shards.in_place import check_contract, content, imagenet, scanned, served
from tests.support import picture, tar_bytes, write_tar
from wdspipe.shards.finding import locate as locating
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.tar.nested import scan_nested
from wdspipe.shards.tar.shard import TarShard
from wdspipe.storage.spans import held


def test_files_are_samples_and_labels_number_the_sorted_classes(tmp_path):
    (shard,) = locate(imagenet(tmp_path / "train.tar"))
    assert (shard.indexed, shard.count, shard.classes) == (True, 15, ["n01", "n02", "n03"])
    assert shard.fields == {"jpeg": 15, "cls": 15}
    found = [(s["__key__"], s["cls"], Image.open(io.BytesIO(s["jpeg"])).width) for s in scanned([shard])[0]]
    assert found == [(f"n0{n}_{i}", b"%d" % (n - 1), 10 * n + i) for n in (2, 1, 3) for i in range(5)]
    check_contract(shard)


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_dots_notes_and_captions(dialect, tmp_path):
    long = "x" * 120
    inner = [("._a.jpg", b""), ("a.1.jpg", b"1"), ("a.2.jpg", b"2"), (f"{long}.png", b"3"), (f"{long}.txt", b"t")]
    outer = [("README.txt", b"hi"), ("._cat.tar", b"?"), (f"{long}/cat.tar", tar_bytes(inner, dialect))]
    assert content(scanned(write_tar(tmp_path / "a.tar", outer, dialect))[0]) == [
        {"__key__": "a.1", "jpg": b"1", "cls": b"0"},
        {"__key__": "a.2", "jpg": b"2", "cls": b"0"},
        {"__key__": long, "png": b"3", "txt": b"t", "cls": b"0"},
    ]
    assert locate(tmp_path / "a.tar")[0].classes == ["cat"]


def test_several_archives_share_their_labels(tmp_path):
    imagenet(tmp_path / "a.tar", ["n03"], 1)
    imagenet(tmp_path / "b.tar", ["n01", "n02"], 1)
    assert [sample["cls"] for sample in scanned(tmp_path)[0]] == [b"2", b"0", b"1"]


def test_ordinary_shards_and_large_sets_are_left_alone(tmp_path, monkeypatch):
    for members in ([("a.jpg", picture()), ("a.tar", tar_bytes([("b.jpg", b"")]))], [("a.tar", b"no tar")]):
        assert type(locate(write_tar(tmp_path / "plain.tar", members))[0]) is TarShard
    assert not (tmp_path / ".wdspipe").exists()
    monkeypatch.setattr(locating, "OPENED_SHARDS", 1)
    monkeypatch.setattr(locating, "_head", None)
    assert len(locate([tmp_path / "plain.tar"] * 2)) == 2


def test_the_index_is_reused_and_renewed_when_stale_or_corrupt(tmp_path):
    path, index = imagenet(tmp_path / "a.tar"), tmp_path / ".wdspipe" / "a.tar.nested"
    assert [locate(path)[0].newly_indexed for _ in range(2)] == [True, False]
    sound = index.read_bytes()
    for at in (0, 100, len(sound) - 20):
        index.write_bytes(sound[:at] + b"?" + sound[at + 1 :])
        assert (locate(path)[0].count, index.read_bytes()) == (15, sound)
    (old,) = locate(path)
    imagenet(path, ["n07", "n08"], 9)
    assert not any(isinstance(entry, dict) for entry in old.take(range(15)))
    assert locate(path)[0].classes == ["n07", "n08"]


@pytest.mark.slow
def test_ranks_that_start_at_once_build_one_index(tmp_path):
    path = imagenet(tmp_path / "a.tar", each=200)
    code = "import json, sys; from wdspipe.shards.finding.locate import locate; (s,) = locate(sys.argv[1]); "
    code += "print(json.dumps([s.newly_indexed, s.count, s.take([599])[0]['__key__']]))"
    ranks = [subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) for _ in range(4)]
    said = sorted(json.loads(rank.communicate(timeout=100)[0]) for rank in ranks)
    assert said == [[False, 600, "n03_199"]] * 3 + [[True, 600, "n03_199"]]


def test_without_room_beside_it_the_index_goes_to_the_cache_or_stays_in_memory(tmp_path, monkeypatch, caplog):
    path = imagenet(tmp_path / "set" / "a.tar")
    (path.parent / ".wdspipe").touch()  # Blocks the folder even for root, as permissions would not.
    monkeypatch.setenv("WDSPIPE_CACHE", str(tmp_path / "cache"))
    assert [locate(path)[0].newly_indexed for _ in range(2)] == [True, False]
    assert len(list((tmp_path / "cache").rglob("a.tar.nested"))) == 1
    monkeypatch.setenv("WDSPIPE_CACHE", str(path))
    check_contract(locate(path)[0])
    assert "cannot be saved" in caplog.text


@pytest.mark.slow
def test_remote(tmp_path):
    path = imagenet(tmp_path / "a.tar")
    with served(tmp_path) as (url, sent):
        (shard,) = locate(f"{url}/a.tar")
        check_contract(shard)
        sent.clear()
        assert (len(shard.take(range(8))), len(sent)) == (8, 1)
        assert content(scanned([shard])[0]) == content(scanned(path)[0])
        assert not locate(f"{url}/a.tar")[0].newly_indexed


def test_damage_costs_only_the_files_that_it_hits(tmp_path):
    path = imagenet(tmp_path / "a.tar")
    data = path.read_bytes()
    path.write_bytes(data.replace(b"n01_2.JPEG", b"n01_2.JPEX"))
    os.truncate(path, data.index(b"n03_3.JPEG") + 600)
    (shard,) = locate(path)
    samples, damage = scanned([shard])
    lost = {"n01_2", "n03_3", "n03_4"}
    assert {s["__key__"] for s in samples} == {f"n0{n}_{i}" for n in (1, 2, 3) for i in range(5)} - lost
    assert [d.reason for d in damage] == ["corrupt header", "cut shard"]
    assert shard.count == len(samples) + 2


def test_a_hard_link_costs_its_whole_sample(tmp_path):
    for name in ("a.jpg", "a.txt", "b.jpg"):
        (tmp_path / name).write_text(name)
    os.link(tmp_path / "a.txt", tmp_path / "b.txt")
    subprocess.run(["tar", "-cf", "cat.tar", "a.jpg", "a.txt", "b.jpg", "b.txt"], cwd=tmp_path, check=True)
    samples, damage = scanned(write_tar(tmp_path / "all.tar", [("cat.tar", (tmp_path / "cat.tar").read_bytes())]))
    assert ([sample["__key__"] for sample in samples], [lost.reason for lost in damage]) == (["a"], ["broken link"])


def test_an_inner_tar_may_exceed_the_limit_for_a_member(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSPIPE_MAX_MEMBER_BYTES", "2000")
    samples, damage = scanned(imagenet(tmp_path / "a.tar"))
    assert (len(samples), damage) == (15, [])


def test_the_quick_scan_agrees_with_the_careful_one():
    draw = random.Random(0)
    names = [
        "a_1.jpg",
        "a_1.PNG",
        "b.2.JPEG",
        "d/c_1.jpg",
        "./e.jpg",
        "._a.jpg",
        "jpg",
        "a_1.txt",
        "é_2.jpg",
        "f_3.jpg",
    ]
    for _ in range(400):
        inner = tar_bytes(
            (name, bytes(draw.choice([0, 1, 512, 700]))) for name in draw.sample(names, draw.randrange(4))
        )
        data = bytearray(tar_bytes([("x.tar", inner)]))
        if draw.random() < 0.5:
            data[512 + draw.choice([0, 124, 130, 135, 150, 154, 156, 345, draw.randrange(3000)])] = draw.choice(
                b"\0 -17x"
            )
        quick, careful = (scan_nested(held(bytes(data), 0), len(data), local=local) for local in (True, False))
        assert quick == careful
