"""`generate=True`, `predict` and `to_hf`, on real processors and tiny models."""

import json

import pytest
import torch

import wdspipe
from tests.models.kit import NAMED, RED, batch_of, conversation, grounded, kit, opened, plain, task_of, write_shards
from tests.models.test_commands import run
from wdspipe.errors import DataError, Skip, UsageError
from wdspipe.predict.models import trained_options
from wdspipe.predict.predicting import Answers, Losses
from wdspipe.tasks.options import build_task
from wdspipe.trainers.run import STATE_FILE

pytestmark = pytest.mark.slow

SAMPLES = [
    grounded(),
    plain(),
    conversation("<image>What is it?", "A square.", "And which colour does it have?", "Red.", sizes=[(60, 90)]),
]
EVERY = [*NAMED, "llava-next"]


def predictor(kind, name, **settings):
    made = kind(model_name="", processor_name="", max_length=1024, max_new_tokens=6, **settings)
    torch.manual_seed(0)
    made.model, made.processor = kit(name).model().eval(), kit(name).processor
    return made


def samples_for(name):
    return list(map(wdspipe.Sample, SAMPLES[:2] if name == "florence2" else SAMPLES))


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5", "llava-next", "internvl"])
def test_prompts_are_the_processors_own_and_padded_on_the_left(name):
    processor, samples = kit(name).processor, [plain(), plain("wide", (200, 60), "Another.")]
    batch = batch_of(task_of(name, generate=True), *([sample] for sample in samples))
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe the image."}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True).rstrip(" ")
    images = [[opened(sample["png"])] for sample in samples]
    own = processor(images=images, text=[text] * 2, padding=True, padding_side="left", return_tensors="pt")
    assert batch["input_ids"].equal(own["input_ids"]) and batch["attention_mask"].equal(own["attention_mask"])
    assert "labels" not in batch and batch.references == ["A drawing.", "Another."]


def test_a_loader_gives_references_and_asks_about_what_has_no_answer(tmp_path):
    bare = {"__key__": "bare", "png": plain()["png"]}
    shards = write_shards(tmp_path / "s", [*SAMPLES, bare, {"__key__": "words", "txt": "Only words."}], 1)
    task = task_of("qwen2", generate=True, grounding="detect")
    loader = wdspipe.Loader(shards, task, batch_size=8, shuffle=False, num_workers=1)
    found = {key: answer for batch in loader for key, answer in zip(batch.sample_keys, batch.references, strict=True)}
    assert task.box_style.parse(found.pop("grounded"))[0][1].tolist() == [pytest.approx(RED[0])]
    assert found == {"plain": "A drawing.", "talk": "Red.", "bare": ""}


def test_a_prompt_is_never_cut():
    with pytest.raises(Skip, match="too long"):
        batch_of(task_of("qwen2", 120, generate=True), [conversation("<image>A?", "B.", "word " * 200, "C.")])


@pytest.mark.parametrize("name", EVERY)
def test_batched_answers_are_those_of_one_at_a_time(name):
    made, samples = predictor(Answers, name, options={"grounding": "refer"}), samples_for(name)
    together = made(samples)
    made.batch_size = 1
    assert together == [made([sample])[0] for sample in samples]
    assert [reply["phrase"] for reply in together[0]["replies"]] == ["a red square", "two blue circles"]


@pytest.mark.parametrize("name", EVERY)
def test_a_packed_samples_loss_is_the_models_own_for_it_alone(name):
    made, samples = predictor(Losses, name), samples_for(name)
    alone = [made.model(**batch_of(task_of(name, pack=False), [sample])).loss.item() for sample in samples]
    assert [row["loss"] for row in made(samples)] == pytest.approx(alone, rel=1e-4)


def test_predict_takes_a_run_or_an_adapter_and_score_takes_its_file(tmp_path):
    peft = pytest.importorskip("peft")
    shards = write_shards(tmp_path / "s", [grounded("a"), grounded("b"), {"__key__": "c", "txt": "Words."}])
    model, folder = kit("idefics3").model(), tmp_path / "run/checkpoint-10"
    model.save_pretrained(folder)
    (folder / "trainer_state.json").touch()

    def predict(name, out, *more):
        return run("predict", shards, "--model", tmp_path / name, "-o", tmp_path / out, "--max-new-tokens", 4, *more)

    with pytest.raises(UsageError, match="holds no processor"):
        predict("run", "a.jsonl")
    kit("idefics3").processor.save_pretrained(folder)
    printed = predict("run", "a.parquet", "--set", "grounding=refer")
    assert "Wrote 2 rows" in printed and "1  no question" in printed
    result = json.loads(run("score", shards, tmp_path / "a.parquet", "--json"))
    assert (result["metric"], result["predictions"], result["true_boxes"]) == ("boxes", 4, 6)
    predict("run", "p.csv", "--set", "grounding=point")
    assert json.loads(run("score", shards, tmp_path / "p.csv", "--json"))["true_points"] == 6

    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(type(model).from_pretrained(folder), lora).eval()
    adapted.save_pretrained(tmp_path / "lora")
    predict("run", "base.jsonl", "--loss")
    predict("lora", "lora.jsonl", "--loss")
    base, tuned = (rows_in(tmp_path / name)[0]["loss"] for name in ("base.jsonl", "lora.jsonl"))
    assert tuned == pytest.approx(adapted(**batch_of(task_of("idefics3"), [grounded()])).loss.item(), rel=1e-5)
    assert tuned != pytest.approx(base, rel=1e-5)
    with pytest.raises(UsageError, match="another function"):
        predict("lora", "base.jsonl", "--loss")


def test_to_hf_has_the_columns_of_trls_trainers(tmp_path, caplog):
    question = {"role": "user", "content": "<image>Which?"}
    better, worse = ([{"role": "assistant", "content": text}] for text in ("This.", "That."))
    fields = json.dumps({"prompt": [question], "chosen": better, "rejected": worse}).encode()
    shards = write_shards(tmp_path / "s", [*SAMPLES, {"__key__": "pair", "png": plain()["png"], "json": fields}], 1)
    processor = kit("llava").processor

    def said(text):
        return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]

    sft = wdspipe.to_hf(shards, processor=processor)
    assert sft.column_names == ["key", "images", "messages"] and "stay behind" in caplog.text
    assert sft[1]["messages"][1:] == said("A drawing.") and sft[1]["images"][0].size == (90, 160)
    assert sft.data.nbytes < 2000 and sft.shuffle(seed=1).filter(lambda row: row["key"] == "plain")[0] == sft[1]

    [pair] = wdspipe.to_hf(shards, "preference", processor=processor)
    assert pair["prompt"] == [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]
    assert (pair["chosen"], pair["rejected"], len(pair["images"])) == (said("This."), said("That."), 1)

    grpo = wdspipe.to_hf(shards, "prompt", processor=processor, grounding="refer")
    assert grpo.column_names == ["key", "images", "prompt", "completion", "answers", "regions", "size"]
    first = grpo[0]
    assert len(grpo) == 5 and first["prompt"][0]["content"][1]["text"] == "Locate a red square in the image."
    [(_, written)] = wdspipe.box_style("llava").parse(first["answers"][0], first["size"])
    assert first["regions"][0]["boxes"] == [pytest.approx(written[0], abs=0.006)] and written[0, 0] < 0.37  # Cropped.

    with pytest.raises(UsageError, match="give processor="):
        wdspipe.to_hf(shards)
    with pytest.raises(DataError, match="1 no rejected answer"):
        wdspipe.to_hf(write_shards(tmp_path / "t", [plain()]), "preference")


def test_a_checkpoint_is_asked_as_it_was_trained(tmp_path):
    wording = {"system": "Be brief.", "box_style": "internvl", "prompts": {"refer": "Find {phrase}."}}
    task = task_of("qwen2", grounding="refer", video=wdspipe.Video(fps=1, max_frames=8), **wording)
    loader = wdspipe.Loader(write_shards(tmp_path / "s", [grounded()]), task, batch_size=1)
    (tmp_path / STATE_FILE).write_text(json.dumps({"states": [loader.state_dict()]}))
    options = trained_options(str(tmp_path), {})
    assert (
        build_task(type(task), (kit("qwen2").processor, task.max_length), {}, options, "").settings().items()
        >= {name: task.settings()[name] for name in (*wording, "grounding", "video")}.items()
    )
    assert (
        trained_options(str(tmp_path), {"system": None, "grounding": "detect"}).items()
        >= {"system": None, "grounding": "detect", "box_style": "internvl"}.items()
    )
    assert trained_options(str(tmp_path / "s"), {"system": "Mine."}) == {"system": "Mine."}
