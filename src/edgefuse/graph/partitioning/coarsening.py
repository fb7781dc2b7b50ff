"""The coarsening phase of multilevel bisection. A graph here is made of unconnected blocks, each to be bisected."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.layouts import addresses
from edgefuse.graph.partitioning.label_propagation import Matrix, propagated
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_COARSEST_NODES_PER_BLOCK = 64
_CLUSTERING_ROUNDS = 3
# How much heavier a cluster may get in one level. Small clusters of a dense graph would merge hardly any edges.
_SPARSE_GROWTH, _DENSE_GROWTH = 4, 64
_MIN_DENSE_DEGREE = 16


@dataclass(frozen=True)
class Blocks:
    adjacency: Matrix
    node_weights: np.ndarray
    block: np.ndarray  # each node's block, in ascending order
    count: int

    @property
    def starts(self) -> np.ndarray:
        """The first node of each block, then the number of nodes."""
        return np.searchsorted(self.block, np.arange(self.count + 1)).astype(np.int64)

    def arguments(self) -> dict[str, int]:
        matrix = self.adjacency
        return addresses(pointers=matrix.indptr, columns=matrix.indices, weights=matrix.data)


def _merge_rows(k: Builder, index: str) -> None:
    """A new row sums those of its members. It leaves out edges to itself and to other blocks."""
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    new_pointers, new_columns = k.array("new_pointers", index), k.array("new_columns", index)
    renamed, places = k.array("renamed", index), k.array("places", index)
    weights, new_weights = k.array("weights", "float32"), k.array("new_weights", "float32")
    members, first_member = k.array("members", "int64"), k.array("first_member", "int64")
    block, starts = k.array("block", "int64"), k.array("starts", "int64")
    filled = k.variable(k.constant(0))
    with k.loop(0, k.integer("rows")) as row:
        row_start = filled.value
        low, high = starts[block[row]], starts[block[row] + 1]
        with k.loop(first_member[row], first_member[row + 1]) as member:
            node = members[member]
            with k.loop(pointers[node], pointers[node + 1]) as edge:
                column = renamed[columns[edge]]
                with k.when((low <= column) & (column < high) & column.differs(row)):
                    is_new = places[column] < row_start
                    place = is_new.select(filled.value, places[column])
                    before = is_new.select(k.constant(0.0, "float32"), new_weights[place])
                    places[column], new_columns[place] = place, column
                    new_weights[place] = before + weights[edge]
                    filled.value = is_new.select(place + 1, filled.value)
        new_pointers[row + 1] = filled.value


def regrouped(graph: Blocks, renamed: np.ndarray, block: np.ndarray, count: int) -> Blocks:
    """The graph in which each node has become node `renamed[node]`, or is gone if that is -1.

    `block` gives the new nodes' blocks.
    """
    index = graph.adjacency.indices.dtype
    rows = len(block)
    members = np.argsort(renamed, kind="stable").astype(np.int64, copy=False)
    first_member = np.cumsum(np.bincount(renamed + 1, minlength=rows + 1), dtype=np.int64)
    pointers = np.zeros(rows + 1, index)
    columns = np.empty(graph.adjacency.nnz, index)
    weights = np.empty(graph.adjacency.nnz, np.float32)
    arrays = {
        "new_pointers": pointers,
        "new_columns": columns,
        "new_weights": weights,
        "renamed": renamed.astype(index),
        "places": np.full(rows, -1, index),
        "members": members,
        "first_member": first_member,
        "block": block.astype(np.int64),
        "starts": np.searchsorted(block, np.arange(count + 1)).astype(np.int64),
    }
    compiled(_merge_rows, index.name).launch(1, graph.arguments() | addresses(**arrays) | {"rows": rows})
    adjacency = Matrix((weights[: pointers[-1]], columns[: pointers[-1]], pointers), shape=(rows, rows))
    node_weights = np.bincount(renamed + 1, graph.node_weights, rows + 1)[1:].astype(np.int64)
    return Blocks(adjacency, node_weights, block, count)


def coarsened(graph: Blocks) -> tuple[list[Blocks], list[np.ndarray]]:
    """The levels from `graph` itself to the coarsest, and what each node of one level becomes in the next."""
    levels, merges = [graph], []
    heaviest = 2 * graph.node_weights.sum() / (_COARSEST_NODES_PER_BLOCK * graph.count)
    limit = max(float(graph.node_weights.mean()), 1.0)
    while (nodes := len(graph.node_weights)) > _COARSEST_NODES_PER_BLOCK * graph.count:
        growth = _DENSE_GROWTH if graph.adjacency.nnz > _MIN_DENSE_DEGREE * nodes else _SPARSE_GROWTH
        limit = min(limit * growth, heaviest)
        leaders = _clusters(graph, limit)
        is_leader = np.bincount(leaders, minlength=nodes) > 0
        if is_leader.sum() > 0.9 * nodes:
            if limit >= heaviest:
                break
            continue
        merges.append((np.cumsum(is_leader) - 1)[leaders])
        graph = regrouped(graph, merges[-1], graph.block[is_leader], graph.count)
        levels.append(graph)
    return levels, merges


def _clusters(graph: Blocks, limit: float) -> np.ndarray:
    """For each node, a node of its block that stands for its cluster."""
    adjacency = graph.adjacency
    nodes = len(graph.node_weights)
    leaders = propagated(adjacency, graph.node_weights, np.arange(nodes), nodes, limit, _CLUSTERING_ROUNDS)
    sizes = np.bincount(leaders, minlength=nodes)
    is_isolated = np.diff(adjacency.indptr) == 0
    # A hub has room for few of its leaves. If the graph hardly shrank, those of one hub join each other.
    has_shrunk = np.count_nonzero(sizes) < nodes / 2
    alone = np.flatnonzero(is_isolated if has_shrunk else sizes[leaders] == 1)
    hubs = nodes + graph.block[alone]
    is_leaf = ~is_isolated[alone]
    hubs[is_leaf] = leaders[adjacency.indices[adjacency.indptr[alone[is_leaf]]]]
    order = np.argsort(hubs, kind="stable")
    alone, hubs = alone[order], hubs[order]
    batches = np.cumsum(graph.node_weights[alone]) // max(limit, 1)
    is_first = (np.diff(hubs, prepend=-1) != 0) | (np.diff(batches, prepend=-1) != 0)
    leaders[alone] = leaders[alone[is_first]][np.cumsum(is_first) - 1]
    return leaders
