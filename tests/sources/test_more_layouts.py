"""CreateML, VIA, KITTI, DOTA and lists with labels; and what a source says of its splits, masks, crowds and borders."""

import gc
import io
import json
import weakref

import pytest
from PIL import Image

import wdspipe
from tests.convert.helpers import grounding, noise, tree
from tests.sources.test_accounting import COCO
from tests.sources.test_annotation_tools import BOX, CAT, LINE, cvat, lay_out, voc
from tests.sources.test_exports import parquet, run  # noqa: F401
from tests.sources.test_fields import CENTRE, RECT
from tests.support import picture
from wdspipe.convert import convert
from wdspipe.errors import UsageError, WdspipeError
from wdspipe.sources.annotated.per_image import PerImage

# ruff: noqa: F811

KITTI = "cat 0.00 0 -0.20 20.00 10.00 120.00 60.00 1.89 0.48 1.20 1.84 1.47 8.41 0.01\n"
DONT_CARE = "DontCare -1 -1 -10 5 5 9 9 -1 -1 -1 -1000 -1000 -1000 -10\n"
POLYGON = {"name": "polygon", "all_points_x": [20, 120, 70], "all_points_y": [10, 10, 60]}
VIA = {"filename": "a.jpg", "size": 9, "regions": [{"shape_attributes": RECT, "region_attributes": {"kind": "cat"}}]}


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


BOXES = {
    "createml": {"_annotations.json": [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": CENTRE}]}]},
    "createml beside": {"a.json": [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": CENTRE}]}]},
    "via": {"export.json": {"a.jpg9": VIA}},
    "via project": {"project.json": {"_via_settings": {}, "_via_img_metadata": {"a.jpg9": VIA}}},
    "via csv": {
        "export.csv": "#filename,file_size,region_id,region_shape_attributes,region_attributes\n"
        f"a.jpg,9,0,{quoted(POLYGON)},{quoted({'kind': {'cat': True}})}\n"
    },
    "kitti": {"training/label_2/a.txt": KITTI + DONT_CARE, "training/calib/a.txt": "P0: 1 0 0 0 0 1 0 0 0 0 1 0"}
    | {"training/image_2/a.jpg": None, "training/image_3/a.jpg": None, "testing/image_2/a.jpg": None},
    "dota": {"labelTxt/a.txt": "imagesource:GF\ngsd:null\n20 30 70 10 120 40 70 60 cat 0\n", "images/a.jpg": None},
}


@pytest.mark.parametrize("name", BOXES)
def test_each_layout_gives_the_same_box(run, name):
    (sample,), report = run(BOXES[name] if name in ("kitti", "dota") else BOXES[name] | {"a.jpg": None})
    assert (report.layout, grounding(sample)) == (name.split()[0], [("cat", CAT)])


def test_via_asks_which_of_several_attributes_is_the_name(run):
    regions = [{"shape_attributes": RECT, "region_attributes": {"kind": "cat", "shade": "grey"}}]
    with pytest.raises(UsageError, match="--phrase-column with one of kind, shade"):
        run({"a.jpg": None, "export.json": {"a.jpg9": VIA | {"regions": regions}}})
    assert run({}, phrase_column="kind")[0][0]["txt"] == "cat"


@pytest.mark.parametrize("is_shape", [True, False])
def test_a_faulty_cell_of_vias_csv_costs_only_its_image(run, is_shape):
    circle = {"name": "circle", "cx": 50, "cy": 50, "r": 10}
    cat = quoted({"kind": "cat"})
    faulty = ("{cut", cat) if is_shape else (quoted(RECT), "{cut")
    rows = [("a.jpg", quoted(circle), cat), ("b.jpg", quoted(RECT), cat), ("b.jpg", *faulty), ("c.jpg", "{}", cat)]
    text = "".join(",".join(row) + "\n" for row in rows)
    samples, report = run(IMAGES | {"export.csv": "filename,region_shape_attributes,region_attributes\n" + text})
    assert [grounding(sample) for sample in samples] == [[("cat", [40, 40, 60, 60])], []]
    assert report.rejected == {"invalid JSON": 1} and "line 3" in report.examples[0] and "{cut" in report.examples[0]


@pytest.mark.parametrize("layout", [None, "grit"])
def test_grit_in_parquet(run, layout):
    row = {"image": picture((200, 100)), "caption": "a cat", "noun_chunks": [[2, 5, 0.1, 0.1, 0.6, 0.6, 0.9]]}
    (sample,), report = run({"t.parquet": parquet(row)}, "t.parquet", format=layout)
    assert (report.layout, grounding(sample)) == ("grit", [("cat", CAT)])


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("my a.jpg 3\nb.jpg 0\n", [3, 0]),
        ("my a.jpg dog\nb.jpg cat\n", [1, 0]),
        ("my a.jpg 3 5\nb.jpg 0\n", ["3, 5", "0"]),
        ("filename, dog, cat\nmy a.jpg, 0, 1\nb.jpg, 1, 0\n", [1, 0]),
        ("filename, dog, cat\nmy a.jpg, 1, 1\nb.jpg, 0, 1\n", ["dog, cat", "cat"]),
        ("filename,dog,cat\nmy a.jpg,1,1\nb.jpg,,n/a\nb.jpg,0,1\n", ["dog, cat", "cat"]),
    ],
)
def test_a_list_of_images_with_labels(run, text, read):
    samples, report = run({"my a.jpg": None, "b.jpg": None, "list.txt": text})
    assert (report.layout, [sample.get("cls", sample.get("txt")) for sample in samples]) == ("labels", read)


ROWS = [
    {"image": f"{name}.jpg", "caption": name, "split": split}
    for name, split in zip("abc", ("train", "test", ""), strict=True)
]
IMAGES = dict.fromkeys(("a.jpg", "b.jpg", "c.jpg"))
SENTENCES = {f"Sentences/{name}.txt": "[/EN#1/animals A cat] ." for name in "abc"}
ANNOTATIONS = {f"Annotations/{name}.xml": voc("1") for name in "abc"}
SPLIT = {
    "table": IMAGES | {"rows.jsonl": ROWS},
    "parquet": {
        "test-0.parquet": parquet(*(row | {"image": {"bytes": picture(), "path": row["image"]}} for row in ROWS))
    },
    "voc": IMAGES | ANNOTATIONS | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/test.txt": "b"},
    "flickr": IMAGES | SENTENCES | ANNOTATIONS | {"train.txt": "a", "test.txt": "b"},
    "cvat": IMAGES | {"all.xml": cvat(*((f'name="{row["image"]}" subset="{row["split"]}"', BOX) for row in ROWS))},
    "yolo": {"data.yaml": "names: [cat]"}
    | dict.fromkeys(["images/train/a.jpg", "images/test/b.jpg"])
    | dict.fromkeys(["labels/train/a.txt", "labels/test/b.txt"], LINE),
    "folder": dict.fromkeys(["train/a.jpg", "test/b.jpg"]),
    "inner folder": dict.fromkeys(["images/train/a.jpg", "images/test/b.jpg"]),
}


@pytest.mark.parametrize("name", SPLIT)
def test_each_split_gets_a_folder(tmp_path, name):
    source, out = lay_out(tmp_path / "in", SPLIT[name]), tmp_path / "out"
    report = convert(source, out, workers=0)
    found = {side.name: [sample.fields["image"][-5] for sample in wdspipe.read(side)] for side in out.iterdir()}
    rest = {} if name in ("yolo", "folder", "inner folder") else {"unassigned": ["c"]}
    assert found == {"train": ["a"], "test": ["b"]} | rest
    assert (report.sides, report.unused, report.left_out) == (dict.fromkeys(found, 1), {}, {})
    before = tree(out)
    assert convert(source, out, workers=0).reused == len(found) and tree(out) == before


def test_splits_are_not_mixed_by_sides_or_into_a_set(tmp_path):
    source = lay_out(tmp_path / "in", SPLIT["table"])
    assert convert(source, tmp_path / "out", workers=0, split="train,unassigned").samples == 2
    for settings in ({"eval_mod": 2, "dry_run": True}, {"append": True}, {"overwrite": True}):
        with pytest.raises(UsageError, match="choose one with --split"):
            convert(source, tmp_path / "out", workers=0, **settings)


def test_any_list_of_flickr30ks_ids_may_be_a_split(run):
    samples, report = run(SPLIT["flickr"] | {"mine.txt": "c\r\na\r\ngone\r\n"}, split="mine")
    assert [sample["json"]["image"] for sample in samples] == ["a.jpg", "c.jpg"]
    assert report.left_out == {"images of other splits": 1, "lines of mine.txt that name nothing annotated": 1}


def test_a_lists_stray_lines_are_counted_once_for_all_splits(tmp_path):
    source = lay_out(tmp_path / "in", SPLIT["flickr"] | {"train.txt": "a\ngone\n"})
    report = convert(source, tmp_path / "out", workers=0)
    assert len(report.sides) > 1 and report.left_out == {"lines of train.txt that name nothing annotated": 1}


def test_one_split_is_in_memory_at_a_time(tmp_path, monkeypatch):
    sources, most, records = weakref.WeakSet(), [], PerImage.records

    def counted(source):
        sources.add(source)
        most.append(len(sources))
        return records(source)

    monkeypatch.setattr(PerImage, "records", counted)
    gc.disable()
    try:
        convert(lay_out(tmp_path, SPLIT["yolo"]), dry_run=True, workers=0)
    finally:
        gc.enable()
    assert most == [1, 1]


def test_a_split_without_labels_does_not_end_the_job(tmp_path):
    source = lay_out(tmp_path / "in", IMAGES | {"rows.jsonl": [ROWS[0], ROWS[1] | {"caption": ""}]})
    report = convert(source, tmp_path / "out", workers=0)
    assert (report.sides, report.rejected) == ({"test": 0, "train": 1}, {"no caption": 1})


def test_a_class_has_one_number_in_all_splits(tmp_path):
    source = lay_out(
        tmp_path / "in", dict.fromkeys(f"{name}/1.jpg" for name in "train/a train/b train/c val/a val/c".split())
    )
    convert(source / "val", tmp_path / "out", workers=0)
    for val in (source / "val", tmp_path / "out"):
        assert [sample.label for sample in wdspipe.read(val)] == [0, 2]


@pytest.mark.parametrize(
    ("photo", "mask"),
    [("street/{}.jpg", "street/{}_seg.png"), ("left/town/t_{}_left.png", "gtFine/town/t_{}_gtFine_labelIds.png")],
)
def test_masks_are_never_photographs(run, photo, mask):
    files = {photo.format(n): noise(n) for n in range(2)} | {mask.format(n): picture(format="PNG") for n in range(2)}
    with pytest.raises(UsageError, match=r"seems to be a mask.*--format folder"):
        run(files)
    samples, report = run({}, format="folder")
    assert ([sample["json"]["image"] for sample in samples], report.unused) == (list(files)[:2], {".png": 2})


def test_photographs_of_masks_are_a_class(run):
    samples, _ = run({f"{name}/{n}.png": noise(n, format="PNG") for name in ("face", "mask") for n in range(2)})
    assert [sample["cls"] for sample in samples] == [0, 0, 1, 1]


def test_an_image_of_a_crowd_is_not_one_of_nothing(run):
    annotations = [row | {"iscrowd": row["image_id"]} for row in COCO["annotations"][:2]]
    samples, report = run(IMAGES | {"all.json": COCO | {"annotations": annotations}})
    assert ([sample["txt"] for sample in samples], report.rejected) == (["cat", ""], {"no box": 1})


def test_boxes_are_not_put_on_an_image_that_got_a_border(run):
    row = {"width": 256, "height": 256, "original_width": 800, "original_height": 400, "bboxes": [[0.1, 0, 0.5, 0.5]]}
    with pytest.raises(WdspipeError, match="padded"):
        run({"a.jpg": picture((256, 256)), "a.json": row | {"caption": "a kite"}}, box_format="xyxy-fraction")


def test_samples_that_differ_in_boxes_or_class_are_no_duplicates(run):
    rows = [
        {"image": "a.jpg", "caption": "a cat", "boxes": [[x, 10, 90, 60]], "label": c}
        for x, c in ((1, 0), (9, 0), (9, 1), (1, 0))
    ]
    _, report = run({"a.jpg": None, "t.jsonl": rows}, dedupe=True, box_format="xyxy", label_column="label")
    assert (report.samples, report.filtered) == (3, {"duplicate": 1})


def test_lossless_images_keep_their_bytes(run):
    files = {"a.png": noise(0, format="PNG"), "b.webp": noise(0, format="WEBP")}
    Image.open(io.BytesIO(files["a.png"])).save(lossless := io.BytesIO(), "WEBP", lossless=True)
    (png, lossy, webp), _ = run(files | {"c.webp": lossless.getvalue()})
    assert (png["png"], webp["webp"], "jpg" in lossy) == (files["a.png"], lossless.getvalue(), True)
    assert all("jpg" in sample for sample in run({}, image_format="jpg")[0])


def test_resized_copies_stay_on_one_side_by_default(tmp_path):
    for seed in range(12):
        photo = Image.open(io.BytesIO(noise(seed, (8, 8))))
        for side in (96, 64):
            (tmp_path / "in").mkdir(exist_ok=True)
            photo.resize((side, side), Image.Resampling.BICUBIC).save(tmp_path / f"in/{seed}-{side}.jpg", quality=95)

    def shared(name, **settings):
        convert(tmp_path / "in", tmp_path / name, eval_mod=2, workers=0, **settings)
        sides = (wdspipe.read(tmp_path / name / side) for side in ("train", "eval"))
        return set.intersection(*({sample.fields["image"].partition("-")[0] for sample in side} for side in sides))

    assert not shared("default") and shared("apart", near=False) and shared("md5", hash="png-md5")
