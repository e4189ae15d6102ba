"""A task's options that are data: JSON from a mix's file or the command line, and sentences with fields."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from string import Formatter
from typing import Any

import wdspipe
from wdspipe.errors import UsageError
from wdspipe.tasks.task import BUILT_WITH, Task

_OBJECTS = {"augment": "Augment", "video": "Video"}
"""Options whose values are objects. Data gives their arguments."""


def build_task(
    kind: type[Task[Any, Any]],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    options: Mapping[str, Any],
    where: str,
) -> Task[Any, Any]:
    """`kind(*arguments, **keywords)`, with those options in the place of any others. `where` says who gave them."""
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    # Data never gets to run code, so it cannot ask for pickles to be trusted.
    known = [each.name for each in parameters if _is_option(each) and each.name != "trust_pickles"]
    if unknown := options.keys() - known:
        name = kind.__name__.lstrip("_")
        raise UsageError(f"for {name}, {where} knows {', '.join(known) or 'nothing'}, but not {min(unknown)}")
    named = {parameter.name: value for parameter, value in zip(parameters, arguments, strict=False)}
    try:
        return kind(**{**named, **keywords, **{name: _value(name, value) for name, value in options.items()}})
    except TypeError as error:
        raise UsageError(f"a value given with {where} has the wrong type: {error}") from None


def with_options(task: Task[Any, Any], options: Mapping[str, Any], where: str) -> Task[Any, Any]:
    """A task that is built as this one was, but for those options."""
    arguments, keywords = BUILT_WITH[id(task)]
    try:
        is_as_built = type(task)(*arguments, **keywords).settings() == task.settings()
    except TypeError:
        is_as_built = False
    if not is_as_built:
        raise UsageError(f"{where} needs the loader's task as it was built, and not a copied or altered one")
    return build_task(type(task), arguments, keywords, options, where)


def checked_fields(what: str, sentence: str, known: Collection[str]) -> set[str]:
    """The `{fields}` of a user's sentence, which `what` names in messages. Raises `UsageError` for unknown ones."""
    try:
        fields = {field for _, field, _, _ in Formatter().parse(sentence) if field is not None}
    except ValueError as error:
        raise UsageError(f"{what} cannot be filled: {error}") from None
    if unknown := fields.difference(known):
        allowed = "only " + ", ".join(f"{{{field}}}" for field in known) if known else "no field"
        raise UsageError(f"{what} uses {{{min(unknown)}}}, but may use {allowed}; write {{{{ for {{")
    return fields


def _is_option(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty or parameter.name == "max_length"


def _value(name: str, value: Any) -> Any:
    return getattr(wdspipe, _OBJECTS[name])(**value) if name in _OBJECTS and isinstance(value, Mapping) else value
