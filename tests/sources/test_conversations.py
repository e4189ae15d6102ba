"""Conversations as people write them: what `convert` and `verify` pass, a task can load."""

import base64
import json

import numpy as np
import pytest

import wdspipe
from tests.convert.helpers import converted, put, put_pictures, rejections
from tests.support import picture, run_wdspipe, write_tar
from wdspipe.convert import convert
from wdspipe.inspect.preview.stored_view import stored_cards
from wdspipe.inspect.verify.sample_checks import check_sample
from wdspipe.samples.box_styles import STYLES

DATA_URL = "data:image/jpeg;base64," + base64.b64encode(picture((200, 100))).decode()


def messages(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def document(text):
    return [{"role": "assistant", "content": text}]


def typed(image):
    return messages([image, {"type": "text", "text": "Why?"}], [{"type": "text", "text": "So."}])


PLAIN = messages("Why?", "So.")
FIRST = "user: <image>\nWhy?\nassistant: So."
PLACED = "user: <image>Why?\nassistant: So."
CALL = '<tool_call>\n{"name": "zoom", "arguments": {"by": 2}}\n</tool_call>'
ROWS = {
    "messages": ({"messages": messages("<image>Why?", "So."), "images": ["a.jpg"]}, PLACED),
    "roles under conversations": ({"conversations": PLAIN, "image": "a.jpg"}, FIRST),
    "another field": ({"messages": PLAIN, "file_name": "a.jpg", "id": "b.jpg"}, FIRST),
    "pairs": ({"texts": [{"user": "Why?", "assistant": "So.", "source": "x"}], "images": ["a.jpg"]}, FIRST),
    "typed": ({"messages": typed({"type": "image", "text": None, "index": 0}), "images": ["a.jpg"]}, PLACED),
    "typed with a name": ({"messages": typed({"type": "image", "image": "file://a.jpg"})}, PLACED),
    "typed with data": ({"messages": typed({"type": "image_url", "image_url": {"url": DATA_URL}})}, PLACED),
    "img tag": ({"conversations": messages("<img>a.jpg</img>Why?", "So.")}, PLACED),
    "none": ({"messages": PLAIN, "images": [], "videos": []}, "user: Why?\nassistant: So."),
    "two": (
        {"messages": messages("<image>or<image>", "Both"), "images": ["a.jpg", "b.jpg"]},
        "user: <image 1>or<image 2>\nassistant: Both",
    ),
    "system field": ({"messages": PLAIN, "image": "a.jpg", "system": "Be brief."}, "system: Be brief.\n" + FIRST),
    "placeholder in an answer": (
        {"messages": messages("What is <video> for?", "Like <image>."), "images": ["a.jpg"]},
        "user: <image>\nWhat is <video> for?\nassistant: Like <image>.",
    ),
    "bare base64": ({"messages": PLAIN, "images": [DATA_URL.partition(",")[2]]}, FIRST),
    "image map": (
        {"conversations": messages("<image_01>or<image_00>", "Both")}
        | {"image": {"<image_00>": "a.jpg", "<image_01>": "b.jpg"}},
        "user: <image 1>or<image 2>\nassistant: Both",
    ),
    "pre-training": (
        {"messages": document("<image>is a puppy, <image>is a kitten"), "images": ["a.jpg", "b.jpg"]},
        "assistant: <image 1>is a puppy, <image 2>is a kitten",
    ),
    "anthropic tools": (
        {
            "messages": messages(
                "Zoom",
                [{"type": "tool_use", "id": "t", "name": "zoom", "input": {"by": 2}}],
                [{"type": "tool_result", "content": [{"type": "image", "source": {"url": "a.jpg"}}]}, "And?"],
                "A cat",
            )
        },
        f"user: Zoom\nassistant: {CALL}\ntool: <image>\nuser: And?\nassistant: A cat",
    ),
    "sharegpt tools": (
        {
            "conversations": sharegpt(
                ("human", "Zoom"),
                ("function_call", '{"name": "zoom", "arguments": {"by": 2}}'),
                ("observation", "<image>"),
                ("gpt", "A cat"),
            ),
            "images": ["a.jpg"],
        },
        f"user: Zoom\nassistant: {CALL}\ntool: <image>\nassistant: A cat",
    ),
    "openai tools": (
        {
            "messages": [
                {"role": "user", "content": "Zoom"},
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"type": "function", "function": {"name": "zoom", "arguments": '{"by": 2}'}}],
                },
                {"role": "tool", "content": "done"},
            ]
        },
        f"user: Zoom\nassistant: {CALL}\ntool: done",
    ),
}


@pytest.fixture
def folder(tmp_path):
    put_pictures(tmp_path, "a.jpg", "b.jpg")
    return tmp_path


def learned(gpt2, shards):
    """Each row's number of images, its text, and the part of it that is learned."""
    task = wdspipe.Conversations(gpt2, 1024, 1, wdspipe.Images(8), single=True)
    return [
        (
            batch.image_counts[0],
            *(gpt2.decode(batch.input_ids[m]) for m in (batch.attention_mask == 1, batch.labels != -100)),
        )
        for batch in wdspipe.Loader(shards, task, batch_size=1, shuffle=False, on_error="raise")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_each_way_of_writing_converts_verifies_and_loads(folder, name, gpt2):
    row, text = ROWS[name]
    assert convert(put(folder / "chat.json", [row]), folder / "out", workers=1).rejected == {}
    (sample,) = wdspipe.read(folder / "out")
    assert sample.text == text and list(check_sample(sample)) == []
    assert all(image.size == (200, 100) for image in sample.images)
    assert b"data:image" not in sample["json"]
    assert [row[0] for row in learned(gpt2, folder / "out")] == [len(sample.images)]


REFUSED = {
    "missing video": [{"video": "v.mp4"}, {"videos": ["v"]}],
    "video": [
        {"messages": messages("<video>\nWhy?", "So.")},
        {"clip": "v.mp4"},
        {"messages": document("<video>is a lion")},
    ],
    "sound": [{"audios": ["a.wav"]}, {"messages": typed({"type": "input_audio", "input_audio": {"data": "AA=="}})}],
    "bad boxes": [
        {"messages": messages("Where?", "<bbox>"), "image": "a.jpg", "objects": {"bbox": [box]}}
        for box in ([0.1, 0.1, 0.5, 0.5], [50, 50, 20, 20], [0, 0, 900, 900], [1, 2, 3])
    ],
    "bad conversation": [
        {"messages": messages("<image><image>", "So."), "image": "a.jpg"},
        {"messages": messages("<image>", "So.")},
        {"messages": PLAIN[:1]},
        {"messages": [*PLAIN, {"role": "narrator", "content": "End"}]},
        {"left": "a.jpg", "right": "b.jpg"},
        {"kto_tag": False},
        {"messages": document("So."), "system": "Be brief."},
        {"messages": document("<image>"), "image": "a.jpg"},
        {"messages": None, "conversations": sharegpt(("gpt", "So."))},
        {"messages": None, "question": " ", "answer": "So."},
        {"messages": None, "query": "And?", "response": "No.", "history": ["Why?", "So."]},
        {"messages": messages("<image_00><image_01>", "So."), "image": {"<image_00>": "a.jpg"}},
        {"messages": messages("<image_00>", "<image_01>"), "image": {"<image_00>": "a.jpg", "<image_01>": "b.jpg"}},
        {"image": "a.jpg", "objects": {"ref": ["unmentioned"], "bbox": [[1, 2, 30, 40]]}},
    ],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_task_could_not_learn_is_rejected_by_name(folder, reason):
    rows = [{"messages": PLAIN} | row for row in [{}, *REFUSED[reason]]]
    samples, report = converted(put(folder / "chat.jsonl", rows), folder / "out")
    assert len(samples) == 1 and [row["reason"] for row in rejections(report)] == [reason] * (len(rows) - 1)


def test_tools_reach_the_prompt_and_an_unweighted_answer_is_not_learned(folder, gpt2):
    turns = messages("A?", "Wrong", "B?", "Right")
    turns[1]["weight"] = 0
    convert(put(folder / "chat.json", [{"messages": turns, "tools": '[{"name": "zoom"}]'}]), folder / "out", workers=1)
    ((_, text, answers),) = learned(gpt2, folder / "out")
    assert '{"name": "zoom"}' in text and "Wrong" in text and answers == " Right<|endoftext|>"


def test_a_map_gives_each_placeholder_its_own_image(folder):
    row = {"conversations": messages("<image_01><image_00><image_01>", "So.")}
    row["image"] = {"<image_00>": "a.jpg", "<image_01>": "b.jpg"}
    convert(put(folder / "chat.json", [row]), folder / "out", workers=1)
    (sample,) = wdspipe.read(folder / "out")
    assert [image.data for image in sample.images] == [(folder / f"{name}.jpg").read_bytes() for name in "bab"]


def test_a_document_is_learned_whole_and_without_a_template(folder, gpt2):
    rows = [{"messages": document("<image>is a puppy"), "images": ["a.jpg"]}, {"messages": document("I love music")}]
    convert(put(folder / "chat.jsonl", rows), folder / "out", workers=1)
    puppy, music = learned(gpt2, folder / "out")
    assert (puppy[0], puppy[2]) == (1, "is a puppy<|endoftext|>") and "ASSISTANT" not in puppy[1]
    assert (music[0], music[2]) == (0, "I love music<|endoftext|>")


def test_a_box_that_is_named_after_it_keeps_its_own_name(folder):
    entry = '{"bbox_2d": <bbox>, "label": "<ref-object>"}'
    row = {"messages": messages("Find <ref-object>", f"[\n\t{entry},\n\t{entry}\n]"), "image": "a.jpg"}
    row["objects"] = {"ref": ["pets", "cat", "dog"], "bbox": [[0, 0, 50, 50], [100, 0, 150, 50]]}
    convert(put(folder / "chat.jsonl", [row]), folder / "out", workers=1)
    (sample,) = wdspipe.read(folder / "out")
    assert [(phrase, boxes[0, 0]) for phrase, boxes in wdspipe.boxes_of(sample)] == [("cat", 0), ("dog", 0.5)]
    assert sample.text.endswith('{"bbox_2d": <box>, "label": "dog"}\n]')


def test_questions_in_the_json_of_a_described_image_are_only_stored():
    sample = {"jpg": picture(), "json": json.dumps({"question": "Why?", "answer": "So."}).encode()}
    assert wdspipe.Sample(sample).text == FIRST
    spelled = json.dumps({"prompt": "Why?", "response": "So.", "messages": json.dumps(PLAIN)}).encode()
    for other in ({"txt": b"a cat"}, {"cls": b"1"}, {"txt": b"Why?", "json": spelled}):
        assert wdspipe.Sample(sample | other).kind != "conversation"


def test_grounded_rows_keep_their_boxes_through_a_resize(folder, gpt2):
    objects = {"ref": ["the square", "a dot"], "bbox": [[20, 20, 100, 60], [0, 0, 50, 50]], "image_id": [0, 1]}
    turns = messages("<image><image>Find <ref-object>", "<bbox>, and <ref-object><bbox>")
    row = {"messages": turns, "images": ["a.jpg", "b.jpg"], "objects": objects}
    convert(put(folder / "chat.jsonl", [row]), folder / "out", workers=1, resize=50)
    (sample,) = wdspipe.read(folder / "out")
    assert [image.size for image in sample.images] == [(100, 50)] * 2
    ((phrase, boxes),) = wdspipe.boxes_of(sample)
    assert phrase == "the square" and boxes.tolist() == [pytest.approx([0.1, 0.2, 0.5, 0.6])]
    assert learned(gpt2, folder / "out")[0][2].startswith(
        " [0.10, 0.20, 0.50, 0.60], and a dot [0.00, 0.00, 0.25, 0.50]"
    )
    assert [[box.corners[2] for box in card.boxes] for card in stored_cards([sample])] == [[0.5], [0.25]]
    shown = run_wdspipe("show", folder / "out").stdout
    assert "JPEG 100 x 50" in shown and "/9j/" not in shown and "assistant: [<box>], and [a dot]" in shown


@pytest.mark.parametrize("style", STYLES)
def test_boxes_written_as_text_become_boxes(folder, style):
    box = [0.25, 0.3, 0.75, 0.7]
    written = [0.25, 0.4, 0.75, 0.6] if style == "llava" else box  # Of the image padded to a square.
    row = {"messages": messages("Find it", STYLES[style].write("a dog", [written], (200, 100))), "image": "a.jpg"}
    source = put(folder / "chat.json", [row])
    assert (
        convert(source, folder / "text", workers=1).notes["conversations whose boxes stay text (see --box-style)"] == 1
    )
    convert(source, folder / "out", workers=1, box_style=style)
    (sample,) = wdspipe.read(folder / "out")
    ((_, boxes),) = wdspipe.boxes_of(sample)
    np.testing.assert_allclose(boxes, [box], atol=0.02 if style == "kosmos-2" else 0.002)
    answer = sample.text.rpartition("assistant: ")[2]
    in_json = '[\n\t{"bbox_2d": <box>, "label": "a dog"}\n]'
    in_json = in_json.replace("bbox", "box") if style == "gemma4" else in_json
    assert answer == {"llava": "a dog <box>", "gemma4": in_json, "qwen2.5-vl": in_json, "qwen3-vl": in_json}.get(
        style, "a dog"
    )


def test_an_image_is_used_whatever_its_member_or_else_missed(tmp_path):
    turns = json.dumps({"conversations": PLAIN, "image": "a.jpg"}).encode()
    members = [("a.image.jpg", picture()), ("a.json", turns), ("b.json", turns)]
    members += [("c.left.jpg", picture()), ("c.right.jpg", picture()), ("c.json", turns)]
    members += [("d.jpg", picture()), ("d.json", turns), ("d.wav", b"RIFF")]
    named, *faulty = wdspipe.read(write_tar(tmp_path / "s.tar", members))
    assert [image.data for image in named.images] == [picture()]
    assert [[problem for problem, _ in check_sample(sample)] for sample in faulty] == [["missing field"]] * 2 + [
        ["sound"]
    ]


def test_numbered_columns_of_parquet_are_images_too(tmp_path, gpt2):
    import pyarrow.parquet

    columns = {"0.jpg": [picture()], "1.jpg": [picture()], "json": [json.dumps({"messages": PLAIN})]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert learned(gpt2, tmp_path / "a.parquet")[0][0] == 2


def test_real_messages(data, tmp_path, gpt2):
    assert convert(data / "messages/mllm_demo.json", tmp_path / "out", workers=1).rejected == {}
    assert [row[0] for row in learned(gpt2, tmp_path / "out")] == [2, 1, 1, 2, 1, 1]
    with pytest.raises(wdspipe.WdspipeError, match="video"):
        convert(data / "messages/mllm_video_demo.json", tmp_path / "videos", workers=1)
