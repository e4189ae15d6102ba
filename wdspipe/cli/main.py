"""The `wdspipe` command. Each verb is the function of its name in the module of its name."""

import atexit
import gc
import inspect
import io
import logging
import os
import re
import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand

from wdspipe import __version__
from wdspipe.cli.printing import plain, silence_stdout
from wdspipe.errors import WdspipeError

COMMANDS = """convert info ls show verify preview plan browse query select extract index
    map predict score ground export""".split()
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""Parsed annotations and late imports are many small objects, which the default would walk again and again."""
_EXAMPLE = "Example: "
_RANGE = re.compile(r"  \[[^][;]*x[<>]=[^][;]*\]$|; [^][;]*x[<>]=[^][;]*(?=[];])")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wdspipe {__version__}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Turn images, captions and boxes into WebDataset shards, and look inside any shard.

    Start with `wdspipe convert photos/ shards/photos`, then `wdspipe info shards/photos`.
    """


class Verb(TyperCommand):
    """A command with a plainer `--help`. Typer's own shows Python types and ranges, which tell a user nothing."""

    def invoke(self, ctx: Any) -> None:
        """It ends quietly if its reader leaves early, as under `| head`. Typer would take that for a failure."""
        try:
            try:
                super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            silence_stdout()

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.get_params(ctx) if param.param_type_name == "argument"]
        return [*(str(argument.metavar) for argument in arguments), "[OPTIONS]"]

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        paragraphs = inspect.cleandoc(self.help or "").split("\n\n")
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text("\n\n".join(text for text in paragraphs if not text.startswith(_EXAMPLE)))
        examples = [text.removeprefix(_EXAMPLE) for text in paragraphs if text.startswith(_EXAMPLE)]
        with formatter.section("Examples" if examples[1:] else "Example"):
            formatter.write("".join(f"  {example}\n" for example in examples))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if param.param_type_name == "argument":
                groups.setdefault("Arguments", []).append((str(param.metavar), getattr(param, "help", None) or ""))
            elif record := param.get_help_record(ctx):
                title = getattr(param, "rich_help_panel", None) or "Options"
                text = record[1].replace("\\[", "[")  # Older Typers escape for Rich, even where it is not used.
                groups.setdefault(title, []).append((record[0], _RANGE.sub("", text)))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def build_app(arguments: list[str]) -> typer.Typer:
    """The command line. Only the verb that is asked for is imported, so that each starts quickly."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    asked = [name for name in COMMANDS if [name] == arguments[:1]]
    for name in asked or (() if arguments == ["--version"] else COMMANDS):
        app.command(name, cls=Verb)(getattr(import_module(f"wdspipe.cli.commands.{name}"), name))
    return app


class _Warnings(logging.Handler):
    """Says each thing once, though a command may look at a shard several times."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[int] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if hash(message) not in self._said:
            self._said.add(hash(message))
            print(f"warning: {plain(message)}", file=sys.stderr)


def main() -> None:
    logger = logging.getLogger("wdspipe")
    logger.handlers, logger.propagate = [_Warnings()], False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a caption's script.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports are most of a short command's time. They make no garbage, and no verb needs NumPy's idle threads.
    gc.disable()
    is_set = "OPENBLAS_NUM_THREADS" in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    app = build_app(sys.argv[1:])
    if not is_set:
        del os.environ["OPENBLAS_NUM_THREADS"]
    gc.freeze()
    gc.enable()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or all of torch would be searched for garbage once more.
    try:
        app(prog_name="wdspipe")
    except (WdspipeError, OSError) as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        sys.exit(1)
