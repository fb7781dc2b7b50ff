"""Refuses a list whose first row could be a header as well as data."""

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files.source import Contents
from edgefuse.graph.files.table import Table

_MIN_DISTINCT_EDGES = 10  # among fewer, a repeated edge does not stand out


def check(table: Table, contents: Contents) -> None:
    """A header can look like an edge: names that never recur, the counts of nodes and edges, or pandas' 0,1."""
    ids = contents.ids
    edges = len(contents.sources)
    nodes = [contents.sources[0], contents.targets[0]]
    uses = np.bincount(contents.sources, minlength=len(ids))
    uses += np.bincount(contents.targets, minlength=len(ids))
    first = ids[nodes].tolist()
    occur_once = bool((uses[nodes] == 1).all())
    if ids.dtype.kind == "i":
        counts_edges = edges > 4 and first[1] == edges - 1 and uses[nodes[1]] == 1
        doubtful = counts_edges and len(ids) - 2 <= first[0] <= len(ids)
        stands_apart = occur_once and 2 not in ids[:3]
    else:
        doubtful = occur_once and (uses == 1).mean() < 0.5
        stands_apart = occur_once
    if doubtful or _could_number_the_columns(table, stands_apart):
        raise GraphError(
            f"line {table.first_line}: {first[0]!r} and {first[1]!r} could be a header or an edge; "
            "pass header=True or header=False"
        )


def _could_number_the_columns(table: Table, stands_apart: bool) -> bool:
    """Whether the first row is 0,1 or 0,1,2, as pandas writes with index=False, and is unlike the others."""
    first = table.sample[0][1]
    if table.delimiter == " " or len(table.sample) < 3 or first != list(map(str, range(len(first)))):
        return False
    pairs = [tuple(fields[:2]) for _, fields in table.sample]
    is_only_repeat = pairs.count(pairs[0]) == 2 and len(set(pairs)) == len(pairs) - 1 >= _MIN_DISTINCT_EDGES
    below = (table.column(at)[1:] for at in range(len(first)))
    is_only_whole = any(column and all("." in value for value in column) for column in below)
    return stands_apart or is_only_repeat or is_only_whole
