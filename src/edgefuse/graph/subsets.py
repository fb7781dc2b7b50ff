"""Subsets of rows, and the part of a graph that a subset of its targets needs.

A subset is a `RowIndex` whose entries increase. Equal subsets are one object. The seeds and the first hops of a sampled
batch are a prefix of its nodes, which every function here treats as a slice.
"""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.graph.content import unwrapped
from edgefuse.graph.indices import INT32_LIMIT, padded
from edgefuse.graph.layouts import Rows
from edgefuse.graph.row_index import RowIndex, row_index
from edgefuse.graph.topology import Topology

_MAX_ROWS_AN_ENTRY = 4  # in the prefix that stands for an index
_PREFIX_BITS = 5  # that are kept of its length

_prefixes: weakref.WeakValueDictionary[int, RowIndex] = weakref.WeakValueDictionary()


def index_of(entries: np.ndarray) -> RowIndex:
    found = row_index(unwrapped(entries.astype(np.int64, copy=False)), INT32_LIMIT)
    assert found is not None
    return found


def prefix(count: int) -> RowIndex:
    return _prefixes.get(count) or _prefixes.setdefault(count, index_of(np.arange(count)))


@functools.lru_cache(maxsize=32)
def run(first: int, count: int, step: int = 1) -> RowIndex:
    return index_of(np.arange(count) * step + first)


def widened(index: RowIndex, max_rows: float) -> RowIndex:
    """A prefix that covers it, if it picks from few of the first rows in no order; otherwise the index itself.

    Both ends of a sampled batch's labelled links do. The length is rounded up, so that they get the same prefix.
    """
    step = 1 << max(0, index.needed.bit_length() - _PREFIX_BITS)
    rows = -(-index.needed // step) * step
    is_dense = 2 <= rows <= min(max_rows, _MAX_ROWS_AN_ENTRY * index.count)
    return prefix(rows) if is_dense and not index.is_increasing else index


def union(indices: Iterable[RowIndex]) -> RowIndex:
    """The subset of the rows that any of them picks."""
    largest, *others = sorted(set(indices), key=lambda index: -index.count)
    if largest.is_increasing and all(covers(largest, other) for other in others):
        return largest
    return _distinct([index.array for index in (largest, *others)])


def _distinct(arrays: list[np.ndarray]) -> RowIndex:
    is_picked = np.zeros(max(array.max(initial=0) for array in arrays) + 1, bool)
    for array in arrays:
        is_picked[array] = True
    return index_of(np.flatnonzero(is_picked))


def _places(subset: RowIndex) -> np.ndarray:
    """For each row, its place in the subset, or -1."""
    places = np.full(subset.needed, -1, np.int32)
    places[subset.array] = np.arange(subset.count)
    return places


def covers(subset: RowIndex, index: RowIndex) -> bool:
    if index.needed > subset.needed:
        return False
    return index is subset or subset.is_prefix or bool((_places(subset)[index.array] >= 0).all())


def places_in(subset: RowIndex, index: RowIndex) -> RowIndex:
    """Picks from the subset's rows what `index` picks from all rows. The subset must cover it."""
    return index if subset.is_prefix else index_of(_places(subset)[index.array])


def composed(index: RowIndex, subset: RowIndex) -> RowIndex:
    """The entries of `index` that lie in the subset."""
    return index_of(index.array[: subset.count] if subset.is_prefix else index.array[subset.array])


def taken(tensor: Tensor, subset: RowIndex) -> Tensor:
    """Its rows in the subset. The result may be a view."""
    return tensor[: subset.count] if subset.is_prefix else tensor.index_select(0, unwrapped(subset.array))


@dataclass(frozen=True)
class Subgraph:
    """All edges into some targets. Each row keeps its order of summation."""

    topology: Topology
    sources: RowIndex | None  # None if they are all kept
    _whole: Rows
    _positions: np.ndarray | slice  # of its edges in that layout

    @functools.cached_property
    def edges(self) -> Tensor:
        """The caller's number for each edge."""
        ids = np.arange(len(self._whole.columns)) if self._whole.ids is None else self._whole.ids
        return unwrapped(ids[self._positions].astype(np.int64))

    @property
    def nbytes(self) -> int:
        return self.topology.nbytes + getattr(self._positions, "nbytes", 0)


def subgraph(topology: Topology, targets: RowIndex, max_share_of_sources: float) -> Subgraph:
    """If the graph is square, the sources include the targets, since most layers read a node's own row too."""
    return topology.memo.recent(("subgraph", targets), lambda: _cut(topology, targets, max_share_of_sources))


@watch.point("prepare")
def _cut(topology: Topology, targets: RowIndex, max_share_of_sources: float) -> Subgraph:
    whole = topology.rows()
    positions: np.ndarray | slice
    if targets.is_prefix:
        pointers = whole.pointers[: targets.count + 1]
        positions = slice(pointers[-1])
    else:
        starts = whole.pointers[targets.array]
        lengths = whole.pointers[targets.array + 1] - starts
        pointers = np.zeros(targets.count + 1, whole.pointers.dtype)
        np.cumsum(lengths, out=pointers[1:])
        positions = np.repeat(starts - pointers[:-1], lengths) + np.arange(pointers[-1], dtype=pointers.dtype)
    kept = whole.columns[positions]
    sources = _sources_for(topology, targets, kept, max_share_of_sources * topology.num_sources)
    columns = kept  # a slice is followed by valid indices, as prefetching needs
    if not (targets.is_prefix and (sources is None or sources.is_prefix)):
        columns = padded(len(kept), kept.dtype)
        columns[:] = kept if sources is None or sources.is_prefix else _places(sources)[kept]
    rows = Rows(pointers, columns, None, topology.num_sources if sources is None else sources.count)
    return Subgraph(Topology.of_rows(rows), sources, whole, positions)


def _sources_for(topology: Topology, targets: RowIndex, columns: np.ndarray, limit: float) -> RowIndex | None:
    """None if they would be more than `limit`."""
    # A stage's rows are two at least, since a single one could not be told from a row that all share.
    is_square = topology.num_sources == topology.num_targets
    always = targets.array if is_square else np.arange(min(2, topology.num_sources))
    if targets.is_prefix:
        needed = max(int(columns.max(initial=0)) + 1, len(always))
        if needed <= len(columns) + len(always) and (needed <= limit or len(columns) == topology.num_edges):
            return prefix(needed) if needed <= limit else None
    sources = _distinct([columns, always])
    return sources if sources.count <= limit else None


@watch.point("prepare")
def through(topology: Topology, index: RowIndex, table_rows: int) -> Topology:
    """The same edges in the same order, from the rows of a table that `index` picks as their sources."""
    if index.count != topology.num_sources or index.needed > table_rows:
        raise ValueError(f"an index of {index.count} entries does not fit {topology.num_sources} sources")
    rows = topology.rows()
    columns = padded(len(rows.columns), rows.columns.dtype)
    torch.index_select(unwrapped(index.array), 0, unwrapped(rows.columns), out=unwrapped(columns))
    return Topology.of_rows(Rows(rows.pointers, columns, rows.ids, table_rows, is_renumbered=True))
