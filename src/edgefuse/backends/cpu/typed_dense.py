"""Kernels for a matrix product whose weight depends on each edge's type, fused with the gather and the sum.

The edges of some pairs of one relation are summed into rows that stay in cache, and `dense.tile` multiplies those. A
target adds up its relations in ascending order, whichever thread it falls to, so no bit depends on the threads.
"""

from collections.abc import Callable
from dataclasses import dataclass

from edgefuse.backends.cpu import dense
from edgefuse.backends.cpu.dense import Panels
from edgefuse.jit.calls import Arguments, Array, Builder, Value

ROWS = 8 * dense.GROUP  # pairs that are gathered together
LINE = 16  # floats in a cache line
_SUMMED_VECTORS = 8  # of a row, in one walk over a pair's edges
_EDGES_AHEAD = 8


def whole_lines(floats: int) -> int:
    return -(-floats // LINE) * LINE


@dataclass(frozen=True)
class Blocks:
    """The shape of one relation's weight: `count` blocks of [depth, width] along its diagonal."""

    count: int
    depth: int
    width: int

    @property
    def row_floats(self) -> int:
        """From one gathered row to the next. The extra line keeps them out of each other's sets of the cache."""
        return whole_lines(self.count * self.depth) + LINE

    @property
    def packed_floats(self) -> int:
        """Of one block."""
        return whole_lines(self.depth) * whole_lines(self.width)


def _in_pieces(k: Builder, length: int, most: int, body: Callable[[Value, int], None]) -> None:
    """Calls `body` with the start and the length of the whole pieces of range(length), and of the rest."""
    whole = length // most * most
    if whole:
        with k.loop(0, whole, most) as start:
            body(start, most)
    if length > whole:
        body(k.constant(whole), length - whole)


def _fill(k: Builder, lanes: int, out: Array, values: Array | None, length: int) -> None:
    zero = k.constant(0.0, "float32").broadcast(lanes)

    def vector(at: Value, count: int) -> None:
        (out + at).store(zero if values is None else (values + at).load(lanes, count), count)

    _in_pieces(k, length, lanes, vector)


def _own_scratch(args: Arguments) -> Array:
    return args.scratch.as_array("float32") + args.arrivals.fetch_add(1) * args.scratch_floats


def _gather(
    k: Builder, args: Arguments, blocks: Blocks, panels: Panels, first: Value, count: Value, rows: Array
) -> None:
    """rows[i] = the sum of scale * x[source] over the edges of pair `first + i`."""
    lanes = panels.lanes

    def columns(column: Value, features: int) -> None:
        counts = panels.counts(features)
        sums = dense.zeros(k, lanes, len(counts))
        with k.span(args.pointers, first + at) as edge:
            row = args.x + column + args.sources[edge] * args.x_stride
            later = args.x + column + args.sources[edge + _EDGES_AHEAD] * args.x_stride
            for line in range(0, features, LINE):
                (later + line).prefetch()
            scale = args.scales[edge]
            for v, total in enumerate(sums):
                total.value = total.value.plus_product(scale, (row + v * lanes).load(lanes, counts[v]))
        for v, total in enumerate(sums):
            (rows + at * blocks.row_floats + column + v * lanes).store(total.value, lanes)

    with k.loop(0, count) as at:
        _in_pieces(k, blocks.count * blocks.depth, _SUMMED_VECTORS * lanes, columns)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Of a square matrix whose size is a power of two, by perfect shuffles."""
    lanes = len(vectors)
    half = lanes // 2
    orders = [[start + at // 2 + at % 2 * lanes for at in range(lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[at].pick(order, vectors[at + half]) for at in range(half) for order in orders]
    return vectors


def _pack(
    k: Builder, blocks: Blocks, panels: Panels, block: Array, step: Value, by_column: bool, packed: Array
) -> None:
    """One block into panels. `step` leads from one of its rows to the next, or from one column to the next."""
    lanes = panels.lanes

    def one_panel(column: Value, features: int) -> None:
        stride = panels.padded(features)
        panel = packed + column * whole_lines(blocks.depth)

        def square(row: Value, count: int) -> None:
            with k.loop(0, stride, lanes) as low:
                columns = [(column + low + at).at_most(blocks.width - 1) for at in range(lanes)]
                loaded = [(block + row + each * step).load(lanes, count) for each in columns]
                for at, vector in enumerate(_transposed(loaded)[:count]):
                    (panel + row * stride + low + at * stride).store(vector, lanes)

        if by_column:
            _in_pieces(k, blocks.depth, lanes, square)
            return
        with k.loop(0, blocks.depth) as row:
            for v, count in enumerate(panels.counts(features)):
                value = (block + column + row * step + v * lanes).load(lanes, count)
                (panel + row * stride + v * lanes).store(value, lanes)

    panels.each(k, one_panel)


def _add(out: Array, values: list[Value], counts: list[int]) -> None:
    for v, (value, count) in enumerate(zip(values, counts, strict=True)):
        place = out + v * value.lanes
        place.store(place.load(value.lanes, count) + value, count)


def multiply(k: Builder, args: Arguments, blocks: Blocks, panels: Panels, by_column: bool) -> None:
    """out[target] = offset[target] + the sum over its pairs of (gathered row @ weight[relation] + bias[relation]).

    The threads share ranges of targets, which "bounds" gives.
    """
    width = blocks.count * blocks.width
    rows = _own_scratch(args)
    packed = rows + ROWS * blocks.row_floats

    def one_panel(column: Value, features: int) -> None:
        counts = panels.counts(features)
        height = dense.tile_height(k, len(counts))
        panel = packed + block * blocks.packed_floats + column * whole_lines(blocks.depth)
        columns = block * blocks.width + column
        with k.loop(0, blocks.depth, dense.RUN) as start, k.loop(0, count, height) as at:
            places = [(at + i).at_most(count - 1) for i in range(height)]  # the last may repeat
            inputs = [rows + block * blocks.depth + start + each * blocks.row_floats for each in places]
            for each in places:
                for line in range(0, features, LINE):
                    (args.out + columns + args.targets[first + each] * width + line).prefetch()
            length = (k.constant(blocks.depth) - start).at_most(dense.RUN)
            weights = panel + start * panels.padded(features)
            later = (
                weight + args.relation_stride + block * args.block_stride + (at // height) * (length * LINE)
            )
            found = dense.tile(k, inputs, 1, weights, len(counts), length, lambda i: later + i * LINE)
            if args.bias is not None:
                bias = args.bias + relation * width + columns
                loaded = [(bias + v * panels.lanes).load(panels.lanes, n) for v, n in enumerate(counts)]
                terms = [start.equals(0).select(each, 0.0) for each in loaded]
                found = [[value + term for value, term in zip(row, terms, strict=True)] for row in found]
            for i, values in enumerate(found):
                with k.when(at + i < count):
                    _add(args.out + columns + args.targets[first + at + i] * width, values, counts)

    with k.claim(args.parts) as part:
        low = args.bounds[part]
        high = args.bounds[part + 1]
        with k.loop(low, high) as target:
            offset = None if args.offset is None else args.offset + target * args.offset_stride
            _fill(k, panels.lanes, args.out + target * width, offset, width)
        with k.loop(0, args.relations) as relation:
            begin = k.bisect(
                args.starts[relation], args.starts[relation + 1], lambda p: low <= args.targets[p]
            )
            end = k.bisect(begin, args.starts[relation + 1], lambda p: high <= args.targets[p])
            weight = args.weight + relation * args.relation_stride
            with k.when(begin < end), k.loop(0, blocks.count) as block:
                into = packed + block * blocks.packed_floats
                _pack(k, blocks, panels, weight + block * args.block_stride, args.step, by_column, into)
            with k.loop(begin, end, ROWS) as first:
                count = (end - first).at_most(ROWS)
                _gather(k, args, blocks, panels, first, count, rows)
                with k.loop(0, blocks.count) as block:
                    panels.each(k, one_panel)


def weight_gradient(k: Builder, args: Arguments, blocks: Blocks, panels: Panels) -> None:
    """The sum of (gathered row).T @ gradient[target] over each of the "segments" of pairs.

    The first segments are the relations' own, and go to "out". The further ones of long relations go to "spill".
    """
    lanes = panels.lanes
    floats = blocks.count * blocks.depth * blocks.width
    rows = _own_scratch(args)
    panel = k.local("float32", ROWS * panels.widest)

    def one_panel(column: Value, features: int) -> None:
        counts = panels.counts(features)
        height = min(dense.tile_height(k, len(counts)), blocks.depth)
        columns = args.gradient + block * blocks.width + column
        with k.loop(0, count) as at:
            source = columns + args.targets[first + at] * args.gradient_stride
            later = columns + args.targets[(first + at + ROWS).at_most(end - 1)] * args.gradient_stride
            for v, each in enumerate(counts):
                (later + v * lanes).prefetch(level=2)
                value = (source + v * lanes).load(lanes, each)
                (panel + at * panels.padded(features) + v * lanes).store(value, lanes)
        with k.loop(0, blocks.depth, height) as feature:
            start = feature.at_most(
                blocks.depth - height
            )  # the last tile overlaps, so that one pointer serves it
            inputs = [rows + block * blocks.depth + start + i for i in range(height)]
            found = dense.tile(k, inputs, blocks.row_floats, panel, len(counts), count)
            for i, values in enumerate(found):
                with k.when(feature <= start + i):
                    _add(sums + (block * blocks.depth + start + i) * blocks.width + column, values, counts)

    with k.claim(args.count) as turn:
        segment = args.order[turn]
        end = args.ends[segment]
        is_own = segment < args.relations
        place = is_own.select(args.out, args.spill - args.relations * (4 * floats))
        sums = place.as_array("float32") + segment * floats
        _fill(k, lanes, sums, None, floats)
        with k.loop(args.firsts[segment], end, ROWS) as first:
            count = (end - first).at_most(ROWS)
            _gather(k, args, blocks, panels, first, count, rows)
            with k.loop(0, blocks.count) as block:
                panels.each(k, one_panel)
