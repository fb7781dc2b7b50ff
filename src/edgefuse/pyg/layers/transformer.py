"""TransformerConv: scaled dot-product attention over the edges, and a skip connection."""

import math
from typing import Any

import torch
from torch_geometric.nn import TransformerConv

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
from edgefuse.pyg.preconditions import Unsupported, bipartite_features, is_plain_linear
from edgefuse.pyg.registry import Outcome, fast_path


@fast_path(TransformerConv, ATTENTION, may_defer=True, projects_first=True)
def transformer(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Outcome:
    returns_weights = isinstance(return_attention_weights, bool)  # as in stock, even if it is False
    features = bipartite_features(layer, x)
    sources = features.sources
    targets = features.targets
    if targets is None or (edge_attr is None) != (layer.lin_edge is None):
        raise Unsupported("it lacks the targets' features, or only one of edge_attr and edge_dim is given")
    if layer.flow != "source_to_target" and sources is not targets:
        raise Unsupported("flow='target_to_source' on a bipartite graph")
    edges = attended_edges(layer, features, edge_index, edge_attr, None, returns_weights)
    # Any other module may draw random numbers, and so keeps its place after the attention's dropout.
    early = [layer.lin_skip] if layer.root_weight and is_plain_linear(layer.lin_skip) else []
    projected = both_ends(targets, [*early, layer.lin_query], sources, [layer.lin_key, layer.lin_value])
    tensors = {
        name: split_heads(layer, projected[at - 3]) for at, name in enumerate(("query", "key", "value"))
    }
    if edge_attr is not None:
        tensors["edge"] = applied(layer.lin_edge, edge_attr).view(-1, layer.heads, layer.out_channels)
    dtype = promoted(*tensors.values())
    tensors["scale"] = for_each_head(1 / math.sqrt(layer.out_channels), tensors["query"])
    attended = fused_attention(layer, edges, tensors, dtype, returns_weights)
    skip = projected[0] if early else layer.lin_skip(targets) if layer.root_weight else None
    if skip is None or layer.lin_beta is None:
        out = joined_heads(layer, attended.out, skip)
    else:
        out = joined_heads(layer, attended.out)
        beta = layer.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
        out = beta * skip + (1 - beta) * out
    return Outcome((out, (edge_index, attended.weights)) if returns_weights else out, method_of(layer))
