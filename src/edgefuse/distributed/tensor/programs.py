"""Runs a program on a sharded graph, for the patch's fast paths. Local edges are computed while the halo travels.

With feature slices, the workers of a part pool their edges, and each runs one slice of the heads or the width.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgefuse.distributed.tensor.exchange import UNSPLIT, FeatureSplit
from edgefuse.distributed.tensor.graphs import Overlap, ShardedGraph, Subgraph
from edgefuse.distributed.tensor.placement import distribute, fetch, full_tensor
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.ir.expressions import Domain, Input, Total, rewrite
from edgefuse.ir.program import Program, Task
from edgefuse.runtime import autograd, launch
from edgefuse.runtime.gradients import Ties

_PARTIAL = "sum of near edges"  # stored tuning keys hold this text, and the name that `_halves` makes


@dataclass(frozen=True)
class Traffic:
    """A tensor that travels for a program."""

    domain: Domain
    row_shape: tuple[int, ...]
    item_bytes: int
    trips: int  # in each step: 0 if it is kept, 2 with its gradient


@dataclass(frozen=True)
class KernelCall:
    """One run of a program, as the cost model needs it."""

    graph: ShardedGraph
    task: Task
    can_slice: bool
    has_backward: bool
    traffic: list[Traffic]  # with feature slices, when the inputs themselves travel
    unsliced_traffic: list[Traffic]  # without, when narrower tensors may travel in their place


def splitter_for(task: Task, slices: int) -> Callable[[tuple[int, ...]], FeatureSplit] | None:
    """A function from a row's shape to its split, or None if the task cannot be split into so many slices."""
    if slices == 1:
        return None
    if task.head_count >= slices:
        return lambda shape: FeatureSplit(slices, 1)
    if task.program.sums_features or not task.program.wide or task.width < slices:
        return None
    wide = len(task.row_shape(True))
    return lambda shape: FeatureSplit(slices, wide) if len(shape) == wide else UNSPLIT


@functools.cache
def _halves(program: Program) -> tuple[Program, Program]:
    """A sum over the local edges, and one over the halo's edges that goes on from it."""
    both = Total(program.wide) + Input(_PARTIAL, Domain.TARGET, program.wide)
    epilogue = program.epilogue or Total(program.wide)
    epilogue = rewrite(epilogue, lambda node: both if isinstance(node, Total) else None)
    rest = replace(program, name=f"{program.name} of far rows", epilogue=epilogue)
    return replace(program, epilogue=None), rest


def _traffic(domain: Domain, tensor: Sharded) -> Traffic:
    trips = 0 if tensor.static_key else 1 + (tensor.requires_grad and torch.is_grad_enabled())
    return Traffic(domain, tuple(tensor.shape[1:]), tensor.element_size(), trips)


def run(
    graph: ShardedGraph,
    program: Program,
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties,
    snapshot: bool,
) -> Tensor:
    compute = functools.partial(_run, graph, program, given, dtype, ties, snapshot)
    inputs = [given[read.name] for read in program.inputs]
    if not _is_worth_keeping(graph, program, inputs):
        return compute()
    targets = graph.shardings[Domain.TARGET]
    values = tuple((each.static_key, each.dtype) for each in inputs)  # type: ignore[attr-defined]
    key = ("kept sum", graph.name, targets.name, program, dtype, values)
    return Sharded(graph.context.once(key, lambda: compute().local, per_mesh=True).clone(), targets)


def _is_worth_keeping(graph: ShardedGraph, program: Program, inputs: list[Tensor]) -> bool:
    """A sum of input features is the same at every step. It is kept if it has no more elements than there are edges."""
    is_sum = program.reduce == "sum" and program.score is None and program.domain is Domain.TARGET
    if not (is_sum and inputs and all(isinstance(each, Sharded) and each.static_key for each in inputs)):
        return False
    return max(each.shape[1:].numel() for each in inputs) * graph.num_targets <= graph.num_edges


def _run(
    graph: ShardedGraph,
    program: Program,
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties,
    snapshot: bool,
) -> Sharded:
    context = graph.context
    task = launch.task_for(program, graph, given, dtype)  # type: ignore[arg-type]
    domains = {read.name: read.domain for read in program.inputs}
    on_rows = {name: at for name, at in domains.items() if at is not Domain.SHARED}
    inputs = {name: distribute(given[name], graph.shardings[at]) for name, at in on_rows.items()}
    shared = {name: full_tensor(given[name]) for name in domains if name not in on_rows}
    on_edges = [name for name, at in domains.items() if at is Domain.EDGE]
    sources = {name: tensor for name, tensor in inputs.items() if domains[name] is Domain.SOURCE}
    fixed_edges = program.domain is Domain.TARGET and all(inputs[name].static_key for name in on_edges)
    splitter = splitter_for(task, context.slices) if fixed_edges else None
    # What travels for each: itself, or the narrower input that it was projected from.
    narrowest = {name: tensor.origin or (tensor, None) for name, tensor in sources.items()}
    senders = {name: (tensor, None) for name, tensor in sources.items()} if splitter else narrowest
    has_backward = torch.is_grad_enabled() and any(given[name].requires_grad for name in domains)
    traffic = [_traffic(domains[name], tensor) for name, tensor in inputs.items()]
    unsliced = list({id(t): _traffic(Domain.SOURCE, t) for t, _ in narrowest.values()}.values())
    context.kernel_calls.append(KernelCall(graph, task, fixed_edges, has_backward, traffic, unsliced))

    def split(tensor: Tensor) -> FeatureSplit:
        return splitter(tuple(tensor.shape[1:])) if splitter else UNSPLIT

    layout = graph.layout(context.slices if splitter else 1)
    is_sum = program.reduce == "sum" and program.score is None
    overlap = Overlap.LOCAL_EDGES if is_sum else Overlap.INTERIOR_ROWS
    subgraphs = layout.subgraphs(overlap if fixed_edges else Overlap.NOTHING)
    local = {name: tensor.local for name, tensor in inputs.items()} | shared
    if splitter:
        pooled = {name: fetch(layout.pooling[domains[name]], t, split(t)) for name, t in inputs.items()}
        local = {name: split(t[None]).of(t[None], context.comm.rank)[0] for name, t in shared.items()}
    outgoing = {} if layout.halo.is_empty else {id(tensor): tensor for tensor, _ in senders.values()}
    arrivals = {key: fetch(layout.halo.exchange, tensor, split(tensor)) for key, tensor in outgoing.items()}
    if splitter:
        local |= {name: arrive() for name, arrive in pooled.items()}

    def edge_values(subgraph: Subgraph, edges: Callable[[], Tensor], name: str) -> Tensor:
        key = ("kept edges", inputs[name].static_key, subgraph, split(inputs[name]))
        return context.once(key, lambda: local[name][edges().to(local[name].device)], per_mesh=True)

    def on(subgraph: Subgraph, step: Program, tensors: dict[str, Tensor], result: torch.dtype) -> Tensor:
        if subgraph.edges:
            tensors = tensors | {name: edge_values(subgraph, subgraph.edges, name) for name in on_edges}
        return autograd.execute(step, subgraph.topology, tensors, result, ties, snapshot)

    if len(subgraphs) == 2:
        first, second = _halves(program) if is_sum else (program, program)
        early = on(subgraphs[0], first, local, getattr(torch, task.arithmetic) if is_sum else dtype)
    arrived = {key: arrive() for key, arrive in arrivals.items()}
    halo = {}
    for name, (tensor, make) in senders.items() if arrived else ():
        halo[name] = make(arrived[id(tensor)]) if make else arrived[id(tensor)]
    if len(subgraphs) == 2 and is_sum:
        out = on(subgraphs[1], second, local | halo | {_PARTIAL: early}, dtype)
    else:
        both = {name: torch.cat([local[name], rows]) for name, rows in halo.items()}
        out = on(subgraphs[-1], program, local | both, dtype)
        out = out + early if len(subgraphs) == 2 else out  # each has zeros in the other's rows
    if splitter:
        shape = task.row_shape(program.wide)
        out = layout.pooling[Domain.TARGET].push(out, shape, splitter(shape))
    return Sharded(out, graph.shardings[program.domain])
