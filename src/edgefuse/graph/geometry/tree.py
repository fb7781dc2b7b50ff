"""A search tree over each cloud of a batch, built for all clouds at once.

Points are ordered as in a k-d tree whose cuts fall at powers of two, so each tile is a compact cell, and so is each
aligned run of tiles. A tile has a bounding box, `FAN_OUT` of those have one, and so on up. The tree is implicit: node i
of a level has the children from `i * FAN_OUT` on, whose boxes one vector tests together.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.graph.geometry.clouds import Clouds, pointers_of
from edgefuse.graph.geometry.tiles import TILE, Tiles, least_lane, width_of
from edgefuse.graph.layouts import address, addresses

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

FAN_OUT_BITS = 3
FAN_OUT = 1 << FAN_OUT_BITS
_MAX_TILES_WITHOUT_TREE = 4
_SAMPLE_POINTS = 32  # points that decide the axis of a cut


class Tree:
    def __init__(self, clouds: Clouds) -> None:
        self.tiles = Tiles(clouds)
        self.arguments = dict(self.tiles.arguments)
        self._arrays: list[np.ndarray] = []  # which the arguments point into
        most_tiles = -(-clouds.largest // TILE)
        cuts = (most_tiles - 1).bit_length() if most_tiles > _MAX_TILES_WITHOUT_TREE else 0
        self.levels = -(-cuts // FAN_OUT_BITS)  # with none, a search reads every tile, in the points' order
        if cuts:
            self._sort_points(cuts)
        self.tiles.fill(by_ids=cuts > 0)
        self._build_boxes()

    def _sort_points(self, cuts: int) -> None:
        tiles = self.tiles
        keys = np.empty(tiles.ids.size, tiles.coordinates.dtype)
        cloud_starts = (tiles.first_tiles[:-1] * TILE).repeat(tiles.counts * TILE)
        tiles.ids.reshape(-1)[:] = np.arange(keys.size) - cloud_starts
        for cut in range(cuts, 0, -1):
            arguments = {**self.arguments, "keys": address(keys), "span": 1 << cut}
            tiles.kernel(_split).share(tiles.is_large, arguments)

    def _build_boxes(self) -> None:
        """A level's boxes are (node, axis, low or high, child). Its "firsts" give each cloud's first node."""
        counts, coordinates = self.tiles.counts, self.tiles.coordinates
        below, firsts_below = coordinates, self.tiles.first_tiles
        for level in range(self.levels):
            counts = (counts + (FAN_OUT - 1)) // FAN_OUT
            firsts = pointers_of(counts)
            boxes = np.full((firsts[-1], coordinates.shape[1], 2, FAN_OUT), np.nan, coordinates.dtype)
            shifts = (firsts[:-1] * FAN_OUT - firsts_below[:-1]).repeat(firsts_below[1:] - firsts_below[:-1])
            arguments = self.arguments | addresses(below=below, boxes=boxes, shifts=shifts)
            kernel = self.tiles.kernel(_enclose, 2 * FAN_OUT if level else TILE)
            kernel.share(self.tiles.is_large, arguments | {"children": len(below)})
            self._arrays += [boxes, firsts]
            self.arguments |= {f"boxes{level}": address(boxes), f"firsts{level}": address(firsts)}
            below, firsts_below = boxes, firsts


def _split(k: Builder, dtype: str, unrolled: int) -> None:
    """Halves each aligned run of "span" tiles across the axis along which it is widest."""
    pointers, span, width = k.array("pointers", "int64"), k.integer("span"), width_of(k, unrolled)
    infinity = k.constant(math.inf, dtype)
    with k.share(k.integer("tile_count")) as tile:
        cloud = k.array("owners", "int64")[tile]
        place = tile - k.array("first_tiles", "int64")[cloud]
        count = (pointers[cloud + 1] - pointers[cloud] - place * TILE).at_most(span * TILE)
        middle = span * (TILE // 2)
        with k.when((place & (span - 1)).equals(0) & (count > middle)):
            points = k.array("points", dtype) + pointers[cloud] * width
            ids, keys = k.array("ids", "int32") + tile * TILE, k.array("keys", dtype) + tile * TILE
            widest, extent = k.variable(k.constant(0)), k.variable(-infinity)
            with k.loop(0, width) as axis:
                low, high = k.variable(infinity), k.variable(-infinity)
                with k.loop(0, _SAMPLE_POINTS) as sample:
                    value = points[ids[sample * count // _SAMPLE_POINTS] * width + axis]
                    low.value = (value < low.value).select(value, low.value)
                    high.value = (value > high.value).select(value, high.value)
                with k.when(high.value - low.value > extent.value):
                    widest.value, extent.value = axis, high.value - low.value
            with k.loop(0, count) as at:
                keys[at] = points[ids[at] * width + widest.value].at_most(infinity)  # NaN becomes infinity
            _select(k, keys, ids, count, middle)


def _select(k: Builder, keys: Array, ids: Array, count: Value, middle: Value) -> None:
    """Quickselect: afterwards no key before `middle` is greater than any from there on."""
    start, stop = k.variable(k.constant(0)), k.variable(count)
    state = k.variable(count)  # of the generator that picks pivots

    def partition(goes_first: Callable[[Value], Value]) -> Value:
        boundary = k.variable(start.value)
        with k.loop(start.value, stop.value) as at:  # it always swaps, so there is no branch to mispredict
            key, point = keys[at], ids[at]
            keys[at], ids[at] = keys[boundary.value], ids[boundary.value]
            keys[boundary.value], ids[boundary.value] = key, point
            boundary.value = boundary.value + goes_first(key).unsigned()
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


def _enclose(k: Builder, dtype: str, unrolled: int, lanes: int) -> None:
    """Writes the box of each child: of a tile's points, or of the corners of a node's boxes. NaN is left out."""
    width = width_of(k, unrolled)
    infinity = k.constant(math.inf, dtype)
    with k.share(k.integer("children")) as child, k.loop(0, width) as axis:
        values = (k.array("below", dtype) + (child * width + axis) * lanes).load(lanes, lanes)
        place = child + k.array("shifts", "int64")[child]
        box = k.array("boxes", dtype) + ((place >> FAN_OUT_BITS) * width + axis) * (2 * FAN_OUT)
        box[place & (FAN_OUT - 1)] = least_lane(values.at_most(infinity))
        box[(place & (FAN_OUT - 1)) + FAN_OUT] = -least_lane((-values).at_most(infinity))
