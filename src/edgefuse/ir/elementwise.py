"""The table of elementwise ops. Lazy tensors, plans, derivatives, costs and all three back ends read it.

A row is either a *primitive*, which says how each back end computes it, or a *formula* in other rows. Where torch's
vector and scalar loops differ on a NaN, a row follows the vector loop.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from edgefuse.core import compat
from edgefuse.ir.expressions import ONE, Apply, Const, Expr, Operand, Round, apply, if_equal, if_less
from edgefuse.jit import functions

Formula = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    name: str  # ATen's name for it
    # Takes the ATen op's arguments, with a value for each tensor. It returns None for a variant that it does not cover.
    formula: Formula | None = None
    # Takes the result's gradient and then the same arguments. It returns the gradient of the operand, or a tuple with
    # one for each. It also serves as ATen's NAME_backward, unless that has other arguments and `backward` gives it.
    gradient: Formula | None = None
    backward: Formula | None = None
    cuda_backward: Formula | None = None  # where CUDA's NAME_backward takes the other branch at a NaN
    aliases: Sequence[str] = ()  # further ATen ops with the same formula
    is_predicate: bool = False  # it yields bools, which are 0 or 1 here
    dtypes: Sequence[torch.dtype] = ()  # if any are given, a call in another type is left to torch

    # A primitive also has these.
    cpu: Callable[..., Any] | None = None  # on the vectors of `jit`
    triton: str | Formula | None = None  # a line of Triton, or a formula to compute instead
    exact_triton: str | None = None  # for float32, where the plain line only approximates
    reference: Callable[..., torch.Tensor] | None = None  # by default, the ATen op
    instructions: int = 1  # about how many a vector takes on a CPU
    # Takes a lower bound of each operand, and gives one of the result, or None if that may not be finite. Without it,
    # backward cannot leave out a row in which the result is multiplied by zero.
    lowest: Callable[..., float | None] | None = None


def call(name: str, operand: Expr) -> Expr:
    """An op of the table on one operand. One with a gradient stays whole, to be differentiated as torch does."""
    op = OPS[name]
    return op.formula(operand) if op.formula and not op.gradient else apply(name, operand)


def expansion(expr: Apply) -> Expr | None:
    """What a back end computes in place of an op that is no primitive."""
    op = OPS[expr.op]
    return op.formula(*expr.operands) if op.formula and not op.cpu else None


exp, expm1, log, log1p, sqrt, tanh, sigmoid, absolute, erf, sin, cos = (
    functools.partial(apply, name)
    for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "abs", "erf", "sin", "cos")
)


def if_at_most(left: Operand, right: Operand, then: Operand, otherwise: Operand) -> Expr:
    return if_less(left, right, then, if_equal(left, right, then, otherwise))


def clamp(x: Expr, min: Operand | None = None, max: Operand | None = None) -> Expr:
    """A NaN in any of the three is the result."""
    for bound, is_lower in ((min, True), (max, False)):
        if bound is not None:
            clamped = if_less(x, bound, bound, x) if is_lower else if_less(bound, x, bound, x)
            is_number = not isinstance(bound, Expr) and bound == bound
            x = clamped if is_number else if_equal(bound, bound, clamped, bound)
    return x


_MAX_EXPONENT = 8
_WHOLE_FROM = 2.0**23  # in float32


def _is_whole(size: Expr) -> Expr:
    """1 or 0, for a float32 that is not negative."""
    nearest = Round(size + _WHOLE_FROM, "float32") - _WHOLE_FROM
    return if_less(size, _WHOLE_FROM, if_equal(nearest, size, 1, 0), 1)


def _any_power(x: Expr, exponent: Operand) -> Expr | None:
    """With the special cases of C's `pow`. Torch keeps float64, for which `unsigned_pow` has no wider type."""
    exponent = exponent if isinstance(exponent, Expr) else Const(float(exponent))
    if "float64" in (x.arithmetic, exponent.arithmetic):
        return None
    size = if_equal(exponent, 0, 1, if_equal(absolute(x), 1, 1, apply("unsigned_pow", absolute(x), exponent)))
    is_even = _is_whole(absolute(exponent) * 0.5)
    of_fraction = if_equal(x, 0, size, if_equal(x, -math.inf, size, math.nan))
    of_negative = if_equal(_is_whole(absolute(exponent)), 1, if_equal(is_even, 1, size, -size), of_fraction)
    signed = if_less(x, 0, of_negative, if_less(1 / x, 0, of_negative, size))  # the reciprocal finds a -0
    return if_equal(exponent, exponent, signed, if_equal(x, 1, 1, math.nan))


def _power(x: Operand, exponent: Operand) -> Expr | None:
    """Products and one root give a small constant multiple of a half."""
    if not isinstance(x, Expr):
        return None
    if isinstance(exponent, Expr) or not abs(exponent) <= _MAX_EXPONENT or exponent % 0.5:
        return _any_power(x, exponent)
    whole, rest = divmod(abs(exponent), 1)
    if exponent == 0:
        return if_equal(x, x, 1, 1)
    factors = [x * x] * 2 if whole == 4 else [x] * int(whole)
    size = functools.reduce(operator.mul, [*factors, sqrt(x)] if rest else factors)
    result = size if exponent > 0 else 1 / size
    return if_equal(x, -math.inf, math.inf if exponent > 0 else 0, result) if whole and rest else result


def _lerp(start: Expr, end: Expr, weight: Operand) -> Expr:
    """From the nearer end, as torch does."""
    from_start = start + (end - start) * weight
    from_end = end + (end - start) * (weight - 1)
    if isinstance(weight, Expr):
        return if_less(absolute(weight), 0.5, from_start, from_end)
    return from_start if abs(weight) < 0.5 else from_end


def _nan_to_num(
    x: Expr, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Expr:
    largest = torch.finfo(torch.float32).max
    finite = if_equal(x, -math.inf, -largest if neginf is None else neginf, x)
    finite = if_equal(x, math.inf, largest if posinf is None else posinf, finite)
    return if_equal(x, x, finite, 0 if nan is None else nan)


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return if_less(0, x, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(
    g: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr, on_cuda: bool = False
) -> Expr:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    above = g * scale
    below = g * input_scale * slope
    return if_at_most(x, 0, below, above) if on_cuda else if_less(0, x, above, below)


def _leaky_relu(x: Expr, slope: Operand = 0.01) -> Expr:
    return if_less(0, x, x, x * slope)


_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    curve = (
        tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)
        if approximate == "tanh"
        else erf(x * math.sqrt(0.5))
    )
    return x * 0.5 * (1 + curve)


def _gelu_gradient(g: Expr, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        curve = tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)
        slope = (1 - curve * curve) * (1 + x * x * (3 * _GELU_CUBIC))
    else:
        curve = erf(x * math.sqrt(0.5))
        slope = exp(x * x * -0.5)
    return g * 0.5 * (1 + curve + x * slope * _GELU_SCALE)


def _mish_gradient(g: Expr, x: Expr) -> Expr:
    decay = sigmoid(-x) * sigmoid(-x)
    slope = decay * 4 / ((1 + decay) * (1 + decay))  # 1 - tanh(softplus(x)) ** 2, without its cancellation
    return g * (tanh(log1p(exp(x))) + x * sigmoid(x) * slope)


def _hardsigmoid(x: Expr) -> Expr:
    return clamp(x + 3, 0, 6) / 6


def _softshrink(x: Expr, limit: float = 0.5) -> Expr:
    shrunk = x - clamp(x, -limit, limit)
    return shrunk if compat.softshrink_keeps_nan() else if_equal(x, x, shrunk, 0)


def _shrink_gradient(g: Expr, x: Expr, limit: float = 0.5) -> Expr:
    return if_less(limit, absolute(x), g, 0)


def _shrink_on_cuda(g: Expr, x: Expr, limit: float = 0.5) -> Expr:
    return if_at_most(absolute(x), limit, 0, g)


# Triton's interpreter has no libdevice, and it must run the very source that a GPU does. So these three are formulas.


def _expm1_by_exp(x: Expr) -> Expr:
    power = exp(x)
    corrected = if_equal(power, 1, x, (power - 1) * (x / log(power)))  # undoes the rounding of exp
    return if_less(absolute(x), 0.5, corrected, power - 1)


def _log1p_by_log(x: Expr) -> Expr:
    rounded = x + 1
    return if_equal(rounded, 1, x, if_equal(x, math.inf, x, log(rounded) * (x / (rounded - 1))))


def _tanh_by_expm1(x: Expr) -> Expr:
    below = expm1(absolute(x) * -2)
    size = -below / (below + 2)
    return if_less(x, 0, -size, size)


def _unbounded(*_: float) -> float:
    return -math.inf


def _positive(*_: float) -> float:
    return sys.float_info.min


def _lowest_of_choice(a: float, b: float, then: float, otherwise: float) -> float:
    return min(then, otherwise)


_FULL_PRECISION = (torch.float32, torch.float64)  # for an op whose numbers torch rounds to the tensor's type

# fmt: off
_ROWS = (
    # Primitives.
    Op("add", lambda a, b, alpha=1: a + b * alpha, lambda g, a, b: (g, g), cpu=operator.add, triton="{0} + {1}",
       lowest=operator.add),
    Op("sub", lambda a, b, alpha=1: a - b * alpha, lambda g, a, b: (g, -g), cpu=operator.sub, triton="{0} - {1}",
       lowest=_unbounded),
    Op("mul", operator.mul, lambda g, a, b: (g * b, g * a), cpu=operator.mul, triton="{0} * {1}",
       lowest=lambda a, b: a * b if min(a, b) >= 0 else -math.inf),
    # A reciprocal is one scalar division an edge, where g / b would divide every feature.
    Op("div", lambda a, b, rounding_mode=None: None if rounding_mode else a / b,
       gradient=lambda g, a, b: (g * (ONE / b), -g * (a / b) / b),
       cpu=operator.truediv, triton="{0} / {1}", exact_triton="tl.div_rn({0}, {1})", instructions=4,
       lowest=lambda a, b: None if b <= 0 else 0 if a >= 0 else -math.inf),
    # Triton negates by subtracting from 0, which loses the sign of a zero.
    Op("neg", gradient=lambda g, x: -g, cpu=operator.neg, triton="{0} * -1", lowest=_unbounded),
    Op("abs", gradient=lambda g, x: if_less(x, 0, -g, if_less(0, x, g, 0)), cpu=abs, triton="tl.abs({0})",
       lowest=lambda x: max(x, 0)),
    Op("if_less", gradient=lambda g, a, b, *_: (None, None, if_less(a, b, g, 0), if_less(a, b, 0, g)),
       cpu=lambda a, b, then, otherwise: (a < b).select(then, otherwise), triton="tl.where({0} < {1}, {2}, {3})",
       reference=lambda a, b, then, otherwise: torch.where(a < b, then, otherwise), instructions=2,
       lowest=_lowest_of_choice),
    Op("if_equal", gradient=lambda g, a, b, *_: (None, None, if_equal(a, b, g, 0), if_equal(a, b, 0, g)),
       cpu=lambda a, b, then, otherwise: a.equals(b).select(then, otherwise), triton="tl.where({0} == {1}, {2}, {3})",
       reference=lambda a, b, then, otherwise: torch.where(a == b, then, otherwise), instructions=2,
       lowest=_lowest_of_choice),
    Op("sqrt", gradient=lambda g, x: g * (0.5 / sqrt(x)),
       cpu=lambda x: x.sqrt(), triton="tl.sqrt({0})", exact_triton="tl.sqrt_rn({0})", instructions=5,
       lowest=lambda x: math.sqrt(x) if x >= 0 else None),
    Op("exp", gradient=lambda g, x: g * exp(x), cpu=functions.exp, triton="tl.exp({0})", instructions=18,
       lowest=_positive),
    Op("expm1", gradient=lambda g, x: g * exp(x), cpu=functions.expm1, triton=_expm1_by_exp, instructions=20,
       lowest=_unbounded),
    Op("log", gradient=lambda g, x: g / x, cpu=functions.log, triton="tl.log({0})", instructions=26,
       lowest=lambda x: math.log(x) if x > 0 else None),
    Op("log1p", gradient=lambda g, x: g / (ONE + x), cpu=functions.log1p, triton=_log1p_by_log, instructions=32,
       lowest=lambda x: math.log1p(x) if x > -1 else None),
    Op("tanh", gradient=lambda g, x: g * (1 - tanh(x) * tanh(x)), backward=lambda g, y: g * (1 - y * y),
       cpu=functions.tanh, triton=_tanh_by_expm1, instructions=28, lowest=_unbounded),
    Op("sigmoid", gradient=lambda g, x: g * (sigmoid(x) * (1 - sigmoid(x))), backward=lambda g, y: g * (1 - y) * y,
       cpu=functions.sigmoid, triton=lambda x: 1 / (ONE + exp(-x)), instructions=23, lowest=_positive),
    Op("erf", gradient=lambda g, x: g * exp(-(x * x)) * (2 / math.sqrt(math.pi)),
       cpu=functions.erf, triton="tl.erf({0})", instructions=36, lowest=_unbounded),
    Op("sin", gradient=lambda g, x: g * cos(x), cpu=functions.sin, triton="tl.sin({0})", instructions=80,
       lowest=_unbounded),
    Op("cos", gradient=lambda g, x: -g * sin(x), cpu=functions.cos, triton="tl.cos({0})", instructions=80,
       lowest=_unbounded),
    # exp(log(x) * y) in float64, since the product's rounding would cost a float32 several digits.
    Op("unsigned_pow", cpu=functions.unsigned_pow, triton="tl.exp(tl.log({0}) * {1})",
       exact_triton="tl.exp(tl.log({0}.to(tl.float64)) * {1}).to(tl.float32)", reference=torch.pow, instructions=130),

    # Arithmetic.
    Op("rsub", lambda a, b, alpha=1: b - a * alpha),
    Op("addcmul", lambda a, b, c, value=1: a + b * value * c),
    Op("addcdiv", lambda a, b, c, value=1: a + b * value / c),
    Op("lerp", _lerp),
    Op("reciprocal", lambda x: 1 / x),
    Op("rsqrt", lambda x: 1 / sqrt(x)),
    Op("pow", _power),
    Op("nan_to_num", _nan_to_num, dtypes=[torch.float32]),
    Op("sign", lambda x: if_less(0, x, 1, if_less(x, 0, -1, 0)), aliases=["sgn"]),
    Op("where", lambda condition, a, b: if_equal(condition, 0, b, a)),
    Op("masked_fill", lambda x, mask, value: if_equal(mask, 0, x, value)),
    Op("clamp", clamp),
    Op("maximum", lambda x, bound: clamp(x, bound), aliases=["clamp_min"]),
    Op("minimum", lambda x, bound: clamp(x, None, bound), aliases=["clamp_max"]),

    # Activations.
    Op("relu", lambda x: clamp(x, 0), lambda g, x: if_at_most(x, 0, 0, g)),
    Op("threshold", lambda x, limit, value: if_at_most(x, limit, value, x),
       backward=lambda g, x, limit: if_at_most(x, limit, 0, g)),
    Op("hardtanh", lambda x, low=-1, high=1: clamp(x, low, high),
       backward=lambda g, x, low, high: if_less(low, x, if_less(x, high, g, 0), 0),
       cuda_backward=lambda g, x, low, high: if_at_most(x, low, 0, if_at_most(high, x, 0, g))),
    Op("leaky_relu", _leaky_relu, backward=lambda g, x, slope, is_result: if_less(0, x, g, g * slope),
       aliases=["_prelu_kernel"]),
    Op("elu", _elu, backward=_elu_backward, cuda_backward=functools.partial(_elu_backward, on_cuda=True)),
    Op("celu", lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha)),
    Op("silu", lambda x: x / (1 + exp(-x)), lambda g, x: g * sigmoid(x) * (1 + x * (1 - sigmoid(x)))),
    Op("softplus", lambda x, beta=1, threshold=20: if_less(threshold, x * beta, x, log1p(exp(x * beta)) / beta),
       backward=lambda g, x, beta, threshold: if_less(threshold, x * beta, g, g * sigmoid(x * beta))),
    # At +inf it gives +inf, as torch's own kernel does. Where torch hands it to oneDNN, stock may give NaN.
    Op("gelu", _gelu, _gelu_gradient),
    Op("mish", lambda x: x * tanh(log1p(exp(x))), _mish_gradient),
    Op("hardsigmoid", _hardsigmoid, lambda g, x: if_less(absolute(x), 3, g / 6, 0)),
    # Its gradient at the two kinks differs between releases of torch, so that is left to torch.
    Op("hardswish", lambda x: x * _hardsigmoid(x)),
    Op("hardshrink", lambda x, limit=0.5: if_at_most(absolute(x), limit, 0, x), _shrink_gradient,
       cuda_backward=_shrink_on_cuda, dtypes=_FULL_PRECISION),
    Op("softshrink", _softshrink, _shrink_gradient, cuda_backward=_shrink_on_cuda, dtypes=_FULL_PRECISION),

    # Predicates.
    Op("eq", lambda a, b: if_equal(a, b, 1, 0), is_predicate=True),
    Op("ne", lambda a, b: if_equal(a, b, 0, 1), is_predicate=True),
    Op("lt", lambda a, b: if_less(a, b, 1, 0), is_predicate=True),
    Op("gt", lambda a, b: if_less(b, a, 1, 0), is_predicate=True),
    Op("le", lambda a, b: if_at_most(a, b, 1, 0), is_predicate=True),
    Op("ge", lambda a, b: if_at_most(b, a, 1, 0), is_predicate=True),
    Op("isnan", lambda x: if_equal(x, x, 0, 1), is_predicate=True),
    Op("isinf", lambda x: if_equal(absolute(x), math.inf, 1, 0), is_predicate=True),
    Op("logical_not", lambda x: if_equal(x, 0, 1, 0), aliases=["bitwise_not"], is_predicate=True),
    Op("logical_and", lambda a, b: if_equal(a, 0, 0, if_equal(b, 0, 0, 1)), aliases=["bitwise_and"], is_predicate=True),
    Op("logical_or", lambda a, b: if_equal(a, 0, if_equal(b, 0, 0, 1), 1), aliases=["bitwise_or"], is_predicate=True),
)
# fmt: on

OPS = {name: op for op in _ROWS for name in (op.name, *op.aliases)}


def for_aten(name: str, on_cuda: bool = False) -> Op | None:
    """The row whose formula computes the ATen op of this name, which may be a backward op or work in place."""
    name = name.removesuffix("_")
    if op := OPS.get(name):
        return op if op.formula else Op(name, functools.partial(apply, name))
    forward = OPS.get(name.removesuffix("_backward"))
    if forward is None or forward.name + "_backward" != name:
        return None
    formula = (on_cuda and forward.cuda_backward) or forward.backward or forward.gradient
    return replace(forward, name=name, formula=formula) if formula else None
