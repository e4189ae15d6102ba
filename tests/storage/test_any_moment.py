"""Trouble may begin at any request, for any format and any way of reading, and the result is the same."""

import json
import shutil
import struct
from itertools import accumulate, count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdspipe
from tests.loading.kit import make_shards
from tests.shards.in_place import MDS, content, imagenet
from tests.storage.server import serve
from tests.support import picture, tar_bytes, write_tar
from wdspipe.cli.main import build_app
from wdspipe.errors import OutageError
from wdspipe.storage import cache


class Keys(wdspipe.Task):
    def prepare(self, sample, rng):
        return sample["__key__"]

    def collate(self, rows):
        return [key for row in rows for key in row]


def make(kind, folder):
    """Gives the name of the set within the folder."""
    if kind in ("indexed", "plain"):
        make_shards(folder, [6, 6], indexed=kind == "indexed")
        return "/part-{000..001}.tar"
    if kind.startswith("mds"):
        shutil.copytree(MDS / kind.removeprefix("mds "), folder)
        return "/"
    folder.mkdir()
    if kind == "nested":
        return "/" + imagenet(folder / "train.tar", each=2).name
    for number in range(2):
        rows = {"image": [picture()] * 6, "caption": [f"{number} {row}" for row in range(6)]}
        pq.write_table(pa.table(rows), folder / f"{number}.parquet", row_group_size=3)
    return "/{0..1}.parquet"


def by_read(url, storage, capsys):
    return content(wdspipe.read(url, on_error="raise", storage=storage))


def by_reading_on(url, storage, capsys):
    reader, samples = None, []
    while True:
        try:
            reader = reader or wdspipe.read(url, on_error="raise", storage=storage)
            for sample in reader:
                samples.append(sample)
            return content(samples)
        except OutageError:
            continue


def by_dataset(url, storage, capsys):
    dataset = wdspipe.Dataset(url, storage=storage)
    return content(dataset[at] for at in (len(dataset) - 1, 0))


def by_loader(url, storage, capsys):
    """It is made again, or iterated again, for as long as the store is down."""
    loader, batches = None, []
    while True:
        try:
            if loader is None:
                loader = wdspipe.Loader(url, Keys(), batch_size=4, block_samples=8, on_error="raise", storage=storage)
            for batch in loader:
                batches.append(batch)
            return batches
        except OutageError:
            continue


def by_commands(url, storage, capsys):
    commands = [[command, url, "--json"] for command in ("ls", "verify")]
    statuses = [build_app(command)(command, standalone_mode=False) for command in commands]
    return statuses, capsys.readouterr().out


KINDS = ["indexed", "plain", "parquet", "mds plain", "mds zstd", "nested"]


def sweep(kind, way, faults, tmp_path, monkeypatch, capsys, *, cached=False, step=1, retries=None, length=4):
    """A spell of `length` faults begins at each request in turn."""
    name, runs = make(kind, tmp_path / "set"), count()
    with serve(tmp_path / "set") as server:
        server.all_files = True

        def run(first, fault):
            own, numbers = tmp_path / str(next(runs)), count()
            monkeypatch.setenv("WDSPIPE_CACHE", str(own))
            server.fault = lambda path: fault if first <= next(numbers) < first + length else None
            storage = wdspipe.Storage(cache_dir=own / "cache" if cached else None, retries=retries)
            return way(server.url + name, storage, capsys), next(numbers)

        expected, requests = run(0, None)
        for first in range(0, requests, step):
            fault = faults[first // step % len(faults)]
            assert run(first, fault)[0] == expected, (first, fault)


@pytest.mark.slow
@pytest.mark.parametrize("way", [by_read, by_dataset, by_loader, by_commands])
@pytest.mark.parametrize("kind", KINDS)
def test_a_spell_of_trouble_changes_nothing(kind, way, tmp_path, monkeypatch, capsys):
    faults = ["bytes", 503, "status", "reset", "page"]
    sweep(kind, way, faults, tmp_path, monkeypatch, capsys, cached=way is by_read, step=5 if way is by_commands else 2)


@pytest.mark.slow
@pytest.mark.parametrize("way", [by_loader, by_reading_on])
@pytest.mark.parametrize("kind", KINDS)
def test_iterating_goes_on_after_the_callers_retries_have_run_out(kind, way, tmp_path, monkeypatch, capsys):
    sweep(kind, way, [503], tmp_path, monkeypatch, capsys, cached=way is by_loader, step=2, retries=1, length=12)


@pytest.mark.parametrize("kind", ["indexed", "plain"])
def test_read_goes_on_from_the_middle_of_a_shard(kind, request):
    folder, keys = request.getfixturevalue(kind)
    with serve(folder) as server:
        reader = wdspipe.read(server.url + "/part-{000..002}.tar", storage=wdspipe.Storage(retries=1))
        found, faults = [next(reader)], iter(["drop"])
        server.fault = lambda path: (
            None if (server.requests[-1][1] or "").startswith("bytes=0-") and not found[61:] else next(faults, 503)
        )
        with pytest.raises(OutageError):
            for sample in reader:
                found.append(sample)
        server.fault = lambda path: None
        assert 60 < len(found) < 120 and [sample["__key__"] for sample in [*found, *reader]] == keys
    reader.close()


def write_mds(folder, values):
    rows = [struct.pack("<I", len(value)) + value for value in values]
    offsets = accumulate(map(len, rows), initial=4 * (len(rows) + 2))
    size = (folder / "a.mds").write_bytes(struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets) + b"".join(rows))
    shard = {"column_names": ["caption"], "column_encodings": ["str"], "column_sizes": [None], "samples": len(rows)}
    shard["raw_data"] = {"basename": "a.mds", "bytes": size}
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))


class Contents(Keys):
    def prepare(self, sample, rng):
        return sample.get("txt") or sample["jpeg"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cached"), [("mds", False), ("mds", True), ("nested", True)])
def test_a_shuffled_pass_fetches_the_bytes_once_and_notices_a_new_version(kind, cached, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_NEAR_BYTES", 1 << 16)
    (folder := tmp_path / "set").mkdir()

    def one_pass(letter=None):
        values = [b"%05d" % number + (letter or b"a") * 1500 for number in range(1200)]
        if letter and kind == "mds":
            write_mds(folder, values)
        elif letter:
            write_tar(folder / "a.tar", [("n.tar", tar_bytes((f"n_{n}.JPEG", data) for n, data in enumerate(values)))])
        server.sent.clear()
        storage = wdspipe.Storage(cache_dir=tmp_path / "cache" if cached else None)
        url = server.url + ("/index.json" if kind == "mds" else "/a.tar")
        loader = wdspipe.Loader(url, Contents(), batch_size=50, block_samples=100, storage=storage)
        assert sorted(value for batch in loader for value in batch) == values
        return sum(server.sent) / next(folder.glob("a.*")).stat().st_size

    with serve(folder) as server:
        assert 1 <= one_pass(b"a") < 1.1
        assert not cached or one_pass() < 0.1
        assert one_pass(b"b") < 1.1


def test_reads_near_a_download_wait_for_it_and_fetch_nothing_twice(tmp_path):
    name = make("parquet", tmp_path / "set")
    with serve(tmp_path / "set") as server:
        server.latency, storage = 0.01, wdspipe.Storage(cache_dir=tmp_path / "cache")
        assert list(wdspipe.Loader(server.url + name, Keys(), batch_size=4, storage=storage))
    asked = [request for request in server.requests if request[0].endswith(".parquet")]
    whole = [path for path, wanted in asked if wanted is None]
    assert len(whole) == len(set(whole)) > 0 and {wanted for _, wanted in asked} == {None, "bytes=0-255"}
