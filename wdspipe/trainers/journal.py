"""The journal of a training run: a line of JSON for each optimizer step, in files that `zcat` reads.

    {"version": 1, "step": 7, "loss": 2.31, "batches": [{"rank": 0, "keys": ["a", "b"], "address": {...}}]}

A file is named for its first step. Each checkpoint ends one, so a resume cuts the journal back by deleting files.
"""

import gzip
import json
import zlib
from itertools import count
from pathlib import Path
from typing import Any

from wdspipe.errors import StateError, UsageError

FOLDER = "wdspipe_journal"

_VERSION = 1
_MOST_STEPS_IN_A_FILE = 1000  # Finding a step reads one file.
_GZIP = 16 + zlib.MAX_WBITS


class Journal:
    def __init__(self, output_dir: str | Path) -> None:
        self.folder = Path(output_dir, FOLDER)
        self._file: gzip.GzipFile | None = None

    def cut_after(self, step: int) -> None:
        """At step 0 a new run begins. The checkpoints of an earlier one stay, so its journal is only moved aside."""
        if step == 0 and self._files():
            names = (self.folder.with_name(f"{FOLDER}-{number}") for number in count(1))
            self.folder.rename(next(name for name in names if not name.exists()))
        for first, path in self._files().items():
            if first > step:
                path.unlink()

    def add(self, step: int, loss: float, batches: list[dict[str, Any]]) -> None:
        """The line is in the file when this returns, so a killed run loses none."""
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = gzip.GzipFile(self.folder / f"{step:09}.jsonl.gz", "wb", compresslevel=6)
        entry = {"version": _VERSION, "step": step, "loss": float(f"{loss:.6g}"), "batches": batches}
        self._file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        if step % _MOST_STEPS_IN_A_FILE == 0:
            self.end_file()

    def end_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def entry(self, step: int) -> dict[str, Any]:
        files = self._files()
        first = max((first for first in files if first <= step), default=None)
        if first is None or step - first >= len(lines := _whole_lines(files[first])):
            held = f"{min(files)} to {max(files) + len(_whole_lines(files[max(files)])) - 1}" if files else "none"
            raise UsageError(f"{self.folder} has no step {step}: its steps are {held}")
        entry: dict[str, Any] = json.loads(lines[step - first])
        if entry["version"] != _VERSION:
            raise StateError(f"{files[first]} was written by another release of wdspipe: upgrade it")
        return entry

    def _files(self) -> dict[int, Path]:
        return {int(path.name[:9]): path for path in self.folder.glob("[0-9]" * 9 + ".jsonl.gz")}


def _whole_lines(path: Path) -> list[bytes]:
    """The file of a run that is under way, or was killed, has no end, and `gzip` would refuse it."""
    try:
        return zlib.decompressobj(_GZIP).decompress(path.read_bytes()).split(b"\n")[:-1]
    except zlib.error as error:
        raise StateError(f"{path} is damaged ({error})") from None
