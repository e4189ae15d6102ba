"""Which stretches of a caption are grounded, and by which boxes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from wdspipe.media.boxes import Boxes
from wdspipe.samples.annotations import Annotation
from wdspipe.samples.logits import LogitReader, Mention
from wdspipe.samples.regions import Span

MOST_BOXES = 100
"""For one phrase: CoVLM's limit."""

OUT_OF_FRAME = "box outside the frame"

_STOP_WORDS = frozenset({"a", "an", "the", "yes", "no"})
_SUPPRESSING_IOU = np.float32(0.45)


class Phrase(NamedTuple):
    start: int
    end: int
    boxes: Boxes


def find_phrases(
    caption: str,
    annotation: Annotation,
    reader: LogitReader,
    *,
    corners: Boxes | None = None,
    expand: Callable[[Span], Span] | None = None,
    blanked: Sequence[Span] = (),
    prompts: Sequence[str] = (),
    notes: Counter[str] | None = None,
) -> list[Phrase]:
    """Phrases in text order. None overlap, and each has at least one box with some area.

    Stored spans are taken as given. A detector's also lose stop words and near-duplicate boxes.

    Args:
        corners: the annotation's boxes after cropping and flipping.
        expand: called once for each distinct span.
        blanked: stretches that no phrase may overlap.
        prompts: sentences within which no phrase is kept.
        notes: counts the boxes that are out of view, and the phrases that lose to an overlap.
    """
    if corners is None:
        corners = annotation.corners.clip(0, 1)
    detected = annotation.logits is not None
    sides = corners.tolist()
    by_span: dict[Span, list[Mention]] = {}
    grown: dict[Span, Span] = {}
    for mention in annotation.mentions(caption, reader):
        left, top, right, bottom = sides[mention.row]
        span = mention.start, mention.end
        if right <= left or bottom <= top:
            if notes is not None:
                notes[OUT_OF_FRAME] += 1
            continue
        if mention.start == mention.end or _overlaps(span, blanked):
            continue
        if expand is not None:
            span = grown[span] = grown.get(span) or expand(span)
        by_span.setdefault(span, []).append(mention)

    quoted = [match.span() for prompt in prompts for match in re.finditer(re.escape(prompt), caption)]
    kept: list[Span] = []
    for start, end in sorted(by_span, key=lambda span: span[1] - span[0]):  # Ties stay in row order.
        if detected and caption[start:end].lower() in _STOP_WORDS:
            continue
        if any(first <= start and end <= last for first, last in quoted):
            continue
        if not _overlaps((start, end), kept) and not _overlaps((start, end), blanked):
            kept.append((start, end))
        elif notes is not None:
            notes["overlapping phrase"] += 1
    return [Phrase(*span, _group(by_span[span], corners, detected)) for span in sorted(kept)]


def _overlaps(span: Span, others: Sequence[Span]) -> bool:
    return bool(others) and any(span[0] < end and start < span[1] for start, end in others)


def _group(mentions: list[Mention], corners: Boxes, detected: bool) -> Boxes:
    if len(mentions) == 1:
        return corners[mentions[0].row : mentions[0].row + 1].copy()
    boxes = corners[[mention.row for mention in sorted(mentions, key=lambda mention: -mention.score)]]
    return suppress_overlaps(boxes) if detected else boxes


def suppress_overlaps(boxes: Boxes) -> Boxes:
    """Non-maximum suppression of boxes in order of falling score."""
    if not _may_suppress(boxes.tolist()):
        return boxes
    shared = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    np.maximum(shared, 0, out=shared)
    intersection = shared[..., 0] * shared[..., 1]
    area = intersection.diagonal()
    apart = (intersection / (area[:, None] + area - intersection) < _SUPPRESSING_IOU).tolist()
    kept: list[int] = []
    for candidate, row in enumerate(apart):
        if all(row[other] for other in kept):
            kept.append(candidate)
    return boxes if len(kept) == len(boxes) else boxes[kept]


def _may_suppress(boxes: list[list[float]]) -> bool:
    """A rough look in plain Python, which for a few boxes is far quicker than the exact one in float32."""
    if len(boxes) > 6:
        return True
    for (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) in combinations(boxes, 2):
        shared = max(min(ax2, bx2) - max(ax1, bx1), 0) * max(min(ay2, by2) - max(ay1, by1), 0)
        if shared >= 0.44 * ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared):
            return True
    return False
