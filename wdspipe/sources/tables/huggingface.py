"""A Hugging Face dataset: on the hub, in a folder, or already open."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from wdspipe.errors import UsageError, require
from wdspipe.shards.tables.parquet import schema_of
from wdspipe.shards.tables.roles import SPLIT, Schema, is_file_struct, match
from wdspipe.sources.base import Options, digest_of
from wdspipe.sources.parsing.json_files import TableRow, TableRows
from wdspipe.sources.splits import SplitsApart, splits_meant
from wdspipe.sources.tables.table import Table
from wdspipe.storage import urls
from wdspipe.storage.failures import translate
from wdspipe.storage.retry import resuming

PREFIX = "hf:"


class HuggingFace(Table):
    """`given` is a `Dataset`, `IterableDataset` or dictionary of them from the caller, whose paths are trusted."""

    name = "huggingface"
    suffixes = ()
    remote = True

    def __init__(self, location: str | os.PathLike[str], options: Options, given: Any = None) -> None:
        super().__init__(os.fspath(location).removeprefix(PREFIX), options)
        self._given = given
        self._has_split = True

    def fits(self) -> bool:
        is_one = (self.path / "state.json").is_file() and (self.path / "dataset_info.json").is_file()
        return is_one or (self.path / "dataset_dict.json").is_file()

    def rows(self) -> TableRows:
        """A stream that dies is opened again, and goes on after the rows that it has given."""
        dataset, given = self._dataset, 0

        def attempt() -> Iterator[TableRow]:
            for row in self._open().skip(given) if given else dataset:
                yield {name: self._with_image(value) for name, value in row.items()}

        for row in self._resumed(attempt):
            given += 1
            yield f"row {given}", row

    def is_split_already(self) -> bool:
        is_given_alone = self._given is not None and not isinstance(self._given, dict)
        return not self.split_column if is_given_alone else self._has_split

    def files(self) -> list[Path]:
        """A saved dataset is all of its folder."""
        return list(self.path.rglob("*")) if self.location and self.fits() else []

    def count(self) -> int | None:
        return len(self._dataset) if hasattr(self._dataset, "__len__") else None

    def fingerprint(self) -> str:
        return digest_of([*self.names, str(self.count())])

    def image_folders(self) -> list[Path]:
        """Rows may name files that the library has downloaded."""
        from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

        own = [self.path] if self.location and self.path.is_dir() else []
        return [*own, *map(Path, (HF_HUB_CACHE, HF_HOME, self._library.config.HF_DATASETS_CACHE))]

    @cached_property
    def schema(self) -> Schema:
        return schema_of(self._dataset.features.arrow_schema) if self._dataset.features else Schema()

    @property
    def _label(self) -> str:
        return self.location or "the dataset"

    @cached_property
    def _library(self) -> Any:
        return require("datasets", extra="datasets", purpose="reading a Hugging Face dataset")

    @cached_property
    def _dataset(self) -> Any:
        return next(self._resumed(lambda: [self._open()]))

    def _resumed(self, attempt: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        """Only a store's failures are waited out. Any other, such as a bug in a `.map`, is raised as it is."""
        url = f"hf://datasets/{self._label}"

        def translated() -> Iterator[Any]:
            try:
                yield from attempt()
            except Exception as error:
                meaning = translate(error, url)
                if meaning is None or meaning is error or isinstance(error, FileNotFoundError | PermissionError):
                    raise
                raise meaning from None

        return resuming(translated, url, self.options.storage.retries, has_served=False)

    def _open(self) -> Any:
        try:
            return self._undecoded(self._one_split(self._load()))
        except UsageError:
            raise
        except (FileNotFoundError, ValueError) as error:  # Waiting does not mend these.
            cause = urls.redact_text(str(error).strip().partition("\n")[0] or type(error).__name__)
            raise UsageError(f"cannot open {self._label}: {cause}") from None

    def _load(self) -> Any:
        if self._given is not None:
            return self._given
        if self.fits():
            return self._library.load_from_disk(str(self.path))
        load = partial(self._library.load_dataset, self._label, self.options.subset, streaming=self.options.streaming)
        try:
            return load(split=self.options.split)
        except ValueError:
            if not self.options.split:
                raise
            return load()  # The split may be a column's value.

    def _one_split(self, dataset: Any) -> Any:
        if not isinstance(dataset, dict):
            return dataset
        if len(meant := splits_meant(self.options.split, list(map(str, dataset)))) == 1:
            return dataset[meant[0]]
        only = next(iter(dataset.values())) if len(dataset) == 1 else None
        if only is None or (self.options.split and not match(only.column_names or (), [SPLIT])):
            raise SplitsApart(self._label, list(map(str, dataset)))
        self._has_split = False
        return only

    def _undecoded(self, dataset: Any) -> Any:
        """Images and videos as their files' bytes, so that JPEGs pass through.

        A column of video, sound or PDF whose name does not say so gets a suffix that does.
        """
        declared = schema_of(dataset.features.arrow_schema).suffixes if dataset.features else {}
        for name in declared.keys() - {self.options.image_column}:
            dataset = dataset.rename_column(name, f"{name}.{declared[name]}")
        media = self._library.Image, self._library.Video
        for name, feature in (dataset.features or {}).items():
            if isinstance(feature, media):
                dataset = dataset.cast_column(name, type(feature)(decode=False))
            elif isinstance(inner := getattr(feature, "feature", None), media):
                dataset = dataset.cast_column(name, self._library.Sequence(type(inner)(decode=False)))
        return dataset.with_format(None)

    def _with_image(self, value: Any) -> Any:
        """What a `{bytes, path}` without bytes points to, where the library and not the data chose the path."""
        if hasattr(value, "getpixel"):  # A stream with no features gives images decoded.
            return self._library.Image().encode_example(value)
        if isinstance(value, list) and value and not isinstance(value[0], str | int | float):
            return list(map(self._with_image, value))
        if not (is_file_struct(value) and value.get("path")):
            return value
        path = value["path"]
        if value["bytes"] is None and path.rpartition("::")[2].startswith("hf://"):
            with self._library.utils.file_utils.xopen(path, "rb") as file:
                return {"bytes": file.read(), "path": urls.base_name(path.partition("::")[0])}
        if value["bytes"] is None and self._given is not None and os.path.isfile(path):
            return {"bytes": Path(path).read_bytes(), "path": os.path.basename(path)}
        return value
