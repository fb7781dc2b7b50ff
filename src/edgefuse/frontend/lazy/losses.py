"""Softmax and the negative log likelihood on lazy tensors, with their backward ops. The rules are as in `norms.py`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.operands import (
    across,
    check_real,
    column_sums,
    result,
    shared_row,
    staged_matrix,
)
from edgefuse.frontend.lazy.tensor import expr_of
from edgefuse.frontend.views import NoRule
from edgefuse.ir.elementwise import absolute, exp, log
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, if_equal
from edgefuse.ir.primitives import Data, FeatureMax

_NO_REDUCTION = 0
_MEAN = 1


def _softmax(is_logarithm: bool, row_set: RowSet, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if dim not in (1, -1) or half_to_float:
        raise NoRule
    rows = staged_matrix(row_set, x)
    shifted = rows - across(FeatureMax(rows), rows)
    mass = FeatureSum(exp(shifted))
    out = shifted - across(log(mass), rows) if is_logarithm else exp(shifted) * across(1 / mass, rows)
    return result(row_set, out, x.dtype)


def _softmax_backward(
    is_logarithm: bool, row_set: RowSet, gradient: Tensor, out: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    if dim not in (1, -1) or dtype != out.dtype:
        raise NoRule
    rows = staged_matrix(row_set, out)
    flowing = expr_of(row_set, gradient)
    if is_logarithm:
        return result(row_set, flowing - exp(rows) * across(FeatureSum(flowing), rows), dtype)
    return result(row_set, rows * (flowing - across(FeatureSum(flowing * rows), rows)), dtype)


def _log_sum_exp(row_set: RowSet, x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    if dims not in ([1], [-1]) or x.dtype != torch.float32:
        raise NoRule
    rows = staged_matrix(row_set, x)
    largest = FeatureMax(rows)
    shift = if_equal(absolute(largest), math.inf, 0, largest)
    out = log(FeatureSum(exp(rows - across(shift, rows)))) + shift
    return result(row_set, out, x.dtype, [1] * keepdim)


def _at_labels(
    row_set: RowSet, x: Tensor, labels: Tensor, weight: Any, ignored: int
) -> tuple[Callable[[Expr], Expr], int]:
    """A function that keeps each row's value at its label and gives 0 elsewhere, and the number of rows that count."""
    check_real(labels)
    if weight is not None or x.dtype != torch.float32 or x.dim() != 2 or labels.dtype != torch.int64:
        raise NoRule
    if labels.shape != (row_set.count,):
        raise NoRule
    lowest, highest = map(int, labels.aminmax())
    counted = len(labels)
    if lowest <= ignored <= highest:
        is_ignored = labels == ignored
        counted -= int(is_ignored.sum())
        lowest, highest = map(int, labels.masked_fill(is_ignored, 0).aminmax())
        labels = labels.masked_fill(is_ignored, -1)
    if lowest < 0 or highest >= x.shape[1] or highest >= 1 << 24:
        raise NoRule  # so that torch raises its error
    classes = shared_row(torch.arange(x.shape[1], device="cpu"))
    wanted = across(Data(labels.float()[:, None], Domain.EDGE), classes)
    return lambda expr: if_equal(classes, wanted, expr, 0), counted


def _nll_loss(row_set: RowSet, x: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    rows = staged_matrix(row_set, x)
    keep, counted = _at_labels(row_set, x, labels, weight, ignored)
    losses = 0 - FeatureSum(keep(rows))
    if reduction == _NO_REDUCTION:
        return result(row_set, losses, x.dtype, ()), torch.zeros((), dtype=x.dtype, device="cpu")
    total = column_sums(row_set, (losses, False))[0][0]
    loss = total / counted if reduction == _MEAN else total
    return loss.float(), torch.full((), counted, dtype=x.dtype, device="cpu")


def _nll_loss_backward(
    row_set: RowSet,
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    counted: Tensor,
) -> Tensor:
    rows = staged_matrix(row_set, x)
    keep, _ = _at_labels(row_set, x, labels, weight, ignored)
    if reduction == _NO_REDUCTION:
        flowing = -expr_of(row_set, gradient)
    else:
        check_real(gradient, counted)
        flowing = shared_row(-gradient / counted if reduction == _MEAN else -gradient)
    return result(row_set, keep(across(flowing, rows)), x.dtype)


RULES: dict[str, Callable[..., Any]] = {
    "_softmax": functools.partial(_softmax, False),
    "_log_softmax": functools.partial(_softmax, True),
    "_softmax_backward_data": functools.partial(_softmax_backward, False),
    "_log_softmax_backward_data": functools.partial(_softmax_backward, True),
    "logsumexp": _log_sum_exp,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
}
