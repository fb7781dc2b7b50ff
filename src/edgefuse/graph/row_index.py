"""`RowIndex`: a validated copy of one index vector, by which a stage gathers and scatters rows.

Nothing is sorted, so an index that is new at every step costs one pass to recognise and one to copy.
"""

import functools
import weakref
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.content import fingerprint, unwrapped
from edgefuse.graph.indices import INT32_LIMIT, padded
from edgefuse.graph.topology import Topology


class RowIndex:
    def __init__(self, count: int, needed: int, build: Callable[[], np.ndarray]) -> None:
        self.count = count
        self.needed = needed  # the fewest rows that a table must have
        self._build = build

    @functools.cached_property
    def array(self) -> np.ndarray:
        """In 32 bits, and followed by further entries that only prefetching may read."""
        return self._build()

    def tensor(self) -> Tensor:
        return unwrapped(self.array).long()

    @classmethod
    def of_end(cls, topology: Topology, side: int, needed: int) -> "RowIndex":
        """The sources of a graph's edges if `side` is 0, and their targets if it is 1."""

        def both_ends() -> np.ndarray:
            ends = padded(2 * topology.num_edges, np.int32).reshape(2, -1)
            ends[...] = topology.edges()
            return ends

        return cls(topology.num_edges, needed, lambda: topology.memo.once("ends", both_ends)[side])


_in_use: weakref.WeakValueDictionary[Hashable, RowIndex] = weakref.WeakValueDictionary()


def row_index(index: Tensor, rows: int) -> RowIndex | None:
    """One object for equal vectors. It is None if an entry is outside range(rows), or does not fit 32 bits."""
    content = fingerprint(index)
    found = _in_use.get(content)
    if found is None:
        copy = index.clone()  # what is checked is what is kept
        lowest, highest = map(int, torch.aminmax(copy))
        if lowest < 0 or highest >= INT32_LIMIT:
            return None
        array = padded(len(copy), np.int32)
        unwrapped(array).copy_(copy)
        found = _in_use[content] = RowIndex(len(array), highest + 1, lambda: array)
    return found if found.needed <= rows else None
