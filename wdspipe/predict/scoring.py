"""`score`: a model's answers held against the shards', in all, for each sample and by a column."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdspipe.curate.joining import JoinedFiles, joined_table
from wdspipe.curate.predictions import Predictions, Reading, Reply, marked_image, true_regions
from wdspipe.curate.results import OutputFile, rows_of
from wdspipe.curate.sql import checked_condition, columns_of, explained, quoted
from wdspipe.errors import BadSample, DataError, UsageError, check_choice
from wdspipe.predict.files import line_of, write_rows
from wdspipe.predict.metrics import TEXT_METRICS, Sums, box_sums, paired, point_sums
from wdspipe.processes import HERE, Work
from wdspipe.samples.sample import Sample
from wdspipe.shards.content import CONTENT_ID
from wdspipe.shards.mapping import map_shards
from wdspipe.shards.reading import warn
from wdspipe.shards.shard import Shard
from wdspipe.shards.visits import Visit

METRICS = ("boxes", "points", *TEXT_METRICS)

_COUNTS = {
    "boxes": ("phrases", "true_boxes", "written_boxes", "without_boxes"),
    "points": ("phrases", "true_points", "written_points"),
}
_FEWEST_VQA_ANSWERS = 4


class Scored(NamedTuple):
    """A sample that has something to be scored by. `position` counts through the set, as the table's does."""

    key: str
    content: str | None
    position: int
    replies: list[Reply]
    sums: Sums


@dataclass(kw_only=True)
class Scorer:
    """Without a `metric`, it is points or boxes where those were asked for, and otherwise exact match.

    Attributes:
        radius: how far a point may lie from a stored point, as a share of the image's longer side.
        answered_only: leave out samples and phrases without an answer. Otherwise they are wrong.
    """

    predictions: Predictions
    reading: Reading = field(default_factory=Reading)
    metric: str | None = None
    iou: float = 0.5
    radius: float = 0.05
    answered_only: bool = False
    scored: list[Scored] = field(default_factory=list, init=False)
    not_predicted: int = field(default=0, init=False)
    not_scored: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        for name, value in ("iou", self.iou), ("radius", self.radius):
            if not 0 < value <= 1:
                raise UsageError(f"{name} must be above 0 and at most 1, not {value}")
        if self.metric is not None:
            check_choice("--metric", self.metric, METRICS)
        elif "point" in self.predictions.forms:
            self.metric = "points"
        elif "region" in self.predictions.forms:
            raise UsageError("answers to grounding=region cannot be scored, since each is about a box drawn at random")
        self._used: set[tuple[str, str | None]] = set()
        self._start = 0

    def score(self, shards: Sequence[Shard], work: Work = HERE) -> dict[str, Any]:
        """The figures of the whole set, with the counts behind them."""
        if self.metric is None:
            self.metric = self._usual_metric(shards)
        for receipt in map_shards(shards, self._visit, Work(progress=work.progress), unit="samples"):
            self._start += receipt.end
            for damage in receipt.damage:
                warn(damage)
        self._check_all_used()
        if not any(one.replies for one in self.scored):
            wanted = self.metric if self.metric in _COUNTS else "a true answer"
            raise DataError(f"none of the predictions' samples has {wanted}: try another --metric")
        settings = {"boxes": {"iou": self.iou}, "points": {"radius": self.radius}}.get(self.metric, {})
        left_out = {"not_predicted": self.not_predicted, "not_scored": self.not_scored}
        return {"metric": self.metric, **settings, **self.figures(self.scored), **left_out}

    def figures(self, scored: Iterable[Scored]) -> dict[str, Any]:
        sums: Sums = Counter()
        for one in scored:
            sums.update(one.sums)
        counts = ("samples", "predictions", *_COUNTS.get(str(self.metric), ()))
        return self._shares(sums) | {name: sums[name] for name in counts}

    def by(self, column: str, shards: Sequence[Shard], files: JoinedFiles, work: Work) -> list[dict[str, Any]]:
        """The figures for each value of a column or an expression. A list counts for each of its items."""
        at = {one.position: one for one in self.scored}
        groups: dict[str, list[Scored]] = defaultdict(list)
        with joined_table(shards, work, files) as joiner:
            database = joiner.database
            if column in columns_of(database):
                column = quoted(column)
            checked_condition(database, f"({column}\n) IS NULL")
            with explained(database):
                for position, value in rows_of(database.execute(f"SELECT position, ({column}\n) FROM samples")):
                    values = value if isinstance(value, list) and value else [value]
                    for text in set(map(json.dumps, values)) if position in at else ():
                        groups[text].append(at[position])
        figures = [{"value": json.loads(text), **self.figures(group)} for text, group in sorted(groups.items())]
        return sorted(figures, key=lambda one: -one["samples"])

    def write(self, path: OutputFile) -> None:
        """Each sample's score, with its answers."""
        write_rows(path, lambda: (line_of(self._row(one)) for one in self.scored))

    def _row(self, one: Scored) -> dict[str, Any]:
        shares = {name: share for name, share in self._shares(one.sums).items() if name != "accuracy"}
        text = "\n".join(reply.text for reply in one.replies) if one.replies else None
        replies = [reply.to_json() for reply in one.replies] or None
        return {"key": one.key, **shares, "text": text, "replies": replies, CONTENT_ID: one.content}

    def _shares(self, sums: Sums) -> dict[str, float]:
        def share(part: str, whole: str) -> float:
            return sums[part] / sums[whole] if sums[whole] else 0.0

        if self.metric == "boxes":
            return {
                "score": 2 * sums["hits"] / max(sums["true_boxes"] + sums["written_boxes"], 1),
                "accuracy": share("right_phrases", "phrases"),
                "recall": share("hits", "true_boxes"),
                "precision": share("hits", "written_boxes"),
                "mean_iou": share("overlap", "true_boxes"),
            }
        if self.metric == "points":
            return {
                "score": share("f1", "phrases"),
                **{name: share(name, "phrases") for name in ("recall", "precision")},
            }
        return {"score": share("score", "samples")}

    def _usual_metric(self, shards: Sequence[Shard]) -> str:
        """By the first sample that has marks, among the first few."""
        entries = (entry for shard in shards for _, entry in shard.scan() if isinstance(entry, dict))
        if self.reading.style is None and not self.predictions.forms.isdisjoint(["refer", "detect"]):
            return "boxes"
        for _, entry in zip(range(1000), entries, strict=False):
            try:
                if truth := true_regions(Sample(entry)):
                    return "boxes" if any(len(region.boxes) for region in truth) else "points"
            except BadSample:
                continue
        return "boxes" if self.reading.style else "exact"

    def _visit(self, visit: Visit) -> None:
        for position, stored, content in visit.identified():
            sample = Sample(stored)
            replies = self._claim(sample.key, content)
            try:
                if self.metric in _COUNTS:
                    replies = [reply._replace(regions=self.reading.regions(reply, sample)) for reply in replies]
                sums = self._sums(sample, replies)
            except BadSample as fault:
                if replies:
                    raise DataError(f"sample {sample.key!r} cannot be scored: {fault}") from None
                visit.reject(sample.key, fault)
                continue
            if sums is None:
                self.not_scored += bool(replies)
            else:
                self.not_predicted += not replies
                if replies or not self.answered_only:
                    sums.update(samples=1, predictions=len(replies))
                    self.scored.append(Scored(sample.key, content, self._start + position, replies, sums))

    def _claim(self, key: str, content: str | None) -> list[Reply]:
        named = self.predictions.by_key.get(key, {})
        if replies := self.predictions.of(key, content):
            address = key, content if content in named else None
            if address in self._used:
                raise DataError(f"the shards have the key {key!r} twice, so its predictions cannot be told apart")
            self._used.add(address)
        return replies

    def _sums(self, sample: Sample, replies: list[Reply]) -> Sums | None:
        """None for a sample with nothing to hold an answer against."""
        if self.metric in TEXT_METRICS:
            return self._text_sums(sample, replies)
        pairs = paired(sample.key, true_regions(sample), replies)
        if self.answered_only and replies:
            pairs = [pair for pair in pairs if pair.is_answered]
        if self.metric == "points":
            if all(pair.true is None for pair in pairs):
                return None
            return point_sums(pairs, sample.images[marked_image(sample)].size, self.radius)
        sums = box_sums(pairs, self.iou)
        if not sums["true_boxes"] and not (sums["written_boxes"] and sample.annotation is not None):
            return None
        sums["without_boxes"] = sum(not any(len(one.boxes) for one in reply.regions or ()) for reply in replies)
        return sums

    def _text_sums(self, sample: Sample, replies: list[Reply]) -> Sums | None:
        answers = sample.answers if sample.conversation else [caption for caption in sample.captions if caption]
        if not answers:
            return None
        if any(reply.phrase is not None for reply in replies):
            raise UsageError(f"{replies[0].where} answers about a phrase, so --metric must be boxes or points")
        if self.metric == "vqa" and len(answers) < _FEWEST_VQA_ANSWERS:
            raise DataError(
                f"VQA accuracy needs the answers of several people, and {sample.key!r} has {len(answers)}: "
                "convert the set with its list of answers, or use --metric exact"
            )
        score: Any = TEXT_METRICS[str(self.metric)](replies[0].text, answers) if replies else 0
        return Counter(score=score)

    def _check_all_used(self) -> None:
        """Predictions of other samples are an error, unless they come from the set that this one is a part of."""
        answered = {one.key for one in self.scored if one.replies}
        unanswered = {one.key for one in self.scored if not one.replies} - answered
        has_match = bool(self._used)
        for key, named in self.predictions.by_key.items():
            for content, replies in named.items():
                if (key, content) in self._used:
                    continue
                if content is None:
                    raise DataError(f"{replies[0].where}: no sample has the key {key!r}")
                if key in unanswered or not has_match:
                    raise DataError(f"{replies[0].where}: {key!r} is of other data, as its {CONTENT_ID} shows")
