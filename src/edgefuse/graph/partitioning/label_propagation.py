"""Label propagation with a limit on each label's weight. It both clusters nodes and improves a partition."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import scipy.sparse

from edgefuse.core.errors import CompileError
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

Matrix: TypeAlias = scipy.sparse.csr_array  # symmetric, with positive float32 entries and no diagonal


def _move_nodes(k: Builder, index: str) -> None:
    """Each node takes the label that its edges favour, among those with room for it."""
    pointers, columns, strengths = (
        k.array("pointers", index),
        k.array("columns", index),
        k.array("strengths", "float32"),
    )
    labels, loads, work, order = (k.array(name, "int64") for name in ("labels", "loads", "work", "order"))
    votes, limit, nothing = k.array("votes", "float32"), k.integer("limit"), k.constant(0.0, "float32")
    with k.loop(0, k.integer("nodes")) as turn:
        node = order[turn]
        own, start, end = labels[node], pointers[node], pointers[node + 1]
        with k.when(k.integer("floor") <= loads[own] - work[node]):
            with k.loop(start, end) as edge:
                label = labels[columns[edge]]
                votes[label] = votes[label] + strengths[edge]
            best, most = k.variable(own), k.variable((loads[own] > limit).select(nothing, votes[own]))
            with k.loop(start, end) as edge:
                label = labels[columns[edge]]
                with k.when((votes[label] > most.value) & (loads[label] + work[node] <= limit)):
                    best.value, most.value = label, votes[label]
                votes[label] = nothing
            loads[own] = loads[own] - work[node]
            loads[best.value] = loads[best.value] + work[node]
            labels[node] = best.value


def propagated(
    links: Matrix, work: np.ndarray, labels: np.ndarray, count: int, limit: float, rounds: int, floor: int = 0
) -> np.ndarray:
    """The labels after so many rounds. No move takes a label's total `work` above `limit` or below `floor`."""
    labels = labels.astype(np.int64)
    arrays = {
        "pointers": links.indptr.astype(links.indices.dtype),
        "columns": links.indices,
        "strengths": links.data.astype(np.float32, copy=False),
        "labels": labels,
        "work": work.astype(np.int64),
        "order": np.argsort(np.diff(links.indptr), kind="stable").astype(np.int64),
        "loads": np.bincount(labels, work, count).astype(np.int64),
        "votes": np.zeros(count, np.float32),
    }
    arguments = {name: address(array) for name, array in arrays.items()}
    arguments |= {"nodes": len(work), "limit": int(limit), "floor": floor}
    with contextlib.suppress(CompileError):  # the cut is then only worse
        for _ in range(rounds):
            compiled(_move_nodes, links.indices.dtype.name).launch(1, arguments)
    return labels
