"""`Family`: one kind of model's choice of text, pixels and rows."""

import copy
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from wdspipe.tasks.chat import Chat, Message
from wdspipe.tasks.encoding import BREAK, Vocabulary
from wdspipe.tasks.items import IMAGES, VIDEOS, ImageBlock, Layout, Rows, Tokenized
from wdspipe.tasks.models.batch import ModelBatch, model_batch
from wdspipe.tasks.models.isolation import Isolation, with_three_axes
from wdspipe.tasks.models.video import Video, VideoVision
from wdspipe.tasks.models.vision import Vision


class Family:
    """Names what a model needs. The work is done by a `Chat` for text, a `Vision` for images and a `Layout` for rows.

    A subclass gives `vision_type`, and overrides `write` or `complete` where its text or rows are unusual.
    Sizes are read from a copy of the processor, so that its owner may go on to change it for another task.

    Attributes:
        processors, image_processors: the names of transformers' classes that it stands in for.
        image_token: the token that a template prints for an image.
        own_token: a token that tells its tokenizer from those of others with the same image processor.
        placeholder: what stands for an image where the template prints none itself.
        never_packs: why its samples cannot share a row, whatever the model's config says.
        pads_prompts: padding on the left leaves what the model generates as it is.
        is_chat: its turns go through a chat template.
        has_decoder: `labels` is a sequence of its own, and not that of `input_ids`.
        video: how it takes a video, after `take_videos`. None if it takes none, or we do not know its way.
    """

    vision_type: ClassVar[type[Vision]]
    processors: ClassVar[tuple[str, ...]] = ()
    image_processors: ClassVar[tuple[str, ...]] = ()
    prompts: ClassVar[Mapping[str, str]] = {}
    image_token: ClassVar[str] = "<image>"
    own_token: ClassVar[str | None] = None
    placeholder = "{}\n"
    box_style = "internvl"
    never_packs = ""
    pads_prompts = True
    is_chat = True
    has_decoder = False
    first_position = 0
    video: VideoVision | None = None

    def __init__(self, processor: Any, tokenizer: Any, images: Any, image_tokens: int | None) -> None:
        self.processor, self.tokenizer, images = copy.copy(processor), tokenizer, copy.deepcopy(images)
        if processor is not None:
            self.processor.image_processor = images
        self.vocabulary = Vocabulary(tokenizer, needs_pad=False)
        token = str(getattr(processor, "image_token", None) or self.image_token)
        self.vision = self.vision_type(self.processor, images, self.vocabulary, token, image_tokens)
        template = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.template: str | None = template.get("default") if isinstance(template, dict) else template
        self.chat = self._chat(token)

    def video_type(self) -> type[VideoVision] | None:
        return None

    def take_videos(self, options: Video, config: Any, *, exact: bool) -> None:
        if kind := self.video_type():
            self.video = kind(self.vision, options, config, exact=exact)
            self.vocabulary.special |= {self.video.token}
            self.chat.place_videos(self.video.token, kind.placeholder.format(self.video.token))

    def write(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """Marked text, with one image token for each image. A single message is a document."""
        return self.chat.write(messages, tools)

    def tokenize(self, key: str, text: str, images: Sequence[ImageBlock], notes: Counter[str], room: int) -> Tokenized:
        """The item for what `write` gave."""
        item = self.vision.tokenize(key, text, images, notes, room)
        item.cut_to_answers(room)
        return item

    def measured(self, item: Tokenized) -> Tokenized:
        """The item with its final ids. Most families know those from the start, and the others only by loading."""
        return item

    def load(self, item: Tokenized) -> Tokenized:
        if not item.plans:
            return item
        return replace(item, plans=(), pixels=pixels_under(IMAGES, item), video_pixels=pixels_under(VIDEOS, item))

    def collate(self, rows: Rows, isolation: Isolation | None) -> ModelBatch:
        """`isolation` is None for rows of one sample."""
        layout = isolation.layout(rows) if isolation else Layout(rows)
        batch = model_batch(layout, self.vocabulary.pad)
        batch.update(isolation.inputs(layout, self.first_position) if isolation else {"attention_mask": layout.mask()})
        if isolation and isolation.has_axes:
            batch["position_ids"] = with_three_axes(batch)
        self.complete(batch, layout)
        return batch

    def complete(self, batch: ModelBatch, layout: Layout) -> None:
        """Add what else the model takes."""

    def settings(self) -> dict[str, Any]:
        """What decides the tokens of text and of images."""
        vision = self.vision
        images = [[*one.view.size, *one.view.scaled, len(vision.ids(one))] for one in vision.some_tilings()]
        template = xxh3_64_hexdigest(ascii(self.template).encode())
        return {"tokenizer": self.vocabulary.digest, "chat_template": template, "image_sizes": images}

    def batch_shape(self) -> Any:
        """Equal for families that make the same tensors of the same items."""
        return type(self), self.settings(), json.dumps(self.vision.images.to_dict(), sort_keys=True, default=str)

    def _chat(self, printed_token: str) -> Chat:
        tokenizer = self.tokenizer
        opens_with_bos = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        # The BOS that the tokenizer would add. SentencePiece must still take what follows for a string's start.
        opening = tokenizer.bos_token + BREAK if opens_with_bos else ""
        placeholder = self.placeholder.format(self.vision.token)
        return Chat(self.vocabulary, self.template, opening=opening, image_token=printed_token, placeholder=placeholder)


def pixels_under(key: str, item: Tokenized) -> list[NDArray[Any]]:
    """Loads those of the item's plans that go into this tensor of the batch."""
    return [plan.load() for image, plan in zip(item.images, item.plans, strict=True) if image.tiling.key == key]
