"""GraphConv: as SAGEConv, but with edge weights."""

from typing import Any

from torch_geometric.nn import GraphConv

from edgefuse.ir.break_even import PLAIN_SUM
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import for_layer
from edgefuse.pyg.blocks.neighbours import neighbours_and_root
from edgefuse.pyg.preconditions import bipartite_features
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(GraphConv, PLAIN_SUM, may_defer=True)
def graph_conv(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Outcome:
    features = bipartite_features(layer, x)
    edges = for_layer(layer, edge_index, edge_weight, features.info, size, weighted=True)
    adjacency = adjacency_of(edges, features.sources.dtype)
    root = None if features.targets is None else layer.lin_root
    return neighbours_and_root(layer, adjacency, edges.reductions, features, layer.lin_rel, root)
