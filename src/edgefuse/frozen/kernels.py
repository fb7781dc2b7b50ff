"""A plan's kernels, apart from the walk over edges. Each works on the rows from "first" to "last" on one thread.

If `listed`, those count places in a list of rows. A row's bits depend on nothing but its own inputs.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from edgefuse.backends.cpu import dense
from edgefuse.backends.cpu.dense import Panels
from edgefuse.backends.cpu.kernels import listed_row
from edgefuse.backends.cpu.lowering import Scope, Span, across, declare, declare_inputs, scalar_parts, spans
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Task

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_SCAN = 64


def _row(k: Builder, name: str, row: Value) -> Array:
    return k.array(name, "float32") + row * k.integer(f"{name} stride")


def _ahead(rows: Array, height: int, at: Value) -> Array:
    return rows + at * height


def product(k: Builder, listed: bool, panels: Panels, depths: tuple[int, ...], run: int) -> None:
    """Sums `run` products at a time, which keeps the rounding error near that of a BLAS."""
    lanes, last = panels.lanes, k.integer("last")

    def panel_of_group(column: Value, features: int) -> None:
        counts, stride = panels.counts(features), panels.padded(features)
        panel, height = (
            k.array("packed", "float32") + column * (sum(depths) + 1),
            dense.tile_height(k, len(counts)),
        )
        with k.loop(first, (first + dense.GROUP).at_most(last), height) as at:
            rows = [
                listed_row(k, listed, (at + i).at_most(last - 1)) for i in range(height)
            ]  # the last may repeat
            bias = [(panel + sum(depths) * stride + v * lanes).load(lanes, lanes) for v in range(len(counts))]
            totals = [[k.variable(value) for value in bias] for _ in rows]
            for part, depth in enumerate(depths):
                with k.loop(0, depth, run) as start:
                    inputs, length = (
                        [_row(k, f"x{part}", row) + start for row in rows],
                        (-start + depth).at_most(run),
                    )
                    coming = inputs[0] + k.integer(f"x{part} stride") * (2 * dense.GROUP)
                    weights = panel + (start + sum(depths[:part])) * stride
                    sums = dense.tile(
                        k,
                        inputs,
                        1,
                        weights,
                        len(counts),
                        length,
                        functools.partial(_ahead, coming, height),
                    )
                    for variables, values in zip(totals, sums, strict=True):
                        for variable, value in zip(variables, values, strict=True):
                            variable.value = variable.value + value
            for row, variables in zip(rows, totals, strict=True):
                for v, count in enumerate(counts):
                    (_row(k, "out", row) + column + v * lanes).store(variables[v].value, count)

    with k.loop(k.integer("first"), last, dense.GROUP) as first:
        panels.each(k, panel_of_group)


def skipping_product(k: Builder, listed: bool, panels: Panels, depth: int) -> None:
    """Lists the features of a row that are not zero, then sums their rows of the weight in order."""
    lanes, found = panels.lanes, k.local("int32", depth + 8)

    def panel_of_row(column: Value, features: int) -> None:
        counts, stride = panels.counts(features), panels.padded(features)
        panel, sums = k.array("packed", "float32") + column * (depth + 1), dense.zeros(k, lanes, len(counts))
        with k.loop(0, count.value) as at:
            value, weights = x[found[at]], panel + found[at] * stride
            for v, total in enumerate(sums):
                total.value = total.value.plus_product(value, (weights + v * lanes).load(lanes, lanes))
        for v, total in enumerate(sums):
            bias = (panel + depth * stride + v * lanes).load(lanes, lanes)
            (_row(k, "out", row) + column + v * lanes).store(total.value + bias, counts[v])

    with k.loop(k.integer("first"), k.integer("last")) as at:
        row = listed_row(k, listed, at)
        x, count = _row(k, "x0", row), k.variable(k.constant(0))
        with k.loop(0, depth, _SCAN) as start:
            window = start.at_most(depth - _SCAN)
            for line in range(0, _SCAN, 16):
                (x + start + 8 * _SCAN + line).prefetch()
            halves = [(x + window + half).load(32, 32).differs(0.0).packed() for half in (0, 32)]
            bits = k.variable((halves[0] | halves[1] << 32).unsigned_shift(start - window))
            at_next, count.value = k.variable(count.value), count.value + bits.value.set_bits()

            def take(
                several: int,
            ) -> None:  # too many does no harm, and saves a branch that cannot be foreseen
                for step in range(several):
                    found[at_next.value + step] = start + (bits.value | 1 << 63).lowest_bit()
                    bits.value = bits.value & (bits.value - 1)
                at_next.value = at_next.value + several

            take(3)
            with k.repeat(lambda: bits.value.differs(0)):
                take(6)
        panels.each(k, panel_of_row)


def map_rows(k: Builder, listed: bool, task: Task) -> None:
    message, lanes = task.program.message, k.target.vector_bytes // 4
    operands, out = declare_inputs(k, task), declare(k, task, "out", "float32", message.wide)
    with k.loop(k.integer("first"), k.integer("last")) as at, k.loop(0, task.head_count) as head:
        row = listed_row(k, listed, at)
        own = {
            read: replace(each, array=each.array + head * (task.width if read.wide else 1))
            for read, each in operands.items()
        }
        scope, into = (
            Scope(k, task, own, 1, 0).at({Domain.TARGET: row}),
            out.at(row, Span(0, 0, 1)) + head * task.result_width,
        )
        if not message.wide:
            into[0] = scope.value(message, across(1))
            return
        for part in scalar_parts(message):
            scope.value(part, across(1))

        def store(column: Value | int, span: Span) -> None:
            value = replace(scope, column=column, known=dict(scope.known)).value(message, span)
            (into + column).store(value.broadcast(span.lanes), span.count)

        whole = task.width // lanes * lanes
        with k.loop(0, whole, lanes) as column:
            store(column, Span(0, lanes, lanes))
        if task.width > lanes and task.width > whole:  # an overlap is cheaper than a mask
            store(task.width - lanes, Span(0, lanes, lanes))
        elif task.width > whole:
            store(0, spans(task.width, lanes)[0])


def peak(k: Builder, listed: bool, heads: int, width: int) -> None:
    """A NaN wins."""

    def larger(one: Value, other: Value) -> Value:
        return ((other > one) | other.is_nan()).select(other, one)

    lanes = min(8, 1 << width.bit_length() - 1)
    with k.loop(k.integer("first"), k.integer("last")) as at, k.loop(0, heads) as head:
        row = listed_row(k, listed, at)
        x = _row(k, "x0", row) + head * width
        best = k.variable((x + (width - lanes)).load(lanes, lanes))
        with k.loop(0, width - lanes, lanes) as column:
            best.value = larger(best.value, (x + column).load(lanes, lanes))
        _row(k, "out", row)[head] = functools.reduce(larger, map(best.value.lane, range(lanes)))


def _copy(k: Builder, source: Array, into: Array, count: Value) -> None:
    with k.loop(0, count - 7, 8) as at:
        (into + at).store((source + at).load(8, 8), 8)
    with k.loop(count & -8, count) as at:
        into[at] = source[at]


def join(k: Builder, listed: bool) -> None:
    """Each of the "runs" is a start in the input's row, one in the result's, and a length."""
    runs = k.array("runs", "int64")
    with k.loop(k.integer("first"), k.integer("last")) as at, k.loop(0, k.integer("run count") * 3, 3) as run:
        row = listed_row(k, listed, at)
        _copy(k, _row(k, "x0", row) + runs[run], _row(k, "out", row) + runs[run + 1], runs[run + 2])


def hand_out(k: Builder) -> None:
    """The listed rows, one after another."""
    with k.loop(k.integer("first"), k.integer("last")) as at:
        _copy(k, _row(k, "x0", listed_row(k, True, at)), _row(k, "out", at), k.integer("out stride"))


def extend(k: Builder, index: str, has_pointers: bool, has_entries: bool) -> None:
    """Adds to the list "into" what each listed row leads to, each once. If "fresh", it empties that list first.

    A list starts with its length. "places" says where a row stands in it, and need never be cleared: a stale
    place holds another row.
    """
    rows, into, places = (k.array(name, "int64") for name in ("list", "into", "places"))
    count = k.variable((k.integer("fresh") > 0).select(k.constant(0), into[0]))
    with k.loop(1, rows[0] + 1) as at:
        ends = [
            k.array("pointers", index)[rows[at] + step] if has_pointers else rows[at] + step
            for step in (0, 1)
        ]
        with k.loop(ends[0], ends[1]) as position:
            row = k.array("entries", index)[position] if has_entries else position
            place = ((places[row] > 0) & (places[row] <= count.value)).select(places[row], 0)
            with k.when(place.equals(0) | into[place].differs(row)):
                count.value = count.value + 1
                into[count.value], places[row] = row, count.value
    into[0] = count.value
