"""What a user would write in place of each command: python -m tools.benchmarks.by_hand FUNCTION SOURCE OUT

They are plain scripts on `tarfile` and Pillow, which import only what they use. None checks, indexes or can resume.
"""

import io
import json
import pickle
import sys
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

Members = dict[str, bytes]


def samples(folder: str) -> Iterator[tuple[str, Members]]:
    for path in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(path) as tar:
            for key, files in groupby(tar, lambda file: file.name.partition(".")[0]):
                yield key, {file.name.partition(".")[2]: tar.extractfile(file).read() for file in files}


def write_tar(path: str | Path, keyed: Iterable[tuple[str, Members]]) -> None:
    with tarfile.open(path, "w") as tar:
        for key, members in keyed:
            for suffix, data in members.items():
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))


def opened(members: Members) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(members.get("jpg") or members["png"]))


def reshard(source: str, out: str) -> None:
    write_tar(out, samples(source))


def dedupe(source: str, out: str) -> None:
    from hashlib import md5

    distinct = {md5(members["jpg"] + members["txt"]).digest(): (key, members) for key, members in samples(source)}
    write_tar(out, distinct.values())


def resize(source: str, out: str) -> None:
    from PIL import Image, ImageOps

    def resized(path: Path) -> tuple[str, Members]:
        image, buffer = Image.open(path), io.BytesIO()
        image.draft("RGB", (512, 512))
        ImageOps.cover(image, (512, 512)).save(buffer, image.format, quality=95)
        return path.stem, {path.suffix[1:]: buffer.getvalue(), "txt": path.with_suffix(".txt").read_bytes()}

    write_tar(out, map(resized, sorted(Path(source).glob("*g"))))


def from_clips(source: str, out: str, read: Callable[[Path], bytes] = Path.read_bytes) -> None:
    paths = sorted(Path(source).glob("*.mp4"))
    write_tar(out, ((path.stem, {"mp4": read(path), "txt": path.with_suffix(".txt").read_bytes()}) for path in paths))


def thin_clips(source: str, out: str) -> None:
    import av

    def thinned(path: Path) -> bytes:
        with av.open(path) as clip, av.open(buffer := io.BytesIO(), "w", "mp4") as thin:
            stream = thin.add_stream("libx264", 2, {"preset": "veryfast"}, width=448, height=252)
            for frame in islice(clip.decode(video=0), 0, None, 15):
                frame.pts = None
                thin.mux(stream.encode(frame))
            thin.mux(stream.encode())
        return buffer.getvalue()

    from_clips(source, out, thinned)


def from_llava(source: str, out: str) -> None:
    def stored(row: Any) -> tuple[str, Members]:
        return row["id"], {"jpg": Path(source).with_name(row["image"]).read_bytes(), "json": json.dumps(row).encode()}

    write_tar(out, map(stored, json.loads(Path(source).read_bytes())))


def from_coco(source: str, out: str) -> None:
    import numpy as np

    coco, found = json.loads(Path(source).read_bytes()), defaultdict(list)
    for each in coco["annotations"]:
        found[each["image_id"]].append(each)

    def stored(image: Any) -> tuple[str, Members]:
        boxes = np.array([each["bbox"] for each in found[image["id"]]]) / ([image["width"], image["height"]] * 2)
        labels = json.dumps([each["category_id"] for each in found[image["id"]]]).encode()
        picture = Path(source).with_name(image["file_name"]).read_bytes()
        return image["id"], {"jpg": picture, "boxes.pyd": pickle.dumps(boxes), "json": labels}

    write_tar(out, map(stored, coco["images"]))


def from_parquet(source: str, out: str) -> None:
    import pyarrow.parquet as pq

    groups = (group for path in sorted(Path(source).iterdir()) for group in pq.ParquetFile(path).iter_batches(100))
    rows = enumerate(row for group in groups for row in group.to_pylist())
    write_tar(out, ((n, {"jpg": r["jpg"], "txt": r["caption"].encode(), "cls": b"%d" % r["cls"]}) for n, r in rows))


def names(source: str, out: str) -> None:
    for path in sorted(Path(source).glob("*.tar")):
        with tarfile.open(path) as tar:
            print(*tar.getnames(), sep="\n")


def find(source: str, out: str) -> None:
    print([members["txt"] for key, members in samples(source) if key == "000000599"])


def sizes(source: str, out: str) -> None:
    print(Counter((opened(members).size, len(members["txt"].split())) for _, members in samples(source)))


def decode(source: str, out: str) -> None:
    for _, members in samples(source):
        opened(members).load()


def sheet(source: str, out: str) -> None:
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (1600, 1600), "white")
    for number, (_, members) in enumerate(islice(samples(source), 16)):
        (image := opened(members)).thumbnail((400, 400))
        pen = ImageDraw.Draw(image)
        for corners in _corners(members, *image.size):
            pen.rectangle(corners, outline="red")
        pen.text((0, 0), members["txt"].decode())
        page.paste(image, (number % 4 * 400, number // 4 * 400))
    page.save(f"{out}.png")


def matching(source: str, out: str) -> None:
    write_tar(out, ((key, members) for key, members in samples(source) if b"on " in members["txt"]))


def extract(source: str, out: str) -> None:
    for path in Path(source).glob("*.tar"):
        with tarfile.open(path) as tar:
            tar.extractall(out, filter="data")


def widths(source: str, out: str) -> None:
    rows = ({"key": key, "width": opened(members).width} for key, members in samples(source))
    Path(out).write_text("".join(json.dumps(row) + "\n" for row in rows))


def width_of(batch: list[Any]) -> list[dict[str, int]]:
    """The same for `wdspipe map`."""
    return [{"width": sample.images[0].size[0]} for sample in batch]


def score(source: str, out: str) -> None:
    rows = map(json.loads, Path(source).with_name("answers.jsonl").read_text().splitlines())
    answers = {row["key"]: row["text"].lower() for row in rows}
    print(sum(answers[key] == members["txt"].decode().lower() for key, members in samples(source)))


def to_arrays(source: str, out: str) -> None:
    import numpy as np
    from PIL import ImageOps

    pairs = [(ImageOps.fit(opened(each).convert("RGB"), (144, 144)), each["txt"]) for _, each in samples(source)]
    np.savez(out, images=np.stack([image for image, _ in pairs]), captions=[text.decode() for _, text in pairs])


def to_parquet(source: str, out: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist([{"key": key, **members} for key, members in samples(source)]), out)


def to_coco(source: str, out: str) -> None:
    Path(out).mkdir()
    annotations = []
    for key, members in samples(source):
        Path(out, f"{key}.jpg").write_bytes(members["jpg"])
        corners = _corners(members, *opened(members).size)
        annotations += [{"image_id": key, "bbox": [x, y, right - x, bottom - y]} for x, y, right, bottom in corners]
    Path(out, "instances.json").write_text(json.dumps({"annotations": annotations}))


def to_yolo(source: str, out: str) -> None:
    Path(out).mkdir()
    for key, members in samples(source):
        Path(out, f"{key}.jpg").write_bytes(members["jpg"])
        lines = ["0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*box) for box in pickle.loads(members["boxes.pyd"]).tolist()]
        Path(out, f"{key}.txt").write_text("".join(lines))


def _corners(members: Members, width: int, height: int) -> list[tuple[float, ...]]:
    boxes = (
        (pickle.loads(members["boxes.pyd"]) * (width, height, width, height)).tolist() if "boxes.pyd" in members else []
    )
    return [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in boxes]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
