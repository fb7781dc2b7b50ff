"""APPNP: K normalised sums, each mixed with the input."""

from typing import Any

from torch_geometric.nn import APPNP

from edgefuse.ir.break_even import MANY_HOPS
from edgefuse.ops.aggregate import aggregate
from edgefuse.pyg.blocks.edges import check_edge_index
from edgefuse.pyg.blocks.normalisation import gcn_adjacency
from edgefuse.pyg.preconditions import Unsupported, check_features, info_of, only_reduction
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(APPNP, MANY_HOPS)
def appnp(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Outcome:
    if layer.dropout > 0 and layer.training:
        raise Unsupported("it drops other edges at each step")
    check_features(x, layer.node_dim)
    check_edge_index(edge_index)
    reduce = only_reduction(layer)
    adjacency = gcn_adjacency(layer, info_of(x, x), edge_index, edge_weight)
    restart = layer.alpha * x
    for _ in range(layer.K):
        x = aggregate(adjacency, x, reduce) * (1 - layer.alpha) + restart
    return Outcome(x, f"aggregates {layer.K} times at width {x.shape[-1]}")
