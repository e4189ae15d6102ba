"""What `Trainer` records of a run's data: the journal's lines, and the figures in its logs."""

import json
from collections import Counter
from typing import Any

import torch
from transformers import TrainerCallback

from wdspipe.loading.loader import Loader, stream_of
from wdspipe.loading.ranks import Ranks
from wdspipe.tasks.models.batch import ModelBatch
from wdspipe.trainers.journal import Journal


class Records(TrainerCallback):  # type: ignore[misc]
    """Every rank has one, and the first writes the journal for all.

    Args:
        copies: how many neighbouring processes get each batch. Only the first of them reports it.

    Attributes:
        logs: figures of all ranks, for the log entry that is due. Shares and skips are of the whole run, and the fill
            and the wait of the steps since the last entry.
        passes: the samples that all ranks have come to, in passes over the data. Without an index, whole passes only.
        samples: how many all ranks have trained on since `train` was called.
    """

    def __init__(self, loader: Loader, args: Any, copies: int) -> None:
        self.logs: dict[str, float] = {}
        self.passes = 0.0
        self.samples = 0
        self._loader, self._stream = loader, stream_of(loader)
        self._journal = Journal(args.output_dir)
        self._copies, self._is_writer = copies, args.process_index == 0
        self._batches: list[dict[str, Any]] = []
        self._losses: list[torch.Tensor] = []
        self._tokens = self._room = 0
        self._first = self._logged = loader.stats()

    def add_batch(self, inputs: ModelBatch) -> None:
        """The batch that the loader gave last."""
        if inputs.is_filler:
            return
        self._batches.append({"keys": list(inputs.sample_keys), "address": inputs.address})
        last, ids = self._stream.last, inputs.get("input_ids")
        self._tokens += last.tokens
        self._room += last.room or (ids.numel() if torch.is_tensor(ids) else 0)

    def add_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(loss)

    def close(self) -> None:
        self._journal.end_file()

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_writer:
            self._journal.cut_after(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        own = json.dumps([sum(map(float, self._losses)), self._batches])
        self._batches, self._losses = [], []
        texts = Ranks.of_job().gather_text(own, self._stream.pacing.rank_timeout)
        if self._is_writer:
            losses, by_process = zip(*map(json.loads, texts), strict=True)
            by_rank = enumerate(by_process[:: self._copies])
            batches = [{"rank": rank, **batch} for rank, batches in by_rank for batch in batches]
            self._journal.add(state.global_step, sum(losses) / len(losses), batches)
        if control.should_log:
            self._gather_logs()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if control.should_log:
            self._gather_logs()
        stats = self._loader.stats()
        own = [stats["delivered"] - self._first["delivered"], stats["delivered"] + sum(stats["skipped"].values())]
        self.samples, met = map(sum, zip(*self._gather(own), strict=True))
        self.passes = self._count_passes(met, stats)

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._journal.end_file()

    def _gather_logs(self) -> None:
        stats = self._loader.stats()
        measure = self._stream.config.mix_by
        own = {
            "sizes": {name: source[measure] for name, source in stats["mix"].items()},
            "skipped": sum(stats["skipped"].values()),
            "delivered": stats["delivered"],
            "tokens": self._tokens,
            "room": self._room,
            "wait": stats["timing"]["seconds"]["wait"] - self._logged["timing"]["seconds"]["wait"],
        }
        self._logged, self._tokens, self._room = stats, 0, 0
        ranks = self._gather(own)
        sizes: Counter[str] = Counter()
        for rank in ranks:
            sizes.update(rank["sizes"])
        names = "delivered", "skipped", "tokens", "room"
        delivered, skipped, tokens, room = (sum(rank[name] for rank in ranks) for name in names)
        self.passes = self._count_passes(delivered + skipped, stats)
        self.logs = {"data_skipped": skipped, "data_wait_seconds": max(rank["wait"] for rank in ranks)}
        if tokens and room:
            self.logs["data_fill"] = tokens / room
        if len(sizes) > 1:
            self.logs |= {f"data_share/{name}": size / (sizes.total() or 1) for name, size in sizes.items()}

    def _count_passes(self, samples: int, stats: dict[str, Any]) -> float:
        config = self._stream.config
        if any(source.catalog.counts is None for source in config.sources):
            return min((source["passes"] for source in stats["mix"].values() if source["target"]), default=0)
        passes = config.weights.passes or [1] * len(config.sources)
        stored = sum(source.catalog.samples * times for source, times in zip(config.sources, passes, strict=True))
        return samples / (stored or 1)

    def _gather(self, value: Any) -> list[Any]:
        return Ranks.of_job().gather(value, self._stream.pacing.rank_timeout)[:: self._copies]
