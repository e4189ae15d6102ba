"""The questions that the page asks of the table.

They hold the user's SQL, so they run in a process that can read the table and no other file, and ends at a deadline.
DuckDB cannot be interrupted within one call of a function, which is why this is no thread.
"""

import multiprocessing
import resource
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

from wdspipe.curate.browser.charts import Charts
from wdspipe.curate.results import rows_of
from wdspipe.curate.sql import (
    ONE_CONDITION,
    Database,
    checked_condition,
    columns_of,
    explained,
    file_literal,
    literal,
    quoted,
)
from wdspipe.curate.table import BEST_FIRST, open_table
from wdspipe.curate.tags import CONTENT_NUMBER, TagColumns
from wdspipe.errors import UsageError, WdspipeError
from wdspipe.inspect.shown import NAME_FIELDS

PAGE_SAMPLES = 60

Json: TypeAlias = dict[str, Any]

_MEMORY_BYTES = 4 << 30
_OTHER_ORDERS = {"caption length": "length(caption)", "random": "hash(position)"}
_SIDES = ("UNBOUNDED PRECEDING", "BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING")
_HARMLESS_TABLES = {"unnest", "range", "generate_series", "json_each", "json_tree"}


class Search:
    """What the user asked for. `words` are sought in captions, keys and files' names, and `conditions` are SQL.

    `picks` has what was chosen in each chart, as conditions of which one must hold. `tags` are each wanted or not.
    `value` is the SQL for what it is sorted by.
    """

    def __init__(self, given: Json) -> None:
        self.words, self.page = str(given.get("words", "")).strip(), int(given.get("page", 0))
        self.conditions = list(map(str, given.get("conditions", ())))
        self.picks = {str(name): list(map(str, choices)) for name, choices in dict(given.get("picks", {})).items()}
        self.tags = [(str(name), bool(is_wanted)) for name, is_wanted in given.get("tags", ())]
        sort = str(given.get("sort") or "position")
        self.value = _OTHER_ORDERS.get(sort) or quoted(sort)
        self.order = f"{self.value} {'DESC' if given.get('descending') else 'ASC'} NULLS LAST, position"


class Child:
    """A process that is called with its end of a pipe. It is spawned: a server's threads are no place to fork from."""

    def __init__(self, target: Callable[..., None], *arguments: Any, daemon: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=target, args=(theirs, *arguments), daemon=daemon)
        self._process.start()
        theirs.close()

    def end(self) -> None:
        self._process.kill()
        self._process.join()


class Sandbox:
    """Calls the methods of `Searches`, one at a time, each for at most `seconds`. `joined` names some columns."""

    def __init__(self, table: Path, joined: Sequence[str], seconds: float) -> None:
        self._table, self._joined, self._seconds = table, joined, seconds
        self._lock = threading.Lock()
        self._child: Child | None = None

    def ask(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            self._child = self._child or Child(_serve, self._table, self._joined, self._seconds, daemon=True)
            try:
                self._child.connection.send((method, arguments))
                answer = self._child.connection.recv()
            except (EOFError, OSError):
                self.close()
                raise UsageError(
                    f"the filter was stopped: it may take {self._seconds:.0f} seconds and {_MEMORY_BYTES >> 30} GB; "
                    "`wdspipe query` has no such limits"
                ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._child:
            self._child.end()
        self._child = None


def _serve(connection: Connection, table: Path, joined: Sequence[str], seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(ValueError, OSError):  # Not every system has this limit, and it may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threads = min(multiprocessing.cpu_count(), 8)
    with open_table(table, spills=False, memory_limit=f"{_MEMORY_BYTES // 2}B", threads=threads) as database:
        searches = Searches(database, joined)
        database.execute(
            f"SET allowed_paths = [{literal(str(table))}, {file_literal(table)}]; "
            "SET enable_external_access = false; SET lock_configuration = true"
        )
        with suppress(EOFError, BrokenPipeError):
            while True:
                method, arguments = connection.recv()
                signal.setitimer(signal.ITIMER_REAL, seconds)  # Nothing handles the alarm, so it ends the process.
                try:
                    with explained(database):
                        searches.refresh()
                        answer = getattr(searches, method)(*arguments)
                except (WdspipeError, MemoryError, RecursionError) as error:
                    answer = UsageError(str(error) or "the filter needs too much memory")
                signal.setitimer(signal.ITIMER_REAL, 0)
                connection.send(answer)


class Searches:
    def __init__(self, database: Database, joined: Sequence[str]) -> None:
        self._database, self._joined = database, joined
        self._columns = columns_of(database)
        self._charts = Charts(self._all, self._columns, joined)
        self._counted = lru_cache(maxsize=64)(lambda passing, others: self._charts.counted(passing, dict(others)))
        self._tags = TagColumns(database, in_order=False)

    def refresh(self) -> None:
        """This comes before each question, since another tab or server may have changed the tags."""
        if self._tags.refresh():
            self._counted.cache_clear()

    def about(self) -> Json:
        plain = [name for name, kind in self._columns.items() if kind != "JSON" and not kind.endswith(("]", ")"))]
        sorts = sorted((name for name in plain if name != "content_id"), key=lambda name: name not in self._joined)
        return {
            "samples": self.count(Search({})),
            "columns": self._columns,
            "sorts": [*sorts, *_OTHER_ORDERS],
            "phrases": self._charts.commonest_phrases(),
        }

    def count(self, search: Search) -> int:
        return int(self._all(f"SELECT count(*) FROM samples WHERE {self._checked(search)}")[0][0])

    def page(self, search: Search) -> Json:
        """The positions of one page, each with the value that it is sorted by."""
        paging = paged(self.count(search), search.page, PAGE_SAMPLES)
        rows = self._all(
            f"""SELECT position, {search.value} FROM samples WHERE {self._checked(search)}
            ORDER BY {search.order} LIMIT {PAGE_SAMPLES} OFFSET {paging["page"] * PAGE_SAMPLES}"""
        )
        return paging | {"where": self.condition(search), "rows": rows}

    def charts(self, search: Search) -> list[Json]:
        """A chart ignores what was chosen in it, so that more can be."""
        others = tuple((name, self._checked(search, name)) for name in search.picks)
        return self._counted(self._checked(search), others)

    def tags(self, positions: Sequence[int]) -> list[Json]:
        """Each tag, with its count in the whole set, and those of the positions that have it."""
        found = []
        for name, table in self._tags.tables.items():
            ((count, held),) = self._all(f"SELECT count(*), list(position) FILTER ({among(positions)}) FROM {table}")
            column = self._charts.spelled(self._tags.columns[name])
            found.append({"name": name, "column": column, "count": count, "positions": held or []})
        return found

    def contents(self, search: Search, ends: Sequence[int] = ()) -> Any:
        """The samples that pass, as a tag holds them. With `ends`, those from one position to the other, as sorted."""
        if not ends:
            return self._array(CONTENT_NUMBER, f"WHERE {self._checked(search)}")
        # A tag may have made the first end fail the search. A sample lies between if there is an end on each side.
        ahead, behind = (f"bool_or({among(ends)}) OVER (ORDER BY {search.order} ROWS {rows})" for rows in _SIDES)
        return self._array(
            CONTENT_NUMBER, f"WHERE {self._checked(search)} OR {among(ends)} QUALIFY {ahead} AND {behind}"
        )

    def with_copies(self, search: Search, near: Any) -> Any:
        """Those of the positions `near` that pass, the best of near copies first."""
        self._database.register("near", {"position": near})
        return self._array(
            "position", f"WHERE {self._checked(search)} AND position IN (FROM near) ORDER BY {BEST_FIRST}"
        )

    def keys(self, search: Search) -> list[list[Any]]:
        return self._all(f"SELECT key, shard, content_id FROM samples WHERE {self._checked(search)} ORDER BY position")

    def condition(self, search: Search, ignored_chart: str | None = None) -> str:
        """The whole search as one condition, as `select --where` takes it."""
        terms = [self._words_found(search.words), *search.conditions]
        terms += [" OR ".join(choices) for name, choices in search.picks.items() if name != ignored_chart]
        terms += [self._has_tag(name, is_wanted) for name, is_wanted in search.tags]
        terms = [term.strip() for term in terms if term.strip()]
        bracketed = (f"({term}\n)" if "--" in term else f"({term})" for term in terms)
        return terms[0] if len(terms) == 1 else " AND ".join(bracketed)

    def _words_found(self, words: str) -> str:
        if not words:
            return ""
        in_caption = " AND ".join(f"contains(lower(caption), lower({literal(word)}))" for word in words.split())
        kinds = {self._charts.spelled(name): self._columns[name] for name in NAME_FIELDS if name in self._columns}
        names = [name if kind == "VARCHAR" else f"{name}::VARCHAR" for name, kind in kinds.items()]
        in_names = (f"contains(lower({name}), lower({literal(words)}))" for name in names)
        return " OR ".join([in_caption, f"contains(key, {literal(words)})", *in_names])

    def _has_tag(self, name: str, is_wanted: bool) -> str:
        if name not in self._tags.columns:  # No sample has it.
            return "false" if is_wanted else ""
        return ("" if is_wanted else "NOT ") + self._charts.spelled(self._tags.columns[name])

    def _checked(self, search: Search, ignored_chart: str | None = None) -> str:
        condition = self.condition(search, ignored_chart) or "true"
        # Some table functions act, and need no more than a SELECT to do so.
        (tree,) = self._all(f"SELECT json_serialize_sql({literal(f'SELECT 1 WHERE ({condition}{chr(10)})')})")[0]
        for name in _table_functions(tree):
            if name not in _HARMLESS_TABLES:
                raise UsageError(f"a filter here may look at the table samples only, and cannot use {name}")
        if tree["error"] and tree["error_type"] != "parser":
            raise UsageError(ONE_CONDITION)
        return checked_condition(self._database, condition)

    def _all(self, query: str) -> list[list[Any]]:
        return list(rows_of(self._run(query)))

    def _array(self, value: str, clauses: str) -> Any:
        return self._run(f"SELECT {value} AS value FROM samples {clauses}").fetchnumpy()["value"]

    def _run(self, query: str) -> Database:
        if len(self._database.extract_statements(query)) != 1:
            raise UsageError(ONE_CONDITION)
        return self._database.execute(query)


def among(positions: Sequence[int]) -> str:
    """The condition for just these samples."""
    return f"position IN ({', '.join(str(int(position)) for position in positions) or 'NULL'})"


def paged(total: int, page: int, size: int) -> dict[str, int]:
    """The nearest page that exists, and how many do."""
    return {"total": total, "page": max(min(page, (total - 1) // size), 0), "pages": -(-total // size)}


def _table_functions(tree: Any) -> list[str]:
    if isinstance(tree, list):
        return [name for branch in tree for name in _table_functions(branch)]
    if not isinstance(tree, dict):
        return []
    own = [tree["function"].get("function_name")] if tree.get("type") == "TABLE_FUNCTION" else []
    return own + _table_functions(list(tree.values()))
