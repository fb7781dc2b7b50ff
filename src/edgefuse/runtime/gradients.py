"""A program's backward pass, as a function of the tensors that its forward pass kept."""

import enum
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.backends import reference
from edgefuse.backends.cpu import memory
from edgefuse.graph.topology import Topology
from edgefuse.ir import derivatives
from edgefuse.ir.derivatives import extra
from edgefuse.ir.expressions import Domain, FeatureSum, Input, Total, inputs_of
from edgefuse.ir.program import MASS, Program, Task
from edgefuse.runtime import launch
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

SOFTMAX_RESULT = "softmax result"
_ROW_DOTS = Program("row dots", FeatureSum(Input("left", Domain.SOURCE) * Input("right", Domain.SOURCE)))
_EDGE_SUMS = Program("sum of the edges' gradients", Input("term", Domain.EDGE, wide=False))


class Ties(enum.Enum):
    """Who gets the gradient of a max or min that several edges reach."""

    SHARE = "all alike: the true gradient"
    SHARE_WITH_ZERO = "all alike, and a result of zero counts one more, as in torch's scatter"
    FIRST = "the first in the caller's order, as in torch's sparse product"


def _gradient_program(program: Program, result: str, ties: Ties, read: Input) -> Program | None:
    if program.score is not None:
        return derivatives.softmax_gradient(program, read)
    if program.reduce == "sum":
        return derivatives.sum_gradient(program, read)
    if ties is Ties.FIRST:
        return derivatives.first_gradient(program, read)
    return derivatives.shared_gradient(program, result, read)


@functools.cache
def saved_inputs(program: Program, result: str, ties: Ties, wanted: tuple[Input, ...]) -> tuple[Input, ...]:
    needed: set[Input] = set()
    for read in wanted:
        if gradient := _gradient_program(program, result, ties, read):
            needed.update(gradient.inputs)
        if through_epilogue := derivatives.epilogue_gradient(program, read):
            needed.update(inputs_of(through_epilogue))
    return tuple(read for read in program.inputs if read in needed)


def side_outputs(task: Task, topology: Topology, like: Tensor) -> dict[str, Tensor]:
    """The tensors that the task fills beside its result."""
    rows = topology.num_sources if task.program.domain is Domain.SOURCE else topology.num_targets
    dtype = getattr(torch, task.arithmetic)
    empty = memory.result if like.is_cpu else lambda shape, dtype: like.new_empty(shape, dtype=dtype)
    tensors = {
        read.name: empty((rows, *task.row_shape(read.wide)), dtype) for read in task.program.side_outputs
    }
    if not task.width:  # no kernel will run and fill them
        for tensor in tensors.values():
            tensor.fill_(1)
    return tensors


@dataclass(frozen=True)
class Backward:
    task: Task
    topology: Topology
    ties: Ties
    run: Callable[[Program, Topology, Mapping[str, Tensor], torch.dtype], Tensor]  # differentiably

    def __call__(
        self,
        tensors: dict[str, Tensor],
        wanted: tuple[bool, ...],
        gradient: Tensor,
        of_mass: Tensor | None = None,
    ) -> list[Tensor | None]:
        """The gradient of each input that is wanted."""
        task = self.task
        program = task.program
        if program.score is not None:
            pair = {"left": gradient, "right": tensors[SOFTMAX_RESULT]}
            mass = tensors[MASS.name]
            dots = self.run(_ROW_DOTS, self.topology.diagonal(), pair, mass.dtype)
            tensors[derivatives.COMMON.name] = -dots if of_mass is None else of_mass * mass - dots
            tensors[derivatives.SHARE.name] = mass.reciprocal()
        elif program.reduce != "sum" and self.ties is not Ties.FIRST:
            gradient = gradient / self._count_ties(tensors)
        tensors[extra(program, "gradient").name] = gradient
        dtypes = {
            read: getattr(torch, dtype)
            for read, dtype, is_wanted in zip(program.inputs, task.dtypes, wanted, strict=True)
            if is_wanted
        }
        through_edges = self._through_edges(tensors, dtypes)
        return [
            _total(program, tensors, read, dtypes[read], through_edges.get(read)) if read in dtypes else None
            for read in program.inputs
        ]

    def _through_edges(
        self, tensors: dict[str, Tensor], dtypes: dict[Input, torch.dtype]
    ) -> dict[Input, Tensor]:
        task = self.task
        found: dict[Input, Tensor] = {}
        programs = {
            read: each
            for read in dtypes
            if (each := _gradient_program(task.program, task.result, self.ties, read))
        }
        if task.program.score is not None and _is_final(tensors):
            for end in (Domain.SOURCE, Domain.TARGET):
                group = sorted(
                    (read for read in programs if programs[read].domain is end),
                    key=lambda read: not read.wide,
                )
                if len(group) > 1 and group[0].wide:
                    first, *others = map(programs.pop, group)
                    joint = derivatives.together(first, tuple(others), tuple(group))
                    results = self._run_together(joint, tensors, dtypes[group[0]])
                    found |= {
                        read: result.to(dtypes[read]) for read, result in zip(group, results, strict=True)
                    }
            found |= self._through_edge_scores(programs, tensors, dtypes)
        return found | {
            read: self.run(each, self.topology, tensors, dtypes[read]) for read, each in programs.items()
        }

    def _through_edge_scores(
        self, programs: dict[Input, Program], tensors: dict[str, Tensor], dtypes: dict[Input, torch.dtype]
    ) -> dict[Input, Tensor]:
        """A target's term of a score gets the sum of what its edges' own terms get, which saves a walk over rows.

        It removes from `programs` those that it has run.
        """
        found: dict[Input, Tensor] = {}
        narrow = [read for read in programs if not read.wide]
        for edge, target in itertools.product(narrow, narrow):
            is_pair = (edge.domain, target.domain) == (Domain.EDGE, Domain.TARGET) and not found
            if is_pair and programs[edge].message is programs[target].message and dtypes[edge].itemsize >= 4:
                found[edge] = self.run(programs.pop(edge), self.topology, tensors, dtypes[edge])
                found[target] = self.run(_EDGE_SUMS, self.topology, {"term": found[edge]}, dtypes[target])
                del programs[target]
        return found

    def _run_together(self, program: Program, tensors: dict[str, Tensor], dtype: torch.dtype) -> list[Tensor]:
        inputs = {read.name: tensors[read.name] for read in program.inputs}
        scalars = [
            read.name for read in program.inputs if read.domain is program.domain.opposite and not read.wide
        ]
        task = launch.task_for(program, self.topology, inputs, dtype)
        if task.heads is not None and len(scalars) > 1 and len({inputs[name].dtype for name in scalars}) == 1:
            # Side by side, an edge finds all its scalars in one cache line.
            inputs.update(
                zip(scalars, torch.stack([inputs[name] for name in scalars], 1).unbind(1), strict=True)
            )
        others = side_outputs(task, self.topology, next(iter(inputs.values())))
        return [launch.run(task, self.topology, inputs | others), *others.values()]

    def _count_ties(self, tensors: dict[str, Tensor]) -> Tensor:
        """Also detaches the saved result in `tensors`: it only marks the edges that won."""
        task = self.task
        name = extra(task.program, "result").name
        result = tensors[name] = tensors[name].detach()
        with torch.no_grad():
            counter = derivatives.tie_count(task.program, task.result)
            count = self.run(counter, self.topology, tensors, getattr(torch, task.arithmetic))
            # An empty row has a zero and no ties. A NaN has none either, and keeps its count of 0, as in torch.
            return count.add_(
                result == 0 if self.ties is Ties.SHARE_WITH_ZERO else (result == 0) & (count == 0)
            )


def _is_final(tensors: Mapping[str, Tensor]) -> bool:
    """Whether nobody will differentiate or transform this backward pass."""
    return not (torch.is_grad_enabled() or active_transform()) and all(
        map(holds_plain_values, tensors.values())
    )


def _total(
    program: Program,
    tensors: dict[str, Tensor],
    read: Input,
    dtype: torch.dtype,
    through_edges: Tensor | None,
) -> Tensor | None:
    def on_nodes(leaf: Input | Total) -> Tensor:
        assert isinstance(leaf, Input)
        return reference.as_rows(leaf, tensors[leaf.name])

    parts = [] if through_edges is None else [through_edges]
    if through_epilogue := derivatives.epilogue_gradient(program, read):
        value = reference.evaluate(through_epilogue, on_nodes, dtype)
        parts.append(value if read.wide else value.squeeze(-1))
    if read.domain is Domain.SHARED:
        parts = [part.sum(0) for part in parts]
    return functools.reduce(torch.add, parts) if parts else None
