"""A record's videos, which may be named in its fields whatever the layout."""

from dataclasses import replace

from wdspipe.samples.dialects.media import bounds_in, video_fields, videos_in
from wdspipe.samples.dialects.rows import turns_field
from wdspipe.sources.base import Record, Rejected
from wdspipe.sources.layout import ROW_FAULTS, row_fault

_UNUSED_BOUNDS = "conversations whose start and end are kept only in json (a clip has video_start and video_end)"


def with_videos_lifted(record: Record, image_column: str | None) -> Record | Rejected:
    """With `videos` filled from its fields. Beside an image's caption, a video's name only says its origin."""
    row = record.info
    if not row or record.videos or image_column == "":
        return record
    is_described = record.caption is not None or record.label is not None
    has_turns = not is_described and turns_field(row) is not None
    is_subject = not (is_described and record.image is not None)
    if not (has_turns or any(is_subject or isinstance(row[name], bytes | dict) for name in video_fields(row))):
        return record
    try:
        videos, row = videos_in(row)
    except ROW_FAULTS as error:
        fault = row_fault(error)
        return Rejected(record.where, fault.reason, fault.detail)
    if videos and has_turns and bounds_in(row) and not bounds_in(row, sure=True):
        record.notes = {**record.notes, _UNUSED_BOUNDS: 1}
    elif videos and None in (bounds_in(row) or ()):
        record.notes = {**record.notes, "clips that lack a start or an end, and take that of their video": 1}
    return replace(record, videos=videos, info=row) if videos else record
