"""Flickr30k Entities: `Sentences/ID.txt` with marked phrases, and `Annotations/ID.xml` with their boxes."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.shards.class_folders import SPLIT_NAME
from wdspipe.sources.annotated.voc import corners_of, size_in_xml
from wdspipe.sources.base import Options, Record, Rejected, folders_named
from wdspipe.sources.layout import CONTAINER, Layout, parsed
from wdspipe.sources.parsing.text_files import read_annotation_text, read_text, suffix_of
from wdspipe.sources.parsing.xml_files import read_xml
from wdspipe.sources.splits import UNASSIGNED, splits_meant

_PHRASE = re.compile(r"\[/EN#(\d+)((?:/[^\s\]]*)*)\s+([^\[\]]*?)\s*\]")


class FlickrEntities(Layout):
    name = "flickr30k-entities"
    read_fields = "sentence phrases"
    priority = CONTAINER
    reads = frozenset({"box_format", "split"})

    def __init__(self, location: str | Path, options: Options) -> None:
        super().__init__(location, options)
        root = _root(self.path)
        if not self.path.is_dir():
            if root != self.path:
                raise UsageError(f"{self.path} is one photo's part of Flickr30k Entities: name {root}")
            raise UsageError(f"{location} is a file, and the format {self.name} is a folder")
        self.path = root

    @classmethod
    def detect(cls, path: Path, options: Options) -> bool:
        root = _root(path)
        is_part = path.is_dir() or suffix_of(path) in (".txt", ".xml")
        return is_part and bool(folders_named(root, "Sentences") and folders_named(root, "Annotations"))

    def files(self) -> list[Path]:
        annotations = [path for photo, path in self._annotations.items() if photo in self._sentences]
        return [*self._sentences.values(), *annotations]

    def count(self) -> int:
        return 5 * len(self._sentences)

    def image_folders(self) -> list[Path]:
        return [self.path, *folders_named(self.path.parent, "flickr30k-images", "flickr30k_images")]

    def split_names(self) -> list[str]:
        return list(dict.fromkeys(self._listed.get(photo, UNASSIGNED) for photo in self._sentences))

    def records(self) -> Iterator[Record | Rejected]:
        for photo, path in self._sentences.items():
            yield from parsed(f"{path.parent.name}/{path.name}", self._photo, photo, path)

    @cached_property
    def _sentences(self) -> dict[str, Path]:
        sentences = self._listing("Sentences", ".txt")
        if self.options.split is None:
            return sentences
        if self.options.split == UNASSIGNED:
            return {photo: path for photo, path in sentences.items() if photo not in self._listed}
        lists = {path.stem: path for path in self.path.glob("*.txt")}
        if not (splits := splits_meant(self.options.split, lists)):
            raise UsageError(f"{self.path / self.options.split}.txt does not exist: --split names a file of photo ids")
        wanted = set()
        for listed in (lists[split] for split in splits):
            wanted |= (ids := set(read_text(listed).split()))
            self.account.use([listed])
            self.account.left_out[f"ids of {listed.name} that have no sentences"] = len(ids - sentences.keys())
        return {photo: path for photo, path in sentences.items() if photo in wanted}

    @cached_property
    def _listed(self) -> dict[str, str]:
        """The split of each photo that a list such as `train.txt` names."""
        lists = [path for path in sorted(self.path.glob("*.txt")) if SPLIT_NAME.fullmatch(path.stem)]
        return {photo: path.stem for path in lists for photo in read_text(path).split()}

    @cached_property
    def _annotations(self) -> dict[str, Path]:
        return self._listing("Annotations", ".xml")

    def _listing(self, name: str, suffix: str) -> dict[str, Path]:
        folders = folders_named(self.path, name)
        if not folders:
            raise UsageError(f"{self.path} has no folder {name}")
        paths = sorted(folders[0].iterdir())
        return {path.stem: path for path in paths if path.suffix.lower() == suffix and path.name[0] != "."}

    def _photo(self, photo: str, path: Path) -> Iterator[Record | Rejected]:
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
        if photo not in self._annotations:
            raise BadSample("missing annotation", f"there is no Annotations/{photo}.xml")
        root = read_xml(self._annotations[photo], self.options.encoding)
        chains: dict[str, list[Any]] = {}
        for thing in root.iterfind("object"):
            for box in thing.iterfind("bndbox"):
                for chain in {(name.text or "").strip() for name in thing.iterfind("name")} - {"0"}:
                    chains.setdefault(chain, []).append(corners_of(box))
        return size_in_xml(root), chains


def _root(path: Path) -> Path:
    """The data set's folder, from one of its two folders of annotations or a file in them."""
    folder = path if path.is_dir() else path.parent
    is_inner = folder.name.lower() in ("sentences", "annotations") and not folders_named(folder, "Sentences")
    return folder.parent if is_inner else path


def _unmark(line: str) -> tuple[str, list[dict[str, Any]]]:
    caption, phrases, end = "", [], 0
    for mark in _PHRASE.finditer(line):
        caption += line[end : mark.start()]
        span = [len(caption), len(caption) + len(mark[3])]
        phrases.append({"chain": mark[1], "types": mark[2].split("/")[1:], "span": span})
        caption += mark[3]
        end = mark.end()
    return caption + line[end:], phrases
