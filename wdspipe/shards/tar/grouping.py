"""Members into samples, as webdataset groups them, without ever passing off part of a sample as whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from wdspipe.shards.tar.scan import Flaw, Member

SCATTERED = "scattered members"
REMEMBERED_KEYS = 100_000

Split: TypeAlias = Callable[[str], tuple[str, str] | None]


@dataclass(slots=True)
class Group:
    """The members of one sample, by suffix."""

    key: str
    start: int
    end: int = 0
    members: dict[str, Member] = field(default_factory=dict)
    beside_flaw: bool = False
    broken: bool = False


def split_name(name: str) -> tuple[str, str] | None:
    """A member's key and suffix: `p/22.0/1.1.PNG` gives `p/22.0/1` and `1.png`.

    None for names that belong to no sample: hidden files, names without a suffix, and `__metadata__`.
    """
    if "/" not in name and "__" not in name:
        key, _, suffix = name.partition(".")
        if key and suffix:
            return key, suffix.lower()
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= base:
        return None
    if "__" in name:
        top = name.partition("/")[0]
        if top == "__MACOSX" or (top.startswith("__") and top.endswith("__")) or name.startswith("__", dot + 1):
            return None
    return name[:dot], name[dot + 1 :].lower()


def key_of(flaw: Flaw, split: Split = split_name) -> str | None:
    return parts[0] if flaw.name and (parts := split(flaw.name)) else None


def group_members(entries: Iterable[Member | Flaw], split: Split = split_name) -> Iterator[Group | Flaw]:
    """Whole samples, and one flaw for each damaged stretch, widened over the partial samples at its edges."""
    return _note_scattering(_settle(by_key(entries, split)))


def by_key(entries: Iterable[Member | Flaw], split: Split) -> Iterator[Group | Flaw]:
    """Neighbouring members with one key, as groups. One next to a flaw may have lost members to it, and is marked."""
    group: Group | None = None
    follows_flaw, flawed_key = False, None
    for entry in entries:
        if isinstance(entry, Flaw):
            follows_flaw, flawed_key = True, key_of(entry, split)
            if group:
                group.beside_flaw |= flawed_key is None
                group.broken |= entry.shifted or flawed_key == group.key
                yield group
            yield entry
            group = None
        elif parts := split(entry.name):
            key, suffix = parts
            if group is None or group.key != key or suffix in group.members:
                if group:
                    yield group
                group = Group(key, entry.start)
                if follows_flaw:
                    group.beside_flaw, group.broken, follows_flaw = flawed_key is None, flawed_key == key, False
            group.members[suffix] = entry
            group.end = entry.end
    if group:
        yield group


def _settle(entries: Iterable[Group | Flaw]) -> Iterator[Group | Flaw]:
    """Keep a group beside a flaw only if it has as many members as the nearest undoubted sample."""
    held: list[Group | Flaw] = []
    usual = 0
    for entry in entries:
        if isinstance(entry, Flaw) or entry.beside_flaw or entry.broken:
            held.append(entry)
            if len(held) < 1000:
                continue
            yield from _merge(held, usual)
        else:
            if held:
                yield from _merge(held, usual or len(entry.members))
            usual = len(entry.members)
            yield entry
        held = []
    yield from _merge(held, usual)


def _merge(held: list[Group | Flaw], usual: int) -> Iterator[Group | Flaw]:
    groups = [entry for entry in held if isinstance(entry, Group)]
    usual = usual or max((len(group.members) for group in groups), default=0)
    halves = {a.key for a, b in zip(groups, groups[1:], strict=False) if a.key == b.key}  # noqa: RUF007
    stretch: list[Group | Flaw] = []
    for entry in [*held, None]:
        if entry is not None and (
            isinstance(entry, Flaw) or entry.broken or len(entry.members) < usual or entry.key in halves
        ):
            stretch.append(entry)
            continue
        if stretch:
            cause = next((lost for lost in stretch if isinstance(lost, Flaw)), None)
            cause = cause or Flaw("corrupt header", "a sample beside it lacks members", 0, 0)
            keys = [f"{lost.key}." for lost in stretch if isinstance(lost, Group)]
            name = cause.name or next(iter(keys), None)
            yield cause._replace(start=stretch[0].start, end=stretch[-1].end, name=name)
            stretch = []
        if entry is not None:
            yield entry


def _note_scattering(groups: Iterator[Group | Flaw]) -> Iterator[Group | Flaw]:
    """Report, once, a key that comes back later with none of the suffixes that it had."""
    seen: dict[str, tuple[str, ...]] = {}
    for group in groups:
        if isinstance(group, Group):
            earlier = seen.get(group.key)
            if earlier is not None and group.members.keys().isdisjoint(earlier):
                detail = (
                    f"{group.key}.{earlier[0]} and {group.key}.{next(iter(group.members))} are not adjacent, so "
                    "they are read as two samples; `wdspipe convert` regroups the shard"
                )
                yield Flaw(SCATTERED, detail, group.start, group.start, f"{group.key}.")
                yield group
                yield from groups
                return
            if len(seen) < REMEMBERED_KEYS:
                seen[group.key] = tuple(group.members)
        yield group
