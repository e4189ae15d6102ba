"""A worker's task: a chunk of records as staged samples, which need only be put into a shard.

A chunk leaves two files in the work folder. Its data holds the samples, but only the path of an image that passes
through. Its result says what became of each record, which is all that planning the shards needs.
"""

import hashlib
import inspect
import io
import json
import marshal
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from wdspipe import limits
from wdspipe.convert import samples
from wdspipe.convert.identity import stored_identity, wording
from wdspipe.convert.images import Files, Given, Prepared, PreparedImage, prepare_image, prepare_others, with_name
from wdspipe.convert.planning import Staged
from wdspipe.convert.report import FirstSamples, why_not_for_models
from wdspipe.convert.settings import Settings
from wdspipe.convert.videos import VideoPreparer, videos_last
from wdspipe.errors import BadSample, Skip
from wdspipe.samples.sample import Sample
from wdspipe.shards.tar.headers import BLOCK, file_header
from wdspipe.shards.writing.jobs import VERSION, SourceChanged
from wdspipe.sources.base import Record, Rejected, content_digest
from wdspipe.sources.image_paths import ImageResolver, read_file
from wdspipe.storage.atomic import write_atomically

STAGED, REJECTED, FILTERED = range(3)
"""An outcome's first field. A staged sample goes on with its notes, why models skip it, and most of `Staged`."""

SourceItem: TypeAlias = Record | Rejected | Skip

_CHECKED_COPIES = 10
"""After so many sound ones in a row, a chunk's samples from other shards pass unread. Reading them is dear."""
_MARSHAL_VERSION = 2
"""The last whose bytes depend on the values alone."""


class ChunkResult(NamedTuple):
    """What became of each record of a chunk, and a sample or two in short. A finished job keeps only the digests.

    Attributes:
        stamp: a digest of its records, and of its files' sizes and times.
        content: a digest of what was made of them.
    """

    stamp: str
    content: str
    data_checksum: str = ""
    outcomes: Sequence[Any] = ()
    shown: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Chunk:
    """Records to stage.

    Attributes:
        inner_settings: for images inside a record's members, whose format stays unless one was asked for.
        unique: the numbers of the items whose duplicates would have the same bytes, so that no pixels need be hashed.
        sealed: its result, if the job had finished.
        work: the work folder. Without one, nothing is kept.
    """

    number: int
    items: list[SourceItem]
    settings: Settings
    inner_settings: Settings
    resolver: ImageResolver
    is_appended: bool
    unique: tuple[int, ...]
    sealed: ChunkResult | None
    work: Path | None = None
    needs_data: bool = False


def data_path(work: Path, number: int) -> Path:
    return work / f"{number:06d}.data"


def is_only_copied(chunk: Chunk) -> bool:
    """Whether its samples hold JPEGs that nothing looks into, and no turns to parse. Sending those costs the most."""
    settings = chunk.inner_settings
    if not settings.keeps_images or settings.transform or settings.logits or settings.ignore_fields:
        return False
    return all(_is_plain_jpeg(item) for item in chunk.items if isinstance(item, Record))


def _is_plain_jpeg(record: Record) -> bool:
    is_plain = record.caption is not None or record.label is not None or record.suffix is not None
    is_jpeg = isinstance(record.image, bytes) and record.image.startswith(b"\xff\xd8")
    return is_plain and is_jpeg and not (record.videos or samples.may_be_in_old_form(record))


def stage_chunk(chunk: Chunk) -> tuple[ChunkResult, list[str]]:
    """Stage a chunk, unless an earlier try has. Gives its result, and the files that it names.

    Raises:
        SourceChanged: an earlier try made something else of it.
    """
    files = Files((one for item in chunk.items if isinstance(item, Record) for one in item.files()), chunk.resolver)
    used, stamp = [file.path for file in files.found.values()], _stamp(chunk, files)
    path = chunk.work and data_path(chunk.work, chunk.number)
    earlier = _earlier_result(path) if path else chunk.sealed
    if earlier and earlier.stamp == stamp and not (path and chunk.needs_data and _lacks_data(path, earlier)):
        return earlier, used

    stage, unique = Stage(chunk, files), set(chunk.unique)
    outcomes = [stage.add(item, is_unique=number in unique) for number, item in enumerate(chunk.items)]
    data = stage.data.getvalue()
    result = ChunkResult(stamp, stage.digest.hexdigest(), xxh3_64_hexdigest(data), outcomes, stage.first_samples.shown)
    if (earlier or chunk.sealed or result).content != result.content:
        places = [item.where for item in chunk.items if not isinstance(item, Skip) and item.where] or ["one", "another"]
        raise SourceChanged(f"between {places[0]} and {places[-1]}")
    if path:  # Neither waits for the disk, since a rerun checks what it finds.
        if chunk.needs_data:
            write_atomically(path, data, sync=False)
        write_atomically(path.with_suffix(".json"), json.dumps(result).encode(), sync=False)
    return result, used


def _stamp(chunk: Chunk, files: Files) -> str:
    states: list[object] = []
    for file in files.found.values():
        with suppress(OSError, ValueError):
            status = os.stat(file.path)
            states.append((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if function := chunk.settings.function:  # The file that defines it, so that a rerun notices an edit.
        module = inspect.getmodule(getattr(function, "func", function))
        states.append(content_digest(getattr(module, "__file__", None) or ""))
    digest = xxh3_64()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # No memo, so that equal values give equal bytes.
    pickler.dump((VERSION, chunk.items, chunk.unique, states))
    return digest.hexdigest()


def _earlier_result(data: Path) -> ChunkResult | None:
    with suppress(FileNotFoundError, ValueError):
        return ChunkResult(*json.loads(data.with_suffix(".json").read_bytes()))
    return None


def _lacks_data(data: Path, result: ChunkResult) -> bool:
    return not data.exists() or xxh3_64_hexdigest(data.read_bytes()) != result.data_checksum


def unstaged(work: Path, staged: Iterable[Staged]) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Each sample's key and members. A member that is a file's bytes is staged as that file's path and checksum."""
    most_bytes = limits.MEMBER_BYTES.value

    @lru_cache(maxsize=1)
    def content(path: str, checksum: int) -> bytes:
        try:
            data = read_file(path, most_bytes)
        except BadSample as error:
            raise SourceChanged(f"{path}: {error}") from None
        if xxh3_64_intdigest(data) != checksum:
            raise SourceChanged(path)
        return data

    for chunk, neighbours in groupby(staged, lambda sample: sample.chunk):
        with open(data_path(work, chunk), "rb", buffering=0) as file:
            for sample in neighbours:
                key, members, files = marshal.loads(os.pread(file.fileno(), sample.length, sample.offset))
                yield key, members | {name: content(*place) for name, place in files.items()}


class Stage:
    """The staged samples of one chunk. `digest` is of all that was made, to tell whether another try makes the same."""

    def __init__(self, chunk: Chunk, files: Files) -> None:
        self._settings, self._is_appended, self._files = chunk.settings, chunk.is_appended, files
        self._without_dedupe = replace(chunk.settings, dedupe=False)
        self._inner_settings = None if chunk.inner_settings.keeps_images else chunk.inner_settings
        self._function = chunk.settings.function
        self._most_bytes = limits.MEMBER_BYTES.value
        self._last: tuple[Given, Settings, PreparedImage | Skip] | None = None
        self._videos = VideoPreparer(chunk.settings, files)
        self._sound_copies = 0
        self.data = io.BytesIO()
        self.digest = xxh3_64()
        self.first_samples = FirstSamples()

    def add(self, item: SourceItem, *, is_unique: bool) -> list[Any]:
        """The item's outcome."""
        if isinstance(item, Record):
            try:
                return self._stage(item, self._without_dedupe if is_unique else self._settings)
            except BadSample as error:
                name = item.image if isinstance(item.image, str) and not item.more_images else ""
                detail = error.detail if name in item.where + error.detail else with_name(error, name).detail
                item = Rejected(item.where or f"sample {item.key}", error.reason, detail)
            except Skip as skip:
                item = skip
        self.digest.update(item.reason.encode())
        return [FILTERED, item.reason] if isinstance(item, Skip) else [REJECTED, item.where, item.reason, item.detail]

    def _stage(self, record: Record, image_settings: Settings) -> list[Any]:
        settings, key, notes = self._settings, str(record.key), defaultdict(int, record.notes)
        if record.members:
            record = samples.with_stored_members(record, self._files, settings)
        record, videos = self._videos.stored(record)
        if self._function is not None:
            record = samples.transformed_record(self._function, record, self._files, settings, notes)
        if settings.min_caption or settings.max_caption:
            samples.check_caption(record, settings)
        own, others = self._images(record, image_settings), []
        if record.members and self._inner_settings:
            stored = dict(record.members)
            others = prepare_others(stored, bool(own), self._inner_settings, notes)
            record = replace(record, members=stored)
        members = samples.make_members(record, own, settings, notes)
        if settings.logits:
            samples.add_logits(members, notes)
        if settings.tensors:
            samples.use_tensors(members)
        members = videos_last(members) if videos else members
        if not members:
            raise BadSample("no members")
        if max(map(len, members.values())) > self._most_bytes:
            raise BadSample("member too large", f"it is past {limits.MEMBER_BYTES}")

        images = own + others
        media: list[Prepared] = [*images, *videos]
        for medium in media:
            if medium.changed or medium.warning:
                notes |= dict.fromkeys(filter(None, (medium.changed, medium.warning)), 1)
        counted = {note: int(count) for note, count in notes.items() if count} if notes else None
        self.first_samples.offer(key, members, images[0] if images else None)
        hashes = self._hashes(Sample(members), media) if settings.needs_hashes else ("", 0, "", 0)
        identity = stored_identity(Sample(members), settings) if self._is_appended else (0, 0)
        skipped = None
        if not record.members or self._sound_copies < _CHECKED_COPIES:
            skipped = why_not_for_models(members, is_copied=bool(record.members))
            self._sound_copies = 0 if skipped else self._sound_copies + bool(record.members)
        place = self._write(key, members, [*own, *videos])
        return [STAGED, counted, skipped, *place, _size_in_shard(key, members), *hashes, *identity]

    def _write(self, key: str, members: dict[str, bytes], media: list[Prepared]) -> tuple[int, int]:
        """Stage a sample that has these among its members. Gives its offset and length."""
        digested: dict[str, bytes | int] = dict(members)
        staged, files = dict(members), {}
        by_data = {id(medium.data): medium for medium in media}
        for name, data in members.items():
            if medium := by_data.get(id(data)):
                digested[name] = medium.checksum
                if medium.file and not medium.changed:
                    staged[name], files[name] = b"", (medium.file.path, medium.checksum)
        self.digest.update(marshal.dumps((key, digested), _MARSHAL_VERSION))
        return self.data.tell(), self.data.write(marshal.dumps((key, staged, files), _MARSHAL_VERSION))

    def _hashes(self, sample: Sample, images: list[Prepared]) -> tuple[str, int, str, int]:
        """`Staged`'s image, wording, images and pixels. A sample without an image goes by its words."""
        words = wording(sample)
        hashes = [image.hashes or f"{image.checksum:032x}" for image in images]
        hashes = hashes or [hashlib.md5(words, usedforsecurity=False).hexdigest()]
        is_tied = len(hashes) > 1 or self._settings.near
        exact = "".join(image.exact for image in images)
        pixels = xxh3_64_intdigest(exact.encode(), seed=1)
        return hashes[0][:32], xxh3_64_intdigest(words), " ".join(hashes) if is_tied else "", pixels

    def _images(self, record: Record, settings: Settings) -> list[PreparedImage]:
        if not record.more_images:
            return [] if record.image is None else [self._image(record.image, record.suffix, settings)]
        images: list[PreparedImage] = []
        for image in record.images:
            try:
                images.append(self._image(image, None, settings))
            except BadSample as error:
                raise with_name(error, f"image {len(images) + 1}" if isinstance(image, bytes) else str(image)) from None
        return images

    def _image(self, image: Given, suffix: str | None, settings: Settings) -> PreparedImage:
        """An image's captions mostly follow one another, and it is prepared once for them all."""
        if self._last is None or self._last[0] != image or self._last[1] is not settings:
            try:
                prepared = prepare_image(self._files.data(image), settings, suffix, self._files.file(image))
                self._last = image, settings, prepared
            except Skip as skip:
                self._last = image, settings, skip
        if isinstance(self._last[2], Skip):
            raise self._last[2]
        return self._last[2]


def _size_in_shard(key: str, sample: dict[str, bytes]) -> int:
    total = 0
    for suffix, data in sample.items():
        name, size = f"{key}.{suffix}", len(data)
        total += (BLOCK if len(name) <= 100 and name.isascii() else len(file_header(name, size))) + size + -size % BLOCK
    return total
