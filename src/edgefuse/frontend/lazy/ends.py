"""Where lazy tensors begin and end: a gather and a reduction. Each is the other's backward."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy import evaluation, linear, pieces, totals, winners
from edgefuse.frontend.lazy.barriers import anchor_of, barrier, lazy_gradient
from edgefuse.frontend.lazy.cells import copy_of, lock
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet
from edgefuse.frontend.lazy.operands import rounded
from edgefuse.frontend.lazy.rows import gathered, is_few
from edgefuse.frontend.lazy.snapshots import shared_copy
from edgefuse.frontend.lazy.tensor import (
    Lazy,
    expr_of,
    from_expr,
    is_deferred,
    is_pending,
    materialise,
    readable,
    spans_cell,
)
from edgefuse.frontend.views import NoRule
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import Data
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.torch_state import active_transform, has_finite_sum, holds_plain_values

End = Domain | RowIndex  # one end of a graph's edges, or any index for rows that stages compute


def gather(row_set: RowSet, x: Tensor, end: End) -> Tensor:
    """x[index of that end], lazily. `x` has as many rows as that index needs."""
    if is_deferred(x) and not active_transform():
        return _Gather.apply(x, None, row_set, end)
    if not holds_plain_values(x):  # a batch of gradients
        return x.index_select(0, index_tensor(row_set, end))
    if row_set.may_stage and x.requires_grad and torch.is_grad_enabled():
        return _Gather.apply(anchor_of(x), x.detach(), row_set, end)
    return _Gather.apply(x, None, row_set, end)


def reduce(
    row_set: RowSet, messages: Tensor, end: End, rows: int, how: str = "sum", ties: Ties = Ties.SHARE
) -> Tensor:
    """The "sum", "max" or "min" of lazy or real messages at each of `rows` nodes."""
    if not (isinstance(messages, Lazy) or holds_plain_values(messages)):
        return messages.new_zeros(rows, *messages.shape[1:]).index_add(
            0, index_tensor(row_set, end), messages
        )
    if not isinstance(messages, Lazy) and messages.requires_grad:
        messages = barrier(messages)
    needs_winners = how != "sum" and torch.is_grad_enabled() and messages.requires_grad
    return _Reduce.apply(messages, row_set, end, rows, how, ties if needs_winners else None)


def index_tensor(row_set: RowSet, end: End) -> Tensor:
    return (
        row_set.index(end)
        if isinstance(row_set, EdgeSet) and isinstance(end, Domain)
        else row_set.index_of(end).tensor()
    )


def _reads_few_rows(x: Tensor, end: End) -> bool:
    if not (isinstance(x, Lazy) and is_deferred(x) and spans_cell(x)):
        return False
    return isinstance(end, RowIndex) and is_few(end.count, len(x))


def _gathered(row_set: RowSet, x: Tensor, end: End) -> Expr:
    """It holds a copy, as the stock gather makes one: `x += conv(x)` changes x before backward reads it."""
    index = row_set.index_of(end)
    domain = end if isinstance(end, Domain) else Domain.SOURCE
    shape = (len(x), math.prod(x.shape[1:]))
    if not row_set.may_stage:
        real = readable(x) if isinstance(x, Lazy) else x.detach()
        return Data(real.clone(memory_format=torch.contiguous_format).view(shape), domain)
    if isinstance(x, Lazy):
        if _reads_few_rows(x, end):
            return gathered(x.cell, index)
        table = readable(x).reshape(shape)
        if is_pending(x):
            return Data(table, domain, index)
    else:
        table = x.detach().reshape(shape)
    if index.count < len(x):  # the rows are fewer than the table's
        return Data(table.index_select(0, index.tensor()), Domain.EDGE)
    return Data(shared_copy(table) if row_set.is_in_forward() else copy_of(table), domain, index)


@none_for_none
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor | None, row_set: RowSet, end: End) -> Tensor:
        """If `values` are given, `x` is their anchor."""
        ctx.anchor = None if values is None else x
        ctx.row_set = row_set
        ctx.end = end
        ctx.rows = len(x)
        ctx.reads_few_rows = _reads_few_rows(x, end)
        row_set.is_staged |= isinstance(end, RowIndex)
        with internals.without_subclass_functions():
            return from_expr(
                row_set, _gathered(row_set, x if values is None else values, end), x.shape[1:], x.dtype
            )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.reads_few_rows:  # spread over all rows it then stays lazy, and backward sees which are zero
            gradient = lazy_gradient(ctx.row_set, gradient)
        return reduce(ctx.row_set, gradient, ctx.end, ctx.rows), None, None, None


@on_graph
@none_for_none
class _Reduce(torch.autograd.Function):
    """`ties` is given for a max or min that backward will visit."""

    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, row_set: RowSet, end: End, rows: int, how: str, ties: Ties | None
    ) -> Tensor:
        ctx.row_set = row_set
        ctx.end = end
        ctx.how = how
        if row_set.caller is not None:
            row_set.caller.fused_reductions += 1
        row_set.is_staged |= isinstance(end, RowIndex)
        with internals.without_subclass_functions(), lock if row_set.may_stage else contextlib.nullcontext():
            shape = (rows, *messages.shape[1:])
            may_wait = row_set.may_stage and is_pending(messages) and not row_set.is_in_forward()
            read_at_once = not (row_set.may_stage and (may_wait or ties))
            try:
                expr = pieces.interleaved(row_set, messages) if may_wait and how == "sum" else None
                expr = expr or expr_of(row_set, messages, read_at_once=read_at_once)
            except NoRule:
                assert isinstance(messages, Lazy)
                real = materialise(messages, lambda: "a view that mixes edges")
                expr = expr_of(row_set, real, read_at_once=read_at_once)
            if how != "sum":
                flat = _extreme(ctx, expr, messages.dtype, shape, ties)
            elif row_set.stages(expr):
                summed = rounded(totals.scattered(expr, row_set.index_of(end), rows), messages.dtype)
                out = from_expr(row_set.with_count(rows), summed, shape[1:], messages.dtype)
                del summed  # so that the result need not be copied
                return out if may_wait else materialise(out).detach()
            else:
                assert isinstance(row_set, EdgeSet)
                flat = linear.total(row_set, expr, end).to(messages.dtype)
        return evaluation.with_rows(flat, rows).view(shape).detach()  # so that it is no view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        row_set = ctx.row_set
        end = ctx.end
        row = gradient.shape[1:]
        if ctx.how == "sum":
            return gather(row_set, gradient, end), *[None] * 5
        record, counts = ctx.saved_tensors
        won = (
            record
            if ctx.heads is None
            else from_expr(row_set, winners.as_expr(record, ctx.heads, row.numel()), row, torch.bool)
        )
        # A product and not a choice, so that a NaN result has a NaN gradient, as in torch.
        return won * gather(row_set, (gradient / counts).to(gradient.dtype), end), *[None] * 5


def _extreme(ctx: Any, expr: Expr, dtype: torch.dtype, shape: tuple[int, ...], ties: Ties | None) -> Tensor:
    """The max or min. With `ties`, it saves which messages gave it, and among how many each gradient is shared."""
    row_set = ctx.row_set
    rows = shape[0]
    if row_set.stages(expr):
        flat, counts, won = winners.find_in_stage(row_set, expr, row_set.index_of(ctx.end), rows, ctx.how)
        flat = flat.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if ties is None:
            return flat
        if not has_finite_sum(flat):
            counts = counts.masked_fill(flat.isnan(), 0)
        record: Tensor = from_expr(row_set, won, shape[1:], torch.bool)
        ctx.heads = None
    elif ties is None:
        return evaluation.reduce(row_set, expr, ctx.end, ctx.how, dtype)
    else:
        found = winners.find(row_set, expr, ctx.end, ctx.how, dtype)
        flat = found.values
        record = found.record
        counts = evaluation.with_rows(found.ties, rows)
        ctx.heads = found.heads
    # An empty row is zero too. Torch compares several times faster into floats than into bools.
    is_zero = torch.eq(evaluation.with_rows(flat, rows), 0, out=flat.new_empty(counts.shape)).to(counts.dtype)
    counts = counts + (is_zero if ties is Ties.SHARE_WITH_ZERO else is_zero * (counts == 0))
    ctx.save_for_backward(record, counts.view(shape))
    return flat
