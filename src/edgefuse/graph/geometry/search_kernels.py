"""The kernels of `neighbours.py`. Each query walks its cloud's tree, and writes what it finds to its own slots."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from edgefuse.graph.geometry.tiles import (
    TILE,
    each_bit,
    least_lane,
    squared_distances,
    squared_length,
)
from edgefuse.graph.geometry.tree import FAN_OUT, FAN_OUT_BITS
from edgefuse.jit.calls import Arguments, Array, Builder, Value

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
def _each_query(k: Builder, args: Arguments, unrolled: int) -> Iterator[_Query]:
    with k.share(args.query_count) as turn:
        cloud = args.query_clouds[turn]
        number = k.variable(turn)
        with k.when(args.in_tree_order > 0):  # so that the tiles of the last query are still in cache
            place = args.first_tiles[cloud] * TILE + turn - args.pointers[cloud]
            number.value = args.pointers[cloud] + args.ids[place]
        own = number.value - args.pointers[cloud]
        is_own_cloud = (own > -1) & (number.value < args.pointers[cloud + 1])
        yield _Query(
            number.value,
            args.queries + number.value * (unrolled or args.width),
            cloud,
            ((args.skips_own_number > 0) & is_own_cloud).select(own, -1),
            args.slots + args.offsets[number.value],
            args.offsets[number.value + 1] - args.offsets[number.value],
        )


def _scratch(args: Arguments) -> Array:
    """This thread's row of the scratch."""
    return args.scratch + args.started.fetch_add(1) * args.scratch_words


def _search(
    k: Builder,
    args: Arguments,
    query: _Query,
    unrolled: int,
    levels: int,
    squared_radius: Callable[[], Value],
    visit: Callable[[Value, Array], None],
    nearest_first: bool,
) -> None:
    """Calls `visit` with the squared distances and ids of each tile whose box is within the squared radius."""
    width = unrolled or args.width
    first_tile = args.first_tiles[query.cloud]
    tile_count = args.first_tiles[query.cloud + 1] - first_tile

    def read_tile(tile: Value) -> None:
        distances = squared_distances(k, width, args.tiles + (first_tile + tile) * width * TILE, query.point)
        visit(distances, args.ids.viewed("word") + (first_tile + tile) * TILE)

    def descend(level: int, node: Value) -> None:
        if level < 0:
            return read_tile(node)
        first_node = getattr(args, f"firsts{level}")[query.cloud]
        boxes = getattr(args, f"boxes{level}") + (first_node + node) * width * (2 * FAN_OUT)

        def gap(axis: Value | int) -> Value:
            low, high = ((boxes + (axis * 2 + end) * FAN_OUT).load(FAN_OUT, FAN_OUT) for end in (0, 1))
            return low.at_least(query.point[axis]).at_most(high) - query.point[axis]

        distances = squared_length(k, width, gap)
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


def nearest_points(k: Builder, args: Arguments, unrolled: int, levels: int) -> None:
    """Fills the slots with the nearest points, by distance and then by number."""
    scratch = _scratch(args)
    dtype = args.points.dtype
    tile_distances = k.local(dtype, TILE)
    best_distances = scratch.viewed(dtype)
    best_ids = (scratch + (args.scratch_words >> 1)).viewed("word")
    shifted = [LANES - 1, *range(LANES, 2 * LANES - 1)]

    def precedes(distance: Value, point: Value, other_distance: Value, other_point: Value) -> Value:
        return (distance < other_distance) | (distance.equals(other_distance) & (point < other_point))

    def insert(distance: Value, point: Value, capacity: Value) -> None:
        """Into the sorted list, without a branch: each entry stays, takes the one before it, or takes the new one."""
        distance = distance.broadcast(LANES)
        point = point.broadcast(LANES)
        previous = [k.variable(distance.like(-1)), k.variable(point)]
        lists = (best_distances, best_ids)
        with k.loop(0, capacity, LANES) as at:
            entries = [(each + at).load(LANES, LANES) for each in lists]
            before = [last.value.pick(shifted, entry) for last, entry in zip(previous, entries, strict=True)]
            changes = precedes(distance, point, *entries)
            moves = precedes(distance, point, *before)
            for part, new in enumerate((distance, point)):
                (lists[part] + at).store(
                    changes.select(moves.select(before[part], new), entries[part]), LANES
                )
                previous[part].value = entries[part]

    with _each_query(k, args, unrolled) as query:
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
                count.value += 1

        with k.when(query.capacity > 0):
            with k.loop(0, query.capacity, LANES) as at:
                (best_distances + at).store(k.constant(math.inf, dtype).broadcast(LANES), LANES)
                (best_ids + at).store(k.constant(-1, "word").broadcast(LANES), LANES)
            _search(k, args, query, unrolled, levels, lambda: best_distances[last], visit, nearest_first=True)
        args.counts[query.number] = count.value.at_most(query.capacity)
        with k.loop(0, count.value.at_most(query.capacity)) as at:
            query.slots.viewed("word")[at] = best_ids[at]


def points_within(k: Builder, args: Arguments, unrolled: int, levels: int, set_levels: int) -> None:
    """Fills the slots with the lowest-numbered points within the radius, and counts all of those.

    A tree yields points in no useful order. They are sorted through a bit set, each level of which has a bit for
    each word of the level below. With no such levels, points are taken as they come.
    """
    squared_radius = args.squared_radius.to(args.points.dtype)
    scratch = _scratch(args)
    bit_sets = [scratch + getattr(args, f"set_start{level}") for level in range(set_levels)]

    with _each_query(k, args, unrolled) as query:
        count = k.variable(k.constant(0))

        def take(point: Value) -> None:
            with k.when(count.value < query.capacity):
                query.slots[count.value] = point
            count.value += point.differs(query.skipped).unsigned()

        def visit(distances: Value, ids: Array) -> None:
            with each_bit(k, (distances < squared_radius).packed()) as lane:
                point = ids.viewed("int32")[lane]
                for level, words in enumerate(bit_sets):
                    bit = point >> level * WORD_BITS
                    words[bit >> WORD_BITS] |= k.constant(1) << (bit & 63)
                if not bit_sets:
                    take(point)

        def drain(level: int, word: Value) -> None:
            if level < 0:
                return take(word)
            with each_bit(k, bit_sets[level][word]) as bit:
                drain(level - 1, (word << WORD_BITS) + bit)
            bit_sets[level][word] = k.constant(0)

        _search(k, args, query, unrolled, levels, lambda: squared_radius, visit, nearest_first=False)
        if bit_sets:
            drain(set_levels - 1, k.constant(0))
        args.counts[query.number] = count.value


def write_edges(k: Builder, args: Arguments) -> None:
    """Packs the slots that were filled into two rows of an edge_index."""
    with k.share(args.query_count) as query:
        first_point = args.pointers[args.query_clouds[query]]
        slots = args.slots + (args.offsets[query] - args.starts[query])
        with k.span(args.starts, query) as edge:
            args.query_row[edge] = query
            args.point_row[edge] = first_point + slots[edge]
