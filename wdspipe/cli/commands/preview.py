"""`wdspipe preview`"""

import io
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from wdspipe.cli import options
from wdspipe.cli.options import option, switch
from wdspipe.cli.printing import counted, counting, format_bytes, plain, progress
from wdspipe.errors import DataError, UsageError, check_choice
from wdspipe.inspect.choosing import Filter, passing, some_of
from wdspipe.inspect.preview.cards import Preview, Section
from wdspipe.inspect.preview.page import page
from wdspipe.inspect.preview.sheet import contact_sheet
from wdspipe.inspect.preview.stored_view import stored_cards
from wdspipe.shards.finding.locate import locate
from wdspipe.storage import urls
from wdspipe.storage.atomic import write_atomically

if TYPE_CHECKING:
    from wdspipe.inspect.training import Reader

_FORMATS = {".html": None, ".htm": None, ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SAMPLES_ON_SHEET, _SAMPLES_ON_PAGE = 16, 100
_ROWS_ON_SHEET, _ROWS_ON_PAGE = 4, 16
_IMAGES = "Images, with --tokenizer"


@options.with_options(chosen=options.filters, reader=options.rows)
def preview(
    reader: "Reader | None",
    chosen: Filter,
    shards: list[str] = options.SHARDS_OR_MIX,
    output: Path = option("FILE", "An .html page, or a .png, .jpg or .webp sheet.", "--output", "-o", default=...),
    limit: int | None = option(
        "N", "Samples (16, or 100 on a page), or rows (4, or 16 on a page).", "--limit", "-n", min=1
    ),
    seed: int = option("N", "Another seed shows other samples.", default=0, min=0),
    whole: bool = switch("--whole", "On a page of stored samples, cut no long one short."),
    width: int = option("PIXELS", "The width of a sheet.", default=1600, min=400, max=8000),
    font: str | None = option("FILE", "A font for a sheet, if the usual one lacks its script."),
    image_size: int = option("PIXELS", "The side that the model gets.", default=224, min=1, group=_IMAGES),
    crop: str | None = option("center|random", "Crop in place of stretching.", group=_IMAGES),
    letterbox: bool = switch("--letterbox", "Pad in place of stretching.", group=_IMAGES),
    flip: bool = switch("--flip", "Mirror half of the images.", group=_IMAGES),
    mix_by: str = options.MIX_BY,
) -> None:
    """Draw samples with their boxes, or rows as the model gets them.

    Example: wdspipe preview shards/demo -o demo.html

    Example: wdspipe preview shards/demo -o rows.png --tokenizer gpt2 --crop random --flip

    Example: wdspipe preview shards/demo -o rows.png --processor HuggingFaceTB/SmolVLM-256M-Instruct
    """
    check_choice("the output's suffix", output.suffix.lower(), _FORMATS)
    if output.is_dir():
        raise UsageError(f"{output} is a folder, not a file")
    image_format = _FORMATS[output.suffix.lower()]
    if whole and (image_format or reader):
        raise UsageError("--whole is for an .html page of samples as they are stored")
    if reader is None:
        if crop or letterbox or flip:
            raise UsageError("--crop, --letterbox and --flip shape a Loader's rows, so they need --tokenizer")
        count = limit or (_SAMPLES_ON_SHEET if image_format else _SAMPLES_ON_PAGE)
        shown = _samples(shards, chosen, count, seed, whole)
    elif reader.processor and (crop or letterbox or flip or (reader.image_tokens, image_size) != (256, 224)):
        raise UsageError("--processor decides tokens and images itself, so it takes only --max-length and --set")
    else:
        from wdspipe.media.transform import Images

        reader = replace(reader, images=Images(image_size, crop=cast(Any, crop), letterbox=letterbox, flip=flip))
        count = limit or (_ROWS_ON_SHEET if image_format else _ROWS_ON_PAGE)
        with progress("making rows", None):
            shown = _rows(shards, reader, chosen, count, seed, mix_by)

    buffer = io.BytesIO()
    if image_format is None:
        buffer.write(page(shown).encode())
    else:
        # A PNG of photographs is hardly smaller for a search for repeats, which takes three times as long.
        contact_sheet(shown, width=width, font=font).save(buffer, image_format, quality=90, compress_type=zlib.Z_RLE)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output, buffer.getvalue())
    print(f"Wrote {plain(output)} ({format_bytes(buffer.getbuffer().nbytes)}): {plain(shown.note)}")


def _rows(locations: list[str], reader: "Reader", chosen: Filter, count: int, seed: int, mix_by: str) -> Preview:
    from wdspipe.inspect.preview.model_view import loader_rows

    sources = options.sources_in(locations)
    sections = loader_rows(sources, reader, chosen, count, seed=seed, mix_by=mix_by)
    tasks = " and ".join(dict.fromkeys(reader.training_of(source).name for source in sources))
    model = f"{'processor' if reader.processor else 'tokenizer'} {Path(str(reader.processor or reader.tokenizer)).name}"
    note = f"{counted(len(sections), 'row')} as the model gets them from {tasks}, with the {model}"
    return Preview(_title(locations), note, sections)


def _samples(locations: list[str], chosen: Filter, count: int, seed: int, whole: bool) -> Preview:
    """Of a mix, equally many from each source, under its name."""
    sets = {str(source.name): locate(source.shards) for source in options.mix_in(locations)} or {"": locate(locations)}
    sections, shown = [], 0
    with progress("samples", count) as advance:
        for number, (name, shards) in enumerate(sets.items()):
            each = -((shown - count) // (len(sets) - number))
            placed = some_of(shards, each, seed=seed) if chosen == Filter() else passing(shards, chosen)
            if samples := [sample for _, sample in counting(islice(placed, each), advance)]:
                sections.append(Section(stored_cards(samples, whole=whole), name))
                shown += len(samples)
    if not sections:
        raise DataError("there are no samples to show" if chosen == Filter() else "no sample passes the filters")
    note = counted(shown, "sample")
    if None not in (counts := [shard.count for shards in sets.values() for shard in shards]):
        note = f"{shown:,} of {counted(sum(filter(None, counts)), 'sample')}"
    if cut := sum(card.is_cut for section in sections for card in section.cards):
        note += f"; {cut:,} cut short, which a page with --whole shows in full"
    return Preview(_title(locations), note, sections)


def _title(locations: Sequence[str]) -> str:
    """The last part only, since previews get shared and a path may say too much."""
    first = urls.base_name(urls.normalize(locations[0]))
    return first if len(locations) == 1 else f"{first} and {len(locations) - 1:,} more"
