"""Torch's other ops in terms of a draft. Each takes it, then the op's arguments in the order of its schema.

A tensor that depends on x comes as `Rows`, and any other as an array.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frozen.draft import Draft, Refusal, Rows
from edgefuse.ir.expressions import ZERO, Const, Expr, FeatureSum, call, if_equal
from edgefuse.pyg.capture.elementwise import maximum, minimum

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {"sum": operator.add, "max": maximum, "min": minimum}
_FEW = 8  # so many slices or fewer are combined one by one


def _constants(*values: object) -> None:
    if any(isinstance(value, Rows) for value in values):
        raise Refusal("an argument that must be constant depends on x")


def _size(x: Rows, dim: int) -> int:
    return x.count if dim == x.axis else x.columns.shape[dim]


def _dims(x: Rows, dims: int | Sequence[int] | None) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.columns.ndim)
    return sorted(dim % x.columns.ndim for dim in listed if x.columns.ndim)


def _over_features(x: Rows, dims: list[int], apply: Callable[[Rows, int], Rows]) -> Rows:
    """`apply` sees these dimensions last, and the number of features that they hold."""
    if x.axis in dims:
        raise Refusal("it works along the rows, where only sums, means, maxima and minima can be frozen")
    last = range(x.columns.ndim - len(dims), x.columns.ndim)
    moved = x.reshaped(
        np.moveaxis(x.columns, dims, last), (x.axis or 0) - sum(dim < (x.axis or 0) for dim in dims)
    )
    out = apply(moved, math.prod(x.columns.shape[dim] for dim in dims))
    return replace(x, columns=np.moveaxis(out.columns, last, dims))


def _reduce(draft: Draft, x: Rows, dims: list[int], how: str) -> Rows:
    """The dimensions stay, with size 1."""
    features = [dim for dim in dims if dim != x.axis]
    for dim in (dim for dim in features if x.columns.shape[dim] > 1):
        if (
            x.columns.shape[dim] <= _FEW
            and len(draft.parts(x.columns.take([0], dim))) == 1 < x.columns.size // x.columns.shape[dim]
        ):
            for part in np.split(x.columns, x.columns.shape[dim], dim):
                x = (
                    replace(x, columns=part)
                    if x.columns.shape[dim] > 1
                    else draft.map(_COMBINE[how], x, replace(x, columns=part))
                )
            continue
        if how == "sum":
            x = _over_features(x, [dim], lambda x, width: draft.map(FeatureSum, x, head_width=width))
        else:
            x = _over_features(x if how == "max" else draft.map(operator.neg, x), [dim], draft.peak)
        x = replace(x, columns=x.columns.take([0], dim))
        x = draft.map(operator.neg, x) if how == "min" else x
    return draft.pool(x, np.zeros(x.count, np.int64), 1, how) if x.axis in dims else x


def _dropped(x: Rows, dims: list[int], keep: bool) -> Rows:
    return (
        x
        if keep
        else x.reshaped(
            x.columns.squeeze(tuple(dims)), (x.axis or 0) - sum(dim < (x.axis or 0) for dim in dims)
        )
    )


def _mean(draft: Draft, x: Rows, dims: list[int], fewer: float = 0) -> Rows:
    return draft.map(
        operator.truediv, _reduce(draft, x, dims, "sum"), math.prod(_size(x, dim) for dim in dims) - fewer
    )


def _reduction(how: str) -> Callable[..., Rows]:
    def rule(draft: Draft, x: Rows, dim: Any = None, keep: Any = False, _: object = None) -> Rows:
        dims = _dims(x, dim)
        return _dropped(_mean(draft, x, dims) if how == "mean" else _reduce(draft, x, dims, how), dims, keep)

    return rule


def _variance(draft: Draft, x: Rows, dim: Any, correction: float | None, keep: bool) -> Rows:
    dims = _dims(x, dim)
    squares = draft.map(lambda a, mean: (a - mean) * (a - mean), x, _mean(draft, x, dims))
    return _dropped(_mean(draft, squares, dims, 1 if correction is None else correction), dims, keep)


def _norm(draft: Draft, x: Rows, order: float, dim: Any, keep: bool, _: object) -> Rows:
    if order not in (1, 2, math.inf):
        raise Refusal("only the 1-, 2- and maximum norms can be frozen")
    sizes, dims = (
        draft.map((lambda a: a * a) if order == 2 else functools.partial(call, "abs"), x),
        _dims(x, dim),
    )
    total = _dropped(_reduce(draft, sizes, dims, "max" if order == math.inf else "sum"), dims, keep)
    return draft.map(functools.partial(call, "sqrt"), total) if order == 2 else total


def _softmax(logarithm: bool) -> Callable[..., Rows]:
    def rule(draft: Draft, x: Rows, dim: int, _: bool) -> Rows:
        dims = _dims(x, dim)
        shifted = draft.map(operator.sub, x, _reduce(draft, x, dims, "max"))
        if x.axis not in dims and logarithm:
            return _over_features(
                shifted,
                dims,
                lambda x, width: draft.map(
                    lambda a: a - call("log", FeatureSum(call("exp", a))), x, head_width=width
                ),
            )
        weights = draft.map(functools.partial(call, "exp"), shifted)
        total = _reduce(draft, weights, dims, "sum")
        return (
            draft.map(lambda a, mass: a - call("log", mass), shifted, total)
            if logarithm
            else draft.map(operator.truediv, weights, total)
        )

    return rule


def _scaled(draft: Draft, x: Rows, scale: Any, shift: Any) -> Rows:
    x = x if scale is None else draft.map(operator.mul, x, scale)
    return x if shift is None else draft.map(operator.add, x, shift)


def _layer_norm(draft: Draft, x: Rows, shape: list[int], weight: Any, bias: Any, eps: float) -> Rows:
    def normalise(a: Expr) -> Expr:
        if not a.wide:
            return a - a
        centred = a - FeatureSum(a) / Const(float(math.prod(shape)))
        return centred * (
            Const(1.0)
            / call("sqrt", FeatureSum(centred * centred) / Const(float(math.prod(shape))) + Const(eps))
        )

    dims = list(range(x.columns.ndim))[-len(shape) :]
    return _scaled(
        draft,
        _over_features(x, dims, lambda x, width: draft.map(normalise, x, head_width=width)),
        weight,
        bias,
    )


def _batch_norm(
    draft: Draft,
    x: Rows,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
) -> Rows:
    """With running statistics it folds into a scale and a shift."""
    _constants(weight, bias, mean, variance)
    shape = (-1, *[1] * (x.columns.ndim - 2))
    if training:
        if mean is not None:
            raise Refusal("it is updating its statistics; call model.eval() first")
        dims = [dim for dim in range(x.columns.ndim) if dim != 1]
        spread = _variance(draft, x, dims, 0, True)
        x = draft.map(
            lambda a, m, v: (a - m) / call("sqrt", v + Const(eps)), x, _mean(draft, x, dims), spread
        )
        return _scaled(draft, x, *(None if each is None else each.reshape(shape) for each in (weight, bias)))
    scale = (1 if weight is None else weight) / np.sqrt(variance.astype(np.float64) + eps)
    return _scaled(
        draft, x, scale.reshape(shape), ((0 if bias is None else bias) - mean * scale).reshape(shape)
    )


def _mm(draft: Draft, x: Any, weight: Any) -> Rows:
    if not isinstance(x, Rows) or isinstance(weight, Rows) or x.axis == 1:
        raise Refusal(
            "a dense product must have the rows on its left, and a weight that does not depend on x"
        )
    products = [
        draft.product(replace(x, columns=row), weight.reshape(len(weight), -1)).columns for row in x.columns
    ]
    return replace(x, columns=np.vstack(products).reshape(len(products), *weight.shape[1:]))


def _addmm(draft: Draft, bias: Any, x: Any, weight: Any, beta: float, alpha: float) -> Rows:
    if not isinstance(x, Rows) and not isinstance(weight, Rows):
        out: Any = alpha * (x.astype(np.float64) @ weight)
    else:
        out = _mm(draft, x, weight)
        out = out if alpha == 1 else draft.map(operator.mul, out, alpha)
    if beta not in (0, 1):
        bias = draft.map(operator.mul, bias, beta) if isinstance(bias, Rows) else bias * beta
    return draft.map(operator.add, out, bias) if beta else out


def concatenate(draft: Draft, parts: list[Any], dim: int, stack: bool = False) -> Rows:
    parts = [part for part in parts if isinstance(part, Rows) or part.size]
    dims = next(part.columns.ndim for part in parts if isinstance(part, Rows))
    aligned, lead = draft.aligned(parts, dims)
    dim %= dims + stack
    if dim == lead.axis and not stack:
        raise Refusal("it joins tensors along their rows")
    columns = [draft.repeated(part, lead.count, lead.axis or 0).columns for part in aligned]
    return lead.reshaped(
        (np.stack if stack else np.concatenate)(columns, dim),
        (lead.axis or 0) + (stack and dim <= (lead.axis or 0)),
    )


def _index_select(draft: Draft, x: Rows, dim: int, index: Any) -> Rows:
    _constants(index)
    dim, index = dim % x.columns.ndim, index.reshape(-1)
    return (
        draft.select(x, index % x.count) if dim == x.axis else replace(x, columns=x.columns.take(index, dim))
    )


def _index(draft: Draft, x: Rows, indices: list[Any]) -> Rows:
    _constants(*indices)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].ndim != 1:
        raise Refusal("only one vector of indices, or one mask, can be frozen")
    dim, index = given[0]
    return _index_select(draft, x, dim, np.flatnonzero(index) if index.dtype == bool else index)


def _scatter(
    draft: Draft, start: Any, dim: int, index: Any, x: Any, reduce: str = "sum", with_start: bool = True
) -> Rows:
    _constants(index)
    dim %= index.ndim
    groups = np.moveaxis(index, dim, 0).reshape(index.shape[dim], -1)
    if (
        not isinstance(x, Rows)
        or dim != (x.axis if x.count > 1 else 0)
        or len(groups) != x.count
        or reduce == "prod"
    ):
        raise Refusal("only sums, means, maxima and minima of all rows can be frozen")
    if (groups != groups[:, :1]).any() or groups.shape[1] != x.columns.size:
        raise Refusal("its index differs between the features of a row")
    count, how = _size(start, dim) if isinstance(start, Rows) else start.shape[dim], reduce.removeprefix("a")
    sizes = np.bincount(groups[:, 0], minlength=count).reshape(-1, *[1] * (x.columns.ndim - dim - 1))
    out = draft.pool(x, groups[:, 0], count, "sum" if how == "mean" else how)
    is_zero = not isinstance(start, Rows) and not start.any()
    if with_start and not (is_zero and how in ("sum", "mean")):
        out = draft.map(_COMBINE.get(how, operator.add), out, start)
    if how == "mean":
        out = draft.map(operator.truediv, out, np.maximum(sizes + with_start, 1))
    keeps_start = not sizes.all() and not (is_zero and (how == "sum" or not with_start))
    return (
        draft.map(lambda size, old, new: if_equal(size, ZERO, old, new), sizes, start, out)
        if keeps_start
        else out
    )


def _index_add(draft: Draft, start: Any, dim: int, index: Any, x: Any, alpha: float) -> Rows:
    _constants(index)
    if not isinstance(x, Rows):
        raise Refusal("the rows that it adds must depend on x")
    shape = [_size(x, at) for at in range(x.columns.ndim)]
    spread = np.broadcast_to(index.reshape(-1, *[1] * (len(shape) - dim % len(shape) - 1)), shape)
    return _scatter(draft, start, dim, spread, x if alpha == 1 else draft.map(operator.mul, x, alpha))


def _repeat(draft: Draft, x: Rows, times: list[int]) -> Rows:
    x = x.expanded(len(times))
    if x.axis is not None and times[x.axis] > 1:
        x = draft.select(x, np.tile(np.arange(x.count), times[x.axis]))
    return replace(
        x, columns=np.tile(x.columns, [1 if dim == x.axis else count for dim, count in enumerate(times)])
    )


OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "_to_copy"), lambda draft, x, *_: x),
    **{name: _reduction(name.removeprefix("a")) for name in ("sum", "mean", "amax", "amin", "max", "min")},
    "var": _variance,
    "std": lambda draft, *arguments: draft.map(functools.partial(call, "sqrt"), _variance(draft, *arguments)),
    "linalg_vector_norm": _norm,
    "_softmax": _softmax(False),
    "_log_softmax": _softmax(True),
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    **dict.fromkeys(("mm", "mv"), _mm),
    **dict.fromkeys(("addmm", "addmv"), _addmm),
    "cat": concatenate,
    "stack": functools.partial(concatenate, stack=True),
    "index_select": _index_select,
    "index": _index,
    **dict.fromkeys(("scatter_add", "scatter_reduce"), _scatter),
    "index_add": _index_add,
    "repeat": _repeat,
}
