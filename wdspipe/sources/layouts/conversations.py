"""Conversations: LLaVA's and ShareGPT's `conversations`, and `messages`.

A row's images are found here. Its turns stay in the record's `info`, and the workers bring them to the stored form.
Boxes and points that they have as text are counted, or with `--box-style` made ms-swift's `objects`.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np

from wdspipe.errors import BadSample
from wdspipe.media.boxes import Boxes
from wdspipe.media.decoding import read_header
from wdspipe.media.geometry import Size, within_budget
from wdspipe.samples.box_styles import POINT_NOTATIONS, STYLES, NamedStyle, Written, box_style
from wdspipe.samples.dialects.media import fields_for_videos, image_fields, image_names, image_or_name, video_fields
from wdspipe.samples.dialects.objects import BOX_PLACEHOLDER, REFERENCE
from wdspipe.samples.dialects.rows import fields_read, has_turns, turns_field, with_turns
from wdspipe.samples.members import EMBEDDED_IMAGES, images_in
from wdspipe.samples.turns import ACCEPTED, JSON_MARK
from wdspipe.shards.tables.roles import CAPTIONS, IMAGE_FIELDS, match
from wdspipe.sources.base import Record
from wdspipe.sources.layout import Layout, RowLayout, text_of, without
from wdspipe.sources.parsing.json_files import TableRow

_CONTENTS = ("value", "content", "user", "human", "assistant", "gpt")
_QWEN_STEP = 28
_IMAGE_KEY = re.compile(r"<image_\d+>")
_MAY_HAVE_MARKS = re.compile(r"[0-9<](?:\s*,\s*\d|><|point|(?<!<)(?:\D{1,24}\d+){3})")
"""A quick look, since trying every style on every text takes longer than the rest of a conversion."""
_NUMBER = r"\s*\d{1,4}(?:\.\d+)?\s*"
_BARE = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:,{_NUMBER},{_NUMBER})?[\])]")


class ConversationFile(RowLayout):
    name = "llava"
    reads = RowLayout.reads | {"image_column", "box_style"}
    read_fields = "conversations_a conversations_b"

    def fits(self) -> bool:
        row, options = self.first_row, self.options
        is_alpaca = "instruction" in row and options.caption_column is None and not match(row, CAPTIONS)
        return not options.question and (row.get("conversations") == [] or has_turns(row, pairs=is_alpaca))

    def parse(self, row: TableRow) -> Iterator[Record]:
        yield conversation_record(row, self)


def conversation_record(row: TableRow, source: Layout) -> Record:
    """A row that holds turns, from any layout."""
    options, account = source.options, source.account
    if not (field := turns_field(row) or turns_field(row := with_turns(row))):
        raise BadSample("bad conversation", 'it needs "conversations" or "messages": a list of turns')
    row = _with_image_map_placed(row, field)
    texts = _texts(row[field])
    "".join(texts).encode()  # Raises for text in another encoding.
    images, info = _images_and_rest(row, options.image_column)
    account.read_fields |= {"messages", ACCEPTED} if options.question else fields_read(row)
    account.read_fields.update([options.image_column] if options.image_column else image_fields(row))
    account.read_fields |= fields_for_videos(row) if video_fields(row) else set()
    if options.box_style:
        info = _with_marks_lifted(info, field, images, source)
        texts = _texts(info[field])
    return Record(image=images[0] if images else None, more_images=images[1:], info=info, notes=_notes_on(texts))


def _images_and_rest(row: TableRow, column: str | None) -> tuple[list[bytes | str], TableRow]:
    """The row's images as bytes or names. Names also stay in the row, as they say where a sample came from."""
    given = image_names({**row, "image": row.get(column), "images": None} if column else row)
    found = [*map(image_or_name, given)] or images_in(row)
    images = [image if isinstance(image, bytes) else text_of(image).removeprefix("file://") for image in found]
    rest = without(row, *IMAGE_FIELDS, EMBEDDED_IMAGES)
    if all(isinstance(image, str) for image in images):
        return images, rest | ({"images": images} if len(images) > 1 else {})
    path = given[0].get("path") if given and isinstance(given[0], dict) else None
    return images, ({"image": path} if path else {}) | without(rest, *([column] if column else image_fields(row)))


def _with_image_map_placed(row: TableRow, field: str) -> TableRow:
    """MiniCPM's `image` maps placeholders such as `<image_00>` to names. Each name goes where its placeholder stood."""
    names = row.get("image")
    if not (isinstance(names, dict) and names and all(map(_IMAGE_KEY.fullmatch, names))):
        return row
    names = {key: text_of(name) for key, name in names.items() if name is not None}  # A table fills in every field.
    if unknown := {key for text in _texts(row[field]) for key in _IMAGE_KEY.findall(text)} - names.keys():
        raise BadSample("bad conversation", f"its map of images has no {min(unknown)}")
    row = without(row, "image") | {field: deepcopy(row[field])}
    for holder, at in _text_places(row[field]):
        holder[at] = _IMAGE_KEY.sub(lambda key: f"<img>{names[key[0]]}</img>", holder[at])
    if unplaced := set(names.values()).difference(map(str, image_names(row))):
        raise BadSample("bad conversation", f"no question has a place for the image {min(unplaced):.80}")
    return row


def _text_places(turns: list[TableRow]) -> Iterator[tuple[Any, Any]]:
    """Where the turns have their texts, whatever the dialect: each as what holds it, and its key or index there."""
    return (place for turn in turns for name in _CONTENTS if name in turn for place in _places_in(turn, name))


def _places_in(holder: Any, at: Any) -> list[tuple[Any, Any]]:
    content = holder[at]
    if isinstance(content, dict):
        holder, at = content, "value" if content.get("type") == "text" and "value" in content else "text"
        content = holder.get(at)
    elif isinstance(content, list):
        return [place for number in range(len(content)) for place in _places_in(content, number)]
    return [(holder, at)] if isinstance(content, str) else []


def _texts(turns: list[TableRow]) -> list[str]:
    return [holder[at] for holder, at in _text_places(turns)]


def _with_marks_lifted(row: TableRow, field: str, images: list[bytes | str], source: Layout) -> TableRow:
    """Boxes and points that the turns write as text become `objects`, with placeholders where they stood."""
    style = box_style(str(source.options.box_style))
    if not any(list(_marks_in(text, style)) for text in _texts(row[field])):
        return row
    if row.get("objects"):
        raise BadSample("bad conversation", "it has boxes both in its text and in objects")
    if len(images) != 1:
        raise BadSample("bad boxes", f"boxes in text need one image to lie on, and the row has {len(images)}")
    size = read_header(source.read_image(images[0]) if isinstance(images[0], str) else images[0]).size
    # Qwen2.5-VL's pixels are the file's, unless the user says that they are of the image as Qwen resizes it.
    if style.needs_size and source.options.box_pixels:
        size = within_budget(size, _QWEN_STEP, 4 * _QWEN_STEP**2, source.options.box_pixels)
    elif style.needs_size:
        source.account.assume("Coordinates in text count the pixels of each image's file (see --box-pixels).")

    turns, phrases, boxes = deepcopy(row[field]), [], []
    for holder, at in _text_places(turns):
        text, pieces, reached = holder[at], [], 0
        for start, end, phrase, rows in sorted(_marks_in(text, style, size), key=lambda mark: mark.start):
            pieces += [text[reached:start], REFERENCE if phrase else "", BOX_PLACEHOLDER * len(rows)]
            phrases += [phrase] if phrase else []
            boxes += rows.tolist()
            reached = end
        holder[at] = "".join([*pieces, text[reached:]])
    return row | {field: turns, "objects": {"ref": phrases, "bbox": boxes, "bbox_type": "norm1"}}


def _marks_in(text: str, style: NamedStyle, size: Size = (1, 1)) -> Iterator[Written]:
    if not _MAY_HAVE_MARKS.search(text):
        return
    for start, end, phrase, rows in (*style.find(text, size), *style.points.find(text, size)):
        if style.name == "llava" and rows.shape[1] == 4:  # Its boxes stand in running text, which marks no phrase.
            yield Written(text.index("[", start + len(phrase)), end, "", _unpadded(rows, size))
        elif not JSON_MARK.search(text, start, end):
            yield Written(start, end, phrase, rows)
    for found in JSON_MARK.finditer(text):
        is_gemini = found["field"] == "box"
        if not style.name.startswith("gemma" if is_gemini else "qwen"):
            continue
        pairs = np.array(found["numbers"][1:-1].split(","), np.float32).reshape(-1, 2)
        fractions = (pairs[:, ::-1] if is_gemini else pairs) / np.array(size if style.needs_size else 1000, np.float32)
        yield Written(*found.span("numbers"), "", np.array([fractions.ravel()], np.float32))


def _notes_on(texts: list[str]) -> dict[str, int]:
    """What the summary counts of texts whose marks stay as they are written."""
    if not (texts := list(filter(_MAY_HAVE_MARKS.search, texts))):
        return {}
    if any(style.find(text, (1, 1)) for text in texts for style in STYLES.values()):
        return {"conversations whose boxes stay text (see --box-style)": 1}
    if any(any(True for _ in style.find(text, (1, 1))) for text in texts for style in POINT_NOTATIONS):
        return {"conversations whose points stay text (see --box-style)": 1}
    return {"conversations with numbers like coordinates, which stay text": any(map(_BARE.search, texts))}


def _unpadded(corners: Boxes, size: Size) -> Boxes:
    """LLaVA's fractions are of the image padded to a square."""
    scale = max(size) / np.array(size * 2, np.float32)
    return np.asarray((corners - 0.5) * scale + 0.5, np.float32)
