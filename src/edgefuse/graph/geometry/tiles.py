"""Points in tiles, so that one vector holds a coordinate of many points. All geometric kernels read these."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from edgefuse.core.errors import CompileError
from edgefuse.graph.geometry.clouds import Clouds, pointers_of
from edgefuse.jit.calls import Arguments, Array, Builder, Value, run, threads_if

TILE = 32  # points in a tile
_MIN_PARALLEL_COORDINATES = 2048
_MAX_UNROLLED_WIDTH = 4


class Tiles:
    """Each cloud starts a new tile, and NaN fills its last one."""

    def __init__(self, clouds: Clouds) -> None:
        self.counts = (clouds.sizes + (TILE - 1)) // TILE
        self.first_tiles = pointers_of(self.counts)
        owners = np.arange(len(self.counts)).repeat(self.counts)
        self.coordinates = np.empty((len(owners), clouds.points.shape[1], TILE), clouds.points.dtype)
        self.ids = np.empty((len(owners), TILE), np.int32)  # each point's number within its cloud
        self.threads = threads_if(clouds.points.size >= _MIN_PARALLEL_COORDINATES)
        self.arguments: dict[str, Any] = {
            "threads": self.threads,
            "points": clouds.points,
            "pointers": clouds.pointers,
            "width": clouds.points.shape[1],
            "tiles": self.coordinates,
            "ids": self.ids,
            "first_tiles": self.first_tiles,
        }
        self._each_tile = self.arguments | {"owners": owners, "tile_count": len(owners)}

    def fill(self, by_ids: bool) -> None:
        """Copies the points in the order that `ids` gives, or else in their own."""
        run_unrolled(_fill, self._each_tile, by_ids)


def run_unrolled(generator: Callable[..., Any], arguments: dict[str, Any], *parameters: Hashable) -> Any:
    """The generator's first parameter is the "width" if that is small enough to unroll, or else 0."""
    unrolled = arguments["width"] if arguments["width"] <= _MAX_UNROLLED_WIDTH else 0
    try:
        return run(generator, unrolled, *parameters, **arguments)
    except CompileError as error:
        raise CompileError(f"knn, radius, nearest and fps need compiled kernels: {error}") from error


def squared_length(k: Builder, width: Value | int, component: Callable[[Any], Value]) -> Value:
    """Summed in order and without fused multiply-adds, so it has the same bits on any machine."""

    def square(axis: Value | int) -> Value:
        value = component(axis)
        return value * value

    total = k.variable(square(0))
    if isinstance(width, int):
        for axis in range(1, width):
            total.value += square(axis)
    else:
        with k.loop(1, width) as later_axis:
            total.value += square(later_axis)
    return total.value


def squared_distances(k: Builder, width: Value | int, tile: Array, point: Array, stride: int = TILE) -> Value:
    """From the point to each of a tile's, whose coordinates on one axis lie `stride` after those on the last."""
    return squared_length(k, width, lambda axis: (tile + axis * stride).load(TILE, TILE) - point[axis])


def least_lane(vector: Value) -> Value:
    """The minimum of a vector without NaN."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.pick(list(range(half))).at_most(vector.pick(list(range(half, 2 * half))))
    return vector.lane(0)


@contextmanager
def each_bit(k: Builder, bits: Value) -> Iterator[Value]:
    left = k.variable(bits)
    with k.repeat(lambda: left.value.differs(0)):
        position = left.value.lowest_bit()
        left.value &= left.value - 1
        yield position


def _fill(k: Builder, args: Arguments, unrolled: int, by_ids: bool) -> None:
    width = unrolled or args.width
    with k.share(args.tile_count) as tile:
        cloud = args.owners[tile]
        first = (tile - args.first_tiles[cloud]) * TILE
        count = (args.pointers[cloud + 1] - args.pointers[cloud] - first).at_most(TILE)
        out = args.tiles + tile * width * TILE
        with k.loop(0, width) as axis:
            (out + axis * TILE).store(k.constant(math.nan, out.dtype).broadcast(TILE), TILE)
        if not by_ids:
            with k.loop(0, TILE) as lane:
                args.ids[tile * TILE + lane] = first + lane
        with k.loop(0, count) as lane:
            point = args.points + (args.pointers[cloud] + args.ids[tile * TILE + lane]) * width
            with k.loop(0, width) as axis:
                out[axis * TILE + lane] = point[axis]
