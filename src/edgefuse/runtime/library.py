"""Programs as `torch.library` ops, which is how `torch.compile` runs them. Eager calls skip the dispatcher."""

import ast
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.graph.handles import Traced, topology_at
from edgefuse.ir.derivatives import extra
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Program, Task
from edgefuse.runtime import launch
from edgefuse.runtime.gradients import SOFTMAX_RESULT, Backward, Ties, saved_inputs, side_outputs
from edgefuse.runtime.traced import program_of


def execute(
    recipe: str, graph: Traced, tensors: Mapping[str, Tensor], dtype: torch.dtype, ties: Ties
) -> Tensor:
    sizes = [graph.num_sources, graph.num_targets, graph.num_edges]
    outputs = torch.ops.edgefuse.execute(
        recipe,
        ",".join(tensors.keys()),
        list(tensors.values()),
        graph.handle,
        sizes,
        dtype,
        ties.name,
        graph.caller,
    )
    return outputs[0].to(dtype)


def degree_values(graph: Traced, kind: str, dtype: torch.dtype) -> Tensor:
    """For each target, the "divisors" of a mean or the "scales" of a symmetric normalisation."""
    return torch.ops.edgefuse.degree_values(graph.handle, graph.num_targets, kind, dtype)


def _task(
    recipe: str, names: str, inputs: list[Tensor], dtype: torch.dtype
) -> tuple[Task, dict[str, Tensor]]:
    """A softmax keeps its result at full precision, for backward."""
    program, tensors = program_of(recipe), dict(zip(names.split(","), inputs, strict=True))
    for each in (torch.float32, *(tensor.dtype for tensor in inputs)) if program.score is not None else ():
        dtype = torch.promote_types(dtype, each)
    return launch.typed(program, tensors, dtype), tensors


def _rows(sizes: list[int], domain: Domain) -> tuple[int, ...]:
    return (
        () if domain is Domain.SHARED else (sizes[(Domain.SOURCE, Domain.TARGET, Domain.EDGE).index(domain)],)
    )


def _result_names(program: Program) -> tuple[str, ...]:
    """Of the forward op's results that backward reads."""
    if program.score is not None:
        return SOFTMAX_RESULT, *(home.name for home in program.side_outputs)
    return () if program.reduce == "sum" else (extra(program, "result").name,)


def _run(program: Program, topology: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    inputs = {read.name: tensors[read.name] for read in program.inputs}
    return launch.run(launch.task_for(program, topology, inputs, dtype), topology, inputs)


def _execute(
    recipe: str,
    names: str,
    inputs: list[Tensor],
    graph: Tensor,
    sizes: list[int],
    dtype: torch.dtype,
    ties: str,
    caller: str,
) -> list[Tensor]:
    (task, tensors), topology, entry = (
        _task(recipe, names, inputs, dtype),
        topology_at(graph),
        decisions.named(caller),
    )
    launch.check_shapes(task, topology, tensors)
    others = side_outputs(task, topology, inputs[0])
    with decisions.calling(entry), torch.no_grad():
        out = launch.run(task, topology, tensors | others)
    entry.ran("its fast path, as an op of the compiled graph")
    return [out, *others.values()]


def _execute_fake(
    recipe: str,
    names: str,
    inputs: list[Tensor],
    graph: Tensor,
    sizes: list[int],
    dtype: torch.dtype,
    ties: str,
    caller: str,
) -> list[Tensor]:
    task, _ = _task(recipe, names, inputs, dtype)
    rows, program = _rows(sizes, task.program.domain), task.program
    results = [(program.wide, task.result), *((home.wide, task.arithmetic) for home in program.side_outputs)]
    return [
        inputs[0].new_empty((*rows, *task.row_shape(wide)), dtype=getattr(torch, name))
        for wide, name in results
    ]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    recipe, names, given, graph, ctx.sizes, dtype, ties, caller = inputs
    task, tensors = _task(recipe, names, given, dtype)
    wanted = tuple(read for read in task.program.inputs if tensors[read.name].requires_grad)
    kept = {
        read.name: tensors[read.name] for read in saved_inputs(task.program, task.result, Ties[ties], wanted)
    }
    kept.update(zip(_result_names(task.program), output, strict=False))
    ctx.names, ctx.wanted = list(tensors), [read.name for read in wanted]
    ctx.call = repr(
        (recipe, (task.width, task.dtypes, task.result, task.heads), ties, caller, list(kept), ctx.wanted)
    )
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(graph, *kept.values())


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    graph, *kept = ctx.saved_tensors
    results = torch.ops.edgefuse.execute_backward(ctx.call, kept, gradients[0], graph, ctx.sizes)
    found = dict(zip(ctx.wanted, results, strict=True))
    return None, None, [found.get(name) for name in ctx.names], *[None] * 5


def _execute_backward(
    call: str, kept: list[Tensor], gradient: Tensor, graph: Tensor, sizes: list[int]
) -> list[Tensor]:
    recipe, types, ties, caller, names, wanted = ast.literal_eval(call)
    task = Task(program_of(recipe), *types)
    flags = tuple(read.name in wanted for read in task.program.inputs)
    with decisions.calling(decisions.named(caller)), torch.no_grad():
        found = Backward(task, topology_at(graph), Ties[ties], _run)(
            dict(zip(names, kept, strict=True)), flags, gradient
        )
    # An op's result may not be its argument, as the gradient of an offset would be.
    present = [each.contiguous() for each in found if each is not None]
    return [each.clone() if each.data_ptr() == gradient.data_ptr() else each for each in present]


def _execute_backward_fake(
    call: str, kept: list[Tensor], gradient: Tensor, graph: Tensor, sizes: list[int]
) -> list[Tensor]:
    recipe, types, *_, wanted = ast.literal_eval(call)
    task = Task(program_of(recipe), *types)
    return [
        gradient.new_empty(
            (*_rows(sizes, read.domain), *task.row_shape(read.wide)), dtype=getattr(torch, dtype)
        )
        for read, dtype in zip(task.program.inputs, task.dtypes, strict=True)
        if read.name in wanted
    ]


def _degree_values(graph: Tensor, rows: int, kind: str, dtype: torch.dtype) -> Tensor:
    topology = topology_at(graph)
    return (
        (topology.divisors if kind == "divisors" else topology.scales)(launch.DTYPES[dtype]).tensor().clone()
    )


# The schemas are written out, since torch 2.5 infers none from `list[Tensor]`.
_forward = torch.library.custom_op(
    "edgefuse::execute",
    _execute,
    mutates_args=(),
    schema="(str recipe, str names, Tensor[] inputs, Tensor graph, SymInt[] sizes, ScalarType dtype, str ties, "
    "str caller) -> Tensor[]",
)
_forward.register_fake(_execute_fake)
_forward.register_autograd(_backward, setup_context=_remember)
torch.library.custom_op(
    "edgefuse::execute_backward",
    _execute_backward,
    mutates_args=(),
    schema="(str call, Tensor[] kept, Tensor gradient, Tensor graph, SymInt[] sizes) -> Tensor[]",
).register_fake(_execute_backward_fake)
torch.library.custom_op("edgefuse::degree_values", _degree_values, mutates_args=()).register_fake(
    lambda graph, rows, kind, dtype: graph.new_empty(rows, dtype=dtype)
)
