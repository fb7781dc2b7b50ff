"""The kernels of a dynamic plan's preparations. They check every index of a request before another kernel follows it.

All share the request's table: a `Failure`, then the number of rows for each size, and then the most that each has room
for. An argument that names a size is its place there. A failure sets every number to 0, so nothing else runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from edgefuse.frozen.preparations import MAX_ROWS
from edgefuse.graph.indices import LOOKAHEAD

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value


class Failure(NamedTuple):
    step: int  # counted from 1; 0 if there is none
    row: int
    value: int
    limit: int


COUNTS_AT = len(Failure._fields)
_FAR_OUT_OF_RANGE = float(1 << 40)


def _rows(k: Builder, size: str) -> Value:
    return k.array("request", "int64")[k.integer(size) + COUNTS_AT]


def _define(k: Builder, rows: Value) -> None:
    k.array("request", "int64")[k.integer("defines") + COUNTS_AT] = rows


@contextmanager
def _unless_failed(k: Builder) -> Iterator[None]:
    with k.when(k.array("request", "int64")[0].equals(0)):
        yield


def _fail(k: Builder, row: Value, value: Value, limit: Value) -> None:
    request = k.array("request", "int64")
    with _unless_failed(k):
        for at, field in enumerate((k.integer("step"), row, value, limit)):
            request[at] = field
        with k.loop(0, k.integer("sizes")) as size:
            request[size + COUNTS_AT] = k.constant(0)


def _as_float(k: Builder, integer: Value) -> Value:
    return integer.converted(k.constant(0, "float32"))


def _entry(k: Builder, operand: int, row: Value, column: Value | int = 0) -> Value:
    """As an integer. A NaN is out of range."""
    value = k.array(f"x{operand}", "float32")[row * k.integer(f"x{operand} stride") + column]
    return value.at_most(_FAR_OUT_OF_RANGE).at_least(-_FAR_OUT_OF_RANGE).truncated()  # type: ignore[arg-type]


def _store(k: Builder, row: Value, integer: Value, column: Value | int = 0) -> None:
    k.array("out", "float32")[row * k.integer("out stride") + column] = _as_float(k, integer)


def copy_integers(k: Builder, is_edge_list: bool, width: int) -> None:
    rows = _rows(k, "rows")
    with k.loop(0, rows) as row, k.loop(0, width) as column:
        value = k.array("x0", "int64")[column * rows + row if is_edge_list else row * width + column]
        with k.when((value > MAX_ROWS) | (value < -MAX_ROWS)):
            _fail(k, row, value, k.constant(MAX_ROWS))
        _store(k, row, value, column)


def number_rows(k: Builder) -> None:
    with k.loop(0, _rows(k, "rows")) as row:
        _store(k, row, row)


def add_sizes(k: Builder, terms: int, defines: bool) -> None:
    total = sum((_rows(k, f"term {at}") for at in range(terms)), k.constant(0))
    if defines:
        _define(k, total)
    else:
        _store(k, k.constant(0), total)


def find_extent(k: Builder, width: int, defines: bool, of_last_row: bool) -> None:
    extent = k.variable(k.constant(0))
    rows = _rows(k, "operand rows")
    with k.loop((rows - 1).at_least(0) if of_last_row else 0, rows) as row, k.loop(0, width) as column:
        extent.value = extent.value.at_least(_entry(k, 0, row, column) + 1)
    if defines:
        limit = k.array("request", "int64")[k.integer("defines") + k.integer("sizes") + COUNTS_AT]
        _define(k, extent.value)
    else:
        limit = _rows(k, "term 0")
    with k.when(extent.value > limit if defines else extent.value.differs(limit)):
        _fail(k, k.constant(0), extent.value, limit)


def list_nonzero(k: Builder) -> None:
    found = k.variable(k.constant(0))
    with k.loop(0, _rows(k, "operand rows")) as row:
        is_set = k.array("x0", "float32")[row * k.integer("x0 stride")].differs(0.0)
        with k.when(is_set):
            _store(k, found.value, row)
            found.value += 1
    _define(k, found.value)


def sort_edges(k: Builder, has_sources: bool, has_targets: bool, adds_loops: bool) -> None:
    """A stable counting sort by target, so that a graph's sums have one order, alone and anywhere in a batch.

    "ends" gets the checked source and target of each edge, where a target of -1 drops it.
    """
    pointers, columns, ids, ends = (k.array(name, "int32") for name in ("pointers", "columns", "ids", "ends"))
    sources, targets, edges = (_rows(k, name) for name in ("sources", "targets", "edges"))
    loops = sources.at_most(targets) if adds_loops else k.constant(0)
    with k.loop(0, targets + 2) as at:
        pointers[at] = ((at > 1) & (at < loops + 2)).unsigned()
    with k.loop(0, edges) as edge:
        source = _entry(k, 0, edge) if has_sources else edge
        target = _entry(k, int(has_sources), edge) if has_targets else edge
        is_source_inside = (source > -1) & (source < sources)
        is_inside = is_source_inside & (target > -1) & (target < targets)
        with k.when(is_inside.equals(0)):
            _fail(k, edge, is_source_inside.select(target, source), is_source_inside.select(targets, sources))
        is_kept = is_inside & source.differs(target) if adds_loops else is_inside
        ends[edge * 2] = source
        ends[edge * 2 + 1] = is_kept.select(target, -1)
        with k.when(is_kept):
            pointers[target + 2] += 1
    with k.loop(2, targets + 2) as at:
        pointers[at] += pointers[at - 1]

    def place(source: Value, target: Value, edge: Value) -> None:
        position = pointers[target + 1]
        pointers[target + 1] = position + 1
        columns[position] = source
        ids[position] = edge

    with k.loop(0, edges) as edge, k.when(ends[edge * 2 + 1] > -1):
        place(ends[edge * 2], ends[edge * 2 + 1], edge)
    with k.loop(0, loops) as node:
        place(node, node, k.constant(0))
    with k.loop(pointers[targets], pointers[targets] + LOOKAHEAD) as at:
        columns[at] = ids[at] = k.constant(0)
