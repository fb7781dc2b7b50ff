"""Kernels that copy weights into the panels of `dense`, and their gradients out of its segments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.backends.cpu.dense import add_into, clear

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder


def pack(k: Builder) -> None:
    """Copies strided [depth, width] matrices into panels that are "total" rows deep, and zeroes the rest.

    Each of the "matrices" is an address, a depth, two strides, the start of its panels and its first row in them.
    """
    matrices, packed = k.array("matrices", "int64"), k.array("packed", "float32")
    whole, before_last = k.integer("whole"), k.integer("before last")
    clear(k, packed, k.integer("floats"))
    with k.loop(0, k.integer("matrix count") * 6, 6) as at, k.loop(0, k.integer("width")) as column:
        address, depth, row_stride, column_stride, panels, first = (matrices[at + i] for i in range(6))
        is_whole = column < before_last
        start = is_whole.select(column // whole * whole, before_last)
        stride = is_whole.select(whole, k.integer("last"))
        into = packed + (panels + start * k.integer("total") + first * stride + column - start)
        source = address.as_array("float32") + column * column_stride
        with k.loop(0, depth) as row:
            into[row * stride] = source[row * row_stride]


def add_segments(k: Builder) -> None:
    """Adds up a power of two of segments in pairs, and divides by the scale.

    "outs" holds two addresses for each projection: a [width, depth] gradient of its weight, and one of its bias.
    "flag" is set if a sum is not finite.
    """
    lanes = k.target.vector_bytes // 4
    sums, outs = k.array("sums", "float32"), k.array("outs", "int64")
    depth, wide, count = map(k.integer, ("depth", "wide", "projections"))
    scale = k.array("scale", "float32")[0]
    with k.share(count * (depth + 1)) as item:
        which = item // (depth + 1)
        feature = item - which * (depth + 1)
        segment = count * k.integer("sum floats")
        row = sums + item * wide
        is_weight = feature < depth
        half = k.variable(k.integer("segments") // 2)
        with k.repeat(lambda: half.value > 0):
            with k.loop(0, half.value) as low, k.loop(0, wide, lanes) as column:
                other = row + (low + half.value) * segment + column
                add_into(row + low * segment + column, other.load(lanes, lanes))
            half.value = half.value // 2
        address = is_weight.select(outs[which * 2] + feature * 4, outs[which * 2 + 1])
        with k.loop(0, k.integer("width")) as column:
            address.as_array("float32")[column * is_weight.select(depth, 1)] = row[column] / scale
            with k.when((row[column] - row[column]).is_nan()):
                k.array("flag", "int64")[0] = k.constant(1)
