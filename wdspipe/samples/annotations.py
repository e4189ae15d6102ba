"""A caption's boxes and points, with whatever ties them to its words, loaded and checked.

One field of `json` holds the points: `[{"phrase": "nose", "points": [[0.4, 0.3]]}, ...]`. Their phrases need not stand
in the caption. A phrase without points says that the image has no such thing.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wdspipe.errors import BadSample
from wdspipe.media.boxes import Boxes, is_inside, to_corners
from wdspipe.samples.logits import LogitReader, Mention
from wdspipe.samples.members import checked_text
from wdspipe.samples.regions import Region, Span
from wdspipe.shards.pickles.dump import dump_pickle
from wdspipe.shards.pickles.load import load_pickle
from wdspipe.shards.shard import RawSample

BOXES, SPANS, LOGITS = "boxes.pyd", "spans.pyd", "logits.pyd"

_REGION_FRAME = 224
_default_reader = cache(LogitReader)


@dataclass(frozen=True, slots=True)
class Annotation:
    """Corner fractions of the stored image, and for each box a span or a row of detector scores.

    In a region sample the one box belongs to the whole caption. With none of the three, no box has a phrase.
    """

    corners: Boxes
    spans: NDArray[np.int64] | None = None
    logits: NDArray[np.float32] | None = None
    is_region: bool = False

    def mentions(self, caption: str, reader: LogitReader) -> list[Mention]:
        """Each box's claim on some words. That of a box without a phrase is empty."""
        if self.logits is not None:
            return reader.mentions(caption, self.logits)
        if self.spans is not None:
            return [Mention(row, start, end) for row, (start, end) in enumerate(self.spans.tolist())]
        if self.is_region and caption.strip():
            return [Mention(0, len(caption) - len(caption.lstrip()), len(caption.rstrip()))]
        return [Mention(row, 0, 0) for row in range(len(self.corners))]

    def regions(self, caption: str) -> list[Region]:
        """The boxes of each span, in the order of the text. Logits are read with the default thresholds."""
        rows: dict[Span, list[int]] = {}
        for row, start, end, _ in self.mentions(caption, _default_reader()):
            rows.setdefault((start, end), []).append(row)
        corners = self.corners.clip(0, 1)
        return [
            Region(caption[start:end], corners[rows[start, end]], span=(start, end) if start < end else None)
            for start, end in sorted(rows)
        ]


def found_in(caption: str, region: Region, *, is_new: bool = False) -> Region | None:
    """The region with its span in this caption: its own if that fits, or the only place of its phrase as whole words.

    In a caption that `is_new`, its own span says nothing.
    """
    if not is_new and region.span and caption[slice(*region.span)] == region.phrase:
        return region
    # Only ASCII letters bound a word here, since Chinese and Japanese have no spaces.
    places = list(re.finditer(rf"(?<!\w){re.escape(region.phrase)}(?!\w)", caption, re.ASCII))
    if not region.phrase or len(places) != 1:
        return None
    return Region(region.phrase, region.boxes, region.image, places[0].span(), region.points)


def read_annotation(sample: RawSample, caption: str, *, trusted: bool = False) -> Annotation | None:
    """None for a sample without boxes. Raises `BadSample` where the members do not fit one another."""
    if BOXES not in sample:
        if SPANS in sample or LOGITS in sample:
            raise BadSample("missing member", f"it has spans or logits, but no {BOXES}")
        return None
    boxes = _array(sample, BOXES, np.float32, trusted)
    logits = _array(sample, LOGITS, np.float32, trusted) if LOGITS in sample and SPANS not in sample else None
    if logits is not None and logits.shape == boxes.shape == (4,):
        return Annotation(_finite(logits[None] / np.float32(_REGION_FRAME)), is_region=True)
    if boxes.size == 0:
        boxes = boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise BadSample("bad boxes", f"their shape is {list(boxes.shape)}, not [n, 4]")
    corners = to_corners(_finite(boxes))
    if SPANS in sample:
        return Annotation(corners, spans=_spans(_array(sample, SPANS, np.int64, trusted), len(boxes), len(caption)))
    if logits is None or logits.size == len(boxes) == 0:
        return Annotation(corners)
    if logits.ndim != 2 or len(logits) != len(boxes) or logits.size == 0:
        raise BadSample("bad logits", f"their shape is {list(logits.shape)}, for {len(boxes)} boxes")
    return Annotation(corners, logits=logits)


def _array(sample: RawSample, member: str, dtype: Any, trusted: bool) -> NDArray[Any]:
    value = sample[member]
    if isinstance(value, bytes):
        value = load_pickle(value, trusted=trusted)
    if hasattr(value, "detach"):
        value = value.detach().double()
    try:
        return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError):
        raise BadSample(f"bad {member.partition('.')[0]}", f"{member} is not an array of numbers") from None


def _finite(boxes: Boxes) -> Boxes:
    if not np.isfinite(boxes).all():
        raise BadSample("bad boxes", "a value is not finite")
    return boxes


def _spans(spans: NDArray[np.int64], count: int, characters: int) -> NDArray[np.int64]:
    if spans.size == count == 0:
        return spans.reshape(0, 2)
    if spans.shape != (count, 2):
        raise BadSample("bad spans", f"their shape is {list(spans.shape)}, for {count} boxes")
    for start, end in spans.tolist():
        if not 0 <= start <= end <= characters:
            raise BadSample("bad spans", f"{start} to {end} is not within a caption of {characters} characters")
    return spans


def box_members(centred: ArrayLike, spans: ArrayLike) -> dict[str, bytes]:
    return {
        BOXES: dump_pickle(np.array(centred, np.float32, order="C").reshape(-1, 4)),
        SPANS: dump_pickle(np.array(spans, np.int32).reshape(-1, 2)),
    }


def stored_points(regions: Sequence[Region]) -> list[dict[str, Any]]:
    """The field of `json` that holds a caption's points, for those of the regions that are not boxes alone."""
    pointed = [_on_the_image(region) for region in regions if len(region.points) or not region.marks]
    return [{"phrase": one.phrase, "points": one.points.astype(float).round(6).tolist()} for one in pointed]


def with_points(boxed: list[Region], stored: Any, caption: str) -> list[Region]:
    """The regions of a caption's boxes, with the stored points. Those of the same words become one region."""
    try:
        pointed = [Region(checked_text(entry["phrase"], "a phrase"), points=entry["points"]) for entry in stored]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadSample("bad points", "each entry needs a phrase, and points of two numbers") from None
    regions = list(boxed)
    for region in map(_on_the_image, pointed):
        same = [at for at, other in enumerate(boxed) if other.phrase == region.phrase]
        if len(same) == 1 and not len((other := regions[same[0]]).points):
            regions[same[0]] = Region(other.phrase, other.boxes, 0, other.span, region.points)
        else:
            regions.append(found_in(caption, region) or region)
    return regions


def _on_the_image(region: Region) -> Region:
    if not is_inside(region.points).all():
        raise BadSample("bad points", f"those of {region.phrase!r:.80} must be fractions of the image")
    return region
