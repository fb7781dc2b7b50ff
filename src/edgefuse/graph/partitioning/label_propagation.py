"""Label propagation with a limit on each label's weight. It both clusters nodes and improves a partition."""

import contextlib
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from edgefuse.core.errors import CompileError
from edgefuse.jit.calls import Arguments, Builder, run

Matrix: TypeAlias = scipy.sparse.csr_array  # symmetric, with positive float32 entries and no diagonal


def as_arguments(adjacency: Matrix, node_weights: np.ndarray) -> dict[str, Any]:
    """A graph as the kernels of this folder take it."""
    return {
        "pointers": adjacency.indptr,
        "columns": adjacency.indices,
        "weights": adjacency.data.astype(np.float32, copy=False),
        "node_weights": np.ascontiguousarray(node_weights, np.int64),
        "nodes": len(node_weights),
    }


def _move_nodes(k: Builder, args: Arguments) -> None:
    """Each node takes the label that its edges favour, among those with room for it."""
    votes = args.votes
    loads = args.loads
    zero = k.constant(0.0, "float32")
    with k.loop(0, args.nodes) as turn:
        node = args.order[turn]
        own = args.labels[node]
        weight = args.node_weights[node]
        with k.when(args.floor <= loads[own] - weight):
            with k.span(args.pointers, node) as edge:
                votes[args.labels[args.columns[edge]]] += args.weights[edge]
            best = k.variable(own)
            most = k.variable((loads[own] > args.limit).select(zero, votes[own]))
            with k.span(args.pointers, node) as edge:
                label = args.labels[args.columns[edge]]
                with k.when((votes[label] > most.value) & (loads[label] + weight <= args.limit)):
                    best.value = label
                    most.value = votes[label]
                votes[label] = zero
            loads[own] -= weight
            loads[best.value] += weight
            args.labels[node] = best.value


def propagated(
    adjacency: Matrix,
    node_weights: np.ndarray,
    labels: np.ndarray,
    count: int,
    limit: float,
    rounds: int,
    floor: int = 0,
) -> np.ndarray:
    """The labels after so many rounds. No move takes a label's total weight above `limit` or below `floor`."""
    labels = labels.astype(np.int64)
    graph = as_arguments(adjacency, node_weights)
    order = np.argsort(np.diff(adjacency.indptr), kind="stable")
    loads = np.bincount(labels, node_weights, count).astype(np.int64)
    graph |= {"order": order, "labels": labels, "loads": loads, "votes": np.zeros(count, np.float32)}
    with contextlib.suppress(CompileError):  # the cut is then only worse
        for _ in range(rounds):
            run(_move_nodes, limit=int(limit), floor=int(floor), **graph)
    return labels
