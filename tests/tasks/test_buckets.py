import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

import wdspipe
from tests.loading.kit import check_resumes_exactly
from tests.support import picture
from tests.tasks.image_sets import as_indexed_tars, as_parquet, by_key, by_row, encoded, noise, one_batch, psnr, rows

GOLDEN = json.loads((Path(__file__).parent / "golden" / "buckets.json").read_text())


def item_of(task, data, seed=0, **members):
    item = task.prepare({"__key__": "k", "jpg": data, **members}, np.random.default_rng(seed))
    return task.collate([[task.load(item)]])


@pytest.mark.parametrize("side", GOLDEN["buckets"])
def test_the_golden_buckets_and_choices_are_reproduced_from_headers_alone(side):
    task = wdspipe.Buckets(int(side))
    assert task.settings().items() >= GOLDEN["defaults"].items()
    assert list(map(list, task.shapes)) == GOLDEN["buckets"][side]
    for case in GOLDEN["cases"]:
        header = encoded(Image.new("L", (case["width"], case["height"])), "JPEG")[:400]
        try:
            chosen = list(task.bucket(task.prepare({"jpg": header}, np.random.default_rng(0))))[::-1]
        except wdspipe.Skip:
            chosen = None
        assert chosen == case["bucket"][side], case


def test_a_tie_goes_to_the_earlier_bucket():
    task = wdspipe.Buckets(24, multiple=16, max_ratio=2)
    assert task.shapes == [(16, 32), (32, 16)]
    assert item_of(task, picture((50, 50))).images.shape == (1, 3, 16, 32)


def test_batches_hold_one_shape_and_the_end_of_a_pass_flushes_the_rest(tmp_path):
    task = wdspipe.Buckets(32, multiple=8)
    loader = wdspipe.Loader(as_parquet(tmp_path, rows(50)), task, batch_size=4)
    batches = list(loader)
    assert sorted(caption for batch in batches for caption in batch.captions) == sorted(r["txt"] for r in rows(50))
    assert all(batch.images.dtype == torch.uint8 and batch.normalization is None for batch in batches)
    shapes = {tuple(batch.images.shape[2:]) for batch in batches}
    short = [tuple(batch.images.shape[2:]) for batch in batches if len(batch.keys) < 4]
    assert len(shapes) > 2 and shapes <= set(task.shapes)
    assert len(short) == len(set(short)) > 0
    assert all(len(batch.keys) == 4 for batch in batches[: -len(short)])


def test_drop_last_counts_the_partly_filled_buckets(tmp_path):
    loader = wdspipe.Loader(
        as_parquet(tmp_path, rows(50)), wdspipe.Buckets(32, multiple=8), batch_size=4, drop_last=True
    )
    sizes = [len(batch.keys) for batch in loader]
    assert set(sizes) == {4}
    assert loader.stats()["skipped"] == {"drop_last": 50 - sum(sizes)}


def test_a_full_buffer_sends_a_bucket_out_short_and_still_resumes(tmp_path):
    shards, task = as_parquet(tmp_path, rows(30)), wdspipe.Buckets(32, multiple=8, buffer_bytes=12_000)
    batches = check_resumes_exactly(lambda: wdspipe.Loader(shards, task, batch_size=8), view=by_row)
    assert len(batches[0]) < 8
    assert sum(map(len, batches)) == 30


def test_the_exact_crop_is_pillows_and_the_fast_one_is_as_close_as_pillows_draft(data):
    for path in sorted((data / "coco-tiny" / "val2017").glob("*.jpg"))[:8]:
        tasks = (wdspipe.Buckets(256, crop="center", exact=exact) for exact in (True, False))
        exact, fast = (item_of(task, path.read_bytes()).images[0].permute(1, 2, 0).numpy() for task in tasks)
        (height, width, _), whole, drafted = exact.shape, Image.open(path), Image.open(path)
        scale = max(width / whole.width, height / whole.height)
        scaled = round(whole.width * scale), round(whole.height * scale)
        left, top = (scaled[0] - width) // 2, (scaled[1] - height) // 2
        drafted.draft("RGB", scaled)
        whole, drafted = (
            image.resize(scaled, Image.BICUBIC).crop((left, top, left + width, top + height))
            for image in (whole, drafted)
        )
        assert np.array_equal(exact, whole)
        assert psnr(exact, fast) > min(psnr(exact, drafted) - 1, 50)


def test_the_bucket_is_that_of_the_upright_picture(data):
    path = data / "images-exif-orientation" / "Landscape_6.jpg"
    image = item_of(wdspipe.Buckets(256, crop="center"), path.read_bytes()).images[0].permute(1, 2, 0)
    assert image.shape == (208, 320, 3)
    assert psnr(image.numpy(), ImageOps.fit(ImageOps.exif_transpose(Image.open(path)), (320, 208))) > 28


def test_transparency_goes_on_white():
    assert item_of(wdspipe.Buckets(32), encoded(Image.new("RGBA", (40, 40)))).images.unique().tolist() == [255]


def test_random_crops_reach_both_ends_and_change_with_the_epoch(tmp_path):
    image, task = noise((34, 32)), wdspipe.Buckets(32, max_ratio=1)
    seen = {item_of(task, encoded(image), seed).images[0].permute(1, 2, 0).numpy().tobytes() for seed in range(30)}
    assert seen == {image.crop((left, 0, left + 32, 32)).tobytes() for left in range(3)}
    loader = wdspipe.Loader(as_parquet(tmp_path, rows(10)), wdspipe.Buckets(32), batch_size=4)
    assert by_key(loader) != by_key(loader)


def test_boxes_follow_the_pixels_and_those_cut_off_leave_with_their_spans(tmp_path):
    image = Image.new("RGB", (96, 64))
    ImageDraw.Draw(image).rectangle((36, 16, 59, 39), "white")
    grounded = {
        "png": encoded(image),
        "txt": "an edge and a square",
        "boxes.pyd": [[0.01, 0.5, 0.02, 1], [0.5, 28 / 64, 24 / 96, 24 / 64]],
        "spans.pyd": [[0, 7], [12, 20]],
    }
    shards = [as_indexed_tars(tmp_path / "a", [grounded] * 12), as_indexed_tars(tmp_path / "b", [{"png": image}])]
    batch = one_batch(shards, wdspipe.Buckets(64, max_ratio=1))
    for pixels, boxes, spans in zip(batch.images[:-1], batch.boxes[:-1], batch.spans[:-1], strict=True):
        bright = Image.fromarray(pixels[0].numpy()).getbbox()
        assert boxes[-1].tolist() == pytest.approx([edge / 64 for edge in bright], abs=1e-5)
        assert spans.tolist() == ([[0, 7], [12, 20]] if bright[0] > 34 else [[12, 20]])
        assert len(boxes) == len(spans)
    assert len({boxes[-1, 0].item() for boxes in batch.boxes[:-1]}) > 3
    assert (batch.captions[-1], batch.boxes[-1], batch.spans[-1]) == (None, None, None)


def test_rejections_are_counted_and_are_no_errors(tmp_path):
    stored = [{"image": picture(size)} for size in [(32, 32), (23, 24), (24, 24), (91, 30), (90, 30), (30, 91)]]
    loader = wdspipe.Loader(as_parquet(tmp_path, stored), wdspipe.Buckets(32), batch_size=2, on_error="raise")
    assert len(by_key(loader)) == 3
    assert loader.stats()["skipped"] == {"image too small": 1, "image too narrow": 2}


@pytest.mark.parametrize("mixed", [False, True])
def test_a_source_whose_every_picture_is_rejected_is_an_error_that_says_what_it_holds(tmp_path, mixed):
    icons = as_parquet(tmp_path / "icons", [{"image": picture((16, 12))}] * 9)
    shards = {icons: 1, as_parquet(tmp_path / "photos", rows(9)): 5} if mixed else icons
    with pytest.raises(wdspipe.DataError, match=r"icons yields nothing usable.*image too small.*16 x 12"):
        list(islice(wdspipe.Loader(shards, wdspipe.Buckets(32), batch_size=2, resampled=mixed), 50))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": 0}, "side must be"),
        ({"side": 4}, "no bucket near 4 x 4"),
        ({"side": 64, "max_ratio": 0.5}, "max_ratio"),
        ({"side": 64, "min_area_ratio": -1}, "min_area_ratio"),
        ({"side": 64, "crop": "centre"}, "crop must be one of"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(wdspipe.UsageError, match=message):
        wdspipe.Buckets(**options)


def test_a_detectors_weak_boxes_are_left_out():
    boxes, scores = np.float32([[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.5, 0.5]]), np.float32([[0, 0.1], [0, 0.9]])
    members = {"txt": b"a cat", "boxes.pyd": boxes, "logits.pyd": scores}
    usual, all_of_them = (
        item_of(wdspipe.Buckets(32, max_ratio=1, **options), picture((32, 32)), **members).boxes[0].tolist()
        for options in ({}, {"box_threshold": 0})
    )
    assert usual == [[0.5, 0.5, 1, 1]] and all_of_them == [[0, 0, 0.5, 0.5], *usual]
