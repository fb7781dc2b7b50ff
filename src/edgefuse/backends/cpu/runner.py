"""Compiles a task for one schedule and one graph's layout, and launches it. The tuner makes and calls these runners."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import memory, recycling
from edgefuse.backends.cpu.kernels import Pass, find_rows, pack_panel, walk_edges
from edgefuse.backends.cpu.lowering import is_arranged, native_lanes, packed_stride, split_packed
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.backends.cpu.stores import LINE_BYTES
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
from edgefuse.jit.launch import CHUNKS_PER_THREAD, Kernel
from edgefuse.jit.target import host

# Work is counted in elements: features times edges.
_MIN_PARALLEL_WORK = 1 << 17  # below it, waking the threads costs more than it saves
_MIN_WORK_TO_KEEP_LLVM = 4 << 20  # below it, fusing saves less memory than LLVM's resident pages take
_MAX_SINGLE_LAUNCH_BYTES = 4 << 20  # of a panel of all sources, for all tiles to run in one launch
_MAX_HEADS_PER_PASS = 8


class _TensorArgument(NamedTuple):
    """A tensor as a kernel takes it. Strides count elements."""

    address: int
    item_bytes: int
    stride: int
    head_stride: int
    keep_alive: object
    per_source: bool = False


Bound = dict[str, _TensorArgument]


class _CompiledPass(NamedTuple):
    first_head: int
    first_column: int
    pack: Kernel | None
    walk: Kernel


@functools.cache
def _panels_of(program: Program) -> tuple[Input, ...]:
    if program.sums_features or program.also:
        return ()
    return tuple(split_packed(program.toward_targets.message)[1])


def packed_panels(task: Task) -> tuple[Input, ...]:
    """The inputs that packing would copy. A panel holds part of one head's row, so a sum over features has none."""
    return _panels_of(task.program) if task.heads is None else ()


def needs_edge_ids(task: Task) -> bool:
    """Such a task cannot run on tiles, which do not keep the caller's edge numbers."""
    on_edges = (read for read in task.program.inputs if read.domain is Domain.EDGE)
    return task.program.domain is Domain.EDGE or not all(is_arranged(task, read) for read in on_edges)


def can_stream(task: Task, schedule: Schedule) -> bool:
    """Whether each pass writes whole cache lines, or one pass writes all of each row, in order."""
    item_bytes = getattr(torch, task.result).itemsize
    row_bytes = task.width * item_bytes
    panel_bytes = min(schedule.panel, task.width) * item_bytes
    writes_whole_lines = row_bytes % LINE_BYTES == panel_bytes % LINE_BYTES == 0
    in_order = not (schedule.tile or schedule.order) and schedule.rows == 1
    can_buffer = in_order and schedule.panel >= task.width * task.head_count
    return (writes_whole_lines or can_buffer) and task.program.wide and task.program.domain is not Domain.EDGE


def is_small(task: Task, topology: Topology) -> bool:
    """Too little work to share between threads, or to time."""
    return (topology.num_edges + topology.num_targets) * task.width * task.head_count < _MIN_PARALLEL_WORK


def heads_in(task: Task, panel: int) -> int:
    """How many whole heads a panel holds, or 1 if it holds only part of one."""
    return max(1, min(panel // max(task.width, 1), task.head_count, _MAX_HEADS_PER_PASS))


def generalised(task: Task) -> Task:
    """The task without the sizes that a `Pass` gives, so that tasks of different widths share their kernels."""
    return replace(task, width=task.width if task.program.sums_features else 0, heads=task.heads and 1)


def _pass_shape(task: Task, schedule: Schedule) -> tuple[int, int]:
    """The features of each head, and the heads, that one pass takes."""
    panel = words_for(schedule.panel) * WORD_BITS if task.has_bits else schedule.panel
    return max(1, min(panel, task.result_width)), heads_in(task, schedule.panel)


@functools.cache  # as each mini-batch gets a runner of its own
def _compiled_passes(task: Task, schedule: Schedule, index: str, has_ids: bool) -> tuple[_CompiledPass, ...]:
    features, heads = _pass_shape(task, schedule)
    is_packed = bool(schedule.pack and packed_panels(task))
    general = generalised(task)
    passes = []
    for head, column in itertools.product(
        range(0, task.head_count, heads), range(0, task.result_width, features)
    ):
        spec = Pass(
            features=min(features, task.result_width - column),
            index=index,
            tiled=bool(schedule.tile),
            pack=is_packed,
            prefetch=schedule.prefetch,
            has_ids=has_ids and needs_edge_ids(task),
            heads=min(heads, task.head_count - head),
            ordered=bool(schedule.order),
            rows=schedule.rows,
            stream=bool(schedule.stream),
            batch=schedule.batch,
        )
        pack = compiled(pack_panel, general, spec.features) if is_packed else None
        passes.append(_CompiledPass(head, column, pack, compiled(walk_edges, general, spec)))
    return tuple(passes)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    # The gradient of `.sum()` is one row, expanded.
    distinct = tensor[:1] if tensor.dim() > 1 and tensor.stride(0) == 0 else tensor
    return memory.empty(tuple(distinct.shape), tensor.dtype).copy_(distinct).expand(tensor.shape)


def _as_argument(task: Task, tensor: Tensor, domain: Domain) -> _TensorArgument:
    strides = tensor.stride()
    if tensor.is_neg() or (strides and strides[-1] != 1 and tensor.shape[-1] > 1):
        tensor = _with_contiguous_rows(tensor.detach())
        strides = tensor.stride()
    if domain is Domain.SHARED:
        strides = (0, *strides)
    head_stride = 0 if task.heads is None else strides[1]
    per_source = domain is Domain.SOURCE
    item_bytes = tensor.element_size()
    return _TensorArgument(tensor.data_ptr(), item_bytes, strides[0], head_stride, tensor, per_source)


def _results_of(topology: Topology) -> memory.Results:
    sizes = (topology.num_edges, topology.num_sources, topology.num_targets)
    return topology.memo.once("results", lambda: memory.Results(*sizes))


class Runner:
    """`run(bind(tensors), threads)` computes the task, in one pass over the edges for each panel of features."""

    @watch.point("prepare")
    def __init__(self, task: Task, topology: Topology, schedule: Schedule) -> None:
        """Compiles the kernels and builds the layout. Raises CompileError."""
        reverse = task.program.domain is Domain.SOURCE
        self.task = task = replace(task, program=task.program.toward_targets)
        self.schedule = schedule
        self._is_serial = is_small(task, topology)
        self._allocate = recycling.temporary if topology.is_part else _results_of(topology).empty
        self.layout = layout = topology.layout(reverse, schedule.tile, bool(schedule.order))
        self._rows = rows = layout.rows if isinstance(layout, Tiles) else layout
        self._whole_rows = topology.rows(reverse).pointers  # kept alive for the kernels
        self._pointers = address(layout.pointers)
        count = topology.num_edges if task.program.domain is Domain.EDGE else rows.num_rows
        self._result_shape = (count, *task.row_shape(task.program.wide, task.result))

        self._tile_size = schedule.tile or rows.num_columns
        self._tiles = layout.count if isinstance(layout, Tiles) else 1
        source_bytes = rows.num_columns * min(schedule.panel, task.width * task.head_count) * 4
        self._tiles_per_launch = self._tiles if source_bytes <= _MAX_SINGLE_LAUNCH_BYTES else 1
        self._packed = packed_panels(task) if schedule.pack else ()
        index = "int32" if rows.pointers.itemsize == 4 else "int64"
        self._constant_arguments = {
            "columns": address(layout.columns),
            "ids": address(rows.ids),
            "visit": address(rows.visit),
            "whole rows": address(self._whole_rows),
            "rows": rows.num_rows,
            "tiles": self._tiles_per_launch,
            "tile size": self._tile_size,
            "find rows": compiled(find_rows, index).address,
        }

        self._pass_features, self._pass_heads = _pass_shape(task, schedule)
        self.passes = _compiled_passes(task, schedule, index, has_ids=rows.ids is not None)
        if topology.num_edges * task.width * task.head_count < _MIN_WORK_TO_KEEP_LLVM:
            residency.release()

    def bind(self, tensors: Mapping[str, Tensor]) -> Bound:
        """Gives the arguments for `run`. The caller has checked each tensor's shape and dtype against the task."""
        task = self.task
        bound = {}
        for read in task.program.inputs:
            argument = _as_argument(task, tensors[read.name], read.domain)
            if is_arranged(task, read) and (self.layout is not self._rows or self._rows.ids is not None):
                values = self._in_layout_order(tensors[read.name], argument)
                argument = argument._replace(address=address(values), keep_alive=values)
            bound[f"input {read.name}"] = argument
        for read in task.program.side_outputs:
            bound[read.name] = _as_argument(task, tensors[read.name], read.domain)
        return bound

    @watch.point("arrange")
    def _in_layout_order(self, values: Tensor, argument: _TensorArgument) -> np.ndarray:
        arrange = functools.partial(layouts.arranged, self.layout, argument.address, argument.item_bytes)
        if values.requires_grad:  # learned values change at every step
            return arrange()
        return recently_used(self.layout.arranged, fingerprint(values), arrange)

    @watch.point("sparse")
    def run(self, bound: Bound, threads: int) -> Tensor:
        task = self.task
        rows = self._rows
        out = self._allocate(self._result_shape, getattr(torch, task.result))
        assert not (self.schedule.stream and out.data_ptr() % LINE_BYTES)
        threads = 1 if self._is_serial else threads
        chunks_per_thread = CHUNKS_PER_THREAD if self._tiles_per_launch == 1 else 4
        arguments = self._constant_arguments | {"chunks": 1 if threads == 1 else threads * chunks_per_thread}
        result = _as_argument(task, out, Domain.TARGET)
        for name, tensor in (*bound.items(), ("out", result), ("partial", result)):
            arguments[f"{name} stride"] = tensor.stride
            arguments[f"{name} head stride"] = tensor.head_stride
        # Partial sums keep their full precision between tiles, so a half-precision result cannot hold them.
        sums_in_scratch = self._tiles > 1 and task.result != task.arithmetic
        _keep_alive = self._lay_out_scratch(arguments, sums_in_scratch)

        for head, column, pack, walk in self.passes:
            arguments["column"] = column
            within_head = column // WORD_BITS if task.result == BITS else column
            arguments["out"] = result.address + (head * result.head_stride + within_head) * result.item_bytes
            if not sums_in_scratch:
                arguments["partial"] = arguments["out"]
            for tile in range(0, self._tiles, self._tiles_per_launch):
                first = tile * self._tile_size
                for name, tensor in bound.items():
                    offset = head * tensor.head_stride + (first * tensor.stride if tensor.per_source else 0)
                    arguments[name] = tensor.address + offset * tensor.item_bytes
                arguments["sources"] = min(self._tile_size * self._tiles_per_launch, rows.num_columns - first)
                arguments["pointers"] = self._pointers + tile * rows.num_rows * rows.pointers.itemsize
                arguments["balance"] = (
                    arguments["pointers"] if self._tiles_per_launch == 1 else address(rows.pointers)
                )
                arguments["tiles before"] = tile
                arguments["tiles after"] = self._tiles - 1 - tile
                if pack is not None:
                    pack.launch(threads, arguments)
                walk.launch(threads, arguments)
        return out

    def _lay_out_scratch(self, arguments: dict[str, int], partial_sums: bool) -> np.ndarray | None:
        """Adds the scratch addresses to `arguments`, and returns the buffer to keep alive."""
        if not (self._packed or partial_sums):
            return None
        item_bytes = 8 if self.task.arithmetic == "float64" else 4
        stride = 0
        if self._packed:
            stride = packed_stride(self._pass_features, native_lanes(host(), self.task.arithmetic))
        sources = self._tile_size * self._tiles_per_launch
        panel_bytes = -(-sources * stride * item_bytes // LINE_BYTES) * LINE_BYTES
        partial_row = self._pass_heads * self._pass_features if partial_sums else 0
        partial_bytes = self._rows.num_rows * partial_row * item_bytes
        buffer, free = memory.scratch(len(self._packed) * panel_bytes + partial_bytes)
        for read in self._packed:
            arguments[read.name] = free
            free += panel_bytes
        if partial_sums:
            arguments["partial"] = free
            arguments["partial stride"] = partial_row
            arguments["partial head stride"] = self._pass_features
        return buffer
