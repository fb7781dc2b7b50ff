"""What a plan computes: a graph that has been cut into kernels. This decides its bits; its schedule does not.

Each value that is computed is a *step*: a `MatMul`, a `RowKernel`, an `EdgeKernel`, a `FeatureMax` or a `Concat`.
The other values are the argument, constants, and columns of these.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Self

from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input, Origin, Rows, walk
from edgefuse.ir.primitives import Argument, Columns, Concat, Data, MatMul
from edgefuse.ir.program import EdgeKernel, Fused
from edgefuse.passes.fusion import fuse
from edgefuse.passes.repeats import spell_out_repeats
from edgefuse.passes.sources import precompute_sources
from edgefuse.passes.weights import fold_into_weights, merge_sparse_products

PASSES = (fold_into_weights, merge_sparse_products, precompute_sources, fuse, spell_out_repeats)


@dataclass(frozen=True)
class PlanGraph:
    argument: Argument
    result: Expr  # the last step
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    @classmethod
    def optimised(
        cls, argument: Argument, result: Expr, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> Self:
        """From a graph as the front end builds it."""
        for each_pass in PASSES:
            result = each_pass(result)
        if not is_step(result):
            result = Concat((result,))
            result.origin = Origin("copy", "the result")
        return cls(argument, result, input_shape, output_shape)

    @functools.cached_property
    def steps(self) -> list[Expr]:
        return list(filter(is_step, walk(self.result)))

    @functools.cached_property
    def constants(self) -> list[Data]:
        return [expr for expr in walk(self.result) if isinstance(expr, Data)]

    @functools.cached_property
    def topologies(self) -> list[Topology]:
        return list(dict.fromkeys(graph for graph in map(graph_of, self.steps) if graph is not None))


class Read(NamedTuple):
    """`width` columns of a value that has memory of its own, from `start` on, and how a step reads their rows."""

    value: Expr
    start: int
    width: int
    input: Input


def is_step(expr: Expr) -> bool:
    return not isinstance(expr, Argument | Data | Columns)


def reads(step: Expr) -> list[Read]:
    """All but a product's weight and bias."""
    if isinstance(step, Fused):
        bindings = step.bindings
    else:
        operands = step.inputs if isinstance(step, MatMul) else step.operands
        bindings = {Input(f"x{at}", Domain.TARGET): operand for at, operand in enumerate(operands)}
    found = []
    for each, operand in bindings.items():
        value = operand
        start = 0
        while isinstance(value, Columns):
            start += value.start
            value = value.operand
        found.append(Read(value, start, operand.width, each))
    return found


def row_count(expr: Expr) -> int:
    assert isinstance(expr.domain, Rows)
    return expr.domain.count


def graph_of(step: Expr) -> Topology | None:
    return step.graph if isinstance(step, EdgeKernel) else None


def loop_rows(step: Expr) -> int:
    """The rows that a step's loop runs over. For one on edges, those are the targets."""
    graph = graph_of(step)
    return row_count(step) if graph is None else graph.num_targets


def keeps_edges(step: Expr) -> bool:
    return isinstance(step, EdgeKernel) and step.program.domain is Domain.EDGE
