"""One autograd function for every kernel that the eager executor runs. Its backward runs further kernels through it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.graph.content import is_owned
from edgefuse.graph.topology import Topology
from edgefuse.ir import derivatives
from edgefuse.ir.derivatives import extra
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import MASS, Program, Task
from edgefuse.runtime import launch
from edgefuse.runtime.gradients import SOFTMAX_RESULT, Backward, Ties, saved_inputs, side_outputs
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import none_for_none, wanted_gradients
from edgefuse.runtime.torch_state import active_transform, holds_plain_values


def execute(
    program: Program,
    topology: Topology,
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties = Ties.SHARE,
    snapshot: bool = True,
) -> Tensor:
    """Run `program` differentiably.

    With `snapshot`, backward works from copies, so node features may be changed in place as after a gather.
    """
    tensors = {read.name: given[read.name] for read in program.inputs}
    task = launch.task_for(program, topology, tensors, dtype)
    watcher = active_transform()
    if watcher or not all(map(holds_plain_values, tensors.values())):
        return launch.run_reference(task, topology, tensors, watcher or "a tensor is a subclass or a wrapper")
    wanted = tuple(read for read in program.inputs if tensors[read.name].requires_grad)
    if not (wanted and torch.is_grad_enabled()):
        return launch.run(
            task, topology, tensors | side_outputs(task, topology, next(iter(tensors.values())))
        )
    saved = saved_inputs(program, task.result, ties, wanted)
    for read in saved if snapshot else ():
        is_learned_weight = tensors[read.name].requires_grad and not read.wide
        if (read.domain is not Domain.EDGE or is_learned_weight) and not is_owned(tensors[read.name]):
            tensors[read.name] = tensors[read.name].clone()
    if program.score is None:
        return _Execute.apply(task, topology, ties, saved, *tensors.values())
    # Backward subtracts the result from each message, so it keeps one at full precision.
    out, _ = _Softmax.apply(replace(task, result=task.arithmetic), topology, saved, *tensors.values())
    return out.to(dtype, copy=snapshot)


def run_in_backward(
    program: Program, topology: Topology, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> Tensor:
    return execute(program, topology, tensors, dtype, snapshot=False)


@on_graph
@none_for_none
class _Execute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, task: Task, topology: Topology, ties: Ties, saved: tuple[Input, ...], *inputs: Tensor
    ) -> Tensor:
        program = task.program
        tensors = {read.name: tensor for read, tensor in zip(program.inputs, inputs, strict=True)}
        kept = {read.name: tensors[read.name] for read in saved}
        result = extra(program, "result").name
        if program.reduce != "sum" and ties is Ties.FIRST:  # which is decided before rounding
            exact = launch.run(replace(task, result=task.arithmetic), topology, tensors)
            kept[derivatives.RANK.name] = topology.values("ranks", "float32", exact.device)
            finder = derivatives.first_rank(program, task.arithmetic)
            first = run_in_backward(finder, topology, tensors | kept | {result: exact}, torch.float32)
            kept[extra(program, "first").name] = first
            out = exact.to(getattr(torch, task.result))
        else:
            out = launch.run(task, topology, tensors)
            kept |= {} if program.reduce == "sum" else {result: out}
        _save(ctx, task, topology, ties, kept)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *_backward(ctx, gradient)


@none_for_none
class _Softmax(torch.autograd.Function):
    """The mass is a second result only so that derivatives of the gradient can pass through it."""

    @staticmethod
    def forward(
        ctx: Any, task: Task, topology: Topology, saved: tuple[Input, ...], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        tensors = {read.name: tensor for read, tensor in zip(task.program.inputs, inputs, strict=True)}
        statistics = side_outputs(task, topology, inputs[0])
        out = launch.run(task, topology, tensors | statistics)
        kept = {read.name: tensors[read.name] for read in saved} | statistics | {SOFTMAX_RESULT: out}
        _save(ctx, task, topology, Ties.SHARE, kept)
        return out, statistics[MASS.name]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_mass: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_backward(ctx, gradient, of_mass)


def _save(ctx: Any, task: Task, topology: Topology, ties: Ties, kept: dict[str, Tensor]) -> None:
    ctx.backward_pass = Backward(task, topology, ties, run_in_backward)
    ctx.names = tuple(kept)
    ctx.caller = decisions.current()
    ctx.save_for_backward(*kept.values())


def _backward(ctx: Any, *gradients: Tensor) -> list[Tensor | None]:
    wanted = wanted_gradients(ctx)[-len(ctx.backward_pass.task.program.inputs) :]
    if not any(wanted):
        return [None] * len(wanted)
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    with decisions.calling(ctx.caller):
        return ctx.backward_pass(tensors, wanted, *gradients)
