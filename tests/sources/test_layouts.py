"""The layouts and traps that the public data does not show."""

import gzip
import json
import pickle

import pytest

import wdspipe
from tests.convert.helpers import converted, grounding, put, put_pictures, rejections
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.convert import convert
from wdspipe.sources import Record, Rejected, Source
from wdspipe.sources.phrases import find_phrase

IMAGE = {"id": 7, "file_name": "a.jpg", "width": 200, "height": 100}


def test_a_folder_pairs_awkward_names(tmp_path):
    source = tmp_path / "source"
    names = ["Track 2.0.JPG", "a/x.jpg", "b/x.png", "写真.jpeg"]
    put_pictures(source, *names, "bare.jpg", "._Track 2.0.JPG", "__MACOSX/x.jpg")
    for name in names:
        put(source / f"{name.rpartition('.')[0]}.TXT", f"of {name}\r\n".encode("utf-16"))
    put(source / "a/x.json", {"score": 3})
    put(source / "Thumbs.db", b"\0")
    (source / "a/loop").symlink_to(source)
    samples, report = converted(source, tmp_path / "out")
    assert {sample["json"]["image"]: sample["txt"] for sample in samples} == {name: f"of {name}" for name in names}
    assert samples[2]["json"] == {"image": "a/x.jpg", "score": 3}
    assert [(row["where"], row["reason"]) for row in rejections(report)] == [("bare.jpg", "no caption")]


def test_json_beside_pictures_gives_captions_and_boxes(tmp_path):
    put_pictures(tmp_path / "source", "a.jpg", "b.jpg")
    put(tmp_path / "source/a.json", {"caption": "a cat", "boxes": [[20, 10, 100, 50]], "spans": [[2, 5]]})
    put(tmp_path / "source/b.json", "{")
    (sample,), report = converted(tmp_path / "source", tmp_path / "out", box_format="xywh")
    assert (grounding(sample), report.rejected) == ([("cat", [20, 10, 120, 60])], {"invalid JSON": 1})


@pytest.mark.parametrize("above", ["", "train/"])
def test_class_folders(tmp_path, above):
    put_pictures(tmp_path / "source" / above, "dog/1.jpg", "cat/1.jpg", "cat/old/2.jpg")
    put(tmp_path / "source/classes.txt", "cat\ndog\n")
    samples, _ = converted(tmp_path / "source", tmp_path / "out")
    assert [(sample["cls"], sample["json"]["class"]) for sample in samples] == [(0, "cat"), (0, "cat"), (1, "dog")]


def test_the_splits_of_a_folder_are_not_mixed_unasked(tmp_path):
    for split in ("train", "test"):
        put_pictures(tmp_path / "source" / split, "a.jpg")
        put(tmp_path / "source" / split / "metadata.csv", f"file_name,text\na.jpg,{split}")
    assert convert(tmp_path / "source", tmp_path / "each", workers=1).sides == {"train": 1, "test": 1}
    assert [sample.caption for sample in wdspipe.read(tmp_path / "each/train")] == ["train"]
    assert [sample["txt"] for sample in converted(tmp_path / "source", tmp_path / "out", split="test")[0]] == ["test"]


def test_a_broken_table_beside_pictures_is_not_passed_over(tmp_path):
    put_pictures(tmp_path / "source", "a.jpg")
    put(tmp_path / "source/captions.json", '[{"image": "a.jpg", "caption": "cut')
    with pytest.raises(wdspipe.DataError, match="not valid JSON"):
        convert(tmp_path / "source", tmp_path / "out", workers=1)


def test_a_backup_beside_pictures_is_not_taken_for_shards(tmp_path):
    put_pictures(tmp_path / "source", "a.jpg", "b.jpg")
    write_tar(tmp_path / "source/backup.tar", [("a.jpg", picture())])
    assert convert(tmp_path / "source", workers=1, dry_run=True).layout == "folder"


@pytest.mark.parametrize(
    "row",
    [
        {"id": 7.0, "regions": [{"phrase": "a cat", "x": "20", "y": 10.0, "width": 100, "height": 50}]},
        {"key": 7.0, "caption": "a cat", "noun_chunks": [["0", "5.0", "0.1", "0.1", "0.6", "0.6", "0.9"]]},
        {"image_id": 7.0, "caption": "a cat", "box": ["20", 10, 120, 60], "box_format": "XYXY"},
    ],
)
def test_numbers_may_be_floats_or_text(tmp_path, row):
    put_pictures(tmp_path, "7.jpg")
    (sample,), _ = converted(put(tmp_path / "rows.json", [row]), tmp_path / "out")
    assert grounding(sample) == [("a cat", [20, 10, 120, 60])]


def test_faults_in_coco_cost_their_own_samples(tmp_path):
    put_pictures(tmp_path, "a.jpg")
    annotations = [
        {"image_id": "7", "caption": " a\ncat "},
        {"image_id": 8, "caption": "orphan"},
        {"image_id": 7, "caption": None},
        "nonsense",
    ]
    source = put(tmp_path / "c.json", {"annotations": annotations, "images": [IMAGE, {**IMAGE, "id": 9}]})
    samples, report = converted(source, tmp_path / "out")
    assert [sample["txt"] for sample in samples] == ["a cat"]
    assert report.rejected == {"unknown image id": 1, "no caption": 2, "malformed row": 1}


def test_a_layouts_own_box_convention_can_be_overridden(tmp_path):
    put_pictures(tmp_path, "a.jpg")
    annotations = [{"image_id": 7, "category_id": 1, "bbox": [20, 10, 120, 60]}]
    coco = {"images": [IMAGE], "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
    (sample,), _ = converted(put(tmp_path / "c.json", coco), tmp_path / "out", box_format="xyxy")
    assert grounding(sample) == [("cat", [20, 10, 120, 60])]


def test_out_may_lie_inside_the_source(tmp_path):
    put(tmp_path / "a.txt", "a document")
    assert [convert(tmp_path, tmp_path / "out", workers=1).reused for _ in range(2)] == [0, 1]


def test_mdetr_takes_character_spans_and_the_data_sources_folder(tmp_path):
    put(tmp_path / "photos/coco/a.jpg", picture((200, 100), "red"))
    put(tmp_path / "photos/gqa/images/a.jpg", picture((200, 100), "blue"))
    images = [{**IMAGE, "id": n, "caption": "a big cat, a pet", "data_source": s} for n, s in enumerate(["vg", "coco"])]
    annotations = [{"image_id": 0, "bbox": [20, 10, 100, 50], "tokens_positive": [[13, 16], [2, 5], [6, 9]]}]
    source = put(tmp_path / "mixed.json", {"images": images, "annotations": annotations})
    (vg, coco), _ = converted(source, tmp_path / "out", images=tmp_path / "photos")
    assert (vg["jpg"], coco["jpg"]) == (picture((200, 100), "blue"), picture((200, 100), "red"))
    assert grounding(vg) == [("big cat", [20, 10, 120, 60]), ("pet", [20, 10, 120, 60])]


def test_odvg_finds_phrases_and_counts_those_it_cannot(tmp_path):
    put_pictures(tmp_path, "a.jpg")
    a, b = [0, 0, 50, 50], [50, 50, 100, 100]
    regions = [
        {"bbox": [a, b], "phrase": "men"},
        {"bbox": a, "phrase": "dog"},
        {"bbox": b, "phrase": "other", "tokens_positive": [[0, 5]]},
    ]
    row = {"filename": "a.jpg", "grounding": {"caption": "Women and men", "regions": regions}}
    (sample,), report = converted(put(tmp_path / "o.jsonl", [row]), tmp_path / "out", drop_bad_boxes=True)
    assert grounding(sample) == [("men", a), ("men", b), ("Women", b)]
    assert (sample["spans.pyd"][0].tolist(), report.notes.total()) == ([10, 13], 1)


@pytest.mark.parametrize(
    ("caption", "phrase", "span"),
    [
        ("Man and man", "man", (8, 11)),
        ("İ a  CAT.", "a cat", (2, 8)),
        ("一只猫在跑", "猫", (2, 3)),
        ("cats", "cat", None),
        ("a café sign", "cafe\u0301", (2, 6)),
        ("a cat sits", "cat.", (2, 5)),
    ],
)
def test_phrases_are_whole_words(caption, phrase, span):
    assert find_phrase(caption, phrase)[:1] == ([span] if span else [])


def refcoco(folder, refs):
    put_pictures(folder / "train2014", "a.jpg")
    annotations = [{"id": 3, "image_id": 7, "bbox": [20, 10, 100, 50]}]
    put(folder / "instances.json", {"images": [IMAGE], "annotations": annotations})
    put(folder / "refs(unc).p", refs)
    return folder


def test_refcoco_reads_python_2s_pickle(tmp_path):
    ref = {"image_id": 7, "ann_id": 3, "file_name": "a_3.jpg", "sentences": [{"sent": "SENT"}, {"sent": "left"}]}
    refs = pickle.dumps([{**ref, "split": "val"}, {**ref, "split": "train"}], protocol=0)
    source = refcoco(tmp_path / "source", refs.replace(b"VSENT", rb"S'caf\xc3\xa9'"))
    samples, _ = converted(source, tmp_path / "out", split="val")
    assert [grounding(sample) for sample in samples] == [[(text, [20, 10, 120, 60])] for text in ("café", "left")]


def test_a_ref_to_nothing_costs_each_of_its_sentences(tmp_path):
    ref = {"image_id": 7, "ann_id": 3, "sentences": [{"sent": "one"}, {"sent": "two"}]}
    source = refcoco(tmp_path / "source", pickle.dumps([ref, ref | {"ann_id": 4}, ref | {"image_id": 8}]))
    samples, report = converted(source, tmp_path / "out")
    assert (len(samples), report.rejected) == (2, {"unknown annotation id": 2, "unknown image id": 2})


def test_refcocos_pickle_runs_no_code(tmp_path):
    source = refcoco(tmp_path / "source", f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
    with pytest.raises(wdspipe.DataError, match="unsafe pickle"):
        convert(source, tmp_path / "out", workers=1)
    assert not (tmp_path / "ran").exists()


def test_grit_in_img2datasets_shards_is_rejected_where_borders_were_added(tmp_path):
    row = {"caption": "a cat", "noun_chunks": [[0.0, 5.0, 0.1, 0.1, 0.6, 0.6, 0.9]], "ref_exps": []}
    row |= {"original_width": 800, "original_height": 400}
    members = [
        member
        for key, size in (("0", (200, 100)), ("1", (256, 256)))
        for member in (
            (f"{key}.jpg", picture(size)),
            (f"{key}.txt", b"a cat"),
            (f"{key}.json", json.dumps(row).encode()),
        )
    ]
    write_tar(tmp_path / "source/00000.tar", members)
    put(tmp_path / "source/00000.parquet", b"not data")
    put(tmp_path / "source/00000_stats.json", {"count": 5, "successes": 2})
    (sample,), report = converted(tmp_path / "source", tmp_path / "out")
    assert (grounding(sample), report.rejected) == ([("a cat", [20, 10, 120, 60])], {"size mismatch": 1})
    assert converted(tmp_path / "out", tmp_path / "again")[1].layout == "shards"


def test_llava_rows_with_no_picture_one_or_several(tmp_path):
    put_pictures(tmp_path, "a.jpg")
    turns = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]
    rows = [{"conversations": turns, **more} for more in ({}, {"image": ["a.jpg"], "id": 1}, {"image": ["a.jpg"] * 2})]
    samples, _ = converted(put(tmp_path / "l.json", rows), tmp_path / "out")
    assert [list(sample)[2:] for sample in samples] == [["json"], ["jpg", "json"], ["0.jpg", "1.jpg", "json"]]
    beside_turns = [{}, {"image": "a.jpg", "id": 1}, {"image": "a.jpg", "images": ["a.jpg"] * 2}]
    assert [sample["json"] for sample in samples] == [
        fields | {"messages": sample["json"]["messages"], "wdspipe_kind": "conversation"}
        for fields, sample in zip(beside_turns, samples, strict=True)
    ]


def test_text_files_and_lines(tmp_path):
    put(tmp_path / "source/a.txt", "A long\nstory, whole.\n" * 1000)
    put(tmp_path / "source/c.txt", "An\nimage\nis in fig.jpg\nand it is\nsmall, and grey")
    rows = (
        json.dumps({"text": "one", "url": "https://example.invalid/page", "file_path": "crawl.warc"})
        + '\n{"text": ""}\n{broken\n'
    )
    put(tmp_path / "source/b.jsonl.gz", gzip.compress(rows.encode()))
    samples, report = converted(tmp_path / "source", tmp_path / "out")
    assert [sample["txt"] for sample in samples] == [
        ("A long\nstory, whole.\n" * 1000).strip(),
        "one",
        (tmp_path / "source/c.txt").read_text(),
    ]
    assert report.rejected == {"no caption": 1, "invalid JSON": 1}


def test_a_users_source_gets_every_option(tmp_path):
    class Squares(Source):
        def records(self):
            yield Rejected("row 0", "too round")
            for side in (10, 40, 80):
                yield Record(image=picture((side, side)), label=side, members={"side.npy": [side]})
            yield Record(caption="no picture", where="row 4")

    samples, report = converted(Squares(), tmp_path, min_side=20, workers=2)
    assert [sample.get("cls") for sample in samples] == [40, 80, None]
    assert report.rejected == {"too round": 1}


def test_a_bug_in_a_users_source_is_not_taken_for_bad_data(tmp_path):
    class Buggy(Source):
        def records(self):
            yield {}["oops"]

    with pytest.raises(KeyError, match="oops"):
        convert(Buggy(), tmp_path, workers=1)


@pytest.mark.slow
def test_the_manuals_own_layout_runs_from_the_command_line(tmp_path, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/converting.md").read_text()
    put(tmp_path / "mine.py", manual.rpartition("```python\n")[2].partition("```")[0])
    put_pictures(tmp_path, "cat.jpg")
    put(tmp_path / "notes.txt", "cat.jpg 10 20 110 90 a grey cat\nshort\n")
    result = run_wdspipe("convert", "notes.txt", "out", "--format", "mine:Notes", "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (report["samples"], report["rejected"]) == (1, {"too few words": 1})
