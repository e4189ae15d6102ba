"""A folder to write to, on this machine or in a store. Files appear in it only when whole."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from wdspipe.errors import NotFoundError, UsageError
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

T = TypeVar("T")

COMMIT_FILES = 100
COMMIT_BYTES = 10 * 10**9
"""How much waits for one commit to the Hugging Face Hub, which allows only so many in an hour."""

_ATOMIC_UPLOADS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "hf")


@dataclass(frozen=True)
class Destination:
    """A folder to write to. Names are relative to `url`."""

    url: str
    storage: Storage

    def __post_init__(self) -> None:
        if urls.is_pipe(self.url) or urls.is_http(self.url):
            raise UsageError(f"cannot write to {self.label}: give a folder, or a store such as s3://bucket/folder")

    @property
    def label(self) -> str:
        return urls.redact(self.url)

    @property
    def is_local(self) -> bool:
        return urls.is_local(self.url)

    @property
    def has_commits(self) -> bool:
        """Whether it lies in a repository of the Hub, where each change is a commit."""
        return urls.scheme(self.url) == "hf" and not self.url.startswith("hf://buckets/")

    def read(self, name: str) -> bytes | None:
        try:
            if self.is_local:
                return self.storage.read(urls.join(self.url, name))
            return bytes(self._call(name, lambda system, path: system.cat_file(path)))
        except NotFoundError:
            return None

    def size(self, name: str) -> int | None:
        try:
            if self.is_local:
                return self.storage.size(urls.join(self.url, name))
            return int(self._call(name, lambda system, path: system.size(path)))
        except NotFoundError:
            return None

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder, if it exists."""
        try:
            if self.is_local:
                return sorted(os.listdir(Path(self.url, folder)))
            paths = self._call(folder, lambda system, path: set(system.ls(path, detail=False)) - {path, path + "/"})
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def move_in(self, files: Mapping[str, Path | None]) -> None:
        """Move files here, in order, under these names, and remove the files or folders whose names have None.

        A local destination must be on the files' file system.
        """
        if self.has_commits:
            self._commit(files)
        for name, file in files.items():
            if file is None:
                self._remove(name)
            elif self.is_local:
                Path(self.url, name).parent.mkdir(parents=True, exist_ok=True)
                file.replace(Path(self.url, name))
            else:
                if not self.has_commits:
                    self._call(name, partial(self._upload, file))
                file.unlink()

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if self.is_local and (path := Path(self.url, name)).is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif self.is_local:
                path.unlink()
            elif not self.has_commits:
                self._call(name, lambda system, path: system.rm(path, recursive=True))

    def _commit(self, changes: Mapping[str, Path | None]) -> None:
        """Add the files, and remove the names that have None, in as few commits as the Hub takes."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        def commit(names: list[str], system: Any, path: str) -> None:
            place = system.resolve_path(path)
            operations: list[Any] = []
            for name in names:
                target = f"{place.path_in_repo}/{name}".lstrip("/")
                if file := changes[name]:
                    operations.append(CommitOperationAdd(target, str(file)))
                elif system.exists(f"{path}/{name}"):  # The Hub refuses to remove what is not there.
                    operations.append(CommitOperationDelete(target, is_folder=system.isdir(f"{path}/{name}")))
            if operations:
                HfApi(endpoint=system.endpoint, token=system.token).create_commit(
                    place.repo_id,
                    operations,
                    commit_message="Write shards with wdspipe",
                    repo_type=place.repo_type,
                    revision=place.revision,
                )

        names, most = list(changes), 2 * COMMIT_FILES
        for first in range(0, len(names), most):
            self._call("", partial(commit, names[first : first + most]))

    def _upload(self, file: Path, system: Any, path: str) -> None:
        if urls.scheme(self.url) in _ATOMIC_UPLOADS:
            system.put_file(str(file), path)
            return
        folder, _, name = path.rpartition("/")
        system.makedirs(folder, exist_ok=True)
        system.put_file(str(file), f"{folder}/.{name}.part")
        system.mv(f"{folder}/.{name}.part", path)

    def _call(self, name: str, action: Callable[[Any, str], T]) -> T:
        url = urls.join(self.url, name).rstrip("/")
        try:
            return self.storage.remote.in_store(url, lambda file: file.ask(action))
        except NotFoundError:
            raise NotFoundError(f"{urls.redact(url)}: it, or its bucket or repository, does not exist") from None
