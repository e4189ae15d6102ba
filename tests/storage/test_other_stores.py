"""GCS and Azure, through stand-ins that follow the path rules and the errors of gcsfs and adlfs."""

import os
import shutil

import fsspec
import pytest
from fsspec.registry import _registry

import wdspipe
from tests.loading.kit import Numbers, keys_of, make_shards
from wdspipe.errors import DeniedError
from wdspipe.shards.finding.build_index import index_shards
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.manifest import cached_index_folder
from wdspipe.storage import urls


class HttpError(Exception):
    def __init__(self, code):
        super().__init__(f"it failed, {code}")
        self.code = code


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Its `before_read` is called with each range's path."""

    class Store(fsspec.AbstractFileSystem):
        protocol, cachable = ("gs", "abfs"), False
        before_read = staticmethod(lambda path: None)
        absent = FileNotFoundError

        @classmethod
        def _strip_protocol(cls, path):
            place, _, rest = path.rpartition("://")[2].partition("/")
            return f"{place.partition('@')[0]}/{rest}".strip("/")

        def info(self, path, **options):
            file = tmp_path / self._strip_protocol(path)
            if not file.exists():
                raise self.absent(f"Forbidden: {path}" if self.absent is OSError else path)
            status, kind = file.stat(), "directory" if file.is_dir() else "file"
            name = str(file.relative_to(tmp_path))
            return {"name": name, "size": status.st_size, "type": kind, "generation": status.st_mtime_ns}

        def ls(self, path, detail=True, **options):
            return [self.info(f"{self._strip_protocol(path)}/{name}") for name in os.listdir(tmp_path / path)]

        def cat_file(self, path, start=None, end=None, **options):
            self.before_read(path)
            if start >= self.info(path)["size"]:
                raise HttpError(416)
            return (tmp_path / path).read_bytes()[start:end]

    for scheme in Store.protocol:
        monkeypatch.setitem(_registry, scheme, Store)
    return Store


def keys_read(shards):
    return [sample["__key__"] for sample in wdspipe.read(shards, on_error="raise")]


@pytest.mark.parametrize("place", ["", "/*.tar", "/part-{000..002}.tar"])
@pytest.mark.parametrize("start", ["gs://indexed", "abfs://indexed@account.dfs.core.windows.net"])
def test_locations_keep_their_account_and_container(store, indexed, start, place):
    samples = list(wdspipe.read(start + place))
    assert [s["__key__"] for s in samples] == indexed[1] and samples[0]["__url__"] == f"{start}/part-000.tar"
    assert sorted(keys_of(wdspipe.Loader(start + place, Numbers(), batch_size=8))) == indexed[1]


def test_two_containers_share_no_indexes_and_passwords_stay_hidden():
    folders = {cached_index_folder(f"abfs://{name}@account.dfs.core.windows.net/set") for name in ("train", "test")}
    assert len(folders) == 2 and urls.redact("abfs://me:secret@account/set") == "abfs://account/set"


def test_index_adopts_what_was_cached_for_any_container_where_it_fits(store, plain):
    ours, other = (f"abfs://{name}@account.dfs.core.windows.net" for name in ("plain", "other"))
    make_shards(plain[0].with_name("other"), [20, 20, 20], indexed=False)
    list(index_shards(locate(ours)))
    os.rename(cached_index_folder(ours), shared := cached_index_folder("abfs://account.dfs.core.windows.net"))
    statuses = [{outcome.status for outcome in index_shards(locate(url))} for url in (other, ours)]
    assert statuses == [{"indexed"}, {"current"}]
    assert [[shard.count for shard in locate(url)] for url in (other, ours)] == [[20] * 3, [60] * 3]
    shutil.rmtree(shared)
    assert locate(ours)[0].indexed and keys_read(ours) == plain[1]


def test_a_refusal_is_fatal_only_for_a_file_that_is_needed(store, plain):
    store.absent = OSError
    assert keys_read("gs://plain/part-{000..002}.tar") == plain[1]
    with pytest.raises(DeniedError, match=r"Forbidden.*credentials"):
        keys_read("gs://plain/other-{0..1}.tar")


def test_passing_errors_are_waited_out(store, plain):
    errors = [HttpError(503), HttpError(429), ConnectionResetError(), TimeoutError(), RuntimeError("unheard of")]

    def fail(path):
        if path.endswith(".tar") and errors:
            raise errors.pop()

    store.before_read = staticmethod(fail)
    assert keys_read("gs://plain") == plain[1] and not errors


def test_a_cut_shard_is_damage_and_no_outage(store, indexed):
    os.truncate(indexed[0] / "part-001.tar", 20 * 1024)
    loader = wdspipe.Loader("gs://indexed", Numbers(), batch_size=8, block_samples=16)
    assert len(keys_of(loader)) == 140 and loader.stats()["skipped"] == {"cut shard": 40}


def test_two_versions_are_never_joined(store, plain, monkeypatch):
    monkeypatch.setattr("wdspipe.storage.stores.REQUEST_BYTES", 10_000)
    shard = plain[0] / "part-000.tar"
    samples = wdspipe.read("gs://plain", on_error="raise")
    next(samples)
    shard.write_bytes(shard.read_bytes().replace(b"fine", b"FINE"))
    with pytest.raises(wdspipe.DataError, match="changed while"):
        for sample in samples:
            assert sample["txt"].endswith(b"fine")


def test_the_same_bytes_uploaded_again_are_read_on(store, plain, monkeypatch):
    monkeypatch.setattr("wdspipe.storage.stores.REQUEST_BYTES", 10_000)
    shard = plain[0] / "part-000.tar"
    with wdspipe.Storage().open("gs://plain/part-000.tar") as stream:
        start = stream.read(25_000)
        os.utime(shard, (1, 1))
        assert start + stream.read() == shard.read_bytes()
