"""Matrix products of lazy values and their sums over edges, moved to the nodes wherever they commute."""

import functools
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.frontend.lazy.edge_sets import EdgeSet
from edgefuse.frontend.lazy.evaluation import NARROW, arithmetic, evaluate, product, reduce, with_rows
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, Origin, Round
from edgefuse.ir.primitives import Concat, Data, MatMul, Repeat
from edgefuse.passes.columns import MAX_UNROLLED_PRODUCT, column, times
from edgefuse.runtime.executors import executor_for, is_finite

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class _Gathered(NamedTuple):
    sign: int
    end: Domain
    rows: Tensor


class _Scaled(NamedTuple):
    row: Expr
    factor: Expr  # one number on each edge


def _as_gathers(expr: Expr, sign: int = 1) -> list[_Gathered] | None:
    """`expr` as a signed sum of gathered rows, if it is one.

    A node that is not finite would reach every weight's gradient, whether or not an edge reads it.
    """
    match expr.materialised or expr:
        case Data(rows, Domain.SOURCE | Domain.TARGET as end):
            return [_Gathered(sign, end, rows)] if is_finite(rows) else None
        case Apply(op, operands) if op in _SIGNS:
            parts = [_as_gathers(each, sign * own) for each, own in zip(operands, _SIGNS[op], strict=True)]
            return None if None in parts else [gather for part in parts for gather in part or ()]
    return None


def _as_scaled(expr: Expr) -> _Scaled | None:
    is_product = isinstance(expr, Apply) and expr.op == "mul"
    for row, factor in (expr.operands, expr.operands[::-1]) if is_product else ():
        is_scalar = isinstance(factor, Const) or (isinstance(factor, Repeat) and factor.operand.width == 1)
        if is_scalar and row.width == expr.width:
            return _Scaled(row, column(factor, 0))
    return None


def _add(parts: list[Expr]) -> Expr:
    return functools.reduce(operator.add, parts)


def project(expr: Expr, matrix: Tensor, cause: str) -> Expr:
    """`expr @ matrix`. The matrix is finite, and ours to keep."""
    expr = expr.materialised or expr
    width = matrix.shape[1]
    if gathers := _as_gathers(expr):
        return _project_nodes(gathers, matrix)
    if (scaled := _as_scaled(expr)) and _as_gathers(scaled.row):
        return project(scaled.row, matrix, cause) * column(scaled.factor, 0, width)
    if isinstance(expr, Concat):
        blocks = matrix.split([part.width for part in expr.operands])
        return _add([project(part, block, cause) for part, block in zip(expr.operands, blocks, strict=True)])
    if expr.width <= MAX_UNROLLED_PRODUCT:
        return _add(
            [column(expr, at, width) * Data(row[None], Domain.SHARED) for at, row in enumerate(matrix)]
        )
    return times(expr, matrix, Origin(cause))


def _project_nodes(gathers: list[_Gathered], matrix: Tensor) -> Expr:
    # In x_j - x_i near neighbours cancel, and with them the leading digits of their projections. So each
    # projection is made in float64, and kept as a float32 and its rounding error.
    cancels = len(gathers) > 1 and matrix.dtype != torch.float64 and executor_for().has_float64
    projections: list[Expr] = []
    errors: list[Expr] = []
    for sign, end, rows in gathers:
        projected = product(rows, sign * (matrix.double() if cancels else matrix))
        projections.append(Data(projected.float() if cancels else projected, end))
        if cancels:
            errors.append(Data((projected - projected.float()).float(), end))
    return _add(projections) + _add(errors) if cancels else _add(projections)


def _has_linear_product(expr: Expr) -> bool:
    """Whether it is linear in a matrix product that has not been made yet."""
    expr = expr.materialised or expr
    is_linear = isinstance(expr, Round | Concat) or (isinstance(expr, Apply) and expr.op in _SIGNS)
    if is_linear or _as_scaled(expr):
        return any(map(_has_linear_product, expr.operands))
    return isinstance(expr, MatMul)


def total(edges: EdgeSet, expr: Expr, end: Domain, factor: Expr | None = None) -> Tensor:
    """The sum of `factor * expr` at each node of that end, in float32 or float64."""
    match expr := expr.materialised or expr:
        case MatMul((operand,), Data(matrix)):
            return product(total(edges, operand, end, factor), matrix)
        case Concat(parts):
            return torch.cat([total(edges, part, end, factor) for part in parts], 1)
        case Round(operand) if _has_linear_product(expr):
            return total(edges, operand, end, factor)
        case Apply(op, operands) if _has_linear_product(expr):
            if scaled := _as_scaled(expr):
                return total(
                    edges, scaled.row, end, scaled.factor if factor is None else scaled.factor * factor
                )
            signed = zip(operands, _SIGNS[op], strict=True)
            return functools.reduce(
                torch.add, (sign * total(edges, part, end, factor) for part, sign in signed)
            )
    if factor is not None:
        expr = expr * column(factor, 0, expr.width)
    return reduce(edges, expr, end, "sum", arithmetic(expr))


def weight_gradient(edges: EdgeSet, left: Expr, right: Expr, cause: str) -> Tensor:
    """left.T @ right, which sums over the edges."""
    left, right = left.materialised or left, right.materialised or right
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
    if scaled := _as_scaled(right):
        return _gradient_on_nodes(edges, left * column(scaled.factor, 0, left.width), scaled.row, cause)
    gathers = _as_gathers(right)
    if not gathers:
        return None
    if len(gathers) > 1:  # they may cancel, as above
        left = Round(left, "float64")
    parts = (
        sign * product(total(edges, left, end).t(), with_rows(rows, edges.rows(end)))
        for sign, end, rows in gathers
    )
    return functools.reduce(torch.add, parts)


def _gradient_by_parts(edges: EdgeSet, left: Expr, right: Expr, cause: str) -> Tensor | None:
    if isinstance(right, Concat):
        return torch.cat([weight_gradient(edges, left, part, cause) for part in right.operands], 1)
    if right.width <= MAX_UNROLLED_PRODUCT:
        sums = [total(edges, left, Domain.TARGET, column(right, at)).sum(0) for at in range(right.width)]
        return torch.stack(sums, 1)
    return None
