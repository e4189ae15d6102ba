"""Rows as records, by the roles of their columns: in any table, and in JSON beside images."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from wdspipe.errors import BadSample, UsageError
from wdspipe.samples.dialects.media import image_or_name
from wdspipe.shards.tables import roles
from wdspipe.shards.tables.roles import BOX_COLUMNS, ColumnRoles, Schema, folded, listed, match
from wdspipe.sources.annotated.objects import check_box, turns_in
from wdspipe.sources.base import Options, Phrase, Record
from wdspipe.sources.box_formats import BOX_FORMATS
from wdspipe.sources.image_paths import folded_name
from wdspipe.sources.layout import id_of, stated_size, text_of
from wdspipe.sources.parsing.json_files import TableRow
from wdspipe.sources.phrases import as_rows, list_names

_BOX_NAMES: dict[tuple[str, ...], str] = {
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("x0", "y0", "x1", "y1"): "xyxy",
    ("xtl", "ytl", "xbr", "ybr"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    ("x", "y", "w", "h"): "xywh",
    ("x", "y", "width", "height"): "xywh",
    ("left", "top", "width", "height"): "xywh",
    ("bboxx", "bboxy", "bboxwidth", "bboxheight"): "xywh",
    ("cx", "cy", "w", "h"): "cxcywh",
    ("xcenter", "ycenter", "width", "height"): "cxcywh",
}
"""Names for a box's four numbers, and the order that they state."""
_NUMBERS = re.compile(r"-?[\d.]+((, *| +)-?[\d.]+)+")
_PHRASES = "phrases phrase labels categories".split()
_INNER_PHRASES = "phrase text name category categories label".split()
_BOX_LABELS = "class_name label_name category_name label cls class category name class_id category_id label_id".split()
"""These name a box where no caption does."""
_BOX_FIELDS = " ".join(["start end", *(name for names in _BOX_NAMES for name in names)])
_SIDES = [(f"{of}width", f"{of}height") for of in ("original", "image", "img", "")]
"""img2dataset states both sizes. Boxes are for the original, so a border that it added shows as another shape."""
_NEVER_A_PHRASE = re.compile(
    r"(.*\.)?((?!cat|class|label).*id|.*(area|score|width|height|size|url|path|format)|conf.*|is.*|split|image)"
)


def names_in(row: Mapping[str, Any]) -> Iterator[str]:
    """A row's columns, and as `objects.bbox` the fields of those that are objects or lists of them."""
    for name, value in row.items():
        yield name
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict):
            yield from (f"{name}.{field}" for field in inner)


class Columns:
    """The role of each column, from the user's options or else from the usual names."""

    def __init__(self, names: list[str], leading: list[TableRow], options: Options, origin: str, schema: Schema):
        self.names, self.leading, self.options, self.origin = names, leading, options, origin
        usual, classes = ColumnRoles.of(schema, names), schema.classes
        self._types = schema.types
        self.images = self._choose(options.image_column, list(dict.fromkeys(usual.images + usual.image_names)))
        self.captions = self._choose(options.caption_column, usual.captions)
        self.labels = self._choose(options.label_column, usual.labels)
        # These are not alternatives: a row's images are those of them all.
        plain = match(self.images, roles.IMAGE_FIELDS)
        together = usual.images or plain + roles.numbered_images(self.images)
        self._together = [name for name in together if name in self.images]
        self._choose_boxes()
        self._classes = options.class_names or next(filter(None, map(classes.get, self.phrases + self.labels)), ())
        # Beside `x` and `y`, `width` and `height` are the box's.
        others = set(names).difference(self.corners, *(_corner_columns(names) if self.corners else ()))
        self._sides = next((sides for pair in _SIDES if len(sides := match(others, pair)) == 2), [])
        self._formats = [] if options.box_format else match(names, ["box_format"])
        self._box_format = options.box_format
        # A column of objects says more than where its boxes lie, so it is stored too.
        self._consumed = {*self._spans, *self._formats, *self.boxes} if self.boxes else set()
        self._consumed -= set(_holders_of_corners(names)) if self.phrases and "." in self.phrases[0] else set()
        self._box_notes: dict[str, int] = {}
        self.has_classes = bool(self.labels) and (bool(options.label_column) or not (self.captions or self.boxes))
        self.is_described = bool(self.captions or self.boxes or self.has_classes)
        if self.boxes:
            self._check_boxes()
        elif options.box_format:
            raise UsageError(f"{origin} has no column of boxes: name it with --box-column ({self.listed()})")

    def listed(self) -> str:
        return "it has " + (", ".join(self.names[:20]) or "no columns")

    def mostly(self, name: str, pattern: str) -> bool:
        """Whether most of a column's first cells are such text."""
        cells = [row.get(name) for row in self.leading]
        texts = (cell for cell in cells if isinstance(cell, str))
        return 2 * sum(bool(re.fullmatch(pattern, text, re.DOTALL)) for text in texts) > len(cells)

    def read_fields(self) -> set[str]:
        """The columns that stay in `json` although they have a role."""
        sides = self._sides if self.boxes else ()
        names = (*self.phrases[:1], *self.boxes, *sides, *(self.labels if self.has_classes else ()), "filepath")
        return {name.partition(".")[0] for name in names}

    def label_in(self, row: TableRow) -> Any:
        return _first(row, self.labels)[1]

    def labels_in(self, rows: Iterable[TableRow]) -> set[str]:
        return {str(label).strip() for label in map(self.label_in, rows) if label is not None}

    def use_classes(self, words: set[str]) -> list[str]:
        """Number the classes in sorted order, if they are given as words. Gives any that differ only in spelling."""
        if not self._classes and not all(word.removeprefix("-").isdecimal() for word in words):
            self._classes = sorted(words)
        spellings = {word: folded_name(word).strip(" .") for word in words}
        uses = Counter(spellings.values())
        return sorted(word for word in words if uses[spellings[word]] > 1)

    def image_in(self, row: TableRow) -> tuple[list[bytes | str], TableRow]:
        """The row's images, as bytes or names, and the rest of the row."""
        column, value = _first(row, self.images)
        used = self._together if column in self._together else [column]
        rest = {name: other for name, other in row.items() if name not in used}
        if isinstance(value, str) and len(used) == 1:
            return [image_or_name(value)], rest
        items = roles.images_in(row, self._together) if len(used) > 1 else roles.items_in(value)
        if items and isinstance(items[0], dict) and items[0].get("bytes") and items[0].get("path"):
            rest = {"image": items[0]["path"], **rest}
        images = list(map(image_or_name, items))
        if not images or None in images:
            raise BadSample("missing image", "the row names none")
        return [image if isinstance(image, bytes) else id_of(image) for image in images], rest

    def records(self, image: Any, row: TableRow) -> Iterator[Record]:
        """A record for each of the row's captions."""
        column, value = _first(row, self.captions)
        captions: Sequence[str | None] = [text for text in map(_caption, roles.captions_in(value)) if text.strip()]
        if self.captions and not (captions or self.boxes):
            raise BadSample("no caption")
        if self._spans and len(captions) > 1 and self._boxes_in(row)[0]:
            raise BadSample("bad span", "the row has several captions, and spans fit only one")
        info = self._info(row, column)
        label = self._label(row) if self.has_classes else None
        for caption in captions or [None]:
            record = Record(image=image, caption=caption, info=info, label=label)
            yield self._with_boxes(record, [row]) if self.boxes else record

    def has_row_for_each_box(self) -> bool:
        """If so, the rows of one image belong together wherever they stand."""
        if self.captions or not (self.boxes and self.images and any(map(self._has_one_box, self.leading))):
            return False
        # Gathering rows copies them, which with the images inside is only worth it where some are seen to repeat.
        images = list(map(self.image_key, self.leading))
        return not any(isinstance(image, bytes) for image in images) or len(set(images)) < len(images)

    def image_key(self, row: TableRow) -> bytes | str | None:
        """What the rows of one image share. None for a row without any."""
        try:
            image = self.image_in(row)[0][0]
        except BadSample:
            return None
        return image if isinstance(image, bytes) else ascii(image.replace("\\", "/"))

    def _has_one_box(self, row: TableRow) -> bool:
        """Whether the row gives a single box, and not a list of them."""
        box = listed(_first(row, self.boxes)[1])
        is_flat = isinstance(box, list | tuple) and not any(isinstance(item, list | tuple | dict) for item in box)
        return bool(self.corners) or (is_flat and len(box) == 4) or isinstance(box, str)

    def joined(self, rows: Sequence[TableRow]) -> Record:
        """One record of rows that each give a box on the same image. What they say of their boxes becomes lists."""
        image, rows = self.image_in(rows[0])[0][0], [self.image_in(row)[1] for row in rows]
        infos = [self._info(row, None) for row in rows]
        of_the_image = {"image", *self._sides, *match(self.names, [roles.SPLIT])}
        names = dict.fromkeys(name for info in infos for name in info)
        info = {name: infos[0].get(name) if name in of_the_image else [i.get(name) for i in infos] for name in names}
        label = self._label(rows[0]) if self.has_classes else None
        return self._with_boxes(Record(image=image, info=info, label=label), rows)

    def _info(self, row: TableRow, caption_column: str | None) -> TableRow:
        return {name: value for name, value in row.items() if name != caption_column and name not in self._consumed}

    def _choose_boxes(self) -> None:
        """Boxes lie in a column, in four, or in a column's objects beside their own spans or phrases."""
        names, options, asked = self.names, self.options, self.options.box_column
        self.boxes = self._choose(asked, [*BOX_COLUMNS, *(f"objects.{name}" for name in BOX_COLUMNS)])
        self.corners: list[str] = []
        if asked and "," in asked and not match(names, [asked]):
            self.corners = self.boxes
        elif asked is None and not self.boxes:
            self.corners = next(_corner_columns(names), [])
            self.boxes = self.corners or [name for name in names if match([name.partition(".")[2]], BOX_COLUMNS)][:1]
            self.boxes = self.boxes or _holders_of_corners(names)
        holder = self.boxes[0].partition(".")[0] if self.boxes else "objects"

        def choose(asked: str | None, inner: Sequence[str], outer: Sequence[str]) -> list[str]:
            """A column that holds objects is not itself their phrases."""
            found = self._choose(asked, [f"{holder}.{name}" for name in inner])
            return found or [name for name in self._choose(asked, outer) if name != holder]

        self._spans: list[str] = choose(options.span_column, ["span", "spans"], ["spans", "span"])
        self.phrases: list[str] = choose(options.phrase_column, _INNER_PHRASES, _PHRASES)
        if not self._spans and options.span_column is None and {f"{holder}.start", f"{holder}.end"} <= set(names):
            self._spans = [holder]
        if self.boxes and not self.phrases and options.phrase_column is None:
            if self.corners and self.labels and (self.captions or options.label_column):
                self.phrases, self.labels = self.labels, []
            elif not self.captions:
                self.phrases = choose(None, _BOX_LABELS, _BOX_LABELS)

    def _check_boxes(self) -> None:
        """Refuse boxes whose convention, or whose words, would be a guess."""
        if not self._box_format and not self._formats:
            if folded(self.boxes[0]) != "objects.bbox":
                raise UsageError(
                    f"{self.origin} has boxes in {self.boxes[0]!r}, but does not say how they are written: pass "
                    "--box-format xyxy, xywh or cxcywh for pixels, with -fraction after it for values from 0 to 1; "
                    "or --box-column '' for no boxes"
                )
            self._box_format = "xywh"
            self._box_notes = {"samples whose objects.bbox was read as xywh in pixels (see --box-format)": 1}
        if not (self.captions or self.phrases or self.options.phrase_column == ""):
            read = {*self.images, *self.boxes}
            used = read | {name.partition(".")[0] for name in self.boxes}
            others = [name for name in self.names if name not in used and name.partition(".")[0] not in read]
            if likely := [name for name in others if not _NEVER_A_PHRASE.fullmatch(folded(name))]:
                raise UsageError(
                    f"{self.origin} does not say which column names its boxes: pass --phrase-column with one of "
                    f"{', '.join(likely[:10])}, or --phrase-column '' to call every box \"object\""
                )

    def _choose(self, asked: str | None, usual: Sequence[str]) -> list[str]:
        """The columns that an option names, or without it the usual ones."""
        if asked is None:
            return match(self.names, usual)
        if asked in self.names:
            return [asked]
        if not asked:
            return []
        found = match(self.names, [asked]) or match(self.names, asked.split(","))
        if len(found) <= asked.count(",") and not match(self.names, [asked]):
            raise UsageError(f"{self.origin} has no column {asked!r}: {self.listed()}")
        return found

    def _label(self, row: TableRow) -> int:
        column, label = _first(row, self.labels)
        # Hugging Face gives the rows of a test split the label -1.
        if label is None or (self._types.get(column or "") is roles.ColumnType.INTEGER and label < 0):
            raise BadSample("no class", "--label-column '' leaves out all classes")
        word = str(label).strip()
        if not isinstance(label, int) and word in self._classes:
            return self._classes.index(word)
        if not word.removeprefix("-").isdecimal():
            raise BadSample("unknown class", f"{word!r:.60}")
        return int(word)

    def _boxes_in(self, row: TableRow) -> tuple[list[list[Any]], str]:
        """The boxes of each span or phrase, and their format."""
        form = self._box_format or str(_first(row, self._formats)[1]).strip().lower()
        if not self.corners:
            groups = _box_groups(_first(row, self.boxes)[1], form)
        elif all(row.get(name) in (None, "") for name in self.corners):
            groups = []
        else:
            box = _box_groups({name: row.get(name) for name in self.corners}, form)[0][0]
            groups = [[list(box.values()) if isinstance(box, dict) else box]]
        if any(groups) and form not in BOX_FORMATS:
            raise BadSample("bad box", f"its box_format is not one of {', '.join(BOX_FORMATS)}")
        return groups, form

    def _check_box_fields(self, row: TableRow) -> None:
        """Of the row itself, of the objects that hold its boxes, and of boxes whose numbers have names."""
        check_box(turns_in(row), "", self.options)
        holder = self.boxes[0].partition(".")[0]
        read = " ".join(name.rpartition(".")[2] for name in (*self.boxes, *self.phrases[:1], *self._spans))
        for one in _objects_in(listed(row.get(holder)), self.boxes[0].rpartition(".")[2]):
            # Two names for a box must agree. A number beside a name is only its index.
            name = next((one.get(field.rpartition(".")[2]) for field in self.phrases), None)
            rest = {field: value for field, value in one.items() if not (field in _INNER_PHRASES and _is_index(value))}
            if isinstance(name, list):
                rest = {field: value for field, value in rest.items() if value != name}
            check_box(rest, f"{read} {_BOX_FIELDS}", self.options, name)

    def _with_boxes(self, record: Record, rows: Sequence[TableRow]) -> Record:
        phrases: list[Any] = []
        boxes, spans, forms = [], [], set()
        for row in rows:
            self._check_box_fields(row)
            groups, record.box_format = self._boxes_in(row)
            named = listed(_first(row, self.phrases)[1]) if self.phrases else None
            named = named if isinstance(named, list | tuple) else [] if named is None else [named]
            if len(rows) > 1 and not groups:
                continue
            forms.add(record.box_format)
            boxes += [box for group in groups for box in group]
            phrases += named and _for_each_box(named, groups)
            spans += _for_each_box(_spans_in(_first(row, self._spans)[1]), groups) if self._spans else []
        if len(forms) > 1:
            raise BadSample("bad box", "the rows of one image differ in box_format")
        record.box_format = next(iter(forms), record.box_format)
        record.size = stated_size(rows[0], *self._sides) if self._sides else None
        record.boxes, record.notes = boxes, dict(self._box_notes)

        if record.caption is None and self.captions and (self._spans or not phrases):
            raise BadSample("no caption")
        if self._spans:
            record.spans = spans
        elif phrases or (record.caption is None and self.phrases):
            self._tie(record, boxes, phrases)
        elif record.caption is None:
            record.notes = self._box_notes | {'boxes with no name, called "object"': len(boxes)}
            self._tie(record, boxes, ["object"] * len(boxes))
        return record

    def _tie(self, record: Record, boxes: list[Any], phrases: Sequence[Any]) -> None:
        """Find the phrases in the caption, or make the caption of them."""
        if len(phrases) != len(boxes):
            raise BadSample("bad span", f"there are {len(boxes)} boxes and {len(phrases)} names in {self.phrases[0]}")
        names = [self._class_name(phrase) for phrase in phrases]
        if record.caption is None:
            record.caption, record.spans = list_names(names)
            numbered = sum(map(str.isdecimal, names))
            record.notes = {**record.notes, "boxes named by a number (see --class-names)": numbered}
        else:
            record.spans = list(map(Phrase, names))

    def _class_name(self, phrase: Any) -> str:
        name = text_of(phrase).strip()
        if not self._classes or not name.isdecimal() or (isinstance(phrase, str) and name in self._classes):
            return name
        if int(name) >= len(self._classes):
            raise BadSample("unknown class", f"{name} is past the {len(self._classes)} class names")
        return self._classes[int(name)]


def _objects_in(cell: Any, box_field: str) -> Iterator[TableRow]:
    if isinstance(cell, dict):
        yield cell
        yield from _objects_in(cell.get(box_field), box_field)
    elif isinstance(cell, list) and cell and isinstance(cell[0], dict | list):
        for item in cell:
            yield from _objects_in(item, box_field)


def _is_index(value: Any) -> bool:
    return all(isinstance(item, int) for item in roles.items_in(value))


def _corner_columns(names: Sequence[str], prefix: str = "") -> Iterator[list[str]]:
    """Each set of four columns that give a box."""
    found = (match(names, [prefix + corner for corner in corners]) for corners in _BOX_NAMES)
    return (columns for columns in found if len(columns) == 4)


def _holders_of_corners(names: Sequence[str]) -> list[str]:
    """The first column whose objects have a box's four numbers as fields, as in `objects.xmin`."""
    holders = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
    return [holder for holder in holders if any(_corner_columns(names, f"{holder}."))][:1]


def _first(row: TableRow, columns: Sequence[str]) -> tuple[str | None, Any]:
    """The first of these columns that is not empty in this row, and its value."""
    for column in columns:
        value = cell_of(row, column)
        if value is not None and value != [] and value == value and not (isinstance(value, str) and not value.strip()):
            return column, value
    return None, None


def _for_each_box(values: Sequence[Any], groups: list[list[Any]]) -> list[Any]:
    """Each group's span or phrase, once for each of its boxes. Numbers that do not agree are found later."""
    if len(values) != len(groups):
        return list(values)
    return [value for value, group in zip(values, groups, strict=True) for _ in group]


def _caption(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else text_of(value)


def cell_of(row: Mapping[str, Any], name: str) -> Any:
    """A column's value, or as in `objects.bbox` a field of its object, or of each of its objects."""
    if (value := row.get(name)) is None and "." in name:
        outer, _, inner = name.partition(".")
        if isinstance(holder := row.get(outer), list):
            value = [item.get(inner) for item in holder]
        elif isinstance(holder, dict):
            value = holder.get(inner)
    return value.tolist() if value is not None and hasattr(value, "tolist") else value


def _spans_in(cell: Any) -> list[Any]:
    return [[span.get("start"), span.get("end")] if isinstance(span, dict) else span for span in _items(cell, "span")]


def _box_groups(cell: Any, box_format: str) -> list[list[Any]]:
    """The boxes of each span or phrase. That is one, unless the cell nests them a level deeper."""
    groups = [item if _is_group(item) else [item] for item in _items(cell, "box")]
    return [[_in_order(box, box_format) if isinstance(box, dict) else box for box in group] for group in groups]


def _items(cell: Any, what: str) -> list[Any]:
    value = listed(cell)
    if isinstance(value, str) and _NUMBERS.fullmatch(value.strip()):
        value = value.replace(",", " ").split()
    if isinstance(value, dict) and all(isinstance(field, list) for field in value.values()):
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else as_rows(value, what)


def _is_group(item: Any) -> bool:
    return isinstance(item, list | tuple) and (not item or isinstance(item[0], list | tuple | dict))


def _in_order(box: dict[str, Any], box_format: str) -> Any:
    """Numbers with names in the format's order. `x, y` may be a corner or the centre, but `w, h` are never a corner."""
    values = {folded(name): value for name, value in box.items()}
    for names, order in _BOX_NAMES.items():
        if all(name in values for name in names):
            if ("wh" in order) != ("wh" in box_format) or (order == "cxcywh" and order not in box_format):
                raise BadSample("bad box", f"{', '.join(names)} do not fit {box_format}: use --box-format {order}")
            first, second, third, fourth = (values[name] for name in names)
            return [second, first, fourth, third] if box_format.startswith("yxyx") else [first, second, third, fourth]
    return box
