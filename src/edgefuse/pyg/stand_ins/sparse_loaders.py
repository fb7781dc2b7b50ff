"""What PyG's loaders need beyond a working `SparseTensor`. `sparse_tensors.py` installs it."""

import copy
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

from edgefuse.core.overrides import override, wrap
from edgefuse.extensions.sparse.adjacency import AdjacencyTensor
from edgefuse.extensions.sparse.samplers import walk_graph


def install(undo: ExitStack) -> None:
    override(undo, shadow, "WITH_TORCH_SPARSE", True)  # that module's own copy, which nothing else reads
    wrap(undo, NeighborSampler, "__init__", _construct_neighbor_sampler)
    wrap(undo, utils, "filter_edge_store_", _filter_edge_store)
    override(undo, GraphSAINTEdgeSampler, "_sample_nodes", _ends_of_random_edges)
    wrap(undo, GraphSAINTEdgeSampler, "__init__", _construct_edge_sampler)
    wrap(undo, GraphSAINTRandomWalkSampler, "__init__", _construct_walk_sampler)


def _construct_neighbor_sampler(
    stock: Any, loader: Any, /, edge_index: Any, *args: Any, **kwargs: Any
) -> None:
    is_adjacency = isinstance(edge_index, AdjacencyTensor)
    stock(loader, edge_index.as_sparse_tensor() if is_adjacency else edge_index, *args, **kwargs)


def _filter_edge_store(stock: Any, /, store: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(store.get("adj_t"), AdjacencyTensor):
        store = copy.copy(store)
        store.adj_t = store.adj_t.as_sparse_tensor()
    stock(store, *args, **kwargs)


def _construct_edge_sampler(stock: Any, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    """Here and below, work on the whole graph is done once, so that forked workers do not repeat it in every epoch."""
    stock(sampler, *args, **kwargs)
    sampler.adj.storage.rowptr()
    _cumulative_weights(sampler)


def _construct_walk_sampler(stock: Any, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(sampler, *args, **kwargs)
    walk_graph(sampler.adj)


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
