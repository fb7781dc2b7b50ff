"""Fast paths for GATConv, GATv2Conv and TransformerConv."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv
from torch_geometric.utils import add_self_loops, remove_self_loops

from edgefuse.graph.topology import Topology
from edgefuse.ops.arguments import promoted
from edgefuse.ops.attention import for_each_head, run_stage
from edgefuse.ops.softmax import normalise
from edgefuse.pyg import recognition
from edgefuse.pyg.edges import for_layer, is_sparse
from edgefuse.pyg.helpers import softmax_dtype
from edgefuse.pyg.preconditions import (
    Unsupported,
    check_features,
    feature_pair,
    is_autocast,
    is_plain_linear,
    is_untouched,
)
from edgefuse.pyg.projections import applied, both_ends
from edgefuse.runtime.matmul import linear
from edgefuse.runtime.torch_state import is_finite, is_sharded


@dataclass(frozen=True)
class _Graph:
    """The edges that the layer attends over, self loops included."""

    topology: Topology
    edge_index: Any  # as stock returns it, if that was asked for
    edge_attr: Tensor | None


def _graph(
    layer: Any, x: tuple[Tensor, Any], edge_index: Any, edge_attr: Any, size: Any, returned: bool
) -> _Graph:
    if is_sparse(edge_index) or any(part is not None and part.dim() != 2 for part in x):
        raise Unsupported("its fast path takes an edge_index and features of two dimensions")
    if returned and is_sharded(edge_index):
        raise Unsupported("it returns the attention weights of a sharded graph")
    edges = for_layer(layer, edge_index, None, x, size, weighted=False)
    if edges.reductions != ["sum"]:
        raise Unsupported("its fast path only sums")
    if edge_attr is not None:
        check_features(edge_attr.unsqueeze(-1) if isinstance(edge_attr, Tensor) else edge_attr)
        if edge_attr.dim() > 2 or len(edge_attr) != len(edges.matrix.rows) or not len(edge_attr):
            raise Unsupported(f"edge_attr has shape {list(edge_attr.shape)}")
    if not getattr(layer, "add_self_loops", False):
        return _Graph(recognition.adjacency_of(edges, x[0]).topology, edge_index, edge_attr)

    if size is not None and None in size:
        raise Unsupported("its size is incomplete")
    loops = min(size) if size is not None else min(len(part) for part in x if part is not None)
    if loops > min(edges.matrix.shape) or (
        type(edge_index) is not Tensor and len(set(edges.matrix.shape)) > 1
    ):
        raise Unsupported("the self loops do not fit the graph's size")
    # A trace cannot ask our graph how many edges it has.
    listed = torch.compiler.is_compiling() and (
        edge_attr is not None or returned or (layer.dropout and layer.training)
    )
    listed = listed or (edge_attr is not None and is_sharded(edge_index))
    topology = None if listed else recognition.looped(edges, loops)
    if edge_attr is not None or returned or listed:
        edge_index, edge_attr = remove_self_loops(edge_index, edge_attr)
        edge_index, edge_attr = add_self_loops(edge_index, edge_attr, layer.fill_value, loops)
    if topology is None:
        topology = recognition.looped(for_layer(layer, edge_index, None, x, size, weighted=False), None)
    return _Graph(topology, edge_index, edge_attr)


def _attend(
    layer: Any, graph: _Graph, tensors: dict[str, Tensor], dtype: torch.dtype, keep: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """[targets, heads, width]; and if `keep`, the edges' weights before and after dropout."""
    topology, value = graph.topology, tensors["value"]
    dtype = softmax_dtype(value, dtype)
    if keep:
        scores = run_stage("scores", topology, tensors, torch.promote_types(dtype, torch.float32))
        weights = normalise(topology, scores).to(dtype)
        dropped = functional.dropout(weights, layer.dropout, layer.training)
        # Whoever asked for the weights may differentiate with respect to them, so the result is made from them.
        out = run_stage("sum", topology, {**tensors, "factor": dropped}, promoted(dropped, value))
        return out, weights, dropped
    if layer.dropout and (layer.training or not 0 <= layer.dropout <= 1):
        ones = value.new_ones((topology.num_edges, layer.heads), dtype=dtype)
        in_place = ones.is_cpu and not torch.compiler.is_compiling()  # on a GPU that would draw otherwise
        tensors["factor"] = functional.dropout(ones, layer.dropout, layer.training, in_place)
    # Hooks and replaced modules may keep our operands and change them later. Otherwise nobody else has them.
    exposed = not all(map(is_untouched, layer.children()))
    return run_stage("whole", topology, tensors, torch.promote_types(dtype, value.dtype), exposed), None, None


def _joined(layer: Any, out: Tensor, *offsets: Tensor | None) -> Tensor:
    """The heads joined, plus `offsets`: a new tensor, since backward needs `out` as it is."""
    joined = out.flatten(1) if layer.concat else out.mean(1)
    present = [offset for offset in offsets if offset is not None]
    for offset in present:
        joined = joined + offset
    return joined.clone() if layer.concat and not present else joined


def _heads(layer: Any, x: Tensor) -> Tensor:
    return x.view(len(x), layer.heads, layer.out_channels)


def _method(layer: Any) -> str:
    return f"fused attention, {layer.heads} x {layer.out_channels}"


def _dots(x: Tensor, *vectors: Tensor) -> Sequence[Tensor]:
    """(x * vector).sum(-1) for each, with no temporary the size of x where a matrix product gives the same."""
    exact = x.dtype == vectors[0].dtype and x.element_size() >= 4 and x.is_cpu and not is_autocast(x)
    if torch.compiler.is_compiling() or not (exact and (x.shape[1] == 1 or is_finite(x))):
        return [
            (x * vector).sum(-1) for vector in vectors
        ]  # the product's zeros would carry a NaN across heads
    weight = torch.cat([torch.block_diag(*vector[0]) for vector in vectors])
    return linear(x.flatten(1), weight).chunk(len(vectors), 1)


def gat(
    layer: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> tuple[Any, str]:
    sources, targets = pair = feature_pair(layer, x)
    graph = _graph(layer, pair, edge_index, edge_attr, size, bool(return_attention_weights))
    residual = None if layer.res is None or targets is None else applied(layer.res, targets)
    value = _heads(layer, applied(layer.lin_src if layer.lin is None else layer.lin, sources))
    tensors = {"value": value}
    if layer.lin is not None and isinstance(x, Tensor):
        tensors["of source"], tensors["of target"] = _dots(value, layer.att_src, layer.att_dst)
    else:
        (tensors["of source"],) = _dots(value, layer.att_src)
        if targets is not None:
            own = _heads(layer, applied(layer.lin_dst if layer.lin is None else layer.lin, targets))
            (tensors["of target"],) = _dots(own, layer.att_dst)
    if graph.edge_attr is not None and layer.lin_edge is not None:
        tensors["bias"] = _edge_scores(layer, graph.edge_attr.view(len(graph.edge_attr), -1))
    dtype = promoted(*(tensor for name, tensor in tensors.items() if name != "value"))
    tensors["slope"] = for_each_head(layer.negative_slope, value)
    out, _, weights = _attend(layer, graph, tensors, dtype, bool(return_attention_weights))
    out = _joined(layer, out, residual, layer.bias)
    return (out, (graph.edge_index, weights)) if return_attention_weights else out, _method(layer)


def _edge_scores(layer: Any, edge_attr: Tensor) -> Tensor:
    """The attention vector is folded into the projection, so each edge yields only a number a head."""
    lin = layer.lin_edge
    foldable = is_plain_linear(lin) and lin.bias is None and not is_autocast(edge_attr)
    if torch.compiler.is_compiling() or not (foldable and is_finite(edge_attr) and is_finite(lin.weight)):
        return (_heads(layer, lin(edge_attr)) * layer.att_edge).sum(-1)
    return edge_attr @ (_heads(layer, lin.weight.t().contiguous()) * layer.att_edge).sum(-1)


def gat_v2(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> tuple[Any, str]:
    sources, targets = pair = feature_pair(layer, x)
    if targets is None or (edge_attr is not None and layer.lin_edge is None):
        raise Unsupported("it lacks the targets' features, or edge_dim")
    graph = _graph(layer, pair, edge_index, edge_attr, None, bool(return_attention_weights))
    residual = None if layer.res is None else applied(layer.res, targets)
    shared = layer.share_weights and isinstance(x, Tensor)
    projected = both_ends(sources, [layer.lin_l], targets, [] if shared else [layer.lin_r])
    value, query = _heads(layer, projected[0]), _heads(layer, projected[-1])
    tensors = {"value": value, "query": query, "vector": layer.att[0]}
    if graph.edge_attr is not None:
        tensors["edge"] = _heads(layer, layer.lin_edge(graph.edge_attr.view(len(graph.edge_attr), -1)))
    dtype = promoted(*tensors.values())
    tensors["slope"] = for_each_head(layer.negative_slope, value)
    out, _, weights = _attend(layer, graph, tensors, dtype, bool(return_attention_weights))
    out = _joined(layer, out, residual, layer.bias)
    return (out, (graph.edge_index, weights)) if return_attention_weights else out, _method(layer)


def transformer(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> tuple[Any, str]:
    sources, targets = pair = feature_pair(layer, x)
    if targets is None or (edge_attr is None) != (layer.lin_edge is None):
        raise Unsupported("it lacks the targets' features, or only one of edge_attr and edge_dim is given")
    if layer.flow != "source_to_target" and sources is not targets:
        raise Unsupported("flow='target_to_source' on a bipartite graph")
    graph = _graph(layer, pair, edge_index, edge_attr, None, isinstance(return_attention_weights, bool))
    early = (
        [layer.lin_skip] if layer.root_weight and is_plain_linear(layer.lin_skip) else []
    )  # others may draw
    projected = both_ends(targets, [*early, layer.lin_query], sources, [layer.lin_key, layer.lin_value])
    tensors = {name: _heads(layer, projected[at - 3]) for at, name in enumerate(("query", "key", "value"))}
    if edge_attr is not None:
        tensors["edge"] = layer.lin_edge(edge_attr).view(-1, layer.heads, layer.out_channels)
    dtype, returned = promoted(*tensors.values()), isinstance(return_attention_weights, bool)
    tensors["scale"] = for_each_head(1 / math.sqrt(layer.out_channels), tensors["query"])
    out, weights, _ = _attend(layer, graph, tensors, dtype, returned)
    skip = projected[0] if early else layer.lin_skip(targets) if layer.root_weight else None
    if skip is None or layer.lin_beta is None:
        out = _joined(layer, out, skip)
    else:
        out = _joined(layer, out)
        beta = layer.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
        out = beta * skip + (1 - beta) * out
    return (out, (edge_index, weights)) if returned else out, _method(layer)


FAST_PATHS: dict[Any, Callable[..., tuple[Any, str]]] = {
    GATConv: gat,
    GATv2Conv: gat_v2,
    TransformerConv: transformer,
}
