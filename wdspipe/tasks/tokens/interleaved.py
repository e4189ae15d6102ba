"""`Interleaved`: OpenFlamingo's rows, from captions or from documents with images between their sentences."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from wdspipe.errors import BadSample, Skip, UsageError, check_count
from wdspipe.media.image import StoredImage
from wdspipe.media.memory import joined
from wdspipe.media.transform import ImageProcessor
from wdspipe.samples.leeway import leeway_of
from wdspipe.samples.markers import END_OF_CHUNK, FLAMINGO_IMAGE, FLAMINGO_MARKERS, PAD
from wdspipe.samples.members import IMAGE_MEMBERS, embedded_image
from wdspipe.samples.sample import Sample, as_sample, caption_of
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.documents import chatgpt_document, mmc4_document
from wdspipe.tasks.encoding import BREAK, Vocabulary, encode, learned
from wdspipe.tasks.items import Tokenized
from wdspipe.tasks.task import attributes
from wdspipe.tasks.tokens.batch import ImageTokenTask

ADD_FLAMINGO_MARKERS = (
    f'call tokenizer.add_special_tokens({{"additional_special_tokens": ["{END_OF_CHUNK}", "{FLAMINGO_IMAGE}"], '
    f'"pad_token": "{PAD}"}}), and resize the model\'s embeddings'
)

_CAPTION_TOKENS, _DOCUMENT_TOKENS = 32, 256


@dataclass(kw_only=True, eq=False, repr=False)
class InterleavedBatch(TokenBatch):
    """OpenFlamingo's batch: `images` is `[B, max_images, 1, 3, H, W]`, with zeros after each row's `image_counts`."""

    max_images: int


@dataclass(eq=False, repr=False)
class Interleaved(ImageTokenTask[InterleavedBatch]):
    """One sample to a row, with `<image>` where each image belongs. Images are in the order of their markers.

        an image and `txt`:  <image>caption<|endofchunk|>EOS
        an MMC4 `json`:       text<image>sentence more<|endofchunk|><image>sentence<|endofchunk|>EOS

    OpenFlamingo's ChatGPT documents become the same as MMC4's. A row begins with BOS only if the tokenizer adds one by
    itself. Text before the first image is not learned.

    Args:
        tokenizer: a transformers tokenizer that has `<image>` and `<|endofchunk|>`.
        max_length: tokens in a row. By default 32 in a batch of captions, and 256 in one with documents.
        max_images: the most images of a document. A batch of captions has room for one.
        images: `Images(224)` by default, or any function of a PIL image.
        min_images: skip documents that are left with fewer.
        min_similarity: the weakest match of an image and a sentence that is kept.
    """

    members = IMAGE_MEMBERS | {"txt", "json"}

    tokenizer: Any
    max_length: int | None = None
    max_images: int = 6
    images: ImageProcessor | None = None
    _: KW_ONLY
    min_images: int = 1
    min_similarity: float = 0.24

    def __post_init__(self) -> None:
        self._length, self.max_length = self.max_length, None  # Or the loader would pack the rows.
        vocabulary = Vocabulary(self.tokenizer, FLAMINGO_MARKERS, ADD_FLAMINGO_MARKERS, needs_pad=False)
        super().__init__(vocabulary, self.images)
        self._opening = vocabulary.bos_text + BREAK if self.tokenizer("a")["input_ids"][0] == vocabulary.bos else ""
        self._closing = [vocabulary.marker_ids[END_OF_CHUNK], vocabulary.eos]
        if self._length is not None:
            check_count("to hold a word beside its markers, max_length", self._length, least=bool(self._opening) + 4)
        check_count("min_images", self.min_images)
        check_count("max_images", self.max_images)
        if self.min_images > self.max_images:
            raise UsageError(f"no document can have at least {self.min_images} and at most {self.max_images} images")

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        sample = as_sample(sample)
        item, images = self._document(sample) if sample.kind in ("document", "other") else self._caption(sample)
        item.plans = [self._images.plan(image, rng, partial(leeway_of, sample)) for image in images]
        return item

    def collate(self, rows: list[list[Tokenized]]) -> InterleavedBatch:
        has_documents = not all(item.learned[0] for (item,) in rows)  # Only a caption is learned from its start.
        batch = self._batch(rows, self._length or (_DOCUMENT_TOKENS if has_documents else _CAPTION_TOKENS))
        return InterleavedBatch(**vars(batch), max_images=self.max_images if has_documents else 1)

    def to_floats(self, batch: InterleavedBatch) -> InterleavedBatch:
        """The padding is added here, so that it is zero after normalising and is not sent to a device."""
        images = super().to_floats(batch).images
        if images is not None and images.ndim == 4:
            batch.images = _padded(images, batch.image_counts, batch.max_images)
        return batch

    def batch_shape(self) -> Any:
        return self._vocabulary.digest, self._length, self.max_images, self._images

    def settings(self) -> dict[str, Any]:
        tokens = {"tokenizer": self._vocabulary.digest, "max_length": self._length}
        return tokens | attributes(self, "min_images", "max_images", "min_similarity") | self._images.settings()

    def _caption(self, sample: Sample) -> tuple[Tokenized, list[StoredImage]]:
        image = sample.only_image()
        notes: Counter[str] = Counter()
        item = self._encode(sample.key, FLAMINGO_IMAGE + self._guard(caption_of(sample), notes).strip(), notes)
        item.cut((self._length or _CAPTION_TOKENS) - len(self._closing))
        return item.followed_by(self._closing), [image]

    def _document(self, sample: Sample) -> tuple[Tokenized, list[StoredImage]]:
        document = sample.fields
        if "is_gpt" in document:
            texts, images, offered = chatgpt_document(document, self.max_images)
            cause, margins = f"its text names {len(images)}", " "
        elif isinstance(document.get("text_list"), list):
            texts, images, offered = mmc4_document(document, self.max_images, self.min_similarity)
            cause, margins = f"{len(images)} reach a similarity of {self.min_similarity}", None
        else:
            raise BadSample("bad document", "the sample has no image, and its json has neither text_list nor is_gpt")

        notes: Counter[str] = Counter()
        text, marker = "", FLAMINGO_IMAGE
        for number, passage in enumerate(texts):
            passage = self._guard(passage, notes).strip(margins)
            if number in images:
                text, marker = text + marker + passage, END_OF_CHUNK + FLAMINGO_IMAGE
            elif passage:
                text += " " + passage if text else passage

        item = self._encode(sample.key, text + END_OF_CHUNK + self._vocabulary.eos_text, notes)
        item.cut(self._length or _DOCUMENT_TOKENS)
        places = np.flatnonzero(item.ids == self._vocabulary.marker_ids[FLAMINGO_IMAGE])
        # A first marker in the last column leaves nothing to learn.
        if len(places) < self.min_images or places[0] == len(item.ids) - 1:
            raise Skip("too few images", cause)
        item.learned[: places[0] + 1] = False
        if offered > len(places):
            item.notes["image left out"] = offered - len(places)
        return item, [StoredImage(embedded_image(image)) for image in list(images.values())[: len(places)]]

    def _encode(self, key: str, text: str, notes: Counter[str]) -> Tokenized:
        return encode(key, learned(self._opening + text), self._vocabulary, notes, self._length or _DOCUMENT_TOKENS)


def _padded(images: torch.Tensor, counts: list[int], most: int) -> torch.Tensor:
    """`[rows, most, 1, ...]`, with zeros after each row's images."""
    if len(images) < len(counts) * most:
        zeros = images.new_zeros(()).expand(most, *images.shape[1:])
        images = joined([piece for row in images.split(counts) for piece in (row, zeros[len(row) :])])
    return images.reshape(len(counts), most, 1, *images.shape[1:])
