"""Tags: kept by content, changed only with the token, and never lost."""

import csv
import io
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tests.curate.browsing import ask, fetch, killed_after, served
from tests.curate.kit import column, keys, run, scene, scored
from tests.inspect.made import grounded, write
from tests.pages import ROOT
from wdspipe.curate.tags import change_tag, read_tags, tags_file
from wdspipe.errors import DataError, UsageError

FIXTURES = ROOT / "tests" / "fixtures"


def tag(shards, name, condition):
    ids = column(shards, f"SELECT content_id FROM samples WHERE {condition}")
    change_tag(name, np.array([int(one[1:], 16) for one in ids], np.uint64), is_on=True)


def tagged(shards, name="bad"):
    return column(shards, f"SELECT key FROM samples WHERE tag_{name}")


def test_a_tag_follows_its_samples_and_no_namesakes(shards, tmp_path):
    tag(shards, "bad", "score IN (0.1, 0.7)")
    moved = shutil.move(shards, tmp_path / "moved")
    os.utime(moved / "shard-000000.tar")
    grown = write(tmp_path / "grown", (grounded(n, json={"score": n / 10, "id": f"{n:03d}"}) for n in range(20)), 7)
    (tmp_path / "more.csv").write_text("key,caption,extra\ns001,new words,1\n")
    run("select", moved, tmp_path / "joined.selection", "--join", tmp_path / "more.csv", "--where", "score < 1")
    for same in (moved, grown, tmp_path / "joined.selection"):
        assert tagged(same) == ["s001", "s007"]
    run("select", moved, tmp_path / "good.selection", "--where", "NOT tag_bad")
    assert keys(tmp_path / "good.selection") == [f"s{n:03d}" for n in range(12) if n not in (1, 7)]
    with pytest.raises(UsageError, match="there is no column tag_bad"):
        tagged(write(tmp_path / "other", (grounded(n, jpg=scene(n)) for n in range(12))))


def test_stored_tags_of_version_2_open_and_others_are_refused():
    tags_file().parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(FIXTURES / "tags2" / "tags.sqlite", tags_file())
    assert tagged(FIXTURES / "selection1" / "shards") == ["b"]
    for version, message in (3, "upgrade this one"), (1, "move the file away"):
        with closing(sqlite3.connect(tags_file())) as store:
            store.execute(f"PRAGMA user_version = {version}")
        with pytest.raises(UsageError, match=message):
            read_tags()


@pytest.mark.slow
def test_the_file_of_a_tag_is_refused_for_another_set(shards, tmp_path):
    tag(shards, "marks", "score < 0.15")
    with served(shards) as server:
        (tmp_path / "marks.csv").write_text(text := ask(server, "tagged", tag="marks")["csv"])
    assert [row["key"] for row in csv.DictReader(io.StringIO(text))] == ["s000", "s001"]
    run("select", scored(tmp_path / "copy"), tmp_path / "rest.selection", "--exclude", tmp_path / "marks.csv")
    assert len(keys(tmp_path / "rest.selection")) == 10
    other = write(tmp_path / "other", (grounded(n, jpg=scene(n)) for n in range(12)))
    for option in ("--exclude", "--keys"):
        with pytest.raises(DataError, match=r"marks\.csv was made for other data"):
            run("select", other, tmp_path / "wrong.selection", option, tmp_path / "marks.csv")


@pytest.mark.slow
def test_only_a_post_with_the_token_changes_tags_and_a_kill_loses_none(shards):
    with killed_after(shards) as server:
        body = {"tag": "bad", "on": True, "positions": [0]}
        assert fetch(server, "/api/tag?token=wrong", body)[0] == 403
        assert fetch(server, f"/api/tag?token={server.token}&tag=bad&on=1&positions=0")[0] == 405
        assert "one line" in ask(server, "tag", **body | {"tag": "a\nb"})["error"]
        assert read_tags() == {}
        assert ask(server, "tag", tag="bad", on=True, search={"conditions": ["score > 0.85"]}) == {"samples": 3}
        ask(server, "tag", tag="BAD", on=False, positions=[10])
    assert tagged(shards) == ["s009", "s011"]
