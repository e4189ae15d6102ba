"""Captioned images through a detector, into the members of grounded samples."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, NamedTuple

from wdspipe.errors import BadSample
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.captioned import Captioned, captioned
from wdspipe.samples.members import json_of, members, plain_members
from wdspipe.samples.storing import encode_fields
from wdspipe.shards.members import encode_member
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.visits import Visit
from wdspipe.threads import in_background, map_in_threads

if TYPE_CHECKING:  # They import torch, which a finished job does not need.
    from wdspipe.ground.detectors import Detector, Grounding, Subject

_DECODING_THREADS = 4


class Grounded(NamedTuple):
    """`copied_bytes` leaves out the detector's members, which may differ from one device to another."""

    key: str
    members: dict[str, bytes]
    boxes: int
    copied_bytes: int


def grounded(visit: Visit, load: Callable[[], "Detector"], batch_size: int) -> Iterator[Grounded]:
    """The next batch of images is decoded while the detector works. Neighbours with one image share its decoding."""
    groups = (list(group) for _, group in groupby(captioned(visit), lambda item: item.image.data))
    batch = list(islice(groups, batch_size))
    if not batch:
        return
    detector, is_tar = load(), isinstance(visit.shard.whole, TarShard)
    prepare = partial(map_in_threads, partial(_subject, detector), threads=_DECODING_THREADS)
    subjects = prepare(batch)
    while batch:
        following = list(islice(groups, batch_size))
        ahead = in_background(partial(prepare, following))
        try:
            sound = [subject for subject in subjects if not isinstance(subject, BadSample)]
            groundings = iter(detector.detect(sound, batch_size) if sound else ())
        finally:
            following_subjects = ahead.result()  # Even after an error: a thread inside torch would abort the exit.
        for group, subject in zip(batch, subjects, strict=True):
            for item in group:
                if isinstance(subject, BadSample):
                    visit.reject(item.sample.key, subject)
                else:
                    yield _with_boxes(item, next(groundings), is_tar)
        batch, subjects = following, following_subjects


def _subject(detector: "Detector", group: list[Captioned]) -> "Subject | BadSample":
    try:
        return detector.subject(group[0].image.decode(), [item.caption for item in group])
    except BadSample as error:
        return error


def _with_boxes(item: Captioned, grounding: "Grounding", is_tar: bool) -> Grounded:
    """The sample's own members untouched, but for any boxes that it had."""
    sample, dropped = item.sample, (BOXES, SPANS, LOGITS)
    held = {name: data for name, data in members(sample).items() if isinstance(data, bytes)}
    copied = {name: data for name, data in (held if is_tar else _as_members(item)).items() if name not in dropped}
    found = {name: encode_member(name, array) for name, array in grounding.items()}
    return Grounded(sample.key, copied | found, len(grounding[BOXES]), sum(map(len, copied.values())))


def _as_members(item: Captioned) -> dict[str, bytes]:
    """A table's row. Its plain columns become fields of `json`, and each of the others a member."""
    held, plain = members(item.sample), plain_members(item.sample)
    made = {re.sub(r"[^a-z0-9_.-]", "_", name.lower()): held[name] for name in held if name not in plain}
    made["txt"] = item.caption.encode()
    if columns := {name: value for name, value in plain.items() if name != item.sample.caption_member}:
        own = json_of(item.sample) if "json" in held else {}
        made["json"] = encode_fields(columns | (own if isinstance(own, dict) else {"json": own}))
    return {suffix: encode_member(suffix, value) for suffix, value in made.items()}
