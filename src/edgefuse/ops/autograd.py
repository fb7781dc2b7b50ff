"""One autograd function for every program. Its backward runs further programs through itself."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends import reference
from edgefuse.core import decisions
from edgefuse.graph.content import is_owned
from edgefuse.graph.topology import Topology
from edgefuse.ir import derivatives
from edgefuse.ir.derivatives import extra
from edgefuse.ir.expressions import Place, Read, Total, reads
from edgefuse.ir.program import Program, Task
from edgefuse.ops import dispatch
from edgefuse.ops.tracing import active_transform, holds_plain_values


class Ties(enum.Enum):
    """Who gets the gradient of a max or min that several edges reach."""

    SHARE = "all alike: the true gradient"
    SHARE_WITH_ZERO = "all alike, and a result of zero counts one more, as in torch's scatter"
    FIRST = "the first in the caller's order, as in torch's sparse product"


def execute(
    program: Program,
    topology: Topology,
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties = Ties.SHARE,
) -> Tensor:
    """Run `program` differentiably. Node features may be changed in place afterwards, as after a gather."""
    return _execute(program, topology, tensors, dtype, ties, snapshot=True)


def _execute(
    program: Program,
    topology: Topology,
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties,
    snapshot: bool,
) -> Tensor:
    if torch.compiler.is_compiling():
        return _untraced(program, topology, given, dtype, ties, snapshot)
    tensors = {read.name: given[read.name] for read in program.inputs}
    task = dispatch.task_for(program, topology, tensors, dtype)
    watcher = active_transform()
    if watcher or not all(map(holds_plain_values, tensors.values())):
        return dispatch.run_reference(
            task, topology, tensors, watcher or "a tensor is a subclass or a wrapper"
        )
    wanted = tuple(read for read in program.inputs if tensors[read.name].requires_grad)
    if not (wanted and torch.is_grad_enabled()):
        return dispatch.run(task, topology, tensors)
    saved = _saved_inputs(program, task.result, ties, wanted)
    for read in saved if snapshot else ():
        if read.place is not Place.EDGE and not is_owned(tensors[read.name]):
            tensors[read.name] = tensors[read.name].clone()
    return _Execute.apply(task, topology, ties, saved, *tensors.values())


_untraced = torch._disable_dynamo(_execute)  # the lazy form, which does not import the compiler


def _gradient_program(program: Program, result: str, ties: Ties, read: Read) -> Program | None:
    if program.reduce == "sum":
        return derivatives.sum_gradient(program, read)
    if ties is Ties.FIRST:
        return derivatives.first_gradient(program, read)
    return derivatives.shared_gradient(program, result, read)


@functools.cache
def _saved_inputs(program: Program, result: str, ties: Ties, wanted: tuple[Read, ...]) -> tuple[Read, ...]:
    needed: set[Read] = set()
    for read in wanted:
        if gradient := _gradient_program(program, result, ties, read):
            needed.update(gradient.inputs)
        if through_finish := derivatives.finish_gradient(program, read):
            needed.update(reads(through_finish))
    return tuple(read for read in program.inputs if read in needed)


class _Execute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, task: Task, topology: Topology, ties: Ties, saved: tuple[Read, ...], *inputs: Tensor
    ) -> Tensor:
        program = task.program
        tensors = {read.name: tensor for read, tensor in zip(program.inputs, inputs, strict=True)}
        out = dispatch.run(task, topology, tensors)
        kept = {read.name: tensors[read.name] for read in saved}
        if program.reduce != "sum":
            result = {extra(program, "result").name: out}
            if ties is Ties.FIRST:
                kept[derivatives.RANK.name] = topology.ranks().tensor()
                finder = derivatives.first_rank(program, task.result)
                kept[extra(program, "first").name] = _run(
                    finder, topology, tensors | kept | result, torch.float32
                )
            else:
                kept |= result
        ctx.task, ctx.topology, ctx.ties, ctx.names, ctx.caller = (
            task,
            topology,
            ties,
            tuple(kept),
            decisions.current(),
        )
        ctx.save_for_backward(*kept.values())
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        task, tensors = ctx.task, dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        program = task.program
        with decisions.calling(ctx.caller):
            if program.reduce != "sum" and ctx.ties is not Ties.FIRST:
                gradient = gradient / _count_ties(task, ctx.topology, ctx.ties, tensors)
            tensors[extra(program, "gradient").name] = gradient
            gradients = [
                _gradient(task, ctx.topology, ctx.ties, tensors, read, getattr(torch, dtype))
                if wanted
                else None
                for read, dtype, wanted in zip(
                    program.inputs, task.dtypes, ctx.needs_input_grad[4:], strict=True
                )
            ]
        return (None, None, None, None, *gradients)


def _run(program: Program, topology: Topology, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    return _execute(program, topology, tensors, dtype, Ties.SHARE, snapshot=False)


def _count_ties(task: Task, topology: Topology, ties: Ties, tensors: dict[str, Tensor]) -> Tensor:
    """Also detaches the saved result in `tensors`: it only marks the edges that won."""
    name = extra(task.program, "result").name
    result = tensors[name] = tensors[name].detach()
    with torch.no_grad():
        count = _run(
            derivatives.tie_count(task.program, task.result),
            topology,
            tensors,
            getattr(torch, task.arithmetic),
        )
        # An empty row has a zero and no ties. A NaN has none either, and keeps its count of 0, as in torch.
        return count.add_(result == 0 if ties is Ties.SHARE_WITH_ZERO else (result == 0) & (count == 0))


def _gradient(
    task: Task, topology: Topology, ties: Ties, tensors: dict[str, Tensor], read: Read, dtype: torch.dtype
) -> Tensor | None:
    def on_nodes(leaf: Read | Total) -> Tensor:
        assert isinstance(leaf, Read)
        return reference.as_rows(leaf, tensors[leaf.name])

    parts = []
    if program := _gradient_program(task.program, task.result, ties, read):
        parts.append(_run(program, topology, tensors, dtype))
    if through_finish := derivatives.finish_gradient(task.program, read):
        value = reference.evaluate(through_finish, on_nodes, dtype)
        parts.append(value if read.wide else value.squeeze(1))
    if read.place is Place.SHARED:
        parts = [part.sum(0, keepdim=not read.wide) for part in parts]
    return functools.reduce(torch.add, parts) if parts else None
