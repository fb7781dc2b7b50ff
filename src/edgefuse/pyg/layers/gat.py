"""GATConv: attention whose score is the sum of a number for each end of the edge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATConv

from edgefuse.ops.arguments import promoted
from edgefuse.ops.attention import for_each_head
from edgefuse.pyg.blocks.attention import (
    attended_edges,
    fused_attention,
    joined_heads,
    method_of,
    split_heads,
)
from edgefuse.pyg.blocks.projections import applied, linear
from edgefuse.pyg.preconditions import bipartite_features, is_autocast, is_plain_linear
from edgefuse.pyg.registry import ATTENTION, Outcome, fast_path
from edgefuse.runtime.executors import is_finite


@fast_path(GATConv, ATTENTION)
def gat(
    layer: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Outcome:
    returns_weights = bool(return_attention_weights)
    features = bipartite_features(layer, x)
    sources, targets = features.sources, features.targets
    edges = attended_edges(layer, features, edge_index, edge_attr, size, returns_weights)
    residual = None if layer.res is None or targets is None else applied(layer.res, targets)
    value = split_heads(layer, applied(layer.lin_src if layer.lin is None else layer.lin, sources))
    tensors = {"value": value}
    if layer.lin is not None and isinstance(x, Tensor):
        tensors["of source"], tensors["of target"] = _dots(value, layer.att_src, layer.att_dst)
    else:
        (tensors["of source"],) = _dots(value, layer.att_src)
        if targets is not None:
            own = split_heads(layer, applied(layer.lin_dst if layer.lin is None else layer.lin, targets))
            (tensors["of target"],) = _dots(own, layer.att_dst)
    if edges.edge_attr is not None and layer.lin_edge is not None:
        tensors["bias"] = _edge_scores(layer, edges.edge_attr.view(len(edges.edge_attr), -1))
    dtype = promoted(*(tensor for name, tensor in tensors.items() if name != "value"))
    tensors["slope"] = for_each_head(layer.negative_slope, value)
    attended = fused_attention(layer, edges, tensors, dtype, returns_weights)
    out = joined_heads(layer, attended.out, residual, layer.bias)
    return Outcome((out, (edges.edge_index, attended.dropped)) if returns_weights else out, method_of(layer))


def _dots(x: Tensor, *vectors: Tensor) -> Sequence[Tensor]:
    """(x * vector).sum(-1) for each, with no temporary the size of x where a matrix product gives the same."""
    is_exact = x.dtype == vectors[0].dtype and x.element_size() >= 4 and x.is_cpu and not is_autocast(x)
    if not (
        is_exact and (x.shape[1] == 1 or is_finite(x))
    ):  # the product's zeros would carry a NaN across heads
        return [(x * vector).sum(-1) for vector in vectors]
    weight = torch.cat([torch.block_diag(*vector[0]) for vector in vectors])
    return linear(x.flatten(1), weight).chunk(len(vectors), 1)


def _edge_scores(layer: Any, edge_attr: Tensor) -> Tensor:
    """The attention vector is folded into the projection, so each edge yields only a number a head."""
    lin = layer.lin_edge
    is_foldable = is_plain_linear(lin) and lin.bias is None and not is_autocast(edge_attr)
    if not (is_foldable and is_finite(edge_attr) and is_finite(lin.weight)):
        return (split_heads(layer, lin(edge_attr)) * layer.att_edge).sum(-1)
    return edge_attr @ (split_heads(layer, lin.weight.t().contiguous()) * layer.att_edge).sum(-1)
