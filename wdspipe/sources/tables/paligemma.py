"""PaliGemma's JSON lines: an `image`, a `prefix` that states the task, and the `suffix` to be learned."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wdspipe.errors import BadSample
from wdspipe.samples.box_styles import box_style
from wdspipe.sources.base import Options, Record
from wdspipe.sources.layout import RowLayout, required_caption, text_of, without
from wdspipe.sources.layouts.conversations import conversation_record
from wdspipe.sources.parsing.json_files import TableRow, sound_rows
from wdspipe.sources.phrases import list_names

_STYLE = box_style("paligemma")
_FINDING = re.compile(r"\s*(?:<image>\s*)?(?:detect|segment)\b(?P<sought>.*)", re.IGNORECASE | re.DOTALL)
_CAPTIONING = re.compile(r"\s*(<image>\s*)?(cap|caption|describe)( [a-z]{2,3})?\s*", re.IGNORECASE)


class PaliGemmaLines(RowLayout):
    """A file of detection alone gives boxes, one of captioning alone captions, and any other conversations."""

    name = "paligemma"
    read_fields = "prefix suffix"
    reads = RowLayout.reads | {"box_style"}

    def __init__(self, location: str | Path, options: Options) -> None:
        super().__init__(location, replace(options, box_style=options.box_style or _STYLE.name))

    def fits(self) -> bool:
        return self.options.caption_column is None and self.first_row.keys() >= {"image", "prefix", "suffix"}

    def parse(self, row: TableRow) -> Iterator[Record]:
        image, info = text_of(row["image"]), without(row, "image", "suffix")
        prefix, suffix = text_of(row["prefix"]), text_of(row["suffix"])
        if self._task is _CAPTIONING:
            yield Record(image=image, caption=required_caption(suffix), info=info)
        elif self._task is _FINDING:
            yield _with_boxes(Record(image=image, info=info), prefix, suffix)
        else:
            turns = [{"role": "user", "content": prefix}, {"role": "assistant", "content": suffix}]
            yield conversation_record({**without(row, "prefix", "suffix"), "messages": turns}, self)

    @cached_property
    def _task(self) -> re.Pattern[str] | None:
        """The pattern that every prefix fits."""
        fitting = [_FINDING, _CAPTIONING]
        for row in sound_rows(self.rows()):
            if isinstance(prefix := row.get("prefix"), str):
                fitting = [task for task in fitting if task.fullmatch(prefix)]
        return next(iter(fitting), None)


def _with_boxes(record: Record, prefix: str, suffix: str) -> Record:
    found = _STYLE.find(suffix)
    bounds = [0, *(place for one in found for place in (one.start, one.end)), len(suffix)]
    between = "".join(suffix[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
    if rest := between.replace("<eos>", "").strip(" \t\r\n;"):
        raise BadSample("bad box", f"{rest!r:.60} is not four <loc> tokens and a label")
    sought = _FINDING.sub(r"\g<sought>", prefix).strip()
    if not all(one.phrase for one in found) and (";" in sought or not sought):
        raise BadSample("bad box", "it has no label, and the prefix does not name just one thing")
    record.caption, record.spans = list_names([one.phrase or sought for one in found for _ in one.marks])
    record.boxes, record.box_format = [box for one in found for box in one.marks.tolist()], "xyxy-fraction"
    record.notes = {"masks left out, whose boxes are kept": suffix.count("><seg") // 16}
    return record
