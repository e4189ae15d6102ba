"""What became of the parts of a source that are no records: its files, the rows of other splits, and its unknowns."""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from wdspipe.errors import StorageError
from wdspipe.shards.class_folders import is_image_name, is_visible, walk_files
from wdspipe.sources.image_paths import UNREADABLE_IMAGES
from wdspipe.storage.urls import without_signatures

_MOST_FIELDS = 1000


class Account:
    """What a source used, left out and assumed. A source may be read twice, so each entry bears repeating.

    Nothing has to report a file as unused: every file is, until something says that it was used.

    Attributes:
        folder: SOURCE, if that is a folder. All its files belong to the source. Otherwise only the images do that
            lie beside one that was used.
        assumed: sentences that say what the source left open and how it was settled.
        left_out: counts, by reason, of what is neither a record nor rejected. Assign them, and never add to them.
        read_fields: the names of those fields that went into the samples' images, words, boxes or classes.
    """

    def __init__(self, read_fields: Iterable[str] = ()) -> None:
        self.folder: Path | None = None
        self.assumed: list[str] = []
        self.left_out: dict[str, int] = {}
        self.read_fields: set[str] = {*read_fields, "image", "images", "split"}
        self._fields: dict[str, None] = {}
        self._used = array("q")  # Hashes, at 8 bytes a file.
        self._parents: dict[str, str] = {}

    def assume(self, sentence: str) -> None:
        if (sentence := without_signatures(sentence)) not in self.assumed:
            self.assumed.append(sentence)

    def see(self, fields: Iterable[str]) -> None:
        """Note the names of a row's fields. Like a file, each is unread until something says otherwise."""
        if len(self._fields) < _MOST_FIELDS:
            self._fields.update(dict.fromkeys(fields))

    def unread(self) -> list[str]:
        return [str(name) for name in self._fields if name not in self.read_fields]

    def use(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Mark files as used or as rejected by name."""
        for path in paths:
            parent, _, name = os.fspath(path).rpartition("/")
            if parent not in self._parents:
                self._parents[parent] = os.path.realpath(parent or os.path.dirname(path))
            self._used.append(hash((self._parents[parent], name)))

    def go_on_from(self, other: "Account") -> None:
        """Take over the files that another split of the same source has used."""
        self._used.extend(other._used)
        self._parents |= other._parents

    def unused(self, annotations: Iterable[Path]) -> dict[str, list[str]]:
        """The names of the other files that no sample used, by suffix. Every record must have been read by now."""
        image_folders = sorted(set(self._parents.values()))
        self.use(annotations)
        used = np.sort(np.frombuffer(self._used, np.int64))
        unused, seen = defaultdict(list), set()
        for real, prefix, names in self._listings(image_folders):
            if real in seen or not names:
                continue
            seen.add(real)
            hashes = np.array([hash((real, name)) for name in names], np.int64)
            is_used = np.searchsorted(used, hashes, "right") > np.searchsorted(used, hashes, "left")
            for number in np.flatnonzero(~is_used):
                suffix = os.path.splitext(names[number])[1].lower() or "no suffix"
                unused[suffix].append(prefix + names[number])
        return unused

    def _listings(self, image_folders: list[str]) -> Iterator[tuple[str, str, list[str]]]:
        """The source's folders: where each really is, what to call it, and its files."""
        if self.folder:
            try:
                for prefix, names in walk_files(self.folder):
                    yield os.path.realpath(self.folder / prefix), prefix, names
            except StorageError as error:
                self.assume(f"Not all unused files are counted: {error}")
        for folder in image_folders:
            with suppress(OSError):  # A folder may give its files and not their names.
                names = sorted(filter(is_visible, os.listdir(folder)))
                images = [name for name in names if is_image_name(name) or name.lower().endswith(UNREADABLE_IMAGES)]
                yield folder, os.path.basename(folder) + "/", images
