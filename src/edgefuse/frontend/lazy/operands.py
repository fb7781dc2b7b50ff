"""What the rules for lazy tensors share: from an op's tensors to values of the IR, and from a value to its result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.lazy.cells import Cell
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.rows import total_of
from edgefuse.frontend.lazy.snapshots import shared_leaf
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, from_expr, is_deferred, readable
from edgefuse.frontend.views import NoRule
from edgefuse.ir.expressions import Apply, Domain, Expr, FeatureSum, Round
from edgefuse.ir.primitives import ColumnSum, Data
from edgefuse.passes.columns import column, take
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import holds_plain_values


def rounded(expr: Expr, dtype: torch.dtype) -> Expr:
    """`expr` as a tensor of `dtype` would hold it. A bool is 0 or 1."""
    name = DTYPES.get(dtype)
    expr = expr.materialised or expr
    if name is None or name == (expr.dtype if isinstance(expr, Data) else expr.rounded_to):
        return expr
    if name == "float32" == expr.dtype:
        return expr
    if isinstance(expr, Apply | FeatureSum) and expr.rounded_to is None:
        return replace(expr, rounded_to=name)
    if isinstance(expr, Data) and expr.domain is not Domain.EDGE:
        return replace(expr, values=expr.values.to(dtype))
    return Round(expr, name)


def operand(row_set: RowSet, tensor: Tensor, shape: tuple[int, ...]) -> Expr:
    """`tensor`, broadcast to `shape`."""
    if tensor.dim() == len(shape) and len(tensor) == shape[0]:
        return expr_of(row_set, tensor, shape[1:])
    if isinstance(tensor, Lazy):
        if not is_deferred(tensor):
            raise NoRule
        tensor = readable(tensor)
    if tensor.shape == shape[1:]:
        return shared_leaf(row_set, tensor)
    columns = np.arange(tensor.numel()).reshape(tensor.shape)
    return take(shared_leaf(row_set, tensor), np.broadcast_to(columns, (1, *shape[1:])).flatten())


def result(row_set: RowSet, expr: Expr, dtype: torch.dtype, row_shape: Sequence[int] | None = None) -> Lazy:
    """By default it is a matrix."""
    expr = rounded(expr, dtype)
    if row_set.is_staged and expr.arithmetic == "float64":  # a stage has no kernels for that
        raise NoRule
    return from_expr(row_set, expr, (expr.width,) if row_shape is None else row_shape, dtype)


def total_tensor(row_set: RowSet, expr: Expr, rows: int, dtype: torch.dtype = torch.float32) -> Lazy:
    """A lazy matrix of so many `rows`, for a value made of totals over `row_set`."""
    return from_expr(row_set.with_count(rows), rounded(expr, dtype), (expr.width,), dtype)


def stored_matrix(row_set: RowSet, rows: Tensor, read_at_once: bool = False) -> Tensor:
    """The elements as a plain [rows, width] tensor. Unless it is read at once, nothing will change it."""
    expr = expr_of(row_set, rows, read_at_once=read_at_once)
    return Cell(row_set, expr, expr.width, rows.dtype).store()


def column_sums(row_set: RowSet, *sums: tuple[Expr, bool]) -> list[Tensor]:
    """At once, in float64, and from one pass. Each is given as a value, and whether to square it."""
    totals = [total_of(ColumnSum(row_set.count, expr, squares, "float64")) for expr, squares in sums]
    return [Cell(row_set.with_count(1), total, total.width, torch.float64).store()[0] for total in totals]


def staged_matrix(row_set: RowSet, x: Tensor, *parameters: Tensor | None) -> Expr:
    """`x` as a value, for a rule that only stages can compute. In bfloat16 it needs float32 parameters."""
    is_matrix = x.dim() == 2 and x.is_contiguous() and len(x) > 1
    fits = all(
        each is None or (each.shape, each.dtype) == (x.shape[1:], torch.float32) for each in parameters
    )
    if not (row_set.may_stage and is_matrix and fits and x.dtype in (torch.float32, torch.bfloat16)):
        raise NoRule
    row_set.is_staged = True
    return expr_of(row_set, x)


def across(scalar: Expr, like: Expr) -> Expr:
    """Each row's scalar, broadcast to the width of `like`."""
    return column(scalar, 0, like.width)


def shared_row(values: Tensor) -> Data:
    return Data(values.float().view(1, -1), Domain.SHARED)


def check_real(*tensors: Tensor | None) -> None:
    if not all(each is None or (holds_plain_values(each) and each.is_cpu) for each in tensors):
        raise NoRule
