"""GATConv: attention whose score is the sum of a number for each end of the edge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GATConv

from edgefuse.graph.content import is_owned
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
from edgefuse.pyg.blocks.projections import applied, exact_linear, is_autocast_of_float32
from edgefuse.pyg.preconditions import bipartite_features, is_autocast, is_plain_linear
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime import pooled
from edgefuse.runtime.executors import executor_for, is_finite
from edgefuse.runtime.torch_state import holds_plain_values


@fast_path(GATConv, ATTENTION, may_defer=True, projects_first=True)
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
    sources = features.sources
    targets = features.targets
    edges = attended_edges(layer, features, edge_index, edge_attr, size, returns_weights)
    residual = None if layer.res is None or targets is None else applied(layer.res, targets)
    lin = layer.lin_src if layer.lin is None else layer.lin
    value = split_heads(layer, applied(lin, sources))
    tensors = {"value": value}
    if layer.lin is not None and isinstance(x, Tensor):
        scores = _node_scores(layer, lin, sources, value, layer.att_src, layer.att_dst)
        tensors["of source"], tensors["of target"] = scores
    else:
        (tensors["of source"],) = _node_scores(layer, lin, sources, value, layer.att_src)
        if targets is not None:
            lin = layer.lin_dst if layer.lin is None else layer.lin
            own = split_heads(layer, applied(lin, targets))
            (tensors["of target"],) = _node_scores(layer, lin, targets, own, layer.att_dst)
    if edges.edge_attr is not None and layer.lin_edge is not None:
        tensors["bias"] = _edge_scores(layer, edges.edge_attr.view(len(edges.edge_attr), -1))
    dtype = promoted(*(tensor for name, tensor in tensors.items() if name != "value"))
    tensors["slope"] = for_each_head(layer.negative_slope, value)
    attended = fused_attention(layer, edges, tensors, dtype, returns_weights)
    out = joined_heads(layer, attended.out, residual, layer.bias)
    return Outcome((out, (edges.edge_index, attended.dropped)) if returns_weights else out, method_of(layer))


def _keeps_digits(x: Tensor, *parameters: Tensor) -> bool:
    """Whether `exact_linear` of x and these has stock's type, and at least its accuracy."""
    if is_autocast(x):
        return x.dtype in (torch.float32, torch.bfloat16) and is_autocast_of_float32(*parameters)
    return all(each.dtype == x.dtype for each in parameters)


def _folded_scores(layer: Any, lin: Any, x: Tensor, *vectors: Tensor) -> Tensor | None:
    """(lin(x) * vector).sum(-1) for each, side by side, with the vectors folded into the weight.

    It is None unless all is finite, since stock's order spreads a NaN or an infinity in another way.
    """
    is_foldable = executor_for().sees_values and is_plain_linear(lin) and lin.bias is None
    if not (is_foldable and _keeps_digits(x, lin.weight, *vectors)):
        return None
    # Backward works from copies of what stock would not save, which the program may therefore change in place.
    by_head = lin.weight.clone().unflatten(0, (layer.heads, layer.out_channels))
    weight = torch.cat([(by_head * vector[0].unsqueeze(-1)).sum(1) for vector in vectors])
    if not is_finite(weight):
        return None
    is_saved_by_stock = lin.weight.requires_grad and not is_autocast(x)
    if weight.requires_grad and not is_saved_by_stock and x.dtype == weight.dtype:
        x = x if holds_plain_values(x) and is_owned(x) else pooled.clone(x)
    scores = exact_linear(x, weight)
    return scores if is_finite(scores) else None


def _node_scores(layer: Any, lin: Any, x: Tensor, projected: Tensor, *vectors: Tensor) -> Sequence[Tensor]:
    """(projected * vector).sum(-1) for each, as one narrow product of x or of `projected`, whichever is smaller."""
    if not (x.is_cpu and vectors[0].element_size() >= 4 and _keeps_digits(projected, *vectors)):
        return [(projected * vector).sum(-1) for vector in vectors]
    executor = executor_for(x)
    may_fold = x.shape[1] <= layer.heads * layer.out_channels and executor.holds_all_rows
    scores = _folded_scores(layer, lin, x, *vectors) if may_fold and not executor.records_ops else None
    if scores is None:
        if layer.heads > 1 and not is_finite(projected):  # the product's zeros would carry a NaN across heads
            return [(projected * vector).sum(-1) for vector in vectors]
        weight = torch.cat([torch.block_diag(*vector[0]) for vector in vectors])
        scores = exact_linear(projected.flatten(1), weight)
    return scores.chunk(len(vectors), 1)


def _edge_scores(layer: Any, edge_attr: Tensor) -> Tensor:
    """Folded, each edge yields only a number a head."""
    scores = _folded_scores(layer, layer.lin_edge, edge_attr, layer.att_edge)
    if scores is None:
        return (split_heads(layer, layer.lin_edge(edge_attr)) * layer.att_edge).sum(-1)
    return scores
