"""`Pairs`: an image and its caption's tokens, or their latents, for diffusion models and CLIP."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from wdspipe.errors import BadSample, Skip, UsageError, check_count, check_probability
from wdspipe.media.transform import ImageProcessor, Images, Route, as_route
from wdspipe.samples.leeway import leeway_of
from wdspipe.samples.members import IMAGE_MEMBERS, member
from wdspipe.samples.sample import Sample, caption_of
from wdspipe.tasks.encoding import FORGED, special_tokens, token_pattern, tokens_digest
from wdspipe.tasks.vision.task import ImageBatch, ImageRow, ImageTask, stacked

Halves: TypeAlias = NDArray[np.float16]

_MAGNITUDE, _INFINITY = 0x7FFF, 0x7C00  # As the bits of a float16.
_HALF = (0.5, 0.5, 0.5)
_UNSTATED_LENGTH = 10**9  # transformers gives a tokenizer without a limit a far larger one.


@dataclass(frozen=True)
class Latents:
    """A member that holds latents, and their shape."""

    member: str
    shape: tuple[int, ...]

    @classmethod
    def chosen(cls, option: str, choice: bool | Sequence[int], member: str, usual: Sequence[int]) -> "Latents | None":
        """What an option asks for: none, those of the usual shape, or those of another."""
        if not choice:
            return None
        shape = usual if choice is True else choice
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise UsageError(f"{option} must be True or a shape such as {tuple(usual)}, not {choice!r}")
        for side in shape:
            check_count(f"each side of {option}", side)
        return cls(member, tuple(map(int, shape)))

    def read(self, sample: Sample) -> Halves:
        value = member(sample, self.member)
        if isinstance(value, bytes) and not value:
            raise Skip("image too small", f"{self.member} is empty")
        return self.parse(value)

    def parse(self, value: Any) -> Halves:
        """Raw bytes, or the array or list that a table's column holds. Raises `BadSample`."""
        if isinstance(value, bytes) and len(value) != (size := 2 * math.prod(self.shape)):
            raise self._misfit(f"has {len(value):,} bytes", f"float16 {list(self.shape)} takes {size:,}")
        halves = np.frombuffer(value, "<f2") if isinstance(value, bytes) else self._from_numbers(value)
        if (halves.view(np.uint16) & _MAGNITUDE).max() >= _INFINITY:  # `np.isfinite` is slow for float16.
            raise self._misfit("has a value that is missing, not a number or too large", "finite float16 is wanted")
        return halves.reshape(self.shape)

    def _from_numbers(self, value: Any) -> Halves:
        try:
            array = np.asarray(value.detach().cpu().float() if hasattr(value, "detach") else value, np.float16)
        except (TypeError, ValueError, OverflowError):
            raise self._misfit(f"is a {type(value).__name__}", "numbers are wanted") from None
        if array.shape not in (self.shape, (1, *self.shape), (math.prod(self.shape),)):
            raise self._misfit(f"has the shape {list(array.shape)}", f"{list(self.shape)} is wanted")
        return array

    def _misfit(self, found: str, wanted: str) -> BadSample:
        return BadSample("bad latents", f"{self.member} {found}, and {wanted}")


@dataclass(kw_only=True, eq=False, repr=False)
class PairBatch(ImageBatch):
    """B images and captions, under the names that Mosaic's diffusion trainers use. What was not asked for is None.

    Attributes:
        image: `[B, 3, size, size]`.
        captions, attention_mask: int64 `[B, L]`.
        caption_dropped: bool `[B]`: the row has the empty caption in place of its own.
        image_latents, caption_latents: float16 `[B, ...]`.
    """

    image: torch.Tensor | None
    captions: torch.Tensor
    attention_mask: torch.Tensor
    caption_dropped: torch.Tensor
    image_latents: torch.Tensor | None
    caption_latents: torch.Tensor | None


class Pairs(ImageTask[PairBatch]):
    """The central square as float32 in [-1, 1], and the caption as the tokenizer pads and cuts it.

    Args:
        tokenizer: a transformers tokenizer with a pad token.
        caption_drop_prob: the chance that a caption becomes empty, together with its latents.
        caption_tokens: tokens in a row; the tokenizer's `model_max_length` by default.
        image_latents: read `latents_{size}`, not the image. True means `[4, size / 8, size / 8]`, or give a shape.
        caption_latents: read `caption_latents`. True means `[77, 1024]`, or give a shape.
        empty_caption_latents: those of a dropped caption; zeros by default.
        keep_images: decode the images although `image_latents` serve.
        images: other geometry or statistics, as an `Images` or any function of a PIL image.
        exact: decode at full size and scale with Pillow.
    """

    def __init__(
        self,
        tokenizer: Any,
        size: int = 256,
        *,
        caption_drop_prob: float = 0.0,
        caption_tokens: int | None = None,
        image_latents: bool | Sequence[int] = False,
        caption_latents: bool | Sequence[int] = False,
        empty_caption_latents: Any = None,
        keep_images: bool = False,
        images: ImageProcessor | None = None,
        exact: bool = False,
    ) -> None:
        check_count("size", size)
        check_probability("caption_drop_prob", caption_drop_prob)
        if images is not None and exact:
            raise UsageError("images decides how images are made: give it as Images(..., exact=True)")
        self._size = int(size)
        self._tokenizer = tokenizer
        self._tokens = _row_tokens(tokenizer, caption_tokens)
        self._room = self._tokens - tokenizer.num_special_tokens_to_add()
        self._special = token_pattern(special_tokens(tokenizer))
        self._digest = tokens_digest(tokenizer)
        self._drop_prob = caption_drop_prob
        self._of_image = Latents.chosen("image_latents", image_latents, f"latents_{size}", (4, size // 8, size // 8))
        self._of_caption = Latents.chosen("caption_latents", caption_latents, "caption_latents", (77, 1024))
        self._of_empty_caption = _empty_latents(self._of_caption, empty_caption_latents)
        self.members = frozenset({"txt", *(kind.member for kind in (self._of_image, self._of_caption) if kind)})
        self._images: Route | None = None
        if keep_images or not self._of_image:
            default = Images(size, crop="center", mean=_HALF, std=_HALF, exact=exact)
            self._images = as_route(default if images is None else images)
            self.members |= IMAGE_MEMBERS

    def _row(self, sample: Sample, rng: np.random.Generator) -> ImageRow:
        dropped = bool(rng.random() < self._drop_prob)
        caption = caption_of(sample)
        of_image = self._of_image.read(sample) if self._of_image else None
        of_caption = self._of_caption.read(sample) if self._of_caption else None
        if dropped:
            caption, of_caption = "", self._of_empty_caption
        return ImageRow(
            self._images.plan(sample.only_image(), rng, partial(leeway_of, sample)) if self._images else None,
            {"caption": caption, "dropped": dropped, "of_image": of_image, "of_caption": of_caption},
            [FORGED] if self._special.search(caption) else [],
        )

    def notes(self, item: ImageRow) -> Sequence[str]:
        notes = super().notes(item)
        return [*notes, "truncated"] if self._is_cut(item.values["caption"]) else notes

    def _is_cut(self, caption: str) -> bool:
        """Short ASCII needs no tokenizing: it takes at most a token for each character, and one for a leading space."""
        if len(caption) < self._room and caption.isascii():
            return False
        tokens = self._tokenizer(caption, truncation=True, max_length=self._tokens + 1, split_special_tokens=True)
        return len(tokens["input_ids"]) > self._tokens

    def _batch(self, images: torch.Tensor | None, columns: dict[str, list[Any]]) -> PairBatch:
        tokens = self._tokenizer(
            columns["caption"],
            padding="max_length",
            truncation=True,
            max_length=self._tokens,
            return_attention_mask=True,
            split_special_tokens=True,  # So that a caption cannot end itself by spelling EOS.
        )
        return PairBatch(
            image=images,
            captions=torch.from_numpy(np.array(tokens["input_ids"], np.int64)),
            attention_mask=torch.from_numpy(np.array(tokens["attention_mask"], np.int64)),
            caption_dropped=torch.tensor(columns["dropped"]),
            image_latents=stacked(columns["of_image"]),
            caption_latents=stacked(columns["of_caption"]),
        )

    def to_floats(self, batch: PairBatch) -> PairBatch:
        if self._images is None or batch.image is None:
            return batch
        return replace(batch, image=self._images.finish(batch.image), normalization=self._images.normalization)

    def batch_shape(self) -> Any:
        padding = self._tokenizer.pad_token_id, self._tokenizer.padding_side
        return self._digest, self._tokens, padding, self._of_image, self._of_caption, self._images

    def settings(self) -> dict[str, Any]:
        return {
            "tokenizer": self._digest,
            "size": self._size,
            "caption_tokens": self._tokens,
            "caption_drop_prob": self._drop_prob,
            "image_latents": self._of_image and self._of_image.shape,
            "caption_latents": self._of_caption and self._of_caption.shape,
            "images": None if self._images is None else self._images.settings(),
        }


def _row_tokens(tokenizer: Any, given: int | None) -> int:
    if not hasattr(tokenizer, "model_max_length"):
        raise UsageError(f"tokenizer must come from transformers, as AutoTokenizer's do, not {tokenizer!r:.80}")
    if tokenizer.pad_token_id is None:
        raise UsageError("the tokenizer has no pad token: set tokenizer.pad_token, for example to its eos_token")
    if given is None and tokenizer.model_max_length > _UNSTATED_LENGTH:
        raise UsageError("the tokenizer states no model_max_length: pass caption_tokens")
    tokens = tokenizer.model_max_length if given is None else given
    check_count("caption_tokens", tokens, least=tokenizer.num_special_tokens_to_add() + 1)
    return int(tokens)


def _empty_latents(latents: Latents | None, given: Any) -> Halves | None:
    if latents is None:
        if given is not None:
            raise UsageError("empty_caption_latents stand in for caption_latents: pass caption_latents=True too")
        return None
    if given is None:
        return np.zeros(latents.shape, np.float16)
    try:
        return replace(latents, member="empty_caption_latents").parse(given)
    except BadSample as misfit:
        raise UsageError(misfit.detail) from None
