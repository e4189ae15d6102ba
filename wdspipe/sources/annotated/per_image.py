"""The base of layouts with an annotation file for each image. It finds the files, their images and their splits.

An annotation belongs to the image with its stem: in its own folder, else in the folder whose path differs only by
words such as `labels` and `images`, else anywhere in its split, if no other annotation has that stem.
"""

import os
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import ClassVar, NamedTuple

from wdspipe.errors import BadSample, DataError, StorageError, UsageError
from wdspipe.shards.class_folders import SPLIT_NAME, class_level, is_image_name, walk_files
from wdspipe.sources.base import Record, Rejected, folders_named
from wdspipe.sources.image_paths import file_size, folded_name, stem_of
from wdspipe.sources.layout import Layout, Listing, is_numbers, parsed
from wdspipe.sources.parsing.text_files import read_annotation_text, read_text
from wdspipe.sources.splits import OF_OTHER_SPLITS, UNASSIGNED, chosen_splits, short_name

_ROLE = re.compile(
    r"(jpeg)?images?|imgs?|photos|labels?|ann(o(tation)?)?s?|xmls?|jsons?|txts?|(image|label)_2|labeltxt.*|annfiles",
    re.IGNORECASE,
)
_BESIDE_THE_SET = re.compile(r"(.*/)?(runs/(detect|segment|pose|obb|train|val)|Segmentation(Class|Object)\w*)/")
"""Folders of a model's predictions, which look like labels, and of VOC's masks, which have the images' names."""

_SAMPLED = 20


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
            self._by_place[_place_of(image.name)].append(image)
            self._by_stem[stem_of(image.name)].append(image)

    def has_stem_of(self, name: str) -> bool:
        return stem_of(name) in self._by_stem

    def near(self, name: str, *, anywhere: bool = True) -> list[Image]:
        """The images that a file of this name may belong to."""
        images = self._by_place.get(_place_of(name), [])
        if anywhere and not images:  # But not in another split, whose image of that name is another.
            images = [image for image in self._by_stem.get(stem_of(name), []) if not _are_apart(name, image.name)]
        if len(images) > 1:
            same = [image for image in images if image.name.rpartition(".")[0] == name.rpartition(".")[0]]
            return same or images
        return images


class PerImage(Layout):
    """A layout gives its `suffix`, `is_annotation` and `parse`. Files, images and splits are found for it.

    `parse` reads a pair's file, adds its shapes to an `Objects`, and makes the record of that and `image_for`.
    """

    reads = frozenset({"box_format", "split"})
    suffix: ClassVar[str]

    @abstractmethod
    def parse(self, pair: ImageAndFile) -> Iterable[Record | Rejected]: ...

    @abstractmethod
    def is_annotation(self, path: Path) -> bool:
        """Whether a file with the layout's suffix has its content."""

    def claims(self) -> bool:
        return self.path.suffix.lower() == self.suffix and self.is_annotation(self.path)

    def fits(self) -> bool:
        with suppress(StorageError):
            return self.claims() if self.path.is_file() else self._is_what_describes_the_images()
        return False

    def split_lists(self) -> list[str]:
        """The files that list a split's images. Each is named after its split."""
        return []

    def unannotated(self, pairs: list[ImageAndFile]) -> list[ImageAndFile]:
        """The images that are samples although they have no annotation file."""
        return []

    def files(self) -> Iterator[Path]:
        yield from (self.root / pair.annotation for pair in self.chosen if pair.annotation)
        yield from (self.root / name for name in self.split_lists())

    def count(self) -> int:
        return len(self.chosen)

    def split_names(self) -> list[str]:
        return sorted({self._split_of(pair) or UNASSIGNED for pair in self.pairs})

    def image_folders(self) -> list[Path]:
        return self.images.folders

    def records(self) -> Iterator[Record | Rejected]:
        if not self.pairs:
            raise DataError(f"{self.path} holds no {self.suffix} files in the layout {self.name}")
        for pair in self.chosen:
            for record in parsed(pair.name, self.parse, pair):
                if self.splits and isinstance(record, Record):
                    record.info = {"split": self._split_of(pair), **(record.info or {})}
                yield record

    def lines_of(self, pair: ImageAndFile) -> list[str]:
        """The lines that are not blank in an annotation file of text."""
        text = read_annotation_text(f"{self.root}/{pair.annotation}", self.options.encoding) if pair.annotation else ""
        return [line.strip() for line in text.split("\n") if line.strip()]

    def image_for(self, pair: ImageAndFile, stated: str = "") -> tuple[str | Path, dict[str, str]]:
        """The image, and its name for the `json` member. The name that the annotation states settles what the file's
        own name does not: renaming files leaves stale ones behind.
        """
        base = stated.strip().replace("\\", "/").rpartition("/")[2]
        images = pair.images
        if base and len(images) != 1:
            others = images or self.images.near(pair.name.rpartition("/")[0] + "/" + base)
            exact = [image for image in others if folded_name(image.name.rpartition("/")[2]) == folded_name(base)]
            images = exact or others
            if not pair.images and any(image in self._taken for image in images):
                raise BadSample("missing image", f"it names {base}, which has an annotation of its own")
        elif base and stem_of(base) != stem_of(pair.name) and self.images.has_stem_of(base):
            self.account.assume("Where an annotation names another image, it is for the one with its file's name.")
        if len(images) > 1:
            raise BadSample("ambiguous image", f"{images[0].name} and {images[1].name} both have its name")
        if not images:
            raise BadSample("missing image", base)
        return Path(images[0].path), {"image": images[0].name}

    @cached_property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def listing(self) -> Listing:
        return {"": [self.path.name]} if self.is_one_annotation else _listing_of(self.root)

    @cached_property
    def is_one_annotation(self) -> bool:
        return self.path.is_file() and self.path.suffix.lower() == self.suffix and self.path.name != "classes.txt"

    @cached_property
    def images(self) -> ImageIndex:
        """Those in the user's folders; else in the source; else, if it has none, in their usual folder beside it."""
        if archives := [folder for folder in self.options.images if not os.path.isdir(folder)]:
            raise UsageError(f"the layout {self.name} pairs files by their names: unpack {archives[0]} first")
        if self.options.images:
            return ImageIndex({os.fspath(folder): _listing_of(folder) for folder in self.options.images})
        listing = _listing_of(self.root, top_only=True) if self.is_one_annotation else self.listing
        own = ImageIndex({str(self.root): listing})
        if own.all or not (beside := _images_beside(self.root)):
            return own
        self.account.assume(f"The source has no images, so they were sought in {beside} (see --images).")
        return ImageIndex({str(beside): _listing_of(beside)})

    @cached_property
    def pairs(self) -> list[ImageAndFile]:
        """A file that has neither an image nor the layout's content is no annotation, and stays unused."""
        stems = Counter(map(stem_of, self._annotations))
        pairs = []
        for name in self._annotations:
            images = self.images.near(name, anywhere=stems[stem_of(name)] == 1)
            if images or self.is_annotation(self.root / name):
                pairs.append(ImageAndFile(name, images))
        return pairs + self.unannotated(pairs)

    @cached_property
    def splits(self) -> dict[str, set[str]]:
        """The names of each split's pairs: those below a folder with its name, or in a list that is named after it."""
        below, listed = defaultdict(set), defaultdict(set)
        for pair in self.pairs:
            if split := _split_folder(pair.name):
                below[split].add(pair.name)
        for name in self.split_lists():
            listed[Path(name).stem].update(self.listed_in(name))
        return {split: names for split, names in (below | listed).items() if names}

    def listed_in(self, listing: str) -> set[str]:
        """The pairs that a file names, by ids or by paths that may start on another machine."""
        lines = read_text(self.root / listing, self.options.encoding).replace("\\", "/").split("\n")
        found, absent = set(), 0
        for line in filter(None, map(str.strip, lines)):
            line = line if is_image_name(line) else f"{line}.jpg"
            alike = self._by_end.get(_end_of(line)) or self._by_end.get(stem_of(line), [])
            words = set(folded_name(f"{listing}/{line}").split("/"))
            shared = {name: len(words.intersection(folded_name(name).split("/"))) for name in alike}
            best = max(shared.values(), default=0)
            found |= {name for name in alike if shared[name] == best}
            absent += not alike
        self.account.left_out[f"lines of {listing} that name nothing annotated"] = absent
        return found

    @cached_property
    def _by_end(self) -> dict[str, list[str]]:
        """By stem, and by folder and stem, since every folder of frames has the same stems."""
        names = defaultdict(list)
        for pair in self.pairs:
            for end in {stem_of(pair.name), _end_of(pair.name)}:
                names[end].append(pair.name)
        return names

    def _split_of(self, pair: ImageAndFile) -> str | None:
        """The smallest that it is in: `val`, and not `trainval`."""
        holders = [split for split in reversed(self.splits) if pair.name in self.splits[split]]
        return min(holders, key=lambda split: len(self.splits[split]), default=None)

    @cached_property
    def chosen(self) -> list[ImageAndFile]:
        """The pairs of `--split`. The others are counted."""
        if not self.options.split:
            return self.pairs
        names = self.splits | {UNASSIGNED: {pair.name for pair in self.pairs if not self._split_of(pair)}}
        splits, chosen = chosen_splits(self.options.split, names), []
        for pair in self.pairs:
            if any(pair.name in names[split] for split in splits):
                chosen.append(pair)
            elif len(pair.images) == 1:  # It is counted as of another split, and would only hide what is unused.
                self.account.use([pair.images[0].path, f"{self.root}/{pair.name}"])
        self.account.left_out[f"images {OF_OTHER_SPLITS}"] = len(self.pairs) - len(chosen)
        return chosen

    @cached_property
    def _annotations(self) -> list[str]:
        """The files with the layout's suffix, in folders where one of the first has its content, or all are empty."""
        found, has_content = [], False
        for prefix, files in self.listing.items():
            names = [prefix + name for name in files if name.lower().endswith(self.suffix)]
            filled = list(islice(filter(self._is_filled, names), _SAMPLED))
            if not filled or any(self.is_annotation(self.root / name) for name in filled):
                found += names
                has_content |= bool(filled)
        return found if has_content or self.options.format else []

    def _is_filled(self, name: str) -> bool:
        return file_size(f"{self.root}/{name}") > 4  # More than a byte-order mark or a line end.

    @cached_property
    def _taken(self) -> set[Image]:
        return {image for pair in self.pairs for image in pair.images}

    def _is_what_describes_the_images(self) -> bool:
        """Whether these files are the source's annotations, and not a few strays among captions or classes."""
        if not self._annotations:
            return False
        if not self.images.all:
            files = sum(name.lower().endswith(self.suffix) for name in self.listed_files())
            return 2 * len(self.pairs) > files or len(self.pairs) > _SAMPLED
        own = sum(bool(pair.annotation and pair.images) for pair in self.pairs)
        alike = self._named_like_images()
        if not own:  # The images that are here may be only plots, or some of those that the annotations name.
            return not any(alike.values()) and len(self.pairs) >= len(self.images.all)
        if own < max(len(names) for suffix, names in alike.items() if suffix != self.suffix):
            return False
        texts = list(islice(filter(self._is_filled, alike[".txt"] + alike[".caption"]), _SAMPLED))
        words = [name for name in texts if not is_numbers(self.head(self.root / name))]
        captions = sum(not type(self)(self.root / name, self.options).claims() for name in words)
        if texts and 2 * captions >= len(texts) and (self.suffix == ".txt" or own <= len(alike[".txt"])):
            return False
        return 2 * own >= len(self.images.all) or class_level([image.name for image in self.images.all]) is None

    def _named_like_images(self) -> dict[str, list[str]]:
        """By suffix, the files that may describe an image, since they have its stem."""
        alike: dict[str, list[str]] = {".txt": [], ".caption": [], ".xml": [], ".json": []}
        for name in self.listed_files():
            if (suffix := name[name.rfind(".") :].lower()) in alike and self.images.has_stem_of(name):
                alike[suffix].append(name)
        return alike


def _listing_of(folder: str | os.PathLike[str], *, top_only: bool = False) -> Listing:
    folders = islice(walk_files(folder), 1 if top_only else None)
    return {prefix: names for prefix, names in folders if not _BESIDE_THE_SET.match(prefix)}


def _images_beside(labels: Path) -> Path | None:
    """The usual folder of images for a folder of annotations: `images` for `labels`, `images/val` for `labels/val`."""
    found = folders_named(labels.parent, "images", "JPEGImages", "image_2")
    if _ROLE.fullmatch(labels.parent.name):
        found = [folder / labels.name for folder in folders_named(labels.parent.parent, "images")]
    return next(filter(Path.is_dir, found), None)


def _place_of(name: str) -> str:
    """A file's path without its suffix, and without folders such as `labels` and `images`."""
    *folders, _ = name.lstrip("/").split("/")
    return "/".join([*(folder.lower() for folder in folders if not _ROLE.fullmatch(folder)), stem_of(name)])


def _split_folder(name: str) -> str | None:
    """The split that a file's folders name. CVAT calls such a folder `obj_train_data`."""
    folders = (folder.removeprefix("obj_").removesuffix("_data") for folder in name.split("/")[:-1])
    return next(filter(SPLIT_NAME.fullmatch, folders), None)


def _are_apart(*names: str) -> bool:
    return len({short_name(split) for name in names if (split := _split_folder(name))}) > 1


def _end_of(name: str) -> str:
    return "/".join(_place_of(name).split("/")[-2:])
