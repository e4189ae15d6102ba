"""The kinds of model, and the choice between them."""

from typing import Any

from wdspipe.errors import UsageError
from wdspipe.tasks.encoding import added_tokens
from wdspipe.tasks.models.families.general import General
from wdspipe.tasks.models.families.measured import Called
from wdspipe.tasks.models.families.one_frame import Florence2, Kosmos2, Llava, PaliGemma
from wdspipe.tasks.models.families.qwen import Qwen
from wdspipe.tasks.models.families.tiles import Idefics3, InternVL
from wdspipe.tasks.models.family import Family

# The last four share their image processors. LLaVA has no token of its own to be known by, so it comes last.
FAMILIES: tuple[type[Family], ...] = (Idefics3, Qwen, InternVL, PaliGemma, Kosmos2, Florence2, Llava)


def family_of(processor: Any, image_tokens: int | None = None) -> Family:
    """The family of a processor, or of a pair of a tokenizer and an image processor.

    Classes are known by their exact names: a subclass may do anything, so it goes through its own call.
    """
    if isinstance(processor, tuple | list) and len(processor) == 2:
        return _of_pair(processor[0], processor[1], image_tokens)
    tokenizer, images = getattr(processor, "tokenizer", None), getattr(processor, "image_processor", None)
    if tokenizer is None or images is None:
        raise UsageError(
            "processor must be what AutoProcessor gives for a vision-language model, or the pair "
            f"(tokenizer, image_processor), not a {type(processor).__name__}"
        )
    if image_tokens is not None:
        raise UsageError("image_tokens is for a pair (tokenizer, image_processor): a whole processor knows its own")
    for family in FAMILIES:
        if type(processor).__name__ in family.processors and _kind(images) in family.image_processors:
            return family(processor, tokenizer, images, None)
    general = General(processor, tokenizer, images, None)
    return general if general.follows_processor() else Called(processor, tokenizer, images, None)


def _of_pair(tokenizer: Any, images: Any, image_tokens: int | None) -> Family:
    tokens = added_tokens(tokenizer)
    fitting = [family for family in FAMILIES if _kind(images) in family.image_processors]
    for family in fitting:
        if family.image_token in tokens and family.own_token in (None, *tokens):
            return family(None, tokenizer, images, image_tokens)
    if fitting:
        raise UsageError(
            f"the tokenizer lacks {fitting[-1].image_token}, which goes with a {type(images).__name__}: "
            "load both from the same model"
        )
    raise UsageError(f"no known family has a {type(images).__name__}: give the model's whole processor")


def _kind(images: Any) -> str:
    return type(images).__name__.removesuffix("Pil").removesuffix("Fast").removesuffix("ImageProcessor")
