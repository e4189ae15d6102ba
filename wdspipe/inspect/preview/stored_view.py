"""Samples as they are stored: the whole image, and the caption with its phrases."""

import json
import sys
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple, TypeVar

from wdspipe.errors import BadSample, UsageError
from wdspipe.inspect.preview.cards import IMAGE_SIDE, Card, DrawnBox, Piece
from wdspipe.inspect.preview.strips import strip_of
from wdspipe.inspect.shown import RegionReader, file_name_of, media_of
from wdspipe.inspect.text import shortened
from wdspipe.inspect.values import bounded_json, decode_member, one_line
from wdspipe.inspect.verify.findings import is_error
from wdspipe.inspect.verify.sample_checks import check_sample
from wdspipe.media.decoding import read_header
from wdspipe.media.video import StoredVideo
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.members import EMBEDDED_IMAGES, embedded_image, kind_of, members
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
        pieces: its text, cut at the phrases of its `regions`.
        media: its images and then its videos, each after its name. `all_media` is how many it has.
    """

    def __init__(self, sample: Sample, find: RegionReader, limits: Limits) -> None:
        self.limits = limits
        self.cut: dict[str, None] = {}
        text, self.regions = _with_phrases_listed(*find.with_text(sample))
        self.pieces = pieces_of(self.text(text, limits.characters), self.regions)
        media = media_of(sample)
        self.media, self.all_media = self.first(media, limits.media, "images"), len(media)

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


def card_boxes(regions: Sequence[Region], image: int = 0) -> list[DrawnBox]:
    """The boxes on one image. One whose corners are swapped cannot be drawn, and is among the problems."""
    return [
        DrawnBox((left, top, right, bottom), number)
        for number, region in enumerate(regions)
        for left, top, right, bottom in region.outlines().tolist()
        if region.image == image and -inf < left <= right < inf and -inf < top <= bottom < inf
    ]


def pieces_of(text: str, regions: Sequence[Region]) -> list[Piece]:
    """The text, cut at its phrases. Words that two phrases share go to the one that starts first."""
    pieces, reached = [], 0
    for number, region in enumerate(regions):
        start, end = region.span or (0, 0)
        start = max(start, reached)
        if start < end <= len(text):
            pieces += [Piece(text[reached:start]), Piece(text[start:end], number)]
            reached = end
    return [piece for piece in [*pieces, Piece(text[reached:])] if piece.text]


def problems_of(sample: Sample, decoded: Container[str] = ()) -> list[str]:
    return [f"{problem}: {detail}" for problem, detail in check_sample(sample, decoded) if is_error(problem)]


def in_brief(suffix: str, member: Any, *, whole: bool = False) -> Any:
    """What a member holds, as JSON of bounded size with a line for each image or array. Raises `BadSample`.

    With `whole`, what is stored as JSON keeps its size.
    """
    value, is_json = decode_member(suffix, member), isinstance(member, bytes) and kind_of(suffix) == "json"
    return _without_image_data(value if whole and is_json else bounded_json(value, brief=True))


def _without_image_data(value: Any) -> Any:
    """A `json` member's value, with a line in place of each image's base64."""
    if isinstance(value, list):
        return list(map(_without_image_data, value))
    if not isinstance(value, dict):
        return value
    return {
        name: _described(inner) if name == EMBEDDED_IMAGES else _without_image_data(inner)
        for name, inner in value.items()
    }


def _described(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return list(map(_described, encoded))
    try:
        return one_line(read_header(embedded_image(encoded))) if encoded else encoded
    except BadSample as error:
        return str(error)


def stored_cards(samples: Iterable[RawSample], *, whole: bool = False) -> list[Card]:
    """A card for each sample, and after it one for each of its further images. The first says what was cut."""
    find = RegionReader()
    return [card for sample in samples for card in _cards(as_sample(sample), find, WHOLE if whole else _BRIEF)]


def _cards(sample: Sample, find: RegionReader, limits: Limits) -> list[Card]:
    excerpt = Excerpt(sample, find, limits)
    first = Card(sample.key, pieces=excerpt.pieces, name=file_name_of(sample), boxes=card_boxes(excerpt.regions))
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
    if (images := excerpt.all_media - len(sample.video_members)) > 1:
        first.note += f", 1 of {images:,} images"
    shown |= {name + TIMELINE if isinstance(one, StoredVideo) else name for name, one in media_of(sample)}
    for suffix in excerpt.first([name for name in members(sample) if name not in shown], limits.members, "members"):
        with suppress(BadSample):
            value = in_brief(suffix, sample[suffix], whole=limits is WHOLE)
            line = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            first.facts.append((suffix, excerpt.text(line, limits.field, "members")))
    if excerpt.cut:
        first.is_cut, first.note = True, f"{first.note} ({', '.join(excerpt.cut)} cut short)".lstrip()
    return cards
