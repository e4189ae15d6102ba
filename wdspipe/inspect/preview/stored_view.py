"""Samples as they are stored: the whole image, and the caption with its phrases."""

import json
import sys
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from wdspipe.errors import BadSample, UsageError
from wdspipe.inspect.preview.cards import IMAGE_SIDE, Card, Piece, card_boxes, pieces_of, strip_of
from wdspipe.inspect.shown import RegionReader, file_name_of, media_of
from wdspipe.inspect.text import shortened
from wdspipe.inspect.values import in_brief
from wdspipe.inspect.verify.findings import is_error
from wdspipe.inspect.verify.sample_checks import check_sample
from wdspipe.media.video import StoredVideo
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.members import members
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample, as_sample
from wdspipe.shards.members import TIMELINE
from wdspipe.shards.shard import RawSample

T = TypeVar("T")

_STRIP_FRAMES = 6


class Limits(NamedTuple):
    """How much of a sample is shown, by default all. `field` is the characters of one field or member."""

    characters: int = sys.maxsize
    field: int = sys.maxsize
    media: int = sys.maxsize
    boxes: int = sys.maxsize
    members: int = sys.maxsize


WHOLE, _BRIEF = Limits(), Limits(characters=5000, field=400, media=16, members=20)


class Excerpt:
    """As much of a sample as some limits allow. `cut` names each kind of thing of which there is more.

    Attributes:
        media: its images and then its videos, each after its name. They are the first of `all_media`.
    """

    def __init__(self, sample: Sample, find: RegionReader, limits: Limits) -> None:
        self.limits = limits
        self.cut: dict[str, None] = {}
        text, self.regions = _with_phrases_listed(*find.with_text(sample))
        self._text = self.text(text, limits.characters)
        self.all_media = media_of(sample)
        self.media = self.first(self.all_media, limits.media, "images")

    def pieces(self, *stretch: int) -> list[Piece]:
        """Its text, or that between a start and an end, cut at the phrases of its `regions`."""
        return pieces_of(self._text, (region.span for region in self.regions), *stretch)

    def text(self, text: str, most: int, kind: str = "text") -> str:
        self.first(text, most, kind)
        return shortened(text, most)

    def first(self, items: Sequence[T], most: int, kind: str) -> Sequence[T]:
        if len(items) > most:
            self.cut[kind] = None
        return items[:most]


def _with_phrases_listed(text: str, regions: list[Region]) -> tuple[str, list[Region]]:
    """The phrases of points need not stand in the caption. Those that do not are listed below it."""
    placed, separator = [], " · " if text else ""
    for region in regions:
        if region.phrase and region.span is None:
            text += separator + ("" if region.marks else "no ")
            span, separator = (len(text), len(text) + len(region.phrase)), ", "
            text += region.phrase
            region = Region(region.phrase, region.boxes, region.image, span, region.points)
        placed.append(region)
    return text, placed


def problems_of(sample: Sample, decoded: Container[str] = ()) -> list[str]:
    return [f"{problem}: {detail}" for problem, detail in check_sample(sample, decoded) if is_error(problem)]


def stored_cards(samples: Iterable[RawSample], *, whole: bool = False) -> list[Card]:
    """A card for each sample, and after it one for each of its further images. The first says what was cut."""
    find = RegionReader()
    return [card for sample in samples for card in _cards(as_sample(sample), find, WHOLE if whole else _BRIEF)]


def _cards(sample: Sample, find: RegionReader, limits: Limits) -> list[Card]:
    excerpt = Excerpt(sample, find, limits)
    first = Card(sample.key, pieces=excerpt.pieces(), name=file_name_of(sample), boxes=card_boxes(excerpt.regions))
    cards, shown = [first], {BOXES, SPANS, LOGITS, None if sample.kind == "conversation" else sample.caption_member}
    cards += [Card(f"{sample.key}: {name}") for name, _ in excerpt.media[1:]]
    decoded = set()
    for number, (card, (name, medium)) in enumerate(zip(cards, excerpt.media, strict=False)):
        with suppress(BadSample, UsageError):  # The first is among the problems, and the second is for want of PyAV.
            card.note = "{} × {}".format(*medium.size)
            if isinstance(medium, StoredVideo):
                card.note, card.boxes = f"{medium.duration:.1f} s, {card.note}", []
                card.image = strip_of(medium, _STRIP_FRAMES, IMAGE_SIDE)
            else:
                card.image, card.boxes = medium.thumbnail(IMAGE_SIDE), card_boxes(excerpt.regions, number)
                decoded.add(name)
    first.problems = problems_of(sample, decoded)
    if (images := len(excerpt.all_media) - len(sample.video_members)) > 1:
        first.note += f", 1 of {images:,} images"
    shown |= {name + TIMELINE if isinstance(one, StoredVideo) else name for name, one in excerpt.all_media}
    for suffix in excerpt.first([name for name in members(sample) if name not in shown], limits.members, "members"):
        with suppress(BadSample):
            value = in_brief(suffix, sample[suffix], whole=limits is WHOLE)
            line = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            first.facts.append((suffix, excerpt.text(line, limits.field, "members")))
    if excerpt.cut:
        first.is_cut, first.note = True, f"{first.note} ({', '.join(excerpt.cut)} cut short)".lstrip()
    return cards
