"""Commands with a processor."""

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.models import kit as made
from tests.models.kit import NAMED, batch_of, conversation, grounded, kit, task_of, write_shards
from wdspipe.cli.main import build_app
from wdspipe.errors import UsageError
from wdspipe.inspect.preview.model_view import first_rows
from wdspipe.inspect.training import Reader
from wdspipe.loading.mix import ListedSource

SQUARE = "a red square"


def run(*words):
    words = list(map(str, words))
    return CliRunner().invoke(build_app(words), words, catch_exceptions=False).stdout


@pytest.mark.parametrize("name", NAMED)
def test_a_preview_draws_the_tokens_boxes_on_the_final_pixels(name):
    task = task_of(name)
    [section] = first_rows([batch_of(task, [grounded(size=(300, 200))])])
    [card] = section.cards
    for box, colour in zip(card.boxes, [0, 2, 2], strict=True):
        x1, y1, x2, y2 = np.array(box.corners) * (card.image.size * 2)
        pixel = card.image.getpixel(((x1 + x2) // 2, (y1 + y2) // 2))
        assert pixel[colour] > 200 and pixel[1] < 60
    assert SQUARE in "".join(piece.text for piece in card.pieces if piece.phrase == 0 and not piece.hidden)


@pytest.mark.parametrize("name", ["qwen2", "llava-next"])
def test_a_batch_shows_itself_with_a_card_for_each_image(name):
    talk = conversation("<image>A?", "<b>", "<image>B?", "Yes.", sizes=[(60, 60), (90, 60)])
    batch = batch_of(task_of(name), [talk], [{"__key__": "words", "txt": "Only words."}])
    assert [[card.title for card in row.cards] for row in first_rows([batch])] == [["talk", "talk"], ["words"]]
    assert "&lt;b&gt;" in batch._repr_html_()


def test_commands_take_a_processors_folder(tmp_path):
    shards = write_shards(tmp_path / "shards", [grounded()])
    kit("llava").processor.save_pretrained(folder := tmp_path / "llava")
    kit("llava").config.save_pretrained(folder)
    page = tmp_path / "rows.html"
    assert "1 row as the model gets" in run(
        "preview", shards, "-o", page, "--processor", folder, "--set", "grounding=refer"
    )
    assert "Locate " in page.read_text()
    with pytest.raises(UsageError, match="could not be loaded"):
        run("preview", shards, "-o", page, "--processor", tmp_path)


def test_lengths_are_measured_for_any_processor():
    reader = Reader(None, "llava-next", 1024, {}, 256)
    vars(reader)["_loaded"] = kit("llava-next").processor
    task = reader.training_of(ListedSource(["unread"])).task()
    length = task.length(task.prepare(grounded(), np.random.default_rng(0)))
    assert length == batch_of(task_of("llava-next"), [grounded()])["input_ids"].shape[1]


def test_a_preview_counts_samples_and_not_their_images(tmp_path):
    folder = made.write_shards(tmp_path / "shards", [conversation("<image><image>A?", "B.", sizes=[(60, 60)] * 2)])
    assert "1 of 1 sample" in run("preview", folder, "-o", tmp_path / "page.html")
