"""Grow a phrase over the words that depend on it: "tray" becomes "a silver tray"."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from wdspipe.errors import BadSample, UsageError, require

DEFAULT_MODEL = "en_core_web_sm"

_DOWNLOAD = f"python -m spacy download {DEFAULT_MODEL}"
_TURN_OFF = "or turn expansion off with expand=False (for get_data, args.expand = False)"
_UNUSED_STEPS = ("tagger", "attribute_ruler", "lemmatizer", "ner")
_NOT_FOLLOWED = frozenset({"conj", "cc", "nsubj"})


class ParsedToken(NamedTuple):
    """A token of a dependency parse: its characters, its head's index (a root's own), and its relation."""

    start: int
    end: int
    head: int
    dep: str


Parser: TypeAlias = Callable[[str], Sequence[ParsedToken]]


def expand_span(start: int, end: int, parse: Sequence[ParsedToken]) -> tuple[int, int]:
    collected = {i for i, token in enumerate(parse) if start <= token.start < end}
    if not collected:
        return start, end
    while more := {
        i
        for i, token in enumerate(parse)
        if token.head in collected and i not in collected and token.dep not in _NOT_FOLLOWED
    }:
        collected |= more
    return min(parse[i].start for i in collected), max(parse[i].end for i in collected)


class SpacyParser:
    """The default parser. Its model is loaded at once, so that its absence shows when the task is built."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._model = os.fspath(model)
        try:
            spacy = require("spacy", extra="spacy", purpose="expand, without a parser of your own,")
        except UsageError as error:
            raise UsageError(f"{error}, and run `{_DOWNLOAD}`; {_TURN_OFF}") from error.__cause__
        try:
            self._pipeline = spacy.load(self._model, exclude=_UNUSED_STEPS)
        except OSError as error:
            raise UsageError(
                f"expand needs the spaCy model {self._model}, which could not be loaded: install it "
                f"(`{_DOWNLOAD}`, or conda-forge's spacy-model-{DEFAULT_MODEL}), "
                f"or give its folder as parser; {_TURN_OFF}"
            ) from error
        if not any("token.dep" in self._pipeline.get_pipe_meta(name).assigns for name in self._pipeline.pipe_names):
            raise UsageError(f"the spaCy model {self._model} has no dependency parser, which expand needs")

    def __reduce__(self) -> tuple[Any, ...]:
        return SpacyParser, (self._model,)

    def __call__(self, caption: str) -> list[ParsedToken]:
        if len(caption) > self._pipeline.max_length:
            raise BadSample("too long to parse", f"the caption has {len(caption):,} characters")
        with self._pipeline.memory_zone():  # Otherwise spaCy keeps every word that it has ever seen.
            tokens = self._pipeline(caption)
            return [ParsedToken(token.idx, token.idx + len(token), token.head.i, token.dep_) for token in tokens]
