"""Arguments that several verbs share."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from wdspipe.loading.mix import ListedSource

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """`256MB` in powers of 1000, `256MiB` in powers of 1024, or a bare number."""
    match = _SIZE.fullmatch(str(text).strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not a size such as 500, 20kB or 1.5GB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return round(float(match[1]) * int((1024 if match[3] else 1000) ** power))


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """`NAME=VALUE` words. A value is JSON, or else text, and a name alone means true."""
    settings = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        try:
            parsed = json.loads(value.lower() if value in ("True", "False") else value) if equals else True
        except ValueError:
            parsed = value
        settings[name.replace("-", "_")] = parsed
    return settings


def mix_in(locations: list[str]) -> list["ListedSource"]:
    """The sources of a mix's file, or none for other shards, which then start without importing NumPy."""
    if len(locations) > 1 or ".json" not in locations[0].lower():
        return []
    from wdspipe.loading.mix import read_mix_file

    return read_mix_file(locations[0])


def sources_in(locations: list[str]) -> list["ListedSource"]:
    """Those of a mix's file, or else the shards as the only one."""
    from wdspipe.loading.mix import ListedSource

    return mix_in(locations) or [ListedSource(locations)]


def option(metavar: str, text: str, *names: str, group: str | None = None, **more: Any) -> Any:
    """An option with a value. `group` is its heading in `--help`."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=group, **more)


def switch(name: str, text: str, *, group: str | None = None) -> Any:
    return typer.Option(name, help=text, rich_help_panel=group)


ShardsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="SHARDS...", help="Files, folders, manifests, brace patterns, globs, URLs or pipe: commands."
    ),
]
ShardsOrMixArgument = Annotated[
    list[str],
    typer.Argument(metavar="SHARDS...", help="Files, folders, patterns, URLs or pipe: commands, or one mix's file."),
]
MixBy = Annotated[str, option("samples|tokens", "What a mix's weights are shares of.")]
AsJson = Annotated[bool, switch("--json", "Print JSON.")]
SampleLimit = Annotated[int | None, option("N", "Stop after N samples.", "--limit", "-n", min=1)]
WorkerCount = Annotated[int | None, option("N", "Parallel workers.  [default: one for each core, up to 16]", min=1)]
Overwrite = Annotated[bool, switch("--overwrite", "Replace what an earlier job wrote there.")]
Strict = Annotated[bool, switch("--strict", "Stop at the first sample that is rejected.")]

ROWS = "Rows, as a Loader makes them"
Tokenizer = Annotated[
    str | None, option("NAME", "A Hugging Face name or folder. Samples are then made into rows of tokens.", group=ROWS)
]
Processor = Annotated[
    str | None, option("NAME", "The same for a vision-language model: the rows of ModelInputs.", group=ROWS)
]
MaxLength = Annotated[
    int | None, option("N", "Tokens in a row.  [default: 608, or 4096 with --processor]", min=1, group=ROWS)
]
ImageTokens = Annotated[int, option("N", "Token slots for each image.", min=1, group=ROWS)]
TaskOptions = Annotated[
    list[str] | None,
    option("NAME=VALUE", "An option of the task: use_format_v2=true. Repeatable.", "--set", group=ROWS),
]
