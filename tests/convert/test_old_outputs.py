"""What earlier releases converted opens whole and can be extended. Repeating their commands harms nothing."""

import json
import shutil
from pathlib import Path

import pytest

import wdspipe
from tests.convert.helpers import tree
from wdspipe.convert import convert
from wdspipe.inspect.verify.verification import verify_sets

FIXTURES = Path(__file__).parents[1] / "fixtures" / "conversions"
CASES = ["table", "csv", "split", "folder", "classes", "coco", "llava", "shards"]


@pytest.fixture(params=["version1", "version2"])
def old(request, tmp_path):
    shutil.unpack_archive(FIXTURES / f"{request.param}.tar.gz", tmp_path)
    return tmp_path


def again(old, case, state, **more):
    source, settings = json.loads((old / "cases.json").read_text())[case]
    return convert(old / "source" / source, old / case / state, workers=1, **settings | more)


def data_of(out):
    return {name: data for name, data in tree(out).items() if name.endswith((".tar", ".index"))}


def samples_of(out):
    sides = [side for side in (out / "train", out / "eval") if side.exists()] or [out]
    return [sample for side in sides for sample in wdspipe.read(side, on_error="raise")]


def recorded_samples(out):
    return json.loads((out / ".wdspipe/conversion.json").read_text())["finished"]["report"]["samples"]


def test_every_output_opens_whole(old):
    for case in CASES:
        assert len(samples_of(old / case / "whole")) == recorded_samples(old / case / "whole") >= 12


@pytest.mark.parametrize(("state", "advice"), [("whole", "use it as it is"), ("cut", "finish it with that version")])
def test_the_same_command_is_refused_and_changes_nothing(old, state, advice):
    before = tree(old)
    for case in CASES:
        with pytest.raises(wdspipe.UsageError, match=f"by an earlier wdspipe.*{advice}, or pass --overwrite"):
            again(old, case, state)
    if state == "cut":
        with pytest.raises(wdspipe.UsageError, match=f"by an earlier wdspipe.*{advice}"):
            again(old, "csv", state, append=True)
    assert tree(old) == before


@pytest.mark.parametrize("state", ["whole", "cut"])
def test_overwrite_gives_what_a_new_conversion_does(old, state):
    again(old, "split", state, overwrite=True)
    again(old, "split", "new")
    assert tree(old / "split" / state) == tree(old / "split/new")


@pytest.mark.parametrize("case", ["csv", "split"])
def test_an_old_output_can_be_appended_to(old, case):
    out, before = old / case / "whole", data_of(old / case / "whole")
    for _ in range(2):
        assert convert(old / "source/photos", out, workers=1, append=True).samples == 12
    assert before.items() < data_of(out).items()
    assert len({sample["__key__"] for sample in samples_of(out)}) == recorded_samples(out) + 12
    assert not verify_sets([str(out)]).findings


@pytest.mark.slow
@pytest.mark.parametrize("case", ["table", "csv", "folder", "classes", "coco", "llava", "shards"])
@pytest.mark.parametrize("dedupe", [False, True])
def test_appending_the_same_source_adds_nothing(old, case, dedupe):
    before = data_of(old / case / "whole")
    report = again(old, case, "whole", append=True, dedupe=dedupe)
    assert report.samples == 0 < report.filtered["already in OUT"]
    assert data_of(old / case / "whole") == before
