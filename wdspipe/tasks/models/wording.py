"""`Wording`: a sample of any kind, as the messages that a model is taught."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from numbers import Real
from typing import Any

import numpy as np

from wdspipe.errors import Skip, UsageError, check_choice
from wdspipe.media.boxes import Boxes, Points, has_area
from wdspipe.media.geometry import Size, View
from wdspipe.samples.box_styles import STYLES, BoxStyle, as_box_style
from wdspipe.samples.logits import LogitReader
from wdspipe.samples.phrases import OUT_OF_FRAME, Phrase, find_phrases
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample, as_sample, caption_of
from wdspipe.samples.turns import Conversation
from wdspipe.tasks.chat import IMAGE_PART, VIDEO_PART, MediumPart, Message
from wdspipe.tasks.encoding import Guard, unmarked, whole
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.options import checked_fields
from wdspipe.tasks.turns import TurnWording

FORMS = ("caption", "refer", "detect", "region", "point")
PROMPTS = {
    "plain": "Describe the image.",
    "caption": "Describe the image, with a box for each thing that you name.",
    "refer": "Locate {phrase} in the image.",
    "detect": "Locate each of these in the image: {phrases}",
    "region": "What is in the region {box}?",
    "point": "Point to {phrase}.",
    "video": "Describe the video.",
}
_FIELDS = {"caption": ["caption"], "refer": ["phrase"], "detect": ["phrases"], "region": ["box"], "point": ["phrase"]}
_NONE = "There are none."
"""The answer to a question about what is not there."""
_NO_CAPTION = "\N{EMPTY SET}"
_NEGATIVE_SHARE = 0.25
"""Of the questions about an image with marks, how many ask only for what is absent."""


class Wording:
    """Writes questions and answers. All text that comes from data is guarded, so it cannot forge a token.

    Args:
        family: None where the model is not known. The other arguments are those of `ModelInputs`.
    """

    def __init__(
        self,
        family: Family | None,
        box_style: str | BoxStyle | None,
        grounding: str | Mapping[str, float],
        prompts: Mapping[str, str | Sequence[str]] | None,
        system: str | None,
        *,
        negatives: Iterable[str] | None = None,
        reader: LogitReader | None = None,
    ) -> None:
        if not isinstance(system, str | None):
            raise UsageError(f"system must be the prompt's text, not {system!r:.80}")
        if not isinstance(prompts, Mapping | None):
            raise UsageError(f"prompts must map any of {', '.join(PROMPTS)} to questions, not be {prompts!r:.80}")
        usual = family or Family
        self.style = as_box_style(usual.box_style if box_style is None else box_style)
        self.weights = _checked_weights(grounding)
        questions = {**PROMPTS, **usual.prompts, **(prompts or {})}
        self.prompts = {form: _checked_prompts(form, texts) for form, texts in questions.items()}
        self.system, self.negatives = system or None, _checked_classes(negatives)
        if self.negatives and self.weights.keys().isdisjoint(["refer", "detect", "point"]):
            raise UsageError('negatives are asked for only with grounding="refer", "detect" or "point"')
        self._family, self._has_own_style, self._reader = family, box_style is not None, reader or LogitReader()

        special, box_tokens = {Family.image_token}, set()
        if family:
            special = family.vocabulary.special | {family.vision.token}
            of_boxes = re.compile("|".join(each.tokens for each in (self.style, *STYLES.values())))
            added = (token.content for token in family.tokenizer.added_tokens_decoder.values())
            box_tokens = set(filter(of_boxes.fullmatch, added))
        self._guard = Guard(special | box_tokens)
        self._turns = TurnWording(self.style, self._guard, Guard(special - box_tokens))

    def messages(
        self, sample: Sample, views: Sequence[View], rng: np.random.Generator, notes: Counter[str]
    ) -> tuple[Sequence[Message], Sequence[Any]]:
        """Its messages and tools, with marks in the frames of `views`, which has one for each image."""
        if sample.conversation:
            if sample.regions:
                self._check_regions()
            return self.of_conversation(sample.conversation, views, notes)
        caption = sample.caption or "" if sample.pointed else caption_of(sample)
        if sample.videos:
            if sample.regions:
                raise Skip("boxes beside a video", "a caption's marks are asked for only where it has no video")
            question, answer = _one_of(self.prompts["video"], rng).format(), self._plain(caption, notes)
        elif views:
            question, answer = self._about_image(sample, caption, views[0], rng, notes)
        else:
            return [Message("assistant", [self._plain(caption, notes)], learned=True)], ()
        asked = Message("user", [*[IMAGE_PART] * len(views), *[VIDEO_PART] * len(sample.videos), question])
        return self.with_system([asked, Message("assistant", [answer], learned=True)]), ()

    def of_conversation(
        self, conversation: Conversation, views: Sequence[View], notes: Counter[str]
    ) -> tuple[Sequence[Message], Sequence[Any]]:
        """Its messages and its tools."""
        messages = list(map(_without_lines_at_images, self._turns.messages(conversation, views, notes)))
        return self.with_system(messages), self._turns.tools(conversation, notes)

    def with_system(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A single message is a document, and has no roles."""
        is_wanted = self.system and len(messages) > 1 and messages[0].role != "system"
        return [Message("system", [str(self.system)]), *messages] if is_wanted else messages

    def _check_regions(self) -> None:
        """Raises `UsageError` if marks cannot be written in the model's frame."""
        if self._family:
            self._family.vision.check_follows_regions()
        elif not self._has_own_style or self.style.needs_size:
            raise UsageError("the samples have boxes or points: give processor=, or a box_style= that is not in pixels")

    def _plain(self, text: str, notes: Counter[str]) -> str:
        if not (guarded := self._guard(text.strip(), notes)):
            raise Skip("empty text", "there is nothing to learn")
        return guarded

    def _about_image(
        self, sample: Sample, caption: str, view: View, rng: np.random.Generator, notes: Counter[str]
    ) -> tuple[str, str]:
        """One question and its answer. The marks are those of the first image, whose view is given."""
        size, phrases = view.size, self._phrases(sample, caption, view, notes)
        absent = _absent_from(sample, self.negatives)
        named = self._by_words(caption, phrases, notes)
        pointed = self._seen_points(sample.pointed, view, notes)
        form = self._draw_form(sample, bool(phrases), bool(pointed), bool(absent), rng)
        prompt = _one_of(self.prompts[form], rng)
        if pointed and form != "point" and "point" not in self.weights:
            notes["points not asked for"] = 1
        present = pointed if form == "point" else named
        if form == "plain":
            return prompt.format(), self._plain(caption, notes)
        guarded = self._guard(caption.strip(), notes)
        if absent and form in ("refer", "detect", "point") and (not present or rng.random() < _NEGATIVE_SHARE):
            asked_for = _some_of(absent, max(len(present), 1) if form == "detect" else 1, rng)
            return prompt.format(phrase=asked_for[0], phrases=" ; ".join(asked_for)), _NONE
        if form == "point":
            words, points = _one_of(pointed, rng)
            answer = whole(self.style.write_points(words, points, size)) if len(points) else _NONE
            return prompt.format(phrase=words), answer
        if form == "caption" and "{caption}" in prompt:
            return prompt.format(caption=guarded), whole(self.style.write_list(named, size))
        if form == "caption":
            return prompt.format(), "".join(self._inline(caption, phrases, size, notes)).strip()
        if form == "detect":
            asked_for = [words for words, _ in named]
            for name in _some_of(absent, len(named), rng) if absent else ():
                asked_for.insert(rng.integers(len(asked_for) + 1), name)
            return prompt.format(phrases=" ; ".join(asked_for)), whole(self.style.write_list(named, size))
        if form == "refer":
            words, boxes = _one_of(named, rng)
            return prompt.format(phrase=words), whole(self.style.write(words, boxes, size))
        # "Two dogs" is no good name for one box, so it serves only where there is nothing else.
        words, boxes = _one_of([pair for pair in named if len(pair[1]) == 1] or named, rng)
        box = boxes[None, rng.integers(len(boxes))]
        return prompt.format(box=whole(self.style.write_inline("", box, size))), words

    def _draw_form(
        self, sample: Sample, has_boxes: bool, has_points: bool, has_absent: bool, rng: np.random.Generator
    ) -> str:
        """One of the wanted forms that the seen marks allow. Points are asked for anyway where there are no boxes."""
        allowed = set(FORMS).difference(["point"]) if has_boxes else set()
        if has_absent and sample.annotation is not None:
            allowed |= {"refer", "detect"}
        if has_points or (has_absent and not (has_boxes or sample.pointed)):
            allowed.add("point")
        if weights := {form: weight for form, weight in self.weights.items() if form in allowed}:
            drawn = rng.random() * sum(weights.values())
            reached = zip(weights, accumulate(weights.values()), strict=True)
            return next((form for form, total in reached if drawn < total), list(weights)[-1])
        if has_points:
            return "point"
        if has_boxes or sample.pointed:
            raise Skip("no points", "it has none that the model would see")
        return "plain"

    def _phrases(self, sample: Sample, caption: str, view: View, notes: Counter[str]) -> list[Phrase]:
        """Those with boxes, which are in the model's frame."""
        annotation = sample.annotation
        if annotation is None or not len(annotation.corners):
            return []
        self._check_regions()
        corners = view.move(annotation.corners)
        found = find_phrases(caption, annotation, self._reader, corners=corners)
        phrases = [phrase for phrase in found if caption[phrase.start : phrase.end].strip()]
        if annotation.logits is None:  # Most of a detector's boxes are never meant to be used.
            seen, used = int(has_area(corners).sum()), sum(len(phrase.boxes) for phrase in phrases)
            notes += Counter({OUT_OF_FRAME: len(corners) - seen, "box without a phrase": seen - used})
        return phrases

    def _seen_points(self, regions: Sequence[Region], view: View, notes: Counter[str]) -> list[tuple[str, Points]]:
        """Each phrase with all its points in the frame. One that has lost them all is not said to have none."""
        named: dict[str, list[Points]] = {}
        for region in regions:
            self._check_regions()
            seen = region.seen_in(view)
            notes += Counter({OUT_OF_FRAME: region.marks - seen.marks})
            if region.phrase.strip() and (seen.marks or not region.marks):
                named.setdefault(self._guard(region.phrase.strip(), notes), []).append(seen.points)
        return [(words, np.concatenate(points)) for words, points in named.items()]

    def _by_words(self, caption: str, phrases: Sequence[Phrase], notes: Counter[str]) -> list[tuple[str, Boxes]]:
        """Words that a caption uses twice stand, in a question, for the boxes of both."""
        named: dict[str, Boxes] = {}
        for start, end, boxes in phrases:
            words = self._guard(caption[start:end].strip(), notes)
            if words in named:
                is_new = ~(boxes[:, None] == named[words]).all(axis=2).any(axis=1)
                boxes = np.concatenate([named[words], boxes[is_new]])
            named[words] = boxes
        return list(named.items())

    def _inline(self, caption: str, phrases: Sequence[Phrase], size: Size, notes: Counter[str]) -> Iterator[str]:
        reached = 0
        for start, end, boxes in phrases:
            words = caption[start:end].strip()
            start = caption.index(words, start)
            yield self._guard(caption[reached:start], notes)
            yield whole(self.style.write_inline(self._guard(words, notes), boxes, size))
            reached = start + len(words)
        yield self._guard(caption[reached:], notes)


def _without_lines_at_images(message: Message) -> Message:
    """Data sets put `<image>` on a line of its own, but what surrounds an image is for the template to say."""
    parts = list(message.parts)
    is_medium = [False, *(isinstance(part, MediumPart) for part in parts), False]
    for at, part in enumerate(parts):
        if isinstance(part, str):
            part = part.removeprefix("\n") if is_medium[at] else part
            parts[at] = part.removesuffix("\n") if is_medium[at + 2] else part
    return message._replace(parts=parts)


def _one_of(choices: Sequence[Any], rng: np.random.Generator) -> Any:
    return choices[int(rng.random() * len(choices))]


def _some_of(choices: Sequence[str], most: int, rng: np.random.Generator) -> list[str]:
    count = 1 + rng.integers(min(most, len(choices)))
    return [choices[at] for at in rng.choice(len(choices), count, replace=False)]


def _checked_weights(grounding: str | Mapping[str, float]) -> dict[str, float]:
    weights = grounding if isinstance(grounding, Mapping) else {str(grounding): 1.0}
    for form, weight in weights.items():
        check_choice("grounding", form, FORMS)
        if not isinstance(weight, Real) or not 0 <= weight < np.inf:
            raise UsageError(f"the weight of {form} must be a number, 0 or more, not {weight!r}")
    if not any(weights.values()):
        raise UsageError(f"grounding needs a weight above 0 for one of {', '.join(FORMS)}")
    return {form: float(weights[form]) for form in FORMS if weights.get(form)}


def _checked_prompts(form: str, texts: str | Sequence[str]) -> list[str]:
    check_choice("a key of prompts", form, list(PROMPTS))
    prompts: list[Any] = list(texts) if isinstance(texts, list | tuple) else [texts]
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise UsageError(f"prompts[{form!r}] must be a string, or a list of strings, not {texts!r:.80}")
    for prompt in prompts:
        fields = checked_fields(f"the prompt {prompt!r} for {form}", prompt, _FIELDS.get(form, []))
        if form in ("refer", "region", "point") and not fields:
            wanted = _FIELDS[form][0]
            raise UsageError(f"the prompt {prompt!r} needs {{{wanted}}}, or the model cannot know what is asked")
    return prompts


def askable(sample: Sample) -> Sample:
    """An image or a video can be asked about without a caption."""
    if sample.kind in ("caption", "class", "image") and not (sample.caption or "").strip() and not sample.regions:
        return as_sample(sample | {"txt": _NO_CAPTION.encode()})
    return sample


def split_off_answer(messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """The messages before the last answer, and its text, which is empty where the sample has none."""
    if messages[-1].role != "assistant":
        return messages, ""
    if len(messages) == 1:
        raise Skip("no question", "it is a document, and nothing in it asks for an answer")
    answer = unmarked(messages[-1].text)
    return messages[:-1], "" if answer == _NO_CAPTION else answer


def _checked_classes(classes: Iterable[str] | None) -> list[str]:
    names = list(classes or ())
    if isinstance(classes, str) or not all(isinstance(name, str) and name.strip() for name in names):
        raise UsageError(f'negatives must be a list of class names, such as ["cat", "dog"], not {classes!r:.80}')
    return sorted({name.strip() for name in names})


def _absent_from(sample: Sample, classes: Sequence[str]) -> list[str]:
    """Those that the sample names nowhere, even within a word. Only a sample with boxes or points can tell."""
    if not classes or (sample.annotation is None and not sample.pointed):
        return []
    crowds, rows = sample.fields.get("crowds"), sample.fields.get("annotations")
    if crowds is None and isinstance(rows, list) and any(isinstance(row, dict) and row.get("iscrowd") for row in rows):
        return []  # Shards of an older `convert` do not name a crowd's class.
    words = _folded("\n".join([sample.caption or "", str(crowds or ""), *(one.phrase for one in sample.pointed)]))
    return [name for name in classes if _folded(name) not in words]


def _folded(words: str) -> str:
    return words.casefold().replace("_", " ").replace("-", " ")
