"""The two loop nests that run every program: one packs a panel, the other walks the edges.

Both expect a program that reduces to targets, or keeps its values on the edges.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from edgefuse.backends.cpu import reductions
from edgefuse.backends.cpu.edge_batches import Batch, costly_scalars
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
from edgefuse.backends.cpu.stores import LINE_BYTES, rows_in_a_run, store, stream_in_runs
from edgefuse.ir.expressions import Domain, Expr, Input, inputs_of
from edgefuse.ir.program import Task

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

_ROW_COST = 4  # starting and storing a row takes about as long as this many edges
_ROWS_AHEAD = 4
_MOST_PREFETCHES = 16  # for one row
_SEARCH = ("balance", "rows", "chunks", "chunk")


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
    ordered: bool = False
    rows: int = 1
    stream: bool = False
    batch: int = 1
    given: str = ""  # a plan gives each call its rows, as a "range" or a "list"; otherwise threads claim them


def _packed_operands(
    k: Builder, task: Task, panels: dict[Input, Expr], features: int
) -> dict[Input, Operand]:
    stride = packed_stride(features, native_lanes(k.target, task.arithmetic))
    return {read: Operand(k.array(read.name, task.arithmetic), stride, packed=True) for read in panels}


def pack_panel(k: Builder, task: Task, features: int) -> None:
    _, panels = split_packed(task.program.message)
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, features)
    outer = Scope(k, task, operands, 1, k.integer("column"))
    with k.share(k.integer("sources")) as source:
        scope = outer.at({Domain.SOURCE: source})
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
    columns = k.array("columns", "uint16" if shape.tiled else shape.index)
    out = declare(k, task, "out", task.result, program.wide)
    in_runs = shape.stream and shape.features * out.array.item_bytes % LINE_BYTES != 0

    def node(row: Value) -> Value:
        return k.array("visit", shape.index)[row] if shape.ordered else row

    def edge_at(row: Scope, position: Value, prefetch: int = shape.prefetch) -> Scope:
        if prefetch:  # runs on past the row's end, into the next rows and the layout's padding
            _prefetch(edge_at(row, position + prefetch, 0), on_edges, shape)
        edge = k.array("ids", shape.index)[position] if shape.has_ids else position
        return row.at({Domain.SOURCE: columns[position], Domain.EDGE: edge}, position)

    @contextmanager
    def each_edge(
        row: Scope, start: Value, end: Value, prepare: Callable[[Batch], dict[Expr, Value]]
    ) -> Iterator[Scope]:
        with k.loop(start, end, shape.batch) as first:
            if shape.batch == 1:
                yield edge_at(row, first)
                return
            batch = Batch(
                row, [edge_at(row, (first + step).at_most(end - 1), 0) for step in range(shape.batch)]
            )
            stacked = {expr: batch.stacked(value) for expr, value in prepare(batch).items()}
            with k.loop(0, (end - first).at_most(shape.batch)) as step:
                own = {expr: array + step * batch.step for expr, array in stacked.items()}
                yield replace(edge_at(row, first + step), stacked=own)

    with _each_group(k, shape, rows_in_a_run(out) if in_runs else 1) as (tile, group):
        pointers = k.array("pointers", shape.index) + tile * k.integer("rows")
        outer = Scope(
            k,
            task,
            _within_tile(k, operands, tile) if shape.tiled else operands,
            shape.heads,
            k.integer("column"),
        )
        rows = [outer.at({Domain.TARGET: node(row)}) for row in group]
        starts, ends = ([pointers[row + step] for row in group] for step in (0, 1))
        for row, expr in itertools.product(rows, on_edges):
            row.hoist(expr, panel)
        if shape.ordered:  # the hardware cannot foresee these rows
            _prefetch_node(outer.at({Domain.TARGET: node(group[-1] + _ROWS_AHEAD)}), out, shape)
        if program.domain is Domain.EDGE:
            costly = [message] if not message.wide else costly_scalars((message,))
            with each_edge(
                rows[0], starts[0], ends[0], lambda batch: {e: batch.value(e) for e in costly}
            ) as edge:
                store(out, edge.rows[Domain.EDGE], {span: edge.value(message, span) for span in panel})
            return

        sums = [(row.rows[Domain.TARGET], reductions.start(row, message, panel)) for row in rows]
        if shape.tiled:
            partial = declare(k, task, "partial", task.arithmetic, program.wide)
            with k.when(k.integer("tiles before") + tile > 0):
                for target, reduction in sums:
                    reduction.resume(
                        {span: partial.at(target, span).load(span.lanes, span.count) for span in panel}
                    )
        if shape.rows > 1:
            common = functools.reduce(lambda a, b: a.at_most(b), map(operator.sub, ends, starts))
            with k.loop(0, common) as step:
                for row, start, (_, reduction) in zip(rows, starts, sums, strict=True):
                    reduction.include(edge_at(row, start + step))
            starts = [start + common for start in starts]
        for row, start, end, (_, reduction) in zip(rows, starts, ends, sums, strict=True):
            with each_edge(row, start, end, reduction.prepare) as edge:
                reduction.include(edge)
        tiles_after = k.integer("tiles after") - tile if shape.tiled else k.constant(0)
        if shape.tiled:
            with k.when(tiles_after > 0):
                for target, reduction in sums:
                    store(partial, target, reduction.pause())
        with k.when(tiles_after.equals(0)):
            for target, reduction in sums:
                finished = reduction.finish(shape.index)
                if in_runs:
                    stream_in_runs(k, out, target, finished, shape.heads, shape.features)
                else:
                    store(out, target, finished, shape.stream)


def _within_tile(k: Builder, operands: dict[Input, Operand], tile: Value) -> dict[Input, Operand]:
    first = tile * k.integer("tile size")
    return {
        read: replace(operand, array=operand.array + first * operand.stride)
        if read.domain is Domain.SOURCE
        else operand
        for read, operand in operands.items()
    }


def listed_row(k: Builder, listed: bool, at: Value) -> Value:
    """A list starts with its length."""
    return k.array("list", "int64")[at + 1] if listed else at


def find_rows(k: Builder, index: str) -> None:
    """Where a chunk of equal work starts and ends, written over its own block.

    Every walk calls this one kernel: the search would be a fifth of a small walk's compile time.
    """
    pointers, rows, chunks, chunk = (k.integer(name) for name in _SEARCH)
    before = pointers.as_array(index)

    def work_before(row: Value) -> Value:
        return before[row] - before[0] + row * _ROW_COST

    with k.loop(0, 2) as end:
        goal = work_before(rows) * (chunk + end) // chunks
        low, high = k.variable(k.constant(0)), k.variable(rows)
        with k.repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            short = work_before(middle) < goal
            low.value, high.value = short.select(middle + 1, low.value), short.select(high.value, middle)
        k.block[end] = low.value


@contextmanager
def _each_group(k: Builder, shape: Pass, run: int) -> Iterator[tuple[Value, list[Value]]]:
    """Deals the rows out to the threads, in chunks of equal work, and takes each through this launch's tiles.

    Yields a tile and a group of rows. A chunk starts on a multiple of `run`, and its last group may repeat a row.
    """
    tiles = k.loop(0, k.integer("tiles")) if shape.tiled else nullcontext(k.constant(0))
    if shape.given:
        with tiles as tile, k.loop(k.integer("first"), k.integer("last")) as at:
            yield tile, [listed_row(k, shape.given == "list", at)]
        return
    chunks, block = k.integer("chunks"), k.local("int64", 1 + len(_SEARCH))
    with k.claim(chunks) as chunk:
        for slot, value in enumerate([*map(k.integer, _SEARCH[:-1]), chunk], 1):
            block[slot] = value
        k.call(k.integer("find rows"), block)
        start, end = block[0], block[1]
        if run > 1:
            start, end = ((row < k.integer("rows")).select(row & -run, row) for row in (start, end))
        with tiles as tile, k.loop(start, end, shape.rows) as row:
            yield tile, [row, *((row + step).at_most(end - 1) for step in range(1, shape.rows))]


def _prefetch_node(ahead: Scope, out: Operand, shape: Pass) -> None:
    program = ahead.task.program
    lines = [
        Span(at, 0, 1, head)
        for head in range(shape.heads)
        for at in range(0, shape.features, LINE_BYTES // 4)
    ]
    for read in program.inputs:
        for span in (lines if read.wide else lines[:1]) if read.domain is Domain.TARGET else ():
            ahead.address(read, span).prefetch()
    if program.domain is not Domain.EDGE and (shape.tiled or not shape.stream):
        for span in lines:
            out.at(ahead.rows[Domain.TARGET], span).prefetch()


def _prefetch(ahead: Scope, expressions: tuple[Expr, ...], shape: Pass) -> None:
    task = ahead.task
    scattered = (Domain.SOURCE, Domain.EDGE) if shape.has_ids else (Domain.SOURCE,)
    for read in dict.fromkeys(read for expr in expressions for read in inputs_of(expr)):
        if read.domain not in scattered or is_arranged(task, read):
            continue
        if not read.wide:
            if task.heads is not None:  # with one head they are few enough to stay in cache
                ahead.address(read, across(shape.heads)).prefetch()
            continue
        operand = ahead.operands[read]
        whole_row = task.program.sums_features and not operand.packed
        scope, count = (replace(ahead, column=0), task.width) if whole_row else (ahead, shape.features)
        line = LINE_BYTES // operand.array.item_bytes
        heads = range(0, shape.heads, max(1, line // max(count, 1)))
        wanted = [Span(offset, 0, 1, head) for head in heads for offset in range(0, count, line)]
        if not operand.packed and count * shape.heads % line:  # such rows may end in one more line
            wanted.append(Span(count - 1, 0, 1, shape.heads - 1))
        for span in wanted[:_MOST_PREFETCHES]:
            scope.address(read, span).prefetch()
