"""`read`: the samples of a set, in stored order."""

from collections.abc import Iterator

from wdspipe.errors import DataError, StorageError, UsageError, check_choice
from wdspipe.samples.sample import Sample
from wdspipe.shards.finding.locate import locate
from wdspipe.shards.reading import OnError, ResumablePass, warn
from wdspipe.shards.shard import Damage
from wdspipe.storage.access import Storage
from wdspipe.storage.patterns import Locations


def read(shards: Locations, *, on_error: OnError = "skip", storage: Storage | None = None) -> Iterator[Sample]:
    """Each `Sample`, which is also webdataset's dict: `__key__`, `__url__`, and each suffix with its bytes.

    Damage costs only the damaged samples, and is logged as a warning with the shard's name. With
    `on_error="raise"` it is a `DataError`, as it always is when nothing at all can be read. After an
    `OutageError` the same iterator goes on from where it was.
    """
    check_choice("on_error", on_error, ("skip", "raise"))
    return _Reader(ResumablePass(locate(shards, storage), _raise if on_error == "raise" else warn))


def _raise(damage: Damage) -> None:
    raise DataError(str(damage))


class _Reader(Iterator[Sample]):
    """What `read` gives. After an outage it goes on, where a real generator would seem to have reached the end."""

    def __init__(self, progress: ResumablePass) -> None:
        self._progress, self._rest = progress, progress.rest()

    def __next__(self) -> Sample:
        try:
            return Sample(next(self._rest)[1])
        except (StorageError, UsageError):
            self._rest = self._progress.rest()
            raise

    def close(self) -> None:
        self._rest.close()
