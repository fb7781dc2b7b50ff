"""Layer norm, batch norm, softmax and the negative log likelihood on lazy tensors, with their backward ops.

Only stages can compute these, so each rule first asks for them. A rule takes the row set, then the ATen op's arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.cells import deferred
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.operands import column_sums, operand, result, total_tensor
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, is_pending
from edgefuse.frontend.views import NoRule
from edgefuse.ir.elementwise import exp, log, sqrt
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, if_equal, walk
from edgefuse.ir.primitives import ColumnSum, Data, FeatureMax, MatMul
from edgefuse.passes.columns import column
from edgefuse.runtime.torch_state import holds_plain_values

_NO_REDUCTION, _MEAN = 0, 1


def _rows(row_set: RowSet, x: Tensor, *parameters: Tensor | None) -> Expr:
    """`x` as a value. Half precision is taken with parameters in float32, as autocast gives it."""
    is_matrix = x.dim() == 2 and x.is_contiguous() and len(x) > 1
    fits = all(
        each is None or (each.shape, each.dtype) == (x.shape[1:], torch.float32) for each in parameters
    )
    if not (row_set.may_stage and is_matrix and fits and x.dtype in (torch.float32, torch.bfloat16)):
        raise NoRule
    row_set.is_staged = True
    return expr_of(row_set, x)


def _spread(scalar: Expr, like: Expr) -> Expr:
    return column(scalar, 0, like.width)


def _row_mean(expr: Expr) -> Expr:
    return FeatureSum(expr) / expr.width


def _shared(values: Tensor) -> Data:
    return Data(values.float().view(1, -1), Domain.SHARED)


def _affine(row_set: RowSet, expr: Expr, weight: Tensor | None, bias: Tensor | None = None) -> Expr:
    shape = (row_set.count, expr.width)
    expr = expr if weight is None else expr * operand(row_set, weight, shape)
    return expr if bias is None else expr + operand(row_set, bias, shape)


def _column_sum(row_set: RowSet, expr: Expr) -> Tensor:
    return total_tensor(row_set, deferred(ColumnSum(row_set.count, expr)), 1).view(-1)


def _store_if_costly(tensor: Tensor) -> None:
    """Batch norm goes over its rows twice, in forward and again in backward."""
    if not (is_pending(tensor) and isinstance(tensor, Lazy)):
        return
    if any(isinstance(expr, MatMul) for expr in walk(tensor.cell.current())):
        tensor.cell.store()


def _layer_norm(row_set: RowSet, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if tuple(shape) != x.shape[1:] or (x.dtype != torch.float32 and weight is None):
        raise NoRule
    rows = _rows(row_set, x, weight, bias)
    mean = _row_mean(rows)
    centred = rows - _spread(mean, rows)
    scale = 1 / sqrt(_row_mean(centred * centred) + eps)
    out = _affine(row_set, centred * _spread(scale, rows), weight, bias)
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
    rows = _rows(row_set, x, weight, bias)
    flowing = expr_of(row_set, gradient)
    scales = _spread(expr_of(row_set, scale), rows)
    normalised = (rows - _spread(expr_of(row_set, mean), rows)) * scales
    weighted = _affine(row_set, flowing, weight)
    projection = normalised * _spread(_row_mean(weighted * normalised), rows)
    of_x = (weighted - _spread(_row_mean(weighted), rows) - projection) * scales
    return (
        result(row_set, of_x, x.dtype) if wanted[0] else None,
        _column_sum(row_set, flowing * normalised) if wanted[1] else None,
        _column_sum(row_set, flowing) if wanted[2] else None,
    )


def _check_real(*tensors: Tensor | None) -> None:
    if not all(each is None or (holds_plain_values(each) and each.is_cpu) for each in tensors):
        raise NoRule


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
    _check_real(weight, bias, running_mean, running_variance)
    has_statistics = running_mean is not None and running_variance is not None
    if not (has_statistics or (training and running_mean is running_variance and weight is not None)):
        raise NoRule
    rows = _rows(row_set, x, weight, bias, running_mean, running_variance)
    count = row_set.count
    if training:
        _store_if_costly(x)
        rows = expr_of(row_set, x)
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
        row_set, (rows - _shared(mean)) * _shared(scale if weight is None else scale * weight), None, bias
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
    _check_real(weight, running_mean, running_variance, mean, scale)
    if not training:
        mean = running_mean
        scale = (running_variance + eps).rsqrt()
    rows = _rows(row_set, x, weight, mean, scale)
    _store_if_costly(gradient)
    flowing = expr_of(row_set, gradient)
    centred = rows - _shared(mean.clone())
    total, correlation = column_sums(row_set, (flowing, False), (flowing * centred, False))
    if training:
        flowing = (
            flowing
            - _shared(total / row_set.count)
            - centred * _shared(correlation * scale * scale / row_set.count)
        )
    of_x = flowing * _shared(scale.clone() if weight is None else scale * weight)
    found = (result(row_set, of_x, x.dtype), (correlation * scale).float(), total.float())
    return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))


def _softmax(is_logarithm: bool, row_set: RowSet, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if dim not in (1, -1) or half_to_float:
        raise NoRule
    rows = _rows(row_set, x)
    shifted = rows - _spread(FeatureMax(rows), rows)
    mass = FeatureSum(exp(shifted))
    out = shifted - _spread(log(mass), rows) if is_logarithm else exp(shifted) * _spread(1 / mass, rows)
    return result(row_set, out, x.dtype)


def _softmax_backward(
    is_logarithm: bool, row_set: RowSet, gradient: Tensor, out: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    if dim not in (1, -1) or dtype != out.dtype:
        raise NoRule
    rows = _rows(row_set, out)
    flowing = expr_of(row_set, gradient)
    if is_logarithm:
        return result(row_set, flowing - exp(rows) * _spread(FeatureSum(flowing), rows), dtype)
    return result(row_set, rows * (flowing - _spread(FeatureSum(flowing * rows), rows)), dtype)


def _at_labels(
    row_set: RowSet, x: Tensor, labels: Tensor, weight: Any, ignored: int
) -> tuple[Callable[[Expr], Expr], int]:
    """A function that keeps each row's value at its label and gives 0 elsewhere, and the number of rows that count."""
    _check_real(labels)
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
    classes = _shared(torch.arange(x.shape[1], device="cpu"))
    wanted = _spread(Data(labels.float()[:, None], Domain.EDGE), classes)
    return lambda expr: if_equal(classes, wanted, expr, 0), counted


def _nll_loss(row_set: RowSet, x: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    rows = _rows(row_set, x)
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
    rows = _rows(row_set, x)
    keep, _ = _at_labels(row_set, x, labels, weight, ignored)
    if reduction == _NO_REDUCTION:
        flowing = -expr_of(row_set, gradient)
    else:
        _check_real(gradient, counted)
        flowing = _shared(-gradient / counted if reduction == _MEAN else -gradient)
    return result(row_set, keep(_spread(flowing, rows)), x.dtype)


RULES: dict[str, Callable[..., Any]] = {
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "_softmax": functools.partial(_softmax, False),
    "_log_softmax": functools.partial(_softmax, True),
    "_softmax_backward_data": functools.partial(_softmax_backward, False),
    "_log_softmax_backward_data": functools.partial(_softmax_backward, True),
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
}
