"""GRIT: captions with `noun_chunks` and `ref_exps`, in JSON lines, parquet or img2dataset's shards."""

import json
from collections.abc import Iterator, Sequence

from wdspipe.errors import BadSample
from wdspipe.shards.tables.roles import bytes_or_path, images_in, listed
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import RowLayout, id_of, required_caption, stated_size, without
from wdspipe.sources.layouts.shards import Shards
from wdspipe.sources.parsing.json_files import TableRow, TableRows, leading_rows
from wdspipe.sources.stored import Stored
from wdspipe.sources.tables.columnar import Parquet

_IMAGE = "image_bytes"
_LISTS = ("noun_chunks", "ref_exps")


class Grit(RowLayout):
    """Noun chunks are the phrases, unless `--span-column ref_exps` chooses the expressions that contain them."""

    name = "grit"
    read_fields = "caption noun_chunks ref_exps image_bytes width height"
    reads = RowLayout.reads | {"span_column", "box_format"}
    image_columns: Sequence[str] = (_IMAGE,)

    def fits(self) -> bool:
        return any(name in self.first_row for name in _LISTS)

    def parse(self, row: TableRow) -> Iterator[Record]:
        column = self.options.span_column or _LISTS[_LISTS[0] not in row]
        entries = listed(row[column].tolist() if hasattr(row[column], "tolist") else row[column]) or []
        image = next(iter(images_in(row, self.image_columns)), None)
        if any(len(entry) < 6 for entry in entries):
            raise BadSample("bad box", "an entry is not [start, end, x1, y1, x2, y2, score]")
        entries = sorted(entries, key=lambda entry: (float(entry[0]), float(entry[1]), -sum(map(float, entry[6:7]))))
        yield Record(
            image=bytes_or_path(image) or _image_name(row),
            caption=required_caption(row.get("caption")),
            boxes=[entry[2:6] for entry in entries],
            box_format="xyxy-fraction",
            spans=[entry[:2] for entry in entries],
            # img2dataset writes its own result as width and height. Its borders then show as another shape.
            size=stated_size(row, "original_width", "original_height") or stated_size(row),
            info=without(row, *self.image_columns, "caption"),
        )


class StoredGrit(Stored, Grit):
    """The rows of parquet, or the `json` of shards whose boxes are not stored already."""

    def __init__(self, container: Shards | Parquet) -> None:
        super().__init__(container.location, container.options)
        self._container, self.shards = container, container.shards
        if isinstance(container, Parquet):
            self.image_columns = container.image_columns

    def fits(self) -> bool:
        return any(name in row for row in leading_rows(self.rows(), 3) for name in _LISTS)

    def rows(self) -> TableRows:
        container = self._container
        return container.rows() if isinstance(container, Parquet) else map(_row_of, container.records())


def _image_name(row: TableRow) -> str:
    name = next((row[name] for name in ("image", "file_name", "key", "id", "url") if row.get(name) is not None), "")
    return id_of(name)


def _row_of(record: Record | Rejected) -> tuple[str, TableRow] | Rejected:
    if isinstance(record, Rejected):
        return record
    try:
        row = dict(json.loads(record.members.get("json", b"{}")) if "boxes.pyd" not in record.members else {})
    except (TypeError, ValueError) as error:
        return Rejected(record.where, "invalid JSON", str(error))
    caption = record.members.get("txt", b"").decode(errors="surrogateescape")
    return record.where, {"caption": caption, **row, _IMAGE: record.image}
