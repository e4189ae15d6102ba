"""`wdspipe plan`"""

from typing import TYPE_CHECKING, Any

from wdspipe.cli import options
from wdspipe.cli.options import option
from wdspipe.cli.printing import counted, format_share, plain, print_json, print_table

if TYPE_CHECKING:
    from wdspipe.inspect.training import Reader


@options.with_options(reader=options.rows)
def plan(
    reader: "Reader | None",
    shards: list[str] = options.SHARDS_OR_MIX,
    batch_size: int = option("N", "Rows in a batch, on each rank.", default=1, min=1),
    ranks: int = option("N", "Data-parallel ranks.", default=1, min=1),
    workers: int = option("N", "The loader's workers, on each rank.", default=0, min=0),
    steps: int | None = option("N", "Plan this many batches of a rank.  [default: an epoch]", min=1),
    mix_by: str = options.MIX_BY,
    seed: int = option("N", "The loader's seed.", default=0, min=0),
    as_json: bool = options.AS_JSON,
) -> None:
    """Say what a run will see: its steps, and each source's samples, tokens and passes.

    Example: wdspipe plan shards/demo --tokenizer gpt2 --batch-size 4

    Example: wdspipe plan mix.json --processor HuggingFaceTB/SmolVLM-256M-Instruct --ranks 8 --steps 10000
    """
    from wdspipe.inspect.training import loader_of

    layout = {"batch_size": batch_size, "num_workers": workers, "world_size": ranks}
    found = loader_of(options.sources_in(shards), reader, mix_by=mix_by, seed=seed, **layout).plan(steps)
    if as_json:
        print_json(found)
    else:
        _print_plan(found, batch_size, has_tokens=reader is not None)


def _print_plan(found: dict[str, Any], batch_size: int, *, has_tokens: bool) -> None:
    about, sources = "about " if found["is_estimate"] else "", found["sources"]
    layout = f"of {counted(batch_size, 'row')} on {counted(found['ranks'], 'rank')}"
    figures = [["steps", f"{found['steps']:,} {layout}"]]
    if found["epoch_steps"] == found["steps"]:
        figures = [["an epoch", f"{about}{counted(found['steps'], 'step')} {layout}"]]
    if found["fill"] is not None:
        figures.append(["rows", f"{about}{format_share(found['fill'])} full"])
    if found["ranks"] > 1 and has_tokens:
        figures.append(["balance", f"the slowest rank has {about}{found['balance']:.2f} times the mean work"])
    print_table(figures, "<<")

    samples = sum(source["samples"] for source in sources.values())
    lines = [_cells(name, source, samples) for name, source in sources.items()]
    heading = [column for column in lines[0] if has_tokens or column not in ("tokens", "learned", "cut")]
    print()
    print_table([[line[column] for column in heading] for line in lines], "<" + ">" * len(heading), heading)
    for name, source in sources.items():
        if skipped := ", ".join(f"{count:,} {reason}" for reason, count in source["skipped"].items()):
            print(f"Skipped in {plain(name)}: {plain(skipped)}")
    if about:
        print("These are estimates, from a sample of each source.")


def _cells(name: str, source: dict[str, Any], all_samples: int) -> dict[str, str]:
    return {
        "source": plain(name),
        "samples": f"{source['samples']:,}",
        "share": format_share(source["samples"] / (all_samples or 1)),
        "tokens": f"{source['tokens']:,}",
        "learned": f"{source['learned_tokens']:,}",
        "passes": f"{source['passes']:,.2f}",
        "skipped": f"{sum(source['skipped'].values()):,}",
        "cut": f"{source['cuts']:,}",
    }
