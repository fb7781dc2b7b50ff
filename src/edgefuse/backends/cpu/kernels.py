"""Generates the CPU's two sparse kernels: `walk_edges` runs a program over the edges, and `pack_panel` prepares for it.

Both expect a program that reduces to targets, or keeps its values on the edges. `runner.py` and frozen plans compile
and launch them. `schedule.py` defines the words panel, tile, pack, stream and batch.
"""

from __future__ import annotations

import functools
import itertools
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
from edgefuse.backends.cpu.stores import LINE_BYTES, rows_per_buffer, store, stream_buffered
from edgefuse.ir.expressions import Domain, Expr, Input, inputs_of
from edgefuse.ir.program import Task

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

_ROW_COST_IN_EDGES = 4  # starting and storing a row takes about as long as this many edges
_PREFETCH_ROWS_AHEAD = 4
_PREFETCH_POSITIONS_AHEAD = 384
_MAX_PREFETCHES_PER_ROW = 16
_FIND_ROWS_ARGUMENTS = ("balance", "rows", "chunks", "chunk")  # "balance" is the address of the row pointers


@dataclass(frozen=True)
class Pass:
    """The compile-time parameters of one pass over the edges. Most come from the `Schedule`."""

    features: int  # of each head, in this pass
    index: str  # the dtype of the layout's indices
    tiled: bool
    pack: bool
    prefetch: int
    has_ids: bool  # edge tensors are indexed by the layout's edge ids, and not by position
    heads: int = 1
    ordered: bool = False  # the layout's rows are permuted, and "visit" gives each row's node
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
    """Evaluates the parts of the message that depend only on the source, into aligned scratch memory."""
    _, panels = split_packed(task.program.message)
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, features)
    outer = Scope(k, task, operands, 1, k.integer("column"))
    with k.share(k.integer("sources")) as source:
        scope = outer.at({Domain.SOURCE: source})
        for read, expr in panels.items():
            for span in spans(features, native_lanes(k.target, task.arithmetic)):
                scope.address(read, span).store(scope.value(expr, span), span.lanes)


def walk_edges(k: Builder, task: Task, spec: Pass) -> None:
    """For each row and each of its edges, evaluates one panel of the message, and reduces it or stores it."""
    program = task.program
    message, panels = split_packed(program.message) if spec.pack else (program.message, {})
    on_edges = (message, *program.on_edges[1:])
    operands = declare_inputs(k, task) | _packed_operands(k, task, panels, spec.features)
    lanes = native_lanes(k.target, task.arithmetic)
    panel = spans(spec.features, lanes, spec.heads) if program.wide else [across(spec.heads)]
    columns = k.array("columns", "uint16" if spec.tiled else spec.index)
    out = declare(k, task, "out", task.result, program.wide)
    is_buffered = spec.stream and spec.features * out.array.item_bytes % LINE_BYTES != 0

    def node(row: Value) -> Value:
        return k.array("visit", spec.index)[row] if spec.ordered else row

    def prefetch_layout(position: Value) -> None:
        """The hardware requests the indices and the edges' values too late, most of all for several rows at once."""
        for array in (columns, *(operands[read].array for read in program.inputs if is_arranged(task, read))):
            (array + position + _PREFETCH_POSITIONS_AHEAD).prefetch()

    def edge_at(row: Scope, position: Value, prefetch: int = spec.prefetch) -> Scope:
        if prefetch:  # runs on past the row's end, into the next rows and the layout's padding
            _prefetch_edge(edge_at(row, position + prefetch, 0), on_edges, spec)
        edge = k.array("ids", spec.index)[position] if spec.has_ids else position
        return row.at({Domain.SOURCE: columns[position], Domain.EDGE: edge}, position)

    @contextmanager
    def each_edge(
        row: Scope, start: Value, end: Value, prepare: Callable[[Batch], dict[Expr, Value]]
    ) -> Iterator[Scope]:
        with k.loop(start, end, spec.batch) as first:
            if spec.prefetch:
                prefetch_layout(first)
            if spec.batch == 1:
                yield edge_at(row, first)
                return
            edges = [edge_at(row, (first + step).at_most(end - 1), 0) for step in range(spec.batch)]
            batch = Batch(row, edges)
            stacked = {expr: batch.stacked(value) for expr, value in prepare(batch).items()}
            with k.loop(0, (end - first).at_most(spec.batch)) as step:
                own = {expr: array + step * batch.step for expr, array in stacked.items()}
                yield replace(edge_at(row, first + step), stacked=own)

    with _each_row_group(k, spec, rows_per_buffer(out) if is_buffered else 1) as (tile, group):
        pointers = k.array("pointers", spec.index) + tile * k.integer("rows")
        tile_operands = _within_tile(k, operands, tile) if spec.tiled else operands
        outer = Scope(k, task, tile_operands, spec.heads, k.integer("column"))
        rows = [outer.at({Domain.TARGET: node(row)}) for row in group]
        starts = [pointers[row] for row in group]
        ends = [pointers[row + 1] for row in group]
        for row, expr in itertools.product(rows, on_edges):
            row.hoist(expr, panel)
        if spec.ordered:  # the hardware prefetcher cannot predict permuted rows
            _prefetch_target(outer.at({Domain.TARGET: node(group[-1] + _PREFETCH_ROWS_AHEAD)}), out, spec)

        if program.domain is Domain.EDGE:  # there is nothing to reduce
            batched = costly_scalars((message,)) if message.wide else [message]
            with each_edge(
                rows[0], starts[0], ends[0], lambda batch: {e: batch.value(e) for e in batched}
            ) as edge:
                store(out, edge.rows[Domain.EDGE], {span: edge.value(message, span) for span in panel})
            return

        targets = [row.rows[Domain.TARGET] for row in rows]
        sums = [reductions.start(row, message, panel) for row in rows]
        if spec.tiled:  # go on from the partial sums of the tiles before
            partial = declare(k, task, "partial", task.arithmetic, program.wide)
            with k.when(k.integer("tiles before") + tile > 0):
                for target, total in zip(targets, sums, strict=True):
                    total.resume({s: partial.at(target, s).load(s.lanes, s.count) for s in panel})

        if spec.rows > 1:  # interleave the rows up to the end of the shortest
            lengths = (end - start for start, end in zip(starts, ends, strict=True))
            shortest = functools.reduce(lambda a, b: a.at_most(b), lengths)
            with k.loop(0, shortest) as step:
                prefetch_layout(ends[-1] + step * spec.rows)
                for row, start, total in zip(rows, starts, sums, strict=True):
                    total.include(edge_at(row, start + step))
            starts = [start + shortest for start in starts]
        for row, start, end, total in zip(rows, starts, ends, sums, strict=True):
            with each_edge(row, start, end, total.prepare) as edge:
                total.include(edge)

        tiles_after = k.integer("tiles after") - tile if spec.tiled else k.constant(0)
        if spec.tiled:
            with k.when(tiles_after > 0):
                for target, total in zip(targets, sums, strict=True):
                    store(partial, target, total.partial())
        with k.when(tiles_after.equals(0)):
            for target, total in zip(targets, sums, strict=True):
                result = total.result(spec.index)
                if is_buffered:
                    stream_buffered(k, out, target, result, spec.heads, spec.features)
                else:
                    store(out, target, result, spec.stream)


def _within_tile(k: Builder, operands: dict[Input, Operand], tile: Value) -> dict[Input, Operand]:
    """A tile numbers its sources from 0, so the operands on sources start at its first."""
    first = tile * k.integer("tile size")
    return {
        read: replace(operand, array=operand.array + first * operand.stride)
        if read.domain is Domain.SOURCE
        else operand
        for read, operand in operands.items()
    }


def listed_row(k: Builder, listed: bool, at: Value) -> Value:
    """The row at a position of the argument "list", whose first entry is its length. Without a list, the position."""
    return k.array("list", "int64")[at + 1] if listed else at


def find_rows(k: Builder, index: str) -> None:
    """Binary-searches for the first and the end row of a chunk of equal work, and writes them over its arguments.

    Every `walk_edges` kernel calls this one: inlined, the search would be a fifth of a small kernel's compile time.
    """
    address, rows, chunks, chunk = map(k.integer, _FIND_ROWS_ARGUMENTS)
    pointers = address.as_array(index)

    def work_before(row: Value) -> Value:
        return pointers[row] - pointers[0] + row * _ROW_COST_IN_EDGES

    with k.loop(0, 2) as end:
        goal = work_before(rows) * (chunk + end) // chunks
        low = k.variable(k.constant(0))
        high = k.variable(rows)
        with k.repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            short = work_before(middle) < goal
            low.value, high.value = short.select(middle + 1, low.value), short.select(high.value, middle)
        k.block[end] = low.value


@contextmanager
def _each_row_group(k: Builder, spec: Pass, alignment: int) -> Iterator[tuple[Value, list[Value]]]:
    """Shares the rows among the threads, in chunks of equal work, and takes each chunk through this launch's tiles.

    Yields a tile and a group of rows. A chunk starts on a multiple of `alignment`. Its last group may repeat a row.
    """
    tiles = k.loop(0, k.integer("tiles")) if spec.tiled else nullcontext(k.constant(0))
    if spec.given:
        with tiles as tile, k.loop(k.integer("first"), k.integer("last")) as at:
            yield tile, [listed_row(k, spec.given == "list", at)]
        return
    chunks = k.integer("chunks")
    block = k.local("int64", 1 + len(_FIND_ROWS_ARGUMENTS))
    with k.claim(chunks) as chunk:
        for slot, value in enumerate([*map(k.integer, _FIND_ROWS_ARGUMENTS[:-1]), chunk], 1):
            block[slot] = value
        k.call(k.integer("find rows"), block)
        start = block[0]
        end = block[1]
        if alignment > 1:
            start, end = ((row < k.integer("rows")).select(row & -alignment, row) for row in (start, end))
        with tiles as tile, k.loop(start, end, spec.rows) as row:
            yield tile, [row, *((row + step).at_most(end - 1) for step in range(1, spec.rows))]


def _prefetch_target(ahead: Scope, out: Operand, spec: Pass) -> None:
    """Requests a later row's inputs, and its output unless that is streamed."""
    program = ahead.task.program
    lines = [
        Span(at, 0, 1, head) for head in range(spec.heads) for at in range(0, spec.features, LINE_BYTES // 4)
    ]
    for read in program.inputs:
        if read.domain is Domain.TARGET:
            for span in lines if read.wide else lines[:1]:
                ahead.address(read, span).prefetch()
    if program.domain is not Domain.EDGE and (spec.tiled or not spec.stream):
        for span in lines:
            out.at(ahead.rows[Domain.TARGET], span).prefetch()


def _prefetch_edge(ahead: Scope, expressions: tuple[Expr, ...], spec: Pass) -> None:
    """Requests what `expressions` will read at random for a later edge."""
    task = ahead.task
    scattered = (Domain.SOURCE, Domain.EDGE) if spec.has_ids else (Domain.SOURCE,)
    for read in inputs_of(*expressions):
        if read.domain not in scattered or is_arranged(task, read):
            continue
        if not read.wide:
            if task.heads is not None:  # with one head they are few enough to stay in cache
                ahead.address(read, across(spec.heads)).prefetch()
            continue
        operand = ahead.operands[read]
        whole_row = task.program.sums_features and not operand.packed
        scope = replace(ahead, column=0) if whole_row else ahead
        count = task.width if whole_row else spec.features
        line = LINE_BYTES // operand.array.item_bytes
        heads = range(0, spec.heads, max(1, line // max(count, 1)))
        wanted = [Span(offset, 0, 1, head) for head in heads for offset in range(0, count, line)]
        if not operand.packed and count * spec.heads % line:  # such rows may end in one more line
            wanted.append(Span(count - 1, 0, 1, spec.heads - 1))
        for span in wanted[:_MAX_PREFETCHES_PER_ROW]:
            scope.address(read, span).prefetch()
