"""What makes any ranks and accumulation give one process's gradient: batches' weights, and sums taken once."""

from collections.abc import Iterable, Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from wdspipe.tasks.batches import Batch, TokenBatch
from wdspipe.tasks.items import NO_LABEL

_GETTERS = torch.overrides.get_default_nowrap_functions()
_not_compiled: Any = getattr(torch, "_disable_dynamo", lambda function: function)
"""A compiled graph takes no subclass of `Tensor`. torch 2.0 has no such decorator."""


class FillerLabels(torch.Tensor):
    """Labels against which the cross-entropy is 0. That of ordinary hidden labels is a mean of nothing, and so NaN."""

    @classmethod
    @_not_compiled  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is cross_entropy and options.get("reduction") == "mean":
            options["reduction"] = "sum"
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **options)
        if function is cross_entropy:
            return result * 0
        # They stay what they are when they are moved, shifted or reshaped, but not when joined with other labels.
        is_same = args and isinstance(args[0], cls) and torch.is_tensor(result) and result.dtype == torch.int64
        return result.as_subclass(cls) if is_same and function not in _GETTERS else result


def teach_nothing(filler: Any) -> None:
    """Hide its tokens' labels. Those of classes keep their values, since metrics and mixup would fail on -100."""
    labels = _fields(filler).get("labels")
    if isinstance(filler, Batch | MutableMapping) and torch.is_tensor(labels) and labels.dtype == torch.int64:
        hidden = (torch.full_like(labels, NO_LABEL) if _are_tokens(filler) else labels).as_subclass(FillerLabels)
        (vars(filler) if isinstance(filler, Batch) else filler)["labels"] = hidden


def learned_count(batch: Any, *, is_shifted: bool | None = None) -> int:
    """What a batch's loss is a mean over: its learned tokens, or else its rows.

    Args:
        is_shifted: the model shifts the labels, and so never learns a row's first. By default, for a `TokenBatch`.
    """
    fields = _fields(batch)
    if _are_tokens(batch):
        is_shifted = isinstance(batch, TokenBatch) if is_shifted is None else is_shifted
        return int((fields["labels"][:, int(is_shifted) :] != NO_LABEL).sum())
    values = batch if isinstance(batch, list | tuple) else fields.values()
    return next((len(value) for value in values if torch.is_tensor(value) and value.ndim), 1)


def _fields(batch: Any) -> Mapping[str, Any]:
    return vars(batch) if isinstance(batch, Batch) else batch if isinstance(batch, Mapping) else {}


def _are_tokens(batch: Any) -> bool:
    fields = _fields(batch)
    labels = fields.get("labels")
    return "input_ids" in fields and torch.is_tensor(labels) and labels.ndim == 2 and labels.dtype == torch.int64


def sum_gradients_once(modules: Iterable[Any]) -> None:
    """transformers 5.27's tensor parallelism sums the gradients of norms such as Qwen3's `q_norm` after accumulating.

    So a step's earlier batches are summed again with each later one. This moves the sum to before the accumulation.
    """
    for module in modules:
        names = [getattr(hook, "__name__", "") for hook in module._forward_pre_hooks.values()]
        if "tp_forward_pre_hook" in names and _move_sums.__name__ not in names:
            module.register_forward_pre_hook(_move_sums)  # Their hook on the module puts theirs on the weights.


def _move_sums(module: torch.nn.Module, arguments: Any) -> None:
    for weight in module.parameters(recurse=False):
        hooks = weight._post_accumulate_grad_hooks or {}
        for key in [key for key, hook in hooks.items() if getattr(hook, "__name__", "") == "_all_reduce_grad"]:
            weight.register_hook(partial(_summed, hooks.pop(key)))


def _summed(sum_in_place: Any, gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient.clone()
    sum_in_place(SimpleNamespace(grad=gradient))
    return gradient
