"""Matrix products of lazy tensors: with a weight, and over the rows, as a weight's gradient is."""

import torch
from torch import Tensor

from edgefuse.frontend.lazy import linear, totals
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet, blame
from edgefuse.frontend.lazy.operands import operand, result, total_tensor
from edgefuse.frontend.lazy.rows import on_support
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, materialise
from edgefuse.frontend.views import NoRule
from edgefuse.ir.break_even import MAX_STAGED_WEIGHT_ELEMENTS
from edgefuse.ir.expressions import Expr, walk
from edgefuse.ir.primitives import Data
from edgefuse.jit.target import host
from edgefuse.runtime.executors import is_finite
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import holds_plain_values

_CAUSE = "a matrix product between elementwise steps"


def _check_gain(row_set: RowSet, dtype: torch.dtype, elements: int, *factors: Expr) -> None:
    """In half precision torch may have faster instructions than a stage, which only saving a gather makes up for."""
    if not row_set.may_stage:
        return
    if elements <= MAX_STAGED_WEIGHT_ELEMENTS and (dtype == torch.float32 or host().emulates_bfloat16):
        return
    if not any(isinstance(expr, Data) and expr.index is not None for expr in walk(*factors)):
        raise NoRule


def product(row_set: RowSet, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    dtypes = {tensor.dtype for tensor in (left, right, bias) if tensor is not None}
    are_matrices = (left.dim(), right.dim()) == (2, 2) and left.shape[1] == len(right)
    if len(dtypes) > 1 or left.dtype not in DTYPES or not are_matrices:
        raise NoRule
    has_rows = isinstance(left, Lazy) and len(left) == row_set.count and left.stride(0) == left.cell.width
    if has_rows and holds_plain_values(right):
        if not (right.numel() and is_finite(right)):
            raise NoRule
        rows = expr_of(row_set, left)
        _check_gain(row_set, left.dtype, right.numel(), rows)
        cause = _CAUSE if row_set.is_staged else blame(_CAUSE)
        expr = linear.project(rows, right.detach().clone(), cause, row_set.may_stage)
        if bias is not None:
            if bias.shape not in ((expr.width,), (1, expr.width), (len(left), expr.width), (1,), ()):
                raise NoRule
            expr += operand(row_set, bias, (len(left), expr.width))
        return result(row_set, on_support(row_set, expr), left.dtype)
    if bias is not None:
        raise NoRule
    return _over_rows(row_set, left, right)


def _over_rows(row_set: RowSet, left: Tensor, right: Tensor) -> Tensor:
    may_wait = row_set.may_stage and not row_set.is_in_forward()
    first = expr_of(row_set, left, edges_at=1, read_at_once=not may_wait)
    second = expr_of(row_set, right, read_at_once=not may_wait)
    if not row_set.is_staged:
        assert isinstance(row_set, EdgeSet)
        return linear.weight_gradient(row_set, first, second, blame(_CAUSE)).to(left.dtype).contiguous()
    _check_gain(row_set, left.dtype, first.width * second.width, first, second)
    if totals.can_move_to_nodes(first) and not totals.can_move_to_nodes(second):
        out = total_tensor(row_set, totals.outer(second, first, row_set.count), second.width, left.dtype).t()
    else:
        out = total_tensor(row_set, totals.outer(first, second, row_set.count), first.width, left.dtype)
    assert isinstance(out, Lazy)
    return out if may_wait else materialise(out).contiguous()


def vector_product(row_set: RowSet, matrix: Tensor, vector: Tensor) -> Tensor:
    if vector.dim() != 1:
        raise NoRule
    return product(row_set, matrix, vector.unsqueeze(1)).squeeze(1)


def add_product(
    row_set: RowSet, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    if (beta, alpha) != (1, 1):
        raise NoRule
    return product(row_set, left, right, bias)
