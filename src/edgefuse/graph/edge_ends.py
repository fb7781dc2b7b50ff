"""Both ends of a graph's edges, validated and copied in one pass. A replayed stage needs no more of a graph."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgefuse.graph.indices import INT32_LIMIT, LOOKAHEAD
from edgefuse.graph.row_index import RowIndex
from edgefuse.jit import calls
from edgefuse.jit.calls import Arguments, Builder, Value


@dataclass(frozen=True)
class EdgeEnds:
    """Every entry is in range(nodes), and each row of `array` ends in zeros that prefetching may read."""

    count: int
    nodes: int
    array: np.ndarray
    addresses: tuple[int, int]  # of the sources and of the targets

    def index(self, side: int) -> RowIndex:
        return RowIndex(self.count, self.nodes, lambda: self.array[side, : self.count])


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
