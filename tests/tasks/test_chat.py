"""An answer is learned as the template prints it."""

import pytest

from tests.models.kit import batch_of, conversation, learned_text, task_of
from wdspipe.tasks.chat import Chat, Message
from wdspipe.tasks.encoding import Vocabulary, learned

CODE = "    y = x + 1\n    return y\n"


@pytest.mark.parametrize("answer", [CODE, "\n\tA", "A \n", "A"])
@pytest.mark.parametrize("ending", ["<|endoftext|>\n", "\n\n"])
@pytest.mark.parametrize(("filter_", "kept"), [("", str), ("| trim", str.strip), (".lstrip()", str.lstrip)])
def test_white_space_around_an_answer_is_for_the_template_to_keep(gpt2, answer, ending, filter_, kept):
    template = "{% for m in messages %}{{ m.role + '\n' }}{{ m.content" + filter_ + " }}" + ending + "{% endfor %}"
    chat = Chat(Vocabulary(gpt2), template, opening="", image_token="<image>", placeholder="<image>")
    text = chat.write([Message("user", ["  Go on:"]), Message("assistant", [answer], learned=True)])
    prompt = f"user\n{kept('  Go on:')}{ending}assistant\n"
    assert text.startswith(prompt + learned(kept(answer) + "<|endoftext|>"))


@pytest.mark.parametrize("name", ["qwen2", "idefics3", "paligemma", "florence2", "llava-next"])
def test_every_kind_of_family_learns_the_first_indent(name):
    assert CODE in learned_text(name, batch_of(task_of(name), [conversation("<image>Go on.", CODE)]))
