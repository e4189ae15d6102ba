import shutil

import pytest

from tests.inspect.made import grounded, write
from tests.support import picture, write_tar
from wdspipe.errors import DataError, UsageError
from wdspipe.inspect.choosing import Filter, find_key, find_position, passing, some_of
from wdspipe.shards.finding.locate import locate


@pytest.fixture(params=["indexed", "foreign"])
def folder(tmp_path, request):
    write(tmp_path, map(grounded, range(12)))
    if request.param == "foreign":
        (tmp_path / "manifest.json").unlink()
        shutil.rmtree(tmp_path / ".wdspipe")
    return tmp_path


@pytest.mark.parametrize(
    ("chosen", "keys"),
    [
        (Filter(caption="^A (dog|cat)"), "ab"),
        (Filter(caption=""), "ab"),
        (Filter(key="[bc]"), "bc"),
        (Filter(has=["boxes", ".JPG"]), "a"),
        (Filter(lacks=["txt"]), "c"),
        (Filter(min_size=5000), "b"),
        (Filter(max_size=100), "c"),
        (Filter(min_side=30), "b"),
        (Filter(max_side=32, caption="dog"), "a"),
    ],
)
def test_filters(tmp_path, chosen, keys):
    members = [("a.jpg", picture((32, 24))), ("a.txt", b"a dog"), ("a.boxes.pyd", b"")]
    members += [("b.jpg", picture((900, 900))), ("b.txt", b"a Cat \xff"), ("c.cls", b"1")]
    shards = locate(write_tar(tmp_path / "x.tar", members))
    assert "".join(sample["__key__"] for _, sample in passing(shards, chosen)) == keys


def test_a_broken_pattern_is_refused():
    with pytest.raises(UsageError, match="not a regular expression"):
        Filter(caption="(")


def test_positions_and_keys_lead_to_the_listed_samples_even_past_damage(folder):
    shard = folder / "shard-000000.tar"
    data = shard.read_bytes()
    at = data.index(b"s002.txt")
    shard.write_bytes(data[:at] + b"x" * 512 + data[at + 512 :])
    listed = list(passing(locate(folder)))
    assert [position for position, _ in listed] == [0, 1, *range(3, 12)]
    for position, sample in listed:
        assert find_position(locate(folder), position) == find_key(locate(folder), sample["__key__"]) == sample
    with pytest.raises(DataError, match="s002"):
        find_position(locate(folder), 2)
    with pytest.raises(UsageError, match="there are 12"):
        find_position(locate(folder), 12)
    assert find_key(locate(folder), "absent") is None


def test_a_draw_follows_its_seed(tmp_path):
    shards = locate(write(tmp_path, ({"txt": str(n)} for n in range(200)), shard_samples=30))
    drawn = list(some_of(shards, 10))
    assert [int(sample["txt"]) for _, sample in drawn] == [position for position, _ in drawn]
    assert len(drawn) == 10
    assert drawn[-1][0] > 100
    assert drawn == list(some_of(shards, 10)) != list(some_of(shards, 10, seed=1))
