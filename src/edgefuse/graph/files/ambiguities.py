"""Refuses edge lists that could be read in two ways, where that shows only once all the edges are read."""

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import column_names, lookalikes
from edgefuse.graph.files.columns import Columns
from edgefuse.graph.files.node_ids import Edges
from edgefuse.graph.files.source import is_symmetric

_MIN_DISTINCT_TAILS = 4  # numbers in a third column, below which they are taken for weights


def check_weights(edges: Edges, columns: Columns) -> None:
    """Refuses an unnamed third column of whole numbers that may hold node ids, as in (head, relation, tail)."""
    weights = edges.weights
    firsts, seconds = edges.ends
    if weights is None or edges.names is not None:
        return
    could_be_ids = 0 <= weights.min() <= weights.max() <= 2.0 * edges.ends.max() + 10
    if not (could_be_ids and (weights == weights.round()).all()):
        return
    thirds = weights.astype(np.int64)
    if len(tails := _distinct(thirds)) < _MIN_DISTINCT_TAILS:
        return
    heads, middles = map(_distinct, edges.ends)
    has_one_line_per_node = len(heads) == len(firsts)
    if has_one_line_per_node and is_symmetric(np.tile(firsts, 2), np.concatenate([seconds, thirds])):
        raise lookalikes.adjacency_list_error(
            "each line begins with another node, and has 2 more numbers that could be ids"
        )
    has_few_relations = 2 * len(middles) <= len(tails) and middles[-1] < 2 * len(middles)
    is_like_first = 10 * len(tails) >= len(heads) and np.isin(tails, heads).mean() >= 0.5
    is_like_second = len(tails) >= max(10, len(middles) / 2) and np.isin(tails, middles).mean() >= 0.5
    if (has_few_relations and is_like_first) or (has_one_line_per_node and is_like_second):
        raise lookalikes.triples_error(f"column {columns.target + 2} could hold nodes or weights", columns)


def _distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`. For many repeats of small numbers, counting is far faster than sorting."""
    is_compact = 0 <= values.min() <= values.max() < 4 * len(values)
    return np.flatnonzero(np.bincount(values)) if is_compact else np.unique(values)


def check_kinds(edges: Edges, columns: Columns) -> None:
    """User 1 and film 1 are two nodes, but caller 1 and callee 1 are one. The numbers do not tell which."""
    if len(columns.names) <= max(columns.source, columns.target):
        return
    names = [columns.names[at] for at in (columns.source, columns.target)]
    if column_names.are_of_one_kind(*names):
        return
    shared = np.intersect1d(_distinct(edges.ends[0]), _distinct(edges.ends[1]))
    ids = shared.tolist() if edges.names is None else [name for name in edges.names[shared] if name.isdigit()]
    if ids:
        raise GraphError(
            f"the id {ids[0]} is in both the columns {names[0]!r} and {names[1]!r}; pass bipartite=True if these "
            "are two kinds of node, each with its own ids, or bipartite=False if they are the same nodes"
        )
