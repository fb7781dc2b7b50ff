"""A search tree over each cloud of a batch, built for all clouds at once.

Points are ordered as in a k-d tree whose cuts fall at powers of two, so each tile is a compact cell, and so is each
aligned run of tiles. A tile has a bounding box, `FAN_OUT` of those have one, and so on up. The tree is implicit: node i
of a level has the children from `i * FAN_OUT` on, whose boxes one vector tests together.
"""

import math
from collections.abc import Callable

import numpy as np

from edgefuse.graph.geometry.clouds import Clouds, pointers_of
from edgefuse.graph.geometry.tiles import TILE, Tiles, least_lane, run_unrolled
from edgefuse.jit.calls import Arguments, Array, Builder, Value

FAN_OUT_BITS = 3
FAN_OUT = 1 << FAN_OUT_BITS
_MAX_TILES_WITHOUT_TREE = 4
_SAMPLE_POINTS = 32  # points that decide the axis of a cut


class Tree(Tiles):
    def __init__(self, clouds: Clouds) -> None:
        super().__init__(clouds)
        most_tiles = -(-clouds.largest // TILE)
        cuts = (most_tiles - 1).bit_length() if most_tiles > _MAX_TILES_WITHOUT_TREE else 0
        self.levels = -(-cuts // FAN_OUT_BITS)  # with none, a search reads every tile, in the points' order
        if cuts:
            self._sort_points(cuts)
        self.fill(by_ids=cuts > 0)
        self._build_boxes()

    def _sort_points(self, cuts: int) -> None:
        keys = np.empty(self.ids.size, self.coordinates.dtype)
        cloud_starts = (self.first_tiles[:-1] * TILE).repeat(self.counts * TILE)
        self.ids.reshape(-1)[:] = np.arange(keys.size) - cloud_starts
        for cut in range(cuts, 0, -1):
            run_unrolled(_split, self._each_tile | {"keys": keys, "span": 1 << cut})

    def _build_boxes(self) -> None:
        """A level's boxes are (node, axis, low or high, child). Its "firsts" give each cloud's first node."""
        below = self.coordinates
        firsts_below = self.first_tiles
        for level in range(self.levels):
            children = firsts_below[1:] - firsts_below[:-1]
            firsts = pointers_of((children + (FAN_OUT - 1)) // FAN_OUT)
            boxes = np.full((firsts[-1], below.shape[1], 2, FAN_OUT), np.nan, below.dtype)
            shifts = (firsts[:-1] * FAN_OUT - firsts_below[:-1]).repeat(children)
            arrays = {"below": below, "boxes": boxes, "shifts": shifts}
            sizes = {"children": len(below), "width": below.shape[1], "threads": self.threads}
            run_unrolled(_enclose, {**arrays, **sizes}, 2 * FAN_OUT if level else TILE)
            below = self.arguments[f"boxes{level}"] = boxes
            firsts_below = self.arguments[f"firsts{level}"] = firsts


def _split(k: Builder, args: Arguments, unrolled: int) -> None:
    """Halves each aligned run of `span` tiles across the axis along which it is widest."""
    width = unrolled or args.width
    infinity = k.constant(math.inf, args.points.dtype)
    with k.share(args.tile_count) as tile:
        cloud = args.owners[tile]
        place = tile - args.first_tiles[cloud]
        count = (args.pointers[cloud + 1] - args.pointers[cloud] - place * TILE).at_most(args.span * TILE)
        middle = args.span * (TILE // 2)
        with k.when((place & (args.span - 1)).equals(0) & (count > middle)):
            points = args.points + args.pointers[cloud] * width
            ids = args.ids + tile * TILE
            keys = args.keys + tile * TILE
            widest = k.variable(k.constant(0))
            extent = k.variable(-infinity)
            with k.loop(0, width) as axis:
                low = k.variable(infinity)
                high = k.variable(-infinity)
                with k.loop(0, _SAMPLE_POINTS) as sample:
                    value = points[ids[sample * count // _SAMPLE_POINTS] * width + axis]
                    low.value = value.at_most(low.value)
                    high.value = value.at_least(high.value)
                with k.when(high.value - low.value > extent.value):
                    widest.value = axis
                    extent.value = high.value - low.value
            with k.loop(0, count) as at:
                keys[at] = points[ids[at] * width + widest.value].at_most(infinity)  # NaN becomes infinity
            _select(k, keys, ids, count, middle)


def _select(k: Builder, keys: Array, ids: Array, count: Value, middle: Value) -> None:
    """Quickselect: afterwards no key before `middle` is greater than any from there on."""
    start = k.variable(k.constant(0))
    stop = k.variable(count)
    state = k.variable(count)  # of the generator that picks pivots

    def partition(goes_first: Callable[[Value], Value]) -> Value:
        boundary = k.variable(start.value)
        with k.loop(start.value, stop.value) as at:  # it always swaps, so there is no branch to mispredict
            key = keys[at]
            for values, moved in ((keys, key), (ids, ids[at])):
                values[at] = values[boundary.value]
                values[boundary.value] = moved
            boundary.value += goes_first(key).unsigned()
        return boundary.value

    with k.repeat(lambda: (start.value < middle) & (middle < stop.value)):
        state.value = state.value * 6364136223846793005 + 1442695040888963407  # Knuth's generator
        pivot = keys[start.value + (state.value.unsigned_shift(32) * (stop.value - start.value) >> 32)]
        boundary = k.variable(partition(lambda key: key < pivot))
        pivot_is_least = boundary.value.equals(start.value)
        with k.when(pivot_is_least):
            boundary.value = partition(lambda key: key <= pivot).at_most(middle)
        stop.value = (boundary.value > middle).select(boundary.value, stop.value)
        start.value = (boundary.value > middle).select(start.value, boundary.value)


def _enclose(k: Builder, args: Arguments, unrolled: int, lanes: int) -> None:
    """Writes the box of each child: of a tile's points, or of the corners of a node's boxes. NaN is left out."""
    width = unrolled or args.width
    infinity = k.constant(math.inf, args.below.dtype)
    with k.share(args.children) as child, k.loop(0, width) as axis:
        values = (args.below + (child * width + axis) * lanes).load(lanes, lanes)
        place = child + args.shifts[child]
        box = args.boxes + ((place >> FAN_OUT_BITS) * width + axis) * (2 * FAN_OUT)
        box[place & (FAN_OUT - 1)] = least_lane(values.at_most(infinity))
        box[(place & (FAN_OUT - 1)) + FAN_OUT] = -least_lane((-values).at_most(infinity))
