"""Rules for torch's reductions, norms and products. `row_rules.py` has those that join, pick and scatter.

A rule takes a builder, and then the ATen op's arguments in the order of its schema. A tensor comes as a `View`, or in
a plan as an array if it does not depend on the input.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.frontend.views import Builder, NoRule, View
from edgefuse.ir.elementwise import OPS, absolute, clamp, exp, log, log1p, sigmoid, sqrt
from edgefuse.ir.expressions import Expr, FeatureSum
from edgefuse.ir.primitives import FeatureMax, concat

COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "max": clamp,
    "min": lambda a, b: clamp(a, None, b),
}
_MAX_SLICES = 16  # up to so many are combined one by one, where their features lie apart


def require_constant(*values: object) -> None:
    if any(isinstance(value, View) for value in values):
        raise NoRule("an argument that must be constant follows from the input")


def _dims(x: View, dims: int | Sequence[int] | None) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.dims)
    return sorted({dim % x.dims for dim in listed if x.dims})


def _reduce_features(build: Builder, x: View, dims: list[int], how: str) -> View:
    kept_shape = [1 if dim in dims else size for dim, size in enumerate(x.columns.shape)]
    groups = np.moveaxis(x.columns, dims, range(-len(dims), 0)).reshape(math.prod(kept_shape), -1)
    count = groups.shape[1]
    if count <= _MAX_SLICES and (count == 1 or groups[0, 1] != groups[0, 0] + 1):  # over heads, say
        result = functools.reduce(COMBINE[how], (build.select(x.expr, each.copy()) for each in groups.T))
    else:
        rows = build.select(x.expr, groups.ravel())
        if how == "min":
            result = -FeatureMax(-rows, len(groups))
        else:
            result = (FeatureSum if how == "sum" else FeatureMax)(rows, len(groups))
    return View.of(build.made(result), kept_shape, x.count, x.axis)


def _reduce(build: Builder, x: View, dims: list[int], how: str) -> View:
    """The dimensions stay, with size 1."""
    if features := [dim for dim in dims if dim != x.axis]:
        x = _reduce_features(build, x, features, how)
    return build.pool(x, np.zeros(x.count, np.int64), 1, how) if x.axis in dims else x


def _dropped(x: View, dims: list[int], keep: bool) -> View:
    if keep:
        return x
    axis = x.axis or 0
    return x.reshaped(x.columns.squeeze(tuple(dims)), axis - sum(dim < axis for dim in dims))


def _mean(build: Builder, x: View, dims: list[int], correction: float = 0) -> View:
    count = math.prod(map(x.size, dims)) - correction
    return build.map(operator.truediv, _reduce(build, x, dims, "sum"), count)


def _reduction(how: str) -> Callable[..., View]:
    def rule(build: Builder, x: View, dim: Any = None, keep: Any = False, dtype: object = None) -> View:
        dims = _dims(x, dim)
        return _dropped(_mean(build, x, dims) if how == "mean" else _reduce(build, x, dims, how), dims, keep)

    return rule


def _variance(build: Builder, x: View, dim: Any, correction: float | None, keep: bool) -> View:
    dims = _dims(x, dim)
    squares = build.map(lambda a, mean: (a - mean) * (a - mean), x, _mean(build, x, dims))
    return _dropped(_mean(build, squares, dims, 1 if correction is None else correction), dims, keep)


def _norm(build: Builder, x: View, order: float, dim: Any, keep: bool, dtype: object = None) -> View:
    if order not in (1, 2, math.inf):
        raise NoRule("only the 1-, 2- and maximum norms can be frozen")
    dims = _dims(x, dim)
    sizes = build.map((lambda a: a * a) if order == 2 else absolute, x)
    total = _dropped(_reduce(build, sizes, dims, "max" if order == math.inf else "sum"), dims, keep)
    return build.map(sqrt, total) if order == 2 else total


def _softmax(build: Builder, x: View, dim: int, half_to_float: bool, logarithm: bool = False) -> View:
    dims = _dims(x, dim)
    shifted = build.map(operator.sub, x, _reduce(build, x, dims, "max"))
    weights = build.map(exp, shifted)
    mass = _reduce(build, weights, dims, "sum")
    if logarithm:
        return build.map(operator.sub, shifted, build.map(log, mass))
    return build.map(operator.truediv, weights, mass)


def _affine(build: Builder, x: View, scale: Any, shift: Any) -> View:
    x = x if scale is None else build.map(operator.mul, x, scale)
    return x if shift is None else build.map(operator.add, x, shift)


def _standardised(build: Builder, x: View, dims: list[int], eps: float) -> View:
    centred = build.map(operator.sub, x, _mean(build, x, dims))
    variance = _mean(build, build.map(lambda a: a * a, centred), dims)
    return build.map(operator.mul, centred, build.map(lambda v: 1 / sqrt(v + eps), variance))


def _layer_norm(build: Builder, x: View, shape: list[int], weight: Any, bias: Any, eps: float) -> View:
    dims = list(range(x.dims))[-len(shape) :]
    return _affine(build, _standardised(build, x, dims, eps), weight, bias)


def _batch_norm(
    build: Builder,
    x: View,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
) -> View:
    """With running statistics it folds into a scale and a shift."""
    require_constant(weight, bias, mean, variance)
    shape = (-1, *[1] * (x.dims - 2))
    if training:
        if mean is not None:
            raise NoRule("it is updating its statistics; call model.eval() first")
        x = _standardised(build, x, [dim for dim in range(x.dims) if dim != 1], eps)
        return _affine(build, x, *(None if each is None else each.reshape(shape) for each in (weight, bias)))
    scale = (1 if weight is None else weight) / np.sqrt(variance.astype(np.float64) + eps)
    shift = (0 if bias is None else bias) - mean * scale
    return _affine(build, x, scale.reshape(shape), shift.reshape(shape))


def _mm(build: Builder, x: Any, weight: Any) -> View:
    if not isinstance(x, View) or isinstance(weight, View) or x.axis == x.dims - 1:
        raise NoRule("a dense product must have the rows on its left, and a weight that does not depend on x")
    matrix = weight.reshape(len(weight), -1)
    products = [
        build.product(replace(x, columns=row), matrix).expr for row in x.columns.reshape(-1, len(weight))
    ]
    return View.of(concat(products), (*x.columns.shape[:-1], *weight.shape[1:]), x.count, x.axis)


def _addmm(build: Builder, bias: Any, x: Any, weight: Any, beta: float, alpha: float) -> View:
    if not isinstance(x, View) and not isinstance(weight, View):
        out: Any = alpha * (x.astype(np.float64) @ weight)
    else:
        out = build.map(operator.mul, _mm(build, x, weight), alpha)
    if not beta:  # which ignores even a NaN
        return out
    bias = build.map(operator.mul, bias, beta) if isinstance(bias, View) else bias * beta
    return build.map(operator.add, out, bias)


def _glu(build: Builder, x: View, dim: int) -> View:
    if dim % x.dims == x.axis:
        raise NoRule("it splits the rows")
    halves = (replace(x, columns=half) for half in np.split(x.columns, 2, dim))
    return build.map(lambda a, gate: a * sigmoid(gate), *halves)


def _rrelu(build: Builder, x: View, noise: object, lower: float, upper: float, *_: object) -> View:
    """Outside training, where its slope is fixed."""
    return build.map(OPS["leaky_relu"].formula, x, (lower + upper) / 2)  # type: ignore[arg-type]


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "_to_copy"), lambda build, x, *_: x),
    **{name: _reduction(name.removeprefix("a")) for name in ("sum", "mean", "amax", "amin", "max", "min")},
    "var": _variance,
    "std": lambda build, *arguments: build.map(sqrt, _variance(build, *arguments)),
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "_log_softmax": functools.partial(_softmax, logarithm=True),
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    **dict.fromkeys(("mm", "mv"), _mm),
    **dict.fromkeys(("addmm", "addmv"), _addmm),
    "glu": _glu,
    # These two fill a second tensor for backward, and so are no rows of the elementwise table.
    "log_sigmoid_forward": lambda build, x: build.map(
        lambda a: clamp(a, None, 0) - log1p(exp(-absolute(a))), x
    ),
    "rrelu_with_noise": _rrelu,
}
