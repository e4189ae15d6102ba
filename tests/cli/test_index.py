import gzip
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdspipe
from tests.shards.in_place import MDS, check_contract, content, imagenet, scanned, served
from tests.support import run_wdspipe, tar_bytes, write_tar
from wdspipe.errors import UsageError
from wdspipe.shards.finding.build_index import index_shards, save_file_list
from wdspipe.shards.finding.locate import find_shards, locate, recognise


def foreign(folder, names="abc", count=4, text=b"x"):
    for name in names:
        write_tar(folder / f"{name}.tar", [(f"{name}{i}.txt", text) for i in range(count)])
    return folder


def statuses(shards, **options):
    found = recognise(find_shards(shards, wdspipe.Storage(skip_missing=True)))
    return [outcome.status for outcome in index_shards(found, **options)]


@pytest.mark.slow
def test_foreign_shards_become_indexed_and_stay_untouched(tmp_path):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in foreign(tmp_path).iterdir()}
    samples = scanned(tmp_path)
    done = run_wdspipe("index", tmp_path, "--workers", 2)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == f"3 shards, 12 samples: 3 indexed\nResults are in {tmp_path}/.wdspipe\n"
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.glob("[!.]*")} == before
    assert [(s.indexed, s.count, s.fields) for s in locate(tmp_path)] == [(True, 4, {"txt": 4})] * 3
    assert scanned(tmp_path) == samples
    check_contract(locate(tmp_path)[0])
    report = json.loads(run_wdspipe("index", tmp_path, "--json").stdout)
    assert (report["shards"], report["samples"], report["current"], report["indexed"]) == (3, 12, 3, 0)


def test_real_shards_in_a_folder_that_takes_no_index(data, tmp_path):
    shutil.copy(data / "shards-cc12m" / "cc12m-train-0000.tar", tmp_path)
    shutil.copy(data / "shards-dalle2" / "0.tar", tmp_path)  # Compressed, whatever its name says.
    (tmp_path / ".wdspipe").touch()  # Blocks the folder even for root, as permissions would not.
    samples = scanned(tmp_path)
    assert [statuses(tmp_path), statuses(tmp_path)] == [["counted", "indexed"], ["current"] * 2]
    assert [(shard.indexed, shard.count) for shard in locate(tmp_path)] == [(False, 7), (True, 32)]
    assert scanned(tmp_path) == samples


def test_runs_merge_even_at_once(tmp_path):
    paths = sorted(foreign(tmp_path, "abcdefgh").iterdir())
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(statuses, paths)) == [["indexed"]] * 8
    assert all(shard.indexed for shard in locate(tmp_path))


def test_stale_corrupt_and_orphaned_indexes_are_put_right(tmp_path):
    statuses(foreign(tmp_path, "abcde"))
    foreign(tmp_path, "a", count=30)
    foreign(tmp_path, "b", text=b"y")  # The same size and first header.
    os.utime(tmp_path / "b.tar", (2**31, 2**31))
    os.truncate(tmp_path / ".wdspipe" / "c.tar.index", 70)
    os.remove(tmp_path / "d.tar")
    assert statuses(tmp_path) == ["indexed", "indexed", "indexed", "failed", "current"]
    assert [(s.indexed, s.count) for s in locate(tmp_path)] == [(True, 30), (True, 4), (True, 4), (True, 4)]
    assert scanned(tmp_path)[1] == []
    assert statuses(tmp_path / "e.tar", force=True) == ["indexed"]


def test_damage_to_our_own_shards_is_not_indexed_away(tmp_path):
    with wdspipe.Writer(tmp_path) as writer:
        writer.write({"txt": "sound"})
    path = tmp_path / "shard-000000.tar"
    checksum = locate(tmp_path)[0].checksum
    shutil.rmtree(tmp_path / ".wdspipe")
    assert statuses(tmp_path) == ["indexed"]
    assert locate(tmp_path)[0].checksum == checksum
    path.write_bytes(path.read_bytes().replace(b"sound", b"wound"))
    assert statuses(tmp_path) == ["current"]
    assert [damage.reason for damage in scanned(tmp_path)[1]] == ["checksum mismatch"]


def test_bad_shards_are_named_and_the_rest_are_indexed(tmp_path):
    os.truncate(foreign(tmp_path) / "b.tar", 2600)
    (tmp_path / "c.tar").write_text("<html>" * 200)
    done = run_wdspipe("index", f"{tmp_path}/{{a,b,c,d}}.tar", "pipe:true", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["indexed"], report["failed"]) == (1, 2, 3)
    for name, reason in (("b", "cut shard"), ("c", "not a tar file"), ("d", "missing shard")):
        assert any(f"{name}.tar" in line and reason in line for line in done.stderr.splitlines())
    assert [damage.samples for damage in scanned(tmp_path / "b.tar")[1]] == [1]


@pytest.mark.slow
def test_remote_indexes_go_to_the_users_cache(tmp_path):
    with served(foreign(tmp_path)) as (url, _):
        pattern = f"{url}/{{a,b,c}}.tar"
        assert "3 indexed" in run_wdspipe("index", pattern, "--workers", 2).stdout
        assert statuses(pattern) == ["current"] * 3
        assert all(shard.indexed for shard in locate(pattern))
        check_contract(locate(pattern)[1])
    assert not (tmp_path / ".wdspipe").exists()


def test_other_formats(tmp_path):
    pq.write_table(pa.table({"text": ["a", "b"]}), tmp_path / "a.parquet")
    (tmp_path / "b.tgz").write_bytes(gzip.compress(tar_bytes([("a.txt", b"")])))
    sets = [imagenet(tmp_path / "train.tar"), tmp_path / "a.parquet", tmp_path / "b.tgz", MDS / "zstd"]
    assert [statuses(sets), statuses(sets)] == [["indexed", "counted", "counted", "current"], ["current"] * 4]
    assert [shard.count for shard in find_shards(sets[1:])] == [2, 1, 6]


def test_a_saved_list_serves_as_shards_moves_with_them_and_finds_their_indexes(tmp_path):
    folder = foreign(tmp_path / "old" / "set", "abcdef")
    samples = content(scanned(folder)[0])
    done = run_wdspipe("index", folder, "--save-list", tmp_path / "old" / "all.json")
    assert done.stdout == f"Saved 6 of 6 files in {tmp_path}/old/all.json\n"
    assert not (folder / ".wdspipe").exists()
    foreign(folder, "z")
    listed = (tmp_path / "old").rename(tmp_path / "new") / "all.json"
    assert content(scanned(listed)[0]) == samples
    assert statuses(listed) == ["indexed"] * 6
    assert all(shard.indexed for shard in locate(listed))


@pytest.mark.slow
def test_a_sample_of_the_files_depends_on_the_seed_alone(tmp_path):
    def names(*options):
        run_wdspipe("index", folder, "--save-list", tmp_path / "some.json", *options, check=True)
        return "".join(shard.name[0] for shard in locate(tmp_path / "some.json"))

    folder = foreign(tmp_path / "set", "abcdefghij")
    assert names("--max-files", 3) == "ceg" != names("--max-files", 3, "--seed", 1)
    assert names("--max-files", 99) == "abcdefghij"


def test_lists_of_mds_and_of_remote_parquet(tmp_path):
    save_file_list(find_shards(MDS / "plain"), tmp_path / "mds.json")
    assert scanned(tmp_path / "mds.json") == scanned(MDS / "plain")
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "a.parquet")
    with served(tmp_path) as (url, _):
        save_file_list(find_shards(f"{url}/a.parquet"), tmp_path / "remote.json")
        assert [sample["txt"] for sample in scanned(tmp_path / "remote.json")[0]] == [b"a"]
        with pytest.raises(UsageError, match="credentials") as refusal:
            save_file_list(find_shards(f"{url}/a.parquet?token=secret"), tmp_path / "signed.json")
    assert "secret" not in str(refusal.value)


def test_a_list_replaces_no_other_file(tmp_path):
    (foreign(tmp_path) / "notes.json").write_text("{}")
    for name, message in (("notes.json", "is not replaced"), ("list.txt", "call it list.json")):
        with pytest.raises(UsageError, match=message):
            save_file_list(find_shards(tmp_path), tmp_path / name)
    assert (tmp_path / "notes.json").read_text() == "{}"
