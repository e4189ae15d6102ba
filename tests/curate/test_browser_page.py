"""The page of `browse` at work on a model's mistakes: predictions, tags, labels and near copies."""

import json
from contextlib import ExitStack

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from tests.clips import clip
from tests.curate.browsing import ask, found, killed_after, opened, saved, served, shown
from tests.curate.kit import query, run, scene
from tests.inspect.made import CORNERS, HOSTILE, grounded, write
from tests.inspect.test_page import browser  # noqa: F401 (a fixture)
from tests.storage.server import serve
from wdspipe import Region, Sample
from wdspipe.errors import DataError

pytestmark = pytest.mark.slow

GUESS = [0.2, 0.25, 0.5, 0.7]


@pytest.fixture
def visit(browser, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield lambda shards, **files: stack.enter_context(opened(browser, stack.enter_context(served(shards, **files))))


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def place_of(box, image):
    box, image = box.bounding_box(), image.bounding_box()
    corners = np.array([box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]])
    return (corners - [image["x"], image["y"]] * 2) / ([image["width"], image["height"]] * 2)


def has_tagged(page, count):
    page.wait_for_function("count => document.querySelectorAll('#grid .marked').length === count", arg=count)
    return shown(page, ".marked")


@pytest.mark.parametrize("is_remote", [False, True])
def test_from_the_worst_predictions_to_a_selection_without_them(visit, shards, tmp_path, is_remote):
    regions = [{"phrase": "a red block", "boxes": [GUESS], "points": [[0.7, 0.6]], "image": 0}]
    reply = {"text": HOSTILE, "replies": [{"phrase": None, "text": HOSTILE, "regions": regions}]}
    ids = query(shards, "SELECT key, content_id FROM samples")
    losses = lines(tmp_path / "losses.jsonl", (row | {"loss": 1e-7 * n} for n, row in enumerate(ids)))
    scores = lines(tmp_path / "scores.jsonl", (row | reply | {"score": 1 - n / 20} for n, row in enumerate(ids[:11])))
    with serve(shards) as store:
        page = visit(f"{store.url}/" if is_remote else shards, predictions=scores, joins=[losses])
        card = page.locator(".card").first
        assert place_of(card.locator(".predicted:not(.point)"), card.locator("img")) == pytest.approx(GUESS, abs=0.01)
        assert (card.locator(".box:not(.predicted)").count(), card.locator(".predicted.point").count()) == (2, 1)
        assert page.locator("#charts h3").all_inner_texts()[:2] == ["score", "loss"]
        page.select_option("#sort", "loss")
        page.locator(".card:first-child", has_text="s011").wait_for()
        assert page.locator(".card .reply h3 span").all_inner_texts()[:4] == [
            *("no answer", "loss 1.1e-6"),
            *("model", "score 0.5, loss 1e-6"),
        ]
        page.locator(".card").nth(1).click()
        assert page.locator("#large .reply .text").last.text_content() == HOSTILE
        assert page.evaluate("window.hacked") is None
        page.keyboard.press("Escape")

        page.fill("#sql", "score < 0.62")  # It is not entered, and yet is what the screen says.
        page.click("#tagging-open")
        page.fill("#tag-name", "=<u>Bad</u> 'box'")
        page.click("#tag-all")
        assert has_tagged(page, 3) == ["s010", "s009", "s008"]
        assert (page.inner_text("#tag-entries .label"), page.locator("u").count()) == ("=<u>Bad</u> 'box'", 0)
        page.fill("#sql", "score < 0.72")
        page.click("#save")
        assert saved(page, "less") == ["s006", "s007"]
        page.fill("#selection-name", "my worst")
        page.locator("#only-command", has_text="'my worst.selection'").wait_for()
        assert saved(page, "only") == ["s008", "s009", "s010"]


def test_predictions_made_by_hand_are_read_in_their_style_and_those_of_other_data_refused(shards, tmp_path):
    rows = [{"key": "s000", "phrase": phrase, "text": "<loc0256><loc0256><loc0512><loc0768> x"} for phrase in "ab"]
    with served(shards, predictions=lines(tmp_path / "own.jsonl", rows), box_style="paligemma") as server:
        card = ask(server, "sample", position=0)
    assert (card["phrases"][2:], len(card["replies"])) == (["a", "b"], 2)
    assert card["images"][0]["boxes"][2] == pytest.approx([0.25, 0.25, 0.75, 0.5, 2], abs=0.002)
    with pytest.raises(DataError, match="was made for other data"):
        run("browse", shards, "--predictions", lines(tmp_path / "other.jsonl", [rows[0] | {"content_id": "c0"}]))


@pytest.mark.parametrize("name", ["scores.jsonl", "scores.csv", "scores.parquet"])
def test_what_score_writes_is_shown_and_sorted(shards, tmp_path, name):
    texts = {"s000": "<loc0000><loc0000><loc0010><loc0010> x", "s001": "<loc0205><loc0154><loc0614><loc0410> x"}
    own = lines(tmp_path / "own.jsonl", ({"key": key, "phrase": "a red block", "text": texts[key]} for key in texts))
    run("score", shards, own, "--box-style", "paligemma", "-o", tmp_path / name)
    with served(shards, predictions=tmp_path / name) as server:
        best, *others = ask(server, "page", sort="score", descending=True)["cards"]
    assert (best["key"], best["replies"]) == ("s001", [["a red block", texts["s001"]]])
    assert best["figures"] == [["score", pytest.approx(2 / 3)]]  # One of its two boxes was found.
    assert best["images"][0]["boxes"][2] == pytest.approx([*CORNERS[0], 2], abs=0.002)
    assert [len(card["replies"]) for card in others] == [1] + [0] * 10


def test_a_file_of_losses_serves_as_predictions_even_with_endless_ones(visit, shards, tmp_path):
    losses = {"key": ["s000", "s001", "s002"], "Loss": [2.5, float("inf"), float("nan")]}
    parquet.write_table(pyarrow.table(losses), tmp_path / "losses.parquet")
    page = visit(shards, predictions=tmp_path / "losses.parquet")
    assert page.locator(".reply").all_text_contents() == ["Loss 2.5", "Loss inf", "Loss nan"]


def test_m_tags_the_card_that_is_seen_and_shift_a_range(visit, shards):
    page = visit(shards)
    cards = page.locator("#grid .card")
    cards.nth(0).click()
    page.locator("#large[open]").wait_for()
    page.keyboard.press("Escape")
    page.locator("#large").wait_for(state="hidden")
    cards.nth(2).hover()
    page.keyboard.press("m")
    assert has_tagged(page, 1) == ["s002"]
    cards.nth(5).click(modifiers=["Shift"])
    assert has_tagged(page, 4) == ["s002", "s003", "s004", "s005"]
    page.keyboard.press("ArrowRight")  # The pointer is still on the card before.
    page.keyboard.press("m")
    assert has_tagged(page, 5)[-1] == "s006"

    page.click("#tag-entries button")
    found(page, "5 of 12 samples")
    cards.first.locator(".mark").click()
    page.click("#save")
    assert saved(page, "shown") == shown(page) == ["s003", "s004", "s005", "s006"]
    page.keyboard.press("Escape")
    page.click("#tag-entries button")
    found(page, "8 of 12 samples")
    page.keyboard.press("s")
    assert "chosen-2.selection" in page.locator("#saving[open] code").first.inner_text()


def test_a_tab_says_that_its_server_is_gone_and_goes_on_with_the_next(browser, shards):  # noqa: F811
    with ExitStack() as later:
        with killed_after(shards) as server:
            page = later.enter_context(opened(browser, server))
            page.locator(".card .mark").nth(3).click()
            has_tagged(page, 1)
            page.fill("#words", "s003")
            found(page, "1 of 12 samples")
        server = later.enter_context(killed_after(shards, server.server_address[1]))
        page.click("#direction")
        assert "the link that it prints" in page.locator("#error:visible").inner_text()
        page.context.new_page().goto(server.link)
        page.wait_for_url(f"**token={server.token}*")
        assert has_tagged(page, 1) == shown(page) == ["s003"]


def test_a_label_has_one_colour_and_chosen_labels_show_alone(visit, tmp_path):
    def labelled(number, labels, boxes=CORNERS):
        regions = [Region(label, box) for label, box in zip(labels, boxes, strict=True)]
        sample = Sample({"__key__": f"k{number}", "jpg": scene(number)})
        return sample.replace(caption=", ".join(labels), regions=regions, fields={"image": f"DSC_{number}.jpg"})

    samples = [labelled(0, ["cat", "dog"]), labelled(1, ["dog", "cat"]), labelled(2, ["owl", "bat"])]
    page = visit(write(tmp_path / "s", [*samples, labelled(3, ["man", "coat"], CORNERS[[0, 0]])]))
    drawn = page.locator(".box").evaluate_all("all => all.map(it => [it.phrase, getComputedStyle(it).borderColor])")
    assert len(set(map(tuple, drawn))) == len({colour for _, colour in drawn}) == 6
    page.locator(".entry", has_text="dog").click()
    found(page, "2 of 4 samples")
    page.locator(".entry", has_text="owl").click()
    found(page, "3 of 4 samples")
    assert page.locator(".box").all_text_contents() == ["dog", "dog", "owl"]

    page.goto(page.url.partition("&")[0] + "&q=dsc_3.JPG")
    found(page, "1 of 4 samples")
    assert shown(page) == ["DSC_3.jpg"]
    page.click(".card")
    page.locator("#large[open]").wait_for()
    outer, inner = (box.bounding_box() for box in page.locator("#large .box").all())
    upper, lower = (label.bounding_box() for label in page.locator("#large .box b:visible").all())
    assert (inner["x"] - outer["x"], lower["y"] - upper["y"]) == (3, 18)


def test_zoom_keeps_the_spot_and_the_boxes_in_place_and_cards_can_grow(visit, shards):
    page = visit(shards)
    width = page.locator(".card").first.bounding_box()["width"]
    page.locator("#size").fill("480")
    assert page.locator(".card").first.bounding_box()["width"] > 2 * width
    page.locator(".card").first.click()
    page.locator("#large[open]").wait_for()
    image, box = page.locator("#large .image img"), page.locator("#large .box", has_text="red")
    before = box.bounding_box()
    page.mouse.click(before["x"], before["y"])
    after = box.bounding_box()
    assert [after["x"], after["y"], after["width"] / 3] == pytest.approx(
        [before[it] for it in ("x", "y", "width")], abs=4
    )
    assert place_of(box, image) == pytest.approx(CORNERS[0], abs=0.005)
    page.mouse.down()
    page.mouse.move(before["x"] - 50, before["y"])
    page.mouse.up()
    assert box.bounding_box()["x"] == pytest.approx(after["x"] - 50, abs=2)


def test_a_vast_sample_says_what_is_cut_and_shows_all_on_request(visit, tmp_path):
    vast = {f"{n}.jpg": scene(n, (16, 12)) for n in range(34)} | {"txt": "word " * 11_000 + "END"}
    vast |= {"json": {"note": "x" * 3000 + "FIN"}}
    (write(tmp_path / "a", [vast]) / "shard-000000.tar").rename(tmp_path / "a.tar")
    (write(tmp_path / "b", [grounded(png=scene(1, format="PNG"))]) / "shard-000000.tar").rename(tmp_path / "b.tar")
    page = visit(tmp_path / "*.tar")
    assert [foot.rpartition(", ")[2] for foot in page.locator(".foot").all_inner_texts()] == ["34 images", "2 images"]
    page.locator(".card").first.click()
    assert "text, images, members" in page.inner_text(".cut")
    page.click(".cut button")
    page.locator(".cut").wait_for(state="detached")
    assert page.locator("#large figure").count() == 34
    assert page.text_content(".details > .text").endswith("END")
    assert page.text_content(".field").endswith('FIN"')


def test_a_video_shows_its_frames_and_points_are_drawn_with_their_phrases(visit, tmp_path):
    still = Sample({"__key__": "still", "jpg": scene(0)})
    still = still.replace(caption="a face", regions=[Region("nose", points=[0.25, 0.5])])
    for name, sample in (("a", still), ("b", {"__key__": "moving", "mp4": clip(20), "txt": "it moves"})):
        (write(tmp_path / name, [sample]) / "shard-000000.tar").rename(tmp_path / f"{name}.tar")
    page = visit(tmp_path / "*.tar")
    first, second = page.locator(".card").all()
    dot = place_of(first.locator(".point"), first.locator("img"))
    assert (dot[:2] + dot[2:]) / 2 == pytest.approx([0.25, 0.5], abs=0.01)
    assert (first.locator(".text").inner_text(), second.locator(".badges").inner_text()) == ("a face · nose", "▶ 2.0 s")
    second.click()
    page.wait_for_function("() => document.querySelector('#large .strip')?.naturalWidth > 0")


def test_near_copies_show_what_the_command_does(visit, tmp_path):
    def photo(key, seed, width, caption):
        return {"__key__": key, "jpg": scene(seed, (width, width * 3 // 4)), "txt": caption, "json": {"image": "a.jpg"}}

    captions = [photo(f"caption{n}", 1, 160, f"view {n}") for n in range(5)]
    copies = [photo(f"copy{n:02d}", 2, 120 + 4 * n, "old" if n == 14 else "small") for n in range(15)]
    page = visit(write(tmp_path / "s", captions + copies))
    page.keyboard.press("n")
    found(page, "1 group: 14 of 20 samples would be dropped")
    page.click(".more")
    page.locator(".more").wait_for(state="hidden")
    assert shown(page, ".card:has(.stays)") == ["copy14"]
    assert shown(page, ".dropped") == [f"copy{n:02d}" for n in range(14)]
    page.click("#save")
    assert saved(page, "shown") == [*(f"caption{n}" for n in range(5)), "copy14"]
    page.keyboard.press("Escape")
    page.fill("#words", "small")
    found(page, "1 group: 13 of 14 samples would be dropped")
    page.click("#save")
    assert saved(page, "shown") == shown(page, ".card:has(.stays)") == ["copy13"]
    page.keyboard.press("Escape")
    page.locator("#grid .dropped").first.click()
    assert page.inner_text("#large .card:has(.stays) .key") == "copy13"


def test_a_range_of_tags_goes_over_pages_in_the_order_shown(visit, tmp_path):
    shards = write(tmp_path / "many", (grounded(n, json={"score": n * 7 % 130}) for n in range(130)), 130)
    page = visit(shards)
    page.select_option("#sort", "score")
    page.wait_for_function("() => shown.cards[58].value === 58 && shown.cards[1].position !== 1")
    page.locator("#grid .card").nth(58).locator(".mark").click()
    has_tagged(page, 1)
    page.fill("#page", "3")
    page.press("#page", "Enter")
    page.wait_for_function("() => shown.page === 2")
    page.locator("#grid .card").nth(1).click(modifiers=["Shift"])
    has_tagged(page, 2)
    tagged = query(shards, "SELECT score FROM samples WHERE tag_marks ORDER BY score")
    assert [row["score"] for row in tagged] == list(range(58, 122))
