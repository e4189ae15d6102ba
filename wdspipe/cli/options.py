"""Arguments that several verbs share."""

import json
import re
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from typing import TYPE_CHECKING, Any

import typer

from wdspipe.cli.printing import progress
from wdspipe.errors import UsageError

if TYPE_CHECKING:
    from wdspipe.inspect.choosing import Filter
    from wdspipe.inspect.training import Reader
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


def argument(metavar: str, text: str, default: Any = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=text)


def option(metavar: str, text: str, *names: str, default: Any = None, group: str | None = None, **more: Any) -> Any:
    """An option with a value, which is required if its default is `...`. `group` is its heading in `--help`."""
    return typer.Option(default, *names, metavar=metavar, help=text, rich_help_panel=group, **more)


def switch(name: str, text: str, *, group: str | None = None) -> Any:
    return typer.Option(False, name, help=text, rich_help_panel=group)


SHARDS = argument("SHARDS...", "Files, folders, manifests, brace patterns, globs, URLs or pipe: commands.")
SHARDS_OR_MIX = argument("SHARDS...", "Files, folders, patterns, URLs or pipe: commands, or one mix's file.")
MIX_BY = option("samples|tokens", "What a mix's weights are shares of.", default="samples")
AS_JSON = switch("--json", "Print JSON.")
LIMIT = option("N", "Stop after N samples.", "--limit", "-n", min=1)
WORKERS = option("N", "Parallel workers.  [default: one for each core, up to 16]", min=1)
OVERWRITE = switch("--overwrite", "Replace what an earlier job wrote there.")
STRICT = switch("--strict", "Stop at the first sample that is rejected.")

_ROWS, _FILTERS = "Rows, as a Loader makes them", "Filters"


def with_options(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The verb as Typer is to see it. Each named parameter gives way to those of a function, whose result it gets."""

    def decorate(verb: Callable[..., None]) -> Callable[..., None]:
        @wraps(verb)
        def wrapped(**given: Any) -> None:
            for name, make in groups.items():
                given[name] = make(**{own: given.pop(own) for own in signature(make).parameters})
            verb(**given)

        parameters = [one for maker in (verb, *groups.values()) for one in signature(maker).parameters.values()]
        shown = [one.replace(kind=one.KEYWORD_ONLY) for one in parameters if one.name not in groups]
        wrapped.__signature__ = Signature(shown)  # type: ignore[attr-defined]
        wrapped.__annotations__ = {one.name: one.annotation for one in shown}
        return wrapped

    return decorate


def filters(
    caption: str | None = option("REGEX", "Only captions that hold this, whatever the case.", group=_FILTERS),
    key: str | None = option("GLOB", "Only keys that match, as in 'cat_*'.", group=_FILTERS),
    has: list[str] | None = option("FIELD", "Only samples with it. Repeatable.", group=_FILTERS),
    lacks: list[str] | None = option("FIELD", "Only samples without it. Repeatable.", group=_FILTERS),
    min_size: int | None = option(
        "SIZE", "Only samples of at least this size, as in 20kB.", parser=parse_bytes, group=_FILTERS
    ),
    max_size: int | None = option("SIZE", "Only samples of at most this size.", parser=parse_bytes, group=_FILTERS),
    min_side: int | None = option("PIXELS", "Only images with no shorter side.", group=_FILTERS),
    max_side: int | None = option("PIXELS", "Only images with no longer side.", group=_FILTERS),
) -> "Filter":
    from wdspipe.inspect.choosing import Filter

    return Filter(caption, key, has, lacks, min_size, max_size, min_side, max_side)


def rows(
    tokenizer: str | None = option(
        "NAME", "A Hugging Face name or folder. Samples are then made into rows of tokens.", group=_ROWS
    ),
    processor: str | None = option(
        "NAME", "The same for a vision-language model: the rows of ModelInputs.", group=_ROWS
    ),
    max_length: int | None = option(
        "N", "Tokens in a row.  [default: 608, or 4096 with --processor]", min=1, group=_ROWS
    ),
    image_tokens: int = option("N", "Token slots for each image.", default=256, min=1, group=_ROWS),
    settings: list[str] | None = option(
        "NAME=VALUE", "An option of the task: use_format_v2=true. Repeatable.", "--set", group=_ROWS
    ),
) -> "Reader | None":
    """None without a tokenizer or a processor, and then torch is not imported."""
    if tokenizer is None and processor is None:
        if settings or max_length:
            raise UsageError("--max-length and --set shape a Loader's rows, so they need --tokenizer or --processor")
        return None
    if tokenizer is not None and processor is not None:
        raise UsageError("give --tokenizer or --processor, and not both")
    with progress("importing torch", None):
        from wdspipe.inspect.training import Reader
    return Reader(tokenizer, processor, max_length, parse_settings(settings), image_tokens)
