"""`wdspipe index`"""

import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import typer

from wdspipe.cli import jobs, options
from wdspipe.cli.options import option, switch
from wdspipe.cli.printing import counted, plain, print_json
from wdspipe.errors import UsageError
from wdspipe.shards.finding.build_index import Outcome, index_shards, save_file_list
from wdspipe.shards.finding.locate import find_shards, recognise
from wdspipe.storage.access import Storage

logger = logging.getLogger("wdspipe")

_WORDS = {"indexed": "indexed", "counted": "only counted", "current": "up to date", "failed": "failed"}


def index(
    shards: list[str] = options.SHARDS,
    workers: int | None = options.WORKERS,
    force: bool = switch("--force", "Also redo indexes that seem up to date."),
    save_list: Path | None = option(
        "FILE.json", "Index nothing, and save the list of files. It then serves as SHARDS."
    ),
    max_files: int | None = option("N", "Save a random sample of at most this many.", min=1),
    seed: int = option("N", "The seed of that sample.", default=0, min=0),
    as_json: bool = options.AS_JSON,
) -> None:
    """Index shards that came without an index. The shards themselves are not changed.

    An index gives exact counts, a true shuffle, quick resuming and checksums. The exit status is 1 if a shard
    is missing or damaged.

    Example: wdspipe index 'cc12m/*.tar'
    """
    if max_files is not None and save_list is None:
        raise UsageError("--max-files needs --save-list")
    if save_list is not None:
        found = find_shards(shards)
        saved = save_file_list(found, save_list, most=max_files, seed=seed)
        if as_json:
            print_json({"list": str(save_list), "files": saved, "files_found": len(found)})
        else:
            print(f"Saved {saved:,} of {counted(len(found), 'file')} in {plain(save_list)}")
        return
    work = jobs.work_of(workers)
    outcomes = index_shards(recognise(find_shards(shards, Storage(skip_missing=True))), work, force=force)
    _report(outcomes, as_json)
    if any(outcome.damage for outcome in outcomes):
        raise typer.Exit(1)


def _report(outcomes: list[Outcome], as_json: bool) -> None:
    for damage in (damage for outcome in outcomes for damage in outcome.damage[:3]):
        logger.warning("%s", damage)
    statuses: Counter[str] = Counter(outcome.status for outcome in outcomes)
    totals = {status: statuses[status] for status in _WORDS}
    samples = sum(outcome.samples or 0 for outcome in outcomes)
    if as_json:
        print_json({"shards": len(outcomes), "samples": samples, **totals, "results": list(map(asdict, outcomes))})
        return
    how_many = ", ".join(f"{count:,} {_WORDS[status]}" for status, count in totals.items() if count)
    print(f"{counted(len(outcomes), 'shard')}, {counted(samples, 'sample')}: {how_many}")
    if totals["counted"]:
        print("Compressed tars and parquet are counted and not indexed; `wdspipe convert` makes indexed shards of them")
    folders = sorted({outcome.folder for outcome in outcomes if outcome.folder})
    if folders:
        others = f" and {counted(len(folders) - 1, 'other folder')}" if folders[1:] else ""
        print(f"Results are in {plain(folders[0])}{others}")
