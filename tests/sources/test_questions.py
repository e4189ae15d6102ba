"""Questions, preferences, the places of images, marks in JSON and lists of captions, from row to tokens."""

import numpy as np
import pytest

import wdspipe
from tests.sources.test_conversations import PLAIN, ROWS, messages
from tests.sources.test_exports import parquet
from tests.sources.test_fields import ASKED, VALID, run  # noqa: F401
from tests.support import picture
from wdspipe.convert import convert
from wdspipe.errors import UsageError
from wdspipe.samples.storing import with_drawn_caption

# ruff: noqa: F811

ALL = {"question": "{question} {choices}", "answer": "answer"}
GOOD, BAD = messages("Why?", "So."), messages("Why?", "No.")


def taught(shards, name="qwen3", **settings):
    """All the text of each sample, and the part of it that is learned."""
    from tests.models.kit import kit, task_of

    decode = kit(name).processor.tokenizer.decode
    loader = wdspipe.Loader(
        shards, task_of(name, pack=False, **settings), batch_size=1, shuffle=False, on_error="raise"
    )
    return [(decode(batch["input_ids"][0]), decode(batch["labels"][batch["labels"] != -100])) for batch in loader]


@pytest.mark.parametrize(
    ("choices", "answers", "learned"),
    [
        (["ball", "kite"], [1, 0], ["B. kite", "A. ball"]),
        (["ball", "kite"], [2, 1], ["B. kite", "A. ball"]),
        (["ball", "kite"], ["1E+00", "0.0"], ["B. kite", "A. ball"]),
        ("['ball', 'kite']", ["B", "A"], ["B", "A"]),
        (["(A) ball", "(B) kite"], ["kite", "ball"], ["kite", "ball"]),
        ({"A": "ball", "B": "kite", "C": None}, [1, 0], ["B. kite", "A. ball"]),
        ({"label": ["A", "B"], "text": ["ball", "kite"]}, ["B", "A"], ["B", "A"]),
    ],
)
def test_choices_are_lettered_and_a_number_names_one(run, choices, answers, learned):
    samples, _ = run({"t.jsonl": [ASKED | {"choices": choices, "answer": answer} for answer in answers]}, **ALL)
    assert [sample.text for sample in samples] == [
        f"user: <image>\nWhich is red?\nA. ball\nB. kite\nassistant: {answer}" for answer in learned
    ]


@pytest.mark.parametrize(
    ("choices", "answer", "learned"), [(["1", "5"], 1, "B. 5"), ([1, 5], 1, "1"), (["1", "5"], "5", "5")]
)
def test_a_number_among_choices_of_numbers_goes_by_its_type(run, choices, answer, learned):
    assert run({"t.jsonl": [ASKED | {"choices": choices, "answer": answer}]}, **ALL)[0][0].answers[0] == learned


@pytest.mark.parametrize(
    "answers", [["a", "b", "b"], '["a", "b", "b"]', [{"answer": a, "answer_id": 1} for a in "abb"], {"text": [*"abb"]}]
)
def test_the_commonest_accepted_answer_is_learned_and_all_are_kept(run, answers):
    rows = [ASKED | {"answers": answers, "id": 1}, ASKED | {"answers": []}]
    (sample,), report = run({"t.jsonl": rows}, question="{question}", answer="answers")
    assert (sample.text[-12:], sample.answers) == ("assistant: b", ["a", "b", "b"])
    assert (report.rejected, report.unread) == ({"no answer": 1}, ["id"])
    assert sample.replace(fields={}).answers == ["a", "b", "b"] and sample.replace(messages=PLAIN).answers == ["So."]


@pytest.mark.parametrize(
    ("question", "answer", "message"),
    [
        ("{questoin}", "answer", "'questoin'"),
        ("{question}", "reply", "'reply'"),
        ("{question", "answer", "cannot be filled"),
        ("question", "answer", "is a template"),
        ("{question}", None, "go together"),
    ],
)
def test_a_faulty_template_is_refused_before_anything_is_written(run, tmp_path, question, answer, message):
    with pytest.raises(UsageError, match=message):
        run({"t.jsonl": [ASKED | {"answer": "So."}]}, question=question, answer=answer)
    assert not list(tmp_path.glob("out/**/*.*"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"prompt": "Why?", "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"prompt": "Why?", "chosen": GOOD, "rejected": BAD},
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"question": "Why?", "chosen": "So.", "rejected": "No."},
        {"messages": GOOD[:1], "chosen": GOOD[1], "rejected": BAD[1]},
        {"chosen": GOOD, "rejected": BAD},
        {"conversations_a": GOOD, "conversations_b": BAD},
    ],
)
def test_a_preference_pair_keeps_both_answers(run, row):
    (sample,), report = run({"t.jsonl": [row | {"images": ["a.jpg"]}]})
    assert (sample.text, report.unread) == ("user: <image>\nWhy?\nassistant: So.", [])
    assert sample.rejected == [sample.messages[0], {"role": "assistant", "content": [{"type": "text", "text": "No."}]}]


@pytest.mark.parametrize("source", ["", "data/example.json"])
def test_the_real_preference_pair(data, tmp_path, source):
    convert(data / "preference-pair" / source, tmp_path / "out", workers=0)
    (sample,) = wdspipe.read(tmp_path / "out")
    assert "Nasi Campur" in sample.answers[0] and "upload the image" in sample.rejected[-1]["content"][0]["text"]


@pytest.mark.parametrize("flags", [(True, False), ("true", "False"), (1, 0)])
def test_an_answer_that_is_marked_bad_is_not_stored(run, flags):
    rows = [
        {"images": ["a.jpg"], "prompt": turns[:1], "completion": turns[1:], "label": flag}
        for turns, flag in zip((GOOD, BAD), flags, strict=True)
    ]
    assert [sample.answers for sample in run({"t.jsonl": rows})[0]] == [["So."]]


def test_verl_rows_bare_lists_of_turns_and_parquet_named_llava(run):
    row = {"prompt": GOOD[:1], "images": [{"bytes": picture(), "path": None}], "reward_model": {"ground_truth": "So."}}
    assert run({"v.parquet": parquet(row)})[0][0].text == "user: <image>\nWhy?\nassistant: So."
    assert [sample.answers for sample in run({"t.jsonl": [GOOD, BAD]})[0]] == [["So."], ["No."]]
    assert run({"t.jsonl": [GOOD]})[0][0].answers == ["So."]
    assert run({"l.parquet": parquet({"messages": GOOD})}, format="llava")[0][0].answers == ["So."]


@pytest.mark.parametrize(
    ("content", "order"),
    [
        ("<|image_1|> or <|image_2|>", "ab"),
        ("<image 2> or <image 1>", "ba"),
        ("<image 1> or <image 2> or <image 1>", "aba"),
        ("<Img><ImageHere></Img> or <ImageHere>", "ab"),
        ("<img><IMG_CONTEXT></img> or <IMG_CONTEXT>", "ab"),
        ([{"type": "image", "index": 1}, " or ", {"type": "image", "index": 0}], "ba"),
    ],
)
def test_each_image_stands_where_its_row_says(run, content, order):
    (sample,), _ = run({"t.jsonl": [{"messages": messages(content, "So."), "images": ["a.jpg", "b.jpg"]}]})
    assert [image.size for image in sample.images] == [{"a": (200, 100), "b": (60, 90)}[name] for name in order]
    assert [part.get("text", "?") for part in sample.messages[0]["content"]] == ["?", " or ", "?", " or ", "?"][
        : 2 * len(order) - 1
    ]


def test_a_box_follows_its_image_to_its_place(run):
    row = {"messages": messages("<image 2><image 1>", "<bbox>"), "images": ["a.jpg", "b.jpg"]}
    (sample,), _ = run({"t.jsonl": [row | {"objects": {"bbox": [[20, 10, 120, 60]], "image_id": [0]}}]})
    assert sample.images[sample.regions[0].image].size == (200, 100)


@pytest.mark.slow
@pytest.mark.parametrize("has_placeholders", [False, True])
def test_in_an_answer_of_json_only_the_numbers_change(run, tmp_path, has_placeholders):
    def answer(box, point, label):
        return f'```json\n[{{"label": "{label}", "bbox_2d": {box}, "colour": "red"}}, {{"point_2d": {point}}}]\n```'

    row = {"messages": messages("List them.", answer([20, 10, 120, 60], [50, 50], 'a \\"kite\\"')), "image": "a.jpg"}
    if has_placeholders:
        objects = {"ref": ['a "kite"'], "bbox": [[20, 10, 120, 60], [50, 50]]}
        row |= {"messages": messages("List them.", answer("<bbox>", "<bbox>", "<ref-object>")), "objects": objects}
    (sample,), _ = run({"t.jsonl": [row]}, box_style="qwen2.5-vl", resize=50)
    assert [region.phrase for region in sample.regions] == ['a "kite"', ""]
    assert taught(tmp_path / "out")[0][1].startswith(answer([100, 100, 600, 600], [250, 500], 'a \\"kite\\"'))


@pytest.mark.parametrize(
    ("text", "word"),
    [("kite<loc_1><loc_1><loc_5><loc_5>", "boxes"), ('{"point_2d": [9, 8]}', "points"), ("At (9, 8).", "coordinates")],
)
def test_marks_that_stay_text_are_counted(run, text, word):
    (note,) = run({"t.jsonl": [{"image": "a.jpg", "prefix": "<OD>", "suffix": text}]})[1].notes
    assert word in note


def test_an_image_is_not_resized_under_pixels_that_stay_text(run):
    rows = [{"messages": messages("Where?", text), "image": "a.jpg"} for text in ('{"point_2d": [120, 80]}', "Here.")]
    samples, report = run({"t.jsonl": rows}, resize=50)
    assert len(samples) == 1 and "--box-style" in report.examples[0]


@pytest.mark.slow
def test_what_convert_accepts_model_inputs_loads(run, tmp_path):
    for name, source in [*VALID.items(), *((name, [row]) for name, (row, _) in ROWS.items())]:
        run({"a.json" if name == "labelme" else "rows.json": source})
        ((_, learned),) = taught(tmp_path / "out")
        assert learned.removesuffix("<|im_end|>"), name


class Caption(wdspipe.Task):
    def prepare(self, sample, rng):
        return sample.caption

    def collate(self, rows):
        return {"texts": [row[0] for row in rows]}


def test_a_list_of_captions_stores_an_image_once_and_each_pass_draws_one(run, tmp_path):
    rows = [
        {"image": f"{name}.jpg", "caption": f"{name} {word}"} for word in ("one", "two", "six", "x") for name in "ab"
    ]
    samples, _ = run({"t.jsonl": rows}, captions="list", min_caption=4)
    assert [sample.captions for sample in samples] == [[f"{n} one", f"{n} two", f"{n} six"] for n in "ab"]
    assert samples[0].replace(caption="a two").captions == ["a two"]

    def passes():
        loader = wdspipe.Loader(tmp_path / "out", Caption(), batch_size=2, shuffle=False)
        return [text for _ in range(15) for batch in loader for text in batch["texts"]]

    assert len(set(passes())) == 6 and passes() == passes()
    convert(tmp_path / "in/t.jsonl", tmp_path / "each", min_caption=4, workers=0)
    convert(tmp_path / "each", tmp_path / "again", captions="list", workers=0)
    assert [sample.captions for sample in wdspipe.read(tmp_path / "again")] == [sample.captions for sample in samples]


def test_a_listed_caption_is_drawn_with_its_own_boxes(run, tmp_path):
    boxes = {"cat": [20, 10, 120, 60], "dog": [0, 0, 50, 50]}
    rows = [{"image": "a.jpg", "caption": f"a {it}", "boxes": [box], "phrases": [it]} for it, box in boxes.items()]
    each, _ = run({"t.jsonl": rows}, box_format="xyxy")
    for source, options in ((tmp_path / "in/t.jsonl", {"box_format": "xyxy"}), (tmp_path / "out", {})):
        convert(source, tmp_path / "list", captions="list", workers=0, overwrite=True, **options)
        (sample,) = wdspipe.read(tmp_path / "list")
        drawn = [with_drawn_caption(sample, np.random.default_rng(seed)) for seed in range(8)]
        for one in drawn:
            (expected,) = next(other.regions for other in each if other.caption == one.caption)
            assert [(region.phrase, region.span) for region in one.regions] == [(expected.phrase, expected.span)]
            assert np.allclose(one.regions[0].boxes, expected.boxes, atol=1e-4) and one.captions == ["a cat", "a dog"]
        assert len({one.caption for one in drawn}) == 2
    assert sample.replace(regions=[]).captions == ["a cat"]


def test_points_stay_with_their_labels_in_spite_of_a_list(run):
    point = {"image": "a.jpg", "points": [{"x": 10, "y": 20}], "collection_method": "pointing"}
    samples, report = run({"t.jsonl": [point | {"label": "cat"}, point | {"label": "dog"}]}, captions="list")
    assert [(sample.captions, sample.regions[0].phrase) for sample in samples] == [(["cat"], "cat"), (["dog"], "dog")]
    assert report.first_samples[0]["point_count"] == 1
    with pytest.raises(UsageError, match="transform first"):
        run({"t.jsonl": [point | {"label": "cat"}]}, captions="list", transform=lambda sample, rng: sample)


@pytest.mark.parametrize("options", [{}, {"question": "{questions.question}", "answer": "questions.answer"}])
def test_each_of_a_rows_questions_gets_its_own_answer(run, options):
    row = {"image": picture(), "image_id": "x", "questions": {"question": ["Who?", "Why?"], "answer": ["I.", "So."]}}
    (sample,), _ = run({"t.parquet": parquet(row)}, **options)
    assert sample.text == "user: <image>\nWho?\nassistant: I.\nuser: Why?\nassistant: So."
