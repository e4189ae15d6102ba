"""What the page can ask, as one method for each question. Each takes and gives what JSON holds."""

import io
import itertools
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from wdspipe.curate.browser.additions import Additions
from wdspipe.curate.browser.copies import CopySearch, Groups
from wdspipe.curate.browser.sandbox import Sandbox
from wdspipe.curate.browser.searches import PAGE_SAMPLES, Search, among, paged
from wdspipe.curate.browser.views import Views
from wdspipe.curate.results import write_csv
from wdspipe.curate.table import SampleTable
from wdspipe.curate.tags import change_tag
from wdspipe.errors import NotFoundError
from wdspipe.inspect.preview.cards import COLOURS
from wdspipe.processes import Work
from wdspipe.shards.selections.file import SUFFIX
from wdspipe.storage import urls

SECONDS = 10
"""How long a filter may run, and a second more for each million samples."""

Json: TypeAlias = dict[str, Any]

_QUESTIONS = ("about", "page", "charts", "copies", "group", "sample", "tags", "tag", "tagged", "commands")
_PAGE_GROUPS, _GROUP_SAMPLES = 12, 12


class Answers:
    """`locations` are SHARDS as typed, for the commands that the page offers."""

    def __init__(self, table: SampleTable, additions: Additions, locations: Sequence[str], work: Work) -> None:
        self.views = Views(table, additions)
        self._table, self._additions, self._locations = table, additions, list(map(urls.redact, locations))
        self._sandbox = Sandbox(additions.path, additions.columns, SECONDS + table.starts[-1] / 10**6)
        self._copies = CopySearch(table.shards, work, lambda found: self._sandbox.add_table("near", found))

    def __call__(self, question: str, given: Json) -> Any:
        if question not in _QUESTIONS:
            raise NotFoundError("there is no such page")
        return getattr(self, question)(given)

    def close(self) -> None:
        self._copies.close()
        self._sandbox.close()

    def about(self, given: Json) -> Json:
        name = " ".join(self._locations[:2]) + (" ..." if len(self._locations) > 2 else "")
        first, *others = (shard.classes for shard in self._table.shards)
        classes = first if all(other == first for other in others) else None
        return {"name": name, "colours": COLOURS, "classes": classes, **self._sandbox.ask("about")}

    def page(self, given: Json) -> Json:
        found: Json = self._sandbox.ask("page", _search(given))
        rows = found.pop("rows")
        cards = self.views.cards([position for position, _ in rows])
        return found | {"cards": [card | {"value": row[1]} for card, row in zip(cards, rows, strict=True)]}

    def charts(self, given: Json) -> Json:
        return {"charts": self._sandbox.ask("charts", _search(given))}

    def sample(self, given: Json) -> Json:
        return self.views.large(int(given["position"]), whole=bool(given.get("whole")))

    def copies(self, given: Json) -> Json:
        """A page of the groups of near copies among the samples that pass, or how far the search for them is."""
        if "ready" not in (status := self._copies.status()):
            return status
        search = _search(given)
        groups = self._groups(search)
        paging = paged(len(groups.leaders), search.page, _PAGE_GROUPS)
        leaders = groups.leaders[paging["page"] * _PAGE_GROUPS :][:_PAGE_GROUPS]
        shown = [self._group(groups.around(leader), 0, _GROUP_SAMPLES) for leader in leaders]
        counts = {"passing": self._sandbox.ask("count", search), "dropped": len(groups.dropped)}
        return status | paging | counts | {"groups": shown}

    def group(self, given: Json) -> Json:
        """A sample's group, from `start` on. It is empty until near copies have been sought."""
        start = int(given.get("start", 0))
        positions = self._groups(_search(given)).around(int(given["position"])) if self._copies.is_ready else []
        return self._group(positions, start, PAGE_SAMPLES if start else _GROUP_SAMPLES)

    def tags(self, given: Json) -> Json:
        return {"tags": self._sandbox.ask("tags", list(map(int, given.get("positions", ()))))}

    def tag(self, given: Json) -> Json:
        """Change a tag of the samples at `positions`, or else of all that pass `search`, between any `ends`."""
        search = Search(conditions=[among(given["positions"])]) if "positions" in given else _search(given["search"])
        contents = self._sandbox.ask("contents", search, list(map(int, given.get("ends", ()))))
        change_tag(str(given["tag"]), contents, is_on=bool(given["on"]))
        return {"samples": len(contents)}

    def tagged(self, given: Json) -> Json:
        """A file for `--keys` or `--exclude`."""
        rows, text = self._sandbox.ask("keys", Search(tags=[(str(given["tag"]), True)])), io.StringIO()
        write_csv(["key", "shard", "content_id"], rows, text)
        return {"csv": text.getvalue()}

    def commands(self, given: Json) -> Json:
        """The `select` commands for what is shown, for that less a tag's samples, and for those alone."""
        search, tag, name = _search(given), str(given["tag"]), str(given.get("name", "")).strip() or _free_name()
        name = name if name.endswith(SUFFIX) else name + SUFFIX
        searches = {
            "shown": search,
            "less": replace(search, tags=[*search.tags, (tag, False)]),
            "only": replace(search, tags=[*search.tags, (tag, True)]),
        }
        drops_copies = bool(given.get("copies"))
        return {"name": name} | {kind: self._command(one, name, drops_copies) for kind, one in searches.items()}

    def _command(self, search: Search, name: str, drops_copies: bool) -> Json:
        count, where = self._sandbox.ask("count", search), self._sandbox.ask("condition", search)
        options = [*self._additions.options(), *(["--where", where] if where else [])]
        if drops_copies:
            options.append("--drop-near-duplicates")
            count = count - len(self._groups(search).dropped) if self._copies.is_ready else None
        words = ["wdspipe", "select", *self._locations, f"./{name}" if name.startswith("-") else name, *options]
        return {"command": " ".join(map(_shell_word, words)), "samples": count}

    def _groups(self, search: Search) -> Groups:
        return self._copies.groups(self._sandbox.ask("with_copies", search).tobytes())

    def _group(self, positions: list[int], start: int, count: int) -> Json:
        cards = self.views.cards(positions[start : start + count])
        return {"size": len(positions), "cards": [card | {"stays": card["position"] == positions[0]} for card in cards]}


def _search(given: Json) -> Search:
    return Search(
        words=str(given.get("words", "")),
        conditions=list(map(str, given.get("conditions", ()))),
        picks={str(name): list(map(str, choices)) for name, choices in dict(given.get("picks", {})).items()},
        tags=[(str(name), bool(is_wanted)) for name, is_wanted in given.get("tags", ())],
        sort=str(given.get("sort") or "position"),
        descending=bool(given.get("descending")),
        page=int(given.get("page", 0)),
    )


def _free_name() -> str:
    """One that no file has in the folder where `browse` was started."""
    names = (f"chosen{f'-{number}' if number > 1 else ''}{SUFFIX}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _shell_word(text: str) -> str:
    """SQL is full of single quotes, and so reads best between double ones, where those are safe."""
    if "'" not in text or set(text) & set("$`\\!"):
        return shlex.quote(text)
    return '"' + text.replace('"', '\\"') + '"'
