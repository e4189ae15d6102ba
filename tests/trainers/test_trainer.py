"""`wdspipe.Trainer` and Accelerate on one rank. Two ranks are in `test_ranks.py`."""

import gzip
import json
import shutil
from itertools import islice

import pytest
import torch
import transformers
from accelerate import skip_first_batches

import wdspipe
from tests.flamingo import sets
from tests.models.kernels import flash_kernels, set_attention
from tests.pages import ROOT
from tests.trainers.runs import (
    ROW,
    Recording,
    Repeats,
    arguments,
    flat,
    hf_trainer,
    samples_in,
    steps_saved,
    tiny_gpt2,
    write_numbers,
)

pytestmark = pytest.mark.slow

NUMBERS = list(range(1, 31))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("numbers"), NUMBERS)


@pytest.mark.parametrize("length", [{"num_train_epochs": 2}, {"max_steps": 7}])
def test_every_checkpoint_resumes_with_the_unbroken_runs_losses(tmp_path, shards, length):
    options = {"gradient_accumulation_steps": 2, "save_steps": 1, **length}
    whole = hf_trainer(tmp_path / "whole", shards, **options)
    whole.train()
    steps = whole.state.global_step
    assert steps_saved(tmp_path / "whole") == list(range(1, steps + 1)) and steps == whole.state.max_steps
    if "num_train_epochs" in length:
        assert flat(whole.seen) == sorted(NUMBERS * 2) and whole.state.epoch == 2 and whole.args.max_steps == -1
    for step in range(1, steps + 1):
        resumed = hf_trainer(tmp_path / "resumed", shards, **options | {"save_strategy": "no"})
        resumed.train(str(tmp_path / "whole" / f"checkpoint-{step}"))
        assert resumed.logged() == whole.logged() and resumed.logged("learning_rate") == whole.logged("learning_rate")


def test_epochs_evaluate_and_save_and_more_can_be_added(tmp_path, shards):
    validation = wdspipe.Loader(shards, Repeats(packed=False), batch_size=4)
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "trainer": {"eval_dataset": validation}}
    first = hf_trainer(tmp_path, shards, num_train_epochs=1, **options)
    first.train(resume_from_checkpoint=True)
    more = hf_trainer(tmp_path, shards, num_train_epochs=3, batch_size=3, **options)
    more.train(resume_from_checkpoint=True)
    assert flat(first.seen) == NUMBERS and flat(more.seen) == sorted(NUMBERS * 2) and len(steps_saved(tmp_path)) == 3
    losses = more.logged("eval_loss")
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)

    (everything,) = wdspipe.Loader(shards, Repeats(packed=False), batch_size=99)
    assert losses[-1] == pytest.approx(more.model.eval()(**everything).loss.item(), rel=1e-5)
    assert sorted(more.predict(validation).label_ids[:, 1].tolist()) == NUMBERS


class Undecodable(Repeats):
    def load(self, item):
        if item[0] > 20:
            raise wdspipe.Skip("unreadable image")
        return item


def test_an_epoch_that_ends_before_its_planned_step_is_not_repeated_and_is_saved(tmp_path, shards):
    trainer = hf_trainer(tmp_path, shards, task=Undecodable(packed=False), batch_size=5, num_train_epochs=1)
    trainer.train()
    assert flat(trainer.seen) == NUMBERS[:20] and (trainer.state.max_steps, steps_saved(tmp_path)) == (4, [4])


@pytest.mark.parametrize("planned", [1, 20])
def test_epochs_are_whole_however_far_off_the_plan_is(tmp_path, shards, planned):
    train, val = (wdspipe.Loader(shards, Repeats(), batch_size=2, shuffle=False) for _ in range(2))
    train.plan = lambda: {"epoch_steps": planned}
    args = arguments(tmp_path, num_train_epochs=2, eval_strategy="steps", eval_steps=100)
    trainer = Recording(tiny_gpt2(), args, train_dataset=train, eval_dataset=val)
    trainer.train()
    assert flat(trainer.seen) == sorted(NUMBERS * 2) and trainer.logged("learning_rate")[1] == 0.01 - 0.005 / planned
    assert steps_saved(tmp_path) == [len(trainer.seen)] and len(trainer.logged("eval_loss")) == 1


@pytest.mark.parametrize("resampled", [False, True])
def test_epochs_are_counted_where_the_loader_has_no_length(tmp_path, resampled):
    with wdspipe.Writer(tmp_path / "indexed") as writer:
        for number in NUMBERS:
            writer.write({"txt": str(number)})
    loader = wdspipe.Loader(tmp_path / "indexed", Repeats(), batch_size=2, resampled=resampled)
    trainer = Recording(tiny_gpt2(), arguments(tmp_path, max_steps=9, save_strategy="no"), train_dataset=loader)
    assert trainer.train().metrics["epoch"] == loader.stats()["delivered"] / len(NUMBERS) > 1
    assert trainer.logged("epoch")[0] == len(trainer.seen[0]) / len(NUMBERS)


def test_half_an_epoch(tmp_path, shards):
    trainer = hf_trainer(tmp_path, shards, task=Repeats(packed=False), batch_size=3, num_train_epochs=0.5)
    trainer.train()
    assert len(flat(trainer.seen)) == 15 and trainer.state.epoch == 0.5


def test_resuming_passes_over_a_torn_checkpoint_and_refuses_what_does_not_fit(tmp_path, shards):
    hf_trainer(tmp_path, shards, max_steps=2, save_steps=1).train()
    (tmp_path / "checkpoint-2" / "trainer_state.json").write_text('{"epoch": ')
    changed = hf_trainer(tmp_path, shards, task=Repeats(name="other"), max_steps=3, save_strategy="no")
    with pytest.raises(wdspipe.StateError, match="other"):
        changed.train(True)
    changed.train(True, allow_changes=True)
    assert len(changed.seen) == 2

    shutil.rmtree(tmp_path / "checkpoint-2")
    (tmp_path / "checkpoint-1" / "wdspipe_state.json").unlink()
    with pytest.raises(wdspipe.StateError, match="ignore_data_skip"):
        hf_trainer(tmp_path, shards, max_steps=2).train(True)
    assert hf_trainer(tmp_path, shards, max_steps=2, ignore_data_skip=True).train(True).global_step == 2


def test_a_released_tasks_batches_train_unless_their_images_would_be_lost(tmp_path, shards, gpt2):
    model = tiny_gpt2()
    model.resize_token_embeddings(len(gpt2), mean_resizing=False)
    options = {"model": model, "max_steps": 1, "save_strategy": "no"}
    assert hf_trainer(tmp_path, shards, task=wdspipe.Text(gpt2, 8), **options).train().training_loss > 5
    captions = wdspipe.Captions(gpt2, 12, 2, sets.PIXELS)
    with pytest.raises(wdspipe.UsageError, match="does not name the images"):
        hf_trainer(tmp_path, "shards/demo", task=captions, **options).train()


def test_a_checkpoint_of_the_first_release_resumes_with_each_remaining_sample_once(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/trainer1/run.tar.gz", tmp_path)
    then = json.loads((tmp_path / "run.json").read_text())
    run = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
    trainer = hf_trainer(tmp_path, tmp_path / "shards/a.tar", **run)
    trainer.train(resume_from_checkpoint=True)
    assert flat(trainer.seen) == flat(then["seen"][4:]) and trainer.logged()[:2] == then["losses"][:2]
    assert trainer.state.epoch == 2 and samples_in(trainer.batch_at(3)[0]["input_ids"]) == trainer.seen[0]
    with pytest.raises(wdspipe.UsageError, match="no step 2: its steps are 3 to"):
        trainer.batch_at(2)


def test_the_journal_has_every_steps_keys_and_loss_and_a_resume_cuts_it_back(tmp_path, shards):
    def lines():
        files = sorted((tmp_path / "wdspipe_journal").iterdir())
        return [json.loads(line) for path in files for line in gzip.decompress(path.read_bytes()).splitlines()]

    whole = hf_trainer(tmp_path, shards, max_steps=5, save_steps=2, gradient_accumulation_steps=2)
    whole.train()
    assert [line["loss"] for line in lines()] == pytest.approx(whole.logged(), rel=1e-5)
    assert [
        sorted(int(key) + 1 for key in batch["keys"]) for line in lines() for batch in line["batches"]
    ] == whole.seen
    other = hf_trainer(tmp_path, shards, max_steps=3, batch_size=1, save_strategy="no")
    other.train(str(tmp_path / "checkpoint-2"))
    assert [line["step"] for line in lines()] == [1, 2, 3]
    again = [samples_in(batch["input_ids"]) for step in (1, 2, 3) for batch in other.batch_at(step)]
    assert again == whole.seen[:4] + other.seen
    with pytest.raises(wdspipe.UsageError, match="no step 4"):
        other.batch_at(4)
    before = {path.name: path.read_bytes() for path in (tmp_path / "wdspipe_journal").iterdir()}
    hf_trainer(tmp_path, shards, max_steps=1, save_strategy="no").train()
    assert [line["step"] for line in lines()] == [1]
    assert {path.name: path.read_bytes() for path in (tmp_path / "wdspipe_journal-1").iterdir()} == before


TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(("attention", "removes"), [("sdpa", True), ("sdpa", False), ("flash_attention_2", True)])
def test_segments_keep_the_documents_of_a_row_apart(tmp_path, gpt2, attention, removes):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(gpt2), **TINY)).eval()
    texts = write_numbers(tmp_path, ["One two three", "Four five six", "Red green blue", "Up and down"])
    loader = wdspipe.Loader(texts, wdspipe.Text(gpt2, 8, segments=True), batch_size=2)
    alone = model(next(iter(loader)).input_ids[:, 4:]).logits
    set_attention(model, attention)
    with flash_kernels():
        trainer = wdspipe.Trainer(model, arguments(tmp_path, remove_unused_columns=removes))
        logits = trainer.predict(loader).predictions
    torch.testing.assert_close(torch.from_numpy(logits[:, 4:]), alone)


@pytest.mark.parametrize("kind", ["bloom", "mamba", "jamba"])
def test_segments_are_refused_for_a_model_that_cannot_keep_documents_apart(tmp_path, gpt2, kind):
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(gpt2), num_key_value_heads=2, **TINY)
    loader = wdspipe.Loader(write_numbers(tmp_path, ["One", "Two"]), wdspipe.Text(gpt2, 8, segments=True), batch_size=1)
    with pytest.raises(wdspipe.UsageError, match="cannot keep the samples of a row apart"):
        wdspipe.Trainer(transformers.AutoModelForCausalLM.from_config(config), arguments(tmp_path)).predict(loader)


def test_keys_and_sources_reach_the_loss_and_the_logs_tell_of_the_data(tmp_path, shards):
    class Watching(wdspipe.Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.extend(zip(inputs.sample_sources, inputs.sample_keys, strict=True))
            tokens.append(int((inputs["input_ids"] > 0).sum()))
            return super().compute_loss(model, inputs, **options)

    seen, tokens = [], []
    with wdspipe.Writer(tmp_path / "few") as writer:
        for text in "7", "skip", "8":
            writer.write({"__key__": text, "txt": text})
    mix = [wdspipe.MixSource(shards, 3, name="many"), wdspipe.MixSource(tmp_path / "few", 1, name="few")]
    loader = wdspipe.Loader(mix, Repeats(), batch_size=2, resampled=True)
    trainer = Watching(tiny_gpt2(), arguments(tmp_path, max_steps=6, save_strategy="no"), train_dataset=loader)
    metrics = trainer.train().metrics
    *steps, _ = trainer.state.log_history
    assert {key for source, key in seen if source == "few"} == {"7", "8"}
    assert steps[-1]["data_share/few"] == sum(source == "few" for source, _ in seen) / len(seen)
    assert steps[-1]["data_skipped"] == loader.stats()["skipped"]["unwanted"] and steps[0]["data_wait_seconds"] > 0
    assert [step["data_fill"] for step in steps] == [count / (2 * ROW) for count in tokens]
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(len(seen), rel=0.01)


def test_an_endless_loader_needs_max_steps(tmp_path, shards):
    loader = wdspipe.Loader(shards, Repeats(), batch_size=2, resampled=True)
    with pytest.raises(wdspipe.UsageError, match="set max_steps"):
        wdspipe.Trainer(tiny_gpt2(), arguments(tmp_path), train_dataset=loader).train()


def test_the_plain_trainer_says_what_to_use(tmp_path, shards):
    loader = wdspipe.Loader(shards, Repeats(), batch_size=2)
    with pytest.raises(wdspipe.UsageError, match=r"use wdspipe\.Trainer"):
        transformers.Trainer(tiny_gpt2(), arguments(tmp_path, max_steps=1), train_dataset=loader).train()
    assert len(list(torch.utils.data.DataLoader(loader, batch_size=None))) > 1


def test_skip_first_batches_is_right_with_and_without_a_loaded_state(shards):
    def make(state=None):
        loader = wdspipe.Loader(shards, Repeats(), batch_size=2)
        if state:
            loader.load_state_dict(state)
        return loader

    def samples(batches):
        return [samples_in(batch["input_ids"]) for batch in batches]

    stopped = make()
    list(islice(stopped, 2))
    for state in None, stopped.state_dict():
        assert samples(skip_first_batches(make(state), 2)) == samples(make())[2:] != []
    with pytest.raises(wdspipe.UsageError, match="iterate the loader itself"):
        samples(skip_first_batches(make(state), 1))
