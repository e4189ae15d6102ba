"""`wdspipe export`"""

from typing import Literal

from wdspipe.cli import jobs, options
from wdspipe.cli.options import argument, option
from wdspipe.cli.printing import counted, plain, print_counts, print_json, print_rejected
from wdspipe.errors import UsageError
from wdspipe.export.arrays import ExportSettings, export_arrays
from wdspipe.export.boxes import export_boxes
from wdspipe.export.output import Export
from wdspipe.export.parquet import export_parquet
from wdspipe.storage import urls

_NPZ = "Arrays"


def export(
    shards: list[str] = options.SHARDS,
    out: str = argument("OUT", "A folder, or a store."),
    layout: Literal["npz", "coco", "yolo", "parquet"] = option(
        "npz|coco|yolo|parquet", "What to write.", "--format", default="npz"
    ),
    store_size: int = option("PIXELS", "The side of the train images.", default=ExportSettings.store_size, group=_NPZ),
    eval_size: int = option("PIXELS", "The side of the eval images.", default=ExportSettings.eval_size, group=_NPZ),
    max_tokens: int = option(
        "N", "Captions are cut or padded to this many words.", default=ExportSettings.max_tokens, group=_NPZ
    ),
    vocab_size: list[int] | None = option("N", "Most entries. Repeat it for more files.  [default: 8192]", group=_NPZ),
    workers: int | None = options.WORKERS,
    overwrite: bool = options.OVERWRITE,
    strict: bool = options.STRICT,
    as_json: bool = options.AS_JSON,
) -> None:
    """Write shards as NumPy arrays, COCO, YOLO or parquet.

    SHARDS may be a folder with train/ and eval/, as `convert --eval-mod` writes. Any other shards are the train side.

    Example: wdspipe export shards/demo demo-coco --format coco
    """
    sizes = vocab_size or ExportSettings.vocab_sizes
    settings = ExportSettings(store_size=store_size, eval_size=eval_size, max_tokens=max_tokens, vocab_sizes=sizes)
    if layout != "npz" and settings != ExportSettings():
        raise UsageError("--store-size, --eval-size, --max-tokens and --vocab-size are only for --format npz")
    job = Export(shards, out, jobs.work_of(workers), strict, overwrite)
    if layout == "npz":
        report = export_arrays(job, settings)
    else:
        report = export_parquet(job) if layout == "parquet" else export_boxes(job, layout)
    print_rejected(report.examples)
    if as_json:
        print_json(vars(report))
        return
    print(f"Wrote to {plain(urls.redact(out))}")
    for side, count in report.samples.items():
        print(f"  {side}{'.npz' if layout == 'npz' else ''}: {counted(count, 'sample')}")
    for name, count in report.vocabularies.items():
        print(f"  {name}: {count:,} entries")
    print_counts("Notes", report.notes)
    print_counts("Rejected", report.rejected, "sample")
