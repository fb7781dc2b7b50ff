"""Kernels for float32 matrix products with very many rows.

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

    Prefetch = Callable[[Value], Array]  # the place to fetch at each step of a tile

GROUP = 12  # rows of a result that go to one thread together; every tile's height divides it
_PASS_ROWS = 8 * GROUP  # that share one pass over the weight, which therefore need not fit any cache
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

    def number(self, k: Builder) -> Value:
        return (k.integer("width") - self.last) // (self.whole or 1) + 1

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
    *ahead: Prefetch,
) -> list[list[Value]]:
    """For each of `rows`, the sum of row[i * step] * panel[i] over range(depth).

    Each step prefetches the places that `ahead` give for it. They go to the second-level
    cache, since a line on its way to the first holds one of a few buffers, which the panel's own loads need.
    """
    lanes = k.target.vector_bytes // 4
    sums = [zeros(k, lanes, vectors) for _ in rows]
    with k.loop(0, depth) as at:
        for place in ahead:
            place(at).prefetch(level=2)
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
    k: Builder,
    gradient: Array,
    stride: Value,
    rows: Value,
    counts: list[int],
    block: Array,
    prefetch: bool = True,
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
            if prefetch:
                (source + stride * BLOCK).prefetch()
    return [total.value for total in totals]


@dataclass(frozen=True)
class _Run:
    """Up to RUN consecutive features of one input."""

    x: Array
    step: Value  # from one row of x to the next
    depth: Value
    start: Value
    length: Value
    panel_row: Value  # that multiplies the first of them
    is_last: Value  # of all the inputs' runs


@dataclass(frozen=True)
class _Product:
    """The one dense product. Training and plans differ in who hands out its rows, and in when the bias is added."""

    panels: Panels
    inputs: Array  # the address, row stride and depth of each
    input_count: Value | int
    packed_rows: Value | int  # of a panel: the depth of all inputs, and one for the bias
    run: Value | int
    out_stride: Value
    listed: bool = False
    bias_first: bool = False
    stream: bool = False
    has_residual: bool = False
    # What a tile of so many steps fetches in place of the next rows.
    ahead: Callable[[Value], Prefetch] | None = None

    def compute(self, k: Builder, first: Value, end: Value, packed: Array, out: Array) -> None:
        """The rows at up to _PASS_ROWS positions from `first` to `end`. They all use a run of a panel in turn."""
        totals = k.local("float32", _PASS_ROWS * self.panels.widest)  # of the runs so far
        panel_count = self.panels.number(k)

        def one_panel(column: Value, features: int) -> None:
            counts = self.panels.counts(features)
            stride = self.panels.padded(features)
            height = tile_height(k, len(counts))
            panel = packed + column * self.packed_rows
            bias = panel + (self.packed_rows - 1) * stride
            # Each panel fetches its share of the next pass's rows, so that memory is busy all the time.
            pace = (panel_count + (height - 1)) // panel_count
            share = column // (self.panels.whole or 1)
            with self._each_run(k) as run, k.loop(first, end, height) as at:
                positions = [(at + i).at_most(end - 1) for i in range(height)]  # the last may repeat
                rows = [listed_row(k, self.listed, position) for position in positions]
                inputs = [run.x + run.start + row * run.step for row in rows]
                weights = panel + run.panel_row * stride
                next_rows = run.x + (rows[0] + _PASS_ROWS) * run.step + (share * run.depth + run.start) * pace
                next_weights = weights + (run.length + (at - first) * run.length // _PASS_ROWS) * stride
                found = tile(
                    k,
                    inputs,
                    1,
                    weights,
                    len(counts),
                    run.length,
                    self.ahead(run.length) if self.ahead else lambda i: next_rows + i * pace,
                    lambda i: next_weights + i * -(-stride * height // _PASS_ROWS),
                )
                sums = [[k.variable(value) for value in values] for values in found]
                earlier = [totals + (at - first) * stride + i * stride for i in range(height)]
                self._add_earlier_runs(k, run, sums, earlier, bias)
                with k.when(run.is_last):
                    for row, variables in zip(rows, sums, strict=True):
                        own = run.x + column + row * run.step
                        self._store(k, variables, counts, own, out + column + row * self.out_stride)

        self.panels.each(k, one_panel)

    @contextmanager
    def _each_run(self, k: Builder) -> Iterator[_Run]:
        done = k.variable(k.constant(0))  # rows of the panel
        with k.loop(0, self.input_count * 3, 3) as entry:
            x = self.inputs[entry].as_array("float32")
            step = self.inputs[entry + 1]
            depth = self.inputs[entry + 2]
            with k.loop(0, depth, self.run) as start:
                length = (depth - start).at_most(self.run)
                panel_row = done.value + start
                is_last = (panel_row + length).equals(self.packed_rows - 1)
                yield _Run(x, step, depth, start, length, panel_row, is_last)
            done.value = done.value + depth

    def _add_earlier_runs(
        self, k: Builder, run: _Run, sums: list[list[Variable]], earlier: list[Array], bias: Array
    ) -> None:
        """Adds their totals and the bias to a tile's sums, which then wait in `earlier` for the next run."""
        lanes = self.panels.lanes

        def add(rows: list[Array]) -> None:
            for row, variables in zip(rows, sums, strict=True):
                for v, total in enumerate(variables):
                    total.value = total.value + (row + v * lanes).load(lanes, lanes)

        with k.when(run.panel_row > 0):
            add(earlier)
        with k.when(run.panel_row.equals(0) if self.bias_first else run.is_last):
            add([bias] * len(sums))
        with k.when(run.is_last.equals(0)):
            for row, variables in zip(earlier, sums, strict=True):
                for v, total in enumerate(variables):
                    (row + v * lanes).store(total.value, lanes)

    def _store(self, k: Builder, totals: list[Variable], counts: list[int], x: Array, out: Array) -> None:
        """One row of a tile. `x` is the same place in the input."""
        lanes = self.panels.lanes
        for v, count in enumerate(counts):
            value = totals[v].value
            if self.has_residual:
                value = value.plus_product(
                    k.array("residual", "float32")[0], (x + v * lanes).load(lanes, count)
                )
            (out + v * lanes).stream(value) if self.stream else (out + v * lanes).store(value, count)


def multiply(k: Builder, panels: Panels, stream: bool = False, has_residual: bool = False) -> None:
    """out = [x0 | x1 | ...] @ packed + its last row, on all threads, for each projection.

    To `stream` the results past the caches, their rows are whole cache lines. The "residual" is the multiple of
    the only input that is added to them.
    """
    rows, chunks = map(k.integer, ("rows", "chunks"))
    count, packed_rows, run = map(k.integer, ("input count", "total", "run"))
    inputs = k.array("inputs", "int64")
    product = _Product(
        panels, inputs, count, packed_rows, run, k.integer("width"), stream=stream, has_residual=has_residual
    )
    groups = (rows + GROUP - 1) // GROUP
    with k.claim(chunks) as chunk:
        end = (groups * (chunk + 1) // chunks * GROUP).at_most(rows)
        with (
            k.loop(groups * chunk // chunks * GROUP, end, _PASS_ROWS) as first,
            each_output(k) as (packed, out),
        ):
            product.compute(k, first, (first + _PASS_ROWS).at_most(end), packed, out)


def multiply_rows(
    k: Builder,
    listed: bool,
    panels: Panels,
    depths: tuple[int, ...],
    run: int,
    ahead: Callable[[Value], Prefetch] | None = None,
) -> None:
    """The same for a plan: on one thread, for the rows from "first" to "last", or those at these places of a list."""
    last = k.integer("last")
    inputs = k.local("int64", 3 * len(depths))
    for at, depth in enumerate(depths):
        for slot, value in enumerate((k.integer(f"x{at}"), k.integer(f"x{at} stride"), k.constant(depth))):
            inputs[3 * at + slot] = value
    out_stride = k.integer("out stride")
    product = _Product(
        panels, inputs, len(depths), sum(depths) + 1, run, out_stride, listed, bias_first=True, ahead=ahead
    )
    packed = k.array("packed", "float32")
    out = k.array("out", "float32")
    with k.loop(k.integer("first"), last, _PASS_ROWS) as first:
        product.compute(k, first, (first + _PASS_ROWS).at_most(last), packed, out)


def row_of(k: Builder, name: str, row: Value) -> Array:
    return k.array(name, "float32") + row * k.integer(f"{name} stride")


def _next_block(block: Array, step: Value, features: Value, shares: Value) -> Callable[[Value], Prefetch]:
    """Cuts the BLOCK rows after `block` into `shares`. Given the number of one, it says what a tile prefetches."""
    # Whole rows lie end to end, and are cut anywhere. Otherwise a share is one row.
    is_whole = step <= features
    pace = (features - 1) // is_whole.select(shares, BLOCK) + 1

    def share(number: Value) -> Prefetch:
        offset = is_whole.select(number * BLOCK * pace, number * BLOCK // shares * step)
        start = block + step * BLOCK + offset
        return lambda at: start + at * pace

    return share


def weight_gradient(k: Builder, panels: Panels, tallest: int = GROUP) -> None:
    """sums[segment] += [x | 1].T @ (gradient * scale), over that segment's rows. x has at least `tallest` features."""
    x = k.array("x", "float32")
    depth, wide, step = map(k.integer, ("depth", "wide", "x stride"))
    block = k.local("float32", BLOCK * panels.widest)

    def panel_of_block(column: Value, features: int) -> None:
        counts = panels.counts(features)
        height = min(tile_height(k, len(counts)), tallest)
        source = gradient + first * stride + column
        totals = copy_block(k, source, stride, length, counts, block, prefetch=False)
        with k.when(low.equals(0)):
            add_into(sums + depth * wide + column, *totals)
        # Each tile fetches its share of the next block of both factors, so that memory is busy all the time.
        tiles = (high - low + (height - 1)) // height
        shares = tiles * panels.number(k)
        next_x = _next_block(x + first * step + low, step, high - low, shares)
        next_gradient = _next_block(gradient + first * stride, stride, wide, shares)
        share = k.variable(column // (panels.whole or 1) * tiles)
        with k.loop(low, high, height) as feature:
            start = feature.at_most(depth - height)  # the last tile overlaps, so that one pointer serves it
            inputs = [x + first * step + start + i for i in range(height)]
            ahead = (next_x(share.value), next_gradient(share.value))
            share.value = share.value + 1
            products = tile(k, inputs, step, block, len(counts), length, *ahead)
            for i, values in enumerate(products):
                with k.when(start + i >= feature):
                    add_into(sums + (start + i) * wide + column, *values)

    with each_part(k) as (segment, begin, end, low, high), k.loop(begin, end, BLOCK) as first:
        length = (end - first).at_most(BLOCK)
        with each_gradient(k, segment) as (gradient, stride, sums):
            panels.each(k, panel_of_block)
