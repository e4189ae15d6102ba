"""SIGKILL before each change to OUT in turn: readers never get part of a set, and the command finishes the job."""

import multiprocessing
import os
import shutil
import signal
import sys
from itertools import count
from types import SimpleNamespace

import pytest

import wdspipe
from tests.convert.helpers import captioned, put, tree
from wdspipe.convert import convert
from wdspipe.inspect.verify.verification import verify_sets

SPLIT = {"eval_mod": 3}


def killed(moment, source, out, settings):
    """Whether the conversion got as far as this many renames and removals, not counting those of scratch files."""

    def run():
        changes = count()

        def watch(event, arguments):
            if event in ("os.rename", "os.remove"):
                path = str(arguments[event == "os.rename"])
                is_scratch = not os.path.isabs(path) or ("/.wdspipe/work" in path and not path.endswith("replaces"))
                if not is_scratch and next(changes) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        convert(source, out, workers=0, **settings)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def captions(location):
    try:
        return [sample["txt"] for sample in wdspipe.read(location, on_error="raise")]
    except FileNotFoundError:
        return None
    except wdspipe.DataError as error:
        assert "is being replaced" in str(error)
        return "refused"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "before", "after", "room"),
    [
        ("append", {}, {}, 1),
        ("append", SPLIT, {}, 10**12),
        ("overwrite", {}, SPLIT, 1),
        ("overwrite", SPLIT, {}, 10**12),
    ],
    ids=str,
)
def test_a_kill_shows_the_old_set_or_the_new_and_is_finished(tmp_path, monkeypatch, how, before, after, room):
    old, new, source = tmp_path / "old", tmp_path / "new", captioned(tmp_path / "second", 6, captions=2)
    put(source, source.read_text().replace("caption 0", "caption 2"))  # None of its samples is the old set's.
    convert(captioned(tmp_path / "first", 6), old, workers=0, shard_samples=3, **before)
    settings = {"shard_samples": 6, how: True, **after}
    convert(source, shutil.copytree(old, new), workers=0, **settings)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room))
    for moment in count():
        out = shutil.copytree(old, tmp_path / str(moment))
        if not killed(moment, source, out, settings):
            break
        seen = []
        for place in ("", "*.tar", "train", "eval"):
            seen.append(captions(out / place))
            allowed = [captions(old / place), captions(new / place)]
            assert seen[-1] in allowed + ["refused", None] * (how == "overwrite")
        if "refused" not in seen:
            assert any(seen) and not verify_sets([str(out)]).findings
        convert(source, out, workers=0, **settings | {"overwrite": how == "overwrite" and moment % 2 == 1})
        assert tree(out) == tree(new)
    assert moment > 7
