"""The `TokenBatch` of some rows, and the base of the tasks whose batches have images of one shape."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from wdspipe.media.transform import ImageProcessor, as_route
from wdspipe.samples import markers
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.encoding import Guard, Vocabulary
from wdspipe.tasks.items import NO_LABEL, Ids, Layout, Rows, Tokenized, TokenTask

Result = TypeVar("Result", bound=TokenBatch)

_BOX_MARKERS = (markers.BOX, markers.PREBOX)
_UNLEARNED = (
    markers.IMAGE,
    markers.END_OF_IMAGE,
    markers.VISUAL,
    markers.PREVISUAL,
    markers.END_OF_ATTR,
    markers.FLAMINGO_IMAGE,
)


class ImageTokenTask(TokenTask[Result]):
    """Rows of tokens with markers, and one tensor of all their images."""

    def __init__(self, vocabulary: Vocabulary, images: ImageProcessor | None) -> None:
        self._vocabulary = vocabulary
        self._guard = Guard(vocabulary.special, blanks=True)
        self._images = as_route(images)

    def learned_tokens(self, item: Tokenized) -> int:
        """As if another sample came before it in the row."""
        hidden = _never_learned(np.append(-1, item.ids)[None], self._vocabulary)[0, 1:]
        return int(np.count_nonzero(item.learned & ~hidden))

    def to_floats(self, batch: Result) -> Result:
        assert batch.images is not None
        batch.images = self._images.finish(batch.images)
        batch.normalization = self._images.normalization
        return batch

    def finish(self, batch: Result) -> Any:
        batch = self.to_floats(batch)
        batch.tokenizer = self._vocabulary.tokenizer
        return batch

    def _batch(self, rows: Rows, width: int, *, eos: bool = False, segments: bool = False) -> TokenBatch:
        batch = token_batch(rows, self._vocabulary, width, eos=eos, segments=segments)
        batch.images = self._images.stack([image for row in rows for item in row for image in item.pixels])
        return batch


def token_batch(rows: Rows, vocabulary: Vocabulary, width: int, *, eos: bool, segments: bool) -> TokenBatch:
    """Everything but the images. With `eos`, one follows each row's last sample if there is room."""
    layout = Layout([_closed(row, width, vocabulary.eos) for row in rows] if eos else rows, width)
    input_ids, labels = layout.ids(vocabulary.pad), layout.labels()
    ids = input_ids.numpy()
    labels.numpy()[_never_learned(ids, vocabulary)] = NO_LABEL
    image = vocabulary.marker_ids.get(markers.IMAGE, vocabulary.marker_ids.get(markers.FLAMINGO_IMAGE))
    return TokenBatch(
        keys=[item.key for item in layout.items],
        input_ids=input_ids,
        attention_mask=layout.mask(),
        labels=labels,
        image_counts=[sum(len(item.pixels) for item in row) for row in rows],
        image_starts=[[] if image is None else (np.flatnonzero(row == image) + 1).tolist() for row in ids],
        boxes=[torch.from_numpy(group) for item in layout.items for group in item.groups],
        position_ids=layout.positions() if segments else None,
        segment_ids=layout.segments() if segments else None,
    )


def _closed(row: Sequence[Tokenized], width: int, eos: int) -> Sequence[Tokenized]:
    """The EOS is learned in running text, which is where a sample's first token is learned too."""
    if sum(len(item.ids) for item in row) >= width:
        return row
    return [*row[:-1], row[-1].followed_by([eos], learned=row[-1].learned[0])]


def _never_learned(ids: Ids, vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """The first column, slots, markers that the model is given, and the token after a box's features."""
    hidden: NDArray[np.bool_] = ids == (vocabulary.pad if vocabulary.has_own_pad else -1)
    hidden[:, 0] = True
    for marker, marker_id in vocabulary.marker_ids.items():
        if marker in _UNLEARNED or marker in _BOX_MARKERS:
            found = ids == marker_id
            hidden |= found
            if marker in _BOX_MARKERS:
                hidden[:, 1:] |= found[:, :-1]
    return hidden
