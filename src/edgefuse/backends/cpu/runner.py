"""A task compiled for one schedule and bound to one graph's layout."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.backends.cpu.kernels import Pass, pack_panel, walk_edges
from edgefuse.backends.cpu.lowering import native_lanes, packed_stride, split_packed
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.graph import layouts
from edgefuse.graph.content import fingerprint
from edgefuse.graph.layouts import Rows, Tiles, address
from edgefuse.graph.memo import recently_used
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Place, Read
from edgefuse.ir.program import Program, Task
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import Kernel
from edgefuse.jit.target import host

_SERIAL_WORK = (
    1 << 17
)  # features times (edges + rows), below which waking the threads costs more than it saves
_CHUNKS_A_THREAD = 12


@dataclass(frozen=True)
class Bound:
    """The kernel arguments for one call's tensors."""

    arguments: dict[str, int]
    row_bytes: dict[str, int]  # of each per-source input, to move its address to a tile
    buffers: list[Tensor | np.ndarray]  # kept alive for the addresses above


@functools.cache
def packed_panels(program: Program) -> tuple[Read, ...]:
    return tuple(split_packed(program.toward_targets.message)[1])


def needs_edge_ids(program: Program) -> bool:
    """Such a program cannot run on tiles, which do not keep the caller's edge numbers."""
    return program.place is Place.EDGE or any(
        read.place is Place.EDGE and read.wide for read in program.inputs
    )


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    distinct = tensor[:1] if tensor.dim() == 2 and tensor.stride(0) == 0 else tensor  # as `.sum()` sends back
    return memory.empty(tuple(distinct.shape), tensor.dtype).copy_(distinct).expand(tensor.shape)


def is_small(task: Task, topology: Topology) -> bool:
    """Too little work to share between threads, or to time."""
    return (topology.num_edges + topology.num_targets) * task.width < _SERIAL_WORK


class Runner:
    def __init__(self, task: Task, topology: Topology, schedule: Schedule) -> None:
        """Compiles the kernels and builds the layout. Raises CompileError."""
        reverse = task.program.place is Place.SOURCE
        self.schedule = schedule
        self._results = topology.memo.once("results", memory.Results)
        self._task = task = replace(task, program=task.program.toward_targets)
        self._rows = rows = topology.rows(reverse)
        self._layout: Rows | Tiles = topology.tiles(reverse, schedule.tile) if schedule.tile else rows
        self._tile = schedule.tile or rows.num_columns
        self._tiles = self._layout.count if isinstance(self._layout, Tiles) else 1
        self._packed = packed_panels(task.program) if schedule.pack else ()
        self._item_bytes = 8 if task.arithmetic == "float64" else 4
        self._panel_bytes = (
            self._tile
            * self._item_bytes
            * packed_stride(schedule.panel, native_lanes(host(), task.arithmetic))
        )
        self._panel_bytes += -self._panel_bytes % 64
        self._serial = is_small(task, topology)
        count = topology.num_edges if task.program.place is Place.EDGE else rows.num_rows
        self._shape = (count, task.width) if task.program.wide else (count,)
        self._fixed = {
            "columns": address(self._layout.columns),
            "ids": address(rows.ids),
            "whole rows": address(rows.pointers),
            "rows": rows.num_rows,
            "out stride": task.result_width,
        }
        self._pointers = address(self._layout.pointers)
        self._panels = [
            (column, *self._compile(min(schedule.panel, task.result_width - column)))
            for column in range(0, task.result_width, schedule.panel)
        ]

    def _compile(self, features: int) -> tuple[Kernel | None, Kernel]:
        task, schedule = self._task, self.schedule
        if not task.program.sums_features:
            task = replace(task, width=0)  # then only the panel matters, and widths share their kernels
        has_ids = needs_edge_ids(task.program) and self._rows.ids is not None
        shape = Pass(
            features,
            self._rows.pointers.dtype.name,
            bool(schedule.tile),
            bool(self._packed),
            schedule.prefetch,
            has_ids,
        )
        return compiled(pack_panel, task, features) if self._packed else None, compiled(
            walk_edges, task, shape
        )

    def bind(self, tensors: Mapping[str, Tensor]) -> Bound:
        """The caller has checked each tensor's shape and type against the task and the graph."""
        bound = Bound(dict(self._fixed), {}, [])
        for read in self._task.program.inputs:
            tensor, name = tensors[read.name], f"input {read.name}"
            if tensor.is_neg() or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
                tensor = _with_contiguous_rows(tensor.detach())
            stride = tensor.stride(0) if tensor.dim() == 2 else 1
            buffer = self._in_layout_order(tensor) if read.place is Place.EDGE and not read.wide else tensor
            bound.buffers.append(buffer)
            bound.arguments[name] = buffer.data_ptr() if isinstance(buffer, Tensor) else address(buffer)
            bound.arguments[f"stride {read.name}"] = stride
            if read.place is Place.SOURCE:
                bound.row_bytes[name] = stride * tensor.element_size()
        return bound

    def _in_layout_order(self, values: Tensor) -> Tensor | np.ndarray:
        if self._layout is self._rows and self._rows.ids is None:
            return values
        arrange = functools.partial(layouts.arranged, self._layout, values.data_ptr(), values.element_size())
        if values.requires_grad:  # learned values change at every step
            return arrange()
        return recently_used(self._layout.arranged, fingerprint(values), arrange)

    def run(self, bound: Bound, threads: int) -> Tensor:
        task, rows, arguments = self._task, self._rows, dict(bound.arguments)
        out = self._results.empty(self._shape, getattr(torch, task.result))
        threads = 1 if self._serial else threads
        arguments["out"] = out.data_ptr()
        arguments["chunks"] = 1 if threads == 1 else threads * _CHUNKS_A_THREAD

        # Partial sums keep their full precision between tiles, so a half-precision result cannot hold them.
        separate = self._tiles > 1 and task.result != task.arithmetic
        partial_bytes = rows.num_rows * self.schedule.panel * self._item_bytes if separate else 0
        _scratch, free = memory.scratch(len(self._packed) * self._panel_bytes + partial_bytes)
        for read in self._packed:
            arguments[read.name], free = free, free + self._panel_bytes
        arguments["partial stride"] = self.schedule.panel if separate else task.result_width

        for column, pack, walk in self._panels:
            arguments["column"] = column
            arguments["partial"] = free if separate else arguments["out"] + column * self._item_bytes
            for tile in range(self._tiles):
                first = tile * self._tile
                for name, row_bytes in bound.row_bytes.items():
                    arguments[name] = bound.arguments[name] + first * row_bytes
                arguments["sources"] = min(self._tile, rows.num_columns - first)
                arguments["pointers"] = self._pointers + tile * rows.num_rows * rows.pointers.itemsize
                arguments["tiles before"], arguments["tiles after"] = tile, self._tiles - 1 - tile
                if pack is not None:
                    pack.launch(threads, arguments)
                walk.launch(threads, arguments)
        return out
