"""Images with their boxes in COCO's or YOLO's layout. Each phrase is a class."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import orjson
import yaml

from wdspipe.errors import BadSample, Skip
from wdspipe.export.output import Export, ExportReport
from wdspipe.media.boxes import Boxes, to_centred
from wdspipe.media.geometry import Size
from wdspipe.media.image import StoredImage
from wdspipe.samples.sample import Sample
from wdspipe.shards.visits import Visit

_NAMES = r"images|labels|annotations|data\.yaml"
_STRETCH_SAMPLES = 500
_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}
_SPLITS = {"eval": "val"}
_UNNAMED = "object"


class _Image(NamedTuple):
    """`file` is its name. `corners` has a row of fractions for each box, and `names` their classes.

    The last `crowds` of the boxes are of crowds.
    """

    key: str
    file: str
    size: Size
    names: list[str]
    corners: Boxes
    crowds: int


def export_boxes(job: Export, layout: Literal["coco", "yolo"]) -> ExportReport:
    """Classes are numbered by the alphabet, over all sides. The boxes are held in memory, and the images are not."""
    with job.staged(_NAMES) as folder:
        splits: dict[str, list[_Image]] = {}
        for side in job.sides:
            split, images = _SPLITS.get(side, side), []
            for some, notes in job.results(side, _STRETCH_SAMPLES, partial(_write_images, folder, layout)):
                images += some
                job.report.notes += notes
            splits[split] = list(_named(images, folder, split))
        names = sorted({name for images in splits.values() for image in images for name in image.names})
        classes = {name: number for number, name in enumerate(names)}
        for split, images in splits.items():
            (_write_coco if layout == "coco" else _write_yolo)(folder, split, images, classes)
        if layout == "yolo":
            settings = {split: f"images/{split}" for split in splits} | {"names": dict(enumerate(names))}
            (folder / "data.yaml").write_bytes(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    return job.report


def _write_images(folder: Path, layout: str, visit: Visit) -> tuple[list[_Image], Counter[str]]:
    images = []
    notes: Counter[str] = Counter()
    for position, stored in visit.samples():
        sample = Sample(stored)
        try:
            image, (names, corners) = sample.only_image(), _boxes_of(sample)
            file = _write_image(image, folder, f"{visit.stretch.number}-{position}")
        except Skip as why:
            visit.reject(sample.key, why)
            continue
        may_have_crowds = not isinstance(fields := stored.get("json"), bytes) or b"crowds" in fields  # Spares parsing.
        has_crowds = bool(may_have_crowds and sample.fields.get("crowds"))
        crowds = _crowds_of(sample) if has_crowds and layout == "coco" else []
        if crowds:
            names, corners = names + [name for name, _ in crowds], np.vstack([corners, *(box for _, box in crowds)])
        images.append(_Image(sample.key, file, image.size, names, corners, len(crowds)))
        notes["points left out"] += sum(len(region.points) for region in sample.regions)
        notes["images whose crowds are not marked"] += has_crowds and not crowds
    return images, notes


def _boxes_of(sample: Sample) -> tuple[list[str], Boxes]:
    """An image without boxes is exported only if it is known to have none, since a detector would learn just that."""
    classes: dict[str, Boxes] = {}
    for region in sample.regions:
        name, boxes = " ".join(region.phrase.split()) or _UNNAMED, region.boxes
        if name in classes:  # A caption may use the same words twice for one box. Boxes that the source has twice stay.
            is_known = (boxes[:, None] == classes[name]).all(axis=2).any(axis=1)
            boxes = np.concatenate([classes[name], boxes[~is_known]])
        classes[name] = boxes
    names = [name for name, boxes in classes.items() for _ in range(len(boxes))]
    if not names and (sample.annotation is None or len(sample.annotation.corners)):
        raise BadSample("no boxes", "nothing says what the image holds")
    return names, np.concatenate([np.empty((0, 4), np.float32), *classes.values()])


def _crowds_of(sample: Sample) -> list[tuple[str, Boxes]]:
    """Those among the annotations that `convert` kept of a COCO file, if the others are still the sample's boxes."""
    fields, annotation = sample.fields, sample.annotation
    if annotation is None or annotation.spans is None:
        return []
    try:
        rows = fields["annotations"]
        is_crowd = np.array([bool(int(row.get("iscrowd") or 0)) for row in rows])
        kinds = np.array([str(row["category_id"]) for row in rows])
        corners = np.array([row["bbox"] for row in rows], float) / ([fields["width"], fields["height"]] * 2)
        corners[:, 2:] += corners[:, :2]
        phrases = (str(sample.caption)[start:end] for start, end in annotation.spans)
        names = dict(zip(kinds[~is_crowd], phrases, strict=True))
        if unnamed := set(kinds) - names.keys():  # One class that has only a crowd can still be told.
            names |= zip(unnamed, set(fields["crowds"]) - set(names.values()), strict=True)
        if len(unnamed) > 1 or not np.allclose(corners[~is_crowd], annotation.corners, atol=0.02):
            return []
    except (KeyError, TypeError, ValueError, AttributeError):  # The fields are another program's.
        return []
    return [(names[kind], box) for kind, box in zip(kinds[is_crowd], corners[is_crowd], strict=True)]


def _write_image(image: StoredImage, folder: Path, stem: str) -> str:
    """Its bytes, unless a tool might not read them or might turn the image otherwise. Gives the file's name."""
    suffix = _SUFFIXES.get(image.header.format)
    name = stem + (suffix or ".png")
    with open(f"{folder}/{name}", "wb") as file:
        if suffix and image.header.orientation == 1:
            file.write(image.data)
        else:
            image.decode().save(file, quality=95, exif=b"")
    return name


def _named(images: Sequence[_Image], folder: Path, split: str) -> Iterator[_Image]:
    """Each file goes into the split's folder under its key, as far as that is a name of its own on any file system."""
    (target := folder / "images" / split).mkdir(parents=True)
    taken: set[str] = set()
    for number, image in enumerate(images):
        safe = re.sub(r"[^A-Za-z0-9_-]", "_", image.key)[-100:]
        stems = (f"{safe}-{suffix}" for suffix in count(number))
        stem = next(one for one in stems if one.lower() not in taken) if safe.lower() in taken else safe
        taken.add(stem.lower())
        name = stem + os.path.splitext(image.file)[1]
        os.rename(f"{folder}/{image.file}", f"{target}/{name}")
        yield image._replace(file=name)


def _write_coco(folder: Path, split: str, images: Sequence[_Image], classes: Mapping[str, int]) -> None:
    listed, annotations, ids = [], [], count(1)
    for number, image in enumerate(images, 1):
        width, height = image.size
        listed.append({"id": number, "file_name": image.file, "width": width, "height": height, "key": image.key})
        boxes = image.corners.astype(float) * (width, height, width, height)
        boxes[:, 2:] -= boxes[:, :2]
        boxes = boxes.round(3)
        kinds, areas = [classes[name] + 1 for name in image.names], boxes[:, 2:].prod(axis=1).round(3).tolist()
        marks = [0] * (len(kinds) - image.crowds) + [1] * image.crowds
        annotations += [
            {"id": next(ids), "image_id": number, "category_id": kind, "bbox": box, "area": area, "iscrowd": is_crowd}
            for kind, box, area, is_crowd in zip(kinds, boxes.tolist(), areas, marks, strict=True)
        ]
    categories = [{"id": number + 1, "name": name} for name, number in classes.items()]
    # Text is written as ASCII, since pycocotools reads the file in the system's encoding.
    texts = {"images": orjson.Fragment(json.dumps(listed)), "categories": orjson.Fragment(json.dumps(categories))}
    (folder / "annotations").mkdir(exist_ok=True)
    content = orjson.dumps({"info": {}, **texts, "annotations": annotations})
    (folder / "annotations" / f"instances_{split}.json").write_bytes(content)


def _write_yolo(folder: Path, split: str, images: Sequence[_Image], classes: Mapping[str, int]) -> None:
    (labels := folder / "labels" / split).mkdir(parents=True)
    for image in images:
        rows = np.column_stack([[classes[name] for name in image.names], to_centred(image.corners)])
        with open(f"{labels}/{os.path.splitext(image.file)[0]}.txt", "wb") as file:
            file.write(b"%d %.6f %.6f %.6f %.6f\n" * len(rows) % tuple(rows.ravel().tolist()))
