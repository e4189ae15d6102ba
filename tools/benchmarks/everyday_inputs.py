"""Inputs for `everything`. Each function fills a folder with `count` samples, from COCO's photographs."""

import base64
import io
import json
import random
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw

import wdspipe
from tools.benchmarks.by_hand import write_tar
from tools.benchmarks.harness import Bench
from tools.benchmarks.models import captioned_photos
from tools.benchmarks.photos import shrunk
from tools.example.generate_boxes import command, small_model, small_processor
from wdspipe.convert import convert

Photos = list[dict[str, Any]]
Builder = Callable[[Path, Photos, int], None]

BOXES, TURNS = 100, 40
_SMALL_COUNTS: dict[str, int] = {}


def built(bench: Bench, name: str, times: int) -> Path:
    """The folder of an input, at a multiple of its small size."""
    folder = bench.scratch / "everything" / f"{name}-{times}"
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "raw").mkdir(parents=True)
        globals()[name](folder, captioned_photos(bench.data / "coco-tiny"), _SMALL_COUNTS[name] * times)
        (folder / "done").touch()
    return folder


def _small(count: int) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _SMALL_COUNTS[builder.__name__] = count
        return builder

    return register


@_small(600)
def captions(folder: Path, photos: Photos, count: int) -> None:
    """Photographs of 256 px, a fifth of them repeats: as plain tars, our shards, parquet and a selection."""
    distinct = list(_distinct(photos, count * 4 // 5))
    rows = [row | {"cls": len(row["txt"]) % 10} for row in islice(cycle(distinct), count)]
    for name in "raw", "to-index":
        (folder / name).mkdir(exist_ok=True)
        for number in range(2):
            _write_tar(folder / name / f"{number}.tar", list(enumerate(rows))[number::2])
    _write(folder, rows, count)
    _write_parquet(folder, rows)
    command("select", folder / "shards", folder / "selection", "--where", "contains(caption, 'on ')")
    answers = ({"key": f"{number:09d}", "text": rows[number // 2 * 2]["txt"]} for number in range(count))
    (folder / "answers.jsonl").write_text("".join(json.dumps(answer) + "\n" for answer in answers))


@_small(60)
def labelled(folder: Path, photos: Photos, count: int) -> None:
    _write_parquet(folder, [row | {"cls": len(row["txt"]) % 10} for row in _distinct(photos, count)])


@_small(2)
def photographs(folder: Path, photos: Photos, count: int) -> None:
    """Twelve megapixels, with a sensor's noise."""
    noise = np.random.default_rng(0).integers(0, 12, (3000, 4000, 1), np.uint8)
    for number, photo in enumerate(photos[:count]):
        image = Image.open(io.BytesIO(photo["jpg"])).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR)
        Image.fromarray(np.minimum(np.asarray(image), 243) + noise).save(folder / "raw" / f"{number}.jpg", quality=90)
        (folder / "raw" / f"{number}.txt").write_text(photo["txt"])
    convert(folder / "raw", folder / "shards", shard_samples=count // 2)


@_small(3)
def pages(folder: Path, photos: Photos, count: int) -> None:
    """PNG pages of text at 200 dpi."""
    for number in range(count):
        page, lines = Image.new("RGB", (1700, 2200), "white"), [_words(photos, 2, number + at) for at in range(55)]
        ImageDraw.Draw(page).text((100, 100), "\n".join(lines), "black", font_size=28)
        page.save(folder / "raw" / f"{number}.png", compress_level=3)
        (folder / "raw" / f"{number}.txt").write_text(lines[0])
    convert(folder / "raw", folder / "shards", shard_samples=count // 2 + count % 2)


@_small(2)
def clips(folder: Path, photos: Photos, count: int) -> None:
    """Four seconds of H.264 at 360p, which pan over a photograph."""
    for number, photo in enumerate(photos[:count]):
        picture = np.asarray(Image.open(io.BytesIO(photo["jpg"])).convert("RGB").resize((880, 480)))
        with av.open(folder / "raw" / f"{number}.mp4", "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=640, height=360)
            for step in range(120):
                frame = picture[step : step + 360, 2 * step : 2 * step + 640].copy()
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            container.mux(stream.encode())
        (folder / "raw" / f"{number}.txt").write_text(photo["txt"])
    convert(folder / "raw", folder / "shards", shard_samples=count // 2)


@_small(40)
def conversations(folder: Path, photos: Photos, count: int) -> None:
    """LLaVA's layout, with many turns."""
    rows = []
    for number, photo in enumerate(_distinct(photos, count)):
        (folder / "raw" / f"{number}.jpg").write_bytes(photo["jpg"])
        texts = ["<image>\n" * (at == 0) + _words(photos, 2, number * TURNS + at) for at in range(TURNS)]
        turns = [{"from": speaker, "value": text} for speaker, text in zip(cycle(["human", "gpt"]), texts)]
        rows.append({"id": number, "image": f"{number}.jpg", "conversations": turns})
    (folder / "raw" / "llava.json").write_text(json.dumps(rows))
    convert(folder / "raw" / "llava.json", folder / "shards", shard_samples=count // 2)


@_small(60)
def crowds(folder: Path, photos: Photos, count: int) -> None:
    """COCO's layout, with many boxes of ten classes in each image."""
    rng, names = random.Random(0), "person car dog cat cup bottle chair kite bird boat".split()
    coco: Any = {"images": [], "annotations": [], "categories": [{"id": n, "name": x} for n, x in enumerate(names)]}
    for number, photo in enumerate(_distinct(photos, count)):
        (folder / "raw" / f"{number}.jpg").write_bytes(photo["jpg"])
        width, height = Image.open(io.BytesIO(photo["jpg"])).size
        coco["images"].append({"id": number, "file_name": f"{number}.jpg", "width": width, "height": height})
        for at in range(number * BOXES, (number + 1) * BOXES):
            box = [round(rng.uniform(*bounds), 2) for bounds in [(0, 200), (0, 200), (8, 50), (8, 50)]]
            coco["annotations"].append({"id": at, "image_id": number, "category_id": at % 10, "bbox": box})
    (folder / "raw" / "instances.json").write_text(json.dumps(coco))
    convert(folder / "raw" / "instances.json", folder / "shards", shard_samples=count // 2)


@_small(200)
def documents(folder: Path, photos: Photos, count: int) -> None:
    _write(folder, ({"txt": _words(photos, 1 + number % 80, number)} for number in range(count)), count)


@_small(20)
def interleaved(folder: Path, photos: Photos, count: int) -> None:
    """MMC4's documents, of three images and twelve sentences."""
    pictures, rng = _distinct(photos, 3 * count), np.random.default_rng(0)

    def document(number: int) -> dict[str, Any]:
        images = [{"image_base64": base64.b64encode(photo["jpg"]).decode()} for photo in islice(pictures, 3)]
        texts, similarities = [_words(photos, 1, 12 * number + at) for at in range(12)], rng.uniform(0.25, 0.4, (3, 12))
        return {"json": {"text_list": texts, "image_info": images, "similarity_matrix": similarities.tolist()}}

    _write(folder, map(document, range(count)), count)


@_small(60)
def relations(folder: Path, photos: Photos, count: int) -> None:
    data = (([0.1, 0.1, 0.5, 0.5], "the cat"), ([0.4, 0.4, 0.9, 0.9], "the mat"), "on")
    related = {"dataset.txt": "vg_relation", "data.pyd": data}
    _write(folder, ({"jpg": photo["jpg"], **related} for photo in _distinct(photos, count)), count)


@_small(30)
def modelled(folder: Path, photos: Photos, count: int) -> None:
    """Captions, and a model so small that the work around it shows."""
    _write(folder, _distinct(photos, count), count)
    processor = small_processor([photo["txt"] for photo in photos])
    for saved in processor, small_model(processor):
        saved.save_pretrained(folder / "model")


@_small(1)
def ungrounded(folder: Path, photos: Photos, count: int) -> None:
    _write(folder, _distinct(photos, count), 2 * count)


def _distinct(photos: Photos, count: int) -> Iterator[dict[str, Any]]:
    """Small photographs with a number written on each, and captions of two sentences, so that none repeats."""
    small = {picture: Image.open(io.BytesIO(shrunk(picture))) for picture in {photo["jpg"] for photo in photos[:count]}}
    for number, photo in enumerate(islice(cycle(photos), count)):
        image, buffer = small[photo["jpg"]].copy(), io.BytesIO()
        ImageDraw.Draw(image).text((4, 4), str(number), "red")
        image.save(buffer, "JPEG", quality=90)
        second = photos[(number + 1 + number // len(photos)) % len(photos)]
        yield {"jpg": buffer.getvalue(), "txt": f"{photo['txt'].strip()} {second['txt'].strip()}"}


def _words(photos: Photos, sentences: int, seed: int) -> str:
    return " ".join(photo["txt"].strip() for photo in random.Random(seed).choices(photos, k=sentences))


def _write(folder: Path, samples: Iterable[dict[str, Any]], count: int) -> None:
    """Two shards, so that a rival has one for each worker."""
    with wdspipe.Writer(folder / "shards", shard_samples=count // 2) as writer:
        for sample in samples:
            writer.write(sample)


def _write_parquet(folder: Path, rows: list[dict[str, Any]]) -> None:
    (folder / "parquet").mkdir()
    for number in range(2):
        table = pa.Table.from_pylist(rows[number::2]).rename_columns(["jpg", "caption", "cls"])
        pq.write_table(table, folder / "parquet" / f"{number}.parquet", row_group_size=100, use_dictionary=False)


def _write_tar(path: Path, rows: list[tuple[int, dict[str, Any]]]) -> None:
    samples = ({suffix: x if suffix == "jpg" else str(x).encode() for suffix, x in row.items()} for _, row in rows)
    write_tar(path, zip((f"{number:09d}" for number, _ in rows), samples, strict=True))
