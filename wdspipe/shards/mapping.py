"""`map_shards`: the one way to run a function over shards, in this process, in several, or on a Dask cluster.

def count_words(visit):
    return sum(len(sample["txt"].split()) for _, sample in visit.samples())

words = sum(receipt.result for receipt in map_shards(shards, count_words, Work(workers=8)))
"""

import pickle
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias, TypeVar

from wdspipe.errors import DataError
from wdspipe.processes import Work
from wdspipe.shards.reading import find_holes
from wdspipe.shards.receipts import Receipt, Receipts
from wdspipe.shards.shard import Members, Shard
from wdspipe.shards.stamps import listed_stamp
from wdspipe.shards.visits import Stretch, Visit
from wdspipe.storage import urls

R = TypeVar("R")
_Made: TypeAlias = tuple[Receipt[R], bytes | None, bool]
"""A new receipt, with the `data` and `is_final` of its visit."""


def map_shards(
    shards: Sequence[Shard | Stretch],
    function: Callable[[Visit], R],
    work: Work,
    *,
    members: Members = None,
    receipts: Receipts | None = None,
    strict: bool = False,
    title: str | None = None,
    unit: Literal["shards", "samples"] = "shards",
) -> Generator[Receipt[R], None, None]:
    """A receipt for each shard or stretch, in order, with what the function returned for it.

    A worker gets one copy of the function for all its visits, so what that sets up, such as a model, is set up once.
    With one worker the function is called here, and only once the receipts before have been taken.

    Args:
        members: those that the function uses, so that a table's other columns are not read.
        receipts: where they are kept. A shard that has a true one there is not visited. Results must then be JSON.
        strict: the first damage or rejected sample is a `DataError`.
        title, unit: of the progress bar.
    """
    stretches = [shard if isinstance(shard, Stretch) else Stretch(shard, number) for number, shard in enumerate(shards)]
    kept: list[Receipt[R] | None] = receipts.find(stretches, members) if receipts else [None] * len(stretches)
    if strict and (damaged := next((receipt for receipt in kept if receipt and receipt.damage), None)):
        raise DataError(str(damaged.damage[0]))
    missing = [stretch for stretch, receipt in zip(stretches, kept, strict=True) if receipt is None]
    if not missing:
        yield from filter(None, kept)
        return
    find_holes([stretch.shard for stretch in missing])

    # The Java machine that reads HDFS does not survive a fork.
    can_fork = not any(urls.scheme(stretch.shard.url) == "hdfs" for stretch in missing)
    counts = [1 if unit == "shards" else stretch.known_count for stretch in missing]
    total = None if None in counts else sum(filter(None, counts))
    with work.executor(len(missing), can_fork=can_fork) as executor, work.progress(title or unit, total) as advance:
        visit = partial(_visit, function, members, strict, bool(receipts and receipts.refusal))
        counts_itself = unit == "samples" and executor.is_here
        made: Iterator[_Made[R]]
        if executor.is_here:
            made = (visit(stretch, advance if counts_itself else None) for stretch in missing)
        else:
            made = executor.map(partial(_visit_in_worker, pickle.dumps((uuid.uuid4().int, visit))), missing)
        for stretch, receipt in zip(stretches, kept, strict=True):
            if receipt is None:
                receipt, data, is_final = next(made)
                if receipts:
                    receipts.keep(stretch, receipt, data, is_final)
                if not counts_itself:
                    advance(1 if unit == "shards" else stretch.known_count or receipt.end)
            yield receipt


def _visit(
    function: Callable[[Visit], R],
    members: Members,
    strict: bool,
    is_output: bool,
    stretch: Stretch,
    advance: Callable[[int], None] | None = None,
) -> _Made[R]:
    hashes_content = is_output and not listed_stamp(stretch.shard.whole).checksum  # That knows the content already.
    visit = Visit(stretch, members, strict, hashes_content, advance)
    receipt = Receipt(function(visit), visit.end, visit.readable, visit.damage, visit.files, visit.content.hexdigest())
    receipt.rejected = visit.rejected
    return receipt, visit.data, visit.is_final


def _visit_in_worker(pickled: bytes, stretch: Stretch) -> Any:
    return _unpickled(pickled)(stretch)


@lru_cache(maxsize=1)
def _unpickled(pickled: bytes) -> Any:
    """This worker's copy of the function. A random number is pickled with it, so that no later job gets that copy."""
    return pickle.loads(pickled)[1]
