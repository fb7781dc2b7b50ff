"""A plan's kernels, apart from products and the walk over edges.

Each works on the rows from "first" to "last" on one thread. If `listed`, those count places in a list of rows.
A row's bits depend on nothing but its own inputs.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from edgefuse.backends.cpu.dense import row_of
from edgefuse.backends.cpu.kernels import listed_row
from edgefuse.backends.cpu.lowering import Scope, Span, across, declare, declare_inputs, scalar_parts, spans
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Task

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value


def map_rows(k: Builder, listed: bool, task: Task) -> None:
    message = task.program.message
    lanes = k.target.vector_bytes // 4
    operands = declare_inputs(k, task)
    out = declare(k, task, "out", "float32", message.wide)
    with k.loop(k.integer("first"), k.integer("last")) as at, k.loop(0, task.head_count) as head:
        row = listed_row(k, listed, at)
        own = {
            read: replace(each, array=each.array + head * (task.width if read.wide else 1))
            for read, each in operands.items()
        }
        scope = Scope(k, task, own, 1, 0).at({Domain.TARGET: row})
        into = out.at(row, Span(0, 0, 1)) + head * task.result_width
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


def feature_max(k: Builder, listed: bool, heads: int, width: int) -> None:
    """A NaN wins."""

    def larger(one: Value, other: Value) -> Value:
        return ((other > one) | other.is_nan()).select(other, one)

    lanes = min(8, 1 << width.bit_length() - 1)
    with k.loop(k.integer("first"), k.integer("last")) as at, k.loop(0, heads) as head:
        row = listed_row(k, listed, at)
        x = row_of(k, "x0", row) + head * width
        best = k.variable((x + (width - lanes)).load(lanes, lanes))
        with k.loop(0, width - lanes, lanes) as column:
            best.value = larger(best.value, (x + column).load(lanes, lanes))
        row_of(k, "out", row)[head] = functools.reduce(larger, map(best.value.lane, range(lanes)))


def _copy(k: Builder, source: Array, into: Array, count: Value) -> None:
    with k.loop(0, count - 7, 8) as at:
        (into + at).store((source + at).load(8, 8), 8)
    with k.loop(count & -8, count) as at:
        into[at] = source[at]


def concatenate(k: Builder, listed: bool) -> None:
    """Each of the "runs" is a start in the input's row, one in the result's, and a length."""
    runs = k.array("runs", "int64")
    with k.loop(k.integer("first"), k.integer("last")) as at, k.loop(0, k.integer("run count") * 3, 3) as run:
        row = listed_row(k, listed, at)
        _copy(k, row_of(k, "x0", row) + runs[run], row_of(k, "out", row) + runs[run + 1], runs[run + 2])


def copy_listed_rows(k: Builder) -> None:
    """The listed rows, one after another."""
    with k.loop(k.integer("first"), k.integer("last")) as at:
        _copy(k, row_of(k, "x0", listed_row(k, True, at)), row_of(k, "out", at), k.integer("out stride"))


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
                into[count.value] = row
                places[row] = count.value
    into[0] = count.value
