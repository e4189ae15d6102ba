"""What the page can ask, as one method for each question. Each takes and gives what JSON holds."""

import io
import itertools
import os
import shlex
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from wdspipe.curate.browser.searches import PAGE_SAMPLES, Child, Json, Sandbox, Search, among, paged
from wdspipe.curate.browser.views import Views
from wdspipe.curate.results import write_csv
from wdspipe.curate.tags import change_tag
from wdspipe.errors import WdspipeError
from wdspipe.inspect.near import Positions, SetHashes, hashes_of
from wdspipe.inspect.preview.cards import COLOURS
from wdspipe.media.hashing import near_groups
from wdspipe.processes import Work
from wdspipe.shards.selection import SUFFIX
from wdspipe.shards.shard import Shard
from wdspipe.storage import urls

QUESTIONS = ("about", "page", "charts", "copies", "group", "sample", "tags", "tag", "tagged", "commands")
_PAGE_GROUPS, _GROUP_SAMPLES = 12, 12


class Answers:
    """`locations` are SHARDS as typed, for the commands that the page offers."""

    def __init__(self, views: Views, sandbox: Sandbox, locations: Sequence[str], work: Work) -> None:
        self.views, self._sandbox, self._locations = views, sandbox, list(map(urls.redact, locations))
        self.copy_search = CopySearch(views.joiner.table.shards, work)

    def about(self, given: Json) -> Json:
        name = " ".join(self._locations[:2]) + (" ..." if len(self._locations) > 2 else "")
        first, *others = (shard.classes for shard in self.views.joiner.table.shards)
        classes = first if all(other == first for other in others) else None
        return {"name": name, "colours": COLOURS, "classes": classes, **self._sandbox.ask("about")}

    def page(self, given: Json) -> Json:
        found: Json = self._sandbox.ask("page", Search(given))
        rows = found.pop("rows")
        cards = self.views.cards([position for position, _ in rows])
        return found | {"cards": [card | {"value": row[1]} for card, row in zip(cards, rows, strict=True)]}

    def charts(self, given: Json) -> Json:
        return {"charts": self._sandbox.ask("charts", Search(given))}

    def sample(self, given: Json) -> Json:
        return self.views.large(int(given["position"]), whole=bool(given.get("whole")))

    def copies(self, given: Json) -> Json:
        """A page of the groups of near copies among the samples that pass, or how far the search for them is."""
        if "ready" not in (status := self.copy_search.status()):
            return status
        search = Search(given)
        groups = self._groups(search)
        paging = paged(len(leaders := np.unique(groups.staying)), search.page, _PAGE_GROUPS)
        leaders = leaders[paging["page"] * _PAGE_GROUPS :][:_PAGE_GROUPS]
        shown = [self._group(groups.around(leader), 0, _GROUP_SAMPLES) for leader in leaders]
        counts = {"passing": self._sandbox.ask("count", search), "dropped": len(groups.dropped)}
        return status | paging | counts | {"groups": shown}

    def group(self, given: Json) -> Json:
        """A sample's group, from `start` on. It is empty until near copies have been sought."""
        start = int(given.get("start", 0))
        positions = self._groups(Search(given)).around(int(given["position"])) if self.copy_search.found else []
        return self._group(positions, start, PAGE_SAMPLES if start else _GROUP_SAMPLES)

    def tags(self, given: Json) -> Json:
        return {"tags": self._sandbox.ask("tags", list(map(int, given.get("positions", ()))))}

    def tag(self, given: Json) -> Json:
        """Change a tag of the samples at `positions`, or else of all that pass `search`, between any `ends`."""
        search = Search({"conditions": [among(given["positions"])]} if "positions" in given else dict(given["search"]))
        contents = self._sandbox.ask("contents", search, list(map(int, given.get("ends", ()))))
        change_tag(str(given["tag"]), contents, is_on=bool(given["on"]))
        return {"samples": len(contents)}

    def tagged(self, given: Json) -> Json:
        """A file for `--keys` or `--exclude`."""
        rows, text = self._sandbox.ask("keys", Search({"tags": [(given["tag"], True)]})), io.StringIO()
        write_csv(["key", "shard", "content_id"], rows, text)
        return {"csv": text.getvalue()}

    def commands(self, given: Json) -> Json:
        """The `select` commands for what is shown, for that less a tag's samples, and for those alone."""
        tag, name = str(given["tag"]), str(given.get("name", "")).strip() or _free_name()
        name = name if name.endswith(SUFFIX) else name + SUFFIX
        answer: Json = {"name": name}
        for kind, more in {"shown": [], "less": [(tag, False)], "only": [(tag, True)]}.items():
            search = Search(given)
            search.tags += more
            answer[kind] = self._command(search, name, drops_copies=bool(given.get("copies")))
        return answer

    def _command(self, search: Search, name: str, drops_copies: bool) -> Json:
        count, where = self._sandbox.ask("count", search), self._sandbox.ask("condition", search)
        options = [*self.views.joiner.files.options(), *(["--where", where] if where else [])]
        if drops_copies:
            options.append("--drop-near-duplicates")
            count = count - len(self._groups(search).dropped) if self.copy_search.found else None
        words = ["wdspipe", "select", *self._locations, f"./{name}" if name.startswith("-") else name, *options]
        return {"command": " ".join(map(_shell_word, words)), "samples": count}

    def _groups(self, search: Search) -> "Groups":
        best_first = self._sandbox.ask("with_copies", search, self.copy_search.found.positions)
        return self.copy_search.groups(best_first.tobytes())

    def _group(self, positions: list[int], start: int, count: int) -> Json:
        cards = self.views.cards(positions[start : start + count])
        return {"size": len(positions), "cards": [card | {"stays": card["position"] == positions[0]} for card in cards]}


def _free_name() -> str:
    """One that no file has in the folder where `browse` was started."""
    names = (f"chosen{f'-{number}' if number > 1 else ''}{SUFFIX}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _shell_word(text: str) -> str:
    """SQL is full of single quotes, and so reads best between double ones, where those are safe."""
    if "'" not in text or set(text) & set("$`\\!"):
        return shlex.quote(text)
    return '"' + text.replace('"', '\\"') + '"'


class Groups(NamedTuple):
    """What `select --drop-near-duplicates` does: the samples that it drops, each with the one that stays for it."""

    dropped: Positions
    staying: Positions

    def around(self, position: int) -> list[int]:
        """The group of a sample, if it has one. The first stays."""
        leader = int(next(iter(self.staying[self.dropped == position]), position))
        others = self.dropped[self.staying == leader].tolist()
        return [leader, *others] if others else []


class CopySearch:
    """The search for near copies, in the background. At its end, `found` has the hashes of the images that have any."""

    def __init__(self, shards: Sequence[Shard], work: Work) -> None:
        self._settings, self._lock = (shards, work.workers, work.cluster), threading.Lock()
        self._child: Child | None = None
        self._status: Json = {}
        self.found: Any = None
        self.groups = lru_cache(maxsize=4)(self._grouped)

    def status(self) -> Json:
        """`done` and `total` shards, and then `ready` or `error`. Asking starts the search, also after an error."""
        with self._lock:
            status = self._status
            if "error" in status:
                self._status = {}
            elif not status:
                self._child = Child(_seek_copies, *self._settings, daemon=False)
                status = self._status = {"done": 0, "total": 0}
                threading.Thread(target=self._listen, args=(self._child.connection,), daemon=True).start()
        return status

    def close(self) -> None:
        if self._child:
            self._child.end()

    def _grouped(self, best_first: bytes) -> Groups:
        """Among the samples at these positions."""
        return Groups(*self.found.repeats(np.frombuffer(best_first, np.int64))[:2])

    def _listen(self, connection: Connection) -> None:
        try:
            while "done" in (news := connection.recv()):
                self._status = news
        except EOFError:
            news = {"error": "the search for near copies was killed, perhaps for want of memory"}
        self.found, self._status = news.pop("found", None), news


def _seek_copies(connection: Connection, shards: Sequence[Shard], workers: int, cluster: Any) -> None:
    @contextmanager
    def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
        counts = itertools.count(1)
        connection.send({"done": 0, "total": total})
        yield lambda count: connection.send({"done": next(counts), "total": total})

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        try:
            connection.send({"ready": True, "found": _with_copies(hashes_of(shards, Work(workers, cluster, progress)))})
        except WdspipeError as error:
            connection.send({"error": str(error)})


def _with_copies(found: SetHashes) -> SetHashes:
    """Of the samples with an image that looks like another. They are mostly few, and so are soon grouped anew."""
    firsts = near_groups(found.hashes)
    rows = np.isin(found.positions, found.positions[np.bincount(firsts, minlength=len(firsts))[firsts] > 1])
    return SetHashes(found.positions[rows], found.hashes[rows], found.files[rows], found.captions[rows], found.starts)
