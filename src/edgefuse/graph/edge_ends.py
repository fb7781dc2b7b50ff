"""Both ends of a graph's edges, validated and copied in one pass. A replayed stage needs no more of a graph."""

import functools
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgefuse.graph.indices import INT32_LIMIT, LOOKAHEAD
from edgefuse.graph.row_index import RowIndex
from edgefuse.jit import calls
from edgefuse.jit.calls import Arguments, Builder, Value

MAX_PARTS = 32
_MAX_IMBALANCE = 2  # the edges of the largest part, over those of the mean one


@dataclass(frozen=True)
class EdgeEnds:
    """Every entry is in range(nodes), and each row of `array` ends in zeros that prefetching may read."""

    count: int
    nodes: int
    array: np.ndarray
    addresses: tuple[int, int]  # of the sources and of the targets

    def index(self, side: int) -> RowIndex:
        return RowIndex(self.count, self.nodes, lambda: self.array[side, : self.count])

    def independent_parts(self, count: int) -> np.ndarray | None:
        """Cuts a batch of small graphs into so many runs of whole graphs. `count` divides MAX_PARTS.

        A row holds a part's first edge and first node, and a last row the ends. No edge leaves its part's nodes. It is
        None if the graph has no such cuts that share out its edges about evenly.
        """
        bounds = self._finest_parts[:: MAX_PARTS // count].copy()
        firsts = bounds[:, 0].tolist()
        largest = max(map(int.__sub__, firsts[1:], firsts))
        return bounds if largest * count <= _MAX_IMBALANCE * self.count else None

    @functools.cached_property
    def _finest_parts(self) -> np.ndarray:
        bounds = np.empty((MAX_PARTS + 1, 2), np.int64)
        lowest = np.empty(self.count, np.int32)
        calls.run(_cut, ends=self.array, lowest=lowest, bounds=bounds, count=self.count, nodes=self.nodes)
        return bounds


def _cut(k: Builder, args: Arguments) -> None:
    """A part begins at the first edge of its share from which on all nodes are higher than all before."""
    sources = args.ends
    targets = sources + (args.count + LOOKAHEAD)
    lowest = k.variable(args.nodes)
    with k.loop(0, args.count) as step:
        at = args.count - 1 - step
        lowest.value = lowest.value.at_most(sources[at].at_most(targets[at]))
        args.lowest[at] = lowest.value
    part = k.variable(k.constant(0))
    unreached = k.variable(k.constant(0))  # the first node above those of the edges so far
    with k.loop(0, args.count) as at:
        with (
            k.when(args.lowest[at] >= unreached.value),
            k.repeat(lambda: part.value * args.count <= at * MAX_PARTS),
        ):
            args.bounds[part.value * 2] = at
            args.bounds[part.value * 2 + 1] = unreached.value
            part.value = part.value + 1
        unreached.value = unreached.value.at_least(sources[at].at_least(targets[at]) + 1)
    with k.loop(part.value, MAX_PARTS + 1) as rest:
        args.bounds[rest * 2] = args.count
        args.bounds[rest * 2 + 1] = args.nodes


def _copy(k: Builder, args: Arguments) -> list[Value]:
    """Returns a number that is negative if an entry is out of range."""
    signs = k.variable(k.constant(0))
    last = args.nodes - 1
    length = args.count + LOOKAHEAD
    with k.loop(0, 2) as side:
        given = args.edges + (side ^ args.first_row) * args.row_stride
        copy = args.copy + side * length
        with k.loop(0, args.count) as at:
            node = given[at * args.step]
            signs.value = signs.value | node | (last - node)
            copy[at] = node
        with k.loop(args.count, length) as at:
            copy[at] = k.constant(0)
    return [signs.value]


def edge_ends(edge_index: Tensor, nodes: int, is_reversed: bool) -> EdgeEnds | None:
    """Of a plain [2, edges] tensor on the CPU. It is None if an entry is out of range. Raises CompileError."""
    count = edge_index.shape[1]
    if max(count, nodes) + LOOKAHEAD >= INT32_LIMIT:
        return None
    row_stride, step = edge_index.stride()
    copy = np.empty((2, count + LOOKAHEAD), np.int32)
    layout = {"row_stride": row_stride, "step": step, "first_row": int(is_reversed)}
    if calls.run(_copy, edges=edge_index, copy=copy, count=count, nodes=nodes, **layout)[0] < 0:
        return None
    start = copy.ctypes.data
    return EdgeEnds(count, nodes, copy, (start, start + copy.strides[0]))
