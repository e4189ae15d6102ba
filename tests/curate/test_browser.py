"""`browse`: the server's rules, and the page in a real browser."""

import csv
import http.client
import io
import re
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from tests.curate.browsing import ask, fetch, found, opened, saved, served, shown
from tests.curate.kit import keys, run, scene
from tests.inspect.made import CORNERS, HOSTILE, grounded, write
from tests.inspect.test_page import browser  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow

ODD_KEY = '="><b id="injected">'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """70 samples: a hostile one, a conversation, two near copies, and then blocks."""
    hostile = grounded(0, __key__=ODD_KEY, txt=HOSTILE, json={"<i>": HOSTILE, "score": 0})
    hostile["spans.pyd"] = [[0, 8], [33, 70]]
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "A blur."}]
    samples = [hostile, {"__key__": "chat", "jpg": scene(5), "json": {"conversations": turns}}]
    samples += [{"__key__": f"copy{n}", "jpg": scene(1, (160 * n, 120 * n)), "txt": "it's a scene"} for n in (1, 2)]
    samples += [grounded(n, json={"score": n / 100}) for n in range(4, 70)]
    folder = tmp_path_factory.mktemp("browse") / "<u>my shards"
    folder.mkdir()
    for number, some in enumerate([samples[:1], samples[1:2], samples[2:4], samples[4:40], samples[40:]]):
        (write(folder.parent / str(number), some, 99) / "shard-000000.tar").rename(folder / f"{number}.tar")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with served(folder) as running:
        yield running


def test_the_server_wants_its_token_and_its_own_host(server):
    assert server.server_address[0] == "127.0.0.1"
    for path in ("/?", "/api/about?", "/image?position=0&"):
        assert fetch(server, f"{path}token={server.token}")[0] == 200
        assert fetch(server, f"{path}token={server.token}", Host="localhost:9")[0] == 200
        for token, host in (("", "127.0.0.1"), ("%C3%A9", "127.0.0.1"), (server.token, "localhost.example")):
            status, body = fetch(server, f"{path}token={token}", Host=host)
            assert (status, server.token.encode() in body) == (403, False)
    assert fetch(server, f"/image?position=99&token={server.token}")[0] == 404
    assert fetch(server, f"/image?position=x&token={server.token}")[0] == 400


def test_a_filter_cannot_read_or_write_files(server, tmp_path):
    (tmp_path / "secret.csv").write_text("word\nhunter2\n")
    for condition in (
        f"error((SELECT content FROM read_text('{tmp_path}/secret.csv')))",
        f"error((SELECT word FROM '{tmp_path}/secret.csv'))",
        f"true); COPY samples TO '{tmp_path}/written.csv'; SELECT (1",
        f"EXISTS (FROM enable_logging(storage_path = '{tmp_path}/written'))",
        "true); SET enable_external_access = true; SELECT (1",
    ):
        search = {"conditions": [condition]}
        for question in ("page", "charts", "commands", "tag"):
            assert "hunter2" not in ask(server, question, **search, search=search, tag="t", on=True)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]
    assert ask(server, "page", conditions=["score > 0.675 -- the best"])["total"] == 2


def test_an_endless_filter_is_stopped_and_the_next_is_answered(folder, monkeypatch):
    monkeypatch.setattr("wdspipe.curate.browser.server.SECONDS", 2)
    with served(folder) as server:
        endless = "(WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT count(*) FROM t) > 0"
        assert "was stopped" in ask(server, "page", conditions=[endless])["error"]
        assert ask(server, "page", page=1)["total"] == 70


def test_every_bar_counts_what_a_click_on_it_finds(server):
    charts = {chart["name"]: chart for chart in ask(server, "charts", words="")["charts"]}
    assert sum(bar["count"] for bar in charts["score"]["bars"]) == 67
    for part in [*charts["score"]["bars"], *charts["phrases"]["entries"]]:
        assert ask(server, "page", conditions=[part["condition"]], page=9)["total"] == part["count"]


@pytest.mark.parametrize(
    ("condition", "said"),
    [
        ("scor > 1", "there is no column scor: perhaps score is meant"),
        ('caption = "zebra"', "text needs single quotes, as in 'zebra'"),
        ("score >", "the SQL is unfinished"),
        ("caption = 'it", "a quote is not closed"),
        ("width = 'wide'", "a value of another kind"),
    ],
)
def test_a_slip_in_sql_is_explained(server, condition, said):
    assert said in ask(server, "page", conditions=[condition])["error"]


def test_the_command_prints_a_link_and_ends_on_ctrl_c(folder):
    command = [sys.executable, "-m", "wdspipe", "browse", folder, "--port", "0"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores Ctrl-C.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=heed, **pipes) as process:
        try:
            port, path = re.search(r"70 samples at http://127.0.0.1:(\d+)(\S+)", process.stdout.readline()).groups()
            connection = http.client.HTTPConnection("127.0.0.1", int(port))
            connection.request("GET", path)
            assert connection.getresponse().status == 200
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, "")


@pytest.fixture
def page(browser, server):  # noqa: F811
    with opened(browser, server) as page:
        yield page


@pytest.mark.parametrize("width", [360, 1300])
def test_boxes_lie_on_their_things_and_light_with_their_phrases(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    card = page.locator(".card").nth(4)
    card.locator("mark").first.hover()
    image = card.locator("img").bounding_box()
    assert image["width"] / image["height"] == pytest.approx(4 / 3, abs=0.02)
    for words, expected in zip(("a red block", "a blue block"), CORNERS, strict=True):
        box = card.locator(".box", has_text=words).bounding_box()
        corners = np.array([box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]])
        fractions = (corners - [image["x"], image["y"]] * 2) / ([image["width"], image["height"]] * 2)
        assert fractions == pytest.approx(expected, abs=0.01)
    assert card.locator(".box.lit").inner_text() == "a red block"
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_data_stays_text(page):
    page.locator(".card").first.click()
    page.locator("#large .member").first.wait_for()
    assert page.locator("#large .text").text_content() == HOSTILE
    assert page.locator("#large-key").text_content() == shown(page)[0] == ODD_KEY
    assert page.locator("#injected, u, i, body script:not(:last-child)").count() == 0
    assert page.evaluate("window.hacked") is None


def test_search_filter_chart_and_order_are_in_a_link_that_can_be_copied(page):
    page.fill("#words", "BLUE red")
    found(page, "66 of 70 samples")
    page.fill("#sql", "scor > 0.5")
    page.press("#sql", "Enter")
    assert "phrases, cls, content_id, <i>, score" in page.locator("#error:visible").inner_text()
    page.fill("#sql", "score > 0.5")
    page.press("#sql", "Enter")
    found(page, "19 of 70 samples")
    page.locator("[title^='score >= 0.6 AND']").click()
    found(page, "5 of 70 samples")
    page.select_option("#sort", "score")
    page.click("#direction")
    page.locator(".card:first-child", has_text="s064").click()
    page.locator("#large[open]").wait_for()
    page.reload()
    assert page.locator("#large[open] h2").inner_text() == "s064"
    assert shown(page) == ["s064", "s063", "s062", "s061", "s060"]
    page.keyboard.press("Escape")
    page.click(".chip")
    found(page, "19 of 70 samples")
    page.go_back()
    found(page, "5 of 70 samples")


def test_it_works_by_keyboard_and_what_it_saves_selects(page, folder, tmp_path, monkeypatch):
    def press(*names):
        for name in names:
            page.keyboard.press(name)

    press("ArrowRight", "m", "ArrowRight", "Enter")
    page.locator(".turn").first.wait_for()
    assert page.locator(".turn .text").all_text_contents() == ["<image>\nWhat is it?", "A blur."]
    press("ArrowRight")
    page.locator("#large-key", has_text="copy1").wait_for()
    press("m", "Escape")
    page.locator(".card:focus", has_text="copy1").wait_for()
    press("]")
    page.locator(".card:focus", has_text="s060").wait_for()
    press("/")
    page.keyboard.type("it's")
    found(page, "2 of 70 samples")
    press("Escape", "s")
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(tmp_path / "marks.csv")
    assert next(csv.DictReader(io.StringIO((tmp_path / "marks.csv").read_text())))["key"] == f"'{ODD_KEY}"
    monkeypatch.chdir(tmp_path)
    assert [saved(page, kind) for kind in ("shown", "less", "only")] == [["copy1", "copy2"], ["copy2"], ["copy1"]]
    run("select", folder, "marked.selection", "--keys", "marks.csv")
    assert keys("marked.selection") == [ODD_KEY, "copy1"]


def test_back_returns_to_the_place_on_the_page(page):
    page.mouse.wheel(0, 900)
    page.wait_for_function("() => scrollY === 900")
    page.keyboard.press("]")
    page.locator(".card:first-child", has_text="s060").wait_for()
    page.go_back()
    page.wait_for_function("() => scrollY === 900")


def test_a_drag_over_bars_chooses_a_range_and_the_chart_keeps_its_other_bars(page):
    page.locator("[title^='score >= 0.2 AND']").hover()
    page.mouse.down()
    page.locator("[title^='score >= 0.3 AND']").hover()
    page.mouse.up()
    found(page, "15 of 70 samples")
    assert page.inner_text(".chip") == "score >= 0.2 AND score < 0.35"
    page.locator("[title='score >= 0.4 AND score < 0.45: 5 samples']").click(modifiers=["Shift"])
    found(page, "25 of 70 samples")
    assert page.locator(".bars [aria-pressed=true]").count() == 5
