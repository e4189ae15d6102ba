"""The report and the printed summary show how a source was read."""

import json

from tests.convert.helpers import captioned, put, put_pictures, tree
from tests.convert.test_reruns import interrupt
from tests.curate.kit import run
from wdspipe.convert import convert


def test_it_shows_a_sample_with_boxes_and_what_was_assumed_and_unused(tmp_path):
    put_pictures(tmp_path / "in", *(f"{name}.jpg" for name in "abcdefg"))
    put(tmp_path / "in/phone.heic", "?")
    box = {"caption": "a \x1b[31mred\nkite", "boxes": [[10, 20, 50, 60]] * 5, "spans": [[11, 15]] * 5, "split": "test"}
    rows = [{"image": f"{name}.jpg", "caption": "sky", "boxes": [], "spans": [], "split": "train"} for name in "ab"]
    source = put(tmp_path / "in/rows.jsonl", [*rows, {"image": "c.jpg", **box}])
    command = "convert", source, tmp_path / "out", "--box-format", "xyxy", "--split", "train,test,val", "--workers", 1
    printed = run(*command).out
    assert "  000000000  a.jpg, 200 x 100  (jpg, txt, boxes.pyd, spans.pyd, json)\n    caption    sky\n" in printed
    assert '    box        (10, 20) to (50, 60)  "kite"\n               and 1 more\n' in printed
    assert "Left unused 5 files\n  4  .jpg: in/d.jpg, in/e.jpg, in/f.jpg, ...\n  1  .heic: in/phone.heic\n" in printed
    assert "Assumed\n" in printed and "split val" in printed and "\x1b" not in printed
    report = json.loads(run(*command, "--json").out)
    assert (report["reused"], report["unused"], len(report["assumed"])) == (1, {".jpg": 4, ".heic": 1}, 1)
    assert [sample.get("box_count") for sample in report["first_samples"]] == [None, 5]


def test_unused_files_are_the_same_after_an_interruption_and_never_the_output(tmp_path):
    source = captioned(tmp_path / "in", 60).parent
    put(source / "notes.pdf", "?")
    whole = convert(source, tmp_path / "whole", workers=1, shard_samples=10)
    interrupt(source, source / "shards", 40, shard_samples=10)
    assert convert(source, source / "shards", workers=2, shard_samples=10).unused == whole.unused == {".pdf": 1}
    assert tree(source / "shards") == tree(tmp_path / "whole")
    assert not convert(source, dry_run=True, workers=1, limit=1).unused


def test_turns_are_shown_with_their_images(tmp_path):
    put_pictures(tmp_path, "a.jpg", "b.jpg")
    turns = [{"role": "user", "content": "<image><image>Alike?"}, {"role": "assistant", "content": "No."}]
    source = put(tmp_path / "chats.jsonl", [{"images": ["a.jpg", "b.jpg"], "messages": turns}])
    printed = run("convert", source, "--dry-run", "--workers", 1).out
    assert "2 images" in printed and "    user       <image><image>Alike?\n    assistant  No.\n" in printed


def test_the_command_and_the_function_take_the_same_settings(tmp_path):
    source = captioned(tmp_path / "in", 20)
    (tmp_path / "empty").mkdir()
    folders = [tmp_path / "empty", tmp_path / "in"]
    typed = "-n 16 --eval-mod 2 --no-near --shard-size 20KiB --max-aspect 2.5 --ignore-fields a,b --shuffle --workers 1"
    run("convert", source, tmp_path / "typed", "--images", folders[0], "--images", folders[1], *typed.split())
    settings = {"limit": 16, "eval_mod": 2, "near": False, "shard_size": 20480, "max_aspect": 2.5, "shuffle": True}
    report = convert(source, tmp_path / "called", images=folders, ignore_fields=["a", "b"], workers=1, **settings)
    assert report.samples == 16 and report.shards > 2
    assert tree(tmp_path / "typed") == tree(tmp_path / "called")
