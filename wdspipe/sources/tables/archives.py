"""Tars and zips of images or videos, with their captions in a table beside them."""

import os
import posixpath
import shutil
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from wdspipe import limits
from wdspipe.errors import BadSample, DataError, UsageError
from wdspipe.shards.class_folders import is_visible
from wdspipe.shards.compression import BrokenStream, decompressed
from wdspipe.shards.finding.locate import TAR_NAME
from wdspipe.shards.tables.roles import IMAGE_FILES, items_in, match
from wdspipe.shards.tar.scan import Flaw, Member, scan_tar
from wdspipe.sources.annotated.coco import Coco
from wdspipe.sources.base import Record, Rejected, digest_of, is_archive
from wdspipe.sources.image_paths import folded_name, is_medium_name, is_url
from wdspipe.sources.layout import TEXT_KINDS, Layout, RowLayout
from wdspipe.sources.layouts.conversations import ConversationFile
from wdspipe.sources.parsing.json_files import sound_rows
from wdspipe.sources.parsing.text_files import suffix_of
from wdspipe.sources.splits import files_meant
from wdspipe.sources.tables.columnar import Parquet
from wdspipe.sources.tables.labels import OpenImages
from wdspipe.sources.tables.table import Table, TableFile
from wdspipe.sources.videos import with_videos_lifted

_PEEKED_FILES = 50
_MOST_SHARED_TABLES = _PEEKED_ARCHIVES = 10
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, BrokenStream, NotImplementedError, RuntimeError)


class _File(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


class Archives(Layout):
    """Annotations whose images lie in archives. `0.csv` goes with `0.tar`, and a table of another name with all."""

    name = "archives"
    reads = Table.reads

    def fits(self) -> bool:
        """Shards, whose images have captions or other members beside them, stay shards."""
        names = _some_names(_archives_at(self.path)[:1])
        images = {name.rpartition(".")[0] for name in names if is_medium_name(name)}
        if not images or any(name.rpartition(".")[0] in images for name in names if not is_medium_name(name)):
            return False
        return any(
            _names_any(table, _some_names(held)) and not (self.path.is_dir() and _has_loose_images(table))
            for table, held in self.pairs[:1]
        )

    @classmethod
    def over(cls, container: Layout) -> "Archives | None":
        """An annotation file, with archives as `--images`, or a table whose images are only in those beside it."""
        archives = [Path(name) for name in container.options.images if os.path.isfile(name)]
        if isinstance(container, ConversationFile | TableFile) and not container.options.images:
            archives = _archives_beside(container.path)
            if archives and (_has_loose_images(container) or not _names_any(container, _some_names(archives))):
                return None
        if not archives or isinstance(container, Archives):
            return None
        source = cls(container.path, container.options)
        source.pairs, source.reads = [(container, archives)], container.reads  # type: ignore[misc]
        return source

    @cached_property
    def pairs(self) -> list[tuple[Layout, list[Path]]]:
        """Each table, and the archives that its images are in."""
        folder = self.path if self.path.is_dir() else self.path.parent
        archives = _archives_at(self.path)
        if self.path.is_file() and not archives:
            return [(table, _archives_beside(self.path)) for table in self._tables([self.path])]
        files = [path for path in sorted(folder.iterdir()) if suffix_of(path) in (*TEXT_KINDS, ".parquet")]
        of_split = _of_split(self.options.split, archives) or archives
        return self._paired(_of_split(self.options.split, files), of_split) or self._paired(files, archives)

    def _paired(self, files: list[Path], archives: list[Path]) -> list[tuple[Layout, list[Path]]]:
        by_stem: dict[str, list[Path]] = {}
        for path in filter(lambda path: is_visible(path.name), files):
            by_stem.setdefault(_stem(path), []).append(path)
        own = [(self._tables(by_stem.get(_stem(archive), [])), [archive]) for archive in archives]
        if any(tables for tables, _ in own):
            return [(tables[0], held) for tables, held in own if tables]
        shared = self._tables(files[:_MOST_SHARED_TABLES]) if archives else []
        names = _some_names(archives) if shared else []
        shared = [table for table in shared if _names_any(table, names)]
        if len(shared) > 1:
            listed = ", ".join(table.path.name for table in shared)
            raise UsageError(f"name the table to convert, since {listed} all name images in the archives beside them")
        return [(table, archives) for table in shared]

    def files(self) -> list[Path]:
        return [path for table, archives in self.pairs for path in (*table.files(), *archives)]

    def split_names(self) -> list[str]:
        """By the names of the tables, or else by their rows."""
        named = [name for name in ("train", "val", "test") if _of_split(name, [table.path for table, _ in self.pairs])]
        return named if len(named) > 1 else sorted({name for table, _ in self.pairs for name in table.split_names()})

    def stored_urls(self) -> list[str]:
        return [str(path) for _, archives in self.pairs for path in archives]

    def fingerprint(self) -> str:
        """An archive's content is compared as it is read."""
        return digest_of(
            f"{table.fingerprint()} {[(path.name, path.stat().st_size) for path in archives]}"
            for table, archives in self.pairs
        )

    def records(self) -> Iterator[Record | Rejected]:
        if not self.pairs:
            raise UsageError(f"no table beside {self.path} names the images in a tar or zip")
        left_out: Counter[str] = Counter()
        for table, archives in self.pairs:
            with ExitStack() as stack:
                images = _Images(archives, stack)
                table.read_image = images.read  # type: ignore[method-assign]
                for row in table.records():
                    record = row if isinstance(row, Rejected) else with_videos_lifted(row, self.options.image_column)
                    yield record if isinstance(record, Rejected) else images.filled(record)
            for sentence in [*table.account.assumed, *images.damage]:
                self.account.assume(sentence)
            self.account.read_fields |= table.account.read_fields
            left_out.update(table.account.left_out)
            left_out.update(f"{suffix} files in archives that no row names" for suffix in images.unused_suffixes())
        self.account.left_out |= left_out

    def _tables(self, paths: Sequence[Path]) -> list[Layout]:
        tables: list[Layout] = []
        for path in paths:
            with suppress(DataError):
                kinds = () if Coco(path, self.options).fits() else (Parquet, OpenImages, TableFile)
                opened = (kind(path, self.options) for kind in kinds)
                tables += islice((table.for_split(path.name) for table in opened if table.fits()), 1)
        return tables


class _Images:
    """The files of some archives by name. Names are forgiven as for files in a folder, and may lack leading folders."""

    def __init__(self, archives: Sequence[Path], stack: ExitStack) -> None:
        self.damage: list[str] = []
        self._files: list[_File] = []
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        self._used: set[int] = set()
        self._last: tuple[int, bytes] = -1, b""
        for archive in archives:
            flaws: list[object] = []
            for file in _files_in(archive, stack, flaws):
                self._add(file, _stem(archive))
            if flaws:
                self.damage.append(f"{archive.name} is cut or corrupt ({flaws[0]}), so images may be missing.")

    def filled(self, record: Record) -> Record | Rejected:
        """The record with the bytes of its images and videos in place of their names."""
        try:
            if record.videos:
                videos = [video._replace(files=tuple(map(self._content, video.files))) for video in record.videos]
                record = replace(record, videos=videos)
            if not isinstance(record.image, str):
                return record
            found = [self._read(str(name)) for name in (record.image, *record.more_images)]
        except BadSample as error:
            return Rejected(record.where, error.reason, error.detail)
        info = {"image": None, **(record.info or {})} | {"image": found[0][0]}
        return replace(record, image=found[0][1], more_images=[data for _, data in found[1:]], info=info)

    def read(self, name: str) -> bytes:
        return self._read(name)[1]

    def unused_suffixes(self) -> Iterator[str]:
        unused = (file.name for number, file in enumerate(self._files) if number not in self._used)
        return (posixpath.splitext(name)[1].lower() or "other" for name in unused)

    def _add(self, file: _File, archive_stem: str) -> None:
        number, words = len(self._files), _folded(f"{archive_stem}/{file.name}").split("/")
        self._files.append(file)
        self._exact.setdefault(file.name, []).append(number)
        for tail in ("/".join(words[start:]) for start in range(len(words))):
            for name in {tail, tail.rpartition(".")[0] if is_medium_name(tail) else tail}:
                self._loose.setdefault(name, []).append(number)

    def _content(self, file: bytes | str | Path) -> bytes | Path:
        return self.read(file) if isinstance(file, str) else file

    def _read(self, name: str) -> tuple[str, bytes]:
        numbers = self._exact.get(name) or self._loose.get(_folded(name), [])
        if len(numbers) != 1:
            raise BadSample("missing image", f"{name}: {len(numbers)} files have this name" if numbers else name)
        number = numbers[0]
        file = self._files[number]
        self._used.add(number)
        if file.size > limits.MEMBER_BYTES.value:
            raise BadSample("image too large", f"{name} is past {limits.MEMBER_BYTES}")
        if number != self._last[0]:  # An image's captions share its bytes, which is how they are told to be one's.
            try:
                self._last = number, file.read()
            except _DAMAGE as error:
                raise BadSample("unreadable image", f"{name}: {error}") from None
        return file.name, self._last[1]


def _archives_at(path: Path) -> list[Path]:
    folder, names = (path, os.listdir(path)) if path.is_dir() else (path.parent, [path.name])
    paths = (folder / name for name in sorted(filter(is_archive, names)) if is_visible(name))
    return list(filter(Path.is_file, paths))


def _archives_beside(table: Path) -> list[Path]:
    beside = _archives_at(table.parent)
    return [path for path in beside if _stem(path) == _stem(table)] or beside


def _files_in(archive: Path, stack: ExitStack, flaws: list[object], *, names_only: bool = False) -> Iterator[_File]:
    """Its visible files, which can be read while `stack` is open. What cannot be listed is added to `flaws`."""
    try:
        if archive.suffix.lower() == ".zip":
            packed = stack.enter_context(zipfile.ZipFile(archive))
            entries = (entry for entry in packed.infolist() if not entry.is_dir())
            files: Iterator[_File] = (_File(one.filename, one.file_size, partial(packed.read, one)) for one in entries)
        else:
            stream = decompressed(stack.enter_context(archive.open("rb")))
            if not (stream.seekable() or names_only):  # Rows may name its images in any order, so it is unpacked.
                unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                with suppress(BrokenStream):  # It then shows as a cut tar.
                    shutil.copyfileobj(stream, unpacked)
                unpacked.seek(0)
                stream = unpacked
            files = _files_of_tar(stream, flaws)
        for file in files:
            name = posixpath.normpath(file.name.replace("\\", "/"))
            if all(map(is_visible, name.split("/"))):
                yield file._replace(name=name)
    except _DAMAGE as error:
        flaws.append(error)


def _files_of_tar(stream: BinaryIO, flaws: list[object]) -> Iterator[_File]:
    def content(member: Member) -> bytes:
        stream.seek(member.offset)
        return stream.read(member.size)

    by_name: dict[str | None, Member] = {}
    for found in scan_tar(stream, load=False):
        if isinstance(found, Flaw):
            flaws.append(found.detail)
        else:
            member = by_name[found.name] = by_name.get(found.link, found)  # A hard link has its target's content.
            yield _File(found.name, member.size, partial(content, member))


def _some_names(archives: Sequence[Path]) -> list[str]:
    names: list[str] = []
    for archive in archives[:_PEEKED_ARCHIVES]:
        with ExitStack() as stack:
            names += (file.name for file in islice(_files_in(archive, stack, [], names_only=True), _PEEKED_FILES))
    return names


def _of_split(split: str | None, paths: list[Path]) -> list[Path]:
    return files_meant(split, {path: path.name for path in paths})


def _names_in(table: Layout) -> Iterator[str]:
    """The cells that may name an image, row by row."""
    with suppress(DataError):
        for row in sound_rows(table.rows()) if isinstance(table, RowLayout) else ():
            for column, value in row.items():
                cells = (str(cell) for cell in items_in(value) if isinstance(cell, str | int) and not is_url(cell))
                yield from (cell for cell in cells if is_medium_name(cell) or _holds_names(column))


@lru_cache(maxsize=256)
def _holds_names(column: str) -> bool:
    return bool(match([column], IMAGE_FILES))


def _names_any(table: Layout, files: Sequence[str]) -> bool:
    names = {_folded(name).rpartition("/")[2] for name in files if is_medium_name(name)}
    names |= {name.rpartition(".")[0] for name in names}
    return bool(names) and any(_folded(name).rpartition("/")[2] in names for name in _names_in(table))


def _has_loose_images(table: Layout) -> bool:
    """Photos may lie beside their own backup."""
    for name in islice(_names_in(table), _PEEKED_FILES):
        with suppress(BadSample):
            return bool(table.resolver.find(name))
    return False


def _stem(path: Path) -> str:
    name = TAR_NAME.sub(".tar", path.name).lower()
    return name.rpartition(suffix_of(Path(name)))[0] if "." in name else name


def _folded(name: str) -> str:
    return folded_name(posixpath.normpath(name.strip().replace("\\", "/")))
