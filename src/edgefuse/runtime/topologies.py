"""From a layer's edges to a prepared graph, through the cache that recognises graphs by their content."""

import numpy as np

from edgefuse.graph.cache import graphs
from edgefuse.graph.indices import checked_copy, index_dtype
from edgefuse.graph.matrices import Matrix
from edgefuse.graph.memo import Memo
from edgefuse.graph.resident import with_loops
from edgefuse.graph.topology import Topology

static_graphs = False  # set by `patch`: the user's promise that indices do not change in place


def memo_of(matrix: Matrix) -> Memo:
    """All that is remembered of these edges. Finding it reads them."""
    return graphs.recognise((matrix.rows, matrix.columns), (matrix.shape, matrix.compressed), static_graphs)


def with_self_loops(matrix: Matrix, loops: int | None, memo: Memo) -> Topology:
    """In stock's order: the edges that are not loops, then a loop for each of the first `loops` nodes.

    With None, the edges stay as they are. Raises GraphError.
    """
    if loops is None:
        return memo.once("as given", matrix.topology)

    def build() -> Topology:
        targets, sources = matrix.shape
        if resident := matrix.resident_coordinates():
            return Topology(*with_loops(*resident, loops), sources, targets)
        dtype = index_dtype(sources, targets)
        ends = list(
            map(checked_copy, matrix.coordinates(), (sources, targets), ("source", "target"), (dtype, dtype))
        )
        is_kept = ends[0] != ends[1]
        for side in range(2):
            ends[side] = np.concatenate([ends[side][is_kept], np.arange(loops, dtype=dtype)])
        return Topology(ends[0], ends[1], sources, targets)

    return memo.once(("looped", loops), build)
