"""When iterations and epochs end. This knows nothing of data, ranks or frameworks."""

from dataclasses import dataclass


@dataclass
class Epochs:
    """A rank's count of its batches.

    Attributes:
        steps: the most batches in an iteration.
        step: batches handed over in this epoch.
        paused_at: the step at which `steps` last ended an iteration within this pass.
        total_steps: batches since the run began, which is what schedules follow.
        just_resumed: it comes from a state, and no iteration has begun since.
    """

    steps: int | None
    endless: bool
    epoch: int = 0
    step: int = 0
    paused_at: int = 0
    total_steps: int = 0
    just_resumed: bool = False

    @property
    def is_spent(self) -> bool:
        """The iteration has given its `steps` batches, and has not yet been asked for its end."""
        return self.steps is not None and self.step - self.paused_at >= self.steps

    def begin(self, epoch: int) -> "Epochs":
        """The count at the start of another pass."""
        total_steps = epoch * self.steps if self.endless and self.steps else self.total_steps
        return Epochs(self.steps, self.endless, epoch, total_steps=total_steps)

    def open_iteration(self, pass_batches: int | None) -> bool:
        """Begin an iteration, and say whether it goes on into the next pass if it finds this one at its end.

        zip() and some trainers stop after len() batches without asking for the end, and then expect a whole epoch.
        The first iteration after a resume is the rest of the saved one, which may be empty.
        """
        is_first, self.just_resumed = self.just_resumed, False
        if self.is_spent and not is_first:
            self.end_steps()
        return self.step > 0 and (self.step == self.paused_at or (not is_first and self.step == pass_batches))

    def count_batch(self) -> None:
        self.step += 1
        self.total_steps += 1

    def end_steps(self) -> None:
        """Close an iteration that is spent. An endless stream runs on into the next epoch."""
        if self.endless:
            self.epoch, self.step = self.epoch + 1, 0
        else:
            self.paused_at = self.step
