"""What shards with rows and columns share: the columns of a row as the members of a sample."""

import copy
import os
import posixpath
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from typing import Any

from wdspipe import limits
from wdspipe.errors import DeniedError, NotFoundError, StorageError, UsageError
from wdspipe.shards.members import IMAGE_SUFFIXES, encode_member, safe_key
from wdspipe.shards.shard import READ_FAILED, Damage, Members, RawSample, Shard
from wdspipe.shards.tables import roles
from wdspipe.shards.tables.roles import ColumnRoles, ColumnType, Schema, is_file_struct, items_in
from wdspipe.storage import urls
from wdspipe.storage.access import Storage

KEY = "__key__"

_SERIALISED = ("json", "pyd", "npy")
_RENAMED = frozenset((*roles.IMAGE_BYTES, *roles.PLAIN_CAPTIONS, *roles.INTEGER_LABELS))
"""These names say no more than a suffix does. Others, such as `prompt`, stay beside the member made of them."""


class CorruptShard(StorageError):
    """A file that was read, and is not what its format demands."""


class AsStored:
    """Reads every column, and gives each under its own name.

    Attributes:
        to_read: the columns that `members` wants.
        binary: those of them that hold bytes.
    """

    def __init__(self, schema: Schema) -> None:
        self.to_read, self.binary = list(schema.types), schema.binary

    def members(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in row.items() if value is not None}


class MemberMap(AsStored):
    """Gives the images, the caption and the label a tar's suffixes. The other columns keep their names.

    With `needed`, only those members are made, and any column can be asked for by its own name. Whoever needs
    images also gets the columns of video, sound, documents and images' names, since they say what a row is about.

    Attributes:
        on_offer: the members of a row when nothing is said to be needed.
    """

    def __init__(self, schema: Schema, needed: Collection[str] | None) -> None:
        types, columns = schema.types, ColumnRoles.of(schema)
        named = "".join(columns.images[:1]).lower()
        self._suffix = named if named in IMAGE_SUFFIXES else "jpg"
        made = {
            self._suffix: columns.images,
            "txt": [name for name in columns.captions if types[name] is not ColumnType.INTEGER],
            "cls": [columns.integer_label] if columns.integer_label else [],
        }
        made = {suffix: names for suffix, names in made.items() if names}
        replaced = {names[0] for names in made.values() if _is_replaced(names[0], types[names[0]])}
        own = [name for name in types if name not in {*made, KEY, "__url__"}]
        # A column of paths that is called `jpg` must not pass for the image.
        paths = set(schema.of_type(ColumnType.TEXT, ColumnType.INTEGER)).intersection(IMAGE_SUFFIXES)
        self._own = {name: f"{name}.path" if name in paths else name for name in own}
        self.on_offer = [*made, *(member for name, member in self._own.items() if name not in replaced)]

        chosen = set(self.on_offer if needed is None else needed)
        self._other_media = schema.suffixes if self._suffix in chosen or needed is None else {}
        if self._suffix in chosen:
            chosen |= {member for name, member in self._own.items() if _is_subject(member, bool(columns.images))}
        self._own = {name: member for name, member in self._own.items() if member in chosen}
        self._images, self._captions, self._labels = (
            made.get(suffix, []) if suffix in chosen else [] for suffix in (self._suffix, "txt", "cls")
        )
        self._with_path = needed is None or any(f"{name}.path" in needed for name in self._images)
        self._keyed = types.get(KEY) is ColumnType.TEXT
        used = {*self._own, *self._images, *self._captions, *self._labels, *self._other_media, self._keyed and KEY}
        self.to_read = [name for name in types if name in used]
        self.binary = [name for name in schema.binary if name in used]

    def members(self, row: Mapping[str, Any]) -> dict[str, Any]:
        members = {member: _member(name, row[name]) for name, member in self._own.items()}
        for name, suffix in self._other_media.items():
            members[suffix] = _member(suffix, row[name])
        if self._images:
            members |= self._image_members(roles.images_in(row, self._images))
        if self._captions:
            found = (caption for name in self._captions for caption in roles.captions_in(row[name]))
            texts = [_content(caption) for caption in found if isinstance(caption, str | bytes)]
            members["txt"] = next((text for text in texts if text.strip()), next(iter(texts), None))
        # Hugging Face gives the rows of a test split the label -1.
        if self._labels and isinstance(label := row[self._labels[0]], Integral) and int(label) >= 0:
            members["cls"] = b"%d" % int(label)
        if self._keyed:
            members[KEY] = row[KEY] or None
        return {name: value for name, value in members.items() if value is not None}

    def _image_members(self, images: list[Any]) -> dict[str, Any]:
        """All of a row's images. If the file of one was not found, only its path, so that none passes for the whole."""
        path, members = f"{self._images[0]}.path", {}
        for number, image in enumerate(images):
            if (content := _content(image)) is None:
                return {path: _path(image)}
            members[f"{number}.{self._suffix}" if number else self._suffix] = content
        if self._with_path and images:
            members[path] = _path(images[0])
        return members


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
        count = self.count_samples()  # The schema is known from here on.
        if stem == self._stem and number.isdecimal() and int(number) < count:
            (entry,) = self.take([int(number)])
            if isinstance(entry, Damage) or entry[KEY] == key:
                return int(number)
        return super().position_of(key) if KEY in self.schema.types else None

    def failure(self, error: StorageError) -> Damage:
        if isinstance(error, CorruptShard):
            return Damage(self.label, "corrupt shard", _first_line(error))
        return super().failure(error)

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
        return Damage(self.label, reason, _first_line(detail), key=self._key(position))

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


def _first_line(detail: object) -> str:
    return str(detail).strip().partition("\n")[0]


def _is_replaced(name: str, kind: ColumnType) -> bool:
    """Whether a column gives way to the member made of it. A list of captions stays, since `txt` is only the first."""
    return kind is ColumnType.IMAGE or (name.lower() in _RENAMED and kind is not ColumnType.OTHER)


def _is_subject(name: str, has_images: bool) -> bool:
    kind = roles.subject_kind(name)
    return kind in ("video", "sound", "document") or (kind == "image" and not has_images)


def _path(file: Any) -> Any:
    """The path in a `{bytes, path}`."""
    return _content(file.get("path")) if isinstance(file, dict) else None


def _content(value: Any) -> Any:
    if isinstance(value, dict):
        return value["bytes"]
    return value.encode("utf-8", "backslashreplace") if isinstance(value, str) else value


def _member(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return _content(value)
    first = next(iter(roles.items_in(value)), None)
    if isinstance(first, bytes) or roles.is_file_struct(first):
        content = _content(first)
        # A video that was not found must still show that the row has one.
        return _path(first) if content is None and _is_subject(name, has_images=True) else content
    if value is not None and name.rpartition(".")[2] in _SERIALISED:  # Readers of these suffixes expect bytes.
        with suppress(UsageError):
            return encode_member(name, value)
    return value
