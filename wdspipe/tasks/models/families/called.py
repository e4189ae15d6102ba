"""Any processor, through its own call: a sample to a row, whose length is known only once it is loaded."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any, cast

import numpy as np
import torch

from wdspipe.errors import BadSample, UsageError
from wdspipe.tasks.chat import IMAGE_PART, Chat, answered
from wdspipe.tasks.encoding import BREAK, encode, unmarked
from wdspipe.tasks.items import Ids, ImageBlock, PlacedImage, Tokenized
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.families.measured import Measured, padded
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.rows import Layout

_MADE_BY_US = ("input_ids", "attention_mask", "labels")
_STYLES = {"Gemma4": "gemma4", "Glm": "glm-4v", "Molmo": "molmo2", "Qwen3VL": "qwen3-vl"}
"""By how the processor's name begins."""


@dataclass(slots=True, kw_only=True)
class CalledItem(Tokenized):
    """An item with the text for the processor's call, and after that call, with what else it gave."""

    text: str | None = None
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)


class Called(Family):
    """For a processor that does more than put tokens in each image's place, such as moving the images to the front."""

    vision_type = Measured
    vision: Measured
    never_packs = "only this processor's call tells how long a sample is"

    def __init__(self, processor: Any, tokenizer: Any, images: Any, image_tokens: int | None) -> None:
        super().__init__(processor, tokenizer, images, image_tokens)
        name = type(processor).__name__
        self.box_style = next((style for start, style in _STYLES.items() if name.startswith(start)), self.box_style)
        self.vision.question = self.vision.token
        with suppress(BadSample):  # The task names a template that cannot work.
            self.vision.question = self._unmarked(self._exchange(1))

    def tokenize(self, key: str, text: str, images: Sequence[ImageBlock], notes: Counter[str], room: int) -> Tokenized:
        """The tokens of the text alone, uncut. The processor will put in those of the images."""
        # It tokenizes the text in one piece, so only a space can keep apart a token that data spells.
        kept = len(self.chat.opening)
        text = text[:kept] + text[kept:].replace(BREAK, " ")
        item = encode(key, text, self.vocabulary, notes)
        item.cut_to_answers(len(item.ids))
        placed, plans = [PlacedImage(0, 0, image.tiling) for image in images], [image.plan for image in images]
        return CalledItem(key, item.ids, item.learned, notes, images=placed, plans=plans, text=text)

    def measured(self, item: Tokenized) -> Tokenized:
        """The answers are found by aligning the processor's ids with those of the text alone."""
        assert isinstance(item, CalledItem)
        if item.text is None:
            return item
        given = self._call(item.text, [plan.medium.decode() for plan in item.plans])
        ids = given["input_ids"][0].numpy()
        learned = _aligned(item.ids, item.learned & (item.ids != self.vision.token_id), ids)
        return replace(item, ids=ids, learned=learned, plans=(), text=None, outputs=self._outputs(given))

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        items = cast(list[CalledItem], layout.items)
        for name in dict.fromkeys(name for item in items for name in item.outputs):
            having = [item for item in items if name in item.outputs]
            first = having[0].outputs[name]
            if name == "cross_attention_mask" and len(having) < len(items):  # No mask hides all images from a row.
                raise UsageError(
                    f"{type(self.processor).__name__}'s model cannot take a sample without an image beside one that "
                    "has one, nor in a job of several ranks: leave such samples out, as with a transform"
                )
            if all(item.outputs[name].shape[:2] == (1, len(item.ids)) for item in having):
                nothing = first.new_zeros((1, layout.width, *first.shape[2:]))
                batch[name] = padded([item.outputs.get(name, nothing) for item in items])
            else:
                batch[name] = padded([item.outputs[name] for item in having])

    def batch_shape(self) -> Any:
        return super().batch_shape(), type(self.processor), id(self.tokenizer)

    def _chat(self, printed_token: str) -> Chat:
        """Which token the processor looks for is its own affair."""
        chat = super()._chat("")
        # Molmo's opens each text with a BOS that its tokenizer does not.
        with suppress(BadSample, TypeError, KeyError):
            if self.vision.call("a", [])["input_ids"][0, 0] == self.vocabulary.bos:
                chat.opening = self.vocabulary.bos_text + BREAK
        return chat

    def _exchange(self, images: int) -> str:
        question: list[Any] = ["Look:", *[IMAGE_PART] * images, "What is it?"] if images > 1 else [IMAGE_PART, "?"]
        return self.write(answered(*question))

    def _unmarked(self, marked: str) -> str:
        return unmarked(marked.removeprefix(self.chat.opening))

    def _outputs(self, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        outputs = {name: value for name, value in given.items() if name not in _MADE_BY_US}
        if odd := [name for name, value in outputs.items() if not torch.is_tensor(value)]:
            raise UsageError(f"{type(self.processor).__name__} gives {odd[0]} as no tensor, so it cannot be batched")
        return outputs

    def _call(self, marked: str, images: Sequence[Any]) -> Any:
        adds_bos = bool(self.chat.opening) and marked.startswith(self.chat.opening)
        return self.vision.call(self._unmarked(marked), images, adds_bos=adds_bos)


def _aligned(ours: Ids, learned: Any, theirs: Ids) -> Any:
    """Which of their ids are learned, given which of ours are."""
    found = np.zeros(len(theirs), np.bool_)
    for at, there, count in SequenceMatcher(None, ours.tolist(), theirs.tolist(), autojunk=False).get_matching_blocks():
        found[there : there + count] = learned[at : at + count]
    if found.sum() != learned.sum():
        raise BadSample("refused by the processor", "it changes the tokens of an answer")
    return found
