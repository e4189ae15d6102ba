"""What holds for an output folder, whichever of `Writer`, `convert` and `ground` writes it."""

import json
import random
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import wdspipe
from tests.convert.helpers import captioned, noise, put, samples_in, tree
from tests.convert.test_reruns import interrupt
from tests.storage.hub import REPOSITORY, serve_hub
from wdspipe.convert import convert
from wdspipe.ground.pipeline import ground
from wdspipe.inspect.verify.verification import verify_sets
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.members import encode_member
from wdspipe.shards.writing.card import JsonTyping
from wdspipe.sources import Record, Source
from wdspipe.storage.upload import Destination


class Rows(Source):
    def __init__(self, infos):
        super().__init__()
        self.infos = infos

    def records(self):
        for number, info in enumerate(self.infos):
            if isinstance(info, Exception):
                raise info
            yield Record(image=noise(number), caption=f"row {number}", info=info)


def by_writer(out, infos, **options):
    with wdspipe.Writer(out, **options) as writer:
        for record in Rows(infos).records():
            writer.write({"jpg": record.image, "txt": record.caption, "json": record.info})


def by_convert(out, infos, **options):
    convert(Rows(infos), out, workers=1, **options)


@pytest.fixture(params=["writer", "convert", "ground"])
def write(request, tmp_path, monkeypatch):
    def detect(subjects, batch_size):
        if "row 99" in subjects[0][1]:
            raise wdspipe.DataError("the disk has failed")
        return [{"boxes.pyd": np.zeros((0, 4)), "spans.pyd": np.zeros((0, 2))}] * len(subjects)

    def by_ground(out, infos, **options):
        with wdspipe.Writer(tmp_path / "plain", overwrite=True) as writer:
            for number, info in enumerate(infos):
                fails = isinstance(info, Exception)
                writer.write(
                    {"jpg": noise(number), "txt": f"row {99 if fails else number}", "json": {} if fails else info}
                )
        detector = SimpleNamespace(pixels=lambda image: None, detect=detect)
        monkeypatch.setattr("wdspipe.ground.detectors.load_detector", lambda *_, **__: detector)
        ground(locate(tmp_path / "plain"), out, batch_size=1, **options)

    return {"writer": by_writer, "convert": by_convert, "ground": by_ground}[request.param]


def hugging_face(folder, tmp_path):
    import datasets

    return datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))


LATE = {"boxes": [{"at": [1, 0.1234567890123]}], "note": "é", "score": 0.5, "any": {"b": [1]}, "id": "x"}
INFOS = [{"boxes": [], "note": None, "score": 1, "any": {"a": 1}, "id": 7}] * 6 + [LATE]


@pytest.mark.slow
@pytest.mark.parametrize("shard_samples", [100, 3])
def test_hugging_face_loads_json_that_the_first_samples_do_not_foretell(write, tmp_path, shard_samples):
    write(tmp_path / "out", INFOS, shard_samples=shard_samples)
    loaded = hugging_face(tmp_path / "out", tmp_path)["train"]
    assert list(loaded["json"]) == INFOS
    assert (loaded[6]["txt"], loaded[6]["jpg"].size, loaded[6]["__key__"]) == ("row 6", (24, 16), "000000006")


@pytest.mark.slow
def test_hugging_face_loads_a_split_that_has_grown_and_images_of_any_suffix(tmp_path):
    by_convert(tmp_path / "split", [{"a": 1}] * 9, eval_mod=2)
    by_convert(tmp_path / "split", [{"b": "x"}] * 9, append=True)
    for side, rows in hugging_face(tmp_path / "split", tmp_path).items():
        assert list(rows["json"]) == [sample["json"] for sample in samples_in(tmp_path / "split" / side)]
    with wdspipe.Writer(tmp_path / "mixed") as writer:
        writer.write({"jpg": noise(0), "cls": 1})
        writer.write({"png": noise(1, format="PNG"), "cls": 2})
    first, second = hugging_face(tmp_path / "mixed", tmp_path)["train"]
    assert (first["jpg"].format, first["png"], second["png"].format, second["cls"]) == ("JPEG", None, "PNG", 2)


@pytest.mark.skipif(not shutil.which("tar"), reason="needs GNU tar")
@pytest.mark.parametrize("count", [6, 8, 9])
def test_gnu_tar_deletes_one_sample_and_harms_no_other(write, tmp_path, count):
    write(tmp_path / "out", [{}] * count)
    shard = shutil.copy(tmp_path / "out/shard-000000.tar", tmp_path)
    before = [sample | {"__url__": ""} for sample in wdspipe.read(shard)]
    subprocess.run(["tar", "--delete", "-f", shard, "--wildcards", "000000001.*"], check=True)
    assert [sample | {"__url__": ""} for sample in wdspipe.read(shard, on_error="raise")] == before[:1] + before[2:]


def test_the_type_of_json_does_not_depend_on_how_it_is_written():
    draw = random.Random(0)
    values = [None, True, 1, 2**70, -0.5, 1e30, 'a", "b\\', "\ud800", [], [1], [[0.5], []], {}, {"a": 1}, {"a": "x"}]
    for _ in range(500):
        rows = [{"(k\ud800": draw.choice(values), "é": [draw.choice(values)]} for _ in range(2)]
        usual, compact = JsonTyping(), JsonTyping()
        for row in [rows[0], rows[0] | {"é": rows[1]["é"]}, rows[1]]:
            usual.add(encode_member("json", row))
            compact.add(json.dumps(row, separators=(",", ":")).encode())
        assert usual.type == compact.type != "json"


def test_deep_or_wide_json_leaves_the_card_small(tmp_path):
    deep = json.loads('{"a":' * 400 + "1" + "}" * 400)
    by_writer(tmp_path, [{"deep": deep, "wide": dict.fromkeys(map(str, range(5000)), 1)}])
    assert (tmp_path / ".huggingface.yaml").stat().st_size < 1000


def test_overwriting_a_split_leaves_nothing_of_it(write, tmp_path):
    by_convert(tmp_path / "out", [{}] * 9, eval_mod=2)
    write(tmp_path / "out", [{}] * 3, overwrite=True)
    write(tmp_path / "fresh", [{}] * 3)
    assert tree(tmp_path / "out") == tree(tmp_path / "fresh")
    assert not (tmp_path / "out/train").exists()


def test_shards_beside_a_forgotten_split_are_what_verify_checks(tmp_path):
    by_convert(tmp_path / "out", [{}] * 9, eval_mod=2)
    by_writer(tmp_path / "new", [{}] * 3)
    shutil.copytree(tmp_path / "new", tmp_path / "out", dirs_exist_ok=True)
    assert verify_sets([str(tmp_path / "out")]).samples == 3


@pytest.mark.parametrize("good", [0, 60])
def test_the_old_set_stays_when_its_replacement_fails(write, tmp_path, good):
    write(tmp_path / "out", [{"old": 1}] * 5, shard_samples=2)
    before = tree(tmp_path / "out")
    with pytest.raises(wdspipe.DataError, match="the disk has failed"):
        write(
            tmp_path / "out", [{}] * good + [wdspipe.DataError("the disk has failed")], shard_samples=2, overwrite=True
        )
    assert tree(tmp_path / "out") == before


def test_a_source_with_nothing_usable_replaces_nothing(tmp_path):
    by_convert(tmp_path / "out", [{}] * 5)
    before = tree(tmp_path / "out")
    with pytest.raises(wdspipe.DataError, match="missing image"):
        convert(put(tmp_path / "bad.csv", "image,caption\nabsent.jpg,a square\n"), tmp_path / "out", overwrite=True)
    assert tree(tmp_path / "out") == before


@pytest.mark.slow
@pytest.mark.parametrize("room", [10**12, 25_000])
def test_an_interrupted_replacement_goes_on_whether_or_not_there_was_room_for_both(tmp_path, monkeypatch, room):
    source, out = captioned(tmp_path / "source", 40), tmp_path / "out"
    convert(source, tmp_path / "fresh", workers=1, shard_samples=3)
    by_convert(out, [{}] * 5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room))
    interrupt(source, out, 15, shard_samples=3, overwrite=True)
    if room == 10**12:
        assert len(list(wdspipe.read(out))) == 5
    else:
        with pytest.raises(wdspipe.DataError, match="is being replaced"):
            list(wdspipe.read(out))
    assert convert(source, out, workers=2, shard_samples=3).reused == 5
    assert tree(out) == tree(tmp_path / "fresh")


@pytest.mark.parametrize("how", ["overwrite", "append"])
def test_a_source_that_fails_late_costs_nothing_even_without_room_for_both(tmp_path, monkeypatch, how):
    by_convert(tmp_path, [{}] * 5)
    before = tree(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    with pytest.raises(wdspipe.DataError, match="cut off"):
        by_convert(tmp_path, [{}] * 200 + [wdspipe.DataError("cut off")], shard_samples=2, **{how: True})
    assert tree(tmp_path) == before


def test_shards_that_a_refused_append_has_sent_early_are_taken_back(tmp_path, monkeypatch):
    source, out = captioned(tmp_path / "source", 40), tmp_path / "out"
    by_convert(out, [{}] * 5)
    before = tree(out)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))

    def refuse(kind, done, total):
        if (out / "shard-000003.tar").exists():
            raise wdspipe.DataError("cut off")

    with pytest.raises(wdspipe.DataError, match="cut off"):
        convert(source, out, workers=1, shard_samples=3, append=True, progress=refuse)
    assert tree(out) == before


@pytest.mark.parametrize("failing", ["shard-000000.tar", "shard-000001.tar", "manifest.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_writer_whose_upload_fails_says_so_and_sends_the_rest_later(tmp_path, monkeypatch, failing, overwrite):
    url, upload = f"memory://{tmp_path.parent.name}-{tmp_path.name}", Destination._upload

    def refusing(self, file, system, path):
        if path.endswith(failing):
            raise PermissionError("refused")
        upload(self, file, system, path)

    if overwrite:
        by_writer(url, [{}] * 3)
    writer = wdspipe.Writer(url, shard_samples=1, overwrite=overwrite)
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "_upload", refusing)
        writer.write({"txt": "a"})
        with pytest.raises(OSError):
            writer.write({"txt": "b"})
            writer.close()
        for _ in range(2):
            with pytest.raises(OSError, match=r"is kept in .*close\(\) again"):
                writer.close()
    writer.close()
    lost = failing == "shard-000000.tar" and not overwrite  # The call that wrote "b" raised.
    assert [sample["txt"] for sample in samples_in(url)] == (["a"] if lost else ["a", "b"])


def test_a_writer_that_is_refused_leaves_the_open_one_alone(tmp_path):
    with wdspipe.Writer(tmp_path, shard_samples=1) as writer:
        for word in "ab":
            writer.write({"txt": word})
        with pytest.raises(wdspipe.UsageError, match="is not empty"):
            wdspipe.Writer(tmp_path)
    assert len(samples_in(tmp_path)) == 2


def test_a_writer_that_is_dropped_unclosed_warns(tmp_path, caplog):
    by_writer(tmp_path, [{}] * 3)
    wdspipe.Writer(tmp_path, overwrite=True).write({"txt": "lost"})
    assert "was never closed, so that folder still holds its old set" in caplog.text
    assert len(samples_in(tmp_path)) == 3


def test_a_writer_that_was_never_closed_gives_way_to_the_next(tmp_path):
    forgotten = wdspipe.Writer(tmp_path)
    forgotten.write({"txt": "lost"})
    by_writer(tmp_path, [{}], overwrite=True)
    with pytest.raises(wdspipe.UsageError, match="closed"):
        forgotten.write({"txt": "late"})
    with pytest.raises(wdspipe.UsageError, match="a later Writer has taken over"):
        forgotten.close()
    assert [sample["txt"] for sample in samples_in(tmp_path)] == ["row 0"]


@pytest.mark.slow
def test_the_hub_gets_the_same_files_in_few_commits(write, tmp_path):
    write(tmp_path / "local", [{}] * 60, shard_samples=1)
    with serve_hub(tmp_path / "hub") as hub:
        put(tmp_path / "hub/.gitattributes", "")
        write(REPOSITORY, [{}] * 60, shard_samples=1)
        assert tree(tmp_path / "hub") == tree(tmp_path / "local") | {".gitattributes": b""}
        assert len(hub.commits) <= 3
        assert hub.commits[-1][-1][1] == "manifest.json"
        hub.commits.clear()
        write(REPOSITORY, [{}] * 2, overwrite=True)
        assert len(hub.commits) == 2
        assert len(list(wdspipe.read(REPOSITORY, on_error="raise"))) == 2
    assert not (tmp_path / "hub/shard-000001.tar").exists()


@pytest.mark.slow
def test_a_conversion_to_the_hub_resumes_waits_out_trouble_and_appends(tmp_path):
    source, more = captioned(tmp_path / "source", 30), captioned(tmp_path / "more", 5, captions=2)
    settings = {"shard_samples": 2, "eval_mod": 3}
    convert(source, tmp_path / "local", workers=1, **settings)
    convert(more, tmp_path / "local", workers=1, append=True)
    with serve_hub(tmp_path / "hub") as hub:
        interrupt(source, f"{REPOSITORY}/data", 10, **settings)
        faults = iter([429, 503])
        hub.commit_fault = lambda: next(faults, None)
        assert convert(source, f"{REPOSITORY}/data", workers=2, **settings).reused == 5
        for _ in range(2):
            convert(more, f"{REPOSITORY}/data", workers=1, append=True)
        assert len(hub.commits) == 3
        hub.access = "private"
        with pytest.raises(OSError, match="private"):
            convert(source, f"{REPOSITORY}/other", workers=1)
    assert tree(tmp_path / "hub/data") == tree(tmp_path / "local")
    assert json.loads((tmp_path / "hub/data/split_manifest.json").read_text())["disjoint"]
