"""The rows of a `ModelBatch`. Images are put together from its pixels, and boxes are parsed from its tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from wdspipe.inspect.preview.cards import IMAGE_SIDE, Card, DrawnBox, Piece, PieceKind, Section, card_image
from wdspipe.inspect.preview.strips import sheet_of
from wdspipe.media.geometry import Size
from wdspipe.samples.box_styles import BoxStyle, NamedStyle
from wdspipe.samples.point_styles import Written
from wdspipe.tasks.models.batch import ModelBatch, PlacedSample

MODEL_LEGEND = (
    Piece("The bar is the row: images in blue, special tokens in yellow, text in slate and padding in grey. Tokens "),
    Piece("struck out", hidden=True),
    Piece(" have hidden labels. Boxes are read from the tokens, and drawn on the image that comes before them."),
)


class _Token(NamedTuple):
    id: int
    kind: PieceKind
    hidden: bool


def model_row_sections(batch: ModelBatch, first_row: int = 0) -> Iterator[Section]:
    """A section for each row, with a card for each image, and for each sample without one."""
    undone = list(map(card_image, batch.family.vision.frames(batch))) if "pixel_values" in batch else []
    frames = iter(undone or map(card_image, batch.given_frames))
    videos = batch.videos.frames(batch) if batch.videos else iter(())
    for number, samples in enumerate(batch.rows):
        cards, kinds, learned = [], [], 0
        for sample in samples:
            tokens = _tokens(batch, number, sample)
            kinds += [token.kind for token in tokens]
            learned += sum(not token.hidden for token in tokens)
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
                _fill(card, _pieces(tokens[start:end], batch.family.tokenizer), batch.box_style, size)
                cards.append(card)
        used = len(kinds)
        kinds += ["padding"] * (batch["input_ids"].shape[1] - used)
        strip = [(kind, len(list(stretch))) for kind, stretch in groupby(kinds)]
        yield Section(cards, f"Row {first_row + number}", f"{used:,} tokens, {learned:,} of them learned", strip)


def _tokens(batch: ModelBatch, row: int, sample: PlacedSample) -> list[_Token]:
    ids = batch["input_ids"][row, sample.start : sample.end].tolist()
    if batch.family.has_decoder:
        answer = [label for label in batch["labels"][row].tolist() if label >= 0]
        ids, hidden = ids + answer, [True] * len(ids) + [False] * len(answer)
    else:
        hidden = (batch["labels"][row, sample.start : sample.end] < 0).tolist()
    special = {number for number, token in batch.family.tokenizer.added_tokens_decoder.items() if token.special}
    slots = {at for start, end, _ in sample.images for at in range(start, end)}
    return [
        _Token(
            one,
            "slots" if at in slots or one == batch.family.vision.token_id else "marker" if one in special else "text",
            hides,
        )
        for at, (one, hides) in enumerate(zip(ids, hidden, strict=True))
    ]


def _pieces(tokens: Sequence[_Token], tokenizer: Any) -> list[Piece]:
    pieces = []
    for (kind, hidden), stretch in groupby(tokens, lambda token: token[1:]):
        ids = [token.id for token in stretch]
        text = (
            f"{len(ids):,} image tokens"
            if kind == "slots"
            else tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        )
        pieces.append(Piece(text, None, kind, hidden))
    return pieces


def _fill(card: Card, pieces: list[Piece], style: BoxStyle, size: Size | None) -> None:
    """The card's marks, and its pieces, cut where a phrase begins and ends. A user's style tells no places."""
    text = "".join(piece.text for piece in pieces)
    found: list[Written] = []
    if size and isinstance(style, NamedStyle):
        found = style.find(text, size)
    elif size:
        found = [Written(0, 0, *pair) for pair in style.parse(text, size)]
    if size:
        points = style.points.find(text, size)
        found += [Written(*one[:3], np.tile(one.marks, 2)) for one in points]
    card.boxes = [DrawnBox(tuple(map(float, box)), number) for number, one in enumerate(found) for box in one.marks]
    phrase_at = {at: number for number, one in enumerate(found) for at in range(one.start, one.end)}
    start = 0
    for piece in pieces:
        for phrase, stretch in groupby(range(start, start + len(piece.text)), phrase_at.get):
            words = "".join(text[at] for at in stretch)
            card.pieces.append(Piece(words, phrase if piece.kind != "slots" else None, piece.kind, piece.hidden))
        start += len(piece.text)
