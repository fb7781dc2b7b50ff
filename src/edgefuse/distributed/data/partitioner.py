"""Partitions a graph into pieces of equal work with few edges between them, for `pieces.labels_for`.

Neighbouring pieces get close numbers, so any run of pieces is a good part too. Without METIS, label propagation
coarsens the graph level by level, the coarsest is bisected by its spectrum, and label propagation refines the cut.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.csgraph

from edgefuse.graph.partitioning.label_propagation import Matrix, propagated
from edgefuse.graph.partitioning.metis import by_metis

_MAX_COARSEST_NODES = 600
_NODES_PER_PIECE = 6  # in the coarsest graph
_MAX_IMBALANCE = 1.03
_COARSENING_ROUNDS, _REFINEMENT_ROUNDS = 3, 4
_MAX_GROWTH = 64  # of a cluster's weight in one level
_MAX_SPECTRAL_NODES = 1500


def cut(sources: np.ndarray, targets: np.ndarray, work: np.ndarray, pieces: int, metis: bool) -> np.ndarray:
    """Each node's piece. The ends must be valid indices into `work`."""
    nodes = len(work)
    if pieces == 1 or nodes <= pieces:
        return np.arange(nodes) * pieces // max(nodes, 1)
    links = Matrix(((sources != targets).astype(np.float32), (targets, sources)), shape=(nodes, nodes))
    links = links + links.T
    links.eliminate_zeros()
    labels = by_metis(links, work, pieces) if metis and links.nnz else _by_levels(links, work, pieces)
    between, weights = _contracted(links, work, labels, pieces)
    return np.argsort(_ordered(between, weights))[labels]


def _by_levels(links: Matrix, work: np.ndarray, pieces: int) -> np.ndarray:
    levels = []
    share = work.sum() / pieces
    limit = float(work.mean())  # on a cluster's weight
    while len(work) > max(_MAX_COARSEST_NODES, _NODES_PER_PIECE * pieces):
        most = min(share / _NODES_PER_PIECE, work.sum() / _MAX_COARSEST_NODES * 2)
        limit = min(limit * (_MAX_GROWTH if links.nnz > 16 * len(work) else 4), most)
        merged = propagated(links, work, np.arange(len(work)), len(work), limit, _COARSENING_ROUNDS)
        alone = np.flatnonzero(np.diff(links.indptr) == 0)
        groups = (np.cumsum(work[alone]) // limit).astype(np.int64)
        merged[alone] = alone[np.searchsorted(groups, groups)]
        kept, merged = np.unique(merged, return_inverse=True)
        if len(kept) > 0.9 * len(work) and limit >= most:
            break
        levels.append((links, work, merged))
        links, work = _contracted(links, work, merged, len(kept))
    order = _ordered(links, work)
    labels = np.empty(len(work), np.int64)
    labels[order] = np.minimum((np.cumsum(work[order]) - work[order] / 2) // share, pieces - 1)
    for links, work, merged in [(links, work, np.arange(len(work))), *reversed(levels)]:  # noqa: B020
        labels = propagated(links, work, labels[merged], pieces, share * _MAX_IMBALANCE, _REFINEMENT_ROUNDS)
    return labels


def _contracted(links: Matrix, work: np.ndarray, labels: np.ndarray, count: int) -> tuple[Matrix, np.ndarray]:
    nodes = len(work)
    members = Matrix((np.ones(nodes, np.float32), (labels, np.arange(nodes))), shape=(count, nodes))
    columns = labels.astype(links.indices.dtype)[links.indices]
    relabelled = Matrix((links.data, columns, links.indptr), (nodes, count))
    coarse = members @ relabelled
    coarse = Matrix(coarse - scipy.sparse.diags_array(coarse.diagonal(), dtype=np.float32))
    coarse.eliminate_zeros()
    return coarse, np.bincount(labels, work, count).astype(np.int64)


def _ordered(links: Matrix, work: np.ndarray) -> np.ndarray:
    """Orders the nodes by recursive bisection along the Fiedler vector."""
    if len(work) <= 2:
        return np.arange(len(work))
    if len(work) > _MAX_SPECTRAL_NODES:
        order = scipy.sparse.csgraph.reverse_cuthill_mckee(
            scipy.sparse.csr_matrix(links), symmetric_mode=True
        )
    else:
        mass = np.maximum(work, 1) / np.maximum(work, 1).sum()
        dense = links.toarray().astype(np.float64)
        dense += np.outer(mass, mass) * (1 + dense.sum()) * 1e-3  # which joins the components
        scale = mass**-0.5
        laplacian = (np.diag(dense.sum(1)) - dense) * np.outer(scale, scale)
        fiedler = scipy.linalg.eigh(laplacian, subset_by_index=(1, 1))[1][:, 0]
        order = np.argsort(fiedler * scale, kind="stable")
    before = np.cumsum(work[order]) - work[order] / 2
    middle = min(max(int(np.searchsorted(before, work.sum() / 2)), 1), len(work) - 1)
    halves = np.split(order, [middle])
    return np.concatenate([half[_ordered(links[half][:, half], work[half])] for half in halves])
