"""`query`, and the table behind it."""

import csv
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import wdspipe
from tests.curate.kit import column, query, run, scored
from tests.inspect.made import CAPTION, HOSTILE, grounded, write
from tests.storage.server import serve
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.errors import DataError, StorageError, UsageError
from wdspipe.inspect import cache
from wdspipe.shards.visits import Visit


@pytest.fixture
def read_shards(monkeypatch):
    """The names of the shards that are read for a table."""
    names, make = [], cache._extract
    monkeypatch.setattr(cache, "_extract", lambda how, visit: names.append(visit.shard.name) or make(how, visit))
    return names


def test_a_row_says_what_its_sample_holds(shards):
    sample = list(wdspipe.read(shards))[7]
    size = sum(len(value) for name, value in sample.items() if name[:2] != "__")
    (row,) = query(shards, "FROM samples WHERE key = 's007'")
    assert row.pop("content_id").startswith("c")
    assert list(row.items()) == [
        *{"key": "s007", "shard": "shard-000001.tar", "position": 7, "bytes": size, "caption": CAPTION}.items(),
        *{"width": 320, "height": 240, "boxes": 2, "phrases": ["a red block", "a blue block"], "cls": None}.items(),
        *{"score": 0.7, "id": "007"}.items(),
    ]
    assert [row["position"] for row in query(shards)] == list(range(12))


def test_fields_get_the_type_of_all_shards_and_names_that_do_not_clash(tmp_path):
    first = {"n": 1, "mixed": 1, "Width": 9, "URL": "A", "url": "a", "tags": [], 'a"b': {"x": 1}, "csv": "0.31", "": 1}
    second = {"n": 2.5, "mixed": "two", "tags": ["t"], "big": 2**64 + 1, "csv": "2", "id": "12", "half": "\ud83d"}
    second |= {"nan": float("nan"), "ok": True, "image_base64": "AAAA"}
    shards = write(tmp_path / "s", [{"json": first}, {"json": second}], shard_samples=1)
    one, two = ({name: value for name, value in list(row.items())[11:] if value is not None} for row in query(shards))
    assert one == {"n": 1, "mixed": "1", "json_Width": 9, "URL": "A", "json_url": "a", "tags": [], 'a"b': {"x": 1}} | {
        "csv": 0.31,
        "json_": 1,
    }
    assert two == {"n": 2.5, "mixed": "two", "tags": ["t"], "big": str(2**64 + 1), "csv": 2, "id": "12"} | {
        "half": "\\ud83d",
        "ok": True,
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parquet-image-struct", "mds", "shards-cc12m", "shards-webdataset/sample.tgz"])
def test_any_shards_have_a_table(data, name):
    place = data / name
    if name == "mds":
        place = next(place.rglob("index.json")).parent
    elif name.startswith("parquet"):
        place = next(place.rglob("*.parquet"))
    assert column(place, "SELECT key FROM samples") == [sample["__key__"] for sample in wdspipe.read(place)]


def test_damage_keeps_its_position_and_is_named_every_time(shards, caplog):
    path = shards / "shard-000000.tar"
    path.write_bytes(path.read_bytes().replace(b'"score": 0.1', b'"score": 0.9'))
    for _ in range(2):
        caplog.clear()
        assert column(shards, "SELECT position FROM samples") == [0, *range(2, 12)]
        assert "checksum mismatch" in caplog.text


def test_only_new_and_changed_shards_are_read_again(tmp_path, read_shards):
    def tar(name, text):
        write_tar(tmp_path / "odd [1] 'set'" / f"{name}.tar", [(f"{name}.txt", text)])

    def captions():
        read_shards.clear()
        return column(tmp_path / "odd [1] 'set'", "SELECT caption FROM samples"), read_shards

    tar("a", b"one"), tar("b", b"two")
    assert captions() == (["one", "two"], ["a.tar", "b.tar"])
    assert captions() == (["one", "two"], [])
    tar("b", b"TWO"), tar("c", b"new")
    assert captions() == (["one", "TWO", "new"], ["b.tar", "c.tar"])


def test_json_loses_no_column_to_a_repeated_name(shards):
    assert query(shards, "SELECT 1 AS a, 2 AS a, 3 AS a_1, 4 AS a") == [{"a": 1, "a_2": 2, "a_1": 3, "a_3": 4}]


KILLED = """
import os, sys
from wdspipe.cli.main import main
from wdspipe.inspect import cache
make = cache._extract
cache._extract = lambda how, visit: os.kill(os.getpid(), 9) if "2.tar" in visit.shard.name else make(how, visit)
main()
"""


@pytest.mark.slow
def test_a_killed_build_goes_on(shards, read_shards):
    assert (
        subprocess.run([sys.executable, "-c", KILLED, "query", shards, "--workers", "1"], check=False).returncode == -9
    )
    assert column(shards, "SELECT count(*) FROM samples") == [12]
    assert read_shards == ["shard-000002.tar"]


@pytest.mark.slow
def test_workers_and_a_cluster_build_the_same_table(tmp_path):
    from distributed import LocalCluster

    expected = query(scored(tmp_path / "alone"))
    assert json.loads(run_wdspipe("query", scored(tmp_path / "pool"), "--workers", "2", "--json").stdout) == expected
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, processes=False, scheduler_kwargs={"dashboard": False}, **local) as cluster:
        assert query(scored(tmp_path / "dask"), "--cluster", cluster.scheduler_address) == expected
        assert cluster.scheduler.n_tasks == 3


def test_a_failed_read_stops_the_build_and_is_not_kept(shards, monkeypatch):
    samples = Visit.identified

    with serve(shards) as server:

        def refused_meanwhile(visit):
            server.fault = lambda path: 403 if "000001" in path and visit.stretch.number == 1 else None
            yield from samples(visit)

        with monkeypatch.context() as patch:
            patch.setattr(Visit, "identified", refused_meanwhile)
            patch.setenv("WDSPIPE_MAX_WAIT_SECONDS", "0")
            with pytest.raises(StorageError, match="403"):
                query(server.url + "/")
        server.fault = lambda path: None
        assert column(server.url + "/", "SELECT count(*) FROM samples") == [12]


def test_remote_shards_and_commands_have_tables(shards, read_shards):
    expected = query(shards)
    with serve(shards) as server:
        assert query(f"{server.url}/") == query(f"{server.url}/") == expected
    assert len(read_shards) == 6
    assert column(f"pipe:cat {shards}/shard-000002.tar", "SELECT key FROM samples") == ["s010", "s011"]


@pytest.mark.parametrize(
    "text", ["SELECT scor FROM samples", "SELECT FROM WHERE", "FROM samples WHERE key > 1.5", "FROM x"]
)
def test_bad_sql_gets_one_line_with_the_columns(shards, text):
    with pytest.raises(UsageError, match=r"^[^\n]*has key, shard, position, .*, cls, content_id, score, id$"):
        run("query", shards, text)


def test_results_are_written_in_every_format(shards, tmp_path):
    text = "SELECT key, score, phrases FROM samples WHERE score > 0.95; -- the best"
    expected = query(shards, text)
    assert [row["key"] for row in expected] == ["s010", "s011"]
    for suffix in ("json", "jsonl", "csv", "parquet"):
        assert "2 rows" in run("query", shards, text, "-o", tmp_path / f"out.{suffix}").out
    assert json.loads((tmp_path / "out.json").read_text()) == expected
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == expected
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == 's010,1.0,"[""a red block"", ""a blue block""]"'
    assert query(shards, "FROM samples WHERE false") == []


def test_data_stays_text_in_terminals_and_spreadsheets(tmp_path):
    captions = ["=1+1", "+a", "-a", "@SUM(A1)", " =x", "\t=x", "'=quoted", "-3.5", "plain", HOSTILE]
    shards = write(tmp_path / "s", [{"__key__": f"-k{n}", "txt": text} for n, text in enumerate(captions)])
    assert "\x1b" not in run("query", shards).out
    run("query", shards, "SELECT key, caption AS again FROM samples", "-o", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row["again"] for row in csv.DictReader(file)] == [f"'{text}" for text in captions[:7]] + captions[7:]
    assert column(shards, "SELECT again FROM samples", "--join", tmp_path / "out.csv") == captions


JOINS = {
    "plain.csv": "key,clip,code,keep\ns001,0.5,007,true\ns003,,8,False\nother,1,9,true\n",
    "excel.csv": "\ufeffScores\r\n\r\nKey;clip;code;keep\r\ns001;0,5;007;TRUE\r\ns003;NA;8;FALSE\r\nother;1;9;TRUE\r\n",
    "rows.jsonl": '{"key": "s001", "clip": 0.5, "code": "007", "keep": true}\n'
    '{"key": "s003", "code": "8", "keep": false}\n{"key": "other"}\n',
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*JOINS, "table.parquet"])
def test_a_file_is_joined_by_key(shards, tmp_path, name):
    if name in JOINS:
        (tmp_path / name).write_text(JOINS[name])
    else:
        import pyarrow as pa

        pq.write_table(pa.Table.from_pylist(list(map(json.loads, JOINS["rows.jsonl"].splitlines()))), tmp_path / name)
    done = run("query", shards, "SELECT clip, code, keep FROM samples LIMIT 4", "--join", tmp_path / name, "--json")
    nothing = [None] * 3
    assert [list(row.values()) for row in json.loads(done.out)] == [
        nothing,
        [0.5, "007", True],
        nothing,
        [None, "8", False],
    ]
    assert done.err == f"{name}: 2 of 3 rows matched; no sample has the key 'other'\n"


def test_joined_values_replace_old_ones_and_nulls_do_not(shards, tmp_path):
    (tmp_path / "new.csv").write_text("key,score,caption\ns000,5,\ns001,,a new caption\n")
    text = "SELECT score, caption, boxes FROM samples LIMIT 2"
    assert column(shards, text, "--join", tmp_path / "new.csv") == [5, CAPTION, 2, 0.1, "a new caption", 0]


def test_a_joined_column_that_may_not_be_what_was_meant_is_named(shards, tmp_path, caplog):
    rows = ["key,SCORE,width,likes,note,code", 's000,5,1,"1,500",,007', "s001,6,2,12,,8", "s002,7,3,3,,9"]
    (tmp_path / "new.csv").write_text("\n".join(rows))
    assert column(shards, "SELECT score, width FROM samples LIMIT 1", "--join", tmp_path / "new.csv") == [5, 320]
    assert [message.partition(": the column ")[2] for message in caplog.messages] == [
        "likes is text, since '1,500' is no plain number like 1234.5",
        "width is called json_width here, since its name is taken",
        "note is empty for every sample",
    ]


@pytest.mark.parametrize(("row", "odd"), [("s003,inf", "inf"), (",in percent", "in percent")])
def test_one_odd_cell_that_makes_numbers_text_is_named(shards, tmp_path, caplog, row, odd):
    (tmp_path / "new.csv").write_text(f"key,clip\n{row}\ns001,9.5\ns002,10.5\n")
    query(shards, "--join", tmp_path / "new.csv")
    assert f"the column clip is text, since {odd!r}" in caplog.text


def test_a_key_in_two_shards_needs_its_shard(tmp_path):
    for name in "ab":
        write_tar(tmp_path / "s" / f"{name}.tar", [("0.txt", b"x"), (f"only-{name}.txt", b"y")])
    path = tmp_path / "join.csv"
    path.write_text("key,n\n0,1\n")
    why = "is ambiguous, since several samples in a.tar and b.tar"
    with pytest.raises(DataError, match=f"'0' .* {why} .* column called shard"):
        query(tmp_path / "s", "--join", path)
    path.write_text("key,shard,n\n0,b.tar,1\nonly-a,,2\n")
    assert column(tmp_path / "s", "SELECT n FROM samples", "--join", path) == [None, 2, 1, None]


def test_a_row_for_a_shard_of_another_folder_is_not_joined(tmp_path):
    for side in ("train", "test"):
        write_tar(tmp_path / side / "0.tar", [("0.txt", side.encode()), (f"only-{side}.txt", b"x")])
    path, text = tmp_path / "both.csv", "SELECT key, shard, position AS n FROM samples WHERE position > 0"
    run("query", tmp_path / "test", tmp_path / "train", text, "-o", path)
    assert column(tmp_path / "test", "SELECT n FROM samples", "--join", path) == [None, 1]


def test_a_caption_joined_to_a_conversation_leaves_its_text(tmp_path, caplog):
    turns = json.dumps({"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]})
    shards = write_tar(tmp_path / "s.tar", [("a.json", turns.encode()), ("b.txt", b"old")])
    (tmp_path / "new.csv").write_text("key,caption\na,new\nb,newer\n")
    texts = column(shards, "SELECT caption FROM samples", "--join", tmp_path / "new.csv")
    assert texts == ["user: Hello\nassistant: Hi", "newer"]
    assert "leaves the text of conversations" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,n\ns001,1\n", "column called key, and begins 'name,n'"),
        (b'{"name": "s001"}\n', "column called key, and has name"),
        (b"key,n\n1,1\n", "it has '1', and the samples have keys such as 's000'"),
        (b"key,n\ns001,1\ns001,2\n", "different rows for the key 's001'"),
        (b"key,n\ns001,a, b\n", "line 2 has 3 cells for 2 columns"),
        (b"key,n,n\ns001,1,2\n", "two columns called n"),
        (b"key,n\ns001,caf\xe9\n", "line 2: the text is not UTF-8; .*--encoding"),
        (b"key,cls\ns001,cat\n", "cls .* is VARCHAR"),
        (b"key,n\n", "has no rows"),
        (b"PAR1 and no more", "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_joined_says_why(shards, tmp_path, content, message):
    (tmp_path / "join").write_bytes(content)
    with pytest.raises(DataError, match=message):
        query(shards, "--join", tmp_path / "join")


def test_stats_name_each_sets_classes_by_its_own_list(tmp_path):
    for folder in ("pets/cat", "pets/dog", "wild/fox", "wild/owl"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.jpg").write_bytes(picture())
    found = json.loads(run("info", tmp_path / "pets", tmp_path / "wild", "--stats", "--json").out)
    assert found["statistics"]["classes"] == {"cat": 1, "dog": 1, "fox": 1, "owl": 1}


def test_stats_give_phrases_classes_and_numeric_fields_and_a_card(tmp_path):
    fields = [{"score": n / 4, "id": f"{n:03d}", "class": "<b>|cat" if n else "dog", "csv": f"0.{n}"} for n in range(5)]
    shards = write(tmp_path / "s", [grounded(n, json=fields[n], cls=int(n > 0)) for n in range(5)])
    found = json.loads(run("info", shards, "--card", tmp_path / "card.md", "--json").out)["statistics"]
    assert (found["phrases"], found["classes"]) == ({"a red block": 5, "a blue block": 5}, {"<b>|cat": 4, "dog": 1})
    assert {name: figures["max"] for name, figures in found["numeric_fields"].items()} == {"score": 1, "csv": 0.4}
    assert "Classes: 80.0% <b>|cat, 20.0% dog" in run("info", shards, "--stats").out
    card = (tmp_path / "card.md").read_text()
    assert card.startswith("# s\n\n5 samples in 1 shard")
    assert "| \\<b\\>\\|cat | 80.0% |\n" in card
    assert "| field score | 0 | 0 | 0.5 | 0.5 | 1 | 1 |" in card
