"""Checked stand-ins for the few functions that a pickle may name. Neither NumPy's nor torch's own are called."""

import math
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wdspipe import limits

DTYPE_KINDS = "biufcSU"
SCALAR_TYPES = frozenset({bool, int, float, complex, str, bytes, type(None)})

_DTYPE = re.compile(rf"[<>|=]?[{DTYPE_KINDS}]\d{{1,8}}|u?int(8|16|32|64)|float(16|32|64)|bool")
_STORAGE_DTYPES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": "<u2",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
    "ComplexFloat": "<c8",
    "ComplexDouble": "<c16",
    "Untyped": "u1",
}
_NEWER_DTYPES = {"uint16": "<u2", "uint32": "<u4", "uint64": "<u8"}
"""Of torch. They have no storage classes, so their tensors name them."""
TORCH_MAGIC = 0x1950A86A20F9469CFC6C


class Refused(Exception):
    """A pickle that asks for more than plain data."""


@dataclass(frozen=True, slots=True)
class Constructor:
    build: Callable[..., Any]


@dataclass(slots=True)
class Dtype:
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True)
class StorageKind:
    """One of torch's storage classes, by its name less "Storage"."""

    name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_STORAGE_DTYPES[self.name])


@dataclass(frozen=True, slots=True)
class TorchStorage:
    kind: StorageKind
    data: bytes


STAND_INS = (Constructor, Dtype, StorageKind, TorchStorage)


class Allowed:
    """The names that one pickle may use. It also bounds the bytes that they copy, over all calls."""

    def __init__(self, tensors: bool, read_torch_file: Callable[[bytes], Any]) -> None:
        self._tensors = tensors
        self._read_torch_file = read_torch_file
        self._budget = 2 * limits.MEMBER_BYTES.value

    def find(self, module: str, name: str) -> Constructor | StorageKind | Dtype:
        home = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (
            home in ("torch", "torch.cuda", "torch.storage")
            and name.endswith("Storage")
            and name[:-7] in _STORAGE_DTYPES
        ):
            return StorageKind(name[:-7])
        if home == "torch" and name in _NEWER_DTYPES:
            return Dtype(np.dtype(_NEWER_DTYPES[name]))
        builders: dict[str, Callable[..., Any]] = {
            "builtins.bytearray": lambda data=b"", *codec: bytearray(self._bytes(data)),
            "builtins.bytes": lambda data=b"": self._bytes(data),
            "builtins.set": lambda items=(): set(self._items(items)),
            "builtins.frozenset": lambda items=(): frozenset(self._items(items)),
            "builtins.complex": lambda real, imaginary=0: complex(real, imaginary),
            "builtins.bool": bool,
            "builtins.int": lambda value: int.__index__(value),
            "builtins.float": float,
            "builtins.str": lambda text: str.__str__(text),
            "collections.OrderedDict": lambda items=(): OrderedDict(self._items(items)),
            "_codecs.encode": lambda text, codec: self._bytes(text),
            "numpy.dtype": lambda code, *flags: Dtype(_dtype(code)),
            "numpy.ndarray": lambda shape, dtype, data: self._array(data, dtype, shape),
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0, np.int8),
            "numpy.core.multiarray.scalar": lambda dtype, data: self._array(data, dtype, ())[()],
            "numpy.core.numeric._frombuffer": self._array,
            "torch.storage._load_from_bytes": self._storage,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": lambda *given: self._tensor(*given[:4], dtype=_dtype(given[6])),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch.Size": lambda sizes: tuple(map(int.__index__, self._items(sizes))),
        }
        if f"{home}.{name}" not in builders:
            raise Refused(f"it names {module}.{name}"[:200])
        return Constructor(builders[f"{home}.{name}"])

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise Refused(f"it expands past {limits.MEMBER_BYTES}")

    def _bytes(self, data: Any) -> bytes:
        self._spend(len(data))
        return _as_bytes(data)

    def _items(self, items: Any) -> Any:
        if not isinstance(items, list | tuple):
            raise Refused("it builds a container from something other than a list")
        self._spend(100 * len(items))
        return items

    def _array(self, data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> NDArray[Any]:
        if _dtype(dtype).itemsize == 0:  # Empty text, which NumPy cannot read from a buffer.
            self._spend(4 * math.prod(abs(int.__index__(size)) for size in shape))
            return np.zeros(shape, _dtype(dtype))
        flat = np.frombuffer(bytearray(self._bytes(data)), _dtype(dtype))
        return flat.reshape(shape, order="F" if order == "F" else "C").transpose(axes or range(len(shape)))

    def _storage(self, data: bytes) -> TorchStorage:
        if not isinstance(storage := self._read_torch_file(self._bytes(data)), TorchStorage):
            raise Refused("it holds something other than a storage where torch keeps one")
        return storage

    def _tensor(self, storage: TorchStorage, offset: int, shape: Any, strides: Any, *_: Any, dtype: Any = None) -> Any:
        dtype = storage.kind.dtype if dtype is None else dtype
        if any(type(n) is not int or n < 0 for n in (offset, *shape, *strides)) or len(shape) > 32:
            raise ValueError("a tensor's shape is malformed")
        self._spend(math.prod(shape) * dtype.itemsize)
        if 0 in shape:
            array = np.empty(shape, dtype)
        else:
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if (last + 1) * dtype.itemsize > len(storage.data):
                raise ValueError("a tensor reaches outside its storage")
            steps = [stride * dtype.itemsize for stride in strides]
            array = np.ndarray(shape, dtype, storage.data, offset * dtype.itemsize, steps).copy()
        if storage.kind.name == "BFloat16":  # NumPy has none; it is the upper half of a float32.
            array = np.asarray(array.astype("<u4") << 16).view("<f4")
        if not self._tensors:
            return array
        import torch

        tensor = torch.from_numpy(array)
        return tensor.bfloat16() if storage.kind.name == "BFloat16" else tensor


def storage_named(identity: Any) -> tuple[StorageKind, str]:
    """The kind and the key in one of torch's persistent ids."""
    _, kind, key, *rest = identity
    if not isinstance(kind, StorageKind) or not isinstance(key, str) or any(view is not None for view in rest[2:]):
        raise Refused("it holds something other than a storage where torch keeps one")
    return kind, key


def set_state(target: Any, state: Any) -> None:
    """What BUILD may do: give a dtype its byte order, or an array its content."""
    if isinstance(target, Dtype):
        target.dtype = target.dtype.newbyteorder(state[1])
    elif type(target) is np.ndarray and target.size == 0 and target.base is None:
        _, shape, dtype, fortran, data = state
        dtype, data = _dtype(dtype), _as_bytes(data)
        if any(type(n) is not int or n < 0 for n in shape) or math.prod(shape) * dtype.itemsize != len(data):
            raise ValueError("an array's shape does not fit its data")
        target.__setstate__((1, tuple(shape), dtype, bool(fortran), data))  # type: ignore[arg-type]
    elif not isinstance(target, OrderedDict):  # A state dict's `_metadata` is dropped.
        raise Refused("it sets an object's attributes")


def _dtype(code: Any) -> np.dtype[Any]:
    if isinstance(code, Dtype):
        return code.dtype
    if not isinstance(code, str) or not _DTYPE.fullmatch(code):
        raise Refused("it holds an array of objects or records")
    return np.dtype(code)


def _as_bytes(data: Any) -> bytes:
    if isinstance(data, str):
        return data.encode("latin1")
    if not isinstance(data, bytes | bytearray | memoryview):
        raise Refused("it builds bytes from something other than bytes")
    return bytes(data)
