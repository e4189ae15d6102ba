"""Memory for a batch's large arrays. The system clears fresh memory first, which takes as long as filling it."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

Bytes: TypeAlias = NDArray[np.uint8]

_REUSED_BYTES = 2 << 20
_spare: deque[Bytes] = deque(maxlen=3)
_source: ContextVar[Callable[[int], Bytes | None] | None] = ContextVar("source", default=None)


def empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`. The memory is used again once nothing sees it, and in a worker the trainer can take it over."""
    size, source = math.prod(shape) * np.dtype(dtype).itemsize, _source.get()
    memory = source(size) if source else None
    return (_own(size) if memory is None else memory).view(dtype).reshape(shape)


def is_for_numpy(tensor: torch.Tensor) -> bool:
    """On the CPU, NumPy does the work on pixels, since torch would wake a thread on every core."""
    return tensor.is_cpu


def joined(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    """A contiguous copy of them, one after another along their first axis."""
    if not is_for_numpy(pieces[0]):
        return torch.cat(list(pieces)).contiguous()
    arrays = [piece.numpy() for piece in pieces]
    result = empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    return torch.from_numpy(np.concatenate(arrays, out=result))


def stacked(arrays: Sequence[NDArray[Any]]) -> torch.Tensor:
    """A contiguous tensor, whatever the arrays' strides."""
    result = empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for place, array in zip(result, arrays, strict=True):
        place[:] = array
    return torch.from_numpy(result)


@contextmanager
def taken_from(source: Callable[[int], Bytes | None]) -> Iterator[None]:
    """Within the block, `empty` first asks `source` for its bytes."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


def lend(memory: Bytes, size: int, take_back: Callable[[], object]) -> Bytes:
    """The first `size` bytes. `take_back` is called when the last array or tensor that sees them has gone."""
    # Views of a plain slice would hold `memory` itself, and let the slice go.
    lent = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(lent, take_back).atexit = False
    return lent


def _own(size: int) -> Bytes:
    if size < _REUSED_BYTES:
        return np.empty(size, np.uint8)
    for _ in range(len(_spare)):
        try:
            memory = _spare.pop()
        except IndexError:  # Another thread has taken it.
            break
        if size <= len(memory) <= 2 * size:
            return lend(memory, size, partial(_spare.append, memory))
        _spare.appendleft(memory)
    memory = np.empty(size + size // 4, np.uint8)  # Packed batches vary in size.
    return lend(memory, size, partial(_spare.append, memory))
