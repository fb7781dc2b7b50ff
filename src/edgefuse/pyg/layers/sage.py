"""SAGEConv: a projection of the neighbours' aggregate, plus one of the node itself."""

from typing import Any

from torch.nn import functional
from torch_geometric.nn import SAGEConv

from edgefuse.ir.break_even import PLAIN_SUM
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import for_layer
from edgefuse.pyg.blocks.neighbours import neighbours_and_root
from edgefuse.pyg.blocks.projections import applied
from edgefuse.pyg.preconditions import bipartite_features
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(SAGEConv, PLAIN_SUM, may_defer=True)
def sage(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Outcome:
    features = bipartite_features(layer, x)
    edges = for_layer(layer, edge_index, None, features.info, size, weighted=False)
    adjacency = adjacency_of(edges, features.sources.dtype)
    if layer.project and hasattr(layer, "lin"):
        features = features._replace(sources=applied(layer.lin, features.sources).relu())
    root = layer.lin_r if layer.root_weight and features.targets is not None else None
    out, method = neighbours_and_root(layer, adjacency, edges.reductions, features, layer.lin_l, root)
    return Outcome(functional.normalize(out, p=2.0, dim=-1) if layer.normalize else out, method)
