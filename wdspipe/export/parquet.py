"""Samples as parquet, in columns that need no wdspipe to be understood. Hugging Face's `datasets` shows the images."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from wdspipe.errors import Skip, require
from wdspipe.export.output import Export, ExportReport
from wdspipe.samples.annotations import BOXES, SPANS
from wdspipe.samples.dialects.rows import without_turns
from wdspipe.samples.members import members, sample_size
from wdspipe.samples.sample import Sample
from wdspipe.samples.storing import encode_fields
from wdspipe.shards.visits import Visit

_STRETCH_SAMPLES = 5000
_GROUP_BYTES = 32 << 20
_MEANT = ("json", "cls", BOXES, SPANS)
"""Members whose meaning has columns of its own."""


def export_parquet(job: Export) -> ExportReport:
    require("pyarrow.parquet", extra="parquet", purpose="--format parquet")
    _schema().empty_table()  # This imports what making a table does, once for all workers.
    with job.staged(r"(train|eval)-\d+\.parquet") as folder:
        for side in job.sides:
            job.results(side, _STRETCH_SAMPLES, partial(_write, folder, side))
    return job.report


def _schema() -> Any:
    import pyarrow as pa

    files = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    marks = pa.list_(pa.list_(pa.float32()))
    region = pa.struct({"phrase": pa.string(), "boxes": marks, "points": marks, "image": pa.int32()})
    columns = {"key": pa.string(), "images": files, "videos": files, "caption": pa.string(), "label": pa.int64()}
    columns |= {"messages": pa.string(), "regions": pa.list_(region), "fields": pa.string(), "others": files}
    features = {"images": [{"_type": "Image"}]}
    return pa.schema(columns, {"huggingface": json.dumps({"info": {"features": features}})})


def _write(folder: Path, side: str, visit: Visit) -> None:
    import pyarrow.parquet

    path, schema = folder / f"{side}-{visit.stretch.number:05d}.parquet", _schema()
    # Images and videos are compressed already, and seldom repeat.
    codecs = dict.fromkeys(("key", "caption", "messages", "fields"), "snappy")
    options = {"compression": codecs, "use_dictionary": False, "write_statistics": ["key", "label"]}
    with pyarrow.parquet.ParquetWriter(path, schema, **options) as writer:
        for rows in _groups(visit):
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))
    if visit.readable == visit.rejected:
        path.unlink()


def _groups(visit: Visit) -> Iterator[list[dict[str, Any]]]:
    rows, size = [], 0
    for _, stored in visit.samples():
        sample = Sample(stored)
        try:
            rows.append(_row(sample))
        except Skip as why:
            visit.reject(sample.key, why)
            continue
        if (size := size + sample_size(sample)) >= _GROUP_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _row(sample: Sample) -> dict[str, Any]:
    sample.check(videos=True)
    fields, conversation = dict(sample.fields), sample.conversation
    if conversation:
        beside = {"tools": conversation.tools, "answers": conversation.accepted, "rejected": sample.rejected}
        fields = without_turns(fields) | {name: value for name, value in beside.items() if value}
    if len(sample.captions) > 1:
        fields["captions"] = sample.captions
    told = {*_MEANT, *sample.fields, sample.caption_member, *dict(sample.image_files), *sample.video_members}
    others = {name: data for name, data in members(sample).items() if name not in told and isinstance(data, bytes)}
    return {
        "key": sample.key,
        "images": [{"bytes": data, "path": name} for name, data in sample.image_files],
        "videos": [
            {"bytes": one.data, "path": name} for name, one in zip(sample.video_members, sample.videos, strict=True)
        ],
        "caption": sample.caption,
        "label": sample.label,
        "messages": sample.messages and json.dumps(sample.messages, ensure_ascii=False),
        "regions": [region.to_json() for region in sample.regions],
        "fields": encode_fields(fields).decode() if fields else None,
        "others": [{"bytes": data, "path": name} for name, data in others.items()],
    }
