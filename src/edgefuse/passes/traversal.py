"""The traversal that the passes share."""

from collections import Counter
from collections.abc import Callable, Sequence

from edgefuse.ir.expressions import Expr, walk

# Takes a value and how often each value is used. It returns the replacement, or None to keep the value.
Rule = Callable[[Expr, Counter[Expr]], Expr | None]


def transform(root: Expr, rule: Rule) -> Expr:
    """Offers each value to `rule` once, after its operands have been transformed."""
    return transform_all([root], rule)[0]


def transform_all(roots: Sequence[Expr], rule: Rule) -> list[Expr]:
    order = walk(*roots)
    uses = Counter(operand for expr in order for operand in expr.operands)
    results: dict[Expr, Expr] = {}
    for original in order:
        expr = original.with_operands(tuple(results[operand] for operand in original.operands))
        results[original] = result = rule(expr, uses) or expr
        if result is not original:
            uses[result] += uses[original]
    return [results[root] for root in roots]
