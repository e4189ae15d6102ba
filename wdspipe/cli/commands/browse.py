"""`wdspipe browse`"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from wdspipe.cli import jobs, options
from wdspipe.cli.options import option
from wdspipe.cli.printing import counted
from wdspipe.curate.browser.additions import Files, added
from wdspipe.curate.browser.server import USUAL_PORT, Browser
from wdspipe.curate.table import build_table
from wdspipe.shards.finding.locate import locate


def browse(
    shards: options.ShardsArgument,
    predictions: Annotated[
        Path | None, option("FILE", "Show the answers of `predict`, or of `score -o`, beside the truth.")
    ] = None,
    joins: jobs.Joins = None,
    box_style: Annotated[str | None, option("NAME", "How to read boxes in predictions that are only text.")] = None,
    processor: Annotated[str | None, option("NAME", "The processor that made the prompts of those.")] = None,
    encoding: jobs.Encoding = None,
    port: Annotated[
        int | None, option("N", f"The port on 127.0.0.1.  [default: {USUAL_PORT}, or a free one]", min=0, max=65535)
    ] = None,
    workers: options.WorkerCount = None,
    cluster: jobs.Cluster = None,
) -> None:
    """Search, filter and tag samples in a web page.

    It prints a link, and serves this machine only, until Ctrl-C.

    Example: wdspipe browse shards/demo
    """
    work = jobs.work_of(workers, cluster)
    table = build_table(locate(shards), work)
    files = Files(
        predictions=predictions, joins=joins or (), encoding=encoding, box_style=box_style, processor=processor
    )
    with (
        added(table, files) as additions,
        Browser(table, additions, shards, work, port) as browser,
        suppress(KeyboardInterrupt),
    ):
        jobs.print_matches(additions.matches)
        print(f"Browse {counted(sum(file.samples for file in table.files), 'sample')} at {browser.link}", flush=True)
        browser.serve_forever()
