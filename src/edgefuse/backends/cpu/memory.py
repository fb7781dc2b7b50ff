"""Results and scratch space. On large, sparse graphs, page faults cost more than the arithmetic."""

import ctypes
import functools
import math
import mmap
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals, process
from edgefuse.graph.layouts import address

_HUGE_PAGE = 2 << 20
FEWEST_RECYCLED = 4 << 20  # the allocator recycles smaller blocks by itself
_MOST_RESULTS = 10
_STREAMED = 16 << 20
_KEPT_SCRATCH = 32 << 20
_scratch, _latest = threading.local(), threading.local()


@functools.cache
def _madvise() -> Any:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An ordinary tensor, on huge pages where the system grants them."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= 2 * _HUGE_PAGE and _madvise():
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise()(start, length, mmap.MADV_HUGEPAGE)  # a refusal only costs time
    return tensor


@dataclass(frozen=True, eq=False)
class _Buffer:
    storage: torch.UntypedStorage
    address: int
    nbytes: int

    def holders(self) -> tuple[int, int, int]:
        """Tensors and arrays on it, references to the storage object, and weak ones."""
        in_torch = internals.storage_use_count(self.storage._cdata)
        return in_torch, sys.getrefcount(self.storage), weakref.getweakrefcount(self.storage)

    def is_as_allocated(self) -> bool:
        storage = self.storage  # its user may have resized it, or shared it with another process
        unmoved = (storage.data_ptr(), storage.nbytes()) == (self.address, self.nbytes)
        return unmoved and storage.resizable() and not storage.is_shared()


@functools.cache
def _no_holders() -> tuple[int, int, int]:
    buffer = _Buffer(torch.empty(1, device="cpu").untyped_storage(), 0, 0)
    return buffer.holders()


class Results:
    """The memory of the last few large results, used again once nothing else can reach it.

    The graph that a thread used last holds all of that thread's, so that many graphs cost no more than one.
    The system zeroes every fresh page, which takes as long as a product on a graph with short rows.
    """

    def __init__(self, edges: int, *rows: int) -> None:
        self.rows, degree = rows, edges / max(*rows, 1)
        # Stock's messages alone are as large as `degree` results, so this stays below its peak.
        self._most = int(min(max(2, degree * 2 / 3), _MOST_RESULTS))
        self._buffers: list[_Buffer] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes, previous = math.prod(shape) * dtype.itemsize, _latest_results()
        if previous is not self:
            _latest.results = weakref.ref(self)
            if previous is not None:
                with process.lock:
                    self._buffers, previous._buffers = (self._buffers + previous._buffers)[-self._most :], []
        if nbytes < FEWEST_RECYCLED or internals.RECYCLING.obstacle:
            return empty(shape, dtype)
        with process.lock:
            free = [buffer for buffer in self._buffers if buffer.holders() == _no_holders()]
            found = next((b for b in free if b.nbytes == nbytes and b.is_as_allocated()), None)
            surplus = len(self._buffers) >= self._most
            leaving = found or (
                next(iter(free or self._buffers)) if surplus else None
            )  # before more is taken
            self._buffers = [buffer for buffer in self._buffers if buffer is not leaving]
            del free, leaving
            if found is None:
                tensor = empty(shape, dtype)
                found = _Buffer(tensor.untyped_storage(), tensor.data_ptr(), nbytes)
            else:
                tensor = torch.empty(0, dtype=dtype, device="cpu").set_(found.storage).resize_(shape)
            self._buffers.append(found)
            return tensor

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)


def _latest_results() -> Results | None:
    return getattr(_latest, "results", lambda: None)()


def result(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For a dense step between sparse ones: memory of the graph that this thread used last, if it has these rows."""
    results = _latest_results()
    return results.empty(shape, dtype) if results and shape[0] in results.rows else empty(shape, dtype)


def is_streamed(out: Tensor) -> bool:
    """Whether to write it past the caches, which it would leave before it is read."""
    return out.nbytes >= _STREAMED and not out.data_ptr() % (16 * out.element_size())


def scratch(nbytes: int) -> tuple[np.ndarray, int]:
    """A buffer for this thread's current call, and its first address on a cache line."""
    buffer = getattr(_scratch, "buffer", None)
    if buffer is None or buffer.nbytes < nbytes + 64:
        buffer = np.empty(nbytes + 64, np.uint8)
        if nbytes <= _KEPT_SCRATCH:
            _scratch.buffer = buffer
    return buffer, -(-address(buffer) // 64) * 64
