"""`spmm`: the sparse product, with its argument checks."""

from torch import Tensor

from edgefuse.graph.graph import Graph, default_weight, topology_of
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.ops.arguments import check_floats, checked_reduction, checked_weight, public_op, reads_only


@public_op
@reads_only
def spmm(graph: Graph, x: Tensor, weight: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """out[t] = reduce of weight[e] * x[s] over the edges e = (s, t).

    `x` is [sources, width], [..., sources, width] or [sources], and the result has targets in place of
    sources. `weight` is [edges], in the order that the graph was given; it replaces the graph's default
    weights. `reduce` is "sum", "mean", "max" or "min". The sum in plain torch is
    `zeros(targets, width).index_add(0, target, weight[:, None] * x[source])`.

    A target with no edges yields 0. A mean divides by the number of edges, whatever their weights.
    Edges that tie for a max or min share its gradient.
    """
    topology = topology_of(graph)
    reduce = checked_reduction(reduce)
    check_floats(x, "x")
    if x.dim() == 0 or x.shape[-min(x.dim(), 2)] != topology.num_sources:
        raise ValueError(
            f"x has shape {list(x.shape)}, but the graph has {topology.num_sources} source nodes and needs "
            f"[..., {topology.num_sources}, width]; check x, or pass num_nodes to Graph"
        )
    if weight is None:
        adjacency = Adjacency(topology, default_weight(graph, x.dtype, x.device))
    else:
        weight = checked_weight(weight, x.dtype, x.device, topology.num_edges)
        adjacency = Adjacency(topology, weight, dtype=weight.dtype)
    out = aggregate(adjacency, x.unsqueeze(1) if x.dim() == 1 else x, reduce)
    return out.squeeze(1) if x.dim() == 1 else out
