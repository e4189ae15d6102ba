"""A user's function, called on the batches of one visit. Each sample becomes a line, and so does its failure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from operator import is_
from typing import Any

from wdspipe.errors import DataError, Skip, StorageError, UsageError, import_named, name_of_function, users_fault
from wdspipe.predict.files import line_of, lines_of
from wdspipe.samples.sample import Sample
from wdspipe.shards.content import CONTENT_ID
from wdspipe.shards.shard import RawSample
from wdspipe.shards.visits import Visit

FAILED = b"!"
"""Opens the line of a sample for which the function failed."""

_ADDRESS = frozenset({"key", "shard"})

_MOST_FAILURES = 100
"""A function that has raised this often, and has never given a row, is broken."""


@dataclass
class Caller:
    """`given` is a function, a class, or the `module:name` of either. A worker keeps one copy of this."""

    given: Any
    batch_size: int
    strict: bool = False
    _has_worked: bool = False
    _failures: int = 0

    @cached_property
    def function(self) -> Callable[[list[Sample]], Any]:
        found = import_named(self.given) if isinstance(self.given, str) else self.given
        function: Callable[[list[Sample]], Any] = found() if isinstance(found, type) else found
        if not callable(function):
            raise UsageError(f"a {name_of_function(function)} cannot be called: give it a __call__(self, samples)")
        return function

    def __call__(self, visit: Visit) -> list[int]:
        """Gives the positions that failed."""
        positions, lines = self._lines(visit)
        visit.data = b"".join(lines)
        if FAILED not in visit.data:
            return []
        return [position for position, line in zip(positions, lines, strict=True) if line.startswith(FAILED)]

    def again(self, visit: Visit) -> dict[int, bytes]:
        """For samples that have failed before, whose failing again says nothing of the function."""
        self._has_worked = True
        return dict(zip(*self._lines(visit), strict=True))

    def _lines(self, visit: Visit) -> tuple[list[int], list[bytes]]:
        """The samples' positions, and their lines."""
        positions: list[int] = []
        lines: list[bytes] = []
        entries = visit.identified()
        while batch := list(zip(*islice(entries, self.batch_size), strict=True)):
            positions += batch[0]
            lines += self._attempt(*batch[1:])
            batch.clear()  # The next one is read into its memory, which is still in the processor's cache.
        return positions, lines

    def _attempt(self, samples: Sequence[RawSample], ids: Sequence[str]) -> list[bytes]:
        """After a failure, each sample is tried alone, so that only the guilty one is lost."""
        function, keys = self.function, [sample["__key__"] for sample in samples]
        given = list(map(Sample, samples))
        try:
            rows = function(lent := given.copy())
            rows = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, Mapping) else rows
        except (UsageError, StorageError):
            raise
        except Exception as error:
            if len(samples) == 1:
                return [self._failure(keys[0], ids[0], error)]
        else:
            if not isinstance(rows, list) or len(rows) != len(samples):
                raise self._misfit(f"{rows!r:.80} for {len(samples)} samples")
            if not all(map(is_, lent, given)) and set(map(id, lent)) == set(map(id, given)):
                raise UsageError(
                    f"{name_of_function(function)} changed the order of its list, so its rows may be of other samples: "
                    "work on a copy, and give the rows in the order in which the samples came"
                )
            return self._written(keys, rows, ids)
        return [line for at in range(len(samples)) for line in self._attempt([samples[at]], [ids[at]])]

    def _written(self, keys: Sequence[str], rows: Sequence[Any], ids: Sequence[str]) -> list[bytes]:
        """Ordinary rows are written together. Any other needs a look of its own."""
        with suppress(TypeError):
            if _ADDRESS.isdisjoint(chain.from_iterable(rows)):
                lines = lines_of(keys, rows, ids)
                self._has_worked = True
                return lines
        return list(map(self._line, keys, rows, ids))

    def _line(self, key: str, columns: Any, content: str) -> bytes:
        if isinstance(columns, Skip):
            return self._failure(key, content, columns)
        if not isinstance(columns, Mapping | None):
            raise self._misfit(f"{columns!r:.80} for {key!r}")
        if columns and (columns.get("key", key) != key or "shard" in columns):
            raise UsageError("the columns key and shard say which sample a row is of: rename yours")
        try:
            (line,) = lines_of([key], [columns or {}], [content])
        except TypeError as error:
            return self._failure(key, content, TypeError(f"its row cannot be written as JSON ({error})"))
        self._has_worked = True
        return line

    def _failure(self, key: str, content: str, error: Exception) -> bytes:
        if isinstance(error, Skip):
            reason, detail = error.reason, f"sample {key!r}: {error}"
        else:
            reason, detail = type(error).__name__, str(users_fault(self.function, key, error))
            self._failures += 1
        if self.strict:
            raise DataError(detail)
        if self._failures >= _MOST_FAILURES and not self._has_worked:
            raise UsageError(f"the first {_MOST_FAILURES} samples all failed: {detail}")
        detail = detail.encode(errors="replace").decode()
        return FAILED + line_of({"key": key, "reason": reason, "detail": detail, CONTENT_ID: content})

    def _misfit(self, what: str) -> UsageError:
        name = name_of_function(self.function)
        return UsageError(f"{name} must give a list with a dict of columns for each sample, and gave {what}")
