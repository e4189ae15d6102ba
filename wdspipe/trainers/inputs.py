"""A batch as the keywords that `transformers.Trainer` hands a model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from wdspipe.errors import UsageError
from wdspipe.loading.stream import Stream
from wdspipe.tasks.batches import Batch, keys_of
from wdspipe.tasks.models.batch import ModelBatch


class Inputs(dict[str, Any]):
    """A model's keywords, as `compute_loss` gets them.

    Attributes:
        sample_keys, sample_sources, is_filler, address: those of the batch.
        rows: those of a `ModelBatch`, which say where each sample lies.
        weight: what the loss is multiplied by.
    """

    sample_keys: Sequence[str] = ()
    sample_sources: Sequence[str] = ()
    is_filler = False
    address: dict[str, Any] | None = None
    rows: Sequence[Any] = ()
    weight = 1.0

    def with_fields(self, fields: Mapping[str, Any]) -> "Inputs":
        other = Inputs(fields)
        vars(other).update(vars(self))
        return other


def as_inputs(batch: Any, stream: Stream, names: Collection[str] | None = None) -> Inputs:
    """The batch that the stream gave last, as a model's keywords. With `names`, only those fields are kept."""
    if not isinstance(batch, Mapping | Batch):
        raise UsageError(
            f"Trainer needs batches with named fields, not a {type(batch).__name__}: "
            "use loader.map(function) to make each a dict of the model's keywords"
        )
    fields = batch if isinstance(batch, Mapping) else batch.as_dict()
    inputs = Inputs({name: value for name, value in fields.items() if names is None or name in names})
    if names is not None and any(fields.get(name) is not None and name not in inputs for name in ("images", "image")):
        raise UsageError(
            f"the model's forward does not name the images of a {type(batch).__name__}, so it would not get them: "
            "use the task wdspipe.ModelInputs, or rename them with loader.map(function)"
        )
    if fields.get("segment_ids") is not None and "segment_ids" not in inputs and "use_cache" in (names or ()):
        inputs.pop("attention_mask", None)  # With a mask or a cache, transformers ignores where positions restart.
        inputs["use_cache"] = False
    inputs.is_filler, inputs.address = stream.is_filler, stream.address
    if keys_of(batch):
        inputs.sample_keys, inputs.sample_sources = keys_of(batch), getattr(batch, "sample_sources", ())
    elif not stream.is_filler:
        inputs.sample_keys, inputs.sample_sources = stream.last.keys, stream.last.sources
    if isinstance(batch, ModelBatch):
        inputs.rows = batch.rows
    return inputs
