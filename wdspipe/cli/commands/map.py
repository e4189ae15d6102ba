"""`wdspipe map`"""

from wdspipe.cli import jobs, options
from wdspipe.cli.options import argument, option
from wdspipe.cli.printing import progress
from wdspipe.predict.mapping import map_shards


def map(
    shards: list[str] = options.SHARDS,
    function: str = argument("MODULE:F", "f(samples) gives a dict of columns for each."),
    out: str = jobs.ROWS_FILE,
    batch_size: int = option("N", "Samples in each call.", default=32, min=1),
    workers: int = option("N", "Processes, each with its own copy of F.", default=1, min=1),
    cluster: str | None = jobs.CLUSTER,
    overwrite: bool = options.OVERWRITE,
    strict: bool = options.STRICT,
    as_json: bool = options.AS_JSON,
) -> None:
    """Run your function over all samples, and write a file for --join.

    A class is made once in each worker, and then called. After a kill or some failures, the same command does what is
    missing. For several GPUs, start it with `torchrun --nproc-per-node 8 -m wdspipe map ...`.

    Example: wdspipe map shards/demo mine:sharpness -o sharpness.jsonl --workers 8
    """
    report = map_shards(
        shards,
        function,
        out,
        batch_size=batch_size,
        workers=workers,
        cluster=cluster,
        overwrite=overwrite,
        strict=strict,
        progress=progress,
    )
    jobs.print_mapped(report, out, as_json)
