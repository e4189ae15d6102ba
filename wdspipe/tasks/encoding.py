"""Text to ids, keeping track of what is learned, what no cut may split, and special tokens that data only spells.

Text on its way here carries marks: characters that Unicode keeps for a program's own use. `Guard` takes them out
of data.

    "Where? " + learned("At " + whole("[0.1, 0.2, 0.5, 0.6]") + ".")
"""

import json
import os
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, cast

import numpy as np
from tokenizers import Tokenizer
from xxhash import xxh3_64_hexdigest

from wdspipe.errors import UsageError
from wdspipe.samples.regions import Span
from wdspipe.tasks.items import Tokenized

LEARNED, END_OF_LEARNED = "\ufdd0", "\ufdd1"
_WHOLE, _END_OF_WHOLE = "\ufdd2", "\ufdd3"
BREAK = "\ufdd4"
"""No token spans this mark."""

FORGED = "special token in text"
"""The note for a sample whose data spells a special token."""

ADD_MARKERS = "pass it through wdspipe.add_markers(tokenizer), and resize the model's embeddings"

_HAS_FAST_ENCODING = hasattr(Tokenizer, "encode_batch_fast")  # From tokenizers 0.20.
_WINDOW, _OVERLAP = 1 << 16, 1 << 10
"""In characters."""
_SPAN_MARK = re.compile(f"[{LEARNED}-{_END_OF_WHOLE}]")
_MARK = re.compile(f"[{LEARNED}-{BREAK}]")


class Vocabulary:
    """A transformers tokenizer, checked once and stripped of its own BOS, padding and cutting.

    A tokenizer without BOS opens samples with its EOS, as GPT-2's does.

    Args:
        markers: special tokens that it must have.
        remedy: what to do about a missing marker or pad token.
        needs_pad: PAD also stands inside samples. Otherwise, EOS pads the rows of a tokenizer without one.
    """

    def __init__(
        self, tokenizer: Any, markers: Sequence[str] = (), remedy: str = ADD_MARKERS, *, needs_pad: bool = True
    ) -> None:
        self.tokenizer = tokenizer
        known = added_tokens(tokenizer)
        if missing := [marker for marker in markers if marker not in known]:
            raise UsageError(f"the tokenizer lacks {missing[0]}: {remedy}")
        self.marker_ids = {marker: known[marker] for marker in markers}
        self.eos: int = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if self.eos is None:
            raise UsageError("the tokenizer has no EOS token: give it one with add_special_tokens")
        openers = tokenizer.bos_token_id, tokenizer.cls_token_id, self.eos
        self.bos: int = next(token for token in openers if token is not None)
        self.has_own_pad = tokenizer.pad_token_id not in (None, self.bos, self.eos)
        if needs_pad and not self.has_own_pad:
            raise UsageError(f"the tokenizer needs a pad token that is neither its BOS nor its EOS: {remedy}")
        self.pad: int = self.eos if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.bos_text: str = tokenizer.convert_ids_to_tokens(self.bos)
        self.eos_text: str = tokenizer.convert_ids_to_tokens(self.eos)

        self.special = special_tokens(tokenizer).union(markers)
        self._special = token_pattern(self.special)
        shared = getattr(tokenizer, "backend_tokenizer", None)
        self._backend: Any
        self._backend, tokens = (
            (None, tokens_digest(tokenizer)) if shared is None else _private_backend(shared.to_str())
        )
        self.has_offsets = self._backend is not None
        self.digest = xxh3_64_hexdigest(f"{tokens} {self.bos} {self.pad}".encode())

    def encode(self, text: str) -> list[int]:
        """Ids, with nothing added."""
        if self._backend is None:
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        elif _HAS_FAST_ENCODING and os.environ.get("TOKENIZERS_PARALLELISM") == "false":
            # This skips the offsets, but would start threads that a later fork cannot keep.
            ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            ids = self._backend.encode(text, add_special_tokens=False).ids
        return cast(list[int], ids)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[Span]]:
        """Ids, with nothing added, and the characters of each."""
        if self._backend is None:
            raise UsageError("this needs a tokenizer that gives offsets: load a fast one, with use_fast=True")
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def special_spans(self, text: str) -> list[Span]:
        """Where the text has special tokens."""
        return [match.span() for match in self._special.finditer(text)]

    def past_special(self, text: str, position: int) -> int:
        """The end of the special token that comes next in the text, spaces aside, or else `position`.

        A marker does not count, since it begins an image or a box, and ends nothing.
        """
        match = self._special.search(text, position)
        if not match or match[0] in self.marker_ids or text[position : match.start()].strip():
            return position
        return match.end()


def added_tokens(tokenizer: Any) -> dict[str, int]:
    """The tokens that are never split, with their ids."""
    if not hasattr(tokenizer, "all_special_tokens"):
        raise UsageError(f"tokenizer must come from transformers, as AutoTokenizer's do, not {tokenizer!r:.80}")
    special = tokenizer.all_special_tokens
    return dict(zip(special, tokenizer.convert_tokens_to_ids(special), strict=True)) | dict(tokenizer.get_added_vocab())


def special_tokens(tokenizer: Any) -> set[str]:
    """Those that the tokenizer lists, and those that it only marks."""
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()  # CoVLM's transformers marks none as special.
    return {*tokenizer.all_special_tokens, *(token.content for token in added if getattr(token, "special", False))}


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the text of any of the tokens, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda text: (-len(text), text)))))


@lru_cache(maxsize=2)
def _private_backend(saved: str) -> tuple[Any, str]:
    """A copy, since the caller's own calls switch padding and cutting on in the shared one, and its digest.

    Making both takes most of a second, and a trainer builds several tasks on one tokenizer.
    """
    backend = Tokenizer.from_str(saved)
    backend.no_padding()
    backend.no_truncation()
    return backend, tokens_digest(backend)


def tokens_digest(tokenizer: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(sorted(tokenizer.get_vocab().items())).encode())


class Guard:
    """Keeps data from forging these tokens. All text that comes from a sample goes through one.

    Where data spells a token, that is tokenized as ordinary text. With `blanks` it is overwritten with spaces
    instead, so that places in the text stay true.
    """

    def __init__(self, tokens: Iterable[str], *, blanks: bool = False) -> None:
        self._tokens = token_pattern(tokens)
        self._blanks = blanks

    def __call__(self, text: str, notes: Counter[str]) -> str:
        text, count = self._tokens.subn(self._disarmed, text if text.isascii() else _MARK.sub(" ", text))
        if count:
            notes[FORGED] = 1
        return text

    def spans(self, text: str) -> list[Span]:
        """Where the text spells a token."""
        return [match.span() for match in self._tokens.finditer(text)]

    def _disarmed(self, match: re.Match[str]) -> str:
        token = match[0]
        return " " * len(token) if self._blanks else token[0] + BREAK + token[1:]


def learned(text: str) -> str:
    """Marks text that counts towards the loss."""
    return LEARNED + text + END_OF_LEARNED


def whole(text: str) -> str:
    """Marks text that is kept entirely or not at all."""
    return _WHOLE + text + _END_OF_WHOLE


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def encode(key: str, text: str, vocabulary: Vocabulary, notes: Counter[str], room: int | None = None) -> Tokenized:
    """The tokens of marked text. One is learned if any of its characters is.

    A caller that will cut them to `room` names it, and is spared most of what lies beyond.
    """
    text = text if room is None else shortened(text, vocabulary, room)
    if text.startswith(LEARNED) and text.endswith(END_OF_LEARNED) and not _SPAN_MARK.search(text, 1, len(text) - 1):
        return encode_learned(key, text, (1, len(text) - 1), vocabulary, notes)

    places: dict[str, list[int]] = defaultdict(list)  # Of each mark, in the text without marks.
    for marks_before, mark in enumerate(_MARK.finditer(text)):
        places[mark[0]].append(mark.start() - marks_before)
    ids, starts, ends = _with_offsets(unmarked(text), places[BREAK], vocabulary)

    def tokens_between(opening: str, closing: str) -> list[Span]:
        spans = zip(places[opening], places[closing], strict=False)
        return [(bisect_right(ends, start), bisect_left(starts, end)) for start, end in spans]

    is_learned = np.zeros(len(ids), np.bool_)
    for first, last in tokens_between(LEARNED, END_OF_LEARNED):
        is_learned[first:last] = True
    return Tokenized(key, np.array(ids, np.int64), is_learned, notes, tokens_between(_WHOLE, _END_OF_WHOLE))


def encode_learned(
    key: str, text: str, span: Span, vocabulary: Vocabulary, notes: Counter[str], opening: str = ""
) -> Tokenized:
    """The tokens of `opening` and a span of the text, all learned. That needs no offsets, and no copy of the text."""
    held, (start, stop) = array("q"), span
    while start <= stop:
        end = found if (found := text.find(BREAK, start, stop)) >= 0 else stop
        for window in _in_windows(opening, text, start, end, vocabulary):
            held.fromlist(window)
        start, opening = end + 1, ""
    return Tokenized(key, np.frombuffer(held, np.int64), np.ones(len(held), np.bool_), notes)


def shortened(text: str, vocabulary: Vocabulary, room: int) -> str:
    """The text with all its marks and special tokens. What lies between two of them ends once it overfills a row."""
    if len(text) <= _WINDOW:
        return text
    dividers = sorted([*vocabulary.special_spans(text), *(mark.span() for mark in _MARK.finditer(text))])
    start, pieces = 0, []
    for end, following in [*dividers, (len(text), len(text))]:
        kept = _WINDOW
        while start + kept < end and len(vocabulary.encode(text[start : start + kept])) <= 2 * room:
            kept *= 2
        pieces += [text[start : min(start + kept, end)], text[end:following]]
        start = following
    return "".join(pieces)


def _in_windows(opening: str, text: str, start: int, end: int, vocabulary: Vocabulary) -> Iterator[list[int]]:
    """The ids of `opening + text[start:end]`. A tokenizer takes a hundred times its text's memory, so it gets a window.

    Windows overlap, and each gives only the tokens that lie well inside it, where they are as in the whole.
    """
    if end - start <= _WINDOW or not vocabulary.has_offsets:
        yield vocabulary.encode(opening + text[start:end])
        return
    left = seam = given = start  # Where the window begins, where its first new token does, and where the last ended.
    while True:
        right = min(seam + _WINDOW, end)
        ids, offsets = vocabulary.encode_with_offsets(opening + text[left:right])
        origin, opening = left - len(opening), ""
        starts = [origin + first for first, _ in offsets]
        first = bisect_left(starts, seam) if left < given else 0
        if left < given and starts[first : first + 1] != [seam]:  # A word longer than the overlap was split otherwise.
            left = given
            continue
        if right == end:
            yield ids[first:]
            return
        last = bisect_left(starts, right - _OVERLAP)
        if not first < last < len(ids):  # The tokenizer has dropped or joined a long stretch.
            last = len(ids)
        yield ids[first:last]
        if last == len(ids):
            left = seam = given = right
        else:
            seam, given = starts[last], origin + offsets[last - 1][1]
            left = max(seam - _OVERLAP, start)


def _with_offsets(text: str, breaks: list[int], vocabulary: Vocabulary) -> tuple[list[int], list[int], list[int]]:
    """The ids, and where in the text each starts and ends."""
    ids, starts, ends = [], [], []
    for start, end in pairwise([0, *breaks, len(text)]):
        piece, offsets = vocabulary.encode_with_offsets(text[start:end])
        ids += piece
        starts += [start + first for first, _ in offsets]
        ends += [start + last for _, last in offsets]
    return ids, starts, ends
