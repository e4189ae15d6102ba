"""`negatives=`: the classes that can be asked about an image because it has none of them."""

from collections.abc import Iterable, Sequence

from wdspipe.errors import UsageError
from wdspipe.samples.sample import Sample


def checked_classes(classes: Iterable[str] | None) -> list[str]:
    names = list(classes or ())
    if isinstance(classes, str) or not all(isinstance(name, str) and name.strip() for name in names):
        raise UsageError(f'negatives must be a list of class names, such as ["cat", "dog"], not {classes!r:.80}')
    return sorted({name.strip() for name in names})


def absent_from(sample: Sample, classes: Sequence[str]) -> list[str]:
    """Those that the sample names nowhere, even within a word. Only a sample with boxes or points can tell."""
    if not classes or (sample.annotation is None and not sample.pointed):
        return []
    crowds = sample.fields.get("crowds")
    if crowds is None and _has_crowd(sample):  # Shards of an older `convert` do not name its class.
        return []
    words = _folded("\n".join([sample.caption or "", str(crowds or ""), *(one.phrase for one in sample.pointed)]))
    return [name for name in classes if _folded(name) not in words]


def _has_crowd(sample: Sample) -> bool:
    rows = sample.fields.get("annotations")
    return isinstance(rows, list) and any(isinstance(row, dict) and row.get("iscrowd") for row in rows)


def _folded(words: str) -> str:
    return words.casefold().replace("_", " ").replace("-", " ")
