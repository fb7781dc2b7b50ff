"""`spmm`: the sparse product, with its argument checks."""

import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.graph.graph import Graph, default_weight, topology_of
from edgefuse.ops.aggregate import REDUCTIONS, Adjacency, aggregate
from edgefuse.ops.dispatch import DTYPES

_direct = decisions.Caller("edgefuse.spmm", "edgefuse.spmm")


def spmm(graph: Graph, x: Tensor, weight: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """out[t] = reduce of weight[e] * x[s] over the edges e = (s, t).

    `x` is [sources, width], [..., sources, width] or [sources], and the result has targets in place of
    sources. `weight` is [edges], in the order that the graph was given; it replaces the graph's default
    weights. `reduce` is "sum", "mean", "max" or "min". The sum in plain torch is
    `zeros(targets, width).index_add(0, target, weight[:, None] * x[source])`.

    A target with no edges yields 0. A mean divides by the number of edges, whatever their weights.
    Edges that tie for a max or min share its gradient.
    """
    return (_untraced if torch.compiler.is_compiling() else _spmm)(graph, x, weight, reduce)


def _spmm(graph: Graph, x: Tensor, weight: Tensor | None, reduce: str) -> Tensor:
    topology = topology_of(graph)
    reduce = "sum" if reduce == "add" else reduce
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce is {reduce!r}; use one of {', '.join(REDUCTIONS)}")
    _check_dense(x, "x")
    if x.dtype not in DTYPES:
        raise TypeError(f"x is {x.dtype}; convert it to one of {', '.join(DTYPES.values())}")
    if x.dim() == 0 or x.shape[-min(x.dim(), 2)] != topology.num_sources:
        raise ValueError(
            f"x has shape {list(x.shape)}, but the graph has {topology.num_sources} source nodes and needs "
            f"[..., {topology.num_sources}, width]; check x, or pass num_nodes to Graph"
        )
    if weight is None:
        adjacency = Adjacency(topology, default_weight(graph, x.dtype, x.device))
    else:
        weight = checked_weight(weight, x, topology.num_edges)
        adjacency = Adjacency(topology, weight, dtype=weight.dtype)
    with decisions.calling(_direct):
        out = aggregate(adjacency, x.unsqueeze(1) if x.dim() == 1 else x, reduce)
    _direct.ran("called directly")
    return out.squeeze(1) if x.dim() == 1 else out


_untraced = torch._disable_dynamo(_spmm)


def _check_dense(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, but is {type(tensor).__name__}; use torch.as_tensor")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, but is {tensor.layout}; use .to_dense()")


def checked_weight(weight: Tensor, x: Tensor, edges: int) -> Tensor:
    _check_dense(weight, "weight")
    if weight.shape not in ((edges,), (edges, 1)):
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but the graph has {edges} edges and needs [{edges}]"
        )
    if weight.device != x.device:
        raise ValueError(f"weight is on {weight.device} and x on {x.device}; move them to one device")
    if not (weight.is_floating_point() or weight.is_complex()):
        weight = weight.to(x.dtype)
    if weight.dtype not in DTYPES:
        raise TypeError(f"weight is {weight.dtype}; convert it to one of {', '.join(DTYPES.values())}")
    return weight if weight.dim() == 1 else weight.squeeze(1)
