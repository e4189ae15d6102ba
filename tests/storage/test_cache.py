import errno
import multiprocessing
import os
import shutil
from types import SimpleNamespace

import pytest

import wdspipe
from tests.loading.kit import Numbers, keys_of, make_shards
from tests.storage.server import serve
from wdspipe.storage.user_cache import digest

PATTERN = "/part-{000..002}.tar"
SHARD_BYTES = 71_680


def count(url, storage):
    return sum(1 for _ in wdspipe.read(url, storage=storage, on_error="raise"))


def downloads(server):
    return [path for path, wanted in server.requests if ".tar" in path and ".index" not in path and wanted is None]


def held(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.slow
def test_processes_that_share_a_cache_download_each_shard_once(plain, tmp_path):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache")
    with serve(plain[0]) as server, multiprocessing.get_context("spawn").Pool(3) as pool:
        work = [(f"{server.url}{PATTERN}?X-Amz-Signature={number}", storage) for number in range(6)]
        assert pool.starmap(count, work) == [180] * 6
    assert len(downloads(server)) == 3


def test_the_least_recently_used_shard_makes_room(plain, tmp_path):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache", cache_bytes=2 * SHARD_BYTES + 9)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "mine.whole").touch()
    with serve(plain[0]) as server:
        for number in (0, 1, 0, 2, 0, 1):
            assert count(f"{server.url}/part-00{number}.tar", storage) == 60
            assert held(tmp_path / "cache") <= storage.cache_bytes
    assert downloads(server) == [f"/part-00{number}.tar" for number in (0, 1, 2, 1)]
    assert (tmp_path / "cache" / "mine.whole").exists()


def test_a_shard_larger_than_the_cache_is_streamed(plain, tmp_path):
    with serve(plain[0]) as server:
        assert count(server.url + PATTERN, wdspipe.Storage(cache_dir=tmp_path / "cache", cache_bytes=100)) == 180
    assert held(tmp_path / "cache") == 0


def test_a_partial_download_is_never_kept(plain, tmp_path):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache", retries=1)
    with serve(plain[0], [None, None, "drop", 503]) as server:
        with pytest.raises(wdspipe.DataError, match="503"):
            count(server.url + "/part-000.tar", storage)
        assert held(tmp_path / "cache") == 0
        assert count(server.url + "/part-000.tar", storage) == 60


def test_a_dead_processs_download_is_cleared(plain, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"{'0' * 32}.part").write_bytes(bytes(SHARD_BYTES))
    with serve(plain[0]) as server:
        count(server.url + "/part-000.tar", wdspipe.Storage(cache_dir=tmp_path / "cache", cache_bytes=SHARD_BYTES))
    assert [path.suffix for path in (tmp_path / "cache").iterdir() if path.stat().st_size] == [".whole"]


def test_shuffled_reads_of_more_than_fits_do_not_thrash(indexed, tmp_path):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache", cache_bytes=2 * SHARD_BYTES)
    with serve(indexed[0]) as server:
        loader = wdspipe.Loader(server.url + "/", Numbers(), batch_size=8, block_samples=32, storage=storage)
        assert sorted(keys_of(loader)) == indexed[1]
        server.requests.clear()
        assert sorted(keys_of(loader)) == indexed[1]
    assert len({path for path, _ in server.requests if path.endswith(".tar")}) == 1 and not downloads(server)
    assert held(tmp_path / "cache") == storage.cache_bytes


def fetched(server):
    """Bytes sent since the last call."""
    total = sum(server.sent)
    server.sent.clear()
    return total


@pytest.mark.parametrize("field", ["token", "sp", "si", "st", "expires", "signature", "x-amz-meta"])
def test_only_what_is_surely_a_signature_is_left_out_of_a_name(field):
    assert digest(f"https://h/get.tar?{field}=1") != digest(f"https://h/get.tar?{field}=2")


@pytest.mark.parametrize(
    "signing",
    ["X-Amz-Date={0}&X-Amz-Signature={0}", "X-Goog-Signature={0}", "Expires={0}&Signature={0}", "sv=1&se={0}&sig={0}"],
)
def test_a_file_has_one_name_however_it_is_signed(signing):
    names = [digest(f"https://h/a.tar?id={file}&{signing.format(time)}") for file, time in ((1, 1), (1, 2), (2, 1))]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_a_second_pass_comes_from_the_cache_unless_the_shard_was_replaced(request, tmp_path, name):
    folder, keys = request.getfixturevalue(name)

    def one_pass():
        storage = wdspipe.Storage(cache_dir=tmp_path / "cache")
        return sorted(keys_of(wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, storage=storage)))

    with serve(folder) as server:
        assert one_pass() == keys and fetched(server) < 1.1 * 3 * SHARD_BYTES
        assert one_pass() == keys and fetched(server) < 0.1 * 3 * SHARD_BYTES
        new = make_shards(folder, [60], prefix="t", indexed=name == "indexed")
        assert one_pass() == [*keys[60:], *new]


def test_indexed_shards_are_not_downloaded_before_the_first_batch(indexed, tmp_path):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache")
    with serve(indexed[0]) as server:
        next(iter(wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, block_samples=16, storage=storage)))
        assert fetched(server) < SHARD_BYTES


def test_a_stream_is_read_while_it_is_downloaded(tmp_path):
    make_shards(tmp_path / "set", [2000, 1], indexed=False)
    with serve(tmp_path / "set", [None, "stall"]) as server:
        next(wdspipe.read(server.url + "/part-{000..001}.tar", storage=wdspipe.Storage(cache_dir=tmp_path / "cache")))
        assert [path.suffix for path in (tmp_path / "cache").iterdir() if path.stat().st_size] == [".part"]
        assert len(downloads(server)) == 1
        server.stopping.set()
        assert count(server.url + "/part-000.tar", wdspipe.Storage(cache_dir=tmp_path / "cache")) == 2000


def test_an_error_page_is_not_kept_and_a_copy_serves_through_an_outage(plain, tmp_path):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache", retries=2)
    with serve(plain[0], ["page", None, "page", "page"]) as server:
        assert count(server.url + PATTERN, storage) == 180
        server.fault = lambda path: 503
        assert count(server.url + PATTERN, storage) == 180
        assert (
            sorted(keys_of(wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, storage=storage))) == plain[1]
        )


@pytest.mark.parametrize("fill", ["read", "load"])
def test_a_damaged_copy_costs_no_indexed_sample(indexed, tmp_path, fill):
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache")
    with serve(indexed[0]) as server:
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, storage=storage)
        for read in (lambda: len(keys_of(loader)), lambda: count(server.url + PATTERN, storage)):
            count(server.url + PATTERN, storage) if fill == "read" else list(loader)
            for path in (tmp_path / "cache").iterdir():
                path.write_bytes(path.read_bytes().replace(b"fine", b"FINE"))
            assert read() == 180


@pytest.mark.parametrize("trouble", ["unwritable", "full", "fills up"])
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_trouble_with_the_disk_costs_one_warning(request, tmp_path, monkeypatch, caplog, name, trouble):
    folder, keys = request.getfixturevalue(name)
    (tmp_path / "file").touch()
    storage = wdspipe.Storage(cache_dir=tmp_path / ("file/cache" if trouble == "unwritable" else "cache"))

    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", no_space)
    monkeypatch.setattr(os, "fsync", no_space)
    if trouble == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10))
    with serve(folder) as server:
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, block_samples=32, storage=storage)
        assert sorted(keys_of(loader)) == keys and fetched(server) < 1.1 * 3 * SHARD_BYTES
    assert caplog.text.count("cannot be written") == 1
