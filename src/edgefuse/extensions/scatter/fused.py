"""Reductions of lazy edge tensors along their graph's own index, in a patched layer's `message` or `aggregate`.

A sum needs nothing here, since a lazy tensor catches `scatter_add_`. Torch's own max shares the gradient among ties,
whereas torch_scatter's gives it to the first.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.extensions.scatter.arguments import aligned
from edgefuse.frontend.lazy import barriers, ends, evaluation, winners
from edgefuse.frontend.lazy.edge_sets import EdgeSet
from edgefuse.frontend.lazy.evaluation import NARROW
from edgefuse.frontend.lazy.tensor import Lazy, expr_of, from_expr, is_pending
from edgefuse.frontend.views import NoRule
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.launch import DTYPES

_MAX_EDGES_IN_FLOAT32 = 1 << 24


def materialised(src: Tensor, cause: str) -> Tensor:
    """The report names the cause, and the line that called it."""
    return barriers.InMemory.apply(src, cause) if type(src) is Lazy else src


def _graph_of(src: Any, index: Tensor, dim: int, size: int) -> tuple[EdgeSet, Domain] | None:
    """The edge set of `src` and the end that `index` lists, if `src` is lazy and too wide to be worth storing."""
    if not (
        type(src) is Lazy
        and dim == 0
        and is_pending(src)
        and src.dtype in DTYPES
        and src.shape[1:].numel() > NARROW
    ):
        return None
    edges = src.cell.row_set
    if not isinstance(edges, EdgeSet) or (src.cell.row_set.may_stage and edges.stages(src.cell.current())):
        return None
    if not edges.has_same_hooks() or index.device != edges.device or index.shape[:1] != src.shape[:1]:
        return None
    end = edges.end_of(index)
    return (edges, end) if end is not None and size >= edges.needed[end] else None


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
        except NoRule:
            return None
    else:
        out = ends.reduce(found[0], src, found[1], size, reduce)
        positions = None
    return (out, positions) if out.detach().abs().max() < torch.finfo(out.dtype).max else None


def _countdown(edges: EdgeSet, dims: int) -> Tensor:
    """From the number of edges down to 1, as floats: the first of several edges has the largest, and none has 0."""
    count = edges.count
    dtype = torch.float32 if count <= _MAX_EDGES_IN_FLOAT32 else torch.float64
    return aligned(torch.arange(count, 0, -1, device=edges.device).to(dtype), dims, 0)


class _FirstExtreme(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, messages: Tensor, edges: EdgeSet, end: Domain, rows: int, reduce: str
    ) -> tuple[Tensor, Tensor]:
        with internals.without_subclass_functions():
            expr = expr_of(edges, messages, read_at_once=True)
        found = winners.find(edges, expr, end, reduce, messages.dtype)
        row = messages.shape[1:]
        won = from_expr(edges, winners.as_expr(found.record, found.heads, expr.width), row, torch.bool)
        first = ends.reduce(edges, won * _countdown(edges, messages.dim()), end, rows, "max")
        ctx.reduced_at = (edges, end)
        ctx.save_for_backward(first)
        out = evaluation.with_rows(found.values, rows).view(rows, *row).detach()  # so that it is no view
        return out, edges.count - first.long()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        edges, end = ctx.reduced_at
        (first,) = ctx.saved_tensors
        lost = ends.gather(edges, first, end) != _countdown(edges, first.dim())
        return ends.gather(edges, gradient, end).masked_fill(lost, 0), None, None, None, None
