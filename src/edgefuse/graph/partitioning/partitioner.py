"""Partitions a graph into pieces of equal work with few edges between them, for sharded jobs and plans.

Neighbouring pieces get close numbers, so any run of pieces is a good part too. Without METIS, the graph is coarsened
once for all pieces, the coarsest level is bisected recursively, and label propagation refines the cut at each level.
"""

import contextlib

import numpy as np
import torch

from edgefuse.core.errors import CompileError
from edgefuse.graph.partitioning.bisection import IMBALANCE, by_bisection
from edgefuse.graph.partitioning.coarsening import Blocks, coarsened, regrouped
from edgefuse.graph.partitioning.label_propagation import Matrix, propagated
from edgefuse.graph.partitioning.metis import by_metis
from edgefuse.graph.partitioning.parts import partition

_REFINEMENT_ROUNDS = 4


def cut(sources: np.ndarray, targets: np.ndarray, work: np.ndarray, pieces: int, metis: bool) -> np.ndarray:
    """Each node's piece. The ends must be valid indices into `work`."""
    nodes = len(work)
    if pieces == 1 or nodes <= pieces:
        return np.arange(nodes) * pieces // max(nodes, 1)
    links = Matrix(((sources != targets).astype(np.float32), (targets, sources)), shape=(nodes, nodes))
    links = links + links.T
    links.eliminate_zeros()
    graph = Blocks(links, work, np.zeros(nodes, np.int64), pieces)  # the count sets the coarsest level's size
    if metis and links.nnz:
        return _renumbered(graph, by_metis(links, work, pieces))
    try:
        return _by_levels(graph, pieces)
    except CompileError:  # `partition` then warns, and needs no kernels
        ends = torch.from_numpy(sources), torch.from_numpy(targets)
        return partition(*ends, nodes, pieces, node_weight=torch.from_numpy(work), metis=False).numpy()


def _by_levels(graph: Blocks, pieces: int) -> np.ndarray:
    levels, merges = coarsened(graph)
    heaviest = graph.node_weights.sum() / pieces * (1 + IMBALANCE)
    coarsest = levels.pop()
    labels = by_bisection(coarsest.adjacency, coarsest.node_weights, pieces)
    for level in reversed(levels):
        labels = labels[merges.pop()]
        labels = propagated(level.adjacency, level.node_weights, labels, pieces, heaviest, _REFINEMENT_ROUNDS)
    return labels


def _renumbered(graph: Blocks, labels: np.ndarray) -> np.ndarray:
    """Numbers the pieces as a recursive bisection of the graph between them would."""
    with contextlib.suppress(CompileError):  # runs of pieces then only cut more edges
        between = regrouped(graph, labels, np.zeros(graph.count, np.int64), 1).adjacency
        places = by_bisection(between, np.ones(graph.count, np.int64), graph.count)
        labels = np.argsort(np.argsort(places))[labels]
    return labels
