"""The noun phrases of an English caption, for detectors that take short queries.

There is no tagger: a phrase is the words between function words, punctuation and likely verbs.
"""

import re
from collections.abc import Iterator

from wdspipe.samples.regions import Span


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TOKEN = re.compile(r"[^\W_]+(?:[-'’][^\W_]+)*|'s\b|[^\w\s]")
_DETERMINERS = _words("a an the his her its their my your our some several many another each every this these those")
_NUMBERS = _words("one two three four five six seven eight nine ten few other little")
_PREPOSITIONS = _words(
    "aboard about above across after against along alongside amid among amongst around at atop before behind below "
    "beneath beside besides between beyond by down during for from in inside into like near next of off on onto out "
    "outside over past through throughout to toward towards under underneath up upon via with within without"
)
_AUXILIARIES = _words(
    "am is are was were be been being does do did can could will would may might should who that which"
)
_OTHER_FUNCTION_WORDS = _words(
    "and or but nor as while whilst when where whose what how if because so than then there here not no also just "
    "has have had he she it they we you i him them us me himself herself itself themselves both all together away "
    "nearby outdoors indoors apart ahead forward back something either maybe"
)
_VERBS = _words(
    "appear attempt blow carry catch chase climb cook cross dance do drink drive eat enjoy fly gather get give go "
    "hang hit hold hug jump kick kiss kneel laugh lay lean leap lie listen look make move perform play point pose "
    "prepare pull push put race reach read relax rest ride run say see seem sell show sing sit sleep slide smile speak "
    "stand stare swim swing take talk throw try use wait walk watch wear work write"
)
_PARTICIPLES = _words("clad held made seen shown sat worn taken thrown built drawn lit full ready")
_NOUNS_LIKE_VERBS = _words(
    "awning building ceiling clothing evening icing lightning living dining morning painting parking pudding railing "
    "ring seating shopping spring string swimming swing thing topping wedding wing king bed red shed sled speed"
)
_NOT_ADVERBS = _words("belly butterfly curly dragonfly elderly family jelly lily rally")
_COLOURS = _words("black white red green blue yellow orange pink purple brown gray grey tan gold silver")
_NOT_THINGS = _words(
    "front top side middle background foreground distance left right center centre edge picture photo photograph "
    "image view group pair couple bunch lot day time other others one"
)
_PEOPLE = _words("people men women children")


def noun_phrases(caption: str) -> list[Span]:
    """Character spans in text order, with their articles."""
    tokens = list(_TOKEN.finditer(caption))
    words = [token[0].lower() for token in tokens]
    return [
        (tokens[first].start(), tokens[last].end())
        for first, last in _runs(words)
        if words[last] not in _NOT_THINGS and words[last] not in _DETERMINERS
    ]


def _runs(words: list[str]) -> Iterator[tuple[int, int]]:
    first = None
    for at, word in enumerate(words):
        before, after = words[at - 1] if at else "", words[at + 1] if at + 1 < len(words) else ""
        inside = _is_part(word, before, after, within=first is not None)
        starts = word in _DETERMINERS or (word in _NUMBERS and before not in _DETERMINERS and word != "little")
        if first is not None and (starts or not inside):
            yield first, at - 1
            first = None
        if inside and first is None:
            first = at
    if first is not None:
        yield first, len(words) - 1


def _is_part(word: str, before: str, after: str, *, within: bool) -> bool:
    """Whether a word belongs to a noun phrase. `within` says that the word before it does."""
    if word in ("and", ","):
        return within and before in _COLOURS and after in _COLOURS
    if word == "'s":
        return within
    if not word[0].isalnum() or word in _PREPOSITIONS or word in _AUXILIARIES:
        return False
    if before in _DETERMINERS or word in _DETERMINERS or word in _NOUNS_LIKE_VERBS:
        return True
    if word in _OTHER_FUNCTION_WORDS or word in _PARTICIPLES or (word.endswith("ly") and word not in _NOT_ADVERBS):
        return False
    if within and before in _COLOURS and after not in _DETERMINERS and after not in _PREPOSITIONS:
        return True
    if word.endswith("ing"):
        return False
    if word.endswith("ed"):
        return (
            after.isalpha() and after not in _PREPOSITIONS and after not in _DETERMINERS and before not in _AUXILIARIES
        )
    if word.endswith("s") and not word.endswith("ss") and after in _DETERMINERS:
        return False
    if word.endswith("s"):
        stems = word[:-1], word[:-2], word[:-3] + "y"
        return _VERBS.isdisjoint(stems) or before in _PREPOSITIONS or before in _NUMBERS
    follows_plural = within and (before.endswith("s") or before in _PEOPLE)
    return word not in _VERBS or not (follows_plural or after in _DETERMINERS or before in ("to", "and", "they"))
