"""Shards as NumPy arrays with a word vocabulary, for models that are small enough to train from memory."""

import json
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wdspipe.errors import DataError, check_count
from wdspipe.export.output import Export, ExportReport
from wdspipe.samples.captioned import MEMBERS, captioned, prepared_images
from wdspipe.shards.visits import Visit, stretches

_NAMES = r"(train|eval)\.npz|vocab(_\d+)?\.json"
_STRETCH_SAMPLES = 500
_BATCH_IMAGES = 32
_CHUNK_BYTES = 1 << 22
_PAD_ID, _UNKNOWN_ID = 0, 1
_LEAST_COUNT = 2


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """The arrays' shapes. Sizes are in pixels. The first of `vocab_sizes` is that of `vocab.json` and `tokens`."""

    store_size: int = 144
    eval_size: int = 256
    max_tokens: int = 20
    vocab_sizes: Sequence[int] = (8192,)

    def __post_init__(self) -> None:
        check_count("--store-size", self.store_size)
        check_count("--eval-size", self.eval_size)
        check_count("--max-tokens", self.max_tokens)
        for size in self.vocab_sizes:
            check_count("--vocab-size", size, least=2)


def export_arrays(job: Export, settings: ExportSettings) -> ExportReport:
    """Pixels wait in scratch files, and the arrays get their names once all are whole."""
    if "train" not in job.sides:
        raise DataError("the split has no train side, which the vocabulary is made from")
    with job.staged(_NAMES, recorded=False) as folder:
        for side, shards in job.sides.items():
            size = settings.store_size if side == "train" else settings.eval_size
            spare_cores = job.work.workers // max(len(stretches(shards, _STRETCH_SAMPLES)), 1)
            write = partial(_write_pixels, folder, size, max(spare_cores, 1))
            captions, pixel_files = [], []
            for some, path in job.results(side, _STRETCH_SAMPLES, write, MEMBERS):
                captions += some
                pixel_files.append(path)
            with zipfile.ZipFile(folder / f"{side}.npz", "w") as npz:
                _store(npz, "images", "u1", (len(captions), size, size, 3), _consumed(pixel_files))
                text = f"<U{max(1, *map(len, captions))}"
                _store(npz, "captions", text, (len(captions),), (np.array(one, text).tobytes() for one in captions))
                if side == "train":
                    job.report.vocabularies = _store_tokens(npz, folder, captions, settings)
    return job.report


def _store_tokens(npz: zipfile.ZipFile, folder: Path, captions: list[str], settings: ExportSettings) -> dict[str, int]:
    """Gives the entries in each vocabulary's file."""
    entries = {}
    for number, size in enumerate(dict.fromkeys(settings.vocab_sizes)):
        suffix = f"_{size}" if number else ""
        vocabulary = build_vocabulary(captions, size)
        (folder / f"vocab{suffix}.json").write_text(json.dumps(vocabulary, indent=0) + "\n")
        entries[f"vocab{suffix}.json"] = len(vocabulary)
        ids = token_ids(captions, vocabulary, settings.max_tokens)
        _store(npz, f"tokens{suffix}", ids.dtype, ids.shape, [ids.tobytes()])
    for name, value in (("store_size", settings.store_size), ("max_tokens", settings.max_tokens)):
        _store(npz, name, np.int64, (), [np.int64(value).tobytes()])
    return entries


def _write_pixels(folder: Path, size: int, threads: int, visit: Visit) -> tuple[list[str], Path]:
    captions, path = [], folder / f"{visit.stretch.number}.pixels"
    with path.open("wb") as pixels:
        for batch in prepared_images(visit, captioned(visit), partial(_square, size), _BATCH_IMAGES, threads):
            for square, group in batch:
                captions += [item.caption for item in group]
                pixels.writelines([square] * len(group))
    return captions, path


def _consumed(paths: Iterable[Path]) -> Iterator[bytes]:
    """The files' bytes in pieces. Each is removed once it is read, to make room."""
    for path in paths:
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")
        path.unlink()


def _square(size: int, image: Image.Image) -> bytes:
    """The pixels of the central square, scaled with the bicubic filter."""
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side)).resize((size, size), Image.Resampling.BICUBIC).tobytes()


def _store(npz: zipfile.ZipFile, name: str, dtype: Any, shape: tuple[int, ...], chunks: Iterable[bytes]) -> None:
    """One array of an `.npz`, from its bytes in pieces. Its date is fixed, so equal input gives equal bytes."""
    with npz.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            file.write(chunk)


class _WordCharacters(dict[int, str]):
    """A table for `str.translate` that blanks all else. `\\w` would cut words at marks, as in Hindi."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        self[code] = "'" if character in "'’" else character if unicodedata.category(character)[0] in "LMN" else " "
        return self[code]


_TABLE = _WordCharacters()
_WORD = re.compile(r"[^ ']+(?:'[^ ']+)*")


def words_of(caption: str) -> list[str]:
    """Lower-cased strings of letters and digits, with any apostrophes inside them."""
    return _WORD.findall(caption.lower().translate(_TABLE))


def build_vocabulary(captions: Iterable[str], size: int) -> dict[str, int]:
    """Up to `size` entries: `<pad>`, `<unk>`, then words seen at least twice, by falling count and alphabet."""
    counts = Counter(word for caption in captions for word in words_of(caption))
    common = sorted((word for word in counts if counts[word] >= _LEAST_COUNT), key=lambda word: (-counts[word], word))
    return {word: number for number, word in enumerate(["<pad>", "<unk>", *common][:size])}


def token_ids(captions: Sequence[str], vocabulary: Mapping[str, int], length: int) -> NDArray[np.int32]:
    ids = np.full((len(captions), length), _PAD_ID, np.int32)
    for row, caption in zip(ids, captions, strict=True):
        words = words_of(caption)[:length]
        row[: len(words)] = [vocabulary.get(word, _UNKNOWN_ID) for word in words]
    return ids
