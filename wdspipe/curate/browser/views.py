"""Samples as the page shows them: cards for the grid, the large view, and images."""

import io
import json
import logging
import threading
from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from PIL import Image

from wdspipe.curate.joining import Joiner
from wdspipe.curate.predictions import Reading, read_predictions
from wdspipe.curate.results import as_text
from wdspipe.errors import BadSample, DataError, NotFoundError, UsageError
from wdspipe.inspect.preview.cards import card_boxes, strip_of
from wdspipe.inspect.preview.stored_view import WHOLE, Excerpt, Limits, problems_of
from wdspipe.inspect.shown import RegionReader, class_name_of, file_name_of, media_of, readable
from wdspipe.inspect.text import shortened
from wdspipe.inspect.values import bounded_json, in_brief
from wdspipe.media.medium import Medium
from wdspipe.media.video import StoredVideo
from wdspipe.media.video_writing import playable
from wdspipe.samples.members import members, sample_size, size_of
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample
from wdspipe.shards.content import content_id
from wdspipe.shards.recent import Recent
from wdspipe.shards.selection import with_columns
from wdspipe.shards.shard import Damage
from wdspipe.shards.stamps import change_since
from wdspipe.storage import urls
from wdspipe.threads import map_in_threads

logger = logging.getLogger("wdspipe")

_CARD, _LARGE = Limits(400, 0, 1, 500, 0), Limits(50_000, 2000, 32, 500, 100)
_KEPT_BYTES, _SAMPLE_OVERHEAD_BYTES = 200 * 10**6, 50_000
_STRIP_FRAMES, _STRIP_WIDTH = 8, 1280
_REMOTE_THREADS = 16
_PHRASE_CHARACTERS = 200
_FIGURES = ("score", "loss")
"""The joined columns that every card shows."""
_SHOWN_AS_REPLIES = ("text", "replies")


class Views:
    """The page's views of a table. It keeps the last pages' samples, since their images are asked for next."""

    def __init__(self, joiner: Joiner, reading: Reading) -> None:
        self.joiner, self._table, self._lock = joiner, joiner.table, threading.Lock()
        self._find, self._kept, self._surveyed = RegionReader(), Recent(_KEPT_BYTES), set[int]()
        self._reading, self._has_warned, self._predictions = reading, False, None
        for match in joiner.predicted:
            if {"loss", "text"} & set(map(str.lower, match.columns)) != {"loss"}:  # A file of losses has no answers.
                self._predictions = read_predictions(match.path, joiner.files.encoding)

    def cards(self, positions: Sequence[int], limits: Limits = _CARD) -> list[dict[str, Any]]:
        found, joined = self._samples(positions), self._joined(positions)
        return [self._card(position, found[position], joined.get(position, {}), limits) for position in positions]

    def large(self, position: int, *, whole: bool) -> dict[str, Any]:
        """A card with its turns, its members and its faults. Unless `whole`, `cut` names what a vast one lacks."""
        return self.cards([position], WHOLE if whole else _LARGE)[0]

    def image(self, position: int, number: int, side: int) -> bytes:
        """An image as an upright, new JPEG: a browser shows what a loader would, and never parses stored bytes."""
        image = self._medium(position, number).decode(at_least=(side // 2, side // 2))
        image.thumbnail((side, side), Image.Resampling.BICUBIC)
        return _jpeg(image)

    def strip(self, position: int, number: int) -> bytes:
        return _jpeg(strip_of(self._video(position, number), _STRIP_FRAMES, _STRIP_WIDTH, _STRIP_FRAMES))

    def played(self, position: int, number: int) -> bytes:
        """It is kept, since a player asks for it piece by piece."""
        if (data := self._kept.get((position, number))) is None:
            video = self._video(position, number)
            data = playable(video.data, video.timeline)
            self._kept.put((position, number), data, len(data))
        return bytes(data)

    def _video(self, position: int, number: int) -> StoredVideo:
        if not isinstance(video := self._medium(position, number), StoredVideo):
            raise NotFoundError(f"the sample at {position} has no video {number}")
        return video

    def _medium(self, position: int, number: int) -> Medium:
        """They are numbered through the images, and then the videos."""
        sample = self._samples([position])[position]
        media = [] if isinstance(sample, Damage) else media_of(sample)
        if not 0 <= number < len(media):
            raise NotFoundError(f"the sample at {position} has no image {number}")
        return media[number][1]

    def _card(self, position: int, sample: Sample | Damage, joined: dict[str, Any], limits: Limits) -> dict[str, Any]:
        number = self._shard_at(position)
        card: dict[str, Any] = {"position": position, "shard": self._table.names[number], "images": [], "pieces": []}
        if isinstance(sample, Damage):
            return card | {"key": sample.key or "", "problems": [f"{sample.reason}: {sample.detail}"]}
        replies, predicted = self._predicted(sample)
        stored = sample
        sample = Sample(with_columns(stored, {name: joined[name] for name in ("caption", "cls") if name in joined}))
        excerpt = Excerpt(sample, self._find, limits)
        regions = [*excerpt.regions, *predicted]
        card |= {
            "key": sample.key,
            "name": shortened(file_name_of(sample), limits.characters),
            "class": class_name_of(sample, self._table.shards[number].classes),
            "is_conversation": sample.kind == "conversation",
            "pieces": _pieces(excerpt),
            "phrases": [shortened(region.phrase, _PHRASE_CHARACTERS) for region in regions],
            "first_predicted": len(excerpt.regions),
            "replies": replies and [(asked, excerpt.text(reply, limits.characters)) for asked, reply in replies],
            "figures": [[name, bounded_json(joined[name])] for name in joined if name.lower() in _FIGURES],
            "media": len(excerpt.all_media),
        }
        for at, (name, medium) in enumerate(excerpt.media):
            drawn = excerpt.first(card_boxes(regions, at), limits.boxes, "boxes")
            boxes = [[*(round(corner, 5) for corner in box.corners), box.phrase] for box in drawn]
            try:
                shown = {"name": name, "number": at, "size": medium.size, "boxes": boxes}
            except BadSample as error:
                card["problems"] = [str(error)]
                continue
            if isinstance(medium, StoredVideo):
                shown |= {"boxes": [], "video": {"seconds": medium.duration, "about": str(medium.timeline)}}
            card["images"].append(shown)
        if limits is not _CARD:
            held = excerpt.first(list(members(stored).items()), limits.members, "members")
            card["members"] = [[suffix, size_of(value), _member_text(suffix, value, excerpt)] for suffix, value in held]
            card["joined"] = {name: as_text(value) for name, value in joined.items()}
            card["problems"] = problems_of(stored)
            if conversation := readable(stored, "conversation"):
                places = zip(conversation.turns, conversation.transcript().turns, strict=True)
                card["turns"] = [[turn.role, _pieces(excerpt, *span)] for turn, span in places]
        return card | {"cut": list(excerpt.cut)}

    def _joined(self, positions: Sequence[int]) -> dict[int, dict[str, Any]]:
        """The columns that the user's files give each position."""
        if not self.joiner.matches:
            return {}
        with self._lock:
            rows = list(
                self.joiner.columns_by_position(self.joiner.matches, f"SELECT unnest({list(positions)}::BIGINT[])")
            )
        hidden = _SHOWN_AS_REPLIES if self._predictions else ()
        return {at: {name: row[name] for name in row if name.lower() not in hidden} for at, _, row in rows}

    def _predicted(self, sample: Sample) -> tuple[list[tuple[str | None, str]] | None, list[Region]]:
        """The model's answers, each after the phrase that was asked for, and their marks. None without such a file."""
        if self._predictions is None:
            return None, []
        replies, regions = self._predictions.of(sample.key, content_id(sample)), []
        for reply in replies:
            try:
                found = self._reading.regions(reply, sample)
            except (UsageError, BadSample) as error:
                if isinstance(error, UsageError) and not self._has_warned and readable(sample, "regions"):
                    logger.warning("predictions are shown without their boxes: %s", error)
                    self._has_warned = True
                continue
            regions += [Region(reply.phrase or it.phrase, it.boxes, it.image, None, it.points) for it in found]
        return [(reply.phrase, reply.text) for reply in replies], regions

    def _shard_at(self, position: int) -> int:
        if not 0 <= position < self._table.starts[-1]:
            raise NotFoundError(f"there is no position {position}")
        return bisect_right(self._table.starts, position) - 1

    def _samples(self, positions: Sequence[int]) -> dict[int, Sample | Damage]:
        found = {position: sample for position in positions if (sample := self._kept.get(position))}
        visits = [list(group) for _, group in groupby(sorted(set(positions) - found.keys()), self._shard_at)]
        threads = 1 if urls.is_local(self._table.shards[0].url) else _REMOTE_THREADS
        for taken in map_in_threads(self._take, visits, threads):
            found |= taken
        return found

    def _take(self, positions: list[int]) -> dict[int, Sample | Damage]:
        """Those of one shard."""
        number = self._shard_at(positions[0])
        shard, stamp = self._table.shards[number], self._table.files[number].stamp
        if urls.is_local(shard.url) and stamp and change_since(stamp, shard):
            raise DataError(f"{shard.label} has changed since the page was started: run `wdspipe browse` again")
        if not shard.indexed and urls.is_local(shard.url) and number not in self._surveyed:
            self._surveyed.add(number)
            shard.count_samples()  # It learns where its samples lie, for the next pages.
        entries = shard.take([position - self._table.starts[number] for position in positions])
        taken = {
            at: entry if isinstance(entry, Damage) else Sample(entry)
            for at, entry in zip(positions, entries, strict=True)
        }
        for position, sample in taken.items():
            if not isinstance(sample, Damage):
                self._kept.put(position, sample, sample_size(sample) + _SAMPLE_OVERHEAD_BYTES)
        return taken


def _jpeg(image: Image.Image) -> bytes:
    image.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return encoded.getvalue()


def _pieces(excerpt: Excerpt, *stretch: int) -> list[tuple[str, int | None]]:
    return [(piece.text, piece.phrase) for piece in excerpt.pieces(*stretch)]


def _member_text(suffix: str, value: Any, excerpt: Excerpt) -> str:
    """What it holds, with a field on each line."""
    try:
        shown = in_brief(suffix, value, whole=True)
    except BadSample:
        return "It cannot be read."
    if isinstance(shown, dict):
        lines = (f"{name}: {json.dumps(inner, ensure_ascii=False)}" for name, inner in shown.items())
        shown = "\n".join(excerpt.text(line, excerpt.limits.field, "members") for line in lines)
    return excerpt.text(as_text(shown), excerpt.limits.characters, "members")
