"""Tells, without computing a value, that all its elements are finite. A product of it with zero is then zero.

Overflow and underflow are left out of account.
"""

import math

from torch import Tensor

from edgefuse.ir.elementwise import OPS, expansion
from edgefuse.ir.expressions import Apply, Const, Expr, FeatureSum, walk
from edgefuse.ir.primitives import Data, KernelResult, Mask, MatMul, Repeat, RowTotal

Bounds = dict[Expr, float | None]


def stays_finite(expr: Expr, known: Bounds | None = None) -> bool:
    """`known` saves work between calls."""
    return _lowest(expr, {} if known is None else known) is not None


def _lowest(root: Expr, known: Bounds) -> float | None:
    """A number that no element is below, which may be -inf. It is None if an element may not be finite."""
    for expr in walk(root, without=known):
        if parts := _guarded_quotient(expr):
            known[expr] = None if any(known[part] is None for part in parts) else -math.inf
            continue
        operands = [known[operand] for operand in expr.operands]
        finite = [bound for bound in operands if bound is not None]
        known[expr] = _bound(expr.materialised or expr, finite, known) if finite == operands else None
    return known[root]


def _guarded_quotient(expr: Expr) -> tuple[Expr, ...]:
    """The parts of `(a / b).masked_fill(b == 0, c)`, as in the derivative of a norm, if it is that."""
    match expr:
        case Apply("if_equal", (mask, Const(0.0), Apply("div", (a, b)), c)):
            match _unrepeated(mask):
                case Apply("if_equal", (tested, Const(0.0), Const(1.0), _)) if tested is _unrepeated(b):
                    return a, b, c
    return ()


def _unrepeated(expr: Expr) -> Expr:
    """A row's one number, if that is all that it holds."""
    return (
        expr.operand if isinstance(expr, Repeat) and [each.width for each in expr.operands] == [1] else expr
    )


def _bound(expr: Expr, operands: list[float], known: Bounds) -> float | None:
    match expr:
        case Const(number):
            return number if math.isfinite(number) else None
        case Data(values):
            return _least_element(values)
        case Mask():
            return 0.0
        case Apply() if formula := expansion(expr):
            return _lowest(formula, known)
        case Apply("mul", (left, right)) if left is right:
            return 0.0
        case Apply("if_less", (x, limit, then, otherwise)) if (then, otherwise) == (limit, x):
            return max(operands)  # a clamp
        case Apply(op):
            rule = OPS[op].lowest
            return rule(*operands) if rule else None
        case KernelResult(call):
            return -math.inf if all(_lowest(value, known) is not None for value in call.values()) else None
        case FeatureSum():
            return operands[0] if operands[0] >= 0 else -math.inf
        case MatMul() | RowTotal():
            return -math.inf
    return min(operands)


def _least_element(values: Tensor) -> float | None:
    """Nobody changes a leaf's tensor, so the answer is kept."""
    if "least" not in vars(values):
        least, greatest = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
        vars(values)["least"] = least if math.isfinite(least) and math.isfinite(greatest) else None
    return vars(values)["least"]
