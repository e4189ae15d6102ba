"""Rows whose fields are known to mean something together: PixMo's points, and OBELICS's and MMC4's documents."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from wdspipe.errors import BadSample
from wdspipe.media.decoding import read_header
from wdspipe.shards.tables.roles import bytes_or_path, listed, match
from wdspipe.shards.tables.shard import KEY
from wdspipe.sources.base import Options, Record
from wdspipe.sources.image_paths import is_url
from wdspipe.sources.layout import Layout, RowLayout, text_of, without
from wdspipe.sources.parsing.json_files import TableRow

RowParser: TypeAlias = Callable[[TableRow, Layout], Record]

_LOST_IMAGES = "missing or unreadable images left out of their documents"
_PIXMO_IMAGES = ("image", "file_name", "image_sha256")


def parser_for(rows: Sequence[TableRow], options: Options) -> RowParser | None:
    """How to read a table that begins with these rows, if it has one of the shapes and the user has stated no other."""
    if options.question or (options.caption_column, options.label_column, options.box_column) != (None, None, None):
        return None
    if any(map(_is_document, rows)):
        return _document
    if any(map(_is_pointing, rows)):
        return _pointing
    return None


def _is_pointing(row: TableRow) -> bool:
    """Its own columns tell PixMo from other tables of points, whose unit nobody knows."""
    return all(match(row, names) for names in (["points"], ["label"], ["collection_method", "image_sha256"]))


def _pointing(row: TableRow, source: Layout) -> Record:
    """PixMo-Points has a list of `{x, y}` in percent, and PixMo-Count one `{x: [...], y: [...]}` in pixels.

    A label without points says that the image has no such thing, so it is no caption.
    """
    asked = source.options.image_column
    usual = {own: name for name in (*_PIXMO_IMAGES, "points", "label", "count") for own in match(row, [name])}
    row = {name if name == asked else usual.get(name, name): value for name, value in row.items()}
    column = asked or next((name for name in _PIXMO_IMAGES if row.get(name)), "image")
    label, given = text_of(row["label"]).strip(), listed(row["points"])
    is_count = isinstance(given, dict)
    points = list(zip(given["x"], given["y"], strict=True)) if is_count else [(one["x"], one["y"]) for one in given]
    if not label:
        raise BadSample("unknown class", "its points have no label")
    if float(row.get("count") or len(points)) != len(points):  # PixMo-Count's test rows count without pointing.
        raise BadSample("bad point", f"its count is {row['count']}, and it has {len(points)} points")
    source.account.assume(f"The points are in {'pixels, as in PixMo-Count' if is_count else 'percent, as in PixMo'}.")
    source.account.read_fields |= {"label", "count", column}
    return Record(
        key=row.get(KEY),
        image=bytes_or_path(row[column]),
        caption=label if points else "",
        points={label: points},
        point_scale=None if is_count else 100,
        info=without(row, KEY, "points", None if column == "image_sha256" else column),
    )


def _is_document(row: TableRow) -> bool:
    """Each place of `images` and `texts` holds one of the two, and a null in the other."""
    images, texts = row.get("images"), row.get("texts")
    if not (isinstance(images, list) and isinstance(texts, list) and len(images) == len(texts) and None in texts):
        return False
    return all(isinstance(text, str) == (image is None) for image, text in zip(images, texts, strict=True))


def _document(row: TableRow, source: Layout) -> Record:
    """One turn of texts and images. An image that was never downloaded leaves the document, as in MMC4."""
    parts: list[dict[str, str]] = []
    images, faults = [], []
    for image, text in zip(row["images"], row["texts"], strict=True):
        if image is not None:
            try:
                images.append(_found(image, source))
                parts.append({"type": "image"})
            except BadSample as fault:
                faults.append(fault)
        if text is not None:
            follows_text = bool(parts) and parts[-1]["type"] == "text"
            parts.append({"type": "text", "text": "\n\n" + text if follows_text else text})
    source.account.read_fields.add("messages")
    if faults and not images:
        raise faults[0]
    return Record(
        key=row.get(KEY),
        image=images[0] if images else None,
        more_images=images[1:],
        info=without(row, KEY, "images", "texts") | {"messages": [{"role": "assistant", "content": parts}]},
        notes={_LOST_IMAGES: len(faults)},
    )


def _found(image: Any, source: Layout) -> bytes:
    """A URL stands for the file that `wget --force-directories` makes of it. Its last word alone may be another's."""
    if isinstance(name := bytes_or_path(image), bytes):
        return name
    if is_url(name := text_of(name)):
        address = urlsplit(name)
        name = address.netloc + unquote(address.path) + (address.query and f"?{address.query}")
    return source.read_image(name)


class Mmc4(RowLayout):
    """Documents are stored as OpenFlamingo's shards have them: one `json`, with the images inside it."""

    name = "mmc4"

    def fits(self) -> bool:
        return self.first_row.keys() >= {"text_list", "image_info"}

    def parse(self, row: TableRow) -> Iterator[Record]:
        """An image that cannot be had leaves the document, and takes its row of similarities along."""
        images, matrix = row["image_info"], row.get("similarity_matrix")
        if matrix is not None and [len(scores) for scores in matrix] != [len(row["text_list"])] * len(images):
            raise BadSample("malformed row", "its similarity_matrix is not images x sentences")
        kept: dict[int, TableRow] = {}
        faults = []
        for number, image in enumerate(images):
            try:
                encoded = image.get("image_base64") or self._embedded(image["image_name"])
                kept[number] = image | {"image_base64": encoded}
            except BadSample as error:
                faults.append(error)
        if not kept:
            raise faults[0] if faults else BadSample("missing image", "the document names none")
        document = row | {"image_info": list(kept.values())}
        if matrix is not None:
            document["similarity_matrix"] = [matrix[number] for number in kept]
        notes = {_LOST_IMAGES: len(faults)}
        yield Record(members={"json": json.dumps(document, ensure_ascii=False).encode()}, info=None, notes=notes)

    def _embedded(self, name: object) -> str:
        read_header(data := self.read_image(text_of(name)))
        return b64encode(data).decode()
