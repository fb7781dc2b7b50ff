"""Lazy rows whose features are not last in memory, as in [batch, channels, points, neighbours].

Such a tensor has stock's strides, but the copy that would put its elements there is deferred. It is made only if an op
reads that memory. The rules of `channels.py` read the rows behind it instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.frontend.lazy.cells import Cell
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.tensor import Lazy, awaits_stage, readable
from edgefuse.graph import subsets
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Expr
from edgefuse.ir.primitives import KernelResult
from edgefuse.runtime.torch_state import unwatched


class _Axis(NamedTuple):
    """Neighbouring dimensions of a copy, which are neighbours in its source too."""

    size: int
    step: int
    source_step: int


@dataclass(frozen=True)
class _Copy:
    """What a `KernelResult` computes its rows from."""

    row_set: RowSet
    source: Expr
    axes: tuple[_Axis, ...]  # the innermost first
    width: int

    def cell(self) -> Cell:
        """A new one, so that a write to it does not reach the source."""
        return Cell(self.row_set, self.source, self.source.width, torch.float32)

    def values(self) -> list[Expr]:
        return [self.source]

    def rows(self, subset: RowIndex | None) -> Tensor:
        sizes, _, steps = zip(*reversed(self.axes), strict=True)
        with unwatched():
            source = self.cell().store()
            whole = memory.empty((source.numel() // self.width, self.width), torch.float32)
            whole.view(sizes).copy_(source.as_strided(sizes, steps))
            return whole if subset is None else subsets.taken(whole, subset)

    def source_step(self, size: int, step: int) -> int | None:
        """For a dimension of a view. It is None if that spans several axes, or cuts one unevenly."""
        for axis in self.axes:
            if step % axis.step == 0 and (axis.size * axis.step) % (size * step) == 0:
                return step // axis.step * axis.source_step
        return None


def _copy_in(cell: Cell) -> _Copy | None:
    expr = cell.expr
    return expr.call if type(expr) is KernelResult and type(expr.call) is _Copy else None


def is_deferred_copy(tensor: object) -> bool:
    return type(tensor) is Lazy and _copy_in(tensor.cell) is not None


def memory_order(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost. Those of size 1 come first."""
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] > 1, -strides[dim]))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    sizes = [shape[dim] for dim in order]
    return [math.prod(sizes[order.index(dim) + 1 :]) for dim in range(len(shape))]


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return dense_strides(shape, range(len(shape)))


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def _is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    wanted = dense_strides(shape, order)
    return all(size == 1 or one == other for size, one, other in zip(shape, strides, wanted, strict=True))


def rows_order(tensor: object) -> list[int] | None:
    """The order of dimensions in which a lazy float32 tensor is whole rows, with the features in the last. Or None."""
    if not (awaits_stage(tensor) and tensor.dtype == torch.float32 and tensor.dim() > 2):
        return None
    cell = tensor.cell
    shape = tensor.shape
    strides = tensor.stride()
    order = memory_order(strides, shape)
    if tensor.numel() != cell.row_set.count * cell.width or not _is_dense(shape, strides, order):
        return None
    width = cell.width
    if copy := _copy_in(cell):
        steps = [copy.source_step(*each) if each[0] > 1 else 0 for each in zip(shape, strides, strict=True)]
        if None in steps:
            return None
        order = memory_order(steps, shape)  # type: ignore[arg-type]
        width = copy.source.width
    return order if shape[order[-1]] == width > 1 else None


def as_rows(tensor: Lazy, order: Sequence[int]) -> Lazy:
    """`tensor.permute(order)`, for its `rows_order`. It is contiguous, and of a deferred copy it is no view."""
    copy = _copy_in(tensor.cell)
    return Lazy(copy.cell() if copy else tensor.cell, [tensor.shape[dim] for dim in order])


def from_rows_in(order: Sequence[int], rows: Tensor, strides: Sequence[int]) -> Tensor:
    """Undoes `as_rows`: an equal tensor with these dense strides, which shares no memory with `rows`."""
    back = inverse(order)
    shape = [rows.shape[at] for at in back]
    if not (isinstance(rows, Lazy) and rows_order(rows) and rows.is_contiguous() and not _copy_in(rows.cell)):
        real = readable(rows) if isinstance(rows, Lazy) else rows
        out = memory.empty((rows.numel(),), rows.dtype).as_strided(shape, strides)
        return out.copy_(real.permute(back)).detach()  # so that it is no view
    row_set = rows.cell.row_set
    row_set.is_staged = True
    source = rows.cell.current()
    if _is_dense(shape, strides, order):
        return Lazy(Cell(row_set, source, source.width, torch.float32), shape, strides)
    in_memory = [dim for dim in memory_order(strides, shape) if shape[dim] > 1]
    source_steps = dense_strides(shape, order)
    axes: list[_Axis] = []
    for dim in reversed(in_memory):
        if axes and source_steps[dim] == axes[-1].size * axes[-1].source_step:
            axes[-1] = axes[-1]._replace(size=axes[-1].size * shape[dim])
        else:
            axes.append(_Axis(shape[dim], strides[dim], source_steps[dim]))
    width = shape[in_memory[-1]]
    value = KernelResult(_Copy(row_set, source, tuple(axes), width), width, source.depth)
    cell = Cell(row_set.with_count(rows.numel() // width), value, width, torch.float32)
    return Lazy(cell, shape, strides)
