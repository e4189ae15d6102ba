"""`ground`: copy shards, adding the boxes that a detector finds for the phrases of each caption."""

import json
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from wdspipe.errors import NotFoundError, check_count, check_probability
from wdspipe.processes import HERE, ShowProgress, Work
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.captioned import Captioned, captioned, prepared_images, unless_useless
from wdspipe.samples.members import json_of, members, plain_members
from wdspipe.samples.storing import encode_fields
from wdspipe.shards.manifest import HIDDEN, Entry
from wdspipe.shards.mapping import Receipts, choice_digest, digest_of, map_shards
from wdspipe.shards.members import encode_member
from wdspipe.shards.shard import Damage, Shard
from wdspipe.shards.tar.shard import TarShard
from wdspipe.shards.tar.writer import SHARD_BYTES, shard_name, stored_key
from wdspipe.shards.visits import Visit, stretches
from wdspipe.shards.writing.jobs import Job, retire_keys
from wdspipe.shards.writing.output import claim
from wdspipe.sources.base import Rejected
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.upload import Destination

if TYPE_CHECKING:
    from wdspipe.ground.detectors import Detector, Grounding

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-tiny"
SHARD_SAMPLES = 2000
"""Fewer than a conversion's, since a detector is slow and a killed job loses the shard in hand."""
_DECODING_THREADS = 4
_REPLACED = (BOXES, SPANS, LOGITS)


@dataclass
class GroundReport:
    """What `ground` did. `grounded` counts the samples with a box, and `reused` the shards of an earlier try."""

    samples: int = 0
    grounded: int = 0
    boxes: int = 0
    shards: int = 0
    reused: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    rejected_file: str | None = None


def ground(
    shards: Sequence[Shard],
    out: str | os.PathLike[str],
    *,
    model: str = DEFAULT_DETECTOR,
    threshold: float | None = None,
    shard_samples: int = SHARD_SAMPLES,
    batch_size: int = 8,
    device: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    progress: ShowProgress = HERE.progress,
) -> GroundReport:
    """Write OUT, or finish doing so. The batch size and the device may change from one try to the next."""
    check_count("--shard-samples", shard_samples)
    check_count("--batch-size", batch_size)
    check_probability("--threshold", threshold or 0)
    settings: dict[str, Any] = {"model": model, "shard_samples": shard_samples}
    if threshold is not None:
        settings["threshold"] = threshold

    @cache
    def detector() -> "Detector":
        from wdspipe.ground.detectors import load_detector  # A finished job needs neither torch nor the model.

        return load_detector(model, device=device, threshold=threshold)

    with claim(Destination(urls.normalize(os.fspath(out)), Storage())) as folder:
        folder.check_apart([shard.url for shard in shards])
        job = Job.begin(folder, settings, _fingerprint(shards), overwrite=overwrite)
        with job.given_up_if_refused():
            return _Grounding(job, shards, detector, batch_size, strict).finish(Work(progress=progress))


@dataclass
class _Grounding:
    """Visits take place in this process and in order, so each numbers its shards after the `entries` so far."""

    job: Job
    shards: Sequence[Shard]
    detector: Callable[[], "Detector"]
    batch_size: int
    strict: bool
    entries: list[Entry] = field(default_factory=list)

    def finish(self, work: Work) -> GroundReport:
        job, folder, report = self.job, self.job.folder, GroundReport()
        receipts = Receipts(folder, job.settings, lambda stretch: f"{HIDDEN}/receipt-{stretch.number:06d}", job.changed)
        cut = stretches(self.shards, job.settings["shard_samples"])
        rejected: list[Damage] = []
        made = map_shards(cut, self._visit, work, receipts=receipts, strict=self.strict, unit="samples")
        for receipt in unless_useless(made, "no sample can be grounded"):
            entries = list(map(Entry.from_json, receipt.result["shards"]))
            self.entries += entries
            rejected += receipt.damage
            report.grounded += receipt.result["grounded"]
            report.boxes += receipt.result["boxes"]
            report.reused += len(entries) if receipt.is_reused else 0
        if rejected:
            folder.write(job.rejected_file, "".join(map(_rejected_line, rejected)).encode())
            report.rejected_file = urls.join(folder.label, job.rejected_file)
        for damage in rejected:
            report.rejected[damage.reason] += damage.samples
        report.samples, report.shards = sum(entry.count or 0 for entry in self.entries), len(self.entries)
        retire_keys(job, self.shards)
        job.finish({"": self.entries}, {})
        return report

    def _visit(self, visit: Visit) -> dict[str, Any]:
        result: dict[str, Any] = {"shards": [], "grounded": 0, "boxes": 0}
        samples, is_tar = self._detected(visit), isinstance(visit.shard.whole, TarShard)
        while True:
            name = shard_name(len(self.entries) + len(result["shards"]))
            entry = self.job.folder.put_samples(name, self._one_shard(samples, result, is_tar))
            if entry is None:
                return result
            visit.files[name] = entry.size or 0
            result["shards"].append(entry.to_json() | {"json_type": entry.json_type})
            self.job.folder.send_if_due(entry, self._read_through)

    def _detected(self, visit: Visit) -> Iterator[tuple[Captioned, "Grounding"]]:
        items = captioned(visit)
        if (first := next(items, None)) is None:  # No model is loaded for a source that is of no use.
            return
        detector, items = self.detector(), chain([first], items)
        for batch in prepared_images(visit, items, detector.pixels, self.batch_size, _DECODING_THREADS):
            subjects = [(pixels, [item.caption for item in group]) for pixels, group in batch]
            in_order = (item for _, group in batch for item in group)
            yield from zip(in_order, detector.detect(subjects, self.batch_size), strict=True)

    def _one_shard(
        self, samples: Iterator[tuple[Captioned, "Grounding"]], counts: dict[str, Any], is_tar: bool
    ) -> Iterator[tuple[str, dict[str, bytes]]]:
        """The next samples, until a shard is full.

        Every try cuts at the same places, so the detector's members do not count: they may differ between devices.
        """
        size = 0
        for item, grounding in islice(samples, self.job.settings["shard_samples"]):
            counts["grounded"] += len(grounding[BOXES]) > 0
            counts["boxes"] += len(grounding[BOXES])
            held = members(item.sample) if is_tar else _as_members(item)
            copied = {name: data for name, data in held.items() if isinstance(data, bytes) and name not in _REPLACED}
            found = {name: encode_member(name, array) for name, array in grounding.items()}
            yield stored_key(item.sample.key), copied | found
            size += sum(map(len, copied.values()))
            if size >= SHARD_BYTES:
                return

    def _read_through(self) -> None:
        """Raise now what reading the shards would raise later."""
        deque(map_shards(self.shards, _read, HERE, strict=self.strict), maxlen=0)


def _read(visit: Visit) -> None:
    deque(captioned(visit), maxlen=0)


def _as_members(item: Captioned) -> dict[str, bytes]:
    """A table's row. Its plain columns become fields of `json`, and each of the others a member."""
    held, plain = members(item.sample), plain_members(item.sample)
    made = {re.sub(r"[^a-z0-9_.-]", "_", name.lower()): held[name] for name in held if name not in plain}
    made["txt"] = item.caption.encode()
    if columns := {name: value for name, value in plain.items() if name != item.sample.caption_member}:
        own = json_of(item.sample) if "json" in held else {}
        made["json"] = encode_fields(columns | (own if isinstance(own, dict) else {"json": own}))
    return {suffix: encode_member(suffix, value) for suffix, value in made.items()}


def _rejected_line(damage: Damage) -> str:
    where = damage.shard + (f", sample {damage.key}" if damage.key else "")
    return json.dumps(vars(Rejected(where, damage.reason, damage.detail))) + "\n"


def _fingerprint(shards: Sequence[Shard]) -> str:
    """A digest of the source, from what stays the same when the data moves or is indexed."""
    return digest_of([(shard.name, _size(shard), shard.whole.checksum, choice_digest(shard)) for shard in shards])


def _size(shard: Shard) -> int | None:
    if urls.is_local(shard.url):
        return os.path.getsize(shard.url) if os.path.isfile(shard.url) else None
    try:
        return shard.size or shard.storage.size(shard.url)
    except NotFoundError:
        return None
