"""Points in tiles, so that one vector holds a coordinate of many points. All geometric kernels read these."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.core.errors import CompileError
from edgefuse.graph.geometry.clouds import Clouds, pointers_of
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.launch import Kernel
    from edgefuse.jit.values import Value

TILE = 32  # points in a tile
_MIN_PARALLEL_COORDINATES = 2048
_MAX_UNROLLED_WIDTH = 4
_TYPE_NAMES = {4: "float32", 8: "float64"}


class Tiles:
    """Each cloud starts a new tile, and NaN fills its last one."""

    def __init__(self, clouds: Clouds) -> None:
        self.clouds = clouds
        self.counts = (clouds.sizes + (TILE - 1)) // TILE
        self.first_tiles = pointers_of(self.counts)
        self._owners = np.arange(len(self.counts), dtype=np.int64).repeat(self.counts)
        width = clouds.points.shape[1]
        dtype = clouds.points.dtype
        self.coordinates = np.empty((len(self._owners), width, TILE), dtype)
        self.ids = np.empty((len(self._owners), TILE), np.int32)  # each point's number within its cloud
        self.is_large = clouds.points.size >= _MIN_PARALLEL_COORDINATES
        self.arguments = {
            "points": address(clouds.points),
            "pointers": address(clouds.pointers),
            "first_tiles": address(self.first_tiles),
            "owners": address(self._owners),
            "tiles": address(self.coordinates),
            "ids": address(self.ids),
            "tile_count": len(self._owners),
            "width": width,
        }

    def kernel(self, generator: Callable[..., None], *parameters: object) -> Kernel:
        return kernel_for(self.clouds.points, generator, *parameters)

    def fill(self, by_ids: bool) -> None:
        """Copies the points in the order that `ids` gives, or else in their own."""
        self.kernel(_fill, by_ids).share(self.is_large, self.arguments)


def kernel_for(points: np.ndarray, generator: Callable[..., None], *parameters: object) -> Kernel:
    """The generator first takes the points' type, and their width if that is small enough to unroll, or else 0."""
    unrolled = points.shape[1] if points.shape[1] <= _MAX_UNROLLED_WIDTH else 0
    try:
        return compiled(generator, _TYPE_NAMES[points.itemsize], unrolled, *parameters)
    except CompileError as error:
        raise CompileError(f"knn, radius, nearest and fps need compiled kernels: {error}") from error


def width_of(k: Builder, unrolled: int) -> Value:
    return k.constant(unrolled) if unrolled else k.integer("width")


def squared_length(k: Builder, unrolled: int, component: Callable[[Value | int], Value]) -> Value:
    """Summed in order and without fused multiply-adds, so it has the same bits on any machine."""

    def square(axis: Value | int) -> Value:
        value = component(axis)
        return value * value

    total = k.variable(square(0))
    if unrolled:
        for axis in range(1, unrolled):
            total.value = total.value + square(axis)
    else:
        with k.loop(1, k.integer("width")) as later_axis:
            total.value = total.value + square(later_axis)
    return total.value


def least_lane(vector: Value) -> Value:
    """The minimum of a vector without NaN."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = vector.pick(list(range(half))), vector.pick(list(range(half, 2 * half)))
        vector = (low < high).select(low, high)
    return vector.lane(0)


@contextmanager
def each_bit(k: Builder, bits: Value) -> Iterator[Value]:
    left = k.variable(bits)
    with k.repeat(lambda: left.value.differs(0)):
        position = left.value.lowest_bit()
        left.value = left.value & (left.value - 1)
        yield position


def _fill(k: Builder, dtype: str, unrolled: int, by_ids: bool) -> None:
    pointers, ids, width = k.array("pointers", "int64"), k.array("ids", "int32"), width_of(k, unrolled)
    with k.share(k.integer("tile_count")) as tile:
        cloud = k.array("owners", "int64")[tile]
        first = (tile - k.array("first_tiles", "int64")[cloud]) * TILE
        count = (pointers[cloud + 1] - pointers[cloud] - first).at_most(TILE)
        out = k.array("tiles", dtype) + tile * width * TILE
        with k.loop(0, width) as axis:
            (out + axis * TILE).store(k.constant(math.nan, dtype).broadcast(TILE), TILE)
        if not by_ids:
            with k.loop(0, TILE) as lane:
                ids[tile * TILE + lane] = first + lane
        with k.loop(0, count) as lane:
            point = k.array("points", dtype) + (pointers[cloud] + ids[tile * TILE + lane]) * width
            with k.loop(0, width) as axis:
                out[axis * TILE + lane] = point[axis]
