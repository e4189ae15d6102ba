"""`export` to COCO, YOLO and parquet, held against `convert` and those formats' own readers."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import wdspipe
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.convert import convert
from wdspipe.errors import UsageError
from wdspipe.export.boxes import export_boxes
from wdspipe.export.output import Export
from wdspipe.export.parquet import export_parquet

SOURCES = {"coco": "annotations/instances_train.json", "yolo": "."}


def boxes_in(shards):
    """Each image's size, classes and corners, in an order of their own."""
    images = []
    for sample in wdspipe.read(shards):
        boxes = sorted((phrase, *box) for phrase, boxes in wdspipe.boxes_of(sample) for box in boxes.tolist())
        images.append((sample.images[0].size, [box[0] for box in boxes], [box[1:] for box in boxes]))
    return sorted(images)


def assert_converts_back(shards, tmp_path, layout):
    report = export_boxes(Export(shards, tmp_path / layout), layout)
    convert(tmp_path / layout / SOURCES[layout], tmp_path / "back")
    ours = [image for image in boxes_in(shards) if image[1] or not report.rejected]
    for before, after in zip(ours, boxes_in(tmp_path / "back"), strict=True):
        assert before[:2] == after[:2]
        np.testing.assert_allclose(np.sort(after[2], axis=0), np.sort(before[2], axis=0), atol=5e-5)
    return report


@pytest.fixture
def awkward(tmp_path):
    """A turned JPEG, a WebP, an image with nothing in it, and keys that are no file names."""
    exif, turned = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.new("RGB", (40, 20)).save(turned, "JPEG", exif=exif)
    images = {"a/b": turned.getvalue(), "A_b": picture((30, 30), format="WEBP"), "empty": picture()}
    with wdspipe.Writer(tmp_path / "shards") as writer:
        for key, data in images.items():
            regions = [] if key == "empty" else [wdspipe.Region("no: ünï", [0.1, 0.2, 0.5, 1])]
            sample = wdspipe.Sample({"__key__": key})
            writer.write(sample.replace(images=[data], caption="no: ünï" * len(regions), regions=regions))
    return tmp_path / "shards"


@pytest.mark.parametrize("layout", SOURCES)
def test_awkward_images_convert_back(awkward, tmp_path, layout):
    assert assert_converts_back(awkward, tmp_path, layout).samples == {"train": 3}
    with Image.open(tmp_path / layout / "images/train/a_b.jpg") as upright:
        assert upright.size == (20, 40) and not upright.getexif()


@pytest.mark.slow
@pytest.mark.parametrize("layout", SOURCES)
def test_cocos_photos_convert_back(data, tmp_path, layout):
    convert(data / "coco-tiny/annotations/instances_val2017.json", tmp_path / "shards")
    assert not assert_converts_back(tmp_path / "shards", tmp_path, layout).rejected


@pytest.mark.slow
def test_pycocotools_reads_and_evaluates_it(awkward, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    assert "train: 3 samples" in run_wdspipe("export", awkward, tmp_path / "out", "--format", "coco").stdout
    truth = COCO(tmp_path / "out" / SOURCES["coco"])
    assert truth.loadAnns(1)[0]["bbox"] == [2, 8, 8, 32]
    evaluation = COCOeval(truth, truth.loadRes([{**row, "score": 1} for row in truth.anns.values()]), "bbox")
    for step in evaluation.evaluate, evaluation.accumulate, evaluation.summarize:
        step()
    assert evaluation.stats[0] == pytest.approx(1)


def test_only_an_exports_own_files_are_replaced_and_no_image_passes_for_empty(awkward, tmp_path):
    sides = [awkward, write_tar(tmp_path / "a.tar", [("a.jpg", picture()), ("a.txt", b"A dog.")])]
    assert export_boxes(Export(sides, tmp_path / "out"), "coco").rejected == {"no boxes": 1}
    with pytest.raises(UsageError, match="pass --overwrite"):
        export_boxes(Export(sides, tmp_path / "out"), "yolo")
    export_boxes(Export(sides, tmp_path / "out", overwrite=True), "yolo")
    assert sorted(path.name for path in (tmp_path / "out").glob("[a-z]*")) == ["data.yaml", "images", "labels"]
    for _ in range(2):  # Neither format disowns the other's files.
        export_parquet(Export(sides, tmp_path / "out", overwrite=True))
        export_boxes(Export(sides, tmp_path / "out", overwrite=True), "coco")
    (tmp_path / "mine/images").mkdir(parents=True)
    with pytest.raises(UsageError, match="not an export's"):
        export_boxes(Export(sides, tmp_path / "mine", overwrite=True), "coco")


@pytest.mark.slow
def test_datasets_reads_the_parquet(awkward, tmp_path):
    import datasets

    turns = {"conversations": [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": "Yes."}], "topic": "x"}
    talk = write_tar(tmp_path / "a.tar", [("a.json", json.dumps(turns).encode()), ("a.npy", b"\0array")])
    export_parquet(Export([awkward, talk], tmp_path / "out"))
    files = sorted(map(str, (tmp_path / "out").glob("*.parquet")))
    first, *_, last = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "cache"))
    assert first["images"][0].size == (20, 40) and first["regions"][0]["boxes"] == [pytest.approx([0.1, 0.2, 0.5, 1])]
    assert json.loads(last["messages"])[1]["content"][0]["text"] == "Yes." and last["fields"] == '{"topic": "x"}'
    assert (first["others"], last["others"]) == ([], [{"bytes": b"\0array", "path": "npy"}])


@pytest.mark.slow
@pytest.mark.parametrize("keep_crowds", [False, True])
def test_cocos_crowds_come_back_as_crowds(data, tmp_path, keep_crowds):
    def crowds(path):
        coco = json.loads(path.read_text())
        names = {category["id"]: category["name"] for category in coco["categories"]}
        found = sorted((names[row["category_id"]], row["bbox"]) for row in coco["annotations"] if row["iscrowd"])
        return found, len(coco["annotations"])

    source = data / "coco-tiny/annotations/instances_val2017.json"
    convert(source, tmp_path / "shards", keep_crowds=keep_crowds)
    report = export_boxes(Export(tmp_path / "shards", tmp_path / "out"), "coco")
    given, count = crowds(source)
    assert given and crowds(tmp_path / "out" / SOURCES["coco"]) == ([] if keep_crowds else given, count)
    assert bool(report.notes) == keep_crowds
