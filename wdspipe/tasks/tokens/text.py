"""`Text`: documents without images, joined into full rows."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from wdspipe.errors import check_count
from wdspipe.samples.sample import caption_of
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.encoding import Guard, Vocabulary, encode_learned
from wdspipe.tasks.items import Tokenized, TokenTask
from wdspipe.tasks.tokens.batch import token_batch

# A worker tokenizes a whole block at once. Unless the others can run that far ahead, they wait for it in turn.
_PREFETCHED_TOKENS = 1 << 21


class Text(TokenTask[TokenBatch]):
    """Each document becomes `BOS text`. What overhangs a row begins the next, so no token is lost.

    Only the last row of a block is padded. A document is counted, and listed in `keys`, at its first row.

    Args:
        tokenizer: a transformers tokenizer. It needs neither markers nor a pad token.
        max_length: tokens in a row.
        segments: also give `position_ids` and `segment_ids`, for blocking attention between documents.
    """

    members = frozenset({"txt"})
    splits = True
    max_length: int

    def __init__(self, tokenizer: Any, max_length: int = 608, *, segments: bool = False) -> None:
        check_count("max_length", max_length, least=2)
        self._vocabulary = Vocabulary(tokenizer, needs_pad=False)
        self._guard = Guard(self._vocabulary.special, blanks=True)
        self._segments = segments
        self.max_length = int(max_length)
        self.prefetch_rows = _PREFETCHED_TOKENS // self.max_length

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        notes: Counter[str] = Counter()
        text, vocabulary = self._guard(caption_of(sample), notes), self._vocabulary
        return encode_learned(
            sample["__key__"], text, _without_blank_ends(text), vocabulary, notes, vocabulary.bos_text
        )

    def split(self, item: Tokenized, length: int) -> tuple[Tokenized, Tokenized]:
        return replace(item.only(slice(length)), notes=item.notes), item.only(slice(length, None))

    def collate(self, rows: list[list[Tokenized]]) -> TokenBatch:
        batch = token_batch(rows, self._vocabulary, self.max_length, eos=False, segments=self._segments)
        batch.keys = []  # The loader knows which pieces begin a document, and lists those.
        return batch

    def finish(self, batch: TokenBatch) -> TokenBatch:
        batch.tokenizer = self._vocabulary.tokenizer
        return batch

    def batch_shape(self) -> Any:
        return self._vocabulary.digest, self.max_length, self._segments

    def settings(self) -> dict[str, Any]:
        return {"tokenizer": self._vocabulary.digest, "max_length": self.max_length}


def _without_blank_ends(text: str) -> tuple[int, int]:
    """The span that `strip` would copy. One emoji makes each copy four times the size of the stored text."""
    start, end = 0, len(text)
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    return start, end
