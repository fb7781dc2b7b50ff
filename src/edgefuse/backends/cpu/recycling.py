"""Recycles memory whose size differs a little from one step to the next, as that of sampled batches does.

The system zeroes each fresh page, which takes longer than filling it. So a buffer returns to a pool when its last
tensor goes. The pool lasts only while it has lent a buffer, or someone holds it. `memory.Results` serves exact sizes.
"""

import itertools
import math
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory

_HEADROOM_RATIO = 1.125  # for a larger batch; pages that none reaches cost nothing
_MAX_OVERSIZE_RATIO = 1.5
_MAX_SPARE_BUFFERS = 32
_MAX_IDLE_REQUESTS = 128


class _Spare(NamedTuple):
    buffer: np.ndarray
    lent_at: int  # the number of the request that it last served


# A deque's methods are atomic, so a finaliser may run on any thread and in the middle of `empty`.
_pool: weakref.ref[deque[_Spare]] = weakref.ref(deque())
_requests = itertools.count()
_kept: dict[int, tuple[weakref.ref[object], deque[_Spare]]] = {}  # by its owners' identities


def pool() -> deque[_Spare]:
    """While anyone holds it, `temporary` recycles."""
    global _pool
    if (spares := _pool()) is None:
        spares = deque(maxlen=_MAX_SPARE_BUFFERS)
        _pool = weakref.ref(spares)
    return spares


def keep_while_alive(owner: object) -> None:
    """Then the memory of one step serves the next, until the owner goes or `release` is called."""
    if (key := id(owner)) not in _kept:
        _kept[key] = weakref.ref(owner, lambda _: _kept.pop(key, None)), pool()


def release() -> None:
    _kept.clear()


def empty(shape: tuple[int, ...], dtype: torch.dtype, min_bytes: int = memory.MIN_RECYCLED_BYTES) -> Tensor:
    """A tensor whose storage has exactly its size. A large one cannot grow."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < min_bytes:
        return memory.empty(shape, dtype)
    spares = pool()
    now = next(_requests)
    buffer = _take(spares, nbytes, now)
    if buffer is None:
        buffer = memory.empty((int(nbytes * _HEADROOM_RATIO),), torch.uint8).numpy()
    lent = buffer[:nbytes]
    weakref.finalize(lent, spares.append, _Spare(buffer, now)).atexit = False
    storage = torch.from_numpy(lent).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload]


def _take(spares: deque[_Spare], nbytes: int, now: int) -> np.ndarray | None:
    """The smallest buffer that fits. Those that have long been idle are freed, and so is one that was outgrown."""
    found = []
    for _ in range(len(spares)):
        try:
            found.append(spares.popleft())
        except IndexError:  # another thread took it
            break
    found.sort(key=lambda spare: len(spare.buffer))
    at = sum(len(spare.buffer) < nbytes for spare in found)
    best = None
    if at < len(found) and len(found[at].buffer) <= nbytes * _MAX_OVERSIZE_RATIO:
        best = found.pop(at).buffer
    elif at and len(found[at - 1].buffer) * _HEADROOM_RATIO >= nbytes:
        del found[at - 1]
    spares.extend(spare for spare in found if now - spare.lent_at <= _MAX_IDLE_REQUESTS)
    return best


def temporary(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For a value that the program gets only as a copy, if `is_lent`."""
    if _pool() is None or memory.has_results_for(shape[0]):
        return memory.result(shape, dtype)
    return empty(shape, dtype)


def is_lent(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().resizable()
