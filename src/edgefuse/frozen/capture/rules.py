"""Torch's reductions, norms and products in terms of a draft.

Each takes it, then the op's arguments in the order of its schema. A tensor that depends on x comes as
`Rows`, and any other as an array.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frozen.capture.elementwise import maximum, minimum
from edgefuse.frozen.draft import Draft, Refusal, Rows
from edgefuse.ir.expressions import Const, Expr, FeatureSum, call

COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {"sum": operator.add, "max": maximum, "min": minimum}
_FEW = 8  # so many slices or fewer are combined one by one


def require_constant(*values: object) -> None:
    if any(isinstance(value, Rows) for value in values):
        raise Refusal("an argument that must be constant depends on x")


def size_along(x: Rows, dim: int) -> int:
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
            slices = [replace(x, columns=part) for part in np.split(x.columns, x.columns.shape[dim], dim)]
            x = functools.reduce(functools.partial(draft.map, COMBINE[how]), slices)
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
        operator.truediv,
        _reduce(draft, x, dims, "sum"),
        math.prod(size_along(x, dim) for dim in dims) - fewer,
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
    require_constant(weight, bias, mean, variance)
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
    if not isinstance(x, Rows) or isinstance(weight, Rows) or x.axis == x.columns.ndim - 1:
        raise Refusal(
            "a dense product must have the rows on its left, and a weight that does not depend on x"
        )
    products = [
        draft.product(replace(x, columns=row), weight.reshape(len(weight), -1)).columns
        for row in x.columns.reshape(-1, len(weight))
    ]
    return replace(x, columns=np.vstack(products).reshape(*x.columns.shape[:-1], *weight.shape[1:]))


def _addmm(draft: Draft, bias: Any, x: Any, weight: Any, beta: float, alpha: float) -> Rows:
    if not isinstance(x, Rows) and not isinstance(weight, Rows):
        out: Any = alpha * (x.astype(np.float64) @ weight)
    else:
        out = _mm(draft, x, weight)
        out = out if alpha == 1 else draft.map(operator.mul, out, alpha)
    if beta not in (0, 1):
        bias = draft.map(operator.mul, bias, beta) if isinstance(bias, Rows) else bias * beta
    return draft.map(operator.add, out, bias) if beta else out


def _glu(draft: Draft, x: Rows, dim: int) -> Rows:
    if dim % x.columns.ndim == x.axis:
        raise Refusal("it splits the rows")
    halves = (replace(x, columns=half) for half in np.split(x.columns, 2, dim))
    return draft.map(lambda a, gate: a * call("sigmoid", gate), *halves)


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
    "glu": _glu,
}
