import copy
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdspipe
from tests.loading.kit import Numbers, check_resumes_exactly, keys_of, make_shards
from tests.shards.in_place import served
from tests.tasks.image_sets import FORMATS, as_parquet, by_key, by_row, rows
from wdspipe import MixSource
from wdspipe.shards.finding.build_index import save_file_list
from wdspipe.shards.finding.locate import locate

LISTED = [
    {"dataset_name": "big", "data_path": "a", "weight": 3},
    {"dataset_name": "small", "data_path": "b/part-{000..001}.tar"},
    {"dataset_name": "unused", "data_path": "nowhere", "weight": 0},
]


@pytest.fixture
def folder(tmp_path):
    make_shards(tmp_path / "a", [20, 20], prefix="a")
    make_shards(tmp_path / "b", [4, 3], prefix="b", indexed=False)
    return tmp_path


def mixed(shards, **options):
    return wdspipe.Loader(shards, Numbers(), batch_size=4, resampled=True, steps=20, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_list_is_the_mix_of_its_paths_under_its_names(folder, encoding):
    (folder / "mix.json").write_text("\n" + json.dumps(LISTED), encoding)
    loader = mixed(folder / "mix.json")
    assert list(loader) == list(mixed({folder / "a": 3, folder / "b": 1}))
    assert loader.stats()["sources"] == {"big": 60, "small": 20}


def test_the_list_may_be_given_itself_or_be_remote(folder, monkeypatch):
    (folder / "mix.json").write_text(json.dumps(LISTED))
    monkeypatch.chdir(folder)
    check_resumes_exactly(lambda: mixed(LISTED), limit=6)
    with served(folder) as (url, _):
        assert Counter(key[0] for key in keys_of(mixed(f"{url}/mix.json"))) == {"a": 60, "b": 20}


def test_a_source_may_be_a_saved_list_of_files(tmp_path):
    save_file_list(locate(as_parquet(tmp_path / "photos", rows(9))), tmp_path / "files.json", most=1)
    (tmp_path / "mix.json").write_text('[{"data_path": "files.json"}]')
    loader = wdspipe.Loader(tmp_path / "mix.json", wdspipe.Buckets(32), batch_size=2, resampled=True, steps=12)
    keys = {key for batch in loader for key in batch.keys}
    assert keys == {sample["__key__"] for sample in wdspipe.read(tmp_path / "files.json")}
    assert len(keys) < 9


def test_a_manifest_is_still_a_manifest(folder):
    assert len(keys_of(wdspipe.Loader(folder / "a" / "manifest.json", Numbers(), batch_size=4))) == 40


def shorten(sample, rng):
    return {**sample, "txt": b"1 fine"} if sample.key[-1] in "02468" else None


OWN = [
    {"name": "a", "data_path": "a", "passes": 2, "task": {"max_length": 30}},
    {"name": "b", "data_path": "b", "task": {"max_length": 30}, "transform": f"{__name__}:shorten"},
]


def test_a_file_gives_each_source_its_passes_options_and_transform(folder):
    (folder / "mix.json").write_text(json.dumps(OWN))
    task = Numbers(30)
    written = [MixSource(folder / "a", passes=2), MixSource(folder / "b", transform=shorten)]
    loader = wdspipe.Loader(folder / "mix.json", Numbers(9), batch_size=2)
    assert list(loader) == list(wdspipe.Loader(written, task, batch_size=2))
    assert loader.stats()["sources"] == {"a": 80, "b": 4}


def test_options_are_not_applied_to_a_task_that_would_lose_its_own(folder):
    (folder / "mix.json").write_text(json.dumps(OWN))
    with pytest.raises(wdspipe.UsageError, match="as it was built"):
        wdspipe.Loader(folder / "mix.json", copy.copy(Numbers(9)), batch_size=2)
    with pytest.raises(wdspipe.UsageError, match="the loader needs one"):
        wdspipe.Loader(folder / "mix.json", None, batch_size=2)


def test_a_file_from_a_store_cannot_name_code(folder):
    (folder / "mix.json").write_text(json.dumps(OWN))
    with served(folder) as (url, _), pytest.raises(wdspipe.UsageError, match=r"source 2 .* cannot name code"):
        wdspipe.Loader(f"{url}/mix.json", Numbers(), batch_size=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "lists no sources"),
        ('[{"data_path": "a"},]', "mix.json is not valid JSON"),
        ('[{"data_path": "a"}, {"path": "b"}]', "source 2 of .*mix.json needs a data_path.*has only path"),
        ('[{"data_path": "a", "weights": 99}]', "has 'weights', and a source can have only .*weight,"),
        ('[{"data_path": "a", "task": {"length": 9}}]', 'the "task" of a knows max_length, splits, but not length'),
        ('[{"data_path": "a", "task": "Text"}]', "must be options"),
        ('[{"data_path": "a", "transform": "absent:f"}]', "cannot import absent:f"),
        ('[{"data_path": "a", "transform": 3}]', "transform must be a function"),
        ('[{"data_path": "a", "weight": 1}, {"data_path": "b", "passes": 2}]', "either weights or passes"),
        ('[{"data_path": "a", "weight": null}]', "must be a number, not null"),
        ('["a"]', "needs a data_path"),
        ('[{"data_path": 7}]', "must be a path"),
        ('[{"dataset_name": "big", "data_path": "a", "weight": "2"}]', "weight of big must be a number"),
        ('[{"data_path": "a", "weight": 0}]', "a weight above 0"),
        ('[{"data_path": "pipe:echo"}]', "names a command"),
        ('[{"data_path": "a::pipe:echo"}]', "names a command"),
        ('[{"data_path": "c/*.parquet"}]', "nothing matches .*/c/"),
    ],
)
def test_a_faulty_list_is_refused(folder, text, message):
    (folder / "mix.json").write_text(text)
    with pytest.raises(wdspipe.WdspipeError, match=message):
        mixed(folder / "mix.json")


def test_a_list_needs_an_endless_stream(folder):
    with pytest.raises(wdspipe.UsageError, match="resampled=True"):
        wdspipe.Loader([{"data_path": folder / "a"}], Numbers(), batch_size=4)


def test_an_empty_source_is_refused_by_name(folder):
    pq.write_table(pa.table({"image": pa.array([], pa.binary())}), folder / "none.parquet")
    with pytest.raises(wdspipe.DataError, match="scans holds no samples"):
        mixed([{"data_path": folder / "a"}, {"dataset_name": "scans", "data_path": folder / "none.parquet"}])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_num_samples_keeps_the_first_samples_in_every_pass(tmp_path, form):
    shards, task = FORMATS[form](tmp_path, rows(20)), wdspipe.Classes(8)
    stored = [sample["__key__"] for sample in wdspipe.read(shards)]
    whole = by_key(wdspipe.Loader(shards, task, batch_size=3))
    for count in (1, 2, 3, 9, 13, 19, 20, 99):
        loader = wdspipe.Loader(shards, task, batch_size=3, num_samples=count, block_samples=4)
        assert by_key(loader) == {key: whole[key] for key in stored[:count]}
        assert by_key(loader).keys() == set(stored[:count])
        assert loader.stats()["skipped"] == {}
    ranks = [wdspipe.Loader(shards, task, batch_size=2, num_samples=13, rank=rank, world_size=3) for rank in range(3)]
    assert by_key(batch for loader in ranks for batch in loader).keys() == set(stored[:13])
    check_resumes_exactly(
        lambda: wdspipe.Loader(shards, task, batch_size=3, num_samples=13, block_samples=4), view=by_row
    )


def test_num_samples_sets_the_length_and_limits_each_source_of_a_mix(folder):
    assert len(wdspipe.Loader(folder / "a", Numbers(), batch_size=4, num_samples=25)) == 7
    keys = keys_of(mixed({folder / "a": 1, folder / "b": 1}, num_samples=5, num_workers=2))
    assert set(keys) == {f"{prefix}{number:06d}" for prefix in "ab" for number in range(5)}


def test_damage_beyond_the_limit_is_not_counted(tmp_path):
    make_shards(tmp_path, [10], indexed=False)
    shard = tmp_path / "part-000.tar"
    shard.write_bytes(shard.read_bytes()[: 8 * 1024 + 513])
    loader = wdspipe.Loader(shard, Numbers(), batch_size=4, num_samples=6)
    assert len(keys_of(loader)) == 6
    assert loader.stats()["skipped"] == {}


def test_a_state_with_another_num_samples_is_refused(tmp_path):
    shards = as_parquet(tmp_path, rows(20))
    state = wdspipe.Loader(shards, wdspipe.Classes(8), batch_size=4, num_samples=15).state_dict()
    with pytest.raises(wdspipe.StateError, match="num_samples was 15 and is now 'all'"):
        wdspipe.Loader(shards, wdspipe.Classes(8), batch_size=4).load_state_dict(state)
    with pytest.raises(wdspipe.UsageError, match="num_samples must be"):
        wdspipe.Loader(shards, wdspipe.Classes(8), batch_size=4, num_samples=0)
