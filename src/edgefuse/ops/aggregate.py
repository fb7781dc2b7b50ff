"""Neighbourhood aggregation as a graph of the IR: the op behind `spmm` and most fast paths."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgefuse.graph.content import Owned
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ir.primitives import Reduce
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.gradients import Ties

REDUCTIONS = ("sum", "mean", "max", "min")


@dataclass(frozen=True)
class Adjacency:
    """A graph and its weights: one for each edge, or `scale[source] * scale[target]`, or none."""

    topology: Topology
    weight: Tensor | Owned | None = None
    scale: torch.dtype | None = None  # of the graph's "scales"; for sums only
    dtype: torch.dtype | None = None  # that the weights stand for; the result is promoted with it
    ties: Ties = Ties.SHARE
    positive: bool = True  # whether owned weights are finite and not negative

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes if isinstance(self.weight, Owned) else 0

    def result_dtype(self, features: torch.dtype) -> torch.dtype:
        return features if self.dtype is None else torch.promote_types(features, self.dtype)

    def form(self) -> tuple[bool, bool]:
        """The arguments `weighted` and `scaled` of `reduce_neighbours`."""
        return self.weight is not None, self.scale is not None

    def tensors(self, reduce: str, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """The inputs that `reduce_neighbours` adds to a graph."""
        tensors = {}
        if self.weight is not None:
            tensors["weight"] = self.weight.tensor() if isinstance(self.weight, Owned) else self.weight
        if self.scale is not None:
            scales = executor_for(self.topology).degree_values(self.topology, "scales", self.scale, device)
            tensors["source scale"] = tensors["target scale"] = scales
        if reduce == "mean":
            tensors["count"] = executor_for(self.topology).degree_values(
                self.topology, "divisors", dtype, device
            )
        return tensors


def reduce_neighbours(message: Expr, reduce: str, weighted: bool = False, scaled: bool = False) -> Expr:
    """The sum, mean, max or min of `message` at each target, weighted as an `Adjacency` of that form says."""
    if weighted:
        message *= Input("weight", Domain.EDGE, wide=False)
    if scaled:
        message *= Input("source scale", Domain.SOURCE, wide=False)
    name = f"weighted {reduce}" if weighted else f"normalised {reduce}" if scaled else reduce
    total: Expr = Reduce(message, "sum" if reduce == "mean" else reduce, name=name)
    if scaled:
        total *= Input("target scale", Domain.TARGET, wide=False)
    if reduce == "mean":
        total /= Input("count", Domain.TARGET, wide=False)
    return total


@graph_builder
def aggregation(reduce: str, weighted: bool, scaled: bool, offset_domain: str | None) -> Expr:
    total = reduce_neighbours(Input("x", Domain.SOURCE), reduce, weighted, scaled)
    return total + Input("offset", Domain(offset_domain)) if offset_domain else total


def aggregate(adjacency: Adjacency, x: Tensor, reduce: str, offset: Tensor | None = None) -> Tensor:
    """Reduces `weight * x[source]` into each target, then adds `offset`. `x` is [..., sources, width]."""
    topology = adjacency.topology
    if x.dim() > 2:  # a batch shares the graph, so it is just more features
        out = aggregate(adjacency, x.movedim(-2, 0).flatten(1), reduce)
        out = out.view(topology.num_targets, *x.shape[:-2], x.shape[-1]).movedim(0, -2)
        out = out.clone(memory_format=torch.contiguous_format)
        return out if offset is None else out + offset

    dtype = adjacency.result_dtype(x.dtype)
    if offset is not None and (dtype, offset.dtype) == (torch.bfloat16, torch.float32) and reduce == "sum":
        dtype = offset.dtype  # as under autocast. The sum has that range, so it need not be rounded first
    tensors = {"x": x, **adjacency.tensors(reduce, dtype, x.device)}
    offset_domain = None
    if offset is not None and offset.dtype == dtype and reduce in ("sum", "mean"):
        tensors["offset"] = offset
        if offset.shape == x.shape[1:]:
            offset_domain = "shared"
        elif offset.shape == (topology.num_targets, x.shape[1]):
            offset_domain = "target"
    graph = aggregation(reduce, *adjacency.form(), offset_domain)
    out = executor_for(topology).run(graph, topology, tensors, dtype, adjacency.ties)
    return out if offset is None or offset_domain else out + offset


def combined_aggregate(
    combiner: Any, adjacency: Adjacency, x: Tensor, reductions: list[str], offset: Tensor | None = None
) -> Tensor:
    """One reduction, or several joined by `combiner.combine` as in PyG's MultiAggregation, plus `offset`."""
    if len(reductions) == 1:
        return aggregate(adjacency, x, reductions[0], offset)
    out = combiner.combine([aggregate(adjacency, x, name) for name in reductions])
    return out if offset is None else out + offset
