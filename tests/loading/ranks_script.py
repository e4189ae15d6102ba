"""Runs under torchrun. Each scenario's result, or its error, goes to a file for the test to judge."""

import json
import os
import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import wdspipe
from tests.loading.kit import Numbers, keys_of

FOLDER = Path(sys.argv[1])


def load(name, task=None, **options):
    return wdspipe.Loader(FOLDER / name, task or Numbers(12), **{"batch_size": 2, **options})


def train(loader, group=None, limit=None):
    """DistributedDataParallel hangs if the ranks take different numbers of steps."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    steps = []
    for batch in islice(loader, limit):
        model(torch.tensor([[float(len(row))] for row in batch])).sum().backward()
        steps.append({"filler": loader.is_filler, "keys": keys_of([batch])})
    return {"steps": steps, "stats": loader.stats()}


def resumed_among_fillers():
    stopped, resumed, whole = (load("lopsided", Numbers(), shuffle=False) for _ in range(3))
    before = train(stopped, limit=6)["steps"]
    resumed.load_state_dict(stopped.state_dict())
    return {"before": before, "resumed": train(resumed)["steps"], "unbroken": train(whole)["steps"][6:]}


def drawn_fillers():
    """Rank 1 skips all of its own share, but none of what it draws for its fillers."""
    own = keys_of(load("one", Numbers(), rank=1, world_size=2, uneven="allow"))
    first_draws = {row[0][1] for batch in load("one", Numbers(), rank=0, world_size=1) for row in batch}

    class Picky(Numbers):
        def prepare(self, sample, rng):
            item = super().prepare(sample, rng)
            if item[0] in own and item[1] in first_draws:
                raise wdspipe.Skip("filtered")
            return item

    stopped, resumed, whole = (load("one", Picky()) for _ in range(3))
    train(stopped, limit=3)
    resumed.load_state_dict(stopped.state_dict())
    return {"resumed": train(resumed)["steps"], "unbroken": train(whole)["steps"]}


def marked_fillers():
    class Marked(Numbers):
        def collate(self, rows):
            return wdspipe.Batch()

    return [{"filler": batch.is_filler, "keys": batch.keys} for batch in load("single", Marked())]


def with_length():
    loader = load("many", Numbers(), batch_size=7, num_workers=2)
    return [len(loader), sum(1 for _ in loader)]


def checkpointed(save):
    results = {}
    for name, loader in {
        "pass": load("uneven", num_workers=2 if save else 1, batch_size=2 if save else 3, block_samples=8),
        "explicit": load("uneven", rank=dist.get_rank(), world_size=dist.get_world_size()),
    }.items():
        if not save:
            dcp.load({"loader": loader.checkpointable()}, checkpoint_id=FOLDER / f"checkpoint-{name}")
        batches = [batch for batch in islice(loader, 3 if save else None) if not loader.is_filler]
        results[name] = {"keys": keys_of(batches), "delivered": loader.stats()["delivered"]}
        if save:
            dcp.save({"loader": loader.checkpointable()}, checkpoint_id=FOLDER / f"checkpoint-{name}")
    return results


def in_lanes(save):
    """Five steps of a mix with two kinds of batch, and ten of one rank alone."""
    mix = [wdspipe.MixSource(FOLDER / "many", 2), wdspipe.MixSource(FOLDER / "seven", 1, task=Numbers(5, splits=True))]
    options = {"resampled": True, "lanes": 6, "num_workers": 2 if save else 0}
    loader = wdspipe.Loader(mix, Numbers(12), batch_size=6 // dist.get_world_size(), **options)
    if not save:
        dcp.load({"loader": loader.checkpointable()}, checkpoint_id=FOLDER / "checkpoint-lanes")
    steps = list(islice(loader, 5))
    if save:
        dcp.save({"loader": loader.checkpointable()}, checkpoint_id=FOLDER / "checkpoint-lanes")
    alone = wdspipe.Loader(mix, Numbers(12), batch_size=6, rank=0, world_size=1, resampled=True, lanes=6)
    return {"steps": steps, "alone": list(islice(alone, 10))}


def subgroup():
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    dist.new_group([0, 1])  # Now the members of the first belong to different numbers of groups.
    group = groups[dist.get_rank() % 2]
    return train(load("uneven", group=group), group)


def with_outage():
    class Down(Numbers):
        def load(self, item):
            if dist.get_rank() == 1:
                raise wdspipe.OutageError("the store is down")
            return item

    return train(load("uneven", Down()))


def with_an_index_on_one_rank():
    """As where a store's shards were indexed into one machine's cache. Rank 0 comes first, and rank 1 must notice."""
    no_listing = mock.patch("wdspipe.shards.finding.locate.folder_listing", return_value={})
    with no_listing if dist.get_rank() else nullcontext():
        loader = load("single", rank=dist.get_rank(), world_size=2, uneven="allow")
    first = [] if dist.get_rank() else list(loader)
    dist.barrier()
    return keys_of(first or loader)


def without_network():
    """Another time-out needs another group, which must connect."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="none0"):
        return train(load("uneven", rank_timeout=30))


def absent_rank():
    loader = load("many", rank_timeout=3)
    batches = iter(loader)
    next(batches)
    return next(batches) if dist.get_rank() == 0 else None


SCENARIOS = {
    2: {
        "one shard": lambda: train(load("one", num_workers=2)),
        "uneven": lambda: train(load("uneven")),
        "seven": lambda: train(load("seven", num_workers=1)),
        "many": lambda: train(load("many", num_workers=2, batch_size=4)),
        "single": marked_fillers,
        "own rank": lambda: train(load("lopsided", Numbers(), shuffle=False, rank=dist.get_rank(), world_size=2)),
        "other rank": lambda: train(load("uneven", rank=dist.get_rank(), world_size=3)),
        "drawn fillers": drawn_fillers,
        "length": with_length,
        "drop": lambda: train(load("lopsided", Numbers(), uneven="drop", shuffle=False)),
        "endless": lambda: train(load("uneven", resampled=True, steps=40)),
        "fillers resumed": resumed_among_fillers,
        "bug": lambda: train(load("bug", Numbers(), shuffle=False, block_samples=2)),
        "dead": lambda: train(load("dead")),
        "seeds": lambda: train(load("uneven", seed=dist.get_rank())),
        "endless seeds": lambda: train(load("uneven", resampled=True, steps=2, seed=dist.get_rank())),
        "endless shards": lambda: train(load(["one", "seven"][dist.get_rank()], resampled=True, steps=2)),
        "outage": with_outage,
        "one index": with_an_index_on_one_rank,
        "no network": without_network,
        "checkpoint": lambda: checkpointed(save=True),
        "lanes": lambda: in_lanes(save=True),
        "built early": lambda: train(EARLY),
        "too few": lambda: train(load("single", drop_last=True)),
        "absent": absent_rank,
    },
    3: {"checkpoint": lambda: checkpointed(save=False), "lanes": lambda: in_lanes(save=False), "subgroup": subgroup},
}

if __name__ == "__main__":
    EARLY = load("uneven", Numbers())
    len(EARLY), next(iter(EARLY))
    dist.init_process_group("gloo")
    results = {}
    for name, scenario in SCENARIOS[dist.get_world_size()].items():
        try:
            results[name] = scenario()
        except (wdspipe.WdspipeError, ZeroDivisionError) as error:
            results[name] = f"{type(error).__name__}: {error}"
        dist.barrier()
    (FOLDER / f"result-{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
