"""The searches of `neighbours.py` for a few hundred points, in one launch. Preparing a tree would take longer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.geometry.clouds import Clouds, EdgeOptions
from edgefuse.graph.geometry.tiles import TILE, each_bit, kernel_for, least_lane, squared_length, width_of
from edgefuse.graph.layouts import address

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_MAX_POINTS, _MAX_QUERIES, _MAX_WIDTH = 384, 384, 8


def is_small(points: Clouds, queries: Clouds) -> bool:
    count, width = queries.points.shape
    return 0 < points.largest <= _MAX_POINTS and count <= _MAX_QUERIES and width <= _MAX_WIDTH


def search(
    points: Clouds, queries: Clouds, limit: int, squared_radius: float | None, options: EdgeOptions
) -> np.ndarray:
    """The nearest points, or with `squared_radius` the first whose squared distance is under it."""
    capacity = min(limit, points.largest) * len(queries.points)
    buffer = np.empty(2 + 2 * capacity, np.int64)  # the count of edges, the squared radius, and two rows
    buffer[1:2].view(np.float64)[0] = np.inf if squared_radius is None else squared_radius
    start = address(buffer)
    own_points, own_pointers = address(points.points), address(points.pointers)
    rows = (start + 16, start + 16 + 8 * capacity)
    arguments = {
        "points": own_points,
        "pointers": own_pointers,
        "queries": own_points if queries is points else address(queries.points),
        "query_pointers": own_pointers if queries is points else address(queries.pointers),
        "clouds": len(points.sizes),
        "width": points.points.shape[1],
        "limit": limit,
        "skips_own_number": options.skip_own_number,
        "header": start,
        "query_row": rows[not options.queries_first],
        "point_row": rows[options.queries_first],
    }
    kernel_for(points.points, _compare_all, squared_radius is None).launch(1, arguments)
    return buffer[2:].reshape(2, capacity)[:, : buffer[0]].copy()


def _compare_all(k: Builder, dtype: str, unrolled: int, by_distance: bool) -> None:
    pointers, query_pointers = k.array("pointers", "int64"), k.array("query_pointers", "int64")
    header = k.array("header", "int64")
    width = width_of(k, unrolled)
    axes, distances = k.local(dtype, _MAX_WIDTH * _MAX_POINTS), k.local(dtype, _MAX_POINTS)
    infinity = k.constant(math.inf, dtype)
    edges = k.variable(k.constant(0))
    with k.loop(0, k.integer("clouds")) as cloud:
        first, size = pointers[cloud], pointers[cloud + 1] - pointers[cloud]
        with k.when(size > 0), k.loop(0, width) as axis:
            row = axes + axis * _MAX_POINTS
            (row + ((size - 1) & -TILE)).store(infinity.broadcast(TILE), TILE)
            with k.loop(0, size) as point:
                row[point] = k.array("points", dtype)[(first + point) * width + axis]
        with k.when(size > 0), k.loop(query_pointers[cloud], query_pointers[cloud + 1]) as query:
            here = k.array("queries", dtype) + query * width
            with k.loop(0, size, TILE) as at:
                squares = squared_length(
                    k, unrolled, lambda axis: (axes + at + axis * _MAX_POINTS).load(TILE, TILE) - here[axis]
                )
                (distances + at).store(squares.at_most(infinity), TILE)  # NaN becomes infinity
            with k.when((k.integer("skips_own_number") > 0) & (first <= query) & (query < first + size)):
                distances[query - first] = infinity
            stop = edges.value + k.integer("limit")

            def has_room() -> Value:
                return edges.value < stop

            def take(point: Value) -> None:
                k.array("query_row", "int64")[edges.value] = query
                k.array("point_row", "int64")[edges.value] = first + point
                edges.value = edges.value + 1

            if by_distance:
                _take_nearest(k, distances, size, has_room, take)
            else:
                squared_radius = header.viewed("float64")[1].to(dtype)
                with (
                    k.loop(0, size, TILE) as at,
                    each_bit(k, ((distances + at).load(TILE, TILE) < squared_radius).packed()) as lane,
                    k.when(has_room()),
                ):
                    take(at + lane)
    header[0] = edges.value


def _take_nearest(
    k: Builder, distances: Array, size: Value, has_room: Callable[[], Value], take: Callable[[Value], None]
) -> None:
    """A selection sort. Each point that is taken moves to infinity."""
    infinity = k.constant(math.inf, distances.dtype)
    nearest = k.variable(infinity.like(0))
    with k.repeat(lambda: has_room() & (nearest.value < infinity)):
        least, point = k.variable(infinity.broadcast(TILE)), k.variable(k.constant(0))
        with k.loop(0, size, TILE) as at:
            least.value = (distances + at).load(TILE, TILE).at_most(least.value)
        nearest.value = least_lane(least.value)
        with k.loop(0, size, TILE) as step:  # backwards, so that the first of equals is kept
            at = ((size - 1) & -TILE) - step
            lanes = (distances + at).load(TILE, TILE).equals(nearest.value).packed()
            point.value = lanes.differs(0).select(at + (lanes | 1 << TILE).lowest_bit(), point.value)
        with k.when(nearest.value < infinity):
            take(point.value)
            distances[point.value] = infinity
