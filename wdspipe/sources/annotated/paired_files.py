"""Annotation files, the images that they belong to, and their splits.

An annotation belongs to the image with its stem: in its own folder, else in the folder whose path differs only by
words such as `labels` and `images`, else anywhere in its split, if no other annotation has that stem.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from wdspipe.shards.class_folders import SPLIT_NAME, is_image_name, walk_files
from wdspipe.sources.base import folders_named
from wdspipe.sources.image_paths import stem_of
from wdspipe.sources.splits import short_name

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


def end_of(name: str) -> str:
    return "/".join(place_of(name).split("/")[-2:])
