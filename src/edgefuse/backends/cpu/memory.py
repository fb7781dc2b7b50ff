"""Results and scratch space. On large, sparse graphs, page faults cost more than the arithmetic."""

import ctypes
import functools
import mmap
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.layouts import address

_HUGE_PAGE = 2 << 20
_KEPT_SCRATCH = 32 << 20
_scratch = threading.local()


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


def scratch(nbytes: int) -> tuple[np.ndarray, int]:
    """A buffer for this thread's current call, and its first address on a cache line."""
    buffer = getattr(_scratch, "buffer", None)
    if buffer is None or buffer.nbytes < nbytes + 64:
        buffer = np.empty(nbytes + 64, np.uint8)
        if nbytes <= _KEPT_SCRATCH:
            _scratch.buffer = buffer
    return buffer, -(-address(buffer) // 64) * 64
