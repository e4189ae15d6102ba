"""`wdspipe info`"""

import re
from collections.abc import Container
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdspipe.cli import options
from wdspipe.cli.options import option, switch
from wdspipe.cli.printing import counted, counting, format_bytes, format_share, plain, print_json, print_table, progress
from wdspipe.inspect.info.summary import Summary, summarize
from wdspipe.inspect.text import shortened
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.reading import warn
from wdspipe.shards.shard import Shard
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import write_atomically

if TYPE_CHECKING:
    from wdspipe.inspect.info.distributions import Statistics
    from wdspipe.inspect.training import Reader, Training
    from wdspipe.loading.mix import ListedSource

_MOST_FIELDS, _COMMONEST_PRINTED = 40, 8
_HEADING = ["", "min", "5%", "median", "mean", "95%", "max", ""]
_BARS = " ▁▂▃▄▅▆▇█"


@options.with_options(reader=options.rows)
def info(
    reader: "Reader | None",
    shards: list[str] = options.SHARDS_OR_MIX,
    stats: bool = switch("--stats", "Add distributions, and the commonest phrases and classes."),
    card: Path | None = option("FILE", "Write all this as a data card in Markdown."),
    max_samples: int = option("N", "Most samples to measure.", default=2048, min=1),
    exact: bool = switch("--exact", "Read all that it takes, and estimate nothing."),
    as_json: bool = options.AS_JSON,
) -> None:
    """Count shards, samples, bytes and fields, for each source of a mix.

    Example: wdspipe info shards/demo --stats
    """
    mix, described, cards = options.mix_in(shards), {}, []
    for source in [*mix] if mix else [None]:
        found = locate(source.shards if source else shards, Storage(skip_missing=True))
        name = str(source.name) if source else urls.base_name(urls.normalize(shards[0]))
        summary, statistics = _summarize(found, exact), None
        if stats or card or reader:
            training = reader.training_of(source or options.sources_in(shards)[0]) if reader else None
            statistics = _measure(found, summary, None if exact else max_samples, training)
            cards.append(_data_card(name, summary, statistics))
        amount = _amount(source) if source else {}
        described[name] = amount | asdict(summary) | ({"statistics": asdict(statistics)} if statistics else {})
        if not as_json:
            for field, value in amount.items():
                print(("\n" if len(described) > 1 else "") + f"{plain(name)} ({field} {value})")
            _print_summary(summary)
            if statistics:
                _print_statistics(statistics, summary)
    if card:
        card.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(card, "\n".join(cards).encode())
    if as_json:
        print_json({"sources": described} if mix else described[name])


def _amount(source: "ListedSource") -> dict[str, Any]:
    if source.passes is not None:
        return {"passes": source.passes}
    return {"weight": 1 if source.weight is None else source.weight}


def _summarize(shards: list[Shard], exact: bool) -> Summary:
    if all(shard.count is not None and shard.fields is not None for shard in shards):
        summary = summarize(shards, exact=exact)  # A bar would take longer to load than this takes to run.
    else:
        with progress("shards", len(shards)) as advance:
            summary = summarize(shards, exact=exact, advance=advance)
    for damage in summary.damage:
        warn(damage)
    return summary


def _measure(shards: list[Shard], summary: Summary, most: int | None, training: "Training | None") -> "Statistics":
    from wdspipe.inspect.choosing import passing  # These need NumPy, which a mere count does not.
    from wdspipe.inspect.info.distributions import measure, some_samples

    count = summary.samples if most is None else min(most, summary.samples)
    is_estimate = count < summary.samples or "samples" in summary.estimated
    if is_estimate:
        summary.estimated.append("statistics")
    with progress("samples", count) as advance:
        samples = some_samples(shards, count) if is_estimate else (sample for _, sample in passing(shards))
        return measure(counting(samples, advance), training, shards)


def _print_summary(summary: Summary) -> None:
    indexed = {0: "not indexed", summary.shards: "indexed"}.get(summary.indexed_shards)
    figures = [
        ["shards", f"{summary.shards:,}, {indexed or f'{summary.indexed_shards:,} of them indexed'}"],
        ["samples", f"{summary.about('samples')}{summary.samples:,}"],
    ]
    if summary.bytes is not None:
        each = f", {format_bytes(summary.bytes / summary.samples)} a sample" if summary.samples else ""
        figures.append(["size", f"{summary.about('bytes')}{format_bytes(summary.bytes)}{each}"])
    print_table(figures, "<<")
    if summary.fields:
        commonest = set(sorted(summary.fields, key=lambda suffix: -summary.fields[suffix])[:_MOST_FIELDS])
        print()
        print_table(_field_lines(summary, commonest), "<>>", ["field", "samples", "coverage"])
    if len(summary.fields) > _MOST_FIELDS:
        print(f"and {len(summary.fields) - _MOST_FIELDS:,} rarer fields; `wdspipe verify` finds dots in names")
    if set(summary.estimated) - {"statistics"}:
        print(
            f"\nEstimated from {summary.shards_read:,} of {counted(summary.shards, 'shard')}; --exact reads them all."
        )


def _print_statistics(statistics: "Statistics", summary: Summary) -> None:
    lines = _distribution_lines(statistics)
    print()
    if lines:
        print_table(lines, "<>>>>>><", _HEADING)
        print()
    for title, shares in _shares(statistics).items():
        if shares:
            print(f"{title}:", ", ".join(f"{share} {name}" for name, share in shares[:_COMMONEST_PRINTED]))
    if packing := statistics.packing:
        print(
            f"Rows of {packing.max_length:,} tokens: {format_share(packing.fill)} full, with "
            f"{packing.samples_per_row:.2f} samples each; {format_share(packing.cut)} of samples are longer than a row"
        )
    for reason, count in statistics.skipped.items():
        print(f"A loader would skip {format_share(count / statistics.samples)} of samples: {plain(reason)}")
    if "statistics" in summary.estimated:
        print(f"Estimated from {counted(statistics.samples, 'sample')}; --exact measures them all.")


def _data_card(name: str, summary: Summary, statistics: "Statistics") -> str:
    """A description of the set in Markdown."""
    size = f", {summary.about('bytes')}{format_bytes(summary.bytes)}" if summary.bytes is not None else ""
    total = (
        f"{summary.about('samples')}{counted(summary.samples, 'sample')} in {counted(summary.shards, 'shard')}{size}."
    )
    if "statistics" in summary.estimated:
        total += f" Distributions and shares are estimated from {counted(statistics.samples, 'sample')}."
    shares = _shares(statistics)
    sections = {
        "Members": (["member", "samples", "coverage"], _field_lines(summary, summary.fields)),
        "Distributions": (_HEADING, _distribution_lines(statistics)),
        "Image formats": (["format", "images"], shares["Images"]),
        "Commonest phrases": (["phrase", "samples"], shares["Phrases"]),
        "Commonest classes": (["class", "samples"], shares["Classes"]),
    }
    paragraphs = [f"# {_as_markdown(name)}", total[0].upper() + total[1:]]
    for title, (heading, lines) in sections.items():
        if lines:
            rows = [heading, ["---"] * len(heading), *([_as_markdown(first), *rest] for first, *rest in lines)]
            paragraphs += [f"## {title}", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
    return "\n\n".join(paragraphs) + "\n"


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$!#]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", plain(text))


def _field_lines(summary: Summary, wanted: Container[str]) -> list[list[str]]:
    return [
        [plain(suffix), f"{summary.about('fields')}{count:,}", format_share(count / max(summary.samples, 1))]
        for suffix, count in summary.fields.items()
        if suffix in wanted
    ]


def _distribution_lines(statistics: "Statistics") -> list[list[str]]:
    from wdspipe.inspect.info.distributions import NAMES

    named = [(NAMES[name], it) for name, it in statistics.distributions.items()]
    named += [(f"field {shortened(plain(name), 30)}", it) for name, it in statistics.numeric_fields.items()]
    return [
        [name, *map(_number, (it.min, it.p5, it.median, it.mean, it.p95, it.max)), _histogram(it.histogram)]
        for name, it in named
    ]


def _shares(statistics: "Statistics") -> dict[str, list[list[str]]]:
    def lines(counts: dict[str, int], total: int = statistics.samples) -> list[list[str]]:
        return [[shortened(plain(name), 40), format_share(count / total)] for name, count in counts.items()]

    formats = lines(statistics.image_formats, sum(statistics.image_formats.values()))
    return {"Images": formats, "Phrases": lines(statistics.phrases), "Classes": lines(statistics.classes)}


def _number(value: float) -> str:
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1 else f"{value:.2g}"


def _histogram(counts: list[int]) -> str:
    return "".join(_BARS[-(-count * (len(_BARS) - 1) // max(counts))] for count in counts)
