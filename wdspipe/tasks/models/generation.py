"""`generate=True`: a sample's prompt is its row for training, up to the last answer.

A fixed word stands in for that answer until the batch is made, so the prompt's tokens cannot depend on the true one.
"""

from collections.abc import Sequence

import numpy as np
import torch

from wdspipe.errors import Skip
from wdspipe.samples.sample import Sample, as_sample
from wdspipe.tasks.chat import Message
from wdspipe.tasks.encoding import unmarked
from wdspipe.tasks.items import Tokenized
from wdspipe.tasks.models.batch import ModelBatch

STAND_IN = Message("assistant", ["Yes"], learned=True)
_NO_CAPTION = "\N{EMPTY SET}"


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


def as_prompts(batch: ModelBatch, items: Sequence[Tokenized], pad: int) -> None:
    """Take the last answers out of a batch with a row for each item, and move the padding to the left."""
    lengths = [int(np.flatnonzero(~item.learned[:-1] & item.learned[1:])[-1]) + 1 for item in items]
    shape, width = batch["input_ids"].shape, max(lengths)
    for name, tensor in batch.items():
        if torch.is_tensor(tensor) and tensor.shape[:2] == shape:
            batch[name] = tensor.new_full((len(items), width, *tensor.shape[2:]), pad if name == "input_ids" else 0)
            for row, length in enumerate(lengths):
                batch[name][row, width - length :] = tensor[row, :length]
    placed = zip(batch.rows, lengths, strict=True)
    batch.rows = [[sample._replace(start=width - length, end=width)] for [sample], length in placed]
