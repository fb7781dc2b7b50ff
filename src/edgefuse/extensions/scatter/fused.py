"""Reductions of lazy edge tensors along their graph's own index, in a patched layer's `message` or `aggregate`.

A sum needs nothing here, since a lazy tensor catches `scatter_add_`. Torch's own max shares the gradient among ties,
whereas torch_scatter's gives it to the first.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.extensions.scatter.arguments import aligned
from edgefuse.frontend import ends, evaluation, winners
from edgefuse.frontend.route import NotLazy, Route
from edgefuse.frontend.tensor import Lazy, from_term, is_pending, term_of
from edgefuse.frontend.terms import NARROW
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import saved_tensor_hooks

_MOST_EDGES_IN_FLOAT32 = 1 << 24


def materialised(src: Tensor, cause: str) -> Tensor:
    """The report names the cause, and the line that called it."""
    return ends.InMemory.apply(src, cause) if type(src) is Lazy else src


def _graph_of(src: Any, index: Tensor, dim: int, size: int) -> tuple[Route, Domain] | None:
    """The route of `src` and the end that `index` lists, if `src` is lazy and too wide to be worth storing."""
    if not (
        type(src) is Lazy
        and dim == 0
        and is_pending(src)
        and src.dtype in DTYPES
        and src.shape[1:].numel() > NARROW
    ):
        return None
    route = src.cell.route
    if (
        saved_tensor_hooks() != route.hooks
        or index.device != route.device
        or index.shape[:1] != src.shape[:1]
    ):
        return None
    end = route.end_of(index)
    return (route, end) if end is not None and size >= route.needed[end] else None


def gather(values: Tensor, index: Tensor, dim: int, like: Tensor) -> Tensor | None:
    """values[index], if it can be lazy as `like` is."""
    found = _graph_of(like, index, dim, values.size(dim))
    return None if found is None else ends.gather(found[0], values, found[1])


def extreme(
    src: Tensor, index: Tensor, dim: int, size: int, reduce: str, has_winners: bool
) -> tuple[Tensor, Any] | None:
    """None also if a group holds a NaN or ends at infinity, where torch_scatter's results are not the kernels'."""
    found = _graph_of(src, index, dim, size)
    if found is None:
        return None
    if has_winners or (src.requires_grad and torch.is_grad_enabled()):
        try:
            out, positions = _FirstExtreme.apply(src, *found, size, reduce)
        except NotLazy:
            return None
    else:
        out, positions = ends.reduce(found[0], src, found[1], size, reduce), None
    return (out, positions) if out.detach().abs().max() < torch.finfo(out.dtype).max else None


def _countdown(route: Route, dims: int) -> Tensor:
    """From the number of edges down to 1, as floats: the first of several edges has the largest, and none has 0."""
    edges = route.topology.num_edges
    dtype = torch.float32 if edges <= _MOST_EDGES_IN_FLOAT32 else torch.float64
    return aligned(torch.arange(edges, 0, -1, device=route.device).to(dtype), dims, 0)


class _FirstExtreme(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, route: Route, end: Domain, rows: int, reduce: str
    ) -> tuple[Tensor, Tensor]:
        with internals.without_subclass_functions():
            term = term_of(route, messages, read_at_once=True)
        found, row = winners.find(route, term, end, reduce, messages.dtype), messages.shape[1:]
        won = from_term(route, winners.as_term(found.record, found.heads, term.size), row, torch.bool)
        first = ends.reduce(route, won * _countdown(route, messages.dim()), end, rows, "max")
        ctx.route, ctx.end = route, end
        ctx.save_for_backward(first)
        out = evaluation.with_rows(found.values, rows).view(rows, *row).detach()  # so that it is no view
        return out, route.topology.num_edges - first.long()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        route, end, (first,) = ctx.route, ctx.end, ctx.saved_tensors
        lost = ends.gather(route, first, end) != _countdown(route, first.dim())
        return ends.gather(route, gradient, end).masked_fill(lost, 0), None, None, None, None
