"""The self loops and symmetric normalisation of GCNConv and its kin, kept across steps."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from edgefuse.graph.matrices import is_sparse_tensor
from edgefuse.graph.memo import Memo
from edgefuse.ops.aggregate import Adjacency
from edgefuse.pyg import recognition
from edgefuse.pyg.edges import Edges, for_layer, is_sparse
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime.torch_state import is_sharded, varies


def normalised(layer: Any, x: Tensor, edge_index: Any, edge_weight: Any) -> Adjacency:
    improved, loops, keeps = (
        getattr(layer, name, False) for name in ("improved", "add_self_loops", "cached")
    )

    def edges_of(graph: Any, weight: Any) -> Edges:
        return for_layer(layer, graph, weight, (x, x), None, weighted=True)

    def stock() -> tuple[Any, Any]:
        if not x.is_cpu:  # there a bad index would end the process's use of the device
            recognition.looped(edges_of(edge_index, edge_weight), None)
        flags = (improved, loops, layer.flow)
        result = gcn_norm(edge_index, edge_weight, x.shape[-2], *flags, x.dtype)
        return (result, edge_weight) if is_sparse_tensor(edge_index) else result

    # `cached=True` lives in the layer as in stock, so that it survives copying, pickling and `unpatch`.
    if is_sparse_tensor(edge_index):
        if keeps and layer._cached_adj_t is None:
            layer._cached_adj_t = stock()[0]
        cached = None if layer._cached_adj_t is None else (layer._cached_adj_t, edge_weight)
    elif isinstance(edge_index, Tensor):
        if keeps and layer._cached_edge_index is None:
            layer._cached_edge_index = stock()
        cached = getattr(layer, "_cached_edge_index", None)
    else:
        raise Unsupported(f"edge_index is {type(edge_index).__name__}")
    if cached is not None:
        return recognition.adjacency_of(edges_of(*cached), x)

    is_torch_coo = isinstance(edge_index, Tensor) and edge_index.layout == torch.sparse_coo
    if (is_sparse(edge_index) and not layer.fuse) or (is_torch_coo and not edge_index.is_coalesced()):
        # Stock's normalisation sees more of these than `given` would.
        return recognition.adjacency_of(edges_of(*stock()), x)
    given = edges_of(edge_index, edge_weight)
    values = given.matrix.values
    if values is not None and (varies(values) or not _is_as_given(values, edge_weight)):
        return recognition.adjacency_of(edges_of(*stock()), x)

    def without_weights(memo: Memo | None = None) -> Adjacency:
        # Stock ignores `improved` here: it makes the weights only after adding the loops.
        topology = recognition.looped(given, x.shape[-2] if loops else None, memo)
        return Adjacency(topology, scale=x.dtype, dtype=x.dtype)

    factors = values is None and given.reductions == ["sum"] and not is_sparse(edge_index)
    if torch.compiler.is_compiling() or is_sharded(edge_index):
        return without_weights() if factors else recognition.adjacency_of(edges_of(*stock()), x)
    memo = recognition.memo_of(given)
    structure = ("gcn", loops, is_sparse(edge_index), is_sparse_tensor(edge_index))

    def with_weights() -> Adjacency:
        if is_sparse(edge_index):
            recognition.validated(given, given.matrix.topology)  # before stock's code follows them
        edges = edges_of(*stock())
        topology = memo.once(structure, lambda: recognition.validated(edges, edges.matrix.topology))
        return recognition.prepared(edges, topology, x)

    key = (structure, improved, recognition.values_key(given), x.dtype)
    return without_weights(memo) if factors else memo.recent(key, with_weights)


def _is_as_given(values: Tensor, edge_weight: Any) -> bool:
    """Stock's normalisation, unlike its message, depends on the weights' own shape and type."""
    return not isinstance(edge_weight, Tensor) or (edge_weight.shape, edge_weight.dtype) == (
        values.shape,
        values.dtype,
    )
