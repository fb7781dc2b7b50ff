"""The coarsening phase of multilevel bisection. A graph here is made of unconnected blocks, each to be bisected."""

from dataclasses import dataclass

import numpy as np

from edgefuse.graph.partitioning.label_propagation import Matrix, as_arguments, propagated
from edgefuse.jit.calls import Arguments, Builder, run

_COARSEST_NODES_PER_BLOCK = 64
_CLUSTERING_ROUNDS = 3
# How much heavier a cluster may get in one level. Small clusters of a dense graph would merge hardly any edges.
_SPARSE_GROWTH = 4
_DENSE_GROWTH = 64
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
        return np.searchsorted(self.block, np.arange(self.count + 1))


def _merge_rows(k: Builder, args: Arguments) -> None:
    """A new row sums those of its members. It leaves out edges to itself and to other blocks."""
    filled = k.variable(k.constant(0))
    with k.loop(0, args.rows) as row:
        row_start = filled.value
        low = args.starts[args.block[row]]
        high = args.starts[args.block[row] + 1]
        with k.span(args.first_member, row) as member, k.span(args.pointers, args.members[member]) as edge:
            column = args.renamed[args.columns[edge]]
            with k.when((low <= column) & (column < high) & column.differs(row)):
                is_new = args.places[column] < row_start
                place = is_new.select(filled.value, args.places[column])
                before = is_new.select(k.constant(0.0, "float32"), args.new_weights[place])
                args.places[column] = place
                args.new_columns[place] = column
                args.new_weights[place] = before + args.weights[edge]
                filled.value = is_new.select(place + 1, filled.value)
        args.new_pointers[row + 1] = filled.value


def regrouped(graph: Blocks, renamed: np.ndarray, block: np.ndarray, count: int) -> Blocks:
    """The graph in which each node has become node `renamed[node]`, or is gone if that is -1.

    `block` gives the new nodes' blocks.
    """
    index = graph.adjacency.indices.dtype
    rows = len(block)
    pointers = np.zeros(rows + 1, index)
    columns = np.empty(graph.adjacency.nnz, index)
    weights = np.empty(graph.adjacency.nnz, np.float32)
    run(
        _merge_rows,
        new_pointers=pointers,
        new_columns=columns,
        new_weights=weights,
        renamed=renamed.astype(index),
        places=np.full(rows, -1, index),
        members=np.argsort(renamed, kind="stable"),
        first_member=np.cumsum(np.bincount(renamed + 1, minlength=rows + 1)),
        block=block,
        starts=np.searchsorted(block, np.arange(count + 1)),
        rows=rows,
        **as_arguments(graph.adjacency, graph.node_weights),
    )
    adjacency = Matrix((weights[: pointers[-1]], columns[: pointers[-1]], pointers), shape=(rows, rows))
    node_weights = np.bincount(renamed + 1, graph.node_weights, rows + 1)[1:].astype(np.int64)
    return Blocks(adjacency, node_weights, block, count)


def coarsened(graph: Blocks) -> tuple[list[Blocks], list[np.ndarray]]:
    """The levels from `graph` itself to the coarsest, and what each node of one level becomes in the next."""
    levels = [graph]
    merges = []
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
    alone = alone[order]
    hubs = hubs[order]
    batches = np.cumsum(graph.node_weights[alone]) // max(limit, 1)
    is_first = (np.diff(hubs, prepend=-1) != 0) | (np.diff(batches, prepend=-1) != 0)
    leaders[alone] = leaders[alone[is_first]][np.cumsum(is_first) - 1]
    return leaders
