"""The searches of `neighbours.py` for a few hundred points, in one launch. Preparing a tree would take longer."""

import math
from collections.abc import Callable

import numpy as np

from edgefuse.graph.geometry.clouds import Clouds, EdgeOptions
from edgefuse.graph.geometry.tiles import (
    TILE,
    each_bit,
    least_lane,
    run_unrolled,
    squared_distances,
)
from edgefuse.jit.calls import Arguments, Array, Builder, Value

_MAX_POINTS = 384
_MAX_QUERIES = 384
_MAX_WIDTH = 8


def is_small(points: Clouds, queries: Clouds) -> bool:
    count, width = queries.points.shape
    return 0 < points.largest <= _MAX_POINTS and count <= _MAX_QUERIES and width <= _MAX_WIDTH


def search(
    points: Clouds, queries: Clouds, limit: int, squared_radius: float | None, options: EdgeOptions
) -> np.ndarray:
    """The nearest points, or with `squared_radius` the first whose squared distance is under it."""
    edges = np.empty((2, min(limit, points.largest) * len(queries.points)), np.int64)
    arguments = {
        "points": points.points,
        "pointers": points.pointers,
        "queries": queries.points,
        "query_pointers": queries.pointers,
        "clouds": len(points.sizes),
        "width": points.points.shape[1],
        "limit": limit,
        "squared_radius": squared_radius,
        "skips_own_number": options.skip_own_number,
        "query_row": edges[int(not options.queries_first)],
        "point_row": edges[int(options.queries_first)],
    }
    return edges[:, : run_unrolled(_compare_all, arguments)[0]].copy()


def _compare_all(k: Builder, args: Arguments, unrolled: int) -> list[Value]:
    """Returns the number of edges."""
    width = unrolled or args.width
    dtype = args.points.dtype
    axes = k.local(dtype, _MAX_WIDTH * _MAX_POINTS)
    distances = k.local(dtype, _MAX_POINTS)
    infinity = k.constant(math.inf, dtype)
    edges = k.variable(k.constant(0))
    with k.loop(0, args.clouds) as cloud:
        first = args.pointers[cloud]
        size = args.pointers[cloud + 1] - first
        with k.when(size > 0), k.loop(0, width) as axis:
            row = axes + axis * _MAX_POINTS
            (row + ((size - 1) & -TILE)).store(infinity.broadcast(TILE), TILE)
            with k.loop(0, size) as point:
                row[point] = args.points[(first + point) * width + axis]
        with k.when(size > 0), k.span(args.query_pointers, cloud) as query:
            here = args.queries + query * width
            with k.loop(0, size, TILE) as at:
                squares = squared_distances(k, width, axes + at, here, _MAX_POINTS)
                (distances + at).store(squares.at_most(infinity), TILE)  # NaN becomes infinity
            with k.when((args.skips_own_number > 0) & (first <= query) & (query < first + size)):
                distances[query - first] = infinity
            stop = edges.value + args.limit

            def has_room() -> Value:
                return edges.value < stop

            def take(point: Value) -> None:
                args.query_row[edges.value] = query
                args.point_row[edges.value] = first + point
                edges.value += 1

            if args.squared_radius is None:
                _take_nearest(k, distances, size, has_room, take)
            else:
                squared_radius = args.squared_radius.to(dtype)
                with (
                    k.loop(0, size, TILE) as at,
                    each_bit(k, ((distances + at).load(TILE, TILE) < squared_radius).packed()) as lane,
                    k.when(has_room()),
                ):
                    take(at + lane)
    return [edges.value]


def _take_nearest(
    k: Builder, distances: Array, size: Value, has_room: Callable[[], Value], take: Callable[[Value], None]
) -> None:
    """A selection sort. Each point that is taken moves to infinity."""
    infinity = k.constant(math.inf, distances.dtype)
    nearest = k.variable(infinity.like(0))
    with k.repeat(lambda: has_room() & (nearest.value < infinity)):
        least = k.variable(infinity.broadcast(TILE))
        point = k.variable(k.constant(0))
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
