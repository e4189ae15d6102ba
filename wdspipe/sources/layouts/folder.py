"""A folder of images or videos: each beside its `.txt` or `.json`, or in class folders, or with nothing else."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.media.decoding import decode_pil
from wdspipe.samples.dialects.rows import has_turns, turns_field
from wdspipe.shards.class_folders import SPLIT_NAME, class_level, images_of_other_splits, is_image_name, walk_files
from wdspipe.shards.members import is_video_name
from wdspipe.shards.tables.roles import Schema
from wdspipe.sources.annotated.yolo import Yolo
from wdspipe.sources.base import Record, Rejected, content_digest, digest_of
from wdspipe.sources.image_paths import file_size, is_medium_name, read_file, stem_of
from wdspipe.sources.layout import ABOUT_THE_SET, COLUMN_OPTIONS, Layout, is_numbers, parsed, required_caption
from wdspipe.sources.layouts.conversations import conversation_record
from wdspipe.sources.parsing.json_files import TableRow, read_json
from wdspipe.sources.parsing.text_files import read_annotation_text, suffix_of
from wdspipe.sources.tables.columns import Columns, names_in
from wdspipe.sources.tables.questions import Questions
from wdspipe.sources.tables.table import are_conversations, check_questions

_TEXT_SUFFIXES = (".txt", ".caption")
_MAY_ANNOTATE = tuple(".txt .caption .xml .json .jsonl .ndjson .csv .tsv .token .yaml .yml .pts".split())
_CANNOT_BE_SEEN_INTO = tuple(".xlsx .xls .ods .mat .tfrecord".split())
_ANNOTATION_FIELD = re.compile(
    r'"(annotations|bbox|bboxes|regions|caption|captions)"\s*:|"(role|from)"\s*:\s*"(user|human)"|<bndbox>'
)
_TURNS = re.compile(r'"(role|from)"\s*:\s*"(user|human)"')
_SHAPES = re.compile(r'"(annotations|objects|regions|shapes|labels)"\s*:\s*\[\s*\{')
_WORD = re.compile(r"""[^\s"'<>,;:|/\\=#()]+""")
_LEADING_ID = re.compile(r'^"?([^\s",;|]+)"?[ \t,;|]+\S', re.MULTILINE)
_QUOTED = re.compile(r'[">]([^"<>\s]+)["<]')
_MOST_EXAMINED = 200

_MASK_WORD = re.compile(
    r"(?<![a-z])(masks?|seg|segmentation\w*|semantic|instances?|panoptic|labels?|annotations?|parts|trimaps?|gt\w*"
    r"|ground.?truth)(?![a-z])"
)
_EXAMINED_MASKS = 5


class _ImageFile(NamedTuple):
    """Names relative to the folder."""

    name: str
    text: str | None
    json: str | None


class ImageFolder(Layout):
    name = "folder"
    reads = COLUMN_OPTIONS

    def fits(self) -> bool:
        """A few videos among texts do not make those their captions."""
        videos = others = 0
        for _, files in walk_files(self.path) if self.path.is_dir() else ():
            if any(map(is_image_name, files)):
                return True
            stems = {stem_of(name) for name in files if is_medium_name(name)}
            videos, others = videos + len(stems), others + sum(stem_of(name) not in stems for name in files)
        return videos > 0 and videos >= others

    def files(self) -> Iterator[Path]:
        beside = (name for image in self._images for name in (image.text, image.json) if name)
        return (self.path / name for name in chain(beside, self._orphans))

    def count(self) -> int:
        return len(self._images) + len(self._orphans)

    def split_names(self) -> list[str]:
        """The folders at the first level that has several, where they are named for splits."""
        folders = {tuple(image.name.split("/")[:-1]) for image in self._images}
        levels = (set(names) for names in zip(*(folders - {()}), strict=False))
        names = next((names for names in levels if len(names) > 1), set())
        return sorted(name for name in names if SPLIT_NAME.fullmatch(name) and name not in self._classes)

    def fingerprint(self) -> str:
        root = f"{self.path}/"
        return digest_of(
            " ".join([name, str(file_size(root + name)), *(content_digest(root + other) for other in beside if other)])
            for name, *beside in self._images
        )

    def records(self) -> Iterator[Record | Rejected]:
        if not self._images:
            raise DataError(f"{self.path} is no folder with images")
        if not self._has_turns:
            check_questions(self._columns)
        if self._classes:
            names = ", ".join(list(self._classes)[:5]) + (", ..." if len(self._classes) > 5 else "")
            self.account.assume(f"The folders {names} are classes, numbered from 0. For none, pass --label-column ''.")
        elif not self._is_described:
            are_in_folders = all("/" in image.name for image in self._images)
            hint = " If its folders are classes, pass --format classes." if are_in_folders else ""
            self.account.assume(f"The images have no captions, boxes or classes.{hint}")
        for image in self._images:
            yield from parsed(image.name, self._parse, image)
        for name in self._orphans:
            yield Rejected(name, "missing image", "no image has this caption's name")

    def check_guess(self, layout_of: Callable[[Path], str | None]) -> None:
        if doubt := next(self._doubts(layout_of), None):
            name, why = doubt
            layout = layout_of(self.path / name)
            likely = f"If it is {layout}, pass --format {layout}" if layout else "Name its annotation file as SOURCE"
            raise UsageError(
                f"cannot tell the layout of {self.path}, since {name} {why}. {likely}; or pass --format folder for "
                "only the images and any captions beside them"
            )

    def _doubts(self, layout_of: Callable[[Path], str | None]) -> Iterator[tuple[str, str]]:
        """Files that speak against the layout, each with what shows it.

        Captions must be words. Images are bare, or in classes, only if no file seems to say more about them.
        """
        texts = [image.text for image in self._images if image.text][:_MOST_EXAMINED]
        numbers = [text for text in texts if is_numbers(self.head(self.path / text))]
        if 2 * len(numbers) > len(texts):
            yield numbers[0], "holds numbers, not a caption"
        if self._is_described or self.options.caption_column == "":
            return
        if self._masks:
            yield min(self._masks), "seems to be a mask, and masks are not read"
        stems = Counter(stem_of(image.name) for image in self._images)
        for image in self._images[:_MOST_EXAMINED]:
            if image.json and _SHAPES.search(self.head(self.path / image.json, 1 << 16)):
                yield image.json, "has shapes"
            elif image.json and _TURNS.search(self.head(self.path / image.json, 1 << 16)):
                yield image.json, "has turns in a form that is not read"
        used, examined = {image.json for image in self._images}, 0
        for file in (file for file in self.listed_files() if file not in used):
            name = file.rpartition("/")[2].lower()
            if name.endswith(_CANNOT_BE_SEEN_INTO) and not self._classes:
                yield file, "may annotate the images, and cannot be read (save it as CSV)"
            elif suffix_of(Path(name)) not in _MAY_ANNOTATE:
                continue
            elif stem_of(name) in stems:
                yield file, "has an image's name"
            elif (examined := examined + 1) <= _MOST_EXAMINED and not name.startswith("readme"):
                head = self.head(self.path / file, 1 << 16)
                if "\0" in head or not (head or file_size(f"{self.path}/{file}") in (0, 2, 3)):
                    yield file, "may annotate the images, and cannot be read as text (see --encoding)"
                has_fields = _ANNOTATION_FIELD.search(head) or name.startswith("annotation")
                has_boxes = name.endswith(".txt") and not self._classes and is_numbers(head)
                if has_fields or has_boxes or _names_images(head, stems) or layout_of(self.path / file):
                    yield file, "seems to annotate images"

    @cached_property
    def _masks(self) -> set[str]:
        """Segmentation masks, which are never samples.

        A mask has a word such as `seg` in its path, is named after an image that has none, and is mostly flat.
        """
        names = list(filter(is_image_name, self.listed_files()))
        if not (doubtful := {name for name in names if _MASK_WORD.search(name.lower())}):
            return set()
        photos = {stem for name in names if name not in doubtful for stem in _shortened_stems(name)[:2]}
        masks = sorted(name for name in doubtful if not photos.isdisjoint(_shortened_stems(name)))
        lossless = [name for name in masks if not name.lower().endswith((".jpg", ".jpeg"))]
        flat = [_is_flat(self.path / name) for name in (lossless or masks)[:_EXAMINED_MASKS]]
        return set(masks) if 2 * sum(flat) > len(flat) else set()

    @cached_property
    def _orphans(self) -> list[str]:
        """Text files without an image, in the folders where others are captions."""
        texts = {image.text for image in self._images if image.text}
        stems = {text.rpartition(".")[0] for text in texts}
        prefixes = sorted({text[: text.rfind("/") + 1] for text in texts})
        return [
            prefix + name
            for prefix in prefixes
            for name in self.listing[prefix]
            if name.lower().endswith(_TEXT_SUFFIXES)
            and not (ABOUT_THE_SET.match(name) or name.lower().startswith(("classes.", "labels.")))
            and prefix + name.rpartition(".")[0] not in stems
        ]

    @cached_property
    def _images(self) -> list[_ImageFile]:
        images = []
        for prefix, files in self.listing.items():
            others = {name.lower(): prefix + name for name in files} | {name: prefix + name for name in files}
            for name in filter(is_medium_name, files):
                if prefix + name not in self._masks:
                    text, data = _beside(name, _TEXT_SUFFIXES, others), _beside(name, [".json"], others)
                    images.append(_ImageFile(prefix + name, text, data))
        images = _without_stray_videos(images)
        return [image._replace(text=None) for image in images] if self.options.caption_column == "" else images

    @cached_property
    def _has_text(self) -> bool:
        return any(image.text for image in self._images)

    @cached_property
    def _names(self) -> list[str]:
        """Of the columns that the files beside the images make."""
        names = dict.fromkeys(["caption"] if self._has_text else [])
        for row in self._rows():
            names |= dict.fromkeys(names_in(row))
        return list(names)

    @cached_property
    def _questions(self) -> Questions:
        return Questions(self, self._names, self._leading)

    @cached_property
    def _columns(self) -> Columns:
        columns = Columns(self._names, self._leading, self.options, f"the JSON in {self.path.name}", Schema())
        self.account.read_fields |= columns.read_fields() | {"class"}
        if columns.has_classes:
            columns.use_classes(columns.labels_in(self._rows()))
        return columns

    @cached_property
    def _leading(self) -> list[TableRow]:
        return list(islice(self._rows(), _MOST_EXAMINED))

    @property
    def _is_described(self) -> bool:
        return self._has_turns or self._columns.is_described

    @cached_property
    def _has_turns(self) -> bool:
        names = ["image", *(["caption"] if self._has_text else []), *(name for row in self._leading for name in row)]
        return are_conversations(self._leading, names, self.options)

    @cached_property
    def _all_splits(self) -> list[str]:
        """The images' names, and if this folder is a split those of the others, which share its classes."""
        names = [image.name for image in self._images]
        tops = {name.partition("/")[0] for name in names if "/" in name}
        return names + images_of_other_splits(str(self.path), tops, is_medium_name)

    @cached_property
    def _class_level(self) -> int | None:
        """Folders are classes when they hold all the images, and nothing else describes them."""
        if self._is_described or self.options.label_column == "":
            return None
        return class_level(self._all_splits)

    @cached_property
    def _classes(self) -> dict[str, int]:
        names = sorted(set(map(self._class_of, self._all_splits))) if self._class_level is not None else []
        return {name: number for number, name in enumerate(names)}

    def _class_of(self, name: str) -> str:
        return name.split("/")[self._class_level or 0]

    def _rows(self) -> Iterator[TableRow]:
        for image in self._images:
            with suppress(BadSample):  # It is rejected in its turn.
                yield self._json(image)

    def _parse(self, image: _ImageFile) -> Iterator[Record]:
        row = {**self._json(image), "image": image.name}
        if image.text:
            row["caption"] = read_annotation_text(f"{self.path}/{image.text}", self.options.encoding)
        if self._has_turns:
            record = conversation_record(self._questions.stated(row) if self.options.question else row, self)
            yield replace(record, image=self.path / image.name, info={**(record.info or {}), "image": image.name})
            return
        if image.text:
            caption = required_caption(row["caption"])
            if not self.options.format and Yolo.is_label(caption):
                raise BadSample("boxes in place of a caption", "for boxes pass --format yolo, for text --format folder")
        elif self._has_text and not image.json:
            raise BadSample("no caption", "it has no .txt, as others do; --caption-column '' leaves out all captions")
        for record in self._columns.records(self.path / image.name, row):
            if self._classes:
                record.label = self._classes[self._class_of(image.name)]
                record.info = {**row, "class": self._class_of(image.name)}
            yield record

    def _json(self, image: _ImageFile) -> TableRow:
        if image.json is None:
            return {}
        value = read_json(f"{self.path}/{image.json}", self.options.encoding)
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            if turns_field({"texts": value}):
                return {"messages": value}
            if len(value) == 1 and has_turns(value[0], pairs=False):  # A table of one row.
                return dict(value[0])
        return value if isinstance(value, dict) else {"caption" if isinstance(value, str) else "data": value}


class ClassFolders(ImageFolder):
    """Folders as classes whatever their names, and whatever lies beside the images. It is never detected."""

    name = "classes"
    reads = frozenset()

    def fits(self) -> bool:
        return False

    @cached_property
    def _masks(self) -> set[str]:
        return set()

    @cached_property
    def _images(self) -> list[_ImageFile]:
        """Those outside any folder have no class, and stay unused."""
        return [_ImageFile(image.name, None, None) for image in super()._images if "/" in image.name]

    @cached_property
    def _class_level(self) -> int:
        return class_level(self._all_splits) or 0


def _without_stray_videos(files: list[_ImageFile]) -> list[_ImageFile]:
    """Among images, a video counts only if it has a caption or JSON of its own."""
    images = [file for file in files if not is_video_name(file.name)]
    if len(images) in (0, len(files)):
        return files
    taken = {None, *(name for image in images for name in (image.text, image.json))}
    return [file for file in files if not (is_video_name(file.name) and {file.text, file.json} <= taken)]


def _names_images(text: str, stems: Counter[str]) -> bool:
    """Whether text has an image's file name, or has their stems as ids: at the start of most lines, or in quotes."""
    text = text.lower()
    if any(is_medium_name(word) and stem_of(word) in stems for word in _WORD.findall(text)):
        return True
    ids, quoted = _LEADING_ID.findall(text), set(_QUOTED.findall(text))
    in_rows = 2 * sum(word in stems for word in ids) >= max(len(ids), 2)
    return in_rows or 2 * len(quoted & stems.keys()) > min(len(stems), 20)


def _beside(image: str, suffixes: Sequence[str], files: dict[str, str]) -> str | None:
    """`a.txt` or `a.jpg.txt`, in any letter case."""
    for stem, suffix in product((image.rpartition(".")[0], image), suffixes):
        if found := files.get(stem + suffix) or files.get(stem.lower() + suffix):
            return found
    return None


def _shortened_stems(name: str) -> list[str]:
    """`a_1_seg.png` gives `a_1_seg`, `a_1` and `a`."""
    words = re.split(r"[_.-]", os.path.splitext(os.path.basename(name))[0].lower())
    return ["_".join(words[:count]) for count in range(len(words), 0, -1)]


def _is_flat(path: Path) -> bool:
    """Whether nearly every pixel equals its neighbour, as in no photograph."""
    with suppress(BadSample):
        pixels = np.asarray(decode_pil(read_file(str(path))))
        return bool(pixels.shape[1] < 2 or (pixels[:, 1:] == pixels[:, :-1]).all(axis=2).mean() > 0.85)
    return False
