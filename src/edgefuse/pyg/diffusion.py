"""Fast paths of the layers that only spread features over a normalised graph, many times a step."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import APPNP, LGConv

from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.pyg.edges import for_layer, is_sparse
from edgefuse.pyg.normalisation import normalised
from edgefuse.pyg.preconditions import Unsupported, check_features, reductions
from edgefuse.pyg.recognition import adjacency_of


def _prepared(layer: Any, x: Any, edge_index: Any, edge_weight: Any) -> tuple[Adjacency, str]:
    check_features(x, layer.node_dim)
    names = reductions(layer)
    if len(names) > 1 or is_sparse(edge_index):
        raise Unsupported("its fast path takes one aggregation over an edge_index")
    if layer.normalize:
        return normalised(layer, x, edge_index, edge_weight), names[0]
    return adjacency_of(for_layer(layer, edge_index, edge_weight, (x, x), None, weighted=True), x), names[0]


def appnp(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> tuple[Tensor, str]:
    if layer.dropout > 0 and layer.training:
        raise Unsupported("it drops other edges at each step")
    adjacency, reduce = _prepared(layer, x, edge_index, edge_weight)
    restart = layer.alpha * x
    for _ in range(layer.K):
        x = aggregate(adjacency, x, reduce) * (1 - layer.alpha) + restart
    return x, f"aggregates {layer.K} times at width {x.shape[-1]}"


def light(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> tuple[Tensor, str]:
    adjacency, reduce = _prepared(layer, x, edge_index, edge_weight)
    return aggregate(adjacency, x, reduce), f"aggregates at width {x.shape[-1]}"


FAST_PATHS = {APPNP: appnp, LGConv: light}
