"""Two ranks train a sharded model on shards in which only some samples have a video. Each saves its batches' keys."""

import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import wdspipe
from tests.models.test_videos import parts, task_of


def train(rank, folder):
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/meeting", patience, world_size=2, rank=rank)
    model, keys = parts("qwen2.5").model().train(), []
    for module in *model.model.visual.blocks, *model.model.language_model.layers, model:
        fully_shard(module)
    for batch in wdspipe.Loader(folder / "shards", task_of("qwen2.5", pack=False), batch_size=1, shuffle=False):
        model(**batch).loss.backward()
        keys.append(batch.sample_keys)
    assert all(weight.grad.full_tensor().isfinite().all() for weight in model.model.visual.parameters())
    (folder / f"{rank}.json").write_text(json.dumps(keys))
    dist.destroy_process_group()


if __name__ == "__main__":
    parts("qwen2.5")
    torch.multiprocessing.start_processes(train, (Path(sys.argv[1]),), 2, start_method="fork")
