"""Every field of a source is used, listed or refused, and a refusal's hint gives the right result."""

import copy
import json
import random
import re
import shlex

import pytest

import wdspipe
from tests.convert.helpers import put
from tests.sources.test_accounting import COCO
from tests.sources.test_annotation_tools import BOX, cvat, labelme, lay_out, region, task, voc
from tests.sources.test_conversations import PLAIN, messages, sharegpt, typed
from tests.sources.test_exports import parquet
from tests.support import picture, write_tar
from wdspipe.convert import convert
from wdspipe.errors import BadSample, UsageError, WdspipeError

ASKED = {"image": "a.jpg", "question": "Which is red?"}
CORNERS = {"xmin": 20, "ymin": 10, "xmax": 120, "ymax": 60}
CENTRE = {"x": 70, "y": 35, "width": 100, "height": 50}
RECT = {"name": "rect", "x": 20, "y": 10, "width": 100, "height": 50}
GROUNDED = {"messages": messages("Find <ref-object>", "<bbox>"), "image": "a.jpg"}
VALID = {
    "messages": [{"messages": typed({"type": "image"}), "images": ["a.jpg"]}],
    "openai": [{"messages": typed({"type": "image_url", "image_url": {"url": "a.jpg"}})}],
    "sharegpt": [{"conversations": sharegpt(("human", "Why?"), ("gpt", "So.")), "image": "a.jpg"}],
    "pairs of turns": [{"texts": [{"user": "Why?", "assistant": "So."}], "images": ["a.jpg"]}],
    "question": [ASKED | {"answer": "The ball."}],
    "preference": [{"image": "a.jpg", "prompt": PLAIN[:1], "chosen": PLAIN[1:], "rejected": messages("", "No.")[1:]}],
    "swift": [GROUNDED | {"objects": {"ref": ["cat"], "bbox": [[20, 10, 120, 60]]}}],
    "old swift": [GROUNDED | {"objects": [{"caption": "cat", "bbox": [20, 10, 120, 60]}]}],
    "captions": [{"image": "a.jpg", "caption": "a cat"}],
    "objects": [{"image": "a.jpg", "box_format": "xyxy", "objects": [{"name": "cat", "bbox": CORNERS}]}],
    "columns of objects": [{"image": "a.jpg", "objects": {"category": ["cat"], "bbox": [[20, 10, 100, 50]]}}],
    "odvg": [{"filename": "a.jpg", "detection": {"instances": [{"bbox": [20, 10, 120, 60], "category": "cat"}]}}],
    "createml": [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": CENTRE}]}],
    "visual genome": [{"image_id": "a", "regions": [{"phrase": "a cat", **CENTRE}]}],
    "paligemma": [{"image": "a.jpg", "prefix": "caption en", "suffix": "a cat"}],
    "coco": {name: rows[:1] for name, rows in COCO.items()},
    "labelme": labelme(imagePath="a.jpg"),
    "via": {"a.jpg1": {"filename": "a.jpg", "regions": [{"shape_attributes": RECT, "region_attributes": {}}]}},
    "label studio": [task("/data/upload/1/a.jpg", region())],
}
ONLY_HOLDERS = {"via": {(), ("a.jpg1", "regions", 0, "region_attributes")}}
"""Objects whose every field is data: an image, or an attribute that may name regions."""


@pytest.fixture
def run(tmp_path):
    """Converts files beside two images, and gives the samples and the report."""

    def run(files, *hint, **settings):
        lay_out(tmp_path / "in", {"a.jpg": None, "b.jpg": picture((60, 90))} | files)
        settings |= {name[2:].replace("-", "_"): value for name, value in zip(hint[::2], hint[1::2], strict=True)}
        report = convert(tmp_path / "in" / next(iter(files)), tmp_path / "out", overwrite=True, workers=0, **settings)
        return list(wdspipe.read(tmp_path / "out")), report

    return run


def meaning(samples):
    return [(sample.text, sample.regions, sample.label, sample.rejected) for sample in samples]


def places(value, path=()):
    """The path to every object in some JSON."""
    yield from [path] if isinstance(value, dict) else []
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(inner, (*path, key))


def hint_in(error, option):
    """The options of a message, from this one on, as a shell would split them."""
    return shlex.split(re.search(rf"{option} .*?(?=[;,] |$)", str(error))[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", VALID)
def test_a_field_added_at_any_level_is_listed_or_refused(run, kind):
    file, rng = "a.json" if kind == "labelme" else "rows.json", random.Random(kind)
    before = meaning(run({file: VALID[kind]})[0])
    for path in set(places(VALID[kind])) - ONLY_HOLDERS.get(kind, set()):
        name = "".join(rng.choices("bcdfghjk", k=6))
        place = source = copy.deepcopy(VALID[kind])
        for key in path:
            place = place[key]
        place[name] = rng.choice([0, 0.5, False, "words", ["a"], {"from": 1}])
        try:
            samples, report = run({file: source})
        except UsageError as error:
            assert hint_in(error, "--ignore-fields") == ["--ignore-fields", name], path
            samples, report = run({file: source}, "--ignore-fields", name)
        else:
            assert any(unread.endswith(name) for unread in report.unread), path
        assert meaning(samples) == before, path


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("rotation", {"c.json": COCO | {"annotations": [COCO["annotations"][0] | {"attributes": {"rotation": 30}}]}}),
        ("category_name", {"c.json": COCO | {"annotations": [COCO["annotations"][0] | {"category_name": "dog"}]}}),
        ("angle", {"a.xml": voc().replace("</bndbox>", "<angle>0.4</angle></bndbox>")}),
        ("robndbox", {"a.xml": voc().replace("</bndbox>", "</bndbox><robndbox><cx>1</cx></robndbox>")}),
        ("skew", {"c.xml": cvat(('name="a.jpg"', BOX.replace("<box", '<box skew="4"')))}),
        ("angle", {"t.csv": "image,class,x1,y1,x2,y2,angle,box_format\na.jpg,cat,20,10,120,60,45,xyxy\n"}),
    ],
)
def test_what_may_turn_or_rename_a_box_is_refused(run, name, files):
    if "c.json" in files:
        files = {"c.json": files["c.json"] | {"images": COCO["images"][:1]}}
    with pytest.raises(UsageError, match=f"--ignore-fields {name}$"):
        run(files)
    assert run(files, ignore_fields=name)[0][0].regions[0].phrase == "cat"


def test_a_turn_of_nothing_is_harmless(run):
    row = COCO["annotations"][0] | {"attributes": {"rotation": 0.0, "shade": "grey"}, "category_name": "cat"}
    assert run({"c.json": COCO | {"images": COCO["images"][:1], "annotations": [row]}})[0][0].caption == "cat"


def test_two_lists_of_names_must_agree(tmp_path):
    files = {"images/a.jpg": None, "labels/a.txt": "0 .5 .5 .2 .2", "data.yaml": "names: [cat, dog]"}
    source = lay_out(tmp_path, files | {"labels/classes.txt": "dog\ncat"})
    with pytest.raises(UsageError, match="name the classes differently"):
        convert(source, dry_run=True, workers=0)
    assert convert(source / "data.yaml", dry_run=True, workers=0).first_samples[0]["caption"] == "cat"


@pytest.mark.parametrize("flag", [{"weight": "0"}, {"train": "False"}, {"step_loss_mask": 0}, {"loss": "no"}])
def test_a_flag_masks_an_answer_however_it_is_spelled(run, flag):
    turns = messages("A?", "Wrong", "B?", "Right")
    turns[1] |= flag
    (sample,), _ = run({"t.jsonl": [{"messages": turns}]})
    assert [turn.get("weight") for turn in sample.messages] == [None, 0, None, None]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("loss_scale", {"messages": PLAIN, "loss_scale": 0}),
        ("content", {"messages": [PLAIN[0] | {"value": "How?"}, PLAIN[1]]}),
    ],
)
def test_a_rows_own_weight_and_a_turns_second_text_are_refused(run, name, row):
    with pytest.raises(UsageError, match=f"--ignore-fields {name}$"):
        run({"t.jsonl": [row]})


def test_a_fractional_weight_costs_its_row_and_going_without_it_keeps_the_masks(run):
    rows = [{"messages": messages("A?", "Wrong", "B?", "Right")} for _ in range(3)]
    rows[0]["messages"][1]["weight"], rows[0]["messages"][3]["weight"] = 0, 0.5
    samples, report = run({"t.jsonl": rows})
    assert len(samples) == 2 and "--ignore-fields weight" in report.examples[0]
    samples, _ = run({"t.jsonl": rows}, ignore_fields="weight")
    assert [turn.get("weight") for turn in samples[0].messages] == [None, 0, None, None]


def test_the_hint_for_other_peoples_shards_mends_them(tmp_path):
    row = {"messages": [PLAIN[0], PLAIN[1] | {"loss_scale": 0.1}], "topic": "cats"}
    shard = write_tar(tmp_path / "s.tar", [("a.jpg", picture()), ("a.json", json.dumps(row).encode())])
    with pytest.raises(BadSample, match="convert with --ignore-fields loss_scale"):
        next(wdspipe.read(shard)).check()
    convert(shard, tmp_path / "out", ignore_fields="loss_scale", workers=0)
    (sample,) = wdspipe.read(tmp_path / "out")
    assert (sample.key, sample.answers, sample.fields["topic"], len(sample.images)) == ("a", ["So."], "cats", 1)


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        ({"option_a": "ball", "option_b": "kite", "answer": "B"}, "Which is red?\nA. ball\nB. kite", "B"),
        ({"A": "ball", "B": "kite", "C": "", "answer": "B"}, "Which is red?\nA. ball\nB. kite", "B"),
        ({"candidates": ["ball", "kite"], "answer": 1}, "Which is red?\nA. ball\nB. kite", "B. kite"),
        ({"instruction": "Be brief.", "answer": "A kite."}, "Be brief.\nWhich is red?", "A kite."),
        ({"inputs": "Of the toys.", "answer": "A kite."}, "Which is red?\nOf the toys.", "A kite."),
        ({"answers": ["ball", "kite", "kite"]}, "Which is red?", "kite"),
        ({"label": "21.5"}, "Which is red?", "21.5"),
        ({"question": None, "text": "Is it red?", "label": False}, "Is it red?", "no"),
        ({"question": None, "ask": "Is this kite red?", "gt": "yes"}, "Is this kite red?", "yes"),
    ],
)
@pytest.mark.parametrize("form", ["t.jsonl", "t.parquet", "a.json"])
def test_a_question_that_would_lose_a_column_is_refused_and_the_hint_states_it(
    run, tmp_path, form, row, question, answer
):
    row = {name: value for name, value in (ASKED | row).items() if value is not None}
    files = {form: {"t.jsonl": [row], "t.parquet": parquet(row | {"image": picture()}), "a.json": row}[form]}
    if form == "a.json":
        files = {"set": None, "set/a.json": row, "set/a.jpg": None}
        lay_out(tmp_path / "in", {name: files[name] for name in list(files)[1:]})

    def convert_it(*hint):
        if form != "a.json":
            return run(files, *hint)[0]
        convert(
            tmp_path / "in/set",
            tmp_path / "out",
            workers=0,
            **dict(zip(("question", "answer"), hint[1::2], strict=False)),
        )
        return list(wdspipe.read(tmp_path / "out"))

    with pytest.raises(WdspipeError) as refusal:
        convert_it()
    (sample,) = convert_it(*hint_in(refusal.value, "--question"))
    assert sample.text == f"user: <image>\n{question}\nassistant: {answer}"


def test_in_place_a_question_is_not_learned_without_its_choices(tmp_path):
    row = ASKED | {"image": picture(), "choices": ["ball", "kite"], "answer": 1}
    with pytest.raises(BadSample, match="choices may be part of the prompt"):
        next(wdspipe.read(put(tmp_path / "t.parquet", parquet(row)))).check()


def test_words_that_no_column_of_captions_holds_are_refused_in_parquet_too(run):
    files = {"t.parquet": parquet({"image": picture(), "id": 1, "story": "A cat on a mat"})}
    with pytest.raises(UsageError, match="--caption-column"):
        run(files)
    assert run(files, caption_column="story")[1].unread == ["id"]


def test_the_hint_for_boxes_without_a_header_gives_the_boxes(run):
    files = {"t.csv": "a.jpg,20,10,120,60,cat\na.jpg,0,0,50,50,dog\n"}
    with pytest.raises(UsageError, match="--box-column '#2,#3,#4,#5'"):
        run(files)
    with pytest.raises(UsageError, match="--phrase-column with one of #6"):
        run(files, box_column="#2,#3,#4,#5", box_format="xyxy")
    (sample,), _ = run(files, box_column="#2,#3,#4,#5", box_format="xyxy", phrase_column="#6")
    assert sample.caption == "cat, dog" and sample.regions[0].boxes[0] == pytest.approx([0.1, 0.1, 0.6, 0.6])


@pytest.mark.parametrize("image", [{"image": None}, {}], ids=["blank image", "own image"])
def test_stored_turns_with_an_unknown_field_open_whole_and_are_not_learned(tmp_path, image):
    def stored(key, **fields):
        row = json.dumps({"messages": [PLAIN[0], PLAIN[1] | fields], **image}).encode()
        return [(f"{key}.jpg", picture()), (f"{key}.json", row)]

    inert = stored("a", messageId="m1", createdAt=5, timestamp_ms=7, num_tokens=3)
    shard = write_tar(tmp_path / "s.tar", inert + stored("b", mask_index=1))
    report = convert(shard, tmp_path / "out", workers=0)
    assert report.not_for_models == {"a field that is not understood: convert with --ignore-fields mask_index": 1}
    for plain, masked in (wdspipe.read(shard), wdspipe.read(tmp_path / "out")):
        plain.check()
        assert masked.messages == plain.messages and masked.fields["messages"][1]["mask_index"] == 1
        with pytest.raises(BadSample, match="--ignore-fields mask_index"):
            masked.check()
        with pytest.raises(BadSample, match="--ignore-fields mask_index"):
            masked.replace(messages=masked.messages)
    assert not convert(shard, tmp_path / "mended", ignore_fields="mask_index", workers=0).not_for_models


@pytest.mark.parametrize(
    ("files", "hint"),
    [
        ({"a.jpg": None}, "transform="),
        ({"cat/a.jpg": None, "dog/a.jpg": None}, "Classes"),
        ({"t.parquet": parquet({"id": 1})}, "--caption-column"),
    ],
)
def test_the_summary_says_what_reads_samples_without_words(tmp_path, files, hint):
    lay_out(tmp_path / "in", files)
    report = convert(tmp_path / "in", tmp_path / "out", workers=0)
    assert [count for why, count in report.not_for_models.items() if hint in why] == [len(files)]
