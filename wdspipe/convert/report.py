"""What a conversion did, and how it read its first samples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from wdspipe.convert.images import PreparedImage
from wdspipe.errors import BadSample
from wdspipe.samples.annotations import BOXES, LOGITS
from wdspipe.samples.dialects.fields import UNKNOWN_FIELD
from wdspipe.samples.members import KIND
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample, boxes_of
from wdspipe.samples.turns import TurnPart, VideoPart
from wdspipe.shards.members import encode_member
from wdspipe.shards.shard import RawSample
from wdspipe.sources.splits import OF_OTHER_SPLITS
from wdspipe.storage.urls import without_signatures

SHOWN_SAMPLES = 2

_COUNTERS = ("rejected", "filtered", "notes", "left_out", "unused", "not_for_models")
_SHOWN_CHARACTERS = 200
_SHOWN_ITEMS = 4
_NO_BOXES = encode_member(BOXES, [])
_CONVERSATION = f'"{KIND}": "conversation"'.encode()
_WORDLESS = {
    "class": "only a class: the task Classes reads that, and transform= can put it into words",
    "image": "only images or videos: transform= can give them words, and a task of your own can read them",
    "other": "neither media nor words: name a table's with --caption-column, or --question and --answer",
}


@dataclass
class Report:
    """What a conversion did. Each record of the source is a sample, rejected or filtered, up to a limit.

    Attributes:
        size: the shards' bytes.
        sides: with a split, the samples of `train` and of `eval`.
        rejected, filtered: rows left out as faulty, and by the settings, counted by reason.
        notes: counts of what was changed or assumed in single samples.
        examples: the first rejected rows. `rejected_file` lists them all.
        reused: shards that an earlier job had finished.
        left_out: counts of what the layout passed over, such as the rows of other splits.
        unused, unused_examples: the source's files that no sample used, by suffix, and the first few names.
            They are not counted when `limit` ends the reading early.
        unread: the source's columns and fields that no task reads.
        not_for_models: the samples that are stored whole, and that `ModelInputs` skips, by what they have. Of
            samples copied from shards, only some are looked at while all are sound, so there may be more.
        assumed: sentences that say what the source left open, and how it was settled.
        first_samples: a sample or two in short, as they were read. Boxes are corners in the source image's pixels.
    """

    layout: str
    samples: int = 0
    shards: int = 0
    size: int = 0
    sides: dict[str, int] = field(default_factory=dict)
    rejected: Counter[str] = field(default_factory=Counter)
    filtered: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    rejected_file: str | None = None
    reused: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    unused_examples: dict[str, list[str]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    not_for_models: Counter[str] = field(default_factory=Counter)
    assumed: list[str] = field(default_factory=list)
    first_samples: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {name: dict(value) if isinstance(value, dict) else value for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        counters: dict[str, Any] = {name: Counter(data.get(name)) for name in _COUNTERS}
        return cls(**data | counters)


def merged(reports: Mapping[str, Report]) -> Report:
    """One report of all the splits. The last has seen which files the others used."""
    each = list(reports.values())
    assumed = ["Each split has a folder of its own. For one set, choose with --split."]
    assumed += [f"Nothing in the split {name} is usable." for name, report in reports.items() if not report.samples]
    totals: dict[str, Any] = {
        name: sum(getattr(report, name) for report in each) for name in ("samples", "shards", "size", "reused")
    }
    totals |= {
        name: sum((getattr(report, name) for report in each), Counter()) for name in _COUNTERS if name != "unused"
    }
    totals["left_out"] = Counter({why: n for why, n in totals["left_out"].items() if OF_OTHER_SPLITS not in why})
    for why in totals["left_out"]:
        if why.startswith(("lines of ", "title lines ")):  # They are of one file, which each split reads anew.
            totals["left_out"][why] = max(report.left_out[why] for report in each)
    return replace(
        each[-1],
        **totals,
        sides={name: report.samples for name, report in reports.items()},
        examples=[example for report in each for example in report.examples],
        rejected_file=", ".join(report.rejected_file for report in each if report.rejected_file) or None,
        unread=list(dict.fromkeys(name for report in each for name in report.unread)),
        assumed=list(dict.fromkeys(assumed + [sentence for report in each for sentence in report.assumed])),
        first_samples=next((report.first_samples for report in each if report.samples), []),
    )


class FirstSamples:
    """Picks what `Report.first_samples` shows: the first sample, and the first of another image, with boxes if any."""

    def __init__(self) -> None:
        self.shown: list[dict[str, Any]] = []
        self._last_image: int | None = None
        self._wants_boxes = False

    def offer(self, key: str, members: RawSample, image: PreparedImage | None) -> None:
        if len(self.shown) == SHOWN_SAMPLES and not self._wants_boxes:
            return
        has_boxes = len(members.get(BOXES, b"")) > len(_NO_BOXES)
        is_new = image is None or image.checksum != self._last_image
        if not self.shown or (is_new and len(self.shown) < SHOWN_SAMPLES) or (has_boxes and self._wants_boxes):
            self._wants_boxes = BOXES in members and not has_boxes and (self._wants_boxes or not self.shown)
            self._last_image = image.checksum if image else None
            self.shown[SHOWN_SAMPLES - 1 :] = [_in_short(key, members, image)]


def why_not_for_models(members: RawSample, *, is_copied: bool) -> str | None:
    """What a sample has that makes `ModelInputs` skip it. Turns that `convert` made itself are checked already."""
    if ("txt" in members and not is_copied) or _CONVERSATION in members.get("json", b""):
        return None
    sample = Sample(members)
    if "data.pyd" in sample and sample.caption_member is None:
        return "an instruction's data: the task Instructions reads that"
    if sample.kind in _WORDLESS:
        return _WORDLESS[sample.kind]
    try:
        sample.check(videos=True)
    except BadSample as fault:
        if fault.reason == UNKNOWN_FIELD:
            return f"a field that is not understood: convert with {fault.detail.rpartition('convert with ')[2]}"
        return f"a fault ({fault.reason}), which `wdspipe verify` describes"
    return None


def class_name(sample_fields: Mapping[str, Any] | None) -> str | None:
    """The word for a sample's class, where its fields have one."""
    fields = {str(name).lower(): value for name, value in (sample_fields or {}).items()}
    words = (fields.get(name) for name in ("class", "label", "cls"))
    return next((word.strip() for word in words if isinstance(word, str)), None)


def _in_short(key: str, members: RawSample, image: PreparedImage | None) -> dict[str, Any]:
    """A sample as a task will read it. `image` is its first."""
    # Reading logits would download a tokenizer.
    sample = Sample({suffix: data for suffix, data in members.items() if suffix != LOGITS})
    shown: dict[str, Any] = {"key": key, "members": list(members)}
    try:
        if sample.images:
            name, size = sample.fields.get("image"), (image.source if image else sample.images[0]).size
            shown |= {"image": _cut(name) if isinstance(name, str) else None, "size": list(size)}
            boxes = [
                [_cut(phrase), [round(float(edge) * side) for edge, side in zip(box, size * 2, strict=True)]]
                for phrase, corners in boxes_of(sample)
                for box in corners
            ]
            shown |= {"box_count": len(boxes), "boxes": boxes[:_SHOWN_ITEMS]} if boxes else {}
            if pointed := [region for region in sample.regions if len(region.points)]:
                shown["point_count"] = sum(len(region.points) for region in pointed)
                shown["pointed"] = _cut(", ".join(region.phrase for region in pointed))
        if sample.videos:
            shown["videos"] = [str(video.timeline) for video in sample.videos[:_SHOWN_ITEMS]]
        if sample.conversation or len(sample.images) > 1:
            shown["images"] = len(sample.images)
        if sample.conversation:
            turns = [[turn.role, _cut("".join(map(_text, turn.parts)))] for turn in sample.conversation.turns]
            shown |= {"turn_count": len(turns), "turns": turns[:_SHOWN_ITEMS]}
        elif sample.text is not None:
            shown["caption"] = _cut(sample.text)
        if sample.label is not None:
            shown |= {"cls": str(sample.label), "class": class_name(sample.fields)}
        sample.check(videos=True)
    except BadSample as error:
        shown["problem"] = str(error)
    return shown


def _text(part: TurnPart) -> str:
    if isinstance(part, Region):
        return part.phrase + "<box>" * len(part.boxes)
    return part if isinstance(part, str) else "<video>" if isinstance(part, VideoPart) else "<image>"


def _cut(text: str) -> str:
    text = str(without_signatures(text))  # It goes to the terminal, and into the job's record.
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
