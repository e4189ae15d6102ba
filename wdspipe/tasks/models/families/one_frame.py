"""LLaVA, PaliGemma, Kosmos-2 and Florence-2, which see an image as one frame of a fixed size, as CLIP does."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from wdspipe.errors import BadSample, Skip, UsageError
from wdspipe.media.geometry import Size, View, crop
from wdspipe.media.rendering import MOST_SCALED_PIXELS
from wdspipe.tasks.chat import IMAGE_PART, Message
from wdspipe.tasks.encoding import BREAK, learned
from wdspipe.tasks.items import Ids, Layout, Tiling
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.models.vision import Vision, sides

_IMAGE_PROCESSORS = ("CLIP", "Siglip", "Llava")
_USUAL_PATCH = 14


class OneFrame(Vision):
    """One frame of each image, which takes `tokens` tokens."""

    def set_up(self) -> None:
        images = self.images
        frame = sides(images.crop_size if getattr(images, "do_center_crop", False) else images.size)
        if frame is None or not images.do_resize:
            raise UsageError(f"{type(images).__name__} must resize or crop every image to one size, and does not")
        self.size = frame
        self._squares = type(images).__name__.startswith("Llava") and bool(images.do_pad)
        if self._squares:
            red, green, blue = (int(255 * mean) for mean in images.image_mean)
            self.border = red, green, blue
        self.tokens: int = self.given_tokens or self.count_tokens()

    def count_tokens(self) -> int:
        if not (tokens := getattr(self.images, "image_seq_length", None)):
            raise UsageError("say with image_tokens how many tokens the model makes of an image")
        return int(tokens)

    def tiling(self, size: Size) -> Tiling:
        if not self._squares:
            return Tiling(resized_and_cropped(size, self.images))
        # The view of the square, and the image's place within that.
        square = resized_and_cropped((max(size), max(size)), self.images)
        scales = [side / max(size) for side in square.scaled]
        width, height = (max(round(side * scale), 1) for side, scale in zip(size, scales, strict=True))
        left, top = (round((max(size) - side) // 2 * scale) for side, scale in zip(size, scales, strict=True))
        return Tiling(View(self.size, (width, height), (square.offset[0] - left, square.offset[1] - top)))

    def text(self, tiling: Tiling) -> str:
        return self.token * self.tokens


def resized_and_cropped(size: Size, images: Any) -> View:
    """transformers' usual steps: stretch the image or scale its short side, and perhaps crop the centre."""
    scaled = sides(images.size)
    if scaled is None:
        short = images.size["shortest_edge"]
        long = int(short * max(size) / min(size))
        scaled = (short, long) if size[0] <= size[1] else (long, short)
        if short * long > 4 * MOST_SCALED_PIXELS:
            raise BadSample("image refused", f"{size} is so thin that the processor would enlarge it to {scaled}")
    return crop(scaled, (getattr(images, "do_center_crop", False) and sides(images.crop_size)) or scaled)


def _exchanges(messages: Sequence[Message], tools: Sequence[Any]) -> tuple[int, list[tuple[str, str, bool]]]:
    """For a model without a chat template: the number of images, and each prompt, answer and whether it is learned."""
    if tools:
        raise Skip("tools", "the model has no chat template in which to list them")
    found = []
    waiting: list[str] = []
    for message in messages:
        if message.role == "assistant":
            found.append(("\n".join(waiting), message.text, message.learned))
            waiting = []
        elif text := message.text.strip():
            waiting.append(text)
    return sum(message.parts.count(IMAGE_PART) for message in messages), found


class _PatchTokens(OneFrame):
    """A token for each patch."""

    def count_tokens(self) -> int:
        processor = self.processor
        if getattr(processor, "patch_size", None) is None:
            return (self.size[0] // _USUAL_PATCH) * (self.size[1] // _USUAL_PATCH)
        patches = (self.size[0] // processor.patch_size) * (self.size[1] // processor.patch_size)
        dropped = 1 if processor.vision_feature_select_strategy == "default" else 0
        return int(patches + processor.num_additional_image_tokens - dropped)


class Llava(Family):
    vision_type = _PatchTokens
    processors = ("LlavaProcessor",)
    image_processors = _IMAGE_PROCESSORS
    box_style = "llava"


class PaliGemma(Family):
    """Images and prompt, which attend both ways, then the answer."""

    vision_type = OneFrame
    processors = ("PaliGemmaProcessor",)
    image_processors = _IMAGE_PROCESSORS
    prompts: ClassVar[dict[str, str]] = {
        "plain": "caption en",
        "caption": "caption en with boxes",
        "refer": "detect {phrase}",
        "detect": "detect {phrases}",
        "region": "caption {box}",
    }
    own_token = "<loc0000>"
    box_style = "paligemma"
    first_position = 1
    is_chat = False

    def write(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        images, turns = _exchanges(messages, tools)
        if len(messages) == 1 and not images:
            return super().write(messages)
        text = self.vision.token * images + self.vocabulary.bos_text
        for prompt, answer, is_learned in turns:
            answer += self.vocabulary.eos_text
            text += f"{prompt}\n{BREAK}{learned(answer) if is_learned else answer}"
        return text

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        """Attention is causal from a sample's first answer on, so that later questions cannot give it away."""
        batch["token_type_ids"] = layout.spread(lambda item: np.logical_or.accumulate(item.learned), 1)


class _NumberedSlots(OneFrame):
    def count_tokens(self) -> int:
        return getattr(self.processor, "num_image_tokens", 64)

    def ids(self, tiling: Tiling) -> Ids:
        """The slots hold ordinary ids, which a mask tells from text."""
        tokenizer = self.vocabulary.tokenizer
        opening, closing = tokenizer.convert_tokens_to_ids([self.token, "</image>"])
        first = getattr(self.processor, "first_image_token_id", None) or tokenizer.unk_token_id + 1
        return np.array([opening, *range(first, first + self.tokens), closing], np.int64)


class Kosmos2(Family):
    """Images, then prompt and answer as running text."""

    vision_type = _NumberedSlots
    processors = ("Kosmos2Processor",)
    image_processors = _IMAGE_PROCESSORS
    prompts: ClassVar[dict[str, str]] = {
        "plain": "An image of",
        "caption": "<grounding> An image of",
        "refer": "<grounding> Question: Where is {phrase}? Answer:",
        "detect": "<grounding> Question: Where are {phrases}? Answer:",
        "region": "<grounding> Question: What is<phrase> this</phrase>{box}? Answer:",
    }
    own_token = "<patch_index_0000>"
    box_style = "kosmos-2"
    never_packs = "Kosmos-2's attention cannot keep them apart"
    pads_prompts = False
    is_chat = False

    def write(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        images, turns = _exchanges(messages, tools)
        if not images:
            raise Skip("no image", "Kosmos-2 takes no sample without one")
        text = self.vocabulary.bos_text + self.vision.token * images
        for prompt, answer, is_learned in turns:
            answer = f" {answer}{self.vocabulary.eos_text}"
            text += f" {prompt}".rstrip() + (learned(answer) if is_learned else answer)
        return text

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        mask = batch["image_embeds_position_mask"] = torch.zeros_like(batch["input_ids"])
        for row, item in enumerate(layout.items):
            for start, end, _ in item.images:
                mask[row, start + 1 : end - 1] = 1


class Florence2(Family):
    """Images and prompt for an encoder, and the answer for a decoder. Until `complete`, they are one sequence."""

    vision_type = OneFrame
    processors = ("Florence2Processor",)
    image_processors = _IMAGE_PROCESSORS
    prompts: ClassVar[dict[str, str]] = {  # What its processor makes of <CAPTION> and the other task tokens.
        "plain": "What does the image describe?",
        "caption": "Locate the phrases in the caption: {caption}",
        "refer": "Locate {phrase} in the image.",
        "detect": "Locate the objects with category name in the image.",
        "region": "What does the region {box} describe?",
    }
    own_token = "<loc_0>"
    box_style = "florence-2"
    never_packs = "Florence-2 takes no positions by which to keep them apart"
    is_chat = False
    has_decoder = True

    def write(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        images, turns = _exchanges(messages, tools)
        if len(turns) != 1:
            raise Skip("several answers", "Florence-2 takes one prompt and gives one answer")
        prompt, answer = (f"{self.vocabulary.bos_text}{text}{self.vocabulary.eos_text}" for text in turns[0][:2])
        return self.vision.token * images + prompt + learned(answer)

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        prompts = Layout([[item.only(~item.learned)] for item in layout.items])
        answers = Layout([[item.only(item.learned)] for item in layout.items])
        batch.update(input_ids=prompts.ids(self.vocabulary.pad), attention_mask=prompts.mask(), labels=answers.labels())
        batch.rows = [[one._replace(end=len(item.ids))] for [one], item in zip(batch.rows, prompts.items, strict=True)]
