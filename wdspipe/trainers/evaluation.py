"""One evaluation of `Trainer` over a `Loader`, whose ranks may have fillers and batches of different sizes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from wdspipe.loading.loader import Loader
from wdspipe.loading.ranks import Ranks
from wdspipe.tasks.models.batch import ModelBatch


class Evaluation:
    """Sums the loss over learned tokens, and gathers the ranks' predictions, leaving fillers and decoys out of both.

    Args:
        copies: how many processes get each batch.
    """

    def __init__(self, accelerator: Any, copies: int) -> None:
        self._accelerator, self._copies = accelerator, copies
        self._inputs = ModelBatch()
        self._loss = 0.0
        self._tokens = self._samples = 0

    def batches(self, loader: Loader, as_inputs: Callable[[Any, Loader], ModelBatch]) -> Iterator[ModelBatch]:
        before = loader.stats()["delivered"]
        for batch in loader:
            self._inputs = as_inputs(batch, loader)
            yield self._inputs
        self._samples = loader.stats()["delivered"] - before

    def add(self, mean_loss: torch.Tensor | None, tokens: int) -> None:
        if mean_loss is not None and tokens:
            self._loss += mean_loss.item() * tokens
            self._tokens += tokens

    def gather(self, value: Any) -> Any:
        """All ranks' rows of the current batch's tensors."""
        from accelerate.utils import recursively_apply

        return recursively_apply(self._gather_rows, value)

    def completed(self, output: Any, prefix: str, timeout: float) -> Any:
        """The base class's result, with the loss by tokens and the true number of samples."""
        each = Ranks.of_job().gather([self._loss, self._tokens, self._samples], timeout)
        loss, tokens, samples = map(sum, zip(*each, strict=True))
        if tokens:
            output.metrics[f"{prefix}_loss"] = loss / tokens
        return output._replace(num_samples=samples // self._copies)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, inputs = self._accelerator, self._inputs
        tensor = torch.atleast_1d(tensor).as_subclass(torch.Tensor)
        own = len(inputs.rows) if inputs.rows and len(tensor) == len(inputs["input_ids"]) else len(tensor)
        counts = accelerator.gather(torch.tensor([0 if inputs.is_filler else own], device=tensor.device))
        by_process = accelerator.gather(accelerator.pad_across_processes(tensor).contiguous()).chunk(len(counts))
        rows = [each[:count] for each, count in zip(by_process, counts.tolist(), strict=True)]
        return torch.cat(rows[:: self._copies])
