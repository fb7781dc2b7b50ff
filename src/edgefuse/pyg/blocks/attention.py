"""What the attention layers share: their self loops, the fused softmax and sum, and the joining of heads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.utils import add_self_loops, remove_self_loops

from edgefuse.graph.topology import Topology
from edgefuse.ops.arguments import promoted
from edgefuse.ops.attention import attend
from edgefuse.ops.softmax import normalise
from edgefuse.pyg.blocks.adjacency import adjacency_of, topology_for
from edgefuse.pyg.blocks.edges import for_layer, is_sparse
from edgefuse.pyg.blocks.loop_features import with_loop_features
from edgefuse.pyg.preconditions import Features, Unsupported, check_features, is_autocast, is_untouched
from edgefuse.runtime import pooled
from edgefuse.runtime.executors import executor_for


class AttendedEdges(NamedTuple):
    """The edges that a layer attends over, self loops included."""

    topology: Topology
    edge_index: Any  # as stock returns it, if that was asked for
    edge_attr: Tensor | None


class Attended(NamedTuple):
    out: Tensor  # [targets, heads, width]
    weights: Tensor | None = None  # of the edges, if they were asked for
    dropped: Tensor | None = None  # the same after dropout


def attended_edges(
    layer: Any, x: Features, edge_index: Any, edge_attr: Any, size: Any, returns_weights: bool
) -> AttendedEdges:
    executor = executor_for(edge_index)
    given = [x.sources] if x.targets is None else [x.sources, x.targets]
    if is_sparse(edge_index) or any(part.dim() != 2 for part in given):
        raise Unsupported("its fast path takes an edge_index and features of two dimensions")
    if returns_weights and not executor.holds_all_rows:
        raise Unsupported("it returns the attention weights of a sharded graph")
    edges = for_layer(layer, edge_index, None, x.info, size, weighted=False)
    if edges.reductions != ["sum"]:
        raise Unsupported("its fast path only sums")
    if edge_attr is not None:
        check_features(edge_attr.unsqueeze(-1) if isinstance(edge_attr, Tensor) else edge_attr)
        if edge_attr.dim() > 2 or len(edge_attr) != len(edges.matrix.rows) or not len(edge_attr):
            raise Unsupported(f"edge_attr has shape {list(edge_attr.shape)}")
    if not getattr(layer, "add_self_loops", False):
        return AttendedEdges(adjacency_of(edges, x.sources.dtype).topology, edge_index, edge_attr)

    if size is not None and None in size:
        raise Unsupported("its size is incomplete")
    loops = min(size) if size is not None else min([len(part) for part in given])
    is_bipartite = edges.matrix.shape[0] != edges.matrix.shape[1]
    if loops > min(edges.matrix.shape) or (type(edge_index) is not Tensor and is_bipartite):
        raise Unsupported("the self loops do not fit the graph's size")
    # We add the loops ourselves, unless a tensor on the edges would then have an unknown length or order.
    has_edge_tensor = edge_attr is not None or returns_weights
    length_is_unknown = not executor.sees_values and (has_edge_tensor or (layer.dropout and layer.training))
    order_is_unknown = not executor.holds_all_rows and edge_attr is not None
    topology = None if length_is_unknown or order_is_unknown else topology_for(edges, loops)
    if topology is not None and edge_attr is not None and not returns_weights:
        looped = with_loop_features(layer, topology, loops, edge_index, edge_attr)
        if looped is not None:
            return AttendedEdges(topology, None, looped)
    if has_edge_tensor or topology is None:
        edge_index, edge_attr = remove_self_loops(edge_index, edge_attr)
        edge_index, edge_attr = add_self_loops(edge_index, edge_attr, layer.fill_value, loops)
    if topology is None:
        topology = topology_for(for_layer(layer, edge_index, None, x.info, size, weighted=False))
    return AttendedEdges(topology, edge_index, edge_attr)


def softmax_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """CUDA's autocast takes every exp in float32."""
    return torch.promote_types(dtype, torch.float32) if like.is_cuda and is_autocast(like) else dtype


def fused_attention(
    layer: Any, edges: AttendedEdges, tensors: dict[str, Tensor], dtype: torch.dtype, returns_weights: bool
) -> Attended:
    """`tensors` are named as `ops.attention` expects, and `dtype` is that of stock's scores."""
    topology = edges.topology
    value = tensors["value"]
    dtype = softmax_dtype(value, dtype)
    if returns_weights:
        scores = attend("scores", topology, tensors, torch.promote_types(dtype, torch.float32))
        weights = normalise(topology, scores).to(dtype)
        dropped = functional.dropout(weights, layer.dropout, layer.training)
        # Whoever asked for the weights may differentiate with respect to them, so the result is made from them.
        out = attend("sum", topology, {**tensors, "factor": dropped}, promoted(dropped, value))
        return Attended(out, weights, dropped)
    if layer.dropout and (layer.training or not 0 <= layer.dropout <= 1):
        ones = value.new_ones((topology.num_edges, layer.heads), dtype=dtype)
        in_place = (
            ones.is_cpu and not executor_for().records_ops
        )  # a GPU or a compiler would then draw otherwise
        tensors["factor"] = functional.dropout(ones, layer.dropout, layer.training, in_place)
    # Hooks and replaced modules may keep our operands and change them later. Otherwise nobody else has them.
    is_exposed = not all(map(is_untouched, layer.children()))
    return Attended(attend("whole", topology, tensors, torch.promote_types(dtype, value.dtype), is_exposed))


def split_heads(layer: Any, x: Tensor) -> Tensor:
    return x.view(len(x), layer.heads, layer.out_channels)


def joined_heads(layer: Any, out: Tensor, *offsets: Tensor | None) -> Tensor:
    """The heads joined, plus `offsets`. It is a new tensor, since backward needs `out` as it is."""
    joined = out.flatten(1) if layer.concat else out.mean(1)
    present = [offset for offset in offsets if offset is not None]
    for offset in present:
        joined = joined + offset if executor_for().records_ops else pooled.add(joined, offset)
    return joined.clone() if layer.concat and not present else joined


def method_of(layer: Any) -> str:
    return f"fused attention, {layer.heads} x {layer.out_channels}"
