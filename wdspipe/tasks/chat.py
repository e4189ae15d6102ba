"""`Chat`: messages through a chat template, as text in which the answers are marked as learned."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from wdspipe.errors import BadSample
from wdspipe.tasks.encoding import BREAK, END_OF_LEARNED, LEARNED, Vocabulary, learned

_ANSWER = f"{LEARNED}[^{END_OF_LEARNED}]*{END_OF_LEARNED}"
_REASONED = re.compile(r"(<think>\s*)(.*?)(</think>\s*)", re.DOTALL)
_REASONING_FIELD = re.compile(r"""[.'"](reasoning_content|reasoning|thinking)\b""")
_REASONING_PART = re.compile(r"""type['"\]]*\s*==\s*['"]thinking""")

# Llama 3's template prints today's date, which would change the rows overnight. This is its own fallback.
_TODAY = date(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

_WITHOUT_TEMPLATE = {"system": "{text} ", "user": "USER: {text} ", "assistant": "ASSISTANT: {text}{eos}"}
_PROBE = "Is this it?"


class MediumPart(NamedTuple):
    """A medium's place in a message. `kind` is the part's `type` for a template."""

    kind: str


IMAGE_PART, VIDEO_PART = MediumPart("image"), MediumPart("video")


class Message(NamedTuple):
    """A turn whose data is guarded and whose regions are written, so that only text and media are left."""

    role: str
    parts: Sequence[str | MediumPart]
    learned: bool = False

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    def joined(self) -> "Message":
        """The message with exactly one text before each medium, and one after the last. A text may be empty."""
        parts: list[Any] = [""]
        for part in self.parts:
            if isinstance(part, str):
                parts[-1] += part
            else:
                parts += [part, ""]
        return self._replace(parts=parts)

    def typed_parts(self) -> list[dict[str, str]]:
        """Its content as transformers takes it. Texts are joined, since a template may put space between parts."""
        parts = [part for part in self.joined().parts if part != ""] or [""]
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in parts]


def answered(*question: str | MediumPart, answer: str = "Yes") -> list[Message]:
    """One exchange that is no sample's, with which to try a template or a model."""
    return [Message("user", question), Message("assistant", [answer], learned=True)]


class Chat:
    """Words conversations by a template, or without one as LLaVA does.

    A template that knows nothing of tools gets their list in the system prompt, and their replies as the user's.
    Reasoning is stored between `<think>` and `</think>`. A template with another markup gets it apart from the answer.

    Args:
        opening: goes before the text, unless the template prints it.
        image_token: what a template that takes typed parts prints for an image.
        placeholder: stands for an image where the template prints none itself.
    """

    def __init__(
        self, vocabulary: Vocabulary, template: str | None, *, opening: str, image_token: str, placeholder: str
    ) -> None:
        self.opening = opening
        self._vocabulary = vocabulary
        self._placeholders = {IMAGE_PART: placeholder}
        self._template = _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), template or "")
        self._knows_tools = "tools" in self._template
        self._knows_replies = re.search(r"""['"]tool['"]""", self._template) is not None
        self._is_typed = bool(template) and self._prints(IMAGE_PART, image_token)
        knows_think = "</think>" in self._template
        self._reasoning_fields = set() if knows_think else set(_REASONING_FIELD.findall(self._template))
        self._cuts_reasoning = knows_think or bool(self._reasoning_fields)
        opens_reasoning = re.escape(self._before_reasoning()) if self._reasoning_fields else r"<think>\s*"
        self._answer = re.compile(f"(?:{opens_reasoning})?{_ANSWER}")
        self._as_words: dict[str | MediumPart, str] = {}

    def place_videos(self, token: str, placeholder: str) -> None:
        """Let messages have videos. A template that prints no `token` for one gets the placeholder as text."""
        self._placeholders[VIDEO_PART] = placeholder
        if self._is_typed and not self._prints(VIDEO_PART, token):
            self._as_words[VIDEO_PART] = placeholder

    def write(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """Marked text with one image token for each image, in which each answer has an end token.

        A single message is a document. It gets no template, and all of it is learned.
        """
        if len(messages) == 1:
            opening = self.opening or self._vocabulary.tokenizer.bos_token or ""
            return opening + learned(self._as_text(messages[0]).strip() + self._vocabulary.eos_text)
        if tools and not self._knows_tools:
            messages, tools = _with_tools_listed(messages, tools), ()
        if self._as_words:
            messages = [one._replace(parts=[self._as_words.get(part, part) for part in one.parts]) for one in messages]
        messages = [message.joined() for message in messages]
        text, answers = self._rendered(messages, tools)

        # White space around an answer belongs to it as far as the template keeps it. To see how far, compare with
        # what the template makes of the answers without it.
        stripped = [_stripped(message) if message.learned else message for message in messages]
        if stripped != messages:
            bare, bare_answers = self._rendered(stripped, tools)
            for at, bare_answer in enumerate(bare_answers):
                (before, after), (own_before, own_after) = _margins(text, *answers[at]), _margins(bare, *bare_answer)
                answers[at] = answers[at][0] - max(before - own_before, 0), answers[at][1] + max(after - own_after, 0)

        pieces = ["" if text.startswith(self.opening.removesuffix(BREAK)) else self.opening]
        reached = 0
        for start, end in answers:
            # A prompt for generating ends at "Assistant:", so the space after it is the model's to write.
            prompt = text[reached:start].rstrip(" ")
            ended = self._vocabulary.past_special(text, end)
            answer = text[reached + len(prompt) : ended].replace(LEARNED, "").replace(END_OF_LEARNED, "")
            pieces += [prompt, learned(answer + (self._vocabulary.eos_text if ended == end else ""))]
            reached = ended
        return "".join(pieces) + text[reached:]

    def _rendered(self, messages: Sequence[Message], tools: Sequence[Any]) -> tuple[str, list[tuple[int, int]]]:
        """The template's text, and where the learned answers are in it."""
        text = self._by_template(list(map(self._turn, messages)), tools)
        answers = [match.span() for match in self._answer.finditer(text)]
        if not len(answers) == text.count(END_OF_LEARNED) == sum(message.learned for message in messages):
            raise BadSample("bad conversation", "the chat template does not print each answer once and whole")
        return text, answers

    def _turn(self, message: Message) -> dict[str, Any]:
        """The message as the template takes it."""
        message, reasoning = self._marked(message) if message.learned else message, ""
        first = str(message.parts[0]).lstrip()
        if self._reasoning_fields and message.role == "assistant" and (match := _REASONED.match(first)):
            message, reasoning = message._replace(parts=[first[match.end() :], *message.parts[1:]]), match[2].rstrip()
        role = "user" if message.role == "tool" and not self._knows_replies else message.role
        content = message.typed_parts() if self._is_typed else self._as_text(message)
        if reasoning and isinstance(content, list) and _REASONING_PART.search(self._template):
            return {"role": role, "content": [{"type": "thinking", "thinking": reasoning}, *content]}
        return {
            "role": role,
            "content": content,
            **dict.fromkeys(self._reasoning_fields if reasoning else (), reasoning),
        }

    def _before_reasoning(self) -> str:
        """What the template prints before reasoning, and not before a bare answer. The model must learn to write it."""
        openings = []
        for answer in "<think>Hm.</think>Yes", "Yes":
            turns = list(map(self._turn, answered(_PROBE, answer=answer)))
            with suppress(BadSample):
                openings.append(self._by_template(turns, ()).partition(LEARNED)[0])
        return openings[0].removeprefix(commonprefix(openings)) if openings else ""  # noqa: RUF071

    def _marked(self, answer: Message) -> Message:
        """The marks go inside any white space at its ends, so that a template can still trim that."""
        parts: list[Any] = list(answer.parts)
        text = parts[0].lstrip()
        indent = parts[0].removesuffix(text)
        if self._cuts_reasoning and (match := _REASONED.match(text)):
            # A thinking model's template takes an answer apart, and may drop its reasoning. So both halves are marked.
            opening, reasoning, closing = match.groups()
            parts[0] = indent + opening + (reasoning and LEARNED + reasoning) + closing + LEARNED + text[match.end() :]
        else:
            parts[0] = indent + LEARNED + text
        text = parts[-1].rstrip()
        parts[-1] = text + END_OF_LEARNED + parts[-1].removeprefix(text)
        return answer._replace(parts=parts)

    def _as_text(self, message: Message) -> str:
        return "".join(part if isinstance(part, str) else self._placeholders[part] for part in message.parts)

    def _by_template(self, turns: list[dict[str, Any]], tools: Sequence[Any]) -> str:
        if not self._template:
            eos = self._vocabulary.eos_text
            return "".join(_WITHOUT_TEMPLATE[turn["role"]].format(text=turn["content"], eos=eos) for turn in turns)
        apply = self._vocabulary.tokenizer.apply_chat_template
        try:
            return str(apply(turns, list(tools) or None, chat_template=self._template, tokenize=False))
        except (TemplateError, ValueError) as error:
            raise BadSample("bad conversation", f"the chat template refuses it: {error}") from None

    def _prints(self, part: MediumPart, token: str) -> bool:
        """Whether the template takes typed parts. One that was made for text alone fails, or prints the list."""
        content = Message("user", [part, _PROBE]).typed_parts()
        try:
            text = self._by_template([{"role": "user", "content": content}], ())
        except (BadSample, TypeError, AttributeError):
            return False
        return _PROBE in text and "'type'" not in text and token in text


def _with_tools_listed(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    listed = "Tools:\n" + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    if messages[0].role == "system":
        return [Message("system", [*messages[0].parts, "\n\n" + listed]), *messages[1:]]
    return [Message("system", [listed]), *messages]


def _stripped(message: Message) -> Message:
    parts: list[Any] = list(message.parts)
    parts[0] = parts[0].lstrip()
    parts[-1] = parts[-1].rstrip()
    return Message(message.role, parts, message.learned)


def _margins(text: str, start: int, end: int) -> tuple[int, int]:
    """How much white space there is before `start`, and after `end`."""
    return start - len(text[:start].rstrip()), len(text) - end - len(text[end:].lstrip())
