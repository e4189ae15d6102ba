"""YOLO and Darknet: a text file for each image, with lines of `class cx cy w h` in fractions, and class names."""

import os
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from wdspipe.errors import BadSample, DataError, UsageError, check_choice
from wdspipe.shards.class_folders import SPLIT_NAME, is_visible
from wdspipe.shards.tables.roles import items_in
from wdspipe.sources.annotated.objects import Objects, corners_around, number
from wdspipe.sources.annotated.per_image import ImageAndFile, PerImage
from wdspipe.sources.base import Options, Record, Rejected, folders_named
from wdspipe.sources.box_formats import clearly_best, fits
from wdspipe.sources.layout import is_image_list
from wdspipe.sources.parsing.text_files import read_text

_YAML = (".yaml", ".yml")
_NAMES_FILE = re.compile(r".*\.(ya?ml|names|labels)|(classes|labels|names|classnames)\.txt", re.IGNORECASE)
_NAMES_FIELD = re.compile(r"""(^|[{,])\s*["']?names["']?\s*:""", re.MULTILINE)
_LABEL = re.compile(r"\s*\d+(\.0*(e\+0\d)?)?([\s,;]+[-+]?[\d.][\d.e+-]*){4}", re.IGNORECASE)
_MOST_FRACTION = 1.5
_LEVELS_ABOVE = 2
_SURVEYED_LINES = 2000
_FORMAT = "cxcywh-fraction"
_POSES = "poses, whose key points are left out of their boxes"
_BOX_FIRST, _BOX_SECOND, _POLYGON = "2", "3", "polygon"
"""The values of `--box-column`: where the box starts, with the class in column 1."""


class _Classes(NamedTuple):
    """The names by class, and for poses the count of numbers that follow a box."""

    names: dict[int, str]
    pose_length: int | None


class Yolo(PerImage):
    name = "yolo"
    read_fields = "labels"
    reads = PerImage.reads | {"class_names", "box_column"}
    suffix = ".txt"

    def is_annotation(self, path: Path) -> bool:
        head = self.head(path)
        return self.is_label(head) or bool((self.options.format or self.options.box_format) and _LABEL.match(head))

    @staticmethod
    def is_label(text: str) -> bool:
        """Whether the first line has a class and then only numbers, with four fractions where a box may stand."""
        line = text.lstrip().partition("\n")[0]
        try:
            values = _numbers(line[:1000].rstrip("eE+-"))[1:] if _LABEL.match(line) else []
            boxes = [values[:4], values[1:]] if len(values) == 5 else [values[:4]]
            return bool(values) and min(map(max, boxes)) <= _MOST_FRACTION
        except ValueError:
            return False

    def claims(self) -> bool:
        """Also the list of a split's images, which is a table of its own where nothing of YOLO's lies beside it."""
        if self.path.suffix.lower() == self.suffix and is_image_list(self.head(self.path)):
            return bool(self._names_files_in(self.path.parent) or folders_named(self.path.parent, "labels"))
        return super().claims()

    def fits(self) -> bool:
        if self.path.is_file():
            is_setting = self.path.suffix.lower() in (*_YAML, ".names") and self._has_names(self.path)
            return is_setting or self.path.name == "obj.data"
        return super().fits()

    @cached_property
    def root(self) -> Path:
        """A YAML file stands for its folder, or for the one that its `path` names."""
        if self.path.is_dir():
            return self.path
        folder = self.path.parent
        stated = _settings(self.path, self.options).get("path")
        named = Path(os.path.abspath(folder / stated)) if isinstance(stated, str) else folder
        if named.is_dir() and (self.options.allow_outside or named.is_relative_to(folder)):
            folder = named
        self.account.folder = folder
        return folder

    def files(self) -> Iterator[Path]:
        return chain(super().files(), self._names_files)

    def records(self) -> Iterator[Record | Rejected]:
        if self.options.box_column is not None:
            check_choice("for YOLO, --box-column", self.options.box_column, (_BOX_FIRST, _BOX_SECOND, _POLYGON))
        _ = self._names_by_folder  # A fault in the names is the whole source's, not one label's.
        return super().records()

    def unannotated(self, pairs: list[ImageAndFile]) -> list[ImageAndFile]:
        """An image without a label file has no objects, if others in its folder have one."""
        labelled = {image for pair in pairs for image in pair.images}
        folders = {(image.folder, image.name.rpartition("/")[0]) for image in labelled}
        return [
            ImageAndFile(None, [image])
            for image in ([] if self.is_one_annotation else self.images.all)
            if image not in labelled and (image.folder, image.name.rpartition("/")[0]) in folders
        ]

    def split_lists(self) -> list[str]:
        texts = (name for name in self.listed_files() if name.lower().endswith(".txt"))
        named = (name for name in texts if SPLIT_NAME.fullmatch(name.removeprefix("data/")[:-4]))
        return [name for name in named if is_image_list(self.head(self.root / name))]

    @cached_property
    def splits(self) -> dict[str, set[str]]:
        """Where neither lists nor folders have the names of splits, the YAML file may tell them."""
        if splits := super().splits:
            return splits
        own = (path for path in self._names_files if path == self.path or path.is_relative_to(self.root))
        for split, places in (item for path in own for item in _settings(path, self.options).items()):
            for place in items_in(places) if SPLIT_NAME.fullmatch(split) else ():
                if names := self._pairs_at(str(place)):
                    splits.setdefault(split, set()).update(names)
        return splits

    def _pairs_at(self, place: str) -> set[str]:
        """A folder or a list in the YAML file. Such a path is often wrong but for its end."""
        words = [word for word in place.replace("\\", "/").split("/") if word.strip(".")]
        for tail in ("/".join(words[start:]) for start in range(len(words))):
            if f"{tail}/" in self.listing:
                return {p.name for p in self.pairs if any(image.name.startswith(f"{tail}/") for image in p.images)}
            if (self.root / tail).is_file():
                self.account.use([self.root / tail])
                return self.listed_in(tail)
        return set()

    def parse(self, pair: ImageAndFile) -> Iterator[Record]:
        objects, lines = Objects(), self.lines_of(pair)
        names, pose_length = self._names_by_folder[pair.name.rpartition("/")[0]]
        for line in lines:
            if not _LABEL.match(line):
                raise BadSample("malformed row", f"{line!r:.60} is not `class cx cy w h`")
            index, *values = _numbers(line)
            if not (name := names.get(int(index))):
                if index == len(names) and names.get(0) and not (self.options.class_names or self._has_class_zero):
                    raise UsageError(
                        f"{pair.name} has the class {len(names)}, past the last name, and no label has 0. If they "
                        "count from 1, give the names after an empty one: --class-names ,A,B,..."
                    )
                raise BadSample("unknown class", f"{int(index)} has no name: give them all with --class-names")
            box = values if len(values) == 4 else self._box(values, pose_length, objects)
            if max(box) > _MOST_FRACTION and not self.options.box_format:
                raise BadSample("bad box", f"{line!r:.60} is not in fractions: say what it is in with --box-format")
            objects.add(name, box)
        objects.notes["images with no label file, taken to have no objects"] += pair.annotation is None
        image, info = self.image_for(pair)
        yield objects.record(image, _FORMAT, None, {**info, "labels": lines})

    def _box(self, values: list[float], pose_length: int | None, objects: Objects) -> list[float]:
        """Of a longer line: a box with a score or track before or after it, a box and key points, or a polygon."""
        asked = self.options.box_column
        if asked and asked != _POLYGON:
            reading = asked
        elif not asked and (len(values) - 4 == pose_length or (pose_length is None and _has_clear_flags(values))):
            reading = _BOX_FIRST
        elif len(values) == 5:
            reading = self._beside_sixth_number
        elif len(values) % 2 or (pose_length and not asked) or self.options.box_format:
            raise BadSample("malformed row", f"{len(values)} numbers after a class are neither a box nor a polygon")
        else:
            reading = asked or (_BOX_FIRST if len(values) in self._pose_lengths else _POLYGON)
        if reading == _POLYGON:
            objects.notes["polygons stored as the boxes around them"] += 1
            x1, y1, x2, y2 = corners_around(zip(values[::2], values[1::2], strict=True))
            return [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        is_pose = len(values) > 5
        objects.notes[_POSES if is_pose else "boxes with a sixth number, which is left out"] += 1
        return values[:4] if reading == _BOX_FIRST else values[1:5]

    def _surveyed(self) -> Iterator[list[float]]:
        """The numbers of each line, from all over the source."""
        for pair in random.Random(0).sample(self.pairs, len(self.pairs)):
            with suppress(BadSample, ValueError):  # It is rejected in its turn.
                yield from map(_numbers, filter(_LABEL.match, self.lines_of(pair)))

    @cached_property
    def _has_class_zero(self) -> bool:
        return any(line[0] == 0 for line in self._surveyed())

    @cached_property
    def _beside_sixth_number(self) -> str:
        """Ultralytics writes a score or track after the box, and other tools before it. The boxes must show which."""
        form = self.options.box_format or _FORMAT
        lines = list(islice((line[1:] for line in self._surveyed() if len(line) == 6), _SURVEYED_LINES))
        misfits = {
            _BOX_FIRST: sum(not _is_scored_box(values[:4], values[4], form) for values in lines),
            _BOX_SECOND: sum(not _is_scored_box(values[1:], values[0], form) for values in lines),
        }
        if best := clearly_best(misfits):
            return best
        raise UsageError(
            f"the labels in {self.root} have five numbers after the class, and do not show which four are the box: "
            "pass --box-column 2 if it follows the class, or --box-column 3 if a score or track stands between"
        )

    @cached_property
    def _pose_lengths(self) -> set[int]:
        """The even counts of numbers that flags show to be poses. Any others must show that they are polygons."""
        even = (line[1:] for line in self._surveyed() if len(line) > 5 and len(line) % 2)
        lines = list(islice(even, _SURVEYED_LINES))
        poses = {len(values) for values in lines if _has_clear_flags(values)}
        lines = [values for values in lines if len(values) not in poses]
        # All poses of a set are equally long, and polygons seldom are.
        like_poses = Counter(len(values) for values in lines if _may_be_pose(values))
        if like_poses and 3 * max(like_poses.values()) >= 2 * len(lines):
            raise UsageError(
                f"the labels in {self.root} may be polygons, or boxes with key points or scores after them: pass "
                "--box-column polygon, or --box-column 2 for the box that follows the class (or state kpt_shape)"
            )
        return poses

    @cached_property
    def _names_files(self) -> list[Path]:
        """SOURCE, if it is such a file; else those in the source; else those in the nearest folder above it."""
        if self.path.is_file() and self._has_names(self.path):
            return [self.path]
        found = [path for prefix in self.listing for path in self._names_files_in(self.root / prefix)]
        for folder in list(self.root.parents)[:_LEVELS_ABOVE]:
            found = found or self._names_files_in(folder)
        return found

    def _names_files_in(self, folder: Path) -> list[Path]:
        names = filter(_NAMES_FILE.fullmatch, os.listdir(folder) if os.access(folder, os.R_OK) else [])
        return [folder / name for name in sorted(names) if is_visible(name) and self._has_names(folder / name)]

    def _has_names(self, path: Path) -> bool:
        if path.suffix.lower() in _YAML:
            return bool(_NAMES_FIELD.search(self.head(path, 1 << 16)))
        head = self.head(path)
        return bool(_NAMES_FILE.fullmatch(path.name) and head.strip()) and not _LABEL.match(head)

    @cached_property
    def _names_by_folder(self) -> dict[str, _Classes]:
        """For each folder of labels, the classes of the files at or above it, or else of all. They must agree."""
        files_in: dict[Path, tuple[Path, ...]] = {}
        for path in self._names_files:
            files_in[path.parent] = (*files_in.get(path.parent, ()), path)
        classes, chosen, every = cache(self._classes), {}, tuple(self._names_files)
        for prefix in dict.fromkeys(pair.name.rpartition("/")[0] for pair in self.pairs):
            above = (self.root / prefix, *(self.root / prefix).parents)
            chosen[prefix] = classes(tuple(path for folder in above for path in files_in.get(folder, ())) or every)
        return chosen

    def _classes(self, paths: tuple[Path, ...]) -> _Classes:
        found = [_classes_in(path, self.options) for path in paths]
        pose_length = next((classes.pose_length for classes in found if classes.pose_length), None)
        if self.options.class_names:
            return _Classes(dict(enumerate(self.options.class_names)), pose_length)
        if not found:
            raise UsageError(
                f"{self.root} has YOLO labels, but no data.yaml, obj.names or classes.txt names their classes: "
                "pass --class-names A,B,... (for the images without boxes, --format folder --caption-column '')"
            )
        for path, classes in zip(paths, found, strict=True):
            if classes.names != found[0].names:
                raise UsageError(f"{paths[0]} and {path} name the classes differently: give one of them as SOURCE")
        if not paths[0].is_relative_to(self.root):
            self.account.assume(f"The classes' names are those in {paths[0]} (see --class-names).")
        return _Classes(found[0].names, pose_length)


def _is_scored_box(box: list[float], other: float, form: str) -> bool:
    """Whether the numbers can be a box, and the other a score or a track's number."""
    is_box = fits(box, form) if form.endswith("-fraction") else not any(0 < value < 1 for value in box)
    return is_box and (0 <= other <= 1 or other.is_integer())


def _has_clear_flags(values: list[float]) -> bool:
    """Whether points with a visibility of 0, 1 or 2 follow a box. A polygon may have 0 and 1 in those places too."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and flags <= {0, 1, 2} and (len(values) % 2 == 1 or 2 in flags)


def _may_be_pose(values: list[float]) -> bool:
    """Whether the first four numbers can be a box that holds the points after it. A turned box's corners are none."""
    xs, ys = values[::2], values[1::2]
    is_turned_box = len(xs) == 4 and all(
        abs(a + c - b - d) <= max(abs(a - c), abs(b - d)) / 4 for a, b, c, d in (xs, ys)
    )
    if is_turned_box or not fits(values[:4], _FORMAT):
        return False
    cx, cy, width, height, *rest = values
    for step in (step for step in (2, 3) if len(rest) % step == 0):
        points = [(x, y) for x, y in zip(rest[::step], rest[1::step], strict=True) if x or y]
        if 2 * sum(abs(x - cx) <= 0.6 * width and abs(y - cy) <= 0.6 * height for x, y in points) >= len(points):
            return True
    return len(rest) == 2  # They may be a score and a track.


def _numbers(line: str) -> list[float]:
    """Commas separate the numbers, unless spaces do: then they are decimal."""
    words = line.split()
    words = words if len(words) > 4 else re.split(r"[\s,;]+", line)
    return [number(word.strip(",;")) for word in words if word]


def _classes_in(path: Path, options: Options) -> _Classes:
    if path.suffix.lower() not in _YAML:
        return _Classes(dict(enumerate(_listed_names(path, options))), None)
    settings = _settings(path, options)
    names, shape = settings.get("names"), settings.get("kpt_shape")
    try:
        if not isinstance(names, list | dict):
            raise TypeError
        listed = names.items() if isinstance(names, dict) else enumerate(names)
        classes = {int(index): str.strip(name) for index, name in listed}
        return _Classes(classes, int(shape[0]) * int(shape[1]) if shape else None)
    except (TypeError, ValueError, LookupError):
        raise DataError(f"{path}: names must list the classes or map numbers to them, kpt_shape be a pair") from None


def _listed_names(path: Path, options: Options) -> list[str]:
    """A name on each line, which may follow its number; or all on one line, with commas between them."""
    lines = [line.strip() for line in read_text(path, options.encoding).rstrip().split("\n")]
    if len(lines) == 1:
        return [name.strip() for name in lines[0].split(",")]
    numbered = [found for line in lines if (found := re.fullmatch(r"(\d+)[\s:,]+(.+)", line))]
    numbers = [int(found[1]) for found in numbered]
    if numbers == list(range(1, len(lines) + 1)) and not options.class_names:
        raise UsageError(f"{path} numbers its classes from 1, and YOLO does from 0: give them with --class-names")
    return [found[2] for found in numbered] if numbers == list(range(len(lines))) else lines


def _settings(path: Path, options: Options) -> dict[str, Any]:
    """Those of a YAML file. The base loader builds no objects, and leaves classes such as `no` and `007` as text."""
    if path.suffix.lower() not in _YAML:
        return {}
    import yaml

    try:
        settings = yaml.load(read_text(path, options.encoding), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return settings if isinstance(settings, dict) else {}
