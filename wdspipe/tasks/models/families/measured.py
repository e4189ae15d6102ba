"""Any processor, which we know only by calling it: `Measured` for its images, and `Called` for its text."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property, partial
from itertools import compress
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdspipe.errors import BadSample, UsageError
from wdspipe.media import memory
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View, contain, cover
from wdspipe.media.measuring import Process, has_view, keeps_corners
from wdspipe.tasks.chat import IMAGE_PART, Chat, answered
from wdspipe.tasks.encoding import BREAK, encode, unmarked
from wdspipe.tasks.items import Ids, ImageBlock, Layout, PlacedImage, Tiling, Tokenized
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.tasks.models.families.one_frame import resized_and_cropped
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.models.vision import Vision, sides

_Rule: TypeAlias = Callable[[Size], View]

_PROBES = (300, 200), (600, 1000)  # Small and wide, large and tall.
_REPEATS = 32
_MADE_BY_US = ("input_ids", "attention_mask", "labels")
_STYLES = {"Gemma4": "gemma4", "Glm": "glm-4v", "Molmo": "molmo2", "Qwen3VL": "qwen3-vl"}
"""By how the processor's name begins."""

AS_BYTES = {"do_rescale": False, "do_normalize": False}


class Measured(Vision):
    """Where the processor puts an image is measured, by calling it on marked images.

    Boxes follow a single frame that is stretched, cropped at its centre or padded. For tiles and patches there is no
    one frame, and boxes are of the whole image, provided that all of it reaches the model.

    Attributes:
        question: text about one image, as the processor takes it. The family sets it.
    """

    knows_lengths: ClassVar[bool] = False
    question: str

    def call(self, text: str, images: Sequence[Image.Image], *, adds_bos: bool = False, **options: Any) -> Any:
        """The processor's outputs for one sample. `options` are for its image processor."""
        nested = {"images": [list(images)], **options} if images else {}
        with refusing():
            return self.processor(text=[text], **nested, add_special_tokens=adds_bos, return_tensors="pt")

    def tiling(self, size: Size) -> Tiling:
        return Tiling((self._rule or _whole)(size))

    def check_follows_regions(self) -> None:
        if self._is_random:
            raise UsageError(
                f"boxes cannot follow {type(self.processor).__name__}, which changes images at random: use the model's "
                "own image processor with augment=wdspipe.Augment(...), which moves boxes with the pixels"
            )
        if self._rule is None:
            raise UsageError(
                f"boxes cannot follow what {type(self.processor).__name__} does to images: set its image processor to "
                "stretch them, to crop their centre, or to pad them to one size"
            )

    def check_knows_sizes(self, needed_by: str) -> None:
        raise UsageError(f"{needed_by} needs to know how {type(self.processor).__name__} resizes, which we do not")

    def pixel_values(self, loaded: Sequence[Any]) -> torch.Tensor:
        """Each sample's `pixel_values`, as the processor's floats or as the bytes that it would make them of."""
        pieces = [torch.as_tensor(piece) for piece in loaded]
        if len(pieces) > 1 and self._joins_side_by_side:
            return torch.cat([self.pixel_values([piece]) for piece in pieces], dim=-1)
        if all((piece.dtype, piece.shape[1:]) == (torch.uint8, pieces[0].shape[1:]) for piece in pieces):
            return self._floats(pieces)
        return padded([self._floats([piece]) if piece.dtype == torch.uint8 else piece for piece in pieces])

    @cached_property
    def gives_bytes(self) -> bool:
        """Whether we can make the processor's floats from its bytes. That is quicker, and they travel lighter."""
        for image in map(noise, _PROBES):
            try:
                floats = self.call(self.question, [image])["pixel_values"]
                raw = self.call(self.question, [image], **AS_BYTES)["pixel_values"]
                if raw.dtype != torch.uint8 or not torch.allclose(self._floats([raw]), floats, atol=1e-5):
                    return False
            except (BadSample, KeyError, AttributeError, TypeError, RuntimeError):
                return False
        return True

    def frames(self, batch: ModelBatch) -> Iterator[Pixels]:
        """Only a processor that gives one tensor for each image can be undone."""
        count = sum(not image.tiling.times for row in batch.rows for sample in row for image in sample.images)
        if batch["pixel_values"].shape[:-2] == (count, 3):
            yield from super().frames(batch)

    def _floats(self, loaded: list[torch.Tensor]) -> torch.Tensor:
        """The channels come before a frame's height and width, or else first within each flat patch."""
        shape = loaded[0].shape[1:]
        plane = shape[-2:] if len(shape) >= 3 and shape[-3] == 3 else (1, shape[-1] // 3)
        return self.normalization.apply([piece.reshape(-1, 3, *plane) for piece in loaded]).view(-1, *shape)

    def _frame(self, values: NDArray[np.float32], tiling: Tiling) -> NDArray[np.float32]:
        return values.reshape(values.shape[1:])

    @cached_property
    def _joins_side_by_side(self) -> bool:
        """MiniCPM's processor lays a batch's patches along the last axis of one entry, and others add entries."""
        images = [[Image.new("RGB", _PROBES[0])]] * 2
        given = self.processor(text=[self.question] * 2, images=images, padding=True, return_tensors="pt")
        return len(given["pixel_values"]) == 1

    @cached_property
    def _is_random(self) -> bool:
        image = noise(_PROBES[0])
        first = self._probe(image, 0)
        return not all(np.array_equal(self._probe(image, 0), first) for _ in range(_REPEATS))

    @cached_property
    def _rule(self) -> _Rule | None:
        """The first of the usual rules that holds for both probes, if any does."""
        try:
            process = self._probe
            results = [process(Image.new("RGB", size), 0) for size in _PROBES]
            if any(result.ndim != 3 for result in results):
                pairs = zip(_PROBES, results, strict=True)
                return _whole if all(_is_whole(process, size, result.ndim == 3) for size, result in pairs) else None
            _, height, width = results[0].shape
            rules: list[_Rule] = [_whole]
            rules += [partial(rule, size=(width, height)) for rule in (cover, contain, _cornered)]
            if getattr(self.images, "do_center_crop", False) and _has_usual_size(self.images):
                rules.insert(0, partial(resized_and_cropped, images=self.images))
            holds = np.all([has_view(process, size, [rule(size) for rule in rules]) for size in _PROBES], axis=0)
        except BadSample:
            return None
        return next(compress(rules, holds), None)

    def _probe(self, image: Image.Image, seed: int) -> NDArray[Any]:
        """`[3, height, width]` if the processor makes one frame, and else all of its floats in a line."""
        given = self.call(self.question, [image]).values()
        floats = [value.float().numpy() for value in given if torch.is_tensor(value) and value.is_floating_point()]
        if len(floats) == 1 and floats[0].ndim >= 3 and floats[0].shape[-3] == 3 == math.prod(floats[0].shape[:-2]):
            frame: NDArray[Any] = floats[0].reshape(floats[0].shape[-3:])
            return frame
        return np.concatenate([np.empty(0, np.float32), *(values.ravel() for values in floats)])


class Called(Family):
    """For a processor that does more than put tokens in each image's place, such as moving the images to the front.

    A sample gets a row of its own, whose length is known only once it is loaded.
    """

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
        return Tokenized(key, item.ids, item.learned, notes, images=placed, plans=plans, text=text)

    def measured(self, item: Tokenized) -> Tokenized:
        """The answers are found by aligning the processor's ids with those of the text alone."""
        if item.text is None:
            return item
        given = self._call(item.text, [plan.medium.decode() for plan in item.plans])
        ids = given["input_ids"][0].numpy()
        learned = _aligned(item.ids, item.learned & (item.ids != self.vision.token_id), ids)
        return replace(item, ids=ids, learned=learned, plans=(), text=None, outputs=self._outputs(given))

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        items = layout.items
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


@contextmanager
def refusing() -> Iterator[None]:
    """What a processor raises for an image of an odd size costs only that sample."""
    try:
        yield
    except (ValueError, ArithmeticError, IndexError, RuntimeError) as error:
        raise BadSample("refused by the processor", str(error).partition("\n")[0]) from None


def noise(size: Size, seed: int = 0) -> Image.Image:
    return Image.frombytes("RGB", size, np.random.default_rng(seed).bytes(3 * math.prod(size)))


def padded(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Joined along their first axis and padded with zeros along the others, as processors do."""
    shape = [sum(map(len, tensors)), *map(max, zip(*(tensor.shape[1:] for tensor in tensors), strict=True))]
    is_large = tensors[0].is_cpu and tensors[0].dtype == torch.float32
    result = torch.from_numpy(memory.empty(shape, np.float32)) if is_large else tensors[0].new_empty(shape)
    for place, tensor in zip(result.split(list(map(len, tensors))), tensors, strict=True):
        for axis, side in enumerate(tensor.shape):
            place.narrow(axis, side, place.shape[axis] - side).zero_()
            place = place.narrow(axis, 0, side)
        place.copy_(tensor)
    return result


def _whole(image: Size) -> View:
    return View(image, image)


def _cornered(image: Size, size: Size) -> View:
    """Padded at the right and below."""
    return replace(contain(image, size), offset=(0, 0))


def _is_whole(process: Process, size: Size, is_frame: bool) -> bool:
    """A tiling processor may leave a small image as one frame."""
    return has_view(process, size, [_whole(size)])[0] if is_frame else keeps_corners(process, size)


def _has_usual_size(images: Any) -> bool:
    size = getattr(images, "size", None)
    return bool(size and (sides(size) or size.get("shortest_edge")))
