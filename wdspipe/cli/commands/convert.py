"""`wdspipe convert`."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from wdspipe.cli import options
from wdspipe.cli.options import option, parse_bytes, switch
from wdspipe.cli.printing import (
    counted,
    format_bytes,
    plain,
    print_counts,
    print_json,
    print_rejected,
    print_written,
    progress_bars,
    styled,
)
from wdspipe.convert import pipeline
from wdspipe.convert.reading import OnProgress
from wdspipe.convert.report import Report
from wdspipe.shards.tar.writer import SHARD_BYTES, SHARD_SAMPLES
from wdspipe.sources.detect import LAYOUTS

_SOURCE, _COLUMNS, _BOXES, _IMAGES = "Reading the source", "A table's columns", "Boxes", "Images"
_CHOOSING, _SPLITS, _SHARDS = "Choosing samples", "Train and eval sides", "Shards"


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="An annotation file, a folder, shards, or hf:OWNER/DATASET.")
    ],
    out: Annotated[
        str | None, typer.Argument(metavar="OUT", help="A new folder, or a store such as s3://bucket/name.")
    ] = None,
    format: Annotated[
        str | None,
        option(
            "NAME", f"The layout, if it cannot be told: {', '.join(sorted(LAYOUTS))}, or MODULE:CLASS.", group=_SOURCE
        ),
    ] = None,
    images: Annotated[
        list[str] | None, option("DIR", "A folder, tar or zip with the images. Repeatable.", "--images", group=_SOURCE)
    ] = None,
    allow_outside: Annotated[
        bool, switch("--allow-outside", "Follow paths and links out of those folders.", group=_SOURCE)
    ] = False,
    encoding: Annotated[
        str | None, option("NAME", "Of text that is not UTF-8 or UTF-16, such as cp1252.", group=_SOURCE)
    ] = None,
    split: Annotated[
        str | None, option("NAME", "The source's own splits to take, as in train,restval.", group=_SOURCE)
    ] = None,
    subset: Annotated[str | None, option("NAME", "A Hugging Face dataset's configuration.", group=_SOURCE)] = None,
    streaming: Annotated[bool, switch("--streaming", "Stream a Hugging Face dataset.", group=_SOURCE)] = False,
    image_column: Annotated[
        str | None, option("NAME", "The column of images or of their names.", group=_COLUMNS)
    ] = None,
    caption_column: Annotated[
        str | None, option("NAME", "The column of captions, or '' for none.", group=_COLUMNS)
    ] = None,
    box_column: Annotated[
        str | None,
        option("NAME", "The column of boxes, four joined by commas, or ''. For YOLO: 2, 3 or polygon.", group=_COLUMNS),
    ] = None,
    span_column: Annotated[
        str | None, option("NAME", "The column of each box's character offsets.", group=_COLUMNS)
    ] = None,
    phrase_column: Annotated[
        str | None, option("NAME", "The column of each box's words or category.", group=_COLUMNS)
    ] = None,
    label_column: Annotated[
        str | None, option("NAME", "The column of classes, or '' for none.", group=_COLUMNS)
    ] = None,
    question: Annotated[
        str | None, option("TEMPLATE", "Make each row a question: words, with columns between braces.", group=_COLUMNS)
    ] = None,
    answer: Annotated[
        str | None, option("NAME", "The column of its answer, or of its accepted answers.", group=_COLUMNS)
    ] = None,
    ignore_fields: Annotated[
        str | None, option("NAME,...", "Go without these fields of rows, turns or boxes.", group=_SOURCE)
    ] = None,
    class_names: Annotated[
        str | None, option("A,B,...", "Names for the categories 0, 1, ..., or a file of them.", group=_COLUMNS)
    ] = None,
    box_format: Annotated[
        str | None,
        option("FORMAT", "xyxy, xywh, cxcywh or yxyx, in pixels or with -fraction or -1000; or voc.", group=_BOXES),
    ] = None,
    box_style: Annotated[
        str | None, option("NAME", "How boxes are written in conversations' text, such as qwen2-vl.", group=_BOXES)
    ] = None,
    box_pixels: Annotated[
        int | None, option("N", "qwen2.5-vl's pixels are of images resized for this max_pixels.", group=_BOXES)
    ] = None,
    box_frame: Annotated[
        str | None, option("FRAME", "upright or stored: what boxes refer to on an EXIF-rotated image.", group=_BOXES)
    ] = None,
    stretched: Annotated[
        bool, switch("--stretched", "Images were stretched from their stated size.", group=_BOXES)
    ] = False,
    drop_bad_boxes: Annotated[
        bool, switch("--drop-bad-boxes", "Leave out a bad box, not its sample.", group=_BOXES)
    ] = False,
    first_mention: Annotated[
        bool, switch("--first-mention", "Tie a box to the first place of a repeated phrase.", group=_BOXES)
    ] = False,
    keep_crowds: Annotated[bool, switch("--keep-crowds", "Keep COCO's crowd boxes.", group=_BOXES)] = False,
    members: Annotated[
        str | None, option("FIELD,...", "The members to keep from existing shards.", group=_SOURCE)
    ] = None,
    image_format: Annotated[
        str | None,
        option("FORMAT", "jpg, png, webp or keep.  [default: jpg; keep for shards and lossless images]", group=_IMAGES),
    ] = None,
    quality: Annotated[
        int | None, option("1..100", "Re-encode at this quality.  [otherwise 95 where needed]", group=_IMAGES)
    ] = None,
    resize: Annotated[int | None, option("PIXELS", "Shrink media to this short side.", group=_IMAGES)] = None,
    resize_long: Annotated[int | None, option("PIXELS", "Shrink media to this long side.", group=_IMAGES)] = None,
    video_fps: Annotated[
        float | None, option("N", "Keep N frames a second of videos, in a form that is cheap to decode.", group=_IMAGES)
    ] = None,
    decode_all: Annotated[
        bool, switch("--decode-all", "Decode even the JPEGs that pass through.", group=_IMAGES)
    ] = False,
    transform: Annotated[
        str | None, option("MODULE:F", "Your function of (sample, rng), which gives a sample or None.", group=_CHOOSING)
    ] = None,
    min_side: Annotated[int | None, option("PIXELS", "Leave out images with a shorter side.", group=_CHOOSING)] = None,
    max_aspect: Annotated[float | None, option("RATIO", "Leave out longer or taller shapes.", group=_CHOOSING)] = None,
    min_caption: Annotated[int | None, option("CHARS", "Leave out shorter captions.", group=_CHOOSING)] = None,
    max_caption: Annotated[int | None, option("CHARS", "Leave out longer captions.", group=_CHOOSING)] = None,
    captions: Annotated[
        str,
        option(
            "all|first|list",
            "A sample for each of an image's captions, for its first, or one with them all.",
            group=_CHOOSING,
        ),
    ] = "all",
    dedupe: Annotated[bool, switch("--dedupe", "Keep one sample of each image and caption.", group=_CHOOSING)] = False,
    shuffle: Annotated[bool, switch("--shuffle", "Shuffle across all shards.", group=_CHOOSING)] = False,
    seed: Annotated[int, option("N", "For --shuffle and --transform.", group=_CHOOSING)] = 0,
    limit: Annotated[int | None, option("N", "Write only N samples.", "--limit", "-n", group=_CHOOSING)] = None,
    eval_mod: Annotated[
        int | None, option("M", "Write OUT/train and OUT/eval, with 1 image in M in eval.", group=_SPLITS)
    ] = None,
    hash: Annotated[str, option("KIND", "pixels, or png-md5 for PixelModel's splits.", group=_SPLITS)] = "pixels",
    near: Annotated[
        bool | None,
        switch(
            "--near/--no-near",
            "Keep resized and recompressed copies on one side.  [default: near, except with png-md5]",
            group=_SPLITS,
        ),
    ] = None,
    max_train: Annotated[int | None, option("N", "Cap the train side.", group=_SPLITS)] = None,
    max_eval: Annotated[int | None, option("N", "Cap the eval side.", group=_SPLITS)] = None,
    logits: Annotated[bool, switch("--logits", "Add logits.pyd, for CoVLM's own loader.", group=_SHARDS)] = False,
    tensors: Annotated[bool, switch("--tensors", "Store boxes and logits as torch tensors.", group=_SHARDS)] = False,
    shard_samples: Annotated[int, option("N", "Most samples in a shard.", group=_SHARDS)] = SHARD_SAMPLES,
    shard_size: Annotated[
        int,
        option(
            "SIZE",
            f"Most bytes in a shard.  [default: {SHARD_BYTES // 10**6}MB]",
            parser=parse_bytes,
            show_default=False,
            group=_SHARDS,
        ),
    ] = SHARD_BYTES,
    workers: Annotated[int | None, option("N", "Parallel workers.  [default: one for each core, up to 16]")] = None,
    cluster: Annotated[str | None, option("ADDRESS", "Run on this Dask scheduler's workers.")] = None,
    work_dir: Annotated[str | None, option("DIR", "Scratch space for a remote OUT.  [default: the cache]")] = None,
    overwrite: options.Overwrite = False,
    append: Annotated[bool, switch("--append", "Add the samples that the set in OUT lacks, as new shards.")] = False,
    strict: Annotated[bool, switch("--strict", "Stop at the first rejected row.")] = False,
    dry_run: Annotated[bool, switch("--dry-run", "Check and count, but write nothing.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Turn images and their annotations into shards. After an interruption, the same command finishes the job.

    Example: wdspipe convert coco/annotations/captions_val2017.json shards/coco

    Example: wdspipe convert rows.jsonl shards/mine --images photos --box-format xyxy
    """
    settings = {name: value for name, value in locals().items() if name != "as_json"}
    with _progress() as progress:
        report = pipeline.convert(**settings, progress=progress)
    if as_json:
        print_json(report.to_json())
    else:
        _print_summary(report, None if dry_run else out)
    print_rejected(report.examples)


def _print_summary(report: Report, out: str | None) -> None:
    made = f"{counted(report.samples, 'sample')} in {counted(report.shards, 'shard')} ({format_bytes(report.size)})"
    sides = ", ".join(f"{side}: {count:,}" for side, count in report.sides.items())
    print_written(made, out, f"layout: {report.layout}", sides, reused=report.reused)
    if report.first_samples:
        print("Read as")
    for sample in report.first_samples:
        _print_sample(sample)
    if report.assumed:
        print(styled("Assumed", "yellow"))
    for sentence in report.assumed:
        print(f"  {plain(sentence)}")
    if report.unread:
        print(styled("Columns that no task reads", "yellow"))
        print(f"  {plain(', '.join(report.unread))}")
    print_counts("Stored, but skipped by ModelInputs, for having", report.not_for_models)
    print_counts("Rejected", report.rejected, "row", listed_in=report.rejected_file)
    print_counts("Filtered out", report.filtered, "row")
    print_counts("Left out", report.left_out)
    unused: Counter[str] = Counter()
    for suffix, count in report.unused.items():
        names = report.unused_examples.get(suffix, [])
        unused[f"{suffix}: {', '.join(names)}{', ...' if count > len(names) else ''}"] = count
    print_counts("Left unused", unused, "file")
    print_counts("Notes", report.notes)


def _print_sample(sample: dict[str, Any]) -> None:
    """One of `Report.first_samples`: a heading, then a line for each thing that a task would read."""
    image = (
        ", ".join(filter(None, [sample.get("image"), "{} x {}".format(*sample["size"])])) if "size" in sample else ""
    )
    several = counted(sample["images"], "image") if sample.get("images", 0) > 1 else ""
    heading = "  ".join(filter(None, [image, several, f"({', '.join(sample['members'])})"]))
    print(f"  {styled(sample['key'], bold=True)}  {plain(heading)}")
    lines = [("video", video) for video in sample.get("videos", ())]
    lines += [("caption", sample["caption"] or "(empty)")] if "caption" in sample else []
    if "cls" in sample:
        lines.append(("class", sample["cls"] + (f" ({sample['class']})" if sample["class"] else "")))
    lines += sample.get("turns", [])
    if more := sample.get("turn_count", 0) - len(sample.get("turns", [])):
        lines.append(("", f"and {counted(more, 'more turn')}"))
    for phrase, (left, top, right, bottom) in sample.get("boxes", []):
        lines.append(("box", f'({left}, {top}) to ({right}, {bottom})  "{phrase}"'))
    if more := sample.get("box_count", 0) - len(sample.get("boxes", [])):
        lines.append(("", f"and {more:,} more"))
    if "point_count" in sample:
        lines.append(("points", f"{sample['point_count']:,} for {sample['pointed']}"))
    if "problem" in sample:
        lines.append(("problem", sample["problem"]))
    room = max(shutil.get_terminal_size((120, 24)).columns - 15, 40)
    for label, text in lines:
        text = plain(" ".join(text.splitlines()))
        print(f"    {styled(f'{label:<9}', dim=True)}  {text if len(text) <= room else text[: room - 3] + '...'}")


@contextmanager
def _progress() -> Iterator[OnProgress | None]:
    """Two bars: records read and samples written."""
    with progress_bars() as bars:
        if bars is None:
            yield None
            return
        tasks = {"records": bars.add_task("read", total=None), "samples": bars.add_task("written", total=None)}
        yield lambda kind, done, total: bars.update(tasks[kind], completed=done, total=total)
