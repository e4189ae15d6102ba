"""A source's video as it will be stored: walked once, and cut or encoded anew only if it must be."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache, cached
from xxhash import xxh3_128_digest

from wdspipe.convert.images import File, Files, Given, Prepared, scale_for, with_name
from wdspipe.convert.settings import Settings
from wdspipe.errors import BadSample
from wdspipe.media.decoding import Pixels
from wdspipe.media.geometry import Size, View
from wdspipe.media.image import StoredImage
from wdspipe.media.timeline import Timeline, Times, check_frames, check_size
from wdspipe.media.video import StoredVideo
from wdspipe.media.video_containers import container_of
from wdspipe.media.video_reading import decode, probe
from wdspipe.media.video_writing import cut, encode, even_size
from wdspipe.samples.dialects.media import Footage, bounds_in, footage_of
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import image_member
from wdspipe.shards.class_folders import is_image_name
from wdspipe.shards.members import TIMELINE, VIDEO_SUFFIXES, is_video_name
from wdspipe.shards.tar.unread import sealed
from wdspipe.sources.base import Record
from wdspipe.sources.layout import without

_Frames: TypeAlias = Callable[[Times, Size], Iterator[Pixels]]

_VIDEO_BYTES = 4 << 20


@dataclass
class PreparedVideo(Prepared):
    """Its `hashes` are of the whole source, so that a split keeps the clips of one video together."""

    timeline: Timeline


def clips_of(record: Record) -> bytes:
    """What tells its videos from those of other records, beyond its `image`. Empty for most that have none."""
    may_be_video = isinstance(record.image, str) and not is_image_name(record.image)
    clips = [*record.videos, *((may_be_video and bounds_in(record.info or {})) or ())]
    return xxh3_128_digest(ascii(clips).encode()) if clips else b""


def video_bytes(record: Record) -> int:
    """What its videos count for. A chunk is held in memory, and a worker may spend seconds on each."""
    if not record.videos:
        return _VIDEO_BYTES * (isinstance(record.image, str | Path) and is_video_name(str(record.image)))
    held = (sum(len(file) for file in video.files if isinstance(file, bytes)) for video in record.videos)
    return sum(max(size, _VIDEO_BYTES) for size in held)


def videos_last(members: dict[str, bytes]) -> dict[str, bytes]:
    """Timelines go first and videos last, so that a reader can stop before the videos."""
    names = Sample(members).video_members
    timelines = {name + TIMELINE: members[name + TIMELINE] for name in names if name + TIMELINE in members}
    head = timelines | {name: data for name, data in members.items() if name not in names}
    return (sealed(head) if timelines else head) | {name: members[name] for name in names}


@dataclass
class VideoPreparer:
    """Rows about one video mostly follow one another, so the last file and the last result are kept."""

    _settings: Settings
    _files: Files
    _source: tuple[Given, StoredVideo] | None = None
    _last: tuple[Footage, PreparedVideo] | None = None

    def stored(self, record: Record) -> tuple[Record, list[PreparedVideo]]:
        """The record with its videos and their timelines as members, wherever it had them."""
        stored = Sample(record.members)
        names = stored.video_members if stored else []
        if not (record.videos or names or (record.suffix is None and self._is_video(record.image))):
            return record, []
        videos = list(map(self._of_video, stored.videos, names))
        members = without(stored, *names, *(name + TIMELINE for name in names))
        record = self._without_videos_as_images(record)
        videos += map(self._of_footage, record.videos)
        for number, video in enumerate(videos):
            name = image_member(number, len(videos), video.suffix)
            members |= {name: video.data, name + TIMELINE: video.timeline.to_json()}
        return replace(record, videos=(), members=members), videos

    def _is_video(self, given: Given | None) -> bool:
        if given is None or isinstance(given, bytes):
            return container_of(given or b"") is not None
        try:
            return is_video_name(file.path if (file := self._files.file(given)) else "")
        except BadSample:
            return is_video_name(str(given))

    def _without_videos_as_images(self, record: Record) -> Record:
        """A folder, or a table's column such as `file_name`, gives its videos where others give images."""
        if record.suffix or not (files := list(filter(self._is_video, record.images))):
            return record
        row = dict(record.info or {})
        if len(record.videos) == len(files):  # The JSON beside a video may name it once more.
            videos = [video._replace(files=(file,)) for video, file in zip(record.videos, files, strict=True)]
        else:
            videos = [*(footage_of(file, row) for file in files), *record.videos]
        name = row.pop("image", None) or (files[0] if isinstance(files[0], str) else None)
        images = [one for one in record.images if one not in files]
        info = {"video": name, **row} if name else row
        return replace(record, image=next(iter(images), None), more_images=images[1:], videos=videos, info=info)

    def _of_footage(self, footage: Footage) -> PreparedVideo:
        if self._last is None or self._last[0] != footage:
            try:
                self._last = footage, self._of_frames(footage) if footage.are_frames else self._of_file(footage)
            except BadSample as error:
                name = footage.files[0] if isinstance(footage.files[0], str) else ""
                reason = error.reason if footage.are_frames else error.reason.replace("image", "video")
                raise with_name(BadSample(reason, error.detail), name) from None
        return self._last[1]

    def _of_video(
        self, video: StoredVideo, name: str, file: File | None = None, start: float = 0, end: float = math.inf
    ) -> PreparedVideo:
        data, whole = video.data, video.timeline
        clip, hashes = whole.between(start, end), _digest_of_file(data) if self._settings.needs_hashes else ""
        scale, fps = scale_for(whole.size, self._settings), self._settings.video_fps

        def frames(times: Times, size: Size) -> Iterator[Pixels]:
            return decode(data, whole, times, size)

        if fps or scale < 1:
            return self._encoded(frames, clip, data, hashes, "samples with a video in the cheap form")
        if self._settings.decode_all:
            deque(frames(clip.times, (16, 16)), maxlen=0)
        if len(clip) == len(whole):
            own = name.rpartition(".")[2].lower()
            suffix = own if own in VIDEO_SUFFIXES else container_of(data) or "mp4"
            return PreparedVideo(suffix, data, file, hashes, None, whole)
        if packets := cut(data, clip):
            return PreparedVideo("mp4", packets[0], None, hashes, "samples with a clip cut from its video", packets[1])
        return self._encoded(frames, clip, data, hashes, "samples with a clip that had to be encoded anew")

    def _of_file(self, footage: Footage) -> PreparedVideo:
        (given,) = footage.files
        if self._source is None or self._source[0] != given:
            self._source = given, StoredVideo(data := self._files.data(given), _timeline_of(data))
        file, video = self._files.file(given), self._source[1]
        return self._of_video(video, file.path if file else "", file, footage.start, footage.end)

    def _of_frames(self, footage: Footage) -> PreparedVideo:
        rate = footage.fps or self._settings.video_fps
        if not rate:
            raise BadSample("frames without a rate", "give the row a field fps, or pass --video-fps")
        check_frames(len(footage.files))
        size = StoredImage(self._files.data(footage.files[0])).size
        check_size(size)
        whole = Timeline(size, np.arange(len(footage.files)) / rate, len(footage.files) / rate, rate)

        def frames(times: Times, size: Size) -> Iterator[Pixels]:
            for number in whole.times.searchsorted(times):
                yield StoredImage(self._files.data(footage.files[number])).render([View(size, size)])[0]

        clip = whole.between(footage.start, footage.end)
        hashes = _digest(map(self._files.data, footage.files)) if self._settings.needs_hashes else ""
        return self._encoded(frames, clip, None, hashes, "samples whose frames were made a video")

    def _encoded(self, frames: _Frames, clip: Timeline, source: bytes | None, hashes: str, why: str) -> PreparedVideo:
        fps, size = self._settings.video_fps, even_size(clip.size, scale_for(clip.size, self._settings))
        times = clip.times[clip.at_rate(fps)] if fps else clip.times
        kept = Timeline.of(size, times, clip.end, stated_rate=fps or 0) if len(times) < len(clip) else clip
        data, timeline = encode(frames(times, size), replace(kept, size=size, duration=clip.duration), source)
        return PreparedVideo("mp4", data, None, hashes, why, timeline)


def _digest(sources: Iterable[bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for data in sources:
        digest.update(data)
    return digest.hexdigest()


# A long video's rows span many chunks, and need not be neighbours.
_timeline_of = cached(LRUCache(64), key=xxh3_128_digest, lock=Lock())(probe)
_digest_of_file = cached(LRUCache(64), key=xxh3_128_digest, lock=Lock())(lambda data: _digest([data]))
