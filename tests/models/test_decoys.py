"""In a job of several ranks, a batch of text alone runs the vision tower too, and nothing else changes."""

import numpy as np
import pytest
import torch

import wdspipe
from tests.models import kit

TEXTS = [{"txt": "Plain words. " * count} for count in (1, 2, 3, 4)]


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("name", [*kit.PACKED, "llava-next"])
def test_a_decoy_reaches_the_weights_that_an_image_does_and_changes_no_gradient(tmp_path, name, pack):
    def gradients(batch):
        model.zero_grad()
        model(**batch).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    task, model = kit.task_of(name, pack=pack), kit.kit(name).model()
    shards = kit.write_shards(tmp_path / "shards", TEXTS)
    (batch,) = wdspipe.Loader(shards, task, batch_size=4, rank=0, world_size=2)
    alone = wdspipe.Loader(shards, task, batch_size=4)
    bare = alone.rebuild(batch.address | {"has_decoys": False})
    assert "pixel_values" not in bare and "pixel_values" not in next(iter(alone))
    assert (batch.rows, batch.sample_keys) == (bare.rows, bare.sample_keys)
    assert torch.equal(alone.rebuild(batch.address)["input_ids"], batch["input_ids"])

    found, expected = gradients(batch), gradients(bare)
    assert found.keys() == gradients(kit.batch_of(task, [kit.plain()])).keys() != expected.keys()
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, expected.get(name, torch.zeros_like(gradient)), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("counts", [[[1, 2, 3]], [[9]], [[2, 3], [1, 4]], [[9], [1]]])
def test_a_decoy_never_makes_a_row_longer_than_max_length(counts):
    texts = [[{"__key__": str(count), "txt": "Plain words. " * 8 * count} for count in row] for row in counts]
    full = kit.batch_of(kit.task_of("qwen3", 10**6), *texts)
    width, model = full["input_ids"].shape[1], kit.kit("qwen3").model()
    task = kit.task_of("qwen3", width)
    rows = [[task.prepare(text, np.random.default_rng(0)) for text in row] for row in texts]
    batch = task.finish(task.collate_with_decoys(rows))
    assert "pixel_values" in batch and batch["input_ids"].shape[1] <= width
    assert len(batch["input_ids"]) == len(rows) + (counts != [[9], [1]])
    if len(counts[0]) > 1:
        assert batch["input_ids"].shape[1] < width
    placed = [batch["input_ids"][at, one.start : one.end].tolist() for at, row in enumerate(batch.rows) for one in row]
    assert placed == [item.ids.tolist() for row in rows for item in row]
    torch.testing.assert_close(model(**batch).loss, model(**full).loss)
