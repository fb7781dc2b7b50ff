"""The ATen ops that lazy tensors take part in without being materialised.

The arithmetic comes from the table of elementwise ops and from the front end's rules. This module adds what a plan has
no need of: types other than float32, order in memory, and the ops of backward.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend import row_rules, rules
from edgefuse.frontend.lazy import batched_products, linear, losses, norms, products, totals, within_rows
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet
from edgefuse.frontend.lazy.operands import column_sums, operand, result, rounded, total_tensor
from edgefuse.frontend.lazy.rows import spread, total_of
from edgefuse.frontend.lazy.tensor import Lazy, columns_of, expr_of, from_expr, is_permuted, spans_cell
from edgefuse.frontend.lazy.within_rows import LazyBuilder
from edgefuse.frontend.views import NoRule
from edgefuse.graph import subsets
from edgefuse.ir.elementwise import Op, for_aten
from edgefuse.ir.expressions import ONE, ZERO, Domain, Expr, if_less
from edgefuse.ir.primitives import ColumnSum, concat
from edgefuse.passes.columns import column, sum_by_parts, take
from edgefuse.runtime.launch import DTYPES

_MAX_PARTS = 32  # of a concatenation
_NEVER_REFUSED = {"add", "sub", "mul", "div", "neg", "relu", "threshold_backward"}
_COUNTS_TIES = ("AmaxBackward0", "AminBackward0")
_PLAIN = (Tensor, float)


def apply(row_set: RowSet, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op's result, lazy if it has a row for each edge. Raises NoRule if no rule covers the call."""
    if name == "mul" and all(getattr(arg, "dtype", None) == torch.bool for arg in args):  # as in `isfinite`
        name = "logical_and"
    if row := for_aten(name, on_cuda=name.endswith("_backward") and args[0].is_cuda):
        return _elementwise(row_set, op, row, name.endswith("_"), args, kwargs)
    if name in _RULES:
        return _RULES[name](row_set, *args, **kwargs)
    raise NoRule


def _elementwise(
    row_set: RowSet, op: Any, row: Op, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    try:
        shapes = {tensor.shape for tensor in tensors}
        shape = tuple(tensors[0].shape) if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        samples = _samples(args)
        is_float32 = not row.is_predicate and all(tensor.dtype == torch.float32 for tensor in tensors)
        if (
            is_float32
            and row.name in _NEVER_REFUSED
            and not kwargs
            and all(type(a) in _PLAIN for a in samples)
        ):
            dtype = torch.float32
        else:
            dtype = op(*(a.clone() if in_place and a is samples[0] else a for a in samples), **kwargs).dtype
    except (ValueError, RuntimeError):
        raise NoRule from None  # so that the real op raises it
    has_covered_type = dtype == torch.bool if row.is_predicate else dtype in DTYPES
    if row.dtypes and dtype not in row.dtypes:
        raise NoRule
    if not has_covered_type or 0 in shape or shape[0] != row_set.count:
        raise NoRule
    if in_place and not _fills_cell(args[0], shape):
        raise NoRule
    may_be_permuted = not in_place and row_set.is_in_forward() and any(map(is_permuted, tensors))
    if may_be_permuted and (strides := permuted_strides(op, args, kwargs, shape)):
        if not (row_set.may_stage and strides[0] == math.prod(shape[1:])):
            raise NoRule
        order = [0, *sorted(range(1, len(shape)), key=strides.__getitem__, reverse=True)]
        args = [
            arg.expand(shape).permute(order) if isinstance(arg, Tensor) and arg.dim() else arg for arg in args
        ]
        shape_in_memory = tuple(shape[dim] for dim in order)
        return Lazy(_formula(row_set, row, args, kwargs, shape_in_memory, dtype).cell, shape, strides)
    out = _formula(row_set, row, args, kwargs, shape, dtype)
    if not in_place:
        return out
    args[0].cell.assign(row_set, out.cell.expr)  # its views see this; values that were built from it do not
    return args[0]


def _formula(
    row_set: RowSet,
    row: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> Lazy:
    operands = [operand(row_set, arg, shape) if isinstance(arg, Tensor) else arg for arg in args]
    if row.is_predicate and len(args) == 2 and (common := torch.result_type(*_samples(args))) in DTYPES:
        operands = [  # torch compares in the operands' common type
            rounded(each, common)
            if isinstance(each, Expr)
            else torch.tensor(each, dtype=common, device="cpu").item()
            for each in operands
        ]
    is_plain_sum = row.name == "add" and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs
    is_gradient_sum = is_plain_sum and dtype == torch.float32 and not row_set.is_in_forward()
    expr = (totals.merged(*operands) or sum_by_parts(*operands)) if is_gradient_sum else None
    expr = expr or (row.formula and row.formula(*operands, **kwargs))
    if expr is None:
        raise NoRule
    return result(row_set, expr, dtype, shape[1:])


def _samples(args: Sequence[Any]) -> list[Any]:
    return [_sample(arg.dtype, min(arg.dim(), 1)) if isinstance(arg, Tensor) else arg for arg in args]


@functools.cache
def _sample(dtype: torch.dtype, dims: int) -> Tensor:
    """One element of each operand tells the result's type, by torch's own rules."""
    with torch.inference_mode(False):
        return torch.ones([1] * dims, dtype=dtype, device="cpu")


def permuted_strides(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], shape: Sequence[int]
) -> list[int] | None:
    """Those of the result, if torch hands its operands' order in memory on to it. Dropout draws in that order."""
    out = op(*(miniature(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
    if not is_permuted(out):
        return None
    steps = out.stride()
    return [math.prod(size for size, step in zip(shape, steps, strict=True) if step < own) for own in steps]


def miniature(tensor: Tensor) -> Tensor:
    """At most two long in each dimension, with strides in the same order."""
    steps = sorted({0, *tensor.stride()})
    strides = [1 << steps.index(step) >> 1 for step in tensor.stride()]
    elements = torch.ones(sum(strides) + 1, dtype=tensor.dtype, device="cpu")
    return elements.as_strided([min(size, 2) for size in tensor.shape], strides)


def _fills_cell(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return isinstance(tensor, Lazy) and spans_cell(tensor) and tensor.shape == shape


def _copy(
    row_set: RowSet,
    tensor: Tensor,
    dtype: Any = None,
    device: Any = None,
    memory_format: Any = None,
    **_: Any,
) -> Tensor:
    dtype = dtype or tensor.dtype
    keeps_layout = memory_format == torch.contiguous_format or (
        memory_format in (None, torch.preserve_format)
        and list(tensor.stride()) == sorted(tensor.stride(), reverse=True)
    )
    if (
        dtype not in (*DTYPES, tensor.dtype)
        or (device is not None and device != row_set.device)
        or not keeps_layout
    ):
        raise NoRule
    return result(row_set, expr_of(row_set, tensor), dtype, tensor.shape[1:])


def _sum(
    name: str, row_set: RowSet, tensor: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """`name` is "sum" or "mean"."""
    rank = tensor.dim()
    if any(not -rank <= dim < rank for dim in dims or ()):
        raise NoRule
    dims = sorted({dim % rank for dim in dims or range(rank)})
    # The backward of `amax` counts each row's ties so. No lazy integers reach the program.
    node = internals.current_autograd_node()
    is_count = tensor.dtype == torch.bool and node is not None and node.name() in _COUNTS_TIES
    is_count = is_count and row_set.is_staged and dims[0] != 0
    dtype = torch.int64 if is_count else dtype or tensor.dtype
    if not (is_count or dtype in DTYPES):
        raise NoRule
    if dims[0] != 0:
        build = LazyBuilder(row_set)
        return build.tensor_of(rules.RULES[name](build, build.view_of(tensor), dims, keepdim), dtype)
    expr = expr_of(row_set, tensor)
    if not row_set.stages(expr):
        assert isinstance(row_set, EdgeSet)
        partial = linear.total(row_set, expr, Domain.TARGET)
    elif name == "sum" and dims == [0] and dtype == torch.float32 and not row_set.is_in_forward():
        waiting = total_tensor(row_set, total_of(ColumnSum(row_set.count, expr)), 1)  # for a bias's gradient
        return waiting.view([1] * keepdim + list(tensor.shape[1:]))
    else:
        (partial,) = column_sums(row_set, (expr, False))
    total = partial.view(-1, *tensor.shape[1:]).sum(dims, keepdim)
    return (total if name == "sum" else total / math.prod(tensor.shape[dim] for dim in dims)).to(dtype)


def _norm(
    row_set: RowSet,
    tensor: Tensor,
    order: float = 2,
    dims: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    rank = tensor.dim()
    is_over_features = dims and all(-rank < dim < rank and dim != 0 for dim in dims)
    if order not in (1, 2) or dtype is not None or tensor.dtype not in DTYPES:
        raise NoRule
    if row_set.is_staged and not dims and order == 2 and not keepdim:
        return column_sums(row_set, (expr_of(row_set, tensor), True))[0].sum().sqrt().to(tensor.dtype)
    if not is_over_features:
        raise NoRule
    build = LazyBuilder(row_set)
    norm = rules.RULES["linalg_vector_norm"](build, build.view_of(tensor), order, dims, keepdim)
    return build.tensor_of(norm, tensor.dtype)


def _cat(row_set: RowSet, tensors: Sequence[Tensor], dim: int = 0, stack: bool = False) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    rank = tensors[0].dim() + stack
    if dtype not in DTYPES or not 0 < abs(dim) < rank or len(tensors) > _MAX_PARTS:
        raise NoRule
    if any(tensor.dim() + stack != rank for tensor in tensors):
        raise NoRule
    if rank >= 4 and all(map(is_permuted, tensors)):
        raise NoRule  # torch keeps the channels last
    if rank == 2 and not stack and all(tensor.dtype == dtype for tensor in tensors):
        parts = concat(expr_of(row_set, tensor) for tensor in tensors)
        return from_expr(row_set, parts, (parts.width,), dtype)
    build = LazyBuilder(row_set)
    try:
        joined = row_rules.concatenate(build, list(map(build.view_of, tensors)), dim, stack)
    except ValueError:
        raise NoRule from None  # so that the real op raises it
    return from_expr(row_set, build.value(joined), joined.columns.shape[1:], dtype)


def _embed(row_set: RowSet, gradient: Tensor, sizes: Sequence[int], dim: int, where: Any) -> Tensor:
    """Zeros of shape `sizes`, with `gradient` at `where` along `dim`."""
    expr = expr_of(row_set, gradient)
    if dim % len(sizes) == 0 and where != slice(0, sizes[0], 1):
        if not (row_set.is_staged and where == slice(0, row_set.count, 1) and gradient.dim() == len(sizes)):
            raise NoRule
        padded = spread(expr, subsets.prefix(row_set.count), sizes[0])
        return result(row_set.with_count(sizes[0]), padded, gradient.dtype, sizes[1:])
    columns = np.full((1, *sizes[1:]), -1)
    spot = columns[(slice(None),) * (dim % len(sizes)) + (where,)]
    spot[...] = np.arange(expr.width).reshape(spot.shape)
    flat = columns.flatten()
    runs = np.split(flat, np.flatnonzero(np.diff(flat < 0)) + 1)
    if len(runs) > 3:
        embedded = columns_of(row_set, concat([ZERO, expr]), flat + 1)
    else:
        embedded = concat(column(ZERO, 0, len(run)) if run[0] < 0 else take(expr, run) for run in runs)
    return from_expr(row_set, embedded, sizes[1:], gradient.dtype)


def _repeat(row_set: RowSet, tensor: Tensor, repeats: Sequence[int]) -> Tensor:
    if len(repeats) != tensor.dim() or repeats[0] != 1 or min(repeats) < 1:
        raise NoRule
    expr = expr_of(row_set, tensor)
    columns = np.tile(np.arange(expr.width).reshape(tensor.shape[1:]), repeats[1:])
    return from_expr(row_set, columns_of(row_set, expr, columns.flatten()), columns.shape, tensor.dtype)


def _fill_with_ones(row_set: RowSet, tensor: Tensor, number: object) -> Tensor:
    is_one = isinstance(number, int | float) and number == 1
    if not (is_one and isinstance(tensor, Lazy) and spans_cell(tensor) and tensor.dtype == torch.float32):
        raise NoRule
    tensor.cell.assign(row_set, column(ONE, 0, tensor.cell.width))
    return tensor


def _prelu_backward(row_set: RowSet, gradient: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, and that of the slope before autograd sums it."""
    if not (row_set.is_staged and gradient.dtype == x.dtype == slope.dtype == torch.float32):
        raise NoRule
    flowing, rows, slopes = (operand(row_set, each, tuple(x.shape)) for each in (gradient, x, slope))
    of_x = if_less(0, rows, flowing, flowing * slopes)
    of_slope = if_less(0, rows, 0, rows * flowing)
    return result(row_set, of_x, x.dtype, x.shape[1:]), result(row_set, of_slope, x.dtype, x.shape[1:])


_RULES: dict[str, Callable[..., Any]] = {
    "fill_": _fill_with_ones,
    "clone": _copy,
    "_to_copy": _copy,
    "sum": functools.partial(_sum, "sum"),
    "mean": functools.partial(_sum, "mean"),
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "_prelu_kernel_backward": _prelu_backward,
    "repeat": _repeat,
    "cat": _cat,
    "stack": functools.partial(_cat, stack=True),
    "slice_backward": lambda row_set, gradient, sizes, dim, start, end, step: _embed(
        row_set, gradient, sizes, dim, slice(start, min(end, sizes[dim]), step)
    ),
    "select_backward": lambda row_set, gradient, sizes, dim, index: _embed(
        row_set, gradient, sizes, dim, slice(index, index + 1 or None)
    ),
    "mm": products.product,
    "mv": products.vector_product,
    "bmm": batched_products.product,
    "addmm": products.add_product,
    **within_rows.RULES,
    **norms.RULES,
    **losses.RULES,
}
