"""Every command and task on a small input and on one ten times as large, beside what a user would otherwise run.

Times are of the CPU, over all of a job's processes. A command and its rival in `by_hand` are timed with Python's start
and their imports. Jobs in Python, and commands that need torch, are forked from here, so neither side pays for imports.
Every job begins with an empty cache. The store is a server on this machine, whose time is not counted. Rivals do less:
they check nothing, and do not pack. `--only` chooses rows. Sets of millions have a benchmark of their own.
"""

import compileall
import json
import multiprocessing
import os
import re
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

import torch
import transformers as hf
import webdataset as wds

import wdspipe
from tests.storage.server import serve
from tools.benchmarks import by_hand
from tools.benchmarks import everyday_jobs as jobs
from tools.benchmarks.everyday_inputs import built
from tools.benchmarks.everyday_jobs import LENGTH, Job, flamingo, loading, plain, processor
from tools.benchmarks.harness import Bench, Table
from tools.benchmarks.models import SMOLVLM
from tools.benchmarks.plain_work import tokenizer
from tools.example.generate_boxes import command
from wdspipe.convert import convert


class Row(NamedTuple):
    name: str
    source: str
    """A function of `everyday_inputs`, and a path in its folder. After `store:` it is served over HTTP."""
    ours: Job
    rival: Job
    times: tuple[int, int] = 1, 10
    """The two inputs, as multiples of the source's smallest size."""


def cli(line: str, source: str, rival: Job) -> Row:
    """In the line, IN stands for the source, and OUT for a free path."""
    name, words = re.sub(r" (-o )?(IN|OUT)\S*", "", line), partial(_words, line)
    if rival.__module__ != by_hand.__name__:
        return Row(name, source, lambda *paths: command(*words(*paths)), rival)
    return Row(name, source, lambda *paths: _python("wdspipe", *words(*paths)), script(rival))


def script(function: Job) -> Job:
    return partial(_python, by_hand.__name__, function.__name__)


def _words(line: str, source: str, out: str) -> list[str]:
    return [re.sub(r"^(IN|OUT)", lambda match: source if match[0] == "IN" else out, word) for word in shlex.split(line)]


def _python(*arguments: str) -> None:
    done = subprocess.run([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(arguments)}: {done.stderr.decode()}")


def _browse(source: str, out: str) -> None:
    """From the command to the first page's cards."""
    with subprocess.Popen(
        [sys.executable, "-m", "wdspipe", "browse", source, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            root, _, token = server.stdout.readline().split()[-1].partition("?")
            with build_opener(ProxyHandler({})).open(f"{root}api/page?{token}", b"{}") as reply:
                assert json.load(reply)
        finally:
            server.terminate()


def _by_position(source: str, out: str) -> None:
    dataset = wdspipe.Dataset(source)
    for position in torch.randperm(len(dataset)).tolist():
        dataset[position]


def _draining(samples: Callable[[str], Any]) -> Job:
    return lambda source, out: sum(1 for _ in samples(source))


_CAPTIONS = loading(lambda: wdspipe.Captions(tokenizer(), LENGTH))
_MODEL = loading(lambda: wdspipe.ModelInputs(processor(), 4 * LENGTH, model=hf.Qwen2VLConfig()))
_VIDEOS = loading(
    lambda: wdspipe.ModelInputs(processor(), LENGTH, model=hf.Qwen2VLConfig(), video=wdspipe.Video(fps=2))
)
_WHERE = """--where "contains(caption, 'on ')" """

ROWS = [
    cli("convert IN OUT", "captions/raw", by_hand.reshard),
    cli("convert IN OUT --dedupe", "captions/raw", by_hand.dedupe),
    cli("convert IN OUT", "captions/parquet", by_hand.from_parquet),
    cli("convert IN OUT --resize 512", "photographs/raw", by_hand.resize),
    cli("convert IN OUT --resize 512", "pages/raw", by_hand.resize),
    cli("convert IN OUT", "conversations/raw/llava.json", by_hand.from_llava),
    cli("convert IN OUT", "crowds/raw/instances.json", by_hand.from_coco),
    cli("convert IN OUT", "clips/raw", by_hand.from_clips),
    cli("convert IN OUT --video-fps 2 --resize 252", "clips/raw", by_hand.thin_clips),
    cli("index IN --force", "captions/to-index", by_hand.names),
    cli("info IN", "captions/raw", by_hand.names),
    cli("info IN --stats", "captions/shards", by_hand.sizes),
    cli("ls IN", "captions/raw", by_hand.names),
    cli("show IN --key 000000599", "captions/shards", by_hand.find),
    cli("verify IN", "photographs/shards", by_hand.decode),
    cli("verify IN", "crowds/shards", by_hand.decode),
    cli("verify IN", "conversations/shards", by_hand.decode),
    cli("preview IN -o OUT.png", "photographs/shards", by_hand.sheet),
    cli("preview IN -o OUT.png", "crowds/shards", by_hand.sheet),
    cli(f"preview IN -o OUT.png --processor {SMOLVLM}", "modelled/shards", jobs.first_rows),
    cli("plan IN --tokenizer EleutherAI/pythia-70m --batch-size 8", "documents/shards", jobs.token_counts),
    Row("browse", "captions/shards", _browse, script(by_hand.sizes)),
    cli("query IN 'SELECT width, count(*) FROM samples GROUP BY 1'", "captions/shards", by_hand.sizes),
    cli(f"select IN OUT {_WHERE}", "captions/shards", by_hand.matching),
    cli("extract IN -o OUT", "captions/shards", by_hand.extract),
    cli(f"map IN {by_hand.__name__}:width_of -o OUT.jsonl", "captions/shards", by_hand.widths),
    cli("predict IN --model IN/../model -o OUT.jsonl --max-new-tokens 8", "modelled/shards", jobs.generate),
    cli("score IN IN/../answers.jsonl", "captions/shards", by_hand.score),
    cli(f"ground IN OUT --model {jobs.DETECTOR}", "ungrounded/shards", jobs.detect),
    cli("export IN OUT", "crowds/shards", by_hand.to_arrays),
    cli("export IN OUT --format coco", "crowds/shards", by_hand.to_coco),
    cli("export IN OUT --format yolo", "crowds/shards", by_hand.to_yolo),
    cli("export IN OUT --format parquet", "captions/shards", by_hand.to_parquet),
    Row("convert()", "captions/raw", convert, by_hand.reshard),
    Row(
        "map_shards()",
        "captions/shards",
        lambda a, b: wdspipe.map_shards(a, by_hand.width_of, f"{b}.jsonl"),
        by_hand.widths,
    ),
    Row("to_hf()", "conversations/shards", lambda source, out: wdspipe.to_hf(source, "messages"), jobs.to_datasets),
    Row("read()", "captions/shards", _draining(wdspipe.read), _draining(jobs.streamed)),
    Row("read()", "store:captions/shards/", _draining(wdspipe.read), _draining(jobs.streamed)),
    Row("Dataset", "captions/shards", _by_position, _draining(jobs.streamed)),
    Row("Writer", "crowds/shards", jobs.rewrite(wdspipe.Writer), jobs.rewrite(wds.TarWriter)),
    Row("Captions", "photographs/shards", _CAPTIONS, plain(jobs.captioned)),
    Row("Captions", "store:modelled/shards/", _CAPTIONS, plain(jobs.captioned)),
    Row("Captions", "captions/selection", _CAPTIONS, plain(jobs.captioned, lambda sample: b"on " in sample["txt"])),
    Row(
        "GroundedCaptions",
        "crowds/shards",
        loading(lambda: wdspipe.GroundedCaptions(tokenizer(), LENGTH)),
        plain(jobs.boxed),
    ),
    Row("Text", "documents/shards", loading(lambda: wdspipe.Text(tokenizer(), LENGTH)), plain(jobs.tokens)),
    Row("Instructions", "relations/shards", loading(lambda: wdspipe.Instructions(tokenizer())), plain(jobs.related)),
    Row("Interleaved", "interleaved/shards", loading(lambda: wdspipe.Interleaved(flamingo())), plain(jobs.woven)),
    Row(
        "Conversations",
        "conversations/shards",
        loading(lambda: wdspipe.Conversations(tokenizer(), LENGTH)),
        plain(jobs.spoken),
    ),
    Row("ModelInputs", "pages/shards", _MODEL, plain(jobs.processed)),
    Row("ModelInputs", "conversations/shards", _MODEL, plain(jobs.processed)),
    Row("ModelInputs", "crowds/shards", _MODEL, plain(jobs.processed)),
    Row("ModelInputs", "clips/shards", _VIDEOS, plain(jobs.filmed)),
    Row("Trainer", "modelled/shards", jobs.train, jobs.train_plainly),
    Row("Buckets", "pages/shards", loading(lambda: wdspipe.Buckets(224)), plain(jobs.pixels)),
    Row("Classes", "labelled/parquet", loading(lambda: wdspipe.Classes(224)), plain(jobs.pixels)),
    Row(
        "Pairs",
        "labelled/parquet",
        loading(lambda: wdspipe.Pairs(tokenizer(), 224, caption_tokens=77)),
        plain(jobs.captioned),
    ),
]

# At ten times their smallest size these take half a second, most of it in starting Python's modules.
_BRIEF = "conversations/raw/llava.json", "crowds/raw/instances.json", "clips/raw"
ROWS += [
    row._replace(name="convert, more", times=(10, 100))
    for row in ROWS
    if row.name == "convert" and row.source in _BRIEF
]


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    _prepare()
    print(f"\n{'CPU seconds':<64}{'wdspipe':>14}{'its rival':>14}{'rival / wdspipe':>16}{'growth':>8}")
    print(f"{'':<64}{'small  large':>14}{'small  large':>14}{'small  large':>16}")
    with serve(bench.scratch) as store:
        for row in ROWS:
            if re.search(bench.only, title := f"{row.name.strip()[:36]}: {row.source}"):
                taken = _measure(bench, row, store.url)
                bench.tables.append(Table(title, "CPU seconds", taken))
                small, its_small, large, its_large = map(statistics.median, taken.values())
                seconds = "".join(f"{value:7.2f}" for value in (small, large, its_small, its_large))
                ratios = f"{its_small / small:8.2f}x{its_large / large:6.2f}x{large / small:7.1f}x"
                print(f"{title:<64}{seconds}{ratios}", flush=True)


def _prepare() -> None:
    """What forked jobs inherit: the tokenizers, and the modules that are imported on first use.

    Commands get the bytecode that installing a package leaves, even where Python is told to write none.
    """
    compileall.compile_dir(Path(wdspipe.__file__).parent, quiet=1)
    tokenizer(), flamingo(), processor()
    hf.logging.disable_progress_bar()
    for name in wdspipe.__all__:
        getattr(wdspipe, name)


def _measure(bench: Bench, row: Row, store: str) -> dict[str, list[float]]:
    is_served, _, path = row.source.rpartition(":")
    name, _, inside = path.partition("/")
    taken: dict[str, list[float]] = {}
    for times in row.times * bench.repeats:
        folder = built(bench, name, times)
        source = f"{store}/{folder.relative_to(bench.scratch)}/{inside}" if is_served else str(folder / inside)
        for who, job in ("wdspipe", row.ours), ("its rival", row.rival):
            taken.setdefault(f"{who}, {times} times the input", []).append(_cpu_seconds(job, source, bench.scratch))
    return taken


def _cpu_seconds(job: Job, source: str, scratch: Path) -> float:
    def forked(folder: str) -> None:
        os.environ["WDSPIPE_CACHE"] = f"{folder}/cache"
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            job(source, f"{folder}/out")

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        process = multiprocessing.get_context("fork").Process(target=forked, args=(folder,))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        process.start()
        process.join()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.exitcode:
        return float("nan")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
