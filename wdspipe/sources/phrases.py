"""Tie boxes to words, for layouts that give no character offsets."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import product
from typing import Any

from wdspipe.errors import BadSample
from wdspipe.sources.base import Phrase
from wdspipe.sources.layout import text_of

# Scripts that are written without spaces have no word boundaries to hold a phrase to.
_TWO_LETTERS = r"[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af]{2}"


def list_names(names: Sequence[Any]) -> tuple[str, list[tuple[int, int]]]:
    """A caption that lists each name once, and every name's span: cat, dog, cat gives `cat, dog`."""
    tidied = {name: " ".join(text_of(name).split()) for name in dict.fromkeys(names)}
    spans, start = {}, 0
    for name in dict.fromkeys(tidied.values()):
        spans[name] = start, start + len(name)
        start += len(name) + 2
    return ", ".join(spans), [spans[tidied[name]] for name in names]


def places_of(phrases: Sequence[Phrase], caption: str) -> dict[Phrase, list[tuple[int, int]]]:
    """Where each may be meant. `dog` is not meant within `hot dog`, if that is a phrase too and it stands elsewhere."""
    found = {phrase: find_phrase(caption, phrase.words) for phrase in dict.fromkeys(phrases)}
    within_another, reached = set(), 0
    for start, end in sorted(set().union(*found.values()), key=lambda place: (place[0], -place[1])):
        if end <= reached:
            within_another.add((start, end))
        reached = max(reached, end)
    return {phrase: sorted(set(places) - within_another) or places for phrase, places in found.items()}


def find_phrase(caption: str, phrase: str) -> list[tuple[int, int]]:
    """The places where the phrase stands as whole words.

    Failing any, it may have another letter case or Unicode form there, or lack the punctuation at its ends.
    """
    forms = [phrase, *(unicodedata.normalize(form, phrase) for form in ("NFKC", "NFD")), phrase.strip(" .,;:!?")]
    for form, flags in product(filter(str.strip, dict.fromkeys(forms)), (0, re.IGNORECASE)):
        pattern = r"\s+".join(map(re.escape, form.split()))
        spans = (match.span(1) for match in re.finditer(f"(?=({pattern}))", caption, flags))
        if places := [span for span in spans if not any(_inside_word(caption, at) for at in span)]:
            return places
    return []


def join_spans(caption: str, spans: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """One box's spans, with those that only spaces divide made one: `a` and `man` are the phrase `a man`."""
    joined: list[Sequence[Any]] = []
    for start, end in sorted(map(tuple, spans)):
        if joined and start < end and not caption[int(joined[-1][1]) : int(start)].strip():
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined


def as_rows(value: Any, what: str) -> list[Any]:
    """Boxes or spans as a list of them, from a list, a single one or nothing."""
    if value is None or value == "":
        return []
    if not isinstance(value, list | tuple):
        raise BadSample(f"bad {what}", f"{value!r:.60} is not a list")
    return [value] if value and not isinstance(value[0], list | tuple) else list(value)


def _inside_word(caption: str, at: int) -> bool:
    return at > 0 and bool(re.match(_TWO_LETTERS, caption[at - 1 : at + 1]))
