"""Torch's elementwise ops as expressions. Each takes its op's arguments in the order of its schema."""

import functools
import math
import operator
from collections.abc import Callable

from edgefuse.frozen.draft import Refusal
from edgefuse.ir.expressions import ONE, ZERO, Const, Expr, call, if_equal, if_less

# Abramowitz and Stegun's 7.1.26, whose error is under 1.5e-7.
_ERFC_SCALE, _ERFC_TERMS = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _times(x: Expr, factor: Expr) -> Expr:
    return x if factor == ONE else x * factor


def maximum(a: Expr, b: Expr) -> Expr:
    """A NaN in either wins."""
    return if_less(a, b, b, if_equal(b, b, a, b))


def minimum(a: Expr, b: Expr) -> Expr:
    return if_less(b, a, b, if_equal(b, b, a, b))


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else if_less(x, low, low, x) if isinstance(low, Const) else maximum(x, low)
    return x if high is None else if_less(high, x, high, x) if isinstance(high, Const) else minimum(x, high)


def _normal_tail(x: Expr) -> Expr:
    """The chance that a standard normal value exceeds |x|."""
    t = ONE / (ONE + call("abs", x) * Const(_ERFC_SCALE / math.sqrt(2)))
    series: Expr = Const(_ERFC_TERMS[-1] / 2)
    for term in _ERFC_TERMS[-2::-1]:
        series = Const(term / 2) + t * series
    return series * t * call("exp", x * x * Const(-0.5))


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * call("sigmoid", (x + x * x * x * Const(0.044715)) * Const(math.sqrt(8 / math.pi)))
    return _clamp(x, ZERO) - call("abs", x) * _normal_tail(x)


def _softplus(x: Expr, beta: Expr = ONE, threshold: Expr = Const(20.0)) -> Expr:  # noqa: B008
    return if_less(threshold, _times(x, beta), x, call("log1p", call("exp", _times(x, beta))) / beta)


def _elu(x: Expr, alpha: Expr, scale: Expr = ONE, input_scale: Expr = ONE) -> Expr:
    return _times(if_less(ZERO, x, x, _times(call("expm1", _times(x, input_scale)), alpha)), scale)


def _power(x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and 0 < abs(exponent.value) <= 8 and (2 * exponent.value).is_integer():
        size = abs(exponent.value)
        result = functools.reduce(operator.mul, [x] * int(size) + [call("sqrt", x)] * (not size.is_integer()))
        return result if exponent.value > 0 else ONE / result
    raise Refusal("only powers that are constant multiples of a half, up to 8, can be frozen")


def _divide(a: Expr, b: Expr, rounding: str | None = None) -> Expr:
    if rounding is not None:
        raise Refusal("a division that rounds cannot be frozen")
    return a / b


def _hard_sigmoid(x: Expr) -> Expr:
    return _clamp(x + Const(3.0), ZERO, Const(6.0)) / Const(6.0)


def _leaky(x: Expr, slope: Expr) -> Expr:
    return if_less(ZERO, x, x, x * slope)


def _is_set(x: Expr) -> Expr:
    return if_equal(x, ZERO, ZERO, ONE)


# A condition is held as 1 or 0.
OPS: dict[str, Callable[..., Expr]] = {
    **{
        name: functools.partial(call, name)
        for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "neg")
    },
    "add": lambda a, b, alpha: a + _times(b, alpha),
    "sub": lambda a, b, alpha: a - _times(b, alpha),
    "rsub": lambda a, b, alpha: b - _times(a, alpha),
    "mul": operator.mul,
    "div": _divide,
    "addcmul": lambda x, a, b, value: x + _times(a, value) * b,
    "addcdiv": lambda x, a, b, value: x + _times(a, value) / b,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "reciprocal": lambda x: ONE / x,
    "rsqrt": lambda x: ONE / call("sqrt", x),
    "pow": _power,
    "maximum": maximum,
    "minimum": minimum,
    **dict.fromkeys(("clamp", "hardtanh", "clamp_min"), _clamp),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: _clamp(x, ZERO),
    **dict.fromkeys(("leaky_relu", "_prelu_kernel"), _leaky),
    "threshold": lambda x, limit, value: if_less(limit, x, x, if_equal(x, x, value, x)),
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, ONE, ONE / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * call("sigmoid", x),
    "mish": lambda x: x * call("tanh", _softplus(x)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: _clamp(x, None, ZERO) - call("log1p", call("exp", -call("abs", x))),
    "hardsigmoid": _hard_sigmoid,
    "hardshrink": lambda x, limit: if_less(limit, call("abs", x), x, if_equal(x, x, ZERO, x)),
    "softshrink": lambda x, limit: x - _clamp(x, -limit, limit),
    "rrelu_with_noise": lambda x, _, low, high, *__: _leaky(x, (low + high) * Const(0.5)),
    "hardswish": lambda x: x * _hard_sigmoid(x),
    "lt": lambda a, b: if_less(a, b, ONE, ZERO),
    "gt": lambda a, b: if_less(b, a, ONE, ZERO),
    "le": lambda a, b: if_less(a, b, ONE, if_equal(a, b, ONE, ZERO)),
    "ge": lambda a, b: if_less(b, a, ONE, if_equal(a, b, ONE, ZERO)),
    "eq": lambda a, b: if_equal(a, b, ONE, ZERO),
    "ne": lambda a, b: if_equal(a, b, ZERO, ONE),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: if_equal(a, ZERO, ZERO, _is_set(b))),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: if_equal(a, ZERO, _is_set(b), ONE)),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: if_equal(a, ZERO, ONE, ZERO)),
    "isinf": lambda x: if_equal(call("abs", x), Const(math.inf), ONE, ZERO),
    "isnan": lambda x: if_equal(x, x, ZERO, ONE),
    "where": lambda condition, a, b: if_equal(condition, ZERO, b, a),
    "masked_fill": lambda x, mask, value: if_equal(mask, ZERO, x, value),
}
CONDITIONS = (
    "lt",
    "gt",
    "le",
    "ge",
    "eq",
    "ne",
    *(name for name in OPS if name.startswith(("logical", "bitwise", "is"))),
)
