"""`--split`: which of a source's own splits it means, be they files, folders, lists or a column's values."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from wdspipe.errors import UsageError
from wdspipe.sources.base import SPLITS
from wdspipe.sources.image_paths import folded_name

UNASSIGNED = "unassigned"
"""The split of whatever a source with splits puts in none."""
OF_OTHER_SPLITS = "of other splits"

_SHORT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")


class SplitsApart(UsageError):
    """A source whose splits lie in files of their own, so that only one can be open at a time."""

    def __init__(self, origin: object, names: Collection[str]) -> None:
        super().__init__(f"choose with --split from the splits in {origin}: {', '.join(names)}")
        self.names = list(names)


def splits_in_names(names: Collection[str]) -> list[str]:
    """The split of each file, if that is all that their names differ in. Otherwise none."""
    found = [[word for word in map(str.lower, _WORD.findall(name)) if word in SPLITS] for name in names]
    splits = [words[0] for words in found if len(set(words)) == 1]
    if len(set(map(short_name, splits))) < len(names):
        return []
    rests = {name.lower().replace(split, "") for name, split in zip(names, splits, strict=True)}
    return splits if len(rests) == 1 else []


def short_name(split: object) -> str:
    """`Validation`, `valid` and `val` are one name."""
    name = "" if split is None else folded_name(str(split)).strip(" .")
    return _SHORT_NAMES.get(name, name or UNASSIGNED)


def splits_meant(asked: str | None, names: Collection[str]) -> list[str]:
    """The source's own names for `--split`, where `val` also finds a lone `val2017`. Empty unless each is found."""
    if asked and asked in names:
        return [asked]
    found = []
    for wanted in asked.split(",") if asked else ():
        alike = [name for name in names if name == wanted] or [n for n in names if short_name(n) == short_name(wanted)]
        alike = alike or [name for name in names if short_name(re.sub(r"[-_ ]?\d+$", "", name)) == short_name(wanted)]
        if len(alike) != 1:
            return []
        found += alike
    return list(dict.fromkeys(found))


def files_meant(asked: str | None, names: Mapping[Path, str]) -> list[Path]:
    """The files whose names have a word for `--split`, such as `val` in `captions_val2017.json`."""
    split = (asked or "").lower()
    words = {path: set(map(str.lower, _WORD.findall(name))) for path, name in names.items()}
    meant = splits_meant(split, {word for own in words.values() for word in own})
    named = [path for path in names if words[path].intersection(meant)]
    if split and not named:  # Such as `val2017`. But `val` is not `trainval`.
        named = [path for path in names if re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", names[path].lower())]
    return named


def chosen_splits(asked: str | None, names: Collection[str]) -> list[str]:
    """Those of these splits that `--split` names. Without it there are none."""
    if asked and not splits_meant(asked, names):
        named = [name for name in names if name != UNASSIGNED]
        only = f"only {', '.join(named)}" if named else "nor any other"
        raise UsageError(f"the source has no split {asked!r}, {only}")
    return splits_meant(asked, names)
