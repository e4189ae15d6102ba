"""Batches as the model gets them. Everything shown is read back from the tensors."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdspipe.errors import DataError
from wdspipe.inspect.choosing import Filter, passing
from wdspipe.inspect.preview.cards import (
    IMAGE_SIDE,
    Card,
    DrawnBox,
    Piece,
    PieceKind,
    Preview,
    Section,
    card_boxes,
    card_image,
    pieces_of,
    sheet_of,
)
from wdspipe.inspect.training import Reader, loader_of
from wdspipe.loading.mix import ListedSource
from wdspipe.media.geometry import Size
from wdspipe.media.normalization import Normalization
from wdspipe.samples import markers
from wdspipe.samples.annotations import Annotation
from wdspipe.samples.box_styles import BoxStyle, NamedStyle, Written
from wdspipe.samples.sample import Sample
from wdspipe.samples.transforms import Transform
from wdspipe.shards.finding.locate import locate
from wdspipe.tasks.batches import TokenBatch
from wdspipe.tasks.models.batch import ModelBatch, PlacedSample

MOST_ROWS, MOST_IMAGES = 8, 24

# A letter for each token, so that a regular expression can find the markup. "t" is text, and "_" a slot.
_LETTERS = {
    "text": "t",
    "slots": "_",
    markers.OBJECT: "o",
    markers.END_OF_OBJECT: "e",
    markers.VISUAL: "v",
    markers.BOX: "b",
    markers.END_OF_ATTR: "a",
    markers.PREVISUAL: "p",
    markers.PREBOX: "b",
}
_MARKUP = re.compile(r"(?:ot*e)?v[_b]*[ea]?|(?P<previsual>o?p[_b]*(?:ot*e)?)")


class _Token(NamedTuple):
    """`hidden` is from the loss. A marker with a `name` is shown by that, and not as the tokenizer decodes it."""

    id: int
    kind: PieceKind
    hidden: bool
    name: str = ""
    phrase: int | None = None


def batch_preview(batch: Any) -> Preview | None:
    """The first rows or images of any batch, if it has some to show."""
    title = type(batch).__name__ + (" (filler)" if batch.is_filler else "")
    if isinstance(batch, ModelBatch) and not (batch.family and batch.rows):
        return None
    if isinstance(batch, ModelBatch | TokenBatch):
        rows = first_rows([batch], MOST_ROWS)
        return Preview(title, f"{len(rows)} of {len(batch['input_ids'])} rows", rows)
    shown = list(islice(image_cards(batch), MOST_IMAGES))
    note = f"the first {len(shown)} images" if len(shown) == MOST_IMAGES else ""
    return Preview(title, note, [Section(shown)]) if shown else None


def loader_rows(
    sources: Sequence[ListedSource], reader: Reader, chosen: Filter, count: int, *, seed: int, mix_by: str
) -> list[Section]:
    """The first rows of some sources. With filters they take turns, since a weight would repeat the few that pass."""
    batch_size = 1 if reader.processor or len(sources) > 1 else count  # A model's rows are padded to the longest.
    load = partial(loader_of, reader=reader, batch_size=batch_size, seed=seed)
    if chosen == Filter():
        return first_rows(load(sources, mix_by=mix_by), count)
    narrowed = [_narrowed(source, chosen) for source in sources if any(passing(locate(source.shards), chosen))]
    if not narrowed:
        raise DataError("no sample passes the filters")
    turns = zip_longest(*(load([source], patience=sys.maxsize) for source in narrowed))
    return first_rows(filter(None, chain.from_iterable(turns)), count)


def _narrowed(source: ListedSource, chosen: Filter) -> ListedSource:
    transform = partial(_filtered, chosen, source.imported_transform())
    return replace(source, weight=None, passes=None, transform=transform, transform_name=None)


def _filtered(chosen: Filter, then: Transform | None, sample: Sample, rng: np.random.Generator) -> Any:
    if not chosen.passes(sample):
        return None
    return sample if then is None else then(sample, rng)


def first_rows(batches: Iterable[Any], count: int = sys.maxsize) -> list[Section]:
    """A section for each row of some `TokenBatch`es or `ModelBatch`es."""
    rows = (row for batch in batches for row in (_model_rows if isinstance(batch, ModelBatch) else _token_rows)(batch))
    sections = []
    for number, (cards, tokens) in enumerate(islice(rows, count)):
        used, learned = sum(token.kind != "padding" for token in tokens), sum(not token.hidden for token in tokens)
        share = f" of {len(tokens):,} tokens ({used / len(tokens):.0%})" if used < len(tokens) else " tokens"
        strip = [(kind, len(list(stretch))) for kind, stretch in groupby(token.kind for token in tokens)]
        sections.append(Section(cards, f"Row {number}", f"{used:,}{share}, {learned:,} of them learned", strip))
    return sections


def _pieces(tokens: Sequence[_Token], tokenizer: Any) -> Iterator[Piece]:
    """A piece for each stretch of like tokens. Without a tokenizer, ids are shown as numbers."""
    for (kind, hidden, name, phrase), stretch in groupby(tokens, lambda token: token[1:]):
        ids = [token.id for token in stretch]
        if kind in ("slots", "padding"):
            text = f"{len(ids):,} {kind}"
        elif name:
            text = name if len(ids) == 1 else f"{name} ×{len(ids)}"
        elif tokenizer is None:
            text = "".join(f" {one}" for one in ids)
        else:
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        yield Piece(text, phrase, kind, hidden)


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {number: token.content for number, token in added.items() if token.special}


# A `ModelBatch`. Images are put together from its pixels, and boxes are parsed from its tokens.


def _model_rows(batch: ModelBatch) -> Iterator[tuple[list[Card], list[_Token]]]:
    """Each row's tokens, after a card for each image, and for each sample without one."""
    undone = list(map(card_image, batch.family.vision.frames(batch))) if "pixel_values" in batch else []
    frames = iter(undone or map(card_image, batch.given_frames))
    videos = batch.videos.frames(batch) if batch.videos else iter(())
    for number, samples in enumerate(batch.rows):
        cards, row = [], []
        for sample in samples:
            tokens = _model_tokens(batch, number, sample)
            row += tokens
            starts = [0, *(image.start for image in sample.images[1:]), len(tokens)]
            for (start, end), tiling in zip_longest(pairwise(starts), (one.tiling for one in sample.images)):
                card = Card(sample.key, f"tokens {sample.start + start:,} to {sample.start + end - 1:,}")
                size = tiling and tiling.view.size
                if tiling and tiling.times:
                    card.image = sheet_of(next(videos), tiling.times, IMAGE_SIDE)
                    card.note += ", {:,} frames of {} × {}".format(len(tiling.times), *size)
                elif size and (frame := next(frames, None)) is not None:
                    card.image = frame
                    card.note += ", {} × {}".format(*size)
                elif size:
                    card.problems.append("this processor's pixels cannot be put together again")
                _fill(card, list(_pieces(tokens[start:end], batch.family.tokenizer)), batch.box_style, size)
                cards.append(card)
        yield cards, row + [_Token(0, "padding", True)] * (batch["input_ids"].shape[1] - len(row))


def _model_tokens(batch: ModelBatch, row: int, sample: PlacedSample) -> list[_Token]:
    ids = batch["input_ids"][row, sample.start : sample.end].tolist()
    if batch.family.has_decoder:
        answer = [label for label in batch["labels"][row].tolist() if label >= 0]
        ids, hidden = ids + answer, [True] * len(ids) + [False] * len(answer)
    else:
        hidden = (batch["labels"][row, sample.start : sample.end] < 0).tolist()
    kinds: dict[int, PieceKind] = dict.fromkeys(_special_tokens(batch.family.tokenizer), "marker")
    kinds[batch.family.vision.token_id] = "slots"
    slots = {at for start, end, _ in sample.images for at in range(start, end)}
    return [_Token(one, "slots" if at in slots else kinds.get(one, "text"), hidden[at]) for at, one in enumerate(ids)]


def _fill(card: Card, pieces: list[Piece], style: BoxStyle, size: Size | None) -> None:
    """The card's marks, and its pieces, cut where a phrase begins and ends. A user's style tells no places."""
    text = "".join(piece.text for piece in pieces)
    found: list[Written] = []
    if size and isinstance(style, NamedStyle):
        found = style.find(text, size)
    elif size:
        found = [Written(0, 0, *pair) for pair in style.parse(text, size)]
    if size:
        found += [one._replace(marks=np.tile(one.marks, 2)) for one in style.points.find(text, size)]
    card.boxes = [DrawnBox(tuple(map(float, box)), number) for number, one in enumerate(found) for box in one.marks]
    start = 0
    for piece in pieces:
        for cut in pieces_of(text, (one[:2] for one in found), start, start + len(piece.text)):
            card.pieces.append(replace(piece, text=cut.text, phrase=None if piece.kind == "slots" else cut.phrase))
        start += len(piece.text)


# A `TokenBatch`. Its markers tell which words each of its groups of boxes belongs to.


def _token_rows(batch: Any) -> Iterator[tuple[list[Card], list[_Token]]]:
    """Each row's tokens, after a card for each of its images."""
    images = batch.images if batch.images is not None else []
    if getattr(images, "ndim", 0) == 6:  # OpenFlamingo's layout, with blank images after each row's own.
        images = [image[0] for row, count in zip(images, batch.image_counts, strict=True) for image in row[:count]]
    shown, groups = denormalized(images, batch.normalization), iter(batch.boxes)
    special = _special_tokens(batch.tokenizer)
    starts = batch.image_starts or [[] for _ in batch.input_ids]
    keys = iter(_card_keys(batch.keys, list(map(len, starts))))
    for row, image_starts in enumerate(starts):
        tokens = _marked_tokens(batch, row, special)
        letters = "".join(_LETTERS.get(special[one.id] if one.kind == "marker" else one.kind, " ") for one in tokens)
        # An image's stretch begins at the last BOS since the image before, or at its marker.
        openings = [
            max((at for at in range(previous, start) if tokens[at].name.startswith("BOS")), default=start - 1)
            for previous, start in pairwise(image_starts)
        ]
        cards = []
        for start, end in pairwise([0, *openings, len(tokens)]):
            card = Card(next(keys, ""), f"tokens {start:,} to {end - 1:,}", next(shown, None) if image_starts else None)
            for phrase, (markup, group) in enumerate(zip(_MARKUP.finditer(letters, start, end), groups, strict=False)):
                card.boxes += [
                    DrawnBox(tuple(corners), phrase, bool(markup["previsual"])) for corners in group.tolist()
                ]
                for at in range(*markup.span()):
                    tokens[at] = tokens[at]._replace(phrase=phrase)
            card.pieces = list(_pieces(tokens[start:end], batch.tokenizer))
            cards.append(card)
        yield cards, tokens


def _marked_tokens(batch: Any, row: int, special: dict[int, str]) -> list[_Token]:
    ids, mask, labels = (batch[name][row].tolist() for name in ("input_ids", "attention_mask", "labels"))
    bos, eos, pad = (getattr(batch.tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
    kinds: dict[int | None, PieceKind] = {**dict.fromkeys(special, "marker"), pad: "slots"}
    tokens = []
    for at, one in enumerate(ids):
        kind = kinds.get(one, "text") if mask[at] else "padding"
        name = {bos: "BOS", eos: "EOS"}.get(one) or special.get(one, "").removeprefix("<|#").removesuffix("#|>")
        if one == eos and bos in (eos, None):  # One token serves as both, and only its place may tell which.
            after = ids[at + 1] if at + 1 < len(ids) and mask[at + 1] else eos
            name = "BOS" if at == 0 or special.get(after) == markers.IMAGE else "EOS" if after == eos else "BOS/EOS"
        tokens.append(_Token(one, kind, labels[at] < 0, name if kind == "marker" else ""))
    return tokens


def _card_keys(keys: list[str], image_counts: list[int]) -> list[str]:
    """The key of each card. A batch does not say which row a key is in, so each image or row must have one."""
    if not all(image_counts):
        return []
    if len(keys) == len(image_counts):
        return [key for key, count in zip(keys, image_counts, strict=True) for _ in range(count)]
    return keys if len(keys) == sum(image_counts) else []


# Any other batch.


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
        caption, regions = caption if isinstance(caption, str) else "", []
        if boxes is not None:
            corners = boxes.cpu().numpy().reshape(-1, 4)
            regions = Annotation(corners, None if spans is None else spans.cpu().numpy()).regions(caption)
        card.boxes, card.pieces = card_boxes(regions), pieces_of(caption, (region.span for region in regions))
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
