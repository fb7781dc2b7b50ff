"""The max or min of lazy messages, and a record of the edges that gave it.

Backward reads that record and never compares messages itself. It would compute them as part of another
expression, whose last bit may differ, and one bit loses a winner.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends import bit_masks
from edgefuse.frontend.lazy import evaluation
from edgefuse.frontend.lazy.cells import Cell, deferred
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir import derivatives
from edgefuse.ir.expressions import Domain, Expr, if_equal
from edgefuse.ir.primitives import Columns, Data, Mask, Reduce, Scatter
from edgefuse.ir.program import BITS
from edgefuse.passes.columns import column, take
from edgefuse.runtime.launch import DTYPES


@dataclass(frozen=True)
class Extreme:
    values: Tensor  # [nodes, width]
    ties: Tensor  # [nodes, width]: how many edges gave each value
    record: Tensor  # which edges did; `as_expr` reads it
    heads: int


def find(edges: EdgeSet, expr: Expr, end: Domain, how: str, dtype: torch.dtype) -> Extreme:
    found = _find(edges, expr, end, how, dtype)
    has_lost_winner = (found.ties == 0) & (found.values.abs() > 0)  # an empty row's 0 and a NaN have none
    if has_lost_winner.any():  # the two kernels ran on different back ends, as one did not compile
        edges.note_materialised("a max or min whose kernels disagree", expr.width)
        return _find(edges, Data(evaluation.evaluate(edges, expr, dtype), Domain.EDGE), end, how, dtype)
    return found


def _find(edges: EdgeSet, expr: Expr, end: Domain, how: str, dtype: torch.dtype) -> Extreme:
    """Both kernels evaluate one lowered expression, and so get the same bits."""
    kernel = evaluation.LazyKernel(edges, Reduce(expr, how, end), dtype)
    program = kernel.program
    values = kernel.run(program, dtype)
    record = kernel.run(
        derivatives.winners(program, DTYPES[dtype]),
        getattr(torch, BITS) if program.wide else evaluation.exact(dtype),
        {derivatives.extra(program, "result").name: values},
    )
    record = record.view(len(record), -1)
    won = as_expr(record, kernel.heads, expr.width)
    ties = evaluation.reduce(edges, won, end, "sum", evaluation.exact(dtype))
    return Extreme(kernel.as_rows(values), ties, record, kernel.heads)


def find_in_stage(
    row_set: RowSet, expr: Expr, index: RowIndex, rows: int, how: str
) -> tuple[Tensor, Tensor, Expr]:
    """The extremes, how many rows gave each that is no NaN, and a value that is 1 for those.

    That value does compare, since a stage gives a message the same bits wherever it computes it. The slice of all its
    columns keeps later rewrites out of the message.
    """
    total = deferred(Scatter(row_set.count, (expr,), (index,), rows, how))
    best, ties = (
        Cell(row_set.with_count(rows), total, total.width, evaluation.arithmetic(expr)).store().chunk(2, 1)
    )
    won = if_equal(Columns(expr, 0, expr.width), Data(best, Domain.SOURCE, index), 1, 0)
    return best, ties, won


def find_first(
    row_set: RowSet, expr: Expr, index: RowIndex, rows: int, how: str, places: Tensor
) -> tuple[Tensor, Tensor]:
    """The extremes, and for each that is no NaN the least of the `places`, [messages, 1], of the rows that gave it."""
    best, _, won = find_in_stage(row_set, expr, index, rows, how)
    candidates = if_equal(won, 1, column(Data(places, Domain.EDGE), 0, expr.width), math.inf)
    least = Scatter(row_set.count, (candidates,), (index,), rows, "min")
    return best, Cell(row_set.with_count(rows), least, least.width, torch.float32).store()[:, : expr.width]


def as_expr(record: Tensor, heads: int, width: int) -> Expr:
    """1 where an edge won, and 0 elsewhere."""
    if record.is_floating_point():  # one number for each head, since its features are all alike
        return take(Data(record, Domain.EDGE), np.arange(width) // (width // heads))
    return Mask(record, bit_masks.positions(heads, width // heads))
