"""`wdspipe convert`."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from inspect import Parameter, Signature, signature
from typing import Any

from wdspipe.cli import options
from wdspipe.cli.options import argument, option, parse_bytes, switch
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
from wdspipe.convert.settings import Settings
from wdspipe.shards.tar.writer import SHARD_BYTES
from wdspipe.shards.writing.jobs import flag
from wdspipe.sources.base import GROUPS
from wdspipe.sources.detect import LAYOUTS

_NAMES = {"limit": ("--limit", "-n"), "near": ("--near/--no-near",)}
_TYPED_AS = {"images": list[str] | None} | dict.fromkeys(["ignore_fields", "class_names", "members", "transform"], str)
"""Where Python takes more than one can type."""


def _parameter(setting: Field[Any]) -> Parameter:
    """One of the `Settings` as Typer is to see it."""
    name, about = setting.name, setting.metadata
    text = about["help"].replace("LAYOUTS", ", ".join(sorted(LAYOUTS)))
    default = None if name in _TYPED_AS else setting.default
    declared = option(about["metavar"], text, *_NAMES.get(name, [flag(name)]), default=default, group=about["group"])
    if name == "shard_size":
        declared.parser, declared.show_default = parse_bytes, False
        declared.help += f"  [default: {SHARD_BYTES // 10**6}MB]"
    return Parameter(
        name, Parameter.POSITIONAL_OR_KEYWORD, default=declared, annotation=_TYPED_AS.get(name, setting.type)
    )


def _with_settings(verb: Callable[..., None]) -> Callable[..., None]:
    """Put an option for each of the `Settings` after the verb's two arguments, in place of its `**settings`."""
    source, out, *own, _ = signature(verb).parameters.values()
    settings = [setting for group in GROUPS for setting in fields(Settings) if setting.metadata.get("group") == group]
    verb.__signature__ = Signature([source, out, *map(_parameter, settings), *own])  # type: ignore[attr-defined]
    return verb


@_with_settings
def convert(
    source: str = argument("SOURCE", "An annotation file, a folder, shards, or hf:OWNER/DATASET."),
    out: str | None = argument("OUT", "A new folder, or a store such as s3://bucket/name.", None),
    workers: int | None = option("N", "Parallel workers.  [default: one for each core, up to 16]"),
    cluster: str | None = option("ADDRESS", "Run on this Dask scheduler's workers."),
    work_dir: str | None = option("DIR", "Scratch space for a remote OUT.  [default: the cache]"),
    overwrite: bool = options.OVERWRITE,
    append: bool = switch("--append", "Add the samples that the set in OUT lacks, as new shards."),
    strict: bool = switch("--strict", "Stop at the first rejected row."),
    dry_run: bool = switch("--dry-run", "Check and count, but write nothing."),
    as_json: bool = options.AS_JSON,
    **settings: Any,
) -> None:
    """Turn images and their annotations into shards. After an interruption, the same command finishes the job.

    Example: wdspipe convert coco/annotations/captions_val2017.json shards/coco

    Example: wdspipe convert rows.jsonl shards/mine --images photos --box-format xyxy
    """
    own = {name: value for name, value in locals().items() if name not in ("as_json", "settings")}
    with _progress() as progress:
        report = pipeline.convert(**own, **settings, progress=progress)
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
