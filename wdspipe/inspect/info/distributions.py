"""How images, captions, boxes and tokens are distributed, measured on some of a set's samples or on all."""

import logging
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from wdspipe.errors import Skip
from wdspipe.inspect.choosing import some_of
from wdspipe.inspect.info.summary import covering_order
from wdspipe.inspect.shown import DECIMAL, RegionReader, class_name_of, readable, shown_header, shown_text, shown_videos
from wdspipe.samples.sample import Sample
from wdspipe.shards.shard import Shard
from wdspipe.tasks.packing import pack_tightly

if TYPE_CHECKING:
    from wdspipe.inspect.training import Training

logger = logging.getLogger("wdspipe")

_BINS = 24
_COMMONEST, _MOST_FIELDS, _MOST_COUNTED = 20, 100, 1_000_000
_VISITED_SHARDS = 8
_BLOCK_SAMPLES = 1024  # As many as a loader packs together.
_UNCUT = 1 << 40

NAMES = {
    "width": "image width",
    "height": "image height",
    "aspect": "width / height",
    "video_seconds": "video seconds",
    "video_fps": "video frames a second",
    "video_width": "video width",
    "video_height": "video height",
    "caption_characters": "caption characters",
    "caption_words": "caption words",
    "boxes": "boxes in a sample",
    "box_area": "box area / image",
    "tokens": "tokens in a sample",
}
"""The distributions, in order, each with its words."""


@dataclass(frozen=True)
class Distribution:
    """The spread of some numbers. `histogram` counts the values in bins of `bin_width`, from `min` up."""

    count: int
    min: float
    p5: float
    median: float
    mean: float
    p95: float
    max: float
    bin_width: float
    histogram: list[int]

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Distribution":
        values = np.asarray(numbers)
        least, p5, median, p95, most = np.percentile(values, [0, 5, 50, 95, 100], method="nearest").tolist()
        # Bins of whole numbers each get equally many of them, or the histogram would show teeth.
        whole = (values == values.round()).all()
        step = math.ceil((most - least + 1) / _BINS) if whole else (most - least) / _BINS or 1
        histogram = np.bincount(np.minimum((values - least) // step, _BINS - 1).astype(int).clip(0)).tolist()
        return cls(len(values), least, p5, median, float(values.mean(dtype=float)), p95, most, step, histogram)


@dataclass(frozen=True)
class Packing:
    """How rows come out. `fill` is the share of tokens that are not padding, and `cut` of samples too long."""

    max_length: int
    fill: float
    samples_per_row: float
    cut: float


@dataclass(frozen=True)
class Statistics:
    """What `info --stats` measured. `skipped` counts, by reason, the samples that the task would leave out.

    `numeric_fields` are those of `json`. `phrases` and `classes` have the commonest, each with its samples.
    """

    samples: int
    distributions: dict[str, Distribution]
    image_formats: dict[str, int]
    packing: Packing | None
    skipped: dict[str, int]
    numeric_fields: dict[str, Distribution]
    phrases: dict[str, int]
    classes: dict[str, int]


def some_samples(shards: Sequence[Shard], count: int) -> Iterator[Sample]:
    """About `count` samples: at random from an indexed set, and else from the starts of shards spread over it."""
    if all(shard.indexed for shard in shards):
        yield from (sample for _, sample in some_of(shards, count, group=shards[0].group_samples))
        return
    for visited, at in enumerate(covering_order(len(shards))):
        if count <= 0:
            return
        share = -(-count // max(min(_VISITED_SHARDS, len(shards)) - visited, 1))
        entries = (Sample(entry) for _, entry in shards[at].scan() if isinstance(entry, dict))
        for sample in islice(entries, share):
            count -= 1
            yield sample


def measure(samples: Iterable[Sample], training: "Training | None" = None, shards: Sequence[Shard] = ()) -> Statistics:
    """The statistics of some samples. `shards` are those that they come from, which may name their classes."""
    classes_in, regions_of = {shard.label: shard.classes for shard in shards}, RegionReader()
    numbers: defaultdict[str, array[Any]] = defaultdict(lambda: array("f"), tokens=array("q"))
    fields: dict[str, array[float] | None] = {}
    formats, phrases, classes, skipped = (Counter[str]() for _ in range(4))
    task, uncut_task = (training.task(), training.build(_UNCUT)) if training else (None, None)
    rng, lengths, count = np.random.default_rng(0), array("q"), 0
    for sample in samples:
        count += 1
        for name, value in _measures(sample, formats):
            numbers[name].append(value)
        _note_fields(sample, fields)
        if (named := class_name_of(sample, classes_in.get(sample["__url__"]))) is not None:
            classes[named] += 1
        phrases.update(dict.fromkeys((one.phrase.lower() for one in regions_of(sample) or () if one.phrase), 1))
        if len(phrases) > _MOST_COUNTED:
            phrases = Counter(dict(phrases.most_common(_MOST_COUNTED // 2)))
        if training and task and uncut_task:
            try:
                sample = training.shape(sample, rng=rng)
                numbers["tokens"].append(uncut_task.length(uncut_task.prepare(sample, rng)))
                lengths.append(task.length(task.prepare(sample, rng)))
            except Skip as skip:
                skipped[skip.reason] += 1
    if regions_of.failure:
        logger.warning("phrases are not counted where a sample has logits: %s", regions_of.failure)
    return Statistics(
        count,
        {name: Distribution.of(numbers[name]) for name in NAMES if numbers[name]},
        dict(formats.most_common()),
        _pack(lengths, numbers["tokens"], training, task) if training and lengths else None,
        dict(skipped),
        {name: Distribution.of(found) for name, found in fields.items() if found},
        dict(phrases.most_common(_COMMONEST)),
        dict(classes.most_common(_COMMONEST)),
    )


def _note_fields(sample: Sample, fields: "dict[str, array[float] | None]") -> None:
    """Add a sample's numbers to those of each field. A field that has held anything else becomes None."""
    for name, value in (readable(sample, "fields") or {}).items():
        is_empty = value is None or (isinstance(value, str) and not value)
        if not is_empty and (name in fields or len(fields) < _MOST_FIELDS):
            known, number = fields.setdefault(name, array("d")), _as_number(value)
            if number is None or known is None:
                fields[name] = None
            elif math.isfinite(number):
                known.append(number)


def _as_number(value: Any) -> float | None:
    """A field as a number, or None. Text counts, as from a CSV file, but digits alone are more often a name."""
    if isinstance(value, str):
        return float(value) if DECIMAL.fullmatch(value) or value in ("0", "1") else None
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and not abs(value) > 1e100 else None


def _measures(sample: Sample, formats: Counter[str]) -> Iterator[tuple[str, float]]:
    """A sample's values for the distributions. What cannot be read is left out, for `verify` to find."""
    if header := shown_header(sample):
        formats[header.format] += 1
        width, height = header.size
        yield from (("width", width), ("height", height), ("aspect", width / height))
    for _, video in shown_videos(sample):
        yield from (("video_seconds", video.duration), ("video_fps", video.fps))
        yield from zip(("video_width", "video_height"), video.size, strict=True)
    caption = shown_text(sample)
    if caption is not None:
        yield from (("caption_characters", len(caption)), ("caption_words", len(caption.split())))
    if annotation := readable(sample, "annotation"):
        corners = annotation.corners.clip(0, 1)
        yield "boxes", len(corners)
        yield from (("box_area", area) for area in (corners[:, 2:] - corners[:, :2]).prod(axis=1).tolist())


def _pack(lengths: Sequence[int], uncut: Sequence[float], training: "Training", task: Any) -> Packing:
    """The rows that a loader would make: shuffled and packed a block at a time, and closed by an EOS if it fits."""
    max_length, closes = training.max_length, training.name != "ModelInputs"
    blocks = np.array_split(np.random.default_rng(0).permutation(lengths), -(-len(lengths) // _BLOCK_SAMPLES))
    if task.max_length is None:
        rows, used = len(lengths), sum(lengths)
    elif task.splits:
        rows, used = sum(-(-int(block.sum()) // max_length) for block in blocks), sum(lengths)
    else:
        rows = used = 0
        for block in blocks:
            for row in pack_tightly(block.tolist(), max_length):
                rows, used = rows + 1, used + min(int(block[row].sum()) + closes, max_length)
    cut = float((np.asarray(uncut) > max_length).mean())
    return Packing(max_length, used / (rows * max_length), len(lengths) / rows, cut)
