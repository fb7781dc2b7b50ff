"""A kernel and its backward as `torch.library` ops, for `compiled.py`. Eager calls skip the dispatcher.

The compiler caches these ops' arguments on disk, so each call describes its kernel in full, as JSON text.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.graph.handles import Traced, topology_at
from edgefuse.ir import serialisation
from edgefuse.ir.derivatives import extra
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Program, Task
from edgefuse.runtime import launch
from edgefuse.runtime.gradients import SOFTMAX_RESULT, Backward, Ties, saved_inputs, side_outputs


@dataclass(frozen=True)
class _Call:
    task: Task
    ties: Ties
    caller: str  # its name in the report
    kept: tuple[str, ...] = ()  # for backward: the tensors that forward saved
    wanted: tuple[str, ...] = ()  # and the inputs whose gradients it returns

    def text(self) -> str:
        task = self.task
        program = [task.program.name, serialisation.encode(task.program)]
        types = [task.width, task.dtypes, task.result, task.heads]
        return json.dumps([program, types, self.ties.name, self.caller, self.kept, self.wanted])


@functools.cache
def _parse(text: str) -> _Call:
    program, (width, dtypes, result, heads), ties, caller, kept, wanted = json.loads(text)
    task = Task(serialisation.decode(*program), width, tuple(dtypes), result, heads)
    return _Call(task, Ties[ties], caller, tuple(kept), tuple(wanted))


def execute(
    program: Program, graph: Traced, tensors: Mapping[str, Tensor], dtype: torch.dtype, ties: Ties
) -> Tensor:
    task = launch.typed(program, tensors, dtype)
    if program.score is not None:  # backward needs a softmax's result at full precision
        task = replace(task, result=task.arithmetic)
    inputs = [tensors[each.name] for each in program.inputs]
    sizes = [graph.num_sources, graph.num_targets, graph.num_edges]
    return torch.ops.edgefuse.execute(_Call(task, ties, graph.caller).text(), inputs, graph.handle, sizes)[
        0
    ].to(dtype)


def _named(program: Program, inputs: list[Tensor]) -> dict[str, Tensor]:
    return {each.name: tensor for each, tensor in zip(program.inputs, inputs, strict=True)}


def _empty(like: Tensor, task: Task, sizes: list[int], domain: Domain, wide: bool, dtype: str) -> Tensor:
    rows = (
        () if domain is Domain.SHARED else (sizes[(Domain.SOURCE, Domain.TARGET, Domain.EDGE).index(domain)],)
    )
    return like.new_empty((*rows, *task.row_shape(wide)), dtype=getattr(torch, dtype))


def _execute(text: str, inputs: list[Tensor], handle: Tensor, sizes: list[int]) -> list[Tensor]:
    call = _parse(text)
    topology = topology_at(handle)
    tensors = _named(call.task.program, inputs)
    # Generated code trusts the task, so it is made from the tensors themselves.
    task = launch.task_for(call.task.program, topology, tensors, getattr(torch, call.task.result))
    others = side_outputs(task, topology, inputs[0])
    caller = decisions.named(call.caller)
    with decisions.calling(caller), torch.no_grad():
        out = launch.run(task, topology, tensors | others)
    caller.ran("its fast path, as an op of the compiled graph")
    return [out, *others.values()]


def _execute_fake(text: str, inputs: list[Tensor], handle: Tensor, sizes: list[int]) -> list[Tensor]:
    task = _parse(text).task
    empty = functools.partial(_empty, inputs[0], task, sizes, task.program.domain)
    others = [empty(each.wide, task.arithmetic) for each in task.program.side_outputs]
    return [empty(task.program.wide, task.result), *others]


def _results_for_backward(program: Program) -> tuple[str, ...]:
    if program.score is not None:
        return SOFTMAX_RESULT, *(each.name for each in program.side_outputs)
    return () if program.reduce == "sum" else (extra(program, "result").name,)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    text, given, handle, ctx.sizes = inputs
    call = _parse(text)
    program = call.task.program
    tensors = _named(program, given)
    wanted = tuple(each for each in program.inputs if tensors[each.name].requires_grad)
    kept = {
        each.name: tensors[each.name] for each in saved_inputs(program, call.task.result, call.ties, wanted)
    }
    kept.update(zip(_results_for_backward(program), output, strict=False))
    ctx.call = replace(call, kept=tuple(kept), wanted=tuple(each.name for each in wanted))
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(handle, *kept.values())


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    handle, *kept = ctx.saved_tensors
    results = torch.ops.edgefuse.execute_backward(ctx.call.text(), kept, gradients[0], handle, ctx.sizes)
    found = dict(zip(ctx.call.wanted, results, strict=True))
    return None, [found.get(each.name) for each in ctx.call.task.program.inputs], None, None


def _launch(program: Program, topology: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    inputs = {each.name: tensors[each.name] for each in program.inputs}
    return launch.run(launch.task_for(program, topology, inputs, dtype), topology, inputs)


def _execute_backward(
    text: str, kept: list[Tensor], gradient: Tensor, handle: Tensor, sizes: list[int]
) -> list[Tensor]:
    call = _parse(text)
    is_wanted = tuple(each.name in call.wanted for each in call.task.program.inputs)
    backward = Backward(call.task, topology_at(handle), call.ties, _launch)
    with decisions.calling(decisions.named(call.caller)), torch.no_grad():
        found = backward(dict(zip(call.kept, kept, strict=True)), is_wanted, gradient)
    # An op's result may not be its argument, as the gradient of an offset would be.
    present = [each.contiguous() for each in found if each is not None]
    return [each.clone() if each.data_ptr() == gradient.data_ptr() else each for each in present]


def _execute_backward_fake(
    text: str, kept: list[Tensor], gradient: Tensor, handle: Tensor, sizes: list[int]
) -> list[Tensor]:
    call = _parse(text)
    return [
        _empty(gradient, call.task, sizes, each.domain, each.wide, dtype)
        for each, dtype in zip(call.task.program.inputs, call.task.dtypes, strict=True)
        if each.name in call.wanted
    ]


# The schemas are written out, since torch 2.5 infers none from `list[Tensor]`.
_forward = torch.library.custom_op(
    "edgefuse::execute",
    _execute,
    mutates_args=(),
    schema="(str text, Tensor[] inputs, Tensor handle, SymInt[] sizes) -> Tensor[]",
)
_forward.register_fake(_execute_fake)
_forward.register_autograd(_backward, setup_context=_save)
torch.library.custom_op(
    "edgefuse::execute_backward",
    _execute_backward,
    mutates_args=(),
    schema="(str text, Tensor[] kept, Tensor gradient, Tensor handle, SymInt[] sizes) -> Tensor[]",
).register_fake(_execute_backward_fake)
