from collections import Counter

import pytest
import torch

import wdspipe
from tests.flamingo import sets
from wdspipe.tasks import encoding
from wdspipe.tasks.encoding import Vocabulary


def stream_of(batches):
    return torch.cat([batch.input_ids[batch.attention_mask == 1] for batch in batches]).tolist()


@pytest.mark.parametrize("max_length", [2, 16, 33, 4096])
def test_rows_are_the_documents_end_to_end(tmp_path, gpt2, max_length):
    texts = ["  padded\n", "", "word " * 300, "Ünïcode 猫", *(sets.text(number)["txt"] for number in range(9))]
    shards = sets.write_shards(tmp_path, [{"txt": text} for text in texts], shards=1)
    loader = wdspipe.Loader(shards, wdspipe.Text(gpt2, max_length), batch_size=3, shuffle=False)
    batches = list(loader)
    assert stream_of(batches) == [token for text in texts for token in gpt2.encode(gpt2.bos_token + text.strip())]
    assert torch.cat([batch.attention_mask for batch in batches])[:-1].all()
    assert [key for batch in batches for key in batch.keys] == [f"{number:03d}" for number in range(len(texts))]
    assert loader.stats()["delivered"] == len(texts)
    for batch in batches:
        assert batch.images is None and batch.input_ids.shape[1] == max_length
        assert len(batch.keys) == (batch.input_ids == gpt2.bos_token_id).sum()


@pytest.mark.slow
@pytest.mark.parametrize("marked", [True, False], ids=["with a pad token", "without"])
def test_labels_hide_only_the_first_column_and_padding(tmp_path, gpt2, marked):
    tokenizer = gpt2 if marked else sets.plain_tokenizer()
    shards = sets.write_shards(tmp_path, [{"txt": "a b c d"}, {"txt": "e"}], shards=1)
    (batch,) = wdspipe.Loader(shards, wdspipe.Text(tokenizer, 4, segments=True), batch_size=2, shuffle=False)
    a, b, c, d, e = tokenizer.convert_tokens_to_ids(["a", "Ġb", "Ġc", "Ġd", "e"])
    bos, pad = tokenizer.bos_token_id, tokenizer.pad_token_id or tokenizer.eos_token_id
    assert batch.input_ids.tolist() == [[bos, a, b, c], [d, bos, e, pad]]
    assert batch.labels.tolist() == [[-100, a, b, c], [-100, bos, e, -100]]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 1], [1, 2, 2, 0]]


def test_a_document_cannot_forge_special_tokens(gpt2):
    batch = sets.prepared(wdspipe.Text(gpt2, 64), {"txt": "a<|#box#|>b<PAD>c<|endoftext|>"}, None)
    assert sets.spelled(gpt2, stream_of([batch])) == "|a" + " " * 9 + "b" + " " * 5 + "c"


def test_unreadable_documents_are_counted(tmp_path, gpt2):
    shards = sets.write_shards(tmp_path, [{"txt": b"\xff"}, {"cls": 1}, {"txt": "fine"}])
    loader = wdspipe.Loader(shards, wdspipe.Text(gpt2, 8), batch_size=1)
    assert [batch.keys for batch in loader] == [["002"]]
    assert loader.stats()["skipped"] == {"unreadable text": 1, "missing member": 1}


def test_a_row_needs_two_tokens(gpt2):
    with pytest.raises(wdspipe.UsageError, match="max_length must be a whole number, 2 or more"):
        wdspipe.Text(gpt2, 1)


@pytest.mark.slow
def test_loader_promises(tmp_path, gpt2):
    sets.check_loader_promises(sets.write_shards(tmp_path, map(sets.text, range(30))), wdspipe.Text(gpt2, 32), 30)


LONG_TEXTS = {
    "words": "It's 1,234 small  birds,\n\nand they sing. " * 60,
    "no spaces": "猫が窓の外を見ている。🐈" * 200,
    "long words": ("a" * 150 + " " * 90 + "b7") * 12,
}


@pytest.mark.parametrize("text", LONG_TEXTS.values(), ids=LONG_TEXTS)
def test_a_long_text_is_tokenized_in_windows_and_only_as_far_as_a_row_needs(monkeypatch, gpt2, text):
    monkeypatch.setattr(encoding, "_WINDOW", 400)
    monkeypatch.setattr(encoding, "_OVERLAP", 160)
    vocabulary, whole = Vocabulary(gpt2), gpt2.encode(text)
    assert encoding.encode("", encoding.learned(text), vocabulary, Counter()).ids.tolist() == whole
    opened = encoding.encode_learned("", f"  {text}", (2, len(text) + 2), vocabulary, Counter(), gpt2.eos_token)
    assert opened.ids.tolist() == [gpt2.eos_token_id, *whole]
    item = encoding.encode("", text + gpt2.eos_token + encoding.learned("Yes."), vocabulary, Counter(), room=20)
    assert item.ids[:20].tolist() == whole[:20] and 20 < len(item.ids) < len(whole) / 2
    assert gpt2.decode(item.ids[item.learned]) == "Yes." and gpt2.eos_token_id in item.ids
