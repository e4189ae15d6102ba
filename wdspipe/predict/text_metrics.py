"""How right an answer is, from 0 to 1, given the answers that count as right."""

import re
from collections.abc import Callable, Sequence
from unicodedata import normalize

from rapidfuzz.distance import Levenshtein

_ANLS_THRESHOLD = 0.5
_ENOUGH_PEOPLE = 3

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = {"none": "0"} | {
    word: str(number) for number, word in enumerate("zero one two three four five six seven eight nine ten".split())
}
_CONTRACTED = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't could've might've must've not've should've would've
    couldn't've hadn't've mightn't've shouldn't've wouldn't've he'd he's he'd've she'd've it'd it'll it'd've we've
    we'd've you'd you'll you're you've you'd've they'd they'll they're they've they'd've that's there'd there're
    there's there'd've how'd how'll how's what'll what're what's what've when's where'd where's where've who'd who'll
    who's who've who'd've why'll why're why's somebody'll somebody's somebody'd've someone'd someone'll someone's
    someone'd've something'd something'll something'd've y'all y'all'll y'all'd've ma'am o'clock 'twas 'ow's'at
""".split()
_CONTRACTIONS = (
    {"somebody'd": "somebodyd"}
    | {  # The benchmark has this one the other way round.
        word[:at] + word[at + 1 :]: word for word in _CONTRACTED for at, letter in enumerate(word) if letter == "'"
    }
)
"""Each of them by its spellings that lack one apostrophe."""


def exact_match(text: str, answers: Sequence[str]) -> float:
    """Letter case, runs of white space, how accents are encoded and a closing full stop do not count."""
    given, *accepted = (normalize("NFC", _lowered(one)).removesuffix(".") for one in (text, *answers))
    return float(given in accepted)


def vqa_accuracy(text: str, answers: Sequence[str]) -> float:
    """As the VQA benchmark's own program has it: each person is left out in turn, and three of the rest must agree.

    Like that program, it compares strictly where all people gave the same answer.
    """
    text, *answers = (re.sub("[\n\t]", " ", answer).strip() for answer in (text, *answers))
    if len(set(answers)) > 1:
        text, *answers = map(_normalized, (text, *answers))
    agreeing = answers.count(text)
    return sum(min((agreeing - (answer == text)) / _ENOUGH_PEOPLE, 1) for answer in answers) / len(answers)


def anls(text: str, answers: Sequence[str]) -> float:
    """Levenshtein similarity to the closest answer, or 0 below a half, as DocVQA's own program has it.

    That program divides by the lengths before white space is joined, and in capitals.
    """
    similarity = 1 - min(
        Levenshtein.distance(_lowered(text), _lowered(answer)) / max(len(text.upper()), len(answer.upper()), 1)
        for answer in answers
    )
    return similarity if similarity >= _ANLS_THRESHOLD else 0.0


TEXT_METRICS: dict[str, Callable[[str, Sequence[str]], float]] = {
    "exact": exact_match,
    "vqa": vqa_accuracy,
    "anls": anls,
}


def _lowered(text: str) -> str:
    return " ".join(text.lower().split())


def _normalized(answer: str) -> str:
    """A sign divides words, unless it stands beside a space somewhere, or the answer has a number such as 1,000."""
    has_thousands = re.search(r"\d,\d", answer)
    signs = {
        sign: "" if has_thousands or f"{sign} " in answer or f" {sign}" in answer else " " for sign in _PUNCTUATION
    }
    words = re.sub(r"\.(?!\d)", "", answer.translate(str.maketrans(signs))).lower().split()
    return " ".join(
        _NUMBERS.get(word) or _CONTRACTIONS.get(word, word) for word in words if word not in ("a", "an", "the")
    )
