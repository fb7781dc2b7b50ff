"""`partition`, which serves PyG's ClusterData and `SparseTensor.partition`."""

from typing import Any

import numpy as np
import scipy.sparse.csgraph
import torch
from torch import Tensor

from edgefuse.core.errors import CompileError, warn_once
from edgefuse.graph.indices import as_array, as_count, as_integers, checked_copy, index_dtype
from edgefuse.graph.partitioning.bisection import by_bisection
from edgefuse.graph.partitioning.label_propagation import Matrix
from edgefuse.graph.partitioning.metis import by_metis, has_metis

_TOTAL_WEIGHT = 2**29  # to which fractions are scaled; sums then fit METIS's integers


def partition(
    sources: Tensor,
    targets: Tensor,
    num_nodes: int,
    num_parts: int,
    recursive: bool = False,
    edge_weight: Tensor | None = None,
    node_weight: Tensor | None = None,
    metis: bool | None = None,
) -> Tensor:
    """Each node's part, on the device of `sources`: parts of equal weight, with few edges between them.

    Directions and self-loops are ignored. The result depends on no seed and no thread count. `metis` defaults to
    whether pymetis is installed, and `recursive` chooses between METIS's two methods. Without METIS and node
    weights, every part is within 3%, or one node, of the mean size.
    """
    num_nodes = as_count(num_nodes, "num_nodes")
    num_parts = as_count(num_parts, "num_parts")
    if num_parts < 1:
        raise ValueError(f"num_parts must be at least 1, but is {num_parts}")
    if metis and not has_metis():
        raise ImportError("METIS needs pymetis; install edgefuse[metis], or pass metis=False")
    adjacency = _undirected(sources, targets, num_nodes, edge_weight)
    node_weights = np.ones(num_nodes, np.int64)
    if node_weight is not None:
        node_weights = _as_whole_numbers(_weights(node_weight, num_nodes, "node"))
    if num_parts == 1 or num_nodes <= num_parts:
        labels = np.arange(num_nodes) % num_parts
    elif (has_metis() if metis is None else metis) and adjacency.nnz:
        is_uniform = adjacency.data.min() == adjacency.data.max()
        edge_weights = None if is_uniform else _as_whole_numbers(adjacency.data)
        labels = by_metis(adjacency, node_weights, num_parts, recursive, edge_weights)
    else:
        try:
            labels = by_bisection(adjacency, node_weights, num_parts)
        except CompileError as error:
            warn_once("partition", f"parts follow a breadth-first order and cut more edges, as {error}")
            labels = _by_breadth(adjacency, node_weights, num_parts)
    return torch.from_numpy(labels.astype(np.int64)).to(sources.device)


def _undirected(sources: Any, targets: Any, nodes: int, edge_weight: Tensor | None) -> Matrix:
    sources = as_integers(sources, "sources")
    targets = as_integers(targets, "targets")
    if sources.ndim != 1 or sources.shape != targets.shape:
        raise ValueError(
            f"expected two vectors of one length, but got shapes {sources.shape} and {targets.shape}"
        )
    index = index_dtype(nodes, 2 * len(sources))
    ends = checked_copy(sources, nodes, "source", index), checked_copy(targets, nodes, "target", index)
    entries = (ends[0] != ends[1]).astype(np.float32)
    if edge_weight is not None:
        weights = _weights(edge_weight, len(entries), "edge")
        entries *= weights / (weights.max(initial=0) or 1)
    adjacency = Matrix((entries, ends), shape=(nodes, nodes))
    del ends, entries
    adjacency = adjacency + adjacency.T
    adjacency.eliminate_zeros()
    return adjacency


def _weights(given: Tensor, count: int, role: str) -> np.ndarray:
    weights = as_array(given.detach().cpu().double()).ravel()
    if len(weights) != count:
        raise ValueError(f"there are {len(weights)} {role} weights for {count} {role}s")
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"{role} {bad[0]} has weight {weights[bad[0]]}, but weights must be finite and not negative"
        )
    return weights


def _as_whole_numbers(weights: np.ndarray) -> np.ndarray:
    """Positive integers in about the same proportions."""
    total = weights.sum(dtype=np.float64)
    if total > _TOTAL_WEIGHT or (weights != np.rint(weights)).any():
        weights = np.rint(weights * (_TOTAL_WEIGHT / total))
    return np.maximum(weights, 1).astype(np.int64)


def _by_breadth(adjacency: Matrix, node_weights: np.ndarray, parts: int) -> np.ndarray:
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(
        scipy.sparse.csr_matrix(adjacency), symmetric_mode=True
    )
    labels = np.empty(len(node_weights), np.int64)
    labels[order] = (np.cumsum(node_weights[order]) - node_weights[order]) * parts // node_weights.sum()
    return labels
