"""What PyG's loaders need beyond a working `SparseTensor`. `sparse_tensors.py` installs it."""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch_geometric.loader import (
    GraphSAINTEdgeSampler,
    GraphSAINTRandomWalkSampler,
    NeighborSampler,
    shadow,
    utils,
)

from edgefuse.core.overrides import override
from edgefuse.extensions.sparse.adjacency import AdjacencyTensor
from edgefuse.extensions.sparse.samplers import walk_graph


def install(undo: ExitStack) -> None:
    override(undo, shadow, "WITH_TORCH_SPARSE", True)  # that module's own copy, which nothing else reads
    override(undo, NeighborSampler, "__init__", _taking_adjacency(NeighborSampler.__init__))
    override(undo, utils, "filter_edge_store_", _filtering_adjacency(utils.filter_edge_store_))
    override(undo, GraphSAINTEdgeSampler, "_sample_nodes", _ends_of_random_edges)
    _prepare_after_init(undo, GraphSAINTEdgeSampler, _cumulative_weights)
    _prepare_after_init(undo, GraphSAINTRandomWalkSampler, lambda sampler: walk_graph(sampler.adj))


def _taking_adjacency(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(self: Any, edge_index: Any, *args: Any, **kwargs: Any) -> None:
        is_adjacency = isinstance(edge_index, AdjacencyTensor)
        stock(self, edge_index.as_sparse_tensor() if is_adjacency else edge_index, *args, **kwargs)

    return __init__


def _filtering_adjacency(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def filter_edge_store_(store: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(store.get("adj_t"), AdjacencyTensor):
            store = copy.copy(store)
            store.adj_t = store.adj_t.as_sparse_tensor()
        stock(store, *args, **kwargs)

    return filter_edge_store_


def _prepare_after_init(undo: ExitStack, kind: Any, prepare: Callable[[Any], object]) -> None:
    """Work on the whole graph is done once, so that forked workers do not repeat it in every epoch."""
    stock = kind.__init__

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self.adj.storage.rowptr()
        prepare(self)

    override(undo, kind, "__init__", __init__)


def _cumulative_weights(sampler: Any) -> Tensor:
    """An edge weighs its source's in-degree plus its target's out-degree, as in PyG."""
    storage = sampler.adj.storage
    if "edge weights" not in storage.prepared:
        weights = storage.colcount()[storage.row()] + storage.rowcount()[storage.col()]
        storage.prepared["edge weights"] = (weights if weights.any() else weights + 1).cumsum(0)
    return storage.prepared["edge weights"]


def _ends_of_random_edges(self: Any, batch_size: int) -> Tensor:
    """Stock draws from the same distribution, but by a random number for every edge and every draw."""
    cumulative = _cumulative_weights(self)
    row, col, _ = self.adj.coo()
    if not len(cumulative):
        raise ValueError("GraphSAINTEdgeSampler needs a graph with at least one edge")
    draws = (torch.rand(batch_size, 1, dtype=torch.float64) * cumulative[-1]).long()
    edges = torch.searchsorted(cumulative, draws, right=True)
    return torch.cat([col[edges], row[edges]], -1)
