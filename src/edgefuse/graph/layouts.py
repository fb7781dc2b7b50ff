"""The compressed (CSR) layouts in which the CPU kernels walk the edges. `Topology` builds them here, by counting sort.

In every layout a row lists its columns in ascending order, duplicates in the caller's order. That is
the order of summation, so it is what makes the bits independent of the layout.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgefuse.core import watch
from edgefuse.graph.indices import padded
from edgefuse.jit.calls import Arguments, Builder, address_of, run, threads_if
from edgefuse.jit.launch import thread_count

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
    is_renumbered: bool = (
        False  # its columns keep the order that they had under other numbers, so it has no tiles
    )
    arranged: dict[Hashable, np.ndarray] = field(default_factory=dict)  # edge values, in this order

    @property
    def num_rows(self) -> int:
        return len(self.pointers) - 1

    @property
    def arguments(self) -> dict[str, Any]:
        return {"pointers": self.pointers, "columns": self.columns, "num_rows": self.num_rows}

    @property
    def nbytes(self) -> int:
        arrays = (self.pointers, self.columns, self.ids, self.visit, *list(self.arranged.values()))
        return sum([array.nbytes for array in arrays if array is not None])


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
    assert array is None or isinstance(array, np.ndarray)
    return 0 if array is None else address_of(array)


def _parts(edges: int, buckets: int = 0) -> int:
    """How many threads to use. Each has its own buckets, which must stay small beside the edges."""
    return max(1, min(thread_count(), edges // max(_MIN_EDGES_PER_THREAD, 2 * buckets)))


def _row_bounds(pointers: np.ndarray, parts: int) -> np.ndarray:
    """The first row of each of `parts` runs with about equally many edges, then the number of rows."""
    shares = (np.arange(parts + 1, dtype=np.int64) * int(pointers[-1]) // parts).astype(pointers.dtype)
    bounds = np.searchsorted(pointers, shares).astype(np.int64)
    bounds[-1] = len(pointers) - 1
    return bounds


def _count(k: Builder, args: Arguments) -> None:
    with k.claim(args.parts) as part:
        own = args.counts + part * args.buckets
        with k.span(args.bounds, part) as edge:
            own[args.keys[edge]] += 1


def _histogram(keys: np.ndarray, buckets: int, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each key's edges start, and where each part starts to write them."""
    parts = len(bounds) - 1
    counts = np.zeros((parts, buckets), keys.dtype)
    run(
        _count,
        threads=threads_if(parts > 1),
        keys=keys,
        counts=counts,
        bounds=bounds,
        parts=parts,
        buckets=buckets,
    )
    pointers = np.zeros(buckets + 1, keys.dtype)
    np.cumsum(counts.sum(0, dtype=keys.dtype), dtype=keys.dtype, out=pointers[1:])
    end = pointers[1:]
    for own in counts[::-1]:
        end = np.subtract(end, own, out=own)
    return pointers, counts


def _scatter(k: Builder, args: Arguments, compressed: bool) -> None:
    with k.claim(args.parts) as part:
        own = args.cursors + part * args.buckets
        with k.span(args.bounds, part) as item:
            edges = k.span(args.values, item) if compressed else k.loop(item, item + 1)
            with edges as edge:
                key = args.keys[edge]
                position = own[key]
                own[key] = position + 1
                args.columns[position] = item if compressed else args.values[edge]
                args.new_ids[position] = edge if args.ids is None else args.ids[edge]


def grouped(keys: np.ndarray, buckets: int, values: np.ndarray | Rows, num_values: int) -> Rows:
    """A stable counting sort by `keys`. The columns become `values`, or the row numbers of a layout.

    Given `values`, a row keeps the caller's order. That suits the sampler, but no kernel may sum over it.
    """
    parts = _parts(len(keys), buckets)
    if isinstance(values, Rows):
        bounds = _row_bounds(values.pointers, parts)
        edge_bounds = values.pointers[bounds].astype(np.int64)
        given: dict[str, Any] = {"values": values.pointers, "ids": values.ids}
    else:
        bounds = edge_bounds = np.arange(parts + 1, dtype=np.int64) * len(keys) // parts
        given = {"values": values, "ids": None}
    pointers, cursors = _histogram(keys, buckets, edge_bounds)
    columns = padded(len(keys), keys.dtype)
    new_ids = padded(len(keys), keys.dtype)
    given |= {"keys": keys, "cursors": cursors, "bounds": bounds, "parts": parts, "buckets": buckets}
    is_compressed = isinstance(values, Rows)
    run(_scatter, is_compressed, threads=threads_if(parts > 1), columns=columns, new_ids=new_ids, **given)
    return Rows(pointers, columns, new_ids, num_values)


@watch.point("prepare")
def transposed(rows: Rows) -> Rows:
    return grouped(rows.columns, rows.num_columns, rows, rows.num_rows)


def _sort_within_rows(k: Builder, args: Arguments) -> None:
    """A rank sort: an edge's position in its row is the number of the row's edges that go before it."""
    given = args.given
    with k.share(args.rows) as row:
        start = args.pointers[row]
        end = args.pointers[row + 1]
        with k.loop(start, end) as edge:
            column = given[edge]
            place = k.variable(start)
            with k.loop(start, end) as other:
                is_before = (given[other] < column) | (given[other].equals(column) & (other < edge))
                place.value += is_before.unsigned()
            args.columns[place.value] = column
            args.ids[place.value] = edge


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
    ordered = padded(len(rows), rows.dtype)
    ids = padded(len(rows), rows.dtype)
    arrays: dict[str, Any] = {"pointers": pointers, "given": columns, "columns": ordered, "ids": ids}
    run(_sort_within_rows, threads=threads_if(_parts(len(rows)) > 1), rows=int(rows[-1]) + 1, **arrays)
    return Rows(pointers, ordered, ids, num_columns)


@watch.point("prepare")
def sorted_rows(rows: np.ndarray, num_rows: int, columns: np.ndarray, num_columns: int) -> Rows:
    """Sort by column and then by row, both stably."""
    return transposed(grouped(columns, num_columns, rows, num_rows))


def _cut_into_tiles(k: Builder, args: Arguments, write: str) -> None:
    """Walks each row tile by tile, to count the edges, or to write their columns or values in tile order."""
    with k.claim(args.parts) as part, k.span(args.bounds, part) as row:
        edge = k.variable(args.pointers[row])
        end = args.pointers[row + 1]
        with k.repeat(lambda: edge.value < end):
            first = edge.value
            tile = args.columns[first] // args.size
            slot = tile * args.num_rows + row
            first_column = tile * args.size
            with k.repeat(lambda: (edge.value < end) & (args.columns[edge.value] < first_column + args.size)):
                position = args.starts[slot] + (edge.value - first) if write != "counts" else slot
                if write == "columns":
                    args.out[position] = args.columns[edge.value] - first_column
                elif write == "values":
                    source = edge.value if args.ids is None else args.ids[edge.value]
                    args.out[position] = args.values.as_array(args.out.dtype)[source]
                edge.value += 1
            if write == "counts":
                args.starts[slot + 1] = edge.value - first


def _walk_tiles(rows: Rows, size: int, starts: np.ndarray, write: str, **more: Any) -> None:
    parts = _parts(len(rows.columns))
    more |= rows.arguments | {"bounds": _row_bounds(rows.pointers, parts), "parts": parts}
    run(_cut_into_tiles, write, threads=threads_if(parts > 1), size=size, starts=starts, **more)


def tiled(rows: Rows, size: int) -> Tiles:
    starts = np.zeros(-(-rows.num_columns // size) * rows.num_rows + 1, rows.pointers.dtype)
    _walk_tiles(rows, size, starts, "counts")
    np.cumsum(starts, out=starts)
    columns = padded(len(rows.columns), np.uint16)
    _walk_tiles(rows, size, starts, "columns", out=columns)
    return Tiles(rows, size, starts, columns)


def arranged(layout: Rows | Tiles, values: int, item_bytes: int) -> np.ndarray:
    """The bits of the per-edge values at address `values`, moved from the caller's order to the layout's."""
    rows, size = (layout.rows, layout.size) if isinstance(layout, Tiles) else (layout, layout.num_columns)
    out = np.empty(len(rows.columns), {2: np.uint16, 4: np.int32, 8: np.int64}[item_bytes])
    _walk_tiles(rows, size, layout.pointers, "values", ids=rows.ids, values=values, out=out)
    return out
