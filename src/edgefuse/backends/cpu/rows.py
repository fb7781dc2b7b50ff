"""Copies chosen rows of a tensor, and adds rows into chosen ones. The caller owns the index and has checked it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.backends.cpu.lowering import native_lanes, spans
from edgefuse.core.errors import CompileError
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_MIN_KERNEL_ELEMENTS = 1 << 16
_MAX_KERNEL_WIDTH = 1024


def empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return memory.result(shape, like.dtype) if like.is_cpu else like.new_empty(shape)


def take(x: Tensor, index: Tensor | None, out: Tensor | None = None) -> Tensor:
    """A contiguous copy of x[index], or of all rows."""
    if out is None:
        out = empty((len(x if index is None else index), *x.shape[1:]), x)
    return out.copy_(x) if index is None else torch.index_select(x, 0, index.to(x.device), out=out)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat` of flat, contiguous parts, with no copy where they follow each other in one storage."""
    filled = [part for part in parts if len(part)] or parts[:1]
    first = filled[0]
    size = sum(map(len, filled))
    is_one_storage = len({part.untyped_storage().data_ptr() for part in filled}) == 1
    if is_one_storage and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in itertools.pairwise(filled)):
        return first.as_strided((size,), (1,))
    return torch.cat(list(filled), out=empty((size,), first))


def _add(k: Builder, dtype: str, width: int) -> None:
    into = k.array("into", dtype)
    rows = k.array("rows", dtype)
    index = k.array("index", "int64")
    with k.loop(0, k.integer("count")) as row:
        target = into + index[row] * k.integer("stride")
        for span in spans(width, native_lanes(k.target, dtype)):
            total = target + span.offset
            addend = rows + row * width + span.offset
            total.store(total.load(span.lanes, span.count) + addend.load(span.lanes, span.count), span.count)


def add(into: Tensor, index: Tensor | None, rows: Tensor) -> None:
    """into[index] += rows, in order. Torch's `index_add_` pays for a call on each row."""
    if index is None:
        into += rows
        return
    if _suits_kernel(into, rows):
        assert index.dtype == torch.int64 and index.is_contiguous()
        assert rows.shape == (len(index), *into.shape[1:])
        arguments = {"into": into.data_ptr(), "rows": rows.data_ptr(), "index": index.data_ptr()}
        with contextlib.suppress(CompileError):
            kernel = compiled(_add, str(rows.dtype).removeprefix("torch."), rows.shape[1:].numel())
            kernel.launch(1, arguments | {"count": len(index), "stride": into.stride(0)})
            return
    into.index_add_(0, index.to(into.device), rows)


def _suits_kernel(into: Tensor, rows: Tensor) -> bool:
    if not rows.is_cpu or rows.numel() < _MIN_KERNEL_ELEMENTS or rows.shape[1:].numel() > _MAX_KERNEL_WIDTH:
        return False
    is_contiguous = rows.is_contiguous() and into[0].is_contiguous()
    return is_contiguous and rows.dtype == into.dtype in (torch.float32, torch.float64)
