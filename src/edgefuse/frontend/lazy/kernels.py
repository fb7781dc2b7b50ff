"""Kernels over a graph's edges that wait until it is known which of their rows are read.

`DeferringExecutor` gives them to a layer's fast path, whose products then are torch's own, on lazy tensors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu.products import Projection
from edgefuse.core import decisions, internals
from edgefuse.frontend.lazy.demand import Demand
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.kernel_calls import KernelCall
from edgefuse.frontend.lazy.ownership import for_reading, lazy_copy
from edgefuse.frontend.lazy.tensor import Lazy, from_expr, is_deferred, spans_cell
from edgefuse.graph.content import is_owned
from edgefuse.graph.topology import Topology
from edgefuse.ir.bounds import stays_finite
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.primitives import KernelResult
from edgefuse.ir.program import Program, Task
from edgefuse.runtime import autograd, launch, matmul
from edgefuse.runtime.eager import Executor
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import none_for_none, wanted_gradients
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

_ON_NODES = (Domain.SOURCE, Domain.TARGET)


class DeferringExecutor(Executor):
    def __init__(self, demand: Demand) -> None:
        self._demand = demand

    def accepts(self, tensor: Tensor) -> bool:
        return is_deferred(tensor)

    def is_known_finite(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Lazy) and spans_cell(tensor) and stays_finite(tensor.cell.current())

    def project(self, inputs: Sequence[Tensor], projections: Sequence[Projection]) -> Sequence[Tensor]:
        return (matmul.project_with_torch if any(map(is_deferred, inputs)) else matmul.project)(
            inputs, projections
        )

    def run_kernel(
        self,
        program: Program,
        topology: Any,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        ties: Ties,
        snapshot: bool,
    ) -> Tensor:
        may_wait = _may_wait(program, topology, dtype, ties) and all(each.is_cpu for each in tensors.values())
        tensors = {name: each.contiguous() if is_deferred(each) else each for name, each in tensors.items()}
        lazy = [read for read in program.inputs if may_wait and _stays_lazy(read, tensors[read.name])]
        given = {
            read.name: tensors[read.name] if read in lazy else for_reading(tensors[read.name])
            for read in program.inputs
        }
        if not (
            lazy and all(read in lazy or holds_plain_values(given[read.name]) for read in program.inputs)
        ):
            return super().run_kernel(program, topology, given, dtype, ties, snapshot)
        task = launch.task_for(program, topology, given, dtype)
        copies = map(_snapshot, given.values())
        return _Deferred.apply(task, topology, self._demand, ties, *copies)


def _snapshot(tensor: Tensor) -> Tensor:
    """A lazy tensor stays lazy, although the clone of a small one that is stored is real."""
    if not is_deferred(tensor):
        return tensor if is_owned(tensor) else tensor.clone()
    copy = tensor.clone()
    return copy if is_deferred(copy) else lazy_copy(copy)


def _may_wait(program: Program, topology: Topology, dtype: torch.dtype, ties: Ties) -> bool:
    gives_rows = program.domain is Domain.TARGET and program.wide and not program.also
    needs_ranks = program.reduce != "sum" and ties is Ties.FIRST
    fits = topology.index_dtype.itemsize == 4 and topology.num_targets >= 2
    return gives_rows and not needs_ranks and fits and dtype == torch.float32


def _stays_lazy(read: Input, tensor: Tensor) -> bool:
    is_on_nodes = read.domain in _ON_NODES and tensor.dtype == torch.float32
    return is_on_nodes and isinstance(tensor, Lazy) and is_deferred(tensor) and spans_cell(tensor)


@on_graph
@none_for_none
class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, task: Task, topology: Topology, demand: Demand, ties: Ties, *inputs: Tensor
    ) -> Tensor:
        with internals.without_subclass_functions():
            call = KernelCall(task, topology, demand, ties, inputs)
            demand.add_pass()
            holder = torch.empty(0, device="cpu")  # a saved tensor is freed with backward, as `ctx` is not
            vars(holder)["call"] = call
            ctx.save_for_backward(holder, *inputs)
            row_set = RowSet.staged(topology.num_targets)
            row_shape = torch.Size(task.row_shape(True))
            depth = max(each.cell.current().depth for each in inputs if isinstance(each, Lazy))
            return from_expr(row_set, KernelResult(call, row_shape.numel(), depth), row_shape, torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = wanted_gradients(ctx)[4:]
        if not any(wanted):
            return None, None, None, None, *[None] * len(wanted)
        holder, *inputs = ctx.saved_tensors
        call = vars(holder)["call"]
        if (
            torch.is_grad_enabled()
            or active_transform()
            or not (is_deferred(gradient) or holds_plain_values(gradient))
        ):
            return None, None, None, None, *_differentiable_gradients(call, inputs, gradient, wanted)
        with internals.without_subclass_functions():
            return None, None, None, None, *call.gradients(gradient, wanted)


def _differentiable_gradients(
    call: KernelCall, inputs: list[Tensor], gradient: Tensor, wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """For a backward pass that is itself recorded or transformed, the kernel runs again as an eager one."""
    program = call.task.program
    call.demand.add_work(2)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), decisions.calling(call.caller):
        real = [for_reading(each) for each in inputs]
        tensors = {read.name: each for read, each in zip(program.inputs, real, strict=True)}
        out = autograd.execute(program, call.topology, tensors, torch.float32, call.ties, snapshot=False)
        asked = [each for each, is_wanted in zip(real, wanted, strict=True) if is_wanted]
        found = iter(
            torch.autograd.grad(
                out, asked, for_reading(gradient), create_graph=is_recorded, allow_unused=True
            )
        )
    return [next(found) if is_wanted else None for is_wanted in wanted]
