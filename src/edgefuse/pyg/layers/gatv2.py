"""GATv2Conv: attention whose score is a dot product after the nonlinearity."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import GATv2Conv

from edgefuse.ir.break_even import ATTENTION
from edgefuse.ops.arguments import promoted
from edgefuse.ops.attention import for_each_head
from edgefuse.pyg.blocks.attention import (
    attended_edges,
    fused_attention,
    joined_heads,
    method_of,
    split_heads,
)
from edgefuse.pyg.blocks.projections import applied, both_ends
from edgefuse.pyg.preconditions import Unsupported, bipartite_features
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(GATv2Conv, ATTENTION, may_defer=True, projects_first=True)
def gatv2(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Outcome:
    returns_weights = bool(return_attention_weights)
    features = bipartite_features(layer, x)
    sources = features.sources
    targets = features.targets
    if targets is None or (edge_attr is not None and layer.lin_edge is None):
        raise Unsupported("it lacks the targets' features, or edge_dim")
    edges = attended_edges(layer, features, edge_index, edge_attr, None, returns_weights)
    residual = None if layer.res is None else applied(layer.res, targets)
    shares_weights = layer.share_weights and isinstance(x, Tensor)
    projected = both_ends(sources, [layer.lin_l], targets, [] if shares_weights else [layer.lin_r])
    value = split_heads(layer, projected[0])
    tensors = {"value": value, "query": split_heads(layer, projected[-1]), "vector": layer.att[0]}
    if edges.edge_attr is not None:
        on_edges = edges.edge_attr.view(len(edges.edge_attr), -1)
        tensors["edge"] = split_heads(layer, applied(layer.lin_edge, on_edges))
    dtype = promoted(*tensors.values())
    tensors["slope"] = for_each_head(layer.negative_slope, value)
    attended = fused_attention(layer, edges, tensors, dtype, returns_weights)
    out = joined_heads(layer, attended.out, residual, layer.bias)
    return Outcome((out, (edges.edge_index, attended.dropped)) if returns_weights else out, method_of(layer))
