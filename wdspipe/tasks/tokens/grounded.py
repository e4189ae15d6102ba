"""`GroundedCaptions`: captions whose phrases are marked up with their boxes."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from wdspipe.errors import Skip, check_count, check_probability
from wdspipe.media.augment import Leeway
from wdspipe.media.geometry import View
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS, Annotation, read_annotation
from wdspipe.samples.expansion import DEFAULT_MODEL, Parser, SpacyParser, expand_span
from wdspipe.samples.leeway import leeway_under
from wdspipe.samples.logits import DETECTOR_TOKENIZER, LogitReader
from wdspipe.samples.markers import MARKERS
from wdspipe.samples.markup import Marked, Markup, without_marker_spaces
from wdspipe.samples.members import IMAGE_MEMBERS
from wdspipe.samples.phrases import MOST_BOXES, find_phrases
from wdspipe.samples.regions import Span
from wdspipe.samples.relations import Relations
from wdspipe.samples.sample import as_sample, caption_of
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.encoding import FORGED
from wdspipe.tasks.items import Ids, Tokenized
from wdspipe.tasks.task import attributes
from wdspipe.tasks.tokens.captions import Captions

logger = logging.getLogger("wdspipe")

_FORMS = ("use_format_v2", "longer_previsual", "no_visual", "no_previsual")
_EXPANSION_CHANCE = 0.5
_BOXLESS_PATIENCE = 256


@dataclass(kw_only=True, eq=False, repr=False)
class RelationBatch(TokenBatch):
    """`relations` has a list for each row, and in that a list for each image, which holds its record or nothing."""

    relations: list[list[list[dict[str, Any]]]]


@dataclass(kw_only=True, eq=False, repr=False)
class GroundedCaptions(Captions):
    """Captions with boxes from stored spans or a detector's logits. A sample with neither is a plain caption.

    The first arguments are those of `Captions`. `docs/tasks.md` shows what each of the others does.

    Args:
        prob_ground: the chance that a sample is marked up at all.
        use_format_v2, longer_previsual, no_visual, no_previsual: the forms of the markup.
        drop_marker_spaces: leave out the space after `[object]` and `[endofobject]`, as CoVLM does for Llama.
        expand: grow half of the phrases (with `longer_previsual`, all) over their dependents.
        parser: for `expand`: a spaCy model's name or folder, or a function from a caption to its `ParsedToken`s.
        roi_align, roi_output_size: leave room for a grid of features before each box marker.
        only_grounded_sample: skip samples that are left without boxes.
        box_threshold, text_threshold, detector_tokenizer: how logits are read.
        prompts: sentences within which no phrase is grounded.
        boxless_rows_last: order each batch so, as CoVLM's model miscounts images after a row without boxes.
        relation_root: the folder of scene-graph side files. Batches then have `relations`.
        trust_pickles: load `.pyd` members without restriction, which lets them run code.
    """

    members = IMAGE_MEMBERS | {"txt", BOXES, SPANS, LOGITS}
    _markers = MARKERS

    prob_ground: float = 1.0
    use_format_v2: bool = False
    longer_previsual: bool = False
    no_visual: bool = False
    no_previsual: bool = False
    drop_marker_spaces: bool = False
    expand: bool = False
    parser: Parser | str | os.PathLike[str] | None = None
    roi_align: bool = False
    roi_output_size: int | None = None
    only_grounded_sample: bool = False
    box_threshold: float = 0.35
    text_threshold: float = 0.25
    detector_tokenizer: Any = DETECTOR_TOKENIZER
    prompts: Sequence[str] = ()
    boxless_rows_last: bool = False
    relation_root: str | os.PathLike[str] | None = None
    trust_pickles: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._images.check_follows_regions()
        for name in "prob_ground", "box_threshold", "text_threshold":
            check_probability(name, getattr(self, name))
        if self.roi_align:
            check_count("with roi_align, roi_output_size", self.roi_output_size)
        self._region_slots = self.roi_output_size**2 - 1 if self.roi_align and self.roi_output_size else 0
        self._markup = Markup(**attributes(self, *_FORMS), slots=self.tokenizer.pad_token * self._region_slots)
        self._reader = LogitReader(self.detector_tokenizer, self.box_threshold, self.text_threshold)
        self._parser: Parser | None = None
        if self.expand:
            self._parser = self.parser if callable(self.parser) else SpacyParser(self.parser or DEFAULT_MODEL)
        self.prompts = [self.prompts] if isinstance(self.prompts, str) else list(self.prompts)
        root = self.relation_root
        self._relations = None if root is None else Relations(root, trusted=self.trust_pickles)
        self._awaits_box = self.prob_ground > 0 and not (self.use_format_v2 and self.no_visual and self.no_previsual)
        self._boxless_samples = 0

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        sample = as_sample(sample)
        image, caption = sample.only_image(), caption_of(sample)
        annotation = read_annotation(sample, caption, trusted=self.trust_pickles)
        if annotation is not None and annotation.is_region:
            caption = caption.strip()
        leeway = partial(leeway_under, sample.key, caption, annotation.corners if annotation else None)
        if self._relations is not None:  # Their words and boxes are looked up later.
            leeway = partial(Leeway, sample.key, may_flip=False, may_crop=False)
        plan = self._images.plan(image, rng, leeway, has_regions=True)

        notes: Counter[str] = Counter()
        text, marked = self._mark_up(caption, annotation, plan.region_view, rng, notes)
        item = self._encode(sample.key, without_marker_spaces(text) if self.drop_marker_spaces else text, notes, [plan])
        if len(item.ids) > self._room:
            item.wholes = self._markup_spans(item.ids, marked)
            item.cut(self._room)
            marked = marked[: len(item.wholes)]
        item.groups = [phrase.group for phrase in marked if phrase.group is not None]
        if self.only_grounded_sample and not item.groups:
            raise Skip("not grounded", "only_grounded_sample is on")
        if self._relations is not None:
            item.relations = self._relations.find(sample["__url__"], item.key, plan.region_view.move, item.notes)
        return self._ended(item)

    def collate(self, rows: list[list[Tokenized]]) -> TokenBatch:
        if self.boxless_rows_last:
            rows.sort(key=lambda row: not any(item.groups for item in row))  # In place, for the loader to see.
        batch = super().collate(rows)
        if self._relations is None:
            return batch
        return RelationBatch(**vars(batch), relations=[[list(item.relations) for item in row] for row in rows])

    def finish(self, batch: TokenBatch) -> Any:
        if self._awaits_box:
            self._watch_for_box(batch)
        return super().finish(batch)

    def settings(self) -> dict[str, Any]:
        choice = attributes(self, "box_threshold", "text_threshold", "prob_ground", "only_grounded_sample", "prompts")
        markup = attributes(self, *_FORMS, "drop_marker_spaces") | {"region_slots": self._region_slots}
        return super().settings() | choice | markup | {"expand": bool(self.expand)}

    def batch_shape(self) -> Any:
        return super().batch_shape(), self.boxless_rows_last, self._relations is None

    def _mark_up(
        self, caption: str, annotation: Annotation | None, view: View, rng: np.random.Generator, notes: Counter[str]
    ) -> tuple[str, Sequence[Marked]]:
        """The guarded caption with its markup, and the phrases that have any."""
        text = self._guard(caption, notes)
        if annotation is None or not (annotation.is_region or rng.random() < self.prob_ground):
            return text, ()
        find = partial(find_phrases, caption, annotation, self._reader, corners=view.move(annotation.corners))
        if annotation.is_region:
            phrases, markup = find(notes=notes), replace(self._markup, use_format_v2=False)
        else:
            blanked = self._guard.spans(caption) if FORGED in notes else ()
            phrases = find(expand=self._expander(caption, rng), blanked=blanked, prompts=self.prompts, notes=notes)
            markup = self._markup
        for place, phrase in enumerate(phrases):
            if len(phrase.boxes) > MOST_BOXES:
                notes[f"box past a phrase's first {MOST_BOXES}"] += len(phrase.boxes) - MOST_BOXES
                phrases[place] = phrase._replace(boxes=phrase.boxes[:MOST_BOXES])
        return markup.apply(text, phrases, rng.random)

    def _watch_for_box(self, batch: TokenBatch) -> None:
        """Warn once if the first samples have no box at all: the model would silently learn no grounding."""
        self._boxless_samples += sum(batch.image_counts)
        if batch.boxes:
            self._awaits_box = False
        elif self._boxless_samples >= _BOXLESS_PATIENCE:
            self._awaits_box = False
            logger.warning(
                "GroundedCaptions has found no box in its first %d samples. They need %s with %s or %s, and logits "
                "above box_threshold: `wdspipe info` shows what the shards hold, and `wdspipe ground` adds boxes",
                *(self._boxless_samples, BOXES, SPANS, LOGITS),
            )

    def _expander(self, caption: str, rng: np.random.Generator) -> Callable[[Span], Span] | None:
        if (parser := self._parser) is None:
            return None
        parse = cache(lambda: parser(caption))

        def expand(span: Span) -> Span:
            chosen = self.longer_previsual or rng.random() < _EXPANSION_CHANCE
            return expand_span(*span, parse()) if chosen else span

        return expand

    def _markup_spans(self, ids: Ids, marked: Sequence[Marked]) -> list[Span]:
        """Each phrase's tokens, from its first marker to its last. Counting these is quicker than marking the text."""
        places = np.flatnonzero(np.isin(ids, list(self._vocabulary.marker_ids.values()))).tolist()
        firsts = accumulate((phrase.markers for phrase in marked), initial=2)  # The image has two of its own.
        return [(places[first], places[after - 1] + 1) for first, after in pairwise(firsts)]
