"""`convert --transform`: a record through the user's function, and back as a record."""

import inspect
import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from wdspipe.convert.images import PreparedImage
from wdspipe.convert.samples import encoded, make_members
from wdspipe.convert.settings import Settings
from wdspipe.errors import UsageError
from wdspipe.samples.members import kind_of, member_roles, members
from wdspipe.samples.sample import Sample
from wdspipe.samples.transforms import Transform, transformed
from wdspipe.sources.base import Record, content_digest

UNCHANGED = Settings(image_format="keep")
"""For the images that the function sees. They keep their size, so that a row's coordinates still fit them."""


class RecordTransform:
    """The function gets the sample that a plain conversion would store. Filters and resizing come after it."""

    def __init__(self, function: Transform, settings: Settings) -> None:
        self._function = function
        self._settings = replace(settings, logits=False, tensors=False)

    def __call__(self, record: Record, images: Sequence[PreparedImage], notes: defaultdict[str, int]) -> Record:
        key = str(record.key)
        sample = Sample(make_members(record, images, self._settings, notes), __key__=key)
        rng = np.random.default_rng([self._settings.seed, xxh3_64_intdigest(key.encode(errors="surrogatepass"))])
        sample = Sample(encoded(members(transformed(self._function, sample, rng))))
        if sample.problems:
            raise sample.problems[0]

        # An image that the function left alone is still its file, and need not be staged.
        sources = {image.data: source for image, source in zip(images, record.images, strict=True)}
        roles = member_roles(tuple(sample))
        files = {name: data for name, data in sample.image_files if name and name in roles.own + roles.numbered}
        found: list[bytes | str | Path] = [sources.get(data, data) for data in files.values()]
        return Record(
            image=found[0] if found else None,
            more_images=found[1:],
            suffix=next(map(kind_of, files), None),
            info=None,
            members={name: value for name, value in sample.items() if name not in files},
            key=key,
            where=record.where,
        )


def check_travels(transform: object) -> None:
    """Refuse a function that cannot be sent to worker processes."""
    try:
        pickle.dumps(transform)
    except (pickle.PicklingError, AttributeError, TypeError):
        raise UsageError(
            "workers cannot get this transform: define it at a module's top level, or pass workers=0"
        ) from None


def code_digest(function: Transform) -> str:
    """Of the file that defines it, so that a rerun notices an edit."""
    module = inspect.getmodule(getattr(function, "func", function))
    return content_digest(getattr(module, "__file__", None) or "")
