"""Tags: named sets of samples. They go by the samples' content, so they hold wherever those lie."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from platformdirs.unix import Unix

from wdspipe.curate.fields import column_names, stored_name
from wdspipe.curate.sql import Database, columns_of, quoted
from wdspipe.errors import StorageError, UsageError

VERSION = 2
CONTENT_NUMBER = "('0x' || content_id[2:])::UBIGINT"
"""A sample's `content_id` as a tag holds it."""

Contents = NDArray[np.uint64]

_LONGEST_NAME = 60
_STORED = np.dtype("<u8")


def tags_file() -> Path:
    """It lies outside the cache, which may be deleted at any time."""
    return Path(Unix("wdspipe").user_data_dir, "tags.sqlite")


def read_tags() -> dict[str, bytes]:
    """Each tag's samples, of all sets, as sorted numbers of 8 bytes."""
    if not tags_file().exists():
        return {}
    with _transaction() as store:
        return dict(store.execute("SELECT name, contents FROM tags ORDER BY name"))


def change_tag(name: str, contents: Contents, *, is_on: bool) -> None:
    """Give the tag to these samples, or take it from them. Once this returns, the change is on the disk."""
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable() and name == name.strip()):
        raise UsageError(f"a tag's name is one line of 1 to {_LONGEST_NAME} characters")
    with _transaction("IMMEDIATE") as store:
        name, held = store.execute("SELECT * FROM tags WHERE name = ?", [name]).fetchone() or (name, b"")
        changed = (np.union1d if is_on else np.setdiff1d)(np.frombuffer(held, _STORED), contents)
        store.execute("REPLACE INTO tags VALUES (?, ?)", [name, changed.astype(_STORED).tobytes()])
        store.execute("DELETE FROM tags WHERE length(contents) = 0")


@contextmanager
def _transaction(kind: str = "") -> Iterator[sqlite3.Connection]:
    path = tags_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as store, store:
            (version,) = store.execute("PRAGMA user_version").fetchone()
            if version not in (0, VERSION):
                raise UsageError(f"the tags in {path} are another wdspipe's: upgrade this one, or move the file away")
            if not version:  # Names ignore case, as those of columns do.
                store.execute("CREATE TABLE IF NOT EXISTS tags (name TEXT PRIMARY KEY COLLATE NOCASE, contents BLOB)")
                store.execute(f"PRAGMA user_version = {VERSION}")
            store.execute(f"BEGIN {kind}")
            yield store
    except (sqlite3.Error, OSError) as error:
        raise StorageError(f"the tags in {path} cannot be used: {error}; XDG_DATA_HOME moves them") from None


class TagColumns:
    """Gives `samples` a column of truth values, `tag_NAME`, for each tag that one of them has.

    Attributes:
        columns: each of those tags, with the name of its column.
        tables: each of them, with the table that holds its positions.
    """

    def __init__(self, database: Database, *, in_order: bool = True) -> None:
        self._database, self._order = database, "ORDER BY position" if in_order else ""
        self._read: dict[str, bytes] = {}
        self.columns: dict[str, str] = {}
        self.tables: dict[str, str] = {}
        database.execute("ALTER VIEW samples RENAME TO untagged; CREATE VIEW samples AS FROM untagged")
        self.refresh()

    def refresh(self) -> bool:
        """Take in what has changed. Gives whether anything has."""
        if (now := read_tags()) == self._read:
            return False
        tables = {
            name: self.tables.get(name) if held == self._read.get(name) else self._find(name, held)
            for name, held in now.items()
        }
        self._read, self.tables = now, {name: table for name, table in tables.items() if table}
        names = column_names([f"tag_{name}" for name in self.tables], columns_of(self._database, "untagged"))
        self.columns = dict(zip(self.tables, names.values(), strict=True))
        added = "".join(
            f", position IN (FROM {table}) AS {quoted(self.columns[name])}" for name, table in self.tables.items()
        )
        order = self._order if added else ""
        self._database.execute(f"CREATE OR REPLACE VIEW samples AS SELECT *{added} FROM untagged {order}")
        return True

    def _find(self, name: str, held: bytes) -> str | None:
        """The table of a tag's positions, or None if it has none in this set."""
        table = f"tagged_{stored_name(name)}"
        self._database.register("held", {"content": np.frombuffer(held, _STORED)})
        (count,) = self._database.execute(
            f"CREATE OR REPLACE TABLE {table} AS SELECT position FROM stored WHERE {CONTENT_NUMBER} IN (FROM held)"
        ).fetchone()
        self._database.unregister("held")
        return table if count else None
