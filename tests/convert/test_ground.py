"""GroundingDINO here is a small one with random weights: it proves the plumbing, not the boxes. OWL-ViT is real."""

import io
import json
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import wdspipe
from tests.curate.kit import run
from tests.shards.in_place import MDS, uploaded
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.errors import DataError, UsageError
from wdspipe.export.arrays import ExportSettings, export_arrays
from wdspipe.export.output import Export
from wdspipe.ground import detectors
from wdspipe.ground.noun_phrases import noun_phrases
from wdspipe.ground.pipeline import ground
from wdspipe.samples.annotations import read_annotation
from wdspipe.samples.logits import DETECTOR_TOKENIZER, LogitReader
from wdspipe.samples.phrases import find_phrases
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.pickles.load import load_pickle


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dino")
    torch.manual_seed(0)
    stages = {"depths": [1, 1, 1], "num_heads": [1, 1, 1], "out_indices": [2, 3]}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    layers = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(embed_dim=8, window_size=2, **stages),
        text_config={"model_type": "bert", **text},
        d_model=32,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        num_queries=5,
        num_feature_levels=2,
        **layers,
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(DETECTOR_TOKENIZER).save_pretrained(folder)
    processor = {
        "image_processor_type": "GroundingDinoImageProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 512},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def plain_shards(folder, count=10):
    with wdspipe.Writer(folder, shard_samples=4) as writer:
        for i in range(count):
            writer.write({"jpg": picture((40, 30 + i % 3), (i % 256, 0, 0)), "txt": f"Kite {i}", "json": {"i": i}})
    return folder


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def no_boxes(monkeypatch):
    nothing = {"boxes.pyd": np.zeros((0, 4)), "spans.pyd": np.zeros((0, 2))}
    detector = SimpleNamespace(
        pixels=lambda image: None, detect=lambda every, _: [nothing for _, captions in every for _ in captions]
    )
    monkeypatch.setattr(detectors, "load_detector", lambda *_, **__: detector)


@pytest.mark.parametrize("other", ["position > 5", "position < 8", "position < 3"])
def test_another_selection_of_the_same_shards_is_another_source(no_boxes, tmp_path, other):
    source, chosen, out = plain_shards(tmp_path / "in"), tmp_path / "chosen", tmp_path / "out"
    run("select", source, chosen, "--where", "position < 4")
    ground(locate(chosen), out, shard_samples=2)
    before = files(out)
    assert ground(locate(chosen), out, shard_samples=2).reused == 2
    run("select", source, chosen, "--where", other, "--overwrite")
    with pytest.raises(UsageError, match="the source has changed"):
        ground(locate(chosen), out, shard_samples=2)
    assert files(out).items() >= before.items()


def test_a_long_tar_gives_several_shards_and_only_a_missing_one_costs_a_visit(no_boxes, tmp_path):
    members = [(f"{i}.{suffix}", data) for i in range(5) for suffix, data in (("jpg", picture()), ("txt", b"a cat"))]
    members += [("pair.0.jpg", picture()), ("pair.1.jpg", picture()), ("pair.txt", b"two cats")]
    source, out = locate([write_tar(tmp_path / f"{name}.tar", members) for name in "ab"]), tmp_path / "out"
    assert ground(source, out, shard_samples=2).rejected == {"several images": 2}
    before = files(out)
    assert [shard.count for shard in locate(out)] == [2, 2, 1] * 2
    (out / "shard-000001.tar").unlink()
    assert ground(source, out, shard_samples=2).reused == 3 and files(out) == before


def test_a_tar_that_is_mended_to_the_same_size_is_another_source(no_boxes, tmp_path):
    source = write_tar(tmp_path / "a.tar", [("0.jpg", picture()), ("0.txt", b"a cat")])
    ground(locate(source), tmp_path / "out")
    assert ground(locate(source), tmp_path / "out").reused == 1
    write_tar(tmp_path / "a.tar", [("0.jpg", picture()), ("0.txt", b"a dog")])
    with pytest.raises(UsageError, match="the source has changed"):
        ground(locate(source), tmp_path / "out")


@pytest.mark.slow
def test_logits_and_boxes_are_the_models_own_and_the_rest_is_copied(dino, tmp_path):
    source = plain_shards(tmp_path / "in", 3)
    report = ground(locate(source), tmp_path / "out", model=dino, threshold=0, batch_size=1)
    assert (report.samples, report.grounded, report.boxes) == (3, 3, 15)
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(dino)
    processor = transformers.AutoProcessor.from_pretrained(dino)
    for before, after in zip(wdspipe.read(source), wdspipe.read(tmp_path / "out"), strict=True):
        assert all(after[name] == before[name] for name in ("__key__", "jpg", "txt", "json"))
        caption = before["txt"].decode()
        with torch.no_grad():
            output = model(
                **processor(images=Image.open(io.BytesIO(before["jpg"])), text=f"{caption}.", return_tensors="pt")
            )
        scores = output.logits[0, :, 1:3].sigmoid().numpy()
        order = np.argsort(-scores.max(axis=1), kind="stable")
        logits = load_pickle(after["logits.pyd"])
        assert (logits.shape, logits.dtype) == ((5, 256), np.float32)
        assert np.allclose(logits[:, 1:3], scores[order], atol=1e-5)
        assert not logits[:, 0].any() and not logits[:, 3:].any()
        assert np.allclose(load_pickle(after["boxes.pyd"]), output.pred_boxes[0].numpy()[order], atol=1e-5)
        reader = LogitReader(box_threshold=0, text_threshold=0)
        assert [phrase[:2] for phrase in find_phrases(caption, read_annotation(after, caption), reader)] == [(0, 6)]


@pytest.mark.slow
def test_awkward_samples_in_one_batch(dino, tmp_path):
    cases = [((1, 1), "dot"), ((3, 3), ""), ((2000, 2), "a [SEP] sliver."), ((30, 90), "word " * 400)]
    members = [("broken.jpg", b"?"), ("broken.txt", b"x"), ("bare.txt", b"x")]
    for i, (size, caption) in enumerate(cases):
        members += [
            (f"{i}.png", picture(size, format="PNG")),
            (f"{i}.txt", caption.encode()),
            (f"{i}.spans.pyd", b"old"),
        ]
    source = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(DataError, match="'bare': no image"):
        ground(locate([source, source]), tmp_path / "out", model=dino, strict=True)
    report = ground(locate([source, source]), tmp_path / "out", model=dino, threshold=0)
    assert report.rejected == {"no image": 2, "unreadable image": 2}
    with open(report.rejected_file) as rejected:
        keys = [json.loads(line)["where"].rpartition(", sample ")[2] for line in rejected]
    assert sorted(keys) == ["bare", "bare", "broken", "broken"]
    samples = list(wdspipe.read(tmp_path / "out"))
    assert [sample["__key__"] for sample in samples] == list("0123") * 2
    assert {frozenset(sample) - {"__key__", "__url__"} for sample in samples} == {
        frozenset({"png", "txt", "boxes.pyd", "logits.pyd"})
    }
    logits = [load_pickle(sample["logits.pyd"]) for sample in samples]
    assert logits[1].shape == (0, 256)
    assert logits[3][:, 1:254].any() and not logits[3][:, 254:].any()


@pytest.mark.slow
def test_a_killed_run_goes_on_and_gives_the_same_bytes(dino, tmp_path):
    source, out = plain_shards(tmp_path / "in", 40), tmp_path / "out"
    options = ["--model", dino, "--shard-samples", "2", "--batch-size", "2"]
    with subprocess.Popen([sys.executable, "-m", "wdspipe", "ground", source, out, *options]) as run:
        while not (out / ".wdspipe/receipt-000001.json").exists():
            assert run.poll() is None
            time.sleep(0.002)
        run.send_signal(signal.SIGKILL)
    receipts = len(list(out.glob(".wdspipe/receipt-*")))
    finished = {path: path.stat().st_mtime_ns for path in sorted(out.glob("*.tar"))[:receipts]}
    assert not (out / "manifest.json").exists()
    report = ground(locate(source), out, model=dino, shard_samples=2, batch_size=2)
    assert (report.samples, report.shards, report.reused) == (40, 20, len(finished))
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    ground(locate(source), tmp_path / "whole", model=dino, shard_samples=2, batch_size=2)
    assert files(out) == files(tmp_path / "whole")
    done = run_wdspipe("ground", source, out, *options)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Wrote 40 samples in 20 shards" in done.stdout and "earlier job: 20 shards" in done.stdout
    (out / "shard-000007.tar").unlink()
    assert ground(locate(source), out, model=dino, shard_samples=2, batch_size=2).reused == 19
    assert files(out) == files(tmp_path / "whole")


@pytest.mark.slow
def test_other_settings_a_changed_source_or_the_source_itself_are_refused(dino, tmp_path):
    source, out = plain_shards(tmp_path / "in", 2), tmp_path / "out"
    ground(locate(source), out, model=dino)
    with pytest.raises(UsageError, match=r"--threshold was not given and is now 0\.5"):
        ground(locate(source), out, model=dino, threshold=0.5)
    with pytest.raises(UsageError, match="source has changed"):
        ground(locate(MDS / "plain"), out, model=dino)
    with pytest.raises(UsageError, match="holds the source"):
        ground(locate(source), source, model=dino, overwrite=True)
    assert ground(locate(MDS / "plain"), out, model=dino, overwrite=True).samples == 6
    assert [sample["cls"] for sample in wdspipe.read(out)] == [b"%d" % i for i in range(6)]


def test_what_cannot_work_is_named_and_leaves_nothing(dino, tmp_path):
    source = locate(plain_shards(tmp_path / "in", 1))
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    shutil.copytree(dino, tmp_path / "cut", ignore=shutil.ignore_patterns("*.safetensors"))
    for options, message in [
        ({"model": str(tmp_path / "bert")}, "is a bert model"),
        ({"model": str(tmp_path / "cut")}, "cannot load the model"),
        ({"model": dino, "device": "cuda:99"}, "cannot use --device cuda:99"),
        ({"model": dino, "threshold": 35}, "between 0 and 1"),
    ]:
        with pytest.raises(UsageError, match=message):
            ground(source, tmp_path / "out", **options)
    with pytest.raises(DataError, match="no caption: the shard holds jpg, cls"):
        ground(locate(write_tar(tmp_path / "a.tar", [("a.jpg", picture()), ("a.cls", b"1")])), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_owlvit_finds_cocos_own_boxes(data, tmp_path, monkeypatch):
    notes = json.loads((data / "coco-tiny/annotations/instances_val2017.json").read_text())
    photo = next(image for image in notes["images"] if image["id"] == 555705)  # Two cats.
    cats = np.array(sorted(box["bbox"] for box in notes["annotations"] if box["image_id"] == photo["id"]))
    with wdspipe.Writer(tmp_path / "in") as writer:
        for caption in ("Here is a cat and a fire engine.", "...", "A cat"):
            writer.write({"jpg": (data / "coco-tiny/val2017" / photo["file_name"]).read_bytes(), "txt": caption})
    encoded, run = [], detectors.Detector._run
    monkeypatch.setattr(
        detectors.Detector, "_run", lambda self, **i: encoded.append(len(i["pixel_values"])) or run(self, **i)
    )
    ground(locate(tmp_path / "in"), tmp_path / "out", model="google/owlvit-base-patch32")
    first, empty, last = (read_annotation(s, s["txt"].decode()) for s in wdspipe.read(tmp_path / "out"))
    assert (first.spans.tolist(), empty.spans.shape, last.spans.tolist()) == ([[8, 13]] * 2, (0, 2), [[0, 5]] * 2)
    expected = np.hstack([cats[:, :2], cats[:, :2] + cats[:, 2:]]) / ([photo["width"], photo["height"]] * 2)
    assert np.allclose(sorted(first.corners.tolist()), expected, atol=0.06)
    assert encoded == [1]


@pytest.mark.parametrize(
    "marked",
    [
        "[A man] in [a black and white shirt] rides [his bike] past [two tall buildings].",
        "[Three children] play with [a dog's ball] in front of [the café]",
        "[An elderly woman] happily holding [striped socks], [tea] and [a T-shirt]",
        "It is on the left ...",
    ],
)
def test_noun_phrases(marked):
    caption = marked.replace("[", "").replace("]", "")
    assert [caption[start:end] for start, end in noun_phrases(caption)] == [
        part.partition("]")[0] for part in marked.split("[")[1:]
    ]


@pytest.mark.slow
def test_ground_and_export_write_to_a_store(dino, tmp_path, s3_server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_server})
    source, _ = uploaded(plain_shards(tmp_path / "in"), s3_server, "ground")
    reports = [ground(locate(source), "s3://ground/out", model=dino, shard_samples=6) for _ in range(2)]
    assert [(report.samples, report.reused) for report in reports] == [(10, 0), (10, 3)]
    export_arrays(Export("s3://ground/out", "s3://ground/arrays"), ExportSettings())
    arrays = np.load(io.BytesIO(wdspipe.Storage().read("s3://ground/arrays/train.npz")))
    assert arrays["captions"].tolist() == [f"Kite {i}" for i in range(10)]


def test_every_column_of_a_table_is_copied(dino, tmp_path):
    import pyarrow.parquet

    row = {"image": picture(), "caption": "a dog", "Aesthetic score": 5.5, "url": "u", "Depth Map": b"\0\1"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"json": '{"own": 1}'}]), tmp_path / "a.parquet")
    ground(locate(tmp_path / "a.parquet"), tmp_path / "out", model=dino)
    (sample,) = wdspipe.read(tmp_path / "out")
    assert (sample.caption, sample["jpg"], sample["depth_map"]) == ("a dog", row["image"], b"\0\1")
    assert sample.fields == {"Aesthetic score": 5.5, "url": "u", "own": 1}
