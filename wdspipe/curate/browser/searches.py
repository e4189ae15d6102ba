"""The questions that the page asks of the table. They hold the user's SQL, so they run in a `Sandbox`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from wdspipe.curate.browser.charts import Charts
from wdspipe.curate.near import BEST_FIRST
from wdspipe.curate.results import rows_of
from wdspipe.curate.sql import ONE_CONDITION, Database, checked_condition, columns_of, literal, quoted
from wdspipe.curate.tags import CONTENT_NUMBER, TagColumns
from wdspipe.errors import UsageError
from wdspipe.inspect.shown import NAME_FIELDS

PAGE_SAMPLES = 60

_OTHER_ORDERS = {"caption length": "length(caption)", "random": "hash(position)"}
_SIDES = ("UNBOUNDED PRECEDING", "BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING")
_HARMLESS_TABLES = {"unnest", "range", "generate_series", "json_each", "json_tree"}


@dataclass(frozen=True)
class Search:
    """What the user asked for. `words` are sought in captions, keys and files' names, and `conditions` are SQL.

    `picks` has what was chosen in each chart, as conditions of which one must hold. `tags` are each wanted or not.
    """

    words: str = ""
    conditions: Sequence[str] = ()
    picks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tags: Sequence[tuple[str, bool]] = ()
    sort: str = "position"
    descending: bool = False
    page: int = 0

    @property
    def value(self) -> str:
        """The SQL for what it is sorted by."""
        return _OTHER_ORDERS.get(self.sort) or quoted(self.sort)

    @property
    def order(self) -> str:
        return f"{self.value} {'DESC' if self.descending else 'ASC'} NULLS LAST, position"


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

    def about(self) -> dict[str, Any]:
        plain = [name for name, kind in self._columns.items() if kind != "JSON" and not kind.endswith(("]", ")"))]
        sorts = sorted((name for name in plain if name != "content_id"), key=lambda name: name not in self._joined)
        return {
            "samples": self.count(Search()),
            "columns": self._columns,
            "sorts": [*sorts, *_OTHER_ORDERS],
            "phrases": self._charts.commonest_phrases(),
        }

    def count(self, search: Search) -> int:
        return int(self._all(f"SELECT count(*) FROM samples WHERE {self._checked(search)}")[0][0])

    def page(self, search: Search) -> dict[str, Any]:
        """The positions of one page, each with the value that it is sorted by."""
        paging = paged(self.count(search), search.page, PAGE_SAMPLES)
        rows = self._all(
            f"""SELECT position, {search.value} FROM samples WHERE {self._checked(search)}
            ORDER BY {search.order} LIMIT {PAGE_SAMPLES} OFFSET {paging["page"] * PAGE_SAMPLES}"""
        )
        return paging | {"where": self.condition(search), "rows": rows}

    def charts(self, search: Search) -> list[dict[str, Any]]:
        """A chart ignores what was chosen in it, so that more can be."""
        others = tuple(
            (name, self._checked(replace(search, picks={**search.picks, name: ()}))) for name in search.picks
        )
        return self._counted(self._checked(search), others)

    def tags(self, positions: Sequence[int]) -> list[dict[str, Any]]:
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

    def with_copies(self, search: Search) -> Any:
        """The positions that pass and are in the table `near`, the best of near copies first."""
        return self._array(
            "position", f"WHERE {self._checked(search)} AND position IN (FROM near) ORDER BY {BEST_FIRST}"
        )

    def keys(self, search: Search) -> list[list[Any]]:
        return self._all(f"SELECT key, shard, content_id FROM samples WHERE {self._checked(search)} ORDER BY position")

    def condition(self, search: Search) -> str:
        """The whole search as one condition, as `select --where` takes it."""
        terms = [self._words_found(search.words.strip()), *search.conditions]
        terms += [" OR ".join(choices) for choices in search.picks.values()]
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

    def _checked(self, search: Search) -> str:
        condition = self.condition(search) or "true"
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
