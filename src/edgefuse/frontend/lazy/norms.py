"""Layer norm and batch norm on lazy tensors, with their backward ops, and the variance of each row.

Only stages can compute these, so each rule first asks for them. A rule takes the row set, then the ATen op's arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.operands import (
    across,
    check_real,
    column_sums,
    operand,
    result,
    shared_row,
    staged_matrix,
    total_tensor,
)
from edgefuse.frontend.lazy.rows import note_whole_read, total_of
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, is_pending
from edgefuse.frontend.views import NoRule
from edgefuse.ir.elementwise import sqrt
from edgefuse.ir.expressions import Expr, FeatureSum, walk
from edgefuse.ir.primitives import ColumnSum, FeatureMax, MatMul


def _row_mean(expr: Expr) -> Expr:
    return FeatureSum(expr) / expr.width


def _affine(row_set: RowSet, expr: Expr, weight: Tensor | None, bias: Tensor | None = None) -> Expr:
    shape = (row_set.count, expr.width)
    expr = expr if weight is None else expr * operand(row_set, weight, shape)
    return expr if bias is None else expr + operand(row_set, bias, shape)


def _column_sum(row_set: RowSet, expr: Expr) -> Tensor:
    return total_tensor(row_set, total_of(ColumnSum(row_set.count, expr)), 1).view(-1)


def _store_if_costly(tensor: Tensor) -> None:
    """Batch norm goes over its rows twice, in forward and again in backward."""
    if not (is_pending(tensor) and isinstance(tensor, Lazy)):
        return
    if any(isinstance(expr, MatMul) for expr in walk(tensor.cell.current())):
        tensor.cell.row_set.note_materialised("batch norm, which reads its rows twice", tensor.cell.width)
        tensor.cell.store()


def _variance(
    takes_root: bool,
    row_set: RowSet,
    x: Tensor,
    dims: Any = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Tensor:
    correction = 1 if correction is None else correction
    if dims not in ([1], [-1]) or type(correction) not in (int, float):
        raise NoRule
    if x.shape[-1] <= correction:  # torch warns that no degree of freedom is left
        raise NoRule
    rows = staged_matrix(row_set, x)
    # A constant row must give exactly zero, where torch's backward of `std` has a special case.
    shifted = rows - across(FeatureMax(rows), rows)
    centred = shifted - across(_row_mean(shifted), rows)
    variance = FeatureSum(centred * centred) / (rows.width - correction)
    return result(row_set, sqrt(variance) if takes_root else variance, x.dtype, [1] * keepdim)


def _layer_norm(row_set: RowSet, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if tuple(shape) != x.shape[1:] or (x.dtype != torch.float32 and weight is None):
        raise NoRule
    rows = staged_matrix(row_set, x, weight, bias)
    mean = _row_mean(rows)
    centred = rows - across(mean, rows)
    scale = 1 / sqrt(_row_mean(centred * centred) + eps)
    out = _affine(row_set, centred * across(scale, rows), weight, bias)
    return result(row_set, out, x.dtype), *(result(row_set, each, torch.float32) for each in (mean, scale))


def _layer_norm_backward(
    row_set: RowSet,
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Any,
    bias: Any,
    wanted: Sequence[bool],
) -> Any:
    if tuple(shape) != x.shape[1:] or mean.dtype != torch.float32:
        raise NoRule
    rows = staged_matrix(row_set, x, weight, bias)
    flowing = expr_of(row_set, gradient)
    scales = across(expr_of(row_set, scale), rows)
    normalised = (rows - across(expr_of(row_set, mean), rows)) * scales
    weighted = _affine(row_set, flowing, weight)
    projection = normalised * across(_row_mean(weighted * normalised), rows)
    of_x = (weighted - across(_row_mean(weighted), rows) - projection) * scales
    return (
        result(row_set, of_x, x.dtype) if wanted[0] else None,
        _column_sum(row_set, flowing * normalised) if wanted[1] else None,
        _column_sum(row_set, flowing) if wanted[2] else None,
    )


def _batch_norm(
    row_set: RowSet,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    check_real(weight, bias, running_mean, running_variance)
    has_statistics = running_mean is not None and running_variance is not None
    if not (has_statistics or (training and running_mean is running_variance and weight is not None)):
        raise NoRule
    rows = staged_matrix(row_set, x, weight, bias, running_mean, running_variance)
    count = row_set.count
    if training:
        _store_if_costly(x)
        rows = expr_of(row_set, x)
        note_whole_read(rows)
        total, squares = column_sums(row_set, (rows, False), (rows, True))
        mean = total / count
        variance = (squares / count - mean * mean).clamp(min=0)
        if has_statistics:  # through `data`, since torch's own kernel does not count this as a change
            running_mean.data.copy_(momentum * mean + (1 - momentum) * running_mean)
            running_variance.data.copy_(
                momentum * variance * count / (count - 1) + (1 - momentum) * running_variance
            )
    else:
        mean = running_mean.double()
        variance = running_variance.double()
    scale = (variance + eps).rsqrt()
    out = _affine(
        row_set,
        (rows - shared_row(mean)) * shared_row(scale if weight is None else scale * weight),
        None,
        bias,
    )
    saved = (mean.float(), scale.float()) if training else (mean.float()[:0], scale.float()[:0])
    return result(row_set, out, x.dtype), *saved


def _batch_norm_backward(
    row_set: RowSet,
    gradient: Tensor,
    x: Tensor,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    check_real(weight, running_mean, running_variance, mean, scale)
    if not training:
        mean = running_mean
        scale = (running_variance + eps).rsqrt()
    rows = staged_matrix(row_set, x, weight, mean, scale)
    _store_if_costly(gradient)
    flowing = expr_of(row_set, gradient)
    centred = rows - shared_row(mean.clone())
    total, correlation = column_sums(row_set, (flowing, False), (flowing * centred, False))
    if training:
        flowing = (
            flowing
            - shared_row(total / row_set.count)
            - centred * shared_row(correlation * scale * scale / row_set.count)
        )
    of_x = flowing * shared_row(scale.clone() if weight is None else scale * weight)
    found = (result(row_set, of_x, x.dtype), (correlation * scale).float(), total.float())
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))


RULES: dict[str, Callable[..., Any]] = {
    "var": functools.partial(_variance, False),
    "std": functools.partial(_variance, True),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
}
