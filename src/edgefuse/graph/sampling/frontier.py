"""Plans a hop: for each node that it expands, which edges it may take, how many it will, and where its draws start.

All three follow from degrees alone. That is what lets the nodes draw in parallel and still get the draws that a
serial sampler would give them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse.graph.sampling import random_bits
from edgefuse.graph.sampling.index import Relation
from edgefuse.jit.calls import Arguments, Builder, Value, run
from edgefuse.jit.launch import thread_count

_PREFETCH_NODES = 16
_MIN_PARALLEL_NODES = 2048
_COLUMNS = ("starts", "degrees", "offsets", "cursors")


@dataclass(frozen=True)
class Strategy:
    replace: bool = False
    latest: bool = False  # with times: take the latest edges, and not a uniform choice of the earlier ones


@dataclass(frozen=True)
class Frontier:
    """Node i may take `degrees[i]` edges from position `starts[i]` on. Its own come at `offsets[i]` in the result."""

    arguments: dict[str, Any]  # for kernels: those columns, "rows", "fan_out" and the graph's "sources"
    num_edges: int
    largest_degree: int
    next_cursor: int  # in the stream of random bits


def takes_all(fan_out: Value, degree: Value, replace: bool) -> Value:
    """Whether a node takes its edges as they come, with no draw."""
    return (fan_out < 0) | (degree.equals(0) if replace else degree <= fan_out)


def _edges_into(args: Arguments, row: Value) -> tuple[Value, Value]:
    """Their start and end. A relation may know fewer nodes of a type than others do; the rest have no edges in it."""
    node = args.nodes[row]
    return args.pointers[node.at_most(args.num_targets)], args.pointers[(node + 1).at_most(args.num_targets)]


def _find_edges(k: Builder, args: Arguments, times_edges: bool, latest: bool) -> None:
    """The times, if there are any, are those of the edges or else of their sources."""
    with k.share(args.rows) as row:
        (args.pointers + args.nodes[(row + _PREFETCH_NODES).at_most(args.rows - 1)]).prefetch()
        start, end = _edges_into(args, row)
        if args.times is not None:
            # Each step of a bisection waits for the one before, so without this its cache misses come one by one.
            first, last = _edges_into(args, (row + _PREFETCH_NODES // 2).at_most(args.rows - 1))
            for position in (first, (first + last) >> 1, last):
                ((args.times if times_edges else args.sources) + position).prefetch()
            limit = args.seed_times[args.seeds[row]]
            end = k.bisect(start, end, lambda at: args.times[at if times_edges else args.sources[at]] > limit)
            if latest:
                start = (args.fan_out > -1).select((end - args.fan_out).at_least(start), start)
        args.starts[row] = start
        args.degrees[row] = end - start


def _plan(
    k: Builder, args: Arguments, finding: tuple[bool, bool] | None, replace: bool, draws: bool
) -> list[Value]:
    """Returns the last three fields of `Frontier`. A small frontier saves a launch by `finding` its edges here."""
    if finding:
        _find_edges(k, args, *finding)
    offset = k.variable(k.constant(0))
    largest = k.variable(k.constant(0))
    cursor = k.variable(args.cursor)
    with k.loop(0, args.rows) as row:
        degree = args.degrees[row]
        args.offsets[row] = offset.value
        args.cursors[row] = cursor.value
        is_whole = takes_all(args.fan_out, degree, replace)
        offset.value += is_whole.select(degree, args.fan_out)
        largest.value = degree.at_least(largest.value)
        if draws:
            random_bits.skip(k, cursor, is_whole.select(k.constant(0), args.fan_out), degree, replace)
    args.offsets[args.rows] = offset.value
    return [offset.value, largest.value, cursor.value]


def plan(
    relation: Relation, fan_out: int, strategy: Strategy, nodes: dict[str, Any], rows: int, cursor: int
) -> Frontier:
    """`nodes` holds the "nodes", and with times also their "seeds" and the "seed_times"."""
    table: dict[str, Any] = {name: np.empty(rows + 1, np.int64) for name in _COLUMNS}
    edges = relation.edges
    table |= {"rows": rows, "fan_out": fan_out, "sources": edges.sources}
    times_edges = relation.edge_times is not None
    times = relation.edge_times if times_edges else relation.source_times
    given = table | nodes
    given |= {"pointers": edges.pointers, "num_targets": edges.num_targets, "times": times}
    finding = (times_edges, strategy.latest)
    if is_large := rows >= _MIN_PARALLEL_NODES:
        run(_find_edges, *finding, threads=thread_count(), **given)
    draws = relation.weights is None
    totals = run(_plan, None if is_large else finding, strategy.replace, draws, cursor=cursor, **given)
    return Frontier(table, *totals[:3])
