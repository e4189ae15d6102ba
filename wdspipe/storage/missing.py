"""The one rule for a shard that cannot be read: only data known to be bad is skipped.

That is a shard whose bytes arrived and are damaged, and a hole: a name among few in a pattern that had no file when
they were first looked for. The absence of any other shard is the trouble of its store or mount, and may pass.
"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, groupby

from wdspipe.errors import DeniedError, NotFoundError, OutageError, StorageError
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.failures import RefusedError, Unavailable
from wdspipe.storage.retry import holds_for_a_while
from wdspipe.storage.streams import ChangedError
from wdspipe.threads import map_in_threads

_MOST_ASKED, _MOST_ASKED_DEARLY = 2000, 256
"""Names that are asked for one by one. A pattern with more that no listing shows is taken to have no holes."""
_LISTED_FOLDERS = 256
_THREADS = 32
_FEW_FILES = 32
_REMEDY = "name only the shards that are there, as with *.tar, or pass Storage(skip_missing=True)"


@dataclass(eq=False)
class Pattern:
    """Locations that the caller wrote out, with braces or in a list. Nothing says that the `unlisted` have a file."""

    names: Sequence[str]
    unlisted: Sequence[str]
    holes: frozenset[str] | None = None

    def find_holes(self, storage: Storage) -> frozenset[str]:
        """The first look that finds few settles them. While many names are absent, none is a hole."""
        if self.holes is None:
            self.holes = _holes_in_store(self, storage)
        return self.holes or frozenset()


def patterns_of(names: Sequence[str], unlisted: Sequence[str], storage: Storage) -> dict[str, Pattern]:
    """The pattern of each location that may be a hole. No store is asked.

    Raises:
        NotFoundError: many are local, and do not exist.
    """
    if storage.skip_missing:
        return {}
    absent, remote = _absent_locally(unlisted), list(filterfalse(urls.is_local, unlisted))
    if absent and not _are_few(absent, names):
        raise NotFoundError(f"{absent[0]} does not exist, nor do {len(absent) - 1:,} more of the shards: {_REMEDY}")
    in_store = Pattern(list(filterfalse(urls.is_local, names)), remote)
    return dict.fromkeys(absent, Pattern((), (), frozenset(absent))) | dict.fromkeys(remote, in_store)


def raise_unless_skippable(error: StorageError, url: str, storage: Storage, pattern: Pattern | None) -> None:
    """Return if the error costs a shard's samples. `pattern` is for a shard that no listing vouches for.

    Raises:
        Unavailable: the shard is to be waited for.
        OutageError, DeniedError, ChangedError: waiting is over, or has no point.
    """
    if isinstance(error, OutageError | ChangedError):
        raise error
    is_absent = isinstance(error, NotFoundError)
    if not is_absent and not isinstance(error, DeniedError | RefusedError):
        return
    is_unseen = is_absent and not storage.remote.last_seen(url)
    if storage.skip_missing or (is_unseen and pattern and url in pattern.find_holes(storage)):
        return
    # A store that has served nothing yet more likely got a wrong address or wrong credentials.
    if not urls.is_local(url) and not storage.remote.has_served:
        if not is_absent:
            raise error
        if pattern:
            raise OutageError(f"{error}. Nothing has been read from there, so check that the location is right")
    raise Unavailable(str(error), f"If it is gone for good, {_REMEDY}" if is_absent else "")


def _holes_in_store(pattern: Pattern, storage: Storage) -> frozenset[str] | None:
    """Names that stay absent for some seconds while the others answer. None if those are many."""
    remote, unlisted = storage.remote, pattern.unlisted
    if len(pattern.names) == 1:  # It cannot be one among few, and a command may have only one output to give.
        return frozenset()

    def list_folder(folder: str) -> None:
        with suppress(DeniedError, NotFoundError, RefusedError):
            storage.files(folder)

    def absent() -> list[str]:
        unseen = list(filterfalse(remote.last_seen, unlisted))
        found = map_in_threads(remote.exists, unseen, _THREADS)
        return [url for url, exists in zip(unseen, found, strict=True) if not exists]

    folders = sorted({urls.parent(url) for url in unlisted if urls.scheme(url) and not urls.is_http(url)})
    map_in_threads(list_folder, folders[:_LISTED_FOLDERS], _THREADS)
    is_dear = urls.is_pipe(unlisted[0]) or "/resolve/" in unlisted[0]  # The latter is the Hub, which limits calls.
    if sum(not remote.last_seen(url) for url in unlisted) > (_MOST_ASKED_DEARLY if is_dear else _MOST_ASKED):
        return frozenset()
    if not _are_few(doubted := absent(), pattern.names):
        return None
    if not doubted or not holds_for_a_while(lambda: bool(absent())):
        return frozenset()
    # A folder may have gone down during the look, or have come back since: so witnesses first, and then the rest.
    present = {urls.parent(url): url for url in pattern.names if url not in doubted}
    witnesses = {present.get(urls.parent(url)) or min(present.values()) for url in doubted}
    return frozenset(absent()) if all(map(remote.exists, witnesses)) else None


def _are_few(holes: Sequence[str], names: Sequence[str]) -> bool:
    """Three or a tenth, and never more than half: of all the names, and of those in each folder that has several."""
    lacking, named = Counter(map(urls.parent, holes)), Counter(map(urls.parent, names))
    counts = [(len(holes), len(names)), *((lacking[folder], n) for folder, n in named.items() if n > 1)]
    return all(absent <= min(max(3, count // 10), count // 2) for absent, count in counts)


def _absent_locally(locations: Sequence[str]) -> list[str]:
    """One listing of a folder is quicker than asking for many files in it."""
    absent = []
    for folder, neighbours in groupby(filter(urls.is_local, locations), lambda path: path[: path.rfind("/") + 1]):
        paths, listed = list(neighbours), set[str]()
        with suppress(OSError):
            listed.update(os.listdir(folder) if len(paths) > _FEW_FILES else ())
        absent += [path for path in paths if path[len(folder) :] not in listed and not os.path.exists(path)]
    return absent
