"""The kernels of `dense` for an input with many zeros, such as a bag of words.

The input needs no index. 64 of its values give a bit mask, whose set bits pick rows from a piece of the other
factor that fits the first-level cache.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from edgefuse.backends.cpu.dense import GROUP, Panels, add_into, each_gradient, each_output, each_part, zeros

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

SCAN = 64  # the input has at least so many features
SLICE = 16 * GROUP  # input features in one thread's part of a weight's gradient
_ROWS = 64  # that share a piece of the weight
_LINE = 16


def _picked(
    k: Builder, mask: Value, values: Array, step: Value | int, piece: Array, vectors: int
) -> list[Value]:
    """The sum of values[i * step] * piece[i] over the bits i of `mask`."""
    lanes, bits = k.target.vector_bytes // 4, k.variable(mask)
    sums = zeros(k, lanes, vectors)
    with k.repeat(lambda: bits.value.differs(0)):
        at = bits.value.lowest_bit()
        value, row = values[at * step], piece + at * (vectors * lanes)
        for v, total in enumerate(sums):
            total.value = total.value.plus_product(value, (row + v * lanes).load(lanes, lanes))
        bits.value = bits.value & (bits.value - 1)
    return [total.value for total in sums]


def multiply(k: Builder, panels: Panels) -> None:
    lanes, x = panels.lanes, k.array("x", "float32")
    rows, width, total, step = map(k.integer, ("rows", "width", "total", "x stride"))
    masks = k.local("int64", _ROWS)

    def start_with_bias(column: Value, features: int) -> None:
        bias = packed + column * total + (total - 1) * panels.padded(features)
        with k.loop(first, last) as row:
            for v, count in enumerate(panels.counts(features)):
                (out + row * width + column + v * lanes).store((bias + v * lanes).load(lanes, lanes), count)

    def add_piece(column: Value, features: int) -> None:
        counts, piece = panels.counts(features), packed + column * total + start * panels.padded(features)
        with k.loop(first, last) as row:
            for line in range(SCAN, 2 * SCAN, _LINE):
                (x + row * step + start + line).prefetch()
            with k.when(masks[row - first].differs(0)):
                sums = _picked(k, masks[row - first], x + row * step + start, 1, piece, len(counts))
                for v, count in enumerate(counts):
                    into = out + row * width + column + v * lanes
                    into.store(into.load(lanes, count) + sums[v], count)

    with k.share((rows + _ROWS - 1) // _ROWS) as block:
        first, last = block * _ROWS, ((block + 1) * _ROWS).at_most(rows)
        with each_output(k) as (packed, out):
            panels.each(k, start_with_bias)
        with k.loop(0, total - 1, SCAN) as start:
            window = start.at_most(total - 1 - SCAN)
            with k.loop(first, last) as row:
                halves = [(x + row * step + window + at).load(32, 32).differs(0.0).packed() for at in (0, 32)]
                masks[row - first] = (halves[0] | halves[1] << 32).unsigned_shift(start - window)
            with each_output(k) as (packed, out):
                panels.each(k, add_piece)


def correlate(k: Builder, panels: Panels) -> None:
    """It leaves the row for the ones at zero. "slice" is SLICE."""
    lanes, x = panels.lanes, k.array("x", "float32")
    depth, wide, step = map(k.integer, ("depth", "wide", "x stride"))
    scale = k.array("scale", "float32")[0]
    piece = k.local("float32", SCAN * max(panels.whole, panels.padded(panels.last)))
    halves = [k.local("word", SLICE + _LINE) + _LINE for _ in range(2)]  # the last window may start early

    def mark_columns() -> None:
        for half, masks in enumerate(halves):
            with k.loop(low, high, _LINE) as start:
                window, bits = (
                    start.at_most(depth - _LINE),
                    k.variable(k.constant(0, "word").broadcast(_LINE)),
                )
                bit = k.variable(k.constant(1, "word").broadcast(_LINE))
                with k.loop(first + 32 * half, (first + 32 * (half + 1)).at_most(last)) as row:
                    is_set = (x + row * step + window).load(_LINE, _LINE).differs(0.0)
                    bits.value, bit.value = bits.value | is_set.select(bit.value, 0), bit.value << 1
                (masks + (window - low)).store(bits.value, _LINE)

    def add_piece(column: Value, features: int) -> None:
        counts = panels.counts(features)
        with k.loop(first, last) as row:
            for v, count in enumerate(counts):
                value = (gradient + row * stride + column + v * lanes).load(lanes, count)
                (piece + (row - first) * (len(counts) * lanes) + v * lanes).store(value * scale, lanes)
        with k.loop(0, high - low) as at:
            for line in range(SLICE // _LINE // 3):  # the next block's rows, a third of one each time
                (
                    x + (last + at // 3) * step + low + (at - at // 3 * 3) * (SLICE // 3) + line * _LINE
                ).prefetch()
            mask = functools.reduce(
                operator.or_, (masks[at].unsigned() << 32 * i for i, masks in enumerate(halves))
            )
            with k.when(mask.differs(0)):
                for v, value in enumerate(
                    _picked(k, mask, x + first * step + low + at, step, piece, len(counts))
                ):
                    add_into(mine + (low + at) * wide + column + v * lanes, value)

    with each_part(k) as (segment, begin, end, low, high), k.loop(begin, end, SCAN) as first:
        last = (first + SCAN).at_most(end)
        mark_columns()
        with each_gradient(k, segment) as (gradient, stride, mine):
            panels.each(k, add_piece)
