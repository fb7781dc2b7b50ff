"""Torch's elementwise ops, and the ops of their derivatives, as terms.

Each rule takes the arguments of the ATen op of its name, with a term for each tensor. It returns None for a
variant that it does not cover. Where torch's vector and scalar loops differ on a NaN, a rule follows the vector loop.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from edgefuse.frontend.terms import Term, apply

Operand = Term | float


def _call(op: str) -> Callable[[Term], Term]:
    return lambda x: apply(op, x)


exp, expm1, log1p, sigmoid, sqrt = map(_call, ("exp", "expm1", "log1p", "sigmoid", "sqrt"))


def _if_less(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Term:
    return apply("if_less", left, right, then, otherwise)


def _if_equal(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Term:
    return apply("if_equal", left, right, then, otherwise)


def _if_at_most(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Term:
    return _if_less(left, right, then, _if_equal(left, right, then, otherwise))


def _clamp(x: Term, min: Operand | None = None, max: Operand | None = None) -> Term:
    """A NaN in any of the three is the result."""
    for bound, is_lower in ((min, True), (max, False)):
        if bound is not None:
            clamped = _if_less(x, bound, bound, x) if is_lower else _if_less(bound, x, bound, x)
            is_number = not isinstance(bound, Term) and bound == bound
            x = clamped if is_number else _if_equal(bound, bound, clamped, bound)
    return x


_POWERS: dict[float, Callable[[Term], Term]] = {
    0: lambda x: _if_equal(x, x, 1, 1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -1.5: lambda x: _if_equal(x, -math.inf, 0, 1 / (x * sqrt(x))),
    -2: lambda x: 1 / (x * x),
    -3: lambda x: 1 / (x * x * x),
}


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    return _if_less(0, x, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(g: Term, alpha: float, scale: float, input_scale: float, is_result: bool, x: Term) -> Term:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return _if_less(0, x, g * scale, g * input_scale * slope)


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    return _if_less(threshold, x * beta, x, log1p(exp(x * beta)) / beta)


def _sign(x: Term) -> Term:
    return _if_less(0, x, 1, _if_less(x, 0, -1, 0))


# These yield bools, which are 0 or 1 here. Their operands are first rounded to their common type.
PREDICATES: dict[str, Callable[..., Term]] = {
    "eq": lambda a, b: _if_equal(a, b, 1, 0),
    "ne": lambda a, b: _if_equal(a, b, 0, 1),
    "lt": lambda a, b: _if_less(a, b, 1, 0),
    "gt": lambda a, b: _if_less(b, a, 1, 0),
    "le": lambda a, b: _if_at_most(a, b, 1, 0),
    "ge": lambda a, b: _if_at_most(b, a, 1, 0),
    "isnan": lambda x: _if_equal(x, x, 0, 1),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: _if_equal(x, 0, 1, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _if_equal(a, 0, 0, _if_equal(b, 0, 0, 1))),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _if_equal(a, 0, _if_equal(b, 0, 0, 1), 1)),
}

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "div": lambda a, b, rounding_mode=None: None if rounding_mode else a / b,
    "addcmul": lambda a, b, c, value=1: a + b * value * c,
    "neg": operator.neg,
    **{name: _call(name) for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid")},
    "reciprocal": _POWERS[-1],
    "rsqrt": _POWERS[-0.5],
    "pow": lambda x, power: _POWERS[power](x) if power in _POWERS else None,
    "sign": _sign,
    "sgn": _sign,
    "where": lambda condition, a, b: _if_equal(condition, 0, b, a),
    "masked_fill": lambda x, mask, value: _if_equal(mask, 0, x, value),
    "clamp": _clamp,
    **dict.fromkeys(("clamp_min", "maximum"), lambda x, bound: _clamp(x, bound)),
    **dict.fromkeys(("clamp_max", "minimum"), lambda x, bound: _clamp(x, None, bound)),
    "relu": lambda x: _clamp(x, 0),
    "threshold_backward": lambda g, x, threshold: _if_at_most(x, threshold, 0, g),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda g, x, low, high: _if_less(low, x, _if_less(x, high, g, 0), 0),
    "leaky_relu": lambda x, slope=0.01: _if_less(0, x, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: _if_less(0, x, g, g * slope),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "softplus": _softplus,
    "softplus_backward": lambda g, x, beta, threshold: _if_less(
        threshold, x * beta, g, g * sigmoid(x * beta)
    ),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
}
