"""Runs a dynamic plan's requests, each in one native call, in an arena that grows to the largest so far."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.core.errors import GraphError
from edgefuse.core.units import as_bytes, printable
from edgefuse.frozen import counts, driver
from edgefuse.frozen.dynamic.graph import DynamicGraph
from edgefuse.frozen.dynamic.kernels import COUNTS_AT, Failure
from edgefuse.frozen.dynamic.stages import DynamicStages, RowCounts
from edgefuse.frozen.preparations import MAX_ROWS, Kind, Preparation
from edgefuse.frozen.runner import MIN_CYCLES_FOR_THREADS
from edgefuse.frozen.stages import Arena
from edgefuse.frozen.steps import graph_of, loop_rows, row_count
from edgefuse.graph.layouts import address
from edgefuse.ir.expressions import Origin
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

_ROWS_A_GROWTH = 32
_NO_FAILURE = [0] * COUNTS_AT


class _Workspace:
    """The memory of one request at a time, with room for `rows` of each size."""

    def __init__(self, stages: DynamicStages, rows: RowCounts, arena: Arena, threads: int) -> None:
        graph = stages.graph
        self.rows = rows
        self.threads = threads
        self.given_rows = [rows[size] for size in graph.given_sizes]
        self.nbytes = arena.nbytes + threads * stages.scratch_bytes
        self._memory = memory.empty((self.nbytes // 4 + 16,), torch.float32)
        skipped = -self._memory.data_ptr() % 64
        start = self._memory.data_ptr() + skipped
        addresses = [0] * len(graph.arguments) + [start + arena.buffers[key].offset for key in stages.needs]
        self.slots = (ctypes.c_int64 * len(addresses))(*addresses)
        self.table: Any = (ctypes.c_int64 * (COUNTS_AT + 2 * len(graph.places)))()
        self.reset(graph)
        self.counters = np.zeros((1 + len(stages.groups) * (threads + 1)) * driver.COUNTERS_A_LINE, np.int64)
        self.results = []
        for result, shape in zip(graph.results, graph.output_shapes, strict=True):
            size = row_count(result)
            floats = self._memory[(skipped + arena.buffers[result].offset) // 4 :][
                : rows[size] * result.width
            ]
            is_dynamic = size in graph.dynamic_sizes
            shaped = floats.view(rows[size], *shape[1:]) if is_dynamic else floats.view(shape)
            self.results.append((shaped, stages.count_at(size) if is_dynamic else None))
        self.arguments = {
            **dict.fromkeys(("arena", "input", "output"), 0),
            "nodes": ctypes.addressof(self.table),
            "slots": ctypes.addressof(self.slots),
            "slot count": len(self.slots),
            "counters": address(self.counters),
            "scratch": start + arena.nbytes,
            "scratch bytes": stages.scratch_bytes,
            "yield": driver.yield_address(),
        }

    def reset(self, graph: DynamicGraph) -> None:
        most = [self.rows[size] for size in graph.places]
        self.table[:] = [*_NO_FAILURE, *most, *most]


class DynamicRun:
    """Requests on several threads at once each take a workspace of their own, which is kept for the next."""

    def __init__(self, stages: DynamicStages) -> None:
        self.stages = stages
        self.graph = graph = stages.graph
        self._kernel = compiled(driver.drive)
        self._tables: dict[int, np.ndarray] = {}
        self._idle: list[_Workspace] = []
        self._tensors = graph.inputs[: len(graph.arguments)]
        self._numbers = graph.inputs[len(graph.arguments) :]
        self._places = [graph.places[each.size] for each in graph.inputs]
        self._cycles_a_row = [self._cycles_for(size) for size in graph.given_sizes]

    def _cycles_for(self, given: int) -> float:
        """That one more row of a given size adds."""
        rows = self.graph.most_rows(lambda size: int(size == given))
        total = 0.0
        for step in self.graph.steps:
            if not isinstance(step, Preparation):
                cycles = counts.cycles(step)
                sizes = {loop_rows(step): cycles.a_row}
                if edges := graph_of(step):
                    sizes[edges.num_edges] = sizes.get(edges.num_edges, 0) + cycles.an_edge
                total += sum(
                    rows[size] * each for size, each in sizes.items() if size in self.graph.dynamic_sizes
                )
        return total

    def threads_for(self, given_rows: Sequence[int]) -> int:
        return (
            1
            if sum(map(operator.mul, given_rows, self._cycles_a_row)) < MIN_CYCLES_FOR_THREADS
            else thread_count()
        )

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in list(self._idle))

    def rows_in(self, arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
        """A request's tensors, and its rows for each given size."""
        for container in self.graph.containers:
            container.check(arguments)
        tensors = [each.tensor_in(arguments) for each in self._tensors]
        counted = [tensor.shape[each.axis] for each, tensor in zip(self._tensors, tensors, strict=False)]
        return tensors, self._given_rows(counted + [each.number_in(arguments) for each in self._numbers])

    def run(self, arguments: Sequence[Any], max_bytes: int) -> list[Tensor]:
        tensors, given = self.rows_in(arguments)
        threads = self.threads_for(given)
        try:
            space: _Workspace | None = self._idle.pop()
        except IndexError:
            space = None
        try:
            extents: dict[int, int] = {}
            while True:
                fits = space and threads <= space.threads and all(map(operator.le, given, space.given_rows))
                if extents or not fits or space.nbytes > max_bytes:  # type: ignore[union-attr]
                    rows, arena = self._room_for(given, extents, space, threads, max_bytes)
                    space = None  # freed first
                    with torch.inference_mode(False):
                        space = _Workspace(self.stages, rows, arena, threads)
                assert space is not None
                if not self._launch(space, tensors, given, threads):
                    return [
                        out.clone() if at is None else out.narrow_copy(0, 0, space.table[at])
                        for out, at in space.results
                    ]
                extents |= self._outgrown(space)
        finally:
            if space is not None:
                self._idle.append(space)

    def _given_rows(self, counted: list[int]) -> list[int]:
        given = [-1] * len(self._cycles_a_row)
        for each, place, rows in zip(self.graph.inputs, self._places, counted, strict=False):
            if given[place] not in (-1, rows):
                first = self.graph.inputs[self._places.index(place)]
                raise ValueError(
                    f"{printable(each.name)} has {rows} rows, but {printable(first.name)} has {given[place]}; "
                    "they must have equally many"
                )
            given[place] = rows
        return given

    def _launch(self, space: _Workspace, tensors: list[Tensor], given: list[int], threads: int) -> int:
        """Returns the number of the step that failed, or 0."""
        table = self._tables.get(threads)
        if table is None:
            table = self._tables[threads] = driver.tables(self.stages.chains(threads), threads)
        space.slots[: len(tensors)] = [tensor.data_ptr() for tensor in tensors]
        space.table[COUNTS_AT : COUNTS_AT + len(given)] = given
        space.counters.fill(0)
        if space.arguments.get("threads") != threads:
            space.arguments.update(threads=threads, table=address(table))
        self._kernel.launch(threads, space.arguments)
        return space.table[0]

    def _room_for(
        self, given: list[int], extents: RowCounts, space: _Workspace | None, threads: int, max_bytes: int
    ) -> tuple[RowCounts, Arena]:
        """For this request and all earlier ones, or for this one alone if only that is within the limit."""
        wanted = dict(zip(self.graph.given_sizes, given, strict=True)) | dict(extents)
        for earlier in (space.rows, {}) if space else ({},):

            def rows_of(size: int, earlier: RowCounts = earlier) -> int:
                rounded = -(-max(wanted.get(size, 0), 1) // _ROWS_A_GROWTH) * _ROWS_A_GROWTH
                return max(rounded, earlier.get(size, 0))

            rows = self.graph.most_rows(rows_of)
            arena = self.stages.arena_for(rows)
            nbytes = arena.nbytes + threads * self.stages.scratch_bytes
            if max(rows.values()) <= MAX_ROWS and nbytes <= max_bytes:
                return rows, arena
        if max(rows.values()) > MAX_ROWS:
            raise ValueError(
                f"the request needs {max(rows.values()):,} rows, and a plan takes at most {MAX_ROWS:,}"
            )
        raise ValueError(
            f"the request needs {as_bytes(nbytes)}, but the plan's max_bytes allows {as_bytes(max_bytes)}; "
            "split the request, or raise that"
        )

    def _outgrown(self, space: _Workspace) -> RowCounts:
        """The extent that had no room. Any other failure is the request's fault, and is raised."""
        failure = Failure(*space.table[:COUNTS_AT])
        space.reset(self.graph)
        step = self.graph.steps[failure.step - 1]
        assert isinstance(step, Preparation)
        if step.defines is not None:
            return {step.defines: failure.value}
        names, module = map(printable, step.origin or Origin("an index", "the model"))
        if step.kind is Kind.LAST:
            raise GraphError(
                f"{names} must end with its largest entry, which is {failure.limit - 1}; sort it"
            )
        if step.kind is Kind.SAME_EXTENT:
            other = next(each.name for each in self.graph.inputs if each.size == step.terms[0])
            raise GraphError(
                f"{names} goes up to {failure.value - 1}, so {printable(other)} must have {failure.value} rows, "
                f"but has {failure.limit}"
            )
        if step.kind is Kind.LAYOUT:
            raise GraphError(
                f"entry {failure.row} of an index from {names} is {failure.value}, but {module} has "
                f"{failure.limit} rows to pick from, numbered from 0"
            )
        raise GraphError(
            f"{names} holds {failure.value} in entry {failure.row}, and a plan takes integers up to {MAX_ROWS:,} "
            "in size"
        )
