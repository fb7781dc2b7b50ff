"""Matrix products of lazy values and their sums over edges, moved to the nodes wherever they commute."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.frontend.lazy.edge_sets import EdgeSet
from edgefuse.frontend.lazy.evaluation import NARROW, arithmetic, evaluate, product, reduce, with_rows
from edgefuse.graph.content import location
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import ZERO, Apply, Const, Domain, Expr, Origin, Round
from edgefuse.ir.primitives import Concat, Data, MatMul, Repeat
from edgefuse.passes.columns import MAX_UNROLLED_PRODUCT, column, is_zero, times
from edgefuse.runtime import matmul
from edgefuse.runtime.executors import executor_for, is_finite
from edgefuse.runtime.torch_state import without_autocast

_MIN_READS_A_NODE = 1.5
_MIN_READS_A_NODE_FOR_DIFFERENCE = 6
SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class _Gathered(NamedTuple):
    sign: int
    table: Data


class _Scaled(NamedTuple):
    row: Expr
    factor: Expr  # one number on each edge


def is_cheaper_on_nodes(index: RowIndex | None, nodes: int) -> bool:
    return index is None or index.count >= _MIN_READS_A_NODE * nodes


def is_finite_table(table: Tensor) -> bool:
    """Nobody changes a table, so the answer is kept for backward."""
    if "is_finite" not in vars(table):
        vars(table)["is_finite"] = is_finite(table)
    return vars(table)["is_finite"]


def as_gathers(expr: Expr, sign: int = 1) -> list[_Gathered] | None:
    """`expr` as a signed sum of gathered rows, if it is one.

    A node that is not finite would reach every weight's gradient, whether or not an edge reads it.
    """
    match expr.materialised or expr:
        case Data(rows, Domain.SOURCE | Domain.TARGET, index) as table:
            return (
                [_Gathered(sign, table)]
                if is_cheaper_on_nodes(index, len(rows)) and is_finite_table(rows)
                else None
            )
        case Apply(op, operands) if op in SIGNS:
            parts = [as_gathers(each, sign * own) for each, own in zip(operands, SIGNS[op], strict=True)]
            return None if None in parts else [gather for part in parts for gather in part or ()]
    return None


def as_scaled(expr: Expr) -> _Scaled | None:
    is_product = isinstance(expr, Apply) and expr.op == "mul" and not expr.materialised
    for row, factor in (expr.operands, expr.operands[::-1]) if is_product else ():
        is_scalar = isinstance(factor, Const) or (
            isinstance(factor, Repeat) and [each.width for each in factor.operands] == [1]
        )
        if is_scalar and row.width == expr.width:
            return _Scaled(row, column(factor, 0))
    return None


def _add(parts: list[Expr]) -> Expr:
    return functools.reduce(operator.add, parts)


def project(expr: Expr, matrix: Tensor, cause: str, may_stage: bool) -> Expr:
    """`expr @ matrix`. The matrix is finite, and ours to keep."""
    expr = expr.materialised or expr
    width = matrix.shape[1]
    if (gathers := as_gathers(expr)) and not (may_stage and _is_sparse_difference(gathers)):
        return _project_nodes(gathers, matrix, may_stage)
    if (scaled := as_scaled(expr)) and as_gathers(scaled.row):
        return project(scaled.row, matrix, cause, may_stage) * column(scaled.factor, 0, width)
    if isinstance(expr, Concat):
        blocks = matrix.split([part.width for part in expr.operands])
        pairs = zip(expr.operands, blocks, strict=True)
        terms = [project(part, block, cause, may_stage) for part, block in pairs if not is_zero(part)]
        return _add(terms) if terms else column(ZERO, 0, width)
    if expr.width <= (1 if may_stage else MAX_UNROLLED_PRODUCT):
        return _add(
            [column(expr, at, width) * Data(row[None], Domain.SHARED) for at, row in enumerate(matrix)]
        )
    return times(expr, matrix, Origin(cause))


def _is_sparse_difference(gathers: list[_Gathered]) -> bool:
    """Whether one product on the edges costs less than those in float64 that `_project_nodes` would make."""
    table = gathers[0].table
    reads = math.inf if table.index is None else table.index.count
    return len(gathers) > 1 and reads < _MIN_READS_A_NODE_FOR_DIFFERENCE * len(table.values)


def _project_nodes(gathers: list[_Gathered], matrix: Tensor, may_stage: bool) -> Expr:
    # In x_j - x_i near neighbours cancel, and with them the leading digits of their projections. So each
    # projection is made in float64, and kept as a float32 and its rounding error.
    cancels = len(gathers) > 1 and matrix.dtype != torch.float64 and executor_for().has_float64
    if not cancels:
        products = (_product(table.values, sign * matrix, may_stage) for sign, table in gathers)
        return _add([replace(each.table, values=rows) for each, rows in zip(gathers, products, strict=True)])
    tables = {location(table.values): table.values for _, table in gathers}  # both ends usually read one
    parts = {where: _with_error(product(rows, matrix.double())) for where, rows in tables.items()}

    def summed(part: int) -> Expr:
        terms = [
            (sign, replace(table, values=parts[location(table.values)][part])) for sign, table in gathers
        ]
        return _add([term if sign > 0 else -term for sign, term in terms])

    return summed(0) + summed(1)


def _with_error(exact: Tensor) -> tuple[Tensor, Tensor]:
    rounded = exact.float()
    return rounded, exact.sub_(rounded).float()


def _product(rows: Tensor, matrix: Tensor, may_stage: bool) -> Tensor:
    """For a stage, by our dense kernel if it is large. On some CPUs the bits of torch's depend on the threads."""
    if not (may_stage and rows.dtype == matrix.dtype == torch.float32):
        return product(rows, matrix)
    with without_autocast():
        return matmul.project([rows], [([matrix.t()], None)])[0]


def has_linear_product(expr: Expr) -> bool:
    """Whether it is linear in a matrix product that has not been made yet."""
    expr = expr.materialised or expr
    is_linear = isinstance(expr, Round | Concat) or (isinstance(expr, Apply) and expr.op in SIGNS)
    if is_linear or as_scaled(expr):
        return any(map(has_linear_product, expr.operands))
    return isinstance(expr, MatMul)


def total(edges: EdgeSet, expr: Expr, end: Any, factor: Expr | None = None) -> Tensor:
    """The sum of `factor * expr` at each node of that end, in float32 or float64."""
    match expr := expr.materialised or expr:
        case MatMul((operand,), Data(matrix)):
            return product(total(edges, operand, end, factor), matrix)
        case Concat(parts):
            return torch.cat([total(edges, part, end, factor) for part in parts], 1)
        case Round(operand) if has_linear_product(expr):
            return total(edges, operand, end, factor)
        case Apply(op, operands) if has_linear_product(expr):
            if scaled := as_scaled(expr):
                return total(
                    edges, scaled.row, end, scaled.factor if factor is None else scaled.factor * factor
                )
            signed = zip(operands, SIGNS[op], strict=True)
            return functools.reduce(
                torch.add, (sign * total(edges, part, end, factor) for part, sign in signed)
            )
    if factor is not None:
        expr = expr * column(factor, 0, expr.width)
    return reduce(edges, expr, end, "sum", arithmetic(expr))


def weight_gradient(edges: EdgeSet, left: Expr, right: Expr, cause: str) -> Tensor:
    """left.T @ right, which sums over the edges."""
    left = left.materialised or left
    right = right.materialised or right
    for attempt in (_gradient_on_nodes, _gradient_by_parts):
        if (result := attempt(edges, left, right, cause)) is not None:
            return result
        if (result := attempt(edges, right, left, cause)) is not None:
            return result.t()
    if (width := max(left.width, right.width)) > NARROW:
        edges.note_materialised(cause, width)
    return product(_on_edges(edges, left).t(), _on_edges(edges, right))


def _on_edges(edges: EdgeSet, expr: Expr) -> Tensor:
    if isinstance(expr, Data) and expr.domain is Domain.EDGE:
        return expr.values
    return evaluate(edges, expr, arithmetic(expr))


def _gradient_on_nodes(edges: EdgeSet, left: Expr, right: Expr, cause: str) -> Tensor | None:
    if scaled := as_scaled(right):
        return _gradient_on_nodes(edges, left * column(scaled.factor, 0, left.width), scaled.row, cause)
    gathers = as_gathers(right)
    if not gathers:
        return None
    if len(gathers) > 1:  # they may cancel, as above
        left = Round(left, "float64")
    parts = (
        sign
        * product(total(edges, left, table.domain).t(), with_rows(table.values, edges.nodes(table.domain)))
        for sign, table in gathers
    )
    return functools.reduce(torch.add, parts)


def _gradient_by_parts(edges: EdgeSet, left: Expr, right: Expr, cause: str) -> Tensor | None:
    if isinstance(right, Concat):
        return torch.cat([weight_gradient(edges, left, part, cause) for part in right.operands], 1)
    if right.width <= MAX_UNROLLED_PRODUCT:
        sums = [total(edges, left, Domain.TARGET, column(right, at)).sum(0) for at in range(right.width)]
        return torch.stack(sums, 1)
    return None
