"""METIS, where the `metis` extra is installed."""

import importlib.util

import numpy as np
import scipy.sparse


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def by_metis(
    adjacency: scipy.sparse.csr_array,
    node_weights: np.ndarray,
    parts: int,
    recursive: bool = False,
    edge_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Each node's part. `adjacency` must be symmetric and without loops, and `edge_weights` positive integers."""
    import pymetis

    index = pymetis.zero_copy_dtype()
    weights = np.maximum(node_weights // (1 + int(node_weights.sum()) // 2**30), 1).astype(index)
    graph = pymetis.CSRAdjacency(adjacency.indptr.astype(index), adjacency.indices.astype(index))
    if edge_weights is not None:
        edge_weights = edge_weights.astype(index)
    found = pymetis.part_graph(parts, graph, vweights=weights, eweights=edge_weights, recursive=recursive)
    return np.asarray(found[1])
