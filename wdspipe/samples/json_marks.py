"""Marks that are values in an answer's JSON, as in `{"bbox_2d": [1, 2, 3, 4], "colour": "red"}`.

The JSON stays the answer's text. Only the numbers are a region, which has no phrase of its own.
"""

import json
import re
from contextlib import suppress

_NUMBER = r"\s*-?\d{1,6}(?:\.\d+)?\s*"
WRITTEN = re.compile(
    rf'"(?P<field>b?box|point)_2d"\s*:\s*(?P<numbers>\[{_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?\])'
)
"""Qwen's, and Gemini's `box_2d` with y before x, while the numbers are still text."""

_NAME = re.compile(r'"\s*:\s*\Z')
_LABEL = re.compile(r'"label"\s*:\s*("(?:[^"\\]|\\.)*")')


def awaits_value(before: object) -> bool:
    """Whether this part of a turn is text that ends with the name of a field."""
    return isinstance(before, str) and _NAME.search(before[-40:]) is not None


def label_around(before: str, after: object) -> str:
    """The `label` of the object in which a value stands between these two parts."""
    fields = before.rpartition("{")[2] + (after.partition("}")[0] if isinstance(after, str) else "")
    with suppress(ValueError):
        return str(json.loads(found[1])) if (found := _LABEL.search(fields)) else ""
    return ""
