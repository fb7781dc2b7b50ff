"""One autograd function for every program. Its backward runs further programs through itself."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import replace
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
from edgefuse.ir.program import MASS, PEAK, Program, Task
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
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties = Ties.SHARE,
    snapshot: bool = True,
) -> Tensor:
    """Run `program` differentiably.

    With `snapshot`, backward works from copies, so node features may be changed in place as after a gather.
    """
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
        return dispatch.run(task, topology, tensors | _statistics(task, topology, tensors))
    saved = _saved_inputs(program, task.result, ties, wanted)
    for read in saved if snapshot else ():
        is_learned_weight = tensors[read.name].requires_grad and not read.wide
        if (read.place is not Place.EDGE or is_learned_weight) and not is_owned(tensors[read.name]):
            tensors[read.name] = tensors[read.name].clone()
    if program.score is None:
        return _Execute.apply(task, topology, ties, saved, *tensors.values())
    # Backward subtracts the result from each message, so it keeps one at full precision.
    out, _ = _Softmax.apply(replace(task, result=task.arithmetic), topology, saved, *tensors.values())
    return out.to(dtype, copy=snapshot)


_untraced = torch._disable_dynamo(execute)  # the lazy form, which does not import the compiler


def _gradient_program(program: Program, result: str, ties: Ties, read: Read) -> Program | None:
    if program.score is not None:
        return derivatives.softmax_gradient(program, read)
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
        kept = {read.name: tensors[read.name] for read in saved}
        result = extra(program, "result").name
        if program.reduce != "sum" and ties is Ties.FIRST:  # which is decided before rounding
            exact = dispatch.run(replace(task, result=task.arithmetic), topology, tensors)
            kept[derivatives.RANK.name] = topology.ranks().tensor()
            finder = derivatives.first_rank(program, task.arithmetic)
            first = _run(finder, topology, tensors | kept | {result: exact}, torch.float32)
            kept[extra(program, "first").name], out = first, exact.to(getattr(torch, task.result))
        else:
            out = dispatch.run(task, topology, tensors)
            kept |= {} if program.reduce == "sum" else {result: out}
        _remember(ctx, task, topology, ties, kept)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        task, tensors = ctx.task, dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        with decisions.calling(ctx.caller):
            if task.program.reduce != "sum" and ctx.ties is not Ties.FIRST:
                gradient = gradient / _count_ties(task, ctx.topology, ctx.ties, tensors)
            return (None, None, None, None, *_gradients(ctx, tensors, gradient))


class _Softmax(torch.autograd.Function):
    """The mass is a second result only so that derivatives of the gradient can pass through it."""

    @staticmethod
    def forward(
        ctx: Any, task: Task, topology: Topology, saved: tuple[Read, ...], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        tensors = {read.name: tensor for read, tensor in zip(task.program.inputs, inputs, strict=True)}
        statistics = _statistics(task, topology, tensors)
        out = dispatch.run(task, topology, tensors | statistics)
        kept = {read.name: tensors[read.name] for read in saved} | statistics | {"softmax result": out}
        _remember(ctx, task, topology, Ties.SHARE, kept)
        return out, statistics[MASS.name]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, of_mass: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        of_sum = gradient / tensors[MASS.name].unsqueeze(-1)
        tensors[derivatives.MASS_GRADIENT.name] = of_mass - (of_sum * tensors["softmax result"]).sum(-1)
        with decisions.calling(ctx.caller):
            return (None, None, None, *_gradients(ctx, tensors, of_sum))


def _statistics(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a softmax fills beside its result."""
    if task.program.score is None:
        return {}
    like, shape = next(iter(tensors.values())), (topology.num_targets, *task.row_shape(wide=False))
    return {read.name: like.new_ones(shape, dtype=getattr(torch, task.arithmetic)) for read in (PEAK, MASS)}


def _remember(ctx: Any, task: Task, topology: Topology, ties: Ties, kept: dict[str, Tensor]) -> None:
    ctx.task, ctx.topology, ctx.ties = task, topology, ties
    ctx.names, ctx.caller = tuple(kept), decisions.current()
    ctx.save_for_backward(*kept.values())


def _gradients(ctx: Any, tensors: dict[str, Tensor], gradient: Tensor) -> list[Tensor | None]:
    task, inputs = ctx.task, ctx.task.program.inputs
    tensors[extra(task.program, "gradient").name] = gradient
    return [
        _gradient(task, ctx.topology, ctx.ties, tensors, read, getattr(torch, dtype)) if wanted else None
        for read, dtype, wanted in zip(inputs, task.dtypes, ctx.needs_input_grad[-len(inputs) :], strict=True)
    ]


def _run(program: Program, topology: Topology, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    return execute(program, topology, tensors, dtype, snapshot=False)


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
        parts.append(value if read.wide else value.squeeze(-1))
    if read.place is Place.SHARED:
        parts = [part.sum(0) for part in parts]
    return functools.reduce(torch.add, parts) if parts else None
