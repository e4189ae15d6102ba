"""`wdspipe show`"""

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from wdspipe.cli import options
from wdspipe.cli.options import argument, option
from wdspipe.cli.printing import format_bytes, has_colour, plain, print_json, print_table, styled
from wdspipe.errors import BadSample, UsageError
from wdspipe.inspect.choosing import find_key, find_position
from wdspipe.inspect.extraction import member_bytes
from wdspipe.inspect.preview.cards import colour_of, pieces_of
from wdspipe.inspect.preview.stored_view import problems_of
from wdspipe.inspect.shown import RegionReader
from wdspipe.inspect.text import shortened
from wdspipe.inspect.values import bounded_json, decode_member, in_brief
from wdspipe.samples.members import members, size_of
from wdspipe.samples.regions import Region
from wdspipe.samples.sample import Sample
from wdspipe.shards.finding.locate import TAR_NAME, locate
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

_MOST_LINES, _MOST_CHARACTERS = 40, 2000
_ONE_LINE_CHARACTERS = 80


def show(
    shards: list[str] = argument("SHARDS... [KEY]", "The shards, and last a key or a position. By default, 0."),
    key: str | None = option("KEY", "The sample with this key.", "--key", "-k"),
    position: int | None = option("N", "The sample here, counted from 0.", "--position", "-p", min=0),
    member: str | None = option("FIELD", "Write this member's bytes, and no more.", "--member", "-m"),
    as_json: bool = options.AS_JSON,
) -> None:
    """Show one sample, with its members decoded.

    Example: wdspipe show shards/demo 3 --member jpg > image.jpg
    """
    if key is not None and position is not None:
        raise UsageError("give a key or a position, not both")
    is_named_last = key is None and position is None and len(shards) > 1 and not _is_location(shards[-1])
    found = locate(shards[:-1] if is_named_last else shards, Storage(skip_missing=True))
    key = shards[-1] if is_named_last else key
    sample = find_position(found, position or 0) if key is None else find_key(found, key)
    if sample is None and is_named_last and re.fullmatch("0|[1-9][0-9]{0,17}", shards[-1]):
        sample = find_position(found, int(shards[-1]))
    if sample is None:
        raise UsageError(f"no sample has the key {key!r}; `wdspipe ls` lists them")

    if member is not None:
        _write_member(sample, member)
    elif as_json:
        print_json(_report(sample))
    else:
        _print_sample(sample)


def _is_location(word: str) -> bool:
    """Whether a last argument names more shards, as when the shell has expanded a glob."""
    named = urls.scheme(word) or urls.is_pipe(word) or TAR_NAME.search(word)
    return bool(named) or ("." in os.path.basename(word) and os.path.exists(word))


def _write_member(sample: Sample, suffix: str) -> None:
    held = members(sample)
    value = held.get(suffix, held.get(suffix.lstrip(".").lower()))
    if value is None:
        raise UsageError(f"sample {sample['__key__']!r} has no member {suffix}, only {', '.join(held)}")
    data = member_bytes(value)
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(data)
        return
    try:
        print("\n".join(map(plain, data.decode().split("\n"))))
    except UnicodeDecodeError:
        raise UsageError(f"{suffix} is not text: send it to a file or a pipe") from None


def _report(sample: Sample) -> dict[str, Any]:
    described = {}
    for suffix, member in members(sample).items():
        try:
            content = {"value": bounded_json(decode_member(suffix, member))}
        except BadSample as error:
            content = {"error": str(error)}
        described[suffix] = {"bytes": size_of(member), **content}
    phrases = []
    for region in RegionReader().with_text(sample)[1]:
        start, end = region.span or (0, 0)
        marks = region.to_json()
        phrases.append({"text": marks.pop("phrase"), "start": start, "end": end, **marks})
    place = {"key": sample["__key__"], "shard": sample["__url__"]}
    return place | {"members": described, "phrases": phrases, "problems": problems_of(sample)}


def _print_sample(sample: Sample) -> None:
    caption, phrases = RegionReader().with_text(sample)
    print(styled(sample.key, bold=True), styled(f" in {sample['__url__']}", dim=True), end="\n\n")
    marked, table = sample.caption_member if phrases and sample.kind != "conversation" else None, []
    for suffix, member in members(sample).items():
        first, *more = [_marked(caption, phrases)] if suffix == marked else _lines(suffix, member)
        table.append([styled(suffix, bold=True), styled(format_bytes(size_of(member)), dim=True), first])
        table += [["", "", line] for line in more]
    print_table(table, "<><")
    if sample.kind == "conversation" and caption:
        print("\n" + _marked(caption, phrases, lines=True))
    if phrases:
        _print_phrases(phrases)
    for problem in problems_of(sample):
        print(f"\n{styled('error', 'red', bold=True)}: {plain(problem)}")


def _lines(suffix: str, member: Any) -> list[str]:
    try:
        value = in_brief(suffix, member)
    except BadSample as error:
        return [styled(error, "red")]
    lines = value.rstrip("\n").split("\n") if isinstance(value, str) else _outline(value)
    shown = [plain(shortened(line, _MOST_CHARACTERS)) for line in lines[:_MOST_LINES]]
    if more := len(lines) - len(shown):
        shown.append(styled(f"... {more:,} more lines; --member {suffix} gives them all", dim=True))
    return shown


def _outline(value: Any) -> list[str]:
    """As YAML would lay it out, with whatever is short kept on one line."""
    line = json.dumps(value, ensure_ascii=False)
    if len(line) <= _ONE_LINE_CHARACTERS or not isinstance(value, dict | list):
        return [line]
    lines = []
    for name, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
        inner = _outline(item)
        if name is None or len(inner) == 1:
            lines.append(("- " if name is None else f"{name}: ") + inner.pop(0))
        else:
            lines.append(f"{name}:")
        lines += [f"  {line}" for line in inner]
    return lines


def _marked(caption: str, phrases: Sequence[Region], *, lines: bool = False) -> str:
    """Phrases are coloured, or bracketed where there is no colour. With `lines`, line breaks stay."""
    form = "{}" if has_colour() else "[{}]"
    return "".join(
        "\n".join(map(plain, piece.text.split("\n") if lines else [piece.text]))
        if piece.phrase is None
        else styled(form.format(piece.text), colour_of(piece.phrase), bold=True)
        for piece in pieces_of(shortened(caption, _MOST_CHARACTERS), (region.span for region in phrases))
    )


def _print_phrases(phrases: Sequence[Region]) -> None:
    table = []
    for number, region in enumerate(phrases):
        name = styled(shortened(plain(region.phrase), 48) or "(none)", colour_of(number), bold=True)
        for at, mark in enumerate(region.boxes.tolist() + region.points.tolist()):
            table.append(["" if at else name, *(f"{side:.3f}" for side in mark), *[""] * (4 - len(mark))])
    print()
    print_table(table, "<>>>>", ["phrase", "x1", "y1", "x2", "y2"])
