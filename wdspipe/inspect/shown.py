"""A `Sample` as the commands show it. What cannot be read is left out, so that the rest can be looked at.

The reasons are in `Sample.problems`. Nothing here decides what a member means.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.media.decoding import Header
from wdspipe.media.geometry import Size
from wdspipe.media.image import StoredImage
from wdspipe.media.medium import Medium
from wdspipe.media.video import StoredVideo
from wdspipe.samples.annotations import Annotation
from wdspipe.samples.members import image_bytes, member, member_roles
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample

logger = logging.getLogger("wdspipe")

DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})\.[0-9]+([eE][-+]?[0-9]{1,2})?|-?[1-9][eE]-[0-9]{1,2}")
"""Text that is surely a number. `007` and `123` may be names."""
NAME_FIELDS = ("image", "images", "video", "videos", "file_name", "filename", "image_path", "path", "url")
"""The fields that may say which file a sample was made from."""


def readable(sample: Sample, attribute: str) -> Any:
    """An attribute, or None if it cannot be read."""
    try:
        return getattr(sample, attribute)
    except BadSample:
        return None


def shown_text(sample: Sample) -> str | None:
    """`Sample.text`, with U+FFFD for what is not UTF-8."""
    try:
        return sample.text
    except BadSample as fault:
        with suppress(BadSample):
            if fault.reason == "unreadable text" and sample.caption_member:
                text = member(sample, sample.caption_member)
                return text.decode(errors="replace") if isinstance(text, bytes) else None
    return None


def shown_images(sample: Sample) -> list[tuple[str, StoredImage]]:
    """Its images with their labels, and after them those that no task takes, such as `depth.png`."""
    files = readable(sample, "image_files") or []
    shown = [(name or f"image {at + 1}", sample.images[at]) for at, (name, _) in enumerate(files)]
    for name in sample.other_images:
        with suppress(BadSample):
            shown.append((name, StoredImage(image_bytes(sample, name))))
    return shown


def media_of(sample: Sample) -> list[tuple[str, Medium]]:
    """`shown_images`, those that no reader comes to, such as `png` beside `jpg`, and last the videos."""
    shown, roles = dict(shown_images(sample)), member_roles(tuple(sample))
    # Version 0.1 filled `jpg` with a blank, or with the first of the images that `json` holds.
    is_filler = sample.kind in ("conversation", "caption") and not any(name in sample for name in shown)
    for name in (() if is_filler else roles.own) + roles.numbered + roles.named:
        with suppress(BadSample):
            if name not in shown and sample[name]:
                shown[name] = StoredImage(image_bytes(sample, name))
    return [*shown.items(), *shown_videos(sample)]


def file_name_of(sample: Sample) -> str:
    """What the source called its media, or "" if no field says."""
    fields = readable(sample, "fields") or {}
    for value in map(fields.get, NAME_FIELDS):
        if names := [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]:
            return ", ".join(names)
    return ""


def shown_header(sample: Sample) -> Header | None:
    """The format and size of its first image."""
    with suppress(BadSample):
        return images[0][1].header if (images := shown_images(sample)) else None
    return None


def shown_videos(sample: Sample) -> list[tuple[str, StoredVideo]]:
    """Its videos with their members' names, as far as their timelines can be had."""
    shown = []
    for name, video in zip(sample.video_members, readable(sample, "videos") or (), strict=False):
        with suppress(BadSample, UsageError):  # The second is for want of PyAV.
            shown += [(name, video)] if video.timeline else []
    return shown


def shown_size(sample: Sample) -> Size | None:
    """That of its first image, or else of its first video."""
    if header := shown_header(sample):
        return header.size
    return videos[0][1].size if (videos := shown_videos(sample)) else None


def class_name_of(sample: Sample, listed: Sequence[str] | None) -> str | None:
    """The name of its label: the one that the set lists, or else the sample's field `class`, or else the number."""
    if (label := readable(sample, "label")) is None:
        return None
    if listed and 0 <= label < len(listed) and listed[label]:
        return str(listed[label])
    return named if isinstance(named := (readable(sample, "fields") or {}).get("class"), str) else str(label)


class RegionReader:
    """Reads samples' regions. `failure` says why it gives None, if that is for want of the detector's tokenizer."""

    failure: UsageError | None = None

    def __call__(self, sample: Sample) -> list[Region] | None:
        try:
            if self.failure and sample.annotation and sample.annotation.logits is not None:
                return None  # The tokenizer is not asked for again.
            return sample.regions
        except BadSample:
            return None
        except UsageError as error:
            self.failure = error
            return None

    def with_text(self, sample: Sample) -> tuple[str, list[Region]]:
        """Its text, and the regions with their spans in that. Boxes whose phrases cannot be read come without."""
        if conversation := readable(sample, "conversation"):
            transcript = conversation.transcript()
            return transcript.text, transcript.regions
        has_failed, regions = self.failure, self(sample)
        if self.failure and not has_failed:
            logger.warning("boxes are shown without their phrases: %s", self.failure)
        if regions is None and (annotation := readable(sample, "annotation")):
            regions = Annotation(annotation.corners).regions("")
        return shown_text(sample) or "", regions or []
