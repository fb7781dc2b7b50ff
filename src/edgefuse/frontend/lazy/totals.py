"""Scatters and weight gradients as values for stages. Products move to the nodes wherever they commute."""

import functools
import operator
from dataclasses import replace

from edgefuse.frontend.lazy import gathered_weights
from edgefuse.frontend.lazy.cells import deferred
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.linear import (
    SIGNS,
    as_gathers,
    as_scaled,
    has_linear_product,
    is_cheaper_on_nodes,
)
from edgefuse.frontend.lazy.row_blocks import blocks_of
from edgefuse.frontend.lazy.rows import is_few, restricted, total_of, waiting_kernels
from edgefuse.graph import subsets
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Apply, Domain, Expr, Round
from edgefuse.ir.primitives import Concat, Data, KernelResult, MatMul, Outer, Scatter, concat
from edgefuse.passes.columns import column


def scattered(expr: Expr, index: RowIndex, rows: int, factor: Expr | None = None) -> Expr:
    """The sum of `factor * expr` in each of `rows` rows."""
    expr = expr.materialised or expr
    if isinstance(expr, Apply) and expr.op == "neg":  # so that both ends of a difference share one message
        return 0 - scattered(expr.operands[0], index, rows, factor)
    if factor is None and gathered_weights.has_outer_products(expr):
        if not isinstance(expr, KernelResult):
            return functools.reduce(operator.add, (scattered(term, index, rows) for term in expr.operands))
        if total := gathered_weights.summed(expr, index, rows):
            return total
    placed = (_placed_pieces(expr) or _by_blocks(expr, index.count)) if factor is None else []
    if placed and not is_few(sum(at.count for _, at in placed), index.count):
        sums = (scattered(piece, subsets.composed(index, at), rows) for piece, at in placed)
        return functools.reduce(lambda one, other: merged(one, other) or one + other, sums)
    if is_cheaper_on_nodes(index, rows) and has_linear_product(expr):
        match expr:
            case MatMul((operand,), weight):
                return MatMul((scattered(operand, index, rows, factor),), weight)
            case Concat(parts):
                return concat(scattered(part, index, rows, factor) for part in parts)
            case Round(operand):
                return scattered(operand, index, rows, factor)
            case Apply() if scaled := as_scaled(expr):
                return scattered(
                    scaled.row, index, rows, scaled.factor if factor is None else scaled.factor * factor
                )
            case Apply(op, operands):
                signed = zip(operands, SIGNS[op], strict=True)
                return functools.reduce(
                    operator.add, (scattered(part, index, rows, factor) * sign for part, sign in signed)
                )
    if factor is not None:
        expr = expr * column(factor, 0, expr.width)
    return total_of(Scatter(index.count, (expr,), (index,), rows))


def _by_blocks(expr: Expr, count: int) -> list[tuple[Expr, RowIndex]]:
    """The value on each block, with that one's rows, if it reads joined rows and waits for nothing else."""
    waiting = waiting_kernels(expr)
    places = [block.place for block in blocks_of(waiting[0])] if len(waiting) == 1 else []
    return [(restricted(RowSet.staged(count), expr, at), at) for at in places]


def _placed_pieces(expr: Expr) -> list[tuple[Expr, RowIndex]]:
    """The terms and their rows, if it only puts some values on subsets of its rows and adds them up."""
    match expr.materialised or expr:
        case Scatter(_, operands, indices, _, "sum") if all(each.is_increasing for each in indices):
            return list(zip(operands, indices, strict=True))
        case Apply("add", (one, other)) if (first := _placed_pieces(one)) and (
            second := _placed_pieces(other)
        ):
            return first + second
    return []


def merged(one: Expr, other: Expr) -> Expr | None:
    """The sum of two scatters as one scatter, as for the gradient of a table that was gathered twice."""
    if not (isinstance(one, Scatter) and isinstance(other, Scatter)):
        return None
    if (one.count, one.rows, one.how) != (other.count, other.rows, "sum") or other.how != "sum":
        return None
    return deferred(replace(one, operands=one.operands + other.operands, indices=one.indices + other.indices))


def can_move_to_nodes(expr: Expr) -> bool:
    """Whether `outer` gains from having it on the right."""
    expr = expr.materialised or expr
    return isinstance(expr, Concat) or (isinstance(expr, Data) and expr.index is not None)


def outer(left: Expr, right: Expr, count: int) -> Expr:
    """left.T @ right, over `count` rows."""
    right = right.materialised or right
    if isinstance(right, Concat):
        return concat(outer(left, part, count) for part in right.operands)
    # The rows of a difference may cancel, so it is taken before the product.
    if isinstance(right, Data) and right.index is not None and as_gathers(right):
        nodes = len(right.values)
        return deferred(
            Outer(nodes, (scattered(left, right.index, nodes), Data(right.values.detach(), Domain.EDGE)))
        )
    return total_of(Outer(count, (left, right)))
