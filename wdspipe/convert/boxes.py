"""Boxes, points and spans as sources write them, checked and brought to the stored convention."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wdspipe.convert.images import Files
from wdspipe.convert.settings import Settings
from wdspipe.errors import BadSample, UsageError, check_choice
from wdspipe.media.boxes import OVERHANG
from wdspipe.media.decoding import Header, read_header
from wdspipe.samples.regions import Region
from wdspipe.sources.base import Phrase, Record
from wdspipe.sources.box_formats import BOX_FORMATS, clearly_best, corner_fractions, fits
from wdspipe.sources.image_paths import ImageResolver
from wdspipe.sources.phrases import places_of

_Rows: TypeAlias = NDArray[np.floating[Any]]

_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")
"""But not `1,234`, which may be a thousand."""
_FEWEST_MISFITS = 3
_CHECKED_BOXES = 20
"""Of each record."""


def check_convention(records: Iterable[Record], resolver: ImageResolver) -> None:
    """Refuse boxes that their layout's convention keeps putting off the image, and another does not.

    Rejecting those alone would keep the rest, which are as wrong and only happen to fit.
    """
    boxes = []
    for record in records:
        with suppress(BadSample):  # It is rejected in its turn.
            if record.boxes and np.isfinite(numbers := _numbers(record.boxes[:_CHECKED_BOXES])).all():
                image = record.image or b""
                size = record.size or read_header(Files([image], resolver).data(image)).size
                boxes += [(box, str(record.box_format), size) for box in numbers.tolist()]
    if len(forms := {form for _, form, _ in boxes}) != 1:
        return
    (assumed,) = forms
    order, dash, unit = assumed.partition("-")
    others = [other + dash + unit for other in ("xyxy", "xywh", "cxcywh") if other != order]
    misfits = {form: sum(not fits(box, form, size) for box, _, size in boxes) for form in (assumed, *others)}
    better = [form for form in others if clearly_best({one: misfits[one] for one in (assumed, form)}) == form]
    if better and misfits[assumed] >= max(_FEWEST_MISFITS, len(boxes) / 10):
        raise UsageError(
            f"{misfits[assumed]:,} of the first {len(boxes):,} boxes have no area or leave their images as {assumed}, "
            f"but they fit as {' or '.join(better)}: say which they are with --box-format"
        )


def upright_corners(
    record: Record, header: Header, settings: Settings, notes: defaultdict[str, int]
) -> tuple[_Rows, NDArray[np.bool_]]:
    """The record's boxes as (x1, y1, x2, y2) in fractions of the upright image, and which of them are sound.

    One that is not raises `BadSample`, unless it may be dropped.
    """
    if record.boxes is None or not len(record.boxes):
        return np.empty((0, 4)), np.empty(0, bool)
    check_choice("a record's box_format", record.box_format, BOX_FORMATS)
    form, numbers = str(record.box_format), _numbers(record.boxes)
    frame, orientation = _frame(record, header, settings)
    with np.errstate(all="ignore"):
        exact = np.array(corner_fractions(numbers.T, form, frame))
    is_sound: Any
    if exact.min() >= 0 and exact.max() <= 1:  # As most do, they lie on the image.
        inside, is_sound = exact, (exact[:2] < exact[2:]).all(axis=0)
    else:
        inside = np.where(exact < 0, 0, np.minimum(exact, 1))
        overhang = abs(exact - inside).max(axis=0)
        is_sound = (inside[:2] < inside[2:]).all(axis=0) & (overhang <= OVERHANG)
        notes["boxes clipped to their images"] += int(np.count_nonzero(overhang[is_sound] > 1e-4))
    if not all(is_sound.tolist()):
        if not settings.drop_bad_boxes or record.relation:
            raise BadSample("bad box", _fault(record.boxes[int(is_sound.argmin())], form, frame))
        numbers = numbers[is_sound]
    if len(numbers) and "-" not in form and min(frame) > 2 and numbers.max() <= 1:
        fractions = form.replace("voc", "xyxy") + "-fraction"
        raise BadSample("bad box", f"no value is above 1: if they are fractions, use --box-format {fractions}")
    return _turned(inside, orientation).T, is_sound


def _fault(given: Any, form: str, frame: tuple[float, float]) -> str:
    (box,) = _numbers([given]).tolist()
    if not math.isfinite(sum(box)):
        return f"{given!r:.80} is not four numbers"
    x1, y1, x2, y2 = corner_fractions(box, form, frame)
    shown = "[{:g}, {:g}, {:g}, {:g}]".format(*box)
    if x1 < x2 and y1 < y2:
        return f"{shown} as {form} lies outside the {frame[0]:g} x {frame[1]:g} image"
    return f"{shown} has no area as {form}"


def upright_points(record: Record, header: Header, settings: Settings, notes: defaultdict[str, int]) -> list[Region]:
    """The record's points, in fractions of the upright image."""
    frame, orientation = _frame(record, header, settings)
    regions = []
    for phrase, rows in (record.points or {}).items():
        try:
            exact = np.array(rows, np.float64).reshape(len(rows), 2) / (record.point_scale or frame)
        except (TypeError, ValueError, OverflowError):
            raise BadSample("bad point", f"{rows!r:.80} are not pairs of numbers") from None
        inside = exact.clip(0, 1)
        if not (abs(exact - inside) <= OVERHANG).all():
            raise BadSample("bad point", f"one of {rows!r:.80} lies outside the image")
        notes["points moved onto the edge of their images"] += int((abs(exact - inside) > 1e-4).any(axis=1).sum())
        regions.append(Region(phrase, points=_turned(np.tile(inside, 2).T, orientation).T[:, :2].tolist()))
    return regions


def checked_spans(record: Record, boxes: int, settings: Settings) -> list[tuple[int, int]]:
    """Each box's offsets in the stripped caption, with no space at either end of a phrase.

    They are -1 for a phrase without a place, if its box may be dropped.
    """
    caption = record.caption or ""
    spans = [(0, len(caption))] * boxes if record.spans is None else list(record.spans)
    if len(spans) != boxes:
        raise BadSample("bad span", f"the number of spans is {len(spans)}, and of boxes {boxes}")
    distinct = {id(span): span for span in spans}  # The boxes of one name share their span.
    phrases = [span for span in distinct.values() if isinstance(span, Phrase)]
    places = places_of(phrases, caption) if phrases else {}
    checked = {
        identity: _placed(span, places[span], caption, settings)
        if isinstance(span, Phrase)
        else _checked_span(span, caption)
        for identity, span in distinct.items()
    }
    return [checked[id(span)] for span in spans]


def _placed(phrase: Phrase, places: list[tuple[int, int]], caption: str, settings: Settings) -> tuple[int, int]:
    if len(places) == 1 or (places and settings.first_mention):
        return _checked_span(places[0], caption)
    if settings.drop_bad_boxes:
        return -1, -1
    if places:
        why = f"{phrase.words!r:.60} stands {len(places)} times in the caption"
        raise BadSample("repeated phrase", f"{why}: give spans, or pass --first-mention or --drop-bad-boxes")
    why = f"{phrase.words!r:.60} is not in the caption"
    raise BadSample(
        "phrase not found", f"{why}: pass --drop-bad-boxes, or for a table's names alone --caption-column ''"
    )


def _checked_span(span: Any, caption: str) -> tuple[int, int]:
    try:
        start, end = map(float, span)
    except (TypeError, ValueError, OverflowError):
        raise BadSample("bad span", f"{span!r:.60} is not two numbers") from None
    if not (start.is_integer() and end.is_integer() and 0 <= start < end <= len(caption)):
        raise BadSample("bad span", f"[{start:g}, {end:g}] is no stretch of the caption's {len(caption)} characters")
    phrase = caption[int(start) : int(end)]
    if phrase.isspace():
        raise BadSample("bad span", f"[{start:g}, {end:g}] holds only spaces")
    first = int(start) + _indent(phrase) - _indent(caption)
    return first, first + len(phrase.strip())


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _numbers(boxes: Sequence[Any]) -> _Rows:
    """A row for each box, which is NaN if that is not four numbers."""
    with suppress(TypeError, ValueError, OverflowError):
        if (numbers := np.array(boxes, np.float64)).shape == (len(boxes), 4):
            return numbers
    numbers = np.full((len(boxes), 4), np.nan)
    for row, box in enumerate(boxes):
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(box, str) and len(four := list(map(_number, box))) == 4:
                numbers[row] = four
    return numbers


def _number(value: Any) -> float:
    return float(value.replace(",", ".") if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value) else value)


def _frame(record: Record, header: Header, settings: Settings) -> tuple[tuple[float, float], int]:
    """The size that the boxes were drawn on, and the EXIF orientation that they have yet to be turned by."""
    stated, told = record.size, settings.box_frame or record.box_frame
    fits_upright = stated is None or _same_shape(stated, header.size)
    fits_stored = stated is None or _same_shape(stated, header.stored_size)
    if stated is not None and not (fits_upright or fits_stored or settings.stretched):
        sizes = "{:g} x {:g}, but the image is {} x {}".format(*stated, *header.size)
        raise BadSample(
            "size mismatch", f"the boxes are for {sizes}: if it was not cropped or padded, pass --stretched"
        )
    if fits_upright == fits_stored and header.orientation != 1 and told is None:
        raise BadSample(
            "boxes on a turned image",
            "EXIF turns it: pass --box-frame upright if they were drawn after that, as viewers show it, or else stored",
        )
    is_stored = fits_stored if fits_upright != fits_stored else told == "stored"
    return (stated or header.stored_size, header.orientation) if is_stored else (stated or header.size, 1)


def _same_shape(a: tuple[float, float], b: tuple[float, float]) -> bool:
    """Whether one is the other scaled, but for rounding."""
    small, large = sorted([a, b], key=max)
    scale = max(small) / max(large)
    return abs(large[0] * scale - small[0]) <= 1.5 and abs(large[1] * scale - small[1]) <= 1.5


def _turned(corners: _Rows, orientation: int) -> _Rows:
    if orientation == 1:
        return corners
    x1, y1, x2, y2 = corners
    if orientation >= 5:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if orientation in (2, 3, 6, 7):
        x1, x2 = 1 - x2, 1 - x1
    if orientation in (3, 4, 7, 8):
        y1, y2 = 1 - y2, 1 - y1
    return np.array([x1, y1, x2, y2])
