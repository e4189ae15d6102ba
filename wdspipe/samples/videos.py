"""Which members hold a sample's videos. Each may have its timeline beside it: `mp4` and `mp4.json`."""

from functools import lru_cache
from typing import Any

from wdspipe.errors import BadSample
from wdspipe.media.timeline import UNREADABLE, Timeline
from wdspipe.media.video import StoredVideo
from wdspipe.media.video_containers import container_of
from wdspipe.samples.members import missing
from wdspipe.shards.members import TIMELINE, UNREAD, VIDEO_SUFFIXES
from wdspipe.shards.shard import RawSample
from wdspipe.shards.tar.unread import Unread, sealed


def video_members(sample: RawSample) -> list[str]:
    """`mp4`, or `0.mp4`, `1.mp4`, ..., or for want of those any such as `input.mp4`, read yet or not."""
    if isinstance(column := sample.get("video"), bytes) and container_of(column):  # A table's.
        return ["video"]
    return [name for name in _video_names(tuple(sample)) if dict.get(sample, name, b"") is not None]


def read_videos(sample: RawSample) -> list[StoredVideo]:
    names = video_members(sample)
    if len(names) > 1 and not all(name.partition(".")[0].isdecimal() for name in names):  # Their order is unknown.
        raise missing(sample, "mp4, or 0.mp4, 1.mp4, ... for several videos,")
    return [_video(sample, name) for name in names]


def videos_last(members: dict[str, bytes]) -> dict[str, bytes]:
    """Timelines go first and videos last, so that a reader can stop before the videos."""
    names = video_members(members)
    timelines = {name + TIMELINE: members[name + TIMELINE] for name in names if name + TIMELINE in members}
    head = timelines | {name: data for name, data in members.items() if name not in names}
    return (sealed(head) if timelines else head) | {name: members[name] for name in names}


def _video(sample: RawSample, name: str) -> StoredVideo:
    content: Any = dict.get(sample, name, sample.get(UNREAD, {}).get(name))  # `sample[name]` would read it.
    if not isinstance(content, bytes | Unread):
        raise BadSample(UNREADABLE, f"{name} is a {type(content).__name__}, not bytes")
    stored = sample.get(name + TIMELINE)
    timeline = Timeline.from_json(stored) if isinstance(stored, bytes) and b'"origin"' in stored else None
    if timeline and timeline.file_bytes != (content.size if isinstance(content, Unread) else len(content)):
        timeline = None  # Another video has been put in its place.
    return StoredVideo(content, timeline)


@lru_cache(maxsize=1024)
def _video_names(names: tuple[str, ...]) -> list[str]:
    videos = [name for name in names if name.rpartition(".")[2] in VIDEO_SUFFIXES]
    own = [name for name in VIDEO_SUFFIXES if name in videos][:1]
    numbered = {int(prefix): name for name in videos if (prefix := name.rpartition(".")[0]).isdecimal()}
    return own + [numbered[number] for number in sorted(numbered)] or videos
