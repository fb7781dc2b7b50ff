"""The kernels of `dense` for an input with many zeros, such as a bag of words.

The input needs no index. 64 of its values give a bit mask, whose set bits pick rows from a piece of the other
factor that fits the first-level cache.

The other products are added in the order of `dense`, and adding a zero changes nothing. So while the other factor
is finite the two give the same bits, and the choice between them may depend on the CPU.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.backends.cpu.dense import (
    BLOCK,
    GROUP,
    RUN,
    Panels,
    add_into,
    copy_block,
    each_gradient,
    each_output,
    each_part,
    row_of,
    zeros,
)
from edgefuse.backends.cpu.kernels import listed_row

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder, Variable
    from edgefuse.jit.values import Array, Value

SCAN = 64  # the input has at least so many features
SLICE = 16 * GROUP  # input features in one thread's part of a weight's gradient
_ROWS = 64  # that share a piece of the weight
_LINE = 16


def _nonzero_bits(row: Array, start: Value, window: Value) -> Value:
    """A bit for each feature from `start` on. It reads the SCAN from `window`, which is earlier at the row's end."""
    low, high = ((row + window + half).load(32, 32).differs(0.0).packed() for half in (0, 32))
    return (low | high << 32).unsigned_shift(start - window)


def _add_scaled(sums: list[Variable], value: Value, row: Array, lanes: int) -> None:
    for v, total in enumerate(sums):
        total.value = total.value.plus_product(value, (row + v * lanes).load(lanes, lanes))


def _add_picked(
    k: Builder, sums: list[Variable], mask: Value, values: Array, step: Value | int, piece: Array
) -> None:
    """sums += values[i * step] * piece[i], for the bits i of `mask` in ascending order."""
    lanes = k.target.vector_bytes // 4
    bits = k.variable(mask)
    with k.repeat(lambda: bits.value.differs(0)):
        at = bits.value.lowest_bit()
        _add_scaled(sums, values[at * step], piece + at * (len(sums) * lanes), lanes)
        bits.value = bits.value & (bits.value - 1)


def multiply(k: Builder, panels: Panels) -> None:
    lanes = panels.lanes
    x = k.array("x", "float32")
    rows, width, total, step = map(k.integer, ("rows", "width", "total", "x stride"))
    depth = total - 1
    masks = k.local("int64", RUN // SCAN * _ROWS)
    # The sums of the current run, which wait here from one piece of the weight to the next.
    partial_floats = _ROWS * panels.widest
    partials = k.local("float32", partial_floats)
    zero = k.constant(0.0, "float32").broadcast(lanes)
    with k.loop(0, partial_floats, lanes) as at:
        (partials + at).store(zero, lanes)

    def masks_of(start: Value) -> Array:
        return masks + (start - run) // SCAN * _ROWS

    def mark_rows() -> None:
        with k.loop(run, run_end, SCAN) as start:
            window = start.at_most(depth - SCAN)
            marks = masks_of(start)
            with k.loop(first, last) as row:
                marks[row - first] = _nonzero_bits(x + row * step, start, window)

    def add_piece(start: Value, piece: Array, vectors: int) -> None:
        marks = masks_of(start)
        with k.loop(first, last) as row:
            values = x + row * step + start
            mask = marks[row - first]
            for line in range(RUN, RUN + SCAN, _LINE):
                (values + line).prefetch()
            with k.when(mask.differs(0)):
                places = [partials + ((row - first) * vectors + v) * lanes for v in range(vectors)]
                sums = [k.variable(place.load(lanes, lanes)) for place in places]
                _add_picked(k, sums, mask, values, 1, piece)
                for place, each in zip(places, sums, strict=True):
                    place.store(each.value, lanes)

    def add_run(column: Value, features: int) -> None:
        counts = panels.counts(features)
        stride = panels.padded(features)
        panel = packed + column * total
        with k.loop(run, run_end, SCAN) as start:
            add_piece(start, panel + start * stride, len(counts))
        is_last = run_end.equals(depth)
        biases = [
            is_last.select((panel + depth * stride + v * lanes).load(lanes, lanes), zero)
            for v in range(len(counts))
        ]
        with k.loop(first, last) as row:
            results = out + row * width + column
            sums = partials + (row - first) * stride
            with k.when(run > 0):
                for v, count in enumerate(counts):
                    add_into(sums + v * lanes, (results + v * lanes).load(lanes, count))
            for v, count in enumerate(counts):
                (results + v * lanes).store((sums + v * lanes).load(lanes, lanes) + biases[v], count)
                (sums + v * lanes).store(zero, lanes)

    with k.share((rows + _ROWS - 1) // _ROWS) as block:
        first = block * _ROWS
        last = ((block + 1) * _ROWS).at_most(rows)
        with k.loop(0, depth, RUN) as run:
            run_end = (run + RUN).at_most(depth)
            mark_rows()
            with each_output(k) as (packed, out):
                panels.each(k, add_run)


def multiply_rows(k: Builder, listed: bool, panels: Panels, depth: int) -> None:
    """For a plan, whose format fixes another order of sums: one running total over a row's features that are not zero.

    It takes its rows and arguments as `dense.multiply_rows` does.
    """
    lanes = panels.lanes
    found = k.local("int32", depth + 8)

    def panel_of_row(column: Value, features: int) -> None:
        counts = panels.counts(features)
        stride = panels.padded(features)
        panel = k.array("packed", "float32") + column * (depth + 1)
        sums = zeros(k, lanes, len(counts))
        with k.loop(0, count.value) as at:
            _add_scaled(sums, x[found[at]], panel + found[at] * stride, lanes)
        for v, total in enumerate(sums):
            bias = (panel + depth * stride + v * lanes).load(lanes, lanes)
            (row_of(k, "out", row) + column + v * lanes).store(total.value + bias, counts[v])

    with k.loop(k.integer("first"), k.integer("last")) as at:
        row = listed_row(k, listed, at)
        x = row_of(k, "x0", row)
        count = k.variable(k.constant(0))
        with k.loop(0, depth, SCAN) as start:
            window = start.at_most(depth - SCAN)
            for line in range(0, SCAN, _LINE):
                (x + start + 8 * SCAN + line).prefetch()
            bits = k.variable(_nonzero_bits(x, start, window))
            at_next = k.variable(count.value)
            count.value = count.value + bits.value.set_bits()

            def take(several: int) -> None:
                """Too many does no harm, and saves a branch that cannot be foreseen."""
                for step in range(several):
                    found[at_next.value + step] = start + (bits.value | 1 << 63).lowest_bit()
                    bits.value = bits.value & (bits.value - 1)
                at_next.value = at_next.value + several

            take(3)
            with k.repeat(lambda: bits.value.differs(0)):
                take(6)
        panels.each(k, panel_of_row)


def weight_gradient(k: Builder, panels: Panels) -> None:
    """The argument "slice" is SLICE. A mask has a bit for each row of a BLOCK."""
    lanes = panels.lanes
    x = k.array("x", "float32")
    depth, wide, step = map(k.integer, ("depth", "wide", "x stride"))
    piece = k.local("float32", BLOCK * panels.widest)
    halves = [k.local("word", SLICE + _LINE) + _LINE for _ in range(2)]  # the last window may start early

    def mark_columns() -> None:
        for half, masks in enumerate(halves):
            with k.loop(low, high, _LINE) as start:
                window = start.at_most(depth - _LINE)
                bits = k.variable(k.constant(0, "word").broadcast(_LINE))
                bit = k.variable(k.constant(1, "word").broadcast(_LINE))
                with k.loop(first + 32 * half, (first + 32 * (half + 1)).at_most(last)) as row:
                    is_set = (x + row * step + window).load(_LINE, _LINE).differs(0.0)
                    bits.value = bits.value | is_set.select(bit.value, 0)
                    bit.value = bit.value << 1
                (masks + (window - low)).store(bits.value, _LINE)

    def add_piece(column: Value, features: int) -> None:
        counts = panels.counts(features)
        totals = copy_block(k, gradient + first * stride + column, stride, last - first, counts, piece)
        with k.when(low.equals(0)):
            add_into(segment_sums + depth * wide + column, *totals)
        with k.loop(0, high - low) as at:
            # The next block's rows, a third of one each time.
            coming = x + (last + at // 3) * step + low + (at - at // 3 * 3) * (SLICE // 3)
            for line in range(SLICE // _LINE // 3):
                (coming + line * _LINE).prefetch()
            lower, upper = (masks[at].unsigned() << 32 * half for half, masks in enumerate(halves))
            mask = lower | upper
            with k.when(mask.differs(0)):
                sums = zeros(k, lanes, len(counts))
                _add_picked(k, sums, mask, x + first * step + low + at, step, piece)
                for v, each in enumerate(sums):
                    add_into(segment_sums + (low + at) * wide + column + v * lanes, each.value)

    with each_part(k) as (segment, begin, end, low, high), k.loop(begin, end, BLOCK) as first:
        last = (first + BLOCK).at_most(end)
        mark_columns()
        with each_gradient(k, segment) as (gradient, stride, segment_sums):
            panels.each(k, add_piece)
