"""The compressed (CSR) layouts in which the CPU kernels walk the edges. `Topology` builds them here, by counting sort.

In every layout a row lists its columns in ascending order, duplicates in the caller's order. That is
the order of summation, so it is what makes the bits independent of the layout.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.core import watch
from edgefuse.graph.indices import padded
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder

_MIN_EDGES_PER_THREAD = 1 << 15
_MAX_COMPARISONS_PER_EDGE = 26  # beyond which two counting sorts are faster


@dataclass(frozen=True, eq=False)
class Rows:
    """Compressed rows: row r holds positions pointers[r] to pointers[r + 1]."""

    pointers: np.ndarray
    columns: np.ndarray
    ids: np.ndarray | None  # the caller's number for the edge at each position; None if they are the same
    num_columns: int
    visit: np.ndarray | None = None  # the node of each row; None if row r is node r
    arranged: dict[Hashable, np.ndarray] = field(default_factory=dict)  # edge values, in this order

    @property
    def num_rows(self) -> int:
        return len(self.pointers) - 1

    @property
    def nbytes(self) -> int:
        arrays = (self.pointers, self.columns, self.ids, self.visit, *list(self.arranged.values()))
        return sum(array.nbytes for array in arrays if array is not None)


@dataclass(frozen=True, eq=False)
class Tiles:
    """`rows` cut into tiles of `size` columns. Row r of tile t starts at pointers[t * num_rows + r]."""

    rows: Rows
    size: int
    pointers: np.ndarray
    columns: np.ndarray  # 16 bits, counted from the tile's first column
    arranged: dict[Hashable, np.ndarray] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return -(-self.rows.num_columns // self.size)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.pointers, self.columns, *list(self.arranged.values())))


def address(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def addresses(**arrays: np.ndarray | None) -> dict[str, int]:
    """Arrays as a kernel's arguments. The caller keeps them alive."""
    return {name: address(array) for name, array in arrays.items()}


def _parts(edges: int, buckets: int = 0) -> int:
    """How many threads to use. Each has its own buckets, which must stay small beside the edges."""
    return max(1, min(thread_count(), edges // max(_MIN_EDGES_PER_THREAD, 2 * buckets)))


def _threads(parts: int) -> int:
    return thread_count() if parts > 1 else 1  # OpenMP ends threads when a smaller team is asked for


def _row_bounds(pointers: np.ndarray, parts: int) -> np.ndarray:
    """The first row of each of `parts` runs with about equally many edges, then the number of rows."""
    shares = (np.arange(parts + 1, dtype=np.int64) * int(pointers[-1]) // parts).astype(pointers.dtype)
    bounds = np.searchsorted(pointers, shares).astype(np.int64)
    bounds[-1] = len(pointers) - 1
    return bounds


def _count(k: Builder, index: str) -> None:
    keys, counts, bounds = k.array("keys", index), k.array("counts", index), k.array("bounds", "int64")
    with k.claim(k.integer("parts")) as part:
        own = counts + part * k.integer("buckets")
        with k.loop(bounds[part], bounds[part + 1]) as edge:
            key = keys[edge]
            own[key] = own[key] + 1


def _histogram(keys: np.ndarray, buckets: int, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's edges start, and where each part starts to write them."""
    parts = len(bounds) - 1
    counts = np.zeros((parts, buckets), keys.dtype)
    arrays = addresses(keys=keys, counts=counts, bounds=bounds)
    compiled(_count, keys.dtype.name).launch(_threads(parts), {**arrays, "parts": parts, "buckets": buckets})
    pointers = np.zeros(buckets + 1, keys.dtype)
    np.cumsum(counts.sum(0, dtype=keys.dtype), dtype=keys.dtype, out=pointers[1:])
    end = pointers[1:]
    for own in counts[::-1]:
        end = np.subtract(end, own, out=own)
    return pointers, counts


def _scatter(k: Builder, index: str, compressed: bool, has_ids: bool) -> None:
    keys, values, ids = (k.array(name, index) for name in ("keys", "values", "ids"))
    columns, new_ids, cursors = (k.array(name, index) for name in ("columns", "new_ids", "cursors"))
    bounds = k.array("bounds", "int64")
    with k.claim(k.integer("parts")) as part:
        own = cursors + part * k.integer("buckets")
        with k.loop(bounds[part], bounds[part + 1]) as item:
            first, last = (values[item], values[item + 1]) if compressed else (item, item + 1)
            with k.loop(first, last) as edge:
                key = keys[edge]
                position = own[key]
                own[key] = position + 1
                columns[position] = item if compressed else values[edge]
                new_ids[position] = ids[edge] if has_ids else edge


def grouped(keys: np.ndarray, buckets: int, values: np.ndarray | Rows, num_values: int) -> Rows:
    """A stable counting sort by `keys`. The columns become `values`, or the row numbers of a layout.

    Given `values`, a row keeps the caller's order. That suits the sampler, but no kernel may sum over it.
    """
    parts = _parts(len(keys), buckets)
    if isinstance(values, Rows):
        bounds = _row_bounds(values.pointers, parts)
        edge_bounds = values.pointers[bounds].astype(np.int64)
        source, ids = values.pointers, values.ids
    else:
        bounds = edge_bounds = np.arange(parts + 1, dtype=np.int64) * len(keys) // parts
        source, ids = values, None
    pointers, cursors = _histogram(keys, buckets, edge_bounds)
    columns, new_ids = padded(len(keys), keys.dtype), padded(len(keys), keys.dtype)
    arguments = addresses(keys=keys, values=source, ids=ids, cursors=cursors, bounds=bounds)
    arguments |= addresses(columns=columns, new_ids=new_ids) | {"parts": parts, "buckets": buckets}
    kernel = compiled(_scatter, keys.dtype.name, isinstance(values, Rows), ids is not None)
    kernel.launch(_threads(parts), arguments)
    return Rows(pointers, columns, new_ids, num_values)


@watch.point("prepare")
def transposed(rows: Rows) -> Rows:
    return grouped(rows.columns, rows.num_columns, rows, rows.num_rows)


def _sort_within_rows(k: Builder, index: str) -> None:
    """A rank sort: an edge's position in its row is the number of the row's edges that go before it."""
    pointers, given, columns, ids = (k.array(name, index) for name in ("pointers", "given", "columns", "ids"))
    with k.share(k.integer("rows")) as row:
        start, end = pointers[row], pointers[row + 1]
        with k.loop(start, end) as edge:
            column = given[edge]
            place = k.variable(start)
            with k.loop(start, end) as other:
                is_before = (given[other] < column) | (given[other].equals(column) & (other < edge))
                place.value = place.value + is_before.unsigned()
            columns[place.value], ids[place.value] = column, edge


@watch.point("prepare")
def already_grouped(rows: np.ndarray, num_rows: int, columns: np.ndarray, num_columns: int) -> Rows | None:
    """The layout of edges that arrive row by row; otherwise None.

    If each row is in order too, it shares `columns`. Short rows, such as a sampler's, are put in order one by one.
    """
    if (rows[1:] < rows[:-1]).any():
        return None
    pointers, _ = _histogram(rows, num_rows, np.array([0, len(rows)], np.int64))
    if not ((rows[1:] == rows[:-1]) & (columns[1:] < columns[:-1])).any():
        return Rows(pointers, columns, None, num_columns)
    if np.square(np.diff(pointers), dtype=np.float64).sum() > _MAX_COMPARISONS_PER_EDGE * len(rows):
        return None
    ordered, ids = padded(len(rows), rows.dtype), padded(len(rows), rows.dtype)
    arrays = addresses(pointers=pointers, given=columns, columns=ordered, ids=ids)
    kernel = compiled(_sort_within_rows, rows.dtype.name)
    kernel.share(_parts(len(rows)) > 1, arrays | {"rows": int(rows[-1]) + 1})
    return Rows(pointers, ordered, ids, num_columns)


@watch.point("prepare")
def sorted_rows(rows: np.ndarray, num_rows: int, columns: np.ndarray, num_columns: int) -> Rows:
    """Sort by column and then by row, both stably."""
    return transposed(grouped(columns, num_columns, rows, num_rows))


def _cut_into_tiles(k: Builder, index: str, write: str, item: str = "", has_ids: bool = False) -> None:
    """Walks each row tile by tile, to count the edges, or to write their columns or values in tile order."""
    pointers, columns, starts = (k.array(name, index) for name in ("pointers", "columns", "starts"))
    bounds, size, num_rows = k.array("bounds", "int64"), k.integer("size"), k.integer("num_rows")
    with k.claim(k.integer("parts")) as part, k.loop(bounds[part], bounds[part + 1]) as row:
        edge = k.variable(pointers[row])
        end = pointers[row + 1]
        with k.repeat(lambda: edge.value < end):
            first = edge.value
            tile = columns[first] // size
            slot, first_column = tile * num_rows + row, tile * size
            with k.repeat(lambda: (edge.value < end) & (columns[edge.value] < first_column + size)):
                position = starts[slot] + (edge.value - first) if write != "counts" else slot
                if write == "columns":
                    k.array("out", "uint16")[position] = columns[edge.value] - first_column
                elif write == "values":
                    source = k.array("ids", index)[edge.value] if has_ids else edge.value
                    k.array("out", item)[position] = k.array("values", item)[source]
                edge.value = edge.value + 1
            if write == "counts":
                starts[slot + 1] = edge.value - first


def _walk_tiles(rows: Rows, size: int, starts: np.ndarray, *mode: Hashable, **buffers: int) -> None:
    parts = _parts(len(rows.columns))
    bounds = _row_bounds(rows.pointers, parts)
    arrays = addresses(pointers=rows.pointers, columns=rows.columns, ids=rows.ids)
    arrays |= addresses(starts=starts, bounds=bounds)
    numbers = {"size": size, "num_rows": rows.num_rows, "parts": parts, **buffers}
    compiled(_cut_into_tiles, starts.dtype.name, *mode).launch(_threads(parts), arrays | numbers)


def tiled(rows: Rows, size: int) -> Tiles:
    starts = np.zeros(-(-rows.num_columns // size) * rows.num_rows + 1, rows.pointers.dtype)
    _walk_tiles(rows, size, starts, "counts")
    np.cumsum(starts, out=starts)
    columns = padded(len(rows.columns), np.uint16)
    _walk_tiles(rows, size, starts, "columns", out=address(columns))
    return Tiles(rows, size, starts, columns)


def arranged(layout: Rows | Tiles, values: int, item_bytes: int) -> np.ndarray:
    """The bits of the per-edge values at address `values`, moved from the caller's order to the layout's."""
    rows, size = (layout.rows, layout.size) if isinstance(layout, Tiles) else (layout, layout.num_columns)
    item = {2: "uint16", 4: "int32", 8: "int64"}[item_bytes]
    out = np.empty(len(rows.columns), item)
    mode = ("values", item, rows.ids is not None)
    _walk_tiles(rows, size, layout.pointers, *mode, values=values, out=address(out))
    return out
