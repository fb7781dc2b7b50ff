"""Where lazy tensors begin and end: a gather, a reduction, or being handed out. Each is the other's backward."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy import evaluation, linear, winners
from edgefuse.frontend.lazy.edge_sets import EdgeSet, blame
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, from_expr, is_permuted, materialise, placed_in
from edgefuse.frontend.views import NoRule
from edgefuse.ir.expressions import Domain
from edgefuse.ir.primitives import Data
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.torch_state import holds_plain_values


def gather(edges: EdgeSet, x: Tensor, end: Domain) -> Tensor:
    """x[index of that end], lazily. `x` has at least `edges.needed[end]` rows."""
    if not holds_plain_values(x):  # a batch of gradients
        return x.index_select(0, edges.index(end))
    return _Gather.apply(x, edges, end)


def reduce(
    edges: EdgeSet, messages: Tensor, end: Domain, rows: int, how: str = "sum", ties: Ties = Ties.SHARE
) -> Tensor:
    """The "sum", "max" or "min" of lazy or real messages at each of `rows` nodes."""
    if not (isinstance(messages, Lazy) or holds_plain_values(messages)):
        return messages.new_zeros(rows, *messages.shape[1:]).index_add(0, edges.index(end), messages)
    if not isinstance(messages, Lazy) and messages.requires_grad:
        messages = Barrier.apply(messages)
    needs_winners = how != "sum" and torch.is_grad_enabled() and messages.requires_grad
    return _Reduce.apply(messages, edges, end, rows, how, ties if needs_winners else None)


def to_plain(tensor: Any) -> Any:
    """A real tensor with the same values and gradient. Anything else passes through."""
    return _ToPlain.apply(tensor) if isinstance(tensor, Lazy) else tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edges: EdgeSet, end: Domain) -> Tensor:
        ctx.edges = edges
        ctx.end = end
        ctx.rows = len(x)
        # A copy, as the stock gather makes: `x += conv(x)` changes x before backward reads it.
        rows = x.detach().clone(memory_format=torch.contiguous_format).view(len(x), math.prod(x.shape[1:]))
        return from_expr(edges, Data(rows, end), x.shape[1:], x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return reduce(ctx.edges, gradient, ctx.end, ctx.rows), None, None


class _Reduce(torch.autograd.Function):
    """`ties` is given for a max or min that backward will visit."""

    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, edges: EdgeSet, end: Domain, rows: int, how: str, ties: Ties | None
    ) -> Tensor:
        with internals.without_subclass_functions():
            try:
                expr = expr_of(edges, messages, read_at_once=True)
            except NoRule:
                assert isinstance(messages, Lazy)
                real = materialise(messages, lambda: "a view that mixes edges")
                expr = expr_of(edges, real, read_at_once=True)
        shape = (rows, *messages.shape[1:])
        if how == "sum":
            flat = linear.total(edges, expr, end).to(messages.dtype)
        elif ties is None:
            flat = evaluation.reduce(edges, expr, end, how, messages.dtype)
        else:
            found = winners.find(edges, expr, end, how, messages.dtype)
            flat = found.values
            ctx.heads = found.heads
            counts = evaluation.with_rows(found.ties, rows)
            is_zero = evaluation.with_rows(flat, rows) == 0  # as an empty row is
            counts += is_zero if ties is Ties.SHARE_WITH_ZERO else is_zero & (counts == 0)
            ctx.save_for_backward(found.record, counts.view(shape))
        ctx.edges = edges
        ctx.end = end
        ctx.how = how
        edges.reductions += 1
        return evaluation.with_rows(flat, rows).view(shape).detach()  # so that it is no view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        edges = ctx.edges
        end = ctx.end
        row = gradient.shape[1:]
        if ctx.how == "sum":
            return gather(edges, gradient, end), *[None] * 5
        record, counts = ctx.saved_tensors
        won = from_expr(edges, winners.as_expr(record, ctx.heads, row.numel()), row, torch.bool)
        # A product and not a choice, so that a NaN result has a NaN gradient, as in torch.
        return won * gather(edges, (gradient / counts).to(gradient.dtype), end), *[None] * 5


class _ToPlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Lazy) -> Tensor:
        with internals.without_subclass_functions():
            cell = tensor.cell
            if isinstance(cell.expr, Tensor):
                return placed_in(cell.expr, tensor).clone()
            if cell.dtype != torch.bool and not is_permuted(tensor):
                with contextlib.suppress(NoRule):  # only the view's own columns
                    own = evaluation.evaluate(cell.edges, expr_of(cell.edges, tensor), cell.dtype)
                    return own.view(tensor.shape).detach()
            return placed_in(cell.values(), tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class InMemory(torch.autograd.Function):
    """Materialises a lazy tensor for `op`, and gives that memory itself, so that writes to it are kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Lazy, op: object) -> Tensor:
        return materialise(tensor, lambda: blame(op)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Barrier(torch.autograd.Function):
    """Goes between a real edge tensor and lazy ones, so that the code that made it gets a real gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return to_plain(gradient)
