"""`Writer`: samples that a program makes, into a folder of shards."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary, finalize

from wdspipe.errors import BadSample, StorageError, UsageError, check_count
from wdspipe.samples.annotations import BOXES, LOGITS, SPANS
from wdspipe.samples.sample import Sample
from wdspipe.shards.manifest import Entry
from wdspipe.shards.members import check_suffix, encode_member
from wdspipe.shards.tar.writer import (
    SHARD_BYTES,
    SHARD_SAMPLES,
    TarWriter,
    pack_sample,
    shard_bytes,
    shard_name,
    stored_key,
)
from wdspipe.shards.writing.output import OutputFolder, claim
from wdspipe.storage import urls
from wdspipe.storage.access import Storage
from wdspipe.storage.upload import Destination

logger = logging.getLogger("wdspipe")

_MOST_OVERHANG = 0.5
"""Of a box past the image's edge. A detector predicts centres and sizes, so its corners may lie that far out."""
_OPEN: "WeakValueDictionary[str, Writer]" = WeakValueDictionary()
"""By folder. One that was never closed, as in a notebook's cell that failed, gives way to the next."""


class Writer:
    """Writes `shard-000000.tar`, `shard-000001.tar`, ... with their indexes, and on closing the manifest.

    Only whole shards get their names, and equal input gives equal bytes.

        with wdspipe.Writer("shards/mine") as writer:
            writer.write({"jpg": jpeg_bytes, "txt": "a red kite", "boxes.pyd": [[0.5, 0.5, 0.2, 0.2]],
                          "spans.pyd": [[0, 10]]})

    Args:
        folder: a local folder, or one in a store, such as `s3://bucket/name` or `hf://datasets/owner/name`.
        shard_samples, shard_size: a shard ends before it would exceed either. The size is in bytes.
        overwrite: replace the shards that the folder holds, on closing. Otherwise it must be empty.
        storage: options for the store.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        shard_samples: int = SHARD_SAMPLES,
        shard_size: int = SHARD_BYTES,
        overwrite: bool = False,
        storage: Storage | None = None,
    ) -> None:
        check_count("shard_samples", shard_samples)
        check_count("shard_size", shard_size)
        self._settings = {"shard_samples": int(shard_samples), "shard_size": int(shard_size)}
        self._entries: list[Entry] = []
        self._shard: TarWriter | None = None
        self._suffixes: set[str] = set()
        self._written = 0
        self._closed = False
        self._is_displaced = False

        location = os.fspath(folder)
        url = urls.normalize(location) if urls.scheme(location) else os.path.abspath(Path(location).expanduser())
        remedy = "choose another folder, or pass overwrite=True"
        if (earlier := _OPEN.get(url)) and not earlier._closed:
            if not overwrite:
                earlier._folder.check_empty(remedy)
            earlier._is_displaced = True
            earlier._stop()
        with ExitStack() as stack:
            if urls.is_local(url) and not os.path.exists(url):
                os.makedirs(url, exist_ok=True)
            self._folder: OutputFolder = stack.enter_context(claim(Destination(url, storage or Storage())))
            if not overwrite:
                self._folder.check_empty(remedy)
            self._folder.start()
            self._folder.keeps_unsent = True
            self._claim = stack.pop_all()
        _OPEN[url] = self
        self._unclosed = finalize(self, _warn_unclosed, self._folder, os.getpid())

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: suffixes with their values, and optionally a `__key__`.

        Bytes are stored as they are. Other values are encoded by suffix: text, `json`, `cls`, `npy`, `pyd`,
        and PIL images. Boxes and spans that an earlier sample had, and this one lacks, are stored as `[]`.

        Raises:
            UsageError: a value cannot be stored, or no reader could use the boxes. The Writer stays usable.
        """
        if self._closed:
            raise UsageError("this Writer is closed")
        members = self._encode(sample)
        key = stored_key(str(sample.get("__key__", ""))) or f"{self._written:09d}"
        key = self._shard.free_key(key, self._written) if self._shard else key
        packed = pack_sample(key, members)
        if self._shard and (
            self._shard.count >= self._settings["shard_samples"]
            or shard_bytes(self._shard.sample_bytes + len(packed)) > self._settings["shard_size"]
        ):
            self._finish_shard()
        self._shard = self._shard or TarWriter(self._folder.scratch_file())
        self._shard.add(key, members, packed)
        self._written += 1

    def close(self) -> None:
        """Finish the last shard, and write the manifest. If a store fails, call it again to send the rest."""
        if self._is_displaced and self._written:
            raise UsageError(f"a later Writer has taken over {self._folder.label}, so this one's samples are not there")
        if self._closed:
            return
        try:
            self._finish_shard()
            if self._entries:
                self._folder.write_manifests({"": self._entries}, self._settings)
            self._folder.close()
        except StorageError as error:
            error.args = (f"{error}. What was not sent is kept in {self._folder.outbox}: close() again sends it",)
            raise
        self._stop()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """After an error the finished shards stay without a manifest, or with `overwrite` the old set does."""
        if error is None:
            self.close()
        elif not self._closed:
            try:
                if not self._folder.protects:
                    self._folder.send()
            except StorageError as failure:  # It must not hide the caller's own error.
                logger.warning("%s. What was not sent is kept in %s", failure, self._folder.outbox)
                self._stop(keep_work=True)
            self._stop()

    def _stop(self, *, keep_work: bool = False) -> None:
        if not self._closed:
            self._closed = True
            self._unclosed.detach()
            with self._claim:
                if self._shard:
                    self._shard.discard()
                if not keep_work:
                    self._folder.remove_work()

    def _encode(self, sample: Mapping[str, Any]) -> dict[str, bytes]:
        sample = Sample(sample).for_storing()
        values = {suffix: value for suffix, value in sample.items() if not str(suffix).startswith("__")}
        if not values:
            raise UsageError("a sample needs at least one member")
        for suffix in values:
            check_suffix(suffix)
        values |= {suffix: [] for suffix in (BOXES, SPANS) if suffix in self._suffixes and suffix not in values}
        members = {suffix: encode_member(suffix, value) for suffix, value in values.items()}
        given = {suffix: values[suffix] for suffix in (BOXES, SPANS, LOGITS) if suffix in values}
        if not all(isinstance(value, bytes | bytearray | memoryview) for value in given.values()):
            try:
                _check_boxes(Sample(members | given))
            except BadSample as error:
                raise UsageError(f"sample {self._written} could not be read back: {error}") from None
        self._suffixes.update(members)
        return members

    def _finish_shard(self) -> None:
        if self._shard:
            self._entries.append(self._folder.put_shard(self._shard, shard_name(len(self._entries))))
            self._shard = None
            self._folder.send_if_due(self._entries[-1])


def _check_boxes(sample: Sample) -> None:
    least, most = -_MOST_OVERHANG, 1 + _MOST_OVERHANG
    corners = sample.annotation.corners.tolist() if sample.annotation else []
    for number, (left, top, right, bottom) in enumerate(corners):
        if not (least <= left <= right <= most and least <= top <= bottom <= most):
            raise BadSample("bad boxes", f"box {number} is not centre x, centre y, width and height, from 0 to 1")


def _warn_unclosed(folder: OutputFolder, process: int) -> None:
    if os.getpid() == process:
        state = "still holds its old set" if folder.protects else "lacks its last samples and its manifest"
        logger.warning("the Writer of %s was never closed, so that folder %s", folder.label, state)
