"""The charts beside the grid: histograms and the commonest values, each with the conditions that choose its parts."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wdspipe.curate.sql import INTEGERS, NUMBERS, literal, quoted
from wdspipe.curate.table import COLUMNS

_BINS, _COMMONEST, _MOST_HISTOGRAMS, _MOST_LISTS = 20, 15, 14, 4
_MOST_FIELDS_TRIED, _MOST_COLOURED = 50, 300


@dataclass(frozen=True)
class _Bins:
    """A histogram's bins, from `first` steps on. The first bin takes all that lies below it, and the last all above."""

    name: str
    value: str
    kind: str
    first: int
    step: float
    count: int

    @property
    def are_single_values(self) -> bool:
        return self.kind in INTEGERS and self.step == 1

    def edge(self, number: int) -> str:
        return f"{(self.first + number) * self.step:.15g}"

    def bar(self, number: int) -> dict[str, str]:
        """A range of bars is the first one's `low` and the last one's `high`. An outer bar lacks one of them."""
        low = f"{self.value} >= {self.edge(number)}" if number else ""
        high = f"{self.value} < {self.edge(number + 1)}" if number < self.count - 1 else ""
        both = f"{self.value} = {self.edge(number)}" if self.are_single_values else f"{low} AND {high}"
        return {"low": low, "high": high, "condition": both if low and high else low or high}

    def sql(self) -> str:
        """Counts from the last bin to the first. DuckDB's bins hold their upper edge, so values are negated."""
        edges = ", ".join(f"-({self.edge(number)})" for number in range(self.count - 1, 0, -1))
        compared_as = "FLOAT" if self.kind == "FLOAT" else "DOUBLE"
        return f"map_values(histogram(-{self.value}::DOUBLE, [{edges}]::{compared_as}[]::DOUBLE[]))"


class Charts:
    """`rows` runs a query. The `joined` columns come first, since the user asked for them."""

    def __init__(self, rows: Callable[[str], list[list[Any]]], columns: dict[str, str], joined: Sequence[str]) -> None:
        self._rows, self._columns, self._joined = rows, columns, joined
        self._keywords = {word for (word,) in rows("SELECT keyword_name FROM duckdb_keywords()")}

    def counted(self, passing: str, passing_for: Mapping[str, str]) -> list[dict[str, Any]]:
        """Each chart counts the samples that pass, or those that `passing_for` has under its name."""
        charts: list[dict[str, Any]] = []
        for condition in {passing, *passing_for.values()}:
            if some := [bins for bins in self._bins if passing_for.get(bins.name, passing) == condition]:
                (totals,) = self._rows(
                    f"SELECT {', '.join(bins.sql() for bins in some)} FROM samples WHERE {condition}"
                )
                charts += map(_histogram, some, totals)
        charts += [self._list(name, passing_for.get(name, passing)) for name in self._listed]
        order = [*self._joined, *self._listed[:2], *(bins.name for bins in self._bins), *self._listed]
        return sorted(charts, key=lambda chart: order.index(chart["name"]))

    def commonest_phrases(self) -> list[str]:
        phrases = f"SELECT unnest(phrases) AS phrase {self._some}"
        ranked = f"SELECT lower(phrase) FROM ({phrases}) GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT {_MOST_COLOURED}"
        return [phrase for (phrase,) in self._rows(ranked)]

    def spelled(self, column: str) -> str:
        """A column's name as a person would write it in SQL."""
        return column if re.fullmatch(r"[a-z_][a-z0-9_]*", column) and column not in self._keywords else quoted(column)

    def _list(self, name: str, passing: str) -> dict[str, Any]:
        column, is_list = self.spelled(name), self._columns[name] == "VARCHAR[]"
        values = f"SELECT {f'unnest({column})' if is_list else column} AS value FROM samples WHERE {passing}"
        commonest = f"SELECT value, count(*) FROM ({values}) WHERE value IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, 1"
        entries = []
        for value, count in self._rows(f"{commonest} LIMIT {_COMMONEST}"):
            spelled = literal(value) if isinstance(value, str) else str(value).lower()
            condition = f"{spelled} IN {column}" if is_list else f"{column} = {spelled}"
            entries.append({"condition": condition, "count": count, "value": value})
        return {"name": name, "entries": entries}

    @cached_property
    def _bins(self) -> list[_Bins]:
        """The histograms' bins. They are those of the whole set, so that they stand still while filters change."""
        numeric = [name for name in dict.fromkeys([*self._joined, *self._columns]) if self._columns[name] in NUMBERS]
        shown = [name for name in numeric if name not in ("position", "cls", "json_width", "json_height")]
        values = {name: self.spelled(name) for name in shown[:_MOST_HISTOGRAMS]} | {"caption length": "length(caption)"}
        bounds = (f"quantile_disc({value}, [0.002, 0.998]) FILTER (isfinite({value}))" for value in values.values())
        (ranges,) = self._rows(f"SELECT {', '.join(bounds)} {self._some}")
        found = []
        for (name, value), ends in zip(values.items(), ranges, strict=True):
            if ends and max(1e-12 * abs(ends[0]), 1e-300) < ends[1] - ends[0] < 1e15:
                rough = (ends[1] - ends[0]) / _BINS
                power = 10.0 ** math.floor(math.log10(rough))
                step = next(times * power for times in (1, 2, 5, 10) if times * power >= rough)
                step = max(step, 1) if isinstance(ends[0], int) else step
                first = math.floor(ends[0] / step)
                count = max(math.floor(ends[1] / step) - first + 1, 2)
                found.append(_Bins(name, value, self._columns.get(name, "BIGINT"), first, step, count))
        return found

    @cached_property
    def _listed(self) -> list[str]:
        """Phrases, classes, and the fields that have few values."""
        own = [name for name in dict.fromkeys([*self._joined, *self._columns]) if name not in COLUMNS]
        fields = [name for name in own[:_MOST_FIELDS_TRIED] if self._columns[name] in ("VARCHAR", "BOOLEAN")]
        tests = (
            f"count(DISTINCT {name}) BETWEEN 2 AND least(count({name}) / 8, 1000) AND max(length({name}::VARCHAR)) < 80"
            for name in map(quoted, fields)
        )
        few = self._rows(f"SELECT {', '.join(tests)} {self._some}")[0] if fields else []
        chosen = [name for name, has_few in zip(fields, few, strict=True) if has_few and name != "class"]
        has_names = self._columns.get("class") == "VARCHAR" and "cls" not in self._joined
        return ["phrases", "class" if has_names else "cls", *chosen[:_MOST_LISTS]]

    @cached_property
    def _some(self) -> str:
        """The clause for about 50,000 samples from all over the set."""
        ((samples,),) = self._rows("SELECT count(*) FROM stored")
        return f"FROM stored WHERE hash(position) % {samples // 50_000 + 1} = 0"


def _histogram(bins: _Bins, counts: list[int] | None) -> dict[str, Any]:
    counted = dict(enumerate(counts or ()))  # An empty first bin is left out.
    bars = [bins.bar(number) | {"count": counted.get(bins.count - 1 - number, 0)} for number in range(bins.count)]
    return {"name": bins.name, "bars": bars, "ends": [bins.edge(0), bins.edge(bins.count - bins.are_single_values)]}
