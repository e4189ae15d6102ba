"""A conversation as turns of text, images, videos and regions, and the one form in which it is stored.

That form is transformers' `messages`. A region is a text part, its phrase, with the marks beside it, so that any chat
template can print it:

    {"type": "text", "text": "the kite", "region": {"image": 0, "boxes": [[0.1, 0.2, 0.5, 0.6]]}}

An answer in JSON, such as `{"bbox_2d": [1, 2, 3, 4], "colour": "red"}`, stays text. Only its numbers are a region.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from wdspipe.errors import BadSample
from wdspipe.samples.members import checked_text
from wdspipe.samples.regions import Region, Span

REGION = "region"
ACCEPTED, REJECTED = "wdspipe_accepted", "wdspipe_rejected"
"""The fields of `json` that hold a conversation's `accepted` and `rejected`."""
ROLES = ("system", "user", "assistant", "tool")
UNNUMBERED = -1

_NUMBER = r"\s*-?\d{1,6}(?:\.\d+)?\s*"
JSON_MARK = re.compile(
    rf'"(?P<field>b?box|point)_2d"\s*:\s*(?P<numbers>\[{_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?\])'
)
"""Such a value while its numbers are still text: Qwen's, and Gemini's `box_2d` with y before x."""
_NAME = re.compile(r'"\s*:\s*\Z')
_LABEL = re.compile(r'"label"\s*:\s*("(?:[^"\\]|\\.)*")')


class ImagePart(NamedTuple):
    """An image's place in a turn. `number` counts through the sample's images.

    While other people's turns are being read, these are what a turn says: its own number, if any, and the image's name.
    """

    number: int = UNNUMBERED
    name: Any = None


@dataclass(frozen=True)
class VideoPart:
    """A video's place in a turn. The sample's videos fill these in order."""


TurnPart: TypeAlias = str | ImagePart | VideoPart | Region
"""A region may be a phrase without marks, as in "Find the dog", or marks without a phrase, as in the answer."""


class Turn(NamedTuple):
    """`role` is one of `ROLES`. Only an assistant's turn is `learned`, and its row may say not."""

    role: str
    parts: list[TurnPart]
    learned: bool = False


class Transcript(NamedTuple):
    """A conversation as lines of text, with its regions and the span of each turn's words in that text."""

    text: str
    regions: list[Region]
    turns: list[Span]


@dataclass
class Conversation:
    """Turns that place each of the sample's media once, in order. A single turn is a document, as for pre-training.

    Attributes:
        tools: the functions that the assistant may call.
        accepted: every answer to the last question that counts as right, where the source lists them.
        rejected: of a preference pair, the whole conversation again with its worse answer. No task learns it.
    """

    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    rejected: list[Turn] = field(default_factory=list)

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any], images: int, videos: int = 0) -> "Conversation":
        """What `stored` gave, about so many images and videos."""
        numbers = iter(range(images))

        def read(part: Mapping[str, Any]) -> TurnPart:
            if part["type"] == "image":
                return ImagePart(next(numbers, UNNUMBERED))
            if part["type"] == "video":
                return VideoPart()
            return region_in(part) if part.get(REGION) else checked_text(part["text"], "a turn")

        try:
            turns = [
                Turn(ROLES[ROLES.index(turn["role"])], list(map(read, turn["content"])), _is_learned(turn))
                for turn in fields["messages"]
            ]
        except BadSample:
            raise
        except (KeyError, TypeError, ValueError):
            raise BadSample("bad conversation", "its messages are not in the form that its json states") from None
        rejected = cls.from_stored({"messages": fields[REJECTED]}, images, videos).turns if fields.get(REJECTED) else []
        return cls(turns, fields.get("tools") or [], fields.get(ACCEPTED) or [], rejected).checked(images, videos)

    def in_order(self) -> tuple["Conversation", list[int]]:
        """Itself with its images numbered as they come, and which of the old numbers each new one stands for."""
        order = _image_numbers(self.turns)
        if self.rejected and _image_numbers(self.rejected) != order:
            raise BadSample("bad conversation", "its chosen and rejected turns place the images differently")
        if order == list(range(len(order))):
            return self, order
        return replace(self, turns=_renumbered(self.turns, order), rejected=_renumbered(self.rejected, order)), order

    def checked(self, images: int, videos: int = 0) -> "Conversation":
        """Itself, if it fits so many images and videos."""
        parts = [part for turn in self.turns for part in turn.parts]
        kinds = list(map(type, parts))
        if (places := kinds.count(ImagePart)) != images:
            raise BadSample("bad conversation", f"it has {places} places for images, and {images} images")
        if (places := kinds.count(VideoPart)) != videos:
            raise BadSample("bad conversation", f"it has {places} places for videos, and {videos} videos")
        if _image_numbers(self.turns) != list(range(images)):
            raise BadSample("bad conversation", "its turns number the images in another order than they are stored")
        if any(part.marks and part.image not in range(images) for part in parts if isinstance(part, Region)):
            raise BadSample("bad boxes", f"each box must lie on one of the sample's {images} images")
        return self

    def stored(self) -> dict[str, Any]:
        """The fields of `json` that hold it."""
        beside = {"tools": self.tools, ACCEPTED: self.accepted, REJECTED: Conversation(self.rejected).messages()}
        return {"messages": self.messages()} | {name: value for name, value in beside.items() if value}

    def messages(self) -> list[dict[str, Any]]:
        """The turns as transformers' chat templates take them. An answer that is not learned has `"weight": 0`."""
        return [
            {"role": turn.role, "content": list(map(_typed, turn.parts))}
            | ({"weight": 0} if turn.role == "assistant" and not turn.learned else {})
            for turn in self.turns
        ]

    def regions(self) -> list[Region]:
        """Those that have marks. One without a phrase gets its JSON's label, or the last phrase without marks."""
        found, waiting = [], ""
        for turn in self.turns:
            for before, part, after in zip(["", *turn.parts], turn.parts, [*turn.parts[1:], ""], strict=False):
                if isinstance(part, Region) and part.marks:
                    label = _label_around(str(before), after) if awaits_value(before) else ""
                    found.append(Region(part.phrase or label or waiting, part.boxes, part.image, points=part.points))
                elif isinstance(part, Region):
                    waiting = part.phrase
        return found

    def transcript(self) -> Transcript:
        images = sum(isinstance(part, ImagePart) for turn in self.turns for part in turn.parts)
        text, regions, turns = "", self.regions(), []
        marked = iter(regions)
        for turn in self.turns:
            text += f"\n{turn.role}: " if text else f"{turn.role}: "
            start = len(text)
            for part in turn.parts:
                if isinstance(part, ImagePart):
                    text += "<image>" if images == 1 else f"<image {part.number + 1}>"
                elif isinstance(part, VideoPart):
                    text += "<video>"
                elif isinstance(part, Region):
                    words = part.phrase or "<box>"
                    if part.marks:
                        next(marked).span = len(text), len(text) + len(words)
                    text += words
                else:
                    text += part
            turns.append((start, len(text)))
        return Transcript(text, regions, turns)


def region_in(part: Mapping[str, Any]) -> Region:
    """The region that a text part holds."""
    phrase, marks = checked_text(part.get("text"), "a phrase"), part[REGION]
    try:
        region = Region(phrase, marks.get("boxes") or (), int(marks.get("image") or 0), None, marks.get("points") or ())
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise BadSample("bad boxes", "a region needs boxes of four numbers, or points of two") from None
    if not all(((values >= 0) & (values <= 1)).all() for values in (region.boxes, region.points)):
        raise BadSample("bad boxes", "a region's marks must be fractions of its image")
    return region


def awaits_value(before: object) -> bool:
    """Whether this part of a turn is text that ends with the name of a field."""
    return isinstance(before, str) and _NAME.search(before[-40:]) is not None


def _label_around(before: str, after: object) -> str:
    """The `label` of the object in which a value stands between these two parts."""
    fields = before.rpartition("{")[2] + (after.partition("}")[0] if isinstance(after, str) else "")
    with suppress(ValueError):
        return str(json.loads(found[1])) if (found := _LABEL.search(fields)) else ""
    return ""


def _image_numbers(turns: Sequence[Turn]) -> list[int]:
    return [part.number for turn in turns for part in turn.parts if isinstance(part, ImagePart)]


def _renumbered(turns: Sequence[Turn], order: list[int]) -> list[Turn]:
    numbers = iter(range(len(order)))

    def moved(part: TurnPart) -> TurnPart:
        if isinstance(part, Region):
            return replace(part, image=order.index(part.image))
        return ImagePart(next(numbers)) if isinstance(part, ImagePart) else part

    return [turn._replace(parts=list(map(moved, turn.parts))) for turn in turns]


def _is_learned(turn: Mapping[str, Any]) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight") != 0)


def _typed(part: TurnPart) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, ImagePart):
        return {"type": "image"}
    if isinstance(part, VideoPart):
        return {"type": "video"}
    marks = {"boxes": part.boxes, "points": part.points}
    rounded = {name: values.astype(float).round(6).tolist() for name, values in marks.items() if len(values)}
    return {"type": "text", "text": part.phrase, REGION: {"image": part.image, **rounded}}
