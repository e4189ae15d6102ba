"""`wdspipe info`"""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from wdspipe.cli import options
from wdspipe.cli.options import option, switch
from wdspipe.cli.printing import counted, format_bytes, format_share, plain, print_json, print_table, progress
from wdspipe.inspect.info.summary import Summary, summarize
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.shard import Shard
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import write_atomically

if TYPE_CHECKING:
    from wdspipe.inspect.training import Reader
    from wdspipe.loading.mix import ListedSource

logger = logging.getLogger("wdspipe")

_MOST_FIELDS = 40


@options.with_options(reader=options.rows)
def info(
    reader: "Reader | None",
    shards: options.ShardsOrMixArgument,
    stats: Annotated[bool, switch("--stats", "Add distributions, and the commonest phrases and classes.")] = False,
    card: Annotated[Path | None, option("FILE", "Write all this as a data card in Markdown.")] = None,
    max_samples: Annotated[int, option("N", "Most samples to measure.", min=1)] = 2048,
    exact: Annotated[bool, switch("--exact", "Read all that it takes, and estimate nothing.")] = False,
    as_json: options.AsJson = False,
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
            from wdspipe.cli.statistics import data_card, measure_set, print_statistics
            from wdspipe.loading.mix import ListedSource

            training = reader.training_of(source or ListedSource(shards)) if reader else None
            statistics = measure_set(found, summary, None if exact else max_samples, training)
            cards.append(data_card(name, summary, statistics))
        amount = _amount(source) if source else {}
        described[name] = amount | asdict(summary) | ({"statistics": asdict(statistics)} if statistics else {})
        if not as_json:
            for field, value in amount.items():
                print(("\n" if len(described) > 1 else "") + f"{plain(name)} ({field} {value})")
            _print_summary(summary)
            if statistics:
                print_statistics(statistics, summary)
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
        logger.warning("%s", damage)
    return summary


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
        fields = [
            [plain(suffix), f"{summary.about('fields')}{count:,}", format_share(count / max(summary.samples, 1))]
            for suffix, count in summary.fields.items()
            if suffix in commonest
        ]
        print()
        print_table(fields, "<>>", ["field", "samples", "coverage"])
    if len(summary.fields) > _MOST_FIELDS:
        print(f"and {len(summary.fields) - _MOST_FIELDS:,} rarer fields; `wdspipe verify` finds dots in names")
    if set(summary.estimated) - {"statistics"}:
        print(
            f"\nEstimated from {summary.shards_read:,} of {counted(summary.shards, 'shard')}; --exact reads them all."
        )
