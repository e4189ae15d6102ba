"""A source's records, cut into chunks for the workers, and the report of what became of each."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import IO, TypeAlias

from xxhash import xxh3_128_digest

from wdspipe.convert.append import OldSet
from wdspipe.convert.boxes import check_convention
from wdspipe.convert.identity import Hashes, repeated_captions, with_own_captions
from wdspipe.convert.images import Given
from wdspipe.convert.planning import IN_OUT, ShardPlan, Staged, Target, plan_shards
from wdspipe.convert.report import SHOWN_SAMPLES, Report
from wdspipe.convert.samples import check_caption
from wdspipe.convert.settings import Settings
from wdspipe.convert.staging import REJECTED, STAGED, Chunk, ChunkResult, SourceItem, is_only_copied, stage_chunk
from wdspipe.convert.videos import clips_of, video_bytes
from wdspipe.errors import BadSample, DataError, Skip, UsageError
from wdspipe.processes import Executor
from wdspipe.samples.dialects.fields import UNKNOWN_FIELD
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import entry_of
from wdspipe.shards.manifest import SIDES
from wdspipe.shards.tar.writer import shard_bytes, stored_key
from wdspipe.shards.writing.jobs import Job
from wdspipe.sources.account import Account
from wdspipe.sources.base import Record, Rejected, Source
from wdspipe.sources.gathering import gathered
from wdspipe.sources.image_paths import ImageResolver
from wdspipe.sources.layout import Layout
from wdspipe.sources.videos import with_videos_lifted
from wdspipe.storage import urls

OnProgress: TypeAlias = Callable[[str, int, int | None], None]

_EXAMPLES = 5
_NAMED_FILES = 3
_CHECKED_RECORDS = 100
_IMAGE_TYPES = Given | None
_MOST_RECORDS = 1000
_MOST_BYTES = 32 << 20


class NothingUsable(DataError):
    """A source, or one of its splits, that gives no sample."""

    report: Report


class Reading:
    """One opened source on its way from records to planned shards. It knows nothing of how they are written.

    Attributes:
        report, digests: of all that has been read since the last `restart`, with a digest for each chunk.
        read_all: whether that was the whole source, which a limit may prevent.
    """

    def __init__(
        self, source: Source, settings: Settings, executor: Executor, strict: bool, progress: OnProgress
    ) -> None:
        self.source = source
        self.settings = replace(
            settings, format=source.name, image_format=settings.image_format or source.image_format()
        )
        self._inner_settings = replace(settings, image_format=settings.image_format or "keep")
        self.executor = executor
        self.strict = strict
        self._progress = progress
        self._resolver = ImageResolver.of(
            source, settings if settings.images or settings.allow_outside else source.options
        )
        self._account = source.account if isinstance(source, Layout) else Account()
        self.restart()

    def restart(self) -> None:
        self.report = Report(self.source.name, sides=dict.fromkeys(SIDES if self.settings.eval_mod else (), 0))
        self.digests: list[tuple[str, str]] = []
        self.read_all = False

    def chunks(self, job: Job | None) -> Iterator[Chunk]:
        """The workers' tasks. Those of a job fit the set that it extends, and carry its digests if it had finished."""
        old = OldSet(job) if job and job.number else None
        repeated = self._repeated_captions
        items = _keyed(self.source.records(), self.settings, old.first_key() if old else 0)
        if self.settings.captions == "first":
            items = _first_captions(items)
        if isinstance(self.source, Layout) and "box_format" in self.source.reads and not self.settings.box_format:
            leading = list(islice(items, _CHECKED_RECORDS))
            check_convention((item for item in leading if isinstance(item, Record)), self._resolver)
            items = chain(leading, items)
        if self.settings.captions == "list":
            items = _with_caption_lists(items, self.settings)
        seals = job.finished["seals"] if job and job.finished else []
        for number, chunk in enumerate(_cut_chunks(old.fit(items) if old else items)):
            for item in chunk:
                if isinstance(item, Record) and item.info:
                    self._account.see(item.info)
            unique = () if repeated is None else with_own_captions(chunk, repeated)
            sealed = ChunkResult(*seals[number]) if number < len(seals) else None
            yield Chunk(number, chunk, self.settings, self._inner_settings, self._resolver, bool(old), unique, sealed)

    @cached_property
    def _repeated_captions(self) -> Hashes | None:
        """For `--dedupe`, where reading the source once more costs less than decoding all its images."""
        settings, source = self.settings, self.source
        if not settings.dedupe or settings.captions == "first" or settings.transform or settings.limit:
            return None
        if not (isinstance(source, Layout) and os.path.exists(source.location)):
            return None
        return repeated_captions(source.records()) if all(map(urls.is_local, source.stored_urls())) else None

    def plans(self, chunks: Iterable[Chunk], target: Target, rejected: IO[str] | None) -> Iterator[ShardPlan]:
        staged = self._staged(self.executor.map(stage_chunk, chunks, here=is_only_copied), rejected)
        return plan_shards(staged, self.settings, target, self.report.filtered)

    def _staged(self, results: Iterable[tuple[ChunkResult, list[str]]], rejected: IO[str] | None) -> Iterator[Staged]:
        report, total, read = self.report, self.source.count(), 0
        for number, (result, used) in enumerate(results):
            self.digests.append((result.stamp, result.content))
            self._account.use(used)
            report.first_samples += result.shown[: SHOWN_SAMPLES - len(report.first_samples)]
            for kind, *outcome in result.outcomes:
                if kind == STAGED:
                    notes, skipped, offset, length, size, image, wording, images, *numbers = outcome
                    if notes:
                        report.notes.update(notes)
                    if skipped:
                        report.not_for_models[skipped] += 1
                    yield Staged(number, offset, length, size, image.encode(), wording, images.encode(), *numbers)
                elif kind == REJECTED:
                    self._reject(Rejected(*outcome), rejected)
                else:
                    report.filtered[outcome[0]] += 1
            read += len(result.outcomes)
            if 2 * report.rejected[UNKNOWN_FIELD] > read:  # What is left would be an odd share of the source.
                raise UsageError(next((row for row in report.examples if UNKNOWN_FIELD in row), UNKNOWN_FIELD))
            self._progress("records", read, total and max(total, read))
        self.read_all = True

    def _reject(self, row: Rejected, file: IO[str] | None) -> None:
        if self.strict:
            raise DataError(str(row))
        report = self.report
        # The first of each kind tells more than the first few.
        if len(report.examples) < 2 * _EXAMPLES and (
            report.rejected.total() < _EXAMPLES or row.reason not in report.rejected
        ):
            report.examples.append(str(row))
        report.rejected[row.reason] += 1
        if file:
            print(json.dumps(vars(row), ensure_ascii=False), file=file)

    def count(self, plan: ShardPlan) -> None:
        """Add a finished shard to the report."""
        report = self.report
        report.samples += len(plan.samples)
        report.shards += 1
        report.size += shard_bytes(plan.sample_bytes)
        if plan.side:
            report.sides[plan.side] += len(plan.samples)
        self._progress("samples", report.samples, None)

    def conclude(self) -> None:
        """Complete the report with what the source left out and assumed. One with no sample is an error."""
        report, account = self.report, self._account
        for suffix, names in account.unused(self.source.files()).items() if self.read_all else ():
            report.unused[suffix], report.unused_examples[suffix] = len(names), names[:_NAMED_FILES]
        report.assumed, report.left_out = list(account.assumed), +Counter(account.left_out)
        report.unread = [] if self.settings.transform else account.unread()
        del report.first_samples[report.samples :]
        if report.samples or IN_OUT in report.filtered:
            return
        label = urls.redact(self.source.location) or "the source"
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in (report.rejected + report.filtered).items())
        if not reasons:
            raise DataError(f"{label} holds no rows")
        first = f"; the first: {report.examples[0]}" if report.examples else ""
        if "missing image" in report.rejected and self._resolver.folders:
            first += f"; images were sought in {', '.join(self._resolver.folders[:3])}: name their folder with --images"
        error = NothingUsable(f"nothing in {label} is usable ({reasons}){first}")
        error.report = report
        raise error


def _keyed(records: Iterable[Record | Rejected], settings: Settings, first_key: int = 0) -> Iterator[SourceItem]:
    """Each record with its key, the format of its boxes, and its videos."""
    number = first_key
    for record in records:
        if isinstance(record, Rejected):
            yield record
            continue
        if not isinstance(record, Record) or not isinstance(record.image, _IMAGE_TYPES):
            raise UsageError("a source must yield Rejected, or Record with an image that is bytes, a name or a Path")
        key = (record.key and stored_key(record.key)) or f"{number:09d}"
        number += 1
        # A copy, since a source may reuse its record. `dataclasses.replace` takes several times as long.
        own = Record(**vars(record))
        own.key, own.box_format = key, settings.box_format or record.box_format
        yield with_videos_lifted(own, settings.image_column)


def _cut_chunks(items: Iterable[SourceItem]) -> Iterator[list[SourceItem]]:
    """They are cut without regard to the workers. Early ones are short, so that a small source keeps all busy."""
    chunk: list[SourceItem] = []
    size = 0
    held: object = None
    for count, item in enumerate(items):
        chunk.append(item)
        if isinstance(item, Record):
            size += len(item.caption or "") + video_bytes(item)
            for value in (*item.members.values(), *item.more_images):
                size += len(value) if isinstance(value, bytes) else 0
            size += len(item.image) if isinstance(item.image, bytes) and item.image is not held else 0
            held = item.image
        if len(chunk) >= min(20 + count // 8, _MOST_RECORDS) or size >= _MOST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _first_captions(items: Iterable[SourceItem]) -> Iterator[SourceItem]:
    seen: set[bytes] = set()
    for item in items:
        if isinstance(item, Record) and item.files():
            if (medium := _digest(item.image) + clips_of(item)) in seen:
                item = Skip("not an image's first caption")
            seen.add(medium)
        yield item


def _with_caption_lists(items: Iterable[SourceItem], settings: Settings) -> Iterator[SourceItem]:
    """The first record of each image keeps its key and its fields, wherever the others stand."""
    if settings.transform or settings.logits:
        remedy = "transform first, and convert those shards into lists" if settings.transform else "leave one out"
        raise UsageError(f"--transform and --logits reach only the first of --captions list: {remedy}")
    for (first, *others), _ in gathered((_filtered(item, settings) for item in items), _images_of):
        if isinstance(first, Record) and others:
            notes = Counter({"further captions stored with their image's first": len(others)})
            for record in (first, *others):
                notes.update(record.notes)
            more = [replace(record, image=None, more_images=(), videos=(), info=None) for record in others]
            first = replace(first, more_captions=[*first.more_captions, *more], notes=notes)
        yield first


def _filtered(item: SourceItem, settings: Settings) -> SourceItem:
    try:
        with suppress(BadSample):  # It is rejected in its turn.
            if isinstance(item, Record):
                check_caption(item, settings)
    except Skip as skip:
        return skip
    return item


def _images_of(item: SourceItem) -> bytes | None:
    """What the records that belong together share. None for one that stays alone."""
    if not isinstance(item, Record) or not item.files() or not _fits_a_list(item):
        return None
    return b"".join(map(_digest, item.images)) + clips_of(item) + str(item.label).encode()


def _digest(image: object) -> bytes:
    """An image is known by its name, or else by its bytes."""
    return xxh3_128_digest(image if isinstance(image, bytes) else ascii(image).encode())


def _fits_a_list(record: Record) -> bool:
    if record.caption is not None:
        return not (record.points or record.relation)
    try:
        return entry_of(Sample(record.members)) is not None
    except BadSample:
        return False
