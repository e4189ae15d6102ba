"""A row's turns, in any dialect, as a `Conversation`."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from wdspipe.errors import BadSample
from wdspipe.media.image import StoredImage
from wdspipe.samples.dialects.fields import check_fields, flag_in, is_filled, known_fields, refusal
from wdspipe.samples.dialects.objects import with_objects
from wdspipe.samples.dialects.rows import SYSTEM_PROMPTS, continued, speaker_of, turn_text, turns_field, without_answer
from wdspipe.samples.members import media_refusal, refuse_media
from wdspipe.samples.turns import (
    ACCEPTED,
    REGION,
    UNNUMBERED,
    Conversation,
    ImagePart,
    Turn,
    TurnPart,
    VideoPart,
    region_in,
)
from wdspipe.shards.tables.roles import decoded_json, items_in

# The text with which each trainer marks a medium's place in a question.
_PLACEHOLDER = "<image>"
_MARKS = (
    _PLACEHOLDER,
    r"(?:<Img>)?<ImageHere>(?:</Img>)?",
    r"(?:<img>)?(?:<IMG_CONTEXT>)+(?:</img>)?",
    r"(?:<\|vision_start\|>)?(?:<\|image_pad\|>)+(?:<\|vision_end\|>)?",
    r"<\|image\|>|<start_of_image>|<image_placeholder>",
    r"<img>(?P<name>[^<>\n]+)</img>",
)
_PLAIN = re.compile("|".join(_MARKS))
_NUMBERED = re.compile(r"<\|?(?:image|img)[ _-]?(?P<number>\d{1,3})\|?>", re.IGNORECASE)
"""Beside plain placeholders these are only words, which refer to the images that those have placed."""
_VIDEO = re.compile(r"<video>|(?:<\|vision_start\|>)?<\|video_pad\|>(?:<\|vision_end\|>)?")
_UNFILLED = {
    kind: re.compile(rf"^\s*<({words})>|<({words})>\s*$", re.MULTILINE)
    for kind, words in (("video", "video"), ("sound", "audio|speech|sound"))
}
"""A placeholder stands at either end of a line. Within a sentence it is a word about HTML."""

_CALL = "call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bot", "pretrain"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
}
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "trainable")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_CONTENTS = ("text", "content", "value")
_IMAGES = ("image", "image_url", "url", "path", "value")

# The fields that are read below, and then those that change nothing of what is learned.
_HARMLESS = "type name model status finish_reason cache_control signature is_error"
_OF_A_TURN = known_fields("from role value content tool_calls image images", *_THOUGHTS, *_WEIGHTS, _HARMLESS)
_OF_A_PAIR = known_fields(*_ROLES, _HARMLESS)
_OF_AN_IMAGE = known_fields(*_IMAGES, _HARMLESS, "detail image_wh width height min_pixels max_pixels mime_type")
_OF_A_VIDEO = _OF_AN_IMAGE | known_fields("fps nframes min_frames max_frames total_pixels resized_width resized_height")
_OF_A_PART = known_fields(*_CONTENTS, _HARMLESS)
_BY_TYPE = {
    "text": _OF_A_PART | {REGION},
    "image": _OF_AN_IMAGE,
    "image_url": _OF_AN_IMAGE,
    "video": _OF_A_VIDEO,
    "video_url": _OF_A_VIDEO,
    "tool_use": _OF_A_PART | {"input"},
}


def parse_conversation(
    row: Mapping[str, Any], images: Sequence[StoredImage], ignored: Container[str] = (), videos: int = 0
) -> Conversation:
    """A row's conversation about these images and so many videos. Any that no turn places go first.

    An image is read only if boxes are given in its pixels. `ignored` names the fields that the user goes without.
    Where the turns number their images, the result may place them in another order: see `Conversation.in_order`.

    Raises:
        BadSample: a model could not learn from the row what was meant.
    """
    refuse_media(row, bool(images), bool(videos))
    weights = {name: row[name] for name in ("loss_scale", "loss_weight", "loss_mask") if name in row}
    check_fields("the row", {name: one for name, one in weights.items() if flag_in(one) != 1}, frozenset(), ignored)

    def read(written: list[dict[str, Any]]) -> list[Turn]:
        if (raw := _plain_turns(written)) is None:
            for turn in written:
                _check_turn(turn, ignored)
            raw = _turns(row, written)
        raw = _with_videos_placed(_with_system(row, raw), videos, len(images))
        placed = _with_images_placed(raw, len(images))
        return with_objects(placed, row, images, ignored)

    turns = read(written := _written_turns(row))
    if images and any(turn.learned and list(turn.parts) == [_PLACEHOLDER] for turn in turns):
        raise BadSample("bad conversation", "an answer is an image, and only text can be learned")
    if len(turns) == 1 and all(
        isinstance(part, ImagePart | VideoPart) or not str(part).strip() for part in turns[0].parts
    ):
        raise BadSample("bad conversation", "its only turn has no text")
    if not any(turn.learned for turn in turns) or _is_marked_bad(row):
        raise BadSample("bad conversation", "none of its answers is to be learned")
    is_pair = "chosen" in row and is_filled(row.get("rejected"))
    rejected = read(continued(without_answer(written), row["rejected"])) if is_pair else []
    return Conversation(turns, _tools(row), list(row.get(ACCEPTED) or ()), rejected)


def images_in_turns(row: Mapping[str, Any]) -> list[Any]:
    """The names of images, or the images themselves, that the turns give."""
    written = _written_turns(row)
    if all(len(turn) == 2 and _names_no_image(turn.get("value") or turn.get("content")) for turn in written):
        return []  # Most rows, which need not be parsed twice.
    return [
        part.name for turn in _turns(row, written) for part in turn.parts if isinstance(part, ImagePart) and part.name
    ]


def _names_no_image(content: Any) -> bool:
    return isinstance(content, str) and "<img>" not in content


def _written_turns(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The turns as the row has them. Preference data gives the answer to the last question beside them."""
    name = turns_field(row)
    if name is None:
        raise BadSample("bad conversation", 'it needs "conversations" or "messages": a list of turns')
    is_open = _ROLES.get(speaker_of(row[name][-1])) == "user"
    return continued(row[name], row["chosen"]) if is_open and is_filled(row.get("chosen")) else list(row[name])


def _is_marked_bad(row: Mapping[str, Any]) -> bool:
    """Preference data marks a bad answer with a false label. Elsewhere a label of 0 is a class."""
    is_flag = "completion" in row or str(row.get("label")).strip().lower() == "false"
    return flag_in(row.get("kto_tag")) == 0 or (is_flag and flag_in(row.get("label")) == 0)


def _check_turn(turn: dict[str, Any], ignored: Container[str]) -> None:
    is_pair = "from" not in turn and "role" not in turn
    if is_pair or len(turn) > 2 or not ("content" in turn or "value" in turn):
        refuse_media(turn)
        check_fields("a turn", turn, _OF_A_PAIR if is_pair else _OF_A_TURN, ignored)
        _check_one_text("a turn", turn, ("value", "content"), ignored)
        for name in turn.keys() & _WEIGHTS:
            is_answer = _ROLES.get(speaker_of(turn)) in ("assistant", _CALL)
            if is_answer and name not in ignored and is_filled(turn[name]) and flag_in(turn[name]) not in (0, 1):
                raise refusal(f"an answer has the {name} {turn[name]!r:.40}, and only 0 and 1 can be applied", [name])
    for content in turn.values() if is_pair else (turn.get("value"), turn.get("content")):
        _check_parts(content, ignored)


def _check_parts(content: Any, ignored: Container[str]) -> None:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict):
            kind = _type_of(part)
            rest = {name: value for name, value in part.items() if name != kind}
            rest = {name: value for name, value in rest.items() if name not in _WEIGHTS or flag_in(value) != 1}
            refuse_media({kind: "a turn's part"}, has_videos=True)
            check_fields(f"a part of the type {kind:.40}", rest, _BY_TYPE.get(kind, _OF_A_PART), ignored)
            _check_one_text("a part", part, _CONTENTS, ignored)
            _check_parts(part.get("content"), ignored)
            if kind in ("image", "image_url") and isinstance(inner := part.get(kind), dict):
                check_fields("an image", inner, _OF_AN_IMAGE | {"bytes"}, ignored)


def _check_one_text(what: str, given: dict[str, Any], names: Sequence[str], ignored: Container[str]) -> None:
    """Only the first of these fields that is given is read."""
    first, *others = [name for name in names if given.get(name) is not None] or [""]
    check_fields(what, {name: given[name] for name in others if given[name] != given[first]}, frozenset(), ignored)


def _plain_turns(written: list[dict[str, Any]]) -> list[Turn] | None:
    """What `_turns` gives, several times as fast, where each turn is only a usual speaker and a text. Or else None."""
    roles = [_ROLES.get(str(turn.get("from") or turn.get("role")), _CALL) for turn in written]
    texts: list[Any] = [turn.get("value") or turn.get("content") for turn in written]
    is_plain = set(map(len, written)) == {2} and set(map(type, texts)) == {str} and _CALL not in roles
    if not (is_plain and "user" in roles and "assistant" in roles):
        return None
    turns = [Turn(role, [turn_text(text)], role == "assistant") for role, text in zip(roles, texts, strict=True)]
    marked = [turn for turn, text in zip(turns, texts, strict=True) if "<" in text]
    if placeholder := _placeholder_in([turn.parts for turn in marked]):
        for turn in marked:
            turn.parts[:] = turn.parts if turn.learned else _split(turn.parts, placeholder)
    return turns


def _turns(row: Mapping[str, Any], written: list[dict[str, Any]]) -> list[Turn]:
    stored = [single for turn in written for single in _single_turns(turn)]
    contents = list(map(_typed_parts, stored))
    placeholder = _placeholder_in(contents)
    # ms-swift writes a text for pre-training as an answer that stands alone, with its images inside it.
    is_alone = len(stored) == 1 and turns_field(row) == "messages" and not _tools(row)
    is_document = is_alone and speaker_of(stored[0]) in ("assistant", "pretrain")
    turns: list[Turn] = []
    for turn, parts in zip(stored, contents, strict=True):
        if (role := _ROLES.get(speaker := speaker_of(turn))) is None:
            raise BadSample("bad conversation", f"a turn is from {speaker!r:.40}, not from {', '.join(_ROLES)}")
        calls = [_call(call) for call in turn.get("tool_calls") or ()]
        if role == _CALL:
            role, parts, calls = "assistant", [], [_call("".join(map(str, parts)))]
        elif role != "assistant" or is_document:
            parts = _split(parts, placeholder) if placeholder else parts
        if len(turn) > 2:
            refuse_media(turn)
            parts = _with_own_images(parts, items_in(turn.get("images") or turn.get("image") or []))
        if role == "assistant" and (thought := next(filter(None, map(turn.get, _THOUGHTS)), None)):
            parts = [_thought(thought), *parts]
        if calls and not parts and turns and turns[-1].role == "assistant":
            parts = turns.pop().parts
        for call in calls:
            parts = [*parts, "\n" + call if parts else call]
        is_masked = any(flag_in(turn[name]) == 0 for name in turn.keys() & _WEIGHTS)
        turns.append(Turn(role, parts, role == "assistant" and not is_masked))
    if not (is_document or {"user", "assistant"} <= {turn.role for turn in turns}):
        raise BadSample("bad conversation", "it needs a question and an answer")
    return turns


def _placeholder_in(contents: list[list[TurnPart]]) -> re.Pattern[str] | None:
    """What marks the images' places in text. Where any image is a typed part, all are, and the rest is only text."""
    parts = [part for parts in contents for part in parts]
    if any(isinstance(part, ImagePart) for part in parts):
        return None
    texts = [part for part in parts if isinstance(part, str) and "<" in part]
    return (_PLAIN if any(map(_PLAIN.search, texts)) else _NUMBERED) if texts else None


def _split(parts: list[TurnPart], placeholder: re.Pattern[str]) -> list[TurnPart]:
    """The parts, with the medium that it stands for in place of each placeholder."""
    pieces: list[TurnPart] = []
    for part in parts:
        if isinstance(part, str) and "<" in part:
            text, reached = part, 0
            for found in placeholder.finditer(text):
                name, number = map(found.groupdict().get, ("name", "number"))
                medium = VideoPart() if placeholder is _VIDEO else ImagePart(int(number or UNNUMBERED), name)
                pieces += text[reached : found.start()], medium
                reached = found.end()
            part = text[reached:]
        pieces.append(part)
    return pieces


def _with_own_images(parts: list[TurnPart], names: list[Any]) -> list[TurnPart]:
    """A turn may list its images beside its text. They fill its placeholders, or else go first."""
    named = (ImagePart(name=name) for name in names)
    if not any(isinstance(part, ImagePart) for part in parts):
        return [*named, *parts]
    return [next(named, ImagePart()) if isinstance(part, ImagePart) and not part.name else part for part in parts]


def _single_turns(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """One object may hold several turns: `{"user": ..., "assistant": ...}`, or tools' results as a user's parts."""
    if "from" not in turn and "role" not in turn:
        return [{"role": name, "content": turn[name]} for name in _ROLES if turn.get(name) is not None] or [turn]
    if not isinstance(turn.get("content"), list):
        return [turn]
    parts = items_in(turn["content"])
    results = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_result"]
    if not results:
        return [turn]
    replies = [{"role": "tool", "content": result.get("content") or ""} for result in results]
    rest = [part for part in parts if part not in results]
    return [*replies, turn | {"content": rest}] if rest else replies


def _typed_parts(turn: dict[str, Any]) -> list[TurnPart]:
    content = turn["value"] if turn.get("value") is not None else turn.get("content")
    if not content and turn.get("tool_calls"):
        return []
    if not isinstance(content, list):
        return [turn_text(content)]
    return [_typed_part(part) if isinstance(part, dict) else turn_text(part) for part in content]


def _type_of(part: dict[str, Any]) -> str:
    kind = part.get("type") or next((name for name, value in part.items() if value is not None), "")
    return str(kind).removeprefix("input_").removeprefix("output_")


def _typed_part(part: dict[str, Any]) -> TurnPart:
    given = {name: value for name, value in part.items() if value is not None}  # A table fills in every field.
    kind = _type_of(part)
    text = next((given[name] for name in (*_CONTENTS, kind) if name in given), None)
    if kind == "text":
        return region_in(given) if REGION in given else turn_text(text)
    if kind in ("reasoning", "thinking"):
        return _thought(text)
    if kind == "tool_call":
        return _call(text)
    if kind == "tool_use":
        return _call({"name": given.get("name"), "arguments": given.get("input")})
    if kind in ("image", "image_url"):
        name = next((given[name] for name in _IMAGES if name in given), None)
        if isinstance(source := given.get("source"), dict):
            name = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
        name = name["url"] if isinstance(name, dict) and "url" in name else name
        return ImagePart(name=name) if name else ImagePart(int(given.get("index", UNNUMBERED)))
    if kind in ("video", "video_url"):
        return VideoPart()
    refuse_media({kind: "a turn's part"})
    raise BadSample("bad conversation", f"a turn has a part of the type {kind!r:.40}, not text, image or video")


def _call(call: Any) -> str:
    """A call of a tool as text, in the form that Qwen's and Hermes's templates print."""
    if isinstance(call, dict):
        function = call.get("function") or call
        call = json.dumps(
            {"name": function.get("name"), "arguments": decoded_json(function.get("arguments"))}, ensure_ascii=False
        )
    return f"<tool_call>\n{turn_text(call)}\n</tool_call>"


def _thought(text: Any) -> str:
    return f"<think>\n{turn_text(text).strip()}\n</think>\n\n"


def _tools(row: Mapping[str, Any]) -> list[Any]:
    return items_in(decoded_json(row.get("tools") or row.get("functions")) or [])


def _with_system(row: Mapping[str, Any], turns: list[Turn]) -> list[Turn]:
    prompt = next(filter(None, map(row.get, SYSTEM_PROMPTS)), None)
    if not prompt or (turns[0].role == "system" and turns[0].parts == [prompt]):
        return turns
    if len(turns) == 1:
        raise BadSample("bad conversation", "it has a system prompt and an answer, and no question")
    if turns[0].role == "system":
        return [Turn("system", [f"{turn_text(prompt)}\n", *turns[0].parts]), *turns[1:]]
    return [Turn("system", [turn_text(prompt)]), *turns]


def _image_numbers(mentions: list[ImagePart], images: int) -> Sequence[int]:
    """The image that each mention stands for. Numbered ones may come in any order, and more than once."""
    numbers = [mention.number for mention in mentions if mention.number != UNNUMBERED]
    if numbers and len(numbers) == len(mentions):
        first = min(1, *numbers)
        if {number - first for number in numbers} == set(range(images)):
            return [number - first for number in numbers]
        raise BadSample("bad conversation", f"it places the images {sorted(set(numbers))}, and has {images}")
    if len(mentions) not in (0, images):
        raise BadSample("bad conversation", f"it has {_PLACEHOLDER} {len(mentions)} times, and {images} images")
    return range(images)


def _with_videos_placed(raw: list[Turn], videos: int, images: int) -> list[Turn]:
    """LLaVA-Video marks its video as if it were an image."""
    asking = [turn for turn in raw if turn.role != "assistant" or len(raw) == 1]

    def places() -> int:
        return [type(part) for turn in raw for part in turn.parts].count(VideoPart)

    if videos and not places():
        for turn in asking:
            turn.parts[:] = _split(turn.parts, _VIDEO)
    if videos and not places() and not images:
        for turn in asking:
            turn.parts[:] = [VideoPart() if isinstance(part, ImagePart) else part for part in turn.parts]
    if videos and not places():
        next((turn for turn in raw if turn.role == "user"), raw[0]).parts[:0] = [VideoPart(), "\n"] * videos
    for text in (part for turn in asking for part in turn.parts if isinstance(part, str) and "<" in part):
        for kind, placeholder in _UNFILLED.items():
            if found := placeholder.search(text):
                raise media_refusal(kind, found[0].strip())
    if places() != videos:
        counts = f"it has {places()} places for videos, and {videos} videos"
        raise BadSample("bad conversation" if videos else "video", counts)
    return raw


def _with_images_placed(raw: list[Turn], images: int) -> list[Turn]:
    mentions = [part for turn in raw for part in turn.parts if isinstance(part, ImagePart)]
    numbers = iter(_image_numbers(mentions, images))
    if not mentions:
        next((turn for turn in raw if turn.role == "user"), raw[0]).parts[:0] = [ImagePart(), "\n"] * images
    turns = []
    for role, parts, learned in raw:
        placed: list[TurnPart] = []
        for part in parts:
            if isinstance(part, ImagePart):
                placed.append(ImagePart(next(numbers)))
            elif placed and isinstance(placed[-1], str) and isinstance(part, str):
                placed[-1] += part
            elif part:
                placed.append(part)
        turns.append(Turn(role, placed, learned))
    return turns
