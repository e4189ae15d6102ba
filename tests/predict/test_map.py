"""`map`: every sample once, through kills and failures, and never two jobs in one file."""

import json
import os
import shutil
from functools import partial

import pytest

import wdspipe
from tests.pages import ROOT
from tests.predict.functions import Length
from tests.support import run_wdspipe, torchrun, write_tar
from wdspipe.errors import DataError, UsageError
from wdspipe.fingerprint import fingerprint_of

KEYS = [f"{number:03d}" for number in range(300)]
NAMED = "tests.predict.functions:Length"


def write_set(folder, letter="x"):
    with wdspipe.Writer(folder, shard_samples=150) as writer:
        for key in KEYS:
            writer.write({"__key__": key, "txt": letter * (1 + int(key))})
    return folder


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACES", str(tmp_path))
    return write_set(tmp_path / "set")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def taken(path):
    words = path.read_text().split()
    path.unlink()
    return sorted(words)


def is_whole(out):
    rows = map(json.loads, out.read_text().splitlines())
    return [(row["key"], row["length"]) for row in rows] == [(key, int(key) + 1) for key in KEYS]


@pytest.mark.parametrize("workers", [1, 2])
def test_each_sample_once_and_a_class_once_in_each_worker(shards, out, tmp_path, workers):
    assert wdspipe.map_shards(shards, Length, out, workers=workers).rows == 300
    made = taken(tmp_path / "made")
    assert is_whole(out) and taken(tmp_path / "seen") == KEYS and len(set(made)) == len(made) <= workers
    moved = shutil.copytree(shards, tmp_path / "moved", copy_function=shutil.copyfile)
    assert wdspipe.map_shards(moved, Length, out).reused == 300 and not (tmp_path / "made").exists()


@pytest.mark.slow
def test_under_torchrun(shards, out, tmp_path):
    done = torchrun(2, "tests.predict.functions", shards, out)
    assert done.returncode == 0, done.stderr
    assert is_whole(out) and taken(tmp_path / "seen") == KEYS and len(taken(tmp_path / "made")) == 2


@pytest.mark.slow
def test_on_dask(shards, out):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, processes=False, scheduler_kwargs={"dashboard": False}, **local) as cluster:
        wdspipe.map_shards(shards, Length, out, cluster=cluster)
    assert is_whole(out)


@pytest.mark.slow
def test_a_killed_job_goes_on(shards, out, tmp_path):
    assert run_wdspipe("map", shards, NAMED, "-o", out, cwd=ROOT, env=os.environ | {"KILL_AT": "220"}).returncode == -9
    assert not out.exists() and taken(tmp_path / "seen") == KEYS[:214]
    assert "earlier job: 214" in run_wdspipe("map", shards, NAMED, "-o", out, cwd=ROOT).stdout
    assert is_whole(out) and taken(tmp_path / "seen") == KEYS[214:]


@pytest.mark.parametrize("is_foreign", [False, True])
def test_failures_are_listed_by_key_and_only_they_are_tried_again(shards, out, tmp_path, monkeypatch, is_foreign):
    if is_foreign:
        shards = write_tar(tmp_path / "a.tar", [(f"{key}.txt", b"x" * (1 + int(key))) for key in KEYS])
    monkeypatch.setenv("FAIL_AT", "000 070 299")
    report = wdspipe.map_shards(shards, Length, out)
    listed = [json.loads(line) for line in (tmp_path / "out.jsonl.failed.jsonl").read_text().splitlines()]
    assert (report.rows, report.failed) == (297, {"ValueError": 3}) and len(taken(tmp_path / "seen")) == 297
    assert [row["key"] for row in listed] == ["000", "070", "299"] and "functions.py, line" in listed[0]["detail"]
    monkeypatch.setenv("FAIL_AT", "070")
    assert wdspipe.map_shards(shards, Length, out).rows == 299 and taken(tmp_path / "seen") == ["000", "299"]
    with pytest.raises(DataError, match="cannot do 070"):
        wdspipe.map_shards(shards, Length, out, strict=True)
    monkeypatch.delenv("FAIL_AT")
    assert wdspipe.map_shards(shards, Length, out).failed_file is None and taken(tmp_path / "seen") == ["070"]
    assert is_whole(out) and not (tmp_path / "out.jsonl.failed.jsonl").exists()


def constant(samples, value=1):
    return [{"value": value}] * len(samples)


def test_another_function_or_source_is_refused(shards, out, tmp_path):
    wdspipe.map_shards(shards, constant, out)
    before = out.read_bytes()
    for source, function, why in [
        (shards, partial(constant, value=2), "another function"),
        (shards / "shard-000000.tar", constant, "another source"),
        (write_set(tmp_path / "namesakes", "y"), constant, "held other samples"),
    ]:
        with pytest.raises(UsageError, match=why):
            wdspipe.map_shards(source, function, out)
    assert out.read_bytes() == before
    assert wdspipe.map_shards(shards, Length, out, overwrite=True).reused == 0 and is_whole(out)
    out.unlink()
    assert wdspipe.map_shards(shards, constant, out).reused == 0
    (tmp_path / "mine.csv").write_text("precious")
    with pytest.raises(UsageError, match="exists"):
        wdspipe.map_shards(shards, constant, tmp_path / "mine.csv")


def test_a_function_is_known_by_its_code_and_constants():
    def digest(code):
        exec(code, names := {"__name__": "mine"})
        return fingerprint_of(names["f"])

    code = "limit = 1\ncalls = 0\ndef g(x): return x > limit\n"
    code += "class f:\n    def __call__(self, x): global calls; calls += 3; return g(x)"
    assert digest(code) == digest("# A remark.\n" + code.replace("calls = 0", "calls = 5"))
    assert len({digest(code), digest(code.replace("= 1", "= 2")), digest(code.replace(">", "<"))}) == 3


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda samples: {"a": 1}, {}, "a dict of columns for each"),
        (lambda samples: [1] * len(samples), {}, "a dict of columns for each"),
        (lambda samples: [{"key": "mine"}] * len(samples), {}, "rename yours"),
        (lambda samples: [{"a": object()}] * len(samples), {}, "samples all failed"),
        (lambda samples: samples.reverse() or constant(samples), {}, "changed the order"),
        (lambda samples: 1 / 0, {}, "samples all failed.*ZeroDivisionError"),
        (lambda samples: samples, {"workers": 2}, "top of a module"),
    ],
)
def test_a_broken_function_is_named_and_the_mended_one_is_taken(shards, out, function, options, message):
    with pytest.raises(UsageError, match=message):
        wdspipe.map_shards(shards, function, out, **options)
    assert wdspipe.map_shards(shards, Length, out).rows == 300


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_file_joins_its_own_data_alone(shards, tmp_path, suffix):
    from tests.models.test_commands import run

    def chosen(source, name):
        run("select", source, tmp_path / name, "--join", out, "--where", "length <= 2", "--workers", 1)
        return [sample.fields["length"] for sample in wdspipe.read(tmp_path / name)]

    other, out = write_set(tmp_path / "namesakes", "y"), tmp_path / f"out.{suffix}"
    wdspipe.map_shards(shards, Length, out)
    assert chosen(shards, "a") == chosen(tmp_path / "a", "b") == [1, 2]
    with pytest.raises(DataError, match="made for other data"):
        chosen(other, "c")
    wdspipe.map_shards([shards, other], Length, out, overwrite=True)
    assert chosen(other, "d") == [1, 2] and chosen(shards, "e") == [1, 2]


def test_rows_that_a_power_cut_damaged_are_made_again(shards, out, tmp_path):
    wdspipe.map_shards(shards, Length, out)
    taken(tmp_path / "seen")
    rows = tmp_path / ".out.jsonl.parts" / "000001.rows"
    rows.write_bytes(bytes(rows.stat().st_size))
    assert wdspipe.map_shards(shards, Length, out).reused == 236
    assert is_whole(out) and taken(tmp_path / "seen") == KEYS[64:128]


def test_a_file_in_a_store_goes_on_and_is_guarded_alike(shards, out, tmp_path, monkeypatch):
    import fsspec

    url, store = f"memory://{tmp_path.name}/out.jsonl", fsspec.filesystem("memory")
    monkeypatch.setenv("FAIL_AT", "070")
    assert store.exists(wdspipe.map_shards(shards, Length, url).failed_file)
    monkeypatch.delenv("FAIL_AT")
    assert wdspipe.map_shards(shards, Length, url).reused == 299
    out.write_bytes(store.cat_file(url))
    assert is_whole(out) and not store.exists(f"{url}.failed.jsonl")
    with pytest.raises(UsageError, match="another function"):
        wdspipe.map_shards(shards, constant, url)
    monkeypatch.setenv("WDSPIPE_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(UsageError, match="exists"):
        wdspipe.map_shards(shards, Length, url)


def test_a_key_that_is_not_utf8_costs_only_its_own_row(tmp_path, out):
    tar = write_tar(tmp_path / "a.tar", [("a.txt", b"x"), ("caf\udce9.txt", b"x")])
    report = wdspipe.map_shards(tar, lambda samples: [{"n": 1} for _ in samples], out)
    assert (report.rows, json.loads(out.read_text())["key"]) == (1, "a")
    assert json.loads((tmp_path / "out.jsonl.failed.jsonl").read_text())["key"] == "caf?"
