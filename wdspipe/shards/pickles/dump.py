"""`.pyd` members that every NumPy and torch can read, and whose bytes depend on their values alone."""

import io
import pickle
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from wdspipe.shards.pickles import objects

_SMALL_BYTES = 1 << 12
_AFTER_THE_NUMBERS = b"\x85R\x87R."


def dump_pickle(value: Any) -> bytes:
    """Protocol 4, with arrays and tensors as calls of `numpy.ndarray`: NumPy 2's own fail on NumPy 1."""
    if type(value) is np.ndarray and value.dtype.kind in "fi" and 0 < value.nbytes <= _SMALL_BYTES:
        return _before_the_numbers(value.shape, value.dtype) + value.tobytes() + _AFTER_THE_NUMBERS
    return _pickled(value)


@lru_cache(maxsize=1024)
def _before_the_numbers(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """Boxes and spans have few shapes, and this is ten times as quick as pickling each."""
    zeros = np.zeros(shape, dtype)
    return _pickled(zeros)[: -zeros.nbytes - len(_AFTER_THE_NUMBERS)]


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, protocol=4)
    pickler.fast = True  # No memo, so that equal values give equal bytes.
    pickler.dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is np.ndarray or value is bytearray or type(value) in (bytearray, complex):
            return NotImplemented
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        if isinstance(value, type) and value in objects.SCALAR_TYPES:
            return NotImplemented
        if hasattr(value, "detach"):
            value = value.detach().cpu().numpy()
        if not isinstance(value, np.ndarray) or value.dtype.kind not in objects.DTYPE_KINDS:
            raise TypeError(f"readers would refuse a pickled {getattr(value, 'dtype', type(value).__name__)}")
        return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))


def dump_tensor(array: Any) -> bytes:
    """A float32 array as `pickle.dumps` writes a tensor.

    It is spelled out because torch names each storage by its address in memory, so its bytes differ each time.
    """
    machine = {"protocol_version": 1001, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
    reference = b"(" + _value("storage") + b"ctorch\nFloatStorage\n" + _values("0", "cpu", array.size, None) + b"tQ"
    storage = b"".join(
        b"\x80\x02" + part + b"."
        for part in (_value(objects.TORCH_MAGIC), _value(1001), _value(machine), reference, _value(["0"]))
    )
    storage += struct.pack("<q", array.size) + array.tobytes()
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    return b"".join(
        [
            b"\x80\x03ctorch._utils\n_rebuild_tensor_v2\n(",
            b"ctorch.storage\n_load_from_bytes\nB" + struct.pack("<I", len(storage)) + storage + b"\x85R",
            _values(0, array.shape, strides, False),
            b"ccollections\nOrderedDict\n)RtR.",
        ]
    )


def _value(value: object) -> bytes:
    """The opcodes that put a plain value on the unpickler's stack."""
    return pickle.dumps(value, protocol=2)[2:-1]


def _values(*values: object) -> bytes:
    return b"".join(map(_value, values))
