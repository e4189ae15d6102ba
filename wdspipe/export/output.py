"""What all exports share: the sides of a set, the visits that fill a scratch folder, and moving that into OUT."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import TypeVar

from wdspipe.convert.splits import find_split
from wdspipe.errors import UsageError
from wdspipe.processes import HERE, Work
from wdspipe.samples.captioned import unless_useless
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.manifest import HIDDEN, SIDES
from wdspipe.shards.mapping import map_shards
from wdspipe.shards.shard import Members, Shard
from wdspipe.shards.visits import Visit, stretches
from wdspipe.shards.writing.output import claim
from wdspipe.storage import patterns, urls
from wdspipe.storage.access import Storage
from wdspipe.storage.upload import Destination

T = TypeVar("T")

_RECORD = f"{HIDDEN}/exported"
"""It lists the names in OUT that an export made, which alone `--overwrite` may remove."""


@dataclass
class ExportReport:
    """Samples on each side, entries in each vocabulary file, and the first rejection of each kind."""

    samples: dict[str, int] = field(default_factory=dict)
    vocabularies: dict[str, int] = field(default_factory=dict)
    rejected: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


@dataclass
class Export:
    """One job, which a format's function carries out: within `staged`, it takes each side's `results`."""

    shards: patterns.Locations
    out: str | os.PathLike[str]
    work: Work = HERE
    strict: bool = False
    overwrite: bool = False
    report: ExportReport = field(default_factory=ExportReport)

    @cached_property
    def sides(self) -> dict[str, list[Shard]]:
        """The two sides of a split's folder, or any other shards as the train side."""
        folder, *others = patterns.expand(self.shards)
        if split := find_split(self.shards, Storage()):
            folder, sides = split.folder, list(split.samples)
        else:  # Sides that were made by hand have no manifest.
            sides = [side for side in SIDES if not others and os.path.isdir(urls.join(folder, side))]
        return {side: locate(urls.join(folder, side)) for side in sides} or {"train": locate(self.shards)}

    @contextmanager
    def staged(self, names: str, *, recorded: bool = True) -> Iterator[Path]:
        """A scratch folder. What it holds under names that match the pattern `names` goes to OUT, once all is whole.

        Where such names may as well be the user's own, as `images` may, they are `recorded`.
        """
        target, is_output = Destination(urls.normalize(os.fspath(self.out)), Storage()), re.compile(names).fullmatch
        _ = self.sides  # Shards that are not there are named before OUT is made.
        with claim(target) as folder:
            earlier = list(filter(is_output, target.names()))
            ours = (target.read(_RECORD) or b"").decode().split() if recorded else earlier
            if foreign := [name for name in earlier if name not in ours]:
                raise UsageError(f"{target.label} holds {foreign[0]}, which is not an export's: choose another OUT")
            if earlier and not self.overwrite:
                raise UsageError(f"{target.label} already holds {earlier[0]}: choose another OUT, or pass --overwrite")
            scratch = folder.work.with_name("export.unfinished")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                yield scratch
                made = sorted(filter(is_output, os.listdir(scratch)))
                files = [scratch / name for name in made]
                if not target.is_local:  # A store takes no folder whole.
                    files = [path for top in files for path in [top, *top.rglob("*")] if path.is_file()]
                target.move_in(dict.fromkeys(earlier))
                if recorded:  # Another format's files stay, and so does their record.
                    (scratch / "record").write_text("\n".join([*filterfalse(is_output, ours), *made]))
                    target.move_in({_RECORD: scratch / "record"})
                target.move_in({path.relative_to(scratch).as_posix(): path for path in files})
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def results(self, side: str, most: int, function: Callable[[Visit], T], members: Members = None) -> list[T]:
        """Of stretches of up to `most` samples. The function must reject each sample that it does not write."""
        report, results = self.report, []
        report.samples[side] = 0
        cut = stretches(self.sides[side], most)
        made = map_shards(cut, function, self.work, members=members, strict=self.strict, title=side, unit="samples")
        with closing(made):
            for receipt in unless_useless(made, f"nothing can be exported as {side}"):
                results.append(receipt.result)
                report.samples[side] += receipt.readable - receipt.rejected
                for damage in receipt.damage:
                    report.examples += [] if damage.reason in report.rejected else [str(damage)]
                    report.rejected[damage.reason] += damage.samples
        return results
