import asyncio
import os
from itertools import chain, repeat

import boto3
import pytest

import wdspipe
from tests.loading.kit import Numbers, keys_of, make_shards
from tests.storage.server import serve
from wdspipe.loading import contents
from wdspipe.shards.finding.locate import locate
from wdspipe.storage import missing, stores


@pytest.fixture
def storage(s3_server, plain, indexed):
    client = boto3.client("s3", endpoint_url=s3_server)
    client.create_bucket(Bucket="loading")
    for folder, _ in (plain, indexed):
        for path in (path for path in folder.rglob("*") if path.is_file()):
            client.put_object(Bucket="loading", Key=str(path.relative_to(folder.parent)), Body=path.read_bytes())
    return wdspipe.Storage(options={"endpoint_url": s3_server})


@pytest.mark.slow
@pytest.mark.parametrize("place", ["plain", "plain/*.tar", "indexed/", "indexed/part-{000..002}.tar"])
def test_s3_is_listed_read_and_loaded_by_forked_workers(storage, plain, place):
    url, keys = f"s3://loading/{place}", plain[1]
    assert [sample["__key__"] for sample in wdspipe.read(url, storage=storage, on_error="raise")] == keys
    loader = wdspipe.Loader(url, Numbers(), batch_size=8, num_workers=2, storage=storage, timeout=60)
    assert sorted(keys_of(loader)) == keys
    assert locate(url, storage)[0].indexed == place.startswith("indexed")


@pytest.mark.slow
def test_a_shard_that_was_only_listed_when_the_run_began_is_no_hole(storage, s3_server, monkeypatch):
    monkeypatch.setattr(contents, "_LOOKED_AT", 0)
    monkeypatch.setattr(missing, "_MOST_ASKED", 1)
    monkeypatch.setenv("WDSPIPE_MAX_WAIT_SECONDS", "1")
    shards = locate("s3://loading/plain/part-{000..003}.tar", storage)
    contents.Contents(shards, contents.Catalog.of(shards, is_cut=False)).pin()
    boto3.client("s3", endpoint_url=s3_server).delete_object(Bucket="loading", Key="plain/part-001.tar")
    with pytest.raises(wdspipe.OutageError, match="part-001"):
        list(shards[1].scan())
    assert shards[3].pattern.holes == {shards[3].url}


@pytest.mark.slow
def test_what_is_not_in_s3_is_named(storage, caplog):
    assert len(list(wdspipe.read("s3://loading/plain/part-{002..003}.tar", storage=storage))) == 60
    assert "s3://loading/plain/part-003.tar: missing shard" in caplog.text
    with pytest.raises(FileNotFoundError, match="s3://loading/nope"):
        wdspipe.read("s3://loading/nope", storage=storage)


def test_an_unknown_scheme_is_a_clear_error():
    with pytest.raises(wdspipe.UsageError, match="nosuch"):
        wdspipe.read("nosuch://bucket/a.tar")


def put(endpoint, key, content):
    boto3.client("s3", endpoint_url=endpoint).put_object(Bucket="loading", Key=key, Body=content)


def test_a_listing_is_never_believed_twice(storage, s3_server, tmp_path):
    make_shards(tmp_path / "more", [3, 90, 5], indexed=False)
    put(s3_server, "grown/part-000.tar", (tmp_path / "more/part-000.tar").read_bytes())
    assert len(list(wdspipe.read("s3://loading/grown", storage=storage))) == 3
    put(s3_server, "grown/part-000.tar", (tmp_path / "more/part-001.tar").read_bytes())
    put(s3_server, "grown/part-001.tar", (tmp_path / "more/part-002.tar").read_bytes())
    assert len(list(wdspipe.read("s3://loading/grown/part-{000..001}.tar", storage=storage))) == 95


def test_an_object_that_is_replaced_during_a_read_is_not_spliced(storage, s3_server, plain, monkeypatch):
    monkeypatch.setattr(stores, "REQUEST_BYTES", 10_000)
    samples = wdspipe.read("s3://loading/plain", storage=storage, on_error="raise")
    next(samples)
    put(s3_server, "plain/part-000.tar", (plain[0] / "part-000.tar").read_bytes().replace(b"fine", b"FINE"))
    with pytest.raises(wdspipe.DataError, match="changed while"):
        for sample in samples:
            assert sample["txt"].endswith(b"fine")


def through(server, **settings):
    """A plain server is S3 enough for reading objects by name."""
    once = {"retries": {"total_max_attempts": 1}}
    return wdspipe.Storage(options={"endpoint_url": server.url, "config_kwargs": once}, **settings)


@pytest.mark.slow
def test_a_line_that_keeps_breaking_goes_on_from_the_byte_reached(plain, tmp_path):
    with serve(tmp_path, chain([503, "page"], repeat("drop", 12))) as server:
        samples = wdspipe.read("s3://plain/part-{000..002}.tar", storage=through(server), on_error="raise")
        assert [sample["__key__"] for sample in samples] == plain[1]
    assert any(not wanted.startswith("bytes=0-") for path, wanted in server.requests if path.endswith("000.tar"))


@pytest.mark.slow
def test_bytes_that_the_client_drops_with_a_broken_line_cost_no_retry(plain, tmp_path, monkeypatch):
    async def late(body, most, read=stores._read_body):
        await asyncio.sleep(0.05)  # By then aiohttp has seen the break.
        return await read(body, most)

    monkeypatch.setattr(stores, "_read_body", late)
    with serve(tmp_path, repeat("drop", 3)) as server:
        samples = wdspipe.read("s3://plain/part-{000..002}.tar", storage=through(server, retries=0), on_error="raise")
        assert [sample["__key__"] for sample in samples] == plain[1]


@pytest.mark.slow
def test_a_refusal_is_named_and_a_cut_object_is_damage(indexed, tmp_path):
    os.truncate(indexed[0] / "part-001.tar", 20 * 1024)
    with serve(tmp_path) as server:
        options = {"batch_size": 8, "block_samples": 16, "storage": through(server, retries=2)}
        loader = wdspipe.Loader("s3://indexed/part-{000..002}.tar", Numbers(), **options)
        assert len(keys_of(loader)) == 140 and loader.stats()["skipped"] == {"cut shard": 40}
        server.fault = lambda path: 403
        with pytest.raises(PermissionError, match="credentials"):
            list(loader)
