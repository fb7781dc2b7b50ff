"""Neighbourhood aggregation as an edge expression: the op behind `spmm` and the PyG fast paths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.graph.content import Owned
from edgefuse.graph.handles import Traced
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input, Total
from edgefuse.ir.program import Program
from edgefuse.runtime.autograd import execute
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.library import degree_values
from edgefuse.runtime.traced import recipe

REDUCTIONS = ("sum", "mean", "max", "min")


@dataclass(frozen=True)
class Adjacency:
    """A graph and its weights: one for each edge, or `scale[source] * scale[target]`, or none."""

    topology: Topology
    weight: Tensor | Owned | None = None
    scale: torch.dtype | None = None  # of `topology.scales`; for sums only
    dtype: torch.dtype | None = None  # that the weights stand for; the result is promoted with it
    ties: Ties = Ties.SHARE
    positive: bool = True  # whether owned weights are finite and not negative

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes if isinstance(self.weight, Owned) else 0

    def result_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype if self.dtype is None else torch.promote_types(x.dtype, self.dtype)


@recipe
def aggregation(reduce: str, weighted: bool, scaled: bool, offset: str | None) -> Program:
    message: Expr = Input("x", Domain.SOURCE)
    total: Expr = Total()
    if weighted:
        message *= Input("weight", Domain.EDGE, wide=False)
    if scaled:
        message *= Input("source scale", Domain.SOURCE, wide=False)
        total *= Input("target scale", Domain.TARGET, wide=False)
    if reduce == "mean":
        total /= Input("count", Domain.TARGET, wide=False)
    if offset:
        total += Input("offset", Domain(offset))
    name = f"{'weighted ' if weighted else 'normalised ' if scaled else ''}{reduce}"
    return Program(
        name,
        message,
        Domain.TARGET,
        "sum" if reduce == "mean" else reduce,
        None if total == Total() else total,
    )


def _of_degrees(topology: Topology, kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    if isinstance(topology, Traced):
        return degree_values(topology, kind, exact)
    return topology.values(kind, "float64" if exact == torch.float64 else "float32", device)


def aggregate(adjacency: Adjacency, x: Tensor, reduce: str, offset: Tensor | None = None) -> Tensor:
    """Reduce `weight * x[source]` into each target, then add `offset`. `x` is [..., sources, width]."""
    topology, dtype = adjacency.topology, adjacency.result_dtype(x)
    if x.dim() > 2:  # a batch shares the graph, so it is just more features
        out = aggregate(adjacency, x.movedim(-2, 0).flatten(1), reduce)
        out = out.view(topology.num_targets, *x.shape[:-2], x.shape[-1]).movedim(0, -2)
        out = out.clone(memory_format=torch.contiguous_format)
        return out if offset is None else out + offset

    tensors, weight, domain = {"x": x}, adjacency.weight, None
    if weight is not None:
        tensors["weight"] = weight.tensor() if isinstance(weight, Owned) else weight
    if adjacency.scale is not None:
        tensors["source scale"] = tensors["target scale"] = _of_degrees(
            topology, "scales", adjacency.scale, x.device
        )
    if reduce == "mean":
        tensors["count"] = _of_degrees(topology, "divisors", dtype, x.device)
    if offset is not None and offset.dtype == dtype and reduce in ("sum", "mean"):
        if offset.dim() == 1 and offset.shape[0] == x.shape[1]:
            tensors["offset"], offset, domain = offset, None, "shared"
        elif offset.shape == (topology.num_targets, x.shape[1]):
            tensors["offset"], offset, domain = offset, None, "target"
    program = aggregation(reduce, weight is not None, adjacency.scale is not None, domain)
    out = execute(program, topology, tensors, dtype, adjacency.ties)
    return out if offset is None else out + offset
