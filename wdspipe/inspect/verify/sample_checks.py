"""Faults that show in one sample alone: members that do not decode, and boxes and spans that cannot be right."""

from collections.abc import Container, Iterator
from typing import TypeAlias

import numpy as np

from wdspipe.errors import BadSample, UsageError
from wdspipe.inspect.shown import readable
from wdspipe.inspect.values import decode_member
from wdspipe.media.decoding import Header, decode_pixels, opened
from wdspipe.samples.annotations import Annotation
from wdspipe.samples.members import content_of, kind_of, members
from wdspipe.samples.sample import Sample
from wdspipe.shards.members import IMAGE_SUFFIXES, SOUND_SUFFIXES, VIDEO_SUFFIXES

Fault: TypeAlias = tuple[str, str]
"""A problem of `findings.py`, and its detail."""

BOX_TOLERANCE = 0.02
"""How far past an edge a box may reach, as a fraction: annotations are often a pixel or two over."""

_DECODED_FRAMES = 4
_PROBLEMS = {"missing member": "missing field", "bad spans": "span out of range"}


def check_sample(sample: Sample, decoded: Container[str] = ()) -> Iterator[Fault]:
    """`decoded` names the images that the caller has decoded already."""
    headers, undecoded = [], set()
    for suffix, member in members(sample).items():
        try:
            if isinstance(value := decode_member(suffix, member), Header):
                headers.append(value)
                yield from () if suffix in decoded else _check_image(suffix, content_of(suffix, member), value)
        except BadSample as error:
            undecoded.add(error.reason)
            yield error.reason, f"{suffix}: {error.detail}"
    for problem in [*sample.problems, *_undecodable_in_fields(sample)]:
        is_told = undecoded and (problem.reason in undecoded or problem.reason.startswith("unreadable"))
        # Images under names such as `input.jpg` only want `columns=`, and get the warning "unusual members".
        if not is_told and not (problem.reason == "missing member" and _only_has_other_images(sample)):
            yield _PROBLEMS.get(problem.reason, problem.reason), problem.detail
    yield from _check_videos(sample)
    if annotation := readable(sample, "annotation"):
        yield from _check_annotation(annotation, headers)


def _only_has_other_images(sample: Sample) -> bool:
    return sample.kind == "caption" and bool(sample.other_images) and not readable(sample, "images")


def _undecodable_in_fields(sample: Sample) -> Iterator[BadSample]:
    """Images that lie inside `json` are no members, so nothing else has decoded them."""
    try:
        for name, data in readable(sample, "image_files") or ():
            if name is None:
                decode_pixels(data, at_least=(1, 1))
    except BadSample as error:
        yield error


def _check_videos(sample: Sample) -> Iterator[Fault]:
    """A few frames are decoded, the first and the last among them."""
    for name, video in zip(sample.video_members, readable(sample, "videos") or (), strict=False):
        try:
            video.frames(max_frames=_DECODED_FRAMES, size=(16, 16))
        except BadSample as error:
            yield error.reason, f"{name}: {error.detail}"
        except UsageError as error:
            yield "unchecked video", str(error)


def _check_image(suffix: str, data: bytes, header: Header) -> Iterator[Fault]:
    if kind_of(suffix) in VIDEO_SUFFIXES + SOUND_SUFFIXES:
        yield "misnamed member", f"{suffix} holds a {header.format} image"
    if kind_of(suffix) not in IMAGE_SUFFIXES:
        return
    decode_pixels(data, at_least=(1, 1))  # At an eighth of its size a JPEG is still read to its end.
    if header.format != "JPEG":
        with opened(data) as image:
            alpha = image.convert("RGBA").getchannel("A").getextrema() if image.has_transparency_data else (255, 255)
        if alpha != (255, 255):
            yield "transparent picture", f"{suffix} has transparent pixels"


def _check_annotation(annotation: Annotation, headers: list[Header]) -> Iterator[Fault]:
    corners, logits = annotation.corners, annotation.logits
    # A detector predicts centres and sizes, so its corners may overhang by up to half an image.
    tolerance = BOX_TOLERANCE if logits is None else 0.5
    inside = ((corners >= -tolerance) & (corners <= 1 + tolerance)).all(axis=1)
    inside &= (corners[:, :2] <= corners[:, 2:]).all(axis=1)
    for at in np.flatnonzero(~inside)[:1]:
        span = "({:.4g}, {:.4g}) to ({:.4g}, {:.4g})".format(*corners[at])
        yield "box out of range", f"box {at} reaches from {span}, and the image from (0, 0) to (1, 1)"
    for at in np.flatnonzero(inside & (corners[:, :2] == corners[:, 2:]).any(axis=1))[:1]:
        yield "empty box", f"box {at} has no area"
    if logits is not None and not ((logits >= 0) & (logits <= 1)).all():
        yield "bad logits", "some lie outside 0 to 1, so they have not been through a sigmoid"
    if annotation.spans is not None:
        for at in np.flatnonzero(annotation.spans[:, 0] == annotation.spans[:, 1])[:1]:
            yield "empty box", f"box {at} has a span of no characters"
    # Spans come with format 1, whose boxes are known to be upright.
    elif len(corners) and (turned := [header for header in headers if header.orientation != 1]):
        yield "turned picture", f"it has boxes, and EXIF orientation {turned[0].orientation}"
