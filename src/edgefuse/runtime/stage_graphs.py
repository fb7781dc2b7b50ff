"""Runs a stage graph as one autograd function, whose backward runs the graph of its gradient in the same way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends import stage_reference
from edgefuse.core import settings
from edgefuse.core.errors import CompileError
from edgefuse.graph.edge_ends import EdgeEnds
from edgefuse.ir.expressions import Domain, Expr, walk
from edgefuse.ir.primitives import ColumnSum, Data, MatMul, Scatter
from edgefuse.ir.stage_graph import Leaf, StageGraph, Weight, gradient, is_extreme
from edgefuse.passes.stage_graphs import END_SLOTS
from edgefuse.runtime import cpu
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import wanted_gradients
from edgefuse.runtime.replay import Extent, leaves_of, replay, sizes_of
from edgefuse.runtime.torch_state import active_transform


def run(graph: StageGraph, extent: Extent, *tensors: Any) -> Sequence[Tensor]:
    """The graph's results. A column sum is a vector, and all others are matrices."""
    if active_transform():
        return _visible(graph, _in_torch(graph.results, extent, tensors))
    if torch.is_grad_enabled() and any(
        tensors[leaf.position].requires_grad for leaf in leaves_of(graph.results)
    ):
        return _Replayed.apply(graph, extent, *tensors)[: len(graph.results)]
    return _visible(graph, _compute(graph, graph.results, extent, tensors))


def _visible(graph: StageGraph, outs: list[Tensor]) -> list[Tensor]:
    """Without the counts of ties that lie beside a max or min."""
    pairs = zip(graph.outputs, outs, strict=False)
    return [out[:, : value.width // 2] if is_extreme(value) else out for value, out in pairs]


def _compute(
    graph: StageGraph, outputs: tuple[Expr, ...], extent: Extent, tensors: Sequence[Any]
) -> list[Tensor]:
    """Torch's own ops take what the kernels cannot, such as a batch of gradients."""
    try:
        if (outs := replay(outputs, extent, tensors, len(graph.results) * graph.is_public)) is not None:
            return outs
    except CompileError as error:
        if settings.backend() == "cpu":
            raise
        cpu.warn_of(error)
    return [out.clone() for out in _in_torch(outputs, extent, tensors)]


def _in_torch(outputs: tuple[Expr, ...], extent: Extent, tensors: Sequence[Any]) -> list[Tensor]:
    count, nodes = sizes_of(extent)
    ends = (
        {end: extent.index(side) for end, side in END_SLOTS.items()} if isinstance(extent, EdgeEnds) else {}
    )
    bound: dict[Expr, Expr] = {}
    for node in walk(*outputs):
        operands = tuple(bound[operand] for operand in node.operands)
        match node:
            case Weight(position):
                matrix = tensors[position]
                bound[node] = Data(matrix if node.is_transposed else matrix.t(), Domain.SHARED)
            case Leaf(position, Domain.SHARED):
                bound[node] = Data(tensors[position].unsqueeze(0), Domain.SHARED)
            case Leaf(position, domain):
                bound[node] = Data(tensors[position], Domain.EDGE, ends.get(domain))
            case MatMul(bias=bias):
                product = MatMul(operands[:1], operands[1])
                bound[node] = product if bias is None else product + operands[2]
            case Scatter(indices=(end,)):
                bound[node] = replace(node, operands=operands, indices=(ends[end],), rows=nodes)
            case _:
                bound[node] = node.with_operands(operands)
    outs = stage_reference.evaluate(count, [bound[value] for value in outputs])
    return [_shaped(value, out, count) for value, out in zip(outputs, outs, strict=True)]


def _shaped(value: Expr, out: Tensor, count: int) -> Tensor:
    if isinstance(value, ColumnSum):
        return out.squeeze(0)
    return out.expand(count, -1) if value.domain is Domain.SHARED else out


@on_graph
class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: StageGraph, extent: Extent, *tensors: Any) -> tuple[Tensor, ...]:
        outs = _compute(graph, graph.outputs, extent, tensors)
        reads = gradient(graph, ctx.needs_input_grad[2 : 2 + graph.arity], (True,) * len(outs)).reads
        ctx.save_for_backward(*[each if at in reads else None for at, each in enumerate((*tensors, *outs))])
        ctx.set_materialize_grads(False)
        ctx.graph = graph
        ctx.extent = extent
        return tuple(_visible(graph, outs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        wanted = wanted_gradients(ctx)[2 : 2 + graph.arity]
        derived = gradient(graph, wanted, tuple([each is not None for each in gradients]))
        found: list[Any] = [None] * graph.arity
        if derived.terms:
            singles = [
                each.float() if each is not None and each.dtype is torch.float64 else each
                for each in gradients
            ]
            results = run(derived.graph, ctx.extent, *ctx.saved_tensors, *singles)
            for position, at in derived.terms:
                found[position] = results[at] if found[position] is None else found[position] + results[at]
        return None, None, *found
