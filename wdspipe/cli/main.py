"""The `wdspipe` command. Each verb is the function of its name in the module of its name."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from typing import Annotated, Any

import typer

from wdspipe import __version__
from wdspipe.cli.help import Verb
from wdspipe.cli.printing import plain, silence_stdout
from wdspipe.errors import WdspipeError

COMMANDS = """convert info ls show verify preview plan browse query select extract index
    map predict score ground export""".split()
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""Parsed annotations and late imports are many small objects, which the default would walk again and again."""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wdspipe {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Turn images, captions and boxes into WebDataset shards, and look inside any shard.

    Start with `wdspipe convert photos/ shards/photos`, then `wdspipe info shards/photos`.
    """


def _quiet_under_head(verb: Callable[..., None]) -> Callable[..., None]:
    """The verb, ending quietly if its reader leaves early. Typer would take that for a failure."""

    @wraps(verb)
    def wrapped(**options: Any) -> None:
        try:
            try:
                verb(**options)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            silence_stdout()

    return wrapped


def build_app(arguments: list[str]) -> typer.Typer:
    """The command line. Only the verb that is asked for is imported, so that each starts quickly."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    asked = [name for name in COMMANDS if [name] == arguments[:1]]
    for name in asked or (() if arguments == ["--version"] else COMMANDS):
        app.command(name, cls=Verb)(_quiet_under_head(getattr(import_module(f"wdspipe.cli.commands.{name}"), name)))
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


@contextmanager
def _setting(variable: str, default: str) -> Iterator[None]:
    """An environment variable for a while, unless the user has set it."""
    was_set = variable in os.environ
    os.environ.setdefault(variable, default)
    yield
    if not was_set:
        del os.environ[variable]


def main() -> None:
    logger = logging.getLogger("wdspipe")
    logger.handlers, logger.propagate = [_Warnings()], False
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal's encoding may lack a caption's script.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports are most of a short command's time. They make no garbage, and no verb needs NumPy's idle threads.
    gc.disable()
    with _setting("OPENBLAS_NUM_THREADS", "1"):
        app = build_app(sys.argv[1:])
    gc.freeze()
    gc.enable()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Or all of torch would be searched for garbage once more.
    try:
        app(prog_name="wdspipe")
    except (WdspipeError, OSError) as error:
        print(f"error: {plain(error)}", file=sys.stderr)
        sys.exit(1)
