"""Views that take a gather apart, as `z[edge_index][0]`, `z[pairs][:, 1]` and `z[spirals].view(nodes, -1)` do.

Such a view has other rows than its cell. An op reads it as a gather of its own, along that part of the index. Backward
places the gradients of the pieces by a scatter, which `totals.scattered` then composes with the index.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.lazy import cells
from edgefuse.frontend.lazy.cells import Cell
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.row_blocks import blocks_of
from edgefuse.frontend.lazy.rows import restricted, spread
from edgefuse.frontend.lazy.tensor import Lazy, awaits_stage, columns_of, end_of, expr_of, from_expr
from edgefuse.frontend.views import NoRule
from edgefuse.graph import subsets
from edgefuse.graph.memo import recently_used
from edgefuse.ir.expressions import Expr
from edgefuse.ir.primitives import Data, Scatter, concat

JOINS = ("select_backward", "slice_backward", "stack", "cat")  # the backward of the ops that take pieces
MAX_PIECES = 4  # a smaller share of the rows is a step of a loop, which should not be lazy
_MAX_SIDE_BY_SIDE = 32
_RESHAPES = ("UnsafeViewBackward0", "ViewBackward0", "TransposeBackward0")


def is_gather(tensor: Any) -> bool:
    """Whether it is a lazy gather of wide rows to which nothing has been done yet, or a view of one."""
    if type(tensor) is not Lazy or type(leaf := tensor.cell.expr) is not Data or leaf.index is None:
        return False
    return tensor.cell.row_set.is_staged and tensor.dtype == torch.float32 and leaf.width > NARROW


def may_be_piece(tensor: Any) -> bool:
    return is_gather(tensor) or (type(tensor) is Lazy and bool(blocks_of(tensor.cell.expr)))


def with_own_rows(view: Any) -> Any:
    """A piece of a gather, or a block of joined rows, as a tensor that may only be read. Others pass through."""
    with cells.lock:
        if not (may_be_piece(view) and view.dim() >= 2 and view.numel()):
            return view
        return _as_gather(view) if is_gather(view) else _in_block(view)


def _in_block(view: Lazy) -> Lazy:
    width = view.cell.width
    for block in blocks_of(view.cell.expr):
        offset = int(view.storage_offset()) - block.start * width
        if offset >= 0 and end_of(view) <= (block.start + block.row_set.count) * width:
            return Lazy(block.cell(), view.shape, view.stride(), offset)
    return view


def _as_gather(view: Any) -> Any:
    cell = view.cell
    shape = view.shape
    strides = list(view.stride())
    at = max(range(len(shape)), key=lambda dim: strides[dim] * (shape[dim] > 1))
    count = shape[at]
    if count == cell.row_set.count or strides[at] % cell.width or not strides[at]:
        return view
    first, offset = divmod(int(view.storage_offset()), cell.width)
    last = offset + sum((shape[dim] - 1) * strides[dim] for dim in range(len(shape)) if dim != at)
    side_by_side = last // cell.width + 1
    is_matrix = len(shape) == 2 and side_by_side <= _MAX_SIDE_BY_SIDE
    is_large = count > 1 and count * side_by_side * MAX_PIECES >= cell.row_set.count
    if not (is_large and (side_by_side == 1 or is_matrix)):
        return view
    step = strides[at] // cell.width
    leaf = cell.expr

    def gathers() -> Expr:
        parts = (leaf.index.array[first + place :: step][:count] for place in range(side_by_side))
        return concat(replace(leaf, index=subsets.index_of(part)) for part in parts)

    # Ops that read the same piece get the same value, and a stage then reads its rows once.
    rows = recently_used(vars(leaf).setdefault("pieces", {}), (first, count, step, side_by_side), gathers)
    strides[at] = rows.width
    return Lazy(Cell(cell.row_set.with_count(count), rows, rows.width, cell.dtype), shape, strides, offset)


def run_of_rows(view: Lazy) -> Lazy:
    """A view of neighbouring wide rows as a tensor that may only be read, and computes no others. Raises NoRule."""
    cell = view.cell
    first, offset = divmod(int(view.storage_offset()), cell.width)
    if offset or not view.is_contiguous() or view.shape[1:].numel() != cell.width or cell.width <= NARROW:
        raise NoRule
    if not 2 <= len(view) < cell.row_set.count:
        raise NoRule
    rows = restricted(cell.row_set, cell.current(), subsets.run(first, len(view)))
    return from_expr(cell.row_set.with_count(len(view)), rows, view.shape[1:], view.dtype)


def follows_gather(node: Any) -> bool:
    """Whether a node of autograd hands its gradient to a gather."""
    while len(node.next_functions) == 1 and (node := node.next_functions[0][0]) is not None:
        if node.name() not in _RESHAPES:
            return bool(node.name() == "_GatherBackward")
    return False


def joined(name: str, args: Sequence[Any]) -> Tensor | None:
    """One of `JOINS` along the first dimension."""
    if name in ("stack", "cat"):
        gradients = [each.unsqueeze(0) if name == "stack" else each for each in args[0]]
        dim = args[1] if len(args) > 1 else 0
        shape = [sum(map(len, gradients)), *gradients[0].shape[1:]]
        start = 0
    else:
        gradient, shape, dim, start, *rest = args
        gradients = [gradient.unsqueeze(0) if name == "select_backward" else gradient]
        if rest and rest[1] != 1:
            return None
    if dim != 0 or not -shape[0] <= start < shape[0] or not all(map(_has_rows, gradients)):
        return None
    first = gradients[0].cell
    width = gradients[0].numel() // first.row_set.count
    count = math.prod(shape) // width
    row = start % shape[0] * count // shape[0]
    terms = []
    for gradient in gradients:
        row_set = gradient.cell.row_set
        if gradient.numel() != row_set.count * width or row_set.count * MAX_PIECES < count:
            return None
        rows = expr_of(row_set, gradient if len(gradient) == row_set.count else gradient[0])
        terms.append(spread(rows, subsets.run(row, row_set.count), count))
        row += row_set.count
    total = functools.reduce(operator.add, terms)
    return Lazy(Cell(first.row_set.with_count(count), total, width, torch.float32), shape)


def _has_rows(gradient: Tensor) -> bool:
    if not awaits_stage(gradient):
        return False
    count = gradient.cell.row_set.count
    has_rows = gradient.shape[:1] == (count,) or gradient.shape[:2] == (1, count)
    return has_rows and count > 1 and gradient.dtype == torch.float32 and gradient.numel() > 0


def interleaved(row_set: RowSet, gradient: Tensor) -> Expr | None:
    """The gradient of a gather as a value on its rows, if it was computed with several of them side by side."""
    if not awaits_stage(gradient):
        return None
    cell = gradient.cell
    width = gradient.shape[1:].numel()
    is_whole = gradient.is_contiguous() and gradient.numel() == cell.row_set.count * cell.width > 0
    if not (is_whole and row_set.is_staged and cell.dtype == torch.float32) or cell.width % width:
        return None
    step = cell.width // width
    if not 1 < step <= _MAX_SIDE_BY_SIDE or cell.row_set.count < 2:
        return None
    whole = cell.current()
    try:
        parts = [columns_of(cell.row_set, whole, each) for each in np.arange(cell.width).reshape(step, width)]
    except NoRule:
        return None
    runs = tuple(subsets.run(place, cell.row_set.count, step) for place in range(step))
    return Scatter(cell.row_set.count, tuple(parts), runs, row_set.count)
