"""The self loops and normalisation of GCNConv and its kin, and ChebConv's Laplacian, kept across steps."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import get_laplacian

from edgefuse.graph.matrices import is_sparse_tensor
from edgefuse.graph.memo import Memo
from edgefuse.graph.topology import Topology
from edgefuse.ops.aggregate import Adjacency
from edgefuse.pyg import replacements
from edgefuse.pyg.blocks.adjacency import (
    adjacency_of,
    can_remember,
    topology_for,
    validated,
    weights_key,
    with_weights,
)
from edgefuse.pyg.blocks.edges import Edges, for_layer, is_sparse
from edgefuse.pyg.preconditions import FeatureInfo, Unsupported, is_stock_method
from edgefuse.runtime.executors import varies
from edgefuse.runtime.topologies import memo_of


def gcn_adjacency(layer: Any, x: FeatureInfo, edge_index: Any, edge_weight: Any) -> Adjacency:
    """What the layer sums over. It follows the layer's `normalize`, `improved`, `add_self_loops` and `cached`."""
    improved = getattr(layer, "improved", False)
    adds_loops = getattr(layer, "add_self_loops", False)
    nodes = x.shape[-2]
    dtype = x.dtype

    def edges_of(graph: Any, weight: Any) -> Edges:
        return for_layer(layer, graph, weight, x, None, weighted=True)

    def by_stock() -> tuple[Any, Any]:
        if x.device.type != "cpu":  # there a bad index would end the process's use of the device
            topology_for(edges_of(edge_index, edge_weight))
        result = gcn_norm(edge_index, edge_weight, nodes, improved, adds_loops, layer.flow, dtype)
        return (result, edge_weight) if is_sparse_tensor(edge_index) else result

    if not getattr(layer, "normalize", True):
        return adjacency_of(edges_of(edge_index, edge_weight), dtype)
    # `cached=True` lives in the layer as in stock, so that it survives copying, pickling and `unpatch`.
    keeps = getattr(layer, "cached", False)
    if is_sparse_tensor(edge_index):
        if keeps and layer._cached_adj_t is None:
            layer._cached_adj_t = by_stock()[0]
        cached = None if layer._cached_adj_t is None else (layer._cached_adj_t, edge_weight)
    elif isinstance(edge_index, Tensor):
        if keeps and layer._cached_edge_index is None:
            layer._cached_edge_index = by_stock()
        cached = getattr(layer, "_cached_edge_index", None)
    else:
        raise Unsupported(f"edge_index is {type(edge_index).__name__}")
    if cached is not None:
        return adjacency_of(edges_of(*cached), dtype)

    given = None if _stock_sees_more(layer, edge_index) else edges_of(edge_index, edge_weight)
    if given is None or not _has_fixed_weights(given, edge_weight):
        return adjacency_of(edges_of(*by_stock()), dtype)
    memo = memo_of(given.matrix) if can_remember(given) else None
    if given.matrix.values is None and given.reductions == ["sum"] and not is_sparse(edge_index):
        # One scale a node replaces the weights. Stock ignores `improved` here: it makes them after adding the loops.
        return Adjacency(topology_for(given, nodes if adds_loops else None, memo), scale=dtype, dtype=dtype)
    if memo is None:
        return adjacency_of(edges_of(*by_stock()), dtype)
    structure = ("gcn", adds_loops, is_sparse(edge_index), is_sparse_tensor(edge_index))

    def normalised() -> Edges:
        if is_sparse(edge_index):
            validated(given, given.matrix.topology)  # before stock's code follows the indices
        return edges_of(*by_stock())

    return _remembered(memo, structure, (improved, weights_key(given)), normalised, dtype)


def negated_laplacian(
    layer: Any, x: FeatureInfo, edge_index: Any, edge_weight: Any, batch: Any, lambda_max: Any
) -> Adjacency:
    """Minus what ChebConv sums over. With the default options, none of these weights is negative."""

    def edges_of(graph: Any, weight: Any) -> Edges:
        return for_layer(layer, graph, weight, x, None, weighted=True)

    def by_stock() -> Edges:
        if x.device.type != "cpu":  # there a bad index would end the process's use of the device
            topology_for(given)
        graph, weight = layer.__norm__(
            edge_index, x.shape[-2], edge_weight, layer.normalization, lambda_max, dtype=x.dtype, batch=batch
        )
        return edges_of(graph, -weight)

    if not is_stock_method(layer, "__norm__"):
        raise Unsupported("its __norm__ method was replaced")
    given = edges_of(edge_index, edge_weight)
    is_fixed = (lambda_max is None or type(lambda_max) in (int, float)) and _has_fixed_weights(
        given, edge_weight
    )
    if not (is_fixed and can_remember(given)):
        return adjacency_of(by_stock(), x.dtype)
    options = (layer.normalization, lambda_max, replacements.called_by(get_laplacian), weights_key(given))
    return _remembered(memo_of(given.matrix), ("laplacian", layer.flow), options, by_stock, x.dtype)


def _remembered(
    memo: Memo, structure: Hashable, options: Hashable, derive: Callable[[], Edges], dtype: torch.dtype
) -> Adjacency:
    """Of the edges that `derive` gives. `structure` stands for their indices, and with `options` for their weights."""

    def build() -> Adjacency:
        edges = derive()
        topology: Topology = memo.once(structure, lambda: validated(edges, edges.matrix.topology))
        return with_weights(edges, topology, dtype)

    return memo.recent((structure, options, dtype), build)


def _stock_sees_more(layer: Any, edge_index: Any) -> bool:
    """Whether stock's normalisation tells apart sparse matrices that the layer's `propagate` would not."""
    is_torch_coo = isinstance(edge_index, Tensor) and edge_index.layout == torch.sparse_coo
    return (is_sparse(edge_index) and not layer.fuse) or (is_torch_coo and not edge_index.is_coalesced())


def _has_fixed_weights(edges: Edges, edge_weight: Any) -> bool:
    """Stock's normalisation, unlike its message, also depends on the weights' own shape and type."""
    values = edges.matrix.values
    if values is None or not isinstance(edge_weight, Tensor):
        return values is None or not varies(values)
    return not varies(values) and (edge_weight.shape, edge_weight.dtype) == (values.shape, values.dtype)
