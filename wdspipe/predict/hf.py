"""`to_hf`: shards as a Hugging Face data set for TRL. It holds the text, and reads images from the shards."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from wdspipe.curate.predictions import marked_image, questions_of, true_regions
from wdspipe.errors import DataError, Skip, check_choice, check_count, require
from wdspipe.loading.dataset import Dataset
from wdspipe.media.geometry import View
from wdspipe.samples.box_styles import BoxStyle
from wdspipe.samples.sample import Sample
from wdspipe.samples.turns import Conversation
from wdspipe.shards.finding.lost_manifests import locate_whole
from wdspipe.shards.reading import warn
from wdspipe.shards.shard import Damage
from wdspipe.storage.access import Storage
from wdspipe.storage.patterns import Locations
from wdspipe.tasks.chat import Message
from wdspipe.tasks.encoding import BREAK, unmarked
from wdspipe.tasks.models.families import family_of
from wdspipe.tasks.models.family import Family
from wdspipe.tasks.models.wording import Wording, askable, split_off_answer

logger = logging.getLogger("wdspipe")

_AS_JSON = ("messages", "prompt", "completion", "chosen", "rejected", "regions")
"""Arrow would give every part of a message the fields of all others, which chat templates misread."""
_LEFT_BEHIND = (
    "to_hf: the trainer now shuffles, batches, cuts and resumes, and the processor makes the pixels. Packing, exact "
    "resumes, mixing, new draws in each pass and the skipping of images that fail to decode stay behind with Loader"
)


def to_hf(
    shards: Locations,
    form: Literal["messages", "preference", "prompt"] = "messages",
    *,
    processor: Any = None,
    box_style: str | BoxStyle | None = None,
    grounding: str = "caption",
    prompts: Mapping[str, str | Sequence[str]] | None = None,
    system: str | None = None,
    seed: int = 0,
    storage: Storage | None = None,
) -> Any:
    """A `datasets.Dataset`, worded as `ModelInputs` words it. Each row has `key` and `images`, and by `form`:

    - "messages", for SFT: `messages`.
    - "preference", for DPO: `prompt`, `chosen` and `rejected`.
    - "prompt", for GRPO, or SFT on the last answer alone: `prompt` and `completion`. For rewards, `answers` has those
      that count as right, and `regions` the true marks, in fractions of the frame of `size` that the model sees.

    Args:
        processor: the model's. It gives the box style, and the frame in which boxes are written.
        grounding: with "refer" or "point", each phrase gets a row.
    """
    datasets = require("datasets", extra="datasets", purpose="to_hf")
    check_choice("form", form, ("messages", "preference", "prompt"))
    check_choice("grounding", grounding, ("caption", "refer", "detect", "region", "point"))
    check_count("seed", seed, least=0)
    family = None if processor is None else family_of(processor)
    rows_of = _Rows(form, grounding, family, Wording(family, box_style, grounding, prompts, system))
    found = locate_whole(shards, storage)
    starts = accumulate((shard.count_samples() for shard in found), initial=0)
    rows: list[dict[str, Any]] = []
    skipped: Counter[str] = Counter()
    for shard, start in zip(found, starts, strict=False):
        for position, stored in shard.scan():
            if isinstance(stored, Damage):
                warn(stored)
                continue
            try:
                own = list(rows_of(Sample(stored), np.random.default_rng([seed, start + position])))
                rows += [{"key": stored["__key__"], "images": start + position, **_encoded(row)} for row in own]
            except Skip as skip:
                skipped[skip.reason] += 1
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())
    if not rows:
        raise DataError(f"no sample has the form {form!r}: {reasons or 'the shards hold none'}")
    if skipped:
        logger.warning("to_hf left out %s samples: %s", f"{skipped.total():,}", reasons)
    logger.warning(_LEFT_BEHIND)
    return datasets.Dataset.from_list(rows).with_transform(partial(_decoded, Dataset(shards, storage=storage)))


@dataclass(frozen=True)
class _Rows:
    form: str
    grounding: str
    family: Family | None
    wording: Wording

    def __call__(self, whole: Sample, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
        whole.check()
        sizes = [image.size for image in whole.images]
        views = [self.family.vision.tiling(size).view if self.family else View(size, size) for size in sizes]
        for _, sample in questions_of(askable(whole) if self.form == "prompt" else whole, self.grounding):
            messages, tools = self.wording.messages(sample, views, rng, Counter())
            if tools:
                raise Skip("tools")
            prompt, answer = split_off_answer(messages)
            learned = messages if self.form == "messages" else messages[-1:]
            if self.form == "preference":
                yield self._pair(sample.conversation, messages, views)
            elif any(one.role == "assistant" and not one.learned for one in learned):
                raise Skip("answers that must not be learned")
            elif self.form == "messages":
                yield {"messages": _typed(messages)}
            else:
                yield {
                    "prompt": _typed(prompt),
                    "completion": _typed([Message("assistant", [messages[-1].text if answer else ""])]),
                    "answers": (sample.conversation and sample.conversation.accepted) or [answer] * bool(answer),
                    "regions": [region.seen_in(views[region.image]).to_json() for region in true_regions(sample)],
                    "size": list(views[marked_image(sample)].size) if views else None,
                }

    def _pair(self, pair: Conversation | None, chosen: Sequence[Message], views: Sequence[View]) -> dict[str, Any]:
        if not (pair and pair.rejected):
            raise Skip("no rejected answer")
        worse, _ = self.wording.of_conversation(replace(pair, turns=pair.rejected), views, Counter())
        better, rejected = _typed(chosen), _typed(worse)
        shared = next((at for at, turns in enumerate(zip(better, rejected, strict=False)) if turns[0] != turns[1]), 0)
        if not shared or any(part["type"] != "text" for turn in better[shared:] for part in turn["content"]):
            raise Skip("no common prompt", "the answers are the same, or the images come after they part")
        return {"prompt": better[:shared], "chosen": better[shared:], "rejected": rejected[shared:]}


def _typed(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The processor tokenizes a text in one piece, so only a space can keep apart a token that data spells."""
    turns = []
    for message in messages:
        parts = [unmarked(part.replace(BREAK, " ")) if isinstance(part, str) else part for part in message.parts]
        turns.append({"role": message.role, "content": message._replace(parts=parts).typed_parts()})
    return turns


def _encoded(row: dict[str, Any]) -> dict[str, Any]:
    return {name: json.dumps(value) if name in _AS_JSON else value for name, value in row.items()}


def _decoded(samples: Dataset, columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """The data set's transform. Until it has run, `images` is the sample's position."""

    def decoded(name: str, cell: Any) -> Any:
        if name == "images" and isinstance(cell, int):
            return [image.decode() for image in samples[cell].images]
        return json.loads(cell) if name in _AS_JSON and isinstance(cell, str) else cell

    return {name: [decoded(name, cell) for cell in cells] for name, cells in columns.items()}
