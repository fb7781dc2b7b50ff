"""Spells out the broadcasts that fusion left, as copies of columns, since a plan's steps read only from memory."""

from collections import Counter

from edgefuse.ir.expressions import Expr
from edgefuse.ir.primitives import Columns, Concat, Repeat
from edgefuse.ir.program import Fused
from edgefuse.passes.traversal import transform
from edgefuse.passes.weights import constant, constant_values


def spell_out_repeats(root: Expr) -> Expr:
    return transform(root, _spelled_out)


def _spelled_out(expr: Expr, uses: Counter[Expr]) -> Expr | None:
    if isinstance(expr, Repeat):
        return _repeated(expr.operand, expr.width, expr)
    if isinstance(expr, Fused):  # which reads a scalar for each head
        operands = (
            _repeated(each, expr.heads, expr) if each.width < expr.heads else each for each in expr.operands
        )
        return expr.with_operands(tuple(operands))
    return None


def _repeated(expr: Expr, width: int, user: Expr) -> Expr:
    run = width // expr.width
    if (values := constant_values(expr)) is not None:
        return constant(values.repeat(run, 1))
    copies = Concat(tuple(Columns(expr, column // run, 1) for column in range(width)))
    copies.origin = user.origin
    return copies
