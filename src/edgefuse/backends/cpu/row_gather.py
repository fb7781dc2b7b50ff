"""`values[index]` for a batch's features and edge ids, where each row that is read misses the caches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory, recycling
from edgefuse.core import watch
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import Kernel

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_MIN_BYTES = 1 << 18
_MIN_PARALLEL_ROWS = 1 << 13
_LINE_WORDS = 16
_PREFETCH_LINES_AHEAD = 48
_MAX_PREFETCHED_LINES = 8  # of a row; the hardware follows a longer one by itself


def _each_row(k: Builder, values: Array, width: int, copy: Callable[[Value, Array], None]) -> None:
    """Each index is read once and checked before use, so another thread's write to it cannot cause a wild read."""
    index = k.array("index", "int64")
    count = k.integer("count")
    rows = k.integer("rows")
    lines = min(-(-width // _LINE_WORDS) + (width > 1), _MAX_PREFETCHED_LINES)
    with k.share(count) as at:
        later = values + index[(at + _PREFETCH_LINES_AHEAD // lines).at_most(count - 1)] * width
        for line in range(lines):
            (later + line * _LINE_WORDS).prefetch()
        row = index[at]
        is_inside = (row > -1) & (row < rows)
        with k.when(is_inside.equals(0)):
            k.array("outside", "int64")[0] = k.constant(1)
        copy(at, values + is_inside.select(row, 0) * width)


def _gather(k: Builder, width: int) -> None:
    def copy(at: Value, row: Array) -> None:
        out = k.array("out", "word") + at * width
        whole = width // _LINE_WORDS * _LINE_WORDS
        with k.loop(0, whole, _LINE_WORDS) as word:
            (out + word).store((row + word).load(_LINE_WORDS, _LINE_WORDS), _LINE_WORDS)
        if rest := width - whole:
            (out + whole).store((row + whole).load(_LINE_WORDS, rest), rest)

    _each_row(k, k.array("values", "word"), width, copy)


def _widen(k: Builder) -> None:
    def copy(at: Value, row: Array) -> None:
        k.array("out", "int64")[at] = row[0]

    _each_row(k, k.array("values", "int32"), 1, copy)


def _launch(kernel: Kernel, values: Tensor | np.ndarray, index: np.ndarray, out: Tensor) -> Tensor:
    index = np.ascontiguousarray(index, np.int64)
    outside = np.array([len(index) and not len(values)], np.int64)  # set if an index is out of range
    arguments = {"index": address(index), "count": len(index), "rows": len(values), "out": out.data_ptr()}
    arguments["values"] = values.data_ptr() if isinstance(values, Tensor) else address(values)
    if not outside[0]:
        is_parallel = len(index) >= _MIN_PARALLEL_ROWS or out.nbytes > _MIN_BYTES
        kernel.share(is_parallel, arguments | {"outside": address(outside)})
    if outside[0]:
        raise IndexError(f"an index is out of range for {len(values)} rows")
    return out


def _row_bytes(values: Tensor | np.ndarray) -> int:
    return math.prod(values.shape[1:]) * values.itemsize


def is_worthwhile(values: Tensor | np.ndarray, rows: int) -> bool:
    return values.ndim > 0 and _row_bytes(values) % 4 == 0 and rows * _row_bytes(values) >= _MIN_BYTES


@watch.point("gather")
def gather(values: Tensor | np.ndarray, index: np.ndarray) -> Tensor:
    """Rows of contiguous values, each a multiple of four bytes long. Raises IndexError."""
    dtype = values.dtype if isinstance(values, Tensor) else torch.from_numpy(np.empty(0, values.dtype)).dtype
    out = recycling.empty((len(index), *values.shape[1:]), dtype)
    return _launch(compiled(_gather, _row_bytes(values) // 4), values, index, out)


@watch.point("gather")
def widening_gather(values: Tensor, index: np.ndarray) -> Tensor:
    """Entries of an int32 vector, as int64. Raises IndexError."""
    return _launch(compiled(_widen), values.contiguous(), index, memory.empty((len(index),), torch.int64))
