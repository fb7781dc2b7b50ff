"""From a layer's edges to a prepared graph, through the cache that recognises graphs by their content."""

from edgefuse.graph.cache import graphs
from edgefuse.graph.matrices import Matrix
from edgefuse.graph.memo import Memo
from edgefuse.graph.topology import Topology

static_graphs = False  # set by `patch`: the user's promise that indices do not change in place


def memo_of(matrix: Matrix) -> Memo:
    """All that is remembered of these edges. Finding it reads them."""
    return graphs.recognise((matrix.rows, matrix.columns), (matrix.shape, matrix.compressed), static_graphs)


def with_self_loops(matrix: Matrix, loops: int | None, memo: Memo) -> Topology:
    """In stock's order: the edges that are not loops, then a loop for each of the first `loops` nodes.

    With None, the edges stay as they are. Raises GraphError.
    """
    return memo.once(("topology", loops), lambda: matrix.topology(loops))
