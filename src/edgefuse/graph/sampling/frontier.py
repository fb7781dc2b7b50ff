"""Plans a hop: for each node that it expands, which edges it may take, how many it will, and where its draws start.

All three follow from degrees alone. That is what lets the nodes draw in parallel and still get the draws that a
serial sampler would give them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.layouts import address
from edgefuse.graph.sampling import random_bits
from edgefuse.graph.sampling.index import Relation
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_PREFETCH_NODES = 16
_MIN_PARALLEL_NODES = 2048
_COLUMNS = ("starts", "degrees", "offsets", "cursors")
_TOTALS = 3  # the last three fields of `Frontier`


@dataclass(frozen=True)
class Strategy:
    replace: bool = False
    latest: bool = False  # with times: take the latest edges, and not a uniform choice of the earlier ones


@dataclass(frozen=True)
class Frontier:
    """Node i may take `degrees[i]` edges from position `starts[i]` on. Its own come at `offsets[i]` in the result."""

    table: np.ndarray  # keeps the columns alive
    arguments: dict[str, int]  # for kernels: the address of each column, "rows" and "fan_out"
    num_edges: int
    largest_degree: int
    next_cursor: int  # in the stream of random bits


def takes_all(fan_out: Value, degree: Value, replace: bool) -> Value:
    """Whether a node takes its edges as they come, with no draw."""
    return (fan_out < 0) | (degree.equals(0) if replace else degree <= fan_out)


def _edges_into(k: Builder, node: Value, index: str) -> tuple[Value, Value]:
    """Their start and end. A relation may know fewer nodes of a type than others do; the rest have no edges in it."""
    pointers, num_targets = k.array("pointers", index), k.integer("num_targets")
    return pointers[node.at_most(num_targets)], pointers[(node + 1).at_most(num_targets)]


def _edges_until(k: Builder, start: Value, end: Value, limit: Value, index: str, timed_by: str) -> Value:
    """The end of the edges that are no later than `limit`."""
    times = k.array("times", "int64")
    low, high = k.variable(start), k.variable(end)
    with k.repeat(lambda: low.value < high.value):
        middle = (low.value + high.value) >> 1
        is_later = times[middle if timed_by == "edge" else k.array("sources", index)[middle]] > limit
        low.value, high.value = is_later.select(low.value, middle + 1), is_later.select(middle, high.value)
    return low.value


def _prefetch_times(k: Builder, node: Value, index: str, timed_by: str) -> None:
    """Each step of a bisection waits for the one before, so without this a node's cache misses come one by one."""
    start, end = _edges_into(k, node, index)
    bisected = k.array("times", "int64") if timed_by == "edge" else k.array("sources", index)
    for position in (start, (start + end) >> 1, end):
        (bisected + position).prefetch()


def _find_edges(k: Builder, index: str, timed_by: str, latest: bool) -> None:
    nodes, pointers, rows = k.array("nodes", "int64"), k.array("pointers", index), k.integer("rows")
    fan_out = k.integer("fan_out")
    with k.share(rows) as row:
        (pointers + nodes[(row + _PREFETCH_NODES).at_most(rows - 1)]).prefetch()
        start, end = _edges_into(k, nodes[row], index)
        if timed_by:
            _prefetch_times(k, nodes[(row + _PREFETCH_NODES // 2).at_most(rows - 1)], index, timed_by)
            limit = k.array("seed_times", "int64")[k.array("seeds", "int64")[row]]
            end = _edges_until(k, start, end, limit, index, timed_by)
            if latest:
                start = ((fan_out > -1) & (end - fan_out > start)).select(end - fan_out, start)
        k.array("starts", "int64")[row], k.array("degrees", "int64")[row] = start, end - start


def _prefix_sums(k: Builder, replace: bool, draws: bool) -> None:
    degrees, offsets, cursors = (k.array(name, "int64") for name in _COLUMNS[1:])
    rows, fan_out = k.integer("rows"), k.integer("fan_out")
    offset, largest = k.variable(k.constant(0)), k.variable(k.constant(0))
    cursor = k.variable(k.integer("cursor"))
    with k.loop(0, rows) as row:
        degree = degrees[row]
        offsets[row], cursors[row] = offset.value, cursor.value
        is_whole = takes_all(fan_out, degree, replace)
        offset.value = offset.value + is_whole.select(degree, fan_out)
        largest.value = (degree > largest.value).select(degree, largest.value)
        if draws:
            random_bits.skip(k, cursor, is_whole.select(k.constant(0), fan_out), degree, replace)
    offsets[rows] = offset.value
    totals: Array = k.array("totals", "int64")
    totals[0], totals[1], totals[2] = offset.value, largest.value, cursor.value


def plan(
    relation: Relation, fan_out: int, strategy: Strategy, nodes: dict[str, int], rows: int, cursor: int
) -> Frontier:
    """`nodes` holds the addresses of the "nodes", and with times those of their "seeds" and of the "seed_times"."""
    edges = relation.edges
    table = np.empty(len(_COLUMNS) * (rows + 1) + _TOTALS, np.int64)
    base = address(table)
    arguments = {name: base + 8 * at * (rows + 1) for at, name in enumerate((*_COLUMNS, "totals"))}
    arguments |= {"rows": rows, "fan_out": fan_out, "cursor": cursor, "num_targets": edges.num_targets}
    arguments |= {"pointers": edges.pointers.data_ptr(), "sources": edges.sources.data_ptr()}
    timed_by = ""
    for kind, times in (("source", relation.source_times), ("edge", relation.edge_times)):
        if times is not None:
            timed_by = kind
            arguments["times"] = times.data_ptr()
    find = compiled(_find_edges, edges.dtype, timed_by, bool(timed_by) and strategy.latest)
    find.share(rows >= _MIN_PARALLEL_NODES, arguments | nodes)
    compiled(_prefix_sums, strategy.replace, relation.weights is None).launch(1, arguments)
    return Frontier(table, arguments, *table[-_TOTALS:].tolist())
