"""Conversations: LLaVA's and ShareGPT's `conversations`, and `messages`.

A row's images are found here. Its turns stay in the record's `info`, and the workers bring them to the stored form.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.media.decoding import read_header
from wdspipe.media.geometry import Size, within_budget
from wdspipe.samples.box_styles import NamedStyle, box_style
from wdspipe.samples.dialects.images import image_fields, image_names, image_or_name
from wdspipe.samples.dialects.rows import fields_read, has_turns, turns_field, with_turns
from wdspipe.samples.dialects.videos import fields_for_videos, video_fields
from wdspipe.samples.members import EMBEDDED_IMAGES, images_in
from wdspipe.samples.turns import ACCEPTED
from wdspipe.shards.tables.roles import CAPTIONS, IMAGE_FIELDS, match
from wdspipe.sources.base import Options, Record
from wdspipe.sources.layout import Layout, RowLayout, text_of, without
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.written_marks import Lifter, marks_in, notes_on

_CONTENTS = ("value", "content", "user", "human", "assistant", "gpt")
_QWEN_STEP = 28
_IMAGE_KEY = re.compile(r"<image_\d+>")


class ConversationFile(RowLayout):
    name = "llava"
    reads = RowLayout.reads | {"image_column", "box_style"}
    read_fields = "conversations_a conversations_b"

    @classmethod
    def fits(cls, row: TableRow, options: Options) -> bool:
        is_alpaca = "instruction" in row and options.caption_column is None and not match(row, CAPTIONS)
        return not options.question and (row.get("conversations") == [] or has_turns(row, pairs=is_alpaca))

    def parse(self, row: TableRow) -> Iterator[Record]:
        yield conversation_record(row, self)


def conversation_record(row: TableRow, source: Layout) -> Record:
    """A row that holds turns, from any layout."""
    row = _with_image_map_placed(with_turns(row))
    if turns_field(row) is None:
        raise BadSample("bad conversation", 'it needs "conversations" or "messages": a list of turns')
    texts = _texts(row)
    "".join(texts).encode()  # Raises for text in another encoding.
    images, info = _images_and_rest(row, source.options.image_column)
    source.account.read_fields |= {"messages", ACCEPTED} if source.options.question else fields_read(row)
    source.account.read_fields.update(
        [source.options.image_column] if source.options.image_column else image_fields(row)
    )
    source.account.read_fields |= fields_for_videos(row) if video_fields(row) else set()
    if source.options.box_style:
        info = _with_marks_lifted(info, box_style(source.options.box_style), images, source)
    notes = notes_on(_texts(info) if source.options.box_style else texts)
    return Record(image=images[0] if images else None, more_images=images[1:], info=info, notes=notes)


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


def _with_image_map_placed(row: TableRow) -> TableRow:
    """MiniCPM's `image` maps placeholders such as `<image_00>` to names. Each name goes where its placeholder stood."""
    names = row.get("image")
    if not (isinstance(names, dict) and names and all(map(_IMAGE_KEY.fullmatch, names))):
        return row
    names = {key: text_of(name) for key, name in names.items() if name is not None}  # A table fills in every field.
    if unknown := {key for text in _texts(row) for key in _IMAGE_KEY.findall(text)} - names.keys():
        raise BadSample("bad conversation", f"its map of images has no {min(unknown)}")
    row = _map_texts(without(row, "image"), partial(_IMAGE_KEY.sub, lambda key: f"<img>{names[key[0]]}</img>"))
    if unplaced := set(names.values()).difference(map(str, image_names(row))):
        raise BadSample("bad conversation", f"no question has a place for the image {min(unplaced):.80}")
    return row


def _map_texts(row: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """The row with the text of each turn changed, wherever its dialect has it."""

    def changed(content: Any) -> Any:
        if isinstance(content, list):
            return list(map(changed, content))
        if isinstance(content, dict):
            name = "value" if content.get("type") == "text" and "value" in content else "text"
            return {**content, name: change(content[name])} if isinstance(content.get(name), str) else content
        return change(content) if isinstance(content, str) else content

    field = turns_field(row)
    if field is None:
        return dict(row)
    turns = [turn | {name: changed(turn[name]) for name in _CONTENTS if name in turn} for turn in row[field]]
    return {**row, field: turns}


def _texts(row: Mapping[str, Any]) -> list[str]:
    turns = row.get(turns_field(row) or "", ())
    texts = [turn.get("value") or turn.get("content") for turn in turns if len(turn) == 2]
    if len(texts) == len(turns) and set(map(type, texts)) == {str}:  # Most turns are a speaker and a text.
        return texts
    texts = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(row, collect)
    return texts


def _with_marks_lifted(row: TableRow, style: NamedStyle, images: list[bytes | str], source: Layout) -> TableRow:
    """Boxes and points that the turns write as text become `objects`, with placeholders where they stood."""
    if not any(list(marks_in(text, style)) for text in _texts(row)):
        return row
    if row.get("objects"):
        raise BadSample("bad conversation", "it has boxes both in its text and in objects")
    if len(images) != 1:
        raise BadSample("bad boxes", f"boxes in text need one image to lie on, and the row has {len(images)}")
    size = read_header(source.read_image(images[0]) if isinstance(images[0], str) else images[0]).size
    lifter = Lifter(style, _pixel_frame(size, source.options) if style.needs_size else size)
    return _map_texts(row, lifter) | {"objects": lifter.objects()}


def _pixel_frame(size: Size, options: Options) -> Size:
    """Qwen2.5-VL's pixels are of the image as its processor resizes it, but many sets hold those of the file."""
    if options.box_pixels is None:
        raise UsageError(
            f"say which pixels the {options.box_style} numbers count: pass --box-pixels image for those of each file, "
            "or for Qwen's resized image the max_pixels that they were made for, as in --box-pixels 12845056"
        )
    if options.box_pixels == "image":
        return size
    return within_budget(size, _QWEN_STEP, 4 * _QWEN_STEP**2, int(options.box_pixels))
