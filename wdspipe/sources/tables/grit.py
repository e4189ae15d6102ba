"""GRIT: captions with `noun_chunks` and `ref_exps`, in JSON lines, parquet or img2dataset's shards."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from wdspipe.errors import BadSample
from wdspipe.shards.tables.roles import bytes_or_path, images_in, listed
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import Layout, RowLayout, id_of, required_caption, stated_size, without
from wdspipe.sources.layouts.shards import Shards
from wdspipe.sources.parsing.json_files import TableRow, TableRows, is_json, leading_rows
from wdspipe.sources.tables.columnar import Parquet, open_stored

_IMAGE = "image_bytes"
_LISTS = ("noun_chunks", "ref_exps")


class Grit(RowLayout):
    """Noun chunks are the phrases, unless `--span-column ref_exps` chooses the expressions that contain them."""

    name = "grit"
    read_fields = "caption noun_chunks ref_exps image_bytes width height"
    remote = True
    reads = RowLayout.reads | {"span_column", "box_format"}

    def fits(self) -> bool:
        return any(name in self.first_row for name in _LISTS)

    @classmethod
    def over(cls, container: Layout) -> "Grit | None":
        """These shards as GRIT, if that is what they hold and their boxes are not stored already."""
        if not isinstance(container, Shards | Parquet):
            return None
        grit = cls(container.location, container.options)
        grit.stored = container
        rows = leading_rows(grit.rows(), 3)
        return grit if any(name in row for row in rows for name in _LISTS) else None

    @cached_property
    def stored(self) -> Shards | Parquet | None:
        if self.path.is_file() and not Parquet(self.path).fits() and is_json(self.path):
            return None
        return open_stored(self.location, self.options)

    def stored_urls(self) -> list[str]:
        return self.stored.stored_urls() if self.stored else []

    def files(self) -> Iterable[Path]:
        return self.stored.files() if self.stored else super().files()

    def count(self) -> int | None:
        return self.stored.count() if self.stored else None

    def fingerprint(self) -> str:
        return self.stored.fingerprint() if self.stored else super().fingerprint()

    def rows(self) -> TableRows:
        if isinstance(self.stored, Shards):
            return map(_row_of, self.stored.records())
        return self.stored.rows() if self.stored else super().rows()

    def parse(self, row: TableRow) -> Iterator[Record]:
        column = self.options.span_column or _LISTS[_LISTS[0] not in row]
        entries = listed(row[column].tolist() if hasattr(row[column], "tolist") else row[column]) or []
        columns = self.stored.image_columns if isinstance(self.stored, Parquet) else [_IMAGE]
        image = next(iter(images_in(row, columns)), None)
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
            info=without(row, *columns, "caption"),
        )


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
