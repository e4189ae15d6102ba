"""`wdspipe ls`"""

import shutil
import sys
from collections.abc import Iterable, Iterator
from itertools import islice, starmap

from wdspipe.cli import options
from wdspipe.cli.options import switch
from wdspipe.cli.printing import format_bytes, plain
from wdspipe.inspect.choosing import Filter, Placed, passing
from wdspipe.inspect.shown import shown_text
from wdspipe.samples.members import members, sample_size, size_of
from wdspipe.samples.sample import Sample
from wdspipe.shards.finding.locate import locate
from wdspipe.storage.access import Storage

_MOST_NAMED_MEMBERS = 8
_LINES_TOGETHER = 64


@options.with_options(chosen=options.filters)
def ls(
    chosen: Filter,
    shards: list[str] = options.SHARDS,
    limit: int | None = options.LIMIT,
    keys_only: bool = switch("--keys-only", "Print only the keys."),
    as_json: bool = options.AS_JSON,
) -> None:
    """List samples: position, key, size, members and caption.

    Example: wdspipe ls shards/demo --caption 'red|blue' --min-size 2kB
    """
    samples = islice(passing(locate(shards, Storage(skip_missing=True)), chosen), limit)
    if as_json:
        _print_json(samples)
        return
    if keys_only:
        lines: Iterator[str] = (plain(sample["__key__"]) + "\n" for _, sample in samples)
    elif sys.stdout.isatty():
        lines = _aligned(starmap(_columns, samples))
    else:
        lines = ("\t".join(_columns(*placed)) + "\n" for placed in samples)
    # Lines go to a pipe in batches, even where Python has been told not to buffer.
    while batch := "".join(islice(lines, 1 if sys.stdout.isatty() else _LINES_TOGETHER)):
        sys.stdout.write(batch)


def _columns(position: int, sample: Sample) -> list[str]:
    held = members(sample)
    names = " ".join(islice(held, _MOST_NAMED_MEMBERS)) + (" ..." if len(held) > _MOST_NAMED_MEMBERS else "")
    size = format_bytes(sample_size(sample))
    caption = (shown_text(sample) or "").strip()
    return [str(position), plain(sample["__key__"]), size, plain(names), plain(caption)]


def _aligned(lines: Iterable[list[str]]) -> Iterator[str]:
    """Columns widen as they must, so that lines can come at once. Captions are cut to the terminal."""
    from rich.cells import cell_len, set_cell_size

    width = shutil.get_terminal_size().columns
    key_width = names_width = 0
    for position, key, size, names, caption in lines:
        key_width, names_width = max(key_width, cell_len(key)), max(names_width, cell_len(names))
        start = f"{position:>6}  {set_cell_size(key, key_width)}  {size:>9}  {set_cell_size(names, names_width)}  "
        room = max(width - cell_len(start), 20)
        yield start + (caption if cell_len(caption) <= room else set_cell_size(caption, room - 1) + "…") + "\n"


def _print_json(samples: Iterable[Placed]) -> None:
    """One array, written as it goes."""
    from wdspipe.curate.results import write_json

    def row(position: int, sample: Sample) -> list[object]:
        sizes = {suffix: size_of(value) for suffix, value in members(sample).items()}
        return [position, sample["__key__"], sample["__url__"], sizes, shown_text(sample)]

    write_json(["position", "key", "shard", "members", "caption"], starmap(row, samples), sys.stdout)
