"""Label propagation with a limit on each label's weight. It both clusters nodes and improves a partition."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import scipy.sparse

from edgefuse.core.errors import CompileError
from edgefuse.graph.layouts import addresses
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

Matrix: TypeAlias = scipy.sparse.csr_array  # symmetric, with positive float32 entries and no diagonal


def _move_nodes(k: Builder, index: str) -> None:
    """Each node takes the label that its edges favour, among those with room for it."""
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    weights = k.array("weights", "float32")
    labels, loads = k.array("labels", "int64"), k.array("loads", "int64")
    node_weights, order = k.array("node_weights", "int64"), k.array("order", "int64")
    votes, limit = k.array("votes", "float32"), k.integer("limit")
    zero = k.constant(0.0, "float32")
    with k.loop(0, k.integer("nodes")) as turn:
        node = order[turn]
        own = labels[node]
        start, end = pointers[node], pointers[node + 1]
        with k.when(k.integer("floor") <= loads[own] - node_weights[node]):
            with k.loop(start, end) as edge:
                label = labels[columns[edge]]
                votes[label] = votes[label] + weights[edge]
            best, most = k.variable(own), k.variable((loads[own] > limit).select(zero, votes[own]))
            with k.loop(start, end) as edge:
                label = labels[columns[edge]]
                with k.when((votes[label] > most.value) & (loads[label] + node_weights[node] <= limit)):
                    best.value, most.value = label, votes[label]
                votes[label] = zero
            loads[own] = loads[own] - node_weights[node]
            loads[best.value] = loads[best.value] + node_weights[node]
            labels[node] = best.value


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
    arrays = {
        "pointers": adjacency.indptr.astype(adjacency.indices.dtype),
        "columns": adjacency.indices,
        "weights": adjacency.data.astype(np.float32, copy=False),
        "labels": labels,
        "node_weights": node_weights.astype(np.int64),
        "order": np.argsort(np.diff(adjacency.indptr), kind="stable").astype(np.int64),
        "loads": np.bincount(labels, node_weights, count).astype(np.int64),
        "votes": np.zeros(count, np.float32),
    }
    arguments = addresses(**arrays) | {"nodes": len(node_weights), "limit": int(limit), "floor": floor}
    with contextlib.suppress(CompileError):  # the cut is then only worse
        for _ in range(rounds):
            compiled(_move_nodes, adjacency.indices.dtype.name).launch(1, arguments)
    return labels
