"""`TurnWording`: a stored conversation as messages."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from wdspipe.errors import Skip
from wdspipe.media.geometry import Size, View
from wdspipe.samples.box_styles import POINT_NOTATIONS, STYLES, BoxStyle, Grid
from wdspipe.samples.members import checked_text
from wdspipe.samples.phrases import OUT_OF_FRAME
from wdspipe.samples.regions import Region, Span
from wdspipe.samples.turns import Conversation, ImagePart, TurnPart, VideoPart, awaits_value
from wdspipe.tasks.chat import IMAGE_PART, VIDEO_PART, MediumPart, Message
from wdspipe.tasks.encoding import Guard, whole

_DIGIT = re.compile(r"[0-9]")
_BITS = re.compile(r"(?<!\[)\[[01, ]+\]$")
"""Such as `[0, 1, 1, 0]`, which LLaVA's style would take for a box."""


class TurnWording:
    """Guards the text of turns, and writes their boxes and points in a style.

    Args:
        guard: for phrases.
        turn_guard: for the rest. It may let a style's tokens through, as a turn can have boxes that are text already.
    """

    def __init__(self, style: BoxStyle, guard: Guard, turn_guard: Guard) -> None:
        self._style, self._guard, self._turn_guard = style, guard, turn_guard

    def messages(self, conversation: Conversation, views: Sequence[View], notes: Counter[str]) -> list[Message]:
        is_moved = any(view.scaled != view.size or view.offset != (0, 0) or view.flip for view in views)

        def written(part: TurnPart, before: TurnPart) -> str | MediumPart:
            if isinstance(part, str):
                return self._with_marks_whole(self._turn_guard(part, notes), is_moved, has_images=bool(views))
            if isinstance(part, ImagePart):
                return IMAGE_PART
            if isinstance(part, VideoPart):
                return VIDEO_PART
            return self._region(part, views, notes, str(before) if awaits_value(before) and not part.phrase else "")

        return [
            Message(turn.role, list(map(written, turn.parts, ["", *turn.parts])), turn.learned)
            for turn in conversation.turns
        ]

    def tools(self, conversation: Conversation, notes: Counter[str]) -> Sequence[Any]:
        """Its tools are data, as its turns are."""
        if not conversation.tools:
            return ()
        text = checked_text(json.dumps(conversation.tools, ensure_ascii=False), "tools")
        return list(json.loads(self._turn_guard(text, notes)))

    def _with_marks_whole(self, text: str, is_moved: bool, *, has_images: bool) -> str:
        """Marks that a stored turn has as text stay as they are, which is right only while they fit the image.

        Fractions fit unless it is cropped, padded or mirrored, and pixels do not even follow a resize.
        """
        if not _DIGIT.search(text):
            return text
        spans = _written_marks(text)
        in_pixels = self._style.needs_size and has_images and _has_marks(self._style, text)
        if in_pixels or (is_moved and spans):
            raise Skip("boxes in text", "they would not follow the image: convert the data with --box-style")
        pieces, reached = [], 0
        for start, end in spans:
            pieces += [text[reached:start], whole(text[start:end])]
            reached = end
        return "".join(pieces) + text[reached:]

    def _region(self, region: Region, views: Sequence[View], notes: Counter[str], field: str) -> str:
        """`field` is the text before it, if the region is a value in JSON."""
        phrase = self._guard(region.phrase, notes)
        if not region.marks:
            return phrase
        seen, size = region.seen_in(views[region.image]), views[region.image].size
        if not seen.marks:
            raise Skip("boxes cropped away", "the conversation is about a box or point that the model would not see")
        notes += Counter({OUT_OF_FRAME: region.marks - seen.marks})
        if field:
            return whole(self._numbers(seen, size, field))
        written = [self._style.write_inline(phrase, seen.boxes, size)] if len(seen.boxes) else []
        written += [self._style.write_points(phrase, seen.points, size, region.image)] if len(seen.points) else []
        return whole(" ".join(written))

    def _numbers(self, region: Region, size: Size, field: str) -> str:
        """Its marks as a value of JSON: in pixels if the style writes those, and otherwise from 0 to 1000."""
        grid = Grid(None if self._style.needs_size else 1000)
        if len(region.boxes) and field.rstrip(": \n").endswith('"box_2d"'):  # Its name says that y comes first.
            grid = Grid(y_first=True)
        marks = region.boxes if len(region.boxes) else region.points
        values = [grid.numbers(mark, size) for mark in marks.clip(0, 1).tolist()]
        return json.dumps(values[0] if len(values) == 1 else values)


def has_marks_as_text(conversation: Conversation) -> bool:
    """Whether any turn has boxes or points that are only text, and so cannot be moved."""
    texts = (part for turn in conversation.turns for part in turn.parts if isinstance(part, str))
    return any(_DIGIT.search(text) and _written_marks(text) for text in texts)


def _has_marks(style: BoxStyle, text: str) -> bool:
    return bool(style.parse(text, (1, 1)) or style.parse_points(text, (1, 1)))


def _written_marks(text: str) -> list[Span]:
    """Where any named style finds boxes or points in the text. Places that overlap are joined."""
    found = [one[:2] for style in STYLES.values() for one in style.find(text, (1, 1))]
    found += [one[:2] for points in POINT_NOTATIONS for one in points.find(text, (1, 1))]
    spans: list[Span] = []
    for start, end in sorted(found):
        if _BITS.search(text, start, end):
            continue
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans
