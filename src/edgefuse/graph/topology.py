"""The edges of one graph, with every layout of them that is in use."""

import weakref

import numpy as np

from edgefuse.core import process
from edgefuse.graph import layouts
from edgefuse.graph.content import Owned
from edgefuse.graph.indices import checked_copy, index_dtype
from edgefuse.graph.layouts import Rows, Tiles
from edgefuse.graph.memo import Memo

_BLOCK = 1 << 22


class Topology:
    """Immutable. With `reverse` a layout has a row for each source, otherwise for each target."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray, num_sources: int, num_targets: int) -> None:
        self.num_sources, self.num_targets, self.num_edges = num_sources, num_targets, len(sources)
        self.index_dtype = index_dtype(num_sources, num_targets, self.num_edges)
        self.memo = Memo()
        # The first layout says all that the list does, and replaces it.
        self._list: tuple[np.ndarray, np.ndarray] | None = (
            checked_copy(sources, num_sources, "source", self.index_dtype),
            checked_copy(targets, num_targets, "target", self.index_dtype),
        )
        self._rows: dict[bool, Rows] = {}
        self._tiles: weakref.WeakValueDictionary[tuple[bool, int], Tiles] = weakref.WeakValueDictionary()

    def rows(self, reverse: bool = False) -> Rows:
        if reverse not in self._rows:
            with process.lock:
                if self._list is not None:
                    self._build_first_layout(reverse, *self._list)
                    self._list = None
                if reverse not in self._rows:
                    self._rows[reverse] = layouts.transposed(self._rows[not reverse])
        return self._rows[reverse]

    def _build_first_layout(self, reverse: bool, sources: np.ndarray, targets: np.ndarray) -> None:
        ends = {
            False: (targets, self.num_targets, sources, self.num_sources),
            True: (sources, self.num_sources, targets, self.num_targets),
        }
        for side in (reverse, not reverse):
            if rows := layouts.already_sorted(*ends[side]):
                self._rows[side] = rows
                return
        self._rows[reverse] = layouts.sorted_rows(*ends[reverse])

    def tiles(self, reverse: bool, size: int) -> Tiles:
        """Shared by all who hold it, and freed when the last lets go, as a losing schedule does."""
        with process.lock:
            tiles = self._tiles.get((reverse, size))
            if tiles is None:
                tiles = self._tiles[reverse, size] = layouts.tiled(self.rows(reverse), size)
            return tiles

    def live_tiles(self) -> list[tuple[bool, int]]:
        with process.lock:
            return list(self._tiles)

    def edges(self) -> np.ndarray:
        """A new [2, edges] array of sources and targets, in the caller's order."""
        with process.lock:
            if self._list is not None:
                return np.stack(self._list, dtype=np.int64)
            reverse, rows = next(iter(self._rows.items()))
        edges, order = np.empty((2, self.num_edges), np.int64), slice(None) if rows.ids is None else rows.ids
        edges[int(reverse), order] = rows.columns
        edges[int(not reverse), order] = np.repeat(np.arange(rows.num_rows), np.diff(rows.pointers))
        return edges

    def degrees(self) -> np.ndarray:
        """The number of edges into each target."""
        with process.lock:
            if False in self._rows:
                return np.diff(self._rows[False].pointers)
            targets = self._rows[True].columns if self._list is None else self._list[1]
        counts = np.zeros(self.num_targets, np.int64)
        for start in range(0, self.num_edges, _BLOCK):  # bincount would widen the whole array at once
            counts += np.bincount(targets[start : start + _BLOCK], minlength=self.num_targets)
        return counts

    def divisors(self, dtype: str) -> Owned:
        """What a mean divides by: the degree, or 1 for an empty row."""
        return self.memo.once(("divisors", dtype), lambda: Owned(np.maximum(self.degrees(), 1).astype(dtype)))

    def ranks(self) -> Owned:
        """For each edge, how many edges into its target come before it in the caller's order."""

        def build() -> Owned:
            degrees, ranks = self.degrees(), np.empty(self.num_edges, np.float32)
            starts = np.repeat(np.cumsum(degrees) - degrees, degrees)
            ranks[np.argsort(self.edges()[1], kind="stable")] = np.arange(self.num_edges) - starts
            return Owned(ranks)

        return self.memo.once("ranks", build)

    @property
    def nbytes(self) -> int:
        with process.lock:
            parts = [*(self._list or ()), *self._rows.values(), *self._tiles.values(), self.memo]
        return sum(part.nbytes for part in parts)
