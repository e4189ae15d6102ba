"""What differs between a state and the loader that is given it: which source is which, and what has changed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdspipe.errors import StateError
from wdspipe.loading.config import LoaderConfig
from wdspipe.loading.positions import About
from wdspipe.loading.state.stored import Saved, describe_sources
from wdspipe.storage import urls

_FIXED_SETTINGS = ("seed", "shuffle", "resampled")
_OF_CONTENT = ("shard contents", "shard indexes", "shard heads", "shard ends")
_OF_NAMES = ("shard names", "first shard", "last shard")
_OPAQUE = (
    *_OF_CONTENT,
    "shard names",
    "shard counts",
    "shard sizes",
    "selected samples",
    "joined columns",
    "tokenizer",
)
_SAME_PLACES = ("joined columns",)
"""These alter what samples hold, but not where they are."""
_MOST_NAMED = 12


@dataclass
class SourceChange:
    """What has become of a source. `was` is its place in the state, or None if it is new.

    Attributes:
        has_other_samples: its shards, its selection or `num_samples` have changed.
        has_other_rows: its samples become something else, so open blocks cannot be redone as they were.
        has_other_blocks: `block_samples` has changed.
    """

    was: int | None
    has_other_samples: bool = False
    has_other_rows: bool = False
    has_other_blocks: bool = False

    @property
    def is_repacked(self) -> bool:
        return self.has_other_rows or self.has_other_blocks


@dataclass
class Changes:
    """One entry for each source of the loader; whether the mix has other shares, and of samples or tokens."""

    sources: list[SourceChange] = field(default_factory=list)
    has_other_shares: bool = False
    has_other_measure: bool = False
    described: list[str] = field(default_factory=list)

    def summary(self) -> str:
        more = len(self.described) - _MOST_NAMED
        return "; ".join(self.described[:_MOST_NAMED]) + (f"; and {more:,} more" if more > 0 else "")


def find_changes(config: LoaderConfig, saved: Saved, *, allowed: bool) -> Changes:
    """Raises `StateError` for any change unless they are `allowed`, and always for one that cannot be taken up."""
    settings = _differences(saved.settings, config.settings())
    if fixed := [text for name, text in settings.items() if name in _FIXED_SETTINGS]:
        raise StateError(f"the state was saved with other settings, which a run cannot change: {'; '.join(fixed)}")
    changes = Changes([], "mix_by" in settings, "mix_by" in settings, list(settings.values()))
    olds, news = [record.about for record in saved.state.sources], describe_sources(config)
    matches = _match(config, olds, news, allowed)

    for place, old in enumerate(olds):
        if place not in matches and not old.get("is_out"):
            changes.described.append(f"{old['name']} is no longer in the mix")
            changes.has_other_shares = True
    for source, new, was in zip(config.sources, news, matches, strict=True):
        change = SourceChange(was)
        changes.sources.append(change)
        if was is None or olds[was].get("is_out"):
            changes.described.append(f"{source.name} is {'new' if was is None else 'back'} in the mix")
            changes.has_other_shares = True
        elif olds[was]["share"] != new["share"]:
            changes.described.append(f"{source.name}: share was {olds[was]['share']} and is now {new['share']}")
            changes.has_other_shares = True
        if was is not None and (plans := saved.state.sources[was].plans):
            data, use = _data_differences(olds[was], new), _use_differences(olds[was], new)
            change.has_other_samples = any(name not in _SAME_PLACES for name in data)
            if not change.has_other_samples:
                source.contents.wait_for_known(olds[was], enumerate(range(len(source.shards))))
            change.has_other_rows = bool(data or use)
            change.has_other_blocks = config.block_samples != saved.block_samples
            has_lost_index = olds[was]["data"]["samples"] is not None and source.catalog.counts is None
            if plans[-1].indexed and has_lost_index and not change.has_other_samples:
                raise StateError(f"{source.name} had an index when the state was saved: `wdspipe index` renews it")
            if data or use:
                changes.described.append(f"{source.name}: {', '.join(source_differences(olds[was], new))}")
    if changes.described and not allowed:
        raise StateError(
            f"the state was saved with other data or settings: {changes.summary()}. "
            "To take up these changes, resume with allow_changes=True"
        )
    return changes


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

    def same_name(old: About, new: About) -> bool:
        return bool(old["name"] == new["name"])

    def same_location(old: About, new: About) -> bool:
        return not labels[new["name"]].isdisjoint(old["ends"])

    def moved_folder(old: About, new: About) -> bool:
        return _folder_name(old) == _folder_name(new) and not _data_differences(old, new)

    def same_content(old: About, new: About) -> bool:
        is_known = any(old["data"].get(name) and new["data"][name] for name in _OF_CONTENT)
        return is_known and not _data_differences(old, new)

    def unchanged(old: About, new: About) -> bool:
        return same_name(old, new) and not _data_differences(old, new)

    def shares_a_shard(old: About, new: About) -> bool:
        return not contents[new["name"]].marks.isdisjoint(old.get("marks", ()))

    def equal_listing(old: About, new: About) -> bool:
        """Where changes are expected, names and counts alone do not tell a moved set from another in its place."""
        return not allowed and not _data_differences(old, new)

    matches: list[int | None] = [None] * len(news)
    unmatched = dict(enumerate(olds))
    for sign in (unchanged, same_content, same_name, shares_a_shard, same_location, moved_folder, equal_listing):
        for place, new in enumerate(news):
            for was, old in list(unmatched.items()):
                may_match = same_name(old, new) or not (old["is_named"] and new["is_named"])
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
