"""Allocates the CPU kernels' results and scratch space. On large graphs, page faults outweigh the arithmetic."""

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

_HUGE_PAGE_BYTES = 2 << 20
MIN_RECYCLED_BYTES = 4 << 20  # the allocator recycles smaller blocks by itself
_MAX_POOLED_RESULTS = 10
_MIN_STREAMED_BYTES = 16 << 20
_MAX_KEPT_SCRATCH_BYTES = 32 << 20
_this_thread = threading.local()  # holds its `scratch`, and weakly the `results` that it used last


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
    if tensor.nbytes >= 2 * _HUGE_PAGE_BYTES and _madvise():
        start = -(-tensor.data_ptr() // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
        _madvise()(start, length, mmap.MADV_HUGEPAGE)  # a refusal only costs time
    return tensor


@dataclass(frozen=True, eq=False)
class _Buffer:
    storage: torch.UntypedStorage
    address: int
    nbytes: int

    def references(self) -> tuple[int, int, int]:
        """From torch's tensors and arrays, from Python, and weak ones."""
        in_torch = internals.storage_use_count(self.storage._cdata)
        return in_torch, sys.getrefcount(self.storage), weakref.getweakrefcount(self.storage)

    def is_as_allocated(self) -> bool:
        storage = self.storage  # its user may have resized it, or shared it with another process
        unmoved = (storage.data_ptr(), storage.nbytes()) == (self.address, self.nbytes)
        return unmoved and storage.resizable() and not storage.is_shared()


@functools.cache
def _references_when_unused() -> tuple[int, int, int]:
    buffer = _Buffer(torch.empty(1, device="cpu").untyped_storage(), 0, 0)
    return buffer.references()


class Results:
    """A pool of the last few large results' buffers. A buffer is reused once nothing else refers to it.

    Each graph has a pool, but a thread's buffers move to the one it used last, so many graphs cost no more than one.
    The system zeroes every fresh page, which takes as long as a product on a graph with short rows.
    """

    def __init__(self, edges: int, *rows: int) -> None:
        self.rows = rows
        degree = edges / max((*rows, 1))
        # Stock's messages alone are as large as `degree` results, so this stays below its peak.
        self._capacity = int(min(max(2, degree * 2 / 3), _MAX_POOLED_RESULTS))
        self._buffers: list[_Buffer] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        previous = _latest_results()
        if previous is not self:
            _this_thread.results = weakref.ref(self)
            if previous is not None:
                with process.lock:
                    self._buffers = (self._buffers + previous._buffers)[-self._capacity :]
                    previous._buffers = []
        if nbytes < MIN_RECYCLED_BYTES or internals.RECYCLING.obstacle:
            return empty(shape, dtype)
        with process.lock:
            free = [buffer for buffer in self._buffers if buffer.references() == _references_when_unused()]
            found = next((b for b in free if b.nbytes == nbytes and b.is_as_allocated()), None)
            if found is not None:
                self._buffers.remove(found)
            elif len(self._buffers) >= self._capacity:
                self._buffers.remove((free or self._buffers)[0])
            del free  # so that an evicted buffer is released before the next is allocated
            if found is None:
                tensor = empty(shape, dtype)
                found = _Buffer(tensor.untyped_storage(), tensor.data_ptr(), nbytes)
            else:
                tensor = torch.empty(0, dtype=dtype, device="cpu").set_(found.storage, 0, shape)  # type: ignore[call-overload]
            self._buffers.append(found)
            return tensor

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)


def _latest_results() -> Results | None:
    return getattr(_this_thread, "results", lambda: None)()


def result(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For a dense step between sparse ones: memory of the graph that this thread used last, if it has these rows."""
    results = _latest_results()
    return results.empty(shape, dtype) if results and shape[0] in results.rows else empty(shape, dtype)


def has_results_for(rows: int) -> bool:
    results = _latest_results()
    return results is not None and rows in results.rows


def is_streamed(out: Tensor) -> bool:
    """Whether to write it with non-temporal stores, since it would leave the caches before it is read."""
    return out.nbytes >= _MIN_STREAMED_BYTES and not out.data_ptr() % (16 * out.element_size())


def scratch(nbytes: int) -> tuple[np.ndarray, int]:
    """A buffer for this thread's current call, and its first address on a cache line."""
    kept = getattr(_this_thread, "scratch", None)
    if kept is None or kept[0].nbytes < nbytes + 64:
        buffer = np.empty(nbytes + 64, np.uint8)
        kept = (buffer, -(-address(buffer) // 64) * 64)
        if nbytes <= _MAX_KEPT_SCRATCH_BYTES:
            _this_thread.scratch = kept
    return kept
