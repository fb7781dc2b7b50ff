"""The ATen ops that build terms from lazy tensors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend import linear, terms
from edgefuse.frontend.elementwise import ARITHMETIC, PREDICATES
from edgefuse.frontend.route import NotLazy, Route, blame
from edgefuse.frontend.snapshots import shared_leaf
from edgefuse.frontend.tensor import Lazy, from_term, is_pending, is_permuted, term_of
from edgefuse.frontend.terms import Term
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import holds_plain_values, is_finite

_MOST_SUMMANDS = 16
_MOST_PARTS = 32  # of a concatenation


def apply(route: Route, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The op's result, lazy if it has a row for each edge. Raises NotLazy if no rule covers the call."""
    if name.removesuffix("_") in ARITHMETIC or name.removesuffix("_") in PREDICATES:
        return _elementwise(route, op, name, args, kwargs)
    if name in _RULES:
        return _RULES[name](route, *args, **kwargs)
    raise NotLazy


def _elementwise(route: Route, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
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
        raise NotLazy from None  # so that the real op raises it
    rules = PREDICATES if dtype == torch.bool else ARITHMETIC if dtype in DTYPES else {}
    rule, in_place = rules.get(name.removesuffix("_")), name.endswith("_")
    if (
        rule is None
        or 0 in shape
        or shape[0] != route.topology.num_edges
        or (in_place and not _fills_cell(args[0], shape))
        or (not in_place and route.is_open and _gives_permuted(op, args, kwargs))
    ):
        raise NotLazy
    operands = [_operand(route, arg, shape) if isinstance(arg, Tensor) else arg for arg in args]
    if rules is PREDICATES and len(args) == 2 and (common := torch.result_type(*samples)) in DTYPES:
        operands = [
            terms.typed(each, common)
            if isinstance(each, Term)
            else torch.tensor(each, dtype=common, device="cpu").item()
            for each in operands
        ]
    term = rule(*operands, **kwargs)
    if term is None:
        raise NotLazy
    result = from_term(route, terms.typed(term, dtype), shape[1:], dtype)
    if not in_place:
        return result
    args[0].cell.term = result.cell.term  # its views see this; terms that were built from it do not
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
    whole = is_pending(tensor) and tensor.numel() == shape[0] * tensor.cell.size  # type: ignore[attr-defined]
    return whole and tensor.is_contiguous() and tensor.shape == shape


def _operand(route: Route, tensor: Tensor, shape: tuple[int, ...]) -> Term:
    if tensor.dim() == len(shape) and len(tensor) == shape[0]:
        return term_of(route, tensor, shape[1:])
    if isinstance(tensor, Lazy):
        raise NotLazy
    columns = np.arange(tensor.numel()).reshape(tensor.shape)
    return terms.take(shared_leaf(route, tensor), np.broadcast_to(columns, (1, *shape[1:])).flatten())


def _copy(
    route: Route, tensor: Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any
) -> Tensor:
    dtype = dtype or tensor.dtype
    keeps_layout = memory_format == torch.contiguous_format or (
        memory_format in (None, torch.preserve_format)
        and list(tensor.stride()) == sorted(tensor.stride(), reverse=True)
    )
    if (
        dtype not in (*DTYPES, tensor.dtype)
        or (device is not None and device != route.device)
        or not keeps_layout
    ):
        raise NotLazy
    return from_term(route, terms.typed(term_of(route, tensor), dtype), tensor.shape[1:], dtype)


def _sum(
    route: Route,
    tensor: Tensor,
    dims: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    finish: Any = None,
) -> Tensor:
    """`finish(total, count)` turns the sum into a mean or a norm; it takes a term or a tensor."""
    dtype, rank = dtype or tensor.dtype, tensor.dim()
    if dtype not in DTYPES or any(not -rank <= dim < rank for dim in dims or ()):
        raise NotLazy
    dims = sorted({dim % rank for dim in dims or range(rank)})
    term, count = term_of(route, tensor), math.prod(tensor.shape[dim] for dim in dims)
    shape = [
        1 if dim in dims else size for dim, size in enumerate(tensor.shape) if keepdim or dim not in dims
    ]
    if dims[0] == 0:
        nodes = linear.total(route, term, Domain.TARGET)
        total = nodes.view(len(nodes), *tensor.shape[1:]).sum(dims, keepdim)
        return (finish(total, count) if finish else total).to(dtype)
    columns = np.arange(term.size).reshape(tensor.shape[1:])
    summands = np.moveaxis(columns, [dim - 1 for dim in dims], range(-len(dims), 0)).reshape(-1, count)
    if count <= _MOST_SUMMANDS and (count == 1 or summands[0, 1] != 1):  # over heads, say
        term = functools.reduce(operator.add, (terms.take(term, column.copy()) for column in summands.T))
    else:
        term = terms.Sum(len(summands), (terms.take(term, summands.flatten()),))
    return from_term(route, terms.typed(finish(term, count) if finish else term, dtype), shape[1:], dtype)


def _norm(
    route: Route, tensor: Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if order not in (1, 2) or dtype is not None or not dims or 0 in [dim % tensor.dim() for dim in dims]:
        raise NotLazy
    term = term_of(route, tensor)
    powers = from_term(
        route, term * term if order == 2 else terms.apply("abs", term), tensor.shape[1:], tensor.dtype
    )
    return _sum(
        route,
        powers,
        dims,
        keepdim,
        finish=lambda total, _: terms.apply("sqrt", total) if order == 2 else total,
    )


def _cat(route: Route, tensors: Sequence[Tensor], dim: int = 0, stacked: bool = False) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    if dtype not in DTYPES or dim % (tensors[0].dim() + stacked) == 0 or len(tensors) > _MOST_PARTS:
        raise NotLazy
    if all(tensor.dim() + stacked >= 4 and is_permuted(tensor) for tensor in tensors):
        raise NotLazy  # torch keeps the channels last
    parts, start, columns = [term_of(route, tensor) for tensor in tensors], 0, []
    for tensor, part in zip(tensors, parts, strict=True):
        columns.append(np.arange(start, start + part.size).reshape(1, *tensor.shape[1:]))
        start += part.size
    try:
        joined = np.stack(columns, dim) if stacked else np.concatenate(columns, dim)
    except ValueError:
        raise NotLazy from None
    return from_term(route, terms.take(terms.cat(parts), joined.flatten()), joined.shape[1:], dtype)


def _embed(route: Route, gradient: Tensor, sizes: Sequence[int], dim: int, where: Any) -> Tensor:
    """Zeros of shape `sizes`, with `gradient` at `where` along `dim`."""
    if dim % len(sizes) == 0 and where != slice(0, sizes[0], 1):
        raise NotLazy
    term, columns = term_of(route, gradient), np.full((1, *sizes[1:]), -1)
    spot = columns[(slice(None),) * (dim % len(sizes)) + (where,)]
    spot[...] = np.arange(term.size).reshape(spot.shape)
    flat = columns.flatten()
    runs = np.split(flat, np.flatnonzero(np.diff(flat < 0)) + 1)
    if len(runs) > 3:
        return from_term(
            route,
            terms.take(terms.cat([terms.Number(1, value=0.0), term]), flat + 1),
            sizes[1:],
            gradient.dtype,
        )
    parts = [terms.Number(len(run), value=0.0) if run[0] < 0 else terms.take(term, run) for run in runs]
    return from_term(route, terms.cat(parts), sizes[1:], gradient.dtype)


def _product(route: Route, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    dtypes = {tensor.dtype for tensor in (left, right, bias) if tensor is not None}
    if (
        len(dtypes) > 1
        or left.dtype not in DTYPES
        or (left.dim(), right.dim()) != (2, 2)
        or left.shape[1] != len(right)
    ):
        raise NotLazy
    cause = blame("a matrix product between elementwise steps")
    if isinstance(left, Lazy) and holds_plain_values(right) and left.stride(0) == left.cell.size:
        if not (right.numel() and is_finite(right)):
            raise NotLazy
        term = linear.project(term_of(route, left), right.detach().clone(), cause)
        term = term if bias is None else term + _operand(route, bias, (len(left), term.size))
        return from_term(route, terms.typed(term, left.dtype), (term.size,), left.dtype)
    if bias is not None:
        raise NotLazy
    rows = term_of(route, left, edges_at=1, read_at_once=True), term_of(route, right, read_at_once=True)
    return linear.outer(route, *rows, cause).to(left.dtype).contiguous()


def _add_product(
    route: Route, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    if (beta, alpha) != (1, 1):
        raise NotLazy
    return _product(route, left, right, bias)


_RULES: dict[str, Callable[..., Tensor]] = {
    "clone": _copy,
    "_to_copy": _copy,
    "sum": _sum,
    "mean": functools.partial(_sum, finish=operator.truediv),
    "linalg_vector_norm": _norm,
    "cat": _cat,
    "stack": functools.partial(_cat, stacked=True),
    "slice_backward": lambda route, gradient, sizes, dim, start, end, step: _embed(
        route, gradient, sizes, dim, slice(start, min(end, sizes[dim]), step)
    ),
    "select_backward": lambda route, gradient, sizes, dim, index: _embed(
        route, gradient, sizes, dim, slice(index, index + 1 or None)
    ),
    "mm": _product,
    "addmm": _add_product,
}
