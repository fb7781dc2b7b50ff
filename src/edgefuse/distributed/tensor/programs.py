"""Runs a program on a sharded graph, and computes what is near while the far rows travel.

With feature slices, the workers of a part pool their edges, and each runs one slice of the heads or the width.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from edgefuse.distributed.tensor.exchange import WHOLE_ROWS, Cut
from edgefuse.distributed.tensor.graphs import ShardedGraph, Side
from edgefuse.distributed.tensor.placing import fetch, spread, whole
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.ir.expressions import Domain, Input, Total, rewrite
from edgefuse.ir.program import Program, Task
from edgefuse.runtime import autograd, launch
from edgefuse.runtime.gradients import Ties

_PARTIAL = "sum of near edges"


@dataclass(frozen=True)
class Traffic:
    """A tensor that travels for a program."""

    domain: Domain
    row_shape: tuple[int, ...]
    item_bytes: int
    trips: int  # in each step: 0 if it is kept, 2 with its gradient


@dataclass(frozen=True)
class Use:
    graph: ShardedGraph
    task: Task
    can_slice: bool
    has_backward: bool
    traffic: tuple[Traffic, ...]  # as the inputs are
    unsliced: tuple[Traffic, ...]  # where narrower ones can stand in


def cut_for(task: Task, slices: int) -> Callable[[tuple[int, ...]], Cut] | None:
    """From a row's shape to its cut; None if the task cannot be cut into so many."""
    if slices == 1:
        return None
    if task.head_count >= slices:
        return lambda shape: Cut(slices, 1)
    if task.program.sums_features or not task.program.wide or task.width < slices:
        return None
    wide = len(task.row_shape(True))
    return lambda shape: Cut(slices, wide) if len(shape) == wide else WHOLE_ROWS


@functools.cache
def _halves(program: Program) -> tuple[Program, Program]:
    """A sum over the near edges, and one over the far edges that goes on from it."""
    both = Total(program.wide) + Input(_PARTIAL, Domain.TARGET, program.wide)
    epilogue = rewrite(
        program.epilogue or Total(program.wide), lambda node: both if isinstance(node, Total) else None
    )
    return replace(program, epilogue=None), replace(
        program, name=f"{program.name} of far rows", epilogue=epilogue
    )


def _traffic(domain: Domain, tensor: Sharded) -> Traffic:
    trips = 0 if tensor.token else 1 + (tensor.requires_grad and torch.is_grad_enabled())
    return Traffic(domain, tuple(tensor.shape[1:]), tensor.element_size(), trips)


def _senders(sources: dict[str, Sharded]) -> dict[str, tuple[Sharded, Callable[[Tensor], Tensor] | None]]:
    """What travels for each: itself, or the narrower input that it was projected from."""
    return {name: tensor.origin or (tensor, None) for name, tensor in sources.items()}


def run(
    graph: ShardedGraph,
    program: Program,
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    ties: Ties,
    snapshot: bool,
) -> Tensor:
    world, task = graph.world, launch.task_for(program, graph, given, dtype)  # type: ignore[arg-type]
    domains = {read.name: read.domain for read in program.inputs}
    inputs = {
        name: spread(given[name], graph.spaces[at]) for name, at in domains.items() if at is not Domain.SHARED
    }
    shared = {name: whole(given[name]) for name, at in domains.items() if at is Domain.SHARED}
    sources = {name: tensor for name, tensor in inputs.items() if domains[name] is Domain.SOURCE}
    fixed_edges = program.domain is Domain.TARGET and all(
        inputs[n].token for n, at in domains.items() if at is Domain.EDGE
    )
    cuts = cut_for(task, world.slices) if fixed_edges else None
    senders = {name: (tensor, None) for name, tensor in sources.items()} if cuts else _senders(sources)
    world.uses.append(
        Use(
            graph,
            task,
            fixed_edges,
            torch.is_grad_enabled() and any(given[name].requires_grad for name in domains),
            tuple(_traffic(domains[name], tensor) for name, tensor in inputs.items()),
            tuple(
                {
                    id(tensor): _traffic(Domain.SOURCE, tensor) for tensor, _ in _senders(sources).values()
                }.values()
            ),
        )
    )

    def cut(tensor: Tensor) -> Cut:
        return cuts(tuple(tensor.shape[1:])) if cuts else WHOLE_ROWS

    layout = graph.layout(world.slices if cuts else 1)
    is_sum = program.reduce == "sum" and program.score is None
    sides = layout.sides("" if not fixed_edges else "edges" if is_sum else "rows")
    near = {name: tensor.local for name, tensor in inputs.items()} | shared
    if cuts:
        pooled = {name: fetch(layout.near[domains[name]], t, cut(t)) for name, t in inputs.items()}
        near = {name: cut(t[None]).of(t[None], world.group.rank)[0] for name, t in shared.items()}
    travellers = {} if layout.sources.is_near else {id(tensor): tensor for tensor, _ in senders.values()}
    arrivals = {key: fetch(layout.sources.far, tensor, cut(tensor)) for key, tensor in travellers.items()}
    if cuts:
        near |= {name: arrive() for name, arrive in pooled.items()}

    def on(side: Side, step: Program, tensors: dict[str, Tensor], result: torch.dtype) -> Tensor:
        for name in (name for name, at in domains.items() if at is Domain.EDGE and side.edges):
            key = ("kept edges", inputs[name].token, id(side), cut(inputs[name]))
            tensors = tensors | {name: world.once(key, functools.partial(_on_side, side, near[name]))[1]}
        return autograd.execute(step, side.topology, tensors, result, ties, snapshot)

    if len(sides) == 2:
        first, second = _halves(program) if is_sum else (program, program)
        early = on(sides[0], first, near, getattr(torch, task.arithmetic) if is_sum else dtype)
    arrived = {key: arrive() for key, arrive in arrivals.items()}
    far = {name: (make or _as_is)(arrived[id(tensor)]) for name, (tensor, make) in senders.items() if arrived}
    if len(sides) == 2 and is_sum:
        out = on(sides[1], second, near | far | {_PARTIAL: early}, dtype)
    else:
        out = on(
            sides[-1],
            program,
            near | {name: torch.cat([near[name], rows]) for name, rows in far.items()},
            dtype,
        )
        out = out + early if len(sides) == 2 else out  # each has zeros in the other's rows
    if cuts:
        shape = task.row_shape(program.wide)
        out = layout.near[Domain.TARGET].push(out, shape, cuts(shape))
    return Sharded(out, graph.spaces[program.domain])


def _as_is(rows: Tensor) -> Tensor:
    return rows


def _on_side(side: Side, values: Tensor) -> tuple[Side, Tensor]:
    assert side.edges is not None
    return side, values[side.edges().to(values.device)]
