"""The base of layouts with an annotation file for each image."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import ClassVar

from wdspipe.errors import BadSample, DataError, StorageError, UsageError
from wdspipe.shards.class_folders import class_level
from wdspipe.sources.annotated.paired_files import (
    Image,
    ImageAndFile,
    ImageIndex,
    Listing,
    PairedSplits,
    images_beside,
    listing_of,
)
from wdspipe.sources.base import Options, Record, Rejected
from wdspipe.sources.image_paths import folded_name, stem_of
from wdspipe.sources.layout import BESIDE_IMAGES, Layout, head_of, is_numbers, parsed
from wdspipe.sources.parsing.text_files import read_annotation_text
from wdspipe.sources.splits import UNASSIGNED

_SAMPLED = 20


class PerImage(Layout):
    """A layout gives its `suffix`, `is_annotation` and `parse`. Files, images and splits are found for it.

    `parse` reads a pair's file, adds its shapes to an `Objects`, and makes the record of that and `image_for`.
    """

    priority = BESIDE_IMAGES
    reads = frozenset({"box_format", "split"})
    suffix: ClassVar[str]

    @abstractmethod
    def parse(self, pair: ImageAndFile) -> Iterable[Record]: ...

    @classmethod
    @abstractmethod
    def is_annotation(cls, path: Path, options: Options) -> bool:
        """Whether a file with the layout's suffix has its content."""

    @classmethod
    def claims(cls, path: Path, options: Options) -> bool:
        return path.suffix.lower() == cls.suffix and cls.is_annotation(path, options)

    @classmethod
    def detect(cls, path: Path, options: Options) -> bool:
        if path.is_file():
            return cls.claims(path, options)
        with suppress(StorageError):
            return cls(path, options)._is_what_describes_the_images()
        return False

    def split_lists(self) -> list[str]:
        """The files that list a split's images. Each is named after its split."""
        return []

    def unannotated(self, pairs: list[ImageAndFile]) -> list[ImageAndFile]:
        """The images that are samples although they have no annotation file."""
        return []

    def files(self) -> list[Path]:
        names = [pair.annotation for pair in self._chosen if pair.annotation] + self.split_lists()
        return [self.root / name for name in names]

    def count(self) -> int:
        return len(self._chosen)

    def split_names(self) -> list[str]:
        split_of = self.splits.smallest()
        return sorted({split_of.get(pair.name, UNASSIGNED) for pair in self.pairs})

    def image_folders(self) -> list[Path]:
        return self.images.folders

    def records(self) -> Iterator[Record | Rejected]:
        if not self.pairs:
            raise DataError(f"{self.path} holds no {self.suffix} files in the layout {self.name}")
        split_of = self.splits.smallest()

        def with_split(pair: ImageAndFile) -> Iterator[Record]:
            known = {"split": split_of.get(pair.name)} if split_of else {}
            return (replace(record, info={**known, **(record.info or {})}) for record in self.parse(pair))

        for pair in self._chosen:
            yield from parsed(pair.name, with_split, pair)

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
        return {"": [self.path.name]} if self.is_one_annotation else listing_of(self.root)

    @cached_property
    def is_one_annotation(self) -> bool:
        return self.path.is_file() and self.path.suffix.lower() == self.suffix and self.path.name != "classes.txt"

    @cached_property
    def images(self) -> ImageIndex:
        """Those in the user's folders; else in the source; else, if it has none, in their usual folder beside it."""
        if archives := [folder for folder in self.options.images if not os.path.isdir(folder)]:
            raise UsageError(f"the layout {self.name} pairs files by their names: unpack {archives[0]} first")
        if self.options.images:
            return ImageIndex({os.fspath(folder): listing_of(folder) for folder in self.options.images})
        listing = listing_of(self.root, top_only=True) if self.is_one_annotation else self.listing
        own = ImageIndex({str(self.root): listing})
        if own.all or not (beside := images_beside(self.root)):
            return own
        self.account.assume(f"The source has no images, so they were sought in {beside} (see --images).")
        return ImageIndex({str(beside): listing_of(beside)})

    @cached_property
    def pairs(self) -> list[ImageAndFile]:
        """A file that has neither an image nor the layout's content is no annotation, and stays unused."""
        stems = Counter(map(stem_of, self._annotations))
        pairs = []
        for name in self._annotations:
            images = self.images.near(name, anywhere=stems[stem_of(name)] == 1)
            if images or self.is_annotation(self.root / name, self.options):
                pairs.append(ImageAndFile(name, images))
        return pairs + self.unannotated(pairs)

    @cached_property
    def splits(self) -> PairedSplits:
        return PairedSplits(self.pairs, self.split_lists(), self, self.root)

    @cached_property
    def _chosen(self) -> list[ImageAndFile]:
        return self.splits.choose(self.options.split)

    @cached_property
    def _annotations(self) -> list[str]:
        """The files with the layout's suffix, in folders where one of the first has its content, or all are empty."""
        found, has_content = [], False
        for prefix, files in self.listing.items():
            names = [prefix + name for name in files if name.lower().endswith(self.suffix)]
            filled = list(islice(filter(self._is_filled, names), _SAMPLED))
            if not filled or any(self.is_annotation(self.root / name, self.options) for name in filled):
                found += names
                has_content |= bool(filled)
        return found if has_content or self.options.format else []

    def _is_filled(self, name: str) -> bool:
        with suppress(OSError):
            return os.path.getsize(f"{self.root}/{name}") > 4  # More than a byte-order mark or a line end.
        return False

    @cached_property
    def _taken(self) -> set[Image]:
        return {image for pair in self.pairs for image in pair.images}

    def _is_what_describes_the_images(self) -> bool:
        """Whether these files are the source's annotations, and not a few strays among captions or classes."""
        if not self._annotations:
            return False
        if not self.images.all:
            files = sum(name.lower().endswith(self.suffix) for names in self.listing.values() for name in names)
            return 2 * len(self.pairs) > files or len(self.pairs) > _SAMPLED
        own = sum(bool(pair.annotation and pair.images) for pair in self.pairs)
        alike = self._named_like_images()
        if not own:  # The images that are here may be only plots, or some of those that the annotations name.
            return not any(alike.values()) and len(self.pairs) >= len(self.images.all)
        if own < max(len(names) for suffix, names in alike.items() if suffix != self.suffix):
            return False
        texts = list(islice(filter(self._is_filled, alike[".txt"] + alike[".caption"]), _SAMPLED))
        words = [name for name in texts if not is_numbers(head_of(self.root / name, self.options))]
        captions = sum(not self.claims(self.root / name, self.options) for name in words)
        if texts and 2 * captions >= len(texts) and (self.suffix == ".txt" or own <= len(alike[".txt"])):
            return False
        return 2 * own >= len(self.images.all) or class_level([image.name for image in self.images.all]) is None

    def _named_like_images(self) -> dict[str, list[str]]:
        """By suffix, the files that may describe an image, since they have its stem."""
        alike: dict[str, list[str]] = {".txt": [], ".caption": [], ".xml": [], ".json": []}
        for prefix, names in self.listing.items():
            for name in names:
                suffix = name[name.rfind(".") :].lower()
                if suffix in alike and self.images.has_stem_of(name):
                    alike[suffix].append(prefix + name)
        return alike
