"""Kernels for bfloat16 matrix products on Intel's matrix unit. They sum in float32, as torch's do.

Everything is cut into squares of SIDE x SIDE, which are padded with zeros. A square of a factor fills two of the unit's
registers, and one of sums four. A row's bits depend neither on its neighbours nor on the threads.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.backends.cpu.dense import add_into, each_gradient, each_part, zeros

if TYPE_CHECKING:
    from edgefuse.jit.amx import Registers
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

SIDE = 32
MAX_DEPTH = 1024  # of all inputs together, each padded to whole squares
SLICE = 256  # input features in one thread's part of a weight's gradient
_HALF = SIDE // 2
_SQUARE_WORDS = SIDE * _HALF  # a word is a pair of bfloat16 values
_BLOCK = 128  # rows summed in registers before they join a weight's gradient
_QUARTERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # of a square of sums, which lie in the registers 0 to 3


def _add_products(k: Builder, unit: Registers, left: Array, right: Array, squares: Value) -> None:
    """Adds the products of so many consecutive squares. The right ones have their rows interleaved in pairs."""
    stride = k.constant(_HALF)
    with k.loop(0, squares * _SQUARE_WORDS, _SQUARE_WORDS) as at:
        for half in range(2):
            unit.load(4 + half, left + at + half * _HALF * _HALF, stride)
            unit.load(6 + half, right + at + half * _HALF * _HALF, stride)
        for register, (row, column) in enumerate(_QUARTERS):
            unit.add_product(register, 4 + row, 6 + column)


def _quarters(square: Array, stride: Value) -> list[Array]:
    return [square + stride * (row * _HALF) + column * _HALF for row, column in _QUARTERS]


def _prefetch(k: Builder, x: Array, step: Value, features: Value, first: Value, end: Value) -> None:
    with k.loop(first, end) as row, k.loop(0, features, SIDE) as column:
        (x + row * step + column).prefetch(level=2)


def multiply(k: Builder, stream: bool) -> None:
    """out = [x0 | x1 | ...] @ packed + bias, on all threads, for each projection.

    "outs" holds the addresses of each one's packed weight, bias and result. To `stream` the results past the caches,
    their rows are whole cache lines.
    """
    from edgefuse.jit import amx

    rows, width, squares = map(k.integer, ("rows", "width", "squares"))
    inputs = k.array("inputs", "int64")  # the address, row stride and depth of each
    outs = k.array("outs", "int64")
    strip = k.local("word", MAX_DEPTH * _HALF)
    sums = k.local("float32", SIDE * SIDE)

    def copy_strip() -> None:
        done = k.variable(k.constant(0))
        with k.loop(0, k.integer("input count") * 3, 3) as entry:
            step = inputs[entry + 1]
            depth = inputs[entry + 2]
            x = inputs[entry].as_array("bfloat16") + first * step
            with k.loop(0, depth, SIDE) as start:
                with k.loop(0, height) as row:
                    halves = amx.load_halves(x + row * step + start, depth - start)
                    (strip + done.value + row * _HALF).store(halves.reinterpreted("word"), _HALF)
                done.value = done.value + _SQUARE_WORDS

    def prefetch_share() -> None:
        """Each square of the result fetches some rows of the next strip, so that memory is busy all the time."""
        low, high = (first + SIDE + (at * SIDE // width).at_most(SIDE) for at in (column, column + SIDE))
        with k.loop(0, k.integer("input count") * 3, 3) as entry:
            _prefetch(k, inputs[entry].as_array("bfloat16"), inputs[entry + 1], inputs[entry + 2], low, high)

    def store_square() -> None:
        bias = outs[which + 1].as_array("float32") + column
        biases = [(bias + at).load(_HALF, _HALF) for at in (0, _HALF)]
        out = outs[which + 2].as_array("bfloat16") + first * width + column
        with k.loop(0, height) as row:
            low, high = ((sums + row * SIDE + at).load(_HALF, _HALF) for at in (0, _HALF))
            halves = amx.to_halves(low + biases[0], high + biases[1])
            if stream:
                (out + row * width).viewed("word").stream(halves.reinterpreted("word"))
            else:
                amx.store_halves(out + row * width, halves, width - column)

    with amx.registers(k) as unit, k.share((rows + (SIDE - 1)) // SIDE) as number:
        first = number * SIDE
        height = (rows - first).at_most(SIDE)  # the rows below hold anything, and their results are dropped
        copy_strip()
        with k.loop(0, k.integer("projections") * 3, 3) as which, k.loop(0, width, SIDE) as column:
            for register in range(len(_QUARTERS)):
                unit.clear(register)
            _add_products(k, unit, strip, outs[which].as_array("word") + column * _HALF * squares, squares)
            with k.when(which.equals(0)):
                prefetch_share()
            for register, place in enumerate(_quarters(sums, k.constant(SIDE))):
                unit.store(register, place, k.constant(SIDE))
            store_square()


def _zipped(first: Value, second: Value) -> list[Value]:
    """The lanes of both in turn, as two vectors."""
    lanes = first.lanes
    order = [lane + side for lane in range(lanes) for side in (0, lanes)]
    return [first.pick(order[:lanes], second), first.pick(order[lanes:], second)]


def _interleave(k: Builder, x: Array, step: Value, rows: Value, features: Value, into: Array) -> list[Value]:
    """Copies up to SIDE features of `rows` into squares, with the rows interleaved in pairs. Returns their sums."""
    from edgefuse.jit import amx

    totals = zeros(k, _HALF, 2)
    with k.loop(0, rows, SIDE) as start, k.loop(0, _HALF) as pair:
        row = start + pair * 2
        even, odd = (amx.load_halves(x + at * step, (at < rows).select(features, 0)) for at in (row, row + 1))
        for half, (total, halves) in enumerate(zip(totals, _zipped(even, odd), strict=True)):
            words = halves.reinterpreted("word")
            (into + (start + pair) * _HALF + half * _HALF * _HALF).store(words, _HALF)
            total.value = total.value + ((words << 16).as_float() + (words & -(1 << 16)).as_float())
    return [total.value for total in totals]


def _transpose(words: Array) -> None:
    """16 x 16 words in place."""
    rows = [(words + at * _HALF).load(_HALF, _HALF) for at in range(_HALF)]
    for _ in range(4):
        rows = [each for at in range(8) for each in _zipped(rows[at], rows[at + 8])]
    for at, row in enumerate(rows):
        (words + at * _HALF).store(row, _HALF)


def weight_gradient(k: Builder) -> None:
    """sums[segment] += [x | 1].T @ gradient, as in `dense`. "depth" and "wide" are padded, and "slice" is SLICE."""
    from edgefuse.jit import amx

    depth, wide, step = map(k.integer, ("depth", "wide", "x stride"))
    transposed = k.local("word", SLICE * _BLOCK // 2)
    block = k.local("word", SIDE * _BLOCK // 2)

    def strip_of(feature: Value) -> Array:
        return transposed + (feature - low) * (_BLOCK // 2)

    def add_square(feature: Value) -> None:
        places = _quarters(sums + feature * wide + column, wide)
        for register, place in enumerate(places):
            unit.load(register, place, wide)
        _add_products(k, unit, strip_of(feature), block, squares)
        # Each square fetches some rows of the next block, so that memory is busy all the time.
        number = column * (high - low) + (feature - low) * SIDE
        ends = [at * _BLOCK // (wide * (high - low)) + _BLOCK for at in (number, number + SIDE * SIDE)]
        _prefetch(k, x + low, step, high - low, *ends)
        _prefetch(k, gradient, stride, wide, *ends)
        for register, place in enumerate(places):
            unit.store(register, place, wide)

    with (
        amx.registers(k) as unit,
        each_part(k) as (segment, begin, end, low, high),
        k.loop(begin, end, _BLOCK) as first,
    ):
        length = (end - first).at_most(_BLOCK)
        squares = (length + (SIDE - 1)) // SIDE
        x = k.array("x", "bfloat16") + first * step
        with k.loop(low, high, SIDE) as feature:
            _interleave(k, x + feature, step, length, k.integer("features") - feature, strip_of(feature))
            with k.loop(0, squares * _SQUARE_WORDS, _HALF * _HALF) as at:
                _transpose(strip_of(feature) + at)
        with each_gradient(k, segment) as (whole, stride, sums), k.loop(0, wide, SIDE) as column:
            gradient = whole.viewed("bfloat16") + first * stride
            totals = _interleave(k, gradient + column, stride, length, k.integer("width") - column, block)
            with k.when(low.equals(0)):
                add_into(sums + depth * wide + column, *totals)
            with k.loop(low, high, SIDE) as feature:
                add_square(feature)
