"""The two loop nests that run every program: one packs a panel, the other walks the edges.

Both expect a program that reduces to targets, or keeps its values on the edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgefuse.backends.cpu.lowering import (
    Operand,
    Scope,
    Span,
    declare_inputs,
    native_lanes,
    packed_stride,
    spans,
    split_packed,
)
from edgefuse.ir.expressions import Expr, Place, Read, Total, reads
from edgefuse.ir.program import IDENTITY, Task

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_ROW_COST = 4  # starting and storing a row takes about as long as this many edges
_LINE_BYTES = 64


@dataclass(frozen=True)
class Pass:
    """The shape of one pass over the edges."""

    features: int
    index: str
    tiled: bool
    pack: bool
    prefetch: int
    has_ids: bool


def _packed_operands(k: Builder, task: Task, panels: dict[Read, Expr], features: int) -> dict[Read, Operand]:
    stride = packed_stride(features, native_lanes(k.target, task.arithmetic))
    return {read: Operand(k.array(read.name, task.arithmetic), stride, packed=True) for read in panels}


def pack_panel(k: Builder, task: Task, features: int) -> None:
    _, panels = split_packed(task.program.message)
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, features)
    outer = Scope(k, task, operands, k.integer("column"))
    sources, chunks = k.integer("sources"), k.integer("chunks")
    with (
        k.claim(chunks) as chunk,
        k.loop(sources * chunk // chunks, sources * (chunk + 1) // chunks) as source,
    ):
        scope = outer.at({Place.SOURCE: source})
        for read, expr in panels.items():
            for span in spans(features, native_lanes(k.target, task.arithmetic)):
                (scope.address(read) + span.offset).store(scope.value(expr, span), span.lanes)


def walk_edges(k: Builder, task: Task, shape: Pass) -> None:
    program = task.program
    message, panels = split_packed(program.message) if shape.pack else (program.message, {})
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, shape.features)
    panel = spans(shape.features, native_lanes(k.target, task.arithmetic))
    pointers = k.array("pointers", shape.index)
    columns = k.array("columns", "uint16" if shape.tiled else shape.index)
    column = k.integer("column")
    out, out_stride = k.array("out", task.result) + column, k.integer("out stride")

    @contextmanager
    def each_edge(row: Scope) -> Iterator[Scope]:
        row.hoist(message, panel)
        target = row.rows[Place.TARGET]
        with k.loop(pointers[target], pointers[target + 1]) as position:
            if shape.prefetch:  # runs on past the row's end, into the next rows and the layout's padding
                _prefetch(row.at({Place.SOURCE: columns[position + shape.prefetch]}), message, shape.features)
            edge = k.array("ids", shape.index)[position] if shape.has_ids else position
            yield row.at({Place.SOURCE: columns[position], Place.EDGE: edge}, position)

    with _each_row(k, pointers) as target:
        row = Scope(k, task, operands, column, {Place.TARGET: target})
        if program.place is Place.EDGE:
            with each_edge(row) as edge:
                _store(
                    out + edge.rows[Place.EDGE] * out_stride,
                    {span: edge.value(message, span) for span in panel},
                )
            return

        totals = {span: _Accumulator(k, task, span) for span in panel}
        if shape.tiled:
            partial = k.array("partial", task.arithmetic) + target * k.integer("partial stride")
            with k.when(k.integer("tiles before") > 0):
                for span, total in totals.items():
                    total.resume((partial + span.offset).load(span.lanes, span.count))
        with each_edge(row) as edge:
            for total in totals.values():
                total.include(edge, message)
        results = {span: total.result() for span, total in totals.items()}
        tiles_after = k.integer("tiles after") if shape.tiled else k.constant(0)
        if shape.tiled:
            with k.when(tiles_after > 0):
                _store(partial, results)
        with k.when(tiles_after.equals(0)):
            _store(out + target * out_stride, _finish(row, results, shape.index))


@contextmanager
def _each_row(k: Builder, pointers: Array) -> Iterator[Value]:
    """Deals the rows out to the threads, in chunks of equal work."""
    rows, chunks = k.integer("rows"), k.integer("chunks")

    def work_before(row: Value) -> Value:
        return pointers[row] - pointers[0] + row * _ROW_COST

    def first_row(chunk: Value) -> Value:
        goal, low, high = work_before(rows) * chunk // chunks, k.variable(k.constant(0)), k.variable(rows)
        with k.repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            short = work_before(middle) < goal
            low.value, high.value = short.select(middle + 1, low.value), short.select(high.value, middle)
        return low.value

    with k.claim(chunks) as chunk, k.loop(first_row(chunk), first_row(chunk + 1)) as row:
        yield row


class _Accumulator:
    def __init__(self, k: Builder, task: Task, span: Span) -> None:
        self._reduce, self._span = task.program.reduce, span
        self._total = k.variable(k.constant(IDENTITY[self._reduce], task.arithmetic).broadcast(span.lanes))
        # The CPU's max skips NaN, and its NaN-aware form is slow. A sum of magnitudes tells of one.
        self._magnitude = k.variable(self._total.value.like(0.0))

    def resume(self, partial: Value) -> None:
        self._total.value, self._magnitude.value = partial, abs(partial)

    def include(self, edge: Scope, message: Expr) -> None:
        total = self._total.value
        if self._reduce == "sum":
            self._total.value = edge.add_to(total, message, self._span)
            return
        value = edge.value(message, self._span).broadcast(self._span.lanes)
        self._total.value = (value > total if self._reduce == "max" else value < total).select(value, total)
        self._magnitude.value = self._magnitude.value + abs(value)

    def result(self) -> Value:
        total = self._total.value
        return (
            total
            if self._reduce == "sum"
            else self._magnitude.value.is_nan().select(total.like(float("nan")), total)
        )


def _finish(row: Scope, totals: dict[Span, Value], index: str) -> dict[Span, Value]:
    program, target = row.task.program, row.rows[Place.TARGET]
    if program.reduce != "sum":
        whole_rows = row.k.array("whole rows", index)
        has_edges = whole_rows[target] < whole_rows[target + 1]
        return {span: has_edges.select(total, 0.0) for span, total in totals.items()}
    if program.finish is None:
        return totals
    scope = row.at({})
    scope.known.update(
        {(Total(program.wide), span if program.wide else None): totals[span] for span in totals}
    )
    return {span: scope.value(program.finish, span) for span in totals}


def _store(row: Array, values: dict[Span, Value]) -> None:
    for span, value in values.items():
        if span.count == 1 and not value.lanes:
            row[span.offset] = value
        else:
            (row + span.offset).store(value.broadcast(span.lanes), span.count)


def _prefetch(ahead: Scope, message: Expr, features: int) -> None:
    for read in reads(message):
        if read.place is Place.SOURCE and read.wide:
            start = ahead.address(read)
            count = features if ahead.task.program.wide else ahead.task.width
            offsets = set(range(0, count, _LINE_BYTES // start.item_bytes))
            if not ahead.operands[read].packed and count * start.item_bytes % _LINE_BYTES:
                offsets.add(count - 1)  # such rows start anywhere in a line, and may end in one more
            for offset in sorted(offsets)[:16]:
                (start + offset).prefetch()
