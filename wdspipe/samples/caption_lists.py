"""All the captions of one image, of which `txt` is one: `[{"text": ..., "boxes": ..., "spans": ...}, ...]`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from wdspipe.errors import BadSample
from wdspipe.media.boxes import to_centred
from wdspipe.samples.annotations import BOXES, SPANS
from wdspipe.samples.members import ALL_CAPTIONS, json_of
from wdspipe.shards.pickles.dump import dump_pickle

if TYPE_CHECKING:
    from wdspipe.samples.sample import Sample


def entry_of(sample: Sample) -> dict[str, Any] | None:
    """Its own caption and boxes as a list has them. None where a list could not hold all that there is to learn."""
    if sample.kind not in ("caption", "text") or sample.pointed:
        return None
    if (annotation := sample.annotation) is None:
        return {"text": sample.caption}
    if annotation.spans is None:
        return None
    boxes = to_centred(annotation.corners).astype(float).round(5)
    return {"text": sample.caption, "boxes": boxes.tolist(), "spans": annotation.spans.tolist()}


def listed_captions(sample: Sample) -> list[dict[str, Any]]:
    """The entries of its list. There are none once its own caption or boxes have been replaced."""
    stored = json_of(sample, ALL_CAPTIONS) if sample.get(ALL_CAPTIONS) else None
    entries = [entry for entry in stored if isinstance(entry, dict)] if isinstance(stored, list) else []
    return entries if entries and entry_of(sample) in entries else []


def with_drawn_caption(sample: Sample, rng: np.random.Generator) -> Sample:
    """With one entry of its list in place of its own caption and boxes."""
    if ALL_CAPTIONS not in sample or len(entries := listed_captions(sample)) < 2:
        return sample
    entry = entries[number := rng.integers(len(entries))]
    drawn = {name: value for name, value in dict.items(sample) if name not in (BOXES, SPANS)}
    drawn["txt"] = sample.captions[number].encode()
    if "boxes" in entry:
        try:
            drawn[BOXES] = dump_pickle(np.array(entry["boxes"], np.float32).reshape(-1, 4))
            drawn[SPANS] = dump_pickle(np.array(entry["spans"], np.int32).reshape(-1, 2))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise BadSample("bad boxes", f"an entry of {ALL_CAPTIONS} has no rows of boxes and of spans") from None
    return type(sample)(drawn)
