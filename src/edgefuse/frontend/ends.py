"""Where lazy tensors begin and end: a gather, a reduction, or being handed out. Each is the other's backward."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend import evaluation, linear, terms, winners
from edgefuse.frontend.route import NotLazy, Route, blame
from edgefuse.frontend.tensor import Lazy, from_term, is_permuted, materialise, placed_in, term_of
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.torch_state import holds_plain_values


def gather(route: Route, x: Tensor, end: Domain) -> Tensor:
    """x[index of that end], lazily. `x` has at least `route.needed[end]` rows."""
    if not holds_plain_values(x):  # a batch of gradients
        return x.index_select(0, route.index(end))
    return _Gather.apply(x, route, end)


def reduce(
    route: Route, messages: Tensor, end: Domain, rows: int, how: str = "sum", ties: Ties = Ties.SHARE
) -> Tensor:
    """The "sum", "max" or "min" of lazy or real messages at each of `rows` nodes."""
    if not (isinstance(messages, Lazy) or holds_plain_values(messages)):
        return messages.new_zeros(rows, *messages.shape[1:]).index_add(0, route.index(end), messages)
    if not isinstance(messages, Lazy) and messages.requires_grad:
        messages = Barrier.apply(messages)
    needs_winners = how != "sum" and torch.is_grad_enabled() and messages.requires_grad
    return _Reduce.apply(messages, route, end, rows, how, ties if needs_winners else None)


def realise(tensor: Any) -> Any:
    """A real tensor with the same values and gradient. Anything else passes through."""
    return _Realise.apply(tensor) if isinstance(tensor, Lazy) else tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route, end: Domain) -> Tensor:
        ctx.route, ctx.end, ctx.rows = route, end, len(x)
        # A copy, as the stock gather makes: `x += conv(x)` changes x before backward reads it.
        rows = x.detach().clone(memory_format=torch.contiguous_format).view(len(x), math.prod(x.shape[1:]))
        return from_term(route, terms.leaf(end, rows), x.shape[1:], x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return reduce(ctx.route, gradient, ctx.end, ctx.rows), None, None


class _Reduce(torch.autograd.Function):
    """`ties` is given for a max or min that backward will visit."""

    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, route: Route, end: Domain, rows: int, how: str, ties: Ties | None
    ) -> Tensor:
        with internals.without_subclass_functions():
            try:
                term = term_of(route, messages, read_at_once=True)
            except NotLazy:
                assert isinstance(messages, Lazy)
                real = materialise(messages, lambda: "a view that mixes edges")
                term = term_of(route, real, read_at_once=True)
        shape = (rows, *messages.shape[1:])
        if how == "sum":
            flat = linear.total(route, term, end).to(messages.dtype)
        elif ties is None:
            flat = evaluation.run(route, term, end, how, messages.dtype)
        else:
            found = winners.find(route, term, end, how, messages.dtype)
            flat, ctx.heads = found.values, found.heads
            counts = evaluation.with_rows(found.ties, rows)
            is_zero = evaluation.with_rows(flat, rows) == 0  # as an empty row is
            counts += is_zero if ties is Ties.SHARE_WITH_ZERO else is_zero & (counts == 0)
            ctx.save_for_backward(found.record, counts.view(shape))
        ctx.route, ctx.end, ctx.how = route, end, how
        route.reductions += 1
        return evaluation.with_rows(flat, rows).view(shape).detach()  # so that it is no view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        route, end, row = ctx.route, ctx.end, gradient.shape[1:]
        if ctx.how == "sum":
            return gather(route, gradient, end), *[None] * 5
        record, counts = ctx.saved_tensors
        won = from_term(route, winners.as_term(record, ctx.heads, row.numel()), row, torch.bool)
        # A product and not a choice, so that a NaN result has a NaN gradient, as in torch.
        return won * gather(route, (gradient / counts).to(gradient.dtype), end), *[None] * 5


class _Realise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Lazy) -> Tensor:
        with internals.without_subclass_functions():
            cell = tensor.cell
            if isinstance(cell.term, Tensor):
                return placed_in(cell.term, tensor).clone()
            if cell.dtype != torch.bool and not is_permuted(tensor):
                with contextlib.suppress(NotLazy):  # only the view's own columns
                    own = evaluation.evaluate(cell.route, term_of(cell.route, tensor), cell.dtype)
                    return own.view(tensor.shape).detach()
            return placed_in(cell.values(), tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class InMemory(torch.autograd.Function):
    """Makes a lazy tensor real for `op`, and gives that memory itself, so that writes to it are kept."""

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
        return realise(gradient)
