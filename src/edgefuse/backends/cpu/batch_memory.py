"""A buffer pool for `row_gather`. The system zeroes each fresh page, which takes longer than filling it.

A batch's memory returns to a pool when its last tensor goes. Only batches keep the pool alive, so it goes with the
last of them. Unlike `memory.Results`, it serves sizes that differ a little from one batch to the next.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory

_MAX_SPARE_BUFFERS = 4
_HEADROOM_RATIO = 1.125  # for a larger batch; pages that none reaches cost nothing
_MAX_OVERSIZE_RATIO = 1.5

# A deque's methods are atomic, so a finaliser may run on any thread and in the middle of `empty`.
_pool: weakref.ref[deque[np.ndarray]] = weakref.ref(deque())


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor whose storage has exactly its size, and cannot grow."""
    global _pool
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < memory.MIN_RECYCLED_BYTES:
        return memory.empty(shape, dtype)
    if (spare := _pool()) is None:
        spare = deque(maxlen=_MAX_SPARE_BUFFERS)
        _pool = weakref.ref(spare)
    buffer = _take(spare, nbytes)
    if buffer is None:
        buffer = memory.empty((int(nbytes * _HEADROOM_RATIO),), torch.uint8).numpy()
    lent = buffer[:nbytes]
    weakref.finalize(lent, spare.append, buffer).atexit = False
    storage = torch.from_numpy(lent).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload]


def _take(spare: deque[np.ndarray], nbytes: int) -> np.ndarray | None:
    for _ in range(len(spare)):
        try:
            buffer = spare.popleft()
        except IndexError:  # another thread took it
            break
        if nbytes <= len(buffer) <= nbytes * _MAX_OVERSIZE_RATIO:
            return buffer
        spare.append(buffer)
    return None
