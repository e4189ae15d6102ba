"""`Conversations`: questions and answers about images, of which only the answers are learned."""

import logging
from collections import Counter
from functools import cached_property, partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from wdspipe.errors import BadSample, UsageError
from wdspipe.media.transform import Images
from wdspipe.samples.box_styles import box_style
from wdspipe.samples.leeway import leeway_of
from wdspipe.samples.markers import IMAGE
from wdspipe.samples.members import members
from wdspipe.samples.sample import as_sample
from wdspipe.shards.shard import RawSample
from wdspipe.tasks.chat import IMAGE_PART, Chat, answered
from wdspipe.tasks.encoding import encode
from wdspipe.tasks.items import ImageBlock, Tiling, Tokenized
from wdspipe.tasks.tokens.captions import Captions
from wdspipe.tasks.turns import TurnWording, has_marks_as_text

logger = logging.getLogger("wdspipe")


class Conversations(Captions):
    """Turns of questions and answers, with an image block wherever one of their images stands.

    They go through the tokenizer's chat template if it has one. A conversation may have any number of images,
    or none. Its boxes are written as LLaVA's, in fractions of the image that the model gets. One that is longer
    than a row is cut, and loses the images beyond the cut. The arguments are those of `Captions`.
    """

    # Images may have any number, and a table has turns, tools and boxes in columns of their own.
    members = None  # type: ignore[assignment]

    def prepare(self, sample: RawSample, rng: np.random.Generator) -> Tokenized:
        sample = as_sample(sample)
        sample.check()
        if (conversation := sample.conversation) is None:
            raise BadSample("bad conversation", f"no turns are found in its members: {', '.join(members(sample))}")
        marked = {region.image for region in sample.regions}
        # A user's processor must be told of marks that are text, and nothing says which image those are on.
        if not isinstance(self._images, Images) and has_marks_as_text(conversation):
            marked.update(range(len(sample.images)))
        plans = [
            self._images.plan(image, rng, partial(leeway_of, sample, at), has_regions=at in marked)
            for at, image in enumerate(sample.images)
        ]
        notes: Counter[str] = Counter()
        wording = TurnWording(box_style("llava"), self._guard, self._guard)
        messages = wording.messages(conversation, [plan.region_view for plan in plans], notes)
        text = self._chat.write(messages, wording.tools(conversation, notes))
        item = encode(sample.key, text, self._vocabulary, notes, self._row_length)
        blocks = [ImageBlock(self._opening[1:], Tiling(plan.view), plan) for plan in plans]
        item.place_images(self._vocabulary.marker_ids[IMAGE], blocks)
        item.cut_to_answers(self._row_length)
        return item

    def settings(self) -> dict[str, Any]:
        template = ascii(getattr(self.tokenizer, "chat_template", None))
        return {**super().settings(), "chat_template": xxh3_64_hexdigest(template.encode())}

    @cached_property
    def _chat(self) -> Chat:
        vocabulary = self._vocabulary
        has_template = bool(getattr(self.tokenizer, "chat_template", None))
        if has_template and not hasattr(self.tokenizer, "get_chat_template"):
            raise UsageError("chat templates need transformers 4.48: upgrade, or set tokenizer.chat_template = None")
        template = self.tokenizer.get_chat_template() if has_template else None
        return Chat(vocabulary, template, opening=vocabulary.bos_text, image_token=IMAGE, placeholder=IMAGE)

    def _check_room(self) -> None:
        try:
            self._images.check_follows_regions()
        except UsageError as error:  # Most conversations have no boxes, and any processor serves for those.
            logger.warning("a conversation with boxes would stop the run: %s", error)
        try:
            text = self._chat.write(answered(IMAGE_PART))
        except BadSample as fault:
            raise UsageError(f"{fault.detail}; set tokenizer.chat_template to another, or to None") from None
        before_answer = encode("", text, self._vocabulary, Counter()).learned.argmax() + self.image_tokens + 1
        if before_answer >= self._row_length:
            raise UsageError(
                f"a row of {self._row_length} tokens ends before any answer about an image could begin: "
                f"raise max_length well above {before_answer}, or lower image_tokens"
            )
