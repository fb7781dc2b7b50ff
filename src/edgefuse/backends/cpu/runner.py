"""A task compiled for one schedule and bound to one graph's layout."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.backends.cpu.kernels import Pass, find_rows, pack_panel, walk_edges
from edgefuse.backends.cpu.lowering import is_arranged, native_lanes, packed_stride, split_packed
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.core import watch
from edgefuse.graph import layouts
from edgefuse.graph.content import fingerprint
from edgefuse.graph.layouts import Tiles, address
from edgefuse.graph.memo import recently_used
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import BITS, WORD_BITS, Program, Task, words_for
from edgefuse.jit import residency
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import CHUNKS_A_THREAD, Kernel
from edgefuse.jit.target import host

_SERIAL_WORK = 1 << 17  # features times edges, below which waking the threads costs more than it saves
_NEAR_BYTES = 4 << 20
_FEW_MESSAGES = 4 << 20  # elements, below which we save less memory than LLVM takes
_MOST_HEADS = 8  # in one pass


@dataclass(frozen=True)
class _Located:
    """A tensor as a kernel takes it. Strides count elements."""

    address: int
    item_bytes: int
    stride: int
    head_stride: int
    keep_alive: object
    per_source: bool = False


Bound = dict[str, _Located]


@functools.cache
def _panels_of(program: Program) -> tuple[Input, ...]:
    return (
        ()
        if program.sums_features or program.also
        else tuple(split_packed(program.toward_targets.message)[1])
    )


def packed_panels(task: Task) -> tuple[Input, ...]:
    """A packed panel holds part of one head's row, which is of no use to a sum over features."""
    return _panels_of(task.program) if task.heads is None else ()


def needs_edge_ids(task: Task) -> bool:
    """Such a task cannot run on tiles, which do not keep the caller's edge numbers."""
    on_edges = (read for read in task.program.inputs if read.domain is Domain.EDGE)
    return task.program.domain is Domain.EDGE or not all(is_arranged(task, read) for read in on_edges)


def can_stream(task: Task, schedule: Schedule) -> bool:
    """Whether each pass writes whole cache lines, or one pass writes all of each row, in order."""
    item_bytes = getattr(torch, task.result).itemsize
    whole = task.width * item_bytes % 64 == min(schedule.panel, task.width) * item_bytes % 64 == 0
    in_order = not (schedule.tile or schedule.order) and schedule.rows == 1
    in_runs = in_order and schedule.panel >= task.width * task.head_count
    return (whole or in_runs) and task.program.wide and task.program.domain is not Domain.EDGE


def is_small(task: Task, topology: Topology) -> bool:
    """Too little work to share between threads, or to time."""
    return (topology.num_edges + topology.num_targets) * task.width * task.head_count < _SERIAL_WORK


def heads_in(task: Task, panel: int) -> int:
    """How many whole heads a panel holds, or 1 if it holds only part of one."""
    return max(1, min(panel // max(task.width, 1), task.head_count, _MOST_HEADS))


def generalised(task: Task) -> Task:
    """Only a pass's own share of the width and the heads matters, so more tasks share their kernels."""
    return replace(task, width=task.width if task.program.sums_features else 0, heads=task.heads and 1)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    distinct = tensor[:1] if tensor.dim() > 1 and tensor.stride(0) == 0 else tensor  # as `.sum()` sends back
    return memory.empty(tuple(distinct.shape), tensor.dtype).copy_(distinct).expand(tensor.shape)


def _locate(task: Task, tensor: Tensor, domain: Domain) -> _Located:
    if tensor.is_neg() or (tensor.dim() and tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
        tensor = _with_contiguous_rows(tensor.detach())
    strides = (0, *tensor.stride()) if domain is Domain.SHARED else tensor.stride()
    head_stride = 0 if task.heads is None else strides[1]
    return _Located(
        tensor.data_ptr(), tensor.element_size(), strides[0], head_stride, tensor, domain is Domain.SOURCE
    )


class Runner:
    @watch.point("prepare")
    def __init__(self, task: Task, topology: Topology, schedule: Schedule) -> None:
        """Compiles the kernels and builds the layout. Raises CompileError."""
        reverse = task.program.domain is Domain.SOURCE
        self.schedule, self._serial = schedule, is_small(task, topology)
        self._results = topology.memo.once(
            "results", lambda: memory.Results(topology.num_edges, topology.num_sources, topology.num_targets)
        )
        self.task = task = replace(task, program=task.program.toward_targets)
        self.layout = layout = topology.layout(reverse, schedule.tile, bool(schedule.order))
        self._rows = rows = layout.rows if isinstance(layout, Tiles) else layout
        self._tile = schedule.tile or rows.num_columns
        self._tiles = self.layout.count if isinstance(self.layout, Tiles) else 1
        self._packed = packed_panels(task) if schedule.pack else ()
        # Where all sources are near at hand, a thread takes its rows through every tile in one launch.
        near = rows.num_columns * min(schedule.panel, task.width * task.head_count) * 4 <= _NEAR_BYTES
        self._together = self._tiles if near else 1
        self._item_bytes = 8 if task.arithmetic == "float64" else 4
        count = topology.num_edges if task.program.domain is Domain.EDGE else rows.num_rows
        self._shape = (count, *task.row_shape(task.program.wide, task.result))
        self._pointers = address(self.layout.pointers)
        arrays = {"columns": self.layout.columns, "ids": rows.ids, "visit": rows.visit}
        self._whole_rows = arrays["whole rows"] = topology.rows(reverse).pointers
        self._fixed = {name: address(array) for name, array in arrays.items()}
        self._fixed |= {"rows": rows.num_rows, "tiles": self._together, "tile size": self._tile}
        self._fixed["find rows"] = compiled(find_rows, rows.pointers.dtype.name).address
        self._group = heads_in(task, schedule.panel)
        panel = words_for(schedule.panel) * WORD_BITS if task.has_bits else schedule.panel
        self._features = max(1, min(panel, task.result_width))
        self.passes = [
            (head, column, *self._compile(head, column))
            for head in range(0, task.head_count, self._group)
            for column in range(0, task.result_width, self._features)
        ]
        if topology.num_edges * task.width * task.head_count < _FEW_MESSAGES:
            residency.release()

    def _compile(self, head: int, column: int) -> tuple[Kernel | None, Kernel]:
        task, schedule, rows = self.task, self.schedule, self._rows
        shape = Pass(
            features=min(self._features, task.result_width - column),
            index=rows.pointers.dtype.name,
            tiled=bool(schedule.tile),
            pack=bool(self._packed),
            prefetch=schedule.prefetch,
            has_ids=needs_edge_ids(task) and rows.ids is not None,
            heads=min(self._group, task.head_count - head),
            ordered=bool(schedule.order),
            rows=schedule.rows,
            stream=bool(schedule.stream),
            batch=schedule.batch,
        )
        task = generalised(task)
        pack = compiled(pack_panel, task, shape.features) if self._packed else None
        return pack, compiled(walk_edges, task, shape)

    def bind(self, tensors: Mapping[str, Tensor]) -> Bound:
        """The caller has checked each tensor's shape and type against the task and the graph."""
        task, bound = self.task, {}
        for read in task.program.inputs:
            located = _locate(task, tensors[read.name], read.domain)
            if is_arranged(task, read) and (self.layout is not self._rows or self._rows.ids is not None):
                values = self._in_layout_order(tensors[read.name], located)
                located = replace(located, address=address(values), keep_alive=values)
            bound[f"input {read.name}"] = located
        for read in task.program.side_outputs:
            bound[read.name] = _locate(task, tensors[read.name], read.domain)
        return bound

    @watch.point("arrange")
    def _in_layout_order(self, values: Tensor, located: _Located) -> np.ndarray:
        arrange = functools.partial(layouts.arranged, self.layout, located.address, located.item_bytes)
        if values.requires_grad:  # learned values change at every step
            return arrange()
        return recently_used(self.layout.arranged, fingerprint(values), arrange)

    @watch.point("sparse")
    def run(self, bound: Bound, threads: int) -> Tensor:
        task, rows = self.task, self._rows
        out = self._results.empty(self._shape, getattr(torch, task.result))
        assert not (self.schedule.stream and out.data_ptr() % 64)
        threads = 1 if self._serial else threads
        arguments = self._fixed | {
            "chunks": 1 if threads == 1 else threads * (CHUNKS_A_THREAD if self._together == 1 else 4)
        }
        result = _locate(task, out, Domain.TARGET)
        for name, tensor in (*bound.items(), ("out", result), ("partial", result)):
            arguments[f"{name} stride"], arguments[f"{name} head stride"] = tensor.stride, tensor.head_stride
        # Partial sums keep their full precision between tiles, so a half-precision result cannot hold them.
        _scratch = self._lay_out_scratch(
            arguments, separate := self._tiles > 1 and task.result != task.arithmetic
        )

        for head, column, pack, walk in self.passes:
            arguments["column"] = column
            within_head = column // WORD_BITS if task.result == BITS else column
            arguments["out"] = result.address + (head * result.head_stride + within_head) * result.item_bytes
            if not separate:
                arguments["partial"] = arguments["out"]
            for tile in range(0, self._tiles, self._together):
                first = tile * self._tile
                for name, tensor in bound.items():
                    offset = head * tensor.head_stride + (first * tensor.stride if tensor.per_source else 0)
                    arguments[name] = tensor.address + offset * tensor.item_bytes
                arguments["sources"] = min(self._tile * self._together, rows.num_columns - first)
                arguments["pointers"] = self._pointers + tile * rows.num_rows * rows.pointers.itemsize
                arguments["balance"] = (
                    arguments["pointers"] if self._together == 1 else address(rows.pointers)
                )
                arguments["tiles before"], arguments["tiles after"] = tile, self._tiles - 1 - tile
                if pack is not None:
                    pack.launch(threads, arguments)
                walk.launch(threads, arguments)
        return out

    def _lay_out_scratch(self, arguments: dict[str, int], partial_sums: bool) -> np.ndarray | None:
        """Adds the scratch addresses to `arguments`, and returns the buffer to keep alive."""
        if not (self._packed or partial_sums):
            return None
        stride = (
            packed_stride(self._features, native_lanes(host(), self.task.arithmetic)) if self._packed else 0
        )
        panel_bytes = -(-self._tile * self._together * stride * self._item_bytes // 64) * 64
        partial_row = self._group * self._features if partial_sums else 0
        partial_bytes = self._rows.num_rows * partial_row * self._item_bytes
        buffer, free = memory.scratch(len(self._packed) * panel_bytes + partial_bytes)
        for read in self._packed:
            arguments[read.name], free = free, free + panel_bytes
        if partial_sums:
            arguments |= {
                "partial": free,
                "partial stride": partial_row,
                "partial head stride": self._features,
            }
        return buffer
