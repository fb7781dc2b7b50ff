"""The two loop nests that run every program: one packs a panel, the other walks the edges.

Both expect a program that reduces to targets, or keeps its values on the edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from edgefuse.backends.cpu import reductions
from edgefuse.backends.cpu.lowering import (
    Operand,
    Scope,
    Span,
    across,
    declare,
    declare_inputs,
    is_arranged,
    native_lanes,
    packed_stride,
    spans,
    split_packed,
)
from edgefuse.ir.expressions import Expr, Place, Read, reads
from edgefuse.ir.program import Task

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Array, Value

_ROW_COST = 4  # starting and storing a row takes about as long as this many edges
_LINE_BYTES = 64
_MOST_PREFETCHES = 16  # for one row


@dataclass(frozen=True)
class Pass:
    """The shape of one pass over the edges."""

    features: int
    index: str
    tiled: bool
    pack: bool
    prefetch: int
    has_ids: bool
    heads: int = 1


def _packed_operands(k: Builder, task: Task, panels: dict[Read, Expr], features: int) -> dict[Read, Operand]:
    stride = packed_stride(features, native_lanes(k.target, task.arithmetic))
    return {read: Operand(k.array(read.name, task.arithmetic), stride, packed=True) for read in panels}


def pack_panel(k: Builder, task: Task, features: int) -> None:
    _, panels = split_packed(task.program.message)
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, features)
    outer = Scope(k, task, operands, 1, k.integer("column"))
    sources, chunks = k.integer("sources"), k.integer("chunks")
    with (
        k.claim(chunks) as chunk,
        k.loop(sources * chunk // chunks, sources * (chunk + 1) // chunks) as source,
    ):
        scope = outer.at({Place.SOURCE: source})
        for read, expr in panels.items():
            for span in spans(features, native_lanes(k.target, task.arithmetic)):
                scope.address(read, span).store(scope.value(expr, span), span.lanes)


def walk_edges(k: Builder, task: Task, shape: Pass) -> None:
    program = task.program
    message, panels = split_packed(program.message) if shape.pack else (program.message, {})
    on_edges = (message, *program.on_edges[1:])
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, shape.features)
    lanes = native_lanes(k.target, task.arithmetic)
    panel = spans(shape.features, lanes, shape.heads) if program.wide else [across(shape.heads)]
    pointers = k.array("pointers", shape.index)
    columns = k.array("columns", "uint16" if shape.tiled else shape.index)
    out = declare(k, task, "out", task.result, program.wide)

    @contextmanager
    def each_edge(row: Scope) -> Iterator[Scope]:
        for expr in on_edges:
            row.hoist(expr, panel)
        target = row.rows[Place.TARGET]
        with k.loop(pointers[target], pointers[target + 1]) as position:

            def at(position: Value) -> Scope:
                edge = k.array("ids", shape.index)[position] if shape.has_ids else position
                return row.at({Place.SOURCE: columns[position], Place.EDGE: edge}, position)

            if shape.prefetch:  # runs on past the row's end, into the next rows and the layout's padding
                _prefetch(at(position + shape.prefetch), on_edges, shape)
            yield at(position)

    with _each_row(k, pointers) as target:
        row = Scope(k, task, operands, shape.heads, k.integer("column"), {Place.TARGET: target})
        if program.place is Place.EDGE:
            with each_edge(row) as edge:
                _store(out, edge.rows[Place.EDGE], {span: edge.value(message, span) for span in panel})
            return

        reduction = reductions.start(row, message, panel)
        if shape.tiled:
            partial = declare(k, task, "partial", task.arithmetic, program.wide)
            with k.when(k.integer("tiles before") > 0):
                reduction.resume(
                    {span: partial.at(target, span).load(span.lanes, span.count) for span in panel}
                )
        with each_edge(row) as edge:
            reduction.include(edge)
        tiles_after = k.integer("tiles after") if shape.tiled else k.constant(0)
        if shape.tiled:
            with k.when(tiles_after > 0):
                _store(partial, target, reduction.pause())
        with k.when(tiles_after.equals(0)):
            _store(out, target, reduction.finish(shape.index))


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


def _store(tensor: Operand, row: Value, values: dict[Span, Value]) -> None:
    for span, value in values.items():
        tensor.at(row, span).store(value.broadcast(span.lanes), span.count)


def _prefetch(ahead: Scope, expressions: tuple[Expr, ...], shape: Pass) -> None:
    task = ahead.task
    scattered = (Place.SOURCE, Place.EDGE) if shape.has_ids else (Place.SOURCE,)
    for read in dict.fromkeys(read for expr in expressions for read in reads(expr)):
        if read.place not in scattered or is_arranged(task, read):
            continue
        if not read.wide:
            if task.heads is not None:  # with one head they are few enough to stay in cache
                ahead.address(read, across(shape.heads)).prefetch()
            continue
        operand = ahead.operands[read]
        whole_row = task.program.sums_features and not operand.packed
        scope, count = (replace(ahead, column=0), task.width) if whole_row else (ahead, shape.features)
        line = _LINE_BYTES // operand.array.item_bytes
        heads = range(0, shape.heads, max(1, line // max(count, 1)))
        wanted = [Span(offset, 0, 1, head) for head in heads for offset in range(0, count, line)]
        if not operand.packed and count * shape.heads % line:  # such rows may end in one more line
            wanted.append(Span(count - 1, 0, 1, shape.heads - 1))
        for span in wanted[:_MOST_PREFETCHES]:
            scope.address(read, span).prefetch()
