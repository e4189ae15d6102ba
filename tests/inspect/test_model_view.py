import base64
import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import wdspipe
from tests.inspect.made import CAPTION, CORNERS, FILLS, blocks, grounded, write
from wdspipe.inspect.info.distributions import measure
from wdspipe.inspect.preview.model_view import first_rows, image_cards
from wdspipe.inspect.training import Reader
from wdspipe.loading.mix import ListedSource


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write(tmp_path_factory.mktemp("blocks"), (grounded(n, cls=n) for n in range(12)))


def training_of(shards, tokenizer, max_length, image_tokens, image_size):
    reader = Reader("gpt2", None, max_length, {}, image_tokens, wdspipe.Images(image_size))
    vars(reader)["_loaded"] = tokenizer
    return reader.training_of(ListedSource([str(shards)]))


def words(card, phrase):
    return "".join(piece.text for piece in card.pieces if piece.phrase == phrase and piece.kind == "text").strip()


def check_boxes_lie_on_their_blocks(card):
    assert card.boxes
    for box in card.boxes:
        inside = np.asarray(card.image.crop(np.multiply(box.corners, card.image.size * 2).round().tolist()))
        fill = FILLS[["a red block", "a blue block"].index(words(card, box.phrase))]
        assert np.abs(np.median(inside, axis=(0, 1)) - fill).max() < 12


@pytest.mark.parametrize(
    "options",
    [{}, {"use_format_v2": True}, {"use_format_v2": True, "roi_align": True, "roi_output_size": 2}],
    ids=["v1", "v2", "roi"],
)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_boxes_lie_on_the_cropped_and_flipped_things_that_their_phrases_name(shards, gpt2, options, dtype):
    images = wdspipe.Images(96, crop="random", flip=True, dtype=dtype)
    task = wdspipe.GroundedCaptions(gpt2, 128, 8, images, **options)
    batch = next(iter(wdspipe.Loader(shards, task, batch_size=3)))
    sections = first_rows([batch])
    cards = [card for section in sections for card in section.cards]
    assert [card.title for card in cards] == batch.keys
    assert sum(len(card.boxes) for card in cards) == sum(map(len, batch.boxes))
    assert any(box.dashed for card in cards for box in card.boxes) == bool(options)
    for card in cards:
        check_boxes_lie_on_their_blocks(card)
    assert [sum(count for _, count in section.strip) for section in sections] == [128] * 3


def test_a_row_shows_its_markers_padding_and_hidden_labels(tmp_path, gpt2):
    write(tmp_path, [grounded(**{"txt": "a cat sits", "spans.pyd": [[0, 5], [0, 5]]})])
    loader = wdspipe.Loader(tmp_path, wdspipe.GroundedCaptions(gpt2, 32, 4), batch_size=1)
    (section,) = first_rows(loader, 5)
    shown = "|".join(f"~{piece.text}" if piece.hidden else piece.text for piece in section.cards[0].pieces)
    markup = "object|a cat|endofobject|~visual|~box ×2|~endofattr"
    assert shown == f"~BOS|~image|~4 slots|~endofimage|{markup}| sits|EOS|~15 padding"
    assert section.note == "17 of 32 tokens (53%), 6 of them learned"


def test_samples_and_batches_display_themselves(shards, gpt2):
    assert ">a red block</span>" in next(wdspipe.read(shards))._repr_html_()
    assert ">a blue block</span>" in wdspipe.Dataset(shards)[3]._repr_html_()
    batch = next(iter(wdspipe.Loader(shards, wdspipe.GroundedCaptions(gpt2, 64, 4), batch_size=2)))
    html = batch._repr_html_()
    assert (html.count("<img"), html.count('class="box ')) == (len(batch.keys), len(batch.boxes))
    assert "<script" not in html
    without_tokenizer = pickle.loads(pickle.dumps(batch))._repr_html_()
    assert without_tokenizer.count("<img") == len(batch.keys)


def test_batches_of_pictures_show_captions_boxes_and_labels(shards, gpt2):
    def cards(task):
        return list(image_cards(next(iter(wdspipe.Loader(shards, task, batch_size=2, shuffle=False)))))

    for card in cards(wdspipe.Buckets(128)):
        assert "".join(piece.text for piece in card.pieces) == CAPTION
        check_boxes_lie_on_their_blocks(card)
    first, second = cards(wdspipe.Classes(32))
    assert (first.facts, second.facts) == ([("label", "0")], [("label", "1")])
    assert min(first.image.getpixel((16, 1))) > 245
    assert [card.title for card in cards(wdspipe.Pairs(gpt2, 32))] == ["s000", "s001"]


@pytest.mark.slow
def test_text_conversations_and_instructions_get_their_own_tasks(tmp_path, gpt2):
    turns = [{"from": "human", "value": "What is it? <image>"}, {"from": "gpt", "value": "Blocks"}]
    relation = ((CORNERS[0].tolist(), "block"), (CORNERS[1].tolist(), "crate"), "beside")
    samples = {
        "Text": {"txt": "some words"},
        "Conversations": {"jpg": blocks(), "json": {"conversations": turns}},
        "Instructions": {"jpg": blocks(), "dataset.txt": "vg_relation", "data.pyd": relation},
    }
    cards = {}
    for name, sample in samples.items():
        write(tmp_path / name, [sample] * 2)
        training = training_of(tmp_path / name, gpt2, 100, 4, 224)
        assert training.name == name
        assert 0 < measure(wdspipe.read(tmp_path / name), training).packing.fill < 1
        cards[name] = first_rows(wdspipe.Loader(tmp_path / name, training.task(), batch_size=1), 1)[0].cards
    assert [piece.text for piece in cards["Text"][0].pieces[:4]] == ["BOS", "some words", "BOS/EOS", "some words"]
    assert len(cards["Conversations"]) == 2
    for card in cards["Conversations"]:
        learned = [piece.text.strip() for piece in card.pieces if piece.kind == "text" and not piece.hidden]
        assert ("What is it?" in card.pieces[1].text, learned) == (True, ["Blocks"])
    (card,) = cards["Instructions"]
    assert np.unique([box.corners for box in card.boxes], axis=0) == pytest.approx(CORNERS)


@pytest.mark.slow
def test_the_blank_pictures_of_an_interleaved_batch_are_not_shown(tmp_path, gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.add_tokens(["<image>", "<|endofchunk|>"], special_tokens=True)
    image = {"image_base64": base64.b64encode(blocks()).decode()}
    write(tmp_path, [{"json": {"text_list": ["Look."], "image_info": [image], "similarity_matrix": [[0.9]]}}] * 2)
    batch = next(iter(wdspipe.Loader(tmp_path, wdspipe.Interleaved(tokenizer), batch_size=2)))
    assert batch.images.shape[1] > 1
    corners = [card.image.getpixel((1, 1)) for section in first_rows([batch]) for card in section.cards]
    assert corners == [(255, 255, 255)] * 2


def test_a_batch_without_pictures_falls_back_to_its_text():
    @dataclass(kw_only=True)
    class Sounds(wdspipe.Batch):
        waves: torch.Tensor

    assert Sounds(waves=torch.zeros(2, 8))._repr_html_() is None


def test_the_expected_row_fill_is_what_a_loader_gives(tmp_path, gpt2):
    rng = np.random.default_rng(0)
    write(tmp_path, (grounded(n, txt=CAPTION + " word" * rng.integers(90)) for n in range(200)), shard_samples=100)
    training = training_of(tmp_path, gpt2, 120, 16, 16)
    statistics = measure(wdspipe.read(tmp_path), training)
    mask = torch.cat([batch.attention_mask for batch in wdspipe.Loader(tmp_path, training.task(), batch_size=16)])
    assert statistics.packing.fill == pytest.approx(mask.float().mean().item(), abs=0.02)
    assert statistics.packing.samples_per_row == pytest.approx(200 / len(mask), rel=0.03)
    assert statistics.distributions["tokens"].max > 120
    assert 0 < statistics.packing.cut < 0.2
