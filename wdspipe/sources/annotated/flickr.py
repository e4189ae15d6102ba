"""Flickr30k Entities: `Sentences/ID.txt` with marked phrases, and `Annotations/ID.xml` with their boxes."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.shards.class_folders import SPLIT_NAME
from wdspipe.sources.annotated.per_image import ImageAndFile, PerImage
from wdspipe.sources.annotated.shape_files import corners_of, size_in_xml
from wdspipe.sources.base import Record, Rejected, folders_named
from wdspipe.sources.parsing.text_files import read_annotation_text, suffix_of
from wdspipe.sources.parsing.xml_files import read_xml

_PHRASE = re.compile(r"\[/EN#(\d+)((?:/[^\s\]]*)*)\s+([^\[\]]*?)\s*\]")


class FlickrEntities(PerImage):
    """A photo's sentences stand for it. Its image is sought by name, and so may lie in an archive."""

    name = "flickr30k-entities"
    read_fields = "sentence phrases"
    suffix = ".txt"

    def fits(self) -> bool:
        is_part = self.path.is_dir() or suffix_of(self.path) in (".txt", ".xml")
        return is_part and bool(folders_named(self.root, "Sentences") and folders_named(self.root, "Annotations"))

    def is_annotation(self, path: Path) -> bool:
        return False  # One photo's file is no source.

    def files(self) -> Iterator[Path]:
        yield from super().files()
        photos = (Path(pair.name).stem for pair in self.chosen)
        yield from (self.root / self._box_files[photo] for photo in photos if photo in self._box_files)

    def count(self) -> int:
        return 5 * super().count()

    def image_folders(self) -> list[Path]:
        return [self.root, *folders_named(self.root.parent, "flickr30k-images", "flickr30k_images")]

    def split_lists(self) -> list[str]:
        """Files of photo ids, such as `train.txt`, or of any name that `--split` gives."""
        asked = (self.options.split or "").split(",")
        lists = sorted(self.root.glob("*.txt"))
        return [path.name for path in lists if SPLIT_NAME.fullmatch(path.stem) or path.stem in asked]

    @cached_property
    def root(self) -> Path:
        """The data set's folder, from one of its two folders of annotations or a file in them."""
        folder = self.path if self.path.is_dir() else self.path.parent
        is_inner = folder.name.lower() in ("sentences", "annotations") and not folders_named(folder, "Sentences")
        return folder.parent if is_inner else self.path

    @cached_property
    def pairs(self) -> list[ImageAndFile]:
        if self.path.is_file() and self.root != self.path:
            raise UsageError(f"{self.path} is one photo's part of Flickr30k Entities: name {self.root}")
        return [ImageAndFile(name, []) for name in self._by_photo("Sentences", ".txt").values()]

    @cached_property
    def _box_files(self) -> dict[str, str]:
        return self._by_photo("Annotations", ".xml")

    def _by_photo(self, name: str, suffix: str) -> dict[str, str]:
        if not (folders := folders_named(self.root, name)):
            raise UsageError(f"{self.root} has no folder {name}")
        paths = (path for path in sorted(folders[0].iterdir()) if path.suffix.lower() == suffix and path.name[0] != ".")
        return {path.stem: f"{folders[0].name}/{path.name}" for path in paths}

    def parse(self, pair: ImageAndFile) -> Iterator[Record | Rejected]:
        photo = (path := self.root / pair.name).stem
        lines = enumerate(read_annotation_text(path, self.options.encoding).split("\n"), 1)
        sentences = [(f"line {number}", line.strip()) for number, line in lines if line.strip()]
        if not sentences:
            raise BadSample("no caption")
        try:
            size, chains = self._boxes(photo)
        except BadSample as error:
            yield from (Rejected(where, error.reason, error.detail) for where, _ in sentences)
            return
        mentioned = {mark[1] for _, line in sentences for mark in _PHRASE.finditer(line)}
        boxes = {tuple(box) for own in chains.values() for box in own}
        unmentioned = len(boxes - {tuple(box) for chain in mentioned for box in chains.get(chain, ())})
        for index, (where, line) in enumerate(sentences):
            caption, phrases = _unmark(line)
            if "[/EN#" in caption:
                yield Rejected(where, "bad span", "a phrase's mark is not closed")
                continue
            pairs = [(box, phrase["span"]) for phrase in phrases for box in chains.get(phrase["chain"], ())]
            yield Record(
                image=f"{photo}.jpg",
                caption=caption,
                boxes=[box for box, _ in pairs],
                box_format="voc",
                spans=[span for _, span in pairs],
                size=size,
                info={"sentence": index, "phrases": phrases},
                where=where,
                notes={"boxes that no sentence mentions, which are left out": 0 if index else unmentioned},
            )

    def _boxes(self, photo: str) -> tuple[tuple[float, float] | None, dict[str, list[Any]]]:
        """The stated size, and each chain's boxes. Chain 0 is for phrases that name nothing visible."""
        if photo not in self._box_files:
            raise BadSample("missing annotation", f"there is no Annotations/{photo}.xml")
        root = read_xml(self.root / self._box_files[photo], self.options.encoding)
        chains: dict[str, list[Any]] = {}
        for thing in root.iterfind("object"):
            for box in thing.iterfind("bndbox"):
                for chain in {(name.text or "").strip() for name in thing.iterfind("name")} - {"0"}:
                    chains.setdefault(chain, []).append(corners_of(box))
        return size_in_xml(root), chains


def _unmark(line: str) -> tuple[str, list[dict[str, Any]]]:
    caption, phrases, end = "", [], 0
    for mark in _PHRASE.finditer(line):
        caption += line[end : mark.start()]
        span = [len(caption), len(caption) + len(mark[3])]
        phrases.append({"chain": mark[1], "types": mark[2].split("/")[1:], "span": span})
        caption += mark[3]
        end = mark.end()
    return caption + line[end:], phrases
