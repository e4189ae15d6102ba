"""What becomes of boxes and pictures, and who can read the result."""

import base64
import io
import json
import os
import pickle
import subprocess

import numpy as np
import pytest
from PIL import Image

import wdspipe
from tests.convert.helpers import captioned, converted, grounding, noise, put, put_pictures, rejections, tree
from tests.support import run_wdspipe, write_tar
from wdspipe.convert import convert
from wdspipe.media.decoding import decode_pixels, read_header
from wdspipe.samples.logits import LogitReader

ROW = {"image": "a.jpg", "caption": "a red cat", "boxes": [[20, 10, 120, 60]], "spans": [[2, 9]]}


def table(folder, *rows):
    put_pictures(folder, "a.jpg")
    return put(folder / "rows.jsonl", [{**ROW, **row} for row in rows])


@pytest.mark.parametrize(
    ("box_format", "box"),
    [
        ("xyxy", [20, 10, 120, 60]),
        ("xywh", [20, 10, 100, 50]),
        ("cxcywh", [70, 35, 100, 50]),
        ("yxyx", [10, 20, 60, 120]),
        ("voc", [21, 11, 120, 60]),
        ("cxcywh-fraction", [0.35, 0.35, 0.5, 0.5]),
        ("xyxy-1000", [100, 100, 600, 600]),
    ],
)
def test_every_convention_gives_the_same_box(tmp_path, box_format, box):
    (sample,), _ = converted(table(tmp_path, {"boxes": [box]}), tmp_path / "out", box_format=box_format)
    assert (sample["boxes.pyd"].dtype, sample["spans.pyd"].dtype) == (np.float32, np.int32)
    assert sample["boxes.pyd"].tolist() == [pytest.approx([0.35, 0.35, 0.5, 0.5])]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resize", [None, 40])
def test_a_box_on_the_stored_picture_follows_it_upright(tmp_path, orientation, resize):
    image, exif, buffer = Image.new("RGB", (160, 80)), Image.Exif(), io.BytesIO()
    image.paste("white", (16, 8, 48, 32))
    exif[0x0112] = orientation
    image.save(buffer, "JPEG", exif=exif)
    put(tmp_path / "turned.jpg", buffer.getvalue())
    source = table(tmp_path, {"image": "turned.jpg", "boxes": [[16, 8, 48, 32]], "width": 160, "height": 80})
    told = {"box_frame": "stored"} if orientation < 5 else {}
    (sample,), _ = converted(source, tmp_path / "out", box_format="xyxy", resize=resize, **told)
    white = Image.fromarray(decode_pixels(sample["jpg"])[0][..., 0] > 127).getbbox()
    assert grounding(sample) == [("red cat", list(white))]
    assert (sample["jpg"] == buffer.getvalue()) == (resize is None)


def test_boxes_for_another_size_are_scaled_unless_the_shape_differs(tmp_path):
    source = table(tmp_path, {"width": 400, "height": 200}, {"width": 400, "height": 400})
    samples, report = converted(source, tmp_path / "out", box_format="xyxy")
    assert (grounding(samples[0]), report.rejected) == ([("red cat", [10, 5, 60, 30])], {"size mismatch": 1})
    samples, _ = converted(source, tmp_path / "stretched", box_format="xyxy", stretched=True)
    assert grounding(samples[1]) == [("red cat", [10, 2.5, 60, 15])]


FAULTS = [
    ({"image": "none.jpg"}, "missing image"),
    ({"image": None}, "missing image"),
    ({"image": "empty.jpg"}, "unreadable image"),
    ({"image": "cut.jpg"}, "unreadable image"),
    ({"image": "cut.png"}, "unreadable image"),
    ({"image": "pipe.jpg"}, "unreadable image"),
    ({"image": "loop.jpg"}, "unreadable image"),
    ({"image": "https://example.invalid/a.jpg"}, "image is a URL"),
    ({"caption": " "}, "no caption"),
    ({"caption": "a red \ud83d cat"}, "bad caption"),
    *(
        ({"boxes": [box]}, "bad box")
        for box in (
            [120, 10, 20, 60],
            [20, 10, 20, 60],
            [20, 10, 900, 60],
            [201, 10, 205, 60],
            [0.1, 0.1, 0.6, 0.6],
            [20, 10, float("nan"), 60],
            [20, 10, 10**400, 60],
            [20, 10, 120],
            [20, None, "x", 60],
        )
    ),
    *(
        ({"spans": spans}, "bad span")
        for spans in ([[2, 10]], [[-1, 3]], [[5, 2]], [[1, 2]], [[1.5, 4]], [], [[0, 1]] * 2)
    ),
]


def test_each_fault_costs_one_sample_and_is_listed(tmp_path):
    put_pictures(tmp_path, "a.jpg")
    put(tmp_path / "empty.jpg", b"")
    put(tmp_path / "cut.jpg", noise(0, (200, 100))[:3000])
    put(tmp_path / "cut.png", noise(0, (200, 100), "PNG")[:3000])
    (tmp_path / "loop.jpg").symlink_to("loop.jpg")
    os.mkfifo(tmp_path / "pipe.jpg")
    rows = [*({**ROW, **row} for row, _ in FAULTS), {**ROW, "boxes": [[-5, 10, 210, 60]]}]
    source = put(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    (sample,), report = converted(source, tmp_path / "out", box_format="xyxy", workers=2)
    assert grounding(sample) == [("red cat", [0, 10, 200, 60])]
    listed = [(row["where"], row["reason"]) for row in rejections(report)]
    assert listed == [(f"rows.jsonl, line {line}", reason) for line, (_, reason) in enumerate(FAULTS, 1)]
    with pytest.raises(wdspipe.DataError, match=r"^rows\.jsonl, line 1: missing image: none\.jpg$"):
        convert(source, tmp_path / "strict", box_format="xyxy", strict=True)
    assert not (tmp_path / "strict").exists()


def test_a_dropped_box_takes_its_span_along(tmp_path):
    source = table(tmp_path, {"boxes": [[5, 5, 5, 9], [20, 10, 120, 60]], "spans": [[0, 1], [6, 9]]})
    (sample,), report = converted(source, tmp_path / "out", box_format="xyxy", drop_bad_boxes=True)
    assert (grounding(sample), report.notes) == ([("cat", [20, 10, 120, 60])], {"bad boxes left out": 1})


@pytest.mark.parametrize(
    ("settings", "stored"),
    [
        ({}, [("jpg", (60, 30), True), ("png", (20, 40), True)]),
        ({"image_format": "jpg"}, [("jpg", (60, 30), True), ("jpg", (20, 40), False)]),
        ({"image_format": "keep"}, [("jpg", (60, 30), True), ("png", (20, 40), True)]),
        ({"image_format": "webp"}, [("webp", (60, 30), False), ("webp", (20, 40), False)]),
        ({"image_format": "keep", "resize": 20}, [("jpg", (40, 20), False), ("png", (20, 40), True)]),
        ({"resize_long": 30}, [("jpg", (30, 15), False), ("png", (15, 30), False)]),
        ({"quality": 30}, [("jpg", (60, 30), False), ("jpg", (20, 40), False)]),
    ],
)
def test_pictures_change_only_when_they_must(tmp_path, settings, stored):
    files = [put(tmp_path / "in/a.png", noise(0, (60, 30))), put(tmp_path / "in/b.jpg", noise(1, (20, 40), "PNG"))]
    samples, _ = converted(tmp_path / "in", tmp_path / "out", **settings)
    pictures = [list(sample.items())[2] for sample in samples]
    assert [
        (suffix, read_header(data).size, data == file.read_bytes())
        for (suffix, data), file in zip(pictures, files, strict=True)
    ] == stored


def test_logits_and_tensors_are_what_covlms_loader_unpickles(tmp_path):
    import torch

    source = table(tmp_path, {"caption": "a Zürich tabby", "spans": [[2, 14]]}, {"boxes": [], "spans": []})
    for out in ("out", "again"):
        convert(source, tmp_path / out, workers=1, box_format="xyxy", logits=True, tensors=True)
    assert tree(tmp_path / "out") == tree(tmp_path / "again")
    grounded, bare = (
        {name: pickle.loads(s[f"{name}.pyd"]) for name in ("boxes", "logits")} for s in wdspipe.read(tmp_path / "out")
    )
    torch.testing.assert_close(grounded["boxes"], torch.tensor([[0.35, 0.35, 0.5, 0.5]]))
    assert [mention[1:3] for mention in LogitReader().mentions("a Zürich tabby", grounded["logits"].numpy())] == [
        (2, 14)
    ]
    assert (bare["boxes"].shape, bare["logits"].shape) == ((0, 4), (0, 256))
    assert converted(tmp_path / "out", tmp_path / "ours")[0][0]["logits.pyd"].shape == (1, 256)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:String specifications")
def test_other_programs_read_the_output(data, tmp_path, monkeypatch):
    import datasets
    import webdataset
    import wids

    out = tmp_path / "out"
    samples, _ = converted(data / "flickr30k-entities", out, shard_samples=100)
    captions = [sample["txt"] for sample in samples]
    shards = sorted(map(str, out.glob("*.tar")))
    listings = [subprocess.run(["tar", "-tf", shard], capture_output=True, text=True, check=True) for shard in shards]
    assert [(len(listing.stdout.split()), listing.stderr) for listing in listings] == [(500, ""), (350, "")]

    plain = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    assert [sample["txt"] for sample in plain] == captions
    np.testing.assert_array_equal(plain[-1]["boxes.pyd"], samples[-1]["boxes.pyd"])

    indexed = wids.ShardListDataset(str(out / "manifest.json"), cache_dir=str(tmp_path / "wids"))
    assert (len(indexed), indexed[169][".txt"]) == (170, captions[169])

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name, options in (("webdataset", {"data_files": shards}), (str(out), {})):
        loaded = datasets.load_dataset(name, split="train", cache_dir=str(tmp_path / "hf"), **options)
        assert (list(loaded["txt"]), loaded[0]["jpg"].size) == (captions, (500, 333))
    report = convert(out, tmp_path / "split", workers=1, eval_mod=3)
    assert datasets.load_dataset(str(tmp_path / "split"), cache_dir=str(tmp_path / "hf")).num_rows == report.sides
    held_out = datasets.load_dataset(str(tmp_path / "split/eval"), split="train", cache_dir=str(tmp_path / "hf"))
    assert len(held_out) == report.sides["eval"]


@pytest.mark.slow
def test_the_command_sums_up_without_torch_or_control_characters(tmp_path):
    source = captioned(tmp_path, 3)
    put(source, source.read_text() + json.dumps({"image": "\x1b[2J.jpg", "caption": "x"}))
    result = run_wdspipe("convert", source, tmp_path / "out", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert "Wrote 3 samples in 1 shard" in result.stdout and "1  missing image" in result.stdout
    assert r"rejected: rows.jsonl, line 4: missing image: \x1b[2J.jpg" in result.stderr
    assert "| wdspipe" in result.stderr and " torch" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv", "out"], "nowhere.csv does not exist"),
        (["rows.jsonl", "rows.jsonl"], "is a file, not a folder"),
        (["rows.jsonl", "out", "--min-side", "999"], "nothing in"),
        (["rows.jsonl", "out", "--shard-samples", "0"], "--shard-samples must be"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, arguments, message):
    captioned(tmp_path, 1)
    result = run_wdspipe("convert", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), result.stdout) == (1, 1, "")
    assert message in result.stderr


def test_dedupe_knows_a_copy_with_other_metadata_and_not_one_that_exif_turns(tmp_path):
    photo, exif = noise(0, (16, 16)), Image.Exif()
    exif[0x0112] = 3
    notes = {
        "a": b"",
        "b": b"\xff\xfe\x00\x04hi",
        "c": b"\xff\xe1%b%b" % ((len(tag := exif.tobytes()) + 2).to_bytes(2, "big"), tag),
    }
    for name, note in notes.items():
        put(tmp_path / "photos" / f"{name}.jpg", photo[:2] + note + photo[2:])
    samples, _ = converted(tmp_path / "photos", tmp_path / "out", dedupe=True)
    assert [sample["json"]["image"] for sample in samples] == ["a.jpg", "c.jpg"]


def test_dedupe_decodes_only_the_images_whose_captions_come_with_other_files_too(tmp_path, monkeypatch):
    for number in range(5):
        put(tmp_path / f"{number}.jpg", noise(900 + number))
    Image.fromarray(decode_pixels(noise(900))[0]).save(tmp_path / "0.png")
    names = ["0.jpg", "0.jpg", "1.jpg", "2.jpg", "3.jpg", "4.jpg", "4.jpg", "0.png", "4.jpg", "2.jpg"]
    captions = ["alone", "a dog", "b", "c", "d", "a dog", "e", " a dog", "e", "c"]
    source = put(tmp_path / "rows.jsonl", [{"image": n, "caption": c} for n, c in zip(names, captions, strict=True)])
    decoded = []
    monkeypatch.setattr(
        "wdspipe.convert.images.decode_pixels", lambda data: decoded.append(data) or decode_pixels(data)
    )
    samples, report = converted(source, tmp_path / "out", dedupe=True)
    assert [sample["json"]["image"] for sample in samples] == names[:-3] and report.filtered == {"duplicate": 3}
    assert decoded == [noise(900), noise(904), (tmp_path / "0.png").read_bytes()]


def test_dedupe_decodes_images_that_lie_inside_json(tmp_path):
    with_comment = noise(1)[:2] + b"\xff\xfe\0\4hi" + noise(1)[2:]
    pairs = [(noise(1), "a dog"), (with_comment, "a dog"), (noise(2), "b"), (noise(3), "c")]
    rows = [{"image_base64": base64.b64encode(data).decode(), "caption": caption} for data, caption in pairs]
    source = write_tar(tmp_path / "in.tar", [(f"{n}.json", json.dumps(row).encode()) for n, row in enumerate(rows)])
    assert convert(source, tmp_path / "out", workers=0, dedupe=True).filtered == {"duplicate": 1}
