"""exp, log and their kin on scalars and vectors, within a few units in the last place, and random bits.

They use only exactly rounded instructions, so their bits are the same on every CPU. A maths library's are not. The
exceptions are sin and cos in float64, which no plan uses.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgefuse.jit.values import Value


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    exp_range: tuple[float, float]  # beyond it the result is 0 or infinite
    ln2: tuple[float, float]  # in two parts, so that a multiple of the first is exact
    exp_terms: int
    log_terms: int


_FORMATS = {
    "float32": _Format(23, 127, (-104.0, 89.0), (0.693359375, math.log(2) - 0.693359375), 7, 5),
    "float64": _Format(52, 1023, (-746.0, 710.0), (0.6931471803691238, 1.9082149292705877e-10), 13, 11),
}


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.like(coefficient).plus_product(total, x)
    return total


def _exponential(x: Value) -> tuple[Value, Value, Value]:
    """exp(x), with the n and the exp(r) - 1 of x = n ln 2 + r."""
    form = _FORMATS[x.dtype]
    low, high = form.exp_range
    x = (x < low).select(x.like(low), x)
    x = (x > high).select(x.like(high), x)
    magic = x.like(1.5 * 2**form.fraction_bits)  # adding it leaves a whole number in the lowest bits
    shifted = magic.plus_product(x, x.like(1 / math.log(2)))
    n = shifted - magic
    r = x.plus_product(n, x.like(-form.ln2[0])).plus_product(n, x.like(-form.ln2[1]))
    coefficients = [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)]
    small = r.plus_product(r * r, _polynomial(r, coefficients))
    result = small + 1.0
    if result.can_scale:  # one instruction, with the same bits
        return result.scaled(n), n, small
    power = shifted.bits() - magic.bits()
    for part in (power >> 1, power - (power >> 1)):  # in two steps, since 2^n itself may be out of range
        result = result * ((part + form.bias) << form.fraction_bits).as_float()
    return result, n, small


def exp(x: Value) -> Value:
    return _exponential(x)[0]


def expm1(x: Value) -> Value:
    whole, n, small = _exponential(x)
    return n.equals(0.0).select(small, whole - 1.0)


def sigmoid(x: Value) -> Value:
    return x.like(1.0) / (exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    below = expm1(abs(x) * -2.0)
    size = -below / (below + 2.0)
    return (x < 0.0).select(-size, size)


def log(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).bits()
    exponent = (bits - x.like(math.sqrt(0.5)).bits()) >> form.fraction_bits
    fraction = (bits - (exponent << form.fraction_bits)).as_float()  # within a factor of sqrt 2 of 1
    n = exponent.converted(x) - subnormal.select(x.like(float(form.fraction_bits)), 0.0)
    s = (fraction - 1.0) / (fraction + 1.0)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(form.log_terms)])
    result = series.plus_product(n, x.like(form.ln2[1])).plus_product(n, x.like(form.ln2[0]))
    special = (x < 0.0).select(x.like(math.nan), x.equals(0.0).select(x.like(-math.inf), x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))  # undoes the rounding of 1 + x
    return rounded.equals(1.0).select(x, x.equals(math.inf).select(x, corrected))


def unsigned_pow(x: Value, exponent: Value) -> Value:
    return exp(log(x.to("float64")) * exponent.to("float64")).to(x.dtype)


# -ln(erfc(x)) / x as a polynomial, fitted by weighted least squares from 0 to a limit. Beyond that, erf rounds to 1.
_ERF_LIMITS = {"float32": 4.0, "float64": 6.0}
# fmt: off
_ERF_COEFFICIENTS = {
    "float32": [
        1.1283791707544948, 0.6366194420977017, 0.1027771532386843, -0.019150231273223087, -0.00016606352689453518,
        0.0016730283245923688, -0.0006362699509273604, 0.000118639720283405, -9.37154725885867e-06,
    ],
    "float64": [
        1.1283791670955126, 0.6366197723676179, 0.10277260329970155, -0.01912844695514405, -0.00020919532184554112,
        0.0016962111702599069, -0.0005901497705640095, 2.5964758940106507e-05, 6.426756606480758e-05,
        -2.9284067465407463e-05, 2.742847053853765e-06, 3.6198627271612796e-06, -2.4747253485896152e-06,
        8.824937270449286e-07, -1.8861893657271003e-07, 1.4133751518922211e-08, 5.998254581209665e-09,
        -2.727572835648217e-09, 6.045736581958069e-10, -8.546487142635824e-11, 7.821319508283171e-12,
        -4.259706297724857e-13, 1.0542461805571513e-14,
    ],
}
# fmt: on


def erf(x: Value) -> Value:
    limit = _ERF_LIMITS[x.dtype]
    size = (abs(x) > limit).select(x.like(limit), abs(x))
    negated = expm1(-size * _polynomial(size, _ERF_COEFFICIENTS[x.dtype]))
    return (x < 0.0).select(negated, x.equals(0.0).select(x, -negated))


# 1 / pi in pieces so short that their products with a float32 are exact in float64, for any exponent that it has.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F
_INVERSE_PI_BITS = 196
_PIECE_BITS = 28
_INVERSE_PI_PIECES = [
    math.ldexp(_INVERSE_PI >> _INVERSE_PI_BITS - end & (1 << _PIECE_BITS) - 1, -end)
    for end in range(_PIECE_BITS, _INVERSE_PI_BITS + 1, _PIECE_BITS)
]
_SINE_OF_HALF_TURNS = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase * pi) of a float32, whose angle is reduced exactly however large it is."""
    wide = x.to("float64")
    half_turns = wide.like(0.0)
    for piece in _INVERSE_PI_PIECES:
        half_turns = half_turns.plus_product(wide, wide.like(piece))
        half_turns = half_turns.plus_product((half_turns * 0.5).nearest_whole(), wide.like(-2.0))
    half_turns = half_turns + phase
    whole = half_turns.nearest_whole()
    rest = half_turns - whole
    sine = rest * _polynomial(rest * rest, _SINE_OF_HALF_TURNS)
    return abs(whole).equals(1.0).select(-sine, sine).to("float32")


def sin(x: Value) -> Value:
    return x.equals(0.0).select(x, _sine(x, 0.0)) if x.dtype == "float32" else x.unary("sin")


def cos(x: Value) -> Value:
    return _sine(x, 0.5) if x.dtype == "float32" else x.unary("cos")


def split_mix(key: Value, number: Value) -> Value:
    """Word `number` of the SplitMix64 stream that `key` starts (Steele, Lea and Flood, 2014)."""
    bits = key + number * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits.unsigned_shift(shift)) * (factor - 2**64)
    return bits ^ bits.unsigned_shift(31)
