"""`transform=`: the user's own function from a sample to a sample, for loading and for `convert`."""

from __future__ import annotations  # Or naming `np.random` would load it, which a plain `convert` does not need.

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from wdspipe.errors import Skip, StorageError, UsageError, name_of_function, users_fault
from wdspipe.samples.sample import Sample, as_sample

Transform: TypeAlias = Callable[[Sample, "np.random.Generator"], Mapping[str, Any] | None]


def check_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be a function of a sample and a random generator, not {transform!r:.80}")


def transformed(transform: Transform, sample: Sample, rng: np.random.Generator) -> Sample:
    """What the function makes of the sample, under the same key. Raises `Skip` if it leaves the sample out."""
    key = sample.key
    try:
        given = transform(sample, rng)
    except (Skip, StorageError):  # The latter comes of asking for a video that is still in its shard.
        raise
    except Exception as error:
        raise users_fault(transform, key, error) from error
    if given is None:
        raise Skip("filtered", "the transform gave None")
    if not isinstance(given, dict):
        name = name_of_function(transform)
        raise UsageError(f"{name} must give a sample or None, and for sample {key!r} it gave {given!r:.80}")
    return as_sample(given) if given.get("__key__") == key else Sample(given, __key__=key)
