"""Annotation files, the images that they belong to, and their splits.

An annotation belongs to the image with its stem: in its own folder, else in the folder whose path differs only by
words such as `labels` and `images`, else anywhere in its split, if no other annotation has that stem.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from wdspipe.shards.class_folders import SPLIT_NAME, is_image_name, walk_files
from wdspipe.sources.base import folders_named
from wdspipe.sources.image_paths import folded_name, stem_of
from wdspipe.sources.layout import Layout
from wdspipe.sources.parsing.text_files import read_text
from wdspipe.sources.splits import OF_OTHER_SPLITS, UNASSIGNED, chosen_splits, short_name

Listing: TypeAlias = dict[str, list[str]]
"""The files in each folder, by the folder's path within the source. That is "" or ends with a slash."""

_ROLE = re.compile(
    r"(jpeg)?images?|imgs?|photos|labels?|ann(o(tation)?)?s?|xmls?|jsons?|txts?|(image|label)_2|labeltxt.*|annfiles",
    re.IGNORECASE,
)
_BESIDE_THE_SET = re.compile(r"(.*/)?(runs/(detect|segment|pose|obb|train|val)|Segmentation(Class|Object)\w*)/")
"""Folders of a model's predictions, which look like labels, and of VOC's masks, which have the images' names."""


class Image(NamedTuple):
    """An image file: the folder in which it was found, and its name there."""

    folder: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"


class ImageAndFile(NamedTuple):
    """An annotation file's name within the source, or None for an image without one, and the images of its name."""

    annotation: str | None
    images: list[Image]

    @property
    def name(self) -> str:
        return self.annotation or self.images[0].name


class ImageIndex:
    """The images in some folders, to be found by the names of their annotations."""

    def __init__(self, listings: Mapping[str, Listing]) -> None:
        self.folders = list(map(Path, listings))
        self.all = [
            Image(folder, prefix + name)
            for folder, listing in listings.items()
            for prefix, names in listing.items()
            for name in filter(is_image_name, names)
        ]
        self._by_place: dict[str, list[Image]] = defaultdict(list)
        self._by_stem: dict[str, list[Image]] = defaultdict(list)
        for image in self.all:
            self._by_place[place_of(image.name)].append(image)
            self._by_stem[stem_of(image.name)].append(image)

    def has_stem_of(self, name: str) -> bool:
        return stem_of(name) in self._by_stem

    def near(self, name: str, *, anywhere: bool = True) -> list[Image]:
        """The images that a file of this name may belong to."""
        images = self._by_place.get(place_of(name), [])
        if anywhere and not images:  # But not in another split, whose image of that name is another.
            images = [image for image in self._by_stem.get(stem_of(name), []) if not _are_apart(name, image.name)]
        if len(images) > 1:
            same = [image for image in images if image.name.rpartition(".")[0] == name.rpartition(".")[0]]
            return same or images
        return images


def listing_of(folder: str | os.PathLike[str], *, top_only: bool = False) -> Listing:
    folders = islice(walk_files(folder), 1 if top_only else None)
    return {prefix: names for prefix, names in folders if not _BESIDE_THE_SET.match(prefix)}


def images_beside(labels: Path) -> Path | None:
    """The usual folder of images for a folder of annotations: `images` for `labels`, `images/val` for `labels/val`."""
    found = folders_named(labels.parent, "images", "JPEGImages", "image_2")
    if _ROLE.fullmatch(labels.parent.name):
        found = [folder / labels.name for folder in folders_named(labels.parent.parent, "images")]
    return next(filter(Path.is_dir, found), None)


def place_of(name: str) -> str:
    """A file's path without its suffix, and without folders such as `labels` and `images`."""
    *folders, _ = name.lstrip("/").split("/")
    return "/".join([*(folder.lower() for folder in folders if not _ROLE.fullmatch(folder)), stem_of(name)])


def split_folder(name: str) -> str | None:
    """The split that a file's folders name. CVAT calls such a folder `obj_train_data`."""
    folders = (folder.removeprefix("obj_").removesuffix("_data") for folder in name.split("/")[:-1])
    return next(filter(SPLIT_NAME.fullmatch, folders), None)


def _are_apart(*names: str) -> bool:
    return len({short_name(split) for name in names if (split := split_folder(name))}) > 1


class PairedSplits:
    """`names` has each split's pairs: those below a folder with its name, or those in a list that is named after it."""

    def __init__(self, pairs: list[ImageAndFile], lists: Iterable[str], source: Layout, root: Path) -> None:
        self._pairs, self._root, self._encoding, self._account = pairs, root, source.options.encoding, source.account
        self.names: dict[str, set[str]] = {}
        for pair in pairs:
            if split := split_folder(pair.name):
                self.names.setdefault(split, set()).add(pair.name)
        listed: dict[str, set[str]] = defaultdict(set)
        for name in lists:
            listed[Path(name).stem] |= self.listed_in(name)
        self.names = {split: names for split, names in (self.names | listed).items() if names}

    def listed_in(self, listing: str) -> set[str]:
        """The pairs that a file names, by ids or by paths that may start on another machine."""
        lines = read_text(self._root / listing, self._encoding).replace("\\", "/").split("\n")
        found, absent = set(), 0
        for line in filter(None, map(str.strip, lines)):
            line = line if is_image_name(line) else f"{line}.jpg"
            alike = self._by_end.get(_end(line)) or self._by_end.get(stem_of(line), [])
            words = set(folded_name(f"{listing}/{line}").split("/"))
            shared = {name: len(words.intersection(folded_name(name).split("/"))) for name in alike}
            best = max(shared.values(), default=0)
            found |= {name for name in alike if shared[name] == best}
            absent += not alike
        self._account.left_out[f"lines of {listing} that name nothing annotated"] = absent
        return found

    def smallest(self) -> dict[str, str]:
        """The smallest split that each pair is in: `val`, and not `trainval`."""
        by_size = sorted(self.names, key=lambda split: -len(self.names[split]))
        return {name: split for split in by_size for name in self.names[split]}

    def choose(self, asked: str | None) -> list[ImageAndFile]:
        """The pairs of `--split`. The others are counted."""
        account, names = self._account, dict(self.names)
        if asked and UNASSIGNED in asked:
            names[UNASSIGNED] = {pair.name for pair in self._pairs}.difference(*self.names.values())
        if not (splits := chosen_splits(asked, names)):
            return self._pairs
        chosen = []
        for pair in self._pairs:
            if any(pair.name in names[split] for split in splits):
                chosen.append(pair)
            elif len(pair.images) == 1:  # It is counted as of another split, and would only hide what is unused.
                account.use([pair.images[0].path])
                account.use([self._root / pair.annotation] if pair.annotation else [])
        account.left_out[f"images {OF_OTHER_SPLITS}"] = len(self._pairs) - len(chosen)
        return chosen

    @cached_property
    def _by_end(self) -> dict[str, list[str]]:
        """By stem, and by folder and stem, since every folder of frames has the same stems."""
        names = defaultdict(list)
        for pair in self._pairs:
            for end in {stem_of(pair.name), _end(pair.name)}:
                names[end].append(pair.name)
        return names


def _end(name: str) -> str:
    return "/".join(place_of(name).split("/")[-2:])
