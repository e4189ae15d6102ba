"""Text without images: each text file is a document, and so is each row of JSON with a `text`."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from wdspipe import limits
from wdspipe.errors import BadSample, UsageError
from wdspipe.shards.manifest import CONVERSION
from wdspipe.sources.base import Options, Record, Rejected
from wdspipe.sources.image_paths import UNREADABLE_MEDIA, names_media
from wdspipe.sources.layout import (
    ABOUT_THE_SET,
    Layout,
    is_image_list,
    is_numbers,
    parsed,
    parsed_rows,
    refuse_lost_subject,
    required_caption,
    without,
)
from wdspipe.sources.layouts.shards import Shards
from wdspipe.sources.parsing.json_files import TableRow, first_row, json_rows
from wdspipe.sources.parsing.text_files import open_text, suffix_of

_PLAIN = (".txt", ".text", ".md", ".rst")
_JSON = (".jsonl", ".ndjson", ".json")
_MOST_EXAMINED = 20


class TextFiles(Layout):
    name = "text"
    reads = frozenset({"caption_column"})

    def fits(self) -> bool:
        if any(not (inner / CONVERSION).exists() for inner in shard_folders(self.path, self.options)):
            return False  # The README above folders of shards is not the data.
        files, encoding = self._files[:5], self.options.encoding
        return any(suffix_of(file) in _PLAIN or self._column in first_row(file, encoding) for file in files)

    def files(self) -> list[Path]:
        return self._files

    def check_guess(self, layout_of: Callable[[Path], str | None]) -> None:
        if doubt := next(self._doubts(layout_of), None):
            raise UsageError(f"cannot tell the layout of {self.path}, since {doubt}. If it is text, pass --format text")

    def _doubts(self, layout_of: Callable[[Path], str | None]) -> Iterator[str]:
        """What suggests that the text is about something else."""
        if self.options.images:
            yield "--images is given, and no image is named in a layout that is known"
        stems = {file.name.partition(".")[0] for file in self._files}
        names = list(self.listed_files())
        for name in names:
            if suffix_of(Path(name)) in UNREADABLE_MEDIA and Path(name).name.partition(".")[0] in stems:
                yield f"its text seems to describe files such as {name}, which cannot be read"
        if len(names) > len(self._files) and all(ABOUT_THE_SET.match(file.name) for file in self._files):
            yield f"its only text is {self._files[0].name}, and the other files cannot be read"
        for path in self._files[:_MOST_EXAMINED]:
            row = first_row(path, self.options.encoding)
            named = [name for name, value in row.items() if names_media(value) and name != self._column]
            if named and self._column in row:
                yield f"the {named[0]!r} of {path.name} names images, video or sound that would be lost"
        plain = [path for path in self._files[:_MOST_EXAMINED] if suffix_of(path) in _PLAIN]
        heads = {path: self.head(path) for path in plain}
        odd = [path for path, head in heads.items() if is_numbers(head) or is_image_list(head)]
        if odd and 2 * len(odd) >= len(plain):
            likely = f", as in the layout {layout} (--format {layout})" if (layout := layout_of(odd[0])) else ""
            yield f"{odd[0].name} holds numbers or the names of images{likely}"

    def records(self) -> Iterator[Record | Rejected]:
        self.account.assume("The source is text without images.")
        for path in self._files:
            if suffix_of(path) in _JSON or first_row(path, self.options.encoding):
                yield from parsed_rows(json_rows(path, self.options.encoding), self._row)
            else:
                name = str(path.relative_to(self.path)) if self.path.is_dir() else path.name
                yield from parsed(name, self._document, path, name)

    @property
    def _column(self) -> str:
        return self.options.caption_column or "text"

    @cached_property
    def _files(self) -> list[Path]:
        texts = [self.path / name for name in self.listed_files() if suffix_of(Path(name)) in _PLAIN + _JSON]
        return texts if self.path.is_dir() else [self.path]

    def _row(self, row: TableRow) -> Iterator[Record]:
        column = self._column
        if not self.options.format:
            refuse_lost_subject(without(row, column), "--format text")
        yield Record(caption=required_caption(row[column]), info=without(row, column))

    def _document(self, path: Path, name: str) -> Iterator[Record]:
        most = limits.MEMBER_BYTES.value
        with open_text(path, self.options.encoding) as file:
            pieces, size = [], 0
            while size <= most and (piece := file.read(1 << 20)):
                pieces.append(piece)
                size += len(piece)
        if size > most:
            raise BadSample("member too large", f"it is past {limits.MEMBER_BYTES}")
        if pieces and "\0" in pieces[0]:
            raise BadSample("not text")
        yield Record(caption=required_caption("".join(pieces)), info={"file": name})


def shard_folders(path: Path, options: Options) -> list[Path]:
    inside = sorted(path.iterdir()) if path.is_dir() else []
    return [inner for inner in inside if inner.is_dir() and Shards(inner, options).fits()]
