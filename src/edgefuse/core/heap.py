"""Keeps glibc from handing a step's freed memory back to the system, which would zero it again for the next step.

glibc adapts two limits to the largest block that a program has freed: the size from which it maps a block by itself,
and how much free memory it keeps. A fused step frees only tensors of the nodes' size, so both would stay low.
"""

import ctypes
import os
import platform
from contextlib import ExitStack

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_HEAP_BLOCK_BYTES = 32 << 20  # the highest that glibc adapts to, where it keeps twice as much
KEPT_BYTES = 256 << 20


def keep_freed_memory(undo: ExitStack) -> None:
    """A limit that was set no longer adapts, so undoing leaves both at the highest that glibc itself chooses."""
    if platform.libc_ver()[0] == "glibc" and not _is_tuned_by_user():
        _set_limits(KEPT_BYTES)
        undo.callback(_set_limits, 2 * _MAX_HEAP_BLOCK_BYTES)


def _is_tuned_by_user() -> bool:
    limits = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TOP_PAD_")
    return any(name in os.environ for name in limits) or "glibc.malloc." in os.environ.get(
        "GLIBC_TUNABLES", ""
    )


def _set_limits(kept_bytes: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES):
        mallopt(_M_TRIM_THRESHOLD, kept_bytes)
