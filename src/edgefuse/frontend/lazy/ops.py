"""The ATen ops that lazy tensors take part in without being materialised.

The arithmetic comes from the table of elementwise ops and from the front end's rules. This module adds what a plan has
no need of: types other than float32, order in memory, and the ops of backward.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend import row_rules, rules
from edgefuse.frontend.lazy import linear
from edgefuse.frontend.lazy.edge_sets import EdgeSet, blame
from edgefuse.frontend.lazy.snapshots import shared_leaf
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, from_expr, is_pending, is_permuted
from edgefuse.frontend.views import Builder, NoRule, View
from edgefuse.ir.elementwise import Op, for_aten
from edgefuse.ir.expressions import ZERO, Apply, Domain, Expr, FeatureSum, Round
from edgefuse.ir.primitives import Data, concat
from edgefuse.passes.columns import column, take
from edgefuse.runtime.executors import is_finite
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import holds_plain_values

_MAX_PARTS = 32  # of a concatenation


class _LazyBuilder(Builder):
    """Nothing on edges is stored, so a choice of columns goes down to the leaves."""

    select = staticmethod(take)


_BUILDER = _LazyBuilder()


def _rounded(expr: Expr, dtype: torch.dtype) -> Expr:
    """`expr` as a tensor of `dtype` would hold it. A bool is 0 or 1."""
    name = DTYPES.get(dtype)
    if name is None or name == (expr.dtype if isinstance(expr, Data) else expr.rounded_to):
        return expr
    if isinstance(expr, Apply | FeatureSum) and expr.rounded_to is None:
        return replace(expr, rounded_to=name)
    if isinstance(expr, Data) and expr.domain is not Domain.EDGE:
        return Data(expr.values.to(dtype), expr.domain)
    return Round(expr, name)


def _view_of(edges: EdgeSet, tensor: Tensor) -> View:
    return View.of(expr_of(edges, tensor), (1, *tensor.shape[1:]), len(tensor))


def _tensor_of(edges: EdgeSet, view: View, dtype: torch.dtype) -> Tensor:
    return from_expr(edges, _rounded(_BUILDER.value(view), dtype), view.columns.shape[1:], dtype)


def apply(edges: EdgeSet, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op's result, lazy if it has a row for each edge. Raises NoRule if no rule covers the call."""
    if row := for_aten(name):
        return _elementwise(edges, op, row, name.endswith("_"), args, kwargs)
    if name in _RULES:
        return _RULES[name](edges, *args, **kwargs)
    raise NoRule


def _elementwise(
    edges: EdgeSet, op: Any, row: Op, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    try:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        # One element of each tells the result's type, by torch's own rules.
        samples = [
            torch.ones([1] * min(a.dim(), 1), dtype=a.dtype, device="cpu") if isinstance(a, Tensor) else a
            for a in args
        ]
        dtype = op(*samples, **kwargs).dtype
    except (ValueError, RuntimeError):
        raise NoRule from None  # so that the real op raises it
    has_covered_type = dtype == torch.bool if row.is_predicate else dtype in DTYPES
    if row.rounds_numbers and dtype.itemsize < 4:
        raise NoRule
    if not has_covered_type or 0 in shape or shape[0] != edges.topology.num_edges:
        raise NoRule
    if (
        not _fills_cell(args[0], shape)
        if in_place
        else edges.is_in_forward() and _gives_permuted(op, args, kwargs)
    ):
        raise NoRule
    operands = [_operand(edges, arg, shape) if isinstance(arg, Tensor) else arg for arg in args]
    if row.is_predicate and len(args) == 2 and (common := torch.result_type(*samples)) in DTYPES:
        operands = [  # torch compares in the operands' common type
            _rounded(each, common)
            if isinstance(each, Expr)
            else torch.tensor(each, dtype=common, device="cpu").item()
            for each in operands
        ]
    expr = row.formula and row.formula(*operands, **kwargs)
    if expr is None:
        raise NoRule
    result = from_expr(edges, _rounded(expr, dtype), shape[1:], dtype)
    if not in_place:
        return result
    args[0].cell.expr = result.cell.expr  # its views see this; values that were built from it do not
    return args[0]


def _gives_permuted(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Torch hands its operands' order in memory on to the result. Dropout draws in that order."""
    if not any(isinstance(arg, Tensor) and is_permuted(arg) for arg in args):
        return False
    return is_permuted(op(*(_miniature(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs))


def _miniature(tensor: Tensor) -> Tensor:
    """At most two long in each dimension, with strides in the same order."""
    steps = sorted({0, *tensor.stride()})
    strides = [1 << steps.index(step) >> 1 for step in tensor.stride()]
    elements = torch.ones(sum(strides) + 1, dtype=tensor.dtype, device="cpu")
    return elements.as_strided([min(size, 2) for size in tensor.shape], strides)


def _fills_cell(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    whole = is_pending(tensor) and tensor.numel() == shape[0] * tensor.cell.width  # type: ignore[attr-defined]
    return whole and tensor.is_contiguous() and tensor.shape == shape


def _operand(edges: EdgeSet, tensor: Tensor, shape: tuple[int, ...]) -> Expr:
    if tensor.dim() == len(shape) and len(tensor) == shape[0]:
        return expr_of(edges, tensor, shape[1:])
    if isinstance(tensor, Lazy):
        raise NoRule
    columns = np.arange(tensor.numel()).reshape(tensor.shape)
    return take(shared_leaf(edges, tensor), np.broadcast_to(columns, (1, *shape[1:])).flatten())


def _copy(
    edges: EdgeSet, tensor: Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any
) -> Tensor:
    dtype = dtype or tensor.dtype
    keeps_layout = memory_format == torch.contiguous_format or (
        memory_format in (None, torch.preserve_format)
        and list(tensor.stride()) == sorted(tensor.stride(), reverse=True)
    )
    if (
        dtype not in (*DTYPES, tensor.dtype)
        or (device is not None and device != edges.device)
        or not keeps_layout
    ):
        raise NoRule
    return from_expr(edges, _rounded(expr_of(edges, tensor), dtype), tensor.shape[1:], dtype)


def _sum(
    name: str, edges: EdgeSet, tensor: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """`name` is "sum" or "mean"."""
    dtype = dtype or tensor.dtype
    rank = tensor.dim()
    if dtype not in DTYPES or any(not -rank <= dim < rank for dim in dims or ()):
        raise NoRule
    dims = sorted({dim % rank for dim in dims or range(rank)})
    if dims[0] != 0:
        return _tensor_of(edges, rules.RULES[name](_BUILDER, _view_of(edges, tensor), dims, keepdim), dtype)
    nodes = linear.total(edges, expr_of(edges, tensor), Domain.TARGET)
    total = nodes.view(len(nodes), *tensor.shape[1:]).sum(dims, keepdim)
    return (total if name == "sum" else total / math.prod(tensor.shape[dim] for dim in dims)).to(dtype)


def _norm(
    edges: EdgeSet,
    tensor: Tensor,
    order: float = 2,
    dims: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    rank = tensor.dim()
    is_over_features = dims and all(-rank < dim < rank and dim != 0 for dim in dims)
    if order not in (1, 2) or dtype is not None or tensor.dtype not in DTYPES or not is_over_features:
        raise NoRule
    norm = rules.RULES["linalg_vector_norm"](_BUILDER, _view_of(edges, tensor), order, dims, keepdim)
    return _tensor_of(edges, norm, tensor.dtype)


def _cat(edges: EdgeSet, tensors: Sequence[Tensor], dim: int = 0, stack: bool = False) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    rank = tensors[0].dim() + stack
    if dtype not in DTYPES or not -rank < dim < rank or dim == 0 or len(tensors) > _MAX_PARTS:
        raise NoRule
    if any(tensor.dim() + stack != rank for tensor in tensors):
        raise NoRule
    if rank >= 4 and all(map(is_permuted, tensors)):
        raise NoRule  # torch keeps the channels last
    try:
        joined = row_rules.concatenate(_BUILDER, [_view_of(edges, tensor) for tensor in tensors], dim, stack)
    except ValueError:
        raise NoRule from None  # so that the real op raises it
    return from_expr(edges, _BUILDER.value(joined), joined.columns.shape[1:], dtype)


def _embed(edges: EdgeSet, gradient: Tensor, sizes: Sequence[int], dim: int, where: Any) -> Tensor:
    """Zeros of shape `sizes`, with `gradient` at `where` along `dim`."""
    if dim % len(sizes) == 0 and where != slice(0, sizes[0], 1):
        raise NoRule
    expr = expr_of(edges, gradient)
    columns = np.full((1, *sizes[1:]), -1)
    spot = columns[(slice(None),) * (dim % len(sizes)) + (where,)]
    spot[...] = np.arange(expr.width).reshape(spot.shape)
    flat = columns.flatten()
    runs = np.split(flat, np.flatnonzero(np.diff(flat < 0)) + 1)
    if len(runs) > 3:
        embedded = take(concat([ZERO, expr]), flat + 1)
    else:
        embedded = concat(column(ZERO, 0, len(run)) if run[0] < 0 else take(expr, run) for run in runs)
    return from_expr(edges, embedded, sizes[1:], gradient.dtype)


def _product(edges: EdgeSet, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    dtypes = {tensor.dtype for tensor in (left, right, bias) if tensor is not None}
    if (
        len(dtypes) > 1
        or left.dtype not in DTYPES
        or (left.dim(), right.dim()) != (2, 2)
        or left.shape[1] != len(right)
    ):
        raise NoRule
    cause = blame("a matrix product between elementwise steps")
    if isinstance(left, Lazy) and holds_plain_values(right) and left.stride(0) == left.cell.width:
        if not (right.numel() and is_finite(right)):
            raise NoRule
        expr = linear.project(expr_of(edges, left), right.detach().clone(), cause)
        expr = expr if bias is None else expr + _operand(edges, bias, (len(left), expr.width))
        return from_expr(edges, _rounded(expr, left.dtype), (expr.width,), left.dtype)
    if bias is not None:
        raise NoRule
    rows = expr_of(edges, left, edges_at=1, read_at_once=True), expr_of(edges, right, read_at_once=True)
    return linear.weight_gradient(edges, *rows, cause).to(left.dtype).contiguous()


def _add_product(
    edges: EdgeSet, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    if (beta, alpha) != (1, 1):
        raise NoRule
    return _product(edges, left, right, bias)


_RULES: dict[str, Callable[..., Tensor]] = {
    "clone": _copy,
    "_to_copy": _copy,
    "sum": functools.partial(_sum, "sum"),
    "mean": functools.partial(_sum, "mean"),
    "linalg_vector_norm": _norm,
    "cat": _cat,
    "stack": functools.partial(_cat, stack=True),
    "slice_backward": lambda edges, gradient, sizes, dim, start, end, step: _embed(
        edges, gradient, sizes, dim, slice(start, min(end, sizes[dim]), step)
    ),
    "select_backward": lambda edges, gradient, sizes, dim, index: _embed(
        edges, gradient, sizes, dim, slice(index, index + 1 or None)
    ),
    "mm": _product,
    "addmm": _add_product,
}
