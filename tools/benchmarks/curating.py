"""The table, the browser, the search for near copies and a selection, at a million samples and at a tenth of that.

The larger set is the smaller one's shards ten times over, as links, with thumbnails for images. So all of it is read
from the page cache, and the figures are those of wdspipe and not of a disk. The search is the whole command
`select --drop-near-duplicates` on a built table, given random hashes of which a tenth are near copies in place of the
images' own: hashing is the same work for each image, and is timed apart on the real photos. Memory is the most that a
command and its workers hold together (PSS).
"""

import io
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np
from PIL import Image

import wdspipe
from tools.benchmarks.harness import Bench, Measured, measure_python, rate, seconds
from wdspipe.convert import convert
from wdspipe.media.hashing import perceptual_hash
from wdspipe.shards.manifest import HIDDEN, MANIFEST, Manifest
from wdspipe.shards.members import encode_member
from wdspipe.shards.tar.index import SUFFIX
from wdspipe.shards.tar.writer import shard_name
from wdspipe.threads import map_in_threads

BATCH = 50
FILTER = "score > 0.9 AND 'person' IN phrases AND contains(caption, 'bottle')"

_SEARCH = """
import sys, numpy as np
from wdspipe.cli.main import build_app
from wdspipe.curate import selecting
from wdspipe.inspect.near import SetHashes

def hashes_of(shards, work):
    starts, rng = np.cumsum([0, *(shard.count for shard in shards)]), np.random.default_rng(0)
    count = starts[-1]
    hashes = rng.integers(0, 2**64, (count, 5), np.uint64)
    hashes[:, 4] = 100 << 32
    hashes[::10] = hashes[1::10]
    for word in (0, 0, 1, 2, 3):
        hashes[::10, word] ^= np.uint64(1) << rng.integers(0, 64, count // 10).astype(np.uint64)
    return SetHashes(np.arange(count), hashes, *rng.integers(0, 2**64, (2, count), np.uint64), starts)

selecting.hashes_of = hashes_of
build_app(sys.argv[1:])(sys.argv[1:])
"""


class Thumbnails(wdspipe.Task[bytes, int]):
    """It does almost nothing, so that what a selection costs is not hidden."""

    def prepare(self, sample: dict[str, Any], rng: np.random.Generator) -> bytes:
        return wdspipe.image_of(sample)

    def collate(self, rows: list[list[bytes]]) -> int:
        return len(rows)


def run(bench: Bench, samples: int = 1_000_000) -> None:
    sets = _build(bench, samples)
    cache = bench.scratch / "curating-cache"
    shutil.rmtree(cache, ignore_errors=True)
    environment = os.environ | {"WDSPIPE_CACHE": str(cache)}

    def command(*arguments: object) -> Measured:
        return measure_python("-m", "wdspipe", *arguments, environment=environment)

    def search(count: int, folder: Path) -> Measured:
        options = bench.scratch / "distinct.selection", "--overwrite", "--drop-near-duplicates", "--json"
        taken = measure_python("-c", _SEARCH, "select", folder, *options, environment=environment)
        assert json.loads(taken.printed)["chosen"] == count - count // 10
        return taken

    _growth(bench, "Building the table", {n: command("query", sets[n], "SELECT count(*) FROM samples") for n in sets})
    _growth(bench, "Dropping near duplicates", {count: search(count, folder) for count, folder in sets.items()})
    photos = [path.read_bytes() for path in bench.data.glob("coco-tiny/*2017/*.jpg")]
    bench.note("Hashing photos", rate(lambda: len(list(map(perceptual_hash, photos))))(), "a second, on one core")

    large = sets[samples]
    counting = ("query", large, f"SELECT count(*) FROM samples WHERE {FILTER}")
    bench.race(f"A filter on {samples:,} samples", "seconds", {"the whole command": lambda: command(*counting).seconds})
    _browsing(bench, large, samples, environment)

    tenth = bench.scratch / "tenth.selection"
    selecting = command("select", large, tenth, "--overwrite", "--where", "score >= 0.9")
    bench.note("Selecting a tenth", selecting.seconds, "seconds")

    def load(shards: Path) -> int:
        loader = wdspipe.Loader(shards, Thumbnails(), batch_size=BATCH, num_workers=2)
        return sum(islice(loader, samples // 12 // BATCH))

    load(large)  # It imports torch.
    runners = {"the whole set": rate(partial(load, large)), "a selection of a tenth": rate(partial(load, tenth))}
    bench.race("Loading", "samples a second", runners)


def _growth(bench: Bench, title: str, taken: dict[int, Measured]) -> None:
    """One run at each size, beside what n log n would make of the smaller."""
    small, large = taken
    allowed = taken[small].seconds * large * math.log(large) / (small * math.log(small))
    times = {f"{count:,} samples": [each.seconds] for count, each in taken.items()}
    bench.tabulate(title, "seconds", times | {f"{large:,}, if it grew as n log n": [allowed]})
    bench.tabulate(
        title, "MB at most", {f"{count:,} samples": [each.peak_bytes / 1e6] for count, each in taken.items()}
    )


def _browsing(bench: Bench, folder: Path, samples: int, environment: dict[str, str]) -> None:
    """A page is its cards and then its 60 images, six at a time as a browser asks for them."""
    command = [sys.executable, "-m", "wdspipe", "browse", str(folder), "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        root, _, token = server.stdout.readline().split()[-1].partition("?")
        opener = build_opener(ProxyHandler({}))

        def fetch(path: str, **body: object) -> bytes:
            with opener.open(f"{root}{path}{token}", json.dumps(body).encode()) as reply:
                return bytes(reply.read())

        def page(**search: object) -> None:
            cards = json.loads(fetch("api/page?", **search))["cards"]
            map_in_threads(lambda card: fetch(f"image?position={card['position']}&"), cards, 6)

        fresh = iter(range(samples))  # The server would answer the same filter from memory.
        searches = {
            "the first page": page,
            "a filter": partial(page, conditions=[FILTER]),
            "a search": partial(page, words="dining table"),
            "the middle page, sorted by a score": partial(page, sort="score", page=samples // 120),
            "the charts": lambda: fetch("api/charts?", conditions=[f"position != {next(fresh)}"]),
        }
        try:
            runners = {name: partial(seconds, search) for name, search in searches.items()}
            bench.race(f"The browser on {samples:,} samples", "seconds", runners)
        finally:
            server.terminate()


def _build(bench: Bench, samples: int) -> dict[int, Path]:
    small, large = (bench.scratch / f"curating-{count}" for count in (samples // 10, samples))
    if not (large / MANIFEST).exists():
        coco = bench.scratch / "curating-coco"
        convert(bench.data / "coco-tiny/annotations/instances_train2017.json", coco, overwrite=True)
        kinds = [_thumbnailed(sample) for sample in wdspipe.read(coco)]
        with wdspipe.Writer(small, shard_samples=samples // 100, overwrite=True) as writer:
            for number, score in enumerate(np.random.default_rng(0).random(samples // 10).tolist()):
                kind = kinds[number % len(kinds)]
                fields = {"score": score, "url": f"photos/{score}.jpg", "source": f"site {number % 7}"}
                writer.write(kind | {"txt": kind["txt"] + f" ({number})".encode(), "json": fields})
        (large / HIDDEN).mkdir(parents=True, exist_ok=True)
        listed = Manifest.from_bytes((small / MANIFEST).read_bytes(), MANIFEST).entries
        entries = [replace(entry, name=shard_name(number)) for number, entry in enumerate([*listed] * 10)]
        for entry, source in zip(entries, [*listed] * 10, strict=True):
            for pattern in ("{}", f"{HIDDEN}/{{}}{SUFFIX}"):
                (large / pattern.format(entry.name)).unlink(missing_ok=True)
                os.link(small / pattern.format(source.name), large / pattern.format(entry.name))
        (large / MANIFEST).write_bytes(Manifest(entries).to_bytes())
    return {samples // 10: small, samples: large}


def _thumbnailed(sample: dict[str, Any]) -> dict[str, bytes]:
    image = Image.open(io.BytesIO(sample["jpg"]))
    image.thumbnail((48, 48))
    return {"jpg": encode_member("jpg", image)} | {name: sample[name] for name in ("txt", "boxes.pyd", "spans.pyd")}
