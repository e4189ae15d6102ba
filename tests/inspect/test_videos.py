"""Videos in the commands that look inside shards, in the manual's page, and as they were first stored."""

import json
import shlex
import subprocess
import sys
import tarfile

import pytest
from PIL import Image

import wdspipe
from tests.clips import clip, numbered, numbers_of
from tests.curate.kit import run
from tests.curate.test_browser import served
from tests.inspect.test_page import browser  # noqa: F401 (a fixture)
from tests.models.test_videos import parts
from tests.pages import ROOT, blocks, run_page
from tests.support import run_wdspipe
from wdspipe.convert import convert
from wdspipe.inspect.preview.stored_view import stored_cards

TURNS = [{"role": "user", "content": "<video><video>Which?"}, {"role": "assistant", "content": "Both."}]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    source = tmp_path_factory.mktemp("videos")
    (source / "a.webm").write_bytes(clip(form="webm", codec="libvpx", options={}))
    (source / "b.avi").write_bytes(clip(20, 5, form="avi", codec="mpeg4", options={}))
    Image.fromarray(numbered(1)).save(source / "c.png")
    rows = [{"video": "a.webm", "duration": 99}, {"video": "b.avi"}, {"image": "c.png"}]
    (source / "rows.json").write_text(json.dumps([row | {"caption": "It counts."} for row in rows]))
    (source / "talk.json").write_text(json.dumps([{"messages": TURNS, "videos": ["a.webm", "b.avi"]}]))
    convert(source / "rows.json", source / "shards", workers=0)
    convert(source / "talk.json", source / "shards", workers=0, append=True)
    return source / "shards"


def test_commands_know_duration_rate_and_size(shards):
    assert "video of 6 s, 60 frames of 96 x 64, 10 a second" in run("show", shards).out
    assert "video seconds" in run("info", shards, "--stats").out
    assert run("verify", shards).status == 0
    found = run("query", shards, "SELECT duration, fps, frames, width, json_duration FROM samples", "--json")
    rows = [list(row.values()) for row in json.loads(found.out)]
    assert rows[:3] == [[6, 10, 60, 96, 99], [4, 5, 20, 96, None], [None, None, None, 96, None]]


def test_a_preview_has_a_strip_for_each_video(shards):
    cards = stored_cards(wdspipe.read(shards))
    videos = ["6.0 s, 96 × 64", "4.0 s, 96 × 64"]
    assert [card.note for card in cards] == [*videos, "96 × 64", *videos]
    assert all(card.image and not card.problems for card in cards)


@pytest.mark.slow
def test_the_browser_plays_what_it_can_and_shows_a_strip_of_the_rest(shards, browser):  # noqa: F811
    with served(shards) as server:
        page = browser.new_page()
        page.goto(server.link)
        page.locator(".card").nth(3).click()
        page.wait_for_function("() => document.querySelectorAll('video').length === 1")
        page.wait_for_function("() => document.querySelector('video').duration === 6")
        page.wait_for_function(
            "() => [...document.querySelectorAll('.strip')].filter(one => one.naturalWidth).length > 1"
        )
        page.evaluate("() => { document.querySelector('video').currentTime = 4 }")
        page.wait_for_function(
            "() => (({seeking, currentTime}) => !seeking && currentTime === 4)(document.querySelector('video'))"
        )
        page.close()


@pytest.mark.slow
def test_the_browser_plays_frames_that_are_stored_as_jpegs(tmp_path, browser):  # noqa: F811
    (source := tmp_path / "source").mkdir()
    (source / "a.mp4").write_bytes(clip(6, 2, size=(720, 400)))
    convert(source, tmp_path / "shards", workers=0, video_fps=2)
    with served(tmp_path / "shards") as server:
        page = browser.new_page()
        page.goto(server.link)
        page.locator(".card").click()
        page.wait_for_function("() => document.querySelector('video')?.duration === 3")
        assert page.evaluate("() => document.querySelector('video').videoWidth") > 600
        page.close()


@pytest.mark.slow
def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.mp4").write_bytes(clip())
    (tmp_path / "clips/a.txt").write_text("It counts.")
    assert run_wdspipe(*shlex.split(blocks("video.md", "sh")[0])[1:]).returncode == 0
    page = run_page("video.md", processor=parts("qwen2.5").processor)
    assert page.batch["video_grid_thw"][0, 0] == 6
    assert (numbers_of(page.frames), page.times.tolist()) == ([0, 10, 20, 30, 40, 50], [0, 1, 2, 3, 4, 5])


@pytest.mark.slow
def test_a_model_learns_direction_only_from_frames_in_order(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tools.example.moving_shapes", tmp_path], cwd=ROOT, capture_output=True
    )
    right = json.loads(done.stdout)
    assert right["in_order"] > 0.85 and right["shuffled"] < 0.65


def test_timelines_of_version_1_open(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/video-timeline1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    even, uneven = (sample.videos[0].frames() for sample in wdspipe.read(tmp_path))
    assert (numbers_of(even[0]), even[1].tolist()) == ([15, 16, 17], [1.5, 1.6, 1.7])
    assert (numbers_of(uneven[0]), uneven[1].tolist()) == ([0, 1, 2], [0, 0.1, 0.75])
