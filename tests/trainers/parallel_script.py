"""What `test_parallel.py` runs on several ranks: each loop with each parallelism, on a mix of images and text.

It forks the ranks itself, so that the libraries are imported once.
"""

import gc
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import lightning
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import wdspipe
from tests.models import kit
from tests.trainers.runs import arguments
from wdspipe.trainers.lightning import DataModule

RATE, ACCUMULATED = 0.1, 2
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}

SAMPLES = {
    str(n): kit.plain(str(n), text="A drawing." + " Here." * n) if n % 3 == 0 else {"txt": "Plain words. " * n}
    for n in range(1, 10)
}


def task_of(name, pack=True):
    return kit.task_of(name, 160, pack=pack, prompts={"plain": "Say."})


def loader_of(folder, name, pack=True):
    return wdspipe.Loader(folder / "shards", task_of(name, pack), batch_size=1)


def weights_of(model):
    whole = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters())
    return torch.cat([weight.detach().flatten() for weight in whole])


def without_unused(model):
    """LLaVA never runs its tower's last norm, whatever the batch, and DDP would wait for that gradient."""
    for name, weight in model.named_parameters():
        weight.requires_grad = "post_layernorm" not in name
    return model.train()


def split(model, parallelism, mesh):
    """In place, as torch's own tutorials do it."""
    layers = [each for each in model.modules() if type(each).__name__.endswith(("Layer", "Block"))]
    if "tp" in parallelism:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(model.model.language_model.layers[0].mlp, mesh[mesh.mesh_dim_names[1]], plan)
    if "fsdp" in parallelism:
        for module in *layers, model:
            fully_shard(module, mesh=mesh[mesh.mesh_dim_names[0]])
    if parallelism == "ddp":
        model.activation_checkpointing_enable()


def sizes_of(parallelism):
    """Of the data-parallel dimension, and the tensor-parallel one."""
    pieces = 2 if "tp" in parallelism else 1
    return dist.get_world_size() // pieces, pieces


def loaded(folder, name, parallelism):
    replicas, pieces = sizes_of(parallelism)
    config = None if parallelism == "ddp" else DistributedConfig(fsdp_size=replicas, tp_size=pieces)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / name, distributed_config=config)
    return without_unused(model)


def plain_loop(folder, name, parallelism, pack):
    loader = loader_of(folder, name, pack)
    if parallelism == "tp":  # It looks for its ranks before the model is split, and may even give a batch.
        next(iter(loader))
    loader.state_dict()
    if name == "qwen3" and parallelism == "tp":  # transformers' own plan has each rank sum the gradient of `q_norm`.
        model = loaded(folder, name, parallelism)
    else:
        model = without_unused(kit.kit(name).model())
        split(model, parallelism, init_device_mesh("cpu", sizes_of(parallelism), mesh_dim_names=("dp", "tp")))
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if parallelism == "ddp" else model
    optimizer, steps = torch.optim.SGD(model.parameters(), RATE), []
    for step in loader.accumulated(ACCUMULATED):
        for batch, weight in step:
            (wrapped(**batch).loss * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append([batch.sample_keys for batch, _ in step])
    return {"steps": steps, "weights": weights_of(model)}


class Watching(wdspipe.Trainer):
    def compute_loss(self, model, inputs, *rest, **options):
        if model.training:
            self.steps.setdefault(self.state.global_step, []).append(list(inputs.sample_keys))
        return super().compute_loss(model, inputs, *rest, **options)


def with_trainer(folder, name, parallelism, pack):
    model = loaded(folder, name, parallelism)
    sgd = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    run = {"num_train_epochs": 1, "gradient_accumulation_steps": ACCUMULATED, "save_strategy": "no"}
    AcceleratorState._reset_state()
    args = arguments(folder / f"{name}-{parallelism}", activation_checkpointing=parallelism == "ddp", **sgd, **run)
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):  # It takes tensor parallelism only on GPUs.
        trainer = Watching(model, args, train_dataset=loader_of(folder, name, pack))
    trainer.steps = {}
    trainer.compute_metrics = lambda prediction: {"rows": len(prediction.label_ids)}
    metrics = trainer.evaluate(loader_of(folder, name, pack=False)) | trainer.train().metrics
    return {"steps": list(trainer.steps.values()), "weights": weights_of(model), "metrics": metrics}


class Module(lightning.LightningModule):
    def __init__(self, name, parallelism):
        super().__init__()
        self.model, self.parallelism, self.steps = without_unused(kit.kit(name).model()), parallelism, {}
        self.batches = torchmetrics.SumMetric()

    def configure_model(self):
        split(self.model, self.parallelism, self.device_mesh)

    def training_step(self, batch):
        self.steps.setdefault(self.global_step, []).append(batch.sample_keys)
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.batches.update(1)
        tokens = max(int((batch["labels"] >= 0).sum()), 1)
        self.log("eval_loss", self.model(**batch).loss, batch_size=tokens, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def with_lightning(folder, name, parallelism, pack):
    module, (replicas, pieces) = Module(name, parallelism), sizes_of(parallelism)
    strategy = "ddp" if parallelism == "ddp" else ModelParallelStrategy(replicas, pieces)
    run = {"max_epochs": 1, "accumulate_grad_batches": ACCUMULATED, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(accelerator="cpu", devices=replicas * pieces, strategy=strategy, **run, **QUIET)
    trainer.fit(module, DataModule(loader_of(folder, name, pack), loader_of(folder, name, pack=False)))
    metrics = {
        "last_loss": float(trainer.callback_metrics["eval_loss"]),
        "eval_rows": module.batches.compute() / pieces,
    }
    return {"steps": list(module.steps.values()), "weights": weights_of(module.model), "metrics": metrics}


def unweighted_filler(folder):
    """The shortest loop that there is, on a set with nothing for the second rank."""
    model = kit.kit("llava").model()
    (batch,) = wdspipe.Loader(folder / "shards", task_of("llava"), batch_size=1, num_samples=1)
    loss = model(**batch.to("cpu")).loss
    loss.backward()
    gradient = sum(float(weight.grad.abs().sum()) for weight in model.parameters() if weight.grad is not None)
    return {"is_filler": batch.is_filler, "loss": loss.item(), "gradient": gradient}


def saving_alone(folder):
    AcceleratorState._reset_state()
    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(loader_of(folder, "llava").checkpointable())
    with mock.patch("wdspipe.loading.loader._SAVING_SECONDS", 0.2):
        if accelerator.is_main_process:
            accelerator.save_state(folder / "alone")


def misplaced(folder):
    model = loaded(folder, "llava", "tp")
    loader = wdspipe.Loader(folder / "shards", task_of("llava"), batch_size=1, group=dist.group.WORLD)
    AcceleratorState._reset_state()
    with mock.patch.object(ParallelismConfig, "_validate_accelerator"):
        wdspipe.Trainer(model, arguments(folder / "misplaced", save_strategy="no"), train_dataset=loader).train()


def cut_in_two(**names):
    return parallelize_module(torch.nn.Linear(2, 2), init_device_mesh("cpu", (2,), **names), ColwiseParallel())


def unnamed_mesh(folder):
    _model = cut_in_two()
    next(iter(loader_of(folder, "llava")))


def leftover_beside_ddp(folder):
    _models = cut_in_two(mesh_dim_names=("tp",)), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    next(iter(loader_of(folder, "llava")))


def leftover_beside_fsdp(folder):
    _models = cut_in_two(mesh_dim_names=("tp",)), fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))
    next(iter(loader_of(folder, "llava")))


PARALLELISMS = {2: ["ddp", "fsdp", "tp"], 4: ["fsdp+tp"]}
REFUSED = [unnamed_mesh, leftover_beside_ddp, leftover_beside_fsdp, misplaced, saving_alone]
LOOPS = {"plain": plain_loop, "trainer": with_trainer, "lightning": with_lightning}
# Qwen3-VL's loss is always its own batch's mean, and LLaVA's is divided by the step's tokens.
MODELS = [("qwen3", True), ("llava", False)]


def one_rank(rank, ranks, port, folder):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    job |= {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "none"}  # As torchrun does.
    os.environ.update({name: str(value) for name, value in job.items()})
    dist.init_process_group("gloo")
    results = {"unweighted_filler": unweighted_filler(folder)} if ranks == 2 else {}
    for loop, train in LOOPS.items():
        for parallelism in PARALLELISMS[ranks]:
            for name, pack in MODELS:
                results[loop, parallelism, name, pack] = train(folder, name, parallelism, pack)
    for scenario in REFUSED if ranks == 2 else ():
        try:
            scenario(folder)
        except wdspipe.UsageError as error:
            results[scenario.__name__] = str(error)
    torch.save(results, folder / f"{rank}-of-{ranks}.pt")
    dist.barrier()


if __name__ == "__main__":
    for name in dict(MODELS):
        kit.kit(name).model().save_pretrained(Path(sys.argv[1], name))
    gc.freeze()  # Or every collection would go through all that was imported.
    for ranks in PARALLELISMS:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torch.multiprocessing.start_processes(one_rank, (ranks, port, Path(sys.argv[1])), ranks, start_method="fork")
