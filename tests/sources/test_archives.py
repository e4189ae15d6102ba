"""Tars and zips of images, with a table beside them."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest

from tests.convert.helpers import converted, noise, put
from tests.support import tar_bytes
from wdspipe import UsageError
from wdspipe.convert import convert

FILES = [("photos/b.v1.JPG", noise(1)), ("photos/a.jpg", noise(0)), ("photos/spare.jpg", noise(2))]
TABLE = "image,caption\na.jpg,one\na,two\nphotos\\b.v1.jpg,three\ngone.jpg,four\n"


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in [*files, ("__MACOSX/photos/a.jpg", b"fork")]:
            archive.writestr(name, data)
    return buffer.getvalue()


PACKED = {"0.tar": tar_bytes(FILES), "0.tar.gz": gzip.compress(tar_bytes(FILES)), "images.zip": zipped(FILES)}


@pytest.mark.parametrize("name", PACKED)
def test_the_folder_the_archive_or_the_table_may_be_named(tmp_path, name):
    archive, table = put(tmp_path / "in" / name, PACKED[name]), put(tmp_path / "in/0.csv", TABLE)
    apart = put(tmp_path / "apart/t.csv", TABLE)
    for source, settings in ((archive.parent, {}), (archive, {}), (table, {}), (apart, {"images": archive})):
        samples, report = converted(source, tmp_path / "out", overwrite=True, **settings)
        assert [(s["jpg"], s["txt"]) for s in samples] == [(noise(0), "one"), (noise(0), "two"), (noise(1), "three")]
        assert samples[0]["json"] == {"image": "photos/a.jpg"}
        assert (report.rejected, report.unused) == ({"missing image": 1}, {})
        assert report.left_out == {".jpg files in archives that no row names": 1}
    assert converted(table, tmp_path / "first", captions="first")[1].samples == 2


def test_each_table_goes_with_the_archive_of_its_name(tmp_path):
    for number in range(3):
        put(tmp_path / f"in/{number}.tar", tar_bytes([("a.jpg", noise(number))]))
    for number in range(2):
        put(tmp_path / f"in/{number}.csv", f"image_name,caption\na.jpg,caption {number}\n")
    samples, report = converted(tmp_path / "in", tmp_path / "out")
    assert [(s["jpg"], s["txt"]) for s in samples] == [(noise(n), f"caption {n}") for n in range(2)]
    assert report.unused == {".tar": 1}


@pytest.mark.parametrize("table", ["{}.csv", "{}-annotations.csv"])
def test_a_split_chooses_its_table_and_its_archive(tmp_path, table):
    for number, split in enumerate(["train", "validation"]):
        put(tmp_path / f"in/{split}.tar", tar_bytes([("a.jpg", noise(number)), (f"{split}.jpg", noise(2))]))
        put(tmp_path / "in" / table.format(split), f"image,caption\n{split}.jpg,own\na.jpg,{split}\n")
    samples, report = converted(tmp_path / "in", tmp_path / "val", split="val")
    assert [(s["jpg"], s["txt"]) for s in samples] == [(noise(2), "own"), (noise(1), "validation")]
    assert report.unused == {".csv": 1, ".tar": 1}
    if table == "{}.csv":
        assert convert(tmp_path / "in", tmp_path / "all", workers=1).sides == {"train": 2, "val": 2}


def test_tables_of_different_archives_are_not_chosen_among(tmp_path):
    for split in ("train", "val"):
        put(tmp_path / f"in/{split}_images.tar", tar_bytes([(f"{split}.jpg", noise(0))]))
        put(tmp_path / f"in/{split}-boxes.csv", f"image,caption\n{split}.jpg,one\n")
    with pytest.raises(UsageError, match=r"train-boxes.csv, val-boxes.csv"):
        converted(tmp_path / "in", tmp_path / "out")


def test_a_name_that_fits_two_files_is_rejected(tmp_path):
    put(tmp_path / "in/all.zip", zipped([("x/a.jpg", noise(0)), ("y/a.jpg", noise(1))]))
    put(tmp_path / "in/t.csv", "image,caption\na.jpg,either\ny/a.jpg,second\n")
    (sample,), report = converted(tmp_path / "in", tmp_path / "out")
    assert sample["jpg"] == noise(1) and "2 files have this name" in report.examples[0]


def test_a_cut_archive_costs_only_the_images_that_it_lacks(tmp_path):
    put(tmp_path / "in/0.tar", tar_bytes(FILES[:2]).rstrip(b"\0")[:-20])
    put(tmp_path / "in/0.csv", TABLE)
    (sample,), report = converted(tmp_path / "in", tmp_path / "out")
    assert (sample["txt"], report.rejected.total()) == ("three", 3) and "cut or corrupt" in report.assumed[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_corrupt_header_costs_only_its_own_image(tmp_path, pack):
    data = tar_bytes([(f"{name}.jpg", noise(number)) for number, name in enumerate("abc")])
    put(tmp_path / "in/0.tar", pack(data.replace(b"b.jpg", b"?.jpg")))
    put(tmp_path / "in/0.csv", "image,caption\nc.jpg,three\nb.jpg,two\na.jpg,one\n")
    samples, report = converted(tmp_path / "in", tmp_path / "out")
    assert [(s["jpg"], s["txt"]) for s in samples] == [(noise(2), "three"), (noise(0), "one")]
    assert report.rejected == {"missing image": 1} and "cut or corrupt" in report.assumed[0]


def test_a_hard_link_has_the_image_of_its_target(tmp_path):
    original = put(tmp_path / "a.jpg", noise(0))
    (tmp_path / "b.jpg").hardlink_to(original)
    table = put(tmp_path / "in/0.csv", "image,caption\nb.jpg,linked\n")
    with tarfile.open(tmp_path / "in/0.tar", "w") as tar:
        for name in ("a.jpg", "b.jpg"):
            tar.add(tmp_path / name, name)
    assert converted(table, tmp_path / "out")[0][0]["jpg"] == noise(0)


def test_shards_and_loose_images_are_not_taken_for_archives(tmp_path):
    table = put(tmp_path / "shards/0.csv", "image,caption\na.jpg,of the table\n")
    put(tmp_path / "shards/0.tar", tar_bytes([("a.jpg", noise(0)), ("a.txt", b"own")]))
    assert converted(table.parent, tmp_path / "out")[0][0]["txt"] == "own"
    put(tmp_path / "loose/a.jpg", noise(1))
    put(tmp_path / "loose/backup.zip", zipped([("a.jpg", noise(0))]))
    table = put(tmp_path / "loose/t.csv", table.read_text())
    for source in (table, table.parent):
        assert converted(source, tmp_path / "out", overwrite=True)[0][0]["jpg"] == noise(1)


def test_another_layout_takes_its_images_from_an_archive(tmp_path):
    archive = put(tmp_path / "in/train2017.zip", zipped([("train2017/a.jpg", noise(0))]))
    coco = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "one"}]}
    source = put(tmp_path / "in/coco.json", json.dumps(coco))
    for settings in ({}, {"format": "coco"}):
        (sample,), _ = converted(source, tmp_path / "out", images=archive, overwrite=True, **settings)
        assert (sample["jpg"], sample["txt"]) == (noise(0), "one")
    put(tmp_path / "in/train2017/a.jpg", noise(1))
    assert converted(source.parent, tmp_path / "unpacked")[0][0]["jpg"] == noise(1)
