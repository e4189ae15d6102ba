"""`Captions`: images with their captions, packed into rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from wdspipe.errors import UsageError, check_count
from wdspipe.media.medium import Plan
from wdspipe.media.transform import ImageProcessor
from wdspipe.samples.leeway import leeway_of
from wdspipe.samples.markers import END_OF_IMAGE, IMAGE
from wdspipe.samples.members import IMAGE_MEMBERS
from wdspipe.samples.sample import as_sample, caption_of
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.encoding import Vocabulary, encode, learned, shortened
from wdspipe.tasks.items import Tokenized
from wdspipe.tasks.task import attributes
from wdspipe.tasks.tokens.batch import ImageTokenTask


@dataclass(eq=False, repr=False)
class Captions(ImageTokenTask[TokenBatch]):
    """Each sample becomes `BOS [image] PAD*image_tokens [endofimage] caption`, cut to `max_length`.

    Args:
        tokenizer: a transformers tokenizer, after `add_markers`.
        max_length: tokens in a row.
        image_tokens: slots for each image, which the model overwrites with its features.
        images: `Images(224)` by default, or any function of a PIL image.
        single: one sample to a row, with no EOS.
        segments: also give `position_ids` and `segment_ids`, for blocking attention between samples.
        eos_per_sample: end every sample with EOS, and not only a row's last, and hide its first token's label.
    """

    members = IMAGE_MEMBERS | {"txt"}
    _markers: ClassVar[Sequence[str]] = (IMAGE, END_OF_IMAGE)

    tokenizer: Any
    max_length: int | None = 608
    image_tokens: int = 256
    images: ImageProcessor | None = None
    _: KW_ONLY
    single: bool = False
    segments: bool = False
    eos_per_sample: bool = False

    def __post_init__(self) -> None:
        check_count("max_length", self.max_length)
        check_count("image_tokens", self.image_tokens)
        super().__init__(Vocabulary(self.tokenizer, self._markers), self.images)
        self._row_length = int(cast(int, self.max_length))
        self._room = self._row_length - 1 if self.eos_per_sample else self._row_length
        self.max_length = None if self.single else self._row_length
        ids, slots = self._vocabulary.marker_ids, [self._vocabulary.pad] * self.image_tokens
        self._opening = np.array([self._vocabulary.bos, ids[IMAGE], *slots, ids[END_OF_IMAGE]], np.int64)
        self._check_room()

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        sample = as_sample(sample)
        notes: Counter[str] = Counter()
        plan = self._images.plan(sample.only_image(), rng, partial(leeway_of, sample))
        caption = shortened(caption_of(sample), self._vocabulary, self._row_length)  # Before it is copied.
        item = self._encode(sample.key, self._guard(caption, notes), notes, [plan])
        item.cut(self._room)
        return self._ended(item)

    def collate(self, rows: list[list[Tokenized]]) -> TokenBatch:
        ends_row = not self.single and not self.eos_per_sample
        return self._batch(rows, self._row_length, eos=ends_row, segments=self.segments)

    def batch_shape(self) -> Any:
        tokens = self._vocabulary.digest, self._row_length, self.image_tokens
        return tokens, self._images, self.single, self.segments, self.eos_per_sample

    def settings(self) -> dict[str, Any]:
        tokens = {"tokenizer": self._vocabulary.digest, "max_length": self._row_length}
        return tokens | attributes(self, "eos_per_sample", "image_tokens", "single") | self._images.settings()

    def _check_room(self) -> None:
        if self._room < len(self._opening):
            raise UsageError(
                f"a row of {self._row_length} tokens cannot hold an image of {self.image_tokens} with BOS and its "
                f"two markers: raise max_length above {len(self._opening)}, or lower image_tokens"
            )

    def _encode(self, key: str, caption: str, notes: Counter[str], plans: Sequence[Plan] = ()) -> Tokenized:
        """The whole string's tokens. What opens it is spliced in: as text it would take twenty times as long."""
        item = encode(key, learned(END_OF_IMAGE + caption.rstrip()), self._vocabulary, notes, self._row_length)
        ids = np.concatenate([self._opening, item.ids[1:]])
        return Tokenized(key, ids, np.ones(len(ids), np.bool_), notes, plans=plans)

    def _ended(self, item: Tokenized) -> Tokenized:
        """With `eos_per_sample`, the item with its EOS. The sample before it is not taught to predict its BOS."""
        if not self.eos_per_sample:
            return item
        item.learned[0] = False
        return item.followed_by([self._vocabulary.eos])
