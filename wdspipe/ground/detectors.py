"""Zero-shot detectors from transformers, each giving the members that ground a caption."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from transformers.utils.versions import require_version

from wdspipe.errors import UsageError
from wdspipe.ground.noun_phrases import noun_phrases
from wdspipe.media.boxes import Boxes, has_area, to_centred, to_corners
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.phrases import MOST_BOXES, suppress_overlaps
from wdspipe.samples.regions import Span

Grounding: TypeAlias = dict[str, NDArray[Any]]
Subject: TypeAlias = tuple[torch.Tensor, Sequence[str]]
"""An image as the model takes it, with all its captions."""

_MOST_ASPECT = 8
_MOST_QUERIES = 64


class Detector(ABC):
    default_threshold: ClassVar[float]

    def __init__(self, model: Any, processor: Any, threshold: float | None) -> None:
        self._model = model
        self._tokenizer = processor.tokenizer
        self._image_processor = processor.image_processor
        self._threshold = self.default_threshold if threshold is None else threshold

    def pixels(self, image: Image.Image) -> Any:
        """An image made ready for the model. A sliver is stretched first, which leaves fractions of its sides true."""
        least = max(-(-max(image.size) // _MOST_ASPECT), 8)
        if min(image.size) < least:
            image = image.resize((max(image.width, least), max(image.height, least)))
        return self._image_processor(images=[image], return_tensors="pt")["pixel_values"][0]

    @abstractmethod
    def detect(self, subjects: Sequence[Subject], batch_size: int) -> list[Grounding]:
        """For each caption of each subject, in order. There are at most `batch_size` subjects."""

    def _run(self, **inputs: torch.Tensor) -> tuple[NDArray[np.float32], Boxes]:
        """Scores after the sigmoid, and boxes as centre and size."""
        try:
            with torch.inference_mode():
                output = self._model(**{name: value.to(self._model.device) for name, value in inputs.items()})
        except torch.cuda.OutOfMemoryError:
            raise UsageError("the GPU is out of memory: run the same command with a smaller --batch-size") from None
        return output.logits.float().sigmoid().cpu().numpy(), output.pred_boxes.float().cpu().numpy()


class GroundingDino(Detector):
    """Reads the whole caption. Each box comes with a score for each of the caption's tokens."""

    default_threshold = 0.25

    def detect(self, subjects: Sequence[Subject], batch_size: int) -> list[Grounding]:
        pairs = [(pixels, caption) for pixels, captions in subjects for caption in captions]
        batches = (pairs[first : first + batch_size] for first in range(0, len(pairs), batch_size))
        return [grounding for batch in batches for grounding in self._batch(batch)]

    def _batch(self, pairs: Sequence[tuple[torch.Tensor, str]]) -> list[Grounding]:
        texts = [self._ids(caption) for _, caption in pairs]
        text = self._tokenizer.pad({"input_ids": [ids for ids, _ in texts]}, padding_side="right", return_tensors="pt")
        height, width = (max(pixels.shape[axis] for pixels, _ in pairs) for axis in (1, 2))
        images = torch.zeros(len(pairs), 3, height, width)
        mask = torch.zeros(len(pairs), height, width, dtype=torch.long)
        for i, (pixels, _) in enumerate(pairs):
            images[i, :, : pixels.shape[1], : pixels.shape[2]] = pixels
            mask[i, : pixels.shape[1], : pixels.shape[2]] = 1
        scores, boxes = self._run(pixel_values=images, pixel_mask=mask, **text)
        return [self._best(scores[i], boxes[i], seen) for i, (_, seen) in enumerate(texts)]

    def _ids(self, caption: str) -> tuple[list[int], int]:
        """The tokens, closed by the full stop that the model needs, and how many of them are the caption's."""
        tokenizer = self._tokenizer
        words = tokenizer(caption, add_special_tokens=False, verbose=False)["input_ids"]
        words = words[: self._model.config.max_text_len - 3]
        stop = [tokenizer.convert_tokens_to_ids(".")]
        closing = [] if words[-1:] == stop else stop
        return [tokenizer.cls_token_id, *words, *closing, tokenizer.sep_token_id], len(words)

    def _best(self, scores: NDArray[np.float32], boxes: Boxes, seen: int) -> Grounding:
        # Where a caption was cut, readers would take the closing tokens' scores for its next words'.
        scores[:, 0] = scores[:, 1 + seen :] = 0
        best = scores.max(axis=1)
        rows = np.argsort(-best, kind="stable")[: min(int((best > self._threshold).sum()), MOST_BOXES)]
        return {BOXES: boxes[rows], LOGITS: scores[rows]}


class OwlViT(Detector):
    """Is asked for each noun phrase. An image is encoded once for all its captions."""

    default_threshold = 0.1

    def detect(self, subjects: Sequence[Subject], batch_size: int) -> list[Grounding]:
        captions = [list(map(_queries, own)) for _, own in subjects]
        queries = [sorted({query for phrases in own for _, query in phrases}) for own in captions]
        width = max(1, *map(len, queries))
        text = self._tokenizer(
            [query for own in queries for query in [*own, *[""] * (width - len(own))]],
            padding="max_length",
            truncation=True,
            max_length=self._model.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        images = torch.stack([pixels for pixels, _ in subjects])
        scores, boxes = self._run(
            pixel_values=images, input_ids=text["input_ids"], attention_mask=text["attention_mask"]
        )
        groundings: list[Grounding] = []
        for i, own in enumerate(captions):
            found = {query: self._best(scores[i, :, column], boxes[i]) for column, query in enumerate(queries[i])}
            for phrases in own:
                rows = [(box, span) for span, query in phrases for box in found[query]]
                groundings.append(
                    {BOXES: np.array([box for box, _ in rows]), SPANS: np.array([span for _, span in rows])}
                )
        return groundings

    def _best(self, scores: NDArray[np.float32], boxes: Boxes) -> Boxes:
        """By falling score. Readers take spans as given, so near-duplicates are dropped here."""
        corners = to_corners(boxes[np.argsort(-scores, kind="stable")[: (scores > self._threshold).sum()]]).clip(0, 1)
        corners = corners[has_area(corners)]
        return to_centred(suppress_overlaps(corners)[:MOST_BOXES])


def _queries(caption: str) -> list[tuple[Span, str]]:
    return [((start, end), caption[start:end].lower()) for start, end in noun_phrases(caption)[:_MOST_QUERIES]]


_FAMILIES: dict[str, type[Detector]] = {"grounding-dino": GroundingDino, "owlvit": OwlViT}


def load_detector(name: str, *, device: str | None = None, threshold: float | None = None) -> Detector:
    """The detector of a name on the Hugging Face hub, or of a folder. Code that comes with a model is never run."""
    try:
        require_version("transformers>=4.48", "wdspipe ground needs it.")
    except ImportError as error:
        raise UsageError(" ".join(str(error).split())) from None
    target = _device(device)
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in _FAMILIES:
            raise UsageError(f"{name} is a {config.model_type} model, and --model takes GroundingDINO or OWL-ViT")
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(name, config=config)
    except UsageError:
        raise
    except Exception as error:  # The hub's client and each kind of weights file fail with types of their own.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the model {name} ({cause}): give --model a hub name or a folder") from None
    return _FAMILIES[config.model_type](model.float().eval().to(target), processor, threshold)


def _device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot use --device {name}: {cause}") from None
