"""What shards with rows and columns share."""

import copy
import os
import posixpath
from abc import abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Any

from wdspipe import limits
from wdspipe.errors import DeniedError, NotFoundError, StorageError
from wdspipe.shards.members import safe_key
from wdspipe.shards.shard import READ_FAILED, Damage, Members, RawSample, Shard
from wdspipe.shards.tables.member_map import KEY, AsStored, MemberMap
from wdspipe.shards.tables.roles import Schema, is_file_struct, items_in
from wdspipe.storage import urls
from wdspipe.storage.access import Storage


class CorruptShard(StorageError):
    """A file that was read, and is not what its format demands."""


class TableShard(Shard):
    """A row is a sample. Without a `__key__` column, its key is the file's stem and its position.

    Attributes:
        schema: the file's columns, known once a row or the footer has been read.
    """

    schema = Schema()
    _gives_rows = _has_had_a_file = False

    def __init__(self, url: str, storage: Storage) -> None:
        super().__init__(url, storage)
        self._token = object()  # Names this shard's items in `recent`, which a replaced file must not share.

    def rows(self) -> "TableShard":
        """The same shard, with rows in place of samples: each column under its own name, with the stored value."""
        rows = copy.copy(self)
        rows._gives_rows, rows._token = True, object()
        return rows

    def _columns(self, members: Members) -> AsStored:
        return AsStored(self.schema) if self._gives_rows else MemberMap(self.schema, members)

    @cached_property
    def _stem(self) -> str:
        return safe_key(self.name.partition(".mds")[0].removesuffix(".parquet").replace(".", "_"))

    def position_of(self, key: str) -> int | None:
        stem, _, number = key.rpartition("-")
        if stem == self._stem and number.isdecimal() and int(number) < self.count_samples():
            (entry,) = self.take([int(number)])
            if isinstance(entry, Damage) or entry[KEY] == key:
                return int(number)
        return super().position_of(key) if self._has_keys() else None

    def failure(self, error: StorageError) -> Damage:
        if isinstance(error, CorruptShard):
            return Damage(self.label, "corrupt shard", str(error))
        return super().failure(error)

    @abstractmethod
    def _has_keys(self) -> bool:
        """Whether the file has a column of keys."""

    def _key(self, position: int) -> str:
        return f"{self._stem}-{position:06d}"

    def _sample(self, position: int, row: dict[str, Any], columns: AsStored) -> RawSample | Damage:
        try:
            for name in columns.binary:
                for item in filter(is_file_struct, items_in(row[name])):
                    if item["bytes"] is None and isinstance(item.get("path"), str):
                        item["bytes"] = self._beside(item["path"])
        except StorageError as error:
            self.failure(error)  # It raises unless the row may be skipped.
            return self._bad_row(position, READ_FAILED, error)
        return {KEY: self._key(position), "__url__": self.label, **columns.members(row)}

    def _bad_row(self, position: int, reason: str, detail: object) -> Damage:
        return Damage(self.label, reason, str(detail).strip().partition("\n")[0], key=self._key(position))

    def _beside(self, path: str) -> bytes | None:
        """A file that a row names. Data may open nothing outside the shard's own folder.

        The table lists it as a manifest lists a shard, so it is waited for unless it is known to be gone.
        """
        folder = urls.parent(self.url)
        path = posixpath.normpath(path.replace("\\", "/").removeprefix(f"{folder}/"))
        if path.startswith("/") or path.partition("/")[0] in (".", "..") or ":" in path or "\0" in path:
            return None
        url = urls.join(folder, path)
        if urls.is_local(url) and not os.path.isfile(url) and self._is_gone(url):
            return None
        try:
            with self.storage.open(url) as file:
                data = file.read(limits.MEMBER_BYTES.value + 1)
        except (NotFoundError, DeniedError):
            if self.storage.skip_missing:
                return None
            raise
        self._has_had_a_file = True
        return data if len(data) <= limits.MEMBER_BYTES.value else None

    def _is_gone(self, path: str) -> bool:
        """Whether its folder holds other files. A mount that is down leaves one empty.

        Until a file has been had, its folder may never have come with the table, and the nearest above it tells.
        """
        folder = os.path.dirname(path)
        while not (self._has_had_a_file or os.path.lexists(folder) or folder == os.path.dirname(self.url)):
            folder = os.path.dirname(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            return any(entries)
        return False
