"""`.pyd` members, loaded without running code."""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

from wdspipe import limits
from wdspipe.errors import BadSample
from wdspipe.shards.pickles import objects
from wdspipe.shards.pickles.matrices import match_array, match_tensor
from wdspipe.shards.pickles.objects import Refused

_FREE_ITEMS = 10_000_000
_ZIP_START = b"PK\x03\x04"
_OLD_TORCH_START = pickle.dumps(objects.TORCH_MAGIC, protocol=2)


def load_pickle(data: bytes, *, tensors: bool = False, trusted: bool = False) -> Any:
    """Plain containers, numbers, text, arrays and tensors, pickled or from `torch.save`. All else is a `BadSample`.

    Args:
        tensors: give torch's tensors as tensors. By default they come as arrays, and torch is not imported.
        trusted: allow everything, as `pickle.loads` does. That runs whatever code the data names.
    """
    try:
        is_saved = data.startswith((_ZIP_START, _OLD_TORCH_START))
        if trusted and not is_saved:
            return pickle.loads(data)
        if trusted:
            import torch

            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
        if is_saved:
            return (_read_torch_zip if data.startswith(_ZIP_START) else _read_old_torch_file)(data, tensors)
        matrix = match_array(data)
        if matrix is None and not tensors:
            matrix = match_tensor(data)
        return matrix if matrix is not None else _read_pickle(io.BytesIO(data), tensors=tensors)
    except Refused as error:
        raise BadSample("unsafe pickle", str(error)) from None
    except Exception as error:  # Malformed opcodes fail in as many ways as there are opcodes.
        raise BadSample("unreadable pickle", f"{type(error).__name__}: {error}"[:200]) from None


def _read_pickle(
    file: io.BytesIO, *, tensors: bool = False, storages: Callable[[Any], Any] | None = None, depth: int = 0
) -> Any:
    """The next pickle in `file`. `storages` resolves the persistent ids in torch's files."""
    if depth > 2:
        raise Refused("it nests torch files in one another")
    allowed = objects.Allowed(tensors, partial(_read_old_torch_file, tensors=tensors, depth=depth + 1))
    unpickler = _Unpickler(file, allowed)
    if storages is not None:
        unpickler.persistent_load = storages  # type: ignore[method-assign,assignment]
    value = unpickler.load()
    if not depth and _unshared_size(value, limits.PICKLE_DEPTH.value, {}) > _FREE_ITEMS + 100 * file.tell():
        raise Refused("it repeats its own parts millions of times")
    return value


def zipped_files(data: bytes) -> dict[str, Callable[[], bytes]]:
    """A function that reads each file of a zip, by its name. A zip that expands too far is refused."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    size = sum(entry.file_size for entry in archive.infolist())
    if size > limits.MEMBER_BYTES.value:
        raise ValueError(f"it expands past {limits.MEMBER_BYTES}")
    if size > limits.FREE_EXPANSION_BYTES + limits.EXPANSION.value * len(data):
        raise ValueError(f"it expands past {limits.EXPANSION}")

    @cache
    def read(entry: zipfile.ZipInfo) -> bytes:
        with archive.open(entry) as file:
            return file.read(entry.file_size)

    return {entry.filename: partial(read, entry) for entry in archive.infolist()}


def _read_torch_zip(data: bytes, tensors: bool) -> Any:
    """A file of `torch.save`: a zip of one folder, with `data.pkl` and a file for each storage."""
    files = {name.partition("/")[2]: read for name, read in zipped_files(data).items()}
    if "byteorder" in files and files["byteorder"]() != b"little":
        raise ValueError("it was saved on a big-endian machine")

    def storage(identity: Any) -> objects.TorchStorage:
        kind, key = objects.storage_named(identity)
        return objects.TorchStorage(kind, files[f"data/{key}"]())

    return _read_pickle(io.BytesIO(files["data.pkl"]()), tensors=tensors, storages=storage)


def _read_old_torch_file(data: bytes, tensors: bool, depth: int = 0) -> Any:
    """Three pickles of heading, the value, the storages' keys, then the storages. So the value is read twice.

    A plainly pickled tensor holds such a file too, whose value is its storage.
    """
    file = io.BytesIO(data)
    read = partial(_read_pickle, file, depth=depth)
    magic, _version, _machine = read(), read(), read()
    if magic != objects.TORCH_MAGIC:
        raise ValueError("not a torch file")
    start = file.tell()
    storages: dict[str, objects.TorchStorage] = {}

    def storage(identity: Any) -> objects.TorchStorage:
        kind, key = objects.storage_named(identity)
        return storages.setdefault(key, objects.TorchStorage(kind, data))  # At first, bytes enough for any of them.

    read(storages=storage)
    keys = read()
    if sorted(keys) != sorted(storages):
        raise ValueError("it does not list its storages")
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * storages[key].kind.dtype.itemsize
        if len(elements := file.read(min(size, 1 << 62))) != size:
            raise ValueError("a torch storage is cut")
        storages[key] = objects.TorchStorage(storages[key].kind, elements)
    file.seek(start)
    return read(tensors=tensors, storages=storage)


class _Unpickler(pickle._Unpickler):
    """The unpickler written in Python, since the one in C lets no one watch its opcodes.

    Limiting names is not enough: BUILD can forge an object dtype, a large memo index or length allocates
    gigabytes, and hashing a deep tuple overflows the C stack.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: io.BytesIO, allowed: objects.Allowed) -> None:
        super().__init__(file, encoding="latin1")  # As NumPy advises for Python 2's pickles.
        self._allowed = allowed
        self._most_depth = limits.PICKLE_DEPTH.value
        self._tuples: dict[int, tuple[Any, int, int]] = {}

    def find_class(self, module: str, name: str, /) -> Any:
        return self._allowed.find(module, name)

    def _reduce(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        if type(function) is not objects.Constructor or type(arguments) is not tuple:
            raise Refused("it calls something other than a constructor of plain data")
        self.stack.append(function.build(*arguments))

    def _build(self) -> None:
        state = self.stack.pop()
        objects.set_state(self.stack[-1], state)

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(min(struct.unpack("<Q", self.read(8))[0], 1 << 62))))

    def _refuse(self) -> None:
        raise Refused("it makes an instance of a class")

    def _weigh_tuple(self) -> None:
        """Keep the depth and the unshared size of each tuple that holds others: hashing visits them all."""
        made = self.stack[-1]
        inner = [self._tuples.get(id(item), (item, 1, len(item))) for item in made if type(item) is tuple]
        if inner:
            depth, items = 1 + max(entry[1] for entry in inner), len(made) + sum(entry[2] for entry in inner)
            if depth > self._most_depth or items > _FREE_ITEMS:
                raise Refused(f"it nests past {limits.PICKLE_DEPTH}")
            self._tuples[id(made)] = made, depth, items


def _weighed(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_weigh(self: _Unpickler) -> None:
        load(self)
        self._weigh_tuple()

    return load_and_weigh


_Unpickler.dispatch |= {
    pickle.REDUCE[0]: _Unpickler._reduce,
    pickle.BUILD[0]: _Unpickler._build,
    pickle.BYTEARRAY8[0]: _Unpickler._bytearray,
    **{
        code: _weighed(_Unpickler.dispatch[code])
        for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
    },
    **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX, _Unpickler._refuse),
    **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _Unpickler._refuse),
}


def _unshared_size(value: Any, levels: int, seen: dict[int, tuple[int, int]]) -> int:
    """How many items a walk through the value meets. It refuses deep or circular containers, and stand-ins."""
    if isinstance(value, objects.STAND_INS):
        raise Refused("it holds a class or function")
    if not isinstance(value, list | tuple | dict | set | frozenset):
        return 1 + (len(value) if isinstance(value, str | bytes | bytearray) else getattr(value, "nbytes", 0)) // 8
    checked_with, size = seen.get(id(value), (levels + 1, 0))
    if checked_with > levels:
        if levels == 0:
            raise Refused(f"it nests past {limits.PICKLE_DEPTH}")
        items = (*value, *value.values()) if isinstance(value, dict) else value
        size = 1 + sum(1 if type(item) in (int, float) else _unshared_size(item, levels - 1, seen) for item in items)
        seen[id(value)] = levels, size
    return size
