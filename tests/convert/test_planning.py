"""Filters, shuffles, limits, shard sizes and splits."""

import hashlib
import io
import json
import random

import pytest
from PIL import Image

from tests.convert.helpers import captioned, converted, noise, put, samples_in
from wdspipe import Storage
from wdspipe.convert import convert
from wdspipe.convert.splits import content_hash, kept_hashes
from wdspipe.shards.manifest import SIDES


@pytest.fixture
def source(tmp_path):
    return captioned(tmp_path / "source", 40, captions=3)


def captions(out):
    return [sample["txt"] for sample in samples_in(out)]


def shard_list(out):
    return json.loads((out / "manifest.json").read_text())["shardlist"]


def test_shards_are_full_whatever_is_rejected(source, tmp_path):
    (source.parent / "2.jpg").unlink()
    convert(source, tmp_path / "out", workers=2, shard_samples=50)
    assert [shard["nsamples"] for shard in shard_list(tmp_path / "out")] == [50, 50, 17]


def test_no_shard_exceeds_its_size_and_a_dry_run_knows_it(source, tmp_path):
    settings = {"workers": 1, "shard_size": 51_200, "image_format": "png"}
    rehearsal = convert(source, tmp_path / "out", dry_run=True, **settings)
    assert not (tmp_path / "out").exists()
    assert convert(source, tmp_path / "out", **settings) == rehearsal
    sizes = [path.stat().st_size for path in sorted((tmp_path / "out").glob("*.tar"))]
    assert sum(sizes) == rehearsal.size
    assert all(size == 51_200 for size in sizes[:-1])


def test_filters_are_counted_apart_from_faults(tmp_path):
    sizes = {"small": (10, 10), "narrow": (90, 20), "good": (30, 20)}
    for name, size in sizes.items():
        put(tmp_path / f"{name}.jpg", noise(0, size))
    text = "image,caption\nsmall.jpg,fine\nnarrow.jpg,fine\ngood.jpg,no\ngood.jpg,far too long\ngood.jpg,kept\n"
    limits = {"min_side": 20, "max_aspect": 2, "min_caption": 4, "max_caption": 4}
    samples, report = converted(put(tmp_path / "t.csv", text), tmp_path / "out", strict=True, **limits)
    assert [(sample["__key__"], sample["txt"]) for sample in samples] == [("000000004", "kept")]
    assert (list(report.filtered.values()), report.rejected) == ([1, 1, 1, 1], {})


def test_first_captions_and_a_limit(source, tmp_path):
    (source.parent / "0.jpg").unlink()
    (source.parent / "6.jpg").unlink()
    samples, report = converted(source, tmp_path / "out", captions="first", limit=3, workers=2)
    assert [sample["txt"] for sample in samples] == [f"caption 0 of {n}" for n in (1, 2, 3)]
    assert report.rejected == {"missing image": 1}
    convert(source, tmp_path / "all", workers=1, shuffle=True)
    assert convert(tmp_path / "all", tmp_path / "first", workers=1, captions="first").samples == 38


def test_a_shuffle_is_seeded_and_crosses_shards(source, tmp_path):
    orders = []
    for seed in (0, 1):
        samples, _ = converted(source, tmp_path / str(seed), shuffle=True, seed=seed, shard_samples=10)
        orders.append([int(sample["__key__"]) for sample in samples])
        assert sorted(orders[-1]) == list(range(120))
        assert all(s["jpg"] == noise(int(s["__key__"]) // 3) for s in samples)
    assert orders[0][:5] == [11, 92, 113, 3, 20]
    assert orders[0] != orders[1]


def test_a_side_depends_on_the_picture_alone(source, tmp_path):
    report = convert(source, tmp_path / "out", workers=1, eval_mod=4)
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    random.Random(0).shuffle(rows)
    for row in rows:
        (tmp_path / "other").mkdir(exist_ok=True)
        Image.open(source.parent / row["image"]).save(tmp_path / "other" / f"x{row['image']}.png")
        row["image"] = f"x{row['image']}.png"
    convert(put(tmp_path / "other/rows.jsonl", rows), tmp_path / "again", workers=2, eval_mod=4, resize=8)
    for side in SIDES:
        assert sorted(captions(tmp_path / "out" / side)) == sorted(captions(tmp_path / "again" / side))
        hashes = [content_hash(sample["jpg"]) for sample in samples_in(tmp_path / "out" / side)]
        assert kept_hashes(tmp_path / "out" / side, Storage()).hashes == hashes
        assert {int(digest, 16) % 4 == 0 for digest in hashes} == {side == "eval"}
    manifest = json.loads((tmp_path / "out/split_manifest.json").read_text())
    assert (manifest["disjoint"], manifest["source"]["name"]) == (True, "rows.jsonl")
    assert {side: manifest[side]["samples"] for side in SIDES} == report.sides
    assert sum(manifest[side]["pictures"] for side in SIDES) == 40


def test_the_png_hash_is_pixelmodels(data):
    for path in sorted((data / "coco-tiny/val2017").iterdir())[:20]:
        buffer = io.BytesIO()
        Image.open(path).convert("RGB").resize((64, 64), Image.BICUBIC).save(buffer, "PNG")
        assert content_hash(path.read_bytes(), "png-md5") == hashlib.md5(buffer.getvalue()).hexdigest()


def test_caps_choose_the_same_samples_in_any_order_and_a_short_side_is_reported(source, tmp_path, caplog):
    backwards = put(source.with_name("backwards.jsonl"), "\n".join(reversed(source.read_text().splitlines())))
    for table in (source, backwards):
        report = convert(table, tmp_path / table.stem, workers=1, eval_mod=4, max_train=20, max_eval=500)
        assert (report.sides["train"], report.samples + report.filtered.total()) == (20, 120)
    assert sorted(captions(tmp_path / "rows/train")) == sorted(captions(tmp_path / "backwards/train"))
    assert "short of its cap of 500" in caplog.text


def test_dedupe_tells_pages_apart_by_one_pixel_and_knows_a_jpeg_saved_as_png(tmp_path):
    page = Image.new("RGB", (1000, 1400), "white")
    page.save(tmp_path / "page.png")
    page.transpose(Image.Transpose.TRANSPOSE).save(tmp_path / "wide.png")
    page.putpixel((500, 700), (200, 200, 200))
    page.save(tmp_path / "dotted.png")
    Image.open(put(tmp_path / "photo.jpg", noise(0))).save(tmp_path / "photo.png")
    names = "page.png wide.png dotted.png photo.jpg photo.png".split()
    source = put(tmp_path / "t.csv", "image,caption\n" + "".join(f"{name},x\n" for name in names))
    samples, _ = converted(source, tmp_path / "out", dedupe=True)
    assert [int(sample["__key__"]) for sample in samples] == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{"eval_mod": 2}, {"hash": "png-md5"}, {"eval_mod": 2, "hash": "png-md5"}])
def test_dedupe_tells_apart_pages_whose_thumbnails_are_equal(tmp_path, options):
    page = Image.new("RGB", (1000, 1400), "white")
    page.save(tmp_path / "page.png")
    page.save(tmp_path / "copy.bmp")
    page.putpixel((500, 700), (200, 200, 200))
    page.save(tmp_path / "dotted.png")
    source = put(tmp_path / "t.csv", "image,caption\npage.png,x\ncopy.bmp,x\ndotted.png,x\n")
    report = convert(source, tmp_path / "out", workers=1, dedupe=True, **options)
    assert (report.samples, report.filtered["duplicate"]) == (2, 1)


def test_dedupe_goes_by_pixels_and_caption(tmp_path):
    put(tmp_path / "a.png", noise(0, format="PNG"))
    put(tmp_path / "copy.bmp", noise(0, format="BMP"))
    put(tmp_path / "b.png", noise(1, format="PNG"))
    source = put(tmp_path / "t.csv", "image,caption\na.png,x\ncopy.bmp,x\ncopy.bmp,y\nb.png,x\n")
    for which, keys in (("all", [0, 2, 3]), ("first", [0, 3])):
        samples, _ = converted(source, tmp_path / which, dedupe=True, captions=which)
        assert [int(sample["__key__"]) for sample in samples] == keys
