"""`select`, and selections wherever SHARDS serves."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard

import wdspipe
from tests.curate.kit import column, keys, query, run, scene, scored
from tests.inspect.made import CAPTION, grounded, write
from tests.loading.kit import Numbers, check_resumes_exactly, keys_of, make_shards
from tests.storage.server import serve
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.curate import table
from wdspipe.curate.table import build_table
from wdspipe.errors import DataError, NotFoundError, UsageError
from wdspipe.inspect import near
from wdspipe.processes import Work
from wdspipe.shards.finding.locate import locate

FIXTURE = Path(__file__).parents[1] / "fixtures" / "selection1"
ODD = "position % 2 = 1"


def select(shards, out, *options):
    run("select", shards, out, *options)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["good.selection", "good", "good.json"])
def test_a_selection_serves_wherever_shards_does(shards, tmp_path, name):
    chosen = select(shards, tmp_path / name, "--where", "score > 0.55 AND key != 's008'")
    expected = ["s006", "s007", "s009", "s010", "s011"]
    assert chosen.stat().st_size < 2000
    assert list(wdspipe.read(chosen)) == [sample for sample in wdspipe.read(shards) if sample["__key__"] in expected]
    assert run("ls", chosen, "--keys-only").out.split() == column(chosen, "SELECT key FROM samples") == expected
    summary = json.loads(run("info", chosen, "--json").out)
    assert (summary["shards"], summary["samples"], summary["fields"]["jpg"]) == (2, 5, 5)
    assert run("verify", chosen, "--strict").out == "2 shards, 5 samples: no damage\n"
    assert run("show", chosen, "2").out == run("show", chosen, "s009").out == run("show", shards, "s009").out


def test_lists_and_conditions_combine_and_every_sample_is_accounted_for(shards, tmp_path):
    (tmp_path / "keep.txt").write_text("\ufeffs001\r\n\r\n s002 \r\ns003\r\ns004\r\ns004\r\ns011")
    (tmp_path / "takedown.csv").write_text("key,reason\ns002,asked\nunknown,asked\n")
    options = "--keys", tmp_path / "keep.txt", "--exclude", tmp_path / "takedown.csv", "--where", "score < 1"
    report = json.loads(run("select", shards, tmp_path / "out", *options, "--json").out)
    assert keys(tmp_path / "out") == ["s001", "s003", "s004"]
    assert report["left_out"] == {"not in --keys": 7, "in --exclude": 1, "not passing --where": 1}
    assert [(file["rows"], file["matched"]) for file in report["files"]] == [(5, 5), (2, 1)]


def test_joined_columns_reach_the_sample_and_survive_another_selection(shards, tmp_path):
    (tmp_path / "one.csv").write_text(f"key,caption,clip,code\ns001,a new caption,0.5,007\ns003,{CAPTION},,\n")
    (tmp_path / "two.jsonl").write_text('{"key": "s001", "cls": 4, "tags": ["a"], "jpg": "x.jpg"}')
    done = run("select", shards, tmp_path / "first", "--join", tmp_path / "one.csv", "--where", ODD)
    assert "1 sample lost theirs" in done.out
    second = select(
        tmp_path / "first", tmp_path / "second", "--join", tmp_path / "two.jsonl", "--where", "position < 3"
    )
    (tmp_path / "first").unlink()
    old = list(wdspipe.read(shards))
    changed, same, untouched = wdspipe.read(second)
    assert (same, untouched) == (old[3], old[5])
    assert changed.pop("__unjoined__")["txt"] == old[1]["txt"]
    assert json.loads(changed.pop("json")) == {"score": 0.1, "id": "001"} | {
        "clip": 0.5,
        "code": "007",
        "tags": ["a"],
        "jpg": "x.jpg",
    }
    kept = {name: old[1][name] for name in ("__key__", "__url__", "jpg")}
    assert changed == kept | {"txt": b"a new caption", "clip": 0.5, "code": b"007", "cls": b"4", "tags": ["a"]}


def test_the_table_of_a_selection_is_the_joined_table(shards, tmp_path):
    (tmp_path / "new.csv").write_text("key,caption,score,width,cls\ns001,new,7,1,2\n")
    joined = select(shards, tmp_path / "joined", "--join", tmp_path / "new.csv")
    text = "SELECT * EXCLUDE (bytes) FROM samples"
    assert query(joined, text) == query(shards, text, "--join", tmp_path / "new.csv")


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [True, False])
def test_a_loader_gives_the_chosen_samples_once_with_their_own_draws_and_resumes(tmp_path, indexed):
    texts = make_shards(tmp_path / "s", [9, 8, 10, 7], indexed=indexed)
    chosen = select(tmp_path / "s", tmp_path / "chosen", "--where", f"{ODD} AND shard != 'part-001.tar'")
    expected = [key for at, key in enumerate(texts) if at % 2 and not 9 <= at < 17]

    def draws(shards, **options):
        loader = wdspipe.Loader(shards, Numbers(), batch_size=2, seed=3, **options)
        return [item[:2] for batch in loader for row in batch for item in row]

    whole = dict(draws(tmp_path / "s"))
    assert sorted(draws(chosen)) == sorted(draws(chosen, num_workers=2)) == [(key, whole[key]) for key in expected]
    check_resumes_exactly(lambda: wdspipe.Loader(chosen, Numbers(12), batch_size=2, block_samples=4))
    other = make_shards(tmp_path / "other", [5], prefix="t")
    mix = wdspipe.Loader({str(chosen): 1, str(tmp_path / "other"): 1}, Numbers(), batch_size=4, resampled=True)
    assert set(keys_of(batch for batch, _ in zip(mix, range(30), strict=False))) == {*expected, *other}


@pytest.mark.slow
def test_a_dataset_and_a_conversion_hold_the_chosen_samples(shards, tmp_path):
    (tmp_path / "new.csv").write_text("key,caption,clip\ns003,a new caption,0.5\n")
    chosen = select(shards, tmp_path / "chosen", "--where", ODD, "--join", tmp_path / "new.csv")
    dataset = wdspipe.Dataset(chosen)
    assert [dataset[at]["__key__"] for at in range(len(dataset))] == keys(chosen)
    run("convert", chosen, tmp_path / "real")
    real = list(wdspipe.read(tmp_path / "real"))
    assert [(s["__key__"], s["jpg"], s["txt"]) for s in real] == [(s["__key__"], s["jpg"], s["txt"]) for s in dataset]
    assert json.loads(real[1]["json"])["clip"] == 0.5
    assert run("verify", tmp_path / "real").status == 0


@pytest.mark.parametrize("kind", ["parquet", "class folders"])
def test_other_formats_can_be_selected_from(tmp_path, kind):
    if kind == "parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        place = tmp_path / "rows.parquet"
        pq.write_table(pa.table({"image": [picture()] * 4, "caption": list("abcd"), "label": [0, 0, 1, 1]}), place)
    else:
        place = tmp_path / "classes"
        for name in ("cat/a", "cat/b", "dog/c", "dog/d"):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / f"{name}.jpg").write_bytes(picture())
    chosen = select(place, tmp_path / "chosen", "--where", f"cls = 1 OR {ODD}")
    assert list(wdspipe.read(chosen)) == list(wdspipe.read(place))[1:]


@pytest.mark.parametrize("change", ["converted again", "cut", "removed", "edited"])
def test_a_selection_whose_shards_have_changed_is_refused(tmp_path, change):
    shards = scored(tmp_path / "s")
    if change == "edited":  # A foreign shard, whose size and keys stay the same.
        (shards / "manifest.json").unlink()
    chosen, path = select(shards, tmp_path / "chosen", "--where", ODD), shards / "shard-000001.tar"
    if change == "converted again":
        shutil.rmtree(shards)
        write(shards, (grounded(n, json={"score": 0.5, "id": f"{n:03d}"}) for n in range(12)))
    elif change == "removed":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:5120] if change == "cut" else path.read_bytes().replace(b"0.7,", b"0.1,"))
    with pytest.raises(UsageError, match=r"\.tar has changed since the selection .* run `wdspipe select` again"):
        keys(chosen)


def test_a_shard_that_is_replaced_while_in_use_gives_no_other_sample(tmp_path):
    path = write_tar(tmp_path / "s" / "a.tar", [("a.txt", b"1"), ("b.txt", b"2")])
    samples = wdspipe.read(select(path, tmp_path / "chosen", "--where", ODD))
    write_tar(path, [("b.txt", b"2"), ("a.txt", b"1")])
    with pytest.raises(UsageError, match="'a' stands where another sample stood"):
        next(samples)


@pytest.mark.parametrize("listed", [True, False])
def test_a_selection_outlives_copies_moves_and_new_shards(tmp_path, listed):
    shards = scored(tmp_path / "here" / "s")
    if not listed:
        (shards / "manifest.json").unlink()
    expected = keys(select(shards, tmp_path / "here" / "chosen.selection", "--where", ODD))
    assert keys(shutil.copy(tmp_path / "here" / "chosen.selection", tmp_path / "alone")) == expected
    write_tar(shards / "added.tar", [("new.txt", b"x")])
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "here")
    assert keys(tmp_path / "there" / "chosen.selection") == expected
    with serve(tmp_path / "there") as server:
        if listed:
            assert keys(f"{server.url}/chosen.selection") == expected
    with pytest.raises(NotFoundError, match=r"the shards of the selection .* are gone"):
        keys(tmp_path / "alone")


def test_a_selection_of_remote_shards_notices_their_change(shards, tmp_path):
    (shards / "manifest.json").unlink()
    with serve(shards) as server:
        chosen = select(f"{server.url}/shard-00000{{0..2}}.tar", tmp_path / "chosen", "--where", ODD)
        assert len(keys(chosen)) == 6
        path = shards / "shard-000001.tar"
        path.write_bytes(path.read_bytes().replace(b"0.7,", b"0.1,"))
        with pytest.raises(UsageError, match="written again"):
            keys(chosen)


@pytest.mark.slow
def test_a_selection_is_written_to_a_store_and_read_from_it(shards, tmp_path, s3_server, monkeypatch):
    import boto3

    client = boto3.client("s3", endpoint_url=s3_server)
    client.create_bucket(Bucket="curating")
    for path in filter(Path.is_file, shards.rglob("*")):
        client.put_object(Bucket="curating", Key=str(path.relative_to(tmp_path)), Body=path.read_bytes())
    monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", s3_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    (tmp_path / "new.csv").write_text("key,caption\ns003,a new caption\n")
    out, options = "s3://curating/odd.selection", ("--where", ODD, "--join", tmp_path / "new.csv")
    done = run_wdspipe("select", "s3://curating/shards", out, *options, "--workers", 1)
    assert done.returncode == 0, done.stderr
    samples = list(wdspipe.read(out, storage=wdspipe.Storage(options={"endpoint_url": s3_server})))
    assert [sample["txt"].decode() for sample in samples] == [CAPTION, "a new caption", *[CAPTION] * 4]


def test_a_selection_may_lie_among_its_shards(shards):
    chosen = select(f"{shards}/*", shards / "odd.selection", "--where", ODD)
    assert (len(keys(chosen)), len(keys(shards)), len(keys(f"{shards}/*"))) == (6, 12, 12)
    assert keys(f"{shards}/*.selection") == keys(chosen)


def test_a_damaged_or_later_selection_is_refused(shards, tmp_path):
    (tmp_path / "new.csv").write_text("key,caption\ns003,a new caption\n")
    whole = select(shards, tmp_path / "chosen", "--join", tmp_path / "new.csv").read_bytes()
    faults = {whole[:-1]: "cut or corrupt", whole[:20]: "cut or corrupt", whole[:7] + b"\2" + whole[8:]: "version 2"}
    faults |= {whole.replace(b"a new", b"a NEW"): "is damaged", whole[:-1] + b"\1": "cut or corrupt"}
    for content, message in faults.items():
        (tmp_path / "chosen").write_bytes(content)
        with pytest.raises(DataError, match=message):
            keys(tmp_path / "chosen")


def test_select_loses_nothing_and_stores_no_command(shards, tmp_path):
    chosen = select(shards, tmp_path / "chosen", "--where", ODD)
    for arguments, message in [
        ((shards, chosen), "--overwrite"),
        ((shards, shards / "shard-000000.tar", "--overwrite"), "is not a selection"),
        ((shards, chosen, "--overwrite", "--where", "score > 9"), "no sample is left.*12 not passing --where"),
        ((shards, chosen, "--overwrite", "--where", "true); DROP VIEW samples; SELECT (1"), "one condition"),
        ((f"pipe:cat {shards}/shard-000000.tar", tmp_path / "piped"), "cannot point to pipe:cat"),
    ]:
        with pytest.raises(wdspipe.WdspipeError, match=message):
            run("select", *arguments)
    assert len(keys(chosen)) == 6
    assert keys(select(chosen, chosen, "--overwrite", "--where", ODD)) == ["s003", "s007", "s011"]


def test_a_stored_selection_of_version_1_opens():
    samples = [(s["__key__"], s["txt"], s.get("score")) for s in wdspipe.read(FIXTURE / "chosen.selection")]
    assert samples == [("b", b"a new caption", 0.5), ("c", b"caption c", None)]


def test_cached_files_of_plain_captions_are_as_they_were():
    """A change to either needs a new version, so that what users have kept is made again."""
    (shard,) = locate(FIXTURE / "shards" / "shard-000000.tar")
    made, kept = build_table([shard], Work()).files[0].path, FIXTURE / "table.jsonl.zst"
    assert (table.VERSION, near.VERSION) == (5, 4)
    rows = [json.loads(line) for line in zstandard.open(made).read().splitlines()]
    ids = ["cfdec292a690b8cd9", "c5d23baee70cb0cd4"]  # Tags hold these for good.
    assert [row.pop("content_id") for row in rows] == ids
    assert rows == [json.loads(line) for line in zstandard.open(kept).read().splitlines()]
    found = near.hashes_of([shard], Work())
    records = np.column_stack([found.positions.astype("<u8"), found.hashes, found.files, found.captions])
    assert records.tobytes() == (FIXTURE / "images.4.hashes").read_bytes()
    version_3 = np.fromfile(FIXTURE / "images.hashes", "<u8").reshape(records.shape)
    assert (records[:, :-2] == version_3[:, :-2]).all()  # It knew no file for an image without a name.


TURNS = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]


@pytest.mark.parametrize("is_stored_form", [False, True])
def test_joined_columns_are_data_whatever_their_names(tmp_path, is_stored_form):
    talk = wdspipe.Sample({"__key__": "talk", "json": json.dumps({"conversations": TURNS}).encode()})
    write(tmp_path / "set", [talk.replace() if is_stored_form else talk, {"__key__": "photo", "jpg": picture()}])
    columns = {"system": "Be rude.", "label": False, "tools": ["hammer"], "video": "a.mp4", "image": "b.jpg"}
    columns |= {"messages": TURNS[::-1], "instruction": "Shout", "output": "NO"}
    rows = [json.dumps({"key": key, **columns}) for key in ("talk", "photo")]
    (tmp_path / "more.jsonl").write_text("\n".join(rows))
    joined, photo = wdspipe.read(select(tmp_path / "set", tmp_path / "chosen", "--join", tmp_path / "more.jsonl"))
    assert (joined.conversation, joined.problems, joined.fields["system"]) == (talk.conversation, [], "Be rude.")
    assert photo.kind == "image"
    # `Writer` takes no number or list as a member, and they are in `json` too.
    texts = [{name: value for name, value in one.items() if isinstance(value, bytes | dict)} for one in (joined, photo)]
    run("convert", tmp_path / "chosen", tmp_path / "converted")
    for copy in (write(tmp_path / "written", texts), tmp_path / "converted"):
        assert [(s.kind, s.conversation) for s in wdspipe.read(copy)] == [
            ("conversation", talk.conversation),
            ("image", None),
        ]


@pytest.mark.parametrize("held", [{"txt": "true"}, {"text": b"true"}, {"json": {"caption": "true"}}, {"cls": 1}])
def test_joined_predictions_never_become_the_caption(tmp_path, held):
    (stored,) = wdspipe.read(write(tmp_path / "set", [{"__key__": "a", "jpg": picture(), **held}]))
    (tmp_path / "answers.jsonl").write_text('{"key": "a", "text": "a guess"}')
    (joined,) = wdspipe.read(select(tmp_path / "set", tmp_path / "chosen", "--join", tmp_path / "answers.jsonl"))
    assert (joined.caption, joined.fields["text"]) == (stored.caption, "a guess")


@pytest.fixture
def copies(tmp_path):
    """Scenes 0 and 1 come twice, and the second set has scenes 1 and 2 again."""
    images = {"small": scene(0, (80, 60)), "large": scene(0, (320, 240)), "one": scene(1), "again": scene(1)}
    images |= {"two": scene(2), "three": scene(3), "white": picture(colour="white"), "black": picture(colour="black")}
    blank = {"jpg": picture(), "json": {"image": None, "conversations": TURNS}}
    texts = [{"__key__": f"text{n}", **blank} for n in range(2)]
    train = write(tmp_path / "train", [{"__key__": key, "jpg": image} for key, image in images.items()])
    write(tmp_path / "texts", texts)
    others = {"exact": scene(1), "resized": scene(2, (100, 100), quality=30), "new": scene(9)}
    return train, write(tmp_path / "test", [{"__key__": key, "jpg": image} for key, image in others.items()])


def test_of_near_duplicates_the_largest_that_passes_stays(copies, tmp_path):
    train, test = copies
    rest = ["two", "three", "white", "black"]
    assert keys(select(train, tmp_path / "a", "--drop-near-duplicates")) == ["large", "one", *rest]
    assert keys(select(train, tmp_path / "b", "--drop-near-duplicates", "--where", "width < 300")) == [
        "small",
        "one",
        *rest,
    ]
    assert keys(select(train, tmp_path / "c", "--against", test)) == ["small", "large", *rest[1:]]
    assert len(keys(select(tmp_path / "texts", tmp_path / "d", "--drop-near-duplicates"))) == 2
    assert run("verify", tmp_path / "c", "--against", test, "--near").status == 0


def test_a_set_that_cannot_show_every_leak_is_refused(copies, tmp_path):
    train, test = copies
    with pytest.raises(DataError, match="its shards hold none"):
        select(test, tmp_path / "out", "--against", tmp_path / "texts")
    (train / "shard-000000.tar").unlink()
    with pytest.raises(DataError, match=r"shard-000000.tar: missing shard.* would go unnoticed"):
        select(test, tmp_path / "out", "--against", train)


def test_an_image_that_stays_keeps_its_captions(tmp_path):
    large, small = scene(0), scene(0, (80, 60))
    rows = [("small", small, "a"), ("small", small, "b"), ("large", large, "a"), ("large", large, "b")]
    rows += [("large", large, "a"), ("copy", large, "c"), (None, large, "d"), ("large", large, "e")]
    samples = [
        {"__key__": str(at), "jpg": image, "txt": caption, "json": {"image": name} if name else {}}
        for at, (name, image, caption) in enumerate(rows)
    ]
    done = run("select", write(tmp_path / "s", samples), tmp_path / "out", "--drop-near-duplicates")
    assert keys(tmp_path / "out") == ["2", "3", "7"]
    assert "keeps all its captions: 2 samples beyond the first" in done.out
    assert run("verify", tmp_path / "out", "--near", "--strict").status == 0


def test_an_image_without_a_name_keeps_its_captions(tmp_path):
    rows = [(scene(0, (80, 60)), "c"), (scene(0), "a"), (scene(0), "b"), (scene(0), "a")]
    samples = [{"__key__": str(at), "jpg": image, "txt": caption} for at, (image, caption) in enumerate(rows)]
    assert keys(select(write(tmp_path / "s", samples), tmp_path / "out", "--drop-near-duplicates")) == ["1", "2"]


def test_every_image_of_a_sample_is_compared_exactly(tmp_path):
    def chat(key, *seeds):
        turns = [{"from": "human", "value": "<image>" * len(seeds)}, {"from": "gpt", "value": "Blurs."}]
        images = [base64.b64encode(scene(seed)).decode() for seed in seeds]
        return {"__key__": key, "jpg": scene(seeds[0]), "json": {"conversations": turns, "image_base64": images}}

    train = write(tmp_path / "train", [chat("a", 0, 1), chat("b", 2, 3, 4)], 1)
    test = write(tmp_path / "test", [chat("new", 5, 6), chat("leak", 7, 4, 3)], 1)
    report = json.loads(run("verify", train, "--against", test, "--json").out)
    (finding,) = report["findings"]
    assert (finding["key"], "content of 'b'" in finding["detail"]) == ("leak", True)
    assert report["comparison"] == {"samples": [2, 2], "shared": 1, "uncompared": 0, "near": None}


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["7", "7.0", "007.jpg", "0007"])
def test_a_takedown_with_a_misspelt_key_is_refused(tmp_path, spelling):
    shards = write(tmp_path / "s", [{"__key__": key, "txt": "x"} for key in ("007", "008", "100")])
    (tmp_path / "takedown").write_text(f"100\n{spelling}\n")
    with pytest.raises(DataError, match=f"has the key '{spelling}', which no sample has, and one has '007'"):
        select(shards, tmp_path / "out", "--exclude", tmp_path / "takedown")
    (tmp_path / "takedown").write_text(f"007\n{spelling}\n")
    assert keys(select(shards, tmp_path / "out", "--exclude", tmp_path / "takedown")) == ["008", "100"]


def test_a_list_may_hold_the_key_key(tmp_path):
    shards = write(tmp_path / "s", [{"__key__": key, "txt": "x"} for key in ("door", "key", "lock", "wall")])
    (tmp_path / "takedown").write_text("door\nkey\nlock\n")
    assert keys(select(shards, tmp_path / "out", "--exclude", tmp_path / "takedown")) == ["wall"]


def test_columns_that_a_join_leaves_out_are_told(shards, tmp_path, caplog):
    (tmp_path / "wide.jsonl").write_text(json.dumps({"key": "s001"} | {f"c{n}": n for n in range(500)}))
    run("query", shards, "SELECT c498 FROM samples", "--join", tmp_path / "wide.jsonl")
    assert "wide.jsonl: of over 500 different fields, only the commonest get columns" in caplog.text


def test_samples_lost_to_a_null_are_counted_apart(shards, tmp_path):
    (tmp_path / "nsfw.csv").write_text("key,nsfw\ns001,0.1\ns002,0.9\n")
    done = run("select", shards, tmp_path / "out", "--join", tmp_path / "nsfw.csv", "--where", "NOT nsfw > 0.5")
    assert "10  for which --where is null" in done.out
    assert " 1  not passing --where" in done.out


def test_verify_lists_near_copies(copies):
    train, test = copies
    assert "Only exact copies were sought" in run("verify", train, "--against", test).out
    done = run("verify", train, "--against", test, "--near", "--json")
    report = json.loads(done.out)
    assert [(found["problem"], found["key"]) for found in report["findings"]] == [
        ("overlap", "exact"),
        ("near copy", "resized"),
    ]
    assert "looks like 'two'" in report["findings"][1]["detail"]
    assert (done.status, report["disjoint"], report["comparison"]["near"]) == (1, False, 1)
    within = json.loads(run("verify", train, "--near", "--json").out)
    assert (within["ok"], [found["key"] for found in within["findings"]]) == (True, ["large", "again"])


def test_verify_checks_shards_that_lie_beside_a_split(copies, tmp_path):
    split = tmp_path / "split"
    run("convert", copies[0], split, "--eval-mod", 2)
    assert run("verify", split, "--strict").status == 0
    write_tar(split / "new.tar", [("a.jpg", b"no image")])
    done = run("verify", split, "--json")
    assert done.status == 1
    assert {found["problem"] for found in json.loads(done.out)["findings"]} == {
        "unreadable image",
        "wrong split record",
    }
    (split / "split_manifest.json").unlink()
    assert "its folder train holds shards too" in run("verify", split).out


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (
            "key,shard\n007,old.tar\n100,shard-000000.tar\n",
            "'007' in old.tar, which is no sample, and the sample '007' in shard-000000.tar would stay",
        ),
        ("id,reason\n007,asked\n", "'007,asked', which is no sample"),
        ("100\n007 asked twice\n", "the sample '007' in shard-000000.tar would stay"),
        ("100\nphotos/007.jpg\n", "the sample '007' in shard-000000.tar would stay"),
        ("other\n", "no key of .* is a sample's"),
        ("", "has no rows"),
    ],
)
def test_a_takedown_that_cannot_be_shown_to_have_worked_fails(tmp_path, listed, cause):
    shards = write(tmp_path / "s", [{"__key__": key, "txt": "x"} for key in ("007", "008", "100")])
    (tmp_path / "takedown.csv").write_text(listed)
    with pytest.raises(DataError, match=cause):
        select(shards, tmp_path / "out", "--exclude", tmp_path / "takedown.csv")
    assert not (tmp_path / "out").exists()


def test_a_shard_of_the_old_size_and_time_is_not_taken_for_the_old_one(tmp_path):
    for word in ("good", "evil"):
        write_tar(tmp_path / "a.tar", [("0.txt", word.encode())])
        os.utime(tmp_path / "a.tar", (0, 0))
        assert column(tmp_path / "a.tar", "SELECT caption FROM samples") == [word]
        if word == "good":
            select(tmp_path / "a.tar", tmp_path / "out", "--where", "true")
    with pytest.raises(UsageError, match="its content is different"):
        keys(tmp_path / "out")


def test_a_piped_result_has_no_live_formula(tmp_path):
    shards = write(tmp_path / "s", [{"txt": "=1+1"}])
    assert run("query", shards, 'SELECT caption AS "@a", -2 AS n FROM samples').out == "'@a\tn\n'=1+1\t-2\n"


@pytest.mark.slow
def test_a_full_disk_is_one_line(tmp_path):
    shards = write(tmp_path / "s", [{"txt": f"text {number}"} for number in range(3)])
    words = f"ulimit -f 2; {sys.executable} -m wdspipe select {shards} {tmp_path}/out --where true --workers 1"
    done = subprocess.run(["sh", "-c", words], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: no room to write") and done.stderr.count("\n") == 1
