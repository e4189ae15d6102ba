"""Output that keeps users' text as text: results on stdout, progress and errors on stderr.

Rich is imported only for progress bars and wide letters. Loading it, or any library of tables, slows a short command.
"""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import typer
from humanize import naturalsize

from wdspipe.inspect.text import plain as plain
from wdspipe.storage import urls

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")


def silence_stdout() -> None:
    """For when the reader has gone, as under `| head`: what is still to be written goes nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def has_colour() -> bool:
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return not os.environ.get("NO_COLOR") and bool(is_terminal or os.environ.get("FORCE_COLOR"))


def styled(text: object, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    """`plain` text, in a style where stdout can show one. `colour` is a name, or `#rrggbb`."""
    if not has_colour():
        return plain(text)
    shade: str | int | None = colour
    if colour and colour.startswith("#"):  # The nearest of the 256 colours that every terminal has.
        red, green, blue = (max(level - 35, 0) // 40 for level in bytes.fromhex(colour[1:]))
        shade = 16 + 36 * red + 6 * green + blue
    return typer.style(plain(text), fg=shade, bold=bold or None, dim=dim or None)


def _width_of(text: str) -> int:
    """In a terminal's cells, of which a style takes none."""
    text = re.sub("\x1b\\[[0-9;]*m", "", text)
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _padded(text: str, width: int, side: str) -> str:
    return f"{text:{side}{max(width + len(text) - _width_of(text), 1)}}"


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2), flush=True)


def print_table(lines: Sequence[Sequence[str]], alignment: str, heading: Sequence[str] = ()) -> None:
    """Cells of plain or styled text in columns, each aligned by its "<" or ">". Nothing is cut to fit the terminal."""
    table = [heading, *lines] if heading else lines
    widths = [max(map(_width_of, column)) for column in zip(*table, strict=True)]
    for line in table:
        text = "  ".join(map(_padded, line, widths, alignment)).rstrip()
        print(styled(text, dim=True) if line is heading else text)


def format_bytes(size: float) -> str:
    return naturalsize(size)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def print_written(made: str, out: str | None, *details: str, reused: int = 0) -> None:
    """The head of a closing summary. Without `out`, that of a dry run."""
    print(f"Would write {made}" if out is None else f"Wrote {made} to {plain(urls.redact(out))}")
    for detail in filter(None, details):
        print(f"  {plain(detail)}")
    if reused:
        print(f"  already finished by an earlier job: {counted(reused, 'shard')}")


def print_counts(title: str, counts: Counter[str], noun: str = "", *, listed_in: str | None = None) -> None:
    """Reasons by falling count, if there are any. With a noun, the title gives their total."""
    if not counts:
        return
    total = f" {counted(counts.total(), noun)}" if noun else ""
    print(title + total + (f", listed in {plain(listed_in)}" if listed_in else ""))
    width = len(f"{max(counts.values()):,}")
    for reason, count in counts.most_common():
        print(f"  {count:>{width},}  {plain(reason)}")


def print_rejected(examples: Iterable[str]) -> None:
    for example in examples:
        print(f"rejected: {plain(example)}", file=sys.stderr)


@contextmanager
def progress_bars() -> Iterator["Progress | None"]:
    """A place for bars on stderr, when that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    console = Console(stderr=True, color_system=colours, markup=False, emoji=False, highlight=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        yield bars


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """One bar. Gives the function that advances it."""
    with progress_bars() as bars:
        if bars is None:
            yield lambda count: None
            return
        task = bars.add_task(description, total=total)
        yield lambda count: bars.advance(task, count)


def counting(items: Iterable[T], advance: Callable[[int], None]) -> Iterator[T]:
    for item in items:
        advance(1)
        yield item


def format_share(fraction: float) -> str:
    """Only all is 100%, and only none is 0%."""
    return f"{fraction:.0%}" if fraction in (0, 1) else f"{min(max(fraction, 0.001), 0.999):.1%}"
