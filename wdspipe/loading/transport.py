"""Deliveries from a worker to the trainer.

torch gives every tensor fresh shared memory, which for a batch of images costs more than decoding them. Here large
arrays lie in reused *slots*, which the trainer takes over without copying, and holds for as long as it likes. Where
there are none (macOS), or `ulimit -f` bounds files, everything goes through the workers' queue.

The slots are one sparse file, mapped by both. The file has no name: it needs no room in /dev/shm, and a killed job
leaves nothing behind. A table at its start says how each slot stands:

    FREE --its worker sends it--> SENT --the trainer takes it--> HELD --its last tensor goes--> FREE
"""

import ctypes
import io
import mmap
import os
import pickle
import select
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import chain
from multiprocessing.reduction import DupFd
from resource import RLIM_INFINITY, RLIMIT_FSIZE, getrlimit
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from wdspipe.media.memory import Bytes, lend, taken_from

HAS_SLOTS = hasattr(ctypes.CDLL(None), "memfd_create")
"""The C library is asked, since conda's Python lacks `os.memfd_create` even where the system has it."""

_LEAST_BYTES = 1 << 14
_FREE, _SENT, _HELD = range(3)
_SLOTS = 1 << 14  # Well within the 65,530 mappings that Linux allows a process.
_SLOT_BYTES = 1 << 38  # A slot takes only what was written to it.
_IDLE_TAKES = 1024
_HUGE_PAGE, _MADV_COLLAPSE = 2 << 20, 25
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it needs.


class Parcel(NamedTuple):
    """A pickle, and the slot and size of each array that was left out of it."""

    pickled: bytes
    arrays: list[tuple[int, int]]


class Channel:
    """The trainer's end. It must outlive the workers that have its `lender`."""

    def __init__(self) -> None:
        is_bounded = getrlimit(RLIMIT_FSIZE)[0] != RLIM_INFINITY
        self._file = SlotFile() if HAS_SLOTS and not is_bounded else None
        if self._file:
            self._borrower = Borrower(self._file)
            weakref.finalize(self, self._borrower.close).atexit = False

    def lender(self) -> "Lender | None":
        """The workers' end, if there are slots."""
        return Lender(self._file) if self._file else None

    def unpack(self, parcel: Parcel) -> Any:
        return pickle.loads(parcel.pickled, buffers=[self._borrower.take(*array) for array in parcel.arrays])


def pack(make: Callable[[], Any], lender: "Lender | None") -> Parcel:
    """What `make` gives. The arrays that it gets from `memory.empty` are not copied."""
    if lender is None:
        return Parcel(dumps(make()), [])
    arrays = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if (slot := lender.send(data)) is not None:
            arrays.append((slot, len(data)))
        return slot is None

    with taken_from(lender.take):
        value = make()
    return Parcel(dumps(value, keep_in_band), arrays)


def dumps(value: Any, keep_in_band: Any = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=keep_in_band).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            try:
                array = value.numpy()
            except (TypeError, RuntimeError):  # Types that NumPy lacks go torch's own way.
                return NotImplemented
            if array.nbytes < _LEAST_BYTES and array.flags.c_contiguous:  # A batch has many groups of boxes.
                return _small_tensor, (array.shape, array.dtype.char, bytearray(array.tobytes()))
            # With its axes in the order of memory, an array that was only transposed needs no copy.
            order = np.argsort([-stride for stride in array.strides], kind="stable")
            return _large_tensor, (np.asarray(array.transpose(order), order="C"), np.argsort(order).tolist())
        return NotImplemented


def _large_tensor(array: NDArray[Any], axes: list[int]) -> torch.Tensor:
    return torch.from_numpy(array.transpose(axes))


def _small_tensor(shape: tuple[int, ...], dtype: str, data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


class SlotFile:
    """The file as one process sees it. It can be handed to a process that is being started."""

    def __init__(self, inherited: Any = None) -> None:
        self._file: int = _libc().memfd_create(b"wdspipe", _CLOSE_ON_EXEC) if inherited is None else inherited.detach()
        if self._file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self._file).atexit = False
        os.ftruncate(self._file, (_SLOTS + 1) * _SLOT_BYTES)
        self.states = mmap.mmap(self._file, _SLOTS)
        self._mapped: dict[int, Bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SlotFile, (DupFd(self._file),)

    def memory(self, slot: int, size: int) -> Bytes:
        """At least `size` bytes of a slot. The mapping is kept, as touching a new one costs a fault for each page."""
        if len(self._mapped.get(slot, ())) < size:
            # Python's own mmap would hold a descriptor for each, and a process may have only a thousand.
            length, access = _capacity(size), mmap.PROT_READ | mmap.PROT_WRITE
            address = _libc().mmap(None, length, access, mmap.MAP_SHARED, self._file, (slot + 1) * _SLOT_BYTES)
            if address == -1:
                raise MemoryError(f"{length:,} bytes cannot be mapped: {os.strerror(ctypes.get_errno())}")
            mapping = (ctypes.c_uint8 * length).from_address(address)
            weakref.finalize(mapping, _libc().munmap, address, length).atexit = False
            self._mapped[slot] = np.frombuffer(memoryview(mapping), np.uint8)
        return self._mapped[slot]

    def clear(self, first: int, count: int = 1) -> None:
        """Give the memory of these slots back to the system."""
        _libc().fallocate(self._file, _PUNCH_HOLE, (first + 1) * _SLOT_BYTES, count * _SLOT_BYTES)


class Lender:
    """A worker's share of the slots. They are sorted by size, so that a small array holds no large one's memory."""

    def __init__(self, file: SlotFile) -> None:
        self._file = file
        self._by_capacity: defaultdict[int, list[int]] = defaultdict(list)
        self._in_use: dict[int, int] = {}  # The slots that arrays of this process see, and their addresses.
        self._last_taken: dict[int, int] = {}
        self._huge_bytes: dict[int, int] = {}
        self._takes = 0

    def take(self, size: int) -> Bytes | None:
        """Memory that can be sent. None for a small array, and when the trainer keeps every slot."""
        if size < _LEAST_BYTES:
            return None
        if (slot := self._free_slot(_capacity(size))) is None:
            return None
        self._takes += 1
        self._last_taken[slot] = self._takes
        memory = self._file.memory(slot, size)
        self._in_use[slot] = memory.ctypes.data
        if size >= _HUGE_PAGE and size > (reached := self._huge_bytes.get(slot, 0)):
            self._huge_bytes[slot] = end = size + -size % _HUGE_PAGE
            _ask_for_huge_pages(memory[reached:end])
        if self._takes % _IDLE_TAKES == 0:
            self._clear_idle()
        return lend(memory, size, partial(self._in_use.pop, slot))

    def send(self, data: Bytes) -> int | None:
        """The slot in which the trainer will find these bytes. They are copied there, unless they came from `take`."""
        slot = self._unsent_slot(data)
        if slot is None:
            if (copy := self.take(len(data))) is None:
                return None
            copy[:] = data
            return self.send(copy)
        self._file.states[slot] = _SENT
        return slot

    def recall(self) -> None:
        """Take back what was sent, now that the trainer has dropped it unread."""
        for slot in self._last_taken:
            if self._file.states[slot] == _SENT:
                self._file.states[slot] = _FREE

    @cached_property
    def _unused(self) -> Iterator[int]:
        """Each worker has a copy of the lender, and takes every n-th slot."""
        worker = get_worker_info()
        return iter(range(worker.id, _SLOTS, worker.num_workers) if worker else range(_SLOTS))

    def _free_slot(self, capacity: int) -> int | None:
        """Batches vary in size, so one that is twice as large will do, and one of half the size may grow."""
        alike, larger, smaller = (self._by_capacity[each] for each in (capacity, 2 * capacity, capacity // 2))
        if (slot := next(filter(self._is_free, chain(alike, larger)), None)) is not None:
            return slot
        if (slot := next(filter(self._is_free, smaller), None)) is not None:
            smaller.remove(slot)
        elif (slot := next(self._unused, None)) is None:
            return None
        alike.append(slot)
        return slot

    def _unsent_slot(self, data: Bytes) -> int | None:
        address = data.ctypes.data
        found = (slot for slot, start in self._in_use.copy().items() if start == address)
        return next((slot for slot in found if self._file.states[slot] == _FREE), None)

    def _is_free(self, slot: int) -> bool:
        return self._file.states[slot] == _FREE and slot not in self._in_use

    def _clear_idle(self) -> None:
        """Or a trainer that once kept many batches would pay for them for ever."""
        for slot, taken in list(self._last_taken.items()):
            if self._takes - taken >= _IDLE_TAKES and self._is_free(slot):
                self._file.clear(slot)
                del self._last_taken[slot]
                self._huge_bytes.pop(slot, None)


class Borrower:
    """The trainer's side. A slot goes back once no tensor sees it, here or in a process forked while it was held."""

    _all: ClassVar["weakref.WeakSet[Borrower]"] = weakref.WeakSet()

    def __init__(self, file: SlotFile) -> None:
        self._file = file
        self._process = os.getpid()
        self._held: dict[int, list[_Fork]] = {}
        self._awaiting_forks: deque[int] = deque()
        self._is_closed = False
        self._all.add(self)

    def take(self, slot: int, size: int) -> Bytes:
        for _ in range(len(self._awaiting_forks)):
            self._give_back(self._awaiting_forks.popleft())
        self._file.states[slot], self._held[slot] = _HELD, []
        return lend(self._file.memory(slot, size), size, partial(self._give_back, slot))

    def close(self) -> None:
        """The workers have ended, so a batch that is kept must hold no memory but its own."""
        if os.getpid() != self._process:
            return
        self._is_closed, first = True, 0
        for held in [*sorted(self._held), _SLOTS]:
            self._file.clear(first, held - first)
            first = held + 1

    def _give_back(self, slot: int) -> None:
        if os.getpid() != self._process:
            return
        if not all(fork.has_ended() for fork in self._held[slot]):
            self._awaiting_forks.append(slot)
            return
        del self._held[slot]
        if self._is_closed:
            self._file.clear(slot)
        self._file.states[slot] = _FREE


class _Fork:
    """A forked child sees its parent's batches, until it ends and so closes its end of a pipe."""

    _beginning: ClassVar[list[int]] = []

    def __init__(self) -> None:
        ours, theirs = os.pipe()
        weakref.finalize(self, os.close, ours)
        self._ours = ours
        self._beginning.append(theirs)

    def has_ended(self) -> bool:
        watch = select.poll()
        watch.register(self._ours)
        return bool(watch.poll(0))

    @classmethod
    def before(cls) -> None:
        if held := [forks for borrower in list(Borrower._all) for forks in list(borrower._held.values())]:
            fork = cls()
            for forks in held:
                forks[:] = [*(earlier for earlier in forks if not earlier.has_ended()), fork]

    @classmethod
    def after_in_parent(cls) -> None:
        while cls._beginning:
            os.close(cls._beginning.pop())


os.register_at_fork(before=_Fork.before, after_in_parent=_Fork.after_in_parent, after_in_child=_Fork._beginning.clear)


def _capacity(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _ask_for_huge_pages(fresh: Bytes) -> None:
    """Small pages cost nine times as much to set up and to free. Linux before 6.1 declines, which does no harm."""
    fresh[::_HUGE_PAGE] = 0  # It passes over stretches that are all hole.
    _libc().madvise(fresh.ctypes.data, len(fresh), _MADV_COLLAPSE)


@cache
def _libc() -> ctypes.CDLL:
    libc, number, wide = ctypes.CDLL(None, use_errno=True), ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes, libc.mmap.restype = (ctypes.c_void_p, wide, number, number, number, wide), wide
    libc.munmap.argtypes = ctypes.c_void_p, wide
    libc.madvise.argtypes = ctypes.c_void_p, wide, number
    libc.fallocate.argtypes = number, number, wide, wide
    return libc
