"""`score`: each metric on worked examples, and files that do not fit."""

import json
from argparse import Namespace

import pytest

import wdspipe
from tests.models import kit as made
from tests.models.kit import BLUE, NAMED, RED, batch_of, conversation, grounded, plain, task_of, write_shards
from tests.models.test_commands import run
from wdspipe.curate.predictions import Reading, read_predictions
from wdspipe.errors import DataError, UsageError
from wdspipe.predict.metrics import anls, exact_match, vqa_accuracy
from wdspipe.predict.scoring import Scorer
from wdspipe.samples.box_styles import STYLES, box_style
from wdspipe.shards.finding.locate import locate

SQUARE, CIRCLES = "a red square", "two blue circles"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("scored") / "shards", [grounded(key, (640, 427)) for key in "123"])


@pytest.fixture
def rows(tmp_path):
    def write(*lines):
        (tmp_path / "out.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / "out.jsonl"

    return write


def score_predictions(shards, path, style, view_of=None, **options):
    scorer = Scorer(predictions=read_predictions(path), reading=Reading(style, view_of), answered_only=True, **options)
    return Namespace(**scorer.score(locate(shards)))


def figures(*words):
    return json.loads(run("score", *words, "--json"))


def test_each_figure_of_a_worked_example(shards, rows):
    write = box_style("internvl").write
    half, elsewhere = [0.4, 0.3, 0.5, 0.46], [0, 0, 0.1, 0.1]  # The first has an IoU of 0.4 with the square.
    predictions = rows(
        {"key": "1", "phrase": "A red  square", "text": write("", [half])},
        {"key": "1", "phrase": CIRCLES, "text": write(CIRCLES, [BLUE[1], BLUE[1], elsewhere])},
        {"key": 2, "text": write(SQUARE, [elsewhere, *RED]) + write("a cat", BLUE)},
    )
    result = json.loads(run("score", shards, predictions, "--box-style", "internvl", "--json", "--answered-only"))
    counts = {"samples": 2, "predictions": 3, "phrases": 4, "true_boxes": 6, "written_boxes": 8, "without_boxes": 0}
    shares = {"score": 4 / 14, "accuracy": 1 / 4, "recall": 2 / 6, "precision": 2 / 8, "mean_iou": 2.4 / 6}
    counts |= {"not_predicted": 1, "not_scored": 0}
    assert result == pytest.approx({"metric": "boxes", "iou": 0.5, **counts, **shares}, abs=1e-5)
    printed = run("score", shards, predictions, "--box-style", "internvl", "--iou", "0.3")
    assert [line.split()[4] for line in printed.splitlines()[:3]] == ["33.3%", "33.3%", "37.5%"]
    assert "No prediction for 1 sample: counted as wrong" in printed


@pytest.mark.parametrize("form", ["caption", "detect"])
@pytest.mark.parametrize("name", NAMED)
def test_what_a_model_is_taught_scores_full_marks(shards, rows, name, form):
    task = task_of(name, grounding=form)
    batch = batch_of(task, [grounded(size=(640, 427))])
    predictions = rows({"key": "1", "text": made.learned_text(name, batch)})
    result = score_predictions(
        shards, predictions, task.box_style, view_of=lambda size: batch.family.vision.tiling(size).view
    )
    assert (result.accuracy, result.recall, result.precision) == (1, 1, 1)
    assert result.mean_iou > (0.75 if name == "kosmos2" else 0.88)


@pytest.mark.parametrize("name", sorted(STYLES.keys() - {"qwen2.5-vl"}))
def test_without_a_processor_the_frame_is_the_whole_image(shards, rows, name):
    text = box_style(name).write(SQUARE, RED, (644, 420))
    assert score_predictions(shards, rows({"key": "1", "phrase": SQUARE, "text": text}), box_style(name)).recall == 1


def test_a_row_can_give_the_size_that_the_model_saw(shards, rows):
    style = box_style("qwen2.5-vl")
    row = {"key": "1", "phrase": SQUARE, "text": style.write(SQUARE, RED, (280, 196))}
    with pytest.raises(UsageError, match="size is not known"):
        score_predictions(shards, rows(row), style)
    assert score_predictions(shards, rows({**row, "size": [280, 196]}), style).recall == 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"key": "9", "text": ""}], "line 1: no sample has the key '9'"),
        ([{"key": "1", "phrase": "a cat", "text": ""}], "has no phrase 'a cat'; it has 'a red square'"),
        ([{"key": "1", "text": ""}, {"key": "1"}], 'line 2: a prediction needs "key" and "text"'),
        ([{"key": "1", "text": "a"}, {"key": "1", "text": "b"}], "another text for the same"),
        ([{"key": "1", "text": "", "size": 5}], "width, height"),
        ([], "no predictions|empty"),
    ],
)
def test_predictions_that_do_not_fit_are_refused(shards, rows, lines, message):
    with pytest.raises(DataError, match=message):
        score_predictions(shards, rows(*lines), box_style("llava"))


def test_text_without_boxes_counts_as_wrong(shards, rows, caplog):
    printed = run("score", shards, rows({"key": "1", "text": "a dog(1,2),(3,4)"}), "--box-style", "qwen2-vl")
    assert "0.0%" in printed and "No box in 1 of 1 prediction" in printed
    assert "skip_special_tokens" in caplog.text


def test_score_takes_a_users_style(shards, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_style.py").write_text(
        "import json\nclass Bare:\n    write = print\n"
        "    def parse(self, text, size):\n        return [('', json.loads(text))]\n"
    )
    predictions = rows({"key": "1", "phrase": SQUARE, "text": str(RED)})
    assert figures(shards, predictions, "--box-style", "own_style:Bare")["precision"] == 1
    with pytest.raises(UsageError, match="cannot import"):
        run("score", shards, predictions, "--box-style", "own_style:Other")


def test_a_phrase_counts_once_and_an_unanswered_one_is_wrong(shards, rows):
    write = box_style("internvl").write
    square = {"key": "1", "phrase": SQUARE, "text": write("", RED)}
    result = figures(shards, rows(square), "--box-style", "internvl")
    assert (result["accuracy"], result["recall"], result["precision"]) == (1 / 6, 1 / 9, 1)
    twice = rows(square, {"key": "1", "text": write(SQUARE, RED) + write(CIRCLES, BLUE)})
    result = figures(shards, twice, "--box-style", "internvl", "--answered-only")
    assert (result["phrases"], result["true_boxes"], result["written_boxes"], result["score"]) == (2, 3, 3, 1)


def test_points_are_assigned_one_to_one_and_averaged_by_phrase(shards, rows, tmp_path):
    write = box_style("molmo").write_points
    inside = rows(
        {"key": "1", "phrase": SQUARE, "text": write("", [[0.5, 0.4], [0.51, 0.4]])},
        {"key": "1", "phrase": CIRCLES, "text": write("", [[0.4, 0.7], [0.9, 0.9]])},
    )
    result = figures(shards, inside, "--box-style", "molmo", "--metric", "points", "--answered-only")
    assert [result[name] for name in ("precision", "recall", "score")] == pytest.approx([0.5, 0.75, (2 / 3 + 0.5) / 2])
    regions = [wdspipe.Region("a dot", points=[[0.5, 0.5]]), wdspipe.Region("a cat")]
    pointed = write_shards(tmp_path / "p", [wdspipe.Sample(plain(text="a dot, a cat")).replace(regions=regions)])
    near = rows({"key": "plain", "text": write("a dot", [[0.5, 0.54]])})
    assert [figures(pointed, near, "--box-style", "molmo", "--radius", r)["score"] for r in (0.05, 0.03)] == [1, 0.5]


@pytest.mark.parametrize(
    ("metric", "text", "answers", "score"),
    [
        (exact_match, " Red  car.", ["blue", "red car"], 1),
        (exact_match, "cafe\u0301", ["caf\u00e9"], 1),
        (exact_match, "a red car", ["red car"], 0),
        *((vqa_accuracy, "Two.", ["2"] * n + ["3"] * (10 - n), share) for n, share in enumerate([0, 0.3, 0.6, 0.9, 1])),
        (vqa_accuracy, "The t-shirt isnt 1.5!", ["t shirt isn't 1.5"] * 9 + ["no"], 1),
        (vqa_accuracy, "1,000", ["1000"] * 9 + ["no"], 1),
        (vqa_accuracy, "Yes", ["yes"] * 10, 0),
        (anls, "CocaCola", ["Coca Cola", "Coca Cola Company"], 8 / 9),
        (anls, "ab", ["ac"], 0.5),
        (anls, "abc", ["axy"], 0),
        (anls, "", [""], 1),
    ],
)
def test_text_metrics(metric, text, answers, score):
    assert metric(text, answers) == pytest.approx(score)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_scores_by_a_column_and_for_each_sample(tmp_path, rows, suffix):
    kinds = {"a": "date", "b": "date", "c": "name"}
    asked = [conversation("<image>What?", "=1+23", key=key, topic=kind) for key, kind in kinds.items()]
    shards, out = write_shards(tmp_path / "s", asked, 2), tmp_path / f"scores.{suffix}"
    answers = rows({"key": "a", "text": "=1+23"}, {"key": "c", "text": "=1+24"})
    result = figures(shards, answers, "--metric", "anls", "--by", "topic", "-o", out)
    assert result["score"] == pytest.approx(0.6)
    assert [(one["value"], one["samples"], one["score"]) for one in result["by"]] == [
        ("date", 2, 0.5),
        ("name", 1, 0.8),
    ]
    assert suffix != "csv" or ",'=1+23," in out.read_text()
    assert figures(shards, out) == figures(shards, answers) and figures(shards, out)["score"] == 1 / 3
    run("select", shards, tmp_path / "right", "--join", out, "--where", "score > 0.5")
    assert [sample.key for sample in wdspipe.read(tmp_path / "right")] == ["a", "c"]
    assert figures(tmp_path / "right", out)["score"] == 1 / 2
    with pytest.raises(DataError, match="of other data"):
        figures(write_shards(tmp_path / "other", [conversation("<image>Who?", "No.", key=key) for key in kinds]), out)
    with pytest.raises(DataError, match="several people"):
        figures(shards, answers, "--metric", "vqa")


def test_a_processors_folder_gives_the_style_and_the_crop(shards, rows, tmp_path):
    for part in made.kit("llava"):
        part.save_pretrained(tmp_path / "llava")
    cropped = rows({"key": "1", "phrase": SQUARE, "text": "[0.36, 0.30, 0.66, 0.50]"})
    assert figures(shards, cropped, "--processor", tmp_path / "llava", "--answered-only")["mean_iou"] > 0.97


def test_answers_that_the_metric_cannot_score_are_counted(tmp_path, rows):
    mixed = write_shards(
        tmp_path / "mixed", [grounded("1"), conversation("<image>Why?", "Because.") | {"__key__": "2"}]
    )
    predictions = rows({"key": "1", "text": box_style("internvl").write(SQUARE, RED)}, {"key": "2", "text": "No."})
    result = figures(mixed, predictions, "--box-style", "internvl")
    assert (result["samples"], result["not_scored"]) == (1, 1)
    assert "Left out 1 answered sample" in run("score", mixed, predictions, "--box-style", "internvl")
