"""A user's function, called on the batches of one visit. Each sample becomes a line of JSON, or a failure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from operator import is_
from typing import Any, TypeAlias

from wdspipe.errors import DataError, Skip, StorageError, UsageError, import_named, name_of_function, users_fault
from wdspipe.predict.files import lines_of
from wdspipe.samples.sample import Sample
from wdspipe.shards.content import CONTENT_ID
from wdspipe.shards.shard import RawSample
from wdspipe.shards.visits import Visit

Failure: TypeAlias = dict[str, Any]
"""A sample's `position` in its shard, its `row` for the list of failures, and its `place` among a visit's outcomes."""
Outcome: TypeAlias = bytes | Failure

_ADDRESS = frozenset({"key", "shard"})
_MOST_FAILURES = 100
"""A function that has raised this often, and has never given a row, is broken."""


def parted(outcomes: Sequence[Outcome]) -> tuple[bytes, list[Failure]]:
    """The lines as one text, and the failures."""
    lines = [one for one in outcomes if type(one) is bytes]
    failures = [one | {"place": place} for place, one in enumerate(outcomes) if type(one) is dict]
    return b"".join(lines), failures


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

    def __call__(self, visit: Visit) -> list[Failure]:
        visit.data, failures = parted(self._outcomes(visit)[1])
        return failures

    def again(self, visit: Visit) -> dict[int, Outcome]:
        """By position, for samples that have failed before, whose failing again says nothing of the function."""
        self._has_worked = True
        return dict(zip(*self._outcomes(visit), strict=True))

    def _outcomes(self, visit: Visit) -> tuple[list[int], list[Outcome]]:
        """The samples' positions, and their outcomes."""
        positions: list[int] = []
        outcomes: list[Outcome] = []
        entries = visit.identified()
        while batch := list(zip(*islice(entries, self.batch_size), strict=True)):
            positions += batch[0]
            outcomes += self._attempt(*batch)
            batch.clear()  # The next one is read into its memory, which is still in the processor's cache.
        return positions, outcomes

    def _attempt(self, positions: Sequence[int], stored: Sequence[RawSample], ids: Sequence[str]) -> list[Outcome]:
        """After a failure, each sample is tried alone, so that only the guilty one is lost."""
        function, keys, given = self.function, [sample["__key__"] for sample in stored], list(map(Sample, stored))
        try:
            rows = function(lent := given.copy())
            rows = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, Mapping) else rows
        except (UsageError, StorageError):
            raise
        except Exception as error:
            if len(given) == 1:
                return [self._failure(positions[0], keys[0], ids[0], error)]
        else:
            if not isinstance(rows, list) or len(rows) != len(given):
                raise self._misfit(f"{rows!r:.80} for {len(given)} samples")
            if not all(map(is_, lent, given)) and set(map(id, lent)) == set(map(id, given)):
                raise UsageError(
                    f"{name_of_function(function)} changed the order of its list, so its rows may be of other samples: "
                    "work on a copy, and give the rows in the order in which the samples came"
                )
            with suppress(TypeError):  # Ordinary rows are written together. Any other needs a look of its own.
                if _ADDRESS.isdisjoint(chain.from_iterable(rows)):
                    lines, self._has_worked = lines_of(keys, rows, ids), True
                    return list(lines)
            return list(map(self._outcome, positions, keys, ids, rows))
        return [self._attempt([positions[at]], [stored[at]], [ids[at]])[0] for at in range(len(given))]

    def _outcome(self, position: int, key: str, content: str, columns: Any) -> Outcome:
        if isinstance(columns, Skip):
            return self._failure(position, key, content, columns)
        if not isinstance(columns, Mapping | None):
            raise self._misfit(f"{columns!r:.80} for {key!r}")
        if columns and (columns.get("key", key) != key or "shard" in columns):
            raise UsageError("the columns key and shard say which sample a row is of: rename yours")
        try:
            (line,) = lines_of([key], [columns or {}], [content])
        except TypeError as error:
            return self._failure(position, key, content, TypeError(f"its row cannot be written as JSON ({error})"))
        self._has_worked = True
        return line

    def _failure(self, position: int, key: str, content: str, error: Exception) -> Failure:
        if isinstance(error, Skip):
            reason, detail = error.reason, f"sample {key!r}: {error}"
        else:
            reason, detail = type(error).__name__, str(users_fault(self.function, key, error))
            self._failures += 1
        if self.strict:
            raise DataError(detail)
        if self._failures >= _MOST_FAILURES and not self._has_worked:
            raise UsageError(f"the first {_MOST_FAILURES} samples all failed: {detail}")
        return {"position": position, "row": {"key": key, "reason": reason, "detail": detail, CONTENT_ID: content}}

    def _misfit(self, what: str) -> UsageError:
        name = name_of_function(self.function)
        return UsageError(f"{name} must give a list with a dict of columns for each sample, and gave {what}")
