"""Sums over graphs in which one row holds so many of the edges that the other threads would wait for it.

Such a row is cut into pieces, which are summed as rows of their own and then added up. That changes its rounding,
so the rule reads the degrees alone.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Input, Total, rewrite
from edgefuse.ir.program import Program, Task
from edgefuse.tuning import tuner

MIN_HUB_EDGES = 1 << 16
EDGES_A_PIECE = 1 << 12
_MAX_HUBS = 8  # a hub has more than one in so many of the edges


@dataclass(frozen=True)
class _Split:
    topology: Topology  # the same edges, with those of the hubs led to further rows
    owners: np.ndarray  # the node of each further row

    @property
    def nbytes(self) -> int:
        return self.topology.nbytes


def _split(topology: Topology, reverse: bool) -> _Split | None:
    rows = topology.rows(reverse)
    hubs = np.flatnonzero(np.diff(rows.pointers) > max(MIN_HUB_EDGES, topology.num_edges // _MAX_HUBS))
    if not len(hubs):
        return None
    edges = topology.edges()
    owners: list[int] = []
    for hub in hubs:
        start, end = rows.pointers[hub : hub + 2]
        pieces = np.arange(end - start) // EDGES_A_PIECE
        edges[int(not reverse), slice(start, end) if rows.ids is None else rows.ids[start:end]] = (
            rows.num_rows + len(owners) + pieces
        )
        owners += [int(hub)] * (int(pieces[-1]) + 1)
    sizes = (rows.num_rows + len(owners), rows.num_columns)
    return _Split(Topology(edges[0], edges[1], *(sizes if reverse else sizes[::-1])), np.array(owners))


@functools.cache
def _stages(program: Program) -> tuple[Program, Program | None]:
    """The sum without its epilogue, and the epilogue as a program on a diagonal."""
    if program.epilogue is None:
        return program, None
    total = Input("sum of pieces", Domain.SOURCE, program.wide)
    epilogue = rewrite(program.epilogue, lambda node: total if isinstance(node, Total) else None)
    return replace(program, epilogue=None), Program(f"{program.name}, epilogue", epilogue)


def split_for(task: Task, topology: Topology) -> _Split | None:
    """None unless the task is a plain sum, on a graph with a hub."""
    program = task.program
    reverse = program.domain is Domain.SOURCE
    if topology.num_edges <= MIN_HUB_EDGES or not program.is_plain_sum or program.also:
        return None
    if reverse and program.epilogue:
        return None
    return topology.memo.once(("hubs", reverse), lambda: _split(topology, reverse))


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    """As `tuner.run`."""
    program = task.program
    split = split_for(task, topology)
    if split is None:
        return tuner.run(task, topology, tensors)

    types = dict(zip((read.name for read in program.inputs), task.dtypes, strict=True))
    types["sum of pieces"] = task.arithmetic

    def stage(program: Program, result: str) -> Task:
        return replace(
            task, program=program, dtypes=tuple(types[read.name] for read in program.inputs), result=result
        )

    summing, finishing = _stages(program)
    owners = torch.from_numpy(split.owners)
    own = (read.name for read in summing.inputs if read.domain is program.domain)
    longer = {name: torch.cat([tensors[name], tensors[name][owners]]) for name in own}
    out = tuner.run(stage(summing, task.arithmetic), split.topology, {**tensors, **longer})
    count = len(out) - len(owners)
    np.add.at(out.numpy(), split.owners, out[count:].numpy().copy())
    out.resize_(count, *out.shape[1:])
    if finishing is None:
        return out.to(getattr(torch, task.result))
    return tuner.run(stage(finishing, task.result), topology.diagonal(), {**tensors, "sum of pieces": out})
