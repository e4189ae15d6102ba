"""One run of `Trainer` over a `Loader`: its epochs, how many steps they take, and its part of a checkpoint."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from wdspipe.errors import StateError, UsageError
from wdspipe.loading.loader import Loader, stream_of
from wdspipe.storage.atomic import write_atomically

logger = logging.getLogger("wdspipe")

STATE_FILE = "wdspipe_state.json"

_STATE_VERSION = 1
_LAST_FILE = "trainer_state.json"


class TrainingRun(TrainerCallback):  # type: ignore[misc]
    """What the trainer iterates, an epoch at a time, and the callback that tells it which epoch that is.

    The trainer's own count goes by a fixed length. Ours goes by the loader, since packing, skips and a new layout
    all change how many steps an epoch has.
    """

    def __init__(self, loader: Loader, args: Any) -> None:
        self._loader, self._stream, self._args = loader, stream_of(loader), args
        self._epochs = math.inf if args.max_steps > 0 else args.num_train_epochs
        self._epoch = 0  # How many are complete.
        self._batches = 0  # Of the current one.
        self._global_step = 0
        self._saved_step = 0
        self._plan: dict[str, Any] = {}
        self._is_over = self._has_stepped = False
        self._ends_with_data = self._epochs % 1 == 0  # The plan may be some steps off, and must not cut an epoch short.
        self._ignore_data_skip = args.ignore_data_skip

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        may_be_over = self._stream.state.epochs.just_resumed and self._batches > 0
        if self._is_over or self._epoch >= self._epochs:
            return
        for batch in self._loader:
            self._batches, may_be_over = self._batches + 1, False
            yield batch
        self._epoch, self._batches = self._epoch + 1, 0
        if may_be_over:  # The checkpoint was of the epoch's last step, and the trainer stops at an empty epoch.
            yield from self

    def plan_steps(self) -> int:
        """The run's optimizer steps, which the learning rate's schedule needs. A resume keeps them if it can."""
        if self._args.max_steps > 0:
            return int(self._args.max_steps)
        if self._stream.is_endless:
            raise UsageError("a resampled loader has no epochs: set max_steps, or give the loader steps")
        layout = {name: value for name, value in self._loader.state_dict()["layout"].items() if name != "rank"}
        basis = {"epochs": self._epochs, "accumulation": self._args.gradient_accumulation_steps, **layout}
        if self._plan.get("basis") != basis:
            self._plan = {"basis": basis, **self._make_plan()}
        return max(int(self._plan["steps"]), 1)

    def save(self, folder: str, global_step: int) -> None:
        """Write the place in the data. Every rank must call it, so their other files are there by the time it is."""
        states = self._stream.all_states(self._loader.state_dict())
        position = {"epoch": self._epoch, "batches": self._batches, "global_step": global_step, "plan": self._plan}
        self._saved_step = global_step
        if self._args.should_save:
            text = json.dumps({"version": _STATE_VERSION, **position, "states": states})
            write_atomically(Path(folder, STATE_FILE), text.encode())

    def load(self, folder: str, *, allow_changes: bool) -> None:
        path = Path(folder, STATE_FILE)
        try:
            saved = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StateError(
                f"{path} cannot be read ({type(error).__name__}), so the place in the data is not known: "
                "set ignore_data_skip=True to resume with the data from its beginning"
            ) from None
        if saved.get("version") != _STATE_VERSION:
            raise StateError(f"{path} was saved by another release of wdspipe: upgrade it")
        self._loader.load_state_dict(saved["states"], allow_changes=allow_changes)
        self._epoch, self._batches = saved["epoch"], saved["batches"]
        self._global_step = self._saved_step = saved["global_step"]
        self._plan = {} if self._epochs == math.inf else saved["plan"]
        if allow_changes:
            self._plan.pop("basis", None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        args.ignore_data_skip = self._ignore_data_skip  # The user's value again, as checkpoints store `args`.
        self._is_over = state.global_step >= state.max_steps and not self._ends_with_data

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._has_stepped = True
        if self._ends_with_data:  # Or the trainer would stop after this step.
            state.max_steps = max(state.max_steps, state.global_step + 2)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        state.epoch = self._epochs_done()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """After the last epoch, evaluate and save as the trainer does at its last step."""
        state.epoch = self._epochs_done()
        if self._epoch >= self._epochs:
            state.max_steps, control.should_training_stop = state.global_step, True
            control.should_save |= args.save_strategy == "steps" and state.global_step > self._saved_step
            if args.eval_strategy == "steps" and self._has_stepped and state.global_step >= args.eval_delay:
                control.should_evaluate |= state.global_step % state.eval_steps != 0

    @property
    def epoch_length(self) -> int | None:
        """In batches, where it is known or planned."""
        return self._plan.get("lengths", {}).get(str(self._epoch)) or self._stream.length

    def _epochs_done(self) -> float:
        """The complete epochs, and the current one's share where its length is known."""
        length = self.epoch_length
        return self._epoch + (min(self._batches / length, 1) if length else 0)

    def _make_plan(self) -> dict[str, Any]:
        """The steps and each epoch's batches: by `len`, or else by the loader's plan of this epoch."""
        length = self._stream.length or max(self._loader.plan()["epoch_steps"], 1)
        if self._batches and (before := self._plan.get("lengths", {}).get(str(self._epoch))):
            self._batches = math.ceil(self._batches * length / before)  # As many as this layout would have taken.
        epochs, steps = range(self._epoch, math.ceil(self._epochs)), self._global_step
        for epoch in epochs:
            left = length * min(self._epochs - epoch, 1) - (self._batches if epoch == self._epoch else 0)
            steps += math.ceil(max(left, 0) / self._args.gradient_accumulation_steps)
        return {"steps": steps, "lengths": dict.fromkeys(map(str, epochs), length)}


def last_whole_checkpoint(output_dir: str) -> str | None:
    """The last checkpoint that was written to its end. A run that was killed while saving leaves one unfinished."""
    folders = [
        path for path in Path(output_dir).glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()
    ]
    for folder in sorted(folders, key=lambda path: -int(path.name.removeprefix("checkpoint-"))):
        try:
            json.loads((folder / _LAST_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            logger.warning("%s was not written to its end, and is passed over", folder)
        else:
            return str(folder)
    logger.warning("%s has no checkpoint yet, so training starts from the beginning", output_dir)
    return None
