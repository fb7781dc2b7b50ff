"""k-nearest-neighbour and radius searches, for `extensions/cluster`. A query searches the cloud with its batch index.

Results are exact and do not depend on the tree, the threads or the machine: ties and limits go by the points' indices.
A point at an infinite or NaN distance is nobody's neighbour.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgefuse.graph.geometry import search_kernels, small_search
from edgefuse.graph.geometry.clouds import Clouds, EdgeOptions, directions, paired, pointers_of
from edgefuse.graph.geometry.search_kernels import LANES, WORD_BITS
from edgefuse.graph.geometry.tiles import run_unrolled
from edgefuse.graph.geometry.tree import Tree
from edgefuse.graph.indices import as_count
from edgefuse.graph.layouts import address
from edgefuse.jit.calls import run, threads_if

_MIN_PARALLEL_QUERIES = 128
_MAX_UNCOUNTED_SLOTS = 1 << 26  # before more are reserved, a first search counts how many are needed
_PADDING_WORDS = 16  # between the threads' scratch, so that they share no cache line


def nearest_neighbours(
    points: Clouds, queries: Clouds, k: int, options: EdgeOptions, cosine: bool = False
) -> np.ndarray:
    """Edges (2, count), by query and then by distance. A query has fewer than k if its cloud does."""
    k = min(as_count(k, "k"), points.largest)
    if not (k and len(queries.points)):
        return np.empty((2, 0), np.int64)
    points, queries = paired(points, queries)
    if cosine:
        points = directions(points)
        queries = directions(queries)
    if small_search.is_small(points, queries):
        return small_search.search(points, queries, k, None, options)
    search = _Search(points, queries, options)
    list_length = -(-k // LANES) * LANES
    search.run(search_kernels.nearest_points, search.capacities(k), 2 * (list_length + _PADDING_WORDS))
    return search.edges(search.counts)


def neighbours_within(
    points: Clouds, queries: Clouds, radius: float, limit: int, options: EdgeOptions
) -> np.ndarray:
    """Edges (2, count) to the points nearer than `radius`, by query and then by point, at most `limit` a query."""
    limit = min(as_count(limit, "max_num_neighbors"), points.largest)
    if not radius >= 0:
        raise ValueError(f"r must not be negative or NaN, but is {radius}")
    if not (limit and len(queries.points)):
        return np.empty((2, 0), np.int64)
    points, queries = paired(points, queries)
    squared_radius = float(radius) * float(radius)
    if small_search.is_small(points, queries):
        return small_search.search(points, queries, limit, squared_radius, options)
    search = _Search(points, queries, options)
    search.arguments["squared_radius"] = squared_radius
    set_levels = -(-(points.largest - 1).bit_length() // WORD_BITS) if search.tree.levels else 0
    words = 0
    for level in range(set_levels):
        search.arguments[f"set_start{level}"] = words
        words += (points.largest >> (level + 1) * WORD_BITS) + 1
    capacity = search.capacities(limit)
    if limit * len(capacity) > _MAX_UNCOUNTED_SLOTS:
        search.run(search_kernels.points_within, np.zeros_like(capacity), words + _PADDING_WORDS, set_levels)
        capacity = np.minimum(search.counts, capacity)
    search.run(search_kernels.points_within, capacity, words + _PADDING_WORDS, set_levels)
    return search.edges(np.minimum(search.counts, capacity))


def nearest_point(points: Clouds, queries: Clouds) -> np.ndarray:
    """The index of each query's nearest point."""
    served, found = nearest_neighbours(points, queries, 1, EdgeOptions())
    if len(found) < len(queries.points):
        query = np.setdiff1d(np.arange(len(queries.points)), served)[0]
        raise ValueError(
            f"point {query} of x has no nearest point in y: its cloud is empty in y, or no distance is finite"
        )
    return found


class _Search:
    """The tree, and the arrays that the kernels of one call share."""

    def __init__(self, points: Clouds, queries: Clouds, options: EdgeOptions) -> None:
        self._points = points
        self._queries = queries
        self._queries_first = options.queries_first
        self.tree = Tree(points)
        count = len(queries.points)
        self.counts = np.empty(count, np.int64)
        self._threads = max(threads_if(count >= _MIN_PARALLEL_QUERIES), self.tree.threads)
        clouds = np.arange(len(queries.sizes)).repeat(queries.sizes)
        self._slots: dict[str, Any] = {"query_count": count, "query_clouds": clouds, "threads": self._threads}
        self.arguments = self.tree.arguments | {"queries": queries.points, "counts": self.counts}
        self.arguments |= {"in_tree_order": points is queries, "skips_own_number": options.skip_own_number}

    def capacities(self, limit: int) -> np.ndarray:
        """For each query, the most points that it can find."""
        return np.minimum(self._points.sizes, limit).repeat(self._queries.sizes)

    def run(self, generator: Callable[..., None], capacity: np.ndarray, words: int, *parameters: int) -> None:
        """Each thread gets so many words of scratch."""
        offsets = pointers_of(capacity)
        self._slots |= {"offsets": offsets, "slots": np.empty(offsets[-1], np.int32)}
        started = np.zeros(_PADDING_WORDS + self._threads * words, np.int64)  # its first word counts threads
        scratch = started[_PADDING_WORDS - address(started) % 64 // 8 :]  # on a cache line
        own = {"started": started, "scratch": scratch, "scratch_words": words}
        run_unrolled(generator, self.arguments | self._slots | own, self.tree.levels, *parameters)

    def edges(self, counts: np.ndarray) -> np.ndarray:
        starts = pointers_of(counts)
        edges = np.empty((2, starts[-1]), np.int64)
        query_row, point_row = edges if self._queries_first else edges[::-1]
        self._slots |= {"starts": starts, "pointers": self._points.pointers}
        run(search_kernels.write_edges, query_row=query_row, point_row=point_row, **self._slots)
        return edges
