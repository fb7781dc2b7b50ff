"""A graph of unconnected blocks, each of which is about to be bisected, and its ever smaller versions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.layouts import address
from edgefuse.graph.partitioning.label_propagation import Matrix, propagated
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_COARSEST_NODES_A_BLOCK = 64
_CLUSTERING_ROUNDS = 3
# How much heavier a cluster may get in one level. Small clusters of a dense graph would merge hardly any edges.
_SPARSE_GROWTH, _DENSE_GROWTH, _DENSE_DEGREE = 4, 64, 16


@dataclass(frozen=True)
class Blocks:
    links: Matrix
    work: np.ndarray  # each node's weight
    block: np.ndarray  # each node's block, in ascending order
    count: int

    @property
    def starts(self) -> np.ndarray:
        """The first node of each block, then the number of nodes."""
        return np.searchsorted(self.block, np.arange(self.count + 1)).astype(np.int64)

    def addresses(self) -> dict[str, int]:
        arrays = {"pointers": self.links.indptr, "columns": self.links.indices, "strengths": self.links.data}
        return {name: address(array) for name, array in arrays.items()}


def _merge_rows(k: Builder, index: str) -> None:
    """A new row sums those of its members. It leaves out edges to itself and to other blocks."""
    pointers, columns, new_pointers, new_columns, renamed, places = (
        k.array(name, index)
        for name in ("pointers", "columns", "new_pointers", "new_columns", "renamed", "places")
    )
    strengths, new_strengths = k.array("strengths", "float32"), k.array("new_strengths", "float32")
    members, first_member, block, starts = (
        k.array(name, "int64") for name in ("members", "first_member", "block", "starts")
    )
    filled = k.variable(k.constant(0))
    with k.loop(0, k.integer("rows")) as row:
        row_start, low, high = filled.value, starts[block[row]], starts[block[row] + 1]
        with k.loop(first_member[row], first_member[row + 1]) as member:
            node = members[member]
            with k.loop(pointers[node], pointers[node + 1]) as edge:
                column = renamed[columns[edge]]
                with k.when((low <= column) & (column < high) & column.differs(row)):
                    is_new = places[column] < row_start
                    place = is_new.select(filled.value, places[column])
                    before = is_new.select(k.constant(0.0, "float32"), new_strengths[place])
                    places[column], new_columns[place] = place, column
                    new_strengths[place] = before + strengths[edge]
                    filled.value = is_new.select(place + 1, filled.value)
        new_pointers[row + 1] = filled.value


def regrouped(graph: Blocks, renamed: np.ndarray, block: np.ndarray, count: int) -> Blocks:
    """The graph in which each node has become node `renamed[node]`, or is gone if that is -1.

    `block` gives the new nodes' blocks.
    """
    index, rows, room = graph.links.indices.dtype, len(block), graph.links.nnz
    members = np.argsort(renamed, kind="stable").astype(np.int64, copy=False)
    first_member = np.cumsum(np.bincount(renamed + 1, minlength=rows + 1), dtype=np.int64)
    pointers, columns, strengths = (
        np.zeros(rows + 1, index),
        np.empty(room, index),
        np.empty(room, np.float32),
    )
    arrays = {
        "new_pointers": pointers,
        "new_columns": columns,
        "new_strengths": strengths,
        "renamed": renamed.astype(index),
        "places": np.full(rows, -1, index),
        "members": members,
        "first_member": first_member,
        "block": block.astype(np.int64),
        "starts": np.searchsorted(block, np.arange(count + 1)).astype(np.int64),
    }
    arguments = graph.addresses() | {name: address(array) for name, array in arrays.items()}
    compiled(_merge_rows, index.name).launch(1, arguments | {"rows": rows})
    links = Matrix((strengths[: pointers[-1]], columns[: pointers[-1]], pointers), shape=(rows, rows))
    work = np.bincount(renamed + 1, graph.work, rows + 1)[1:].astype(np.int64)
    return Blocks(links, work, block, count)


def coarsened(graph: Blocks) -> tuple[list[Blocks], list[np.ndarray]]:
    """The levels from `graph` itself to the coarsest, and what each node of one level becomes in the next."""
    levels, merges = [graph], []
    heaviest = 2 * graph.work.sum() / (_COARSEST_NODES_A_BLOCK * graph.count)
    limit = max(float(graph.work.mean()), 1.0)
    while (nodes := len(graph.work)) > _COARSEST_NODES_A_BLOCK * graph.count:
        growth = _DENSE_GROWTH if graph.links.nnz > _DENSE_DEGREE * nodes else _SPARSE_GROWTH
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
    links, nodes = graph.links, len(graph.work)
    leaders = propagated(links, graph.work, np.arange(nodes), nodes, limit, _CLUSTERING_ROUNDS)
    sizes = np.bincount(leaders, minlength=nodes)
    is_isolated = np.diff(links.indptr) == 0
    # A hub has room for few of its leaves. If the graph hardly shrank, those of one hub join each other.
    has_shrunk = np.count_nonzero(sizes) < nodes / 2
    alone = np.flatnonzero(is_isolated if has_shrunk else sizes[leaders] == 1)
    hubs, is_leaf = nodes + graph.block[alone], ~is_isolated[alone]
    hubs[is_leaf] = leaders[links.indices[links.indptr[alone[is_leaf]]]]
    order = np.argsort(hubs, kind="stable")
    alone, hubs = alone[order], hubs[order]
    batches = np.cumsum(graph.work[alone]) // max(limit, 1)
    is_first = (np.diff(hubs, prepend=-1) != 0) | (np.diff(batches, prepend=-1) != 0)
    leaders[alone] = leaders[alone[is_first]][np.cumsum(is_first) - 1]
    return leaders
