"""Batches as the model gets them. Everything shown is read back from the tensors."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise
from typing import Any

import numpy as np
from PIL import Image

from wdspipe.errors import DataError
from wdspipe.inspect.choosing import Filter, passing
from wdspipe.inspect.preview.cards import Card, DrawnBox, Piece, Preview, Section, card_image
from wdspipe.inspect.preview.model_inputs import MODEL_LEGEND, model_row_sections
from wdspipe.inspect.preview.row_tokens import RowTokens
from wdspipe.inspect.preview.stored_view import card_boxes, pieces_of
from wdspipe.inspect.training import Reader, loader_of
from wdspipe.loading.mix import ListedSource
from wdspipe.media.normalization import Normalization
from wdspipe.samples.annotations import Annotation
from wdspipe.samples.sample import Sample
from wdspipe.samples.transforms import Transform
from wdspipe.shards.finding.locate import locate
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.models.batch import ModelBatch

MOST_ROWS, MOST_IMAGES = 8, 24

_LEGEND = (
    Piece("The bar is the row: image slots in blue, markers in yellow, text in slate and padding in grey. Tokens "),
    Piece("struck out", hidden=True),
    Piece(" have hidden labels. A dashed box is previsual."),
)


def batch_preview(batch: Any) -> Preview | None:
    """The first rows or images of any batch, if it has some to show."""
    title = type(batch).__name__ + (" (filler)" if batch.is_filler else "")
    if isinstance(batch, ModelBatch) and not (batch.family and batch.rows):
        return None
    if isinstance(batch, ModelBatch | TokenBatch):
        rows, legend = first_rows([batch], MOST_ROWS)
        return Preview(title, f"{len(rows)} of {len(batch['input_ids'])} rows", rows, legend)
    cards = list(islice(image_cards(batch), MOST_IMAGES))
    note = f"the first {len(cards)} images" if len(cards) == MOST_IMAGES else ""
    return Preview(title, note, [Section(cards)]) if cards else None


def loader_rows(
    sources: Sequence[ListedSource], reader: Reader, chosen: Filter, count: int, *, seed: int, mix_by: str
) -> tuple[list[Section], Sequence[Piece]]:
    """The first rows of some sources. With filters they take turns, since a weight would repeat the few that pass."""
    batch_size = 1 if reader.processor or len(sources) > 1 else count  # A model's rows are padded to the longest.
    if chosen == Filter():
        return first_rows(loader_of(sources, reader, batch_size=batch_size, seed=seed, mix_by=mix_by), count)
    narrowed = [_narrowed(source, chosen) for source in sources if any(passing(locate(source.shards), chosen))]
    if not narrowed:
        raise DataError("no sample passes the filters")
    options: dict[str, Any] = {"batch_size": batch_size, "seed": seed, "patience": sys.maxsize}
    return first_rows(_in_turn([iter(loader_of([source], reader, **options)) for source in narrowed]), count)


def _narrowed(source: ListedSource, chosen: Filter) -> ListedSource:
    transform = partial(_filtered, chosen, source.imported_transform())
    return replace(source, weight=None, passes=None, transform=transform, transform_name=None)


def _filtered(chosen: Filter, then: Transform | None, sample: Sample, rng: np.random.Generator) -> Any:
    if not chosen.passes(sample):
        return None
    return sample if then is None else then(sample, rng)


def _in_turn(loaders: list[Iterator[Any]]) -> Iterator[Any]:
    while loaders:
        loader = loaders.pop(0)
        if (batch := next(loader, None)) is not None:
            yield batch
            loaders.append(loader)


def first_rows(batches: Iterable[Any], count: int) -> tuple[list[Section], Sequence[Piece]]:
    """The first rows of some `TokenBatch`es or `ModelBatch`es, and the legend that explains them."""
    sections: list[Section] = []
    legend: Sequence[Piece] = ()
    for batch in batches:
        if isinstance(batch, ModelBatch):
            rows, legend = model_row_sections(batch, len(sections)), MODEL_LEGEND
        else:
            rows, legend = row_sections(batch, len(sections)), _LEGEND
        sections += islice(rows, count - len(sections))
        if len(sections) == count:
            break
    return sections, legend


def row_sections(batch: Any, first_row: int = 0) -> Iterator[Section]:
    """A section for each row of a `TokenBatch`, with a card for each of its images."""
    images = batch.images if batch.images is not None else []
    if getattr(images, "ndim", 0) == 6:  # OpenFlamingo's layout, with blank images after each row's own.
        images = [image[0] for row, count in zip(images, batch.image_counts, strict=True) for image in row[:count]]
    shown = denormalized(images, batch.normalization)
    groups = iter(batch.boxes)
    starts = batch.image_starts or [[] for _ in batch.input_ids]
    keys = iter(_card_keys(batch.keys, list(map(len, starts))))
    for row, image_starts in enumerate(starts):
        ids, mask, labels = (batch[name][row].tolist() for name in ("input_ids", "attention_mask", "labels"))
        tokens = RowTokens(ids, mask, labels, batch.tokenizer)
        cards = []
        for start, end in pairwise([*tokens.openings(image_starts), len(ids)]):
            card = Card(next(keys, ""), f"tokens {start:,} to {end - 1:,}", pieces=list(tokens.pieces(start, end)))
            card.image = next(shown, None) if image_starts else None
            for phrase, ((_, previsual), group) in enumerate(zip(tokens.markups(start, end), groups, strict=False)):
                card.boxes += [DrawnBox(tuple(corners), phrase, previsual) for corners in group.tolist()]
            cards.append(card)
        used, learned = len(ids) - tokens.kinds.count("padding"), sum(label >= 0 for label in labels)
        note = f"{used:,} of {len(ids):,} tokens ({used / len(ids):.0%}), {learned:,} of them learned"
        strip = [(kind, len(list(stretch))) for kind, stretch in groupby(tokens.kinds)]
        yield Section(cards, f"Row {first_row + row}", note, strip)


def _card_keys(keys: list[str], image_counts: list[int]) -> list[str]:
    """The key of each card. A batch does not say which row a key is in, so each image or row must have one."""
    if not all(image_counts):
        return []
    if len(keys) == len(image_counts):
        return [key for key, count in zip(keys, image_counts, strict=True) for _ in range(count)]
    return keys if len(keys) == sum(image_counts) else []


def image_cards(batch: Any) -> Iterator[Card]:
    """A card for each image of a batch without rows of tokens, with what caption, boxes or label it has."""
    fields = vars(batch)
    images = next((fields[name] for name in ("images", "image") if getattr(fields.get(name), "ndim", 0) == 4), None)
    if images is None or images.shape[1] != 3:
        return
    for at, image in enumerate(denormalized(images, fields.get("normalization"))):
        caption, boxes, spans, label = (
            _entry(fields.get(name), at, len(images)) for name in ("captions", "boxes", "spans", "labels")
        )
        card = Card(batch.keys[at] if len(batch.keys) == len(images) else "", "{} × {}".format(*images.shape[:1:-1]))
        card.image = image
        regions = []
        if boxes is not None:
            corners = boxes.cpu().numpy().reshape(-1, 4)
            annotation = Annotation(corners, None if spans is None else spans.cpu().numpy())
            regions = annotation.regions(caption if isinstance(caption, str) else "")
        card.boxes, card.pieces = card_boxes(regions), pieces_of(caption, regions) if isinstance(caption, str) else []
        if getattr(label, "ndim", None) == 0:
            card.facts.append(("label", str(label.item())))
        yield card


def _entry(field: Any, at: int, count: int) -> Any:
    return field[at] if hasattr(field, "__len__") and len(field) == count else None


def denormalized(images: Any, normalization: Normalization | None) -> Iterator[Image.Image]:
    """`[3, H, W]` tensors with their normalisation undone. Where that is unknown, their range is stretched."""
    for tensor in images:
        values = tensor.detach().cpu().float().numpy()
        if tensor.is_floating_point() and normalization is not None:
            values = Normalization(*normalization).undo(values)
        elif tensor.is_floating_point():
            values = (values - values.min()) * (255 / (np.ptp(values) or 1))
        yield card_image(np.rint(values).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))
