import io
import json
import tracemalloc
import warnings

import numpy as np
import pytest
from PIL import Image

import wdspipe
from tests.shards.in_place import MDS, served
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.convert import convert
from wdspipe.errors import DataError, UsageError
from wdspipe.export.arrays import ExportSettings, build_vocabulary, export_arrays, words_of
from wdspipe.export.output import Export
from wdspipe.processes import Work


def shards(folder, captions):
    with wdspipe.Writer(folder) as writer:
        for caption in captions:
            writer.write({"jpg": picture(), "txt": caption})
    return folder


def exported(source, out, overwrite=False, strict=False, **settings):
    return export_arrays(Export(source, out, overwrite=overwrite, strict=strict), ExportSettings(**settings))


def arrays(path):
    with np.load(path, allow_pickle=False) as file:
        return dict(file)


@pytest.mark.slow
def test_a_real_split_becomes_the_arrays_of_the_recipe(data, tmp_path):
    made = convert(data / "coco-tiny/annotations/captions_val2017.json", tmp_path / "split", eval_mod=6, workers=1)
    done = run_wdspipe("export", tmp_path / "split", tmp_path / "out", "--json")
    assert (done.returncode, json.loads(done.stdout)["samples"]) == (0, made.sides)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["eval.npz", "train.npz", "vocab.json"]
    for side, size in (("train", 144), ("eval", 256)):
        found, samples = arrays(tmp_path / "out" / f"{side}.npz"), list(wdspipe.read(tmp_path / "split" / side))
        assert (found["images"].dtype, found["images"].shape) == (np.uint8, (len(samples), size, size, 3))
        assert found["captions"].tolist() == [sample["txt"].decode() for sample in samples]
        image = Image.open(io.BytesIO(samples[-1]["jpg"])).convert("RGB")
        left, top = ((length - min(image.size)) // 2 for length in image.size)
        square = image.crop((left, top, left + min(image.size), top + min(image.size)))
        assert np.array_equal(found["images"][-1], square.resize((size, size), Image.Resampling.BICUBIC))
    assert found.keys() == {"images", "captions"}
    train = arrays(tmp_path / "out" / "train.npz")
    assert (train["tokens"].dtype, train["tokens"].shape) == (np.int32, (made.sides["train"], 20))
    assert (int(train["store_size"]), int(train["max_tokens"])) == (144, 20)
    with served(tmp_path) as (url, _):
        exported(f"{url}/split", tmp_path / "again")
    assert all(
        path.read_bytes() == (tmp_path / "again" / path.name).read_bytes() for path in (tmp_path / "out").iterdir()
    )


def test_the_vocabulary_comes_from_the_train_side_and_tokens_are_cut_or_padded(tmp_path):
    shards(tmp_path / "split/train", ["The cat, the dog.", "the dog and a cat sleep", ""])
    shards(tmp_path / "split/eval", ["zebra zebra sleep"])
    exported(tmp_path / "split", tmp_path / "out", max_tokens=5, vocab_sizes=[8192, 3])
    vocabulary = json.loads((tmp_path / "out/vocab.json").read_text())
    assert vocabulary == {"<pad>": 0, "<unk>": 1, "the": 2, "cat": 3, "dog": 4}
    assert list(json.loads((tmp_path / "out/vocab_3.json").read_text())) == ["<pad>", "<unk>", "the"]
    train = arrays(tmp_path / "out/train.npz")
    assert train["tokens"].tolist() == [[2, 3, 2, 4, 0], [2, 4, 1, 1, 3], [0] * 5]
    assert train["tokens_3"].tolist() == [[2, 1, 2, 1, 0], [2, 1, 1, 1, 1], [0] * 5]


def test_words_in_any_script():
    assert words_of("A man’s 'T-shirt', CAFÉ 007 <pad> हिन्दी") == "a man's t shirt café 007 pad हिन्दी".split()
    assert len(build_vocabulary([" ".join(map(str, range(9000)))] * 2, 8192)) == 8192


def test_any_single_set_gives_the_train_side_and_earlier_arrays_are_kept_unless_asked(tmp_path):
    exported(shards(tmp_path / "a/train", ["a"]).parent, tmp_path / "out", vocab_sizes=[5, 6])
    (tmp_path / "out/notes.txt").touch()
    with pytest.raises(UsageError, match="--overwrite"):
        exported(MDS / "zstd", tmp_path / "out")
    assert exported(MDS / "zstd", tmp_path / "out", overwrite=True).samples == {"train": 6}
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["notes.txt", "train.npz", "vocab.json"]


def test_bad_samples_are_counted_and_a_failure_leaves_nothing(tmp_path):
    members = [("a.jpg", b"?"), ("a.txt", b"a"), ("b.jpg", picture()), ("c.jpg", picture()), ("c.txt", b"\xff")]
    with pytest.raises(DataError, match=r"nothing can be exported.*'b': no caption"):
        exported(write_tar(tmp_path / "bad.tar", members), tmp_path / "out")
    source = write_tar(tmp_path / "mixed.tar", [*members, ("d.png", picture(format="PNG")), ("d.txt", b"d")])
    with pytest.raises(DataError, match="no caption"):
        exported(source, tmp_path / "out", strict=True)
    assert not (tmp_path / "out").exists()
    report = exported(source, tmp_path / "out")
    assert report.rejected == {"unreadable image": 1, "no caption": 1, "unreadable text": 1}
    assert arrays(tmp_path / "out/train.npz")["captions"].tolist() == ["d"]


@pytest.mark.slow
def test_the_pictures_are_not_held_in_memory(tmp_path):
    source = shards(tmp_path / "set", ["a"] * 1000)
    tracemalloc.start()
    try:
        exported(source, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "out/train.npz").stat().st_size / 4


def test_decoding_in_threads_leaves_the_warning_filters_as_they_were(tmp_path):
    with wdspipe.Writer(tmp_path / "in") as writer:
        for _ in range(200):
            writer.write({"png": Image.effect_noise((96, 96), 50), "txt": "a b"})
    before = list(warnings.filters)
    export_arrays(Export(tmp_path / "in", tmp_path / "out", Work(4)), ExportSettings())
    assert warnings.filters == before


def test_workers_give_the_same_bytes(tmp_path):
    with wdspipe.Writer(tmp_path / "in", shard_samples=3) as writer:
        for number in range(10):
            writer.write({"jpg": picture((40, 30), (20 * number, 0, 0)), "txt": f"kite {number}"})
    for workers in (1, 2):
        export_arrays(Export(tmp_path / "in", tmp_path / str(workers), Work(workers)), ExportSettings(store_size=8))
    assert (tmp_path / "1/train.npz").read_bytes() == (tmp_path / "2/train.npz").read_bytes()
    assert np.allclose(arrays(tmp_path / "2/train.npz")["images"][:, 0, 0, 0], range(0, 200, 20), atol=3)
