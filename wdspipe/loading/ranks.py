"""This process's place among the ranks, and what their loaders tell one another."""

import builtins
import gc
import json
import logging
import os
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from wdspipe import errors
from wdspipe.errors import UsageError, WdspipeError, check_count
from wdspipe.loading.shuffling import seed_of

logger = logging.getLogger("wdspipe")

UNLIKE = (
    "the ranks' loaders differ in seed, shards, indexes, task, workers, epoch or step, so they would lose and "
    "repeat samples: build them alike (the seed too), and let each divide the data by itself"
)
_POLL_SECONDS = 0.02
_LEAVING_SECONDS = 5

# Gloo groups by their members and time-out, each with the default group that it belongs to.
_private_groups: dict[tuple[tuple[int, ...], float], tuple[Any, Any]] = {}
_topics: Counter[str] = Counter()

_OF_ONE_MODEL = re.compile(r"[tcsp]p|(tensor|context|sequence|pipeline)_parallel", re.IGNORECASE)
_OF_DATA = re.compile(r"dp|data|(?<![a-z])ep|expert", re.IGNORECASE)
_REMEDY = "give the loader the data-parallel group of the model that it feeds, as group="


class Meeting(NamedTuple):
    all_came: bool
    are_alike: bool


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Ranks:
    """This process reads share `rank` of `world_size`. Processes that hold pieces of one model read the same share.

    Attributes:
        members: the processes that iterate together, by torch's global ranks. Empty if there is nobody to agree with.
    """

    rank: int
    world_size: int
    members: tuple[int, ...] = ()

    @classmethod
    def find(cls, rank: int | None, world_size: int | None, group: Any) -> "Ranks":
        if group is not None:
            if dist.get_rank(group) < 0:
                raise UsageError("this process is not in the group that it gave the loader")
            found = cls(dist.get_rank(group), dist.get_world_size(group), tuple(dist.get_process_group_ranks(group)))
            if rank is not None and (rank, world_size) != (found.rank, found.world_size):
                raise UsageError(f"in its group this is rank {found.rank} of {found.world_size}: leave rank out")
            return found
        if rank is not None and world_size is not None:
            return cls(int(rank), int(world_size))
        if is_distributed():
            return cls.of_job(_place_in_mesh())
        return cls(*_place_in_environment())

    @classmethod
    def of_job(cls, place: tuple[int, int] | None = None) -> "Ranks":
        """All processes as members. `place` is the rank and world size, unless each process has its own share."""
        if not is_distributed():
            return cls(0, 1)
        return cls(*place or (dist.get_rank(), dist.get_world_size()), tuple(range(dist.get_world_size())))

    def agree(self, has_batch: bool, error: Exception | None, position: int, timeout: float) -> tuple[bool, bool]:
        """Whether any has a batch, and whether all have. All raise if one has failed, or is at another `position`."""
        flags = torch.tensor([has_batch, not has_batch, error is not None, position, -position], device="cpu")
        try:
            self._reduce(flags, dist.ReduceOp.MAX, timeout)
        except WdspipeError as failure:
            if error is not None:
                raise error from failure
            raise
        any_has, any_lacks, failed, highest, negated_lowest = flags.tolist()
        if failed:
            reports = self.gather(error and ([kind.__name__ for kind in type(error).__mro__], str(error)), timeout)
            raise error or next(_error_of(rank, *report) for rank, report in enumerate(reports) if report)
        if highest != -negated_lowest:
            raise UsageError(UNLIKE)
        return bool(any_has), not any_lacks

    def total(self, count: int, timeout: float) -> int:
        """The sum of all members' counts."""
        if len(self.members) < 2:
            return count
        return int(self._reduce(torch.tensor([count], device="cpu"), dist.ReduceOp.SUM, timeout))

    def gather(self, value: Any, timeout: float) -> list[Any]:
        """Every member's value, which is JSON data."""
        return [json.loads(text) for text in self.gather_text(json.dumps(value), timeout)]

    def gather_text(self, text: str, timeout: float) -> list[bytes]:
        """Every member's text, padded with spaces."""
        data = bytearray(text.encode())
        if len(self.members) < 2:
            return [bytes(data)]
        longest = self._reduce(torch.tensor([len(data)], device="cpu"), dist.ReduceOp.MAX, timeout)
        own = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8)
        each = [torch.empty_like(own) for _ in self.members]
        self._private_group(timeout).allgather([each], [own]).wait()
        return [received.numpy().tobytes() for received in each]

    def meet(self, topic: str, seconds: float, value: str = "-") -> Meeting:
        """Wait that long for all members to come with this topic. One that comes later still compares its value."""
        store = self.store(topic)
        if store.compare_set("first", "", value).decode() != value:
            store.add("unlike", 1)
        meeting = Meeting(self._count_in(store, "came", seconds), not store.add("unlike", 0))
        # The first process may hold the store. If it failed and ended now, the others would not learn why.
        self._count_in(store, "left", _LEAVING_SECONDS if meeting.all_came and dist.get_rank() == 0 else 0)
        return meeting

    def _count_in(self, store: Any, key: str, seconds: float) -> bool:
        """Add one to a counter, and say whether all members have done so within that time."""
        count, deadline = store.add(key, 1), time.monotonic() + seconds
        while count < len(self.members) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            count = store.add(key, 0)
        return bool(count == len(self.members))

    def _reduce(self, values: torch.Tensor, operation: Any, timeout: float) -> torch.Tensor:
        try:
            self._private_group(timeout).allreduce(values, operation).wait()
        except RuntimeError as failure:
            raise _absent(timeout) from failure
        return values

    def _private_group(self, timeout: float) -> Any:
        """Our own, on the CPU: a collective in the trainer's group would queue behind its gradients.

        `new_group` names a group by how many this process has, so members that belong to different numbers of other
        groups would never meet. This one is named by its members.
        """
        world, group = _private_groups.get((self.members, timeout), (None, None))
        if world is None or world is not dist.group.WORLD:
            if not self.meet("connecting", timeout).all_came:
                raise _absent(timeout)
            place, store = self.members.index(dist.get_rank()), self.store("group")
            try:
                group = dist.ProcessGroupGloo(store, place, len(self.members), timedelta(seconds=timeout))
            except RuntimeError as failure:
                raise WdspipeError(
                    f"all ranks are there, but their loaders cannot connect over gloo ({failure}): "
                    "set GLOO_SOCKET_IFNAME to the network interface over which the machines reach one another"
                ) from failure
            _private_groups[self.members, timeout] = dist.group.WORLD, group
        return group

    def store(self, topic: str) -> Any:
        """A fresh corner of the job's store. It is the same for each member's n-th call with a topic."""
        name = f"wdspipe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{seed_of(*self.members)}/{topic}"
        _topics[name] += 1
        return dist.PrefixStore(f"{name}/{_topics[name]}", dist.distributed_c10d._get_default_store())  # type: ignore[attr-defined]


class Tally:
    """Sums over the ranks, in the job's store. Nobody waits: the others count with what they last gave.

    Without torch.distributed, or once its store has gone, the sums are this rank's own.
    """

    def __init__(self, ranks: Ranks, topic: str) -> None:
        self._store = ranks.store(topic) if ranks.world_size > 1 and is_distributed() else None
        self._given: list[int] = []

    def sums(self, own: list[int]) -> list[int] | None:
        """None at first, when the others may not have given theirs."""
        before, self._given = self._given, own
        with suppress(RuntimeError):
            if self._store is not None:
                pairs = zip_longest(own, before, fillvalue=0)
                own = [self._store.add(str(place), now - then) for place, (now, then) in enumerate(pairs)]
        return own if before else None


def check_rank(rank: int | None, world_size: int | None) -> None:
    if (rank is None) != (world_size is None):
        raise UsageError("give both rank and world_size, or neither")
    if rank is not None and world_size is not None:
        check_count("rank", rank, least=0)
        check_count("world_size", world_size)
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size, and {rank} is not below {world_size}")


def _place_in_environment() -> tuple[int, int]:
    """What a launcher has set. Lightning's sets only LOCAL_RANK, which serves until it has made its process group."""
    world_size, rank = os.environ.get("WORLD_SIZE") or "1", os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    if world_size == "1":
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"WORLD_SIZE is {world_size!r} and RANK is {rank!r}, so this process's share of the data is not known: "
            "initialise torch.distributed before using the loader, or pass rank and world_size"
        )
    return int(rank), int(world_size)


def _absent(timeout: float) -> WdspipeError:
    return WdspipeError(
        f"another rank has died, or did not ask its loader for a batch within {timeout:g} s. All ranks "
        'must iterate together; to read on one alone, pass rank=0 and world_size=1, or uneven="allow"'
    )


def _error_of(rank: int, kinds: list[str], message: str) -> Exception:
    """Another rank's error as the nearest of our types or Python's, so that one `except` clause serves all ranks."""
    text = f"the loader of rank {rank} failed with {kinds[0]}: {message}"
    for name in kinds[: kinds.index("Exception")]:
        with suppress(AttributeError, TypeError):  # It is the user's own type, or takes more than a message.
            error: Exception = (getattr(errors, name, None) or getattr(builtins, name))(text)
            return error
    return WdspipeError(text)


def _place_in_mesh() -> tuple[int, int] | None:
    """The data-parallel rank and world size, or None where no model is split by tensors, context or pipeline.

    A plain loop never shows the loader its model. So the loader looks for modules among this process's objects, and
    goes by the names of their parameters' device meshes.
    """
    own = dist.get_rank(), dist.get_world_size()
    if _places_of_models(own) <= {own}:
        return None
    gc.collect()  # A model that was dropped may linger in cycles.
    places = _places_of_models(own)
    if None in places:
        raise UsageError(
            "a model is split along a dimension of its device mesh whose name does not tell whether those ranks need "
            f'the same batches: name it "tp" or "dp" in mesh_dim_names, or {_REMEDY}'
        )
    if len(places) > 1:
        raise UsageError(
            "this process holds models that are split over the ranks in different ways: "
            f"delete those that are no longer used, or {_REMEDY}"
        )
    if place := next(iter(places - {own}), None):
        said = "a model in this process is split, so %d ranks get each batch. If this loader feeds another, %s"
        logger.warning(said, own[1] // place[1], _REMEDY)
    return place


def live_modules() -> list[Any]:
    """All in this process, if any can be split."""
    if "torch.distributed.tensor" not in sys.modules:
        return []
    return [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module) and "_modules" in vars(each)]


def _places_of_models(own: tuple[int, int]) -> set[tuple[int, int] | None]:
    """This process's place for each model that is split or that DDP copies. None stands for an unclear one."""
    modules = live_modules()
    has_fsdp = any(hasattr(type(module), "unshard") for module in modules)
    weights = (weight for module in modules for weight in module._parameters.values())
    layouts = {(weight.device_mesh, weight.placements) for weight in weights if hasattr(weight, "device_mesh")}
    places = {_place(mesh, placements, own, has_fsdp) for mesh, placements in layouts}
    groups = (vars(module).get("process_group") for module in modules if isinstance(module, DistributedDataParallel))
    return places | {own for group in groups if group and group.size() == own[1]}


def _place(mesh: Any, placements: Any, own: tuple[int, int], has_fsdp: bool) -> tuple[int, int] | None:
    dimensions = zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, placements, strict=True)
    cuts = [name for name, size, placement in dimensions if size > 1 and not placement.is_replicate()]
    unclear = [name for name in cuts if not (_OF_ONE_MODEL.fullmatch(name) or _OF_DATA.search(name))]
    if len(unclear) > has_fsdp:  # FSDP accounts for one, whatever it is called.
        return None
    root, rank, world_size = _root(mesh), 0, 1
    for name, size, at in zip(root.mesh_dim_names or (), root.shape, root.get_coordinate() or (), strict=False):
        if not _OF_ONE_MODEL.fullmatch(name):
            rank, world_size = rank * size + at, world_size * size
    return (rank, world_size) if root.mesh_dim_names and world_size < root.size() else own


def _root(mesh: Any) -> Any:
    """The mesh that this one was cut from. In older releases of torch only a registry knows it."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)
