"""`wdspipe select`"""

from pathlib import Path

from wdspipe.cli import jobs, options
from wdspipe.cli.options import argument, option, switch
from wdspipe.cli.printing import counted, print_counts, print_json, print_written
from wdspipe.curate.selecting import Criteria, select_samples


def select(
    shards: list[str] = options.SHARDS,
    out: str = argument("OUT", "The file to write, as in good.selection."),
    where: str | None = option("SQL", "Only samples for which this holds: 'width >= 256'."),
    joins: list[Path] | None = jobs.JOINS,
    predictions: Path | None = option(
        "FILE", "A model's answers, scores or losses, for --where. The selection holds none."
    ),
    keys: list[Path] | None = option("FILE", "Only these keys: one on each line, or a table's column key. Repeatable."),
    exclude: list[Path] | None = option("FILE", "None of these keys. Repeatable."),
    drop_near_duplicates: bool = switch(
        "--drop-near-duplicates", "Of images that look the same, keep the largest, with its captions."
    ),
    against: list[str] | None = option("SHARDS", "Leave out near copies of this set's images."),
    encoding: str | None = jobs.ENCODING,
    overwrite: bool = options.OVERWRITE,
    workers: int | None = options.WORKERS,
    cluster: str | None = jobs.CLUSTER,
    as_json: bool = options.AS_JSON,
) -> None:
    """Choose samples without copying them.

    The selection is a small file that serves wherever SHARDS does. Joined columns reach the task, and a column
    called caption replaces the caption. `wdspipe convert SELECTION OUT` makes shards of it.

    Example: wdspipe select shards/demo busy.selection --where "boxes >= 3"
    """
    criteria = Criteria(
        predictions=predictions,
        joins=joins or (),
        keys=keys or (),
        exclude=exclude or (),
        where=where,
        against=against or (),
        drop_near_duplicates=drop_near_duplicates,
        encoding=encoding,
    )
    done = select_samples(shards, out, criteria, jobs.work_of(workers, cluster), overwrite=overwrite)
    if as_json:
        files = [{"file": str(match.path), "rows": match.rows, "matched": match.matched} for match in done.matches]
        counts = {"samples": done.samples, "chosen": len(done.chosen), "lost_boxes": done.lost_boxes}
        print_json(counts | {"further_captions": done.further_captions, "left_out": done.left_out, "files": files})
        return
    lost = f"boxes go with the old caption: {counted(done.lost_boxes, 'sample')} lost theirs" if done.lost_boxes else ""
    further = f"an image that stays keeps all its captions: {counted(done.further_captions, 'sample')} beyond the first"
    made = f"a selection of {len(done.chosen):,} of {counted(done.samples, 'sample')}"
    print_written(made, out, *map(jobs.describe_match, done.matches), lost, further if done.further_captions else "")
    print_counts("Left out", done.left_out, "sample")
