import json
import logging
import os
import shutil
import ssl
import subprocess
import traceback
from contextlib import nullcontext
from itertools import chain, repeat

import pytest

import wdspipe
from tests.loading.kit import Numbers, check_resumes_exactly, keys_of
from tests.storage.server import ODDITIES, Handler, serve
from wdspipe.shards.finding.locate import locate
from wdspipe.storage import http

PATTERN = "/part-{000..002}.tar"
QUICK = wdspipe.Storage(timeout=0.5, retries=3)


def keys_read(shards, storage=QUICK):
    return [sample["__key__"] for sample in wdspipe.read(shards, on_error="raise", storage=storage)]


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False], ids=["with ranges", "without ranges"])
def test_drops_stalls_and_503s_lose_nothing(plain, ranges):
    folder, keys = plain
    with serve(folder, [503, "drop", "stall", 429, None, "drop", 500], ranges) as server:
        assert keys_read(server.url + PATTERN) == keys
    size = (folder / "part-000.tar").stat().st_size
    assert ("/part-000.tar", f"bytes={size // 3}-") in server.requests


def test_progress_restores_the_retries(plain):
    folder, keys = plain
    with serve(folder, ["drop"] * 12) as server:
        assert keys_read(server.url + PATTERN, wdspipe.Storage(retries=1)) == keys


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False], ids=["with ranges", "without ranges"])
def test_an_indexed_folder_is_shuffled_by_ranges_through_faults(indexed, ranges):
    folder, keys = indexed
    with serve(folder, [None, "drop", 503, None, None, "drop"], ranges) as server:
        loader = wdspipe.Loader(server.url + "/", Numbers(), batch_size=8, num_workers=2, block_samples=40)
        assert sorted(keys_of(loader)) == keys
        assert len(loader) == 23 and not loader.stats()["skipped"]
        assert wdspipe.Dataset(server.url + "/manifest.json")["s000077"]["__url__"].endswith("part-001.tar")
    assert all(wanted for path, wanted in server.requests if path.endswith(".tar"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_remote_streams_resume_exactly(request, name):
    with serve(request.getfixturevalue(name)[0]) as server:
        options = {"batch_size": 9, "block_samples": 30, "resampled": True}
        check_resumes_exactly(lambda: wdspipe.Loader(server.url + PATTERN, Numbers(12), **options), 14, cuts=[1, 6, 11])


@pytest.mark.parametrize(
    ("status", "words"), [(404, "HTTP 404.*check that the location"), (503, "HTTP 503.*seems to be down")]
)
def test_a_server_that_gives_nothing_ends_even_an_endless_stream(plain, status, words):
    with serve(plain[0], repeat(status)) as server:
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, resampled=True, storage=QUICK)
        with pytest.raises(wdspipe.DataError, match=words):
            next(iter(loader))


def test_a_file_that_changes_between_tries_is_not_spliced(plain):
    folder, _ = plain
    with serve(folder) as server:
        times = iter(range(1, 100))
        server.fault = lambda path: os.utime(folder / "part-000.tar", (next(times),) * 2) or "drop"
        with pytest.raises(wdspipe.DataError, match="changed while"):
            keys_read(server.url + "/part-000.tar")


def test_a_stream_that_has_failed_does_not_pass_for_one_that_has_ended(plain):
    storage = wdspipe.Storage(retries=1)
    with serve(plain[0], ["drop", 503]) as server, storage.open(server.url + "/part-000.tar") as file:
        for _ in range(2):
            with pytest.raises(wdspipe.OutageError):
                file.read()


def test_credentials_and_signatures_reach_no_log_state_sample_or_error(plain, caplog):
    caplog.set_level(logging.DEBUG, "wdspipe")
    lenient = wdspipe.Storage(retries=3, skip_missing=True)
    with serve(plain[0]) as server:
        server.fault = lambda path: 403 if "002" in path else None
        url = server.url.replace("//", "//user:hunter2@") + PATTERN + "?X-Amz-Signature=hunter2&a=/b"
        loader = wdspipe.Loader({url: 1}, Numbers(), batch_size=8, resampled=True, steps=3, storage=lenient)
        list(loader)
        server.fault = lambda path: 503 if "001" in path else None
        shown = [json.dumps([loader.state_dict(), loader.stats()]), repr(next(wdspipe.read(url)))]
        with pytest.raises(wdspipe.DataError) as refused:
            keys_read(url)
    shown += [caplog.text, "".join(traceback.format_exception(refused.value))]
    assert "part-001.tar" in caplog.text and all("hunter2" in path for path, _ in server.requests)
    assert not any("hunter2" in text for text in shown)


@pytest.mark.parametrize("options", [{"headers": {"Authorization": "Bearer hunter2\n"}}, {"endpoint_url": "hunter2"}])
def test_options_that_cannot_work_are_refused_without_their_values(plain, options):
    with serve(plain[0]) as server, pytest.raises(wdspipe.UsageError, match="storage options") as refused:
        keys_read(server.url + PATTERN, wdspipe.Storage(options=options))
    assert "hunter2" not in str(refused.value)


def test_a_remote_manifest_cannot_name_a_local_file(plain):
    folder, _ = plain
    (folder / "list.json").write_text(json.dumps({"shardlist": [{"url": str(folder / "part-000.tar")}]}))
    with serve(folder) as server, pytest.raises(wdspipe.UsageError, match="may not point"):
        wdspipe.read(server.url + "/list.json")


@pytest.mark.parametrize("oddity", [*ODDITIES, "unmarked drop"])
@pytest.mark.parametrize("name", ["plain", "indexed"])
@pytest.mark.slow
def test_lawful_replies_of_any_form_are_understood(request, name, oddity):
    folder, keys = request.getfixturevalue(name)
    with serve(folder) as server:
        faults = chain(["drop"], repeat(oddity))
        server.all_files, server.fault = True, lambda path: next(faults) if path.endswith(".tar") else oddity
        assert keys_read(server.url + PATTERN) == keys
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, block_samples=60, storage=QUICK)
        assert sorted(keys_of(loader)) == keys
        assert locate(server.url + PATTERN)[0].indexed == (name == "indexed")


@pytest.mark.parametrize("etags", [True, False], ids=["by tag", "by time"])
@pytest.mark.parametrize("is_same", [True, False], ids=["uploaded again", "replaced"])
def test_a_new_version_is_joined_only_if_it_begins_with_what_was_read(plain, etags, is_same):
    shard = plain[0] / "part-001.tar"
    faults = iter([None, "drop", "swap"])

    def fault(path):
        if server.requests[-1][1] == "bytes=0-255":  # The search for holes.
            return None
        if (now := next(faults, None)) == "swap":
            shard.write_bytes(shard.read_bytes().replace(b"fine", b"fine" if is_same else b"FINE"))
            os.utime(shard, (1, 1))
        return now

    with serve(plain[0]) as server:
        server.etags, server.fault = etags, fault
        texts = []
        with nullcontext() if is_same else pytest.raises(wdspipe.DataError, match="changed while it was being read"):
            texts.extend(sample["txt"] for sample in wdspipe.read(server.url + PATTERN))
    assert len(texts) == (180 if is_same else 82) and all(text.endswith(b"fine") for text in texts)


@pytest.mark.parametrize("status", [401, 403])
def test_a_folder_that_refuses_says_so_at_once(plain, status):
    with serve(plain[0]) as server, pytest.raises(PermissionError, match=f"{status}.*credentials"):
        server.all_files, server.fault = True, lambda path: status
        wdspipe.read(server.url + "/")
    assert len(server.requests) <= 5


def test_credentials_go_only_to_servers_that_the_caller_named(plain, tmp_path):
    storage = wdspipe.Storage(options={"headers": {"Authorization": "Bearer dummy"}})
    with serve(tmp_path) as named, serve(plain[0]) as other:
        shard = f"{other.url}/part-000.tar"
        (tmp_path / "list.json").write_text(json.dumps({"shardlist": [{"url": shard}]}))
        (tmp_path / "list.txt").write_text(shard)
        named.fault = lambda path: (302, {"Location": shard})
        for location in (
            f"{named.url}/list.json",
            f"{named.url}/list.txt",
            f"{named.url}/a.tar",
            tmp_path / "list.json",
        ):
            assert len(keys_read(location, storage)) == 60
        assert set(named.authorizations) == {"Bearer dummy"} and set(other.authorizations) == {None}
        other.authorizations.clear()
        assert len(keys_read(tmp_path / "list.txt", storage)) == 60
        assert set(other.authorizations) == {"Bearer dummy"}


@pytest.mark.parametrize("then", [None, "no total", "gzip", "chunked"])
def test_a_range_of_an_error_page_is_not_the_files_end(plain, then):
    with serve(plain[0], ["drop", "ranged page", then, then]) as server:
        assert keys_read(server.url + PATTERN) == plain[1]


class Recording(Handler):
    """It sets a cookie when it redirects, and as a proxy it serves its own files."""

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        if self.path.startswith("/login"):
            return self.answer(302, b"", {"Location": "/part-000.tar", "Set-Cookie": "pass=1"})
        self.path = self.path.removeprefix(self.server.url)
        return super().do_GET()


@pytest.fixture
def recording(plain):
    """What was learned of the environment is forgotten, before and after."""
    caches = (http._session, http._settings, http._route)
    with serve(plain[0], handler=Recording) as server:
        server.seen = []
        for cached in caches:
            cached.cache_clear()
        yield server
    for cached in caches:
        cached.cache_clear()


def test_ordinary_requests_are_those_that_requests_would_send(recording, plain, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password dummy")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (plain[0] / "part-000.tar").rename(plain[0] / "é 1%.tar")
    for options in ({}, {"params": {}}):
        storage = wdspipe.Storage(options={"headers": {"X-Team": "a", "User-Agent": None}, **options})
        storage.read(f"{recording.url}/é 1%.tar?a=b c&d=%2F")
    (quick_path, quick), (path, usual) = recording.seen
    assert (quick_path, dict(quick)) == (path, dict(usual)) and quick["Authorization"].startswith("Basic ")


def test_a_cookie_of_a_redirect_is_sent_back(recording):
    wdspipe.Storage().read(f"{recording.url}/login.tar")
    assert [headers["Cookie"] for _, headers in recording.seen] == [None, "pass=1"]


def test_the_environments_proxy_is_used(recording, monkeypatch):
    for name, value in {"http_proxy": recording.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    wdspipe.Storage().read(url := f"{recording.url}/part-000.tar")
    assert [path for path, _ in recording.seen] == [url]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificates_are_checked_against_the_environments_or_the_callers(recording, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    recording.get_request = lambda: (context.wrap_socket(recording.socket.accept()[0], server_side=True), ("", 0))
    url = recording.url.replace("http:", "https:") + "/part-000.tar"
    with pytest.raises(wdspipe.UsageError, match="if you trust the server"):
        wdspipe.Storage().read(url)
    content = wdspipe.Storage(options={"verify": str(certificate)}).read(url)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    http._settings.cache_clear()
    http._route.cache_clear()
    assert wdspipe.Storage().read(url) == content
