"""Passing trouble costs no data, and only what is known to be bad is skipped."""

import errno
import gzip
import io
import os
import resource
import shutil
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from itertools import islice, product
from types import SimpleNamespace

import pytest

import wdspipe
from tests.loading.kit import Numbers, keys_of, make_shards
from tests.shards.in_place import MDS, content
from tests.storage.server import serve
from tests.support import picture, write_tar
from wdspipe.convert import convert
from wdspipe.errors import DeniedError, OutageError
from wdspipe.loading import contents
from wdspipe.shards.finding.locate import locate
from wdspipe.storage import missing, retry
from wdspipe.threads import in_background

PATTERN = "/part-{000..002}.tar"


@pytest.fixture
def slept(monkeypatch):
    """The policy with its real settings, on a clock that only its own waits move.

    A loader that an earlier test has left may still be reading ahead, from a server that is gone. Such a thread ends
    when it next asks the time, which it does before it waits, counts or warns.
    """
    waits, strangers = [], set(threading.enumerate()) - {threading.current_thread()}

    def now():
        if threading.current_thread() in strangers:
            raise SystemExit
        return sum(waits)

    class Time:
        monotonic = staticmethod(now)

        @staticmethod
        def sleep(seconds):
            waits.append(max(seconds, 1e-6))  # A last wait that is lost in rounding would never reach the limit.

    monkeypatch.setattr(retry, "time", Time)
    monkeypatch.setattr(missing, "_THREADS", 1)  # On this clock, waits that run side by side would add up.
    monkeypatch.setattr(retry, "FIRST_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(retry, "_clock", retry._Clock())
    return waits


def keys_read(shards, **options):
    return [sample["__key__"] for sample in wdspipe.read(shards, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, 404, 403, "page", "ranged page", "words", "bytes", "empty", "reset"])
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_nine_minutes_of_trouble_cost_nothing(request, slept, caplog, name, fault):
    folder, keys = request.getfixturevalue(name)
    with serve(folder) as server:
        samples = wdspipe.read(server.url + PATTERN)
        first = list(islice(samples, 60))
        server.all_files, server.fault = True, lambda path: fault if sum(slept) < 540 else None
        assert [sample["__key__"] for sample in [*first, *samples]] == keys
    assert 540 < retry.waits().seconds < 600 and retry.waits().retries == len(slept)
    assert 6 <= caplog.text.count("to try again") <= 10
    assert max(slept) < 38 and len(set(slept)) == len(slept)


def test_the_clock_is_not_moved_by_a_thread_of_an_earlier_test(request):
    may_go = threading.Event()
    earlier = in_background(lambda: may_go.wait() and retry.Patience("http://127.0.0.1/a.tar", None).wait("down"))
    slept = request.getfixturevalue("slept")
    may_go.set()
    assert earlier.exception(10) and not slept and retry.waits() == (0, 0)


@pytest.mark.parametrize("cached", [False, True])
def test_a_closed_loader_stops_waiting_for_its_store(indexed, tmp_path, monkeypatch, cached):
    def ours():
        return [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("wdspipe")]

    def hold(seconds):
        is_waiting.set()
        is_closed.wait(10)

    earlier, is_waiting, is_closed = set(threading.enumerate()), threading.Event(), threading.Event()
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=time.monotonic, sleep=hold))
    storage = wdspipe.Storage(cache_dir=tmp_path / "cache" if cached else None)
    with serve(indexed[0]) as server:
        options = {"batch_size": 1, "block_samples": 60, "shuffle": False, "storage": storage}
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), **options)
        loader.load_state_dict(loader.state_dict())
        server.fault = lambda path: None if "000" in path else 503
        next(batches := iter(loader))
        assert is_waiting.wait(5) and ours() and next(batches)
        loader.close()
        is_closed.set()
        assert any(not ours() or time.sleep(0.02) for _ in range(250))


def test_a_store_that_stays_down_is_an_error_after_ten_minutes(plain, slept):
    with serve(plain[0]) as server, pytest.raises(OutageError, match=r"600 s.*503"):
        server.fault = lambda path: 503
        keys_read(server.url + PATTERN)


def test_a_server_that_has_never_answered_is_doubted_at_once_and_waited_for(indexed, slept, caplog):
    def fault(path):
        assert sum(slept) < 3 or "check that the location is right" in caplog.text
        return "reset" if sum(slept) < 540 else None

    with serve(indexed[0]) as server:
        server.all_files, server.fault = True, fault
        assert keys_read(server.url + "/manifest.json") == indexed[1]
    assert "check that the location is right" in caplog.records[0].message and sum(slept) < 600


def test_the_callers_retries_are_a_count(plain, slept):
    with serve(plain[0]) as server, pytest.raises(OutageError, match="failed 6 times"):
        server.all_files, server.fault = True, lambda path: 503
        keys_read(server.url + "/manifest.json", storage=wdspipe.Storage(retries=5))
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": 300},
        {"RateLimit": '"resolvers";r=0;t=300'},
        lambda: {"Retry-After": formatdate(time.time() + 302)},
    ],
    ids=["seconds", "window", "date"],
)
def test_a_wait_that_the_store_asks_for_is_honoured(plain, slept, headers):
    with serve(plain[0], [None, (429, headers() if callable(headers) else headers)]) as server:
        assert keys_read(server.url + PATTERN) == plain[1]
    assert len(slept) == 1 and 300 <= slept[0] <= 335


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fault", [503, 403, 400])
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_after_an_outage_or_a_lockout_iterating_goes_on_from_the_same_place(request, name, fault, workers):
    with serve(request.getfixturevalue(name)[0]) as server:
        options = {"batch_size": 6, "block_samples": 12, "num_workers": workers, "storage": wdspipe.Storage(retries=1)}
        expected = list(wdspipe.Loader(server.url + PATTERN, Numbers(), **options))
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), **options)
        batches = list(islice(loader, 3))
        resumed = wdspipe.Loader(server.url + PATTERN, Numbers(), **options)
        resumed.load_state_dict(loader.state_dict())
        server.fault = lambda path: fault
        with pytest.raises({503: OutageError, 403: DeniedError, 400: OSError}[fault], match=str(fault)):
            list(resumed)
        server.fault = lambda path: None
        assert batches + list(resumed) == expected
    assert not resumed.stats()["skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [404, 403])
def test_the_new_workers_of_a_second_pass_wait_too(plain, fault):
    with serve(plain[0]) as server:
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, num_workers=1)
        assert sorted(keys_of(loader)) == plain[1]
        faults = iter([fault] * 30)
        server.fault = lambda path: next(faults, None)
        assert sorted(keys_of(loader)) == plain[1] and not loader.stats()["skipped"]


def test_waits_show_in_the_statistics(plain, monkeypatch):
    monkeypatch.setattr(retry, "_clock", retry._Clock())  # A thread of an earlier test may still be waiting.
    with serve(plain[0], [503] * 3) as server:
        loader = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, num_workers=1)
        assert sorted(keys_of(loader)) == plain[1]
    assert loader.stats()["timing"]["store_retries"] >= 2 and loader.stats()["timing"]["store_wait"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "page", 403, 404])
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_one_shard_that_fails_is_waited_for_and_then_an_outage(request, slept, name, fault):
    folder, keys = request.getfixturevalue(name)
    with serve(folder) as server:
        loader, batches = wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=4, block_samples=16), []
        list(loader)
        server.fault = lambda path: fault if "001" in path else None
        with pytest.raises(OutageError, match=r"part-001.tar failed .* 600 s") as outage:
            batches.extend(loader)
        assert isinstance(outage.value, PermissionError) == (fault == 403)
        server.fault = lambda path: None
        assert sorted(keys_of(batches + list(loader))) == keys and not loader.stats()["skipped"]


@pytest.mark.parametrize(("fault", "reason"), [(404, "missing shard"), (403, "read failed")])
def test_a_listed_shard_is_skipped_when_the_user_asks_and_comes_back(indexed, slept, fault, reason):
    folder, keys = indexed
    with serve(folder) as server:
        server.fault = lambda path: fault if "001" in path else None
        loader = wdspipe.Loader(server.url + "/", Numbers(), batch_size=4, storage=wdspipe.Storage(skip_missing=True))
        assert sorted(keys_of(loader)) == keys[:60] + keys[120:]
        assert loader.stats()["skipped"] == {reason: 60} and not slept
        server.fault = lambda path: None
        assert sorted(keys_of(loader)) == keys


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "http", "pipe"])
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_a_few_holes_in_a_pattern_are_counted_and_many_are_an_error(request, slept, name, kind):
    folder, keys = request.getfixturevalue(name)
    with serve(folder) as server:
        place, is_remote = {"local": folder, "http": server.url, "pipe": f"pipe:cat {folder}"}[kind], kind != "local"
        loader = wdspipe.Loader(f"{place}/part-{{000..004}}.tar", Numbers(), batch_size=4)
        assert sorted(keys_of(loader)) == keys and loader.stats()["skipped"] == {"missing shard": 2}
        assert sum(slept) < 15 if is_remote else not slept
        with pytest.raises(OutageError if is_remote else FileNotFoundError, match=r"part-003.tar.*skip_missing"):
            keys_read(f"{place}/part-{{000..040}}.tar")
        assert keys_read(f"{place}/part-{{000..040}}.tar", storage=wdspipe.Storage(skip_missing=True)) == keys


def test_a_small_folder_that_is_down_is_no_hole_in_a_large_set(tmp_path, slept):
    keys = [*make_shards(tmp_path / "a", [1] * 20, indexed=False), *make_shards(tmp_path / "b", [1, 1], indexed=False)]
    with serve(tmp_path) as server:
        server.fault = lambda path: 404 if "/b/" in path and sum(slept) < 60 else None
        assert keys_read([server.url + "/a/part-{000..019}.tar", server.url + "/b/part-{000..001}.tar"]) == keys


@pytest.mark.parametrize("place", [PATTERN, "/part-001.tar"])
def test_a_shard_that_really_begins_with_rubbish_is_damage_and_costs_no_wait(plain, slept, caplog, place):
    with (plain[0] / "part-001.tar").open("r+b") as file:
        file.write(bytes(range(256)))
    with serve(plain[0]) as server:
        assert keys_read(server.url + place) == keys_read(f"{plain[0]}{place}")
    assert not slept and caplog.text.count("corrupt header") == 2


@pytest.mark.parametrize("fault", ["page", 503])
@pytest.mark.parametrize("file", ["/.wdspipe/manifest.json", "001.tar.index"])
def test_a_manifest_or_index_that_alone_fails_is_waited_for(indexed, slept, caplog, file, fault):
    with serve(indexed[0]) as server:
        expected = list(wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8))
        server.all_files = True
        server.fault = lambda path: fault if path.endswith(file) and sum(slept) < 540 else None
        assert list(wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8)) == expected
    assert sum(slept) > 540 and all("to try again" in record.message for record in caplog.records)


@pytest.mark.parametrize("fault", [500, "page"])
def test_a_manifest_that_keeps_failing_is_an_outage_unless_the_user_does_without(indexed, slept, fault):
    with serve(indexed[0]) as server:
        server.all_files, server.fault = True, lambda path: None if path.endswith(".tar") else fault
        with pytest.raises(OutageError, match=r"manifest.json failed 3 times"):
            keys_read(server.url + PATTERN, storage=wdspipe.Storage(retries=2))
        assert keys_read(server.url + PATTERN, storage=wdspipe.Storage(retries=2, skip_missing=True)) == indexed[1]


@pytest.mark.parametrize(
    ("kind", "fault"),
    list(product(["br", "snappy", "wds"], ["page", "words", "json", "status", "empty", "bytes"])),
)
def test_nonsense_is_waited_out_where_no_name_or_signature_tells_the_format(plain, slept, kind, fault):
    folder, name = MDS / kind, "/index.json"
    if kind == "wds":
        folder, name = plain[0], "/part-{000..002}.wds"
        for shard in list(folder.glob("*.tar")):
            shard.rename(shard.with_suffix(".wds"))
    with serve(folder) as server:
        samples = wdspipe.read(server.url + name, on_error="raise")
        server.all_files = True
        server.fault = lambda path: fault if sum(slept) < 100 else None
        assert content(samples) == content(wdspipe.read(f"{folder}{name}"))
    assert sum(slept) > 100


@pytest.mark.parametrize("answer", ["echo upstream connect error", "true", r"printf 'x\001y'"])
def test_a_commands_nonsense_is_waited_out(plain, slept, answer):
    flag = plain[0] / "up"
    command = f"pipe:if [ -e {flag} ]; then cat {plain[0]}/part-{{000..002}}.t*; else {answer}; fi"
    retry.time.sleep = lambda seconds: (slept.append(seconds), len(slept) > 3 and flag.touch())
    assert keys_read(command, on_error="raise") == plain[1] and len(slept) == 4


def test_a_shard_that_was_being_copied_comes_back(indexed):
    folder, keys = indexed
    files = {path: path.read_bytes() for path in (folder / "part-001.tar", folder / ".wdspipe/part-001.tar.index")}
    loader = wdspipe.Loader(folder, Numbers(), batch_size=10)
    os.truncate(folder / "part-001.tar", 30_000)
    (folder / ".wdspipe/part-001.tar.index").unlink()
    assert len(keys_of(loader)) + sum(loader.stats()["skipped"].values()) == 180
    for path, data in files.items():
        path.write_bytes(data)
    assert sorted(keys_of(loader)) == keys


@pytest.mark.parametrize("gone", [".", "part-001.tar"])
@pytest.mark.parametrize("place", ["", PATTERN])
@pytest.mark.parametrize("name", ["plain", "indexed"])
def test_local_files_that_go_away_for_a_while_cost_nothing(request, tmp_path, slept, name, place, gone):
    folder, keys = request.getfixturevalue(name)
    loader, batches = wdspipe.Loader(f"{folder}{place}", Numbers(), batch_size=10), []
    (folder / gone).rename(tmp_path / "away")
    with pytest.raises(OutageError, match=r"in ([6-9]\d\d|\d{4}) s.*does not exist"):  # Threads share the clock.
        batches.extend(loader)

    def come_back(seconds):
        with suppress(FileNotFoundError):  # Several threads wait, and one may have been sooner.
            (tmp_path / "away").rename(folder / gone)

    retry.time.sleep = come_back
    assert sorted(keys_of(batches + list(loader))) == keys and not loader.stats()["skipped"]


@pytest.mark.parametrize(
    ("suffix", "code"), [(".tar", errno.EIO), (".tar.gz", errno.EIO), (".tar", errno.ECONNABORTED)]
)
def test_a_mount_that_fails_in_the_middle_of_a_shard_is_waited_for(plain, slept, monkeypatch, suffix, code):
    data = (plain[0] / "part-000.tar").read_bytes()
    shard = plain[0] / f"one{suffix}"
    size = shard.write_bytes(gzip.compress(data, 0) if suffix == ".tar.gz" else data)

    class Flaky(io.BytesIO):
        def read(self, count=-1):
            if self.tell() > size // 2 and len(slept) < 3:
                raise OSError(code, os.strerror(code))
            return super().read(count)

        read1 = read

    samples = wdspipe.read(shard, on_error="raise")
    monkeypatch.setattr(wdspipe.Storage, "open", lambda self, url: Flaky(shard.read_bytes()))
    assert [sample["__key__"] for sample in samples] == plain[1][:60] and len(slept) == 3


@pytest.mark.parametrize("kind", ["http", "pipe"])
def test_a_lack_of_descriptors_is_named(plain, kind):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with serve(plain[0]) as server:
        location = server.url + PATTERN if kind == "http" else f"pipe:cat {plain[0]}{PATTERN}"
        keys_read(location)  # Imports need descriptors too.
        server.fault = lambda path: "reset"
        samples = wdspipe.read(location)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            with pytest.raises(wdspipe.UsageError, match="ulimit"):
                next(samples)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("fault", [404, 403])
def test_a_rank_that_misses_the_manifest_has_the_plan_of_the_others_or_is_refused(indexed, slept, fault):
    def make():
        return wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=8, rank=1, world_size=2)

    with serve(indexed[0]) as server:
        expected, server.all_files = list(make()), True
        server.fault = lambda path: fault if "manifest" in path and sum(slept) < 3 else None
        assert list(make()) == expected
        server.fault = lambda path: fault if "manifest" in path else None
        with pytest.raises(wdspipe.DataError, match=r"no manifest\.json lists"):
            make()
        server.fault = lambda path: fault
        blind = make()
        server.fault = lambda path: None
        with pytest.raises(wdspipe.DataError, match="other ranks may have another plan"):
            list(blind)


def test_a_name_that_is_missing_for_seconds_is_no_hole_nor_is_one_that_a_state_knows(plain, slept):
    with serve(plain[0]) as server:
        server.fault = lambda path: 404 if "001" in path and sum(slept) < 3 else None
        old, new = (wdspipe.Loader(server.url + PATTERN, Numbers(), batch_size=4, block_samples=9) for _ in range(2))
        batches = list(islice(old, 2))
        server.fault = lambda path: 404 if "001" in path and sum(slept) < 100 else None
        new.load_state_dict(old.state_dict(), allow_changes=True)
        assert sorted(keys_of(batches + list(new))) == plain[1] and not new.stats()["skipped"]


@pytest.mark.parametrize("last", [4, 5], ids=["same", "extended"])
@pytest.mark.parametrize("scheme", ["", "pipe:cat "])
def test_a_state_tells_holes_from_shards_that_were_there_unopened(tmp_path, slept, monkeypatch, scheme, last):
    monkeypatch.setattr(contents, "_LOOKED_AT_LOCALLY", 0)
    keys = make_shards(tmp_path, [8] * 6, indexed=False)
    (tmp_path / "part-001.tar").unlink()

    def make(last):
        shards = f"{scheme}{tmp_path}/part-{{000..{last:03d}}}.tar"
        return wdspipe.Loader(shards, Numbers(), batch_size=4, block_samples=4, shuffle=False)

    batches = list(islice(old := make(4), 1))
    (tmp_path / "part-004.tar").rename(tmp_path / "away")
    (new := make(last)).load_state_dict(old.state_dict(), allow_changes=last != 4)
    with pytest.raises(OutageError, match=r"part-004\.tar"):
        batches.extend(new)
    (tmp_path / "away").rename(tmp_path / "part-004.tar")
    assert sorted(keys_of(batches + list(new))) == [*keys][:8] + [*keys][16:40]  # New ones join the next pass.
    assert new.stats()["skipped"] == {"missing shard": 1}


@pytest.mark.slow
def test_a_reply_that_trickles_has_stalled(plain):
    storage = wdspipe.Storage(timeout=0.2, retries=1)
    with serve(plain[0], [None, "trickle"]) as server:
        assert keys_read(server.url + PATTERN, storage=storage) == plain[1]
        server.fault = lambda path: "trickle"
        with pytest.raises(OutageError, match="trickles"):
            keys_read(server.url + PATTERN, storage=storage)


def test_every_name_that_had_a_file_at_the_start_is_waited_for(tmp_path, slept):
    keys = make_shards(tmp_path, [1] * 40, indexed=False)
    with serve(tmp_path) as server:
        loader = wdspipe.Loader(server.url + "/part-{000..039}.tar", Numbers(), batch_size=4, shuffle=False)
        loader.load_state_dict(loader.state_dict())
        server.fault = lambda path: (
            404 if sum(slept) < 500 and path.endswith(f"{int(sum(slept)) // 13:03d}.tar") else None
        )
        assert len({path for path, _ in server.requests if path.endswith(".tar")}) == 40
        assert keys_of(loader) == list(keys) and not loader.stats()["skipped"]


@pytest.mark.slow
@pytest.mark.parametrize("most_asked", [2000, 100])
def test_a_shard_of_a_large_pattern_that_is_away_for_minutes_is_no_hole(tmp_path, slept, monkeypatch, most_asked):
    monkeypatch.setattr(missing, "_MOST_ASKED", most_asked)
    keys = make_shards(tmp_path, [1] * 300, indexed=False)
    with serve(tmp_path) as server:
        loader = wdspipe.Loader(server.url + "/part-{000..299}.tar", Numbers(), batch_size=4, shuffle=False)
        loader.load_state_dict(loader.state_dict())
        server.fault = lambda path: 404 if sum(slept) < 300 and path.endswith("297.tar") else None
        assert keys_of(loader) == list(keys) and not loader.stats()["skipped"] and sum(slept) >= 300


@pytest.mark.parametrize("reader", ["read", "convert"])
def test_a_reading_in_order_waits_for_a_shard_that_goes_away_midway(tmp_path, slept, reader):
    keys = make_shards(tmp_path / "set", [1] * 6, indexed=False)
    with serve(tmp_path) as server:
        shards = server.url + "/set/part-{000..005}.tar"

        def fault(path):
            is_midway = any(asked.endswith("003.tar") and not span for asked, span in server.requests)
            return 404 if is_midway and path.endswith("005.tar") and sum(slept) < 100 else None

        server.fault = fault
        if reader == "convert":
            convert(shards, shards := tmp_path / "out", workers=0)
        assert keys_read(shards) == list(keys) and sum(slept) >= 100


def ones(samples):
    return [{"n": 1}] * len(samples)


@pytest.mark.slow
def test_a_jobs_workers_know_which_shards_were_there_at_its_start(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSPIPE_MAX_WAIT_SECONDS", "1")
    make_shards(tmp_path / "set", [1] * 6, indexed=False)
    with serve(tmp_path) as server, pytest.raises(OutageError, match="part-005"):

        def fault(path):
            has_begun = any(asked.endswith(".tar") and not span for asked, span in server.requests)
            return 404 if has_begun and path.endswith("005.tar") else None

        server.fault = fault
        wdspipe.map_shards(server.url + "/set/part-{000..005}.tar", ones, tmp_path / "out.jsonl", workers=2)


def test_a_store_that_goes_down_during_the_look_makes_no_holes(tmp_path, slept):
    keys = make_shards(tmp_path, [1] * 10, indexed=False)
    with serve(tmp_path) as server:
        server.fault = lambda path: 404 if sum(slept) < 100 and (slept or path.endswith("009.tar")) else None
        loader = wdspipe.Loader(server.url + "/part-{000..009}.tar", Numbers(), batch_size=4)
        assert sorted(keys_of(loader)) == list(keys) and not loader.stats()["skipped"]


def test_a_folder_that_goes_down_during_the_look_makes_no_holes(tmp_path, slept):
    keys = [key for name in "ab" for key in make_shards(tmp_path / name, [1] * 4, indexed=False, prefix=name)]
    with serve(tmp_path) as server:
        server.fault = lambda path: 404 if "/b/" in path and sum(slept) < 100 and (slept or "003" in path) else None
        names = ["b/part-003.tar", "a/part-{000..003}.tar", "b/part-{000..002}.tar"]
        assert sorted(keys_read([f"{server.url}/{name}" for name in names])) == keys


@pytest.mark.slow
def test_a_run_that_began_in_an_outage_knows_its_shards_when_that_is_over(tmp_path, slept, monkeypatch):
    monkeypatch.setattr(contents, "_LOOKED_AT", 1)
    keys = make_shards(tmp_path, [1] * 10, indexed=False)
    with serve(tmp_path) as server:
        loader = wdspipe.Loader(server.url + "/part-{000..009}.tar", Numbers(), batch_size=4, shuffle=False)
        server.fault = lambda path: 404 if sum(slept) < 20 and not path.endswith("000.tar") else None
        loader.load_state_dict(loader.state_dict())
        server.fault = lambda path: 404 if sum(slept) < 300 and path.endswith("009.tar") else None
        assert keys_of(loader) == list(keys) and not loader.stats()["skipped"]


@pytest.mark.parametrize("lost", ["part-002.tar", "fetch"])
def test_a_command_that_worked_at_the_start_is_waited_for(plain, slept, lost):
    folder, keys = plain
    (folder / "fetch").symlink_to(shutil.which("cat"))
    loader = wdspipe.Loader(f"pipe:{folder}/fetch {folder}{PATTERN}", Numbers(), batch_size=10)
    loader.load_state_dict(loader.state_dict())
    batches = []
    (folder / lost).rename(folder / "away")
    with pytest.raises(OutageError):
        batches.extend(loader)
    (folder / "away").rename(folder / lost)
    assert sorted(keys_of(batches + list(loader))) == keys and not loader.stats()["skipped"]


@pytest.mark.parametrize("code", [errno.ECONNABORTED, errno.ESHUTDOWN, errno.EAGAIN, errno.ENOMEM])
def test_any_error_of_a_mount_is_waited_for(indexed, slept, monkeypatch, code):
    def failing(descriptor, size, offset, pread=os.pread):
        if sum(slept) < 100:
            raise OSError(code, os.strerror(code))
        return pread(descriptor, size, offset)

    loader = wdspipe.Loader(indexed[0], Numbers(), batch_size=10)
    monkeypatch.setattr(os, "pread", failing)
    assert sorted(keys_of(loader)) == indexed[1] and not loader.stats()["skipped"]


def test_no_other_sample_stands_in_for_one_of_a_replaced_shard(indexed):
    dataset = wdspipe.Dataset(indexed[0], on_error="next")
    shutil.copy(indexed[0] / "part-002.tar", indexed[0] / "part-000.tar")
    with pytest.raises(wdspipe.DataError, match="changed while"):
        dataset[59]


def test_an_outage_under_a_transform_is_an_outage(tmp_path, slept):
    write_tar(shard := tmp_path / "a.tar", [("a.mp4", bytes(100_000)), ("a.txt", b"1 fine")])

    def look_at_video(sample, rng):
        shard.unlink()
        return sample if sample["mp4"] else None

    with pytest.raises(OutageError):
        list(wdspipe.Loader(shard, Numbers(), transform=look_at_video, batch_size=1))


def test_files_below_a_mount_that_is_down_are_not_gone(tmp_path, slept):
    import pyarrow as pa
    import pyarrow.parquet as pq

    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"image": pa.array([{"path": "mount/00/a.jpg"}], kind)}), tmp_path / "a.parquet")
    (tmp_path / "mount").mkdir()
    (tmp_path / "away" / "00").mkdir(parents=True)
    (tmp_path / "away" / "00" / "a.jpg").write_bytes(picture())
    retry.time.sleep = lambda seconds: (tmp_path / "away").replace(tmp_path / "mount")
    assert [sample.get("jpg") for sample in wdspipe.read(tmp_path / "a.parquet")] == [picture()]


@pytest.fixture
def table_with_files(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (tmp_path / "images").mkdir()
    for name in "abc":
        (tmp_path / "images" / f"{name}.jpg").write_bytes(picture())
    files = pa.array(
        [{"bytes": None, "path": f"images/{name}.jpg"} for name in "abc"],
        pa.struct({"bytes": pa.binary(), "path": pa.string()}),
    )
    pq.write_table(pa.table({"image": files}), tmp_path / "a.parquet")
    return tmp_path


@pytest.mark.parametrize("away", ["/b.jpg", "/images/"])
def test_the_files_that_a_table_names_are_waited_for(table_with_files, slept, away):
    with serve(table_with_files) as server:
        server.all_files = True
        server.fault = lambda path: 404 if away in path and sum(slept) < 300 else None
        (lenient,) = locate(server.url + "/a.parquet", wdspipe.Storage(skip_missing=True))
        assert "jpg" not in lenient.take([1])[0] and not slept
        (shard,) = locate(server.url + "/a.parquet")
        assert [sample["jpg"] for sample in shard.take([1, 2])] == [picture()] * 2 and sum(slept) >= 300


def test_a_local_file_is_gone_only_if_its_folder_holds_others(table_with_files, slept):
    images, (shard,) = table_with_files / "images", locate(table_with_files / "a.parquet")
    (images / "b.jpg").unlink()
    assert ["jpg" in sample for sample in shard.take([0, 1])] == [True, False] and not slept
    images.rename(table_with_files / "away")
    images.mkdir()  # As a mount that is down.
    retry.time.sleep = lambda seconds: (table_with_files / "away").replace(images)
    assert shard.take([2])[0]["jpg"] == picture()
    shutil.rmtree(images)
    assert "jpg" not in locate(table_with_files / "a.parquet")[0].take([0])[0]
