"""What the manual shows keeps working. `python -m tests.test_surface` pins the names that it newly shows."""

import dataclasses
import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import typer

from tests.pages import DOCS, ROOT
from wdspipe import Batch, Task
from wdspipe.cli.main import build_app

PINNED = Path(__file__).with_name("surface.txt")
MODULES = (
    "wdspipe",
    "wdspipe.convert",
    "wdspipe.sources",
    "wdspipe.flamingo",
    "wdspipe.trainers.lightning",
    "wdspipe.trainers.open_clip",
)
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md")
# Internal attributes whose names the manual happens to use for something else.
NAMESAKES = {
    "Augment": {"settings"},
    "Images": {"finish", "normalization", "plan", "settings", "shape", "stack"},
    "Loader": {"batched", "dataset", "decode", "drop_last", "prefetch_factor", "select", "shuffle"},
    "Storage": {"open", "read"},
}


@cache
def manual():
    """The code in the manual, from blocks and from prose, with a piece on each line."""
    pages = [ROOT / "README.md", *(page for page in DOCS.glob("*.md") if page.name not in FOR_CONTRIBUTORS)]
    pieces = re.findall(r"```\w*\n(.*?)```|`([^`]+)`", "".join(map(Path.read_text, pages)), re.DOTALL)
    return "\n".join(block or inline for block, inline in pieces)


def shows(pattern):
    return re.search(pattern, manual(), re.MULTILINE) is not None


def command_flags():
    commands = typer.main.get_command(build_app([])).commands
    return {
        verb: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for verb, command in commands.items()
    }


def parameters(name, function):
    """A line for each, so that adding a keyword adds a line and changes none."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_required = parameter.default is parameter.empty
        is_positional = parameter.kind <= parameter.VAR_POSITIONAL
        is_shown = shows(rf"\b{parameter.name}(=|$)|--{parameter.name.replace('_', '-')}\b")
        if parameter.name != "self" and (is_required or is_positional or is_shown):
            default = "" if is_required else f"={plain(parameter.default)}"
            positional = f" at {place}" if is_positional else ""
            yield f"{name}({parameter.name}{default}{positional})"


def plain(value):
    return repr(value) if isinstance(value, str | int | float | tuple | None) else "..."


def attributes(name, cls):
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("wdspipe")]
    found = {key: value for base in ours for key, value in vars(base).items()}
    fields = dict.fromkeys(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else {}
    # The manual shows a task's fields only as keywords, which are pinned with its signature.
    found = {key: found[key] for key in found.keys() - fields.keys()} if issubclass(cls, Task) else found | fields
    if "__init__" in found and not issubclass(cls, Batch) and shows(rf"\b{cls.__name__}\("):
        yield from parameters(f"{name}.__init__", found["__init__"])
    listed_for_task = vars(Task) if issubclass(cls, Task) and cls is not Task else {}
    for attribute, value in found.items():
        if attribute.startswith("_") or attribute in listed_for_task or attribute in NAMESAKES.get(cls.__name__, ()):
            continue
        if not inspect.isfunction(value):
            yield from [f"{name}.{attribute}"] if shows(rf"(\.|^){attribute}\b") else []
        elif shows(rf"(\.|^|def ){attribute}\(") or (cls is Task and shows(rf"^{attribute}$")):
            yield from parameters(f"{name}.{attribute}", value)


def surface():
    """The names, signatures and flags that the package has and the manual shows."""
    lines, seen = set(), set()
    for module in map(import_module, MODULES):
        for short in (short for short in module.__all__ if shows(rf"\b{short}\b")):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            lines.add(name)
            if value not in seen:
                seen.add(value)
                lines.update(attributes(name, value) if inspect.isclass(value) else parameters(name, value))
    flags = ((verb, flag) for verb, known in command_flags().items() for flag in known)
    return lines | {f"wdspipe {verb} {flag}" for verb, flag in flags if shows(rf"(?<![\w-]){flag}(?![\w-])")}


def test_nothing_public_is_removed_changed_or_left_out_of_the_manual():
    assert set(PINNED.read_text().splitlines()) - surface() == set()


def test_nothing_becomes_public_unnoticed():
    assert surface() - set(PINNED.read_text().splitlines()) == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface() | set(PINNED.read_text().splitlines()))))
