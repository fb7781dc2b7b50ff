"""Kernels for float32 matrix products: very many rows, and a weight that stays in cache.

One factor is packed into *panels* of a few vectors. A tile of the result is summed in registers, while the other
factor is read where it lies, and once for all of a layer's "projections". A row's bits depend neither on its
neighbours, nor on the threads or the vector width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgefuse.backends.cpu.kernels import listed_row
from edgefuse.jit.target import Target

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder, Variable
    from edgefuse.jit.values import Array, Value

GROUP = 12  # rows of a result that are computed together; every tile's height divides it
# These fix the order of the sums, here and in `sparse_input`. Stored plans depend on the first two for their bits.
RUN = 256  # products summed in a row before they join the total, which keeps the error near that of a BLAS
_NARROW_RUN = 32  # the same, for a result of up to 8 features
BLOCK = 64  # rows summed in registers before they join a weight's gradient


def run_length(width: int) -> int:
    return RUN if width > 8 else _NARROW_RUN


@dataclass(frozen=True)
class Panels:
    """How a row is cut: whole panels of `whole` features, of which there may be none, and then `last` more."""

    lanes: int
    whole: int
    last: int

    @classmethod
    def of(cls, target: Target, width: int, sparse: bool) -> Panels:
        lanes = target.vector_bytes // 4
        whole = 64 // lanes if sparse else target.registers // 8
        vectors = -(-width // lanes)
        # A panel of one vector has too few sums to hide its loads, so that vector joins the panel before it.
        last = vectors if vectors <= whole + 1 else (vectors - 2) % whole + 2
        return cls(lanes, whole * lanes if vectors > last else 0, width - (vectors - last) * lanes)

    @property
    def widest(self) -> int:
        return max(self.whole, self.padded(self.last))

    def counts(self, features: int) -> list[int]:
        return [min(self.lanes, features - at) for at in range(0, features, self.lanes)]

    def padded(self, features: int) -> int:
        return -(-features // self.lanes) * self.lanes

    def each(self, k: Builder, body: Callable[[Value, int], None]) -> None:
        """Calls `body` with the first column and the features of each kind of panel."""
        before_last = k.integer("width") - self.last
        if self.whole:
            with k.loop(0, before_last, self.whole) as column:
                body(column, self.whole)
        body(before_last, self.last)


def tile_height(k: Builder, vectors: int) -> int:
    fitting = (rows for rows in (12, 6, 4, 3, 2, 1) if (rows + 1) * vectors < k.target.registers)
    return next(rows for rows in fitting if rows <= 6 * vectors)


def zeros(k: Builder, lanes: int, count: int) -> list[Variable]:
    return [k.variable(k.constant(0.0, "float32").broadcast(lanes)) for _ in range(count)]


def tile(
    k: Builder,
    rows: list[Array],
    step: Value | int,
    panel: Array,
    vectors: int,
    depth: Value,
    ahead: Callable[[Value], Array],
) -> list[list[Value]]:
    """For each of `rows`, the sum of row[i * step] * panel[i] over range(depth)."""
    lanes = k.target.vector_bytes // 4
    sums = [zeros(k, lanes, vectors) for _ in rows]
    with k.loop(0, depth) as at:
        ahead(at).prefetch()
        factors = [(panel + at * (vectors * lanes) + v * lanes).load(lanes, lanes) for v in range(vectors)]
        for row, totals in zip(rows, sums, strict=True):
            value = row[at * step]
            for total, factor in zip(totals, factors, strict=True):
                total.value = total.value.plus_product(value, factor)
    return [[total.value for total in totals] for totals in sums]


def add_into(array: Array, *vectors: Value) -> None:
    """Adds to the consecutive vectors that start at `array`."""
    for v, value in enumerate(vectors):
        place = array + v * value.lanes
        place.store(place.load(value.lanes, value.lanes) + value, value.lanes)


def clear(k: Builder, array: Array, count: Value) -> None:
    """`count` is a multiple of the lanes."""
    lanes = k.target.vector_bytes // 4
    with k.loop(0, count, lanes) as at:
        (array + at).store(k.constant(0.0, "float32").broadcast(lanes), lanes)


@contextmanager
def each_output(k: Builder) -> Iterator[tuple[Array, Array]]:
    """A loop over the projections: each one's packed weight, and its result."""
    with k.loop(0, k.integer("projections")) as which:
        packed = k.array("packed", "float32") + which * k.integer("packed floats")
        yield packed, k.array("outs", "int64")[which].as_array("float32")


@contextmanager
def each_gradient(k: Builder, segment: Value) -> Iterator[tuple[Array, Value, Array]]:
    """A loop over the projections: each one's gradient, its row stride, and its sums over `segment`."""
    gradients = k.array("gradients", "int64")
    count = k.integer("projections")
    with k.loop(0, count) as which:
        sums = k.array("sums", "float32") + (segment * count + which) * k.integer("sum floats")
        yield gradients[which * 2].as_array("float32"), gradients[which * 2 + 1], sums


@contextmanager
def each_part(k: Builder) -> Iterator[tuple[Value, Value, Value, Value, Value]]:
    """The threads share the segments of rows, each cut into slices of "slice" features.

    Yields a segment, its first row and its end, and the ends of a slice, whose sums it has set to zero.
    """
    rows, depth, wide, size, segments = map(k.integer, ("rows", "depth", "wide", "slice", "segments"))
    slices = (depth + size - 1) // size
    with k.claim(segments * slices) as item:
        segment = item // slices
        low = (item - segment * slices) * size
        high = (low + size).at_most(depth)
        with each_gradient(k, segment) as (_, _, sums):
            clear(k, sums + low * wide, (high - low) * wide)
            with k.when(low.equals(0)):
                clear(k, sums + depth * wide, wide)
        yield segment, rows * segment // segments, rows * (segment + 1) // segments, low, high


def copy_block(
    k: Builder, gradient: Array, stride: Value, rows: Value, counts: list[int], block: Array
) -> list[Value]:
    """Copies one panel of a gradient's `rows` into `block`, times the "scale". Returns the sums of its columns."""
    lanes = k.target.vector_bytes // 4
    scale = k.array("scale", "float32")[0]
    totals = zeros(k, lanes, len(counts))
    with k.loop(0, rows) as at:
        for v, count in enumerate(counts):
            source = gradient + at * stride + v * lanes
            value = source.load(lanes, count) * scale
            (block + at * (len(counts) * lanes) + v * lanes).store(value, lanes)
            totals[v].value = totals[v].value + value
            (source + stride * BLOCK).prefetch()
    return [total.value for total in totals]


@dataclass(frozen=True)
class _Product:
    """The one dense product. Training and plans differ in who hands out its rows, and in when the bias is added."""

    panels: Panels
    inputs: Array  # the address, row stride and depth of each
    input_count: Value | int
    packed_rows: Value | int  # of a panel: the depth of all inputs, and one for the bias
    run: Value | int
    row_at: Callable[[Value], Value]
    bias_first: bool = False
    stream: bool = False

    def group(
        self, k: Builder, first: Value, end: Value, packed: Array, out: Array, out_stride: Value
    ) -> None:
        """Computes the rows at the positions from `first` to `end`, a tile at a time."""
        lanes = self.panels.lanes

        def panel_of_group(column: Value, features: int) -> None:
            counts = self.panels.counts(features)
            stride = self.panels.padded(features)
            height = tile_height(k, len(counts))
            panel = packed + column * self.packed_rows
            bias_row = panel + (self.packed_rows - 1) * stride

            def biases() -> list[Value]:
                return [(bias_row + v * lanes).load(lanes, lanes) for v in range(len(counts))]

            with k.loop(first, end, height) as at:
                rows = [self.row_at(at + i) for i in range(height)]
                if self.bias_first:
                    starts = biases()
                    totals = [[k.variable(value) for value in starts] for _ in rows]
                else:
                    totals = [zeros(k, lanes, len(counts)) for _ in rows]
                self._accumulate(k, rows, panel, stride, totals)
                ends = [] if self.bias_first else biases()
                for row, variables in zip(rows, totals, strict=True):
                    for v, count in enumerate(counts):
                        into = out + row * out_stride + column + v * lanes
                        value = variables[v].value + ends[v] if ends else variables[v].value
                        into.stream(value) if self.stream else into.store(value, count)

        self.panels.each(k, panel_of_group)

    def _accumulate(
        self, k: Builder, rows: list[Value], panel: Array, stride: int, totals: list[list[Variable]]
    ) -> None:
        done = k.variable(k.constant(0))  # rows of the panel
        with k.loop(0, self.input_count * 3, 3) as entry:
            x = self.inputs[entry].as_array("float32")
            step = self.inputs[entry + 1]
            depth = self.inputs[entry + 2]
            with k.loop(0, depth, self.run) as start:
                inputs = [x + start + row * step for row in rows]
                coming = inputs[0] + step * (2 * GROUP)
                weights = panel + (done.value + start) * stride
                length = (depth - start).at_most(self.run)
                sums = tile(k, inputs, 1, weights, len(totals[0]), length, lambda at: coming + at * len(rows))
                for variables, values in zip(totals, sums, strict=True):
                    for variable, value in zip(variables, values, strict=True):
                        variable.value = variable.value + value
            done.value = done.value + depth


def multiply(k: Builder, panels: Panels, stream: bool = False) -> None:
    """out = [x0 | x1 | ...] @ packed + its last row, on all threads, for each projection.

    To `stream` the results past the caches, their rows are whole cache lines.
    """
    rows = k.integer("rows")
    count, packed_rows, run = map(k.integer, ("input count", "total", "run"))
    inputs = k.array("inputs", "int64")
    product = _Product(panels, inputs, count, packed_rows, run, lambda at: at, stream=stream)
    with k.share((rows + GROUP - 1) // GROUP) as group:
        first = (group * GROUP).at_most(rows - GROUP)  # the last group overlaps, and writes the same bits
        with each_output(k) as (packed, out):
            product.group(k, first, first + GROUP, packed, out, k.integer("width"))


def multiply_rows(k: Builder, listed: bool, panels: Panels, depths: tuple[int, ...], run: int) -> None:
    """The same for a plan: on one thread, for the rows from "first" to "last", or those at these places of a list."""
    last = k.integer("last")
    inputs = k.local("int64", 3 * len(depths))
    for at, depth in enumerate(depths):
        for slot, value in enumerate((k.integer(f"x{at}"), k.integer(f"x{at} stride"), k.constant(depth))):
            inputs[3 * at + slot] = value

    def row_at(position: Value) -> Value:
        return listed_row(k, listed, position.at_most(last - 1))  # the last may repeat

    product = _Product(panels, inputs, len(depths), sum(depths) + 1, run, row_at, bias_first=True)
    packed = k.array("packed", "float32")
    out = k.array("out", "float32")
    with k.loop(k.integer("first"), last, GROUP) as first:
        product.group(k, first, (first + GROUP).at_most(last), packed, out, k.integer("out stride"))


def row_of(k: Builder, name: str, row: Value) -> Array:
    return k.array(name, "float32") + row * k.integer(f"{name} stride")


def weight_gradient(k: Builder, panels: Panels, tallest: int = GROUP) -> None:
    """sums[segment] += [x | 1].T @ (gradient * scale), over that segment's rows. x has at least `tallest` features."""
    x = k.array("x", "float32")
    depth, wide, step = map(k.integer, ("depth", "wide", "x stride"))
    block = k.local("float32", BLOCK * panels.widest)

    def panel_of_block(column: Value, features: int) -> None:
        counts = panels.counts(features)
        height = min(tile_height(k, len(counts)), tallest)
        totals = copy_block(k, gradient + first * stride + column, stride, length, counts, block)
        with k.when(low.equals(0)):
            add_into(sums + depth * wide + column, *totals)
        with k.loop(low, high, height) as feature:
            start = feature.at_most(depth - height)  # the last tile overlaps, so that one pointer serves it
            inputs = [x + first * step + start + i for i in range(height)]
            # Whole rows lie end to end, and the next block comes fastest in the order of its addresses.
            is_whole = (high - low).equals(step)
            coming = x + (first + BLOCK) * step + feature * is_whole.select(k.constant(BLOCK), 1)
            pace = is_whole.select(k.constant(height), step)
            products = tile(k, inputs, step, block, len(counts), length, lambda at: coming + at * pace)
            for i, values in enumerate(products):
                with k.when(start + i >= feature):
                    add_into(sums + (start + i) * wide + column, *values)

    with each_part(k) as (segment, begin, end, low, high), k.loop(begin, end, BLOCK) as first:
        length = (end - first).at_most(BLOCK)
        with each_gradient(k, segment) as (gradient, stride, sums):
            panels.each(k, panel_of_block)
