"""SOURCE as a `Source`: the layout that the user names, or the one that its files show."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from wdspipe.errors import DataError, NotFoundError, UsageError, import_named
from wdspipe.shards.class_folders import is_image_name, is_visible, walk_files
from wdspipe.shards.members import is_video_name
from wdspipe.shards.writing.jobs import flag
from wdspipe.sources.annotated.coco import Coco, Mdetr
from wdspipe.sources.annotated.exports import CreateMl, Cvat, Via
from wdspipe.sources.annotated.grounding import Grit, Odvg, PaliGemmaLines, RefCoco, RefCocos, StoredGrit, VisualGenome
from wdspipe.sources.annotated.label_studio import LabelStudio
from wdspipe.sources.annotated.shape_files import Dota, FlickrEntities, Kitti, LabelMe, Voc
from wdspipe.sources.annotated.yolo import Yolo
from wdspipe.sources.base import SPLITS, Options, Source
from wdspipe.sources.layout import TEXT_KINDS, USUAL_STEMS, Layout
from wdspipe.sources.layouts.conversations import ConversationFile
from wdspipe.sources.layouts.folder import ClassFolders, ImageFolder
from wdspipe.sources.layouts.shards import Extracted, Shards
from wdspipe.sources.layouts.text import TextFiles, shard_folders
from wdspipe.sources.parsing.text_files import suffix_of
from wdspipe.sources.splits import SplitsApart, files_meant, splits_in_names, splits_meant
from wdspipe.sources.tables.archives import Archives
from wdspipe.sources.tables.columnar import Mds, Parquet, ParquetFolder, are_tables, open_stored
from wdspipe.sources.tables.huggingface import PREFIX, HuggingFace
from wdspipe.sources.tables.labels import LabelledImages, OpenImages
from wdspipe.sources.tables.shapes import Mmc4
from wdspipe.sources.tables.table import TableFile
from wdspipe.storage import patterns, urls

_Layouts: TypeAlias = Sequence[type[Layout]]

# Layouts are tried in this order, the particular before the general.
_CONTAINERS: _Layouts = (FlickrEntities, RefCoco, HuggingFace, Mds, Parquet, Archives, Shards, Extracted)
_PUBLISHED_SETS: _Layouts = (Mdetr, Coco, Odvg, Grit, Mmc4, ConversationFile, VisualGenome, RefCocos)
_EXPORTS: _Layouts = (Cvat, LabelStudio, CreateMl, Via)
_TABLES: _Layouts = (OpenImages, PaliGemmaLines, LabelledImages, TableFile)
_ONE_FILE = (*_PUBLISHED_SETS, *_EXPORTS, *_TABLES)
_BESIDE_IMAGES: _Layouts = (LabelMe, Voc, Kitti, Dota, Yolo)
_LOOSE_FILES: _Layouts = (ParquetFolder, ImageFolder, ClassFolders, TextFiles)
_ALL = (*_CONTAINERS, *_ONE_FILE, *_BESIDE_IMAGES, *_LOOSE_FILES)

LAYOUTS = {layout.name: layout for layout in reversed(_ALL)}
"""By `--format`. Of two classes with one name, it means the one that is tried first."""

_PARTICULAR_OPTIONS = sorted({name for layout in _ALL for name in layout.reads})
_ANNOTATION_KINDS = {suffix for layout in _ALL for suffix in layout.suffixes}
_MOST_CANDIDATES = 100


def open_source(source: Any, options: Options) -> Source:
    """What `convert` was given, as a source."""
    if isinstance(source, Source):
        return source
    if type(source).__module__.partition(".")[0] == "datasets":
        return HuggingFace("", options, source)
    if isinstance(source, list | tuple) and all(isinstance(part, str | os.PathLike) for part in source):
        source = "::".join(map(os.fspath, source))
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(f"the source must be a location, a Source or a Hugging Face dataset, not {source!r:.60}")
    location = os.fspath(source)
    if isinstance(source, os.PathLike):
        location = os.path.abspath(location)  # A Path is never a command.
    if options.format and ":" in options.format:
        own = import_named(options.format)
        if not (isinstance(own, type) and issubclass(own, Source)):
            raise UsageError(f"{options.format} is not a subclass of wdspipe.sources.Source")
        return own(location, options)

    path = Path(os.path.abspath(os.path.expanduser(location)))
    if options.format:
        opened = _named(options.format, location, path, options)
    else:
        opened = _detected(path, options) if os.path.exists(path) else _elsewhere(location, options)
    if not options.format or type(opened) not in _CONTAINERS:  # A container that was asked for is taken as it is.
        opened = _looked_into(opened)
    if os.path.isdir(path):
        opened.account.folder = path
    if not options.format:
        opened.check_guess(lambda file: _layout_of(file, options))
    for name in _PARTICULAR_OPTIONS:
        if getattr(opened.options, name) and name not in opened.reads:
            raise UsageError(f"{flag(name)} does not apply to this source, whose layout is {opened.name}")
    return opened


def _named(name: str, location: str, path: Path, options: Options) -> Layout:
    layout = LAYOUTS.get(name.lower())
    if layout is None:
        raise UsageError(f"there is no format {name!r}: choose from {', '.join(sorted(LAYOUTS))}, or give MODULE:CLASS")
    opened = layout(location, options)
    if layout is Grit and (not os.path.exists(path) or _fitting((Mds, Parquet, Shards), path, options)):
        return StoredGrit(open_stored(location, options))
    if not os.path.exists(path):
        if not layout.remote:
            raise NotFoundError(f"{urls.redact(location)} does not exist")
    elif layout in (TableFile, ConversationFile) and (stored := _fitting((HuggingFace, Mds, Parquet), path, options)):
        return stored  # These are tables too, and may hold turns.
    elif layout in _ONE_FILE:
        if path.is_dir() and not opened.fits():
            if not (found := _annotation_files(path, options, [layout])):
                raise UsageError(f"{location} holds no {layout.name} file that could be recognised: name the file")
            return _chosen_file(path, found, options)
    elif "split" not in layout.reads and (inner := _split_folder(path, options)):
        return layout(inner, replace(options, split=None))
    return opened


def _detected(path: Path, options: Options) -> Layout:
    """The first layout that fits. A folder's one annotation file ranks below containers, and above all else."""
    if not (path.is_dir() or path.is_file()):
        raise UsageError(f"{path} is not a regular file, and a source is read more than once: save it first")
    # One of the many files of a layout is no table, although it may look like one.
    owners = _owners(path, options, _BESIDE_IMAGES) if path.is_file() else []
    if opened := _fitting((*owners, *_CONTAINERS), path, options):
        return opened
    if path.is_dir() and (found := _annotation_files(path, options, _ALL)):
        return _chosen_file(path, found, options)
    if opened := _fitting((*_ONE_FILE, *_BESIDE_IMAGES), path, options):
        return opened
    if inner := _split_folder(path, options):
        return _detected(inner, replace(options, split=None))
    return _fitting(_LOOSE_FILES, path, options) or _unrecognised(path, options)


def _fitting(layouts: _Layouts, path: Path, options: Options) -> Layout | None:
    return next((opened for layout in layouts if (opened := layout(path, options)).fits()), None)


def _owners(path: Path, options: Options, layouts: _Layouts) -> list[type[Layout]]:
    return [layout for layout in layouts if layout(path, options).claims()]


def _split_folder(path: Path, options: Options) -> Path | None:
    if not (options.split and path.is_dir()):
        return None
    folders = [inner.name for inner in path.iterdir() if inner.is_dir() and is_visible(inner.name)]
    meant = [options.split] if (path / options.split).is_dir() else splits_meant(options.split, folders)
    if len(meant) > 1:
        raise UsageError(f"{path} has a folder for each split: convert them one by one, the later with --append")
    if meant:
        return path / meant[0]
    # The splits may lie further down, in the one folder that holds images.
    holders = (path / name for name in folders if not (path / name).is_symlink())
    pictured = list(islice((inner for inner in holders if ImageFolder(inner, options).fits()), 2))
    return _split_folder(pictured[0], options) if len(pictured) == 1 else None


def _layout_of(path: Path, options: Options) -> str | None:
    """The name of the layout that a file belongs to, or is the annotation file of."""
    layout = next(iter(_owners(path, options, _BESIDE_IMAGES)), None) or _annotated_in(path, options, _ALL)
    return layout.name if layout else None


def _annotated_in(path: Path, options: Options, layouts: _Layouts) -> type[Layout] | None:
    for layout in layouts:
        with suppress(DataError, PermissionError):
            if layout(path, options).annotates():
                return layout
    return None


def _elsewhere(location: str, options: Options) -> Layout:
    """What is no local path: a dataset on the hub, or shards by pattern, URL or command."""
    is_stored = urls.scheme(location) or urls.is_pipe(location) or patterns.is_glob(location) or "{" in location
    if not is_stored and (location.startswith(PREFIX) or options.streaming or options.subset):
        return HuggingFace(location, options)
    if is_stored or "::" in location:
        if suffix_of(Path(urls.base_name(location))) in (".csv", ".tsv", ".jsonl", ".txt"):
            raise UsageError(f"{urls.redact(location)}: only shards may be remote or several; name one local file")
        return open_stored(location, options)
    may_be_on_hub = re.fullmatch(r"[\w-]+(/[\w-]+)?", location)
    hint = f" (for a dataset on Hugging Face's hub, write {PREFIX}{location})" if may_be_on_hub else ""
    raise NotFoundError(f"{location} does not exist{hint}")


def _looked_into(source: Layout) -> Layout:
    """The source, or the layout that lies inside it. A command can be run only once, so it is not looked into."""
    if urls.is_pipe(source.location):
        return source
    if isinstance(source, Shards) and are_tables(source.shards):  # As a list or a selection may prove to be.
        return open_stored(source.location, source.options)
    if archives := Archives.over(source):
        return archives
    if isinstance(source, Shards | Parquet) and (grit := StoredGrit(source)).fits():
        return grit
    return source


def _annotation_files(folder: Path, options: Options, layouts: _Layouts) -> dict[Path, type[Layout]]:
    """The files in a folder, or in the folders inside it, that could stand for it, and their layouts."""
    found = {}
    for path in islice(_candidates(folder), _MOST_CANDIDATES):
        is_one_of_many = not _is_usual(path) and _owners(path, options, layouts)
        if not is_one_of_many and (layout := _annotated_in(path, options, layouts)):
            found[path] = layout
    return found


def _chosen_file(folder: Path, found: dict[Path, type[Layout]], options: Options) -> Layout:
    """The one that is meant. `--split` picks among the files by name, and within a file that has such a column."""
    names = {path: str(path.relative_to(folder)) for path in found}
    chosen = files_meant(options.split, names) or list(found)
    chosen = list(filter(_is_usual, chosen)) or chosen
    if len(chosen) > 1:
        if not options.split and (splits := splits_in_names([names[path] for path in chosen])):
            raise SplitsApart(folder, splits)
        held = ", ".join(names[path] for path in chosen[:8])
        raise UsageError(f"name the annotation file to convert, since {folder} holds {held}")
    return found[chosen[0]](chosen[0], options).for_split(names[chosen[0]])


def _is_usual(path: Path) -> bool:
    return path.name.partition(".")[0].lower() in USUAL_STEMS


def _candidates(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Files that may annotate many images, which those beside an image of their own name do not."""
    entries = sorted((entry for entry in os.scandir(folder) if entry.name[0] != "."), key=lambda entry: entry.name)
    names = {entry.name.lower() for entry in entries}
    stems = {name.rpartition(".")[0] for name in names if is_image_name(name) or is_video_name(name)}
    for entry in entries:
        stem = entry.name.lower().rpartition(".")[0]
        if stem in stems or stem == "readme" or is_image_name(stem) or is_image_name(entry.name):
            continue
        if suffix_of(Path(entry.path)) in _ANNOTATION_KINDS and entry.is_file():
            yield Path(entry.path)
    inner = [entry for entry in entries if entry.is_dir() and is_visible(entry.name)]
    for entry in inner if depth < 2 else ():
        if (not depth and len(inner) <= 10) or entry.name.lower().startswith((*SPLITS, "annotation")):
            yield from _candidates(Path(entry.path), depth + 1)


def _unrecognised(path: Path, options: Options) -> Layout:
    if path.is_dir():
        with suppress(NotFoundError):
            return open_stored(str(path), options)
        if inner := [folder.name for folder in shard_folders(path, options)]:
            raise UsageError(f"{path} holds no shards itself: name one of its folders ({', '.join(inner[:5])})")
        kinds = Counter(suffix_of(Path(name)) for _, names in walk_files(path) for name in names)
        held = ", ".join(f"{kind or 'no suffix'}: {count:,}" for kind, count in kinds.most_common(5))
        only = f" that can be told ({held}): name a file as SOURCE, and its layout with --format" if held else ""
        raise UsageError(f"{path} holds no images, annotations, text or shards{only}")
    if is_image_name(path.name):
        raise UsageError(f"{path} is one image: name its folder")
    if suffix_of(path) in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UsageError(f"{path} is a spreadsheet: save it as CSV")
    if suffix_of(path) in (".zip", ".7z", ".rar"):
        raise UsageError(f"{path} is an archive: unpack it first")
    if suffix_of(path) in TEXT_KINDS:
        return TableFile(path, options)  # It will say what the file lacks.
    raise UsageError(f"cannot tell the layout of {path}: name it with --format ({', '.join(sorted(LAYOUTS))})")
