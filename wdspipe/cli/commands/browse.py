"""`wdspipe browse`"""

from contextlib import suppress
from pathlib import Path

from wdspipe.cli import jobs, options
from wdspipe.cli.options import option
from wdspipe.cli.printing import counted
from wdspipe.curate.browser.server import USUAL_PORT, browser_for
from wdspipe.curate.joining import JoinedFiles
from wdspipe.curate.predictions import Reading


def browse(
    shards: list[str] = options.SHARDS,
    predictions: Path | None = option("FILE", "Show the answers of `predict`, or of `score -o`, beside the truth."),
    joins: list[Path] | None = jobs.JOINS,
    box_style: str | None = option("NAME", "How to read boxes in predictions that are only text."),
    processor: str | None = option("NAME", "The processor that made the prompts of those."),
    encoding: str | None = jobs.ENCODING,
    port: int | None = option("N", f"The port on 127.0.0.1.  [default: {USUAL_PORT}, or a free one]", min=0, max=65535),
    workers: int | None = options.WORKERS,
    cluster: str | None = jobs.CLUSTER,
) -> None:
    """Search, filter and tag samples in a web page.

    It prints a link, and serves this machine only, until Ctrl-C.

    Example: wdspipe browse shards/demo
    """
    files, reading = JoinedFiles(joins or (), encoding, predictions), Reading.named(box_style, processor)
    work = jobs.work_of(workers, cluster)
    with browser_for(shards, files, reading, work, port) as browser, suppress(KeyboardInterrupt):
        joiner = browser.answers.views.joiner
        jobs.print_matches(joiner.matches)
        samples = sum(file.readable for file in joiner.table.files)
        print(f"Browse {counted(samples, 'sample')} at {browser.link}", flush=True)
        browser.serve_forever()
