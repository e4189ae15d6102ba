"""`ModelInputs`: the task that makes a transformers model's own inputs."""

import logging
import math
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np
from PIL import Image

from wdspipe.errors import BadSample, Skip, UsageError, check_choice, check_count, check_probability
from wdspipe.media.augment import Augment, check_augment
from wdspipe.media.image import StoredImage
from wdspipe.media.medium import Medium
from wdspipe.samples.box_styles import BoxStyle
from wdspipe.samples.leeway import leeway_of
from wdspipe.samples.logits import DETECTOR_TOKENIZER, LogitReader
from wdspipe.samples.sample import Sample, as_sample
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.chat import IMAGE_PART, VIDEO_PART, Message, answered
from wdspipe.tasks.documents import as_one_turn
from wdspipe.tasks.encoding import shortened
from wdspipe.tasks.items import IMAGES, VIDEOS, ImageBlock, Tokenized, TokenTask
from wdspipe.tasks.models.batch import ModelBatch, as_prompts, remembered
from wdspipe.tasks.models.families import family_of
from wdspipe.tasks.models.isolation import CannotPackError, Isolation, config_of, isolation_of
from wdspipe.tasks.models.video import Video
from wdspipe.tasks.models.wording import PROMPTS, Wording, askable, split_off_answer
from wdspipe.tasks.packing import pack_in_order

logger = logging.getLogger("wdspipe")

_SMALL_IMAGE = StoredImage.of(Image.new("RGB", (64, 64), "#404040"))  # Some models take black for padding.
_RENDERING = ("do_normalize", "image_mean", "image_std", "do_rescale", "rescale_factor", "resample")
_LATER_PROMPTS = [PROMPTS["point"]], [PROMPTS["video"]]
"""Defaults that older states do not list among their settings."""
_VIDEO_MODELS = "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, SmolVLM2, InternVL and LLaVA-OneVision"
_STAND_IN = Message("assistant", ["Yes"], learned=True)
"""For the last answer of a prompt, until the batch is made. The prompt's tokens then cannot depend on the true one."""
_DECOY = "\0decoy"
_STEP, _STEPS = 0.9, 31
"""Each step of shrinking takes a tenth off the sides, and the last leaves a twenty-fifth of them."""


class ModelInputs(TokenTask[ModelBatch]):
    """Grounded captions, plain captions, conversations, documents and text, as batches for `model(**batch)`.

    It uses the model's own tokens, chat template, resolution and tiling. Only answers are learned. `docs/models.md`
    lists the models that it packs; any other gets a sample to a row.

    Args:
        processor: from `AutoProcessor`, or the pair (tokenizer, image_processor).
        max_length: the most tokens in a row.
        overflow: a longer sample is "cut", but never within an image or a box, or its images "shrink" until it fits.
        system: a system prompt, for the samples that have none of their own.
        augment: random crops, flips and colours, for images.
        video: how the frames of videos are chosen. By default as the model's own processor does.
        model: the model or its config, which decides what packing needs. By default, the config beside the processor.
        generate: give prompts alone, padded on the left, for `model.generate(**batch)`. See `batch.references`.
        pack: put several samples in a row, where the model is known to keep them apart.
        exact: have the processor make the pixels, which takes several times as long.
        box_style: a name for `wdspipe.box_style`, or your own style. By default, the family's.
        grounding: what is asked about a sample with boxes or points: "caption", "refer", "detect", "region" or
            "point", or a mapping of these to weights.
        negatives: classes that are also asked for where a sample lacks them. Its labels must be complete.
        prompts: for any of those, "plain" and "video", a question or a list to draw from, in place of ours.
        max_images, max_patches: the most in a row. Patches are the entries of `pixel_values`: tiles, or Qwen's patches.
        image_tokens: for a pair, the tokens of one image or tile, if they are not those of the published models.
        box_threshold, text_threshold, detector_tokenizer: how logits are read.
    """

    prefetch_rows = 4  # A row of tiles can take 160 MB.

    def __init__(
        self,
        processor: Any,
        max_length: int,
        *,
        model: Any = None,
        generate: bool = False,
        pack: bool = True,
        overflow: Literal["cut", "shrink"] = "cut",
        system: str | None = None,
        augment: Augment | None = None,
        video: Video | None = None,
        exact: bool = False,
        box_style: str | BoxStyle | None = None,
        grounding: str | Mapping[str, float] = "caption",
        negatives: Iterable[str] | None = None,
        prompts: Mapping[str, str | Sequence[str]] | None = None,
        max_images: int | None = None,
        max_patches: int | None = None,
        image_tokens: int | None = None,
        box_threshold: float = 0.35,
        text_threshold: float = 0.25,
        detector_tokenizer: Any = DETECTOR_TOKENIZER,
    ) -> None:
        from transformers.utils.versions import require_version

        require_version("transformers>=5.27", "ModelInputs needs it: older models take other inputs.")
        check_count("max_length", max_length, least=2)
        for name, count in ("max_images", max_images), ("max_patches", max_patches), ("image_tokens", image_tokens):
            if count is not None:
                check_count(name, count)
        check_probability("box_threshold", box_threshold)
        check_probability("text_threshold", text_threshold)
        check_choice("overflow", overflow, ("cut", "shrink"))
        check_augment(augment)
        if not isinstance(video, Video | None):
            raise UsageError(f"video must be a wdspipe.Video, such as Video(fps=2), not {video!r:.80}")
        self._family = family = family_of(processor, image_tokens)
        if family.is_chat and not family.template:
            raise UsageError(
                "there is no chat template, so we cannot know how the model's turns are worded. Set chat_template on "
                "the processor, or on the tokenizer of a pair: the model's own, or for a base model one of your choice"
            )
        packs = pack and not generate
        config = config_of(model, family.tokenizer) if packs and not family.never_packs else None
        family.take_videos(video or Video(), config, exact=bool(exact))
        if video and not family.video:
            raise UsageError(f"video= is only for {_VIDEO_MODELS}")
        self._video, self.expects_videos = video, video is not None
        if family.video and family.video.needs_equal_counts:
            self.bucket = family.video.bucket  # type: ignore[method-assign]
        if generate and not family.pads_prompts:
            self.bucket = self.length  # type: ignore[method-assign]
        reader = LogitReader(detector_tokenizer, box_threshold, text_threshold)
        self._wording = Wording(family, box_style, grounding, prompts, system, negatives=negatives, reader=reader)
        self._augment, self._shrinks = augment, overflow == "shrink"
        self._generates = bool(generate)
        self._thresholds = {"box_threshold": box_threshold, "text_threshold": text_threshold}
        self._row_length, self._exact = int(max_length), bool(exact)
        self._max_images, self._max_patches = max_images, max_patches
        self._isolation = self._isolation_for(config) if packs else None
        self.groups_by_length = self._isolation is None
        if self._isolation:
            self.max_length = self._row_length
            if max_images or max_patches:
                self.max_cost = (max_images or 1) * (max_patches or 1)
        self._check_settings()
        if box_style is not None or grounding != "caption":  # Otherwise the data may have no boxes.
            family.vision.check_follows_regions()

    @property
    def box_style(self) -> BoxStyle:
        """The style in which boxes are written, whose `parse` reads what the model generates."""
        return self._wording.style

    @property
    def prompts(self) -> dict[str, list[str]]:
        """The questions of each form, with which to ask the trained model."""
        return self._wording.prompts

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        sample = askable(as_sample(sample)) if self._generates else as_sample(sample)
        if sample.video_members and not self._family.video:
            raise BadSample("video", f"it has {sample.video_members[0]}, and videos are made only for {_VIDEO_MODELS}")
        sample.check(videos=True)
        notes: Counter[str] = Counter()
        if sample.kind == "document":
            sample = as_one_turn(sample, notes)
        images = self._augmented(sample, rng, notes)
        if self._augment and sample.videos:
            notes["video not augmented"] = 1
        if self._shrinks and images:
            return _shrunk_to_fit(partial(self._scaled, sample, images, notes), rng)
        return self._scaled(sample, images, notes, 1, rng)

    def length(self, item: Tokenized) -> int:
        """With the gap that may follow it in a packed row."""
        return min(len(item.ids) + self._isolation.gap, self._row_length) if self._isolation else len(item.ids)

    def cost(self, item: Tokenized) -> int:
        """Its images or its patches. With both bounds it is the larger of its two shares of a row, in whole numbers."""
        if self._max_images and self._max_patches:
            return max(len(item.images) * self._max_patches, _patches(item) * self._max_images)
        return len(item.images) if self._max_images else _patches(item)

    def measured(self, item: Tokenized) -> Tokenized:
        """The item with its final length. For some processors, that takes loading it."""
        item = self._family.measured(item)
        if len(item.ids) > self._row_length:
            raise Skip("too long", f"the processor makes {len(item.ids):,} tokens, and a row has {self._row_length:,}")
        return item

    def load(self, item: Tokenized) -> Tokenized:
        return self._family.load(self.measured(item))

    def batch_shape(self) -> Any:
        video = self._family.video
        frames = video.options.max_frames if video and video.needs_equal_counts else None
        return self.max_length, self._isolation, self._generates, self._family.batch_shape(), frames

    def collate(self, rows: list[list[Tokenized]]) -> ModelBatch:
        batch = self._family.collate(rows, self._isolation)
        if self._generates:
            del batch["labels"]
            if not self._family.has_decoder:  # An encoder has the prompts alone already.
                as_prompts(batch, [item for [item] in rows], self._family.vocabulary.pad)
        return batch

    def collate_with_decoys(self, rows: list[list[Tokenized]]) -> ModelBatch:
        """A batch gets a tiny unlearned medium of each kind that it lacks, which `batch.rows` does not list.

        A rank that skipped the vision tower would leave the others waiting for its share of that tower's weights or
        gradients. A model that takes videos apart from its images runs the tower once for each.
        """
        if self._generates:  # A decoy's row would get an answer.
            return self.collate(rows)
        present = {image.tiling.key for row in rows for item in row for image in item.images}
        decoys = [] if IMAGES in present else [self._decoy_image]
        if self.expects_videos and VIDEOS not in present:
            decoys += self._decoy_videos
        batch = self.collate(self._rows_with(decoys, rows) if decoys else rows)
        listed = ([sample for sample in row if sample.key != _DECOY] for row in batch.rows)
        batch.rows = [row for row in listed if row]
        return batch

    def unpacked(self, items: Sequence[Tokenized]) -> ModelBatch:
        """As `collate`, with a row for each item and an ordinary mask, even if the task packs."""
        return self._family.collate([[item] for item in items], None)

    def trial(self, medium: Medium = _SMALL_IMAGE, answer: str = "Yes", prompt: str = "?", lead: str = "") -> Tokenized:
        """An item that is no sample's: one exchange about a small image, in as few tokens as the model allows.

        `lead` is text before the image.
        """
        vision = self._family.vision
        image = vision.plan(medium, min(vision.some_tilings(), key=lambda one: one.patches), exact=False)
        return self._item("", self._text(answered(lead, IMAGE_PART, prompt, answer=answer)), [image], Counter())

    def to_floats(self, batch: ModelBatch) -> ModelBatch:
        if isinstance(batch.get(IMAGES), list):
            batch[IMAGES] = self._family.vision.pixel_values(batch[IMAGES])
        if self._family.video and isinstance(batch.get(VIDEOS), list):
            batch[VIDEOS] = self._family.video.floats(batch[VIDEOS])
        return batch

    def finish(self, batch: ModelBatch) -> ModelBatch:
        batch = self.to_floats(batch)
        batch.family, batch.box_style, batch.videos = self._family, self.box_style, self._family.video
        return remembered(batch)

    def settings(self) -> dict[str, Any]:
        style, images = self.box_style, self._family.vision.images
        return {
            **self._family.settings(),
            "max_length": self._row_length,
            "pack": self.max_length is not None,
            "generate": self._generates,
            "box_style": style.name or type(style).__name__,
            "grounding": self._wording.weights,
            "prompts": {form: texts for form, texts in self.prompts.items() if texts not in _LATER_PROMPTS},
            "video": self._video and [self._video.fps, self._video.max_frames],
            "overflow": "shrink" if self._shrinks else None,
            "system": self._wording.system,
            "augment": self._augment and self._augment.settings(),
            "negatives": self._wording.negatives or None,
            "max_images": self._max_images,
            "max_patches": self._max_patches,
            "rendering": [str(getattr(images, name, None)) for name in _RENDERING] + [self._exact],
            **self._thresholds,
        }

    @cached_property
    def _decoy_image(self) -> Tokenized:
        return _as_decoy(self.load(self.trial()))

    @cached_property
    def _decoy_videos(self) -> list[Tokenized]:
        family = self._family
        if not family.video or family.video.key != VIDEOS:
            return []
        text, blocks = family.video.with_smallest(family.write(answered(VIDEO_PART)))
        return [_as_decoy(self.load(family.tokenize("", text, blocks, Counter(), sys.maxsize)))]

    def _rows_with(self, decoys: list[Tokenized], rows: list[list[Tokenized]]) -> list[list[Tokenized]]:
        """In packed rows, decoys end the shortest. Where that has no room, the samples are spread over one more row.

        The rows are then made as short as they can be, so that the batch grows little.
        """
        if not self.max_length:
            return [*rows, *([decoy] for decoy in decoys)]
        shortest = min(rows, key=lambda row: sum(map(self.length, row)))
        if sum(map(self.length, shortest + decoys)) <= self.max_length:
            return [row + decoys if row is shortest else row for row in rows]
        items = [item for row in [*rows, decoys] for item in row]
        lengths, widths, most = list(map(self.length, items)), range(self.max_length), len(rows) + 1
        width = bisect_left(widths, True, max(lengths), key=lambda one: len(pack_in_order(lengths, one)) <= most)
        return [[items[at] for at in row] for row in pack_in_order(lengths, width)]

    def _isolation_for(self, config: Any) -> Isolation | None:
        try:
            if self._family.never_packs:
                raise CannotPackError(self._family.never_packs)
            return isolation_of(config)
        except CannotPackError as reason:
            logger.warning("samples are not packed, since %s. With pack=False this is not said", reason)
            return None

    def _augmented(self, sample: Sample, rng: np.random.Generator, notes: Counter[str]) -> list[Medium]:
        """A sample's images all get the same draws, since its words may compare them."""
        if self._augment is None:
            return list(sample.images)
        images, vision, state = [], self._family.vision, rng.bit_generator.state
        for number, image in enumerate(sample.images):
            rng.bit_generator.state, leeway = state, leeway_of(sample, number)
            altered, withheld = self._augment.applied(image, rng, leeway, lambda size: vision.tiling(size).view)
            images.append(altered)
            notes.update(withheld)
        return images

    def _scaled(
        self, sample: Sample, images: list[Medium], notes: Counter[str], scale: float, rng: np.random.Generator
    ) -> Tokenized:
        """The sample's item, with the sides of its images at that share of the usual."""
        vision, notes = self._family.vision, notes.copy()
        tiled = [(image, vision.tiling(image.size)) if scale == 1 else vision.shrunk(image, scale) for image in images]
        blocks = [vision.plan(image, tiling, exact=self._exact and scale == 1) for image, tiling in tiled]
        messages, tools = self._wording.messages(sample, [block.plan.region_view for block in blocks], rng, notes)
        prompt, reference = split_off_answer(messages) if self._generates else (messages, "")
        text = self._text([*prompt, _STAND_IN] if self._generates else messages, tools)
        if self._family.video and sample.videos:
            bounds = self._row_length, self._max_patches or math.inf
            text, blocks = self._family.video.placed(text, blocks, sample.videos, notes, *bounds)
        item = self._item(sample.key, text, blocks, notes)
        if self._generates and item.notes["truncated"]:
            raise Skip("too long", f"its prompt does not fit a row of {self._row_length:,}")
        item.reference = reference
        return item

    def _text(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """What overfills a row goes first, since a template copies a text many times."""

        def short(part: Any) -> Any:
            return shortened(part, self._family.vocabulary, self._row_length) if isinstance(part, str) else part

        messages = [message._replace(parts=list(map(short, message.parts))) for message in messages]
        return self._family.write(self._wording.with_system(messages), tools)

    def _item(self, key: str, text: str, images: list[ImageBlock], notes: Counter[str]) -> Tokenized:
        item = self._family.tokenize(key, text, images, notes, self._row_length)
        if len(item.images) > (self._max_images or math.inf) or _patches(item) > (self._max_patches or math.inf):
            raise Skip("too large", f"its {len(item.images)} images of {_patches(item):,} patches do not fit a row")
        return item

    def _check_settings(self) -> None:
        """Each question is tried, about the image that takes the fewest tokens."""
        vision = self._family.vision
        if self._max_patches:
            vision.check_knows_sizes("max_patches")
        if self.box_style.needs_size:
            vision.check_knows_sizes(f"the box style {self.box_style.name}")
        if self._shrinks and not vision.knows_lengths:
            vision.check_knows_sizes('overflow="shrink"')
        if self._wording.system:
            self._check_system(self._wording.system)
        for form in ("plain", *self._wording.weights):
            for prompt in self.prompts[form]:
                try:
                    item = self.trial(prompt=prompt)
                    if form == "plain":
                        self.measured(item)
                except BadSample as fault:
                    raise UsageError(
                        f"the chat template and the prompt {prompt!r} cannot work: {fault.detail}. "
                        "If this is a base model's template, set chat_template to its instruction-tuned model's"
                    ) from None
                except Skip as skip:
                    raise UsageError(
                        f"not even the smallest image fits ({skip.detail}): raise "
                        f"{'max_length' if skip.reason == 'too long' else 'max_patches'}, or lower the processor's size"
                    ) from None

    def _check_system(self, prompt: str) -> None:
        with suppress(BadSample):
            if self._family.is_chat and prompt.strip() in self._family.write(
                self._wording.with_system(answered(IMAGE_PART, "?"))
            ):
                return
        raise UsageError(
            "the model has no chat template that prints a system prompt: put it into prompts, or the turns"
        )


def _patches(item: Tokenized) -> int:
    return sum(image.tiling.patches for image in item.images)


def _as_decoy(item: Tokenized) -> Tokenized:
    return replace(item, key=_DECOY, learned=np.zeros_like(item.learned))


def _shrunk_to_fit(make: Callable[[float, np.random.Generator], Tokenized], rng: np.random.Generator) -> Tokenized:
    """`make` gives the item with its images' sides at a scale. One that cannot fit is cut, with its images whole."""
    state = rng.bit_generator.state

    @cache
    def at(step: int) -> Tokenized:
        rng.bit_generator.state = state  # So that every try asks the same question.
        return make(_STEP**step, rng)

    def fits(step: int) -> bool:
        try:
            return not at(step).notes["truncated"]
        except Skip as skip:
            if step == 0 and skip.reason not in ("too long", "too large"):  # Size is not what is wrong with it.
                raise
            return False

    if fits(0) or not fits(_STEPS):
        return at(0)
    item = at(bisect_left(range(_STEPS), True, 1, key=fits))
    item.notes["shrunk"] = 1
    return item
