"""Every file of a source is used, counted or refused, and a fallback is never taken against the evidence."""

import json
import random
import subprocess
import sys

import pytest

import wdspipe
from tests.convert.helpers import converted, grounding, put
from tests.sources.test_annotation_tools import BOX, CAT, LINE, cvat, image, labelme, lay_out, region, task, voc
from tests.support import picture
from wdspipe.convert import convert
from wdspipe.errors import NotFoundError, UsageError, WdspipeError

STEMS = "abc"
COCO = {
    "images": [image(n, f"{stem}.jpg") for n, stem in enumerate(STEMS)],
    "annotations": [{"image_id": n, "category_id": 1, "bbox": [20, 10, 100, 50]} for n in range(3)],
    "categories": [{"id": 1, "name": "cat"}],
}


def each(pattern, content=None):
    return {pattern.format(stem): content for stem in STEMS}


SOURCES = {
    "bare": each("{}.jpg"),
    "captions": each("{}.jpg") | each("{}.txt", "a cat"),
    "classes": {"cat/a.jpg": None, "cat/b.jpg": None, "dog/c.jpg": None},
    "table": each("images/{}.jpg") | {"rows.csv": "image,caption\n" + "".join(f"{s}.jpg,a cat\n" for s in STEMS)},
    "coco": each("images/{}.jpg") | {"annotations/all.json": COCO},
    "yolo": each("images/{}.jpg") | each("labels/{}.txt", LINE) | {"data.yaml": "names: [cat]"},
    "darknet": each("{}.jpg") | each("{}.txt", LINE) | {"classes.txt": "cat"},
    "voc": each("JPEGImages/{}.jpg") | each("Annotations/{}.xml", voc()),
    "labelme": each("{}.jpg") | each("{}.json", labelme(imagePath="")),
    "cvat": each("images/{}.jpg") | {"all.xml": cvat(*((f'name="{stem}.jpg"', BOX) for stem in STEMS))},
    "label-studio": each("{}.jpg") | {"export.json": [task(f"/data/upload/1/{s}.jpg", region()) for s in STEMS]},
    "text": each("{}.txt", "A document."),
}
UNRELATED = [
    ("md", "# Notes"),
    ("py", "print(1)"),
    ("heic", b"\0\0\0\x18ftypheic"),
    ("mp4", b"\0\0\0\x18ftypmp42"),
    ("json", {"epochs": 3}),
    ("yaml", "epochs: 3"),
    ("xml", "<project/>"),
    ("csv", "epoch,loss\n1,0.5\n"),
    ("bin", bytes(range(256))),
]
ANNOTATION_LIKE = [
    ("txt", LINE),
    ("txt", "Car 0.0 0 -1.5 20 10 120 60"),
    ("txt", "a stray caption"),
    ("xml", voc("stray")),
    ("xml", voc()[:40]),
    ("xml", cvat(('name="a.jpg"', BOX.replace("cat", "stray")))),
    ("json", labelme({"label": "stray", "points": [[1, 1], [9, 9]], "shape_type": "rectangle"})),
    ("json", COCO),
    ("csv", "image,caption\na.jpg,stray\n"),
    ("jpg", picture()),
]


def outcome(source, out):
    """The samples without their keys, and the report; or None if the source is refused."""
    try:
        samples, report = converted(source, out, overwrite=True, workers=0)
    except WdspipeError:
        return None
    return [repr({name: value for name, value in sample.items() if name[:2] != "__"}) for sample in samples], report


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
def test_a_file_added_to_a_source_is_used_counted_or_refused(kind, tmp_path):
    source, rng = lay_out(tmp_path / "in", SOURCES[kind]), random.Random(kind)
    before, first = outcome(source, tmp_path / "out")
    assert (len(before), first.rejected, first.unused) == (3, {}, {})
    folders = sorted({name.rpartition("/")[0] for name in SOURCES[kind]} | {"", "extra", "extra/deep/down"})
    for suffix, content in UNRELATED + ANNOTATION_LIKE:
        is_unrelated = (suffix, content) in UNRELATED
        stem = "notes" if is_unrelated else rng.choice(["a", "other"])
        if (added := source / rng.choice(folders) / f"{stem}.{suffix}").exists():
            continue
        name = str(put(added, content).relative_to(source))
        result = outcome(source, tmp_path / "out")
        added.unlink()
        if result is None:
            assert not is_unrelated, name
            continue
        samples, report = result
        is_counted = name in report.unused_examples.get(f".{suffix}", ())
        assert is_counted or samples != before or report.rejected, name
        if is_unrelated and not (kind == "text" and suffix in ("md", "json")):
            assert (is_counted, samples) == (True, before), name
        elif kind not in ("bare", "classes", "text") and report.layout == first.layout:
            assert set(before) <= set(samples) or report.rejected or added.stem == "a", name
        if report.layout != first.layout:  # What the source had before is then named as unused.
            assert report.unused or len(samples) >= 3, name


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (each("{}.jpg") | each("{}.txt", "Car 0.0 0 -1.5 20 10 120 60"), "a.txt holds numbers"),
        (each("images/{}.jpg") | each("captions/{}.txt", "a cat"), "captions/a.txt has an image's name"),
        (each("images/{}.jpg") | each("masks/{}.png"), "masks/a.png seems to be a mask"),
        (each("{}.jpg") | {"labels.xlsx": b"PK"}, "save it as CSV"),
        (each("{}.jpg") | {"x/y/z/all.json": COCO}, "--format coco"),
        (each("{}.jpg") | {"own.xml": "<set><photo file='a.jpg'/></set>"}, "own.xml seems to annotate"),
        (each("{}.jpg") | {"ids.csv": "id,breed\na,pug\nb,collie\n"}, "ids.csv seems to annotate"),
        (each("{}.jpg") | {"export.json": '// cut\n[{"annotations": ['}, "export.json seems to annotate"),
        (each("{}.jpg") | {"gt/gt.txt": "1,-1,20,10,100,50,1"}, "gt/gt.txt seems to annotate"),
        (SOURCES["classes"] | {"cat/a.xml": voc()}, "--format voc"),
    ],
)
def test_a_plain_folder_is_refused_where_a_file_speaks_against_it(files, message, tmp_path):
    with pytest.raises(UsageError, match=f"{message}.*--format folder"):
        convert(lay_out(tmp_path, files), dry_run=True, workers=1)
    assert convert(tmp_path, dry_run=True, workers=1, format="folder").samples >= 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (each("{}.wav", b"\0") | each("{}.txt", "a clip"), "files such as a.wav"),
        ({"README.md": "Photos", "a.heic": b"\0"}, "its only text is README.md"),
        ({"rows.jsonl": [{"text": "a clip", "audio": "a.wav"}]}, "names images, video or sound"),
        (each("{}.txt", "Car 0.0 0 -1.5 20 10 120 60"), "holds numbers"),
    ],
)
def test_text_is_refused_where_it_is_about_something_else(files, message, tmp_path):
    with pytest.raises(UsageError, match=f"{message}.*--format text"):
        convert(lay_out(tmp_path, files), dry_run=True, workers=1)
    assert convert(tmp_path, dry_run=True, workers=1, format="text").samples


def test_one_label_among_captions_is_no_caption(tmp_path):
    samples, report = converted(lay_out(tmp_path / "in", SOURCES["captions"] | {"b.txt": LINE}), tmp_path / "out")
    assert ([sample["txt"] for sample in samples], report.rejected.total()) == (["a cat"] * 2, 1)


def test_captions_are_not_displaced_by_other_annotations(tmp_path):
    _, report = converted(lay_out(tmp_path / "in", SOURCES["captions"] | each("{}.xml", voc())), tmp_path / "out")
    assert (report.layout, report.unused) == ("folder", {".xml": 3})
    assert grounding(converted(tmp_path / "in", tmp_path / "voc", format="voc")[0][0]) == [("cat", CAT)]


@pytest.mark.parametrize(
    "folders",
    ["photos", "train val", "train2017 val2017", "images extra", "batch_1 batch_2", "100APPLE 101APPLE"],
)
def test_folders_that_are_plainly_no_classes(folders, tmp_path):
    source = lay_out(tmp_path / "in", {f"{folder}/{n}.jpg": None for n, folder in enumerate(folders.split())})
    report = convert(source, tmp_path / "out", workers=1)
    assert not any("cls" in sample["members"] for sample in report.first_samples)
    assert list(report.sides) == (folders.split() if folders.startswith("train") else [])
    remedy = rf"name one of its folders \({', '.join(sorted(folders.split()))}\), or run `wdspipe convert`"
    with pytest.raises(NotFoundError, match=f"holds no shards itself: {remedy}"):
        list(wdspipe.read(source))
    forced, _ = converted(source, tmp_path / "classes", format="classes")
    assert [sample["json"]["class"] for sample in forced] == sorted(folders.split())


def test_classes_can_be_declined_and_a_split_of_them_chosen(tmp_path):
    source = lay_out(tmp_path / "in", {f"{split}/{name}/a.jpg": None for split in ("Train", "val") for name in "xy"})
    assert "cls" not in converted(source, tmp_path / "none", label_column="", split="val")[0][0]
    for number, layout in enumerate([None, "folder"]):
        samples, report = converted(source, tmp_path / str(number), split="train", format=layout)
        assert ([sample["cls"] for sample in samples], report.unused) == ([0, 1], {".jpg": 2})


def test_class_folders_are_the_same_in_place_and_converted(tmp_path):
    names = ["bird/a.jfif", "cat/a.jpg", "cat/young/b.JPG", "train/a.jpeg", "cat/@eaDir/a.jpg", "@eaDir/b.jpg"]
    source = lay_out(tmp_path / "in", {name: picture((9 + n, 9)) for n, name in enumerate(names)})
    convert(source, tmp_path / "out", workers=1)
    read = [[(wdspipe.image_of(s), int(s["cls"])) for s in wdspipe.read(at)] for at in (source, tmp_path / "out")]
    assert read[0] == read[1]
    assert [label for _, label in read[0]] == [0, 1, 1, 2]


def test_images_beside_those_of_an_annotation_file_are_counted(tmp_path):
    files = SOURCES["table"] | {"images/x.heic": b"\0", "images/y.jpg": None, "other/z.jpg": None, "notes.md": "?"}
    _, report = converted(lay_out(tmp_path / "in", files) / "rows.csv", tmp_path / "out")
    assert report.unused_examples == {".heic": ["images/x.heic"], ".jpg": ["images/y.jpg"]}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "marked"), [("coco", True), ("coco", False), ("classes", False), ("table", True)])
def test_extracted_samples_convert_to_the_same_samples(kind, marked, tmp_path):
    convert(lay_out(tmp_path / "in", SOURCES[kind]), tmp_path / "one", workers=1)
    if marked:
        command = [sys.executable, "-m", "wdspipe", "extract", tmp_path / "one", tmp_path / "files"]
    else:
        command = ["tar", "-xf", tmp_path / "one/shard-000000.tar", "-C", put(tmp_path / "files/README.md", "?").parent]
    subprocess.run(command, check=True, capture_output=True)
    report = convert(tmp_path / "files", tmp_path / "two", workers=1)
    one, two = ([{**s, "__url__": ""} for s in wdspipe.read(tmp_path / name)] for name in ("one", "two"))
    assert (report.layout, len(two), two) == ("extracted", 3, one)
    assert json.loads(two[0]["json"])["image"].endswith("a.jpg")
