"""`map`: a user's function over all samples, into a file that `--join` takes.

Each stretch's rows are kept in a hidden folder beside the file, from which the file is put together at the end. For a
file in a store, that folder is in the user's cache.
"""

import json
import os
import pickle
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wdspipe.curate.results import OutputFile
from wdspipe.errors import DataError, UsageError, check_count, import_named, name_of_function
from wdspipe.fingerprint import fingerprint_of
from wdspipe.predict.calling import Caller, Failure, Outcome, parted
from wdspipe.predict.files import rows_file, write_rows
from wdspipe.predict.ranks import launched_ranks
from wdspipe.processes import HERE, ShowProgress, Work
from wdspipe.shards import mapping
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.mapping import LocalFolder, Receipt, Receipts, choice_digest, digest_of
from wdspipe.shards.shard import Shard
from wdspipe.shards.visits import Stretch, stretches
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.atomic import write_atomically
from wdspipe.storage.patterns import Locations
from wdspipe.storage.user_cache import digest, user_cache_folder

_VERSION = 2
_JOB, _FINISHED = "job.json", "finished"
_STRETCHES, _LEAST_SAMPLES, MOST_SAMPLES = 16, 64, 4096
"""Even a small set is cut into about so many stretches, to be shared out."""


@dataclass
class MapReport:
    """What a job did. `reused` of its `rows` are an earlier try's. `failed` counts by reason."""

    rows: int = 0
    reused: int = 0
    failed: Counter[str] = field(default_factory=Counter)
    failed_file: str | None = None


def map_shards(
    shards: Locations,
    f: Any,
    out: str | os.PathLike[str],
    *,
    batch_size: int = 32,
    workers: int = 1,
    cluster: Any = None,
    overwrite: bool = False,
    strict: bool = False,
    storage: Storage | None = None,
    progress: ShowProgress = HERE.progress,
) -> MapReport:
    """Write a row for each sample. After a kill or some failures, the same call does only what is missing.

    Under torchrun every rank makes this call, and all return once the file is whole.

    Args:
        f: `f(samples)` gives a dict of columns for each `Sample`. A class is made once in each worker, and called so.
        out: a `.jsonl`, `.parquet` or `.csv` file, here or in a store. Failures are listed beside it.
        workers, cluster: processes, or a Dask scheduler's address. With either, `f` must be importable.
        overwrite: begin anew. Otherwise the output of another function or source is refused.
        strict: stop at the first failure.
        progress: `progress(title, total)` is a context that gives a function to call with each count of samples.
    """
    check_count("batch_size", batch_size)
    check_count("workers", workers)
    function = import_named(f) if isinstance(f, str) else f
    if not callable(function):
        raise UsageError(f"f must be a function or a class, not {function!r:.80}")
    job = MapJob(rows_file(out), locate(shards, storage), Caller(f, batch_size, strict), fingerprint_of(function))
    return job.run(Work(workers, cluster, progress), overwrite=overwrite)


@dataclass
class MapJob:
    """`function` is whatever tells this function from others. A kill loses up to `most_samples` in each worker."""

    out: OutputFile
    shards: Sequence[Shard]
    caller: Caller
    function: str
    most_samples: int = MOST_SAMPLES

    def __post_init__(self) -> None:
        url, name = self.out.url, self.out.name
        self._home = Path(url).parent if urls.is_local(url) else user_cache_folder() / "maps" / digest(url)
        # Receipts vouch for the rows by their checksums, so a kill or a power cut costs only what was not written.
        self._folder = LocalFolder(self._home / f".{name}.parts", in_place=True)
        self._receipts = Receipts(self._folder, self.function, _name_of, self._refusal)
        self._failed_file = OutputFile(f"{url}.failed.jsonl")

    def run(self, work: Work, *, overwrite: bool) -> MapReport:
        _reuse_freed_memory()
        if work.workers > 1 or work.cluster:
            _check_travels(self.caller.given)
        with launched_ranks() as ranks, ExitStack() as held:
            cut = stretches(self.shards, ranks.on_first(lambda: self._begin(held, overwrite)))
            self._folder.path.mkdir(parents=True, exist_ok=True)
            own = cut[ranks.rank :: ranks.count]
            own_work = replace(work, progress=HERE.progress) if ranks.rank else work
            receipts = list(self._visit(own, own_work))
            own_reused = sum(one.readable - len(one.result) for one in receipts if one.is_reused)
            self._retry(own, receipts, own_work)
            reused = sum(ranks.gathered(own_reused))
            # The first rank finds the others' receipts, and does their work again if they do not share its folder.
            report = ranks.on_first(lambda: self._finish(cut, self._visit(cut, work) if ranks.count > 1 else receipts))
            return replace(report, reused=reused)

    def _begin(self, held: ExitStack, overwrite: bool) -> int:
        """Take the output, and give the size of the stretches, which is the same in every try."""
        from filelock import FileLock, Timeout

        folder = self._folder
        self._home.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(self._home / f".{self.out.name}.lock", timeout=1))
        except Timeout:
            raise UsageError(f"another job is writing {self.out}: wait for it, or choose another file") from None
        exists = self.out.exists()
        is_discarded = folder.size(_FINISHED) is not None and not exists
        # A job that has made no row binds its output to nothing, so that a mended function can take its place.
        has_rows = any(path.stat().st_size for path in folder.path.glob("*.rows"))
        if exists and not (has_rows or overwrite):
            raise UsageError(f"{self.out} exists: choose another file, or pass --overwrite")
        source = digest_of([(shard.name, choice_digest(shard)) for shard in self.shards])
        job: dict[str, Any] = {"version": _VERSION, "function": self.function, "source": source}
        if has_rows and not (overwrite or is_discarded):
            begun = json.loads(folder.read(_JOB) or "{}")
            if differing := [name for name, value in job.items() if begun.get(name) != value]:
                raise self._refusal(f"it was begun with another {differing[0]}")
            return int(begun["samples"])
        shutil.rmtree(folder.path, ignore_errors=True)
        folder.path.mkdir()
        share = sum(shard.count or 0 for shard in self.shards) // _STRETCHES
        job["samples"] = min(max(share, _LEAST_SAMPLES), self.most_samples)
        write_atomically(folder.path / _JOB, json.dumps(job).encode())
        return int(job["samples"])

    def _retry(self, cut: list[Stretch], receipts: list[Receipt[list[Failure]]], work: Work) -> None:
        """Do the samples that failed in earlier tries, and mend their receipts."""
        failed = [(stretch, one) for stretch, one in zip(cut, receipts, strict=True) if one.is_reused and one.result]
        again = [stretch._replace(positions=[failure["position"] for failure in one.result]) for stretch, one in failed]
        retried = mapping.map_shards(again, self.caller.again, work, title="failures", unit="samples")
        for new, (stretch, receipt) in zip(retried, failed, strict=True):
            outcomes: list[Outcome] = [*self._rows(stretch).splitlines(keepends=True)]
            for failure in receipt.result:
                outcomes.insert(failure["place"], new.result.get(failure["position"], failure))
            rows, receipt.result = parted(outcomes)
            self._receipts.keep(stretch, receipt, rows, True)

    def _visit(self, cut: list[Stretch], work: Work) -> Iterator[Receipt[list[Failure]]]:
        caller = self.caller
        return mapping.map_shards(cut, caller, work, receipts=self._receipts, strict=caller.strict, unit="samples")

    def _finish(self, cut: list[Stretch], receipts: Iterable[Receipt[list[Failure]]]) -> MapReport:
        report, failures = MapReport(), []
        for receipt in receipts:
            report.rows += receipt.readable - len(receipt.result)
            failures += [failure["row"] for failure in receipt.result]
            report.failed.update(failure["row"]["reason"] for failure in receipt.result)
            for damage in receipt.damage:
                failures.append({"key": damage.key, "reason": damage.reason, "detail": str(damage)})
                report.failed[damage.reason] += damage.samples
        if failures:
            lines = [f"{json.dumps(failure, ensure_ascii=False)}\n" for failure in failures]
            # A key or a message may hold bytes that are not UTF-8, which orjson refuses.
            write_rows(self._failed_file, lambda: (line.encode(errors="replace") for line in lines))
            report.failed_file = str(self._failed_file)
        elif self._failed_file.exists():
            self._failed_file.remove()
        if not report.rows:
            raise DataError(f"no sample gave a row: {failures[0]['detail']}" if failures else "the shards are empty")
        write_rows(self.out, lambda: map(self._rows, cut))
        self._folder.write(_FINISHED, b"")
        return report

    def _rows(self, stretch: Stretch) -> bytes:
        return self._folder.read(_name_of(stretch)) or b""

    def _refusal(self, why: str) -> Exception:
        return UsageError(f"{self.out} is another job's, since {why}: choose another file, or pass --overwrite")


def _name_of(stretch: Stretch) -> str:
    return f"{stretch.number:06d}.rows"


def _reuse_freed_memory() -> None:
    """glibc would return each batch's memory to the system and fault it in again, which costs more than reading it.

    It keeps twice the largest block that has been freed. This one is never touched, so it takes no memory itself.
    """
    bytes(16 << 20)


def _check_travels(function: Any) -> None:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"{name_of_function(function)} cannot be sent to workers ({error}): define it at the top of a module"
        ) from None
