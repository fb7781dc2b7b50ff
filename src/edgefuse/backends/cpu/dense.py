"""Kernels for a layer's float32 matrix products: very many rows, and a weight that stays in cache.

One factor is packed into *panels* of a few vectors. A tile of the result is summed in registers, while the other
factor is read where it lies, and once for all of a layer's "projections". A row's bits depend neither on its
neighbours, nor on the threads or the vector width.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgefuse.jit.target import Target

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder, Variable
    from edgefuse.jit.values import Array, Value

GROUP = 12  # rows of a result that are finished together; every tile's height divides it
# These two fix the order of the sums, here and in `skipping`, so that both give the same bits.
RUN = 256  # products summed in a row before they join the total, which keeps the error near that of a BLAS
BLOCK = 64  # rows summed in registers before they join a weight's gradient


@dataclass(frozen=True)
class Panels:
    """How a row is cut: whole panels of `whole` features, of which there may be none, and then `last` more."""

    lanes: int
    whole: int
    last: int

    @classmethod
    def of(cls, target: Target, width: int, sparse: bool) -> Panels:
        lanes = target.vector_bytes // 4
        whole, vectors = 64 // lanes if sparse else target.registers // 8, -(-width // lanes)
        # A panel of one vector has too few sums to hide its loads, so that vector joins the panel before it.
        last = vectors if vectors <= whole + 1 else (vectors - 2) % whole + 2
        return cls(lanes, whole * lanes if vectors > last else 0, width - (vectors - last) * lanes)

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
    return next(
        rows
        for rows in (12, 6, 4, 3, 2, 1)
        if (rows + 1) * vectors < k.target.registers and rows <= 6 * vectors
    )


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


def add_into(array: Array, value: Value) -> None:
    array.store(array.load(value.lanes, value.lanes) + value, value.lanes)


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
    gradients, count = k.array("gradients", "int64"), k.integer("projections")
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
        begin, end = rows * segment // segments, rows * (segment + 1) // segments
        yield segment, begin, end, low, high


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


def multiply(k: Builder, panels: Panels, stream: bool = False) -> None:
    """out = [x0 | x1 | ...] @ packed + its last row. Each of the "parts" is a run of one input's features.

    To `stream` the results past the caches, their rows are whole cache lines.
    """
    lanes, x = panels.lanes, k.array("x", "float32")
    parts, rows, width, total = k.array("parts", "int64"), *map(k.integer, ("rows", "width", "total"))

    def panel_of_group(column: Value, features: int) -> None:
        counts = panels.counts(features)
        panel, stride, height = packed + column * total, panels.padded(features), tile_height(k, len(counts))
        with k.loop(first, first + GROUP, height) as row:
            results, done = [zeros(k, lanes, len(counts)) for _ in range(height)], k.variable(k.constant(0))
            with k.loop(0, k.integer("part count") * 3, 3) as part:
                start, step, depth = x + parts[part], parts[part + 1], parts[part + 2]
                inputs = [start + (row + i) * step for i in range(height)]
                coming = start + (row + 2 * GROUP) * step
                sums = tile(
                    k,
                    inputs,
                    1,
                    panel + done.value * stride,
                    len(counts),
                    depth,
                    lambda at: coming + at * height,
                )
                for variables, values in zip(results, sums, strict=True):
                    for variable, value in zip(variables, values, strict=True):
                        variable.value = variable.value + value
                done.value = done.value + depth
            biases = [
                (panel + (total - 1) * stride + v * lanes).load(lanes, lanes) for v in range(len(counts))
            ]
            for i, variables in enumerate(results):
                for v, count in enumerate(counts):
                    into, value = out + (row + i) * width + column + v * lanes, variables[v].value + biases[v]
                    into.stream(value) if stream else into.store(value, count)

    with k.share((rows + GROUP - 1) // GROUP) as group:
        first = (group * GROUP).at_most(rows - GROUP)  # the last group overlaps, and writes the same bits
        with each_output(k) as (packed, out):
            panels.each(k, panel_of_group)


def correlate(k: Builder, panels: Panels, tallest: int = GROUP) -> None:
    """sums[segment] += [x | 1].T @ (gradient * scale), over that segment's rows. x has at least `tallest` features."""
    lanes, x = panels.lanes, k.array("x", "float32")
    depth, wide, step = map(k.integer, ("depth", "wide", "x stride"))
    block = k.local("float32", BLOCK * max(panels.whole, panels.padded(panels.last)))

    def panel_of_block(column: Value, features: int) -> None:
        counts = panels.counts(features)
        height = min(tile_height(k, len(counts)), tallest)
        totals = copy_block(k, gradient + first * stride + column, stride, length, counts, block)
        with k.when(low.equals(0)):
            for v, total in enumerate(totals):
                add_into(mine + depth * wide + column + v * lanes, total)
        with k.loop(low, high, height) as feature:
            start = feature.at_most(depth - height)  # the last tile overlaps, so that one pointer serves it
            inputs = [x + first * step + start + i for i in range(height)]
            # Whole rows lie end to end, and the next block comes fastest in the order of its addresses.
            is_whole = (high - low).equals(step)
            coming = x + (first + BLOCK) * step + feature * is_whole.select(k.constant(BLOCK), 1)
            pace = is_whole.select(k.constant(height), step)
            for i, values in enumerate(
                tile(k, inputs, step, block, len(counts), length, lambda at: coming + at * pace)
            ):
                with k.when(start + i >= feature):
                    for v, value in enumerate(values):
                        add_into(mine + (start + i) * wide + column + v * lanes, value)

    with each_part(k) as (segment, begin, end, low, high), k.loop(begin, end, BLOCK) as first:
        length = (end - first).at_most(BLOCK)
        with each_gradient(k, segment) as (gradient, stride, mine):
            panels.each(k, panel_of_block)
