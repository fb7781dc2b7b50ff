"""The searches of `neighbours.py` for a molecule or two, in one launch. Preparing a tree would take longer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.geometry.clouds import Clouds
from edgefuse.graph.geometry.tiles import kernel_for, squared_length, width_of
from edgefuse.graph.layouts import address

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_MOST_POINTS, _MOST_DIFFERENCES = 256, 30_000
_LANES = 32


def is_small(points: Clouds, queries: Clouds) -> bool:
    return points.largest <= _MOST_POINTS and points.largest * queries.points.size <= _MOST_DIFFERENCES


def search(
    points: Clouds,
    queries: Clouds,
    limit: int,
    reach: float | None,
    skip_own_number: bool,
    queries_first: bool,
) -> np.ndarray:
    """The nearest points, or with `reach` the first whose squared distance is under it."""
    room = min(limit, points.largest) * len(queries.points)
    buffer = np.empty(2 + 2 * room, np.int64)  # the count of edges, the reach, and two rows
    buffer[1:2].view(np.float64)[0] = np.inf if reach is None else reach
    start, own_points, own_pointers = address(buffer), address(points.points), address(points.pointers)
    rows = (start + 16, start + 16 + 8 * room)
    arguments = {
        "points": own_points,
        "pointers": own_pointers,
        "queries": own_points if queries is points else address(queries.points),
        "query_pointers": own_pointers if queries is points else address(queries.pointers),
        "clouds": len(points.sizes),
        "width": points.points.shape[1],
        "limit": limit,
        "skips_own_number": skip_own_number,
        "header": start,
        "query_row": rows[not queries_first],
        "point_row": rows[queries_first],
    }
    kernel_for(points.points, _compare_all, reach is None).launch(1, arguments)
    return buffer[2:].reshape(2, room)[:, : buffer[0]].copy()


def _compare_all(k: Builder, dtype: str, unrolled: int, by_distance: bool) -> None:
    pointers, query_pointers = k.array("pointers", "int64"), k.array("query_pointers", "int64")
    header, limit, width = k.array("header", "int64"), k.integer("limit"), width_of(k, unrolled)
    reach = header.viewed("float64")[1].to(dtype)
    found, distances = k.local("int64", _MOST_POINTS), k.local(dtype, _MOST_POINTS)
    edges = k.variable(k.constant(0))
    with k.loop(0, _MOST_POINTS, _LANES) as start:  # `_rank` reads whole vectors
        (distances + start).store(reach.broadcast(_LANES), _LANES)
    with (
        k.loop(0, k.integer("clouds")) as cloud,
        k.loop(query_pointers[cloud], query_pointers[cloud + 1]) as query,
    ):
        here, count = k.array("queries", dtype) + query * width, k.variable(k.constant(0))
        skipped = (k.integer("skips_own_number") > 0).select(query, -1)
        with k.loop(pointers[cloud], pointers[cloud + 1]) as point:
            there = k.array("points", dtype) + point * width
            distance = squared_length(k, unrolled, lambda axis: there[axis] - here[axis])
            found[count.value], distances[count.value] = point, distance
            count.value = count.value + ((distance < reach) & point.differs(skipped)).unsigned()
        kept = count.value.at_most(limit)
        point_row = k.array("point_row", "int64") + edges.value
        with k.loop(0, count.value) as at:
            rank = _rank(k, distances, count.value, at) if by_distance else at
            with k.when(rank < kept):
                point_row[rank] = found[at]
                k.array("query_row", "int64")[edges.value + rank] = query
        edges.value = edges.value + kept
    header[0] = edges.value


def _rank(k: Builder, distances: Array, count: Value, at: Value) -> Value:
    """The place of entry `at` in a stable sort. Counting takes no branch that could be mispredicted."""
    rank = k.variable(k.constant(0))
    with k.loop(0, count, _LANES) as start:
        others = (distances + start).load(_LANES, _LANES)
        earlier, present = ((k.constant(1) << _clamped(stop - start)) - 1 for stop in (at, count))
        before = (others < distances[at]).packed() & present | others.equals(distances[at]).packed() & earlier
        rank.value = rank.value + before.set_bits()
    return rank.value


def _clamped(lanes: Value) -> Value:
    return (lanes > 0).select(lanes.at_most(_LANES), 0)
