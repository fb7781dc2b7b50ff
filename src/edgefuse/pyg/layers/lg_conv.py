"""LGConv, the layer of LightGCN: one normalised sum."""

from typing import Any

from torch_geometric.nn import LGConv

from edgefuse.ir.break_even import NORMALISED_SUM
from edgefuse.ops.aggregate import aggregate
from edgefuse.pyg.blocks.edges import check_edge_index
from edgefuse.pyg.blocks.normalisation import gcn_adjacency
from edgefuse.pyg.preconditions import check_features, info_of, only_reduction
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(LGConv, NORMALISED_SUM)
def lg_conv(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Outcome:
    check_features(x, layer.node_dim)
    check_edge_index(edge_index)
    reduce = only_reduction(layer)
    adjacency = gcn_adjacency(layer, info_of(x, x), edge_index, edge_weight)
    return Outcome(aggregate(adjacency, x, reduce), f"aggregates at width {x.shape[-1]}")
