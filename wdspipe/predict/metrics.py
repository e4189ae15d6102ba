"""How right an answer is: its boxes or points beside the true ones of the same phrases, or its text."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from wdspipe.curate.predictions import Reply, folded
from wdspipe.errors import DataError, require
from wdspipe.media.boxes import Boxes
from wdspipe.media.geometry import Size
from wdspipe.samples.regions import Region

Sums: TypeAlias = Counter[str]
"""What a metric adds up over samples. Some of them are fractions."""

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


class Pair(NamedTuple):
    """A phrase's true and written marks. `true` is None for words that the sample does not have."""

    true: Region | None
    written: Region
    is_answered: bool


def paired(key: str, truth: Sequence[Region], replies: Sequence[Reply]) -> list[Pair]:
    """Each true phrase once. All marks of an answer about one phrase are for it, and no other answer's are."""
    named: dict[str, list[Region]] = {}
    for region in truth:
        named.setdefault(folded(region.phrase), []).append(region)
    general = [reply for reply in replies if reply.phrase is None]
    written: dict[str | None, list[Region]] = {words: [] for words in named if general}
    for region in (region for reply in general for region in reply.regions or ()):
        written.setdefault(_phrase_meant(folded(region.phrase), list(named)), []).append(region)
    for reply in replies:
        if reply.phrase is not None:
            if (words := folded(reply.phrase)) not in named:
                known = ", ".join(map(repr, named)) or "no boxes"
                raise DataError(f"{reply.where}: {key!r} has no phrase {words!r}; it has {known:.300}")
            written[words] = reply.regions or []
    pairs = [
        Pair(_joined(named[words], unique=True), _joined(written.get(words, ())), words in written) for words in named
    ]
    return [*pairs, Pair(None, _joined(written[None]), True)] if None in written else pairs


def box_sums(pairs: Sequence[Pair], iou: float) -> Sums:
    """Boxes are matched one to one, the closest first. A phrase is right if its first written box is."""
    sums: Any = Counter(written_boxes=sum(len(pair.written.boxes) for pair in pairs))
    for true, written, _ in pairs:
        if true is not None and len(true.boxes):
            overlaps = _ious(true.boxes, written.boxes)
            sums.update(phrases=1, right_phrases=int(overlaps[:, :1].max(initial=0) >= iou))
            matches = _matched(overlaps)
            sums.update(true_boxes=len(matches), hits=sum(match >= iou for match in matches), overlap=sum(matches))
    return Counter(sums)


def point_sums(pairs: Sequence[Pair], size: Size, radius: float) -> Sums:
    """As Molmo's pointing benchmark: each phrase has its own precision, recall and F1, and these are averaged."""
    sums: Any = Counter()
    for true, written, is_answered in pairs:
        if true is None:
            continue
        count, found = len(true.points) or len(true.boxes), len(written.points)
        if count and found:
            hits = _points_on_target(true, written, size, radius)
            sums.update(precision=hits / found, recall=hits / count, f1=2 * hits / (found + count))
        elif is_answered and not count and not found:
            sums.update(precision=1, recall=1, f1=1)
        sums.update(phrases=1, true_points=count, written_points=found)
    return Counter(sums)


def _points_on_target(true: Region, written: Region, size: Size, radius: float) -> int:
    """Points are assigned so that distances are least in all. Shards hold no masks, so boxes or discs stand in."""
    optimize = require("scipy.optimize", extra="points", purpose="scoring points")
    low, high = true.boxes[:, :2], true.boxes[:, 2:]
    targets = true.points if len(true.points) else (low + high) / 2
    distances = np.linalg.norm((written.points[:, None] - targets) * size, axis=-1)
    rows, columns = optimize.linear_sum_assignment(distances)
    if len(true.points):
        return int((distances[rows, columns] <= radius * max(size)).sum())
    points = written.points[rows]
    return int(((low[columns] <= points) & (points <= high[columns])).all(axis=1).sum())


def _joined(regions: Sequence[Region], *, unique: bool = False) -> Region:
    """Words that a caption uses twice have the marks of both, and with `unique` each of those once."""
    boxes = np.concatenate([Region("").boxes, *(region.boxes for region in regions)])
    points = np.concatenate([Region("").points, *(region.points for region in regions)])
    if unique and len(regions) > 1:
        boxes, points = np.unique(boxes, axis=0), np.unique(points, axis=0)
    return Region("", boxes, points=points)


def _phrase_meant(words: str, truth: Sequence[str]) -> str | None:
    """The true phrase that the words name. Some styles do not mark its end, so the longest at either end will do."""
    if len(truth) == 1 and (not words or "" in truth):
        return truth[0]
    fitting = (one for one in truth if one and re.search(rf"^{re.escape(one)}(?!\w)|(?<!\w){re.escape(one)}$", words))
    return max(fitting, key=len, default=None)


def _ious(true: Boxes, found: Boxes) -> NDArray[np.float32]:
    """The IoU of each true box with each written one."""

    def area(low: Boxes, high: Boxes) -> Any:
        return (high - low).clip(0).prod(axis=-1)

    true = true[:, None]
    shared = area(np.maximum(true[..., :2], found[:, :2]), np.minimum(true[..., 2:], found[:, 2:]))
    union = area(true[..., :2], true[..., 2:]) + area(found[:, :2], found[:, 2:]) - shared
    overlaps: NDArray[np.float32] = shared / np.maximum(union, 1e-12)
    return overlaps


def _matched(overlaps: NDArray[np.float32]) -> list[float]:
    """For each true box, the IoU of its match. This uses up the table."""
    matches = [0.0] * len(overlaps)
    while overlaps.max(initial=0) > 0:
        row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
        matches[row] = float(overlaps[row, column])
        overlaps[row, :] = overlaps[:, column] = 0
    return matches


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
"""Each gives 0 to 1, from a text and the answers that count as right."""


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
