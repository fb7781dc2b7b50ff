"""Matrix products and sums over edges, moved to the nodes wherever they commute."""

import functools
import operator

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.evaluation import evaluate, precision, product, run, with_rows
from edgefuse.frontend.route import Route
from edgefuse.frontend.terms import (
    FEW,
    NARROW,
    Cat,
    Leaf,
    Map,
    Number,
    Project,
    Repeat,
    Term,
    current,
    leaf,
    take,
    times,
)
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.torch_state import is_finite, is_freezing

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def _gathers(term: Term, sign: int = 1) -> list[tuple[int, Leaf]] | None:
    """`term` as a signed sum of gathered rows, if it is one.

    A node that is not finite would reach every weight's gradient, whether or not an edge reads it.
    """
    term = current(term)
    if isinstance(term, Leaf):
        return (
            [(sign, term)]
            if term.domain in (Domain.SOURCE, Domain.TARGET) and is_finite(term.tensor)
            else None
        )
    if not (isinstance(term, Map) and term.op in _SIGNS):
        return None
    parts = [
        _gathers(operand, sign * own) for operand, own in zip(term.operands, _SIGNS[term.op], strict=True)
    ]
    return None if None in parts else [gather for part in parts for gather in part or ()]


def _column(term: Term, index: int, size: int) -> Term:
    return take(term, np.full(size, index))


def _pieces(whole: Term) -> list[tuple[Term, slice]]:
    ends = np.cumsum([part.size for part in whole.operands]).tolist()
    return [(part, slice(end - part.size, end)) for part, end in zip(whole.operands, ends, strict=True)]


def project(term: Term, matrix: Tensor, cause: str) -> Term:
    """`term @ matrix`. The matrix is finite, and ours to keep."""
    term, size = current(term), matrix.shape[1]
    if gathers := _gathers(term):
        return _project_nodes(gathers, matrix)
    if isinstance(term, Map) and (scaling := _scaling(term)) and _gathers(scaling[0]):
        return project(scaling[0], matrix, cause) * _column(scaling[1], 0, size)
    if isinstance(term, Cat):
        return functools.reduce(
            operator.add, (project(part, matrix[rows], cause) for part, rows in _pieces(term))
        )
    if term.size <= FEW:
        rows = [leaf(Domain.SHARED, row[None]) for row in matrix]
        return functools.reduce(
            operator.add, (_column(term, index, size) * row for index, row in enumerate(rows))
        )
    return times(term, matrix, cause)


def _project_nodes(gathers: list[tuple[int, Leaf]], matrix: Tensor) -> Term:
    # In x_j - x_i near neighbours cancel, and with them the leading digits of their projections. So each
    # projection is made in float64, and kept as a float32 and its rounding error.
    cancels = len(gathers) > 1 and matrix.dtype != torch.float64 and not is_freezing()
    levels: list[list[Term]] = [[], []]
    for sign, gather in gathers:
        rows = product(gather.tensor, sign * (matrix.double() if cancels else matrix))
        levels[0].append(leaf(gather.domain, rows.float() if cancels else rows))
        if cancels:
            levels[1].append(leaf(gather.domain, (rows - rows.float()).float()))
    return functools.reduce(
        operator.add, (functools.reduce(operator.add, level) for level in levels if level)
    )


def _defers(term: Term) -> bool:
    """Whether a product that has not been made yet is in linear position."""
    term = current(term)
    if isinstance(term, Map):
        return (term.op in (*_SIGNS, "copy") or _scaling(term) is not None) and any(
            map(_defers, term.operands)
        )
    return isinstance(term, Project) or (isinstance(term, Cat) and any(map(_defers, term.operands)))


def _scaling(term: Map) -> tuple[Term, Term] | None:
    """A row, and the one number on each edge that it is multiplied by."""
    for row, factor in (term.operands, term.operands[::-1]) if term.op == "mul" else ():
        if isinstance(factor, Number) or (isinstance(factor, Repeat) and factor.operands[0].size == 1):
            return row, _column(factor, 0, 1)
    return None


def total(route: Route, term: Term, end: Domain, factor: Term | None = None) -> Tensor:
    """The sum of `factor * term` at each node of that end, in float32 or float64."""
    term = current(term)
    if isinstance(term, Project):
        return product(total(route, term.operands[0], end, factor), term.matrix)
    if isinstance(term, Cat):
        return torch.cat([total(route, part, end, factor) for part in term.operands], 1)
    if isinstance(term, Map) and _defers(term):
        if scaling := _scaling(term):
            return total(route, scaling[0], end, scaling[1] if factor is None else scaling[1] * factor)
        signed = zip(term.operands, _SIGNS.get(term.op, (1,)), strict=True)
        return functools.reduce(torch.add, (sign * total(route, part, end, factor) for part, sign in signed))
    if factor is not None:
        term = term * _column(factor, 0, term.size)
    return run(route, term, end, "sum", precision(term))


def outer(route: Route, left: Term, right: Term, cause: str) -> Tensor:
    """left.T @ right, which sums over the edges: the gradient of a weight."""
    left, right = current(left), current(right)
    for attempt in (_outer_on_nodes, _outer_by_parts):
        if (result := attempt(route, left, right, cause)) is not None:
            return result
        if (result := attempt(route, right, left, cause)) is not None:
            return result.t()
    if max(left.size, right.size) > NARROW:
        route.note_real(cause, max(left.size, right.size))
    rows = [
        t.tensor if isinstance(t, Leaf) and t.domain is Domain.EDGE else evaluate(route, t, precision(t))
        for t in (left, right)
    ]
    return product(rows[0].t(), rows[1])


def _outer_on_nodes(route: Route, left: Term, right: Term, cause: str) -> Tensor | None:
    if isinstance(right, Map) and (scaling := _scaling(right)):
        return _outer_on_nodes(route, left * _column(scaling[1], 0, left.size), scaling[0], cause)
    gathers = _gathers(right)
    if not gathers:
        return None
    if len(gathers) > 1:  # they may cancel, as above
        left = Map(left.size, (left,), torch.float64, op="copy")
    parts = (
        sign
        * product(total(route, left, gather.domain).t(), with_rows(gather.tensor, route.rows(gather.domain)))
        for sign, gather in gathers
    )
    return functools.reduce(torch.add, parts)


def _outer_by_parts(route: Route, left: Term, right: Term, cause: str) -> Tensor | None:
    if isinstance(right, Cat):
        return torch.cat([outer(route, left, part, cause) for part in right.operands], 1)
    if right.size <= FEW:
        sums = [
            total(route, left, Domain.TARGET, _column(right, index, 1)).sum(0) for index in range(right.size)
        ]
        return torch.stack(sums, 1)
    return None
