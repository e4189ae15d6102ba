"""What real tools export, and its near misses: each is read as what it is, or refused."""

import gzip
import io
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

import wdspipe
from tests.convert.helpers import converted, grounding, put, rejections
from tests.sources.test_annotation_tools import CAT, LINE, image, lay_out, region, task, voc
from tests.sources.test_conversations import DATA_URL, FIRST, PLACED, PLAIN, messages
from tests.support import picture, tar_bytes
from wdspipe.convert import convert
from wdspipe.errors import UsageError, WdspipeError

SPLITS = ("train", "valid", "test")
COCO = {
    "images": [image(1, "a.jpg")],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [20, 10, 100, 50]}],
    "categories": [{"id": 1, "name": "cat"}],
}
YOLO = {"images/a.jpg": None, "labels/a.txt": LINE}


def parquet(*rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), buffer := io.BytesIO())
    return buffer.getvalue()


def in_each_split(files):
    return {f"{split}/{name}": content for split in SPLITS for name, content in files.items()}


@pytest.fixture
def run(tmp_path):
    return lambda files, source="", **settings: converted(
        lay_out(tmp_path / "in", files) / source, tmp_path / "out", overwrite=True, **settings
    )


@pytest.fixture
def talk(run, tmp_path):
    """Convert, and give each conversation as a task reads it."""

    def transcripts(*arguments, **settings):
        run(*arguments, **settings)
        return [sample.text for sample in wdspipe.read(tmp_path / "out")]

    return transcripts


BY_SPLIT = {
    "yolo": in_each_split(YOLO) | {"data.yaml": "names: [cat]"},
    "voc": in_each_split({"a.jpg": None, "a.xml": voc()}),
    "parquet": {f"data/{split}-00000.parquet": parquet({"image": picture(), "text": split}) for split in SPLITS},
    "subset": {"a.jpg": None, "t.csv": "image,caption,subset\n" + "".join(f"a.jpg,{s},{s}\n" for s in SPLITS)},
    "chat": {"a.jpg": None, "t.json": [{"messages": PLAIN, "image": "a.jpg", "split": split} for split in SPLITS]},
    "coco": in_each_split({"a.jpg": None, "_annotations.coco.json": COCO}),
    "classes": in_each_split({"cat/a.jpg": None}) | {"train/dog/a.jpg": None},
}


@pytest.mark.parametrize("kind", BY_SPLIT)
def test_a_split_has_the_same_names_in_every_layout(run, kind):
    for name in ("val", "Validation"):
        samples, report = run(BY_SPLIT[kind], split=name)
        assert len(samples) == 1
        assert "valid" in repr(samples) or not any("valid" in name for name in report.unused_examples[".jpg"])
    if kind in ("coco", "classes"):
        with pytest.raises(wdspipe.UsageError, match=r"name the annotation file|one by one"):
            run({}, split="train,val")
    else:
        assert len(run({}, split="train,val")[0]) == 2


def test_val_is_not_trainval(run):
    with pytest.raises(wdspipe.UsageError):
        run({"a.jpg": None, "trainval.json": COCO, "test.json": COCO}, split="val")
    assert run({}, split="trainval")[1].unused_examples == {".json": ["test.json"]}


def test_a_split_is_a_word_of_a_files_name_and_then_a_value_of_its_column(run):
    with pytest.raises(wdspipe.UsageError, match="does not apply"):
        run({"a.jpg": None, "latest.csv": "image,caption\na.jpg,x\n"}, split="test")
    table = "image,caption,split\na.jpg,seen,train\na.jpg,unseen,val\n"
    assert [sample["txt"] for sample in run({"train_val.csv": table}, split="val")[0]] == ["unseen"]


@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_an_object_of_columns_has_a_row_for_each_image(run, column):
    table = {"image": column(["a.jpg", "b.jpg"]), "caption": column(["first", "second"])}
    samples, _ = run({"a.jpg": None, "b.jpg": None, "t.json": table})
    assert [(s["json"]["image"], s["txt"]) for s in samples] == [("a.jpg", "first"), ("b.jpg", "second")]


@pytest.mark.parametrize(
    "names",
    [
        "a.jpg a.txt b.jpg b.txt",
        "images/a.jpg images/b.jpg images/c.jpg labels/a.txt labels/b.txt",
        "a.jpg b.jpg m.csv",
    ],
)
def test_a_packed_folder_is_no_shard(run, names):
    packed = tar_bytes([(name, picture() if name.endswith("jpg") else LINE.encode()) for name in names.split()])
    with pytest.raises(wdspipe.UsageError, match="unpack it, or pass --format shards"):
        run({"all.tar": packed}, "all.tar")
    assert run({}, "all.tar", format="shards")[0]


def test_a_compressed_shard_with_scattered_members_is_one(run):
    members = [("a.jpg", picture()), ("b.jpg", picture()), ("a.txt", b"one"), ("b.txt", b"two")]
    samples, _ = run({"all.tar.gz": gzip.compress(tar_bytes(members))}, "all.tar.gz")
    assert [sample["txt"] for sample in samples] == ["one", "two"]


def test_a_split_that_lacks_a_class_numbers_the_others_alike(run):
    files = {
        f"{name}/a.jpg": None for name in ("train/cat", "train/dog", "train/eel", "val/dog", "val/eel", "test/eel")
    }
    assert [[s["cls"] for s in run(files, split=split)[0]] for split in ("train", "val", "test")] == [
        [0, 1, 2],
        [1, 2],
        [2],
    ]


@pytest.mark.parametrize(
    "files",
    [
        YOLO | {"classes.txt": "cat,dog"},
        YOLO | {"classes.txt": "0: cat\n1: dog"},
        YOLO | {"classes.txt": "cat", "runs/detect/predict/a.jpg": None, "runs/detect/predict/labels/a.txt": LINE},
        {"JPEGImages/a.jpg": None, "Annotations/a.xml": voc()}
        | {f"Segmentation{kind}/a.png": None for kind in ("Class", "Object")},
        {"a.jpg": None, "all.json": COCO | {"captions": [{"image_id": 1, "caption": "a cat"}]}},
        {"a.jpg": None, "export.json": [task("a.jpg", region(image_rotation=90, to_name="image"))]},
    ],
)
def test_the_cat_and_nothing_else(run, files):
    samples, report = run(files)
    assert [grounding(sample) for sample in samples] == [[("cat", CAT)]]
    assert report.left_out.get("items of the list captions", 0) == ("all.json" in files)


def test_a_label_does_not_take_the_image_of_another_split(run):
    files = {"images/train/a.jpg": None, "images/val/1.jpg": None, "labels/train/a.txt": LINE}
    samples, report = run(files | {"labels/train/1.txt": LINE, "classes.txt": "cat"})
    assert (len(samples), report.rejected, report.unused) == (1, {"missing image": 1}, {".jpg": 1})


def test_coco_without_annotations_does_not_call_its_images_empty(run):
    (sample,), _ = run({"a.jpg": None, "info.json": {"images": COCO["images"]}})
    assert "txt" not in sample and "boxes.pyd" not in sample
    (sample,), _ = run({"info.json": {"images": [image(1, "a.jpg") | {"sentences": [{"raw": "a cat"}]}]}})
    assert sample["txt"] == "a cat"


def test_label_studios_short_export_of_captions_and_of_several_controls(run):
    row = {"id": 1, "annotation_id": 1, "photo": "/data/upload/1/0123abcd-a.jpg"}
    assert run({"a.jpg": None, "export.json": [row | {"caption": "a cat"}]})[0][0]["txt"] == "a cat"
    box = {"x": 10, "y": 10, "width": 50, "height": 50, "original_width": 200, "original_height": 100}
    (sample,), _ = run({"export.json": [row | {"bbox": [box], "label": [box | {"labels": ["cat"]}]}]})
    assert grounding(sample) == [("cat", CAT)]


TWO_IMAGES = task("a.jpg", region(to_name="other")) | {"data": {"image": "a.jpg", "other": "b.jpg"}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": LINE, "classes.txt": "1 cat\n2 dog"}, "from 1"),
        ({"a.xml": voc().replace("object>", "Object>").replace("bndbox", "rect")}, "no <object>"),
        ({"all.json": {"images": COCO["images"], "anns": COCO["annotations"]}}, "no list 'anns'"),
        ({"b.jpg": None, "export.json": [TWO_IMAGES]}, "regions lie on other"),
        ({"a_mask.png": None}, "mask"),
        ({"a.json": {"annotations": [{"label": "cat"}]}}, "has shapes"),
        ({"a.txt": "20,10,120,10,120,60,20,60,ALL THAT IS DUE FOR THIS ONE"}, "holds numbers"),
        ({"t.csv": "image,caption\na.jpg,café\n".encode("utf-32-le")}, "--encoding"),
        ({"t.csv": 'image,label\na.jpg,"[{""x"": 10}]"\n'}, "holds objects"),
        ({"t.txt": 'a.jpg\t[{"transcription": "hi"}]\n'}, "holds objects"),
    ],
)
def test_what_would_be_stored_as_something_else_is_refused(run, files, message):
    with pytest.raises(WdspipeError, match=message):
        run({"a.jpg": None} | files)


@pytest.mark.parametrize(
    "row",
    [
        {"caption": "a cat", "answer": "So."},
        {"text": "a cat", "conditioning_image": "b.jpg"},
        {"label": "cat", "x_left": 20, "y_top": 10},
    ],
)
def test_the_summary_names_columns_that_say_more_than_the_sample(run, row):
    assert run({"a.jpg": None, "t.jsonl": [{"image": "a.jpg"} | row]})[1].unread == list(row)[1:]


def test_small_numbers_are_captions_only_in_a_column_that_is_said_to_hold_those(run):
    with pytest.raises(UsageError, match=r"hold numbers.*--caption-column title"):
        run({"a.jpg": None, "t.jsonl": [{"image": "a.jpg", "title": "7"}]})
    assert run({"a.jpg": None, "t.jsonl": [{"image": "a.jpg", "caption": "7"}]})[0][0]["txt"] == "7"


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        ({"text": "Why?", "answer": "So."}, "--question"),
        ({"prompt": "Why?", "response": "A", "hint": "B"}, "--question"),
        ({"caption": '["a", "b"]'}, "--caption-column caption"),
    ],
)
def test_a_column_that_the_table_speaks_against_is_a_caption_only_when_named(run, row, hint):
    column, text = next(iter(row.items()))
    with pytest.raises(WdspipeError, match=hint):
        run({"a.jpg": None, "t.jsonl": [{"image": "a.jpg"} | row]})
    assert run({}, caption_column=column)[0][0]["txt"] == text


def test_a_prompt_beside_its_image_is_no_caption_either(run):
    with pytest.raises(WdspipeError, match="--question"):
        run({"a.jpg": None, "a.json": {"prompt": "Why?", "response": "A", "hint": "B"}})


def test_a_context_that_no_turn_repeats_costs_its_row(run):
    rows = [{"messages": PLAIN, "context": text} for text in ("The cat is Tom.", "Why?", "")]
    assert run({"t.jsonl": rows})[1].rejected == {"unknown field": 1}


def test_fractions_in_voc_are_not_taken_for_pixels(run):
    with pytest.raises(WdspipeError, match="--box-format xyxy-fraction"):
        run({"a.jpg": None, "a.xml": voc(box=(0.1, 0.1, 0.6, 0.6))})


@pytest.mark.parametrize(
    "row", [{"image": "a.jpg", "prefix": "cap", "suffix": "x"}, {"filename": "a.jpg", "detection": {"instances": []}}]
)
def test_any_layout_of_rows_takes_a_split(run, row, tmp_path):
    source = lay_out(tmp_path / "in", {"a.jpg": None, "t.jsonl": [row | {"split": split} for split in SPLITS]})
    assert convert(source, dry_run=True, workers=1).sides == {"train": 1, "test": 1, "val": 1}
    (sample,), report = run({}, split="val")
    assert (sample["json"]["split"], report.left_out) == ("valid", {"rows of other splits": 2})


CORNERS = [[20, 10, 60, 40], [100, 10, 180, 60], [120, 50, 190, 90], [90, 40, 150, 95]]


@pytest.mark.parametrize(
    ("files", "form"),
    [
        ({"t.jsonl": [{"image": "a.jpg", "objects": {"bbox": [box], "name": ["cat"]}} for box in CORNERS]}, "xyxy"),
        ({"t.json": COCO | {"annotations": [COCO["annotations"][0] | {"bbox": box} for box in CORNERS]}}, "xyxy"),
        (
            {
                "classes.txt": "cat",
                "a.txt": "\n".join(f"0 {a / 200} {b / 100} {c / 200} {d / 100}" for a, b, c, d in CORNERS * 3),
            },
            "xyxy-fraction",
        ),
    ],
)
def test_a_convention_that_the_boxes_speak_against_is_refused(run, files, form):
    with pytest.raises(WdspipeError, match=f"fit as {form}.* --box-format"):
        run({"a.jpg": None} | files)
    samples, _ = run({}, box_format=form)
    assert [box for sample in samples for _, box in grounding(sample)][:4] == CORNERS


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-le", "utf-32-be"])
def test_utf_32_is_read_when_it_is_named(run, encoding):
    def marked(text):
        return ("\ufeff" + text).encode("utf-32-be" if encoding.endswith("be") else "utf-32-le")

    for files in ({"a.txt": marked("café")}, {"t.csv": marked("image,caption\na.jpg,café\n")}):
        assert run({"a.jpg": None} | files, encoding=encoding)[0][0]["txt"] == "café"


def test_spans_count_a_cells_spaces_whatever_their_column_is_called(run):
    table = 'image,caption,boxes,where\na.jpg,  a cat sat,"[[20,10,120,60]]","[[4,7]]"\n'
    (sample,), _ = run({"a.jpg": None, "t.csv": table}, span_column="where", box_format="xyxy")
    assert grounding(sample) == [("cat", CAT)]


def answer(**fields):
    return [PLAIN[0], PLAIN[1] | fields]


THOUGHT = FIRST.replace("So.", "<think>\nHm.\n</think>\n\nSo.")
ENCODED = {"type": "base64", "media_type": "image/jpeg", "data": DATA_URL.partition(",")[2]}
WITH_AN_IMAGE = [
    ({"instruction": "Why?", "input": "", "output": "So."}, FIRST),
    ({"instruction": "Why", "input": "this?", "output": "So."}, FIRST.replace("Why?", "Why\nthis?")),
    ({"query": "And?", "response": "No.", "history": [["Why?", "So."]]}, FIRST + "\nuser: And?\nassistant: No."),
    ({"question": "Why?", "answer": "So."}, FIRST),
    ({"prompt": "Why?", "completion": "So."}, FIRST),
    ({"problem": "Why?", "solution": "So."}, FIRST),
    ({"Question": "Why?", "Answer": "So.", "title": "A cat"}, FIRST),
    ({"messages": PLAIN, "system": "Be brief."}, "system: Be brief.\n" + FIRST),
    ({"prompt": PLAIN[:1], "chosen": PLAIN[1:], "rejected": answer(content="No.")[1:]}, FIRST),
    ({"messages": PLAIN[:1], "chosen": PLAIN[1], "rejected": answer(content="No.")[1]}, FIRST),
    ({"messages": json.dumps(PLAIN)}, FIRST),
    ({"conversations": {"from": ["human", "gpt"], "value": ["Why?", "So."]}}, FIRST),
    ({"messages": [turn | {"reasoning_content": "Hm."} for turn in PLAIN]}, THOUGHT),
]


@pytest.mark.parametrize(("row", "text"), WITH_AN_IMAGE)
def test_turns_in_other_columns_and_spellings(talk, tmp_path, row, text):
    assert talk({"a.jpg": None, "t.jsonl": [row | {"images": ["a.jpg"]}]}) == [text]
    assert talk({"t.parquet": parquet(row | {"image": picture()})}, "t.parquet") == [text]
    assert talk({"loose/a.jpg": None, "loose/a.json": row}, "loose") == [text]
    (in_place,) = wdspipe.read(put(tmp_path / "p.parquet", parquet(row | {"image": picture()})))
    assert in_place.kind == "conversation" and in_place.text == text


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Why?", "input": "", "output": "So."},
        {"image_2": picture(), "image_1": picture((9, 9)), "messages": PLAIN},
        {"image": DATA_URL.partition(",")[2], "question": "Why?", "answer": "So."},
    ],
)
def test_a_table_in_place_has_the_conversation_that_it_is_converted_to(tmp_path, row):
    convert(table := put(tmp_path / "t.parquet", parquet(row)), tmp_path / "out", workers=1)
    in_place, converted = (
        [(sample.messages, sample.images) for sample in wdspipe.read(shards)] for shards in (table, tmp_path / "out")
    )
    assert in_place == converted and all(messages for messages, _ in in_place)


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"messages": PLAIN, "image_id": "a"}, FIRST),
        ({"messages": PLAIN, "meta": {"image": "a.jpg"}}, FIRST),
        ({"messages": [PLAIN[0] | {"images": ["a.jpg"]}, PLAIN[1]]}, PLACED),
        ({"messages": messages(parts(image_url="a.jpg", text="Why?"), parts(text="So."))}, PLACED),
        ({"messages": messages([{"type": "image", "source": ENCODED}, "Why?"], "So.")}, PLACED),
        ({"messages": answer(content=parts(reasoning="Hm.", text="So.")), "image": "a.jpg"}, THOUGHT),
    ],
)
def test_an_image_is_found_wherever_a_row_names_it(talk, row, text):
    assert talk({"a.jpg": None, "t.json": [row]}) == [text]


def test_images_in_columns_of_any_name_in_archives_and_beside_their_turns(talk):
    assert talk({"t.parquet": parquet({"screenshot": picture(), "messages": PLAIN})}, "t.parquet") == [FIRST]
    both = parquet({"image_2": picture(), "image_1": picture(), "messages": PLAIN})
    assert "<image 2>" in talk({"t.parquet": both}, "t.parquet")[0]
    assert talk({"loose/a.jpg": None, "loose/a.json": {"messages": PLAIN}}, "loose") == [FIRST]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a.jpg", picture((200, 100)))
    row = {"messages": messages("Where?", "<ref-object><bbox>"), "image": "a.jpg"}
    row["objects"] = json.dumps({"ref": ["cat"], "bbox": [CAT]})
    (text,) = talk({"packed/photos.zip": packed.getvalue(), "packed/t.jsonl": [row]}, "packed/t.jsonl")
    assert text.endswith("assistant: cat")


@pytest.mark.parametrize(
    ("beside", "settings", "kind"),
    [
        ({"text": "a cat"}, {}, "conversation"),
        ({"label": 1}, {}, "conversation"),
        ({"caption": "a cat"}, {}, "caption"),
        ({"caption": "a cat"}, {"caption_column": ""}, "conversation"),
        ({"text": "a cat"}, {"caption_column": "text"}, "caption"),
        ({"label": 1}, {"label_column": "label"}, "class"),
    ],
)
def test_turns_beside_other_fields_mean_the_same_in_a_folder_and_a_table(run, tmp_path, beside, settings, kind):
    row = {"messages": PLAIN} | beside
    files = {"loose/a.jpg": None, "loose/a.json": row, "t.parquet": parquet({"image": picture()} | row)}
    for source in ("loose", "t.parquet"):
        run(files, source, **settings)
        assert [sample.kind for sample in wdspipe.read(tmp_path / "out")] == [kind]


def test_a_boxs_phrase_in_another_encoding_names_the_cause(run):
    answers = ("So.", "<ref>café</ref><box>[[1, 2, 300, 400]]</box>")
    rows = [{"image": "a.jpg", "messages": messages("Where?", answer)} for answer in answers]
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    _, report = run({"a.jpg": None, "t.jsonl": text.encode("cp1252")}, "t.jsonl", box_style="internvl")
    assert report.rejected == {"text is not UTF-8": 1}


def test_a_number_is_an_answer_and_an_empty_cell_is_none(run):
    rows = [{"image": "a.jpg", "question": "How many?", "answer": answer} for answer in (0, "", " ")]
    (sample,), report = run({"a.jpg": None, "t.jsonl": rows})
    assert (sample["json"]["messages"][1]["content"][0]["text"], report.rejected) == ("0", {"bad conversation": 2})


def test_a_question_beside_classes_or_choices_must_be_stated(run):
    for other in ({"label": 1}, {"choices": ["So.", "No."]}):
        row = {"image": picture(), "question": "Why?", "answer": "A"} | other
        with pytest.raises(WdspipeError, match="--question"):
            run({"t.parquet": parquet(row)}, "t.parquet")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"video": b"\0\0\0\x18ftypmp42"}, "unreadable video"),
        ({"audio": {"bytes": b"RIFF", "path": "a.wav"}}, "sound"),
        ({"messages": [PLAIN[0] | {"video": "a.mp4"}, PLAIN[1]]}, "video"),
        ({"messages": messages("Find <ref-object>", "<bbox>")}, "bad conversation"),
        ({"messages": messages("Draw a cat", "<image>")}, "bad conversation"),
        ({"messages": answer(loss_weight=0.0)}, "bad conversation"),
    ],
)
def test_an_answer_is_not_learned_without_what_it_is_about(run, row, reason):
    plain = dict.fromkeys(row) | {"image": picture(), "messages": PLAIN}
    samples, report = run({"t.parquet": parquet(plain, plain | row)}, "t.parquet")
    assert (len(samples), [row["reason"] for row in rejections(report)]) == (1, [reason])


@pytest.mark.parametrize("kind", ["parquet", "coco"])
def test_splits_in_files_of_their_own_get_a_folder_each(tmp_path, kind):
    lay_out(tmp_path / "in", BY_SPLIT[kind])
    assert convert(tmp_path / "in", tmp_path / "out", workers=0).sides == dict.fromkeys(SPLITS, 1)


def test_splits_in_files_of_their_own_number_their_classes_alike(tmp_path):
    tables = {"train.csv": "image,label\na.jpg,cat\na.jpg,dog\n", "test.csv": "image,label\na.jpg,dog\n"}
    lay_out(tmp_path / "in", tables | {"a.jpg": None})
    convert(tmp_path / "in", tmp_path / "out", workers=0)
    assert [[one.label for one in wdspipe.read(tmp_path / "out" / split)] for split in ("train", "test")] == [
        [0, 1],
        [1],
    ]
    convert(tmp_path / "in", tmp_path / "alone", split="test", workers=0)
    assert next(wdspipe.read(tmp_path / "alone")).label == 1
