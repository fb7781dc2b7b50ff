"""Binds a task to one schedule and one graph on a GPU. The tuner makes and calls these runners, as on the CPU."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from edgefuse.backends.triton import launch, self_test
from edgefuse.backends.triton.kernels import Operand, Variant, interned
from edgefuse.backends.triton.schedule import Schedule
from edgefuse.graph.content import fingerprint, is_owned
from edgefuse.graph.devices import cacheable
from edgefuse.graph.memo import recently_used
from edgefuse.graph.resident import Resident
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import Task
from edgefuse.jit.triton_compiler import is_aligned

_MAX_STRIDE_IN_ROWS = 16  # a larger stride may depend on the graph's size, and compile anew for each graph


@dataclass(frozen=True)
class Bound:
    variant: Variant
    inputs: list[Tensor]
    side_outputs: list[Tensor]


@functools.lru_cache(1024)
def _strides(
    present: tuple[bool, ...], shape: tuple[int, ...], steps: tuple[int, ...]
) -> tuple[int, int, int]:
    """Of a row, a head and a feature. `present` says which of these dimensions the tensor has."""
    given = (step * (size > 1) for size, step in zip(shape, steps, strict=True))
    row, head, feature = (next(given) if is_present else 0 for is_present in present)
    return row, head, feature


class Runner:
    def __init__(self, task: Task, graph: Resident, schedule: Schedule) -> None:
        self.schedule = schedule
        self._graph = graph
        self._reverse = task.program.domain is Domain.SOURCE
        self.task = replace(task, program=task.program.toward_targets)
        self._pieces = None if task.program.domain is Domain.EDGE else graph.pieces(self._reverse)
        self._ids = self._pieces.ids if self._pieces else None
        reads_edges = any(read.domain is Domain.EDGE for read in task.program.inputs)
        self._has_ids = self._ids is not None and reads_edges
        self._index = str(graph.sources.dtype).removeprefix("torch.")

    def bind(self, tensors: Mapping[str, Tensor]) -> Bound:
        """The caller has checked each tensor's shape and type. Raises CompileError."""
        program = self.task.program
        located = [self._locate(read, tensors[read.name]) for read in program.inputs]
        operands = tuple([operand for _, operand in located])
        variant = interned(self.task, self.schedule, operands, self._index, self._has_ids)
        self_test.check(variant, self._graph.device)
        side_outputs = [tensors[output.name] for output in program.side_outputs]
        return Bound(variant, [tensor for tensor, _ in located], side_outputs)

    def run(self, bound: Bound, threads: int = 0) -> Tensor:
        return launch.run(bound.variant, self._graph, self._reverse, bound.inputs, bound.side_outputs)

    def _locate(self, read: Input, tensor: Tensor) -> tuple[Tensor, Operand]:
        is_arranged = read.domain is Domain.EDGE and self._ids is not None and is_owned(tensor)
        if is_arranged:
            tensor = self._in_layout_order(tensor)
        if tensor.is_neg() or tensor.device != self._graph.device:
            tensor = tensor.detach().resolve_neg().to(self._graph.device)
        row = self.task.head_count * (self.task.width if read.wide else 1)
        present = (read.domain is not Domain.SHARED, self.task.heads is not None, read.wide)
        strides = _strides(present, tensor.shape, tensor.stride())
        if strides[2] > 1 or max(strides[:2]) > _MAX_STRIDE_IN_ROWS * row:
            tensor = tensor.detach().contiguous()
            strides = _strides(present, tensor.shape, tensor.stride())
        return tensor, Operand(strides, is_aligned(tensor.data_ptr()), is_arranged)

    def _in_layout_order(self, values: Tensor) -> Tensor:
        assert self._pieces
        with cacheable():
            return recently_used(
                self._pieces.arranged, fingerprint(values), lambda: values.to(self._graph.device)[self._ids]
            )
