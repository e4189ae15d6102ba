"""What `wdspipe info --stats` measures and prints. It is imported on request, so that the rest starts quickly."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from wdspipe.cli.printing import counted, counting, format_bytes, format_share, plain, print_table, progress
from wdspipe.inspect.choosing import passing
from wdspipe.inspect.info.distributions import NAMES, Statistics, measure, some_samples
from wdspipe.inspect.info.summary import Summary
from wdspipe.inspect.text import shortened
from wdspipe.shards.shard import Shard

if TYPE_CHECKING:
    from wdspipe.inspect.training import Training

_HEADING = ["", "min", "5%", "median", "mean", "95%", "max", ""]
_COMMONEST_PRINTED = 8
_BARS = " ▁▂▃▄▅▆▇█"


def measure_set(shards: Sequence[Shard], summary: Summary, most: int | None, training: "Training | None") -> Statistics:
    count = summary.samples if most is None else min(most, summary.samples)
    is_estimate = count < summary.samples or "samples" in summary.estimated
    if is_estimate:
        summary.estimated.append("statistics")
    with progress("samples", count) as advance:
        samples = some_samples(shards, count) if is_estimate else (sample for _, sample in passing(shards))
        return measure(counting(samples, advance), training, shards)


def print_statistics(statistics: Statistics, summary: Summary) -> None:
    lines = _distribution_lines(statistics)
    print()
    if lines:
        print_table(lines, "<>>>>>><", _HEADING)
        print()
    if formats := statistics.image_formats:
        total = sum(formats.values())
        print("Images:", ", ".join(f"{format_share(count / total)} {name}" for name, count in formats.items()))
    for title, counts in (("Phrases", statistics.phrases), ("Classes", statistics.classes)):
        if shares := _shares(counts, statistics.samples)[:_COMMONEST_PRINTED]:
            print(f"{title}:", ", ".join(f"{share} {name}" for name, share in shares))
    if packing := statistics.packing:
        print(
            f"Rows of {packing.max_length:,} tokens: {format_share(packing.fill)} full, with "
            f"{packing.samples_per_row:.2f} samples each; {format_share(packing.cut)} of samples are longer than a row"
        )
    for reason, count in statistics.skipped.items():
        print(f"A loader would skip {format_share(count / statistics.samples)} of samples: {plain(reason)}")
    if "statistics" in summary.estimated:
        print(f"Estimated from {counted(statistics.samples, 'sample')}; --exact measures them all.")


def data_card(name: str, summary: Summary, statistics: Statistics) -> str:
    """A description of the set in Markdown."""
    size = f", {summary.about('bytes')}{format_bytes(summary.bytes)}" if summary.bytes is not None else ""
    total = (
        f"{summary.about('samples')}{counted(summary.samples, 'sample')} in {counted(summary.shards, 'shard')}{size}."
    )
    if "statistics" in summary.estimated:
        total += f" Distributions and shares are estimated from {counted(statistics.samples, 'sample')}."
    members = [
        [suffix, f"{summary.about('fields')}{count:,}", format_share(count / max(summary.samples, 1))]
        for suffix, count in summary.fields.items()
    ]
    sections = {
        "Members": (["member", "samples", "coverage"], members),
        "Distributions": (_HEADING, _distribution_lines(statistics)),
        "Image formats": (
            ["format", "images"],
            _shares(statistics.image_formats, sum(statistics.image_formats.values())),
        ),
        "Commonest phrases": (["phrase", "samples"], _shares(statistics.phrases, statistics.samples)),
        "Commonest classes": (["class", "samples"], _shares(statistics.classes, statistics.samples)),
    }
    paragraphs = [f"# {_as_markdown(name)}", total[0].upper() + total[1:]]
    for title, (heading, lines) in sections.items():
        if lines:
            rows = [heading, ["---"] * len(heading), *([_as_markdown(first), *rest] for first, *rest in lines)]
            paragraphs += [f"## {title}", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    return "\n\n".join(paragraphs) + "\n"


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$!#]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", plain(text))


def _distribution_lines(statistics: Statistics) -> list[list[str]]:
    named = [(NAMES[name], it) for name, it in statistics.distributions.items()]
    named += [(f"field {shortened(plain(name), 30)}", it) for name, it in statistics.numeric_fields.items()]
    return [
        [name, *map(_number, (it.min, it.p5, it.median, it.mean, it.p95, it.max)), _histogram(it.histogram)]
        for name, it in named
    ]


def _shares(counts: dict[str, int], total: int) -> list[list[str]]:
    return [[shortened(plain(name), 40), format_share(count / total)] for name, count in counts.items()]


def _number(value: float) -> str:
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"


def _histogram(counts: list[int]) -> str:
    return "".join(_BARS[-(-count * (len(_BARS) - 1) // max(counts))] for count in counts)
