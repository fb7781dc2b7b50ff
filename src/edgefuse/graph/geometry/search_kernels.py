"""The kernels of `neighbours.py`. Each query walks its cloud's tree, and writes what it finds to its own slots."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgefuse.graph.geometry.tiles import TILE, each_bit, least_lane, squared_length, width_of
from edgefuse.graph.geometry.tree import FAN_OUT, FAN_OUT_BITS

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

LANES = 8  # of the list of nearest points
WORD_BITS = 6  # a word of a bit set has 2 ** 6 bits


@dataclass(frozen=True)
class _Query:
    number: Value
    point: Array
    cloud: Value
    skipped: Value  # the number, within the cloud, of a point that must not be found, or -1
    slots: Array
    capacity: Value  # of its slots


@contextmanager
def _each_query(k: Builder, dtype: str, unrolled: int) -> Iterator[_Query]:
    offsets, pointers = k.array("offsets", "int64"), k.array("pointers", "int64")
    with k.share(k.integer("query_count")) as turn:
        cloud = k.array("query_clouds", "int64")[turn]
        number = k.variable(turn)
        with k.when(k.integer("in_tree_order") > 0):  # so that the tiles of the last query are still in cache
            place = k.array("first_tiles", "int64")[cloud] * TILE + turn - pointers[cloud]
            number.value = pointers[cloud] + k.array("ids", "int32")[place]
        own = number.value - pointers[cloud]
        is_own_cloud = (own > -1) & (number.value < pointers[cloud + 1])
        yield _Query(
            number.value,
            k.array("queries", dtype) + number.value * width_of(k, unrolled),
            cloud,
            ((k.integer("skips_own_number") > 0) & is_own_cloud).select(own, -1),
            k.array("slots", "int32") + offsets[number.value],
            offsets[number.value + 1] - offsets[number.value],
        )


def _scratch(k: Builder) -> Array:
    """This thread's row of "scratch"."""
    return k.array("scratch", "int64") + k.array("threads", "int64").fetch_add(1) * k.integer("scratch_words")


def _search(
    k: Builder,
    query: _Query,
    unrolled: int,
    levels: int,
    squared_radius: Callable[[], Value],
    visit: Callable[[Value, Array], None],
    nearest_first: bool,
) -> None:
    """Calls `visit` with the squared distances and ids of each tile whose box is within the squared radius."""
    dtype = query.point.dtype
    width = width_of(k, unrolled)
    first_tiles = k.array("first_tiles", "int64")
    first_tile = first_tiles[query.cloud]
    tile_count = first_tiles[query.cloud + 1] - first_tile

    def read_tile(tile: Value) -> None:
        values = k.array("tiles", dtype) + (first_tile + tile) * width * TILE
        distances = squared_length(
            k, unrolled, lambda axis: (values + axis * TILE).load(TILE, TILE) - query.point[axis]
        )
        visit(distances, k.array("ids", "word") + (first_tile + tile) * TILE)

    def descend(level: int, node: Value) -> None:
        if level < 0:
            return read_tile(node)
        first_node = k.array(f"firsts{level}", "int64")[query.cloud]
        boxes = k.array(f"boxes{level}", dtype) + (first_node + node) * width * (2 * FAN_OUT)

        def gap(axis: Value | int) -> Value:
            low, high = ((boxes + (axis * 2 + end) * FAN_OUT).load(FAN_OUT, FAN_OUT) for end in (0, 1))
            return (low > query.point[axis]).select(low, query.point[axis]).at_most(high) - query.point[axis]

        distances = squared_length(k, unrolled, gap)
        children = (((tile_count - 1) >> level * FAN_OUT_BITS) + 1 - node * FAN_OUT).at_most(FAN_OUT)
        pending = k.variable(((k.constant(1) << children) - 1) & (distances <= squared_radius()).packed())
        with k.repeat(lambda: pending.value.differs(0)):
            choices = pending.value
            if nearest_first:
                nearest = least_lane(choices.unpacked(FAN_OUT).select(distances, math.inf))
                choices = choices & distances.equals(nearest).packed()
            child = choices.lowest_bit()
            descend(level - 1, node * FAN_OUT + child)
            others = pending.value ^ (k.constant(1) << child)
            pending.value = others & (distances <= squared_radius()).packed()

    if levels:
        with k.when(tile_count > 0):
            descend(levels - 1, k.constant(0))
    else:
        with k.loop(0, tile_count) as tile:
            read_tile(tile)


def nearest_points(k: Builder, dtype: str, unrolled: int, levels: int) -> None:
    """Fills the slots with the nearest points, by distance and then by number."""
    scratch = _scratch(k)
    tile_distances = k.local(dtype, TILE)
    best_distances = scratch.viewed(dtype)
    best_ids = (scratch + (k.integer("scratch_words") >> 1)).viewed("word")
    shifted = [LANES - 1, *range(LANES, 2 * LANES - 1)]

    def precedes(distance: Value, point: Value, other_distance: Value, other_point: Value) -> Value:
        return (distance < other_distance) | (distance.equals(other_distance) & (point < other_point))

    def insert(distance: Value, point: Value, capacity: Value) -> None:
        """Into the sorted list, without a branch: each entry stays, takes the one before it, or takes the new one."""
        distance, point = distance.broadcast(LANES), point.broadcast(LANES)
        last_distances, last_ids = k.variable(distance.like(-1)), k.variable(point)
        with k.loop(0, capacity, LANES) as at:
            distances, ids = (best_distances + at).load(LANES, LANES), (best_ids + at).load(LANES, LANES)
            distances_before = last_distances.value.pick(shifted, distances)
            ids_before = last_ids.value.pick(shifted, ids)
            changes = precedes(distance, point, distances, ids)
            moves = precedes(distance, point, distances_before, ids_before)
            (best_distances + at).store(
                changes.select(moves.select(distances_before, distance), distances), LANES
            )
            (best_ids + at).store(changes.select(moves.select(ids_before, point), ids), LANES)
            last_distances.value, last_ids.value = distances, ids

    with _each_query(k, dtype, unrolled) as query:
        last = query.capacity - 1
        count = k.variable(k.constant(0))

        def visit(distances: Value, ids: Array) -> None:
            tile_distances.store(distances, TILE)
            enters = precedes(distances, ids.load(TILE, TILE), best_distances[last], best_ids[last])
            with (
                each_bit(k, enters.packed()) as lane,
                k.when(ids.viewed("int32")[lane].differs(query.skipped)),
            ):
                insert(tile_distances[lane], ids[lane], query.capacity)
                count.value = count.value + 1

        with k.when(query.capacity > 0):
            with k.loop(0, query.capacity, LANES) as at:
                (best_distances + at).store(k.constant(math.inf, dtype).broadcast(LANES), LANES)
                (best_ids + at).store(k.constant(-1, "word").broadcast(LANES), LANES)
            _search(k, query, unrolled, levels, lambda: best_distances[last], visit, nearest_first=True)
        k.array("counts", "int64")[query.number] = count.value.at_most(query.capacity)
        with k.loop(0, count.value.at_most(query.capacity)) as at:
            query.slots.viewed("word")[at] = best_ids[at]


def points_within(k: Builder, dtype: str, unrolled: int, levels: int, set_levels: int) -> None:
    """Fills the slots with the lowest-numbered points within the radius, and counts all of those.

    A tree yields points in no useful order. They are sorted through a bit set, each level of which has a bit for
    each word of the level below. With no such levels, points are taken as they come.
    """
    squared_radius = k.array("squared_radius", "float64")[0].to(dtype)
    scratch = _scratch(k)
    bit_sets = [scratch + k.integer(f"set_start{level}") for level in range(set_levels)]

    with _each_query(k, dtype, unrolled) as query:
        count = k.variable(k.constant(0))

        def take(point: Value) -> None:
            with k.when(count.value < query.capacity):
                query.slots[count.value] = point
            count.value = count.value + point.differs(query.skipped).unsigned()

        def visit(distances: Value, ids: Array) -> None:
            with each_bit(k, (distances < squared_radius).packed()) as lane:
                point = ids.viewed("int32")[lane]
                for level, words in enumerate(bit_sets):
                    bit = point >> level * WORD_BITS
                    words[bit >> WORD_BITS] = words[bit >> WORD_BITS] | (k.constant(1) << (bit & 63))
                if not bit_sets:
                    take(point)

        def drain(level: int, word: Value) -> None:
            if level < 0:
                return take(word)
            with each_bit(k, bit_sets[level][word]) as bit:
                drain(level - 1, (word << WORD_BITS) + bit)
            bit_sets[level][word] = k.constant(0)

        _search(k, query, unrolled, levels, lambda: squared_radius, visit, nearest_first=False)
        if bit_sets:
            drain(set_levels - 1, k.constant(0))
        k.array("counts", "int64")[query.number] = count.value


def write_edges(k: Builder) -> None:
    """Packs the slots that were filled into two rows of an edge_index."""
    starts = k.array("starts", "int64")
    with k.share(k.integer("query_count")) as query:
        first_point = k.array("pointers", "int64")[k.array("query_clouds", "int64")[query]]
        slots = k.array("slots", "int32") + (k.array("offsets", "int64")[query] - starts[query])
        with k.loop(starts[query], starts[query + 1]) as edge:
            k.array("query_row", "int64")[edge] = query
            k.array("point_row", "int64")[edge] = first_point + slots[edge]
