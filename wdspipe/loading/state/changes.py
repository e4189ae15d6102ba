"""What differs between a state and the loader that is given it: which source is which, and what has changed."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from wdspipe.errors import StateError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.positions import About
from wdspipe.loading.state.stored import VERSION, Saved, describe_sources
from wdspipe.storage import urls

_FIXED_SETTINGS = ("seed", "shuffle", "resampled")
_OF_CONTENT = ("shard contents", "shard indexes", "shard heads", "shard ends")
_OF_NAMES = ("shard names", "first shard", "last shard")
_OF_LISTINGS = ("shard names", "shard counts", "shard sizes", "selected samples", "joined columns")
_OPAQUE = (*_OF_CONTENT, *_OF_LISTINGS, "tokenizer")
_SAME_PLACES = ("joined columns",)
"""These alter what samples hold, but not where they are."""
_MOST_NAMED = 12


@dataclass
class Changes:
    """How the loader differs from the state. Sources go by their places in the state.

    Attributes:
        places: one for each source of the loader, or None if it is new.
        has_other_blocks, has_other_measure: `block_samples`, or `mix_by`, has changed.
        other_samples: the sources whose shards, selection or `num_samples` have changed.
        other_rows: those whose samples become something else, so open blocks cannot be redone as they were.
    """

    places: list[int | None]
    described: list[str]
    has_other_blocks: bool
    has_other_measure: bool
    has_other_shares: bool
    other_samples: set[int] = field(default_factory=set)
    other_rows: set[int] = field(default_factory=set)

    def summary(self) -> str:
        more = len(self.described) - _MOST_NAMED
        return "; ".join(self.described[:_MOST_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def find_changes(config: LoaderConfig, saved: Saved, *, allowed: bool) -> Changes:
    """Raises `StateError` for any change unless they are `allowed`, and always for one that cannot be taken up."""
    settings = _differences(saved.settings, config.settings())
    if fixed := [text for name, text in settings.items() if name in _FIXED_SETTINGS]:
        raise StateError(f"the state was saved with other settings, which a run cannot change: {'; '.join(fixed)}")
    olds, news = [record.about for record in saved.state.sources], describe_sources(config)
    matches = _match(config, olds, news, allowed)
    of_shares = list(_share_differences(olds, news, matches))
    changes = Changes(
        places=matches,
        described=[*settings.values(), *of_shares],
        has_other_blocks=config.block_samples != saved.block_samples,
        has_other_measure="mix_by" in settings,
        has_other_shares="mix_by" in settings or bool(of_shares),
    )
    for source, new, was in zip(config.sources, news, matches, strict=True):
        if was is None:
            continue
        old, plans = olds[was], saved.state.sources[was].plans
        # The rows that a source shares depend on the rest of the mix, as does whether it shares any.
        sharing = {old["shares_rows"], new["shares_rows"]} if saved.version == VERSION else {False}
        if any(sharing) and (changes.has_other_shares or not all(sharing)):
            changes.other_rows.add(was)
        if plans and (differences := source_differences(old, new)):
            changes.described.append(f"{source.name}: {', '.join(differences)}")
            changes.other_rows.add(was)
            if _data_differences(old, new).keys() - _SAME_PLACES:
                changes.other_samples.add(was)
        if plans and was not in changes.other_samples:
            source.contents.wait_for_known(old, enumerate(range(len(source.shards))))
            if plans[-1].indexed and old["data"]["samples"] is not None and source.catalog.counts is None:
                raise StateError(f"{source.name} had an index when the state was saved: `wdspipe index` renews it")
    if changes.described and not allowed:
        raise StateError(
            f"the state was saved with other data or settings: {changes.summary()}. "
            "To take up these changes, resume with allow_changes=True"
        )
    return changes


def _share_differences(olds: list[About], news: list[About], matches: list[int | None]) -> Iterator[str]:
    for was, old in enumerate(olds):
        if was not in matches and not old.get("is_out"):
            yield f"{old['name']} is no longer in the mix"
    for new, match in zip(news, matches, strict=True):
        if match is None or olds[match].get("is_out"):
            yield f"{new['name']} is {'new' if match is None else 'back'} in the mix"
        elif olds[match]["share"] != new["share"]:
            yield f"{new['name']}: share was {olds[match]['share']} and is now {new['share']}"


def source_differences(old: About, new: About) -> list[str]:
    """In words, how a source's task and data differ."""
    return [*_use_differences(old, new).values(), *_data_differences(old, new).values()]


def _match(config: LoaderConfig, olds: Sequence[About], news: Sequence[About], allowed: bool) -> list[int | None]:
    """For each source its place in the state. Those with names of their own match by name alone.

    The others are matched by the first of these signs that fits, and by their order where several are alike.
    """
    if len(olds) == len(news) == 1 and not (config.resampled and olds[0]["is_named"] and news[0]["is_named"]):
        return [0]
    labels = {source.name: set(source.catalog.labels) for source in config.sources}
    contents = {source.name: source.contents for source in config.sources}

    def is_alike(old: About, new: About) -> bool:
        return not _data_differences(old, new)

    signs: list[Callable[[About, About], bool]] = [
        lambda old, new: old["name"] == new["name"] and is_alike(old, new),
        lambda old, new: any(old["data"].get(key) and new["data"][key] for key in _OF_CONTENT) and is_alike(old, new),
        lambda old, new: old["name"] == new["name"],
        lambda old, new: not contents[new["name"]].marks.isdisjoint(old.get("marks", ())),  # A shard in common.
        lambda old, new: not labels[new["name"]].isdisjoint(old["ends"]),  # A location in common.
        lambda old, new: _folder_name(old) == _folder_name(new) and is_alike(old, new),
        # Where changes are expected, names and counts alone do not tell a moved set from another in its place.
        lambda old, new: not allowed and is_alike(old, new),
    ]
    matches: list[int | None] = [None] * len(news)
    unmatched = dict(enumerate(olds))
    for sign, (place, new) in product(signs, enumerate(news)):
        for was, old in list(unmatched.items()):
            may_match = old["name"] == new["name"] or not (old["is_named"] and new["is_named"])
            if matches[place] is None and may_match and sign(old, new):
                matches[place] = was
                del unmatched[was]
    return matches


def _folder_name(about: About) -> str | None:
    return os.path.basename(urls.parent(about["ends"][0])) if about["ends"] else None


def _data_differences(old: About, new: About) -> dict[str, str]:
    known = [name for name, value in new["data"].items() if None not in (value, old["data"].get(name))]
    if any(name in known and old["data"][name] == new["data"][name] for name in ("shard indexes", "shard ends")):
        known = [name for name in known if name not in _OF_NAMES]  # Renamed files are the same files.
    return _differences(*({name: about["data"][name] for name in known} for about in (old, new)))


def _use_differences(old: About, new: About) -> dict[str, str]:
    """Those of the task, the columns and the transform, or else of the task's settings."""
    names = "task", "columns", "transform"
    outer = _differences(*({name: about["use"].get(name) for name in names} for about in (old, new)))
    if "transform" not in outer and old.get("code") != new.get("code"):
        outer["code"] = f"the transform {new['use']['transform']} has other code or arguments"
    if "task" in outer:
        return outer
    before, now = old["use"]["task settings"], new["use"]["task settings"]
    # An option that only one side knows is no change while it is off, so tasks can gain options.
    off = {name: False for name in {**before, **now} if before.get(name) is False or now.get(name) is False}
    inner = _differences(off | before, off | now)
    return outer | {f"task's {name}": text for name, text in inner.items()}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"other {name}" if name in _OPAQUE else f"{name} was {old.get(name)!r} and is now {new.get(name)!r}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    }
