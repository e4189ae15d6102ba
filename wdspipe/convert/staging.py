"""Records as staged samples: all that is left to do is to put them into a shard."""

import hashlib
import io
import marshal
import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, cast

from xxhash import xxh3_64, xxh3_64_intdigest

from wdspipe import limits
from wdspipe.convert.identity import stored_identity, wording
from wdspipe.convert.images import File, PreparedImage, prepare_image, prepare_others
from wdspipe.convert.report import FirstSamples, why_not_for_models
from wdspipe.convert.samples import (
    check_caption,
    encoded,
    in_stored_form,
    make_members,
    may_be_in_old_form,
    with_turns_opened,
)
from wdspipe.convert.settings import Settings
from wdspipe.convert.transforming import UNCHANGED, RecordTransform
from wdspipe.convert.videos import PreparedVideo, VideoPreparer
from wdspipe.errors import BadSample, Skip
from wdspipe.samples.sample import Sample
from wdspipe.samples.videos import videos_last
from wdspipe.shards.tar.headers import BLOCK, file_header
from wdspipe.shards.writing.jobs import SourceChanged
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.image_paths import ImageResolver, read_file

STAGED, REJECTED, FILTERED = range(3)
"""An outcome's first field. A staged sample goes on with its notes, why models skip it, and most of `Staged`."""

SourceItem: TypeAlias = Record | Rejected | Skip
_Prepared: TypeAlias = PreparedImage | PreparedVideo

_CHECKED_COPIES = 10
"""After so many sound ones in a row, a chunk's samples from other shards pass unread. Reading them is dear."""
_MARSHAL_VERSION = 2
"""The last whose bytes depend on the values alone."""


Files: TypeAlias = dict[str | Path, File | BadSample]


def find_files(items: list[SourceItem], resolver: ImageResolver) -> Files:
    files: Files = {}
    for item in items:
        for image in item.files() if isinstance(item, Record) else ():
            if not (isinstance(image, bytes) or image in files):
                try:
                    is_name = isinstance(image, str)
                    files[image] = File(*resolver.find(str(image))) if is_name else File(os.path.abspath(image), None)
                except BadSample as error:
                    files[image] = error
    return files


class Unstager:
    """Reads staged samples back. A member that is a file's bytes is staged as that file's path and checksum."""

    def __init__(self) -> None:
        self._last = "", b""
        self._most_bytes = limits.MEMBER_BYTES.value

    def sample(self, staged: bytes) -> tuple[str, dict[str, bytes]]:
        key, members, files = marshal.loads(staged)
        for name, (path, checksum) in files.items():
            members[name] = self._read(path, checksum)
        return key, members

    def _read(self, path: str, checksum: int) -> bytes:
        if path != self._last[0]:
            try:
                self._last = path, read_file(path, self._most_bytes)
            except BadSample as error:
                raise SourceChanged(f"{path}: {error}") from None
            if xxh3_64_intdigest(self._last[1]) != checksum:
                raise SourceChanged(path)
        return self._last[1]


class Stage:
    """The staged samples of one chunk.

    Attributes:
        digest: of all that was made, to tell whether another try makes the same.

    `inner_settings` are for images that come stored inside a record's members, whose format stays unless one was
    asked for.
    """

    def __init__(self, settings: Settings, inner_settings: Settings, files: Files, *, is_appended: bool) -> None:
        self._settings = self._image_settings = settings
        self._without_dedupe = replace(settings, dedupe=False)
        self._inner_settings = None if inner_settings.keeps_images else inner_settings
        self._is_appended = is_appended
        # Not methods: the preparer of videos keeps them, and that circle would hold each chunk until garbage is sought.
        self._file, self._data = partial(_file_in, files), partial(_data_in, files, limits.MEMBER_BYTES.value)
        function = settings.function
        self._transform = None if function is None else RecordTransform(function, settings)
        self._most_bytes = limits.MEMBER_BYTES.value
        self._last: tuple[object, Settings, PreparedImage | Skip] | None = None
        self._videos = VideoPreparer(settings, self._file, self._data)
        self._sound_copies = 0
        self.data = io.BytesIO()
        self.digest = xxh3_64()
        self.first_samples = FirstSamples()

    def add(self, item: SourceItem, *, is_unique: bool) -> list[Any]:
        """The item's outcome. One that `is_unique` needs no hash of its pixels."""
        self._image_settings = self._without_dedupe if is_unique else self._settings
        if isinstance(item, Record):
            try:
                return self._stage(item)
            except BadSample as error:
                is_named = isinstance(item.image, str) and not item.more_images
                is_named &= str(item.image) not in item.where + error.detail
                detail = ": ".join(filter(None, (str(item.image) if is_named else "", error.detail)))
                item = Rejected(item.where or f"sample {item.key}", error.reason, detail)
            except Skip as skip:
                item = skip
        self.digest.update(item.reason.encode())
        return [FILTERED, item.reason] if isinstance(item, Skip) else [REJECTED, item.where, item.reason, item.detail]

    def _stage(self, record: Record) -> list[Any]:
        settings, key, notes = self._settings, str(record.key), defaultdict(int, record.notes)
        if record.members:
            if set(map(type, record.members.values())) != {bytes}:
                record = replace(record, members=encoded(record.members))
            if settings.ignore_fields:
                record = with_turns_opened(record, self._as_stored(record))
            if may_be_in_old_form(record):
                record = in_stored_form(record, self._as_stored(record))
        videos: list[PreparedVideo] = []
        if self._videos.has_videos(record):
            record, videos = self._videos.stored(record)
        if self._transform:
            unchanged = [prepare_image(self._data(one), UNCHANGED, file=self._file(one)) for one in record.images]
            record = self._transform(record, unchanged, notes)
        if settings.min_caption or settings.max_caption:
            check_caption(record, settings)
        own, others = self._images(record), []
        if record.members and self._inner_settings:
            stored = dict(record.members)
            others = prepare_others(stored, bool(own), self._inner_settings, notes)
            record = replace(record, members=stored)
        members = make_members(record, own, settings, notes)
        members = videos_last(members) if videos else members
        if not members:
            raise BadSample("no members")
        if max(map(len, members.values())) > self._most_bytes:
            raise BadSample("member too large", f"it is past {limits.MEMBER_BYTES}")

        images = own + others
        media: list[_Prepared] = [*images, *videos]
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

    def _as_stored(self, record: Record) -> Sample:
        image = {} if record.image is None else {record.suffix or "jpg": self._data(record.image)}
        return Sample(image, **record.members)

    def _write(self, key: str, members: dict[str, bytes], media: list[_Prepared]) -> tuple[int, int]:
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

    def _hashes(self, sample: Sample, images: list[_Prepared]) -> tuple[str, int, str, int]:
        """`Staged`'s image, wording, images and pixels. A sample without an image goes by its words."""
        words = wording(sample)
        hashes = [image.hashes or f"{image.checksum:032x}" for image in images]
        hashes = hashes or [hashlib.md5(words, usedforsecurity=False).hexdigest()]
        is_tied = len(hashes) > 1 or self._settings.near
        exact = "".join(image.exact for image in images if isinstance(image, PreparedImage))
        pixels = xxh3_64_intdigest(exact.encode(), seed=1)
        return hashes[0][:32], xxh3_64_intdigest(words), " ".join(hashes) if is_tied else "", pixels

    def _images(self, record: Record) -> list[PreparedImage]:
        if not record.more_images:
            return [] if record.image is None else [self._image(record.image, record.suffix)]
        images: list[PreparedImage] = []
        for image in record.images:
            try:
                images.append(self._image(image, None))
            except BadSample as error:
                name = f"image {len(images) + 1}" if isinstance(image, bytes) else str(image)
                raise BadSample(error.reason, ": ".join(filter(None, (name, error.detail)))) from None
        return images

    def _image(self, image: bytes | str | Path, suffix: str | None) -> PreparedImage:
        """An image's captions mostly follow one another, and it is prepared once for them all."""
        settings = self._image_settings
        if self._last is None or self._last[0] != image or (settings.dedupe and not self._last[1].dedupe):
            try:
                self._last = image, settings, prepare_image(self._data(image), settings, suffix, self._file(image))
            except Skip as skip:
                self._last = image, settings, skip
        if isinstance(self._last[2], Skip):
            raise self._last[2]
        return self._last[2]


def _file_in(files: Files, image: bytes | str | Path) -> File | None:
    file = None if isinstance(image, bytes) else files[image]
    if isinstance(file, BadSample):
        raise file
    return file


def _data_in(files: Files, most_bytes: int, image: bytes | str | Path) -> bytes:
    file = _file_in(files, image)
    return read_file(file.path, most_bytes) if file else cast(bytes, image)


def _size_in_shard(key: str, sample: dict[str, bytes]) -> int:
    total = 0
    for suffix, data in sample.items():
        name, size = f"{key}.{suffix}", len(data)
        total += (BLOCK if len(name) <= 100 and name.isascii() else len(file_header(name, size))) + size + -size % BLOCK
    return total
