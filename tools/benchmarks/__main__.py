"""Run benchmarks: each module here with a `run` function is one."""

import argparse
import compileall
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from tools.benchmarks.chart import draw
from tools.benchmarks.harness import Bench, Table


def _run(name: str, bench: Bench) -> list[Table]:
    import_module(f"tools.benchmarks.{name}").run(bench)
    return bench.tables


def main() -> None:
    names = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef run(" in path.read_text())
    parser = argparse.ArgumentParser(prog="tools/bench", description="Measure wdspipe against its rivals.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--data", default=os.environ.get("WDSPIPE_TEST_DATA"), help="default: $WDSPIPE_TEST_DATA")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", metavar="REGEX", help="of `everything`, only the rows that match")
    parser.add_argument("--scratch", help="keep the built inputs here, to be reused by later runs")
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    parser.add_argument("--chart", type=Path, help="also draw the speeds, as PNG or SVG")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if not arguments.data:
        parser.error("the benchmarks need real photographs: see docs/contributing.md for --data")

    # As pip does on installing. Where Python may not write bytecode, each command would otherwise compile the package.
    compileall.compile_dir(Path(__file__).parents[2] / "wdspipe", quiet=1)
    with nullcontext(arguments.scratch) if arguments.scratch else tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(arguments.data).resolve(), Path(scratch).resolve(), arguments.repeats, arguments.only)
        bench.scratch.mkdir(parents=True, exist_ok=True)
        for name in arguments.names or names:
            print(f"\n== {name} ==", flush=True)
            # In a process of its own, or it would inherit the last one's memory and its tokenizers' settings.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                bench.tables[:] = process.submit(_run, name, bench).result()
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(table) for table in bench.tables], indent=1))
    if arguments.chart:
        draw(bench.tables, arguments.chart)


if __name__ == "__main__":
    main()
