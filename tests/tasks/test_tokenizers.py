"""Every task's ids are those of its whole string, with exactly one BOS, whatever the tokenizer."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers, processors

import wdspipe
from tests.flamingo import sets
from tests.flamingo.sets import PIXELS, SLOTS, Draws
from tests.tasks.checks import check_batch

NAMES = {
    "gpt2: no pad": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm2: no pad": "HuggingFaceTB/SmolLM2-135M",
    "smollm2 chat: pad is EOS, BOS is not": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5: sentencepiece, no BOS, adds EOS": "google-t5/t5-small",
    "like llama: sentencepiece, adds BOS": None,
}
TEXTS = st.text(st.sampled_from("ab É猫,.'\n-1"), max_size=16)


def like_llama():
    """T5's pieces with Llama's habits: a BOS of its own, and a space put only before the string's very start."""
    tokenizer = sets.plain_tokenizer("google-t5/t5-small")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    return tokenizer


@pytest.fixture(scope="module", params=NAMES)
def tokenizer(request):
    name = NAMES[request.param]
    return sets.marked_tokenizer(name) if name else wdspipe.add_markers(like_llama())


@cache
def task_of(kind, tokenizer):
    return kind(tokenizer, 160) if kind is wdspipe.Text else kind(tokenizer, 160, SLOTS, PIXELS)


def whole(tokenizer, text, image=True):
    block = "[image]" + tokenizer.pad_token * SLOTS + "[endofimage]" if image else ""
    text = (block + text).replace("[", "<|#").replace("]", "#|>")
    return tokenizer.encode((tokenizer.bos_token or tokenizer.eos_token) + text, add_special_tokens=False)


def attended(batch):
    return batch.input_ids[batch.attention_mask == 1].tolist()


@pytest.mark.slow
@settings(max_examples=25)
@given(before=TEXTS, after=TEXTS)
@example(before="a ", after=" runs")
def test_captions_and_text(tokenizer, before, after):
    caption = f"{before}dog{after}"
    spans = np.array([[len(before), len(before) + 3]])
    sample = {"png": sets.shade(1), "txt": caption, "boxes.pyd": np.full((1, 4), 0.5), "spans.pyd": spans}
    marked = f"{before}[object]dog[endofobject][visual][box][endofattr]{after}"
    for kind, text in (wdspipe.Captions, caption), (wdspipe.GroundedCaptions, marked):
        batch = sets.prepared(task_of(kind, tokenizer), sample, Draws(0))
        assert attended(batch) == [*whole(tokenizer, text.rstrip()), tokenizer.eos_token_id]
        check_batch(batch, tokenizer, 160, SLOTS)
    batch = sets.prepared(task_of(wdspipe.Text, tokenizer), sample, None)
    assert attended(batch) == whole(tokenizer, caption.strip(), image=False)


@pytest.mark.slow
def test_instructions(tokenizer):
    batch = sets.prepared(task_of(wdspipe.Instructions, tokenizer), sets.relation(0), Draws(0))
    text = "[object]The cat[endofobject][visual][box][endofobject] is on[object][previsual][prebox][object] the mat"
    assert attended(batch) == whole(tokenizer, f"{text}[endofobject].{tokenizer.eos_token}")
    check_batch(batch, tokenizer, 160, SLOTS)


def test_conversations(tokenizer):
    sample = {"png": sets.shade(1), "json": {"conversations": sets.turns("What? <image>", "A dog", "Sure?", "Yes")}}
    batch = sets.prepared(task_of(wdspipe.Conversations, tokenizer), sample, None)
    eos = tokenizer.eos_token
    learned = tokenizer.decode(batch.labels[batch.labels != -100])
    assert learned.replace(" ", "") == f"Adog{eos}Yes{eos}"
    if not tokenizer.chat_template:
        block = "[image]" + tokenizer.pad_token * SLOTS + "[endofimage]"
        text = f"USER: What? {block} ASSISTANT: A dog{eos}USER: Sure? ASSISTANT: Yes{eos}{eos}"
        assert attended(batch) == whole(tokenizer, text, image=False)


@pytest.mark.slow
def test_packing_loses_nothing(tmp_path, tokenizer):
    shards = sets.write_shards(tmp_path, map(sets.grounded, range(30)))
    batches = list(wdspipe.Loader(shards, task_of(wdspipe.GroundedCaptions, tokenizer), batch_size=2))
    for batch in batches:
        check_batch(batch, tokenizer, 160, SLOTS)
    assert sorted(shade for batch in batches for shade in sets.shades(batch.images)) == list(range(30))


@pytest.mark.slow
def test_open_flamingo_rows_have_a_bos_only_if_the_tokenizer_adds_one():
    tokenizer = like_llama()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|endofchunk|>", "<image>"]})
    for one in tokenizer, sets.flamingo_tokenizer():
        batch = sets.prepared(wdspipe.Interleaved(one), sets.crossed_document(1), None)
        text = f"Intro.<image>First.<|endofchunk|><image>Second.<|endofchunk|>{one.eos_token}"
        assert attended(batch) == one.encode(text)
