"""Where lazy tensors begin and end: a gather, a reduction, or being handed out. Each is the other's backward."""

import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.ir.expressions import Place
from edgefuse.lazy import evaluation, linear, terms
from edgefuse.lazy.route import Route, blame
from edgefuse.lazy.tensor import Lazy, NotLazy, from_term, make_real, placed_in, term_of
from edgefuse.ops.gradients import Ties
from edgefuse.ops.tracing import holds_plain_values


def gather(route: Route, x: Tensor, end: Place) -> Tensor:
    """x[index of that end], lazily. `x` has at least `route.needed[end]` rows."""
    if not holds_plain_values(x):  # a batch of gradients
        return x.index_select(0, route.index(end))
    return _Gather.apply(x, route, end)


def reduce(
    route: Route, messages: Tensor, end: Place, rows: int, how: str = "sum", ties: Ties = Ties.SHARE
) -> Tensor:
    """The "sum", "max" or "min" of lazy or real messages at each of `rows` nodes."""
    if not (isinstance(messages, Lazy) or holds_plain_values(messages)):
        return messages.new_zeros(rows, *messages.shape[1:]).index_add(0, route.index(end), messages)
    return _Reduce.apply(messages, route, end, rows, how, ties)


def realise(tensor: Any) -> Any:
    """A real tensor with the same values and gradient. Anything else passes through."""
    return _Realise.apply(tensor) if isinstance(tensor, Lazy) else tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route, end: Place) -> Tensor:
        ctx.route, ctx.end, ctx.rows = route, end, len(x)
        # A copy, as the stock gather makes: `x += conv(x)` changes x before backward reads it.
        rows = x.detach().clone(memory_format=torch.contiguous_format).view(len(x), math.prod(x.shape[1:]))
        return from_term(route, terms.leaf(end, rows), x.shape[1:], x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return reduce(ctx.route, gradient, ctx.end, ctx.rows), None, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, route: Route, end: Place, rows: int, how: str, ties: Ties
    ) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            try:
                term = term_of(route, messages)
            except NotLazy:
                assert isinstance(messages, Lazy)
                term = term_of(route, make_real(messages, lambda: "a view that mixes edges"))
        if how == "sum":
            flat = linear.total(route, term, end).to(messages.dtype)
        else:
            flat = evaluation.run(route, term, end, how, messages.dtype)
        out = (
            evaluation.with_rows(flat, rows).view(rows, *messages.shape[1:]).detach()
        )  # so that it is no view
        ctx.route, ctx.end, ctx.how, ctx.ties = route, end, how, ties
        if how != "sum":
            ctx.save_for_backward(messages, out)
        route.reductions += 1
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        route, end = ctx.route, ctx.end
        if ctx.how == "sum":
            return gather(route, gradient, end), *[None] * 5
        messages, out = ctx.saved_tensors
        with torch.no_grad():
            won = messages == gather(route, out, end)
            count = reduce(route, won.to(evaluation.exact(out.dtype)), end, len(out))
            count += out == 0 if ctx.ties is Ties.SHARE_WITH_ZERO else (out == 0) & (count == 0)
        return won * gather(route, (gradient / count).to(gradient.dtype), end), *[None] * 5


class _Realise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Lazy) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            cell = tensor.cell
            try:
                if (
                    not isinstance(cell.term, Tensor) and cell.dtype != torch.bool
                ):  # only the view's own columns
                    return (
                        evaluation.evaluate(cell.route, term_of(cell.route, tensor), cell.dtype)
                        .view(tensor.shape)
                        .detach()
                    )
            except NotLazy:
                pass
            return placed_in(cell.values(), tensor).contiguous().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class InMemory(torch.autograd.Function):
    """Makes a lazy tensor real for `op`, and gives that memory itself, so that writes to it are kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Lazy, op: object) -> Tensor:
        return make_real(tensor, lambda: blame(op)).detach()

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
