"""OpenFlamingo's two kinds of document, as passages of text with the images that go before them."""

import re
import sys
from collections import Counter
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wdspipe.errors import BadSample, require
from wdspipe.samples.members import EMBEDDED_IMAGES, checked_text, embedded_image
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import to_members
from wdspipe.samples.turns import Conversation, ImagePart, Turn, TurnPart

_PLACEHOLDER = re.compile(r"(_!_IMAGE\d+_!_)")


class Document(NamedTuple):
    """Passages, and by a passage's number, rising, the image that goes before it, in base64.

    `offered` is how many images the document had, before any were left out.
    """

    texts: list[str]
    images: dict[int, Any]
    offered: int


def chatgpt_document(document: dict[str, Any], most_images: int) -> Document:
    """`example` has placeholders that `image_map` fills. It is cut before the first image that is one too many."""
    pieces = _PLACEHOLDER.split(checked_text(document.get("example"), "example"))
    texts, placeholders = pieces[0::2][: most_images + 1], pieces[1::2][:most_images]
    try:
        images = [document["image_map"][placeholder]["base64_image"] for placeholder in placeholders]
    except (LookupError, TypeError) as error:
        detail = f"its image_map needs a base64_image for each placeholder ({type(error).__name__}: {error})"
        raise BadSample("bad document", detail) from None
    return Document(texts, dict(enumerate(images, 1)), len(pieces) // 2)


def solver() -> ModuleType:
    return require("scipy.optimize", extra="interleaved", purpose="matching images to sentences")


def mmc4_document(document: dict[str, Any], most_images: int, least_similarity: float) -> Document:
    """Images are matched with sentences one to one, for the highest total similarity.

    Images that were never downloaded take no part, so they keep no sentence from another.
    """
    try:
        images = [entry.get("image_base64") for entry in document["image_info"]]
        similarity = _similarity(document)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = f"it needs image_info, and a similarity for each image and sentence ({type(error).__name__}: {error})"
        raise BadSample("bad document", detail) from None
    present = [number for number, image in enumerate(images) if image]
    rows, sentences = solver().linear_sum_assignment(similarity[present], maximize=True)
    matches = [
        (sentence, images[present[row]])
        for sentence, row in sorted(zip(sentences.tolist(), rows.tolist(), strict=True))
        if similarity[present[row], sentence] >= least_similarity
    ]
    texts = [checked_text(text, "a sentence") for text in document["text_list"]]
    return Document(texts, dict(matches[:most_images]), len(images))


def _similarity(document: dict[str, Any]) -> NDArray[np.float64]:
    """Images by sentences. Without the matrix, an image has only the match that is stored with it."""
    shape = len(document["image_info"]), len(document["text_list"])
    if document.get("similarity_matrix") is None:
        matrix = np.full(shape, -1.0)
        for row, entry in zip(matrix, document["image_info"], strict=True):
            row[entry["matched_text_index"]] = entry["matched_sim"]
    else:
        matrix = np.array(document["similarity_matrix"], np.float64)
    if matrix.size == 0:
        return matrix.reshape(shape)
    if matrix.shape != shape or not np.isfinite(matrix).all():
        raise ValueError(f"not {shape[0]} rows of {shape[1]} finite numbers")
    return matrix


def as_one_turn(sample: Sample, notes: Counter[str]) -> Sample:
    """For `ModelInputs`. Each image goes before the sentence that it was matched with, however weakly."""
    document = sample.fields
    if "is_gpt" in document:
        texts, by_text, _ = chatgpt_document(document, sys.maxsize)
        placed = list(by_text.items())
    else:
        texts, placed = _matched(document, notes)
    parts: list[TurnPart] = []
    images: list[tuple[str, bytes]] = []
    for number, text in enumerate(map(str.strip, texts)):
        for encoded in (image for place, image in placed if place == number):
            parts.append(ImagePart(len(images)))
            images.append(("jpg", embedded_image(encoded)))
        if text:
            parts.append(f" {text}" if parts and isinstance(parts[-1], str) else text)
    if not any(isinstance(part, str) for part in parts):
        raise BadSample("bad document", "it has no text")
    conversation = Conversation([Turn("assistant", parts, learned=True)])
    return Sample(to_members(images=images, conversation=conversation), __key__=sample.key)


def _matched(document: dict[str, Any], notes: Counter[str]) -> tuple[list[str], list[tuple[int, Any]]]:
    """MMC4's sentences, and each image after the number of its sentence."""
    texts = [checked_text(text, "a sentence") for text in document["text_list"]]
    placed = []
    try:
        for number, entry in enumerate(document["image_info"]):
            if not entry.get(EMBEDDED_IMAGES):
                notes["image that a document lacks"] += 1
                continue
            place = entry.get("matched_text_index")
            place = np.argmax(document["similarity_matrix"][number]) if place is None else place
            placed.append((range(len(texts)).index(int(place)), entry[EMBEDDED_IMAGES]))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise BadSample("bad document", "each entry of image_info needs a sentence, or its similarities") from None
    if document["image_info"] and not placed:
        raise BadSample("missing member", "the document holds none of the images that it names")
    return texts, placed
